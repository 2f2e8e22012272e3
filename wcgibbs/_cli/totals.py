"""Finds a row that sums up the others, which would otherwise pass for one very bad example."""

import re
from collections import Counter

import numpy as np

from wcgibbs._cli.cells import Cells, caseless
from wcgibbs._cli.messages import quote

_TOTAL = re.compile(
    r"\W*(\w+ )?((sub-?)?total[es]?|(gesamt)?summe|gesamt|somme|totaal|итого|合计|合計)"
    r"( ?/ ?\w+| \(.*| rows)?\W*"
)
# These words are ordinary labels too, so they count only in the first row and the last few.
_SUMMARY = re.compile(r"\W*(sum|mean|average|avg|overall|all|mittelwert|moyenne)\W*")
_LAST_ROWS = 3
_PRINTED_PRECISION = 2e-3  # A printed total may be rounded by this much, relative to its size.


class TotalsFinder:
    """Each method returns its evidence that a row holds totals, or None if it finds no such row."""

    def __init__(self, cells: Cells) -> None:
        self._rows = cells.rows
        counts = Counter(item for row in cells.end_rows.values() for item in row.items())
        # For each row near an end, the cells that no other such row has in the same column.
        self._unique = {
            number: {cell.strip(): title for title, cell in row.items() if counts[title, cell] == 1}
            for number, row in cells.end_rows.items()
        }

    def by_label(self) -> str | None:
        outermost = {self._rows[0], *self._rows[-_LAST_ROWS:]}
        for number, row in self._unique.items():
            for cell, title in row.items():
                word = caseless(cell)
                if _TOTAL.fullmatch(word) or (number in outermost and _SUMMARY.fullmatch(word)):
                    return f"row {number} has {quote(cell)} in column {quote(title)}"
        return None

    def by_value(self, name: str, values: np.ndarray) -> str | None:
        """Checks whether a column's first or last value is the sum or the mean of the others."""
        for index, others in ((-1, values[:-1]), (0, values[1:])):
            if len(others) < 3 or (nonzero := np.count_nonzero(others)) < 2:
                continue
            number, value = self._rows[index], values[index]
            # A few small integers can add up by chance, so a match needs more evidence: the row
            # is the only one with a blank in some column, or it exceeds many other values.
            only_blank = "" in self._unique[number]
            exceeds_many = len(others) >= 5 and nonzero >= 3 and value > others.max()
            where = f"row {number} of column {quote(name)} is the"
            if (only_blank or (exceeds_many and others.min() >= 0)) and _near(value, others.sum()):
                return f"{where} sum of the others"
            if only_blank and np.ptp(others) and _near(value, others.mean()):
                return f"{where} mean of the others"
        return None


def _near(printed: float, exact: float) -> bool:
    return abs(printed - exact) <= _PRINTED_PRECISION * abs(exact)
