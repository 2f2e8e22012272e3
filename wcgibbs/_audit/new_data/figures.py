"""The two charts of a `ShiftAudit`'s page.

They are plain SVG with each label above its line, so that they stay legible on a phone.
"""

import html
import math
from typing import NamedTuple

from wcgibbs._audit.new_data import wording
from wcgibbs._audit.new_data.result import ShiftAudit
from wcgibbs._inputs.labels import show
from wcgibbs._report.blocks import figures_of

_WIDTH, _MARGIN, _LINE = 400, 40, 44
_MOST_BARS, _LONGEST_NAME = 4, 40
_INTERVAL, _STEM = 'stroke="#a5c8e1" stroke-width="8"', 'stroke="#1f77b4" stroke-width="2"'


class _Line(NamedTuple):
    """A labelled dot at `value`, on a bar from `low` to `high`."""

    label: str
    value: float
    low: float
    high: float


@figures_of.register
def _figures(report: ShiftAudit) -> list[tuple[str, bytes]]:
    if not math.isfinite(report.low + report.high):
        return []
    points = {"reference rows": (report.reference,) * 3}
    if report.labelled_rows and math.isfinite(report.without_labels):
        points["new rows, as expected without their labels"] = (report.without_labels,) * 3
    points["new rows, with the 95% interval"] = report.estimate, report.low, report.high
    lines = [_Line(f"{k}: {wording.number(report, x[0])}", *x) for k, x in points.items()]
    limit = report.limit if report.limit is not None and math.isfinite(report.limit) else None
    title = f"The {show(report.metric)}, before and after"
    charts = [(title, _chart(lines, _INTERVAL, limit, "limit"))]
    effects = {x.name: x.effect for x in report.columns[:_MOST_BARS] if math.isfinite(x.effect)}
    bars = [
        _Line(f"{show(name)[:_LONGEST_NAME]}: {wording.change(x, effects.values())}", x, 0, x)
        for name, x in effects.items()
    ]
    if bars:
        title = "Its change if only one column had moved"
        charts.append((title, _chart(bars, _STEM, 0, "no change")))
    return charts


def _chart(lines: list[_Line], bar: str, mark: float | None, mark_name: str) -> bytes:
    """Draws the lines on one scale, and a mark on each at one value."""
    values = [x for line in lines for x in line[1:]] + ([] if mark is None else [mark])
    least, span = min(values), max(values) - min(values)

    def place(value: float) -> str:
        return f"{_MARGIN + (_WIDTH - 2 * _MARGIN) * ((value - least) / span if span else 0.5):.1f}"

    shapes, bottom = [], _LINE * len(lines)
    for i, line in enumerate(lines):
        y = _LINE * i + 32
        shapes += [
            f'<text y="{y - 15}">{html.escape(line.label)}</text>',
            f'<path d="M0 {y}H{_WIDTH}" stroke="#ddd"/>',
            f'<path d="M{place(line.low)} {y}H{place(line.high)}" {bar}/>',
            f'<circle cx="{place(line.value)}" cy="{y}" r="5" fill="#1f77b4"/>',
        ]
        if mark is not None:
            shapes.append(
                f'<path d="M{place(mark)} {y - 8}v16" stroke="#c62828" stroke-width="2"/>'
            )
    if mark is not None:
        style = 'text-anchor="middle" fill="#c62828"'
        shapes.append(f'<text x="{place(mark)}" y="{bottom + 12}" {style}>{mark_name}</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 18}" '
        f'font-family="system-ui, sans-serif" font-size="13">{"".join(shapes)}</svg>'
    ).encode()
