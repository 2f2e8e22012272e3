"""The groups, rows and slices that an audit points to."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Annotated

import numpy as np

from wcgibbs._inputs.labels import show

LEAST_GROUP = 30  # A group with fewer rows is kept out of the report's tables.


@dataclasses.dataclass(frozen=True)
class Group:
    """One combination of the `by` columns.

    Attributes:
        labels: Each column's name, mapped to the group's label; None is missing.
        rows: How many rows it has.
        mean: Their mean loss.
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
        loss: Its loss.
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
        worst: Its `Group` of largest mean loss among those of 30 rows or more, or None.
        risk: The worst-case risk at the audit's `gamma` if only this column's mix shifts, with
            its smaller groups merged. It is None for a ball with one entry a row.
        shuffled_risk: The same with the labels shuffled: what noise alone gives.
    """

    name: str
    groups: int
    worst: Group | None
    risk: float | None
    shuffled_risk: float | None


@dataclasses.dataclass(frozen=True, eq=False)
class Slice:
    """Rows that meet a few conditions, and whose loss is above the others'.

    Attributes:
        description: The conditions, such as `age > 45 and site = north`.
        mask: Which of all the rows meet them and have weight.
        rows: How many do.
        share: Their share of the weight.
        mean: Their mean loss, estimated on held-out rows so that the search does not inflate it.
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
