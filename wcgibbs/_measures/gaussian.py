"""The `Gaussian`: a normal law with a full covariance."""

from __future__ import annotations

import math
from typing import Annotated, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from wcgibbs._core.pytree import pytree_dataclass
from wcgibbs._core.status import Checked, Status, first_status, nan_unless
from wcgibbs._inputs.arrays import (
    ArrayLike,
    HostOrDevice,
    Key,
    as_array,
    as_count,
    float_dtype,
    is_concrete,
    require_shape,
)
from wcgibbs._measures.measure import Measure
from wcgibbs._measures.points import require_entries, to_device
from wcgibbs._measures.quadratic import Quadratic, as_quadratic, coefficients, in_one_dtype
from wcgibbs._measures.tables import matmul

# Mirrored correlations may differ by this much. That allows for rounding and for finite
# differences, and still catches a Cholesky factor that is passed as a covariance.
_MAX_ASYMMETRY = 1e-2


@pytree_dataclass
class Gaussian(Checked):
    r"""The normal law $N(m, \Sigma)$. It is a pytree, with the leaves `mean` and `covariance`.

    Given a `Quadratic` loss, its worst cases, tilts and Gibbs posteriors are exact. See
    [Continuous measures](../continuous.md) for the functions that take it.

    Args:
        mean: $m$, a vector, or a scalar for a law on scalars.
        covariance: $\Sigma$, a symmetric positive definite matrix, or a scalar's variance. Any
            other is an error, or a failed `status` if it is traced.

    Examples:
        >>> import wcgibbs as wg
        >>> worst = wg.worst_case(wg.Gaussian(0.0, 1.0), wg.Quadratic(0.0, 1.0), 2.0).check()
        >>> print(f"{worst.measure.mean:.3f} {worst.measure.covariance:.3f}")
        2.000 1.000
    """

    mean: Array
    covariance: Array
    _in_place_of_a_measure = (
        "Here a Gaussian has no closed form: pass Measure.empirical(gaussian.sample(key, num))"
    )

    def __init__(
        self, mean: Annotated[ArrayLike, "*d"], covariance: Annotated[ArrayLike, "*d *d"]
    ) -> None:
        mean, covariance = in_one_dtype(mean=mean, covariance=covariance)
        if mean.ndim > 1 or not mean.size:
            raise ValueError(f"mean must be a vector or a scalar; got shape {mean.shape}")
        require_shape(covariance, 2 * mean.shape, "covariance", f"for a mean of shape {mean.shape}")
        if is_concrete(covariance):
            _require_positive_definite(np.atleast_2d(jax.device_get(covariance)))
        vars(self).update(mean=to_device(mean), covariance=to_device(covariance))

    @property
    def status(self) -> Annotated[Array, ""]:  # type: ignore[override]
        """A `Status`: `CONVERGED` if this is a proper law.

        A tilt with no finite integral has an infinite covariance, and is `NOT_INTEGRABLE`.
        """
        return _status(self)

    def log_prob(self, z: Annotated[ArrayLike, "... *d"]) -> Annotated[Array, "..."]:
        """The log of the density.

        Args:
            z: One point, or points along leading axes.

        Returns:
            One number for each point.

        Examples:
            >>> import wcgibbs as wg
            >>> print(f"{wg.Gaussian(0.0, 1.0).log_prob(0.0):.4f}")
            -0.9189
        """
        z, shape = as_array(z, "z"), as_gaussian(self, "the Gaussian").mean.shape
        if shape and z.shape[-1:] != shape:
            raise ValueError(f"z must end in an axis of length {shape[0]}; got shape {z.shape}")
        return _log_prob(self, z)

    def sample(self, key: Key, num: int) -> Annotated[Array, "num *d"]:
        """Draws points independently. They are differentiable in the mean and the covariance.

        Args:
            key: A random key.
            num: How many to draw, a static integer.

        Returns:
            The draws, on the leading axis.

        Examples:
            >>> import jax
            >>> import wcgibbs as wg
            >>> wg.Gaussian([0, 0], [[2, 1], [1, 2]]).sample(jax.random.key(0), 5).shape
            (5, 2)
        """
        num, size = as_count(num, "num", 0), as_gaussian(self, "the Gaussian").mean.size
        require_entries(
            num * size, f"{num:,} draws", "draw them in batches, each with a key of its own"
        )
        return _sample(self, key, num)

    def expect(self, quadratic: Quadratic) -> Annotated[Array, ""]:
        r"""The mean of a quadratic, $\ell(m) + \operatorname{tr}(A \Sigma) / 2$.

        Args:
            quadratic: The loss $\ell$, whose matrix is $A$.

        Returns:
            The exact mean.

        Examples:
            >>> import wcgibbs as wg
            >>> print(wg.Gaussian(1.0, 4.0).expect(wg.Quadratic(2.0)))
            5.0
        """
        size = as_gaussian(self, "the Gaussian").mean.size
        return _expect(self, as_quadratic(quadratic, size, "the integrand"))


Law = TypeVar("Law", Measure, Gaussian)
"""A `Measure` or a `Gaussian`. The result is of the same kind as the argument."""


def as_gaussian(gaussian: Any, name: str, like: Gaussian | None = None) -> Gaussian:
    """Checks for one Gaussian, not a `vmap`'s stack of them, with as many coordinates as `like`."""
    if not isinstance(gaussian, Gaussian):
        raise ValueError(
            f"{name} must be a Gaussian, as the first argument is; got {type(gaussian).__name__}. "
            "To mix kinds, replace the first by Measure.empirical(gaussian.sample(key, num))"
        )
    if gaussian.covariance.ndim != 2 * gaussian.mean.ndim:
        raise ValueError(f"{name} is a stack of Gaussians: map over it with jax.vmap")
    if like is not None:
        require_shape(gaussian.mean, like.mean.shape, f"the mean of {name}", "as the first has")
    return gaussian


def mean_and_root(gaussian: Gaussian, dtype: Any) -> tuple[Array, Array]:
    """The mean as a vector, and the covariance's Cholesky factor; NaN unless the law is proper."""
    mean, covariance = (x.astype(dtype) for x in _as_vector_law(gaussian))
    proper = gaussian.status == Status.CONVERGED
    return nan_unless(proper, mean), nan_unless(proper, jnp.linalg.cholesky(covariance))


def _as_vector_law(gaussian: Gaussian) -> tuple[Array, Array]:
    """The mean and the covariance, with scalar points as vectors of length 1."""
    mean, covariance = gaussian.mean, gaussian.covariance
    on_scalars = covariance.ndim == mean.ndim
    return (mean[..., None], covariance[..., None, None]) if on_scalars else (mean, covariance)


def _is_symmetric(covariance: HostOrDevice) -> HostOrDevice:
    deviations = abs(covariance.diagonal(0, -2, -1)) ** 0.5
    allowed = _MAX_ASYMMETRY * deviations[..., :, None] * deviations[..., None, :]
    return (abs(covariance - covariance.swapaxes(-1, -2)) <= allowed).all((-1, -2))


def _require_positive_definite(covariance: np.ndarray) -> None:
    if not np.isfinite(covariance).all():
        raise ValueError(f"covariance must be finite; got {covariance}")
    if not _is_symmetric(covariance):
        raise ValueError(f"covariance must be symmetric; got {covariance}")
    symmetric = covariance / 2 + covariance.T / 2
    try:
        np.linalg.cholesky(symmetric)
    except np.linalg.LinAlgError:
        raise ValueError(
            "covariance must be positive definite; got one whose least eigenvalue is "
            f"{np.linalg.eigvalsh(symmetric)[0]:.3g}"
        ) from None


@jax.jit
def _status(gaussian: Gaussian) -> Array:
    mean, covariance = _as_vector_law(jax.lax.stop_gradient(gaussian))
    factored = jnp.isfinite(jnp.linalg.cholesky(covariance)).all((-1, -2))
    return first_status(
        ((covariance == jnp.inf).all((-1, -2)), Status.NOT_INTEGRABLE),
        (~jnp.isfinite(covariance).all((-1, -2)), Status.NONFINITE),
        (~(factored & _is_symmetric(covariance)), Status.NOT_POSITIVE_DEFINITE),
        (~jnp.isfinite(mean).all(-1), Status.NONFINITE),
    )


@jax.jit
def _log_prob(gaussian: Gaussian, z: Array) -> Array:
    mean, root = mean_and_root(gaussian, float_dtype(gaussian.mean, z))
    centred = z.astype(mean.dtype).reshape(-1, len(mean)) - mean[None, :]
    # Under `vmap`, a product with the inverse is one matmul, which is faster than many solves.
    inverse = solve_triangular(root, jnp.eye(len(mean), dtype=mean.dtype), lower=True)
    squares = (matmul(centred, inverse.T) ** 2).sum(1)
    log_volume = jnp.log(jnp.diag(root)).sum() + len(mean) * math.log(2 * math.pi) / 2
    return (-squares / 2 - log_volume).reshape(z.shape[: z.ndim - gaussian.mean.ndim])


@jax.jit(static_argnums=2)
def _sample(gaussian: Gaussian, key: Array, num: int) -> Array:
    mean, root = mean_and_root(gaussian, gaussian.mean.dtype)
    noise = jax.random.normal(key, (num, len(mean)), mean.dtype)
    return (mean[None, :] + matmul(noise, root.T)).reshape(num, *gaussian.mean.shape)


@jax.jit
def _expect(gaussian: Gaussian, quadratic: Quadratic) -> Array:
    dtype = float_dtype(gaussian.mean, quadratic.matrix)
    mean, covariance = (x.astype(dtype) for x in _as_vector_law(gaussian))
    value = quadratic(mean) + (coefficients(quadratic, dtype)[0] * covariance).sum() / 2
    return nan_unless(gaussian.status == Status.CONVERGED, value)
