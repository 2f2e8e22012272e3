"""One worst case: its time, its gradient, its compilation and its memory."""

import gc
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import wcgibbs as wg
from benchmarks import peers
from benchmarks.harness import Record, jitted, once, race, scratch_bytes
from benchmarks.machine import version
from benchmarks.problems import SHAPES, exact, losses_of, relative_error

GAMMA = 0.5
_SIZES = (100, 256, 1000, 10**4, 10**5, 10**6, 10**7)
_CVXPY_LIMIT = 1000


def solve(quick: bool) -> Iterator[Record]:
    for shape in SHAPES:
        for size in (256, 10**4) if quick else _SIZES if shape == "logistic" else (10**6,):
            losses = losses_of(shape, size)
            calls = {"wcgibbs": jitted(wg.worst_case_risk, losses, GAMMA)}
            if version("optimistix"):
                calls["optimistix"] = jitted(peers.optimistix_risk, losses, GAMMA)
            if version("skfolio"):
                calls["skfolio"] = partial(peers.skfolio_risk, losses.astype(float), GAMMA)
            if version("cvxpy") and size <= _CVXPY_LIMIT:
                calls["cvxpy"] = partial(peers.cvxpy_risk, losses.astype(float), GAMMA)
            calls["logsumexp"] = jitted(jax.nn.logsumexp, losses)
            if size == _SIZES[-1]:
                calls["wcgibbs, a tenth the size"] = jitted(
                    wg.worst_case_risk, losses[: size // 10], GAMMA
                )
            expected = exact(losses, GAMMA)[0]
            for method, (seconds, value) in race(calls, quick).items():
                record = Record(shape, method, size, seconds)
                if method in ("wcgibbs", "optimistix", "skfolio", "cvxpy"):
                    record.error = relative_error(value, expected)
                if method == "wcgibbs":
                    steps = wg.worst_case(wg.Measure.empirical(losses), losses, GAMMA).steps
                    record.tolerance, record.bytes_read, record.extra = (
                        1e-5,
                        losses.nbytes,
                        {"steps": int(steps)},
                    )
                yield record


def compilation(quick: bool) -> Iterator[Record]:
    """Tracing, lowering and compiling, from empty caches. The cases take turns, five times."""
    for size in (256,) if quick else (256, 10**6):
        losses = losses_of("logistic", size)
        cases = {"value and gradient": (jax.value_and_grad(wg.worst_case_risk), np.float32(GAMMA))}
        if version("optimistix"):
            cases["optimistix value and gradient"] = (
                jax.value_and_grad(peers.optimistix_risk),
                np.float32(GAMMA),
            )
        cases["sweep of 256 radii"] = (
            jax.vmap(wg.worst_case_risk, (None, 0)),
            np.ones(256, np.float32),
        )  # type: ignore[assignment]
        times: dict[str, list[float]] = {method: [] for method in cases}
        for _ in range(1 if quick else 5):
            for method, (function, gamma) in cases.items():
                jax.clear_caches()
                gc.collect()  # Or one case would pay for the garbage of the one before it.
                times[method].append(once(partial(scratch_bytes, function, losses, gamma))[0])
        for method, seconds in times.items():
            yield Record("compile", method, size, float(np.median(seconds)))


def memory(quick: bool) -> Iterator[Record]:
    """The compiler's own account of scratch memory, in units of the losses."""
    losses = losses_of("logistic", 10**4 if quick else 10**6)
    gammas = np.geomspace(1e-3, 10, 256, dtype=np.float32)

    def curve_total(losses: jax.Array, gammas: jax.Array) -> jax.Array:
        return wg.risk_curve(wg.Measure.empirical(losses), losses, gammas).risk.sum()

    cases = [
        ("value", wg.worst_case_risk, GAMMA),
        ("value and gradient", jax.value_and_grad(wg.worst_case_risk), GAMMA),
        ("vmap over 256 radii", jax.vmap(wg.worst_case_risk, (None, 0)), gammas),
        ("risk_curve", curve_total, gammas),
        ("gradient of risk_curve", jax.grad(curve_total), gammas),
    ]
    for method, function, gamma in cases:
        scratch = scratch_bytes(function, losses, gamma) / losses.nbytes  # type: ignore[arg-type]
        yield Record("memory", method, len(losses), extra={"scratch / losses": scratch})
