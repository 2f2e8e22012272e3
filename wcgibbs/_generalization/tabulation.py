"""Runs a learning algorithm on datasets, and tabulates the joint laws of (model, sample).

The table has a *slice* for each of a dataset's `n` rows, or one for their average. A slice is the
joint law of that row's `k` symbols and the `m` models. `datasets.py` defines the other terms.
"""

import math
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.logspace import finite_or_zero, log_add, log_normalize, log_sum_exp, safe_log
from wcgibbs._core.pytree import PyTree
from wcgibbs._core.segments import segment_log_sum_exp
from wcgibbs._generalization.datasets import (
    MAX_TERMS,
    Block,
    Datasets,
    count_terms,
    datasets_of,
    listed,
    require_affordable,
)
from wcgibbs._generalization.information import Posteriors, information
from wcgibbs._generalization.learner import Learner, Runner
from wcgibbs._inputs.arrays import float_dtype, require_within
from wcgibbs._measures.points import num_rows

MAX_CELLS = 5 * 10**8  # Of a joint's table; it is held about three times over.
_MAX_BLOCK = 2**27
_SYMBOLS_PER_BATCH = 64


class Tabulated(NamedTuple):
    models: PyTree
    log_weights: Array
    information: Array
    fixed_models: Array  # Whether the algorithm always returned the same points.
    normalized: Array  # Whether it always returned a probability measure.


@jax.jit(static_argnums=(0, 3, 4, 6, 7))
def from_sources(
    algorithm: Learner,
    data: PyTree,
    log_source: Array,
    n: int,
    symmetric: bool,
    key: Array | None,
    num_datasets: int | None,
    exact_row: bool,
) -> Tabulated:
    runner = Runner(algorithm, data, jnp.broadcast_to(jnp.argmax(log_source, -1), (n,)), key)
    log_source = log_source.astype(float_dtype(log_source, runner.first.log_weights))
    datasets = datasets_of(log_source, n, symmetric, key, num_datasets)
    _require_room(runner, datasets, symmetric)
    slices = 1 if symmetric else n
    if key is not None and exact_row and _can_sum_a_row(runner, max(datasets.size, slices)):
        table = _summing_a_row(runner, log_source, slices, key, datasets.size)
    else:
        table = _counting_rows(runner, datasets, symmetric)
    return _with_information(runner, datasets, *table)


@jax.jit(static_argnums=0)
def from_list(algorithm: Learner, data: PyTree, rows: Array, log_weights: Array) -> Tabulated:
    runner = Runner(algorithm, data, rows[0])
    log_weights = log_weights.astype(float_dtype(log_weights, runner.first.log_weights))
    datasets = listed(rows, log_weights, num_rows(data))
    _require_room(runner, datasets, False)
    return _with_information(runner, datasets, *_counting_rows(runner, datasets, False))


def _require_room(runner: Runner, datasets: Datasets, symmetric: bool) -> None:
    slices = 1 if runner.by_counts(symmetric) else runner.n
    models, points = runner.first.size, runner.num_symbols
    require_within(
        slices * models * points,
        MAX_CELLS,
        f"cells ({slices:,} x {models:,} models x {points:,} points)",
        "use fewer models, or pool the points into cells",
    )
    require_affordable(datasets.size, runner.table_work(symmetric), runner.n * datasets.sampled)


def _counting_rows(runner: Runner, datasets: Datasets, symmetric: bool) -> tuple[Array, Array]:
    """The `(slices, k, m)` table, and the fault flags of `Runner`.

    Each dataset adds its posterior, times its own weight, to the symbol in each of its rows.
    """
    n, num_symbols, work = runner.n, runner.num_symbols, runner.table_work(symmetric)

    def table(block: Block) -> tuple[Array, Array]:
        log_posteriors, flags = runner(block)
        joint = block.log_weights[:, None] + log_posteriors
        if runner.by_counts(symmetric):
            log_shares = safe_log(block.counts.astype(joint.dtype) / n)
            return log_sum_exp(log_shares[:, :, None] + joint[:, None, :], 0)[None], flags
        # In logs throughout: a cell that underflowed would make the lautum information infinite.
        slices = jax.vmap(lambda at: segment_log_sum_exp(joint, at, num_symbols), 1)(block.rows)
        return log_sum_exp(slices, 0)[None] - math.log(n) if symmetric else slices, flags

    # A block should do at least as much work as it takes to add its table to the running one.
    least_width = min(num_symbols, _MAX_BLOCK // work)
    return datasets.reduce(table, work, _add_logs, -jnp.inf, least_width)


def _add_logs(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(log_add, a, b)


def _can_sum_a_row(runner: Runner, size: int) -> bool:
    """Whether `_summing_a_row` is within the limit on work. It warns if not."""
    batches = -(-runner.num_symbols // _SYMBOLS_PER_BATCH)
    terms = count_terms(size, runner.num_symbols * runner.work, batches * runner.n)
    if terms > MAX_TERMS:
        warnings.warn(
            f"summing a row exactly needs {terms:,} terms, past the limit of {MAX_TERMS:,}, so "
            "every row is sampled and the bounds are biased upward: lower num_datasets, or pass "
            "exact_row=False",
            stacklevel=1,
        )
    return terms <= MAX_TERMS


def _summing_a_row(
    runner: Runner, log_source: Array, slices: int, key: Array, num_datasets: int
) -> tuple[Array, Array]:
    """Estimates `_counting_rows` by summing over one row exactly and sampling the others.

    Every symbol is put in that row of the same sampled datasets. The noise of the other rows is
    then common to all symbols, so it does not look like dependence.
    """
    n, num_symbols, size = runner.n, runner.num_symbols, -(-num_datasets // slices)
    batch = min(num_symbols, _SYMBOLS_PER_BATCH)
    work = batch * runner.work
    log_laws = jnp.broadcast_to(log_normalize(log_source), (slices, num_symbols))

    def law(block: Block) -> tuple[Array, Array]:
        log_posteriors, flags = runner(block)
        return log_sum_exp(block.log_weights[:, None] + log_posteriors, 0), flags

    def one_slice(index: Array) -> tuple[Array, Array]:
        drawn = datasets_of(log_source, n, False, jax.random.fold_in(key, index), size)

        @jax.checkpoint
        def given(symbol: Array) -> tuple[Array, Array]:
            def visit(positions: Array) -> Block:
                # A single slice is the average over rows, so each dataset replaces another row.
                row = positions[:, None] % n if slices == 1 else index
                block, chosen = drawn.visit(positions), jnp.arange(n, dtype=jnp.int32)[None] == row
                rows = jnp.where(chosen, symbol.astype(block.rows.dtype), block.rows)
                return block._replace(rows=rows)

            return drawn._replace(visit=visit).reduce(law, work, _add_logs, -jnp.inf)

        # Padding to whole batches traces the algorithm only once. A symbol with no mass is
        # replaced, since the algorithm need not be defined on it.
        padded = jnp.arange(num_symbols + -num_symbols % batch) % num_symbols
        log_law = log_laws[index]
        symbols = jnp.where(log_law[padded] == -jnp.inf, jnp.argmax(log_law), padded)
        laws, flags = lax.map(given, symbols, batch_size=batch)
        return log_law[:, None] + log_normalize(laws[:num_symbols]), flags.max(0)

    table, flags = lax.map(one_slice, jnp.arange(slices, dtype=jnp.int32))
    return _with_one_model_law(table) if slices > 1 else table, flags.max(0)


def _with_one_model_law(table: Array) -> Array:
    """Gives the slices one law of the model, and keeps their average as it is.

    The laws differ because each slice had its own datasets. A slice with more than the average mass
    on a model gives the excess to a pool, and the slices with less are filled from that pool.
    """
    log_laws = log_sum_exp(table, 1)[:, None, :]
    log_mean = log_sum_exp(log_laws, 0)[None] - math.log(len(table))
    excess = log_laws - finite_or_zero(log_mean)
    above, below = jnp.maximum(excess, 0), jnp.minimum(excess, 0)
    # An ulp of every slice is pooled too, so that rounding cannot leave the pool empty.
    log_given = jnp.log(-jnp.expm1(-above) + jnp.finfo(table.dtype).eps)
    pool = log_normalize(log_sum_exp(table + log_given, 0).T).T
    return log_add(table - above, log_mean + safe_log(-jnp.expm1(below)) + pool[None])


def _with_information(runner: Runner, datasets: Datasets, table: Array, flags: Array) -> Tabulated:
    """Normalises the table, and adds the mutual information between the model and the dataset."""
    table = table.swapaxes(1, 2)
    table = log_normalize(table.reshape(len(table), -1)).reshape(table.shape)

    def posteriors_alone(block: Block) -> Posteriors:
        log_posteriors = runner(block)[0]
        return Posteriors(
            jnp.exp(log_posteriors), log_posteriors, jnp.zeros_like(log_posteriors[:, 0])
        )

    found = information(datasets, posteriors_alone, runner.work + runner.num_symbols)
    mutual = jnp.where(found.undersampled, jnp.nan, found.means[1])
    return Tabulated(runner.first.points, table, mutual, flags[0] == -jnp.inf, flags[1] == -jnp.inf)
