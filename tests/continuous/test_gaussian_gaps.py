"""The decomposition and the Gibbs gap of Gaussians, against their definitions."""

import jax
import mpmath
import numpy as np
import pytest

import wcgibbs as wg
from tests.continuous.oracles import Exact, trace
from tests.oracle import close, finite_difference
from wcgibbs import Status

pytestmark = pytest.mark.usefixtures("x64")

FIRST = np.array([0.5, -1.0]), np.array([[2.0, 0.5], [0.5, 1.0]])
SECOND = np.array([0.0, 0.25]), np.array([[1.0, -0.25], [-0.25, 0.5]])
LOSS = np.array([[1.0, 2.0], [0.0, -1.0]]), np.array([1.0, -0.5]), 1e6
# The model has two coordinates and the point three.
JOINED = np.random.default_rng(0).normal(size=(5, 5)) + 3 * np.eye(5)
SOURCE = np.ones(3), np.array([[1.0, 0.5, 0.0], [0.5, 2.0, 0.25], [0.0, 0.25, 0.5]])


def decompose(**keywords):
    laws = wg.Gaussian(*FIRST), wg.Gaussian(*SECOND)
    return wg.decompose_gap(*laws, wg.Quadratic(*LOSS), **keywords)


@pytest.mark.exhaustive
@pytest.mark.parametrize("gamma", [1e-8, 0.5, 1e3])
def test_the_four_terms_add_up_to_the_gap(gamma):
    parts = decompose(gamma=gamma).check()
    step = FIRST[0] - SECOND[0]
    mixed = (FIRST[0] + SECOND[0]) / 2, (FIRST[1] + SECOND[1]) / 2 + np.outer(step, step) / 4
    with mpmath.workdps(60):
        first, second, reference = (Exact(*law, *LOSS) for law in (FIRST, SECOND, mixed))
        laws = [(p.mean, p.covariance) for p in (first, second)]
        _, beta, *moments = reference.worst_case(gamma, parts.beta)
        worst = Exact([x[0] for x in moments[0].tolist()], moments[1].tolist(), *LOSS)
        terms = [float(base.kl(*law)) for base in (worst, reference) for law in laws]
        gap = float(first.risk(*laws[0]) - first.risk(*laws[1]))
    close([parts.gap, parts.total, parts.beta], [gap, gap, float(beta)], 1e-9)
    found = parts.p1_to_worst, parts.p2_to_worst, parts.p1_to_reference, parts.p2_to_reference
    close(found, terms, 1e-9)


def test_a_decomposition_at_a_temperature():
    reference = wg.Gaussian(*SECOND)
    parts = decompose(beta=-4.0, reference=reference).check()
    close([parts.total, parts.p2_to_reference], [parts.gap, 0], 1e-12)
    for beta, status in [(0.1, Status.NOT_INTEGRABLE), (np.inf, Status.REFERENCE)]:
        failed = decompose(beta=beta, reference=reference)
        assert failed.status == status and np.isnan(failed.total) and failed.gap == parts.gap
    assert decompose(beta=1e18, reference=reference).status == Status.INACCURATE


def gibbs(prior, source, matrix, lam):
    return wg.gibbs_gap(wg.Gaussian(*prior), wg.Gaussian(*source), wg.Quadratic(matrix), 7, lam)


@pytest.mark.parametrize("lam", [1e-6, 0.3, 1e6])
def test_the_gibbs_gap_agrees_with_the_joint_law(lam):
    """The model and the dataset's mean are jointly normal, and both informations are KLs."""
    with mpmath.workdps(60):
        matrix = mpmath.matrix((JOINED + JOINED.T).tolist()) / 2
        noise = (mpmath.matrix(FIRST[1].tolist()) ** -1 + matrix[:2, :2] / lam) ** -1
        slope, data = -noise * matrix[:2, 2:] / lam, mpmath.matrix(SOURCE[1].tolist()) / 7
        product = mpmath.zeros(5)
        product[:2, :2], product[2:, 2:] = noise + slope * data * slope.T, data
        joint = product.copy()
        joint[:2, 2:], joint[2:, :2] = slope * data, data * slope.T
        mutual, lautum = (
            Exact([0] * 5, base.tolist(), JOINED, [0] * 5, 0).kl(mpmath.zeros(5, 1), law)
            for law, base in [(joint, product), (product, joint)]
        )
        expected = [float(x) for x in (trace(matrix * (product - joint)) / 2, mutual, lautum)]
    found = gibbs(FIRST, SOURCE, JOINED, lam).check()
    close([found.gap, found.mutual_information, found.lautum_information], expected, 1e-9)
    assert found.gap_stderr == 0 and not found.undersampled


def test_a_gibbs_posterior_with_no_finite_integral():
    found = gibbs(FIRST, SOURCE, -JOINED, 0.3)
    assert found.status == Status.NOT_INTEGRABLE and np.isnan(found.gap)


@pytest.mark.exhaustive
def test_second_derivatives_of_the_closed_forms_at_repeated_eigenvalues():
    def values(step):
        shear = step * np.array([[1.0, 0.5], [0.5, -0.25]])
        p = wg.Gaussian(step * FIRST[0], np.eye(2) + shear)
        q = wg.Gaussian(SECOND[0] + step, np.eye(2) - 2 * shear)
        loss = wg.Quadratic(np.eye(2) + step * LOSS[0], LOSS[1] * (1 + step), step)
        gap = gibbs((p.mean, p.covariance), SOURCE, np.eye(5) + (1 + step) * JOINED, 1 + step)
        parts = wg.decompose_gap(p, q, loss, beta=3 + step)
        partition = wg.log_partition(p, loss, 0.3 + step)
        return jax.numpy.array([gap.mutual_information, parts.p1_to_worst, parts.total, partition])

    def with_slope(step):
        return jax.numpy.stack(jax.jvp(values, (step,), (1.0,)))

    both = jax.jit(lambda step: jax.jvp(with_slope, (step,), (1.0,)))
    close(both(np.asarray(0.0))[1], finite_difference(lambda x: both(np.asarray(x))[0], 0.0), 1e-7)


@pytest.mark.exhaustive
def test_every_closed_form_fails_in_its_own_lane_alone():
    def values(covariance):
        p, q, loss = wg.Gaussian(FIRST[0], covariance), wg.Gaussian(*SECOND), wg.Quadratic(*LOSS)
        results = [
            wg.worst_case(p, loss, 0.5),
            wg.risk_curve(p, loss, [0.5]),
            wg.tilt(p, loss, 9.0),
            wg.gibbs_posterior(p, loss, 9.0),
            wg.decompose_gap(p, q, loss, gamma=0.5),
            wg.gibbs_gap(p, wg.Gaussian(*SOURCE), wg.Quadratic(JOINED), 7, 0.3),
        ]
        fields = "risk", "risk", "mean", "mean", "total", "gap"
        numbers = [getattr(x, field).ravel()[0] for x, field in zip(results, fields, strict=True)]
        numbers += [wg.breaking_gamma(p, loss, numbers[0]), wg.log_partition(p, loss, 0.1)]
        numbers += [wg.kl(q, p), wg.jeffreys(p, q), wg.entropy(p)]
        return jax.numpy.array(numbers), jax.numpy.array([x.status.ravel()[0] for x in results])

    numbers, statuses = jax.jit(jax.vmap(values))(np.array([FIRST[1], [[1, 2], [2, 1]]]))
    assert (statuses[0] == Status.CONVERGED).all()
    assert (statuses[1] == Status.NOT_POSITIVE_DEFINITE).all() and np.isnan(numbers[1]).all()
    with mpmath.workdps(60):
        p, q = Exact(*FIRST, *LOSS), Exact(*SECOND, *LOSS)
        beta = wg.worst_case(wg.Gaussian(*FIRST), wg.Quadratic(*LOSS), 0.5).beta
        risk, tilt = p.worst_case(0.5, beta)[0], p.tilt(mpmath.mpf(0.1))
        back, forth = p.kl(q.mean, q.covariance), q.kl(p.mean, p.covariance)
        expected = [risk, risk, *(p.tilt(1 / mpmath.mpf(x))[0][0] for x in (9, -9))]
        expected += [p.risk(p.mean, p.covariance) - q.risk(q.mean, q.covariance)]
        expected += [float(gibbs(FIRST, SOURCE, JOINED, 0.3).gap), 0.5]
        expected += [0.1 * p.risk(*tilt) - p.kl(*tilt), back, back + forth]
        expected += [mpmath.log(mpmath.det(2 * mpmath.pi * mpmath.e * p.covariance)) / 2]
    close(numbers[0], [float(x) for x in expected], 1e-9)
