"""How a solve ended, and the host-side check that turns a failure into an exception."""

import enum
from collections.abc import Mapping
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from wcgibbs._backend.derivative import with_derivative

Codes = TypeVar("Codes", jax.Array, np.ndarray, int)


class Status(enum.IntEnum):
    """How a computation ended. The first three are answers; the others are failures.

    Results hold it as an integer array, so that each `vmap` lane has its own.

    Examples:
        >>> import wcgibbs as wg
        >>> worst = wg.worst_case(wg.Measure.empirical([0.0, 1.0, 3.0]), lambda z: z, 5.0)
        >>> wg.Status(worst.status).name
        'SATURATED'
    """

    CONVERGED = 0
    """The solver found the answer. For a ball, the worst case spends the whole radius."""
    REFERENCE = 1
    """The answer is the normalised reference, as at a radius of 0: the risk is the mean."""
    SATURATED = 2
    """A larger radius changes nothing, and beta is 0. In most balls the risk is the maximum."""
    INFEASIBLE = 3
    """The ball holds no probability measure."""
    NONFINITE = 4
    """An input is NaN, or an atom with mass has an infinite loss."""
    MAX_STEPS = 5
    """The solver gave up; the result is the best that it found."""
    NOT_DOMINATED = 6
    """In a decomposition, a measure has mass where the reference has none."""
    DIVERGED = 7
    """Training ended far worse than it began."""
    INACCURATE = 8
    """The result failed a check of accuracy. It is kept if it could be computed."""
    NOT_INTEGRABLE = 9
    """A tilt of a continuous law has no finite integral. A worst-case risk is then inf."""
    NOT_POSITIVE_DEFINITE = 10
    """A Gaussian's covariance is not symmetric and positive definite."""

    @classmethod
    def _missing_(cls, value: object) -> "Status | None":
        """Lets `Status(result.status)` take a scalar array."""
        scalar = isinstance(value, jax.Array | np.ndarray) and value.shape == ()
        return cls(np.asarray(value).item()) if scalar else None


_ADVICE = {
    Status.INFEASIBLE: "the ball is empty: give the reference some mass, and use a gamma of at "
    "least -log(mass). A Distortion must be concave, and rise to 1",
    Status.NONFINITE: "an input is NaN, a weight is negative or a loss is infinite: fix those "
    "entries or give them no mass",
    Status.MAX_STEPS: "the solver gave up: use float64, or losses that span fewer orders of "
    "magnitude",
    Status.NOT_DOMINATED: "a measure has mass where the reference has none: use the default "
    "reference, the even mixture",
    Status.DIVERGED: "the objective grew instead of falling: lower the learning rate",
    Status.INACCURATE: "the answer failed its check of accuracy: use float64",
    Status.NOT_INTEGRABLE: "the tilt has no finite integral, since the loss outgrows the "
    "log-density: use a higher temperature (beta or lam), or bound the loss",
    Status.NOT_POSITIVE_DEFINITE: "a covariance is not symmetric and positive definite: build it "
    "as root @ root.T, add to its diagonal, or use float64",
}
_LANES_SHOWN = 10


def first_status(*cases: tuple[jax.Array, Status | jax.Array]) -> jax.Array:
    """The status of the first case whose condition holds, or `CONVERGED`."""
    status = jnp.int32(Status.CONVERGED)
    for condition, value in reversed(cases):
        status = jnp.where(condition, jnp.asarray(value, jnp.int32), status)
    return status


def failure(status: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The case of `first_status` that passes on any status but `CONVERGED`."""
    return status != Status.CONVERGED, status


def is_answer(status: Codes) -> Codes:
    """Whether a status is `CONVERGED`, `REFERENCE` or `SATURATED`, and so can be trusted."""
    return status <= int(Status.SATURATED)


def nan_unless(valid: jax.Array | bool, value: jax.Array) -> jax.Array:
    """Returns `value` if `valid`, or else NaN.

    It multiplies, so that the gradient is NaN too. `jnp.where` would leave a plausible 0.
    """
    return value * jnp.where(valid, 1, jnp.nan).astype(value.dtype)


def inf_where(infinite: jax.Array, value: jax.Array) -> jax.Array:
    """Returns inf if `infinite`, or else `value`. A derivative of NaN stays NaN in either mode."""
    shown = jnp.where(infinite, jnp.inf, jax.lax.stop_gradient(value))
    return with_derivative(lambda _, __, tangent: tangent, shown, value)


class Checked:
    """A result with a `status`."""

    status: jax.Array

    def check(self) -> Self:
        """Turns a failed status into an exception. Call it outside `jit`, `vmap` and `grad`.

        Returns:
            This result, if no lane failed.

        Raises:
            RuntimeError: If any did. The message names the lanes and what to change.

        Examples:
            >>> import wcgibbs as wg
            >>> result = wg.worst_case(wg.Measure.empirical([0.0, 1.0, 3.0]), lambda z: z, 0.2)
            >>> result.check() is result
            True
        """
        _raise_on_failure(self.status, self._advice())
        return self

    def _advice(self) -> Mapping[Status, str]:
        """What to do about a failure, where the usual advice does not fit this result."""
        return {}


def _raise_on_failure(status: jax.Array, advice: Mapping[Status, str]) -> None:
    """Raises `RuntimeError` naming every failed lane and what to change."""
    if isinstance(status, jax.core.Tracer):
        raise TypeError("check() runs on the host: call it outside jit, vmap and grad")
    codes = np.asarray(status)
    problems = []
    for failure, remedy in {**_ADVICE, **advice}.items():
        lanes = np.argwhere(codes == failure)
        if not len(lanes):
            continue
        shown = [str(tuple(i) if len(i) != 1 else i[0]) for i in lanes[:_LANES_SHOWN].tolist()]
        if len(lanes) > _LANES_SHOWN:
            shown.append(f"and {len(lanes) - _LANES_SHOWN} more")
        place = f" in lane{'s' * (len(lanes) > 1)} {', '.join(shown)}" if codes.ndim else ""
        problems.append(f"{failure.name}{place}: {remedy}")
    if problems:
        raise RuntimeError("\n".join(problems))
