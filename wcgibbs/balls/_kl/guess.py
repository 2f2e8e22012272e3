"""First guesses of the inverse temperature. A poor one costs passes, never accuracy."""

import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.lanes import only_in_lanes
from wcgibbs._backend.map_reduce import map_reduce
from wcgibbs._backend.reductions import SUM
from wcgibbs._backend.tuning import LONG_LANE
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.exponential import variance_and_third
from wcgibbs._solve.summary import Summary


def _inverse_kl_density(log_y: Array) -> Array:
    """The positive `x` with `x exp(x) - expm1(x) = y`, to a few per cent."""
    linear = log_y - jnp.log(3 + 0.6 * jnp.maximum(log_y, 0))
    root = 0.5 * (log_y + jnp.log(2.0))
    return jnp.logaddexp(0, jnp.logaddexp(root, linear))


def guess_for_radius(atoms: Atoms, summary: Summary, radius: Array) -> Array:
    """The inverse temperature if the loss were Poisson, with the same variance and skew.

    It is capped by the value at which the top atoms alone would spend the radius.
    """
    gaussian = jnp.sqrt(2 * radius / summary.variance)
    skew = gaussian * summary.third / summary.variance
    poisson = _inverse_kl_density(2 * jnp.log(skew) - jnp.log(2.0)) / skew
    bulk = gaussian * jnp.where(skew > 1e-3, poisson, 1 - jnp.maximum(skew, -3) / 3)
    # The top atoms' exponent is measured from the tilted mean, which lies `radius` higher.
    tail = _inverse_kl_density(jnp.log(radius) + summary.top_surprisal) + radius
    t = jnp.fmin(bulk, tail / (summary.top - summary.mean))
    if atoms.axis_name is not None or atoms.losses.size < LONG_LANE:
        return t
    # Lanes that are solved together all wait for the worst guess, so a cheap correction pays.
    return only_in_lanes(_refine, t, atoms, summary, radius)


def guess_for_risk(summary: Summary, risk: Array) -> Array:
    """As `guess_for_radius`, for the tilt whose mean is `risk`."""
    rise, height = risk - summary.mean, summary.top - summary.mean
    gaussian = rise / summary.variance
    skew = gaussian * summary.third / summary.variance
    bulk = gaussian * jnp.where(skew > 1e-3, jnp.log1p(skew) / skew, 1)
    tail = jnp.logaddexp(0, jnp.log(rise / (summary.top - risk)) + summary.top_surprisal)
    return jnp.fmin(bulk, tail / height)


def _refine(t: Array, atoms: Atoms, summary: Summary, radius: Array) -> Array:
    """Improves t by one step of Halley's method, after which one pass usually ends the search."""

    def terms(atoms: Atoms) -> list[Array]:
        u = t * atoms.deviations(summary.inverse_scale, summary.mean)
        masses = atoms.masses(summary.log_unit)
        tilted = masses * jnp.exp(u)
        return [masses, tilted, tilted * u, tilted * u * u, tilted * u * u * u]

    mass, tilted, *sums = map_reduce(terms, atoms, [SUM] * 5, atoms.axis_name)
    m1, m2, m3 = (value * (1 / tilted) for value in sums)
    kl, (k2, k3) = m1 - jnp.log(tilted / mass), variance_and_third(m1, m2, m3)
    newton = jnp.log(radius / kl) * kl / k2
    bend = 2 + k3 / k2 - k2 / kl
    step = newton / (1 + newton * bend / 2)
    # At a small radius this KL is lost in rounding, and the guess is good as it is.
    return jnp.where((radius > 0.01) & (abs(step) < 0.5), t * jnp.exp(step), t)
