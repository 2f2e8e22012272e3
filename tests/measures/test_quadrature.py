import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case
from wcgibbs._measures.rules import rule_of

M = wg.Measure
RESOLVED = 1e-3


def tilted(rule, log_density):
    return M(rule.points, np.asarray(rule.log_weights) + log_density(np.asarray(rule.points)))


def worst(rule, loss, gamma):
    nodes, log_weights = np.asarray(rule.points, float), np.asarray(rule.log_weights, float)
    beta = numpy_worst_case(loss(nodes), gamma, np.exp(log_weights))[1]
    return tilted(rule, lambda z: loss(z) / beta)


@pytest.mark.parametrize("num", [20, 64, 200])
def test_a_quartic_loss_is_flagged_and_milder_ones_pass(num):
    rule = M.gaussian(0.0, 1.0, num)
    for gamma in (0.01, 0.1, 1):
        assert wg.quadrature_error(worst(rule, lambda z: z**4, gamma)) == 1
        assert wg.quadrature_error(worst(rule, lambda z: z, gamma)) < RESOLVED
        assert wg.quadrature_error(worst(rule, lambda z: z**2 / 10, gamma)) < RESOLVED


@pytest.mark.parametrize("family", ["gaussian", "lebesgue"])
def test_the_estimate_tracks_the_true_error_of_a_narrow_bell(family):
    rule = M.gaussian(0.0, 1.0, 64) if family == "gaussian" else M.lebesgue(-8.0, 8.0, 64)
    for width in np.geomspace(0.02, 1, 12):
        estimates, errors = [], []
        for centre in np.linspace(0, 0.4, 9):
            bell = tilted(rule, lambda z, c=centre, s=width: -((z - c) ** 2) / (2 * s**2))
            mass = width * np.sqrt(2 * np.pi)
            if family == "gaussian":
                mass = width / np.hypot(1, width) * np.exp(-(centre**2) / (2 + 2 * width**2))
            errors.append(abs(np.exp(special.logsumexp(np.array(bell.log_weights))) / mass - 1))
            estimates.append(float(wg.quadrature_error(bell)))
        close(estimates, np.full(9, min(1, max(errors))), 0.5, 1e-5)


def test_the_end_of_an_interval_is_no_fault_but_a_mode_past_the_last_node_is():
    interval, line = M.lebesgue(0.0, 1.0, 64), M.gaussian(0.0, 1.0, 64)
    assert wg.quadrature_error(tilted(interval, lambda z: 500 * z)) < RESOLVED
    assert wg.quadrature_error(tilted(interval, lambda z: 50_000 * z)) > 0.5
    assert wg.quadrature_error(tilted(line, lambda z: 20 * z)) == 1
    assert wg.quadrature_error(tilted(line, lambda z: np.where(z == z.max(), 0, -np.inf))) == 1
    assert wg.quadrature_error(M.gaussian(0.0, 1.0, 2000)) < RESOLVED


def test_each_axis_of_a_grid_is_judged_under_jit_and_vmap():
    grid = M.gaussian(np.zeros(2), 1.0, 20)

    def error(c):
        def log_density(z):
            return c[0] * z[0] + c[1] * z[1] ** 4 - c[2] * (z[0] - z[1]) ** 2

        return wg.quadrature_error(grid.reweight(log_density))

    found = jax.jit(jax.vmap(error))(np.array([[1, 0, 0], [1, 0.01, 0], [0, 0, 50], [np.nan] * 3]))
    close(found[:3], [0, 1, 1], atol=RESOLVED)
    assert np.isnan(found[3])


def test_other_points_are_refused():
    sample = M.empirical(np.random.default_rng(0).normal(size=64))
    with pytest.raises(ValueError, match="on the nodes"):
        wg.quadrature_error(sample)
    assert np.isnan(jax.jit(wg.quadrature_error)(sample))


@pytest.mark.parametrize("num", [4, 64, 2000])
def test_rules_are_told_from_data(num):
    def kind(points):
        rule = jax.device_get(rule_of(np.float32(points)))
        return bool(rule.hermite), bool(rule.legendre)

    for shift, scale in [(0, 1), (-3, 1e-2), (1e20, 1e20)]:
        assert kind(shift + scale * special.roots_hermitenorm(num)[0]) == (True, False)
        assert kind(shift - scale * special.roots_legendre(num)[0]) == (False, True)
    sample = np.sort(np.random.default_rng(0).normal(size=num))
    for data in (np.arange(num), 1e6 + np.arange(num), np.zeros(num), sample):
        assert kind(data) == (False, False)


def test_divergences_between_different_rules_are_refused():
    p, q = M.gaussian(0.0, 1.0, 64), M.gaussian(0.5, 1.0, 64)
    moved, line = tilted(p, lambda z: z / 2 - 1 / 8), M.lebesgue(-8.0, 8.0, 64)
    for divergence in (wg.kl, wg.jeffreys, wg.jensen_shannon, wg.total_variation, wg.entropy):
        for pair in [(p, q), (moved, q), (p, line)]:
            with pytest.raises(ValueError, match="reweight one grid"):
                divergence(*pair)
    traced = jax.jit(wg.kl)
    assert np.isnan(traced(p, q))
    close([wg.kl(p, moved), traced(p, moved)], [0.125] * 2, 1e-5)
    assert traced(M.empirical(np.arange(64.0)), p) == np.inf
    assert traced(M.lebesgue(9.0, 10.0, 64), line) == np.inf


def test_a_worst_case_that_the_rule_cannot_resolve_is_inaccurate():
    """Under a normal law, exp(z) has an infinite worst case, and z has sqrt(2 gamma)."""
    rule, inaccurate = wg.Measure.gaussian(0.0, 1.0, 20), wg.Status.INACCURATE
    assert wg.worst_case(rule, jnp.exp, 0.1).status == inaccurate
    assert np.isnan(wg.breaking_gamma(rule, jnp.exp, 5.0))
    curve = wg.risk_curve(rule, lambda z: z, [0.0, 2.0, 27.0, 50.0])
    assert list(curve.status) == [wg.Status.REFERENCE, wg.Status.CONVERGED, *[inaccurate] * 2]
    close([curve.risk[1], wg.breaking_gamma(rule, lambda z: z, 2.0)], [2, 2], 1e-5)
    with pytest.raises(RuntimeError, match="raise num"):
        curve.check()
    # A plateau of the loss is no fault of the rule.
    assert wg.worst_case(rule, lambda z: z > 0, 1.0).status == wg.Status.SATURATED
    # The same weights on other points are a discrete measure.
    discrete = wg.Measure(rule.points**3, rule.log_weights)
    assert wg.worst_case(discrete, jnp.exp(rule.points), 0.1).status == wg.Status.CONVERGED


@pytest.mark.exhaustive
def test_the_rule_is_checked_under_jit_and_with_another_ball():
    rule = wg.Measure.gaussian(0.0, 1.0, 20)
    assert jax.jit(lambda m: wg.worst_case(m, jnp.exp, 0.1).status)(rule) == wg.Status.INACCURATE
    # A step in the weights is no fault of the rule.
    assert wg.worst_case(rule, lambda z: z, 1.0, ball=wg.balls.CVaR()).check().risk > 0
