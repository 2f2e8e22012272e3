"""Readable conditions under which the loss is high: found on some rows, and tested on the others.

The search is greedy. It adds the condition that most raises the slice's z-score, then revisits the
earlier ones. Each slice's rows are set aside before the next search, so that no slice is listed
only for overlapping a better one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wcgibbs._audit.features import MISSING, Feature
from wcgibbs._audit.findings import Slice
from wcgibbs._audit.intervals import mean_interval
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.units import Units
from wcgibbs._inputs.labels import show

_MOST_SLICES, _MOST_CONDITIONS, _MOST_LABELS = 5, 3, 3
_LEAST_ROWS, _LEAST_SHARE = 50, 0.005
_SEARCH_ROWS = 300_000
_LEAST_GAIN = 9.0  # In squared z-score: what a condition, or one more label in it, must add.
_LEAST_RISE = 1.1  # A condition must also multiply the score by this, to be worth reading.
_TAIL = 0.002  # The chance that held-out rows confirm a slice of pure noise.
_CODES = np.arange(MISSING + 1)


class _Condition(NamedTuple):
    column: int
    allowed: np.ndarray  # One flag a code.
    text: str


def find_slices(
    features: list[Feature],
    sample: Sample,
    units: Units,
    live: np.ndarray,
    generator: np.random.Generator,
) -> list[Slice]:
    """The slices that held-out rows confirm, the clearest first."""
    losses, shares = sample.excess, sample.shares
    # Whole blocks are searched, so that a cluster is on one side only.
    searched = units.folds(int(np.clip(len(losses) // _SEARCH_ROWS, 2, 100)), generator) == 0
    least = max(_LEAST_ROWS, _LEAST_SHARE * len(losses))
    least_searched = least * searched.mean()
    unclaimed, slices = np.ones(len(losses), bool), []

    def measure(mask: np.ndarray, *tail: float) -> tuple[float, float, float]:
        return mean_interval(losses[mask], shares[mask], units.subset(mask, shares[mask]), *tail)

    for _ in range(_MOST_SLICES):
        rows = np.flatnonzero(searched & unclaimed)
        if len(rows) < 2 * least_searched or not np.ptp(losses[rows]):
            break
        columns = [own._replace(codes=own.codes[rows]) for own in features]
        conditions = _Search(columns, losses[rows], shares[rows], least_searched).run()
        if not conditions:
            break
        mask = _meeting(conditions, features)
        inside, outside = (~searched & unclaimed & side for side in (mask, ~mask))
        unclaimed &= ~mask
        if mask.sum() < least or not outside.any() or len(np.unique(units.block_of[inside])) < 5:
            continue
        (mean, low, _), (rest, _, high) = measure(inside, _TAIL), measure(outside, _TAIL)
        if mean - rest <= np.hypot(mean - low, high - rest):
            continue
        figures = [float(sample.as_loss(x)) for x in measure(mask & ~searched)]
        if figures[0] > sample.mean:
            everywhere = np.zeros(len(live), bool)
            everywhere[live] = mask
            conditions.sort(key=lambda own: own.column)
            text = " and ".join(own.text for own in conditions)
            slices.append(
                Slice(text, everywhere, int(mask.sum()), float(shares[mask].sum()), *figures)
            )
    return slices


def _to_beat(score: float) -> float:
    return max(score + _LEAST_GAIN, score * _LEAST_RISE)


def _meeting(conditions: list[_Condition], features: list[Feature]) -> np.ndarray:
    mask = np.ones(len(features[0].codes), bool)
    for condition in conditions:
        mask &= condition.allowed[features[condition.column].codes]
    return mask


class _Search:
    """Scores a set of rows by the square of the z-score of its mean against the other rows'."""

    def __init__(
        self, features: list[Feature], losses: np.ndarray, weights: np.ndarray, least: float
    ) -> None:
        self.features, self.least = features, least
        self.weights = weights / weights.mean()
        residuals = self.weights * (losses - np.average(losses, weights=weights)) / np.ptp(losses)
        self.residuals = residuals / (residuals.std() or 1)

    def run(self) -> list[_Condition]:
        conditions: list[_Condition] = []
        score = 0.0
        while len(conditions) < _MOST_CONDITIONS:
            found, condition = self._best_after(conditions)
            if condition is None or found < _to_beat(score):
                break
            conditions, score = [*conditions, condition], found
            for _ in range(len(conditions) if len(conditions) > 1 else 0):
                found, condition = self._best_after(conditions[1:])
                conditions, score = [*conditions[1:], condition or conditions[0]], found
        for condition in list(conditions):  # A later one may have made it needless.
            rest = [own for own in conditions if own is not condition]
            if rest and self._score_of(conditions) < _to_beat(self._score_of(rest)):
                conditions = rest
        return conditions

    def _score(self, total: np.ndarray, weight: np.ndarray) -> np.ndarray:
        variance = weight * (1 - weight / len(self.weights))
        return np.maximum(total, 0) ** 2 / np.maximum(variance, 1)

    def _score_of(self, conditions: list[_Condition]) -> float:
        mask = _meeting(conditions, self.features)
        return float(self._score(self.residuals[mask].sum(), self.weights[mask].sum()))

    def _best_after(self, conditions: list[_Condition]) -> tuple[float, _Condition | None]:
        rows = np.flatnonzero(_meeting(conditions, self.features))
        terms = self.residuals[rows], self.weights[rows], None
        best: tuple[float, _Condition | None] = 0.0, None
        for column, feature in enumerate(self.features):
            codes = feature.codes[rows].astype(np.intp)
            sums = np.array([np.bincount(codes, x, len(_CODES)) for x in terms])
            for allowed, text, cost in _candidates(
                feature, sums[0] / np.maximum(sums[1], 1) ** 0.5
            ):
                total, weight, count = sums @ allowed.T
                scores = np.where(count >= self.least, self._score(total, weight) - cost, 0)
                if scores.size and scores.max() > best[0]:
                    top = scores.argmax()
                    best = scores[top], _Condition(column, allowed[top], text[top])
        return best


def _candidates(
    feature: Feature, merit: np.ndarray
) -> Iterator[tuple[np.ndarray, list[str], float]]:
    """Families of conditions: the codes that each allows, its text, and the family's cost."""
    name, levels, known = show(feature.name), feature.levels, _CODES != MISSING
    each = np.arange(len(levels))[:, None]
    yield np.array([~known, known]), [f"{name} is missing", f"{name} is not missing"], 0
    if feature.ordered:
        yield each >= _CODES, [f"{name} <= {x}" for x in levels], 0
        yield (each < _CODES) & known, [f"{name} > {x}" for x in levels], 0
        return
    yield each == _CODES, [f"{name} = {x}" for x in levels], 0
    yield (each != _CODES) & known, [f"{name} != {x}" for x in levels], _LEAST_GAIN / 2
    order = np.argsort(-merit[: len(levels)])
    for size in range(2, min(_MOST_LABELS, len(levels) - 2) + 1):
        text = f"{name} in ({', '.join(sorted(levels[code] for code in order[:size]))})"
        yield np.isin(_CODES, order[:size])[None], [text], _LEAST_GAIN * (size - 1)
