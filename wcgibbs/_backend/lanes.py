"""Maps a solver over lanes (the problems of a `vmap`), a cache-sized chunk at a time on CPU.

Under a plain `vmap`, a loop lasts as long as its slowest lane, and every step reads all the lanes
from memory. In chunks, a slow lane delays only the lanes of its own chunk.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from wcgibbs._backend.placement import PyTree, by_platform, in_mesh_of
from wcgibbs._backend.tuning import LANE_CHUNK


@custom_vmap
def in_any_lane(flag: Array) -> Array:
    """Whether `flag` holds in any lane of any enclosing `vmap`.

    A `cond` on the result runs one branch, whereas a `cond` on a mapped flag would run both.
    """
    return flag


@in_any_lane.def_vmap
def _in_any_lane_rule(size: int, mapped: Any, flag: Array) -> tuple[Array, bool]:
    return in_any_lane(flag.any(0)), False


def map_lanes(
    function: Callable[..., PyTree], args: tuple[Any, ...], mapped: tuple[bool, ...], work: int
) -> PyTree:
    """Maps `function` over the flagged leaves of `args`. Each lane reads `work` atoms."""
    leaves, structure = jax.tree.flatten(args)
    lanes = [leaf for leaf, flag in zip(leaves, mapped, strict=True) if flag]

    def one_lane(lane: list[Array]) -> PyTree:
        own = iter(lane)
        merged = [next(own) if flag else leaf for leaf, flag in zip(leaves, mapped, strict=True)]
        return function(*jax.tree.unflatten(structure, merged))

    def all_at_once() -> PyTree:
        with in_mesh_of(args):
            return jax.vmap(one_lane)(lanes)

    size = lanes[0].shape[0]
    if size * work <= LANE_CHUNK:
        return all_at_once()
    num_chunks = -(-size // max(1, LANE_CHUNK // work))
    chunk = -(-size // num_chunks)

    def in_chunks() -> PyTree:
        if chunk == 1:
            return lax.map(one_lane, lanes)

        def one_chunk(start: Array) -> PyTree:
            return jax.vmap(one_lane)([lax.dynamic_slice_in_dim(x, start, chunk) for x in lanes])

        # The last chunk overlaps the one before it, so that one compiled shape serves all.
        starts = jnp.minimum(jnp.arange(num_chunks) * chunk, size - chunk)
        index = jnp.arange(size)
        place = index // chunk, index - starts[index // chunk]
        return jax.tree.map(lambda x: x[place], lax.map(one_chunk, starts))

    return by_platform(args, cpu=in_chunks, plain=all_at_once)
