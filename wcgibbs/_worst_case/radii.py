"""Converts a confidence level, or the size of a subgroup, to a radius."""

from __future__ import annotations

from typing import Annotated

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from wcgibbs._core.status import nan_unless
from wcgibbs._inputs.arrays import ArrayLike, HostOrDevice, as_array, on_host


def gamma_for_confidence(
    level: Annotated[ArrayLike, "..."], n: Annotated[ArrayLike, "..."]
) -> Annotated[Array, "..."]:
    r"""The KL radius that makes the worst-case risk an upper confidence bound on the mean.

    $$\gamma = \frac{\Phi^{-1}(\text{level})^2}{2 n}$$

    Here $\Phi$ is the normal distribution function. The level is asymptotic, and covers sampling
    noise alone, not a shift.

    Args:
        level: The one-sided confidence, in [0.5, 1).
        n: The number of rows, at least 1. It broadcasts with `level`.

    Returns:
        The radius; NaN for a JAX argument that is out of range.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.gamma_for_confidence(0.95, 1000):.6f}")
        0.001353
    """
    level, n = as_array(level, "level"), as_array(n, "n")
    valid = _require((level >= 0.5) & (level < 1), level, "level must lie in [0.5, 1)")
    valid = valid & _require(n >= 1, n, "n must be at least 1")
    # The tail probability keeps digits that a level near 1 would lose in float32.
    return nan_unless(valid, ndtri(jnp.asarray(1 - level, float)) ** 2 / jnp.asarray(2.0 * n))


def gamma_for_share(share: Annotated[ArrayLike, "..."]) -> Annotated[Array, "..."]:
    r"""The KL or CVaR radius that covers every subgroup with at least this share of the data.

    $$\gamma = \log(1 / \text{share})$$

    Args:
        share: In (0, 1].

    Returns:
        The radius; NaN for a JAX argument that is out of range.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.gamma_for_share(0.1):.4f}")
        2.3026
    """
    share = as_array(share, "share")
    valid = _require((share > 0) & (share <= 1), share, "share must lie in (0, 1]")
    return nan_unless(valid, 0 - jnp.log(jnp.asarray(share, float)))


def _require(valid: HostOrDevice, value: HostOrDevice, rule: str) -> HostOrDevice:
    if on_host(value) and not valid.all():
        raise ValueError(f"{rule}; got {value}")
    return valid
