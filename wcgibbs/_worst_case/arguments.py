"""Checks a ball and a reference as users give them, and converts them for the driver."""

import dataclasses

import jax

from wcgibbs._core.atoms import Atoms
from wcgibbs._inputs.arrays import is_concrete
from wcgibbs._measures.measure import (
    Loss,
    Measure,
    as_atoms,
    as_measure,
    as_probability,
    is_built_even,
    rounding_of,
)
from wcgibbs._worst_case.driver import include_unseen
from wcgibbs.balls import KL, Ball

_include_unseen = jax.jit(include_unseen)


def as_ball(ball: Ball | None, shape: tuple[int, ...], padded: bool = False) -> Ball:
    """The ball, checked against losses of this shape; `padded` if some may have no mass."""
    if ball is None:
        return KL()
    if not isinstance(ball, Ball):
        raise ValueError(f"ball must be one of wcgibbs.balls, such as balls.CVaR(); got {ball!r}")
    ball._check(shape, padded)
    return ball


def require_kl_ball(ball: Ball | None, kind: str, draws: str) -> None:
    """Refuses any other ball around a continuous law. `draws` is the code that samples the law."""
    if ball is not None and not (isinstance(ball, Ball) and ball._is_tilt and not ball._per_row):
        raise ValueError(
            f"a {kind} has a worst case only in the KL ball; got ball={ball!r}. To reweight its "
            f"draws in that ball, pass Measure.empirical({draws}) as the reference"
        )


def as_problem(reference: Measure, loss: Loss, ball: Ball | None) -> tuple[Ball, Atoms]:
    """The checked ball, and the atoms that hold the reference's losses and log-weights."""
    reference = as_measure(reference, "reference")
    unseen = isinstance(ball, Ball) and ball._counts_unseen
    # A loss function is otherwise not called on points that have no mass.
    atoms = as_atoms(
        reference, jax.vmap(loss)(reference.points) if unseen and callable(loss) else loss
    )
    atoms = dataclasses.replace(atoms, absolute=True, rounding=rounding_of(reference))
    # Equal weights need not be read. If that is not known here, the driver tests for it.
    even = is_built_even(reference)
    ball = as_ball(ball, atoms.losses.shape, padded=not (even and is_concrete(atoms.log_weights)))
    if even:
        return ball, Atoms(atoms.losses)
    if not ball._any_mass:
        as_probability(reference, f"the reference of {ball._name}")
    return ball, _include_unseen(atoms) if unseen else atoms


def may_be_heavy(reference: Measure) -> bool:
    """Whether the mass may be above 1, so that a negative gamma can make sense."""
    if not is_concrete(reference.log_weights):
        return True
    with jax.ensure_compile_time_eval():
        return bool(jax.device_get(reference.log_mass) != 0)
