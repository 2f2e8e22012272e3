"""The exponential tilt at a given temperature, and the cumulants of a loss."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import largest, total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.floats import exponent_of, power_of_two
from wcgibbs._core.logspace import finite_or_zero, log_normalize, safe_log
from wcgibbs._core.status import nan_unless

_MAX_EXPM1 = 40.0  # The largest exponent that is summed as an expm1.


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


def _extreme_loss(atoms: Atoms, inverse: InverseBeta) -> Array:
    """The live loss that the tilt moves toward: the largest, or the smallest if beta < 0."""
    signed = atoms.only_live(inverse.sign * atoms.losses, -jnp.inf)
    return inverse.sign * largest(signed, atoms.axis_name)


def _exponent(atoms: Atoms, inverse: InverseBeta, anchor: Array) -> Array:
    """`(losses - anchor) / beta`, or -inf for an infinite loss that the tilt moves away from."""
    zero_beta = jnp.isinf(inverse.t)
    repelled = inverse.sign * atoms.losses == -jnp.inf
    bound = float(jnp.finfo(anchor.dtype).max) ** 0.75
    difference = atoms.only_live(jnp.where(repelled, 0, atoms.losses - anchor))
    scaled = jnp.where(
        inverse.unit == 1, difference, jnp.clip(difference * inverse.unit, -bound, bound)
    )
    excluded = repelled | (zero_beta & (inverse.sign * difference < 0))
    return jnp.where(excluded, -jnp.inf, jnp.where(zero_beta, 0, inverse.t) * scaled)


def _modal_loss(atoms: Atoms, inverse: InverseBeta, extreme: Array) -> Array:
    """The loss of the tilt's heaviest atom. Measured from it, the exponents that matter are small.

    The extreme loss would not do, since its atom may be so light that the tilt leaves it no mass.
    """
    if not atoms.weighted:
        return extreme
    tilted = lax.stop_gradient(atoms.log_masses() + _exponent(atoms, inverse, extreme))
    heaviest = (tilted == largest(tilted, atoms.axis_name)) & jnp.isfinite(tilted)
    signed = largest(jnp.where(heaviest, inverse.sign * atoms.losses, -jnp.inf), atoms.axis_name)
    return jnp.where(jnp.isfinite(signed + extreme), inverse.sign * signed, extreme)


def log_tilt(atoms: Atoms, inverse: InverseBeta) -> Array:
    """The normalised log-weights of the tilt; all NaN if there is no such measure."""
    anchor = _modal_loss(atoms, inverse, _extreme_loss(atoms, inverse))
    log_masses = atoms.log_masses() - finite_or_zero(largest(atoms.log_masses(), None))
    tilted = log_masses + _exponent(atoms, inverse, anchor)
    exists = (tilted < jnp.inf).all() & (tilted > -jnp.inf).any()
    return nan_unless(exists, log_normalize(tilted))


def cumulant(atoms: Atoms, inverse: InverseBeta) -> tuple[Array, Array]:
    """Returns `(anchor, excess)` such that `log E exp(loss / beta) = anchor / beta + excess`.

    The expectation is under the normalised masses. The anchor is the mean if beta is inf, and the
    largest loss if beta is 0. Only in those two cases does it carry a derivative.
    """
    axis_name = atoms.axis_name
    log_masses = atoms.log_masses() - largest(atoms.log_masses(), axis_name)
    mass = total(jnp.exp(log_masses), axis_name)
    weights = jnp.exp(log_masses) / mass
    losses = atoms.only_live(atoms.losses)
    mean = total(weights * finite_or_zero(losses), axis_name)
    nonfinite = total(lax.stop_gradient(jnp.where(jnp.isfinite(losses), 0, losses)), axis_name)
    extreme = _extreme_loss(atoms, inverse)

    # First the usual log-sum-exp. Once multiplied by beta, its rounding error grows with beta.
    modal = _modal_loss(atoms, inverse, extreme)
    log_tilted = log_masses + _exponent(atoms, inverse, modal)
    peak = finite_or_zero(largest(log_tilted, axis_name))
    tilted = jnp.exp(log_tilted - peak)
    tilted_mass = total(tilted, axis_name)
    plain = peak + safe_log(tilted_mass / mass)

    # Then a sum of expm1, centred near the result, which is small and so keeps its digits however
    # large beta is. The first estimate gives the centre, except where beta exceeds the range of the
    # losses: there it is too inexact, and the mean is close enough.
    top, bottom = atoms.extremes()
    big_beta = abs(inverse.t) * ((top - bottom) * inverse.unit) < 1
    near = lax.stop_gradient(jnp.where(big_beta, mean, modal + plain / inverse.t / inverse.unit))
    by_expm1 = (inverse.t * ((extreme - near) * inverse.unit) < _MAX_EXPM1) & (nonfinite == 0)
    anchor = jnp.where(by_expm1, near, modal)
    exponent = jnp.where(by_expm1, _exponent(atoms, inverse, anchor), 0)
    excess = jnp.where(by_expm1, jnp.log1p(total(weights * jnp.expm1(exponent), axis_name)), plain)

    on_top = total(tilted * finite_or_zero(losses - anchor), axis_name) / tilted_mass
    anchor = jnp.where(jnp.isinf(inverse.t), anchor + on_top, anchor)
    anchor = jnp.where(inverse.t == 0, mean + nonfinite, anchor)
    unbounded = jnp.isinf(extreme) & (largest(jnp.isnan(losses).astype(mass.dtype), axis_name) == 0)
    return anchor, jnp.where(unbounded & (mass > 0) & ~jnp.isnan(inverse.t), 0, excess)


def variance_and_third(m1: Array, m2: Array, m3: Array) -> tuple[Array, Array]:
    """The second and third central moments from raw ones. They lose digits unless `m1` is small."""
    return jnp.maximum(m2 - m1 * m1, 0), m3 - m1 * (3 * m2 - 2 * m1 * m1)
