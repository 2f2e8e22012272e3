"""The tables and caveats that follow the opening of an audit's report."""

import numpy as np

from wcgibbs._audit import formats, yardstick
from wcgibbs._audit.findings import LEAST_GROUP, Row
from wcgibbs._audit.record import AuditRecord
from wcgibbs._audit.summary import digits_of
from wcgibbs._inputs.labels import show
from wcgibbs._report.blocks import FIGURES, Heading, Table

_GROUPS_SHOWN = 12
_SHUFFLED = (
    "Some groups look bad by chance. Dealing the rows to the groups at random shows how much, so "
    "only a figure that is worse than that of random groups is a finding."
)


def detail_blocks(report: AuditRecord) -> list[str | Table]:
    digits = digits_of(report)
    return [
        Heading(f"The worst {show(report.metric)} as the shift grows"),
        yardstick.explanation(report.ball),
        FIGURES,
        *_any_row_blocks(report, digits),
        *_named_column_blocks(report, digits),
        *_group_blocks(report, digits),
        *_row_blocks(report, digits),
        *formats.caveat_blocks(report.warnings),
    ]


def _any_row_blocks(report: AuditRecord, digits: int) -> list[str | Table]:
    curve, notes = report.curve, []
    figures = formats.curve_columns(curve, f"worst {show(report.metric)}", digits)
    columns = {
        "gamma": figures["gamma"],
        yardstick.TITLE: yardstick.column(report._yardsticks, curve.gamma),
    } | figures
    if (certificate := report.certificate) is not None:
        lower = report.higher_is_better
        columns["certified"] = [
            formats.bound_text(x, digits, lower=lower) for x in certificate.risk
        ]
        low, high = certificate.loss_range
        unit, cap = "row" if report.clusters is None else "cluster", certificate.max_weight
        capped = "" if cap is None else f"that no {unit} can weigh more than {cap:g}, "
        notes.append(
            "The certified figures bound the population's worst case, all at once and with "
            f"probability {certificate.level:.0%}. They assume independent "
            f"{unit}s that the model never saw, {capped}and "
            f"that no row can score outside [{low:g}, {high:g}]. They hold for one look at the "
            "data: if you audit again as rows arrive, they fail more often."
        )
    within = "" if report.ball == yardstick.DEFAULT_BALL else f", within the {report.ball} ball"
    return [f"If any row may become more common{within}:", formats.table_of(columns), *notes]


def _named_column_blocks(report: AuditRecord, digits: int) -> list[str | Table]:
    if (curve := report.feature_curve) is None:
        return []
    title = f"If only the mix of {formats.names_text(report.shift_in)} may change:"
    return [title, formats.table_of(formats.curve_columns(curve, "worst found", digits))]


def _group_blocks(report: AuditRecord, digits: int) -> list[str | Table]:
    if not report.groups:
        return []
    blocks: list[str | Table] = [Heading("Groups")]
    if report.group_curve is not None and report.shuffled_group_risk is not None:
        columns = {
            "gamma": formats.number_texts(report.curve.gamma, 4),
            "if only groups shift": formats.number_texts(report.group_curve.risk, digits),
            "random groups": formats.number_texts(report.shuffled_group_risk, digits),
        }
        title = f"The worst {show(report.metric)} if only the mix of groups may change."
        blocks += [f"{title} {_SHUFFLED}", formats.table_of(columns)]
    if len(report.columns) > 1:
        title = f"Each column alone, at gamma = {report.gamma:.4g}:"
        blocks += [title, _column_table(report, digits)]
    return [*blocks, *_lift_blocks(report, digits)]


def _column_table(report: AuditRecord, digits: int) -> Table:
    rows = []
    for column in report.columns:
        worst = ["(all too small)", ""]
        if column.worst is not None:
            worst = [show(column.worst.labels[column.name]), f"{column.worst.mean:.{digits}g}"]
        risks = [f"{x:.{digits}g}" for x in (column.risk, column.shuffled_risk) if x is not None]
        rows.append([show(column.name), *worst, *risks])
    header = ["column", "worst group", show(report.metric), "if only it shifts", "random groups"]
    return Table(header[: len(rows[0])], rows, "<<>>>"[: len(rows[0])])


def _lift_blocks(report: AuditRecord, digits: int) -> list[str | Table]:
    large = report.large_groups
    title = f"Each group's share of the data, and of the worst case at gamma = {report.gamma:.4g}"
    if not large:
        title += f" (no group has {LEAST_GROUP} rows, so this is mostly noise)"
    elif len(large) < len(report.groups):
        small = len(report.groups) - len(large)
        title += f", leaving out {small:,} group{'s' * (small > 1)} of under {LEAST_GROUP} rows"
    groups = large or sorted(report.groups, key=lambda group: -group.rows)
    names = [show(name) for name in groups[0].labels]
    rows = [
        [
            *map(show, g.labels.values()),
            f"{g.rows:,}",
            "undefined" if np.isnan(g.mean) else f"{g.mean:.{digits}g}",
            f"{g.share:.2%}",
            f"{g.worst_share:.2%}",
        ]
        for g in groups[:_GROUPS_SHOWN]
    ]
    if len(groups) > _GROUPS_SHOWN:
        rows.append([f"({len(groups) - _GROUPS_SHOWN:,} more)"] + [""] * (len(names) + 3))
    header = [*names, "rows", show(report.metric), "share", "worst-case share"]
    return [f"{title}:", Table(header, rows, "<" * len(names) + ">" * 4)]


def _row_blocks(report: AuditRecord, digits: int) -> list[str | Table]:
    if not (heaviest := _rows_that_stand_out(report)):
        return []
    rows = [[str(x.row), f"{x.loss:.{digits}g}", f"{x.worst_share:.3%}"] for x in heaviest]
    title = (
        f"The worst case at gamma = {report.gamma:.4g} weights these most. Rows count from 0. "
        "Check them for wrong labels."
    )
    if report._loss_title == "influence":
        title += f" Influence is how fast the {show(report.metric)} worsens as a row gains weight."
    return [
        Heading("The most harmful rows"),
        title,
        Table(["row", report._loss_title, "worst-case share"], rows, ">>>"),
    ]


def _rows_that_stand_out(report: AuditRecord) -> list[Row]:
    """The heaviest rows, unless they are a few out of many that tie, as in a 0-1 loss."""
    rows = report.heaviest_rows
    ties = len({row.loss for row in rows}) <= 2 and len(rows) < report.rows
    return [] if ties or not report.gamma else rows
