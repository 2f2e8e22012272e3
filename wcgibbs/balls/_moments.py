"""The KL ball in which the means of some features are fixed. `_smooth.py` defines its terms.

Its worst case tilts by `t * loss` and by the features. As t grows, the features' multipliers grow
with it and cancel all of the loss that is linear in them. So that part is taken out first: the
tilt is by t times the *residual* loss, and by the features with multipliers that stay small.
"""

from __future__ import annotations

import math
from typing import Annotated, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.divergence import kl_of_log_density
from wcgibbs._core.status import Status
from wcgibbs._core.stream import Stream, stream_of
from wcgibbs._inputs.arrays import ArrayLike, require_shape
from wcgibbs._inputs.parameters import as_bounds, as_features, centre_on_host
from wcgibbs._solve.features import Bounds, FeaturedAtoms, standardize, sums_of, tilt_by
from wcgibbs._solve.matching import match, minimize
from wcgibbs._solve.regimes import Span
from wcgibbs._solve.summary import Summary
from wcgibbs._solve.tangents import solve_ridged
from wcgibbs.balls._smooth import Candidate, Smooth, gaussian_guess


class _Position(NamedTuple):
    """The tilt by `t * (loss - centre - slopes . features) + multipliers . features`."""

    t: Array
    centre: Array
    slopes: Array
    multipliers: Array

    def residual(self, rows: FeaturedAtoms) -> Array:
        return rows.atoms.only_live(rows.atoms.losses - self.centre) - rows.combine(self.slopes)


class Moments(Smooth):
    r"""The part of the KL ball in which the features $\phi$ have given means $t$.

    $$\mathrm{KL}(q \,\|\, p) \le \gamma, \qquad \sum_i q_i \phi_i = t$$

    The ball is empty, and the status `INFEASIBLE`, below the KL of the nearest such measure, which
    `project` gives.

    Args:
        features: Up to 2,000 numbers for each loss; shape `(n,)` for a single feature.
        targets: One for each feature, or a scalar for all. If features and targets are both Python
            or NumPy values, the targets are subtracted from both before they are stored, so that
            a large offset costs no accuracy in float32.

    Examples:
        >>> import wcgibbs as wg
        >>> ball = wg.balls.Moments([20.0, 40.0, 60.0], 40.0)  # The mean age stays at 40.
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 5.0, ball=ball):.3f}")
        1.500
    """

    features: Array
    targets: Array

    _per_row: ClassVar[tuple[str, ...]] = ("features",)
    _is_tilt: ClassVar[bool] = True
    _longest_step: ClassVar[float] = math.log(8)

    def __init__(
        self, features: Annotated[ArrayLike, "n d"], targets: Annotated[ArrayLike, "d"]
    ) -> None:
        features = as_features(features)
        features, targets = centre_on_host(features, as_bounds(targets, "targets", features))
        vars(self).update(features=features, targets=targets)

    def _check(self, shape: tuple[int, ...], padded: bool) -> None:
        wanted = (*shape, self.features.shape[-1])
        require_shape(self.features, wanted, "ball.features", "one row a loss")

    def _num_multipliers(self) -> int:
        return 1 + self.features.shape[-1]

    def _on_target(self, rows: Stream[FeaturedAtoms]) -> tuple[Stream[FeaturedAtoms], Bounds]:
        """Standardises the features and subtracts the targets, which drops them from the dual."""
        rows, given = standardize(rows, self.targets, self.targets)
        zero = jnp.zeros_like(given.low)
        centred = rows.map(lambda r: r._replace(features=r.features - r.along(given.low)))
        return centred, given._replace(low=zero, high=zero)

    def _stored(self, atoms: Atoms) -> tuple[FeaturedAtoms, Bounds]:
        rows, bounds = self._on_target(FeaturedAtoms.of(atoms, self.features).stored())
        return rows.whole(), bounds

    def _prepare(self, atoms: Atoms, summary: Summary) -> Span:
        """Finds the nearest measure that meets the targets. Its KL is the least radius."""
        width = 8 + 4 * self.features.shape[-1]
        blocks = stream_of(atoms, self.features, width, least=1024, searched=True)
        rows, bounds = self._on_target(
            blocks.map(lambda b: FeaturedAtoms.of(summary.standard(b[0]), b[1]))
        )
        zero = jnp.zeros_like(summary.top)
        start = _Position(zero, summary.mean, bounds.low, bounds.low)
        nearest, variance, status = _advance(rows, bounds, start, summary.top)
        failed = jnp.where(status == Status.INFEASIBLE, jnp.inf, jnp.nan)
        least = jnp.where(status == Status.CONVERGED, nearest.spent, failed)
        # A least radius this small comes only from rounding in the targets.
        least = jnp.where(least <= (jnp.finfo(least.dtype).eps * 32) ** 2, 0, least)
        extra = rows, bounds, nearest.position, variance
        return Span(summary, least, zero * jnp.nan, nearest.risk, summary.top, extra)

    def _start(self, atoms: Atoms, span: Span, radius: Array) -> tuple[Array, _Position]:
        return gaussian_guess(span, radius, span.extra[3]), span.extra[2]

    def _candidate(self, atoms: Atoms, span: Span, t: Array, previous: _Position) -> Candidate:
        rows, bounds = span.extra[:2]
        return _advance(rows, bounds, previous._replace(t=t), span.summary.top)[0]

    def _exponent(
        self, atoms: Atoms, position: _Position, shifts: Array
    ) -> tuple[Array, FeaturedAtoms]:
        rows, _ = self._stored(atoms)
        by_loss = position.t * (1 + shifts[0]) * position.residual(rows)
        return by_loss + rows.combine(position.multipliers + shifts[1:]), rows

    def _dual(self, atoms: Atoms, radius: Array, position: _Position, shifts: Array) -> Array:
        log_partition = tilt_by(atoms, self._exponent(atoms, position, shifts)[0])[1]
        return (radius + log_partition) / (position.t * (1 + shifts[0]))

    def _dual_gradient(
        self, atoms: Atoms, radius: Array, position: _Position, shifts: Array
    ) -> Array:
        """Written out, since differentiating `_dual` twice stores `d * d` numbers for each atom."""
        exponent, rows = self._exponent(atoms, position, shifts)
        log_worst, log_partition = tilt_by(atoms, exponent)
        directions = jnp.concatenate([position.t * position.residual(rows)[None], rows.features])
        means = rows.stored().reduce(lambda _: sums_of(jnp.exp(log_worst), directions))
        by_t = means[:1] - (radius + log_partition) / (1 + shifts[0])
        return jnp.concatenate([by_t, means[1:]]) / (position.t * (1 + shifts[0]))

    def _log_weights_at(
        self, atoms: Atoms, radius: Array, position: _Position, shifts: Array
    ) -> Array:
        return atoms.log_masses() + self._exponent(atoms, position, shifts)[0]

    def _at_end(self, atoms: Atoms, position: _Position, saturated: Array) -> tuple[Array, Array]:
        """At saturation the tilt selects the atoms that keep mass, and the targets set how much."""
        rows, bounds = self._stored(atoms)
        marks = _rounded_once(lax.stop_gradient(position.t * position.residual(rows)))
        exponent = marks + rows.combine(match(rows.tilted(marks), bounds, position.multipliers)[0])
        log_worst, log_partition = tilt_by(atoms, exponent)
        spent = kl_of_log_density(atoms.log_masses(), exponent - log_partition)
        return log_worst, total(spent, atoms.axis_name)


def _rounded_once(exponent: Array) -> Array:
    """Stops XLA from recomputing a value with different rounding, which a large t would magnify."""
    return lax.optimization_barrier(exponent)


def _advance(
    rows: Stream[FeaturedAtoms], bounds: Bounds, position: _Position, top: Array
) -> tuple[Candidate, Array, Array]:
    """The candidate at `position.t`, the residual's variance, and the status of the inner solve.

    The inner solve finds the multipliers that meet the targets. The residual is then regressed on
    the features, and the fitted part joins `slopes` for the next candidate.
    """
    t, eps = position.t, jnp.finfo(position.t.dtype).eps
    residuals = rows.map(lambda r: (r, _rounded_once(position.residual(r))))
    found, _ = minimize(
        residuals.map(lambda x: x[0].tilted(t * x[1])), bounds, position.multipliers
    )

    def log_density(r: FeaturedAtoms, residual: Array) -> Array:
        return (t * residual + r.combine(found.multipliers)) - found.tilted.log_partition

    def means(block: tuple[FeaturedAtoms, Array]) -> list[Array]:
        (r, residual), losses = block, block[0].atoms.losses
        worst = jnp.exp(r.atoms.log_masses() + log_density(r, residual))
        # The risk can still rise by about 1 / t, and the residual's rounding is magnified by t.
        magnified = abs(r.combine(position.slopes)) + (top - losses)
        values = [residual, losses - position.centre, magnified, abs(r.combine(found.multipliers))]
        return [
            kl_of_log_density(r.atoms.log_masses(), log_density(r, residual)).sum(),
            jnp.where(losses < top, worst, 0).sum(),
            sums_of(worst * residual, r.features),
            *((worst * value).sum() for value in values),
        ]

    spent, off_top, crossed, rise, plain_rise, magnified, gain = residuals.reduce(means)
    # The second term corrects the risk for whatever the inner solve missed of the targets.
    left = found.tilted.means
    risk = position.centre + jnp.where(
        t > 0, rise + (found.multipliers * left).sum() / t, plain_rise
    )
    change = solve_ridged(found.tilted.covariance, crossed - rise * left)

    def squares(block: tuple[FeaturedAtoms, Array]) -> list[Array]:
        r, residual = block
        unexplained = (residual - r.combine(change)) - (rise - (change * left).sum())
        return [jnp.exp(r.atoms.log_masses() + log_density(r, residual)) * unexplained**2]

    (variance,) = residuals.totals(squares)
    last = (t * magnified >= eps**-0.75) | (off_top <= eps)
    following = _Position(
        t, position.centre + rise, position.slopes + change, found.multipliers + t * change
    )
    noise = 2 * eps * (spent + jnp.sqrt(spent) + 128 * eps + gain)
    sound = found.status == Status.CONVERGED
    candidate = Candidate(following, risk, 1 / t, spent, t * t * variance, noise, sound, last)
    return candidate, variance, found.status
