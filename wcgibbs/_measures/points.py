"""The support of a measure: a pytree of arrays that share a leading axis."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wcgibbs._backend.placement import is_distributed, with_auto_axes
from wcgibbs._core.pytree import PyTree, take
from wcgibbs._inputs.arrays import HostOrDevice, as_array, on_host, require_within
from wcgibbs._measures.narrowing import float32_merges_points, warn_of_merged_points

_MAX_ENTRIES = 2**30
_MAX_PRODUCTS = 2 * 10**11  # To form and factor the particles' covariance.


def to_device(array: HostOrDevice) -> Array:
    """Moves host values to the device. The user passed them, so a transfer guard must allow it."""
    if isinstance(array, jax.Array):
        return array
    with jax.transfer_guard_host_to_device("allow"):
        return jnp.asarray(array)


def _is_array_literal(node: Any) -> bool:
    """Whether `node` is a list or tuple that stands for one array. A tuple of lists does not."""
    if not isinstance(node, list | tuple) or not jax.tree.leaves(node):
        return False
    nested = isinstance(node, list) and all(isinstance(row, list | tuple) for row in node)
    return all(
        isinstance(x, numbers.Number | str) or getattr(x, "shape", None) == ()
        for x in (jax.tree.leaves(node) if nested else node)
    )


def _as_leaf(leaf: Any, name: str, on_merge: Callable[[str], None]) -> Array:
    if isinstance(leaf, jax.Array):
        return leaf
    array = as_array(leaf, name)
    if not on_host(array):
        return array
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrow.dtype != array.dtype and array.ndim and array.size:
        if array.dtype.kind in "iu" and (narrow != array).any():
            raise ValueError(f"{name} holds integers too large for {narrow.dtype}: enable x64")
        if array.dtype.kind == "f" and float32_merges_points(array):
            on_merge(name)
    return to_device(narrow)


def as_points(
    points: PyTree, name: str = "points", on_merge: Callable[[str], None] = warn_of_merged_points
) -> PyTree:
    """Converts the leaves of `points` to JAX arrays, and checks that they have equally many rows.

    `on_merge(name)` is called for each float64 leaf whose differences are lost in float32.
    """
    points = jax.tree.map(
        lambda leaf: _as_leaf(leaf, name, on_merge), points, is_leaf=_is_array_literal
    )
    shapes = [leaf.shape for leaf in jax.tree.leaves(points)]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(f"the leaves of {name} must share a leading axis; got shapes {shapes}")
    if not shapes or shapes[0][0] == 0:
        raise ValueError(f"{name} must hold at least one row; got shapes {shapes}")
    return points


def as_particles(samples: PyTree, name: str) -> PyTree:
    """Like `as_points`, for the draws that sequential Monte Carlo starts from."""
    samples = as_points(samples, name)
    size, dimension = num_rows(samples), entries_per_row(samples)
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(samples)]
    if size < 2 or any(dtype not in (jnp.float32, jnp.float64) for dtype in dtypes):
        raise ValueError(
            f"{name} must be at least two draws in float32 or float64; got {size} of {dtypes}"
        )
    require_within(
        dimension**2 * (size + dimension),
        _MAX_PRODUCTS,
        f"products for the covariance of {size:,} particles in {dimension:,} dimensions",
        "sample fewer of the model's parameters, or use fewer particles",
    )
    return samples


def exact_columns(points: PyTree) -> list[Array]:
    """Columns that keep every digit of the points, by viewing float64 as pairs of integers."""

    def column(leaf: Any) -> Array:
        array = leaf if isinstance(leaf, jax.Array) else as_array(leaf, "points")
        if on_host(array) and array.dtype == np.float64:
            canonical = np.ascontiguousarray(np.where(np.isnan(array), np.nan, array + 0.0))
            return to_device(canonical.reshape(len(array), -1).view(np.uint32))
        return to_device(array)

    return [column(leaf) for leaf in jax.tree.leaves(points, _is_array_literal)]


def num_rows(points: PyTree) -> int:
    return jax.tree.leaves(points)[0].shape[0]


def entries_per_row(points: PyTree) -> int:
    return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(points))


def require_entries(count: int, what: str, remedy: str) -> None:
    """Refuses more numbers than fill 4 GiB in float32. A symbolic `count` is not checked."""
    if isinstance(count, int):
        require_within(count, _MAX_ENTRIES, f"numbers for {what}", remedy)


def common_dtype(*leaves: Array) -> np.dtype:
    """The dtype that all these leaves promote to, whatever `jax_numpy_dtype_promotion` is."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*leaves)
        whole = any(jnp.issubdtype(leaf.dtype, jnp.integer) for leaf in leaves)
        # JAX would promote an integer and a 16-bit float to that float.
        narrow = whole and jnp.issubdtype(dtype, jnp.floating)
        return jnp.promote_types(dtype, jnp.float32) if narrow else dtype


@jax.jit
def without_massless(points: PyTree, log_weights: Array) -> PyTree:
    """Replaces each point with no mass by a live one, so that a NaN cannot reach a gradient."""
    live = log_weights != -jnp.inf

    def first_live(points: PyTree, live: Array) -> PyTree:
        if not is_distributed((points, live)):
            return take(points, jnp.argmax(live))
        index = jnp.arange(len(live))
        chosen = index == jnp.where(live, index, len(live) - 1).min()
        return jax.tree.map(
            lambda x: jnp.where(_broadcastable(chosen, x), x, 0).sum(0, x.dtype), points
        )

    stand_in = with_auto_axes(first_live, jax.lax.stop_gradient(points), live)
    return jax.tree.map(
        lambda x, row: jnp.where(_broadcastable(live, x), x, row[None]), points, stand_in
    )


def _broadcastable(flags: Array, leaf: Array) -> Array:
    return jnp.expand_dims(flags, tuple(range(1, leaf.ndim)))
