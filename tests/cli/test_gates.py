"""What each `--gate` reads, in closed form for an error rate of 0.2 on 600 rows."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import rel_entr
from scipy.stats import binomtest

from wcgibbs._cli.main import main

HIGH_RATE = binomtest(120, 600).proportion_ci().high


def kl(q, p):
    return rel_entr([q, 1 - q], [p, 1 - p]).sum()


@pytest.fixture(autouse=True)
def _results(_in_an_empty_folder):
    """One site has a third of the rows and errs on 45% of them. The other errs on 7.5%."""
    errors = np.r_[np.arange(200) < 90, np.arange(400) < 30].astype(int)
    site = ["a"] * 200 + ["b"] * 400
    table = pd.DataFrame({"error": errors, "right": 1 - errors, "site": site, "one": 1})
    table.assign(pair=np.arange(600) // 2).to_csv("a.csv")


def status(flags, gamma):
    return main(["audit", "a.csv", *flags.split(), "--require-gamma", str(gamma), "--json", "-"])


@pytest.mark.parametrize("limit", ["--loss error --limit 0.3", "--accuracy right --at-least 0.7"])
@pytest.mark.parametrize(
    ("gate", "radius"),
    [
        ("estimate", kl(0.3, 0.2)),
        ("interval", kl(0.3, HIGH_RATE)),
        ("certificate --range 0 1", kl(0.3, HIGH_RATE)),
    ],
    ids=["estimate", "interval", "certificate"],
)
def test_each_gate_fails_from_its_own_radius(limit, gate, radius, capsys):
    for factor, expected in ((0.99, 0), (1.01, 1)):
        assert status(f"{limit} --gate {gate} --gamma 0.1", factor * radius) == expected
        printed, said = capsys.readouterr()
        assert said.startswith("wcgibbs: failed" if expected else "wcgibbs: ok")
        assert json.loads(printed)["mean"] == pytest.approx(0.8 if "right" in limit else 0.2)


@pytest.mark.exhaustive
def test_the_certificate_of_clusters_gates_at_the_required_radius(capsys):
    flags = "--accuracy right --gate certificate --range 0 1 --cluster pair --gamma 0.01 --at-least"
    assert status(f"{flags} 0.6", 0.01) == 2
    assert "--max-weight" in capsys.readouterr().err
    assert status(f"{flags} 0.6 --max-weight 2", 0.02) == 0
    certified = json.loads(capsys.readouterr().out)["certificate"]["risk"][1]
    assert kl(1 - certified, 0.2) > 0.02  # It is past the sample's own worst case.
    for margin, expected in ((-1e-6, 0), (1e-6, 1)):
        assert status(f"{flags} {certified + margin} --max-weight 2", 0.02) == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("limit", ["--loss error --limit 0.3", "--accuracy right --at-least 0.7"])
def test_the_gate_on_named_columns(limit):
    radius = kl(0.6, 1 / 3)  # The error rate is 0.3 when the first site has 60% of the rows.
    assert radius / 2 > kl(0.3, 0.2)
    flags = f"{limit} --gate columns --shift-in site --gamma 0.01"
    assert [status(flags, factor * radius) for factor in (0.5, 1.5)] == [0, 1]


@pytest.mark.exhaustive
def test_a_shift_that_too_few_rows_can_measure_does_not_pass(capsys):
    """Five rows of 600 always err, so a large shift in `x` takes the loss to 1."""
    rare = np.arange(600) < 5
    noise = np.random.default_rng(0).random(600)
    pd.DataFrame({"loss": rare + noise / 100, "x": noise + rare}).to_csv("a.csv")
    assert status("--loss loss --limit 0.9 --gate columns --shift-in x --gamma 0.01", 5) == 1
    assert "if any rows shift" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_score_is_audited_and_compared_in_its_own_units(capsys):
    """Every label is 1, so the recall is the accuracy."""
    flags = "--label one --prediction right one --metric recall --at-least 0.7"
    assert status(flags, 0.1) == 1
    printed, said = capsys.readouterr()
    assert json.loads(printed)["audits"]["right"]["breaking_gamma"] == pytest.approx(kl(0.3, 0.2))
    assert "failed: the recall of 'right'" in said and "ok: the recall of 'one' stays above" in said
