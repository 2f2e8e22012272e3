"""Checks a worst case whose reference is a quadrature rule, which stands for a continuous law.

The solver is exact on the rule's nodes. That says little about the law if the worst case is
narrower than the space between nodes, or would reach past the last one.
"""

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.lanes import in_any_lane
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import PyTree
from wcgibbs._core.status import Status, is_answer
from wcgibbs._inputs.arrays import is_concrete
from wcgibbs._measures.measure import Measure, is_known_false
from wcgibbs._measures.resolution import MAX_UNRESOLVED, unresolved_share
from wcgibbs._measures.rules import grid_shape, may_be_rule, rule_of
from wcgibbs._solve.regimes import Solution
from wcgibbs._worst_case.driver import log_weights_of, solve
from wcgibbs.balls import Ball


def nodes_to_check(reference: Measure, atoms: Atoms) -> PyTree:
    """The reference's points, or None if they are known not to be a rule."""
    points = reference.points
    if not atoms.weighted or is_known_false(may_be_rule(points)):
        return None
    return None if is_concrete(points) and is_known_false(rule_of(points).recognised) else points


def checked_status(
    nodes: PyTree, ball: Ball, atoms: Atoms, gamma: Array, solution: Solution
) -> Array:
    """The solution's status, but `INACCURATE` at each radius that the nodes do not resolve."""
    if nodes is None:
        return solution.status
    unresolved = is_unresolved(nodes, ball, atoms, gamma, solution)
    return jnp.where(unresolved, jnp.int32(Status.INACCURATE), solution.status)


def is_unresolved(
    nodes: PyTree, ball: Ball, atoms: Atoms, gamma: Array, solution: Solution | None = None
) -> Array:
    """Whether the nodes are too coarse for the worst case, at a scalar `gamma` or a vector.

    The solution is found here if it is not given.
    """
    nodes, ball, atoms, gamma, solution = lax.stop_gradient((nodes, ball, atoms, gamma, solution))
    shape = grid_shape(nodes) or ()

    def at(gamma: Array, solution: Solution | None) -> Array:
        solution = solve(ball, atoms, gamma) if solution is None else solution
        log_weights, status = log_weights_of(ball, atoms, gamma, solution), solution.status
        rule, smooth = rule_of(nodes), ball._is_tilt & (status == Status.CONVERGED)
        share = unresolved_share(log_weights, shape, rule.legendre, smooth, atoms.log_masses())
        # A continuous law saturates only on a plateau of the loss, never on isolated nodes.
        on_points = (status == Status.SATURATED) & (atoms.on_top().sum() <= 2 ** len(shape))
        shifted = is_answer(status) & (status != Status.REFERENCE)
        return rule.recognised & shifted & (on_points | (share > MAX_UNRESOLVED))

    def check() -> Array:
        return lax.map(lambda x: at(*x), (gamma, solution)) if gamma.ndim else at(gamma, solution)

    possible = jnp.asarray(may_be_rule(nodes))
    # Both branches must vary over the same axes of a `shard_map`.
    skipped = jnp.zeros_like(gamma if solution is None else solution.status, bool) & possible
    return lax.cond(in_any_lane(possible), check, lambda: skipped)
