"""Walks across a grid, one at a time or by a plain loop, with none of the product's code."""

import functools

import numpy as np
from reference import RINGS

ONES = {"max_min": np.inf, "min_max": -np.inf, "max_plus": 0, "min_plus": 0, "log": 0}


def _by_state(ends, states):
    if ends is None or isinstance(ends, dict):
        return ends
    return dict.fromkeys(states, ends)


def all_walks(moves, shape, start=None, final=None, band=None):
    """Each walk across one grid: its cells with their states, and its weights with their cells.

    An entry that is masked is absent.
    """
    rows, columns = shape
    moves = [((*key, 0, 0)[:4], weight) for key, weight in moves.items()]
    states = range(1 + max(max(key[2:]) for key, _ in moves))
    starts, finals = _by_state(start, [0]), _by_state(final, states)

    def is_inside(i, j):
        if band is not None:
            slack = max(0, rows - columns), max(0, columns - rows)
            if not -band - slack[0] <= j - i <= band + slack[1]:
                return False
        return i < rows and j < columns

    def extended(cells, factors):
        if factors and entry(*factors[-1]) is np.ma.masked:
            return
        i, j, state = cells[-1]
        if finals is None and (i, j) == (rows - 1, columns - 1):
            yield cells, factors
        elif finals and state in finals and entry(finals[state], i, j) is not np.ma.masked:
            yield cells, [*factors, (finals[state], i, j)]
        for (down, right, source, target), weight in moves:
            if source == state and is_inside(*(cell := (i + down, j + right))):
                yield from extended([*cells, (*cell, target)], [*factors, (weight, *cell)])

    if starts is None and is_inside(0, 0):
        yield from extended([(0, 0, 0)], [])
    for state, weight in (starts or {}).items():
        for i, j in np.ndindex(rows, columns):
            if is_inside(i, j):
                yield from extended([(i, j, state)], [(weight, i, j)])


def position(weight, i, j):
    shape = np.shape(weight)
    return tuple(k if size > 1 else 0 for k, size in zip((i, j)[2 - len(shape) :], shape))


def entry(weight, i, j):
    return np.asanyarray(weight)[position(weight, i, j)]


def product(name, factors):
    _, multiply, zero = RINGS[name]
    entries = [entry(*factor) for factor in factors]
    entries = [x != 0 if isinstance(zero, bool) else np.float64(x) for x in entries]
    if any(x != x or (name == "max_times" and x < 0) for x in entries):
        return np.nan
    return zero if zero in entries else functools.reduce(multiply, entries, ONES.get(name, 1))


def total(name, walks):
    add, _, zero = RINGS[name]
    with np.errstate(all="ignore"):
        return functools.reduce(add, (product(name, factors) for _, factors in walks), zero)


def by_loop(name, moves, shape, band=None, xp=np):
    """The sum over walks from the first cell to the last, in one state, cell by cell."""
    add, multiply = (getattr(xp, function.__name__) for function in RINGS[name][:2])
    (rows, columns), sums = shape, {(0, 0): ONES.get(name, 1)}
    band = rows + columns if band is None else band
    for i in range(rows):
        low, high = i - band - max(0, rows - columns), i + band + max(0, columns - rows)
        for j in range(max(low, 0), min(high + 1, columns)):
            terms = [
                multiply(sums[i - down, j - right], weight[position(weight, i, j)])
                for (down, right), weight in moves.items()
                if (i - down, j - right) in sums
            ]
            if terms:
                sums[i, j] = functools.reduce(add, terms)
    return sums.get((rows - 1, columns - 1), RINGS[name][2])


def _prefixes(add, weights):
    """For each cell, the sum over the warps that reach it, with the first cell's weight too."""
    sums, above = np.empty_like(weights), np.full(weights.shape[1] + 1, -np.inf, weights.dtype)
    above[0] = 0
    for i, row in enumerate(weights):
        along = np.cumsum(row)
        sums[i] = along + add.accumulate(add(above[:-1], above[1:]) - (along - row))
        above = np.append(-np.inf, sums[i])
    return sums


def warped(name, weights):
    """The value of DTW's three moves, and each cell's marginal less that, in extended precision.

    It takes a row at a time, so long grids are quick. The weights must be finite.
    """
    add, weights = RINGS[name][0], np.array(weights, np.longdouble)
    weights[0, 0] = 0
    before, after = _prefixes(add, weights), _prefixes(add, weights[::-1, ::-1])[::-1, ::-1]
    return before[-1, -1], before + after - weights - before[-1, -1]
