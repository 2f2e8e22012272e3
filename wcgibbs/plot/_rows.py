"""The rows, groups and slices that carry a worst case."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from wcgibbs._audit.result import Audit
from wcgibbs._measures.measure import Measure
from wcgibbs._worst_case.solutions import WorstCase
from wcgibbs.plot import _drawing as drawing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LINES = 20  # This many lines of labels fit beside the bars.


def slices(report: Audit, ax: Axes | None = None) -> Axes:
    """Each slice's held-out mean loss or metric and its 95% interval, beside that of all rows.

    Args:
        report: An audit that was given `shift_in`, and found a slice.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> age = np.arange(1000) % 80
        >>> report = wg.audit(age >= 60, gammas=[0.1], shift_in={"age": age})
        >>> wg.plot.slices(report).get_xlabel()
        'mean loss on held-out rows'
    """
    found = drawing.expect(report, (Audit,)).slices
    if not found:
        raise ValueError("this audit has no slices: it needs shift_in=, and a clear weak spot")
    ax = drawing.axes(ax, f"{drawing.literal(drawing.short(report.metric))} on held-out rows", "")
    names = (f"{x.description} ({x.share:.0%})" for x in found)
    rows = drawing.label_rows(
        ax, [textwrap.fill(name, 26, max_lines=4, break_long_words=False) for name in names]
    )
    ax.hlines(rows, [x.low for x in found], [x.high for x in found], color="C3")
    ax.plot([x.mean for x in found], rows, "o", color="C3")
    ax.axvline(report.mean, label="all rows", **drawing.GUIDE)
    return drawing.add_legend(ax)


def concentration(
    results: WorstCase | Measure | Audit | Mapping[str, WorstCase | Measure | Audit],
    ax: Axes | None = None,
) -> Axes:
    """The share of the mass that the heaviest rows carry, beside equal weights.

    Args:
        results: A result, or a mapping from names to results.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.

    Examples:
        >>> import wcgibbs as wg
        >>> worst = wg.worst_case(wg.Measure.empirical([0.0, 1.0, 3.0]), lambda z: z, 0.2)
        >>> print(wg.plot.concentration(worst).lines[0].get_ydata().round(3))
        [0.634 0.863 1.   ]
    """
    named = drawing.by_name(results, (WorstCase, Measure, Audit))
    ax = drawing.axes(ax, "heaviest share of the rows", "share of the mass")
    longest = 1
    for name, result in named:
        if isinstance(result, Audit):
            name, weights = name or rf"worst case at $\gamma$ = {result.gamma:.3g}", result.weights
        else:  # A measure's total mass may overflow its dtype, so we divide by the largest weight.
            logs = np.asarray(getattr(result, "measure", result).log_weights, float)
            weights = np.exp(logs - logs.max(-1, keepdims=True))
        if isinstance(result, WorstCase):
            weights = drawing.only_answers(ax, np.asarray(result.status)[..., None], weights)
        for label, row in drawing.lanes_of(name, weights):
            carried = np.cumsum(np.sort(row)[::-1])
            count = np.unique(np.geomspace(1, len(row), drawing.POINTS).round().astype(int))
            drawing.add_line(ax, count / len(row), carried[count - 1] / carried[-1], label)
            longest = max(longest, len(row))
    equal = np.geomspace(1 / longest, 1, drawing.POINTS)
    ax.plot(equal, equal, label="equal weights", **drawing.GUIDE)
    ax.set_xscale("log")
    return drawing.add_legend(ax)


def group_lifts(report: Audit, ax: Axes | None = None) -> Axes:
    """Each group's lift: its share of the worst case, divided by its share of the data.

    Of many groups, only the highest and the lowest are drawn. Groups of under 30 rows are left out,
    unless there are no others.

    Args:
        report: An audit that was given `by`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.

    Examples:
        >>> import wcgibbs as wg
        >>> report = wg.audit([0.0, 1.0, 3.0], by={"site": ["a", "a", "b"]})
        >>> [label.get_text() for label in wg.plot.group_lifts(report).get_yticklabels()]
        ['site=b', 'site=a']
    """
    groups = drawing.expect(report, (Audit,)).large_groups or report.groups
    if not groups:
        raise ValueError("this audit has no groups: pass by= to audit")
    lines = 1 + max(
        group.name.count("\n") for group in groups[: drawing.BARS] + groups[-drawing.BARS :]
    )
    bars = min(drawing.BARS, max(_LINES // lines, 2))
    if len(groups) > bars:
        lowest = max(bars // 4, 1)
        groups = groups[: bars - lowest] + groups[-lowest:]
    ax = drawing.axes(ax, f"worst-case share / share,\nat gamma = {report.gamma:.3g}", "")
    lifts = np.array([group.lift for group in groups])
    rows = drawing.label_rows(ax, [group.name for group in groups])
    ax.barh(rows, lifts - 1, left=1, color=np.where(lifts > 1, "C3", "C0"))
    ax.axvline(1, **drawing.GUIDE)
    return ax
