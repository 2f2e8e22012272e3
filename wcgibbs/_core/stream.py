"""Lazy arrays with one entry for each atom, which every pass recomputes a block at a time.

`map_reduce` suits a pass that is one elementwise formula. A stream suits other passes, such as
scatters and matrix products, for which XLA would store the whole operands.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import jax
from jax import Array, lax

from wcgibbs._backend import tuning
from wcgibbs._backend.placement import AxisName, by_platform
from wcgibbs._backend.reductions import MAX, SUM, Reducer, reduce_in_slices
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import PyTree

T = TypeVar("T")
U = TypeVar("U")


class Stream(Generic[T]):
    """A lazy sequence of blocks of type `T`. Only its subclass `Stored` can be differentiated."""

    def __init__(self, reduce: Callable[[Callable[[T], PyTree], Reducer], PyTree]) -> None:
        self._reduce = reduce

    def map(self, function: Callable[[T], U]) -> "Stream[U]":
        return Stream(lambda read, how: self.reduce(lambda block: read(function(block)), how))

    def reduce(self, read: Callable[[T], U], how: Reducer = SUM) -> U:
        """Makes one pass: reduces `read(block)` over all the blocks, and across `axis_name`."""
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


AtomBlock = tuple[Atoms, PyTree]


def stream_of(
    atoms: Atoms, extras: PyTree, width: int, least: int = 1, searched: bool = False
) -> Stream[AtomBlock]:
    """Splits the atoms, and their entries of `extras`, into blocks.

    Args:
        atoms: Of any shape.
        extras: Arrays whose leading axes are those of the atoms.
        width: About how many numbers a pass holds for each atom.
        least: The fewest atoms in a block. Raise it if a block's result is long, so that combining
            the results does not cost more than computing them.
        searched: Whether a search makes dozens of passes. An accelerator then takes larger blocks,
            which cost memory and save launches.
    """
    whole = dataclasses.replace(atoms, axis_name=None), extras
    on_cpu, on_accelerator = (max(least, size // width) for size in tuning.STREAM_BLOCKS)
    on_accelerator *= tuning.SEARCHED_BLOCKS if searched else 1
    if atoms.losses.size <= on_cpu:
        return Stored(whole, atoms.axis_name)

    def reduce(read: Callable[[AtomBlock], PyTree], how: Reducer) -> PyTree:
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


def _in_blocks(
    read: Callable[[AtomBlock], PyTree], how: Reducer, whole: AtomBlock, length: int
) -> PyTree:
    size, rank = whole[0].losses.size, whole[0].losses.ndim
    if size <= length:
        return read(whole)
    flat = jax.tree.map(lambda x: x.reshape(size, *x.shape[rank:]), whole)
    return reduce_in_slices(lambda x, new: read((x[0].only(new), x[1])), flat, length, how)
