"""Each model's loss on each row: read from a column, or computed from its predictions."""

import re
from argparse import Namespace
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from wcgibbs._cli.messages import count, quote, quote_some
from wcgibbs._cli.names import folded
from wcgibbs._cli.results import ResultsFile, label_of
from wcgibbs._inputs.labels import Coded

_CLASS = "{class}"
_MAX_CLASSES = 10_000
_ROUNDING = 0.005  # Of a probability printed to two places.

ByClass = dict[str, Hashable]  # Each probability column's class.


def read_losses(
    path: Path, others: Sequence[str], options: Namespace
) -> tuple[ResultsFile, dict[str, np.ndarray]]:
    """The losses by model, and a table that also holds the columns named in `others`."""
    if options.label is None:
        table = ResultsFile(path, [*options.loss, *options.accuracy, *others], options)
        losses = {name: table.numbers(name) for name in options.loss}
        return table, losses | {name: 1 - _shares(table, name) for name in options.accuracy}

    models = options.prediction or [_CLASS]
    patterns = _expand(path, [name for name in models if _CLASS in name], options)
    columns = [column for name in models for column in patterns.get(name, [name])]
    try:
        table = ResultsFile(path, [options.label, *columns, *others], options)
    except ValueError as error:
        if options.prediction:
            raise
        hint = "Without --prediction, each class needs a probability column of its own name."
        raise ValueError(f"{error} {hint}") from None
    if options.metric in ("squared", "absolute"):
        truth = table.numbers(options.label)
        return table, {name: _distance(table, truth, name) for name in models}

    spellings: dict[str, str] = {}
    labels = table.classes(options.label, spellings)
    if not patterns and (listed := _listed_classes(table, labels, models)):
        return table, {"model": _by_class(table, labels, listed)}
    losses = {}
    for name in models:
        if name in patterns:
            losses[name] = _by_class(table, labels, patterns[name])
        elif options.metric == "error":
            losses[name] = _errors(table, labels, name, spellings)
        else:
            losses[name] = _binary_log_loss(table, labels, name)
    return table, losses


def _expand(path: Path, patterns: Sequence[str], options: Namespace) -> dict[str, ByClass]:
    """The columns of each pattern. Their names depend on the labels, which are read first."""
    if not patterns:
        return {}
    if options.metric in ("squared", "absolute"):
        raise ValueError(f"--metric {options.metric} takes one column a model, and no {_CLASS}")
    classes = dict.fromkeys(
        ResultsFile(path, [options.label], options).classes(options.label).labels
    )
    if len(classes) > _MAX_CLASSES:
        raise ValueError(
            f"{path}: column {quote(options.label)} has {len(classes):,} classes, past the limit "
            f"of {_MAX_CLASSES:,}. Compute the losses, and pass --loss."
        )
    return {own: {own.replace(_CLASS, str(x)): x for x in classes} for own in patterns}


def _listed_classes(table: ResultsFile, labels: Coded, names: Sequence[str]) -> ByClass | None:
    """The columns by class, if they are one model's probabilities and not several models."""
    if len(names) < 2:
        return None
    classes = {folded(str(x)): x for x in labels.labels}
    exact = {str(x): x for x in labels.labels}

    def class_of(name: str) -> Hashable:
        """The longest ending that is a class, as in cat, p_cat, probs.cat, p(cat) or p0."""
        starts = [m.end() for m in re.finditer(r"^|[\W_]|\D(?=\d+$)", name)]
        endings = [end for i in starts for end in (name[i:], name[i:].rstrip(")]"))]
        found = (exact.get(end, classes.get(folded(end))) for end in endings)
        return next((x for x in found if x is not None), None)

    found = {name: class_of(name) for name in names}
    named = [x for x in found.values() if x is not None]
    if not named or len(set(named)) < len(named):
        return None
    if all(folded(name) in classes for name in names):
        return found
    # Two models may be called model_0 and model_1, but theirs do not add up to 1.
    total = sum(table.parsed(name) for name in names)
    return found if np.mean(abs(total - 1) <= _ROUNDING * len(names)) > 0.9 else None


def _by_class(table: ResultsFile, labels: Coded, columns: ByClass) -> np.ndarray:
    options = table.options
    if options.positive is not None or options.threshold is not None:
        raise ValueError("--positive and --threshold are for one probability column a model")
    place = {x: i for i, x in enumerate(columns.values())}
    truth = labels.by_row((place.get(x, -1) for x in labels.labels), int)
    rule = f"has classes with no probability column among {quote_some(list(columns))}"
    table.require(truth >= 0, options.label, rule, "Name each class's with --prediction.")
    of_truth, total, top = np.zeros((3, len(truth)))
    predicted = np.zeros(len(truth), int)
    for i, name in enumerate(columns):
        probability = _shares(table, name)
        if options.metric == "log-loss":
            _refuse_zero(table, name, (truth != i) | (probability > 0))
        of_truth[truth == i] = probability[truth == i]
        predicted[probability > top] = i
        top = np.maximum(top, probability)
        total += probability

    slack, first = _ROUNDING * len(columns) + 1e-9, next(iter(columns))
    rule = "and the other classes' must add up to 1, and do not in"
    table.require(total <= 1 + slack, first, rule)
    if options.metric == "error":
        table.require(total >= 1 - slack, first, rule, "Name every class's with --prediction.")
        return (predicted != truth).astype(float)
    if short := np.count_nonzero(total < 1 - slack):
        table.warnings.append(
            f"The probabilities in {quote_some(list(columns))} add up to less than 1 in "
            f"{count(short, 'row')}. They were used as they are."
        )
    return _log_loss(table, of_truth, quote_some(list(columns)))


def _binary_log_loss(table: ResultsFile, labels: Coded, name: str) -> np.ndarray:
    probability, positive = _shares(table, name), _is_positive(table, labels)
    of_truth = np.where(positive, probability, 1 - probability)
    _refuse_zero(table, name, of_truth > 0)
    return _log_loss(table, of_truth, quote(name))


def _refuse_zero(table: ResultsFile, name: str, good: np.ndarray) -> None:
    if table.options.clip is None:
        rule = "gives the true class a probability of 0, so the log-loss is infinite in"
        remedy = "Pass --clip, as in --clip 1e-7; the worst case depends on that choice."
        table.require(good, name, rule, remedy)


def _log_loss(table: ResultsFile, of_truth: np.ndarray, source: str) -> np.ndarray:
    floor = table.options.clip or 0
    if clipped := np.count_nonzero(of_truth < floor):
        table.warnings.append(
            f"The true class's probability in {source} was clipped up to {floor:g} in "
            f"{count(clipped, 'row')}. The worst case depends on that choice."
        )
    return 0 - np.log(np.maximum(of_truth, floor))


def _errors(table: ResultsFile, labels: Coded, name: str, spellings: dict[str, str]) -> np.ndarray:
    threshold, values = table.options.threshold, table.parsed(name)
    fractions = values[np.isfinite(values) & (values != np.round(values))]
    classes = [x for x in labels.labels if isinstance(x, float)]
    are_scores = fractions.size and not np.isin(fractions, classes).any()
    if threshold is not None or table.options.positive is not None or are_scores:
        scores = _shares(table, name) if threshold is None else table.numbers(name)
        positive = _is_positive(table, labels)
        if threshold is None:
            threshold = 0.5
            table.warnings.append(
                f"Column {quote(name)} holds probabilities, so 0.5 or more was taken to predict "
                "the positive class. --threshold sets another."
            )
        return ((scores >= threshold) != positive).astype(float)

    predicted = table.classes(name, spellings)
    place = {x: i for i, x in enumerate(labels.labels)}
    chosen = predicted.by_row((place.get(x, -1) for x in predicted.labels), int)
    if (chosen < 0).all():
        rule = f"holds none of the classes, which are {quote_some(list(place))}"
        table.require(chosen >= 0, name, rule, "Write both columns alike.")
    if unknown := [x for x in predicted.labels if x not in place]:
        table.warnings.append(
            f"Column {quote(name)} predicts {quote_some(unknown)} in "
            f"{count(np.count_nonzero(chosen < 0), 'row')}, which is never a label. Those count "
            "as errors."
        )
    return (chosen != labels.by_row((place[x] for x in labels.labels), int)).astype(float)


def _is_positive(table: ResultsFile, labels: Coded) -> np.ndarray:
    """Which rows are of the class whose probability a single column holds."""
    options, classes = table.options, list(dict.fromkeys(labels.labels))
    if options.positive is None:
        negative = -1 if -1 in classes and 0 not in classes else 0
        table.require(
            labels.by_row((x in (negative, 1) for x in labels.labels), bool),
            options.label,
            "must hold 0 or 1 to go with one probability column",
            "Name the class that it is for with --positive, or give a --prediction for each class.",
        )
        return labels.by_row((x == 1 for x in labels.labels), bool)
    positive = label_of(options.positive)
    if positive not in classes:
        positive = next((x for x in classes if folded(str(x)) == folded(options.positive)), None)
    if positive is None or len(classes) > 2:
        raise ValueError(
            f"{table.path}: column {quote(options.label)} must hold {quote(options.positive)} and "
            f"at most one other class; it holds {quote_some(classes)}."
        )
    return labels.by_row((x == positive for x in labels.labels), bool)


def _distance(table: ResultsFile, truth: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        losses = abs(table.numbers(name) - truth) ** (2 if table.options.metric == "squared" else 1)
    table.require(np.isfinite(losses), name, "is so far from the label that the loss overflows in")
    return losses


def _shares(table: ResultsFile, name: str) -> np.ndarray:
    values = table.numbers(name, "Mend or remove those rows, or name a column of probabilities.")
    table.require((values >= 0) & (values <= 1), name, "must lie between 0 and 1")
    return values
