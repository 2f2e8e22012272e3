"""Robust objectives that carry a running state, for data that is never passed over whole."""

from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import safe_log
from wcgibbs._core.pytree import exportable, pytree_dataclass, select, static
from wcgibbs._core.segments import segment_sum
from wcgibbs._core.status import is_answer, nan_unless
from wcgibbs._inputs.arrays import (
    ArrayLike,
    as_count,
    as_indices,
    float_dtype,
    require_shape,
)
from wcgibbs._inputs.groups import as_group_count
from wcgibbs._inputs.limits import require_within
from wcgibbs._inputs.radii import as_gamma
from wcgibbs._worst_case.arguments import as_ball
from wcgibbs._worst_case.solutions import worst_case_of
from wcgibbs.balls import Ball
from wcgibbs.train._resampling import as_batch

State = TypeVar("State")
WINDOW = 2048
_MAX_STATE = 10**8
_SHARE_MEMORY = 32  # Shares do not move with the model, so they are averaged this much longer.


@exportable
class WindowState(NamedTuple):
    """The state of a `RunningRisk` without groups.

    Attributes:
        losses: The most recent losses, newest first.
        filled: How many of them are real.
    """

    losses: Annotated[Array, "window"]
    filled: Annotated[Array, ""]


@exportable
class GroupState(NamedTuple):
    """The state of a `RunningRisk` with groups.

    Attributes:
        means: Each group's running mean loss.
        evidence: The rows behind that mean.
        counts: Its running count, which gives its share.
    """

    means: Annotated[Array, "num_groups"]
    evidence: Annotated[Array, "num_groups"]
    counts: Annotated[Array, "num_groups"]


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
        """Starts afresh.

        Returns:
            The state before any batch.

        Examples:
            >>> print(running_risk(0.2, num_groups=2).init().means)
            [0. 0.]
        """
        if self.num_groups is None:
            return WindowState(jnp.zeros(self.window), jnp.int32(0))
        return GroupState(*(jnp.zeros(self.num_groups) for _ in GroupState._fields))

    def update(
        self,
        state: WindowState | GroupState,
        losses: Annotated[ArrayLike, "size"],
        groups: Annotated[ArrayLike, "size"] | None = None,
    ) -> tuple[Annotated[Array, ""], WindowState | GroupState]:
        """Takes in a uniformly drawn batch.

        Args:
            state: From `init`, or from the last `update`.
            losses: The batch's losses.
            groups: Their groups, as integers below `num_groups`.

        Returns:
            `(loss, state)`, ready for `value_and_grad(has_aux=True)`. A batch with a loss that is
                not finite gives NaN and leaves the state as it was.

        Examples:
            >>> objective = running_risk(0.2, num_groups=2)
            >>> _, state = objective.update(objective.init(), [0.0, 2.0, 5.0], [0, 0, 1])
            >>> print(state.means)
            [1. 5.]
        """
        losses = as_batch(losses, "losses")
        if (groups is None) != (self.num_groups is None):
            raise ValueError("groups must be given exactly when running_risk was given num_groups")
        if groups is None or self.num_groups is None:
            return _update_window(state, losses, self.gamma, self.ball)
        groups = as_indices(groups, "groups", self.num_groups)
        require_shape(groups, losses.shape, "groups", "one entry for each loss")
        return update_groups(state, losses, groups, self.gamma, self.window, self.ball)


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

    Without groups it can diverge at a high learning rate: a row that towers over the window takes
    the whole step, with the large gradient that its loss brings. Clip gradients, or use
    `resampler` where a pass over the data is affordable.

    Args:
        gamma: The radius.
        num_groups: If given, only the mix of groups may shift, and the state is each group's
            running mean. Otherwise the state is the losses themselves.
        window: About how many recent losses count.
        ball: One of `wcgibbs.balls`; KL by default. One with arrays of its own needs groups.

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


def _worst_case(atoms: Atoms, gamma: Array, ball: Ball | None) -> tuple[Array, Array]:
    """The worst-case weights and risk, held constant in the losses; NaN if the solve failed."""
    worst = worst_case_of(lax.stop_gradient(atoms), gamma, ball)
    risk = nan_unless(is_answer(worst.status), worst.risk)
    return lax.stop_gradient(worst.measure.weights), risk


def _finish(loss: Array, updated: State, state: State) -> tuple[Array, State]:
    updated = jax.tree.map(
        lambda new, old: lax.stop_gradient(new).astype(old.dtype), updated, state
    )
    return loss, select(jnp.isfinite(loss), updated, state)


@jax.jit
def _update_window(
    state: WindowState, losses: Array, gamma: Array, ball: Ball | None
) -> tuple[Array, WindowState]:
    size, window = len(losses), len(state.losses)
    recent = jnp.concatenate([losses, state.losses.astype(losses.dtype)])
    count = state.filled + size
    weights, risk = _worst_case(Atoms(recent, mask=jnp.arange(len(recent)) < count), gamma, ball)
    # The batch is `size / count` of the window, so its weights are scaled up to stand for all.
    change = (
        (weights[:size] * (losses - lax.stop_gradient(losses))).sum()
        * count.astype(risk.dtype)
        / size
    )
    return _finish(risk + change, WindowState(recent[:window], jnp.minimum(count, window)), state)


@jax.jit(static_argnums=4)
def update_groups(
    state: GroupState,
    losses: Array,
    groups: Array,
    gamma: Array,
    window: int,
    ball: Ball | None,
) -> tuple[Array, GroupState]:
    size, num_groups = len(losses), len(state.means)
    dtype = float_dtype(losses, state.means)
    old = jax.tree.map(lambda x: x.astype(dtype), state)
    wide = losses.astype(dtype)
    counts = jnp.zeros(num_groups, jnp.int32).at[groups].add(1).astype(dtype)
    seen = counts > 0
    # A group that is absent keeps its mean, but the evidence for it fades.
    faded = old.evidence * (window / (window + size))
    evidence = faded + counts
    # As shares of the evidence, so that no sum of large losses overflows.
    fresh = segment_sum(lax.stop_gradient(wide) / evidence[groups], groups, num_groups)
    means = jnp.where(seen, faded / jnp.where(seen, evidence, 1) * old.means + fresh, old.means)
    memory = _SHARE_MEMORY * window
    totals = old.counts * (memory / (memory + size)) + counts

    weights, risk = _worst_case(Atoms(means, safe_log(totals)), gamma, ball)
    lifts = jnp.where(totals > 0, weights * totals.sum() / totals, 0)
    # About the running risk, so that the batch's own mix of groups adds no noise to the value.
    loss = risk + (lifts[groups] / size * (wide - means[groups])).sum()
    valid = ((groups >= 0) & (groups < num_groups)).all()
    loss = nan_unless(valid, loss.astype(losses.dtype))
    return _finish(loss, GroupState(means, evidence, totals), state)
