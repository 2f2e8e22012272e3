"""Reads a model's probability or logit for each class, from a column each or from lists."""

import re
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wcgibbs._cli.cells import caseless
from wcgibbs._cli.messages import count, quote, quote_some
from wcgibbs._cli.results import NUMBER, ResultsFile, label_of
from wcgibbs._inputs.labels import Coded

ROUNDING = 0.005  # The largest error in a probability that is printed to two places.
# A list may be as JSON, Python or NumPy writes one, with its numbers in quotes or in np.float32().
_WRAPPING = r"""['"]|np\.float\d+\(|\)"""
_LIST = rf"^\s*\[\s*({_WRAPPING})?[-+.\d][^\[\]]*\]\s*$"
_CELLS_SAMPLED = 100
# Short lists are padded to the longest. This limits the padding, as a multiple of the numbers.
_MOST_PADDING = 100

ClassColumns = dict[str, Hashable]  # The class of each of one model's columns.


class ClassScores(NamedTuple):
    """One model's probabilities, or its logits under `--logits`.

    Attributes:
        values: A row for each example, and a column for each class.
        classes: The class of each of those columns.
        columns: The file's column that each one was read from.
        truth: Each row's true class, as an index into `classes`.
    """

    values: np.ndarray
    classes: list[Hashable]
    columns: list[str]
    truth: np.ndarray


def probabilities(file: ResultsFile, name: str) -> np.ndarray:
    values = file.numbers(name, "Mend or remove those rows, or name a column of probabilities.")
    remedy = "Pass --logits if they are logits." if file.options.label else ""
    file.require((values >= 0) & (values <= 1), name, "must lie between 0 and 1", remedy)
    return values


def given_classes(file: ResultsFile, labels: Coded) -> list[Hashable]:
    """The classes that `--classes` lists, spelt as the labels are."""
    spellings = {caseless(str(x)): x for x in labels.labels}
    given = [label_of(x, file.options.decimal) for x in file.options.classes]
    return [x if x in labels.labels else spellings.get(caseless(str(x)), x) for x in given]


def listed_class_columns(
    file: ResultsFile, labels: Coded, names: Sequence[str]
) -> ClassColumns | None:
    """Matches columns to classes if they are one model's, and not those of several models."""
    if len(names) < 2 or any(holds_lists(file, name) for name in names):
        return None
    if given := given_classes(file, labels):
        if len(given) != len(names):
            raise ValueError(f"--classes lists {len(given)} classes for {len(names)} columns")
        if file.options.logits and len(names) == 2:
            file.warn(
                f"The columns {quote_some(names)} were taken as the logits of one model. If they "
                "are two models, compare them without --classes."
            )
        return dict(zip(names, given, strict=True))
    by_caseless_name = {caseless(str(x)): x for x in labels.labels}
    by_name = {str(x): x for x in labels.labels}

    def class_of(name: str) -> Hashable:
        """The longest ending that is a class, as in cat, p_cat, probs.cat, p(cat) or p0."""
        starts = [m.end() for m in re.finditer(r"^|[\W_]|\D(?=\d+$)", name)]
        endings = [end for i in starts for end in (name[i:], name[i:].rstrip(")]"))]
        found = (by_name.get(end, by_caseless_name.get(caseless(end))) for end in endings)
        return next((x for x in found if x is not None), None)

    found = {name: class_of(name) for name in names}
    named = [x for x in found.values() if x is not None]
    if len(set(named)) < len(named):
        return None
    if all(caseless(name) in by_caseless_name for name in names):
        return found
    if file.options.logits:  # Logits have no sum that would tell classes from models.
        if set(named) != set(labels.labels):
            return None
        file.warn(f"The columns {quote_some(names)} were taken as the logits of one model.")
        return found
    # Two models may be called model_0 and model_1, but their columns do not add up to 1.
    total = sum(file.numbers_or_nan(name) for name in names)
    if np.mean(abs(total - 1) <= ROUNDING * len(names)) <= 0.9:
        return None
    if named or len(names) == 2:
        if not named:
            file.warn(
                f"The columns {quote_some(names)} add up to 1, but were compared as two models. If "
                "they are one model's, name their classes in that order with --classes."
            )
        return found if named else None
    first = int(len(names) in labels.labels)  # The classes may be numbered from 0 or from 1.
    note = f"columns {quote_some(names)} add up to 1, and were taken in that order as the "
    note += f"probabilities of the classes {first} to {first + len(names) - 1}"
    file.notes.append(f"{file.path}: {note}")
    file.warn(f"The {note}.")
    return {name: i for i, name in enumerate(names, first)}


def from_columns(file: ResultsFile, labels: Coded, columns: ClassColumns) -> ClassScores:
    names, classes = list(columns), list(columns.values())
    truth = _places(labels, classes)
    rule = f"has classes with no probability column among {quote_some(names)}"
    file.require(truth >= 0, file.options.label, rule, "Give --prediction a column named for each.")
    values = np.empty((len(truth), len(names)), order="F")
    for i, name in enumerate(names):
        values[:, i] = file.numbers(name) if file.options.logits else probabilities(file, name)
    return ClassScores(values, classes, names, truth)


def holds_lists(file: ResultsFile, name: str) -> bool:
    """Whether most of a column's first cells that are not blank are lists of numbers."""
    column = file.columns[name]
    if not pa.types.is_string(column.type):
        return pa.types.is_nested(column.type)
    cells = list(islice(filter(None, (cell.as_py() for cell in column)), _CELLS_SAMPLED))
    return 2 * sum(bool(re.match(_LIST, cell)) for cell in cells) > len(cells)


def unwrap_single_numbers(file: ResultsFile, name: str) -> None:
    """Replaces lists of one number by that number, as a network with one output needs."""
    if holds_lists(file, name) and len(_split(file.columns[name][:1])[0].as_py() or ()) == 1:
        lengths, numbers = _read_lists(file, name)
        file.require(lengths == 1, name, "holds lists of one number, except in")
        file.columns[name] = pa.chunked_array([numbers])


def from_lists(file: ResultsFile, labels: Coded, name: str) -> ClassScores:
    """Reads a list in each cell. Lists may differ in length, as a question's choices do."""
    options = file.options
    lengths, numbers = _read_lists(file, name)
    width = int(lengths.max())
    if not options.logits:
        good = _in_every_entry((numbers >= 0) & (numbers <= 1), lengths)
        file.require(good, name, "must lie between 0 and 1", "Pass --logits if they are logits.")
    if classes := given_classes(file, labels):
        rule = f"must hold a number for each of the {len(classes)} --classes"
        file.require(lengths == len(classes), name, rule)
    else:
        classes = _numbered_classes(file, labels, name, width)
    truth = _places(labels, classes)
    rule = f"has classes with no place in the lists of {quote(name)}"
    remedy = "List the classes with --classes, in the order of the lists."
    file.require((truth >= 0) & (truth < lengths), options.label, rule, remedy)
    if (short := np.count_nonzero(lengths < width)) == 0:
        return ClassScores(numbers.reshape(-1, width), classes, [name] * width, truth)
    rule = f"has lists over {_MOST_PADDING} times as long as the mean, which is the limit, in"
    file.require(lengths <= _MOST_PADDING * lengths.mean(), name, rule)
    file.warn(
        f"Column {quote(name)} has fewer than {width} numbers in {count(short, 'row')}. There the "
        "last classes were given a probability of 0."
    )
    values = np.full((len(lengths), width), -np.inf if options.logits else 0.0)
    values[np.arange(width) < lengths[:, None]] = numbers
    return ClassScores(values, classes, [name] * width, truth)


def _numbered_classes(file: ResultsFile, labels: Coded, name: str, width: int) -> list[Hashable]:
    """The classes in the order of a list, for labels that count from 0 or 1, or are -1 and 1."""
    distinct = set(labels.labels)
    if width == 2 and -1 in distinct:
        return [-1, 1]
    if first := int(width in distinct and 0 not in distinct):
        file.warn(f"The lists in {quote(name)} were taken to be for the classes 1 to {width}.")
    elif 0 not in distinct:
        file.warn(f"No label is 0, but the lists in {quote(name)} were taken to start at class 0.")
    return list(range(first, first + width))


def _read_lists(file: ResultsFile, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the length of each row's list, and all of their numbers, end to end."""
    rule, remedy = "must hold a list of numbers in each row", "Mend or remove those rows."
    lists = _split(file.columns[name])
    if pa.types.is_map(lists.type) or pa.types.is_nested(lists.type.value_type):
        file.require(np.zeros(len(lists), bool), name, rule)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    file.require(lengths > 0, name, rule, remedy)
    entries = pc.list_flatten(lists)
    if pa.types.is_string(entries.type):
        entries = pc.if_else(pc.match_substring_regex(entries, NUMBER), entries, None)
    numbers = entries.cast(pa.float64(), safe=False).to_numpy()
    # A logit of -inf rules a class out. Some other class must be left.
    good = _in_every_entry(numbers < np.inf, lengths) & ~_in_every_entry(
        numbers == -np.inf, lengths
    )
    file.require(good, name, rule, remedy)
    return lengths, numbers


def _split(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Splits text such as `[0.1, 0.9]` or `[0.1 0.9]` into its entries. Other text gives null."""
    if not pa.types.is_string(column.type):
        return column
    text = pc.if_else(pc.match_substring_regex(column, _LIST), column, None)
    text = pc.utf8_trim(pc.replace_substring_regex(text, _WRAPPING, ""), "[] \t\r\n")
    # If spaces alone separate some entries, a comma is a decimal mark, and the list is refused.
    has_commas = pc.match_substring(text, ",")
    by_commas = pc.split_pattern_regex(text, r"\s*,\s*")
    return pc.if_else(has_commas, by_commas, pc.ascii_split_whitespace(text))


def _in_every_entry(good: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.logical_and.reduceat(good, np.cumsum(lengths) - lengths)


def _places(labels: Coded, classes: list[Hashable]) -> np.ndarray:
    place = {x: i for i, x in enumerate(classes)}
    return labels.by_row((place.get(x, -1) for x in labels.labels), int)
