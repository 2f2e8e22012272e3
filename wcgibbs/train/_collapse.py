"""Recognises a run that ended at a constant prediction, from its losses alone.

If a ball is wide enough to put half of the mass on the rows that any model gets wrong, the least
worst-case risk is that of a coin flip, which gives every row the same loss. A perfect fit also does
that, but has a lower loss than the model whose parameters are all 0, and a coin flip has not.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._core.pytree import PyTree
from wcgibbs._measures.points import entries_per_row
from wcgibbs.train._loop import Job, Snapshot

# "How a run ends" in docs/training.md explains these thresholds.
_MIN_ROWS, _MIN_STEPS = 30, 10
_EQUAL, _SPREADS = 0.15, 3
_SAMPLE = 512  # The rows that are read after a run on minibatches.

COLLAPSE_WARNING = (
    "training seems to have collapsed to a constant prediction: every row has nearly the same "
    "loss, as under a coin flip. That is the optimum of a ball that is too wide for the noise in "
    "the labels. Try a smaller gamma, or let only the features shift with shift_in=, or only the "
    "mix of groups with groups=. If gamma=0 ends the same way, check the features and the "
    "learning rate"
)


def has_collapsed(job: Job, snapshot: Snapshot) -> Array:
    data = job.training
    # Rows of one number have no features to predict from.
    if data.size < _MIN_ROWS or job.steps < _MIN_STEPS or entries_per_row(data.points) == 1:
        return jnp.asarray(False)
    rows, weights = None, data.weights
    if job.batch_size is not None and data.size > _SAMPLE:
        rows = jnp.asarray(np.linspace(0, data.size - 1, _SAMPLE).astype(np.int32))
        weights = None if weights is None else weights[rows]
    params, state, weights = lax.stop_gradient((snapshot.params, snapshot.state, weights))

    def losses_at(params: PyTree) -> Array:
        losses_of = job.model.frozen(params, state)
        chunk = None if job.batch_size is None else _SAMPLE
        return data.losses(losses_of, job.evaluation_key, chunk, rows).astype(float)

    def mean(values: Array) -> Array:
        if weights is None:
            return values.mean()
        return jnp.where(weights == 0, 0, weights * values).sum() / weights.sum()

    losses = losses_at(params)
    level = mean(losses)
    spread = jnp.sqrt(mean((losses - level) ** 2))
    gain = mean(losses_at(jax.tree.map(jnp.zeros_like, params)) - losses)
    # A coin flip's loss is of order 1, so a larger level is an offset and not a unit.
    equal = spread < _EQUAL * jnp.minimum(level, 1)
    return (data.gamma > 0) & equal & ~(gain > _SPREADS * spread)
