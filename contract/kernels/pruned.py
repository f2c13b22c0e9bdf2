"""The pruned nest: it skips the terms that a cheap bound shows cannot win.

For a row of A and a panel of B's columns, term k cannot change the result unless `a[k]` times the
best of `b[k]` beats the worst result so far. Rounding is monotone, so skipping keeps every bit.
Each row first tries a few *seeds*, its likeliest winners, so that the bar starts high.

The depth is taken a chunk at a time. A sample of the rows goes first, and if too many of its terms
survive, the chunk is left to the dense nest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from contract.kernels.arithmetic import Known, State, reads
from contract.kernels.blocks import Block, Role
from contract.kernels.bounds import Order
from contract.kernels.builder import BOOL, I64, Value
from contract.kernels.copying import SQUARE, copy
from contract.kernels.host import Unit
from contract.kernels.memory import Pointer, constants, load, stack, store
from contract.kernels.packing import Flags, declining, hoisted
from contract.kernels.runtime import DECLINED
from contract.reducers.base import Traced

CHUNK = 1024
"""The depth at which a panel of 256 bytes a term stays in the second-level cache."""
GRAIN = 64
"""A chunk is padded to a multiple of this with repeats of its last term, which cannot win again."""
_GLANCE = 4
_SAMPLE = 32
_STRETCHES = 16
"""A column's offset is the mean of this many peaks. One peak is too noisy, and a plain mean
would follow the large negative numbers that stand for masks."""
_TERM = np.dtype("uint16")
_POSITIONS = [[*(bit for bit in range(8) if mask >> bit & 1), *[0] * 8][:8] for mask in range(256)]


def can_prune(reducer: Traced, roles: tuple[Role, ...]) -> bool:
    sides = hoisted(reducer, roles)
    counts = [len(sides[role]) for role in (Role.LEFT, Role.RIGHT, Role.OWN)]
    return reducer.contest is not None and counts == [1, 1, 0]


def panel_width(unit: Unit, dtype: np.dtype) -> int:
    return min(256, unit.vector_bytes * unit.registers // 2) // dtype.itemsize


class Pruner:
    """Generates the nest inside a block's function. Pass it memory for `arrays` by `use`."""

    def __init__(self, block: Block, unit: Unit, depth: Value) -> None:
        self.block, self.unit, self.function = block, unit, block.function
        self.arithmetic, contest = block.arithmetic, block.reducer.contest
        assert contest is not None
        self.dtype = dtype = contest.term.dtype
        self.lanes, self.width = unit.vector_bytes // dtype.itemsize, panel_width(unit, dtype)
        self.order = Order(contest.minimises, contest.additive, dtype)
        self.indexed = len(block.reducer.identity) > 1
        sides = hoisted(block.reducer, tuple(block.roles))
        self.nodes = sides[Role.LEFT][0], sides[Role.RIGHT][0]
        self.term = contest.term
        self.pitch = depth + self.lanes * 2  # rows a power of two apart would share cache sets
        rows, columns = block.padded_rows, block.padded_columns
        self.arrays = [
            (dtype, rows * self.pitch),
            (dtype, columns * depth),
            (dtype, columns // self.width * depth),
            (dtype, depth * self.lanes),
            (dtype, columns),
            (dtype, rows * GRAIN),
            (_TERM, rows * GRAIN),
            (I64, rows),
            (_TERM, depth + GRAIN),
        ]

    def use(
        self, pointers: Sequence[Pointer], saved: Sequence[Pointer], state_pitch: Value
    ) -> None:
        self.left, self.right, self.bounds, self.typical, self.offsets, *rest = pointers
        self.seed_values, self.seed_terms, self.seed_counts, self.survivors = rest
        self.saved, self.state_pitch = saved, state_pitch

    def attempt(self, starts: list[Pointer], first: Value, terms: Value) -> Value:
        """Absorb a chunk into the saved states if pruning pays, and say whether it did.

        If not, some states may have absorbed it already, which doing so again does not change.
        """
        block, function = self.block, self.function
        self.first, self.depth = first, (terms + (GRAIN - 1)) & -GRAIN
        pays = function.variable(function.constant(True, BOOL))
        # A glance at one corner comes first, so that hopeless data costs next to nothing.
        with function.loop(0, 2) as turn, function.when(pays.get()):
            is_glance = turn.equals(0)
            rows = is_glance.select(block.rows.min(_GLANCE), block.rows)
            columns = is_glance.select(self.width, (block.columns + (self.width - 1)) & -self.width)
            self._prepare(starts, rows, columns)
            pays.set(self._run(rows, columns, is_glance))
        return pays.get()

    def _prepare(self, starts: list[Pointer], rows: Value, columns: Value) -> None:
        block, function, depth, width = self.block, self.function, self.depth, self.width
        a, b = (reads(block.reducer, (node,))[0] for node in self.nodes)
        whole_rows = block.row_at[a], (rows + (SQUARE - 1)) & -SQUARE
        copy(starts[a], whole_rows, (block.term_at[a], depth), self.left, self.pitch, depth)
        copy(
            starts[b],
            (block.term_at[b], depth),
            (block.column_at[b], columns),
            self.right,
            width,
            width,
        )
        with function.loop(0, columns, width) as column:
            self._survey_panel(column)
        with function.loop(0, depth) as k:
            self.typical[k] = self.order.worst_lane(
                (self.typical + k * self.lanes).load(self.lanes)
            )

    def _run(self, rows: Value, columns: Value, is_glance: Value) -> Value:
        """Take a sample of the rows, and then the others unless too many terms survived."""
        block, function = self.block, self.function
        # A term that survives takes over twice the dense nest's time, or less with an index. At a
        # glance the copies are still to be made, and they weigh more in a smaller block.
        most, copies = (63, 1200) if self.indexed else (46, 2000)
        overhead = (
            function.constant(copies) // block.rows + function.constant(copies) // block.columns
        )
        percent = (function.constant(most) - is_glance.select(overhead, 8)).max(2)
        samples = is_glance.select(rows, (rows + (_SAMPLE - 1)) // _SAMPLE)
        budget = function.variable(samples * (columns // self.width) * self.depth * percent // 100)
        with function.loop(0, 2) as phase:

            def is_due(row: Value) -> Value:
                is_sample = is_glance | ((row + row // _SAMPLE) % _SAMPLE).equals(0)
                return is_sample.equals(phase.equals(0)) & (budget.get() >= 0)

            with function.loop(0, rows) as row, function.when(is_due(row)):
                self._choose_seeds(row)
            with (
                function.loop(0, columns, self.width) as column,
                function.loop(0, rows) as row,
                function.when(is_due(row)),
            ):
                with self.arithmetic.adding_by_fma(self.unit.adds_by_fma):
                    spent = self._row(row, column)
                budget.set(budget.get() - phase.equals(0).select(spent, 0))
        return budget.get() >= 0

    def _panel(self, column: Value) -> Pointer:
        return self.right + column * self.depth

    def _vectors(self, start: Pointer, count: int) -> list[Pointer]:
        return [start + at for at in range(0, count, self.lanes)]

    def _known(self, a: Value, b: Value) -> Known:
        return dict(zip(self.nodes, (a.splat(self.lanes), b)))

    def _product(self, a: Value, b: Value) -> Value:
        return self.arithmetic.evaluate((self.term,), self._known(a, b), self.lanes)[0]

    def _hoister(self, side: int) -> tuple[Callable[[Pointer], Value], Callable[[], None]]:
        """A function that turns a copied vector into hoisted values, and one to call after it."""
        reducer, function, node = self.block.reducer, self.function, self.nodes[side]
        (view,) = reads(reducer, (node,))
        flags, declined = declining(reducer, [view]), Flags(self.block, self.lanes)

        def hoist(at: Pointer) -> Value:
            known = self.arithmetic.given({view: at.load(self.lanes)})
            value, *raised = self.arithmetic.evaluate((node, *flags), known, self.lanes)
            declined.note(raised)
            if node.op != "input":
                at.store(value)
            return value

        def check() -> None:
            with function.when(declined.any()):
                self.block.heap.leave(DECLINED)

        return hoist, check

    def _survey_panel(self, column: Value) -> None:
        """Find each column's offset, then each term's bound, and add to what is typical of it."""
        function, order, lanes, panel = self.function, self.order, self.lanes, self._panel(column)
        hoist, check = self._hoister(1)
        count, stretch = self.width // lanes, self.depth // _STRETCHES
        totals = State([function.constant(0, self.dtype, lanes)] * count)
        with function.loop(0, self.depth, stretch) as start:
            peaks = State([function.constant(order.worst, self.dtype, lanes)] * count)
            with function.loop(start, start + stretch) as k:
                values = map(hoist, self._vectors(panel + k * self.width, self.width))
                peaks.set([order.better(x, peak) for x, peak in zip(values, peaks.get())])
            totals.set([total + peak for total, peak in zip(totals.get(), peaks.get())])
        check()
        offsets = [order.offset(total, _STRETCHES) for total in totals.get()]
        for at, offset in zip(self._vectors(self.offsets + column, self.width), offsets):
            at.store(offset)
        with function.loop(0, self.depth) as k:
            vectors = self._vectors(panel + k * self.width, self.width)
            levelled = [order.level(at.load(lanes), o) for at, o in zip(vectors, offsets)]
            best = functools.reduce(order.better, levelled)
            self.bounds[column // self.width * self.depth + k] = order.bound(order.best_lane(best))
            typical = self.typical + k * lanes
            typical.store(column.equals(0).select(best, order.better(best, typical.load(lanes))))

    def _choose_seeds(self, row: Value) -> None:
        """In each group of a row's terms, the one that does best with a typical column."""
        function, order, lanes = self.function, self.order, self.lanes
        entries, count = self.left + row * self.pitch, function.variable(0)
        (nothing, *_), integer = (
            self.arithmetic.identity(lanes),
            np.dtype(f"int{8 * self.dtype.itemsize}"),
        )
        groups = ((self.depth > 640) & self.first.equals(0)).select(
            function.constant(GRAIN), GRAIN // 2
        )
        step = min(2 * lanes, GRAIN // 2)
        hoist, check = self._hoister(0)
        with function.loop(0, groups, step) as group:
            leaders = [
                State([nothing, function.constant(-1, integer, lanes)])
                for _ in range(0, step, lanes)
            ]
            with function.loop(group, self.depth, groups) as k:
                position = k.resize(integer).splat(lanes)
                for i, leader in enumerate(leaders):
                    at = k + i * lanes
                    score = self._product(hoist(entries + at), (self.typical + at).load(lanes))
                    best, where = leader.get()
                    leader.set(
                        [
                            order.better(score, best),
                            order.beats(score, best).select(position, where),
                        ]
                    )
            found = stack(function, integer, step)
            for i, leader in enumerate(leaders):
                (found + i * lanes).store(leader.get()[1])
            with function.loop(0, step) as lane, function.when(found[lane] >= 0):
                k, slot = found[lane].resize(I64) + lane, row * GRAIN + count.get()
                self.seed_terms[slot], self.seed_values[slot] = k.resize(_TERM), entries[k]
                if not self.indexed:  # an index needs the terms in order, so seeds come again
                    entries[k] = self._zero_entry()
                count.set(count.get() + 1)
        check()
        self.seed_counts[row] = count.get()

    def _zero_entry(self) -> Value:
        reducer = self.block.reducer
        assert reducer.contest is not None
        (zero,) = self.arithmetic.evaluate((reducer.contest.zero,), {}, 1)
        known = self.arithmetic.given({reads(reducer, self.nodes[:1])[0]: zero})
        return self.arithmetic.evaluate(self.nodes[:1], known, 1)[0]

    def _row(self, row: Value, column: Value) -> Value:
        """Bring one row of one panel up to date, and return how many terms that took."""
        function, order, lanes, panel = self.function, self.order, self.lanes, self._panel(column)
        entries, at = self.left + row * self.pitch, row * self.state_pitch + column
        saved = self._vectors(self.saved[0] + at, self.width)
        with function.when(self.first.equals(0)), function.loop(0, self.width, lanes) as j:
            store(self.saved, at + j, self.arithmetic.identity(lanes))
        results = State([pointer.load(lanes) for pointer in saved])

        def bar() -> Value:
            offsets = (x.load(lanes) for x in self._vectors(self.offsets + column, self.width))
            return order.bar(results.get(), list(offsets))

        def absorb(k: Value, a: Value) -> None:
            vectors = self._vectors(panel + k * self.width, self.width)
            terms = [self._product(a, pointer.load(lanes)) for pointer in vectors]
            results.set([order.better(x, best) for x, best in zip(terms, results.get())])

        before = bar() if self.indexed else None
        # The next row's states and seeds, and the entries for the scan, are far out in the cache.
        line = 64 // self.dtype.itemsize
        for ahead in self.saved[0] + (at + self.state_pitch), self.seed_values + (row + 1) * GRAIN:
            for start in range(0, GRAIN, line):
                (ahead + start).prefetch()
        with function.loop(row * GRAIN, row * GRAIN + self.seed_counts[row]) as slot:
            (entries + (slot - row * GRAIN) * line).prefetch()
            absorb(self.seed_terms[slot].resize(I64), self.seed_values[slot])
        # A term that only ties with a seed may still have the lower index.
        limit = bar() if before is None else order.better(order.just_worse(bar(), before), before)
        count = self._scan(entries, self.bounds + column // self.width * self.depth, limit)
        if self.indexed:
            self._absorb_in_order(entries, panel, at, count)
        else:
            with function.loop(0, count) as i:
                k = self.survivors[i].resize(I64)
                ahead = panel + self.survivors[i + 6].resize(I64) * self.width
                for start in range(0, self.width, line):
                    (ahead + start).prefetch()
                absorb(k, entries[k])
            for pointer, result in zip(saved, results.get()):
                pointer.store(result)
        return count + self.seed_counts[row]

    def _scan(self, entries: Pointer, bounds: Pointer, limit: Value) -> Value:
        """List the terms whose bound beats `limit`, without a branch, and return their number.

        The masks come first, in a loop of their own. On a host that forbids a load to pass a store
        of unknown address, one loop would wait for each comparison in turn.
        """
        function, lanes = self.function, max(self.lanes, 8)
        masks = stack(function, np.dtype(f"uint{lanes}"), CHUNK // lanes)
        with function.loop(0, self.depth // GRAIN) as word:
            for i in range(GRAIN // lanes):
                pair = ((x + (word * GRAIN + i * lanes)).load(lanes) for x in (entries, bounds))
                (bound,) = self.arithmetic.evaluate(
                    (self.term,), dict(zip(self.nodes, pair)), lanes
                )
                mask = self.order.beats(bound, limit).bits().resize(masks.dtype)
                masks[word * (GRAIN // lanes) + i] = mask

        positions = constants(function, "positions", np.array(_POSITIONS, _TERM))
        end, base = function.variable(0), function.variable(function.constant(0, _TERM, 8))
        with function.loop(0, self.depth // GRAIN) as word:
            mask = Pointer.to(masks.address)[word]
            for shift in range(0, GRAIN, 8):
                byte = (mask >> shift) & 255
                (self.survivors + end.get()).store((positions + byte * 8).load(8) + base.get())
                end.set(end.get() + byte.intrinsic("ctpop"))
                base.set(base.get() + 8)
        return end.get()

    def _absorb_in_order(self, entries: Pointer, panel: Pointer, at: Value, count: Value) -> None:
        """With an index beside each value, the registers may hold only a part of the panel."""
        function, lanes = self.function, self.lanes
        step = min(self.width, lanes * self.unit.registers // 4)
        with function.loop(0, self.width, step) as part:
            places = [part + j for j in range(0, step, lanes)]
            states = [State(load(self.saved, at + j, lanes)) for j in places]
            with function.loop(0, count) as i:
                k = self.survivors[i].resize(I64)
                a, row = entries[k], panel + k * self.width
                ahead = panel + (self.survivors[i + 6].resize(I64) * self.width + part)
                for line in range(0, step, 64 // self.dtype.itemsize):
                    (ahead + line).prefetch()
                for j, state in zip(places, states):
                    known = self._known(a, (row + j).load(lanes))
                    state.set(self.arithmetic.absorb(state.get(), known, self.first + k))
            for j, state in zip(places, states):
                store(self.saved, at + j, state.get())
