"""Divergences between log-weights on one support, accurate even for nearly equal measures.

Each one sums over the last axis.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.logspace import (
    peak_and_rest,
    rescale,
    rounding_of_mass,
    rounding_of_weights,
    snap,
)

SERIES_RADIUS = 0.5


def kl_series(d: Array) -> Array:
    """`d exp(d) - expm1(d)` by its Taylor series, to full precision for `|d| <= SERIES_RADIUS`.

    With `d = log(p / q)`, this is `kl_density` divided by `q`. It is never negative.
    """
    order = 8 if d.dtype == jnp.float32 else 16
    series: Array | float = 0.0
    for k in range(order, 1, -1):
        series = (series * d if k < order else 0.0) + (k - 1) / math.factorial(k)
    return d * d * series


def kl_density(log_p: Array, log_q: Array, p: Array | None = None) -> Array:
    """`p log(p / q) - p + q` for each atom: never negative, and 0 where `p` equals `q`.

    An atom with no mass has a zero derivative in its own log-weight. Passing `p` saves an `exp`.
    """
    no_p, no_q = log_p == -jnp.inf, log_q == -jnp.inf
    p, q = jnp.exp(log_p) if p is None else p, jnp.exp(log_q)
    d = jnp.where(no_p | no_q, 1, log_p) - jnp.where(no_p | no_q, 0, log_q)
    near = abs(d) < SERIES_RADIUS
    density = jnp.where(near, q * kl_series(jnp.where(near, d, 0)), p * (d - 1) + q)
    return jnp.where(no_q & (log_p > -jnp.inf), jnp.inf, density)


def kl(log_p: Array, log_q: Array, rounding: float | None = None) -> Array:
    """`sum p log(p / q)`. A mass within `rounding` of 1 counts as 1."""
    rounding = rounding or max(rounding_of_mass(log_p.dtype), rounding_of_mass(log_q.dtype))
    # Both measures are normalised first. Otherwise `kl_density` would add a large total mass that
    # must then be subtracted, which loses digits.
    (peak_p, rest_p), (peak_q, rest_q) = (_log_mass(x, rounding) for x in (log_p, log_q))
    inner = kl_density((log_p - peak_p) - rest_p, (log_q - peak_q) - rest_q).sum(-1)
    log_ratio = ((peak_p - peak_q) + (rest_p - rest_q))[..., 0]
    # An infinite factor would turn even a zero cotangent into NaN.
    infinite = inner == jnp.inf
    value = rescale(jnp.where(infinite, 0, inner) + log_ratio, (peak_p + rest_p)[..., 0])
    return jnp.where((log_p == -jnp.inf).all(-1), 0, jnp.where(infinite, jnp.inf, value))


def _log_mass(log_weights: Array, rounding: float) -> tuple[Array, Array]:
    """The log of the total mass, as two terms that are kept apart to save digits.

    Both are 0 if there is no mass, or if the mass is within `rounding` of 1.
    """
    peak, rest = peak_and_rest(log_weights, -1)
    rest = jnp.where(rest == -jnp.inf, 0, rest)
    is_one = abs(peak + rest) <= rounding
    return jnp.where(is_one, 0, peak), jnp.where(is_one, snap(rest, jnp.inf), rest)


def jeffreys(log_p: Array, log_q: Array) -> Array:
    return (kl_density(log_p, log_q) + kl_density(log_q, log_p)).sum(-1)


def _larger_and_ratio_m1(log_p: Array, log_q: Array) -> tuple[Array, Array]:
    """The larger log-weight, and `smaller / larger - 1`."""
    ordered = log_p >= log_q
    high, low = jnp.where(ordered, log_p, log_q), jnp.where(ordered, log_q, log_p)
    one_sided = low == -jnp.inf
    gap = jnp.where(one_sided, 0, low) - jnp.where(one_sided, 0, high)
    return jnp.where(jnp.isnan(log_p), log_p, high), jnp.where(one_sided, -1, jnp.expm1(gap))


def jensen_shannon(log_p: Array, log_q: Array) -> Array:
    high, ratio_m1 = _larger_and_ratio_m1(log_p, log_q)
    log_middle = high + jnp.log1p(ratio_m1 / 2)
    return (kl_density(log_p, log_middle) + kl_density(log_q, log_middle)).sum(-1) / 2


def total_variation(log_p: Array, log_q: Array) -> Array:
    high, ratio_m1 = _larger_and_ratio_m1(log_p, log_q)
    # Where the two agree, 0 is the subgradient that favours neither.
    return (jnp.exp(high) * jnp.where(ratio_m1 == 0, 0, -ratio_m1)).sum(-1) / 2


def difference(log_p: Array, log_q: Array) -> Array:
    """`p - q` for each atom, and 0 where they differ by no more than their rounding."""
    high, ratio_m1 = _larger_and_ratio_m1(log_p, log_q)
    ratio_m1 = snap(ratio_m1, 2 * rounding_of_weights(lax.stop_gradient(high)))
    return jnp.exp(high) * jnp.where(log_p >= log_q, -ratio_m1, ratio_m1)


def kl_of_log_density(
    log_reference: Array, log_density: Array, weights: Array | None = None
) -> Array:
    """`kl_density` of a shifted measure from the reference, given the log of their ratio.

    Adding that log-ratio to the reference's log-weights would round away its digits. If both logs
    can be so large that even their sum is inexact, pass the shifted measure's `weights`.
    """
    reference, near = jnp.exp(log_reference), abs(log_density) < SERIES_RADIUS
    absent = (log_reference == -jnp.inf) | (log_density == -jnp.inf)
    d = jnp.where(absent, 1, log_density)
    weights = jnp.exp(log_reference + d) if weights is None else weights
    far = jnp.where(absent, 0, weights) * (d - 1) + reference
    return jnp.where(near, reference * kl_series(jnp.where(near, d, 0)), far)
