"""The result of a run: how its status is decided, and how a later run continues from it."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._core.pytree import PyTree, pytree_dataclass
from wcgibbs._core.status import Checked, Status, first_status
from wcgibbs._inputs.arrays import is_concrete
from wcgibbs.train._collapse import has_collapsed
from wcgibbs.train._loop import Checkpoint, History, Job, LoopState, Snapshot, compiled
from wcgibbs.train._optimizers import Iterate, evaluation_params

_MAX_FINAL_SKIPS = 10  # A run that ends on more skipped steps than this is stuck, not unlucky.
# The thresholds of `DIVERGED`, which "How a run ends" in docs/training.md explains.
_RANGES, _GROWTH, _MIN_STEPS_FOR_GROWTH = 30, 100, 4
_ROUNDING_ULPS = 4
ADVICE = {
    Status.NONFINITE: "a loss was not finite or its worst case could not be solved, so the run "
    "ended with the last parameters that gave a finite objective: lower the learning rate, clip "
    "the gradients, use float64, or look for NaN in the data, its weights and the held-out rows",
    Status.INFEASIBLE: "gamma is negative, or the optimizer changed a module's batch statistics or "
    "other buffers: use a gamma of at least 0, and pass buffers as state",
    Status.DIVERGED: "the objective ended far above where it began: lower the learning rate, or "
    "clip the gradients",
}


@pytree_dataclass
class Fit(Checked):
    """The result of `fit`. After `resume`, its counts and histories cover the earlier runs too.

    Attributes:
        params: The trained parameters, or the last with a finite objective. With `validation` they
            are those of the least validation risk. Under `schedule_free` they are the averaged
            parameters, and under `lookahead` the slow ones.
        optimizer_state: The optimizer's state at that step.
        history: The objective before each step; NaN once the run has stopped. With minibatches it
            is an estimate of the whole dataset's.
        status: `NONFINITE` if a loss was not finite, `DIVERGED` if the objective ended far above
            where it began, and otherwise `CONVERGED`, which says nothing of optimality.
        steps: How many updates `params` has had.
        state: The model's state at that step, or None if it has none.
        validation_history: The validation risk at each check, from before the first step to after
            the last; NaN once the run has stopped. None without `validation`.
        validation_steps: How many updates came before each of those checks.
        collapsed: Whether `params` seem to give every row the same prediction, such as a coin flip.
    """

    params: PyTree
    optimizer_state: PyTree
    history: Annotated[Array, "steps"]
    status: Annotated[Array, ""]
    steps: Annotated[Array, ""]
    state: PyTree = None
    validation_history: Annotated[Array, "checks"] | None = None
    validation_steps: Annotated[Array, "checks"] | None = None
    _last: Checkpoint | None = None  # Where training stopped, if that is not the step above.
    collapsed: Annotated[Array, ""] | None = None

    def _advice(self) -> dict[Status, str]:
        after = f" (after {self.steps} steps)" if np.ndim(self.steps) == 0 else ""
        return {status: text + after for status, text in ADVICE.items()}


@compiled
def finish(job: Job, run: LoopState, history: History) -> Fit:
    """Checks the step to return and gives it a status. `params` holds only the trained leaves."""
    last, taken, first = run.good.snapshot(), run.good.steps - job.first.steps, job.first.snapshot()
    chosen = last if run.best is None else run.best.snapshot
    not_the_iterate = run.best is not None or evaluation_params(run.good.iterate) is not None

    def every_loss(snapshot: Snapshot, if_ignored: float) -> Array:
        ignored = job.training.ignores_weightless and job.training.weights == 0
        return jnp.where(ignored, if_ignored, job.losses(job.training, snapshot))

    stuck = job.steps - taken > min(_MAX_FINAL_SKIPS, job.steps // 2)
    failed = run.failed | (stuck & ~job.out_of_patience(run))
    if run.best is not None:
        failed |= ~jnp.isfinite(run.best.risk)
    unchecked = not_the_iterate or job.model.batched or not job.objective.visits_all(job.periods)
    # A random loss that is allowed to fail now and then would fail on some row of a full pass.
    if unchecked and not (job.skips_nonfinite and job.model.takes_key):
        failed |= ~jnp.isfinite(every_loss(chosen, 0)).all()
    values = history.values[: job.steps + 1]
    diverged = _diverged(values, taken, first, last, lambda: every_loss(first, jnp.nan))
    status = first_status(
        ((job.training.gamma < 0) | run.buffers_changed, Status.INFEASIBLE),
        (failed, Status.NONFINITE),
        (diverged, Status.DIVERGED),
    )
    risks = checked = None
    if history.risks is not None and job.validate_every is not None:
        due = jnp.arange(0, job.steps + job.validate_every, job.validate_every, np.int32)
        due = jnp.minimum(due, job.steps)
        risks, checked = history.risks[due], job.first.steps + due
    params, optimizer_state, state, steps = chosen
    resumable = run.good if not_the_iterate else None
    collapsed = (status == Status.CONVERGED) & has_collapsed(job, chosen)
    reported = values[:-1], status, steps, state, risks, checked
    return Fit(params, optimizer_state, *reported, resumable, collapsed)


def _diverged(
    values: Array, taken: Array, start: Snapshot, end: Snapshot, first_losses: Callable[[], Array]
) -> Array:
    """Whether the objective, `values[taken]`, ended far above the largest loss at the start.

    A loss has no natural zero or unit, so a rise is compared only with differences of losses.
    `first_losses` takes a pass over the data, so it is called only if the cheap signs are present.
    """
    known = jnp.isfinite(values)
    first, final = values[jnp.argmax(known)], values[taken]
    gained = first - values.min(where=known, initial=jnp.inf)
    first_half = known & (jnp.arange(len(values), dtype=taken.dtype) <= taken // 2)
    early_change = abs(values - first).max(where=first_half, initial=0)
    # Exponential growth is far larger than any change in the first half of the run.
    exploded = (taken >= _MIN_STEPS_FOR_GROWTH) & (final - first > _GROWTH * early_change)
    # Noise around an exact fit is a large rise beside its tiny losses, but barely moves the params.
    moved = _largest(jax.tree.map(jnp.subtract, end.params, start.params)) > _largest(start.params)

    def confirm() -> Array:
        losses = first_losses()
        epsilon = float(jnp.finfo(losses.dtype).eps)
        losses, finite = losses.astype(values.dtype), jnp.isfinite(losses)
        top = losses.max(where=finite, initial=-jnp.inf)
        spread = top - losses.min(where=finite, initial=jnp.inf)
        rise, rounding = final - top, _ROUNDING_ULPS * epsilon * abs(top)
        # A spread or an early change that may be only rounding error is no unit for the rise.
        far = (spread > rounding) & (rise > _RANGES * jnp.maximum(spread, gained))
        return (moved & far) | (exploded & (early_change > rounding) & (rise > spread))

    return lax.cond((final > first) & (exploded | moved), confirm, lambda: jnp.asarray(False))


def _largest(tree: PyTree) -> Array:
    return jnp.stack([abs(x).max(initial=0).astype(float) for x in jax.tree.leaves(tree)]).max()


def as_earlier(resume: Any) -> Fit:
    if not isinstance(resume, Fit):
        raise ValueError(f"resume must be the Fit of an earlier run; got {type(resume).__name__}")
    if np.ndim(resume.steps):
        raise ValueError(
            f"resume holds runs of shape {np.shape(resume.steps)}: map fit over them with jax.vmap"
        )
    return resume


def resumed(earlier: Fit, trained: PyTree) -> tuple[Checkpoint, Snapshot]:
    """Where `earlier` stopped, and the step that it returned, whose trained leaves are given."""
    steps = earlier.steps if isinstance(earlier.steps, Array) else np.int32(earlier.steps)
    returned = Snapshot(trained, earlier.optimizer_state, earlier.state, steps)
    iterate = Iterate(trained, earlier.optimizer_state)
    return earlier._last or Checkpoint(iterate, earlier.state, steps), returned


def with_earlier_histories(fit: Fit, earlier: Fit) -> Fit:
    taken = earlier.steps if earlier._last is None else earlier._last.steps
    changes: dict[str, Any] = {"history": _joined(earlier.history, fit.history, taken, 0)}
    for name in ("validation_history", "validation_steps"):
        old, new = getattr(earlier, name), getattr(fit, name)
        if old is not None:  # The first new check repeats the last old one, so it is skipped.
            changes[name] = old if new is None else _joined(old, new, None, 1)
    return dataclasses.replace(fit, **changes)


def _joined(old: Any, new: Any, taken: Any, skip: int) -> Array:
    """Appends `new[skip:]` to `old`, or to its first `taken` entries with NaN padding at the end.

    It uses NumPy where it can, since JAX would compile again for each length.
    """
    xp: Any = jnp
    if is_concrete(old, new, taken):
        xp, (old, new, taken) = np, jax.device_get((old, new, taken))
    whole = xp.concatenate([old, new[skip:]])
    if taken is not None:
        place = xp.arange(len(whole), dtype=np.int32)
        source = xp.where(place < taken, place, place - taken + len(old))
        whole = xp.where(source < len(whole), whole[xp.minimum(source, len(whole) - 1)], np.nan)
    return jax.device_put(whole)
