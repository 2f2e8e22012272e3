import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case

SIZE = 5000
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"sex": RNG.choice(["f", "m"], SIZE), "label": RNG.random(SIZE) < 0.3})
LOSSES = RNG.exponential(1 + FRAME.label * (FRAME.sex == "f"))
GAMMAS = [0.01, 0.1, 1.0]


def test_every_figure_against_numpy_and_pandas():
    weights = RNG.choice([0, 1, 2.5], SIZE)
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
    assert str(report).startswith(f"The risk passes the limit of {limit:g} at gamma = 0.05.")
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
    assert report.breaking_gamma == np.inf and str(report).startswith("No gamma")
    assert str(wg.audit(LOSSES, gammas=GAMMAS, limit=0)).startswith("The risk is already")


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
    ],
)
def test_refusals(losses, options, message):
    with pytest.raises(ValueError, match=message):
        wg.audit(losses, **options)
