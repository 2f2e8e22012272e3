"""The invariances of the resampler and the running risk, in float32 against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from tests.oracle import close, numpy_worst_case
from wcgibbs import train

SIZE, GAMMA = 300, 0.3
UNITS = [(0, 1), (4096, 1), (-4096, 1), (0, 1e-25), (0, 1e30)]  # An offset and a scale.


def cases(seed):
    """Each order and unit of the same losses, which lie on a grid so that offsets are exact."""
    rng = np.random.default_rng(seed)
    losses = np.round(rng.exponential(size=SIZE) * 64) / 64
    for offset, scale in UNITS:
        yield rng, rng.permutation(losses), offset, scale


def near(risk, expected, offset, scale):
    close((float(risk) - offset) / scale, expected, 1e-5, 3 * np.spacing(np.float32(abs(offset))))


@jax.jit
def resampled(losses, weights, later):
    sampler = train.resampler(GAMMA)
    state = sampler.init(losses, weights)
    rows = sampler.sample(state, jax.random.key(0), 64)
    return rows, *jax.value_and_grad(lambda now: sampler.loss(state, rows, now))(later[rows])


@pytest.mark.parametrize("seed", range(3))
def test_the_resampler(seed):
    for rng, losses, offset, scale in cases(seed):
        weights, drift = rng.integers(3, size=SIZE), rng.integers(-16, 16, SIZE) / 64
        risk, beta, _ = numpy_worst_case(losses, GAMMA, weights)
        given = np.where(weights > 0, losses * scale + offset, rng.choice([np.nan, 3e38], SIZE))
        with jax.numpy_dtype_promotion("strict"):
            rows, value, slopes = resampled(given, weights, given + drift * scale)
        assert weights[rows].all()
        near(value, risk + beta * special.logsumexp(drift[rows] / beta, b=1 / 64), offset, scale)
        close(slopes, special.softmax(drift[rows] / beta), 1e-4)


@jax.jit(static_argnums=2)
def two_batches(losses, groups, num_groups):
    running = train.running_risk(GAMMA, num_groups=num_groups, window=2 * SIZE)
    state = running.update(running.init(), losses, groups)[1]
    return jax.value_and_grad(lambda now: running.update(state, now, groups)[0])(losses)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("num_groups", [None, 5])
def test_the_running_risk(seed, num_groups):
    for rng, losses, offset, scale in cases(seed):
        groups = np.minimum(losses + rng.random(SIZE), 3).astype(int)  # The last group is empty.
        groups = groups if num_groups else np.arange(SIZE)
        counts = np.bincount(groups)
        risk, _, weights = numpy_worst_case(np.bincount(groups, losses) / counts, GAMMA, counts)
        given = groups if num_groups else None
        with jax.numpy_dtype_promotion("strict"):
            value, slopes = two_batches(losses * scale + offset, given, num_groups)
        near(value, risk, offset, scale)
        # A group's mean is rounded at the offset, and its weight follows.
        close(slopes, (weights / counts)[groups], 2e-3 if offset and num_groups else 1e-4)


@pytest.mark.exhaustive
def test_float32_losses_meet_a_float64_state_under_strict_promotion(x64):
    def values(losses):
        running, sampler = train.running_risk(0.2, num_groups=3), train.resampler(0.2)
        rows, state = jnp.arange(3), sampler.init(losses.astype(float))
        wrapped = running.update(running.init(), losses, rows + 2**32)[0]
        found = running.update(running.init(), losses, rows)[0], sampler.loss(state, rows, losses)
        return found, wrapped

    with jax.numpy_dtype_promotion("strict"):
        found, wrapped = jax.jit(values)(np.array([0, 1, 3], "float32"))
    close(found, [2.131362223527] * 2, 1e-6)
    assert np.isnan(wrapped)


def test_oversized_requests_are_refused():
    with pytest.raises(ValueError, match=r"past the limit.*shorter window"):
        train.running_risk(0.1, window=10**10)
    with pytest.raises(ValueError, match=r"past the limit.*number the groups"):
        train.running_risk(0.1, num_groups=10**9)
    with pytest.raises(ValueError, match=r"past the limit.*one batch"):
        train.resampler(0.1).sample(None, jax.random.key(0), 10**10)
