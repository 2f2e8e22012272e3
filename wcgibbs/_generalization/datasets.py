"""Sums over a law of datasets: over all of them, over their types, over random draws or a list.

A dataset holds `n` *samples*. A *symbol* is one of the `k` values that a sample can take, and is
stored as its index. A dataset's *type* is its count of each symbol, without their order. Datasets
are built one block at a time, in the backward pass too, so memory does not grow with their number.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.reductions import reduce_in_blocks
from wcgibbs._core.divergence import kl_density
from wcgibbs._core.logspace import log_normalize
from wcgibbs._core.pytree import PyTree
from wcgibbs._core.sampling import distribution_function, draw
from wcgibbs._inputs.arrays import as_count, require_within

MAX_DATASETS = 20_000_000
_MAX_SAMPLED = 10**9  # Positions are int32.
_MAX_SAMPLES = 10**8  # A dataset is built whole, at about 36 bytes a sample.
MAX_TERMS = 10**11  # Several minutes on two cores.
_TERMS_PER_DRAW = 16
_SHORT_TABLE = 128  # A shorter table is searched in one kernel, which beats a bisection loop.


class Block(NamedTuple):
    """Datasets both as rows and as counts. The compiler drops whichever form is not read."""

    rows: Array  # (datasets, n): the index of each sample's symbol.
    counts: Array  # (datasets, k)
    log_weights: Array
    keys: Array | None = None  # One for each sampled dataset, independent of its rows.


class Datasets(NamedTuple):
    """`size` weighted datasets. `visit` builds those at the given positions."""

    size: int
    visit: Callable[[Array], Block]
    sampled: bool = False

    def reduce(
        self,
        summarize: Callable[[Block], PyTree],
        work: int,
        combine: Callable[[PyTree, PyTree], PyTree] | None = None,
        identity: float = 0.0,
        least_width: int = 1,
    ) -> PyTree:
        """Combines the summaries of all blocks. `work` is the cost of one dataset, in terms."""

        def of_block(positions: Array, counted: Array) -> PyTree:
            block = self.visit(positions)
            log_weights = jnp.where(counted, block.log_weights, -jnp.inf)
            return summarize(block._replace(log_weights=log_weights))

        return reduce_in_blocks(of_block, self.size, work, combine, identity, least_width)


def count_terms(size: int, terms: int, draws: int) -> int:
    """The cost of `size` datasets that each take `terms` to evaluate and `draws` to sample."""
    return size * (terms + _TERMS_PER_DRAW * draws)


def require_affordable(size: int, terms: int, draws: int) -> None:
    require_within(
        count_terms(size, terms, draws),
        MAX_TERMS,
        f"terms over {size:,} datasets",
        "sample fewer datasets with key and num_datasets, or use fewer models and points",
    )


def count_types(num_symbols: int, n: int) -> int:
    return math.comb(n + num_symbols - 1, n)


def check_size(
    num_symbols: int, n: int, symmetric: bool, key: Array | None, num_datasets: Any
) -> int | None:
    """Returns `num_datasets`, or None to enumerate. Refuses an enumeration that is too long."""
    if (key is None) != (num_datasets is None):
        raise ValueError("key and num_datasets go together: give both to sample, or neither")
    require_within(n, _MAX_SAMPLES, "samples in a dataset", "use a smaller n")
    if num_datasets is not None:
        num_datasets = as_count(num_datasets, "num_datasets", 2)
        require_within(num_datasets, _MAX_SAMPLED, "sampled datasets", "lower num_datasets")
        return num_datasets
    if symmetric:
        log_size = math.lgamma(n + num_symbols) - math.lgamma(n + 1) - math.lgamma(num_symbols)
    else:
        log_size = n * math.log(num_symbols)
    if log_size > math.log(MAX_DATASETS + 0.5):
        kind, hint = (
            ("types", "") if symmetric else ("datasets", ", or symmetric=True if it applies")
        )
        raise ValueError(
            f"n = {n} samples of {num_symbols} symbols make about 10^{log_size / math.log(10):.1f} "
            f"{kind}, past the limit of {MAX_DATASETS:,}: pass key and num_datasets to sample{hint}"
        )
    return None


def datasets_of(
    log_source: Array, n: int, symmetric: bool, key: Array | None, num_datasets: int | None
) -> Datasets:
    """`n` independent samples from one `(k,)` law, or from each of `(n, k)` laws."""
    log_source = log_normalize(log_source)
    if key is not None and num_datasets is not None:
        return _sampled(log_source, n, key, num_datasets)
    return _types(log_source, n) if symmetric else _ordered(log_source, n)


def listed(rows: Array, log_weights: Array, num_symbols: int) -> Datasets:
    return Datasets(
        len(rows), lambda i: Block(rows[i], _count(rows[i], num_symbols), log_weights[i])
    )


def _count(rows: Array, num_symbols: int) -> Array:
    return jax.vmap(lambda row: jnp.bincount(row, length=num_symbols))(rows)


def _log_likelihood(log_source: Array, rows: Array) -> Array:
    if log_source.ndim == 1:
        return log_source[rows].sum(1)
    return log_source[jnp.arange(rows.shape[1])[None, :], rows].sum(1)


def _ordered(log_source: Array, n: int) -> Datasets:
    num_symbols = log_source.shape[-1]
    places = num_symbols ** np.arange(n, dtype=np.int32)[None, ::-1]

    def visit(position: Array) -> Block:
        rows = position[:, None] // places % num_symbols
        return Block(rows, _count(rows, num_symbols), _log_likelihood(log_source, rows))

    return Datasets(num_symbols**n, visit)


def _sampled(log_source: Array, n: int, key: Array, size: int) -> Datasets:
    fixed = lax.stop_gradient(log_source)
    cumulative = jax.vmap(distribution_function)(jnp.atleast_2d(fixed))
    spare = jax.random.fold_in(key, _MAX_SAMPLED)  # No dataset has this position.

    def one_dataset(position: Array) -> Array:
        own = jax.random.fold_in(key, position)
        if log_source.ndim == 1:
            return draw(own, cumulative[0], (n,))
        return jax.vmap(lambda k, c: draw(k, c, ()))(jax.random.split(own, n), cumulative)

    def visit(position: Array) -> Block:
        rows = jax.vmap(one_dataset)(position)
        # The score-function trick: this log-ratio is 0, but carries the derivative in the source.
        ratio = _log_likelihood(log_source - fixed, rows)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(spare, position)
        return Block(rows, _count(rows, log_source.shape[-1]), ratio - math.log(size), keys)

    return Datasets(size, visit, sampled=True)


def log_multinomial(n: int, dtype: jnp.dtype) -> tuple[Callable[[Array, Array], Array], Array]:
    """A function of `(counts, log_source)` and a constant, whose sum is a type's log-probability.

    The function sums over symbols, so it can be applied to subsets of them. It computes `-n KL`
    plus the remainder of Stirling's formula, because at large n the plain factorials and powers
    would cancel every digit of float32.
    """
    from scipy.special import gammaln, xlogy

    count = np.arange(n + 1)
    remainder = jnp.asarray(xlogy(count, count) - count - gammaln(count + 1), dtype)
    with np.errstate(divide="ignore"):
        log_share = jnp.asarray(np.log(count / n), dtype)

    def log_terms(counts: Array, log_source: Array) -> Array:
        return (remainder[counts] - n * kl_density(log_share[counts], log_source[None, :])).sum(1)

    return log_terms, -remainder[n]


def _types(log_source: Array, n: int) -> Datasets:
    """Builds each type from its position, with the combinatorial number system.

    A type is coded as a sorted tuple: its samples, or its cumulative counts if those are fewer.
    """
    num_symbols = len(log_source)
    by_samples = n < num_symbols
    length, top = (n, num_symbols - 1) if by_samples else (num_symbols - 1, n)
    # preceding[j][v] counts the sorted tuples of j + 1 entries whose last is below v.
    preceding = [np.arange(top + 1)]
    for _ in range(length - 1):
        preceding.append(np.cumsum(preceding[-1]))

    log_terms, log_constant = log_multinomial(n, log_source.dtype)
    method = "compare_all" if top < _SHORT_TABLE else "scan"

    def visit(position: Array) -> Block:
        entries = [jnp.full_like(position, top)]
        for table in reversed(preceding[:length]):
            ranks = jnp.asarray(table, jnp.int32)
            entries.insert(0, jnp.searchsorted(ranks, position, side="right", method=method) - 1)
            position = position - ranks[entries[0]]
        ascending = jnp.stack(entries, 1)
        if by_samples:
            rows = ascending[:, :-1]
            counts = _count(rows, num_symbols)
        else:
            counts = jnp.diff(ascending, prepend=0)
            rows = (jnp.arange(n, dtype=jnp.int32)[None, :, None] >= ascending[:, None, :]).sum(-1)
        return Block(rows, counts, log_terms(counts, log_source) + log_constant)

    return Datasets(count_types(num_symbols, n), visit)
