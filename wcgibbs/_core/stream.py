"""Values with one entry an atom, which each pass computes afresh, a block of atoms at a time.

`map_reduce` suits a pass that is one elementwise formula. A stream suits the rest, such as
scatters and matrix products, whose operands XLA would store whole.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend import tuning
from wcgibbs._backend.placement import AxisName, by_platform
from wcgibbs._backend.reductions import MAX, SUM, Reducer
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import finite_or_zero
from wcgibbs._core.pytree import PyTree

T = TypeVar("T")
U = TypeVar("U")


class Stream(Generic[T]):
    """Blocks of type `T`. To differentiate a pass, use `Stored`."""

    def __init__(self, reduce: Callable[[Callable[[T], PyTree], Reducer], PyTree]) -> None:
        self._reduce = reduce

    def map(self, function: Callable[[T], U]) -> "Stream[U]":
        return Stream(lambda read, how: self.reduce(lambda block: read(function(block)), how))

    def reduce(self, read: Callable[[T], U], how: Reducer = SUM) -> U:
        """One pass: what `read` makes of each block, combined across blocks and `axis_name`."""
        return self._reduce(read, how)

    def totals(self, terms: Callable[[T], Sequence[Array]]) -> list[Array]:
        return self.reduce(lambda block: [term.sum() for term in terms(block)])

    def whole(self) -> T:
        raise TypeError("only a Stored stream is held whole")


class Stored(Stream[T]):
    """A stream of one block, which is computed once."""

    def __init__(self, block: T, axis_name: AxisName) -> None:
        self._block, self._axis_name = block, axis_name

    def map(self, function: Callable[[T], U]) -> "Stored[U]":
        return Stored(function(self._block), self._axis_name)

    def reduce(self, read: Callable[[T], U], how: Reducer = SUM) -> U:
        found = read(self._block)
        return _across(lax.stop_gradient(found) if how is MAX else found, how, self._axis_name)

    def whole(self) -> T:
        return self._block


Block = tuple[Atoms, PyTree]


def stream_of(atoms: Atoms, extras: PyTree, width: int, least: int = 1) -> Stream[Block]:
    """Blocks of at least `least` atoms, with their entries of `extras`.

    Args:
        atoms: The last block overlaps the one before it, and gives the repeated atoms no mass.
        extras: Arrays whose leading axes are those of the atoms.
        width: About how many numbers a pass holds for each atom.
        least: For a pass whose result is long, so that combining the results is the lesser work.
    """
    whole = dataclasses.replace(atoms, axis_name=None), extras
    on_cpu, on_accelerator = (max(least, size // width) for size in tuning.STREAM_BLOCKS)
    if atoms.losses.size <= on_cpu:
        return Stored(whole, atoms.axis_name)

    def reduce(read: Callable[[Block], PyTree], how: Reducer) -> PyTree:
        found = by_platform(
            whole,
            cpu=lambda: _in_blocks(read, how, whole, on_cpu),
            accelerator=lambda: _in_blocks(read, how, whole, on_accelerator),
            plain=lambda: read(whole),
        )
        return _across(found, how, atoms.axis_name)

    return Stream(reduce)


def _across(found: T, how: Reducer, axis_name: AxisName) -> T:
    return found if axis_name is None else how.collective(found, axis_name)  # type: ignore


def _in_blocks(read: Callable[[Block], PyTree], how: Reducer, whole: Block, length: int) -> PyTree:
    size, rank = whole[0].losses.size, whole[0].losses.ndim
    if size <= length:
        return read(whole)
    flat = jax.tree.map(lambda x: x.reshape(size, *x.shape[rank:]), whole)

    @jax.jit(inline=True)  # Traced once, though it is called twice.
    def read_from(first: Array) -> PyTree:
        start = jnp.minimum(first, size - length)
        atoms, extras = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length), flat)
        return read((atoms.only(start + jnp.arange(length) >= first), extras))

    def add(state: tuple[PyTree, PyTree], first: Array) -> tuple[tuple[PyTree, PyTree], None]:
        so_far, lost = state
        if how is not SUM:
            return (jax.tree.map(how.pairwise, so_far, read_from(first)), lost), None
        # Kahan's sum, which carries each rounding error into the next term.
        term = jax.tree.map(jnp.subtract, read_from(first), lost)
        total = jax.tree.map(jnp.add, so_far, term)
        lost = jax.tree.map(lambda a, b, c: finite_or_zero((a - b) - c), total, so_far, term)
        return (total, lost), None

    firsts = jnp.arange(0, size, length)
    start = jax.tree.map(lambda x: jnp.full_like(x, how.identity), read_from(firsts[0]))
    return lax.scan(add, (start, start), firsts)[0][0]
