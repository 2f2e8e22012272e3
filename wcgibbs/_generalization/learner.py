"""Runs a user's learning algorithm on blocks of datasets, with a key if it takes one."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from wcgibbs._core.logspace import finite_or_zero, log_normalize, log_sum_exp
from wcgibbs._core.pytree import Function, PyTree, take
from wcgibbs._generalization.datasets import Block
from wcgibbs._measures.measure import Measure, as_measure
from wcgibbs._measures.points import entries_per_row, num_rows

MASS_TOLERANCE = 1e-4
_SCALE_SAMPLE = 1024


class Learner(NamedTuple):
    """A user's algorithm, and the position or the name of its key, if it takes one."""

    function: Function
    key_at: int | str | None

    @classmethod
    def of(cls, algorithm: Callable[..., Measure]) -> "Learner":
        """An algorithm takes a key if it cannot be called without a second argument."""
        function = Function(algorithm, "algorithm")
        try:
            parameters = inspect.signature(algorithm).parameters.values()
        except ValueError:  # A built-in may have no signature.
            return cls(function, None)
        starred = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
        required = [x for x in parameters if x.default is x.empty and x.kind not in starred]
        if len(required) < 2:
            return cls(function, None)
        if len(required) > 2:
            names = [x.name for x in required]
            raise ValueError(f"algorithm must take a dataset, and at most a key; it takes {names}")
        if required[1].kind is inspect.Parameter.KEYWORD_ONLY:
            return cls(function, required[1].name)
        return cls(function, 0 if required[0].name == "key" else 1)

    def learn(self, dataset: PyTree, key: Array | None) -> Measure:
        if self.key_at is None:
            return self.function(dataset)
        if key is None:
            raise ValueError(
                "algorithm takes a key, so its joint can only be sampled: pass key and "
                "num_datasets to Joint.from_algorithm"
            )
        if isinstance(self.key_at, str):
            return self.function(dataset, **{self.key_at: key})
        return self.function(dataset, key) if self.key_at else self.function(key, dataset)


class Runner:
    """Runs the algorithm on blocks of datasets.

    `possible` is a dataset with mass. It replaces any that has none, since the algorithm need not
    be defined on those.
    """

    def __init__(
        self, algorithm: Learner, data: PyTree, possible: Array, key: Array | None = None
    ) -> None:
        self._algorithm, self._data, self._possible = algorithm, data, possible
        self.first = as_measure(
            algorithm.learn(take(data, possible), key), "the algorithm's result"
        )
        self.n, self.num_symbols = len(possible), num_rows(data)
        self.work = self.first.size + self.n * entries_per_row(data)  # The cost of one run.
        self._tolerances = [_rounding(leaf) for leaf in jax.tree.leaves(self.first.points)]

    def __call__(self, block: Block) -> tuple[Array, Array]:
        """The log-posteriors, and two fault flags: the models changed, or a mass is not 1.

        A flag is 0 if set and -inf if not, so that flags can be summed like log-weights.
        """
        spare = self._possible[None, :].astype(block.rows.dtype)
        rows = jnp.where((block.log_weights == -jnp.inf)[:, None], spare, block.rows)
        posteriors = jax.vmap(self._algorithm.learn)(take(self._data, rows), block.keys)
        points = map(jax.tree.leaves, (posteriors.points, self.first.points))
        moved = jnp.stack([_differ(*x) for x in zip(*points, self._tolerances, strict=True)]).any()
        off = ~(abs(log_sum_exp(posteriors.log_weights)) <= MASS_TOLERANCE).all()
        dtype = block.log_weights.dtype
        flags = jnp.where(jnp.stack([moved, off]), 0, -jnp.inf).astype(dtype)
        return log_normalize(posteriors.log_weights.astype(dtype)), flags

    def by_counts(self, symmetric: bool) -> bool:
        """Whether the table is built from each dataset's counts, which is cheaper than its rows."""
        return symmetric and self.num_symbols <= self.n

    def table_work(self, symmetric: bool) -> int:
        """The cost of one run and of adding it to the table."""
        columns = self.num_symbols if self.by_counts(symmetric) else self.n
        return self.work + self.num_symbols + self.first.size * columns


def _rounding(models: Array) -> Array | None:
    """How far each entry may differ between runs, as one grid may be compiled in two ways."""
    if not jnp.issubdtype(models.dtype, jnp.floating):
        return None
    sizes = abs(finite_or_zero(jax.lax.stop_gradient(models)))
    # An entry near 0 has the error of its neighbours. A median ignores one that is far away.
    sample = sizes.ravel()[:: max(1, sizes.size // _SCALE_SAMPLE)]
    nonzero = jnp.where(sample > 0, sample, jnp.nan)
    typical = finite_or_zero(jnp.nanquantile(nonzero, 0.5, method="lower"))
    return 16 * jnp.finfo(models.dtype).eps * jnp.maximum(sizes, typical)


def _differ(each: Array, first: Array, tolerance: Array | None) -> Array:
    if tolerance is None:
        return (each != first[None]).any()
    return (abs(each - first[None]) > tolerance[None]).any()
