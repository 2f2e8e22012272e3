"""The sum and the maximum, and ways to apply one to each of several arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Reducer(NamedTuple):
    pairwise: Callable[[Array, Array], Array]
    whole: Callable[[Array], Array]
    collective: Callable[[Array, Any], Array]
    identity: float


SUM = Reducer(lax.add, jnp.sum, lax.psum, 0.0)
# It means nothing if a term is NaN. On x86 a maximum that keeps a NaN takes three instructions.
MAX = Reducer(lambda a, b: lax.select(a > b, a, b), jnp.max, lax.pmax, -np.inf)


def separately(values: Sequence[Array], reductions: Sequence[Reducer]) -> list[Array]:
    return [how.whole(x) for x, how in zip(values, reductions, strict=True)]


def together(values: Sequence[Array], reductions: Sequence[Reducer], axis: int = 0) -> list[Array]:
    """Reduces one axis of every array in one loop."""
    starts = [np.asarray(how.identity, x.dtype) for x, how in zip(values, reductions, strict=True)]
    return lax.reduce(list(values), starts, lambda a, b: combine(a, b, reductions), (axis,))


def combine(a: Sequence[Array], b: Sequence[Array], hows: Sequence[Reducer]) -> list[Array]:
    return [how.pairwise(x, y) for x, y, how in zip(a, b, hows, strict=True)]
