"""Finds the worst tilt of the standard normal by a quadratic whose matrix is diagonal.

Let `top` be the largest eigenvalue, or 0 if that is more. The tilt has a finite integral for
`beta > top`, and its KL falls from inf to 0 as beta rises from there. The unknown is the *strength*
`1 / (beta - top)`, since beta itself loses its digits as it nears `top`.

The values take O(d) work for each radius, from the diagonal. The derivatives come from formulas in
the whole matrix, so they hold where eigenvalues repeat, which those of `eigh` do not.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.derivative import with_derivative
from wcgibbs._continuous.gaussian_tilts import kl_of_variances
from wcgibbs._continuous.whitening import Whitened, congruence, identity_like
from wcgibbs._core.floats import exponent_of, power_of_two
from wcgibbs._core.logspace import snap
from wcgibbs._measures.tables import matmul
from wcgibbs._solve.search import Probe, Root, ceiling_of, logit_step, search, toward
from wcgibbs._solve.tangents import times

_ZERO_ULPS = 8


class Spectrum(NamedTuple):
    """The loss `gradient @ u + u @ matrix @ u / 2`, scaled so that its largest entry is near 1.

    The matrix is diagonal, but its derivative need not be.
    """

    gradient: Array
    matrix: Array

    @property
    def top(self) -> Array:
        return jnp.maximum(jnp.diag(lax.stop_gradient(self.matrix)).max(), 0)

    @property
    def mean(self) -> Array:
        return jnp.trace(self.matrix) / 2

    @property
    def is_bounded(self) -> Array:
        eigenvalues = jnp.diag(self.matrix)
        return ((eigenvalues < 0) | ((eigenvalues == 0) & (self.gradient == 0))).all()


class Worst(NamedTuple):
    """The worst tilt at one radius."""

    risk: Array
    log_strength: Array
    kl: Array  # It has no derivative.
    saturated: Array  # No strength that a float can hold spends the radius.
    found: Array
    steps: Array


def diagonalize(problem: Whitened) -> tuple[Whitened, Spectrum, Array]:
    """The problem in its matrix's eigenvectors, its `Spectrum`, and the scale of that."""
    gradient, matrix = lax.stop_gradient((problem.gradient, problem.matrix))
    basis = jnp.linalg.eigh(matrix)[1]
    turned = problem._replace(
        root=matmul(problem.root, basis),
        gradient=matmul(problem.gradient, basis),
        matrix=congruence(basis, problem.matrix),
    )
    # Rounding must not give a singular matrix a direction in which the loss grows for ever.
    ulps, sizes = _ZERO_ULPS * jnp.finfo(matrix.dtype).eps, abs(basis)
    fixed = lax.stop_gradient(turned.matrix)
    eigenvalues = snap(jnp.diag(fixed), ulps * (sizes * matmul(abs(matrix), sizes)).sum(0))
    noise = jnp.where(eigenvalues == 0, ulps * matmul(abs(gradient), sizes), 0)
    spectrum = snap(turned.gradient, noise), jnp.diag(eigenvalues) + (turned.matrix - fixed)

    size = jnp.maximum(abs(eigenvalues).max(), abs(gradient).max())
    scale = power_of_two(exponent_of(jnp.where(size > 0, size, 1)), size.dtype)
    return turned, Spectrum(*(x / scale for x in spectrum)), scale


def worst_at(spectrum: Spectrum, gamma: Array) -> Worst:
    fixed, radius = lax.stop_gradient((spectrum, gamma))
    ceiling = ceiling_of(radius.dtype)

    def newton(tilt: _Tilt) -> tuple[Array, Array, Array]:
        return jnp.log(radius / tilt.kl) * tilt.kl / tilt.slope, radius - tilt.kl, radius

    guess = jnp.sqrt(2 * radius / _variance(fixed))
    root = _search(fixed, newton, guess, (radius > 0) & (radius < jnp.inf))
    strength = jnp.where(radius == jnp.inf, ceiling, root.point)
    tilt, saturated = _tilt(fixed, strength), strength >= ceiling
    values = fixed.mean + tilt.excess, jnp.log(strength)
    risk, log_strength = with_derivative(_worst_tangents, values, (spectrum, gamma, saturated))
    return Worst(risk, log_strength, tilt.kl, saturated, root.found, root.steps)


def radius_at(spectrum: Spectrum, risk: Array) -> Array:
    """The least radius whose worst tilt has this risk; inf if there is none."""
    fixed = lax.stop_gradient(spectrum)
    excess, eigenvalues = lax.stop_gradient(risk) - fixed.mean, jnp.diag(fixed.matrix)
    depths = jnp.where(eigenvalues < 0, -eigenvalues, jnp.inf)
    limit = (fixed.gradient**2 / depths - eigenvalues).sum() / 2
    limit = jnp.where(fixed.is_bounded, limit, jnp.inf)

    def newton(tilt: _Tilt) -> tuple[Array, Array, Array]:
        shortfall, slope = excess - tilt.excess, tilt.beta * tilt.slope
        return logit_step(tilt.excess, limit - tilt.excess, shortfall, slope), shortfall, excess

    needed = (excess > 0) & (excess < limit)
    root = _search(fixed, newton, excess / _variance(fixed), needed)
    out_of_reach = (excess > 0) & (~needed | (root.point >= ceiling_of(risk.dtype)))
    gamma = jnp.where(out_of_reach, jnp.inf, _tilt(fixed, root.point).kl)
    values = jnp.where(root.found & ~jnp.isnan(excess), gamma, jnp.nan), jnp.log(root.point)
    return with_derivative(_radius_tangents, values, (spectrum, risk, needed))[0]


def beta_at(spectrum: Spectrum, log_strength: Array) -> Array:
    return spectrum.top + jnp.exp(-log_strength)


class Moments(NamedTuple):
    """A tilt in terms of the whole matrix. With `R = inv(beta I - matrix)`:"""

    mean: Array  # R @ gradient
    covariance: Array  # beta * R
    resolvent: Array  # R
    slope: Array  # The derivative of the KL in the log of the strength.


def moments_at(spectrum: Spectrum, log_strength: Array) -> Moments:
    # The strength is `pull / own`. Neither part is above 1, so both ends of its range are finite.
    weak, top, identity = log_strength < 0, spectrum.top, identity_like(spectrum.matrix)
    pull = jnp.exp(jnp.where(weak, log_strength, 0))
    own = jnp.exp(jnp.where(weak, 0, -log_strength))
    inverse = jnp.linalg.inv(own * identity + pull * (top * identity - spectrum.matrix))
    resolvent = pull * inverse
    mean, growth = matmul(resolvent, spectrum.gradient), matmul(spectrum.matrix, resolvent)
    share = jnp.where(top > 0, own / jnp.where(top > 0, own + top * pull, 1), 1)
    slope = share * (growth * growth.T).sum() / 2 + matmul(mean, matmul(own * inverse, mean))
    return Moments(mean, (own + top * pull) * inverse, resolvent, slope)


class _Tilt(NamedTuple):
    """A tilt in terms of the eigenvalues."""

    kl: Array
    excess: Array  # Its risk, less the mean loss.
    slope: Array  # As in `Moments`.
    beta: Array


def _tilt(spectrum: Spectrum, strength: Array) -> _Tilt:
    eigenvalues, top = jnp.diag(spectrum.matrix), spectrum.top
    damping = 1 + strength * (top - eigenvalues)
    resolvent = strength / damping
    mean, growth = spectrum.gradient * resolvent, eigenvalues * resolvent
    variances = (1 + strength * top) / damping  # They are `1 + growth`.
    log_variances = jnp.where(growth > -0.5, jnp.log1p(growth), jnp.log(variances))
    return _Tilt(
        kl=kl_of_variances(log_variances) + (mean * mean).sum() / 2,
        excess=(spectrum.gradient * mean * (1 + growth / 2) + eigenvalues * growth / 2).sum(),
        slope=(growth * (growth / (1 + strength * top)) / 2 + mean * mean / damping).sum(),
        beta=top + 1 / strength,
    )


def _variance(spectrum: Spectrum) -> Array:
    return (spectrum.gradient**2 + jnp.diag(spectrum.matrix) ** 2 / 2).sum()


def _search(
    spectrum: Spectrum,
    newton: Callable[[_Tilt], tuple[Array, Array, Array]],
    guess: Array,
    needed: Array,
) -> Root:
    """Finds a strength, or 0 if none is needed. `newton` gives a step, a shortfall and the goal."""
    eps, ceiling = float(jnp.finfo(guess.dtype).eps), ceiling_of(guess.dtype)

    def probe(strength: Array, _: Array) -> Probe:
        step, shortfall, goal = newton(_tilt(spectrum, strength))
        # A last Newton step squares the error that is left.
        close = abs(step) < math.sqrt(eps) / 8
        found = (
            close | (abs(shortfall) <= 2 * eps * goal) | ((strength >= ceiling) & (shortfall > 0))
        )
        return Probe(strength * jnp.exp(jnp.where(close, step, 0)), toward(step, shortfall), found)

    needed &= jnp.isfinite(_variance(spectrum))
    return search(probe, jnp.zeros_like(guess), guess, None, needed)


def _partials(spectrum: Spectrum, tilt: Moments, tangent: Any) -> tuple[Array, Array]:
    """The change of the risk at a fixed radius, and that of the KL at a fixed strength."""
    gradient, matrix = (
        jnp.zeros_like(x) if change is None else change
        for x, change in zip(spectrum, tangent, strict=True)
    )
    bend = matmul(matrix, tilt.mean)
    risk = matmul(tilt.mean, gradient + bend / 2) + (tilt.covariance * matrix).sum() / 2
    widening = matmul(tilt.resolvent, matmul(spectrum.matrix, tilt.resolvent))
    kl = matmul(matmul(tilt.resolvent, tilt.mean), gradient + bend) + (widening * matrix).sum() / 2
    return risk, kl


def _strength_tangent(tilt: Moments, unspent: Array, moves: Array) -> Array:
    """The change of the log-strength that spends the change `unspent` of the radius."""
    return jnp.where(moves, unspent / jnp.where(moves, tilt.slope, 1), 0)


def _worst_tangents(values: Any, inputs: Any, tangents: Any) -> tuple[Array, Array]:
    (_, log_strength), (spectrum, _, saturated), (change, d_gamma, _) = values, inputs, tangents
    tilt, at_zero = moments_at(spectrum, log_strength), log_strength == -jnp.inf
    d_risk, d_kl = _partials(spectrum, tilt, change)
    if d_gamma is not None:
        beta = jnp.where(saturated, 0, beta_at(spectrum, jnp.where(at_zero, 0, log_strength)))
        d_risk, d_kl = d_risk + times(d_gamma, beta, at_zero), d_kl - d_gamma
    return d_risk, _strength_tangent(tilt, -d_kl, ~saturated & ~at_zero)


def _radius_tangents(values: Any, inputs: Any, tangents: Any) -> tuple[Array, Array]:
    (_, log_strength), (spectrum, _, moves), (change, d_goal, _) = values, inputs, tangents
    log_strength = jnp.where(moves, log_strength, 0)
    tilt = moments_at(spectrum, log_strength)
    d_risk, d_kl = _partials(spectrum, tilt, change)
    d_shortfall = -d_risk if d_goal is None else d_goal - d_risk
    d_gamma = jnp.where(moves, d_shortfall / beta_at(spectrum, log_strength), 0)
    return d_gamma, _strength_tangent(tilt, d_gamma - d_kl, moves)
