"""The bins that a sweep sorts its losses into.

Bins widen geometrically with the distance from a chosen loss, as the gaps between floating-point
numbers do. So the bin of a loss can be read from the bits of that distance.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.floats import exponent_of, power_of_two


class Grid(NamedTuple):
    """A set of `size` bins, of which bin 0 holds only the largest loss."""

    size: int
    bits: int  # Each doubling of the distance has `2 ** bits` bins.
    locate: Callable[[Array], Array]  # From losses to bins.
    edges: Callable[[Array], tuple[Array, Array]]  # From bins to their lower and upper edges.


MakeGrid = Callable[[Array, Array, Array], Grid]
"""Builds a grid from the smallest, the mean and the largest loss."""


class _LogScale(NamedTuple):
    """Bins for distances up to `extent`, with `2 ** bits` in each of `octaves` powers of two."""

    extent: Array
    octaves: int
    bits: int

    @classmethod
    def up_to(cls, extent: Array, fine: bool) -> "_LogScale":
        # The error of a smooth function falls 16-fold with each bit.
        bits = 5 if extent.dtype == jnp.float32 else 10
        return cls(extent, 12, bits + 2) if fine else cls(extent, 20, bits)

    @property
    def size(self) -> int:
        return (self.octaves << self.bits) + 1

    def bin_of(self, distance: Array) -> Array:
        code = self._code(distance) - self._code_of_index_0()
        return jnp.clip(code, 0, self.size - 1).astype(jnp.int32)

    def distance(self, index: Array) -> Array:
        """The lower edge of the bin with this index."""
        first, dropped = self._code_of_index_0(), jnp.finfo(self.extent.dtype).nmant - self.bits
        code = (index.astype(first.dtype) + first) << dropped
        return jnp.where(index < 1, 0, lax.bitcast_convert_type(code, self.extent.dtype))

    def _code(self, distance: Array) -> Array:
        """A float's exponent and the leading bits of its mantissa."""
        info = jnp.finfo(distance.dtype)
        return lax.bitcast_convert_type(distance, f"int{info.bits}") >> (info.nmant - self.bits)

    def _code_of_index_0(self) -> Array:
        finest = power_of_two(exponent_of(self.extent) + 1 - self.octaves, self.extent.dtype)
        return self._code(finest) - 1


def below_top(bottom: Array, mean: Array, top: Array, fine: bool = False) -> Grid:
    """A grid that is finest at the largest loss, for a smooth density that falls from there."""
    scale = _LogScale.up_to(top - bottom, fine)
    return Grid(
        1 + scale.size,
        scale.bits,
        lambda losses: jnp.where(losses >= top, 0, 1 + scale.bin_of(top - losses)),
        lambda bins: (top - scale.distance(bins), top - scale.distance(bins - 1)),
    )


def around_mean(bottom: Array, mean: Array, top: Array, fine: bool = False) -> Grid:
    """A grid that is also fine on both sides of the mean, and has three times as many bins."""
    upper, scale = below_top(bottom, mean, top, fine), _LogScale.up_to(top - bottom, fine)
    size, bin_of, distance = scale.size, scale.bin_of, scale.distance

    def locate(losses: Array) -> Array:
        central = upper.size + bin_of(abs(losses - mean)) + jnp.where(losses < mean, size, 0)
        return jnp.where(top - losses <= losses - mean, upper.locate(losses), central)

    def edges(bins: Array) -> tuple[Array, Array]:
        under = bins >= upper.size + size
        own = bins - upper.size - jnp.where(under, size, 0)
        near, far = distance(own), distance(own + 1)
        central = mean + jnp.where(under, -far, near), mean + jnp.where(under, -near, far)
        low, high = (
            jnp.where(bins < upper.size, *pair)
            for pair in zip(upper.edges(bins), central, strict=True)
        )
        return low, jnp.minimum(high, top)

    return Grid(upper.size + 2 * size, upper.bits, locate, edges)
