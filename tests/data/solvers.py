"""Worst cases to 60 digits, from their definitions. Nothing here calls the library.

Arrays are NumPy arrays of `mpmath` numbers. Each solver returns `(status, weights)`. The weights
are None if the ball is empty.
"""

import itertools

import mpmath
import numpy as np

DIGITS = 60
exp, log = np.frompyfunc(mpmath.exp, 1, 1), np.frompyfunc(mpmath.log, 1, 1)


def precise(values):
    with np.errstate(invalid="ignore"):  # An atom with no mass may have a loss of NaN.
        return np.frompyfunc(mpmath.mpf, 1, 1)(np.asarray(values, float))


def normalized(masses):
    return masses / masses.sum(-1, keepdims=True)


def kl(q, p):
    return sum(a * log(a / b) for a, b in zip(q.ravel(), p.ravel(), strict=True) if a > 0)


def root(function, low, high):
    return mpmath.findroot(function, (low, high), "pegasus", tol=1e-40, maxsteps=200)


def along_path(path, losses, radius):
    """The point of `path(t) -> (weights, divergence)` whose divergence is the radius.

    The divergence rises with t. Also returns t, or None at either end of the path.
    """
    weights, least = path(mpmath.mpf(0))
    if abs(radius - least) < 1e-40:
        return "reference", weights, None
    if radius < least:
        return "infeasible", None, None
    unit = 1 / (np.ptp(losses) or mpmath.mpf(1))
    low = mpmath.mpf(0)
    for high in (unit * 2**power for power in range(-16, 50)):
        weights, spent = path(high)
        if spent > radius:
            t = unit * root(lambda x: path(unit * x)[1] - radius, low / unit, high / unit)
            return "interior", path(t)[0], t
        low = high
    # After 50 doublings, a mass this small would go on to vanish.
    return "saturated", np.where(weights < 1e-25, 0, weights), None


def tilt(losses, masses, radius):
    """The KL ball around masses of any total. Also returns t, which is 1 / beta."""

    def path(t):
        q = normalized(masses * exp(t * (losses - losses.max())))
        return q, kl(q, masses)

    return along_path(path, losses, radius)


def power_ball(losses, p, radius, power, divergence):
    """The ball `sum(p * divergence(q / p)) <= radius`, for a member of the Cressie-Read family."""

    def path(t):
        base = np.maximum(1 + (power - 1) * t * (losses - losses.max()), 0)
        q = normalized(p * base ** (1 / (mpmath.mpf(power) - 1)))
        return q, p @ divergence(q / p)

    return along_path(path, losses, radius)[:2]


def row_tilts(losses, p, base, radius):
    """Row i keeps its mass `p[i]` and spreads it over the atoms, at a KL from `base[i]`."""

    def path(t):
        rows = normalized(base * exp(t * (losses - losses.max()))[None])
        return p @ rows, p @ [kl(*pair) for pair in zip(rows, base, strict=True)]

    return along_path(path, losses, radius)[:2]


def match_means(log_masses, features, start):
    """Tilts by `features` until their means are 0. Returns the weights and the multipliers.

    This is Newton's method on the dual, with a ridge and halved steps so that it cannot diverge.
    """

    def at(multipliers):
        masses = exp(log_masses + features @ multipliers)
        return log(masses.sum()), normalized(masses)

    multipliers = start
    for _ in range(400):
        value, q = at(multipliers)
        slope = q @ features
        size = abs(slope).max(initial=0)
        if size < 1e-42:
            break
        curvature = features.T * q @ features - np.outer(slope, slope)
        ridged = mpmath.matrix((curvature + np.eye(len(slope)) * size / 100).tolist())
        step = np.array(list(mpmath.lu_solve(ridged, slope.tolist())))
        while at(multipliers - step)[0] > value + 1e-44:
            step /= 2
        multipliers = multipliers - step
    return q, multipliers


def moment_ball(losses, p, features, radius):
    """The KL ball, cut down to the measures under which the features have mean 0."""
    solved = {}

    def path(t):
        # The multipliers grow nearly in proportion to t, so the nearest known ones give the start.
        near = min(solved, key=lambda known: abs(known - t), default=0)
        start = solved[near] * (t / near) if near else 0 * features[0]
        q, solved[t] = match_means(log(p) + t * (losses - losses.max()), features, start)
        return q, kl(q, p)

    return along_path(path, losses, radius)[:2]


def projection(p, features, senses):
    """The measure nearest p whose feature means are "==", "<=" or ">=" 0, by trying each face."""
    signs = np.array([{"==": 0, "<=": 1, ">=": -1}[sense] for sense in senses])
    found = []
    for binding in itertools.product(*([True] if sign == 0 else [False, True] for sign in signs)):
        own = features[:, list(binding)]
        q = match_means(log(p), own, 0 * own[0])[0]
        means = q @ features
        if (np.where(signs == 0, abs(means), signs * means) < 1e-30).all():
            found.append(np.where(q < 1e-25, 0, q))
    if not found:
        return "infeasible", None
    best = min(found, key=lambda q: kl(q, p))
    return "interior" if kl(best, p) > 1e-25 else "reference", best


def upper_tail(losses, p, share):
    """The masses of the largest losses that add up to `share`. Ties take their part of it."""
    above = np.array([p[losses > loss].sum() for loss in losses])
    tied = np.array([p[losses == loss].sum() for loss in losses])
    return p * np.clip((share - above) / tied, 0, 1)


def _status_of(losses, q, radius):
    if radius == 0:
        return "reference", q
    return "saturated" if q @ (losses.max() - losses) < 1e-40 else "interior", q


def cvar(losses, p, share):
    return _status_of(losses, upper_tail(losses, p, share) / share, 1 - share)


def total_variation(losses, p, radius):
    moved = min(radius, 1)
    q = upper_tail(losses, p, 1 - moved) + moved * normalized(p * (losses == losses.max()))
    return _status_of(losses, q, radius)


def wasserstein(losses, p, costs, radius):
    """Repeats the move with the most gain for its cost until the radius is spent."""
    places, left = costs.argmin(1), radius
    q = p @ np.eye(len(losses), dtype=int)[places]
    while left > 0:
        moves = [
            ((losses[to] - losses[at]) / (costs[row, to] - costs[row, at]), row, to)
            for row, at in enumerate(places)
            for to in np.flatnonzero(losses > losses[at])
            if p[row] > 0
        ]
        if not moves:
            break
        _, row, to = max(moves)
        price = costs[row, to] - costs[row, places[row]]
        mass = min(p[row], left / price)
        q[[places[row], to]] += np.array([-mass, mass])
        places[row], left = to, left - p[row] * price
    return _status_of(losses, q, radius)
