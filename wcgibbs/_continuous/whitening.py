"""A quadratic loss in the coordinates where a Gaussian is the standard normal."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from wcgibbs._core.pytree import assemble
from wcgibbs._core.status import Status, failure, first_status
from wcgibbs._inputs.arrays import float_dtype
from wcgibbs._measures.gaussian import Gaussian, as_gaussian, mean_and_root
from wcgibbs._measures.quadratic import Quadratic, as_quadratic, coefficients
from wcgibbs._measures.tables import matmul


class Whitened(NamedTuple):
    """At the point `mean + root @ u`, the loss is `value + gradient @ u + u @ matrix @ u / 2`."""

    mean: Array
    root: Array
    value: Array
    gradient: Array
    matrix: Array
    status: Array  # `CONVERGED`, or what is wrong with the Gaussian or the loss.


def checked_pair(
    gaussian: Any, loss: Any, names: tuple[str, str] = ("reference", "loss")
) -> tuple[Gaussian, Quadratic]:
    return gaussian, as_quadratic(loss, as_gaussian(gaussian, names[0]).mean.size, names[1])


def whiten(gaussian: Gaussian, loss: Quadratic) -> Whitened:
    dtype = float_dtype(gaussian.mean, loss.matrix)
    mean, root = mean_and_root(gaussian, dtype)
    matrix, vector, _ = coefficients(loss, dtype)
    parts = loss(mean), matmul(matmul(matrix, mean) + vector, root), congruence(root, matrix)
    status = first_status(failure(gaussian.status), (~all_finite(*parts), Status.NONFINITE))
    return Whitened(mean, root, *parts, status)


def unwhiten(like: Gaussian, problem: Whitened, mean: Array, covariance: Array) -> Gaussian:
    """The Gaussian that has this mean and covariance in the whitened coordinates.

    If `like` is not a proper law, the result keeps its covariance, and so its status.
    """
    mean = (problem.mean + matmul(problem.root, mean)).reshape(like.mean.shape)
    covariance = congruence(problem.root.T, covariance).reshape(like.covariance.shape)
    kept = (like.status != Status.CONVERGED) & (like.status != Status.NONFINITE)
    covariance = jnp.where(kept, like.covariance.astype(covariance.dtype), covariance)
    return assemble(Gaussian, mean=mean, covariance=covariance)


def congruence(basis: Array, matrix: Array) -> Array:
    """`basis.T @ matrix @ basis`, exactly symmetric."""
    product = matmul(basis.T, matmul(matrix, basis))
    return product / 2 + product.T / 2


def identity_like(matrix: Array) -> Array:
    return jnp.eye(len(matrix), dtype=matrix.dtype)


def log_det_1p(matrix: Array) -> Array:
    """`log det(I + matrix)`, accurate for a small matrix too; NaN unless positive definite."""
    root = jnp.linalg.cholesky(identity_like(matrix) + matrix)
    # Each squared pivot is 1 plus this excess, which can be found without adding the 1.
    excess = jnp.diag(matrix) - (jnp.tril(root, -1) ** 2).sum(1)
    small = (abs(excess) < 0.5) & all_finite(root)
    near_one = jnp.log1p(jnp.where(small, excess, 0))
    return jnp.where(small, near_one, 2 * jnp.log(jnp.diag(root))).sum()


def all_finite(*arrays: Array) -> Array:
    return jnp.stack([jnp.isfinite(x).all() for x in arrays]).all()
