"""Robust stand-ins for `jnp.mean`, on plain arrays of losses."""

from __future__ import annotations

from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.placement import AxisName, broadcast_like
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.exponential import cumulant, invert
from wcgibbs._core.grouping import pool
from wcgibbs._inputs.arrays import ArrayLike, as_floats
from wcgibbs._inputs.parameters import as_group_count, as_groups
from wcgibbs._worst_case.arguments import as_ball
from wcgibbs._worst_case.driver import include_unseen, solve_for_risk
from wcgibbs._worst_case.reduction import Axis, Reduction, broadcast, gather_atoms
from wcgibbs.balls import KL, Ball


def worst_case_risk(
    losses: Annotated[ArrayLike, "..."],
    gamma: Annotated[ArrayLike, "*kept"],
    *,
    weights: Annotated[ArrayLike, "..."] | None = None,
    where: Annotated[ArrayLike, "..."] | None = None,
    axis: Axis = None,
    axis_name: AxisName = None,
    ball: Ball | None = None,
    log_weights: Annotated[ArrayLike, "..."] | None = None,
) -> Annotated[Array, "*kept"]:
    r"""The largest mean of `losses` over every reweighting within `gamma`.

    $$\max_q \sum_i q_i \ell_i \quad \text{subject to} \quad \mathrm{KL}(q \,\|\, p) \le \gamma$$

    Here $p$ is the normalised `weights`, and `ball` replaces the constraint. The gradient in
    `losses` is the worst-case weights $q$.

    Args:
        losses: Per-example losses, of any shape.
        gamma: The radius, which is not negative. With `axis`, it broadcasts against the axes that
            are kept.
        weights: Sample weights; equal by default. They broadcast against `losses`, or have the
            shape of the reduced axes.
        where: A mask of booleans or integers that broadcasts against `losses`; 0 excludes a loss.
            Masked losses may be NaN and get a zero gradient, but a NaN inside the code that
            computed them still reaches its parameters.
        axis: The axes to reduce; all by default.
        axis_name: An axis of `shard_map` or `vmap` to reduce across as well.
        ball: One of `wcgibbs.balls`; KL by default.
        log_weights: The logs of the weights, in place of `weights`. -inf is no mass.

    Returns:
        The risk, over the axes that are kept. It is NaN if it cannot be trusted, and
        `worst_case` then gives the reason as a status. A loss of +inf gives inf. In the KL ball,
        losses of -inf are dropped if gamma is at least -log(the other losses' mass); a smaller
        gamma gives -inf.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 0.2):.4f}")
        2.1314
    """
    arrays = {"weights": weights, "log_weights": log_weights, "where": where}
    atoms, reduction = _arguments(losses, axis, axis_name, arrays)
    ball = as_ball(ball, reduction.lane_shape, not atoms.uniform)
    return _risk(ball, atoms, reduction.radii(gamma, axis), reduction)


def best_case_risk(
    losses: Annotated[ArrayLike, "..."],
    gamma: Annotated[ArrayLike, "*kept"],
    *,
    weights: Annotated[ArrayLike, "..."] | None = None,
    where: Annotated[ArrayLike, "..."] | None = None,
    axis: Axis = None,
    axis_name: AxisName = None,
    ball: Ball | None = None,
    log_weights: Annotated[ArrayLike, "..."] | None = None,
) -> Annotated[Array, "*kept"]:
    r"""The smallest mean of `losses` over every reweighting within `gamma`.

    $$\min_q \sum_i q_i \ell_i \quad \text{subject to} \quad \mathrm{KL}(q \,\|\, p) \le \gamma$$

    For a reward or a score, where more is better, this is the pessimistic value. It is minus the
    `worst_case_risk` of the negated losses, and takes the same arguments.

    Args:
        losses: Per-example losses or rewards, of any shape.
        gamma: The radius, which is not negative.
        weights: Sample weights; equal by default.
        where: A mask of the losses that count.
        axis: The axes to reduce; all by default.
        axis_name: An axis of `shard_map` or `vmap` to reduce across as well.
        ball: One of `wcgibbs.balls`; KL by default.
        log_weights: The logs of the weights, in place of `weights`.

    Returns:
        The risk, over the axes that are kept; NaN if it cannot be trusted.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.best_case_risk([0.0, -1.0, -3.0], 0.2):.4f}")
        -2.1314
    """
    return -worst_case_risk(
        -as_floats(losses, "losses"),
        gamma,
        weights=weights,
        where=where,
        axis=axis,
        axis_name=axis_name,
        ball=ball,
        log_weights=log_weights,
    )


def tilted_risk(
    losses: Annotated[ArrayLike, "..."],
    beta: Annotated[ArrayLike, "*kept"],
    *,
    weights: Annotated[ArrayLike, "..."] | None = None,
    where: Annotated[ArrayLike, "..."] | None = None,
    axis: Axis = None,
    axis_name: AxisName = None,
    log_weights: Annotated[ArrayLike, "..."] | None = None,
) -> Annotated[Array, "*kept"]:
    r"""The worst case with a price on the shift in place of a radius.

    $$\beta \log \sum_i p_i \exp(\ell_i / \beta)$$

    For $\beta > 0$ that is the largest $\mathbb{E}_q[\ell] - \beta \, \mathrm{KL}(q \,\|\, p)$.

    Args:
        losses: Per-example losses, of any shape.
        beta: The temperature. The result is the mean at inf and the maximum at 0; a negative value
            leans toward the minimum. With `axis`, it broadcasts against the axes that are kept.
        weights: Sample weights, which are normalised to $p$; as for `worst_case_risk`.
        where: A mask, as for `worst_case_risk`.
        axis: The axes to reduce; all by default.
        axis_name: An axis of `shard_map` or `vmap` to reduce across as well.
        log_weights: The logs of the weights, in place of `weights`. -inf is no mass.

    Returns:
        The risk, over the axes that are kept.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.tilted_risk([0.0, 1.0, 3.0], 2.0):.4f}")
        1.7315
    """
    arrays = {"weights": weights, "log_weights": log_weights, "where": where}
    atoms, reduction = _arguments(losses, axis, axis_name, arrays)
    return _tilted_risk(atoms, reduction.per_lane(beta, "beta", axis), reduction)


def group_worst_case_risk(
    losses: Annotated[ArrayLike, "..."],
    groups: Annotated[ArrayLike, "..."],
    gamma: Annotated[ArrayLike, "*kept"],
    *,
    num_groups: int,
    weights: Annotated[ArrayLike, "..."] | None = None,
    where: Annotated[ArrayLike, "..."] | None = None,
    axis_name: AxisName = None,
    axis: Axis = None,
    ball: Ball | None = None,
    log_weights: Annotated[ArrayLike, "..."] | None = None,
) -> Annotated[Array, "*kept"]:
    r"""The worst-case risk when only the mix of groups may shift.

    With $p_g$ the share of group $g$ and $\mu_g$ its mean loss, it is

    $$\max_q \sum_g q_g \mu_g \quad \text{subject to} \quad \mathrm{KL}(q \,\|\, p) \le \gamma.$$

    Args:
        losses: Per-example losses, of any shape.
        groups: Integers below `num_groups`, which broadcast as `weights` do. Empty groups are
            ignored, and so is the group of a masked entry.
        gamma: The radius, which is not negative. With `axis`, it broadcasts against the axes that
            are kept.
        num_groups: A static integer.
        weights: Sample weights, as for `worst_case_risk`.
        where: A mask, as for `worst_case_risk`.
        axis_name: An axis of `shard_map` or `vmap` to reduce across as well.
        axis: The axes to reduce; all by default.
        ball: One of `wcgibbs.balls`; KL by default. It is around the groups' shares, so any arrays
            of its own have one entry for each group.
        log_weights: The logs of the weights, in place of `weights`. -inf is no mass.

    Returns:
        The risk, over the axes that are kept; NaN for a failure.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.group_worst_case_risk([0.0, 1.0, 3.0], [0, 1, 1], 5.0, num_groups=2):.1f}")
        2.0
    """
    arrays = {"weights": weights, "log_weights": log_weights, "where": where, "groups": groups}
    atoms, reduction = _arguments(losses, axis, axis_name, arrays)
    num_groups = as_group_count(num_groups)
    groups = reduction.aligned(as_groups(groups, num_groups, not atoms.uniform), "groups")
    ball = as_ball(ball, (num_groups,), padded=True)
    return _group_risk(ball, atoms, groups, reduction.radii(gamma, axis), num_groups, reduction)


def risk_of(atoms: Atoms, gamma: Array, ball: Ball | None = None) -> Array:
    return solve_for_risk(KL() if ball is None else ball, atoms, gamma)


def _arguments(
    losses: ArrayLike, axis: Axis, axis_name: AxisName, arrays: dict[str, ArrayLike | None]
) -> tuple[Atoms, Reduction]:
    losses = as_floats(losses, "losses")
    return gather_atoms(losses, losses.shape, axis, axis_name, **arrays)


@jax.jit(static_argnums=3)
def _risk(ball: Ball, atoms: Atoms, gamma: Array, reduction: Reduction) -> Array:
    def one_lane(lane: Atoms, gamma: Array) -> Array:
        lane = include_unseen(lane) if ball._counts_unseen else lane.with_mask_in_weights()
        return solve_for_risk(ball, lane, gamma)

    return reduction.map(one_lane, broadcast(atoms, reduction), gamma)


@jax.jit(static_argnums=2)
def _tilted_risk(atoms: Atoms, beta: Array, reduction: Reduction) -> Array:
    def one_lane(lane: Atoms, beta: Array) -> Array:
        anchor, excess = cumulant(lane.with_mask_in_weights(), invert(beta))
        return anchor + jnp.where(jnp.isinf(beta), 0, beta) * excess

    return reduction.map(one_lane, broadcast(atoms, reduction), beta.astype(atoms.losses.dtype))


@jax.jit(static_argnums=(4, 5))
def _group_risk(
    ball: Ball, atoms: Atoms, groups: Array, gamma: Array, num_groups: int, reduction: Reduction
) -> Array:
    def one_lane(lane: tuple[Atoms, Array], gamma: Array) -> Array:
        rows, groups = lane
        rows = include_unseen(rows, True) if ball._counts_unseen else rows.with_mask_in_weights()
        return solve_for_risk(ball, pool(rows, groups, num_groups), gamma)

    atoms = broadcast(atoms, reduction)
    return reduction.map(one_lane, (atoms, broadcast_like(groups, atoms.losses)), gamma)
