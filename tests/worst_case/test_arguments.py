"""Arguments as researchers hold them: many radii, broadcasting, logits, and losses of -inf."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special

import wcgibbs as wg
from tests.oracle import close, finite_difference, numpy_worst_case
from wcgibbs import Status

RNG = np.random.default_rng(0)
TABLE, MASSES = RNG.normal(size=(4, 5)), RNG.uniform(0.5, 2, (4, 5))
GAMMAS = np.array([0.05, 0.1, 0.3, 0.6])
oracle = np.vectorize(lambda *x: numpy_worst_case(*x)[0], signature="(n),(),(n)->()")


def test_gamma_broadcasts_against_the_axes_that_are_kept():
    for gamma in (GAMMAS, GAMMAS[:3, None]):
        found = wg.worst_case_risk(TABLE, gamma, weights=MASSES, axis=1)
        close(found, oracle(TABLE, gamma, MASSES), 1e-5)
    betas = 1 + GAMMAS
    tilted = betas * special.logsumexp(TABLE / betas[:, None], 1, 1 / 5)
    close(wg.tilted_risk(TABLE.T, betas, axis=0), tilted, 1e-5)
    close(wg.tilted_risk(TABLE[:1], betas, axis=1)[0], tilted[0], 1e-5)


@pytest.mark.exhaustive
def test_a_radius_for_each_lane_on_a_mesh():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    losses = jax.device_put(TABLE, NamedSharding(mesh, P("data")))
    close(wg.worst_case_risk(losses, GAMMAS, axis=1), oracle(TABLE, GAMMAS, np.ones(5)), 1e-5)


def test_losses_log_weights_and_an_integer_mask_broadcast_against_each_other():
    mask = np.array([[[1, 1, 1, 1, 1]], [[1, 0, 1, 1, 0]]])
    expected = oracle(TABLE[0], 0.2, MASSES * mask)
    # Offsets that float32 could not hold, and that differ between the lanes.
    logits = np.log(MASSES) - 1e7 * np.arange(4)[:, None]
    for log_weights in (logits, jnp.log(MASSES)):
        found = wg.worst_case_risk(TABLE[0], 0.2, log_weights=log_weights, where=mask, axis=-1)
        close(found, expected, 1e-5)
    best = wg.best_case_risk(-TABLE[0], 0.2, log_weights=logits, where=mask, axis=-1)
    close(best, -expected, 1e-5)


def test_groups_and_transport_take_the_same_arguments():
    groups = np.array([[0, 0, 1, 1, 1], [0, 1, 1, 0, 1]])
    masses = np.stack([np.bincount(own, MASSES[0]) for own in groups])
    means = np.stack([np.bincount(own, MASSES[0] * TABLE[0]) for own in groups]) / masses
    found = wg.group_worst_case_risk(
        TABLE[0], groups, GAMMAS[:2], num_groups=2, log_weights=np.log(MASSES[0]), axis=-1
    )
    close(found, oracle(means, GAMMAS[:2], masses), 1e-5)
    # A unit of cost buys 2 of loss, until the first row has moved.
    log_weights, costs = np.log([[1, 1], [1, 3]]), [[0.0, 2.0], [2.0, 0.0]]
    moved = wg.transport_risk([0.0, 4.0], costs, [0.5, 0.25], log_weights=log_weights, axis=-1)
    close(moved, [3, 3.5], 1e-6)


@pytest.mark.parametrize(
    ("gamma", "options", "message"),
    [
        (GAMMAS, {}, "gamma must be a scalar"),
        (GAMMAS[:3], {"axis": 1}, "gamma must broadcast against the axes that are kept"),
        (-GAMMAS, {"axis": 1}, "gamma must not be negative"),
        (0.1, {"weights": MASSES, "log_weights": MASSES}, "not both"),
        (0.1, {"log_weights": MASSES * np.nan}, "log_weights must not be NaN"),
        (0.1, {"log_weights": MASSES - np.inf}, "log_weights must not all be -inf"),
        (0.1, {"where": MASSES}, "where must be boolean or integer"),
        (0.1, {"weights": MASSES.reshape(4, 1, 5)}, "pair every entry with every loss"),
    ],
)
def test_refusals(gamma, options, message):
    with pytest.raises(ValueError, match=message):
        wg.worst_case_risk(TABLE, gamma, **options)


LOSSES = np.array([0.0, -np.inf, 1.0, 3.0, -np.inf])
KEPT = -np.inf < LOSSES


def dropped(losses, gamma, masses):
    """The worst case of the finite losses, with what is left of the radius."""
    left = gamma + np.log(masses[KEPT].sum() / masses.sum())
    return numpy_worst_case(losses[KEPT], left, masses[KEPT])


@pytest.mark.parametrize(
    "masses", [None, pytest.param(MASSES[0], marks=pytest.mark.exhaustive)], ids=["even", "uneven"]
)
def test_the_kl_ball_drops_losses_of_minus_inf_at_a_cost(x64, masses):
    reference, masses = (
        wg.Measure.empirical(LOSSES, masses),
        1 + 0 * KEPT if masses is None else masses,
    )
    cost = -np.log(masses[KEPT].sum() / masses.sum())
    for gamma in cost + np.array([1e-3, 0.3]):
        risk, beta, weights = dropped(LOSSES, gamma, masses)
        worst = wg.worst_case(reference, LOSSES, gamma).check()
        close([worst.risk, worst.beta, worst.kl], [risk, beta, gamma], 1e-8)
        close(worst.measure.weights[KEPT], weights, 1e-8)
    close(wg.breaking_gamma(reference, LOSSES, risk), gamma, 1e-8)
    close(
        wg.worst_case(reference, LOSSES, cost).risk, np.average(LOSSES[KEPT], 0, masses[KEPT]), 1e-9
    )
    close(wg.worst_case(reference, LOSSES, 9.0).kl, -np.log(masses[3] / masses.sum()), 1e-9)
    for losses, gamma in [(LOSSES, 0.0), (LOSSES, 0.99 * cost), (np.full(5, -np.inf), 9.0)]:
        worst = wg.worst_case(reference, losses, gamma)
        assert worst.risk == -np.inf and worst.status == Status.NONFINITE


def test_dropped_losses_have_derivatives(x64):
    slopes = jax.grad(lambda x, g, w: wg.worst_case_risk(x, g, weights=w), (0, 1, 2))
    by_loss, by_gamma, by_weight = slopes(LOSSES, 0.9, MASSES[0])
    _, beta, weights = dropped(LOSSES, 0.9, MASSES[0])
    close([*by_loss[KEPT], *by_loss[~KEPT], by_gamma], [*weights, 0, 0, beta], 1e-8)
    close(by_weight, finite_difference(lambda w: dropped(LOSSES, 0.9, w)[0], MASSES[0]), 1e-5)


def test_a_long_sweep_drops_losses_too():
    losses = np.where(np.arange(6000) % 4, RNG.normal(size=6000), -np.inf).astype(np.float32)
    gammas = np.array([0.1, 0.3, 0.5, 2.0])
    finite = losses[losses > -np.inf]
    expected = [-np.inf, *oracle(finite, gammas[1:] + np.log(0.75), np.ones(4500))]
    close(wg.worst_case_risk(losses, gammas, axis=0), expected, 1e-4, 1e-5)
    assert np.isnan(wg.worst_case_risk(LOSSES, 2.0, ball=wg.balls.CVaR()))
