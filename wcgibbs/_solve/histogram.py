"""The moments of the atoms in each bin, in one pass and with little rounding error."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.stream import stream_of


def histogram(
    atoms: Atoms,
    log_unit: Array,
    place: Callable[[Array], tuple[Array, Array]],
    num_bins: int,
    num_moments: int,
    run: int,
) -> Array:
    """The `(num_bins, num_moments)` sums of `mass * x ** order`, where `bins, x = place(losses)`.

    One long scatter-add would accumulate rounding error. So the atoms are split into *runs* of
    `run` atoms, a power of two, and each run is added into a table of its own.
    """

    def tabulate(atoms: Atoms) -> Array:
        bins, x = place(atoms.losses)
        num_runs = -(-bins.size // run)
        rows = with_auto_axes(functools.partial(_rows, num_bins, num_runs), bins, atoms, like=bins)

        def sum_by_bin(columns: Array) -> Array:
            return with_auto_axes(functools.partial(_scatter, num_bins, num_runs), rows, columns)

        if not atoms.weighted:
            one = jnp.ones((), x.dtype)
            return sum_by_bin(_powers(one, one, x[..., None], num_moments))
        masses = atoms.masses(log_unit)[..., None]
        # Multiples of `grain` add up exactly within a run. The remainders are summed separately.
        grain = float(jnp.finfo(x.dtype).eps) * run
        coarse = jnp.round(masses / grain) * grain
        table = sum_by_bin(_powers(coarse, masses, x[..., None], num_moments))

        def with_remainders() -> Array:
            return table + jnp.pad(sum_by_bin(masses - coarse), ((0, 0), (0, num_moments - 1)))

        return lax.cond((masses == coarse).all(), lambda: table, with_remainders)

    return stream_of(atoms, None, width=4).reduce(lambda block: tabulate(block[0]))


def _powers(first: Array, masses: Array, x: Array, count: int) -> Array:
    """Stacks `first`, `masses * x`, `masses * x ** 2` and so on along the last axis.

    It selects with `where`, because XLA on CPU does not vectorise a `stack` along that axis. XLA
    unrolls the selection only if `orders` has the shape of the result.
    """
    orders = lax.broadcasted_iota(jnp.int32, (*x.shape[:-1], count), x.ndim - 1)
    columns = jnp.where(orders == 0, first, masses * x)
    for order in range(2, count):
        columns *= jnp.where(orders < order, 1, x)
    return columns


def _rows(num_bins: int, num_runs: int, bins: Array, atoms: Atoms) -> Array:
    """Each atom's row in the stacked tables of all the runs, or -1 if it has no mass.

    Consecutive atoms go to different runs, so that an addition seldom waits for the one before it.
    """
    position = jnp.arange(bins.size, dtype=jnp.int32).reshape(bins.shape)
    return atoms.only_live(lax.rem(position, jnp.int32(num_runs)) * num_bins + bins, -1)


def _scatter(num_bins: int, num_runs: int, rows: Array, columns: Array) -> Array:
    table = jnp.zeros((num_runs * num_bins, columns.shape[-1]), columns.dtype)
    table = table.at[rows].add(columns, mode="drop", wrap_negative_indices=False)
    return table.reshape(num_runs, -1).sum(0).reshape(num_bins, -1)
