"""What a lattice's kernel is compiled for, and how it lays out the memory of a group."""

from __future__ import annotations

from typing import Any, NamedTuple

from contract.backends.cpu.recurrences.lattice.front import Border, Record
from contract.backends.cpu.recurrences.lattice.stripes import Tiling
from contract.backends.llvm.memory import CACHE_LINE
from contract.ir.lattice.cell import Cell, Read
from contract.ir.lattice.grid import Seed
from contract.ir.lattice.passes import Passes, passes_of


class Design(NamedTuple):
    cell: Cell
    traces_back: bool
    seed: Seed | None
    tiling: Tiling
    by_cell: tuple[bool, ...]
    """For each input, True if it varies along a row."""

    @property
    def passes(self) -> Passes:
        return passes_of(self.cell, self.traces_back, self.seed)

    @property
    def messages(self) -> tuple[list[Any], list[Read]]:
        """The slots and the reads of the backward pass, which has a slot for each message."""
        reads = [self.cell.reads[i] for i in self.cell.moving_reads if self.seed is not None]
        blank = [x.dtype.type(0) for x in self.passes.received]
        return blank, [read._replace(slot=i) for i, read in enumerate(reads)]

    @property
    def kept(self) -> Record:
        """What one vector keeps at one time."""
        return Record([x.dtype for x in self.passes.kept], self.tiling.lanes)

    def scratch(self, columns: Any, stripes: Any, times: Any) -> list[Any]:
        """The bytes at which a group's parts start, and then their end.

        The parts are the border of each pass, each stripe's first time, and what is kept.
        """
        blank, reads = self.messages
        sizes = (
            Border(self.cell.slots, self.cell.reads, self.tiling).bytes(columns),
            Border([x.dtype for x in blank], reads, self.tiling).bytes(columns),
            stripes * 8,
            stripes * times * (self.tiling.vectors * self.kept.bytes),
        )
        starts: list[Any] = [0]
        for size in sizes:
            starts.append((size + starts[-1] + (CACHE_LINE - 1)) & -CACHE_LINE)
        return starts
