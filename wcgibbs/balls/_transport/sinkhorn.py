"""The Sinkhorn ball, as a KL ball in which each row keeps its mass.

The ball bounds `mean cost + epsilon * KL(plan, p x uniform)` by gamma. That sum equals
`least + epsilon * KL(plan, p x kernel)`, where each row's kernel is `exp(-cost / epsilon)`,
normalised, and `least` is a constant. So the KL radius is `(gamma - least) / epsilon`.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import total
from wcgibbs._backend.reductions import SUM, Reducer
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import finite_or_zero, log_sum_exp, snap
from wcgibbs._core.pytree import select
from wcgibbs._solve.regimes import Span
from wcgibbs._solve.search import Root
from wcgibbs.balls._groups import (
    Grouped,
    GroupedAtoms,
    GroupTerms,
    Partitioned,
    Position,
)
from wcgibbs.balls._smooth import misses


class WithinRows(Partitioned):
    """Each row's candidates form a group."""

    def _by_group(self, rows: Grouped, terms: GroupTerms, how: Reducer) -> list[Array]:
        values = terms(rows.whole())
        if how is SUM:
            return [each.sum(-1, keepdims=True) for each in values]
        return [lax.stop_gradient(each).max(-1, keepdims=True) for each in values]

    def _look_up(self, table: Array, rows: GroupedAtoms) -> Array:
        return rows.atoms.only_live(table)

    def _find_root(self, atoms: Atoms, span: Span, radius: Array) -> Root:
        """Searches twice if it must: for a coarse inverse temperature, and for a small addition.

        With a small epsilon, a row can change its candidate between two neighbouring floats of t.
        """
        root = super()._find_root(atoms, span, radius)
        t = root.point.position.t
        margin = 32 * jnp.finfo(t.dtype).eps * t
        needed = (root.steps > 0) & root.found & misses(root.point, radius, 2) & ~root.point.last
        finer = self._search(atoms, span, radius, margin, Position(margin, t - margin), needed)
        root = root._replace(point=root.point._replace(position=Position(t, jnp.zeros_like(t))))
        better = needed & finer.found & ~misses(finer.point, radius, 2)
        return select(better, finer._replace(steps=root.steps + finer.steps), root)


def as_kl_problem(pairs: Atoms, costs: Array, gamma: Array, epsilon: Array) -> tuple[Atoms, Array]:
    """The atoms and the radius for `WithinRows`. Each pair comes with its row's log-weight."""
    log_rows = pairs.log_masses().max(-1, keepdims=True)
    costs = pairs.only_live(costs)
    cheapest = finite_or_zero(
        lax.stop_gradient(pairs.only_live(costs, jnp.inf)).min(-1, keepdims=True)
    )
    log_kernel = pairs.only_live((cheapest - costs) / epsilon, -jnp.inf)
    log_norm = finite_or_zero(log_sum_exp(log_kernel))[..., None]
    shares = jnp.exp(Atoms(log_rows, log_rows, None, pairs.axis_name).log_shares())
    entropy = math.log(costs.shape[-1]) - log_norm
    least = total(shares * (cheapest + epsilon * entropy), pairs.axis_name)
    excess = snap(
        gamma - least, 8 * jnp.finfo(least.dtype).eps * lax.stop_gradient(abs(least) + epsilon)
    )
    return dataclasses.replace(
        pairs, log_weights=log_rows + (log_kernel - log_norm)
    ), excess / epsilon
