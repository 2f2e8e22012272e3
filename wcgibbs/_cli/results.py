"""Interprets a file's cells as numbers, labels or times, or names the cells that are none."""

import contextlib
import copy
import re
import unicodedata
from argparse import Namespace
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wcgibbs._cli.cells import Cells, caseless
from wcgibbs._cli.messages import MOST_EXAMPLES, quote, say, some
from wcgibbs._cli.totals import TotalsFinder
from wcgibbs._inputs.labels import Coded, plain
from wcgibbs._inputs.ordered import OrderedColumn, ordered_objects
from wcgibbs._inputs.times import UnclearTime, parse_standard_time

_EXPONENT = r"([eE][+-]?\d+)?"
NUMBER = rf"^[+-]?((\d+\.?\d*|\.\d+){_EXPONENT}|(?i:inf(inity)?))$"
_NUMBER_WITH_COMMA = rf"^[+-]?[\d.,]*,[\d.,]*\d{_EXPONENT}$"
# Fill this in with the thousands mark, and with a pattern for what may follow the last group.
_IN_THOUSANDS = r"^[+-]?[1-9]\d{{0,2}}([{0}]\d{{3}})+{1}$"
_THOUSANDS_COMMAS = _IN_THOUSANDS.format(",", "")
_SPREADSHEET_ERROR = (
    r"^(#(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|BLOCKED|UNKNOWN|FIELD|CONNECT|BUSY|PYTHON)!"
    r"|#NAME\?|#GETTING_DATA)$"
)
_MISSING_LABELS = ("", "nan", "NaN", "NaT", "#N/A")
_NULL = r"\N"  # Databases export a missing value as this.
_NA = ("na", "n/a")
_MISSING_NUMBERS = ("", *_NA, "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", ".", r"\n")
# A key that matches this may have other spellings, as 7.0 and 2020-01-31 00:00:00 do.
_RESPELT = r"^-?\d[\d-]*([.,: T]|[eE][+-])|^(?i:true|false)$|[^\x00-\x7f]"
_MOSTLY = 0.9  # A feature with more than this share of numbers must hold nothing else.
_MEND = "Mend or remove those rows."
_CASE = "Pass --case ignore to merge them, or --case keep if they are different."


class _Origin(NamedTuple):
    """The file that a column came from, and the number there of each of its rows."""

    path: str
    rows: np.ndarray
    has_decimal_commas: bool
    totals: TotalsFinder | None  # None once the rows are no longer those of the whole file.


class ResultsFile:
    """The named columns of a file, and of any files that were joined to it.

    Attributes:
        columns: Each column's cells, by the name that was asked for.
        titles: The names of all the columns that the files have.
        warnings: What was assumed in interpreting the cells.
    """

    def __init__(self, path: str, cells: Cells, options: Namespace) -> None:
        self.path, self.options, self.rows, self.titles = path, options, cells.rows, cells.titles
        self.columns, self.warnings, self.notes = cells.columns, cells.warnings, cells.notes
        self.notes[:] = [f"{path}: {note}" for note in self.notes]
        self._stored_as_number = cells.stored_as_number
        totals = TotalsFinder(cells)
        self._refuse_totals(path, totals.by_label())
        ends = (cell for row in cells.end_rows.values() for cell in row.values() if "," in cell)
        commas = any(re.fullmatch(r"\s*-?\d+,\d+\s*", cell) for cell in ends)
        self._origins = dict.fromkeys(self.columns, _Origin(path, cells.rows, commas, totals))

    def take(self, rows: np.ndarray) -> Self:
        """The rows at these indexes, where -1 gives a blank. They share this file's warnings."""
        part, indexes = copy.copy(self), pa.array(rows, mask=rows < 0)
        part.rows = self.rows[rows]
        part.columns = {name: column.take(indexes) for name, column in self.columns.items()}
        part._stored_as_number = {name: x[rows] for name, x in self._stored_as_number.items()}
        origins = {id(x): x for x in self._origins.values()}
        taken = {i: x._replace(rows=x.rows[rows], totals=None) for i, x in origins.items()}
        part._origins = {name: taken[id(x)] for name, x in self._origins.items()}
        return part

    def add_columns(self, other: "ResultsFile") -> None:
        """Adds the columns that only `other` has. Its rows must be in the order of these."""
        for name in other.columns.keys() - self.columns.keys():
            self.columns[name], self._origins[name] = other.columns[name], other._origins[name]
            if name in other._stored_as_number:
                self._stored_as_number[name] = other._stored_as_number[name]
        self.titles = self.titles + other.titles
        self.warnings += other.warnings
        self.notes += other.notes

    @property
    def paths(self) -> set[str]:
        """The files that the columns came from."""
        return {origin.path for origin in self._origins.values()}

    def warn(self, sentence: str | None) -> None:
        if sentence and sentence not in self.warnings:  # Several models can give the same one.
            self.warnings.append(sentence)

    def require(self, good: np.ndarray, name: str, rule: str, remedy: str = "") -> None:
        """Raises unless every row is `good`, and names the first few that are not."""
        if good.all():
            return
        bad, column, origin = np.flatnonzero(~good), self.columns[name], self._origins[name]
        first = (f"row {origin.rows[i]} ({quote(column[i].as_py())})" for i in bad[:MOST_EXAMPLES])
        column_name = f"column {quote(name)}" if name else "the column with no name"
        message = f"{origin.path}: {column_name} {rule}: {some(first, len(bad))}. {remedy}"
        raise ValueError(message.strip())

    def numbers(self, name: str, remedy: str = _MEND) -> np.ndarray:
        """Reads a column that must have a finite number in every row."""
        values = self.numbers_or_nan(name)
        good = np.isfinite(values)
        if not good[0] and good[1:].all():
            remedy = "Mend that row, or remove it if it is a row of units."
        elif not good.all():
            remedy = self.why_not_numbers(name, good.argmin()) or remedy
        self.require(good, name, "must hold a finite number in each row", remedy)
        if (origin := self._origins[name]).totals:
            self._refuse_totals(origin.path, origin.totals.by_value(name, values))
        return values

    def why_not_numbers(self, name: str, row: np.integer | int = 0) -> str:
        """The remedy for a cell that holds numbers in a form that is not read, or else nothing."""
        cell = str(self.columns[name][int(row)].as_py()).strip()
        if re.fullmatch(r"[-+\d.,]+\s*%", cell):
            return "Save percentages as plain numbers, such as 0.25 for 25%."
        if re.match(r"\[\s*[\[{(]|\{", cell):
            return "It holds records or nested lists. Save one flat list of numbers for each row."
        return ""

    def numbers_or_nan(self, name: str) -> np.ndarray:
        """Reads each cell as a number, or as NaN if it is none. True is 1 and false is 0."""
        column, origin = self._single_values(name), self._origins[name]
        kind = column.type
        if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            return column.cast(pa.float64(), safe=False).to_numpy()
        if pa.types.is_string(kind) and not (self.options.decimal or origin.has_decimal_commas):
            with contextlib.suppress(pa.ArrowInvalid):  # A clean column needs no copy of its text.
                return column.cast(pa.float64()).to_numpy()
        text = _trimmed(column)
        stored = pa.array(self._stored_as_number.get(name, np.zeros(len(text), bool)))
        written = self._with_decimal_points(name, pc.if_else(stored, "", text))
        text = pc.if_else(stored, text, written)
        values = pc.if_else(pc.match_substring_regex(text, NUMBER), text, None).cast(pa.float64())
        if values.null_count:
            truth = pc.index_in(pc.utf8_lower(text), pa.array(["false", "true"]))
            values = pc.coalesce(values, truth.cast(pa.float64()))
        return values.to_numpy()

    def labels(self, name: str, spellings: dict[str, str] | None = None) -> Coded:
        """Reads a column of labels, in which None is missing.

        `spellings` maps the caseless form of each label to its commonest spelling, and is added to.
        Columns that will be compared with each other share one.
        """
        spellings = {} if spellings is None else spellings
        codes, cells = self._distinct(name)
        labels = [label_of(cell, self.options.decimal) for cell in cells.to_pylist()]
        if self.options.case == "keep":
            return Coded(codes, labels)
        for i in np.argsort(-np.bincount(codes), kind="stable"):
            if isinstance(label := labels[i], str):
                spellings.setdefault(caseless(label), label)
        usual = [spellings[caseless(x)] if isinstance(x, str) else x for x in labels]
        same = np.array([a == b for a, b in zip(labels, usual, strict=True)])
        if self.options.case is None and not same.all():
            rule = f"has labels that differ only in case from {quote(usual[same.argmin()])}"
            self.require(same[codes], name, rule, _CASE)
        return Coded(codes, usual)

    def classes(self, name: str, spellings: dict[str, str] | None = None) -> Coded:
        """Reads a column of labels of which none may be missing."""
        column = self.labels(name, spellings)
        known = (x not in (None, _NULL) and caseless(str(x)) not in _NA for x in column.labels)
        self.require(column.by_row(known, bool), name, "must hold a class in each row", _MEND)
        return column

    def identifiers(self, name: str) -> np.ndarray:
        """Numbers a column's distinct values. It makes no Python objects, since ids are many."""
        codes, cells = self._distinct(name)
        present = ~_mask(pc.is_in(cells, pa.array(_MISSING_LABELS)))
        self.require(present[codes], name, "must hold a value in each row", _MEND)
        exact = cells.dictionary_encode().indices.to_numpy()
        lowered = pc.utf8_lower(cells).dictionary_encode().indices.to_numpy()
        if self.options.case is None:
            first_spelling = exact[np.unique(lowered, return_index=True)[1]][lowered]
            rule = "has values that differ only in case from earlier ones"
            self.require((exact == first_spelling)[codes], name, rule, _CASE)
        return (lowered if self.options.case == "ignore" else exact)[codes]

    def keys(self, name: str) -> pa.Array:
        """Each row's cell as text that is the same in every file format, and empty if missing."""
        codes, cells = self._distinct(name)
        respelt = pc.match_substring_regex(cells, _RESPELT)
        labels = [label_of(x, self.options.decimal) for x in cells.filter(respelt).to_pylist()]
        cells = pc.replace_with_mask(cells, respelt, pa.array(map(str, labels), pa.string()))
        cells = pc.if_else(pc.is_in(cells, pa.array(_MISSING_LABELS)), "", cells)
        cells = pc.utf8_lower(cells) if self.options.case == "ignore" else cells
        return cells.cast(pa.large_string()).take(codes)

    def is_filled(self, name: str) -> np.ndarray:
        """Marks the rows whose cell is not blank, NA or the like."""
        text = pc.utf8_lower(_trimmed(self._single_values(name)))
        return ~_mask(pc.is_in(text, pa.array(_MISSING_NUMBERS)))

    def feature(
        self, name: str, spellings: dict[str, str] | None = None
    ) -> pa.ChunkedArray | np.ndarray | OrderedColumn | Coded:
        """Reads a `--shift-in` column as numbers or as times if it holds them, else as labels."""
        column = self._single_values(name)
        if name in self.options.categorical or _holds_booleans(column):
            return self.labels(name, spellings)
        if not pa.types.is_string(column.type):
            return column
        values = self.numbers_or_nan(name)
        if (is_number := ~np.isnan(values)).all():
            return values
        missing = ~self.is_filled(name)
        share = is_number.sum() / max(np.count_nonzero(~missing), 1)
        remedy = f"Mend them, or pass --categorical {quote(name)}."
        if share > _MOSTLY:
            self.require(is_number | missing, name, "holds numbers, except in", remedy)
            return values
        if share > 0.5:
            self.warnings.append(
                f"Column {quote(name)} is mostly numbers, but was taken as labels, which have no "
                f"order, because of cells such as {quote(column[np.argmin(is_number | missing)])}."
            )
        codes, cells = self._distinct(name)
        texts = [None if x.lower() in _MISSING_NUMBERS else x for x in cells.to_pylist()]
        try:
            times = (
                None if missing.all() else ordered_objects(Coded(codes, texts), self.options.dates)
            )
        except UnclearTime as error:
            if error.needs_order:
                remedy = "Pass --dates dmy, mdy or ymd, for the order of day, month and year."
            self.require(
                codes != texts.index(error.value), name, f"has a cell that {error}", remedy
            )
        return times or self.labels(name, spellings)

    def release(self, names: Iterable[str]) -> None:
        """Frees the text of these columns, which takes three times the memory of their numbers."""
        for name in names:
            del self.columns[name]
        pa.default_memory_pool().release_unused()

    def say_notes(self) -> None:
        """The notes are on the file's layout, so they go to standard error and not the report."""
        for note in dict.fromkeys(self.notes):
            say(f"note: {note}")

    def _single_values(self, name: str) -> pa.ChunkedArray:
        if pa.types.is_nested(kind := self.columns[name].type):
            what = "records" if pa.types.is_struct(kind) else "lists"
            hint = " Save one-hot labels as class numbers." * (name == self.options.label)
            raise ValueError(
                f"{self._origins[name].path}: column {quote(name)} holds {what}, not one value a "
                f"row.{hint}"
            )
        return self.columns[name]

    def _distinct(self, name: str) -> tuple[np.ndarray, pa.Array]:
        """Each row's index among the distinct cells of a column, and the text of those cells."""
        encoded = self._single_values(name).dictionary_encode("encode").combine_chunks()
        codes, cells = encoded.indices.to_numpy(), encoded.dictionary
        if pa.types.is_duration(cells.type):  # Arrow would write them as numbers, with no unit.
            cells = pa.array(map(plain, cells.to_numpy(zero_copy_only=False)), pa.string())
        cells = _trimmed(cells)
        is_error = _mask(pc.match_substring_regex(cells, _SPREADSHEET_ERROR))
        self.require(~is_error[codes], name, "holds a spreadsheet's error in", _MEND)
        return codes, cells

    def _with_decimal_points(self, name: str, text: pa.ChunkedArray) -> pa.ChunkedArray:
        """Rewrites numbers with a decimal point and no thousands marks.

        Thousands marks are read only under `--decimal`, since 1,234 could be either number.
        """

        def matching(pattern: str) -> np.ndarray:
            return _mask(pc.match_substring_regex(text, pattern))

        if self.options.decimal:
            decimal, thousands = ".," if self.options.decimal == "point" else ",."
            in_thousands = matching(_IN_THOUSANDS.format(thousands, rf"([{decimal}]\d*)?"))
            misplaced = _mask(pc.match_substring(text, thousands)) & ~in_thousands
            text = pc.if_else(pa.array(misplaced), "not a number", text)
            return pc.replace_substring(pc.replace_substring(text, thousands, ""), decimal, ".")
        rule = "has {} that could be decimal or thousands marks"
        remedy = "Pass --decimal comma or --decimal point."
        if (commas := matching(_NUMBER_WITH_COMMA)).any():
            if matching(r"\d\.\d").any() or (commas == matching(_THOUSANDS_COMMAS)).all():
                self.require(~commas, name, rule.format("commas"), remedy)
            return pc.replace_substring(text, ",", ".")
        if self._origins[name].has_decimal_commas:  # Then 1.200 may mean 1200 in this column.
            in_thousands = matching(_IN_THOUSANDS.format(".", ""))
            if (in_thousands == matching(r"\.")).all():
                self.require(~in_thousands, name, rule.format("points"), remedy)
        return text

    def _refuse_totals(self, path: str, evidence: str | None) -> None:
        if evidence and not self.options.no_totals:
            raise ValueError(
                f"{path}: {evidence}, so it looks like a totals row. Remove it, or pass "
                "--no-totals if it is data."
            )


def label_of(cell: str, decimal: str | None) -> Hashable:
    """Converts a cell to a label that does not depend on how the file's format spells it.

    So 1, 1.0 and true are equal, and so are 2020-01-31 and 2020-01-31 00:00:00. Text that may be a
    code or a version, such as 007, 1.10 or 12e3, stays as it is written. So does 1,234, unless the
    `decimal` mark is known to be a comma.
    """
    text = unicodedata.normalize("NFC", cell.strip())
    if text in _MISSING_LABELS:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if whole := re.fullmatch(r"(-?(?:0|[1-9][0-9]{0,30}))([.,](?!000$)0+)?", text):
        return int(whole[1])
    is_decimal = re.fullmatch(rf"-?(\d+[.,]\d+{_EXPONENT}|\d[eE][+-]\d+|inf)", text)
    if is_decimal and (decimal == "comma" or not re.match(_THOUSANDS_COMMAS, text)):
        number = float(written := text.replace(",", "."))
        if number.is_integer():
            return int(number)
        if repr(number) == written or "e" in text.lower():
            return number
    # 16:10 may be a ratio, and Python's times have no room for nanoseconds.
    if not re.search(r"^\d+:\d+$|\.\d{6}0*[1-9]", text):
        return text if (time := parse_standard_time(text)) is None else plain(time)
    return text


def _holds_booleans(column: pa.ChunkedArray) -> bool:
    if not pa.types.is_string(column.type):
        return pa.types.is_boolean(column.type)
    return pc.all(pc.match_substring_regex(column, r"(?i)^\s*(true|false)?\s*$")).as_py()


def _trimmed(column: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")


def _mask(column: pa.Array) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)
