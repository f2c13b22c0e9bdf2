"""Brute force over all terms, in NumPy and plain Python, with none of the product's code."""

import functools
import itertools

import numpy as np

INF = np.inf
# name: (reduce along the last axis, multiply, zero)
RINGS = {
    "plus_times": (np.add, np.multiply, 0),
    "max_plus": (np.maximum, np.add, -INF),
    "min_plus": (np.minimum, np.add, INF),
    "max_times": (np.maximum, np.multiply, 0),
    "max_min": (np.maximum, np.minimum, -INF),
    "min_max": (np.minimum, np.maximum, INF),
    "log": (np.logaddexp, np.add, -INF),
    "boolean": (np.logical_or, np.logical_and, False),
    "xor_and": (np.logical_xor, np.logical_and, False),
}
SELECTING = ["max_plus", "min_plus", "max_times", "max_min", "min_max"]
TROPICAL = ["max_plus", "min_plus", "max_min", "min_max"]


def labels_of(equation, operands):
    """Each operand's labels, the output's, the summed ones as they appear, and all sizes."""
    left, output = equation.split("->")
    inputs, sizes = left.split(","), {}
    for labels, x in zip(inputs, operands):
        for label, size in zip(labels, np.shape(x)):
            sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
    return inputs, output, [label for label in sizes if label not in output], sizes


def entries(equation, operands):
    """For each operand, its entry in every term: the output's axes, then one axis of terms."""
    inputs, output, summed, sizes = labels_of(equation, operands)
    order = [*output, *summed]
    shape = [sizes[label] for label in order]
    grids = dict(zip(order, np.indices(shape, sparse=True)))
    flat = (*shape[: len(output)], int(np.prod(shape[len(output) :])))
    for labels, x in zip(inputs, map(np.asarray, operands)):
        index = tuple(0 if size == 1 else grids[label] for label, size in zip(labels, x.shape))
        yield np.broadcast_to(x[index], shape).reshape(flat)


def real(name, x):
    """Entries in a type that is wide enough for exact work, with infinities spelt out."""
    x = np.asarray(x)
    if name in ("boolean", "xor_and"):
        return x != 0
    if x.dtype.kind not in "iu":
        return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
    if name == "plus_times":
        return x
    wide = x.astype(object) if x.dtype.itemsize == 8 and name in TROPICAL else x.astype(np.float64)
    if name in TROPICAL:
        limits = np.iinfo(x.dtype)
        wide = np.where(x == limits.max, INF, np.where((x == limits.min) & (x < 0), -INF, wide))
    return wide


def terms(name, equation, operands):
    """Every term, and which outputs are NaN."""
    _, multiply, zero = RINGS[name]
    factors = list(entries(equation, [real(name, x) for x in operands]))
    with np.errstate(all="ignore"):
        product = functools.reduce(multiply, factors)
    if name == "plus_times":
        return product, np.zeros(product.shape[:-1], bool)
    outside = [(x != x) | ((x < 0) if name == "max_times" else False) for x in factors]
    annihilated = np.any([x == zero for x in factors] + outside, axis=0)
    return np.where(annihilated, zero, product), np.any(outside, axis=(0, -1))


def einsum(name, equation, *operands, dtype=None):
    """The result in `dtype`, where an integer saturates, or else in the wide type."""
    add, _, zero = RINGS[name]
    product, poisoned = terms(name, equation, operands)
    with np.errstate(all="ignore"):
        if name == "log":  # a chain of logaddexp would round more than the product does
            shift = np.nan_to_num(product.max(-1, initial=-INF), posinf=0, neginf=0)
            result = np.asarray(shift + np.log(np.exp(product - shift[..., None]).sum(-1)))
        else:
            result = np.asarray(add.reduce(product, axis=-1, initial=zero))
        result = np.where(poisoned, np.nan, result) if poisoned.any() else result
        if dtype is not None and np.dtype(dtype).kind in "iu" and name in TROPICAL:
            limits = np.iinfo(dtype)
            clipped = [int(min(max(x, limits.min), limits.max)) for x in result.ravel().tolist()]
            return np.array(clipped, dtype).reshape(result.shape)
        return result if dtype is None else result.astype(dtype)


def winners(name, equation, *operands):
    """Each summed label's index in the first best term, or -1 where the output is zero or NaN."""
    _, _, summed, sizes = labels_of(equation, operands)
    product, poisoned = terms(name, equation, operands)
    best = (np.argmin if name.startswith("min") else np.argmax)(product, axis=-1)
    dead = poisoned | np.all(product == RINGS[name][2], axis=-1)
    digits = np.unravel_index(best, [sizes[label] for label in summed]) if summed else ()
    return {label: np.where(dead, -1, digit) for label, digit in zip(summed, digits)}


def term_at(name, equation, operands, assignment):
    """The term that `assignment` picks for each output. Entries of -1 count as 0."""
    _, _, summed, sizes = labels_of(equation, operands)
    index = 0
    for label in summed:
        index = index * sizes[label] + np.maximum(np.asarray(assignment[label]), 0)
    product, _ = terms(name, equation, operands)
    index = np.broadcast_to(index, product.shape[:-1])
    return np.take_along_axis(product, index[..., None], -1)[..., 0]


def marginals(name, equation, *operands):
    """For each operand, the sum of the terms that use each entry."""
    add, _, zero = RINGS[name]
    product, _ = terms(name, equation, operands)
    positions = [np.arange(np.size(x)).reshape(np.shape(x)) for x in operands]
    results = []
    for x, used in zip(operands, entries(equation, positions)):
        total = np.full(np.size(x), zero, product.dtype)
        add.at(total, used.ravel(), product.ravel())
        results.append(total.reshape(np.shape(x)))
    return results


def loop(equation, operands, add, mul, zero):
    """Any semiring, one term at a time. Operands are nested lists or arrays of Python elements."""
    inputs, output, summed, sizes = labels_of(equation, operands)
    result = np.empty([sizes[label] for label in output], object)
    for kept in np.ndindex(result.shape):
        total = zero
        for rest in itertools.product(*(range(sizes[label]) for label in summed)):
            at = dict(zip([*output, *summed], kept + rest))
            factors = [
                x[tuple(at[label] for label in labels)] for labels, x in zip(inputs, operands)
            ]
            total = add(total, functools.reduce(mul, factors))
        result[kept] = total
    return result


def operand(random, name, shape, dtype="float32", special=0.1):
    """Small whole numbers, for many ties and exact products, with zeros and infinities."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.3
    signed = dtype.kind != "u" and name != "max_times"
    x = np.array(random.integers(-4 * signed, 5, shape)).astype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        rare = [limits.min, limits.max] if name in TROPICAL else [0]
    else:
        rare = {"max_times": [0, INF], "log": [-INF]}.get(
            name, [-INF, INF] * (name in TROPICAL) or [0]
        )
    return np.where(random.random(shape) < special, random.choice(np.array(rare, dtype), shape), x)
