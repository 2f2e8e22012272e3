"""A risk is right or it is NaN, and an answer is never NaN. Seeded problems at the extremes."""

import jax
import mpmath
import numpy as np
import pytest
from scipy import special

import wcgibbs as wg
from tests.balls.oracles import KINDS, expected, within_groups
from tests.crossings import float32_by_default
from tests.oracle import close
from wcgibbs import Status, balls

SIZE, COUNT = 6, 36
SIDES = np.arange(SIZE) % 2
exhaustive = pytest.mark.exhaustive


def least_of(convex, low, high):
    """The minimum by golden sections, in whichever arithmetic the function uses."""
    ratio = (5**0.5 - 1) / 2
    a, b = high - ratio * (high - low), low + ratio * (high - low)
    at_a, at_b = convex(a), convex(b)
    for _ in range(75):
        if at_a < at_b:
            high, b, at_b, a = b, a, at_a, b - ratio * (b - low)
            at_a = convex(a)
        else:
            low, a, at_a, b = a, b, at_b, a + ratio * (high - a)
            at_b = convex(b)
    return float(min(at_a, at_b))


@mpmath.workdps(40)
def power_risk(k, losses, masses, gamma):
    """The Cressie-Read dual, whose one multiplier is a distance from the largest loss."""
    k, side, top = mpmath.mpf(k), 1 if k > 1 else -1, losses.max()
    p = [mpmath.mpf(x) / mpmath.fsum(masses) for x in masses]
    if 1 + k * (k - 1) * gamma <= 0:
        return top

    def dual(log_distance):
        distance = mpmath.exp(log_distance)
        gaps = [max(side * (mpmath.mpf(x) - top) + distance, 0) for x in losses]
        if k == 0:
            return top + distance - mpmath.exp(mpmath.fdot(p, map(mpmath.log, gaps)) - gamma)
        norm = mpmath.fdot(p, [gap ** (k / (k - 1)) for gap in gaps]) ** ((k - 1) / k)
        return top - side * distance + side * (1 + k * (k - 1) * gamma) ** (1 / k) * norm

    return least_of(dual, *np.log(np.ptp(losses)) + np.array([-45, 20]))


def balanced_risk(losses, masses, gamma):
    """Holding the mean of a 0-1 feature at a half is holding two groups at a half each."""
    shares = np.bincount(SIDES, masses / masses.sum())
    left = gamma - special.rel_entr(0.5, shares).sum()
    halves = masses / masses.sum() / (2 * shares[SIDES])
    return within_groups(losses, halves, left, SIDES) @ losses if left > 0 else np.nan


def problems():
    rng = np.random.default_rng(0)
    for case in range(COUNT):
        spread = rng.lognormal(0, 3, SIZE)
        losses = [rng.normal(size=SIZE), 100 + rng.permutation(SIZE) // 2, spread, -spread][
            case % 4
        ]
        masses = 10 ** rng.uniform(-[0.5, 6, 12][case % 3], 0, SIZE)
        yield [np.float32(x).astype(float) for x in (losses, masses, 10 ** rng.uniform(-5, 2))]


def cases():
    for k in (-10, -5, -1, 0, 0.5, 0.9, 1.2, 2, 3, 6, 10):
        oracle = lambda *problem, k=k: power_risk(k, *problem)  # noqa: E731
        marks = [] if abs(k) == 10 else [exhaustive]
        yield pytest.param(balls.CressieRead(k), oracle, id=f"CressieRead({k})", marks=marks)
    for name in ("KL", "CVaR", "TotalVariation", "WithinGroups", "Distortion", "Wang"):
        oracle = lambda *problem, name=name: expected(name, *problem)[0]  # noqa: E731
        yield pytest.param(KINDS[name].make(SIZE), oracle, id=name, marks=exhaustive)
    hellinger = lambda x, p, gamma: power_risk(0.5, x, p, 4 * gamma)  # noqa: E731
    yield pytest.param(KINDS["FDivergence"].make(SIZE), hellinger, id="FDivergence")
    yield pytest.param(balls.Moments(SIDES, 0.5), balanced_risk, id="Moments", marks=exhaustive)


@jax.jit
def solve(ball, losses, masses, gamma):
    worst = wg.worst_case(wg.Measure.empirical(losses, masses), losses, gamma, ball=ball)
    return worst, wg.worst_case_risk(losses, gamma, weights=masses, ball=ball)


@pytest.mark.parametrize("wide", [False, pytest.param(True, marks=exhaustive)])
@pytest.mark.parametrize(("ball", "oracle"), list(cases()))
def test_every_risk_is_right(ball, oracle, wide):
    for losses, masses, gamma in problems():
        with jax.enable_x64(wide):
            worst, bare = jax.device_get(solve(ball, losses, masses, gamma))
        risk, spread = oracle(losses, masses, gamma), np.ptp(losses)
        if np.isnan(risk):
            assert np.isnan(bare) and worst.status == Status.INFEASIBLE
            continue
        tolerance = (1e-14, 1e-9 * spread) if wide else (2e-7, 1e-5 * spread)
        close([bare, worst.risk], [risk, risk], *tolerance)
        if worst.status <= Status.SATURATED:
            close(np.exp(worst.measure.log_weights) @ (losses - risk), 0, atol=5e-3 * spread)


@pytest.mark.parametrize(
    ("power", "losses", "gamma", "risk"),
    [
        (10, [0, 1, 3], 1, 0.8413530),
        (10, [100, 101, 103], 10, 101.000008),
        pytest.param(-5, [100, 101, 103], 10, 102.204, marks=exhaustive),
    ],
)
def test_a_density_too_steep_for_float32_is_solved(power, losses, gamma, risk):
    losses, masses = np.pad(np.float64(losses), (0, 3)), np.array([1, 1, 1e-6, 0, 0, 0])
    worst, bare = solve(balls.CressieRead(power), losses, masses, np.float64(gamma))
    assert worst.status == Status.CONVERGED
    close([worst.risk, bare, worst.measure.expect(losses)], [risk] * 3, 3e-6)


def test_a_cutoff_that_lies_on_a_loss_has_derivatives(x64):
    def risk(x):
        return wg.worst_case_risk(x[:3], x[-1], weights=x[3:6], ball=balls.CressieRead(10))

    # The lowest loss keeps a density of about 0.003, whose ninth power is below rounding.
    point, direction = np.array([1, 2, 4, 1, 1, 1e-3, 5.5]), np.array([3, -1, 2, 1, -2, 1e-3, 1])
    slopes = jax.jit(lambda x: jax.jvp(jax.grad(risk), (x,), (direction,)))
    gradient, curvature = slopes(point)
    assert 0 < gradient[0] < 0.005
    near = [point + step * direction for step in (-1e-5, 1e-5)]
    risks = [power_risk(10, x[:3], x[3:6], x[-1]) for x in near]
    close(gradient @ direction, np.diff(risks)[0] / 2e-5, 1e-5)
    close(curvature, (slopes(near[1])[0] - slopes(near[0])[0]) / 2e-5, 1e-4, 1e-6)


class Steep(balls.FDivergence):
    """`CressieRead(10)` from its conjugate alone, whose jumps the general solver cannot bridge."""

    def conjugate(self, scores):
        return (jax.numpy.maximum(1 + 9 * scores, 1e-30) ** (10 / 9) - 1) / 10


def test_a_risk_that_failed_its_check_is_nan():
    losses, masses = np.array([0.0, 1, 3, 0, 0, 0]), np.array([1, 1, 1e-6, 0, 0, 0])
    worst, bare = solve(Steep(), losses, masses, np.float64(4))
    assert worst.status == Status.INACCURATE and np.isnan([worst.risk, bare]).all()


@exhaustive
def test_a_risk_that_failed_its_check_has_a_nan_gradient():
    slopes = jax.grad(lambda x: wg.worst_case_risk(x, 4.0, weights=[1, 1, 1e-6], ball=Steep()))
    assert np.isnan(slopes(np.array([0.0, 1, 3]))).all()


def test_a_right_risk_is_kept_though_its_multiplier_is_not():
    """Seen from a far and very light outlier, float32 cannot place the cutoff among the rest."""
    rng, statuses = np.random.default_rng(0), set()
    for _ in range(12):
        losses, gamma = np.append(np.float32(rng.random(5)), 2e8), rng.uniform(1, 80, ())
        masses = np.append(10 ** rng.uniform(-2, 0, 5), 1e-25)
        worst, bare = solve(balls.CressieRead(10), losses, masses, gamma[()])
        close([worst.risk, bare], [power_risk(10, losses, masses, float(gamma))] * 2, 1e-3)
        statuses.add(Status(worst.status))
    assert Status.INACCURATE in statuses


def sinkhorn_risk(losses, costs, masses, gamma, epsilon):
    def dual(log_price):
        price = np.exp(log_price)
        rows = special.logsumexp((losses / price - costs) / epsilon, 1, 1 / costs.shape[1])
        return price * (gamma + epsilon * np.average(rows, 0, masses))

    return least_of(dual, -30, 15)


@float32_by_default
def test_sinkhorn_is_solved_down_to_a_tiny_epsilon(dtype):
    rng = np.random.default_rng(0)
    first = np.array([[7, 3], [2, 9], [1, 3.0]]), np.array([[0, 3], [0, 3], [0, 2.0]])
    second = np.array([[8, 0], [1, 2], [1, 8.0]]), np.array([[0, 2], [0, 1], [0, 2.0]])
    even = np.ones(3)
    tasks = [(*first, even, 0.25, 1e-4), (first[0], 100 * first[1], even, 25, 1e-2)]
    tasks.append((*second, even, 0.25, 1e-3))
    close([sinkhorn_risk(*task) for task in tasks], [3.9165, 3.9165, 4.2067], 2e-5)
    for case in range(COUNT):
        costs, epsilon = rng.integers(1, 9, (3, 2)) * [0, 0.5], 10.0 ** -(1 + case % 6)
        masses = 10 ** rng.uniform(-12 * (case % 5 == 0) - 0.5, 0, 3)
        losses = rng.permutation(6).reshape(3, 2) * 1.0
        tasks.append((losses, costs, masses, epsilon + rng.uniform(0, 0.5), epsilon))
    for losses, costs, masses, gamma, epsilon in tasks:
        worst = wg.worst_transport(losses, costs, gamma, epsilon=epsilon, weights=masses).check()
        risk = sinkhorn_risk(losses, costs, masses, gamma, epsilon)
        close(worst.risk, risk, atol=1e-5 if dtype == "float32" else 1e-9)
        close((worst.plan * losses).sum(), risk, atol=2e-3 if dtype == "float32" else 1e-8)
