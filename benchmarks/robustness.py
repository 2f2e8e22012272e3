"""What robust training is worth: four balls beside three plain baselines, on `shifts.py`'s tasks.

Every method trains the same network for as long. For each seed, a ball's radius is the one with
the least worst-group error on the validation rows. Test rows are used only for the scores.
"""

import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from scipy import optimize

import wcgibbs as wg
from benchmarks.harness import Record
from benchmarks.shifts import GROUPS, TASKS, Examples, Task

_WIDTH, _BATCH, _RATE, _DECAY = 32, 64, 0.01, 0.1
_ROWS, _FEATURES = 2400, 128  # The most that any task has.
_BALLS: dict[str, tuple[wg.balls.Ball, list[float]]] = {
    "group ball": (wg.balls.KL(), [0.03, 0.1, 0.3, 1, 3]),
    "CVaR": (wg.balls.CVaR(), list(-np.log([0.9, 0.7, 0.4, 0.1, 0.03]))),
    "chi-square": (wg.balls.ChiSquare(), [0.03, 0.2, 1, 5, 25]),
    "KL": (wg.balls.KL(), [0.01, 0.1, 0.3, 1, 3]),
}
_BASELINES = "plain", "temperature scaling", "group reweighting"
SCORES = "worst-group error", "mean error", "worst-group log-loss", "mean log-loss"


def _logits(layers: list[Any], features: Any) -> Any:
    """Of JAX or NumPy arrays, with or without the features' padding."""
    inner, bias, outer, intercept = layers
    hidden = features @ inner[: features.shape[-1]] + bias
    return (hidden * (hidden > 0)) @ outer + intercept


def _log_loss(layers: list[Array], point: tuple[Array, Array]) -> Array:
    return optax.sigmoid_binary_cross_entropy(_logits(layers, point[0]), point[1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train(steps: int, grouped: bool, ball: wg.balls.Ball, lanes: list[Any]) -> wg.train.Fit:
    optimizer = optax.adamw(optax.cosine_decay_schedule(_RATE, steps), weight_decay=_DECAY)

    def run(layers: list[Array], rows: Examples, weights: Array, gamma: Array, seed: Array) -> Any:
        options: dict[str, Any] = {"groups": rows.groups, "num_groups": GROUPS} if grouped else {}
        options |= {"steps": steps, "batch_size": _BATCH, "key": jax.random.key(seed)}
        return wg.train.fit(
            _log_loss,
            layers,
            rows[:2],
            optimizer,
            gamma=gamma,
            ball=ball,
            weights=weights,
            **options,
        )

    return jax.vmap(run)(*lanes)


def _lane(task: Task, seed: int, gamma: float, balanced: bool) -> list[Any]:
    """One run's arguments, padded with zeros so that all the tasks share their compilations."""
    rng, (features, labels, groups) = np.random.default_rng(seed), task.training
    size = features.shape[1]
    inner = _padded(rng.normal(0, size**-0.5, (size, _WIDTH)), _FEATURES, _WIDTH)
    layers = [inner, np.zeros(_WIDTH), rng.normal(0, _WIDTH**-0.5, _WIDTH), np.zeros(())]
    rows = Examples(
        _padded(features, _ROWS, _FEATURES), _padded(labels, _ROWS), _padded(groups, _ROWS)
    )
    weights = 1 / np.bincount(groups)[groups] if balanced else np.ones(len(groups))
    return [layers, rows, _padded(weights, _ROWS), float(gamma), seed]


def _padded(array: np.ndarray, *shape: int) -> np.ndarray:
    return np.pad(array, [(0, size - own) for own, size in zip(array.shape, shape, strict=True)])


def _scores(logits: np.ndarray, rows: Examples, mix: np.ndarray) -> list[float]:
    """In the order of `SCORES`."""
    margins = np.where(rows.labels > 0, logits, -logits)
    errors, losses = (
        np.bincount(rows.groups, values) / np.bincount(rows.groups)
        for values in (margins <= 0, np.logaddexp(0, -margins))
    )
    return [errors.max(), errors @ mix, losses.max(), losses @ mix]


def _judge(task: Task, candidates: list[Any], scaled: bool) -> tuple[int, list[float]]:
    """The candidate that validation chooses, and its scores on the test rows."""
    held_out = [np.asarray(_logits(x, task.validation.features), float) for x in candidates]
    chosen = int(np.argmin([_scores(logits, task.validation, task.mix)[0] for logits in held_out]))
    scale = 1.0
    if scaled:
        margins = held_out[chosen] * (2 * task.validation.labels - 1)
        fitted = optimize.minimize_scalar(lambda s: np.logaddexp(0, -s * margins).mean(), (0.5, 1))
        scale = fitted.x
    logits = scale * np.asarray(_logits(candidates[chosen], task.test.features), float)
    return chosen, _scores(logits, task.test, task.mix)


def _method(tasks: list[Task], steps: int, method: str) -> dict[str, np.ndarray]:
    """One ball's results. Those of KL bring the baselines, as more lanes with a radius of 0."""
    ball, radii = _BALLS[method]
    choices, balanced = {method: list(range(len(radii)))}, len(radii) + 1
    if method == "KL":
        choices |= dict(zip(_BASELINES, ([len(radii)], [len(radii)], [balanced]), strict=True))
        radii = [*radii, 0, 0]
    lanes = [
        _lane(task, seed, gamma, i == balanced)
        for seed, task in enumerate(tasks)
        for i, gamma in enumerate(radii)
    ]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *lanes)
    params = jax.device_get(_train(steps, method == "group ball", ball, stacked).check().params)

    def result(name: str, seed: int) -> list[float]:
        candidates = [[leaf[seed * len(radii) + i] for leaf in params] for i in choices[name]]
        chosen, scores = _judge(tasks[seed], candidates, name == "temperature scaling")
        return [*scores, radii[choices[name][chosen]]]

    return {name: np.array([result(name, seed) for seed in range(len(tasks))]) for name in choices}


def study(
    name: str, seeds: int = 5, steps: int = 1500, balls: Iterable[str] = _BALLS
) -> dict[str, np.ndarray]:
    """For each method, a row a seed: its `SCORES`, and then its radius."""
    tasks = [TASKS[name](seed) for seed in range(seeds)]
    with ThreadPoolExecutor() as threads:  # Most of the time is compilation, which then overlaps.
        found = ChainMap(*threads.map(functools.partial(_method, tasks, steps), balls))
    return {method: found[method] for method in (*_BASELINES, *balls)}


def worth(quick: bool) -> Iterator[Record]:
    """Each score's mean and standard deviation over the seeds, and the median radius."""
    for name in list(TASKS)[: 1 if quick else None]:
        size = len(TASKS[name](0).training.labels)
        found = study(name, 2, 200, ["group ball", "KL"]) if quick else study(name)
        for method, table in found.items():
            extra: dict[str, float] = {}
            for score, values in zip(SCORES, table.T[:-1], strict=True):
                extra |= {score: values.mean(), f"{score} sd": values.std(ddof=1)}
            yield Record(name, method, size, extra={**extra, "gamma": np.median(table[:, -1])})
