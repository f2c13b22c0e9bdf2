"""Sums over the routes of a graph, and over the state sequences of a chain."""

from contract.paths.chains import chain
from contract.paths.closures import closure
from contract.paths.powers import power
from contract.paths.routes import route

__all__ = ["chain", "closure", "power", "route"]
