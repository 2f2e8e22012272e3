"""Measures that are built from data or from other measures: types, mixtures and products."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._core.logspace import log_normalize_finely, safe_log
from wcgibbs._core.pytree import PyTree
from wcgibbs._core.segments import sum_by_slot
from wcgibbs._inputs.arrays import ArrayLike, PyTreeLike, is_concrete, log_of_weights, require_shape
from wcgibbs._measures.matching import first_occurrence, rows_equal
from wcgibbs._measures.measure import Measure, as_measure, common_log_weights
from wcgibbs._measures.narrowing import warn_of_merged_points
from wcgibbs._measures.points import (
    as_points,
    common_dtype,
    entries_per_row,
    exact_columns,
    num_rows,
    require_entries,
    to_device,
)

# The arrays of points that `type_of` told apart by digits that float32 then dropped, keyed by id.
# Their weights are right, so the warning waits until they are compared with other points.
_LOST_DIGITS: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def type_of(dataset: Annotated[PyTreeLike, "n ..."]) -> Measure:
    r"""The empirical measure of a dataset, with equal rows as one atom.

    $$p(z) = \frac{|\{ i : z_i = z \}|}{n}$$

    Args:
        dataset: An array of rows, or a pytree of such arrays.

    Returns:
        A probability measure on all `n` rows, with each value's mass on its first occurrence.

    Examples:
        >>> import wcgibbs as wg
        >>> print(wg.type_of([7, 3, 7, 7]).weights.round(2))
        [0.75 0.25 0.   0.  ]
    """
    lost_digits: list[str] = []
    points = as_points(dataset, "dataset", lost_digits.append)
    if lost_digits:
        _LOST_DIGITS.update({id(leaf): leaf for leaf in jax.tree.leaves(points)})
    return Measure(points, _log_frequencies(exact_columns(dataset)))


@jax.jit
def _log_frequencies(points: PyTree) -> Array:
    size = num_rows(points)
    counts = jnp.bincount(first_occurrence(jax.tree.leaves(points)), length=size)
    return safe_log(counts.astype(float) / size)


class Union(NamedTuple):
    """Several supports, concatenated, with equal points matched to one row."""

    points: PyTree
    slots: list[Array]  # For each support, the row of `points` that stands for each of its atoms.


def check_comparable(supports: Sequence[PyTree]) -> None:
    """Raises unless the points of all the supports have the same tree structure and shapes."""
    kinds = [jax.tree.map(lambda leaf: leaf.shape[1:], points) for points in supports]
    structures: list[object] = [jax.tree.structure(points) for points in supports]
    if any(s != structures[0] for s in structures) or any(
        jax.tree.leaves(kind) != jax.tree.leaves(kinds[0]) for kind in kinds
    ):
        raise ValueError(f"the measures' points must be of one kind; got rows shaped {kinds}")
    held = [{id(leaf) for leaf in jax.tree.leaves(points)} for points in supports]
    if any(leaf in _LOST_DIGITS for leaf in set.union(*held) - set.intersection(*held)):
        warn_of_merged_points("the points given to type_of")


def _comparison_columns(supports: Sequence[PyTree]) -> list[list[Array]]:
    """Casts the supports to common dtypes, as columns that are equal only if the points are."""
    tables: list[list[Array]] = [[] for _ in supports]
    for leaves in zip(*map(jax.tree.leaves, supports), strict=True):
        mixed = len({leaf.dtype for leaf in leaves}) > 1
        for table, leaf in zip(tables, leaves, strict=True):
            common = leaf.astype(common_dtype(*leaves)) if mixed else leaf
            table.append(common)
            if mixed:  # Promotion can round a large integer, or wrap an unsigned one.
                integer = jnp.issubdtype(leaf.dtype, jnp.integer)
                lost = leaf - common.astype(leaf.dtype) if integer else jnp.zeros_like(leaf)
                table += [lost.astype(jnp.int32), leaf < jnp.zeros_like(leaf)]
    return tables


@jax.jit
def _equal_in_value(supports: Sequence[PyTree]) -> Array:
    first, *others = _comparison_columns(supports)
    return jnp.stack([rows_equal(first, other) for other in others]).all()


def same_support(*supports: PyTree) -> Array | bool:
    """Whether the supports are equal, row for row. It is a Python `bool` if known while tracing."""
    check_comparable(supports)
    if len({num_rows(points) for points in supports}) > 1:
        return False
    columns = zip(*map(jax.tree.leaves, supports), strict=True)
    if all(leaf is leaves[0] for leaves in columns for leaf in leaves):
        return True
    equal = _equal_in_value(supports)
    return bool(jax.device_get(equal)) if is_concrete(equal) else equal


def union(supports: Sequence[PyTree]) -> Union:
    """Matches the atoms by position if the supports are equal, and otherwise by value."""
    same = same_support(*supports)
    known = isinstance(same, bool)
    return _union(supports, None if known else same, same if known else None)


@jax.jit(static_argnums=2)
def _union(supports: Sequence[PyTree], same: Array | None, known: bool | None) -> Union:
    """Either `known` (static) or `same` (traced) says whether the supports are equal."""
    sizes = [num_rows(points) for points in supports]

    def by_position() -> Array:
        return jnp.tile(jnp.arange(sizes[0], dtype=jnp.int32), len(sizes))

    def by_value() -> Array:
        return first_occurrence(
            [jnp.concatenate(c) for c in zip(*_comparison_columns(supports), strict=True)]
        )

    if same is None:
        slots = by_position() if known else by_value()
    else:
        slots = lax.cond(same, by_position, by_value)
    points = jax.tree.map(_concatenate, *supports)
    return Union(points, jnp.split(slots, list(itertools.accumulate(sizes[:-1]))))


def _concatenate(*leaves: Array) -> Array:
    mixed = len({leaf.dtype for leaf in leaves}) > 1
    return jnp.concatenate([x.astype(common_dtype(*leaves)) if mixed else x for x in leaves])


def placed_on(support: Union, measures: Sequence[Measure]) -> tuple[Measure, ...]:
    """Moves each measure onto the union of their supports."""
    size = num_rows(support.points)
    return tuple(
        Measure(support.points, sum_by_slot(measure.log_weights, slots, size))
        for measure, slots in zip(measures, support.slots, strict=True)
    )


def _as_measures(measures: Sequence[Measure]) -> list[Measure]:
    if isinstance(measures, Measure) or not len(measures):
        raise ValueError("measures must be a sequence of at least one Measure")
    return [as_measure(measure, f"measures[{i}]") for i, measure in enumerate(measures)]


def align(*measures: Measure) -> tuple[Measure, ...]:
    """The same measures on one support: all their points, end to end.

    A point's mass goes to its first occurrence, and later copies are left with none. Measures
    whose points are already equal, row for row, keep their atoms apart.

    Args:
        *measures: One or more, on points of the same kind.

    Returns:
        One measure for each, in order, all with the same `points`.

    Examples:
        >>> import wcgibbs as wg
        >>> p, q = wg.align(wg.Measure.empirical([1, 2]), wg.Measure.empirical([2, 3]))
        >>> print(p.points, p.weights, q.weights)
        [1 2 2 3] [0.5 0.5 0.  0. ] [0.  0.5 0.  0.5]
    """
    checked = _as_measures(measures)
    require_entries(
        len(checked) * sum(measure.size for measure in checked),
        f"the weights of {len(checked):,} measures on all their points",
        "align fewer measures at a time",
    )
    return placed_on(union([measure.points for measure in checked]), checked)


def mixture(
    measures: Sequence[Measure], weights: Annotated[ArrayLike, "measures"] | None = None
) -> Measure:
    r"""The weighted average of measures $p_j$.

    $$\frac{\sum_j w_j p_j}{\sum_j w_j}$$

    Args:
        measures: One or more, on points of the same kind.
        weights: One for each measure; equal by default.

    Returns:
        A measure on the support that `align` gives.

    Examples:
        >>> import wcgibbs as wg
        >>> both = wg.mixture([wg.Measure.empirical([1, 2]), wg.Measure.empirical([2, 3])])
        >>> print(both.points, both.weights.round(2))
        [1 2 2 3] [0.25 0.5  0.   0.25]
    """
    checked = _as_measures(measures)
    log_weights = common_log_weights(*checked)
    shares = [1] * len(checked) if weights is None else weights
    log_shares = log_of_weights(shares, "weights", log_weights[0].dtype)
    require_shape(log_shares, (len(checked),), "weights", "one entry for each measure")
    support = union([measure.points for measure in checked])
    return Measure(support.points, _mix(log_weights, to_device(log_shares), support.slots))


@jax.jit
def _mix(log_weights: list[Array], log_shares: Array, slots: list[Array]) -> Array:
    pairs = zip(log_weights, log_normalize_finely(log_shares), strict=True)
    scaled = jnp.concatenate([own + log_share for own, log_share in pairs])
    return sum_by_slot(scaled, jnp.concatenate(slots), len(scaled))


def product(p: Measure, q: Measure) -> Measure:
    """The product measure, which gives the pair $(x_i, y_j)$ the mass $p_i q_j$.

    Args:
        p: A measure on points $x_i$.
        q: A measure on points $y_j$, of any kind.

    Returns:
        A measure whose points are the pairs, as a tuple, with those of `q` varying fastest.

    Examples:
        >>> import wcgibbs as wg
        >>> print(*wg.product(wg.Measure.empirical([1, 2]), wg.Measure.empirical([2, 3])).points)
        [1 1 2 2] [2 3 2 3]
    """
    p, q = as_measure(p, "p"), as_measure(q, "q")
    require_entries(
        p.size * q.size * (entries_per_row((p.points, q.points)) + 1),
        f"the {p.size:,} by {q.size:,} pairs",
        "pair draws from p.sample and q.sample, or nest p.expect and q.expect",
    )
    return with_auto_axes(_product, p, q)


@jax.jit
def _product(p: Measure, q: Measure) -> Measure:
    left = jax.tree.map(lambda leaf: jnp.repeat(leaf, q.size, axis=0), p.points)
    right = jax.tree.map(lambda x: jnp.tile(x, (p.size,) + (1,) * (x.ndim - 1)), q.points)
    log_p, log_q = common_log_weights(p, q)
    return Measure((left, right), (log_p[:, None] + log_q[None, :]).ravel())
