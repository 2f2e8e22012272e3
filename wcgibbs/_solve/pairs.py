"""Exact first guesses for a few atoms, found by comparing every pair of them.

Lanes that are solved together all wait for the one that needs the most steps, so on short lanes it
pays to start each search at its root.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.placement import has_mesh
from wcgibbs._backend.tuning import FEW_ATOMS
from wcgibbs._core.atoms import Atoms
from wcgibbs._solve.summary import Summary


def are_few(atoms: Atoms) -> bool:
    return atoms.losses.size <= FEW_ATOMS and atoms.axis_name is None and not has_mesh(atoms)


def depths_and_shares(atoms: Atoms, summary: Summary) -> tuple[Array, Array]:
    """Each atom's scaled distance below the largest loss, and its share of the mass."""
    depths = -atoms.deviations(summary.inverse_scale, summary.top)
    return depths.ravel(), (atoms.masses(summary.log_unit) / summary.mass).ravel()


def mean_over_pairs(function: Callable[[Array], Array], values: Array, shares: Array) -> Array:
    """For each atom, the mean of `function(its value - another atom's)`."""
    # XLA fuses and vectorises a chain of additions, unlike a reduction over a short axis.
    terms = (share * function(values - value) for value, share in zip(values, shares, strict=True))
    return functools.reduce(jnp.add, terms)
