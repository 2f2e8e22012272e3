"""A confidence band for the tail of a population's loss, and the heavier-tailed law that it gives.

docs/certificates.md has the proof. The band depends only on the sample's size and the level, so it
is computed once, on the host and in float64. `delta` is `1 - level`.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy  # SciPy loads `special` on first use.
from jax import Array, lax

from wcgibbs._backend.tuning import MAX_INDEX
from wcgibbs._inputs.arrays import HostOrDevice, require_within
from wcgibbs._worst_case.arguments import as_ball
from wcgibbs.balls import Ball

_MOST_COUNTS = 4095  # So that the law has at most 4,096 atoms.
_MIXTURE_SIZE = 16
_LOGIT_RANGE, _BISECTIONS = 50.0, 40
_ROWS_SHOWN = 5
_TABLED_DELTAS = np.array([
    0.99, 0.9, 0.7, 0.5, 0.35, 0.2, 0.15, 0.1, 0.07, 0.05, 0.035, 0.025, 0.015, 0.01, 5e-3, 2e-3,
    1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6, 1e-7, 1e-8, 1e-11, 1e-15,
])  # fmt: skip
_SLOPE_STEP = 1e-3  # The finite difference for a tangent's slope, as a share of `log(1 / delta)`.
_SLOPE_MARGIN = 1 + 2e-6  # It covers the error of that difference, and rounding in float32.


class Band(NamedTuple):
    """Upper bounds on the chance of a loss above a threshold that at most `counts` rows exceed."""

    counts: HostOrDevice  # Rising from 0 to n.
    anywhere: HostOrDevice  # They hold at every threshold at once.
    at_low: HostOrDevice  # They hold at one threshold, the least loss that can occur.


def as_certifiable(ball: Ball | None) -> Ball:
    """The ball, if its worst case depends on nothing but the law of the loss."""
    if isinstance(ball, Ball) and ball._per_row:
        raise ValueError(
            f"ball must reweight by the loss alone to give a certificate; got {ball._name}, "
            "whose worst case also depends on each row's other values. WithinGroups and Moments "
            "lie inside the KL ball of the same gamma, so its certificate covers them"
        )
    return as_ball(ball, (1,), padded=True)


def require_in_range(values: np.ndarray, low: float, high: float, name: str) -> None:
    """Refuses values outside the range, and NaN. The ends are rounded to the values' dtype."""
    kind = values.dtype.type if values.dtype.kind == "f" else np.float64
    outside = np.flatnonzero(~((values >= kind(low)) & (values <= kind(high))))
    if outside.size:
        places = np.stack(np.unravel_index(outside[:_ROWS_SHOWN], values.shape), 1).tolist()
        shown = ", ".join(f"{values[tuple(place)]} at {place}" for place in places)
        more = f" and {outside.size - len(places):,} more" * (outside.size > len(places))
        raise ValueError(
            f"{name} must lie in [{low:g}, {high:g}]; got {shown}{more}. The range must hold every "
            "loss that can occur, and nothing is clipped"
        )


@functools.lru_cache(64)
def band_of(n: int, level: float, dtype: np.dtype) -> Band:
    counts = _counts(n)
    anywhere, at_low = np.minimum(np.nextafter(_bounds(counts, 1 - level).astype(dtype), 2), 1)
    return Band(counts, anywhere, at_low)


def traced_band(n: int, log_inv_delta: Array) -> Band:
    """A band for a traced level. It may be slightly above the exact one.

    Each bound is concave in `log(1 / delta)`, so it lies under its tangents at the tabled levels.
    """
    counts, *table = _tangents(n)
    touching, heights, slopes = (x.astype(log_inv_delta.dtype) for x in table)
    lowest = (heights + slopes * (log_inv_delta - touching)).min(0) * _SLOPE_MARGIN
    # Rounding must not make a bound fall as the count rises, nor move the derivative.
    fixed = lax.stop_gradient(lowest)
    anywhere, at_low = jnp.minimum(lax.cummax(fixed, 1) + (lowest - fixed), 1)
    return Band(counts, anywhere, at_low)


def dominating_law(
    ascending: HostOrDevice, low: HostOrDevice, high: HostOrDevice, band: Band
) -> tuple[HostOrDevice, HostOrDevice]:
    """The law whose tail is the band: its losses, from `high` down to `low`, and their masses.

    It computes in NumPy or in JAX, whichever `ascending` is in.
    """
    xp = ascending.__array_namespace__()
    cap = band.at_low[(band.counts < (ascending > low).sum(dtype=np.int32)).sum()]
    tails = xp.minimum(band.anywhere, cap)
    inner = ascending[len(ascending) - 1 - band.counts[:-1]]
    losses = xp.concatenate([high[None], inner, low[None]])
    return losses, xp.concatenate([tails[:1], xp.diff(tails), 1 - tails[-1:]])


def _counts(n: int) -> np.ndarray:
    """The counts that a band covers. They are evenly spaced in standard errors."""
    require_within(n, MAX_INDEX, "rows to certify", "certify a random subset of them")
    angles = np.linspace(0, np.pi / 2, _MOST_COUNTS)
    return np.unique(np.round(n * np.sin(angles) ** 2).astype(np.int32))


def _bounds(counts: np.ndarray, delta: float) -> np.ndarray:
    """A band's two bounds, as two rows. Each may fail with a chance of `delta / 2`."""
    below, n = counts[:-1], int(counts[-1])
    anywhere = _mixture_bound(below, n, delta / 2)
    at_low = scipy.special.betainccinv(below + 1, n - below, delta / 2)
    return np.stack([np.append(anywhere, 1), np.append(at_low, 1)])


@functools.lru_cache(8)
def _tangents(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The counts, and for each tabled level: `log(1 / delta)`, the bounds and their slopes."""
    counts, tabled = _counts(n), -np.log(_TABLED_DELTAS)[:, None, None]
    heights, further = (
        np.stack([_bounds(counts, delta**power) for delta in _TABLED_DELTAS])
        for power in (1, 1 + _SLOPE_STEP)
    )
    return counts, tabled, heights, (further - heights) / (_SLOPE_STEP * tabled)


def _mixture_bound(counts: np.ndarray, n: int, chance: float) -> np.ndarray:
    """The `t` at which the mean of `a^k ((1 - a t) / (1 - t))^(n - k)` reaches `1 / chance`.

    Here k is each of `counts`, and the mean is over a grid of `a`. Each term is a likelihood ratio:
    a bet that a share `a t` of the rows exceed a threshold whose true chance is `t`.
    The best stake `1 - a` is near 1 in the far tail, and of order `1 / sqrt(n)` at the median.
    """
    stakes = np.geomspace(1, min(2 / math.sqrt(n), 1), _MIXTURE_SIZE)[None, :]
    lost, rest = scipy.special.xlog1py(counts[:, None], -stakes), (n - counts)[:, None]
    logit, step = np.full(len(counts), _LOGIT_RANGE), _LOGIT_RANGE
    for _ in range(_BISECTIONS):  # The mean rises with t, and `logit` stays above the root.
        log_terms = lost + rest * np.log1p(stakes * np.exp(logit - step)[:, None])
        with np.errstate(over="ignore", under="ignore"):
            logit -= step * (np.exp(log_terms).mean(1) >= 1 / chance)
        step /= 2
    return scipy.special.expit(logit)
