"""The KL ball: its worst case is the exponential tilt of the reference."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.derivative import push_forward
from wcgibbs._backend.placement import has_mesh
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import select
from wcgibbs._core.status import Status
from wcgibbs._solve.binning import Binned
from wcgibbs._solve.grids import below_top
from wcgibbs._solve.regimes import Solution, Span, classify, unscaled_risk
from wcgibbs._solve.search import Root
from wcgibbs._solve.summary import summarize
from wcgibbs._solve.sweep import FindRoot, roots_by_binning
from wcgibbs.balls._ball import Ball
from wcgibbs.balls._kl import curve, derivatives
from wcgibbs.balls._kl.guess import guess_for_radius
from wcgibbs.balls._kl.native import solve_natively
from wcgibbs.balls._kl.root import Tilt, tilt_with_kl, tilt_with_mean


class KL(Ball):
    r"""The Kullback-Leibler ball: the default, and the only one that takes a reference of any mass.

    $$\sum_i q_i \log \frac{q_i}{p_i} \le \gamma$$

    Its worst case is a tilt, $q_i \propto p_i \exp(\ell_i / \beta)$.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 0.2, ball=wg.balls.KL()):.4f}")
        2.1314
    """

    _any_mass: ClassVar[bool] = True
    _is_tilt: ClassVar[bool] = True
    _kernel: ClassVar[Any] = staticmethod(solve_natively)

    def _saturating_radius(self, top_surprisal: Array) -> Array:
        return top_surprisal

    def _solve(self, atoms: Atoms, span: Span, radius: Array) -> Solution:
        return _conclude(span, radius, _find_root(atoms, span, radius))

    def _sweep(self, atoms: Atoms, span: Span, radii: Array) -> Solution:
        def on_bins(binned: Binned) -> FindRoot:
            small = self._prepare(binned.atoms, summarize(binned.atoms))
            return lambda radius: _unbinned(binned, small, _find_root(binned.atoms, small, radius))

        on_atoms = functools.partial(_find_root, atoms, span)
        roots = roots_by_binning(atoms, span, radii, below_top, on_atoms, on_bins)
        return _conclude(span, radii, roots)

    def _least_radius(self, atoms: Atoms, span: Span, risk: Array) -> Array:
        interior = (span.summary.nonfinite == 0) & (span.lowest < risk) & (risk < span.highest)
        root = tilt_with_mean(atoms, span.summary, risk, interior)
        radius = jnp.where(interior, jnp.clip(root.point.kl, 0, span.limit), 0)
        radius = jnp.where(risk == span.highest, span.limit, radius)
        return jnp.where(root.found, jnp.where(risk > span.highest, jnp.inf, radius), jnp.nan)

    def _log_weights(self, atoms: Atoms, radius: Array, solution: Solution) -> Array:
        return atoms.log_masses() + derivatives.log_density(atoms, solution)

    def _tangents(self, atoms: Atoms, radius: Array, solution: Solution, d_inputs: Any) -> Solution:
        _, d_atoms, d_radius = d_inputs
        d_log_weights = d_atoms.log_weights
        if d_atoms.weights is not None:
            d_log_weights = push_forward(Atoms.log_masses, (atoms,), (d_atoms,))
        return derivatives.tangents(atoms, solution, d_atoms.losses, d_log_weights, d_radius)

    def _sweep_tangents(
        self, atoms: Atoms, solution: Solution, d_inputs: Any, one_by_one: Callable[[], Array]
    ) -> Array:
        _, d_atoms, d_radii = d_inputs
        fixed_masses = d_atoms.log_weights is None and d_atoms.weights is None
        local = atoms.axis_name is None and not has_mesh((atoms, solution))
        if fixed_masses and local and curve.pays(atoms, solution.risk):
            return curve.risk_tangents(atoms, solution, d_atoms.losses, d_radii, one_by_one)
        return one_by_one()


def _find_root(atoms: Atoms, span: Span, radius: Array) -> Root:
    needed = classify(span, radius) == Status.CONVERGED
    guess = guess_for_radius(span.summary, radius)
    return tilt_with_kl(atoms, span.summary, radius, guess, needed)


def _unbinned(binned: Binned, small: Span, root: Root) -> Root:
    """Converts a root from binned atoms to the true ones; `found` only if binning erred little."""
    tilt, scale = root.point, small.summary.inverse_scale
    t, centre = tilt.t * scale, tilt.centre / scale
    moved = binned.origin + centre
    rounded_off = (binned.origin - moved) + centre
    offset, log_partition = tilt.offset / scale + rounded_off, tilt.log_partition + t * rounded_off

    width = t * (binned.high - binned.low)
    log_tilted = binned.log_mass + t * (binned.mean - centre) - tilt.log_partition
    error = binned.error(jnp.exp(log_tilted + width) * width**4)
    accurate = error <= binned.tolerance * jnp.minimum(tilt.kl, 1)
    return Root(Tilt(t, moved, offset, log_partition, tilt.kl), root.steps, root.found & accurate)


def _conclude(span: Span, radius: Array, root: Root) -> Solution:
    """The solution and its status. `root` is used only between radius 0 and saturation."""
    summary, status, found = span.summary, classify(span, radius), root.point
    interior = status == Status.CONVERGED
    zero = jnp.zeros_like(found.t)
    nan = zero + jnp.nan
    # The risk's slope in the radius is 1 / t, which corrects for the search's small miss.
    left = jnp.where(root.found, (radius - found.kl) / found.t, 0)
    solved = found._replace(offset=found.offset + left, kl=jnp.where(root.found, radius, found.kl))
    tilt = select(interior, solved, Tilt(nan, nan, nan, nan, nan))
    tilt = select(status == Status.REFERENCE, Tilt(zero, summary.mean, zero, zero, zero), tilt)
    saturated = Tilt(zero + jnp.inf, summary.top, zero, -span.limit, span.limit)
    tilt = select(status == Status.SATURATED, saturated, tilt)
    return Solution(
        risk=unscaled_risk(span, radius, status, tilt.centre + tilt.offset),
        beta=(1 / tilt.t) * (1 / summary.inverse_scale),
        spent=tilt.kl,
        log_mass=summary.log_mass + zero,
        status=jnp.where(interior & ~root.found, jnp.int32(Status.MAX_STEPS), status),
        steps=root.steps,
        point=derivatives.ScaledTilt(tilt, summary.inverse_scale + zero),
    )
