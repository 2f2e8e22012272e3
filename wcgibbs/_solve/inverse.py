"""The inverse of any ball's worst-case risk: the least radius that reaches a given risk."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from wcgibbs._core.status import Status
from wcgibbs._solve.regimes import Solution, Span, trusted_risk
from wcgibbs._solve.search import Probe, ceiling_of, logit_step, search, toward


def search_radius(solve: Callable[[Array], Solution], span: Span, risk: Array) -> Array:
    """Newton's method on the radius above `span.least`, for a `risk` in scaled losses."""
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
