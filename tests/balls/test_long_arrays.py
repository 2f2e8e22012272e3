"""Sizes at which passes are blocked, quantiles are guessed from a sample, and sweeps are binned."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wcgibbs as wg
from tests.balls.oracles import KINDS, expected, within_groups
from tests.crossings import crossing, float32_by_default
from tests.oracle import close, numpy_worst_case, shaped_losses
from wcgibbs._backend import tuning
from wcgibbs._solve import sweep

SIZE = 40_003  # Just enough for the finest grid of bins.
SHAPES = ["logistic", "zero-one", "lognormal", "sorted", "outlier", "offset", "crowded top"]
RADII = {
    "KL": 5,
    "ChiSquare": 100,
    "CressieRead(1.5)": 10,
    "CressieRead(3)": 30,
    "ReverseKL": 2,
    "Hellinger": 0.7,
    "CVaR": 8,
    "TotalVariation": 0.9,
}


@pytest.fixture(autouse=True)
def _as_if_longer(monkeypatch):
    monkeypatch.setattr(tuning, "SAMPLE", 2**12)


def problems():
    yield from ((shape, shaped_losses(shape, SIZE)) for shape in SHAPES)
    yield "mostly zero", np.maximum(shaped_losses("logistic", SIZE) - 2, 0)
    yield "far below", np.append(shaped_losses("logistic", SIZE - 1), np.float32(-1e9))


@pytest.mark.parametrize("name", crossing(RADII, "CVaR"))
def test_sweeps_equal_single_solves_and_the_oracle(name):
    ball, gammas = KINDS[name].make(SIZE), np.geomspace(1e-3, RADII[name], 6, dtype=np.float32)
    masses = np.random.default_rng(1).choice(np.float32([0, 0.3, 1]), SIZE)
    masses[-1] = 1

    def weighted(losses):
        return wg.risk_curve(
            wg.Measure.empirical(losses, masses), losses, gammas, ball=ball
        ).check()

    def even(losses):
        return wg.risk_curve(wg.Measure.empirical(losses), losses, gammas, ball=ball).check()

    for shape, losses in problems():
        for curve, own in [(even(losses), np.ones(SIZE))] + [(weighted(losses), masses)] * (
            name in ("ChiSquare", "CVaR")
        ):
            for i in range(len(gammas)):
                risk, weights = expected(name, losses, own, gammas[i])
                size = weights @ abs(losses)
                np.testing.assert_allclose(
                    curve.risk[i], risk, 0, 1e-4 * size, err_msg=f"{shape} {i}"
                )
                if own is not masses:
                    one = wg.worst_case(wg.Measure.empirical(losses), losses, gammas[i], ball=ball)
                    np.testing.assert_allclose(
                        one.check().risk, risk, 0, 1e-5 * size, err_msg=f"{shape} {i}"
                    )
                    assert abs(np.exp(one.measure.log_weights) - weights).sum() < 1e-3, (shape, i)
                    np.testing.assert_allclose(
                        curve.beta[i], one.beta, 1e-3, 1e-6 * size, err_msg=f"{shape} {i}"
                    )


@pytest.mark.parametrize("name", crossing(list(RADII)[:-2], "ChiSquare"))
def test_binning_settles_ordinary_radii(name, monkeypatch):
    def without_fallback(_, radii, pending, roots):
        return roots._replace(found=~pending)

    monkeypatch.setattr(sweep, "fall_back", without_fallback)
    ball, gammas = KINDS[name].make(SIZE), np.geomspace(1e-3, RADII[name], 25, dtype=np.float32)
    for shape in ("logistic", "zero-one", "lognormal"):
        losses = shaped_losses(shape, SIZE)
        curve = wg.risk_curve(wg.Measure.empirical(losses), losses, gammas, ball=ball).check()
        close(curve.risk[12], expected(name, losses, np.ones(SIZE), gammas[12])[0], 1e-4)


@pytest.mark.parametrize("name", crossing(["ChiSquare", "CVaR"], "CVaR"))
def test_a_vmapped_sweep_has_the_gradient_of_its_solves(name):
    losses, gammas = shaped_losses("logistic", 6000), jnp.linspace(0.1, 1, 6)
    ball = KINDS[name].make(6000)
    each = jax.vmap(lambda x, gamma: wg.worst_case_risk(x, gamma, ball=ball), (None, 0))
    gradient = jax.jit(jax.grad(lambda x: each(x, gammas).sum()))(losses)
    weights = sum(expected(name, losses, np.ones(6000), gamma)[1] for gamma in gammas)
    close(gradient, weights, 1e-3, 1e-6)


@pytest.mark.parametrize("name", crossing(["KL", "CVaR"], "KL"))
def test_a_sweep_leaves_out_masked_losses(name):
    losses, gammas = shaped_losses("logistic", 6000), np.linspace(0.1, 1, 6, dtype=np.float32)
    ball, kept = KINDS[name].make(6000), np.arange(6000) % 7 > 0
    losses[~kept] = np.resize([np.nan, np.inf, -np.inf, 1e30], (~kept).sum())
    risks = jax.vmap(lambda gamma: wg.worst_case_risk(losses, gamma, where=kept, ball=ball))(gammas)
    close(risks, [expected(name, losses, kept, gamma)[0] for gamma in gammas], 1e-5)


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(tuning, "STREAM_BLOCKS", (2**13, 2**13))


@pytest.mark.parametrize("count", crossing([4, 40], 40))
def test_groups_in_blocks(count, short_blocks):
    rng = np.random.default_rng(0)
    losses, groups = shaped_losses("logistic", 3000), rng.integers(0, count, 3000)
    ball = wg.balls.WithinGroups(groups, count + 3)
    risk, gradient = jax.jit(jax.value_and_grad(wg.worst_case_risk))(losses, 0.3, ball=ball)
    weights = within_groups(losses.astype(float), np.full(3000, 1 / 3000), 0.3, groups)
    close(risk, weights @ losses, 1e-5)
    close(gradient, weights, 1e-3)


@pytest.mark.parametrize("name", crossing(["WithinGroups", "Moments"], "WithinGroups"))
def test_a_nan_in_any_block_is_reported(name, short_blocks):
    """The maximum over blocks may drop a NaN."""
    ball, losses = KINDS[name].make(6000), jnp.asarray(shaped_losses("logistic", 6000))
    risk = jax.jit(lambda losses: wg.worst_case_risk(losses, 0.3, ball=ball))
    assert np.isfinite(risk(losses))
    assert all(np.isnan(risk(losses.at[i].set(np.nan))) for i in (0, 3000, 5999))


def test_many_groups_are_pooled_in_blocks(short_blocks):
    losses, groups = shaped_losses("logistic", 3000), np.arange(3000) % 37 // 2
    pooled = jax.jit(
        jax.value_and_grad(lambda x: wg.group_worst_case_risk(x, groups, 0.3, num_groups=20))
    )
    sizes = np.bincount(groups)
    risk, _, shares = numpy_worst_case(np.bincount(groups, losses) / sizes, 0.3, sizes)
    close(pooled(losses)[0], risk, 1e-6)
    close(pooled(losses)[1], (shares / sizes)[groups], 1e-4)
    losses[0] = np.inf
    assert pooled(losses)[0] == np.inf


@float32_by_default
@pytest.mark.exhaustive
def test_moments_that_repeat_each_other(dtype, short_blocks):
    """Fixing the share of every category is the same as fixing each group's mass."""
    rng = np.random.default_rng(0)
    groups = rng.choice(5, 16_000, p=[0.85, 0.1, 0.03, 0.01, 0.01])
    losses, features = (shaped_losses("logistic", 16_000) + groups).astype(dtype), np.eye(5)[groups]
    ball, gammas = wg.balls.Moments(features, features.mean(0)), [1e-4, 0.1, 1, 3, 5, 7, 30]
    curve = wg.risk_curve(wg.Measure.empirical(losses), losses, gammas, ball=ball).check()
    even = np.full(16_000, 1 / 16_000)
    risks = [within_groups(losses.astype(float), even, gamma, groups) @ losses for gamma in gammas]
    close(curve.risk, risks, 1e-5 if dtype == "float32" else 1e-10)
