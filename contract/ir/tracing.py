"""A reducer as graphs of scalar operations, which back ends inspect and compile."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from contract.cache.results import kept_on_disk
from contract.ir.reducers.base import PruningRule, Reducer, trace_method
from semiring.algebra import Dtypes
from semiring.elements import Parts
from semiring.expression import Expression, Node, inputs_of, walk

_ELEMENTARY = {"exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "tanh"}
_ELEMENTARY_WEIGHT = 16
"""About how many vector instructions an exponential or a logarithm takes."""
_LIGHT = _ELEMENTARY_WEIGHT


@dataclass(frozen=True)
class TracedReducer:
    """A reducer's methods as expressions.

    All have the same arguments: the inputs, the index, a state, and a second state.
    """

    dtypes: Dtypes
    index_dtype: np.dtype
    identity: Expression
    absorb: Expression
    merge: Expression
    finish: Expression
    declines: Expression
    may_matter: Expression
    gate: int | None
    argmax: tuple[int, ...] | None
    sums_products: bool
    pruning_rule: PruningRule | None
    run_length: int | None
    """None if `merge` is exact, so that one run may take all the terms."""
    indexed_term: Node | None = None
    conversions: tuple[tuple[int, np.dtype], ...] = ()
    """The position and the dtype of each input that is stored in another dtype than it is used."""

    @property
    def expressions(self) -> Expression:
        return self.absorb + self.merge + self.finish + self.declines


@functools.lru_cache(maxsize=512)
@kept_on_disk
def traced(reducer: Reducer) -> TracedReducer:
    counts: list[int] = []

    def every_method(inputs: Parts, index: Any, a: Parts, b: Parts) -> list[Any]:
        """A trace has a fixed cost that is more than most methods take, so they share one."""
        results = (
            reducer.identity,
            reducer.absorb(a, inputs, index),
            reducer.merge(a, b, inputs),
            reducer.finish(a, inputs),
            reducer.declines(inputs),
            reducer.may_matter(inputs),
        )
        leaves = [jax.tree.leaves(each) for each in results]
        counts.extend(map(len, leaves))
        return leaves

    nodes = iter(trace_method(reducer, every_method))
    identity, absorb, merge, finish, declines, may_matter = (
        tuple(itertools.islice(nodes, count)) for count in counts
    )
    rounds = any(n.op in ("add", "sub", "mul") and n.dtype.kind in "fc" for n in walk(merge))
    return TracedReducer(
        reducer.dtypes,
        reducer.index_dtype,
        identity,
        absorb,
        merge,
        finish,
        declines,
        may_matter,
        reducer.gate,
        reducer.argmax,
        reducer.sums_products,
        reducer.pruning_rule(),
        reducer.run_length if rounds else None,
        reducer.indexed_term(),
    )


@functools.lru_cache(maxsize=512)
def has_forward_mode(reducer: Reducer) -> bool:
    """False if its arithmetic has a `custom_vjp`, which the reducers' rules cannot go through."""
    return not any("reverse_only" in node.params for node in walk(traced(reducer).expressions))


def reads(reducer: TracedReducer, expression: Expression) -> list[int]:
    """The inputs that `expression` depends on."""
    return [i for i in inputs_of(expression) if i < len(reducer.dtypes)]


def is_light(reducer: TracedReducer) -> bool:
    """True if a term takes so few instructions that loads and latency set the pace."""
    return weight(walk(reducer.absorb)) <= _LIGHT


def weight(nodes: list[Node]) -> int:
    """Roughly how many instructions these nodes take."""
    return sum(_ELEMENTARY_WEIGHT if node.op in _ELEMENTARY else bool(node.args) for node in nodes)
