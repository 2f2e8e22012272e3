"""Balls of transport plans, in which each row's mass may move to some *candidate* points.

The atoms are (row, candidate) pairs, with the candidates along the last axis.
"""

from jax import Array

from wcgibbs._core.atoms import Atoms
from wcgibbs.balls._ball import Ball
from wcgibbs.balls._transport.sinkhorn import WithinRows, as_kl_problem
from wcgibbs.balls._transport.wasserstein import Wasserstein


def transport_problem(
    pairs: Atoms, costs: Array, gamma: Array, epsilon: Array | None
) -> tuple[Ball, Atoms, Array]:
    """The ball, atoms and radius that `transport_risk` solves. Each pair has its row's weight."""
    if epsilon is None:
        return Wasserstein(costs), pairs, gamma
    return WithinRows(), *as_kl_problem(pairs, costs, gamma, epsilon)
