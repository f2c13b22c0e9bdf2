"""The executor, which every entry point shares: it compiles a job once, and runs it on operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from contract.api.intake import Accepted, are_numpy
from contract.api.narrowing import check_range, narrow, narrow_together
from contract.api.tempering import tempered_job
from contract.backends.pausing import collector_paused
from contract.backends.target import current_target
from contract.execution.step_builder import Packed
from contract.primitives import host_join
from contract.primitives.rules import standard_promotion
from semiring.caching import Cache

_NEW_FAMILIES = 4
"""How many families that were met only once keep their code, which takes 1.5 MB a program."""


def execute(
    job: Callable[..., Any],
    static: tuple[Hashable, ...],
    accepted: Accepted,
    *arguments: Any,
    packs: bool = False,
    joins: bool = False,
    place: Callable[[list[Any]], Any] | None = None,
    family: Hashable = None,
    then: tuple[Any, ...] = (),
) -> Any:
    """`job(*static, operands, captured, *arguments)`, under `jit`.

    If `packs`, NumPy operands go to the device as one `Packed` array. If `joins`, so do those that
    an eager derivative follows. `place` puts them on a mesh.
    `family` is a size that users may vary from call to call, such as a number of states. The code
    for a value of it is kept for long only once that value has come back.
    `then` is a function and its static arguments. It is called last, with the job's results.

    In a tempered semiring the job also runs in other algebras, which replace those in the tuples
    and dataclasses of `static`. So it must take all that depends on its algebra from there.
    """
    arrays, captured, signature, *_ = accepted
    if signature.hard:
        job, static, signature = tempered_job, (job, static, signature.hard), signature.hard
    if then:
        job, static = _followed_by, (then, job, static)
    given: Any
    if packs and are_numpy(arrays):
        given = Packed(narrow_together(arrays, signature))
    elif joins and not is_guarded() and host_join.are_joinable(arrays, current_target()):
        given = Packed(host_join.join(arrays, current_target()))
    else:
        given = [narrow(x, position, signature) for position, x in enumerate(arrays)]
    check_range(arrays, signature)
    if captured and is_guarded():
        captured = jax.device_put(captured)  # The user wrote these as constants, not as arrays.
    return cache_for(family, compiled)(job, static)(
        place(given) if place else given, captured, *arguments
    )


def _followed_by(then: Any, job: Callable[..., Any], static: Any, *arguments: Any) -> Any:
    function, *fixed = then
    return function(*fixed, job(*static, *arguments))


def is_guarded() -> bool:
    """True if a transfer guard may refuse a value from the host, unless it is sent explicitly."""
    return jax.transfer_guard_host_to_device.value not in (None, "allow")


def _jitted(job: Callable[..., Any], static: tuple[Hashable, ...]) -> Callable[..., Any]:
    """`job` with its first arguments fixed, under `jit`."""

    def semiring_call(*arguments: Any) -> Any:
        with standard_promotion(), collector_paused():
            return job(*static, *arguments)

    return jax.jit(semiring_call, keep_unused=True)  # Even an unused operand sets the device.


compiled = functools.lru_cache(maxsize=256)(_jitted)
_families_met: Cache[list[None]] = Cache(4096)


def cache_for(family: Hashable, cached: Any) -> Callable[..., Callable[..., Any]]:
    """A cached function, or for a new family the same with a cache that is soon dropped."""
    return cached if family is None else _caches_of(family)(cached)


@functools.lru_cache(maxsize=_NEW_FAMILIES)
def _caches_of(family: Hashable) -> Callable[[Any], Any]:
    visits = _families_met.get(family, list)
    if visits:
        return lambda cached: cached
    visits.append(None)
    return functools.cache(lambda cached: functools.lru_cache(maxsize=256)(cached.__wrapped__))
