"""JAX's strict settings, and derivatives through its loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import wcgibbs as wg
from tests.oracle import brute_force, close, finite_difference, ordered_datasets

TABLE, MASSES = np.array([[0.0, 1.0], [0.75, 0.25]]), np.array([0.4, 0.6])
ROWS, CHANCES = ordered_datasets(np.tile(MASSES, (2, 1)))


def numpy_gap(lam):
    posteriors = special.softmax(np.log(MASSES) - TABLE[:, ROWS].mean(2).T / lam, 1)
    return brute_force(ROWS, CHANCES, posteriors, TABLE)[0]


def gaps(coin, table, lam, datasets):
    def algorithm(rows):
        return wg.gibbs_posterior(coin, table[:, rows].mean(1), lam)

    joints = [
        wg.Joint.from_algorithm(algorithm, coin, 2, symmetric=True),
        wg.Joint.from_algorithm(algorithm, [coin, coin], 2),
        wg.Joint.from_datasets(algorithm, coin.points, datasets),
    ]
    found = [wg.gibbs_gap(coin, coin, table, 2, lam).gap, *(joint.gap(table) for joint in joints)]
    return found, wg.bounds.risk_difference(*joints[:2], lam)


@pytest.mark.exhaustive
def test_eager_calls_make_no_transfer():
    coin, datasets = wg.Measure.empirical([0, 1], MASSES), wg.Measure.empirical(ROWS, CHANCES)
    table, lam = jax.device_put((TABLE, 0.5))
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        found, difference = gaps(coin, table, lam, datasets)
    close([*found, difference], [numpy_gap(0.5)] * 4 + [0], atol=1e-6)


@pytest.mark.parametrize(
    ("weights", "losses"),
    [pytest.param("float64", "float32", marks=pytest.mark.exhaustive), ("float32", "float64")],
)
def test_strict_promotion_between_two_precisions(x64, weights, losses):
    coin = wg.Measure(np.arange(2), np.log(MASSES).astype(weights))
    datasets = wg.Measure(ROWS, np.log(CHANCES).astype(weights))

    def everything(table, lam, key, draws):
        sampling = {"key": key, "num_datasets": 10}
        joint = wg.Joint.from_algorithm(lambda _: coin, coin, 2, **sampling)
        sample = wg.gibbs_smc(key, lambda w: -w @ w, draws, lambda w: w[0] > 0, lam)
        return (
            gaps(coin, table, lam, datasets)[0],
            wg.gibbs_gap(coin, coin, table, 2, lam, **sampling).gap,
            wg.saddle_point(coin, coin, table, lam, lam).value,
            wg.bounds.tilted(joint, table),
        ), sample.kl

    arguments = TABLE.astype(losses), np.int32(1), jax.random.key(0), np.ones((9, 2), losses)
    with jax.numpy_dtype_promotion("strict"):
        wide, kl = jax.eval_shape(everything, *arguments)
    assert {x.dtype for x in jax.tree.leaves(wide)} == {np.dtype("float64")} and kl.dtype == losses


def test_a_second_derivative_through_a_loop(x64):
    coin = wg.Measure.empirical([0, 1], MASSES)

    def total(lam):
        return jax.lax.map(
            lambda x: wg.gibbs_gap(coin, coin, TABLE, 2, x).gap, jnp.full(2, lam)
        ).sum()

    expected = finite_difference(lambda x: finite_difference(numpy_gap, x, 1e-4), 0.5, 1e-4)
    close(jax.jit(jax.hessian(total))(0.5), 2 * expected, 1e-5)
