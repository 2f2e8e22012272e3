"""Optimal transport in several dimensions, by POT's network simplex. It runs on the host.

A *surplus* is the difference of two measures: positive where mass leaves, negative where it goes.
"""

import numpy as np

from wcgibbs._inputs.arrays import require_within
from wcgibbs._inputs.extras import import_extra
from wcgibbs._measures.narrowing import as_records

_MAX_PAIRS = 2 * 10**8  # About 50 bytes each.
_MAX_PAIRS_IN_ALL = 10**10
_MAX_PIVOTS = 10**9
# The simplex stays accurate up to this ratio of the longest distance to the mean one.
_WIDEST_RANGE = 1e6
_NO_FLOW = 1e-14  # In a plan of mass 1, a smaller flow is rounding error.


def require_pairs(pairs: int) -> None:
    require_within(
        pairs,
        _MAX_PAIRS,
        "distances between points",
        "merge() equal points, subsample them, or project them on a line",
    )


def net_surplus(
    positions: np.ndarray, masses: np.ndarray, rounding: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct positions and the sum of the signed `masses` at each.

    A sum is 0 where its masses cancel to within their relative `rounding`. The negative sums are
    rescaled to balance the positive ones.
    """
    _, first, places = np.unique(as_records(positions), return_index=True, return_inverse=True)
    moves = abs(np.bincount(places, masses)) > np.bincount(places, abs(masses) * rounding)
    supply, demand = (moves * np.bincount(places, np.maximum(s * masses, 0)) for s in (1, -1))
    scale = supply.sum() / demand.sum() if demand.any() else 0
    unknown = np.isnan(positions[first]).any(1)
    return positions[first], np.where(unknown, np.nan, supply - scale * demand)


def costs(positions: np.ndarray, surpluses: np.ndarray) -> np.ndarray:
    """The optimal transport cost of each row of `surpluses`, on `(n, d)` positions."""
    pairs = (surpluses > 0).sum(1) * (surpluses < 0).sum(1)
    require_pairs(int(pairs.max()))
    require_within(
        int(pairs.sum()),
        _MAX_PAIRS_IN_ALL,
        f"distances between points, over {len(pairs):,} transport problems",
        "use fewer models or data points, or scalar models",
    )
    import_extra("ot", "transport")
    return np.array([_cost(positions, surplus) for surplus in surpluses])


def _cost(positions: np.ndarray, surplus: np.ndarray) -> float:
    from scipy.spatial.distance import cdist

    sources, sinks = positions[surplus > 0], positions[surplus < 0]
    supply, demand = surplus[surplus > 0], -surplus[surplus < 0]
    if not np.isfinite(surplus).all() or np.isnan(positions[surplus != 0]).any():
        return np.nan
    if np.isinf(sources).any() or np.isinf(sinks).any():
        return np.inf
    if not (supply.size and demand.size):
        return 0.0
    # Positions are scaled by a power of two, so that no squared distance overflows or underflows.
    unit = np.ldexp(1.0, np.frexp(max(abs(sources).max(), abs(sinks).max()))[1] - 1)
    distances = cdist(sources / unit, sinks / unit)
    mean = _mean_distance(supply / supply.sum(), demand / demand.sum(), distances)
    return mean * unit * max(supply.sum(), demand.sum())


def _mean_distance(supply: np.ndarray, demand: np.ndarray, distances: np.ndarray) -> float:
    """The least mean distance over all transport plans. It overwrites `distances`."""
    # Every plan moves each point at least as far as its nearest partner. Subtracting that first
    # keeps a distant point, however light, from swamping the other distances.
    unavoidable = 0.0
    for axis, masses in ((1, supply), (0, demand)):
        nearest = distances.min(axis, keepdims=True)
        unavoidable += masses @ nearest.ravel()
        distances -= nearest
    # The simplex compares costs to a tolerance set by the longest distance. If the plan turns out
    # to need only far shorter ones, as between distant clusters, solve again with the rest capped.
    cap, best = distances.max(), np.inf
    while cap > 0:
        plan = _plan(supply, demand, np.minimum(distances, cap) / cap)
        used = plan > _NO_FLOW
        best = min(best, unavoidable + plan[used] @ distances[used])
        if cap <= _WIDEST_RANGE * best or best == unavoidable:
            return best
        cap = _WIDEST_RANGE * best / 10
    return unavoidable


def _plan(supply: np.ndarray, demand: np.ndarray, distances: np.ndarray) -> np.ndarray:
    ot = import_extra("ot", "transport")
    plan, log = ot.emd(supply, demand, distances, numItermax=_MAX_PIVOTS, log=True)
    if log["warning"] is not None:
        raise RuntimeError(f"the transport problem was not solved exactly: {log['warning']}")
    return plan
