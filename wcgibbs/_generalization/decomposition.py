"""A difference of risks as four KL divergences through the worst-case measure."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.atoms import Atoms
from wcgibbs._core.divergence import difference, kl
from wcgibbs._core.logspace import finite_or_zero, integrate, log_add, promote, snap
from wcgibbs._core.pytree import pytree_dataclass
from wcgibbs._core.status import Checked, Status, first_status, nan_unless
from wcgibbs._generalization.support import on_common_support
from wcgibbs._inputs.arrays import ArrayLike, as_scalar, float_dtype
from wcgibbs._inputs.parameters import as_gamma
from wcgibbs._measures.dispatch import dispatched
from wcgibbs._measures.gaussian import Gaussian
from wcgibbs._measures.measure import (
    Loss,
    Measure,
    as_measure,
    as_probability,
    evaluate,
    rounding_of,
)
from wcgibbs._measures.points import to_device, without_massless
from wcgibbs._measures.tables import PairLoss, loss_table
from wcgibbs._worst_case.arguments import may_be_heavy
from wcgibbs._worst_case.solutions import worst_case_of
from wcgibbs._worst_case.tilts import tilted_log_weights

_ADVICE = {
    Status.INFEASIBLE: "the ball is empty or a measure's mass is not 1: normalise the measures, "
    "and use a gamma of at least -log(the reference's mass)",
    Status.INACCURATE: "the four terms cancel, so trust gap and not total: use float64, a smaller "
    "beta or a larger gamma",
}
_TOLERANCE = 1e-2  # The allowed `total - gap`, as a share of the spread that `_difference` gives.


@pytree_dataclass
class GapDecomposition(Checked):
    r"""The result of `decompose_gap`, in its notation.

    Attributes:
        gap: $\mathbb{E}_{p_1}[\ell] - \mathbb{E}_{p_2}[\ell]$, computed directly. It holds whatever
            the reference is.
        total: The same from the four terms; NaN unless `status` is `CONVERGED` or `INACCURATE`.
        beta: The temperature of the worst-case measure.
        status: A `Status`. `SATURATED` means a beta of 0, and `REFERENCE` a beta of inf.
            `INACCURATE` means that `total` misses `gap` by over 1% of the losses' spread.
        p1_to_worst: $\mathrm{KL}(p_1 \,\|\, q)$.
        p2_to_worst: $\mathrm{KL}(p_2 \,\|\, q)$.
        p1_to_reference: $\mathrm{KL}(p_1 \,\|\, r)$.
        p2_to_reference: $\mathrm{KL}(p_2 \,\|\, r)$.
        rounding_error: The likely size of `total - gap`. It grows with beta, as the terms cancel.
    """

    gap: Array
    total: Array
    beta: Array
    status: Array
    p1_to_worst: Array
    p2_to_worst: Array
    p1_to_reference: Array
    p2_to_reference: Array
    rounding_error: Array

    def _advice(self) -> dict[Status, str]:
        return _ADVICE


@pytree_dataclass
class ExpectedGap(Checked):
    """The result of `expected_gap`.

    Attributes:
        gap: The source risk minus the training risk, averaged over the posterior.
        total: The same from each model's four terms; NaN if that of a model with mass is.
        status: The highest `Status` among the models with mass, except that `INACCURATE` refers
            only to the average.
        by_model: A `GapDecomposition` with an entry for each model; NaN for one with no mass.
    """

    gap: Array
    total: Array
    status: Array
    by_model: GapDecomposition

    def _advice(self) -> dict[Status, str]:
        return _ADVICE


@dispatched
def decompose_gap(
    p1: Measure | Gaussian,
    p2: Measure | Gaussian,
    loss: Annotated[Loss | tuple[ArrayLike, ...], "n"],
    *,
    gamma: Annotated[ArrayLike, ""] | None = None,
    beta: Annotated[ArrayLike, ""] | None = None,
    reference: Measure | Gaussian | None = None,
) -> GapDecomposition:
    r"""A difference of risks as divergences to the worst case $q$ around a reference $r$.

    $$\mathbb{E}_{p_1}[\ell] - \mathbb{E}_{p_2}[\ell] = \beta \big(
    \mathrm{KL}(p_2 \,\|\, q) - \mathrm{KL}(p_1 \,\|\, q)
    - \mathrm{KL}(p_2 \,\|\, r) + \mathrm{KL}(p_1 \,\|\, r) \big)$$

    This is Theorem 4.2 of Zou et al. The measures may all be `Gaussian`, if the loss is a
    `Quadratic`. The default reference is then the Gaussian with the even mixture's mean and
    covariance.

    Args:
        p1: A probability measure, such as the test data.
        p2: Another, such as the training data. Supports are matched by value.
        loss: A function of one point; an array, if the measures share their points; or a tuple
            with one array for each of `p1`, `p2` and, if it adds points, `reference`.
        gamma: The KL radius that defines $q$. Give exactly one of this and `beta`.
        beta: The temperature that defines $q$; any finite value but 0.
        reference: Any finite measure with mass wherever either has; by default their even mixture.

    Returns:
        The gap, its four terms and a status.

    Examples:
        >>> import wcgibbs as wg
        >>> test, train = wg.Measure.empirical([0.0, 1.0], [1, 3]), wg.Measure.empirical([0.0, 1.0])
        >>> parts = wg.decompose_gap(test, train, lambda z: z, beta=1.0, reference=train).check()
        >>> print(f"{parts.gap:.4f} {parts.total:.4f}")
        0.2500 0.2500
        >>> print(f"{parts.p1_to_reference:.4f} {parts.p2_to_reference:.4f}")
        0.1308 0.0000
    """
    (p1, valid1), (p2, valid2) = as_probability(p1, "p1"), as_probability(p2, "p2")
    measures, gamma, beta = _arguments(p1, p2, reference, gamma, beta)
    log_weights, losses = on_common_support(measures, loss, 1, evaluate)
    return _decompose(losses, log_weights, gamma, beta, valid1 & valid2, rounding_of(*measures))[0]


def expected_gap(
    posterior: Measure,
    source: Measure,
    train: Measure,
    loss: Annotated[PairLoss | tuple[ArrayLike, ...], "m k"],
    *,
    gamma: Annotated[ArrayLike, ""] | None = None,
    beta: Annotated[ArrayLike, ""] | None = None,
    reference: Measure | None = None,
) -> ExpectedGap:
    r"""The risk on `source` minus the risk on `train`, averaged over a posterior $Q$.

    $$\sum_w Q(w) \big( \mathbb{E}_{\text{source}}[\ell(w, Z)]
    - \mathbb{E}_{\text{train}}[\ell(w, Z)] \big)$$

    Each model is decomposed as by `decompose_gap(source, train, ...)`.

    Args:
        posterior: A probability measure on `m` models.
        source: The probability measure of new data.
        train: That of the training data. Supports are matched by value.
        loss: A function `(model, point)`; its table, if the measures share their points; or a tuple
            with one table for each.
        gamma: The KL radius, at which each model has its own beta. Give exactly one of this and
            `beta`.
        beta: One temperature for all models; any finite value but 0.
        reference: Any finite measure with mass wherever `source` or `train` has; by default their
            even mixture.

    Returns:
        The average gap, and each model's decomposition.

    Examples:
        >>> import wcgibbs as wg
        >>> coin, train = wg.Measure.empirical([0.0, 1.0]), wg.Measure.empirical([0.0, 1.0], [1, 3])
        >>> posterior = train  # It guesses each side as often as it saw it.
        >>> found = wg.expected_gap(posterior, coin, train, lambda w, z: abs(w - z), beta=1.0)
        >>> print(f"{found.check().gap:.3f}", found.by_model.gap.round(2))
        0.125 [-0.25  0.25]
    """
    posterior, valid = as_probability(posterior, "posterior")
    (source, valid1), (train, valid2) = (
        as_probability(source, "source"),
        as_probability(train, "train"),
    )
    measures, gamma, beta = _arguments(source, train, reference, gamma, beta)
    tabulate = functools.partial(loss_table, posterior)
    log_weights, table = on_common_support(measures, loss, 2, tabulate)
    valid = valid & valid1 & valid2
    return _average(
        posterior.log_weights, table, log_weights, gamma, beta, valid, rounding_of(*measures)
    )


def _arguments(
    p1: Measure, p2: Measure, reference: Any, gamma: Any, beta: Any
) -> tuple[list[Measure], Array | None, Array | None]:
    measures = [p1, p2] if reference is None else [p1, p2, as_measure(reference, "reference")]
    return measures, *as_gamma_or_beta(gamma, beta, lambda: may_be_heavy(measures[-1]))


def as_gamma_or_beta(
    gamma: Any, beta: Any, may_be_negative: Callable[[], bool] = lambda: False
) -> tuple[Array | None, Array | None]:
    if (gamma is None) == (beta is None):
        raise ValueError(f"give exactly one of gamma and beta; got gamma={gamma} and beta={beta}")
    if gamma is None:
        return None, to_device(as_scalar(beta, "beta"))
    return to_device(as_gamma(gamma, may_be_negative)), None


@jax.jit(static_argnums=5)
def _decompose(
    losses: Array,
    log_weights: list[Array],
    gamma: Array | None,
    beta: Array | None,
    normalized: Array,
    rounding: float,
) -> tuple[GapDecomposition, Array]:
    """The decomposition, and the spread of the losses by which its accuracy is judged."""
    dtype = float_dtype(losses, *log_weights)
    losses = losses.astype(dtype)
    p1, p2, *given = (promote(x, dtype) for x in log_weights)
    reference = given[0] if given else log_add(p1, p2) - math.log(2)
    atoms = Atoms(losses, reference, absolute=True, rounding=rounding)
    if beta is None:
        found = worst_case_of(atoms, gamma)
        worst, beta, status = found.measure.log_weights, found.beta, found.status
    else:
        beta = beta.astype(dtype)
        worst = tilted_log_weights(atoms, beta)
        status = first_status(
            ((reference == -jnp.inf).all(), Status.INFEASIBLE),
            (jnp.isnan(worst).any() | jnp.isinf(atoms.only_live(losses)).any(), Status.NONFINITE),
            (jnp.isinf(beta), Status.REFERENCE),
            (beta == 0, Status.SATURATED),
        )
    gap, spread = _difference(p1, p2, losses)
    gap = nan_unless(normalized, gap)
    outside = (reference == -jnp.inf) & (jnp.maximum(p1, p2) > -jnp.inf)
    status = first_status(
        (jnp.isnan(p1).any() | jnp.isnan(p2).any(), Status.NONFINITE),
        (~normalized, Status.INFEASIBLE),
        (~jnp.isfinite(gap), Status.NONFINITE),
        (outside.any(), Status.NOT_DOMINATED),
        (status != Status.CONVERGED, status),
    )
    terms = [kl(p, base, rounding) for base in (worst, reference) for p in (p1, p2)]
    total = total_of(terms, beta, gap, status)
    size = sum(map(abs, terms)) + integrate(p1, abs(worst)) + integrate(p2, abs(worst))
    parts = GapDecomposition(
        gap,
        total,
        beta,
        checked_status(status, total - gap, spread),
        p1_to_worst=terms[0],
        p2_to_worst=terms[1],
        p1_to_reference=terms[2],
        p2_to_reference=terms[3],
        rounding_error=lax.stop_gradient(jnp.finfo(dtype).eps * abs(beta) * size),
    )
    return parts, spread


def total_of(terms: list[Array], beta: Array, gap: Array, status: Array) -> Array:
    """The gap from the four terms, which are in the order of `GapDecomposition`'s fields."""
    # Where there is no total, its infinite factors must stay out of the product: even a zero
    # cotangent, from a lane that is not being differentiated, would come back as NaN.
    regular = status == Status.CONVERGED
    factor, *safe = (jnp.where(regular, x, 0) for x in (beta, *terms))
    return jnp.where(regular, factor * ((safe[1] - safe[3]) - (safe[0] - safe[2])), gap + jnp.nan)


def _difference(log_p1: Array, log_p2: Array, losses: Array) -> tuple[Array, Array]:
    """`E_p1[loss] - E_p2[loss]`, and the mean deviation of the losses that enter it.

    It stays accurate beside a large constant, and beside an extreme loss of equal mass in both.
    """
    change = difference(log_p1, log_p2)
    log_either = jnp.maximum(log_p1, log_p2)
    finite = jnp.where(log_either == -jnp.inf, 0, finite_or_zero(losses))
    moved = abs(lax.stop_gradient(change))
    shares = moved / jnp.where(moved.any(), moved.sum(), 1)
    offset = lax.stop_gradient((shares * finite).sum())
    imbalance = snap(change.sum(), jnp.inf)  # Its value is 0, but it keeps its derivative.
    nonfinite = jnp.where(jnp.isfinite(losses), 0, losses)
    nonfinite_gap = integrate(log_p1, nonfinite) - integrate(log_p2, nonfinite)
    gap = (change * (finite - offset)).sum() + offset * imbalance + nonfinite_gap
    spread = integrate(jnp.where(change == 0, -jnp.inf, log_either), abs(finite - offset))
    return gap, lax.stop_gradient(spread)


def checked_status(status: Array, error: Array, spread: Array) -> Array:
    """The status, once `total` has been checked against the direct gap."""
    missed = ~jnp.isfinite(error) | ((spread > 0) & (abs(error) > _TOLERANCE * spread))
    return first_status((status != Status.CONVERGED, status), (missed, Status.INACCURATE))


@jax.jit(static_argnums=6)
def _average(log_posterior: Array, table: Array, *shared: Any) -> ExpectedGap:
    table = without_massless(table, log_posterior)
    each, spreads = jax.vmap(lambda losses: _decompose(losses, *shared))(table)
    live = log_posterior != -jnp.inf
    by_model = jax.tree.map(
        lambda x: jnp.where(live, x, int(Status.INFEASIBLE) if x is each.status else jnp.nan), each
    )
    log_posterior = promote(log_posterior, each.gap.dtype)
    gap, total, spread = (integrate(log_posterior, x) for x in (each.gap, each.total, spreads))
    highest = jnp.where(each.status == Status.INACCURATE, 0, each.status).max()
    status = jnp.where(jnp.isnan(log_posterior).any(), int(Status.NONFINITE), highest)
    return ExpectedGap(gap, total, checked_status(status, total - gap, spread), by_model)
