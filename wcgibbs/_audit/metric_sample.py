"""A `Sample` for a metric that is not a mean. Its figures are risks, so higher is always worse."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import numpy as np

from wcgibbs._audit import arguments
from wcgibbs._audit.intervals import TAIL, mean_interval
from wcgibbs._audit.sample import Sample, curve_of
from wcgibbs._audit.solver import Solved, map_rows
from wcgibbs._audit.units import Units
from wcgibbs._core.status import Status
from wcgibbs._worst_case.solutions import RiskCurve
from wcgibbs.balls import Ball
from wcgibbs.metrics import Metric
from wcgibbs.metrics._metric import Linearised
from wcgibbs.metrics._ratios import Mean, Rate, Ratio
from wcgibbs.metrics._search import MOST_STEPS

_TOLERANCE = 1e-10  # A search ends at a step that adds this share of the rise in risk so far.
_LARGEST_GAMMA = 1e3  # No KL ball around masses in float64 grows past this radius.


def sample_of(
    metric: Metric, name: str, live: np.ndarray, weights: np.ndarray, ball: Ball
) -> Sample:
    """Checks the live rows of the argument `name`, and returns them as a sample."""
    if isinstance(metric, Mean):
        losses = arguments.live_losses(metric.losses, name, live)
        return Sample(losses, weights, ball, arguments.unseen_loss(metric.losses, name, live, ball))
    arguments.live_losses(metric._marked, f"{name}: the inputs of {metric.name}", live)
    if ball._counts_unseen and not live.all():
        raise ValueError(
            f"a report on {metric.name} cannot move mass to rows of weight 0: leave out "
            "unseen=True, or call the metric's worst()"
        )
    metric = metric if live.all() else metric._take(live)
    if not np.isfinite(metric._value(weights)):
        raise ValueError(f"{metric.name} is not defined for {name}, since {metric._undefined}")
    return MetricSample(metric, weights, ball)


class MetricSample(Sample):
    """Rows of positive weight, pooled into one atom for each kind of row that the metric has.

    Its losses are the metric's risk plus each row's influence on it. They have the risk as their
    mean, and they guide the searches for slices and for shifts in named columns.
    """

    def __init__(self, metric: Metric, weights: np.ndarray, ball: Ball) -> None:
        kinds = np.arange(len(weights)) if ball._per_row else metric._kinds()
        risk, influence = metric._linearise(weights / weights.sum())
        super().__init__(risk + influence, weights, ball, atom_of=kinds)
        self.metric, self.mean, self.range = metric, float(risk), metric._range()
        self.ceiling = float(metric._ceiling(np.ones(len(weights), bool)))
        examples = np.empty(len(self.masses), np.intp)
        examples[kinds] = np.arange(len(kinds))
        self._linearise = metric._take(examples)._linearise
        self._ball_of_atoms = map_rows(lambda x: x[examples], metric._ball(ball))
        self._solved: dict[float, Solved] = {}

    @property
    def searched(self) -> np.ndarray:
        return self.counted(self.shares) > 0 if isinstance(self.metric, Rate) else super().searched

    def worst_case(self, gamma: float) -> Solved:
        if gamma not in self._solved:  # Only the last is kept, since each has all the masses.
            found = self._search(self._linearise, self.masses, self._ball_of_atoms, gamma)
            self._solved = {gamma: found}
        return self._solved[gamma]

    def linearised(self, gamma: float) -> Sample | None:
        """Losses whose worst case at `gamma` varies with the rows as the metric's does."""
        with np.errstate(all="ignore"):
            losses = self._linearise(self.worst_case(gamma).masses)[1][self.atom_of]
        if not np.isfinite(losses).all():
            return None
        atom_of = self.atom_of if self._ball_of_atoms._per_row else None
        return Sample(losses, self.shares, self._ball_of_atoms, atom_of=atom_of)

    def breaking_gamma(self, limit: float) -> float:
        if limit <= self.mean and not self.ball._per_row:
            return 0.0
        if limit > self.ceiling or limit == np.inf:
            return np.inf
        if limit == -np.inf:
            return self.least_feasible_gamma()
        if isinstance(self.metric, Ratio):
            return Sample(self.metric._excess(limit), self.shares, self.ball).breaking_gamma(0)
        from scipy.optimize import brentq

        @functools.cache
        def excess(root: float) -> float:  # The risk rises about as the root of gamma does.
            return self.worst_case(root**2).risk - min(limit, self.ceiling - _TOLERANCE)

        low, high = 0.0, 0.25
        while excess(high) < 0:
            if high**2 > _LARGEST_GAMMA:
                return np.inf
            low, high = high, 2 * high
        return float(brentq(excess, low, high, xtol=1e-12, rtol=1e-8)) ** 2

    def counted(self, weights: np.ndarray) -> np.ndarray:
        return self.metric._counted(weights)

    def effective_counted(self, worst: Solved) -> float:
        counted = self.counted(self.row_weights(worst))
        return float(1 / np.sum((counted / counted.sum()) ** 2)) if counted.any() else 0.0

    def interval(
        self, rows: np.ndarray, weights: np.ndarray, units: Units, tail: float = TAIL
    ) -> np.ndarray:
        counted = self.counted(np.where(rows, weights, 0))
        if isinstance(self.metric, Rate):  # It is a mean over the rows that count.
            rows = counted > 0
        if not counted.any():
            return np.full(3, np.nan)
        metric, shares = self.metric._take(rows), weights[rows] / weights[rows].sum()
        if isinstance(metric, Rate):
            losses = metric.numerators
        else:
            losses = np.add(*metric._linearise(shares))
        # Equal losses show no spread, so the interval then depends on how many rows count.
        their_units = units.subset(rows, shares if np.ptp(losses) else counted[rows])
        ends = np.where(np.isinf(self.range), self.as_loss(np.array(self.extremes)), self.range)
        found = mean_interval(losses, shares, their_units, tuple(ends), tail)
        return np.array(found).clip(*self.range)

    def means_by(self, codes: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.metric._risks_by(codes, self.shares)

    def curve_by(self, codes: np.ndarray, gammas: Iterable[float]) -> RiskCurve:
        linearise, masses = self.metric._over(codes, self.shares), np.bincount(codes, self.shares)
        return curve_of(lambda gamma: self._search(linearise, masses, self.ball, gamma), gammas)

    def _search(
        self,
        linearise: Callable[[np.ndarray], Linearised],
        reference: np.ndarray,
        ball: Ball,
        gamma: float,
    ) -> Solved:
        """The steps of `metrics._search`, taken on the host so as to share compiled solvers."""
        masses, (risk, influence) = reference, linearise(reference)
        for step in range(MOST_STEPS):
            # A ball with an entry for each row may not hold the reference. Equal losses find a
            # point that it does hold.
            finds_start = step == 0 and bool(self.ball._per_row)
            linear = Sample(0 * influence if finds_start else influence, reference, ball)
            worst = linear.worst_case(gamma)
            if np.isnan(worst.risk):
                return worst._replace(masses=np.nan * reference)
            target, before = linear.row_weights(worst), -np.inf if finds_start else risk
            for tried in (target,) if finds_start else (target, (masses + target) / 2):
                with np.errstate(all="ignore"):
                    found = linearise(tried)
                if finds_start or found[0] > risk:
                    masses, (risk, influence) = tried, found
            rounding = 16 * np.spacing(abs(min(risk, 1e300)))
            if gamma and (risk >= self.ceiling - rounding or not np.isfinite(influence).all()):
                return Solved(self.ceiling, 0.0, int(Status.SATURATED), masses)
            if risk - before <= rounding + _TOLERANCE * abs(risk - self.mean):
                return Solved(risk, worst.beta, worst.status, masses)
        raise RuntimeError(
            f"the search for the worst {self.metric.name} did not converge at gamma = {gamma:g}: "
            "use other gammas"
        )
