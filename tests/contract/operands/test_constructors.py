"""`windows` and `banded` as values: their shapes, their dense arrays and their errors."""

import jax
import numpy as np
import pytest
import scipy.sparse
import structured

import contract
from contract import banded, windows

X = np.arange(42.0).reshape(6, 7)


@pytest.mark.parametrize("equation", ["hwpq->hw", "bicp->bi", "bij->bj"])
def test_the_dense_array(equation):
    for seed in range(3):
        (x,) = structured.random_case(seed, "max_plus", equation)
        assert x.given.shape == x.places.shape
        np.testing.assert_array_equal(x.given.todense(-9), x.dense(-9))


def test_a_band_is_scipys():
    expected = scipy.sparse.dia_array((X[:4], [2, -1, 0, 9]), shape=(7, 7)).toarray()
    np.testing.assert_array_equal(banded(X[:4], np.array([2, -1, 0, 9])).todense(0), expected)


def test_same_padding_is_that_of_lax():
    for size, stride in (4, 1), (3, 2), (2, 3), (9, 4):
        (slide,) = windows(X, size, stride=stride, padding="SAME").slides
        assert [(slide.low, slide.high)] == jax.lax.padtype_to_pads([7], [size], [stride], "SAME")


def test_arguments_as_users_write_them():
    expected = windows(X, (2, 2), (0, 1), stride=(2, 2), padding=((1, 1), (1, 1))).slides
    assert windows(X.tolist(), [2, np.int8(2)], stride=2, padding=1).slides == expected
    assert windows(X, 2, [-2, 1], stride=[2], padding=np.ones((2, 2), int)).slides == expected
    assert windows(X, 3, padding=(0, 2)).shape == (6, 7, 3)
    assert banded([1, 2, 3], 1).todense(0).tolist() == [[0, 2, 0], [0, 0, 3], [0, 0, 0]]
    turned = np.asfortranarray(X).astype(">f4")[::-1]
    maxima = contract.einsum("hwp->hw", windows(turned, 2), semiring="max_plus")
    np.testing.assert_array_equal(maxima, X[::-1, 1:])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: windows(X, 8), ValueError, "shape has a window of 8 along axis 1.*only 7"),
        (lambda: windows(X, 5, dilation=2, padding=(1, 0)), ValueError, "dilated to 9"),
        (lambda: windows(X, 0), ValueError, "shape must be at least 1"),
        (lambda: windows(X, 2, stride=0), ValueError, "stride must be at least 1"),
        (lambda: windows(X, 2, dilation=-1), ValueError, "dilation must be at least 1"),
        (lambda: windows(X, 2, stride=(1, 1)), ValueError, "stride=.* has 2 entries"),
        (lambda: windows(X, 2.0), TypeError, "shape must be an integer"),
        (lambda: windows(X, (2, 2, 2)), ValueError, "more axes than x"),
        (lambda: windows(X, 2, 2), ValueError, "axis=2 is out of range"),
        (lambda: windows(X, 2, (0, -2)), ValueError, "axis=.* more than once"),
        (lambda: windows(X, 2, padding="wrap"), ValueError, "padding must be"),
        (lambda: windows(X, 2, padding=(-1, 0)), ValueError, "padding=.* is negative"),
        (lambda: windows(X, (2, 2), padding=[(1, 1)]), ValueError, "pair for each axis"),
        (lambda: windows((X, X[0]), 2), ValueError, "parts of .*x must have one shape"),
        (lambda: windows(windows(X, 2), 2), TypeError, "x must be a dense array"),
        (lambda: windows("image", 2), TypeError, "x has dtype"),
        (lambda: jax.jit(lambda n: windows(X, n))(2), TypeError, "shape is traced"),
        (lambda: banded(X[:2], (1, 1)), ValueError, "offsets has 1 more than once"),
        (lambda: banded(X, (0, 1)), ValueError, "diagonals has shape .* 2 offsets"),
        (lambda: jax.jit(lambda k: banded(X[:1], k))(np.ones(1, int)), TypeError, "offsets is tr"),
        (lambda: contract.matmul(banded(X[0], 0), X), ValueError, "size 7 in operand 0"),
        (lambda: contract.einsum("ik->i", windows((X[0], X[0]), 2)), TypeError, "stores a tuple"),
        (lambda: contract.closure(banded(X[0], 0), semiring="min_plus"), TypeError, "todense"),
    ],
)
def test_errors_name_the_argument(make, error, message):
    with pytest.raises(error, match=message):
        make()
