"""Reads the named columns of delimited text, JSON Lines and Parquet, and interprets no cell."""

import csv
import io
import json
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wcgibbs._cli.cells import (
    END_ROWS,
    Cells,
    Names,
    NumberedRows,
    Tick,
    caseless,
    cell_text,
    collect,
    find_header,
    read_below_header,
)
from wcgibbs._cli.messages import quote
from wcgibbs._cli.workbooks import read_workbook
from wcgibbs._report.progress import progress_bar

_LONGEST_CELL = 2**30
# In a file of one column all of these tie and the first wins, so a comma is then a decimal mark.
_SEPARATORS = ";,\t|"
_TRAILING_ZEROS = r"\.0+$|(\.\d*[1-9])0+$"
_REPEATED_KEY = object()  # Replaces the value of a key that one JSON object has twice.


def read_cells(path: Path, names: Sequence[str], options: Namespace) -> Cells:
    """Reads a file in the format that its extension names, or else as delimited text."""
    read = _READERS.get(path.suffix.lower(), _read_delimited)
    # Libraries are handed an open file, since they would take its name for a pattern or a URL.
    with path.open("rb") as file:
        if not file.seekable():
            raise ValueError("it is a pipe. Save the rows to a file.")
        if not file.peek(1):
            raise ValueError("the file is empty.")
        with progress_bar(options.progress, "read", path.stat().st_size, "B") as bar:
            try:
                return read(file, names, options, lambda: bar.update(file.tell() - bar.n))
            except UnicodeError:
                raise ValueError(
                    f"it is not {options.encoding or 'UTF-8'} text. Name its encoding, as in "
                    "--encoding cp1252, or give it the extension of its format."
                ) from None


def _open_text(file: Any, options: Namespace) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, options.encoding or json.detect_encoding(file.peek()), newline="")


def _read_delimited(file: Any, names: Sequence[str], options: Namespace, tick: Tick) -> Cells:
    csv.field_size_limit(_LONGEST_CELL)
    quoting: Any = csv.QUOTE_NONE if options.quotes == "text" else csv.QUOTE_MINIMAL
    remedy = "Pass --quotes text if the quotes in this file are ordinary characters"
    # For each row that spans several lines: whether each of its lines is a full row by itself.
    could_be_rows: dict[int, bool] = {}

    def rows(separator: str, strict: bool) -> NumberedRows:
        text.seek(0)
        could_be_rows.clear()
        reader = csv.reader(
            text, delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
        )
        start = 1
        try:
            for cells in reader:
                if reader.line_num > start:
                    lines = separator.join(cells).replace("\r", "\n").split("\n")
                    widths = [line.count(separator) + 1 for line in lines if line.strip()]
                    could_be_rows[start] = len(widths) > 1 and set(widths) == {len(cells)}
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"the quotes from row {start} do not pair up ({error}). {remedy}."
            ) from None

    with _open_text(file, options) as text:
        headers = {mark: find_header(rows(mark, strict=False), names) for mark in _SEPARATORS}
        separator = max(headers, key=lambda mark: headers[mark][0])
        start = headers[separator][1]
        cells = read_below_header(start, rows(separator, strict=True), names, tick, typed=False)
    if options.quotes is None and could_be_rows and all(could_be_rows.values()):
        raise ValueError(
            f"a quote in row {min(could_be_rows)} closes only on a later line, and the lines it "
            f"spans look like rows. {remedy}, or --quotes pair if they enclose one cell."
        )
    return cells


def _read_json_lines(file: Any, names: Sequence[str], options: Namespace, tick: Tick) -> Cells:
    # Only the objects on the way to a named field are opened. Flattening the others would repeat
    # each of their keys for every field below it, at a cost far above the size of the file.
    named = set(map(caseless, names))
    opened = named | {name[:i] for name in named for i, c in enumerate(name) if c == "."}
    decoder = json.JSONDecoder(object_pairs_hook=_json_object)
    seen_fields: dict[str, Any] = {}

    def flatten(record: dict[str, Any], prefix: str, flat: dict[str, Any], number: int) -> None:
        for key, value in record.items():
            field = prefix + key
            if (value is _REPEATED_KEY or field in flat) and caseless(field) in opened:
                raise ValueError(f"row {number} has the key {quote(field)} twice. Rename one.")
            if type(value) is dict and caseless(field) in opened:
                flatten(value, f"{field}.", flat, number)
            else:
                flat[field] = value

    def records() -> NumberedRows:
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
                    f"row {number} is not one JSON object, as JSON Lines needs: {quote(line)}."
                )
            flat: dict[str, Any] = {}
            flatten(record, "", flat, number)
            yield number, flat

    def columns_of(chunk: Sequence[dict[str, Any]]) -> Iterator[list[str]]:
        fields = Names({field: None for record in chunk for field in record})
        seen_fields.update(dict.fromkeys(fields.titles))
        for name in names:
            field = fields.title(name) if name in fields else name
            yield [cell_text(record.get(field)) for record in chunk]

    def cells_of(record: dict[str, Any]) -> list[tuple[str, str]]:
        return [(field, cell_text(x)) for field, x in record.items() if type(x) not in (dict, list)]

    with _open_text(file, options) as text:
        cells = collect(records(), names, columns_of, cells_of, tick, typed=True)
    fields = Names(seen_fields)
    for name in names:
        fields.place(name)  # This raises if no row has the field.
    return cells


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        record |= {key: _REPEATED_KEY for key, n in Counter(k for k, _ in pairs).items() if n > 1}
    return record


def _read_parquet(file: Any, names: Sequence[str], options: Namespace, tick: Tick) -> Cells:
    from pyarrow.parquet import ParquetFile

    def flat(table: pa.Table) -> pa.Table:
        return flat(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table

    try:
        parquet = ParquetFile(file)
        header = Names(flat(parquet.schema_arrow.empty_table()).column_names)
        fields = {name: header.title(name) for name in names}
        table = flat(parquet.read(list(set(fields.values())), use_threads=False))
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it cannot be read as Parquet ({error}).") from None
    if not len(table):
        raise ValueError("it has no rows of data.")
    ends = np.r_[: min(END_ROWS, len(table)), max(END_ROWS, len(table) - END_ROWS) : len(table)]
    cells = Cells({}, np.arange(1, len(table) + 1), {int(i) + 1: {} for i in ends}, {})
    for name, field in fields.items():
        if pa.types.is_nested(kind := table[field].type):
            raise ValueError(f"column {quote(name)} holds {kind}, not one value a row.")
        cells.columns[name] = column = _parquet_column(table[field])
        if pa.types.is_decimal(kind) or pa.types.is_duration(kind):
            cells.stored_as_number[name] = np.ones(len(table), bool)
        at_ends = column.take(ends).cast(pa.string()).fill_null("").to_pylist()
        for row, cell in zip(cells.end_rows.values(), at_ends, strict=True):
            row[field] = cell
    return cells


def _parquet_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Keeps numbers, booleans and times in their own types, and converts the rest to text."""
    if pa.types.is_primitive(column.type) and not pa.types.is_null(column.type):
        return column
    if pa.types.is_decimal(column.type):  # As text, 1.50 would be a different label from 1.5.
        return pc.replace_substring_regex(column.cast(pa.string()), _TRAILING_ZEROS, r"\1")
    if str(column.type) == "extension<arrow.uuid>":
        as_text: Callable[[Any], str] = str
    else:
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:  # These are bytes that are not text, such as hashes.
            as_text = bytes.hex
    cells = (None if cell is None else as_text(cell) for cell in column.to_pylist())
    return pa.chunked_array([pa.array(cells, pa.string())])


_READERS: dict[str, Callable[..., Cells]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], read_workbook),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _read_json_lines),
    **dict.fromkeys([".parquet", ".pq"], _read_parquet),
}
