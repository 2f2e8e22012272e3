"""Full-batch training beside a conic solver, and minibatch training beside plain training."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy import optimize, special

import wcgibbs as wg
from benchmarks import peers
from benchmarks.harness import Record, jitted, once, race
from benchmarks.machine import version
from benchmarks.problems import exact

_FEATURES, _WIDTH, _BATCH = 20, 64, 128
_ACCURACY = 1e-4
_LBFGS = optax.lbfgs()


def _optimum(
    losses_and_slopes: Callable[[np.ndarray], Any], features: np.ndarray, gamma: float
) -> float:
    """The least worst-case risk of a linear model, by SciPy in float64."""

    def objective(params: np.ndarray) -> tuple[float, np.ndarray]:
        losses, slopes = losses_and_slopes(features @ params)
        risk, weights = exact(losses, gamma)
        return risk, (weights * slopes) @ features

    return optimize.minimize(objective, np.full(features.shape[1], 0.1), jac=True).fun


def _logistic(params: Array, signed_row: Array) -> Array:
    return jax.nn.softplus(-signed_row @ params)


def full_batch(quick: bool) -> Iterator[Record]:
    """The time to come within 1e-4 of the optimum of KL-robust logistic regression."""
    gamma = 0.1
    for size in (300,) if quick else (1000, 3000, 10_000):
        rng = np.random.default_rng(0)
        features = rng.normal(size=(size, _FEATURES))
        signed = (
            features
            * np.sign(features @ rng.normal(0, 0.5, _FEATURES) + rng.logistic(size=size))[:, None]
        )
        best = _optimum(lambda m: (np.logaddexp(0, -m), -special.expit(-m)), signed, gamma)
        run = partial(
            wg.train.fit,
            _logistic,
            np.zeros(_FEATURES),
            jnp.asarray(signed),
            _LBFGS,
            gamma=gamma,
            progress=False,
        )
        steps = int(np.argmax(run(steps=100).history < best + _ACCURACY))
        jax.clear_caches()
        cold = once(partial(run, steps=steps))[0]
        calls: dict[str, Any] = {"wcgibbs": partial(run, steps=steps)}
        if version("cvxpy"):
            calls["cvxpy"] = partial(peers.cvxpy_logistic, signed, gamma)
        timed = race(calls, quick)
        error = abs(exact(np.logaddexp(0, -signed @ timed["wcgibbs"][1].params), gamma)[0] - best)
        yield Record(
            "logistic",
            "wcgibbs",
            size,
            timed["wcgibbs"][0],
            error,
            _ACCURACY,
            extra={"steps": steps},
        )
        yield Record("logistic", "wcgibbs, first call", size, cold)
        if "cvxpy" in timed:
            yield Record(
                "logistic", "cvxpy", size, timed["cvxpy"][0], abs(timed["cvxpy"][1] - best)
            )


def _squared(layers: list[Array], point: tuple[Array, Array]) -> Array:
    x, y = point
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer)
    return (x @ layers[-1] - y) ** 2


def _plain(
    optimizer: Any, steps: int, layers: list[Array], data: tuple[Array, Array]
) -> list[Array]:
    def step(carry: Any, rows: Array) -> tuple[Any, None]:
        params, state = carry
        grads = jax.grad(lambda p: _squared(p, (data[0][rows], data[1][rows])).mean())(params)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), state), None

    batches = jax.random.randint(jax.random.key(0), (steps, _BATCH), 0, len(data[1]))
    return jax.lax.scan(step, (layers, optimizer.init(layers)), batches)[0][0]


def minibatch(quick: bool) -> Iterator[Record]:
    """Times are for an MLP. Errors are the excess risk of a linear model over its optimum."""
    gamma, steps = 0.5, 1000 if quick else 4000
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, steps))
    for size in (1000,) if quick else (3500, 33_000, 200_000):
        rng = np.random.default_rng(0)
        x = np.column_stack([rng.normal(size=(size, _FEATURES - 1)), np.ones(size)])
        y = x @ rng.normal(0, 0.3, _FEATURES) + rng.gamma(4, 0.35, size)
        data = jnp.asarray(x), jnp.asarray(y)
        shapes = [(_FEATURES, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH,)]
        mlp = [jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape)) for shape in shapes]

        def robust(refresh_every: int | None, layers: list[Array], data: Any) -> list[Array]:
            options: Any = {"steps": steps, "batch_size": _BATCH, "refresh_every": refresh_every}
            return wg.train.fit(_squared, layers, data, optimizer, gamma=gamma, **options).params

        runs = {
            "plain": partial(_plain, optimizer, steps),
            "robust": partial(robust, None),
            "robust, refresh_every=100": partial(robust, 100),
        }
        timed = race({name: jitted(run, mlp, data) for name, run in runs.items()}, quick)
        best = _optimum(partial(lambda y, m: ((m - y) ** 2, 2 * (m - y)), y), x, gamma)
        for name, run in runs.items():
            (params,) = jitted(run, [jnp.zeros(_FEATURES)], data)()
            excess = exact((x @ params - y) ** 2, gamma)[0] - best
            tolerance = None if name == "plain" else 0.01 * best
            yield Record(
                "MLP", name, size, timed[name][0], excess, tolerance, extra={"optimum": best}
            )
