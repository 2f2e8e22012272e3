"""The exponential tilt of a measure, and its log-partition function."""

from __future__ import annotations

from typing import Annotated, cast

import jax
import jax.numpy as jnp
from jax import Array

from wcgibbs._core.atoms import Atoms
from wcgibbs._core.exponential import InverseBeta, cumulant, invert, log_tilt
from wcgibbs._core.logspace import log_sum_exp, snap
from wcgibbs._inputs.arrays import ArrayLike, as_scalar
from wcgibbs._measures.dispatch import dispatched
from wcgibbs._measures.gaussian import Gaussian, Law
from wcgibbs._measures.measure import Loss, Measure, as_atoms, as_measure, reweighted, rounding_of


@dispatched
def log_partition(
    reference: Measure | Gaussian, loss: Annotated[Loss, "n"], t: Annotated[ArrayLike, ""]
) -> Annotated[Array, ""]:
    r"""The log of a tilt's normaliser: the cumulant function of the loss, if the mass is 1.

    $$J(t) = \log \sum_i p_i \exp(t \ell_i)$$

    Args:
        reference: $p$, a measure of any finite mass, or a `Gaussian`.
        loss: A function of one point, or the array of its values. A `Gaussian` needs a `Quadratic`.
        t: The inverse temperature, of either sign.

    Returns:
        $J(t)$; -inf if the reference has no mass, and inf if a Gaussian's integral is not finite.

    Examples:
        >>> import wcgibbs as wg
        >>> data = wg.Measure.empirical([0.0, 1.0, 3.0])
        >>> print(f"{wg.log_partition(data, lambda z: z, 0.5):.3f}")
        0.866
    """
    reference = as_measure(reference, "reference")
    return _log_partition(as_atoms(reference, loss), as_scalar(t, "t"), rounding_of(reference))


@jax.jit(static_argnums=2)
def _log_partition(atoms: Atoms, t: Array, rounding: float) -> Array:
    t = t.astype(atoms.losses.dtype)
    anchor, excess = cumulant(atoms, InverseBeta(t, jnp.ones_like(t)))
    # `cumulant` splits J(t) into `t * anchor + excess`. The anchor needs a derivative only at a
    # beta of 0 or inf; here `excess` carries the whole derivative.
    anchor = jax.lax.stop_gradient(anchor)
    log_mass = snap(log_sum_exp(atoms.log_masses()), rounding)
    value = log_mass + (jnp.where(jnp.isinf(t) & (anchor == 0), 0, t * anchor) + excess)
    return jnp.where(log_mass == -jnp.inf, -jnp.inf, value)


@dispatched
def tilt(reference: Law, loss: Annotated[Loss, "n"], beta: Annotated[ArrayLike, ""]) -> Law:
    r"""The reference $p$ reweighted exponentially by the loss.

    $$q_i = \frac{p_i \exp(\ell_i / \beta)}{\sum_j p_j \exp(\ell_j / \beta)}$$

    Args:
        reference: A measure of any finite mass, or a `Gaussian`.
        loss: A function of one point, or the array of its values. An atom gets no mass if
            `loss / beta` is -inf. A `Gaussian` needs a `Quadratic`.
        beta: The temperature. A negative one favours low losses, inf normalises the reference, and
            0 conditions it on its largest loss.

    Returns:
        A probability measure on the reference's points. If there is none, as when a loss with mass
        is NaN, every weight is NaN. The tilt of a `Gaussian` is a `Gaussian`, whose `status` is
        `NOT_INTEGRABLE` if there is none.

    Examples:
        >>> import wcgibbs as wg
        >>> print(wg.tilt(wg.Measure.empirical([0.0, 1.0, 3.0]), lambda z: z, 1.0).weights.round(2))
        [0.04 0.11 0.84]
    """
    measure = as_measure(reference, "reference")
    log_weights = tilted_log_weights(as_atoms(measure, loss), as_scalar(beta, "beta"))
    return cast(Law, reweighted(measure, log_weights))


@jax.jit
def tilted_log_weights(atoms: Atoms, beta: Array) -> Array:
    return log_tilt(atoms, invert(beta.astype(atoms.losses.dtype)))
