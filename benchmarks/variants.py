"""What a small radius, a gradient, weights, a `Measure` and groups cost, beside a plain solve."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import wcgibbs as wg
from benchmarks.harness import Record, jitted, race
from benchmarks.problems import exact, losses_of, relative_error
from benchmarks.single import GAMMA


def _weighted(losses: Array, weights: Array) -> Array:
    return wg.worst_case_risk(losses, GAMMA, weights=weights)


def _of_measure(reference: wg.Measure) -> Array:
    return wg.worst_case(reference, reference.points, GAMMA).risk


def _gradient_in_place(losses: np.ndarray) -> Callable[[], tuple[Array, Array]]:
    """Each gradient overwrites the last, so that no call maps fresh memory."""
    placed, last = jnp.asarray(losses), [jnp.zeros_like(losses)]

    @jax.jit(donate_argnums=2, keep_unused=True)
    def overwriting(losses: Array, gamma: float, _: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(wg.worst_case_risk)(losses, gamma)

    def call() -> tuple[Array, Array]:
        value, last[0] = overwriting(placed, GAMMA, last[0])
        return value, last[0]

    return call


def beside_plain(quick: bool) -> Iterator[Record]:
    rng = np.random.default_rng(1)
    for size in (10**4,) if quick else (10**6, 10**7):
        losses, weights = losses_of("logistic", size), rng.random(size, np.float32)
        (risk, worst), weighted = exact(losses, GAMMA), exact(losses, GAMMA, weights)[0]
        cases = {
            "value": (jitted(wg.worst_case_risk, losses, GAMMA), risk),
            "gamma 0.01": (jitted(wg.worst_case_risk, losses, 0.01), exact(losses, 0.01)[0]),
            "value and gradient": (
                jitted(jax.value_and_grad(wg.worst_case_risk), losses, GAMMA),
                worst,
            ),
            "the same gradient, in place": (_gradient_in_place(losses), worst),
            "weights=": (jitted(_weighted, losses, weights), weighted),
            "Measure, equal weights": (jitted(_of_measure, wg.Measure.empirical(losses)), risk),
            "Measure, weighted": (
                jitted(_of_measure, wg.Measure.empirical(losses, weights)),
                weighted,
            ),
        }
        for count in (4, 10_000):
            groups = rng.integers(0, count, size, np.int32) * (losses > 0.1)
            sizes = np.bincount(groups)
            means = np.bincount(groups, losses)[sizes > 0] / sizes[sizes > 0]
            call = jitted(partial(wg.group_worst_case_risk, num_groups=count), losses, groups, 0.1)
            cases[f"{count:,} groups"] = call, exact(means, 0.1, sizes[sizes > 0])[0]
        calls = {method: call for method, (call, _) in cases.items()}
        # The least that a gradient can add: writing a new array as long as the losses.
        timed = race({**calls, "a copy": jitted(jnp.negative, losses)}, quick)
        copying, _ = timed.pop("a copy")
        for method, (seconds, _) in timed.items():
            found = calls[method]()  # An earlier result may have been overwritten.
            found, tolerance = (found[1], 1e-3) if "gradient" in method else (found, 1e-5)
            yield Record(
                "logistic",
                method,
                size,
                seconds,
                relative_error(found, cases[method][1]),
                tolerance,
            )
        yield Record("logistic", "a copy", size, copying)
