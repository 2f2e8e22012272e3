"""The compiled training loop.

A run is a sequence of *periods*. Each period refreshes the objective, draws its batches, and then
takes a fixed number of steps. To *refresh* is to solve the whole dataset's worst case again, for an
objective that draws its batches from it.

Under `vmap`, all lanes take the same branches. A branch on one lane's own flag would run both
sides, with a copy of the data for each lane. So a lane that has ended keeps stepping until all
have, and its extra steps are not recorded.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from wcgibbs._backend.lanes import in_any_lane
from wcgibbs._backend.placement import by_platform, with_auto_axes
from wcgibbs._core.pytree import PyTree, exportable, pytree_dataclass, select, static
from wcgibbs._core.status import nan_unless
from wcgibbs.train import _optimizers
from wcgibbs.train._dataset import Dataset
from wcgibbs.train._model import ModelLoss
from wcgibbs.train._objectives import (
    Objective,
    Predicted,
    PredictedResampling,
    Resampling,
    RunningGroups,
)
from wcgibbs.train._optimizers import Iterate

T = TypeVar("T")


class Snapshot(NamedTuple):
    """One step as `fit` returns it, with the parameters that are meant for evaluation."""

    params: PyTree
    optimizer_state: Any
    state: PyTree
    steps: Array


@exportable
class Checkpoint(NamedTuple):
    """All that is needed to continue training. `steps` counts the updates of earlier runs too."""

    iterate: Iterate
    state: PyTree
    steps: Array

    def snapshot(self) -> Snapshot:
        params = _optimizers.evaluation_params(self.iterate)
        params = self.iterate.params if params is None else params
        return Snapshot(params, self.iterate.state, self.state, self.steps)


class BestStep(NamedTuple):
    """The step with the least validation risk so far."""

    snapshot: Snapshot
    risk: Array
    checks_since: Array

    def updated(self, snapshot: Snapshot, risk: Array) -> "BestStep":
        """The best step after one more check. Any risk replaces a stored one that is not finite."""
        better = (jnp.isfinite(risk) & (risk < self.risk)) | ~jnp.isfinite(self.risk)
        checks = jnp.where(better & jnp.isfinite(risk), 0, self.checks_since + 1)
        return BestStep(*select(better, (snapshot, risk), (self.snapshot, self.risk)), checks)


class LoopState(NamedTuple):
    current: Checkpoint
    good: Checkpoint  # The last checkpoint that gave a finite objective.
    best: BestStep | None
    objective_state: Any
    failed: Array
    buffers_changed: Array
    periods: Array


class History(NamedTuple):
    """The objective and the validation risk at each step; NaN where they were not computed."""

    values: Array
    risks: Array | None


@pytree_dataclass
class Job:
    """Everything that stays the same during a run. A change in a static field compiles anew."""

    model: ModelLoss
    training: Dataset
    held_out: Dataset | None
    key: Array
    optimizer: optax.GradientTransformation = static()
    steps: int = static()
    period: int = static()  # The steps between refreshes.
    batch_size: int | None = static()
    pool_size: int | None = static()
    validate_every: int | None = static()
    patience: int | None = static()
    buffers: tuple[int, ...] = static()  # The positions of the parameters that must not change.
    first: Any = None  # The checkpoint that measures the model before this run; from `start`.

    @property
    def periods(self) -> int:
        return self.steps // self.period + 1

    @property
    def predicts_losses(self) -> bool:
        return self.training.regression is not None

    @property
    def deterministic(self) -> bool:
        """Whether every step has the same objective."""
        return self.batch_size is None and not self.model.random and not self.predicts_losses

    @property
    def skips_nonfinite(self) -> bool:
        """Whether a step whose loss is not finite is skipped, since the next one may succeed."""
        return not self.deterministic and _optimizers.skips_nonfinite(self.first.iterate.state)

    @property
    def objective(self) -> Objective:
        if self.batch_size is None:
            return (Predicted if self.predicts_losses else Objective)(self.training)
        if self.training.groups is not None:
            return RunningGroups(self.training, self.batch_size)
        kind = PredictedResampling if self.predicts_losses else Resampling
        return kind(self.training, self.batch_size, self.pool_size, self.skips_nonfinite)

    @property
    def evaluation_key(self) -> Array:
        """The random key outside training steps. Validation checks share it, to be comparable."""
        return jax.random.fold_in(self.key, 0)

    def losses(self, dataset: Dataset, snapshot: Snapshot) -> Array:
        losses_of = self.model.frozen(*lax.stop_gradient((snapshot.params, snapshot.state)))
        return dataset.losses(losses_of, self.evaluation_key, self.objective.chunk)

    def validation_risk(self, snapshot: Snapshot) -> Array:
        assert self.held_out is not None
        return self.held_out.risk(self.losses(self.held_out, snapshot)).astype(float)

    def out_of_patience(self, run: LoopState) -> Array:
        if run.best is None or self.patience is None:
            return jnp.asarray(False)
        return run.best.checks_since >= self.patience

    def has_ended(self, run: LoopState) -> Array:
        return run.failed | run.buffers_changed | self.out_of_patience(run)

    def no_history(self, *shape: int) -> History:
        return History(_nan(*shape), None if self.held_out is None else _nan(*shape))


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """`jit` for a function of `(job, ...)`, which also turns Explicit mesh axes into Auto ones.

    Gathers and loops raise on Explicit axes. A plain full batch needs neither, so its loss runs on
    the axes that the caller chose.
    """

    def call(job: Job, *args: Any, **options: int) -> T:
        if job.deterministic and job.held_out is None:
            return function(job, *args, **options)
        return with_auto_axes(functools.partial(function, **options), job, *args)

    call.__name__ = function.__name__
    # Unused data is kept, because it tells JAX which devices the mesh has.
    return jax.jit(call, static_argnames="periods", keep_unused=True)


@compiled
def start(
    job: Job, params: PyTree, state: PyTree, earlier: tuple[Checkpoint, Snapshot] | None
) -> tuple[Checkpoint, LoopState]:
    """The value for `job.first`, and the state of the loop before its first step."""
    first = Checkpoint(_optimizers.first_iterate(job.optimizer, params), state, jnp.int32(0))
    if earlier is not None:
        _optimizers.require_alike(earlier[0].iterate, first.iterate)
        first = earlier[0]
    first = _optimizers.strongly_typed(first)
    job, training, key = dataclasses.replace(job, first=first), job.training, job.evaluation_key
    objective_state = job.objective.init(jax.random.fold_in(key, first.steps))

    best = None
    if job.held_out is not None:
        snapshot = first.snapshot() if earlier is None else _optimizers.strongly_typed(earlier[1])
        risk = _nan() if earlier is None else job.validation_risk(snapshot)
        best = BestStep(snapshot, risk, jnp.int32(0))
    no = jnp.asarray(False)
    invalid_weights = no if training.weights is None else jnp.isnan(training.weights).any()
    run = LoopState(first, first, best, objective_state, invalid_weights, no, jnp.int32(0))

    if job.model.batched and earlier is None:
        # Statistics that have seen no batch are placeholders, such as a variance of 0. So the
        # untrained model is measured with the statistics of one batch.
        points = training.points
        if job.batch_size is not None:
            points = training.take(training.draw(training.cumulative(), key, 1, job.batch_size)[0])
        first = first._replace(state=job.model(params, first.state, points, key, True)[1])
    return first, run


@compiled
def advance(job: Job, run: LoopState, *, periods: int) -> tuple[LoopState, History]:
    """Runs `periods` more periods.

    One step more than `job.steps` is run, but only to check the final parameters.
    """

    def unless_ended(run: LoopState, count: Array) -> tuple[LoopState, History]:
        going = in_any_lane(~job.has_ended(run)) & (count * job.period <= job.steps)
        run = run._replace(periods=count)
        return lax.cond(going, lambda: _period(job, run), lambda: (run, job.no_history(job.period)))

    after, history = lax.scan(unless_ended, run, run.periods + jnp.arange(periods, dtype=jnp.int32))
    return after._replace(periods=run.periods + periods), jax.tree.map(jnp.ravel, history)


def _period(job: Job, run: LoopState) -> tuple[LoopState, History]:
    """Refreshes the objective, and takes one period's steps."""
    # The count continues from the earlier runs, so that no key is used twice.
    key = jax.random.fold_in(job.key, job.first.steps + run.periods + 1)
    refresh_key, steps_key = jax.random.split(key)
    state = select(run.periods == 0, job.first.state, run.current.state)
    losses_of = job.model.frozen(run.current.iterate.params, state)
    objective_state, shared, batches = job.objective.refresh(
        run.objective_state, losses_of, refresh_key, job.period
    )

    def unless_ended(run: LoopState, step: tuple[Array, Any, Array]) -> tuple[LoopState, History]:
        going = in_any_lane(~job.has_ended(run)) & (step[0] <= job.steps)
        return lax.cond(
            going, lambda: _step(job, run, shared, *step), lambda: (run, job.no_history())
        )

    numbers = run.periods * job.period + jnp.arange(job.period, dtype=jnp.int32)
    steps = numbers, batches, jax.random.split(steps_key, job.period)
    return lax.scan(unless_ended, run._replace(objective_state=objective_state), steps)


def _step(
    job: Job, run: LoopState, shared: Any, number: Array, batch: Any, key: Array
) -> tuple[LoopState, History]:
    """Evaluates the objective, validates if that is due, and updates the parameters."""
    at, training = run.current, job.training
    iterate, state, objective_state = at.iterate, at.state, run.objective_state
    points = training.points if batch is None else training.take(batch.rows)

    def evaluate(params: PyTree) -> tuple[Array, tuple[PyTree, Any]]:
        losses, state = job.model(params, at.state, points, key, True)
        losses = losses if batch is None else training.replicate(losses)
        value, objective_state = job.objective(losses, run.objective_state, shared, batch)
        return value, (state, objective_state)

    def value_at(params: PyTree) -> Array:
        return evaluate(params)[0]

    if job.deterministic:
        value, grads = _optimizers.value_and_grad_at(job.optimizer, iterate, value_at, number == 0)
    else:
        differentiated = jax.value_and_grad(evaluate, has_aux=True)
        (value, (state, objective_state)), grads = differentiated(iterate.params)
    if job.skips_nonfinite:  # The optimizer decides whether to skip from the gradient alone.
        grads = jax.tree.map(lambda x: nan_unless(jnp.isfinite(value), x), grads)
        state = select(jnp.isfinite(value), state, at.state)

    def update() -> Iterate:
        return _optimizers.next_iterate(job.optimizer, iterate, value, grads, value_at)

    # The last step's update is not used. Branching to skip it pays only if it has a line search.
    searching = _optimizers.has_line_search(iterate.state)
    updated = lax.cond(number < job.steps, update, lambda: iterate) if searching else update()

    changed = run.buffers_changed | _differ(iterate, job.first.iterate, job.buffers)
    active, finite_params = ~(job.has_ended(run) | changed), _all_finite(iterate.moved)
    finite = finite_params & jnp.isfinite(value)
    failed = run.failed | (active & ~(finite_params if job.skips_nonfinite else finite))
    good = select(active & finite, at, run.good)
    best, risk = _validate(job, run.best, at, number, active & ~failed)
    following = Checkpoint(updated, state, at.steps + 1)
    history = History(jnp.where(active, value.astype(float), jnp.nan), risk)
    return LoopState(following, good, best, objective_state, failed, changed, run.periods), history


def _validate(
    job: Job, best: BestStep | None, at: Checkpoint, number: Array, active: Array
) -> tuple[BestStep | None, Array | None]:
    """The best step and the validation risk after this step's check, if one is due."""
    if best is None or job.validate_every is None:
        return None, None

    def check(best: BestStep) -> tuple[BestStep, Array]:
        snapshot = at.snapshot()
        risk = job.validation_risk(snapshot)
        after = best.updated(snapshot, risk)
        after = after._replace(checks_since=jnp.where(number == 0, 0, after.checks_since))
        return select(active, after, best), jnp.where(active, risk, jnp.nan)

    due = (number % job.validate_every == 0) | (number == job.steps)
    return lax.cond(due, check, lambda best: (best, _nan()), best)


def _differ(a: Iterate, b: Iterate, positions: tuple[int, ...]) -> Array:
    """Whether these parameters differ. NaN does not count, as it is a failure of another kind."""
    pairs = list(zip(jax.tree.leaves(a.params), jax.tree.leaves(b.params), strict=True))
    return jnp.array([(abs(jnp.subtract(*pairs[i])) > 0).any() for i in positions], bool).any()


def _all_finite(tree: PyTree) -> Array:
    """Multiplies each entry by 0, which gives 0 or NaN, so that summing cannot overflow."""

    def check(total: Callable[[Array], Array]) -> Array:
        zeros = [lax.stop_gradient(leaf) * 0 for leaf in jax.tree.leaves(tree)]
        return jnp.stack([jnp.isfinite(total(leaf)) for leaf in zeros]).all()

    # On a CPU, `sum` takes a tenth of a small network's step, and `vdot` almost no time.
    return by_platform(tree, lambda: check(lambda x: jnp.vdot(x, x)), lambda: check(jnp.sum))


def _nan(*shape: int) -> Array:
    return jnp.full(shape, jnp.nan, jnp.result_type(float))
