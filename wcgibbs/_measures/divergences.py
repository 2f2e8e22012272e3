"""Divergences between measures, whose supports are matched by value. Logs are natural."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import jax
from jax import Array

from wcgibbs._core import divergence
from wcgibbs._core.logspace import integrate
from wcgibbs._core.status import nan_unless
from wcgibbs._measures.algebra import align, same_support
from wcgibbs._measures.dispatch import dispatched
from wcgibbs._measures.gaussian import Gaussian
from wcgibbs._measures.measure import Measure, as_measure, common_log_weights, is_known_false
from wcgibbs._measures.rules import are_overlapping_rules

Divergence = Callable[[Array, Array], Array]


def _between(formula: Divergence, p: Measure | Gaussian, q: Measure | Gaussian) -> Array:
    """Aligns the two measures, and applies `formula` to their log-weights."""
    p, q = as_measure(p, "p"), as_measure(q, "q")
    same = same_support(p.points, q.points)
    if same is True:
        return _apply(formula, *common_log_weights(p, q), None)
    comparable = ~are_overlapping_rules(p.points, q.points)
    if same is not False:
        comparable |= same
    if is_known_false(comparable):
        raise ValueError(
            "the measures are on different quadrature rules, which share almost no points: "
            "reweight one grid, as in grid.reweight(log_density), to make both"
        )
    return _apply(formula, *common_log_weights(*align(p, q)), comparable)


@jax.jit(static_argnums=0)
def _apply(formula: Divergence, log_p: Array, log_q: Array, comparable: Array | None) -> Array:
    value = formula(log_p, log_q)
    return value if comparable is None else nan_unless(comparable, value)


@dispatched
def kl(p: Measure | Gaussian, q: Measure | Gaussian) -> Annotated[Array, ""]:
    r"""The Kullback-Leibler divergence, in nats.

    $$\mathrm{KL}(p \,\|\, q) = \sum_i p_i \log \frac{p_i}{q_i}$$

    Like the other divergences, it matches points by value, and does not normalise. It refuses two
    different quadrature rules, or gives NaN if they are traced.

    Args:
        p: A measure of any finite mass, or a `Gaussian`.
        q: Another, on points of the same kind.

    Returns:
        The divergence, which is never negative between probability measures; inf where `p` has
        mass and `q` has none.

    Examples:
        >>> import wcgibbs as wg
        >>> p, q = wg.Measure.empirical([0.0, 1.0], [1, 3]), wg.Measure.empirical([0.0, 1.0])
        >>> print(f"{wg.kl(p, q):.4f}")
        0.1308
    """
    return _between(divergence.kl, p, q)


@dispatched
def jeffreys(p: Measure | Gaussian, q: Measure | Gaussian) -> Annotated[Array, ""]:
    r"""The symmetrised KL divergence.

    $$\mathrm{KL}(p \,\|\, q) + \mathrm{KL}(q \,\|\, p)$$

    Args:
        p: A measure of any finite mass, or a `Gaussian`.
        q: Another, matched as by `kl`.

    Returns:
        The divergence; inf unless both have mass on the same points.

    Examples:
        >>> import wcgibbs as wg
        >>> p, q = wg.Measure.empirical([0.0, 1.0], [1, 3]), wg.Measure.empirical([0.0, 1.0])
        >>> print(f"{wg.jeffreys(p, q):.4f}")
        0.2747
    """
    return _between(divergence.jeffreys, p, q)


def jensen_shannon(p: Measure, q: Measure) -> Annotated[Array, ""]:
    r"""The mean KL of two measures from their even mixture $m = (p + q) / 2$.

    $$\frac{\mathrm{KL}(p \,\|\, m) + \mathrm{KL}(q \,\|\, m)}{2}$$

    Args:
        p: A measure of any finite mass.
        q: Another, matched as by `kl`.

    Returns:
        The divergence; at most $\log 2$ between probability measures.

    Examples:
        >>> import wcgibbs as wg
        >>> p, q = wg.Measure.empirical([0.0, 1.0], [1, 3]), wg.Measure.empirical([0.0, 1.0])
        >>> print(f"{wg.jensen_shannon(p, q):.4f}")
        0.0338
    """
    return _between(divergence.jensen_shannon, p, q)


def total_variation(p: Measure, q: Measure) -> Annotated[Array, ""]:
    r"""The total variation distance.

    $$\frac{1}{2} \sum_i |p_i - q_i|$$

    Args:
        p: A measure of any finite mass.
        q: Another, matched as by `kl`.

    Returns:
        The distance; at most 1 between probability measures.

    Examples:
        >>> import wcgibbs as wg
        >>> p, q = wg.Measure.empirical([0.0, 1.0], [1, 3]), wg.Measure.empirical([0.0, 1.0])
        >>> print(f"{wg.total_variation(p, q):.2f}")
        0.25
    """
    return _between(divergence.total_variation, p, q)


@dispatched
def entropy(p: Measure | Gaussian, base: Measure | Gaussian | None = None) -> Annotated[Array, ""]:
    r"""Shannon's entropy by default, and the differential one over a Lebesgue base $b$.

    $$-\mathrm{KL}(p \,\|\, b) = -\sum_i p_i \log \frac{p_i}{b_i}$$

    Args:
        p: A measure, or a `Gaussian`. For another continuous law, make it by reweighting `base`.
        base: By default it counts the atoms of `p`, so merge `p` first if equal points are one
            outcome. For a `Gaussian` it is Lebesgue measure by default, or another `Gaussian`.

    Returns:
        The entropy, in nats.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.entropy(wg.Measure.empirical([0.0, 1.0])):.4f}")
        0.6931
    """
    if base is not None:
        return -kl(p, as_measure(base, "base"))
    return _entropy(as_measure(p, "p").log_weights)


@jax.jit
def _entropy(log_weights: Array) -> Array:
    return integrate(log_weights, -log_weights)
