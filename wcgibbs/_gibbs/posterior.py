"""The Gibbs posterior: the tilt of a prior toward low risk."""

from __future__ import annotations

from typing import Annotated, cast

import jax
import jax.numpy as jnp
from jax import Array

from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import PyTree
from wcgibbs._core.status import nan_unless
from wcgibbs._inputs.arrays import ArrayLike, as_scalar
from wcgibbs._measures.dispatch import dispatched
from wcgibbs._measures.gaussian import Law
from wcgibbs._measures.measure import Loss, as_atoms, as_measure, reweighted
from wcgibbs._measures.resolution import MAX_UNRESOLVED, unresolved_share
from wcgibbs._measures.rules import grid_shape, rule_of
from wcgibbs._worst_case.tilts import tilted_log_weights


@dispatched
def gibbs_posterior(prior: Law, risk: Annotated[Loss, "m"], lam: Annotated[ArrayLike, ""]) -> Law:
    r"""The prior $\pi$ tilted toward models of low risk $R$.

    $$Q(w) \propto \pi(w) \exp(-R(w) / \lambda)$$

    Args:
        prior: A measure of any finite mass on `m` models, or a `Gaussian`.
        risk: A function of one model, or the array of its values: the mean loss, not the sum. A
            model of infinite risk gets no mass. A `Gaussian` needs a `Quadratic`.
        lam: The temperature. At 0 the mass goes to the minimisers, and at inf it is the prior's.

    Returns:
        A probability measure on the prior's models, or a `Gaussian` as from `tilt`.

    Examples:
        >>> import wcgibbs as wg
        >>> prior = wg.Measure.empirical([0.0, 1.0, 3.0])
        >>> print(wg.gibbs_posterior(prior, lambda w: abs(w - 1), 1.0).weights.round(3))
        [0.245 0.665 0.09 ]
    """
    measure = as_measure(prior, "prior")
    atoms, lam = as_atoms(measure, risk, "risk"), as_scalar(lam, "lam", at_least=0)
    return cast(Law, reweighted(measure, log_posterior(atoms.log_masses(), atoms.losses, lam)))


@jax.jit
def log_posterior(log_prior: Array, risks: Array, lam: Array) -> Array:
    return tilted_log_weights(
        Atoms(-risks, log_prior), nan_unless(lam >= 0, lam.astype(risks.dtype))
    )


def rule_is_too_coarse(points: PyTree, log_laws: Array) -> Array:
    """Whether the points are the nodes of a quadrature rule that cannot resolve these tilts of it.

    Any other points count as discrete, and a tilt of them may be as narrow as it likes.
    """
    shape = grid_shape(points)
    if shape is None:
        return jnp.asarray(False)
    rule = rule_of(points)
    shares = unresolved_share(log_laws, shape, rule.legendre)
    return rule.recognised & (shares > MAX_UNRESOLVED).any()
