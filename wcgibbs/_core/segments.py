"""Sums by group whose rounding error does not grow with the number of terms.

A scatter-add rounds at every step, and loses 1% of a million equal float32 terms. Here each term is
scaled by its group's largest, and its leading bits are split into fixed-point integers (*limbs*).
Those add up exactly in any order.
"""

import functools

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._backend.tuning import MAX_INDEX
from wcgibbs._core.floats import exponent_of, power_of_two
from wcgibbs._core.logspace import finite_or_zero, safe_log

_RUN_BITS = 20
_FEW = 256  # A plain sum of this many terms errs by no more than `rounding_of_mass`.


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def segment_sum(values: Array, segments: Array, size: int) -> Array:
    """The sum of the `values` in each of `size` segments of their leading axis."""
    chex.assert_shape(segments, values.shape[:1])

    def add(terms: Array) -> Array:
        return jax.ops.segment_sum(terms, segments, size)

    if len(values) <= _FEW:
        return add(values)
    if len(values) > MAX_INDEX:
        raise ValueError(
            f"a sum by group takes at most {MAX_INDEX:,} rows; got {len(values):,}: split them "
            "with shard_map and pass axis_name"
        )
    # Each run of `2 ** run_bits` rows is summed separately, so that no int32 can overflow.
    run_bits = min(max(_RUN_BITS, size.bit_length()), 26)
    count_bits = min((len(values) - 1).bit_length(), run_bits)
    limb_bits = min(29 - count_bits, 20)

    def add_runs(terms: Array) -> Array:
        if len(terms) <= 2**run_bits:
            return add(terms).astype(values.dtype)
        runs = jnp.arange(len(terms), dtype=jnp.int32) >> run_bits
        table = jnp.zeros((-(-len(terms) // 2**run_bits), size, *terms.shape[1:]), terms.dtype)
        table = table.at[runs, segments].add(terms, wrap_negative_indices=False)
        return table.astype(values.dtype).sum(0)

    peak = jax.ops.segment_max(abs(finite_or_zero(values)), segments, size)
    exponent = exponent_of(jnp.maximum(peak, 0))
    rest = values * power_of_two(-exponent, values.dtype)[segments]
    parts = []
    for limb in range(1, -(-3 * count_bits // (2 * limb_bits)) + 1):
        digits = jnp.round(finite_or_zero(rest) * 2.0**limb_bits)
        rest = rest * 2.0**limb_bits - digits
        parts.append(add_runs(digits.astype(jnp.int32)) * 2.0 ** (-limb * limb_bits))
    parts.append(add_runs(rest) * 2.0 ** (-len(parts) * limb_bits))
    return sum(reversed(parts)) * power_of_two(exponent, values.dtype)


@segment_sum.defjvp
def _segment_sum_jvp(
    size: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return segment_sum(*primals, size), jax.ops.segment_sum(tangents[0], primals[1], size)


def segment_log_sum_exp(log_weights: Array, segments: Array, size: int) -> Array:
    peak = finite_or_zero(jax.ops.segment_max(lax.stop_gradient(log_weights), segments, size))
    return peak + safe_log(segment_sum(jnp.exp(log_weights - peak[segments]), segments, size))


@jax.jit(static_argnums=2)
def sum_by_slot(log_weights: Array, slots: Array, size: int) -> Array:
    """`segment_log_sum_exp` for arrays that may be sharded."""
    return with_auto_axes(functools.partial(segment_log_sum_exp, size=size), log_weights, slots)
