"""Minibatches drawn from the worst case of the whole dataset."""

import dataclasses
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.atoms import Atoms
from wcgibbs._core.floats import exponent_of, power_of_two
from wcgibbs._core.logspace import safe_log
from wcgibbs._core.pytree import exportable, pytree_dataclass
from wcgibbs._core.sampling import distribution_function, draw
from wcgibbs._core.status import is_answer, nan_unless
from wcgibbs._inputs.arrays import (
    ArrayLike,
    Key,
    as_array,
    as_count,
    as_floats,
    float_dtype,
    log_of_weights,
    require_shape,
    require_within,
)
from wcgibbs._inputs.parameters import as_gamma
from wcgibbs._worst_case.arguments import as_ball
from wcgibbs._worst_case.driver import include_unseen
from wcgibbs._worst_case.solutions import WorstCase, worst_case_of
from wcgibbs.balls import Ball
from wcgibbs.train._ranks import reassigned

MAX_DRAWS = 2**28
# The shares of a batch that `_chances` draws from each of its three laws.
_FROM_WORST, _FROM_NEAR, _FROM_REFERENCE = 0.5, 0.35, 0.15


@exportable
class ResamplerState(NamedTuple):
    """The worst case of the last refresh.

    Attributes:
        losses: The losses that it was solved for.
        cumulative: The cumulative probabilities that rows are drawn with.
        risk: The worst-case risk; NaN if the solve failed.
        beta: Its derivative in gamma.
        status: The solve's `Status`.
        ratios: Each row's reference mass and worst-case mass, each divided by its chance of being
            drawn. None if rows are drawn from the worst case itself.
    """

    losses: Annotated[Array, "n"]
    cumulative: Array
    risk: Annotated[Array, ""]
    beta: Annotated[Array, ""]
    status: Annotated[Array, ""]
    ratios: Annotated[Array, "n 2"] | None = None


@pytree_dataclass
class Resampler:
    """The pure functions that `resampler` returns.

    Attributes:
        gamma: The radius.
        ball: The ball, or None for KL.
    """

    gamma: Annotated[Array, ""]
    ball: Ball | None = None

    def init(
        self,
        all_losses: Annotated[ArrayLike, "n"],
        weights: Annotated[ArrayLike, "n"] | None = None,
    ) -> ResamplerState:
        """Solves the worst case of the whole dataset. Call it again to refresh.

        Args:
            all_losses: Every row's current loss.
            weights: Sample weights, which are normalised.

        Returns:
            The state that `sample` and `loss` take.

        Examples:
            >>> print(f"{resampler(0.2).init([0.0, 1.0, 3.0]).risk:.4f}")
            2.1314
        """
        losses, log_weights = _as_vector(all_losses, "all_losses"), None
        if weights is not None:
            log_weights = log_of_weights(weights, "weights", losses.dtype)
            require_shape(log_weights, losses.shape, "weights", "one entry for each loss")
        ball = as_ball(self.ball, losses.shape, weights is not None)
        return refreshed(Atoms(losses, log_weights), self.gamma, ball)

    def sample(self, state: ResamplerState, key: Key, size: int) -> Annotated[Array, "size"]:
        """Draws a batch, with replacement.

        Args:
            state: From `init`.
            key: A random key.
            size: The number of draws.

        Returns:
            Row numbers.

        Examples:
            >>> sampler = resampler(5.0)  # So wide that the worst case is the last row alone.
            >>> print(sampler.sample(sampler.init([0.0, 1.0, 3.0]), jax.random.key(0), 4))
            [2 2 2 2]
        """
        size = as_count(size, "size")
        require_within(size, MAX_DRAWS, "draws", "draw one batch at a time")
        return _draw(key, state.cumulative, (size,))

    def loss(
        self,
        state: ResamplerState,
        rows: Annotated[ArrayLike, "size"],
        losses: Annotated[ArrayLike, "size"],
    ) -> Annotated[Array, ""]:
        """Estimates the whole dataset's worst-case risk from a batch.

        Args:
            state: From `init`.
            rows: From `sample`.
            losses: The current losses of those rows.

        Returns:
            The value to differentiate; NaN if the refresh failed.

        Examples:
            >>> sampler = resampler(0.2)
            >>> state = sampler.init([0.0, 1.0, 3.0])
            >>> print(f"{sampler.loss(state, [0, 2], [1.0, 4.0]):.4f}")  # Both have risen by 1.
            3.1314
        """
        losses, rows = _as_vector(losses, "losses"), as_array(rows, "rows")
        require_shape(rows, losses.shape, "rows", "one entry for each loss")
        if state.ratios is None:
            return _drifted_risk(state, rows, losses, self.gamma)
        return reranked_risk(state, rows, losses)


def resampler(gamma: Annotated[ArrayLike, ""], *, ball: Ball | None = None) -> Resampler:
    r"""Builds the functions for minibatch training that converges to the full-data optimum.

    The worst case within each batch is biased low. Here the worst case $q$ is solved on all the
    data now and then, which is called a *refresh*. Batches are drawn from $q$, and are corrected
    for the *drift*: the change of their losses since the refresh.

    For `KL`, `WithinGroups` and `Moments`, rows are drawn from $q$ and weighted by
    $\operatorname{softmax}((\ell_\text{now} - \ell_\text{then}) / \beta)$. For other balls they
    are drawn from a mixture of $q$, the reference, and the rows that are nearest to getting mass.
    The batch's worst-case mass is then reassigned in the order of the current losses.

    Args:
        gamma: The radius.
        ball: One of `wcgibbs.balls`; KL by default.

    Returns:
        A `Resampler`.

    Examples:
        >>> sampler = resampler(0.2)
        >>> losses = jnp.array([0.0, 1.0, 3.0])
        >>> state = sampler.init(losses)
        >>> rows = sampler.sample(state, jax.random.key(0), 8)
        >>> print(f"{sampler.loss(state, rows, losses[rows]):.4f}")
        2.1314
    """
    return Resampler(as_gamma(gamma), ball)


def _as_vector(losses: ArrayLike, name: str) -> Array:
    losses = as_floats(losses, name)
    if losses.ndim != 1 or not losses.size:
        raise ValueError(
            f"{name} must be a vector with one entry for each row; got shape {losses.shape}"
        )
    return losses


_draw = jax.jit(draw, static_argnums=2)


def trusted_worst_case(atoms: Atoms, gamma: Array, ball: Ball | None) -> WorstCase:
    """Training needs the weights too, so the risk is NaN unless the whole solution is an answer."""
    unseen = ball is not None and ball._counts_unseen
    atoms = include_unseen(atoms) if unseen else atoms.with_mask_in_weights()
    worst = worst_case_of(atoms, gamma, ball)
    return dataclasses.replace(worst, risk=nan_unless(is_answer(worst.status), worst.risk))


def constant_worst_case(atoms: Atoms, gamma: Array, ball: Ball | None) -> WorstCase:
    """The worst case, whose only derivative is the risk's in gamma and the ball."""
    worst = trusted_worst_case(lax.stop_gradient(atoms), gamma, ball)
    return dataclasses.replace(lax.stop_gradient(worst), risk=worst.risk)


def worse_of(shifted: Array, reference: Array, losses: Array) -> Array:
    """The `shifted` weights, unless the real `losses` have a larger mean under the reference.

    If the worst case of predicted losses rests on a few rows, a model can fit just those. The
    reference is in the ball too, and keeps the risk from falling below the mean loss.
    """
    rise = jnp.where(shifted == reference, 0, (shifted - reference) * losses).sum()
    return jnp.where(rise < 0, reference, shifted)


@jax.jit
def refreshed(atoms: Atoms, gamma: Array, ball: Ball, real: Array | None = None) -> ResamplerState:
    """Solves the whole dataset's worst case, and prepares the law that batches are drawn from.

    If the atoms hold predictions of the `real` losses, the state's losses and risk are the real
    ones. Its `ratios` are then set for any ball, since a regression needs draws from the reference.
    """
    worst = constant_worst_case(atoms, gamma, ball)
    atoms = lax.stop_gradient(atoms).with_mask_in_weights()
    log_chances, ratios = worst.measure.log_weights, None
    reference, tilted = jnp.exp(atoms.log_shares()), jnp.exp(log_chances)
    if real is not None or not ball._is_tilt:
        losses = jnp.where((reference > 0) | (tilted > 0), atoms.losses, atoms.extremes()[1])
        chances = _chances(losses, reference, tilted)
        ratios = jnp.stack([reference, tilted], 1) / jnp.where(chances == 0, 1, chances)[:, None]
        log_chances = safe_log(chances)
    losses, risk, cumulative = atoms.losses, worst.risk, distribution_function(log_chances)
    if real is not None:
        # Only the risk is floored. Drawing from the reference would undo the shift for a period.
        losses = lax.stop_gradient(real)
        weights = worse_of(tilted, reference, losses).astype(real.dtype)
        risk = nan_unless(jnp.isfinite(risk), jnp.where(weights == 0, 0, weights * losses).sum())
    return ResamplerState(losses, cumulative, risk, worst.beta, worst.status, ratios)


def _chances(losses: Array, reference: Array, worst: Array) -> Array:
    """The law that rows are drawn from. It covers rows with no worst-case mass too.

    Those just below the least loss with mass are the likeliest to gain some, and get extra draws.
    Without those, CVaR at a share of 2% ends about twenty times as far from its optimum.
    """
    threshold = losses.min(where=worst > 0, initial=jnp.inf)
    mean_excess = (worst * (losses - threshold)).sum()
    near = jnp.where(worst > 0, 0, reference / (1 + (threshold - losses) / mean_excess) ** 4)
    near = jnp.where(near.sum() > 0, near / near.sum(), worst)
    return _FROM_WORST * worst + _FROM_NEAR * near + _FROM_REFERENCE * reference


@jax.jit
def reranked_risk(
    state: ResamplerState, rows: Array, losses: Array, ranked_by: tuple[Array, Array] | None = None
) -> Array:
    """The estimate for a state with `ratios`: mass is reassigned by rank.

    The ranks are those of the losses at the refresh and now, or else of the pair `ranked_by`.
    """
    dtype = float_dtype(losses, state.losses)
    now, risk = losses.astype(dtype), state.risk.astype(dtype)
    then, ratios = (
        lax.stop_gradient(jnp.asarray(x)).at[rows].get(mode="fill").astype(dtype)
        for x in (state.losses, state.ratios)
    )
    before, after = (lax.stop_gradient(x).astype(dtype) for x in ranked_by or (then, now))
    worst, weights = ratios[:, 1], reassigned(before, after, *ratios.T)
    # The losses are centred on the refresh's risk, so that only the drift adds noise to the value.
    level = lax.stop_gradient(risk)
    change, mass = (weights * (now - level) - worst * (then - level)).mean(), worst.mean()
    # The batch's mass is 1 only on average. Dividing by it reduces the noise of the value, but
    # would bias the gradient, so the gradient is left undivided.
    fixed = lax.stop_gradient(change)
    return risk + fixed / jnp.where(mass == 0, 1, mass) + (change - fixed)


@jax.jit
def _drifted_risk(state: ResamplerState, rows: Array, losses: Array, gamma: Array) -> Array:
    """The estimate for a ball whose worst case is a tilt: the batch is tilted by its drift."""
    dtype = float_dtype(losses, state.losses)
    risk, old_beta = state.risk.astype(dtype), state.beta.astype(dtype)
    drift = losses.astype(dtype) - state.losses.at[rows].get(mode="fill").astype(dtype)
    fixed, gamma = lax.stop_gradient((drift, gamma.astype(drift.dtype)))
    # If the losses were nearly equal at the refresh, beta is near 0 and would put the whole
    # gradient on one row. So beta is raised to the beta of the drift, which shrinks in training.
    unit = power_of_two(exponent_of(abs(fixed).max()), dtype)  # So that the squares stay in range.
    scaled = fixed / unit
    beta = jnp.fmax(old_beta, unit * scaled.std() / jnp.sqrt(2 * gamma))
    exponents = jnp.where(beta > 0, (scaled - scaled.mean()) * unit / beta, 0)
    weights = jax.nn.softmax(exponents)
    # The result is the dual objective at this beta. With no drift it is the refresh's risk.
    spent = (weights * exponents).sum() - jax.nn.logsumexp(exponents, b=1 / len(drift))
    degenerate = (gamma == 0) | (gamma == jnp.inf) | (old_beta == jnp.inf)
    correction = jnp.where(degenerate, 0, (beta - old_beta) * gamma - beta * spent)
    return risk + (weights * drift).sum() + correction
