"""The parts of a report: its curves, and the groups, rows and slices that it points to."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Annotated

import numpy as np
from jax import Array

from wcgibbs._core.pytree import pytree_dataclass
from wcgibbs._inputs.labels import show
from wcgibbs._worst_case.solutions import RiskCurve

LEAST_GROUP = 30  # A group with fewer rows is kept out of the report's tables.
BROAD_SHARE = 0.4  # A slice with more of the data is a broad pattern, and no weak spot.


@pytree_dataclass
class AuditCurve(RiskCurve):
    r"""A `RiskCurve` with an estimate of its sampling noise.

    Attributes:
        low: The lower end of the risk's 95% interval.
        high: The upper end.
        effective_rows: Kish's effective sample size, $1 / \sum_i q_i^2$, of the worst case $q$.

    Examples:
        >>> import wcgibbs as wg
        >>> curve = wg.audit([0.0] * 200, gammas=[0]).curve
        >>> print(f"{curve.low[0]:.3f} to {curve.high[0]:.3f}")
        0.000 to 0.018
    """

    low: Annotated[Array, "radii"]
    high: Annotated[Array, "radii"]
    effective_rows: Annotated[Array, "radii"]


@pytree_dataclass
class IntervalCurve:
    """A risk, or a difference of two risks, at each radius.

    Attributes:
        gamma: The radii.
        risk: The estimate at each.
        low: The lower end of its 95% interval.
        high: The upper end.
    """

    gamma: Annotated[np.ndarray, "radii"]
    risk: Annotated[np.ndarray, "radii"]
    low: Annotated[np.ndarray, "radii"]
    high: Annotated[np.ndarray, "radii"]


@dataclasses.dataclass(frozen=True)
class Group:
    """The rows that share one combination of labels in the `by` columns.

    Attributes:
        labels: Each column's name, mapped to the group's label; None is missing.
        rows: How many rows it has.
        mean: Their mean loss, or their own value of the metric; NaN where that is not defined.
        share: Their share of the weight.
        worst_share: Their share of the worst case, at the audit's `gamma`.
        lift: `worst_share / share`.

    Examples:
        >>> import wcgibbs as wg
        >>> group = wg.audit([0.0, 1.0, 3.0], gammas=[0.2], by={"site": list("aab")}).groups[0]
        >>> print(group.name, f"{group.lift:.2f}")
        site=b 1.90
    """

    labels: dict[str, Hashable]
    rows: int
    mean: float
    share: float
    worst_share: float
    lift: float

    @property
    def name(self) -> str:
        """The labels as text, such as `site=north, age=40`."""
        parts = [f"{show(column)}={show(label)}" for column, label in self.labels.items()]
        return (", " if sum(map(len, parts)) < 36 else ",\n").join(parts)


@dataclasses.dataclass(frozen=True)
class Row:
    """One of the rows that carry most of the worst case.

    Attributes:
        row: Its position in the losses, from 0.
        loss: Its loss. For accuracy that is 1 for an error, and for RMSE the squared error. For
            other metrics it is a first-order measure of how much the row worsens the metric.
        worst_share: Its share of the worst case, at the audit's `gamma`.
    """

    row: int
    loss: float
    worst_share: float


@dataclasses.dataclass(frozen=True)
class ColumnSummary:
    """One of the `by` columns, taken alone.

    Attributes:
        name: The column's name.
        groups: How many labels it has.
        worst: Its `Group` of worst `mean` among those of 30 rows or more, or None.
        risk: The worst-case risk at the audit's `gamma` if only this column's mix shifts. Groups of
            under 30 rows are merged. It is None for a ball that has an entry for each row.
        shuffled_risk: The same with the labels shuffled, which shows what noise alone gives.
    """

    name: str
    groups: int
    worst: Group | None
    risk: float | None
    shuffled_risk: float | None


@dataclasses.dataclass(frozen=True, eq=False)
class Slice:
    """Rows that meet a few conditions, and on which the model does worse than on the other rows.

    Attributes:
        description: The conditions, such as `age > 45 and site = north`.
        mask: One flag for each row of the input: whether it meets them and has weight.
        rows: How many rows do.
        share: Their share of the weight.
        mean: Their mean loss, or their own value of the metric. It is estimated on held-out rows,
            so that the search does not make it look worse.
        low: The lower end of its 95% interval.
        high: The upper end.
    """

    description: str
    mask: Annotated[np.ndarray, "n"] = dataclasses.field(repr=False)
    rows: int
    share: float
    mean: float
    low: float
    high: float
