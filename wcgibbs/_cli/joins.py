"""Matches rows by their keys: those of two files, and those of several models in long format."""

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wcgibbs._cli.cells import Names, caseless
from wcgibbs._cli.messages import MOST_EXAMPLES, count, quote, some
from wcgibbs._cli.results import ResultsFile
from wcgibbs._cli.sources import Source
from wcgibbs._inputs.labels import show

_MOST_MODELS = 100
_PANDAS_INDEX = "__index_level_0__"  # Parquet files have this only if the index is no plain range.
_IDENTIFIER = re.compile(r"(^|[\W_])(id|idx|index|key|uuid)$")


def read_table(
    sources: Sequence[Source],
    names: Sequence[str],
    options: Namespace,
    optional: Sequence[str] = (),
    sparse: Sequence[str] = (),
) -> ResultsFile:
    """Reads the rows of the first source. Each column may come from any of the sources.

    A source that adds only `sparse` columns may lack some keys, whose cells are then blank.
    """
    first, *others = sources
    own = [*options.on, *filter(None, [options.model])]
    if not others:
        return ResultsFile(first.name, first.read([*names, *own], optional), options)
    table = ResultsFile(first.name, first.read(own, [*names, *optional]), options)
    table.release([x for x in sparse if x in table.columns and not table.is_filled(x).any()])
    for source in others:
        cells = source.read(options.on, [*names, *optional, *own])
        other = ResultsFile(source.name, cells, options)
        added, found = other.columns.keys() - table.columns.keys(), np.ones(len(table.rows), bool)
        if options.command == "shift" and not added:  # It is meant for the other file.
            continue
        if options.on:
            keys = [name for name in own if name in other.columns]
            has_results = bool(added - _describing(options))
            rows = _matching_rows(
                table, other, keys, added <= set(sparse) and bool(sparse), has_results
            )
            other, found = other.take(rows), rows >= 0
            if not found.any():
                continue
        else:
            _require_same_order(table, other, first, source)
        for name in sorted(other.columns.keys() - added - set(own)):
            rule = f"differs from the column of that name in {table.path}"
            other.require(_agree(table, other, name) | ~found, name, rule, "Rename one of the two.")
        table.add_columns(other)
    titles = Names(dict.fromkeys(table.titles))
    try:
        for name in names:
            if name not in table.columns:
                titles.place(name)  # This raises, with the nearest name.
    except ValueError as error:
        raise ValueError(f"{' and '.join(x.name for x in sources)}: {error}") from None
    return table


def split_models(table: ResultsFile, shared: Sequence[str]) -> dict[str, ResultsFile]:
    """Splits a table in long format by model, with the examples in one order for all of them.

    The columns `shared` describe the example, so they must be the same in each model's row.
    """
    on, model = table.options.on, table.options.model
    labels = table.labels(model)
    named = labels.by_row((x is not None for x in labels.labels), bool)
    table.require(named, model, "must name a model in each row")
    places: dict[str, int] = {}
    models = labels.by_row((places.setdefault(show(x), len(places)) for x in labels.labels), int)
    if len(places) > _MOST_MODELS:
        raise ValueError(
            f"{table.path}: column {quote(model)} names {len(places):,} models, past the limit of "
            f"{_MOST_MODELS}. --model takes the models' names, and --on the examples' keys."
        )
    (examples,) = _key_codes([table], on)
    remedy = "Each model needs one row for each example. Name more key columns with --on."
    _refuse_repeats(table, examples * len(places) + models, [model, *on], remedy)
    first_rows = np.unique(examples, return_index=True)[1]
    parts = {}
    for name, i in places.items():
        rows, own = np.full(len(first_rows), -1), np.flatnonzero(models == i)
        rows[examples[own]] = own
        if (absent := first_rows[rows < 0]).size:
            raise ValueError(
                f"{table.path}: model {quote(name)} has no row for {count(absent.size, 'example')} "
                f"that another model has: {_examples(table, on, absent)}. Models are compared on "
                "the same examples, so add those rows or remove the others."
            )
        parts[name] = table.take(rows)
    (first_name, first), *others = parts.items()
    for name, part in others:
        for column in shared:
            rule = f"must be the same for {quote(name)} as for {quote(first_name)} on each example"
            part.require(_agree(first, part, column), column, rule)
    return parts


def _describing(options: Namespace) -> set[str | None]:
    """The columns that describe an example, and are no result of it."""
    given = vars(options)
    return {*given.get("by", ()), *given.get("shift_in", ()), given.get("weights"), options.cluster}


def _matching_rows(
    table: ResultsFile, other: ResultsFile, keys: Sequence[str], may_lack: bool, has_results: bool
) -> np.ndarray:
    """For each row of `table`, the index of the row of `other` that has its key, or else -1.

    If `other` `has_results`, its rows are examples, and one that is left out could hide a failure.
    """
    options = table.options
    ours, theirs = _key_codes([table, other], keys)
    remedy = "Remove the repeated rows, or name more key columns with --on."
    _refuse_repeats(other, theirs, keys, remedy)
    # In long format a key comes once for each model, and `split_models` checks that.
    if not options.model and [options.cluster] != options.on:
        if options.command != "gap" and len(keys) == 1:
            remedy += f" If such rows belong together, pass --cluster {quote(keys[0])}."
        _refuse_repeats(table, ours, keys, remedy)
    row_of = np.full(len(ours) + len(theirs), -1)
    row_of[theirs] = np.arange(len(theirs))
    if (absent := np.flatnonzero(row_of[ours] < 0)).size and not may_lack:
        raise ValueError(
            f"{table.path}: the key of {count(absent.size, 'row')} is missing from {other.path}: "
            f"{_examples(table, keys, absent)}. That file's first key is "
            f"{_key_text(other, keys, 0)}. Add the missing rows, or spell the keys alike; "
            "--case ignore disregards their case."
        )
    if absent.size:
        table.warn(
            f"Of the {count(len(theirs), 'row')} in {other.path}, {np.isin(theirs, ours).sum():,} "
            f"matched a key here. That leaves {count(absent.size, 'row')} unlabelled: "
            f"{_examples(table, keys, absent)}."
        )
    # With two files to read, each one uses only a part of the joined file.
    if options.command == "audit" and (unused := np.flatnonzero(~np.isin(theirs, ours))).size:
        rows = f"{count(unused.size, 'row')} of {other.path} whose key is not in {table.path}: "
        rows += _examples(other, keys, unused)
        if has_results and not options.subset:
            raise ValueError(
                f"the audit would leave out {rows}. Add the missing rows, or pass --subset if only "
                "some of the examples are meant."
            )
        table.warn(f"Left out {rows}.")
    return row_of[ours]


def _require_same_order(table: ResultsFile, other: ResultsFile, *sources: Source) -> None:
    """Checks what can be checked of two files whose rows are matched by position."""
    remedy = "Pass --on with a column that identifies the rows."
    if folders := [source.name for source in sources if source.is_folder]:
        raise ValueError(f"{folders[0]}: the rows of a folder have no fixed order. {remedy}")
    if len(table.rows) != len(other.rows):
        raise ValueError(
            f"{table.path} has {count(len(table.rows), 'row')} and {other.path} has "
            f"{len(other.rows):,}, so they cannot be joined by position. {remedy}"
        )
    ours, theirs = (Counter(map(caseless, x.titles)) for x in (table, other))
    if shared := [x for x in other.titles if ours[caseless(x)] == 1 == theirs[caseless(x)]]:
        named = [*shared, *table.columns, *other.columns]  # A blank name cannot find the header.
        a, b = (ResultsFile(x.name, x.read([], named), table.options) for x in sources)
        for name in (name for name in shared if _is_key_of_both(a, b, name)):
            rule = f"has the values of {a.path} in another order"
            b.require(_agree(a, b, name), name, rule, f"Pass --on {name!r}.")
    if (_PANDAS_INDEX in ours) != (_PANDAS_INDEX in theirs):
        table.warn(
            f"The rows of {(table if _PANDAS_INDEX in ours else other).path} were shuffled or "
            "filtered before pandas saved them. They were joined by position, so check that the "
            "other file has the same order."
        )
    table.notes.append(f"{other.path}: its rows were joined by position")


def _is_key_of_both(a: ResultsFile, b: ResultsFile, name: str) -> bool:
    """Whether two columns have the same values, and are named as an id or have few repeats."""
    try:
        ours, theirs = (x.keys(name).sort() for x in (a, b))
    except (KeyError, ValueError):  # It holds lists, bytes or the like, and nobody asked for it.
        return False
    identifies = _IDENTIFIER.search(caseless(name)) or len(ours.unique()) > max(len(ours) / 2, 5)
    return bool(identifies) and ours.equals(theirs)


def _agree(a: ResultsFile, b: ResultsFile, name: str) -> np.ndarray:
    """Marks the rows in which two tables have the same value, however each one spells it."""
    same = pc.equal(a.keys(name), b.keys(name)).to_numpy(zero_copy_only=False)
    return same if same.all() else same | (a.numbers_or_nan(name) == b.numbers_or_nan(name))


def _key_codes(files: Sequence[ResultsFile], keys: Sequence[str]) -> list[np.ndarray]:
    """Numbers the distinct keys in the order in which they appear, and returns each file's."""
    sizes = [len(file.rows) for file in files]
    codes = np.zeros(sum(sizes), np.int64)
    for name in keys:
        columns = [file.keys(name) for file in files]
        for file, column in zip(files, columns, strict=True):
            filled = pc.binary_length(column).to_numpy() > 0
            file.require(filled, name, "must hold a key in each row", "Mend or remove those rows.")
        own = pa.concat_arrays(columns).dictionary_encode()
        pairs = pa.array(codes * len(own.dictionary) + own.indices.to_numpy())
        codes = pairs.dictionary_encode().indices.to_numpy().astype(np.int64)
    return np.split(codes, np.cumsum(sizes)[:-1])


def _refuse_repeats(file: ResultsFile, codes: np.ndarray, keys: Sequence[str], remedy: str) -> None:
    _, first_rows, counts = np.unique(codes, return_index=True, return_counts=True)
    if (repeated := np.sort(first_rows[counts > 1])).size:
        examples = (
            f"{_key_text(file, keys, i)} (rows {file.rows[i]} and "
            f"{file.rows[codes == codes[i]][1]})"
            for i in repeated[:MOST_EXAMPLES]
        )
        raise ValueError(
            f"{file.path}: it has {count(repeated.size, 'repeated key')}: "
            f"{some(examples, repeated.size)}. {remedy}"
        )


def _examples(file: ResultsFile, keys: Sequence[str], rows: np.ndarray) -> str:
    first = (f"{_key_text(file, keys, i)} (row {file.rows[i]})" for i in rows[:MOST_EXAMPLES])
    return some(first, len(rows))


def _key_text(file: ResultsFile, keys: Sequence[str], row: int) -> str:
    return " and ".join(f"{show(x)} = {quote(file.columns[x][row].as_py())}" for x in keys)
