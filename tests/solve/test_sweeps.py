"""Sweeps over gamma and models: their answers, and that they share memory."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case, shaped_losses
from wcgibbs._backend import native

SIZE = 70_003  # More than one block of the histogram.
SIZE_64 = 170_003  # Enough for the finer bins of float64.
GAMMAS = np.geomspace(1e-3, 10, 52).astype(np.float32)
CHECKED = [0, 10, 20, 30, 38, 43, 47, 51]
SHAPES = ["logistic", "zero-one", "lognormal", "sorted", "outlier", "offset", "crowded top"]
over_gamma = jax.jit(jax.vmap(wg.worst_case_risk, (None, 0)))


def check_curve(losses, masses, for_risk, for_beta):
    # Integer points are never taken for a quadrature rule, so every shape shares one program.
    curve = wg.risk_curve(wg.Measure.empirical(np.arange(len(losses)), masses), losses, GAMMAS)
    for i in CHECKED:
        risk, beta, weights = numpy_worst_case(losses, float(GAMMAS[i]), masses)
        assert curve.status[i] == (wg.Status.CONVERGED if beta else wg.Status.SATURATED)
        close(curve.risk[i], risk, atol=for_risk * (weights @ abs(losses)))
        close(curve.beta[i], beta, for_beta)
    return curve


@pytest.mark.parametrize("shape", SHAPES)
def test_float32_sweeps(shape):
    losses = shaped_losses(shape, SIZE)
    rng = np.random.default_rng(1)
    check_curve(losses, rng.choice([0, 0.3, 1], SIZE) + (np.arange(SIZE) == SIZE - 1), 3e-5, 2e-4)
    curve = check_curve(losses, None, 3e-5, 2e-4)
    close(over_gamma(losses, GAMMAS), curve.risk, 3e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", ["zero-one", "lognormal", "outlier"])
def test_float64_sweeps(x64, shape):
    masses = np.random.default_rng(1).lognormal(size=SIZE_64)
    check_curve(shaped_losses(shape, SIZE_64).astype(float), masses, 1e-11, 1e-8)


def test_a_top_atom_too_light_for_binning():
    losses = shaped_losses("outlier", SIZE)
    check_curve(losses, np.append(np.ones(SIZE - 1), 1e-60), 1e-4, 1e-3)


def test_every_status_in_one_sweep():
    losses = shaped_losses("lognormal", SIZE)
    gammas = jnp.asarray(GAMMAS).at[:4].set(jnp.array([0, -1, np.nan, np.inf]))
    rows = wg.Measure.empirical(np.arange(SIZE))
    curve = wg.risk_curve(rows, losses, gammas)
    assert curve.status[:5].tolist() == [1, 3, 4, 2, 0]
    close(curve.risk[np.array([0, 3])], [losses.mean(dtype=float), losses.max()], 1e-6)
    broken = wg.risk_curve(rows, np.append(losses[1:], np.nan), GAMMAS)
    assert (broken.status == wg.Status.NONFINITE).all() and np.isnan(broken.risk).all()


def curve_total(losses, gammas):
    return wg.risk_curve(wg.Measure.empirical(losses), losses, gammas).risk.sum()


@pytest.fixture(scope="module")
def short_sweep():
    """Losses and radii, with the oracle's betas and worst-case weights."""
    losses, gammas = shaped_losses("logistic", 6000), GAMMAS[:44:11]
    _, betas, weights = map(
        np.array, zip(*(numpy_worst_case(losses, g) for g in gammas), strict=True)
    )
    return losses, gammas, betas, weights


def test_derivatives_of_a_curve(short_sweep):
    losses, gammas, betas, weights = short_sweep
    by_losses, by_gammas = jax.grad(curve_total, (0, 1))(losses, gammas)
    close(by_losses, weights.sum(0), 2e-4)
    close(by_gammas, betas, 1e-4)


@pytest.mark.exhaustive
def test_derivatives_of_a_vmap_over_gamma(short_sweep):
    losses, gammas, _, weights = short_sweep
    close(jax.grad(lambda x: over_gamma(x, gammas).sum())(losses), weights.sum(0), 2e-4)
    close(jax.vmap(jax.grad(wg.worst_case_risk), (None, 0))(losses, gammas), weights, 2e-4)


def test_hessian_of_a_curve():
    hessian = jax.jit(jax.hessian(curve_total))(np.array([0.0, 1, 3]), jnp.array([0, 0.2, 5]))
    close(hessian[-1], [0.01455855, -0.02183782, 0.00727927], 1e-4)


@pytest.mark.parametrize(
    "function",
    [pytest.param(over_gamma, marks=pytest.mark.exhaustive), jax.value_and_grad(curve_total)],
)
def test_scratch_memory_does_not_grow_with_the_radii(function):
    losses = shaped_losses("logistic", 1_000_000)
    memory = jax.jit(function).lower(losses, np.ones(256, np.float32)).compile().memory_analysis()
    # On a CPU, the untuned reductions store each of their terms, whatever the number of radii.
    assert memory.temp_size_in_bytes < (8 if native.plain_only() else 1) * losses.nbytes


@pytest.mark.exhaustive
def test_a_grid_of_models_and_radii_in_either_order():
    # Seven lanes of bins are few enough for one kernel, yet enough for XLA to call a library.
    losses = np.stack([shaped_losses(SHAPES[i % 3], 6000) * (1 + i) for i in range(7)])
    gammas = GAMMAS[:44:11]
    expected = [[numpy_worst_case(row, gamma)[0] for gamma in gammas] for row in losses]
    close(jax.vmap(over_gamma, (0, None))(losses, gammas), expected, 3e-5)
    radii_outside = jax.vmap(lambda gamma: wg.worst_case_risk(losses, gamma, axis=1))(gammas)
    close(radii_outside.T, expected, 3e-5)


def test_many_models_with_a_hard_and_a_nan_lane():
    losses = shaped_losses("logistic", 601 * 500).reshape(601, 500)
    losses[7], losses[300, 4] = shaped_losses("crowded top", 500), np.nan
    gammas = np.linspace(0.1, 5, 601, dtype=np.float32)
    risks = jax.vmap(wg.worst_case_risk)(losses, gammas)
    assert np.flatnonzero(np.isnan(risks)).tolist() == [300]
    for lane in (0, 7, 200, 201, 299, 401, 402, 600):
        close(risks[lane], numpy_worst_case(losses[lane], gammas[lane])[0], 1e-5)


def test_a_traced_measure_whose_weights_differ_only_inside():
    losses, masses = shaped_losses("logistic", SIZE), np.ones(SIZE)
    risk = jax.jit(lambda reference: wg.worst_case(reference, reference.points, 0.5).risk)
    close(risk(wg.Measure.empirical(losses)), numpy_worst_case(losses, 0.5)[0], 1e-5)
    masses[1:-1] = np.where(losses[1:-1] > 1, 3, 1)
    close(
        risk(wg.Measure.empirical(losses, masses)), numpy_worst_case(losses, 0.5, masses)[0], 1e-5
    )


def test_a_measure_that_was_even_until_its_weights_were_replaced():
    losses = shaped_losses("logistic", 100)
    masses = np.where(losses > 1, 3, 1) / np.where(losses > 1, 3, 1).sum()
    risk = numpy_worst_case(losses, 0.5, masses)[0]

    @jax.jit
    def risks(losses, log_weights):
        even = wg.Measure.empirical(losses)
        changed = [
            dataclasses.replace(even, log_weights=log_weights),
            jax.tree.unflatten(jax.tree.structure(even), [losses, log_weights]),
            even.reweight(log_weights + np.log(100)),
        ]
        return [wg.worst_case(each, losses, 0.5).risk for each in changed]

    close(risks(losses, np.log(masses)), [risk] * 3, 1e-5)


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_gradient_of_a_vmapped_sweep_stores_no_copy_for_each_radius(sharded):
    losses, gammas = shaped_losses("logistic", 20_000), np.geomspace(0.01, 2, 64, dtype=np.float32)
    solved = [numpy_worst_case(losses, gamma) for gamma in gammas]
    slopes = jax.jit(jax.grad(lambda x, gammas: over_gamma(x, gammas).sum(), (0, 1)))
    if sharded:
        with jax.set_mesh(jax.make_mesh((4,), ("radii",), (jax.sharding.AxisType.Explicit,))):
            by_loss, by_gamma = slopes(losses, jax.device_put(gammas, jax.P("radii")))
    else:
        compiled = slopes.lower(losses, gammas).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 20 * losses.nbytes
        by_loss, by_gamma = compiled(losses, gammas)
    close(by_loss, sum(weights for _, _, weights in solved), 1e-3)
    close(by_gamma, [beta for _, beta, _ in solved], 1e-3)
