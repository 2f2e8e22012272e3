"""The joint laws of the learnt model and each training sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wcgibbs._core.divergence import total_variation
from wcgibbs._core.logspace import log_normalize, log_sum_exp
from wcgibbs._core.pytree import PyTree, assemble, pytree_dataclass, static
from wcgibbs._core.status import nan_unless
from wcgibbs._generalization import tabulation
from wcgibbs._generalization.datasets import check_size
from wcgibbs._generalization.learner import MASS_TOLERANCE, Learner
from wcgibbs._inputs.arrays import (
    ArrayLike,
    Key,
    PyTreeLike,
    as_count,
    as_indices,
    as_scalar,
    is_concrete,
)
from wcgibbs._measures.algebra import same_support
from wcgibbs._measures.measure import (
    Measure,
    as_log_weights,
    as_probability,
    common_log_weights,
    is_known_false,
    live_points,
)
from wcgibbs._measures.points import as_points, num_rows
from wcgibbs._measures.tables import PairLoss, centre, loss_table, matmul

_MAX_DISAGREEMENT = 1e-3

# It is compiled because an eager operation would transfer its constants from the host.
_nan_unless = jax.jit(nan_unless)


@pytree_dataclass
class Joint:
    r"""The law of the model $W$ and each training sample $Z_i$: all that the bounds need.

    A *sample* is one row of the training set, and `log_weights` has one *slice*, a table of models
    by values, for each. If a slice is not a probability, or the slices differ on the law of $W$ by
    more than 1e-3 in total variation, it raises `ValueError`. Under `jit`, `vmap` or `grad` the
    table becomes NaN instead. Each argument is kept as an attribute.

    Args:
        models: The `m` models, a pytree with a leading axis.
        data: The `k` values that a sample can take, likewise.
        log_weights: $\log P(W, Z_i)$, with a slice for each sample.
        num_samples: The size of a dataset. Give it when one slice stands for that many equal ones.
        information: $I(W; S)$ for the whole dataset $S$; None or NaN where it is not known.
        independent: Whether the samples are independent, as the bound on `information` needs.
        sampled: Whether the table, and so its gap and bounds, is estimated from sampled datasets.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> memorise = wg.Joint([0, 1], [0, 1], np.log([[[0.4, 0.1], [0.1, 0.4]]]))
        >>> memorise.log_weights.shape, memorise.num_samples
        ((1, 2, 2), 1)
    """

    models: PyTree
    data: PyTree
    log_weights: Annotated[Array, "n m k"]
    information: Annotated[Array, ""] | None
    num_samples: int = static()
    independent: bool = static()
    sampled: bool = static(False)

    def __init__(
        self,
        models: Annotated[PyTreeLike, "m ..."],
        data: Annotated[PyTreeLike, "k ..."],
        log_weights: Annotated[ArrayLike, "n m k"],
        *,
        num_samples: int | None = None,
        information: Annotated[ArrayLike, ""] | None = None,
        independent: bool = False,
        sampled: bool = False,
    ) -> None:
        models, data = as_points(models, "models"), as_points(data, "data")
        table = as_log_weights(log_weights)
        if table.shape[1:] != (num_rows(models), num_rows(data)) or not len(table):
            raise ValueError(
                f"log_weights must have shape (n, {num_rows(models)}, {num_rows(data)}), for "
                f"samples, models and data; got shape {table.shape}"
            )
        num_samples = as_count(len(table) if num_samples is None else num_samples, "num_samples")
        if len(table) not in (1, num_samples):
            raise ValueError(
                f"num_samples is {num_samples}, but log_weights has {len(table)} slices"
            )
        if information is not None:
            information = jnp.asarray(as_scalar(information, "information", at_least=0))
        log_masses, disagreement, normalized, agreeing = _diagnose(table)
        if is_known_false(normalized):
            masses = np.exp(np.asarray(log_masses))
            raise ValueError(
                f"each slice of log_weights must be a probability; got masses {masses}"
            )
        if is_known_false(agreeing):
            raise ValueError(
                "the slices of log_weights must agree on the law of W; "
                f"they differ by {np.asarray(disagreement):.3g} in total variation"
            )
        vars(self).update(
            models=models,
            data=data,
            log_weights=_nan_unless(normalized & agreeing, table),
            information=information,
            num_samples=num_samples,
            independent=bool(independent),
            sampled=bool(sampled),
        )

    @classmethod
    def from_algorithm(
        cls,
        algorithm: Callable[..., Measure],
        source: Measure | Sequence[Measure],
        n: int,
        *,
        symmetric: bool = False,
        key: Key | None = None,
        num_datasets: int | None = None,
        exact_row: bool = True,
    ) -> Joint:
        r"""The joint of an algorithm that learns from `n` independent samples.

        $$P(W = w, Z_i = z) = \sum_{S : Z_i = z} P(S) \, P(w \mid S)$$

        It sums over all $k^n$ datasets, or over their types if `symmetric`, and refuses past
        20,000,000 of either. It also refuses a table of more than 5e8 cells, and more than 1e11
        terms in all.

        With `key` and `num_datasets` it sums over $Z_i$ exactly and samples the other rows, so the
        algorithm runs $k$ times for each dataset. Unless it is `symmetric`, the datasets are
        divided among the `n` rows. `information` is then a corrected estimate, or NaN if it is too
        near its cap of `log(num_datasets)`.

        Args:
            algorithm: Maps a dataset, points with a leading axis `n`, to a probability `Measure` on
                one fixed set of models. It is traced and vmapped. If it requires a second argument,
                as in `algorithm(dataset, key)`, each sampled dataset comes with a random key.
                `information` then counts the key as part of the dataset, which can only raise it.
            source: One probability measure for i.i.d. samples, or `n` on the same points.
            n: The size of a dataset.
            symmetric: A promise that the law of the model ignores the order of the samples.
            key: A random key, to sample datasets.
            num_datasets: How many to sample.
            exact_row: If False, every row is sampled and the algorithm runs once for each dataset.
                Noise then looks like dependence, so the bounds are biased upward unless the
                datasets far outnumber the table's entries. If summing a row would take more than
                1e11 terms, it falls back on this, with a warning.

        Returns:
            A joint with `n` slices, or one if `symmetric`.

        Examples:
            >>> import wcgibbs as wg
            >>> coin = wg.Measure.empirical([0.0, 1.0])
            >>> def algorithm(tosses):
            ...     return wg.gibbs_posterior(coin, abs(coin.points - tosses.mean()), 0.5)
            >>> joint = wg.Joint.from_algorithm(algorithm, coin, 5, symmetric=True)
            >>> print(f"{joint.gap(lambda w, z: abs(w - z)):.4f}")
            0.0865
        """
        n = as_count(n, "n")
        data, log_source, valid = _sources(source, n)
        if symmetric and log_source.ndim > 1:
            raise ValueError("symmetric=True needs i.i.d. samples: pass one Measure as source")
        num_datasets = check_size(num_rows(data), n, symmetric, key, num_datasets)
        found = tabulation.from_sources(
            Learner.of(algorithm),
            data,
            log_source,
            n,
            bool(symmetric),
            key,
            num_datasets,
            bool(exact_row),
        )
        return _from_tabulated(found, data, valid, n, independent=True, sampled=key is not None)

    @classmethod
    def from_datasets(
        cls,
        algorithm: Callable[..., Measure],
        data: Annotated[PyTreeLike, "k ..."],
        datasets: Measure,
    ) -> Joint:
        r"""The joint of an algorithm under any law of datasets, with dependent samples too.

        $$P(W = w, Z_i = z) = \sum_{S : Z_i = z} P(S) \, P(w \mid S)$$

        Args:
            algorithm: As for `from_algorithm`, with no key.
            data: The `k` values that a sample can take.
            datasets: A probability measure whose points are `(n,)` integer rows of indices into
                `data`.

        Returns:
            A joint with `n` slices.

        Examples:
            >>> import wcgibbs as wg
            >>> coin = wg.Measure.empirical([0.0, 1.0])
            >>> def algorithm(tosses):
            ...     return wg.gibbs_posterior(coin, abs(coin.points - tosses.mean()), 0.5)
            >>> twins = wg.Measure.empirical([[0, 0], [1, 1]])
            >>> joint = wg.Joint.from_datasets(algorithm, coin.points, twins)
            >>> print(f"{joint.gap(lambda w, z: abs(w - z)):.4f}")
            0.3808
        """
        data = as_points(data.points if isinstance(data, Measure) else data, "data")
        datasets, valid = as_probability(datasets, "datasets")
        rows = live_points(datasets)
        if not isinstance(rows, jax.Array) or rows.ndim != 2 or not rows.shape[1]:
            shapes = jax.tree.map(jnp.shape, rows)
            raise ValueError(f"the points of datasets must be one (count, n) array; got {shapes}")
        size = num_rows(data)
        if is_concrete(rows):
            rows = jax.device_put(as_indices(jax.device_get(rows), "datasets", size))
        else:
            rows = as_indices(rows, "datasets", size)
        valid = valid & _within(rows, size)
        found = tabulation.from_list(Learner.of(algorithm), data, rows, datasets.log_weights)
        return _from_tabulated(found, data, valid, rows.shape[1], independent=False, sampled=False)

    def average(self) -> Joint:
        r"""The average joint, $\bar P = \frac{1}{n} \sum_i P(W, Z_i)$.

        Returns:
            A joint of one slice, with the same gap.

        Examples:
            >>> import numpy as np
            >>> import wcgibbs as wg
            >>> table = np.log([[[0.4, 0.1], [0.1, 0.4]], [[0.25, 0.25], [0.25, 0.25]]])
            >>> average = wg.Joint([0, 1], [0, 1], table).average()
            >>> print(f"{np.exp(average.log_weights[0, 0, 0]):.3f}")
            0.325
        """
        return assemble(Joint, **{**vars(self), "log_weights": average_table(self.log_weights)})

    def gap(self, loss: Annotated[PairLoss, "m k"]) -> Annotated[Array, ""]:
        r"""The expected generalization gap, from the average joint $\bar P$ and its marginals.

        $$\mathbb{E}_{P_W \bar P_Z}[\ell] - \mathbb{E}_{\bar P}[\ell]$$

        Args:
            loss: A function `(model, point)`, or the table of its values.

        Returns:
            The population risk less the training risk, averaged over datasets and models.

        Examples:
            >>> import numpy as np
            >>> import wcgibbs as wg
            >>> memorise = wg.Joint([0, 1], [0, 1], np.log([[[0.4, 0.1], [0.1, 0.4]]]))
            >>> print(f"{memorise.gap(lambda w, z: w != z):.2f}")
            0.30
        """
        return _gap(self.log_weights, table_of(self, loss))


def as_joint(joint: Joint, name: str = "joint") -> Joint:
    if not isinstance(joint, Joint):
        raise ValueError(f"{name} must be a Joint; got {type(joint).__name__}")
    if joint.log_weights.ndim != 3:
        raise ValueError(f"{name} is a stack of joints: map over it with jax.vmap")
    return joint


@jax.jit
def average_table(log_weights: Array) -> Array:
    slices = log_weights.shape[-3]
    if slices == 1:
        return log_weights
    return log_sum_exp(log_weights, -3)[..., None, :, :] - math.log(slices)


@jax.jit(static_argnums=1)
def joint_and_product(log_weights: Array, individual: bool) -> tuple[Array, Array]:
    """`log P(W, Z_i)` and `log P(W) P(Z_i)`: for each slice, or for the average one."""
    joint = log_weights if individual else average_table(log_weights)
    log_data = log_sum_exp(joint, 1)
    log_mass = log_sum_exp(log_data)[:, None]
    log_models = log_normalize(log_sum_exp(log_sum_exp(joint, 2), 0))
    product = log_models[None, :, None] + (log_data - log_mass)[:, None, :]
    return joint - log_mass[:, :, None], product


def marginals(joint: Joint) -> tuple[Measure, Measure]:
    """The laws of the model and of the average sample."""
    log_models, log_data = _log_marginals(as_joint(joint).log_weights)
    return Measure(joint.models, log_models), Measure(joint.data, log_data)


def table_of(joint: Joint, loss: PairLoss) -> Array:
    return loss_table(*marginals(joint), loss)


@jax.jit
def _log_marginals(log_weights: Array) -> tuple[Array, Array]:
    average = average_table(log_weights)[0]
    return log_normalize(log_sum_exp(average, 1)), log_normalize(log_sum_exp(average, 0))


@jax.jit
def _gap(log_weights: Array, table: Array) -> Array:
    joint, product = (jnp.exp(x[0]) for x in joint_and_product(log_weights, False))
    joint, product = joint.astype(table.dtype), product.astype(table.dtype)
    models, data = product.sum(1), product.sum(0)
    # The offset of a model or of a point cancels exactly, so it should not cost digits.
    _, rest = centre(table, jnp.argmax(models), data > 0)
    # `centre` subtracted the likeliest model's row, which spreads any extreme entry of that row to
    # its whole column. Subtracting each column's mean removes it again.
    rest -= jax.lax.stop_gradient(matmul(models, rest))[None, :]
    return ((product - joint) * rest).sum()


@jax.jit
def _diagnose(table: Array) -> tuple[Array, Array, Array, Array]:
    """The slices' log-masses, how far they disagree on `W`, and whether each is tolerable."""
    log_models = log_sum_exp(jax.lax.stop_gradient(table), 2)
    log_masses = log_sum_exp(log_models)
    disagreement = total_variation(log_models, log_models[:1]).max()
    normalized = (abs(log_masses) <= MASS_TOLERANCE).all()
    return log_masses, disagreement, normalized, disagreement <= _MAX_DISAGREEMENT


@jax.jit(static_argnums=1)
def _within(rows: Array, size: int) -> Array:
    return ((rows >= 0) & (rows < size)).all()


def _sources(source: Measure | Sequence[Measure], n: int) -> tuple[PyTree, Array, Array]:
    """The shared points, the `(k,)` or `(n, k)` log-weights, and whether they are valid."""
    if not isinstance(source, Sequence):
        source, valid = as_probability(source, "source")
        return source.points, source.log_weights, valid
    if len(source) != n:
        raise ValueError(f"source must be one Measure or n = {n} of them; got {len(source)}")
    valid = jnp.stack(
        [as_probability(one, f"source[{i}]")[1] for i, one in enumerate(source)]
    ).all()
    same = same_support(*(one.points for one in source))
    if is_known_false(same):
        raise ValueError("the measures in source must share their points: see wcgibbs.align")
    log_sources = jnp.stack(common_log_weights(*source))
    return source[0].points, log_sources, valid if same is True else valid & same


def _from_tabulated(
    found: tabulation.Tabulated,
    data: PyTree,
    valid: Array,
    n: int,
    independent: bool,
    sampled: bool,
) -> Joint:
    if is_known_false(found.fixed_models):
        raise ValueError("algorithm must return the same points for every dataset")
    if is_known_false(found.normalized):
        raise ValueError("algorithm must return a probability measure for every dataset")
    valid &= found.fixed_models & found.normalized
    return Joint(
        found.models,
        data,
        _nan_unless(valid, found.log_weights),
        num_samples=n,
        information=_nan_unless(valid, found.information),
        independent=independent,
        sampled=sampled,
    )
