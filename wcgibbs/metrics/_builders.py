"""The functions that build each metric from a model's predictions."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Annotated

import jax.numpy as jnp
import numpy as np

from wcgibbs._inputs.arrays import (
    ArrayLike,
    HostOrDevice,
    Labels,
    as_array,
    as_rows,
    is_concrete,
    on_host,
)
from wcgibbs.metrics import _columns as columns
from wcgibbs.metrics._metric import Metric, numpy_for
from wcgibbs.metrics._ranking import Ranking, ranks_of
from wcgibbs.metrics._ratios import Mean, Rate, Ratio

MEAN_LOSS = "mean loss"


def accuracy(labels: Annotated[Labels, "n"], predicted: Annotated[Labels, "n"]) -> Metric:
    """The share of rows whose predicted class is their label. Its worst case is its lowest.

    Args:
        labels: The true classes, of any type and number.
        predicted: The predicted classes, not scores.

    Returns:
        The metric.

    Examples:
        >>> import wcgibbs as wg
        >>> metric = wg.metrics.accuracy(["cat", "dog", "dog", "owl"], ["cat", "dog", "cat", "owl"])
        >>> print(f"{metric.value():.3f} {metric.worst(0.1):.3f}")
        0.750 0.543
    """
    columns.check_pair(labels=labels, predicted=predicted)
    return Mean(columns.mismatches(labels, predicted), name="accuracy", _link_name="complement")


def precision(
    labels: Annotated[Labels, "n"],
    predicted: Annotated[Labels, "n"],
    *,
    positive: Hashable | None = None,
) -> Metric:
    """The share of predicted positives that are positive. Its worst case is its lowest.

    Args:
        labels: The true classes: booleans, 0 and 1, or -1 and 1.
        predicted: The predicted classes, in the same form.
        positive: The positive class, if the classes are of another form. All others are negative.

    Returns:
        The metric.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.metrics.precision([1, 0, 0, 1], [1, 1, 1, 0]).value():.3f}")
        0.333
    """
    columns.check_pair(labels=labels, predicted=predicted)
    truth, guess = _decisions(labels, predicted, positive)
    return Rate(guess * (1 - truth), guess, name="precision", _link_name="complement")


def recall(
    labels: Annotated[Labels, "n"],
    predicted: Annotated[Labels, "n"],
    *,
    positive: Hashable | None = None,
) -> Metric:
    """The share of positives that are predicted positive. Its worst case is its lowest.

    Args:
        labels: The true classes, as for `precision`.
        predicted: The predicted classes.
        positive: The positive class, as for `precision`.

    Returns:
        The metric.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.metrics.recall(list('yynn'), list('ynnn'), positive='y').value():.3f}")
        0.500
    """
    columns.check_pair(labels=labels, predicted=predicted)
    truth, guess = _decisions(labels, predicted, positive)
    return Rate(truth * (1 - guess), truth, name="recall", _link_name="complement")


def f1(
    labels: Annotated[Labels, "n"],
    predicted: Annotated[Labels, "n"],
    *,
    positive: Hashable | None = None,
) -> Metric:
    """The harmonic mean of precision and recall. Its worst case is its lowest.

    Args:
        labels: The true classes, as for `precision`.
        predicted: The predicted classes.
        positive: The positive class, as for `precision`.

    Returns:
        The metric.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.metrics.f1([1, 0, 0, 1], [1, 1, 1, 0]).value():.3f}")
        0.400
    """
    columns.check_pair(labels=labels, predicted=predicted)
    truth, guess = _decisions(labels, predicted, positive)
    return Rate(abs(truth - guess), truth + guess - truth * guess, name="F1", _link_name="f1")


def auc(
    labels: Annotated[Labels, "n"],
    scores: Annotated[ArrayLike, "n"],
    *,
    positive: Hashable | None = None,
) -> Metric:
    """The area under the ROC curve: the chance that a positive row outscores a negative one.

    A tie counts as half. The worst case is the lowest AUC that a search finds in the KL ball, while
    each class keeps its share of the rows. It is a local optimum, so a lower one may exist. Other
    balls are refused.

    Args:
        labels: The true classes, as for `precision`.
        scores: Numbers that are higher for the positive class, such as probabilities or logits.
        positive: The positive class, as for `precision`.

    Returns:
        The metric.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.metrics.auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]).value():.3f}")
        0.750
    """
    columns.check_pair(labels=labels, scores=scores)
    truth, scores = columns.classes(labels, "labels", positive), as_array(scores, "scores")
    columns.require_positive(positive, truth)
    truth = columns.with_missing(truth, numpy_for(scores).isnan(scores))
    return Ranking(truth, ranks_of(scores), name="AUC", _link_name="complement")


def rmse(labels: Annotated[ArrayLike, "n"], predicted: Annotated[ArrayLike, "n"]) -> Metric:
    """The root of the mean squared error. Its worst case is its highest.

    Args:
        labels: The true numbers.
        predicted: The predicted numbers.

    Returns:
        The metric.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.metrics.rmse([1.0, 2.0], [2.0, 9.0]).value():.3f}")
        5.000
    """
    columns.check_pair(labels=labels, predicted=predicted)
    with np.errstate(invalid="ignore"):
        errors = columns.numbers(labels, "labels") - columns.numbers(predicted, "predicted")
    return Mean(columns.squared(errors), name="RMSE", _link_name="root")


def ratio(
    numerators: Annotated[ArrayLike, "n"],
    denominators: Annotated[ArrayLike, "n"],
    *,
    name: str = "ratio",
    higher_is_better: bool = False,
) -> Metric:
    r"""The ratio of two means, such as a cost for each sale or errors for each word.

    $$\frac{\sum_i q_i a_i}{\sum_i q_i b_i}$$

    Its worst case is its highest, unless `higher_is_better`. That is infinite if the ball can put
    all the mass on rows whose denominator is 0, and some of it where the numerator is above 0.

    Args:
        numerators: Each row's $a_i$.
        denominators: Each row's $b_i$, which is not negative.
        name: What reports call it.
        higher_is_better: Whether the worst case is the lowest value.

    Returns:
        The metric.

    Examples:
        >>> import wcgibbs as wg
        >>> word_error_rate = wg.metrics.ratio([0, 1, 4], [10, 20, 20])
        >>> print(f"{word_error_rate.value():.3f} {word_error_rate.worst(5.0):.3f}")
        0.100 0.200
    """
    columns.check_pair(numerators=numerators, denominators=denominators)
    above = columns.numbers(numerators, "numerators")
    below = columns.numbers(denominators, "denominators")
    if on_host(below) and (below < 0).any():
        raise ValueError(f"denominators must not be negative; got {np.nanmin(below)}")
    invalid = ~(below >= 0) | (below == jnp.inf)
    above = columns.with_missing(-above if higher_is_better else above, invalid)
    link = "negated" if higher_is_better else "same"
    return Ratio(above, below, name=str(name), _link_name=link)


def as_metric(losses: ArrayLike | Metric, name: str) -> Metric:
    """A report's argument `name` as a metric on the host. Plain losses become their mean."""
    if isinstance(losses, Metric):
        return losses._on_host(name)
    return Mean(as_rows(losses, name), name=MEAN_LOSS, _link_name="same")


def _decisions(
    labels: Labels, predicted: Labels, positive: Hashable | None
) -> tuple[HostOrDevice, HostOrDevice]:
    truth = columns.classes(labels, "labels", positive)
    guess = columns.classes(predicted, "predicted", positive)
    columns.require_positive(positive, truth, guess)
    if positive is not None and is_concrete(labels, predicted):
        columns.compared(labels, predicted, stacklevel=4)
    return truth, guess
