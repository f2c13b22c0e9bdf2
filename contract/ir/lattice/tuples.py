"""Numbers for a user's semiring of tuples, whose parts keep the rules that they have in einsum."""

from __future__ import annotations

import jax.numpy as jnp

from contract.ir.lattice.numbers import Numbers
from semiring.elements import Parts, either
from semiring.parts import built_in_parts, part_adds
from semiring.recognition import Known
from semiring.tempering import soft_maximum


class Tuples(Numbers):
    """A part that is a maximum, a minimum or a logsumexp by itself acts as that scalar does."""

    def times(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        own = built_in_parts(self.algebra)
        # The zero of such a part annihilates an infinity, and has no derivative.
        return tuple(
            jnp.where((x != x) | (x == zero), zero, x) if part in own else x
            for part, (x, zero) in enumerate(zip(super().times(a, b, extras), self.zero))
        )

    def add(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        sums = list(self._add_as_written(a, b, extras))
        for part, known in (part_adds(self.algebra) or {}).items():
            x, y = a[part], b[part]
            if known is Known.LOGADDEXP:
                sums[part] = soft_maximum(1, x, y)
            elif known in (Known.MAX, Known.MIN):  # JAX's own would share the gradient of a tie.
                sums[part] = jnp.where((y > x if known is Known.MAX else y < x) | (y != y), y, x)
        return tuple(sums)

    def _add_as_written(self, a: Parts, b: Parts, extras: Parts) -> Parts:
        if not self._shields:
            return self.algebra.add(a, b, extras)
        is_trivial = self._is_zero(a) | self._is_zero(b)
        x, y = (either(is_trivial, self.one, each) for each in (a, b))
        return either(is_trivial, either(self._is_zero(a), b, a), self.algebra.add(x, y, extras))
