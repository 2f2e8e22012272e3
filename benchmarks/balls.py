"""The other balls: one solve beside its peers, and a sweep beside one solve."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import wcgibbs as wg
from benchmarks import peers
from benchmarks.harness import Record, jitted, race
from benchmarks.kernel import units
from benchmarks.machine import version
from benchmarks.problems import exact_power, exact_share, losses_of, relative_error

_SHARE = 0.1


class _Case(NamedTuple):
    ball: wg.balls.Ball
    gamma: float
    largest: float  # Of a sweep's radii.
    exact: Callable[[np.ndarray, float], float]
    peers: Callable[[np.ndarray, float], dict[str, Callable[[], Any]]]


def _power(ball: wg.balls.Ball, power: float, unit: float, largest: float) -> _Case:
    def others(losses: np.ndarray, gamma: float) -> dict[str, Callable[[], Any]]:
        if power == 2:
            return {"24 bisections": jitted(peers.bisected_chi_square, losses, gamma)}
        solve = partial(peers.optimistix_power_risk, power=power)
        return {"optimistix": jitted(solve, losses, gamma / unit)} if version("optimistix") else {}

    return _Case(
        ball, unit / 4, largest, lambda x, gamma: exact_power(x, gamma / unit, power), others
    )


def _quantile(
    ball: wg.balls.Ball, gamma: float, largest: float, kept: Callable[[float], float], moves: bool
) -> _Case:
    def exact(losses: np.ndarray, gamma: float) -> float:
        mean = exact_share(losses, kept(gamma))
        return mean + moves * gamma * (float(losses.max()) - mean)

    def others(losses: np.ndarray, gamma: float) -> dict[str, Callable[[], Any]]:
        count = round(_SHARE * len(losses))
        by_top_k, by_partition = peers.TOTAL_VARIATION if moves else peers.CVAR
        return {
            "lax.top_k": jitted(partial(by_top_k, count=count), losses),
            "np.partition": partial(by_partition, losses, count),
        }

    return _Case(ball, gamma, largest, exact, others)


CASES = {
    "ChiSquare": _power(wg.balls.ChiSquare(), 2, 2, 100),
    "CressieRead(1.5)": _power(wg.balls.CressieRead(1.5), 1.5, 1, 10),
    "CressieRead(3)": _power(wg.balls.CressieRead(3), 3, 1, 100),
    "ReverseKL": _power(wg.balls.ReverseKL(), 0, 1, 3),
    "Hellinger": _power(wg.balls.Hellinger(), 0.5, 0.25, 0.9),
    "CVaR": _quantile(wg.balls.CVaR(), -np.log(_SHARE), 10, lambda gamma: np.exp(-gamma), False),
    "TotalVariation": _quantile(
        wg.balls.TotalVariation(), _SHARE, 0.9, lambda gamma: 1 - gamma, True
    ),
}


def solves_and_sweeps(quick: bool) -> Iterator[Record]:
    for name, case in CASES.items():
        risk = partial(wg.worst_case_risk, ball=case.ball)
        gammas = np.geomspace(1e-3, case.largest, 256, dtype=np.float32)
        losses = losses_of("logistic", 10**4 if quick else 10**6)
        calls = {"wcgibbs": jitted(risk, losses, case.gamma), **case.peers(losses, case.gamma)}
        calls["256 radii"] = jitted(jax.vmap(risk, (None, 0)), losses, gammas)
        expected = case.exact(losses, case.gamma)
        for method, (seconds, found) in race(calls, quick).items():
            record = Record(name, method, len(losses), seconds)
            if method == "optimistix":
                found, record.extra["steps"] = found[0], int(found[1])
            if method == "256 radii":
                curve = [case.exact(losses, float(gamma)) for gamma in gammas[::85]]
                record.error, record.tolerance = relative_error(found[::85], curve), 1e-4
            else:
                record.error = relative_error(found, expected)
                record.tolerance = 1e-5 if method == "wcgibbs" else None
            yield record


def short_solves(quick: bool) -> Iterator[Record]:
    """Many weighted lanes of 8, beside one pass over their data, and single short solves."""
    lanes = 64 if quick else 100_000
    losses = losses_of("logistic", 8 * lanes).reshape(lanes, 8)
    # Whole weights let the reference answer repeat each loss in place of weighting it.
    counts = np.random.default_rng(1).integers(1, 50, losses.shape)
    weights = counts.astype(np.float32)
    calls = units(losses, weights)
    for name in "ChiSquare", "TotalVariation":
        risk = partial(wg.worst_case_risk, gamma=CASES[name].gamma, axis=1, ball=CASES[name].ball)
        calls[name] = jitted(lambda x, w, risk=risk: risk(x, weights=w), losses, weights)
    for name, (seconds, found) in race(calls, quick).items():
        record = Record("lanes of 8", name, losses.size, seconds)
        if name in CASES:
            rows = map(np.repeat, losses[:64], counts)
            expected = [CASES[name].exact(row, CASES[name].gamma) for row in rows]
            record.error, record.tolerance = relative_error(found[:64], expected), 1e-5
        yield record
    if not quick:
        losses = losses_of("logistic", 1000)
        calls = {"logsumexp": jitted(jax.nn.logsumexp, losses)} | {
            name: jitted(partial(wg.worst_case_risk, ball=case.ball), losses, case.gamma)
            for name, case in CASES.items()
        }
        for name, (seconds, _) in race(calls, quick).items():
            yield Record("one solve", name, len(losses), seconds)
