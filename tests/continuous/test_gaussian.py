"""The closed forms for a Gaussian and a quadratic loss."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import integrate, stats

import wcgibbs as wg
from tests.continuous.oracles import Exact, floats
from tests.oracle import check_derivatives, close
from wcgibbs import Status

pytestmark = pytest.mark.usefixtures("x64")

MEAN, ZERO, EYE = np.array([0.5, -1.0, 2.0]), np.zeros(3), np.eye(3)
COVARIANCE = np.array([[2.0, 0.5, -0.25], [0.5, 1.0, 0.25], [-0.25, 0.25, 0.5]])
VECTOR = np.array([1.0, -0.5, 0.25])
DEFINITE = np.array([[3.0, 1.0, 0.0], [1.0, 2.0, -1.0], [0.0, -1.0, 1.0]])
INDEFINITE = DEFINITE - 2 * EYE
RANK_ONE = np.outer([1.0, 2.0, -1.0], [1.0, 2.0, -1.0])
TOP_PAIR = np.diag([2.0, 2.0, -1.0])
CASES = {
    "definite": (MEAN, COVARIANCE, DEFINITE, VECTOR, 1.5),
    "indefinite": (MEAN, COVARIANCE, INDEFINITE, VECTOR, 1.5),
    "negative definite": (MEAN, COVARIANCE, -DEFINITE, VECTOR, 1.5),
    "singular": (MEAN, COVARIANCE, RANK_ONE, VECTOR, 1.5),
    "singular, with a free slope": (MEAN, COVARIANCE, -RANK_ONE, VECTOR, 1.5),
    "zero": (MEAN, COVARIANCE, 0 * EYE, VECTOR, 1.5),
    "not symmetric": (MEAN, COVARIANCE, np.triu(DEFINITE), VECTOR, 1.5),
    "no slope along the top": (ZERO, EYE, TOP_PAIR, np.array([0.0, 0.0, 3.0]), 0.0),
    "little slope along the top": (ZERO, EYE, TOP_PAIR, np.array([1e-9, 0.0, 3.0]), 0.0),
    "repeated": (ZERO, EYE, 2 * EYE, ZERO, 0.0),
    "tiny": (MEAN, COVARIANCE, 1e-200 * INDEFINITE, 1e-200 * VECTOR, 0.0),
    "huge": (MEAN, COVARIANCE, 1e200 * INDEFINITE, 1e200 * VECTOR, 0.0),
}
RADII = np.array([1e-8, 1e-4, 0.3, 20.0, 1e3])


def pair(mean, covariance, *loss):
    return wg.Gaussian(mean, covariance), wg.Quadratic(*loss)


@pytest.mark.parametrize("name", CASES)
def test_the_worst_case_agrees_with_mpmath(name):
    gaussian, loss = pair(*CASES[name])
    for gamma in RADII:
        worst = wg.worst_case(gaussian, loss, gamma)
        with mpmath.workdps(60):
            risk, beta, mean, covariance = map(
                floats, Exact(*CASES[name]).worst_case(gamma, worst.beta)
            )
        assert worst.status == Status.CONVERGED and worst.steps < 20
        close([worst.risk, worst.beta, worst.kl], [risk, beta, gamma], 1e-11)
        close(worst.measure.mean, mean, atol=1e-11 * abs(mean).max())
        close(worst.measure.covariance, covariance, atol=1e-11 * abs(covariance).max())
        close(wg.kl(worst.measure, gaussian), gamma, 1e-9)
        if name != "negative definite" or gamma < 1:  # There the risk is its limit, to rounding.
            close(wg.breaking_gamma(gaussian, loss, risk), gamma, 1e-9)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", list(CASES)[:-2])
def test_a_float32_curve_agrees_with_float64(name):
    radii = np.geomspace(1e-8, 1e3, 45)
    wide = wg.risk_curve(*pair(*CASES[name]), radii).check()
    close(wide.risk[20], wg.worst_case(*pair(*CASES[name]), radii[20]).risk, 1e-13)
    with jax.enable_x64(False):
        narrow = wg.risk_curve(*pair(*CASES[name]), radii).check()
    assert narrow.risk.dtype == np.float32
    close(narrow.risk, wide.risk, 1e-5, 1e-5)
    close(narrow.beta, wide.beta, 1e-4, 1e-30)


def test_the_ends_of_the_curve():
    gaussian, loss = pair(*CASES["indefinite"])
    with mpmath.workdps(60):
        exact = Exact(*CASES["indefinite"])
        mean = float(exact.risk(exact.mean, exact.covariance))
    start = wg.worst_case(gaussian, loss, 0.0)
    assert (start.status, start.beta, start.kl) == (Status.REFERENCE, np.inf, 0)
    close([start.risk, gaussian.expect(loss)], [mean, mean], 1e-14)
    close(start.measure.covariance, COVARIANCE, 1e-13)
    assert wg.breaking_gamma(gaussian, loss, mean - 1) == 0
    end = wg.worst_case(gaussian, loss, np.inf)
    assert (end.status, end.risk) == (Status.NOT_INTEGRABLE, np.inf)


@pytest.mark.parametrize(
    ("matrix", "vector", "top"),
    [
        (-DEFINITE, VECTOR, VECTOR @ np.linalg.solve(DEFINITE, VECTOR) / 2),
        (-RANK_ONE, RANK_ONE[0], 0.5),
        (0 * EYE, ZERO, 0.0),
    ],
)
def test_a_bounded_loss_saturates(matrix, vector, top):
    gaussian, loss = pair(MEAN, COVARIANCE, matrix, vector, 1.5)
    for gamma in (1e4, np.inf):
        worst = wg.worst_case(gaussian, loss, gamma)
        assert (worst.status, worst.beta) == (Status.SATURATED, 0) and worst.kl < gamma
        close([worst.risk, loss(worst.measure.mean)], [1.5 + top] * 2, 1e-13)
    assert wg.breaking_gamma(gaussian, loss, 1.6 + top) == np.inf


@pytest.mark.parametrize("name", list(CASES)[:7])
@pytest.mark.parametrize("t", [1e-12, 0.02, -0.05])
def test_tilts_agree_with_mpmath(name, t):
    gaussian, loss = pair(*CASES[name])
    with mpmath.workdps(60):
        exact = Exact(*CASES[name])
        law = exact.tilt(mpmath.mpf(t))
        log_partition = float(t * exact.risk(*law) - exact.kl(*law))
    close(wg.log_partition(gaussian, loss, t), log_partition, 1e-12)
    tilted = wg.tilt(gaussian, loss, 1 / t) if t > 0 else wg.gibbs_posterior(gaussian, loss, -1 / t)
    close(tilted.check().mean, floats(law[0]), 1e-12)
    close(tilted.covariance, floats(law[1]), 1e-12)


def test_a_tilt_with_no_finite_integral_says_so():
    gaussian, loss = pair(*CASES["repeated"])
    for beta in (2.0, 1.0, 0.0):
        assert wg.tilt(gaussian, loss, beta).status == Status.NOT_INTEGRABLE
    assert wg.log_partition(gaussian, loss, 0.5) == np.inf
    diverged = wg.tilt(gaussian, loss, 1.0)
    with pytest.raises(RuntimeError, match="no finite integral"):
        diverged.check()
    later = wg.worst_case(diverged, loss, 1.0)
    assert later.status == Status.NOT_INTEGRABLE and np.isnan(later.risk)
    assert np.isnan(wg.kl(diverged, gaussian))
    close(wg.tilt(gaussian, loss, np.inf).check().covariance, EYE)
    least_squares = wg.gibbs_posterior(*pair(*CASES["definite"]), 0.0).mean
    close(least_squares, -np.linalg.solve(DEFINITE, VECTOR), 1e-13)


def test_faults_of_traced_values_are_statuses():
    @jax.jit
    def build(covariance, constant):
        return pair(MEAN, covariance, DEFINITE, VECTOR, constant)

    for covariance, constant, gamma, status in [
        (INDEFINITE, 0.0, 1.0, Status.NOT_POSITIVE_DEFINITE),
        (np.linalg.cholesky(COVARIANCE), 0.0, 1.0, Status.NOT_POSITIVE_DEFINITE),
        (np.nan * EYE, 0.0, 1.0, Status.NONFINITE),
        (EYE, np.inf, 1.0, Status.NONFINITE),
        (EYE, 0.0, np.nan, Status.NONFINITE),
        (EYE, 0.0, -1.0, Status.INFEASIBLE),
    ]:
        gaussian, loss = build(covariance, constant)
        worst = wg.worst_case(gaussian, loss, jnp.asarray(np.float64(gamma)))
        assert worst.status == status
        assert np.isnan([worst.risk, worst.beta, worst.kl, *worst.measure.mean]).all()
        if gamma == 1:
            assert wg.tilt(gaussian, loss, 100.0).status == status
            assert np.isnan(wg.log_partition(gaussian, loss, 0.01))
            assert np.isnan(wg.breaking_gamma(gaussian, loss, -100.0))


@pytest.mark.exhaustive
def test_a_law_on_scalars_agrees_with_quadrature():
    p, q, loss = wg.Gaussian(1, 4), wg.Gaussian(-0.5, 2.0), wg.Quadratic(0.4, -1, 2)
    first, second = stats.norm(1, 2), stats.norm(-0.5, np.sqrt(2))

    def integral(f):
        return integrate.quad(lambda z: first.pdf(z) * f(z), -70, 70, points=[1], epsabs=0)[0]

    mass = integral(lambda z: np.exp(0.3 * (0.2 * z * z - z + 2)))
    close(wg.log_partition(p, loss, 0.3), np.log(mass), 1e-10)
    forward = integral(lambda z: first.logpdf(z) - second.logpdf(z))
    backward = second.expect(lambda z: second.logpdf(z) - first.logpdf(z))
    close([wg.kl(p=p, q=q), -wg.entropy(p, q)], [forward] * 2, 1e-10)
    close([wg.jeffreys(p, q), wg.entropy(p)], [forward + backward, first.entropy()], 1e-9)
    close(p.log_prob([0.0, 3.0]), first.logpdf([0, 3]), 1e-13)
    assert wg.worst_case(reference=p, loss=loss, gamma=1.0).measure.covariance.shape == ()


@pytest.mark.exhaustive
def test_the_density_and_the_draws():
    gaussian, law = wg.Gaussian(MEAN, COVARIANCE), stats.multivariate_normal(MEAN, COVARIANCE)
    draws = np.asarray(gaussian.sample(jax.random.key(0), 40_000))
    close(draws.mean(0), MEAN, atol=0.03)
    close(np.cov(draws.T), COVARIANCE, atol=0.06)
    close(gaussian.log_prob(draws[:5]), law.logpdf(draws[:5]), 1e-13)
    close(wg.entropy(gaussian), law.entropy(), 1e-13)


def lower(gaussian):
    return gaussian.mean, gaussian.covariance[np.tril_indices(2)]


def everything(mean, covariance, matrix, vector, constant, gamma):
    gaussian, loss = pair(mean, covariance, matrix, vector, constant)
    worst = wg.worst_case(gaussian, loss, gamma)
    return (
        worst.risk,
        worst.beta,
        lower(worst.measure),
        wg.breaking_gamma(gaussian, loss, 3 + gamma),
    )


@pytest.mark.exhaustive
def test_second_derivatives_at_repeated_eigenvalues():
    check_derivatives(everything, np.zeros(2), np.eye(2), 2 * np.eye(2), np.ones(2), 0.5, 0.7)


@pytest.mark.exhaustive
def test_second_derivatives_agree_with_mpmath_at_every_radius():
    """Along one direction that moves every argument, and splits the repeated eigenvalues."""
    direction = [VECTOR, RANK_ONE / 8, np.triu(INDEFINITE), MEAN, 1.0]

    def risk(step, case, gamma):
        moved = [x + step * d for x, d in zip(case, direction, strict=True)]
        return wg.worst_case(*pair(*moved), gamma * (1 + step)).risk

    both = jax.jit(lambda *x: jax.jvp(lambda s: jax.grad(risk)(s, *x), (0.0,), (1.0,)))
    for name in ("repeated", "no slope along the top", "indefinite", "negative definite", "zero"):
        for gamma in (1e-8, 1.0, 1e3):
            guess = wg.worst_case(*pair(*CASES[name]), gamma).beta
            with mpmath.workdps(80):
                h = mpmath.mpf("1e-18")
                low, middle, high = (
                    Exact(
                        *(
                            x + s * np.array(d, object)
                            for x, d in zip(CASES[name], direction, strict=True)
                        )
                    ).worst_case(gamma * (1 + s), guess)[0]
                    for s in (-h, 0 * h, h)
                )
                expected = [(high - low) / (2 * h), (high - 2 * middle + low) / h**2]
            close(both(CASES[name], gamma), [float(x) for x in expected], 1e-9)


@pytest.mark.exhaustive
def test_gradients_of_a_curve_at_its_ends():
    def risks(vector, gammas):
        return wg.risk_curve(*pair(MEAN, COVARIANCE, -DEFINITE, vector, 0.0), gammas).risk

    by_vector, by_gamma = jax.jit(jax.jacrev(risks, (0, 1)))(VECTOR, np.array([0.0, 1e5]))
    close(by_vector, [MEAN, np.linalg.solve(DEFINITE, VECTOR)], 1e-12)
    close(by_gamma, [[np.inf, 0], [0, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, q: wg.Gaussian(MEAN, INDEFINITE), "positive definite"),
        (lambda g, q: wg.Gaussian(MEAN, jnp.asarray(RANK_ONE)), "positive definite"),
        (lambda g, q: wg.Gaussian(0.0, 0.0), "positive definite"),
        (lambda g, q: wg.Gaussian(MEAN, np.tril(DEFINITE)), "symmetric"),
        (lambda g, q: wg.Gaussian(MEAN, 1.0), r"shape \(3, 3\)"),
        (lambda g, q: wg.Quadratic(VECTOR), "square"),
        (lambda g, q: wg.Quadratic(EYE, [1.0, 2.0]), r"vector must have shape \(3,\)"),
        (lambda g, q: q(np.ones((5, 3))), "one point of 3"),
        (lambda g, q: wg.worst_case(g, wg.Quadratic(1.0), 1.0), "in 3 numbers"),
        (lambda g, q: wg.worst_case(g, q, -1.0), "must not be negative"),
        (lambda g, q: wg.worst_case(g, jnp.sum, 1.0), r"Density\(gaussian.log_prob"),
        (lambda g, q: wg.risk_curve(g, q, [1.0], ball=wg.balls.CVaR()), "Measure.empirical"),
        (lambda g, q: wg.total_variation(g, g), r"gaussian.sample\(key, num\)"),
        (lambda g, q: wg.kl(g, wg.Measure.empirical(EYE)), "must be a Gaussian"),
        (lambda g, q: wg.kl(g, wg.Gaussian(0.0, 1.0)), r"shape \(3,\)"),
        (lambda g, q: wg.gibbs_gap(g, wg.Measure.empirical(EYE), q, 2, 1.0), "Density"),
        (lambda g, q: wg.tilt(jax.tree.map(lambda x: x[None], g), q, 1.0), "stack"),
    ],
)
def test_a_mistake_says_what_to_do(call, message):
    with pytest.raises(ValueError, match=message):
        call(*pair(*CASES["definite"]))
