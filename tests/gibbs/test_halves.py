"""The exact gap by matrix products, on a problem that is small enough for brute force."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import wcgibbs as wg
from tests.oracle import brute_force, close, finite_difference, ordered_datasets
from wcgibbs._gibbs import gap, halves

N = 5
rng = np.random.default_rng(0)
TABLE = np.round(rng.random((7, 5)), 2)
LOG_PRIOR = np.append(rng.normal(size=6), -np.inf)
SOURCE = np.array([0.4, 0.0, 0.3, 0.2, 0.1])


@pytest.fixture(autouse=True)
def _as_if_larger(monkeypatch):
    monkeypatch.setattr(halves, "_LEAST_TERMS", 0)
    monkeypatch.setattr(halves, "_TILE", 4)
    assert halves.is_faster(5, N, 7)


def expected(table, lam, logits=0):
    source = SOURCE * np.exp(logits)
    rows, chances = ordered_datasets(np.tile(source / source.sum(), (N, 1)))
    log_posteriors = LOG_PRIOR[:, None] - table[:, rows].mean(-1) / lam
    rows, chances, posteriors = (
        x[chances > 0] for x in (rows, chances, special.softmax(log_posteriors.T, 1))
    )
    return np.array(brute_force(rows, chances, posteriors, table)[:3])


def found(table, lam, logits=0):
    prior = wg.Measure(np.arange(7), LOG_PRIOR)
    source = wg.Measure.empirical(np.arange(5), SOURCE * jnp.exp(logits + jnp.zeros(5)))
    result = wg.gibbs_gap(prior, source, table, N, lam)
    return jnp.stack([result.gap, result.mutual_information, result.lautum_information])


@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float64", marks=pytest.mark.exhaustive)], indirect=True
)
def test_every_temperature_is_exact(dtype):
    for lam in (2e-3, 0.02, 0.1, 1, 10):
        close(found(TABLE, lam), expected(TABLE, lam), 2e-5 if dtype == "float32" else 1e-9)


def test_the_products_settle_an_ordinary_temperature_and_its_derivatives(x64, monkeypatch):
    def spoilt(*arguments, information=gap.information):
        return information(*arguments)._replace(means=jnp.full(3, jnp.nan))

    monkeypatch.setattr(gap, "information", spoilt)
    monkeypatch.setattr(gap, "_gibbs_gap", gap._gibbs_gap.__wrapped__)
    point = np.concatenate([TABLE.ravel(), [0.1], np.zeros(5)])

    def of(function):
        return lambda x: function(x[:35].reshape(7, 5), x[35], x[36:]) @ np.array([3.0, 2, 1])

    value, gradient = jax.jit(jax.value_and_grad(of(found)))(point)
    close(value, of(expected)(point), 1e-12)
    close(gradient, finite_difference(of(expected), point), 1e-6, 1e-8)
