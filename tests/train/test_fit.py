import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case
from tests.train.survey import START, SURVEY, X, Y, adam, design, squared
from wcgibbs import train

SGD = optax.sgd(0.1)
SAM = optax.contrib.sam(SGD, SGD)
NEEDS_A_METRIC = optax.GradientTransformationExtraArgs(
    SGD.init, lambda updates, state, params, *, metric, **_: (updates, state)
)


def objective(params, x, y, gamma, groups=None):
    """The risk and its gradient in NumPy."""
    residuals = x @ np.asarray(params, float) - y
    if groups is None:
        risk, _, weights = numpy_worst_case(residuals**2, gamma)
    else:
        counts = np.bincount(groups)
        risk, _, weights = numpy_worst_case(
            np.bincount(groups, residuals**2) / counts, gamma, counts
        )
        weights = (weights / counts)[groups]
    return risk, 2 * (weights * residuals) @ x


def excess(params, x, y, gamma, groups=None):
    start = np.linalg.lstsq(x, y)[0]
    best = optimize.minimize(objective, start, (x, y, gamma, groups), jac=True).fun
    return objective(params, x, y, gamma, groups)[0] - best


@jax.jit
def minibatches_at(rate):
    return train.fit(squared, START, (X, Y), adam(rate, 8000), gamma=1.0, steps=8000, batch_size=32)


@pytest.mark.parametrize("rate", [0.01, 0.1])
def test_minibatches_reach_the_full_data_optimum(rate):
    found = minibatches_at(rate)
    assert -1e-6 < excess(found.check().params, X, Y, 1.0) < 0.005
    close(found.history[-1], objective(found.params, X, Y, 1.0)[0], 1e-3)


@pytest.mark.exhaustive
def test_a_pool_stands_in_for_large_data_and_keeps_its_outliers():
    rng = np.random.default_rng(0)
    x = design(rng.normal(size=(100_003, 3)))
    y = x[:, 0] + rng.gamma(4, 0.5, len(x))
    y[-1] += 10
    found = train.fit(
        squared, np.zeros(4), (x, y), adam(0.03, 8000), gamma=0.5, steps=8000, batch_size=64
    )
    assert excess(found.params, x, y, 0.5) < 0.01


@pytest.mark.parametrize(
    ("batch_size", "tolerance"),
    [pytest.param(None, 1e-5, marks=pytest.mark.exhaustive), (128, 0.005)],
)
def test_the_group_ball(batch_size, tolerance):
    groups = (Y > 3) + 2 * (SURVEY.affairs.to_numpy() > 0)
    optimizer, steps = (optax.lbfgs(), 40) if batch_size is None else (adam(0.03, 6000), 6000)
    found = train.fit(
        squared,
        START,
        (X, Y),
        optimizer,
        gamma=0.5,
        steps=steps,
        batch_size=batch_size,
        groups=groups,
    )
    assert excess(found.params, X, Y, 0.5, groups) < tolerance


@pytest.mark.exhaustive
def test_full_batch_matches_the_exponential_cone_program():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 5))
    x *= np.sign(2 * x[:, :1] + rng.normal(size=(300, 1)))
    w, eta, beta = cp.Variable(5), cp.Variable(), cp.Variable(nonneg=True)
    losses, mass = cp.Variable(300), cp.Variable(300)
    cone = cp.ExpCone(losses - eta, beta * np.ones(300), mass)
    constraints = [losses >= cp.logistic(-x @ w), cone, cp.sum(mass) / 300 <= beta]
    best = cp.Problem(cp.Minimize(eta + 0.1 * beta), constraints).solve(cp.CLARABEL)
    found = train.fit(
        lambda w, z: jax.nn.softplus(-z @ w), np.zeros(5), x, optax.lbfgs(), gamma=0.1, steps=60
    )
    close(
        numpy_worst_case(np.logaddexp(0, -x @ np.asarray(found.check().params)), 0.1)[0],
        best,
        atol=1e-5,
    )


@pytest.mark.parametrize("batch_size", [None, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_loss_that_turns_nan_ends_the_run_with_the_last_good_parameters(batch_size, capsys):
    def loss(w, z):
        return jnp.where(w > 2.5, jnp.nan, z - w)

    options = {"gamma": 0.1, "steps": 10, "batch_size": batch_size, "progress": True}
    found = train.fit(loss, 0.0, [0.0, 1.0, 2.0], optax.sgd(1.0), **options)
    assert found.status == wg.Status.NONFINITE and found.steps == 2
    close(found.params, 2, 1e-5)
    assert np.isfinite(found.history).tolist() == [True] * 3 + [False] * 7
    assert "After step 2" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="lower the learning rate"):
        found.check()


def test_vmap_over_gamma_and_seeds_with_and_without_a_bar(capsys):
    optimizer = adam(0.1, 250)

    def run(gamma, key):
        options = {"steps": 250, "batch_size": 32, "refresh_every": 20, "progress": True}
        return train.fit(squared, START, (X, Y), optimizer, gamma=gamma, key=key, **options)

    keys = jax.random.split(jax.random.key(0), 3)
    swept = jax.vmap(run)(jnp.array([0.0, 0.3, -1.0]), keys)
    assert not capsys.readouterr().err
    assert swept.status.tolist() == [0, 0, wg.Status.INFEASIBLE] and swept.history.shape == (3, 250)
    assert excess(swept.params[0], X, Y, 1e-8) < 0.02 and excess(swept.params[1], X, Y, 0.3) < 0.05
    close(run(0.0, keys[0]).params, swept.params[0], atol=1e-4)
    assert "250/250" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": -1}, "gamma"),
        ({"steps": 0}, "steps"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"groups": [0, 1]}, "groups must have shape"),
        ({"groups": np.where(Y > 1, 1, None)}, "groups must not be missing"),
        ({"groups": Y + 0.5}, "groups must hold integers"),
        ({"groups": np.full(len(Y), 2), "num_groups": 2}, r"groups must lie in \[0, 2\)"),
        ({"groups": np.where(Y > 3, "a", "b"), "num_groups": 1}, "2 names, but num_groups is 1"),
        ({"steps": 10**10}, "steps, past the limit"),
        ({"batch_size": 10**9}, "draws between refreshes, past the limit"),
        ({"batch_size": 10**4, "steps": 10**6, "refresh_every": 10**6}, "lower batch_size or"),
        ({"batch_size": 13 * 10**7}, "numbers in a batch, past the limit"),
        ({"optimizer": optax.contrib.dpsgd(0.1, 1.0, 1.0, 0)}, "dpsgd"),
        ({"optimizer": optax.lookahead(optax.lbfgs(), 2, 0.5)}, "lookahead and sam"),
        ({"optimizer": optax.lookahead(optax.polyak_sgd(), 2, 0.5)}, "lookahead and sam"),
        ({"optimizer": optax.chain(SAM, optax.contrib.reduce_on_plateau())}, "lookahead and sam"),
        ({"optimizer": optax.lookahead(optax.contrib.momo(), 2, 0.5)}, "lookahead and sam"),
        ({"optimizer": optax.lookahead(optax.lookahead(SGD, 2, 0.5), 2, 0.5)}, "lookahead once"),
        ({"optimizer": optax.chain(optax.lbfgs(), NEEDS_A_METRIC)}, "fit passes value, grad"),
        ({"refresh_every": 5}, "refresh_every"),
        ({"optimizer": optax.adam}, "optimizer"),
        ({"params": 1}, "params"),
        ({"loss": lambda w, z: jnp.ones(2)}, "one scalar for each point"),
        ({"weights": [1, 2]}, "weights must have shape"),
        ({"weights": -Y}, "weights must be finite and not negative"),
        ({"weights": 0 * Y}, "weights must not all be zero"),
        ({"ball": "cvar"}, "ball must be one of"),
        ({"patience": 3}, "patience was given without validation"),
        ({"validation": (X, Y), "patience": 0}, "patience must be"),
        ({"validation": (X, Y[:3])}, "leaves of validation must share"),
        ({"validation": X}, "validation must have the structure"),
        ({"validation": (X, Y[:, None])}, "validation must have the structure"),
        ({"validation": train.Validation((X, Y), every=0)}, "validation.every"),
        ({"validation": train.Validation((X, Y), weights=[1])}, "validation.weights must have"),
        ({"validation": (X, Y), "ball": wg.balls.WithinGroups(Y > 3, 2)}, r"data, ball="),
        ({"resume": START}, "resume must be the Fit"),
        ({"resume": train.Fit(START, (), np.zeros((2, 1)), 0, np.ones(2))}, "jax.vmap"),
        ({"resume": train.Fit(START, (START,), np.zeros(1), 0, 1)}, "optimizer must be of the"),
        ({"resume": train.Fit(START, (), np.zeros(1), 0, 1), "state": ()}, "resume had none"),
        ({"state": ()}, "with state, loss takes a whole batch"),
        ({"loss": lambda w, s, z, key, training: (z[1], s)}, "needs state="),
        ({"loss": lambda w, s, z, *_: z[1], "state": ()}, "did not give a pair"),
        ({"loss": lambda w, s, z, *_: (z[1].mean(), s), "state": ()}, "one scalar for each point"),
        ({"loss": lambda w, s, z, *_: (z[1], None), "state": 0}, "a state like the one"),
        ({"loss": lambda w, s, z, *_: (z[1], s + 0.5), "state": 0}, "must keep its type"),
        ({"loss": lambda w, s, z, *_: (z[1], s), "state": "on"}, "only arrays and numbers"),
    ],
)
def test_refusals(options, message):
    usual = {
        "loss": squared,
        "params": START,
        "optimizer": optax.sgd(0.1),
        "gamma": 0.1,
        "steps": 1,
    }
    with pytest.raises(ValueError, match=message):
        train.fit(data=(X, Y), **{**usual, **options})


def test_the_resampler_draws_the_worst_case_and_corrects_for_drift():
    losses, sampler = np.array([0.0, 1.0, 3.0]), train.resampler(0.2)
    risk, beta, weights = numpy_worst_case(losses, 0.2)
    state = sampler.init(losses)
    rows = sampler.sample(state, jax.random.key(0), 50_000)
    close(np.bincount(rows) / 50_000, weights, atol=0.01)
    drift = np.array([0.3, -0.2, 0.1])
    value, gradient = jax.value_and_grad(lambda x: sampler.loss(state, np.arange(3), x))(
        losses + drift
    )
    close(gradient, np.exp(drift / beta) / np.exp(drift / beta).sum(), 1e-5)
    close(value, risk + beta * np.log(np.exp(drift / beta).mean()), 1e-5)


@pytest.mark.exhaustive
def test_the_running_state_in_a_loop_of_ones_own():
    running, optimizer = train.running_risk(0.3), adam(0.02, 4000)
    data = jnp.asarray(X), jnp.asarray(Y)

    def step(carry, key):
        params, optimizer_state, state = carry
        rows = jax.random.randint(key, (32,), 0, len(Y))
        batch = data[0][rows], data[1][rows]
        gradient, state = jax.grad(
            lambda p: running.update(state, squared(p, batch)), has_aux=True
        )(params)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (params + updates, optimizer_state, state), None

    start = jnp.asarray(START), optimizer.init(jnp.asarray(START)), running.init()
    (params, _, state), _ = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 4000))
    assert excess(params, X, Y, 0.3) < 0.005
    value, after = running.update(state, np.full(32, np.nan))
    assert np.isnan(value) and (after.losses == state.losses).all()


def test_accumulated_steps_at_an_infinite_radius():
    optimizer = optax.MultiSteps(optax.sgd(1.0), 2)
    found = train.fit(
        lambda w, z: z - w, 0.0, [0.0, 3.0], optimizer, gamma=np.inf, steps=4, batch_size=2
    )
    close(found.check().history, [3, 3, 2, 2], 1e-6)


def test_the_running_risk_has_beta_for_its_slope_in_gamma():
    def risk(gamma):
        running = train.running_risk(gamma, window=4)
        return running.update(running.init(), [0.0, 1.0, 3.0])[0]

    close(jax.grad(risk)(0.2), 1.95931413, 1e-5)
