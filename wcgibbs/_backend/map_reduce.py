"""A fused map-reduce: several reductions of the same arrays in one pass over memory.

XLA does not reliably fuse reductions that share an input: it writes the shared value to memory
first. On an accelerator, one variadic `lax.reduce` prevents that. A CPU needs the implementations
in `cpu_map_reduce.py`.
"""

import functools
from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.cpu_map_reduce import map_reduce_on_cpu
from wcgibbs._backend.deferred import Target, deferred
from wcgibbs._backend.placement import AxisName, PyTree, by_platform, has_mesh, needs_plain_form
from wcgibbs._backend.reductions import Reducer, separately, together


def map_reduce(
    terms: Callable[[PyTree], Sequence[Array]],
    arrays: PyTree,
    reductions: Sequence[Reducer],
    axis_name: AxisName,
) -> list[Array]:
    """Reduces each array of `terms(arrays)` to a scalar. Not differentiable.

    Args:
        terms: An elementwise function of `arrays`, whose results have the dtype of the first.
        arrays: A tree of arrays of one shape.
        reductions: `SUM` or `MAX`, one for each term.
        axis_name: An axis of `vmap` or `shard_map` to reduce across as well.
    """
    chex.assert_equal_shape(jax.tree.leaves(arrays))
    if needs_plain_form(arrays):
        results = separately(terms(arrays), reductions)
    else:
        results = list(_on_one_device(terms, jax.tree.map(jnp.ravel, arrays), reductions))
    if axis_name is None:
        return results
    return [how.collective(x, axis_name) for x, how in zip(results, reductions, strict=True)]


def _on_one_device(
    terms: Callable[[PyTree], Sequence[Array]], arrays: PyTree, reductions: Sequence[Reducer]
) -> Array:
    """Returns the results as one vector: on CPU, each scalar output is a kernel to compile."""
    leaves, structure = jax.tree.flatten(arrays)

    def of_leaves(leaves: Sequence[Array]) -> Sequence[Array]:
        return terms(jax.tree.unflatten(structure, leaves))

    # `deferred` cannot close over traced values, so those that the terms use become operands.
    formula = jax.make_jaxpr(of_leaves)([lax.index_in_dim(x, 0, 0, False) for x in leaves])
    if has_mesh((formula.consts, leaves)):
        return by_platform(
            leaves,
            cpu=lambda: map_reduce_on_cpu(of_leaves, leaves, reductions),
            plain=lambda: jnp.stack(together(of_leaves(leaves), reductions)),
        )
    jaxpr, count = formula.jaxpr, len(formula.consts)

    def build(target: Target, operands: Sequence[Array]) -> list[Array]:
        of_entry = functools.partial(jax.core.eval_jaxpr, jaxpr, operands[:count])

        def of_parts(parts: Sequence[Array]) -> list[Array]:
            return [x.reshape(parts[0].shape) for x in jax.vmap(of_entry)(*map(jnp.ravel, parts))]

        if target.on_cpu:
            return [map_reduce_on_cpu(of_parts, operands[count:], reductions)]
        return [jnp.stack(together(of_parts(operands[count:]), reductions))]

    stacked = jax.make_jaxpr(jnp.stack)(formula.out_avals).out_avals
    return deferred(build, [*formula.consts, *leaves], stacked)[0]
