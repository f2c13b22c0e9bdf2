"""The search for an order, held against a replay of its steps and against brute force."""

import collections
import io
import itertools
import json
import math
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import opt_einsum
import pytest

import contract
from contract.errors import PlanError
from contract.order import MinFill, candidates, find_order, paths, progress

ROOT = Path(__file__).resolve().parents[3]
MODELS = ROOT.parent / "shared" / "data" / "models"

Replay = collections.namedtuple("Replay", "cost largest peak")


def replay(network, steps):
    """Check that the steps are a whole order, and total their nanoseconds and elements."""
    inputs, output, sizes = network
    assert isinstance(steps, tuple)
    assert len(steps) == len(inputs) - 1
    total = collections.Counter(itertools.chain(output, *inputs))
    # For each value: its earliest operand, the elements that it holds, and its labels' counts.
    live = {n: (n, 0, collections.Counter(labels)) for n, labels in enumerate(inputs)}
    tenths = largest = peak = held = 0
    for value, (first, second) in enumerate(steps, len(inputs)):
        (earliest, size_a, a), (later, size_b, b) = live.pop(first), live.pop(second)
        assert earliest < later
        both = a + b
        kept = collections.Counter({x: n for x, n in both.items() if n < total[x]})
        elements = math.prod(sizes[x] for x in kept)
        tenths += 3 * math.prod(sizes[x] for x in both) + 5 * elements
        largest, peak = max(largest, elements), max(peak, held + elements)
        held += elements - size_a - size_b
        live[value] = (earliest, elements, kept)
    return Replay(tenths // 10, largest, peak)


def ordered(network, optimize="auto"):
    return replay(network, find_order(*network, optimize))


def every_order(live, value):
    if len(live) == 1:
        yield ()
    for i, j in itertools.combinations(range(len(live)), 2):
        # The result takes its first part's place, which keeps `live` sorted by earliest operand.
        after = [value if k == i else x for k, x in enumerate(live) if k != j]
        for rest in every_order(after, value + 1):
            yield ((live[i], live[j]), *rest)


def random_network(count, seed, largest=9):
    """Scalars, sizes of 1, private labels, labels shared by many, and several components."""
    rng = random.Random(seed)
    labels = rng.randint(2, 3 * count // 2 + 2)
    inputs = [rng.sample(range(labels), rng.randint(0, min(labels, 4))) for _ in range(count)]
    used = sorted(set().union(*inputs))
    output = rng.sample(used, min(len(used), rng.randint(0, 2)))
    sizes = [rng.randint(1, largest) for _ in range(labels)]
    return [tuple(labels) for labels in inputs], tuple(output), sizes


def chain(count, size=4):
    return [(k, k + 1) for k in range(count)], (0, count), [size] * (count + 1)


def grid(rows, columns):
    cells = rows * columns
    across = [(k, k + 1) for k in range(cells) if (k + 1) % columns]
    inputs = across + [(k, k + columns) for k in range(cells - columns)]
    # The order as written must not give the answer away.
    random.Random(0).shuffle(inputs)
    return inputs, (), [2] * cells


class TestAuto:
    def test_one_and_two_operands(self):
        assert find_order([(0, 1)], (0,), [2, 3], "auto") == ()
        assert find_order([(), (0,)], (), [2], "auto") == ((0, 1),)

    @pytest.mark.parametrize("count", [3, 4, 5, 6])
    def test_few_operands_are_optimal(self, count):
        for seed in range(20 if count < 6 else 2):
            network = random_network(count, seed)
            orders = every_order(list(range(count)), count)
            assert ordered(network).cost == min(replay(network, x).cost for x in orders)

    @pytest.mark.parametrize("count", [7, 10, 16, 17, 40])
    def test_never_costs_more_than_left_to_right(self, count):
        for seed in range(12):
            network = random_network(count, seed, largest=4)
            assert ordered(network).cost <= ordered(network, False).cost

    @pytest.mark.parametrize("count", [9, 30])
    def test_matrix_chain_is_near_the_textbook_optimum(self, count):
        rng = random.Random(count)
        sizes = [rng.randint(10, 500) for _ in range(count + 1)]
        best = {(i, i + 1): 0 for i in range(count)}
        for length in range(2, count + 1):
            for i in range(count - length + 1):
                k = i + length
                best[i, k] = min(
                    best[i, j] + best[j, k] + sizes[i] * sizes[k] * (0.3 * sizes[j] + 0.5)
                    for j in range(i + 1, k)
                )
        assert ordered((*chain(count)[:2], sizes)).cost <= 1.02 * best[0, count]

    def test_vector_times_matrices_makes_only_vectors(self):
        inputs = [(0,), *chain(100)[0]]
        expected = ordered((inputs, (100,), [32] * 101), False)
        assert ordered((inputs, (100,), [32] * 101)) == expected
        random.Random(0).shuffle(inputs)
        assert ordered((inputs, (100,), [32] * 101)) == expected

    def test_lattice_is_swept_at_about_its_width(self):
        assert ordered(grid(14, 14)).largest <= 2**15

    def test_large_intermediates_are_not_live_together(self):
        # Twelve triangles, each of which makes one large matrix on its way to a scalar.
        inputs = [(3 * t + k, 3 * t + (k + 1) % 3) for k in range(3) for t in range(12)]
        result = ordered((inputs, (), [100] * 36))
        assert result.largest == 100**2
        assert result.peak < 2 * result.largest

    @pytest.mark.parametrize(
        ("make", "largest"),
        [
            (lambda n: chain(n, size=2), 4),
            (lambda n: ([(k // 2, k + 1) for k in range(n)], (), [2] * (n + 1)), 4),
            (lambda n: grid(3, n // 5), 16),
            (lambda n: ([(0, k + 1) for k in range(n)], (), [2] * (n + 1)), 2),
            (lambda n: ([(0, 1)] * n, (0,), [100, 100]), 100**2),
            (lambda n: ([()] * n, (), []), 1),
        ],
        ids=["chain", "tree", "ladder", "star", "alike", "scalars"],
    )
    def test_ten_thousand_operands(self, make, largest):
        assert ordered(make(10_000)).largest <= largest

    @pytest.mark.parametrize(
        "network",
        [
            (list(itertools.combinations(range(90), 2)), (), [2] * 90),
            (list(itertools.combinations(range(140), 2)), (), [2] * 140),
            ([(k,) for k in range(1100)], tuple(range(1100)), [2] * 1100),
        ],
        ids=["clique", "dense clique", "output beyond floats"],
    )
    def test_hopeless_network_still_gets_an_order(self, network):
        assert ordered(network).largest > 2**64

    def test_same_order_under_another_hash_seed(self):
        network = grid(12, 12)
        script = f"from contract.order import find_order; print(find_order(*{network}, 'auto'))"
        environment = {**os.environ, "PYTHONHASHSEED": "12345"}
        printed = subprocess.check_output(
            [sys.executable, "-c", script], cwd=ROOT, env=environment, text=True
        )
        assert printed.strip() == str(find_order(*network, "auto"))

    @pytest.mark.parametrize(
        "network", [grid(7, 9), *(random_network(9 * n, n, largest=20) for n in range(1, 7))]
    )
    def test_same_order_as_machine_code_and_in_python(self, network, monkeypatch):
        # Python also checks each index, and that each stored integer fits.
        search = MinFill(effort=0.15)
        candidates.native.expect(math.inf)
        compiled = find_order(*network, search)
        assert candidates.native._entry
        monkeypatch.setattr(candidates.native, "_entry", None)
        assert find_order(*network, search) == compiled

    @pytest.mark.parametrize("interpreted", [False, pytest.param(True, marks=pytest.mark.slow)])
    def test_search_that_runs_out_of_room_gives_a_whole_order(self, interpreted, monkeypatch):
        rng = random.Random(0)
        network = [tuple(rng.sample(range(600), 25)) for _ in range(300)], (), [2] * 600
        if interpreted:
            monkeypatch.setitem(vars(candidates.native), "_entry", None)
        assert ordered(network).largest > 2**64

    def test_leaves_the_global_generator_alone(self):
        before = random.getstate()
        find_order(*grid(12, 12), "auto")
        assert random.getstate() == before

    def test_serves_as_an_optimiser_for_opt_einsum(self):
        equation = "ab,bc,cd,de,ea,ac,bd,e,cf->f"
        rng = np.random.default_rng(0)
        operands = [rng.random((3,) * len(term)) for term in equation[:-3].split(",")]
        result = opt_einsum.contract(equation, *operands, optimize=MinFill())
        np.testing.assert_allclose(result, np.einsum(equation, *operands))

    def test_effort_may_be_zero_but_not_negative(self):
        assert ordered(grid(12, 12)).cost < ordered(grid(12, 12), MinFill(effort=0)).cost
        with pytest.raises(PlanError, match="effort"):
            MinFill(effort=-1)


# The largest intermediate, as a power of 2, in the order that sesum 0.4.3 finds by default.
PEER_WIDTHS = {
    "Alchemy_11": 18,
    "CSP_12": 17,
    "DBN_11": 20,
    "Grids_12": 10,
    "ObjectDetection_74": 20.8,
    "Pedigree_13": 15,
    "Promedus_13": 9,
    "Segmentation_11": 15,
    "chimera128_001": 23,
    "ii8a1": 16,
}


@pytest.mark.skipif(not MODELS.is_dir(), reason="the models in ../shared/data are absent")
@pytest.mark.slow
def test_real_models_need_less_memory_than_the_peer():
    excess = []
    for name, width in PEER_WIDTHS.items():
        with np.load(MODELS / f"{name}.npz") as model:
            scopes = [tuple(scope) for scope in json.loads(str(model["scopes"]))]
            network = scopes, (), model["cards"].tolist()
        excess.append(math.log2(ordered(network).largest) - width)
    assert max(excess) <= 2
    assert sum(excess) <= 0


class TestOtherMethods:
    NETWORK = ([(0, 1), (1, 2), (2, 3), (3,)], (0,), [50] * 4)
    FROM_THE_VECTOR = ((2, 3), (1, 4), (0, 5))

    @pytest.mark.parametrize(
        "optimize",
        [
            *(True, np.True_, "AUTO", "Optimal", "dp", "branch-all", "auto-hq"),
            *(opt_einsum.DynamicProgramming(), opt_einsum.BranchBound(), opt_einsum.paths.optimal),
        ],
    )
    def test_searches_find_the_obvious_order(self, optimize):
        assert find_order(*self.NETWORK, optimize) == self.FROM_THE_VECTOR

    @pytest.mark.parametrize("optimize", [False, np.False_, None])
    def test_no_search_is_left_to_right(self, optimize):
        assert find_order(*self.NETWORK, optimize) == ((0, 1), (4, 2), (5, 3))

    @pytest.mark.parametrize("name", ["greedy", "optimal", "dp", "branch-2", "random-greedy"])
    def test_names_cope_with_odd_networks(self, name):
        for count, seed in itertools.product([1, 2, 3, 6], range(8)):
            ordered(random_network(count, seed), name)

    def test_cotengra(self):
        cotengra = pytest.importorskip("cotengra")
        hyper = {"methods": ["greedy"], "max_repeats": 2, "optlib": "random", "parallel": False}
        assert find_order(*self.NETWORK, cotengra.OptimalOptimizer()) == self.FROM_THE_VECTOR
        ordered(grid(3, 3), cotengra.GreedyOptimizer())
        ordered(grid(3, 3), cotengra.HyperOptimizer(**hyper))
        with pytest.raises(PlanError, match="limited to 20 operands"):
            find_order(*chain(21), cotengra.OptimalOptimizer())

    def test_optimiser_may_require_a_memory_limit(self):
        def backwards(inputs, output, size_dict, memory_limit):
            return [(2, 3), (1, 2), (0, 1)]

        assert find_order(*self.NETWORK, backwards) == self.FROM_THE_VECTOR

    @pytest.mark.parametrize(
        ("optimize", "limit"),
        [
            ("OPTIMAL", 10),
            ("branch-all", 10),
            ("branch-2", 20),
            ("dp", 20),
            (opt_einsum.BranchBound(), 10),
            (opt_einsum.DynamicProgramming(), 20),
        ],
    )
    def test_exhaustive_search_is_refused(self, optimize, limit):
        with pytest.raises(PlanError, match=f"to {limit} operands, but there are {limit + 1}"):
            find_order(*chain(limit + 1), optimize)

    @pytest.mark.parametrize(
        ("optimize", "message"),
        [
            ("gredy", '"gredy" is not a known method'),
            (3.5, "3.5 is not understood"),
            (("greedy", 1e6), "max_bytes="),
            (opt_einsum.BranchBound, "Pass an instance"),
            (lambda: None, "is not an optimiser"),
            (lambda *_: None, "returned None"),
            (lambda *_: [(0, 9)], r"<lambda>: step 0 .* position 9"),
        ],
    )
    def test_bad_argument(self, optimize, message):
        with pytest.raises(PlanError, match=message):
            find_order(*self.NETWORK, optimize)


class TestExplicitPath:
    @pytest.mark.parametrize(
        ("path", "steps"),
        [
            ([(2, 3), (0, 1), (0, 1)], ((2, 3), (0, 1), (5, 4))),
            (["einsum_path", [3, 2], [2, 1], [1, 0]], ((2, 3), (1, 4), (0, 5))),
            (((3, 1, 0, 2),), ((0, 1), (4, 2), (5, 3))),
            ([(0,), (0, 3), (0, 1, 2)], ((0, 1), (4, 2), (5, 3))),
            ([np.array([0, 3]), (0, 1), (0, 1), (0,)], ((0, 3), (1, 2), (4, 5))),
        ],
    )
    def test_is_followed(self, path, steps):
        assert find_order(*chain(4), path) == steps

    @pytest.mark.parametrize("path", [[], [(0,)], ["einsum_path", (0,)]])
    def test_one_operand(self, path):
        assert find_order(*chain(1), path) == ()

    def test_from_numpy(self):
        operands = [np.ones((9, 9)), np.ones((9, 9)), np.ones(9)]
        path, _ = np.einsum_path("ab,bc,c->a", *operands)
        assert find_order([(0, 1), (1, 2), (2,)], (0,), [9] * 3, path) == ((1, 2), (0, 3))

    @pytest.mark.parametrize(
        ("path", "message"),
        [
            ([(0, 1), (0, 2)], r"step 1 of the path, \(0, 2\), names position 2, .* 0 to 1"),
            ([(0, 1), (0, 1), (0, 1)], r"step 2 .* 0 to 0"),
            ([(-1, 0), (0, 1)], "step 0 .* position -1"),
            ([(1, 1), (0, 1)], "step 0 .* position 1 twice"),
            ([(0, 1), ()], "step 1 .* is empty"),
            ([(0, 1.0)], "step 0 .* integer positions"),
            ([(False, True)], "step 0 .* integer positions"),
            ([0, 1], "step 0 .* integer positions"),
            (["01", "01"], "step 0 .* integer positions"),
            ([(0, 1)], "ends after step 0, which leaves 2 values"),
            ([], "has no steps, which leaves 3 values"),
        ],
    )
    def test_fault_is_named(self, path, message):
        with pytest.raises(PlanError, match=message):
            find_order(*chain(3), path)


class TestStoredPath:
    EQUATION = "ab,bc,cd,de,ea,acx,bd,e,cf->f"
    # Users keep paths in files, so this one must always mean these steps.
    STORED = "[[4, 7], [0, 4], [5, 6], [1, 2], [0, 1], [0, 2], [0, 1], [0, 1]]"

    def operands(self):
        rng = np.random.default_rng(0)
        return [rng.random((3,) * len(term), np.float32) for term in self.EQUATION[:-3].split(",")]

    def test_stored_path_keeps_its_meaning(self):
        plan = contract.plan(self.EQUATION, *self.operands(), optimize=json.loads(self.STORED))
        assert json.dumps(plan.path) == self.STORED
        # The first step sums x out of operand 5, which makes value 9.
        pairs = [(4, 7), (0, 9), (11, 10), (2, 3), (1, 6), (8, 13), (12, 14), (16, 15)]
        steps = plan.schedule.contraction.steps
        assert [set(step.sources) for step in steps] == [{5}, *map(set, pairs)]

    @pytest.mark.parametrize("optimize", ["auto", "greedy", False])
    def test_gives_the_same_plan_here_and_the_same_value_in_opt_einsum(self, optimize):
        operands = self.operands()
        plan = contract.plan(self.EQUATION, *operands, optimize=optimize)
        path = json.loads(json.dumps(plan.path))
        assert contract.plan(self.EQUATION, *operands, optimize=path).steps == plan.steps
        theirs = opt_einsum.contract(self.EQUATION, *operands, optimize=path)
        np.testing.assert_allclose(theirs, np.einsum(self.EQUATION, *operands), rtol=1e-5)

    def test_one_operand(self):
        assert contract.plan("ij->i", np.ones((2, 2))).path == [(0,)]

    def test_thirty_thousand_operands(self):
        rng, live, steps = random.Random(0), list(range(30_000)), []
        while len(live) > 1:
            steps.append(tuple(live.pop(rng.randrange(len(live))) for _ in range(2)))
            live.append(29_999 + len(steps))
        again = find_order(*chain(30_000), paths.path_from_steps(steps, 30_000))
        assert list(map(set, again)) == list(map(set, steps))


def largest_with_outer(network, outer, steps):
    """The most elements in a value, if outer labels stay until it has no other summed label."""
    inputs, output, sizes = network
    total = collections.Counter(itertools.chain(output, *inputs))
    live, largest = dict(enumerate(map(collections.Counter, inputs))), 0
    for value, (first, second) in enumerate(steps, len(inputs)):
        both = live.pop(first) + live.pop(second)
        held = {x for x, n in both.items() if n < total[x]}
        waiting = held | (both.keys() & outer)
        largest = max(largest, math.prod(sizes[x] for x in waiting))
        kept = waiting if held - outer - set(output) else held
        live[value] = collections.Counter({x: both[x] for x in kept})
    assert len(live) == 1
    return largest


class TestOuter:
    @pytest.mark.parametrize("optimize", ["auto", "greedy"])
    def test_inner_labels_go_first(self, optimize):
        # Every third row of the grid is outer. Each strip between two of them must keep both.
        network, outer = grid(31, 3), {x for x in range(93) if x // 3 % 3 == 0}
        assert largest_with_outer(network, outer, find_order(*network, optimize, outer)) <= 2**10
        assert largest_with_outer(network, outer, find_order(*network, False, outer)) > 2**30

    def test_any_network_gets_a_whole_order(self):
        for count, seed in itertools.product([1, 2, 3, 9, 30], range(8)):
            network = random_network(count, seed, largest=3)
            outer = set(range(0, len(network[2]), 2)) - set(network[1])
            replay(network, find_order(*network, "auto", outer))

    def test_path_is_followed(self):
        assert find_order(*chain(3), [(1, 2), (0, 1)], {2}) == ((1, 2), (0, 3))


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.written.set()


class TestProgress:
    def test_line_is_erased_when_the_search_is_interrupted(self, monkeypatch):
        terminal = Terminal()
        monkeypatch.setattr(sys, "stderr", terminal)
        monkeypatch.setattr(progress, "QUIET_SECONDS", 0)

        def interrupted(*_):
            assert terminal.written.wait(60)
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            find_order(*chain(5), interrupted)
        text = terminal.getvalue()
        assert text.startswith("\rOrdering 5 operands")
        assert text.endswith("  \r")
        assert "\n" not in text
        assert "order progress" not in [thread.name for thread in threading.enumerate()]

    @pytest.mark.parametrize(("stream", "quiet"), [(io.StringIO, 0), (Terminal, 600)])
    def test_silent_in_a_log_or_when_quick(self, monkeypatch, stream, quiet):
        monkeypatch.setattr(sys, "stderr", stream())
        monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
        find_order(*grid(8, 8), "auto")
        assert sys.stderr.getvalue() == ""
