"""Training and decoding a CRF on a ragged batch, beside the best that one would write by hand."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax import lax

from benchmarks.timing import Case
from contract import chain, sample_chain
from semiring import EXPECTATION, top_k

_BATCH, _TIME, _BEST = 32, 100, 5


def _model(size: int, batch: int = _BATCH, time: int = _TIME) -> tuple[Any, Any]:
    """Normal weights, and lengths from half of `time` up."""
    random = np.random.default_rng(size)
    shapes = (size,), (size, size), (batch, time, size)
    weights = tuple(jnp.asarray(random.standard_normal(shape, np.float32)) for shape in shapes)
    return weights, jnp.asarray(random.integers(time // 2, time + 1, batch))


def _filtered(weights: Any, lengths: Any) -> tuple[Any, Any]:
    """log Z and the normalised states, by a scan over products of scaled exponentials."""
    start, transition, steps = weights
    peaks, top = lax.stop_gradient((steps.max(-1, keepdims=True), transition.max()))
    matrix, factors = jnp.exp(transition - top), jnp.exp(steps - peaks).swapaxes(0, 1)
    is_live = jnp.arange(len(factors))[:, None] < lengths

    def advance(state: Any, inputs: Any) -> Any:
        factor, live = inputs
        new = (state @ matrix) * factor
        total = new.sum(-1, keepdims=True)
        state = jnp.where(live[:, None], new / total, state)
        return state, (total[:, 0], state)

    first = jnp.exp(start) * factors[0]
    mass = first.sum(-1, keepdims=True)
    _, (totals, states) = lax.scan(advance, first / mass, (factors[1:], is_live[1:]))
    logs = jnp.concatenate([jnp.log(mass).T, jnp.log(totals) + top]) + peaks[..., 0].T
    return jnp.where(is_live, logs, 0).sum(0), jnp.concatenate([(first / mass)[None], states])


def scanned(weights: Any, lengths: Any) -> Any:
    return _filtered(weights, lengths)[0]


def _ours(weights: Any, lengths: Any) -> Any:
    return chain(*weights, semiring="log", lengths=lengths)


def _entropy_by_jvp(log_z: Callable[..., Any], weights: Any, lengths: Any) -> Any:
    value, mean = jax.jvp(lambda x: log_z(x, lengths), (weights,), (weights,))
    return value - mean


def _entropy_by_expectation(weights: Any, lengths: Any) -> Any:
    value, mean = chain(*((x, x) for x in weights), semiring=EXPECTATION, lengths=lengths)
    return value - mean


def _trained(loss: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return partial(jax.jit(jax.value_and_grad(lambda *xs: loss(*xs).sum())), *arguments)


def _close(ours: Any, theirs: Any) -> None:
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        np.testing.assert_allclose(x, y, atol=1e-3 * np.abs(y).max())


@partial(jax.jit, static_argnums=3)
def scanned_samples(key: Any, weights: Any, lengths: Any, count: int) -> Any:
    """Forward filtering, and backward sampling by the inverse of each cumulative sum."""
    states, columns = _filtered(weights, lengths)[1], jnp.exp(weights[1]).T

    def back(following: Any, inputs: Any) -> Any:
        t, state, uniform = inputs
        edges = (state * jnp.where((t + 1 < lengths)[:, None], columns[following], 1)).cumsum(-1)
        drawn = (edges < uniform[..., None] * edges[..., -1:]).sum(-1)
        return drawn, jnp.where(t < lengths, drawn, -1)

    uniforms = jax.random.uniform(key, (len(states), count, len(lengths)))
    inputs = jnp.arange(len(states)), states, uniforms
    paths = lax.scan(back, jnp.zeros(uniforms.shape[1:], int), inputs, reverse=True)[1]
    return jnp.moveaxis(paths, 0, -1)


@numba.njit(parallel=True)
def _list_viterbi(start: Any, transition: Any, steps: Any, lengths: Any) -> Any:
    """A sorted list for each state, which a term enters only if it beats the list's last."""
    batch, time, size = steps.shape
    values, paths = np.empty((_BEST, batch), np.float32), np.full((_BEST, batch, time), -1)
    columns = np.vstack((transition.T, np.zeros((1, size), np.float32)))
    for item in numba.prange(batch):
        length = lengths[item]
        lists = np.full((length + 1, size + 1, _BEST), -np.inf, np.float32)
        origins = np.zeros(lists.shape, np.int32)
        lists[0, :size, 0] = start + steps[item, 0]
        for t in range(1, length + 1):
            for j in range(size) if t < length else range(size, size + 1):
                for i in range(size):
                    for rank in range(_BEST):
                        score, at = lists[t - 1, i, rank] + columns[j, i], _BEST - 1
                        if not score > lists[t, j, at]:
                            break
                        while at and score > lists[t, j, at - 1]:
                            lists[t, j, at] = lists[t, j, at - 1]
                            origins[t, j, at] = origins[t, j, at - 1]
                            at -= 1
                        lists[t, j, at], origins[t, j, at] = score, i * _BEST + rank
                for rank in range(_BEST * (t < length)):
                    lists[t, j, rank] += steps[item, t, j]
        for rank in range(_BEST):
            values[rank, item], at = lists[length, size, rank], origins[length, size, rank]
            for t in range(length - 1, -1, -1):
                paths[rank, item, t], at = at // _BEST, origins[t, at // _BEST, at % _BEST]
    return values, paths


def _same_values(ours: Any, theirs: Any) -> None:
    np.testing.assert_allclose(np.stack(ours[0]), theirs[0], rtol=1e-5)


def _crf(size: int, batch: int = _BATCH, time: int = _TIME) -> Case:
    model, name = _model(size, batch, time), f"CRF, {size} states, batch {batch}, T = {time}"
    return Case(name, _trained(_ours, *model), {"scan": _trained(scanned, *model)}, _close)


def cases() -> Iterator[Case]:
    yield from map(_crf, (5, 9, 17, 32, 128, 256, 512))
    yield from (_crf(*sizes) for sizes in ((3, 1, 5000), (45, 1, 300), (300, 2, 50), (13, 700, 20)))
    for size in 20, 200:
        model = _model(size)
        peers = {"scan": _trained(partial(_entropy_by_jvp, scanned), *model)}
        ours = _trained(partial(_entropy_by_jvp, _ours), *model)
        yield Case(f"entropy by jvp, {size} states", ours, peers, _close)
        ours = _trained(_entropy_by_expectation, *model)
        yield Case(f"entropy by EXPECTATION, {size} states", ours, peers, _close)
    key = jax.random.key(0)
    for size in 5, 20, 200:
        weights, lengths = _model(size)
        for count in 1, 16:
            draw = jax.jit(partial(sample_chain, shape=count))
            peer = partial(scanned_samples, key, weights, lengths, count)
            ours = partial(draw, key, *weights, lengths=lengths)
            yield Case(f"samples, {count} each, {size} states", ours, {"scan": peer})
        best = jax.jit(partial(chain, semiring=top_k("max_plus", _BEST), return_path=True))
        peer = partial(_list_viterbi, *map(np.array, (*weights, lengths)))
        ours = partial(best, *weights, lengths=lengths)
        yield Case(f"{_BEST} best paths, {size} states", ours, {"numba": peer}, _same_values)
