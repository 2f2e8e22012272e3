"""Looks for high loss in places that the particles would never reach.

Under a Gaussian, the loss z^4 has an infinite worst-case risk at every radius. Yet its tilt has a
mode near the samples, from which the particles may never escape, and so they give a plausible
number. Both functions can be evaluated anywhere, so this module looks far from the samples.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._core.logspace import finite_or_zero, log_sum_exp
from wcgibbs._core.pytree import select, take
from wcgibbs._gibbs.moves import Particles, Target

_RAYS = 256  # Through samples. Others follow the axes, and run into the positive orthant.
_POSITIVE_RAYS = 32
_DOUBLINGS = 36
# The loss outgrows the log-density if their ratio rises by this factor in this many last doublings.
_RISE, _RISING_DOUBLINGS = 1.015, 4
# By Markov's inequality, an unbiased estimate of a mass is this many times too high at most once
# in as many runs.
_MAX_MASS_RATIO = 1e6
_CLIMBS, _PROPOSALS = 32, 64
_CLIMB_DEPTH = 20  # How far the log-density may fall below that of every sample.
_NOISE_ULPS = 8


class Survey(NamedTuple):
    """What the evaluations found. A loss is -inf where it is not finite or the law has no mass."""

    unbounded: Array  # Whether no tilt has a finite integral.
    losses: Array  # At samples that were moved away from their mean.
    log_weights: Array  # They make those points an importance sample of the reference.
    peak: Array  # The highest loss that a search among the samples found.
    peak_cost: Array  # The log of the least share of the mass that the peak can stand for.
    spread: Array  # The size of the samples' losses, to judge rounding by.


def survey(target: Target, samples: Particles) -> Survey:
    """Follows rays out from the samples' mean, and climbs toward any pole among the samples."""
    centre = samples.positions.mean(0, keepdims=True)
    offsets = samples.positions - centre
    axes, rays = jnp.diag(offsets.std(0)), min(_RAYS, len(offsets))
    directions = jnp.concatenate([offsets[:rays], abs(offsets[:_POSITIVE_RAYS]), axes, -axes])
    doublings = jnp.arange(_DOUBLINGS + 1, dtype=centre.dtype)

    def evaluate(doubling: Array) -> tuple[Array, Array]:
        found = target.evaluate(centre + jnp.exp2(doubling) * directions)
        return found.log_priors, -found.risks

    log_probs, losses = lax.map(evaluate, doublings)
    live = jnp.isfinite(log_probs)
    known = live & jnp.isfinite(losses)
    overflowed = (live & ~known & (losses != -jnp.inf)).any(1)
    losses, log_probs = jnp.where(known, losses, -jnp.inf), jnp.where(known, log_probs, -jnp.inf)

    log_volumes = centre.size * math.log(2) * doublings[:, None] - math.log(rays * len(doublings))
    log_weights = log_probs[:, :rays] - samples.log_priors[None, :rays] + log_volumes
    peak, fall = _climb(target, samples, offsets)
    return Survey(
        _outgrows(losses, log_probs, overflowed),
        losses[:, :rays].ravel(),
        log_weights.ravel(),
        peak,
        fall + centre.size * math.log(jnp.finfo(centre.dtype).tiny),
        finite_or_zero(samples.risks - samples.risks.min()).mean(),
    )


def misses_mass(found: Survey, risk: Array, beta: Array, kl: Array) -> Array:
    """Whether a worst case's tilt has far more mass at the surveyed points than it has in all."""
    noise = _NOISE_ULPS * jnp.finfo(risk.dtype).eps * (abs(risk) + found.spread)

    def log_density(losses: Array) -> Array:
        """The log of the tilt's density over the reference's. At a beta of 0 it is -inf or inf."""
        excess = losses - risk - noise
        return jnp.where((excess == 0) | (losses == -jnp.inf), -jnp.inf, excess / beta + kl)

    terms = log_density(found.losses) + found.log_weights
    far = (terms == jnp.inf).any() | (log_sum_exp(terms) > math.log(_MAX_MASS_RATIO))
    return far | (log_density(found.peak) + found.peak_cost > kl)


def _outgrows(losses: Array, log_probs: Array, overflowed: Array) -> Array:
    """Whether the loss that is gained for each nat of density still rises at the rays' ends.

    The arguments have a row for each doubling of the distance.
    """
    gains = jnp.diff(losses, axis=0) / jnp.maximum(-jnp.diff(log_probs, axis=0), math.log(2))
    best = jnp.where(jnp.isfinite(gains), gains, -jnp.inf).max(1)
    rising = (best[:-1] > 0) & (best[1:] > _RISE * best[:-1])
    # A loss that grew until it overflowed ends the rays. One that jumped to inf, as log(1 + exp(z))
    # does, has only a careless formula.
    huge = losses.max() > math.sqrt(jnp.finfo(losses.dtype).max)
    end = jnp.where(huge & overflowed.any(), jnp.argmax(overflowed), len(losses))
    rows = jnp.arange(2, len(losses))
    return (rising | (rows >= end) | (rows < end - _RISING_DOUBLINGS)).all()


def _climb(target: Target, samples: Particles, offsets: Array) -> tuple[Array, Array]:
    """The highest loss of a local search from the worst sample, and its log-density's fall.

    Each step tries both signs of many strides, along directions that the samples supply.
    """
    start = take(samples, jnp.argmin(samples.risks))
    lowest, dtype = samples.log_priors.min() - _CLIMB_DEPTH, offsets.dtype
    ladder = jnp.asarray(np.geomspace(1 / 64, 8, _PROPOSALS) * (-1) ** np.arange(_PROPOSALS), dtype)

    def step(i: Array, state: tuple[Particles, Array]) -> tuple[Particles, Array]:
        best, stride = state
        rows = (i * _PROPOSALS + jnp.arange(_PROPOSALS)) % len(offsets)
        strides = stride * ladder
        tried = target.evaluate(best.positions[None, :] + strides[:, None] * offsets[rows])
        allowed = (tried.log_priors > lowest) & jnp.isfinite(tried.risks)
        index = jnp.argmin(jnp.where(allowed, tried.risks, jnp.inf))
        better = allowed[index] & (tried.risks[index] < best.risks)
        return select(better, (take(tried, index), strides[index]), (best, stride / 8))

    end, _ = lax.fori_loop(0, _CLIMBS, step, (start, jnp.asarray(0.1, dtype)))
    return -end.risks, jnp.minimum(end.log_priors - start.log_priors, 0)
