"""`fit`: checks the arguments of a training run, and calls its parts in order."""

import dataclasses
import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import jax
import numpy as np
import optax
from jax import Array

from wcgibbs._core.pytree import PyTree
from wcgibbs._core.status import Status
from wcgibbs._inputs.arrays import ArrayLike, Key, PyTreeLike, as_count, is_concrete, require_within
from wcgibbs._measures.points import entries_per_row
from wcgibbs._report.progress import is_shown, progress_bar
from wcgibbs.balls import Ball
from wcgibbs.train._collapse import COLLAPSE_WARNING
from wcgibbs.train._dataset import Dataset, as_dataset, without_ignored_rows
from wcgibbs.train._loop import History, Job, LoopState, advance, start
from wcgibbs.train._model import as_model, as_state, split
from wcgibbs.train._modules import find_buffers, require_right_modes
from wcgibbs.train._optimizers import as_optimizer
from wcgibbs.train._resampling import MAX_DRAWS
from wcgibbs.train._result import ADVICE, Fit, as_earlier, finish, resumed, with_earlier_histories
from wcgibbs.train._running import require_seen_groups
from wcgibbs.train._validation import Validation, as_held_out

_PERIOD = 100
_MIN_POOL = 8192
_POOL_BATCHES = 64  # A refresh then costs 64 forward passes, beside the period's 100 full steps.
_BAR_UPDATES = 50
_MAX_STEPS = 10**8
_MAX_ROWS = 2 * 10**9  # Rows are drawn as int32.
_MAX_BATCH_ENTRIES = 2**30

_has_ended = jax.jit(Job.has_ended)


def fit(
    loss: Callable[..., Array | tuple[Array, PyTree]],
    params: PyTree,
    data: Annotated[PyTreeLike, "n ..."],
    optimizer: optax.GradientTransformation,
    *,
    gamma: Annotated[ArrayLike, ""],
    steps: int,
    batch_size: int | None = None,
    groups: Annotated[ArrayLike, "n"] | None = None,
    num_groups: int | None = None,
    refresh_every: int | None = None,
    key: Key | None = None,
    loss_takes_key: bool = False,
    progress: bool | None = None,
    ball: Ball | None = None,
    weights: Annotated[ArrayLike, "n"] | None = None,
    state: PyTree = None,
    validation: Annotated[PyTreeLike, "m ..."] | Validation | None = None,
    patience: int | None = None,
    resume: Fit | None = None,
    shift_in: Annotated[ArrayLike, "n d"] | None = None,
) -> Fit:
    r"""Minimises the worst-case risk within `gamma` of the data. It can be jitted and vmapped.

    $$\min_\theta \; \max_{q \in B_\gamma(p)} \; \sum_i q_i \, \ell(\theta, z_i)$$

    Here $p$ is the law of the rows $z_i$, and $B_\gamma(p)$ the ball around it.

    Args:
        loss: `(params, point) -> scalar`. With `state` it takes a whole batch:
            `(params, state, batch, key, training) -> (losses, state)`, with one loss for each row
            and a new key at each step. `training` is a Python bool. It is False when `fit` only
            measures the model, as in validation, and the state returned then is dropped.
        params: Any pytree. Its real and complex arrays are trained and the rest is carried along.
        data: Any pytree whose leaves share a leading axis of rows. It may be sharded over a mesh.
        optimizer: An optax optimizer. It is passed `value`, `grad` and `value_fn`, or what
            `sophia` and `sam` need. `dpsgd` is refused, and so are `lookahead` and `sam` with an
            optimizer that needs the objective, such as a line search.
        gamma: The radius. At 0 this is plain training.
        steps: The number of updates.
        batch_size: The number of rows in each step, or None for all of them.
        groups: One integer id or name for each row. If given, only the mix of groups may shift.
        num_groups: A bound on how many groups there are; needed only if they are traced. Integer
            ids must then count from 0.
        refresh_every: For minibatches without groups: the steps between solves of the worst case.
            By default it is 100, and data of more than `max(8192, 64 * batch_size)` rows is
            represented by a rotating pool of that size, so that the cost of a step is bounded.
        key: Seeds the batches and the loss; a fixed seed by default.
        loss_takes_key: Whether `loss` is `(params, point, key) -> scalar`, as for dropout.
        progress: Whether to show a bar; by default in a terminal or notebook. Never when traced.
        ball: One of `wcgibbs.balls`; KL by default.
        weights: Sample weights, which are normalised to give $p$. A row of weight 0 may hold NaN,
            unless the ball has `unseen=True`.
        state: The model's arrays that are not trained by gradient, such as batch statistics. Pass
            `()` for a loss that takes a batch and has no state.
        validation: Held-out rows like `data`, or a `Validation`. The result is then the step with
            the least worst-case risk on them.
        patience: With `validation`: stop after this many checks in a row that find no better step.
        resume: The result of an earlier run, to carry on for `steps` more from its last step. Its
            parameters and state are used in place of `params` and `state`.
        shift_in: Numeric features of each row. If given, only their law may shift: $q$ is the worst
            case of a linear regression's predictions of the loss from them, so it does not chase
            label noise. It cannot be combined with `groups`, `WithinGroups` or `Moments`.

    Returns:
        A `Fit`, whose `check()` raises if the run failed.

    Raises:
        ValueError: For a bad argument, and for a Flax or Equinox module that this call would train
            wrongly. That message shows the right call.

    Warns:
        UserWarning: If the run collapsed to a constant prediction. A traced run cannot warn, so
            read `collapsed` in its result.

    Examples:
        >>> rows = [0.0, 0.0, 0.0, 4.0]  # Their mean is 1, and their midrange 2.
        >>> found = fit(lambda w, z: (w - z) ** 2, 0.5, rows, optax.lbfgs(), gamma=0.02, steps=10)
        >>> print(f"{found.check().params:.2f}")
        1.36
    """
    earlier = None if resume is None else as_earlier(resume)
    if earlier is not None:
        if state is not None and earlier.state is None:
            raise ValueError("state was given, but the run in resume had none")
        params, state = earlier.params, earlier.state
    training = as_dataset(data, groups, num_groups, weights, gamma, ball, shift_in)
    steps = as_count(steps, "steps")
    batch_size = None if batch_size is None else as_count(batch_size, "batch_size")
    period, pool_size = _refreshes(training, batch_size, refresh_every)
    if batch_size is not None and groups is not None:
        require_seen_groups(training.ball, weights is not None)
    held_out = every = None
    if validation is not None:
        usual = 1 if batch_size is None else _PERIOD
        held_out, every = as_held_out(validation, training, usual, data, shift_in)
    elif patience is not None:
        raise ValueError("patience was given without validation")
    (trained, untrained), state = split(params), as_state(state)
    model = as_model(loss, untrained, bool(loss_takes_key), state is not None)
    buffers = find_buffers(model, trained)
    job = Job(
        model,
        training if batch_size else without_ignored_rows(training, model.batched),
        held_out,
        jax.random.key(jax.device_put(np.int32(0))) if key is None else key,
        as_optimizer(optimizer),
        steps,
        min(period, steps + 1),
        batch_size,
        pool_size,
        None if every is None else min(every, steps),
        None if patience is None else min(as_count(patience, "patience"), steps + 1),
        tuple(buffers.positions),
    )
    _require_size(job)
    require_right_modes(model, trained, buffers, state, training.points, job.key)

    first, run = start(job, trained, state, None if earlier is None else resumed(earlier, trained))
    job = dataclasses.replace(job, first=first)
    if is_shown(progress) and is_concrete(job, run):
        run, history = _advance_with_bar(job, run, progress)
    else:
        run, history = advance(job, run, periods=job.periods)
    if job.buffers and is_concrete(run) and jax.device_get(run.buffers_changed):
        raise buffers.refusal
    found = finish(job, run, history)
    if is_concrete(found.collapsed) and jax.device_get(found.collapsed):
        warnings.warn(COLLAPSE_WARNING, stacklevel=2)
    found = dataclasses.replace(found, params=untrained.merge(found.params))
    return found if earlier is None else with_earlier_histories(found, earlier)


def _advance_with_bar(job: Job, run: LoopState, progress: bool | None) -> tuple[LoopState, History]:
    """Runs in parts and updates the bar between them, so that the loop needs no callback."""
    periods, length = -(-job.periods // _BAR_UPDATES), job.periods * job.period
    following, part = advance(job, run, periods=periods)
    if not is_concrete(following):  # The loss closes over a traced value.
        return advance(job, run, periods=job.periods)
    history = jax.tree.map(lambda x: np.full(length + len(x), np.nan, x.dtype), part)
    with progress_bar(progress, "fit", job.steps, leave=True) as bar:
        for period in range(0, job.periods, periods):
            if period:
                following, part = advance(job, following, periods=periods)
            for whole, own in zip(*map(jax.tree.leaves, (history, part)), strict=True):
                whole[period * job.period :][: len(own)] = jax.device_get(own)
            done = int(jax.device_get(following.good.steps) - jax.device_get(job.first.steps))
            bar.set_postfix(risk=f"{history.values[done]:.4g}", refresh=False)
            bar.update(done - bar.n)
            if jax.device_get(following.failed):
                bar.write(f"After step {done}: {ADVICE[Status.NONFINITE]}.", sys.stderr)
            if jax.device_get(_has_ended(job, following)):
                break
    return following, jax.tree.map(lambda x: jax.device_put(x[:length]), history)


def _refreshes(
    training: Dataset, batch_size: int | None, refresh_every: int | None
) -> tuple[int, int | None]:
    """The steps in a period, and the size of the pool if there is one."""
    if batch_size is None or training.groups is not None:
        if refresh_every is not None:
            raise ValueError("refresh_every applies only with a batch_size and no groups")
        return 1 if batch_size is None else _PERIOD, None
    if refresh_every is not None:
        return as_count(refresh_every, "refresh_every"), None
    # A pool never visits a row of weight 0, and has no place for a ball's per-row arrays.
    unseen = training.weights is not None and training.ball._counts_unseen
    return _PERIOD, None if unseen or training.ball._per_row else max(
        _MIN_POOL, _POOL_BATCHES * batch_size
    )


def _require_size(job: Job) -> None:
    require_within(job.steps, _MAX_STEPS, "steps", "train in several calls, or in your own loop")
    if job.batch_size is None:
        return
    require_within(job.training.size, _MAX_ROWS, "rows", "pass the data in parts, with resume")
    remedy = "lower batch_size or refresh_every"
    require_within(job.period * job.batch_size, MAX_DRAWS, "draws between refreshes", remedy)
    if job.batch_size > job.training.size:
        entries = job.batch_size * entries_per_row(job.training.points)
        remedy = "the batch is larger than the data, so leave batch_size out"
        require_within(entries, _MAX_BATCH_ENTRIES, "numbers in a batch", remedy)
