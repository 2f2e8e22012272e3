"""Reads each model's loss on each row from a column, or computes it from predictions."""

import re
from argparse import Namespace
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from wcgibbs._cli.cells import caseless
from wcgibbs._cli.messages import count, quote, quote_some
from wcgibbs._cli.results import ResultsFile, label_of
from wcgibbs._inputs.labels import Coded

_CLASS = "{class}"
_MAX_CLASSES = 10_000
_ROUNDING = 0.005  # The largest error in a probability that is printed to two places.
_WORSE_THAN_GUESS = 1.1  # A mean loss above this multiple of a constant guess's is suspect.
_DISTANCE_POWERS = {"absolute": 1, "squared": 2}

ClassColumns = dict[str, Hashable]  # The class of each of one model's probability columns.


def read_losses(
    path: Path, others: Sequence[str], options: Namespace
) -> tuple[ResultsFile, dict[str, np.ndarray]]:
    """Returns the file, with the columns `others` read too, and each model's losses by name."""
    if options.label is None:
        file = ResultsFile(path, [*options.loss, *options.accuracy, *others], options)
        losses = {name: file.numbers(name) for name in options.loss}
        return file, losses | {name: 1 - _probabilities(file, name) for name in options.accuracy}

    models = options.prediction or [_CLASS]
    patterns = _fill_patterns(path, [name for name in models if _CLASS in name], options)
    columns = [column for name in models for column in patterns.get(name, [name])]
    try:
        file = ResultsFile(path, [options.label, *columns, *others], options)
    except ValueError as error:
        if options.prediction:
            raise
        hint = "Without --prediction, each class needs a probability column of its own name."
        raise ValueError(f"{error} {hint}") from None
    if options.metric in _DISTANCE_POWERS and options.positive is None:
        remedy = "Mend or remove those rows. If the labels are classes, name one with --positive."
        truth = file.numbers(options.label, remedy)
        return file, {name: _distances(file, truth, name) for name in models}

    spellings: dict[str, str] = {}
    classes = file.classes(options.label, spellings)
    if not patterns and (listed := _listed_class_columns(file, classes, models)):
        return file, {"model": _multiclass_losses(file, classes, listed)}
    losses = {}
    for name in models:
        if name in patterns:
            losses[name] = _multiclass_losses(file, classes, patterns[name])
        elif options.metric == "error" and not _holds_scores(file, classes, name):
            losses[name] = _mismatches(file, classes, file.classes(name, spellings), name)
        else:
            losses[name] = _binary_losses(file, classes, name)
    return file, losses


def _fill_patterns(path: Path, patterns: list[str], options: Namespace) -> dict[str, ClassColumns]:
    """Fills in `{class}` with each class. The file is read once for its labels to find them."""
    if not patterns:
        return {}
    if options.metric in _DISTANCE_POWERS:
        raise ValueError(f"--metric {options.metric} takes one column a model, and no {_CLASS}")
    file = ResultsFile(path, [options.label], options)
    classes = dict.fromkeys(file.classes(options.label).labels)
    if len(classes) > _MAX_CLASSES:
        raise ValueError(
            f"{path}: column {quote(options.label)} has {len(classes):,} classes, past the limit "
            f"of {_MAX_CLASSES:,}. Compute the losses, and pass --loss."
        )
    return {pattern: {pattern.replace(_CLASS, str(x)): x for x in classes} for pattern in patterns}


def _listed_class_columns(
    file: ResultsFile, classes: Coded, names: Sequence[str]
) -> ClassColumns | None:
    """Matches columns to classes if they are one model's probabilities, and not several models."""
    if len(names) < 2:
        return None
    by_caseless_name = {caseless(str(x)): x for x in classes.labels}
    by_name = {str(x): x for x in classes.labels}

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
    # Two models may be called model_0 and model_1, but their columns do not add up to 1.
    total = sum(file.numbers_or_nan(name) for name in names)
    if np.mean(abs(total - 1) <= _ROUNDING * len(names)) <= 0.9:
        return None
    if named or len(names) == 2:
        return found if named else None
    first = int(len(names) in classes.labels)  # The classes may be numbered from 0 or from 1.
    note = f"columns {quote_some(names)} add up to 1, and were taken in that order as the "
    note += f"probabilities of the classes {first} to {first + len(names) - 1}"
    file.cells.notes.append(note)
    file.warnings.append(f"The {note}.")
    return {name: i for i, name in enumerate(names, first)}


def _multiclass_losses(file: ResultsFile, classes: Coded, columns: ClassColumns) -> np.ndarray:
    """The losses of a model that has a probability column for each class."""
    options, source = file.options, quote_some(list(columns))
    if options.positive is not None or options.threshold is not None:
        raise ValueError("--positive and --threshold are for one probability column a model")
    place = {x: i for i, x in enumerate(columns.values())}
    truth = classes.by_row((place.get(x, -1) for x in classes.labels), int)
    rule = f"has classes with no probability column among {source}"
    file.require(truth >= 0, options.label, rule, "Give --prediction a column named for each.")
    of_truth, total, largest = np.zeros((3, len(truth)))
    predicted = np.zeros(len(truth), int)
    for i, name in enumerate(columns):
        probability = _probabilities(file, name)
        if options.metric == "log-loss":
            _refuse_zero(file, name, (truth != i) | (probability > 0))
        of_truth[truth == i] = probability[truth == i]
        predicted[probability > largest] = i
        largest = np.maximum(largest, probability)
        total += probability

    slack, first = _ROUNDING * len(columns) + 1e-9, next(iter(columns))
    rule = "and the columns of the other classes must add up to 1, and do not in"
    file.require(total <= 1 + slack, first, rule)
    if options.metric == "error":
        file.require(total >= 1 - slack, first, rule, "Give --prediction a column for every class.")
        losses = (predicted != truth).astype(float)
    else:
        if short := np.count_nonzero(total < 1 - slack):
            file.warnings.append(
                f"The probabilities in {source} add up to less than 1 in {count(short, 'row')}. "
                "They were used as they are."
            )
        losses = _log_losses(file, of_truth, source)
    remedy = "Check that each column holds the probability of the class that it was taken for."
    _warn_if_worse_than_a_guess(file, losses, source, max(len(columns), 2), remedy)
    return losses


def _holds_scores(file: ResultsFile, classes: Coded, name: str) -> bool:
    """Whether a prediction for `--metric error` is a score for one class, and not a class."""
    if file.options.threshold is not None or file.options.positive is not None:
        return True
    values = file.numbers_or_nan(name)
    values = values[np.isfinite(values)]
    fractions = values[values != np.round(values)]
    fractional_classes = [x for x in classes.labels if isinstance(x, float)]
    if not fractions.size or np.isin(fractions, fractional_classes).any():
        return False
    # Among numeric answers, a fraction such as 8.5 is only a wrong answer.
    return set(classes.labels) <= {-1, 0, 1} or bool(((values >= 0) & (values <= 1)).all())


def _binary_losses(file: ResultsFile, classes: Coded, name: str) -> np.ndarray:
    """The losses of a model that has one column, which scores the positive class."""
    metric, threshold = file.options.metric, file.options.threshold
    scores = _probabilities(file, name) if threshold is None else file.numbers(name)
    positive = _is_positive(file, classes)
    of_truth = np.where(positive, scores, 1 - scores)
    if metric == "log-loss":
        _refuse_zero(file, name, of_truth > 0)
        losses = _log_losses(file, of_truth, quote(name))
    elif metric == "error":
        if threshold is None:
            threshold = 0.5
            file.warnings.append(
                f"Column {quote(name)} holds probabilities, so 0.5 or more was taken to predict "
                "the positive class. --threshold sets another cut."
            )
        losses = ((scores >= threshold) != positive).astype(float)
    else:
        losses = abs(scores - positive) ** _DISTANCE_POWERS[metric]
    remedy = "If it scores the other class, name that class with --positive."
    _warn_if_worse_than_a_guess(file, losses, quote(name), 2, remedy)
    return losses


def _warn_if_worse_than_a_guess(
    file: ResultsFile, losses: np.ndarray, source: str, num_classes: int, remedy: str
) -> None:
    """Compares the losses with those of giving every class the same probability."""
    metric, wrong = file.options.metric, 1 - 1 / num_classes
    guess = {"log-loss": np.log(num_classes), "squared": wrong**2}.get(metric, wrong)
    mean, standard_error = losses.mean(), losses.std() / np.sqrt(len(losses))
    if len(losses) >= 10 and mean > max(_WORSE_THAN_GUESS * guess, guess + 2 * standard_error):
        file.warnings.append(
            f"The mean loss of {source} is {mean:.4g}, clearly worse than the {guess:.4g} of a "
            f"constant guess that gives every class the same probability. {remedy}"
        )


def _refuse_zero(file: ResultsFile, name: str, good: np.ndarray) -> None:
    if file.options.clip is None:
        rule = "gives the true class a probability of 0, so the log-loss is infinite in"
        remedy = "Pass --clip, as in --clip 1e-7; the worst case depends on that choice."
        file.require(good, name, rule, remedy)


def _log_losses(file: ResultsFile, of_truth: np.ndarray, source: str) -> np.ndarray:
    floor = file.options.clip or 0
    if clipped := np.count_nonzero(of_truth < floor):
        file.warnings.append(
            f"The true class's probability in {source} was clipped up to {floor:g} in "
            f"{count(clipped, 'row')}. The worst case depends on that choice."
        )
    return 0 - np.log(np.maximum(of_truth, floor))  # A plain minus sign would give -0.0.


def _mismatches(file: ResultsFile, classes: Coded, predicted: Coded, name: str) -> np.ndarray:
    """The errors of a model that predicts a class."""
    place = {x: i for i, x in enumerate(classes.labels)}
    chosen = predicted.by_row((place.get(x, -1) for x in predicted.labels), int)
    if (chosen < 0).all():
        rule = f"holds none of the classes, which are {quote_some(list(place))}"
        file.require(chosen >= 0, name, rule, "Write both columns alike.")
    if unknown := [x for x in predicted.labels if x not in place]:
        file.warnings.append(
            f"Column {quote(name)} predicts {quote_some(unknown)} in "
            f"{count(np.count_nonzero(chosen < 0), 'row')}, which is never a label. Those count "
            "as errors."
        )
    return (chosen != classes.by_row((place[x] for x in classes.labels), int)).astype(float)


def _is_positive(file: ResultsFile, classes: Coded) -> np.ndarray:
    """Marks the rows of the class that a single column scores."""
    options, distinct = file.options, list(dict.fromkeys(classes.labels))
    positive: Hashable = 1
    if options.positive is None:
        negative = -1 if -1 in distinct and 0 not in distinct else 0
        file.require(
            classes.by_row((x in (negative, 1) for x in classes.labels), bool),
            options.label,
            "must hold 0 or 1 to go with one probability column",
            "Name the class that it is for with --positive, or give a --prediction for each class.",
        )
    elif (positive := label_of(options.positive, options.decimal)) not in distinct:
        same = (x for x in distinct if caseless(str(x)) == caseless(options.positive))
        positive = next(same, positive)
    if options.positive is not None and len({*distinct, positive}) > 2:
        raise ValueError(
            f"{file.path}: column {quote(options.label)} must hold {quote(options.positive)} and "
            f"at most one other class; it holds {quote_some(distinct)}."
        )
    if options.positive is not None and positive not in distinct:
        warning = f"No label is {quote(options.positive)}, so every row was taken as negative."
        file.warnings += [] if warning in file.warnings else [warning]
    return classes.by_row((x == positive for x in classes.labels), bool)


def _distances(file: ResultsFile, truth: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        losses = abs(file.numbers(name) - truth) ** _DISTANCE_POWERS[file.options.metric]
    file.require(np.isfinite(losses), name, "is so far from the label that the loss overflows in")
    return losses


def _probabilities(file: ResultsFile, name: str) -> np.ndarray:
    values = file.numbers(name, "Mend or remove those rows, or name a column of probabilities.")
    file.require((values >= 0) & (values <= 1), name, "must lie between 0 and 1")
    return values
