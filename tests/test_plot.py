"""What the figures show of awkward results."""

import dataclasses

import numpy as np
import pytest
from matplotlib import pyplot

import wcgibbs as wg
from tests.oracle import close
from wcgibbs._audit.comparison import Pair

CURVE = wg.RiskCurve(np.array([0.1, 1.0]), np.array([1.0, 2.0]), np.ones(2), np.zeros(2, int))
FIT = wg.train.Fit(None, None, np.array([3.0, np.nan, 2.0, 1.0]), 0, 4)
HEAVY = wg.Measure(np.arange(2.0), 1000 + np.log([1.0, 3.0]))


@pytest.fixture
def ax():
    figure, axes = pyplot.subplots()
    yield axes
    figure.canvas.draw()
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("draw", "result"),
    [(wg.plot.risk_curves, CURVE), (wg.plot.history, FIT), (wg.plot.concentration, HEAVY)],
)
def test_every_name_is_in_the_legend(draw, result, ax):
    ax.plot([1], [1], label="_hidden")
    draw({"_base": result, 0: result}, ax)
    draw({"_nolegend_": result}, ax)
    shown = [text.get_text() for text in ax.get_legend().get_texts()]
    assert [name for name in shown if name != "equal weights"] == ["_base", "0", "_nolegend_"]


def test_a_failed_result_is_left_out_with_a_note(ax):
    status, ones = np.array([wg.Status.CONVERGED, wg.Status.INACCURATE]), np.ones(2)
    curve = wg.plot.risk_curves(dataclasses.replace(CURVE, status=status), ax).lines[-1]
    np.testing.assert_equal(curve.get_ydata(), [1, np.nan])
    assert "failed status" in ax.get_title("right")
    worst = wg.WorstCase(HEAVY, 1.0, 1.0, 1.0, status[1], 1)
    assert np.isnan(wg.plot.concentration(worst, ax).lines[-2].get_ydata()).all()
    gaps = wg.GibbsGap(2 * ones, *[ones] * 6, np.array([1.0, 2.0]), ones, status)
    np.testing.assert_equal(
        wg.plot.information(gaps, ax).containers[-1][0].get_ydata(), [2, np.nan]
    )
    parts = wg.GapDecomposition(0.5, 9.0, 1.0, status[1], *[1.0] * 5)
    widths = [bar.get_width() for bar in wg.plot.gap(parts, ax).containers[-1]]
    np.testing.assert_equal(widths, [np.nan] * 4 + [0.5])


def test_a_skipped_step_moves_no_other(ax):
    close(wg.plot.history(FIT, ax).lines[0].get_xydata(), [[0, 3], [2, 2], [3, 1]])


def test_the_concentration_of_a_mass_past_float32(ax):
    close(wg.plot.concentration(HEAVY, ax).lines[0].get_ydata(), [0.75, 1], 1e-4)


def test_bounds_that_are_all_infinite(ax):
    wg.plot.bounds(wg.bounds.Comparison(0.1, {"a": np.inf}, {}, []), ax)
    assert [text.get_text() for text in ax.texts] == ["inf"]


def test_a_comparison_draws_the_difference_and_its_flip(ax):
    gammas = np.array([1.0, 0.01])
    difference = wg.IntervalCurve(gammas, *np.array([[-1, 1], [-2, 0.5], [0, 1.5]]))
    curves = dict.fromkeys("ab", wg.RiskCurve(gammas, gammas, gammas, np.zeros(2, int)))
    pairs = {("a", "b"): Pair(difference, [0.2])}
    comparison = wg.ModelComparison(9, "CVaR", None, {"a": 2, "b": 1}, curves, [], pairs)
    close(wg.plot.differences(comparison, ax).lines[0].get_xydata(), [[0.01, 1], [1, -1]])
    close(np.asarray(ax.collections[-1].get_offsets()), [[0.2, 0]])
    assert "CVaR" in wg.plot.risk_curves(comparison, ax).get_xlabel()
