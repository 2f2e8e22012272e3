"""The ball of any f-divergence, from its convex conjugate alone.

The worst case's density q / p is the conjugate's derivative at each atom's *score*, which is linear
in the loss. The outer search sets the score's slope t. For each t, an inner search sets the score
of the largest loss, called the *height*, so that the mass is 1. A *pole* is a score beyond which
the conjugate is infinite.
"""

from __future__ import annotations

import math
from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import safe_log
from wcgibbs._core.pytree import select
from wcgibbs._inputs.arrays import is_concrete
from wcgibbs._solve.regimes import Span
from wcgibbs._solve.search import Probe, search, toward
from wcgibbs.balls._smooth import Candidate, Smooth, gaussian_guess


class _Position(NamedTuple):
    """An atom's score is `height - t * (top - loss)`, with `top` the largest loss."""

    t: Array
    height: Array
    top: Array
    at_pole: Array  # Whether `height` is too near a pole of the conjugate to make the mass 1.


class FDivergence(Smooth):
    r"""The ball of a convex $f$ of your own, with $f(1) = f'(1) = 0$.

    $$\sum_i p_i f(q_i / p_i) \le \gamma$$

    Subclass it and define `conjugate`. Annotated fields become the ball's parameters, over which
    you can take `grad` and `vmap` of the worst case.

    Examples:
        >>> import jax.numpy as jnp
        >>> import wcgibbs as wg
        >>> class Pearson(wg.balls.FDivergence):  # f(r) = (r - 1)^2
        ...     def conjugate(self, scores):
        ...         return jnp.where(scores > -2, scores + scores**2 / 4, -1)
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 0.2, ball=Pearson()):.4f}")
        1.8911
    """

    _longest_step: ClassVar[float] = math.log(1000)

    def conjugate(self, scores: Annotated[Array, "..."]) -> Annotated[Array, "..."]:
        r"""The convex conjugate of $f$, which a subclass defines.

        $$f^*(s) = \max_{r \ge 0} \, \{ s r - f(r) \}$$

        It must be twice differentiable but for a few kinks. Write it with `expm1` and `log1p`, so
        that it is accurate near 0. Otherwise the results at small radii are inaccurate.

        Args:
            scores: The values of $s$.

        Returns:
            $f^*$ of each score; inf or NaN where it is infinite.

        Examples:
            >>> import jax.numpy as jnp
            >>> import wcgibbs as wg
            >>> class Entropic(wg.balls.FDivergence):  # f(r) = r log r - r + 1
            ...     def conjugate(self, scores):
            ...         return jnp.expm1(scores)
            >>> print(f"{Entropic().conjugate(jnp.array(1.0)):.4f}")
            1.7183
        """
        raise NotImplementedError(f"{type(self).__name__} must define conjugate(self, scores)")

    @property
    def _reaches_top(self) -> bool:
        """True if the conjugate has a pole. Overflow is told apart by the huge value before it."""
        with jax.enable_x64(), jax.transfer_guard("allow"):
            scores = jnp.geomspace(1e-6, 1e6, 2000)
            values, _, curvature = self._with_curvature(scores)
            inside = _is_in_domain(scores, values, curvature)
            return bool(~inside.all() & (values[inside.argmin() - 1] < 1e100))

    def _check(self, shape: tuple[int, ...], padded: bool) -> None:
        with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
            value, slope = self._with_slope(jnp.zeros(1))
            if is_concrete(value, slope) and not (abs(value) + abs(slope - 1) < 1e-5).all():
                raise ValueError(
                    "ball.conjugate must be 0 with a slope of 1 at 0, as it is when f(1) = f'(1) = "
                    f"0: subtract f'(1) (r - 1) from f; got {value[0]} and {slope[0]}"
                )

    def _with_slope(self, scores: Array) -> tuple[Array, Array]:
        value, slope = jax.jvp(self.conjugate, (scores,), (jnp.ones_like(scores),))
        return value.astype(scores.dtype), slope.astype(scores.dtype)

    def _with_curvature(self, scores: Array) -> tuple[Array, Array, Array]:
        pair, (_, curvature) = jax.jvp(self._with_slope, (scores,), (jnp.ones_like(scores),))
        return *pair, curvature

    def _start(self, atoms: Atoms, span: Span, radius: Array) -> tuple[Array, _Position]:
        top, t = span.summary.top, gaussian_guess(span, radius, span.summary.variance)
        return t, _Position(t, jnp.minimum(t * (top - span.lowest), 0.5), top, t < 0)

    def _candidate(self, atoms: Atoms, span: Span, t: Array, previous: _Position) -> Candidate:
        """Finds, by Newton's method, the height at which the density of slope t has mass 1."""
        info, top = jnp.finfo(t.dtype), span.summary.top
        shares = jnp.exp(atoms.log_shares())
        # At lower scores, the squares in a conjugate's derivatives would overflow.
        deepest = float(info.max) ** 0.5 / 16
        drop = jnp.minimum(-t * atoms.deviations(span.summary.inverse_scale, top), deepest)

        def mean(values: Array) -> Array:
            return total(shares * values, atoms.axis_name)

        def normalise(height: Array, last: Candidate) -> Probe:
            values, density, curvature = self._with_curvature(atoms.only_live(height - drop))
            mass, bend, fall = mean(density), mean(curvature), mean(density * drop)
            top_value, _, top_curvature = self._with_curvature(height)
            valid = _is_in_domain(height, top_value, top_curvature) & jnp.isfinite(mass + bend)
            cut_short = mean(jnp.where(drop == deepest, density * drop, 0))
            lean = mean(curvature * drop) / bend
            above = height * (1 + info.eps**0.5)
            at_pole = ~_is_in_domain(above, *self._with_curvature(above)[::2])
            here = Candidate(
                _Position(t, height, top, at_pole),
                # Any missing mass counts as on the largest loss, so its error is of second order.
                risk=top - fall / t,
                beta=1 / t,
                spent=height - fall - mean(values),
                growth=mean(curvature * (drop - lean) * (drop - lean)),
                noise=8 * info.eps * (height + fall),
                sound=jnp.where(at_pole, 0, abs(mass - 1)) + cut_short <= info.eps ** (1 / 3),
                last=mean(jnp.where(drop > 0, density, 0)) <= info.eps,
            )
            shortfall = jnp.where(valid, 1 - mass, -1)
            step = toward(jnp.where(valid, (1 - mass) * mass / (bend * height), jnp.nan), shortfall)
            found = valid & ((abs(1 - mass) <= 8 * info.eps) | (abs(step) <= 2 * info.eps))
            return Probe(select(valid, here, last), step, found)

        nan = t * jnp.nan
        unknown = Candidate(_Position(t, nan, top, t < 0), nan, nan, nan, nan, nan, sound=False)
        # By Jensen's inequality the mean score is about 0, unless the top is near a pole.
        guess = jnp.fmin(t * (top - span.lowest), previous.height * jnp.maximum(t / previous.t, 1))
        return search(normalise, unknown, guess, None, t > 0).point

    def _num_multipliers(self) -> int:
        return 2

    def _scores(
        self, atoms: Atoms, position: _Position, shifts: Array
    ) -> tuple[Array, Array, Array]:
        """The scores, beta, and the loss whose score is 0, measured from the largest loss."""
        beta, level = (1 + shifts[0]) / position.t, (shifts[1] - position.height) / position.t
        scores = (position.height - shifts[1] + position.t * (atoms.losses - position.top)) / (
            1 + shifts[0]
        )
        return atoms.only_live(scores), beta, level

    def _log_masses(self, atoms: Atoms, position: _Position, scores: Array) -> Array:
        """The reference's log-masses. At a pole, the top atoms' are scaled to make the mass 1.

        Near a pole, no floating-point height gives the top atoms their right density. They are so
        light that the scaling changes the dual only by rounding error.
        """
        log_masses, on_top = atoms.log_masses(), atoms.losses == position.top
        log_worst = lax.stop_gradient(log_masses + safe_log(self._with_slope(scores)[1]))
        top, others = (
            atoms.log_total(jnp.where(x, log_worst, -jnp.inf)) for x in (on_top, ~on_top)
        )
        log_factor = safe_log(jnp.maximum(-jnp.expm1(others), 0)) - top
        return log_masses + jnp.where(on_top & position.at_pole, log_factor, 0)

    def _dual(self, atoms: Atoms, radius: Array, position: _Position, shifts: Array) -> Array:
        scores, beta, level = self._scores(atoms, position, shifts)
        masses = jnp.exp(self._log_masses(atoms, position, scores))
        values = self.conjugate(scores).astype(scores.dtype)
        return level + beta * (radius + total(masses * values, atoms.axis_name))

    def _log_weights_at(
        self, atoms: Atoms, radius: Array, position: _Position, shifts: Array
    ) -> Array:
        scores = self._scores(atoms, position, shifts)[0]
        return self._log_masses(atoms, position, scores) + safe_log(self._with_slope(scores)[1])


def _is_in_domain(scores: Array, values: Array, curvature: Array) -> Array:
    """Whether the scores lie before any pole of the conjugate.

    A formula may return finite values past its pole, but they are not those of a convex function
    above its tangent at 0.
    """
    above_tangent = values >= scores / 2 - jnp.finfo(scores.dtype).eps
    return jnp.isfinite(values) & above_tangent & (curvature >= 0)
