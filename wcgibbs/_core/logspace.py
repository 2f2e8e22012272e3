"""Arithmetic on log-weights. -inf means no mass, and never causes a NaN value or gradient."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SNAP_ULPS = 64
_LOG_OF_TINIEST = 750.0  # The log of every positive float64 is smaller than this in magnitude.

AnyArray = TypeVar("AnyArray", Array, np.ndarray)


def rounding_of_mass(dtype: jnp.dtype) -> float:
    """The distance from 1 within which a mass counts as 1."""
    return _SNAP_ULPS * float(jnp.finfo(dtype).eps)


def rounding_of_weights(log_weights: AnyArray) -> AnyArray:
    """The relative error that each weight may have from being normalised and held as a log."""
    return float(jnp.finfo(log_weights.dtype).eps) * (1 + abs(log_weights).clip(0, _LOG_OF_TINIEST))


def snap(value: Array, tolerance: Array | float) -> Array:
    """Rounds a value within `tolerance` of 0 to exactly 0, without changing its derivatives."""
    fixed = lax.stop_gradient(value)
    return value - jnp.where(abs(fixed) <= tolerance, fixed, 0)


@jax.jit(inline=True)  # Outside jit, its constants would each be a transfer to the device.
def safe_log(mass: Array) -> Array:
    """The log, with a zero derivative at 0."""
    massless = mass == 0
    return jnp.where(massless, -jnp.inf, jnp.log(jnp.where(massless, 1, mass)))


def finite_or_zero(value: Array) -> Array:
    return jnp.where(jnp.isfinite(value), value, 0)


def rescale(value: Array, log_factor: Array) -> Array:
    """`value * exp(log_factor)`, even if the factor alone would overflow or underflow."""
    limit = 0.98 * float(np.log(jnp.finfo(value.dtype).max))
    root = jnp.exp(jnp.clip(log_factor / 2, -limit, limit))
    return value * root * root


def peak_and_rest(log_weights: Array, axis: int) -> tuple[Array, Array]:
    """Splits the log-sum-exp into the largest log-weight and a remainder. Both keep `axis`."""
    peak = finite_or_zero(lax.stop_gradient(log_weights).max(axis, keepdims=True))
    return peak, safe_log(jnp.exp(log_weights - peak).sum(axis, keepdims=True))


def log_sum_exp(log_weights: Array, axis: int = -1) -> Array:
    peak, rest = peak_and_rest(log_weights, axis)
    return (peak + rest).squeeze(axis)


def promote(log_weights: Array, dtype: jnp.dtype) -> Array:
    """Casts log-weights to a dtype at least as wide. A mass that counted as 1 still does."""
    wide = log_weights.astype(dtype)
    if wide.dtype == log_weights.dtype:
        return wide
    log_mass = log_sum_exp(lax.stop_gradient(wide))[..., None]
    return wide - jnp.where(abs(log_mass) <= rounding_of_mass(log_weights.dtype), log_mass, 0)


def log_add(a: Array, b: Array) -> Array:
    return log_sum_exp(jnp.stack([a, b]), 0)


def log_normalize(log_weights: Array) -> Array:
    """Scales the last axis to mass 1. If it has no mass, it stays at -inf."""
    peak, rest = peak_and_rest(log_weights, -1)
    normalized = (log_weights - peak) - jnp.where(rest == -jnp.inf, 0, rest)
    return jnp.where(log_weights == -jnp.inf, -jnp.inf, normalized)


def log_normalize_finely(log_weights: Array) -> Array:
    """Like `log_normalize`, but accurate for a weight very near 1. It costs one more pass."""
    shifted = log_weights - finite_or_zero(lax.stop_gradient(log_weights).max(-1, keepdims=True))
    peaks = (shifted == 0).astype(shifted.dtype)
    excess = (jnp.exp(shifted) - peaks).sum(-1, keepdims=True) + (peaks.sum(-1, keepdims=True) - 1)
    normalized = shifted - jnp.log1p(jnp.where(excess == -1, 0, excess))
    return jnp.where(log_weights == -jnp.inf, -jnp.inf, normalized)


def softmax_and_log(log_weights: Array) -> tuple[Array, Array]:
    """Each row's softmax and log-softmax, with one `exp` for each entry. Rows must have mass."""
    peak = lax.stop_gradient(log_weights)
    for _ in range(3):  # Halving first is several times as fast on CPU as one long maximum.
        half = -(-peak.shape[1] // 2)
        peak = jnp.maximum(peak[:, :half], peak[:, -half:])
    shifted = log_weights - peak.max(1, keepdims=True)
    weights = jnp.exp(shifted)
    # The sum is a matrix product, since for a plain sum XLA on CPU would recompute the `exp`.
    mass = jnp.matmul(weights, jnp.ones_like(weights[0]), precision=lax.Precision.HIGHEST)[:, None]
    return weights * (1 / mass), shifted - jnp.log(mass)


def integrate(log_weights: Array, values: Array) -> Array:
    """`sum(weights * values)` over the last axis, skipping atoms with no mass."""
    values = jnp.where(log_weights == -jnp.inf, 0, values)
    # An infinite value counts in full even where its weight underflows.
    weights = jnp.where(jnp.isinf(values) & ~jnp.isnan(log_weights), 1, jnp.exp(log_weights))
    return (weights * values).sum(-1)
