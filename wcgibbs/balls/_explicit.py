"""The base of balls whose worst-case weights can be written down, with no search for a root."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.derivative import no_tangent, push_forward
from wcgibbs._backend.placement import total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import safe_log
from wcgibbs._core.status import Status, first_status
from wcgibbs._solve.regimes import Solution, Span, classify, is_failure, unscaled_risk
from wcgibbs._solve.tangents import branch
from wcgibbs.balls._ball import Ball


class Explicit(Ball):
    """A subclass writes `_weights`. The risk, beta, statuses and derivatives follow from them."""

    def _weights(self, atoms: Atoms, radius: Array) -> Array:
        """The worst case's weights, which add up to 1; NaN if the ball is empty.

        The atoms have finite losses and normalised log-weights. JAX differentiates this method.
        """
        raise NotImplementedError

    def _solve(self, atoms: Atoms, span: Span, radius: Array) -> Solution:
        """Evaluates the weights and their derivative in the radius, to get the risk and beta."""
        summary, status = span.summary, classify(span, radius)
        scale, origin = summary.inverse_scale, summary.origin
        atoms = atoms.standard(scale)
        weights, rates = jax.jvp(
            lambda radius: self._weights(atoms, radius), (radius,), (jnp.ones_like(radius),)
        )
        risk, beta = (total(x * (atoms.losses - origin), atoms.axis_name) for x in (weights, rates))
        off_top = total(jnp.where(atoms.losses < summary.top, weights, 0), atoms.axis_name)
        moved = total(abs(weights - jnp.exp(atoms.log_masses())), atoms.axis_name)
        status = first_status(
            (is_failure(status), status),
            (jnp.isnan(risk), Status.INFEASIBLE),
            (status == Status.SATURATED, status),
            ((status == Status.REFERENCE) & (moved < jnp.finfo(moved.dtype).eps ** 0.5), status),
            (jnp.isnan(span.limit) & (off_top == 0) & ~(beta > 0), Status.SATURATED),
        )
        saturated = status == Status.SATURATED
        risk = jnp.where(saturated, summary.top, origin + risk)
        zero = jnp.zeros_like(risk)
        return Solution(
            risk=unscaled_risk(span, radius, status, risk),
            beta=jnp.where(is_failure(status), jnp.nan, jnp.where(saturated, 0, beta / scale)),
            spent=jnp.where(saturated, span.limit, radius),
            log_mass=summary.log_mass + zero,
            status=status,
            steps=jnp.zeros_like(status),
            point=(scale + zero, origin + zero),
        )

    def _least_radius(self, atoms: Atoms, span: Span, risk: Array) -> Array:
        # The ball of radius 0 may hold more than the reference.
        lowest = self._solve(atoms, span, span.least).risk * span.summary.inverse_scale
        return super()._least_radius(
            atoms, span._replace(lowest=jnp.fmax(lowest, span.lowest)), risk
        )

    def _weights_of(self, atoms: Atoms, radius: Array, solution: Solution) -> Array:
        """`_weights`, but the top atoms' shares at saturation, where its derivative may be inf."""

        def on_top(_: Explicit, atoms: Atoms, __: Array) -> Array:
            return jnp.exp(atoms.given(atoms.on_top())[0])

        saturated, scaled = solution.status == Status.SATURATED, atoms.standard(solution.point[0])
        return branch(saturated, on_top, type(self)._weights, self, scaled, radius)

    def _log_weights(self, atoms: Atoms, radius: Array, solution: Solution) -> Array:
        return safe_log(self._weights_of(atoms, radius, solution))

    def _tangents(self, atoms: Atoms, radius: Array, solution: Solution, d_inputs: Any) -> Solution:
        scale, origin = solution.point

        def risk(ball: Explicit, atoms: Atoms, radius: Array) -> Array:
            weights = ball._weights_of(atoms, radius, solution)
            return total(weights * atoms.deviations(scale, origin), atoms.axis_name) / scale

        def spent(ball: Explicit, atoms: Atoms, radius: Array) -> Array:
            saturated = solution.status == Status.SATURATED
            return jnp.where(saturated, ball._reference_or_top(atoms, saturated)[1], radius)

        d_risk, d_beta, d_spent = (
            push_forward(function, (self, atoms, radius), d_inputs)
            for function in (risk, jax.jacfwd(risk, 2), spent)
        )
        return no_tangent(solution)._replace(risk=d_risk, beta=d_beta, spent=d_spent)
