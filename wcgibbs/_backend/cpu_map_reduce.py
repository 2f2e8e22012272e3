"""The two implementations of `map_reduce` on CPU, shaped so that the compiler vectorises them.

A variadic reduction is vectorised only if its axis is not the last, and is short enough for LLVM to
unroll. LLVM unrolls only below a fixed number of instructions; past that, a pass is ten times
slower (jax 0.10.2). So both reshape the data into a few long *strips*, reduce across the strips,
and then reduce the much smaller result.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.reductions import SUM, Reducer, separately, together
from wcgibbs._backend.tuning import LONG_PASS, PASS_BLOCK, ROUND_SIZE, SERIAL, UNROLL_BUDGET, VECTOR

Vectors = Sequence[Array]
MapFunction = Callable[[Vectors], Sequence[Array]]

_INDEXING = 5  # The instructions that each unrolled iteration spends on indexing.
_FREE = {"broadcast_in_dim", "bitcast_convert_type", "reshape", "stop_gradient", "pvary", "pcast"}
# Every other operation, even `exp` and `log`, counts as one instruction.
_COSTS = {"max": 2, "min": 2, "clamp": 4, "is_finite": 2, "log1p": 32, "expm1": 12, "pow": 4}


def map_reduce_on_cpu(terms: MapFunction, arrays: Vectors, reductions: Sequence[Reducer]) -> Array:
    """Returns a vector with one result for each term."""
    return (_in_blocks if len(arrays[0]) >= LONG_PASS else _in_strips)(terms, arrays, reductions)


def _in_strips(terms: MapFunction, arrays: Vectors, reductions: Sequence[Reducer]) -> Array:
    size = len(arrays[0])
    if size <= SERIAL:
        return jnp.stack(together(terms(arrays), reductions))
    cost = _cost(terms, arrays, reductions) + (len(reductions) + 2 if size % ROUND_SIZE else 0)
    # The number of strips is a power of two, so that multiples of ROUND_SIZE need no padding.
    strips = 2 ** int(math.log2(_strips_for(cost, most=ROUND_SIZE // VECTOR)))
    # The arrays are padded because a leftover tail is not vectorised, and could take longer than
    # all the rest.
    length = size + -size % (strips * VECTOR)
    if length > size:
        arrays = lax.optimization_barrier([jnp.pad(x, (0, length - size)) for x in arrays])
    values = terms([x.reshape(strips, -1) for x in arrays])
    if length > size:
        real = jnp.arange(length, dtype=jnp.int32).reshape(strips, -1) < size
        values = _masked(real, values, reductions)
    partial = together(values, reductions)
    if length // strips > 2 * SERIAL:
        partial = together([x.reshape(VECTOR, -1) for x in partial], reductions)
    return jnp.stack(together(partial, reductions))


def _in_blocks(terms: MapFunction, arrays: Vectors, reductions: Sequence[Reducer]) -> Array:
    """Loops over cache-sized blocks, each reduced in strips. The leftover tail is reduced apart."""
    size, strips = len(arrays[0]), _strips_for(_cost(terms, arrays, reductions), most=16)
    # Inside a loop over blocks, XLA cannot store a term whole to share it between two passes.
    longest = PASS_BLOCK * min(strips, 8) // 8  # Fewer strips leave more partial results.
    num_blocks = 1 if size <= PASS_BLOCK // 2 else max(2, -(-size // longest))
    # Without the barrier, XLA would spend a second evaluating constant inputs as it compiles.
    if num_blocks == 1:
        arrays = lax.optimization_barrier(arrays)
    block = size // (num_blocks * strips * VECTOR) * VECTOR * strips

    def add_block(index: Array | int, results: Array) -> Array:
        in_strips = [x.reshape(strips, -1) for x in _slices(arrays, index * block, block)]
        more = jnp.stack(separately(together(terms(in_strips), reductions), reductions))
        return jnp.where(_are_sums(reductions), results + more, jnp.maximum(results, more))

    tail = jnp.stack(together(terms([x[num_blocks * block :] for x in arrays]), reductions))
    return add_block(0, tail) if num_blocks == 1 else lax.fori_loop(0, num_blocks, add_block, tail)


def _slices(arrays: Vectors, start: Array | int, length: int) -> Vectors:
    return [
        lax.dynamic_slice_in_dim(x, start, length, allow_negative_indices=False) for x in arrays
    ]


def _masked(kept: Array, values: Vectors, reductions: Sequence[Reducer]) -> list[Array]:
    return [jnp.where(kept, x, how.identity) for x, how in zip(values, reductions, strict=True)]


def _are_sums(reductions: Sequence[Reducer]) -> np.ndarray:
    return np.array([how is SUM for how in reductions])


def _strips_for(instructions: int, most: int) -> int:
    """How many strips LLVM will still unroll, if each costs so many instructions."""
    return max(2, min(most, UNROLL_BUDGET // instructions))


def _cost(terms: MapFunction, arrays: Vectors, reductions: Sequence[Reducer]) -> int:
    """Estimates the instructions that load one entry, compute its terms and reduce them."""
    jaxpr = jax.make_jaxpr(terms)(arrays).jaxpr
    operations: dict[Hashable, int] = {}
    _collect_operations(jaxpr, list(jaxpr.invars), operations)
    reducing = sum(1 if how is SUM else 2 for how in reductions)
    return sum(operations.values()) + 2 * len(jaxpr.invars) + _INDEXING + reducing


def _collect_operations(
    jaxpr: Any, inputs: list[Any], operations: dict[Hashable, int]
) -> list[Any]:
    """Adds each operation's cost to `operations`, and returns a name for each output.

    A value is named by how it was computed, so that a repeated subexpression counts once.
    """
    names = dict(zip(jaxpr.invars, inputs, strict=True))

    def name_of(atom: Any) -> Hashable:
        return str(atom.val) if hasattr(atom, "val") else names.get(atom, atom)

    for equation in jaxpr.eqns:
        kind, operands = equation.primitive.name, [name_of(x) for x in equation.invars]
        if kind == "jit":
            results = _collect_operations(equation.params["jaxpr"].jaxpr, operands, operations)
        elif kind in _FREE:
            results = operands[:1]
        else:
            results = [hash((kind, *operands, i)) for i in range(len(equation.outvars))]
            if equation.outvars[0].aval.shape:
                operations[results[0]] = _COSTS.get(kind, 1)
        names.update(zip(equation.outvars, results, strict=True))
    return [name_of(x) for x in jaxpr.outvars]
