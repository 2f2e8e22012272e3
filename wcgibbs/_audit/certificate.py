"""An audit's certificate: the bound of `bounds.worst_case_risk`, or of `bounds.betting`."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Annotated, NamedTuple

import jax
import numpy as np

from wcgibbs._audit.sample import Sample
from wcgibbs._backend.placement import on_cpu_in_float64
from wcgibbs._generalization.band import as_certifiable, band_of, dominating_law, require_in_range
from wcgibbs._generalization.betting import (
    WeightedRows,
    as_max_weight,
    betting_bounds,
    capped_weights,
)
from wcgibbs._inputs.arrays import ArrayLike, as_finite_rows, as_rows, require_shape, require_within
from wcgibbs.balls import Ball

_LEVEL = 0.95
_SOLVER_ERROR = 2e-9  # Added to each bound, as a share of the range, to cover the solver's error.
# The radii that bets try for the breaking gamma. From 1e-4 up, each is 12% above the last.
_TRIED_RADII = np.concatenate([np.geomspace(1e-8, 1e-5, 4), np.geomspace(1e-4, 1e3, 141)])
_USUAL_TRIES = 20
_MOST_BETS = 3 * 10**8


@dataclasses.dataclass(frozen=True, eq=False)
class CertifiedCurve:
    """Upper bounds on the population's worst-case risk, which all hold at once.

    They hold for one look at a sample whose size was fixed beforehand. Auditing again as rows
    arrive, and stopping when the bound is low enough, makes it fail more often than `1 - level`.

    Attributes:
        loss_range: The least and the largest loss that can occur, as they were given.
        level: The probability over the sample that the bounds hold: 0.95.
        gamma: The audit's radii.
        risk: The bound at each.
        breaking_gamma: Below this radius the risk is certified to stay under the audit's limit. It
            is None without a limit.
        max_weight: The cap on a unit's weight, if one was given. The bounds are then those of
            `bounds.betting`, and share the chance of failure equally, so fewer radii tighten them.

    Examples:
        >>> import wcgibbs as wg
        >>> certificate = wg.audit([0.0] * 200, gammas=[0, 0.1], loss_range=(0, 1)).certificate
        >>> print(certificate.risk.round(3))
        [0.018 0.105]
    """

    loss_range: tuple[float, float]
    level: float
    gamma: Annotated[np.ndarray, "radii"]
    risk: Annotated[np.ndarray, "radii"]
    breaking_gamma: float | None
    max_weight: float | None = None


class CappedUnits(NamedTuple):
    """The live rows' weights, divided by the cap on a unit's weight, and their clusters."""

    max_weight: float
    weights: np.ndarray
    clusters: np.ndarray | None


def as_capped_units(
    max_weight: float | None,
    weights: ArrayLike | None,
    clusters: np.ndarray | None,
    live: np.ndarray,
    num_radii: int,
) -> CappedUnits | None:
    """Checks the cap against `weights` as they were given, since it is in their unit."""
    if max_weight is None:
        return None
    require_within(
        (num_radii + _USUAL_TRIES) * int(live.sum()),
        _MOST_BETS,
        f"bets, (gammas + {_USUAL_TRIES}) x rows",
        "audit fewer gammas, or use bounds.betting at one gamma",
    )
    cap = float(as_max_weight(max_weight))
    weights = live * (1.0 if weights is None else as_rows(weights, "weights"))
    every_cluster = None  # A refusal names a row by its number among all the rows.
    if clusters is not None:
        clusters, every_cluster = clusters.astype(np.int32), np.zeros(len(live), np.int32)
        every_cluster[live] = clusters
    return CappedUnits(cap, capped_weights(weights, every_cluster, cap)[live], clusters)


def as_loss_range(
    loss_range: ArrayLike | None,
    losses: np.ndarray,
    live: np.ndarray,
    weights: np.ndarray,
    clusters: np.ndarray | None,
    ball: Ball,
    capped: CappedUnits | None,
) -> tuple[float, float] | None:
    """Checks the range, and that the audit can be certified. Only `losses` holds every row."""
    if loss_range is None:
        if capped is not None:
            raise ValueError("max_weight is for a certificate, so it needs loss_range")
        return None
    ends = as_finite_rows(loss_range, "loss_range")
    require_shape(ends, (2,), "loss_range", "the least and the largest loss that can occur")
    low, high = ends.tolist()
    if not low < high:
        raise ValueError(f"loss_range must rise, as in (0, 1); got ({low:g}, {high:g})")
    as_certifiable(ball)
    uneven = np.ptp(weights) > 0
    if capped is None and (uneven or (clusters is not None and np.bincount(clusters).max() > 1)):
        raise ValueError(
            f"a certificate for rows with {'unequal weights' if uneven else 'a shared cluster'} "
            "needs max_weight (the command's --max-weight): the largest total weight that a "
            f"{'row' if clusters is None else 'cluster'} can have in the population. Without "
            "weights, each row weighs 1"
        )
    # A loss that was stored in float32 may lie just past the end of the range that it stands for.
    with np.errstate(over="ignore"):
        at_an_end = np.isin(losses, ends.astype(np.float32))
    counted = (live | ball._counts_unseen) & ~at_an_end
    require_in_range(np.where(counted, losses, low), low, high, "losses")
    return low, high


def certify(
    losses: np.ndarray,
    loss_range: tuple[float, float],
    ball: Ball,
    gammas: np.ndarray,
    limit: float | None,
    capped: CappedUnits | None,
) -> CertifiedCurve:
    if capped is None:
        return _by_the_band(losses, loss_range, ball, gammas, limit)
    with on_cpu_in_float64():
        return _by_bets(losses, loss_range, ball, gammas, limit, capped)


def _by_the_band(
    losses: np.ndarray,
    loss_range: tuple[float, float],
    ball: Ball,
    gammas: np.ndarray,
    limit: float | None,
) -> CertifiedCurve:
    """Solves the ball around a law whose losses are, with high probability, above the true ones."""
    low, high = loss_range
    band = band_of(len(losses), _LEVEL, losses.dtype)
    ascending = np.sort(losses).clip(low, high)
    values, masses = dominating_law(ascending, np.array(low), np.array(high), band)
    law = Sample(values[masses > 0], masses[masses > 0], ball)
    margin = _margin(low, high)
    risk = np.minimum(np.asarray(law.curve(gammas).risk) + margin, high)
    # No risk reaches a limit above the range, so such a limit needs no margin.
    breaking = None if limit is None else law.breaking_gamma(limit - margin * (limit <= high))
    return CertifiedCurve(loss_range, _LEVEL, gammas, risk, breaking)


def _by_bets(
    losses: np.ndarray,
    loss_range: tuple[float, float],
    ball: Ball,
    gammas: np.ndarray,
    limit: float | None,
    capped: CappedUnits,
) -> CertifiedCurve:
    """Bets at each radius, and for the breaking gamma. docs/certificates.md has the proof."""
    (low, high), (radii, places) = loss_range, np.unique(gammas, return_inverse=True)
    scaled = ((losses - low) / (high - low)).clip(0, 1)
    rows = jax.device_put(WeightedRows(scaled, capped.weights, capped.clusters))
    claims = len(radii) + (limit is not None)
    log_inv_delta = jax.device_put(np.log(claims / (1 - _LEVEL)))
    share_at = betting_bounds(ball, rows, log_inv_delta, anytime=False)

    def bound_at(gamma: np.float64) -> float:
        share = float(share_at(jax.device_put(gamma)))
        return float(np.minimum(low + (high - low) * share + _margin(low, high), high))

    # A bound at one radius also holds at every smaller one.
    risk = np.fmin.accumulate([bound_at(gamma) for gamma in radii[::-1]])[::-1]
    breaking = None if limit is None else math.inf
    if limit is not None and limit <= high:
        known = radii[risk < limit].max(initial=-1)
        # The search must rise and stop at its first failure. A bisection could err at every step.
        passed = itertools.takewhile(
            lambda x: bound_at(x) < limit, _TRIED_RADII[known < _TRIED_RADII]
        )
        last = max(passed, default=known)
        breaking = math.nextafter(last, math.inf) if last >= 0 else 0.0  # `last` itself is safe.
    return CertifiedCurve(loss_range, _LEVEL, gammas, risk[places], breaking, capped.max_weight)


def _margin(low: float, high: float) -> float:
    return _SOLVER_ERROR * (high - low) + 2 * np.spacing(max(abs(low), abs(high)))
