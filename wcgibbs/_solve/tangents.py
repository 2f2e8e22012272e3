"""What the derivative rules of all balls share."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import replicated, sharded_like
from wcgibbs._core.pytree import PyTree, select

T = TypeVar("T")


def by_radius(rule: Callable[..., T], radii: Array, *per_radius: PyTree) -> T:
    """`rule(radius, *per_radius)` for a scalar or a vector of radii.

    It takes the radii one at a time, and reverse mode recomputes each, so that it needs the memory
    of only one solve.
    """
    if radii.ndim == 0:
        return rule(radii, *per_radius)
    one = jax.checkpoint(lambda arguments: rule(*arguments))
    return sharded_like(radii, lax.map(one, replicated((radii, *per_radius))))


def times(tangent: Array, factor: Array, infinite: Array) -> Array:
    """`tangent * factor`, with a factor of inf where `infinite`. A zero tangent still gives 0."""
    huge = jnp.finfo(factor.dtype).max
    first, second = jnp.where(infinite, huge, factor), jnp.where(infinite, huge, 1)
    # The barrier keeps the compiler from multiplying the two factors first.
    return lax.optimization_barrier(tangent * first) * second.astype(factor.dtype)


def branch(
    condition: Array, chosen: Callable[..., T], otherwise: Callable[..., T], *arguments: PyTree
) -> T:
    """`jnp.where` of two functions, in which a NaN on the unused side reaches no derivative."""

    def gated(open_: Array) -> PyTree:
        return jax.tree.map(lambda x: _gate(open_, x), arguments)

    return select(condition, chosen(*gated(condition)), otherwise(*gated(~condition)))


def _gate(open_: Array, x: Array) -> Array:
    floating = jnp.issubdtype(jnp.result_type(x), jnp.floating)
    return jnp.where(open_, x, lax.stop_gradient(x)) if floating else x


def solve_ridged(matrix: Array, right: Array) -> Array:
    """Solves a positive semi-definite system. A tiny ridge allows for repeated constraints."""
    diagonal = lax.stop_gradient(jnp.diagonal(matrix))
    if len(diagonal) == 1:
        return right / jnp.where(diagonal > 0, matrix[0], jnp.inf)
    scale = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)
    ridge = jnp.diag(jnp.where(diagonal > 0, 4 * jnp.finfo(scale.dtype).eps, jnp.ones_like(scale)))
    return scale * jnp.linalg.solve(scale[:, None] * matrix * scale[None, :] + ridge, scale * right)
