"""Shifts in named columns, their slices, and the summaries of groups."""

import datetime
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case
from wcgibbs._audit.features import as_feature
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.slices import find_slices
from wcgibbs._audit.units import units_of

SIZE = 20_000
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RNG.integers(18, 80, SIZE),
        "site": RNG.choice(["north", "south", "east", None], SIZE),
        "income": np.where(RNG.random(SIZE) < 0.1, np.nan, RNG.lognormal(size=SIZE)),
    }
)
PLANTED = ((TABLE.age > 45) & (TABLE.site == "north")).to_numpy()
MEANS = 0.3 + 0.7 * PLANTED + 0.3 * TABLE.income.isna().to_numpy()
LOSSES = RNG.exponential(MEANS).round(2)  # Few distinct losses need only a small program.
GAMMAS = [0.03, 0.3]


def test_a_known_shift_and_a_planted_slice():
    report = wg.audit(LOSSES, gammas=GAMMAS, shift_in=TABLE)
    curve, truth = report.feature_curve, [numpy_worst_case(MEANS, g)[0] for g in GAMMAS]
    close(curve.risk, truth, 0.05)
    assert (curve.low < truth).all() and (truth < curve.high).all()
    first, second = report.slices
    assert first.description == "age > 45 and site = north" and (first.mask == PLANTED).all()
    close([first.rows, first.share], [PLANTED.sum(), PLANTED.mean()], 1e-12)
    assert first.low < MEANS[PLANTED].mean() < first.high < first.low + 0.15
    assert second.description == "income is missing"
    assert "cannot see a change in the labels' law" in report.warnings[-1]
    stored = json.loads(report.to_json())
    assert stored["feature_curve"]["high"] == list(curve.high) and "mask" not in stored["slices"][0]
    assert first.description in str(report).replace("\n", " ")


def test_shuffled_losses_stay_at_the_mean_and_give_no_slice():
    rng = np.random.default_rng(1)
    report = wg.audit(rng.permutation(LOSSES), gammas=GAMMAS, shift_in=TABLE)
    close(report.feature_curve.risk, [LOSSES.mean()] * 2, 0.03)
    assert not report.slices and "No slice" in str(report)


def test_a_column_that_names_users_finds_nothing_in_new_ones():
    rng = np.random.default_rng(1)
    users = np.arange(200).repeat(15)
    losses = rng.random(200)[users]
    options = {"gammas": [0.3], "shift_in": {"user": users.astype(str)}, "by": {"g": users % 50}}
    report = wg.audit(losses, cluster=users, **options)
    close(report.feature_curve.risk, [losses.mean()], 1e-9)
    close(report.shuffled_group_risk, report.group_curve.risk, 0.05)
    assert not report.slices


def test_a_users_label_crossed_with_a_rows_label_is_no_finding():
    rng = np.random.default_rng(1)
    users = np.arange(200).repeat(15)
    by = {"g": users % 50, "device": np.arange(3000) % 2}
    report = wg.audit(rng.random(200)[users], gammas=[0.3], by=by, cluster=users)
    close(report.shuffled_group_risk, report.group_curve.risk, 0.05)


def test_few_rows_never_make_the_curve_fall():
    rng = np.random.default_rng(0)
    table = {name: rng.normal(size=303) for name in "abc"}
    errors = rng.random(303) < np.where(table["a"] > 0.5, 0.45, 0.12)
    report = wg.audit(errors, gammas=[0.3, 1, 3, 5], shift_in=table)
    curve = report.feature_curve
    assert (np.diff(curve.risk, prepend=errors.mean()) >= 0).all()
    assert (curve.low <= curve.risk).all() and curve.high[-1] >= 0.45
    assert any("5 there are too few rows" in x for x in report.warnings)


def test_features_that_are_constant_for_each_user_are_not_memorised(monkeypatch):
    fit, shared = HistGradientBoostingRegressor.fit, []

    def spy(model, table, *rest, **validation):
        shared.append({*map(tuple, table)} & {*map(tuple, validation["X_val"])})
        return fit(model, table, *rest, **validation)

    monkeypatch.setattr(HistGradientBoostingRegressor, "fit", spy)
    rng, users = np.random.default_rng(0), np.arange(200).repeat(25)
    features = rng.normal(size=(5, 200))
    means = 0.3 * features[0]
    losses = ((means + rng.normal(0, 0.5, 200))[users] + rng.normal(0, 0.3, 5000)).round(2)
    table = dict(zip("abcde", features[:, users], strict=True))
    report = wg.audit(losses, gammas=[0.3], shift_in=table, cluster=users)
    assert shared == [set()] * 5  # In no fold is a user both fitted and used for early stopping.
    true_excess = numpy_worst_case(means, 0.3)[0] - means.mean()
    assert 0.65 * true_excess < report.feature_curve.risk[0] - report.mean < 1.3 * true_excess


def test_the_mean_of_a_weak_slice_is_not_inflated_by_its_confirmation():
    """The slice is so weak that it is confirmed only when the noise favours it."""
    rng, ones, live, errors = np.random.default_rng(0), np.ones(1200), np.ones(1200, bool), []
    means = 0.3 * (np.arange(1200) % 2)
    features = [as_feature("site", means > 0, live, [])]
    for _ in range(600):
        losses = rng.normal(means)
        sample, units = Sample(losses, ones, wg.balls.KL()), units_of(losses, ones, None, rng)
        found = find_slices(features, sample, units, live, rng)
        errors += [one.mean - means[one.mask].mean() for one in found]
    assert len(errors) > 80 and abs(np.mean(errors)) < 2.5 * stats.sem(errors)


def test_a_column_with_one_known_value():
    lone = np.append(1.0, np.full(999, np.nan))
    report = wg.audit(LOSSES[:1000], gammas=[0.1], shift_in={"x": lone, "y": [None] * 999 + ["a"]})
    close(report.feature_curve.risk, [LOSSES[:1000].mean()], 1e-9)


STEP = np.arange(300) % 6
DAYS = [datetime.date(2020, 1, 1 + int(day)) for day in STEP]


@pytest.mark.parametrize(
    ("column", "description"),
    [
        (pl.Series([None if x == 0 else x / 10 for x in STEP], dtype=pl.Float32), "x > 0.3"),
        ([None if x == 0 else int(x) for x in STEP], "x > 3"),
        (pa.array(DAYS), "x > 2020-01-04"),
        (pd.Categorical(np.minimum(STEP, 4)), "x = 4"),
        (pa.array(np.where(STEP > 3, "<b>", "a")).dictionary_encode(), "x = <b>"),
        (np.ma.array(STEP, mask=STEP > 3), "x is missing"),
        (STEP > 3, "x = True"),
    ],
)
def test_columns_of_any_type(column, description):
    live = np.arange(300) > 5
    losses = np.where(live, STEP > 3, np.nan)
    report = wg.audit(losses, gammas=[0.1], weights=live, shift_in={"x": column, "y": np.ones(300)})
    close(report.feature_curve.risk, [numpy_worst_case(losses[live], 0.1)[0]], 0.01)
    (found,) = report.slices
    assert found.description == description and (found.mask == (losses == 1)).all()
    assert "<b>" not in report._repr_html_()


def test_refusals():
    with pytest.raises(ValueError, match="at least 100 rows"):
        wg.audit(LOSSES[:50], shift_in=TABLE[:50])
    with pytest.raises(ValueError, match=r"shift_in\['x'\] must have shape"):
        wg.audit(LOSSES, shift_in={"x": STEP})


def test_each_column_is_summarised_and_tiny_groups_are_kept_out():
    rare = np.where(np.arange(SIZE) == LOSSES.argmax(), "lone", "usual")
    by = {"site": TABLE.site, "rare": rare, "noise": np.arange(SIZE) % 500}
    report = wg.audit(LOSSES, gammas=[0.3], by=by)
    site, rare, noise = report.columns
    sums = TABLE.assign(loss=LOSSES).groupby("site", dropna=False).loss.agg(["mean", "size"])
    close(site.risk, numpy_worst_case(sums["mean"], 0.3, sums["size"])[0], 1e-9)
    close([site.worst.mean, site.worst.rows], sums.loc["north"], 1e-12)
    close([site.shuffled_risk, noise.shuffled_risk], [LOSSES.mean(), noise.risk], 0.02)
    assert (site.groups, rare.worst.labels) == (4, {"rare": "usual"})
    close(rare.risk, LOSSES.mean(), 1e-12)
    report = wg.audit(LOSSES, gammas=[0.3], by={"rare": by["rare"]})
    assert report.groups[0].labels == {"rare": "lone"} and " lone" not in str(report)
