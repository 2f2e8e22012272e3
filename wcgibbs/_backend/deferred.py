"""Delays building a computation until the program is lowered, when its platform is known.

`lax.platform_dependent` traces the implementation for every platform, and `vmap` of a loop traces
each several times more. Those traces can take longer than compiling does. Nor can it tell whether
the program will be exported, or split over several devices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Target(NamedTuple):
    """Where a computation will run."""

    on_cpu: bool
    on_one_device: bool  # If not, XLA may shard even an array that showed no mesh when traced.


Build = Callable[[Target, Sequence[Array]], Sequence[Array]]


def deferred(build: Build, operands: Sequence[Array], types: Sequence[Any]) -> Sequence[Array]:
    """Calls `build(target, operands)`, whose results have these `types`. Not differentiable.

    `build` must not close over a traced value or contain a collective. No operand may be on a mesh,
    because JAX's typing rules for such arrays do not apply during lowering.
    """
    x64 = jax.enable_x64.value  # It may have changed by the time that the program is lowered.

    def as_traced(target: Target, operands: Sequence[Array]) -> Sequence[Array]:
        with jax.enable_x64(x64):
            return build(target, operands)

    return _primitive().bind(*operands, build=as_traced, types=tuple(types))


def _run(*operands: Array, build: Build, types: Any) -> Sequence[Array]:
    return build(Target(on_cpu=False, on_one_device=False), operands)


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, build: Build, types: Any
) -> tuple[Sequence[Array], list[int]]:
    def mapped(target: Target, operands: Sequence[Array]) -> Sequence[Array]:
        return jax.vmap(functools.partial(build, target), (tuple(dims),))(tuple(operands))

    blanks = jax.vmap(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in types], tuple(dims))
    return deferred(mapped, operands, jax.make_jaxpr(blanks)(*operands).out_avals), [0] * len(types)


@functools.cache
def _primitive() -> Any:
    # JAX does not promise that these names will stay, so importing wcgibbs must not need them.
    from jax.extend.core import Primitive
    from jax.interpreters import batching, mlir

    def lower(on_cpu: bool, context: Any, *values: Any, build: Build, types: Any) -> Any:
        module = context.module_context
        devices = getattr(module.axis_context, "num_devices", None)
        # An exported function may later be called on any number of devices.
        target = Target(on_cpu, devices == 1 and not module.lowering_parameters.for_export)
        return mlir.lower_fun(lambda *operands: build(target, operands))(context, *values)

    primitive = Primitive("deferred")
    primitive.multiple_results = True
    primitive.def_impl(_run)
    primitive.def_abstract_eval(lambda *operands, types, **_: types)
    batching.primitive_batchers[primitive] = _batch
    mlir.register_lowering(primitive, functools.partial(lower, False))
    mlir.register_lowering(primitive, functools.partial(lower, True), "cpu")
    return primitive
