"""The derivatives of a sweep that is large enough to take them from bins."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case, shaped_losses

SIZE = 24_001
GAMMAS = np.geomspace(1e-3, 14, 48).astype(np.float32)  # The last ones saturate.
FACTORS = np.random.default_rng(0).uniform(0.5, 2, GAMMAS.size).astype(np.float32)
MASSES = np.random.default_rng(1).choice(np.float32([0, 0.3, 1]), SIZE)
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def total(losses, gammas):
    def risk(gamma):
        return wg.worst_case_risk(losses, gamma, weights=MASSES.astype(losses.dtype))

    return FACTORS @ jax.vmap(risk)(gammas)


slopes = jax.jit(jax.grad(total, (0, 1)))


def solved(losses, gammas=GAMMAS):
    """The oracle's betas and worst-case weights, with a row for each radius."""
    rows = [numpy_worst_case(losses, float(gamma), MASSES)[1:] for gamma in gammas]
    return map(np.array, zip(*rows, strict=True))


@pytest.mark.parametrize(
    "shape", ["logistic", *map(exhaustive, ["zero-one", "outlier", "offset", "crowded top"])]
)
def test_the_gradient_is_the_sum_of_the_worst_case_weights(shape):
    losses = shaped_losses(shape, SIZE)
    betas, weights = solved(losses)
    by_loss, by_gamma = slopes(np.where(MASSES > 0, losses, np.nan), GAMMAS)
    close(by_loss, FACTORS @ weights, 1e-3)
    close(by_gamma, FACTORS * betas, 1e-3)


@pytest.mark.exhaustive
def test_a_radius_of_zero_and_a_failed_one():
    losses = shaped_losses("logistic", SIZE)
    weights = np.vstack([MASSES / MASSES.sum(), list(solved(losses, GAMMAS[1:]))[1]])
    by_loss, by_gamma = slopes(losses, np.append(np.float32(0), GAMMAS[1:]))
    close(by_loss, FACTORS @ weights, 1e-3)
    assert by_gamma[0] == np.inf
    assert np.isnan(slopes(losses, np.append(np.float32(-1), GAMMAS[1:]))[0][MASSES > 0]).all()


@pytest.mark.exhaustive
def test_forward_mode_and_second_derivatives_in_float64(x64):
    losses, gammas = shaped_losses("logistic", SIZE).astype(float), GAMMAS.astype(float) / 4
    move = np.random.default_rng(2).normal(size=SIZE)
    betas, weights = solved(losses, gammas)
    close(slopes(losses, gammas)[0], FACTORS @ weights, 1e-9)
    tangent = jax.jit(lambda x: jax.jvp(total, (x, gammas), (move, gammas))[1])(losses)
    close(tangent, FACTORS @ (weights @ move + betas * gammas), 1e-9)

    # The Hessian is the covariance of what the losses do not explain, divided by beta.
    expected = np.zeros(SIZE)
    for factor, beta, p in zip(FACTORS, betas, weights, strict=True):
        x, v = losses - p @ losses, move - p @ move
        expected += factor * p * (v - x * (p @ (x * v)) / (p @ (x * x))) / beta
    found = jax.jit(jax.grad(lambda x: jnp.vdot(slopes(x, gammas)[0], move)))(losses)
    close(found, expected, 1e-7, 1e-12)
