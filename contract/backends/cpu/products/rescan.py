"""Finds the argmax of a dense product after its maximum, so that the micro-kernel holds no index.

An index beside each value doubles the instructions of a term, and halves the register tile. So the
micro-kernel keeps only the values, and stores a snapshot of them after each *stretch* of terms. The
first snapshot that equals the last one ends the stretch with the first winning term in it. That
stretch alone is then computed again, for each output that the pass has improved, with the lanes of
a vector along the terms. The same operations give the same bits, so the term is found by equality.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from contract.backends.cpu.packing.blocks import BlockTask, SavedStates
from contract.backends.cpu.packing.copying import SQUARE, transpose
from contract.backends.cpu.packing.panels import Panels
from contract.backends.cpu.products.register_tile import RegisterTile
from contract.backends.llvm.arithmetic import Arithmetic, State
from contract.backends.llvm.builder import BOOL, I64, Value
from contract.backends.llvm.memory import Pointer, load, stack, store
from contract.backends.llvm.roles import Role, hoisted, packed_dtype
from contract.ir.tracing import TracedReducer

STRETCH = 16
"""The terms between snapshots. In the `pruning` benchmark suite, 32 only gains on deep products."""
_ABREAST = 6
"""How many vectors are compared with their snapshots at once. Each takes two registers."""
_WORD_BITS = 64

MicroKernel = Callable[[dict[tuple[int, int], State], Value, Value], None]
"""Absorbs the packed terms from one position to another into the states of a tile's cells."""


def can_rescan(reducer: TracedReducer, roles: tuple[Role, ...], tile: RegisterTile) -> bool:
    """True if the state is a best term and its index, and a term needs only the packed panels."""
    if reducer.indexed_term is None or reducer.gate is not None:
        return False
    sides = hoisted(reducer, roles)
    parts = (*reducer.identity, *sides[Role.RIGHT])
    is_one_width = len({packed_dtype(node, reducer).itemsize for node in parts}) == 1
    return is_one_width and not sides[Role.OWN] and tile.shape[1] % SQUARE == 0


def without_index(reducer: TracedReducer) -> TracedReducer:
    """The reducer that the micro-kernel runs."""
    return replace(reducer, identity=reducer.identity[:1], absorb=reducer.absorb[:1])


class Rescan:
    """Emits the search into a task's function. Allocate its `arrays`, and pass them to `use`.

    A pass has a whole number of stretches. The last one is filled by repeating its last term.
    """

    def __init__(
        self, task: BlockTask, tile: RegisterTile, entries: Value, most_depth: int
    ) -> None:
        self.task, self.tile, self.function = task, tile, task.function
        self.values = Arithmetic(task.function, without_index(task.reducer))
        """The arithmetic of the micro-kernel."""
        self._cells = [(r, v) for r in range(tile.rows) for v in range(tile.vectors)]
        self._size = size = len(self._cells) * tile.lanes
        dtype, self._index = task.arithmetic.state_dtypes
        self._snapshots = stack(self.function, dtype, most_depth // STRETCH * size)
        self._in_left, self._in_right, self._in_saved = (
            stack(self.function, self._index, size) for _ in range(3)
        )
        """For each output of a tile, the offsets of its stretch on both sides, and of its state."""
        self._improved = stack(self.function, I64, -(-size // _WORD_BITS))
        self.arrays: list[tuple[np.dtype, Value]] = [
            (packed_dtype(node, task.reducer), entries) for node in task.hoisted[Role.RIGHT]
        ]

    def use(self, by_column: Sequence[Pointer], left: Panels, saved: SavedStates) -> None:
        self._by_column, self._left, self._saved = by_column, left, saved
        for i, (r, v) in enumerate(self._cells):
            places = self._columns(v) + self._as_index(saved.row_pitch * r)
            (self._in_saved + i * self.tile.lanes).store(places)

    def transpose(self, panels: Sequence[Pointer], terms: Value, columns: Value) -> None:
        """Copy a pass's right panels so that each column's terms lie side by side."""
        width = self.tile.shape[1]
        with self.function.loop(0, columns * terms, terms.max(1) * width) as at:
            for source, target in zip(panels, self._by_column):
                transpose(source + at, width, target + at, terms, width)

    def absorb(
        self, micro_kernel: MicroKernel, at: Value, panel: Value, first: Value, terms: Value
    ) -> None:
        """Absorb a pass, which starts with term `first`, into the tile that is saved `at` here."""
        function, lanes, cells = self.function, self.tile.lanes, self._cells
        places = [at + (self._saved.row_pitch * r + v * lanes) for r, v in cells]
        with function.when(first.equals(0)):
            for place in places:
                store(self._saved.parts, place, self.task.arithmetic.identity(lanes))
        with function.when(terms > 0):
            for part, place in itertools.product(self._saved.parts, places):
                (part + place).prefetch()
            states = {cell: State(self.values.identity(lanes)) for cell in cells}
            with function.loop(0, terms, STRETCH) as start:
                micro_kernel(states, start, start + STRETCH)
                snapshot = self._snapshots + start // STRETCH * self._size
                for i, state in enumerate(states.values()):
                    store([snapshot], i * lanes, state.get())
            last = (terms // STRETCH - 1) * self._size
            bests, flags = self._snapshots + last, []
            for group in range(0, len(cells), _ABREAST):
                some = range(len(cells))[group : group + _ABREAST]
                for i, (best, start) in zip(some, self._find_stretches(some, last)):
                    self._note_stretch(i, start, terms)
                    flags.append(self._merge(places[i], best, start + self._as_index(first)))
            each = _WORD_BITS // lanes
            for word, i in enumerate(range(0, len(flags), each)):
                self._improved[word] = _joined(flags[i : i + each], lanes)
            self._find_terms(at, panel, bests)

    def _find_stretches(self, cells: range, last: Value) -> list[tuple[Value, Value]]:
        """Each cell's bests, and their stretches' starts, from the snapshots that fall short."""
        function, lanes = self.function, self.tile.lanes
        bests = [(self._snapshots + last + i * lanes).load(lanes) for i in cells]
        counts = [function.variable(function.constant(0, self._index, lanes)) for _ in cells]
        with function.loop(0, last, self._size) as offset:
            for i, best, count in zip(cells, bests, counts):
                is_short = best.differs((self._snapshots + offset + i * lanes).load(lanes))
                count.set(count.get() - is_short.cast("sext", self._index))
        return [(best, count.get() * STRETCH) for best, count in zip(bests, counts)]

    def _note_stretch(self, cell: int, start: Value, terms: Value) -> None:
        (r, v), at = self._cells[cell], cell * self.tile.lanes
        (self._in_left + at).store(start + r * self._left.pitch)
        (self._in_right + at).store(start + self._columns(v) * self._as_index(terms))

    def _merge(self, place: Value, best: Value, start: Value) -> Value:
        """Save the winners with their stretches' starts as indices. Return a bit for each new one.

        The pruned nest may have saved a tied term of this pass or a later one. The merge replaces
        it unless it comes at or before that start, and so is the first already.
        """
        old = [(part + place).reload(best.lanes) for part in self._saved.parts]
        new = self.task.arithmetic.merge(old, [best, start], {})
        store(self._saved.parts, place, new)
        return (new[0].differs(old[0]) | new[1].differs(old[1])).bits()

    def _find_terms(self, at: Value, panel: Value, bests: Pointer) -> None:
        """Add to each new winner's index its place in its stretch."""
        function, task = self.function, self.task
        lanes, indices = min(self.tile.lanes, STRETCH), self._saved.parts[1] + at
        right = Panels(task, Role.RIGHT, 0, self._by_column).shifted(panel)
        assert task.reducer.indexed_term is not None
        with function.loop(0, self._size, _WORD_BITS) as offset:
            pending = function.variable(self._improved[offset // _WORD_BITS])
            tables = [x + offset for x in (bests, self._in_left, self._in_right, self._in_saved)]
            with function.repeat(lambda: pending.get().differs(0)):
                best, *offsets = load(tables, _lowest_bit(pending.get()))
                in_left, in_right, in_saved = (x.resize(I64) for x in offsets)
                pending.set(pending.get() & (pending.get() - 1))
                sides, ties = (self._left.shifted(in_left), right.shifted(in_right)), []
                for k in range(0, STRETCH, lanes):
                    a, b = (side.read(function.constant(k), lanes, lanes) for side in sides)
                    (term,) = self.values.evaluate((task.reducer.indexed_term,), a | b, lanes)
                    ties.append(term.equals(best).bits())
                indices[in_saved] += self._as_index(_lowest_bit(_joined(ties, lanes)))

    def _columns(self, vector: int) -> Value:
        lanes = self.tile.lanes
        return self.function.constant(
            range(vector * lanes, (vector + 1) * lanes), self._index, lanes
        )

    def _as_index(self, x: Value | int) -> Value:
        return self.function.as_value(x).resize(self._index)


def _joined(masks: Sequence[Value], bits: int) -> Value:
    return functools.reduce(operator.or_, (mask << i * bits for i, mask in enumerate(masks)))


def _lowest_bit(mask: Value) -> Value:
    return mask.intrinsic("cttz", mask.function.constant(False, BOOL))
