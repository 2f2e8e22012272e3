"""The worst case over a ball around a measure."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Generic, overload

import jax
import jax.numpy as jnp
from jax import Array

from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import log_normalize
from wcgibbs._core.pytree import PyTree, assemble, pytree_dataclass
from wcgibbs._core.status import Checked, Status, nan_unless
from wcgibbs._inputs.arrays import ArrayLike, Key, as_scalar
from wcgibbs._inputs.parameters import as_gamma, as_gammas
from wcgibbs._measures.density import Density
from wcgibbs._measures.dispatch import dispatched
from wcgibbs._measures.gaussian import Gaussian, Law
from wcgibbs._measures.measure import Loss, Measure, as_measure, reweighted
from wcgibbs._measures.rules import rule_of
from wcgibbs._worst_case.arguments import as_problem, may_be_heavy
from wcgibbs._worst_case.driver import kl_of, least_gamma, log_weights_of, solve
from wcgibbs._worst_case.quadrature import checked_status, is_unresolved, nodes_to_check
from wcgibbs.balls import KL, Ball


class _Solved(Checked):
    """A result whose reference may be a quadrature rule."""

    def _advice(self) -> dict[Status, str]:
        return {
            Status.INACCURATE: "the answer failed its check of accuracy: use float64. If the "
            "reference is a quadrature rule, raise num; if that never helps, the risk is infinite"
        }


@pytree_dataclass
class WorstCase(_Solved, Generic[Law]):
    """The result of `worst_case`.

    Attributes:
        measure: The worst-case probability measure, on the reference's points. Around a `Gaussian`
            it is a `Gaussian`.
        risk: The expected loss under it.
        beta: The derivative of `risk` in gamma. For the KL ball it is the tilt's temperature.
        kl: Its KL from the reference, whatever the ball. For the KL ball that is gamma, or less if
            the ball is saturated.
        status: A `Status`, as an integer array.
        steps: How many steps the solver took.

    Examples:
        >>> import wcgibbs as wg
        >>> worst = wg.worst_case(wg.Measure.empirical([0.0, 1.0, 3.0]), lambda z: z, 0.2)
        >>> print(f"{worst.beta:.4f} {worst.kl:.4f}")
        1.9593 0.2000
    """

    measure: Law
    risk: Array
    beta: Array
    kl: Array
    status: Array
    steps: Array


@pytree_dataclass
class RiskCurve(_Solved):
    """The result of `risk_curve`. Each field has one entry for each radius.

    Attributes:
        gamma: The radii, in the order given.
        risk: The worst-case risk.
        beta: Its derivative in gamma.
        status: A `Status`, as an integer array.

    Examples:
        >>> import wcgibbs as wg
        >>> curve = wg.risk_curve(wg.Measure.empirical([0.0, 1.0, 3.0]), lambda z: z, [0, 0.2, 5])
        >>> [wg.Status(code).name for code in curve.status]
        ['REFERENCE', 'CONVERGED', 'SATURATED']
    """

    gamma: Array
    risk: Array
    beta: Array
    status: Array


class _Sampled(Checked):
    """A result that comes from the particles of a `Density`."""

    def _advice(self) -> dict[Status, str]:
        return {
            Status.NONFINITE: "gamma is NaN, or the loss or log_prob is not finite at a sample",
            Status.MAX_STEPS: "the particles stopped moving: use more samples, float64 or a "
            "smaller gamma",
            Status.INACCURATE: "the particles did not mix, or missed a region of high loss: use "
            "more samples or a smooth loss, and make log_prob -inf outside its support",
            Status.NOT_INTEGRABLE: "the risk is infinite, since the loss outgrows the "
            "log-density: bound the loss, or use a law with lighter tails",
        }


@pytree_dataclass
class SampledWorstCase(_Sampled, WorstCase[Measure]):
    """A `WorstCase` around a `Density`. Its measure is weighted particles, and `steps` are rounds.

    Attributes:
        risk_stderr: The standard error of `risk`, from the particles' genealogy.
    """

    risk_stderr: Array


@pytree_dataclass
class SampledRiskCurve(_Sampled, RiskCurve):
    """A `RiskCurve` around a `Density`. One run gives every radius, so their errors are related.

    Attributes:
        risk_stderr: The standard error of each `risk`.
    """

    risk_stderr: Array


@overload
def worst_case(
    reference: Law,
    loss: Loss,
    gamma: ArrayLike,
    *,
    ball: Ball | None = None,
    key: Key | None = None,
) -> WorstCase[Law]: ...
@overload
def worst_case(
    reference: Density, loss: Loss, gamma: ArrayLike, *, ball: Ball | None = None, key: Key
) -> SampledWorstCase: ...
@dispatched
def worst_case(
    reference: Measure | Gaussian | Density,
    loss: Annotated[Loss, "n"],
    gamma: Annotated[ArrayLike, ""],
    *,
    ball: Ball | None = None,
    key: Key | None = None,
) -> WorstCase:
    r"""The probability measure of largest expected loss within `gamma` of the reference $p$.

    For the KL ball it is the exponential tilt whose temperature $\beta$ makes its KL equal gamma:

    $$q_i \propto p_i \exp(\ell_i / \beta), \qquad \mathrm{KL}(q \,\|\, p) = \gamma.$$

    If gamma is large enough to put all the mass on the largest loss, the status is `SATURATED`.
    If the reference is a quadrature rule that cannot resolve the worst case, as when the true risk
    is infinite, the status is `INACCURATE`.

    The reference may also be a [continuous law](../continuous.md), for the KL ball alone. A
    `Gaussian` with a `Quadratic` loss is solved exactly. A `Density` takes any loss function and a
    `key`, and gives a `SampledWorstCase`.

    Args:
        reference: A probability measure on `n` atoms. The KL ball takes any finite mass $M$, and is
            empty below $\gamma = -\log M$.
        loss: A function of one point, or the array of its values.
        gamma: The radius.
        ball: One of `wcgibbs.balls`; KL by default.
        key: A random key, which only a `Density` uses.

    Returns:
        The measure, its risk and a status.

    Examples:
        >>> import wcgibbs as wg
        >>> worst = wg.worst_case(wg.Measure.empirical([0.0, 1.0, 3.0]), lambda z: z, 0.2).check()
        >>> print(f"{worst.risk:.4f}", worst.measure.weights.round(2))
        2.1314 [0.14 0.23 0.63]
    """
    reference = as_measure(reference, "reference")
    ball, atoms = as_problem(reference, loss, ball)
    gamma = as_gamma(gamma, lambda: may_be_heavy(reference))
    worst = worst_case_of(atoms, gamma, ball, nodes_to_check(reference, atoms))
    return dataclasses.replace(worst, measure=reweighted(reference, worst.measure.log_weights))


@jax.jit
def worst_case_of(
    atoms: Atoms, gamma: Array, ball: Ball | None = None, nodes: PyTree = None
) -> WorstCase:
    """The worst case of a vector of atoms. Its measure has log-weights but no points.

    `nodes` are the reference's points, if it may be a quadrature rule.
    """
    ball = KL() if ball is None else ball
    solution = solve(ball, atoms, gamma)
    log_weights = log_normalize(log_weights_of(ball, atoms, gamma, solution))
    kl = kl_of(ball, atoms, solution, log_weights)
    measure = assemble(Measure, points=None, log_weights=log_weights)
    status = checked_status(nodes, ball, atoms, gamma, solution)
    return WorstCase(measure, solution.risk, solution.beta, kl, status, solution.steps)


@overload
def risk_curve(
    reference: Measure | Gaussian,
    loss: Loss,
    gammas: ArrayLike,
    *,
    ball: Ball | None = None,
    key: Key | None = None,
) -> RiskCurve: ...
@overload
def risk_curve(
    reference: Density, loss: Loss, gammas: ArrayLike, *, ball: Ball | None = None, key: Key
) -> SampledRiskCurve: ...
@dispatched
def risk_curve(
    reference: Measure | Gaussian | Density,
    loss: Annotated[Loss, "n"],
    gammas: Annotated[ArrayLike, "radii"],
    *,
    ball: Ball | None = None,
    key: Key | None = None,
) -> RiskCurve:
    r"""The worst-case risk at many radii, for the cost of a few.

    $$R(\gamma) = \max_{q \in B_\gamma(p)} \mathbb{E}_q[\ell]$$

    The radii share their passes over the data. Neither the result nor its gradient holds an array
    of shape (radii, atoms).

    Args:
        reference: $p$, as for `worst_case`.
        loss: A function of one point, or the array of its values.
        gammas: Up to 1e7 radii, in any order.
        ball: $B$, one of `wcgibbs.balls`; KL by default.
        key: A random key, which only a `Density` uses.

    Returns:
        The risk, its slope and a status at each radius. A `Density` gives a `SampledRiskCurve`,
        from one run of its particles.

    Examples:
        >>> import wcgibbs as wg
        >>> curve = wg.risk_curve(wg.Measure.empirical([0.0, 1.0, 3.0]), lambda z: z, [0, 0.2, 5])
        >>> print(curve.check().risk.round(2))
        [1.33 2.13 3.  ]
    """
    reference = as_measure(reference, "reference")
    ball, atoms = as_problem(reference, loss, ball)
    gammas = as_gammas(gammas, lambda: may_be_heavy(reference))
    return _curve(ball, atoms, gammas, nodes_to_check(reference, atoms))


@jax.jit
def _curve(ball: Ball, atoms: Atoms, gammas: Array, nodes: PyTree) -> RiskCurve:
    solution = solve(ball, atoms, gammas)
    status = checked_status(nodes, ball, atoms, gammas, solution)
    return RiskCurve(gammas.astype(solution.risk.dtype), solution.risk, solution.beta, status)


@dispatched
def breaking_gamma(
    reference: Measure | Gaussian,
    loss: Annotated[Loss, "n"],
    risk: Annotated[ArrayLike, ""],
    *,
    ball: Ball | None = None,
) -> Annotated[Array, ""]:
    r"""The least gamma at which the worst-case risk $R$ of `risk_curve` reaches `risk`.

    $$\min \, \{ \gamma : R(\gamma) \ge \text{risk} \}$$

    Args:
        reference: A measure or a `Gaussian`, as for `worst_case`.
        loss: A function of one point, or the array of its values.
        risk: The mean loss to reach.
        ball: One of `wcgibbs.balls`; KL by default.

    Returns:
        The radius, or inf if none reaches `risk`. If `risk` is at most the mean loss, it is the
        least gamma whose ball is not empty: 0 for most balls. It is NaN if it cannot be trusted.

    Examples:
        >>> import wcgibbs as wg
        >>> data = wg.Measure.empirical([0.0, 1.0, 3.0])
        >>> print(f"{wg.breaking_gamma(data, lambda z: z, 2.1313622):.4f}")
        0.2000
    """
    reference = as_measure(reference, "reference")
    ball, atoms = as_problem(reference, loss, ball)
    return _breaking_gamma(ball, atoms, as_scalar(risk, "risk"), nodes_to_check(reference, atoms))


@jax.jit
def _breaking_gamma(ball: Ball, atoms: Atoms, risk: Array, nodes: PyTree) -> Array:
    gamma = least_gamma(ball, atoms, risk)
    if nodes is None:
        return gamma
    # On a bounded domain, a risk above the loss at every node is out of reach of the integral too.
    out_of_reach = (gamma == jnp.inf) & rule_of(nodes).legendre
    return nan_unless(out_of_reach | ~is_unresolved(nodes, ball, atoms, gamma), gamma)
