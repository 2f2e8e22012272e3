"""Runs the library's solver for an audit: on the CPU, in float64, and from NumPy to NumPy.

Compiling takes far longer than solving. So the losses are padded to one of a few sizes, and an
audit's many problems (its replicates, groups and folds) share a few compiled programs.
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
from wcgibbs._inputs.arrays import HostOrDevice
from wcgibbs._solve.regimes import trusted_risk
from wcgibbs._worst_case import driver
from wcgibbs.balls import Ball

SMALL, _MEDIUM, _LARGE = 2**8, 2**15, 2**20  # Padded sizes, in atoms.
_LANES = 64  # One call solves up to this many small problems.

# Optimising the machine code takes more time than it saves up to `_MEDIUM` atoms, and up to
# `_LARGE` atoms for `_least_gamma`, which runs only once.
_FAST_COMPILATION: dict[str, int] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ <= (0, 10, 2):  # Its older code generator takes a third of the time.
    _FAST_COMPILATION["xla_cpu_use_fusion_emitters"] = False


class Solved(NamedTuple):
    """A worst case, or several along a leading axis. `masses` has one entry for each atom."""

    risk: HostOrDevice
    beta: HostOrDevice
    status: HostOrDevice
    masses: HostOrDevice


class Solver:
    """Solves a ball around atoms that have these losses and masses."""

    def __init__(self, ball: Ball, losses: np.ndarray, masses: np.ndarray) -> None:
        self._size, padded_size = len(losses), _padded_size(len(losses))
        self._padding = 0, padded_size - len(losses)
        self._lanes = _LANES if padded_size == SMALL else 1
        self._log_masses = self._padded_logs(masses[None])
        # Padding has no mass. It gets the least loss, so that no ball gains by moving mass to it.
        losses = np.pad(losses, self._padding, constant_values=losses.min())
        ball = map_rows(lambda x: np.pad(x, [self._padding] + [(0, 0)] * (x.ndim - 1)), ball)
        with on_cpu_in_float64():
            self._problem = jax.device_get((ball, losses))
            if padded_size >= _MEDIUM:  # Less is quicker to copy with each call.
                self._problem = jax.device_put(self._problem)

    def worst_case(self, gamma: float) -> Solved:
        found = self._run(_solve_lanes, self._log_masses, np.float64(gamma), 1)
        risk, beta, status, masses = (x[0] for x in found)
        return Solved(risk, beta, status, masses[: self._size])

    def risks(self, weightings: np.ndarray, gamma: float) -> np.ndarray:
        """The worst-case risk with each row of `weightings` as the masses; NaN for a failure."""
        risks = []
        for some in np.split(weightings, range(self._lanes, len(weightings), self._lanes)):
            found = self._run(_solve_lanes, self._padded_logs(some), np.float64(gamma), len(some))
            risks.append(found.risk[: len(some)])
        return np.concatenate(risks)

    def least_gamma(self, risk: float) -> float:
        return float(self._run(_least_gamma, self._log_masses[0], np.float64(risk)))

    def gradient(self, gamma: float) -> np.ndarray:
        """The derivative of the worst-case risk in each atom's log-mass."""
        return self._run(_gradient, self._log_masses[0], np.float64(gamma))[: self._size]

    def _padded_logs(self, masses: np.ndarray) -> np.ndarray:
        logs = np.full((self._lanes, self._size + self._padding[1]), -np.inf)
        np.log(masses, out=logs[: len(masses), : self._size], where=masses > 0)
        return logs

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        fast = self._size <= (_LARGE if function is _least_gamma else _MEDIUM)
        with on_cpu_in_float64():
            return jax.tree.map(np.asarray, _compiled(function, fast)(*self._problem, *arguments))


def map_rows(function: Callable[[np.ndarray], np.ndarray], ball: Ball) -> Ball:
    """Applies `function` to each of the ball's arrays that has one entry for each row."""
    if not ball._per_row:
        return ball
    fields = jax.device_get(vars(ball))
    return assemble(type(ball), **fields | {name: function(fields[name]) for name in ball._per_row})


def _padded_size(size: int) -> int:
    """Rounds a size up, in steps that are wide where a solve costs little."""
    if size <= _MEDIUM:
        return next(step for step in (SMALL, 2**12, _MEDIUM) if size <= step)
    return 1 << (size - 1).bit_length() if size <= _LARGE else -(-size // _LARGE) * _LARGE


@functools.cache
def _compiled(function: Callable[..., Any], fast: bool) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=_FAST_COMPILATION if fast else None)


def _solve_lanes(
    ball: Ball, losses: Array, log_masses: Array, gamma: Array, count: Array
) -> Solved:
    """Solves the first `count` lanes in a loop. A `vmap` compiles for longer than the loop runs."""

    def solve_one(lane: Array, found: Solved) -> Solved:
        atoms = _atoms(ball, losses, log_masses[lane])
        solution = driver.solve(ball, atoms, gamma)
        masses = jax.nn.softmax(driver.log_weights_of(ball, atoms, gamma, solution))
        solved = (
            trusted_risk(solution.risk, solution.status),
            solution.beta,
            solution.status,
            masses,
        )
        return Solved(*(column.at[lane].set(x) for column, x in zip(found, solved, strict=True)))

    zeros = jnp.zeros(len(log_masses))
    blank = Solved(zeros, zeros, zeros.astype("int32"), log_masses)
    return lax.fori_loop(0, count, solve_one, blank)


def _least_gamma(ball: Ball, losses: Array, log_masses: Array, risk: Array) -> Array:
    return driver.least_gamma(ball, _atoms(ball, losses, log_masses), risk)


def _gradient(ball: Ball, losses: Array, logs: Array, gamma: Array) -> Array:
    return jax.grad(lambda x: driver.solve_for_risk(ball, _atoms(ball, losses, x), gamma))(logs)


def _atoms(ball: Ball, losses: Array, log_masses: Array) -> Atoms:
    atoms = Atoms(losses, log_masses)
    return driver.include_unseen(atoms) if ball._counts_unseen else atoms
