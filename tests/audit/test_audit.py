"""The figures, warnings and stored form of an audit in the KL ball."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case
from wcgibbs._audit import solver

SIZE = 4000  # Up to 4,096 distinct losses share one compiled program.
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"sex": RNG.choice(["f", "m"], SIZE), "label": RNG.random(SIZE) < 0.3})
LOSSES = RNG.exponential(1 + FRAME.label * (FRAME.sex == "f"))
GAMMAS = [0.01, 0.1, 1.0]


def test_every_figure_against_numpy_and_pandas():
    rng = np.random.default_rng(1)
    weights = rng.choice([0, 1, 2.5], SIZE)
    limit, _, worst = numpy_worst_case(LOSSES, 0.05, weights)
    report = wg.audit(LOSSES, gammas=GAMMAS, limit=limit, by=FRAME, weights=weights)
    close([report.mean, report.breaking_gamma], [np.average(LOSSES, weights=weights), 0.05], 1e-5)
    solutions = [numpy_worst_case(LOSSES, gamma, weights) for gamma in GAMMAS]
    close(report.curve.risk, [s[0] for s in solutions], 1e-5)
    close(report.curve.effective_rows, [1 / (s[2] @ s[2]) for s in solutions], 1e-4)
    sums = FRAME.assign(w=weights, wl=weights * LOSSES, p=worst).groupby(["sex", "label"]).sum()
    expected = [numpy_worst_case(sums.wl / sums.w, gamma, sums.w)[0] for gamma in GAMMAS]
    close(report.group_curve.risk, expected, 1e-5)
    lifts = (sums.p / sums.w * weights.sum()).sort_values(ascending=False)
    assert [tuple(group.labels.values()) for group in report.groups] == list(lifts.index)
    close([group.lift for group in report.groups], lifts, 1e-5)
    assert [row.row for row in report.heaviest_rows] == list(np.argsort(-worst)[:10])
    assert "(gamma = 0.05) takes it to the limit" in str(report).replace("\n", " ")
    assert json.loads(json.dumps(report.to_dict()))["groups"][0]["labels"] == {
        "sex": "f",
        "label": True,
    }


def test_intervals_against_a_plain_bootstrap():
    rng = np.random.default_rng(1)
    replicates = [numpy_worst_case(rng.choice(LOSSES, SIZE), 0.1)[0] for _ in range(600)]
    expected = np.quantile(replicates, [0.025, 0.975])
    curve = wg.audit(LOSSES, gammas=GAMMAS, key=jax.random.key(0)).curve
    close([curve.low[1], curve.high[1]], expected, atol=0.12 * np.ptp(expected))


def test_warnings_and_headlines():
    assert not wg.audit(LOSSES, gammas=[0, 0.01, 0.03]).warnings
    report = wg.audit(jnp.asarray(LOSSES), gammas=[0.01, 3, 20], limit=1e3)
    assert "saturated at gamma = 20" in report.warnings[0]
    assert "gamma = 3 and above" in report.warnings[1] and "biased low" in report.warnings[1]
    assert report.breaking_gamma == np.inf and "No reweighting" in str(report)
    assert str(wg.audit(LOSSES, gammas=GAMMAS, limit=0)).startswith("Verdict: fails.")


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        (["a", None, "nan", float("nan")], {"a", "nan", None}),
        (pd.Categorical(["a", None, "b", "a"], ["a", "b", "unused"]), {"a", "b", None}),
        (pd.Series([2**60, None, 2**60 + 1, 1], dtype="Int64"), {2**60, 2**60 + 1, 1, None}),
        (pd.Series([True, None, False, True], dtype="boolean"), {True, False, None}),
        (np.array([0.0, np.nan, -0.0, np.nan]), {0.0, None}),
        (jnp.array([1, 2, 2, 1]), {1, 2}),
        (
            np.array(["2020-01-01", "NaT", "NaT", "2020-01-01"], "datetime64[D]"),
            {"2020-01-01", None},
        ),
        ([1, "1", (1, 2), 1], {1, "1", (1, 2)}),
    ],
)
def test_group_columns_of_any_type(column, labels):
    groups = wg.audit([0, 1, 2, 3], gammas=[0.1], by={"g": column}).groups
    assert len(groups) == len(labels) and {group.labels["g"] for group in groups} == labels


def test_group_names_stay_text_in_html():
    page = wg.audit([0, 1, 2, 3], gammas=[0.1], by={"<i>": ["<script>", "a&b"] * 2})._repr_html_()
    assert "<script>" not in page and "<i>" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize(
    ("losses", "options", "message"),
    [
        ([0, np.nan, 1, np.inf], {}, r"rows 1 \(nan\), 3 \(inf\)"),
        ([0, 1e300], {}, "finite in float32"),
        (np.ones((3, 1)), {}, "losses must be a vector"),
        ([0, 1], {"by": {"g": [0]}}, r"by\['g'\] must have shape"),
        ([0, 1], {"by": pd.Series([0, 1])}, "by must map"),
        ([0, 1], {"weights": [1, -1]}, "weights"),
        ([0, 1], {"gammas": [-1]}, "gammas"),
        ([0, 1], {"limit": np.nan}, "limit"),
        ([0, 1], {"limit": [1, 2]}, "limit"),
        ([0, 1], {"gammas": np.linspace(0, 1, 10**5)}, "past the limit.*risk_curve"),
    ],
)
def test_refusals(losses, options, message):
    with pytest.raises(ValueError, match=message):
        wg.audit(losses, **options)


def test_an_offset_of_1e8_keeps_the_breaking_gamma():
    x = np.random.default_rng(0).exponential(size=400)
    report = wg.audit(x + 1e8, gammas=GAMMAS, limit=x.mean() + 1e8 + 0.3)
    close(report.breaking_gamma, 0.03228, atol=5e-6)
    close(numpy_worst_case(x, report.breaking_gamma)[0], x.mean() + 0.3, 1e-7)
    assert f"{1e8 + x.mean():.2f}" in str(report) and "1e+08" not in str(report)


def figures(report, offset=0.0, scale=1.0):
    """Every number of a report, as it would be with the offset and the scale taken off."""
    curve, groups = report.curve, report.groups
    levels = [[report.mean], curve.risk, curve.low, curve.high, report.group_curve.risk]
    levels += [[g.mean for g in groups], [row.loss for row in report.heaviest_rows]]
    rest = [[report.breaking_gamma, report.rows], curve.beta / scale, curve.effective_rows]
    rest += [[g.lift for g in groups], np.sort(report.weights)[-50:]]
    return np.concatenate([(np.concatenate(levels) - offset) / scale, *rest])


def test_order_offset_scale_and_rows_without_weight_change_nothing():
    rng = np.random.default_rng(2)
    # On a grid, so that the offsets below are exact, and with ties.
    losses = np.round(rng.lognormal(size=50) * 8) / 8
    weights, sex = rng.uniform(0.5, 2, 50), FRAME.sex.to_numpy()[:50]

    def found(losses=losses, weights=weights, sex=sex, offset=0.0, scale=1.0):
        options = {"gammas": GAMMAS, "by": {"sex": sex}, "weights": weights}
        report = wg.audit(losses * scale + offset, limit=2.5 * scale + offset, **options)
        return figures(report, offset, scale)

    usual = found()
    close(usual[1:4], [numpy_worst_case(losses, gamma, weights)[0] for gamma in GAMMAS], 1e-10)
    order = rng.permutation(50)
    close(found(losses[order], weights[order], sex[order]), usual, 1e-9)
    for offset in (1e8, -1e11):
        close(found(offset=offset), usual, 1e-9, 2 * np.spacing(abs(offset)))
    for scale in (1e-200, 1e30):
        close(found(scale=scale), usual, 1e-9)
    for unit in (1e-300, 1e300):
        close(found(weights=weights * unit), usual, 1e-9)
    extra = [np.nan, np.inf, -1e300], [0, 0, 0], ["f", "x", "x"]
    close(found(*map(np.append, (losses, weights, sex), extra)), usual, 1e-9)


def test_one_extreme_loss_costs_the_others_no_digits():
    losses = np.append(LOSSES[1:], -1e9)
    report = wg.audit(losses, gammas=GAMMAS, limit=3)
    close(report.curve.risk, [numpy_worst_case(losses, gamma)[0] for gamma in GAMMAS], 1e-7)
    close(numpy_worst_case(losses, report.breaking_gamma)[0], 3, 1e-7)


def test_subnormal_losses_are_not_flushed_to_zero():
    losses = np.array([0, 1e-309, 3e-309])
    risk = numpy_worst_case([0, 1, 3], 0.2)[0]
    report = wg.audit(losses, gammas=[0.2], limit=risk * 1e-309, by={"g": [0, 1, 2]})
    close(np.append(report.curve.risk, report.group_curve.risk) / 1e-309, [risk, risk], 1e-9)
    close(report.breaking_gamma, 0.2, 1e-9)
    comparison = wg.compare_models({"a": 2 * losses, "b": losses}, gammas=[0.2])
    close(comparison.difference("a", "b").risk / 1e-309, [risk], 1e-9)


def test_a_failed_solve_is_never_reported_as_a_risk(monkeypatch):
    compiled = solver._compiled

    def failing(*which):
        return lambda *x: compiled(*which)(*x)._replace(status=np.full(64, wg.Status.INACCURATE))

    monkeypatch.setattr(solver, "_compiled", failing)
    with pytest.raises(RuntimeError, match=r"INACCURATE at gamma = 0\.2"):
        wg.audit([0, 1, 3], gammas=[0.2])
    with pytest.raises(RuntimeError, match="INACCURATE"):
        wg.compare_models({"a": [0, 1, 3], "b": [0, 1, 2]})


def test_an_audit_runs_on_the_first_cpu_whatever_the_default_device(monkeypatch):
    devices, compiled = set(), solver._compiled

    def spy(*which):
        def call(*arguments):
            found = compiled(*which)(*arguments)
            devices.update(jax.tree.leaves(found)[0].devices())
            return found

        return call

    monkeypatch.setattr(solver, "_compiled", spy)
    with jax.default_device(jax.devices()[1]), jax.transfer_guard("disallow"):
        wg.audit([0, 1, 3], gammas=[0.2], limit=2)
    assert devices == {jax.devices("cpu")[0]}


@pytest.mark.exhaustive
def test_strict_settings_of_jax_do_not_trouble_the_reports():
    losses, key = jnp.arange(4.0), jax.random.key(0)
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        close(wg.audit(losses, gammas=[0.1], key=key).mean, 1.5)
        close(wg.attribute_gap(losses, [0, 1], [0, 0, 1, 2], [0, 1], key=key).gap, 1)
    assert not jax.config.jax_enable_x64


def test_the_stored_format():
    labels = [(np.int64(1), ("a", np.nan)), np.inf, "Infinity", None]
    report = wg.audit([0, 1, 2, 3], gammas=[0, 20], limit=np.inf, by={"g": labels})

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    stored = json.loads(report.to_json(), parse_constant=refuse)
    released = (
        "rows mean limit breaking_gamma curve group_curve gamma groups heaviest_rows warnings"
    )
    added = "ball clusters columns shuffled_group_risk shift_in feature_curve slices certificate"
    added += " metric higher_is_better"
    assert list(report.to_dict()) == [*released.split(), *added.split()]
    assert list(stored) == ["format_version", *report.to_dict()] and stored["format_version"] == 1
    assert [stored[name] for name in released.split()[:4]] == [4, 1.5, "Infinity", "Infinity"]
    curve = {"gamma": [0, 20], "risk": [1.5, 3], "beta": ["Infinity", 0]}
    assert stored["group_curve"] == {**curve, "status": ["REFERENCE", "SATURATED"]}
    assert list(stored["curve"]) == [*stored["group_curve"], "low", "high", "effective_rows"]
    assert stored["groups"][0] == {
        "labels": {"g": None}, "rows": 1, "mean": 3, "share": 0.25, "worst_share": 1, "lift": 4
    }  # fmt: skip
    found = [group["labels"]["g"] for group in sorted(stored["groups"], key=lambda g: g["mean"])]
    assert found == [[1, ["a", None]], {"number": "Infinity"}, "Infinity", None]
    assert stored["heaviest_rows"] == [{"row": 3, "loss": 3, "worst_share": 1}]
    assert stored["warnings"] == report.warnings
    assert json.loads(json.dumps(report.to_dict()))["breaking_gamma"] == np.inf


def test_the_stored_fields_are_those_that_the_manual_lists():
    """A field that is added to a result must be a deliberate addition to the format."""
    manual = (Path(__file__).parents[2] / "docs/auditing.md").read_text()
    section = manual[manual.index("## Storing an audit") :]
    documented = set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", section))))
    site, losses = np.arange(300) % 2, np.arange(300) % 2 + np.arange(300) % 3 / 10
    options = {"by": {"labels": site}, "shift_in": {"site": site}, "loss_range": (0, 2)}
    stored = json.loads(wg.audit(losses, gammas=[0.1], limit=1, **options).to_json())
    pair = json.loads(wg.compare_models({"a": losses, "b": site}, gammas=[0.1]).to_json())
    curve, interval = "gamma risk beta status", "gamma risk low high"
    group, named = "labels rows mean share worst_share lift", "metric higher_is_better"
    for record, fields in [
        (stored["curve"], f"{curve} low high effective_rows"),
        (stored["group_curve"], curve),
        (stored["groups"][0], group),
        (stored["heaviest_rows"][0], "row loss worst_share"),
        (stored["columns"][0], "name groups worst risk shuffled_risk"),
        (stored["columns"][0]["worst"], group),
        (stored["feature_curve"], interval),
        (stored["slices"][0], "description rows share mean low high"),
        (stored["certificate"], "loss_range level gamma risk breaking_gamma max_weight"),
        (pair, f"format_version rows ball clusters means curves differences warnings {named}"),
        (pair["curves"]["a"], f"{curve} low high effective_rows"),
        (pair["differences"][0], f"a b {interval} crossings"),
    ]:
        assert list(record) == fields.split() and set(record) <= documented
    assert set(stored) <= documented
