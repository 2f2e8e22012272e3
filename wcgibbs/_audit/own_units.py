"""Converts a report's figures from risks to its metric's own units, such as F1 or RMSE."""

import dataclasses
from typing import Any, TypeVar

import numpy as np

from wcgibbs._audit.findings import Group
from wcgibbs._audit.result import Audit
from wcgibbs._inputs.arrays import ArrayLike, as_finite_rows
from wcgibbs.metrics import Metric
from wcgibbs.metrics._links import LINKS, Link
from wcgibbs.metrics._ratios import Mean

T = TypeVar("T")
_RISKS = ("risk", "mean", "low", "high", "shuffled_risk")


def range_of_losses(loss_range: ArrayLike | None, metric: Metric) -> ArrayLike | None:
    """Converts the range of a metric on one row to the range of that row's loss."""
    if loss_range is None or (metric._link is LINKS["same"] and isinstance(metric, Mean)):
        return loss_range
    if not isinstance(metric, Mean):
        raise ValueError(
            f"a certificate bounds a mean over rows, which {metric.name} is not: leave out the "
            "range, or audit accuracy or a loss"
        )
    ends = metric._link.risk(as_finite_rows(loss_range, "loss_range"))
    return ends[::-1] if metric.higher_is_better else ends


def converted(record: T, link: Link) -> T:
    """A curve, a group, a slice or a column's summary in the metric's units. None stays None."""
    if record is None or link is LINKS["same"]:
        return record
    old: dict[str, Any] = vars(record)
    new = {name: link.value(old[name]) for name in _RISKS if old.get(name) is not None}
    if link.falls and "low" in new:
        new["low"], new["high"] = new["high"], new["low"]
    if "beta" in old:
        with np.errstate(all="ignore"):
            new["beta"] = np.where(old["beta"] == 0, 0, old["beta"] * link.slope(old["risk"]))
    if isinstance(old.get("worst"), Group):
        new["worst"] = converted(old["worst"], link)
    if "loss_range" in old:
        new["loss_range"] = tuple(
            sorted(map(link.value, np.maximum(old["loss_range"], 0).tolist()))
        )
    return dataclasses.replace(record, **new)  # type: ignore[type-var]


def in_own_units(report: Audit, link: Link) -> Audit:
    """Converts every figure but the limit, which is stored as it was given."""
    shuffled = report.shuffled_group_risk
    return dataclasses.replace(
        report,
        mean=link.value(report.mean),
        _interval=tuple(sorted(map(link.value, report._interval))),
        _after_small_shift=link.value(report._after_small_shift),
        curve=converted(report.curve, link),
        group_curve=converted(report.group_curve, link),
        feature_curve=converted(report.feature_curve, link),
        certificate=converted(report.certificate, link),
        shuffled_group_risk=None if shuffled is None else link.value(shuffled),
        groups=[converted(x, link) for x in report.groups],
        columns=[converted(x, link) for x in report.columns],
        slices=[converted(x, link) for x in report.slices],
    )
