"""What robust training is worth: the balls beside plain baselines, on `shifts.py`'s tasks.

Every method trains a task's model for as long. For each seed, a ball's radius is the one with
the least worst-group error on the validation rows. Test rows are used only for the scores.
"""

import functools
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from scipy import optimize

import wcgibbs as wg
from benchmarks.harness import Record
from benchmarks.shifts import GROUPS, TASKS, Examples, Task

_WIDTH, _BATCH, _RATE, _DECAY = 32, 64, 0.01, 0.1
_ROWS, _FEATURES = 2400, 128  # The most that any task for the network has.
SCORES = "worst-group error", "mean error", "worst-group log-loss", "mean log-loss"


class Method(NamedTuple):
    shifts: str  # What may shift: "rows", "groups" or "features".
    radii: Sequence[float] = (0,)
    balanced: str | None = None  # The field of `Examples` whose values get equal total weights.
    ball: type[wg.balls.Ball] = wg.balls.KL


_RADII = 0.03, 0.1, 0.3, 1, 3
METHODS = {
    "plain": Method("rows"),
    "temperature scaling": Method("rows"),
    "label balancing": Method("rows", balanced="labels"),
    "group reweighting": Method("rows", balanced="groups"),
    "group ball": Method("groups", _RADII),
    "shift_in": Method("features", _RADII),
    "shift_in, labels balanced": Method("features", _RADII, "labels"),
    "CVaR": Method("rows", tuple(-np.log([0.9, 0.7, 0.4, 0.1, 0.03])), ball=wg.balls.CVaR),
    "chi-square": Method("rows", (0.03, 0.2, 1, 5, 25), ball=wg.balls.ChiSquare),
    "KL": Method("rows", (0.01, 0.1, 0.3, 1, 3)),
}


def _logits(layers: list[Any], features: Any) -> Any:
    """Of JAX or NumPy arrays, with or without the features' padding."""
    outputs = features @ layers[0][: features.shape[-1]] + layers[1]
    return outputs if len(layers) == 2 else (outputs * (outputs > 0)) @ layers[2] + layers[3]


def _log_loss(layers: list[Array], point: tuple[Array, Array]) -> Array:
    return optax.sigmoid_binary_cross_entropy(_logits(layers, point[0]), point[1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train(steps: int, shifts: str, ball: wg.balls.Ball, lanes: list[Any]) -> wg.train.Fit:
    optimizer = optax.adamw(optax.cosine_decay_schedule(_RATE, steps), weight_decay=_DECAY)

    def run(layers: list[Array], rows: Examples, weights: Array, gamma: Array, seed: Array) -> Any:
        options: dict[str, Any] = {"steps": steps, "batch_size": _BATCH, "weights": weights}
        options |= {"gamma": gamma, "ball": ball, "key": jax.random.key(seed)}
        if shifts == "groups":
            options |= {"groups": rows.groups, "num_groups": GROUPS}
        if shifts == "features":
            options["shift_in"] = rows.features
        return wg.train.fit(_log_loss, layers, rows[:2], optimizer, **options)

    return jax.vmap(run)(*lanes)


def _lane(task: Task, seed: int, gamma: float, balanced: str | None) -> list[Any]:
    """One run's arguments. A network's are padded, so that its tasks share their compilations."""
    rng, (features, labels, groups) = np.random.default_rng(seed), task.training
    size, weights = features.shape[1], np.ones(len(labels))
    if balanced:
        codes = getattr(task.training, balanced).astype(int)
        weights = 1 / np.bincount(codes)[codes]
    if task.linear:
        return [[np.zeros(size), np.zeros(())], task.training, weights, float(gamma), seed]
    inner = _padded(rng.normal(0, size**-0.5, (size, _WIDTH)), _FEATURES, _WIDTH)
    layers = [inner, np.zeros(_WIDTH), rng.normal(0, _WIDTH**-0.5, _WIDTH), np.zeros(())]
    rows = Examples(
        _padded(features, _ROWS, _FEATURES), _padded(labels, _ROWS), _padded(groups, _ROWS)
    )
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


def _together(tasks: list[Task], steps: int, names: list[str]) -> dict[str, np.ndarray]:
    """The results of methods that differ only in radii and weights, as lanes of one `vmap`."""
    settings = [(gamma, METHODS[name].balanced) for name in names for gamma in METHODS[name].radii]
    settings, first = list(dict.fromkeys(settings)), METHODS[names[0]]
    lanes = [_lane(task, seed, *setting) for seed, task in enumerate(tasks) for setting in settings]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *lanes)
    found = jax.device_get(_train(steps, first.shifts, first.ball(), stacked).check())

    def result(name: str, seed: int) -> list[float]:
        _, radii, balanced, _ = METHODS[name]
        own = [seed * len(settings) + settings.index((gamma, balanced)) for gamma in radii]
        candidates = [[leaf[lane] for leaf in found.params] for lane in own]
        chosen, scores = _judge(tasks[seed], candidates, name == "temperature scaling")
        return [*scores, radii[chosen], found.collapsed[own[chosen]]]

    return {name: np.array([result(name, seed) for seed in range(len(tasks))]) for name in names}


def study(
    name: str, seeds: int = 5, steps: int = 1500, methods: Collection[str] = METHODS
) -> dict[str, np.ndarray]:
    """For each method, a row a seed: its `SCORES`, its radius, and whether it collapsed."""
    tasks, programs = [TASKS[name](seed) for seed in range(seeds)], defaultdict(list)
    for method in methods:
        programs[METHODS[method].shifts, METHODS[method].ball].append(method)
    with ThreadPoolExecutor() as threads:  # Most of the time is compilation, which then overlaps.
        run = functools.partial(_together, tasks, steps)
        found = ChainMap(*threads.map(run, programs.values()))
    return {method: found[method] for method in methods}


def worth(quick: bool) -> Iterator[Record]:
    """Each score's mean and standard deviation over the seeds, and the median radius."""
    for name in list(TASKS)[: 1 if quick else None]:
        size = len(TASKS[name](0).training.labels)
        found = study(name, 2, 200, ["group ball", "shift_in"]) if quick else study(name)
        for method, table in found.items():
            extra: dict[str, float] = {}
            for score, values in zip(SCORES, table.T[:-2], strict=True):
                extra |= {score: values.mean(), f"{score} sd": values.std(ddof=1)}
            extra |= {"gamma": np.median(table[:, -2]), "collapsed": table[:, -1].sum()}
            yield Record(name, method, size, extra=extra)
