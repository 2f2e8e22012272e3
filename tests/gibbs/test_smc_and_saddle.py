import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import wcgibbs as wg
from tests.oracle import THEORY, check_derivatives, close, kl

TYPES = THEORY["types"]
TABLE = np.array(TYPES["loss_model_by_atom"])
CENTRE, CURVATURE = np.linspace(-2, 2, 10), np.geomspace(0.1, 10, 10)


def log_prior(model):
    return -(model["head"] ** 2 + (model["tail"] ** 2).sum()) / 8


def risk(model):
    return (CURVATURE * (jnp.append(model["head"], model["tail"]) - CENTRE) ** 2).sum() / 2


@jax.jit
def sample_with_slope(lam):
    draws = 2 * jax.random.normal(jax.random.key(1), (4000, 10))

    def run(lam):
        models = {"head": draws[:, 0], "tail": draws[:, 1:]}
        found = wg.gibbs_smc(jax.random.key(0), log_prior, models, risk, lam)
        return found.log_partition, found

    return jax.grad(run, has_aux=True)(lam)


@pytest.mark.parametrize(
    "lam",
    [
        0.1,
        pytest.param(10.0, marks=pytest.mark.exhaustive),
        pytest.param(1e-4, marks=pytest.mark.exhaustive),
    ],
)
def test_smc_on_a_conjugate_gaussian(lam):
    slope, found = sample_with_slope(lam)
    variance = 1 / (1 / 4 + CURVATURE / lam)
    mean = variance * CURVATURE / lam * CENTRE
    points = np.column_stack([found.check().measure.points["head"], found.measure.points["tail"]])
    close(found.measure.effective_size, 4000, 1e-4)
    assert (abs(points.mean(0) - mean) < 4 * np.sqrt(variance / 4000)).all()
    close(points.var(0), variance, 4 * np.sqrt(2 / 4000))
    widths = lam / CURVATURE
    evidence = stats.norm.logpdf(CENTRE, 0, np.sqrt(4 + widths)) + np.log(2 * np.pi * widths) / 2
    close(found.log_partition, evidence.sum(), atol=4 * np.sqrt(0.5 * found.steps / 4000))
    divergence = ((variance + mean**2) / 4 - 1 - np.log(variance / 4)).sum() / 2
    close(
        [found.log_partition, found.kl],
        [evidence.sum(), divergence],
        atol=5 * found.log_partition_stderr,
    )
    close(slope, CURVATURE @ (variance + (mean - CENTRE) ** 2) / 2 / lam**2, 0.03)


@pytest.mark.exhaustive
def test_smc_with_a_hard_constraint_and_with_nan():
    def run(outside):
        draws = jax.random.normal(jax.random.key(1), (4000,))
        return wg.gibbs_smc(
            jax.random.key(0),
            lambda w: -w * w / 2,
            draws,
            lambda w: jnp.where(w > 0, 0, outside),
            1.0,
        )

    found = jax.vmap(run)(jnp.array([np.inf, np.nan]))
    assert found.status.tolist() == [wg.Status.CONVERGED, wg.Status.NONFINITE]
    close(
        [found.log_partition[0], found.measure.points[0].mean()],
        [-np.log(2), np.sqrt(2 / np.pi)],
        atol=0.05,
    )


def normal_prior(w):
    return -(w * w).sum() / 2


def share_negative(w):
    return (w < 0).mean(dtype=w.dtype)


@pytest.mark.exhaustive
def test_smc_on_a_risk_made_of_steps():
    draws = np.random.default_rng(0).normal(size=(300, 100))
    found = wg.gibbs_smc(jax.random.key(0), normal_prior, draws, share_negative, 1 / 400).check()
    log_partition, mean_risk = 100 * np.log((1 + np.exp(-4)) / 2), special.expit(-4)
    close(
        [found.log_partition, found.kl], [log_partition, -400 * mean_risk - log_partition], atol=2
    )
    close((np.asarray(found.measure.points) < 0).mean(), mean_risk, 0.2)


@jax.jit
def on_a_staircase(seed, offset, scale, outlier, roughness):
    """Five coordinates whose signs cost 3 nats; past 3 in the first, the risk is `outlier`."""
    key, prior_key = jax.random.split(jax.random.key(seed))

    def risk(w):
        off_the_comb = (jnp.floor(300 * w) % 150 != 0).sum(dtype=w.dtype)
        steps = 5 * share_negative(w) + roughness * off_the_comb
        return jnp.where(w[0] > 3, outlier, scale * steps + offset)

    return wg.gibbs_smc(key, normal_prior, jax.random.normal(prior_key, (500, 5)), risk, scale / 3)


def staircase(*arguments):
    arguments = jax.device_put((np.int32(arguments[0]), *np.float32(arguments[1:])))
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        return jax.device_get(on_a_staircase(*arguments))


STAIR = (1 + np.exp(-3)) / 2
LOG_STAIRCASE = 4 * np.log(STAIR) + np.log(STAIR - stats.norm.sf(3))


@pytest.mark.exhaustive
def test_the_error_of_the_log_partition_is_calibrated():
    runs = [staircase(seed, 0, 1, np.inf, 0).check() for seed in range(25)]
    errors = np.array([run.log_partition for run in runs]) - LOG_STAIRCASE
    assert abs(errors.mean()) < 3 * errors.std() / 5
    close(np.mean([run.log_partition_stderr for run in runs]), errors.std(), 0.4)


@pytest.mark.parametrize(
    ("offset", "scale", "outlier"),
    [(1e6, 1, np.inf), (0, 1e-20, np.inf), (0, 1e20, 1e30), (0, 1, 1e30)],
)
def test_smc_under_offsets_scales_and_extremes(offset, scale, outlier):
    found = staircase(0, offset, scale, outlier, 0).check()
    close(found.log_partition, LOG_STAIRCASE - 3 * offset / scale, 2e-7, 0.3)
    close(found.kl, -15 * special.expit(-3) - LOG_STAIRCASE, atol=0.3)


def test_a_run_that_cannot_mix_says_so():
    found = staircase(0, 0, 1, np.inf, 5)
    assert found.status == wg.Status.INACCURATE


def test_a_risk_of_nan_is_a_failure():
    found = staircase(0, np.nan, 1, np.inf, 0)
    assert found.status == wg.Status.NONFINITE and np.isnan([found.log_partition, found.kl]).all()


def saddle(prior, reference, table, lam, beta):
    measures = (wg.Measure(np.arange(len(x)), jnp.log(x)) for x in (prior, reference))
    return wg.saddle_point(*measures, table, lam, beta)


@pytest.mark.parametrize(
    "dtype", ["float64", pytest.param("float32", marks=pytest.mark.exhaustive)], indirect=True
)
def test_reference_saddle(dtype):
    given = THEORY["saddle"]
    found = saddle(np.array(TYPES["Q"]), np.array(TYPES["P_Z"]), TABLE, 0.25, 0.25).check()
    tolerance = 1e-5 if dtype == "float32" else 1e-12
    close(found.posterior.weights, given["Q"], tolerance)
    close(found.worst_case.weights, given["P"], tolerance)
    close(found.value, given["value"], tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_each_side_is_the_best_response_in_random_games(x64, seed):
    rng = np.random.default_rng(seed)
    prior, reference, table = rng.random(4), 2 * rng.random(3), rng.normal(size=(4, 3))
    lam, beta = 10 ** rng.uniform(-3, 0, 2)
    found = saddle(prior, reference, table, lam, beta).check()
    q, p = np.asarray(found.posterior.weights), np.asarray(found.worst_case.weights)
    close(q, special.softmax(np.log(prior) - table @ p / lam), atol=1e-9)
    close(p, special.softmax(np.log(reference) + q @ table / beta), atol=1e-9)
    close(found.value, q @ table @ p + lam * kl(q, prior) - beta * kl(p, reference), atol=1e-12)


@pytest.mark.exhaustive
def test_saddle_derivatives_are_implicit(x64):
    def outputs(*arguments):
        found = saddle(*arguments)
        return found.value, found.posterior.weights, found.worst_case.weights

    check_derivatives(
        outputs, np.array([0.4, 0.9]), np.array(TYPES["P_Z"]), TABLE[:2], 0.25, 0.5, second=False
    )


def test_saddle_statuses(x64):
    prior, reference = np.array(TYPES["Q"]), np.array(TYPES["P_Z"])
    assert saddle(prior, reference, TABLE * np.nan, 0.25, 0.25).status == wg.Status.NONFINITE
    assert saddle(prior * 0, reference, TABLE, 0.25, 0.25).status == wg.Status.INFEASIBLE
    padded = np.vstack([TABLE[:3], [np.nan] * 3])
    assert saddle(prior * [1, 1, 1, 0], reference, padded, 0.25, 0.25).posterior.weights[3] == 0


def test_a_saddle_on_a_quadrature_rule_that_cannot_resolve_it_is_flagged():
    rule = wg.Measure.gaussian(0.0, 1.0, 20)
    w, z = np.meshgrid(rule.points, rule.points, indexing="ij")
    # The loss separates, and each side's tilt of a normal law is worth 1 / 2 over its temperature.
    close(wg.saddle_point(rule, rule, w + z, 1.0, 0.5).check().value, -0.5 + 1, 1e-5)
    # The first value is infinite, and the second posterior is narrower than the nodes.
    for table in (w + np.exp(z), 100 * w**2 + z):
        assert wg.saddle_point(rule, rule, table, 1.0, 0.5).status == wg.Status.INACCURATE


@pytest.mark.exhaustive
def test_the_saddle_has_second_derivatives_inside_a_scan(x64):
    def value(lam):
        return saddle(np.array(TYPES["Q"]), np.array(TYPES["P_Z"]), TABLE, lam, 0.25).value

    slope = jax.grad(lambda lam: jax.lax.map(value, lam[None])[0])
    both = jax.jit(lambda lam: jax.jvp(slope, (lam,), (1.0,)))
    close(both(0.25)[1], (both(0.25 + 1e-6)[0] - both(0.25 - 1e-6)[0]) / 2e-6, 1e-6)
