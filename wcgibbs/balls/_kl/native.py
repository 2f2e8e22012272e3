"""Calls the native KL solver, whose source is in `native/`. It solves all the lanes in one call."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wcgibbs._backend.native import library
from wcgibbs._core.atoms import Atoms
from wcgibbs._solve.batching import Levels
from wcgibbs._solve.regimes import Solution
from wcgibbs.balls._kl.derivatives import ScaledTilt
from wcgibbs.balls._kl.root import Tilt

_WEIGHTINGS = {"log_weights": 3, "weights": 2, "mask": 1}  # As `Weighting` in `native/problem.h`.


@functools.cache
def _target() -> str:
    name = "wcgibbs_solve_kl"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library(), name)), platform="cpu")
    return name


def solve_natively(levels: Levels, atoms: Atoms, gammas: Array) -> Solution:
    """The solution in each lane, at each of its radii. The lanes' axes lead in the result."""
    leaves, structure = jax.tree.flatten((atoms, gammas))
    # The same trees, in which each array is replaced by a flag for each level: does it map it?
    flags = np.array(levels, bool).reshape(len(levels), len(leaves)).T
    atom_flags, gamma_flags = jax.tree.unflatten(structure, list(flags))

    def in_rows(array: Array, mapped: np.ndarray) -> Array:
        """A row for each lane. A level that does not map the array gets an axis of length 1."""
        lengths = iter(array.shape)
        lanes = [next(lengths) if flag else 1 for flag in mapped]
        return array.reshape(*lanes or [1], math.prod(lengths))

    # A mask beside weights is ignored, as in `Atoms`. With no weights, the operand is not read.
    name = next((name for name in _WEIGHTINGS if getattr(atoms, name) is not None), "losses")
    operands = [in_rows(getattr(atoms, x), getattr(atom_flags, x)) for x in ("losses", name)]
    operands.append(in_rows(gammas, gamma_flags))
    lanes = jnp.broadcast_shapes(*(x.shape[:-1] for x in operands))
    flat = (*lanes, operands[-1].shape[-1])
    types = [jax.ShapeDtypeStruct(flat, x) for x in [gammas.dtype] * 9 + [np.int32] * 2]
    results = jax.ffi.ffi_call(_target(), types)(
        *operands,
        weighting=np.int32(_WEIGHTINGS.get(name, 0)),
        absolute=atoms.absolute,
        rounding=np.float64(atoms.rounding),
    )
    shape = (*lanes[: len(levels)], *gammas.shape[gamma_flags.sum() :])
    risk, beta, log_mass, *tilt, inverse_scale, status, steps = (x.reshape(shape) for x in results)
    point = ScaledTilt(Tilt(*tilt), inverse_scale)
    return Solution(risk, beta, point.tilt.kl, log_mass, status, steps, point)
