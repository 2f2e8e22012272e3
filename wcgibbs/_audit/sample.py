"""One model's losses and weights, in the form in which an audit solves them."""

import functools
from typing import Any

import numpy as np

from wcgibbs._audit.solver import Solved, Solver
from wcgibbs._core.status import Status, is_answer
from wcgibbs._inputs.arrays import HostOrDevice, common_offset, common_scale
from wcgibbs._worst_case.solutions import RiskCurve
from wcgibbs.balls import Ball


class Sample:
    """Rows of positive weight, pooled into one atom for each distinct loss.

    A ball that has an entry for each row tells rows of equal loss apart, so there every row is an
    atom. A *value* is a loss with an offset and a scale taken off, so that neither a large offset
    nor a tiny scale costs any digits. `as_loss` puts them back.

    `unseen` is the loss of a row of weight 0 that the ball can move mass to. It matters only if it
    exceeds every other loss, and it is then one more atom, the last, with no mass and no rows.

    Attributes:
        values: Each atom's value. Pooled atoms are in rising order.
        masses: Each atom's share of the weight.
        shares: Each row's share of the weight.
        atom_of: Each row's atom.
        extremes: The least and the largest value.
        mean: The mean loss.
    """

    def __init__(
        self, losses: np.ndarray, weights: np.ndarray, ball: Ball, unseen: float = -np.inf
    ) -> None:
        self.ball, self.offset = ball, common_offset(losses)
        self.scale = common_scale(losses - self.offset)
        values = (losses - self.offset) / self.scale
        if ball._per_row:
            self.values, self.atom_of = values, np.arange(len(losses))
        else:
            self.values, self.atom_of = np.unique(values, return_inverse=True)
        if unseen > losses.max():
            self.values = np.append(self.values, (unseen - self.offset) / self.scale)
        self.shares = weights / weights.sum()
        self.masses = np.bincount(self.atom_of, weights, len(self.values)) / weights.sum()
        self.extremes = float(self.values.min()), float(self.values.max())
        self.mean = float(self.as_loss(np.clip((self.masses * self.values).sum(), *self.extremes)))
        self.solver = Solver(ball, self.values, self.masses)

    def as_loss(self, values: Any) -> Any:
        return self.offset + self.scale * values

    @property
    def row_values(self) -> np.ndarray:
        return self.values[self.atom_of]

    def worst_case(self, gamma: float) -> Solved:
        """The worst case, in the losses' units. It is NaN if no shift meets the ball's targets."""
        worst = self.solver.worst_case(gamma)
        empty = worst.status == Status.INFEASIBLE and self.ball._per_row
        if not (is_answer(worst.status) or empty):
            raise RuntimeError(
                f"the solver ended with {Status(worst.status).name} at gamma = {gamma:g}, in the "
                f"{self.ball._name} ball: check the ball, or use other gammas"
            )
        return worst._replace(risk=self.as_loss(worst.risk), beta=self.scale * worst.beta)

    def curve(self, gammas: HostOrDevice) -> RiskCurve:
        columns = zip(*(self.worst_case(gamma)[:3] for gamma in gammas), strict=True)
        return RiskCurve(gammas, *map(np.array, columns))  # type: ignore[arg-type]

    def row_weights(self, worst: Solved) -> np.ndarray:
        """Each row's share of a worst case."""
        return self.shares / self.masses[self.atom_of] * worst.masses[self.atom_of]

    def effective_rows(self, worst: Solved) -> float:
        """Kish's effective sample size of the rows, under the weights of a worst case."""
        return float(1 / (worst.masses**2 @ self._squared_shares_by_atom))

    def breaking_gamma(self, limit: float) -> float:
        """The least radius whose risk is `limit` or more."""
        if limit <= self.mean and not self.ball._per_row:  # A per-row ball may be empty at 0.
            return 0.0
        target = (limit - self.offset) / self.scale
        if target > self.extremes[1]:
            return np.inf
        if np.isnan(gamma := self.solver.least_gamma(max(target, self.extremes[0]))):
            raise RuntimeError(f"the solver failed to find the gamma whose risk is {limit:g}")
        return gamma

    def least_feasible_gamma(self) -> float:
        """The least radius at which the ball is not empty. It is not finite if there is none."""
        return self.solver.least_gamma(self.extremes[0])

    @functools.cached_property
    def _squared_shares_by_atom(self) -> np.ndarray:
        """For each atom, the sum of the squares of its rows' shares of that atom."""
        squares = (self.shares / self.masses[self.atom_of]) ** 2
        return np.where(self.masses > 0, np.bincount(self.atom_of, squares, len(self.masses)), 1)
