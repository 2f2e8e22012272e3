"""Reads columns and data frames from pandas, Polars, PyArrow and similar libraries.

The narwhals library gives them one interface. It is imported on first use, so that programs that
pass only plain arrays do not wait for it.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw

_ROWS_AT_A_TIME = 2**16
_COPY_OF_VIEW = {"string_view": "large_string", "binary_view": "large_binary"}


def as_series(value: Any) -> "nw.Series[Any] | None":
    """Wraps a data frame library's column in a narwhals series. Anything else gives None."""
    import narwhals.stable.v2 as nw
    from narwhals import dependencies

    pandas, arrow = dependencies.get_pandas(), dependencies.get_pyarrow()
    if pandas and isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        value = pandas.Series(value)
    if arrow and isinstance(value, arrow.Array):
        value = arrow.chunked_array([value])
    # PyArrow cannot drop the nulls of a view type, so views are copied.
    if arrow and isinstance(value, arrow.ChunkedArray) and str(value.type) in _COPY_OF_VIEW:
        value = value.cast(_COPY_OF_VIEW[str(value.type)])
    held_as = str(getattr(getattr(value, "dtype", None), "pyarrow_dtype", None))
    if pandas and isinstance(value, pandas.Series) and held_as in _COPY_OF_VIEW:
        copy = arrow.array(value).cast(_COPY_OF_VIEW[held_as])
        value = pandas.Series(pandas.arrays.ArrowExtensionArray(copy), name=value.name)
    return (
        nw.from_native(value, series_only=True) if nw.dependencies.is_into_series(value) else None
    )


def from_tensor(value: Any) -> Any:
    """Prepares a PyTorch tensor for conversion to NumPy. Anything else is returned as it is."""
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    return value.float() if "bfloat16" in str(value.dtype) else value  # NumPy has no bfloat16.


def named_columns(value: Any, name: str) -> dict[str, Any] | None:
    """The columns of a data frame or a mapping, by name. Anything else gives None."""
    import narwhals.stable.v2 as nw
    from narwhals import dependencies, exceptions

    arrow = dependencies.get_pyarrow()
    if arrow and isinstance(value, arrow.RecordBatch):
        value = arrow.Table.from_batches([value])
    twice = f"{name} must not have two columns of one name"
    if hasattr(value, "keys") and hasattr(value, "items") and getattr(value, "ndim", 2) == 2:
        pairs = [(str(title), column) for title, column in value.items()]
    else:
        try:
            frame = nw.from_native(value, pass_through=True)
        except exceptions.DuplicateError as error:
            raise ValueError(f"{twice}: {error}") from None
        if isinstance(frame, nw.LazyFrame):
            raise ValueError(f"{name} is a lazy frame: collect it first")
        if not isinstance(frame, nw.DataFrame):
            return None
        pairs = [(title, frame[title].to_native()) for title in frame.columns]
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"{twice}; got {[title for title, _ in pairs]}")
    return dict(pairs)


def column_entries(values: Any, name: str, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a column's entries that are not null or masked, and a mask of their rows.

    None, NaN and NaT may remain among the entries.
    """
    present: np.ndarray
    in_numpy = isinstance(getattr(values, "dtype", None), np.dtype)
    if isinstance(values, list | tuple):  # NumPy would turn a NaN among strings into "nan".
        entries, present = np.fromiter(values, object, len(values)), np.ones(len(values), bool)
    elif not in_numpy and (series := as_series(values)) is not None:
        entries, present = _without_nulls(series)
    elif np.ma.is_masked(values):
        entries, present = values.compressed(), ~values.mask
    else:
        entries = np.asarray(from_tensor(values))
        present = np.ones(entries.shape, bool)
    if present.shape != (size,):
        raise ValueError(
            f"{name} must have shape {(size,)}, one label for each row; got {present.shape}"
        )
    return entries, present


def _without_nulls(series: "nw.Series[Any]") -> tuple[np.ndarray, np.ndarray]:
    """The entries that are not null, and a mask of their rows.

    Nulls are dropped before the conversion to NumPy, which would otherwise turn integers into
    floats.
    """
    import narwhals.stable.v2 as nw

    present = ~series.is_null().to_numpy().astype(bool)
    series = series if present.all() else series.drop_nulls()
    dtype = series.dtype
    exceeds_numpy = dtype in (nw.Decimal, nw.Int128, nw.UInt128)
    is_time = dtype in (nw.Date, nw.Datetime, nw.Duration) and not getattr(dtype, "time_zone", None)
    may_hold_numbers = dtype in (nw.Boolean, nw.Categorical, nw.Enum) or dtype.is_numeric()
    if is_time or (may_hold_numbers and not exceeds_numpy):
        array = series.to_numpy()
        if array.dtype.kind in ("Mm" if is_time else "biuf"):
            return array, present
    entries: Iterable[Any] = _python_values(series)
    # Equal strings are made to share one object, which saves about 60 bytes a row. A pandas column
    # of objects is skipped: narwhals calls it text after seeing only its first rows.
    if dtype == nw.String and str(getattr(series.to_native(), "dtype", "")) != "object":
        seen: dict[str, str] = {}
        entries = (seen.setdefault(text, text) for text in entries)
    return np.fromiter(entries, object, len(series)), present


def _python_values(series: "nw.Series[Any]") -> Iterator[Any]:
    """Converts a slice at a time, so that the Python objects are never all in memory at once."""
    starts = range(0, len(series), _ROWS_AT_A_TIME)
    return itertools.chain.from_iterable(series[i : i + _ROWS_AT_A_TIME].to_list() for i in starts)


def numbers_of(value: Any, name: str) -> np.ndarray | None:
    """A library's column or data frame as an array with NaN for nulls. Anything else gives None."""
    from narwhals import dependencies

    if dependencies.is_pandas_like_dataframe(value):  # `named_columns` refuses repeated names.
        array = np.asarray(value)
        if array.dtype != object:
            return array
        columns = [column for _, column in value.items()]
    elif as_series(value) is not None:
        return _numbers(value)
    elif isinstance(value, Mapping) or (named := named_columns(value, name)) is None:
        return None
    else:
        columns = list(named.values())
    return np.stack([_numbers(column) for column in columns], 1)


def _numbers(column: Any) -> np.ndarray:
    in_numpy = isinstance(getattr(column, "dtype", None), np.dtype) and column.dtype != object
    if in_numpy or (series := as_series(column)) is None:
        return np.asarray(column)
    entries, present = _without_nulls(series)
    if entries.dtype == object:
        if any(isinstance(entry, str | bytes) for entry in entries):
            raise ValueError("it holds text")
        entries = np.array(entries.tolist())  # A column of lists becomes a matrix.
        entries = entries.astype(float) if entries.dtype == object else entries
    if present.all() or entries.dtype.kind not in "biuf":
        return entries
    dtype = entries.dtype if entries.dtype.kind == "f" else float
    filled = np.full((len(present), *entries.shape[1:]), np.nan, dtype)
    filled[present] = entries
    return filled


def index_warnings(arguments: Mapping[str, Any]) -> list[str]:
    """A warning if the pandas series among these arguments, by name, have different indexes."""
    from narwhals import dependencies

    indexes = [
        (name, value.index)
        for name, value in arguments.items()
        if dependencies.is_pandas_like_series(value)
    ]
    others = [name for name, index in indexes[1:] if not index.equals(indexes[0][1])]
    if not others:
        return []
    return [
        f"The pandas index of {indexes[0][0]} differs from that of {', '.join(others)}. Rows are "
        "matched by position, not by index: reindex them alike, or pass arrays if the order is "
        "right."
    ]
