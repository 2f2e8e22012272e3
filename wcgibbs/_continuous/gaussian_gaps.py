"""The decomposition of a gap between Gaussians, and the Gibbs algorithm's gap on Gaussian data."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from wcgibbs._continuous.whitening import (
    all_finite,
    checked_pair,
    congruence,
    identity_like,
    log_det_1p,
    whiten,
)
from wcgibbs._core.pytree import assemble
from wcgibbs._core.status import Status, failure, first_status, nan_unless
from wcgibbs._generalization.decomposition import (
    GapDecomposition,
    as_gamma_or_beta,
    checked_status,
    decompose_gap,
    total_of,
)
from wcgibbs._gibbs.gap import GibbsGap, gibbs_gap
from wcgibbs._inputs.arrays import ArrayLike, as_count, as_scalar, float_dtype, require_within
from wcgibbs._measures.dispatch import implements
from wcgibbs._measures.divergences import kl
from wcgibbs._measures.gaussian import Gaussian, as_gaussian, mean_and_root
from wcgibbs._measures.quadratic import Quadratic, as_quadratic, coefficients
from wcgibbs._measures.tables import matmul
from wcgibbs._worst_case.solutions import worst_case
from wcgibbs._worst_case.tilts import tilt


@implements(decompose_gap, Gaussian)
def gaussian_decomposition(
    p1: Gaussian, p2: Any, loss: Any, *, gamma: Any = None, beta: Any = None, reference: Any = None
) -> GapDecomposition:
    p1, loss = checked_pair(p1, loss, ("p1", "loss"))
    p2 = as_gaussian(p2, "p2", like=p1)
    reference = None if reference is None else as_gaussian(reference, "reference", like=p1)
    return _decompose((p1, p2, reference, loss), *as_gamma_or_beta(gamma, beta))


@implements(gibbs_gap, Gaussian)
def gaussian_gibbs_gap(
    prior: Gaussian,
    source: Any,
    loss: Any,
    n: int,
    lam: ArrayLike,
    *,
    key: Any = None,
    num_datasets: Any = None,
) -> GibbsGap:
    if not isinstance(source, Gaussian):
        raise ValueError(
            f"a Gaussian prior has a closed form only if source is a Gaussian; got "
            f"{type(source).__name__}. Replace the prior by Density(prior.log_prob, "
            "prior.sample(key, 500)), and pass key and num_datasets"
        )
    size = as_gaussian(prior, "prior").mean.size + as_gaussian(source, "source").mean.size
    n, lam = as_count(n, "n"), as_scalar(lam, "lam", above=0)
    require_within(n, 2**31 - 1, "samples in a dataset", "use a smaller n")
    return _gibbs_gap(prior, source, as_quadratic(loss, size), n, lam)


@jax.jit
def _decompose(arguments: Any, gamma: Array | None, beta: Array | None) -> GapDecomposition:
    dtype = float_dtype(*jax.tree.leaves(arguments))
    p1, p2, reference, loss = jax.tree.map(lambda x: x.astype(dtype), arguments)
    step = jnp.atleast_1d(p1.mean - p2.mean)
    middle = (p1.mean + p2.mean) / 2
    if reference is None:
        between = jnp.outer(step, step).reshape(p1.covariance.shape) / 4
        covariance = (p1.covariance + p2.covariance) / 2 + between
        reference = assemble(Gaussian, mean=middle, covariance=covariance)
    if beta is None:
        found = worst_case(reference, loss, gamma)  # type: ignore[arg-type]
        worst, beta, status = found.measure, found.beta, found.status
    else:
        beta = beta.astype(dtype)
        worst = tilt(reference, loss, beta)
        status = first_status(
            failure(reference.status),
            (jnp.isinf(beta), Status.REFERENCE),
            (beta == 0, Status.SATURATED),
            (worst.status != Status.NOT_POSITIVE_DEFINITE, worst.status),
        )

    # Each factor is a difference, so neither the constant nor a shared mean costs any digits.
    matrix, vector, _ = coefficients(loss, dtype)
    gap = matmul(step, matmul(matrix, jnp.atleast_1d(middle)) + vector)
    gap += (matrix * jnp.atleast_2d(p1.covariance - p2.covariance)).sum() / 2
    sides = [whiten(p, loss) for p in (p1, p2)]
    inputs = first_status(*(failure(side.status) for side in sides))
    gap, status = (
        nan_unless(inputs == Status.CONVERGED, gap),
        first_status(failure(inputs), failure(status)),
    )

    terms = [kl(p, base) for base in (worst, reference) for p in (p1, p2)]
    total = total_of(terms, beta, gap, status)
    spread = sum(jnp.linalg.norm(x) for side in sides for x in (side.gradient, side.matrix)) / 2
    status = checked_status(status, total - gap, lax.stop_gradient(abs(gap) + spread))
    rounding = jnp.finfo(dtype).eps * abs(beta) * (sum(terms) + len(step))
    return GapDecomposition(gap, total, beta, status, *terms, lax.stop_gradient(rounding))  # type: ignore[call-arg]


@jax.jit(static_argnums=3)
def _gibbs_gap(prior: Gaussian, source: Gaussian, loss: Quadratic, n: int, lam: Array) -> GibbsGap:
    """Every posterior has the same covariance, and a mean that is linear in the dataset's mean."""
    dtype = float_dtype(prior.mean, source.mean, loss.matrix)
    (_, prior_root), (_, source_root) = mean_and_root(prior, dtype), mean_and_root(source, dtype)
    matrix, size, lam = coefficients(loss, dtype)[0], len(prior_root), lam.astype(dtype)
    precision = identity_like(prior_root) + congruence(prior_root, matrix[:size, :size]) / lam
    root = jnp.linalg.cholesky(precision)
    coupling = matmul(prior_root.T, matmul(matrix[:size, size:], source_root))
    # How the posterior's mean, in its own standard deviations, follows that of the whitened data.
    response = solve_triangular(root, coupling, lower=True) / math.sqrt(n)
    tall = (response if size >= len(source_root) else response.T) / lam
    both, mutual = (tall * tall).sum(), log_det_1p(matmul(tall.T, tall)) / 2
    values = jnp.stack([(response * response).sum() / lam, mutual, both - mutual])
    status = first_status(
        failure(prior.status),
        failure(source.status),
        (lam <= 0, Status.INFEASIBLE),
        (~all_finite(precision, *jax.tree.leaves(loss)), Status.NONFINITE),
        (~all_finite(root), Status.NOT_INTEGRABLE),
        (~all_finite(values), Status.NONFINITE),
    )
    estimates = nan_unless(status == Status.CONVERGED, jnp.append(values, jnp.zeros_like(values)))
    return GibbsGap(*[*estimates, jnp.asarray(False), lam, jnp.int32(n), status])
