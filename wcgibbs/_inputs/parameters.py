"""Checks the parameters that balls share: radii, group labels, and features with their bounds."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from wcgibbs._inputs.arrays import (
    ArrayLike,
    HostOrDevice,
    as_array,
    as_count,
    as_floats,
    as_indices,
    as_scalar,
    on_host,
    require_within,
)

MAX_FEATURES = 2000
MAX_RADII = 10**7
MAX_GROUPS = 10**8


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


def as_gamma(gamma: ArrayLike, may_be_negative: Callable[[], bool] = lambda: False) -> HostOrDevice:
    """Checks a scalar radius. A negative one is valid only around a reference of mass above 1."""
    return require_not_negative(as_scalar(gamma, "gamma"), "gamma", may_be_negative)


def as_gammas(
    gammas: ArrayLike, may_be_negative: Callable[[], bool] = lambda: False
) -> HostOrDevice:
    gammas = as_floats(gammas, "gammas")
    if gammas.ndim != 1 or not gammas.size:
        raise ValueError(f"gammas must be a vector of radii; got shape {gammas.shape}")
    require_within(gammas.size, MAX_RADII, "radii", "solve fewer, and interpolate")
    return require_not_negative(gammas, "gammas", may_be_negative)


def require_not_negative(
    radii: HostOrDevice, name: str, may_be_negative: Callable[[], bool] = lambda: False
) -> HostOrDevice:
    if on_host(radii) and (radii < 0).any() and not may_be_negative():
        raise ValueError(
            f"{name} must not be negative around a probability measure; got {np.min(radii)}"
        )
    return radii


def as_group_count(num_groups: object) -> int:
    count = as_count(num_groups, "num_groups")
    require_within(count, MAX_GROUPS, "groups", "number the groups from 0, as np.unique does")
    return count


def as_groups(groups: ArrayLike, num_groups: int, padded: bool) -> HostOrDevice:
    """Converts group labels to int32, and refuses those on the host that are out of range.

    If the rows are `padded`, those with no mass may hold any label. Labels out of range then become
    `num_groups`, and the solver reports any that is on a row with mass.
    """
    groups = as_array(groups, "groups")
    if padded and on_host(groups) and groups.dtype.kind in "iu":
        return np.where((groups >= 0) & (groups < num_groups), groups, num_groups).astype(np.int32)
    return as_indices(groups, "groups", num_groups)
