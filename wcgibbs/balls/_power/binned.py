"""Decides whether a Cressie-Read solution for a sweep's binned atoms holds for the true ones."""

import math

import jax.numpy as jnp
from jax import Array

from wcgibbs._solve.binning import Binned
from wcgibbs._solve.regimes import Span
from wcgibbs._solve.search import Root


def unbinned(k: float, unit: float, binned: Binned, span: Span, small: Span, root: Root) -> Root:
    """Converts a root from binned atoms to the true ones; `found` only if binning erred little.

    `span` describes the true atoms, and `small` the binned ones.
    """
    m, found, scale = 1 / (k - 1), root.point, small.summary.inverse_scale
    edges = (found.position.base(x * scale, m).value for x in (binned.low, binned.high))
    low, high = tuple(edges)[:: 1 if m > 0 else -1]
    order, divergence = k * m, found.spent / unit

    def error(exponent: float, fourth: float, at_kink: float) -> Array:
        """The error that binning makes in the mean of a multiple of `base ** exponent`.

        `fourth` is that function's fourth derivative at 1, and `at_kink` is the multiple.
        """
        peak = _raised(high if exponent > 0 else low, exponent)
        bound = abs(fourth) * ((high - low) / low) ** 4 * peak
        if k > 1:
            # A bin that holds the cutoff has no fourth derivative. This bound is fitted to the
            # largest error of the two-point rule on max(x - a, 0) ** exponent, over all a.
            factor = max(at_kink * 700 * math.exp(-2 * exponent), abs(fourth))
            kink = factor * _raised(jnp.maximum(high, high - low), exponent)
            bound = jnp.where(high > 0, jnp.where(low > 0, jnp.minimum(bound, kink), kink), 0)
        return binned.error(jnp.exp(binned.log_mass) * bound)

    in_divergence = error(order, m**3 * (order - 2) * (order - 3), m / k if k > 1 else 0)
    in_mass = error(m, m * (m - 1) * (m - 2) * (m - 3), 1) * abs(m + k * divergence)
    # An error in the mass counts for less: it changes beta, but the risk only to second order.
    accurate = jnp.maximum(in_divergence, in_mass / 10) <= binned.tolerance * divergence
    on_top = found.position.top == small.summary.top
    top = jnp.where(on_top, span.summary.top, binned.origin + found.position.top / scale)
    moved = found._replace(
        position=found.position._replace(t=found.position.t * scale, top=top),
        risk=binned.origin + found.risk / scale,
        beta=found.beta / scale,
    )
    return Root(moved, root.steps, root.found & accurate & jnp.isnan(found.position.pin))


def _raised(base: Array, exponent: float) -> Array:
    """`base ** exponent`, which XLA on CPU would not vectorise."""
    return jnp.exp(exponent * jnp.log(base)) if exponent else jnp.ones_like(base)
