"""The certificate of an audit."""

import json

import numpy as np
import pytest
from scipy import special, stats

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case

ERRORS = (np.arange(500) < 100).astype(float)
RATE = stats.binomtest(100, 500).proportion_ci().high


def test_the_certificate_of_an_error_rate():
    report = wg.audit(ERRORS, gammas=[0, 0.1, 9], limit=0.3, loss_range=(0, 1))
    expected = [RATE, numpy_worst_case([1, 0], 0.1, [RATE, 1 - RATE])[0], 1]
    breaking = special.rel_entr([0.3, 0.7], [RATE, 1 - RATE]).sum()
    stored = json.loads(report.to_json())["certificate"]
    assert (stored["loss_range"], stored["level"], stored["gamma"]) == ([0, 1], 0.95, [0, 0.1, 9])
    assert all(0 <= a - b < 1e-8 for a, b in zip(stored["risk"], expected, strict=True))
    assert 0 <= breaking - stored["breaking_gamma"] < 1e-8
    text = " ".join(str(report).split())
    assert (
        f"under the limit in any shift smaller than gamma = {np.floor(breaking * 1e5) / 1e5}."
        in text
    )
    assert "They hold for one look" in text
    assert all(f" {np.ceil(risk * 1e4) / 1e4:g} " in text for risk in expected)


@pytest.mark.parametrize(
    ("limit", "words"),
    [(0.22, "cannot certify"), (1.5, "limit at every gamma"), (None, "certified to be at most")],
)
def test_the_headline(limit, words):
    report = wg.audit(ERRORS, gammas=[0.1], limit=limit, loss_range=(0, 1))
    assert words in " ".join(str(report).split("\n\n")[1].split())


def test_it_is_the_bound_on_the_rows_with_weight():
    losses = np.random.default_rng(0).beta(1, 6, 2000).astype("float32") - np.float32(0.1)
    losses[0] = -0.1  # Below -0.1 in float64.
    options = {"weights": np.r_[np.full(2000, 3), 0], "cluster": np.arange(2001)}
    report = wg.audit(np.r_[losses, 7], gammas=[0.1], loss_range=(-0.1, 0.9), **options)
    close(
        report.certificate.risk[0], wg.bounds.worst_case_risk(losses, 0.1, low=-0.1, high=0.9), 2e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": 1 + ERRORS}, "unequal weights"),
        ({"cluster": np.arange(500) // 2}, "a shared cluster needs max_weight"),
        ({"max_weight": 1, "loss_range": None}, "needs loss_range"),
        ({"max_weight": 0}, "finite and greater than 0"),
        ({"max_weight": 1, "weights": np.r_[0, 1, 2, np.ones(497)]}, "row 2 has a weight of 2"),
        ({"max_weight": 2, "cluster": np.arange(500) // 3}, "cluster of row 0 has a weight of 3"),
        ({"ball": wg.balls.WithinGroups(np.arange(500) % 2, 2)}, "by the loss alone"),
        ({"loss_range": (0, 0.5)}, r"got 1.0 at \[0\].* and 95 more"),
        ({"loss_range": (1, 0)}, "must rise"),
        ({"loss_range": (0, 1, 2)}, r"shape \(2,\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        wg.audit(ERRORS, **{"loss_range": (0, 1), **options})


@pytest.mark.exhaustive
def test_with_a_cap_each_claim_is_a_bet_with_its_share_of_the_level(x64):
    rng = np.random.default_rng(0)
    losses, weights = 3 * rng.beta(1, 6, 512) - 1, rng.choice([0.0, 40, 70], 512)
    options = {"weights": weights, "cluster": rng.permutation(512) // 2, "max_weight": 140}
    report = wg.audit(losses, gammas=[0.1, 0.01, 0.1], limit=-0.25, loss_range=(-1, 2), **options)
    stored = json.loads(report.to_json())["certificate"]

    def bet(gamma):
        return wg.bounds.betting(losses, gamma, low=-1, high=2, level=1 - 0.05 / 3, **options)

    close(stored["risk"], [bet(0.1), bet(0.01), bet(0.1)], 1e-7)
    assert bet(stored["breaking_gamma"]) < -0.25 <= bet(1.13 * stored["breaking_gamma"])
    assert stored["max_weight"] == 140
    assert "no cluster can weigh more than 140" in " ".join(str(report).split())
    for limit, breaking in ((report.mean, 0), (2.5, np.inf)):
        other = wg.audit(losses, gammas=[0.1], limit=limit, loss_range=(-1, 2), **options)
        assert other.certificate.breaking_gamma == breaking
