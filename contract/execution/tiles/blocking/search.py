"""The search for a *blocking*: a network's steps in nested loops, which fit in some room.

Each loop cuts one label. It goes round a step with a small result, and round the steps below that
have large ones. Small values are computed before it and held. Inside, the blocks are smaller, so
more values are small, and the same rule applies again. So a step is repeated only by the loops
whose label it lacks, and only while its result is too large to hold.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from contract.backends.cpu.runtime.arena import ALIGNMENT
from contract.execution.contraction import Contraction
from contract.execution.tiles.limits import MAX_OPERATIONS, Tile

_STEP_COST = 800
"""The overhead of starting a step, in terms."""
_THREAD_COST = 100_000
"""The overhead of sharing a step or a loop with another thread, in terms."""
_STEP_SPEEDUP = 1.5
"""What two threads gain by sharing a step, whose operands then pass between their caches."""
_MOST_IN_TURN = 16
"""The most blocks that are added one after another, each of which may cost a rounding."""
_MOST_UNEVEN = 2
"""How many nested loops may leave a remainder. Each doubles the program."""
_DEEPEST = 40
"""Loops that are nested deeper than this would never end."""
_FREE_CUT = 0.15
"""What a cut that repeats no term is charged for each halving, as a share of the time."""
_TINY_BYTES = 128
"""A value of this size takes no longer to compute than its step takes to start."""
_LIVE_BLOCKS = 3
"""About how many of the largest blocks are live at once."""
_COPIES_SHARE = 1 / 2
"""The share of the room that the copies of a loop's result may take."""
_PARTS_SHARE = 1 / 8
"""The share of the room in which a loop may keep its blocks' results, to add them afterwards."""


class Cut(NamedTuple):
    """A loop over the blocks of a label, which gives the result of the step at `position`."""

    position: int
    label: int
    extent: int
    body: Blocking
    adds_in_turn: bool
    """True if each block's result is added to a running sum, so that threads cannot share them."""
    is_shared: bool
    """True if threads may run blocks side by side. The room that it was given is enough for two."""
    cost: float


Blocking = tuple[int | Cut, ...]
"""Loops and positions of steps, in the order in which they run. The last gives the result."""


class Rule(NamedTuple):
    """The choices of one greedy search. No rule is best for all networks."""

    small: float
    """A value is small if it takes at most this share of the room."""
    sliced: float
    """A value that has a loop's label is held only up to this share of that."""
    may_be_uneven: bool
    uses_threads: bool
    per_step: int = 0
    """A tiny value is held too, if it takes at most these bytes for each step that that saves."""


_RULES = (
    Rule(1 / 32, 1, may_be_uneven=False, uses_threads=True),
    Rule(1 / 64, 1, may_be_uneven=True, uses_threads=True),
    Rule(1 / 16, 1, may_be_uneven=True, uses_threads=True),
    Rule(1 / 4, 1 / 4, may_be_uneven=True, uses_threads=True),
    Rule(1 / 512, 1, may_be_uneven=False, uses_threads=False, per_step=16),
    Rule(1 / 512, 1, may_be_uneven=False, uses_threads=False),
    Rule(1 / 4, 1 / 16, may_be_uneven=True, uses_threads=False),
    Rule(1 / 128, 1, may_be_uneven=False, uses_threads=True),
    Rule(1 / 32, 1 / 16, may_be_uneven=False, uses_threads=True),
    Rule(1 / 128, 1, may_be_uneven=False, uses_threads=False),
    Rule(1 / 8, 1, may_be_uneven=False, uses_threads=False),
    Rule(1 / 8, 1 / 16, may_be_uneven=True, uses_threads=True),
)
"""In the order in which they are tried. Each gains on some model of the `networks` benchmark."""
_FEW_RULES = 4
_SEARCHED_STEPS = 200_000
"""How many steps a search may visit under all its rules, at some 3 microseconds each."""
_GOOD_ENOUGH = 1.1
"""A search stops at a blocking that costs at most this many times the steps without loops."""
_NEAR = 1.3
"""A blocking that costs up to this many times the best is a better resort than a smaller room."""


class Found(NamedTuple):
    cost: float
    """Roughly the time on two cores, in terms."""
    blocking: Blocking


class _Level(NamedTuple):
    """What the loops round some steps leave to them."""

    uneven: int
    """How many more loops may leave a remainder."""
    depth: int = 0
    has_threads: bool = True


class _NoRoomError(Exception):
    pass


class _Tree:
    """Some steps at the sizes of a block, with the bytes of each result and of each subtree."""

    def __init__(self, search: Search, positions: Sequence[int], sizes: tuple[int, ...]) -> None:
        self.sizes, self.root = sizes, positions[-1]
        self.bytes: dict[int, int] = {}
        self.work: dict[int, int] = {}
        self.peak: dict[int, int] = {}
        self.count: dict[int, int] = {}
        self.below: dict[int, list[int]] = {}
        for position in positions:
            step, children = search.steps[position], search.children[position]
            entries = math.prod(map(sizes.__getitem__, step.kept))
            self.work[position] = entries * (1 + math.prod(map(sizes.__getitem__, step.summed)))
            self.below[position] = self.in_order([i for i in children if i in self.bytes])
            self.count[position] = 1 + sum([self.count[i] for i in self.below[position]])
            held = peak = 0
            for child in self.below[position]:
                peak, held = max(peak, held + self.peak[child]), held + self.bytes[child]
            # The root's result goes to a place that its caller holds.
            self.bytes[position] = 0 if position == self.root else search.bytes_of(entries)
            self.peak[position] = max(peak, held + self.bytes[position])

    def in_order(self, positions: list[int]) -> list[int]:
        """Subtrees in the order that needs the least memory."""
        return sorted(positions, key=lambda i: self.bytes[i] - self.peak[i])


class Search:
    """Finds blockings for one contraction, by any rules and for any room."""

    def __init__(self, contraction: Contraction) -> None:
        count, self.steps, self._sizes = (
            len(contraction.inputs),
            contraction.steps,
            contraction.sizes,
        )
        self.children = [[v - count for v in step.sources if v >= count] for step in self.steps]
        self._parents = {child: i for i, children in enumerate(self.children) for child in children}
        self._summed_at = {label: i for i, step in enumerate(self.steps) for label in step.summed}
        self._itemsizes = [dtype.itemsize for dtype in contraction.algebra.dtypes]
        self._visits = 0
        self._whole = _Tree(self, range(len(self.steps)), self._sizes)

    def bytes_of(self, entries: int) -> int:
        return ALIGNMENT * sum([-(-entries * size // ALIGNMENT) for size in self._itemsizes])

    @functools.cached_property
    def least_cost(self) -> float:
        """The cost with no loops."""
        return sum(_step_cost(work, has_threads=True) for work in self._whole.work.values())

    def best(self, room: float) -> list[Found]:
        """The best blocking by as many rules as are worth trying, and then those near it."""
        every: list[Found] = []
        self._visits = 0
        for rule in _RULES:
            if found := self.find(room, rule):
                every.append(found)
                if found.cost <= _GOOD_ENOUGH * self.least_cost:
                    break
        every = sorted(dict.fromkeys(every), key=lambda found: found.cost)
        return [found for found in every if found.cost <= _NEAR * every[0].cost]

    def within(self, premium: float, room: float) -> list[Found]:
        """The first blocking by a few rules that costs at most `premium` times the `least_cost`."""
        self._visits = 0
        every = filter(None, (self.find(room, rule) for rule in _RULES[:_FEW_RULES]))
        return [*itertools.islice((x for x in every if x.cost <= premium * self.least_cost), 1)]

    def find(self, room: float, rule: Rule) -> Found | None:
        try:
            found = self._fit(self._whole, room, rule, _Level(_MOST_UNEVEN * rule.may_be_uneven))
        except _NoRoomError:
            return None
        return found if found.cost <= MAX_OPERATIONS else None

    def _fit(self, tree: _Tree, room: float, rule: Rule, level: _Level) -> Found:
        self._visits += len(tree.work)
        if level.depth > _DEEPEST or room < 0 or self._visits > _SEARCHED_STEPS:
            raise _NoRoomError
        blocking: list[int | Cut] = []
        cost, pending, small = 0.0, [(tree.root, room)], rule.small * room
        while pending:
            position, free = pending.pop()
            first = tree.below[position]
            inputs = [tree.bytes[i] for i in first]
            if tree.peak[position] <= free or (
                tree.bytes[position] + sum(inputs) <= free and max(inputs, default=0) <= small
            ):
                blocking.append(position)
                cost += _step_cost(tree.work[position], level.has_threads)
            else:
                cut, first = self._loop(tree, position, small, free, rule, level)
                blocking.append(cut)
                cost += cut.cost
            for child in first:
                pending.append((child, free))
                free -= tree.bytes[child]
        return Found(cost, tuple(reversed(blocking)))

    def _loop(
        self, tree: _Tree, root: int, small: float, free: float, rule: Rule, level: _Level
    ) -> tuple[Cut, list[int]]:
        """A loop that gives the result of `root` in `free` bytes, and the steps to run before."""
        label, extent = self._best_cut(tree, root, small, free, level.uneven > 0)
        inside, before = self._split(tree, root, label, small, rule)
        free -= sum([tree.bytes[i] for i in before])
        size, kept = tree.sizes[label], self.steps[root].kept
        entries = math.prod([tree.sizes[k] for k in kept])

        # The results of a summed label's blocks are held until the end, or else added in turn.
        held = 0 if label in kept else self.bytes_of(-(-size // extent) * entries)
        if adds_in_turn := size > 2 * extent and held > _PARTS_SHARE * free:
            extent, held = max(extent, -(-size // _MOST_IN_TURN)), self.bytes_of(2 * entries)
        if tree.bytes[root] + held > free:
            raise _NoRoomError
        free -= held + tree.bytes[root] * (adds_in_turn or not held)

        full, is_uneven = size // extent, size % extent > 0
        is_worth_sharing = full > 1 and sum([tree.work[i] for i in inside]) > 2 * _THREAD_COST
        is_shared = rule.uses_threads and is_worth_sharing and not adds_in_turn
        threads = 2 if is_shared and level.has_threads else 1
        sizes = (*tree.sizes[:label], extent, *tree.sizes[label + 1 :])
        inner = _Level(
            level.uneven - is_uneven, level.depth + 1, level.has_threads and not is_shared
        )
        each, body = self._fit(_Tree(self, sorted(inside), sizes), free / threads, rule, inner)
        each += _STEP_COST + bool(held) * (1 + adds_in_turn) * (2 * entries + _STEP_COST)
        cost = (-(-full // threads) + is_uneven) * each + _THREAD_COST * (threads - 1)
        return Cut(root, label, extent, body, adds_in_turn, is_shared, cost), before

    def _best_cut(
        self, tree: _Tree, root: int, small: float, free: float, may_be_uneven: bool
    ) -> tuple[int, int]:
        """The label and the extent that shrink the large values below `root` at the least cost."""
        large = [root]
        for position in large:
            large += [i for i in tree.below[position] if tree.bytes[i] > small]
        if len(large) == 1 or free <= 0:
            raise _NoRoomError
        largest = max([tree.bytes[i] for i in large[1:]])
        all_work = sum([tree.work[i] for i in large])
        weights = {i: (tree.bytes[i] / largest) ** 2 for i in large[1:]}
        work, weight = defaultdict[int, int](int), defaultdict[int, float](float)
        all_weight = sum(weights.values())
        for position in large:
            step = self.steps[position]
            for label in step.kept + step.summed:
                work[label] += tree.work[position]
            for label in step.kept if position != root else ():
                weight[label] += weights[position]
        share = min(0.5, free / (_LIVE_BLOCKS * largest))
        # A loop over a summed label holds two copies of the result, so a large one is cut first.
        kept = self.steps[root].kept
        copies = self.bytes_of(2 * math.prod([tree.sizes[k] for k in kept]))
        extents = {
            k: _extent(tree.sizes[k], tree.sizes[k] * share, may_be_uneven=may_be_uneven)
            for k in (kept if copies > _COPIES_SHARE * free else weight)
            if tree.sizes[k] > 1
        }
        if not extents:
            raise _NoRoomError

        def score(label: int) -> float:
            ratio, shared = extents[label] / tree.sizes[label], work[label] / all_work
            left = 1 - weight[label] / all_weight * (1 - ratio**2)
            slower = math.log(shared + (1 - shared) / ratio) - _FREE_CUT * math.log(ratio)
            return -math.log(max(left, ratio**2)) / slower

        best = max(extents, key=score)
        return best, extents[best]

    def _split(
        self, tree: _Tree, root: int, label: int, small: float, rule: Rule
    ) -> tuple[list[int], list[int]]:
        """The steps inside a loop over `label`, and those whose results it takes ready made."""
        # The steps from the one that sums the label up to the root can never run before the loop.
        path = [root if label in self.steps[root].kept else self._summed_at[label]]
        while path[-1] != root:
            path.append(self._parents[path[-1]])
        inside, before, needed = [root], list[int](), set(path)
        for position in inside:
            for child in tree.below[position]:
                most = small * rule.sliced if label in self.steps[child].kept else small
                most = max(most, min(rule.per_step * tree.count[child], _TINY_BYTES))
                (inside if tree.bytes[child] > most or child in needed else before).append(child)
        return inside, tree.in_order(before)


def _step_cost(work: int, has_threads: bool) -> float:
    return _STEP_COST + (min(work, _THREAD_COST + work / _STEP_SPEEDUP) if has_threads else work)


def _extent(size: int, wanted: float, *, may_be_uneven: bool) -> int:
    """The extent of nearly equal blocks that is nearest below `wanted`."""
    count = -(-size // max(1, int(wanted)))
    while not may_be_uneven and size % count:
        count += 1
    return -(-size // count)


def costliest_cuts(blocking: Blocking) -> list[tuple[int, int]]:
    """The label and the extent of the costliest loop, of the costliest one in that, and so on."""
    cuts = []
    while loops := [part for part in blocking if isinstance(part, Cut)]:
        cut = max(loops, key=lambda each: each.cost)
        cuts.append((cut.label, cut.extent))
        blocking = cut.body
    return cuts


def step_tiles(blocking: Blocking, around: Tile) -> Iterator[tuple[int, Tile]]:
    """Each step's position, with the extents of the labels whose loops go round it."""
    for part in blocking:
        if isinstance(part, Cut):
            yield from step_tiles(part.body, {**around, part.label: part.extent})
        else:
            yield part, around
