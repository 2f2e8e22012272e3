"""Each ball's worst case in NumPy float64, and the reference cases solved to 60 digits."""

import json
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from tests.oracle import DATA
from wcgibbs import balls

REFERENCE = json.loads((DATA / "balls.json").read_text())
SIZE = 12
NUM_GROUPS = 5


def pad(values, filler, size=SIZE):
    values = np.asarray(values)
    return np.concatenate([values, np.full((size - len(values), *values.shape[1:]), filler)])


def along_path(path, losses, gamma):
    """The weights on `path(t) -> (weights, divergence)` that spend gamma, or those at its end."""
    unit = np.log(losses.max() - np.median(losses) or np.ptp(losses))

    def overspent(log_t):
        return path(np.exp(log_t - unit))[1] - gamma

    with np.errstate(all="ignore"):
        log_t = 30 if overspent(30) <= 0 else optimize.brentq(overspent, -120, 30, xtol=1e-13)
        return path(np.exp(log_t - unit))[0]


def power(k, divergence):
    def solve(losses, p, gamma):
        def path(t):
            raw = p * np.maximum(1 - (k - 1) * t * (losses.max() - losses), 0) ** (1 / (k - 1))
            return raw / raw.sum(), p @ divergence(raw / raw.sum() / p)

        return along_path(path, losses, gamma)

    return solve


def cressie_read(k):
    return power(k, lambda r: (r**k - k * r + k - 1) / (k * (k - 1)))


def largest_share(losses, p, share):
    """The mass that the worst `share` takes from each atom, with ties in proportion."""
    _, tie = np.unique(-losses, return_inverse=True)
    masses = np.bincount(tie, p)
    return p * np.clip((share - (np.cumsum(masses) - masses)) / masses, 0, 1)[tie]


def cvar(losses, p, gamma):
    return largest_share(losses, p, np.exp(-gamma)) / np.exp(-gamma)


def total_variation(losses, p, gamma):
    top, moved = p * (losses == losses.max()), min(gamma, 1)
    return largest_share(losses, p, 1 - moved) + moved * top / top.sum()


def spectral(distort):
    def solve(losses, p, gamma):
        _, tie = np.unique(-losses, return_inverse=True)
        masses = np.bincount(tie, p)
        levels = distort(np.cumsum(masses)[:-1].clip(0, 1), gamma)
        return p * (np.diff(levels, prepend=0, append=1) / masses)[tie]

    return solve


def within_groups(losses, p, gamma, groups):
    def path(t):
        q = np.zeros_like(p)
        for own in (groups == group for group in np.unique(groups)):
            q[own] = p[own].sum() * special.softmax(
                np.log(p[own]) + t * (losses[own] - losses[own].max())
            )
        return q, special.rel_entr(q, p).sum()

    return along_path(path, losses, gamma)


def moments(losses, p, gamma, features):
    """For targets of 0, and a radius short of saturation."""
    directions = np.column_stack([(losses - np.median(losses)) / losses.std(), features])

    def tilt(multipliers):
        return special.softmax(np.log(p) + directions @ multipliers)

    def conditions(x):
        q = tilt(x)
        return [special.rel_entr(q, p).sum() - gamma, *(q @ features)]

    found = optimize.root(conditions, np.eye(directions.shape[1])[0], tol=1e-13)
    assert found.x[0] > 0 and np.abs(found.fun).max() < 1e-10
    return tilt(found.x)


class Scaled(balls.FDivergence):
    """`unit` times the squared Hellinger distance, as a user would define it."""

    unit: float

    def conjugate(self, scores):
        return scores / (1 - 2 * scores / self.unit)


class Tail(balls.Distortion):
    """CVaR at `pace` times the radius, as a user would define it."""

    pace: float

    def distort(self, share, gamma):
        return jnp.minimum(share * jnp.exp(self.pace * gamma), 1)


def groups_for(size):
    return np.arange(size) % 3


def features_for(size):
    """Their means are near 0 under any weights that are near equal."""
    index = np.arange(size)
    return np.column_stack([(-1.0) ** index, np.cos(np.pi * (index // 2))])


class Kind(NamedTuple):
    make: Callable  # The ball for a number of atoms.
    weights: Callable  # Its worst case, from (losses, masses, gamma, the atoms' positions).
    cases: list  # Of the reference.
    from_case: Callable


def plain(ball, solve, name=None, **only):
    cases = [c for c in REFERENCE if c["set"] == name and only.items() <= c.items()]
    return Kind(lambda _: ball, lambda *args: solve(*args[:3]), cases, lambda _: ball)


hellinger = power(0.5, lambda r: (np.sqrt(r) - 1) ** 2 / 2)
KINDS = {
    "KL": plain(balls.KL(), lambda *args: within_groups(*args, groups=0 * args[0])),
    "ChiSquare": plain(balls.ChiSquare(), power(2, lambda r: (r - 1) ** 2), "chi2"),
    **{
        f"CressieRead({k})": plain(balls.CressieRead(k), cressie_read(k), "cressie_read", power=k)
        for k in (-1.5, 0.5, 1.5, 3)
    },
    "ReverseKL": plain(balls.ReverseKL(), power(0, lambda r: -np.log(r)), "reverse_kl"),
    "Hellinger": plain(balls.Hellinger(), hellinger, "hellinger"),
    "TotalVariation": plain(balls.TotalVariation(), total_variation, "total_variation"),
    "CVaR": plain(balls.CVaR(), cvar, "cvar"),
    "FDivergence": plain(Scaled(1.0), hellinger, "hellinger"),
    "Distortion": plain(Tail(1.0), cvar, "cvar"),
    "Wang": plain(balls.Wang(), spectral(lambda s, gamma: special.ndtr(special.ndtri(s) + gamma))),
    "WithinGroups": Kind(
        lambda size: balls.WithinGroups(groups_for(size), NUM_GROUPS),
        lambda x, p, gamma, at: within_groups(x, p, gamma, groups_for(at.max() + 1)[at]),
        [c for c in REFERENCE if c["set"] == "kl_fixed_marginal"],
        lambda case: balls.WithinGroups(pad(case["groups"], -1), NUM_GROUPS),
    ),
    "Moments": Kind(
        lambda size: balls.Moments(features_for(size), 0),
        lambda x, p, gamma, at: moments(x, p, gamma, features_for(at.max() + 1)[at]),
        [c for c in REFERENCE if c["set"] == "kl_moments"],
        lambda case: balls.Moments(pad(case["features"], np.nan), case["targets"]),
    ),
}


def expected(name, losses, masses, gamma):
    """(risk, weights), skipping atoms with no mass."""
    losses, masses = np.asarray(losses, float), np.asarray(masses, float)
    at, weights = np.flatnonzero(masses), np.zeros(len(losses))
    weights[at] = KINDS[name].weights(losses[at], masses[at] / masses.sum(), float(gamma), at)
    return weights[at] @ losses[at], weights
