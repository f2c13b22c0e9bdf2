"""The *cell*: one step of a lattice's recurrence, written once in `jax.numpy` for all back ends.

A cell holds a tuple of numbers, its *slots*, which are the parts of its states. It computes them
from slots of earlier cells, and from its own entry of each *input*. The inputs are the parts of the
weights, and then the extras of its numbers. The lattice's value is in the last cell's last state.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from contract.ir.lattice.numbers import Numbers
from contract.ir.lattice.walks import BEGIN, Link, Walks
from semiring.algebra import Dtypes
from semiring.elements import Parts, either


class Read(NamedTuple):
    """A slot of the cell that lies `down` and `right` before."""

    down: int
    right: int
    slot: int


class Place(NamedTuple):
    """Flags that tell where a cell lies in its item's grid and band."""

    is_inside: Any
    is_first: Any
    ends_below: Any
    """True for the last cell of a row, if the row above ends in the same column."""
    ends_further: Any
    """True for the last cell of a row, if the row above ends one column before."""


class Outcome(NamedTuple):
    slots: Parts
    suspects: Parts
    """A flag for each weight. It means nothing outside the grid."""
    choices: Parts
    """For each state, the position of its best link, if the sum selects."""


def replaced(values: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> Parts:
    """`values`, with `new` at these positions."""
    changes = dict(zip(positions, new))
    return tuple(changes.get(i, x) for i, x in enumerate(values))


class Cell(abc.ABC):
    """Subclasses are frozen dataclasses, so equal cells share their traces and their kernels."""

    @property
    @abc.abstractmethod
    def blank(self) -> Parts:
        """The slots of a cell outside the grid, as NumPy scalars."""

    @property
    @abc.abstractmethod
    def reads(self) -> tuple[Read, ...]: ...

    @property
    @abc.abstractmethod
    def inputs(self) -> Dtypes: ...

    @property
    @abc.abstractmethod
    def value(self) -> tuple[int, ...]:
        """The slots of the last cell that hold the lattice's value."""

    @property
    @abc.abstractmethod
    def value_dtypes(self) -> Dtypes:
        """The dtypes to which those slots are rounded."""

    @property
    @abc.abstractmethod
    def moving_slots(self) -> list[int]:
        """The slots that have derivatives."""

    @property
    def for_tangents(self) -> Cell:
        """The cell to use as the base of a dual one."""
        return self

    @property
    def for_kernels(self) -> Cell:
        """The cell that a kernel runs in place of this one. It has the same inputs and value."""
        return self

    @property
    def links(self) -> list[list[Link]]:
        """What the choices count."""
        return []

    @property
    def states(self) -> int:
        """How many of the states that have links are shown in a path. The tally is not."""
        return 0

    @abc.abstractmethod
    def __call__(self, sources: Parts, inputs: Parts, place: Place) -> Outcome:
        """`sources` has an entry for each of `reads`."""

    @property
    def slots(self) -> Dtypes:
        return tuple(x.dtype for x in self.blank)

    @property
    def moving_reads(self) -> list[int]:
        """The positions of the reads that have derivatives."""
        return [i for i, read in enumerate(self.reads) if read.slot in self.moving_slots]

    def as_function(
        self, sources: Parts, inputs: Parts, place: Place, moving: Sequence[int]
    ) -> tuple[Any, Parts]:
        """The cell as a function of the moving reads and of the inputs `moving`, and their values.

        The function returns the slots that have derivatives, and the whole outcome.
        """
        reads = self.moving_reads

        def function(*xs: Any) -> tuple[Parts, Outcome]:
            own = replaced(inputs, moving, xs[len(reads) :])
            outcome = self(replaced(sources, reads, xs), own, place)
            return tuple(outcome.slots[i] for i in self.moving_slots), outcome

        return function, (*(sources[i] for i in reads), *(inputs[i] for i in moving))


@dataclass(frozen=True)
class SemiringCell(Cell):
    """Each state is the sum, over its links, of the source times the weight."""

    walks: Walks
    numbers: Numbers

    @functools.cached_property
    def links(self) -> list[list[Link]]:
        return self.walks.links

    @property
    def states(self) -> int:
        return len(self.walks.moves)

    @property
    def blank(self) -> Parts:
        return self.numbers.zero * len(self.links)

    @functools.cached_property
    def reads(self) -> tuple[Read, ...]:
        moves = (link for links in self.links for link in links if link.down or link.right)
        return tuple(dict.fromkeys(read for move in moves for read in self._reads_of(move)))

    @property
    def inputs(self) -> Dtypes:
        return self.numbers.weight_dtypes * self.walks.weights + self.numbers.extra_dtypes

    @property
    def value(self) -> tuple[int, ...]:
        return tuple(range(len(self.blank))[-len(self.numbers.zero) :][: self.numbers.shown])

    @property
    def value_dtypes(self) -> Dtypes:
        return self.numbers.value_dtypes

    @property
    def moving_slots(self) -> list[int]:
        parts = len(self.numbers.zero)
        return [slot for slot in range(len(self.blank)) if slot % parts in self.numbers.moving]

    @property
    def for_tangents(self) -> Cell:
        return replace(self, numbers=self.numbers.for_tangents)

    @property
    def for_kernels(self) -> Cell:
        return replace(self, numbers=self.numbers.for_kernels)

    def _reads_of(self, link: Link) -> list[Read]:
        parts = len(self.numbers.zero)
        return [Read(link.down, link.right, link.source * parts + i) for i in range(parts)]

    def __call__(self, sources: Parts, inputs: Parts, place: Place) -> Outcome:
        numbers, parts = self.numbers, len(self.numbers.weight_dtypes)
        given = [inputs[i * parts : (i + 1) * parts] for i in range(self.walks.weights)]
        extras, read = inputs[parts * len(given) :], dict(zip(self.reads, sources))
        weights = [numbers.admitted(x, place.is_inside) for x in given]
        states: list[Parts] = []
        choices = []

        def source(link: Link, is_tally: bool) -> Parts:
            if link.source == BEGIN:
                return numbers.one
            if not (link.down or link.right):
                return states[link.source]
            element = tuple(read[each] for each in self._reads_of(link))
            if not (is_tally and link.down):
                return element
            joins = place.ends_further if link.right else place.ends_below
            return either(joins, element, numbers.zero)

        for state, links in enumerate(self.links):
            groups: dict[Any, list[tuple[Parts, Any]]] = {}
            for choice, link in enumerate(links):
                if link.source != BEGIN or link.weight is not None:
                    term = source(link, state == self.states), np.int32(choice)
                    groups.setdefault(link.weight, []).append(term)
            terms: list[tuple[Parts, Any]] = []
            for weight, group in groups.items():
                element, winner = group[0] if len(group) == 1 else self._total(group, extras)
                if weight is not None:
                    element = numbers.times(element, weights[weight], extras)
                terms.append((element, winner))
            # A selection begins at zero, so that a product which is NaN never wins. No path visits
            # a state that is zero, so any choice will do for that.
            if numbers.selects or not terms:
                terms.insert(0, (numbers.zero, terms[0][1] if terms else np.int32(0)))
            element, winner = self._total(terms, extras)
            element = numbers.settled(element)
            if state == 0 and self.walks.starts is None:
                element = either(place.is_first, numbers.one, element)
                winner = jnp.where(place.is_first, 0, winner)
            states.append(either(place.is_inside, element, numbers.zero))
            choices.append(jnp.asarray(winner))
        suspects = tuple(numbers.is_suspect(x, extras) for x in given)
        return Outcome(sum(states, ()), suspects, tuple(choices))

    def _total(self, terms: Sequence[tuple[Parts, Any]], extras: Parts) -> tuple[Parts, Any]:
        """The sum of elements that each come with a choice, and the first best one's choice."""
        best, choice = terms[0]
        if not self.numbers.selects:
            return self.numbers.total([element for element, _ in terms], extras), choice
        for element, own in terms[1:]:
            wins = self.numbers.beats(element, best)
            best = either(wins, element, best)
            choice = own if own is choice else jnp.where(wins, own, choice)
        return best, choice
