"""Tempers particles toward high loss, until their KL from the reference passes every radius.

At each temperature the particles, weighted by the inverse of their tilt, are an importance sample
of the reference. That *stage* is a finite measure. Its worst case, which the KL ball's solver finds
exactly, estimates the reference's at the radii that are near the stage's own KL.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._core.logspace import integrate, log_normalize
from wcgibbs._core.pytree import select
from wcgibbs._gibbs.moves import Particles, Target
from wcgibbs._gibbs.tempering import (
    MAX_ROUNDS,
    Tempering,
    advance,
    energies_of,
    log_partition_of_energies,
    longest_step,
    step_log_weights,
)
from wcgibbs._solve.search import ceiling_of

# A tilt toward high loss has heavier tails than the law before it. With longer steps the weights
# would have heavy tails too, and the standard error would be too small. The second limit binds
# where a few particles hold all the high losses.
_TARGET_ESS, _HEAVIEST = 0.9, 2.5
_RESCALINGS = 16  # In a round.
# The log of a rescaling's factor is uniform, and its range is this long at most. No one range suits
# every law, so the log of the range is uniform too, over this span.
_LONGEST_JUMP, _JUMP_RANGE = 8, 3


class Stage(NamedTuple):
    positions: Any  # `(size, dimension)`, or None once the losses there are known.
    log_weights: Array  # They weight the particles back to the reference.
    ancestors: Array
    variances: Array  # The sum of `added_variances` over the rounds so far.
    mixed: Array
    stalled: Array
    rounds: Array


class Path(NamedTuple):
    stages: Stage  # Along a leading axis: those that serve a radius, then unused copies.
    slots: Array  # For each radius, the index of its stage.


class _State(NamedTuple):
    run: Tempering
    variances: Array
    path: Path
    num_kept: Array
    pending: Array


def num_stages(num_radii: int) -> int:
    return min(num_radii, MAX_ROUNDS + 1)


def trace_path(key: Array, target: Target, first: Tempering, gammas: Array) -> Path:
    """The first stage that reaches each radius. The target's risk is the negated loss."""
    limit = jnp.asarray(ceiling_of(gammas.dtype), gammas.dtype)
    advance_key, rescale_key = jax.random.split(key)
    centre = first.particles.positions.mean(0)

    def next_run(run: Tempering, step: Array) -> Tempering:
        run = advance(advance_key, target, run, run.power + step)
        own_key = jax.random.fold_in(rescale_key, run.rounds)
        return run._replace(particles=_rescale(own_key, target, run, centre))

    def stage_of(run: Tempering, variances: Array) -> Stage:
        energies = energies_of(run, target)
        untilted = log_partition_of_energies(run, target) + run.power * energies
        log_weights = jnp.where(run.rounds > 0, untilted, 0) - math.log(len(energies))
        stalled = ~run.moving | (run.rounds >= MAX_ROUNDS)
        positions = run.particles.positions
        return Stage(
            positions, log_weights, run.ancestors, variances, run.mixed, stalled, run.rounds
        )

    def one_round(state: _State) -> _State:
        """Chooses the next step, and keeps this stage for the radii within its reach."""
        run, (stages, slots) = state.run, state.path
        stage, energies = stage_of(run, state.variances), energies_of(run, target)
        step = longest_step(energies, limit, _TARGET_ESS, _HEAVIEST)
        weights = jnp.exp(log_normalize(step_log_weights(step, energies)))
        # The reach ignores the limit on the heaviest weight. Otherwise it could be less than the
        # noise in the next stage's own KL, and a radius could fall between the two stages.
        stride = longest_step(energies, limit, _TARGET_ESS)
        farthest = log_normalize(step_log_weights(stride, energies))
        reach = integrate(farthest, farthest - stage.log_weights)
        # If no step is too long, nearly all the particles share the largest loss.
        last = (step == limit) | (run.rounds >= MAX_ROUNDS) | jnp.isnan(run.log_partition)
        served = state.pending & (last | ~(gammas > reach))
        pending = state.pending & ~served
        return _State(
            lax.cond(pending.any(), next_run, lambda run, _: run, run, step),
            state.variances + added_variances(weights, run.ancestors),
            Path(
                jax.tree.map(lambda kept, new: kept.at[state.num_kept].set(new), stages, stage),
                jnp.where(served, state.num_kept, slots),
            ),
            state.num_kept + served.any().astype(jnp.int32),
            pending,
        )

    none, size = jnp.zeros(2, gammas.dtype), num_stages(len(gammas))
    stages = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), stage_of(first, none))
    path = Path(stages, jnp.zeros_like(gammas, jnp.int32))
    start = _State(first, none, path, jnp.int32(0), jnp.ones_like(gammas, bool))
    return lax.while_loop(lambda state: state.pending.any(), one_round, start).path


def _rescale(key: Array, target: Target, run: Tempering, centre: Array) -> Particles:
    """Metropolis steps that multiply each particle's offset from `centre` by a random factor.

    The moves in `advance` have a fixed length, so they cannot cross a tail that spans orders of
    magnitude, and the risk would come out too low. These steps scale all the coordinates and a
    random one in turn.
    """
    (size, dimension), dtype = run.particles.positions.shape, centre.dtype

    def step(particles: Particles, job: tuple[Array, Array]) -> tuple[Particles, None]:
        (width, jump, axis, threshold), all_axes = job
        log_factor = _LONGEST_JUMP * (2 * jump - 1) * jnp.exp(-_JUMP_RANGE * width)
        on_axis = (
            jnp.arange(dimension, dtype=dtype)[None, :] == jnp.floor(axis * dimension)[:, None]
        )
        log_factors = jnp.where(all_axes | on_axis, log_factor[:, None], 0)
        offsets = particles.positions - centre[None, :]
        proposed = target.evaluate(particles.positions + jnp.expm1(log_factors) * offsets)
        log_ratio = (
            (proposed.log_priors - particles.log_priors)
            - run.power * (proposed.risks - particles.risks)
            + log_factors.sum(1)  # The log of the Jacobian.
        )
        return jax.vmap(select)(jnp.log1p(-threshold) < log_ratio, proposed, particles), None

    noise = jax.random.uniform(key, (_RESCALINGS, 4, size), dtype)
    return lax.scan(step, run.particles, (noise, np.arange(_RESCALINGS) % 2 == 0))[0]


def added_variances(weights: Array, ancestors: Array) -> Array:
    """Two estimates of what one reweighting adds to the variance of the log-partition.

    The first is the rise of the genealogy's estimate, as in `tempering`. It leaves out the rise
    that resampling causes, which would dominate in steps as short as these. The second is for
    independent particles. The true variance is no less, so it is a floor for the noisier first.
    """
    size = len(weights)
    change = weights - 1 / size
    counts = jax.ops.segment_sum(jnp.ones_like(weights), ancestors, size)
    moved = jax.ops.segment_sum(change, ancestors, size)
    rise = (moved * (2 * (counts - 1) / size + moved)).sum() / (1 - ((counts / size) ** 2).sum())
    return jnp.stack([-jnp.log1p(-rise), (change * change).sum()])
