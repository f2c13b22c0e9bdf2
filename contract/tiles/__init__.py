"""Bounded memory: a contraction run in blocks of some labels, in compiled loops."""

from contract.tiles.limits import Limit
from contract.tiles.tiling import Tiling

__all__ = ["Limit", "Tiling"]
