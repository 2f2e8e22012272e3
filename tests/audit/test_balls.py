"""An audit within each kind of ball."""

import json

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case
from wcgibbs._audit import solver

SIZE = 200
LOSSES, SITE = np.random.default_rng(0).beta(2, 3, SIZE), np.arange(SIZE) % 2


@pytest.mark.exhaustive
def test_cvar_is_the_mean_of_the_worst_share():
    top = np.sort(LOSSES)[::-1]
    options = {"limit": top[:80].mean(), "by": {"site": SITE}, "ball": wg.balls.CVaR()}
    report = wg.audit(LOSSES, gammas=np.log([2, 10, 1000]), **options)
    close(report.curve.risk, [top[:100].mean(), top[:20].mean(), top[0]], 1e-12)
    close([report.breaking_gamma, *report.curve.effective_rows], [np.log(2.5), 100, 20, 1], 1e-9)
    close(report.group_curve.risk, [max(LOSSES[::2].mean(), LOSSES[1::2].mean())] * 3, 1e-12)
    assert report.ball == "CVaR" and "within the CVaR ball" in str(report)
    assert "is saturated" in report.warnings[0]
    assert "CVaR ball" in str(report) and "KL" not in str(report)
    rate = stats.beta.ppf(0.975, 1, SIZE)
    none = wg.audit(np.zeros(SIZE), gammas=[np.log(10)], ball=wg.balls.CVaR())
    close(none.curve.high, [10 * rate], 1e-9)


def spectral(losses, distort):
    shares = np.arange(1, len(losses) + 1) / len(losses)
    return np.sort(losses)[::-1] @ np.diff(distort(shares), prepend=0)


class WorstOfMany(wg.balls.Distortion):
    def distort(self, share, gamma):
        return 1 - (1 - share) ** (1 + gamma)


def wang(share):
    return special.ndtr(special.ndtri(share) + 0.5)


def test_a_spectral_risk_of_an_error_rate_and_its_certificate():
    report = wg.audit(np.arange(SIZE) < 40, gammas=[0.5], ball=wg.balls.Wang(), loss_range=(0, 1))
    low, high = stats.binomtest(40, SIZE).proportion_ci()
    found = [report.curve.low, report.curve.risk, report.curve.high, report.certificate.risk]
    close(np.concatenate(found), wang(np.array([low, 0.2, high, high])), 1e-7)
    assert "within the Wang ball" in str(report)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("ball", "distort"), [(wg.balls.Wang(), wang), (WorstOfMany(), lambda s: 1 - (1 - s) ** 1.5)]
)
def test_a_spectral_risk_in_an_audit_a_comparison_and_a_certificate(ball, distort):
    risk = spectral(LOSSES, distort)
    options = {"gammas": [0.5], "ball": ball}
    with jax.transfer_guard("disallow"):
        report = wg.audit(LOSSES, limit=risk, by={"site": SITE}, loss_range=(0, 1), **options)
    close(
        [*report.curve.risk, report.breaking_gamma, report.weights @ LOSSES],
        [risk, 0.5, risk],
        1e-7,
    )
    close(report.group_curve.risk, [spectral(LOSSES.reshape(-1, 2).mean(0), distort)], 1e-9)
    draws = [spectral(x, distort) for x in np.random.default_rng(1).choice(LOSSES, (1000, SIZE))]
    expected = np.quantile(draws, [0.025, 0.975])
    close([*report.curve.low, *report.curve.high], expected, atol=0.15 * np.ptp(expected))
    assert (
        report.ball == type(ball).__name__ and report.curve.high[0] < report.certificate.risk[0] < 1
    )

    errors, rate = LOSSES > 0.6, stats.binomtest((LOSSES > 0.6).sum(), SIZE).proportion_ci().high
    close(wg.audit(errors, loss_range=(0, 1), **options).certificate.risk, [distort(rate)], 1e-7)
    found = wg.compare_models({"a": LOSSES, "b": LOSSES**2}, **options).difference("a", "b")
    close(found.risk, [risk - spectral(LOSSES**2, distort)], 1e-9)
    assert 0 < found.low[0] < found.risk[0] < found.high[0]


@pytest.mark.exhaustive
def test_a_distortion_that_is_not_concave_is_refused():
    class Convex(wg.balls.Distortion):
        def distort(self, share, gamma):
            return share ** (1 + gamma)

    with pytest.raises(RuntimeError, match="INFEASIBLE at gamma = 1, in the Convex ball"):
        wg.audit(LOSSES, gammas=[0, 1], ball=Convex())


def moved_to(losses, top):
    """Total variation at a radius of 0.1 moves the lowest tenth of the mass to the loss `top`."""
    return 0.9 * np.sort(losses)[len(losses) // 10 :].mean() + 0.1 * top


def test_a_row_of_weight_zero_counts_with_unseen():
    losses, live = np.append(LOSSES, [3.0, 2.0]), np.arange(SIZE + 2) < SIZE
    options = {"gammas": [0.1], "weights": live, "ball": wg.balls.TotalVariation(unseen=True)}
    risk, by = moved_to(LOSSES, 3), {"site": np.arange(SIZE + 2) % 2}
    report = wg.audit(losses, limit=risk, by=by, loss_range=(0, 3), **options)
    close(
        [*report.curve.risk, report.breaking_gamma, report.mean], [risk, 0.1, LOSSES.mean()], 1e-9
    )
    close([report.weights @ losses, report.weights.sum()], [risk, 1], 1e-9)
    close(report.curve.effective_rows, [1 / (0.1**2 + 180 / SIZE**2)], 1e-9)
    assert report.heaviest_rows[0].row == SIZE and report.rows == SIZE
    assert (
        risk - 0.05 < report.curve.low[0] < risk < report.curve.high[0] < report.certificate.risk[0]
    )
    found = wg.compare_models({"a": losses, "b": np.append(LOSSES, [0, 0])}, **options)
    close(found.difference("a", "b").risk, [risk - moved_to(LOSSES, LOSSES.max())], 1e-9)
    assert any("can move mass to the largest loss" in x for x in report.warnings)
    none = wg.audit(np.zeros(SIZE + 2), **options).curve
    close([none.low, none.risk], [[0], [0]])
    with pytest.raises(ValueError, match=r"must lie in \[0, 1\]; got 3"):
        wg.audit(losses, loss_range=(0, 1), **options)
    with pytest.raises(ValueError, match=r"must be finite.* row 201"):
        wg.audit(np.append(LOSSES, [1, np.nan]), **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("ball", "share"),
    [(wg.balls.ReverseKL, -np.expm1(-0.1)), (wg.balls.Hellinger, 1 - (1 - 0.1) ** 2)],
)
def test_an_error_that_was_never_seen(ball, share):
    errors = np.arange(SIZE) == 0
    curve = wg.audit(errors, gammas=[0.1], weights=~errors, ball=ball(unseen=True)).curve
    close([curve.low, curve.risk], [[share], [share]], 1e-7)
    assert share < curve.high[0] < 2 * share


@pytest.mark.exhaustive
def test_hellinger_as_an_f_divergence_gets_the_same_warning():
    class Hellinger(wg.balls.FDivergence):
        def conjugate(self, scores):
            return scores / (1 - 2 * scores)

    warnings = wg.audit(LOSSES, gammas=[0.1], ball=Hellinger()).warnings
    assert any("can move mass to the largest loss however rare" in x for x in warnings)


def within_sites(losses, sites, gamma):
    def dual(log_beta):
        beta = np.exp(log_beta)
        own = [losses[sites == site] for site in (0, 1)]
        levels = (len(x) * special.logsumexp(x / beta, b=1 / len(x)) for x in own)
        return beta * (gamma + sum(levels) / len(losses))

    return optimize.minimize_scalar(dual, bracket=(-2, 0)).fun


@pytest.mark.exhaustive
def test_within_groups():
    losses, live = LOSSES + SITE, np.arange(SIZE) >= 10
    limit = within_sites(losses[live], SITE[live], 0.05)
    options = {"by": {"site": SITE}, "shift_in": {"site": SITE}, "weights": live, "limit": limit}
    report = wg.audit(losses, gammas=[0.1], ball=wg.balls.WithinGroups(SITE, 2), **options)
    close(report.curve.risk, [within_sites(losses[live], SITE[live], 0.1)], 1e-9)
    close([report.breaking_gamma, *(g.lift for g in report.groups)], [0.05, 1, 1], 1e-7)
    draws = np.random.default_rng(1).choice(np.flatnonzero(live), (600, live.sum()))
    expected = np.quantile([within_sites(losses[x], SITE[x], 0.1) for x in draws], [0.025, 0.975])
    close([*report.curve.low, *report.curve.high], expected, atol=0.15 * np.ptp(expected))
    assert report.group_curve is None and report.feature_curve is None
    assert sum("is left out: the WithinGroups ball" in x for x in report.warnings) == 2
    assert json.loads(report.to_json())["columns"][0]["risk"] is None and "site" in str(report)
    with pytest.raises(ValueError, match=r"ball\.groups must have shape"):
        wg.audit(losses[1:], ball=wg.balls.WithinGroups(SITE, 2))


def test_a_ball_with_an_entry_for_each_row_that_is_empty_at_small_radii():
    ball, least = wg.balls.Moments(SITE, 0.8), special.rel_entr([0.2, 0.8], 0.5).sum()
    columns = {"by": {"site": SITE}, "shift_in": {"site": SITE}}
    report = wg.audit(SITE + 1.0, gammas=[0.1, 1], limit=1.7, ball=ball, **columns)
    close([group.lift for group in report.groups], [1.6, 0.4], 1e-7)
    assert report.group_curve is None and report.feature_curve is None
    assert sum("is left out: the Moments ball" in x for x in report.warnings) == 2
    assert np.isnan([report.curve.risk[0], report.curve.low[0], report.curve.high[0]]).all()
    close([report.curve.risk[1], report.breaking_gamma], [1.8, least], 1e-7)
    assert f"Moments ball is empty below gamma = {least:.4g}" in " ".join(report.warnings)
    assert json.loads(report.to_json())["curve"]["status"][0] == "INFEASIBLE"
    with pytest.raises(ValueError, match=f"use gammas above {least:.4g}"):
        wg.audit(LOSSES, gammas=[0.1], ball=ball)


@pytest.mark.parametrize(
    "sizes",
    [(40, 256, 257, 4096), pytest.param((40, 33_000, 65_000), marks=pytest.mark.exhaustive)],
)
def test_row_counts_share_a_few_programs(sizes, monkeypatch):
    shapes, compiled = set(), solver._compiled

    def spy(function, fast):
        def call(ball, *arrays):
            shapes.add((function, *map(np.shape, arrays)))
            return compiled(function, fast)(ball, *arrays)

        return call

    monkeypatch.setattr(solver, "_compiled", spy)
    for size in sizes:
        losses = np.random.default_rng(size).lognormal(size=size)
        risk, beta, weights = numpy_worst_case(losses, 0.2)
        report = wg.audit(losses, gammas=[0.2], limit=risk, by={"g": np.arange(size) % 100})
        close([*report.curve.risk, *report.curve.beta, report.gamma], [risk, beta, 0.2], 1e-8)
        close(report.weights, weights, 1e-7)
    # A solve and its inverse at each of two padded sizes, and the gradient at the smaller.
    assert len(shapes) == 5
