"""`audit_shift`, on shifts whose true effect has a closed form or is counted directly."""

import dataclasses
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit, rel_entr
from scipy.stats import binomtest, norm
from sklearn.metrics import f1_score, roc_auc_score

import wcgibbs as wg
from wcgibbs._report.blocks import figures_of

ROWS = 2000


def draw(seed, moved=0.0, rows=ROWS):
    """Two normal columns and a label. The model errs with chance Phi(x - 1)."""
    rng = np.random.default_rng(seed)
    table = {"noise": rng.normal(size=rows), "x": rng.normal(moved, size=rows)}
    table["kind"] = rng.choice(["a", "b", "c"], rows)
    return (rng.normal(size=rows) < table["x"] - 1).astype(float), table


def true_error(moved):
    return norm.cdf((moved - 1) / np.sqrt(2))


ERRORS, TABLE = draw(0)
NEW_ERRORS, NEW_TABLE = draw(1, 0.8)


def some(losses, count):
    return np.where(np.arange(len(losses)) < count, losses, np.nan)


@pytest.fixture(scope="module")
def unlabelled():
    return wg.audit_shift(ERRORS, TABLE, NEW_TABLE, limit=0.3)


def test_the_estimate_follows_a_shift_in_one_column(unlabelled):
    assert unlabelled.estimate == pytest.approx(true_error(0.8), abs=0.03)
    assert unlabelled.low < true_error(0.8) < unlabelled.high < unlabelled.low + 0.1
    assert unlabelled.estimate == pytest.approx(unlabelled.weights @ ERRORS)
    assert unlabelled.kl == pytest.approx(0.8**2 / 2, rel=0.25)
    assert unlabelled.effective_rows == pytest.approx(ROWS * np.exp(-(0.8**2)), rel=0.2)
    assert unlabelled.overlap > 0.99 and unlabelled.verdict == "beyond"
    first, *others = unlabelled.columns
    assert first.name == "x"
    assert first.effect == pytest.approx(true_error(0.8) - true_error(0), abs=0.04)
    assert max(abs(x.effect) for x in others) < 0.01
    threshold = float(first.description.removeprefix("x > "))
    assert first.new_share == pytest.approx((NEW_TABLE["x"] > threshold).mean())
    assert first.share == pytest.approx((TABLE["x"] > threshold).mean())


def test_without_labels_it_says_what_it_cannot_see(unlabelled):
    assert unlabelled.gap is None and unlabelled.gamma_needed is None
    assert any("labels' law" in x and "cannot see" in x for x in unlabelled.warnings)
    opening = " ".join(str(unlabelled).split("What to do next")[0].split())
    assert opening.startswith("Verdict: likely fails. The mean loss on the 2,000")
    assert "cannot see" in opening and "KL" not in opening and "gamma" not in opening


def test_the_json_is_strict_and_has_the_manuals_fields(unlabelled):
    stored = json.loads(unlabelled.to_json(), parse_constant=pytest.fail)
    assert set(stored) == {x.name for x in dataclasses.fields(unlabelled)} - {"weights"} | {
        "format_version"
    }
    manual = (Path(__file__).parents[2] / "docs" / "new-data.md").read_text()
    assert [x for x in [*stored, *stored["columns"][0]] if f"`{x}`" not in manual] == []


def test_no_shift_changes_nothing():
    report = wg.audit_shift(ERRORS, TABLE, draw(2)[1], limit=0.4)
    assert report.estimate == pytest.approx(ERRORS.mean(), abs=0.02)
    assert report.kl < 0.01 and report.overlap == 1 and report.verdict == "within"


@pytest.mark.parametrize(
    ("column", "description"),
    [(TABLE["x"] + 9, "x > "), (np.full(ROWS, np.nan), "x is missing")],
    ids=["far", "missing"],
)
def test_it_declines_without_overlap(column, description):
    report = wg.audit_shift(ERRORS, TABLE, NEW_TABLE | {"x": column}, limit=0.9)
    assert np.isnan([report.estimate, report.low, report.high, *report.weights]).all()
    assert report.overlap < 0.01 and report.verdict == "unclear"
    assert report.columns[0].description.startswith(description)
    assert str(report).startswith("No estimate") and not re.search(r"\bnan\b", report.to_html())


def test_the_interval_lets_unmatched_rows_have_any_loss():
    kinds = np.where(np.arange(ROWS) < 0.4 * ROWS, "never seen", TABLE["kind"])
    report = wg.audit_shift(ERRORS, TABLE, draw(2)[1] | {"kind": kinds})
    assert report.overlap == pytest.approx(0.6, abs=0.01)
    assert report.low < 0.6 * true_error(0) < 0.6 * true_error(0) + 0.4 < report.high
    assert any("40% of the new rows do not overlap" in x for x in report.warnings)


@pytest.mark.exhaustive
def test_many_rare_labels_are_unmatched_only_if_the_reference_lacks_their_like():
    ids = [np.char.add(prefix, (np.arange(400) // 4).astype(str)) for prefix in "ab"]
    assert wg.audit_shift(ERRORS[:400], *ids).overlap == 0
    unique = [np.char.add(prefix, np.arange(100).astype(str)) for prefix in "ab"]
    assert wg.audit_shift(ERRORS[:100], *unique).overlap == 1


def test_labels_split_the_gap_by_cause():
    mix = wg.audit_shift(ERRORS, TABLE, NEW_TABLE, new_losses=NEW_ERRORS)
    exact = binomtest(int(NEW_ERRORS.sum()), ROWS).proportion_ci()
    assert (mix.estimate, mix.low, mix.high) == pytest.approx((NEW_ERRORS.mean(), *exact))
    assert mix.gap == pytest.approx(NEW_ERRORS.mean() - ERRORS.mean())
    assert mix.from_labels_low < 0 < mix.from_labels_high and abs(mix.from_labels) < 0.03
    rates = [[x.mean(), 1 - x.mean()] for x in (NEW_ERRORS, ERRORS)]
    assert mix.gamma_needed == pytest.approx(rel_entr(*rates).sum())

    both = wg.audit_shift(ERRORS, TABLE, NEW_TABLE, new_losses=NEW_ERRORS + 2)
    assert both.from_labels == pytest.approx(mix.from_labels + 2)
    assert both.from_features + both.from_labels == pytest.approx(both.gap)
    assert both.gamma_needed == np.inf and "Retrain" in str(both)


def test_a_few_labels_overrule_the_columns_only_when_they_disagree(unlabelled):
    agreeing = wg.audit_shift(ERRORS, TABLE, NEW_TABLE, new_losses=some(NEW_ERRORS, 10))
    assert agreeing.estimate == pytest.approx(true_error(0.8), abs=0.05)
    assert agreeing.labelled_rows == 10 and agreeing.high - agreeing.low > 0.4
    assert agreeing.without_labels == unlabelled.estimate
    moved = wg.audit_shift(ERRORS, TABLE, NEW_TABLE, new_losses=some(NEW_ERRORS + 1, 100))
    assert moved.estimate == pytest.approx(true_error(0.8) + 1, abs=0.1)
    assert moved.from_labels == pytest.approx(1, abs=0.1)


def test_labels_are_measured_without_overlap_but_not_split():
    far = NEW_TABLE | {"x": NEW_TABLE["x"] + 9}
    report = wg.audit_shift(ERRORS, TABLE, far, new_losses=NEW_ERRORS / 4)
    assert report.estimate == pytest.approx(NEW_ERRORS.mean() / 4) and report.gamma_needed == 0
    assert np.isnan([report.from_features, report.from_labels, report.without_labels]).all()
    assert not re.search(r"\bnan\b", str(report))


def test_a_metric_is_estimated_in_its_own_units():
    report = wg.audit_shift(
        wg.metrics.accuracy(ERRORS, 0 * ERRORS), TABLE, NEW_TABLE, limit=1 - true_error(0.8) + 0.1
    )
    assert report.low < 1 - true_error(0.8) < report.high and report.columns[0].effect < -0.1
    assert (report.metric, report.higher_is_better, report.verdict) == ("accuracy", True, "beyond")


def test_names_stay_text_in_the_page_and_the_terminal():
    name, level = "<script>&\x1b", "</svg>\n"
    tables = [{name: np.where(x["x"][:300] > 0, level, "~")} for x in (TABLE, NEW_TABLE)]
    report = wg.audit_shift(ERRORS[:300], *tables, limit=0.3)
    assert "\x1b" not in str(report) and "<script" not in report.to_html()
    drawn = ["".join(ElementTree.fromstring(svg).itertext()) for _, svg in figures_of(report)]
    assert "limit" in drawn[0] and "<script>&" in drawn[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"new_features": {"x": NEW_TABLE["x"]}}, r"lacks \['noise', 'kind'\]"),
        ({"new_features": NEW_TABLE | {"x": NEW_TABLE["x"][1:]}}, r"new_features\['x'\] must have"),
        ({"new_features": NEW_TABLE | {"x": NEW_TABLE["kind"]}}, "text in one table"),
        ({"new_features": {k: x[:5] for k, x in NEW_TABLE.items()}}, "new_features needs at least"),
        ({"features": np.zeros((ROWS, 2)), "new_features": np.zeros((ROWS, 3))}, "have 2 columns"),
        ({"features": None}, "features must hold at least one column"),
        ({"losses": some(ERRORS, 7)}, "losses must be finite"),
        ({"new_losses": NEW_ERRORS[:100]}, "with NaN where there is no label"),
        ({"new_losses": NEW_ERRORS - np.inf}, "new_losses must be finite"),
        ({"new_losses": wg.metrics.rmse(ERRORS, ERRORS)}, "must be the mean loss"),
        ({"new_weights": -np.ones(ROWS)}, "new_weights must be"),
        ({"cluster": TABLE["kind"]}, "in 3 clusters"),
    ],
)
def test_bad_input_is_refused(changes, message):
    arguments = {"losses": ERRORS, "features": TABLE, "new_features": NEW_TABLE}
    with pytest.raises(ValueError, match=message):
        wg.audit_shift(**arguments | changes)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("metric", "oracle", "threshold"),
    [(wg.metrics.f1, f1_score, True), (wg.metrics.auc, roc_auc_score, False)],
)
def test_f1_and_auc_agree_with_scikit_learn(metric, oracle, threshold):
    rng = np.random.default_rng(0)
    x, new_x = rng.normal(0, 1.5, 4000), rng.normal(-0.5, 0.8, 4000)
    (y, guess), (new_y, new_guess) = (
        (rng.random(4000) < expit(2 * z), z > 0 if threshold else z) for z in (x, new_x)
    )
    report = wg.audit_shift(metric(y, guess), x, new_x, new_losses=metric(new_y, new_guess))
    truth = oracle(new_y, new_guess)
    assert report.estimate == pytest.approx(truth) and report.gap < -0.05
    assert report.without_labels == pytest.approx(truth, abs=0.03)
    assert report.without_labels == pytest.approx(oracle(y, guess, sample_weight=report.weights))
    assert report.from_labels_low < 0 < report.from_labels_high
    assert metric(y, guess).worst(report.gamma_needed) == pytest.approx(truth, abs=1e-4)
    negatives = np.where(new_y | (new_x > 0), np.nan, 0)
    unused = wg.audit_shift(metric(y, guess), x, new_x, new_losses=metric(negatives, new_guess))
    assert unused.gap is None and any("were not used" in x for x in unused.warnings)


@pytest.mark.exhaustive
def test_a_shift_that_moves_no_single_column_is_found():
    rng = np.random.default_rng(0)
    old, new = rng.normal(size=(2, 8000, 2))
    new[:, 1] = 0.6 * new[:, 0] + 0.8 * new[:, 1]
    report = wg.audit_shift(old.prod(1) > 0, old, new)
    assert report.estimate == pytest.approx(0.5 + np.arcsin(0.6) / np.pi, abs=0.02)


@pytest.mark.exhaustive
def test_weights_say_what_each_table_stands_for():
    towards_new = np.exp(0.8 * TABLE["x"])
    towards_new[:5], losses = 0, np.r_[np.full(5, np.nan), ERRORS[5:]]
    report = wg.audit_shift(losses, TABLE, NEW_TABLE, weights=towards_new)
    assert report.reference == pytest.approx(np.average(ERRORS, weights=towards_new))
    assert report.kl < 0.02 and not report.weights[:5].any() and report.rows == ROWS - 5
    back = wg.audit_shift(ERRORS, TABLE, NEW_TABLE, new_weights=np.exp(-0.8 * NEW_TABLE["x"]))
    assert back.estimate == pytest.approx(true_error(0), abs=0.03)


@pytest.mark.exhaustive
def test_copies_of_a_row_in_one_cluster_tell_nothing_more():
    (errors, table), (_, new_table) = draw(0, rows=150), draw(1, rows=150)
    once = wg.audit_shift(errors, table, new_table)
    users = np.arange(150).repeat(20)
    copies = [{k: x[users] for k, x in t.items()} for t in (table, new_table)]
    report = wg.audit_shift(errors[users], *copies, cluster=users, new_cluster=users)
    assert report.high - report.low == pytest.approx(once.high - once.low, rel=0.25)
    assert report.overlap > 0.97 and report.kl < 0.1
    assert (
        "taken as independent" in wg.audit_shift(errors[users], *copies, cluster=users).warnings[-1]
    )


@pytest.mark.exhaustive
def test_labels_that_were_not_picked_at_random_are_reweighted_or_flagged():
    chance = np.random.default_rng(0).random(ROWS)
    skewed = np.where(chance < 0.5 * expit(NEW_TABLE["x"] - 1), NEW_ERRORS, np.nan)
    report = wg.audit_shift(ERRORS, TABLE, NEW_TABLE, new_losses=skewed)
    assert np.nanmean(skewed) > report.high > NEW_ERRORS.mean() > report.low
    assert "no random sample" in report.warnings[0]
    one_kind = np.where(NEW_TABLE["kind"] == "a", NEW_ERRORS, np.nan)
    report = wg.audit_shift(ERRORS, TABLE, NEW_TABLE, new_losses=one_kind)
    assert any('cannot stand for all the new rows: "kind = a"' in x for x in report.warnings)


@pytest.mark.exhaustive
def test_the_tables_may_hold_one_column_in_different_types():
    days = np.datetime64("2020-01-01") + np.arange(ROWS) % 30
    old = pd.DataFrame({"x": TABLE["x"].round(1), "kind": pd.Categorical(TABLE["kind"])})
    old = old.assign(day=days, flag=ERRORS > 0, empty=None)
    new = pl.DataFrame({"kind": TABLE["kind"], "x": np.float32(old.x), "flag": ERRORS, "y": ERRORS})
    new = new.with_columns(day=pl.Series(days.astype(str)), empty=np.nan)
    report = wg.audit_shift(ERRORS, old, new)
    assert [x.share for x in report.columns] == [x.new_share for x in report.columns]
    assert report.estimate == pytest.approx(ERRORS.mean(), abs=0.005)


@pytest.mark.exhaustive
def test_a_model_with_no_errors_still_gets_an_interval():
    report = wg.audit_shift(np.zeros(100), np.zeros(100), np.zeros(10_000))
    assert (report.estimate, report.low) == (0, 0)
    assert report.high == pytest.approx(binomtest(0, 100).proportion_ci().high, rel=0.01)


def test_a_handful_of_labels_do_not_swing_the_estimate(unlabelled):
    one = wg.audit_shift(ERRORS, TABLE, NEW_TABLE, new_losses=some(np.ones(ROWS), 1))
    assert one.estimate == pytest.approx(unlabelled.estimate) and one.measured == 1
    assert "they give 1," in " ".join(str(one).split())


@pytest.mark.exhaustive
def test_labels_on_one_kind_of_row_give_no_verdict_on_the_others():
    only_easy = np.where(NEW_TABLE["x"] < 0, 0, np.nan)
    report = wg.audit_shift(ERRORS, TABLE, NEW_TABLE, new_losses=only_easy, limit=0.3)
    assert report.verdict == "unclear" and report.high > true_error(0.8)


@pytest.mark.exhaustive
def test_new_labels_are_seen_in_a_column_of_very_many():
    old, new = (np.char.add(x, (np.arange(ROWS) % 400).astype(str)) for x in ("old", "new"))
    report = wg.audit_shift(ERRORS, old, new)
    assert report.overlap == 0 and report.columns[0].new_share == pytest.approx(1)


@pytest.mark.exhaustive
def test_the_advice_names_a_column_that_did_harm():
    rng = np.random.default_rng(0)
    old, new = rng.normal(size=(2, ROWS, 4))
    new += 0.5
    report = wg.audit_shift(old @ [-1.5, 1.2, 0.7, 0.7], old, new)
    assert report.columns[0].name == "0" and 'by the column "1"' in " ".join(str(report).split())


@pytest.mark.exhaustive
def test_columns_that_the_loss_ignores_cost_a_small_table_little():
    misses = []
    for rng in map(np.random.default_rng, range(8)):
        old, new = rng.normal(size=(2, 300, 41))
        new[:, 1:] += 0.2
        misses.append(wg.audit_shift(old[:, 0] + rng.normal(size=300), old, new).estimate)
    assert np.sqrt(np.mean(np.square(misses))) < 2 * np.sqrt(2 / 300)  # Two standard errors.


@pytest.mark.exhaustive
@pytest.mark.parametrize(("every", "labels"), [(8, 120), (25, ROWS)])
def test_a_small_kind_of_row_with_no_labels_may_have_any_loss(every, labels):
    odd = np.arange(ROWS) % every == 0
    table = NEW_TABLE | {"kind": np.where(odd, "z", NEW_TABLE["kind"])}
    new_losses = np.where(odd, np.nan, some(np.zeros(ROWS), labels))
    assert wg.audit_shift(ERRORS, TABLE, table, new_losses=new_losses).high > odd.mean()


@pytest.mark.exhaustive
def test_one_lost_label_changes_little_however_few_the_clusters():
    sites = np.minimum(np.arange(ROWS) // 100, 11)
    new_losses = some(NEW_ERRORS + 1, ROWS - 1)
    report = wg.audit_shift(ERRORS, TABLE, NEW_TABLE, new_losses=new_losses, new_cluster=sites)
    assert report.estimate == pytest.approx(NEW_ERRORS.mean() + 1, abs=0.002)
