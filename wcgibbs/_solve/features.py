"""Atoms that each have a vector of features, and the moments of the features under a tilt."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import broadcast_like, with_auto_axes
from wcgibbs._backend.reductions import MAX
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import finite_or_zero, safe_log
from wcgibbs._core.stream import Stored, Stream


class FeaturedAtoms(NamedTuple):
    atoms: Atoms  # With log-weights.
    features: Array  # Of shape (d, *atoms).

    @classmethod
    def of(cls, atoms: Atoms, features: Array) -> "FeaturedAtoms":
        """From features of shape `(*atoms, d)`."""
        features = jnp.moveaxis(features.astype(atoms.losses.dtype), -1, 0)
        return cls(atoms, broadcast_like(features, atoms.losses[None]))

    def stored(self) -> Stored["FeaturedAtoms"]:
        return Stored(self, self.atoms.axis_name)

    def along(self, vector: Array) -> Array:
        """A vector with one number for each feature, reshaped to broadcast against `features`."""
        return jnp.expand_dims(vector, range(1, self.features.ndim))

    def combine(self, multipliers: Array) -> Array:
        return (self.along(multipliers) * self.features).sum(0)

    def less(self, centre: Array) -> Array:
        """The features less `centre`, and 0 where there is no mass."""
        live = self.atoms.log_masses() > -jnp.inf
        return jnp.where(live[None], self.features - self.along(centre), 0)

    def tilted(self, exponent: Array) -> "FeaturedAtoms":
        log_weights = self.atoms.log_masses() + exponent
        return self._replace(atoms=dataclasses.replace(self.atoms, log_weights=log_weights))


def sums_of(weights: Array, features: Array) -> Array:
    return (weights[None] * features).sum(range(1, features.ndim))


class Bounds(NamedTuple):
    """Bounds on the means of the features, after those are centred and divided by `scale`."""

    low: Array
    high: Array
    scale: Array
    slack: Array  # The rounding error that the bounds may have.


def standardize(
    rows: Stream[FeaturedAtoms], low: Array, high: Array
) -> tuple[Stream[FeaturedAtoms], Bounds]:
    """Centres and scales the features and their bounds. The weights must be normalised.

    The centre lies within the bounds, so a feature that equals a binding bound becomes exactly 0.
    """

    def mean(features_of: Callable[[FeaturedAtoms], Array]) -> Array:
        found = rows.reduce(lambda r: sums_of(jnp.exp(r.atoms.log_masses()), features_of(r)))
        return lax.stop_gradient(found)

    means = mean(lambda r: r.less(jnp.zeros_like(low, r.features.dtype)))
    low, high = low.astype(means.dtype), high.astype(means.dtype)
    centre = lax.stop_gradient(jnp.clip(means, low, high))
    scale = mean(lambda r: abs(r.less(centre)))
    scale = jnp.where(scale == 0, 1, scale)
    slack = 2 * jnp.finfo(scale.dtype).eps * abs(centre) / scale
    standard = rows.map(lambda r: r._replace(features=r.less(centre) / r.along(scale)))
    return standard, Bounds((low - centre) / scale, (high - centre) / scale, scale, slack)


class Tilted(NamedTuple):
    """The features under the tilt by `exp(multipliers . features)`."""

    log_partition: Array
    means: Array
    sizes: Array  # The means of their absolute values.
    covariance: Array
    highest: Array  # The largest exponent of an atom with mass.


def moments_of(rows: Stream[FeaturedAtoms], multipliers: Array) -> Tilted:
    """The features' moments under the tilt by these multipliers. It takes three passes."""

    def log_weights(r: FeaturedAtoms) -> Array:
        return r.atoms.log_masses() + r.combine(multipliers)

    def peaks(r: FeaturedAtoms) -> tuple[Array, Array]:
        return log_weights(r).max(), r.atoms.only_live(r.combine(multipliers), -jnp.inf).max()

    peak, highest = rows.reduce(peaks, MAX)
    peak = finite_or_zero(peak)

    def first_moments(r: FeaturedAtoms) -> tuple[Array, Array, Array]:
        weights = jnp.exp(log_weights(r) - peak)
        return weights.sum(), sums_of(weights, r.features), sums_of(weights, abs(r.features))

    mass, first, size = rows.reduce(first_moments)
    means = first / mass
    second = rows.reduce(
        lambda r: with_auto_axes(_products, jnp.exp(log_weights(r) - peak), r.less(means))
    )
    return Tilted(peak + safe_log(mass), means, size / mass, second / mass, highest)


def _products(weights: Array, centred: Array) -> Array:
    axes = [list(range(1, centred.ndim))] * 2
    return jnp.tensordot(weights[None] * centred, centred, axes, precision="highest")


def tilt_by(atoms: Atoms, exponent: Array) -> tuple[Array, Array]:
    """The normalised log-weights of a tilt, and its log-partition."""
    log_partition = atoms.log_total(atoms.log_masses() + exponent)
    return atoms.log_masses() + (exponent - log_partition), log_partition
