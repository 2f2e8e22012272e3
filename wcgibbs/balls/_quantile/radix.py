"""Radix selection: finds many thresholds at once, one byte of their floats at a time.

A *node* is a range of floats that share their leading bytes, and that holds some threshold. A pass
makes a histogram of each node's atoms by their next byte. Each threshold then lies in one of those
bins, which becomes its node. The first pass has no nodes yet, and takes two bytes.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._backend.tuning import BIN_RUN
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.floats import from_ordinal, ordinal_of
from wcgibbs._solve.histogram import histogram
from wcgibbs._solve.summary import Summary
from wcgibbs.balls._quantile.selection import Cut

_BITS = 8
_FAN = 2**_BITS


class _Descent(NamedTuple):
    """What is known of the thresholds so far. Each array has one entry for each share."""

    prefix: Array  # The threshold's leading bytes.
    above: Array  # The mass above its node.
    first: Array  # The first moment of that mass, in scaled losses less the origin.

    def children(self) -> Array:
        return self.prefix[:, None] << _BITS | jnp.arange(_FAN, dtype=self.prefix.dtype)[None, :]

    def narrowed(self, masses: Array, firsts: Array, need: Array) -> "_Descent":
        """Moves to the child that holds the threshold, given the sums of all the children."""
        children = self.children()
        reached = self.above[:, None] + lax.cumsum(masses, 1, reverse=True) >= need[:, None]
        # If rounding leaves a node just short of the share, choose its lowest child with mass.
        lowest = jnp.where(masses > 0, children, children[:, -1:]).min(1)
        chosen = jnp.where(reached & (masses > 0), children, lowest[:, None]).max(1)
        higher = children > chosen[:, None]
        above, first = (jnp.where(higher, x, 0).sum(1) for x in (masses, firsts))
        return _Descent(chosen, self.above + above, self.first + first)


def find_cuts(atoms: Atoms, summary: Summary, kept: Array) -> Cut:
    """The `Cut` that keeps each of a vector of positive shares."""
    dtype, need, origin = kept.dtype, kept * summary.mass, summary.origin
    bits, bottom = jnp.finfo(dtype).bits, summary.extremes[1]
    first_shift = bits - 2 * _BITS

    def floor_of(prefixes: Array, shift: int) -> Array:
        """A bin's lower edge. Losses measured from it are small, so their sum rounds little."""
        return jnp.fmax(from_ordinal(prefixes << shift, dtype), bottom) * summary.inverse_scale

    def place(routes: list[Array], losses: Array) -> tuple[Array, Array]:
        """`routes` holds, for each pass so far, the node that each of its bins became, or 0."""
        ordinals, shift = ordinal_of(losses), first_shift
        bins = (ordinals >> shift).astype(jnp.int32)
        for route in routes:
            shift -= _BITS
            nodes = with_auto_axes(_look_up, route, bins, like=bins)
            bins = nodes * _FAN + (ordinals >> shift & (_FAN - 1)).astype(jnp.int32)
        return bins, losses * summary.inverse_scale - floor_of(ordinals >> shift, shift)

    def tabulate(routes: list[Array], rows: int) -> Array:
        locate = functools.partial(place, routes)
        table = histogram(atoms, summary.log_unit, locate, rows * _FAN, 2, BIN_RUN)
        return table.T.reshape(2, rows, _FAN)

    def sums(table: Array, prefixes: Array, shift: int) -> tuple[Array, Array]:
        masses, offsets = table
        floors = jnp.where(masses > 0, floor_of(prefixes, shift) - origin, 0)
        return masses, offsets + masses * floors

    zero = jnp.zeros_like(need)
    descent = _Descent(jnp.zeros_like(need, f"uint{bits}"), zero, zero)
    leading = jnp.arange(_FAN**2, dtype=descent.prefix.dtype).reshape(_FAN, _FAN)
    masses, firsts = sums(tabulate([], _FAN), leading, first_shift)
    descent = descent.narrowed(masses.sum(1)[None], firsts.sum(1)[None], need)
    nodes = descent.prefix.astype(jnp.int32)
    descent = descent.narrowed(masses[nodes], firsts[nodes], need)

    routes, rows, numbers = [], _FAN, 1 + jnp.arange(len(need), dtype=jnp.int32)
    for shift in range(first_shift - _BITS, -1, -_BITS):
        bins = nodes * _FAN + (descent.prefix & (_FAN - 1)).astype(jnp.int32)
        routes.append(jnp.zeros(rows * _FAN, jnp.int32).at[bins].max(numbers))
        nodes, rows = routes[-1][bins], 1 + len(need)
        table = tabulate(routes, rows)[:, nodes]
        descent = descent.narrowed(*sums(table, descent.children(), shift), need)
    threshold = from_ordinal(descent.prefix, dtype)
    tied = (need - descent.above) * (threshold * summary.inverse_scale - origin)
    return Cut(threshold, origin + (descent.first + tied) / need)


def _look_up(table: Array, indices: Array) -> Array:
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
