"""Audits and comparisons of metrics, against scikit-learn, cvxpy and closed forms."""

import json

import cvxpy as cp
import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case
from wcgibbs import metrics

SIZE = 4000
RNG = np.random.default_rng(0)
SITE, AGE = RNG.choice(["north", "south", "east"], SIZE), RNG.integers(18, 80, SIZE)
Y = RNG.random(SIZE) < 0.3
SCORES = (np.where(SITE == "east", 0.4, 2.5) * (Y - 0.5) + RNG.normal(size=SIZE)).round(1)
GUESS, WEIGHTS = SCORES > 0, RNG.choice([0, 1, 2.5], SIZE)
GAMMAS = [0, 0.01, 0.1]


def lowest_f1(cells, gamma, weights):
    """The lowest F1 when the shares of these cells of rows shift, as a convex program."""
    cells = np.unique(cells, return_inverse=True)[1]
    mass, hits, both = (np.bincount(cells, weights * x) for x in (1, Y & GUESS, 1 * Y + GUESS))
    q = cp.Variable(len(mass), nonneg=True)
    ball = cp.sum(cp.rel_entr(q, cp.sum(q) * mass / mass.sum())) <= cp.sum(q) * gamma
    return cp.Problem(cp.Minimize(2 * q @ (hits / mass)), [q @ (both / mass) == 1, ball]).solve()


def test_every_figure_of_f1_is_in_its_units():
    limit = lowest_f1(2 * Y + GUESS, 0.05, WEIGHTS)
    options = {"gammas": GAMMAS, "limit": limit, "by": {"site": SITE}, "weights": WEIGHTS}
    report = wg.audit(metrics.f1(np.where(WEIGHTS > 0, Y, np.nan), GUESS), **options)
    curve = report.curve
    close([report.mean, curve.risk[0]], [sk.f1_score(Y, GUESS, sample_weight=WEIGHTS)] * 2, 1e-12)
    close(curve.risk[1:], [lowest_f1(2 * Y + GUESS, g, WEIGHTS) for g in GAMMAS[1:]], 1e-5)
    close(report.group_curve.risk[1:], [lowest_f1(SITE, g, WEIGHTS) for g in GAMMAS[1:]], 1e-5)
    close(report.breaking_gamma, 0.05, 1e-4)
    close(sk.f1_score(Y, GUESS, sample_weight=report.weights), limit, 1e-6)
    slope = np.diff([lowest_f1(2 * Y + GUESS, g, WEIGHTS) for g in (0.099, 0.101)]) / 0.002
    close(curve.beta[2:], slope, 1e-2)
    assert (curve.low < curve.risk).all() and (curve.risk < curve.high).all()
    east = report.columns[0].worst
    assert east.labels == report.groups[0].labels == {"site": "east"}
    close(east.mean, sk.f1_score(Y, GUESS, sample_weight=WEIGHTS * (SITE == "east")), 1e-12)
    stored = json.loads(report.to_json())
    assert [stored[x] for x in ("metric", "higher_is_better", "limit")] == ["F1", True, limit]


def test_accuracy_and_rmse_follow_from_their_losses():
    options = {"gammas": GAMMAS, "loss_range": (0, 1)}
    errors = wg.audit(Y != GUESS, limit=0.3, **options)
    report = wg.audit(metrics.accuracy(Y, GUESS), limit=0.7, **options)
    close(report.curve.risk[2], 1 - numpy_worst_case(1.0 * (Y != GUESS), 0.1)[0], 1e-9)
    close(report.curve.low, 1 - errors.curve.high, 1e-12)
    close(report.certificate.risk, 1 - errors.certificate.risk, 1e-12)
    close(report.certificate.breaking_gamma, errors.certificate.breaking_gamma, 1e-9)
    limit = numpy_worst_case(SCORES**2, 0.1)[0] ** 0.5
    report = wg.audit(metrics.rmse(SCORES, 0 * SCORES), gammas=GAMMAS, limit=limit)
    close([report.curve.risk[2], report.breaking_gamma], [limit, 0.1], 1e-7)


def test_recall_has_clopper_and_pearsons_interval_even_with_no_miss():
    labels = np.arange(300) < 20
    for hits in (20, 17):
        curve = wg.audit(metrics.recall(labels, np.arange(300) < hits), gammas=[0, 0.1]).curve
        close([curve.low[0], curve.high[0]], stats.binomtest(hits, 20).proportion_ci(), 1e-9)
        assert curve.low[1] < curve.low[0]


def test_limits_at_and_past_the_ends_of_the_range():
    metric = metrics.precision(Y, GUESS)
    with pytest.warns(UserWarning, match="runs from 0 to 1"):
        found = [wg.audit(metric, gammas=[5], limit=x) for x in (2, 0, -1)]
    close([x.breaking_gamma for x in found], [0, -np.log(np.mean(~(Y & GUESS))), np.inf], 1e-9)
    assert found[0].curve.risk[0] == 0 and found[0].curve.status[0] == wg.Status.SATURATED


def test_a_ratios_interval_is_that_of_a_plain_bootstrap():
    cost, sales = AGE * (1 + Y), 1.0 + (SITE == "east")
    rows = np.random.default_rng(1).integers(SIZE, size=(1000, SIZE))
    ends = np.quantile(cost[rows].sum(1) / sales[rows].sum(1), [0.025, 0.975])
    curve = wg.audit(metrics.ratio(cost, sales, higher_is_better=True), gammas=[0]).curve
    close([curve.low[0], curve.high[0]], ends, atol=0.12 * np.ptp(ends))


def test_a_ratio_whose_denominator_can_vanish():
    cost, sales = np.ones(100), np.arange(100) % 2
    report = wg.audit(metrics.ratio(cost, sales), gammas=[0.1, 1], by={"g": sales})
    most_idle = numpy_worst_case(1.0 - sales, 0.1)[0]
    close(report.curve.risk, [1 / (1 - most_idle), np.inf], 1e-9)
    assert "inf" in str(report)


@pytest.mark.parametrize(
    ("build", "score", "predicted"),
    [
        (metrics.f1, sk.f1_score, GUESS),
        pytest.param(metrics.auc, sk.roc_auc_score, SCORES, marks=pytest.mark.exhaustive),
    ],
)
def test_a_planted_slice_is_measured_by_the_metric_itself(build, score, predicted):
    report = wg.audit(build(Y, predicted), gammas=[0.1], shift_in={"site": SITE, "age": AGE})
    found, east = report.slices[0], SITE == "east"
    assert found.description == "site = east"
    assert found.low < score(Y[east], predicted[east]) < found.high < report.mean
    truth = score(Y, predicted, sample_weight=numpy_worst_case(1.0 * east, 0.1)[2])
    assert report.feature_curve.low[0] < truth < report.feature_curve.high[0] < report.mean


@pytest.mark.exhaustive
def test_auc_has_delongs_interval_and_says_that_it_is_a_local_optimum():
    metric = metrics.auc(Y, SCORES)
    report = wg.audit(metric, gammas=GAMMAS, limit=0.75, by={"site": SITE, "label": Y})
    wins = np.sign(SCORES[Y][:, None] - SCORES[~Y]) / 2 + 0.5
    error = np.hypot(stats.sem(wins.mean(0)), stats.sem(wins.mean(1)))
    close(report.curve.high[0] - report.curve.low[0], 3.92 * error, 0.12)
    close(sk.roc_auc_score(Y, SCORES, sample_weight=report.weights), 0.75, 1e-7)
    close(report.weights[Y].sum(), Y.mean(), 1e-9)
    close(stats.entropy(report.weights, np.ones(SIZE)), report.breaking_gamma, 1e-6)
    assert any("local optimum" in x for x in report.warnings)
    assert report.columns[1].worst is None and np.isnan(report.groups[0].mean)


def test_a_comparison_is_in_the_metrics_units():
    other = GUESS ^ (np.arange(SIZE) % 20 == 0)
    found = wg.compare_models({"a": metrics.f1(Y, GUESS), "b": metrics.f1(Y, other)}, gammas=GAMMAS)
    difference = found.difference("a", "b")
    close(difference.risk[0], sk.f1_score(Y, GUESS) - sk.f1_score(Y, other), 1e-9)
    rows = np.random.default_rng(1).integers(SIZE, size=(1000, SIZE))
    a, b = (2 * (Y & x)[rows].sum(1) / (1 * Y + x)[rows].sum(1) for x in (GUESS, other))
    ends = np.quantile(a - b, [0.025, 0.975])
    close([difference.low[0], difference.high[0]], ends, atol=0.12 * np.ptp(ends))
    assert "a has a clearly higher worst-case F1 than b" in str(found)


def test_refusals():
    f1 = metrics.f1(Y, GUESS)
    for call, message in [
        (lambda: wg.audit(metrics.precision(Y, 0 * Y)), "no row is predicted positive"),
        (lambda: wg.audit(metrics.auc(0 * Y, SCORES)), "all the rows have one class"),
        (lambda: wg.audit(metrics.f1([1, None, 0], [1, 1, 0])), r"inputs of F1 .* row 1 \(nan\)"),
        (lambda: wg.audit(f1, loss_range=(0, 1)), "which F1 is not"),
        (lambda: wg.audit(metrics.auc(Y, SCORES), ball=wg.balls.CVaR()), "must be KL for AUC"),
        (lambda: wg.compare_models({"a": f1, "b": SCORES}), "must have the same metric"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_group_with_costs_and_no_sales_is_the_worst():
    sales = np.arange(100) % 2
    report = wg.audit(metrics.ratio(np.ones(100), sales), gammas=[0.1], by={"g": sales})
    assert report.columns[0].worst.name == "g=0"
