"""The sum and the maximum, and ways to apply one to each of several arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.placement import PyTree, by_platform
from wcgibbs._backend.tuning import ACCELERATOR_BLOCK, PASS_BLOCK


class Reducer(NamedTuple):
    pairwise: Callable[[Array, Array], Array]
    whole: Callable[[Array], Array]
    collective: Callable[[Array, Any], Array]
    identity: float


SUM = Reducer(lax.add, jnp.sum, lax.psum, 0.0)
# It means nothing if a term is NaN. On x86 a maximum that keeps a NaN takes three instructions.
MAX = Reducer(lambda a, b: lax.select(a > b, a, b), jnp.max, lax.pmax, -np.inf)


def separately(values: Sequence[Array], reductions: Sequence[Reducer]) -> list[Array]:
    return [how.whole(x) for x, how in zip(values, reductions, strict=True)]


def together(values: Sequence[Array], reductions: Sequence[Reducer], axis: int = 0) -> list[Array]:
    """Reduces one axis of every array in one loop."""
    starts = [np.asarray(how.identity, x.dtype) for x, how in zip(values, reductions, strict=True)]
    return lax.reduce(list(values), starts, lambda a, b: combine(a, b, reductions), (axis,))


def combine(a: Sequence[Array], b: Sequence[Array], hows: Sequence[Reducer]) -> list[Array]:
    return [how.pairwise(x, y) for x, y, how in zip(a, b, hows, strict=True)]


def reduce_in_blocks(
    summarize: Callable[[Array, Array], PyTree],
    size: int,
    work: int,
    combine: Callable[[PyTree, PyTree], PyTree] | None = None,
    identity: float = 0.0,
    least_width: int = 1,
) -> PyTree:
    """Combines, by default adds, `summarize(positions, counted)` over the positions below `size`.

    A block holds as many positions as stay in cache, at `work` numbers each, or about
    `least_width` if that is more. Its padding repeats the last position, and is not `counted`.
    """
    merge = combine or (lambda a, b: jax.tree.map(jnp.add, a, b))

    def in_blocks(block_work: int) -> PyTree:
        num_blocks = -(-size // max(1, least_width, block_work // work))
        # Two levels of loops keep both the rounding and the saved carries to a square root.
        inner = math.isqrt(num_blocks)
        outer = -(-num_blocks // inner)
        width = -(-size // (inner * outer))

        @jax.jit
        def one_block(index: Array) -> PyTree:
            positions = index * width + jnp.arange(width, dtype=jnp.int32)
            return summarize(jnp.minimum(positions, size - 1), positions < size)

        if num_blocks == 1:
            return one_block(jnp.int32(0))
        shapes = jax.eval_shape(one_block, jnp.int32(0))
        start = jax.tree.map(lambda x: jnp.full_like(x, identity), shapes)

        def over(part: Callable[[Array], PyTree], indices: Array) -> PyTree:
            step = jax.checkpoint(part, prevent_cse=False)
            return lax.scan(lambda so_far, i: (merge(so_far, step(i)), None), start, indices)[0]

        indices = jnp.arange(outer * inner, dtype=jnp.int32).reshape(outer, inner)
        return over(lambda row: over(one_block, row), indices)

    def on_cpu() -> PyTree:
        return in_blocks(PASS_BLOCK)

    if size * work <= PASS_BLOCK:
        return on_cpu()
    return by_platform((), on_cpu, on_cpu, lambda: in_blocks(ACCELERATOR_BLOCK))
