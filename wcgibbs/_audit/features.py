"""Reduces each `shift_in` column to one byte a row, for the slice search and the loss model."""

import decimal
from typing import Any, NamedTuple

import numpy as np

from wcgibbs._audit.arguments import live_labels
from wcgibbs._inputs.labels import show
from wcgibbs._inputs.ordered import as_ordered

MISSING = 255
OTHER = 253  # The code that the rarest labels share, when a column has more labels than codes.
_LONGEST_NUMBER = 8  # A threshold with more characters than this is rounded.
_QUANTILE_ROWS = 200_000  # About this many rows are sorted to find a column's quantiles.


class Feature(NamedTuple):
    """A column as codes of one byte.

    Attributes:
        name: The column's name.
        codes: One for each row of positive weight. A missing value has the code `MISSING`.
        levels: In a column of labels, code `k` stands for `levels[k]`. In an ordered column, it
            stands for the values above `levels[k - 1]` and up to `levels[k]`.
        ordered: Whether the column holds numbers or times, and not labels.
    """

    name: str
    codes: np.ndarray
    levels: list[str]
    ordered: bool


def as_feature(name: str, values: Any, live: np.ndarray, warnings: list[str]) -> Feature:
    """Codes a column on the rows of positive weight, which `live` marks. May add to `warnings`."""
    column = as_ordered(values, f"shift_in[{name!r}]", len(live), warnings)
    if column is None:
        return _categorical(name, values, live, warnings)
    entries, present = column.entries[live[column.present]], column.present[live]
    edges = _bin_edges(entries)
    codes = np.full(len(present), MISSING, np.uint8)
    codes[present] = np.searchsorted(edges, entries)
    return Feature(name, codes, [column.describe(edge) for edge in edges], True)


def _bin_edges(entries: np.ndarray) -> np.ndarray:
    """The distinct values if they are few, or else quantiles that are rounded to read well."""
    some = np.sort(entries[:: len(entries) // _QUANTILE_ROWS | 1])
    edges = np.unique(some)
    if len(edges) <= OTHER:
        return _shortened(edges) if edges.dtype.kind == "f" else edges
    edges = np.unique(some[np.linspace(0, len(some) - 1, OTHER + 2).astype(int)[1:-1]])
    if edges.dtype.kind in "Mm":
        return _rounded_times(edges)
    edges = edges[np.isfinite(edges)]
    gaps = np.gradient(edges.astype(float)) if len(edges) > 1 else np.zeros(1)
    if not gaps.all():
        return edges
    places = -np.floor(np.log10(gaps)).astype(int)
    rounded = [round(*pair) for pair in zip(edges.tolist(), places.tolist(), strict=True)]
    # A narrow integer may be rounded up past its dtype's range.
    return np.unique(np.array(rounded, edges.dtype if edges.dtype.kind == "f" else None))


def _shortened(values: np.ndarray) -> np.ndarray:
    """Rounds up each value that is long to write, but never as far as the next one."""

    def shorten(value: np.floating, following: np.floating) -> np.floating:
        if len(str(value)) <= _LONGEST_NUMBER or not np.isfinite(value) or value.is_integer():
            return value
        exact = decimal.Decimal(str(value))
        tries = (decimal.Context(n, decimal.ROUND_CEILING).plus(exact) for n in range(3, 17))
        return next((x for x in map(type(value), map(str, tries)) if x < following), value)

    following = np.append(values[1:], np.inf)
    return np.array(list(map(shorten, values, following)), values.dtype)


def _rounded_times(edges: np.ndarray) -> np.ndarray:
    """Rounds times down to the largest unit that keeps nine tenths of them distinct."""
    for unit in ("D", "h", "m", "s", "ms", "us"):
        rounded = np.unique(edges.astype(f"{edges.dtype.kind}8[{unit}]"))
        if len(rounded) >= 0.9 * len(edges):
            return rounded
    return edges


def _categorical(name: str, values: Any, live: np.ndarray, warnings: list[str]) -> Feature:
    codes, labels = live_labels(values, f"shift_in[{name!r}]", live)
    known = len(labels) - (labels[-1] is None)
    kept = np.argsort(-np.bincount(codes)[:known], kind="stable")[:OTHER]
    if known > OTHER:
        warnings.append(
            f"Column {name!r} has {known:,} labels. All but the {OTHER} most common shift "
            "together, as one."
        )
    recoded = np.full(len(labels), OTHER, np.uint8)
    recoded[kept], recoded[known:] = np.arange(len(kept)), MISSING
    return Feature(name, recoded[codes], [show(labels[i]) for i in kept], False)
