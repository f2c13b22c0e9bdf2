"""The actions that give the marginals of a contraction with sparse operands.

This is the inside-outside sweep of `sweeps/marginals.py`, on whole arrays in place of views.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from contract.execution.sparse.actions import Actions, OntoStored
from contract.execution.sparse.contraction import SparseContraction
from contract.execution.sparse.onto_edges import OntoEdges
from contract.execution.step_builder import Operands
from contract.execution.sweeps.marginals import Targets
from contract.ir.program import Labels
from semiring.elements import Parts


def marginals(
    contraction: SparseContraction, operands: Operands, captured: Parts, of: Targets = None
) -> list[Parts]:
    """As `sweeps.marginals`."""
    return contraction.run(*actions_for(contraction, of), operands, captured)


def actions_for(contraction: SparseContraction, of: Targets) -> tuple[Actions, list[int]]:
    """The actions, and the values that are the marginals."""
    (actions, made), operands = contraction.start(), range(len(contraction.inputs))
    if not contraction.algebra.commutes:
        if of:
            return actions, [_product(actions, operands, labels) for labels in of]
        return actions, [_between(actions, operands[:i], i, operands[i + 1 :]) for i in operands]

    # An outside is a list of factors, and lacks the labels along which it is constant.
    outside, holders = {made[-1]: list[int]()}, dict.fromkeys(contraction.output, made[-1])
    for step, result in zip(contraction.steps[::-1], made[::-1]):
        sources = [made[i] for i in step.sources]
        for source in sorted(sources, key=contraction.layouts.__contains__, reverse=True):
            factors = [*outside[result], *(i for i in sources if i != source)]
            # For a structured operand, their product could be as large as a dense one.
            if factors and source not in contraction.layouts:
                factors = [_product(actions, factors, actions.labels[source])]
            outside[source] = factors
            holders |= {k: source for k in step.summed if k in actions.labels[source]}
    if not of:
        return actions, [_marginal(actions, i, outside[i]) for i in operands]
    sources = [holders[labels[0]] if labels else made[-1] for labels in of]
    return actions, [_product(actions, [i, *outside[i]], own) for i, own in zip(sources, of)]


def _labels(actions: Actions, values: Iterable[int]) -> Labels:
    return tuple(dict.fromkeys(label for i in values for label in actions.labels[i]))


def _product(actions: Actions, values: Sequence[int], wanted: Labels) -> int:
    """Their product from left to right, summed over the labels that are not `wanted`."""

    def multiply(sources: Sequence[int], later: Sequence[int]) -> int:
        needed, own = dict.fromkeys(wanted + _labels(actions, later)), _labels(actions, sources)
        return actions.multiply(sources, tuple(label for label in needed if label in own))

    total = multiply(values[:2], values[2:])
    for i in range(2, len(values)):
        total = multiply([total, values[i]], values[i + 1 :])
    return total


def _marginal(actions: Actions, operand: int, factors: list[int]) -> int:
    """An operand times its outside, where `mul` commutes."""
    if operand in actions.listed and factors:
        factors = list(map(actions.made_dense, factors))
        if len(factors) == 2 and _onto_edges(actions, operand, factors, 0).is_product:
            for i in 0, 1:
                needed = _labels(actions, [operand, factors[1 - i]])
                factors[i] = _summed(actions, factors[i], needed)
        else:
            factors = [_product(actions, factors, actions.labels[operand])]
    return _times(actions, [], operand, factors)


def _between(actions: Actions, before: Sequence[int], operand: int, after: Sequence[int]) -> int:
    """An operand between the products of those before it and of those after it."""
    left, right = (
        [_product(actions, own, _labels(actions, [operand, *others]))] if own else []
        for own, others in ((before, after), (after, before))
    )
    return _times(actions, left, operand, right)


def _summed(actions: Actions, value: int, wanted: Labels) -> int:
    return (
        value if set(actions.labels[value]) <= set(wanted) else _product(actions, [value], wanted)
    )


def _onto_edges(actions: Actions, operand: int, factors: list[int], place: int) -> OntoEdges:
    labels = tuple(actions.labels[i] for i in factors)
    return OntoEdges(actions.arithmetic, actions.listed[operand], labels, place)


def _times(actions: Actions, left: list[int], operand: int, right: list[int]) -> int:
    """For each entry that an operand stores, the sum of its products with these factors."""
    if operand not in actions.layouts:
        return _product(actions, [*left, operand, *right], actions.labels[operand])
    right = list(map(actions.made_dense, right))
    if operand in actions.listed:
        work = _onto_edges(actions, operand, left + right, len(left))
        return actions.add([operand, *left, *right], work, work.labels)
    sources = [*left, operand, *right]
    return actions.add(sources, OntoStored(actions.in_turn(sources, ()), len(left)), ())
