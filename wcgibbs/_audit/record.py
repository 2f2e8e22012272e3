"""The figures of an audit, apart from how they are worded. `Audit` documents them."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import numpy as np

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
from wcgibbs._worst_case.solutions import RiskCurve
from wcgibbs.metrics._builders import MEAN_LOSS


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AuditRecord:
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
    metric: str = MEAN_LOSS
    higher_is_better: bool = False
    # The rest are only printed, and not stored.
    _interval: tuple[float, float] = (np.nan, np.nan)  # The 95% interval of `mean`.
    _after_small_shift: float = np.nan  # The interval's worse end at the largest small radius.
    _too_few: bool = False  # Whether the rows are too few to trust any interval.
    _yardsticks: dict[float, float] = dataclasses.field(default_factory=dict)
    _loss_title: str = "loss"  # What the heaviest rows' losses are.

    @property
    def large_groups(self) -> list[Group]:
        """The `groups` of 30 rows or more, whose figures are not mostly noise."""
        return [group for group in self.groups if group.rows >= LEAST_GROUP]
