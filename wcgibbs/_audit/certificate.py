"""An audit's certificate: the bound of `bounds.worst_case_risk` at each radius."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import numpy as np

from wcgibbs._audit.sample import Sample
from wcgibbs._generalization.band import as_certifiable, band_of, dominating_law, require_in_range
from wcgibbs._inputs.arrays import ArrayLike, as_finite_rows, require_shape
from wcgibbs.balls import Ball

_LEVEL = 0.95
_SOLVER_ERROR = 2e-9  # Added to each bound, as a share of the range, to cover the solver's error.
_ONE_ROW_A_CLUSTER = (
    ". One row drawn at random from each cluster can be certified, but all clusters then count "
    "equally, however many rows they have: that risk can be far below the risk over rows"
)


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


def as_loss_range(
    loss_range: ArrayLike | None,
    losses: np.ndarray,
    live: np.ndarray,
    weights: np.ndarray,
    clusters: np.ndarray | None,
    ball: Ball,
) -> tuple[float, float] | None:
    """Checks the range, and that the audit can be certified. Only `losses` holds every row."""
    if loss_range is None:
        return None
    ends = as_finite_rows(loss_range, "loss_range")
    require_shape(ends, (2,), "loss_range", "the least and the largest loss that can occur")
    low, high = ends.tolist()
    if not low < high:
        raise ValueError(f"loss_range must rise, as in (0, 1); got ({low:g}, {high:g})")
    as_certifiable(ball)
    uneven = np.ptp(weights) > 0
    if uneven or (clusters is not None and np.bincount(clusters).max() > 1):
        raise ValueError(
            "a certificate needs rows drawn independently from the population, which rows with "
            f"{'unequal weights' if uneven else 'a shared cluster'} are not: leave out the range"
            + ("" if uneven else _ONE_ROW_A_CLUSTER)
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
) -> CertifiedCurve:
    """Solves the ball around a law whose losses are, with high probability, above the true ones."""
    low, high = loss_range
    band = band_of(len(losses), _LEVEL, losses.dtype)
    ascending = np.sort(losses).clip(low, high)
    values, masses = dominating_law(ascending, np.array(low), np.array(high), band)
    law = Sample(values[masses > 0], masses[masses > 0], ball)
    margin = _SOLVER_ERROR * (high - low) + 2 * np.spacing(max(abs(low), abs(high)))
    risk = np.minimum(np.asarray(law.curve(gammas).risk) + margin, high)
    # No risk reaches a limit above the range, so such a limit needs no margin.
    breaking = None if limit is None else law.breaking_gamma(limit - margin * (limit <= high))
    return CertifiedCurve(loss_range, _LEVEL, gammas, risk, breaking)
