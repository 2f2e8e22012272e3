"""Where arrays live (platform, mesh and sharding), and which implementation suits them there."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from wcgibbs._backend.native import plain_only
from wcgibbs._backend.tuning import MAX_INDEX

PyTree = Any
T = TypeVar("T")
AxisName = Hashable | None


def _meshes(arrays: PyTree) -> list[AbstractMesh]:
    placed = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays)]
    return [*placed, jax.sharding.get_abstract_mesh()]


def has_mesh(arrays: PyTree) -> bool:
    """Whether the arrays are on a mesh, even a mesh of one device, or inside `shard_map`."""
    return not all(mesh.empty for mesh in _meshes(arrays))


def is_distributed(arrays: PyTree) -> bool:
    """Whether the compiler may split these arrays over devices.

    Such an array must never be sliced or looped over, which would gather it. Inside `shard_map`
    a device sees only its own block, which is not distributed.
    """
    return any(
        size > 1 and name not in mesh.manual_axes
        for mesh in _meshes(arrays)
        for name, size in mesh.shape.items()
    )


def is_vmap_axis(axis_name: AxisName) -> bool:
    """Whether `axis_name` includes an axis of `vmap`, not only axes of `shard_map`."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return any(name is not None and name not in manual for name in names)


def needs_plain_form(arrays: PyTree) -> bool:
    """Whether to avoid the tuned implementations, which slice the arrays with int32 indices."""
    too_long = any(leaf.size > MAX_INDEX for leaf in jax.tree.leaves(arrays))
    return plain_only() or too_long or is_distributed(arrays)


def by_platform(
    arrays: PyTree,
    cpu: Callable[[], T],
    plain: Callable[[], T],
    accelerator: Callable[[], T] | None = None,
) -> T:
    """Runs `cpu` on one CPU, `accelerator` on one accelerator, and `plain` everywhere else."""
    if needs_plain_form(arrays):
        return plain()
    return lax.platform_dependent(cpu=cpu, default=accelerator or plain)


@contextlib.contextmanager
def on_cpu_in_float64() -> Iterator[None]:
    """Computes on the host's CPU in float64, which an accelerator may lack. Allows transfers."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        device = None
    with jax.default_device(device), jax.enable_x64(), jax.transfer_guard("allow"):
        yield


def _explicit_mesh(arrays: PyTree) -> AbstractMesh | None:
    return next((mesh for mesh in _meshes(arrays) if mesh.explicit_axes), None)


def in_mesh_of(arrays: PyTree) -> contextlib.AbstractContextManager[Any]:
    """Enters the arrays' Explicit mesh, without which JAX cannot `vmap` a loop over its axes."""
    mesh = _explicit_mesh(arrays)
    return contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh)


def with_auto_axes(function: Callable[..., T], *args: Any, like: jax.Array | None = None) -> T:
    """Calls `function`, letting the compiler shard its insides.

    Gathers and scatters raise on the Explicit axes of a mesh. The result is replicated, or is
    sharded `like` an array.
    """
    mesh = _explicit_mesh(args)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        axes = mesh.explicit_axes
        spec = PartitionSpec() if like is None else jax.typeof(like).sharding.spec
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=spec)(*args)


def _resharded(arrays: T, mesh: AbstractMesh | None, spec: PartitionSpec) -> T:
    return arrays if mesh is None else jax.sharding.reshard(arrays, NamedSharding(mesh, spec))


def replicated(arrays: T) -> T:
    """Gives each device a whole copy of the arrays, since JAX cannot loop over an Explicit axis."""
    return _resharded(arrays, _explicit_mesh(arrays), PartitionSpec())


def sharded_like(like: jax.Array, arrays: T) -> T:
    return _resharded(arrays, _explicit_mesh(like), jax.typeof(like).sharding.spec)


def total(values: jax.Array, axis_name: AxisName) -> jax.Array:
    """The sum of all entries, across `axis_name` too."""
    local = values.sum()
    return local if axis_name is None else lax.psum(local, axis_name)


def largest(values: jax.Array, axis_name: AxisName) -> jax.Array:
    """The largest entry, across `axis_name` too. It has no derivative, as `pmax` has none."""
    local = lax.stop_gradient(values).max()
    return local if axis_name is None else lax.pmax(local, axis_name)


def broadcast_like(array: jax.Array, other: jax.Array) -> jax.Array:
    """Broadcasts `array` against `other`, and shards it in the same way."""
    padded = jnp.expand_dims(array, range(other.ndim - array.ndim))
    return padded + jnp.zeros_like(other, array.dtype)
