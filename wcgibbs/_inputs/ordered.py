"""Reads a column whose values have an order: numbers, dates, times or durations."""

import decimal
import itertools
import numbers
import re
from typing import Any, NamedTuple

import numpy as np

from wcgibbs._inputs.frames import as_series, column_entries
from wcgibbs._inputs.labels import Coded, distinct_values, is_missing, show
from wcgibbs._inputs.times import UnclearTime, read_times, time_text

_MANY_LABELS = 20  # More numbers or dates than this are probably not meant as labels.


class OrderedColumn(NamedTuple):
    """A column in a NumPy dtype that can be sorted.

    Attributes:
        entries: The values that are not missing.
        present: A mask of the rows that those values are in.
        in_utc: Whether the values are times that had a zone, and were converted to UTC.
    """

    entries: np.ndarray
    present: np.ndarray
    in_utc: bool

    def describe(self, value: np.generic) -> str:
        """Writes a value of the column's dtype for a report."""
        is_time = value.dtype.kind in "Mm"
        return time_text(value, self.in_utc) if is_time else str(value).removesuffix(".0")


def as_ordered(
    values: Any, name: str, size: int, warnings: list[str] | None = None
) -> OrderedColumn | None:
    """Reads a column of `size` rows, or returns None if it holds labels.

    Booleans, categorical types and text are labels, unless the text spells times. A column of
    times that has no single reading is labels too, and a sentence on it is added to `warnings`.
    """
    import narwhals.stable.v2 as nw

    if isinstance(values, OrderedColumn | Coded):  # The command has read this column already.
        return values if isinstance(values, OrderedColumn) else None
    in_utc = False
    if (series := as_series(values)) is not None:
        if series.dtype in (nw.Categorical, nw.Enum):
            return None
        if in_utc := bool(getattr(series.dtype, "time_zone", None)):
            values = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_native()
    entries, present = column_entries(values, name, size)
    if entries.dtype.kind in "OUT":
        try:
            if (column := ordered_objects(distinct_values(entries))) is None:
                return None
        except UnclearTime as error:
            if warnings is not None:
                warnings.append(
                    f"{name} was taken as labels, which have no order, because "
                    f"{show(error.value)!r} {error}. Convert the column to dates."
                )
            return None
        entries, known, in_utc = column.entries, column.present, in_utc or column.in_utc
    else:
        entries = entries.astype(np.float32) if entries.dtype.name == "bfloat16" else entries
        if entries.dtype.kind not in "iufMm":
            return None
        known = entries == entries
        entries = entries if known.all() else entries[known]
    present[present.copy()] = known
    return OrderedColumn(entries, present, in_utc)


def ordered_objects(column: Coded, date_order: str | None = None) -> OrderedColumn | None:
    """Converts a column of Python objects that are all numbers or all times; otherwise None."""
    is_known = np.array([not is_missing(x) and str(x) != "" for x in column.labels], bool)
    values = list(itertools.compress(column.labels, is_known))
    if all(isinstance(x, numbers.Real | decimal.Decimal) for x in values) and not any(
        isinstance(x, bool | np.timedelta64) for x in values
    ):
        converted, in_utc = np.array(values, float), False
    elif times := read_times(values, date_order):
        converted, in_utc = times
    else:
        return None
    present, places = is_known[column.codes], np.cumsum(is_known) - 1
    return OrderedColumn(converted[places[column.codes[present]]], present, in_utc)


def ordered_label_warnings(columns: dict[str, Coded], advice: str) -> list[str]:
    """A sentence for each column of labels that seems to hold measurements or dates instead."""
    return [
        f"{f'Column {name!r}' if name else 'The column'} has {len(labels):,} distinct numbers or "
        f"dates, and each is taken as a label. If their order matters, {advice}."
        for name, (_, labels) in columns.items()
        if len(labels) > _MANY_LABELS and re.match(r"-?(\d|inf$)", str(labels[0]))
    ]
