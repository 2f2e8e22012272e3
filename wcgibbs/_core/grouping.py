"""Sums and maxima by group, over atoms of any shape that may be sharded or mapped."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.derivative import with_derivative
from wcgibbs._backend.map_reduce import map_reduce
from wcgibbs._backend.placement import AxisName, broadcast_like, with_auto_axes
from wcgibbs._backend.reductions import MAX, SUM, Reducer
from wcgibbs._backend.tuning import FEW_GROUPS
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import finite_or_zero, safe_log
from wcgibbs._core.segments import segment_sum
from wcgibbs._core.status import nan_unless
from wcgibbs._core.stream import AtomBlock, stream_of


def _by_masks(values: Array, groups: Array, size: int, how: Reducer) -> Array:
    """Makes one pass with a masked reduction for each group. For a few, it beats a scatter."""

    def terms(pair: tuple[Array, Array]) -> list[Array]:
        return [jnp.where(pair[1] == group, pair[0], how.identity) for group in range(size)]

    return jnp.stack(map_reduce(terms, (lax.stop_gradient(values), groups), [how] * size, None))


def _by_scatter(values: Array, groups: Array, size: int) -> Array:
    def of_block(block: AtomBlock) -> Array:
        atoms, own = block
        return segment_sum(atoms.only_live(atoms.losses).ravel(), own.ravel(), size)

    return stream_of(Atoms(values), groups, width=4, least=8 * size).reduce(of_block)


def group_sums(values: Array, groups: Array, size: int, axis_name: AxisName) -> Array:
    """The sum of the `values` in each of `size` groups. It is differentiable."""

    def rule(_: Array, inputs: tuple[Array, Array], tangents: tuple[Array, None]) -> Array:
        if size <= FEW_GROUPS:
            return jnp.stack([jnp.where(inputs[1] == g, tangents[0], 0).sum() for g in range(size)])
        return with_auto_axes(
            lambda x, g: jax.ops.segment_sum(x.ravel(), g.ravel(), size), tangents[0], inputs[1]
        )

    if size <= FEW_GROUPS:
        sums = _by_masks(values, groups, size, SUM)
    else:
        scatter = functools.partial(_by_scatter, size=size)
        sums = with_auto_axes(scatter, lax.stop_gradient(values), groups)
    sums = with_derivative(rule, sums, (values, groups))
    return sums if axis_name is None else lax.psum(sums, axis_name)


def group_maxima(values: Array, groups: Array, size: int, axis_name: AxisName) -> Array:
    """The largest of the `values` in each of `size` groups. It has no derivative."""
    if size <= FEW_GROUPS:
        peaks = _by_masks(values, groups, size, MAX)
    else:
        scatter = functools.partial(jax.ops.segment_max, num_segments=size)
        peaks = with_auto_axes(
            lambda x, g: scatter(x.ravel(), g.ravel()), lax.stop_gradient(values), groups
        )
    return peaks if axis_name is None else lax.pmax(peaks, axis_name)


def for_each_atom(by_group: Array, groups: Array) -> Array:
    """Looks up each atom's group in `by_group`. A group that is out of range gives 0."""
    if len(by_group) <= FEW_GROUPS:
        entries = (jnp.where(groups == group, entry, 0) for group, entry in enumerate(by_group))
        return functools.reduce(jnp.add, entries)

    def look_up(table: Array, groups: Array) -> Array:
        return table.at[groups].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    return with_auto_axes(look_up, by_group, groups, like=groups)


def any_outside(atoms: Atoms, groups: Array, size: int) -> Array:
    """Whether an atom with mass has a group that is out of range."""

    def terms(pair: tuple[Atoms, Array]) -> list[Array]:
        sides = pair[1] < 0, pair[1] >= size
        return [pair[0].only_live(side.astype(atoms.losses.dtype)) for side in sides]

    rows = lax.stop_gradient(atoms), broadcast_like(groups, atoms.losses)
    below, above = map_reduce(terms, rows, [SUM, SUM], atoms.axis_name)
    return below + above > 0


def pool(atoms: Atoms, groups: Array, size: int) -> Atoms:
    """Replaces each group by one atom, with the group's mean loss and total mass.

    If an atom with mass has a group that is out of range, all the means are NaN.
    """
    if atoms.weights is not None:
        atoms = dataclasses.replace(atoms, log_weights=atoms.log_masses(), weights=None)
    sums = functools.partial(group_sums, groups=groups, size=size, axis_name=atoms.axis_name)
    if atoms.log_weights is None:
        log_units = jnp.zeros(size, atoms.losses.dtype)
    else:  # Masses are relative to their group's heaviest atom, so that none underflows.
        log_units = finite_or_zero(group_maxima(atoms.log_weights, groups, size, atoms.axis_name))
    masses = atoms.masses(for_each_atom(log_units, groups))
    mass, first = sums(masses), sums(masses * atoms.only_live(atoms.losses))
    means = nan_unless(~any_outside(atoms, groups, size), first / jnp.where(mass == 0, 1, mass))
    return Atoms(means, log_units + safe_log(mass))
