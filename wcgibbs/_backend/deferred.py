"""Delays building a kernel until the program is lowered, when its platform is known.

`lax.platform_dependent` traces the implementation for every platform, and `vmap` of a loop traces
each several times more. In a sweep, those traces would take about as long as compiling does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, unmapped_aval
from jax.interpreters import batching, mlir


class KernelTarget(NamedTuple):
    """Where a kernel will run."""

    on_cpu: bool
    on_one_device: bool  # If not, XLA may shard even an array that showed no mesh when traced.
    in_lanes: bool  # Whether `vmap` may map the kernel.


Kernel = Callable[[KernelTarget, Sequence[Array]], Sequence[Array]]


def deferred(kernel: Kernel, operands: Sequence[Array], types: Sequence[Any]) -> Sequence[Array]:
    """Calls `kernel(target, operands)`, whose results have these `types`. Not differentiable.

    The kernel must not close over a traced value (see `detach`) or contain a collective. No operand
    may be on a mesh, because JAX's typing rules for such arrays do not apply during lowering.
    """
    return DEFERRED.bind(*operands, **parameters(kernel, types))


def parameters(kernel: Kernel, types: Sequence[Any]) -> dict[str, Any]:
    """The parameters of the `DEFERRED` equation that calls `kernel`."""
    x64 = jax.enable_x64.value  # It may have changed by the time that the kernel is built.

    def as_traced(target: KernelTarget, operands: Sequence[Array]) -> Sequence[Array]:
        with jax.enable_x64(x64):
            return kernel(target, operands)

    return {"kernel": as_traced, "types": tuple(types), "in_lanes": False}


def detach(function: Callable[..., Any], *arguments: Any) -> tuple[Jaxpr, list[Array], Any]:
    """Closure conversion: returns a jaxpr, the values that `function` closes over, and a treedef.

    The jaxpr takes those values and then the arguments' leaves. The treedef is that of the result.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    whole = traced.jaxpr
    jaxpr = part_of(whole, [*whole.constvars, *whole.invars], whole.outvars, whole.eqns)
    return jaxpr, list(traced.consts), jax.tree.structure(shapes)


def part_of(
    whole: Jaxpr, inputs: Sequence[Var], outputs: Sequence[Any], equations: Sequence[JaxprEqn]
) -> Jaxpr:
    """A jaxpr made of some equations of `whole`, with no constants and no effects."""
    return Jaxpr([], inputs, outputs, equations, debug_info=whole.debug_info.with_unknown_names())


def _run(*operands: Array, kernel: Kernel, types: Any, in_lanes: bool) -> Sequence[Array]:
    return kernel(KernelTarget(on_cpu=False, on_one_device=False, in_lanes=in_lanes), operands)


def _lower(
    on_cpu: bool, context: Any, *values: Any, kernel: Kernel, types: Any, in_lanes: bool
) -> Any:
    module = context.module_context
    devices = getattr(module.axis_context, "num_devices", None)
    # An exported function may later be called on any number of devices.
    exported = module.lowering_parameters.for_export
    target = KernelTarget(on_cpu, devices == 1 and not exported, in_lanes)
    return mlir.lower_fun(lambda *operands: kernel(target, operands))(context, *values)


def _batch(
    axis: Any, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[Sequence[Array], list[int | None]]:
    kernel, types = params["kernel"], params["types"]
    if all(dim is None for dim in dims):
        return DEFERRED.bind(*operands, **params), [None] * len(types)

    def mapped(target: KernelTarget, operands: Sequence[Array]) -> Sequence[Array]:
        return jax.vmap(functools.partial(kernel, target), (tuple(dims),))(tuple(operands))

    stacked = [unmapped_aval(axis.size, 0, each, axis.explicit_mesh_axis) for each in types]
    params = parameters(mapped, stacked) | {"in_lanes": True}
    return DEFERRED.bind(*operands, **params), [0] * len(types)


DEFERRED = Primitive("deferred")
DEFERRED.multiple_results = True
DEFERRED.def_impl(_run)
DEFERRED.def_abstract_eval(lambda *operands, types, **_: types)
batching.fancy_primitive_batchers[DEFERRED] = _batch
mlir.register_lowering(DEFERRED, functools.partial(_lower, False))
mlir.register_lowering(DEFERRED, functools.partial(_lower, True), "cpu")
