"""Other balls and sample weights, on the full batch and on minibatches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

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


def wang(losses, gamma, groups=None):
    """The weights of Wang's transform, or of the same on the groups' means."""
    cells = np.arange(len(losses)) if groups is None else groups
    counts = np.bincount(cells)
    order = np.argsort(-np.bincount(cells, losses) / counts)
    levels = stats.norm.cdf(stats.norm.ppf(np.cumsum(counts[order]) / len(losses)) + gamma)
    return (np.diff(levels, prepend=0)[np.argsort(order)] / counts)[cells]


class Normal(wg.balls.Distortion):
    """Wang's transform, as a user would define it."""

    scale: float

    def distort(self, share, gamma):
        return jax.scipy.special.ndtr(jax.scipy.special.ndtri(share) + self.scale * gamma)


@pytest.mark.parametrize(
    ("ball", "batch_size", "grouped"),
    [
        (wg.balls.Wang(), 40, False),
        pytest.param(Normal(1.0), None, False, marks=pytest.mark.exhaustive),
        pytest.param(wg.balls.Wang(), None, True, marks=pytest.mark.exhaustive),
        pytest.param(Normal(1.0), 128, True, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.exhaustive
def test_a_spectral_risk_reaches_its_optimum(ball, batch_size, grouped):
    groups, steps = (Y > 3) + 2 * RELIGIOUS if grouped else None, 4000 if batch_size else 300
    options = {"steps": steps, "batch_size": batch_size, "groups": groups, "ball": ball}
    optimizer = adam(0.03 if batch_size else 0.3, steps)
    found = train.fit(squared, START, (X, Y), optimizer, gamma=1.0, **options).check()
    share, risk = excess(found.params, X, Y, lambda losses: wang(losses, 1.0, groups))
    assert share < 0.005
    if not (grouped and batch_size):  # Running group means are too noisy for this.
        close(found.history[-1], risk, 1e-3)


UNSEEN = wg.balls.TotalVariation(unseen=True)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 32},
        pytest.param({}, marks=pytest.mark.exhaustive),
        pytest.param({"groups": np.arange(10_000) // 9999}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_row_of_weight_0_is_trained_on_if_the_ball_counts_unseen_rows(options):
    """A fifth of the mass moves from the rows at 0 to the one at 10, so the best guess is 2.

    There are enough rows for a pool, which would never visit the last.
    """
    rows, weights = np.zeros(10_000), np.ones(10_000)
    rows[-1], weights[-1] = 10, 0
    options = {"gamma": 0.2, "steps": 1000, "weights": weights, "ball": UNSEEN, **options}
    loss, optimizer = lambda w, z: (w - z) ** 2, adam(0.05, 1000)
    found = train.fit(loss, 0.5, rows, optimizer, **options).check()
    close(found.params, 2, atol=0.05)
    close(found.history[-1], 0.8 * 2**2 + 0.2 * 8**2, 0.01)
    rows[-1] = np.nan
    assert train.fit(loss, 0.5, rows, optimizer, **options).status == wg.Status.NONFINITE
    with pytest.raises(ValueError, match="unseen=True has no effect"):
        train.fit(loss, 0.5, rows, optimizer, **{**options, "groups": rows > 0, "batch_size": 8})


@pytest.mark.parametrize("num_groups", [None, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_the_empty_slots_of_a_running_state_are_not_unseen_rows(num_groups):
    """They hold a loss of 0, which is above all of these."""
    running = train.running_risk(0.25, num_groups=num_groups, window=8, ball=UNSEEN)
    if num_groups:
        close(running.update(running.init(), [-4.0, -2.0], [0, 1])[0], -2.5, 1e-6)
    else:
        options = {"weights": [1, 1, 0, 0], "where": [1, 1, 1, 0]}
        risk, _ = running.update(running.init(), [-4.0, -2.0, -1.0, 9.0], **options)
        close(risk, -4 / 4 - 2 / 2 - 1 / 4, 1e-6)


def test_a_steep_cressie_read_ball_trains_on_batches():
    rows, ball = np.random.default_rng(0).lognormal(size=200), wg.balls.CressieRead(10)

    def risk(w):
        """The dual form: the least of eta + c * (the 10 / 9 norm of the losses above eta)."""

        def dual(eta):
            above = np.maximum((w - rows) ** 2 - eta, 0)
            return eta + (1 + 90 * 0.05) ** 0.1 * np.mean(above ** (10 / 9)) ** 0.9

        return optimize.minimize_scalar(dual, bounds=(-50, 50)).fun

    options = {"gamma": 0.05, "steps": 2000, "batch_size": 32, "ball": ball}
    found = train.fit(lambda w, z: (w - z) ** 2, 0.0, rows, adam(0.05, 2000), **options).check()
    close(found.history[-1], risk(float(found.params)), 1e-3)
    assert risk(float(found.params)) < 1.002 * optimize.minimize_scalar(risk, bounds=(0, 5)).fun
