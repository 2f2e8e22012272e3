"""Balls whose worst case may put mass on outcomes of weight 0."""

import jax
import numpy as np
import pytest
from scipy import optimize

import wcgibbs as wg
from tests.crossings import crossing, float32_by_default
from tests.oracle import close, finite_difference
from wcgibbs import Status, balls

DIVERGENCES = {
    balls.TotalVariation: lambda q, p: abs(q - p).sum() / 2,
    balls.Hellinger: lambda q, p: 1 - np.sqrt(q * p).sum(),
    balls.ReverseKL: lambda q, p: p[p > 0] @ np.log(p[p > 0] / q[p > 0]),
}
LOSSES, MASSES = np.array([0.0, 1.0, 3.0, 4.0, 5.0, -9.0]), np.array([0.5, 0.3, 0.2, 0, 0, 0])


def by_duality(kind, losses, masses, gamma):
    """The textbook duals. With unseen outcomes, the multiplier is at least the largest loss."""
    top, p = losses.max(), masses / masses.sum()
    if kind is balls.TotalVariation:
        order = np.argsort(losses)
        removed = np.diff(np.minimum(np.cumsum(p[order]), gamma), prepend=0)
        return p @ losses + removed @ (top - losses[order])

    def dual(excess):
        gaps = top + excess - losses[p > 0]
        if kind is balls.Hellinger:
            return top + excess - (1 - gamma) ** 2 / (p[p > 0] @ (1 / gaps))
        return top + excess - np.exp(p[p > 0] @ np.log(gaps) - gamma)

    inside = optimize.minimize_scalar(dual, bounds=(0, 1e3), options={"xatol": 1e-10}).fun
    return min(inside, dual(1e-300))


@pytest.mark.parametrize("kind", crossing(DIVERGENCES, balls.TotalVariation, balls.ReverseKL))
@float32_by_default
def test_mass_reaches_an_outcome_of_weight_zero(kind, dtype):
    reference, narrow = wg.Measure.empirical(LOSSES, MASSES), dtype == "float32"
    for gamma in (0.002, 0.3, 0.9):
        worst = wg.worst_case(reference, lambda z: z, gamma, ball=kind(unseen=True)).check()
        risk, weights = by_duality(kind, LOSSES, MASSES, gamma), np.float64(worst.measure.weights)
        close([worst.risk, weights @ LOSSES], [risk, risk], 1e-5 if narrow else 1e-9)
        close(DIVERGENCES[kind](weights, MASSES), gamma, 1e-3 if narrow else 1e-8)
        assert not weights[[3, 5]].any()
        assert (worst.kl == np.inf) == (weights[4] > 0)
    assert weights[4] > 0
    worst = wg.worst_case(reference, LOSSES, 0.0, ball=kind(unseen=True))
    assert worst.status == Status.REFERENCE
    close([worst.risk, worst.kl], [0.9, 0], atol=1e-6)


@pytest.mark.parametrize("kind", crossing(DIVERGENCES, balls.Hellinger))
def test_a_mask_still_excludes_and_derivatives_hold(x64, kind):
    def risk(x):
        losses = jax.numpy.append(x[:5], np.nan)
        weights, where = jax.numpy.pad(x[5:8], (0, 3)), np.arange(6) < 5
        return wg.worst_case_risk(
            losses, x[8], weights=weights, where=where, ball=kind(unseen=True)
        )

    def oracle(x):
        return by_duality(kind, x[:5], np.pad(x[5:8], (0, 2)), x[8])

    point, slopes = np.array([*LOSSES[:5], *MASSES[:3], 0.4]), jax.jit(jax.grad(risk))
    close(slopes(point), finite_difference(oracle, point), 1e-5, 1e-7)
    curvature = jax.jit(lambda x: jax.jvp(slopes, (x,), (x * x,))[1])(point)
    close(curvature, finite_difference(slopes, point) @ point**2, 1e-5, 1e-6)


def test_robust_value_iteration_can_fall_into_a_trap_that_was_never_seen():
    transitions, rewards = np.eye(2), np.array([1.0, -1.0])

    def values(ball):
        def backup(_, v):
            return rewards + 0.9 * wg.best_case_risk(
                v, 0.1, weights=transitions, axis=-1, ball=ball
            )

        return jax.lax.fori_loop(0, 200, backup, 0 * rewards)

    # The trap is worth -10, and the good state solves v = 1 + 0.9 (0.9 v - 0.1 * 10).
    close(values(balls.TotalVariation(unseen=True)), [0.1 / 0.19, -10], 1e-4)
    close(values(balls.TotalVariation()), [10, -10], 1e-4)


def test_a_group_with_no_weight_and_the_inverse():
    ball, groups = balls.TotalVariation(unseen=True), [0, 0, 0, 1, 1, 2]
    risk = wg.group_worst_case_risk(LOSSES, groups, 0.1, num_groups=4, weights=MASSES, ball=ball)
    close(risk, 0.9 * 0.9 + 0.1 * 4.5, 1e-6)
    close(
        wg.breaking_gamma(wg.Measure.empirical(LOSSES, MASSES), LOSSES, 1.4, ball=ball), 0.1, 1e-5
    )
    with pytest.raises(ValueError, match="unseen must be True or False"):
        balls.Hellinger(unseen="yes")
