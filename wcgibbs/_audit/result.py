"""The result of an audit, and how it prints."""

from __future__ import annotations

import dataclasses
import decimal
import math
from typing import Annotated

import numpy as np

from wcgibbs._audit import formats
from wcgibbs._audit.certificate import CertifiedCurve
from wcgibbs._audit.findings import (
    LEAST_GROUP,
    AuditCurve,
    ColumnSummary,
    Group,
    IntervalCurve,
    Row,
    Slice,
)
from wcgibbs._inputs.labels import show
from wcgibbs._report.blocks import Report, Table, digits_for
from wcgibbs._worst_case.solutions import RiskCurve

_GROUPS_SHOWN = 12


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Audit(Report):
    """The result of `audit`. It prints as a report, in a terminal or a notebook.

    Attributes:
        rows: How many rows have weight.
        mean: The mean loss, or the value of the metric that was audited.
        limit: The risk that must not be passed, or None.
        breaking_gamma: The least gamma at which the worst-case risk reaches `limit`, or None.
        curve: The worst-case risk at each radius, with its 95% interval.
        group_curve: A `RiskCurve` for when only the mix of groups may shift; None without `by`.
        gamma: The radius at which the next three fields are taken. It is `breaking_gamma` if that
            is positive and finite, or else the radius in `curve` that is nearest to 0.1.
        groups: A `Group` for each combination of the `by` labels, the most up-weighted first.
        heaviest_rows: A `Row` for each of the ten rows to which the worst case gives most mass.
        weights: Every row's share of the worst case's mass.
        warnings: Sentences that say where the figures may mislead.
        ball: The name of the ball, such as `"KL"`.
        clusters: How many clusters there are, or None without `cluster`.
        columns: A `ColumnSummary` for each of the `by` columns.
        shuffled_group_risk: What `group_curve.risk` is on average with the labels shuffled.
        shift_in: The names of the columns that may shift.
        feature_curve: The risk when only those columns shift; None without them.
        slices: Each `Slice` of those columns that held-out rows confirm, the clearest first.
        certificate: Bounds on the population's worst-case risk; None without `loss_range`.
        metric: The metric's name. `mean`, `limit` and every risk are in its units.
        higher_is_better: Whether the metric is a score. Its worst case is then its lowest value,
            and `limit` is a floor.

    Examples:
        >>> import wcgibbs as wg
        >>> report = wg.audit([0.0, 1.0, 3.0], gammas=[0.2])
        >>> print(f"{report.mean:.3f} {report.curve.risk[0]:.3f} {report.heaviest_rows[0].row}")
        1.333 2.131 2
    """

    rows: int
    mean: float
    limit: float | None
    breaking_gamma: float | None
    curve: AuditCurve
    group_curve: RiskCurve | None
    gamma: float
    groups: list[Group]
    heaviest_rows: list[Row]
    weights: Annotated[np.ndarray, "n"]
    warnings: list[str]
    ball: str = "KL"
    clusters: int | None = None
    columns: list[ColumnSummary] = dataclasses.field(default_factory=list)
    shuffled_group_risk: Annotated[np.ndarray, "radii"] | None = None
    shift_in: list[str] = dataclasses.field(default_factory=list)
    feature_curve: IntervalCurve | None = None
    slices: list[Slice] = dataclasses.field(default_factory=list)
    certificate: CertifiedCurve | None = None
    metric: str = "mean loss"
    higher_is_better: bool = False

    @property
    def large_groups(self) -> list[Group]:
        """The `groups` of 30 rows or more, whose figures are not mostly noise."""
        return [group for group in self.groups if group.rows >= LEAST_GROUP]

    def to_dict(self) -> dict[str, object]:
        """The report in built-in types. To store it, use `to_json`.

        Returns:
            Every field but `weights` and the slices' masks.

        Examples:
            >>> import wcgibbs as wg
            >>> wg.audit([0.0, 1.0, 3.0], gammas=[0.2]).to_dict()["curve"]["status"]
            ['CONVERGED']
        """
        return formats.as_built_in(self)

    def to_json(self) -> str:
        """The fields of `to_dict` as strict JSON, in a format that is only ever added to.

        A number that JSON cannot hold is the text `"Infinity"`, `"-Infinity"` or `"NaN"`, which
        `float` reads. The manual lists the fields.

        Returns:
            One JSON object, on one line.

        Examples:
            >>> import json
            >>> import wcgibbs as wg
            >>> stored = json.loads(wg.audit([0.0, 1.0, 3.0], limit=5).to_json())
            >>> stored["format_version"], stored["breaking_gamma"]
            (1, 'Infinity')
        """
        return formats.as_json(self)

    def _blocks(self) -> list[str | Table]:
        # Numbers get enough digits to show how the losses differ, however large their offset.
        spread = max((abs(row.loss - self.mean) for row in self.heaviest_rows), default=0)
        digits = digits_for(self.mean, spread)
        blocks: list[str | Table] = [_headline(self, digits)]
        if self.shift_in:
            blocks += _feature_blocks(self, digits)
        blocks += _curve_blocks(self, digits)
        if self.columns:
            title = f"Each column alone, at gamma = {self.gamma:.4g}:"
            blocks += [title, _column_table(self.columns, digits)]
        if self.groups:
            blocks += _group_blocks(self, digits)
        rows = [
            [str(r.row), f"{r.loss:.{digits}g}", f"{r.worst_share:.3%}"] for r in self.heaviest_rows
        ]
        title = f"Heaviest rows at gamma = {self.gamma:.4g}:"
        blocks += [title, Table(["row", "loss", "mass"], rows, ">>>")]
        return blocks + [f"Warning: {warning}" for warning in self.warnings]


def _headline(report: Audit, digits: int) -> str:
    rows = formats.count_text(report.rows, report.clusters)
    sentences = [f"The mean loss over {rows} is {report.mean:.{digits}g}."]
    gammas = np.asarray(report.curve.gamma)
    # The headline quotes the row of the curve that is nearest to the report's own gamma.
    at = np.where(np.isnan(report.curve.risk), np.inf, abs(gammas - report.gamma)).argmin()
    if report.breaking_gamma is not None:
        sentences.insert(0, _limit_sentence(report, report.breaking_gamma, digits))
    else:
        risk, high = report.curve.risk[at], report.curve.high[at]
        sentences.append(
            f"A shift of gamma = {gammas[at]:.4g} can take it to {risk:.{digits}g}, or to "
            f"{high:.{digits}g} allowing for sampling noise."
        )
    if report.certificate is not None:
        sentences.append(_certified_sentence(report.certificate, at, digits))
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


def _limit_sentence(report: Audit, gamma: float, digits: int) -> str:
    limit = f"the limit of {report.limit:.{max(digits, 6)}g}"
    if math.isinf(gamma):
        return (
            f"No gamma takes the risk to {limit}: no shift within the ball has a loss that large."
        )
    if gamma == 0:
        return f"The risk is already at or past {limit}, at gamma = 0."
    return f"The risk passes {limit} at gamma = {gamma:.4g}."


def _certified_sentence(certificate: CertifiedCurve, at: np.intp, digits: int) -> str:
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


def _rounded(value: float, digits: int, way: str = decimal.ROUND_CEILING) -> str:
    """Rounds in one direction, so that what is printed is still a bound."""
    return f"{float(decimal.Context(digits, way).create_decimal(repr(float(value)))):.{digits}g}"


def _listed(names: list[str]) -> str:
    shown = [show(name) for name in names]
    if len(shown) > 8:
        return f"the {len(shown)} named columns"
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _feature_blocks(report: Audit, digits: int) -> list[str | Table]:
    blocks: list[str | Table] = []
    if (curve := report.feature_curve) is not None:
        table = formats.table_of(formats.curve_columns(curve, "worst risk found", digits))
        blocks += [f"If only those columns shift, within the {report.ball} ball:", table]
    if not report.slices:
        return [*blocks, "No slice of those columns has a clearly higher loss on held-out rows."]
    rows = [
        [
            found.description,
            f"{found.rows:,}",
            f"{found.share:.1%}",
            f"{found.mean:.{digits}g}",
            f"{found.low:.{digits}g} to {found.high:.{digits}g}",
        ]
        for found in report.slices
    ]
    table = Table(["slice", "rows", "share", "mean loss", "95% interval"], rows, "<>>>>")
    return [*blocks, "Slices of high loss, found on some rows and measured on the others:", table]


def _curve_blocks(report: Audit, digits: int) -> list[str | Table]:
    columns, assumptions = formats.curve_columns(report.curve, "worst risk", digits), []
    columns["effective rows"] = [f"{x:,.0f}" for x in report.curve.effective_rows]
    if (certificate := report.certificate) is not None:
        columns["certified"] = [_rounded(x, digits) for x in certificate.risk]
        low, high = certificate.loss_range
        assumptions.append(
            "The certified risks bound the population's worst case, at every gamma at once and "
            f"with probability {certificate.level:.0%}. They assume independent rows that the "
            f"model never saw, and that no loss can lie outside [{low:g}, {high:g}]. They hold for "
            "one look at the data: if you audit again as rows arrive, they fail more often."
        )
    if report.group_curve is not None:
        columns["if only groups shift"] = formats.number_texts(report.group_curve.risk, digits)
    if report.shuffled_group_risk is not None:
        columns["labels shuffled"] = formats.number_texts(report.shuffled_group_risk, digits)
    title = f"If any row may be reweighted, within the {report.ball} ball:"
    return [title, formats.table_of(columns), *assumptions]


def _column_table(columns: list[ColumnSummary], digits: int) -> Table:
    def texts(column: ColumnSummary) -> list[str]:
        worst = ["(all too small)", "", ""]
        if column.worst is not None:
            label = show(column.worst.labels[column.name])
            worst = [label, f"{column.worst.rows:,}", f"{column.worst.mean:.{digits}g}"]
        risks = [f"{x:.{digits}g}" for x in (column.risk, column.shuffled_risk) if x is not None]
        return [show(column.name), *worst, *risks]

    rows = [texts(column) for column in columns]
    header = ["column", "worst group", "rows", "mean loss", "if only it shifts", "labels shuffled"]
    return Table(header[: len(rows[0])], rows, "<<>>>>"[: len(rows[0])])


def _group_blocks(report: Audit, digits: int) -> list[str | Table]:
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
