"""What a plan says, and what the compiled program does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from meshing import SOFT, collective_names, collectives, compiled, held, lies, mesh_of, put

import contract
import shard

pytestmark = pytest.mark.cpu_only

CHAIN = "ij,jk,kl->il"


def shaped(*shapes):
    return [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]


def in_place(planned, *shapes):
    """The compiled program, for operands that lie as the plan wants them."""
    operands = [
        jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(planned.mesh, spec))
        for shape, spec in zip(shapes, planned.operand_specs)
    ]
    return compiled(planned.__call__, *operands)


@pytest.mark.parametrize(
    ("ring", "scatter", "said", "run"),
    [
        ("plus_times", None, "psum", ["all-reduce"]),
        ("max_plus", None, "pmax", ["all-reduce"]),
        ("min_plus", None, "pmin", ["all-reduce"]),
        ("log", None, "pmax and psum", ["all-reduce", "all-reduce"]),
        (SOFT, None, "all_gather and a fold", ["all-gather"]),
        ("plus_times", "i", "psum_scatter", ["reduce-scatter"]),
        ("max_plus", "l", "all_to_all and a fold", ["all-to-all"]),
        ("log", "i", "all_to_all and a fold", ["all-to-all"]),
        (SOFT, "i", "all_to_all and a fold", ["all-to-all"]),
    ],
)
def test_two_summed_labels_take_one_phase_of_collectives(ring, scatter, said, run):
    mesh = mesh_of(2, 2, 2, kinds="auto" if scatter else "explicit")
    shapes = (16, 6), (6, 10), (10, 4)
    options = {"mesh": mesh, "partition": {"i": "x", "j": "y", "k": "z"}, "scatter": scatter}
    planned = shard.plan(CHAIN, *shaped(*shapes), semiring=ring, **options)
    program = in_place(planned, *shapes)
    assert planned.collective == said
    assert collective_names(program) == run
    # Only partial results of 8 x 4 travel, and the gather brings one from each of 4 devices.
    assert all(
        size <= 32 * (4 if name == "all-gather" else 1) for name, size in collectives(program)
    )
    spec = {None: ["x"], "i": [("x", "y", "z")], "l": ["x", ("y", "z")]}[scatter]
    assert program.output_shardings.is_equivalent_to(NamedSharding(mesh, PartitionSpec(*spec)), 2)


@pytest.mark.parametrize("kinds", ["auto", "explicit"])
def test_operands_cut_on_output_labels_stay_where_they_are(kinds):
    mesh = mesh_of(2, 4, kinds=kinds)
    a, b = put(np.ones((8, 6), "f"), mesh, "y"), put(np.ones((6, 4), "f"), mesh, None, "x")
    planned = shard.plan("ij,jk->ik", a, b, semiring="log")
    assert planned.partition == {"i": ("y",), "k": ("x",)}
    assert planned.collective is None
    assert collectives(compiled(planned.__call__, a, b)) == []
    assert lies(planned(a, b), mesh, "y", "x")


def test_explicit_cuts_are_followed_under_jit():
    mesh = mesh_of(2, 4, kinds="explicit")
    a, b = put(np.ones((64, 8), "f"), mesh, None, ("y", "x")), put(np.ones((8, 64), "f"), mesh)
    program = compiled(lambda a, b: shard.einsum("ij,jk->ik", a, b, semiring="max_plus"), a, b)
    assert collectives(program) == [("all-reduce", 64 * 64)]


def test_where_operands_disagree_the_larger_one_stays():
    mesh = mesh_of(4)
    a, b = put(np.ones((4, 8), "f"), mesh, "x"), put(np.ones((8, 16), "f"), mesh, "x")
    assert shard.plan("ij,jk->ik", a, b).partition == {"j": ("x",)}


def test_the_cheapest_cut():
    def cut(equation, *shapes, mesh=(8,), scatter=None):
        planned = shard.plan(equation, *shaped(*shapes), mesh=mesh_of(*mesh), scatter=scatter)
        return planned.partition

    assert cut("ij,jk->ik", (4096, 64), (64, 64)) == {"i": ("x",)}
    assert cut("ij,jk->ik", (16, 1 << 16), (1 << 16, 16)) == {"j": ("x",)}
    assert cut("ij,jk->ik", (1001, 1000), (1000, 1000)) == {"k": ("x",)}
    assert cut("bij,bjk->bik", (64, 64, 64), (64, 64, 64)) == {"b": ("x",)}
    assert set(cut("ij,jk->ik", (8192, 512), (512, 8192), mesh=(2, 4))) == {"i", "k"}
    assert cut("ij,jk->ik", (4096, 64), (64, 64), scatter="k") == {"k": ("x",)}


def test_a_device_holds_under_a_quarter_of_a_large_product():
    shapes = (8192, 512), (512, 8192)
    planned = shard.plan("ij,jk->ik", *shaped(*shapes), semiring="max_plus", mesh=mesh_of(2, 4))
    alone = compiled(lambda a, b: contract.matmul(a, b, semiring="max_plus"), *shaped(*shapes))
    each = held(in_place(planned, *shapes))
    assert each <= held(alone) / 4
    assert planned.bytes_per_device == pytest.approx(each, rel=0.05)


def test_a_large_generic_result_is_not_held_once_for_each_device():
    shapes = (1024, 8), (8, 1024)
    planned = shard.plan("ij,jk->ik", *shaped(*shapes), semiring=SOFT, partition={"j": "x"})
    assert held(in_place(planned, *shapes)) <= planned.bytes_per_device * 1.05 < 4.5 * 4 * 1024**2


@pytest.mark.slow
@pytest.mark.parametrize("ring", ["plus_times", "max_plus", "log", SOFT])
@pytest.mark.parametrize(
    ("n", "depth", "options"),
    [
        (512, 64, {"partition": {"j": "x"}}),
        (512, 64, {"partition": {"j": "x"}, "scatter": "i"}),
        (511, 64, {"partition": {"i": "x"}}),
        (64, 4097, {"partition": {"j": "x"}}),
    ],
)
def test_the_compiled_program_keeps_within_max_bytes(ring, n, depth, options):
    shapes, options = ((n, depth), (depth, n)), {"semiring": ring, "mesh": mesh_of(4), **options}
    limit = shard.plan("ij,jk->ik", *shaped(*shapes), max_bytes=10**9, **options).peak_bytes
    planned = shard.plan("ij,jk->ik", *shaped(*shapes), max_bytes=limit, **options)
    assert in_place(planned, *shapes).memory_analysis().temp_size_in_bytes <= limit


def test_max_bytes_counts_the_collective():
    operands = "ij,jk->ik", *shaped((128, 4096), (4096, 128))
    options = {"semiring": "max_plus", "mesh": mesh_of(4)}
    assert shard.plan(*operands, **options).partition == {"j": ("x",)}
    options["max_bytes"] = 4 * 128**2
    assert shard.plan(*operands, **options).collective is None
    with pytest.raises(contract.PlanError, match=r"the collective needs 131.*kB"):
        shard.plan(*operands, partition={"j": "x"}, **options)


def test_a_plan_shows_labels_the_collective_and_bytes():
    options = {"semiring": "log", "mesh": mesh_of(2, 4), "partition": {"i": "x", "j": "y"}}
    planned = shard.plan("ij,jk->ik", *shaped((7, 8), (8, 3)), **options)
    assert planned.labels == {
        "i": ("parallel", 7, ("x",), 4),
        "j": ("reduction", 8, ("y",), 2),
        "k": ("parallel", 3, (), 3),
    }
    assert planned.operations == 4 * 3 * 3
    for shown in str(planned), planned._repr_html_():
        for fact in "pmax and psum over y", "Bytes per device", "reduction", "does not divide by 2":
            assert fact in shown
    with pytest.raises(ValueError, match=r"operand 1 has shape \(8, 4\)"):
        planned(np.ones((7, 8)), np.ones((8, 4)))
    np.testing.assert_allclose(
        planned(np.ones((7, 8), int), np.ones((8, 3), int)), 2 + np.log(8), 1e-6
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": {"q": "x"}}, '"q", which is not a label'),
        ({"partition": {"i": "w"}}, '"w", which is not a free axis'),
        ({"partition": {"i": "x", "j": "x"}}, 'axis "x" twice'),
        ({"partition": {"i": ["y", "y"]}}, 'axis "y" twice'),
        ({"partition": "x"}, "must map labels to mesh axes"),
        ({"partition": {"i": {"x"}}}, "must map labels to mesh axes"),
        ({"scatter": "q"}, '"q", which is not a label'),
        ({"scatter": "j"}, '"j", which is summed'),
        ({"scatter": ["i"]}, "one output label"),
        ({"scatter": "k", "partition": {"i": ("x", "y")}}, "no mesh axis to cut it"),
    ],
)
def test_a_bad_partition_is_a_plan_error(options, message):
    with pytest.raises(contract.PlanError, match=f'einsum "ij,jk->ik": .*{message}'):
        shard.plan("ij,jk->ik", *shaped((8, 8), (8, 8)), mesh=mesh_of(2, 4), **options)


def test_other_refusals():
    with pytest.raises(TypeError, match="mesh= must be a mesh"):
        shard.einsum("i->", [1, 2], mesh=(2, 4))
    with pytest.raises(ValueError, match="top_k or a semiring whose add is max or min"):
        shard.decode("i->", [1, 2], semiring="log")


def test_a_repeated_eager_call_does_not_compile_again(caplog):
    def calls(x):
        shard.einsum("ij->i", x, semiring="max_plus", mesh=mesh_of(2, 4), partition={"j": ["y"]})
        shard.decode("ij->i", x, semiring="max_plus")
        shard.reduce(x, "std", 0)

    first, second = jnp.ones((6, 24)), jnp.zeros((6, 24))
    with jax.log_compiles():
        calls(first)
        assert "semiring_call" in caplog.text
        caplog.clear()
        calls(second)
    assert not caplog.text
