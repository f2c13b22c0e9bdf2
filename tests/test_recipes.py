"""The functions of docs/recipes.md, on other data, beside independent references."""

import ast
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from scipy import ndimage, special

_DEFINITIONS = ast.FunctionDef, ast.Import, ast.ImportFrom
pytestmark = [pytest.mark.slow, pytest.mark.default_backend]


@pytest.fixture(scope="module")
def recipes():
    page = (Path(__file__).resolve().parents[1] / "docs/recipes.md").read_text("utf-8")
    tree = ast.parse("\n".join(re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)))
    tree.body = [node for node in tree.body if isinstance(node, _DEFINITIONS)]
    names = {}
    exec(compile(tree, "recipes.md", "exec"), names)
    return SimpleNamespace(**names)


@pytest.fixture
def random():
    return np.random.default_rng(24)


def test_the_crf_loss_is_the_negative_log_probability_of_the_tags(recipes, random):
    transition, scores = random.normal(size=(3, 3)), random.normal(size=(3, 5, 3))
    tags, lengths = random.integers(0, 3, (3, 5)), np.array([5, 1, 3])

    def score(item, path):
        moves = sum(transition[a, b] for a, b in itertools.pairwise(path))
        return moves + sum(scores[item, time, tag] for time, tag in enumerate(path))

    expected = [
        special.logsumexp([score(item, path) for path in itertools.product(range(3), repeat=n)])
        - score(item, tags[item, :n])
        for item, n in enumerate(lengths)
    ]
    assert np.isclose(recipes.crf_loss(transition, scores, tags, lengths), np.mean(expected))


def test_ctc_matches_optax_on_a_ragged_batch_with_repeats(recipes, random):
    logits = np.float32(random.normal(size=(4, 30, 4)))
    labels, frames, counts = random.integers(1, 4, (4, 6)), np.r_[30, 17, 9, 12], np.r_[6, 4, 0, 1]
    padding = 1.0 * (np.arange(30) >= frames[:, None]), 1.0 * (np.arange(6) >= counts[:, None])
    ours = jax.value_and_grad(lambda x: recipes.ctc_loss(x, frames, labels, counts).sum())
    theirs = jax.value_and_grad(lambda x: optax.ctc_loss(x, padding[0], labels, padding[1]).sum())
    for x, y in zip(ours(logits), theirs(logits)):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-4)


def test_dtw_matches_the_textbook_loop(recipes, random):
    x, y = random.normal(size=(23, 3)), random.normal(size=(31, 3))
    table = np.full((24, 32), np.inf)
    table[0, 0] = 0
    for i, j in np.ndindex(23, 31):
        best = min(table[i, j], table[i + 1, j], table[i, j + 1])
        table[i + 1, j + 1] = best + ((x[i] - y[j]) ** 2).sum()
    assert np.isclose(recipes.dtw(x, y), table[-1, -1])


def test_alignment_matches_gotohs_recurrence(recipes, random):
    a = random.integers(0, 4, 40)
    b = np.r_[random.integers(0, 4, 5), a[3:15], a[18:28], 0, 0, a[28:]]
    best, down, right = np.zeros((41, len(b) + 1)), *np.full((2, 41, len(b) + 1), -np.inf)
    for i, j in itertools.product(range(1, 41), range(1, len(b) + 1)):
        down[i, j] = max(best[i - 1, j] - 3, down[i - 1, j] - 1)
        right[i, j] = max(best[i, j - 1] - 3, right[i, j - 1] - 1)
        paired = best[i - 1, j - 1] + (2 if a[i - 1] == b[j - 1] else -3)
        best[i, j] = max(0, paired, down[i, j], right[i, j])
    assert recipes.align(a, b)[0] == best.max()


def test_cky_matches_the_recursion_over_spans(recipes, random):
    words, rules = random.normal(size=(3, 6, 3)), random.normal(size=(3, 3, 3))
    lengths = np.array([6, 1, 4])

    def total(span):
        if len(span) == 1:
            return np.exp(span[0])
        splits = range(1, len(span))
        return sum(np.exp(rules) @ total(span[k:]) @ total(span[:k]) for k in splits)

    expected = [np.log(total(sentence[:n])) for sentence, n in zip(words, lengths)]
    np.testing.assert_allclose(recipes.inside(words, rules, lengths), expected, atol=1e-5)


def test_the_layer_is_a_maximum_of_dilations(recipes, random):
    images, weights = random.normal(size=(1, 9, 11, 2)), random.normal(size=(3, 5, 2, 1))
    edges = {"mode": "constant", "cval": -np.inf}
    expected = [
        ndimage.grey_dilation(images[0, ..., c], structure=weights[::-1, ::-1, c, 0], **edges)
        for c in range(2)
    ]
    result = recipes.dilate(images, weights)[0, ..., 0]
    np.testing.assert_allclose(result, np.max(expected, 0), atol=1e-6)


def test_the_distance_transform_matches_scipy(recipes, random):
    mask = random.random((70, 45)) < 0.01
    expected = ndimage.distance_transform_edt(~mask)
    np.testing.assert_allclose(recipes.distance_to(mask), expected, rtol=1e-6)


def test_the_knapsack_matches_enumeration(recipes, random):
    gains = random.normal(size=(4, 7))
    shares = (s for s in itertools.product(range(7), repeat=4) if sum(s) <= 6)
    assert np.isclose(recipes.best_total(gains), max(gains[range(4), s].sum() for s in shares))


def test_sinkhorn_matches_matrix_scaling(recipes, random):
    cost, supply, demand = random.random((7, 9)), *(random.dirichlet([3] * n) for n in (7, 9))
    expected = np.exp(-cost / 0.1)
    for _ in range(500):
        expected *= (supply / expected.sum(1))[:, None]
        expected *= demand / expected.sum(0)
    np.testing.assert_allclose(recipes.transport(cost, supply, demand, 0.1), expected, atol=1e-6)
