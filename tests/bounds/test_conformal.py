"""The conformal threshold is the least that keeps its coverage under the worst shift."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import wcgibbs as wg

threshold = wg.bounds.conformal_threshold
RANKS = np.random.default_rng(0).permutation(np.arange(1, 1001))
# The largest chance of a miss that no shift of radius 0.1 raises past 0.1.
KL_BIAS = optimize.brentq(lambda p: special.rel_entr([0.1, 0.9], [p, 1 - p]).sum() - 0.1, 1e-9, 0.1)


@pytest.mark.parametrize(
    ("n", "alpha", "rank"), [(19, 0.05, 19), (18, 0.05, np.inf), (19, 0.1, 18), (1000, 0.1, 901)]
)
def test_without_a_shift_it_is_split_conformal_even_at_a_tie(n, alpha, rank):
    assert threshold(np.arange(n, 0, -1), alpha, 0) == rank


@pytest.mark.parametrize(
    ("ball", "bias"),
    [
        (None, KL_BIAS),
        pytest.param(wg.balls.CVaR(), 0.1 * np.exp(-0.1), marks=pytest.mark.exhaustive),
        pytest.param(wg.balls.TotalVariation(), 0, marks=pytest.mark.exhaustive),
    ],
)
def test_the_rank_under_a_shift(ball, bias):
    rank = np.ceil(1001 * (1 - bias))
    assert threshold(RANKS, 0.1, 0.1, ball=ball) == (rank if rank <= 1000 else np.inf)


@pytest.mark.parametrize("level", [0.5, 0.95, 0.9999])
def test_with_a_level_it_is_the_least_rank_that_holds_so_often(level):
    rank = int(threshold(RANKS, 0.1, 0.1, level=level))
    # A rank fails if, of the 1,000 scores, fewer than 1001 - rank lie in the tail of that mass.
    fails, next_fails = stats.binom.cdf([1000 - rank, 1001 - rank], 1000, KL_BIAS)
    assert fails <= 1 - level < next_fails


def test_float32_loses_no_tied_score():
    assert (
        np.float32(0.7) < np.float64(0.7) <= float(threshold(np.full(19, 0.7), 0.1, 0)) < 0.700001
    )
    assert float(threshold(np.full(19, 1e-60), 0.1, 0)) >= 1e-60
    assert threshold(np.r_[np.zeros(17), np.inf, np.inf], 0.1, 0) == np.inf


def test_traced_scores():
    function = jax.jit(jax.value_and_grad(lambda x: threshold(x, 0.1, 0)))
    scores = np.arange(19.0, 0, -1)
    value, gradient = function(scores)
    assert value == 18
    assert (gradient == (scores == 18)).all()
    assert np.isnan(function(np.r_[np.nan, scores[1:]])[0])


@pytest.mark.exhaustive
def test_a_sweep_of_gamma():
    found = jax.vmap(lambda gamma: threshold(RANKS, 0.1, gamma))(np.array([0, 0.1, 9, -1]))
    np.testing.assert_array_equal(found, [901, np.ceil(1001 * (1 - KL_BIAS)), np.inf, np.nan])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": [1, np.nan]}, "NaN; got one in row 1"),
        ({"scores": []}, "must be a vector"),
        ({"alpha": 10}, "alpha must be a number between"),
        ({"gamma": -1}, "must not be negative"),
        ({"level": 1}, "level must be a number between"),
        ({"ball": wg.balls.WithinGroups(np.arange(2), 2)}, "by the loss alone"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        threshold(**{"scores": [1, 2], "alpha": 0.1, "gamma": 0.1, **options})
