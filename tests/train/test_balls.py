"""Other balls and sample weights, on the full batch and on minibatches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

import wcgibbs as wg
from tests.balls import oracles
from tests.oracle import close, numpy_worst_case
from tests.train.survey import START, SURVEY, X, Y, adam, design, squared
from wcgibbs import train

RELIGIOUS = (SURVEY.religious > 2).to_numpy(int)


def excess(params, x, y, worst_case):
    """Over the optimum that SciPy finds, as a share of it; and the risk itself."""

    def objective(params):
        residuals = x @ np.asarray(params, float) - y
        weights = worst_case(residuals**2)
        return weights @ residuals**2, 2 * (weights * residuals) @ x

    best = optimize.minimize(objective, np.linalg.lstsq(x, y)[0], jac=True, tol=1e-4).fun
    return objective(params)[0] / best - 1, objective(params)[0]


@pytest.mark.parametrize(
    ("ball", "oracle", "gammas"),
    [
        (wg.balls.CVaR(), oracles.cvar, -np.log([1, 0.5, 0.1, 0.02])),
        pytest.param(
            wg.balls.ChiSquare(),
            oracles.power(2, lambda ratio: (ratio - 1) ** 2),
            [0.1, 1, 10],
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            wg.balls.WithinGroups(RELIGIOUS, 2),
            lambda *given: oracles.within_groups(*given, RELIGIOUS),
            [0.5],
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["CVaR", "ChiSquare", "WithinGroups"],
)
def test_minibatches_reach_the_full_data_optimum(ball, oracle, gammas):
    def run(gamma, key):
        options = {"steps": 4000, "batch_size": 40, "ball": ball, "key": key}
        return train.fit(squared, START, (X, Y), adam(0.03, 4000), gamma=gamma, **options)

    keys, even = jax.random.split(jax.random.key(0), len(gammas)), np.full(len(Y), 1 / len(Y))
    found = jax.device_get(jax.vmap(run)(np.array(gammas), keys).check())
    for gamma, params, history in zip(gammas, found.params, found.history, strict=True):
        share, risk = excess(params, X, Y, lambda losses, g=gamma: oracle(losses, even, g))
        assert share < 0.005
        close(history[-1], risk, 1e-3)


@jax.jit
def reranked(then, now, rows):
    sampler = train.resampler(np.log(4), ball=wg.balls.CVaR())
    state = sampler.init(then)
    drawn = sampler.sample(state, jax.random.key(0), 100_000)
    slopes = jax.grad(lambda losses: sampler.loss(state, drawn, losses[drawn]))(now)
    return slopes, jax.value_and_grad(lambda losses: sampler.loss(state, rows, losses))(now[rows])


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-4096, 1), (0, 1e-25), (0, 1e30)])
def test_the_weights_are_unbiased_and_a_row_with_none_comes_back(offset, scale):
    then, rows = np.arange(8.0) * scale + offset, np.array([7, 0])
    slopes, (value, _) = reranked(then, then, rows)
    close(slopes, [0] * 6 + [0.5] * 2, atol=0.005)
    close((value - offset) / scale, 6.5, 1e-6)
    lowered, (value, _) = reranked(then, then - 100 * scale, rows)
    close(lowered, slopes, atol=1e-6)
    close((value - offset) / scale, 6.5 - 100, 1e-5)
    _, (_, pair) = reranked(then, then[::-1], rows)
    assert pair[0] == 0 and pair[1] > 0.4


@pytest.mark.parametrize("options", [{}, {"groups": [0, 0, 0, 1], "batch_size": 16}])
@pytest.mark.exhaustive
def test_the_worst_half(options):
    """It is the row at 4 and a row at 0, whose squared error is least at 2."""
    settings = {"gamma": np.log(2), "steps": 1500, "ball": wg.balls.CVaR(), **options}
    rows = [0.0, 0.0, 0.0, 4.0]
    found = train.fit(lambda w, z: (w - z) ** 2, 0.5, rows, adam(0.05, 1500), **settings)
    close(found.check().params, 2, atol=0.05)


def test_a_running_risk_in_another_ball():
    running = train.running_risk(np.log(2), window=4, ball=wg.balls.CVaR())
    close(running.update(running.init(), [0.0, 1.0, 2.0, 5.0])[0], 3.5, 1e-6)
    with pytest.raises(ValueError, match="describes fixed rows"):
        train.running_risk(0.1, ball=wg.balls.WithinGroups([0, 1], 2))


@pytest.mark.parametrize(
    "mode",
    [
        "pool",
        pytest.param("full batch", marks=pytest.mark.exhaustive),
        pytest.param("groups", marks=pytest.mark.exhaustive),
    ],
)
def test_weights_count_as_repeats_and_a_row_with_none_may_be_nan(mode):
    """Most rows have no weight, and a few have much, which a pool must not miss."""
    rng, size = np.random.default_rng(0), 30_011
    x = design(rng.normal(size=(size, 2)))
    weights = rng.choice([0, 1, 2, 500], size, p=[0.9, 0.05, 0.049, 0.001])
    y = x[:, 0] + rng.gamma(4, 0.5, size) + np.where(weights > 1, x[:, 1], 0)
    weights[0], groups = 0, (x[:, 1] > 0.5).astype(int)
    options = {
        "full batch": {"optimizer": optax.sgd(0.03), "steps": 300},
        "pool": {"batch_size": 64, "ball": wg.balls.CVaR()},
        "groups": {"batch_size": 64, "groups": groups},
    }[mode]
    options = {"optimizer": adam(0.03, 4000), "steps": 4000, "gamma": 0.5, **options}
    data = np.where(weights[:, None] > 0, x, np.nan), y
    found = train.fit(squared, np.zeros(3), data, weights=1e-3 * weights, **options).check()

    rows = np.repeat(np.arange(size), weights)

    def worst_case(losses):
        if mode == "pool":
            return oracles.cvar(losses, np.full(len(rows), 1 / len(rows)), 0.5)
        cells = groups[rows] if mode == "groups" else np.arange(len(rows))
        counts = np.bincount(cells)
        masses = numpy_worst_case(np.bincount(cells, losses) / counts, 0.5, counts)[2]
        return (masses / counts)[cells]

    tolerance = 1e-5 if mode == "full batch" else 0.005
    assert excess(found.params, x[rows], y[rows], worst_case)[0] < tolerance
    unsound = jnp.asarray(weights, float).at[5].set(-1)
    failed = train.fit(squared, np.zeros(3), data, weights=unsound, **options)
    assert failed.status == wg.Status.NONFINITE and not failed.params.any()
