"""Checks the features whose means `Moments` and `project` constrain, and the bounds on them."""

import jax.numpy as jnp
import numpy as np

from wcgibbs._inputs.arrays import ArrayLike, HostOrDevice, as_array, on_host
from wcgibbs._inputs.limits import require_within

MAX_FEATURES = 2000


def as_features(features: ArrayLike) -> HostOrDevice:
    """An array whose last axis runs over the features. A vector is taken as a single feature."""
    features = as_array(features, "features")
    features = features[:, None] if features.ndim == 1 else features
    if features.ndim < 2 or not features.size:
        raise ValueError(f"features must have shape (n, d); got shape {features.shape}")
    require_within(features.shape[-1], MAX_FEATURES, "features", "constrain fewer means")
    return features


def as_bounds(bounds: ArrayLike, name: str, features: HostOrDevice) -> HostOrDevice:
    """A vector with one bound for each feature. A scalar applies to all of them."""
    bounds, shape = as_array(bounds, name), features.shape[-1:]
    if bounds.shape not in ((), shape):
        raise ValueError(f"{name} must be a scalar or have shape {shape}; got shape {bounds.shape}")
    if on_host(bounds) and np.isnan(bounds).any():
        raise ValueError(f"{name} must not be NaN; got {bounds}")
    return (np if on_host(bounds) else jnp).broadcast_to(bounds, shape)


def centre_on_host(features: HostOrDevice, *bounds: HostOrDevice) -> list[HostOrDevice]:
    """Converts the features and their bounds to floats, without changing the constraints.

    If all are NumPy arrays, a finite bound is first subtracted from each feature and its bounds.
    Otherwise a large offset, such as a timestamp's, would use up the digits of float32.
    """
    arrays = [features, *bounds]
    if not all(map(on_host, arrays)):
        return [x.astype(float) if not jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays]
    origin = np.nan_to_num(
        np.where(np.isfinite(bounds[0]), bounds[0], bounds[-1]), posinf=0, neginf=0
    )
    return [x.astype(float) - origin for x in arrays]
