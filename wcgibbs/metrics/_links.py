"""How a metric's own units follow from its *risk*, the form of it in which higher is worse."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Link(NamedTuple):
    """A monotone map from risks to a metric's values. It serves NumPy and JAX arrays alike."""

    value: Callable[[Any], Any]
    risk: Callable[[Any], Any]  # The inverse. It is monotone past the metric's range too.
    slope: Callable[[Any], Any]  # The derivative of the value, at a risk.
    falls: bool
    is_share: bool = False  # Whether the value runs from 0 to 1.


LINKS = {
    "same": Link(lambda r: r, lambda v: v, np.ones_like, False),
    "negated": Link(lambda r: 0 - r, lambda v: 0 - v, lambda r: -np.ones_like(r), True),
    "complement": Link(lambda r: 1 - r, lambda v: 1 - v, lambda r: -np.ones_like(r), True, True),
    "root": Link(lambda r: r**0.5, lambda v: v * abs(v), lambda r: 0.5 / np.sqrt(r), False),
    # The risk is the share of errors among the rows that are labelled or predicted positive.
    "f1": Link(
        lambda r: 2 * (1 - r) / (2 - r),
        lambda v: 2 - 2 / (2 - np.clip(v, -1, 1.5)),
        lambda r: -2 / (2 - r) ** 2,
        True,
        True,
    ),
}
