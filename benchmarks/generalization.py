"""The Gibbs gap, the bounds and the matching of rows."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from jax import Array
from scipy import special

import wcgibbs as wg
from benchmarks.harness import Record, jitted, once, race, scratch_bytes
from benchmarks.problems import relative_error

_LAM = 0.1


def _blocked_numpy(counts: np.ndarray, source: np.ndarray, table: np.ndarray) -> list[float]:
    """The gap, I and L under a uniform prior, in two passes over blocks of the given types."""
    n = counts[0].sum()
    chances = np.exp(
        special.gammaln(n + 1) - special.gammaln(counts + 1).sum(1) + counts @ np.log(source)
    )

    def blocks() -> Iterator[tuple[np.ndarray, ...]]:
        for start in range(0, len(counts), 1024):
            risks = counts[start : start + 1024] @ table.T / n
            log_posteriors = special.log_softmax(-risks / _LAM, 1)
            yield chances[start : start + 1024], risks, log_posteriors, np.exp(log_posteriors)

    law = sum(weights @ posteriors for weights, _, _, posteriors in blocks())
    totals = np.zeros(3)
    for weights, risks, log_posteriors, posteriors in blocks():
        ratios = log_posteriors - np.log(law)
        gaps = (posteriors * (table @ source - risks)).sum(1)
        totals += np.stack([gaps, (posteriors * ratios).sum(1), -ratios @ law]) @ weights
    return totals.tolist()


def gibbs(quick: bool) -> Iterator[Record]:
    n, symbols = 5 if quick else 20, 8
    rng = np.random.default_rng(0)
    table, source = rng.random((256, symbols)), rng.dirichlet(np.full(symbols, 5))
    bars = np.array(list(itertools.combinations(range(n + symbols - 1), symbols - 1)))
    counts = np.diff(bars, prepend=-1, append=n + symbols - 1) - 1

    def triple(source: Array, table: Array) -> list[Array]:
        prior, data = wg.Measure.empirical(table), wg.Measure.empirical(source, source)
        found = wg.gibbs_gap(prior, data, table, n, _LAM)
        return [found.gap, found.mutual_information, found.lautum_information]

    narrow = jitted(triple, source.astype(np.float32), table.astype(np.float32))
    with jax.enable_x64():
        wide, scratch = jitted(triple, source, table), scratch_bytes(triple, source, table)
    calls = {
        "float64": jax.enable_x64(True)(wide),
        "float32": narrow,
        "blocked NumPy, float64": partial(_blocked_numpy, counts, source, table),
    }
    timed = race(calls, quick)
    seconds, expected = timed.pop("blocked NumPy, float64")
    for (method, (own, found)), tolerance in zip(timed.items(), (1e-10, 1e-4), strict=True):
        extra = {"scratch MB": scratch / 1e6} if method == "float64" else {}
        yield Record(
            "256 models",
            method,
            len(counts),
            own,
            relative_error(found, expected),
            tolerance,
            extra=extra,
        )
    yield Record("256 models", "blocked NumPy, float64", len(counts), seconds)


def bounds(quick: bool) -> Iterator[Record]:
    """Five bounds in both forms, for the mean of two Gaussian samples weighted 0.3 and 0.7."""
    size, shares = 200 if quick else 1600, np.array([0.3, 0.7])
    grid = np.linspace(-7, 7, size)
    a, w, z = shares[:, None, None], grid[:, None], grid
    table = special.log_softmax(-(((w - a * z) / (1 - a)) ** 2 + z**2) / 2, (1, 2))
    joint = wg.Joint(grid, grid, table)
    kinds = [
        wg.bounds.kl,
        wg.bounds.lautum,
        wg.bounds.jensen_shannon,
        wg.bounds.total_variation,
        wg.bounds.wasserstein,
    ]

    def every(joint: wg.Joint) -> list[Array]:
        return [bound(joint, 1.0, individual=form) for form in (True, False) for bound in kinds]

    seconds, found = race({"bounds": jitted(every, joint)}, quick)["bounds"]
    ismi = np.sqrt(-np.log1p(-(shares**2) / (shares @ shares))).mean()
    yield Record(
        f"2 x {size} x {size}",
        "ten bounds",
        size,
        seconds,
        relative_error(found[0], ismi),
        1e-3,
        joint.log_weights.nbytes,
    )


def reports(quick: bool) -> Iterator[Record]:
    """First calls, compilation included."""
    rng = np.random.default_rng(0)
    size = 600 if quick else 60_000
    distinct = rng.random((size // 2, 784), np.float32)
    seconds, found = once(partial(wg.type_of, np.tile(distinct, (2, 1))))
    error = relative_error(found.effective_size, size // 2)
    yield Record("784 features", "type_of", size, seconds, error, 1e-5)

    size = 10**4 if quick else 10**6
    errors = rng.random(size) < 0.15
    by = {
        "site": rng.choice(np.array(["a", "b", "c"], object), size),
        "band": rng.integers(0, 8, size),
    }
    seconds, report = once(partial(wg.audit, errors, limit=0.25, by=by))
    rate = errors.mean()
    expected = 0.25 * math.log(0.25 / rate) + 0.75 * math.log(0.75 / (1 - rate))
    yield Record(
        "2 columns", "audit", size, seconds, relative_error(report.breaking_gamma, expected), 1e-4
    )
