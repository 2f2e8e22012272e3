"""Finds equal rows by hashing, with no sort."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes

_GOLDEN = np.uint32(0x9E3779B9)
_SLOTS_PER_ROW = 4


def _as_words(column: Array) -> Array:
    """The rows as `(n, words)` unsigned integers that are equal exactly when the rows are.

    -0.0 equals 0.0, and all NaNs equal each other.
    """
    if jnp.issubdtype(column.dtype, jax.dtypes.prng_key):
        column = jax.random.key_data(column)
    if jnp.issubdtype(column.dtype, jnp.complexfloating):
        column = jnp.stack([column.real, column.imag], -1)
    if jnp.issubdtype(column.dtype, jnp.floating):
        unsigned = np.dtype(f"uint{8 * column.dtype.itemsize}")
        bits = lax.bitcast_convert_type(column, unsigned)
        # This compares bits, since a comparison of floats would also take subnormals for zero.
        bits = jnp.where(bits == np.array(-0.0, column.dtype).view(unsigned), 0, bits)
        column = jnp.where(jnp.isnan(column), ~unsigned.type(0), bits)
    if column.dtype.itemsize == 8:
        column = lax.bitcast_convert_type(column, jnp.uint32)
    return column.astype(jnp.uint32).reshape(len(column), -1)


def _scramble(x: Array) -> Array:
    """The finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _hash(words: Sequence[Array]) -> Array:
    hashes = jnp.zeros(len(words[0]), jnp.uint32)
    for block in words:
        salt = _scramble(jnp.arange(1, block.shape[1] + 1, dtype=jnp.uint32) * _GOLDEN)
        hashes = _scramble(hashes + _scramble(block ^ salt[None, :]).sum(1, dtype=jnp.uint32))
    return hashes


def rows_equal(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Whether two tables, each a list of columns, hold the same rows in the same order."""
    pairs = zip(left, right, strict=True)
    return jnp.stack(
        [(_as_words(a) == _as_words(b)).all() for a, b in lax.stop_gradient(list(pairs))]
    ).all()


def first_occurrence(columns: Sequence[Array]) -> Array:
    """For each row, the index of the first row that equals it.

    In each round, the unmatched rows are hashed into slots, and those that equal the earliest row
    of their slot are matched to it. Equal rows always share a slot, so a hash collision only costs
    another round.
    """
    return with_auto_axes(_match, [_as_words(lax.stop_gradient(column)) for column in columns])


def _match(words: Sequence[Array]) -> Array:
    hashes = _hash(words)
    size = len(hashes)
    index = jnp.arange(size, dtype=jnp.int32)
    num_slots = min(_SLOTS_PER_ROW * size, 2**30)

    def claim(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, salt = state
        slot = (_scramble(hashes + salt) % num_slots).astype(jnp.int32)
        earliest = jnp.full(num_slots, size - 1, jnp.int32)
        head = earliest.at[slot].min(jnp.where(first < 0, index, size - 1))[slot]
        same = jnp.stack([(block[head] == block).all(1) for block in words]).all(0)
        return jnp.where((first < 0) & same, head, first), salt + _GOLDEN

    unmatched = jnp.full_like(hashes, -1, jnp.int32)
    return lax.while_loop(lambda state: (state[0] < 0).any(), claim, (unmatched, jnp.uint32(0)))[0]
