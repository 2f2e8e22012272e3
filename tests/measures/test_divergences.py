import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from scipy.spatial import distance

import wcgibbs as wg
from tests.oracle import check_derivatives, close, kl

DIVERGENCES = [wg.kl, wg.jeffreys, wg.jensen_shannon, wg.total_variation]
seeds = st.integers(0, 10**6)


def on_range(masses):
    return wg.Measure.empirical(np.arange(len(masses)), masses)


@given(seed=seeds)
def test_against_scipy_across_orders_of_support(x64, seed):
    rng = np.random.default_rng(seed)
    p, q = rng.dirichlet(np.ones(5), 2)
    order = rng.permutation(5)
    a, b = on_range(p), wg.Measure.empirical(order, q[order])
    expected = [
        kl(p, q),
        kl(p, q) + kl(q, p),
        distance.jensenshannon(p, q) ** 2,
        abs(p - q).sum() / 2,
    ]
    close([f(a, b) for f in DIVERGENCES], expected, 1e-12)
    close([wg.entropy(a), -wg.kl(a, wg.Measure.counting(order))], [stats.entropy(p)] * 2, 1e-12)
    close(wg.wasserstein(a, b), stats.wasserstein_distance(range(5), range(5), p, q), 1e-12)


def test_masses_other_than_one_are_not_normalised():
    p, q = np.array([2.0, 1.0]), np.array([0.25, 4.0])
    close(
        wg.kl(*(wg.Measure([0, 1], np.log(x)) for x in (p, q))), special.rel_entr(p, q).sum(), 1e-5
    )
    points = np.arange(1_000_000)
    close(wg.entropy(wg.Measure.empirical(points), wg.Measure.counting(points)), np.log(1e6), 1e-6)


def test_atoms_without_mass():
    p, q = on_range([0, 0.25, 0.75]), on_range([0, 0.5, 0.5])
    close(wg.kl(p, q), 0.1308120359, 1e-6)
    for divergence in DIVERGENCES:
        gradients = jax.grad(lambda a, b, f=divergence: f(on_range(a), on_range(b)), (0, 1))(
            p.weights, q.weights
        )
        assert np.isfinite(gradients).all()
        assert divergence(p, p) == 0
        assert np.isnan(divergence(wg.Measure(p.points, [np.nan, 0, 0]), q))
        assert np.isnan(divergence(q, wg.Measure(p.points, [np.nan, 0, 0])))
    assert wg.kl(on_range([0.5, 0.5]), on_range([1, 0])) == np.inf
    close(wg.jensen_shannon(on_range([0, 1]), on_range([1, 0])), np.log(2), 1e-6)


def test_nearly_equal_measures_in_float32():
    p, q = on_range([0.25 + 2**-13, 0.75 - 2**-13]), on_range([0.25, 0.75])
    close([wg.kl(p, q), wg.jensen_shannon(p, q)], [3.973e-8, 9.932e-9], 2e-3)


@given(seed=seeds, digits=st.integers(3, 9))
def test_never_negative(seed, digits):
    rng = np.random.default_rng(seed)
    p = rng.dirichlet(np.ones(50))
    q = p * (1 + 10.0**-digits * rng.normal(size=50))
    assert all(f(on_range(p), on_range(q)) >= 0 for f in DIVERGENCES)


def test_equal_points_are_compared_atom_by_atom_under_jit_too():
    p, q = wg.Measure.empirical([1, 1], [1, 3]), wg.Measure.empirical([1, 1], [3, 1])
    close([wg.total_variation(p, q), jax.jit(wg.total_variation)(p, q)], [0.5, 0.5], 1e-6)
    swapped = wg.Measure.empirical([2, 1], [3, 1])
    close(jax.jit(wg.total_variation)(wg.Measure.empirical([1, 2], [1, 3]), swapped), 0, atol=1e-7)


def test_derivatives(x64):
    a, b = np.log([0.2, 0.3, 0.5]), np.log([0.35, 0.1, 0.55])

    def outputs(points, a, b):
        p, q = wg.Measure(np.arange(3), a), wg.Measure(np.array([1, 2, 0]), b)
        moved = wg.Measure(points, b).normalize()
        return [f(p, q) for f in DIVERGENCES], wg.entropy(p), wg.wasserstein(p.normalize(), moved)

    check_derivatives(outputs, np.array([0.3, 1.7, -1]), a, b, second=False)
    check_derivatives(lambda a, b: wg.kl(*(wg.Measure(np.arange(3), x) for x in (a, b))), a, b)


def test_wasserstein_in_the_plane():
    points = np.random.default_rng(0).normal(size=(2, 6, 2))
    p, q = map(wg.Measure.empirical, points)
    close(wg.wasserstein(p, q), stats.wasserstein_distance_nd(*points), 1e-5)
    with pytest.raises(ValueError, match="runs on the host"):
        jax.jit(wg.wasserstein)(p, q)
    with pytest.raises(ValueError, match="same positive mass"):
        wg.wasserstein(p, wg.Measure.counting(jnp.asarray(points[1])))


def test_wasserstein_far_from_the_origin():
    bulk, far = (
        wg.Measure.empirical(np.arange(1000) / 1e3),
        wg.Measure.empirical([0.5, 1e8], [1, 1e-30]),
    )
    close(wg.wasserstein(bulk, far), 0.25, 1e-5)
    before, after = (wg.Measure.empirical(1_700_000_000 + np.array(x)) for x in ([0, 10], [20, 30]))
    close(wg.wasserstein(before, after), 20, 1e-6)
