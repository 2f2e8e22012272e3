"""Metrics whose risk is a mean, or a ratio of two means."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wcgibbs._backend.derivative import push_forward, with_derivative
from wcgibbs._core.status import nan_unless
from wcgibbs._inputs.arrays import HostOrDevice
from wcgibbs._worst_case.driver import solve_for_risk
from wcgibbs.balls import Ball
from wcgibbs.metrics import _search
from wcgibbs.metrics._metric import Linearised, Metric, mean_of, numpy_for


class Mean(Metric):
    """A metric whose risk is the mean of `losses`."""

    losses: HostOrDevice

    def _linearise(self, shares: HostOrDevice) -> Linearised:
        risk = mean_of(self.losses, shares)
        return risk, self.losses - risk

    def _worst_risk(self, ball: Ball, log_weights: HostOrDevice, gamma: HostOrDevice) -> Array:
        return _worst_mean((self, ball, log_weights, gamma))


class Ratio(Metric):
    """A metric whose risk is the mean of `numerators` over that of `denominators`."""

    numerators: HostOrDevice
    denominators: HostOrDevice  # These are not negative.

    def _linearise(self, shares: HostOrDevice) -> Linearised:
        denominator = mean_of(self.denominators, shares)
        risk = mean_of(self.numerators, shares) / denominator
        return risk, self._excess(risk) / denominator

    def _excess(self, risk: HostOrDevice) -> HostOrDevice:
        """Losses whose mean is above 0 under just those weights whose ratio is above `risk`."""
        return self.numerators - risk * self.denominators

    def _worst_risk(self, ball: Ball, log_weights: HostOrDevice, gamma: HostOrDevice) -> Array:
        return _worst_ratio((self, ball, log_weights, gamma))

    def _ceiling(self, live: HostOrDevice) -> HostOrDevice:
        return self._by_row(live).max()

    def _by_row(self, live: HostOrDevice) -> HostOrDevice:
        """Each row's own ratio. It is -inf for a row that cannot raise the metric's."""
        xp, counted = numpy_for(live), self.denominators > 0
        ratios = self.numerators / xp.where(counted, self.denominators, 1)
        ratios = xp.where(counted, ratios, xp.where(self.numerators > 0, xp.inf, -xp.inf))
        return xp.where(live, ratios, -xp.inf)

    def _range(self) -> tuple[float, float]:
        signs = np.sign(self.numerators)
        return -np.inf if signs.min() < 0 else 0, 0 if signs.max() <= 0 > signs.min() else np.inf

    def _counted(self, weights: np.ndarray) -> np.ndarray:
        return weights * self.denominators

    def _risks_by(self, codes: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return np.bincount(codes, shares * self.numerators) / np.bincount(
            codes, self._counted(shares)
        )

    def _kinds(self) -> np.ndarray:
        return np.unique(self.numerators + 1j * self.denominators, return_inverse=True)[1]

    def _over(self, codes: np.ndarray, shares: np.ndarray) -> Callable[[np.ndarray], Linearised]:
        within = shares / np.bincount(codes, shares)[codes]
        return jax.tree.map(lambda x: np.bincount(codes, within * x), self)._linearise


class Rate(Ratio):
    """The share of errors among some of the rows. Both of its arrays hold only 0 and 1."""

    @property
    def _undefined(self) -> str:
        which = {"precision": "predicted", "recall": "labelled"}
        return f"no row is {which.get(self.name, 'labelled or predicted')} positive"

    def _range(self) -> tuple[float, float]:
        return 0, 1

    def _kinds(self) -> np.ndarray:
        kinds = (self.numerators + self.denominators).astype(np.intp)
        return (np.cumsum(np.bincount(kinds) > 0) - 1)[kinds]


@jax.jit
def _worst_mean(problem: _search.Problem) -> Array:
    metric, ball, log_weights, gamma = _search.in_one_dtype(problem)
    losses = metric.losses.astype(log_weights.dtype)
    return solve_for_risk(ball, _search.atoms_of(ball, losses, log_weights), gamma)


@jax.jit
def _worst_ratio(problem: _search.Problem) -> Array:
    metric, ball, log_weights, gamma = _search.in_one_dtype(problem)
    live = _search.live_rows(ball, log_weights)
    metric = jax.tree.map(lambda x: jnp.where(live, x, 0).astype(log_weights.dtype), metric)
    problem = metric, ball, log_weights, gamma
    return with_derivative(_ratio_rule, _search.search(*problem)[0], problem)


def _ratio_rule(risk: Array, problem: _search.Problem, tangents: Any) -> Array:
    """The worst ratio is the root of the worst mean of `_excess`, so it moves to keep that at 0.

    Once it equals the largest ratio of any row, that root is no longer simple, since the mass may
    leave for rows that count in neither mean. It then moves as those top rows' ratio does.
    """
    metric, ball, log_weights, gamma = problem
    by_row = metric._by_row(_search.live_rows(ball, log_weights))
    saturated, on_top = (_search.at_ceiling(x, by_row.max()) for x in (risk, by_row))
    # Both branches are computed, so the one that is not taken is given a harmless problem.
    level = jnp.where(saturated, 0, risk)

    def worst_excess(metric: Ratio, ball: Ball, log_weights: Array, gamma: Array) -> Array:
        atoms = _search.atoms_of(ball, metric._excess(level), log_weights)
        return solve_for_risk(ball, atoms, gamma)

    def top_ratio(metric: Ratio, *_: Any) -> Array:
        shares = jax.nn.softmax(jnp.where(on_top, jnp.maximum(log_weights, -1e30), -jnp.inf))
        denominator = jnp.where(saturated, mean_of(metric.denominators, shares), 1)
        return mean_of(metric.numerators, shares) / denominator

    shares = _search.worst_shares(ball, metric._excess(level), log_weights, gamma)
    slope = jnp.where(saturated, 1, mean_of(metric.denominators, shares))
    inside, at_top = (push_forward(f, problem, tangents) for f in (worst_excess, top_ratio))
    return nan_unless(jnp.isfinite(risk), jnp.where(saturated, at_top, inside / slope))
