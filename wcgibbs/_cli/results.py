"""Interprets a file's cells as numbers, labels or times, or names the cells that are none."""

import contextlib
import re
import unicodedata
from argparse import Namespace
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wcgibbs._cli.cells import caseless
from wcgibbs._cli.formats import read_cells
from wcgibbs._cli.messages import MOST_EXAMPLES, quote, say, some
from wcgibbs._cli.totals import TotalsFinder
from wcgibbs._inputs.labels import Coded, plain
from wcgibbs._inputs.ordered import OrderedColumn, ordered_objects
from wcgibbs._inputs.times import UnclearTime, parse_standard_time

_EXPONENT = r"([eE][+-]?\d+)?"
_NUMBER = rf"^[+-]?((\d+\.?\d*|\.\d+){_EXPONENT}|(?i:inf(inity)?))$"
_NUMBER_WITH_COMMA = rf"^[+-]?[\d.,]*,[\d.,]*\d{_EXPONENT}$"
# Fill this in with the thousands mark, and with a pattern for what may follow the last group.
_IN_THOUSANDS = r"^[+-]?[1-9]\d{{0,2}}([{0}]\d{{3}})+{1}$"
_THOUSANDS_COMMAS = _IN_THOUSANDS.format(",", "")
_SPREADSHEET_ERROR = r"^#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)$"
_MISSING_LABELS = ("", "nan", "NaN", "NaT", "#N/A")
_MISSING_NUMBERS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", ".")
_MOSTLY = 0.9  # A feature with more than this share of numbers must hold nothing else.
_MEND = "Mend or remove those rows."
_CASE = "Pass --case ignore to merge them, or --case keep if they are different."


class ResultsFile:
    """The named columns of a file. `warnings` collects what was assumed in interpreting them."""

    def __init__(self, path: Path, names: Sequence[str], options: Namespace) -> None:
        self.path, self.options = path, options
        try:
            self.cells = read_cells(path, list(dict.fromkeys(names)), options)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        self.warnings = self.cells.warnings
        self._totals = TotalsFinder(self.cells)
        self._refuse_totals(self._totals.by_label())

    def require(self, good: np.ndarray, name: str, rule: str, remedy: str = "") -> None:
        """Raises unless every row is `good`, and names the first few that are not."""
        if good.all():
            return
        bad, column = np.flatnonzero(~good), self.cells.columns[name]
        first = (
            f"row {self.cells.rows[i]} ({quote(column[i].as_py())})" for i in bad[:MOST_EXAMPLES]
        )
        message = f"{self.path}: column {quote(name)} {rule}: {some(first, len(bad))}. {remedy}"
        raise ValueError(message.strip())

    def numbers(self, name: str, remedy: str = _MEND) -> np.ndarray:
        """Reads a column that must have a finite number in every row."""
        values = self.numbers_or_nan(name)
        good = np.isfinite(values)
        if not good[0] and good[1:].all():
            remedy = "Mend that row, or remove it if it is a row of units."
        self.require(good, name, "must hold a finite number in each row", remedy)
        self._refuse_totals(self._totals.by_value(name, values))
        return values

    def numbers_or_nan(self, name: str) -> np.ndarray:
        """Reads each cell as a number, or as NaN if it is none. True is 1 and false is 0."""
        column = self.cells.columns[name]
        kind = column.type
        if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            return column.cast(pa.float64(), safe=False).to_numpy()
        if pa.types.is_string(kind) and not (self.options.decimal or self._has_decimal_commas):
            with contextlib.suppress(pa.ArrowInvalid):  # A clean column needs no copy of its text.
                return column.cast(pa.float64()).to_numpy()
        text = _trimmed(column)
        stored = pa.array(self.cells.stored_as_number.get(name, np.zeros(len(text), bool)))
        written = self._with_decimal_points(name, pc.if_else(stored, "", text))
        text = pc.if_else(stored, text, written)
        values = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())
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
        known = (x is not None and caseless(str(x)) not in ("na", "n/a") for x in column.labels)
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

    def feature(self, name: str) -> pa.ChunkedArray | np.ndarray | OrderedColumn | Coded:
        """Reads a `--shift-in` column as numbers or as times if it holds them, else as labels."""
        column = self.cells.columns[name]
        if name in self.options.categorical or _holds_booleans(column):
            return self.labels(name)
        if not pa.types.is_string(column.type):
            return column
        values = self.numbers_or_nan(name)
        if (is_number := ~np.isnan(values)).all():
            return values
        missing = _mask(pc.is_in(pc.utf8_lower(_trimmed(column)), pa.array(_MISSING_NUMBERS)))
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
        return times or self.labels(name)

    def release(self, names: Iterable[str]) -> None:
        """Frees the text of these columns, which takes three times the memory of their numbers."""
        for name in names:
            del self.cells.columns[name]
        pa.default_memory_pool().release_unused()

    def say_notes(self) -> None:
        """The notes are on the file's layout, so they go to standard error and not the report."""
        for note in self.cells.notes:
            say(f"note: {self.path}: {note}")

    def _distinct(self, name: str) -> tuple[np.ndarray, pa.Array]:
        """Each row's index among the distinct cells of a column, and the text of those cells."""
        encoded = self.cells.columns[name].dictionary_encode("encode").combine_chunks()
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
        if self._has_decimal_commas:  # Other columns have them, so 1.200 may mean 1200 here.
            in_thousands = matching(_IN_THOUSANDS.format(".", ""))
            if (in_thousands == matching(r"\.")).all():
                self.require(~in_thousands, name, rule.format("points"), remedy)
        return text

    @cached_property
    def _has_decimal_commas(self) -> bool:
        cells = (cell for row in self.cells.end_rows.values() for cell in row.values())
        return any(re.fullmatch(r"\s*-?\d+,\d+\s*", cell) for cell in cells if "," in cell)

    def _refuse_totals(self, evidence: str | None) -> None:
        if evidence and not self.options.no_totals:
            raise ValueError(
                f"{self.path}: {evidence}, so it looks like a totals row. Remove it, or pass "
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
