"""The threshold of split conformal prediction, raised to keep its coverage under a shift."""

from __future__ import annotations

import bisect
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # SciPy loads `special` on first use.
from jax import Array, lax

from wcgibbs._backend.placement import on_cpu_in_float64, with_auto_axes
from wcgibbs._core.status import nan_unless
from wcgibbs._generalization.band import as_certifiable
from wcgibbs._inputs.arrays import (
    ArrayLike,
    HostOrDevice,
    as_array,
    as_floats,
    as_scalar,
    float_dtype,
    is_concrete,
)
from wcgibbs._inputs.parameters import as_gamma
from wcgibbs._measures.points import to_device
from wcgibbs.balls import Ball
from wcgibbs.bounds._certificates import as_level, as_vector, is_readable, worst_case_rounded_up

# This is added to alpha so that an exact tie counts, as 1 / (19 + 1) must at an alpha of 0.05.
_TIE = 1e-13


def conformal_threshold(
    scores: Annotated[ArrayLike, "n"],
    alpha: Annotated[ArrayLike, ""],
    gamma: Annotated[ArrayLike, ""],
    *,
    ball: Ball | None = None,
    level: float | None = None,
) -> Annotated[Array, ""]:
    r"""A threshold that a new score exceeds with a chance of at most `alpha`, even after a shift.

    With $P$ the law of the calibration rows, every $Q$ in the ball around $P$ has

    $$Q(\text{score} > \text{threshold}) \le \alpha,$$

    on average over those rows. So the *prediction set* of all labels whose score is at most the
    threshold holds the true label with a chance of at least $1 - \alpha$. The rows must be
    independent, and the model must not depend on them. At $\gamma = 0$ this is the threshold of
    split conformal prediction.

    Args:
        scores: How badly the model fits each calibration row, such as its absolute error. They need
            not be bounded. A NaN raises `ValueError`, or gives NaN if traced.
        alpha: The largest chance of a miss, between 0 and 1.
        gamma: The radius of the shift, in the features and the labels together.
        ball: One of `wcgibbs.balls` except `WithinGroups` and `Moments`; KL by default.
        level: If given, the inequality holds with this probability over the calibration rows, and
            not only on average. It must not be traced.

    Returns:
        One of the scores, or inf if there are too few for this `alpha` and `gamma`.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> scores = np.arange(1, 1000)
        >>> print(wg.bounds.conformal_threshold(scores, 0.1, 0))
        900.0
        >>> print(wg.bounds.conformal_threshold(scores, 0.1, 0.1))
        984.0
    """
    ball = as_certifiable(ball)
    if not is_concrete(level):
        raise ValueError("level must not be traced: pass it as a static argument")
    level = None if level is None else as_level(level)
    ascending = _sorted(as_vector(scores, "scores"))
    count, valid = _count_safe(len(ascending), as_array(alpha, "alpha"), gamma, ball, level)
    return _from_the_top(*map(to_device, (ascending, count, valid)))


def _sorted(scores: HostOrDevice) -> HostOrDevice:
    """The scores in rising order, in the dtype that JAX computes in."""
    if not is_readable(scores):
        return with_auto_axes(jnp.sort, as_floats(scores, "scores"))
    scores = jax.device_get(scores)
    if (missing := np.isnan(scores)).any():
        raise ValueError(f"scores must not be NaN; got one in row {missing.argmax()}")
    # A threshold that was rounded down would lose every score that ties with it.
    narrow: np.ndarray = as_floats(scores, "scores")
    with np.errstate(over="ignore", under="ignore"):
        narrow = np.where(narrow < scores, np.nextafter(narrow, np.inf), narrow)
    # XLA flushes subnormal numbers to zero.
    return np.sort(np.where(narrow > 0, np.maximum(narrow, np.finfo(narrow.dtype).tiny), narrow))


def _count_safe(
    n: int, alpha: HostOrDevice, gamma: ArrayLike, ball: Ball, level: float | None
) -> tuple[HostOrDevice, HostOrDevice]:
    """How many of the n scores would be safe thresholds, and whether the arguments are valid."""
    if alpha.ndim or (is_concrete(alpha) and not 0 < jax.device_get(alpha) < 1):
        raise ValueError(f"alpha must be a number between 0 and 1, such as 0.1; got {alpha}")

    def bias(above: HostOrDevice) -> HostOrDevice:
        """The chance, before the shift, of exceeding a score that has this many above it."""
        if level is None:
            return (above + 1) / (n + 1)
        return scipy.special.betaincinv(above + 1, n - above, level)

    if not is_concrete(alpha, gamma, ball):
        arguments = as_scalar(alpha, "alpha"), as_gamma(gamma)
        largest = _largest_bias(ball, *map(to_device, arguments))
        biases = np.nextafter(bias(np.arange(n)).astype(largest.dtype), 2)
        return (to_device(biases) <= largest).sum(), largest >= 0
    # The count does not depend on the scores, so it is found in float64 even if they are traced.
    alpha, gamma, ball = jax.device_get((alpha, gamma, ball))
    with jax.ensure_compile_time_eval(), on_cpu_in_float64():
        largest = float(_largest_bias(ball, np.float64(alpha) + _TIE, as_gamma(gamma)))
    return np.int32(bisect.bisect_right(range(n), largest, key=bias)), np.bool_(largest >= 0)


@jax.jit
def _largest_bias(ball: Ball, alpha: Array, gamma: Array) -> Array:
    """The largest bias of a coin whose worst case is at most alpha; NaN for a bad argument."""
    dtype = float_dtype(alpha, gamma)
    ball, alpha, gamma = lax.stop_gradient((ball, alpha.astype(dtype), gamma.astype(dtype)))

    def halve(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        safe, solved = state
        bias = safe + jnp.ldexp(jnp.ones_like(safe), -1 - step)
        risk = worst_case_rounded_up(
            ball, jnp.array([1, 0], dtype), jnp.stack([bias, 1 - bias]), gamma
        )
        return jnp.where(risk <= alpha, bias, safe), solved | ~jnp.isnan(risk)

    safe, solved = lax.fori_loop(0, 52, halve, (jnp.zeros_like(alpha * gamma), False))
    return nan_unless(solved & (alpha > 0) & (alpha < 1), safe)


@jax.jit
def _from_the_top(ascending: Array, count: Array, valid: Array) -> Array:
    """The `count`-th largest score, or inf for a count of 0. NaN sorts last."""
    threshold = jnp.where(count > 0, ascending[len(ascending) - jnp.maximum(count, 1)], jnp.inf)
    return nan_unless(valid & ~jnp.isnan(ascending[-1]), threshold)
