"""The worst case of a quadratic loss over the KL ball around a Gaussian."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._continuous.spectrum import (
    Spectrum,
    Worst,
    beta_at,
    diagonalize,
    moments_at,
    radius_at,
    worst_at,
)
from wcgibbs._continuous.whitening import Whitened, checked_pair, unwhiten, whiten
from wcgibbs._core.status import Status, failure, first_status, inf_where, is_answer, nan_unless
from wcgibbs._inputs.arrays import ArrayLike, as_scalar
from wcgibbs._inputs.parameters import as_gamma, as_gammas
from wcgibbs._measures.dispatch import implements
from wcgibbs._measures.gaussian import Gaussian
from wcgibbs._measures.quadratic import Quadratic
from wcgibbs._worst_case.arguments import require_kl_ball
from wcgibbs._worst_case.solutions import (
    RiskCurve,
    WorstCase,
    breaking_gamma,
    risk_curve,
    worst_case,
)

_DRAWS = "gaussian.sample(key, num)"
_BATCH_ENTRIES = 2**22  # A curve's derivative holds a matrix for each radius of a batch.


@implements(worst_case, Gaussian)
def gaussian_worst_case(
    reference: Gaussian, loss: Any, gamma: ArrayLike, *, ball: Any = None, key: Any = None
) -> WorstCase[Gaussian]:
    require_kl_ball(ball, "Gaussian", _DRAWS)
    return _worst_case(*checked_pair(reference, loss), as_gamma(gamma))


@implements(risk_curve, Gaussian)
def gaussian_risk_curve(
    reference: Gaussian, loss: Any, gammas: ArrayLike, *, ball: Any = None, key: Any = None
) -> RiskCurve:
    require_kl_ball(ball, "Gaussian", _DRAWS)
    return _curve(*checked_pair(reference, loss), as_gammas(gammas))


@implements(breaking_gamma, Gaussian)
def gaussian_breaking_gamma(
    reference: Gaussian, loss: Any, risk: ArrayLike, *, ball: Any = None
) -> Array:
    require_kl_ball(ball, "Gaussian", _DRAWS)
    return _breaking_gamma(*checked_pair(reference, loss), as_scalar(risk, "risk"))


def _solve(
    problem: Whitened, spectrum: Spectrum, scale: Array, gamma: Array
) -> tuple[RiskCurve, Worst]:
    """One point of the curve, in the loss's own units."""
    gamma = gamma.astype(scale.dtype)
    worst = worst_at(spectrum, gamma)
    endless = worst.saturated & ~spectrum.is_bounded
    risk = problem.value + scale * worst.risk
    status = first_status(
        failure(problem.status),
        (gamma < 0, Status.INFEASIBLE),
        (endless & (gamma == jnp.inf), Status.NOT_INTEGRABLE),
        (jnp.isnan(gamma) | endless | ~jnp.isfinite(risk), Status.NONFINITE),
        (gamma == 0, Status.REFERENCE),
        (worst.saturated, Status.SATURATED),
        (~worst.found, Status.MAX_STEPS),
    )
    risk = nan_unless(is_answer(status), risk)
    risk = inf_where(endless & (status == Status.NOT_INTEGRABLE), risk)
    # An infinite beta must stay out of the arithmetic, or a zero cotangent would become NaN.
    beta = scale * beta_at(spectrum, jnp.where(gamma == 0, 0, worst.log_strength))
    beta = jnp.where(gamma == 0, jnp.inf, jnp.where(worst.saturated, 0, beta))
    return RiskCurve(gamma, risk, nan_unless(is_answer(status), beta), status), worst


@jax.jit
def _worst_case(reference: Gaussian, loss: Quadratic, gamma: Array) -> WorstCase[Gaussian]:
    problem, spectrum, scale = diagonalize(whiten(reference, loss))
    point, worst = _solve(problem, spectrum, scale, gamma)
    tilt, sound = moments_at(spectrum, worst.log_strength), is_answer(point.status)
    moments = nan_unless(sound, tilt.mean), nan_unless(sound, tilt.covariance)
    kl = nan_unless(sound, jnp.where(worst.saturated, worst.kl, point.gamma))
    measure = unwhiten(reference, problem, *moments)
    return WorstCase(measure, point.risk, point.beta, kl, point.status, worst.steps)


@jax.jit
def _curve(reference: Gaussian, loss: Quadratic, gammas: Array) -> RiskCurve:
    diagonal = diagonalize(whiten(reference, loss))
    batch = min(len(gammas), max(1, _BATCH_ENTRIES // loss.matrix.size))
    at = jax.checkpoint(lambda gamma: _solve(*diagonal, gamma)[0])
    return lax.map(at, gammas, batch_size=batch)


@jax.jit
def _breaking_gamma(reference: Gaussian, loss: Quadratic, risk: Array) -> Array:
    problem, spectrum, scale = diagonalize(whiten(reference, loss))
    gamma = radius_at(spectrum, (risk.astype(scale.dtype) - problem.value) / scale)
    # The mean as `Gaussian.expect` rounds it needs no shift, even if the loss is constant.
    gamma = jnp.where(risk.astype(scale.dtype) <= reference.expect(loss), 0, gamma)
    return nan_unless(problem.status == Status.CONVERGED, gamma)
