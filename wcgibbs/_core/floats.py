"""Exact operations on the bits of floating-point numbers."""

import math

import jax.numpy as jnp
from jax import Array, lax


def power_of_two(exponent: Array, dtype: jnp.dtype) -> Array:
    """Exactly `2 ** exponent`, clipped so that both it and its inverse are normal numbers."""
    info = jnp.finfo(dtype)
    normal = jnp.clip(exponent, info.minexp, -info.minexp).astype(f"int{info.bits}")
    return lax.bitcast_convert_type((normal + (info.maxexp - 1)) << info.nmant, dtype)


def exponent_of(value: Array) -> Array:
    """`floor(log2(value))` of a value that is not negative."""
    info = jnp.finfo(value.dtype)
    return (lax.bitcast_convert_type(value, f"int{info.bits}") >> info.nmant) - (info.maxexp - 1)


def rough_log(value: Array) -> Array:
    """The log to within 0.1, read from the float's bits. It takes 0 as about the least normal."""
    info = jnp.finfo(value.dtype)
    bits = lax.bitcast_convert_type(value, f"int{info.bits}").astype(value.dtype)
    return bits * (math.log(2) / 2**info.nmant) - math.log(2) * (info.maxexp - 1)


def ordinal_of(value: Array) -> Array:
    """Maps floats to unsigned integers that sort in the same order. -0.0 and 0.0 map to one."""
    bits = jnp.finfo(value.dtype).bits
    code = lax.bitcast_convert_type(jnp.where(value == 0, 0, value), f"uint{bits}")
    sign = code.dtype.type(1 << (bits - 1))
    return jnp.where(code >= sign, ~code, code | sign)


def from_ordinal(ordinal: Array, dtype: jnp.dtype) -> Array:
    sign = ordinal.dtype.type(1 << (jnp.finfo(dtype).bits - 1))
    return lax.bitcast_convert_type(jnp.where(ordinal >= sign, ordinal ^ sign, ~ordinal), dtype)


def bounded(value: Array) -> Array:
    """Raises -inf to a finite number far from overflow, so that 0 times the result is 0."""
    lowest = -float(jnp.finfo(value.dtype).max) / 4
    return jnp.where(value < lowest, lowest, value)


def at_least(value: Array, negative: Array) -> Array:
    """`maximum(value, negative)` in one instruction, for a bound below 0.

    It may drop a NaN, and has no derivative.
    """
    unsigned = f"uint{jnp.finfo(value.dtype).bits}"
    codes = (lax.bitcast_convert_type(x, unsigned) for x in (value, negative))
    return lax.bitcast_convert_type(jnp.minimum(*codes), value.dtype)
