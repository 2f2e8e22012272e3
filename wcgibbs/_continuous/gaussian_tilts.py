"""Tilts of a Gaussian at a given temperature, and divergences between Gaussians."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from wcgibbs._continuous.whitening import (
    all_finite,
    checked_pair,
    identity_like,
    log_det_1p,
    unwhiten,
    whiten,
)
from wcgibbs._core.divergence import kl_density
from wcgibbs._core.pytree import assemble
from wcgibbs._core.status import Status, inf_where, nan_unless
from wcgibbs._gibbs.posterior import gibbs_posterior
from wcgibbs._inputs.arrays import ArrayLike, as_scalar, float_dtype
from wcgibbs._measures.dispatch import implements
from wcgibbs._measures.divergences import entropy, jeffreys, kl
from wcgibbs._measures.gaussian import Gaussian, as_gaussian, mean_and_root
from wcgibbs._measures.quadratic import Quadratic
from wcgibbs._worst_case.tilts import log_partition, tilt


@implements(tilt, Gaussian)
def gaussian_tilt(reference: Gaussian, loss: Any, beta: ArrayLike) -> Gaussian:
    return _tilt(*checked_pair(reference, loss), as_scalar(beta, "beta"))


@implements(gibbs_posterior, Gaussian)
def gaussian_posterior(prior: Gaussian, risk: Any, lam: ArrayLike) -> Gaussian:
    pair = checked_pair(prior, risk, ("prior", "risk"))
    return _posterior(*pair, as_scalar(lam, "lam", at_least=0))


@implements(log_partition, Gaussian)
def gaussian_log_partition(reference: Gaussian, loss: Any, t: ArrayLike) -> Array:
    return _log_partition(*checked_pair(reference, loss), as_scalar(t, "t"))


@implements(kl, Gaussian)
def gaussian_kl(p: Gaussian, q: Any) -> Array:
    return _kl(as_gaussian(p, "p"), as_gaussian(q, "q", like=p))


@implements(jeffreys, Gaussian)
def gaussian_jeffreys(p: Gaussian, q: Any) -> Array:
    return gaussian_kl(p, q) + gaussian_kl(q, p)


@implements(entropy, Gaussian)
def gaussian_entropy(p: Gaussian, base: Any = None) -> Array:
    p = as_gaussian(p, "p")
    return _entropy(p) if base is None else -_kl(p, as_gaussian(base, "base", like=p))


@jax.jit
def _tilt(reference: Gaussian, loss: Quadratic, beta: Array) -> Gaussian:
    problem = whiten(reference, loss)
    beta, identity = beta.astype(problem.value.dtype), identity_like(problem.matrix)
    # The precision is `I - matrix / beta`. Scaled by `own`, it is finite at a beta of 0 and of inf.
    cold = abs(beta) < 1
    sign = jnp.where(beta < 0, -1, 1).astype(beta.dtype)
    own, pull = jnp.where(cold, sign * beta, 1), 1 / jnp.where(cold, sign, beta)
    precision = own * identity - pull * problem.matrix
    root = jnp.linalg.cholesky(precision)
    valid = problem.status == Status.CONVERGED
    mean = nan_unless(valid, cho_solve((root, True), pull * problem.gradient))
    covariance = nan_unless(valid, cho_solve((root, True), own * identity))
    tilted = unwhiten(reference, problem, mean, covariance)
    diverges = valid & all_finite(precision) & ~all_finite(root)
    covariance = inf_where(diverges, tilted.covariance)
    return assemble(Gaussian, mean=tilted.mean, covariance=covariance)


@jax.jit
def _posterior(prior: Gaussian, risk: Quadratic, lam: Array) -> Gaussian:
    lam = nan_unless(lam >= 0, lam.astype(float_dtype(prior.mean, risk.matrix)))
    return _tilt(prior, jax.tree.map(jnp.negative, risk), lam)


@jax.jit
def _log_partition(reference: Gaussian, loss: Quadratic, t: Array) -> Array:
    problem = whiten(reference, loss)
    t = t.astype(problem.value.dtype)
    matrix = -t * problem.matrix
    root = jnp.linalg.cholesky(identity_like(matrix) + matrix)
    shift = solve_triangular(root, t * problem.gradient, lower=True)
    value = t * problem.value + ((shift * shift).sum() - log_det_1p(matrix)) / 2
    valid = (problem.status == Status.CONVERGED) & all_finite(matrix)
    return nan_unless(valid, inf_where(~all_finite(root), value))


@jax.jit
def _kl(p: Gaussian, q: Gaussian) -> Array:
    """A sum of terms that are never negative, so that close laws lose no digits to cancellation."""
    dtype = float_dtype(p.mean, q.mean)
    (p_mean, p_root), (q_mean, q_root) = mean_and_root(p, dtype), mean_and_root(q, dtype)
    shift = solve_triangular(q_root, p_mean - q_mean, lower=True)
    shear = jnp.tril(solve_triangular(q_root, p_root - q_root, lower=True), -1)
    log_variances = 2 * jnp.log(jnp.diag(p_root) / jnp.diag(q_root))
    return ((shift**2).sum() + (shear**2).sum()) / 2 + kl_of_variances(log_variances)


def kl_of_variances(log_variances: Array) -> Array:
    """The KL from the standard normal of a centred law with independent coordinates."""
    return kl_density(jnp.zeros_like(log_variances), log_variances).sum() / 2


@jax.jit
def _entropy(p: Gaussian) -> Array:
    return p.mean.size / 2 - p.log_prob(p.mean)
