"""Corrects a batch for drift, in any ball whose worst case depends on the losses' law alone.

In such a ball a row's *density*, its worst-case mass over its reference mass, rises with its loss.
Picture each row as an interval whose length is its reference mass. Placed end to end in the order
of the losses at the last refresh, the intervals define a density along a line. Now place them in
the order of the current losses. Each row takes the worst-case mass that lies on its new interval.

With no drift every row keeps its own mass, so the gradient is unbiased, unlike that of a batch's
own worst case. A row that had no mass gains some as soon as it overtakes one that had. The total
mass never changes, so drift cannot make a step huge or zero.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

# Rows are compared pairwise, which in a small block is far faster than a sort. Blocks are
# independent samples, so their size limits only how fast the weights follow a drift.
_BLOCK = 32
_UNROLL = 4


def reassigned(then: Array, now: Array, reference: Array, worst: Array) -> Array:
    """The rows' worst-case masses, after their losses have moved from `then` to `now`."""
    size = len(now)
    blocks = -(-size // _BLOCK)

    def in_blocks(values: Array) -> Array:
        """Padding has no length and no mass."""
        return jnp.pad(values, (0, -size % blocks)).reshape(blocks, -1)

    lengths = jnp.maximum(reference, jnp.finfo(reference.dtype).tiny ** 0.5)
    then, now, lengths, density = map(in_blocks, (then, now, lengths, worst / lengths))

    def starts(losses: Array, order: Array) -> Array:
        """Where each row's interval starts. `order` breaks ties."""

        def ahead(their_loss: Array, their_order: Array, length: Array) -> Array:
            tied = (their_loss == losses) & (their_order < order)
            return jnp.where((their_loss > losses) | tied, length, 0)

        return _sum_over_block(ahead, losses, order, lengths)

    old = starts(then, lax.broadcasted_iota(jnp.int32, then.shape, 1))
    new = starts(now, old)

    def taken(start: Array, length: Array, density: Array) -> Array:
        offset = start - new  # Subtracting the starts first keeps a short interval accurate.
        overlap = jnp.minimum(lengths - offset, length + offset)
        return density * jnp.clip(overlap, 0, jnp.minimum(lengths, length))

    return _sum_over_block(taken, old, lengths, density).ravel()[:size]


def _sum_over_block(term: Callable[..., Array], *arrays: Array) -> Array:
    """For each row, sums `term` over the rows of its block.

    On a CPU, a reduction over a table of pairs takes five times as long. So does a fully unrolled
    loop, since XLA then computes it again in each kernel that reads the result.
    """

    def add(total: Array, entries: list[Array]) -> tuple[Array, None]:
        return total + term(*entries), None

    columns = [array.T[:, :, None] for array in arrays]
    return lax.scan(add, jnp.zeros_like(arrays[0]), columns, unroll=_UNROLL)[0]
