"""Turns a file's cells into numbers and labels, or says which cells it cannot."""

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

from wcgibbs._cli import totals
from wcgibbs._cli.formats import read_cells
from wcgibbs._cli.messages import SHOWN, quote, some
from wcgibbs._cli.names import folded
from wcgibbs._inputs.labels import Coded

_EXPONENT = r"([eE][+-]?\d+)?"
_PLAIN = rf"^[+-]?(\d+\.?\d*|\.\d+){_EXPONENT}$"
_WITH_COMMA = rf"^[+-]?[\d.,]*,[\d.,]*\d{_EXPONENT}$"
_THOUSANDS = r"^[+-]?[1-9]\d{{0,2}}([{0}]\d{{3}})+{1}$"
_GROUPED = _THOUSANDS.format(",", "")
_MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "."])
_MOSTLY = 0.9  # A feature with this share of numbers is taken to be meant as numbers.
_MEND = "Mend or remove those rows."
_CASE = "Pass --case ignore to merge them, or --case keep if they are different."


class ResultsFile:
    """The named columns of a file. `warnings` gathers what was done to them."""

    def __init__(self, path: Path, names: Sequence[str], options: Namespace) -> None:
        self.path, self.options = path, options
        self.warnings: list[str] = []
        try:
            self._cells = read_cells(path, list(dict.fromkeys(names)), options)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        self.notes = self._cells.notes
        if not len(self._cells.rows):
            raise ValueError(f"{path}: it has no rows of data.")
        self._refuse_total(totals.named_total(self._cells))

    def require(self, good: np.ndarray, name: str, rule: str, remedy: str = "") -> None:
        """Raises unless every row is `good`, and names the first that are not."""
        if good.all():
            return
        bad, column = np.flatnonzero(~good), self._cells.columns[name]
        first = (f"row {self._cells.rows[i]} ({quote(column[i].as_py())})" for i in bad[:SHOWN])
        message = f"{self.path}: column {quote(name)} {rule}: {some(first, len(bad))}. {remedy}"
        raise ValueError(message.strip())

    def numbers(self, name: str, remedy: str = _MEND) -> np.ndarray:
        """A finite number in every row."""
        values = self.parsed(name)
        good = np.isfinite(values)
        if not good[0] and good[1:].all():
            remedy = "Mend that row, or remove it if it is a row of units."
        self.require(good, name, "must hold a finite number in each row", remedy)
        self._refuse_total(totals.computed_total(self._cells, name, values))
        return values

    def parsed(self, name: str) -> np.ndarray:
        """The cells as numbers, with NaN for any that is not one."""
        column = self._cells.columns[name]
        kind = column.type
        if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            return column.cast(pa.float64(), safe=False).to_numpy()
        if pa.types.is_string(kind) and not (self.options.decimal or self._has_decimal_commas):
            with contextlib.suppress(pa.ArrowInvalid):  # A clean column needs no copy of its text.
                return column.cast(pa.float64()).to_numpy()
        text = self._with_decimal_points(name, self._text(name))
        plain = pc.match_substring_regex(text, _PLAIN)
        values = pc.if_else(plain, text, None).cast(pa.float64())
        if values.null_count:
            words = pa.array(["false", "true"])
            truth = pc.index_in(pc.utf8_lower(text), words).cast(pa.float64())
            values = pc.coalesce(values, truth)
        return values.to_numpy()

    def labels(self, name: str, spellings: dict[str, str] | None = None) -> Coded:
        """Columns that are compared share `spellings`, which holds each label's usual one."""
        spellings = {} if spellings is None else spellings
        codes, cells = self._encoded(name)
        values = [label_of(cell) for cell in cells.to_pylist()]
        if self.options.case == "keep":
            return Coded(codes, values)
        for i in np.argsort(-np.bincount(codes), kind="stable"):  # The commonest is the usual one.
            if isinstance(value := values[i], str):
                spellings.setdefault(folded(value), value)
        usual = [spellings[folded(x)] if isinstance(x, str) else x for x in values]
        same = np.array([a == b for a, b in zip(values, usual, strict=True)])
        if self.options.case is None and not same.all():
            rule = f"has labels that differ only in case from {quote(usual[same.argmin()])}"
            self.require(same[codes], name, rule, _CASE)
        return Coded(codes, usual)

    def classes(self, name: str, spellings: dict[str, str] | None = None) -> Coded:
        """Labels of which none may be missing."""
        labels = self.labels(name, spellings)
        missing = (x is None or folded(str(x)) in ("na", "n/a", "#n/a") for x in labels.labels)
        self.require(~labels.by_row(missing, bool), name, "must hold a class in each row", _MEND)
        return labels

    def identifiers(self, name: str) -> np.ndarray:
        """A code for each distinct value. There may be millions, so none becomes an object."""
        codes, cells = self._encoded(name)
        present = pc.invert(pc.is_in(cells, pa.array(["", "nan", "NaN"])))
        self.require(_flags(present)[codes], name, "must hold a value in each row", _MEND)
        exact, caseless = (x.dictionary_encode().indices for x in (cells, pc.utf8_lower(cells)))
        exact, caseless = exact.to_numpy(), caseless.to_numpy()
        if self.options.case is None:
            first = exact[np.unique(caseless, return_index=True)[1]][caseless]
            rule = "has values that differ only in case from earlier ones"
            self.require((exact == first)[codes], name, rule, _CASE)
        return (caseless if self.options.case == "ignore" else exact)[codes]

    def feature(self, name: str) -> np.ndarray:
        """Numbers with NaN for missing, if the column holds them, or else text with None."""
        if name not in self.options.categorical:
            values = self.parsed(name)
            good = np.isfinite(values)
            if good.all():
                return values
            missing = _flags(pc.is_in(pc.utf8_lower(self._text(name)), _MISSING))
            if good.sum() > _MOSTLY * (~missing).sum():
                remedy = f"Mend them, or pass --categorical {quote(name)}."
                self.require(good | missing, name, "holds numbers, except in", remedy)
                return values
        labels = self.labels(name)
        return labels.by_row(None if x is None else str(x) for x in labels.labels)

    def keep_only(self, names: Iterable[str]) -> None:
        """Frees the other columns' text, which takes three times the memory of their numbers."""
        self._cells.columns = {name: self._cells.columns[name] for name in names}
        pa.default_memory_pool().release_unused()

    def _text(self, name: str) -> pa.ChunkedArray:
        return _trimmed(self._cells.columns[name])

    def _encoded(self, name: str) -> tuple[np.ndarray, pa.Array]:
        """Each row's place among the distinct cells, and those as text."""
        column = self._cells.columns[name]
        if pa.types.is_dictionary(column.type) or pa.types.is_null(column.type):
            column = self._text(name)
        encoded = column.dictionary_encode("encode").combine_chunks()
        return encoded.indices.to_numpy(), _trimmed(encoded.dictionary)

    def _with_decimal_points(self, name: str, text: pa.ChunkedArray) -> pa.ChunkedArray:
        """Thousands marks are read only under `--decimal`, since 1,234 may be either."""

        def where(pattern: str) -> np.ndarray:
            return _flags(pc.match_substring_regex(text, pattern))

        if self.options.decimal:
            decimal, group = ".," if self.options.decimal == "point" else ",."
            grouped = where(_THOUSANDS.format(group, rf"([{decimal}]\d*)?"))
            stray = _flags(pc.match_substring(text, group)) & ~grouped
            text = pc.if_else(pa.array(stray), "not a number", text)
            return pc.replace_substring(pc.replace_substring(text, group, ""), decimal, ".")
        remedy = "Pass --decimal comma or --decimal point."
        if not (commas := where(_WITH_COMMA)).any():
            if self._has_decimal_commas:
                grouped = where(_THOUSANDS.format(".", ""))
                if (grouped == where(r"\.")).all():
                    rule = "has points that could be decimal or thousands marks"
                    self.require(~grouped, name, rule, remedy)
            return text
        if where(r"\d\.\d").any() or (commas == where(_GROUPED)).all():
            self.require(
                ~commas, name, "has commas that could be decimal or thousands marks", remedy
            )
        return pc.replace_substring(text, ",", ".")

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return any(re.fullmatch(r"-?\d+,\d+", cell) for _, cell in self._cells.counts)

    def _refuse_total(self, evidence: str | None) -> None:
        if evidence and not self.options.no_totals:
            raise ValueError(
                f"{self.path}: {evidence}, so it looks like a totals row. Remove it, or pass "
                "--no-totals if it is data."
            )


def label_of(cell: str) -> Hashable:
    """A label, such that 1, 1.0 and true are equal, while 007 and 1.10 stay as they are written."""
    text = unicodedata.normalize("NFC", cell.strip())
    if text in ("", "nan", "NaN"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if whole := re.fullmatch(r"(-?(?:0|[1-9][0-9]{0,30}))([.,](?!000$)0+)?", text):
        return int(whole[1])
    if re.fullmatch(rf"-?\d+[.,]\d+{_EXPONENT}", text) and not re.match(_GROUPED, text):
        number = float(written := text.replace(",", "."))
        if number.is_integer():
            return int(number)
        if repr(number) == written or "e" in text.lower():
            return number
    return text


def _trimmed(column: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")


def _flags(column: pa.Array) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)
