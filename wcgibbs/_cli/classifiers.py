"""Scores a classifier, from its predicted classes, one score a row, or a score for each class."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from wcgibbs._cli.cells import caseless
from wcgibbs._cli.class_scores import ROUNDING, ClassScores, given_classes, probabilities
from wcgibbs._cli.conflicts import ONE_CLASS_METRICS, THRESHOLDED
from wcgibbs._cli.messages import count, quote, quote_some
from wcgibbs._cli.results import ResultsFile, label_of
from wcgibbs._inputs.labels import Coded, about_placeholder

_WORSE_THAN_GUESS = 1.1  # A mean loss above this multiple of a constant guess's is suspect.
_ERRORS = ("error", "accuracy")


class OneClass(NamedTuple):
    """What precision, recall, F1 and AUC are computed from.

    Attributes:
        is_positive: Marks the rows of the positive class.
        predicted: Marks the rows that are predicted to be of it. For AUC, each row's score.
    """

    is_positive: np.ndarray
    predicted: np.ndarray


class Ratio(NamedTuple):
    """The columns of `--loss` and `--per`."""

    numerators: np.ndarray
    denominators: np.ndarray


Scored = np.ndarray | OneClass | Ratio  # An array holds each row's loss.


def holds_scores(file: ResultsFile, labels: Coded, name: str) -> bool:
    """Whether a column of predictions scores one class, and does not name classes."""
    options = file.options
    if options.metric not in THRESHOLDED:
        return True
    if options.threshold is not None or options.logits:
        return True
    values = file.numbers_or_nan(name)
    values = values[np.isfinite(values)]
    fractions = values[values != np.round(values)]
    numeric_classes = [x for x in labels.labels if isinstance(x, int | float)]
    if options.positive is not None:
        is_score = fractions.size or not np.isin(values, numeric_classes).any()
        return options.metric == "error" or bool(2 * values.size > len(file.rows) and is_score)
    if not fractions.size or np.isin(fractions, numeric_classes).any():
        return False
    # Among numeric answers, a fraction such as 8.5 is only a wrong answer.
    return set(labels.labels) <= {-1, 0, 1} or bool(((values >= 0) & (values <= 1)).all())


def from_predicted_classes(file: ResultsFile, labels: Coded, guess: Coded, name: str) -> Scored:
    place = {x: i for i, x in enumerate(labels.labels)}
    chosen = guess.by_row((place.get(x, -1) for x in guess.labels), int)
    if (chosen < 0).all():
        rule = f"holds none of the classes, which are {quote_some(list(place))}"
        remedy = file.why_not_numbers(name) or "Write both columns alike."
        file.require(chosen >= 0, name, rule, remedy)
    file.warn(about_placeholder(labels.labels, guess.labels))
    is_error = file.options.metric in _ERRORS
    if unknown := [x for x in guess.labels if x not in place]:
        file.warn(
            f"Column {quote(name)} predicts {quote_some(unknown)} in "
            f"{count(np.count_nonzero(chosen < 0), 'row')}, which is never a label. Those count "
            f"as {'errors' if is_error else 'predictions of a negative'}."
        )
    if is_error:
        return (chosen != labels.by_row((place[x] for x in labels.labels), int)).astype(float)
    positive = _positive_class(file, labels)
    return OneClass(_is(labels, positive), _is(guess, positive))


def from_one_score(file: ResultsFile, labels: Coded, name: str) -> Scored:
    """Scores a model whose one column is the probability or the logit of the positive class."""
    options, metric = file.options, file.options.metric
    any_range = options.logits or options.threshold is not None or metric == "auc"
    scores = file.numbers(name) if any_range else probabilities(file, name)
    scored, reported = _classes_of_one_score(file, labels, name)
    positive = _is(labels, scored)
    file.warn(about_placeholder(labels.labels))
    if metric == "auc":
        _warn_if_reversed(file, positive, scores, name)
        return OneClass(positive, scores) if scored == reported else OneClass(~positive, -scores)
    if options.logits:
        _warn_if_probabilities(file, quote(name), ((scores >= 0) & (scores <= 1)).all())
        log_of_truth = -np.logaddexp(0, np.where(positive, -scores, scores))
        scores = np.exp(-np.logaddexp(0, -scores))
    elif metric == "log-loss":
        log_of_truth = _log(np.where(positive, scores, 1 - scores))

    if metric == "log-loss":
        _refuse_zero(file, name, log_of_truth > -np.inf)
        losses = _log_losses(file, log_of_truth, quote(name))
    elif metric in ("absolute", "squared", "brier", "rmse"):
        losses = abs(scores - positive) ** (1 if metric == "absolute" else 2)
    else:
        if options.threshold is None and not options.logits:
            file.warn(
                f"Column {quote(name)} holds probabilities, so 0.5 or more was taken to predict "
                f"{'the positive class' if scored == reported else quote(scored)}. --threshold "
                "sets another cut."
            )
        predicted = scores >= (0.5 if options.threshold is None else options.threshold)
        if metric in ONE_CLASS_METRICS:
            _warn_if_reversed(file, positive, scores, name)
            return OneClass(positive == (scored == reported), predicted == (scored == reported))
        losses = (predicted != positive).astype(float)
    remedy = "swap the two --classes" if options.classes else "name that class with --positive"
    remedy = f"If it scores the other class, {remedy}."
    _warn_if_worse_than_a_guess(file, losses, quote(name), 2, remedy)
    return losses


def from_class_scores(file: ResultsFile, labels: Coded, scores: ClassScores) -> Scored:
    options, metric = file.options, file.options.metric
    if metric not in ONE_CLASS_METRICS and (options.positive, options.threshold) != (None, None):
        raise ValueError("--positive and --threshold are for one probability column a model")
    values, classes, columns, truth = scores
    source, at_truth = quote_some(list(dict.fromkeys(columns))), (np.arange(len(truth)), truth)
    if options.logits:
        sums_to_one = abs(values.sum(1) - 1) <= ROUNDING * len(classes)
        _warn_if_probabilities(file, source, values.min() >= 0 and sums_to_one.all())
        log_values = values - _log_sum_exp(values)[:, None]
        values, log_of_truth = np.exp(log_values), log_values[at_truth]
    else:
        log_of_truth = _log(values[at_truth])
    if metric == "log-loss" and (zero := log_of_truth == -np.inf).any():
        column = columns[truth[zero][0]]
        _refuse_zero(file, column, ~zero | (np.array(columns) != column)[truth])
    _check_sums(file, values.sum(1), columns, source)

    if metric in ONE_CLASS_METRICS:
        if (positive := _positive_class(file, labels)) not in classes:
            raise ValueError(f"{file.path}: {source} has no score for {quote(positive)}.")
        i = classes.index(positive)
        if metric == "auc" and options.logits:  # As probabilities, large logits would all tie at 1.
            log_odds = scores.values[:, i] - _log_sum_exp(np.delete(scores.values, i, 1))
            return OneClass(truth == i, np.nan_to_num(log_odds))
        if metric == "auc":
            return OneClass(truth == i, values[:, i])
        if options.threshold is None:
            return OneClass(truth == i, values.argmax(1) == i)
        return OneClass(truth == i, values[:, i] >= options.threshold)
    if metric == "log-loss":
        losses = _log_losses(file, log_of_truth, source)
    elif metric == "brier":
        differences = values.copy()
        differences[at_truth] -= 1
        # Halving makes two columns give what the positive class's column gives alone.
        losses = np.einsum("ij,ij->i", differences, differences) / (2 if len(classes) == 2 else 1)
    else:
        losses = (values.argmax(1) != truth).astype(float)
    remedy = "Check that each column holds the probability of the class that it was taken for."
    _warn_if_worse_than_a_guess(file, losses, source, max(len(classes), 2), remedy)
    return losses


def _check_sums(file: ResultsFile, totals: np.ndarray, columns: list[str], source: str) -> None:
    """Checks that probabilities add up to 1. The log-loss can do without the other classes."""
    slack = ROUNDING * len(columns) + 1e-9
    rule = "and the columns of the other classes must add up to 1, and do not in"
    remedy = "Give --prediction a column for every class."
    if len(set(columns)) < len(columns):
        rule, remedy = "must hold lists that add up to 1, and does not in", ""
    file.require(totals <= 1 + slack, columns[0], rule)
    if file.options.metric != "log-loss":
        file.require(totals >= 1 - slack, columns[0], rule, remedy)
    elif short := np.count_nonzero(totals < 1 - slack):
        file.warn(
            f"The probabilities in {source} add up to less than 1 in {count(short, 'row')}. "
            "They were used as they are."
        )


def _classes_of_one_score(file: ResultsFile, labels: Coded, name: str) -> tuple[Hashable, Hashable]:
    """The class that one column scores, and the positive one. Only `--classes` sets them apart."""
    if not (classes := given_classes(file, labels)):
        return (_positive_class(file, labels),) * 2
    if len(classes) != 2:
        raise ValueError(f"--classes needs a score for each class, but {quote(name)} has one")
    known = labels.by_row((x in classes for x in labels.labels), bool)
    file.require(known, file.options.label, "must hold one of the two --classes")
    positive = classes[1] if file.options.positive is None else _positive_class(file, labels)
    return classes[1], positive


def _positive_class(file: ResultsFile, labels: Coded) -> Hashable:
    options, distinct = file.options, list(dict.fromkeys(labels.labels))
    one_against_rest = options.metric in ONE_CLASS_METRICS
    if options.positive is None:
        negative = -1 if -1 in distinct and 0 not in distinct else 0
        rule = "must hold 0 or 1 to go with one probability column"
        remedy = (
            "Name the class that it is for with --positive, or give a --prediction for each class."
        )
        if one_against_rest:
            rule = f"must hold 0 or 1 for --metric {options.metric}"
            remedy = "Name the positive class with --positive; all others are then negative."
        is_binary = labels.by_row((x in (negative, 1) for x in labels.labels), bool)
        file.require(is_binary, options.label, rule, remedy)
        return 1
    if (positive := label_of(options.positive, options.decimal)) not in distinct:
        same = (x for x in distinct if caseless(str(x)) == caseless(options.positive))
        positive = next(same, positive)
    if positive not in distinct if one_against_rest else len({*distinct, positive}) > 2:
        raise ValueError(
            f"{file.path}: column {quote(options.label)} must hold {quote(options.positive)}"
            f"{'' if one_against_rest else ' and at most one other class'}; it holds "
            f"{quote_some(distinct)}."
        )
    if positive not in distinct:
        file.warn(f"No label is {quote(options.positive)}, so every row was taken as negative.")
    return positive


def _is(column: Coded, label: Hashable) -> np.ndarray:
    return column.by_row((x == label for x in column.labels), bool)


def _warn_if_probabilities(file: ResultsFile, source: str, look_like_them: object) -> None:
    if look_like_them:
        file.warn(f"The logits in {source} look like probabilities. If they are, omit --logits.")


def _warn_if_reversed(
    file: ResultsFile, positive: np.ndarray, scores: np.ndarray, name: str
) -> None:
    """Warns if the positive rows are clearly the fewer in the top half of the scores."""
    halves, sizes = np.sign(scores - np.median(scores)), np.bincount(positive, minlength=2)
    if sizes.all():
        error = halves.std() * np.sqrt((1 / sizes).sum())
        if halves[~positive].mean() - halves[positive].mean() > 3 * error:
            file.warn(
                f"Column {quote(name)} is lower for the class that it was taken to score, so it "
                "may score the other one. If so, pass --classes with that other class last."
            )


def _warn_if_worse_than_a_guess(
    file: ResultsFile, losses: np.ndarray, source: str, num_classes: int, remedy: str
) -> None:
    """Compares the losses with those of giving every class the same probability."""
    metric, wrong = file.options.metric, 1 - 1 / num_classes
    guess = np.log(num_classes) if metric == "log-loss" else wrong
    if metric in ("squared", "brier", "rmse") and num_classes == 2:
        guess = wrong**2
    mean, standard_error = losses.mean(), losses.std() / np.sqrt(len(losses))
    if len(losses) >= 10 and mean > max(_WORSE_THAN_GUESS * guess, guess + 2 * standard_error):
        figure = "error rate" if metric in _ERRORS else "mean loss"
        file.warn(
            f"The {figure} of {source} is {mean:.4g}, clearly worse than the {guess:.4g} of a "
            f"constant guess that gives every class the same probability. {remedy}"
        )


def _refuse_zero(file: ResultsFile, name: str, good: np.ndarray) -> None:
    if file.options.clip is None:
        rule = "gives the true class a probability of 0, so the log-loss is infinite in"
        remedy = "Pass --clip, as in --clip 1e-7; the worst case depends on that choice."
        file.require(good, name, rule, remedy)


def _log_losses(file: ResultsFile, log_of_truth: np.ndarray, source: str) -> np.ndarray:
    floor = _log(np.array(file.options.clip or 0.0))
    if clipped := np.count_nonzero(log_of_truth < floor):
        file.warn(
            f"The true class's probability in {source} was clipped up to {file.options.clip:g} in "
            f"{count(clipped, 'row')}. The worst case depends on that choice."
        )
    return 0 - np.maximum(log_of_truth, floor)  # A plain minus sign would give -0.0.


def _log(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(values)


def _log_sum_exp(logits: np.ndarray) -> np.ndarray:
    from scipy.special import logsumexp  # Importing SciPy is slow, and only logits need it.

    return logsumexp(logits, axis=1)
