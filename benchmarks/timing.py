"""Times contestants in turn, so that a noisy machine slows them alike."""

import collections
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from contract.backends.cpu import host
from contract.backends.llvm import compiler
from contract.backends.target import current_target

_SECONDS_PER_CASE = 1.0
_SECONDS_PER_TURN = 0.02
_LONG_TURN = 0.2
_LOSS = 0.9
SAME_VALUES = "same values"
"""A peer whose name ends so gives our values on any input, NaN and infinities included."""


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable[[], Any]
    peers: Mapping[str, Callable[[], Any]]
    check: Callable[[Any, Any], None] | None = None
    """Called with our result and the first peer's. It raises if they disagree."""
    terms: int | None = None
    note: Callable[[], str] | None = None
    """A figure that is not a time, such as memory."""


def machine() -> str:
    cpu, unit = compiler.llvm().get_host_cpu_name(), host.unit_for(current_target()).name
    device = jax.devices()[0].device_kind
    return f"{host.THREADS} cores of {cpu} ({unit}), device {device}, jax {jax.__version__}"


def _turn(function: Callable[[], Any]) -> float:
    """The median time of as many calls as fit in a turn, and of three unless they are long.

    The first call of a turn pays for what the last contestant left behind, such as memory to free.
    """
    times: list[float] = []
    while sum(times) < (_SECONDS_PER_TURN if len(times) >= 3 else _LONG_TURN):
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(case: Case) -> list[float]:
    """Seconds for the product and each peer: the median of three or more rounds."""
    functions = [case.ours, *case.peers.values()]
    results = [jax.block_until_ready(function()) for function in functions]
    if case.check:
        case.check(*results[:2])
    del results
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS_PER_CASE
    while len(rounds) < 3 or (len(rounds) < 9 and time.perf_counter() < deadline):
        rounds.append([_turn(function) for function in functions])
    return [statistics.median(column) for column in zip(*rounds)]


def duration(seconds: float) -> str:
    unit, scale = next(
        (u, s) for u, s in (("s", 1), ("ms", 1e3), ("µs", 1e6)) if seconds * s >= 1 or s == 1e6
    )
    return f"{seconds * scale:.3g} {unit}"


def report(cases: Iterable[Case]) -> None:
    print("| Case | Ours | Each peer's time over ours |\n| --- | --- | --- |")
    ratios: dict[str, list[float]] = collections.defaultdict(list)
    for case in cases:
        ours, *others = measure(case)
        rate = f", {case.terms / ours / 1e9:.3g} G terms/s" if case.terms else ""
        cells = [f"{name} {seconds / ours:.2f}x" for name, seconds in zip(case.peers, others)]
        cells += [case.note()] if case.note else []
        print(f"| {case.name} | {duration(ours)}{rate} | {'; '.join(cells)} |", flush=True)
        if others:
            ratios["the fastest peer"].append(min(others) / ours)
        if fair := [x for name, x in zip(case.peers, others) if name.endswith(SAME_VALUES)]:
            ratios[f"the fastest with the {SAME_VALUES}"].append(min(fair) / ours)
        for name, seconds in zip(case.peers, others):
            ratios[name].append(seconds / ours)
    print()
    for name, each in ratios.items():
        mean, losses = statistics.geometric_mean(each), sum(ratio < _LOSS for ratio in each)
        print(
            f"- Over {name}: {mean:.2f}x in geometric mean, {min(each):.2f}x at worst, "
            f"{losses} of {len(each)} below {_LOSS}x."
        )
