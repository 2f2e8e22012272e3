"""95% confidence intervals: from bootstrap replicates, for a weighted mean, and for a rate."""

from typing import NamedTuple

import numpy as np
import scipy  # SciPy imports `special` on first use, which keeps our own import quick.

from wcgibbs._audit.units import Units

TAIL = 0.025  # The probability that an interval misses on one side.


class Noise(NamedTuple):
    """How an estimated risk varies from sample to sample. The last axis runs over the radii.

    Attributes:
        deviations: Each bootstrap replicate's risk minus the estimate.
        influence: How far a second copy of each bundle of rows would move the estimate.
        sensitivity: How fast the risk rises as mass moves from the row of least influence to the
            row of most. At radius 0 it is the range of the losses.
    """

    deviations: np.ndarray
    influence: np.ndarray
    sensitivity: np.ndarray

    def minus(self, other: "Noise") -> "Noise":
        """The noise of a difference of two risks, which were resampled on the same rows."""
        return Noise(
            self.deviations - other.deviations,
            self.influence - other.influence,
            np.maximum(self.sensitivity, other.sensitivity),
        )

    @property
    def effective_bundles(self) -> np.ndarray:
        """How many bundles the variance rests on. For rare errors, this is about their count.

        It is Kish's effective sample size of the bundles' squared influences.
        """
        largest = abs(self.influence).max(0)
        squares = (self.influence / np.where(largest > 0, largest, 1)) ** 2
        return squares.sum(0) ** 2 / np.maximum((squares**2).sum(0), 1)


def percentile_margins(noise: Noise, units: Units) -> np.ndarray:
    """What to add to an estimate to get each end of its bootstrap percentile interval.

    The margins are widened as Student's t widens a normal interval. A small sample has often missed
    its tail, so each margin also allows for one more unit like the most extreme one.
    """
    margins = np.quantile(noise.deviations, [TAIL, 1 - TAIL], axis=0) * _t_factor(units.effective)
    margins = np.array([np.minimum(margins[0], 0), np.maximum(margins[1], 0)])
    # Skip that allowance if bundles hold several independent rows: the sample is then not small.
    if units.clusters is not None or units.bundles == len(units.bundle_of):
        margins += [noise.influence.min(0), noise.influence.max(0)]
    return margins


def mean_interval(
    losses: np.ndarray,
    weights: np.ndarray,
    units: Units,
    extremes: tuple[float, float],
    tail: float = TAIL,
) -> tuple[float, float, float]:
    """The weighted mean of some of a sample's rows, and the two ends of its interval.

    `extremes` are the least and the largest loss of the whole sample. If these rows all have one
    loss, the interval allows for a few rows at the extremes that they happen not to include.
    """
    shares = weights / weights.sum()
    mean = float(shares @ losses)
    if not np.ptp(losses):
        rate = unseen_rate(units.effective, tail)
        return mean, mean + rate * (extremes[0] - mean), mean + rate * (extremes[1] - mean)
    if (outcomes := two_outcomes(losses)) is not None:
        low, high = rate_interval(losses == outcomes[1], shares, units, tail)
        return mean, outcomes[0] + np.ptp(outcomes) * low, outcomes[0] + np.ptp(outcomes) * high
    influence = units.totals(shares * (losses - mean))
    quantile = -scipy.special.ndtri(tail) * _t_factor(units.effective, tail)
    margin = quantile * np.hypot.reduce(influence)
    return mean, mean - margin + influence.min(), mean + margin + influence.max()


def two_outcomes(losses: np.ndarray) -> tuple[float, float] | None:
    """The two values of a loss that has only two. A loss that is always 0, or 1, counts as 0-1."""
    low, high = losses.min(), losses.max()
    if low == high:
        return (0.0, 1.0) if low in (0, 1) else None
    return (low, high) if ((losses == low) | (losses == high)).all() else None


def rate_interval(
    events: np.ndarray, shares: np.ndarray, units: Units, tail: float = TAIL
) -> tuple[float, float]:
    """The Clopper-Pearson interval for the share of rows in which `events` is true."""
    rate, rest = shares[events].sum(), shares[~events].sum()
    trials = effective_trials(events, shares, units, tail)
    low = scipy.special.betaincinv(trials * rate, trials * rest + 1, tail) if rate else 0.0
    high = scipy.special.betaincinv(trials * rate + 1, trials * rest, 1 - tail) if rest else 1.0
    return float(low), float(high)


def effective_trials(
    events: np.ndarray, shares: np.ndarray, units: Units, tail: float = TAIL
) -> float:
    """The number of independent trials whose rate would vary as much as that of `events`.

    This is Korn and Graubard's adjustment for weights and clusters.
    """
    rate, rest = shares[events].sum(), shares[~events].sum()
    if not rate or not rest:  # The data cannot rule out that a cluster's rows all fail together.
        return units.effective
    rows = 1 / (shares @ shares)
    if units.clusters is None and not np.ptp(shares):
        return rows
    influence = units.totals(shares * (events - rate))
    variance = influence @ influence * _t_factor(units.effective, tail) ** 2
    return rate * rest / max(variance, rate * rest / rows)


def unseen_rate(trials: float, tail: float = TAIL) -> float:
    """The upper Clopper-Pearson limit for the rate of an event that no trial showed."""
    return -np.expm1(np.log(tail) / trials)


def _t_factor(units: float, tail: float = TAIL) -> float:
    """How much to widen a normal interval for few units: Student's t, with Bessel's correction."""
    freedom = max(units - 1, 1)
    return (
        np.sqrt(1 + 1 / freedom) * scipy.special.stdtrit(freedom, tail) / scipy.special.ndtri(tail)
    )
