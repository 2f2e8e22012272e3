"""The rule by which `vmap` batches a solve.

The rule collects every `vmap` around the solve, in whatever order they nest. An axis that maps only
the radius becomes part of a sweep, whose radii share their passes over the atoms. An axis that maps
the atoms or the ball adds a *level* of lanes: separate problems that share no passes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from wcgibbs._backend import native
from wcgibbs._backend.deferred import Target, deferred
from wcgibbs._backend.lanes import map_lanes
from wcgibbs._backend.placement import has_mesh, is_vmap_axis
from wcgibbs._backend.tuning import LANE_STATE
from wcgibbs._core.atoms import Atoms
from wcgibbs._solve.regimes import Solution

Sweep = Callable[[Any, Atoms, Array], Solution]
"""Solves one lane, `(ball, atoms)`, at an array of radii. The radii's axes lead in the result."""

Levels = tuple[tuple[bool, ...], ...]
"""For each level of lanes, outermost first, which leaves of `(ball, atoms, radii)` it maps."""


def batched(sweep: Sweep, ball: Any, atoms: Atoms, radii: Array) -> Solution:
    """`sweep(ball, atoms, radii)`, batched by this module's rule. It has no derivative."""
    problem = jax.lax.stop_gradient((ball, atoms, radii))
    if is_vmap_axis(atoms.axis_name):  # A custom rule would hide the axis from its collectives.
        return _in_lanes(sweep, (), *problem)
    return _collector(sweep, ())(*problem)


@jax.jit(static_argnums=(0, 1))
def _in_lanes(sweep: Sweep, levels: Levels, *problem: Any) -> Solution:
    if not levels:
        return sweep(*problem)
    leaves = zip(jax.tree.leaves(problem), levels[0], strict=True)
    work = max(leaf.size // max(1, len(leaf)) if mapped else leaf.size for leaf, mapped in leaves)
    inner = functools.partial(_in_lanes, sweep, levels[1:])
    return map_lanes(inner, problem, levels[0], work + LANE_STATE)


@jax.jit(static_argnums=(0, 1))
def _compiled(sweep: Sweep, levels: Levels, ball: Any, atoms: Atoms, radii: Array) -> Solution:
    """Uses the ball's native kernel, if it has one and the program is for one CPU device."""
    problem = ball, atoms, radii
    local = atoms.axis_name is None and not has_mesh(problem)
    if ball._kernel is None or native.library() is None or not local:
        return _in_lanes(sweep, levels, *problem)
    kernel = jax.jit(functools.partial(ball._kernel, levels))
    traced, shapes = jax.make_jaxpr(kernel, return_shape=True)(atoms, radii)
    leaves, structure = jax.tree.flatten(problem)

    def build(target: Target, operands: Sequence[Array]) -> list[Array]:
        problem = jax.tree.unflatten(structure, operands)
        if target.on_cpu and target.on_one_device:
            return jax.tree.leaves(kernel(*problem[1:]))
        return jax.tree.leaves(_in_lanes(sweep, levels, *problem))

    return jax.tree.unflatten(jax.tree.structure(shapes), deferred(build, leaves, traced.out_avals))


@functools.cache
def _collector(sweep: Sweep, levels: Levels) -> Sweep:
    """`sweep` under the levels collected so far, with a rule that collects the next `vmap`."""

    @custom_vmap
    def collect(ball: Any, atoms: Atoms, radii: Array) -> Solution:
        return _compiled(sweep, levels, ball, atoms, radii)

    @collect.def_vmap
    def rule(size: int, mapped: Any, ball: Any, atoms: Atoms, radii: Array) -> tuple[Solution, Any]:
        flags = tuple(jax.tree.leaves(mapped))
        if any(flags[:-1]):
            solution = _collector(sweep, (flags, *levels))(ball, atoms, radii)
        else:
            radii_last = collect(ball, atoms, jnp.moveaxis(radii, 0, -1))
            axis = radii_last.status.ndim - 1
            solution = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), radii_last)
        return solution, jax.tree.map(lambda _: True, solution)

    return collect
