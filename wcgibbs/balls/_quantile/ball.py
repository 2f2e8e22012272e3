"""CVaR and total variation. Both keep the largest losses, down to a *threshold*, and drop the rest.

Only the threshold is searched for. Given it, the weights are a formula that JAX differentiates.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from wcgibbs._backend import tuning
from wcgibbs._backend.derivative import no_tangent, push_forward
from wcgibbs._backend.placement import replicated, total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import safe_log
from wcgibbs._core.status import Status, first_status
from wcgibbs._solve.regimes import Solution, Span, classify, is_failure, unscaled_risk
from wcgibbs._solve.search import Root
from wcgibbs._solve.sweep import fall_back
from wcgibbs._solve.tangents import branch
from wcgibbs.balls._ball import Ball, MayReachUnseen
from wcgibbs.balls._quantile.radix import find_cuts
from wcgibbs.balls._quantile.selection import Share, find_cut, masses_in

_LEAST_LOG_SHARE = -60.0  # A sweep adds masses, not their logs, so a smaller share would underflow.


class _Quantile(Ball):
    """The solver of both balls. A subclass writes `_share`, `_combine` and `_beta`."""

    def _share(self, radius: Array) -> Share:
        """How much of the reference's mass is kept."""
        raise NotImplementedError

    def _combine(self, radius: Array, kept: Array, top: Array) -> Array:
        """The worst case's weights or risk, from those of the kept mass and of the top atoms."""
        raise NotImplementedError

    def _beta(self, risk: Array, top: Array, threshold: Array) -> Array:
        """The risk's slope in the radius."""
        raise NotImplementedError

    def _find_cut(self, atoms: Atoms, span: Span, radius: Array) -> Root:
        return find_cut(
            atoms, span.summary, self._share(radius), ~is_failure(_status(span, radius))
        )

    def _solve(self, atoms: Atoms, span: Span, radius: Array) -> Solution:
        return self._conclude(span, radius, self._find_cut(atoms, span, radius))

    def _sweep(self, atoms: Atoms, span: Span, radii: Array) -> Solution:
        """Finds all thresholds together by radix selection, if there are enough radii to gain."""
        few = (
            radii.size < tuning.MIN_CUTS or radii.size * tuning.MIN_ATOMS_A_CUT > atoms.losses.size
        )
        if few or atoms.losses.size > tuning.MAX_INDEX:
            return super()._sweep(atoms, span, radii)
        radii = replicated(radii)
        log_kept = self._share(radii).log_kept
        cuts = find_cuts(atoms, span.summary, jnp.exp(jnp.fmax(log_kept, _LEAST_LOG_SHARE)).ravel())
        cuts = jax.tree.map(lambda x: x.reshape(radii.shape), cuts)
        roots = Root(cuts, jnp.zeros_like(cuts.mean, jnp.int32), jnp.ones_like(cuts.mean, bool))
        if atoms.weighted:
            pending = (log_kept < _LEAST_LOG_SHARE) & (cuts.threshold < span.summary.extremes[0])
            roots = fall_back(lambda r: self._find_cut(atoms, span, r), radii, pending, roots)
        return self._conclude(span, radii, roots)

    def _conclude(self, span: Span, radius: Array, root: Root) -> Solution:
        summary, (threshold, kept), status = span.summary, root.point, _status(span, radius)
        on_top = threshold == summary.extremes[0]
        status = first_status(
            (status != Status.CONVERGED, status),
            (~root.found, Status.MAX_STEPS),
            (on_top, Status.SATURATED),
        )
        risk = jnp.where(on_top, summary.top, self._combine(radius, kept, summary.top))
        beta = self._beta(risk, summary.top, threshold * summary.inverse_scale)
        return Solution(
            risk=unscaled_risk(span._replace(lowest=summary.bottom), radius, status, risk),
            beta=jnp.where(is_failure(status), jnp.nan, beta / summary.inverse_scale),
            spent=jnp.where(status == Status.SATURATED, span.limit, radius),
            log_mass=summary.log_mass + jnp.zeros_like(risk),
            status=status,
            steps=root.steps,
            point=threshold,
        )

    def _weights(self, atoms: Atoms, radius: Array, solution: Solution) -> tuple[Array, ...]:
        """Weights of the worst case, of the top atoms alone, and of the threshold's atoms alone."""
        threshold, log_shares = solution.point, atoms.log_shares()
        sides = atoms.losses > threshold, atoms.losses == threshold, atoms.losses < threshold
        top, at = (jnp.exp(atoms.given(x)[0]) for x in (atoms.on_top(), sides[1]))

        def inside(radius: Array, log_shares: Array, top: Array, at: Array) -> Array:
            share = self._share(radius)
            masses = masses_in(Atoms(atoms.losses, log_shares), share.log_kept)
            tied = share.tied(*(total(jnp.where(x, masses, 0), atoms.axis_name) for x in sides))
            tied -= jax.lax.stop_gradient(jnp.minimum(tied, 0))  # Negative by rounding alone.
            return self._combine(radius, jnp.where(sides[0], masses, 0) + tied * at, top)

        unsaturated = solution.status != Status.SATURATED
        worst = branch(
            unsaturated, inside, lambda _, __, top, ___: top, radius, log_shares, top, at
        )
        return worst, top, at

    def _log_weights(self, atoms: Atoms, radius: Array, solution: Solution) -> Array:
        return safe_log(self._weights(atoms, radius, solution)[0])

    def _tangents(self, atoms: Atoms, radius: Array, solution: Solution, d_inputs: Any) -> Solution:
        saturated, level = solution.status == Status.SATURATED, jax.lax.stop_gradient(solution.risk)

        def outputs(atoms: Atoms, radius: Array) -> tuple[Array, Array, Array]:
            losses = atoms.only_live(atoms.losses - level)
            weights = self._weights(atoms, radius, solution)
            risk, top, threshold = (total(each * losses, atoms.axis_name) for each in weights)
            spent = jnp.where(saturated, self._reference_or_top(atoms, saturated)[1], radius)
            return risk, self._beta(risk, top, threshold), spent

        d_risk, d_beta, d_spent = push_forward(outputs, (atoms, radius), d_inputs[1:])
        return no_tangent(solution)._replace(risk=d_risk, beta=d_beta, spent=d_spent)


def _status(span: Span, radius: Array) -> Array:
    """The status before the search, but never `SATURATED`: `_conclude` tells that by threshold."""
    unknown = jnp.full_like(span.summary.top, jnp.nan)
    return classify(span._replace(limit=unknown), radius)


class CVaR(_Quantile):
    r"""The ball that holds every subgroup with a share of at least $e^{-\gamma}$.

    $$\max_i \log \frac{q_i}{p_i} \le \gamma$$

    The risk is the conditional value at risk, the mean of the worst such share of the losses. Get
    the radius from `gamma_for_share`.

    Examples:
        >>> import wcgibbs as wg
        >>> gamma = wg.gamma_for_share(2 / 3)
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], gamma, ball=wg.balls.CVaR()):.4f}")
        2.0000
    """

    def _saturating_radius(self, top_surprisal: Array) -> Array:
        return top_surprisal

    def _share(self, radius: Array) -> Share:
        return Share(-radius, -jnp.expm1(-radius))

    def _combine(self, radius: Array, kept: Array, top: Array) -> Array:
        return kept

    def _beta(self, risk: Array, top: Array, threshold: Array) -> Array:
        return risk - threshold


class TotalVariation(MayReachUnseen, _Quantile):
    r"""The ball that holds every shift that moves at most a share $\gamma$ of the mass.

    $$\frac{1}{2} \sum_i |q_i - p_i| \le \gamma$$

    The worst case moves it from the smallest losses to the largest one.

    With the keyword `unseen=True`, $q$ may also put mass on atoms of weight 0, whose losses then
    count. `where=False` still excludes an atom. By default `unseen` is false.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 0.2, ball=wg.balls.TotalVariation()):.4f}")
        1.9333
    """

    def _saturating_radius(self, top_surprisal: Array) -> Array:
        return -jnp.expm1(-top_surprisal)

    def _share(self, radius: Array) -> Share:
        moved = jnp.minimum(radius, 1)
        return Share(jnp.log1p(-moved), moved)

    def _combine(self, radius: Array, kept: Array, top: Array) -> Array:
        return kept + radius * (top - kept)

    def _beta(self, risk: Array, top: Array, threshold: Array) -> Array:
        return top - threshold
