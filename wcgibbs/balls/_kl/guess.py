"""First guesses of the inverse temperature. A poor one costs passes, never accuracy."""

import jax.numpy as jnp
from jax import Array

from wcgibbs._solve.summary import Summary


def _inverse_kl_density(log_y: Array) -> Array:
    """The positive `x` with `x exp(x) - expm1(x) = y`, to a few per cent."""
    linear = log_y - jnp.log(3 + 0.6 * jnp.maximum(log_y, 0))
    root = 0.5 * (log_y + jnp.log(2.0))
    return jnp.logaddexp(0, jnp.logaddexp(root, linear))


def guess_for_radius(summary: Summary, radius: Array) -> Array:
    """The inverse temperature if the loss were Poisson, with the same variance and skew.

    It is capped by the value at which the top atoms alone would spend the radius.
    """
    gaussian = jnp.sqrt(2 * radius / summary.variance)
    skew = gaussian * summary.third / summary.variance
    poisson = _inverse_kl_density(2 * jnp.log(skew) - jnp.log(2.0)) / skew
    bulk = gaussian * jnp.where(skew > 1e-3, poisson, 1 - jnp.maximum(skew, -3) / 3)
    # The top atoms' exponent is measured from the tilted mean, which lies `radius` higher.
    tail = _inverse_kl_density(jnp.log(radius) + summary.top_surprisal) + radius
    return jnp.fmin(bulk, tail / (summary.top - summary.mean))


def guess_for_risk(summary: Summary, risk: Array) -> Array:
    """As `guess_for_radius`, for the tilt whose mean is `risk`."""
    rise, height = risk - summary.mean, summary.top - summary.mean
    gaussian = rise / summary.variance
    skew = gaussian * summary.third / summary.variance
    bulk = gaussian * jnp.where(skew > 1e-3, jnp.log1p(skew) / skew, 1)
    tail = jnp.logaddexp(0, jnp.log(rise / (summary.top - risk)) + summary.top_surprisal)
    return jnp.fmin(bulk, tail / height)
