"""Scalar functions as graphs of JAX primitives, comparable by what they compute."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from semiring.high_product import is_mulhi

_COMMUTATIVE = {"add", "mul", "max", "min", "and", "or", "xor", "eq", "ne"}
_MIRRORED = {"lt": "gt", "le": "ge"}
CALLS = {"jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2"}
CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}
LAYOUTS = {"pvary", "reshard"}
_COPIES = LAYOUTS | {"copy", "convert_element_type", "broadcast_in_dim", "reshape", "squeeze"}


@dataclass(frozen=True)
class Node:
    """One operation in the graph. Nodes that compute the same thing in the same way are equal."""

    op: str = field(compare=False)
    dtype: np.dtype = field(compare=False)
    args: tuple[Node, ...] = field(compare=False, repr=False)
    params: dict[str, Any] = field(compare=False)
    digest: bytes = field(repr=False)


Expression = tuple[Node, ...]


def node(op: str, dtype: np.dtype, args: Sequence[Node] = (), **params: Any) -> Node:
    """Make a node in canonical form, so that `a + b` equals `b + a`."""
    if op in _MIRRORED:
        op, args = _MIRRORED[op], args[::-1]
    if op in _COMMUTATIVE:
        args = sorted(args, key=lambda arg: arg.digest)
    text = f"{op} {dtype} {sorted(params.items())}".encode()
    digest = hashlib.blake2b(text + b"".join(arg.digest for arg in args), digest_size=16)
    return Node(op, dtype, tuple(args), params, digest.digest())


def scalar_jaxpr(function: Callable[..., Any], dtypes: Sequence[Any], *, weak: bool = False) -> Any:
    """`function` traced anew on one scalar of each dtype, under standard promotion."""
    # Under a caller's mesh, JAX would add layouts that have nothing to do with the arithmetic.
    # Inside shard_map the mesh stays, since a value that is closed over may vary along it.
    mesh = jax.sharding.get_abstract_mesh()
    mesh = mesh if mesh.manual_axes else jax.sharding.AbstractMesh((), ())
    with jax.numpy_dtype_promotion("standard"), jax.sharding.use_abstract_mesh(mesh):
        scalars = (jax.ShapeDtypeStruct((), dtype, weak_type=weak) for dtype in dtypes)
        # JAX would reuse its trace of a function that it has seen, so it is given a new one.
        return jax.make_jaxpr(lambda *xs: function(*xs))(*scalars)


def trace(function: Callable[..., Any], dtypes: Sequence[np.dtype]) -> Expression:
    """The flattened results of `function` on one scalar of each dtype."""
    closed = scalar_jaxpr(function, dtypes)
    return _inline(closed, [node("input", dtype, index=i) for i, dtype in enumerate(dtypes)])


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Each node under `roots` once, arguments first, without looking below a `stop` node."""
    order: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, expanded = stack.pop()
        if expanded or stop(current):
            order.setdefault(current)
        elif current not in order:
            stack.append((current, True))
            stack.extend((arg, False) for arg in reversed(current.args))
    return list(order)


def inputs_of(roots: Iterable[Node]) -> list[int]:
    """The positions of the arguments that `roots` depend on."""
    return sorted(n.params["index"] for n in walk(roots) if n.op == "input")


def substituted(root: Node, arguments: Mapping[int, Node]) -> Node:
    """`root` with these nodes in place of the arguments at their positions."""
    new: dict[Node, Node] = {}
    for old in walk([root]):
        if old.op == "input":
            new[old] = arguments[old.params["index"]]
        else:
            new[old] = node(old.op, old.dtype, [new[arg] for arg in old.args], **old.params)
    return new[root]


def callee(equation: Any) -> Any:
    """The jaxpr that one of `CALLS` or `CUSTOM_CALLS` runs."""
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def _constant(value: Any, aval: Any) -> Node:
    if isinstance(value, jax.core.Tracer):
        return node("a traced value", aval.dtype, identity=id(value))
    array = np.asarray(value, aval.dtype)
    if array.ndim:
        return node("an array constant", aval.dtype, content=array.tobytes())
    return node("constant", aval.dtype, value=array.item())


def _converts_plainly(source: str, target: str) -> bool:
    """True if NumPy converts between these kinds of dtype as XLA does.

    Such a constant is converted at once. Left as an int64, it would halve a kernel's lanes.
    """
    return source in ("b", target) or (source in "iu" and target in "iuf")


def _inline(program: Any, args: Sequence[Node]) -> Expression:
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.invars, args))
    for var, value in zip(jaxpr.constvars, getattr(program, "consts", ())):
        values[var] = _constant(value, var.aval)

    def read(atom: Any) -> Node:
        return _constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, [read(v) for v in equation.invars])))
    return tuple(read(atom) for atom in jaxpr.outvars)


def _apply(equation: Any, args: list[Node]) -> Sequence[Node]:
    name, params = equation.primitive.name, equation.params
    if is_mulhi(equation):
        name, params = "mulhi", {}
    if name in CALLS or name in CUSTOM_CALLS:
        results = _inline(callee(equation), args)
        if name in CALLS:
            return results
        # The mark keeps a function with a derivative of its own from being taken for a plain one.
        marks = {"reverse_only": True} if name == "custom_vjp_call" else {}
        return [node("custom_derivative", result.dtype, [result], **marks) for result in results]
    dtypes = [var.aval.dtype for var in equation.outvars]
    if any(var.aval.shape for var in (*equation.invars, *equation.outvars)):
        name += " on arrays"
    elif name in _COPIES and args[0].dtype == dtypes[0]:
        return args[:1]
    elif name == "convert_element_type":
        if args[0].op == "constant" and _converts_plainly(args[0].dtype.kind, dtypes[0].kind):
            value = np.asarray(args[0].params["value"], args[0].dtype).astype(dtypes[0])
            return [node("constant", dtypes[0], value=value.item())]
        params = {}
    elif name == "sub" and dtypes[0].kind == "f" and all(arg.op == "constant" for arg in args):
        # The slope of x**2.5 has the exponent 2.5 - 1, which a kernel must see as a constant.
        with np.errstate(all="ignore"):
            left, right = (dtypes[0].type(arg.params["value"]) for arg in args)
            return [node("constant", dtypes[0], value=(left - right).item())]
    params = {key: value for key, value in params.items() if value is not None}
    if len(dtypes) == 1:
        return [node(name, dtypes[0], args, **params)]
    return [node(name, dtype, args, result=i, **params) for i, dtype in enumerate(dtypes)]
