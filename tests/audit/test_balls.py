"""An audit within each kind of ball."""

import json

import numpy as np
import pytest
from scipy import optimize, special, stats

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case
from wcgibbs._audit import solver

RNG = np.random.default_rng(0)
SIZE = 200
LOSSES, SITE = RNG.beta(2, 3, SIZE), np.arange(SIZE) % 2


@pytest.mark.exhaustive
def test_cvar_is_the_mean_of_the_worst_share():
    top = np.sort(LOSSES)[::-1]
    options = {"limit": top[:80].mean(), "by": {"site": SITE}, "ball": wg.balls.CVaR()}
    report = wg.audit(LOSSES, gammas=np.log([2, 10, 1000]), **options)
    close(report.curve.risk, [top[:100].mean(), top[:20].mean(), top[0]], 1e-12)
    close([report.breaking_gamma, *report.curve.effective_rows], [np.log(2.5), 100, 20, 1], 1e-9)
    close(report.group_curve.risk, [max(LOSSES[::2].mean(), LOSSES[1::2].mean())] * 3, 1e-12)
    assert report.ball == "CVaR" and "within the CVaR ball" in str(report)
    assert "The CVaR ball is saturated" in report.warnings[0] and "KL" not in str(report)
    rate = stats.beta.ppf(0.975, 1, SIZE)
    none = wg.audit(np.zeros(SIZE), gammas=[np.log(10)], ball=wg.balls.CVaR())
    close(none.curve.high, [10 * rate], 1e-9)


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
    draws = RNG.choice(np.flatnonzero(live), (150, live.sum()))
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
        losses = RNG.lognormal(size=size)
        risk, beta, weights = numpy_worst_case(losses, 0.2)
        report = wg.audit(losses, gammas=[0.2], limit=risk, by={"g": np.arange(size) % 100})
        close([*report.curve.risk, *report.curve.beta, report.gamma], [risk, beta, 0.2], 1e-8)
        close(report.weights, weights, 1e-7)
    # A solve and its inverse at each of two padded sizes, and the gradient at the smaller.
    assert len(shapes) == 5
