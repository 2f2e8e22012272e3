"""Losses with weights, and their worst cases."""

import functools
from typing import Any, NamedTuple

import numpy as np

from wcgibbs._audit import programs
from wcgibbs._audit.strata import two_point_rule
from wcgibbs._core.pytree import assemble
from wcgibbs._core.status import Status
from wcgibbs._inputs.arrays import common_offset, common_scale
from wcgibbs._worst_case.solutions import RiskCurve
from wcgibbs.balls import KL, Ball

_CORRECTIONS = 8
_GRIDS, _GRID = 12, 7  # They narrow log(gamma) from a range of 100 to 1e-9.


class Worst(NamedTuple):
    """`risk` is over the sample's offset. `masses` has one entry an atom, and adds up to 1."""

    risk: float
    beta: float
    status: int
    masses: np.ndarray


class Sample:
    """Losses with positive weights, held as sorted atoms of `values` over a common `offset`.

    Rows of equal loss are pooled into one atom, unless the ball tells them apart. Row `i` is in
    atom `atom_of[i]`.
    """

    def __init__(self, losses: np.ndarray, weights: np.ndarray, ball: Ball) -> None:
        self.ball, self.offset = ball, common_offset(losses)
        self.scale = common_scale(losses - self.offset)
        self.shares = weights / weights.sum()
        standard = (losses - self.offset) / self.scale
        if programs.is_by_row(ball):
            self.values, self.atom_of = standard, np.arange(len(losses))
        else:
            self.values, self.atom_of = np.unique(standard, return_inverse=True)
        self.masses = np.bincount(self.atom_of, weights) / weights.sum()
        self.extremes = float(self.values.min()), float(self.values.max())
        mean = np.clip((self.masses * self.values).sum(), *self.extremes)
        self.mean = float(self.as_loss(mean))
        self._compressed = isinstance(ball, KL) and len(self.values) > programs.SMALL

    def as_loss(self, values: Any) -> Any:
        """Undoes the offset and the scale."""
        return self.offset + self.scale * values

    @property
    def row_values(self) -> np.ndarray:
        """Each row's loss over the offset."""
        return self.values[self.atom_of]

    def worst_case(self, gamma: float) -> Worst:
        """It raises on any failure but an empty ball."""
        worst = self._by_few_atoms(gamma) if self._compressed else None
        worst = worst or self._solve(self.values, self.masses, gamma)
        if worst.status != Status.INFEASIBLE:
            assemble(RiskCurve, status=worst.status).check()
        return worst

    def risk(self, gamma: float) -> float:
        return self.as_loss(self.worst_case(gamma).risk)

    def curve(self, gammas: np.ndarray) -> RiskCurve:
        columns = zip(*(self.worst_case(gamma)[:3] for gamma in gammas), strict=True)
        risk, beta, status = map(np.array, columns)
        return RiskCurve(gammas, self.as_loss(risk), self.scale * beta, status)  # type: ignore[arg-type]

    def row_weights(self, worst: Worst) -> np.ndarray:
        """Each row's share of a worst case."""
        return self.shares / self.masses[self.atom_of] * worst.masses[self.atom_of]

    def effective_rows(self, worst: Worst) -> float:
        return float(1 / (worst.masses**2 @ self._concentration))

    def breaking_gamma(self, limit: float) -> float:
        """The least radius whose risk is `limit` or more."""
        target = (limit - self.offset) / self.scale
        if limit <= self.mean and not programs.is_by_row(self.ball):
            return 0.0
        if target > self.values.max():
            return np.inf
        if not isinstance(self.ball, KL):
            target = max(target, self.values.min())
            return programs.solve_for_gamma(self.ball, self.values, self.masses, target)
        return self._read_off_the_curve(target)

    @functools.cached_property
    def _concentration(self) -> np.ndarray:
        """One over the effective rows of each atom."""
        return np.bincount(self.atom_of, (self.shares / self.masses[self.atom_of]) ** 2)

    @functools.cached_property
    def _few_atoms(self) -> tuple[np.ndarray, np.ndarray]:
        if not self._compressed:
            return self.values, self.masses
        return two_point_rule(self.values, self.masses, programs.SMALL)

    def _solve(self, values: np.ndarray, masses: np.ndarray, gamma: float) -> Worst:
        solved = programs.solve_lanes(self.ball, values, masses[None], np.array([gamma], float))
        risk, beta, status, log_weights = (column[0] for column in solved)
        worst = np.exp(log_weights - log_weights.max())
        return Worst(risk, beta, status, worst / worst.sum())

    def _by_few_atoms(self, gamma: float) -> Worst | None:
        """The KL ball's tilt of every atom, at a temperature that is solved for on a few.

        The few are asked for as much more as the tilt falls short of `gamma`. None if it stays off.
        """
        asked, depth = gamma, self.values - self.values[-1]
        for _ in range(_CORRECTIONS):
            risk, beta, status, _ = self._solve(*self._few_atoms, asked)
            if status == Status.REFERENCE and gamma == 0:
                return Worst(self.masses @ self.values, beta, status, self.masses)
            if status == Status.SATURATED and asked == gamma:
                return Worst(risk, beta, status, (depth == 0).astype(float))
            if status != Status.CONVERGED:
                break
            with np.errstate(over="ignore", under="ignore"):
                masses = np.exp(depth / beta) * self.masses
            masses /= (partition := masses.sum())
            shortfall = gamma - ((masses * depth).sum() / beta - np.log(partition))
            if abs(shortfall) <= 1e-9 * gamma + 1e-14:
                return Worst((masses * self.values).sum(), beta, status, masses)
            asked += shortfall
        return None

    def _read_off_the_curve(self, target: float) -> float:
        """Inverts the KL ball's curve, whose program is compiled already, on ever finer grids."""
        (values, masses), saturation = self._few_atoms, -np.log(self.masses[-1])
        if target == self.values[-1]:
            return float(saturation)
        low, gamma = 1e-40, saturation
        for _ in range(_GRIDS):
            grid = np.geomspace(low, gamma, _GRID + 2)
            lanes = np.tile(masses, (_GRID, 1))
            short = (programs.solve_lanes(self.ball, values, lanes, grid[1:-1]).risk < target).sum()
            low, gamma = grid[short : short + 2]
        worst = self.worst_case(gamma)
        step = (target - worst.risk) / worst.beta if 0 < worst.beta < np.inf else 0
        return float(np.clip(gamma + step, 0, saturation))
