"""The *front*: a stripe's last few anti-diagonals, in registers, and the rows that it hands on.

The backward pass is the forward one turned by half a circle, so both use this. A *tick* is a time
in the forward pass, and counts down from the latest time in the backward one. A *position* is a
vector's number, which the backward pass reverses too. Negative positions hold rows of the stripe
before, which come through the *border*.

If stripes are tasks of their own, each publishes how many ticks it has done, and the next one waits
for those that it needs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from contract.backends.cpu.recurrences.lattice.stripes import Stripes, Tiling
from contract.backends.cpu.recurrences.lattice.transposes import TILE
from contract.backends.llvm.builder import BOOL, I32, I64, Value
from contract.backends.llvm.memory import CACHE_LINE, Pointer
from contract.ir.lattice.cell import Read

_FINISHED = 1 << 62
_SPINS = 1 << 12
"""A waiting task yields its core after this many looks, which take about as long as a tile."""


class Progress:
    """The counter of the present stage. That of the stage before lies one cache line earlier."""

    def __init__(self, counter: Pointer, is_shared: Value, is_first: Value) -> None:
        self._counter, self._is_shared, function = counter, is_shared, counter.function
        # The other counter is read only when its last reading is too low, as that misses the cache.
        self._seen = function.variable(
            (is_shared & ~is_first).select(-_FINISHED, function.constant(_FINISHED))
        )

    def wait(self, ticks: Value | int = _FINISHED) -> None:
        function, before = self._counter.function, self._counter + -CACHE_LINE // 8
        looks = function.variable(0)
        with function.repeat(lambda: self._seen.get() < ticks):
            self._seen.set(before.acquire())
            looks.set(looks.get() + 1)
            with function.when(looks.get() > _SPINS):
                function.call("sched_yield", [])

    def publish(self, ticks: Value) -> None:
        with self._counter.function.when(self._is_shared):
            self._counter.release(ticks)

    def finish(self) -> None:
        """A stage finishes only after those before it, even if it has no cells."""
        self.wait()
        self.publish(self._counter.function.constant(_FINISHED))


def take_over(start: Pointer, nbytes: int) -> None:
    """Prefetch bytes that another core may hold, since stores to them would stall the loop."""
    with start.function.loop(0, nbytes + CACHE_LINE - 1, CACHE_LINE) as at:
        (start + at).prefetch(for_writing=True)


class Record:
    """Vectors of several dtypes, laid out one after another. A flag takes one bit."""

    def __init__(self, dtypes: Sequence[np.dtype], lanes: int) -> None:
        self.dtypes, self._offsets, self.bytes = dtypes, [], 0
        self._lanes, self._mask = lanes, np.dtype(f"uint{max(lanes, 8)}")
        sizes = [-(-lanes // 8) if dtype == BOOL else dtype.itemsize * lanes for dtype in dtypes]
        for size in sizes:
            self._offsets.append(self.bytes + -self.bytes % size)
            self.bytes = self._offsets[-1] + size
        self.bytes += -self.bytes % max(sizes, default=1)

    def load(self, record: Pointer, i: int) -> Value:
        """Field `i` of the record that starts at this byte."""
        if self.dtypes[i] != BOOL:
            return self._field(record, i).load(self._lanes)
        bits = record.function.constant([1 << k for k in range(self._lanes)], I32, self._lanes)
        return (bits & self._field(record, i).load().resize(I32)).equals(bits)

    def flag(self, record: Pointer, i: int, lane: Value) -> Value:
        """One lane of a field of flags."""
        return ((self._field(record, i).load().resize(I64) >> lane) & 1).differs(0)

    def store(self, record: Pointer, i: int, value: Value) -> None:
        stored = value.bits().resize(self._mask) if self.dtypes[i] == BOOL else value
        self._field(record, i).store(stored)

    def _field(self, record: Pointer, i: int) -> Pointer:
        dtype = self._mask if self.dtypes[i] == BOOL else self.dtypes[i]
        return Pointer(record.function, (record + self._offsets[i]).name, dtype)


class Border:
    """For each tick, the slots that a stripe reads in the rows above it."""

    def __init__(self, dtypes: Sequence[np.dtype], reads: Sequence[Read], tiling: Tiling) -> None:
        pairs = {(slot, up): None for down, _, slot in reads for up in range(1, down + 1)}
        self.entries = list(pairs)
        self.record = Record([dtypes[slot] for slot, _ in self.entries], tiling.items)
        self.age = max([down + right for down, right, _ in reads], default=0)
        self.margin = tiling.rows + self.age
        """The most by which a tick that is written lies below 0."""

    def bytes(self, columns: Any) -> Any:
        return (columns + 2 * self.margin) * self.record.bytes


class Front:
    def __init__(
        self,
        stripes: Stripes,
        blank: Sequence[Any],
        reads: Sequence[Read],
        memory: Pointer,
        is_backward: bool,
    ) -> None:
        function, tiling = self.function, self._tiling = stripes.function, stripes.tiling
        self._stripes, self._reads, self._is_backward = stripes, reads, is_backward
        self._border = Border([x.dtype for x in blank], reads, tiling)
        self._memory = memory + self._border.margin * self._border.record.bytes
        self._blank = [function.constant(x, x.dtype, tiling.lanes) for x in blank]
        cells = {
            (slot, age, position): None
            for down, right, slot in reads
            for age in range(down + right, 0, -1)
            for position in range(-down, tiling.vectors - down)
        }
        # The oldest come first, so that each is replaced after it has been read.
        self._history = {
            key: function.variable(self._blank[key[0]]) for key in sorted(cells, reverse=True)
        }
        self._latest = stripes.sizes.columns + (tiling.rows - 1)

    def clear_border(self) -> None:
        """Before the first stripe, every row is blank."""
        with self.function.loop(-self._border.margin, self._latest + 1) as tick:
            for i, (slot, _) in enumerate(self._border.entries):
                self._hand_on(tick, i, self._blank[slot], 0)

    @contextlib.contextmanager
    def tiles(self, progress: Progress) -> Iterator[tuple[Value, Value]]:
        """A loop over the stripe's times, in tiles. It yields the earliest time and their count."""
        stripes, rows = self._stripes, self._tiling.rows
        first, stop = self._turned(stripes.first, stripes.stop)
        with self.function.when(first < stop):
            progress.wait(first + rows)
            with self.function.loop(first - self._border.age, first) as self._tick:
                self.advance([self._blank] * self._tiling.vectors)
        with self.function.loop(first, stop, TILE) as tick:
            self._ticks = tick, stop.min(tick + TILE)
            progress.wait(self._ticks[1] + rows)
            if not self._tiling.is_across:
                take_over(self._at(tick - rows), (TILE + rows) * self._border.record.bytes)
            yield self._turned(*self._ticks)[0], self._ticks[1] - tick

    def each_time(
        self,
        progress: Progress,
        step: Callable[[Value], None],
        inner: Callable[[Value], None] | None,
    ) -> None:
        """Run `step`, which ends with `advance`, at each time of a tile.

        In the forward pass, `inner` may take its place at the times of the stripe's interior.
        """
        function, (first, stop) = self.function, self._ticks

        def run(body: Callable[[Value], None], since: Value, until: Value) -> None:
            with function.loop(since, until) as self._tick:
                body(self._latest - self._tick if self._is_backward else self._tick)

        if inner is None:
            run(step, first, stop)
        else:
            (begin, end), done = self._stripes.interior, function.variable(first)
            with function.repeat(lambda: done.get() < stop):
                now = done.get()
                edge = (now < begin).select(begin.min(stop), (now < end).select(now, stop))
                done.set(edge.max(end.min(stop)))
                run(step, now, edge)
                run(inner, edge, done.get())
        progress.publish(stop)

    def sources(self, vector: int) -> list[Value]:
        """What each read finds for the cells of this vector."""
        position = self._tiling.vectors - 1 - vector if self._is_backward else vector
        history = self._history
        return [history[x.slot, x.down + x.right, position - x.down].get() for x in self._reads]

    def advance(self, vectors: Sequence[Sequence[Value]]) -> None:
        """Take the slots of each vector at the present time."""
        tiling, lanes = self._tiling, self._tiling.lanes
        vectors = vectors[::-1] if self._is_backward else vectors
        new = {(slot, at): x for at, slots in enumerate(vectors) for slot, x in enumerate(slots)}
        edge, shift = (0, 1) if self._is_backward else (lanes - 1, -1)
        order = [i + shift if 0 <= i + shift < lanes else lanes + i for i in range(lanes)]
        for i, (slot, up) in enumerate(self._border.entries):
            own, above = vectors[-up][slot], self._border.record.load(self._at(self._tick), i)
            new[slot, -up] = above if tiling.is_across else own.shuffle(order, above.splat(lanes))
            self._hand_on(self._tick - tiling.rows, i, own, edge)
        for (slot, age, position), variable in self._history.items():
            variable.set(
                self._history[slot, age - 1, position].get() if age > 1 else new[slot, position]
            )

    def _at(self, tick: Value) -> Pointer:
        return self._memory + tick * self._border.record.bytes

    def _hand_on(self, tick: Value, i: int, vector: Value, edge: int) -> None:
        """Write an entry of the border: a vector across items, or else its lane `edge`."""
        handed = vector if self._tiling.is_across else vector.lane(edge)
        self._border.record.store(self._at(tick), i, handed)

    def _turned(self, first: Value, stop: Value) -> tuple[Value, Value]:
        """A range of times as one of ticks, or the other way round."""
        if self._is_backward:
            return self._latest + 1 - stop, self._latest + 1 - first
        return first, stop
