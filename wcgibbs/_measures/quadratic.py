"""The `Quadratic`: a loss whose tilts of a Gaussian are Gaussians."""

from __future__ import annotations

from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from wcgibbs._core.pytree import pytree_dataclass
from wcgibbs._inputs.arrays import ArrayLike, as_array, float_dtype, require_shape
from wcgibbs._measures.points import to_device
from wcgibbs._measures.tables import matmul


@pytree_dataclass
class Quadratic:
    r"""The loss $\ell(z) = z^\top A z / 2 + b^\top z + c$. It is a pytree, and a function.

    With a `Gaussian`, it gets answers in closed form. Called with several arguments, such as a
    model and a point, it joins them into one vector $z$.

    Args:
        matrix: $A$, of any sign and rank. Only its symmetric part counts. It is a scalar if the
            points are.
        vector: $b$. A scalar is repeated for each coordinate.
        constant: $c$.

    Examples:
        >>> import wcgibbs as wg
        >>> squared_error = wg.Quadratic([[2.0, -2.0], [-2.0, 2.0]])
        >>> print(squared_error([1.0, 4.0]), squared_error(1.0, 4.0))
        9.0 9.0
    """

    matrix: Array
    vector: Array
    constant: Array

    def __init__(
        self,
        matrix: Annotated[ArrayLike, "*d *d"],
        vector: Annotated[ArrayLike, "*d"] = 0,
        constant: Annotated[ArrayLike, ""] = 0,
    ) -> None:
        matrix, vector, constant = in_one_dtype(matrix=matrix, vector=vector, constant=constant)
        shape = matrix.shape[:1]
        if matrix.shape != 2 * shape or not matrix.size:
            raise ValueError(f"matrix must be square, or a scalar; got shape {matrix.shape}")
        if vector.ndim:
            require_shape(vector, shape, "vector", "one entry for each row of matrix")
        require_shape(constant, (), "constant", "a scalar")
        vector = jnp.broadcast_to(to_device(vector), shape)
        vars(self).update(matrix=to_device(matrix), vector=vector, constant=to_device(constant))

    def __call__(self, *parts: ArrayLike) -> Annotated[Array, ""]:
        arrays = [as_array(part, "the point") for part in parts]
        dtype = float_dtype(self.matrix, *arrays)
        matrix, vector, constant = coefficients(self, dtype)
        if any(x.ndim > 1 for x in arrays) or sum(x.size for x in arrays) != len(vector):
            raise ValueError(
                f"the Quadratic takes one point of {len(vector)} numbers (map over points with "
                f"jax.vmap); got shapes {[x.shape for x in arrays]}"
            )
        point = jnp.concatenate([jnp.ravel(x.astype(dtype)) for x in arrays])
        return matmul(point, matmul(matrix, point) / 2 + vector) + constant


def in_one_dtype(**values: ArrayLike) -> list[Any]:
    """The arrays in the widest of their floating dtypes, or the default one if all are integers."""
    arrays = [as_array(value, name) for name, value in values.items()]
    floats = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    dtype = float_dtype(*floats) if floats else jnp.result_type(float)
    return [x.astype(dtype) for x in arrays]


def coefficients(quadratic: Quadratic, dtype: Any) -> tuple[Array, Array, Array]:
    """The symmetric matrix, the vector and the constant. Scalar points count as one dimension."""
    if quadratic.constant.ndim:
        raise ValueError("the Quadratic is a stack of them: map over it with jax.vmap")
    matrix = jnp.atleast_2d(quadratic.matrix).astype(dtype)
    vector = jnp.atleast_1d(quadratic.vector).astype(dtype)
    return matrix / 2 + matrix.T / 2, vector, quadratic.constant.astype(dtype)


def as_quadratic(loss: Any, size: int, name: str = "loss") -> Quadratic:
    """Checks that the loss of a Gaussian is a `Quadratic` in `size` coordinates."""
    if not isinstance(loss, Quadratic):
        raise ValueError(
            f"a Gaussian has closed forms only if {name} is a Quadratic; got "
            f"{type(loss).__name__}. For any other function, replace the Gaussian by "
            "Density(gaussian.log_prob, gaussian.sample(key, 2000)), or by "
            "Measure.empirical(gaussian.sample(key, num))"
        )
    if loss.vector.size != size and not loss.constant.ndim:
        raise ValueError(f"{name} must be a Quadratic in {size} numbers; got {loss.vector.size}")
    return loss
