"""Finds a weighted quantile without sorting: the threshold that keeps a given share of the mass.

Each pass measures the mass above a trial loss, the *pivot*, and a secant step gives the next pivot.
The search counts mass from whichever end of the losses is nearer to the threshold. To count from
the low end, it multiplies the losses by a `sign` of -1.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.map_reduce import map_reduce
from wcgibbs._backend.reductions import MAX, SUM
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.floats import from_ordinal, ordinal_of
from wcgibbs._solve.pairs import are_few, depths_and_shares, mean_over_pairs
from wcgibbs._solve.search import MAX_STEPS, Root
from wcgibbs._solve.summary import Summary, can_sample, sample_of, summarize

_SECANT_STEPS = 24  # After these the search bisects, which takes at most one step for each bit.
_STEADY = 32  # The slope between pivots with fewer atoms between them is mostly noise.
_PLENTY = 20.0  # A mass above exp(this) times the wanted share is capped, to avoid overflow.


class Share(NamedTuple):
    """The mass to keep and the mass to drop. Both are held, since `1 - x` loses a tiny one."""

    log_kept: Array
    dropped: Array

    def tied(self, above: Array, at: Array, below: Array) -> Array:
        """The mass that is kept at the threshold. All masses are in units of the kept mass."""
        most = self.dropped < 0.5
        dropped = self.dropped * jnp.exp(-jnp.where(most, self.log_kept, 0))
        return jnp.where(most, at - (dropped - below), 1 - above)


class Cut(NamedTuple):
    threshold: Array  # One of the losses, not scaled.
    mean: Array  # The mean scaled loss of the mass that is kept.


class _Search(NamedTuple):
    """The threshold lies in `[low, high]`, whose ends are signed losses of live atoms."""

    low: Array
    high: Array
    pivot: Array
    slope: Array  # The slope of the log of the mass above a pivot, as the pivot moves.
    last_pivot: Array
    last_mass: Array
    steps: Array


def masses_in(atoms: Atoms, log_unit: Array) -> Array:
    """The masses in units of `exp(log_unit)`, which may be tiny. Far larger ones are capped."""
    if atoms.weights is not None:
        return jnp.minimum(atoms.tilted(jnp.zeros_like(log_unit), log_unit), math.exp(_PLENTY))
    return atoms.only_live(jnp.exp(jnp.minimum(atoms.log_masses() - log_unit, _PLENTY)))


def find_cut(atoms: Atoms, summary: Summary, share: Share, needed: Array) -> Root:
    """Finds the threshold that keeps `share`. On long inputs, a sample gives the first pivot."""
    # Counting from the nearer end keeps the digits of a small share.
    sign = jnp.where(share.dropped < 0.5, -1, 1).astype(summary.top.dtype)
    log_share = jnp.where(sign < 0, jnp.log(share.dropped), share.log_kept)

    def start(summary: Summary) -> tuple[Array, Array]:
        """A first pivot and slope, as if the loss had a logistic law."""
        spread = 0.55 * jnp.sqrt(summary.variance)
        pivot = sign * summary.mean + spread * (jnp.log1p(-jnp.exp(log_share)) - log_share)
        return pivot / summary.inverse_scale, -summary.inverse_scale / spread

    if can_sample(atoms):
        sample = sample_of(atoms)
        small = summarize(sample)
        rough = _search(sample, small, sign, log_share, *start(small), needed & ~small.empty)
        guess = rough.low, rough.slope
    elif are_few(atoms):
        signed, shares = sign * atoms.losses.ravel(), depths_and_shares(atoms, summary)[1]
        enough = mean_over_pairs(
            lambda gap: (gap <= 0).astype(gap.dtype), signed, shares
        ) >= jnp.exp(log_share)
        guess = jnp.where(enough & (shares > 0), signed, -jnp.inf).max(), start(summary)[1]
    else:
        guess = start(summary)
    found = _search(atoms, summary, sign, log_share, *guess, needed)
    threshold = sign * found.low
    cut = Cut(threshold, _kept_mean(atoms, summary, share, threshold))
    return Root(cut, found.steps, ~(found.low < found.high))


def _measured(atoms: Atoms, summary: Summary, log_share: Array) -> tuple[Array, Array]:
    """A log-unit for `_masses`, and the share in that unit. Equal masses are counted exactly."""
    if not atoms.weighted:
        return jnp.zeros_like(log_share), jnp.maximum(summary.mass * jnp.exp(log_share), 1e-9)
    return summary.log_mass + log_share, jnp.ones_like(log_share)


def _masses(atoms: Atoms, log_unit: Array) -> Array:
    return masses_in(atoms, log_unit) if atoms.weighted else atoms.masses(log_unit)


def _search(
    atoms: Atoms,
    summary: Summary,
    sign: Array,
    log_share: Array,
    pivot: Array,
    slope: Array,
    needed: Array,
) -> _Search:
    """The largest signed loss with at least the share of the mass at or above it."""
    log_unit, need = _measured(atoms, summary, log_share)
    counted = not atoms.weighted
    lightest = 1 if counted else 0
    typical = 1 if counted else jnp.exp(-log_share) / atoms.losses.size

    def advance(search: _Search) -> _Search:
        pivot = jnp.fmin(jnp.fmax(search.pivot, search.low), search.high)
        # A false dependence on the loop stops XLA from storing the signed losses outside it.
        own_sign = jnp.where(search.steps < 0, 0, sign)

        def terms(atoms: Atoms) -> list[Array]:
            x, masses = own_sign * atoms.losses, _masses(atoms, log_unit)
            sums = [jnp.where(x > pivot, masses, 0), jnp.where(x == pivot, masses, 0)]
            neighbours = jnp.where(x > pivot, -x, -jnp.inf), jnp.where(x < pivot, x, -jnp.inf)
            return [*sums, *(atoms.only_live(each, -jnp.inf) for each in neighbours)]

        above, at, next_up, next_down = map_reduce(
            terms, atoms, [SUM, SUM, MAX, MAX], atoms.axis_name
        )
        higher, lower = above >= need, above + at < need
        nearest = jnp.where(higher, -next_up, jnp.where(lower, next_down, pivot))
        nearest = jnp.clip(nearest, search.low, search.high)
        certain = (above - lightest < need) & (above + at + lightest >= need)
        low = jnp.where(higher | certain, nearest, search.low)
        high = jnp.where(lower | certain, nearest, search.high)

        mass = above + at / 2
        secant = jnp.log(mass / search.last_mass) / (pivot - search.last_pivot)
        steady = (abs(mass - search.last_mass) >= _STEADY * typical) & jnp.isfinite(secant)
        slope = jnp.where(steady, secant, search.slope)
        proposal = pivot + jnp.log(need / mass) / slope
        miss, last_miss = abs(mass - need), abs(search.last_mass - need)
        stalling = (miss > last_miss / 2) & (miss > _STEADY * typical / 4)
        # The far end of the bracket may be an outlier, so a longer step does better than bisection.
        middle = low / 2 + high / 2
        near_half = jnp.where(lower, middle, low), jnp.where(lower, high, middle)
        proposal = jnp.where(
            stalling, jnp.clip(pivot + 3 * (proposal - pivot), *near_half), proposal
        )
        astray = jnp.where(higher, ~(proposal <= high), ~(proposal >= low))
        proposal = jnp.where(astray, middle, proposal)
        halfway = from_ordinal(ordinal_of(low) // 2 + ordinal_of(high) // 2, low.dtype)
        proposal = jnp.where(search.steps < _SECANT_STEPS, proposal, halfway)
        return _Search(low, high, proposal, slope, pivot, mass, search.steps + 1)

    top, bottom = summary.extremes
    low, high = jnp.where(sign < 0, -top, bottom), jnp.where(sign < 0, -bottom, top)
    low = jnp.where(needed & (log_share > -jnp.inf), low, high)
    zero = jnp.zeros_like(low)  # Every carry must vary over the same mapped axes.
    nan, count = zero + jnp.nan, jnp.zeros_like(low, jnp.int32)
    start = _Search(low, high + zero, pivot + zero, slope + zero, nan, nan, count)
    return lax.while_loop(lambda s: (s.low < s.high) & (s.steps < MAX_STEPS), advance, start)


def _kept_mean(atoms: Atoms, summary: Summary, share: Share, threshold: Array) -> Array:
    """The mean scaled loss of the mass that is kept."""
    log_unit, need = _measured(atoms, summary, share.log_kept)
    origin = summary.origin

    def terms(atoms: Atoms) -> list[Array]:
        losses, masses = atoms.losses, _masses(atoms, log_unit)
        sides = losses > threshold, losses == threshold, losses < threshold
        above, at, below = (jnp.where(side, masses, 0) for side in sides)
        return [above, at, below, above * atoms.deviations(summary.inverse_scale, origin)]

    *sides, first = (x / need for x in map_reduce(terms, atoms, [SUM] * 4, atoms.axis_name))
    level, tied = threshold * summary.inverse_scale - origin, jnp.maximum(share.tied(*sides), 0)
    return origin + (first + tied * level) / (sides[0] + tied)
