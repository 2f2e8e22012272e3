"""Values computed elsewhere in high precision, and inputs that break other libraries."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wcgibbs as wg
from tests.crossings import crossing, float32_by_default
from tests.oracle import CASES, THEORY, close, numpy_worst_case, shaped_losses

TOLERANCES = {"float32": (1e-5, 1e-3, 1e-2), "float64": (1e-11, 1e-8, 1e-6)}
B = np.array([0.0, 1.0, 3.0])
B_RISK, B_BETA, B_WEIGHTS = 2.131362223527, 1.95931413, [0.13718531, 0.22854093, 0.63427377]


@jax.jit
def solve_with_gradients(log_weights, losses, gamma):
    def outputs(losses, gamma):
        worst = wg.worst_case(wg.Measure(losses, log_weights), losses, gamma)
        return (worst.risk, worst.beta), worst

    return jax.jacrev(outputs, (0, 1), has_aux=True)(losses, gamma)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_case(case, dtype):
    losses, masses = np.array(case["losses"], float), np.array(case["masses"])
    with np.errstate(divide="ignore"):
        log_weights = np.log(masses / (masses.sum() if case["probability"] else 1))
    arguments = (np.asarray(x, dtype) for x in (log_weights, losses, case["gamma"]))
    (d_risk, d_beta), worst = solve_with_gradients(*arguments)
    assert wg.Status(worst.status).name == case["status"]
    assert worst.risk.dtype == dtype
    if case["weights"] is None:
        assert np.isnan([worst.risk, worst.beta, *worst.measure.weights]).all()
        return
    for_risk, for_beta, for_derivatives = TOLERANCES[dtype]
    weights = np.array(case["weights"])
    close(worst.risk, case["risk"], atol=for_risk * (weights @ np.where(weights, abs(losses), 0)))
    close(worst.beta, float(case["beta"]), for_beta)
    close(worst.measure.weights, weights, for_beta)
    close(d_risk[0], weights, for_beta)
    close(d_risk[1], float(case["beta"]), for_beta)
    if "dbeta_dlosses" in case:
        close(d_beta[0], case["dbeta_dlosses"], for_derivatives)
        close(d_beta[1], case["dbeta_dgamma"], for_derivatives)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@float32_by_default
def test_reference_derivatives(dtype, jacobian):
    given = THEORY["derivatives"]
    for_risk, for_beta, for_derivatives = TOLERANCES[dtype]
    losses, v = jnp.array(given["losses"]), jnp.array(given["v"])
    arguments = losses, jnp.log(jnp.array(given["weights"])), given["gamma"]

    def outputs(losses, log_weights, gamma):
        worst = wg.worst_case(wg.Measure(losses, log_weights), lambda z: z, gamma)
        return worst.risk, worst.beta, worst.measure.weights

    close(outputs(*arguments)[0], given["value"], for_risk)
    d_risk, d_beta, d_weights = jax.jit(jacobian(outputs, (0, 1, 2)))(*arguments)
    for i, name in enumerate(["dl", "dlogw", "dgamma"]):
        close(d_risk[i], given[f"dV_{name}"], for_beta)
        close(d_beta[i], given[f"dbeta_{name}"], for_derivatives)
    close(d_weights[0] @ v, given["hvp"], for_derivatives)
    close(d_weights[1] @ v, given["dp_along_logw_v"], for_derivatives)
    close(d_weights[2], given["dp_dgamma"], for_derivatives)


@pytest.mark.parametrize(
    "shape", crossing(["zero-one", "lognormal", "sorted", "outlier"], "lognormal")
)
def test_float32_on_two_million_losses(shape):
    losses = shaped_losses(shape, 2_000_003)
    for gamma in (1e-3, 0.5):
        expected = numpy_worst_case(losses, gamma)[0]
        close(wg.worst_case_risk(losses, gamma), expected, 2e-6)
        close(wg.worst_case(wg.Measure.empirical(losses), losses, gamma).risk, expected, 2e-6)


@pytest.mark.parametrize(
    ("shift", "scale"), [(1000, 1), (-1000, 1), (0, 1e9), (0, 1e-9), (0, 1e38)]
)
def test_shifts_and_scalings(shift, scale):
    worst = wg.worst_case(wg.Measure.empirical(B), B * scale + shift, 0.2)
    close(worst.risk, B_RISK * scale + shift, 1e-6)
    close(worst.beta, B_BETA * scale, 1e-5)
    close(worst.measure.weights, B_WEIGHTS, 1e-5)


@pytest.mark.parametrize(
    ("outer", "inner"),
    crossing(itertools.product([jax.jacfwd, jax.jacrev], repeat=2), (jax.jacfwd, jax.jacrev)),
)
def test_second_derivatives_in_every_mode(outer, inner):
    hessian = jax.jit(outer(inner(wg.worst_case_risk, (0, 1)), (0, 1)))(B, 0.2)
    close(hessian[0][0][-1], [0.01455855, -0.02183782, 0.00727927], 1e-4)
    close(hessian[1][1], -5.39455988, 1e-5)


@pytest.mark.parametrize("padding", [1e4, np.nan, np.inf, -np.inf])
def test_entries_without_mass(padding):
    losses, live = jnp.append(B, padding), np.array([True, True, True, False])
    value, gradient = jax.value_and_grad(wg.worst_case_risk)(losses, 0.2, where=live)
    close(value, B_RISK, 1e-6)
    close(gradient, [*B_WEIGHTS, 0], 1e-5)
    weighted = jax.value_and_grad(lambda x, w: wg.worst_case_risk(x, 0.2, weights=w), (0, 1))
    value, (gradient, by_weights) = weighted(losses, live * 1.0)
    close(value, B_RISK, 1e-6)
    close(gradient, [*B_WEIGHTS, 0], 1e-5)
    close(by_weights, [*(B_BETA * (np.array(B_WEIGHTS) - 1 / 3)), 0], 1e-4)


def test_nearly_tied_maxima_and_sample_weights(x64):
    close(wg.worst_case_risk([0, 0.999, 1], 0.8), 0.999911689124, 1e-12)
    close(wg.worst_case_risk(B, 0.2, weights=[5, 3, 2]), 1.674109841506, 1e-12)


def test_vmap_through_every_regime():
    each = jax.vmap(jax.value_and_grad(wg.worst_case_risk), (None, 0))
    risks, gradients = each(B, jnp.array([0, 0.2, 5]))
    close(risks, [4 / 3, B_RISK, 3], 1e-6)
    close(gradients, [[1 / 3] * 3, B_WEIGHTS, [0, 0, 1]], 1e-5)


@pytest.mark.parametrize("narrow", [jnp.bfloat16, jnp.float16, jnp.int8, bool])
def test_narrow_losses_are_computed_in_float32(narrow):
    risk = wg.worst_case_risk(jnp.tile(jnp.array([0, 0, 0, 1], narrow), 1024), 0.1)
    assert risk.dtype == jnp.float32
    close(risk, 0.4566723164, 1e-6)


def test_maximum_entropy_die():
    worst = wg.worst_case(wg.Measure.empirical(range(1, 7)), lambda z: z, 0.178178371074)
    close(worst.measure.weights, [0.05435, 0.07877, 0.1142, 0.1654, 0.2398, 0.3475], 5e-4)


@pytest.mark.parametrize("gamma", [1e-30, 1e-16])
def test_tiny_radius_follows_the_gaussian_limit(gamma):
    close(wg.worst_case(wg.Measure.empirical(B), B, gamma).beta, np.sqrt(B.var() / 2 / gamma), 1e-5)
