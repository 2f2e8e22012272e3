"""The base of smooth balls: it searches for the worst case, and differentiates it implicitly.

The worst cases of a smooth ball lie on a path from the reference to its largest loss. A positive
number `t`, such as an inverse temperature, rises along the path. Each point of the path is a
*candidate*. Its divergence from the reference is the radius that it *spends*, and the search looks
for the candidate that spends the given radius.

The risk is also the minimum of a Lagrange dual over a few multipliers. By the envelope theorem its
derivatives are the dual's, with the multipliers held fixed. The multipliers' own derivatives follow
from keeping the dual's gradient at 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.derivative import no_tangent, push_forward
from wcgibbs._backend.placement import total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import PyTree, select
from wcgibbs._core.status import Status, first_status
from wcgibbs._solve.regimes import Solution, Span, classify, is_failure, unscaled_risk
from wcgibbs._solve.search import Probe, Root, ceiling_of, logit_step, search, toward
from wcgibbs._solve.tangents import branch, solve_ridged, times
from wcgibbs.balls._ball import Ball

_GROSSLY = 50  # A miss of this many tolerances leaves beta and the weights in doubt.


class Candidate(NamedTuple):
    """A point of the path, in scaled losses."""

    position: PyTree  # The ball's own parameters for it, such as t and the multipliers.
    risk: Array
    beta: Array
    spent: Array
    growth: Array  # The derivative of `spent` in log t.
    noise: Array  # The rounding error of `spent`; inf asks for another pass at the same t.
    sound: Array | bool = True  # Whether any inner solve met its conditions.
    last: Array | bool = False  # Whether the rest of the path raises the risk by only rounding.


class _Progress(NamedTuple):
    """What the search carries from one candidate to the next.

    The choice between the two candidates is left to the next step. If it were made at once, XLA
    would repeat the work behind it for each field, which doubles the time on small inputs.
    """

    latest: Candidate
    earlier: Candidate  # The best one before it.
    improved: Array | bool = False  # Whether the latest is the better answer.
    usable: Array | bool = False  # Whether the next one can start from the latest's position.
    sound_below: Array | bool = True  # Whether the last one that spent too little was sound.
    sound_above: Array | bool = True  # Likewise for the last one that spent too much.

    def best(self) -> Candidate:
        return select(jnp.asarray(self.improved), self.latest, self.earlier)


class _Point(NamedTuple):
    """`Solution.point` of a smooth ball."""

    shifts: Array  # Offsets to the multipliers. They are always 0, but carry the derivatives.
    position: PyTree
    inverse_scale: Array


class Smooth(Ball):
    """A subclass writes `_start`, `_candidate`, `_dual` and `_log_weights_at`.

    JAX differentiates the last two, which get atoms with scaled losses and normalised log-weights.
    """

    @property
    def _longest_step(self) -> float:
        """The limit on a step in log t, for a path that must be followed closely."""
        return jnp.inf

    def _start(self, atoms: Atoms, span: Span, radius: Array) -> tuple[Array, PyTree]:
        """A guess of t, and a position to hand to the first `_candidate`."""
        raise NotImplementedError

    def _candidate(self, atoms: Atoms, span: Span, t: Array, previous: PyTree) -> Candidate:
        """The candidate at t. `previous` is the last one's position, to start an inner solve."""
        raise NotImplementedError

    def _finish(self, near: Candidate, step: Array, shortfall: Array) -> tuple[Candidate, Array]:
        """Extrapolates `near` by one Newton step, to save a pass. Also says if that is accurate."""
        return near, jnp.asarray(False)

    def _rise(self, near: Candidate, radius: Array) -> Array:
        """The dual objective at `radius`, with the multipliers of `near`, less the risk of `near`.

        The dual is an upper bound on the risk. It is tight if the multipliers are nearly right,
        even where the radius that they spend is far off.
        """
        return near.beta * (radius - near.spent)

    def _num_multipliers(self) -> int:
        return 1

    def _dual(self, atoms: Atoms, radius: Array, position: PyTree, shifts: Array) -> Array:
        """The dual objective, at multipliers that are `shifts` away from those of `position`."""
        raise NotImplementedError

    def _dual_gradient(self, atoms: Atoms, radius: Array, position: PyTree, shifts: Array) -> Array:
        # Forward mode, since reverse mode would be wrong under a `vmap` with an axis name.
        return jax.jacfwd(self._dual, 3)(atoms, radius, position, shifts)

    def _log_weights_at(
        self, atoms: Atoms, radius: Array, position: PyTree, shifts: Array
    ) -> Array:
        """The worst case's log-weights for the same multipliers, up to a constant."""
        raise NotImplementedError

    def _at_end(self, atoms: Atoms, position: PyTree, saturated: Array) -> tuple[Array, Array]:
        """The normalised log-weights at the start or the end of the path, and their radius."""
        return self._reference_or_top(atoms, saturated)

    def _find_root(self, atoms: Atoms, span: Span, radius: Array) -> Root:
        needed = classify(span, radius) == Status.CONVERGED
        return self._search(atoms, span, radius, *self._start(atoms, span, radius), needed)

    def _search(
        self, atoms: Atoms, span: Span, radius: Array, guess: Array, position: PyTree, needed: Array
    ) -> Root:
        """Newton's method in log t, from `guess`. The root's point is a `Candidate`."""
        info = jnp.finfo(radius.dtype)
        limit = jnp.where(jnp.isnan(span.limit), jnp.inf, span.limit)
        leeway = jnp.minimum(radius - span.least, limit - radius)
        tolerance = jnp.where(radius < jnp.inf, tolerance_of(radius) * leeway, 0)

        def probe(t: Array, before: _Progress) -> Probe:
            best = before.best()
            previous = select(jnp.asarray(before.usable), before.latest.position, best.position)
            here = self._candidate(atoms, span, t, previous)
            here = here._replace(last=here.last | (t >= ceiling_of(t.dtype)))
            shortfall = radius - here.spent
            step = logit_step(here.spent - span.least, limit - here.spent, shortfall, here.growth)
            step = toward(step, shortfall)
            # At a kink, Newton's step is tiny however far the root is, so it proves nothing.
            stuck = abs(step) <= 2 * info.eps
            close = abs(shortfall) <= tolerance + here.noise
            close |= stuck & ~misses(here, radius, _GROSSLY)
            step = jnp.where(stuck, jnp.sign(shortfall) * 2 * info.eps, step)
            unsure = jnp.isinf(here.noise)
            finished, trusted = self._finish(here, step, shortfall)
            here = select(trusted & ~unsure, finished, here)
            found = ~unsure & (close | trusted | (here.last & (shortfall > 0)))
            step, finite = jnp.where(unsure, 0, step), jnp.isfinite(here.spent + here.risk)
            sound = here.sound & ~jnp.isnan(here.spent)
            # Where the path jumps over the radius, the lower candidate gives a more accurate dual.
            too_high = (shortfall < 0) & misses(here, radius, _GROSSLY)
            too_high &= (best.spent < radius) & ~jnp.isnan(best.risk)
            progress = _Progress(
                here,
                best,
                improved=finite & ~unsure & ~too_high,
                usable=finite | unsure,
                sound_below=jnp.where(step > 0, sound, before.sound_below),
                sound_above=jnp.where(step < 0, sound, before.sound_above),
            )
            return Probe(progress, step, found)

        zero = jnp.zeros_like(radius)
        blank = Candidate(position, zero * jnp.nan, zero, zero, zero, zero)
        start = _Progress(blank, blank)
        root = search(probe, start, guess, None, needed, longest_step=self._longest_step)
        best, bracketed = root.point.best(), root.point.sound_below & root.point.sound_above
        # A search that closed in on a candidate that could not be computed has found no root.
        genuine = bracketed | ~misses(best, radius, _GROSSLY)
        return root._replace(point=best._replace(sound=best.sound & genuine))

    def _solve(self, atoms: Atoms, span: Span, radius: Array) -> Solution:
        return self._conclude(span, radius, self._find_root(atoms, span, radius))

    def _conclude(self, span: Span, radius: Array, root: Root) -> Solution:
        """Turns the search's result into a solution, with a status that says if it is accurate."""
        found, status, zero = root.point, classify(span, radius), jnp.zeros_like(root.point.risk)
        shortfall = radius - found.spent
        # Between two neighbouring floats of t, the path can jump over the radius. The dual still
        # gives the risk then.
        missed = misses(found, radius, _GROSSLY)
        ran_out = (status == Status.CONVERGED) & found.last & (shortfall > 0)
        risk = found.risk + jnp.where(root.found & ~found.last, self._rise(found, radius), 0)
        holds = found.sound & jnp.isfinite(risk)
        status = first_status(
            (status != Status.CONVERGED, status),
            (~root.found, Status.MAX_STEPS),
            (~holds, Status.INACCURATE),
            (ran_out, Status.SATURATED),
            (missed, Status.INACCURATE),
        )
        at_reference, saturated = status == Status.REFERENCE, status == Status.SATURATED

        def by_regime(reference: Any, limit: Any, interior: Array) -> Array:
            value = jnp.where(at_reference, reference, jnp.where(saturated, limit, interior))
            return jnp.where(is_failure(status), jnp.nan, value)

        risk = jnp.where(holds | ~root.found, risk, jnp.nan)
        risk = by_regime(span.lowest, jnp.where(ran_out, risk, span.highest), risk)
        limit = jnp.where(jnp.isnan(span.limit), found.spent, span.limit)
        inverse_scale = span.summary.inverse_scale + zero
        shifts = zero[..., None] + jnp.zeros(
            (1,) * zero.ndim + (self._num_multipliers(),), zero.dtype
        )
        return Solution(
            risk=unscaled_risk(span, radius, status, risk),
            beta=by_regime(jnp.inf, 0, found.beta / inverse_scale),
            spent=by_regime(span.least, limit, radius + zero),
            log_mass=span.summary.log_mass + zero,
            status=status,
            steps=root.steps,
            point=_Point(shifts, found.position, inverse_scale),
        )

    def _log_weights(self, atoms: Atoms, radius: Array, solution: Solution) -> Array:
        def inside(ball: Smooth, atoms: Atoms, *rest: Any) -> Array:
            return atoms.only_live(ball._log_weights_at(atoms, *rest), -jnp.inf)

        return _by_regime(solution, inside, lambda _, log_weights, __: log_weights)(
            self, atoms, radius, solution.point.shifts
        )

    def _risk_tangent(
        self, atoms: Atoms, radius: Array, solution: Solution, d_inputs: Any
    ) -> Array:
        """At a radius of 0 the risk rises as its square root, so the slope there is infinite."""
        inverse_scale = solution.point.inverse_scale
        level = lax.stop_gradient(solution.risk) * inverse_scale

        def mean(atoms: Atoms, log_weights: Array, _: Array) -> Array:
            return total(
                jnp.exp(log_weights) * atoms.only_live(atoms.losses - level), atoms.axis_name
            )

        risk = _by_regime(solution, type(self)._dual, mean)
        primals = self, atoms, radius, solution.point.shifts
        d_risk = push_forward(risk, primals, (*d_inputs, None)) / inverse_scale
        if d_inputs[2] is None:
            return d_risk
        top, bottom = atoms.extremes()
        steep = (solution.status == Status.REFERENCE) & (top > bottom)
        return d_risk + times(d_inputs[2], jnp.zeros_like(radius), steep)

    def _tangents(self, atoms: Atoms, radius: Array, solution: Solution, d_inputs: Any) -> Solution:
        """Differentiates the multipliers implicitly, and then beta through them."""
        point, zero = solution.point, jnp.zeros_like(solution.risk)
        primals = self, atoms, radius, point.shifts
        gradient = _by_regime(solution, type(self)._dual_gradient, None)
        d_gradient = push_forward(gradient, primals, (*d_inputs, None))
        d_shifts = -solve_ridged(jax.jacfwd(gradient, 3)(*primals), d_gradient)
        beta = _by_regime(solution, jax.jacfwd(type(self)._dual, 2), None)
        spent = _by_regime(solution, lambda _, __, radius, *___: radius, lambda _, __, end: end)
        constant = no_tangent(solution)
        return constant._replace(
            risk=self._risk_tangent(atoms, radius, solution, d_inputs),
            beta=push_forward(beta, primals, (*d_inputs, d_shifts)) / point.inverse_scale,
            spent=push_forward(spent, primals, (*d_inputs, None)) + zero,
            point=constant.point._replace(shifts=d_shifts),
        )


def tolerance_of(radius: Array) -> float:
    """The relative error that is accepted in the radius. The risk's error is about its square."""
    return 1e-4 if radius.dtype == jnp.float32 else 1e-11


def misses(found: Candidate, radius: Array, times: float) -> Array:
    """Whether `found` misses the radius by more than `times` times the search's tolerance."""
    return ~(abs(radius - found.spent) <= times * (tolerance_of(radius) * radius + found.noise))


def _by_regime(
    solution: Solution, inside: Callable[..., Array], at_end: Callable[..., Array] | None
) -> Callable[[Smooth, Atoms, Array, Array], Array]:
    """Builds a function of `(ball, atoms, radius, shifts)` that suits the solution's status.

    Between the ends of the path it calls `inside(ball, atoms, radius, position, shifts)`. At
    `REFERENCE` or `SATURATED` it calls `at_end(atoms, log_weights, radius)`, or is 0 without one.
    """
    point, saturated = solution.point, solution.status == Status.SATURATED
    interior = ~saturated & (solution.status != Status.REFERENCE)

    def along(ball: Smooth, atoms: Atoms, radius: Array, shifts: Array) -> Array:
        return inside(ball, atoms, radius, point.position, shifts)

    def ends(ball: Smooth, atoms: Atoms, radius: Array, shifts: Array) -> Array:
        if at_end is None:
            return jnp.zeros((), radius.dtype)
        return at_end(atoms, *ball._at_end(atoms, point.position, saturated))

    def function(ball: Smooth, atoms: Atoms, radius: Array, shifts: Array) -> Array:
        return branch(
            interior, along, ends, ball, atoms.standard(point.inverse_scale), radius, shifts
        )

    return function


def gaussian_guess(span: Span, radius: Array, variance: Array) -> Array:
    """The inverse temperature for a normal loss, capped so that the top atoms do not overspend."""
    excess = radius - span.least
    largest_exponent = 1 + span.summary.top_surprisal + jnp.minimum(excess, 10)
    tail = largest_exponent / (span.summary.top - span.lowest)
    guess = jnp.fmin(jnp.sqrt(2 * excess / variance), tail)
    return jnp.where(jnp.isfinite(guess), guess, 1)
