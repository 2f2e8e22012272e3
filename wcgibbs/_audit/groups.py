"""The groups of an audit: each `by` column alone, and every combination of them that occurs."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from wcgibbs._audit import caveats
from wcgibbs._audit.findings import LEAST_GROUP, ColumnSummary, Group
from wcgibbs._audit.result import Audit
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.units import Units
from wcgibbs._inputs.labels import Coded, cross
from wcgibbs._inputs.ordered import ordered_label_warnings
from wcgibbs._worst_case.solutions import RiskCurve

_LEAST_COUNTED = 10  # A worst group needs this many rows that count, such as positives for recall.
_LEAST_SHUFFLES, _MOST_SHUFFLES = 2, 20
_SHUFFLED_ROWS = 10**6  # Between those limits, this many rows are shuffled in all.


def with_groups(
    report: Audit,
    columns: dict[str, Coded],
    sample: Sample,
    units: Units,
    live: np.ndarray,
    generator: np.random.Generator,
) -> Audit:
    """Adds to a report all that it says about the `by` columns."""
    worst, counts = report.weights[live], sample.counted(sample.shares) > 0

    def groups_of(labels: Iterable[dict[str, Hashable]], codes: np.ndarray) -> list[Group]:
        sizes, shares, worst_shares = (np.bincount(codes, x) for x in (None, sample.shares, worst))
        figures = sizes, sample.means_by(codes), shares, worst_shares, worst_shares / shares
        return [Group(*x) for x in zip(labels, *(x.tolist() for x in figures), strict=True)]

    def curves(codes: np.ndarray, radii: Iterable[float]) -> list[RiskCurve]:
        """The curve for these groups, and then for each shuffle of them."""
        real_first = itertools.chain([codes], _shuffles(codes, units.clusters, generator))
        return [sample.curve_by(x, radii) for x in real_first]

    can_pool, summaries = not sample.ball._per_row, []
    for name, column in columns.items():
        alone = groups_of(({name: label} for label in column.labels), column.codes)
        large = (
            group
            for group, counted in zip(alone, np.bincount(column.codes, counts), strict=True)
            if group.rows >= LEAST_GROUP and not np.isnan(group.mean)
            # A ratio is infinite in a group that has a numerator but no row that counts.
            if counted >= _LEAST_COUNTED or group.mean == np.inf
        )
        top, risk, noise = max(large, key=lambda group: group.mean, default=None), None, None
        if can_pool:
            merged = _merge_small(np.array([group.rows for group in alone]))[column.codes]
            risk, *risks = (float(x.risk[0]) for x in curves(merged, [report.gamma]))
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
    real, *chance = curves(codes, report.curve.gamma)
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
