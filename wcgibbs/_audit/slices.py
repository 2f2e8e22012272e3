"""Finds slices: rows of high loss that a few readable conditions describe.

The rows are split three ways. One part is searched, another confirms each slice found, and the
third measures it, because rows that chose or confirmed a slice would overstate its loss. Each
slice's rows are set aside before the next search, so that no slice is listed only because it
overlaps an earlier one. A slice that covers much of the data is narrowed to its own worst part.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wcgibbs._audit.features import MISSING, Feature
from wcgibbs._audit.findings import BROAD_SHARE, Slice
from wcgibbs._audit.intervals import TAIL
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.units import Units
from wcgibbs._inputs.labels import show

_MOST_SLICES, _MOST_CONDITIONS, _MOST_LABELS = 5, 3, 3
_LEAST_ROWS, _LEAST_SHARE = 50, 0.005
_SEARCH_ROWS = 300_000
_LEAST_GAIN = 9.0  # A condition, or one more label in it, must add this much to the score.
_LEAST_RISE = 1.1  # A condition must also multiply the score by this, to be worth reading.
_NARROWING_SCORE = 16.0  # A broad slice is narrowed to a part that is four standard errors worse.
_FALSE_ALARM = 0.005  # The probability that a slice of pure noise is confirmed.
_OVERWHELMING = 3.0  # This many margins of error are about eight standard errors.
_LEAST_UNITS = 5  # A slice is neither confirmed nor measured on fewer rows or clusters.
_CODES = np.arange(MISSING + 1)


class _Condition(NamedTuple):
    column: int
    allowed: np.ndarray  # For each code of the column, whether it meets the condition.
    text: str

    def implies(self, other: "_Condition") -> bool:
        return self.column == other.column and not (self.allowed & ~other.allowed).any()


def find_slices(
    features: list[Feature],
    sample: Sample,
    units: Units,
    live: np.ndarray,
    generator: np.random.Generator,
) -> list[Slice]:
    """The slices that held-out rows confirm, the clearest first. A broad one only if alone."""
    losses, shares = sample.row_values, sample.shares
    fold_of = units.folds(int(np.clip(len(losses) // _SEARCH_ROWS, 3, 100)), generator)
    searching, confirming = fold_of == 0, fold_of % 2 == 1
    measuring = ~searching & ~confirming
    least = max(_LEAST_ROWS, _LEAST_SHARE * len(losses))
    least_searched = max(_LEAST_ROWS, _LEAST_SHARE * sample.searched.sum()) * searching.mean()
    unclaimed = np.ones(len(losses), bool)  # These rows are in no earlier slice.
    slices: list[Slice] = []

    counts = sample.counted(shares) > 0

    def interval(rows: np.ndarray, tail: float = TAIL) -> np.ndarray:
        return sample.interval(rows, shares, units, tail)

    def evidence(mask: np.ndarray, rows: np.ndarray) -> float:
        """How far the slice's mean exceeds the rest's among `rows`, in margins of error."""
        if units.count(rows & mask & counts) < _LEAST_UNITS or mask[rows].all():
            return 0.0
        (mean, low, _), (rest, _, high) = (interval(rows & x, _FALSE_ALARM) for x in (mask, ~mask))
        with np.errstate(divide="ignore"):
            return (mean - rest) / np.hypot(mean - low, high - rest) if mean > rest else 0.0

    def search(rows: np.ndarray) -> "_Search | None":
        if rows.sum() < 2 * least_searched or not np.ptp(losses[rows]):
            return None
        columns = [x._replace(codes=x.codes[rows]) for x in features]
        return _Search(columns, losses[rows], shares[rows], least_searched)

    def narrowed(conditions: list[_Condition], rows: np.ndarray) -> list[_Condition]:
        mask = _rows_meeting(conditions, features)
        if shares[mask].sum() <= BROAD_SHARE or (within := search(rows & mask)) is None:
            return conditions
        score, added = within.best_after([])
        if added is None or score < _NARROWING_SCORE:
            return conditions
        kept = [x for x in conditions if not added.implies(x)]
        return narrowed([*kept, added], rows) if len(kept) <= _MOST_CONDITIONS else conditions

    for _ in range(_MOST_SLICES):
        rows = searching & unclaimed & sample.searched
        if (among := search(rows)) is None or not (conditions := among.run()):
            break
        conditions = narrowed(conditions, rows)
        mask, unclaimed_before = _rows_meeting(conditions, features), unclaimed
        unclaimed = unclaimed & ~mask
        if (
            mask.sum() < least
            or units.count(mask & measuring & counts) < _LEAST_UNITS
            or evidence(mask, confirming & unclaimed_before) <= 1
            or not interval(mask & confirming)[0] > sample.mean
        ):
            continue
        # A slice that was this clear in the search is confirmed whatever the noise, so the
        # confirming rows are not biased and can help to measure it.
        certain = evidence(mask, searching & unclaimed_before) > _OVERWHELMING
        figures = interval(mask & (~searching if certain else measuring)).tolist()
        if np.isnan(figures[0]):
            continue
        everywhere = np.zeros(len(live), bool)
        everywhere[live] = mask
        text = " and ".join(
            x.text for x in sorted(conditions, key=lambda x: (x.column, x.allowed[0]))
        )
        slices.append(Slice(text, everywhere, int(mask.sum()), float(shares[mask].sum()), *figures))
    return [x for x in slices if x.share <= BROAD_SHARE] or slices[:1]


def _to_beat(score: float) -> float:
    return max(score + _LEAST_GAIN, score * _LEAST_RISE)


def _rows_meeting(conditions: list[_Condition], features: list[Feature]) -> np.ndarray:
    mask = np.ones(len(features[0].codes), bool)
    for condition in conditions:
        mask &= condition.allowed[features[condition.column].codes]
    return mask


class _Search:
    """A greedy search for the conditions with the highest score.

    The score of a set of rows is the square of the z-score of its mean loss against the other
    rows'. The search adds the best condition, and then chooses each earlier one again.
    """

    def __init__(
        self, features: list[Feature], losses: np.ndarray, weights: np.ndarray, least_rows: float
    ) -> None:
        self.features, self.least_rows = features, least_rows
        self.weights = weights / weights.mean()
        residuals = self.weights * (losses - np.average(losses, weights=weights)) / np.ptp(losses)
        self.residuals = residuals / (residuals.std() or 1)

    def run(self) -> list[_Condition]:
        conditions: list[_Condition] = []
        score = 0.0
        while len(conditions) < _MOST_CONDITIONS:
            found, condition = self.best_after(conditions)
            if condition is None or found < _to_beat(score):
                break
            conditions, score = [*conditions, condition], found
            for _ in range(len(conditions) if len(conditions) > 1 else 0):
                found, condition = self.best_after(conditions[1:])
                conditions, score = [*conditions[1:], condition or conditions[0]], found
        for condition in list(conditions):  # Drop any that a later condition made needless.
            rest = [x for x in conditions if x is not condition]
            if rest and self._score_of(conditions) < _to_beat(self._score_of(rest)):
                conditions = rest
        return conditions

    def _score(self, total: np.ndarray, weight: np.ndarray) -> np.ndarray:
        variance = weight * (1 - weight / len(self.weights))
        return np.maximum(total, 0) ** 2 / np.maximum(variance, 1)

    def _score_of(self, conditions: list[_Condition]) -> float:
        mask = _rows_meeting(conditions, self.features)
        return float(self._score(self.residuals[mask].sum(), self.weights[mask].sum()))

    def best_after(self, conditions: list[_Condition]) -> tuple[float, _Condition | None]:
        """The best condition to add to these, and the score that it gives."""
        rows = np.flatnonzero(_rows_meeting(conditions, self.features))
        terms = self.residuals[rows], self.weights[rows], None
        best: tuple[float, _Condition | None] = 0.0, None
        for column, feature in enumerate(self.features):
            codes = feature.codes[rows].astype(np.intp)
            sums = np.array([np.bincount(codes, x, len(_CODES)) for x in terms])
            z_scores = sums[0] / np.maximum(sums[1], 1) ** 0.5
            for allowed, text, penalty in _candidates(feature, z_scores):
                total, weight, count = sums @ allowed.T
                scores = np.where(count >= self.least_rows, self._score(total, weight) - penalty, 0)
                if scores.size and scores.max() > best[0]:
                    top = scores.argmax()
                    best = scores[top], _Condition(column, allowed[top], text[top])
        return best


def _candidates(
    feature: Feature, z_scores: np.ndarray
) -> Iterator[tuple[np.ndarray, list[str], float]]:
    """Yields families of conditions: the codes that each allows, their texts, and a penalty."""
    name, levels, known = show(feature.name), feature.levels, _CODES != MISSING
    level_codes = np.arange(len(levels))[:, None]
    yield np.array([~known, known]), [f"{name} is missing", f"{name} is not missing"], 0
    if feature.ordered:
        yield level_codes >= _CODES, [f"{name} <= {x}" for x in levels], 0
        yield (level_codes < _CODES) & known, [f"{name} > {x}" for x in levels], 0
        return
    yield level_codes == _CODES, [f"{name} = {x}" for x in levels], 0
    yield (level_codes != _CODES) & known, [f"{name} != {x}" for x in levels], _LEAST_GAIN / 2
    order = np.argsort(-z_scores[: len(levels)])
    for size in range(2, min(_MOST_LABELS, len(levels) - 2) + 1):
        text = f"{name} in ({', '.join(sorted(levels[code] for code in order[:size]))})"
        yield np.isin(_CODES, order[:size])[None], [text], _LEAST_GAIN * (size - 1)
