"""`ball=` on each function that takes it, and what is refused."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import wcgibbs as wg
from tests.balls.oracles import KINDS, SIZE, Scaled, Tail, expected
from tests.balls.test_contract import LOSSES, MASSES
from tests.oracle import close
from wcgibbs import balls

HEAVY = wg.Measure.counting(LOSSES)


class Bare(balls.Ball):
    pass


class Convex(balls.Distortion):
    def distort(self, share, gamma):
        return share ** (1 + gamma)


class Unnormalised(balls.FDivergence):
    def conjugate(self, scores):
        return jnp.exp(scores - 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wg.worst_case_risk(LOSSES, 0.1, ball="cvar"), "ball must be one of"),
        (lambda: wg.worst_case_risk(LOSSES, 0.1, ball=balls.CVaR), "ball must be one of"),
        (lambda: wg.worst_case(HEAVY, LOSSES, 0.1, ball=balls.CVaR()), "must be a probability"),
        (lambda: balls.CressieRead(np.nan), "power must be"),
        (lambda: balls.CressieRead(jnp.array(2.0)), "power must be"),
        (lambda: balls.WithinGroups([0.5], 2), "groups must hold integers"),
        (lambda: balls.WithinGroups([0], 10**9), "past the limit"),
        (lambda: wg.worst_case_risk([0, 1], 0.1, ball=balls.WithinGroups([0, 2], 2)), r"\[0, 2\)"),
        (lambda: wg.worst_case_risk(LOSSES, 0.1, ball=balls.WithinGroups([0], 2)), "ball.groups"),
        (lambda: wg.worst_case_risk(LOSSES, 0.1, ball=balls.Moments([0], 0)), "ball.features"),
        (lambda: balls.Moments(np.ones((3, 2)), [0, 0, 0]), r"targets must .* \(2,\)"),
        (lambda: wg.worst_case_risk(LOSSES, 0.1, ball=Unnormalised()), "slope of 1"),
        (lambda: wg.worst_case_risk(LOSSES, 0.1, ball=Bare()), "subclass balls.FDivergence or"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_traced_mass_other_than_one_is_infeasible():
    solve = jax.jit(lambda m: wg.worst_case(m, LOSSES, 0.1, ball=balls.CVaR()).status)
    assert solve(HEAVY) == wg.Status.INFEASIBLE


def test_a_distortion_that_is_not_concave_is_refused():
    with pytest.raises(RuntimeError, match="must be concave"):
        wg.worst_case(wg.Measure.empirical(LOSSES), LOSSES, 0.5, ball=Convex()).check()


def test_wang_shifts_a_normal_loss_by_gamma_deviations():
    """On so many losses, a weight is a difference far below the rounding of its two terms."""
    losses = special.ndtri((np.arange(10**5) + 0.5) / 10**5).astype(np.float32)
    solve = jax.jit(jax.value_and_grad(lambda x: wg.worst_case_risk(x, 0.5, ball=balls.Wang())))
    risk, weights = solve(losses)
    close(risk, 0.5, 1e-4)
    close(weights[1000:-1000] * 1e5, np.exp(0.5 * losses - 0.125)[1000:-1000], 1e-3)


def test_the_radius_that_reaches_the_largest_loss():
    data = wg.Measure.empirical(LOSSES)
    close(wg.breaking_gamma(data, LOSSES, LOSSES.max(), ball=Tail(1.0)), np.log(SIZE), 1e-5)
    for ball in (balls.Wang(), balls.ReverseKL()):
        assert wg.breaking_gamma(data, LOSSES, LOSSES.max(), ball=ball) == np.inf


class Bounded(balls.FDivergence):
    """The Hellinger ball, with a conjugate that is inf past its pole."""

    def conjugate(self, scores):
        return jnp.where(scores < 0.5, scores / (1 - 2 * scores), jnp.inf)


def test_a_conjugate_may_be_infinite():
    risk = expected("Hellinger", LOSSES, np.ones(SIZE), 0.1)[0]
    close(wg.worst_case_risk(LOSSES, 0.1, ball=Bounded()), risk, 1e-5)


def test_balls_are_values():
    assert isinstance(balls.CressieRead(1), balls.KL)
    assert pickle.loads(pickle.dumps(balls.CressieRead(3))).power == 3
    assert jax.tree.leaves(Scaled(2.0)) == [2.0]


def test_group_risks_by_lane_and_ball():
    groups, losses = np.arange(SIZE) % 4, np.stack([LOSSES, LOSSES[::-1]], 1)
    shares = np.bincount(groups, MASSES)
    means = [np.bincount(groups, MASSES * column) / shares for column in losses.T]
    risks = [expected("CVaR", each, shares, 0.7)[0] for each in means]
    options = {"num_groups": 4, "weights": MASSES, "axis": 0, "ball": balls.CVaR()}
    for given in (groups, np.stack([groups, groups], 1)):
        close(wg.group_worst_case_risk(losses, given, 0.7, **options), risks, 1e-5)


def test_strict_promotion_and_the_transfer_guard():
    names = ["KL", "CressieRead(1.5)", "TotalVariation", "FDivergence", "WithinGroups", "Moments"]
    names += ["Wang", "CressieRead(3)", "ReverseKL"]
    given = jax.device_put(([KINDS[name].make(SIZE) for name in names], LOSSES, MASSES, 0.1))

    def everything(every, losses, masses, gamma):
        reference, table = wg.Measure.empirical(losses, masses), jnp.outer(masses, losses)
        return (
            [wg.worst_case(reference, losses, gamma, ball=ball) for ball in every],
            [jax.grad(wg.worst_case_risk)(losses, gamma, ball=ball) for ball in every],
            wg.breaking_gamma(reference, losses, gamma, ball=every[2]),
            wg.risk_curve(
                wg.Measure.empirical(long := jnp.tile(losses, 9)), long, masses, ball=every[2]
            ),
            wg.worst_transport(table, abs(table), gamma, epsilon=gamma),
            wg.project(reference, losses, gamma, gamma),
        )

    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        shapes = jax.eval_shape(everything, *given)
        risk = wg.worst_case_risk(given[1], given[3], ball=given[0][2])
    assert {str(x.dtype) for x in jax.tree.leaves(shapes)} == {"float32", "int32"}
    close(risk, expected("TotalVariation", LOSSES, np.ones(SIZE), 0.1)[0], 1e-5)
