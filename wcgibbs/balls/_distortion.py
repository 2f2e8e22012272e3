"""Balls of distorted probabilities, whose worst-case risks are the spectral risks."""

from __future__ import annotations

from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import finite_or_zero
from wcgibbs._core.segments import segment_log_sum_exp
from wcgibbs._core.status import nan_unless
from wcgibbs.balls._explicit import Explicit


class Distortion(Explicit):
    r"""The ball in which no event's probability grows past a function $g$ of your own.

    $$q(A) \le g(p(A), \gamma) \quad \text{for every event } A$$

    Its risk is the spectral risk $\sum_i \ell_i \, (g(S_i) - g(S_{i-1}))$, where the losses are in
    falling order and $S_i$ is the mass of the first $i$. It sorts the losses, so sharded losses are
    first gathered onto every device.

    Subclass it and define `distort`. Annotated fields become the ball's parameters, over which
    you can take `grad` and `vmap` of the worst case.

    Examples:
        >>> import wcgibbs as wg
        >>> class WorstOfMany(wg.balls.Distortion):  # The largest of 1 + gamma draws.
        ...     def distort(self, share, gamma):
        ...         return 1 - (1 - share) ** (1 + gamma)
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 1.0, ball=WorstOfMany()):.4f}")
        2.0000
    """

    def distort(
        self, share: Annotated[Array, "..."], gamma: Annotated[Array, ""]
    ) -> Annotated[Array, "..."]:
        r"""The function $g$, which a subclass defines.

        It must be concave in `share`, rise to 1, and not fall as `gamma` grows. One that is not
        concave or does not rise to 1 gives the status `INFEASIBLE`.

        Args:
            share: Probabilities under the reference, strictly between 0 and 1.
            gamma: The radius.

        Returns:
            The largest probability that an event of each share may get.

        Examples:
            >>> import wcgibbs as wg
            >>> print(f"{wg.balls.Wang().distort(0.5, 1.0):.4f}")
            0.8413
        """
        raise NotImplementedError(f"{self._name} must define distort(self, share, gamma)")

    @property
    def _reaches_top(self) -> bool:
        return bool(jax.device_get(self.distort(jnp.array(1e-30), jnp.array(0.5))) > 0.01)

    def _weights(self, atoms: Atoms, radius: Array) -> Array:
        keys = atoms.only_live(-lax.stop_gradient(atoms.losses), jnp.inf)
        own = keys, atoms.log_masses()
        every = own if atoms.axis_name is None else lax.all_gather(own, atoms.axis_name)
        weights = with_auto_axes(
            type(self)._spectral_weights, self, radius, *own, *every, like=keys
        )
        return nan_unless(self._is_sound(radius), weights)

    def _spectral_weights(
        self, radius: Array, keys: Array, log_shares: Array, all_keys: Array, all_log_shares: Array
    ) -> Array:
        """The worst-case weights of this shard's atoms, ranked among the atoms of all shards.

        The keys are the negated losses. Tied losses share one rank, and split its weight by mass.
        """
        ordered = jnp.sort(all_keys.ravel())
        ranks = jnp.searchsorted(ordered, all_keys.ravel())
        log_masses = segment_log_sum_exp(all_log_shares.ravel(), ranks, len(ranks))
        own = jnp.searchsorted(ordered, keys)
        by_rank = self._increments(log_masses, radius)
        return by_rank[own] * jnp.exp(log_shares - finite_or_zero(log_masses)[own])

    def _increments(self, log_masses: Array, radius: Array) -> Array:
        """How much `distort` rises over each of these masses, which are laid end to end."""
        masses, live, index = (
            jnp.exp(log_masses),
            log_masses > -jnp.inf,
            jnp.arange(len(log_masses)),
        )
        at_end = index >= jnp.where(live, index, 0).max()
        levels, slopes = self._with_slope(jnp.cumsum(masses), radius)
        rises = jnp.diff(jnp.where(at_end, 1, levels), prepend=0)
        # A small difference of levels is mostly rounding error. By concavity, the true rise lies
        # between the mass times the slope at its two ends, so it is clipped to that range.
        least = masses * jnp.where(at_end, 0, slopes)
        most = masses * jnp.append(jnp.inf, slopes[:-1])
        refined = jnp.where(live, jnp.fmax(jnp.fmin(rises, most), jnp.fmax(least, 0)), 0)
        return rises + lax.stop_gradient(refined / refined.sum() - rises)

    def _with_slope(self, shares: Array, radius: Array) -> tuple[Array, Array]:
        info = jnp.finfo(shares.dtype)
        shares = jnp.clip(shares, info.tiny, 1 - info.epsneg)
        pair = jax.jvp(lambda x: self.distort(x, radius), (shares,), (jnp.ones_like(shares),))
        return pair[0].astype(shares.dtype), lax.stop_gradient(pair[1]).astype(shares.dtype)

    def _is_sound(self, radius: Array) -> Array:
        """Whether `distort` is concave and rises to 1, as far as a grid of shares shows."""
        shares = jnp.arange(1, 65, dtype=radius.dtype) / 64
        levels = lax.stop_gradient(self._with_slope(shares, radius)[0])
        rises = jnp.diff(levels, prepend=0)
        return (jnp.diff(rises) < 1e-5).all() & (rises[-1] > -1e-5) & (abs(levels[-1] - 1) < 1e-5)


class Wang(Distortion):
    r"""Wang's transform, which raises the mean of a normal loss by $\gamma$ standard deviations.

    $$q(A) \le \Phi(\Phi^{-1}(p(A)) + \gamma) \quad \text{for every event } A$$

    Here $\Phi$ is the normal distribution function.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.worst_case_risk([0.0, 1.0], 1.0, ball=wg.balls.Wang()):.4f}")
        0.8413
    """

    def distort(
        self, share: Annotated[Array, "..."], gamma: Annotated[Array, ""]
    ) -> Annotated[Array, "..."]:
        return ndtr(ndtri(share) + gamma)

    def _saturating_radius(self, top_surprisal: Array) -> Array:
        return jnp.where(top_surprisal > 0, jnp.inf, top_surprisal)
