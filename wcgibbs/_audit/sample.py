"""One model's losses and weights, in the form in which an audit solves them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from wcgibbs._audit.intervals import TAIL, mean_interval
from wcgibbs._audit.solver import Solved, Solver
from wcgibbs._audit.units import Units
from wcgibbs._core.status import Status, is_answer
from wcgibbs._inputs.arrays import common_offset, common_scale
from wcgibbs._worst_case.solutions import RiskCurve
from wcgibbs.balls import Ball


class Sample:
    """Rows of positive weight, pooled into one atom for each distinct loss.

    A ball that has an entry for each row tells rows of equal loss apart, so there every row is an
    atom. A *value* is a loss with an offset and a scale taken off, so that neither a large offset
    nor a tiny scale costs any digits. `as_loss` puts them back.

    `unseen` is the loss of a row of weight 0 that the ball can move mass to. It matters only if it
    exceeds every other loss, and it is then one more atom, the last, with no mass and no rows.

    With `atom_of`, the caller has chosen the atoms, and the ball's arrays run over those.

    Attributes:
        values: Each atom's value. Pooled atoms are in rising order.
        masses: Each atom's share of the weight.
        shares: Each row's share of the weight.
        atom_of: Each row's atom.
        extremes: The least and the largest value.
        mean: The mean loss.
        range: The least and the largest risk that an interval on some of the rows may reach.
    """

    def __init__(
        self,
        losses: np.ndarray,
        weights: np.ndarray,
        ball: Ball,
        unseen: float = -np.inf,
        atom_of: np.ndarray | None = None,
    ) -> None:
        self.ball, self.offset = ball, common_offset(losses)
        self.scale = common_scale(losses - self.offset)
        values = (losses - self.offset) / self.scale
        if atom_of is not None:
            self.values, self.atom_of = np.empty(atom_of.max() + 1), atom_of
            self.values[atom_of] = values
        elif ball._per_row:
            self.values, self.atom_of = values, np.arange(len(losses))
        else:
            self.values, self.atom_of = np.unique(values, return_inverse=True)
        if unseen > losses.max():
            self.values = np.append(self.values, (unseen - self.offset) / self.scale)
        self.shares = weights / weights.sum()
        self.masses = np.bincount(self.atom_of, weights, len(self.values)) / weights.sum()
        self.extremes = float(self.values.min()), float(self.values.max())
        self.mean = float(self.as_loss(np.clip((self.masses * self.values).sum(), *self.extremes)))
        self.range = self.as_loss(self.extremes[0]), self.as_loss(self.extremes[1])

    @functools.cached_property
    def solver(self) -> Solver:
        return Solver(self.ball, self.values, self.masses)

    def as_loss(self, values: Any) -> Any:
        return self.offset + self.scale * values

    @property
    def row_values(self) -> np.ndarray:
        return self.values[self.atom_of]

    @property
    def row_losses(self) -> np.ndarray:
        return self.as_loss(self.row_values)

    @property
    def searched(self) -> np.ndarray:
        """Flags the rows that can tell a search for slices anything."""
        return np.ones(len(self.shares), bool)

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

    def curve(self, gammas: Iterable[float]) -> RiskCurve:
        return curve_of(self.worst_case, gammas)

    def counted(self, weights: np.ndarray) -> np.ndarray:
        """Each row's weight in the part of the data that the risk rests on."""
        return weights

    def interval(
        self, rows: np.ndarray, weights: np.ndarray, units: Units, tail: float = TAIL
    ) -> np.ndarray:
        """The risk of the rows that a mask picks, under new weights, and its interval's ends."""
        values, weights = self.values[self.atom_of[rows]], weights[rows]
        found = mean_interval(values, weights, units.subset(rows, weights), self.extremes, tail)
        return self.as_loss(np.clip(found, *self.extremes))

    def means_by(self, codes: np.ndarray) -> np.ndarray:
        """The risk within each group of rows."""
        return self.as_loss(self._pooled(codes)[0])

    def curve_by(self, codes: np.ndarray, gammas: Iterable[float]) -> RiskCurve:
        """The curve when only the mix of these groups of rows may shift."""
        found = Sample(*self._pooled(codes), self.ball).curve(gammas)
        risk, beta = self.as_loss(found.risk), self.scale * found.beta
        return dataclasses.replace(found, risk=risk, beta=beta)

    def _pooled(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each group's mean value, and its share of the weight."""
        totals = np.bincount(codes, self.shares)
        return np.bincount(codes, self.shares / totals[codes] * self.row_values), totals

    def row_weights(self, worst: Solved) -> np.ndarray:
        """Each row's share of a worst case."""
        return self.shares / self.masses[self.atom_of] * worst.masses[self.atom_of]

    def effective_rows(self, worst: Solved) -> float:
        """Kish's effective sample size of the rows, under the weights of a worst case."""
        return float(1 / (worst.masses**2 @ self._squared_shares_by_atom))

    def effective_counted(self, worst: Solved) -> float:
        """`effective_rows` among the rows that the risk rests on."""
        return self.effective_rows(worst)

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


def curve_of(worst_case: Callable[[float], Solved], gammas: Iterable[float]) -> RiskCurve:
    columns = zip(*(worst_case(gamma)[:3] for gamma in gammas), strict=True)
    return RiskCurve(gammas, *map(np.array, columns))  # type: ignore[arg-type]
