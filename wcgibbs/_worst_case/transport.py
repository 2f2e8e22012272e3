"""The worst case when rows may move to candidate points, at a cost."""

from __future__ import annotations

import dataclasses
import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wcgibbs._backend.placement import AxisName, broadcast_like, total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import pytree_dataclass
from wcgibbs._core.status import Checked, Status, nan_unless
from wcgibbs._inputs.arrays import (
    ArrayLike,
    as_floats,
    as_scalar,
    float_dtype,
    on_host,
    require_within,
)
from wcgibbs._solve.tangents import branch
from wcgibbs._worst_case.driver import log_weights_of, solve, solve_for_risk
from wcgibbs._worst_case.reduction import Axis, Reduction, broadcast, gather_atoms
from wcgibbs.balls import Ball, transport_problem

_MAX_PAIRS = 2 * 10**9


@pytree_dataclass
class WorstTransport(Checked):
    """The result of `worst_transport`.

    Attributes:
        plan: The mass that each row sends to each candidate, shape `(n, k)`. It adds up to 1. Axes
            that are kept come first.
        risk: The mean loss under it.
        beta: The derivative of `risk` in gamma: the price of a unit of cost.
        status: A `Status`, as an integer array.
        steps: How many steps the solver took.

    Examples:
        >>> import wcgibbs as wg
        >>> worst = wg.worst_transport([0.0, 4.0], [[0.0, 2.0], [2.0, 0.0]], 0.5)
        >>> print(f"{worst.risk:.2f} {worst.beta:.2f}")
        3.00 2.00
    """

    plan: Array
    risk: Array
    beta: Array
    status: Array
    steps: Array

    def _advice(self) -> dict[Status, str]:
        return {
            Status.INFEASIBLE: "even the cheapest plan costs more than gamma: raise gamma, "
            "lower epsilon, or give every row a candidate of cost 0"
        }


def transport_risk(
    losses: Annotated[ArrayLike, "... k"],
    costs: Annotated[ArrayLike, "... k"],
    gamma: Annotated[ArrayLike, "*kept"],
    *,
    epsilon: Annotated[ArrayLike, ""] = 0,
    weights: Annotated[ArrayLike, "..."] | None = None,
    where: Annotated[ArrayLike, "..."] | None = None,
    axis: Axis = None,
    axis_name: AxisName = None,
    log_weights: Annotated[ArrayLike, "..."] | None = None,
) -> Annotated[Array, "*kept"]:
    r"""The largest mean loss when each of `n` rows may move its mass to `k` candidates.

    Over plans $\pi$ whose rows add up to the rows' shares $p_i$, with $u$ uniform on candidates,

    $$\max_\pi \sum_{i,j} \pi_{ij} \ell_{ij} \quad \text{subject to} \quad
    \sum_{i,j} \pi_{ij} c_{ij} + \varepsilon \, \mathrm{KL}(\pi \,\|\, p \times u) \le \gamma.$$

    That is a Wasserstein ball at $\varepsilon = 0$, and otherwise a Sinkhorn ball. The gradient in
    `losses` is the worst plan.

    Args:
        losses: The loss at each candidate: `(k,)` if the rows share them, or else `(n, k)`. There
            may be more leading axes.
        costs: What a unit of each row's mass pays to move to each candidate. It broadcasts with
            `losses`. A cost of inf forbids the move, whose loss is then ignored.
        gamma: The budget, which is not negative. With `axis`, it broadcasts against the axes that
            are kept.
        epsilon: The entropic smoothing, in units of cost.
        weights: One for each row, as for `worst_case_risk`.
        where: A mask of the rows, of booleans or integers.
        axis: Which axes of the rows to reduce; all by default. It does not count the candidates'.
        axis_name: An axis of `shard_map` or `vmap` that holds more rows.
        log_weights: The logs of the rows' weights, in place of `weights`.

    Returns:
        The risk, over the axes that are kept; NaN if no plan is within the budget.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.transport_risk([0.0, 4.0], [[0.0, 2.0], [2.0, 0.0]], 0.5):.2f}")
        3.00
    """
    arrays = {"weights": weights, "log_weights": log_weights, "where": where}
    return _transport(*_arguments(losses, costs, gamma, epsilon, axis, axis_name, arrays), False)


def worst_transport(
    losses: Annotated[ArrayLike, "... k"],
    costs: Annotated[ArrayLike, "... k"],
    gamma: Annotated[ArrayLike, "*kept"],
    *,
    epsilon: Annotated[ArrayLike, ""] = 0,
    weights: Annotated[ArrayLike, "..."] | None = None,
    where: Annotated[ArrayLike, "..."] | None = None,
    axis: Axis = None,
    axis_name: AxisName = None,
    log_weights: Annotated[ArrayLike, "..."] | None = None,
) -> WorstTransport:
    r"""The plan $\pi$ that attains `transport_risk`. See that function for the formula.

    Args:
        losses: The loss at each candidate: `(k,)` if the rows share them, or else `(n, k)`.
        costs: What a unit of each row's mass pays to move to each candidate; inf forbids it.
        gamma: The budget, which is not negative. With `axis`, it broadcasts against the axes that
            are kept.
        epsilon: The entropic smoothing, in units of cost.
        weights: One for each row, as for `worst_case_risk`.
        where: A mask of the rows, of booleans or integers.
        axis: Which axes of the rows to reduce; all by default.
        axis_name: An axis of `shard_map` or `vmap` that holds more rows.
        log_weights: The logs of the rows' weights, in place of `weights`.

    Returns:
        The plan, its risk, the risk's slope in gamma and a status.

    Examples:
        >>> import wcgibbs as wg
        >>> print(wg.worst_transport([0.0, 4.0], [[0.0, 2.0], [2.0, 0.0]], 0.5).plan.round(2))
        [[0.25 0.25]
         [0.   0.5 ]]
    """
    arrays = {"weights": weights, "log_weights": log_weights, "where": where}
    return _transport(*_arguments(losses, costs, gamma, epsilon, axis, axis_name, arrays), True)


def _arguments(
    losses: ArrayLike,
    costs: ArrayLike,
    gamma: ArrayLike,
    epsilon: ArrayLike,
    axis: Axis,
    axis_name: AxisName,
    arrays: dict[str, ArrayLike | None],
) -> tuple[Any, ...]:
    """Checks the public arguments, and returns those of `_transport`, except for `in_full`."""
    losses, costs = as_floats(losses, "losses"), as_floats(costs, "costs")
    shapes = f"got shapes {losses.shape} and {costs.shape}"
    try:
        shape = np.broadcast_shapes(losses.shape, costs.shape)
    except ValueError:
        shape = ()
    if len(shape) < 2 or not shape[-1]:
        raise ValueError(f"losses and costs must broadcast to (rows, candidates); {shapes}")
    if on_host(costs) and (costs < 0).any():
        raise ValueError(f"costs must not be negative; got {np.nanmin(costs)}")
    losses = losses.astype(float_dtype(losses, costs))
    rows, reduction = gather_atoms(losses, shape[:-1], axis, axis_name, **arrays)
    pairs = math.prod(reduction.shape) * shape[-1]
    require_within(pairs, _MAX_PAIRS, "pairs", "give each row a few candidates of its own")
    epsilon = as_scalar(epsilon, "epsilon", at_least=0)
    smoothed = bool(epsilon != 0) if on_host(epsilon) else None
    return rows, costs, reduction.radii(gamma, axis), epsilon, reduction, smoothed


@jax.jit(static_argnums=(4, 5, 6))
def _transport(
    given: Atoms,
    costs: Array,
    gamma: Array,
    epsilon: Array,
    reduction: Reduction,
    smoothed: bool | None,
    in_full: bool,
) -> Any:
    """The risk, or with `in_full` the whole result.

    `smoothed` says whether epsilon is positive, and is None if epsilon is traced.
    """
    costs, gamma, epsilon = (x.astype(given.losses.dtype) for x in (costs, gamma, epsilon))
    ndim = len(reduction.shape) + 1
    costs, losses = (jnp.expand_dims(x, range(ndim - x.ndim)) for x in (costs, given.losses))
    costs, losses = broadcast_like(costs, losses), broadcast_like(losses, costs)
    rows = broadcast(dataclasses.replace(given, losses=losses[..., 0]), reduction)
    log_rows = rows.with_mask_in_weights().log_masses()
    if losses.shape[:-1] != reduction.shape:
        costs, losses = (broadcast_like(x, log_rows[..., None]) for x in (costs, losses))

    def exact(pairs: Atoms, costs: Array, gamma: Array, epsilon: Array) -> Any:
        return _solved(*transport_problem(pairs, costs, gamma, None), 1, in_full)

    def entropic(pairs: Atoms, costs: Array, gamma: Array, epsilon: Array) -> Any:
        problem = transport_problem(pairs, costs, gamma, nan_unless(epsilon > 0, epsilon))
        return _solved(*problem, epsilon, in_full)

    def one_lane(lane: tuple[Array, Array, Array], gamma: Array) -> Any:
        losses, costs, log_rows = lane
        allowed = costs != jnp.inf
        pairs = Atoms(
            losses, jnp.where(allowed, log_rows[..., None], -jnp.inf), None, rows.axis_name
        )
        stranded = total(jnp.where((log_rows > -jnp.inf) & ~allowed.any(-1), 1, 0), rows.axis_name)
        problem = pairs, pairs.only_live(costs), jnp.where(stranded > 0, -jnp.inf, gamma), epsilon
        if smoothed is None:
            return branch(epsilon == 0, exact, entropic, *problem)
        return (entropic if smoothed else exact)(*problem)

    return reduction.map(one_lane, (losses, costs, log_rows), gamma)


def _solved(ball: Ball, pairs: Atoms, radius: Array, unit: Array | float, in_full: bool) -> Any:
    """Solves one lane. A radius of 1 stands for `unit` of gamma."""
    if not in_full:
        return solve_for_risk(ball, pairs, radius)
    solution = solve(ball, pairs, radius)
    log_plan = log_weights_of(ball, pairs, radius, solution)
    plan = jnp.exp(log_plan - pairs.log_total(log_plan))
    return WorstTransport(
        plan, solution.risk, solution.beta / unit, solution.status, solution.steps
    )
