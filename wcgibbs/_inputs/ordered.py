"""Reads a column whose values have an order: numbers, dates, times or durations."""

import datetime
import decimal
import numbers
import re
from typing import Any, NamedTuple

import numpy as np

from wcgibbs._inputs.frames import as_series, column_entries
from wcgibbs._inputs.labels import Coded, as_numpy_time, is_missing, plain

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]|$)")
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
        if value.dtype.kind == "M":
            zone: Any = "UTC" if self.in_utc else "naive"
            return str(np.datetime_as_string(value, "auto", zone))  # type: ignore[call-overload]
        return str(plain(value) if value.dtype.kind == "m" else value).removesuffix(".0")


def as_ordered(values: Any, name: str, size: int) -> OrderedColumn | None:
    """Reads a column of `size` rows, or returns None if it holds labels.

    Booleans, categorical types and text are labels, except for text in which every value is an
    ISO 8601 date.
    """
    import narwhals.stable.v2 as nw

    in_utc = False
    if (series := as_series(values)) is not None:
        if series.dtype in (nw.Categorical, nw.Enum):
            return None
        if in_utc := bool(getattr(series.dtype, "time_zone", None)):
            values = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_native()
    entries, present = column_entries(values, name, size)
    if entries.dtype.kind in "OUT":
        if (converted := _from_objects(entries, name)) is None:
            return None
        entries, known, had_zones = converted
        in_utc |= had_zones
    else:
        entries = entries.astype(np.float32) if entries.dtype.name == "bfloat16" else entries
        if entries.dtype.kind not in "iufMm":
            return None
        known = entries == entries
        entries = entries if known.all() else entries[known]
    present[present.copy()] = known
    return OrderedColumn(entries, present, in_utc)


def ordered_label_warnings(columns: dict[str, Coded], advice: str) -> list[str]:
    """A sentence for each column of labels that seems to hold measurements or dates instead."""
    return [
        f"{f'Column {name!r}' if name else 'The column'} has {len(labels):,} distinct numbers or "
        f"dates, and each is taken as a label. If their order matters, {advice}."
        for name, (_, labels) in columns.items()
        if len(labels) > _MANY_LABELS and re.match(r"-?(\d|inf$)", str(labels[0]))
    ]


def _from_objects(entries: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray, bool] | None:
    """Converts Python objects that are all numbers, all times or all durations to one dtype.

    Returns:
        The values that are not missing, a mask of their places, and whether they had time zones.
    """
    converted, zones, known = [], set(), np.zeros(len(entries), bool)
    for i, value in enumerate(entries):
        if is_missing(value) or (isinstance(value, str) and not value):
            continue
        if isinstance(value, str) and _ISO_DATE.match(value):
            try:
                value = datetime.datetime.fromisoformat(value)
            except ValueError:
                return None
        value = getattr(value, "start_time", value)  # A pandas Period is ordered by its start.
        if (time := as_numpy_time(value)) is not None:
            converted.append(time)
            zones.add(isinstance(value, datetime.datetime) and value.tzinfo is not None)
        elif isinstance(value, numbers.Real | decimal.Decimal) and not isinstance(value, bool):
            converted.append(float(value))
        else:
            return None
        known[i] = True
    if len(set(map(type, converted))) > 1:
        return None
    if len(zones) > 1:
        raise ValueError(f"{name} has times with a zone and times without: give all or none a zone")
    return np.array(converted), known, True in zones
