"""Equations, features, sizes and dtypes drawn at random, each beside jitted plain JAX."""

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import contract
from benchmarks import broadcast, features
from benchmarks.broadcast import Function
from benchmarks.timing import Case

_EINSUMS, _FEATURES = 150, 50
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


def _plain(equation: str, form: Function, sizes: dict[str, int]) -> Function:
    """The terms are laid out like the first operand if it has every label."""
    left, output = equation.split("->")
    inputs = left.split(",")
    order = list(inputs[0] if len(inputs[0]) == len(sizes) else dict.fromkeys([*output, *sizes]))

    def aligned(x: jax.Array, labels: str) -> jax.Array:
        x = x.transpose([labels.index(label) for label in order if label in labels])
        return x.reshape([sizes[label] if label in labels else 1 for label in order])

    def run(*operands: jax.Array) -> jax.Array:
        summed = tuple(axis for axis, label in enumerate(order) if label not in output)
        kept = [label for label in order if label in output]
        result = form(list(map(aligned, operands, inputs)), summed)
        return result.transpose([kept.index(label) for label in output])

    return run


def _einsum(random: np.random.Generator) -> Case:
    equation = _EQUATIONS[random.integers(len(_EQUATIONS))]
    name, dtype = _KINDS[random.integers(len(_KINDS))]
    sizes: dict[str, int] = {}
    while not 1000 < math.prod(sizes.values()) < 30_000_000:
        sizes = {label: int(2 ** random.uniform(2, 12)) for label in sorted({*equation} - {*",->"})}
    shapes = [tuple(map(sizes.__getitem__, each)) for each in equation.split("->")[0].split(",")]
    operands = [jnp.asarray(broadcast.operand(random, shape, dtype)) for shape in shapes]
    gradient = dtype == "float32" and random.random() < 1 / 3
    forms = broadcast.peers(name, dtype, differentiable=gradient)
    peers = {label: _plain(equation, form, sizes) for label, form in forms.items()}
    ours = partial(contract.einsum, equation, semiring=name)
    return broadcast.case(f"{equation} {shapes}, {name} {dtype}", ours, peers, operands, gradient)


def _feature(random: np.random.Generator) -> Case:
    kinds = list(features.every())
    terms, width = int(10 ** random.uniform(3.5, 7)), int(2 ** random.uniform(1, 6))
    return features.case(*kinds[random.integers(len(kinds))], terms, width)


def cases() -> Iterator[Case]:
    yield from (_einsum(np.random.default_rng([7, number])) for number in range(_EINSUMS))
    yield from (_feature(np.random.default_rng([8, number])) for number in range(_FEATURES))
