"""Gauss quadrature rules, which stand in for the Lebesgue and Gaussian measures."""

import functools
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from wcgibbs._inputs.arrays import (
    ArrayLike,
    HostOrDevice,
    as_array,
    as_count,
    on_host,
    require_within,
)
from wcgibbs._measures.points import to_device

_MAX_NODES = 10**8
_MAX_COORDINATES = 4 * 10**8
# SciPy takes 10 to 20 seconds at each limit. For a Legendre rule its time is quadratic.
MAX_NUM = {"legendre": 15_000, "hermitenorm": 2_000_000}
_REMEDY = "lower num, or use Measure.empirical on samples"

Nodes = tuple[HostOrDevice, HostOrDevice]
"""Points and log-weights."""


def lebesgue(low: ArrayLike, high: ArrayLike, num: int) -> Nodes:
    low, high = _parameters(low=low, high=high)
    if on_host(low) and on_host(high) and not (np.isfinite(high - low) & (high > low)).all():
        raise ValueError(f"low and high must be finite with low < high; got {low} and {high}")
    return _grid("legendre", low, high, num)


def gaussian(mean: ArrayLike, std: ArrayLike, num: int) -> Nodes:
    mean, std = _parameters(mean=mean, std=std)
    if on_host(mean) and not np.isfinite(mean).all():
        raise ValueError(f"mean must be finite; got {mean}")
    if on_host(std) and not (np.isfinite(std) & (std > 0)).all():
        raise ValueError(f"std must be positive and finite; got {std}")
    return _grid("hermitenorm", mean, std, num)


def _parameters(**named: ArrayLike) -> list[HostOrDevice]:
    """Broadcasts a family's two parameters to one shape: a scalar, or a vector."""
    arrays = [as_array(value, name) for name, value in named.items()]
    shapes = [array.shape for array in arrays]
    if len({shape for shape in shapes if shape}) > 1 or any(len(s) > 1 or 0 in s for s in shapes):
        raise ValueError(
            f"{' and '.join(named)} must be scalars or vectors of one length; got shapes {shapes}"
        )
    shape = max(shapes)
    return [
        np.broadcast_to(x.astype(float), shape) if on_host(x) else jnp.broadcast_to(x, shape)
        for x in arrays
    ]


@functools.cache
def _rule(family: str, num: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and log-weights of a one-dimensional rule of mass 1, in float64."""
    from scipy import special

    nodes, weights = getattr(special, f"roots_{family}")(num)
    # Far Hermite nodes have subnormal weights, which are inexact, so they get no mass.
    weights = np.where(weights < np.finfo(float).tiny, 0, weights)
    with np.errstate(divide="ignore"):
        return nodes, np.log(weights / weights.sum())


def _grid(family: str, first: HostOrDevice, second: HostOrDevice, num: int) -> Nodes:
    """The tensor-product rule for a family's two parameters, in float64 if both are on the host."""
    num, dimension = as_count(num, "num"), first.size
    require_within(num, MAX_NUM[family], "nodes on one axis", _REMEDY)
    if num ** min(dimension, 64) > _MAX_NODES:  # The whole power could be too long to print.
        raise ValueError(
            f"num = {num} in {dimension} dimensions is past the limit of {_MAX_NODES:,} nodes: "
            + _REMEDY
        )
    require_within(num**dimension * dimension, _MAX_COORDINATES, "coordinates of nodes", _REMEDY)
    arrays = (first, second, *_rule(family, num))
    if on_host(first) and on_host(second):
        return _product_rule(np, family, *arrays)
    return _product_rule_on_device(jnp, family, *map(to_device, arrays))


def _product_rule(xp: ModuleType, family: str, *arrays: HostOrDevice) -> Nodes:
    first, second, nodes, log_weights = (x.astype(float) for x in arrays)
    if family == "legendre":
        scale = (second - first) / 2
        centre, log_mass = first + scale, xp.log(2 * scale).sum()
    else:
        centre, scale, log_mass = first, second, 0.0
    num, dimension = len(nodes), centre.size
    places = np.array([[num**axis for axis in reversed(range(dimension))]], np.int32)
    index = xp.arange(num**dimension, dtype=np.int32)[:, None] // places % num
    points = centre.reshape(1, -1) + scale.reshape(1, -1) * nodes[index]
    valid = (xp.isfinite(centre) & xp.isfinite(scale) & (scale > 0)).all()
    products = log_weights[index].sum(1) + log_mass + xp.where(valid, 0, np.nan)
    return (points if centre.ndim else points[:, 0]), products


_product_rule_on_device = jax.jit(_product_rule, static_argnums=(0, 1))
