"""An audit in words and tables."""

import decimal
import math
from typing import TYPE_CHECKING

import numpy as np

from wcgibbs._audit.certificate import CertifiedCurve
from wcgibbs._audit.curves import interval_texts
from wcgibbs._audit.findings import LEAST_GROUP, ColumnSummary
from wcgibbs._inputs.labels import show
from wcgibbs._report.blocks import Table

if TYPE_CHECKING:
    from wcgibbs._audit.result import Audit

_GROUPS_SHOWN = 12


def blocks_of(report: "Audit", digits: int) -> list[str | Table]:
    blocks: list[str | Table] = [_headline(report, digits)]
    if report.shift_in:
        blocks += _feature_blocks(report, digits)
    blocks += [f"If any row may be reweighted, within the {report.ball} ball:"]
    blocks += [_curve_table(report, digits)]
    if report.certificate is not None:
        blocks += [_terms(report.certificate)]
    if report.columns:
        blocks += [f"Each column alone, at gamma = {report.gamma:.4g}:"]
        blocks += [_column_table(report.columns, digits)]
    if report.groups:
        blocks += _group_blocks(report, digits)
    rows = [
        [str(r.row), f"{r.loss:.{digits}g}", f"{r.worst_share:.3%}"] for r in report.heaviest_rows
    ]
    blocks += [f"Heaviest rows at gamma = {report.gamma:.4g}:"]
    blocks += [Table(["row", "loss", "mass"], rows, ">>>")]
    return blocks + [f"Warning: {warning}" for warning in report.warnings]


def count_of(rows: int, clusters: int | None) -> str:
    return f"{rows:,} rows" + ("" if clusters is None else f" in {clusters:,} clusters")


def table_of(columns: dict[str, list[str]]) -> Table:
    return Table(list(columns), list(zip(*columns.values(), strict=True)), ">" * len(columns))


def _headline(report: "Audit", digits: int) -> str:
    rows = count_of(report.rows, report.clusters)
    sentences = [f"The mean loss over {rows} is {report.mean:.{digits}g}."]
    gammas = np.asarray(report.curve.gamma)
    at = np.where(np.isnan(report.curve.risk), np.inf, abs(gammas - report.gamma)).argmin()
    if report.breaking_gamma is not None:
        sentences.insert(0, _verdict(report, report.breaking_gamma, digits))
    else:
        risk, high = report.curve.risk[at], report.curve.high[at]
        sentences.append(
            f"A shift of gamma = {gammas[at]:.4g} can take it to {risk:.{digits}g}, or to "
            f"{high:.{digits}g} allowing for sampling noise."
        )
    if report.certificate is not None:
        sentences.append(_certified(report.certificate, at, digits))
    if report.feature_curve is not None:
        sentences.append(
            f"If only {_listed(report.shift_in)} may shift, the worst found at gamma = "
            f"{gammas[at]:.4g} is {report.feature_curve.risk[at]:.{digits}g}."
        )
    if report.slices:
        first = report.slices[0]
        sentences.append(
            f"The clearest weak spot is {first.description}: {first.share:.1%} of the data, with a "
            f"mean loss of {first.mean:.{digits}g}."
        )
    return " ".join(sentences)


def _verdict(report: "Audit", gamma: float, digits: int) -> str:
    limit = f"the limit of {report.limit:.{max(digits, 6)}g}"
    if math.isinf(gamma):
        return (
            f"No gamma takes the risk to {limit}: no shift within the ball has a loss that large."
        )
    if gamma == 0:
        return f"The risk is already at or past {limit}, at gamma = 0."
    return f"The risk passes {limit} at gamma = {gamma:.4g}."


def _certified(certificate: CertifiedCurve, at: np.intp, digits: int) -> str:
    sure, gamma = f"With {certificate.level:.0%} confidence", certificate.breaking_gamma
    if gamma is None:
        return (
            f"{sure}, the population's worst case at gamma = {certificate.gamma[at]:.4g} is "
            f"certified to be at most {_rounded(certificate.risk[at], digits)}."
        )
    if gamma == 0:
        return (
            "The sample cannot certify that the population is under the limit, even at gamma = 0."
        )
    reach = f"below gamma = {_rounded(gamma, 4, decimal.ROUND_FLOOR)}"
    return (
        f"{sure}, the population is certified to stay under the limit "
        f"{'at every gamma' if math.isinf(gamma) else reach}."
    )


def _terms(certificate: CertifiedCurve) -> str:
    low, high = certificate.loss_range
    return (
        f"The certified risks bound the population's worst case, at every gamma at once and with "
        f"probability {certificate.level:.0%}. They assume independent rows that the model never "
        f"saw, and that no loss can lie outside [{low:g}, {high:g}]. They hold for one look at the "
        "data: if you audit again as rows arrive, until a bound is low enough, it fails more often."
    )


def _rounded(value: float, digits: int, way: str = decimal.ROUND_CEILING) -> str:
    """Rounded in one direction, so that what is printed is still a bound."""
    return f"{float(decimal.Context(digits, way).create_decimal(repr(float(value)))):.{digits}g}"


def _listed(names: list[str]) -> str:
    shown = [show(name) for name in names]
    if len(shown) > 8:
        return f"the {len(shown)} named columns"
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _feature_blocks(report: "Audit", digits: int) -> list[str | Table]:
    blocks: list[str | Table] = []
    if (curve := report.feature_curve) is not None:
        columns = {
            "gamma": [f"{x:.4g}" for x in curve.gamma],
            "worst risk found": [f"{x:.{digits}g}" for x in curve.risk],
            "95% interval": interval_texts(curve, digits),
        }
        blocks += [
            f"If only those columns shift, within the {report.ball} ball:",
            table_of(columns),
        ]
    if not report.slices:
        return [*blocks, "No slice of those columns has a clearly higher loss on held-out rows."]
    rows = [
        [
            own.description,
            f"{own.rows:,}",
            f"{own.share:.1%}",
            f"{own.mean:.{digits}g}",
            f"{own.low:.{digits}g} to {own.high:.{digits}g}",
        ]
        for own in report.slices
    ]
    table = Table(["slice", "rows", "share", "mean loss", "95% interval"], rows, "<>>>>")
    return [*blocks, "Slices of high loss, found on some rows and measured on the others:", table]


def _curve_table(report: "Audit", digits: int) -> Table:
    curve = report.curve
    columns = {
        "gamma": [f"{x:.4g}" for x in curve.gamma],
        "worst risk": [f"{x:.{digits}g}" for x in curve.risk],
        "95% interval": interval_texts(curve, digits),
        "effective rows": [f"{x:,.0f}" for x in curve.effective_rows],
    }
    if report.certificate is not None:
        columns["certified"] = [_rounded(x, digits) for x in report.certificate.risk]
    if report.group_curve is not None:
        columns["if only groups shift"] = [f"{x:.{digits}g}" for x in report.group_curve.risk]
    if report.shuffled_group_risk is not None:
        columns["labels shuffled"] = [f"{x:.{digits}g}" for x in report.shuffled_group_risk]
    return table_of(columns)


def _column_table(columns: list[ColumnSummary], digits: int) -> Table:
    def cells(own: ColumnSummary) -> list[str]:
        worst = ["(all too small)", "", ""]
        if own.worst is not None:
            label = show(own.worst.labels[own.name])
            worst = [label, f"{own.worst.rows:,}", f"{own.worst.mean:.{digits}g}"]
        risks = [f"{x:.{digits}g}" for x in (own.risk, own.shuffled_risk) if x is not None]
        return [show(own.name), *worst, *risks]

    rows = [cells(own) for own in columns]
    header = ["column", "worst group", "rows", "mean loss", "if only it shifts", "labels shuffled"]
    return Table(header[: len(rows[0])], rows, "<<>>>>"[: len(rows[0])])


def _group_blocks(report: "Audit", digits: int) -> list[str | Table]:
    large, title = report.large_groups, f"Who is up-weighted at gamma = {report.gamma:.4g}"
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
            f"{g.mean:.{digits}g}",
            f"{g.share:.2%}",
            f"{g.worst_share:.2%}",
            f"{g.lift:.2f}x",
        ]
        for g in groups[:_GROUPS_SHOWN]
    ]
    if len(groups) > _GROUPS_SHOWN:
        rows.append([f"({len(groups) - _GROUPS_SHOWN:,} more)"] + [""] * (len(names) + 4))
    header = [*names, "rows", "mean loss", "share", "worst share", "lift"]
    return [f"{title}:", Table(header, rows, "<" * len(names) + ">" * 5)]
