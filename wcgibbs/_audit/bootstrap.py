"""A worst-case curve with its intervals, by a bootstrap whose solves do not grow with the rows.

A replicate redraws the blocks of `Units`, and is solved on the means of strata of the losses.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wcgibbs._audit import programs
from wcgibbs._audit.curves import AuditCurve
from wcgibbs._audit.intervals import Noise, percentile_margins, rate_interval, two_outcomes
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.strata import strata
from wcgibbs._audit.units import Units
from wcgibbs._core.status import Status
from wcgibbs.balls import KL

REPLICATES = 400


class Estimate(NamedTuple):
    curve: AuditCurve
    noise: Noise
    exact: bool  # Whether the intervals come from a count of errors, and not from the replicates.


def draw_counts(units: Units, generator: np.random.Generator) -> np.ndarray:
    """How often each replicate holds each block."""
    even = np.full(units.blocks, 1 / units.blocks)
    return generator.multinomial(units.blocks, even, REPLICATES).astype(float)


def estimate(
    sample: Sample,
    gammas: np.ndarray,
    units: Units,
    counts: np.ndarray,
    tick: Callable[[], object],
    paired: bool = False,
) -> Estimate:
    """The curve and its noise. Models are `paired` by sharing `units` and `counts`."""
    ends = _from_error_count(sample, gammas, units)
    exact = ends is not None
    counts = counts[:0] if exact and not paired else counts
    replicate = (_linearised if programs.is_by_row(sample.ball) else _resolved)(
        sample, units, counts
    )
    found = []
    for gamma in gammas:
        worst = sample.worst_case(gamma)
        found.append((*worst[:3], sample.effective_rows(worst), *replicate(gamma)))
        tick()
    risk, beta, status, effective, *noise = map(np.array, zip(*found, strict=True))
    if (status == Status.INFEASIBLE).all():
        least = sample.breaking_gamma(-np.inf)
        remedy = f"use gammas above {least:.4g}" if least < np.inf else "no shift meets its targets"
        raise ValueError(f"ball is empty at every one of gammas: {remedy}")
    risk, beta = sample.as_loss(risk), sample.scale * beta
    noise = Noise(*(sample.scale * x.T for x in noise))
    if ends is None:
        ends = risk + percentile_margins(noise, units)
        ends[0] = np.maximum(ends[0], sample.as_loss(sample.values.min()))
    low, high = np.where(np.isnan(risk), np.nan, ends)
    return Estimate(AuditCurve(gammas, risk, beta, status, low, high, effective), noise, exact)  # type: ignore[arg-type]


Replicate = Callable[[float], Noise]


def _resolved(sample: Sample, units: Units, counts: np.ndarray) -> Replicate:
    starts = strata(len(sample.values), programs.SMALL)
    size = len(starts)
    masses = np.add.reduceat(sample.masses, starts)
    means = np.add.reduceat(sample.masses * sample.values, starts) / masses
    stratum_of = np.repeat(np.arange(size), np.diff(starts, append=len(sample.values)))
    cells = stratum_of[sample.atom_of] + units.block_of.astype(np.intp) * size
    table = np.bincount(cells, sample.shares, units.blocks * size).reshape(-1, size)
    weightings = np.vstack([masses, counts @ table])

    def at(gamma: float) -> Noise:
        solved = programs.solve_lanes(
            sample.ball, means, weightings, np.full(len(weightings), gamma)
        )
        # The risk is the mean of a function of the loss, whose slope is the worst case's density.
        worst = np.exp(solved.log_weights[0] - solved.log_weights[0].max())
        density = worst / worst.sum() / masses
        level = np.append(0, np.cumsum(np.diff(means) * np.sqrt(density[1:] * density[:-1])))
        # The first weighting is the data itself, so what the strata lose cancels.
        return Noise(solved.risk[1:] - solved.risk[0], table @ (level - masses @ level), level[-1])

    return at


def _linearised(sample: Sample, units: Units, counts: np.ndarray) -> Replicate:
    """Where rows cannot be pooled, a replicate moves the risk by its blocks' influence."""
    mass = counts @ units.totals(sample.shares)

    def at(gamma: float) -> Noise:
        by_row = programs.influence(sample.ball, sample.values, sample.masses, gamma)
        influence = units.totals(by_row)
        return Noise(counts @ influence / mass, influence, np.ptp(by_row / sample.masses))

    return at


def _from_error_count(sample: Sample, gammas: np.ndarray, units: Units) -> np.ndarray | None:
    """For a loss of two values, the worst cases at the ends of the error rate's own interval.

    The risk rises with the rate and depends on nothing else, so these cover whenever that does.
    """
    ball, outcomes = sample.ball, two_outcomes(sample.as_loss(sample.values))
    if outcomes is None or (programs.is_by_row(ball) and np.ptp(sample.values)):
        return None
    ball = KL() if programs.is_by_row(ball) else ball  # Which holds every such ball.
    errors = (sample.as_loss(sample.values) == outcomes[1])[sample.atom_of]
    rates = np.repeat(rate_interval(errors, sample.shares, units), len(gammas))
    masses = np.stack([1 - rates, rates], 1)
    risks = programs.solve_lanes(ball, np.array([0.0, 1.0]), masses, np.tile(gammas, 2)).risk
    return outcomes[0] + np.ptp(outcomes) * risks.reshape(2, -1)
