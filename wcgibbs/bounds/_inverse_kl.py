"""The inverse of the binary KL, rounded up and differentiated implicitly.

It solves for the *rise*, the root minus the rate, which stays accurate when it is small.
"""

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.derivative import with_derivative
from wcgibbs._core.divergence import SERIES_RADIUS, kl_series
from wcgibbs._core.floats import from_ordinal, ordinal_of

# The KL is convex in the rise and 0 at 0, so its relative error bounds that of the rise.
_KL_ULPS = 16


def inverse_kl(rate: Array, budget: Array) -> Array:
    """The largest `r` with `KL(Bernoulli(rate) || Bernoulli(r)) <= budget`, elementwise."""
    fixed = lax.stop_gradient((rate, budget))
    rise = with_derivative(_rise_rule, _bisect(*fixed), (rate, budget))
    return at_most(rounded_up(rate + rounded_up(rise, _KL_ULPS), 2), 1)


def rounded_up(value: Array, ulps: int, scale: Array | None = None) -> Array:
    """`value` plus that many ulp of `scale`, or of itself. The derivatives stay as they are."""
    size = abs(lax.stop_gradient(value if scale is None else scale))
    return value + ulps * jnp.finfo(value.dtype).eps * size


def at_most(value: Array, top: Array | float) -> Array:
    """Clips what rounding added past `top`. The derivatives stay as they are."""
    fixed, top = lax.stop_gradient(value), lax.stop_gradient(top)
    return jnp.where(fixed > top, top + (value - fixed), value)


def _bisect(rate: Array, budget: Array) -> Array:
    """The least rise whose KL reaches the budget. Bisecting the bit patterns finds every bit."""
    room = 1 - rate + jnp.zeros_like(budget)

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = low + ((high - low) >> 1)
        rise = from_ordinal(middle, room.dtype)
        spent = _outcome_kl(rate, rise) + _outcome_kl(room, -rise) >= budget
        return jnp.where(spent, low, middle), jnp.where(spent, middle, high)

    bracket = ordinal_of(0 * room), ordinal_of(room)
    high = lax.fori_loop(0, jnp.finfo(room.dtype).bits, halve, bracket)[1]
    return from_ordinal(high, room.dtype)


def _outcome_kl(mass: Array, change: Array) -> Array:
    """One outcome's term of the KL. Both terms are positive, so their sum cannot cancel."""
    log_ratio = _log_ratio(mass, change)
    near = (mass + change) * kl_series(-log_ratio)
    return jnp.where(abs(log_ratio) < SERIES_RADIUS, near, change - mass * log_ratio)


def _log_ratio(mass: Array, change: Array) -> Array:
    """`log(1 + change / mass)`. The mass is kept large enough that its square cannot underflow."""
    floor = float(jnp.finfo(mass.dtype).tiny) ** 0.49
    return jnp.log1p(change / jnp.where(mass < floor, floor, mass))


def _rise_rule(
    rise: Array, inputs: tuple[Array, Array], tangents: tuple[Array | None, Array | None]
) -> Array:
    """With r the root, the KL has the slope `rise / (r (1 - r))` in r.

    In the rate its slope is `logit(rate) - logit(r)`, which would be infinite at a rate of 0.
    """
    (rate, _), (d_rate, d_budget) = inputs, tangents
    full = rise >= 1 - rate  # The root is 1, and stays there.
    rate, rise = jnp.where(full, 0.25, rate), jnp.where(full, 0.25, rise)
    per_budget = jnp.where(full, 0, (rate + rise) * ((1 - rate) - rise) / rise)
    per_rate = per_budget * (_log_ratio(rate, rise) - _log_ratio(1 - rate, -rise)) - 1
    moves = (per_rate, d_rate), (per_budget, d_budget)
    return sum((slope * d for slope, d in moves if d is not None), jnp.zeros_like(rise))
