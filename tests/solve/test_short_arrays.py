"""Sizes on each side of the thresholds of a short pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wcgibbs as wg
from tests.balls.oracles import KINDS, expected
from tests.oracle import close, shaped_losses

weighted_risk = jax.jit(wg.worst_case_risk)
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("name", "size"),
    [("KL", 63), ("KL", 1001), exhaustive("KL", 20_001), exhaustive("Hellinger", 192)],
)
def test_alone_and_in_lanes(name, size):
    ball, losses = KINDS[name].make(size), shaped_losses("logistic", size)
    masses = np.random.default_rng(1).choice(np.float32([0, 0.3, 1]), size)

    def of_measure(losses):
        return wg.worst_case(wg.Measure.empirical(losses, masses), losses, 0.1, ball=ball).risk

    close(of_measure(losses), expected(name, losses, masses, 0.1)[0], 1e-5)
    even = expected(name, losses, np.ones(size), 0.1)[0]
    close(wg.worst_case_risk(losses, 0.1, ball=ball), even, 1e-5)
    lanes = jax.vmap(lambda x: wg.worst_case_risk(x, 0.1, ball=ball))(
        np.stack([losses, 2 * losses])
    )
    close(lanes, [even, 2 * even], 1e-5)


@pytest.mark.parametrize("constant", [exhaustive("losses"), exhaustive("weights"), "both"])
def test_arrays_that_jit_closes_over(constant):
    """XLA treats a constant of more than 10,000 bytes apart."""
    arrays = {"losses": shaped_losses("logistic", 3000), "weights": np.float32([1, 3] * 1500)}
    passed = {name: x for name, x in arrays.items() if constant not in (name, "both")}
    risk = jax.jit(lambda gamma, passed: wg.worst_case_risk(gamma=gamma, **arrays | passed))
    close(risk(0.3, passed), expected("KL", *arrays.values(), 0.3)[0], 1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
@pytest.mark.parametrize("size", [1001, 40_000])
def test_a_bad_weight_is_not_lost_in_a_pass(size, bad):
    """The maxima of a pass may drop a NaN, so the weight must show in a sum."""
    losses, weights = shaped_losses("logistic", size), jnp.ones(size).at[size // 3].set(bad)
    assert np.isnan(weighted_risk(losses, 0.3, weights=weights))


@pytest.mark.parametrize("name", ["ChiSquare", "TotalVariation", exhaustive("CVaR")])
def test_lanes_of_a_few_atoms_with_ties_and_missing_mass(name):
    """These searches start from a guess that compares every pair of atoms."""
    rng = np.random.default_rng(0)
    losses = np.float32(rng.normal(size=(40, 8)) * rng.choice([1, 4], (40, 1))).round(1)
    masses = np.c_[np.ones((40, 1)), rng.choice([0, 0.01, 1], (40, 7))].astype(np.float32)
    gammas = np.geomspace(1e-3, 5, 40, dtype=np.float32)
    risks = wg.worst_case_risk(losses, gammas, weights=masses, axis=1, ball=KINDS[name].make(8))
    lanes = zip(losses, masses, gammas, strict=True)
    close(risks, [expected(name, *lane)[0] for lane in lanes], 1e-5, 1e-5)
