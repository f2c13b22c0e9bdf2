"""The entry point for recurrences on CPU, which chooses kernels and cuts a batch into tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from contract.backends.cpu.host import THREADS, unit_for
from contract.backends.cpu.packing.lanes import lanes_for, lanes_within
from contract.backends.cpu.recurrences import (
    bands,
    exact,
    exact_backward,
    pruned_transition,
    scaled_backward,
    scaled_log,
)
from contract.backends.cpu.recurrences.rows import MOST_ROWS
from contract.backends.cpu.recurrences.sequences import BY_BUNDLE, Cut, Frame, Search, describe
from contract.backends.cpu.recurrences.vectors import SizeClass
from contract.backends.cpu.runtime.batches import call_of, has_kernels, items_per_task
from contract.backends.cpu.runtime.launch import Call, Launch, Recipe
from contract.backends.llvm.operations import unsupported
from contract.backends.target import Target
from contract.ir.program import Buffer
from contract.ir.recurrence import (
    Model,
    Recurrence,
    RescalingKind,
    Storage,
    Wanted,
    is_expectation,
    is_log,
    traced_recurrence,
)
from contract.ir.tracing import is_light
from semiring.elements import is_float
from semiring.wide import wide_form

Shapes = Sequence[tuple[int, ...]]

_FEWEST_TERMS = 256
"""A step with fewer terms is counted as one with this many, since latency sets its time."""
_FEWEST_BANDED_STATES = 32
"""With fewer states, a band saves too few terms to repay the compilation of its kernel."""
_TRIANGLE_PERCENT, _WIDE_PERCENT, _NARROW_PERCENT = 60, 12, 4
"""The most of a matrix that a band may hold, to be faster than the same arithmetic on all of it;
for wide numbers to be faster than narrow ones; and for log's own to beat scaled exponentials."""
_BAND_VECTORS, _MOST_LANES = {True: 4, False: 2}, 64
"""How many registers a term of a band fills, by whether it is light. They share the loop's own
instructions and hide each other's latency. The `bands` benchmark set them."""
_FEWEST_TRANSPOSED_STATES, _VISITS_PER_COLUMN = 8, 2
"""With fewer states, or fewer steps for each, a transposed copy does not speed up a best path."""
_FEWEST_ROWS = 3
"""With fewer sequences to a thread, a tile of the product would be mostly empty."""


def forward_call(recurrence: Recurrence, shapes: Shapes, target: Target) -> Call | None:
    """The call for arguments of these shapes, or None if no kernel can do the arithmetic."""
    algebra, traced = recurrence.algebra, traced_recurrence(recurrence)
    if not has_kernels(target) or unsupported(traced.total.expressions):
        return None
    model, items = Model.of(shapes, algebra), max(shape[0] for shape in shapes)
    (_, time, size), is_one_matrix = model.steps[0], _is_one_matrix(recurrence, model)
    results = recurrence.results(items, time, size)
    lanes = lanes_for(traced.total, unit_for(target))
    alone, band = _frame(recurrence, size, lanes, is_light(traced.total))
    pays = pruned_transition.pays(traced.total, alone.sizes, size, time)
    prunes = target.prunes and is_one_matrix and pays
    scales = _scales(recurrence, model) and recurrence.wanted is not Wanted.MESSAGES
    sums_floats = algebra.is_plus_times and is_float(algebra.dtypes[0]) and not algebra.captured
    cut, rows = _cut(model, items, scales or (is_one_matrix and sums_floats))
    inputs = algebra.dtypes * (recurrence.wanted is Wanted.SAMPLES)
    outputs = tuple(result.dtype for result in results)
    alone = alone._replace(
        inputs=inputs,
        outputs=outputs,
        adds_by_fma=unit_for(target).adds_by_fma and algebra.selects,
        transposes=_transposes(recurrence, is_one_matrix, size, time * cut.bundle),
    )
    frame, wide, widened = alone._replace(rows=rows), wide_form(algebra), traced
    if wide:
        widened = traced_recurrence(recurrence._replace(algebra=wide.algebra))
        widened = widened._replace(split=traced.split, join=traced.join, is_wide=True)
    # A runner-up may lie further behind than the narrow arithmetic can follow.
    own = widened if recurrence.ranks else traced
    recipes, wanted = [], recurrence.wanted
    if scales:
        narrow = _search(recurrence, model, _NARROW_PERCENT)
        recipes.append(Recipe(scaled_log.build, (frame, wanted, narrow)))
    # In a band, states fall far behind, and products of floats would soon underflow.
    is_wide = own.rescaling is RescalingKind.SCALING or own.is_wide
    if search := _search(recurrence, model, _WIDE_PERCENT if is_wide else _TRIANGLE_PERCENT):
        found = alone._replace(sizes=band, search=search)
        banded = Recipe(exact.build, (found, wanted, widened if is_wide else own, False))
        recipes += _unless_full(found, banded)
    if not own.is_wide:
        recipes.append(Recipe(exact.build, (alone if scales else frame, wanted, own, prunes)))
    if wide:
        recipes.append(Recipe(exact.build, (alone, wanted, widened, False)))
    views = [(shape, items // shape[0]) for shape in (*shapes, *(x.shape for x in results))]
    return _call(recipes, cut, describe(model, cut, recurrence.paths, views), shapes, results)


def backward_call(recurrence: Recurrence, shapes: Shapes, target: Target) -> Call:
    """The call whose arguments are a model, its residuals and the value's cotangent.

    It writes the gradient of the transitions for each bundle, and that of each sequence's steps.
    """
    model, dtypes = Model.of(shapes, recurrence.algebra), recurrence.algebra.dtypes
    (items,), (_, time, size), scales = shapes[-1], model.steps[0], _scales(recurrence, model)
    cut, rows = _cut(model, items, scales, one_each=True)
    residuals = recurrence._replace(wanted=Wanted.RESIDUALS).results(items, time, size)
    inputs = (*(residual.dtype for residual in residuals[len(dtypes) :]), *dtypes)
    lanes = unit_for(target).vector_bytes // dtypes[0].itemsize
    alone, band = _frame(recurrence, size, lanes, is_light=False)
    alone = alone._replace(inputs=inputs, outputs=dtypes * 2, summed=len(dtypes))
    recipes = [Recipe(scaled_backward.build, (alone._replace(rows=rows),))] * scales
    if search := _search(recurrence, model, _TRIANGLE_PERCENT):
        found = alone._replace(sizes=band, search=search)
        recipes += _unless_full(found, Recipe(exact_backward.build, (found,)))
    recipes.append(Recipe(exact_backward.build, (alone,)))
    moves = [Buffer((cut.bundles, *model.transition[0][1:]), dtype) for dtype in dtypes]
    steps = [Buffer((items, time, size), dtype) for dtype in dtypes]
    views = [(shape, items // shape[0]) for shape in shapes]
    views += [(x.shape, BY_BUNDLE) for x in moves] + [(x.shape, 1) for x in steps]
    return _call(recipes, cut, describe(model, cut, 1, views), shapes, moves + steps)


def _unless_full(frame: Frame, banded: Recipe) -> list[Recipe]:
    """A band's kernel is large, so a small one goes first and keeps full matrices from it."""
    return [Recipe(bands.build_probe, (frame._replace(inputs=(), outputs=(), summed=0),)), banded]


def _frame(
    recurrence: Recurrence, size: int, lanes: int, is_light: bool
) -> tuple[Frame, SizeClass]:
    """The frame of a kernel that has no outputs yet, and the size class of a band in its place."""
    algebra, storage = recurrence.algebra, recurrence.storage
    band = SizeClass.any_size(lanes_within(size, min(lanes * _BAND_VECTORS[is_light], _MOST_LANES)))
    sizes = {
        Storage.DENSE: SizeClass.of(size, lanes),
        Storage.BANDED: band,
        Storage.SPARSE: SizeClass.any_size(lanes_within(size, lanes)),
    }
    return Frame(algebra.dtypes, algebra.captured, (), (), 0, sizes[storage], 1, storage), band


def _is_one_matrix(recurrence: Recurrence, model: Model) -> bool:
    return recurrence.storage is Storage.DENSE and model.transition[0][1] == 1


def _transposes(recurrence: Recurrence, is_one_matrix: bool, size: int, steps: int) -> bool:
    """True if the trace-back visits the columns often enough to repay a transposed copy."""
    if recurrence.wanted is Wanted.PATHS and not recurrence.ranks:
        return is_one_matrix and _FEWEST_TRANSPOSED_STATES <= size <= steps // _VISITS_PER_COLUMN
    return recurrence.wanted is Wanted.SAMPLES


def _scales(recurrence: Recurrence, model: Model) -> bool:
    """True if the kernels of scaled exponentials apply."""
    algebra = recurrence.algebra
    return (is_log(algebra) or is_expectation(algebra)) and _is_one_matrix(recurrence, model)


def _search(recurrence: Recurrence, model: Model, percent: int) -> Search | None:
    """The search for a band, if it could pay. A user's tuple is not known by its first part."""
    algebra, (_, _, size) = recurrence.algebra, model.steps[0]
    if size < _FEWEST_BANDED_STATES or (algebra.is_tuple and not algebra.rules):
        return None
    return Search(algebra.zero[0].item(), percent) if _is_one_matrix(recurrence, model) else None


def _cut(model: Model, items: int, may_group: bool, one_each: bool = False) -> tuple[Cut, int]:
    """The cut, and the most rows of a group. `one_each` gives a thread one bundle of a matrix."""
    matrices, (_, time, _) = max(model.transition[0][0], model.pattern[0]), model.steps[0]
    terms = items * time * max(math.prod(model.transition[0][2:]), _FEWEST_TERMS)
    tasks = -(-items // items_per_task(items, terms))
    run = items // matrices
    few = -(-min(tasks, THREADS) // matrices)
    groups = may_group and run >= few * _FEWEST_ROWS
    bundle = -(-run // (few if groups or one_each else -(-tasks // matrices)))
    bundles = matrices * -(-run // bundle)
    return Cut(run, bundle, bundles, -(-bundles // tasks)), MOST_ROWS if groups else 1


def _call(
    recipes: list[Recipe], cut: Cut, words: list[int], shapes: Shapes, results: list[Buffer]
) -> Call:
    launch = Launch("recurrence", tuple(recipes), -(-cut.bundles // cut.share), words)
    return call_of(launch, len(shapes), results)


def sequences_at_once(items: int, target: Target) -> int:
    """How many sequences have their states in memory: a group a thread, or all in a loop of JAX."""
    on_kernels = target.platform == "cpu" and has_kernels(target)
    return min(items, THREADS * MOST_ROWS) if on_kernels else items
