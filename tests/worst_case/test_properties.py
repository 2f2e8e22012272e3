"""Seeded properties of the worst case. Problems are padded to one size, to compile once."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import wcgibbs as wg
from tests.oracle import close, exact_worst_case, kl

SIZE = 8
# Multiples of 1/64 stay exact in float32, under the shifts below too.
atom = st.tuples(st.integers(-3200, 3200).map(lambda i: i / 64), st.floats(1e-3, 1))
problems = st.lists(atom, min_size=1, max_size=SIZE).map(lambda atoms: np.array(atoms).T)
radii = st.floats(-8, 1).map(lambda exponent: float(np.float32(10**exponent)))


def padded(losses, masses):
    spare = SIZE - len(losses)
    losses = np.append(losses, [np.nan] * spare)
    return wg.Measure.empirical(losses, np.append(masses, [0] * spare)), losses


def solve(losses, masses, gamma):
    return wg.worst_case(*padded(losses, masses), gamma).check()


@given(problem=problems, gamma=radii)
def test_agrees_with_mpmath(dtype, problem, gamma):
    risk, _, weights = exact_worst_case(*problem, gamma)
    worst = solve(*problem, gamma)
    scale = max(weights @ abs(problem[0]), 1e-3)
    close(worst.risk, risk, atol=scale * (1e-5 if dtype == "float32" else 1e-11))
    close(
        worst.measure.weights[: len(weights)], weights, atol=1e-5 if dtype == "float32" else 1e-11
    )


@given(problem=problems, gamma=radii)
def test_the_weights_spend_the_radius(x64, problem, gamma):
    losses, masses = problem
    worst = solve(losses, masses, gamma)
    limit = -np.log(masses[losses == losses.max()].sum() / masses.sum())
    spent = kl(np.asarray(worst.measure.weights[: len(losses)]), masses / masses.sum())
    close(spent, min(gamma, limit), 1e-9, 1e-14)
    close(worst.kl, min(gamma, limit), 1e-12, 1e-15)


@given(problem=problems, first=radii, second=radii)
def test_monotone_and_concave_in_gamma(x64, problem, first, second):
    low, high = sorted([first, second])
    a, b, c = (solve(*problem, gamma).risk for gamma in (low, (low + high) / 2, high))
    assert a - 1e-12 <= b <= c + 1e-12
    assert b >= (a + c) / 2 - 1e-12


@given(problem=problems, gamma=radii, shift=st.integers(-1000, 1000), power=st.integers(-20, 20))
def test_follows_shifts_and_scalings(x64, problem, gamma, shift, power):
    losses, masses = problem
    moved = solve((losses + shift) * 10.0**power, masses, gamma).risk / 10.0**power - shift
    close(moved, exact_worst_case(losses, masses, gamma)[0], atol=1e-11)


@given(problem=problems, gamma=radii, order=st.permutations(range(SIZE)))
def test_permuting_and_padding_change_nothing(x64, problem, gamma, order):
    reference, losses = padded(*problem)
    order = np.array(order)
    shuffled = wg.worst_case(wg.Measure(order, reference.log_weights[order]), losses[order], gamma)
    risk, _, weights = exact_worst_case(*problem, gamma)
    close(shuffled.risk, risk, atol=1e-11)
    close(shuffled.measure.weights, np.pad(weights, (0, SIZE - len(weights)))[order], atol=1e-11)


@given(problem=problems, gamma=radii)
def test_breaking_gamma_inverts_the_risk(x64, problem, gamma):
    risk, beta, _ = exact_worst_case(*problem, gamma)
    if beta > 0:
        close(wg.breaking_gamma(*padded(*problem), risk), gamma, 1e-9, 1e-13 / beta)
