"""The worst case of a metric that is not a mean, by the Frank-Wolfe method.

Each step takes the rows' influences as losses, solves the ball for those, and moves all or half of
the way to that worst case, whichever is worse. For a ratio the whole step always is, which makes
this Dinkelbach's method: it converges superlinearly, to the global optimum.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import select
from wcgibbs._core.status import is_answer, nan_unless
from wcgibbs._worst_case import driver
from wcgibbs.balls import Ball
from wcgibbs.metrics._metric import Metric

MOST_STEPS = 500
Problem = tuple[Any, Ball, Array, Array]
"""A metric, a ball, the reference's log-weights and a radius."""


class _State(NamedTuple):
    shares: Array
    risk: Array
    influence: Array
    steps: Array
    done: Array


def atoms_of(ball: Ball, losses: Array, log_weights: Array) -> Atoms:
    atoms = Atoms(losses, log_weights)
    return driver.include_unseen(atoms) if ball._counts_unseen else atoms


def worst_shares(ball: Ball, losses: Array, log_weights: Array, gamma: Array) -> Array:
    """The worst case's weights for these losses; NaN if the solver failed."""
    atoms = atoms_of(ball, losses, log_weights)
    solution = driver.solve(ball, atoms, gamma)
    shares = jax.nn.softmax(driver.log_weights_of(ball, atoms, gamma, solution))
    return nan_unless(is_answer(solution.status), shares)


def live_rows(ball: Ball, log_weights: Array) -> Array:
    """Flags the rows that the worst case may put mass on."""
    return (log_weights != -jnp.inf) | ball._counts_unseen


def at_ceiling(risk: Array, ceiling: Array) -> Array:
    return risk >= ceiling * (1 - 16 * jnp.finfo(risk.dtype).eps * jnp.sign(ceiling))


def in_one_dtype(problem: Problem) -> Problem:
    metric, ball, log_weights, gamma = problem
    dtype = jnp.result_type(*jax.tree.leaves(metric), log_weights)
    return metric, ball, log_weights.astype(dtype), gamma.astype(dtype)


def search(metric: Metric, ball: Ball, log_weights: Array, gamma: Array) -> tuple[Array, Array]:
    """The worst risk and the shares that have it, with no derivatives. A failure gives NaN."""
    metric, ball, log_weights, gamma = lax.stop_gradient((metric, ball, log_weights, gamma))
    ceiling = metric._ceiling(live_rows(ball, log_weights))
    eps = jnp.finfo(log_weights.dtype).eps

    def step(last: _State) -> _State:
        target = worst_shares(ball, last.influence, log_weights, gamma)
        whole, half = ((x, *metric._linearise(x)) for x in (target, (last.shares + target) / 2))
        first, failed = last.steps == 0, jnp.isnan(target.sum())
        best = select(first | (whole[1] >= half[1]), whole, half)
        gain = best[1] - last.risk
        best = select(first | failed | (gain > 0), best, last[:3])
        rising = first | (gain > 2 * eps * abs(last.risk))
        done = ~rising | jnp.isnan(best[1]) | at_ceiling(best[1], ceiling)
        return _State(*best, last.steps + 1, done)

    # The first step, on equal losses, finds a point of the ball. The reference may not be one.
    zeros = jnp.zeros_like(log_weights)
    start = _State(zeros, zeros.sum(), zeros, jnp.int32(0), jnp.bool(False))
    end = lax.while_loop(lambda x: ~x.done & (x.steps < MOST_STEPS), step, start)
    return nan_unless(end.done, end.risk), end.shares
