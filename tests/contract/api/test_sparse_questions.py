"""Marginals, samples, tiles and `map_reduce` of sparse operands, against a list of all terms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import contract
import semiring
from contract import PlanError, decode, einsum, map_reduce, marginals, sample, sparse

slow, INF = pytest.mark.slow, np.inf
SIZES = {"i": 4, "j": 4, "l": 4, "k": 3, "b": 2, "u": 1, "w": 19}


def operands_of(equation, seed=0):
    """Capitals mark a sparse operand. It has repeated entries, and padding that holds NaN."""
    random, operands = np.random.default_rng(seed), []
    for term in equation.split("->")[0].split(","):
        shape = tuple(SIZES[k] for k in term.lower())
        if term.islower():
            operands.append(random.random(shape, np.float32))
            continue
        rows, columns = (random.integers(0, n, 9) for n in shape[-2:])
        values = random.random((*shape[:-2], 9), np.float32)
        rows[3], values[..., 3], rows[4], columns[4] = shape[-2], np.nan, rows[5], columns[5]
        operands.append(sparse(values, rows, columns, shape[-2:]))
    return equation.lower(), *operands


def entries(x, at):
    """The place and the value of each entry that an operand stores at these indices."""
    if isinstance(x, np.ndarray):
        return [(at, float(x[at]))]
    edges = np.flatnonzero((np.asarray(x.rows) == at[-2]) & (np.asarray(x.columns) == at[-1]))
    return [((*at[:-2], e), float(x.values[(*at[:-2], e)])) for e in edges]


def terms_of(equation, *operands):
    """For each term, the index of each label, and the places and values of its factors."""
    inputs = equation.split("->")[0].split(",")
    labels = list(dict.fromkeys("".join(inputs)))
    for indices in np.ndindex(*map(SIZES.get, labels)):
        at = dict(zip(labels, indices))
        choices = (entries(x, tuple(map(at.get, own))) for x, own in zip(operands, inputs))
        for factors in itertools.product(*choices):
            yield at, *zip(*factors)


def expected_marginals(add, multiply, zero, equation, *operands):
    found = [np.full(getattr(x, "values", x).shape, zero) for x in operands]
    by_label = {k: np.full(SIZES[k], zero) for k in equation if k in SIZES}
    for at, places, values in terms_of(equation, *operands):
        for array, place in *zip(found, places), *((by_label[k], at[k]) for k in at):
            array[place] = add(array[place], multiply(values))
    return found, by_label


def close(found, expected):
    jax.tree.map(lambda *xs: np.testing.assert_allclose(*xs, 2e-5, 1e-6), found, expected)


def quick_first(*equations):
    return [pytest.param(x, marks=[slow] * bool(i)) for i, x in enumerate(equations)]


@pytest.mark.parametrize(
    "equation",
    quick_first(
        *("iw,IJ,jw->", "IJ->", "II,i->", "IIJ,j->i", "IJ,jk->ik", "BIJ,bjk,ik->b", "IJ,ijk->k"),
        *("IJ,JL,l,i->", "IJ,JL->il", "UJ,jk->u", "IJ,k->ij"),
    ),
)
@pytest.mark.default_backend
def test_marginals_have_the_shape_of_what_is_stored(equation):
    given = operands_of(equation)
    stored, by_label = expected_marginals(np.logaddexp, sum, -INF, *given)
    close(list(marginals(*given, semiring="log")), stored)
    close(marginals(*given, semiring="log", of=list(by_label)), by_label)


@slow
def test_marginals_in_other_semirings_and_their_gradients(kernels_or_plain):
    equation, x, a, y = given = operands_of("iw,IJ,jw->")
    for name, rules in {"min_plus": (min, sum, INF), "plus_times": (np.add, np.prod, 0.0)}.items():
        close(list(marginals(*given, semiring=name)), expected_marginals(*rules, *given)[0])

    def of_edge(x, name):
        return marginals(equation, x, a, y, semiring=name)[1][0]

    terms, row = x[a.rows[0]] + y[a.columns[0]], np.eye(4)[a.rows[0], :, None]
    close(jax.grad(of_edge)(x, "log"), row * jax.nn.softmax(terms))
    close(jax.grad(of_edge)(x, "max_plus"), row * (terms == terms.max()))


@slow
def test_the_marginal_of_an_edge_keeps_its_small_terms(kernels_or_plain):
    faint = np.full((2, 100_003), -17, np.float32)
    faint[:, 0] = 0
    found = marginals("ik,ij,jk->", faint, sparse(0.0, [0], [1], (2, 2)), 0 * faint, semiring="log")
    assert abs(found[1][0] - np.log1p(100_002 * np.exp(-17))) <= 64 * 2.0**-23


@slow
@pytest.mark.default_backend
def test_marginals_keep_the_order_of_a_mul_that_does_not_commute():
    """An element is a map t -> a * t + b, and mul composes two."""
    affine = semiring.Semiring(
        "affine",
        add=lambda p, q: (jnp.maximum(p[0], q[0]), jnp.maximum(p[1], q[1])),
        mul=lambda p, q: (p[0] * q[0], jnp.maximum(p[0] * q[1], p[1] * (q[0] > 0))),
        zero=(0.0, 0.0),
        one=(1.0, 0.0),
    )
    equation, x, a, y = operands_of("ik,IJ,jk->")
    a = a.with_values(np.nan_to_num(a.values))
    (_, found, _) = marginals(
        equation, (x, x / 2), a.with_values((a.values, a.values)), (y, 3 * y), semiring=affine
    )
    x, v, y = x[np.minimum(a.rows, 3)], a.values[:, None], y[np.minimum(a.columns, 3)]
    expected = x * v * y, np.maximum(x / 2, np.maximum(x * v, x * v * 3 * y))
    close(found, tuple(each.max(1) * (np.asarray(a.rows) < 4) for each in expected))


@slow
@pytest.mark.default_backend
def test_a_band_beside_a_sparse_operand():
    _, a, x = operands_of("IJ,l->")
    band = contract.banded(np.float32([[0, 1, 2, 3], [4, 5, 6, 7]]) / 8, (0, 1))
    given = "ij,jl,l->", a, np.asarray(band.todense(-INF)), x
    of_a, of_band, of_x = expected_marginals(np.logaddexp, sum, -INF, *given)[0]
    expected = of_a, np.array([np.diag(of_band), np.r_[-INF, np.diag(of_band, 1)]]), of_x
    close(marginals("ij,jl,l->", a, band, x, semiring="log"), expected)
    draws = sample(jax.random.key(0), "ij,jl,l->", a, band, x, semiring="log", shape=4000)
    shares = np.histogram2d(draws["j"], draws["l"], [range(5)] * 2)[0] / 4000
    np.testing.assert_allclose(shares, jax.nn.softmax(of_band, axis=None), atol=0.025)


@pytest.mark.parametrize("equation", quick_first("i,IJ,j->", "BIJ,jk->ib", "II,IJ->", "IJ,ijk->k"))
@pytest.mark.default_backend
def test_samples_follow_the_terms(equation):
    given, count = operands_of(equation), 4000
    output = given[0].split("->")[1]
    draws = sample(jax.random.key(0), *given, semiring="plus_times", shape=count)
    weights = np.zeros([SIZES[k] for k in (*output, *draws)])
    for at, _, values in terms_of(*given):
        weights[tuple(at[k] for k in (*output, *draws))] += np.prod(values)
    for at in np.ndindex(weights.shape[: len(output)]):
        own, found = (
            tuple(np.asarray(x)[:, *at] for x in draws.values()),
            np.zeros_like(weights[at]),
        )
        if not weights[at].any():
            assert (np.array(own) == -1).all()
            continue
        np.add.at(found, own, 1 / count)
        assert not found[weights[at] == 0].any()
        np.testing.assert_allclose(found, weights[at] / weights[at].sum(), atol=0.03)


@slow
@pytest.mark.default_backend
@pytest.mark.parametrize("tile", [{"w": 8}, {"i": 2, "j": 3}])
def test_tiles_change_no_answer(tile):
    equation, x, a, y = given = operands_of("iw,IJ,jw->")

    def answers(**options):
        def total(values, x):
            return einsum(equation, x, a.with_values(values), y, semiring="log", **options)

        return (
            jax.jit(jax.value_and_grad(total, (0, 1)))(a.values, x),
            decode(*given, semiring="max_plus", **options),
            marginals(*given, semiring="max_plus", **options),
        )

    close(answers(tile=tile), answers())
    draws = sample(jax.random.key(0), *given, semiring="log", shape=50, tile=tile)
    edges = set(zip(a.rows.tolist(), a.columns.tolist()))
    assert set(zip(draws["i"].tolist(), draws["j"].tolist())) <= edges


def table_of(labels, equation, *operands):
    """The log of the sum of the terms for each index of these labels."""
    table = np.full([SIZES[k] for k in labels], -INF)
    for at, _, values in terms_of(equation, *operands):
        place = tuple(map(at.get, labels))
        table[place] = np.logaddexp(table[place], sum(values))
    return table


@pytest.mark.parametrize(
    ("equation", "outer", "tile"),
    [
        ("i,IJ,j->", "j", None),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("IJ,jk->i", "j", None),
                ("IJ->", "ij", None),
                ("BIJ,ijk->k", "bi", None),
                ("II,UI->", "iu", None),
                ("IJ,JL,lk->k", "i", None),
                ("IJ,JL,lk->k", "il", {"i": 2, "j": 2}),
            ]
        ),
    ],
)
@pytest.mark.default_backend
def test_marginal_map_adds_repeated_entries_first(equation, outer, tile):
    given, output = operands_of(equation), equation.split("->")[1]
    table = table_of(output + outer, *given)
    best = table.max(tuple(range(len(output), table.ndim)))
    options = {"semiring": "log", "outer": ("max_plus", outer), "tile": tile}
    value, winner = decode(*given, **options)
    close((value, einsum(*given, **options)), (best, best))
    assert set(winner) == set(outer) and all(
        ((x < 0) == (best == -INF)).all() for x in winner.values()
    )
    scores = table[(*np.indices(best.shape), *map(winner.get, outer))]
    close(scores, best)


@slow
def test_the_gradient_of_marginal_map_is_shared_by_repeated_entries():
    a = sparse(np.log(np.float32([1, 3.5, 3, 2])), [0, 0, 0, 1], [0, 1, 0, 1], (2, 2))

    def best(values):
        return einsum("ij->", a.with_values(values), semiring="log", outer=("max_plus", "ij"))

    close(jax.value_and_grad(best)(a.values), (np.log(4), np.float32([0.25, 0, 0.75, 0])))


@slow
@pytest.mark.default_backend
@pytest.mark.parametrize(("equation", "tile"), [("IJ,j->i", None), ("ik,IJ,JL->k", {"j": 2})])
def test_the_k_best_terms(equation, tile):
    given, output, ring = operands_of(equation), equation[-1], semiring.top_k("max_plus", 3)
    values, winners = decode(*given, semiring=ring, tile=tile)
    for place in range(SIZES[output]):
        terms = [(sum(x), at) for at, _, x in terms_of(*given) if at[output] == place]
        terms = [
            *sorted(terms, key=lambda term: -term[0]),
            *[(-INF, dict.fromkeys(winners, -1))] * 3,
        ]
        for rank, (value, at) in enumerate(terms[:3]):
            close(values[rank][place], value)
            assert all(x[rank, place] == at[k] for k, x in winners.items())


@slow
@pytest.mark.default_backend
def test_the_k_best_terms_have_the_rules_of_edges_and_the_limit_on_memory():
    a, ring = sparse([1.0, 2.0, 3.0], [0, 1, 1], [0, 1, 1], (2, 2)), semiring.top_k("max_plus", 2)

    def second(values):
        return decode("ij,j->i", a.with_values(values), [np.nan, 0], semiring=ring)[0][1][1]

    found, winners = decode("ij,j->i", a, [np.nan, 0], semiring=ring)
    np.testing.assert_array_equal(found, [[np.nan, 3], [np.nan, 2]])
    assert winners["j"].tolist() == [[-1, 1], [-1, 1]]
    assert jax.grad(second)(jnp.asarray(a.values)).tolist() == [0, 1, 0]
    large = "ij->i", sparse(1.0, [0], [0], (10**6, 10**6))
    assert "decode makes operand 0 dense" in str(contract.plan(*large, semiring=ring))
    with pytest.raises(PlanError, match="decode needs"):
        decode(*large, semiring=ring)


@slow
def test_max_bytes_cuts_the_columns():
    random = np.random.default_rng(0)
    rows, columns = random.integers(0, 3000, (2, 9000))
    a, x = sparse(1.0, rows, columns, (3000, 3000)), random.random((3000, 256), np.float32)
    given, limit = ("ik,ij,jk->k", x, a, x), 1_000_000
    plan = contract.plan(*given, semiring="min_plus", max_bytes=limit)
    assert list(plan.tile) == ["k"] and plan.peak_bytes <= limit
    compiled = jax.jit(plan).lower(x, a, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= limit
    close(compiled(x, a, x), (x[rows] + 1 + x[columns]).min(0))
    with pytest.raises(PlanError, match="Raise max_bytes"):
        einsum(*given, semiring="min_plus", max_bytes=1000)


@pytest.mark.parametrize("equation", quick_first("IJ,jk->ik", "jk,IJ->i", "IJ->j", "IJ,ik->ij"))
@pytest.mark.default_backend
def test_map_reduce_visits_the_stored_entries(equation):
    given, scale = operands_of(equation), jnp.float32(2)
    output = given[0].split("->")[1]

    def gap(p, q=0.5):
        return scale * (p - 3 * q) ** 2

    least, total = (np.full([SIZES[k] for k in output], x) for x in (INF, 0.0))
    best = {}
    for at, _, values in terms_of(*given):
        place, term = tuple(map(at.get, output)), 2 * (values[0] - 3 * (*values, 0.5)[1]) ** 2
        total[place] += term
        if term < least[place]:
            least[place], best[place] = term, at
    close(map_reduce(*given, map=gap, reduce=jnp.add, identity=0), total)
    found, winner = map_reduce(*given, map=gap, reduce=jnp.minimum, identity=INF, return_index=True)
    close(found, least)
    for label, place in itertools.product(winner, np.ndindex(least.shape)):
        assert winner[label][place] == best.get(place, {label: -1})[label]


@slow
def test_the_gradient_of_a_map_over_edges(kernels_or_plain):
    equation, a, x = operands_of("IJ,jk->ik")
    is_edge = np.asarray(a.rows) < 4

    def ours(values, x, scale):
        own = {"map": lambda p, q: jnp.sin(scale * p * q), "reduce": jnp.add, "identity": 0}
        return map_reduce(equation, a.with_values(values), x, **own).sum()

    def by_edges(values, x, scale):
        return jnp.sin(scale * values[is_edge, None] * x[a.columns[is_edge]]).sum()

    close(
        *(
            jax.grad(f, (0, 1, 2))(jnp.asarray(a.values), jnp.asarray(x), 2.0)
            for f in (ours, by_edges)
        )
    )
