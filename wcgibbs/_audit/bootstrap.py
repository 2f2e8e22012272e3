"""Estimates a worst-case curve, with 95% intervals from a bootstrap or from a count of errors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wcgibbs._audit.findings import AuditCurve
from wcgibbs._audit.intervals import Noise, percentile_margins, rate_interval, two_outcomes
from wcgibbs._audit.metric_intervals import ends_from_counts, unseen_risk
from wcgibbs._audit.metric_sample import MetricSample
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.solver import SMALL, Solver
from wcgibbs._audit.units import Units
from wcgibbs._core.status import Status
from wcgibbs.balls import KL

_REPLICATES = 400


class Estimate(NamedTuple):
    """One model's curve. The `noise` is all zero if the bootstrap was not needed."""

    curve: AuditCurve
    noise: Noise
    exact: bool  # Whether the intervals come from a count of errors, and not from the bootstrap.
    effective_counted: np.ndarray  # The effective rows, among those that the metric rests on.


def draw_counts(units: Units, generator: np.random.Generator) -> np.ndarray:
    """How many copies of each bundle of rows are in each bootstrap replicate."""
    even = np.full(units.bundles, 1 / units.bundles)
    return generator.multinomial(units.bundles, even, _REPLICATES).astype(float)


def estimate(
    sample: Sample,
    gammas: np.ndarray,
    units: Units,
    counts: np.ndarray,
    tick: Callable[[], object],
    paired: bool = False,
) -> Estimate:
    """Estimates the curve, and calls `tick` after each radius.

    Pass `paired` if the noise is needed for a comparison with another model on the same `counts`.
    """
    if isinstance(sample, MetricSample):
        ends = ends_from_counts(sample, gammas, units)
    else:
        ends = _ends_from_error_count(sample, gammas, units)
    exact = ends is not None
    resample = None if exact and not paired else _noise(sample, units, counts)
    found = []
    for gamma in gammas:
        worst = sample.worst_case(gamma)
        parts = resample(gamma) if resample else (0, 0, 0)
        sizes = sample.effective_rows(worst), sample.effective_counted(worst)
        found.append((worst.risk, worst.beta, worst.status, *sizes, *parts))
        tick()
    risk, beta, status, effective, counted, *noises = map(np.array, zip(*found, strict=True))
    if (status == Status.INFEASIBLE).all():
        least = sample.least_feasible_gamma()
        remedy = f"use gammas above {least:.4g}" if least < np.inf else "no shift meets its targets"
        raise ValueError(f"ball is empty at every one of gammas: {remedy}")
    noise = Noise(*(sample.scale * x.T for x in noises))
    if ends is None:
        ends = risk + percentile_margins(noise, units)
        ends[0] = np.maximum(ends[0], sample.range[0])
        if isinstance(sample, MetricSample):
            # A worst case is no better than the rows as they are, however noisy its linearisation.
            least = _interval_of_all_rows(sample, units)[0]
            ends[0] = np.where((risk == np.inf) | (gammas > 0) & (ends[0] < least), least, ends[0])
            ends[1] = np.clip(ends[1], unseen_risk(sample, gammas, units), sample.range[1])
    low, high = np.where(
        np.isnan(risk), np.nan, [np.minimum(ends[0], risk), np.maximum(ends[1], risk)]
    )
    curve = AuditCurve(gammas, risk, beta, status, low, high, effective)  # type: ignore[arg-type]
    return Estimate(curve, noise, exact, counted)


def interval_at(
    sample: Sample, gamma: float, units: Units, counts: np.ndarray
) -> tuple[float, float]:
    """The 95% interval at one more radius. Where the ball is empty, it is that with no shift."""
    if sample.ball._per_row and (not gamma or np.isnan(sample.worst_case(gamma).risk)):
        return _interval_of_all_rows(sample, units)
    curve = estimate(sample, np.array([gamma]), units, counts, lambda: None).curve
    return float(curve.low[0]), float(curve.high[0])


def _interval_of_all_rows(sample: Sample, units: Units) -> tuple[float, float]:
    _, low, high = sample.interval(np.ones(len(sample.shares), bool), sample.shares, units)
    return low, high


def _noise(sample: Sample, units: Units, counts: np.ndarray) -> Callable[[float], Noise]:
    """Returns a function from a radius to the noise there, in the sample's values."""
    if not isinstance(sample, MetricSample):
        noise = _first_order_noise if sample.ball._per_row else _bootstrap_noise
        return noise(sample, units, counts)

    def at(gamma: float) -> Noise:
        if (linear := sample.linearised(gamma)) is None:  # The risk is not finite.
            return Noise(np.zeros(len(counts)), np.zeros(units.bundles), np.zeros(()))
        found = _noise(linear, units, counts)(gamma)
        return Noise(*(x * (linear.scale / sample.scale) for x in found))

    return at


def _bootstrap_noise(sample: Sample, units: Units, counts: np.ndarray) -> Callable[[float], Noise]:
    """Returns a function that solves every replicate at a radius.

    The sorted losses are first cut into a few strata, and each stratum is replaced by its mean, so
    that the cost of a replicate does not grow with the number of rows.
    """
    starts = _strata(len(sample.values))
    size = len(starts)
    masses = np.add.reduceat(sample.masses, starts)
    divisors = np.where(masses > 0, masses, 1)  # An unseen atom is a stratum with no mass.
    means = np.add.reduceat(sample.masses * sample.values, starts) / divisors
    means[-1] = sample.values[-1]
    stratum_of = np.repeat(np.arange(size), np.diff(starts, append=len(sample.values)))
    cells = units.bundle_of.astype(np.intp) * size + stratum_of[sample.atom_of]
    by_bundle = np.bincount(cells, sample.shares, units.bundles * size).reshape(-1, size)
    solver, replicates = Solver(sample.ball, means, masses), counts @ by_bundle

    def at(gamma: float) -> Noise:
        # Replicates are compared with the data's own strata, which cancels the error of pooling.
        deviations = solver.risks(replicates, gamma) - solver.worst_case(gamma).risk
        slopes = solver.gradient(gamma) / divisors
        return Noise(deviations, by_bundle @ slopes, np.ptp(slopes))

    return at


def _first_order_noise(
    sample: Sample, units: Units, counts: np.ndarray
) -> Callable[[float], Noise]:
    """`_bootstrap_noise` for a ball whose rows cannot be pooled. Each replicate is linearised."""
    replicate_masses = counts @ units.totals(sample.shares)

    def at(gamma: float) -> Noise:
        slopes = sample.solver.gradient(gamma) / sample.masses
        by_bundle = units.totals(sample.shares * slopes[sample.atom_of])
        deviations = counts @ by_bundle / replicate_masses
        return Noise(deviations, by_bundle, np.ptp(slopes))

    return at


def _strata(size: int) -> np.ndarray:
    """The rank at which each stratum starts. Extreme losses matter most, so they stand alone."""
    if size <= SMALL:
        return np.arange(size)
    steps = np.arange(1, SMALL // 2)
    ranks = steps + np.geomspace(1, (size + 1) // 2 - len(steps), len(steps)).astype(int) - 1
    return np.unique(np.concatenate([[0], ranks, size - ranks]))


def _ends_from_error_count(sample: Sample, gammas: np.ndarray, units: Units) -> np.ndarray | None:
    """The ends of the intervals for a loss with only two values, or None for any other loss.

    The worst-case risk then depends only on the error rate, and rises with it. So the worst cases
    at the two ends of the rate's interval hold the truth whenever that interval does.
    """
    ball, losses = sample.ball, sample.as_loss(sample.values)
    if (outcomes := two_outcomes(losses)) is None:
        return None
    if ball._per_row:  # Its risk also depends on which rows the errors are in.
        if np.ptp(losses) or not ball._is_tilt:
            return None
        ball = KL()  # All the losses are equal, so use the KL ball, which contains this one.
    rates = np.array(rate_interval((losses == outcomes[1])[sample.atom_of], sample.shares, units))
    weightings = np.stack([1 - rates, rates], 1)
    solver = Solver(ball, np.array([0.0, 1.0]), weightings[0])
    risks = np.stack([solver.risks(weightings, gamma) for gamma in gammas], 1)
    return outcomes[0] + np.ptp(outcomes) * risks
