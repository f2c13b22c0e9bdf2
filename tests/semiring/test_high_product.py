"""The high word of a product, against Python's unbounded integers."""

import itertools

import numpy as np
import pytest

from semiring.expression import trace
from semiring.high_product import semiring_mulhi


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_it_is_exact(x64, dtype):
    limits = np.iinfo(dtype)
    drawn = np.random.default_rng(0).integers(limits.min, limits.max, 40, dtype).tolist()
    edges = [limits.min, limits.min + 1, max(limits.min, -1), 1, limits.max // 2, limits.max]
    pairs = list(itertools.product(edges + drawn, repeat=2))
    found = semiring_mulhi(*np.array(pairs, dtype).T)
    assert found.tolist() == [a * b >> limits.bits for a, b in pairs]


def test_a_kernel_sees_one_operation():
    (root,) = trace(semiring_mulhi, [np.dtype("uint32")] * 2)
    assert root.op == "mulhi" and [arg.op for arg in root.args] == ["input", "input"]
