"""Robust objectives with a running state, for data that cannot be read in full."""

from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import broadcast_like, replicated
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import safe_log
from wcgibbs._core.pytree import exportable, pytree_dataclass, select, static
from wcgibbs._core.segments import segment_sum
from wcgibbs._core.status import nan_unless
from wcgibbs._inputs.arrays import (
    ArrayLike,
    as_array,
    as_count,
    as_floats,
    float_dtype,
    log_of_weights,
    on_host,
    require_within,
)
from wcgibbs._inputs.parameters import as_gamma, as_group_count, as_groups
from wcgibbs._worst_case.arguments import as_ball
from wcgibbs.balls import Ball
from wcgibbs.train._resampling import constant_worst_case

State = TypeVar("State", "WindowState", "GroupState")
WINDOW = 2048
_MAX_STATE = 10**8
_SHARE_MEMORY = 32  # Shares do not change with the model, so their window is this much longer.


@exportable
class WindowState(NamedTuple):
    """The state of a `RunningRisk` without groups.

    Attributes:
        losses: The most recent losses, newest first.
        filled: How many of those entries are in use.
        weights: The sample weight of each entry.
    """

    losses: Annotated[Array, "window"]
    filled: Annotated[Array, ""]
    weights: Annotated[Array, "window"] | None = None


@exportable
class GroupState(NamedTuple):
    """The state of a `RunningRisk` with groups.

    Attributes:
        means: Each group's running mean loss.
        evidence: The total weight of the rows in that mean, which decays as batches arrive.
        counts: The same with a slower decay. It gives the group's share of the data.
        weights: The group's share under the latest worst case.
    """

    means: Annotated[Array, "num_groups"]
    evidence: Annotated[Array, "num_groups"]
    counts: Annotated[Array, "num_groups"]
    weights: Annotated[Array, "num_groups"] | None = None


@pytree_dataclass
class RunningRisk:
    """The pure functions that `running_risk` returns.

    Attributes:
        gamma: The radius.
        num_groups: The number of groups, or None.
        window: About how many recent losses count.
        ball: The ball, or None for KL.
    """

    gamma: Annotated[Array, ""]
    num_groups: int | None = static()
    window: int = static()
    ball: Ball | None = None

    def init(self) -> WindowState | GroupState:
        """Makes an empty state.

        Returns:
            The state before any batch.

        Examples:
            >>> print(running_risk(0.2, num_groups=2).init().means)
            [0. 0.]
        """
        if self.num_groups is None:
            return WindowState(jnp.zeros(self.window), jnp.int32(0), jnp.zeros(self.window))
        return GroupState(*(jnp.zeros(self.num_groups) for _ in GroupState._fields))

    def update(
        self,
        state: WindowState | GroupState,
        losses: Annotated[ArrayLike, "..."],
        groups: Annotated[ArrayLike, "..."] | None = None,
        *,
        where: Annotated[ArrayLike, "..."] | None = None,
        weights: Annotated[ArrayLike, "..."] | None = None,
    ) -> tuple[Annotated[Array, ""], WindowState | GroupState]:
        """Adds a uniformly drawn batch. `groups`, `where` and `weights` broadcast to `losses`.

        Args:
            state: From `init`, or from the last `update`.
            losses: The batch's losses, of any shape. Each entry counts as one row.
            groups: Their groups, as integers below `num_groups`.
            where: A mask of booleans or integers. A masked row may hold any loss and any group.
            weights: Sample weights, on the same scale in every batch.

        Returns:
            `(loss, state)`, ready for `value_and_grad(has_aux=True)`. A batch with a loss that is
                not finite gives NaN and leaves the state as it was.

        Examples:
            >>> objective = running_risk(0.2, num_groups=2)
            >>> _, state = objective.update(objective.init(), [0.0, 2.0, 5.0], [0, 0, 1])
            >>> print(state.means, state.weights.round(2))
            [1. 5.] [0.36 0.64]
        """
        if (groups is None) != (self.num_groups is None):
            raise ValueError("groups must be given exactly when running_risk was given num_groups")
        batch = _as_batch(losses, where, weights)
        if groups is None or self.num_groups is None:
            if weights is not None and state.weights is None:
                raise ValueError("weights need a state that has room for them: make it with init()")
            return _update_window(state, batch, self.gamma, self.ball)
        require_seen_groups(self.ball, weights is not None)
        groups = as_groups(groups, self.num_groups, not batch.uniform)
        _require_broadcast(groups, "groups", batch.losses.shape)
        return update_groups(state, batch, groups, self.gamma, self.window, self.ball)


def running_risk(
    gamma: Annotated[ArrayLike, ""],
    *,
    num_groups: int | None = None,
    window: int = WINDOW,
    ball: Ball | None = None,
) -> RunningRisk:
    r"""A minibatch objective whose worst case is solved over about the last `window` losses.

    With $q$ that worst case and $p$ the reference, the gradient is the batch's mean of
    $(q_i / p_i) \nabla \ell_i$.

    Without groups it can diverge at a high learning rate: a loss far above the window's others
    gets nearly all the weight, just when its gradient is large. Clip gradients, or use
    `resampler` where a pass over the data is affordable.

    Args:
        gamma: The radius.
        num_groups: If given, only the mix of groups may shift, and the state is each group's
            running mean. Otherwise the state is the losses themselves.
        window: About how many recent losses count.
        ball: One of `wcgibbs.balls`; KL by default. `WithinGroups` and `Moments` need groups.

    Returns:
        A `RunningRisk`.

    Examples:
        >>> objective = running_risk(0.2)
        >>> loss, state = objective.update(objective.init(), [0.0, 1.0, 3.0])
        >>> print(f"{loss:.4f}")
        2.1314
    """
    window = as_count(window, "window")
    if num_groups is None:
        require_within(window, _MAX_STATE, "losses in the window", "use a shorter window")
    else:
        num_groups = as_group_count(num_groups)
    if num_groups is None and isinstance(ball, Ball) and ball._per_row:
        raise ValueError(f"ball={ball._name} describes fixed rows, which a stream lacks")
    ball = None if ball is None else as_ball(ball, (num_groups or window,), padded=True)
    return RunningRisk(as_gamma(gamma), num_groups, window, ball)


def require_seen_groups(ball: Ball | None, weighted: bool) -> None:
    if weighted and ball is not None and ball._counts_unseen:
        raise ValueError(
            "a group of weight 0 has no running mean, so unseen=True has no effect on batches with "
            "groups and weights: leave out unseen=True, or train on the full batch"
        )


def _as_batch(losses: ArrayLike, where: ArrayLike | None, weights: ArrayLike | None) -> Atoms:
    losses = as_floats(losses, "losses")
    if not losses.size:
        raise ValueError(f"losses must hold at least one entry; got shape {losses.shape}")
    mask = masses = None
    if where is not None:
        _require_broadcast(mask := as_array(where, "where"), "where", losses.shape)
        if jnp.issubdtype(mask.dtype, jnp.floating):
            raise ValueError(f"where must be boolean or integer; got dtype {mask.dtype}")
    if weights is not None:
        _require_broadcast(masses := as_floats(weights, "weights"), "weights", losses.shape)
        if on_host(masses):
            log_of_weights(masses, "weights", allow_empty=True)  # It raises on a bad weight.
    return Atoms(losses, mask=mask, weights=masses)


def _require_broadcast(array: Array, name: str, shape: tuple[int, ...]) -> None:
    pairs = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(own not in (1, wanted) for own, wanted in pairs):
        raise ValueError(f"{name} must have shape {shape}, or broadcast to it; got {array.shape}")


def _rows(batch: Atoms, dtype: jnp.dtype, unseen: bool = False) -> tuple[Array, Array, Array]:
    """Vectors of the losses, of the weights and of which rows count. The other rows hold zeros."""
    losses = batch.losses
    weights, mask = (
        broadcast_like(jnp.asarray(1 if x is None else x), losses).ravel()
        for x in (batch.weights, batch.mask)
    )
    counted = (mask != 0) & (unseen | (weights != 0))
    losses, weights = (jnp.where(counted, x.astype(dtype), 0) for x in (losses.ravel(), weights))
    return losses, lax.stop_gradient(weights), counted


def _ratio(a: Array, b: Array) -> Array:
    """`a / b`, or 0 where `b` is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def _if_finite(loss: Array, updated: State, state: State) -> tuple[Array, State]:
    """The loss, with the updated state if the loss is finite and otherwise with the old one."""
    if state.weights is None:
        updated = updated._replace(weights=None)
    updated = jax.tree.map(lambda x, old: lax.stop_gradient(x).astype(old.dtype), updated, state)
    return loss, select(jnp.isfinite(loss), updated, state)


@jax.jit
def _update_window(
    state: WindowState, batch: Atoms, gamma: Array, ball: Ball | None
) -> tuple[Array, WindowState]:
    """Solves the worst case of the batch and the window together, and slides the window on."""
    window, unseen = len(state.losses), ball is not None and ball._counts_unseen
    losses, weights, counted = replicated(_rows(batch, batch.losses.dtype, unseen))
    in_use = jnp.arange(window, dtype=jnp.int32) < state.filled
    stored = in_use if state.weights is None else jnp.where(in_use, state.weights, 0)
    pairs = (losses, state.losses), (weights, stored), (counted, in_use)
    recent, masses, mask = (jnp.concatenate([new, old.astype(new.dtype)]) for new, old in pairs)
    worst = constant_worst_case(Atoms(recent, mask=mask, weights=masses), gamma, ball)
    # The batch is only a part of the window's mass, so its gradient is scaled up to the whole.
    slopes = worst.measure.weights[: len(losses)] * _ratio(masses.sum(), weights.sum())
    loss = worst.risk + (slopes * (losses - lax.stop_gradient(losses))).sum()
    if not batch.uniform:  # Rows that do not count take no room in the window.
        recent, masses = (jnp.compress(mask, x, size=window) for x in (recent, masses))
    filled = jnp.minimum(mask.sum(dtype=jnp.int32), window)
    return _if_finite(loss, WindowState(recent[:window], filled, masses[:window]), state)


@jax.jit(static_argnums=4)
def update_groups(
    state: GroupState, batch: Atoms, groups: Array, gamma: Array, window: int, ball: Ball | None
) -> tuple[Array, GroupState]:
    """Adds the batch to each group's running mean and share, and solves their worst case."""
    dtype, num_groups = float_dtype(batch.losses, state.means), len(state.means)
    old = jax.tree.map(lambda x: x.astype(dtype), state)
    rows = *_rows(batch, dtype), broadcast_like(groups, batch.losses).ravel()
    losses, weights, counted, groups = replicated(rows)
    valid = (~counted | ((groups >= 0) & (groups < num_groups) & (weights > 0))).all()
    # A plain scatter is exact for whole numbers, and faster.
    add = segment_sum if batch.weighted else jax.ops.segment_sum
    size, counts = counted.sum(dtype=dtype), add(weights, groups, num_groups)
    # A group that is absent keeps its mean, but the evidence for that mean decays.
    faded = old.evidence * (window / (window + size))
    evidence = faded + counts
    # Each loss is divided by the evidence before the sum, so that large losses cannot overflow.
    fresh = segment_sum(_ratio(weights, evidence[groups]) * losses, groups, num_groups)
    means = jnp.where(counts > 0, _ratio(faded, evidence) * old.means + fresh, old.means)
    means, memory = lax.stop_gradient(means), _SHARE_MEMORY * window
    totals = old.counts * (memory / (memory + size)) + counts

    worst = constant_worst_case(Atoms(means, safe_log(totals), totals > 0), gamma, ball)
    lifts = worst.measure.weights * _ratio(totals.sum(), totals)
    # The losses are centred on their groups' means, so the batch's mix of groups adds no noise.
    change = lifts[groups] * _ratio(weights, weights.sum()) * (losses - means[groups])
    loss = nan_unless(valid, (worst.risk + change.sum()).astype(batch.losses.dtype))
    return _if_finite(loss, GroupState(means, evidence, totals, worst.measure.weights), state)
