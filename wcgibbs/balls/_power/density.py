"""The worst-case density of the Cressie-Read divergence of power k.

With `m = 1 / (k - 1)`, the density q / p is `base ** m`, where `base = 1 + rise` and
`rise = slope * (loss - centre) / m`. The *centre* is the loss whose density is 1.

For k > 1, the loss at which the base is 0 is the *cutoff*, and lower losses get no mass. For k < 1
that loss lies above the largest one, and is a *pole*: the density is infinite there.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from wcgibbs._core.floats import bounded


class Position(NamedTuple):
    """A density of the scaled losses. `t` sets its shape, and `log_peak` its height."""

    t: Array  # The slope of the log-density at the top.
    log_peak: Array  # The log-density at the top.
    elasticity: Array  # d log(log_peak) / d log t at a constant mass; predicts the next peak.
    top: Array  # The loss at which `t` and `log_peak` are measured; usually the largest.
    pin: Array  # The loss that the cutoff or the pole lies on, or NaN. See `dual.py`.

    def top_base(self, m: float) -> Array:
        return jnp.exp(self.log_peak / m)

    def slope(self, m: float) -> Array:
        return self.t * self.top_base(m)

    def centre(self, m: float) -> tuple[Array, Array]:
        """The centre as a sum of two floats. One is too coarse if losses have a large offset."""
        depth = -m * jnp.expm1(-self.log_peak / m) / self.t
        rounded = self.top - depth
        return rounded, (self.top - rounded) - depth

    def base(self, losses: Array, m: float) -> "Base":
        (centre, remainder), rate = self.centre(m), self.slope(m) / abs(m)
        rise = rate * ((losses - centre) - remainder)
        if m > 0:
            # With `bounded` here, XLA on GPU would store the result for every atom (jax 0.11.2).
            rise = jnp.maximum(rise, -float(jnp.finfo(rise.dtype).max) / 4)
            return Base(rise, 1 + rise, True)
        return Base(-bounded(rise), self.top_base(m) - bounded(rate * (losses - self.top)), False)


class Base(NamedTuple):
    """The base in two forms: `rise` is exact near the centre, and `value` near a pole."""

    rise: Array
    value: Array
    has_cutoff: bool

    def above_cutoff(self, values: Array | float, otherwise: float) -> Array:
        return (
            jnp.where(self.value > 0, values, otherwise) if self.has_cutoff else jnp.asarray(values)
        )

    def reciprocal(self) -> Array:
        return 1 / self.above_cutoff(self.value, 1)

    def log(self) -> Array:
        """The log of the base, with the digits that `1 + rise` lost. It is 0 below the cutoff."""
        safe = self.above_cutoff(self.value, 1)
        rounded_off = (self.rise - (safe - 1)) * self.reciprocal()
        return jnp.log(safe) + jnp.where(abs(self.rise) < 0.5, rounded_off, 0)

    def power(self, exponent: float) -> tuple[Array, Array]:
        """`value ** exponent`, and the same less 1. Small whole exponents need no logarithm."""
        if exponent in (-2, -1, 1, 2):
            inverse = self.reciprocal()
            power, excess = (
                (self.value, self.rise) if exponent > 0 else (inverse, -self.rise * inverse)
            )
            if abs(exponent) == 2:
                power, excess = power * power, excess * (power + 1)
        elif exponent == 0.5:
            power = jnp.sqrt(self.above_cutoff(self.value, 1))
            excess = self.rise * (1 / (power + 1))
        else:
            log_power = exponent * self.log()
            power = jnp.exp(log_power)
            # Where `power - 1` would lose digits, sum expm1's series; calling it costs more.
            small = jnp.where(abs(log_power) < 0.25, log_power, 0)
            series: Array | float = 0.0
            for order in range(7 if power.dtype == jnp.float32 else 13, 1, -1):
                series = (series + 1) * small * (1 / order)
            excess = jnp.where(abs(log_power) < 0.25, small * (1 + series), power - 1)
        return self.above_cutoff(power, 0), self.above_cutoff(excess, -1)

    def generator(self, k: float) -> Array:
        """`f(density)`, the divergence's integrand, in a form that is stable for this k."""
        m = 1 / (k - 1)
        density, excess = self.power(m)
        if k == 2:
            return excess * excess / 2
        if k == 0.5:
            return 2 * self.power(-1)[1] ** 2
        if abs(k) >= 0.25:
            return (m * (density * self.rise) - excess) / k
        return m * ((-self.log() if k == 0 else self.power(k * m)[1] / k) - excess)
