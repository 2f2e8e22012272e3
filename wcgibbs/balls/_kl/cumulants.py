"""One pass over the atoms: the cumulants of the loss under a tilt, and the tilt's KL."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.map_reduce import map_reduce
from wcgibbs._backend.reductions import MAX, SUM
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.divergence import SERIES_RADIUS, kl_series
from wcgibbs._core.exponential import variance_and_third
from wcgibbs._core.floats import at_least
from wcgibbs._solve.summary import Summary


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
    atoms: Atoms, summary: Summary, t: Array, centre: Array, shift: Array
) -> Cumulants:
    """The cumulants at inverse temperature `t`; most accurate with `centre` near the tilted mean.

    Weighted atoms are summed in units of `exp(shift)`, which must be near the result's `peak`.
    A small KL is accurate only with one more sum, the *excess*: that of `u exp(u) - expm1(u)` times
    the masses.
    """
    # A false dependence on t stops XLA from storing the scaled losses outside the loop.
    inverse_scale = jnp.where(t < 0, 0, summary.inverse_scale)

    deepest = -float(jnp.finfo(t.dtype).max) / 4 / jnp.maximum(t, 1)  # Keeps exponents finite.

    def terms(atoms: Atoms) -> list[Array]:
        u = t * at_least(atoms.deviations(inverse_scale, centre), deepest)
        tilted = atoms.tilted(u - shift if atoms.weighted else u, summary.log_unit)
        powers = list(itertools.accumulate([tilted, u, u, u, u], lax.mul))
        masses = atoms.masses(summary.log_unit)
        direct = powers[1] - tilted + masses
        excess = jnp.where(abs(u) < SERIES_RADIUS, masses * kl_series(u), direct)
        if not atoms.weighted:  # Equal masses need no peak: the search keeps u below log(n).
            return [*powers, excess]
        return [*powers, excess, (atoms.log_masses(roughly=True) - summary.log_unit) + u]

    found = map_reduce(terms, atoms, [SUM] * 6 + [MAX] * atoms.weighted, atoms.axis_name)
    (tilted, *sums, excess), peak = found[:6], found[6] if atoms.weighted else shift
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
