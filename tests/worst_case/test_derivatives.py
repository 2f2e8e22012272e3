import chex
import jax
import jax.numpy as jnp
import numpy as np

import wcgibbs as wg
from tests.oracle import check_derivatives, close, finite_difference

LOSSES = np.array([0.2, 1.0, 2.5, 1.7])
MASSES = np.array([0.4, 0.3, 0.05, 0.25])


def test_every_output_to_second_order_in_every_input(x64):
    def outputs(points, log_weights, gamma):
        worst = wg.worst_case(wg.Measure(points, log_weights), lambda z: jnp.sin(z) + z, gamma)
        return worst.risk, worst.beta, worst.kl, worst.measure.log_weights

    check_derivatives(outputs, LOSSES, np.log(2 * MASSES), -0.3)


def test_derivatives_see_a_mass_that_values_snap_to_one(x64):
    def risk(log_weights):
        return wg.worst_case(wg.Measure(LOSSES, log_weights), LOSSES, 0.3).risk

    close(jax.grad(risk)(np.log(MASSES)), finite_difference(risk, np.log(MASSES)), 1e-7)


def test_normalised_weights_to_second_order(x64):
    check_derivatives(
        lambda x, w, gamma: wg.worst_case_risk(x, gamma, weights=w), LOSSES, MASSES, 0.3
    )


def test_at_a_radius_of_zero_it_is_the_weighted_mean(x64):
    def risk(losses, weights, gamma=0.0):
        return wg.worst_case_risk(losses, gamma, weights=weights)

    def mean(losses, weights):
        return losses @ weights / weights.sum()

    for derivative in (jax.grad, jax.hessian):
        found, expected = (jax.jit(derivative(f, (0, 1)))(LOSSES, MASSES) for f in (risk, mean))
        chex.assert_tree_all_finite(found)
        chex.assert_trees_all_close(found, expected, atol=1e-14)
    by_losses, by_gamma = jax.jacfwd(risk, (0, 2))(LOSSES, MASSES, 0.0)
    close(by_losses, MASSES, 1e-14)
    assert by_gamma == np.inf


def test_the_gradient_in_the_weights_keeps_its_digits_at_a_small_radius():
    gradient = jax.grad(lambda w: wg.worst_case_risk(LOSSES, 1e-12, weights=w))(MASSES)
    close(gradient, LOSSES - LOSSES @ MASSES, 1e-4)


def test_saturated_ties_share_the_gradient_by_mass():
    def risk(losses, weights, gamma):
        return wg.worst_case_risk(losses, gamma, weights=weights)

    arguments = np.array([1.0, 3, 3, 0]), np.array([1.0, 1, 3, 3]), 2.0
    by_losses, by_weights, by_gamma = jax.grad(risk, (0, 1, 2))(*arguments)
    close(by_losses, [0, 0.25, 0.75, 0], 1e-6)
    assert not by_weights.any() and by_gamma == 0
    assert not jax.hessian(risk)(*arguments).any()


def test_a_massless_nan_point_does_not_poison_the_parameters():
    def risk(scale, points, log_weights):
        return wg.worst_case(wg.Measure(points, log_weights), lambda z: scale * z, 0.2).risk

    points, log_weights = jnp.array([np.nan, 0, 1, 3]), jnp.array([-np.inf, *[-np.log(3)] * 3])
    for transform in (lambda f: f, jax.jit):
        by_scale, by_points = transform(jax.grad(risk, (0, 1)))(1.0, points, log_weights)
        close(by_scale, 2.131362223527, 1e-5)
        close(by_points, [0, 0.13718531, 0.22854093, 0.63427377], 1e-5)


def test_a_failure_has_a_nan_gradient():
    assert np.isnan(jax.grad(wg.worst_case_risk)(jnp.array([0, np.nan, 1]), 0.1)).all()


def test_breaking_gamma_to_second_order(x64):
    def gamma(losses, log_weights, risk):
        return wg.breaking_gamma(wg.Measure(losses, log_weights), losses, risk)

    check_derivatives(gamma, LOSSES, np.log(2 * MASSES), 1.6)
    by_losses, by_weights, by_risk = jax.grad(gamma, (0, 1, 2))(LOSSES, np.log(MASSES), 0.0)
    close(by_weights, -MASSES, 1e-12)
    assert not by_losses.any() and by_risk == 0


def test_tilts_to_second_order(x64):
    def outputs(losses, log_weights, beta):
        reference = wg.Measure(losses, log_weights)
        return (
            wg.tilt(reference, losses, beta).weights,
            wg.log_partition(reference, losses, 1 / beta),
            wg.tilted_risk(losses, beta, weights=jnp.exp(log_weights)),
        )

    each = jax.vmap(outputs, (None, None, 0))
    check_derivatives(each, LOSSES, np.log(2 * MASSES), np.array([-0.7, 0.02, 3.0]))


def test_the_log_partition_generates_cumulants_at_zero(x64):
    def partition(t, losses=LOSSES):
        return wg.log_partition(wg.Measure.empirical(losses, MASSES), losses, t)

    mean = MASSES @ LOSSES
    close(jax.grad(partition)(0.0), mean, 1e-14)
    close(jax.hessian(partition)(0.0), MASSES @ (LOSSES - mean) ** 2, 1e-14)
    close(jax.jacfwd(jax.grad(partition), 1)(0.0, LOSSES), MASSES, 1e-14)
