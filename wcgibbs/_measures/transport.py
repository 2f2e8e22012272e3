"""The exact 1-Wasserstein distance: in JAX on the line, and by linear programming elsewhere."""

from __future__ import annotations

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._core.logspace import (
    finite_or_zero,
    rescale,
    rounding_of_mass,
    rounding_of_weights,
    snap,
)
from wcgibbs._core.pytree import PyTree
from wcgibbs._core.segments import segment_sum
from wcgibbs._core.status import nan_unless
from wcgibbs._inputs.arrays import float_dtype, is_concrete
from wcgibbs._measures import simplex
from wcgibbs._measures.algebra import check_comparable
from wcgibbs._measures.measure import Measure, as_measure, is_known_false, live_points
from wcgibbs._measures.points import entries_per_row, to_device


def wasserstein(p: Measure, q: Measure) -> Annotated[Array, ""]:
    r"""The 1-Wasserstein distance in the Euclidean norm: the least cost of a plan $\pi$.

    $$\min_\pi \sum_{i,j} \pi_{ij} \, \|x_i - y_j\|,
    \qquad \sum_j \pi_{ij} = p_i, \quad \sum_i \pi_{ij} = q_j$$

    For points on the line it works under every transformation. In higher dimensions it runs on the
    host, through POT (the `transport` extra). A point that both measures weigh equally, up to the
    rounding of their log-weights, stays where it is, however far away.

    Args:
        p: A measure of positive mass, on points $x_i$.
        q: One of the same mass, on points $y_j$ of the same kind.

    Returns:
        The distance; NaN if the masses are traced and differ.

    Examples:
        >>> import wcgibbs as wg
        >>> p, q = wg.Measure.empirical([0.0, 1.0]), wg.Measure.empirical([3.0])
        >>> print(f"{wg.wasserstein(p, q):.2f}")
        2.50
    """
    check_comparable([as_measure(p, "p").points, as_measure(q, "q").points])
    balanced = _have_equal_mass(p, q)
    if is_known_false(balanced):
        raise ValueError(
            f"p and q must have the same positive mass; got {p.weights.sum()} and {q.weights.sum()}"
        )
    dimension = entries_per_row(p.points)
    if dimension == 1:
        return _on_the_line(p, q, balanced)
    _require_host(dimension, p, q)
    return _in_space(p, q)


def coordinates(points: PyTree) -> Array:
    """The points as the rows of one matrix, up to a shift."""
    return _coordinates(jax.tree.leaves(points))


def transport_cost(positions: Array, surplus: Array) -> Array:
    """The optimal transport cost of a `(..., n)` difference of measures on `(n, d)` positions."""
    if positions.shape[1] == 1:
        return _cost_on_the_line(positions, surplus)
    _require_host(positions.shape[1], positions, surplus)
    places, rows = (np.asarray(x, float) for x in jax.device_get((positions, surplus)))
    costs = simplex.costs(places, rows.reshape(-1, len(places))).reshape(rows.shape[:-1])
    return to_device(costs.astype(float_dtype(positions, surplus)))


def _require_host(dimension: int, *trees: PyTree) -> None:
    if not is_concrete(*trees):
        raise ValueError(
            f"the Wasserstein distance in {dimension} dimensions runs on the host: "
            "call it outside jit, vmap and grad"
        )


@jax.jit
def _have_equal_mass(p: Measure, q: Measure) -> Array:
    dtype = float_dtype(p.log_weights, q.log_weights)
    imbalance = p.log_mass.astype(dtype) - q.log_mass.astype(dtype)
    return abs(imbalance) <= 2 * rounding_of_mass(jnp.dtype(jnp.float32))


@jax.jit
def _on_the_line(p: Measure, q: Measure, balanced: Array) -> Array:
    dtype = _dtype_of(p, q)
    parts = [_two_floats(_only_column(live_points(m)), dtype) for m in (p, q)]
    positions, remainders = (jnp.concatenate(x) for x in zip(*parts, strict=True))
    log_weights = jnp.concatenate([m.log_weights.astype(dtype) for m in (p, q)])
    # In units of the heaviest atom, equal weights are whole numbers and add up exactly.
    log_unit = finite_or_zero(lax.stop_gradient(log_weights).max())
    signs = jnp.concatenate(
        [jnp.ones_like(p.log_weights, dtype), -jnp.ones_like(q.log_weights, dtype)]
    )
    masses = jnp.exp(log_weights - log_unit)
    # Mass at infinity counts even where it underflows.
    masses = jnp.where(jnp.isinf(positions) & (masses == 0), jnp.finfo(dtype).tiny, masses)
    rounding = jnp.concatenate([rounding_of_weights(m.log_weights).astype(dtype) for m in (p, q)])
    surplus = jnp.where(log_weights == -jnp.inf, 0, signs * masses)
    cost = with_auto_axes(_area_between_cdfs, positions, surplus, remainders, rounding)
    return nan_unless(balanced, rescale(cost, log_unit))


@jax.jit
def _cost_on_the_line(positions: Array, surplus: Array) -> Array:
    dtype = float_dtype(positions, surplus)
    return _area_between_cdfs(positions[:, 0].astype(dtype), surplus.astype(dtype))


def _in_space(p: Measure, q: Measure) -> Array:
    """The distance in two or more dimensions, on the host."""
    measures = jax.device_get((p, q))
    alive = [m.log_weights != -np.inf for m in measures]
    simplex.require_pairs(int(alive[0].sum()) * int(alive[1].sum()))
    tables = []
    for columns in zip(*(jax.tree.leaves(m.points) for m in measures), strict=True):
        parts = [x.reshape(len(x), -1)[live] for x, live in zip(columns, alive, strict=True)]
        tables.append(_exact_on_host(parts))
    kept = [m.log_weights[live] for m, live in zip(measures, alive, strict=True)]
    log_weights = np.concatenate(kept, dtype=float)
    masses = np.maximum(np.exp(log_weights - log_weights.max()), np.finfo(float).tiny)
    masses[len(kept[0]) :] *= -1
    rounding = np.concatenate([rounding_of_weights(x) for x in kept])
    positions, surplus = simplex.net_surplus(np.concatenate(tables, 1), masses, rounding)
    with np.errstate(over="ignore", divide="ignore"):
        cost = np.exp(np.log(simplex.costs(positions, surplus[None])[0]) + log_weights.max())
        return to_device(np.asarray(cost, _dtype_of(p, q)))


def _exact_on_host(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenates the rows in float64. 64-bit integers are centred first, to keep their digits."""
    if all(x.dtype.kind in "iu" and x.dtype.itemsize == 8 for x in parts):
        whole = np.concatenate([x.astype(object) for x in parts])
        return (whole - np.sort(whole, 0)[len(whole) // 2]).astype(float)
    return np.concatenate([x.astype(float) for x in parts])


def _dtype_of(*trees: PyTree) -> np.dtype:
    """The dtype of a distance. Integers count as the widest float that JAX allows."""
    leaves = jax.tree.leaves(trees)
    if any(jnp.issubdtype(leaf.dtype, jnp.complexfloating) for leaf in leaves):
        raise ValueError("points must be real: give a complex one as two coordinates")
    whole = not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves)
    return jax.dtypes.canonicalize_dtype(float) if whole else float_dtype(*leaves)


def _only_column(points: PyTree) -> Array:
    return next(leaf for leaf in jax.tree.leaves(points) if leaf.size).ravel()


def _two_floats(values: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """The nearest floats, and the remainders that they leave of large integers like timestamps."""
    if not jnp.issubdtype(values.dtype, jnp.integer):
        return values.astype(dtype), jnp.zeros_like(values, dtype)
    low_bits = values & (2 ** (4 * values.dtype.itemsize) - 1)
    high, low = (values - low_bits).astype(dtype), low_bits.astype(dtype)
    nearest = high + low
    return nearest, low - (nearest - high)


@jax.jit
def _coordinates(leaves: list[Array]) -> Array:
    dtype, columns = _dtype_of(leaves), []
    for leaf in leaves:
        nearest, remainder = _two_floats(leaf.reshape(len(leaf), -1), dtype)
        if jnp.issubdtype(leaf.dtype, jnp.integer):  # Centring keeps large integers distinct.
            nearest = (nearest - jnp.sort(nearest, 0)[None, len(leaf) // 2]) + remainder
        columns.append(nearest)
    return jnp.concatenate(columns, 1)


def _area_between_cdfs(
    positions: Array, surplus: Array, remainders: Array | None = None, rounding: Array | None = None
) -> Array:
    """The optimal transport cost on the line: the area between two distribution functions.

    Args:
        positions: `(n,)` points, which need not be sorted or distinct.
        surplus: The `(..., n)` difference of the two measures.
        remainders: The digits of the positions that their dtype cannot hold.
        rounding: The relative error of each entry of an `(n,)` surplus. Entries at one position
            that cancel to within it are left out.
    """
    remainders = jnp.zeros_like(positions) if remainders is None else remainders
    order = jnp.lexsort(lax.stop_gradient((remainders, positions)))
    positions, remainders, surplus = positions[order], remainders[order], surplus[..., order]
    at_one_infinity = jnp.isinf(positions[1:]) & (positions[1:] == positions[:-1])
    widths = jnp.where(at_one_infinity, 0, jnp.diff(positions)) + jnp.diff(remainders)
    if rounding is not None:
        surplus = _drop_cancelling(surplus, rounding[order], widths != 0)
    flow = _flow_across_gaps(surplus)
    widths = jnp.broadcast_to(widths, flow.shape)
    # Unlike `abs`, the sign gives the subgradient at 0 that favours neither direction.
    area = (flow * jnp.sign(flow) * jnp.where(flow == 0, 0, widths)).sum(-1)
    return nan_unless(~jnp.isnan(positions).any(), area)


def _drop_cancelling(surplus: Array, rounding: Array, apart: Array) -> Array:
    """Zeroes the surplus at each position where it cancels to within its rounding.

    Otherwise the rounding error of a distant point that both measures share would be transported
    all the way, and could dominate the cost.
    """
    places = jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.cumsum(apart, dtype=jnp.int32)])
    terms = lax.stop_gradient(jnp.stack([surplus, abs(surplus) * rounding], 1))
    net, slack = segment_sum(terms, places, len(places))[places].T
    return jnp.where(abs(net) <= slack, snap(surplus, jnp.inf), surplus)


def _flow_across_gaps(surplus: Array) -> Array:
    """The mass that crosses each gap, from left to right."""
    # Each half is summed from its own end. Otherwise the rounding error of the bulk would reach a
    # far tail, and be multiplied by its wide gaps.
    volume = jnp.cumsum(abs(surplus), -1)
    from_left = jnp.cumsum(surplus, -1)[..., :-1]
    from_right = -jnp.cumsum(surplus[..., :0:-1], -1)[..., ::-1]
    return jnp.where(volume[..., :-1] <= volume[..., -1:] / 2, from_left, from_right)
