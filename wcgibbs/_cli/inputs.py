"""From a command's files to the arguments of the library, in NumPy."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from wcgibbs._cli.losses import read_losses
from wcgibbs._cli.messages import count, quote, say
from wcgibbs._cli.results import ResultsFile
from wcgibbs._report.progress import progress_bar


class FileInputs(NamedTuple):
    """`losses` is by model, and `columns` holds the other keyword arguments."""

    losses: dict[str, np.ndarray]
    columns: dict[str, Any]
    warnings: list[str]


def audit_inputs(options: Namespace) -> FileInputs:
    readers: list[tuple[str, str, Callable[[ResultsFile, str], np.ndarray]]] = [
        *(("shift_in", name, ResultsFile.feature) for name in options.shift_in),
        *(("by", name, _groups) for name in options.by),
        ("weights", options.weights, _weights),
        ("cluster", options.cluster, ResultsFile.identifiers),
    ]
    readers = [reader for reader in readers if reader[1] is not None]
    names = [name for _, name, _ in readers]
    table, losses = read_losses(options.file, names, options)
    columns: dict[str, Any] = dict.fromkeys(["by", "shift_in", "weights", "cluster"])
    with progress_bar(options.progress, "check", len(names), "column") as bar:
        for done, (argument, name, read) in enumerate(readers):
            table.keep_only(names[done:])
            values = read(table, name)
            is_table = argument in ("by", "shift_in")
            columns[argument] = (columns[argument] or {}) | {name: values} if is_table else values
            bar.update()
    table.keep_only([])
    _say_notes(table)
    return FileInputs(losses, columns, table.warnings)


def gap_inputs(options: Namespace) -> list[FileInputs]:
    """Those of the training file, and of the test file."""
    spellings: dict[str, dict[str, str]] = {name: {} for name in options.by}
    sides = []
    for path in (options.train, options.test):
        table, losses = read_losses(path, options.by, options)
        if len(losses) > 1:
            raise ValueError(f"gap takes the losses of one model; got {len(losses)}")
        cells = {name: table.labels(name, spellings[name]).by_row() for name in options.by}
        table.keep_only([])
        _say_notes(table)
        sides.append(FileInputs(losses, cells, [f"{path}: {own}" for own in table.warnings]))
    return sides


def _groups(table: ResultsFile, name: str) -> np.ndarray:
    return table.labels(name).by_row()


def _weights(table: ResultsFile, name: str) -> np.ndarray:
    weights = table.numbers(name)
    table.require(weights >= 0, name, "must hold no negative weight")
    if not weights.any():
        table.require(weights > 0, name, "must hold some weight above 0")
    if unused := np.count_nonzero(weights == 0):
        table.warnings.append(f"Left out {count(unused, 'row')} of weight 0 in {quote(name)}.")
    return weights


def _say_notes(table: ResultsFile) -> None:
    """How the file was laid out is no part of the result, so it stays out of the report."""
    for note in table.notes:
        say(f"note: {table.path}: {note}")
