"""The groups of an audit: each `by` column alone, and every combination of them that occurs."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from wcgibbs._audit import caveats
from wcgibbs._audit.findings import LEAST_GROUP, ColumnSummary, Group
from wcgibbs._audit.result import Audit
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.units import Units
from wcgibbs._inputs.labels import Coded, cross
from wcgibbs._inputs.ordered import ordered_label_warnings
from wcgibbs._worst_case.solutions import RiskCurve

_LEAST_SHUFFLES, _MOST_SHUFFLES = 2, 20
_SHUFFLED_ROWS = 10**6  # Between those limits, this many rows are shuffled in all.


class _Means(NamedTuple):
    """The mean value and the share of the weight, for each row or for each group of rows."""

    values: np.ndarray
    shares: np.ndarray

    def pooled(self, codes: np.ndarray) -> "_Means":
        """Merges the entries that have the same code."""
        totals = np.bincount(codes, self.shares)
        return _Means(np.bincount(codes, self.shares / totals[codes] * self.values), totals)


def with_groups(
    report: Audit,
    columns: dict[str, Coded],
    sample: Sample,
    units: Units,
    live: np.ndarray,
    generator: np.random.Generator,
) -> Audit:
    """Adds to a report all that it says about the `by` columns."""
    rows, worst = _Means(sample.row_values, sample.shares), report.weights[live]

    def groups_of(labels: Iterable[dict[str, Hashable]], codes: np.ndarray) -> list[Group]:
        (values, shares), worst_shares = rows.pooled(codes), np.bincount(codes, worst)
        sizes, lifts = np.bincount(codes), worst_shares / shares
        figures = (x.tolist() for x in (sizes, sample.as_loss(values), shares, worst_shares, lifts))
        return [Group(*fields) for fields in zip(labels, *figures, strict=True)]

    def curve(means: _Means, radii: Iterable[float]) -> RiskCurve:
        found = Sample(*means, sample.ball).curve(radii)
        risk, beta = sample.as_loss(found.risk), sample.scale * found.beta
        return dataclasses.replace(found, risk=risk, beta=beta)

    def shuffled(codes: np.ndarray) -> list[_Means]:
        return [rows.pooled(x) for x in _shuffles(codes, units.clusters, generator)]

    can_pool, summaries = not sample.ball._per_row, []
    for name, column in columns.items():
        alone = groups_of(({name: label} for label in column.labels), column.codes)
        large = (group for group in alone if group.rows >= LEAST_GROUP)
        top, risk, noise = max(large, key=lambda group: group.mean, default=None), None, None
        if can_pool:
            merged = _merge_small(np.array([group.rows for group in alone]))[column.codes]
            real_first = rows.pooled(merged), *shuffled(merged)
            risk, *risks = (float(curve(x, [report.gamma]).risk[0]) for x in real_first)
            noise = float(np.mean(risks))
        summaries.append(ColumnSummary(name, len(alone), top, risk, noise))

    codes, labels = cross(list(columns.values()))
    groups = groups_of((dict(zip(columns, x, strict=True)) for x in labels), codes)
    groups.sort(key=lambda group: -group.lift)
    warnings = report.warnings + caveats.about_groups(groups, sample.ball)
    warnings += ordered_label_warnings(columns, "name the column in shift_in, not in by")
    report = dataclasses.replace(report, groups=groups, columns=summaries, warnings=warnings)
    if not can_pool:
        return report
    real, *chance = (curve(x, report.curve.gamma) for x in (rows.pooled(codes), *shuffled(codes)))
    shuffled_risk = np.mean([x.risk for x in chance], 0)
    return dataclasses.replace(report, group_curve=real, shuffled_group_risk=shuffled_risk)


def _merge_small(sizes: np.ndarray) -> np.ndarray:
    """New codes that merge the small groups. If they are still too few, the next smallest joins."""
    small = sizes < LEAST_GROUP
    if 0 < sizes[small].sum() < LEAST_GROUP:
        small[np.where(small, np.inf, sizes).argmin()] = True
    return np.unique(np.where(small, -1, np.arange(len(sizes))), return_inverse=True)[1]


def _shuffles(
    codes: np.ndarray, clusters: np.ndarray | None, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yields shuffles of the labels. The labels of one cluster's rows are kept together."""
    count = np.clip(_SHUFFLED_ROWS // len(codes), _LEAST_SHUFFLES, _MOST_SHUFFLES)
    if clusters is None:
        yield from (generator.permutation(codes) for _ in range(count))
        return
    by_cluster = np.zeros(int(clusters.max()) + 1, codes.dtype)
    by_cluster[clusters] = codes
    if (by_cluster[clusters] == codes).all():
        yield from (generator.permutation(by_cluster)[clusters] for _ in range(count))
        return
    # Rows are lined up by cluster, and get the labels of a line-up in a random order of clusters.
    place = np.argsort(np.argsort(clusters))
    for _ in range(count):
        keys = generator.permutation(len(by_cluster))[clusters] + generator.random(len(codes))
        yield codes[np.argsort(keys)][place]
