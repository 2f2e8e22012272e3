"""Explains a radius by one shift of that size: a tenth of the rows grows to a larger share."""

from collections.abc import Iterable, Mapping

import numpy as np

from wcgibbs._audit.solver import Solver
from wcgibbs.balls import KL, Ball

TITLE = "a tenth grows to"
SMALL_SHIFT = 0.2  # A shift is small if a tenth of the rows grows to no more than this share.
DEFAULT_BALL = "KL"  # A report names its ball only if the user chose another.
_TENTH = 0.1


def at_radii(ball: Ball, gammas: Iterable[float]) -> dict[float, float]:
    """Maps each radius to the largest share that a tenth of the rows can have in the ball."""
    solver = _coin(ball)
    return {float(gamma): float(solver.worst_case(gamma).risk) for gamma in gammas}


def largest_small_gamma(ball: Ball) -> float:
    """The radius of `SMALL_SHIFT`. It is solved here, since `least_gamma` would have to compile."""
    from scipy.optimize import brentq

    solver = _coin(ball)
    for high in 2.0 ** np.arange(-4, 30):
        if solver.worst_case(high).risk >= SMALL_SHIFT:
            return brentq(lambda x: solver.worst_case(x).risk - SMALL_SHIFT, 0, high, rtol=1e-6)
    return high  # A user's own ball may never grow that far.


def column(yardsticks: Mapping[float, float], gammas: Iterable[float]) -> list[str]:
    return [_percent(yardsticks[x]) if x in yardsticks else "" for x in map(float, gammas)]


def phrase(yardsticks: Mapping[float, float], gamma: float) -> str:
    """Such as "a shift as large as if a group grew from a tenth of the rows to 20% (...)"."""
    if (share := yardsticks.get(float(gamma))) is None or not gamma:
        return f"a shift of size gamma = {gamma:.4g}"
    size = f"as large as if a group grew from a tenth of the rows to {_percent(share)}"
    if share >= 1:
        size = "larger than if a group grew from a tenth of the rows to all of them"
    return f"a shift {size} (gamma = {gamma:.4g})"


def explanation(ball: str) -> str:
    measure = "the Kullback-Leibler (KL) divergence of the new mix from the old one"
    measure = measure if ball == DEFAULT_BALL else f"the radius of the {ball} ball"
    return (
        "A shift changes the mix of the data: some kinds of row become more common, and others "
        f"less. Gamma is its size, {measure}. As a yardstick, the table shows the share that a "
        "tenth of the rows could grow to in a shift of that size. The worst case is the most "
        "harmful of all such shifts."
    )


def _coin(ball: Ball) -> Solver:
    ball = KL() if ball._per_row else ball  # Such balls are parts of the KL ball.
    return Solver(ball, np.array([0.0, 1.0]), np.array([1 - _TENTH, _TENTH]))


def _percent(share: float) -> str:
    """Enough digits to show two of the growth, within reason."""
    # Rounding keeps the solver's last digits from choosing between "20%" and "20.0%".
    growth = max(round(100 * (share - _TENTH), 6), 0) or 10
    return f"{share:.{int(np.clip(1 - np.floor(np.log10(growth)), 0, 3))}%}"
