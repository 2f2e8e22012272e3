"""Minibatches of data that is sharded over four devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case
from wcgibbs import train

RNG, SIZE, WIDTH = np.random.default_rng(0), 10_000, 7
X = RNG.normal(size=(SIZE, WIDTH)).astype("float32")
Y = (X.sum(1) + RNG.normal(size=SIZE)).astype("float32")
WEIGHTS, GROUPS = RNG.integers(3, size=SIZE).astype("float32"), (Y > 0).astype("int32")
SGD = optax.sgd(0.02)


def centred(params, state, batch, key, training):
    """A batch norm without the scale, so that the devices must share a statistic."""
    mean = batch[0].mean(0) if training else state
    return ((batch[0] - mean[None]) @ params - batch[1]) ** 2, 0.9 * state + 0.1 * mean


def by_row(params, point):
    return (point[0] @ params - point[1]) ** 2


def pooled(x, y, weights):
    options = {"ball": wg.balls.ChiSquare(), "weights": weights}
    options |= {"gamma": 0.5, "steps": 6, "batch_size": 24, "state": jnp.zeros(WIDTH)}
    return train.fit(centred, jnp.zeros(WIDTH), (x, y), SGD, **options)


def placed(kind):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
    return jax.device_put((X, Y, WEIGHTS, GROUPS), NamedSharding(mesh, PartitionSpec("rows")))


def same(found, expected):
    for own, single in zip(*map(jax.tree.leaves, (found.check(), expected)), strict=True):
        close(own, single, 1e-4, 1e-6)


def test_auto_axes_change_nothing_and_no_device_gets_all_the_data():
    compiled = jax.jit(pooled).lower(*placed(AxisType.Auto)[:3]).compile()
    same(compiled(*placed(AxisType.Auto)[:3]), pooled(X, Y, WEIGHTS))
    rows = set(re.findall(rf"f32\[(?:\d+,)?(\d+),{WIDTH}\]", compiled.as_text()))
    assert {str(SIZE // 4), str(24 // 4)} <= rows and str(SIZE) not in rows


@pytest.mark.exhaustive
def test_explicit_axes_change_nothing():
    same(pooled(*placed(AxisType.Explicit)[:3]), pooled(X, Y, WEIGHTS))


@pytest.mark.exhaustive
def test_lanes_of_groups_with_validation_on_explicit_axes():
    x, y, _, groups = placed(AxisType.Explicit)

    def run(gamma):
        options = {"steps": 40, "batch_size": 24, "groups": groups}
        options["validation"] = train.Validation((x, y), groups)
        return train.fit(by_row, jnp.zeros(WIDTH), (x, y), SGD, gamma=gamma, **options)

    found, counts = jax.device_get(jax.vmap(run)(np.array([0.1, 0.5])).check()), np.bincount(GROUPS)
    for gamma, params, risks in zip(
        [0.1, 0.5], found.params, found.validation_history, strict=True
    ):
        means = np.bincount(GROUPS, (X @ params - Y) ** 2) / counts
        close(risks[-1], numpy_worst_case(means, gamma, counts)[0], 1e-4)
        assert risks[-1] < risks[0] / 4


@pytest.mark.exhaustive
def test_the_full_batch_on_explicit_axes():
    x, y, weights, _ = placed(AxisType.Explicit)
    found = train.fit(by_row, np.zeros(WIDTH), (x, y), SGD, gamma=0, steps=1, weights=weights)
    close(found.check().params, 0.04 * np.average(Y[:, None] * X, 0, WEIGHTS), 1e-4)
