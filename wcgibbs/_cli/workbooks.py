"""Reads the named columns of a spreadsheet, with the calamine library."""

import io
import posixpath
import re
import zipfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from wcgibbs._cli.cells import (
    Cells,
    Names,
    NumberedRows,
    Tick,
    Wanted,
    cell_text,
    find_header,
    read_below_header,
)
from wcgibbs._cli.messages import quote

_XLSX_INDEX = "xl/workbook.xml"


def read_workbook(file: Any, wanted: Wanted, options: Namespace, tick: Tick) -> Cells:
    """Reads the sheet that `--sheet` names, or else the first with the columns, hidden last."""
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_filelike(file)
        visible = calamine.SheetVisibleEnum.Visible
        hidden = {sheet.name: sheet.visible != visible for sheet in book.sheets_metadata}
        titles = sorted(hidden, key=hidden.__getitem__)
        if options.sheet is not None:
            titles = [Names(titles, "sheet").title(options.sheet)]
        sheets = (book.get_sheet_by_name(x, load_merged_cells=False) for x in titles)
        headers = {sheet.name: find_header(_rows(sheet), wanted.names) for sheet in sheets}
        title = max(titles, key=lambda title: headers[title][0][0])
        try:
            sheet = book.get_sheet_by_name(title, load_merged_cells=True)
            merged = sheet.merged_cell_ranges
        except calamine.MergedCellsNotSupported:
            sheet, merged = book.get_sheet_by_name(title, load_merged_cells=False), None
        cells = _read_sheet(file, sheet, merged or [], headers[title][1], wanted, tick)
    except (calamine.CalamineError, ElementTree.ParseError) as error:
        raise ValueError(f"it cannot be read as a workbook ({error}).") from None
    except BaseException as error:  # The class of a panic in Rust code cannot be imported.
        if type(error).__name__ not in ("PanicException", "OverflowError"):
            raise
        raise ValueError(
            f"it cannot be read as a workbook ({error}). Look in every sheet and column for a "
            "date or a duration that is out of range."
        ) from None
    if merged is None and any("" in column.to_pylist() for column in cells.columns.values()):
        cells.warnings.append(
            "The table has blank cells. In this format a merged cell is blank after its first row "
            "and column. If the table has any, save the workbook as xlsx."
        )
    if len(titles) > 1:
        kind = "hidden sheet" if hidden[title] else "sheet"
        cells.notes.append(f"read only the {kind} {quote(title)}; --sheet picks another")
    return cells


def _read_sheet(
    file: Any, sheet: Any, merged: list[Any], start: int, wanted: Wanted, tick: Tick
) -> Cells:
    """Reads the table whose header is row `start`. `merged` holds each merged cell's corners."""
    is_xlsx = zipfile.is_zipfile(file) and _XLSX_INDEX in zipfile.ZipFile(file).namelist()
    all_formulas_zero: dict[int, bool] = {}
    for number, column, kind, value in _formulas(file, sheet.name) if is_xlsx else ():
        if number > start:
            is_zero = kind == "n" and value in ("", "0")
            all_formulas_zero[column] = all_formulas_zero.get(column, True) and is_zero
    merges = defaultdict(list)
    for (top, left), (bottom, right) in merged:
        if top >= start:  # These indexes start at 0, and row numbers at 1.
            merges[top + 1].append((bottom + 1, left, right + 1))

    def rows() -> NumberedRows:
        spans: list[tuple[int, slice, str]] = []  # The last row, columns and text of each merge.
        for number, cells in _rows(sheet):
            if number == start and "".join(cells).strip():
                header = Names(cells)
                for name in wanted.among(header):
                    if all_formulas_zero.get(header.place(name)):
                        raise ValueError(
                            f"the formulas in column {quote(name)} all hold 0 or nothing, as they "
                            "do until they are calculated. Recalculate the workbook and save it, "
                            "or paste the column as values if those are its results."
                        )
            spans = [span for span in spans if span[0] >= number]
            for last, left, right in merges.get(number, ()):
                spans += [(last, slice(left, right), cells[left])] if left < len(cells) else []
            for _, columns, text in spans if "".join(cells).strip() else ():
                cells[columns] = [text] * len(cells[columns])
            yield number, cells

    return read_below_header(start, rows(), wanted, tick, typed=True)


def _rows(sheet: Any) -> NumberedRows:
    """Yields a sheet's rows as text. They start at column A, as its cell references do."""
    rows = sheet.iter_rows(preserve_errors=True) if sheet.height else ()
    for number, cells in enumerate(rows, 1):
        yield number, [""] * sheet.start[1] + list(map(cell_text, cells))


def _formulas(file: Any, title: str) -> Iterator[tuple[int, int, str, str]]:
    """Yields the row number, column index, type and stored value of each formula in an xlsx sheet.

    They are read from the sheet's XML, because calamine does not tell which values they gave.
    """
    archive = zipfile.ZipFile(file)
    sheets = ElementTree.fromstring(archive.read(_XLSX_INDEX)).iterfind(".//{*}sheet")
    (sheet,) = (sheet for sheet in sheets if sheet.get("name") == title)
    (link,) = (value for key, value in sheet.items() if key.endswith("}id"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    (target,) = (element.attrib["Target"] for element in links if element.get("Id") == link)
    xml, number = archive.read(posixpath.join("xl", target).lstrip("/")), 0
    if not re.search(rb"[<:]f[\s/>]", xml):  # Parsing is the slow part.
        return
    for _, row in ElementTree.iterparse(io.BytesIO(xml)):
        if not row.tag.endswith("}row"):
            continue
        # A row or a cell that has no reference of its own follows the one before it.
        namespace, number, column = row.tag.removesuffix("row"), int(row.get("r", number + 1)), -1
        for cell in row:
            letters = cell.get("r", "").rstrip("0123456789")
            column = _column_index(letters) if letters else column + 1
            if cell.find(f"{namespace}f") is not None:
                yield number, column, cell.get("t", "n"), cell.findtext(f"{namespace}v", "")
        row.clear()


def _column_index(letters: str) -> int:
    """Converts A to 0, Z to 25 and AA to 26."""
    return sum((ord(x) - ord("@")) * 26**i for i, x in enumerate(reversed(letters))) - 1
