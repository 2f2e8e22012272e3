"""The solver of the Cressie-Read family. `density.py` defines its terms."""

import functools
import math
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.map_reduce import map_reduce
from wcgibbs._backend.placement import total
from wcgibbs._backend.reductions import MAX, SUM
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import finite_or_zero, safe_log
from wcgibbs._core.pytree import select
from wcgibbs._solve.binning import Binned
from wcgibbs._solve.grids import around_mean, below_top
from wcgibbs._solve.regimes import Solution, Span
from wcgibbs._solve.search import Root
from wcgibbs._solve.summary import summarize
from wcgibbs._solve.sweep import FindRoot, roots_by_binning
from wcgibbs.balls._power.density import Base, Position
from wcgibbs.balls._smooth import Candidate, Smooth, misses, tolerance_of

_NEAR_BASE = 64.0
_STEP_NEAR_POLE = 8.0  # In log t. A longer step could land so near the pole that the sums overflow.
_BLUR = 1e-4  # The largest rounding error of a cutoff, relative to the risk, that is trusted.
_OFF_CENTRE = 1.0  # A log-mass beyond this costs the divergence its digits.


class Power(Smooth):
    """A ball whose radius is `_unit` times the Cressie-Read divergence of power `_k`."""

    _unit: ClassVar[float] = 1.0

    @property
    def _k(self) -> float:
        raise NotImplementedError

    @property
    def _m(self) -> float:
        return 1 / (self._k - 1)

    @property
    def _reaches_top(self) -> bool:
        return self._k < 1

    @property
    def _can_pin(self) -> bool:
        """Whether the density is infinitely steep somewhere: at a pole, or at the cutoff."""
        return not 1 < self._k <= 2

    @property
    def _longest_step(self) -> float:
        return _STEP_NEAR_POLE if self._k < 1 else jnp.inf

    def _highest_peak(self, span: Span) -> Array:
        """The largest log-density at the top for which the base stays in range."""
        info = jnp.finfo(span.summary.top.dtype)
        reach = 0.7 * math.log(info.max) if self._k > 1 else -2.5 * math.log(info.eps)
        return jnp.minimum(span.summary.top_surprisal, abs(self._m) * reach)

    def _saturating_radius(self, top_surprisal: Array) -> Array:
        k = self._k
        if k <= 0:  # No atom may lose all its mass.
            return jnp.where(top_surprisal > 0, jnp.inf, top_surprisal)
        return self._unit * jnp.expm1((k - 1) * top_surprisal) / (k * (k - 1))

    def _start(self, atoms: Atoms, span: Span, radius: Array) -> tuple[Array, Position]:
        """The top's density if the loss is normal, capped by what the top atoms alone allow."""
        summary, k, m, divergence = span.summary, self._k, self._m, radius / self._unit
        height = summary.top - summary.mean
        normal = m * jnp.log1p(jnp.sqrt(2 * divergence / summary.variance) * height / m)
        log_allowance = jnp.log(divergence) + summary.top_surprisal
        far = (
            (log_allowance + math.log(k * (k - 1))) / k
            if k > 1
            else log_allowance + math.log(1 - k)
        )
        cap = jnp.logaddexp(
            0, jnp.logaddexp((log_allowance + math.log(2)) / 2 if k <= 2 else far, far)
        )
        log_peak = jnp.fmin(jnp.fmin(normal, cap), self._highest_peak(span))
        if k < 1:
            log_peak = jnp.minimum(log_peak, 1.75 * m * math.log(jnp.finfo(radius.dtype).eps))
        t = -m * jnp.expm1(-log_peak / m) / height
        return t, Position(t, log_peak, jnp.zeros_like(t), summary.top, t * jnp.nan)

    def _find_root(self, atoms: Atoms, span: Span, radius: Array) -> Root:
        root = super()._find_root(atoms, span, radius)
        if self._k > 1:
            root = self._from_nearer_top(atoms, span, radius, root)
        if not self._can_pin:
            return root
        return root._replace(point=self._pinned(atoms, span, radius, root.point))

    def _from_nearer_top(self, atoms: Atoms, span: Span, radius: Array, root: Root) -> Root:
        """Searches again, with t measured at a loss near the cutoff in place of the largest loss.

        With a light outlier, the floats of t are too coarse to place a cutoff that
        lies far below the largest loss.
        """
        position, m = root.point.position, self._m
        # The new top's base: well above 1, and above any rounding error in the cutoff.
        base = _NEAR_BASE * jnp.maximum(1, jnp.finfo(radius.dtype).eps * position.top_base(m) / 8)
        t, log_peak = position.slope(m) / base, m * jnp.log(base)
        top = position.centre(m)[0] + (base - 1) * m / position.slope(m)
        nearer = Position(t, log_peak, jnp.zeros_like(t), top, position.pin)
        needed = (root.steps > 0) & root.found & (position.top_base(m) > 4 * _NEAR_BASE)
        needed &= misses(root.point, radius, 2)
        finer = self._search(atoms, span, radius, t, nearer, needed)
        root = select(needed, finer._replace(steps=root.steps + finer.steps), root)
        # If the radius is still missed, the risk is only as exact as the cutoff is placed.
        found = root.point
        risk = found.risk + self._rise(found, radius)
        blur = jnp.finfo(t.dtype).eps * m / found.position.t
        placed = blur <= _BLUR * (abs(risk) + m / found.position.slope(m))
        sound = found.sound & (placed | ~misses(found, radius, 2))
        return root._replace(point=found._replace(sound=sound))

    def _pinned(self, atoms: Atoms, span: Span, radius: Array, near: Candidate) -> Candidate:
        """Completes a search that ended with the cutoff or the pole within rounding of a loss.

        The density is so steep there that no float of t gives that loss its right weight. The dual
        gives all the other weights, and the pinned loss takes the mass that is left.
        """
        position, m, summary = near.position, self._m, span.summary
        eps = jnp.finfo(radius.dtype).eps
        if self._k < 1:
            pin, pinned = summary.top, near.last & (radius > near.spent)
        else:

            def not_cut_off(atoms: Atoms) -> list[Array]:
                losses = atoms.losses * summary.inverse_scale
                kept = position.base(losses, m).value > -16 * eps * position.top_base(m)
                return [atoms.only_live(jnp.where(kept, -losses, -jnp.inf), -jnp.inf)]

            pin = -map_reduce(not_cut_off, atoms, [MAX], atoms.axis_name)[0]
            at_cutoff = position.base(pin, m).value < eps**0.25
            pinned = misses(near, radius, 2) & at_cutoff & near.sound
        completed = near._replace(
            position=position._replace(pin=pin),
            risk=near.risk + self._rise(near, radius),
            beta=near.beta * jnp.exp(-self._log_growth(near, radius) / m),
            spent=radius,
            last=False,
        )
        return select(pinned, completed, near)

    def _log_growth(self, near: Candidate, radius: Array) -> Array:
        """The log of the factor by which the dual's norm term grows from `near` to `radius`."""
        k = self._k
        step = (k - 1) * (radius - near.spent) / (self._unit + k * (k - 1) * near.spent)
        return jnp.log1p(k * step) / k if k else step

    def _rise(self, near: Candidate, radius: Array) -> Array:
        k = self._k
        above_cutoff = near.beta * (self._unit + k * (k - 1) * near.spent) * self._m
        return above_cutoff * jnp.expm1(self._log_growth(near, radius))

    def _candidate(self, atoms: Atoms, span: Span, t: Array, previous: Position) -> Candidate:
        summary, k, m, eps = span.summary, self._k, self._m, jnp.finfo(t.dtype).eps
        predicted = previous.log_peak * (t / previous.t) ** previous.elasticity
        highest = self._highest_peak(span)
        position = previous._replace(t=t, log_peak=jnp.fmin(predicted, highest))
        # Tied to t, or XLA hoists the scaled losses out of the search's loop and stores them all.
        inverse_scale = jnp.where(t < 0, 0, summary.inverse_scale)

        def terms(atoms: Atoms) -> list[Array]:
            losses = atoms.only_live(atoms.losses * inverse_scale, summary.top)
            base, masses = position.base(losses, m), atoms.masses(summary.log_unit)
            density, excess = base.power(m)
            bend = masses * (base.above_cutoff(1.0, 0.0) if k == 2 else density * base.reciprocal())
            moved = [masses * excess, masses * base.generator(k)]
            return [*moved, bend, bend * base.rise, bend * base.rise * base.rise]

        sums = map_reduce(terms, atoms, [SUM] * 5, atoms.axis_name)
        surplus, raw, b0, b1, b2 = (value * (1 / summary.mass) for value in sums)

        # The sums are of a density whose mass is not quite 1. Its base is `scale` times too large.
        log_mass = jnp.where(surplus > -0.5, jnp.log1p(surplus), jnp.log(b0 + b1))
        mass, scale, slope = jnp.exp(log_mass), jnp.exp(log_mass / m), position.slope(m)
        # The guard of a cutoff also keeps XLA from rewriting log(exp(x)), whose rounding counts.
        correction = Base(jnp.expm1(log_mass / m), scale, has_cutoff=True).generator(k)
        per_mass = self._unit / (mass * scale)
        score = (k * raw + surplus) / mass  # The mean of `m * rise`.
        lean = score / m
        # Raising log t by 1 lowers every base by the top's base, up to a common factor.
        pace = m * position.top_base(m)
        growth = pace * m * (b2 - lean * (2 * b1 - lean * b0)) / (1 + lean) * per_mass
        log_peak = jnp.clip(position.log_peak - log_mass, 0, highest)
        elasticity = jnp.fmax((pace * b0 / mass - m) / log_peak, 0)
        centred = abs(log_mass) <= _OFF_CENTRE
        noise = 8 * eps * (raw + correction + jnp.sqrt(abs(raw))) * per_mass
        centre, remainder = position.centre(m)
        # A density that needs a higher peak than the base can hold spends more than any radius.
        beyond = (
            (position.log_peak == highest)
            & (highest < summary.top_surprisal)
            & (log_mass < -(eps**0.5))
        )
        spent = (raw - correction) * per_mass
        spent = jnp.where(jnp.isinf(spent), jnp.nan, spent)  # A peak too high overflows as well.
        position = position._replace(log_peak=log_peak, elasticity=elasticity)
        return Candidate(
            position,
            risk=centre + (remainder + score / slope),
            beta=scale / (slope * self._unit),
            spent=jnp.where(beyond, jnp.inf, spent),
            growth=growth,
            noise=jnp.where(
                centred | beyond | ~jnp.isfinite(log_mass), finite_or_zero(noise), jnp.inf
            ),
            last=(k < 1) & (position.top_base(m) <= eps**1.5),
        )

    def _finish(self, near: Candidate, step: Array, shortfall: Array) -> tuple[Candidate, Array]:
        """Below a power of 2 the path has no kinks, so a short step needs no pass to check it."""
        if self._k >= 2:
            return super()._finish(near, step, shortfall)
        position = near.position
        rise = position.log_peak * position.elasticity * step
        beta = near.beta * jnp.exp(-step - rise / self._m)
        moved = near._replace(
            position=position._replace(
                t=position.t * jnp.exp(step), log_peak=position.log_peak + rise
            ),
            risk=near.risk + shortfall * (near.beta + beta) / 2,
            beta=beta,
            spent=near.spent + shortfall,
        )
        change = jnp.maximum(abs(step), abs(shortfall) / near.spent)
        return moved, change * change <= tolerance_of(step) / 4

    def _shifted(self, atoms: Atoms, position: Position, shifts: Array) -> tuple[Base, Array]:
        """The base with the cutoff moved by the one multiplier, and how far the cutoff moved.

        A pinned cutoff moves with its loss instead.
        """
        m, losses = self._m, atoms.only_live(atoms.losses, position.top)
        drop, carried = shifts[0] * jnp.minimum(position.top_base(m), 1), jnp.zeros_like(position.t)
        if self._can_pin:
            on_pin, fixed = losses == position.pin, lax.stop_gradient(losses)
            shares = lax.stop_gradient(jnp.exp(atoms.given(on_pin)[0]))
            carried = total(shares * jnp.where(on_pin, losses - fixed, 0), atoms.axis_name)
            losses = jnp.where(on_pin, fixed, losses - carried)
            drop = jnp.where(jnp.isnan(position.pin), drop, 0)
        base = position.base(losses, m)
        base = base._replace(rise=base.rise - drop, value=base.value - drop)
        return base, carried + m / position.slope(m) * drop

    def _log_factors(self, atoms: Atoms, radius: Array, base: Base) -> tuple[Array, Array]:
        """The logs of `(1 + k (k - 1) divergence) ** (1 / k)` and of the base's `k m`-norm."""
        k, m, divergence = self._k, self._m, radius / self._unit

        def mean(values: Array) -> Array:
            return total(jnp.exp(atoms.log_masses()) * values, atoms.axis_name)

        if k == 0:
            return -divergence, mean(base.log())
        log_norm = jnp.log1p(mean(base.power(k * m)[1])) / (k * m)
        return jnp.log1p(k * (k - 1) * divergence) / k, log_norm

    def _dual(self, atoms: Atoms, radius: Array, position: Position, shifts: Array) -> Array:
        """`cutoff + (1 + k (k - 1) divergence) ** (1 / k) * norm(loss - cutoff)`, of order k m."""
        base, moved = self._shifted(atoms, position, shifts)
        log_factor, log_norm = self._log_factors(atoms, radius, base)
        return moved + self._m / position.slope(self._m) * jnp.expm1(log_factor + log_norm)

    def _log_weights_at(
        self, atoms: Atoms, radius: Array, position: Position, shifts: Array
    ) -> Array:
        base, _ = self._shifted(atoms, position, shifts)
        log_weights = atoms.log_masses() + base.above_cutoff(self._m * base.log(), -jnp.inf)
        if not self._can_pin:
            return log_weights
        # Scaled as the dual's gradient is, so that what they lack of 1 belongs to the pinned loss.
        log_factor, log_norm = self._log_factors(atoms, radius, base)
        log_weights += log_factor - self._m * log_norm
        on_pin = atoms.losses == position.pin
        others = atoms.log_total(jnp.where(on_pin, -jnp.inf, log_weights))
        left = safe_log(jnp.maximum(-jnp.expm1(others), 0)) + atoms.given(on_pin)[0]
        if self._k > 1:  # The density is least at the cutoff, so anything above 1 is rounding.
            left = jnp.minimum(left, atoms.log_masses())
        return jnp.where(on_pin, left, log_weights)

    def _sweep(self, atoms: Atoms, span: Span, radii: Array) -> Solution:
        def on_bins(binned: Binned) -> FindRoot:
            small = self._prepare(binned.atoms, summarize(binned.atoms))
            return lambda radius: self._unbinned(
                binned, span, small, self._find_root(binned.atoms, small, radius)
            )

        # A cutoff is a kink, which needs narrow bins wherever it may fall. Past a power of 2 the
        # density leaves it with an infinite slope.
        grid = functools.partial(around_mean, fine=self._k > 2) if self._k > 1 else below_top
        roots = roots_by_binning(
            atoms, span, radii, grid, lambda radius: self._find_root(atoms, span, radius), on_bins
        )
        return self._conclude(span, radii, roots)

    def _unbinned(self, binned: Binned, span: Span, small: Span, root: Root) -> Root:
        """A root for the binned atoms in the true atoms' units, found only if it holds for them."""
        k, m, found, scale = self._k, self._m, root.point, small.summary.inverse_scale
        edges = (found.position.base(x * scale, m).value for x in (binned.low, binned.high))
        low, high = tuple(edges)[:: 1 if m > 0 else -1]
        order, divergence = k * m, found.spent / self._unit

        def error(exponent: float, fourth: float, at_kink: float) -> Array:
            """Of the mean of a multiple of `base ** exponent`, given its fourth derivative at 1."""
            peak = _raised(high if exponent > 0 else low, exponent)
            bound = abs(fourth) * ((high - low) / low) ** 4 * peak
            if k > 1:
                # Fitted to the two-point rule's largest error on (x - a)+ ** exponent, over a.
                factor = max(at_kink * 700 * math.exp(-2 * exponent), abs(fourth))
                kink = factor * _raised(jnp.maximum(high, high - low), exponent)
                bound = jnp.where(high > 0, jnp.where(low > 0, jnp.minimum(bound, kink), kink), 0)
            return binned.error(jnp.exp(binned.log_mass) * bound)

        in_divergence = error(order, m**3 * (order - 2) * (order - 3), m / k if k > 1 else 0)
        in_mass = error(m, m * (m - 1) * (m - 2) * (m - 3), 1) * abs(m + k * divergence)
        # The mass moves the root, and so beta; the risk is stationary in it.
        accurate = jnp.maximum(in_divergence, in_mass / 10) <= binned.tolerance * divergence
        on_top = found.position.top == small.summary.top
        top = jnp.where(on_top, span.summary.top, binned.origin + found.position.top / scale)
        moved = found._replace(
            position=found.position._replace(t=found.position.t * scale, top=top),
            risk=binned.origin + found.risk / scale,
            beta=found.beta / scale,
        )
        return Root(moved, root.steps, root.found & accurate & jnp.isnan(found.position.pin))


def _raised(base: Array, exponent: float) -> Array:
    """`base ** exponent`, which XLA on CPU would not vectorise."""
    return jnp.exp(exponent * jnp.log(base)) if exponent else jnp.ones_like(base)
