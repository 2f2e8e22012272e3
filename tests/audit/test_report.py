"""What a reader of the report is told."""

import dataclasses
import re

import numpy as np
import pytest
from scipy import stats

import wcgibbs as wg
from wcgibbs._audit.features import as_feature
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.slices import find_slices
from wcgibbs._audit.units import units_of

ERRORS = np.arange(1000) < 100
ACCURACY = wg.metrics.accuracy(ERRORS, np.zeros(1000, bool))
TO_A_FIFTH = stats.entropy([0.2, 0.8], [0.1, 0.9])


def text_of(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize(
    ("most_errors", "verdict", "tone"),
    [
        (0.09, "fails", "bad"),
        (0.11, "too close to call", "doubtful"),
        (0.15, "fragile", "doubtful"),
        (0.205, "fragile", "doubtful"),  # Only the interval reaches this under a small shift.
        (0.3, "holds", "good"),
    ],
)
def test_a_ceiling_and_a_floor_get_the_same_verdict(most_errors, verdict, tone):
    loss = wg.audit(ERRORS, gammas=[1], limit=most_errors)
    score = wg.audit(ACCURACY, gammas=[1], limit=1 - most_errors)
    assert text_of(loss).startswith(f"Verdict: {verdict}. The mean loss is 0.1, ")
    assert text_of(score).startswith(f"Verdict: {verdict}. The accuracy is 0.9, ")
    assert f'class="verdict {tone}"' in score._repr_html_() and "What to do next" in str(score)
    assert ("above the limit" in text_of(score)) == (verdict != "fails")


def test_no_error_in_few_rows_is_no_ground_for_confidence():
    assert str(wg.audit(np.zeros(50), gammas=[0.01], limit=0.05)).startswith("Verdict: too close")
    assert str(wg.audit([2.0, 2.1], gammas=[0.01], limit=9)).startswith("Verdict: too few rows")


def test_the_opening_explains_one_radius_by_the_yardstick():
    report = wg.audit(ERRORS, gammas=[0.001, 1], limit=0.2, shift_in={"x": np.arange(1000) % 7})
    opening = text_of(report).partition("Where the model is weakest")[0]
    assert (
        f"as if a group grew from a tenth of the rows to 20% (gamma = {TO_A_FIFTH:.4g})" in opening
    )
    assert opening.count("gamma") == 1
    low, high = stats.binomtest(100, 1000).proportion_ci()
    assert f"from 1,000 rows, is {low:.4g} to {high:.4g}" in opening


def test_a_group_that_misses_the_limit_is_named_though_the_whole_holds():
    site = np.where(ERRORS, "east", "west")
    text = text_of(wg.audit(ERRORS, gammas=[1], limit=0.3, by={"site": site}))
    assert text.startswith("Verdict: holds") and "group site=east, which alone misses" in text


def test_tied_rows_are_not_listed():
    assert "harmful rows" not in str(wg.audit(ERRORS, gammas=[0.1]))
    assert "harmful rows" in str(wg.audit(np.arange(20), gammas=[0.1]))


def test_a_warning_on_several_models_is_given_once():
    found = wg.compare_models({"a": ERRORS, "b": ERRORS[::-1]}, gammas=[5])
    assert [x[:5] for x in found.warnings if "saturated" in x] == ["a, b:"]


def test_a_long_threshold_is_rounded_without_moving_a_row():
    speeds = np.array([0, 6.904679999999999, 6.9051, 8.055459999999999, 0.3, 1234567890])
    feature = as_feature("wind", speeds, np.ones(6, bool), [])
    assert feature.levels == ["0", "0.3", "6.905", "6.9051", "8.06", "1234567890"]
    assert list(feature.codes) == [0, 2, 3, 4, 1, 5]


def test_a_broad_slice_is_narrowed_to_its_worst_part():
    rng, ones, live = np.random.default_rng(0), np.ones(30_000), np.ones(30_000, bool)
    age = rng.integers(0, 100, 30_000)
    losses = rng.normal(1.0 * (age >= 30) + 0.3 * (age >= 80))
    sample, units = Sample(losses, ones, wg.balls.KL()), units_of(losses, ones, None, rng)
    (found,) = find_slices([as_feature("age", age, live, [])], sample, units, live, rng)
    assert re.fullmatch(r"age > (7[789]|8[01])", found.description)


def test_a_slice_that_cannot_be_narrowed_is_not_called_a_weak_spot():
    site = np.arange(1000) % 3 > 0
    report = wg.audit(site, gammas=[0.1], limit=2, shift_in={"site": site})
    assert "67% of the data, so it is a broad pattern" in text_of(report)
    assert "Look at the rows" not in text_of(report)
    assert "which alone misses the limit" in text_of(dataclasses.replace(report, limit=0.9))


def test_a_metrics_name_stays_text():
    metric = wg.metrics.ratio(ERRORS, np.ones(1000), name="<b>$a_$\x1b")
    report = wg.audit(metric, gammas=[0.1], limit=0.5)
    assert "<b>" not in report.to_html() and "\x1b" not in str(report)
