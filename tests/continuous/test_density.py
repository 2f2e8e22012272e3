"""Worst cases and Gibbs gaps by sequential Monte Carlo, against closed forms and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import optimize, special, stats

import wcgibbs as wg
from tests.oracle import close
from wcgibbs import Status

RADII = np.array([1.0, 0.0, 1e-4, 10.0], np.float32)
LOSSES = {
    "linear": lambda z: z,
    "square": lambda z: z * z,
    "careless softplus": lambda z: jnp.log(1 + jnp.exp(z)),
    "step": lambda z: jnp.where(z > 1.5, 1, 0 * z),
    "log": lambda z: jnp.log1p(z * z),
    "quartic": lambda z: z**4,
    "faintly quartic": lambda z: z + 1e-6 * z**4,
    "barely too steep": lambda z: abs(z) ** 2.1,
    "exponential": lambda z: jnp.exp(10 * z),
    "pole": lambda z: 1 / abs(z - 0.3),
    "unsampled step": lambda z: jnp.where(z > 6, 1, 0 * z),
    "far mode": lambda z: jnp.minimum(z**4, 1e12),
    "NaN": jnp.log,
    "many modes": lambda z: (z * jnp.sin(z)) ** 2,
}
LAWS = {
    "normal": (stats.norm(), lambda z: -z * z / 2),
    "exponential": (stats.expon(), lambda z: jnp.where(z > 0, -z, -jnp.inf)),
    "Student": (stats.t(5), lambda z: -3 * jnp.log1p(z * z / 5)),
}


@jax.jit
def _curve(law, loss, samples, key):
    """One program for every law and loss, since compiling takes longer than running."""
    density = wg.Density(lambda z: lax.switch(law, [f for _, f in LAWS.values()], z), samples)
    return wg.risk_curve(density, lambda z: lax.switch(loss, [*LOSSES.values()], z), RADII, key=key)


def curve(law, loss):
    samples = LAWS[law][0].rvs(1000, random_state=0).astype(np.float32)
    choices = np.int32(list(LAWS).index(law)), np.int32(list(LOSSES).index(loss))
    with jax.numpy_dtype_promotion("strict"):
        return jax.device_get(_curve(*choices, samples, jax.random.key(0)))


def dual(log_masses, losses, gamma, least_beta):
    def objective(log_excess):
        beta = least_beta + np.exp(log_excess)
        return beta * (gamma + special.logsumexp(log_masses + losses / beta))

    return optimize.minimize_scalar(objective, bounds=(-12, 8)).fun


@pytest.mark.parametrize(
    ("law", "loss", "function", "least_beta"),
    [
        ("normal", "linear", lambda z: z, 0),
        ("normal", "square", np.square, 2),
        ("normal", "careless softplus", lambda z: np.logaddexp(0, z), 0),
        ("normal", "step", lambda z: z > 1.5, 0),
        ("normal", "many modes", lambda z: (z * np.sin(z)) ** 2, 2),
        ("exponential", "linear", lambda z: z, 1),
        ("Student", "log", lambda z: np.log1p(z * z), 0.4),
    ],
)
def test_a_curve_agrees_with_quadrature(law, loss, function, least_beta):
    stretched = np.linspace(-40, 40, 160_000)
    points = np.sinh(stretched)
    log_masses = special.log_softmax(LAWS[law][0].logpdf(points) + np.log(np.cosh(stretched)))
    losses = function(points)
    expected = [
        dual(log_masses, losses, gamma, least_beta) if gamma else np.exp(log_masses) @ losses
        for gamma in RADII.astype(float)
    ]
    found = curve(law, loss).check()
    assert (abs(found.risk - expected) <= 4 * found.risk_stderr + 1e-4).all()
    assert found.risk_stderr[0] < 0.03 * expected[0]
    last = Status.SATURATED if loss == "step" else Status.CONVERGED
    assert found.status.tolist() == [Status.CONVERGED, Status.REFERENCE, Status.CONVERGED, last]


@pytest.mark.parametrize(
    ("law", "loss"),
    [
        ("normal", "quartic"),
        ("normal", "faintly quartic"),
        ("normal", "barely too steep"),
        ("normal", "exponential"),
        ("exponential", "square"),
        ("Student", "linear"),
    ],
)
def test_an_infinite_risk_is_infinite_at_every_radius(law, loss):
    found = curve(law, loss)
    assert (found.risk[RADII > 0] == np.inf).all()
    assert (found.status == np.where(RADII > 0, Status.NOT_INTEGRABLE, Status.REFERENCE)).all()
    with pytest.raises(RuntimeError, match="the risk is infinite"):
        found.check()


@pytest.mark.parametrize("loss", ["pole", "unsampled step", "far mode"])
def test_loss_that_the_particles_miss_gives_no_number(loss):
    found = curve("normal", loss)
    assert (found.status[RADII > 0] == Status.INACCURATE).all()
    assert np.isnan(found.risk[RADII > 0]).all()


def test_a_loss_of_nan_is_a_failure():
    found = curve("normal", "NaN")
    assert (found.status == Status.NONFINITE).all() and np.isnan(found.risk).all()


@pytest.mark.exhaustive
def test_ten_dimensions_with_gradients_under_vmap():
    """For N(0, s I) and the loss w |z|^2, the worst case has the variance r s."""
    draws = np.random.default_rng(0).normal(size=(2000, 10)).astype(np.float32)

    def squares(z):
        return z["head"] ** 2 + (z["tail"] ** 2).sum()

    def risk(weight, variance, gamma):
        samples = {"head": draws[:, 0], "tail": draws[:, 1:]}
        density = wg.Density(lambda z: -squares(z) / (2 * variance), samples)
        found = wg.worst_case(density, lambda z: weight * squares(z), gamma, key=jax.random.key(0))
        return found.risk, found

    gammas = np.array([10, 20], np.float32)
    slopes, found = jax.jit(jax.vmap(jax.grad(risk, (0, 1, 2), has_aux=True), (None, None, 0)))(
        1.0, 1.0, gammas
    )
    r = -special.lambertw(-np.exp(-1 - gammas / 5.0), -1).real
    assert (abs(found.check().risk - 10 * r) < 4 * found.risk_stderr).all()
    close(found.risk, 10 * r, 0.005)
    close(found.kl, gammas, 1e-4)
    close(slopes, [10 * r, 10 * r, 2 * r / (r - 1)], 0.01)
    close((found.measure.weights * found.measure.points["head"] ** 2).sum(1), r, 0.15)


@pytest.mark.exhaustive
def test_the_gibbs_gap_of_a_mean():
    """The gap depends on the source's variance alone, and I nearly so."""
    draws = np.random.default_rng(0).normal(size=200).astype(np.float32)
    prior, points = (
        wg.Density(lambda w: -w * w / 2, draws),
        stats.norm.ppf((np.arange(99) + 0.5) / 99),
    )

    def gap(lam, tilt, quartic=0.0):
        source = wg.Measure(points, jax.nn.log_softmax(tilt * points**2))
        found = wg.gibbs_gap(
            prior,
            source,
            lambda w, z: (w - z) ** 2 - quartic * w**4,
            5,
            lam,
            key=jax.random.key(0),
            num_datasets=150,
        )
        return found.gap, found

    run = jax.jit(jax.grad(gap, (0, 1), has_aux=True))
    slopes, found = run(0.5, 0.0, 0.0)
    expected = 4 / 2.5 * points.var() / 5
    mutual = np.log1p(expected / 0.5) / 2
    for field, value in [
        ("gap", expected),
        ("mutual_information", mutual),
        ("lautum_information", expected / 0.5 - mutual),
    ]:
        stderr = getattr(found.check(), f"{field}_stderr")
        assert abs(getattr(found, field) - value) < 3 * stderr < 0.6 * value
    close(slopes[0], -found.gap / 2.5, 0.15)
    close(slopes[1], expected * (points**2).var() / points.var(), 0.6)

    cold = run(1e-5, 0.0, 0.0)[1].check()
    assert cold.undersampled and np.isnan([cold.mutual_information, cold.lautum_information]).all()
    assert abs(cold.gap - 2 * points.var() / 5) < 3 * cold.gap_stderr

    improper = run(0.5, 0.0, 1e-4)[1]
    assert improper.status == Status.NOT_INTEGRABLE and np.isnan(improper.gap)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, k: wg.Density(jnp.sum, np.arange(5)), "float32 or float64"),
        (lambda d, k: wg.Density(np.ones(5), np.ones(5)), "log_prob must be a function"),
        (lambda d, k: wg.worst_case(d, jnp.sum, 1.0), "pass key="),
        (lambda d, k: wg.worst_case(d, np.ones(4), 1.0, key=k), "loss must be a function"),
        (lambda d, k: wg.worst_case(d, jnp.sin, 1.0, key=k), "a scalar for one point"),
        (lambda d, k: wg.worst_case(d, jnp.sum, 1.0, key=k, ball=wg.balls.CVaR()), "d.*samples"),
        (lambda d, k: wg.worst_case(d, wg.Quadratic(1.0), 1.0, key=k), "one point of 1"),
        (lambda d, k: wg.tilt(d, jnp.sum, 1.0), "call gibbs_smc"),
        (lambda d, k: wg.gibbs_gap(d, d, jnp.dot, 3, 1.0), "num_datasets="),
        (lambda d, k: wg.gibbs_gap(d, d, jnp.dot, 3, 1, key=k, num_datasets=9), "empirical"),
        (
            lambda d, k: wg.gibbs_gap(
                d, wg.Gaussian(0, 1), jnp.dot, 3, 1, key=k, num_datasets=10**6
            ),
            "past the limit",
        ),
    ],
)
def test_a_mistake_says_what_to_do(call, message):
    with pytest.raises(ValueError, match=message):
        call(wg.Density(jnp.sum, np.eye(4)), jax.random.key(0))
