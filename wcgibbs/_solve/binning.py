"""Compresses many atoms into a few that have nearly the same worst case at every radius.

The atoms in each bin of a grid are replaced by two that have the same mass and first three moments:
the bin's two-point Gauss quadrature rule.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.tuning import ROUND_SIZE
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.exponential import variance_and_third
from wcgibbs._solve.grids import Grid, MakeGrid
from wcgibbs._solve.histogram import histogram
from wcgibbs._solve.summary import Summary


class Binned(NamedTuple):
    """The compressed atoms, and a description of each bin."""

    atoms: Atoms  # Their losses are `losses * summary.inverse_scale - origin`.
    origin: Array
    low: Array  # This field and those below have one entry for each bin.
    high: Array
    mean: Array
    variance: Array  # In units of the width squared.
    log_mass: Array

    @property
    def tolerance(self) -> float:
        """The relative error that binning may cause."""
        return 1e-4 if self.mean.dtype == jnp.float32 else 1e-10

    def error(self, fourth: Array) -> Array:
        """Estimates the error in the mean of a function of the loss.

        `fourth` is each bin's mass times a bound on the fourth derivative, in units of its width.
        """
        # If the atoms fill a sliver of their bin, their variance may round to 0 though the error is
        # not 0, so `eps` is added. The constant 360 is exact for losses spread evenly over a bin.
        variance = self.variance + jnp.finfo(fourth.dtype).eps
        inexact = (self.log_mass > -jnp.inf) & (self.high > self.low)
        return jnp.where(inexact, fourth * variance / 360, 0).sum()


def grid_for(summary: Summary, make_grid: MakeGrid) -> Grid:
    return make_grid(*(x - summary.origin for x in (summary.bottom, summary.mean, summary.top)))


def compress(atoms: Atoms, summary: Summary, grid: Grid) -> Binned:
    """Bins the atoms in one pass."""
    origin = summary.origin
    top, mean = summary.top - origin, summary.mean - origin

    def anchor_and_width(bins: Array) -> tuple[Array, Array]:
        # Moments are taken about the bin's point nearest the mean, so that they keep their digits
        # even if most of the mass is in one bin.
        low, high = grid.edges(bins)
        anchor = jnp.where(mean > low, mean, low)  # `clip` handles NaN, at twice the cost.
        return jnp.where(anchor < high, anchor, high), jnp.where(high > low, high - low, 1)

    def place(losses: Array) -> tuple[Array, Array]:
        losses = losses * summary.inverse_scale - origin
        bins = grid.locate(losses)
        anchor, width = anchor_and_width(bins)
        return bins, (losses - anchor) / width

    table = histogram(atoms, summary.log_unit, place, grid.size, 4, 64 << grid.bits)
    mass = table[:, 0]
    m1, m2, m3 = (table[:, k] / jnp.where(mass > 0, mass, 1) for k in (1, 2, 3))
    every = jnp.arange(grid.size, dtype=jnp.int32)
    (low, high), (anchor, widths) = grid.edges(every), anchor_and_width(every)
    variance, third = variance_and_third(m1, m2, m3)
    centre = anchor + m1 * widths
    below, above = _two_points(variance, third, (centre - low) / widths, (high - centre) / widths)
    share_above = jnp.where(above + below > 0, below / (above + below), 0.5)
    share_below = jnp.where(above + below > 0, above / (above + below), 0.5)
    share = mass / summary.mass
    pairs = Atoms(
        jnp.minimum(jnp.concatenate([centre - below * widths, centre + above * widths]), top),
        weights=jnp.concatenate([share * share_below, share * share_above]),
    )
    pairs = jax.tree.map(lambda x: jnp.pad(x, (0, -len(x) % ROUND_SIZE)), pairs)
    return Binned(pairs, origin, low, high, centre, variance, jnp.log(share))


def _two_points(
    variance: Array, third: Array, room_below: Array, room_above: Array
) -> tuple[Array, Array]:
    """How far below and above a bin's mean its two atoms lie, clipped to stay inside the bin."""
    shift = jnp.where(variance > 0, third / (2 * variance), 0)
    far = abs(shift) + jnp.sqrt(shift * shift + variance)
    far = jnp.minimum(far, jnp.maximum(jnp.where(shift > 0, room_above, room_below), 0))
    near = jnp.where(far > 0, jnp.minimum(variance / far, far), 0)
    return jnp.where(shift > 0, near, far), jnp.where(shift > 0, far, near)
