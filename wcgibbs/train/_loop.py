"""The compiled training loop.

Its branches are taken by all lanes of a `vmap` together. A branch on a lane's own flag would run
both sides, on a copy of the data for each lane. So a lane that has ended steps on, unrecorded.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from wcgibbs._backend.lanes import in_any_lane
from wcgibbs._backend.placement import by_platform, with_auto_axes
from wcgibbs._core.pytree import PyTree, exportable, select
from wcgibbs._core.status import Status, first_status, nan_unless
from wcgibbs.train import _mesh, _optimizers
from wcgibbs.train._dataset import Dataset
from wcgibbs.train._divergence import has_diverged
from wcgibbs.train._model import Model
from wcgibbs.train._objectives import FullBatch, Objective, Resampling, RunningGroups
from wcgibbs.train._optimizers import Iterate
from wcgibbs.train._validation import Answer, Best

T = TypeVar("T")
_LAST_SKIPS = 10  # A run that ends on more skipped steps than this is stuck, not unlucky.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The settings of a run that are fixed when it is compiled."""

    optimizer: optax.GradientTransformation
    steps: int
    period: int
    batch_size: int | None
    pool_size: int | None
    validate_every: int | None
    patience: int | None
    buffers: tuple[int, ...]  # The positions of the parameters that must not change.

    @property
    def periods(self) -> int:
        return self.steps // self.period + 1


class Inputs(NamedTuple):
    model: Model
    training: Dataset
    held_out: Dataset | None
    key: Array


@exportable
class Checkpoint(NamedTuple):
    """The optimizer's iterate and the model's state, after `steps` updates in all runs so far."""

    iterate: Iterate
    state: PyTree
    steps: Array

    def answer(self) -> Answer:
        apart = _optimizers.parameters_apart(self.iterate)
        params = self.iterate.params if apart is None else apart
        return Answer(params, self.iterate.state, self.state, self.steps)


class Run(NamedTuple):
    current: Checkpoint
    good: Checkpoint  # The last that was seen to give a finite objective.
    best: Best | None
    memory: Any  # The objective's.
    failed: Array
    buffers_changed: Array
    periods: Array


class Trace(NamedTuple):
    """One entry a step, NaN where there is none."""

    values: Array
    risks: Array | None


class Outcome(NamedTuple):
    answer: Answer
    status: Array
    history: Array
    validation_history: Array | None
    validation_steps: Array | None
    last: Checkpoint | None


def _compiled(*static: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jit` for a function of `(plan, inputs, ...)`, with Explicit mesh axes made Auto.

    Gathers and loops raise on Explicit axes. A plain full batch needs neither, so its loss runs in
    the mode that the caller chose.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def call(plan: Plan, inputs: Inputs, *args: Any) -> T:
            if _is_deterministic(plan, inputs) and inputs.held_out is None:
                return function(plan, inputs, *args)
            fixed = args[len(args) - len(static) :]
            traced = args[: len(args) - len(static)]
            return with_auto_axes(lambda *x: function(plan, *x, *fixed), inputs, *traced)

        # Data that is not read still says which devices its mesh has.
        return jax.jit(call, static_argnums=(0, *static), keep_unused=True)

    return decorate


def _is_deterministic(plan: Plan, inputs: Inputs) -> bool:
    """Whether every step has the same objective."""
    return plan.batch_size is None and not inputs.model.random


def _is_forgiving(plan: Plan, inputs: Inputs, at: Checkpoint) -> bool:
    """Whether a step whose loss is not finite is skipped, since the next one may fare better."""
    return not _is_deterministic(plan, inputs) and _optimizers.skips(at.iterate.state)


def _objective(plan: Plan, inputs: Inputs, at: Checkpoint) -> Objective:
    if plan.batch_size is None:
        return FullBatch(inputs.training)
    if inputs.training.groups is not None:
        return RunningGroups(inputs.training, plan.batch_size)
    forgiving = _is_forgiving(plan, inputs, at)
    return Resampling(inputs.training, plan.batch_size, plan.pool_size, forgiving)


def _outer_key(inputs: Inputs) -> Array:
    """For all that is not a step. Every check of the held-out rows shares it, to be comparable."""
    return jax.random.fold_in(inputs.key, 0)


def _validation_risk(inputs: Inputs, chunk: int | None, answer: Answer) -> Array:
    assert inputs.held_out is not None
    losses_of = inputs.model.frozen(*lax.stop_gradient((answer.params, answer.state)))
    losses = inputs.held_out.losses(losses_of, _outer_key(inputs), chunk)
    return inputs.held_out.risk(losses).astype(float)


def _out_of_patience(plan: Plan, run: Run) -> Array:
    if run.best is None or plan.patience is None:
        return jnp.asarray(False)
    return run.best.waited >= plan.patience


def has_ended(plan: Plan, run: Run) -> Array:
    return run.failed | run.buffers_changed | _out_of_patience(plan, run)


@_compiled()
def start(
    plan: Plan,
    inputs: Inputs,
    params: PyTree,
    state: PyTree,
    earlier: tuple[Checkpoint, Answer] | None,
) -> tuple[Checkpoint, Run]:
    """The checkpoint that measures the model before its first step, and the run at that point."""
    first = Checkpoint(_optimizers.first_iterate(plan.optimizer, params), state, jnp.int32(0))
    if earlier is not None:
        _optimizers.require_alike(earlier[0].iterate, first.iterate)
        first = earlier[0]
    first = _optimizers.strongly_typed(first)
    objective, training = _objective(plan, inputs, first), inputs.training
    memory = objective.init(jax.random.fold_in(_outer_key(inputs), first.steps))

    best = None
    if inputs.held_out is not None:
        answer = first.answer() if earlier is None else _optimizers.strongly_typed(earlier[1])
        risk = _no_value() if earlier is None else _validation_risk(inputs, objective.chunk, answer)
        best = Best(answer, risk, jnp.int32(0))
    unsound = jnp.asarray(False) if training.weights is None else jnp.isnan(training.weights).any()
    run = Run(first, first, best, memory, unsound, jnp.asarray(False), jnp.int32(0))

    if inputs.model.batched and earlier is None:
        # Statistics that have seen no batch are placeholders, such as a variance of 0.
        key, points = _outer_key(inputs), training.points
        if plan.batch_size is not None:
            points = training.take(training.draw(training.table(), key, 1, plan.batch_size)[0])
        first = first._replace(state=inputs.model(params, first.state, points, key, True)[1])
    return first, run


@dataclasses.dataclass(frozen=True)
class _Stepper:
    plan: Plan
    inputs: Inputs
    first: Checkpoint

    @property
    def objective(self) -> Objective:
        return _objective(self.plan, self.inputs, self.first)

    def nothing(self, *shape: int) -> Trace:
        return Trace(_no_value(*shape), None if self.inputs.held_out is None else _no_value(*shape))

    def period(self, run: Run) -> tuple[Run, Trace]:
        plan, at = self.plan, run.current
        # Counted on from the earlier runs, so that no key is used twice.
        key = jax.random.fold_in(self.inputs.key, self.first.steps + run.periods + 1)
        refresh_key, steps_key = jax.random.split(key)
        state = select(run.periods == 0, self.first.state, at.state)
        losses_of = self.inputs.model.frozen(at.iterate.params, state)
        memory, shared, batches = self.objective.refresh(
            run.memory, losses_of, refresh_key, plan.period
        )

        def guarded(run: Run, step: tuple[Array, Any, Array]) -> tuple[Run, Trace]:
            going = in_any_lane(~has_ended(plan, run)) & (step[0] <= plan.steps)
            return lax.cond(
                going, lambda: self.step(run, shared, *step), lambda: (run, self.nothing())
            )

        numbers = run.periods * plan.period + jnp.arange(plan.period, dtype=jnp.int32)
        steps = numbers, batches, jax.random.split(steps_key, plan.period)
        return lax.scan(guarded, run._replace(memory=memory), steps)

    def step(
        self, run: Run, shared: Any, number: Array, batch: Any, key: Array
    ) -> tuple[Run, Trace]:
        plan, model, training = self.plan, self.inputs.model, self.inputs.training
        at, forgiving = run.current, _is_forgiving(plan, self.inputs, self.first)
        iterate, state, memory = at.iterate, at.state, run.memory
        points = training.points if batch is None else training.take(batch.rows)

        def evaluate(params: PyTree) -> tuple[Array, tuple[PyTree, Any]]:
            losses, state = model(params, at.state, points, key, True)
            losses = losses if batch is None else _mesh.gathered(losses, training.mesh_axis)
            value, memory = self.objective(losses, run.memory, shared, batch)
            return value, (state, memory)

        def value_at(params: PyTree) -> Array:
            return evaluate(params)[0]

        if _is_deterministic(plan, self.inputs):
            value, grads = _optimizers.value_and_grad_at(
                plan.optimizer, iterate, value_at, afresh=number == 0
            )
        else:
            differentiated = jax.value_and_grad(evaluate, has_aux=True)
            (value, (state, memory)), grads = differentiated(iterate.params)
        if forgiving:  # The optimizer looks only at the gradient.
            grads = jax.tree.map(lambda x: nan_unless(jnp.isfinite(value), x), grads)
            state = select(jnp.isfinite(value), state, at.state)

        def update() -> Iterate:
            return _optimizers.next_iterate(plan.optimizer, iterate, value, grads, value_at)

        # The last update is thrown away. Only a search costs more than the branch that avoids it.
        searching = _optimizers.searches(iterate.state)
        updated = lax.cond(number < plan.steps, update, lambda: iterate) if searching else update()
        changed = run.buffers_changed | _differ(iterate, self.first.iterate, plan.buffers)
        run = run._replace(buffers_changed=changed)
        active, intact = ~has_ended(plan, run), _all_finite(iterate.moved)
        sound = intact & jnp.isfinite(value)
        failed = run.failed | (active & ~(intact if forgiving else sound))
        good = select(active & sound, at, run.good)
        best, risk = self.validated(run.best, at, number, active & ~failed)
        following = Checkpoint(updated, state, at.steps + 1)
        trace = Trace(jnp.where(active, value.astype(float), jnp.nan), risk)
        return Run(following, good, best, memory, failed, changed, run.periods), trace

    def validated(
        self, best: Best | None, at: Checkpoint, number: Array, active: Array
    ) -> tuple[Best | None, Array | None]:
        if best is None or self.plan.validate_every is None:
            return None, None

        def check(best: Best) -> tuple[Best, Array]:
            answer = at.answer()
            risk = _validation_risk(self.inputs, self.objective.chunk, answer)
            after = best.after(answer, risk)
            after = after._replace(waited=jnp.where(number == 0, 0, after.waited))
            return select(active, after, best), jnp.where(active, risk, jnp.nan)

        due = (number % self.plan.validate_every == 0) | (number == self.plan.steps)
        return lax.cond(due, check, lambda best: (best, _no_value()), best)


@_compiled(4)
def advance(
    plan: Plan, inputs: Inputs, first: Checkpoint, run: Run, periods: int
) -> tuple[Run, Trace]:
    """Runs `periods` more periods.

    Step number `plan.steps` is run too, but only to see that the final parameters are good.
    """
    stepper = _Stepper(plan, inputs, first)

    def guarded(run: Run, count: Array) -> tuple[Run, Trace]:
        going = in_any_lane(~has_ended(plan, run)) & (count * plan.period <= plan.steps)
        run = run._replace(periods=count)
        return lax.cond(going, stepper.period, lambda run: (run, stepper.nothing(plan.period)), run)

    after, trace = lax.scan(guarded, run, run.periods + jnp.arange(periods, dtype=jnp.int32))
    return after._replace(periods=run.periods + periods), jax.tree.map(jnp.ravel, trace)


@_compiled()
def finish(plan: Plan, inputs: Inputs, first: Checkpoint, run: Run, trace: Trace) -> Outcome:
    """What to return, and the status that a check of it earns."""
    model, training, objective = inputs.model, inputs.training, _objective(plan, inputs, first)
    last, taken = run.good.answer(), run.good.steps - first.steps
    answer = last if run.best is None else run.best.answer
    elsewhere = run.best is not None or _optimizers.parameters_apart(run.good.iterate) is not None

    def every_loss(answer: Answer, otherwise: float) -> Array:
        losses_of = model.frozen(answer.params, answer.state)
        losses = training.losses(losses_of, _outer_key(inputs), objective.chunk)
        if training.weights is None:
            return losses
        return jnp.where(training.weights == 0, otherwise, losses)

    stuck = plan.steps - taken > min(_LAST_SKIPS, plan.steps // 2)
    failed = run.failed | (stuck & ~_out_of_patience(plan, run))
    if run.best is not None:
        failed |= ~jnp.isfinite(run.best.risk)
    unchecked = elsewhere or model.batched or not objective.checks_every_row(plan.periods)
    # A random loss that is allowed to fail now and then would do so on some row.
    if unchecked and not (_is_forgiving(plan, inputs, first) and model.takes_key):
        failed |= ~jnp.isfinite(every_loss(answer, 0)).all()
    begun = first.answer()
    diverged = has_diverged(
        trace.values[: plan.steps + 1],
        taken,
        begun.params,
        last.params,
        lambda: every_loss(begun, jnp.nan),
    )
    status = first_status(
        ((training.gamma < 0) | run.buffers_changed, Status.INFEASIBLE),
        (failed, Status.NONFINITE),
        (diverged, Status.DIVERGED),
    )
    risks = checked = None
    if trace.risks is not None and plan.validate_every is not None:
        due = jnp.arange(0, plan.steps + plan.validate_every, plan.validate_every, np.int32)
        due = jnp.minimum(due, plan.steps)
        risks, checked = trace.risks[due], first.steps + due
    history = trace.values[: plan.steps]
    return Outcome(answer, status, history, risks, checked, run.good if elsewhere else None)


def _differ(a: Iterate, b: Iterate, positions: tuple[int, ...]) -> Array:
    """Whether these parameters differ. NaN does not count, as it is a failure of another kind."""
    pairs = list(zip(jax.tree.leaves(a.params), jax.tree.leaves(b.params), strict=True))
    return jnp.array([(abs(jnp.subtract(*pairs[i])) > 0).any() for i in positions], bool).any()


def _all_finite(tree: PyTree) -> Array:
    """Multiplying by 0 leaves 0 or NaN, so the sums cannot overflow."""

    def check(total: Callable[[Array], Array]) -> Array:
        zeros = [lax.stop_gradient(leaf) * 0 for leaf in jax.tree.leaves(tree)]
        return jnp.stack([jnp.isfinite(total(leaf)) for leaf in zeros]).all()

    # On a CPU the sums take a tenth of a small network's step, and the products next to nothing.
    return by_platform(tree, lambda: check(lambda x: jnp.vdot(x, x)), lambda: check(jnp.sum))


def _no_value(*shape: int) -> Array:
    return jnp.full(shape, jnp.nan, jnp.result_type(float))
