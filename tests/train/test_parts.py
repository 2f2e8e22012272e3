"""The invariances of the resampler and the running risk, in float32 against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from tests.oracle import close, numpy_worst_case
from wcgibbs import balls, train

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


@jax.jit(static_argnums=0)
def two_masked_batches(num_groups, losses, groups, where, weights):
    running, groups = (
        train.running_risk(GAMMA, num_groups=num_groups, window=12),
        groups if num_groups else None,
    )

    def update(losses, state, i):
        return running.update(state, losses, groups, where=where[i], weights=weights[i])

    first = update(losses[0], running.init(), 0)[1]
    return first, *jax.value_and_grad(update, has_aux=True)(losses[1], first, 1)


@pytest.mark.parametrize("num_groups", [None, 4])
def test_masks_and_weights_on_losses_of_any_shape(num_groups):
    """Each batch is three sequences of five tokens. The last sequence is padding, of no group."""
    rng = np.random.default_rng(0)
    groups, weights = np.array([[0], [2], [-1]]), np.array([[1, 2, 0, 3, 1], [2, 0, 1, 1, 4]])
    where = (np.arange(5) < np.array([[[5], [4], [0]], [[4], [5], [0]]])).astype(int)
    masses = where * weights[:, None]
    clean = rng.exponential(size=(2, 3, 5))
    losses = np.where(masses > 0, clean, np.nan)
    with jax.numpy_dtype_promotion("strict"):
        first, (value, state), slopes = two_masked_batches(
            num_groups, losses, groups, where, weights
        )
    if num_groups is None:
        risk, _, worst = numpy_worst_case(clean.ravel(), GAMMA, masses.ravel())
        close(value, risk, 1e-5)
        close(slopes, worst.reshape(2, 3, 5)[1] * masses.sum() / masses[1].sum(), 1e-4)
        assert first.filled == 7 and state.filled == 12
        close(state.losses, clean[::-1][masses[::-1] > 0][:12], 1e-6)
    else:
        totals, sums = masses.sum(2)[:, :2], (masses * clean).sum(2)[:, :2]
        decay = np.array([12 / (12 + 7), 1])  # The second batch has seven rows that count.
        means, shares = decay @ sums / (decay @ totals), np.array([384 / 391, 1]) @ totals
        risk, _, worst = numpy_worst_case(means, GAMMA, shares)
        close(state.means, [means[0], 0, means[1], 0], 1e-5)
        close(state.weights, [worst[0], 0, worst[1], 0], 1e-5)
        lifts = np.append(worst * shares.sum() / shares, 0)[:, None]
        close(slopes, lifts * masses[1] / masses[1].sum(), 1e-4)
        close(value, risk + (slopes[:2] * (clean[1, :2] - means[:, None])).sum(), 1e-5)

    # A batch with no row that counts has no gradient, and a bad batch is not kept.
    _, (value, state), slopes = two_masked_batches(
        num_groups, losses, groups, where * [[[1]], [[0]]], weights
    )
    assert np.isfinite(value) and not slopes.any()
    close(state[0], first[0])
    for bad in [
        (losses + np.reshape([0, np.inf], (2, 1, 1)), weights),
        (losses, weights * [[1], [-1]]),
    ]:
        _, (value, state), _ = two_masked_batches(num_groups, bad[0], groups, where, bad[1])
        assert np.isnan(value) and jax.tree.all(jax.tree.map(np.array_equal, state, first))


def test_a_state_without_weights_keeps_its_structure():
    for num_groups, groups in [(None, None), (2, [0, 1])]:
        running = train.running_risk(GAMMA, num_groups=num_groups)
        state = running.init()._replace(weights=None)
        assert (
            jax.eval_shape(lambda r=running, s=state, g=groups: r.update(s, [0, 1], g))[1].weights
            is None
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"losses": []}, "at least one entry"),
        ({"groups": None}, "groups must be given"),
        ({"groups": [0, 1]}, r"groups must have shape \(2, 3\), or broadcast"),
        ({"groups": [0, 1, 2]}, r"groups must lie in \[0, 2\)"),
        ({"where": np.ones((2, 2, 3), bool)}, "where must have shape"),
        ({"where": np.ones(3)}, "where must be boolean or integer"),
        ({"weights": [1, 1]}, "weights must have shape"),
        ({"weights": [1, -1, 1]}, "weights must be finite and not negative"),
        ({"weights": [1, 0, 1]}, "unseen=True has no effect"),
    ],
)
def test_refusals_of_a_running_risk(options, message):
    running = train.running_risk(0.1, num_groups=2, ball=balls.TotalVariation(unseen=True))
    with pytest.raises(ValueError, match=message):
        running.update(running.init(), **{"losses": np.ones((2, 3)), "groups": 0, **options})


def test_oversized_requests_are_refused():
    with pytest.raises(ValueError, match=r"past the limit.*shorter window"):
        train.running_risk(0.1, window=10**10)
    with pytest.raises(ValueError, match=r"past the limit.*number the groups"):
        train.running_risk(0.1, num_groups=10**9)
    with pytest.raises(ValueError, match=r"past the limit.*one batch"):
        train.resampler(0.1).sample(None, jax.random.key(0), 10**10)
