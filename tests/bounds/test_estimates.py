"""Bounds from a supersample, and from a witness."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, spatial, special, stats

import wcgibbs as wg
from tests.oracle import close, finite_difference


def asymmetry(*pairs):
    """The KL of a law on pairs of outcomes that a swap exchanges."""
    return sum(special.rel_entr(pair, np.mean(pair)).sum() for pair in pairs)


def test_a_supersample_of_errors():
    train, test = (
        np.random.default_rng(0).random((2, 300, 40)) < np.array([0.1, 0.2])[:, None, None]
    )
    found = wg.bounds.supersample(train, test)
    information, q = asymmetry([(test > train).mean(), (test < train).mean()]), train.mean()
    middle = optimize.brentq(
        lambda r: special.rel_entr([q, 1 - q], [r, 1 - r]).sum() - information, q, 0.9
    )
    close(found.gap, test.mean() - q, 1e-12)
    close(found.bounds["loss difference"], np.sqrt(2 * information), 1e-12)
    close(found.bounds["binary KL"], 2 * (middle - q), 1e-9)
    close(found.gap_stderr, stats.sem(test.mean(1) - train.mean(1)), 0.1)
    text = str(found)
    assert "estimated gap" in text and "std. error" in text and "true" not in text


def test_standard_errors_match_the_spread_when_rows_of_a_trial_are_dependent():
    generator, estimates, stderrs = np.random.default_rng(0), [], []
    for _ in range(150):
        rates = np.array([0.2, 0.6])[:, None, None] * generator.random((30, 1))
        found = wg.bounds.supersample(*(generator.random((2, 30, 100)) < rates))
        estimates.append([found.gap, *found.bounds.values()])
        stderrs.append([found.gap_stderr, *found.stderrs.values()])
    close(np.mean(stderrs, 0), np.std(estimates, 0), 0.15)


@pytest.mark.parametrize("shapes", [(1, 1), (1, 1.5), (9, 1), (1, 30)])
def test_a_supersample_of_continuous_losses(shapes):
    """Every loss is distinct, so their own law would give sqrt(2 log 2) whatever the gap."""
    train, test = (np.random.default_rng(i).beta(a, 4, (30, 1000)) for i, a in enumerate(shapes))
    found = wg.bounds.supersample(train, test)
    close(found.gap, test.mean() - train.mean(), 1e-9)
    assert all(
        abs(found.gap) <= bound < 4 * abs(found.gap) + 0.03 for bound in found.bounds.values()
    )


def test_the_edges_of_a_supersample():
    same = wg.bounds.supersample(np.ones((1, 3)), np.ones((1, 3)))
    close([same.gap, *same.bounds.values()], [0, 0, 0], atol=1e-12)
    assert np.isnan(same.gap_stderr)
    for test, message in [([[0, 2]], "must lie in"), ([0, 1], "trials, n"), ([[0]], "one partner")]:
        with pytest.raises(ValueError, match=f"test_losses .*{message}"):
            wg.bounds.supersample([[0, 0]], test)


def test_donsker_varadhan():
    p, q = np.array([0.2, 0.8, 0, 0]), np.array([0.5, 0.3, 0.2, 0])
    measures = [wg.Measure.empirical(np.arange(4), masses) for masses in (p, q)]
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda g: wg.bounds.donsker_varadhan(*measures, g))))
    witness, best = np.array([1, -2, 0.5, np.nan]), np.log([0.4, 8 / 3, 1e-30, 1])
    values, slopes = both(np.stack([witness, witness + 2**20, best]))
    tilted = q[:3] * np.exp(witness[:3])
    plain = p[:3] @ witness[:3] - np.log(tilted.sum())
    close(values, [plain, plain, special.rel_entr(p, q).sum()], 1e-5)
    close(slopes[0], p - np.r_[tilted / tilted.sum(), 0], atol=1e-6)
    with pytest.raises(ValueError, match="witness must be a function"):
        wg.bounds.donsker_varadhan(measures[0], wg.Measure.empirical(np.arange(4) + 1), witness)


@pytest.mark.parametrize("dimension", [1, 3])
def test_kantorovich_rubinstein(dimension):
    a, b = np.random.default_rng(0).normal(size=(2, 5, dimension))
    b[4] = a[0]
    p = wg.Measure.empirical(np.vstack([a, a[1] + 1e-3]), [1, 1, 1, 1, 1, 0])

    def exact(scale):
        points = np.vstack([a, b[:4]])
        heights = np.sin(scale * points).sum(1)
        slopes = spatial.distance.pdist(heights[:, None]) / spatial.distance.pdist(points)
        return (np.sin(scale * a) - np.sin(scale * b)).sum(1).mean() / max(slopes.max(), 1)

    def bound(scale, **options):
        q = wg.Measure.empirical(b)
        return wg.bounds.kantorovich_rubinstein(p, q, lambda z: jnp.sin(scale * z).sum(), **options)

    scales = np.array([0.3, 4])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(bound)))(scales)
    close(values, [exact(x) for x in scales], 1e-4)
    close(slopes, [finite_difference(exact, x) for x in scales], 1e-3)
    costs = spatial.distance.cdist(a, b)
    assert (abs(values) <= costs[optimize.linear_sum_assignment(costs)].mean()).all()
    close(jax.jit(lambda: bound(0.3, lipschitz=2))(), exact(0.3) / 2, 1e-4)


@pytest.mark.parametrize("dimension", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_large_offset_in_the_witness_does_not_raise_the_bound(dimension):
    """Neighbours differ by less than the witness's rounding, so only far points show its slope."""
    points = np.pad(np.random.default_rng(0).random((5000, 1)), [(0, 0), (0, dimension - 1)])
    points = points[:: 10 * dimension - 9]
    p, q = wg.Measure.empirical(points + 0.5 * np.eye(dimension)[0]), wg.Measure.empirical(points)
    for slope in (10, -10):
        for given in (None, 10):
            found = wg.bounds.kantorovich_rubinstein(
                p, q, lambda z, slope=slope: slope * z[0] + 1e5, lipschitz=given
            )
            assert 0.49 < np.sign(slope) * found <= 0.5


def test_a_witness_with_two_values_at_one_point_bounds_nothing():
    def bound(witness, points):
        p, q = (wg.Measure.empirical(points, masses) for masses in ([9, 1], [1, 9]))
        return wg.bounds.kantorovich_rubinstein(p, q, witness)

    both = jax.jit(jax.value_and_grad(bound))
    value, slopes = both(np.array([5.0, 0.0]), np.zeros(2))
    assert value == 0 and not slopes.any()
    for distance in (1e-30, 1e30):  # Its square is outside the range of float32.
        value, _ = both(np.array([5 * distance, 0]), np.array([0, distance]))
        assert 0.7999 < float(value) / distance <= 0.8


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ([0, 0], [4e-7, 4e-7]),
        ([0, 1], [4e-7, 1]),
        ([0, 1 - 4e-7], [1, 0]),
        ([0.5, 0.5], [0.5 + 1e-12, 0.5]),
        (np.linspace(0, 1, 50), np.linspace(0, 1, 50) + np.eye(50)[7] * 1e-8),
    ],
)
def test_a_supersample_never_rounds_a_tiny_gap_away(train, test):
    found, gap = wg.bounds.supersample([train], [test]), np.mean(np.subtract(test, train))
    close(found.gap, gap, 1e-6)
    assert min(found.bounds.values()) >= gap * (1 - 1e-6)
