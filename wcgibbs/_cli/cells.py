"""What the readers of all formats share: finding columns by name, and collecting their cells."""

import contextlib
import dataclasses
import difflib
import io
import json
import re
import unicodedata
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from wcgibbs._cli.messages import count, quote, quote_some

END_ROWS = 500  # This many rows at each end of a file are searched for totals.
_HEADER_WITHIN = 100
_MOST_NAMES_LISTED = 20
_ROW_NAMES = (
    "If each row starts with its name, as R's write.table saves it, add a title for those to the "
    "header. "
)
# Rows are Python objects only for this many at a time, so they are freed before the garbage
# collector visits them. Their Arrow arrays are then joined, since each has a fixed overhead.
_CHUNK_ROWS, _CHUNKS_JOINED = 500, 200

NumberedRows = Iterator[tuple[int, Any]]  # Each row comes with its number in the file.
Tick = Callable[[], object]  # Updates the progress bar.


@dataclasses.dataclass
class Cells:
    """The columns that were asked for, before any cell is interpreted.

    Attributes:
        columns: Each column as text or in the file's own type, by the name that was asked for.
        rows: Each row's number, as an editor or a spreadsheet shows it.
        end_rows: The text of all cells in the first and last rows, by row number and column.
        stored_as_number: For a column of text, a mask of the cells that the file holds as numbers.
            Their text has a decimal point, whatever mark the file's other cells use.
        titles: The names of all the columns that the file has.
        notes: What was skipped. They go to standard error.
        warnings: What may have been misread. They go into the report.
    """

    columns: dict[str, pa.ChunkedArray]
    rows: np.ndarray
    end_rows: dict[int, dict[str, str]]
    stored_as_number: dict[str, np.ndarray]
    titles: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


class StoredNumber(str):
    """The text of a cell that a workbook or a JSON file holds as a number."""


def cell_text(cell: Any) -> str:
    if type(cell) in (int, float):
        return StoredNumber(repr(cell).removesuffix(".0"))
    return "" if cell is None else str(cell)


def caseless(text: str) -> str:
    """The form in which names are compared: without case, Unicode variants or outer spaces."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def prefixes_of(names: Sequence[str]) -> Callable[[str], bool]:
    """Returns a test of whether a field is one of `names`, or an object on the way to one."""
    named = set(map(caseless, names))
    named |= {name[:i] for name in named for i, c in enumerate(name) if c == "."}
    return lambda field: caseless(field) in named


class Names:
    """An index of the names of a file's columns or sheets. `kind` says which, in messages."""

    def __init__(self, titles: Iterable[str], kind: str = "column") -> None:
        self.titles, self._kind = list(titles), kind
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, title in enumerate(self.titles):
            self._places[caseless(title)].append(place)

    def __contains__(self, name: str) -> bool:
        return caseless(name) in self._places

    def place(self, name: str) -> int:
        """The index of the title spelt as `name`, or else of the one that differs only in case."""
        similar = self._places.get(caseless(name), [])
        found = [i for i in similar if self.titles[i].strip() == name.strip()] or similar
        if len(found) == 1:
            return found[0]
        kind = self._kind
        if found:
            raise ValueError(f"{len(found)} {kind}s are named {quote(name)}. Rename all but one.")
        titles = {key: self.titles[places[0]] for key, places in self._places.items() if key}
        nested = [key for key in titles if key.startswith(f"{caseless(name)}.")]
        nearest = nested or difflib.get_close_matches(caseless(name), titles, 1, 0.5)
        hint = f" Did you mean {quote(titles[nearest[0]])}?" if nearest else ""
        listed = quote_some(list(titles.values()), _MOST_NAMES_LISTED)
        raise ValueError(f"there is no {kind} {quote(name)}.{hint} The {kind}s are {listed}.")

    def title(self, name: str) -> str:
        return self.titles[self.place(name)]


class Wanted(NamedTuple):
    """The columns to read from one input.

    Attributes:
        names: All of them.
        required: Those that the input must have.
        stem: The input's name without its extensions. It names a column that has no other name.
    """

    names: list[str]
    required: set[str]
    stem: str

    def among(self, header: Names) -> list[str]:
        """The names to look up in `header`, which raises for a required one that it lacks."""
        return [name for name in self.names if name in self.required or name in header]


@contextlib.contextmanager
def open_text(file: Any, options: Namespace) -> Iterator[io.TextIOWrapper]:
    """Decodes a file, and leaves it open so that it can be read again."""
    text = io.TextIOWrapper(file, options.encoding or json.detect_encoding(file.peek()), newline="")
    try:
        yield text
    finally:
        text.detach()


def require_equal_lengths(lengths: dict[str, int]) -> int:
    """Returns the number of rows in columns that a file stores apart from each other."""
    first, rows = next(iter(lengths.items()), ("", 0))
    for name, length in lengths.items():
        if length != rows:
            raise ValueError(
                f"column {quote(first)} has {count(rows, 'row')}, but {quote(name)} has {length:,}."
            )
    return rows


def find_header(rows: NumberedRows, names: Sequence[str]) -> tuple[tuple[int, int], int]:
    """Returns the score and the number of the row that is most like a header.

    The score counts the `names` in the row, and then its cells that do not start with a digit. The
    second count tells a header from a title that happens to be the name of a column.
    """
    wanted, best = set(map(caseless, names)), ((0, 0), 1)
    for number, cells in islice(rows, _HEADER_WITHIN):
        titles = [title for title in map(caseless, cells) if title]
        score = len(wanted.intersection(titles)), sum(not title[0].isdigit() for title in titles)
        best = (score, number) if score > best[0] else best
    return best


def read_below_header(
    start: int, rows: NumberedRows, wanted: Wanted, tick: Tick, typed: bool
) -> Cells:
    """Collects the table whose header is row `start`, and skips its empty rows."""
    header: list[str] = next((cells for number, cells in rows if number == start), [])
    if not "".join(header).strip():
        raise ValueError("it has no header and no rows.")
    index = Names(header)
    if not any(name in index for name in wanted.required) and wanted.required:
        _refuse_bare_numbers(header)
    names = wanted.among(index)
    places = list(map(index.place, names))
    titled = max(i for i, title in enumerate(header, 1) if title.strip())
    empty = repeats = 0
    # Files that were joined end to end repeat their header. A header such as "0,1" may be data too.
    may_repeat = len(header) > 1 and any(re.search(r"[^\W\d]{3}", title) for title in header)

    def filled_rows() -> NumberedRows:
        nonlocal empty, repeats
        for number, cells in rows:
            if not "".join(cells).strip():
                empty += 1
            elif may_repeat and cells[-1] == header[-1] and _is_header(cells, header):
                repeats += 1
            elif len(cells) == len(header) or (
                len(cells) >= titled and not "".join(cells[len(header) :]).strip()
            ):
                yield number, cells
            else:
                row_names = (number, len(cells)) == (start + 1, len(header) + 1)
                raise ValueError(
                    f"row {number} has {count(len(cells), 'cell')}, and the header {len(header)}: "
                    f"{quote(' | '.join(cells))}. {_ROW_NAMES * row_names}Remove notes and totals, "
                    "and put quotes around a cell that holds the separator, such as a number with "
                    "a comma."
                )

    cells = collect(
        filled_rows(),
        names,
        columns_of=lambda chunk: ([cells[place] for cells in chunk] for place in places),
        cells_of=lambda cells: zip(header, cells, strict=False),
        tick=tick,
        typed=typed,
    )
    cells.titles = header
    if start > 1:
        cells.notes.append(f"the header is row {start}, and what is above it was skipped")
    if empty:
        cells.notes.append(f"skipped {count(empty, 'empty row')}")
    if repeats:
        cells.notes.append(f"skipped {count(repeats, 'repeat')} of the header")
    return cells


def _is_header(cells: list[str], header: list[str]) -> bool:
    return cells[1:] == header[1:] and cells[0].strip('\ufeff"') == header[0]


def _refuse_bare_numbers(header: list[str]) -> None:
    """Names the cause if columns are lacking because the file is as `numpy.savetxt` saves it."""
    words = " ".join(header).split()
    if all(re.fullmatch(r"[-+.\d]+([eE][-+]?\d+)?", word) for word in words):
        raise ValueError("it has only numbers and no header. Add a row that names the columns.")


def collect(
    rows: NumberedRows,
    names: Sequence[str],
    columns_of: Callable[[Sequence[Any]], Iterable[list[str]]],
    cells_of: Callable[[Any], Iterable[tuple[str, str]]],
    tick: Tick,
    typed: bool,
) -> Cells:
    """Packs the named columns into Arrow arrays, one chunk of rows at a time.

    `columns_of` picks those columns from a chunk, and `cells_of` lists all the titles and cells of
    one row. `typed` says whether a cell can be a `StoredNumber`.
    """
    columns: dict[str, list[pa.Array]] = {name: [] for name in names}
    masks: dict[str, list[np.ndarray]] = defaultdict(list)
    row_numbers = []
    head: list[tuple[int, Any]] = []
    tail: deque[tuple[int, Any]] = deque(maxlen=END_ROWS)
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        head = head or chunk[:END_ROWS]
        tail.extend(chunk)
        numbers, contents = zip(*chunk, strict=True)
        row_numbers.append(np.array(numbers))
        for (name, parts), cells in zip(columns.items(), columns_of(contents), strict=True):
            parts.append(pa.array(cells, pa.string()))
            if typed:
                masks[name].append(np.array([type(cell) is StoredNumber for cell in cells]))
            if len(row_numbers) % _CHUNKS_JOINED == 0:
                parts[-_CHUNKS_JOINED:] = [pa.concat_arrays(parts[-_CHUNKS_JOINED:])]
        tick()
    if not head:
        raise ValueError("it has no rows of data.")
    return Cells(
        {name: pa.chunked_array(parts) for name, parts in columns.items()},
        np.concatenate(row_numbers),
        {number: dict(cells_of(row)) for number, row in dict([*head, *tail]).items()},
        {name: np.concatenate(parts) for name, parts in masks.items()},
    )
