"""Summarises a chunk of both operands for pruning: their top entries, and bounds on the others.

Each operand is first copied as it is. Its hoisted values, which may be narrower, then overwrite the
copy. The `pruning` benchmark suite measures the effect of the constants here.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from contract.backends.cpu.packing.blocks import BlockTask
from contract.backends.cpu.packing.copying import copy, transpose
from contract.backends.cpu.packing.panels import AnyFlag, declining
from contract.backends.cpu.pruning import top_entries
from contract.backends.cpu.pruning.bounds import Preference
from contract.backends.cpu.pruning.top_entries import GROUPS, LONGEST_LIST, WORD_BITS, Lists
from contract.backends.llvm import elementary
from contract.backends.llvm.arithmetic import Bindings
from contract.backends.llvm.builder import I64, Value
from contract.backends.llvm.memory import Pointer, stack
from contract.backends.llvm.operations import convert
from contract.backends.llvm.roles import Role
from contract.ir.tracing import reads

CHUNK = 1408
"""The most terms in a chunk. A panel of 256 bytes a term then stays in a 512 kB cache."""
LEFT, RIGHT = range(2)
_LENGTH_PER_ROOT, _LENGTH_PER_EXTRA_TERM = 1.15, 0.35
"""The entries wanted in a list, for each unit of sqrt(depth), and for each term that it missed."""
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
        self.search = top_entries.Cutoffs(self.prefer, lanes, width)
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
            *Lists.arrays(self.dtype, rows, depth),
            *Lists.arrays(self.dtype, columns, 0),
        ]
        self._masks = stack(self.function, I64, CHUNK * -(-width // WORD_BITS))
        self._cutoffs = stack(self.function, self.dtype, width + lanes)

    def use(self, pointers: Sequence[Pointer]) -> None:
        self._left, self._right, self._panel_bounds, self.offsets = pointers[:4]
        self._term_bounds, self.transposed_band, self.row_bounds = pointers[4:7]
        self.lists = Lists(*pointers[7:10]), Lists(*pointers[10:])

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

    def _rank(self) -> Value:
        """The rank of a cutoff: how many groups the wanted top entries are expected to fall in."""
        empty_share = elementary.exp(self._length.get() * (-1 / GROUPS))
        return (convert(empty_share * -(GROUPS + 1), I64) + (GROUPS + 1)).min(GROUPS - 2)

    def panel(self, column: Value) -> Pointer:
        return replace(self._right + column * self.depth, dtype=self.dtype)

    def _row(self, row: Value) -> Pointer:
        return replace(self._left + row * self.pitch, dtype=self.dtype)

    def panel_bounds(self, column: Value) -> Pointer:
        """For each term, a bound on the shifted entries of the panel that no list holds."""
        return self._panel_bounds + column // self.width * self.depth

    def bind(self, a: Value, b: Value) -> Bindings:
        return {node: x.splat(self.lanes) for node, x in zip(self.nodes, (a, b))}

    def add_columns(self, left: Value, right: Value) -> None:
        """Copy and summarise the panels from `left` to `right`. Call this before `add_rows`."""
        task, function, width, view = self.task, self.function, self.width, self.views[RIGHT]
        with function.loop(0, self.depth, self.lanes) as k:
            (self._term_bounds + k).store(self._zero(RIGHT, self.lanes))
        self.lists[RIGHT].starts[left] = 0
        with function.loop(left, right, width) as column:
            columns = task.column_at[view] + column, function.constant(width)
            panel = self._right + column * self.depth
            copy(task.starts[view], (task.term_at[view], self.depth), columns, panel, width, width)
            self._find_column_cutoffs(column)
            self._bound_panel(column)
            self._list_columns(column)

    def add_rows(self, top: Value, count: Value) -> None:
        """Copy and transpose the band of rows from `top` on, and summarise `count` of them."""
        task, function, lanes, width = self.task, self.function, self.lanes, self.width
        view, band = self.views[LEFT], self._left + top * self.pitch
        rows = task.row_at[view] + top, function.constant(width)
        copy(
            task.starts[view], rows, (task.term_at[view], self.depth), band, self.pitch, self.depth
        )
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

        floor, cutoffs = self.arithmetic.identity(lanes)[0], self.row_bounds + top
        self.search.find(score, self.terms, floor, self._rank(), cutoffs)
        with function.when(top.equals(0)):
            self.lists[LEFT].starts[0] = 0
        with function.loop(top, top + count) as row:
            self._list_row(row)

    def list_terms(self, row: Value, bounds: Pointer, limit: Value, start: Value) -> Value:
        """List from `start` on the terms where `row` times `bounds` beats `limit`; give the end."""
        function, lanes, entries = self.function, self.lanes, self._row(row)
        with function.loop(0, self.depth // WORD_BITS) as i:
            ks = [i * WORD_BITS + at for at in range(0, WORD_BITS, lanes)]
            terms = [self._product((entries + k).load(lanes), (bounds + k).load(lanes)) for k in ks]
            (self._masks[i],) = top_entries.bit_masks([self.prefer.beats(x, limit) for x in terms])
        end = function.variable(start)
        with top_entries.set_bits(self._masks, self.depth // WORD_BITS) as k:
            self.lists[LEFT].put(end.get(), k, entries[k])
            end.set(end.get() + 1)
        return end.get()

    def _list_row(self, row: Value) -> None:
        """List a row's top entries, and zero them in its copy so that none is listed again."""
        function, prefer, lists = self.function, self.prefer, self.lists[LEFT]
        start, cutoff = lists.starts[row], self.row_bounds[row]
        found, limit = function.variable(start), function.variable(cutoff)
        with function.loop(0, 2) as turn, function.when(found.get() - start < _SHORTEST_LIST):
            only_ties = turn.equals(1) & found.get().equals(start)
            found.set(self.list_terms(row, self._term_bounds, limit.get(), start))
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

        self.search.find(score, self.terms, self._zero(RIGHT, lanes), self._rank(), cutoffs)
        self.task.decline_if(declined.any())
        if not prefer.additive:  # The best cutoff would bound the panel, so all share the median.
            count = min(width, GROUPS)
            self.search.select(cutoffs, count, 1, count // 2, cutoffs + width)
        with function.loop(0, width, lanes) as j:
            cutoff = (cutoffs + j).load(lanes) if prefer.additive else cutoffs[width].splat(lanes)
            (cutoffs + j).store(cutoff)
            (self.offsets + (column + j)).store(prefer.offset(cutoff))

    def _bound_panel(self, column: Value) -> None:
        """Mark a panel's top entries in the masks, and bound its other entries term by term."""
        function, prefer, lanes, width = self.function, self.prefer, self.lanes, self.width
        panel, bounds = self.panel(column), self.panel_bounds(column)
        zero = self._zero(RIGHT, lanes)
        with function.loop(0, self.terms) as k:
            is_top, others = [], []
            for j in range(0, width, lanes):
                x = (panel + (k * width + j)).load(lanes)
                is_top.append(prefer.beats(x, (self._cutoffs + j).load(lanes)))
                offset = (self.offsets + (column + j)).load(lanes)
                others.append(prefer.shift(is_top[-1].select(zero, x), offset))
            masks = top_entries.bit_masks(is_top)
            for i, mask in enumerate(masks):
                self._masks[k * len(masks) + i] = mask
            bounds[k] = prefer.bound(prefer.best_lane(functools.reduce(prefer.better, others)))
        with function.loop(self.terms, self.depth) as k:
            bounds[k] = zero.lane(0)

    def _list_columns(self, column: Value) -> None:
        """List the marked entries column by column. One that does not fit raises the bound."""
        function, prefer, width, lists = self.function, self.prefer, self.width, self.lists[RIGHT]
        panel, bounds, bits = self.panel(column), self.panel_bounds(column), max(width, WORD_BITS)
        counts = stack(function, I64, width)
        found = stack(function, lists.terms.dtype, width * LONGEST_LIST)
        with function.loop(0, width) as j:
            counts[j] = 0
        with top_entries.set_bits(self._masks, self.terms * (bits // WORD_BITS)) as position:
            k, j = position // bits, position % bits
            with function.either(counts[j] < LONGEST_LIST) as otherwise:
                found[j * LONGEST_LIST + counts[j]] = k.resize(found.dtype)
                counts[j] += 1
                otherwise()
                shifted = prefer.shift(panel[k * width + j], self.offsets[column + j])
                bounds[k] = prefer.better(prefer.bound(shifted), bounds[k])
        with function.loop(0, width) as j:
            start, count = lists.starts[column + j], counts[j]
            with function.loop(0, count) as i:
                k = found[j * LONGEST_LIST + i].resize(I64)
                lists.put(start + i, k, panel[k * width + j])
            lists.starts[column + j + 1] = start + count
        with function.loop(0, self.depth, self.lanes) as k:
            own, best = ((x + k).reload(self.lanes) for x in (bounds, self._term_bounds))
            (self._term_bounds + k).store(prefer.better(own, best))

    def _product(self, a: Value, b: Value) -> Value:
        return self.arithmetic.evaluate((self.rule.term,), self.bind(a, b), self.lanes)[0]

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
