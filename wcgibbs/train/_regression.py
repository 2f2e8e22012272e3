"""The linear regression of the loss on `shift_in`, whose predictions the worst case is solved on.

The part of a loss that the features cannot predict, such as label noise, then gets no weight.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._inputs.arrays import ArrayLike, as_array, is_concrete, on_host, require_within
from wcgibbs._inputs.parameters import MAX_FEATURES
from wcgibbs._measures.points import to_device

_COLLINEAR_ULPS = 100  # A direction with less variance, beside the largest, is rounding error.


class Regression(NamedTuple):
    """What the regression needs that does not depend on the losses."""

    features: Array  # Each column has mean 0, and variance 1 unless it is constant.
    precision: Array  # The pseudo-inverse of their covariance.

    def slopes(self, losses: Array, weights: Array) -> Array:
        """The least-squares slopes, given the weight that each row represents."""
        # Without their least, equal losses give slopes of exactly 0 and not of rounding error.
        least = lax.stop_gradient(losses).min(where=weights > 0, initial=jnp.inf)
        excess = jnp.where(weights > 0, losses - least, 0).astype(self.features.dtype)
        shares = _shares(weights.astype(excess.dtype))
        residuals = shares * (excess - (shares * excess).sum())
        return _dot(self.precision, _dot(residuals, self.features))

    def predict(self, slopes: Array) -> Array:
        """The predictions, less their mean. Unlike a matmul, this keeps equal rows exactly tied."""
        return (self.features * slopes[None]).sum(1)

    def of_rows(self, rows: Array) -> "Regression":
        return self._replace(features=self.features[rows])


def as_regression(
    shift_in: ArrayLike, size: int, weights: Array | None, counts_unseen: bool, name: str
) -> Regression:
    """With `counts_unseen`, rows of weight 0 get predictions too, so they may not hold NaN."""
    features = as_array(shift_in, name)
    if features.ndim not in (1, 2) or len(features) != size or not features.size:
        raise ValueError(
            f"{name} must have shape ({size}, d), with one row for each row of the data; "
            f"got {features.shape}"
        )
    features = features[:, None] if features.ndim == 1 else features
    require_within(features.shape[1], MAX_FEATURES, f"columns of {name}", "pass fewer")
    if on_host(features) and is_concrete(weights):
        counted = None if weights is None or counts_unseen else jax.device_get(weights) != 0
        features = _narrowed(np.asarray(features, np.float64), counted, name)
    return _prepared(to_device(features), weights, counts_unseen)


def _narrowed(features: np.ndarray, counted: np.ndarray | None, name: str) -> np.ndarray:
    """Checks the features, and rescales them so that float32 keeps the digits of a timestamp."""
    if counted is not None:
        features = np.where(counted[:, None], features, features[counted.argmax()])
    if not (finite := np.isfinite(features).all(0)).all():
        raise ValueError(
            f"{name} must be finite, but column {finite.argmin()} is not: fill its gaps, and add "
            "a column that marks them"
        )
    spans = np.ptp(features, axis=0)
    return (features - features.min(0)) / np.where(spans > 0, spans, 1)


@jax.jit(static_argnums=2)
def _prepared(features: Array, weights: Array | None, counts_unseen: bool) -> Regression:
    def prepare(features: Array, weights: Array | None) -> Regression:
        features = features.astype(float)
        weights = jnp.ones(len(features)) if weights is None else weights.astype(float)
        shares, live = _shares(weights), (weights != 0)[:, None]
        # Without its least value, a constant column is exactly 0.
        features -= lax.stop_gradient(features).min(0, where=live, initial=jnp.inf, keepdims=True)
        features = jnp.where(live | counts_unseen, features, 0)
        span = lax.stop_gradient(features).max(0, where=live, initial=0, keepdims=True)
        features /= jnp.where(span == 0, 1, span)
        features -= _dot(shares, features)[None]
        variances = _dot(shares, features**2)
        features /= jnp.sqrt(jnp.where(variances == 0, 1, variances))[None]
        covariance = _dot(features.T * shares[None], features)
        cutoff = _COLLINEAR_ULPS * jnp.finfo(covariance.dtype).eps
        return Regression(features, jnp.linalg.pinv(covariance, rtol=cutoff, hermitian=True))

    # Two calls keep the features sharded and the precision replicated. The compiler merges them.
    return Regression(
        with_auto_axes(lambda *x: prepare(*x).features, features, weights, like=features),
        with_auto_axes(lambda *x: prepare(*x).precision, features, weights),
    )


def _shares(weights: Array) -> Array:
    total = weights.sum()
    return weights / jnp.where(total == 0, 1, total)


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, precision="highest")
