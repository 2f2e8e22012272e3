"""Finds the tilt that has a given KL, or a given mean.

The unknown is t = 1 / beta, and nearly all the time goes to passes over the atoms. Each pass gives
the cumulants k1 to k4 of the tilt's exponent, `u = t * (scaled loss - centre)`. Far from the root
they give a third-order step in log t. Near it they give a Taylor polynomial that is solved in place
of a last pass, once its remainder is below rounding error.

From t to `t * (1 + s)`, the log-partition grows by `K(s) = sum k_j s^j / j!`. The mean of u is then
`K'(s)`, and the KL has grown by `(1 + s) K'(s) - k1 - K(s)`. Expanding these gives `_mean_series`
and `_kl_series`.

The code multiplies by reciprocals, because XLA on CPU compiles a separate kernel for each quotient
that is used twice.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from wcgibbs._core.atoms import Atoms
from wcgibbs._core.divergence import SERIES_RADIUS
from wcgibbs._core.pytree import select
from wcgibbs._solve.search import Probe, Root, logit_step, search, toward
from wcgibbs._solve.summary import Summary
from wcgibbs.balls._kl.cumulants import Cumulants, tilted_cumulants
from wcgibbs.balls._kl.guess import guess_for_risk

_LARGEST_TAYLOR_STEP = 0.1
_HEADROOM = 30.0  # Exponents this far from 0 can be summed without overflow or underflow.


class Tilt(NamedTuple):
    """The tilt with log-density `t * (scaled loss - centre) - log_partition`."""

    t: Array
    centre: Array
    offset: Array  # The tilted mean less `centre`. Adding the two would round it.
    log_partition: Array
    kl: Array


class _Progress(NamedTuple):
    """The state of the quantity that is being matched: the KL, or the mean. Both rise with t."""

    risen: Array  # Its distance from its value at t = 0.
    headroom: Array  # Its distance from its limit as t grows.
    shortfall: Array  # The target less the quantity.
    noise: Array  # The rounding error of `shortfall`.
    series: tuple[Array, ...]  # The coefficients of s, s^2, ... in its growth at t * (1 + s).


def tilt_with_kl(
    atoms: Atoms, summary: Summary, radius: Array, guess: Array, needed: Array
) -> Root:
    """The tilt whose KL from the normalised atoms is `radius`. No pass is made unless `needed`."""
    eps = jnp.finfo(radius.dtype).eps

    def progress(m: Cumulants, t: Array, centre: Array) -> _Progress:
        # Within rounding of saturation, the KL cannot tell one large t from another.
        at_limit = (
            summary.top_surprisal - jnp.minimum(m.kl, radius) <= 32 * eps * summary.top_surprisal
        )
        noise = jnp.where(at_limit, jnp.inf, 4 * eps * radius)
        return _Progress(m.kl, summary.top_surprisal - m.kl, radius - m.kl, noise, _kl_series(m))

    def next_centre(tilt: Tilt, t: Array) -> Array:
        # The mean rises by d KL / t; this is the trapezoid rule for that.
        return tilt.centre + (tilt.offset + 2 * (radius - tilt.kl) / (tilt.t + t))

    floor = jnp.sqrt(2 * radius) / (summary.top - summary.bottom)  # Half Hoeffding's bound on t.
    return _search(atoms, summary, progress, next_centre, guess, floor, needed)


def tilt_with_mean(atoms: Atoms, summary: Summary, risk: Array, needed: Array) -> Root:
    """The tilt under which the scaled loss has mean `risk`."""
    eps = jnp.finfo(risk.dtype).eps

    def progress(m: Cumulants, t: Array, centre: Array) -> _Progress:
        risen = t * (centre - summary.mean) + m.k1
        headroom = t * (summary.top - centre) - m.k1
        shortfall = t * (risk - centre) - m.k1
        noise = eps * jnp.minimum(jnp.sqrt(m.k2), headroom)
        return _Progress(risen, headroom, shortfall, noise, _mean_series(m))

    floor = eps * (risk - summary.mean) / (summary.top - summary.bottom) ** 2
    guess = guess_for_risk(summary, risk)
    return _search(atoms, summary, progress, lambda tilt, t: risk, guess, floor, needed)


def _kl_series(m: Cumulants) -> tuple[Array, ...]:
    return m.k2, (m.k2 + m.k3) / 2, (2 * m.k3 + m.k4) / 6, m.k4 / 8


def _mean_series(m: Cumulants) -> tuple[Array, ...]:
    return m.k2, m.k3 / 2, m.k4 / 6


def _growth(series: tuple[Array, ...], s: Array) -> Array:
    value = series[-1] * s
    for coefficient in series[-2::-1]:
        value = (value + coefficient) * s
    return value


def _taylor_step(progress: _Progress) -> Array:
    """The s that makes up the shortfall: series reversion to third order, then a Newton step."""
    slope, second, third = progress.series[:3]
    x, a, b = (value * (1 / slope) for value in (progress.shortfall, second, third))
    s = x * (1 - x * (a - x * (2 * a * a - b)))
    miss = _growth(progress.series, s) - progress.shortfall
    return s - miss / (slope + s * (2 * second + 3 * s * third))


def _taylor_suffices(m: Cumulants, progress: _Progress, height: Array) -> Array:
    """Whether the series' remainder is below rounding error; `height` is the top's exponent.

    The first term left out is `k5 s^4 / 24`, against a slope of `k2`. With u no further than
    `width` from its mean, `k5 / k2` is about `width * fourth`, and 16 ulp of it are allowed. The
    series itself converges only while `s * width` is below about 1.
    """
    s = abs(progress.shortfall * (1 / m.k2))
    fourth = jnp.maximum(m.k4 * (1 / m.k2) + 3 * m.k2, 1)
    width = jnp.maximum(jnp.maximum(height, m.kl), 2 * jnp.sqrt(fourth))
    small = s**4 * width * fourth <= 24 * 16 * jnp.finfo(s.dtype).eps
    centred = m.k1 * m.k1 <= 16 * m.k2  # Otherwise the cumulants have lost digits.
    return small & centred & (s * width <= 1) & (s <= _LARGEST_TAYLOR_STEP)


def _global_step(progress: _Progress) -> Array:
    """`logit_step`, corrected as if the logit's slope changed exponentially in log t."""
    risen, headroom, shortfall = progress.risen, progress.headroom, progress.shortfall
    slope, second = progress.series[:2]
    newton = logit_step(risen, headroom, shortfall, slope)
    bend = newton * (1 + 2 * second * (1 / slope) + slope * (1 / headroom - 1 / risen))
    # At a bend of -1 such a slope would vanish before the root. Near 0 the factor is 0 / 0.
    usable = (bend > -0.9) & (abs(bend) > 1e-4)
    return toward(newton * jnp.where(usable, jnp.log1p(bend) / bend, 1), shortfall)


def _search(
    atoms: Atoms,
    summary: Summary,
    progress_of: Callable[[Cumulants, Array, Array], _Progress],
    next_centre: Callable[[Tilt, Array], Array],
    guess: Array,
    floor: Array,
    needed: Array,
) -> Root:
    """Searches in t for a given KL or mean. `next_centre` predicts the tilted mean at a new t."""
    eps = jnp.finfo(guess.dtype).eps

    def centre_for(tilt: Tilt, t: Array) -> Array:
        # The tilted mean is at least this. It keeps every exponent below the top's surprisal.
        lowest = jnp.maximum(summary.mean, summary.top - summary.top_surprisal / t)
        return jnp.clip(next_centre(tilt, t), lowest, summary.top)

    def probe(t: Array, point: tuple[Tilt, Array]) -> Probe:
        last, shift = point
        centre = centre_for(last, t)
        m = tilted_cumulants(atoms, summary, t, centre, shift)
        progress = progress_of(m, t, centre)
        height = t * (summary.top - centre) - m.k1

        close = _taylor_suffices(m, progress, height)
        s = jnp.where(close, _taylor_step(progress), 0)
        k1 = m.k1 + _growth(_mean_series(m), s)
        log_partition = m.log_partition + _growth((m.k1, m.k2 / 2, m.k3 / 6, m.k4 / 24), s)
        tilt = Tilt(t * (1 + s), centre, k1 / t, log_partition, m.kl + _growth(_kl_series(m), s))

        # Far from the centre, the KL is a difference of two large terms. If their rounding hides
        # even the sign of the shortfall, the pass is repeated at the same t with a better centre.
        hidden = abs(progress.shortfall) <= 8 * eps * (abs(m.k1) + abs(m.log_partition))
        unsure = hidden & (t * abs(centre_for(tilt, t) - centre) > SERIES_RADIUS / 2)
        if atoms.weighted:  # Very light atoms can put the sums out of range; then try again.
            out_of_range = abs(m.peak - shift) > _HEADROOM
            tilt, unsure = select(out_of_range, last, tilt), unsure | out_of_range
            shift = jnp.where(abs(m.peak) <= _HEADROOM, 0, m.peak)
        found = (close | (abs(progress.shortfall) <= progress.noise)) & ~unsure
        # The KL stays flat until t separates the largest losses, so allow one long step to there.
        reach = jnp.where((progress.shortfall > 0) & (height > 0), -jnp.log(height), 0)
        return Probe((tilt, shift), jnp.where(unsure, 0, _global_step(progress)), found, reach)

    zero = jnp.zeros_like(guess)
    root = search(probe, (Tilt(zero, summary.mean, zero, zero, zero), zero), guess, floor, needed)
    return root._replace(point=root.point[0])
