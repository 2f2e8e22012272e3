"""Reads the named fields of JSON Lines and of JSON documents, and interprets no cell."""

import json
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from wcgibbs._cli.cells import (
    Cells,
    Names,
    NumberedRows,
    Tick,
    Wanted,
    cell_text,
    collect,
    open_text,
    prefixes_of,
)
from wcgibbs._cli.json_layouts import REPEATED_KEY, records_of
from wcgibbs._cli.messages import quote

_MOST_BYTES, _MOST_LEVELS = 2**30, 200  # These limit a document, which is parsed whole.
_LONGEST_FIRST_LINE = 2**26


def read_json(file: Any, wanted: Wanted, options: Namespace, tick: Tick) -> Cells:
    """Reads a `.json` file, which holds either one document or one object a line."""
    with open_text(file, options) as text:
        first, second = _next_line(text), _next_line(text)
        text.seek(0)
        # Within one document, a comma would stand between two objects.
        if first.startswith("{") and first.endswith("}") and second.startswith("{"):
            cells = _collect_records(_lines(text), wanted, tick)
            cells.notes += ["each line is a row, so --rows does not apply"] * bool(options.rows)
            return cells
        if os.fstat(file.fileno()).st_size > _MOST_BYTES:
            raise ValueError(
                f"it is larger than {_MOST_BYTES / 2**30:g} GiB, the limit for a JSON document. "
                "Save the rows as JSON Lines or Parquet."
            )
        document = _parse_document(text)
    return _collect_records(enumerate(records_of(document, wanted, options.rows), 1), wanted, tick)


def read_json_lines(file: Any, wanted: Wanted, options: Namespace, tick: Tick) -> Cells:
    with open_text(file, options) as text:
        return _collect_records(_lines(text), wanted, tick)


def _next_line(text: Any) -> str:
    """The next line that is not blank, or the start of it if it is very long."""
    lines = iter(lambda: text.readline(_LONGEST_FIRST_LINE), "")
    return next(filter(None, map(str.strip, lines)), "")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        record |= {key: REPEATED_KEY for key, n in Counter(k for k, _ in pairs).items() if n > 1}
    return record


def _parse_document(text: Any) -> Any:
    too_deep = f"it is nested more than {_MOST_LEVELS} levels deep, the limit for a JSON document."
    try:
        document = json.load(text, object_pairs_hook=_json_object)
    except RecursionError:
        raise ValueError(too_deep) from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}): "
            f"{quote(error.doc[error.pos : error.pos + 100])}."
        ) from None
    # The parser's own limit depends on the version of Python, so the levels are counted here.
    level = [[document]]
    for _ in range(_MOST_LEVELS + 1):
        inner = (x.values() if type(x) is dict else x for x in level)
        level = [x for values in inner for x in values if type(x) in (dict, list)]
    if level:
        raise ValueError(too_deep)
    return document


def _lines(text: Any) -> NumberedRows:
    decoder = json.JSONDecoder(object_pairs_hook=_json_object)
    for number, line in enumerate(text, 1):
        if line.isspace():
            continue
        try:
            record = decoder.decode(line)
        except RecursionError:
            raise ValueError(f"row {number} is nested too deeply to be read.") from None
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise ValueError(
                f"row {number} is not one JSON object, as JSON Lines needs: {quote(line)}. If the "
                "file is one document, give it the extension .json."
            )
        yield number, record


def _collect_records(records: NumberedRows, wanted: Wanted, tick: Tick) -> Cells:
    # Only the objects on the way to a named field are opened. Flattening the others would repeat
    # each of their keys for every field below it, at a cost far above the size of the file.
    is_opened = prefixes_of(wanted.names)
    seen_fields: dict[str, Any] = {}

    def flatten(record: dict[str, Any], prefix: str, flat: dict[str, Any], number: int) -> None:
        for key, value in record.items():
            field = prefix + key
            if (value is REPEATED_KEY or field in flat) and is_opened(field):
                raise ValueError(f"row {number} has the key {quote(field)} twice. Rename one.")
            if type(value) is dict and is_opened(field):
                flatten(value, f"{field}.", flat, number)
            else:
                flat[field] = value

    def flat_records() -> NumberedRows:
        for number, record in records:
            if type(record) is not dict:
                raise ValueError(f"row {number} is not an object, as others are: {quote(record)}.")
            flat: dict[str, Any] = {}
            flatten(record, "", flat, number)
            yield number, flat

    def columns_of(chunk: Sequence[dict[str, Any]]) -> Iterator[list[str]]:
        fields = Names({field: None for record in chunk for field in record})
        seen_fields.update(dict.fromkeys(fields.titles))
        for name in wanted.names:
            field = fields.title(name) if name in fields else name
            yield [cell_text(record.get(field)) for record in chunk]

    def cells_of(record: dict[str, Any]) -> list[tuple[str, str]]:
        return [(field, cell_text(x)) for field, x in record.items() if type(x) not in (dict, list)]

    cells = collect(flat_records(), wanted.names, columns_of, cells_of, tick, typed=True)
    fields = Names(seen_fields)
    for name in wanted.among(fields):
        fields.place(name)  # This raises if no row has the field.
    cells.columns = {name: cells.columns[name] for name in wanted.among(fields)}
    cells.titles = fields.titles
    return cells
