"""The result of `audit_shift`."""

from __future__ import annotations

import dataclasses

from wcgibbs._audit import formats
from wcgibbs._audit.new_data import wording
from wcgibbs._audit.new_data.record import ShiftRecord
from wcgibbs._report.blocks import Report, Table


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ShiftAudit(ShiftRecord, Report):
    """The result of `audit_shift`. It prints as a report, in the metric's own units.

    The audit *declines* if `overlap` is under 0.15 or `effective_rows` under 10. Whatever rests on
    reweighting the reference is then NaN. The fields from `gap` on are None without new labels.

    Attributes:
        estimate: The metric on the new rows. It uses any new labels, and is their plain value if
            every row has one. It is NaN if the audit declines and there are none.
        low: The low end of its 95% interval. Without new labels, the interval assumes that the
            labels depend on the columns as before.
        high: The high end.
        kl: An estimate of the KL divergence of the new columns from the reference's. It errs low.
        effective_rows: How many equal rows would be as concentrated as `weights`.
        overlap: The share of the new rows that resemble some reference rows.
        weights: Each reference row's share, when they are reweighted to resemble the new rows.
        columns: A `ColumnShift` for each column, the largest effect in either direction first. If
            the audit declines, the column that moved most is first.
        warnings: Sentences that say where the figures may mislead.
        metric: The metric's name, such as `"mean loss"` or `"F1"`.
        higher_is_better: Whether `limit` is a floor.
        reference: The metric on the reference rows.
        without_labels: The metric under `weights`, which is the estimate that uses no new label.
        rows: How many reference rows have weight.
        new_rows: How many new rows do.
        labelled_rows: How many of those have a label that was used.
        limit: The worst value that is acceptable, or None.
        verdict: `"within"` or `"beyond"` if the whole interval is on that side of the limit, or
            else `"unclear"`. It is None without a limit.
        gap: `estimate` less `reference`.
        from_features: The part of the gap that is due to the change in the columns.
        from_labels: The rest, which is how the metric changed among rows that look alike.
        from_labels_low: The low end of that part's 95% interval.
        from_labels_high: The high end.
        gamma_needed: The least KL radius at which `audit` of the reference reaches `estimate`. It
            is 0 if the metric did not get worse, and inf if no reweighting reaches it.
        measured: The metric on the labelled new rows alone, weighted to resemble all the new rows.

    Examples:
        >>> import wcgibbs as wg
        >>> sites = {"site": ["a", "b"] * 100}
        >>> report = wg.audit_shift([0, 1] * 100, sites, sites, new_losses=[0, 3] * 100, limit=1)
        >>> print(f"{report.verdict} {report.gap:.1f} {report.from_labels:.1f}")
        beyond 1.0 1.0
    """

    def to_dict(self) -> dict[str, object]:
        """The report in built-in types. To store it, use `to_json`.

        Returns:
            Every field but `weights`.

        Examples:
            >>> import wcgibbs as wg
            >>> wg.audit_shift([0, 1] * 20, {"x": [0] * 40}, {"x": [0] * 30}).to_dict()["new_rows"]
            30
        """
        return formats.as_built_in(self)

    def to_json(self) -> str:
        """The fields of `to_dict` as strict JSON, in a format that is only ever added to.

        A number that JSON cannot hold is the text `"Infinity"`, `"-Infinity"` or `"NaN"`.

        Returns:
            One JSON object, on one line.

        Examples:
            >>> import json
            >>> import wcgibbs as wg
            >>> report = wg.audit_shift([0, 1] * 50, {"x": [0] * 100}, {"x": [1] * 100})
            >>> json.loads(report.to_json())["estimate"]
            'NaN'
        """
        return formats.as_json(self)

    def _blocks(self) -> list[str | Table]:
        return wording.blocks(self)
