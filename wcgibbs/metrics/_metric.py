"""The interface of a metric.

Each metric is a monotone function, its *link*, of a *risk*: a function of the rows' shares for
which higher is worse. A kind of metric only says what that risk is, and how fast it changes as mass
moves to each row. Worst cases, intervals and slices are all built on those two.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wcgibbs._core.pytree import pytree_dataclass, static
from wcgibbs._inputs.arrays import (
    ArrayLike,
    HostOrDevice,
    as_array,
    is_concrete,
    log_of_weights,
    on_host,
    require_shape,
)
from wcgibbs._inputs.parameters import as_gamma
from wcgibbs._worst_case.arguments import as_ball
from wcgibbs.balls import Ball
from wcgibbs.metrics._links import LINKS, Link

Linearised = tuple[HostOrDevice, HostOrDevice]
"""A risk, and each row's influence on it."""


@dataclass_transform(frozen_default=True, eq_default=False)
@pytree_dataclass
class Metric:
    """A model's predictions on some rows, and a way to score them under any weights.

    It is a pytree, so it passes through `jit`, `vmap` and `grad`.

    Attributes:
        name: What reports call it, such as `"F1"`.

    Examples:
        >>> import wcgibbs as wg
        >>> metric = wg.metrics.f1([1, 1, 0, 0], [1, 0, 0, 0])
        >>> metric.name, metric.higher_is_better
        ('F1', True)
    """

    _: dataclasses.KW_ONLY
    name: str = static()
    _link_name: str = static()

    def __init_subclass__(cls) -> None:
        pytree_dataclass(cls)

    @property
    def higher_is_better(self) -> bool:
        """Whether the worst case is the lowest value, so that an audit's `limit` is a floor."""
        return self._link.falls

    def value(self, weights: Annotated[ArrayLike, "n"] | None = None) -> Annotated[Array, ""]:
        """The metric on these rows.

        Args:
            weights: Sample weights; equal by default.

        Returns:
            The value. It is NaN where it is not defined, as recall is with no positive row.

        Examples:
            >>> import wcgibbs as wg
            >>> print(f"{wg.metrics.accuracy([1, 1, 0], [1, 0, 0]).value([2, 1, 1]):.2f}")
            0.75
        """
        log_weights = self._log_weights(weights)
        if all(map(on_host, jax.tree.leaves((self, log_weights)))):
            return jnp.asarray(self._value(np.exp(log_weights)))
        return _value(self, log_weights)

    def worst(
        self,
        gamma: Annotated[ArrayLike, ""],
        *,
        ball: Ball | None = None,
        weights: Annotated[ArrayLike, "n"] | None = None,
    ) -> Annotated[Array, ""]:
        """The metric's worst value over every reweighting of the rows within `gamma`.

        It is exact and differentiable for every metric but `auc`, whose worst case is a local
        optimum with first derivatives only.

        Args:
            gamma: The radius, which is not negative.
            ball: One of `wcgibbs.balls`; KL by default.
            weights: Sample weights; equal by default.

        Returns:
            The lowest value if `higher_is_better`, or else the highest; NaN if it is not defined or
            cannot be trusted.

        Examples:
            >>> import wcgibbs as wg
            >>> print(f"{wg.metrics.recall([1, 1, 1, 0], [1, 1, 0, 0]).worst(0.1):.3f}")
            0.412
        """
        ball = self._ball(as_ball(ball, (self._size,), padded=weights is not None))
        return self._link.value(self._worst_risk(ball, self._log_weights(weights), as_gamma(gamma)))

    def _log_weights(self, weights: ArrayLike | None) -> HostOrDevice:
        arrays = jax.tree.leaves(self)
        dtype = arrays[0].dtype
        if weights is None:
            return np.zeros(self._size, dtype)
        weights = as_array(weights, "weights")
        require_shape(weights, (self._size,), "weights", "one entry for each row")
        return log_of_weights(weights, "weights", dtype if on_host(weights) else None)

    # What a kind of metric writes. Its arrays have one entry for each row, and the first of them
    # is of floats and is NaN in the rows that have a missing value.

    def _linearise(self, shares: HostOrDevice) -> Linearised:
        """The risk under these shares, and its derivative as mass moves to each row.

        The influences have a mean of 0 under the shares. It computes in NumPy if they are NumPy.
        """
        raise NotImplementedError

    def _worst_risk(self, ball: Ball, log_weights: HostOrDevice, gamma: HostOrDevice) -> Array:
        raise NotImplementedError

    def _ball(self, ball: Ball) -> Ball:
        """The ball that the worst case ranges over, when the user asks for this one."""
        return ball

    def _ceiling(self, live: HostOrDevice) -> HostOrDevice:
        """A risk that no reweighting of the `live` rows exceeds."""
        raise NotImplementedError

    # For reports, which run on the host. All but `_on_host` need a metric that it returned.

    @property
    def _link(self) -> Link:
        return LINKS[self._link_name]

    @property
    def _size(self) -> int:
        return jax.tree.leaves(self)[0].shape[-1]

    def _on_host(self, name: str) -> Self:
        """The same metric in NumPy and float64. `name` is the argument that it was passed as."""
        if not is_concrete(self):
            raise ValueError(f"{name} is traced, but this runs on the host: call it outside jit")

        def convert(x: Any) -> np.ndarray:
            return np.asarray(x, float if jnp.issubdtype(x.dtype, jnp.floating) else None)

        return jax.tree.map(convert, self)

    @property
    def _missing(self) -> np.ndarray:
        """Flags the rows that lack a label or a prediction."""
        return np.isnan(self._marked)

    @property
    def _marked(self) -> np.ndarray:
        """A number for each row, which is finite unless the row has a missing or infinite value."""
        return jax.tree.leaves(self)[0]

    @property
    def _undefined(self) -> str:
        """Why the metric may have no value although no row is missing."""
        return "its denominator is 0"

    def _take(self, rows: np.ndarray) -> Self:
        """The metric on the rows that a mask or an array of indices picks."""
        return jax.tree.map(lambda x: x[rows], self)

    def _differs(self, other: Metric) -> np.ndarray:
        """Flags the rows on which another model, with the same kind of metric, scores otherwise."""
        return np.any(np.array(jax.tree.leaves(self)) != jax.tree.leaves(other), axis=0)

    def _value(self, weights: np.ndarray) -> float:
        """`value` in float64, for weights that are known to be valid."""
        with np.errstate(all="ignore"):
            value = self._link.value(self._linearise(weights / weights.sum())[0])
        return float(np.clip(value, 0, 1) if self._link.is_share else value)  # Sums are rounded.

    def _influence(self, weights: np.ndarray) -> np.ndarray:
        """How fast `_value` rises as mass moves to each row. The weighted mean of these is 0."""
        with np.errstate(all="ignore"):
            risk, influence = self._linearise(weights / weights.sum())
            return np.where(influence == 0, 0, self._link.slope(risk) * influence)

    def _range(self) -> tuple[float, float]:
        """The least and the largest risk that other rows from the same source could have."""
        return 0, 1

    def _counted(self, weights: np.ndarray) -> np.ndarray:
        """Each row's weight in the part of the data that the metric rests on."""
        return weights

    def _risks_by(self, codes: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The risk within each group of rows, or NaN where it is not defined."""
        groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
        return np.array([self._take(x)._linearise(shares[x] / shares[x].sum())[0] for x in groups])

    def _kinds(self) -> np.ndarray:
        """A code from 0 for each row. Rows share one if they have the same influence always."""
        raise NotImplementedError

    def _over(self, codes: np.ndarray, shares: np.ndarray) -> Callable[[np.ndarray], Linearised]:
        """`_linearise` for the masses of groups of rows, within which the `shares` stay fixed."""
        within = shares / np.bincount(codes, shares)[codes]

        def linearise(masses: np.ndarray) -> Linearised:
            risk, influence = self._linearise(masses[codes] * within)
            return risk, np.bincount(codes, within * influence)

        return linearise


@jax.jit
def _value(metric: Metric, log_weights: Array) -> Array:
    return metric._link.value(metric._linearise(jax.nn.softmax(log_weights))[0])


def numpy_for(array: HostOrDevice) -> Any:
    """NumPy for a NumPy array, and `jax.numpy` for any other."""
    return np if on_host(array) else jnp


def mean_of(values: HostOrDevice, shares: HostOrDevice) -> HostOrDevice:
    """The weighted sum. A row with no share adds nothing, even if its value is NaN."""
    return (shares * numpy_for(shares).where(shares == 0, 0, values)).sum()
