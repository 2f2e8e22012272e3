"""Runs any ball's solver, and adds what all balls share.

It batches the solve under `vmap`, attaches the derivative rules, and handles a reference whose mass
is not 1. A ball itself only finds the worst case around the normalised atoms, at a given radius.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend import tuning
from wcgibbs._backend.derivative import with_derivative
from wcgibbs._backend.lanes import in_any_lane
from wcgibbs._backend.placement import is_vmap_axis, largest, needs_plain_form, total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.divergence import kl_density
from wcgibbs._core.logspace import finite_or_zero, snap
from wcgibbs._core.status import Status, first_status, is_answer, nan_unless
from wcgibbs._solve.batching import batched
from wcgibbs._solve.regimes import Solution, is_failure, trusted_risk
from wcgibbs._solve.summary import Summary, summarize
from wcgibbs._solve.tangents import by_radius
from wcgibbs.balls import Ball

Problem = tuple[Ball, Atoms, Array]
"""A ball, the atoms at its centre, and its radius."""


# An unseen atom gets this log-weight, relative to the heaviest atom. It then counts as live, but
# its weight underflows to exactly 0 in every sum, in float64 too.
_UNSEEN = -1000.0


def include_unseen(atoms: Atoms, everywhere: bool = False) -> Atoms:
    """Lets the atoms of weight 0 gain mass, unless `atoms.mask` excludes them.

    Only those whose loss exceeds all the others can matter, so the rest are left without mass
    unless `everywhere` is set.
    """
    if not atoms.weighted:
        return atoms
    seen = atoms.with_mask_in_weights()
    log_weights = seen.log_masses()
    unseen = (log_weights == -jnp.inf) & (everywhere | ~(atoms.losses <= seen.extremes()[0]))
    unseen = unseen if atoms.mask is None else unseen & atoms.mask
    lifted = jnp.where(unseen, largest(log_weights, atoms.axis_name) + _UNSEEN, log_weights)
    return dataclasses.replace(seen, log_weights=lifted, weights=None)


def solve(ball: Ball, atoms: Atoms, gamma: Array) -> Solution:
    """The worst case at a scalar `gamma` or a vector of them, with every field differentiable."""
    solution, problem = _solved(ball, atoms, gamma)
    may_loop = not is_vmap_axis(atoms.axis_name)
    found = with_derivative(_solution_rule, solution, problem, may_loop=may_loop)
    # Across a sweep, the risk alone has a faster rule.
    return found._replace(risk=_risk_of(solution, problem)) if gamma.ndim else found


def solve_for_risk(ball: Ball, atoms: Atoms, gamma: Array) -> Array:
    """The worst-case risk alone, or NaN if it cannot be trusted."""
    solution, problem = _solved(ball, atoms, gamma)
    return trusted_risk(_risk_of(solution, problem), solution.status)


def _risk_of(solution: Solution, problem: Problem) -> Array:
    may_loop, shared = not is_vmap_axis(problem[1].axis_name), len(jax.tree.leaves(problem[:2]))
    inputs = problem, solution
    return with_derivative(_risk_rule, solution.risk, inputs, may_loop=may_loop, shared=shared)


def log_weights_of(ball: Ball, atoms: Atoms, gamma: Array, solution: Solution) -> Array:
    """The worst case's log-weights, up to a constant; all NaN for a failure."""
    log_weights = ball._log_weights(*_problem(ball, atoms, gamma)[1:], solution)
    if ball._counts_unseen:
        log_weights = _without_unseen(log_weights)
    return nan_unless(~is_failure(solution.status), log_weights)


def kl_of(ball: Ball, atoms: Atoms, solution: Solution, log_weights: Array) -> Array:
    """The KL of the worst case, whose normalised `log_weights` are given, from the atoms."""
    if ball._any_mass:  # The radius is that KL.
        if atoms.absolute:
            return solution.spent - snap(solution.log_mass, atoms.rounding)
        return solution.spent + _drop_cost(atoms)
    log_shares = _without_unseen(atoms.log_shares()) if ball._counts_unseen else atoms.log_shares()
    kl = kl_density(log_weights, log_shares).sum()
    return jnp.where(jnp.isnan(solution.beta), jnp.nan, kl)


def least_gamma(ball: Ball, atoms: Atoms, risk: Array) -> Array:
    """The least gamma whose worst-case risk is at least `risk`; inf if there is none."""
    risk = risk.astype(atoms.losses.dtype)
    fixed_ball, fixed, target = lax.stop_gradient((ball, atoms.relative(), risk))
    summary = _summarize(fixed_ball, fixed)
    span = fixed_ball._prepare(fixed, summary)
    radius = fixed_ball._least_radius(fixed, span, target * summary.inverse_scale)
    valid = (
        (summary.nonfinite == 0) & ~summary.empty & ~jnp.isnan(target) & jnp.isfinite(span.least)
    )
    problem = ball, (atoms.without_minus_inf() if ball._any_mass else atoms).relative(), risk
    radius = with_derivative(_inverse_rule, jnp.where(valid, radius, jnp.nan), problem)
    if ball._any_mass:
        radius += jnp.where(risk == -jnp.inf, 0, _drop_cost(atoms))
    if not atoms.absolute:
        return radius
    log_mass = snap(atoms.log_mass(), atoms.rounding)
    if not ball._any_mass:
        return nan_unless(log_mass == 0, radius)
    return radius - jnp.where(radius == jnp.inf, 0, log_mass)


def _without_unseen(log_weights: Array) -> Array:
    return jnp.where(log_weights < 0.8 * _UNSEEN, -jnp.inf, log_weights)


def _solved(ball: Ball, atoms: Atoms, gamma: Array) -> tuple[Solution, Problem]:
    """The solution, which has no derivative yet, and the problem to differentiate it in."""
    solution = batched(_sweep, ball, atoms, gamma.astype(atoms.losses.dtype))
    return solution, _problem(ball, atoms, gamma)


def _problem(ball: Ball, atoms: Atoms, gamma: Array) -> Problem:
    """The same problem without the atoms that are dropped for their loss of -inf.

    Only derivatives and weights read it. The solver skips those atoms as it goes, to save a copy.
    """
    gamma = gamma.astype(atoms.losses.dtype)
    if not ball._any_mass:
        return ball, atoms, gamma
    # Dropping those atoms uses up some radius. With absolute masses that is counted already, since
    # the radius is shifted by the log of the mass that is kept.
    return ball, atoms.without_minus_inf(), gamma if atoms.absolute else gamma - _drop_cost(atoms)


def _drop_cost(atoms: Atoms) -> Array:
    """The radius used up by dropping losses of -inf: `Summary.drop_cost`, but differentiable."""
    masses = atoms.masses(finite_or_zero(largest(atoms.log_masses(), atoms.axis_name)))
    is_dropped = atoms.losses == -jnp.inf
    dropped, kept = (
        total(jnp.where(side, masses, 0), atoms.axis_name) for side in (is_dropped, ~is_dropped)
    )
    return jnp.where(dropped > 0, jnp.log1p(dropped / kept), 0)


def _summarize(ball: Ball, atoms: Atoms) -> Summary:
    summary = summarize(atoms, dropping=ball._any_mass)
    return summary._replace(
        nonfinite=jnp.where(ball._has_invalid_entries(atoms), jnp.nan, summary.nonfinite)
    )


def _sweep(ball: Ball, atoms: Atoms, gammas: Array) -> Solution:
    """Solves one lane at an array of radii."""
    if not atoms.absolute or atoms.losses.size < tuning.EQUAL_WEIGHTS:
        return _solve_lane(ball, atoms, gammas)

    # A long `Measure` often has equal weights, and then the passes need not read them.
    def unweighted() -> Solution:
        solution = _solve_lane(ball, Atoms(atoms.losses), gammas)
        return solution._replace(log_mass=solution.log_mass + atoms.log_masses().max())

    uneven = in_any_lane(~_is_even_ends_first(atoms))
    return lax.cond(uneven, lambda: _solve_lane(ball, atoms, gammas), unweighted)


def _solve_lane(ball: Ball, atoms: Atoms, gammas: Array) -> Solution:
    """Converts `gammas` to radii, takes off the cost of dropping losses of -inf, and solves."""
    summary = _summarize(ball, atoms)
    cost, eps = summary.drop_cost, jnp.finfo(gammas.dtype).eps
    radii = _radii(ball, atoms, summary.log_mass + finite_or_zero(cost), gammas)
    left = snap(radii - cost, 8 * eps * finite_or_zero(cost))
    solution = ball._sweep(atoms, ball._prepare(atoms, summary), left)
    # Every measure in a ball too small to drop the losses of -inf has a risk of -inf.
    stuck = (cost > 0) & (radii >= 0) & ~(left >= 0) & (summary.nonfinite == 0)
    status = first_status(
        (stuck, Status.NONFINITE),
        (is_answer(solution.status) & ~jnp.isfinite(solution.risk), Status.INACCURATE),
        (jnp.asarray(True), solution.status),
    )
    return solution._replace(risk=jnp.where(stuck, -jnp.inf, solution.risk), status=status)


def _is_even_ends_first(atoms: Atoms) -> Array:
    """`is_even_probability` for long arrays: if the two end weights differ, no more are read."""
    if needs_plain_form(atoms):
        return atoms.is_even_probability()
    log_masses = atoms.log_masses().ravel()
    # Without the barrier, XLA can spend most of a minute constant-folding the branch.
    agree = lax.optimization_barrier(log_masses[0] == log_masses[-1])
    return lax.cond(in_any_lane(agree), atoms.is_even_probability, lambda: agree)


def _radii(ball: Ball, atoms: Atoms, log_mass: Array, gammas: Array) -> Array:
    """The radii around the normalised atoms that `gammas` amount to."""
    if not atoms.absolute:
        return gammas
    log_mass = snap(log_mass, atoms.rounding)
    if not ball._any_mass:
        return jnp.where(log_mass == 0, gammas, -1)  # A negative radius gives INFEASIBLE.
    tolerance = jnp.where(log_mass == 0, 0, atoms.rounding * jnp.maximum(1, abs(log_mass) / 8))
    return snap(gammas + log_mass, tolerance)


def _at_each_radius(
    method: Callable[..., Any], problem: Any, solution: Solution, d_inputs: Any
) -> Any:
    """Applies a ball's derivative rule at each radius. A failed solve gets NaN tangents."""

    def at(radius: Array, solution: Solution, d_radius: Array | None) -> Any:
        found = method(problem[1], radius, solution, (*d_inputs[:2], d_radius))
        valid = ~is_failure(solution.status) & ~jnp.isnan(solution.risk)
        return jax.tree.map(lambda x: nan_unless(valid, x), found)

    return by_radius(at, problem[2], solution, d_inputs[2])


def _solution_rule(solution: Solution, problem: Any, d_inputs: Any) -> Solution:
    return _at_each_radius(problem[0]._tangents, problem, solution, d_inputs)


def _risk_rule(risk: Array, inputs: Any, tangents: Any) -> Array:
    problem, solution = inputs
    solution = with_derivative(_solution_rule, solution, problem)
    (ball, atoms, radii), d_inputs = problem, tangents[0]
    one_by_one = functools.partial(_at_each_radius, ball._risk_tangent, problem, solution, d_inputs)
    if radii.ndim == 0:
        return one_by_one()
    return ball._sweep_tangents(atoms, solution, d_inputs, one_by_one)


def _inverse_rule(radius: Array, problem: Any, d_inputs: Any) -> Array:
    """The tangent of `least_gamma`: the radius moves so as to keep the risk at its target.

    At the least or the saturating radius, it moves as that radius does.
    """
    ball, atoms, _ = problem
    solution = solve(ball, atoms, radius)
    held = ball._tangents(atoms, radius, solution, (*d_inputs[:2], None))
    at_end = (solution.status == Status.REFERENCE) | (solution.status == Status.SATURATED)
    shortfall = -held.risk if d_inputs[2] is None else d_inputs[2] - held.risk
    inside = shortfall / jnp.where(at_end, 1, solution.beta)
    return jnp.where(at_end, jnp.where(radius == jnp.inf, 0, held.spent), inside)
