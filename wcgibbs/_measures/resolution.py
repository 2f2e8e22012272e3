"""Estimates whether a quadrature rule has enough nodes, in the right places, for a tilt of it."""

from __future__ import annotations

import math
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.logspace import log_normalize, log_sum_exp
from wcgibbs._core.status import nan_unless
from wcgibbs._measures.measure import Measure, as_measure, is_known_false
from wcgibbs._measures.rules import grid_shape, rule_of

MAX_UNRESOLVED = 0.02
"""A result is `INACCURATE` if its quadrature rule gets more than this share of the mass wrong."""


def quadrature_error(tilted: Measure) -> Annotated[Array, ""]:
    r"""Estimates the share of a measure's mass that its quadrature rule gets wrong.

    A rule fails when the tilt is narrower than the space between nodes, or reaches past the last
    node. Where the log-weights have the second difference $h$, a share $2 e^{-2\pi^2/|h|}$ of a
    node's mass counts as wrong. So does the mass beyond a Gaussian rule's last nodes, which is
    extrapolated. The loss is assumed smooth: a small jump in it is not detected.

    Args:
        tilted: A reweighting of `Measure.gaussian` or `Measure.lebesgue`, such as the measure that
            `worst_case`, `tilt` or `gibbs_posterior` returns.

    Returns:
        A share from 0 to 1, with no derivative. Below 1e-3 the rule resolves the tilt. Above it,
        raise `num`; if it stays at 1, the tilted density probably has no finite integral.

    Examples:
        >>> import wcgibbs as wg
        >>> rule = wg.Measure.gaussian(0.0, 1.0, 64)
        >>> print(wg.quadrature_error(rule.reweight(lambda z: z)) < 1e-3)
        True
        >>> print(wg.quadrature_error(rule.reweight(lambda z: z**4 / 400)))
        1.0
    """
    shape = grid_shape(as_measure(tilted, "tilted").points)
    rule = rule_of(tilted.points)
    if shape is None or is_known_false(rule.ordered):
        raise ValueError(
            "tilted must be on the nodes of Measure.gaussian or Measure.lebesgue, in their order"
        )
    return _error(tilted.log_weights, shape, rule.legendre, rule.ordered)


@jax.jit(static_argnums=1)
def _error(log_weights: Array, shape: tuple[int, ...], bounded: Array, ordered: Array) -> Array:
    return nan_unless(ordered, unresolved_share(log_weights, shape, bounded))


def unresolved_share(
    log_weights: Array,
    shape: tuple[int, ...],
    bounded: Array | bool,
    smooth: Array | bool = True,
    reference: Array | None = None,
) -> Array:
    """`quadrature_error` of each row of `(..., n)` log-weights.

    Args:
        log_weights: Of any mass. The result is NaN where there is none.
        shape: The `grid_shape` of the points.
        bounded: Whether the domain ends where the nodes do, as a Legendre rule's does.
        smooth: Whether the density is smooth. If it has steps or kinks, only its tails are judged.
        reference: The rule's own log-weights, if the density may be 0 at the rule's outer nodes.
    """
    lanes = log_weights.shape[:-1]
    grid = log_normalize(lax.stop_gradient(log_weights)).reshape(*lanes, *shape)
    support = grid if reference is None else reference.reshape(grid.shape)
    share = jnp.zeros(lanes, grid.dtype)
    for axis in range(len(lanes), grid.ndim):
        lines = jnp.moveaxis(grid, axis, -1).reshape(*lanes, -1, grid.shape[axis])
        marginal = log_sum_exp(lines, -2)
        live = (jnp.moveaxis(support, axis, -1).reshape(lines.shape) > -jnp.inf).any(-2)
        beyond = _past_the_end(marginal, live) + _past_the_end(marginal[..., ::-1], live[..., ::-1])
        between = _between_nodes(lines).sum((-2, -1))
        share += jnp.where(smooth, between, 0) + jnp.where(bounded, 0, beyond)
    return nan_unless(log_weights.max(-1) > -jnp.inf, jnp.minimum(share, 1))


def _between_nodes(log_weights: Array) -> Array:
    """The mass that each node gets wrong because the nodes are too far apart.

    The trapezoid rule sums a Gaussian whose log has the second difference `curvature` with a
    relative error of `2 exp(-2 pi^2 / curvature)`.
    """
    if log_weights.shape[-1] < 3:
        return jnp.exp(log_weights)
    curvature = abs(jnp.diff(log_weights, 2))
    curvature = jnp.concatenate([curvature[..., :1], curvature, curvature[..., -1:]], -1)
    # Beside a node with no mass the curvature may be NaN. `fmin` then counts all the mass as wrong.
    return jnp.exp(log_weights) * jnp.fmin(2 * jnp.exp(-2 * math.pi**2 / curvature), 1)


def _past_the_end(log_weights: Array, live: Array) -> Array:
    """Extrapolates the mass before the first `live` node, as a geometric series.

    If the weights rise toward that end, however small they are, the result is 1.
    """
    first = jnp.argmax(live, -1, keepdims=True)
    outer, inner = (
        jnp.take_along_axis(log_weights, first + step, -1, mode="clip")[..., 0] for step in (0, 1)
    )
    beyond = jnp.where(inner > outer, jnp.exp(outer) / jnp.expm1(inner - outer), 1)
    return jnp.where(outer == -jnp.inf, 0, beyond)
