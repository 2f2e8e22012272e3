"""The tilt of a measure by features that brings their means within bounds.

Of all measures with such means, it is the nearest in KL. Its multipliers minimise the convex
function `log E exp(multipliers . features) - multipliers . bounds`, where a positive multiplier is
paired with its lower bound and a negative one with its upper. The method is Newton's, with
Levenberg-Marquardt damping.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.derivative import push_forward, with_derivative
from wcgibbs._core.pytree import select
from wcgibbs._core.status import Status, first_status
from wcgibbs._core.stream import Stream
from wcgibbs._solve.features import Bounds, FeaturedAtoms, Tilted, moments_of
from wcgibbs._solve.tangents import solve_ridged

_MAX_STEPS = (
    200  # For a target at the edge of the features' range, a step gains only a factor of e.
)
_DAMPING_FACTOR = 4.0
_LEAST_SIZE = 1e-3  # A feature that the tilt shrinks below this, in its own units, counts as 0.
_LONG_SUM = 16  # How many tolerances the rounding of a long sum may amount to.
_MAX_GAIN = 16.0  # Large multipliers magnify rounding, but must not excuse a missed target.


class Trial(NamedTuple):
    """The objective and its gradient at one value of the multipliers."""

    multipliers: Array
    tilted: Tilted
    objective: Array
    noise: Array  # The objective's rounding error.
    miss: Array  # The objective's gradient in the multipliers that are free to move.
    side: Array  # 1 where the lower bound binds, -1 where the upper does, and 0 for neither.
    excess: Array  # The squared part of the miss that is beyond its tolerance.
    near: Array  # Whether the miss may be nothing but the rounding of a long sum.
    status: Array  # MAX_STEPS until the bounds are met, or are shown to be out of reach.


def _try(rows: Stream[FeaturedAtoms], limits: Bounds, multipliers: Array) -> Trial:
    """Evaluates the objective, and tests whether the bounds are met or cannot be met."""
    low, high, _, slack = limits
    eps, tilted = jnp.finfo(multipliers.dtype).eps, moments_of(rows, multipliers)
    log_partition, means, sizes = tilted.log_partition, tilted.means, tilted.sizes
    side = jnp.where(
        multipliers == 0, jnp.sign(jnp.clip(means, low, high) - means), jnp.sign(multipliers)
    )
    side = jnp.where(low == high, 1, side)
    bounds = jnp.where(side == 0, 0, jnp.where(side > 0, low, high))
    miss, owed = jnp.where(side == 0, 0, means - bounds), (multipliers * bounds).sum()

    gain = (abs(multipliers) * sizes).sum()
    tolerance = 4 * eps * (sizes + _LEAST_SIZE) * (2 + jnp.minimum(gain, _MAX_GAIN))
    loose = _LONG_SUM * tolerance + slack
    # If this is positive, a plane separates every atom from the bounds, so none can meet them.
    separation = owed - tilted.highest
    status = first_status(
        (~jnp.isfinite(log_partition + miss.sum()), Status.NONFINITE),
        ((abs(miss) <= tolerance + slack).all(), Status.CONVERGED),
        (separation > (abs(multipliers) * loose).sum(), Status.INFEASIBLE),
        (jnp.asarray(True), Status.MAX_STEPS),
    )
    noise = 8 * eps * (1 + gain + abs(log_partition))
    near = (abs(miss) <= loose).all()
    excess = (jnp.maximum(abs(miss) - (tolerance + slack), 0) ** 2).sum()
    return Trial(multipliers, tilted, log_partition - owed, noise, miss, side, excess, near, status)


def _among(free: Array, matrix: Array) -> Array:
    return jnp.where(free[:, None] & free[None, :], matrix, 0)


def match(rows: FeaturedAtoms, bounds: Bounds, start: Array) -> tuple[Array, Array, Array]:
    """The multipliers, differentiable in the rows and the bounds; the status; and the steps."""
    found, steps = minimize(lax.stop_gradient(rows).stored(), *lax.stop_gradient((bounds, start)))
    multipliers = with_derivative(_multipliers_rule, found.multipliers, (rows, bounds, found.side))
    return multipliers, found.status, steps


def minimize(rows: Stream[FeaturedAtoms], bounds: Bounds, start: Array) -> tuple[Trial, Array]:
    """The best trial, and the steps that it took. It has no derivative."""
    State = tuple[Trial, Array, Array, Array]

    def advance(state: State) -> State:
        best, proposal, damping, steps = state
        trial = _try(rows, bounds, proposal)
        change = trial.objective - best.objective
        nearer = trial.excess < best.excess
        better = (change < -trial.noise) | ((change <= trial.noise) & nearer) | (steps == 0)
        best = select(better | (trial.status == Status.CONVERGED), trial, best)
        settled = jnp.where(best.near & ~better, jnp.int32(Status.CONVERGED), best.status)
        best = best._replace(status=settled)
        damping *= jnp.where(better, 1 / _DAMPING_FACTOR, _DAMPING_FACTOR)
        ridge = jnp.diag(jnp.ones_like(start)) * damping * jnp.sqrt((best.miss**2).sum())
        step = solve_ridged(_among(best.side != 0, best.tilted.covariance + ridge), best.miss)
        proposal = best.multipliers - step
        # An inequality's multiplier may not change sign: at 0 its bound stops binding.
        crossed = (proposal * best.side < 0) & (bounds.low < bounds.high)
        return best, jnp.where(crossed, 0, proposal), damping, steps + 1

    # `shard_map` needs a carry to vary over the same axes at every step, so all derive from data.
    untried = jax.tree.map(jnp.zeros_like, _try(rows, bounds, start))
    vector, count = start + untried.miss, untried.status
    untried = untried._replace(status=count + jnp.int32(Status.MAX_STEPS))
    best, _, _, steps = lax.while_loop(
        lambda state: (state[0].status == Status.MAX_STEPS) & (state[3] < _MAX_STEPS),
        advance,
        (untried, vector, untried.noise + 1, count),
    )
    return best, steps


def _multipliers_rule(multipliers: Array, inputs: Any, tangents: Any) -> Array:
    """The multipliers move so as to keep each bound that binds met."""
    rows, bounds, side = inputs

    def miss(rows: FeaturedAtoms, bounds: Bounds) -> Array:
        # Where the two bounds are equal, the multiplier's sign says which of them binds.
        binding = jnp.where(multipliers > 0, bounds.low, bounds.high)
        return jnp.where(side == 0, 0, moments_of(rows.stored(), multipliers).means - binding)

    covariance = _among(side != 0, moments_of(rows.stored(), multipliers).covariance)
    return -solve_ridged(covariance, push_forward(miss, (rows, bounds), tangents[:2]))
