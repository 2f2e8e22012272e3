"""The bracketed search for the root of a function that rises with a positive `t`.

The caller's *probe* evaluates the function and proposes a step in log t. The search keeps the
steps inside a bracket, and bisects when they stall, so a poor step costs only time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.pytree import PyTree, select
from wcgibbs._core.status import Status
from wcgibbs._solve.regimes import Solution, Span, trusted_risk

MAX_STEPS = 100
_FIRST_REACH = 1.5  # The first limit on a step in log t. It doubles whenever a step reaches it.
_STALLED = 0.75  # If a step is longer than this share of the last one, the search has stalled.
_MARGIN = 5e-4  # A long step that lands this near an end of the bracket would learn nothing.


class Probe(NamedTuple):
    """What one evaluation at `t` learnt."""

    point: PyTree  # Handed to the next probe, and returned from the last.
    step: Array  # In log t. Its sign must be right; 0 asks for another probe at the same t.
    found: Array
    reach: Array | float = 0.0  # Raises the limit on this step's length.


class Root(NamedTuple):
    point: PyTree
    steps: Array
    found: Array


class _Bracket(NamedTuple):
    t: Array
    low: Array
    high: Array
    reach: Array
    last_step: Array


def ceiling_of(dtype: jnp.dtype) -> float:
    """The largest `t`. It separates any two scaled losses that matter, and does not overflow."""
    return float(jnp.finfo(dtype).max) / 2**20


def search(
    probe: Callable[[Array, PyTree], Probe],
    start: PyTree,
    guess: Array,
    floor: Array | None,
    needed: Array,
    *,
    longest_step: float = jnp.inf,
) -> Root:
    """Probes from `guess` on, if `needed`. The root is at least `floor`, if that is given.

    `probe(t, point)` gets the point of the probe before it, or `start` the first time.
    """
    eps, ceiling = jnp.finfo(guess.dtype).eps, ceiling_of(guess.dtype)
    floor = jnp.asarray(jnp.finfo(guess.dtype).tiny) if floor is None else floor

    def advance(state: tuple[Root, _Bracket]) -> tuple[Root, _Bracket]:
        root, before = state
        t, learnt = before.t, probe(before.t, root.point)
        low = jnp.where(learnt.step > 0, t, before.low)
        high = jnp.where(learnt.step < 0, t, before.high)
        closed = low > floor  # Otherwise `low` was never probed.
        exhausted = (high <= low * (1 + 4 * eps)) & closed

        reach = jnp.minimum(jnp.fmax(before.reach, learnt.reach), longest_step)
        step = jnp.clip(learnt.step, -reach, reach)
        proposal = jnp.minimum(t * jnp.exp(step), ceiling)
        margin = jnp.where(abs(step) > 2 * _MARGIN, _MARGIN, 0)
        outside = (proposal < low * (1 + margin)) | (proposal > high * (1 - margin))
        stalling = (abs(step) > _STALLED * before.last_step) & closed
        bisect = (stalling | outside) & (high < jnp.inf)
        return Root(learnt.point, root.steps + 1, learnt.found | exhausted), _Bracket(
            t=jnp.where(bisect, jnp.sqrt(low) * jnp.sqrt(high), proposal),
            low=low,
            high=high,
            reach=jnp.where(abs(learnt.step) > reach, 2 * before.reach, before.reach),
            last_step=jnp.where(bisect | (step == 0), jnp.inf, abs(step)),
        )

    # `shard_map` needs each carry to vary over the same axes at every step, so all derive from t.
    t = select(needed, jnp.minimum(jnp.fmax(guess, floor), ceiling), jnp.ones_like(guess))
    zero = jnp.zeros_like(t)
    start = jax.tree.map(lambda x: x + jnp.zeros_like(t, jnp.result_type(x)), start)
    root = Root(start, jnp.zeros_like(t, jnp.int32), ~needed | jnp.zeros_like(t, bool))
    bracket = _Bracket(t, zero + floor, zero + jnp.inf, zero + _FIRST_REACH, zero + jnp.inf)
    return lax.while_loop(
        lambda state: ~state[0].found & (state[0].steps < MAX_STEPS), advance, (root, bracket)
    )[0]


def logit_step(risen: Array, headroom: Array, shortfall: Array, slope: Array) -> Array:
    """Newton's step for `log(risen / headroom)`, which is nearly straight in log t at both ends.

    The quantity has `risen` from its value at t = 0, has `headroom` left below its limit, is
    `shortfall` below its target, and has `slope` in log t.
    """
    per_risen, per_headroom = 1 / risen, 1 / headroom
    miss = jnp.log1p(shortfall * per_risen) - jnp.log1p(-shortfall * per_headroom)
    return miss / (slope * (per_risen + per_headroom))


def toward(step: Array, shortfall: Array) -> Array:
    """`step` if it heads for the root, or else an infinite one that does.

    A NaN `shortfall` counts as a t that is too high.
    """
    side = jnp.where(shortfall > 0, 1, -1).astype(step.dtype)
    return jnp.where(step * side > 0, step, side * jnp.inf)


def search_radius(solve: Callable[[Array], Solution], span: Span, risk: Array) -> Array:
    """Inverts any ball's `solve`: the least radius whose risk, in scaled losses, is `risk`.

    It uses Newton's method on the radius's excess over `span.least`.
    """
    summary, info = span.summary, jnp.finfo(risk.dtype)
    noise = 2 * info.eps * abs(risk)

    def probe(excess: Array, _: Array) -> Probe:
        solution = solve(span.least + excess)
        reached = solution.risk * summary.inverse_scale
        shortfall, slope = risk - reached, solution.beta * summary.inverse_scale * excess
        step = logit_step(reached - span.lowest, span.highest - reached, shortfall, slope)
        saturated = solution.status == Status.SATURATED
        failed = ~jnp.isfinite(trusted_risk(solution.risk, solution.status))
        # A last Newton step squares the error that is left.
        close = ~saturated & ((abs(step) < info.eps**0.75) | (abs(shortfall) <= noise))
        radius = span.least + excess * jnp.exp(jnp.where(abs(step) < 0.1, step, 0))
        # A ball that does not know where it saturates leaves that radius to bisection.
        known = ~jnp.isnan(solution.spent)
        at_end = jnp.where(known, solution.spent, span.least + excess)
        radius = jnp.where(saturated, jnp.where(shortfall > noise, jnp.inf, at_end), radius)
        found = close | failed | (saturated & jnp.where(known, shortfall >= 0, shortfall > noise))
        step = jnp.where(saturated, -jnp.inf, toward(step, shortfall))
        return Probe(jnp.where(failed, jnp.nan, radius), step, found)

    gaussian = (risk - span.lowest) ** 2 / (2 * summary.variance)
    guess = jnp.where(risk >= span.highest, ceiling_of(risk.dtype), jnp.fmin(gaussian, 0.5))
    root = search(probe, span.least, guess, None, risk > span.lowest)
    endless = (span.limit == jnp.inf) & (risk >= span.highest)  # The risk only tends to its bound.
    return jnp.where(endless, jnp.inf, jnp.where(root.found, root.point, jnp.nan))
