"""The result of a run, and how a later run carries on from it."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wcgibbs._core.pytree import PyTree, pytree_dataclass
from wcgibbs._core.status import Checked, Status
from wcgibbs._inputs.arrays import is_concrete
from wcgibbs.train._loop import Checkpoint, Outcome
from wcgibbs.train._optimizers import Iterate
from wcgibbs.train._parameters import Untrained
from wcgibbs.train._validation import Answer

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
            are those of the least validation risk. Under `schedule_free` and `lookahead` they are
            those to evaluate: the average, and the slow ones.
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
    """

    params: PyTree
    optimizer_state: PyTree
    history: Annotated[Array, "steps"]
    status: Annotated[Array, ""]
    steps: Annotated[Array, ""]
    state: PyTree = None
    validation_history: Annotated[Array, "checks"] | None = None
    validation_steps: Annotated[Array, "checks"] | None = None
    _last: Checkpoint | None = None  # Where training stopped, if the fields above do not say.

    def _advice(self) -> dict[Status, str]:
        after = f" (after {self.steps} steps)" if np.ndim(self.steps) == 0 else ""
        return {status: text + after for status, text in ADVICE.items()}


def as_earlier(resume: Any) -> Fit:
    if not isinstance(resume, Fit):
        raise ValueError(f"resume must be the Fit of an earlier run; got {type(resume).__name__}")
    if np.ndim(resume.steps):
        raise ValueError(
            f"resume holds runs of shape {np.shape(resume.steps)}: map fit over them with jax.vmap"
        )
    return resume


def resumed(earlier: Fit, trained: PyTree) -> tuple[Checkpoint, Answer]:
    """Where `earlier` stopped, and what it returned; `trained` is the trained part of that."""
    steps = earlier.steps if isinstance(earlier.steps, Array) else np.int32(earlier.steps)
    answer = Answer(trained, earlier.optimizer_state, earlier.state, steps)
    iterate = Iterate(trained, earlier.optimizer_state)
    return earlier._last or Checkpoint(iterate, answer.state, answer.steps), answer


def as_fit(outcome: Outcome, untrained: Untrained, earlier: Fit | None) -> Fit:
    answer, history = outcome.answer, outcome.history
    risks, checked = outcome.validation_history, outcome.validation_steps
    if earlier is not None:
        taken = earlier.steps if earlier._last is None else earlier._last.steps
        history = _joined(earlier.history, history, taken, 0)
        before = earlier.validation_history, earlier.validation_steps
        if risks is None:
            risks, checked = before
        elif before[0] is not None:  # The first new check repeats the last old one.
            risks, checked = (
                _joined(before[0], risks, None, 1),
                _joined(before[1], checked, None, 1),
            )
    params, state = untrained.merge(answer.params), answer.state
    counted = history, outcome.status, answer.steps
    return Fit(params, answer.optimizer_state, *counted, state, risks, checked, outcome.last)


def _joined(old: Any, new: Any, taken: Any, skip: int) -> Array:
    """`new[skip:]` after `old`; or after its first `taken` entries, with NaN at the end.

    On the host if possible, since each length would be compiled anew.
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
