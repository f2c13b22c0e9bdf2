"""The entry points for graphs on CPU, which choose their kernels and cut the work into tasks."""

from __future__ import annotations

from collections.abc import Sequence

from contract.backends.cpu.host import unit_for
from contract.backends.cpu.packing.lanes import lanes_within
from contract.backends.cpu.runtime import handler, loading
from contract.backends.cpu.runtime.batches import call_of, has_kernels, items_per_task
from contract.backends.cpu.runtime.launch import Call, Launch, Recipe
from contract.backends.cpu.sparse import correcting, dijkstra, forests, products, searches
from contract.backends.cpu.sparse.pieces import Nest
from contract.backends.cpu.sparse.rows import PREDICTABLE
from contract.backends.llvm.builder import I32
from contract.backends.llvm.operations import obstacle, unsupported
from contract.backends.target import Kernels, Target
from contract.ir.edge_fold import EdgeFold, Side
from contract.ir.program import Buffer
from contract.ir.reducers.base import Reducer
from contract.ir.reducers.edges import WinningEdge
from contract.ir.search import TracedSearch
from contract.ir.tracing import traced

_Shapes = Sequence[tuple[int, ...]]

_TERMS_PER_STEP = 32
"""A step along an edge takes about as long as this many terms of a dense product."""
_PIECE_STEPS, _MOST_PIECES = 1 << 14, 64
"""The fewest vectors of terms in a piece of a product, and the most pieces. Neither depends on the
number of threads, so a sum rounds alike with any."""
_MOST_VECTORS, _MOST_EDGE_LANES = 4, 8


def _over_items(
    recipes: tuple[Recipe, ...], shapes: _Shapes, results: list[Buffer], sizes: list[int]
) -> Call:
    """A call whose words are the items, a task's share, `sizes`, and each argument's run."""
    items = results[0].shape[0]
    share = items_per_task(items, items * sum(sizes) * _TERMS_PER_STEP)
    words = [items, share, *sizes, *(items // shape[0] for shape in shapes)]
    return call_of(Launch("graph", recipes, -(-items // share), words), len(shapes), results)


def search_call(
    search: TracedSearch, shapes: _Shapes, results: list[Buffer], target: Target
) -> Call | None:
    """The call that searches from each source, or None if no kernel can do the arithmetic."""
    if not has_kernels(target) or unsupported(search.times):
        return None
    n, recipes = results[0].shape[1], [Recipe(searches.breadth_first, (search,))]
    if search.dtype.kind != "b":
        most = unit_for(target).vector_bytes // search.dtype.itemsize
        lanes = lanes_within(n, most) if search.is_dense else 1
        recipes = [Recipe(dijkstra.build, (search, lanes)), Recipe(correcting.build, (search,))]
    return _over_items(tuple(recipes), shapes, results, [n, shapes[0][1]])


def forest_call(upwards: bool, shapes: _Shapes, result: Buffer, target: Target) -> Call | None:
    if not has_kernels(target):
        return None
    recipe = Recipe(forests.build, (result.dtype, upwards))
    return _over_items((recipe,), shapes, [result], [result.shape[1]])


def why_no_kernel(reducer: Reducer, target: Target, platform: str = "cpu") -> str | None:
    """Why a fold over edges takes the plain lowering, or None if it runs on kernels."""
    if platform != "cpu":
        return f"there is no sparse kernel for {platform}"
    if target.kernels is Kernels.NONE:
        return "it was asked for"
    return obstacle(reducer) or loading.failure()


def _goes_along_rows(fold: EdgeFold, edges: int) -> bool:
    """True if that pays, if no term depends on its row, and if terms may merge in any order."""
    is_product = {Side.ROW, Side.INDEX}.isdisjoint(fold.inputs) and Side.EDGE not in fold.outputs
    pays = fold.width == 1 and edges > max(PREDICTABLE * fold.shape[0], _MOST_EDGE_LANES)
    return pays and is_product and not isinstance(fold.reducer, WinningEdge)


def edge_fold_call(
    fold: EdgeFold, shapes: _Shapes, used: Sequence[int], results: list[Buffer], target: Target
) -> Call | None:
    """The call of a fold whose adjacency and inputs are the arguments at the positions `used`."""
    if why_no_kernel(fold.reducer, target):
        return None
    reducer, width = traced(fold.reducer), fold.width
    items, edges = results[0].shape[0], shapes[1][1]
    states = [part.dtype for part in reducer.identity]
    widest = max(dtype.itemsize for dtype in (*states, *reducer.dtypes))
    lanes = lanes_within(width, most_lanes := unit_for(target).vector_bytes // widest)
    most = _MOST_VECTORS if len(states) <= 2 else 2
    tiles = -(-width // (lanes * most))
    vectors = -(-width // (lanes * tiles)) if Side.ROW in fold.outputs else 1
    along = min(most_lanes, _MOST_EDGE_LANES) * _goes_along_rows(fold, edges)
    nest = Nest(reducer, fold.inputs, fold.outputs, lanes, vectors, width == 1, along)
    steps = (edges + fold.shape[0]) * -(-width // lanes)
    pieces = max(1, min(steps // _PIECE_STEPS, _MOST_PIECES))

    recipes: tuple[Recipe, ...] = (Recipe(products.onto_edges, (nest,)),)
    if Side.ROW in fold.outputs:
        merge = Recipe(products.merge_slots, (nest._replace(vectors=1),))
        recipes = Recipe(products.onto_rows, (nest,)), merge
        slots = (Buffer((items, 2 * pieces, width), dtype) for dtype in states)
        results = [*results, Buffer((items, 2 * pieces), I32), *slots]
    views = [(i, 0, 0) for i in (*used, *range(len(shapes), len(shapes) + len(results)))]
    words = [pieces, *fold.shape, edges, width, *(items // shapes[i][0] for i in used)]
    tasks = (items * pieces, items)[: len(recipes)]
    launches = [handler.encode_launch(count, [i], views, words) for i, count in enumerate(tasks)]
    return Call(loading.ffi_target(recipes), handler.encode_call(launches, results), results)
