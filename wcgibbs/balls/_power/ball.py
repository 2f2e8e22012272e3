"""The solver of the Cressie-Read family. `density.py` defines its terms."""

import functools
import math
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.fold import fold
from wcgibbs._backend.placement import total
from wcgibbs._backend.reducers import SUM
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import select
from wcgibbs._solve.binning import Binned
from wcgibbs._solve.grids import around_mean, below_top
from wcgibbs._solve.regimes import Solution, Span
from wcgibbs._solve.search import Root
from wcgibbs._solve.summary import summarize
from wcgibbs._solve.sweep import FindRoot, roots_by_binning
from wcgibbs.balls._power.density import Base, Frame
from wcgibbs.balls._smooth import Candidate, Smooth, tolerance_of

_NEAR_BASE = 64.0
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

    def _limit(self, surprise: Array) -> Array:
        k = self._k
        if k <= 0:  # No atom may lose all its mass.
            return jnp.where(surprise > 0, jnp.inf, surprise)
        return self._unit * jnp.expm1((k - 1) * surprise) / (k * (k - 1))

    def _start(self, atoms: Atoms, span: Span, radius: Array) -> tuple[Array, Frame]:
        """The top's density if the loss is normal, capped by what the top atoms alone allow."""
        summary, k, m, divergence = span.summary, self._k, self._m, radius / self._unit
        height = summary.top - summary.mean
        normal = m * jnp.log1p(jnp.sqrt(2 * divergence / summary.variance) * height / m)
        log_allowance = jnp.log(divergence) + summary.surprise
        far = (
            (log_allowance + math.log(k * (k - 1))) / k
            if k > 1
            else log_allowance + math.log(1 - k)
        )
        cap = jnp.logaddexp(
            0, jnp.logaddexp((log_allowance + math.log(2)) / 2 if k <= 2 else far, far)
        )
        log_peak = jnp.fmin(jnp.fmin(normal, cap), summary.surprise)
        t = -m * jnp.expm1(-log_peak / m) / height
        return t, Frame(t, log_peak, jnp.zeros_like(t), summary.top)

    def _find_root(self, atoms: Atoms, span: Span, radius: Array) -> Root:
        """With a large power and an outlier, the floats of t cannot place a cutoff far below the
        top. Then the search goes on from a nearer loss, which stands in for the top.
        """
        root = super()._find_root(atoms, span, radius)
        if self._k <= 2:
            return root
        frame, m = root.point.frame, self._m
        t = frame.slope(m) / _NEAR_BASE
        top = frame.centre(m)[0] + (_NEAR_BASE - 1) * m / frame.slope(m)
        nearer = Frame(t, jnp.full_like(t, m * math.log(_NEAR_BASE)), jnp.zeros_like(t), top)
        needed = (root.steps > 0) & root.found & (frame.top_base(m) > 4 * _NEAR_BASE)
        finer = self._search(atoms, span, radius, t, nearer, needed)
        return select(needed, finer._replace(steps=root.steps + finer.steps), root)

    def _candidate(self, atoms: Atoms, span: Span, t: Array, last_frame: Frame) -> Candidate:
        summary, k, m, eps = span.summary, self._k, self._m, jnp.finfo(t.dtype).eps
        predicted = last_frame.log_peak * (t / last_frame.t) ** last_frame.elasticity
        frame = last_frame._replace(t=t, log_peak=jnp.fmin(predicted, summary.surprise))
        # Tied to t, or XLA hoists the scaled losses out of the search's loop and stores them all.
        inverse_scale = jnp.where(t < 0, 0, summary.inverse_scale)

        def terms(atoms: Atoms) -> list[Array]:
            losses = atoms.only_live(atoms.losses * inverse_scale, summary.top)
            base, masses = frame.base(losses, m), atoms.masses(summary.log_unit)
            density, excess = base.power(m)
            bend = masses * (base.above_cutoff(1.0, 0.0) if k == 2 else density * base.reciprocal())
            moved = [masses * excess, masses * base.generator(k)]
            return [*moved, bend, bend * base.rise, bend * base.rise * base.rise]

        sums = fold(terms, atoms, [SUM] * 5, atoms.axis_name)
        surplus, raw, b0, b1, b2 = (value * (1 / summary.mass) for value in sums)

        # The sums are of a density whose mass is not quite 1. Its base is `scale` times too large.
        log_mass = jnp.where(surplus > -0.5, jnp.log1p(surplus), jnp.log(b0 + b1))
        mass, scale, slope = jnp.exp(log_mass), jnp.exp(log_mass / m), frame.slope(m)
        # The guard of a cutoff also keeps XLA from rewriting log(exp(x)), whose rounding counts.
        correction = Base(jnp.expm1(log_mass / m), scale, has_cutoff=True).generator(k)
        per_mass = self._unit / (mass * scale)
        score = (k * raw + surplus) / mass  # The mean of `m * rise`.
        lean = score / m
        # Raising log t by 1 lowers every base by the top's base, up to a common factor.
        pace = m * frame.top_base(m)
        growth = pace * m * (b2 - lean * (2 * b1 - lean * b0)) / (1 + lean) * per_mass
        log_peak = jnp.clip(frame.log_peak - log_mass, 0, summary.surprise)
        elasticity = jnp.fmax((pace * b0 / mass - m) / log_peak, 0)
        centred = abs(log_mass) <= _OFF_CENTRE
        noise = 8 * eps * (raw + correction + jnp.sqrt(abs(raw))) * per_mass
        centre, remainder = frame.centre(m)
        return Candidate(
            frame._replace(log_peak=log_peak, elasticity=elasticity),
            risk=centre + (remainder + score / slope),
            beta=scale / (slope * self._unit),
            spent=(raw - correction) * per_mass,
            growth=growth,
            noise=jnp.where(
                centred | ~jnp.isfinite(log_mass), jnp.nan_to_num(noise, posinf=0), jnp.inf
            ),
        )

    def _finish(self, near: Candidate, step: Array, shortfall: Array) -> tuple[Candidate, Array]:
        """Below a power of 2 the path has no kinks, so a short step needs no pass to check it."""
        if self._k >= 2:
            return super()._finish(near, step, shortfall)
        frame = near.frame
        rise = frame.log_peak * frame.elasticity * step
        beta = near.beta * jnp.exp(-step - rise / self._m)
        moved = near._replace(
            frame=frame._replace(t=frame.t * jnp.exp(step), log_peak=frame.log_peak + rise),
            risk=near.risk + shortfall * (near.beta + beta) / 2,
            beta=beta,
            spent=near.spent + shortfall,
        )
        change = jnp.maximum(abs(step), abs(shortfall) / near.spent)
        return moved, change * change <= tolerance_of(step) / 4

    def _shifted(self, atoms: Atoms, frame: Frame, shifts: Array) -> tuple[Base, Array]:
        """The one multiplier moves the cutoff. Also returns how far that lowers each base."""
        m = self._m
        drop = shifts[0] * jnp.minimum(frame.top_base(m), 1)
        base = frame.base(atoms.only_live(atoms.losses, frame.top), m)
        return base._replace(rise=base.rise - drop, value=base.value - drop), drop

    def _dual(self, atoms: Atoms, radius: Array, frame: Frame, shifts: Array) -> Array:
        """`cutoff + (1 + k (k - 1) divergence) ** (1 / k) * norm(loss - cutoff)`, of order k m."""
        k, m, divergence = self._k, self._m, radius / self._unit
        base, drop = self._shifted(atoms, frame, shifts)

        def mean(values: Array) -> Array:
            return total(jnp.exp(atoms.log_masses()) * values, atoms.axis_name)

        if k == 0:
            log_size = mean(base.log()) - divergence
        else:
            log_norm = jnp.log1p(mean(base.power(k * m)[1])) / (k * m)
            log_size = log_norm + jnp.log1p(k * (k - 1) * divergence) / k
        return m / frame.slope(m) * (drop + jnp.expm1(log_size))

    def _log_density(self, atoms: Atoms, frame: Frame, shifts: Array) -> Array:
        base, _ = self._shifted(atoms, frame, shifts)
        return base.above_cutoff(self._m * base.log(), -jnp.inf)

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
        edges = (found.frame.base(x * scale, m).value for x in (binned.low, binned.high))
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
        on_top = found.frame.top == small.summary.top
        top = jnp.where(on_top, span.summary.top, binned.origin + found.frame.top / scale)
        moved = found._replace(
            frame=found.frame._replace(t=found.frame.t * scale, top=top),
            risk=binned.origin + found.risk / scale,
            beta=found.beta / scale,
        )
        return Root(moved, root.steps, root.found & accurate)


def _raised(base: Array, exponent: float) -> Array:
    """`base ** exponent`, which XLA on CPU would not vectorise."""
    return jnp.exp(exponent * jnp.log(base)) if exponent else jnp.ones_like(base)
