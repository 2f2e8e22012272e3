"""The betting bound holds as often as it promises, is tight, and refuses what it cannot certify."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy import optimize, stats

import wcgibbs as wg
from tests.balls.oracles import KINDS, expected
from tests.oracle import close, numpy_worst_case
from wcgibbs._generalization.betting import _GRID, _tangents

BETA = stats.beta(1, 6).ppf((np.arange(20_000) + 0.5) / 20_000)
SAMPLES = np.random.default_rng(0).beta(1, 6, (40, 2000))
LOSSES = SAMPLES[0]
exhaustive = pytest.mark.exhaustive


def bet(losses, gamma=0.1, **options):
    return wg.bounds.betting(losses, gamma, **{"low": 0, "high": 1, **options})


def coin(rate, gamma=0.1):
    return numpy_worst_case([1, 0], gamma, [rate, 1 - rate])[0]


@pytest.mark.parametrize(
    ("name", "gamma", "anytime", "factor"),
    [
        ("KL", 0, False, 1.06),
        ("KL", 0.1, False, 1.06),
        pytest.param("KL", 0.1, True, 1.1, marks=exhaustive),
        pytest.param("ChiSquare", 0.1, False, 1.06, marks=exhaustive),
        pytest.param("CVaR", 0.1, False, 1.06, marks=exhaustive),
        pytest.param("CVaR", np.log(10), True, 1.1, marks=exhaustive),
    ],
)
def test_it_holds_and_is_tight_on_smooth_losses(name, gamma, anytime, factor):
    truth, ball = expected(name, BETA, np.ones(len(BETA)), gamma or 1e-12)[0], KINDS[name].make(1)
    bounds = np.array([bet(x, gamma, ball=ball, anytime=anytime) for x in SAMPLES])
    assert (bounds >= truth).mean() >= 0.9
    assert bounds.mean() < factor * truth


def test_no_error_gives_nearly_the_least_bound_that_is_valid():
    """Any lower bound would fail more than 5% of the time at the error rate `least`."""
    least, of_the_band = 1 - np.array([0.05, 0.025]) ** (1 / 2000)
    assert least < bet(np.zeros(2000), 0) < of_the_band
    assert coin(least) < bet(np.zeros(2000)) < 1.1 * coin(least)


def test_the_ends_of_the_range_and_of_gamma():
    assert bet(np.ones(2000)) == bet(LOSSES, np.inf) == bet(LOSSES, 50) == 1
    close(bet(8 * LOSSES - 3, low=-3, high=5), 8 * bet(LOSSES) - 3, 1e-4)
    assert bet(LOSSES, level=0.5) < bet(LOSSES) < bet(LOSSES, level=1 - 1e-12) < 0.3


def test_no_order_takes_it_below_the_normal_approximation():
    floor = LOSSES.mean() + stats.norm.ppf(0.95) * stats.sem(LOSSES, ddof=0)
    orders = [np.sort(LOSSES), *np.random.default_rng(0).permuted(np.tile(LOSSES, (30, 1)), axis=1)]
    assert all(floor < bet(losses, 0) < 1.03 * floor for losses in orders)


def test_rows_of_weight_zero_and_the_unit_of_weight_change_nothing():
    weights = np.tile([0, 3e60, 3e60], 1000)[:2040]
    losses = np.full(2040, np.nan)
    losses[weights > 0] = LOSSES[:1360]
    close(bet(losses, weights=weights, max_weight=3e60), bet(LOSSES[:1360]), 1e-6)


def test_weights_that_rise_with_the_loss():
    truth = numpy_worst_case(BETA, 0.1, (0.2 + BETA) / (0.2 + BETA).sum())[0]
    bounds = np.array([bet(x, weights=0.2 + x, max_weight=1.2) for x in SAMPLES])
    assert (bounds >= truth).mean() >= 0.9
    assert bounds.mean() < 1.15 * truth


@exhaustive
@pytest.mark.parametrize(("anytime", "size"), [(False, 6), (True, 9)])
def test_the_exact_chance_of_failure_with_unequal_clusters(anytime, size):
    """Sums over every sequence of clusters. Each is one correct row, or else two errors."""
    sequences = np.array(list(itertools.product([0, 1], repeat=size)))
    options = {"max_weight": 2, "level": 0.5, "anytime": anytime}
    bounds = np.ones(len(sequences))
    for count in range(1, size + 1) if anytime else [size]:
        starts, places = np.unique(sequences[:, :count], axis=0, return_inverse=True)
        clusters = (np.repeat(np.arange(count), 1 + start) for start in starts)
        found = [bet(x[at], cluster=at, **options) for x, at in zip(starts, clusters, strict=True)]
        bounds = np.minimum(bounds, np.array(found)[places])
    errors, failures = sequences.sum(1), []
    for rate in np.linspace(0.01, 0.7, 70):
        chances = rate**errors * (1 - rate) ** (size - errors)
        failures.append(chances @ (bounds < coin(2 * rate / (1 + rate))))
    assert 0.1 < max(failures) <= 0.5


@exhaustive
def test_copies_in_a_cluster_count_once_whatever_their_labels():
    labels = np.repeat([f"user {-i}" for i in range(50)], 10)
    options = {"cluster": labels, "weights": np.full(500, 0.1, "float32"), "max_weight": 1}
    close(bet(np.repeat(LOSSES[:50], 10), **options), bet(LOSSES[:50]), 1e-5)


@pytest.mark.parametrize(
    "name", ["KL", *(pytest.param(x, marks=exhaustive) for x in ("ChiSquare", "CVaR", "Wang"))]
)
def test_a_tangent_lies_above_the_worst_case_of_every_law(name):
    """The step of the proof that rests on the solver, checked near each centre and far from it."""
    rng = np.random.default_rng(0)
    centres = rng.dirichlet(np.ones(len(_GRID)), 16) * np.exp(-np.outer(np.arange(16), _GRID))
    centres /= centres.sum(1, keepdims=True)
    found = _tangents(KINDS[name].make(1), jnp.asarray(centres), jnp.asarray(np.float32(0.3)))
    for centre, tangent in list(zip(centres, np.asarray(found[1]), strict=True))[::5]:
        for other, share in itertools.product(centres[::5], [0, 0.01, 1]):
            law = (1 - share) * centre + share * other
            excess = law @ tangent - expected(name, _GRID, law, 0.3)[0]
            assert 0 < excess < (1e-3 if share == 0 else np.inf)


@exhaustive
def test_under_jit_and_vmap_a_bad_lane_is_nan_alone():
    rows = np.tile(np.stack([LOSSES[:64], np.ones(64)]), (5, 1, 1))
    rows[1, 0, 3], rows[2, 0, 3], rows[3, 1, 3], rows[4, 1, 3] = 1.5, np.nan, -1, 1.5
    cluster = -7 * (np.arange(64) // 2)
    traced = jax.vmap(lambda x, at: bet(x[0], weights=x[1], cluster=at, max_weight=2), (0, None))
    found = jax.jit(traced)(rows, cluster)
    close(found[0], bet(LOSSES[:64], cluster=cluster, max_weight=2), 1e-5)
    assert np.isnan(found[1:]).all()


@exhaustive
def test_the_gradient(x64):
    def moved(steps):
        return bet(LOSSES[:512] * (0.9 + steps[0]), 0.1 + steps[1], level=0.9 + steps[2])

    slopes = optimize.approx_fprime(np.zeros(3), moved, 1e-6)
    close(jax.jit(jax.grad(moved))(np.zeros(3)), slopes, 2e-3)


@exhaustive
def test_sharded_losses():
    mesh = jax.make_mesh((4,), ("rows",))
    losses = jax.device_put(LOSSES[:64], NamedSharding(mesh, PartitionSpec("rows")))
    close(jax.jit(bet)(losses), bet(LOSSES[:64]), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2, 3]}, "need max_weight"),
        ({"cluster": ["a", "a", "b"]}, "need max_weight"),
        ({"weights": [1, 3, 2], "max_weight": 2}, "row 1 has a weight of 3"),
        ({"cluster": ["b", "a", "a"], "max_weight": 1}, "cluster of row 1 has a weight of 2"),
        ({"cluster": ["a", None, "b"], "max_weight": 1}, "missing in row 1"),
        ({"weights": [1, -1, 1], "max_weight": 1}, "not negative"),
        ({"weights": [0, 0, 0], "max_weight": 1}, "not all be zero"),
        ({"weights": [1, 1], "max_weight": 1}, "one entry for each loss"),
        ({"max_weight": np.inf}, "must be finite"),
        ({"high": 0.5}, r"must lie in \[0, 0.5\]"),
        ({"gamma": -1}, "must not be negative"),
        ({"level": 95}, "between 0 and 1"),
        ({"anytime": "no"}, "True or False"),
        ({"ball": wg.balls.WithinGroups(np.arange(3), 3)}, "by the loss alone"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        bet([0, 0.5, 1], **options)
