"""A run's status is earned. Cases that share a compilation are lanes of one `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import wcgibbs as wg
from tests.oracle import close
from wcgibbs import train

RNG = np.random.default_rng(0)
X = 1.5 * RNG.normal(size=(40, 2))
BEST = np.array([1.0, -2.0])
NOISY = X @ BEST + RNG.normal(size=40)
FITTED = np.linalg.lstsq(X, NOISY)[0]
SGD, ADAM = 0, 1
RUNS = {  # The optimizer, its rate, the start, the features, the targets, and whether it diverges.
    "explodes": (SGD, 1.0, [0, 0], X, NOISY, True),
    "explodes from the optimum": (SGD, 1.0, FITTED, X, NOISY, True),
    "explodes from equal losses": (SGD, 3.0, [0, 0], np.ones((40, 2)) / 2, np.ones(40), True),
    "jumps and stays up": (ADAM, 1e3, [0, 0], X, NOISY, True),
    "descends": (SGD, 0.03, [0, 0], X, NOISY, False),
    "stands still": (SGD, 0.0, [0, 0], X, NOISY, False),
    "jitters at the optimum": (ADAM, 0.3, FITTED, X, NOISY, False),
    "jitters at an exact fit": (ADAM, 0.03, BEST, X, X @ BEST + 1e-6, False),
    "jitters from equal losses": (ADAM, 0.3, [0, 0], X, np.tile([1, -1], 20), False),
}
UNITS = [(0, 1), (-1e4, 1), (1e4, 1), (0, 1e-15), (0, 1e15)]  # An offset and a scale of the loss.


@pytest.mark.parametrize("batch_size", [None, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_diverged_whatever_the_offset_and_scale_of_the_loss(batch_size):
    def run(kind, rate, start, x, y, offset, scale, key):
        adam = optax.scale_by_adam()

        def update(grads, state, params):
            grads = grads / scale
            normalised, state = adam.update(grads, state)
            return -rate * jnp.where(kind == ADAM, normalised, grads), state

        def loss(w, z):
            return scale * (z[0] @ w - z[1]) ** 2 + offset

        optimizer = optax.GradientTransformation(adam.init, update)
        options = {"gamma": 0.1, "steps": 8, "batch_size": batch_size, "key": key}
        return train.fit(loss, start, (x, y), optimizer, **options)

    cases = [(*case[:5], *unit) for case in RUNS.values() for unit in UNITS]
    columns = [np.array(column, "float32") for column in zip(*cases, strict=True)]
    found = jax.jit(jax.vmap(run))(*columns, jax.random.split(jax.random.key(0), len(cases)))
    statuses = np.reshape(found.status, (len(RUNS), -1)).tolist()
    assert dict(zip(RUNS, statuses, strict=True)) == {
        name: [wg.Status.DIVERGED * case[-1]] * len(UNITS) for name, case in RUNS.items()
    }
    with pytest.raises(RuntimeError, match=r"DIVERGED in lanes 0, .* lower the learning rate"):
        found.check()


@pytest.mark.parametrize("grouped", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_one_nan_row_that_no_batch_holds_is_noticed(grouped):
    rows, optimizer = np.ones(200_000, "float32"), optax.sgd(0.1)
    groups = jnp.asarray(10**9 + np.arange(len(rows)) % 2) if grouped else None
    start, gamma = jnp.float32(0), jnp.float32(0)

    def loss(w, z):
        return (w - jnp.sqrt(z)) ** 2

    for odd, status in [(1, "CONVERGED"), (np.nan, "NONFINITE"), (-1, "NONFINITE")]:
        rows[123_457] = odd
        data = jnp.array(rows)
        with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
            options = {"gamma": gamma, "steps": 5, "batch_size": 8, "groups": groups}
            found = train.fit(loss, start, data, optimizer, **options)
        assert wg.Status(found.status).name == status
        close(found.params, 1 - 0.8**5, 1e-5)


def test_groups_are_ids_or_names():
    optimizer = optax.sgd(0.25)

    def loss(w, z):
        return (w - z) ** 2

    for groups, bound in [
        ([1000000001, 1000000002, 1000000001], None),
        (np.array([2**40, 2**40 + 2**32, 2**40]), 2**50),
        ([-(2**70), 2**70, -(2**70)], None),
        (["a", "b", "a"], None),
    ]:
        options = {"gamma": 9.0, "steps": 1, "groups": groups, "num_groups": bound}
        found = train.fit(loss, 0.0, [1.0, 2.0, 3.0], optimizer, **options).check()
        close([found.history[0], found.params], [5, 1], 1e-6)


def test_a_parameter_that_overflows_is_noticed_though_the_loss_stays_finite():
    def loss(w, z):
        return z - 1e30 * jnp.tanh(w).sum()

    found = train.fit(loss, np.zeros((2, 2)), [0.0], optax.sgd(1e30), gamma=0, steps=2)
    assert found.status == wg.Status.NONFINITE and not found.params.any()
