"""Independent draws from weighted atoms, by inverse transform sampling on a tree of blocks.

A float32 cumulative sum, like a float32 uniform, can tell only about 2^23 outcomes apart. So no
single choice here is among more than `_BLOCK` outcomes: a draw picks a block of atoms, and then
uses a new uniform to pick an atom within it. Blocks are grouped into larger blocks in the same way,
and each level of that tree is a *tier*.
"""

import bisect

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes

_BLOCK_BITS = 10
_BLOCK = 2**_BLOCK_BITS


def distribution_function(log_weights: Array) -> Array:
    """The table that `draw` searches: the cumulative sums within each block, tier after tier.

    They rise only at atoms with mass. The last entry is the whole mass, up to a positive factor.
    """
    masses = jnp.exp(log_weights - log_weights.max())
    return running_totals(masses) if len(masses) <= _BLOCK else with_auto_axes(_tiers, masses)


def draw(key: Array, cumulative: Array, shape: tuple[int, ...]) -> Array:
    """Indices of independent draws, given a `distribution_function`."""
    starts = _starts_of_tiers(len(cumulative))
    shares = 1 - jax.random.uniform(key, (len(starts), *shape), cumulative.dtype)
    top = cumulative[starts[-1] :]
    index = jnp.searchsorted(top, top[-1] * shares[0])
    for start, share in zip(reversed(starts[:-1]), shares[1:], strict=True):
        index = _search_block(cumulative, start + index * _BLOCK, share) - start
    return index


def running_totals(masses: Array) -> Array:
    """Cumulative sums that never fall, and rise only at atoms with mass."""
    # A parallel sum can rise or fall by rounding at an atom with no mass.
    return lax.cummax(jnp.where(masses == 0, 0, jnp.cumsum(masses, -1)), masses.ndim - 1)


def _tiers(masses: Array) -> Array:
    tiers = []
    while len(masses) > _BLOCK:
        blocks = running_totals(jnp.pad(masses, (0, -len(masses) % _BLOCK)).reshape(-1, _BLOCK))
        tiers.append(blocks.ravel())
        masses = blocks[:, -1]
    return jnp.concatenate([*tiers, running_totals(masses)])


def _table_length(size: int) -> int:
    blocks = -(-size // _BLOCK)
    return size if blocks <= 1 else blocks * _BLOCK + _table_length(blocks)


def _starts_of_tiers(length: int) -> list[int]:
    """The index at which each tier begins in a table of this length, the atoms' tier first."""
    if length <= _BLOCK:
        return [0]
    blocks = bisect.bisect_left(range(length), length, key=lambda n: _table_length(n * _BLOCK))
    return [0, *(blocks * _BLOCK + start for start in _starts_of_tiers(_table_length(blocks)))]


def _search_block(cumulative: Array, first: Array, share: Array) -> Array:
    """The earliest entry of the block at `first` that reaches `share` of the block's total."""
    level = cumulative[first + (_BLOCK - 1)] * share

    def halve(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        index, step = state
        below = cumulative[index + step - 1] < level
        return (jnp.where(below, index + step, index), step >> 1), None

    half = jnp.asarray(_BLOCK // 2, first.dtype)
    return lax.scan(halve, (first, half), length=_BLOCK_BITS)[0][0]
