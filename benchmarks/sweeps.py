"""Sweeps over gamma and over models."""

from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

import wcgibbs as wg
from benchmarks import peers
from benchmarks.harness import Record, jitted, race
from benchmarks.machine import version
from benchmarks.problems import SHAPES, exact, losses_of, relative_error
from benchmarks.single import GAMMA


def _curve(losses: Array, gammas: Array) -> Array:
    return wg.risk_curve(wg.Measure.empirical(losses), losses, gammas).risk


def _one_by_one(losses: Array, gammas: Array) -> Array:
    return jax.lax.map(lambda gamma: peers.optimistix_risk(losses, gamma), gammas)


def over_gamma(quick: bool) -> Iterator[Record]:
    gammas = np.geomspace(1e-3, 10, 256, dtype=np.float32)
    for shape in SHAPES:
        losses = losses_of(shape, 10**4 if quick else 10**6)
        calls = {
            "vmap": jitted(jax.vmap(wg.worst_case_risk, (None, 0)), losses, gammas),
            "risk_curve": jitted(_curve, losses, gammas),
            "one solve": jitted(wg.worst_case_risk, losses, GAMMA),
        }
        if version("optimistix") and shape == "logistic":
            calls["optimistix"] = jitted(_one_by_one, losses, gammas)
        expected = [exact(losses, gamma)[0] for gamma in gammas[::17]]
        for method, (seconds, risks) in race(calls, quick).items():
            record = Record(shape, method, len(losses), seconds)
            if method != "one solve":
                record.error = relative_error(risks[::17], expected)
            if method in ("vmap", "risk_curve"):
                record.tolerance, record.bytes_read = 1e-4, losses.nbytes
            yield record


def over_models(quick: bool) -> Iterator[Record]:
    models = 64 if quick else 4096
    losses = losses_of("logistic", models * 512).reshape(models, 512)
    hard, broken = losses.copy(), losses.copy()
    # Most of this lane ties with its maximum to twelve digits, so its root lies past a plateau.
    hard[1] = -np.where(np.arange(512) % 4, np.geomspace(1e-12, 1e-10, 512), 1)
    broken[1, 0] = np.nan
    each = jax.vmap(wg.worst_case_risk, (0, None))
    calls = {
        "vmap": jitted(each, losses, GAMMA),
        "vmap, one hard lane": jitted(each, hard, GAMMA),
        "vmap, one NaN lane": jitted(each, broken, GAMMA),
    }
    if version("optimistix"):
        calls["optimistix"] = jitted(jax.vmap(peers.optimistix_risk, (0, None)), losses, GAMMA)
    expected = [exact(row, GAMMA)[0] for row in losses[::16]]
    for method, (seconds, risks) in race(calls, quick).items():
        tolerance = None if method == "optimistix" else 1e-5
        error = relative_error(risks[::16], expected)
        yield Record(f"{models} models", method, 512, seconds, error, tolerance, losses.nbytes)
