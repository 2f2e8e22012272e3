"""The groups of an audit: each `by` column alone, and every combination of them that occurs."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from wcgibbs._audit.findings import LEAST_GROUP, ColumnSummary, Group
from wcgibbs._audit.sample import Sample
from wcgibbs._inputs.labels import Coded, cross
from wcgibbs._worst_case.solutions import RiskCurve

_LEAST_SHUFFLES, _MOST_SHUFFLES = 2, 20
_SHUFFLED_ROWS = 10**6  # Between those limits, this many rows are shuffled in all.


class Grouping(NamedTuple):
    groups: list[Group]
    columns: list[ColumnSummary]
    curve: RiskCurve | None
    shuffled: np.ndarray | None


class _Means(NamedTuple):
    """The mean value and the share of the weight, for each row or for each group of rows."""

    values: np.ndarray
    shares: np.ndarray

    def pooled(self, codes: np.ndarray) -> "_Means":
        """Merges the entries that have the same code."""
        totals = np.bincount(codes, self.shares)
        return _Means(np.bincount(codes, self.shares / totals[codes] * self.values), totals)


def describe(
    columns: dict[str, Coded],
    sample: Sample,
    clusters: np.ndarray | None,
    worst: np.ndarray,
    gammas: np.ndarray,
    focus: float,
    generator: np.random.Generator,
) -> Grouping:
    """Describes the groups. `worst` holds each row's share of the worst case at radius `focus`."""
    rows = _Means(sample.row_values, sample.shares)

    def groups_of(labels: Iterable[dict[str, Hashable]], codes: np.ndarray) -> list[Group]:
        (values, shares), worst_shares = rows.pooled(codes), np.bincount(codes, worst)
        sizes, lifts = np.bincount(codes), worst_shares / shares
        figures = (x.tolist() for x in (sizes, sample.as_loss(values), shares, worst_shares, lifts))
        return [Group(*fields) for fields in zip(labels, *figures, strict=True)]

    def curve(means: _Means, radii: Iterable[float]) -> RiskCurve:
        found = Sample(*means, sample.ball).curve(radii)
        return RiskCurve(
            found.gamma, sample.as_loss(found.risk), sample.scale * found.beta, found.status
        )

    def shuffled(codes: np.ndarray) -> list[_Means]:
        return [rows.pooled(x) for x in _shuffles(codes, clusters, generator)]

    codes, labels = cross(list(columns.values()))
    can_pool = not sample.ball._per_row
    crossed, by_chance = rows.pooled(codes), shuffled(codes) if can_pool else []

    summaries = []
    for name, column in columns.items():
        alone = groups_of(({name: label} for label in column.labels), column.codes)
        large = (group for group in alone if group.rows >= LEAST_GROUP)
        top, risk, noise = max(large, key=lambda group: group.mean, default=None), None, None
        if can_pool:
            # Each combination has one label in this column, so its shuffles can be reused. Not so
            # with clusters, where a column may be constant within them though the others are not.
            label_of = np.zeros(len(labels), np.intp)
            label_of[codes] = column.codes
            reused = (x.pooled(label_of) for x in by_chance)
            draws = (
                crossed.pooled(label_of),
                *(reused if clusters is None else shuffled(column.codes)),
            )
            merged = _merge_small(np.array([group.rows for group in alone]))
            risk, *risks = (float(curve(x.pooled(merged), [focus]).risk[0]) for x in draws)
            noise = float(np.mean(risks))
        summaries.append(ColumnSummary(name, len(alone), top, risk, noise))

    groups = groups_of((dict(zip(columns, x, strict=True)) for x in labels), codes)
    groups.sort(key=lambda group: -group.lift)
    if not can_pool:
        return Grouping(groups, summaries, None, None)
    shuffled_risk = np.mean([curve(x, gammas).risk for x in by_chance], 0)
    return Grouping(groups, summaries, curve(crossed, gammas), shuffled_risk)


def _merge_small(sizes: np.ndarray) -> np.ndarray:
    """New codes that merge the small groups. If they are still too few, the next smallest joins."""
    small = sizes < LEAST_GROUP
    if 0 < sizes[small].sum() < LEAST_GROUP:
        small[np.where(small, np.inf, sizes).argmin()] = True
    return np.unique(np.where(small, -1, np.arange(len(sizes))), return_inverse=True)[1]


def _shuffles(
    codes: np.ndarray, clusters: np.ndarray | None, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    """Shuffles labels between clusters if they are constant within each, or else between rows."""
    labels = codes
    owner_of: np.ndarray | slice = slice(None)
    if clusters is not None:
        by_cluster = np.zeros(int(clusters.max()) + 1, codes.dtype)
        by_cluster[clusters] = codes
        if (by_cluster[clusters] == codes).all():
            labels, owner_of = by_cluster, clusters
    for _ in range(np.clip(_SHUFFLED_ROWS // len(codes), _LEAST_SHUFFLES, _MOST_SHUFFLES)):
        yield generator.permutation(labels)[owner_of]
