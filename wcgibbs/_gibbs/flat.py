"""Converts a pytree of draws, and functions of one draw, to the vectors that the sampler moves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from wcgibbs._core.pytree import PyTree, take
from wcgibbs._inputs.arrays import float_dtype

OfVector = Callable[[Array], Array]


class Flat(NamedTuple):
    start: Array  # (size, dimension), in the widest dtype of the draws. It has no derivative.
    unravel: Callable[[Array], PyTree]

    def scalar(self, function: Callable[..., Any], name: str, of: str = "model") -> OfVector:
        """The function of a vector, checked to return a scalar."""

        def of_vector(vector: Array) -> Array:
            value = jnp.asarray(function(self.unravel(vector)), vector.dtype)
            if value.shape:
                raise ValueError(
                    f"{name} must return a scalar for one {of}; got shape {value.shape}"
                )
            return value

        return of_vector

    def frozen(self, function: OfVector) -> OfVector:
        """The function with no derivative in what it closes over, so that a run needs none."""
        converted, closed_over = jax.closure_convert(function, self.start[0])
        closed_over = lax.stop_gradient(closed_over)
        return lambda vector: converted(vector, *closed_over)


def flatten(samples: PyTree) -> Flat:
    dtype, first = float_dtype(*jax.tree.leaves(samples)), take(samples, 0)
    widened = jax.tree.map(lambda leaf: leaf.astype(dtype), samples)
    _, unravel_wide = ravel_pytree(take(widened, 0))

    def unravel(vector: Array) -> PyTree:
        return jax.tree.map(lambda x, like: x.astype(like.dtype), unravel_wide(vector), first)

    return Flat(lax.stop_gradient(jax.vmap(lambda row: ravel_pytree(row)[0])(widened)), unravel)


def checked_risk(risk: OfVector) -> OfVector:
    """The risk with NaN in place of -inf. No particle moves to a NaN."""

    def checked(vector: Array) -> Array:
        value = risk(vector)
        return jnp.where(value == -jnp.inf, jnp.nan, value)

    return checked


def tangent_only(log_density: Array) -> Array:
    """Zero, with the derivative of `log_density`."""
    return log_density - lax.stop_gradient(log_density)
