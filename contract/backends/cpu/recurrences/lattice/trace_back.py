"""The trace-back of a lattice's best paths, which follows the choices that its cells have kept."""

from __future__ import annotations

from contract.backends.cpu.recurrences.lattice.memory import Design
from contract.backends.cpu.recurrences.lattice.stripes import Stripes
from contract.backends.llvm.builder import I32, I64, Value
from contract.backends.llvm.memory import Pointer, stack
from contract.backends.llvm.operations import evaluate
from contract.ir.lattice.grid import PATH_COLUMNS
from contract.ir.lattice.walks import BEGIN


def trace_back(
    design: Design, stripes: Stripes, firsts: Pointer, kept: Pointer, paths: Pointer
) -> None:
    """Write the path of each item of the group. `firsts` has the first time of each stripe."""
    function, tiling, sizes = stripes.function, design.tiling, stripes.sizes
    links, passes = design.cell.links, design.passes
    most, record = max(map(len, links)), design.kept
    steps = [x for own in links for link in (own * most)[:most] for x in link[:3]]
    table = stack(function, I32, len(steps))
    table.store(function.constant(steps, I32, len(steps)))
    room = (sizes.rows + sizes.columns - 1) * PATH_COLUMNS

    with function.loop(0, tiling.items) as member:
        rows, columns, low, high = (bound[member].resize(I64) for bound in stripes.bounds)
        path, used = paths + stripes.item[member] * room, function.variable(0)
        i, j, state = (
            function.variable(x - 1) for x in (rows, columns, function.constant(len(links)))
        )

        def is_live() -> Value:
            # A value of zero has no walk, and its choices may lead anywhere.
            row, column = i.get(), j.get()
            is_in_band = (column - row >= low) & (column - row <= high)
            return state.get().differs(BEGIN) & ((row | column) >= 0) & is_in_band

        with function.repeat(is_live):
            for k, x in enumerate((i, j, state)):
                path[used.get().min(room - PATH_COLUMNS) + k] = x.get().resize(I32)
            used.set(used.get() + (state.get() < design.cell.states).resize(I64) * PATH_COLUMNS)
            stripe, row = i.get() // tiling.rows, i.get() % tiling.rows
            time = stripe * sizes.times + j.get() + row - firsts[stripe]
            at = (time * tiling.vectors + row % tiling.vectors) * record.bytes
            lane = member if tiling.is_across else row // tiling.vectors
            known = {x: record.flag(kept + at, k, lane) for k, x in enumerate(passes.kept)}
            known[passes.flags[1]] = (i.get() | j.get()).equals(0)
            choice, *others = evaluate(function, passes.choices, known, 1)
            for k, other in enumerate(others, 1):
                choice = state.get().equals(k).select(other, choice)
            link = table + (state.get() * most + choice.resize(I64)) * 3
            down, right, source = (link[k].resize(I64) for k in range(3))
            i.set(i.get() - down)
            j.set(j.get() - right)
            state.set(source)
        last = used.get() - PATH_COLUMNS
        with function.loop(0, last.max(0) // 2, PATH_COLUMNS) as at:
            for k in range(PATH_COLUMNS):
                path[at + k], path[last - at + k] = path[last - at + k], path[at + k]
        with function.loop(used.get(), room) as at:
            path[at] = -1
