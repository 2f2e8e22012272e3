"""What `fit` minimises: the worst case of all the data, or a minibatch estimate of it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import safe_log
from wcgibbs._core.sampling import running_totals
from wcgibbs.train._dataset import Dataset, LossesOf
from wcgibbs.train._regression import Regression
from wcgibbs.train._resampling import Resampler, ResamplerState, refreshed, reranked_risk
from wcgibbs.train._running import WINDOW, running_risk, update_groups

_REFRESH_CHUNK = 8192
_MIN_CHUNK = 64
_STRATA_PER_HEAVY_ROW = 16
_DRIFT_ROWS = 256  # The regression of the drift forgets a row after about this many more.


class Batch(NamedTuple):
    rows: Array
    labels: Array  # What the objective needs of each row: its group, or its position in the pool.


@dataclasses.dataclass(frozen=True)
class Objective:
    """The full-batch objective, and the interface that the other objectives override.

    The loop calls `refresh` at the start of each period, and the objective itself at each step.
    The objective's state passes from each call to the next.
    """

    dataset: Dataset

    @property
    def chunk(self) -> int | None:
        """How many rows a pass over the data may evaluate at once; None for all."""
        return None

    def init(self, key: Array) -> Any:
        """The first state."""

    def refresh(self, state: Any, losses_of: LossesOf, key: Array, steps: int) -> tuple[Any, ...]:
        """The new state, what the period's steps share, and their stacked batches."""
        return None, None, None

    def __call__(self, losses: Array, state: Any, shared: Any, batch: Batch) -> tuple[Array, Any]:
        """The value to minimise, and the new state."""
        return self.dataset.risk(losses), None

    def visits_all(self, periods: int) -> bool:
        """Whether a run of this length is sure to notice a row whose loss is never finite."""
        return True


@dataclasses.dataclass(frozen=True)
class Predicted(Objective):
    """The full batch with `shift_in`: the real losses, under the worst case of their predictions.

    The weights stay fixed within a step. A gradient through them would reward a model for making
    its loss hard to predict, and a line search needs one function to search along.
    """

    def refresh(self, state: Any, losses_of: LossesOf, key: Array, steps: int) -> tuple[Any, ...]:
        return None, self.dataset.shifted_weights(losses_of(self.dataset.points, key)), None

    def __call__(self, losses: Array, state: Any, shared: Any, batch: Batch) -> tuple[Array, Any]:
        return self.dataset.mean(losses, shared), None


@dataclasses.dataclass(frozen=True)
class RunningGroups(Objective):
    """Draws batches from the data, and weights them by the worst case of running group means."""

    batch_size: int

    @property
    def chunk(self) -> int:
        return max(self.batch_size, _MIN_CHUNK)

    def init(self, key: Array) -> Any:
        running = running_risk(self.dataset.gamma, num_groups=self.dataset.num_groups)
        return running.init(), self.dataset.cumulative()

    def refresh(self, state: Any, losses_of: LossesOf, key: Array, steps: int) -> tuple[Any, ...]:
        rows = self.dataset.draw(state[1], key, steps, self.batch_size)
        return state, None, Batch(rows, jnp.asarray(self.dataset.groups)[rows])

    def __call__(self, losses: Array, state: Any, shared: Any, batch: Batch) -> tuple[Array, Any]:
        gamma, ball = self.dataset.gamma, self.dataset.ball
        value, means = update_groups(state[0], Atoms(losses), batch.labels, gamma, WINDOW, ball)
        return value, (means, state[1])

    def visits_all(self, periods: int) -> bool:
        return False


class _Pool(NamedTuple):
    """A stratified sample that stands in for data that is too large to evaluate at each refresh.

    The rows are cut into strata of consecutive rows, and the pool takes one row from each. Without
    weights it takes them in rotation, and so visits every row in time; with weights it draws them.
    It also keeps the *heavy* rows, those of largest loss so far, because a sample would usually
    miss them and they may carry most of the worst case.
    """

    offsets: Array  # The position in each stratum that is visited next.
    totals: Array | None  # The cumulative weights within each stratum.
    heavy: Array
    in_use: Array  # Which entries of `heavy` hold a row.


@dataclasses.dataclass(frozen=True)
class Resampling(Objective):
    """Draws batches from the worst case of all the rows, or of a pool of them.

    With `skips_nonfinite`, a row whose loss is not finite at a refresh is not drawn in that period.
    """

    batch_size: int
    pool_size: int | None
    skips_nonfinite: bool
    chunk = _REFRESH_CHUNK

    @property
    def _stratum_size(self) -> int:
        return 1 if self.pool_size is None else -(-self.dataset.size // self.pool_size)

    @property
    def _sampler(self) -> Resampler:
        return Resampler(self.dataset.gamma, self.dataset.ball)

    def init(self, key: Array) -> Any:
        dataset, size = self.dataset, self._stratum_size
        if size == 1:
            return None
        strata, totals = -(-dataset.size // size), None
        if dataset.weights is not None:
            padded = jnp.pad(lax.stop_gradient(dataset.weights), (0, -dataset.size % size))
            totals = running_totals(padded.reshape(strata, size))
        offsets = jax.random.randint(key, (strata,), 0, size, jnp.int32)
        heavy = jnp.arange(strata // _STRATA_PER_HEAVY_ROW, dtype=jnp.int32)
        return _Pool(offsets, totals, heavy, jnp.ones_like(heavy, bool))

    def _members(self, pool: _Pool, key: Array) -> tuple[Array, Array]:
        """The pool's rows, and the weight that each one represents."""
        dataset, size = self.dataset, self._stratum_size
        strata, heavy = len(pool.offsets), pool.heavy
        if pool.totals is None or dataset.weights is None:
            offsets, whole, own = pool.offsets, jnp.full(strata, size, float), jnp.ones(len(heavy))
        else:
            whole, own = pool.totals[:, -1], dataset.weights[heavy]
            levels = whole * (1 - jax.random.uniform(key, whole.shape, whole.dtype))
            offsets = jax.vmap(jnp.searchsorted)(pool.totals, levels).astype(jnp.int32)
        visited = jnp.arange(strata, dtype=jnp.int32) * size + offsets
        # A visited row represents its whole stratum, unless it is past the end or is a heavy row.
        twice = jnp.where(pool.in_use & (visited[heavy // size] == heavy), heavy // size, strata)
        counted = (visited < dataset.size).at[twice].set(False, mode="drop")
        weights = jnp.concatenate([jnp.where(pool.in_use, own, 0), jnp.where(counted, whole, 0)])
        return jnp.concatenate([heavy, jnp.minimum(visited, dataset.size - 1)]), weights

    def _evaluated(self, state: Any, losses_of: LossesOf, key: Array) -> tuple[Any, Array, Atoms]:
        """The next pool, and this period's rows with their losses and masses."""
        rows, weights = self.dataset.rows, self.dataset.weights
        if state is not None:
            rows, weights = self._members(state, jax.random.fold_in(key, 2))
        losses = self.dataset.losses(losses_of, jax.random.split(key)[0], self.chunk, rows)
        mask = jnp.isfinite(losses) if self.skips_nonfinite else None
        if state is not None and weights is not None:
            # A member of weight 0 is a repeat or padding, so it must not count as an unseen row.
            mask = weights > 0 if mask is None else mask & (weights > 0)
            largest = lax.top_k(jnp.where(mask, losses, -jnp.inf), len(state.heavy))[1]
            offsets = (state.offsets + 1) % self._stratum_size
            state = _Pool(offsets, state.totals, rows[largest], mask[largest])
        log_weights = None if weights is None else safe_log(weights).astype(losses.dtype)
        return state, rows, Atoms(losses, log_weights, mask)

    def _batches(self, worst: ResamplerState, rows: Array, key: Array, steps: int) -> Batch:
        picks = self._sampler.sample(worst, jax.random.split(key)[1], steps * self.batch_size)
        return Batch(rows[picks].reshape(steps, -1), picks.reshape(steps, -1))

    def refresh(self, state: Any, losses_of: LossesOf, key: Array, steps: int) -> tuple[Any, ...]:
        state, rows, atoms = self._evaluated(state, losses_of, key)
        worst = refreshed(atoms, self.dataset.gamma, self.dataset.ball)
        return state, worst, self._batches(worst, rows, key, steps)

    def __call__(self, losses: Array, state: Any, shared: Any, batch: Batch) -> tuple[Array, Any]:
        return self._sampler.loss(shared, batch.labels, losses), state

    def visits_all(self, periods: int) -> bool:
        in_rotation = self._stratum_size == 1 or self.dataset.weights is None
        return in_rotation and periods >= self._stratum_size and not self.skips_nonfinite


@dataclasses.dataclass(frozen=True)
class PredictedResampling(Resampling):
    """Minibatches with `shift_in`, drawn from the worst case of the predicted losses.

    Between refreshes the slopes follow a running regression of the batches' drift, and each batch's
    mass is reassigned in the order of the new predictions. The state is the pool and those slopes.
    """

    @property
    def _regression(self) -> Regression:
        assert self.dataset.regression is not None
        return lax.stop_gradient(self.dataset.regression)

    def init(self, key: Array) -> Any:
        return super().init(key), jnp.zeros_like(self._regression.precision[0])

    def refresh(self, state: Any, losses_of: LossesOf, key: Array, steps: int) -> tuple[Any, ...]:
        pool, rows, atoms = self._evaluated(state[0], losses_of, key)
        regression = self._regression if pool is None else self._regression.of_rows(rows)
        weights = jnp.exp(atoms.with_mask_in_weights().log_shares())
        slopes = regression.slopes(*lax.stop_gradient((atoms.losses, weights)))
        predicted = regression.predict(slopes).astype(atoms.losses.dtype)
        gamma, ball = self.dataset.gamma, self.dataset.ball
        worst = refreshed(dataclasses.replace(atoms, losses=predicted), gamma, ball, atoms.losses)
        return (pool, slopes), (worst, slopes), self._batches(worst, rows, key, steps)

    def __call__(self, losses: Array, state: Any, shared: Any, batch: Batch) -> tuple[Array, Any]:
        (pool, slopes), (worst, refreshed_slopes) = state, shared
        regression = self._regression.of_rows(batch.rows)
        predictions = regression.predict(refreshed_slopes), regression.predict(slopes)
        value = reranked_risk(worst, batch.labels, losses, predictions)
        drift = lax.stop_gradient(losses) - worst.losses[batch.labels]
        target = refreshed_slopes + regression.slopes(drift, worst.ratios[batch.labels, 0])
        moved = slopes + (target - slopes) * (self.batch_size / (self.batch_size + _DRIFT_ROWS))
        return value, (pool, jnp.where(jnp.isfinite(value), moved, slopes))
