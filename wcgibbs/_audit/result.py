"""The result of an audit."""

from __future__ import annotations

import dataclasses

from wcgibbs._audit import formats
from wcgibbs._audit.details import detail_blocks
from wcgibbs._audit.record import AuditRecord
from wcgibbs._audit.summary import summary_blocks
from wcgibbs._report.blocks import Report, Table


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Audit(AuditRecord, Report):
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
        return [*summary_blocks(self), *detail_blocks(self)]
