"""What a ball's solver takes and returns, and the status that a radius has before any search."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from wcgibbs._core.pytree import PyTree
from wcgibbs._core.status import Status, first_status, nan_unless
from wcgibbs._solve.summary import Summary


class Span(NamedTuple):
    """The range of a ball's radii and risks, on given atoms. The risks are of scaled losses."""

    summary: Summary
    least: Array  # Below this radius the ball is empty.
    limit: Array  # From this radius the risk rises no more; NaN if only a search can tell.
    lowest: Array  # The risk at `least`.
    highest: Array  # The risk at `limit`, or a bound on it.
    extra: Any = None  # Whatever else the ball prepared for its solver.


class Solution(NamedTuple):
    """A worst case around the normalised atoms. It holds no weights, so a sweep stays small."""

    risk: Array
    beta: Array  # The derivative of the risk in the radius.
    # If it saturates at a radius that it does not know, a ball gives NaN here.
    spent: Array  # Its divergence: the radius or, if saturated, the least radius that saturates.
    log_mass: Array  # The log of the mass of the atoms, before they were normalised.
    status: Array
    steps: Array
    point: PyTree  # The ball's own parameters, from which it computes the weights.


def classify(span: Span, radius: Array) -> Array:
    """The status, where `CONVERGED` means that there is a root to look for."""
    summary, eps = span.summary, jnp.finfo(radius.dtype).eps
    # A least radius other than 0 has rounding error, so a radius that near counts as equal to it.
    slack = jnp.where(span.least < jnp.inf, 32 * eps * abs(span.least), 0)
    return first_status(
        (jnp.isnan(summary.nonfinite), Status.NONFINITE),
        (summary.empty | (radius < span.least - slack) | jnp.isinf(span.least), Status.INFEASIBLE),
        (jnp.isnan(radius + span.least) | (summary.nonfinite != 0), Status.NONFINITE),
        (radius <= span.least + slack, Status.REFERENCE),
        (radius >= span.limit * (1 - 4 * eps), Status.SATURATED),
    )


def is_failure(status: Array) -> Array:
    """Whether there is no measure to report, not even a last attempt."""
    return (status == Status.INFEASIBLE) | (status == Status.NONFINITE)


def trusted_risk(risk: Array, status: Array) -> Array:
    """A solver's risk, or NaN if it cannot be trusted. It serves results that have no status.

    An answer's risk can be trusted, and so can an infinite one that an infinite loss causes. An
    `INACCURATE` solver keeps its risk only if that is right, although beta or the weights are not.
    That leaves `MAX_STEPS`, whose risk is just the last attempt.
    """
    return nan_unless(status != Status.MAX_STEPS, risk)


def unscaled_risk(span: Span, radius: Array, status: Array, risk: Array) -> Array:
    """The risk in the losses' own units: NaN for a failure, but inf for a loss of +inf."""
    summary = span.summary
    risk = jnp.clip(risk, span.lowest, span.highest) / summary.inverse_scale
    unbounded = (
        (summary.nonfinite == jnp.inf) & (status == Status.NONFINITE) & (radius >= span.least)
    )
    return jnp.where(unbounded, jnp.inf, jnp.where(is_failure(status), jnp.nan, risk))
