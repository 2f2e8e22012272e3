"""The search for the worst case in a Cressie-Read ball. `density.py` defines its terms."""

import functools
import math
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.map_reduce import map_reduce
from wcgibbs._backend.reductions import SUM, together
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import finite_or_zero
from wcgibbs._core.pytree import select
from wcgibbs._solve.binning import Binned
from wcgibbs._solve.grids import around_mean, below_top
from wcgibbs._solve.pairs import are_few, depths_and_shares, mean_over_pairs
from wcgibbs._solve.regimes import Solution, Span
from wcgibbs._solve.search import Root
from wcgibbs._solve.summary import Summary, summarize
from wcgibbs._solve.sweep import FindRoot, roots_by_binning
from wcgibbs.balls._power import dual
from wcgibbs.balls._power.binned import unbinned
from wcgibbs.balls._power.density import Base, Position
from wcgibbs.balls._smooth import Candidate, Smooth, misses, tolerance_of

_NEAR_BASE = 64.0  # The base at the loss from which `_from_nearer_top` measures t.
_STEP_NEAR_POLE = 8.0  # In log t. A longer step could land so near the pole that the sums overflow.
_BLUR = 1e-4  # The largest rounding error of a cutoff, relative to the risk, that is trusted.
_MAX_LOG_MASS = 1.0  # A density further than this from mass 1 gives a divergence with few digits.


def _chi_square_root(atoms: Atoms, summary: Summary, chi_square: Array) -> tuple[Array, Array]:
    """The t and the log-peak of the density `max(loss - cutoff, 0)` that has this chi-square."""
    depths, shares = depths_and_shares(atoms, summary)
    first = mean_over_pairs(lambda gap: jnp.maximum(gap, 0), depths, shares)
    second = mean_over_pairs(lambda gap: jnp.maximum(gap, 0) ** 2, depths, shares)
    # An atom keeps some mass if a cutoff at its own loss would spend too much.
    kept = jnp.where(second >= (1 + chi_square) * first * first, shares, 0)
    terms = [kept, shares - kept, kept * depths, kept * depths * depths]
    mass, lost, depth, square = together(terms, [SUM] * 4)
    mean = depth / mass
    margin = jnp.sqrt((square / mass - mean * mean) / (mass * chi_square - lost))
    return 1 / (mean + margin), jnp.log1p((mean / margin + lost) / mass)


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
        """Guesses the density at the largest loss as if the loss were normal.

        The guess is capped by the density at which the top atoms alone would spend the radius.
        """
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
        if k < 1:  # Start no nearer to the pole than the end of the path.
            log_peak = jnp.minimum(log_peak, 1.75 * m * math.log(jnp.finfo(radius.dtype).eps))
        t = -m * jnp.expm1(-log_peak / m) / height
        if k == 2 and are_few(atoms):
            exact = _chi_square_root(atoms, summary, 2 * divergence)
            usable = (exact[0] > 0) & (exact[1] > 0) & (exact[1] < self._highest_peak(span))
            t, log_peak = select(usable, exact, (t, log_peak))
        return t, Position(t, log_peak, jnp.zeros_like(t), summary.top, t * jnp.nan)

    def _find_root(self, atoms: Atoms, span: Span, radius: Array) -> Root:
        root = super()._find_root(atoms, span, radius)
        if self._k > 1:
            root = self._from_nearer_top(atoms, span, radius, root)
        if not dual.can_pin(self._k):
            return root
        found = dual.pinned(self._k, self._unit, atoms, span.summary, radius, root.point)
        return root._replace(point=found)

    def _from_nearer_top(self, atoms: Atoms, span: Span, radius: Array, root: Root) -> Root:
        """Searches again, with t measured at a loss near the cutoff in place of the largest loss.

        If the largest loss is an outlier with little mass, the cutoff lies far below it, and the
        floats of t are too coarse to place it.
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

    def _candidate(self, atoms: Atoms, span: Span, t: Array, previous: Position) -> Candidate:
        """Makes one pass with a predicted `log_peak`, and then rescales the sums to a mass of 1."""
        summary, k, m, eps = span.summary, self._k, self._m, jnp.finfo(t.dtype).eps
        predicted = previous.log_peak * (t / previous.t) ** previous.elasticity
        highest = self._highest_peak(span)
        position = previous._replace(t=t, log_peak=jnp.fmin(predicted, highest))
        # A false dependence on t stops XLA from storing the scaled losses outside the loop.
        inverse_scale = jnp.where(t < 0, 0, summary.inverse_scale)

        def terms(atoms: Atoms) -> list[Array]:
            losses = atoms.only_live(atoms.losses * inverse_scale, summary.top)
            base, masses = position.base(losses, m), atoms.masses(summary.log_unit)
            density, excess = base.power(m)
            bend = masses * (base.above_cutoff(1.0, 0.0) if k == 2 else density * base.reciprocal())
            moved = [masses * excess, masses * base.generator(k)]
            return [*moved, bend, bend * base.rise, bend * base.rise * base.rise]

        sums = map_reduce(terms, atoms, [SUM] * 5, atoms.axis_name)
        # The mass less 1, the divergence before rescaling, and three moments of the rise under the
        # density's derivative, from which the slopes in t follow.
        surplus, raw, b0, b1, b2 = (value * (1 / summary.mass) for value in sums)

        # The sums are of a density whose mass is not quite 1. Its base is `scale` times too large.
        log_mass = jnp.where(surplus > -0.5, jnp.log1p(surplus), jnp.log(b0 + b1))
        mass, scale, slope = jnp.exp(log_mass), jnp.exp(log_mass / m), position.slope(m)
        # `has_cutoff` adds a `where`, which stops XLA from simplifying log(exp(x)) to x. The
        # correction needs the log of `scale` as it was rounded.
        correction = Base(jnp.expm1(log_mass / m), scale, has_cutoff=True).generator(k)
        per_mass = self._unit / (mass * scale)
        score = (k * raw + surplus) / mass  # The worst case's mean of `m * rise`.
        lean = score / m
        # Raising log t by 1 lowers every base by the top's base, up to a common factor.
        pace = m * position.top_base(m)
        growth = pace * m * (b2 - lean * (2 * b1 - lean * b0)) / (1 + lean) * per_mass
        log_peak = jnp.clip(position.log_peak - log_mass, 0, highest)
        elasticity = jnp.fmax((pace * b0 / mass - m) / log_peak, 0)
        normalised = abs(log_mass) <= _MAX_LOG_MASS
        noise = 8 * eps * (raw + correction + jnp.sqrt(abs(raw))) * per_mass
        centre, remainder = position.centre(m)
        # A density that needs a higher peak than the base can hold spends more than any radius.
        beyond = (
            (position.log_peak == highest)
            & (highest < summary.top_surprisal)
            & (log_mass < -(eps**0.5))
        )
        # So does one that is left only with atoms whose mass underflows. Unless k is near 1, no
        # radius can give those a share that counts.
        beyond |= (k > 1.25) & (log_mass == -jnp.inf)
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
                normalised | beyond | ~jnp.isfinite(log_mass), finite_or_zero(noise), jnp.inf
            ),
            last=(k < 1) & (position.top_base(m) <= eps**1.5),
        )

    def _finish(self, near: Candidate, step: Array, shortfall: Array) -> tuple[Candidate, Array]:
        """For k < 2 the path has no kinks, so a short step needs no pass to check it."""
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

    def _rise(self, near: Candidate, radius: Array) -> Array:
        return dual.extend(self._k, self._unit, near, radius)[0]

    def _dual(self, atoms: Atoms, radius: Array, position: Position, shifts: Array) -> Array:
        return dual.objective(self._k, atoms, radius / self._unit, position, shifts[0])

    def _log_weights_at(
        self, atoms: Atoms, radius: Array, position: Position, shifts: Array
    ) -> Array:
        return dual.log_weights(self._k, atoms, radius / self._unit, position, shifts[0])

    def _sweep(self, atoms: Atoms, span: Span, radii: Array) -> Solution:
        def on_bins(binned: Binned) -> FindRoot:
            small = self._prepare(binned.atoms, summarize(binned.atoms))
            return lambda radius: unbinned(
                self._k,
                self._unit,
                binned,
                span,
                small,
                self._find_root(binned.atoms, small, radius),
            )

        # The density has a kink at the cutoff, so the bins must be narrow wherever that may fall.
        # For k > 2 the density's slope is infinite there, so they must be narrower still.
        grid = functools.partial(around_mean, fine=self._k > 2) if self._k > 1 else below_top
        roots = roots_by_binning(
            atoms, span, radii, grid, lambda radius: self._find_root(atoms, span, radius), on_bins
        )
        return self._conclude(span, radii, roots)
