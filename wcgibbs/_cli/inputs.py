"""Turns the command's files into the arguments of `audit`, `attribute_gap` and `audit_shift`."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wcgibbs._cli.classifiers import Scored
from wcgibbs._cli.joins import read_table, split_models
from wcgibbs._cli.losses import LossReader
from wcgibbs._cli.messages import count, quote
from wcgibbs._cli.results import ResultsFile
from wcgibbs._cli.sources import open_sources
from wcgibbs._inputs.labels import Coded
from wcgibbs._report.progress import progress_bar


class FileInputs(NamedTuple):
    """What was read from one file.

    Attributes:
        losses: Each model's losses, by its name.
        columns: For a gap, the groups. Otherwise the keyword arguments that are columns.
        warnings: Sentences for the report on how the cells were interpreted.
    """

    losses: dict[str, Scored]
    columns: dict[str, Any]
    warnings: list[str]


def audit_inputs(options: Namespace) -> FileInputs:
    readers: list[tuple[str, str, Callable[[ResultsFile, str], Any]]] = [
        *(("shift_in", name, ResultsFile.feature) for name in options.shift_in),
        *(("by", name, ResultsFile.labels) for name in options.by),
        ("weights", options.weights, _weights),
        ("cluster", options.cluster, ResultsFile.identifiers),
    ]
    readers = [reader for reader in readers if reader[1] is not None]
    uses_left = Counter(name for _, name, _ in readers)
    with open_sources(options) as sources:
        reader = LossReader(sources, list(uses_left), options)
    file, losses = _models(reader, list(uses_left), options)
    del reader  # It holds the text of every row.
    file.release([name for name in file.columns if name not in uses_left])
    columns: dict[str, Any] = {"by": {}, "shift_in": {}, "weights": None, "cluster": None}
    with progress_bar(options.progress, "check", len(readers), "column") as bar:
        for argument, name, read in readers:
            if argument in ("by", "shift_in"):
                columns[argument][name] = read(file, name)
            else:
                columns[argument] = read(file, name)
            uses_left[name] -= 1
            file.release([] if uses_left[name] else [name])
            bar.update()
    columns |= {argument: columns[argument] or None for argument in ("by", "shift_in")}
    file.say_notes()
    return FileInputs(losses, columns, file.warnings + _limit_warnings(options))


def gap_inputs(options: Namespace) -> list[FileInputs]:
    """Reads the training file and then the test file."""
    spellings: dict[str, dict[str, str]] = {name: {} for name in options.by}
    inputs = []
    with open_sources(options) as (train, test, *joined):
        for source in (train, test):
            reader = LossReader([source, *joined], options.by, options)
            file = reader.table
            losses = _one_model(reader.losses(file), "gap")
            groups = {name: file.labels(name, spellings[name]) for name in options.by}
            file.release(list(file.columns))
            file.say_notes()
            inputs.append(FileInputs(losses, groups, [f"{file.path}: {x}" for x in file.warnings]))
    return inputs


def shift_inputs(options: Namespace) -> list[FileInputs]:
    """Reads the reference file and then the new one, which has no losses if it has no labels."""
    sampling = [*filter(None, [options.weights, options.cluster])]
    with open_sources(options) as (reference, new, *joined):
        reader = LossReader([reference, *joined], [*options.shift_in, *sampling], options)
        losses = [_one_model(reader.losses(reader.table), "shift")]
        optional = [*reader.names, *sampling]
        # The labels of some new rows may have come in a file of their own.
        late = [reader.names[0], *filter(None, [options.per])]
        files = reader.table, read_table([new, *joined], options.shift_in, options, optional, late)
    if unused := [x.name for x in joined if x.name not in files[0].paths | files[1].paths]:
        raise ValueError(
            f"{unused[0]} adds nothing: it has no named column that the files lack, or none of "
            "their keys. Check its names and keys, and put all the new labels in one file."
        )
    losses.append(reader.partial_losses(files[1]))
    features: list[dict[str, Any]] = [{}, {}]
    for name in dict.fromkeys(options.shift_in):
        features[0][name], features[1][name] = _feature_of_both(*files, name)
        for file in files if name not in sampling else ():
            file.release([name])
    inputs = []
    for file, own_losses, own_features in zip(files, losses, features, strict=True):
        columns: dict[str, Any] = {"shift_in": own_features, "weights": None, "cluster": None}
        for argument, read in (("weights", _weights), ("cluster", ResultsFile.identifiers)):
            if (name := getattr(options, argument)) in file.columns:
                columns[argument] = read(file, name)
            elif name is not None:
                file.warn(f"It has no column {quote(name)}, so --{argument} does not apply to it.")
        file.release(list(file.columns))
        file.say_notes()
        inputs.append(FileInputs(own_losses, columns, [f"{file.path}: {x}" for x in file.warnings]))
    inputs[0].warnings.extend(_limit_warnings(options))
    return inputs


def _feature_of_both(reference: ResultsFile, new: ResultsFile, name: str) -> tuple[Any, Any]:
    """Reads a column of both files as one kind, which a file with no value in it cannot show."""
    spellings: dict[str, str] = {}
    first = reference.feature(name, spellings)
    if isinstance(first, Coded) and reference.is_filled(name).any():
        # Labels such as 1, 2 and A stay labels, though the new rows may only have the numbers.
        return first, new.labels(name, spellings)
    second = new.feature(name, spellings)
    if isinstance(first, Coded) and not isinstance(second, Coded):
        return np.full(len(reference.rows), np.nan), second
    if isinstance(second, Coded) and not isinstance(first, Coded) and not new.is_filled(name).any():
        return first, np.full(len(new.rows), np.nan)
    return first, second


def _models(
    reader: LossReader, others: Sequence[str], options: Namespace
) -> tuple[ResultsFile, dict[str, Scored]]:
    """Returns a table with one row for each example, and each model's losses on those rows."""
    if options.model is None:
        return reader.table, reader.losses(reader.table)
    parts = split_models(reader.table, [*filter(None, [options.label]), *others])
    losses = {}
    for name, part in parts.items():
        (losses[name],) = _one_model(reader.losses(part), "--model").values()
    return next(iter(parts.values())), losses


def _one_model(losses: dict[str, Scored], subject: str) -> dict[str, Scored]:
    if len(losses) > 1:
        raise ValueError(f"{subject} takes the losses of one model; got {len(losses)}")
    return losses


def _weights(file: ResultsFile, name: str) -> np.ndarray:
    weights = file.numbers(name)
    file.require(weights >= 0, name, "must hold no negative weight")
    if not weights.any():
        file.require(weights > 0, name, "must hold some weight above 0")
    if unused := np.count_nonzero(weights == 0):
        file.warnings.append(f"Left out {count(unused, 'row')} of weight 0 in {quote(name)}.")
    return weights


def _limit_warnings(options: Namespace) -> list[str]:
    """Warns where the worse direction may be misunderstood, as with an accuracy for a limit."""
    limit = options.limit
    if options.per and limit is None and options.at_least is None:
        return ["A higher ratio was taken to be worse. If it is better, pass --at-least."]
    if not (options.accuracy or options.metric == "error") or limit is None or limit < 0.5:
        return []
    rule = "The limit is on the error rate, which is one minus the accuracy, and runs from 0 to 1."
    if limit > 1:
        return [f"{rule} A limit of {limit:g} is never reached."]
    return [
        f"{rule} A limit of {limit:g} lets the accuracy fall to {1 - limit:g}. To require an "
        f"accuracy of {limit:g}, pass --limit {1 - limit:g}"
        + (f" or --at-least {limit:g}." if options.accuracy else ".")
    ]
