"""The figures of `audit_shift`, apart from how they are worded. `ShiftAudit` documents them."""

import dataclasses
from typing import Annotated

import numpy as np


@dataclasses.dataclass(frozen=True)
class ColumnShift:
    """How one column moved between the reference rows and the new ones.

    Attributes:
        name: The column's name.
        effect: How much the metric changes when the reference is reweighted to match the new rows
            in this column alone; NaN if the audit declines. Related columns repeat each other's
            effects, so these do not add up.
        description: The condition on the column whose share of the rows changed most.
        share: The share of the reference rows that meet it.
        new_share: The share of the new rows that do.
    """

    name: str
    effect: float
    description: str
    share: float
    new_share: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ShiftRecord:
    estimate: float
    low: float
    high: float
    kl: float
    effective_rows: float
    overlap: float
    weights: Annotated[np.ndarray, "n"]
    columns: list[ColumnShift]
    warnings: list[str]
    metric: str
    higher_is_better: bool
    reference: float
    without_labels: float
    rows: int
    new_rows: int
    labelled_rows: int = 0
    limit: float | None = None
    verdict: str | None = None
    gap: float | None = None
    from_features: float | None = None
    from_labels: float | None = None
    from_labels_low: float | None = None
    from_labels_high: float | None = None
    gamma_needed: float | None = None
    measured: float | None = None
