"""Turns a column of labels, of any type, into integer codes.

Labels are compared and reported in their `plain` form, which does not depend on the type that holds
them. So a date is the same label whether it comes from Python, NumPy, pandas or Polars.
"""

import collections
import contextlib
import decimal
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wcgibbs._inputs.frames import column_entries
from wcgibbs._inputs.times import as_numpy_time, has_zone, time_text

_BUILT_IN = (str, bool, int, float)
_IDENTIFIER_TYPES = {str, np.int32, np.int64, np.uint32, np.uint64}
# For each narrow float type, the wider types whose values may have been rounded to it.
_WIDER_FLOATS = {
    "float32": {"float", "float64"},
    "float16": {"float", "float64", "float32"},
    "bfloat16": {"float", "float64", "float32"},
}


class Coded(NamedTuple):
    """A column in which row `i` holds `labels[codes[i]]`."""

    codes: np.ndarray
    labels: list[Any]

    def by_row(self, values: Iterable[object] | None = None, dtype: type = object) -> np.ndarray:
        """Expands one value for each label, by default the label itself, to one for each row."""
        return np.fromiter(self.labels if values is None else values, dtype)[self.codes]


def as_labels(values: Any, name: str, size: int) -> Coded:
    """Reads a column of `size` labels. They keep their own types until `encode` merges them."""
    if isinstance(values, Coded):  # The command has read this column already.
        return values
    entries, present = column_entries(values, name, size)
    found, distinct = distinct_values(entries)
    codes = np.full(size, len(distinct))
    codes[present] = found
    return Coded(codes, [*distinct, None])


def distinct_values(entries: np.ndarray) -> Coded:
    """Numbers the values that differ as they are. `encode` also merges those of equal meaning."""
    if entries.dtype != object:
        distinct, codes = _unique(entries)
        return Coded(codes, list(distinct))
    seen: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
    try:
        codes = np.fromiter(map(seen.__getitem__, entries), np.intp, len(entries))
    except TypeError:  # Some are unhashable, so `encode` is left to merge them.
        return Coded(np.arange(len(entries)), list(entries))
    return Coded(codes, list(seen))


def encode(*parts: Coded) -> Coded:
    """Joins columns end to end, and gives equal values one code.

    The labels come out sorted. Every kind of missing value becomes None, which sorts last.
    """
    # A label that no row has, such as an unused category, is dropped.
    used = [np.flatnonzero(np.bincount(part.codes)) for part in parts]
    values = [[part.labels[i] for i in old] for part, old in zip(parts, used, strict=True)]
    kinds = set(map(type, values[0]))
    if len(parts) == len(kinds) == 1 and kinds <= _IDENTIFIER_TYPES:
        return _encode_identifiers(parts[0], used[0], values[0])
    values = _widen_floats(values)
    seen: dict[Hashable, int] = {}
    labels: list[Hashable] = []

    def code_of(value: Any) -> int:
        code = seen.setdefault(label := plain(value), len(labels))
        if code == len(labels):
            # A tuple is kept as it was given, so that the caller can look up a result with it.
            labels.append(value if _is_hashable_tuple(value) else label)
        return code

    codes = []
    for part, old_codes, distinct in zip(parts, used, values, strict=True):
        renumbered = np.zeros(len(part.labels), np.intp)
        renumbered[old_codes] = [code_of(value) for value in distinct]
        codes.append(renumbered[part.codes])

    def rank(index: int) -> tuple[Any, ...]:
        """Sorts numbers first, then other labels by their text, and None last."""
        label = labels[index]
        number = isinstance(label, int | float)
        return label is None, not number, label if number else str(label)

    order = sorted(range(len(labels)), key=rank)
    return Coded(np.argsort(order)[np.concatenate(codes)], [labels[index] for index in order])


def _encode_identifiers(part: Coded, used: np.ndarray, values: list[Any]) -> Coded:
    """The fast path for a column of only text or only integers, which may have millions of ids."""
    entries = np.array(values, object if isinstance(values[0], str) else None)
    distinct, places = np.unique(entries, return_inverse=True)
    renumbered = np.zeros(len(part.labels), np.intp)
    renumbered[used] = places
    return Coded(renumbered[part.codes], distinct.tolist())


def cross(columns: Sequence[Coded]) -> Coded:
    """Labels each row with the tuple of its labels in several columns, which `encode` has coded."""
    codes = np.zeros(len(columns[0].codes), np.intp)
    for own, labels in columns:  # The codes are renumbered each time, so they cannot overflow.
        distinct, codes = _unique(codes * len(labels) + own)
    examples = np.zeros(len(distinct), np.intp)
    examples[codes] = np.arange(len(codes))
    return Coded(codes, [tuple(labels[own[i]] for own, labels in columns) for i in examples])


def _unique(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse. Small integers are counted, which is faster than sorting."""
    if (
        entries.dtype.kind == "i"
        and entries.size
        and 0 <= entries.min() <= entries.max() < entries.size
    ):
        occurs = np.bincount(entries) > 0
        return np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[entries]
    return np.unique(entries, return_inverse=True)


def _widen_floats(parts: list[list[Any]]) -> list[list[Any]]:
    """Replaces each narrow float by the nearest wider one among the values that rounds to it.

    Without this, 0.1 in a float32 column and 0.1 in a float64 column would be different labels.
    """
    values = [value for part in parts for value in part]
    wider: dict[tuple[type, float], Any] = {}
    for narrow in set(map(type, values)):
        if sources := _WIDER_FLOATS.get(narrow.__name__):
            wide = np.array([value for value in values if type(value).__name__ in sources], float)
            with np.errstate(over="ignore", under="ignore"):
                rounded = wide.astype(narrow).astype(float)
            kept = np.isfinite(rounded) & (rounded != 0)  # An overflow or underflow is no match.
            wide, rounded = wide[kept], rounded[kept]
            nearest_last = np.argsort(-abs(wide - rounded))
            wider |= {(narrow, rounded[i]): wide[i] for i in nearest_last}

    def widen(value: Any) -> Any:
        is_narrow = type(value).__name__ in _WIDER_FLOATS
        return wider.get((type(value), float(value)), value) if is_narrow else value

    return [[widen(value) for value in part] for part in parts] if wider else parts


def _is_hashable_tuple(value: Any) -> bool:
    if isinstance(value, tuple):
        with contextlib.suppress(TypeError):
            hash(value)
            return True
    return False


def is_missing(value: Any) -> bool:
    """Whether a value is None, NaN, NaT or `pandas.NA`."""
    try:
        return value is None or (not getattr(value, "ndim", 0) and bool(value != value))
    except TypeError:  # pandas.NA has no truth value.
        return True


def plain(value: Any) -> Hashable:
    """Converts a label to text, a built-in number, a tuple of those, or None if it is missing."""
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if getattr(value, "ndim", 0):
        return str(value.tolist())
    if is_missing(value):
        return None
    if (time := as_numpy_time(value)) is not None:
        return time_text(time, has_zone(value))
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, tuple):
        return plain(value)
    if isinstance(value, decimal.Decimal):
        if decimal.Decimal(repr(float(value))) != value:  # A float would lose some of its digits.
            return int(value) if value == int(value) else f"{value:f}".rstrip("0")
        value = float(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)  # pandas holds a column of integers as floats if any is missing.
    return value if isinstance(value, _BUILT_IN) else str(value)


def about_placeholder(labels: Iterable[Hashable], predicted: Iterable[Hashable] = ()) -> str | None:
    """A warning if a label looks like a mark for unlabelled rows, as -100 or a lone word does."""
    distinct = set(labels)
    numbers = sorted(x for x in distinct if isinstance(x, int))
    words = sorted(x for x in distinct if isinstance(x, str))
    sentences = []
    if len(numbers) >= 3 and numbers[0] < 0 <= numbers[1] and numbers[0] not in predicted:
        sentences.append(
            f"The label {numbers[0]} was counted as a class, though it is never predicted. If it "
            "marks rows that have no label, leave those rows out."
        )
    if len(numbers) >= 2 and len(words) in (1, 2):
        sentences.append(
            f"The labels are numbers, but {' and '.join(map(repr, words))} counted as a class too. "
            "Leave out any rows that hold units or have no label."
        )
    return " ".join(sentences) or None


def show(label: Hashable) -> str:
    """Writes a label as one line of text, with any control characters escaped."""
    if label is None:
        return "(missing)"
    text = str(plain(label))
    return text if text.isprintable() else repr(text)
