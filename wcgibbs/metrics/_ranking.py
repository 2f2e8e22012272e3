"""The area under the ROC curve. Its risk is the share of pairs that the scores rank wrongly."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wcgibbs._backend.derivative import push_forward, with_derivative
from wcgibbs._core.segments import segment_sum
from wcgibbs._inputs.arrays import HostOrDevice, on_host
from wcgibbs._worst_case.driver import solve_for_risk
from wcgibbs.balls import Ball, WithinGroups
from wcgibbs.metrics import _search
from wcgibbs.metrics._metric import Linearised, Metric, mean_of, numpy_for


class Ranking(Metric):
    """A positive and a negative row are ranked wrongly if the negative has the higher score."""

    positive: HostOrDevice  # 1 or 0.
    ranks: HostOrDevice  # From `ranks_of`.

    def _linearise(self, shares: HostOrDevice) -> Linearised:
        xp = numpy_for(shares)
        positives = shares * xp.where(shares == 0, 0, self.positive)
        masses = positives.sum(), (shares - positives).sum()
        up, down = (self._by_rank(x) for x in (positives, shares - positives))
        # A row's placement is the share of the other class that it is ranked wrongly against.
        above = (xp.cumsum(down[::-1])[::-1] - down / 2)[self.ranks] / masses[1]
        below = (xp.cumsum(up) - up / 2)[self.ranks] / masses[0]
        risk = xp.minimum(mean_of(above, positives) / masses[0], 1)
        of_positives, of_negatives = (above - risk) / masses[0], (below - risk) / masses[1]
        return risk, self.positive * of_positives + (1 - self.positive) * of_negatives

    def _by_rank(self, masses: HostOrDevice) -> HostOrDevice:
        if on_host(masses):
            return np.bincount(self.ranks, masses)
        return segment_sum(masses, self.ranks, self._size)

    def _ball(self, ball: Ball) -> Ball:
        if not ball._is_tilt or ball._per_row:
            raise ValueError(
                f"ball must be KL for AUC, whose worst case keeps each class's share of the rows; "
                f"got {ball._name}"
            )
        # Otherwise the worst case would drain one class to a single badly ranked row.
        return WithinGroups((self.positive == 1).astype(np.int32), 2)

    def _worst_risk(self, ball: Ball, log_weights: HostOrDevice, gamma: HostOrDevice) -> Array:
        return _worst_ranking((self, ball, log_weights, gamma))

    def _ceiling(self, live: HostOrDevice) -> HostOrDevice:
        return numpy_for(live).ones(())

    @property
    def _undefined(self) -> str:
        return "all the rows have one class"

    def _counted(self, weights: np.ndarray) -> np.ndarray:
        """The weights of the lighter class."""
        return min(weights * self.positive, weights * (1 - self.positive), key=np.sum)

    def _take(self, rows: np.ndarray) -> Self:
        taken = super()._take(rows)
        return dataclasses.replace(taken, ranks=ranks_of(taken.ranks))

    def _kinds(self) -> np.ndarray:
        """Rows of one class are alike if no row of the other class is ranked between them."""
        positive = self.positive == 1
        up, down = (self._by_rank(x) for x in (self.positive, 1 - self.positive))
        places = [(2 * np.cumsum(x) - x)[self.ranks] for x in (down, up)]
        return np.unique(2 * np.where(positive, *places) + positive, return_inverse=True)[1]


def ranks_of(scores: HostOrDevice) -> HostOrDevice:
    """Integers below the number of scores, in the same order and with the same ties."""
    if on_host(scores):
        return np.unique(scores, return_inverse=True)[1]
    return jnp.searchsorted(jnp.sort(scores), scores)


@jax.jit
def _worst_ranking(problem: _search.Problem) -> Array:
    problem = _search.in_one_dtype(problem)
    return with_derivative(_ranking_rule, _search.search(*problem), problem)[0]


def _ranking_rule(found: tuple[Array, Array], problem: _search.Problem, tangents: Any) -> Any:
    """By the envelope theorem, the risk moves as the worst mean of the final influences does.

    How the shares move is not known. Their tangent is NaN, so second derivatives are too.
    """
    influence = problem[0]._linearise(found[1])[1]

    def worst_mean(ball: Ball, log_weights: Array, gamma: Array) -> Array:
        return solve_for_risk(ball, _search.atoms_of(ball, influence, log_weights), gamma)

    tangent = push_forward(worst_mean, problem[1:], tangents[1:])
    return tangent, tangent * jnp.full_like(found[1], jnp.nan)
