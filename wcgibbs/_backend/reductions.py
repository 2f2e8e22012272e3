"""The sum and the maximum as objects, and reductions that run a block at a time to save memory.

`reduce_in_blocks` can be differentiated, and `reduce_in_slices` cannot but has less rounding error.
"""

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
    """A reduction, in the forms that it takes on two arrays, on one array and across devices."""

    pairwise: Callable[[Array, Array], Array]
    whole: Callable[[Array], Array]
    collective: Callable[[Array, Any], Array]
    identity: float


SUM = Reducer(lax.add, jnp.sum, lax.psum, 0.0)
# This maximum may drop a NaN. On x86, one that keeps a NaN takes three instructions.
MAX = Reducer(lambda a, b: lax.select(a > b, a, b), jnp.max, lax.pmax, -np.inf)


def separately(values: Sequence[Array], reductions: Sequence[Reducer]) -> list[Array]:
    """Reduces each array to a scalar, with one XLA reduction for each."""
    return [how.whole(x) for x, how in zip(values, reductions, strict=True)]


def together(values: Sequence[Array], reductions: Sequence[Reducer], axis: int = 0) -> list[Array]:
    """Reduces one axis of every array in a single variadic reduction."""
    starts = [np.asarray(how.identity, x.dtype) for x, how in zip(values, reductions, strict=True)]
    return lax.reduce(list(values), starts, lambda a, b: combine(a, b, reductions), (axis,))


def combine(a: Sequence[Array], b: Sequence[Array], reductions: Sequence[Reducer]) -> list[Array]:
    return [how.pairwise(x, y) for x, y, how in zip(a, b, reductions, strict=True)]


def reduce_in_blocks(
    summarize: Callable[[Array, Array], PyTree],
    size: int,
    work: int,
    combine: Callable[[PyTree, PyTree], PyTree] | None = None,
    identity: float = 0.0,
    least_width: int = 1,
) -> PyTree:
    """Adds up `summarize(positions, counted)` over blocks of the positions `0 .. size - 1`.

    A block holds as many positions as fit in cache at `work` numbers each, or about `least_width`
    if that is more. Blocks are padded by repeating the last position, and `counted` is false on the
    padding. `combine` and its `identity` replace the addition. Reverse mode recomputes each block,
    so it too holds only one at a time.
    """
    merge = combine or (lambda a, b: jax.tree.map(jnp.add, a, b))

    def in_blocks(block_work: int) -> PyTree:
        num_blocks = -(-size // max(1, least_width, block_work // work))
        # With two nested loops, both the rounding error and the carries that reverse mode saves
        # grow only as the square root of the number of blocks.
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


def reduce_in_slices(
    read: Callable[[PyTree, Array], PyTree], arrays: PyTree, length: int, how: Reducer
) -> PyTree:
    """Reduces `read(slices, new)` over slices of `length` rows of the arrays.

    The last slice overlaps the one before it, and `new` is false on the repeated rows.
    """
    size = len(jax.tree.leaves(arrays)[0])

    @jax.jit(inline=True)  # Traced once, though it is called twice.
    def read_from(first: Array) -> PyTree:
        start = jnp.minimum(first, size - length)
        slices = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length), arrays)
        return read(slices, start + jnp.arange(length) >= first)

    def add(state: tuple[PyTree, PyTree], first: Array) -> tuple[tuple[PyTree, PyTree], None]:
        so_far, lost = state
        if how is not SUM:
            return (jax.tree.map(how.pairwise, so_far, read_from(first)), lost), None
        # Kahan summation, which carries each rounding error into the next term.
        term = jax.tree.map(jnp.subtract, read_from(first), lost)
        total = jax.tree.map(jnp.add, so_far, term)
        lost = jax.tree.map(lambda a, b, c: (a - b) - c, total, so_far, term)
        return (total, jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), lost)), None

    firsts = jnp.arange(0, size, length)
    start = jax.tree.map(lambda x: jnp.full_like(x, how.identity), read_from(firsts[0]))
    return lax.scan(add, (start, start), firsts)[0][0]
