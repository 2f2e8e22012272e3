"""Reads the named columns of delimited text, such as CSV, and interprets no cell."""

import csv
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

from wcgibbs._cli.cells import (
    Cells,
    NumberedRows,
    Tick,
    Wanted,
    find_header,
    open_text,
    read_below_header,
)

_LONGEST_CELL = 2**30
# In a file of one column all of these tie and the first wins, so a comma is then a decimal mark.
_SEPARATORS = ";,\t|"


def read_delimited(file: Any, wanted: Wanted, options: Namespace, tick: Tick) -> Cells:
    csv.field_size_limit(_LONGEST_CELL)
    quoting: Any = csv.QUOTE_NONE if options.quotes == "text" else csv.QUOTE_MINIMAL
    remedy = "Pass --quotes text if the quotes in this file are ordinary characters"
    # For each row that spans several lines: whether each of its lines is a full row by itself.
    could_be_rows: dict[int, bool] = {}

    def rows(separator: str, strict: bool) -> NumberedRows:
        text.seek(0)
        could_be_rows.clear()
        reader = csv.reader(
            _unpadded(text) if separator == " " else text,
            delimiter=separator,
            skipinitialspace=True,
            strict=strict,
            quoting=quoting,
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

    with open_text(file, options) as text:
        headers = {
            mark: find_header(rows(mark, strict=False), wanted.names) for mark in _SEPARATORS
        }
        separator = max(headers, key=lambda mark: headers[mark][0])
        (named, _), start = headers[separator]
        if not named:  # Spaces are tried last, since names and titles hold them too.
            (named, _), spaced = find_header(rows(" ", strict=False), wanted.names)
            below = (row for number, row in rows(" ", strict=False) if number > spaced and row)
            if named and len(next(below, ())) > 1:
                separator, start = " ", spaced
        cells = read_below_header(start, rows(separator, strict=True), wanted, tick, typed=False)
    if options.quotes is None and could_be_rows and all(could_be_rows.values()):
        raise ValueError(
            f"a quote in row {min(could_be_rows)} closes only on a later line, and the lines it "
            f"spans look like rows. {remedy}, or --quotes pair if they enclose one cell."
        )
    return cells


def _unpadded(lines: Iterable[str]) -> Iterator[str]:
    """Drops the `#` that `numpy.savetxt` puts before a header, and the spaces that end a line.

    Those spaces would count as a last cell, and so hide that an earlier one is blank.
    """
    for number, line in enumerate(lines):
        yield (line if number else line.removeprefix("# ")).strip() + "\n"
