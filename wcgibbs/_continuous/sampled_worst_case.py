"""The worst case of any loss over the KL ball around a `Density`, by sequential Monte Carlo."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._continuous.path import Stage, added_variances, num_stages, trace_path
from wcgibbs._continuous.tails import Survey, misses_mass, survey
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import rounding_of_mass
from wcgibbs._core.pytree import PyTree, assemble, take
from wcgibbs._core.status import Status, failure, first_status, inf_where, is_answer, nan_unless
from wcgibbs._gibbs.flat import checked_risk, flatten, tangent_only
from wcgibbs._gibbs.moves import Target
from wcgibbs._gibbs.smc import MAX_STDERR
from wcgibbs._gibbs.tempering import begin
from wcgibbs._inputs.arrays import ArrayLike, require_within
from wcgibbs._inputs.extras import import_extra
from wcgibbs._inputs.parameters import as_gamma, as_gammas
from wcgibbs._measures.density import Density, as_pytree_function
from wcgibbs._measures.dispatch import implements
from wcgibbs._measures.measure import Measure
from wcgibbs._measures.points import entries_per_row, num_rows, require_entries
from wcgibbs._worst_case.arguments import require_kl_ball
from wcgibbs._worst_case.solutions import (
    SampledRiskCurve,
    SampledWorstCase,
    risk_curve,
    worst_case,
    worst_case_of,
)

_MAX_WEIGHTS = 2**26
_TINY_RADIUS = 1e-6  # Below this the weights are equal to rounding, and the risk errs as the mean.


@implements(worst_case, Density)
def density_worst_case(
    reference: Density, loss: Any, gamma: ArrayLike, *, ball: Any = None, key: Any = None
) -> SampledWorstCase:
    return _worst_case(
        reference, _checked_loss(reference, loss, 1, ball, key), as_gamma(gamma), key
    )


@implements(risk_curve, Density)
def density_risk_curve(
    reference: Density, loss: Any, gammas: ArrayLike, *, ball: Any = None, key: Any = None
) -> SampledRiskCurve:
    gammas = as_gammas(gammas)
    return _curve(reference, _checked_loss(reference, loss, gammas.size, ball, key), gammas, key)


def _checked_loss(
    reference: Density, loss: Any, radii: int, ball: Any, key: Any
) -> Callable[..., Any]:
    require_kl_ball(ball, "Density", "density.samples")
    if key is None:
        raise ValueError("the worst case of a Density is sampled: pass key=jax.random.key(0)")
    import_extra("blackjax", "smc")
    size, remedy = num_rows(reference.samples), "solve fewer radii, and interpolate"
    require_within(radii * size, _MAX_WEIGHTS, "weights, one for each radius and particle", remedy)
    entries = num_stages(radii) * size * entries_per_row(reference.samples)
    require_entries(entries, f"the particles at {radii:,} radii", remedy)
    return as_pytree_function(loss, "loss")


@jax.jit
def _worst_case(reference: Density, loss: Any, gamma: Array, key: Array) -> SampledWorstCase:
    found, points = take(_solve(reference, loss, gamma[None], key), 0)
    measure = assemble(Measure, points=points, log_weights=found.measure.log_weights)
    return dataclasses.replace(found, measure=measure)


@jax.jit
def _curve(reference: Density, loss: Any, gammas: Array, key: Array) -> SampledRiskCurve:
    found, _ = _solve(reference, loss, gammas, key)
    gammas = gammas.astype(found.risk.dtype)
    return SampledRiskCurve(gammas, found.risk, found.beta, found.status, found.risk_stderr)


def _solve(
    reference: Density, loss: Any, gammas: Array, key: Array
) -> tuple[SampledWorstCase, PyTree]:
    """The worst case at each radius, without its points; and the points of each stage."""
    flat = flatten(reference.samples)
    log_prob = flat.scalar(reference.log_prob, "log_prob", "point")
    loss, gammas = flat.scalar(loss, "loss", "point"), gammas.astype(flat.start.dtype)
    risk = checked_risk(lambda vector: -loss(vector))
    target = Target(flat.frozen(log_prob), flat.frozen(risk), jnp.ones((), gammas.dtype))
    first = begin(target, flat.start)
    tails = survey(target, first.particles)
    defined = jnp.isfinite(first.particles.log_priors).all()
    needed = jnp.where(defined & ~tails.unbounded, lax.stop_gradient(gammas), 0)
    stages, slots = trace_path(key, target, first, needed)

    # The particles stay fixed, so the derivatives are those of each stage's finite measure.
    losses = jax.vmap(jax.vmap(loss))(stages.positions)
    scores = tangent_only(jax.vmap(jax.vmap(log_prob))(stages.positions))
    log_weights = stages.log_weights + scores - tangent_only(jax.vmap(log_prob)(flat.start)).mean()
    weighted = stages._replace(positions=None, log_weights=nan_unless(defined, log_weights))
    found = lax.map(lambda x: _at_radius(tails, *x), (*take((weighted, losses), slots), gammas))
    return found, jax.vmap(jax.vmap(flat.unravel))(stages.positions)


def _at_radius(tails: Survey, stage: Stage, losses: Array, gamma: Array) -> SampledWorstCase:
    atoms = Atoms(losses, stage.log_weights, absolute=True, rounding=rounding_of_mass(losses.dtype))
    worst = worst_case_of(atoms, gamma)
    fixed, losses = lax.stop_gradient((worst, losses))
    weights = fixed.measure.weights
    # The risk is the least `beta * (gamma + log-partition)`, so it errs by beta times as much.
    log_error = jnp.sqrt((stage.variances + added_variances(weights, stage.ancestors)).max())
    of_mean = losses.std(ddof=1) / math.sqrt(len(losses))
    stderr = jnp.where(gamma < _TINY_RADIUS, of_mean, fixed.beta * log_error)

    shifted = is_answer(worst.status) & (gamma > 0)
    infinite = shifted & tails.unbounded
    # A step may pass the last temperature whose tilt has a finite integral. The particles then run
    # off, and their own KL is far past the radius that they serve.
    own_kl = -stage.log_weights.mean() - math.log(len(losses))
    overshot = own_kl > 2 * gamma + 1
    missed = shifted & (overshot | misses_mass(tails, fixed.risk, fixed.beta, fixed.kl))
    status = first_status(
        (infinite, Status.NOT_INTEGRABLE),
        (missed | ((worst.status == Status.INFEASIBLE) & (gamma > 0)), Status.INACCURATE),
        (~is_answer(worst.status), worst.status),
        (stage.stalled, Status.MAX_STEPS),
        (~stage.mixed | ~(log_error <= MAX_STDERR), Status.INACCURATE),
        failure(worst.status),
    )
    sound = ~infinite & ~missed
    log_weights, beta, kl, stderr = (
        nan_unless(sound, x) for x in (worst.measure.log_weights, worst.beta, worst.kl, stderr)
    )
    measure = assemble(Measure, points=None, log_weights=log_weights)
    risk = inf_where(infinite, nan_unless(sound, worst.risk))
    return SampledWorstCase(measure, risk, beta, kl, status, stage.rounds, stderr)
