"""Codes the columns of the reference and the new table alike, and says how each one moved."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from wcgibbs._audit.arguments import columns_of
from wcgibbs._audit.features import MISSING, OTHER, Feature, as_feature
from wcgibbs._inputs.arrays import as_array, require_within
from wcgibbs._inputs.frames import as_series
from wcgibbs._inputs.labels import Coded, as_labels, distinct_values, encode, show
from wcgibbs._inputs.ordered import OrderedColumn, as_ordered

CODES = MISSING + 1
_MOST_COLUMNS = 2000
_UNSEEN = "(a label that no other reference row has)"


class Column(NamedTuple):
    """A column of both tables. Its codes are those of the reference rows, and then the new ones."""

    feature: Feature
    masses: np.ndarray  # Of shape (2, CODES): each code's share of each table.

    @property
    def ranks(self) -> np.ndarray:
        """Each code's mid-rank, from 0 to 1, when both tables count equally."""
        pooled = np.append(self.masses.sum(0)[:MISSING], 0)
        return (pooled.cumsum() - pooled / 2) / (pooled.sum() or 1)

    def bins(self, count: int) -> np.ndarray:
        """Maps each code to one of `count` equal bins, or to one past the reference's range.

        Labels and missing values keep their codes.
        """
        bins, seen = np.arange(CODES, dtype=np.uint8), np.flatnonzero(self.masses[0, :MISSING])
        if self.feature.ordered and seen.size:
            bins[:MISSING] = 1 + self.ranks[:MISSING] * count
            bins[: seen[0]], bins[seen[-1] + 1 : MISSING] = 0, count + 2
        return bins

    def largest_move(self) -> tuple[str, float, float]:
        """The condition on this column whose share of the rows changed most, and its two shares."""
        description, (before, after) = max(self.conditions(), key=lambda x: abs(x[1][1] - x[1][0]))
        return description, float(before), float(after)

    def conditions(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each readable condition on this column, and its share of each table."""
        name = show(self.feature.name)
        known = self.masses[:, :MISSING]
        up_to = known.cumsum(1)
        for code, level in enumerate(self.feature.levels):
            if self.feature.ordered:
                yield f"{name} > {level}", up_to[:, -1] - up_to[:, code]
            else:
                yield f"{name} = {level}", known[:, code]
        yield f"{name} is missing", self.masses[:, MISSING]


def tables_of(features: Any, new_features: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The reference's columns by name, and the new table's columns of the same names."""
    old, new = _named(features, "features"), _named(new_features, "new_features")
    require_within(len(old), _MOST_COLUMNS, "columns in features", "pass those that matter most")
    if lacking := [name for name in old if name not in new]:
        raise ValueError(
            f"new_features must have every column of features; it lacks {lacking[:5]} and has "
            f"{list(new)[:20]}"
        )
    if len(new) > len(old) and list(new) == list(map(str, range(len(new)))):
        raise ValueError(f"new_features must have {len(old)} columns, as features has")
    return old, {name: new[name] for name in old}


def _is_matrix(table: Any) -> bool:
    has_names = hasattr(table, "columns") or as_series(table) is not None
    return not has_names and (hasattr(table, "ndim") or isinstance(table, list | tuple))


def _named(table: Any, name: str) -> dict[str, Any]:
    """A table's columns. Those of a plain array are named by their positions."""
    if isinstance(table, np.ndarray) and table.dtype.names:
        table = {field: table[field] for field in table.dtype.names}
    elif _is_matrix(table):
        array = table if isinstance(table, np.ndarray) else np.asarray(as_array(table, name))
        if array.ndim not in (1, 2):
            raise ValueError(f"{name} must have shape (rows, columns); got {array.shape}")
        table = dict(enumerate(array.T if array.ndim == 2 else [array]))
    if table is None:
        raise ValueError(f"{name} must hold at least one column; got None")
    return columns_of(table, name)


def length_of(column: Any, name: str) -> int:
    if isinstance(column, OrderedColumn | Coded):  # The command has read this column already.
        return len(column.present if isinstance(column, OrderedColumn) else column.codes)
    try:
        return len(column)
    except TypeError:
        raise ValueError(f"{name} must have one entry for each row; got {column!r}") from None


def as_column(
    name: str,
    values: tuple[Any, Any],
    lives: tuple[np.ndarray, np.ndarray],
    shares: tuple[np.ndarray, np.ndarray],
    warnings: list[str],
) -> Column:
    """Codes one column. Each pair holds the reference's part and the new table's."""
    titles = f"features[{name!r}]", f"new_features[{name!r}]"
    parts = list(zip(values, titles, map(len, lives), strict=True))
    old, new = (as_ordered(*part, warnings) for part in parts)
    joined: OrderedColumn | Coded
    if old is not None and new is not None:
        joined = _join_ordered(name, old, new)
    else:
        labels = [
            as_labels(*part) if ordered is None else _as_coded(ordered)
            for part, ordered in zip(parts, (old, new), strict=True)
        ]
        kinds = [{isinstance(x, str) for x in encode(x).labels if x is not None} for x in labels]
        if all(kinds) and kinds[0] != kinds[1] and (old or new or not kinds[0] & kinds[1]):
            raise _unlike(name, "text", "numbers or times")
        joined = _with_unseen_pooled(encode(*labels), lives[0])
    feature = as_feature(name, joined, np.concatenate(lives), warnings)
    codes = np.split(feature.codes, [len(shares[0])])
    masses = [np.bincount(*pair, CODES) for pair in zip(codes, shares, strict=True)]
    return Column(feature, np.array(masses))


def _with_unseen_pooled(column: Coded, live: np.ndarray) -> Coded:
    """Gives one label to the rows whose own no other reference row has, if labels are too many.

    They would otherwise share a code with the rare labels that the reference does have.
    """
    codes, labels = column
    if len(labels) <= OTHER:
        return column
    is_new = np.arange(len(codes)) >= len(live)
    seen = np.bincount(codes[: len(live)][live], minlength=len(labels))[codes] + is_new > 1
    missing = (codes == len(labels) - 1) & (labels[-1] is None)
    return Coded(np.where(seen | missing, codes, len(labels)), [*labels, _UNSEEN])


def _join_ordered(name: str, old: OrderedColumn, new: OrderedColumn) -> OrderedColumn:
    entries = [x.entries for x in (old, new) if x.entries.size] or [old.entries]
    kinds = {x.dtype.kind if x.dtype.kind in "Mm" else "f" for x in entries}
    if len(kinds) > 1:
        raise _unlike(name, "times", "numbers or durations")
    # 0.1 in float32 is above 0.1 in float64, which would look like a shift of every such row.
    floats = [x.dtype for x in entries if x.dtype.kind == "f"]
    if len(set(floats)) > 1:
        with np.errstate(over="ignore"):
            entries = [x.astype(min(floats, key=lambda t: t.itemsize)) for x in entries]
    present = np.concatenate([old.present, new.present])
    return OrderedColumn(np.concatenate(entries), present, old.in_utc or new.in_utc)


def _as_coded(column: OrderedColumn) -> Coded:
    found, distinct = distinct_values(column.entries)
    codes = np.full(len(column.present), len(distinct))
    codes[column.present] = found
    return Coded(codes, [*distinct, None])


def _unlike(name: str, one: str, other: str) -> ValueError:
    return ValueError(
        f"column {name!r} holds {one} in one table and {other} in the other: give it one type"
    )
