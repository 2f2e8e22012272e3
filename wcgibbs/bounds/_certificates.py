"""Bounds on a population's risk that hold with a stated probability over a finite sample."""

from __future__ import annotations

import math
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import rounding_of_mass, snap
from wcgibbs._core.status import nan_unless
from wcgibbs._generalization.band import (
    Band,
    as_certifiable,
    band_of,
    dominating_law,
    require_in_range,
    traced_band,
)
from wcgibbs._inputs.arrays import (
    ArrayLike,
    HostOrDevice,
    as_array,
    as_floats,
    as_scalar,
    float_dtype,
    is_concrete,
    on_host,
)
from wcgibbs._inputs.parameters import as_gamma
from wcgibbs._measures.points import to_device
from wcgibbs._worst_case.risks import risk_of
from wcgibbs.balls import Ball
from wcgibbs.bounds._inverse_kl import at_most, inverse_kl, rounded_up

# A solver's error is a few ulp of the risk, plus about one ulp of the largest loss.
_RISK_ULPS, _RANGE_ULPS = 32, 2


def worst_case_risk(
    losses: Annotated[ArrayLike, "n"],
    gamma: Annotated[ArrayLike, ""],
    *,
    low: Annotated[ArrayLike, ""],
    high: Annotated[ArrayLike, ""],
    level: Annotated[ArrayLike, ""] = 0.95,
    ball: Ball | None = None,
) -> Annotated[Array, ""]:
    r"""An upper bound on the population's worst-case risk, valid for any number of rows.

    With $P$ the population, and with probability `level` over the sample,

    $$\max_{Q \in \text{ball}(P, \gamma)} \mathbb{E}_Q[\ell] \le \text{bound}$$

    for every $\gamma$ and every ball at once. The rows must be independent draws from $P$, and the
    model must not depend on them. The bound is the worst case around a law that the sample shows
    to have a heavier tail than $P$, and it is rounded up.

    The number of rows must be fixed beforehand. A bound that is computed again as rows arrive fails
    more often than `level` allows: to look $m$ times, use a level of $1 - 0.05 / m$, or
    use `betting`.

    Args:
        losses: Each row's loss. One outside the range raises `ValueError`, or gives NaN if traced.
        gamma: The radius of the shift. At 0 the bound is on the population's mean loss.
        low: The least loss that can occur, known before the sample is seen.
        high: The largest loss that can occur. The sample's own maximum is not valid here.
        level: The probability that the bound holds. If it is traced, the bound is a little looser
            between the usual levels, and takes longer to compile.
        ball: One of `wcgibbs.balls` except `WithinGroups` and `Moments`; KL by default.

    Returns:
        The bound, from `low` to `high`.

    Examples:
        >>> import wcgibbs as wg
        >>> errors = [1.0] * 100 + [0.0] * 400
        >>> print(f"{wg.worst_case_risk(errors, 0.1):.3f}")
        0.395
        >>> print(f"{wg.bounds.worst_case_risk(errors, 0.1, low=0, high=1):.3f}")
        0.442
    """
    losses = as_floats(as_vector(losses, "losses"), "losses")
    if is_concrete(level):
        band = band_of(len(losses), as_level(level), losses.dtype)
    else:
        band = traced_band(len(losses), log_inv_delta_of(level).astype(losses.dtype))
    low, high = as_range(low, high, losses)
    # NumPy sorts many times as fast as XLA does on a CPU.
    ascending = np.sort(losses) if on_host(losses) else with_auto_axes(_sort, losses)
    arguments = jax.tree.map(to_device, (ascending, as_gamma(gamma), low, high, band))
    return _certify(as_certifiable(ball), *arguments)


def pac_bayes(
    train_risk: Annotated[ArrayLike, "..."],
    kl: Annotated[ArrayLike, "..."],
    n: Annotated[ArrayLike, "..."],
    *,
    level: Annotated[ArrayLike, ""] = 0.95,
) -> Annotated[Array, "..."]:
    r"""The PAC-Bayes-kl bound on a posterior's population risk, averaged over its models.

    For losses in $[0, 1]$ it is the largest $R$ with

    $$\mathrm{kl}(\text{train risk}, R) \le
    \frac{\mathrm{KL} + \log(2 \sqrt{n} / (1 - \text{level}))}{n},$$

    where $\mathrm{kl}(q, r)$ is the KL between Bernoulli laws of those means. With probability
    `level` over $n$ independent rows it holds for all posteriors at once, so a posterior may be
    trained to minimise it. The prior must not depend on those rows: train it on others. The bound
    does not cover one model drawn from the posterior, whose risk can be far above the average.

    It is rounded up, and has implicit derivatives of every order. At a `train_risk` of 0 the true
    derivative is infinite; a large finite one is returned, so that the chain rule makes no NaN.

    Args:
        train_risk: The posterior's mean loss on the rows, from 0 to 1.
        kl: The KL of the posterior from the prior.
        n: The number of rows.
        level: The probability that the bound holds.

    Returns:
        The bound, from `train_risk` to 1, in the shape that the first three arguments broadcast
        to. It is NaN where a traced argument is out of its range by more than rounding.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.bounds.pac_bayes(0.05, 20.0, 1000):.4f}")
        0.1173
    """
    train_risk, n = _at_least(train_risk, "train_risk", 0), _at_least(n, "n", 1)
    kl = _at_least(kl, "kl", 0, _rounding_of_kl(float_dtype(as_array(kl, "kl"))))
    if on_host(train_risk) and (train_risk > 1 + rounding_of_mass(train_risk.dtype)).any():
        largest = np.nanmax(train_risk)
        raise ValueError(f"train_risk must be at most 1: rescale the loss; got {largest}")
    shapes = train_risk.shape, kl.shape, n.shape
    try:
        jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"train_risk, kl and n must broadcast; got shapes {shapes}") from None
    return pac_bayes_bound(*map(to_device, (train_risk, kl, n, log_inv_delta_of(level))))


def as_vector(values: ArrayLike, name: str) -> HostOrDevice:
    array = as_array(values, name)
    if array.ndim != 1 or not array.size:
        raise ValueError(
            f"{name} must be a vector with one entry for each row (map over more with jax.vmap); "
            f"got shape {array.shape}"
        )
    return array


def is_readable(*arrays: HostOrDevice | None) -> bool:
    """Whether this process can copy the arrays to the host."""
    return is_concrete(arrays) and all(getattr(x, "is_fully_addressable", True) for x in arrays)


def as_range(
    low: ArrayLike, high: ArrayLike, losses: HostOrDevice, counted: HostOrDevice = True
) -> tuple[HostOrDevice, HostOrDevice]:
    """Checks the range, and that it holds the `counted` losses, as far as the host can tell."""
    low, high = as_scalar(low, "low"), as_scalar(high, "high")
    if is_concrete(low, high):
        least, largest = map(float, jax.device_get((low, high)))
        if not 0 < largest - least <= float(jnp.finfo(losses.dtype).max):
            raise ValueError(f"low and high must be finite, with low < high; got {low} and {high}")
        if is_readable(losses, counted):
            losses, counted = jax.device_get((losses, counted))
            require_in_range(np.where(counted, losses, least), least, largest, "losses")
    return low, high


def log_inv_delta_of(level: ArrayLike) -> HostOrDevice:
    """`log(1 / delta)`, where `delta = 1 - level` is the chance that a bound fails.

    A concrete level is converted in float64, since float32 would round a level near 1 to 1.
    """
    if is_concrete(level):
        return as_scalar(-math.log1p(-as_level(level)), "level")
    return _traced_log_inv_delta(as_scalar(level, "level"))


def kl_budget(kl: Array, n: Array, log_inv_delta: Array) -> Array:
    """The right side of the PAC-Bayes inequality."""
    return (kl + (log_inv_delta + jnp.log(4 * n) / 2)) / n


@jax.jit
def pac_bayes_bound(train_risk: Array, kl: Array, n: Array, log_inv_delta: Array) -> Array:
    kl_rounding = _rounding_of_kl(float_dtype(kl))
    excess = rounding_of_mass(float_dtype(train_risk))
    dtype = float_dtype(train_risk, kl)
    train_risk, kl, n = (x.astype(dtype) for x in jnp.broadcast_arrays(train_risk, kl, n))
    kl = jnp.where(kl < 0, snap(kl, kl_rounding), kl)
    budget = kl_budget(kl, n, log_inv_delta.astype(dtype))
    valid = (train_risk >= 0) & (train_risk <= 1 + excess) & (kl >= 0) & (n >= 1) & (budget > 0)
    bound = inverse_kl(at_most(train_risk, 1), rounded_up(budget, 4))
    return nan_unless(valid, bound)


def worst_case_rounded_up(ball: Ball, excess: Array, masses: Array, gamma: Array) -> Array:
    """The worst-case risk plus the solver's largest error. The losses `excess` descend to 0."""
    risk = risk_of(Atoms(excess, weights=masses), gamma, ball)
    return at_most(rounded_up(rounded_up(risk, _RISK_ULPS), _RANGE_ULPS, excess[0]), excess[0])


_sort = jax.jit(jnp.sort)


@jax.jit
def _certify(
    ball: Ball, ascending: Array, gamma: Array, low: Array, high: Array, band: Band
) -> Array:
    low, high = low.astype(ascending.dtype), high.astype(ascending.dtype)
    # NaN sorts last.
    valid = (low <= ascending[0]) & (ascending[-1] <= high) & (low < high) & (high - low < jnp.inf)
    losses, masses = dominating_law(ascending, low, high, band)
    bound = low + worst_case_rounded_up(ball, losses - low, masses, gamma)
    # Losses that were narrowed to this dtype have each moved by up to half an ulp.
    size = lax.stop_gradient(jnp.maximum(abs(low), abs(bound)))
    return nan_unless(valid, at_most(rounded_up(bound, 2, size), high))


def _at_least(value: ArrayLike, name: str, least: float, rounding: float = 0) -> HostOrDevice:
    """Checks an array that is on the host, and raises values just below `least` to it."""
    array = as_array(value, name)
    if not on_host(array):
        return array
    if (array < least - rounding).any():
        raise ValueError(f"{name} must be at least {least}; got {np.nanmin(array)}")
    return as_floats(np.maximum(array.astype(np.float64), least), name)


def _rounding_of_kl(dtype: jnp.dtype) -> float:
    """A sum of many terms that cancel can leave a KL of 0 this far below it."""
    return math.sqrt(jnp.finfo(dtype).eps)


def as_level(level: ArrayLike) -> float:
    array = jax.device_get(as_array(level, "level"))
    if array.ndim or not 0 < array < 1:
        raise ValueError(f"level must be a number between 0 and 1, such as 0.95; got {array}")
    return float(array)


@jax.jit
def _traced_log_inv_delta(level: Array) -> Array:
    level = level.astype(float_dtype(level))
    return nan_unless((level > 0) & (level < 1), -jnp.log1p(-level))
