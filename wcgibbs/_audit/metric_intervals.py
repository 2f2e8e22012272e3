"""What a metric's intervals need beyond the bootstrap, which fails where errors are few."""

import numpy as np

from wcgibbs._audit.intervals import rate_interval, unseen_rate
from wcgibbs._audit.metric_sample import MetricSample
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.units import Units
from wcgibbs.balls import KL
from wcgibbs.metrics._ratios import Rate

_ANGLES = np.radians([0, 30, 60])


def ends_from_counts(sample: MetricSample, gammas: np.ndarray, units: Units) -> np.ndarray | None:
    """The ends of the intervals for precision, recall and F1, or None for any other metric.

    Their worst case depends on two shares alone. It rises with the share of errors among the rows
    that count, and falls with the share of rows that count. Each share has a Clopper-Pearson
    interval. The ends are the extreme worst cases on the ellipse that those two intervals span.
    """
    metric, shares = sample.metric, sample.shares
    if not isinstance(metric, Rate) or sample.ball._per_row:
        return None
    counts, everywhere = metric.denominators == 1, np.ones(len(shares), bool)
    errors, *error_ends = sample.interval(everywhere, shares, units)
    counted, counted_ends = shares[counts].sum(), rate_interval(counts, shares, units)
    # The two shares are independent, unless weights or clusters tie them together.
    a, b = (units.totals(shares * x) for x in (metric._excess(errors), counted - counts))
    correlation = np.clip(a @ b / (np.sqrt((a @ a) * (b @ b)) or 1), -1, 1)
    kinds = Rate(np.array([0.0, 0, 1]), np.array([0.0, 1, 1]), name=metric.name, _link_name="same")

    def risks(side: int, angle: float) -> np.ndarray:
        """The curve at one point of the ellipse. Side 0 is the better one, and 1 the worse."""
        rate = errors + np.cos(angle) * (error_ends[side] - errors)
        along = correlation * np.cos(angle) + np.sqrt(1 - correlation**2) * np.sin(angle)
        share = counted + abs(along) * (counted_ends[1 - side if along > 0 else side] - counted)
        masses = np.array([1 - share, share * (1 - rate), share * rate])
        coin = MetricSample(kinds._take(masses > 0), masses[masses > 0], sample.ball)
        return np.asarray(coin.curve(gammas).risk)

    low, high = ([risks(side, angle) for angle in _ANGLES] for side in (0, 1))
    return np.array([np.min(low, 0), np.max(high, 0)])


def unseen_risk(sample: MetricSample, gammas: np.ndarray, units: Units) -> np.ndarray:
    """The risk if rows that count are wholly wrong, at a rate too low to show in this sample.

    It is a floor on the upper ends, for a metric whose risk is a probability.
    """
    if sample.range != (0, 1):
        return np.full(len(gammas), -np.inf)
    counted = sample.counted(sample.shares)
    rate = unseen_rate(units.subset(slice(None), counted).effective)
    coin = Sample(np.array([0.0, 1.0]), np.array([1 - rate, rate]), KL())
    return np.asarray(coin.curve(gammas / counted.sum()).risk)
