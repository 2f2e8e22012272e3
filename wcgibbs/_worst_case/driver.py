"""Runs any ball's solver, and adds what all balls share.

That is batching under `vmap`, the attachment of derivative rules, and the handling of a reference
whose mass is not 1. A ball itself sees only normalised atoms and a radius.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend import tuning
from wcgibbs._backend.derivative import with_derivative
from wcgibbs._backend.lanes import in_any_lane
from wcgibbs._backend.placement import needs_plain_form
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import snap
from wcgibbs._core.status import Status, nan_unless
from wcgibbs._solve.batching import batched
from wcgibbs._solve.regimes import Solution, is_failure
from wcgibbs._solve.summary import Summary, summarize
from wcgibbs._solve.tangents import by_radius
from wcgibbs.balls import Ball


def solve(ball: Ball, atoms: Atoms, gamma: Array) -> Solution:
    """The worst case at a scalar `gamma` or a vector of them, with every field differentiable."""
    problem = ball, atoms, gamma.astype(atoms.losses.dtype)
    return with_derivative(_solution_rule, batched(_sweep, *problem), problem)


def solve_for_risk(ball: Ball, atoms: Atoms, gamma: Array) -> Array:
    """The worst-case risk alone: NaN if the solver gave up."""
    problem = ball, atoms, gamma.astype(atoms.losses.dtype)
    solution = batched(_sweep, *problem)
    risk = with_derivative(_risk_rule, solution.risk, (problem, solution))
    return nan_unless(solution.status != Status.MAX_STEPS, risk)


def log_weights_of(ball: Ball, atoms: Atoms, gamma: Array, solution: Solution) -> Array:
    """The worst case's log-weights, up to a constant; all NaN for a failure."""
    log_weights = ball._log_weights(atoms, gamma.astype(atoms.losses.dtype), solution)
    return nan_unless(~is_failure(solution.status), log_weights)


def least_gamma(ball: Ball, atoms: Atoms, risk: Array) -> Array:
    """The least gamma whose worst-case risk is at least `risk`; inf if there is none."""
    problem = ball, atoms.relative(), risk.astype(atoms.losses.dtype)
    fixed_ball, fixed, target = lax.stop_gradient(problem)
    summary = _summarize(fixed_ball, fixed)
    span = fixed_ball._prepare(fixed, summary)
    radius = fixed_ball._least_radius(fixed, span, target * summary.inverse_scale)
    valid = (summary.flaw == 0) & ~summary.empty & ~jnp.isnan(target) & jnp.isfinite(span.least)
    radius = with_derivative(_inverse_rule, jnp.where(valid, radius, jnp.nan), problem)
    if not atoms.absolute:
        return radius
    log_mass = snap(atoms.log_mass(), atoms.rounding)
    if not ball._any_mass:
        return nan_unless(log_mass == 0, radius)
    return radius - jnp.where(radius == jnp.inf, 0, log_mass)


def _summarize(ball: Ball, atoms: Atoms) -> Summary:
    summary = summarize(atoms)
    return summary._replace(flaw=jnp.where(ball._flaw(atoms), jnp.nan, summary.flaw))


def _sweep(ball: Ball, atoms: Atoms, gammas: Array) -> Solution:
    """One lane at an array of radii. A `Measure` of equal weights need not have them read."""

    def solve_on(atoms: Atoms) -> Solution:
        summary = _summarize(ball, atoms)
        radii = _radii(ball, atoms, summary.log_mass, gammas)
        return ball._sweep(atoms, ball._prepare(atoms, summary), radii)

    if not atoms.absolute or atoms.losses.size < tuning.EQUAL_WEIGHTS:
        return solve_on(atoms)

    def unweighted() -> Solution:
        solution = solve_on(Atoms(atoms.losses))
        return solution._replace(log_mass=solution.log_mass + atoms.log_masses().max())

    return lax.cond(in_any_lane(~_is_even_ends_first(atoms)), lambda: solve_on(atoms), unweighted)


def _is_even_ends_first(atoms: Atoms) -> Array:
    """`is_even_probability` for long arrays: if the two end weights differ, no more are read."""
    if needs_plain_form(atoms):
        return atoms.is_even_probability()
    log_masses = atoms.log_masses().ravel()
    # Without the barrier XLA would run a branch on constants itself, for most of a minute.
    agree = lax.optimization_barrier(log_masses[0] == log_masses[-1])
    return lax.cond(in_any_lane(agree), atoms.is_even_probability, lambda: agree)


def _radii(ball: Ball, atoms: Atoms, log_mass: Array, gammas: Array) -> Array:
    """The radii around the normalised atoms that `gammas` amount to."""
    if not atoms.absolute:
        return gammas
    log_mass = snap(log_mass, atoms.rounding)
    if not ball._any_mass:
        return jnp.where(log_mass == 0, gammas, -1)  # No ball has a negative radius.
    tolerance = jnp.where(log_mass == 0, 0, atoms.rounding * jnp.maximum(1, abs(log_mass) / 8))
    return snap(gammas + log_mass, tolerance)


def _at_each_radius(
    method: Callable[..., Any], problem: Any, solution: Solution, moves: Any
) -> Any:
    def at(radius: Array, solution: Solution, d_radius: Array | None) -> Any:
        found = method(problem[1], radius, solution, (*moves[:2], d_radius))
        return jax.tree.map(lambda x: nan_unless(~is_failure(solution.status), x), found)

    return by_radius(at, problem[2], solution, moves[2])


def _solution_rule(solution: Solution, problem: Any, moves: Any) -> Solution:
    return _at_each_radius(problem[0]._tangents, problem, solution, moves)


def _risk_rule(risk: Array, inputs: Any, tangents: Any) -> Array:
    problem, solution = inputs
    solution = with_derivative(_solution_rule, solution, problem)
    return _at_each_radius(problem[0]._risk_tangent, problem, solution, tangents[0])


def _inverse_rule(radius: Array, problem: Any, moves: Any) -> Array:
    """Inside the span the radius moves so as to hold the risk; at its ends it moves with them."""
    ball, atoms, _ = problem
    solution = solve(ball, atoms, radius)
    held = ball._tangents(atoms, radius, solution, (*moves[:2], None))
    at_end = (solution.status == Status.REFERENCE) | (solution.status == Status.SATURATED)
    shortfall = -held.risk if moves[2] is None else moves[2] - held.risk
    inside = shortfall / jnp.where(at_end, 1, solution.beta)
    return jnp.where(at_end, jnp.where(radius == jnp.inf, 0, held.spent), inside)
