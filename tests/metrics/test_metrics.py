"""Metrics' values against scikit-learn, and their worst cases against cvxpy and SciPy."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.optimize import minimize
from scipy.special import rel_entr
from sklearn import metrics as sk

import wcgibbs as wg
from tests.oracle import close
from wcgibbs import balls, metrics

N = 24
rng = np.random.default_rng(0)
Y = np.arange(N) % 3 == 0
SCORES = (Y + rng.normal(size=N)).round(1)  # Rounding makes ties.
GUESS, W = SCORES > 0.5, rng.uniform(0.5, 2, N)
A, B = rng.normal(size=N), rng.exponential(size=N)
P = W / W.sum()
RATIOS = {
    "precision": (metrics.precision(Y, GUESS), Y & GUESS, GUESS),
    "recall": (metrics.recall(Y, GUESS), Y & GUESS, Y),
    "f1": (metrics.f1(Y, GUESS), 2 * (Y & GUESS), 1 * Y + GUESS),
    "accuracy": (metrics.accuracy(Y, GUESS), Y == GUESS, np.ones(N)),
    "ratio": (metrics.ratio(A, B), A, B),
    "yield": (metrics.ratio(A, B, higher_is_better=True), A, B),
}
GROUPS = np.arange(N) % 2
# Each ball's constraints on `q`, whose total is `s`, as Charnes and Cooper's substitution needs.
BALLS = {
    "KL": (balls.KL(), lambda q, s, g: [cp.sum(cp.rel_entr(q, s * P)) <= s * g]),
    "CVaR": (balls.CVaR(), lambda q, s, g: [q <= s * P * np.exp(g)]),
    "TV": (balls.TotalVariation(), lambda q, s, g: [cp.norm1(q - s * P) <= 2 * s * g]),
    "groups": (
        balls.WithinGroups(GROUPS, 2),
        lambda q, s, g: [cp.sum(cp.rel_entr(q, s * P)) <= s * g, GROUPS @ q == s * (GROUPS @ P)],
    ),
    "moments": (
        balls.Moments(GROUPS * 1.0, 0.6),
        lambda q, s, g: [cp.sum(cp.rel_entr(q, s * P)) <= s * g, GROUPS @ q == s * 0.6],
    ),
}


def worst_ratio(name, ball, gamma):
    metric, a, b = RATIOS[name]
    q, s = cp.Variable(N, nonneg=True), cp.Variable(nonneg=True)
    goal = (cp.Minimize if metric.higher_is_better else cp.Maximize)(q @ (1.0 * a))
    constraints = [q @ (1.0 * b) == 1, cp.sum(q) == s, *BALLS[ball][1](q, s, gamma)]
    return cp.Problem(goal, constraints).solve(cp.CLARABEL)


@pytest.mark.parametrize("weights", [None, W])
def test_values_are_scikit_learns(weights):
    for ours, theirs, second in [
        (metrics.accuracy, sk.accuracy_score, GUESS),
        (metrics.precision, sk.precision_score, GUESS),
        (metrics.recall, sk.recall_score, GUESS),
        (metrics.f1, sk.f1_score, GUESS),
        (metrics.auc, sk.roc_auc_score, SCORES),
        (metrics.rmse, sk.root_mean_squared_error, SCORES),
    ]:
        close(ours(Y, second).value(weights), theirs(Y, second, sample_weight=weights), 1e-6)


@pytest.mark.parametrize("name", ["precision", "recall", "f1"])
def test_the_worst_rate_is_exact_up_to_and_past_saturation(name):
    for gamma in (0, 0.01, 0.1, 0.3, 1.0, 5.0):
        expected = worst_ratio(name, "KL", gamma) if gamma else RATIOS[name][0].value(W)
        assert abs(RATIOS[name][0].worst(gamma, weights=W) - expected) < 1e-5


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "ball"),
    [("accuracy", "KL"), ("yield", "KL"), ("f1", "CVaR"), ("f1", "TV"), ("ratio", "moments")],
)
def test_the_worst_ratio_is_exact_in_other_balls(name, ball, x64):
    for gamma in (0.1, 0.4, 2.0):
        found = RATIOS[name][0].worst(gamma, ball=BALLS[ball][0], weights=W)
        assert abs(found - worst_ratio(name, ball, gamma)) < 1e-6 * max(1, abs(found))


@pytest.mark.exhaustive
def test_the_worst_auc_is_the_optimum_that_slsqp_finds(x64):
    wins = np.sign(SCORES[Y][:, None] - SCORES[~Y]) / 2 + 0.5
    constraints = [
        {"type": "eq", "fun": lambda q: [(q - P)[Y].sum(), (q - P)[~Y].sum()]},
        {"type": "ineq", "fun": lambda q: 0.1 - rel_entr(q, P).sum()},
    ]
    best = minimize(
        lambda q: q[Y] @ wins @ q[~Y] / (P[Y].sum() * P[~Y].sum()),
        P,
        method="SLSQP",
        bounds=[(1e-9, 1)] * N,
        constraints=constraints,
        tol=1e-10,
        options={"maxiter": 1000},
    )
    worst = jax.jit(jax.value_and_grad(lambda g: metrics.auc(Y, SCORES).worst(g, weights=W)))
    close(worst(0.1)[0], best.fun, 1e-6)
    close(worst(0.1)[1], (worst(0.1001)[0] - worst(0.0999)[0]) / 0.0002, 1e-4)


@pytest.mark.exhaustive
def test_a_ratios_derivatives_are_those_of_its_values(x64):
    inputs, direction = (A, B, W, 0.1), (*rng.normal(size=(3, N)) / 100, 1.0)

    def along(t):
        a, b, w, gamma = (x + t * d for x, d in zip(inputs, direction, strict=True))
        return metrics.ratio(a, b).worst(gamma, weights=w)

    both = jax.jit(lambda t: jax.jvp(jax.value_and_grad(along), (t,), (1.0,)))
    (_, slope), (_, curvature) = both(0.0)
    above, below = (np.array(both(t)[0]) for t in (1e-5, -1e-5))
    close([slope, curvature], (above - below) / 2e-5, 1e-5)
    top = np.argmax(A / B)  # Once the ball is saturated, only the top row matters.
    moved = (direction[0][top] - A[top] / B[top] * direction[1][top]) / B[top]
    inputs = A, B, W, 50.0
    close(jax.grad(along)(0.0), moved, 1e-9)


@pytest.mark.exhaustive
def test_a_denominator_that_can_vanish_gives_an_infinite_ratio():
    metric = metrics.ratio([1.0, 1.0, 1.0, 0.0], [1.0, 1.0, 0.0, 0.0])
    found = jax.vmap(metric.worst)(jnp.array([0, 1.0, jnp.nan]))
    np.testing.assert_array_equal(found, [1.5, np.inf, np.nan])


def test_a_missing_value_counts_unless_its_row_has_no_weight():
    labels, weights = np.where(np.arange(N) == 1, np.nan, Y), np.where(np.arange(N) == 1, 0, W)
    for build, second in [(metrics.f1, GUESS), (metrics.auc, SCORES), (metrics.rmse, SCORES)]:
        assert np.isnan(build(labels, second).value())
        close(build(labels, second).value(weights), build(Y, second).value(weights), 1e-6)
    assert np.isnan(metrics.f1(labels, GUESS).worst(0.1))
    close(*(metrics.f1(y, GUESS).worst(0.1, weights=weights) for y in (labels, Y)), 1e-6)
    assert np.isnan(metrics.recall(0 * Y, GUESS).worst(0.1))


def test_metrics_are_built_from_traced_arrays():
    def values(y, scores):
        built = metrics.f1(y, scores > 0.5), metrics.auc(y, scores), metrics.rmse(y, scores)
        return [x.value(W) for x in (*built, metrics.accuracy(y, scores > 0.5))]

    close(jax.jit(values)(Y, SCORES), values(Y, SCORES), 1e-6)


def test_classes_are_of_any_type():
    truth, guess = np.where(Y, "spam", "ham"), np.where(GUESS, "spam", "ham")
    for form in (list, pd.Series, pl.Series, pd.Categorical):
        close(
            metrics.f1(form(truth), form(guess), positive="spam").value(),
            sk.f1_score(Y, GUESS),
            1e-6,
        )
        close(metrics.accuracy(form(truth), form(guess)).value(), np.mean(Y == GUESS), 1e-6)
    close(metrics.recall(2 * Y - 1, 2 * GUESS - 1).value(), sk.recall_score(Y, GUESS), 1e-6)
    close(metrics.accuracy(Y, 1.0 * GUESS).value(), np.mean(Y == GUESS), 1e-6)
    close(metrics.rmse(np.uint8([1]), np.uint8([3])).value(), 2)
    close(metrics.auc([0, 1], [1e9, 1e9 + 1]).value(), 1)  # float32 would make these a tie.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.f1(Y, SCORES), "compare them with a threshold"),
        (lambda: metrics.accuracy(Y, SCORES), "compare them with a threshold"),
        (lambda: metrics.accuracy(["0", "1"], [0, 1]), "classes like those of labels"),
        (lambda: metrics.f1([0, 1, 2], [0, 1, 1]), "positive="),
        (lambda: metrics.f1(["a", "b"], ["a", "b"], positive="A"), "no row has 'A'"),
        (lambda: metrics.rmse(A, A[:, None]), r"shapes \(24,\) and \(24, 1\)"),
        (lambda: metrics.ratio(B, A), "denominators must not be negative"),
        (lambda: metrics.f1(Y, GUESS).value(W[1:]), "weights must have shape"),
        (lambda: metrics.f1(Y, GUESS).worst(-1), "gamma must not be negative"),
        (lambda: metrics.auc(Y, SCORES).worst(0.1, ball=wg.balls.CVaR()), "must be KL for AUC"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("metric", [RATIOS["f1"][0], metrics.auc(Y, SCORES), metrics.rmse(A, B)])
def test_an_influence_is_the_slope_as_mass_moves_to_a_row(metric):
    steps = 1e-6 * (np.eye(N) - P)
    slopes = [(metric._value(P + step) - metric._value(P - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(metric._influence(W), slopes, atol=1e-7)


def test_classes_that_are_written_in_two_ways_are_noticed():
    words = np.where(np.tile(Y, 2), "yes", "no")
    with pytest.raises(ValueError, match="classes like those of labels"):
        metrics.f1(words, np.tile(GUESS, 2), positive="yes")
    with pytest.warns(UserWarning, match="'no' is never predicted") as caught:
        assert metrics.accuracy(words[:36], np.char.title(words[:36])).value() == 0
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="label -100") as caught:
        metrics.recall([0, 1, -100], [0, 1, 1], positive=1)
    assert caught[0].filename == __file__
