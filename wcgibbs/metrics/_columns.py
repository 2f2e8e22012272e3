"""Reads the labels, predictions and numbers that metrics are built from.

Each result is of floats, with NaN for a missing value. Host values stay in NumPy and float64.
"""

from collections.abc import Hashable, Sized
from typing import Any
from warnings import warn

import jax.numpy as jnp
import numpy as np

from wcgibbs._inputs.arrays import HostOrDevice, as_array, float_dtype, is_concrete, on_host
from wcgibbs._inputs.frames import index_warnings
from wcgibbs._inputs.labels import about_placeholder, as_labels, encode, plain
from wcgibbs.metrics._metric import numpy_for

_LABELS_SHOWN = 5
_COMMON = 10  # A class with fewer rows may be absent from the other column by chance.


def check_pair(**columns: Any) -> None:
    """Refuses two columns that are not vectors of one length, and warns if their indexes differ."""
    shapes = [
        tuple(getattr(x, "shape", (len(x),) if isinstance(x, Sized) else ()))
        for x in columns.values()
    ]
    if shapes[0] != shapes[1] or len(shapes[0]) != 1 or not shapes[0][0]:
        raise ValueError(
            f"{' and '.join(columns)} must be vectors with one entry for each row; got shapes "
            f"{shapes[0]} and {shapes[1]}"
        )
    for sentence in index_warnings(columns):
        warn(sentence, stacklevel=3)


def numbers(values: Any, name: str) -> HostOrDevice:
    array = as_array(values, name)
    return array.astype(float if on_host(array) else float_dtype(array))


def with_missing(values: HostOrDevice, missing: HostOrDevice) -> HostOrDevice:
    xp = np if on_host(values) and on_host(missing) else jnp
    return xp.where(missing, np.nan, values)


def classes(values: Any, name: str, positive: Hashable | None) -> HostOrDevice:
    """1 for the positive class and 0 for any other. Without `positive`, only 0 and 1 may occur.

    -1 may stand for 0. A traced value that is none of those counts as missing.
    """
    if not is_concrete(values):
        array = as_array(values, name)
        known = array == array if positive is not None else (abs(array) == 1) | (array == 0)
        return with_missing(array == (1 if positive is None else positive), ~known)
    column = encode(as_labels(values, name, len(values)))
    labels = [x for x in column.labels if x is not None]
    if positive is None and not (set(labels) <= {0, 1} or set(labels) <= {-1, 1}):
        remedy = "name the positive class with positive="
        if any(isinstance(x, float) for x in labels):
            remedy = "if these are scores, compare them with a threshold, as in scores > 0.5"
        raise ValueError(f"{name} must hold 0 and 1, or booleans; got {_some(labels)}: {remedy}")
    if positive is not None and _are_scores(labels):
        raise ValueError(f"{name} must hold classes, not scores; got {_some(labels)}")
    wanted = 1 if positive is None else plain(positive)
    return column.by_row((np.nan if x is None else x == wanted for x in column.labels), float)


def require_positive(positive: Hashable | None, *columns: HostOrDevice) -> None:
    """Refuses a named class that no row has, which is most likely misspelt."""
    if positive is not None and all(on_host(x) and not (x == 1).any() for x in columns):
        raise ValueError(f"positive must be one of the classes; no row has {positive!r}")


def mismatches(labels: Any, predicted: Any) -> HostOrDevice:
    """1 where the two differ, and 0 where they agree."""
    if not is_concrete(labels, predicted):
        a, b = as_array(labels, "labels"), as_array(predicted, "predicted")
        return with_missing(jnp.not_equal(a, b), jnp.isnan(a) | jnp.isnan(b))
    sides, missing = compared(labels, predicted, stacklevel=4)
    return with_missing((sides[0] != sides[1]).astype(float), missing)


def compared(labels: Any, predicted: Any, stacklevel: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes both columns alike, and flags the missing rows. Checks that their classes can match."""
    size = len(labels)
    codes, names = encode(
        as_labels(labels, "labels", size), as_labels(predicted, "predicted", size)
    )
    sides = codes.reshape(2, size)
    found = [[names[i] for i in np.unique(x) if names[i] is not None] for x in sides]
    kinds = [{isinstance(x, str) for x in side} for side in found]
    text_against_numbers = all(kinds) and not kinds[0] & kinds[1]
    if text_against_numbers or (_are_scores(found[1]) and not _are_scores(found[0])):
        raise ValueError(
            f"predicted must hold classes like those of labels, {_some(found[0])}; got "
            f"{_some(found[1])}. If these are scores, compare them with a threshold"
        )
    counts = np.array([np.bincount(x, minlength=len(names)) for x in sides])
    lone = (counts >= _COMMON) & (counts[::-1] == 0) & [x is not None for x in names]
    sentence = about_placeholder(*found)
    if lone.any(1).all():
        label, guess = (names[i] for i in lone.argmax(1))
        sentence = f"The label {label!r} is never predicted, and the prediction {guess!r} is never "
        sentence += "a label. If they are one class, write them alike."
    if sentence:
        warn(sentence, stacklevel=stacklevel)
    return sides, (sides == len(names) - 1).any(0) & (names[-1] is None)


def squared(errors: HostOrDevice) -> HostOrDevice:
    """The squares, computed so that a missing value sends no NaN into a gradient."""
    xp = numpy_for(errors)
    missing = xp.isnan(errors)
    with np.errstate(over="ignore"):
        return with_missing(xp.where(missing, 0, errors) ** 2, missing)


def _are_scores(labels: list[Hashable]) -> bool:
    """Whether most of the distinct values are fractions. `plain` makes whole numbers integers."""
    return sum(isinstance(x, float) for x in labels) > len(labels) / 2


def _some(labels: list[Hashable]) -> str:
    return ", ".join(map(repr, labels[:_LABELS_SHOWN])) + ", ..." * (len(labels) > _LABELS_SHOWN)
