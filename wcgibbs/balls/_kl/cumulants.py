"""One pass over the atoms: the cumulants of the loss under a tilt, and the tilt's KL."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.lanes import in_any_lane
from wcgibbs._backend.map_reduce import map_reduce
from wcgibbs._backend.placement import by_platform
from wcgibbs._backend.reductions import MAX, SUM
from wcgibbs._backend.tuning import LONG_LANE
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.divergence import SERIES_RADIUS, kl_series
from wcgibbs._core.exponential import variance_and_third
from wcgibbs._core.floats import at_least
from wcgibbs._solve.summary import Summary

_SMALL_RADIUS = 0.25  # Below this, `k1 - log_partition` is too inexact a KL in float32.


class Cumulants(NamedTuple):
    """The cumulants k1 to k4 of `u = t * (scaled loss - centre)`, under the tilt by `exp(u)`."""

    log_partition: Array
    kl: Array
    k1: Array
    k2: Array
    k3: Array
    k4: Array
    peak: Array  # About the log of the largest tilted mass.


def tilted_cumulants(
    atoms: Atoms, summary: Summary, t: Array, centre: Array, shift: Array, radius: Array | None
) -> Cumulants:
    """The cumulants at inverse temperature `t`; most accurate with `centre` near the tilted mean.

    Weighted atoms are summed in units of `exp(shift)`, which must be near the result's `peak`.
    A small KL is accurate only with one more sum, the *excess*: that of `u exp(u) - expm1(u)` times
    the masses. If `radius` is given, that sum is skipped where the radius is large.
    """
    # A false dependence on t stops XLA from storing the scaled losses outside the loop.
    inverse_scale = jnp.where(t < 0, 0, summary.inverse_scale)

    deepest = -float(jnp.finfo(t.dtype).max) / 4 / jnp.maximum(t, 1)  # Keeps exponents finite.

    def exponent(atoms: Atoms) -> Array:
        return t * at_least(atoms.deviations(inverse_scale, centre), deepest)

    def powers(atoms: Atoms) -> list[Array]:
        u = exponent(atoms)
        tilted = atoms.tilted(u - shift if atoms.weighted else u, summary.log_unit)
        return list(itertools.accumulate([tilted, u, u, u, u], lax.mul))

    def reduce(terms: Callable[[Atoms], list[Array]], count: int) -> list[Array]:
        """The sums of the terms, followed by the peak."""
        if not atoms.weighted:  # Equal masses need no peak: the search keeps u below log(n).
            return [*map_reduce(terms, atoms, [SUM] * count, atoms.axis_name), shift]

        def with_peak(atoms: Atoms) -> list[Array]:
            return [
                *terms(atoms),
                (atoms.log_masses(roughly=True) - summary.log_unit) + exponent(atoms),
            ]

        return map_reduce(with_peak, atoms, [SUM] * count + [MAX], atoms.axis_name)

    def powers_and_excess(atoms: Atoms) -> list[Array]:
        u, masses, terms = exponent(atoms), atoms.masses(summary.log_unit), powers(atoms)
        direct = terms[1] - terms[0] + masses
        return [*terms, jnp.where(abs(u) < SERIES_RADIUS, masses * kl_series(u), direct)]

    def careful() -> list[Array]:
        return reduce(powers_and_excess, 6)

    def lean() -> list[Array]:
        *sums, peak = reduce(powers, 5)
        return [*sums, sums[0] * jnp.nan, peak]

    if radius is None or atoms.losses.size < LONG_LANE:
        tilted, *sums, excess, peak = careful()
    else:  # On CPU the excess takes a third of the pass's time.
        needed = in_any_lane(radius < _SMALL_RADIUS)
        # A GPU would pay more for the branch than for the excess.
        needed = by_platform(atoms, cpu=lambda: needed, plain=lambda: needed | True)
        tilted, *sums, excess, peak = lax.cond(needed, careful, lean)
    # The excess counted the mass at a loss of -inf, which the summary leaves out.
    excess -= summary.mass * jnp.expm1(summary.drop_cost)
    per_mass = 1 / tilted
    m1, m2, m3, m4 = (value * per_mass for value in sums)
    log_partition = jnp.log(tilted / summary.mass) + shift

    # Near the reference, m1 - log_partition is all rounding error. There the same quantity is a
    # sum of positive terms, less a correction of second order in the log-partition.
    near = (abs(log_partition) < SERIES_RADIUS) & (shift == 0) & ~jnp.isnan(excess)
    log_partition = jnp.where(near, jnp.log1p((sums[0] - excess) / summary.mass), log_partition)
    kl_near = (excess - summary.mass * kl_series(log_partition)) * per_mass

    k2, k3 = variance_and_third(m1, m2, m3)
    k4 = m4 - m1 * (4 * m3 - m1 * (6 * m2 - 3 * m1 * m1)) - 3 * k2 * k2
    return Cumulants(
        log_partition, jnp.where(near, kl_near, m1 - log_partition), m1, k2, k3, k4, peak
    )
