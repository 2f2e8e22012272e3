"""The groups of an audit: each `by` column alone, and every combination of them that occurs."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from wcgibbs._audit.findings import LEAST_GROUP, ColumnSummary, Group
from wcgibbs._audit.programs import is_by_row
from wcgibbs._audit.sample import Sample
from wcgibbs._inputs.arrays import ArrayLike
from wcgibbs._inputs.labels import Coded, cross
from wcgibbs._worst_case.solutions import RiskCurve

_SHUFFLES = 2, 20  # The least and the most.
_SHUFFLED_ROWS = 10**6


class Grouping(NamedTuple):
    groups: list[Group]
    columns: list[ColumnSummary]
    curve: RiskCurve | None
    shuffled: np.ndarray | None


class _Cells(NamedTuple):
    """One entry a row or a group."""

    excess: np.ndarray
    shares: np.ndarray

    def pooled(self, codes: np.ndarray) -> "_Cells":
        totals = np.bincount(codes, self.shares)
        return _Cells(np.bincount(codes, self.shares / totals[codes] * self.excess), totals)


def describe(
    columns: dict[str, Coded],
    sample: Sample,
    clusters: np.ndarray | None,
    worst: np.ndarray,
    gammas: np.ndarray,
    focus: float,
    generator: np.random.Generator,
) -> Grouping:
    """All that is said of groups. `worst` holds each row's share of the worst case at `focus`."""

    def groups_of(labels: Iterable[dict[str, Hashable]], cells: _Cells, *sums: Any) -> list[Group]:
        (means, shares), (sizes, worst_shares) = cells, sums
        figures = (
            sizes.astype(int),
            sample.as_loss(means),
            shares,
            worst_shares,
            worst_shares / shares,
        )
        return [Group(*own) for own in zip(labels, *(x.tolist() for x in figures), strict=True)]

    def curve(cells: _Cells, radii: ArrayLike) -> RiskCurve:
        found = Sample(*cells, sample.ball).curve(np.asarray(radii))
        return dataclasses.replace(
            found, risk=sample.as_loss(found.risk), beta=sample.scale * found.beta
        )

    def shuffled(codes: np.ndarray) -> list[_Cells]:
        return [rows.pooled(own) for own in _shuffles(codes, clusters, generator)]

    rows, solvable = _Cells(sample.row_values, sample.shares), not is_by_row(sample.ball)
    codes, labels = cross(list(columns.values()))
    cells, sums = rows.pooled(codes), [np.bincount(codes, x) for x in (None, worst)]
    by_chance = shuffled(codes) if solvable else []

    summaries = []
    for name, column in columns.items():
        # Each crossed group has one label in this column, so its figures are pooled from theirs.
        parents = np.zeros(len(labels), np.intp)
        parents[codes] = column.codes
        own = cells.pooled(parents)
        totals = (np.bincount(parents, x) for x in sums)
        alone = groups_of(({name: label} for label in column.labels), own, *totals)
        large = (group for group in alone if group.rows >= LEAST_GROUP)
        top, risk, noise = max(large, key=lambda group: group.mean, default=None), None, None
        if solvable:
            draws = (
                [x.pooled(parents) for x in by_chance]
                if clusters is None
                else shuffled(column.codes)
            )
            merged = _without_tiny(np.array([group.rows for group in alone]))
            risk, *risks = (float(curve(x.pooled(merged), [focus]).risk[0]) for x in (own, *draws))
            noise = float(np.mean(risks))
        summaries.append(ColumnSummary(name, len(alone), top, risk, noise))

    crossed = groups_of((dict(zip(columns, x, strict=True)) for x in labels), cells, *sums)
    crossed.sort(key=lambda group: -group.lift)
    if not solvable:
        return Grouping(crossed, summaries, None, None)
    null = np.mean([curve(x, gammas).risk for x in by_chance], 0)
    return Grouping(crossed, summaries, curve(cells, gammas), null)


def _without_tiny(sizes: np.ndarray) -> np.ndarray:
    """New codes that merge the tiny groups, with the next smallest if they are still too few."""
    tiny = sizes < LEAST_GROUP
    if 0 < sizes[tiny].sum() < LEAST_GROUP:
        tiny[np.where(tiny, np.inf, sizes).argmin()] = True
    return np.unique(np.where(tiny, -1, np.arange(len(sizes))), return_inverse=True)[1]


def _shuffles(
    codes: np.ndarray, clusters: np.ndarray | None, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    """Labels that belong to whole clusters move between clusters, and others between rows."""
    labels, spread = codes, slice(None)
    if clusters is not None:
        by_cluster = np.zeros(int(clusters.max()) + 1, codes.dtype)
        by_cluster[clusters] = codes
        if (by_cluster[clusters] == codes).all():
            labels, spread = by_cluster, clusters  # type: ignore[assignment]
    for _ in range(np.clip(_SHUFFLED_ROWS // len(codes), *_SHUFFLES)):
        yield generator.permutation(labels)[spread]
