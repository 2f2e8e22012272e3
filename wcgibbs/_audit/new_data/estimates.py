"""Estimates a metric on the new rows, without their labels and with them.

Everything here is in units of the metric's *risk*, the form of it in which higher is worse.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy

from wcgibbs._audit.intervals import TAIL, mean_interval
from wcgibbs._audit.new_data.balance import balance
from wcgibbs._audit.new_data.columns import CODES, Column
from wcgibbs._audit.new_data.models import Scores, Side
from wcgibbs._audit.sample import Sample
from wcgibbs.metrics import Metric
from wcgibbs.metrics._ratios import Mean

LEAST_OVERLAP, LEAST_EFFECTIVE_ROWS = 0.15, 10
_LARGEST_RATIO = 30
_SMALL_SHARE, _SMALL_UNSEEN_SHARE = 0.05, 0.01
_ROWS_FOR_HALF_POWER = 300


class Estimate(NamedTuple):
    """A risk and its 95% interval."""

    risk: float
    low: float
    high: float


UNKNOWN = Estimate(np.nan, np.nan, np.nan)


class Labelled(NamedTuple):
    """Rows that have labels: their metric, the same as a sample, and the rows themselves."""

    metric: Metric
    sample: Sample
    side: Side

    def measure(self, shares: np.ndarray, extremes: tuple[float, float]) -> Estimate:
        """The risk under new shares. `extremes` bound the losses of rows that were not seen."""
        units = self.side.units.subset(slice(None), shares)
        if isinstance(self.metric, Mean):
            found = np.clip(mean_interval(self.metric.losses, shares, units, extremes), *extremes)
        else:
            found = self.sample.interval(np.ones(len(shares), bool), shares, units)
        return Estimate(*found.tolist())


def extremes_of(*samples: Sample) -> tuple[float, float]:
    """The least and the largest risk that these samples show to be possible."""
    ends = [np.where(np.isinf(x.range), x.as_loss(np.array(x.extremes)), x.range) for x in samples]
    return (0.0, 1.0) if np.isin(ends, (0, 1)).all() else (np.min(ends), np.max(ends))


def matched_rows(old: Side, new: Side, scores: Scores) -> np.ndarray:
    """Flags the new rows that resemble some reference rows.

    Such a row is at most 30 times as likely in the new table as in the reference, or else at least
    ten reference rows look as new as it does. A small reference lowers the first bound.
    """
    of_old = scores.log_ratio[old.rows]
    top_share = min(LEAST_EFFECTIVE_ROWS / old.units.effective, 0.5)
    top = np.quantile(of_old, 1 - top_share, weights=old.shares, method="inverted_cdf")
    ratio = np.clip(old.units.effective / 5, 5, _LARGEST_RATIO)
    return scores.log_ratio[new.rows] <= max(np.log(ratio), top)


def distance(old: Side, new: Side, scores: Scores) -> float:
    """The KL of the new columns from the reference's, by Nguyen, Wainwright and Jordan's formula.

    It is less hurt by a poor classifier than the mean log-ratio is. The cap keeps one odd reference
    row from deciding it.
    """
    ratios = np.exp(np.minimum(scores.log_ratio[old.rows], np.log(_LARGEST_RATIO)))
    return max(float(new.shares @ scores.log_ratio[new.rows] + old.shares @ (1 - ratios)), 0.0)


def by_classifier(old: Side, scores: Scores) -> np.ndarray:
    """The reference's importance weights, flattened by a power that nears 1 as its rows grow.

    The classifier's ratios are noisy on few rows, and follow columns that the loss ignores.
    """
    power = old.units.effective / (old.units.effective + _ROWS_FOR_HALF_POWER)
    bound = np.log(_LARGEST_RATIO)
    return old.shares * np.exp(power * scores.log_ratio[old.rows].clip(-bound, bound))


def without_labels(old: Labelled, new: Side, shares: np.ndarray, overlap: float) -> Estimate:
    """The risk of the reweighted reference. Its interval lets unmatched rows have any loss."""
    extremes = extremes_of(old.sample)
    risk, *ends = old.measure(shares, extremes)
    # The new rows are a sample too, whose units are taken to vary as the reference's do.
    if old.side.units.clusters is None or new.units.clusters is not None:
        relative = old.side.units.subset(slice(None), shares).effective / new.units.effective
    else:
        relative = effective_rows(shares) / new.units.effective
    noisy = risk + (np.array(ends) - risk) * np.sqrt(1 + relative)
    return widened(Estimate(risk, *noisy.clip(*extremes)), 1 - overlap, extremes)


def widened(estimate: Estimate, unknown: float, extremes: tuple[float, float]) -> Estimate:
    """Lets a share of the rows, which the estimate does not stand for, have any loss."""
    low, high = (1 - unknown) * np.array(estimate[1:]) + unknown * np.array(extremes)
    return Estimate(estimate.risk, min(low, estimate.low), max(high, estimate.high))


def effective_rows(shares: np.ndarray) -> float:
    return float(1 / (shares @ shares))


def matching_one(column: Column, old: Side) -> np.ndarray:
    """Weights under which the reference matches the new table in this column alone."""
    rows = effective_rows(old.shares)
    bins = column.bins(int(np.clip(np.cbrt(rows), 4, 64)))
    # Two rows' mass is added to each bin, so that a rare one cannot take a huge weight.
    before, after = (np.bincount(bins, x, CODES) + 2 / rows for x in column.masses)
    return old.shares * (after / before)[bins][column.feature.codes[old.rows]]


def shrinkage(measured: Estimate, expected: float, labelled: Side, new: Side) -> float:
    """How far, from 0 to 1, to move the labelled rows' estimate to the one that needs no labels.

    This is positive-part James-Stein shrinkage. It moves the estimate by at most one standard
    error, and not at all once every row has a label. A handful of labels tell too little for that,
    so they only keep the estimate within their interval.
    """
    difference, unlabelled = expected - measured.risk, 1 - len(labelled.rows) / len(new.rows)
    if np.isnan(difference) or not unlabelled:
        return 0.0
    margin = (measured.high if difference > 0 else measured.low) - measured.risk
    if len(labelled.rows) < LEAST_EFFECTIVE_ROWS:
        return 1.0 if abs(margin) >= abs(difference) else float(margin / difference)
    error = abs(margin) / -scipy.special.ndtri(TAIL) * np.sqrt(unlabelled)
    return 1.0 if error >= abs(difference) else float(error / difference) ** 2


def left_unlabelled(columns: list[Column], labelled: Side) -> tuple[str, float, float] | None:
    """A condition whose share of the labelled rows is clearly not that of all the new rows."""
    moves: list[tuple[str, float, float]] = []
    for column in columns:
        masses = np.bincount(column.feature.codes[labelled.rows], labelled.shares, CODES)
        conditions = dict(column._replace(masses=np.array([masses, column.masses[1]])).conditions())
        own, every = np.array(list(conditions.values())).clip(0, 1).T
        kl = scipy.special.rel_entr([own, 1 - own], [every, 1 - every]).sum(0)
        # By Chernoff's bound, chance rarely gives any of a table's conditions this much.
        clear = labelled.units.effective * kl > np.log(2000 * len(columns))
        clear &= abs(own - every) > np.where(own > 0, _SMALL_SHARE, _SMALL_UNSEEN_SHARE)
        moves += itertools.compress(
            zip(conditions, own.tolist(), every.tolist(), strict=True), clear
        )
    return max(moves, key=lambda x: abs(x[2] - x[1]), default=None)


def on_shared_part(
    old: Labelled, new: Labelled, columns: list[Column], scores: Scores
) -> tuple[Estimate, Estimate]:
    """The reference's risk and the new rows', with both reweighted to the part that they share.

    That part has a density proportional to p q / (p + q), as in Cai, Namkoong and Yadlowsky's
    decomposition. No row's weight then grows much, however far apart the tables are.
    """
    of_new = new.side.shares * scipy.special.expit(-scores.log_ratio[new.side.rows])
    of_old = old.side.shares * scipy.special.expit(scores.log_ratio[old.side.rows])
    of_old = balance(columns, scores, old.side.rows, of_old, new.side.rows, of_new)
    extremes = extremes_of(old.sample, new.sample)
    return old.measure(of_old, extremes), new.measure(of_new / of_new.sum(), extremes)
