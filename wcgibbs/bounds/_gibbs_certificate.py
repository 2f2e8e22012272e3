"""The Gibbs posterior of least PAC-Bayes bound, and its guarantee under a shift.

The bound holds for all posteriors at once and is computed afresh for the one that is returned, so
a poor search could loosen it but never break it.
"""

from __future__ import annotations

import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.derivative import push_forward, with_derivative
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.divergence import kl_density
from wcgibbs._core.logspace import integrate, log_normalize, rounding_of_mass
from wcgibbs._core.pytree import pytree_dataclass, static
from wcgibbs._core.status import Checked, Status, first_status, nan_unless
from wcgibbs._generalization.band import as_certifiable, require_in_range
from wcgibbs._gibbs.smc import GibbsSample
from wcgibbs._inputs.arrays import ArrayLike, as_scalar, is_concrete
from wcgibbs._inputs.parameters import as_gamma
from wcgibbs._measures.measure import (
    Loss,
    Measure,
    as_atoms,
    as_measure,
    as_probability,
    reweighted,
)
from wcgibbs._measures.points import to_device
from wcgibbs.balls import Ball
from wcgibbs.bounds._certificates import (
    kl_budget,
    log_inv_delta_of,
    pac_bayes_bound,
    worst_case_rounded_up,
)
from wcgibbs.bounds._inverse_kl import at_most, rounded_up

_GRID = 65  # The size is odd, so that the grid holds a sample's own temperature.
_MAX_C = 40.0  # Past this C, the `1 - exp(-C)` of `_catoni_bound` is 1 even in float64.
_LEAST_EFFECTIVE = 0.5  # The share of a sample's effective size that a reweighting must keep.


@pytree_dataclass
class GibbsCertificate(Checked):
    """The result of `gibbs_certificate`.

    Attributes:
        risk: The bound on the risk averaged over `posterior`, under any shift within gamma. It does
            not cover one model drawn from `posterior`.
        lam: The posterior's temperature.
        posterior: The Gibbs posterior of least bound. It is the same at every gamma.
        kl: Its KL from the prior.
        train_risk: Its mean loss on the training rows.
        status: A `Status`: `NONFINITE` for a traced argument out of its range, or that of a failed
            sample.
        sampled: Whether it comes from a `gibbs_smc` sample. Then `kl` and `train_risk` are
            estimates, and `risk` does not cover their Monte Carlo error.
    """

    risk: Annotated[Array, ""]
    lam: Annotated[Array, ""]
    posterior: Measure
    kl: Annotated[Array, ""]
    train_risk: Annotated[Array, ""]
    status: Annotated[Array, ""]
    sampled: bool = static(False)

    def _advice(self) -> dict[Status, str]:
        sample = "the sample failed: its own check() says what to do"
        return {
            Status.NONFINITE: "an input is NaN, a risk is outside [0, 1], the prior's mass is not "
            "1, n, gamma or level is out of its range, or the ball could not be solved",
            Status.MAX_STEPS: sample,
            Status.INACCURATE: sample,
        }


def gibbs_certificate(
    prior: Measure | GibbsSample,
    train_risks: Annotated[Loss, "m"],
    n: Annotated[ArrayLike, ""],
    *,
    gamma: Annotated[ArrayLike, ""] = 0,
    level: Annotated[ArrayLike, ""] = 0.95,
    ball: Ball | None = None,
) -> GibbsCertificate:
    r"""The Gibbs posterior of least `pac_bayes` bound, and its guarantee under a shift.

    With $\pi$ the prior and $r$ the training risk of a loss in $[0, 1]$, it finds

    $$R = \min_\lambda \text{pac\_bayes}(\mathbb{E}_{Q} r, \mathrm{KL}(Q \,\|\, \pi), n), \qquad
    Q(w) \propto \pi(w) \exp(-r(w) / \lambda).$$

    No posterior of another form gets a smaller bound. The certificate is the worst-case risk,
    within `gamma`, of a 0-1 loss of mean $R$. With probability `level` over $n$ independent rows,
    no shift of the population within `gamma` takes the risk, averaged over the models of $Q$, past
    the certificate.

    **From a `gibbs_smc` sample, Monte Carlo error is not covered.** The particles are reweighted to
    the best of the temperatures that keep half of their effective size. If `lam` comes back far
    from the sample's, sample again there. The sample may have used a smooth surrogate of the risk.

    Args:
        prior: A probability measure on `m` models, or the result of `gibbs_smc`. Either way the
            prior must not depend on the `n` rows.
        train_risks: A function of one model, or the array of its values: the mean loss on the rows.
        n: The number of rows.
        gamma: The radius of the shift.
        level: The probability that the bound holds.
        ball: One of `wcgibbs.balls` except `WithinGroups` and `Moments`; KL by default.

    Returns:
        The certificate and its posterior, differentiable in every array.

    Examples:
        >>> import wcgibbs as wg
        >>> prior, risks = wg.Measure.empirical([0, 1, 2]), [0.1, 0.12, 0.4]
        >>> for gamma in (0, 0.1):
        ...     found = wg.bounds.gibbs_certificate(prior, risks, 500, gamma=gamma).check()
        ...     print(f"{found.train_risk:.3f} {found.risk:.3f}")
        0.100 0.162
        0.100 0.345
    """
    if isinstance(prior, GibbsSample):
        if prior.kl is None or prior.lam is None or prior.risks is None:
            raise ValueError(
                "prior must be a sample as gibbs_smc returns it, with kl, lam and risks"
            )
        models, sample, valid = as_measure(prior.measure, "the sample"), prior, None
    else:
        sample, (models, valid) = None, as_probability(prior, "prior")
    atoms = as_atoms(models, train_risks, "train_risks")
    if is_concrete(atoms):
        risks, log_prior = jax.device_get((atoms.losses, atoms.log_weights))
        excused = ~(log_prior > -np.inf) | (abs(risks - 1) <= rounding_of_mass(risks.dtype))
        require_in_range(np.where(excused, 0, risks), 0, 1, "train_risks")
    scalars = as_scalar(n, "n", at_least=1), log_inv_delta_of(level), as_gamma(gamma)
    return _certify(as_certifiable(ball), models, atoms, sample, valid, *map(to_device, scalars))


class _Problem(NamedTuple):
    log_prior: Array
    risks: Array
    n: Array
    log_inv_delta: Array


class _Posterior(NamedTuple):
    lam: Array
    log_weights: Array
    kl: Array
    train_risk: Array


@jax.jit
def _certify(
    ball: Ball,
    models: Measure,
    atoms: Atoms,
    sample: GibbsSample | None,
    normalized: Array | None,
    n: Array,
    log_inv_delta: Array,
    gamma: Array,
) -> GibbsCertificate:
    """Finds the best posterior, and computes its bound with every rounding error taken upward."""
    risks = atoms.only_live(atoms.losses)
    valid = ((risks >= 0) & (risks <= 1 + rounding_of_mass(risks.dtype))).all()
    valid &= True if normalized is None else normalized
    n, log_inv_delta = n.astype(risks.dtype), log_inv_delta.astype(risks.dtype)
    problem = _Problem(log_normalize(atoms.log_masses()), risks, n, log_inv_delta)
    best = _best_of_prior(problem) if sample is None else _best_near(sample, problem)

    # A log-weight's rounding error grows with its size. The risk and the KL inherit that error.
    rounding = 4 - integrate(best.log_weights, problem.log_prior)
    train_risk = at_most(rounded_up(best.train_risk, 4, best.train_risk * rounding), 1)
    mean = pac_bayes_bound(train_risk, rounded_up(best.kl, 4, rounding**2), n, log_inv_delta)
    outcomes = jnp.array([1, 0], mean.dtype)
    risk = worst_case_rounded_up(ball, outcomes, jnp.stack([mean, 1 - mean]), gamma)

    valid &= ~jnp.isnan(risk)
    status = first_status(
        (~valid, Status.NONFINITE), (valid, Status.CONVERGED if sample is None else sample.status)
    )
    risk, lam, log_weights, kl, train_risk = (nan_unless(valid, x) for x in (risk, *best))
    posterior = reweighted(models, log_weights)
    return GibbsCertificate(risk, lam, posterior, kl, train_risk, status, sample is not None)


def _posterior_at(log_c: Array, problem: _Problem) -> _Posterior:
    """The Gibbs posterior at `lam = 1 / (n C)`."""
    log_prior, risks, n, _ = problem
    lam = jnp.exp(-log_c) / n
    least = lax.stop_gradient(risks).min(where=log_prior > -jnp.inf, initial=1)
    log_weights = log_normalize(log_prior - (risks - least) / lam)
    kl = kl_density(log_weights, log_prior).sum()
    return _Posterior(lam, log_weights, kl, least + integrate(log_weights, risks - least))


def _catoni_bound(log_c: Array, problem: _Problem) -> tuple[Array, Array]:
    """Catoni's bound at C, and a number with the sign of its derivative in C.

    For a training risk q and a KL budget b, the bound is `(1 - exp(-(C q + b))) / (1 - exp(-C))`.
    Its minimum over C > 0 is the PAC-Bayes-kl bound. The Gibbs posterior at C minimises `C q + b`,
    whose derivative in C is therefore q.
    """
    c, posterior = jnp.exp(log_c), _posterior_at(log_c, problem)
    exponent = c * posterior.train_risk + kl_budget(posterior.kl, *problem[2:])
    bound = jnp.expm1(-exponent) / jnp.expm1(-c)
    positive = jnp.maximum(posterior.train_risk, jnp.finfo(bound.dtype).tiny ** 0.25)
    return bound, jnp.log(positive / bound) + (c - exponent)


def _best_of_prior(problem: _Problem) -> _Posterior:
    """The bound can have several local minima, so a grid picks one and bisection refines it."""
    fixed = lax.stop_gradient(problem)
    dtype = fixed.risks.dtype
    # The best C is the bound's logit minus the risk's logit, which is at least 1 / sqrt(n).
    least = -jnp.log(fixed.n) / 2
    grid = least + (math.log(_MAX_C) - least) * jnp.linspace(0, 1, _GRID, dtype=dtype)
    lowest = jnp.argmin(lax.map(lambda x: _catoni_bound(x, fixed)[0], grid))

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        rising = _catoni_bound(middle, fixed)[1] > 0
        return jnp.where(rising, bracket[0], middle), jnp.where(rising, middle, bracket[1])

    bracket = grid[jnp.maximum(lowest - 1, 0)], grid[jnp.minimum(lowest + 1, _GRID - 1)]
    root = lax.fori_loop(0, jnp.finfo(dtype).nmant, halve, bracket)[1]
    return _posterior_at(with_derivative(_log_c_rule, root, problem), problem)


def _log_c_rule(log_c: Array, problem: _Problem, moves: _Problem) -> Array:
    """The implicit derivative of the minimiser. It is 0 where the bound only levels off."""

    def slope(log_c: Array, problem: _Problem) -> Array:
        return _catoni_bound(log_c, problem)[1]

    residual, curvature = jax.value_and_grad(slope)(log_c, problem)
    at_minimum = (abs(residual) < 1e-3) & (curvature > 0)
    drift = push_forward(slope, (log_c, problem), (None, moves))
    return drift * jnp.where(at_minimum, -1 / jnp.where(at_minimum, curvature, 1), 0)


def _best_near(sample: GibbsSample, problem: _Problem) -> _Posterior:
    """Reweights the particles to nearby temperatures. `problem.log_prior` holds their weights."""
    log_sample, risks, n, log_inv_delta = problem
    own_lam, own_kl, own_risks = (
        jnp.asarray(x, risks.dtype) for x in (sample.lam, sample.kl, sample.risks)
    )
    # With the energies centred, the sample's log-density against the prior is `own_kl - energies`.
    energies = (own_risks - integrate(log_sample, own_risks)) / own_lam

    def reweighted_by(log_factor: Array) -> _Posterior:
        log_weights = log_normalize(log_sample - jnp.expm1(log_factor) * energies)
        kl = own_kl - integrate(log_weights, energies) + kl_density(log_weights, log_sample).sum()
        lam = own_lam * jnp.exp(-log_factor)
        return _Posterior(lam, log_weights, jnp.maximum(kl, 0), integrate(log_weights, risks))

    def bound(log_factor: Array) -> Array:
        found = reweighted_by(log_factor)
        effective = jnp.exp(2 * log_sample).sum() / jnp.exp(2 * found.log_weights).sum()
        value = pac_bayes_bound(found.train_risk, found.kl, n, log_inv_delta)
        return jnp.where(effective >= _LEAST_EFFECTIVE, value, jnp.inf)

    # The grid spans tilts of up to one standard deviation of the energies. For normal energies, the
    # largest would keep 1 / e of the effective size.
    reach = lax.rsqrt(jnp.maximum(lax.stop_gradient(integrate(log_sample, energies**2)), 1))
    grid = reach * jnp.linspace(-1, 1, _GRID, dtype=risks.dtype)
    return reweighted_by(grid[jnp.argmin(lax.map(bound, grid))])
