"""Finds the table in a JSON document, and lists its rows as records.

The layouts are those that `pandas.DataFrame.to_json` writes, an object of lists, and a bare list.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from wcgibbs._cli.cells import Names, Wanted, caseless, prefixes_of, require_equal_lengths
from wcgibbs._cli.messages import count, quote, quote_some

REPEATED_KEY = object()  # Replaces the value of a key that one JSON object has twice.
_INDEX = "index"  # The name of the column of row names, as in pandas.

IsNamed = Callable[[str], bool]


def records_of(document: Any, wanted: Wanted, path: str | None) -> Iterable[Any]:
    """Lists the rows at `path`. Without a path, the whole document must be the table."""
    is_named = prefixes_of([name for name in wanted.names if caseless(name) != _INDEX])
    table, stem = (document, wanted.stem) if path is None else _follow(document, path, wanted.stem)
    if type(table) is list:
        return _from_list(table, stem, is_named)
    if type(table) is not dict:
        raise ValueError(f"{quote(path or stem)} holds {quote(table)}, and not a table.")
    if type(table.get("data")) is list:
        if type(table.get("columns")) is list and all(type(x) is list for x in table["data"]):
            return _from_cells(table["columns"], table["data"], table.get(_INDEX))
        if "schema" in table:
            return table["data"]
    # A summary such as {"loss": 0.3} could pass for a table, though the rows are further down.
    if path is None and (inner := list(_inner_tables(table, (), is_named))):
        raise ValueError(
            f"its records are in {quote_some(list(map('.'.join, inner)))}. Name them, as in "
            f"--rows {quote('.'.join(inner[0]))}."
        )
    return _from_object(table, stem, is_named)


def _follow(document: Any, path: str, stem: str) -> tuple[Any, str]:
    """Returns the value at a path such as `runs.0.samples`, and the last key on the way to it."""
    steps = [step for step in path.removeprefix("$").split(".") if step]
    if type(document) is list and steps and not steps[0].isdecimal():
        return document, stem  # The path is meant for another of the command's files.
    while steps:
        if type(document) is list:
            document = {str(i): x for i, x in enumerate(document)}
        if type(document) is not dict:
            raise ValueError(f"--rows goes past {quote(stem)}, which holds {quote(document)}.")
        keys = Names(document, "key")
        # A key may have dots of its own.
        size = next((n for n in range(len(steps), 1, -1) if ".".join(steps[:n]) in keys), 1)
        stem, steps = keys.title(".".join(steps[:size])), steps[size:]
        if (document := document[stem]) is REPEATED_KEY:
            raise ValueError(f"it has the key {quote(stem)} twice. Rename one.")
    return document, stem


def _inner_tables(
    parent: dict[str, Any], path: tuple[str, ...], is_named: IsNamed
) -> Iterator[tuple[str, ...]]:
    """Yields the path of each list of records below `parent` that has one of the named fields."""
    for key, value in parent.items():
        if type(value) is dict:
            yield from _inner_tables(value, (*path, key), is_named)
            continue
        first = value[0] if type(value) is list and value else None
        if type(first) is dict and any(map(is_named, first)):
            yield (*path, key)


def _from_list(rows: list[Any], stem: str, is_named: IsNamed) -> Iterable[Any]:
    if not rows or type(rows[0]) is dict:
        return rows
    if type(rows[0]) is list:
        if any(type(cell) is str and is_named(cell) for cell in rows[0]):
            return _from_cells(rows[0], rows[1:])
        if not is_named(stem):
            return _from_cells(range(len(rows[0])), rows)
    return ({stem: value} for value in rows)


def _from_cells(header: Iterable[Any], rows: list[Any], index: Any = None) -> Iterator[Any]:
    """Rows that are lists of cells, in the order of a header."""
    titles = list(map(str, header))
    repeated = {title: REPEATED_KEY for title, n in Counter(titles).items() if n > 1}
    has_index = type(index) is list and len(index) == len(rows)
    for i, row in enumerate(rows):
        if type(row) is not list or len(row) != len(titles):
            raise ValueError(f"row {i + 1} is not a list of {count(len(titles), 'cell')}.")
        row_name = {_INDEX: index[i]} if has_index else {}
        yield row_name | dict(zip(titles, row, strict=True)) | repeated


def _from_object(table: dict[str, Any], stem: str, is_named: IsNamed) -> Iterable[Any]:
    """An object of columns, an object of records, one column, or one record."""
    if any(value is REPEATED_KEY for value in table.values()):
        twice = next(key for key, value in table.items() if value is REPEATED_KEY)
        raise ValueError(f"it has the key {quote(twice)} twice. Rename one.")
    named = {key: value for key, value in table.items() if is_named(key)}
    kinds = set(map(type, (named or table).values()))
    if kinds == {list} and (named or not is_named(stem)):
        rows = require_equal_lengths({key: len(x) for key, x in named.items()})
        rows = rows or len(next(iter((named or table).values())))
        columns = {key: x for key, x in table.items() if type(x) is list and len(x) == rows}
        return _from_cells(columns, list(map(list, zip(*columns.values(), strict=True))))
    if kinds == {dict} and not named and any(map(is_named, next(iter(table.values())))):
        return ({_INDEX: key} | record for key, record in table.items())
    if kinds == {dict}:
        records = {key: {_INDEX: key} for column in (named or table).values() for key in column}
        for title, column in table.items():
            for key in filter(records.__contains__, column) if type(column) is dict else ():
                records[key][title] = column[key]
        return records.values()
    if not named and is_named(stem):
        return ({_INDEX: key, stem: value} for key, value in table.items())
    return [table]
