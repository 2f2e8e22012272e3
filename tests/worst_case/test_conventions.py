"""Statuses, refusals, and the stand-ins for the mean."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import wcgibbs as wg
from tests.oracle import close, finite_difference, numpy_worst_case
from wcgibbs import Status
from wcgibbs._backend import native
from wcgibbs._solve import search

B = np.array([0.0, 1.0, 3.0])
UNIFORM = np.full(3, -np.log(3))


def test_each_lane_has_its_own_status():
    lanes = [
        (B, UNIFORM, 0.2, Status.CONVERGED, 2.131362223527),
        (B, UNIFORM, 0.0, Status.REFERENCE, 4 / 3),
        (B, np.zeros(3), -np.log(3), Status.REFERENCE, 4 / 3),
        (B, UNIFORM, np.log(3), Status.SATURATED, 3),
        (B, UNIFORM, np.inf, Status.SATURATED, 3),
        (B, UNIFORM, -0.1, Status.INFEASIBLE, np.nan),
        (B, UNIFORM - np.inf, 0.2, Status.INFEASIBLE, np.nan),
        (B, UNIFORM, np.nan, Status.NONFINITE, np.nan),
        (B, [0, np.nan, 0], 0.2, Status.NONFINITE, np.nan),
        (B, [0, np.inf, 0], 0.2, Status.NONFINITE, np.nan),
        ([0, np.nan, np.inf], UNIFORM, 0.2, Status.NONFINITE, np.nan),
        ([0, -np.inf, 1], UNIFORM, 0.2, Status.NONFINITE, -np.inf),
        ([0, np.inf, 1], UNIFORM, 0.2, Status.NONFINITE, np.inf),
        ([0, np.inf, 1], [0, -500, 0], 0.2, Status.NONFINITE, np.inf),
    ]
    *arguments, statuses, risks = map(np.array, zip(*lanes, strict=True))
    worst = jax.vmap(lambda x, w, gamma: wg.worst_case(wg.Measure(x, w), x, gamma))(*arguments)
    assert worst.status.tolist() == statuses.tolist()
    np.testing.assert_allclose(worst.risk, risks, 1e-6)
    assert np.isnan(worst.beta[5:]).all() and np.isnan(worst.measure.weights[5:]).all()
    close(worst.measure.effective_size[1:5], [3, 3, 1, 1], 1e-6)
    with pytest.raises(
        RuntimeError, match=r"INFEASIBLE in lanes 5, 6: .*\nNONFINITE in lanes 7, 8"
    ):
        worst.check()


def test_a_solver_that_gives_up_says_so(monkeypatch):
    monkeypatch.setattr(search, "MAX_STEPS", 1)
    monkeypatch.setattr(native, "library", lambda: None)  # The kernel's own limit is compiled in.
    losses = np.repeat([-1e3, 0, 0.5, 0.999, 0.9999, 1], 7)  # A size that no other test compiles.
    worst = wg.worst_case(wg.Measure.empirical(losses), losses, 1.7)
    assert worst.status == Status.MAX_STEPS
    close(worst.risk, worst.measure.expect(losses), 1e-5)
    assert np.isnan(wg.worst_case_risk(losses, 1.7))


def test_float32_weights_are_snapped_before_promotion(x64):
    reference = wg.Measure(B, UNIFORM.astype(np.float32))
    worst = wg.worst_case(reference, B, 0.0)
    assert worst.status == Status.REFERENCE and worst.risk.dtype == np.float64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: wg.worst_case(m, B[:, None], 0.1), r"loss must have shape \(3,\).*\(3, 1\)"),
        (lambda m: wg.worst_case(m, lambda z: z[None], 0.1), "loss.*one scalar for each point"),
        (lambda m: wg.worst_case(m, B, -0.1), "gamma must not be negative"),
        (lambda m: wg.worst_case(m, B, [0.1, 0.2]), "gamma must be a scalar"),
        (lambda m: wg.worst_case(B, B, 0.1), "reference must be a Measure"),
        (lambda m: wg.risk_curve(m, B, 0.1), "gammas must be a vector"),
        (lambda m: wg.risk_curve(m, B, [0.1, -1]), "gammas must not be negative"),
        (lambda m: wg.worst_case_risk([], 0.1), "losses must hold at least one"),
        (lambda m: wg.worst_case_risk(B, -1), "gamma must not be negative"),
        (lambda m: wg.worst_case_risk(B * 1j, 0.1), "losses must hold real numbers"),
        (lambda m: wg.worst_case_risk(["1", "2"], 0.1), "losses must hold real numbers"),
        (lambda m: wg.worst_case_risk(np.ma.masked_less(B, 1), 0.1), "losses is a masked array"),
        (lambda m: wg.worst_case_risk(B, 0.1, weights=[1, -1, 1]), "weights.*got -1"),
        (lambda m: wg.worst_case_risk(B, 0.1, weights=[0, 0, 0]), "weights must not all be zero"),
        (lambda m: wg.worst_case_risk(B[:, None], 0.1, weights=B), "weights must broadcast"),
        (lambda m: wg.worst_case_risk(B, 0.1, where=B), "where must be boolean"),
        (lambda m: wg.worst_case_risk(B, 0.1, axis=1), "axis 1"),
        (lambda m: wg.group_worst_case_risk(B, [0, 1, 2], 0.1, num_groups=2), r"groups.*\[0, 2\)"),
        (lambda m: wg.group_worst_case_risk(B, B, 0.1, num_groups=4), "groups must hold integers"),
        (lambda m: wg.gamma_for_confidence(95, 10), "level"),
        (lambda m: wg.gamma_for_share(0), "share"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(wg.Measure.empirical(B))


def test_traced_faults_are_nan():
    assert np.isnan(wg.worst_case_risk(B, 0.1, weights=jnp.array([1.0, -1, 1])))
    assert np.isnan(wg.worst_case_risk(B, 0.1, where=np.zeros(3, bool)))
    assert np.isnan(wg.group_worst_case_risk(B, jnp.array([0, 1, 2]), 0.1, num_groups=2))
    assert np.isnan(wg.gamma_for_share(jnp.array(2.0)))


def test_lists_and_pandas_columns():
    for losses in ([0, 1, 3], pd.Series(B), pd.Series([0, 1, 3], dtype="Int64")):
        close(wg.worst_case_risk(losses, 0.2), 2.131362223527, 1e-6)
    assert np.isnan(wg.worst_case_risk(pd.Series([0, None, 3], dtype="Float64"), 0.2))
    close(wg.worst_case_risk(B, 0.2, weights=np.array([5, 3, 2]) * 1e-300), 1.674109841506, 1e-6)


def test_axes_weights_and_masks():
    rng = np.random.default_rng(0)
    losses, weights = rng.normal(size=(2, 5, 5)), rng.random(5)
    where = rng.random((5, 5)) < 0.8
    close(wg.worst_case_risk(losses, 0.3), numpy_worst_case(losses.ravel(), 0.3)[0], 1e-5)
    expected = [numpy_worst_case(losses[:, i].ravel(), 0.3)[0] for i in range(5)]
    close(wg.worst_case_risk(losses, 0.3, axis=(0, -1)), expected, atol=1e-6)
    masses = weights[:, None] * where
    expected = [[numpy_worst_case(x[:, j], 0.3, masses[:, j])[0] for j in range(5)] for x in losses]
    close(
        wg.worst_case_risk(losses, 0.3, weights=weights, where=where, axis=1), expected, atol=1e-6
    )


@pytest.mark.parametrize("beta", [-1e-3, -2.0, 1e-30, 1e-2, 1.0, 1e3, 1e9, 1e30])
@pytest.mark.parametrize("losses", [B, B + 1000, np.array([0.25, 0.5, 1e4])])
def test_tilted_risk_at_any_temperature(losses, beta):
    masses = [1, 2, 1e-6]
    with mpmath.workdps(60):
        top = max(losses) if beta > 0 else min(losses)
        terms = [mpmath.exp(mpmath.mpf(x - top) / beta) for x in losses]
        expected = top + beta * mpmath.log(mpmath.fdot(masses, terms) / mpmath.fsum(masses))
    close(wg.tilted_risk(losses, beta, weights=masses), float(expected), 1e-5)


def test_tilts_at_the_ends():
    losses, masses = np.array([1.0, 3, 3, np.nan]), np.array([4, 1, 3, 0])
    reference = wg.Measure.empirical(losses, masses)
    for beta, risk, weights in [(0.0, 3, [0, 0.25, 0.75, 0]), (np.inf, 2, masses / 8)]:
        close(wg.tilt(reference, losses, beta).weights, weights, 1e-6)
        value, gradient = jax.value_and_grad(wg.tilted_risk)(losses, beta, weights=masses)
        close(value, risk, 1e-6)
        close(gradient, weights, 1e-6)
    close(wg.tilt(reference, losses, -1e-30).weights, [1, 0, 0, 0])


def test_tilts_of_losses_that_are_not_finite():
    reference, losses = wg.Measure.counting(B), np.array([0, 1, np.inf])
    close(wg.tilt(reference, losses, -1.0).weights, [*special.softmax([0, -1]), 0], 1e-6)
    close(wg.log_partition(reference, losses, -1.0), np.log(1 + np.exp(-1)), 1e-6)
    assert wg.log_partition(reference, losses, 1.0) == wg.tilted_risk(losses, 1.0) == np.inf
    assert np.isnan(wg.tilt(reference, losses, 1.0).weights).all()
    for beta in (0.0, 1.0, np.inf):
        assert np.isnan(wg.tilt(reference, [0, np.nan, 1], beta).weights).all()
        assert np.isnan(wg.tilted_risk([0, np.nan, 1], beta))
    assert np.isnan(wg.tilted_risk(B, np.nan)) and np.isnan(wg.tilted_risk(B, 1.0, where=B < 0))


def test_breaking_gamma_at_the_ends():
    each = jax.vmap(lambda m, risk: wg.breaking_gamma(m, B, risk), (None, 0))
    risks = jnp.array([-np.inf, 1.0, 3.0, 3.1, np.nan])
    expected = np.array([0, 0, np.log(3), np.inf, np.nan])
    np.testing.assert_allclose(each(wg.Measure.empirical(B), risks), expected, 1e-6)
    np.testing.assert_allclose(each(wg.Measure.counting(B), risks), expected - np.log(3), atol=1e-6)


def test_group_risk_with_empty_groups_and_padding(x64):
    losses, groups = np.array([0.0, 2, 5, 1, np.nan]), np.array([0, 0, 3, 4, -1])
    weights, live = np.array([1.0, 3, 1, 2, 1]), groups >= 0

    def risk(losses):
        return wg.group_worst_case_risk(
            losses, groups, 0.2, num_groups=6, weights=weights, where=live
        )

    close(risk(losses), numpy_worst_case([1.5, 5, 1], 0.2, [4, 1, 2])[0], 1e-12)
    close(jax.grad(risk)(losses), finite_difference(risk, losses), 1e-7)


def test_group_means_do_not_drift_over_a_million_rows():
    groups = np.arange(1_000_000) % 10 == 0
    losses = np.where(groups, 0.7, 0.1).astype(np.float32)
    expected = numpy_worst_case([0.1, 0.7], 0.1, [9, 1])[0]
    close(wg.group_worst_case_risk(losses, groups, 0.1, num_groups=2), expected, 1e-6)


def test_radii_with_a_meaning():
    for level in (0.5, 0.95, 1 - 1e-9):
        close(wg.gamma_for_confidence(level, 30), stats.chi2.ppf(2 * level - 1, 1) / 60, 1e-5)
    close(wg.gamma_for_share([1, 0.05]), [0, np.log(20)], 1e-6)
