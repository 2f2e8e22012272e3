"""The tangent of the KL risk at many radii, in one pass over the atoms.

At each radius the tangent is `sum p exp(t * loss - log Z) d_loss`. The atoms are sorted into narrow
bins, in each of which the exponential is a short Taylor polynomial in the atom's position. So the
radii need only each bin's moments of `p * d_loss`. Reverse mode transposes this: it adds up the
radii's polynomials for each bin, and evaluates one polynomial for each atom.
"""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.lanes import in_any_lane
from wcgibbs._backend.map_reduce import map_reduce
from wcgibbs._backend.reductions import MAX
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.status import Status, nan_unless
from wcgibbs._solve.regimes import Solution, is_failure
from wcgibbs._solve.tangents import by_radius, times

# An atom's *depth* is _START + t * (largest loss - its loss), for the largest t of the sweep. Its
# bin is the exponent of that number with the first _BITS bits of its mantissa. The exponent of the
# tilt then changes by at most 0.25 across a bin near the top, and by under 1 wherever exp(-depth)
# does not underflow in float32.
_START, _BITS, _OCTAVES = 32, 7, 20
_NUM_BINS = _OCTAVES << _BITS
_HIGHEST = 60.0  # A larger log-density of the top atoms could overflow.
_RUN = 2**14  # So many atoms share a table, since one long scatter-add would lose digits.


def pays(atoms: Atoms, radii: Array) -> bool:
    """Whether bins take less time than a pass for each radius."""
    return radii.size >= 16 and atoms.losses.size >= 8 * _NUM_BINS


@jax.custom_jvp
def _being_differentiated(values: list[Array]) -> Array:
    """1 if a derivative is being taken through these values, and otherwise 0."""
    return jnp.zeros((), values[0].dtype)


@_being_differentiated.defjvp
def _say_so(primals: tuple[list[Array]], _: object) -> tuple[Array, Array]:
    return jnp.ones((), primals[0][0].dtype), jnp.zeros((), primals[0][0].dtype)


def risk_tangents(
    atoms: Atoms,
    solution: Solution,
    d_losses: Array | None,
    d_gammas: Array | None,
    one_by_one: Callable[[], Array],
) -> Array:
    """The tangents, from bins if those are accurate, and otherwise from `one_by_one`.

    Higher derivatives always come from `one_by_one`, since the polynomials' would be inexact.
    """
    higher = _being_differentiated([atoms.losses, solution.risk]) != 0
    atoms, solution = lax.stop_gradient((atoms, solution))
    (tilt, inverse_scale), (top, bottom) = solution.point, _extremes(atoms)
    valid = ~is_failure(solution.status) & ~jnp.isnan(solution.risk)
    saturated = solution.status == Status.SATURATED
    t = jnp.where(valid & ~saturated, tilt.t, 0)
    # The log-density of the top atoms, and its slope in the loss as a share of the steepest.
    peaks = jnp.where(valid, t * (top * inverse_scale - tilt.centre) - tilt.log_partition, 0)
    steepest = (t * inverse_scale).max()
    slopes = jnp.where(t > 0, t * inverse_scale / steepest, 0)
    deepest = _START + steepest * (top - bottom)
    fits = (deepest < _START * 2.0**_OCTAVES) & (peaks.max() < _HIGHEST)
    fits &= jnp.where(t > 0, t * inverse_scale, 1).min() >= jnp.finfo(t.dtype).tiny

    @jax.checkpoint
    def from_bins() -> Array:
        found = jnp.zeros_like(t)
        if d_losses is not None:
            log_mass = solution.log_mass[0]
            shares = atoms.only_live(jnp.exp(atoms.log_masses() - log_mass) * d_losses)
            depths = _START + atoms.only_live(steepest * (top - atoms.losses))
            on_top = jnp.where(atoms.losses == top, shares, 0).sum()
            smooth = _sum_of_exponentials(depths.ravel(), shares.ravel(), peaks, slopes)
            found += jnp.where(saturated, jnp.exp(peaks) * on_top, smooth)
        if d_gammas is not None:
            at_reference = solution.status == Status.REFERENCE
            beta = jnp.where(at_reference, 0, solution.beta)
            found += times(d_gammas, beta, at_reference & (top > bottom))
        return nan_unless(valid, found)

    return lax.cond(in_any_lane(higher | ~fits), one_by_one, from_bins)


def _extremes(atoms: Atoms) -> tuple[Array, Array]:
    """`Atoms.extremes` in one pass, which stores no copy of the losses."""

    def signed(part: Atoms) -> list[Array]:
        return [part.only_live(x, -jnp.inf) for x in (part.losses, -part.losses)]

    top, depth = map_reduce(signed, atoms, [MAX, MAX], None)
    return top, -depth


def _sum_of_exponentials(depths: Array, values: Array, peaks: Array, slopes: Array) -> Array:
    """`sum(values * exp(peak - slope * (depths - _START)))` for each peak and slope."""
    info = jnp.finfo(depths.dtype)
    degree, dropped = (3 if info.bits == 32 else 7), info.nmant - _BITS
    first = int(np.array(_START, depths.dtype).view(f"int{info.bits}")) >> dropped

    def middle_of(codes: Array) -> Array:
        return lax.bitcast_convert_type((codes << dropped) + (1 << dropped - 1), depths.dtype)

    codes = lax.bitcast_convert_type(depths, f"int{info.bits}") >> dropped
    # The runs' tables lie end to end, since XLA would store a pair of indices for each atom.
    place = jnp.arange(depths.size, dtype=codes.dtype) // _RUN * _NUM_BINS + (codes - first)
    empty = jnp.zeros(-(-depths.size // _RUN) * _NUM_BINS, values.dtype)
    # With a table for each moment, XLA fuses the transposed scatters into one loop of look-ups.
    tables = [
        empty.at[place].add(terms, mode="clip", wrap_negative_indices=False)
        for terms in itertools.accumulate([values] + [middle_of(codes) - depths] * degree, lax.mul)
    ]
    moments = [table.reshape(-1, _NUM_BINS).sum(0) for table in tables]
    middles = middle_of(first + jnp.arange(_NUM_BINS, dtype=codes.dtype)) - _START

    def at(slope: Array, peak: Array) -> Array:
        series = sum(slope**k / math.factorial(k) * moment for k, moment in enumerate(moments))
        return (jnp.exp(peak - slope * middles) * series).sum()

    return by_radius(at, slopes, peaks)
