"""The arguments that make a risk a reduction like `jnp.mean`: weights, a mask and axes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_tuple

from wcgibbs._backend.placement import AxisName, broadcast_like, in_mesh_of
from wcgibbs._core.atoms import Atoms
from wcgibbs._inputs.arrays import (
    ArrayLike,
    HostOrDevice,
    as_array,
    as_floats,
    as_scalar,
    float_dtype,
    log_of_weights,
    on_host,
)
from wcgibbs._inputs.parameters import require_not_negative

T = TypeVar("T")
Shape = tuple[int, ...]
Axis = int | Sequence[int] | None


@dataclasses.dataclass(frozen=True)
class Reduction:
    """Which axes of an array are reduced. Each index of the others is a lane."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], axis: Axis) -> "Reduction":
        try:
            axes = normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape))
        except (TypeError, ValueError) as error:
            raise ValueError(f"axis {axis!r} does not fit losses of shape {shape}") from error
        if any(shape[i] == 0 for i in axes):
            raise ValueError(f"losses must hold at least one entry; got shape {shape}")
        return cls(shape, axes)

    @property
    def kept(self) -> list[int]:
        return [i for i in range(len(self.shape)) if i not in self.axes]

    @property
    def lane_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[i] for i in sorted(self.axes))

    def lies_along_axes(self, array: HostOrDevice, name: str) -> bool:
        """Whether it has the shape of the reduced axes. A mask is never read that way."""
        along = tuple(self.shape[i] for i in self.axes)
        return name != "where" and bool(self.kept) and array.shape == along

    def aligned(self, array: HostOrDevice, name: str) -> HostOrDevice:
        """`array` in a shape that broadcasts to the losses'."""
        if not self.lies_along_axes(array, name):
            _joint_shape({name: array.shape, "losses": self.shape})
            return array
        spread = [size if i in self.axes else 1 for i, size in enumerate(self.shape)]
        return array.transpose(np.argsort(self.axes)).reshape(spread)

    def map(self, function: Callable[[Any, Array], T], arrays: Any, parameter: Array) -> T:
        """`function(lane, parameter)` for each lane of `arrays`.

        The arrays' leading axes are those of the losses. The parameter, such as the radius,
        broadcasts against the lanes.
        """
        lanes = np.array([self.shape[i] for i in self.kept], int)
        shape = np.broadcast_shapes(tuple(lanes), parameter.shape)
        # Along these axes of the result only the parameter varies, so they share a sweep.
        swept = np.pad(lanes, (len(shape) - len(lanes), 0), constant_values=-1) != shape

        def lanes_first(x: Array) -> Array:
            x = x.transpose(*self.kept, *sorted(self.axes), *range(len(self.shape), x.ndim))
            return x.squeeze(tuple(np.flatnonzero(swept[len(shape) - len(lanes) :])))

        arrays = jax.tree.map(lanes_first, arrays)
        if parameter.ndim:
            first = jax.tree.leaves(arrays)[0]
            # `vmap` wants a mapped axis to be sharded alike in all of its arguments.
            blank = jnp.zeros_like(first).sum(range(int((~swept).sum()), first.ndim))
            parameter = broadcast_like(
                parameter, jnp.expand_dims(blank, np.flatnonzero(swept).tolist())
            )
        for only_parameter in swept[::-1]:
            function = jax.vmap(
                function, (None if only_parameter else 0, 0 if parameter.ndim else None)
            )
        with in_mesh_of(arrays):
            return function(arrays, parameter)

    def per_lane(self, value: ArrayLike, name: str, axis: Axis) -> HostOrDevice:
        """A parameter such as gamma: a scalar or, with `axis`, an array for `map`."""
        array, lanes = as_array(value, name), tuple(self.shape[i] for i in self.kept)
        if axis is None or not array.ndim:
            return as_scalar(array, name)
        _joint_shape({name: array.shape, "the axes that are kept": lanes})
        return as_floats(array.astype(np.float64), name) if on_host(array) else array

    def radii(self, gamma: ArrayLike, axis: Axis) -> HostOrDevice:
        return require_not_negative(self.per_lane(gamma, "gamma", axis), "gamma")


def gather_atoms(
    losses: HostOrDevice,
    shape: tuple[int, ...],
    axis: Axis,
    axis_name: AxisName,
    **given: ArrayLike | None,
) -> tuple[Atoms, Reduction]:
    """Checks the arguments of a risk function. The arrays of the result are not yet broadcast.

    Args:
        losses: The losses, already converted to floats.
        shape: Their shape, less any axis of candidates.
        axis: The axes to reduce.
        axis_name: A named axis to reduce across as well.
        **given: `weights`, `log_weights`, `where`, and any other array with an entry per loss.
    """
    arrays = {name: as_array(value, name) for name, value in given.items() if value is not None}
    if {"weights", "log_weights"} <= arrays.keys():
        raise ValueError("pass weights or log_weights, not both")
    reduction = Reduction.of(_shape_with(shape, arrays, axis), axis)
    arrays = {name: reduction.aligned(array, name) for name, array in arrays.items()}
    weights, log_weights, mask = map(arrays.get, ("weights", "log_weights", "where"))
    if mask is not None and jnp.issubdtype(mask.dtype, jnp.floating):
        raise ValueError(f"where must be boolean or integer; got dtype {mask.dtype}")
    if weights is not None and on_host(weights):  # Logs hold any ratio of float64 weights.
        log_weights = log_of_weights(weights, "weights", losses.dtype, axis_name is not None)
        weights = None
    elif log_weights is not None and on_host(log_weights):
        log_weights = _centred(log_weights, reduction, axis_name).astype(losses.dtype)
    dtype = float_dtype(losses, weights, log_weights)
    losses, weights, log_weights = (
        None if x is None else x.astype(dtype) for x in (losses, weights, log_weights)
    )
    mask = None if mask is None else mask.astype(bool)
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    return Atoms(losses, log_weights, mask, axis_name, weights=weights), reduction


def broadcast(atoms: Atoms, reduction: Reduction) -> Atoms:
    """Gives the losses, the weights and the mask one shape and one sharding."""
    losses = atoms.losses
    if losses.shape != reduction.shape:
        for other in jax.tree.leaves(atoms):
            losses = broadcast_like(losses, jnp.expand_dims(other, range(losses.ndim - other.ndim)))
        losses = jnp.broadcast_to(losses, reduction.shape)
    return jax.tree.map(lambda x: losses if x is atoms.losses else broadcast_like(x, losses), atoms)


def _shape_with(shape: Shape, arrays: dict[str, HostOrDevice], axis: Axis) -> Shape:
    """The losses' shape, broadcast against the arrays that do not lie along the reduced axes."""
    try:
        own = Reduction.of(shape, axis)
        arrays = {name: x for name, x in arrays.items() if not own.lies_along_axes(x, name)}
    except ValueError:  # The axis may fit the broadcast shape.
        pass
    joint = _joint_shape({name: x.shape for name, x in arrays.items()} | {"losses": shape})
    for name, array in arrays.items():
        if (
            axis is None
            and array.size == math.prod(shape) < math.prod(joint)
            and (np.broadcast_shapes(array.shape, shape) == joint)
        ):
            raise ValueError(
                f"{name} must broadcast to the losses' shape {shape}; got {array.shape}, which "
                "would pair every entry with every loss: reshape one of the two"
            )
    return joint


def _joint_shape(shapes: dict[str, Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        *names, last = shapes
        raise ValueError(
            f"{' and '.join(names)} must broadcast against {last}; got shapes "
            + " and ".join(map(str, shapes.values()))
        ) from None


def _centred(log_weights: np.ndarray, reduction: Reduction, axis_name: AxisName) -> np.ndarray:
    """Each lane's log-weights less their largest, so that narrowing to float32 loses nothing."""
    bad = ~(log_weights < np.inf)
    if bad.any():
        raise ValueError(f"log_weights must not be NaN or inf; got {log_weights[bad][0]}")
    if axis_name is None and not (log_weights > -np.inf).any():
        raise ValueError("log_weights must not all be -inf")
    rank = len(reduction.shape)
    log_weights = np.array(log_weights, np.float64, ndmin=rank)
    peaks = log_weights.max(reduction.axes, keepdims=True)
    return log_weights - np.where(peaks > -np.inf, peaks, 0)
