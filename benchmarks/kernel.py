"""The work that the native kernel is built for, in units of one jitted `jnp.exp(x).sum()`.

The unit is timed first in each case, on the same data, with the weights if there are any. Each case
also times the JAX solver, through `jax.export`, which never uses the kernel.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import wcgibbs as wg
from benchmarks.harness import Record, jitted, race
from benchmarks.problems import exact, losses_of, relative_error
from benchmarks.single import GAMMA


def _unit(losses: Array, weights: Array | None = None) -> Array:
    return jnp.exp(losses).sum() if weights is None else (jnp.exp(losses) * weights).sum()


def units(*arrays: np.ndarray) -> dict[str, Callable[[], Array]]:
    """The unit; and for a table, the same on a flat copy, which XLA sums faster than short rows."""
    flat = {"unit, flattened": jitted(_unit, *map(np.ravel, arrays))} if arrays[0].ndim > 1 else {}
    return {"unit": jitted(_unit, *arrays)} | flat


def _case(
    name: str,
    unit: tuple[np.ndarray, ...],
    function: Callable[..., Array],
    arguments: tuple[Any, ...],
    error: Callable[[Array], float],
    tolerance: float,
    quick: bool,
) -> Iterator[Record]:
    calls = units(*unit) | {"wcgibbs": jitted(function, *arguments)}
    if not quick:
        exported = jax.export.export(jax.jit(function))(*arguments)
        calls["wcgibbs, JAX solver"] = jitted(exported.call, *arguments)
    for method, (seconds, found) in race(calls, quick).items():
        checked = (None, None) if method.startswith("unit") else (error(found), tolerance)
        yield Record(name, method, unit[0].size, seconds, *checked)


def _long_lanes(quick: bool) -> Iterator[Record]:
    losses = losses_of("logistic", 2 * 10**5 if quick else 10**7)
    weights = np.random.default_rng(1).random(len(losses), np.float32)
    error = partial(relative_error, expected=exact(losses, GAMMA)[0])
    yield from _case("one lane", (losses,), wg.worst_case_risk, (losses, GAMMA), error, 1e-5, quick)

    def of_measure(reference: wg.Measure) -> Array:
        return wg.worst_case(reference, reference.points, GAMMA).risk

    error = partial(relative_error, expected=exact(losses, GAMMA, weights)[0])
    arguments = (wg.Measure.empirical(losses, weights),)
    yield from _case("a Measure", (losses, weights), of_measure, arguments, error, 1e-5, quick)


def _many_lanes(lanes: int, size: int, weighted: bool, quick: bool) -> Iterator[Record]:
    losses = losses_of("logistic", lanes * size).reshape(lanes, size)
    weights = np.random.default_rng(1).random(losses.shape, np.float32)
    arrays = (losses, weights) if weighted else (losses,)
    step = lanes // 64
    expected = [
        exact(x[0], GAMMA, *x[1:])[0] for x in zip(*(x[::step] for x in arrays), strict=True)
    ]

    def risks(losses: Array, weights: Array | None = None) -> Array:
        return wg.worst_case_risk(losses, GAMMA, weights=weights, axis=1)

    def error(found: Array) -> float:
        return relative_error(found[::step], expected)

    yield from _case(f"lanes of {size}", arrays, risks, arrays, error, 1e-5, quick)


def _sweeps(quick: bool) -> Iterator[Record]:
    losses = losses_of("logistic", 3 * 10**4 if quick else 10**6)
    gammas = np.geomspace(1e-3, 10, 256, dtype=np.float32)
    risks, weights = zip(*(exact(losses, gamma) for gamma in gammas[::17]), strict=True)
    checked = np.float32(np.arange(256) % 17 == 0)

    def by_curve(losses: Array, gammas: Array) -> Array:
        return wg.risk_curve(wg.Measure.empirical(losses), losses, gammas).risk

    def error(found: Array) -> float:
        return relative_error(found[::17], risks)

    by_vmap = jax.vmap(wg.worst_case_risk, (None, 0))
    yield from _case("256 radii", (losses,), by_vmap, (losses, gammas), error, 1e-4, quick)
    # Only the radii with a reference answer count in the sum, but the program cannot know that.
    arguments, of_sum = (losses, gammas, checked), partial(relative_error, expected=sum(weights))
    for name, sweep in ("risk_curve", by_curve), ("vmap", by_vmap):
        gradient = jax.grad(lambda x, gammas, counts, sweep=sweep: sweep(x, gammas) @ counts)
        yield from _case(f"grad of {name}", (losses,), gradient, arguments, of_sum, 1e-3, quick)


def against_one_pass(quick: bool) -> Iterator[Record]:
    yield from _long_lanes(quick)
    for lanes, size, weighted in (4096, 512, False), (100_000, 8, True), (100_000, 32, True):
        yield from _many_lanes(64 if quick else lanes, size, weighted, quick)
    yield from _sweeps(quick)
