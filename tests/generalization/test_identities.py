"""The numbered identities of Zou et al., one side from NumPy and the other from the library."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import wcgibbs as wg
from tests.oracle import close, kl, numpy_worst_case

pytestmark = pytest.mark.usefixtures("x64")
POINTS = np.arange(5)
generators = st.integers(0, 10**6).map(np.random.default_rng)
betas = st.floats(0.2, 20) | st.floats(-20, -0.2)


def measure(masses):
    return wg.Measure(POINTS, np.log(masses))


def draw(rng, mass=1.0):
    """Losses, two probability vectors and a reference."""
    p1, p2, reference = rng.dirichlet(np.full(5, 2.0), 3)
    return 2 * rng.random(5), p1, p2, mass * reference


@given(rng=generators, beta=betas, mass=st.floats(0.1, 10))
def test_8_9_and_lemmas_3_1_and_3_2(rng, beta, mass):
    losses, _, _, masses = draw(rng, mass)
    reference, partition = measure(masses), np.log(masses @ np.exp(losses / beta))
    worst = wg.tilt(reference, losses, beta)
    close(wg.log_partition(reference, losses, 1 / beta), partition, 1e-12, 1e-13)
    close(worst.weights / masses, np.exp(losses / beta - partition), 1e-12)
    close(worst.expect(losses) - beta * wg.kl(worst, reference), beta * partition, atol=1e-11)
    # (13) as printed lacks the factor of the mass.
    backward = reference.expect(losses) + beta * wg.kl(reference, worst)
    close(backward, mass * beta * partition, atol=1e-10)


@given(rng=generators, gamma=st.floats(1e-3, 0.3))
def test_7_10_and_17_no_measure_in_the_ball_is_worse(rng, gamma):
    losses, p1, _, masses = draw(rng)
    worst = wg.worst_case(measure(masses), losses, gamma)
    close(
        kl(np.asarray(worst.measure.weights), masses),
        min(gamma, -np.log(masses[losses.argmax()])),
        1e-10,
    )
    rival = masses + min(1, gamma / kl(p1, masses)) * (p1 - masses)
    assert worst.risk >= max(rival @ losses, masses @ losses)


@given(rng=generators, beta=betas, mass=st.floats(0.1, 10))
def test_15_and_16_sensitivity(rng, beta, mass):
    losses, p1, _, masses = draw(rng, mass)
    reference, p = measure(masses), measure(p1)
    worst, tilted = (
        wg.tilt(reference, losses, beta),
        special.softmax(np.log(masses) + losses / beta),
    )
    terms = wg.kl(p, reference) - wg.kl(p, worst) - wg.kl(worst, reference)
    close(beta * terms, (p1 - tilted) @ losses, atol=1e-11)
    correction = beta * (mass - 1) * wg.log_partition(reference, losses, 1 / beta)
    close(correction - beta * wg.jeffreys(reference, worst), (masses - tilted) @ losses, atol=1e-10)


@pytest.mark.parametrize("name", ["any", "p1", "p2", "mixture", "counting"])
@given(rng=generators, beta=betas)
def test_18_to_22_and_31_to_33_for_each_reference(name, rng, beta):
    losses, p1, p2, other = draw(rng, 3.0)
    masses = {"any": other, "p1": p1, "p2": p2, "mixture": (p1 + p2) / 2, "counting": np.ones(5)}[
        name
    ]
    reference = None if name == "mixture" else measure(masses)
    parts = wg.decompose_gap(
        measure(p1), measure(p2), losses, beta=beta, reference=reference
    ).check()
    tilted = special.softmax(np.log(masses) + losses / beta)
    found = [parts.p1_to_worst, parts.p2_to_worst, parts.p1_to_reference, parts.p2_to_reference]
    close(found, [kl(p, base) for base in (tilted, masses) for p in (p1, p2)], atol=1e-12)
    close([parts.gap, parts.total], [(p1 - p2) @ losses] * 2, atol=1e-11)


@given(rng=generators, beta=betas)
def test_23_and_24_lebesgue_reference(rng, beta):
    line = wg.Measure.lebesgue(0, 1, 30)
    laws = [stats.beta(*rng.integers(3, 8, 2)) for _ in range(2)]
    p1, p2 = (line.reweight(law.logpdf(line.points)) for law in laws)
    parts = wg.decompose_gap(p1, p2, lambda z: z**2, beta=beta, reference=line)
    close(parts.total, laws[0].moment(2) - laws[1].moment(2), atol=1e-11)
    close(
        [-parts.p1_to_reference, wg.entropy(p2, line)], [law.entropy() for law in laws], atol=1e-6
    )


@given(rng=generators, beta=betas)
def test_25_to_30_types(rng, beta):
    first, second = rng.integers(0, 5, 7), rng.integers(0, 5, 12)

    def loss(z):
        return (z - 1.5) ** 2

    test, train = wg.type_of(first), wg.type_of(second)
    close(np.bincount(first, test.weights, 5), np.bincount(first, minlength=5) / 7, 1e-14)
    close(test.expect(loss), loss(first).mean(), 1e-14)
    for reference in (wg.type_of(np.append(first, second)), wg.Measure.counting(POINTS)):
        parts = wg.decompose_gap(test, train, loss, beta=beta, reference=reference)
        close(parts.total, loss(first).mean() - loss(second).mean(), atol=1e-11)
    close(-parts.p2_to_reference, stats.entropy(np.bincount(second)), 1e-12)


@given(rng=generators)
def test_34_beta_varies_with_the_model(rng):
    _, source, train, _ = draw(rng)
    table, posterior = rng.random((5, 5)), rng.dirichlet(np.ones(5))
    found = wg.expected_gap(*map(measure, (posterior, source, train)), table, gamma=0.005).check()
    close([found.gap, found.total], [posterior @ table @ (source - train)] * 2, atol=1e-11)
    expected = [numpy_worst_case(row, 0.005, source + train)[1] for row in table]
    close(found.by_model.beta, expected, 1e-9)
