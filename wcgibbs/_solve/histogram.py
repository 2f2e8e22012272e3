"""Moments by bin, in one pass over the atoms and without drift."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.stream import stream_of


def histogram(
    atoms: Atoms,
    log_unit: Array,
    place: Callable[[Atoms], tuple[Array, Array]],
    num_bins: int,
    num_moments: int,
    run: int,
) -> Array:
    """The `(num_bins, num_moments)` sums of `mass * x ** order`, where `bins, x = place(atoms)`.

    One long scatter-add would drift, so each `run` atoms, a power of two, are summed apart.
    """
    order = jnp.arange(num_moments)

    def tabulate(atoms: Atoms) -> Array:
        bins, x = place(atoms)
        masses = coarse = atoms.masses(log_unit)
        if atoms.weighted:  # Multiples of `grain` add up exactly within a run.
            grain = float(jnp.finfo(x.dtype).eps) * run
            coarse = jnp.round(masses / grain) * grain
        # Built by broadcasting: XLA on CPU does not vectorise a stack along the last axis.
        orders, x = jnp.expand_dims(order, range(x.ndim)), x[..., None]
        columns = jnp.where(orders == 0, coarse[..., None], masses[..., None] * x)
        for higher in range(2, num_moments):
            columns *= jnp.where(orders < higher, 1, x)
        table = _sum_by_bin(bins, columns, num_bins, run)
        if not atoms.weighted:
            return table

        def with_remainders() -> Array:
            fine = _sum_by_bin(bins, (masses - coarse)[..., None], num_bins, run)
            return table + jnp.where(order[None, :] == 0, fine, 0)

        return lax.cond((masses == coarse).all(), lambda: table, with_remainders)

    return stream_of(atoms, None, width=4).reduce(lambda block: tabulate(block[0]))


def _sum_by_bin(bins: Array, columns: Array, num_bins: int, run: int) -> Array:
    """The runs interleave, so that an addition seldom waits for the one before it in its bin."""
    num_runs = -(-bins.size // run)

    def scatter(bins: Array, columns: Array) -> Array:
        position = jnp.arange(bins.size, dtype=jnp.int32).reshape(bins.shape)
        table = jnp.zeros((num_runs * num_bins, columns.shape[-1]), columns.dtype)
        table = table.at[position % num_runs * num_bins + bins].add(
            columns, mode="promise_in_bounds", wrap_negative_indices=False
        )
        return table.reshape(num_runs, -1).sum(0).reshape(num_bins, -1)

    return with_auto_axes(scatter, bins, columns)
