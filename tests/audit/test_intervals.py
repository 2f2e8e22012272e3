"""Intervals for rare errors and repeated users, and on the difference of two models."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case

RNG = np.random.default_rng(0)
USERS = np.arange(50).repeat(20)


@pytest.mark.parametrize("errors", [0, 1, 30, 200])
def test_errors_get_the_worst_case_of_clopper_and_pearson(errors):
    curve = wg.audit(np.arange(200) < errors, gammas=[0, 0.1]).curve
    rates = stats.binomtest(errors, 200).proportion_ci()
    for found, rate in zip((curve.low, curve.high), rates, strict=True):
        close(found, [rate, numpy_worst_case([0, 1], 0.1, [1 - rate, rate])[0]], 1e-7)


def test_copies_of_a_row_tell_no_more_than_the_row():
    rng = np.random.default_rng(1)
    losses = rng.normal(size=50)
    curve = wg.audit(losses[USERS], gammas=[0], cluster=[f"u{x}" for x in USERS]).curve
    student = np.ptp(stats.t.interval(0.95, 49, scale=stats.sem(losses)))
    assert student < curve.high[0] - curve.low[0] < 1.35 * student
    none = wg.audit(np.zeros(1000), gammas=[0], cluster=USERS)
    close(none.curve.high, [1 - 0.025 ** (1 / 50)], 1e-9)
    assert "1,000 rows in 50 clusters" in str(none) and "Every loss is 0" in none.warnings[-1]


def test_intervals_cover_with_repeated_users():
    rng = np.random.default_rng(1)
    truth, covered = numpy_worst_case([0, 1], 0.1, [0.8, 0.2])[0], 0
    for _ in range(100):
        errors = rng.random(1000) < rng.beta(1, 4, 50)[USERS]
        curve = wg.audit(errors, gammas=[0.1], cluster=USERS).curve
        covered += curve.low[0] <= truth <= curve.high[0]
    assert 90 <= covered < 100


@pytest.mark.parametrize(
    ("losses", "cluster", "reason"),
    [
        (RNG.random(1000), USERS % 8, "only 8 independent clusters"),
        (np.append(np.zeros(997), [1, 2, 3]), None, "a handful of rows"),
        (np.append(np.zeros(999), 0.3), None, "only two values"),
        (USERS == 3, USERS, "only 1 of the clusters"),
        (np.full(1000, 0.3), None, "Every loss is the same"),
    ],
)
def test_the_report_says_where_intervals_fall_short(losses, cluster, reason):
    warnings = wg.audit(losses, gammas=[0], cluster=cluster).warnings
    assert any(reason in x and "less than 90%" in x for x in warnings)


def test_a_paired_difference_and_its_crossing():
    rng = np.random.default_rng(1)
    common = rng.beta(2, 2, 1000)
    losses = {"erratic": 1.2 * common + rng.normal(0, 0.01, 1000), "steady": common + 0.12}
    gammas = [0, 0.01, 0.5]

    def gap(gamma, rows=slice(None)):
        a, b = (numpy_worst_case(x[rows], max(gamma, 1e-7))[0] for x in losses.values())
        return a - b

    found = wg.compare_models(pd.DataFrame(losses), gammas=gammas)
    difference, reverse = found.difference(*losses), found.difference("steady", "erratic")
    close(difference.risk[1:], [gap(0.01), gap(0.5)], 1e-7)
    close(found.crossings("steady", "erratic"), [optimize.brentq(gap, 0.01, 0.5)], 1e-6)
    close([reverse.risk, reverse.low], [-difference.risk, -difference.high], 0)
    expected = np.quantile([gap(0.01, rng.choice(1000, 1000)) for _ in range(300)], [0.025, 0.975])
    close([difference.low[1], difference.high[1]], expected, atol=0.15 * np.ptp(expected))
    assert (
        found.curves["erratic"].high[1] > found.curves["steady"].low[1] and difference.high[1] < 0
    )
    assert str(found).startswith("erratic has a clearly lower") and "ranking flips" in str(found)
    (stored,) = json.loads(found.to_json())["differences"]
    assert stored["crossings"] == found.crossings(*losses) and stored["a"] == "erratic"
    with pytest.raises(ValueError, match="no model is named 'x'"):
        found.difference("x", "steady")


def test_models_without_errors_are_not_known_to_be_equal():
    found = wg.compare_models({"a": np.zeros(200), "b": np.zeros(200)}, gammas=[0])
    difference, reach = found.difference("a", "b"), 1 - 0.025 ** (1 / 200)
    close([difference.low, difference.high], [[-reach], [reach]], 1e-9)
    assert not found.crossings("a", "b") and str(found).startswith("The data do not tell")


@pytest.mark.parametrize("losses", [np.arange(40) < 12, np.linspace(0, 1, 40)])
def test_models_that_agree_on_every_row_may_still_differ(losses):
    found = wg.compare_models({"a": losses, "b": losses}, gammas=[0, 9])  # 9 is saturated.
    reach = stats.binomtest(0, 40).proportion_ci().high  # 0.088
    difference = found.difference("a", "b")
    close([difference.low, difference.high], [[-reach] * 2, [reach] * 2], 1e-9)
    assert any("equal in all the rows" in x for x in found.warnings)


@pytest.mark.parametrize("extra_errors", range(4))
def test_a_difference_of_one_percent_on_a_hundred_rows_is_covered(extra_errors):
    """If one model gets 1% more rows wrong, 98% of samples show at most three of them."""
    rows = np.arange(100)
    found = wg.compare_models({"a": rows < 30 + extra_errors, "b": rows < 30}, gammas=[0])
    assert found.difference("a", "b").low[0] <= 0.01 <= found.difference("a", "b").high[0]


@pytest.mark.parametrize(
    ("losses", "options", "message"),
    [
        ({"a": [0, 1]}, {}, "two or more"),
        ([[0, 1], [1, 0]], {}, "two or more"),
        ({"a": [0, 1], "b": [0, 1, 2]}, {}, r"losses\['b'\] must have shape"),
        ({"a": [0, 1], "b": [0, np.nan]}, {}, r"losses\['b'\] must be finite"),
        (dict.fromkeys(range(101), (0, 1)), {}, "past the limit"),
        ({"a": [0, 1], "b": [1, 0]}, {"cluster": ["u", None]}, "missing .* row 1"),
        ({"a": [0, 1], "b": [1, 0]}, {"cluster": ["u", "u"]}, "at least two"),
        ({"a": [0, 1], "b": [1, 0]}, {"ball": "cvar"}, "ball must be"),
    ],
)
def test_refusals(losses, options, message):
    with pytest.raises(ValueError, match=message):
        wg.compare_models(losses, **options)
