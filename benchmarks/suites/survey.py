"""Equations, sizes and dtypes drawn at random, each beside the jitted broadcast form."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import contract
from benchmarks import broadcast
from benchmarks.timing import Case

_CASES = 150
_EQUATIONS = [
    *("ij,jk->ik", "ji,jk->ik", "ij,kj->ik", "ij,jk->ki", "ijl,jlk->ik", "bij,jk->bik"),
    *("bij,bjk->bik", "ijb,jkb->ikb", "bj,bjk->bk", "bij,bj->bi", "ijk,jk->i", "ijk,j->ik"),
    *("ij,ij->i", "ij,ij->j", "ij->i", "ij->j", "ijk->j", "i,k->ik", "ij,ij->ij"),
]
_KINDS = [
    *((name, "float32") for name in ("max_plus", "min_plus", "max_times", "max_min", "log")),
    *(("max_plus", dtype) for dtype in ("bfloat16", "int16", "int32")),
    ("boolean", "bool"),
]


def _plain(equation: str, name: str, sizes: dict[str, int]) -> Callable[..., Any]:
    """The terms are laid out like the first operand if it has every label."""
    left, output = equation.split("->")
    inputs, (total, multiply) = left.split(","), broadcast.FORMS[name]
    order = list(inputs[0] if len(inputs[0]) == len(sizes) else dict.fromkeys([*output, *sizes]))

    def aligned(x: jax.Array, labels: str) -> jax.Array:
        x = x.transpose([labels.index(label) for label in order if label in labels])
        return x.reshape([sizes[label] if label in labels else 1 for label in order])

    def run(*operands: jax.Array) -> jax.Array:
        terms = reduce(multiply, map(aligned, operands, inputs))
        summed = tuple(axis for axis, label in enumerate(order) if label not in output)
        kept = [label for label in order if label in output]
        result = total(terms, axis=summed) if summed else terms
        return result.transpose([kept.index(label) for label in output])

    return run


def _case(random: np.random.Generator) -> Case:
    equation = _EQUATIONS[random.integers(len(_EQUATIONS))]
    name, dtype = _KINDS[random.integers(len(_KINDS))]
    sizes: dict[str, int] = {}
    while not 1000 < math.prod(sizes.values()) < 30_000_000:
        sizes = {label: int(2 ** random.uniform(2, 12)) for label in sorted({*equation} - {*",->"})}
    shapes = [tuple(map(sizes.__getitem__, each)) for each in equation.split("->")[0].split(",")]
    operands = [jnp.asarray(broadcast.operand(random, shape, dtype)) for shape in shapes]
    functions = [partial(contract.einsum, equation, semiring=name), _plain(equation, name, sizes)]
    title, check = f"{equation} {shapes}, {name} {dtype}", broadcast.assert_close
    if dtype == "float32" and random.random() < 1 / 3:
        ours, plain = (partial(jax.jit(broadcast.gradient(f)), *operands) for f in functions)
        return Case(f"{title} gradient", ours, {"plain JAX": plain})
    ours, plain = (partial(jax.jit(function), *operands) for function in functions)
    return Case(title, ours, {"plain JAX": plain}, check)


def cases() -> Iterator[Case]:
    return (_case(np.random.default_rng([7, number])) for number in range(_CASES))
