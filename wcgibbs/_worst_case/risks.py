"""Robust stand-ins for `jnp.mean`, on plain arrays of losses."""

from __future__ import annotations

from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.placement import AxisName, spread_like
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.exponential import cumulant, invert
from wcgibbs._core.grouping import pool
from wcgibbs._inputs.arrays import ArrayLike, as_floats, as_scalar
from wcgibbs._inputs.groups import as_group_count, as_groups
from wcgibbs._inputs.radii import as_gamma
from wcgibbs._worst_case.arguments import as_ball
from wcgibbs._worst_case.driver import solve_for_risk
from wcgibbs._worst_case.reduction import Axis, Reduction, broadcast, gather_atoms
from wcgibbs.balls import KL, Ball


def worst_case_risk(
    losses: Annotated[ArrayLike, "..."],
    gamma: Annotated[ArrayLike, ""],
    *,
    weights: Annotated[ArrayLike, "..."] | None = None,
    where: Annotated[ArrayLike, "..."] | None = None,
    axis: Axis = None,
    axis_name: AxisName = None,
    ball: Ball | None = None,
) -> Annotated[Array, "*kept"]:
    r"""The largest mean of `losses` over every reweighting within `gamma`.

    $$\max_q \sum_i q_i \ell_i \quad \text{subject to} \quad \mathrm{KL}(q \,\|\, p) \le \gamma$$

    Here $p$ is the normalised `weights`, and `ball` replaces the constraint. The gradient in
    `losses` is the worst-case weights $q$.

    Args:
        losses: Per-example losses, of any shape.
        gamma: The radius, which is not negative.
        weights: Sample weights; equal by default. They broadcast to `losses`, or have the shape of
            the reduced axes.
        where: A boolean mask that broadcasts to `losses`. Masked losses may be NaN and get a zero
            gradient, but a NaN inside the code that computed them still reaches its parameters.
        axis: The axes to reduce; all by default.
        axis_name: An axis of `shard_map` or `vmap` to reduce across as well.
        ball: One of `wcgibbs.balls`; KL by default.

    Returns:
        The risk, over the axes that are kept. It is NaN if the problem is infeasible or not finite,
        or if the solver gave up, but inf for a loss of +inf. `worst_case` gives the status.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 0.2):.4f}")
        2.1314
    """
    atoms, reduction = _arguments(losses, weights, where, axis, axis_name)
    ball = as_ball(ball, reduction.lane_shape, not atoms.uniform)
    return _risk(ball, atoms, as_gamma(gamma), reduction)


def tilted_risk(
    losses: Annotated[ArrayLike, "..."],
    beta: Annotated[ArrayLike, ""],
    *,
    weights: Annotated[ArrayLike, "..."] | None = None,
    where: Annotated[ArrayLike, "..."] | None = None,
    axis: Axis = None,
    axis_name: AxisName = None,
) -> Annotated[Array, "*kept"]:
    r"""The worst case with a price on the shift in place of a radius.

    $$\beta \log \sum_i p_i \exp(\ell_i / \beta)$$

    For $\beta > 0$ that is the largest $\mathbb{E}_q[\ell] - \beta \, \mathrm{KL}(q \,\|\, p)$.

    Args:
        losses: Per-example losses, of any shape.
        beta: The temperature. The result is the mean at inf and the maximum at 0; a negative value
            leans toward the minimum.
        weights: Sample weights, which are normalised to $p$; as for `worst_case_risk`.
        where: A boolean mask that broadcasts to `losses`.
        axis: The axes to reduce; all by default.
        axis_name: An axis of `shard_map` or `vmap` to reduce across as well.

    Returns:
        The risk, over the axes that are kept.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.tilted_risk([0.0, 1.0, 3.0], 2.0):.4f}")
        1.7315
    """
    atoms, reduction = _arguments(losses, weights, where, axis, axis_name)
    return _tilted_risk(atoms, as_scalar(beta, "beta"), reduction)


def group_worst_case_risk(
    losses: Annotated[ArrayLike, "..."],
    groups: Annotated[ArrayLike, "..."],
    gamma: Annotated[ArrayLike, ""],
    *,
    num_groups: int,
    weights: Annotated[ArrayLike, "..."] | None = None,
    where: Annotated[ArrayLike, "..."] | None = None,
    axis_name: AxisName = None,
    axis: Axis = None,
    ball: Ball | None = None,
) -> Annotated[Array, "*kept"]:
    r"""The worst-case risk when only the mix of groups may shift.

    With $p_g$ the share of group $g$ and $\mu_g$ its mean loss, it is

    $$\max_q \sum_g q_g \mu_g \quad \text{subject to} \quad \mathrm{KL}(q \,\|\, p) \le \gamma.$$

    Args:
        losses: Per-example losses, of any shape.
        groups: Integers below `num_groups`, in the shape of `losses` or of the reduced axes. Empty
            groups are ignored, and so is the group of a masked entry.
        gamma: The radius, which is not negative.
        num_groups: A static integer.
        weights: Sample weights, as for `worst_case_risk`.
        where: A boolean mask that broadcasts to `losses`.
        axis_name: An axis of `shard_map` or `vmap` to reduce across as well.
        axis: The axes to reduce; all by default.
        ball: One of `wcgibbs.balls`; KL by default. It is around the groups' shares, so any arrays
            of its own have one entry a group.

    Returns:
        The risk, over the axes that are kept; NaN for a failure.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.group_worst_case_risk([0.0, 1.0, 3.0], [0, 1, 1], 5.0, num_groups=2):.1f}")
        2.0
    """
    atoms, reduction = _arguments(losses, weights, where, axis, axis_name)
    num_groups = as_group_count(num_groups)
    groups = as_groups(groups, num_groups, not atoms.uniform)
    if groups.shape not in (reduction.shape, tuple(reduction.shape[i] for i in reduction.axes)):
        raise ValueError(
            f"groups must have shape {reduction.shape}, one entry a loss, or that of the reduced "
            f"axes; got shape {groups.shape}"
        )
    groups = reduction.broadcastable(groups, "groups")
    ball = as_ball(ball, (num_groups,), padded=True)
    return _group_risk(ball, atoms, groups, as_gamma(gamma), num_groups, reduction)


def risk_of(atoms: Atoms, gamma: Array, ball: Ball | None = None) -> Array:
    return solve_for_risk(KL() if ball is None else ball, atoms, gamma)


def _arguments(
    losses: ArrayLike,
    weights: ArrayLike | None,
    where: ArrayLike | None,
    axis: Axis,
    axis_name: AxisName,
) -> tuple[Atoms, Reduction]:
    losses = as_floats(losses, "losses")
    reduction = Reduction.of(losses.shape, axis)
    return gather_atoms(losses, weights, where, reduction, axis_name), reduction


@jax.jit(static_argnums=3)
def _risk(ball: Ball, atoms: Atoms, gamma: Array, reduction: Reduction) -> Array:
    return reduction.map(lambda lane: risk_of(lane, gamma, ball), broadcast(atoms))


@jax.jit(static_argnums=2)
def _tilted_risk(atoms: Atoms, beta: Array, reduction: Reduction) -> Array:
    beta = beta.astype(atoms.losses.dtype)
    anchor, excess = reduction.map(lambda lane: cumulant(lane, invert(beta)), broadcast(atoms))
    return anchor + jnp.where(jnp.isinf(beta), 0, beta) * excess


@jax.jit(static_argnums=(4, 5))
def _group_risk(
    ball: Ball, atoms: Atoms, groups: Array, gamma: Array, num_groups: int, reduction: Reduction
) -> Array:
    def one_lane(lane: tuple[Atoms, Array]) -> Array:
        return risk_of(pool(*lane, num_groups), gamma, ball)

    return reduction.map(one_lane, (broadcast(atoms), spread_like(groups, atoms.losses)))
