"""The derivatives of the KL ball's solution, which come from its constraint, not from the loop.

Write p for the normalised reference, l for the loss, t for 1 / beta, q for the tilt, V for the mean
of l under q, Z for `E_p[exp(t l)]`, and `u = t (l - V)`. When the losses move by dl and the
log-weights by dw, at a fixed t:

    d log Z = E_q[t dl] + sum (q - p) dw                        (`held_log_partition`)
    d KL    = E_q[u t dl] + E_q[u dw] - sum (q - p) dw          (`held_kl`)

A change of t alone gives `d KL = E_q[u^2] d log t` (`spread`). The KL must follow the radius, so
`d log t = (d radius - held_kl) / spread`. V is the minimum over t of `(radius + log Z) / t`, so the
change of t drops out of it: `dV = E_q[dl] + beta (sum (q - p) dw + d radius)`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.derivative import no_tangent
from wcgibbs._backend.placement import total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.floats import bounded
from wcgibbs._core.status import Status
from wcgibbs._solve.regimes import Solution
from wcgibbs._solve.tangents import times
from wcgibbs.balls._kl.root import Tilt


class ScaledTilt(NamedTuple):
    """A tilt of `losses * inverse_scale`. The scale and the tilt's centre are constants."""

    tilt: Tilt
    inverse_scale: Array


def _deviations(atoms: Atoms, solution: Solution) -> Array:
    return atoms.deviations(solution.point.inverse_scale, solution.point.tilt.centre)


def log_density(atoms: Atoms, solution: Solution) -> Array:
    """`log(q / p)` for each atom."""
    tilt = solution.point.tilt
    x = _deviations(atoms, solution)
    saturated = solution.status == Status.SATURATED
    exponent = bounded(jnp.where(saturated, 0, tilt.t) * x)
    return jnp.where(saturated & (x != 0), -jnp.inf, exponent - tilt.log_partition)


def tangents(
    atoms: Atoms,
    solution: Solution,
    d_losses: Array | None,
    d_log_weights: Array | None,
    d_gamma: Array | None,
) -> Solution:
    """The tangents of every field, from the formulas at the top of this file. None is zero."""
    tilt, inverse_scale = solution.point
    at_reference = solution.status == Status.REFERENCE
    saturated = solution.status == Status.SATURATED
    interior = ~(at_reference | saturated)  # Failures count as interior, to get NaN derivatives.

    def sum_of(values: Array) -> Array:
        return total(values, atoms.axis_name)

    log_reference = atoms.log_masses() - solution.log_mass
    log_ratio = log_density(atoms, solution)
    worst = atoms.only_live(jnp.exp(log_reference + log_ratio))
    t = jnp.where(interior, tilt.t, 1)
    beta = jnp.where(interior, (1 / t) * (1 / inverse_scale), 0)
    centred = atoms.only_live(_deviations(atoms, solution) - tilt.offset)
    exponent = bounded(t * centred)
    spread = sum_of(worst * exponent * exponent)  # The tilted variance over beta squared.
    flat = ~interior | (spread == 0)
    per_spread = jnp.where(flat, 0, 1 / jnp.where(flat, 1, spread))

    zero = jnp.zeros_like(solution.risk)
    d_risk = d_offset = d_kl = d_log_mass = held_log_partition = held_kl = d_radius = zero
    if d_losses is not None:
        d_losses = atoms.only_live(d_losses)
        d_risk = sum_of(worst * d_losses)
        d_offset = d_risk * inverse_scale
        held_log_partition = jnp.where(interior, t, 0) * d_offset
        held_kl = t * inverse_scale * sum_of(worst * exponent * d_losses)
    if d_log_weights is not None:
        d_log_weights = atoms.only_live(d_log_weights)
        reference = atoms.only_live(jnp.exp(log_reference))
        near = abs(log_ratio) < 1
        moved = jnp.where(
            near, reference * jnp.expm1(jnp.where(near, log_ratio, 0)), worst - reference
        )
        d_log_mass = sum_of(reference * d_log_weights)
        d_moved = sum_of(atoms.only_live(moved) * d_log_weights)
        # At a radius of 0, beta * moved tends to reference * centred.
        covariance = sum_of(worst * centred * d_log_weights)
        limit = jnp.where(at_reference, covariance, 0)
        d_risk += beta * d_moved + limit / inverse_scale
        d_offset += jnp.where(interior, 1 / t, 0) * d_moved + limit
        held_log_partition += d_moved
        held_kl += t * covariance - d_moved
        d_kl = jnp.where(saturated, -d_moved, 0)
        d_radius = d_log_mass if atoms.absolute else zero
    if d_gamma is not None:
        d_radius += d_gamma

    d_t = -t * per_spread * held_kl
    if d_radius is not zero:
        steep = at_reference & (spread > 0)
        d_risk += times(d_radius, beta, steep)
        d_offset += times(d_radius, beta * inverse_scale, steep)
        d_t += times(d_radius, t * per_spread, steep)
        d_kl += jnp.where(saturated, 0, d_radius)
    d_log_partition = held_log_partition + jnp.where(interior, d_t, 0) * tilt.offset
    d_beta = -beta * (jnp.where(interior, d_t, 0) / t)
    constant = no_tangent(solution)
    d_tilt = constant.point.tilt._replace(
        t=d_t, offset=d_offset, log_partition=d_log_partition, kl=d_kl
    )
    d_point = constant.point._replace(tilt=d_tilt)
    return constant._replace(
        risk=d_risk, beta=d_beta, spent=d_kl, log_mass=d_log_mass, point=d_point
    )
