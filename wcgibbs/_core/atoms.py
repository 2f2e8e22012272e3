"""`Atoms`: losses and their masses, in the form that the solvers take."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.placement import AxisName, largest, total
from wcgibbs._core.floats import rough_log
from wcgibbs._core.logspace import finite_or_zero, safe_log
from wcgibbs._core.pytree import pytree_dataclass, static


@pytree_dataclass
class Atoms:
    """Losses of any shape, with masses given by `log_weights`, `weights`, a `mask` or nothing.

    An atom is *live* if it has mass. With no weights, all live atoms have equal mass. `weights` are
    not converted to logs, which would cost a pass and a copy. If `axis_name` is set, these are one
    shard of the atoms, and reductions run across that axis.

    The solvers normalise the masses unless they are `absolute`, as those of a `Measure` are. An
    absolute total within `rounding` of 1 counts as 1.
    """

    losses: Array
    log_weights: Array | None = None
    mask: Array | None = None
    axis_name: AxisName = static(None)
    absolute: bool = static(False)
    rounding: float = static(0.0)
    weights: Array | None = None

    @property
    def weighted(self) -> bool:
        return self.log_weights is not None or self.weights is not None

    @property
    def uniform(self) -> bool:
        return not self.weighted and self.mask is None

    def only_live(self, values: Array, otherwise: Array | float = 0.0) -> Array:
        """Returns `values` on the live atoms (those with mass), and `otherwise` on the rest."""
        if self.log_weights is not None:
            return jnp.where(self.log_weights == -jnp.inf, otherwise, values)
        if self.weights is not None:
            return jnp.where(self.weights == 0, otherwise, values)
        return values if self.mask is None else jnp.where(self.mask, values, otherwise)

    def only(self, kept: Array) -> "Atoms":
        """Removes the mass of the atoms that are not `kept`."""
        if self.log_weights is not None:
            log_weights = jnp.where(kept, self.log_weights, -jnp.inf)
            return dataclasses.replace(self, log_weights=log_weights)
        if self.weights is not None:
            return dataclasses.replace(self, weights=jnp.where(kept, self.weights, 0))
        return dataclasses.replace(self, mask=kept if self.mask is None else kept & self.mask)

    def with_mask_in_weights(self) -> "Atoms":
        """Gives masked atoms a weight of 0. Other methods ignore a mask if there are weights."""
        if self.mask is None or not self.weighted:
            return self
        return dataclasses.replace(self.only(self.mask), mask=None)

    def without_minus_inf(self) -> "Atoms":
        return self.only(self.losses != -jnp.inf)

    def masses(self, log_unit: Array) -> Array:
        """Each atom's mass divided by `exp(log_unit)`. With no weights, each live atom has 1."""
        if self.log_weights is not None:
            return jnp.exp(self.log_weights - log_unit)
        if self.weights is not None:
            return self.weights * jnp.exp(-log_unit)
        return self.only_live(jnp.ones_like(self.losses))

    def tilted(self, exponent: Array, log_unit: Array) -> Array:
        """`masses(log_unit) * exp(exponent)`, even if either factor would overflow or underflow."""
        if self.log_weights is not None:
            return jnp.exp((self.log_weights - log_unit) + exponent)
        if self.weights is not None:
            root = jnp.exp((exponent - log_unit) / 2)
            return self.only_live(self.weights * root * root)
        return self.only_live(jnp.exp(exponent))

    def log_masses(self, roughly: bool = False) -> Array:
        """The log of each atom's mass. `roughly` takes the cheaper `rough_log` of any `weights`."""
        if self.log_weights is not None:
            return self.log_weights
        if self.weights is not None and roughly:
            return rough_log(self.weights)
        if self.weights is not None:
            return safe_log(self.weights)
        return self.only_live(jnp.zeros_like(self.losses), -jnp.inf)

    def log_mass(self) -> Array:
        return self.log_total(self.log_masses())

    def log_total(self, log_terms: Array) -> Array:
        """The log-sum-exp of `log_terms` over the atoms, across `axis_name` too."""
        peak = finite_or_zero(largest(log_terms, self.axis_name))
        return peak + safe_log(total(jnp.exp(log_terms - peak), self.axis_name))

    def log_shares(self) -> Array:
        """The normalised log-masses."""
        log_masses = self.log_masses() - finite_or_zero(largest(self.log_masses(), self.axis_name))
        return self.only_live(log_masses - self.log_total(log_masses), -jnp.inf)

    def given(self, event: Array) -> tuple[Array, Array]:
        """Conditions on `event`: returns the normalised log-masses, and `-log P(event)`."""
        log_shares = jnp.where(event, self.log_shares(), -jnp.inf)
        log_chance = self.log_total(log_shares)
        return log_shares - finite_or_zero(log_chance), -log_chance

    def extremes(self) -> tuple[Array, Array]:
        """The largest and the smallest loss of the live atoms. They have no derivative."""
        top, depth = (
            largest(self.only_live(x, -jnp.inf), self.axis_name)
            for x in (self.losses, -self.losses)
        )
        return top, -depth

    def on_top(self) -> Array:
        """Which atoms, live or not, have the largest live loss."""
        return self.losses == self.extremes()[0]

    def standard(self, inverse_scale: Array) -> "Atoms":
        """Scales the losses, zeroes those that have no mass, and normalises the log-weights."""
        losses = self.only_live(self.losses) * inverse_scale
        return Atoms(losses, self.log_shares(), None, self.axis_name)

    def relative(self) -> "Atoms":
        return dataclasses.replace(self, absolute=False, rounding=0.0)

    def is_even_probability(self) -> Array:
        """Whether the masses are all equal and add up to 1."""
        log_masses = self.log_masses()
        heaviest = log_masses.max()
        unit = abs(heaviest + math.log(log_masses.size)) <= self.rounding
        return unit & (log_masses.min() == heaviest)

    def deviations(self, inverse_scale: Array, centre: Array) -> Array:
        """`losses * inverse_scale - centre` on the live atoms, and 0 on the rest."""
        return self.only_live(self.losses * inverse_scale - centre)
