"""MCMC moves for a tempered Gibbs posterior, repeated until the particles have mixed.

Hamiltonian moves come first. Where they gain little, as on a piecewise constant risk, Metropolis
steps follow, along one direction at a time. Such a step crosses few of the risk's jumps, so it can
be long.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.logspace import finite_or_zero
from wcgibbs._inputs.extras import import_extra
from wcgibbs._measures.tables import matmul

_HAMILTONIAN_MOVES = 4  # In a cycle.
_HAMILTONIAN_ACCEPTANCE = 0.8
_METROPOLIS_ACCEPTANCE = 0.35
_MIN_STEPS, _MAX_STEPS = 32, 256  # Metropolis steps in a cycle.
_MIN_CYCLES, _MAX_CYCLES = 2, 30
_WIDENING = 1.3  # Widens the normal proposal along an axis, so that it covers heavier tails.
# These three refer to the correlation of the particles with where they began.
_MIXED = 0.25  # Particles with less than this have mixed.
_SLOW = 0.7  # Hamiltonian moves that keep this share of it are followed by Metropolis steps.
_FUTILE = 0.99  # A cycle that keeps this share is the last, since separate modes never mix.


class Particles(NamedTuple):
    positions: Array
    log_priors: Array
    risks: Array


class Target(NamedTuple):
    """Functions of one model as a vector, and the final temperature."""

    log_prior: Callable[[Array], Array]
    risk: Callable[[Array], Array]
    lam: Array

    def evaluate(self, positions: Array) -> Particles:
        return Particles(
            positions, jax.vmap(self.log_prior)(positions), jax.vmap(self.risk)(positions)
        )


class Tuning(NamedTuple):
    step_size: Array
    strides: Array  # (2, dimension): along each axis, and each column of the covariance's root.
    turn: Array  # How many Metropolis steps were made, which picks the next direction.


def first_tuning(positions: Array) -> Tuning:
    dtype, dimension = positions.dtype, positions.shape[1]
    step_size = jnp.asarray(1.5 * dimension**-0.25, dtype)
    return Tuning(step_size, jnp.ones((2, dimension), dtype), jnp.int32(0))


class _Mixing(NamedTuple):
    particles: Particles
    tuning: Tuning
    correlation: Array
    previous_correlation: Array
    cycles: Array


def mix(
    key: Array, target: Target, power: Array, offset: Array, start: Particles, tuning: Tuning
) -> tuple[Particles, Tuning, Array]:
    """Samples `prior * exp(-power * risk / lam)`. Also returns the risks' remaining correlation."""
    mean, covariance = _moments(start.positions)
    root = jnp.linalg.cholesky(covariance)
    num_steps = min(max(2 * len(mean), _MIN_STEPS), _MAX_STEPS)

    def energy(risks: Array) -> Array:
        return power * ((risks - offset) / target.lam)

    def log_density(position: Array) -> Array:
        return target.log_prior(position) - energy(target.risk(position))

    def risk_correlation(particles: Particles) -> Array:
        return _correlation(energy(start.risks), energy(particles.risks))

    def correlation(particles: Particles) -> Array:
        places = _correlation(start.positions, particles.positions).mean()
        return jnp.maximum(places, risk_correlation(particles))

    def cycle(state: _Mixing) -> _Mixing:
        smooth_key, rough_key = jax.random.split(jax.random.fold_in(key, state.cycles))
        positions, step_size = _hamiltonian(
            smooth_key, log_density, covariance, state.particles.positions, state.tuning.step_size
        )
        particles = target.evaluate(positions)

        def step(i: Array, carry: tuple[Particles, Tuning]) -> tuple[Particles, Tuning]:
            own = jax.random.fold_in(rough_key, i)
            return _metropolis(own, target, power, mean, root, *carry)

        slow = correlation(particles) > jnp.maximum(_SLOW * state.correlation, _MIXED)
        particles, tuning = lax.fori_loop(
            0,
            jnp.where(slow, num_steps, 0),
            step,
            (particles, state.tuning._replace(step_size=step_size)),
        )
        return _Mixing(
            particles, tuning, correlation(particles), state.correlation, state.cycles + 1
        )

    def unmixed(state: _Mixing) -> Array:
        gaining = (state.correlation > _MIXED) & (
            state.correlation < _FUTILE * state.previous_correlation
        )
        return (state.cycles < _MIN_CYCLES) | (gaining & (state.cycles < _MAX_CYCLES))

    one = jnp.ones_like(power)
    end = lax.while_loop(unmixed, cycle, _Mixing(start, tuning, one, one, jnp.int32(0)))
    return end.particles, end.tuning, risk_correlation(end.particles)


def _hamiltonian(
    key: Array,
    log_density: Callable[[Array], Array],
    covariance: Array,
    positions: Array,
    step_size: Array,
) -> tuple[Array, Array]:
    """The positions after a few moves, and a better step size."""
    hmc = import_extra("blackjax", "smc").hmc
    kernel, dtype = hmc.build_kernel(), positions.dtype
    leapfrogs = math.ceil(2 * positions.shape[1] ** 0.25) + 1

    def wide_density(position: Array) -> Array:
        return log_density(position.astype(dtype)).astype(float)

    def chain(key: Array, position: Array) -> tuple[Array, Array]:
        def move(state: Any, key: Array) -> tuple[Any, Array]:
            # A random step size avoids periodic orbits, and makes up for poor tuning.
            length_key, key = jax.random.split(key)
            size = step_size * jnp.exp(jax.random.uniform(length_key, (), dtype, -1.5, 0))
            state, info = kernel(key, state, wide_density, size, covariance, leapfrogs)
            return state, info.acceptance_rate

        keys = jax.random.split(key, _HAMILTONIAN_MOVES)
        end, acceptances = lax.scan(move, hmc.init(position.astype(float), wide_density), keys)
        return end.position.astype(dtype), acceptances

    # blackjax mixes its dtypes, and draws momenta in the widest float that JAX allows.
    with jax.numpy_dtype_promotion("standard"):
        positions, acceptances = jax.vmap(chain)(jax.random.split(key, len(positions)), positions)
    acceptance = finite_or_zero(acceptances).mean().astype(dtype)
    step_size *= jnp.exp(acceptance - _HAMILTONIAN_ACCEPTANCE)
    return positions, jnp.clip(step_size, jnp.finfo(dtype).eps, 1.5)


def _metropolis(
    key: Array,
    target: Target,
    power: Array,
    mean: Array,
    root: Array,
    particles: Particles,
    tuning: Tuning,
) -> tuple[Particles, Tuning]:
    """One step of every particle, alternately along an axis and along a column of `root`.

    Along an axis the proposal is autoregressive, and leaves invariant a normal fitted to that
    coordinate; at a stride of 1 it is a new draw. Along a column of `root`, which follows the
    correlations, it is a random walk.
    """
    (size, dimension), dtype = particles.positions.shape, mean.dtype
    kind, index = tuning.turn % 2, tuning.turn // 2 % dimension
    on_axis, stride = kind == 0, tuning.strides[kind, index]
    width = _WIDENING * jnp.linalg.norm(root[index])
    axis = jnp.where(jnp.arange(dimension, dtype=jnp.int32) == index, width, 0)
    direction = jnp.where(on_axis, axis, 2.5 * root[:, index])

    noise_key, accept_key = jax.random.split(key)
    before = (particles.positions[:, index] - mean[index]) / width
    pull = jnp.where(on_axis, 1 - jnp.sqrt(1 - stride * stride), 0)
    jump = stride * jax.random.normal(noise_key, (size,), dtype) - pull * before
    proposed = target.evaluate(particles.positions + jump[:, None] * direction[None, :])
    log_ratio = (
        (proposed.log_priors - particles.log_priors)
        - power * ((proposed.risks - particles.risks) / target.lam)
        + jnp.where(on_axis, jump * (before + jump / 2), 0)
    )
    accepted = -jax.random.exponential(accept_key, (size,), dtype) < log_ratio

    stride *= jnp.exp(2 * (accepted.mean(dtype=dtype) - _METROPOLIS_ACCEPTANCE))
    strides = tuning.strides.at[kind, index].set(jnp.clip(stride, jnp.finfo(dtype).eps, 1))
    moved = Particles(
        particles.positions + jnp.where(accepted, jump, 0)[:, None] * direction[None, :],
        jnp.where(accepted, proposed.log_priors, particles.log_priors),
        jnp.where(accepted, proposed.risks, particles.risks),
    )
    return moved, tuning._replace(strides=strides, turn=tuning.turn + 1)


def _moments(positions: Array) -> tuple[Array, Array]:
    """The mean, and the covariance shrunk toward its diagonal when the particles are few."""
    size, dimension = positions.shape
    mean = positions.mean(0)
    centred = positions - mean[None, :]
    covariance = matmul(centred.T, centred) / size
    variances = jnp.maximum(jnp.diag(covariance), float(jnp.finfo(mean.dtype).tiny) ** 0.5)
    shrinkage = min(1.0, max(1e-4, (10 * dimension / size) ** 2))
    return mean, (1 - shrinkage) * covariance + shrinkage * jnp.diag(variances)


def _correlation(a: Array, b: Array) -> Array:
    """The correlation across particles; 0 for a quantity that is the same in all of them."""
    a, b = a - a[:1], b - b[:1]  # Equal values become exactly 0, which the mean does not ensure.
    a, b = a - a.mean(0, keepdims=True), b - b.mean(0, keepdims=True)
    return finite_or_zero(
        (a * b).sum(0) / (jnp.linalg.norm(a, axis=0) * jnp.linalg.norm(b, axis=0))
    )
