"""Explains a radius by one shift of that size: a tenth of the rows grows to a larger share."""

from collections.abc import Iterable, Mapping

import numpy as np

from wcgibbs._audit.solver import Solver
from wcgibbs.balls import KL, Ball

TITLE = "a tenth grows to"
_TENTH = 0.1


def at_radii(ball: Ball, gammas: Iterable[float]) -> dict[float, float]:
    """Maps each radius to the largest share that a tenth of the rows can have in the ball."""
    ball = KL() if ball._per_row else ball  # Such balls are parts of the KL ball.
    solver = Solver(ball, np.array([0.0, 1.0]), np.array([1 - _TENTH, _TENTH]))
    return {float(gamma): float(solver.worst_case(gamma).risk) for gamma in gammas}


def column(yardsticks: Mapping[float, float], gammas: Iterable[float]) -> list[str]:
    return [_percent(yardsticks[x]) if x in yardsticks else "" for x in map(float, gammas)]


def phrase(yardsticks: Mapping[float, float], gamma: float) -> str:
    """Such as "a shift as large as a tenth of the rows growing to 20% (gamma = 0.0444)"."""
    if (share := yardsticks.get(float(gamma))) is None or not gamma:
        return f"a shift of size gamma = {gamma:.4g}"
    size = f"as large as a tenth of the rows growing to {_percent(share)}"
    if share >= 1:
        size = "larger than a tenth of the rows replacing all the others"
    return f"a shift {size} (gamma = {gamma:.4g})"


def explanation(ball: str) -> str:
    measure = "the Kullback-Leibler (KL) divergence of the new mix from the old one"
    measure = measure if ball == "KL" else f"the radius of the {ball} ball"
    return (
        "A shift changes the mix of the data: some kinds of row become more common, and others "
        f"less. Gamma is its size, {measure}. As a yardstick, the table shows the share that a "
        "tenth of the rows could grow to in a shift of that size. The worst case is the most "
        "harmful of all such shifts."
    )


def _percent(share: float) -> str:
    """Enough digits to show two of the growth, within reason."""
    growth = max(100 * (share - _TENTH), 0) or 10
    return f"{share:.{int(np.clip(1 - np.floor(np.log10(growth)), 0, 3))}%}"
