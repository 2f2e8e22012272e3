"""The compiled programs of an audit. NumPy goes in and comes out, and they run in float64.

Compiling takes far longer than solving, so atoms are padded to a few sizes, and one program of the
smallest size serves the curve, the replicates, the groups and the breaking gamma.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.placement import on_cpu_in_float64
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import assemble
from wcgibbs._worst_case.driver import least_gamma, log_weights_of, solve, solve_for_risk
from wcgibbs.balls import Ball, Moments, WithinGroups

SMALL = 256
_MEDIUM = 2**12, 2**15
_LANES = 64

# Up to the medium sizes, optimising the machine code takes longer than it ever saves.
_QUICKLY: dict[str, int] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ <= (0, 10, 2):  # Its older emitters compile in a third of the time.
    _QUICKLY["xla_cpu_use_fusion_emitters"] = False


class Solved(NamedTuple):
    """One entry a lane. `log_weights` is up to a constant, and has a column an atom."""

    risk: np.ndarray
    beta: np.ndarray
    status: np.ndarray
    log_weights: np.ndarray


def is_by_row(ball: Ball) -> bool:
    """Whether the ball has arrays with one entry a row, so that rows cannot be pooled."""
    return isinstance(ball, WithinGroups | Moments)


def solve_lanes(ball: Ball, losses: np.ndarray, masses: np.ndarray, gammas: np.ndarray) -> Solved:
    """The worst case for each row of `masses`, at the matching entry of `gammas`."""
    lanes = _LANES if len(losses) <= SMALL else 1
    program = _compiled(_lanes, len(losses) <= max(_MEDIUM))
    parts = []
    with on_cpu_in_float64():
        ball, padded = jax.device_put(_padded(ball, losses))
        for first in range(0, len(gammas), lanes):
            own = slice(first, first + lanes)
            count = len(gammas[own])
            radii = np.pad(gammas[own], (0, lanes - count))
            found = program(ball, padded, _logs(masses[own], lanes), radii, count)
            *scalars, log_weights = (np.asarray(x)[:count] for x in found)
            parts.append((*scalars, log_weights[:, : len(losses)]))
    return Solved(*map(np.concatenate, zip(*parts, strict=True)))


def solve_for_gamma(ball: Ball, losses: np.ndarray, masses: np.ndarray, risk: float) -> float:
    """The least radius that reaches `risk`."""
    with on_cpu_in_float64():
        program = _compiled(_inverse, len(losses) <= max(_MEDIUM))
        return float(program(*_padded(ball, losses), _logs(masses[None])[0], np.float64(risk)))


def influence(ball: Ball, losses: np.ndarray, masses: np.ndarray, gamma: float) -> np.ndarray:
    """The derivative of the risk in each atom's log-mass."""
    with on_cpu_in_float64():
        program = _compiled(_influence, len(losses) <= max(_MEDIUM))
        slopes = program(*_padded(ball, losses), _logs(masses[None])[0], np.float64(gamma))
        return np.asarray(slopes)[: len(losses)]


@functools.cache
def _compiled(function: Callable[..., Any], quickly: bool) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=_QUICKLY if quickly else None)


def _bucket(size: int) -> int:
    """The padded size. The steps are wide where a solve costs little."""
    return next((s for s in (SMALL, *_MEDIUM) if size <= s), 1 << (size - 1).bit_length())


def _padded(ball: Ball, losses: np.ndarray) -> tuple[Ball, np.ndarray]:
    rest = _bucket(len(losses)) - len(losses)

    def pad(array: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, rest)] + [(0, 0)] * (array.ndim - 1))

    return map_rows(pad, ball), pad(losses)


def map_rows(function: Callable[[np.ndarray], np.ndarray], ball: Ball) -> Ball:
    """The ball with `function` applied to any array that has one entry a row."""
    if not is_by_row(ball):
        return ball
    name = "groups" if isinstance(ball, WithinGroups) else "features"
    fields = jax.device_get(vars(ball))
    return assemble(type(ball), **{**fields, name: function(fields[name])})


def _logs(masses: np.ndarray, lanes: int = 1) -> np.ndarray:
    logs = np.full((lanes, _bucket(masses.shape[1])), -np.inf)
    with np.errstate(divide="ignore"):
        np.log(masses, out=logs[: len(masses), : masses.shape[1]])
    return logs


def _lanes(
    ball: Ball, losses: Array, log_masses: Array, gammas: Array, count: Array
) -> tuple[Array, ...]:
    """In sequence: a batched solve takes longer to compile than these take to run."""

    def solve_one(lane: Array, found: tuple[Array, ...]) -> tuple[Array, ...]:
        atoms, gamma = Atoms(losses, log_masses[lane]), gammas[lane]
        solution = solve(ball, atoms, gamma)
        log_weights = log_weights_of(ball, atoms, gamma, solution)
        own = solution.risk, solution.beta, solution.status, log_weights
        return tuple(column.at[lane].set(x) for column, x in zip(found, own, strict=True))

    start = gammas, gammas, jnp.zeros(gammas.shape, jnp.int32), log_masses
    return lax.fori_loop(0, count, solve_one, start)


def _inverse(ball: Ball, losses: Array, log_masses: Array, risk: Array) -> Array:
    return least_gamma(ball, Atoms(losses, log_masses), risk)


def _influence(ball: Ball, losses: Array, log_masses: Array, gamma: Array) -> Array:
    return jax.grad(lambda logs: solve_for_risk(ball, Atoms(losses, logs), gamma))(log_masses)
