"""The mutual and lautum information between a dataset and the model learnt from it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.divergence import kl_density
from wcgibbs._core.logspace import finite_or_zero, integrate, log_add, log_normalize, log_sum_exp
from wcgibbs._generalization.datasets import Block, Datasets
from wcgibbs._measures.tables import matmul


class Posteriors(NamedTuple):
    """For each dataset of a block: the posterior, its log, and a statistic to average."""

    posterior: Array
    log_posterior: Array
    statistic: Array


Algorithm = Callable[[Block], Posteriors]

# N datasets are too few if the plug-in I is this near its cap of log N, or this far, in nats, from
# the leave-one-out I.
_NEAR_CAP, _WIDE_BRACKET = 0.7, 0.5


class Information(NamedTuple):
    """The mean statistic, mutual information and lautum information, in that order."""

    means: Array
    stderrs: Array
    undersampled: Array
    log_law: Array  # The marginal law of the model.


def information(datasets: Datasets, algorithm: Algorithm, work: int) -> Information:
    """The mutual information I, the lautum information L, and the mean of the statistic.

    One pass over the datasets finds the law of the model, and a second the divergences from it.
    Sampled datasets take a third, for the standard errors.
    """
    return (_estimate if datasets.sampled else _exact)(datasets, algorithm, work)


def _weighted_sums(block: Block, columns: list[Array]) -> Array:
    """The block's mass, then the integral of each column."""
    return integrate(block.log_weights[None, :], jnp.stack([jnp.ones_like(columns[0]), *columns]))


def _per_mass(totals: Array, mass: Array) -> Array:
    """`totals / mass`. An infinite total is not divided, as that would make every gradient NaN."""
    infinite = jnp.isinf(totals)
    return jnp.where(infinite, totals, jnp.where(infinite, 0, totals) / mass)


def _exact(datasets: Datasets, algorithm: Algorithm, work: int) -> Information:
    """`information` where the datasets are all that can occur, so that the sums are exact."""

    def marginal(block: Block) -> tuple[Array, Array]:
        posterior, _, statistic = algorithm(block)
        return matmul(jnp.exp(block.log_weights), posterior), _weighted_sums(block, [statistic])

    law, (mass, statistic) = datasets.reduce(marginal, work)
    # A model whose mass underflows is not impossible, and adds nothing to either divergence.
    negligible = (law < float(jnp.finfo(law.dtype).tiny) ** 0.75)[None, :]
    law = jnp.where(negligible, 1, law[None, :] / mass)
    log_law = jnp.log(law)

    def divergences(block: Block) -> Array:
        posterior, log_posterior, _ = algorithm(block)
        log_posterior = jnp.where(negligible, 0, log_posterior)
        forward = kl_density(log_posterior, log_law, posterior).sum(1)
        # The two directions add up to sum (p - q) log(p / q), which costs far less than a KL.
        ruled_out = log_posterior == -jnp.inf
        log_ratio = jnp.where(ruled_out, 0, log_posterior - log_law)
        both = jnp.where(ruled_out, jnp.inf, (posterior - law) * log_ratio).sum(1)
        return _weighted_sums(block, [forward, jnp.maximum(both - forward, 0)])

    means = _per_mass(datasets.reduce(divergences, work).at[0].set(statistic), mass)
    return Information(
        means,
        jnp.zeros_like(means),
        jnp.asarray(False),
        jnp.where(negligible, -jnp.inf, log_law)[0],
    )


def _estimate(datasets: Datasets, algorithm: Algorithm, work: int) -> Information:
    """Estimates from N sampled datasets, with corrections for the bias of that.

    The plug-in I is biased low and the leave-one-out I high, by the same leading term, so their
    midpoint is used. The plug-in I + L is a sample covariance, unbiased once scaled by N / (N - 1).
    """
    size = datasets.size

    def shares(block: Block) -> tuple[Array, Array]:
        """For each model, the largest mass that one dataset gives it, and the sum of the rest."""
        joint = block.log_weights[:, None] + algorithm(block).log_posterior
        first = jnp.arange(len(joint))[:, None] == jnp.argmax(joint, 0)[None, :]
        return jnp.where(first, joint, 0).sum(0), log_sum_exp(jnp.where(first, -jnp.inf, joint), 0)

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        ahead = a[0] >= b[0]
        runner_up = jnp.where(ahead, b[0], a[0])
        return jnp.where(ahead, a[0], b[0]), log_add(log_add(a[1], b[1]), runner_up)

    top, rest = datasets.reduce(shares, work, merge, -jnp.inf)
    log_sum = log_add(top, rest)[None, :]
    log_law = log_normalize(log_sum)

    def terms(block: Block) -> tuple[Array, list[Array]]:
        _, log_posterior, statistic = algorithm(block)
        own = jnp.exp(block.log_weights[:, None] + log_posterior - finite_or_zero(log_sum))
        dominant = own > 0.6  # Subtracting so large a share from the sum would lose its digits.
        others = jnp.where(
            dominant, rest[None, :], log_sum + jnp.log1p(-jnp.where(dominant, 0, own))
        )
        pairs = [
            (log_posterior, log_law),
            (log_posterior, log_normalize(others)),
            (log_law, log_posterior),
        ]
        return log_posterior, [statistic, *(kl_density(*pair).sum(1) for pair in pairs)]

    def sums(block: Block) -> tuple[Array, Array]:
        log_posterior, columns = terms(block)
        log_ratio = finite_or_zero(lax.stop_gradient(log_law - log_posterior))
        return _weighted_sums(block, columns), matmul(jnp.exp(block.log_weights), log_ratio)

    totals, mean_log_ratio = datasets.reduce(sums, work)
    statistic, plug_in, left_out, lautum = _per_mass(totals[1:], totals[0])
    # A model that one dataset alone can yield has no leave-one-out estimate.
    mutual = jnp.where(left_out == jnp.inf, plug_in, (plug_in + left_out) / 2)
    both = (plug_in + lautum) * (size / (size - 1))

    def squares(block: Block) -> Array:
        log_posterior, columns = terms(block)
        # A dataset also changes the law of the model. To first order that moves L, but not I.
        through_law = matmul(jnp.exp(log_posterior) - jnp.exp(log_law), mean_log_ratio)
        influences = [
            columns[0] - statistic,
            (columns[1] + columns[2]) / 2 - mutual,
            columns[3] - lautum + through_law,
        ]
        return _weighted_sums(block, [x * x for x in influences])[1:]

    stderrs = jnp.sqrt(lax.stop_gradient(datasets.reduce(squares, work)) / (size - 1))
    means = jnp.stack([statistic, mutual, jnp.maximum(both - mutual, 0)])
    return Information(means, stderrs, is_undersampled(plug_in, left_out, size), log_law[0])


def is_undersampled(plug_in: Array, left_out: Array, size: int) -> Array:
    """Whether `size` datasets are too few, judging by their two estimates of I."""
    return (plug_in > _NEAR_CAP * math.log(size)) | (left_out - plug_in > _WIDE_BRACKET)
