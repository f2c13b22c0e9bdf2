"""Finds and lists the *top entries* of a row or a column: those that beat its *cutoff*.

No line is sorted. Its entries are dealt into groups, and the cutoff is the best entry
of the group that has a given rank. A rank, unlike a mean, is not misled by infinities or masks.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from contract.backends.cpu.pruning.bounds import Preference
from contract.backends.llvm.builder import BOOL, I64, Function, Value
from contract.backends.llvm.memory import Pointer, stack

CHUNK = 1408
"""The most terms in a chunk. A panel of 256 bytes a term then stays in a 512 kB cache."""
GROUPS, LONGEST_LIST = 32, 96
"""How many groups a line is dealt into, and the most top entries that are listed for it."""
AHEAD = 6
"""How many entries ahead the reader of a list prefetches. So a list may be read past its end."""
WORD_BITS, TERM_DTYPE = 64, np.dtype("uint16")
_BITS_AT_ONCE = 4
"""Most masks of top entries have no more bits set than this."""


class Lists(NamedTuple):
    """Entries with the numbers of their terms. List i runs from `starts[i]` to `starts[i + 1]`."""

    terms: Pointer
    values: Pointer
    starts: Pointer

    @staticmethod
    def arrays(dtype: np.dtype, lines: Value, spare: Value | int) -> list[tuple[np.dtype, Value]]:
        room = lines * LONGEST_LIST + spare + AHEAD
        return [(TERM_DTYPE, room), (dtype, room), (I64, lines + 1)]

    def put(self, at: Value, term: Value, value: Value) -> None:
        self.terms[at], self.values[at] = term.resize(TERM_DTYPE), value


class Cutoffs:
    """Emits the search for the cutoffs of `width` lines, which lie across vectors of `lanes`."""

    def __init__(self, function: Function, prefer: Preference, lanes: int, width: int) -> None:
        self.function, self.prefer, self.lanes, self.width = function, prefer, lanes, width
        self._bests = stack(function, prefer.dtype, GROUPS * width)

    def find(self, score: Callable[..., Value], terms: Value, floor: Value) -> None:
        """Rank the groups, none worse than `floor`. `score(k, j)` is term k of lines j onwards."""
        function, lanes, width = self.function, self.lanes, self.width
        with function.loop(0, GROUPS * width, lanes) as at:
            (self._bests + at).store(floor)
        with function.loop(0, terms) as k:
            group = self._bests + k % GROUPS * width
            for j in range(0, width, lanes):
                (group + j).store(self.prefer.better(score(k, j), (group + j).reload(lanes)))
        with function.loop(0, width, lanes) as line:
            self._sort(line)

    def of_rank(self, rank: Value) -> Pointer:
        """Each line's cutoff of this rank, where the best is 1st."""
        return self._bests + (rank - 1) * self.width

    def median(self, rank: Value) -> Value:
        """About the median of the lines' cutoffs of this rank. It spoils the ranking."""
        function, count = self.function, min(GROUPS, self.width)
        some = stack(function, self.prefer.dtype, count)
        some.store(self.of_rank(rank).load(count))
        with function.loop(0, GROUPS) as i:
            self._bests[i * self.width] = some[i % count]
        self._sort(0)
        return self.of_rank(function.constant(GROUPS // 2))[0]

    def _sort(self, line: Value | int) -> None:
        sorting = _sorting(self.prefer, self.lanes)
        self.function.call_subroutine(sorting, [(self._bests + line).address, self.width])


@functools.lru_cache(maxsize=64)
def _sorting(prefer: Preference, lanes: int) -> Function:
    """The subroutine that sorts a vector for each group, lane by lane, with the best first."""
    side, dtype = "min" if prefer.minimises else "max", prefer.dtype
    function = Function(f"semiring_sort_{side}_{dtype.name}_{lanes}", 2)
    first, pitch = Pointer.to(function.args[0], dtype), function.args[1]
    places = [first + pitch * i for i in range(GROUPS)]
    x = [place.load(lanes) for place in places]
    for i, j in _sorting_network(range(GROUPS)):
        x[i], x[j] = prefer.better(x[i], x[j]), prefer.worse(x[j], x[i])
    for place, vector in zip(places, x):
        place.store(vector)
    return function


def _sorting_network(places: range) -> Iterator[tuple[int, int]]:
    """The pairs that Batcher's odd-even merge sort compares, for a power of two of places."""

    def merge(places: range) -> Iterator[tuple[int, int]]:
        if len(places) == 2:
            yield places[0], places[1]
            return
        yield from itertools.chain(merge(places[::2]), merge(places[1::2]))
        yield from zip(places[1::2], places[2::2])

    if half := len(places) // 2:
        yield from itertools.chain(*map(_sorting_network, (places[:half], places[half:])))
        yield from merge(places)


def bit_masks(flags: Sequence[Value]) -> list[Value]:
    """The lanes of these boolean vectors, in turn, as the bits of int64 masks."""
    masks: list[Value] = []
    for i, flag in enumerate(flags):
        shift = i * flag.lanes % WORD_BITS
        masks.append(masks.pop() | flag.bits() << shift if shift else flag.bits())
    return masks


@contextlib.contextmanager
def set_bits(masks: Pointer, count: Value) -> Iterator[Value]:
    """A loop over the positions of the bits that are set in `count` masks.

    Write the masks first, in a loop of their own. On a host that forbids a load to pass a store of
    unknown address, a single loop would wait for each comparison in turn.
    """
    function = masks.function
    with function.loop(0, count) as i:
        rest = function.variable(masks[i])
        with function.repeat(lambda: rest.get().differs(0)):
            yield i * WORD_BITS + rest.get().intrinsic("cttz", function.constant(True, BOOL))
            rest.set(rest.get() & (rest.get() - 1))


@contextlib.contextmanager
def many_set_bits(mask: Callable[[Value], Value], count: Value) -> Iterator[Value]:
    """Like `set_bits`, for a chunk's masks `mask(i)`, which mostly have a few bits set."""
    function = count.function
    masks = stack(function, I64, CHUNK // WORD_BITS)
    positions = stack(function, TERM_DTYPE, CHUNK + _BITS_AT_ONCE)
    with function.loop(0, count) as i:
        masks[i] = mask(i)
    found = function.call_subroutine(_positions(), [masks.address, count, positions.address])
    with function.loop(0, found) as i:
        yield positions[i].resize(I64)


@functools.cache
def _positions() -> Function:
    """The subroutine that writes the positions of the bits that are set in masks, and counts them.

    A loop over one mask's bits would end on a mispredicted branch. So this writes a fixed number of
    positions for each mask, and lets the next mask's overwrite those that were not wanted.
    """
    function = Function("semiring_positions", 3)
    masks, positions = Pointer.to(function.args[0]), Pointer.to(function.args[2], TERM_DTYPE)
    found = function.variable(0)
    with function.loop(0, function.args[1]) as i:
        rest, start = function.variable(masks[i]), found.get()
        found.set(start + rest.get().intrinsic("ctpop"))
        with function.loop(start, found.get().max(start + 1), _BITS_AT_ONCE) as at:
            for u in range(_BITS_AT_ONCE):
                bit = rest.get().intrinsic("cttz", function.constant(False, BOOL))
                (positions + at)[u] = (i * WORD_BITS + bit).resize(TERM_DTYPE)
                rest.set(rest.get() & (rest.get() - 1))
    function.leave(found.get())
    return function
