"""The walks that a lattice sums, as links between the states of nearby cells."""

from __future__ import annotations

from typing import NamedTuple

BEGIN = -1
"""The source of a link that begins a walk."""


class Link(NamedTuple):
    """A way into a state: from state `source` of the cell that lies `down` and `right` before."""

    down: int
    right: int
    source: int
    weight: int | None = None
    """The number of its weight, or None for one."""


class Walks(NamedTuple):
    """Which walks a lattice sums."""

    moves: tuple[tuple[Link, ...], ...]
    """For each state, the moves into it."""
    starts: tuple[int | None, ...] | None
    """Each state's weight for beginning there, if it has one. None begins at the first cell."""
    finals: tuple[int | None, ...] | None
    """The same for ending. None ends at the last cell, in any state."""
    weights: int

    def within(self, rows: int, columns: int) -> Walks:
        """The same walks across a grid of this size, without the moves that are longer than it."""
        fitting = (
            tuple([x for x in links if x.down <= rows and x.right <= columns])
            for links in self.moves
        )
        return self._replace(moves=tuple(fitting))

    @property
    def links(self) -> list[list[Link]]:
        """The links into each state, of which the first begins a walk.

        Unless all walks end in one place, a further state, the *tally*, adds up their ends. It
        runs along each row, and from the end of a row to the end of the next.
        """
        states = range(len(self.moves))
        starts = self.starts or [None for _ in states]
        links = [[Link(0, 0, BEGIN, starts[state]), *self.moves[state]] for state in states]
        tally = [Link(0, 0, BEGIN)]
        if self.finals:
            tally += [Link(*step, len(states)) for step in ((1, 0), (1, 1), (0, 1))]
            tally += [Link(0, 0, *end) for end in enumerate(self.finals) if end[1] is not None]
        elif len(states) > 1:
            tally += [Link(0, 0, state) for state in states]
        return [*links, tally] if len(tally) > 1 else links
