"""Orders, offsets, scales and extreme entries, in float32 against float64."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.spatial import distance

import wcgibbs as wg
from tests.oracle import close, kl, numpy_worst_case
from wcgibbs import bounds

MODELS, POINTS = np.array([0.0, 2.0, 0.5, -1.0]), np.arange(3)
EVEN = np.full((4, 3), 1 / 12)


def log(table):
    with np.errstate(divide="ignore"):
        return np.log(table)[None]


@jax.jit
def _everything(models, log_table, loss):
    joint, even = (wg.Joint(models, POINTS, x) for x in (log_table, log(EVEN)))
    kinds = bounds.kl, bounds.lautum, bounds.jensen_shannon, bounds.total_variation
    return [
        joint.gap(loss),
        *bounds.tilted(joint, loss),
        *(bound(joint, 1.0) for bound in (*kinds, bounds.wasserstein)),
        bounds.risk_difference(joint, even, 1.0),
    ]


def everything(models, table, loss):
    arguments = [jax.device_put(np.float32(x)) for x in (models, log(table), loss)]
    with jax.numpy_dtype_promotion("strict"):
        return np.array(_everything(*arguments))


def in_numpy(models, table, loss):
    product = np.outer(table.sum(1), table.sum(0))
    p, q, losses = table.ravel(), product.ravel(), loss.ravel()
    return [
        (q - p) @ losses,
        *(q @ losses - s * numpy_worst_case(s * losses, kl(p, q), q)[0] for s in (1, -1)),
        np.sqrt(2 * kl(p, q)),
        np.sqrt(2 * kl(q, p)),
        np.sqrt(8) * distance.jensenshannon(p, q),
        abs(p - q).sum() / 2,
        sum(c.sum() * stats.wasserstein_distance(models, models, c, table.sum(1)) for c in table.T),
        np.sqrt(2 * kl(table, EVEN)),
    ]


def problem(seed):
    """Losses are multiples of 1/64, which an offset of 1e5 does not round."""
    rng = np.random.default_rng(seed)
    return rng, rng.dirichlet(np.full(12, 3)).reshape(4, 3), rng.integers(0, 128, (4, 3)) / 64


def test_the_tilted_bound_holds_a_small_gap_beside_a_large_offset():
    table, loss = np.zeros((4, 3)), np.full((4, 3), np.nan)
    table[:2, :2], loss[:2, :2] = [[0.121, 0.179], [0.279, 0.421]], 1e5 + 1 - np.eye(2)
    gap, lower, upper = everything(MODELS, table, loss)[:3]
    close(gap, 0.002, 1e-4)
    assert lower < 0.002 < upper < 0.0025


@pytest.mark.parametrize("seed", range(8))
def test_orders_offsets_and_scales(seed):
    rng, table, loss = problem(seed)
    expected = np.array(in_numpy(MODELS, table, loss))
    rows, columns = rng.permutation(4), rng.permutation(3)
    found = everything(MODELS[rows], table[rows][:, columns], loss[rows][:, columns])
    close(found, expected, 2e-5, 2e-7)
    close(everything(MODELS + 1e5, table, loss + 1e5), expected, 2e-5, 2e-7)
    for scale in (1e-15, 1e15):
        found = everything(scale * MODELS, table, scale * loss)
        close(found / scale ** np.array([1, 1, 1, 0, 0, 0, 0, 1, 0]), expected, 2e-5, 2e-7)
    for offsets in (rng.integers(-1e5, 1e5, (4, 1)), rng.integers(-1e5, 1e5, (1, 3))):
        gap, lower, upper = everything(MODELS, table, loss + offsets)[:3]
        close(gap, expected[0], 2e-5, 2e-7)
        close([lower, upper], in_numpy(MODELS, table, loss + offsets)[1:3], 1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_extreme_models_and_points(seed):
    _, table, loss = problem(seed)
    for where in (np.s_[seed % 4], np.s_[:, seed % 3]):
        flat, hard = loss.copy(), loss.copy()
        flat[where], hard[where] = 0, 1e12
        close(everything(MODELS, table, hard)[0], in_numpy(MODELS, table, flat)[0], 2e-5, 2e-7)
    table[0] = 0
    table /= table.sum()
    expected = in_numpy(MODELS, table, loss)
    loss[0] = [1e30, -1e30, np.inf]
    close(everything(np.r_[1e30, MODELS[1:]], table, loss), expected, 2e-5, 2e-7)


@pytest.mark.exhaustive
def test_eager_calls_make_no_transfer_and_no_promotion():
    _, table, loss = problem(0)
    expected = in_numpy(MODELS, table, loss)
    models, points, table, loss, one = jax.device_put((MODELS, POINTS, log(table), loss, 1))
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        joint = wg.Joint(models, points, table).average()
        kinds = bounds.kl, bounds.lautum, bounds.jensen_shannon, bounds.total_variation
        found = [joint.gap(loss), *bounds.tilted(joint, loss), *(f(joint, one) for f in kinds)]
        found += [bounds.wasserstein(joint, one), bounds.mutual_information(one, one, one)]
    close(found, [*expected[:-1], np.sqrt(2)], 2e-5, 2e-7)


@pytest.mark.parametrize(
    "models", [MODELS, pytest.param(np.outer(MODELS, [0.6, 0.8]), marks=pytest.mark.exhaustive)]
)
def test_an_extreme_point_does_not_excuse_too_small_a_lipschitz_constant(models):
    _, table, _ = problem(0)
    joint, loss = (
        wg.Joint(models, POINTS, log(table)),
        np.outer(MODELS, [1, 2, 0]) + np.array([0, 0, 1e9]),
    )
    assert "the loss needs 2" in str(bounds.compare(joint, loss, lipschitz=1.9))
    found = bounds.compare(joint, loss, lipschitz=1.9999)
    expected = in_numpy(MODELS, table, loss - [0, 0, 1e9])
    close([found.gap, found.bounds["Wasserstein, average"]], [expected[0], 2 * expected[7]], 1e-4)


def test_oversized_requests():
    for models, points, message in [(30_000, 1, "distances between"), (20_000, 101, "pairs of")]:
        table = log(np.full((models, points), 1 / (models * points)))
        joint = wg.Joint(np.arange(2.0 * models).reshape(models, 2), np.arange(points), table)
        with pytest.raises(ValueError, match=message):
            bounds.wasserstein(joint, 1.0)
        with pytest.raises(ValueError, match=message):
            bounds.compare(joint, table[0])


def test_a_dependence_of_a_few_ulp_is_not_rounded_to_a_bound_of_zero():
    table, loss = np.zeros((4, 3)), np.zeros((4, 3))
    table[:2, :2], loss[:2, :2] = 0.25 + 5e-7 * (2 * np.eye(2) - 1), 1 - np.eye(2)
    gap, _, upper, *roots = everything(MODELS, table, loss)[:6]
    # The weights' own rounding leaves about one digit of a gap of 1e-6. Here sigma is 1 / 2.
    close([gap, upper, *np.divide(roots, 2)], [1e-6] * 5, 0.2)


def test_an_offset_does_not_excuse_too_small_a_lipschitz_constant():
    joint = wg.Joint([0.0, 1.0], [0, 1], log(np.array([[0.4, 0.1], [0.1, 0.4]])))
    found = bounds.compare(joint, 1e7 + 2 * (1 - np.eye(2)), lipschitz=1e-3)
    close([found.gap, found.bounds["Wasserstein, average"]], [0.6, 0.6], 1e-5)
