"""Converts what users pass into arrays, and refuses what is known to be wrong before tracing.

Python and NumPy values stay on the host here, where they can be checked. JAX arrays are passed on
unread, since reading one would wait for its device. If they are invalid, the solvers return NaN.
"""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from wcgibbs._core.logspace import safe_log
from wcgibbs._inputs.frames import from_tensor, numbers_of

_ROWS_SHOWN = 20
_INDEX_LIMIT = 2**31


class SupportsArray(Protocol):
    """What NumPy can convert: its scalars, a tensor, or a column of pandas, Polars or PyArrow."""

    def __array__(self) -> np.ndarray: ...


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


Array = jax.Array
# Nested input is typed as `list` or `tuple`, because a nested `Sequence` would also admit strings.
ArrayLike = Array | np.ndarray | SupportsArray | float | Sequence[float] | list | tuple
"""A JAX or NumPy array, a number, a list, or a column of pandas, Polars or PyArrow."""
PyTreeLike = ArrayLike | Mapping | Dataclass
"""An `ArrayLike`, or tuples, mappings and registered dataclasses of them."""
Labels = SupportsArray | Sequence[Hashable] | Mapping
"""A column of labels of any type, or a frame or a mapping of such columns."""
Key = Array
"""A random key, as from `jax.random.key`."""
HostOrDevice = Any
"""A NumPy array or a JAX array."""


def on_host(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def is_concrete(*trees: Any) -> bool:
    """Whether the values can be read here, outside every transformation."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_array(value: ArrayLike, name: str) -> HostOrDevice:
    """A real-valued array: a JAX array if `value` holds one, or else a NumPy array."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} is a masked array: fill it, and give those entries no weight")
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)
    ):
        value = jnp.asarray(value)
    if not isinstance(value, jax.Array):
        value = _to_numpy(value, name)
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must hold real numbers; got dtype {value.dtype}")
    return value


def _to_numpy(value: Any, name: str) -> np.ndarray:
    value = from_tensor(value)
    try:
        built_in = isinstance(value, np.ndarray | np.generic | int | float | list | tuple)
        array = None if built_in else numbers_of(value, name)
        array = np.asarray(value) if array is None else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error
    return array


def float_dtype(*arrays: HostOrDevice) -> np.dtype:
    """float64 if any array is float64 and JAX allows it, or else float32."""
    wide = any(array is not None and array.dtype == np.float64 for array in arrays)
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def as_floats(value: ArrayLike, name: str) -> HostOrDevice:
    """Converts `value` to the floating dtype that it will be computed in."""
    array = as_array(value, name)
    with np.errstate(over="ignore"):  # A value that overflows is reported later, by a status.
        return array if array.dtype == float_dtype(array) else array.astype(float_dtype(array))


def as_scalar(
    value: ArrayLike, name: str, *, at_least: float | None = None, above: float | None = None
) -> HostOrDevice:
    """A floating scalar, checked against its bounds if it is on the host."""
    array = as_array(value, name)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar (sweep with jax.vmap); got shape {array.shape}")
    if not on_host(array):
        return array
    if at_least is not None and array < at_least:
        raise ValueError(f"{name} must be at least {at_least}; got {array}")
    if above is not None and array <= above:
        raise ValueError(f"{name} must be greater than {above}; got {array}")
    return as_floats(array.astype(np.float64), name)


def as_count(value: Any, name: str, at_least: int = 1) -> int:
    """Checks for a static integer, such as one that sets a shape."""
    try:
        count = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be a static integer; got {value!r}") from None
    if count < at_least or isinstance(value, bool):
        raise ValueError(f"{name} must be an integer of at least {at_least}; got {value!r}")
    return count


def as_indices(value: ArrayLike, name: str, limit: int) -> HostOrDevice:
    """Converts to int32 indices. On the host, it checks that they are in `[0, limit)`."""
    array = as_array(value, name)
    if jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} must hold integers; got dtype {array.dtype}")
    limit = min(limit, _INDEX_LIMIT)
    if on_host(array) and array.size and not 0 <= array.min() <= array.max() < limit:
        raise ValueError(
            f"{name} must lie in [0, {limit}); got values from {array.min()} to {array.max()}"
        )
    wide = not on_host(array) and array.dtype.itemsize > 4
    return _narrow_indices(array) if wide else array.astype(np.int32)


@jax.jit
def _narrow_indices(indices: Array) -> Array:
    """Casts to int32, with -1 for any value that does not fit and might wrap into range."""
    narrow = indices.astype(np.int32)
    return jnp.where(narrow.astype(indices.dtype) == indices, narrow, -1)


def require_shape(array: HostOrDevice, shape: tuple[int, ...], name: str, why: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, {why}; got shape {array.shape}")


def log_of_weights(
    weights: ArrayLike, name: str, dtype: Any = None, allow_empty: bool = False
) -> HostOrDevice:
    """The logs of `weights`, up to an added constant. A zero gives -inf and a zero gradient."""
    array = as_array(weights, name)
    if dtype is None:
        floating = jnp.issubdtype(array.dtype, jnp.floating)
        dtype = float_dtype(array) if floating else jnp.result_type(float)
    if not on_host(array):
        return safe_log(array.astype(np.promote_types(dtype, float_dtype(array)))).astype(dtype)
    array = array.astype(np.float64)
    bad = ~(np.isfinite(array) & (array >= 0))
    if bad.any():
        raise ValueError(f"{name} must be finite and not negative; got {array[bad][0]}")
    if not array.any() and not allow_empty:
        raise ValueError(f"{name} must not all be zero")
    with np.errstate(divide="ignore"):
        return np.log(array / (array.max(initial=0) or 1)).astype(dtype)


def as_rows(values: ArrayLike, name: str) -> np.ndarray:
    """Converts to a float64 NumPy vector that is not empty."""
    array = as_array(values, name)
    if not is_concrete(array):
        raise ValueError(f"{name} is traced, but this runs on the host: call it outside jit")
    if array.ndim != 1 or not array.size:
        raise ValueError(
            f"{name} must be a vector with one entry for each row; got shape {array.shape}"
        )
    return np.asarray(jax.device_get(array), np.float64)


def as_finite_rows(values: ArrayLike, name: str) -> np.ndarray:
    """Like `as_rows`, but refuses any NaN, null or inf, and names the rows that hold them."""
    array = as_rows(values, name)
    rows = np.flatnonzero(~(abs(array) <= jnp.finfo(jnp.result_type(float)).max))
    if rows.size:
        shown = ", ".join(f"{row} ({array[row]})" for row in rows[:_ROWS_SHOWN])
        more = f" and {rows.size - _ROWS_SHOWN} more" if rows.size > _ROWS_SHOWN else ""
        raise ValueError(
            f"{name} must be finite in {jnp.result_type(float)}, but not so at "
            f"row{'s' * (rows.size > 1)} {shown}{more}. Nothing is clipped: fix or drop these rows"
        )
    return array


def common_offset(values: np.ndarray) -> float:
    """The point of the values' range that is nearest to 0. Subtracting it loses no digits."""
    return float(np.clip(0, values.min(), values.max()))


def common_scale(values: np.ndarray) -> float:
    """A power of two to divide extreme values by; 1 for values between about 1e-120 and 1e120.

    XLA flushes subnormal numbers to zero, and sums of numbers near the largest float overflow.
    """
    exponent = int(np.frexp(abs(values).max())[1])
    return 2.0 ** (exponent - min(max(exponent, -400), 400))


def host_generator(key: Array | None) -> np.random.Generator:
    """A NumPy generator seeded by a JAX key, or with a fixed seed."""
    return np.random.default_rng(0 if key is None else jax.device_get(jax.random.key_data(key)))


def require_within(size: int, limit: int, what: str, remedy: str) -> None:
    """Refuses a `size` past `limit`. `what` is a plural noun. docs/limits.md lists every limit."""
    if size > limit:
        raise ValueError(f"this needs {size:,} {what}, past the limit of {limit:,}: {remedy}")
