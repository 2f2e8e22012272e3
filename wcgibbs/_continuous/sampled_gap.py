"""The Gibbs algorithm's gap and informations for a `Density` prior, by sequential Monte Carlo.

Each of some sampled datasets gets its own posterior. The other datasets are new data for that
posterior, so scoring every posterior on every dataset gives the gap, with no population risk. The
pairs (j, k) and (k, j) together cancel the noise that a dataset adds to the risk of all models.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._continuous.tails import survey
from wcgibbs._core.logspace import log_normalize, log_sum_exp
from wcgibbs._core.pytree import PyTree, assemble, take
from wcgibbs._core.status import Status, failure, first_status, nan_unless
from wcgibbs._generalization.information import is_undersampled
from wcgibbs._gibbs.flat import flatten, tangent_only
from wcgibbs._gibbs.gap import GibbsGap, gibbs_gap
from wcgibbs._gibbs.moves import Target
from wcgibbs._gibbs.smc import GibbsSample, sample_posterior
from wcgibbs._inputs.arrays import ArrayLike, as_count, as_scalar, require_within
from wcgibbs._inputs.extras import import_extra
from wcgibbs._measures.density import Density, as_pytree_function
from wcgibbs._measures.dispatch import implements
from wcgibbs._measures.gaussian import Gaussian, as_gaussian
from wcgibbs._measures.measure import Measure, as_probability
from wcgibbs._measures.points import entries_per_row, num_rows, require_entries

_MAX_LOSSES = 10**11
_LOSSES_PER_RUN = 300  # About how often one run of the sampler evaluates each particle's risk.
_SCORED = 256  # Particles of each posterior. With more, the datasets' noise would still dominate.
_SURVEYED = 32  # Samples of the prior, whose directions are searched for each dataset.


@implements(gibbs_gap, Density)
def density_gibbs_gap(
    prior: Density,
    source: Any,
    loss: Any,
    n: int,
    lam: ArrayLike,
    *,
    key: Any = None,
    num_datasets: Any = None,
) -> GibbsGap:
    if key is None or num_datasets is None:
        raise ValueError(
            "the gap of a Density is sampled: pass key=jax.random.key(0) and num_datasets=100"
        )
    import_extra("blackjax", "smc")
    if isinstance(source, Gaussian):
        width, status = as_gaussian(source, "source").mean.size, source.status
    else:
        source, valid = as_probability(source, "source")
        width = entries_per_row(source.points)
        status = first_status(
            (jnp.isnan(source.log_weights).any(), Status.NONFINITE), (~valid, Status.INFEASIBLE)
        )
    n, lam = as_count(n, "n"), as_scalar(lam, "lam", above=0)
    count, size = as_count(num_datasets, "num_datasets", 4), num_rows(prior.samples)
    remedy = "use fewer datasets, fewer samples of the prior, or a smaller n"
    losses = count * n * (_LOSSES_PER_RUN * size + count * min(size, _SCORED))
    require_within(losses, _MAX_LOSSES, "evaluations of the loss", remedy)
    entries = count * (n * width + size * entries_per_row(prior.samples) + count) + size * n
    require_entries(entries, f"{count:,} datasets and their posteriors", remedy)
    return _gap(prior, source, as_pytree_function(loss, "loss"), lam, status, key, n, count)


@jax.jit(static_argnums=(6, 7))
def _gap(
    prior: Density,
    source: Measure | Gaussian,
    loss: Any,
    lam: Array,
    source_status: Array,
    key: Array,
    n: int,
    count: int,
) -> GibbsGap:
    data_key, run_key = jax.random.split(key)
    datasets, scores = _draw(data_key, source, count, n)

    def risk(model: PyTree, dataset: PyTree) -> Array:
        losses = jax.vmap(lambda point: jnp.asarray(loss(model, point)))(dataset)
        if losses.shape != (n,):
            raise ValueError(
                f"loss must return a scalar for one model and point; got shape {losses.shape[1:]}"
            )
        return losses.mean()

    def sample(job: tuple[Array, PyTree]) -> tuple[GibbsSample, Array]:
        own_key, on_dataset = job[0], functools.partial(risk, dataset=job[1])
        run = sample_posterior(prior.log_prob, on_dataset, own_key, prior.samples, lam)
        return run, _has_no_posterior(prior, on_dataset)

    runs, improper = lax.map(sample, (jax.random.split(run_key, count), datasets))
    dtype = runs.log_partition.dtype
    lam, log_shares = lam.astype(dtype), log_normalize(scores.astype(dtype))
    shares = jnp.exp(log_shares)

    @jax.checkpoint
    def compare(job: tuple[Array, Measure]) -> tuple[Array, Array]:
        """One posterior's excess risk on each dataset, and its KL from the mixture of them all."""
        own, posterior = job
        scored = take(posterior, slice(None, None, -(-posterior.size // _SCORED)))
        weights = jnp.exp(log_normalize(scored.log_weights))
        on_dataset = jax.checkpoint(lambda x: jax.vmap(risk, (0, None))(scored.points, x))
        risks = lax.map(on_dataset, datasets).astype(dtype)
        excess = risks - risks[own][None, :]
        log_ratios = -excess / lam - (runs.log_partition - runs.log_partition[own])[:, None]
        others = log_normalize(jnp.where(jnp.arange(count) == own, -jnp.inf, log_shares))
        kls = [-log_sum_exp(x[:, None] + log_ratios, 0) for x in (log_shares, others)]
        return (excess * weights[None, :]).sum(1), (jnp.stack(kls) * weights[None, :]).sum(1)

    excess, kls = lax.map(compare, (jnp.arange(count), runs.measure))
    # Each dataset's mean over its pairs with the others. The diagonal of `excess` is 0.
    gaps = ((excess + excess.T) / 2 * shares[None, :]).sum(1) / (1 - shares)
    # As for a finite prior, the plug-in I is too low and the leave-one-out I as much too high.
    plug_in, left_out = (kls * shares[:, None]).sum(0)
    gap, mutual = (gaps * shares).sum(), jnp.maximum((plug_in + left_out) / 2, 0)

    # A dataset enters the gap in both places of a pair, so it has twice its mean's influence.
    influences = jnp.stack([2 * gaps, kls.mean(1), 2 * gaps / lam - kls.mean(1)])
    # The noise of the log-partitions cancels in the gap, but biases I by up to its variance.
    bias = (runs.log_partition_stderr**2).mean() * jnp.array([0, 1, 1], dtype)
    stderrs = lax.stop_gradient(jnp.hypot(influences.std(1, ddof=1) / math.sqrt(count), bias))
    undersampled = is_undersampled(plug_in, left_out, count)
    status = first_status(
        failure(source_status),
        (lam <= 0, Status.INFEASIBLE),
        (improper.any(), Status.NOT_INTEGRABLE),
        (~jnp.isfinite(gap), Status.NONFINITE),
        failure(runs.status.max()),
    )
    sound = (source_status == Status.CONVERGED) & jnp.isfinite(gap) & ~improper.any()
    values = gap, mutual, jnp.maximum(gap / lam - mutual, 0), *stderrs
    known = 2 * (sound, sound & ~undersampled, sound & ~undersampled)
    return GibbsGap(*[*map(nan_unless, known, values), undersampled, lam, jnp.int32(n), status])


def _has_no_posterior(prior: Density, risk: Callable[[PyTree], Array]) -> Array:
    """Whether the risk falls so much faster than the prior that no lam gives a finite integral."""
    flat = flatten(take(prior.samples, slice(_SURVEYED)))
    log_prob, risk = flat.scalar(prior.log_prob, "log_prob"), flat.scalar(risk, "loss")
    target = Target(flat.frozen(log_prob), flat.frozen(risk), jnp.ones((), flat.start.dtype))
    return survey(target, target.evaluate(flat.start)).unbounded


def _draw(key: Array, source: Measure | Gaussian, count: int, n: int) -> tuple[PyTree, Array]:
    """The datasets, and for each a zero whose derivative is that of its log-probability."""
    if isinstance(source, Gaussian):  # Its draws carry their own derivative.
        points, log_probs = source.sample(key, count * n), jnp.zeros(count * n)
    else:
        labelled = source.points, log_normalize(source.log_weights)
        drawn = assemble(Measure, points=labelled, log_weights=source.log_weights)
        points, log_probs = drawn.sample(key, count * n)
    datasets = jax.tree.map(lambda x: x.reshape(count, n, *x.shape[1:]), points)
    return datasets, tangent_only(log_probs.reshape(count, n).sum(1))
