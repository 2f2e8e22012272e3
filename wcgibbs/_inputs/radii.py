"""The one check of a radius."""

from collections.abc import Callable

import numpy as np

from wcgibbs._inputs.arrays import ArrayLike, HostOrDevice, as_floats, as_scalar, on_host
from wcgibbs._inputs.limits import require_within

MAX_RADII = 10**7


def as_gamma(gamma: ArrayLike, may_be_negative: Callable[[], bool] = lambda: False) -> HostOrDevice:
    """A scalar radius. A negative one makes sense only around a reference of mass above 1."""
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
