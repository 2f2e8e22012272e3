"""Reads dates, times and durations from objects or text, and writes them in one standard form."""

import contextlib
import datetime
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

DATE_ORDERS = ("dmy", "mdy", "ymd")
_SAMPLED = 100
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]|$)")
# A time of day, or a duration as Python and pandas write one: 09:30, or 2 days, 3:04:05.5.
_CLOCK = re.compile(r"(?:(-?\d{1,8}) days?,? \+?)?(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_LOCAL_DATE = re.compile(r"(\w+)([-/. ])(\w+),?\2(\d+)(?:,? (\d+:.+))?")
_VERSION_NUMBER = re.compile(r"(?!\d\d\.\d\d\.\d\d$)\d\d?\.\d+\.\d\d?")


class UnclearTime(ValueError):
    """A column holds times, but `value` cannot be placed among them."""

    def __init__(self, reason: str, value: Any, needs_order: bool = False) -> None:
        super().__init__(reason)
        self.value, self.needs_order = value, needs_order


def as_numpy_time(value: Any) -> Any:
    """Converts a date, time or duration to NumPy's type for it. Anything else gives None.

    A time with a zone is converted to UTC. A time of day becomes the duration since midnight.
    """
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value, None) - datetime.datetime.min
    if has_zone(value):
        return as_numpy_time(value.replace(tzinfo=None)) - np.timedelta64(value.utcoffset())
    if not isinstance(value, datetime.date | datetime.timedelta):
        return value if isinstance(value, np.datetime64 | np.timedelta64) else None
    if hasattr(value, "to_numpy"):  # The types of pandas have nanoseconds, which NumPy would drop.
        return value.to_numpy()
    return np.datetime64(value) if isinstance(value, datetime.date) else np.timedelta64(value)


def has_zone(value: Any) -> bool:
    return isinstance(value, datetime.datetime) and value.tzinfo is not None


def time_text(time: Any, in_utc: bool) -> str:
    """Writes a NumPy time as in 2020-01-31T09:30, or a duration as in 2 days, 03:04:05.5.

    The text does not depend on the unit that the value is held in.
    """
    if isinstance(time, np.datetime64):
        return str(np.datetime_as_string(time, "auto", "UTC" if in_utc else "naive"))
    if np.datetime_data(time.dtype)[0] in ("Y", "M", "generic"):  # These have no fixed length.
        return str(time)
    seconds, rest = divmod(abs(time), np.timedelta64(1, "s"))
    whole = re.sub(r"\b(?=\d:)", "0", str(datetime.timedelta(seconds=int(seconds))))
    fraction = f".{rest // np.timedelta64(1, 'ns'):09}".rstrip("0").rstrip(".")
    return ("" if time == abs(time) else "-") + whole + fraction


def parse_standard_time(text: str) -> datetime.datetime | datetime.timedelta | None:
    """Reads an ISO 8601 date, a time of day or a duration. Other text gives None."""
    if _ISO_DATE.match(text):
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(text.replace(" UTC", "Z"))
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = map(float, clock.groups("0"))
        return datetime.timedelta(days, seconds, minutes=minutes, hours=hours)
    return None


def _parse_local_date(text: str, order: str) -> datetime.datetime | None:
    """Reads a date such as 31/1/2020 9:30 PM, whose parts are in `order` unless it shows theirs."""
    text = f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", text) else text  # A month without a day.
    if _VERSION_NUMBER.fullmatch(text) or not (found := _LOCAL_DATE.fullmatch(text)):
        return None
    first, _, second, third, clock = found.groups("00:00")
    order = "mdy" if first.isalpha() else "ymd" if len(first) == 4 else order
    year, month, day = ((first, second, third)[order.index(part)] for part in "ymd")
    formats = [
        "%Y" if len(year) == 4 else "%y",
        "%m" if month.isdigit() else "%b" if len(month) == 3 else "%B",
        "%d",
        ("%I:%M{} %p" if clock[-1] in "Mm" else "%H:%M{}").format(":%S" * (clock.count(":") - 1)),
    ]
    with contextlib.suppress(ValueError):
        return datetime.datetime.strptime(f"{year} {month} {day} {clock}", " ".join(formats))
    return None


def _standard_time(value: Any) -> Any:
    """The time that a value stands for, if that does not depend on the order of day and month."""
    if isinstance(value, str):
        return parse_standard_time(value)
    value = getattr(value, "start_time", value)  # A pandas Period is ordered by its start.
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    return value if is_time else as_numpy_time(value)


def read_times(values: Sequence[Any], order: str | None = None) -> tuple[np.ndarray, bool] | None:
    """Converts a column's distinct values to NumPy times, or gives None if most are not times.

    Args:
        values: Objects or text, none of them missing.
        order: One of `DATE_ORDERS`. By default it is the only one in which every date is valid.

    Returns:
        The times, and whether they had zones and were converted to UTC.

    Raises:
        UnclearTime: If most values are times, but the column has no single reading.
    """
    sample = values[:: len(values) // _SAMPLED + 1]
    recognised = sum(
        _standard_time(value) is not None
        or any(_parse_local_date(str(value), own) for own in DATE_ORDERS)
        for value in sample
    )
    if 2 * recognised <= len(sample):
        return None

    times = list(map(_standard_time, values))
    local = [i for i, time in enumerate(times) if time is None]
    readings = [  # Each one ends at the first value that is not valid in its order.
        list(itertools.takewhile(bool, (_parse_local_date(str(values[i]), own) for i in local)))
        for own in ([order] if order else DATE_ORDERS)
    ]
    longest = max(readings, key=len)
    if len(longest) < len(local):
        raise UnclearTime("is not a date like the others", values[local[len(longest)]])
    complete = [reading for reading in readings if len(reading) == len(local)]
    for i, *dates in zip(local, *complete, strict=True):
        if len(set(dates)) > 1:
            raise UnclearTime("does not show which part is the day", values[i], needs_order=True)
        times[i] = dates[0]

    converted, in_utc = list(map(as_numpy_time, times)), has_zone(times[0])
    for i, time in enumerate(times):
        if type(converted[i]) is not type(converted[0]):
            raise UnclearTime("mixes dates with times of day or durations", values[i])
        if has_zone(time) != in_utc:
            raise UnclearTime("mixes times that have a zone with times that have none", values[i])
    return np.array(converted), in_utc
