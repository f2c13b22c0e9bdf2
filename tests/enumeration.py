"""Seeded random networks, and answers about them from the table of all their terms, in NumPy."""

import itertools
from typing import NamedTuple

import numpy as np
import reference


class Network(NamedTuple):
    name: str
    sizes: tuple
    scopes: list
    tables: list
    output: tuple = ()

    def arguments(self, tables=None):
        pairs = zip(self.tables if tables is None else tables, self.scopes)
        return [*itertools.chain(*pairs), list(self.output)]

    def factors(self, tables=None):
        """Each table's entry in every term, with an axis for each label."""
        grids = np.indices(self.sizes)
        pairs = zip(self.tables if tables is None else tables, self.scopes)
        return [x[tuple(grids[k] for k in scope)] for x, scope in pairs]

    def agrees(self, given):
        """True for the terms that `given` keeps."""
        grids, kept = np.indices(self.sizes), np.ones(self.sizes, bool)
        for label, index in given.items():
            kept &= (grids[label] == index) | (index == -1)
        return kept

    def terms(self, given=None):
        _, multiply, zero = reference.RINGS[self.name]
        factors = np.broadcast_arrays(*self.factors())
        return np.where(self.agrees(given or {}), multiply.reduce(np.float64(factors)), zero)

    def onto(self, labels, given=None):
        """The sum of the terms for each index of these labels."""
        return summed(self.name, self.terms(given), labels)


def summed(name, terms, kept):
    others = [k for k in range(terms.ndim) if k not in kept]
    flat = terms.transpose([*kept, *others]).reshape(*(terms.shape[k] for k in kept), -1)
    with np.errstate(invalid="ignore"):
        return reference.RINGS[name][0].reduce(flat, axis=-1)


def network(seed, name, labels=5, operands=6, output=(), zeros=0.08):
    """Tables of small whole numbers, so that terms tie, with some zeros. One label has size 1."""
    random = np.random.default_rng(seed)
    sizes = (*random.integers(2, 4, labels - 1).tolist(), 1)
    scopes = [
        [i % labels, *random.choice(labels, random.integers(3), replace=False).tolist()]
        for i in range(operands)
    ]
    scopes = [list(dict.fromkeys(scope)) for scope in scopes]
    _, multiply, zero = reference.RINGS[name]
    low, tables = 1 if multiply is np.multiply else -1, []
    for scope in scopes:
        shape = [sizes[k] for k in scope]
        is_zero = random.random(shape) < zeros * min(1, 6 / operands)
        tables.append(np.where(is_zero, zero, random.integers(low, 3, shape)).astype(np.float32))
    return Network(name, sizes, scopes, tables, tuple(output))
