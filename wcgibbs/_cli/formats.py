"""One reader for each format. Each keeps only the named columns, and interprets no cell."""

import csv
import dataclasses
import io
import json
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from wcgibbs._cli.messages import count, quote
from wcgibbs._cli.names import folded, matches, position
from wcgibbs._report.progress import progress_bar

_CHUNK = 500  # Rows held as Python objects; few enough to be freed before a garbage collection.
_CHUNKS_JOINED = 200
_ENDS = 500
_HEADER_WITHIN = 100
_LONGEST_CELL = 2**30
_SEPARATORS = ";,\t|"  # With one column they tie, and a comma is then a decimal mark.

NumberedRows = Iterator[tuple[int, list[str]]]  # Each with its number in the file.


@dataclasses.dataclass
class Cells:
    """A file's named columns, as text or in the file's own types.

    Attributes:
        columns: By the name that was asked for.
        rows: Each row's number as an editor or a spreadsheet shows it.
        ends: Every cell of the first and last rows, by row number and column.
        notes: What was passed over.
    """

    columns: dict[str, pa.ChunkedArray]
    rows: np.ndarray
    ends: dict[int, dict[str, str]]
    notes: list[str] = dataclasses.field(default_factory=list)

    @cached_property
    def counts(self) -> Counter[tuple[str, str]]:
        """How often each column holds each cell, among the `ends`."""
        return Counter(item for row in self.ends.values() for item in row.items())


def read_cells(path: Path, names: Sequence[str], options: Namespace) -> Cells:
    """The extension picks the format, and anything unknown is delimited text."""
    read = _READERS.get(path.suffix.lower(), _delimited)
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


def _delimited(file: Any, names: Sequence[str], options: Namespace, tick: Callable) -> Cells:
    csv.field_size_limit(_LONGEST_CELL)

    def rows(separator: str, strict: bool) -> NumberedRows:
        text.seek(0)
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"the quotes from row {start} do not pair up ({error}).") from None

    text = _decoded(file, options)
    headers = {mark: _header(rows(mark, strict=False), names) for mark in _SEPARATORS}
    separator = max(headers, key=lambda mark: headers[mark][0])
    cells = _below(headers[separator][1], rows(separator, strict=True), names, tick)
    text.detach()
    return cells


def _workbook(file: Any, names: Sequence[str], options: Namespace, tick: Callable) -> Cells:
    from python_calamine import CalamineError, CalamineWorkbook

    def rows(sheet: str) -> NumberedRows:
        grid = book.get_sheet_by_name(sheet)
        for number, cells in enumerate(grid.iter_rows() if grid.height else (), 1):
            yield number, list(map(_as_text, cells))

    try:
        book = CalamineWorkbook.from_filelike(file)
        sheets = book.sheet_names
        if options.sheet is not None:
            sheets = [sheets[position(options.sheet, sheets, "sheet")]]
        headers = {sheet: _header(rows(sheet), names) for sheet in sheets}
        sheet = max(headers, key=lambda sheet: headers[sheet][0][0])
        cells = _below(headers[sheet][1], rows(sheet), names, tick)
    except CalamineError as error:
        raise ValueError(f"it cannot be read as a workbook ({error}).") from None
    if len(sheets) > 1:
        cells.notes.append(f"read only the sheet {quote(sheet)}; --sheet picks another")
    return cells


def _json_lines(file: Any, names: Sequence[str], options: Namespace, tick: Callable) -> Cells:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(text, 1):
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except json.JSONDecodeError:
                record = None
            if not isinstance(record, dict):
                raise ValueError(
                    f"row {number} is not one JSON object, as JSON Lines needs: {quote(line)}."
                )
            yield number, _flattened(record)

    text = _decoded(file, options)
    kept = _Collector(names)
    seen: dict[str, None] = {}
    for numbers, chunk in _chunks(records(), tick):
        fields = list({field: None for record in chunk for field in record})
        seen |= dict.fromkeys(fields)
        own = [fields[position(name, fields)] if matches(name, fields) else None for name in names]
        kept.add(numbers, chunk, ([_as_text(r.get(field)) for r in chunk] for field in own))
    text.detach()
    cells = kept.cells(lambda record: {field: _as_text(x) for field, x in record.items()})
    for name in names:
        position(name, list(seen))
    return cells


def _parquet(file: Any, names: Sequence[str], options: Namespace, tick: Callable) -> Cells:
    from pyarrow.parquet import ParquetFile

    def flat(table: pa.Table) -> pa.Table:
        return flat(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table

    try:
        parquet = ParquetFile(file)
        header = flat(parquet.schema_arrow.empty_table()).column_names
        fields = {name: header[position(name, header)] for name in names}
        table = flat(parquet.read(list(set(fields.values())), use_threads=False))
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it cannot be read as Parquet ({error}).") from None
    for name, field in fields.items():
        if pa.types.is_nested(table[field].type):
            raise ValueError(
                f"column {quote(name)} holds {table[field].type}, not one value a row."
            )
    rows = np.arange(1, len(table) + 1)
    as_text = pa.schema([(field, pa.string()) for field in table.column_names])
    head, tail = table[:_ENDS].cast(as_text), table[-_ENDS:].cast(as_text)
    records = zip([*rows[:_ENDS], *rows[-_ENDS:]], head.to_pylist() + tail.to_pylist(), strict=True)
    ends = {int(n): {field: _as_text(x) for field, x in record.items()} for n, record in records}
    return Cells({name: table[field] for name, field in fields.items()}, rows, ends)


_READERS: dict[str, Callable[..., Cells]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], _workbook),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _json_lines),
    **dict.fromkeys([".parquet", ".pq"], _parquet),
}


def _decoded(file: Any, options: Namespace) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, options.encoding or json.detect_encoding(file.peek()), newline="")


def _header(rows: NumberedRows, names: Sequence[str]) -> tuple[tuple[int, int], int]:
    """How well the best row fits as the header, and its number.

    It holds the most of the names, and then the most cells, which a title does not.
    """
    wanted = set(map(folded, names))
    fits = {}
    for number, cells in islice(rows, _HEADER_WITHIN):
        titles = [folded(cell) for cell in cells if cell.strip()]
        fits[number] = len(wanted.intersection(titles)), sum(not t[0].isdigit() for t in titles)
    return max(((fit, n) for n, fit in fits.items()), key=lambda x: x[0], default=((0, 0), 1))


def _below(start: int, rows: NumberedRows, names: Sequence[str], tick: Callable) -> Cells:
    """The table whose header is row `start`."""
    header = next((cells for number, cells in rows if number == start), [])
    if not "".join(header).strip():
        raise ValueError("it has no header and no rows.")
    places = [position(name, header) for name in names]
    named = max(i for i, title in enumerate(header, 1) if title.strip())
    empty = 0

    def filled() -> NumberedRows:
        nonlocal empty
        for number, cells in rows:
            if not "".join(cells).strip():
                empty += 1
            elif len(cells) == len(header) or (
                len(cells) >= named and not "".join(cells[len(header) :]).strip()
            ):
                yield number, cells
            else:
                raise ValueError(
                    f"row {number} has {count(len(cells), 'cell')}, and the header {len(header)}: "
                    f"{quote(' | '.join(cells))}. Remove notes and totals, and put quotes around "
                    "a cell that holds the separator, such as a number with a comma."
                )

    kept = _Collector(names)
    for numbers, chunk in _chunks(filled(), tick):
        kept.add(numbers, chunk, ([cells[place] for cells in chunk] for place in places))
    cells = kept.cells(lambda cells: dict(zip(header, map(str.strip, cells), strict=False)))
    if start > 1:
        cells.notes.append(f"the header is row {start}, and what is above it was skipped")
    if empty:
        cells.notes.append(f"skipped {count(empty, 'empty row')}")
    return cells


def _chunks(rows: Iterator[tuple[int, Any]], tick: Callable) -> Iterator[tuple[Any, Any]]:
    for chunk in iter(lambda: list(islice(rows, _CHUNK)), []):
        numbers, contents = zip(*chunk, strict=True)
        yield numbers, contents
        tick()


class _Collector:
    """Packs columns of text as they are read, and remembers the first and last rows whole."""

    def __init__(self, names: Sequence[str]) -> None:
        self._columns: dict[str, list[pa.Array]] = {name: [] for name in names}
        self._numbers: list[np.ndarray] = []
        self._head: list[tuple[int, Any]] = []
        self._tail: deque[tuple[int, Any]] = deque(maxlen=_ENDS)

    def add(self, numbers: Sequence[int], rows: Sequence, columns: Iterable[list[str]]) -> None:
        self._numbers.append(np.array(numbers))
        self._tail.extend(zip(numbers, rows, strict=True))
        self._head = self._head or list(self._tail)
        for parts, cells in zip(self._columns.values(), columns, strict=True):
            parts.append(pa.array(cells, pa.string()))
            if len(self._numbers) % _CHUNKS_JOINED == 0:
                parts[-_CHUNKS_JOINED:] = [pa.concat_arrays(parts[-_CHUNKS_JOINED:])]

    def cells(self, by_column: Callable[[Any], dict[str, str]]) -> Cells:
        if not self._numbers:
            raise ValueError("it has no rows of data.")
        return Cells(
            {name: pa.chunked_array(parts) for name, parts in self._columns.items()},
            np.concatenate(self._numbers),
            {number: by_column(row) for number, row in (*self._head, *self._tail)},
        )


def _flattened(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for field, value in record.items():
        if type(value) is dict:
            flat.update(_flattened(value, f"{prefix}{field}."))
        else:
            flat[prefix + field] = value
    return flat


def _as_text(cell: Any) -> str:
    if cell is None:
        return ""
    return repr(cell).removesuffix(".0") if type(cell) is float else str(cell)
