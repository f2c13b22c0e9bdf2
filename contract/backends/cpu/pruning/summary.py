"""Summarises a chunk of both operands for pruning: their top entries, and bounds on the others.

Each operand is first copied as it is. Its hoisted values, which may be narrower, then overwrite the
copy. The `pruning` benchmark suite measures the effect of the constants here.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from contract.backends.cpu.packing.blocks import BlockTask
from contract.backends.cpu.packing.copying import copy, transpose
from contract.backends.cpu.packing.panels import AnyFlag, declining
from contract.backends.cpu.pruning import top_entries
from contract.backends.cpu.pruning.bounds import Preference
from contract.backends.cpu.pruning.top_entries import CHUNK, GROUPS, LONGEST_LIST, WORD_BITS, Lists
from contract.backends.llvm import elementary
from contract.backends.llvm.arithmetic import Bindings
from contract.backends.llvm.builder import I64, Value
from contract.backends.llvm.memory import CACHE_LINE, Pointer, stack
from contract.backends.llvm.operations import convert
from contract.backends.llvm.roles import Role
from contract.ir.tracing import reads

LEFT, RIGHT = range(2)
_LENGTH_PER_ROOT, _LENGTH_PER_EXTRA_TERM = 1.05, 0.35
"""The entries wanted in a list, for each unit of sqrt(depth), and for each term that it missed."""
_WITH_RESERVE = 2.2
"""A row's list and its reserve together are this many times as long as the list."""
_FEW_PANELS = 8
"""In so few panels a row is searched too seldom to repay the listing of its reserve."""
_SCANNED_PER_TERM, _RESERVED_PER_TERM = 24, 4
"""Testing this many entries of a row, or of its reserve, takes as long as absorbing one term."""
_SHORTEST_LIST = 6
"""A row with fewer top entries than this also lists the entries that tie with its cutoff."""
_F32 = np.dtype("float32")


class Summary:
    """Emits code into a task's function. Allocate its `arrays`, and pass them to `use`."""

    def __init__(self, task: BlockTask, lanes: int, width: int, depth: Value) -> None:
        self.task, self.function, self.lanes, self.width = task, task.function, lanes, width
        self.arithmetic, rule = task.arithmetic, task.reducer.pruning_rule
        assert rule is not None
        self.rule, self.dtype = rule, rule.term.dtype
        self.prefer = Preference(rule.minimises, rule.additive, self.dtype)
        self.search = top_entries.Cutoffs(self.function, self.prefer, lanes, width)
        self.nodes = task.hoisted[Role.LEFT][0], task.hoisted[Role.RIGHT][0]
        self.views = [reads(task.reducer, (node,))[0] for node in self.nodes]
        self.pitch = depth + lanes * 2  # Rows a power of two apart would share cache sets.
        rows, columns, stored = task.padded_rows, task.padded_columns, task.reducer.dtypes[0]
        self.arrays: list[tuple[np.dtype, Value]] = [
            (stored, rows * self.pitch),  # This is the copy of A, row by row.
            (stored, columns * depth),  # This is the copy of B, panel by panel.
            (self.dtype, columns // width * depth),  # See `panel_bounds`.
            (self.dtype, columns),  # Each column has an offset that it is shifted by.
            (self.dtype, depth),  # Each term has the best of its bounds over all panels.
            (self.dtype, depth * width),  # The latest band of rows is transposed into a panel.
            (self.dtype, rows),  # Each row has a bound on its shifted terms with no top entry.
            (self.dtype, rows),  # It has another on those that its reserve leaves out too.
            *Lists.arrays(self.dtype, rows, depth),
            *Lists.arrays(self.dtype, rows, depth),
            *Lists.arrays(self.dtype, columns, depth),
        ]
        size = self.dtype.itemsize
        self._marks = stack(self.function, np.dtype(f"uint{8 * size}"), CHUNK // (8 * size) * width)
        """A bit for each top entry of a panel. A column's bits lie in its own lane."""
        self._cutoffs = stack(self.function, self.dtype, width)

    def use(self, pointers: Sequence[Pointer]) -> None:
        self._left, self._right, self._panel_bounds, self.offsets = pointers[:4]
        self._term_bounds, self.transposed_band, self.row_bounds = pointers[4:7]
        self._reserve_bounds, self._reserves = pointers[7], Lists(*pointers[8:11])
        self.lists = Lists(*pointers[11:14]), Lists(*pointers[14:])

    def begin(self, first: Value, terms: Value) -> None:
        """Turn to the chunk of `terms` terms that starts with term `first`."""
        self.terms, self.depth = terms, terms.round_up(WORD_BITS)
        # With t top entries on each side, about t * t / depth terms have one from both. An output
        # needs a few such terms, and those of earlier chunks count.
        root = convert(first + terms, _F32).intrinsic("sqrt")
        self._length = self.function.variable(convert(terms, _F32) / root * _LENGTH_PER_ROOT)

    def lengthen_lists(self, extra_terms: Value) -> None:
        """Ask for longer lists, given the terms that a sampled row needed outside its list."""
        length = self._length.get()
        self._length.set(
            length + convert(extra_terms, _F32).min(length * 2) * _LENGTH_PER_EXTRA_TERM
        )

    def _rank(self, lengths: float = 1, most: int = GROUPS - 2) -> Value:
        """A cutoff's rank: how many groups so many lists' entries are expected to fall in."""
        empty_share = elementary.exp(self._length.get() * (-lengths / GROUPS))
        return (convert(empty_share * -(GROUPS + 1), I64) + (GROUPS + 1)).min(most).max(1)

    def panel(self, column: Value) -> Pointer:
        return replace(self._right + column * self.depth, dtype=self.dtype)

    def _row(self, row: Value) -> Pointer:
        return replace(self._left + row * self.pitch, dtype=self.dtype)

    def panel_bounds(self, column: Value) -> Pointer:
        """For each term, a bound on the shifted entries of the panel that no list holds."""
        return self._panel_bounds + column // self.width * self.depth

    def bind(self, a: Value, b: Value) -> Bindings:
        return {node: x.splat(a.lanes) for node, x in zip(self.nodes, (a, b))}

    def add_columns(self, left: Value, right: Value) -> None:
        """Copy and summarise the panels from `left` to `right`. Call this before `add_rows`."""
        task, function, width, view = self.task, self.function, self.width, self.views[RIGHT]
        with function.loop(0, self.depth, self.lanes) as k:
            (self._term_bounds + k).store(self._zero(RIGHT, self.lanes))
        self.lists[RIGHT].starts[left] = 0
        with function.loop(left, right, width) as column:
            columns = task.column_at[view] + column, function.constant(width)
            panel = self._right + column * self.depth
            copy(task.starts[view], (task.term_at[view], self.depth), columns, panel, width)
            self._find_column_cutoffs(column)
            self._bound_panel(column)
            self._list_columns(column)

    def add_rows(self, top: Value, count: Value) -> None:
        """Copy and transpose the band of rows from `top` on, and summarise `count` of them."""
        task, function, lanes, width = self.task, self.function, self.lanes, self.width
        view, band = self.views[LEFT], self._left + top * self.pitch
        rows = task.row_at[view] + top, function.constant(width)
        copy(task.starts[view], rows, (task.term_at[view], self.depth), band, self.pitch)
        declined = AnyFlag(task, lanes)
        with function.loop(top, top + width) as row, function.loop(0, self.depth, WORD_BITS) as k:
            for at in range(0, WORD_BITS, lanes):
                self._hoist(LEFT, self._left + row * self.pitch, k + at, declined)
        task.decline_if(declined.any())
        pitch = self.pitch * (self._left.dtype.itemsize // self.dtype.itemsize)
        transpose(self._row(top), pitch, self.transposed_band, width, self.depth)

        # A row's entries are ranked by the best term that they could make. So its cutoff is also
        # a bound on all the terms that its list leaves out.
        def score(k: Value, j: int) -> Value:
            entries = (self.transposed_band + (k * width + j)).load(lanes)
            return self._product(entries, self._term_bounds[k])

        self.search.find(score, self.terms, self.arithmetic.identity(lanes)[0])
        ranks = self._rank(), self._rank(_WITH_RESERVE, GROUPS)
        for bounds, rank in zip((self.row_bounds, self._reserve_bounds), ranks):
            (bounds + top).store(self.search.of_rank(rank).load(width))
        with function.when(top.equals(0)):
            self.lists[LEFT].starts[0] = self._reserves.starts[0] = 0
        with function.loop(top, top + count) as row:
            self._list_row(row)
            self._list_reserve(row)

    def prefetch_reserve(self, row: Value) -> None:
        """Prefetch as much of a row's reserve as it usually has."""
        start = self._reserves.starts[row]
        for part in self._reserves.terms, self._reserves.values:
            for at in range(0, LONGEST_LIST // 2, CACHE_LINE // part.dtype.itemsize):
                (part + (start + at)).prefetch()

    def list_missing(
        self, row: Value, column: Value, limit: Value, start: Value
    ) -> tuple[Value, Value]:
        """List from `start` on a row's other terms that may beat `limit` in a panel.

        Returns the list's end, and the cost of the search in terms.
        """
        function, reserves, lists = self.function, self._reserves, self.lists[LEFT]
        bounds, end = self.panel_bounds(column), function.variable(start)
        first, last = reserves.starts[row], reserves.starts[row + 1]
        scans = self.prefer.beats(self._reserve_bounds[row], limit)
        with function.either(scans) as otherwise:
            end.set(self._list_terms(lists, row, bounds, limit, start))
            otherwise()
            with function.loop(first, last) as i:
                k, entry = reserves.terms[i].resize(I64), reserves.values[i]
                lists.put(end.get(), k, entry)
                may_win = self.prefer.beats(self._product(entry, bounds[k]), limit)
                end.set(end.get() + may_win.bits())
        cost = scans.select(self.depth // _SCANNED_PER_TERM, (last - first) // _RESERVED_PER_TERM)
        return end.get(), cost

    def _list_terms(
        self, lists: Lists, row: Value, bounds: Pointer, limit: Value, start: Value
    ) -> Value:
        """List from `start` on the terms where `row` times `bounds` beats `limit`; give the end."""
        function, lanes, entries = self.function, self.lanes, self._row(row)

        def word(i: Value) -> Value:
            ks = [i * WORD_BITS + at for at in range(0, WORD_BITS, lanes)]
            terms = [self._product((entries + k).load(lanes), (bounds + k).load(lanes)) for k in ks]
            return top_entries.bit_masks([self.prefer.beats(x, limit) for x in terms])[0]

        end = function.variable(start)
        with top_entries.many_set_bits(word, self.depth // WORD_BITS) as k:
            lists.put(end.get(), k, entries[k])
            end.set(end.get() + 1)
        return end.get()

    def _list_reserve(self, row: Value) -> None:
        """List a row's next best entries. It gets none if they are too many, or the panels few."""
        reserves, cutoff = self._reserves, self._reserve_bounds[row]
        reserves.starts[row + 1] = start = reserves.starts[row]
        self._reserve_bounds[row] = self.prefer.best
        has_many_panels = self.task.columns > _FEW_PANELS * self.width
        with self.function.when(has_many_panels & self.prefer.beats(self.row_bounds[row], cutoff)):
            end = self._list_terms(reserves, row, self._term_bounds, cutoff, start)
            with self.function.when(end - start <= LONGEST_LIST):
                reserves.starts[row + 1], self._reserve_bounds[row] = end, cutoff

    def _list_row(self, row: Value) -> None:
        """List a row's top entries, and zero them in its copy so that none is listed again."""
        function, prefer, lists = self.function, self.prefer, self.lists[LEFT]
        start, cutoff = lists.starts[row], self.row_bounds[row]
        found, limit = function.variable(start), function.variable(cutoff)
        with function.loop(0, 2) as turn, function.when(found.get() - start < _SHORTEST_LIST):
            only_ties = turn.equals(1) & found.get().equals(start)
            found.set(self._list_terms(lists, row, self._term_bounds, limit.get(), start))
            # A list that is cut short may drop an entry above the cutoff, which is then no bound.
            with function.when((found.get() - start > LONGEST_LIST) & ~only_ties):
                self.row_bounds[row] = prefer.best
            limit.set(prefer.just_worse(cutoff, self.arithmetic.identity(1)[0]))
        lists.starts[row + 1] = end = found.get().min(start + LONGEST_LIST)
        with function.loop(start, end) as at:
            self._row(row)[lists.terms[at].resize(I64)] = self._zero(LEFT, 1)

    def _find_column_cutoffs(self, column: Value) -> None:
        """Hoist a panel, and find each column's cutoff and offset."""
        function, prefer, lanes, width = self.function, self.prefer, self.lanes, self.width
        declined = AnyFlag(self.task, lanes)
        panel, cutoffs = self._right + column * self.depth, self._cutoffs

        def score(k: Value, j: int) -> Value:
            return self._hoist(RIGHT, panel, k * width + j, declined)

        self.search.find(score, self.terms, self._zero(RIGHT, lanes))
        self.task.decline_if(declined.any())
        rank = self._rank()
        # With no shift the best cutoff would bound the panel, so all columns share the median.
        median = None if prefer.additive else self.search.median(rank).splat(lanes)
        with function.loop(0, width, lanes) as j:
            cutoff = (self.search.of_rank(rank) + j).load(lanes) if median is None else median
            (cutoffs + j).store(cutoff)
            (self.offsets + (column + j)).store(prefer.offset(cutoff))

    def _bound_panel(self, column: Value) -> None:
        """Mark a panel's top entries, and find the best of its other entries term by term."""
        function, prefer, lanes, width = self.function, self.prefer, self.lanes, self.width
        panel, bounds = self.panel(column), self.panel_bounds(column)
        zero, bits = self._zero(RIGHT, lanes), 8 * self._marks.dtype.itemsize
        vectors = range(0, width, lanes)
        cutoffs, offsets = (
            [(x + j).load(lanes) for j in vectors] for x in (self._cutoffs, self.offsets + column)
        )
        with function.loop(0, self.depth, bits) as first:
            bit = function.variable(function.constant(1, self._marks.dtype, lanes))
            marks = [function.variable(bit.get().like(0)) for _ in vectors]
            with function.loop(first, self.terms.min(first + bits)) as k:
                others = []
                for j, cutoff, offset, mark in zip(vectors, cutoffs, offsets, marks):
                    x = (panel + (k * width + j)).load(lanes)
                    is_top = prefer.beats(x, cutoff)
                    mark.set(mark.get() | is_top.select(bit.get(), 0))
                    others.append(prefer.shift(is_top.select(zero, x), offset))
                bit.set(bit.get() << 1)
                bounds[k] = prefer.best_lane(functools.reduce(prefer.better, others))
            for j, mark in zip(vectors, marks):
                (self._marks + (first // bits * width + j)).store(mark.get())
        with function.loop(self.terms, self.depth) as k:
            bounds[k] = zero.lane(0)

    def _list_columns(self, column: Value) -> None:
        """List the marked entries, and finish the bounds. One that does not fit raises a bound."""
        function, prefer, width, lists = self.function, self.prefer, self.width, self.lists[RIGHT]
        panel, bounds = self.panel(column), self.panel_bounds(column)
        bits = 8 * self._marks.dtype.itemsize
        with function.loop(0, width) as j:

            def word(i: Value) -> Value:
                marks = self._marks + (i * (WORD_BITS // bits * width) + j)
                parts = [marks[u * width].resize(I64) << u * bits for u in range(WORD_BITS // bits)]
                return functools.reduce(operator.or_, parts)

            start = lists.starts[column + j]
            end = function.variable(start)
            with top_entries.many_set_bits(word, self.depth // WORD_BITS) as k:
                lists.put(end.get(), k, panel[k * width + j])
                end.set(end.get() + 1)
            lists.starts[column + j + 1] = last = end.get().min(start + LONGEST_LIST)
            with function.loop(last, end.get()) as at:
                k = lists.terms[at].resize(I64)
                shifted = prefer.shift(lists.values[at], self.offsets[column + j])
                bounds[k] = prefer.better(shifted, bounds[k])
        with function.loop(0, self.depth, self.lanes) as k:
            own, best = ((x + k).reload(self.lanes) for x in (bounds, self._term_bounds))
            (bounds + k).store(own := prefer.bound(own))
            (self._term_bounds + k).store(prefer.better(own, best))

    def _product(self, a: Value, b: Value) -> Value:
        return self.arithmetic.evaluate((self.rule.term,), self.bind(a, b), a.lanes)[0]

    def _zero(self, side: int, lanes: int) -> Value:
        """The hoisted value of the semiring's zero, with which no term wins."""
        (zero,) = self.arithmetic.evaluate((self.rule.zero,), {}, lanes)
        known = self.arithmetic.given({self.views[side]: zero})
        return self.arithmetic.evaluate((self.nodes[side],), known, lanes)[0]

    def _hoist(self, side: int, copied: Pointer, at: Value, declined: AnyFlag) -> Value:
        """Overwrite one vector of a copy with its hoisted values, and return those."""
        node, view = self.nodes[side], self.views[side]
        known = self.arithmetic.given({view: (copied + at).load(self.lanes)})
        flags = declining(self.task.reducer, [view])
        value, *raised = self.arithmetic.evaluate((node, *flags), known, self.lanes)
        declined.note(raised)
        if node.op != "input":
            (replace(copied, dtype=self.dtype) + at).store(value)
        return value
