"""The Gibbs posterior over continuous models, by adaptive tempered sequential Monte Carlo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.logspace import integrate, log_normalize, log_sum_exp
from wcgibbs._core.pytree import Function, PyTree, pytree_dataclass
from wcgibbs._core.status import Checked, Status, first_status, nan_unless
from wcgibbs._gibbs.flat import checked_risk, flatten, tangent_only
from wcgibbs._gibbs.moves import Target
from wcgibbs._gibbs.tempering import temper
from wcgibbs._inputs.arrays import ArrayLike, Key, PyTreeLike, as_scalar
from wcgibbs._inputs.extras import import_extra
from wcgibbs._measures.measure import Measure
from wcgibbs._measures.points import as_particles

MAX_STDERR = 0.5  # Past this, too few ancestors are left to trust the estimate of the error.


@pytree_dataclass
class GibbsSample(Checked):
    r"""The result of `gibbs_smc`.

    Attributes:
        measure: The posterior, as equally weighted particles.
        log_partition: An estimate of $\log \mathbb{E}_\pi \exp(-R / \lambda)$, for the normalised
            prior $\pi$.
        status: A `Status`. `MAX_STEPS` means that the tempering or the moves stalled. `INACCURATE`
            means that the particles did not mix, or that `log_partition_stderr` is past 0.5.
        steps: How many rounds of resampling and moving were made.
        kl: An estimate of the posterior's KL from the normalised prior.
        log_partition_stderr: The standard error of `log_partition`, from the particles' genealogy.
            That of `kl` is about as large. It is inf if all descend from one draw.
        lam: The temperature.
        risks: The risk $R$ of each particle.
    """

    measure: Measure
    log_partition: Annotated[Array, ""]
    status: Annotated[Array, ""]
    steps: Annotated[Array, ""]
    kl: Annotated[Array, ""] | None = None
    log_partition_stderr: Annotated[Array, ""] | None = None
    lam: Annotated[Array, ""] | None = None
    risks: Annotated[Array, "particles"] | None = None

    def _advice(self) -> dict[Status, str]:
        return {
            Status.NONFINITE: "risk or log_prior is NaN, lam is not positive, or every risk is inf",
            Status.MAX_STEPS: "the particles stopped moving: use more of them, or a larger lam",
            Status.INACCURATE: "the particles did not mix: use more of them, a larger lam, or a "
            "smooth risk",
        }


def gibbs_smc(
    key: Key,
    log_prior: Callable[..., Annotated[ArrayLike, ""]],
    prior_samples: Annotated[PyTreeLike, "particles ..."],
    risk: Callable[..., Annotated[ArrayLike, ""]],
    lam: Annotated[ArrayLike, ""],
) -> GibbsSample:
    r"""Samples the Gibbs posterior with blackjax (the `smc` extra). It tunes itself.

    $$Q(w) \propto \pi(w) \exp(-R(w) / \lambda)$$

    The particles move by Hamiltonian Monte Carlo, scaled by their own covariance, and by Metropolis
    steps where gradients do not help, until they have mixed. Derivatives pass through the weights,
    not the particles, and so are consistent estimates of the true ones. It refuses $N$ particles in
    $d$ dimensions if $d^2 (N + d)$ is past 2e11.

    Args:
        key: A random key.
        log_prior: The prior's log-density at one model, up to a constant.
        prior_samples: Independent draws from the prior, a pytree of floats with a leading axis.
            They set the number of particles; a few thousand suit ten dimensions.
        risk: The mean loss of one model. It need not be smooth, and inf excludes a model.
        lam: The positive temperature.

    Returns:
        The particles, with estimates of their log-partition and KL, and a status.

    Examples:
        >>> import jax
        >>> import wcgibbs as wg
        >>> first, second = jax.random.split(jax.random.key(0))
        >>> draws = jax.random.normal(first, (4000,))
        >>> sample = wg.gibbs_smc(second, lambda w: -w * w / 2, draws, lambda w: (w - 2) ** 2, 2.0)
        >>> print(f"{sample.check().measure.expect(lambda w: w):.1f}")
        1.0
    """
    import_extra("blackjax", "smc")
    samples = as_particles(prior_samples, "prior_samples")
    lam = as_scalar(lam, "lam", above=0)
    return _sample(Function(log_prior, "log_prior"), Function(risk, "risk"), key, samples, lam)


def sample_posterior(
    log_prior: Callable[..., Any], risk: Callable[..., Any], key: Array, samples: PyTree, lam: Array
) -> GibbsSample:
    """`gibbs_smc` for checked arguments."""
    flat = flatten(samples)
    start, lam = flat.start, lam.astype(flat.start.dtype)
    prior, risk = flat.scalar(log_prior, "log_prior"), checked_risk(flat.scalar(risk, "risk"))
    # Only the values of the run count; its derivatives come from the weights below.
    run = temper(key, Target(flat.frozen(prior), flat.frozen(risk), lax.stop_gradient(lam)), start)
    positions = run.particles.positions

    risks = jax.vmap(risk)(positions)
    energies = (risks - run.offset) / lam
    log_ratios = tangent_only(jax.vmap(prior)(positions)) - tangent_only(energies)
    log_weights = log_normalize(log_ratios)
    without_offset = run.log_partition + tangent_only(
        log_sum_exp(log_ratios) - log_sum_exp(tangent_only(jax.vmap(prior)(start)))
    )
    kl = -integrate(log_weights, energies) - without_offset
    sound = jnp.isfinite(kl) & (lam > 0)
    stderr = jnp.sqrt(run.variance)
    return GibbsSample(
        Measure(jax.vmap(flat.unravel)(positions), nan_unless(sound, log_weights)),
        nan_unless(sound, without_offset - run.offset / lam),
        first_status(
            (~sound, Status.NONFINITE),
            (~run.finished, Status.MAX_STEPS),
            (~run.mixed | ~(stderr <= MAX_STDERR), Status.INACCURATE),
        ),
        run.rounds,
        nan_unless(sound, jnp.maximum(kl, 0)),
        nan_unless(sound, stderr),
        lam,
        risks,
    )


_sample = jax.jit(sample_posterior, static_argnums=(0, 1))
