"""One extreme entry, an offset or a great size must not cost the other entries their digits."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special

import wcgibbs as wg
from tests.balls.oracles import expected
from tests.crossings import crossing
from tests.oracle import close, exact_worst_case, numpy_worst_case
from wcgibbs._backend import placement, tuning
from wcgibbs._core import segments

B = np.array([0.0, 1.0, 3.0])


def test_a_sweep_beside_an_outlier_far_below():
    losses = np.random.default_rng(0).normal(size=6000)
    for outlier in (-1e6, -1e9, -1e30, -3e38):
        losses[0] = outlier
        curve = wg.risk_curve(wg.Measure.empirical(losses), losses, [0.01, 0.1, 1.0]).check()
        close(curve.risk[1], 0.44399, atol=1e-5)


def test_log_weights_that_span_hundreds_of_nats():
    losses = np.array([-0.1, 0.6, -0.8])
    worst = wg.worst_case(wg.Measure(losses, np.array([-1.5229979e-08, -289, -18])), losses, 6e-8)
    close(worst.check().beta, 0.002627, 1e-3)
    rng = np.random.default_rng(0)
    for _ in range(60):
        losses = rng.normal(size=3).astype(np.float32)
        log_weights = special.log_softmax(-rng.uniform(0, [1, 30, 300])).astype(np.float32)
        gamma = np.float32(10 ** rng.uniform(-8, 1))
        risk, beta, _ = exact_worst_case(losses, np.exp(log_weights.astype(float)), gamma)
        worst = wg.worst_case(wg.Measure(losses, log_weights), losses, gamma).check()
        close(worst.risk, risk, 1e-5, 1e-7)
        close(worst.beta, beta, 1e-3)


def test_tilts_beside_an_outlier_or_a_very_light_atom():
    rng = np.random.default_rng(0)

    @jax.jit
    def tilts(losses, log_weights, beta):
        reference = wg.Measure(losses, log_weights)
        return wg.tilt(reference, losses, beta).weights, wg.log_partition(
            reference, losses, 1 / beta
        )

    bulk = np.round(rng.normal(size=499) * 64) / 64
    for extreme, log_weight, offset, beta in [
        (-1e9, 0, 0, 1.0),
        (-1e9, 0, 0, 1e4),
        (1e9, 0, 0, -1e4),
        (1e8, -1e9, 0, 1.0),
        (-1e8, -1e9, 0, -1.0),
        (0, 0, 1e5, 1.0),
    ]:
        losses, log_weights = np.append(bulk, extreme), np.append(0 * bulk, log_weight) + offset
        weights, log_partition = tilts(losses, log_weights, beta)
        close(weights, special.softmax(log_weights + losses / beta), 1e-5, 1e-30)
        close(log_partition, special.logsumexp(log_weights + losses / beta), 1e-6)
        if not log_weight:
            with mpmath.workdps(40):
                risk = beta * mpmath.log(mpmath.fsum(mpmath.exp(x / beta) for x in losses) / 500)
            close(wg.tilted_risk(losses, beta), float(risk), 1e-5)


def test_the_inverse_has_a_gradient_just_above_the_mean():
    risk = 4 / 3 + 0.003
    slope = jax.grad(lambda r: wg.breaking_gamma(wg.Measure.counting(B), B, r))(risk)
    close(slope, 0.00193, 2e-3)


@pytest.mark.exhaustive
def test_a_curve_has_a_gradient_in_sharded_radii():
    mesh = jax.make_mesh((4,), ("radii",), (AxisType.Explicit,))
    gammas = np.array([0.1, 0.2, 0.3, 0.4])

    def total(losses, gammas):
        return wg.risk_curve(wg.Measure.empirical(losses), losses, gammas).risk.sum()

    placed = jax.device_put(gammas, NamedSharding(mesh, P("radii")))
    by_losses, by_gammas = jax.jit(jax.grad(total, (0, 1)))(B, placed)
    _, betas, weights = zip(*(numpy_worst_case(B, gamma) for gamma in gammas), strict=True)
    close(by_gammas, betas, 1e-4)
    close(by_losses, sum(weights), 1e-4)


def test_a_light_group_can_still_be_reached():
    found = wg.group_worst_case_risk([0, 1], [0, 1], 300.0, num_groups=2, weights=[1, 1e-100])
    assert found == 1


def test_sums_by_group_in_runs(monkeypatch):
    monkeypatch.setattr(segments, "_RUN_BITS", 8)
    values = np.random.default_rng(0).lognormal(size=5001).astype(np.float32)
    groups = np.arange(5001) % 3
    sums = jax.jit(segments.segment_sum, static_argnums=2)(values, groups, 3)
    close(sums, np.bincount(groups, values), 3e-7)


def test_more_rows_than_an_int32_can_number():
    losses = jax.ShapeDtypeStruct((tuning.MAX_INDEX + 1,), jnp.float32)
    groups = jax.ShapeDtypeStruct(losses.shape, jnp.int32)
    sweep = jax.vmap(wg.worst_case_risk, (None, 0))
    program = jax.jit(sweep).lower(losses, jnp.ones(8)).as_text()
    assert "scatter" not in program and f"{losses.size}xi32" not in program
    with pytest.raises(ValueError, match="split them with shard_map"):
        jax.eval_shape(
            lambda x, g: wg.group_worst_case_risk(x, g, 1, num_groups=99), losses, groups
        )


def test_the_choice_of_kernels_is_read_once(monkeypatch):
    before = placement.plain_only()
    monkeypatch.setenv("WCGIBBS_KERNELS", "auto" if before else "plain")
    assert placement.plain_only() == before


def test_a_traced_measure_of_equal_weights():
    """It skips the weights, and must not change the answer or its derivative in them."""
    losses = np.random.default_rng(0).exponential(size=tuning.EQUAL_WEIGHTS).astype(np.float32)
    risk = jax.jit(
        jax.value_and_grad(lambda w: wg.worst_case(wg.Measure(losses, w), losses, 0.3).risk)
    )
    uneven = 1.0 + (losses > 1)
    ends_agree, ends_differ = (np.r_[1, uneven[1:-1], last] for last in (1, 2))
    for masses in (np.ones(len(losses)), ends_agree, ends_differ):
        exact, beta, weights = numpy_worst_case(losses, 0.3, masses)
        value, gradient = risk(np.log(masses / masses.sum()))
        close(value, exact, 1e-5)
        close(gradient, beta * weights, 1e-3)


@pytest.mark.parametrize(
    "ball", crossing([kl := wg.balls.KL(), wg.balls.ChiSquare(), wg.balls.CVaR()], kl), ids=repr
)
def test_weights_on_the_device_at_any_scale(ball):
    """They are never turned into logs, so their sums must not leave the range of floats."""
    rng, name = np.random.default_rng(0), type(ball).__name__
    for lightest, unit, size, gamma in [
        (1, 1e-30, 1e-20, 0.1),
        (1, 1e37, 1e20, 0.1),
        (1e-50, 1e20, 1, 80.0),
    ]:
        losses = np.sort(size * rng.lognormal(size=20)).astype(np.float32)
        weights = (unit * np.append(rng.random(19), lightest)).astype(np.float32)
        found = wg.worst_case_risk(losses, gamma, weights=jnp.asarray(weights), ball=ball)
        close(found, expected(name, losses, weights, gamma)[0], 1e-5)
