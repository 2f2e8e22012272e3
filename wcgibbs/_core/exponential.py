"""The exponential tilt at a given temperature, and its normaliser."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import largest, total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.floats import exponent_of, power_of_two
from wcgibbs._core.logspace import finite_or_zero, log_normalize, safe_log
from wcgibbs._core.status import nan_unless

_MILD = 40.0  # The largest exponent that is summed as an expm1.


class InverseBeta(NamedTuple):
    """The inverse temperature `t * unit`, where `unit` is a power of two.

    The split keeps the square of a tiny beta, which its derivative needs, from underflowing.
    """

    t: Array
    unit: Array

    @property
    def sign(self) -> Array:
        return jnp.where(self.t < 0, -1, 1).astype(self.t.dtype)


def invert(beta: Array) -> InverseBeta:
    """`1 / beta`, where a beta of 0, of either sign, tilts toward the largest loss."""
    regular = jnp.isfinite(beta) & (beta != 0)
    unit = power_of_two(
        -exponent_of(abs(jnp.where(regular, lax.stop_gradient(beta), 1))), beta.dtype
    )
    t = 1 / (jnp.where(jnp.isinf(beta) | (beta == 0), 1, beta) * unit)
    return InverseBeta(jnp.where(beta == 0, jnp.inf, jnp.where(jnp.isinf(beta), 0, t)), unit)


def _favoured(atoms: Atoms, inverse: InverseBeta) -> Array:
    """The loss that the tilt favours most."""
    signed = atoms.only_live(inverse.sign * atoms.losses, -jnp.inf)
    return inverse.sign * largest(signed, atoms.axis_name)


def _exponent(atoms: Atoms, inverse: InverseBeta, anchor: Array) -> Array:
    """`(losses - anchor) / beta`. An infinite loss that the tilt shuns gives -inf."""
    frozen = jnp.isinf(inverse.t)
    shunned = inverse.sign * atoms.losses == -jnp.inf
    bound = float(jnp.finfo(anchor.dtype).max) ** 0.75
    difference = atoms.only_live(jnp.where(shunned, 0, atoms.losses - anchor))
    scaled = jnp.where(
        inverse.unit == 1, difference, jnp.clip(difference * inverse.unit, -bound, bound)
    )
    excluded = shunned | (frozen & (inverse.sign * difference < 0))
    return jnp.where(excluded, -jnp.inf, jnp.where(frozen, 0, inverse.t) * scaled)


def _likeliest(atoms: Atoms, inverse: InverseBeta, favoured: Array) -> Array:
    """The loss of the tilt's heaviest atom, from which the exponents that matter are small.

    The favoured loss would not do: its atom may be so light that the tilt leaves it no mass.
    """
    if not atoms.weighted:
        return favoured
    tilted = lax.stop_gradient(atoms.log_masses() + _exponent(atoms, inverse, favoured))
    heaviest = (tilted == largest(tilted, atoms.axis_name)) & jnp.isfinite(tilted)
    signed = largest(jnp.where(heaviest, inverse.sign * atoms.losses, -jnp.inf), atoms.axis_name)
    return jnp.where(jnp.isfinite(signed + favoured), inverse.sign * signed, favoured)


def log_tilt(atoms: Atoms, inverse: InverseBeta) -> Array:
    """The normalised log-weights of the tilt; all NaN if there is no such measure."""
    anchor = _likeliest(atoms, inverse, _favoured(atoms, inverse))
    log_masses = atoms.log_masses() - finite_or_zero(largest(atoms.log_masses(), None))
    tilted = log_masses + _exponent(atoms, inverse, anchor)
    exists = (tilted < jnp.inf).all() & (tilted > -jnp.inf).any()
    return nan_unless(exists, log_normalize(tilted))


def cumulant(atoms: Atoms, inverse: InverseBeta) -> tuple[Array, Array]:
    """`(anchor, excess)` with `log E exp(loss / beta) = anchor / beta + excess`.

    The expectation is under the normalised atoms. At a beta of inf the anchor is the mean, at 0
    the largest loss, and only there does it carry a derivative.
    """
    axis_name = atoms.axis_name
    log_masses = atoms.log_masses() - largest(atoms.log_masses(), axis_name)
    mass = total(jnp.exp(log_masses), axis_name)
    weights = jnp.exp(log_masses) / mass
    losses = atoms.only_live(atoms.losses)
    mean = total(weights * finite_or_zero(losses), axis_name)
    flaw = total(lax.stop_gradient(jnp.where(jnp.isfinite(losses), 0, losses)), axis_name)
    favoured = _favoured(atoms, inverse)

    # The usual log-sum-exp, whose error is beta times a rounding error.
    likeliest = _likeliest(atoms, inverse, favoured)
    log_tilted = log_masses + _exponent(atoms, inverse, likeliest)
    peak = finite_or_zero(largest(log_tilted, axis_name))
    tilted = jnp.exp(log_tilted - peak)
    tilted_mass = total(tilted, axis_name)
    rough = peak + safe_log(tilted_mass / mass)

    # About a point near the result, a sum of expm1 is small and keeps its digits at any large
    # beta. Where beta exceeds the losses' range the mean is such a point, and `rough` is not.
    top, bottom = atoms.extremes()
    gentle = abs(inverse.t) * ((top - bottom) * inverse.unit) < 1
    near = lax.stop_gradient(jnp.where(gentle, mean, likeliest + rough / inverse.t / inverse.unit))
    mild = (inverse.t * ((favoured - near) * inverse.unit) < _MILD) & (flaw == 0)
    anchor = jnp.where(mild, near, likeliest)
    exponent = jnp.where(mild, _exponent(atoms, inverse, anchor), 0)
    excess = jnp.where(mild, jnp.log1p(total(weights * jnp.expm1(exponent), axis_name)), rough)

    on_top = total(tilted * finite_or_zero(losses - anchor), axis_name) / tilted_mass
    anchor = jnp.where(jnp.isinf(inverse.t), anchor + on_top, anchor)
    anchor = jnp.where(inverse.t == 0, mean + flaw, anchor)
    unbounded = jnp.isinf(favoured) & (
        largest(jnp.isnan(losses).astype(mass.dtype), axis_name) == 0
    )
    return anchor, jnp.where(unbounded & (mass > 0) & ~jnp.isnan(inverse.t), 0, excess)


def variance_and_third(m1: Array, m2: Array, m3: Array) -> tuple[Array, Array]:
    """The second and third central moments. They lose digits unless `m1` is small."""
    return jnp.maximum(m2 - m1 * m1, 0), m3 - m1 * (3 * m2 - 2 * m1 * m1)
