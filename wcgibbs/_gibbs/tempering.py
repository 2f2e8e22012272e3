"""Moves particles from the prior to the Gibbs posterior, and tracks diagnostics of their error."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.logspace import log_normalize, log_sum_exp
from wcgibbs._core.pytree import take
from wcgibbs._gibbs.moves import Particles, Target, Tuning, first_tuning, mix
from wcgibbs._inputs.extras import import_extra

_TARGET_ESS = 0.7
_BISECTIONS = 20
_FINAL_ROUNDS = 2  # Rounds at the last temperature, so that resampled copies move apart.
MAX_ROUNDS = 1000


class Tempering(NamedTuple):
    particles: Particles
    tuning: Tuning
    ancestors: Array  # The draw from the prior that each particle descends from.
    power: Array  # The exponent of `exp(-risk / lam)`, which `temper` raises from 0 to 1.
    offset: Array  # The least risk. It is subtracted so that a large constant costs no digits.
    log_partition: Array  # For the risk minus `offset`.
    variance: Array  # The estimated variance of `log_partition`.
    lag: Array  # How far mixing is behind the tempering, in standard deviations of the risk.
    mixed: Array
    moving: Array
    rounds: Array
    final_rounds: Array

    @property
    def finished(self) -> Array:
        return (self.final_rounds == _FINAL_ROUNDS) & self.moving


def temper(key: Array, target: Target, start: Array) -> Tempering:
    """Rounds of reweighting, resampling and moving, from `(size, dimension)` prior draws."""

    def one_round(run: Tempering) -> Tempering:
        step = longest_step(energies_of(run, target), 1 - run.power)
        return advance(key, target, run, jnp.where(step == 1 - run.power, 1, run.power + step))

    def unfinished(run: Tempering) -> Array:
        going = (run.final_rounds < _FINAL_ROUNDS) & (run.rounds < MAX_ROUNDS)
        return going & jnp.isfinite(run.log_partition) & (target.lam > 0)

    return lax.while_loop(unfinished, one_round, begin(target, start))


def begin(target: Target, start: Array) -> Tempering:
    """The run at a power of 0."""
    particles = target.evaluate(start)
    zero, count, yes = jnp.zeros((), start.dtype), jnp.int32(0), jnp.asarray(True)
    return Tempering(
        particles,
        first_tuning(start),
        ancestors=jnp.arange(len(start), dtype=jnp.int32),
        power=zero,
        offset=particles.risks.min(),
        log_partition=jnp.where(jnp.isfinite(particles.risks.min()), zero, jnp.nan),
        variance=zero,
        lag=zero,
        mixed=yes,
        moving=yes,
        rounds=count,
        final_rounds=count,
    )


def advance(key: Array, target: Target, run: Tempering, power: Array) -> Tempering:
    """One round, which takes the run to a higher power."""
    resample_key, move_key = jax.random.split(jax.random.fold_in(key, run.rounds))
    offset, energies = run.particles.risks.min(), energies_of(run, target)
    log_weights, size = step_log_weights(power - run.power, energies), len(energies)
    weights = jnp.exp(log_normalize(log_weights))
    chosen = _resample(resample_key, weights)
    copies = take(run.particles, chosen)
    particles, tuning, correlation = mix(move_key, target, power, offset, copies, run.tuning)

    alive = (energies < jnp.inf).sum(dtype=weights.dtype)
    shift = jnp.sqrt(jnp.maximum(jnp.log(alive * (weights * weights).sum()), 0))
    lag = jnp.maximum(correlation, 0) * (run.lag + shift)
    return Tempering(
        particles,
        tuning,
        run.ancestors[chosen],
        power,
        offset,
        log_partition_of_energies(run, target) + (log_sum_exp(log_weights) - math.log(size)),
        jnp.where(run.power < 1, _variance(weights, run.ancestors), run.variance),
        lag,
        # Reweighting needs exp(lag^2) particles to make up a lag. We require that squared.
        run.mixed & (lag * lag < math.log(size) / 2),
        (particles.positions != copies.positions).any(1).sum() > size // 2,
        run.rounds + 1,
        run.final_rounds + (power >= 1).astype(jnp.int32),
    )


def energies_of(run: Tempering, target: Target) -> Array:
    """Each particle's risk above the least one, divided by lam."""
    return (run.particles.risks - run.particles.risks.min()) / target.lam


def log_partition_of_energies(run: Tempering, target: Target) -> Array:
    """The run's log-partition, with the offset that `energies_of` uses."""
    return run.log_partition + run.power * ((run.particles.risks.min() - run.offset) / target.lam)


def step_log_weights(step: Array, energies: Array) -> Array:
    return jnp.where(energies == jnp.inf, -jnp.inf, -step * energies)


def longest_step(
    energies: Array, limit: Array, share: float = _TARGET_ESS, heaviest: float = math.inf
) -> Array:
    """The largest rise of the power, up to `limit`, that keeps `share` of the effective size.

    No weight may then be more than `heaviest` times the mean weight.
    """
    alive = (energies < jnp.inf).sum(dtype=limit.dtype)

    def keeps_enough(step: Array) -> Array:
        weights = jnp.exp(step_log_weights(step, energies))
        total = weights.sum()  # The largest weight is 1.
        return (total**2 >= share * alive * (weights * weights).sum()) & (alive <= heaviest * total)

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        safe = keeps_enough(jnp.exp(middle))
        return jnp.where(safe, middle, bracket[0]), jnp.where(safe, bracket[1], middle)

    # The bisection is on the log of the step, since the energies may be of any size.
    least = jnp.full_like(limit, math.log(jnp.finfo(limit.dtype).tiny) + 1)
    log_step, _ = lax.fori_loop(0, _BISECTIONS, halve, (least, jnp.log(jnp.maximum(limit, 1))))
    return jnp.where(keeps_enough(limit), limit, jnp.minimum(jnp.exp(log_step), limit))


def _resample(key: Array, weights: Array) -> Array:
    blackjax = import_extra("blackjax", "smc")
    with jax.numpy_dtype_promotion("standard"):  # blackjax mixes its dtypes.
        chosen = blackjax.smc.resampling.systematic(key, weights, len(weights))
        # Rounding at either end of the cumulative weights can pick a particle that has none.
        return jnp.where(weights[chosen] > 0, chosen, jnp.argmax(weights))


def _variance(weights: Array, ancestors: Array) -> Array:
    """The log-partition's variance, from how unevenly the ancestors share the final weight.

    Pairs of particles with different ancestors estimate the square of the partition function, and
    all pairs estimate its second moment. Moves that do not mix let a few ancestors take over.
    """
    shares = jax.ops.segment_sum(weights, ancestors, len(weights))
    shares /= shares.sum()
    return jnp.maximum(math.log1p(-1 / len(weights)) - jnp.log1p(-(shares * shares).sum()), 0)
