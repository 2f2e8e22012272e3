"""The rows to train or validate on, with all that defines their worst-case risk."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import safe_log
from wcgibbs._core.pytree import PyTree, pytree_dataclass, static, take
from wcgibbs._core.sampling import distribution_function, draw
from wcgibbs._core.status import nan_unless
from wcgibbs._inputs.arrays import (
    ArrayLike,
    PyTreeLike,
    as_array,
    as_count,
    as_indices,
    is_concrete,
    log_of_weights,
    on_host,
    require_shape,
)
from wcgibbs._inputs.labels import as_labels, encode
from wcgibbs._inputs.parameters import as_gamma, as_group_count
from wcgibbs._measures.points import as_points, num_rows, to_device, without_massless
from wcgibbs._worst_case.arguments import as_ball
from wcgibbs._worst_case.risks import group_worst_case_risk, worst_case_risk
from wcgibbs.balls import Ball
from wcgibbs.train._regression import Regression, as_regression
from wcgibbs.train._resampling import trusted_worst_case, worse_of

_FEW_GROUPS = 2**16
_EVEN_DRAWS = 2**20  # Up to this many rows, `randint` is uniform to within 1 part in 4,096.

LossesOf = Callable[[PyTree, Array], Array]
"""`(points, key) -> the loss of each point`, at fixed parameters."""


@pytree_dataclass
class Dataset:
    points: PyTree
    groups: Array | None
    weights: Array | None  # Scaled to at most 1; all NaN if any was negative or not finite.
    regression: Regression | None  # Of the loss on `shift_in`.
    gamma: Array
    ball: Ball
    num_groups: int | None = static()
    mesh_axis: Any = static()  # The mesh axes that the rows are split over, if they are known.

    @property
    def size(self) -> int:
        return num_rows(self.points)

    @property
    def rows(self) -> Array:
        return jnp.arange(self.size, dtype=jnp.int32)

    @property
    def ignores_weightless(self) -> bool:
        """Whether there are weights, and rows of weight 0 do not count and so may hold NaN."""
        return self.weights is not None and not self.ball._counts_unseen

    def take(self, rows: Array) -> PyTree:
        """A batch, split over the mesh. Otherwise every device would compute all of it."""
        return jax.tree.map(lambda x: self._sharded(x, self.mesh_axis), take(self.points, rows))

    def replicate(self, losses: Array) -> Array:
        """Copies a batch's losses to each device, so that what follows needs no communication."""
        return self._sharded(losses, None)

    def _sharded(self, array: Array, axis: Any) -> Array:
        mesh = jax.typeof(array).sharding.mesh
        if self.mesh_axis is None or mesh.empty or mesh.explicit_axes:
            return array
        return lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(axis)))

    def cumulative(self) -> Array | None:
        """The cumulative weights that `draw` searches."""
        return None if self.weights is None else distribution_function(safe_log(self.weights))

    def draw(self, cumulative: Array | None, key: Array, steps: int, size: int) -> Array:
        """Draws `(steps, size)` row numbers, in proportion to the weights."""
        if cumulative is not None:
            return draw(key, cumulative, (steps, size)).astype(jnp.int32)
        rows = jax.random.randint(key, (steps, size), 0, self.size, jnp.int32)
        if self.size <= _EVEN_DRAWS:
            return rows
        # `randint` draws some rows more often than others. A random rotation evens that out.
        turn = jax.random.randint(jax.random.fold_in(key, 1), (steps, 1), 0, self.size, jnp.int32)
        return (rows - turn) % self.size

    def shifted_weights(self, losses: Array) -> Array:
        """With `shift_in`: the worst case of the predicted losses, or NaN if its solve failed."""
        assert self.regression is not None
        weights = jnp.ones_like(losses) if self.weights is None else self.weights
        predicted = self.regression.predict(self.regression.slopes(losses, weights))
        atoms = Atoms(predicted, None if self.weights is None else safe_log(self.weights))
        worst = trusted_worst_case(atoms, self.gamma, self.ball)
        shifted = worse_of(worst.measure.weights, weights / weights.sum(), losses)
        return nan_unless(jnp.isfinite(worst.risk), shifted).astype(losses.dtype)

    def mean(self, losses: Array, weights: Array) -> Array:
        """The mean under `weights` that add up to 1. Only a row that is ignored may hold NaN."""
        ignored = self.ignores_weightless and self.weights == 0
        return (weights * jnp.where(ignored, 0, losses)).sum()

    def risk(self, losses: Array) -> Array:
        if self.regression is not None:
            return self.mean(losses, self.shifted_weights(losses))
        weights = None if self.weights is None else self.weights.astype(losses.dtype)
        if self.groups is None or self.num_groups is None:
            return worst_case_risk(losses, self.gamma, weights=weights, ball=self.ball)
        return group_worst_case_risk(
            losses,
            self.groups,
            self.gamma,
            num_groups=self.num_groups,
            weights=weights,
            ball=self.ball,
        )

    def losses(
        self, losses_of: LossesOf, key: Array, chunk: int | None, rows: Array | None = None
    ) -> Array:
        """The losses of `rows`, or of all rows, a `chunk` at a time to limit the memory used."""
        if rows is None and (chunk is None or self.size <= chunk):
            return losses_of(self.points, key)
        rows = self.rows if rows is None else rows
        chunks = -(-len(rows) // (chunk or len(rows)))
        padded = jnp.pad(rows, (0, -len(rows) % chunks)).reshape(chunks, -1)

        def one_chunk(pair: tuple[Array, Array]) -> Array:
            return self.replicate(losses_of(self.take(pair[0]), pair[1]))

        return lax.map(one_chunk, (padded, jax.random.split(key, chunks))).ravel()[: len(rows)]


def as_dataset(
    data: PyTreeLike,
    groups: ArrayLike | None,
    num_groups: int | None,
    weights: ArrayLike | None,
    gamma: ArrayLike,
    ball: Ball | None,
    shift_in: ArrayLike | None,
    name: str = "data",
) -> Dataset:
    prefix = "" if name == "data" else f"{name}."
    points = as_points(data, name)
    size = num_rows(points)
    codes, num_groups = _groups(groups, num_groups, size, f"{prefix}groups")
    masses = None if weights is None else _weights(weights, size, f"{prefix}weights")
    ball = as_ball(ball, (size if num_groups is None else num_groups,), weights is not None)
    regression = None
    if shift_in is not None:
        if groups is not None:
            raise ValueError(
                f"{prefix}shift_in and {prefix}groups both say what may shift: pass one of them. "
                "To let the groups shift too, add their one-hot columns to shift_in"
            )
        if ball._per_row:
            raise ValueError(
                f"{prefix}shift_in needs a ball that reweights by the loss alone, such as KL, CVaR "
                f"or ChiSquare; got {ball._name}"
            )
        regression = as_regression(shift_in, size, masses, ball._counts_unseen, f"{prefix}shift_in")
    radius, ball = to_device(as_gamma(gamma)), jax.tree.map(to_device, ball)
    return Dataset(points, codes, masses, regression, radius, ball, num_groups, _mesh_axis(points))


def _mesh_axis(points: PyTree) -> Any:
    for leaf in jax.tree.leaves(points):
        sharding = leaf.sharding if is_concrete(leaf) else jax.typeof(leaf).sharding
        if not isinstance(sharding, NamedSharding) or sharding.mesh.size <= 1:
            continue
        if len(sharding.spec) and sharding.spec[0] is not None:
            return sharding.spec[0]
        # A traced array shows its mesh, but not which Auto axes it is split over.
        if not is_concrete(leaf) and len(sharding.mesh.auto_axes) == 1:
            return sharding.mesh.auto_axes[0]
    return None


def without_ignored_rows(dataset: Dataset, rows_interact: bool) -> Dataset:
    """Prepares for a loss that is computed on all rows, although a row of weight 0 may hold NaN.

    Such a row is overwritten by a row with weight. That copy would still change batch statistics,
    so if `rows_interact` the row is dropped instead. Dropping needs concrete weights, and a ball
    that has no entry for each row.
    """
    weights, points, groups = dataset.weights, dataset.points, dataset.groups
    regression = dataset.regression
    if weights is None or not dataset.ignores_weightless:
        return dataset
    live = np.flatnonzero(jax.device_get(weights)) if is_concrete(weights) else None
    if live is not None and len(live) == dataset.size:
        return dataset
    if live is not None and rows_interact and (groups is not None or not dataset.ball._per_row):
        rows = jax.device_put(live.astype(np.int32))
        points, groups, weights = _take((points, groups, weights), rows)
        if regression is not None:
            regression = regression._replace(features=_take(regression.features, rows))
    else:
        points = without_massless(points, safe_log(weights))
    return dataclasses.replace(
        dataset, points=points, groups=groups, weights=weights, regression=regression
    )


@jax.jit
def _take(arrays: PyTree, rows: Array) -> PyTree:
    return with_auto_axes(take, arrays, rows)


def _weights(weights: ArrayLike, size: int, name: str) -> Array:
    array = as_array(weights, name)
    require_shape(array, (size,), name, "one entry for each row")
    if not is_concrete(array):
        return _scaled(array)
    with jax.ensure_compile_time_eval():  # This keeps them concrete inside the caller's `jit`.
        if on_host(array):
            return to_device(np.exp(log_of_weights(array, name, np.float64)))
        return _scaled(array)


@jax.jit
def _scaled(weights: Array) -> Array:
    weights = weights.astype(float)
    top = lax.stop_gradient(weights.max())
    return nan_unless((weights >= 0).all() & jnp.isfinite(top), weights / top)


def _groups(
    groups: ArrayLike | None, num_groups: int | None, size: int, name: str
) -> tuple[Array | None, int | None]:
    """Each row's group as an index, and the number of groups that those indices allow."""
    if groups is None:
        if num_groups is not None:
            raise ValueError(f"num_groups was given without {name}")
        return None, None
    if is_concrete(groups) and num_groups is None:
        return _numbered(groups, size, name)
    num_groups = as_count(num_groups, "num_groups")
    try:
        groups = as_array(groups, name)
    except ValueError:  # They are names.
        groups, found = _numbered(groups, size, name)
        if found > num_groups:
            raise ValueError(f"{name} has {found} names, but num_groups is {num_groups}") from None
    require_shape(groups, (size,), name, "one entry for each row")
    if is_concrete(groups):
        groups = np.asarray(jax.device_get(groups))
        # Only a huge `num_groups` is replaced by the true count. A small one is kept, so that
        # subsets of the data that lack some groups share one compilation.
        if num_groups > max(size, _FEW_GROUPS) and 0 <= groups.min() <= groups.max() < num_groups:
            return _numbered(groups, size, name)
    return jax.device_put(as_indices(groups, name, num_groups)), as_group_count(num_groups)


def _numbered(groups: ArrayLike, size: int, name: str) -> tuple[Array, int]:
    """Numbers the distinct ids or names from 0."""
    groups = jax.device_get(groups) if isinstance(groups, jax.Array) else groups
    codes, labels = encode(as_labels(groups, name, size))
    if labels[-1] is None:
        row = np.argmax(codes == len(labels) - 1)
        raise ValueError(
            f"{name} must not be missing, but is at row {row}: give those rows a group"
        )
    if any(isinstance(label, float) for label in labels):
        raise ValueError(f"{name} must hold integers or names; got fractions")
    return jax.device_put(codes.astype(np.int32)), len(labels)
