"""The interface of a ball, and the differentiable solve that is built on it.

A ball sees normalised atoms and a radius. Its methods are private to this package: the functions
at the foot of this file add batching, derivatives and the reference's mass, once for all balls.
"""

from collections.abc import Callable
from typing import Any, ClassVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend import tuning
from wcgibbs._backend.derivative import with_derivative
from wcgibbs._backend.lanes import in_any_lane
from wcgibbs._backend.placement import needs_plain_form
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import snap
from wcgibbs._core.pytree import pytree_dataclass
from wcgibbs._core.status import Status, nan_unless
from wcgibbs._solve.batching import batched
from wcgibbs._solve.inverse import search_radius
from wcgibbs._solve.regimes import Solution, Span, is_failure
from wcgibbs._solve.summary import Summary, summarize
from wcgibbs._solve.sweep import each_radius
from wcgibbs._solve.tangents import branch, by_radius


@dataclass_transform(frozen_default=True, eq_default=False)
class Ball:
    r"""A set $B_\gamma(p)$ of measures around a reference $p$, which grows with a radius $\gamma$.

    Every subclass is a frozen dataclass and a pytree, so a ball passes through `jit`, `vmap` and
    `grad`. To define your own, subclass `FDivergence`.

    Examples:
        >>> import wcgibbs as wg
        >>> isinstance(wg.balls.CVaR(), wg.balls.Ball)
        True
    """

    _any_mass: ClassVar[bool] = False  # Whether the reference may have a mass other than 1.

    def __init_subclass__(cls) -> None:
        pytree_dataclass(cls)

    def _check(self, shape: tuple[int, ...], padded: bool) -> None:
        """Raises if the ball's own arrays do not fit atoms of this shape. Runs before tracing."""

    def _flaw(self, atoms: Atoms) -> Array | bool:
        """Whether the ball's own arrays are unsound on an atom with mass."""
        return False

    def _limit(self, surprise: Array) -> Array:
        """The radius at which the ball reaches top atoms of mass `exp(-surprise)`, if known."""
        return surprise * jnp.nan

    def _prepare(self, atoms: Atoms, summary: Summary) -> Span:
        """All that does not depend on the radius."""
        limit = self._limit(summary.surprise)
        return Span(summary, jnp.zeros_like(limit), limit, summary.mean, summary.top)

    def _reference_or_top(self, atoms: Atoms, saturated: Array) -> tuple[Array, Array]:
        """The log-weights at the usual ends of the span, and their radius; both differentiable."""
        log_weights, surprise = atoms.given(atoms.on_top() | ~saturated)
        return log_weights, branch(saturated, self._limit, jnp.zeros_like, surprise)

    def _solve(self, atoms: Atoms, span: Span, radius: Array) -> Solution:
        """The solution at one radius, in whichever regime holds. It is never differentiated."""
        raise NotImplementedError

    def _log_weights(self, atoms: Atoms, radius: Array, solution: Solution) -> Array:
        """The worst case's log-weights, up to a constant. It is differentiated."""
        raise NotImplementedError

    def _tangents(self, atoms: Atoms, radius: Array, solution: Solution, moves: Any) -> Solution:
        """The solution's tangents, given those of `(ball, atoms, radius)`; None is zero."""
        raise NotImplementedError

    def _risk_tangent(self, atoms: Atoms, radius: Array, solution: Solution, moves: Any) -> Array:
        """The risk's tangent alone. Override it if that takes much less to trace."""
        return self._tangents(atoms, radius, solution, moves).risk

    def _sweep(self, atoms: Atoms, span: Span, radii: Array) -> Solution:
        """The solution at each of an array of radii. Override it to share passes between them."""
        return each_radius(lambda r: self._solve(atoms, span, r), radii, atoms.losses.size)

    def _least_radius(self, atoms: Atoms, span: Span, risk: Array) -> Array:
        """The least radius whose risk is `risk`, in scaled losses; inf if there is none."""
        return search_radius(lambda radius: self._solve(atoms, span, radius), span, risk)


def fitted(ball: Ball, shape: tuple[int, ...], padded: bool) -> Ball:
    ball._check(shape, padded)
    return ball


def takes_any_mass(ball: Ball) -> bool:
    return ball._any_mass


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
