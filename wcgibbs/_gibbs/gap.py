"""The Gibbs algorithm's expected generalization gap, and its mutual and lautum informations."""

from __future__ import annotations

from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.lanes import in_any_lane
from wcgibbs._core.logspace import log_normalize, softmax_and_log
from wcgibbs._core.pytree import pytree_dataclass
from wcgibbs._core.status import Checked, Status, first_status, nan_unless
from wcgibbs._generalization.datasets import (
    Block,
    check_size,
    count_types,
    datasets_of,
    require_affordable,
)
from wcgibbs._generalization.information import Information, Posteriors, information
from wcgibbs._gibbs import halves
from wcgibbs._gibbs.posterior import rule_is_too_coarse
from wcgibbs._inputs.arrays import ArrayLike, Key, as_count, as_scalar
from wcgibbs._measures.density import Density
from wcgibbs._measures.dispatch import dispatched
from wcgibbs._measures.gaussian import Gaussian
from wcgibbs._measures.measure import Measure, as_measure, as_probability
from wcgibbs._measures.tables import PairLoss, centre, loss_table, masked, matmul

_PRODUCTS_PER_TERM = 32  # A matrix product is this much cheaper than a term with an `exp`.
_NEGLIGIBLE = -1e4  # A model whose log-odds are always below this affects no float result.
_IDENTITY_TOLERANCE = 1e-3
_IDENTITY_STDERRS = 6
_NOISE_ULPS = 32


@pytree_dataclass
class GibbsGap(Checked):
    r"""The result of `gibbs_gap`. In theory $\text{gap} = \lambda (I + L)$.

    Attributes:
        gap: The population risk minus the training risk, averaged over datasets and models.
        mutual_information: $I(W; S)$, between the model and the dataset.
        lautum_information: $L(W; S)$, the KL in the other direction.
        gap_stderr: The standard error of `gap`; 0 when it is exact.
        mutual_information_stderr: Likewise for $I$.
        lautum_information_stderr: Likewise for $L$.
        undersampled: Whether too few datasets were sampled to tell $I$ from $L$. The estimate of
            $I$ is then not to be trusted, though `gap` and the sum $I + L$ still are. If the prior
            is a `Density`, $I$ and $L$ are then NaN, and the status refers to `gap` alone.
        lam: The temperature.
        n: The size of a dataset.
        status: A `Status`. `INACCURATE` means that the run is `undersampled`, that the identity
            above is off by more than 0.1% and six standard errors, or that the prior is a
            quadrature rule with too few nodes for the posteriors. If the prior is a `Density`, it
            means that the particles did not mix.
    """

    gap: Array
    mutual_information: Array
    lautum_information: Array
    gap_stderr: Array
    mutual_information_stderr: Array
    lautum_information_stderr: Array
    undersampled: Array
    lam: Array
    n: Array
    status: Array = Status.CONVERGED  # type: ignore[assignment]

    def _advice(self) -> dict[Status, str]:
        return {
            Status.INFEASIBLE: "give the prior some mass and the source mass 1, and use a "
            "positive lam",
            Status.INACCURATE: "if undersampled, raise num_datasets or lam; if the prior is a "
            "quadrature rule, give it more nodes; if it is a Density, give it more samples; if "
            "gap is not lam * (I + L), use float64",
            Status.MAX_STEPS: "the particles stopped moving: use more of them, or a larger lam",
        }


@dispatched
def gibbs_gap(
    prior: Measure | Gaussian | Density,
    source: Measure | Gaussian,
    loss: Annotated[PairLoss, "m k"],
    n: int,
    lam: Annotated[ArrayLike, ""],
    *,
    key: Key | None = None,
    num_datasets: int | None = None,
) -> GibbsGap:
    r"""The generalization gap of the Gibbs algorithm, and its mutual and lautum informations.

    A dataset $S$ holds $n$ independent draws from the source, and the model $W$ is drawn from
    its `gibbs_posterior`. With $R$ the risk on the source and $R_S$ the mean loss on $S$,

    $$\text{gap} = \mathbb{E}[R(W) - R_S(W)], \qquad
    I = \mathrm{KL}(P_{W,S} \,\|\, P_W P_S), \qquad L = \mathrm{KL}(P_W P_S \,\|\, P_{W,S}).$$

    Each is exact, by a sum over the $\binom{n + k - 1}{k - 1}$ types of a source with $k$ atoms,
    up to 20,000,000 types. With `key` and `num_datasets` it samples datasets instead, and corrects
    the informations' bias. Either way it is differentiable in every array, and refuses more than
    1e11 terms in all.

    A `Gaussian` prior has a closed form, if the source is a `Gaussian` and the loss a `Quadratic`
    of the model and the point, joined in that order. A `Density` takes any loss function and either
    kind of source: it needs `key` and `num_datasets`, and samples each posterior as `gibbs_smc`
    does. See [Continuous measures](../continuous.md#the-gibbs-algorithms-gap).

    Args:
        prior: A measure of any finite mass on `m` models, a `Gaussian` or a `Density`.
        source: The probability measure of one sample, on `k` points, or a `Gaussian`.
        loss: A function `(model, point)`, or the table of its values.
        n: The size of a dataset, a static integer.
        lam: The positive temperature, which divides the mean loss.
        key: A random key, to sample datasets.
        num_datasets: How many to sample.

    Returns:
        The three quantities, their standard errors and a status.

    Examples:
        >>> import wcgibbs as wg
        >>> coin = wg.Measure.empirical([0.0, 1.0])
        >>> found = wg.gibbs_gap(coin, coin, lambda w, z: abs(w - z), 5, 0.5).check()
        >>> both = found.mutual_information + found.lautum_information
        >>> print(f"{found.gap:.4f} {found.lam * both:.4f}")
        0.0865 0.0865
    """
    prior, (source, valid) = as_measure(prior, "prior"), as_probability(source, "source")
    n, lam = as_count(n, "n"), as_scalar(lam, "lam", above=0)
    num_datasets = check_size(source.size, n, True, key, num_datasets)
    require_affordable(
        num_datasets or count_types(source.size, n),
        prior.size + source.size + prior.size * source.size // _PRODUCTS_PER_TERM,
        n if num_datasets else 0,
    )
    table = loss_table(prior, source, loss)
    return _gibbs_gap(prior, source.log_weights, table, lam, valid, key, n, num_datasets)


@jax.jit(static_argnums=(6, 7))
def _gibbs_gap(
    prior: Measure,
    log_source: Array,
    table: Array,
    lam: Array,
    valid: Array,
    key: Array | None,
    n: int,
    num_datasets: int | None,
) -> GibbsGap:
    """Sums over datasets, by `halves` where that is faster and accurate, and checks the result."""
    log_prior, log_source, lam = (
        x.astype(table.dtype) for x in (prior.log_weights, log_source, lam)
    )
    feasible = valid & (lam > 0) & (log_prior > -jnp.inf).any()
    defined = ~(jnp.isnan(log_prior).any() | jnp.isnan(log_source).any() | jnp.isnan(lam))
    source = jnp.exp(log_normalize(log_source))
    log_prior, table = _centred(log_normalize(log_prior), log_source, table, lam)
    population = matmul(table, source)
    # A model's *optimism* is its population risk minus its training risk. Its mean is 0 under any
    # law of models that ignores the dataset. Subtracting one such law, the posterior in the limit
    # of infinite data, leaves terms that are never negative and so cannot cancel.
    log_limit = log_normalize(log_prior - population * (1 / lam))
    limit, by_symbol = jnp.exp(lax.stop_gradient(log_limit)), table.T

    def algorithm(block: Block) -> Posteriors:
        # With the counts alone, an extreme loss at a point that was not drawn adds no error.
        risks = matmul(block.counts.astype(table.dtype) / n, by_symbol)
        posterior, log_posterior = softmax_and_log(log_prior[None, :] - risks * (1 / lam))
        optimism = population[None, :] - risks
        return Posteriors(
            posterior, log_posterior, ((posterior - limit[None, :]) * optimism).sum(1)
        )

    datasets = datasets_of(log_source, n, True, key, num_datasets)
    work = sum(table.shape) + (n if datasets.sampled else 0)
    if datasets.sampled or not halves.is_faster(len(source), n, len(table)):
        found = information(datasets, algorithm, work)
    else:
        optimism = population[:, None] - table
        quick, accurate = halves.information_by_halves(
            log_limit, log_normalize(log_source), optimism, lam, n
        )
        found = lax.cond(
            in_any_lane(~accurate), lambda: information(datasets, algorithm, work), lambda: quick
        )
    sound = feasible & jnp.isfinite(table).all()
    unresolved = rule_is_too_coarse(prior.points, jnp.stack([log_limit, found.log_law]))
    status = first_status(
        (defined & ~feasible, Status.INFEASIBLE),
        (~sound | ~jnp.isfinite(found.means).all(), Status.NONFINITE),
        (found.undersampled | unresolved | ~_identity_holds(found, lam), Status.INACCURATE),
    )
    estimates = [*nan_unless(sound, found.means), *nan_unless(sound, found.stderrs)]
    return GibbsGap(*[*estimates, found.undersampled, lam, jnp.int32(n), status])


def _centred(log_prior: Array, log_source: Array, table: Array, lam: Array) -> tuple[Array, Array]:
    """A prior and a table with the same posteriors and gap, but with no offset in the table."""
    fixed, source = lax.stop_gradient((table, jnp.exp(log_source)))
    live = log_source != -jnp.inf

    def likeliest(losses: Array) -> Array:
        risks = matmul(jnp.minimum(losses, jnp.finfo(losses.dtype).max), source)
        return jnp.argmax(log_prior - jnp.where(log_prior == -jnp.inf, 0, risks / lam))

    # Large offsets of points can spoil the first choice of a model. Subtracting its losses removes
    # those offsets, so the second choice is accurate.
    pivot = likeliest(fixed - fixed[likeliest(fixed)][None, :])
    best_case = jnp.where(live[None, :], fixed - fixed[pivot][None, :], jnp.inf).min(1)
    out = (log_prior == -jnp.inf) | (log_prior - log_prior[pivot] - best_case / lam < _NEGLIGIBLE)
    offsets, rest = centre(table, pivot, live)
    log_prior = jnp.where(out, -jnp.inf, log_prior - jnp.where(out, 0, offsets) * (1 / lam))
    return log_normalize(log_prior), masked(rest, log_prior, log_source)


def _identity_holds(found: Information, lam: Array) -> Array:
    """Whether `gap / lam` is `I + L`, to within sampling error and rounding."""
    (gap, mutual, lautum), (gap_error, mutual_error, lautum_error) = found.means, found.stderrs
    allowed = (
        _IDENTITY_TOLERANCE * (mutual + lautum)
        + _IDENTITY_STDERRS * (gap_error / lam + mutual_error + lautum_error)
        + (_NOISE_ULPS * jnp.finfo(lam.dtype).eps) ** 2
    )
    return abs(gap / lam - (mutual + lautum)) <= allowed
