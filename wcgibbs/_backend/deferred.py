"""Builds a kernel only when the program is lowered, and so only for the place where it will run.

`lax.platform_dependent` traces every platform's form, and `vmap` of a loop traces each several
times more. In a sweep those traces would take about as long as the compiler does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, unmapped_aval
from jax.interpreters import batching, mlir


class Site(NamedTuple):
    on_cpu: bool
    on_one_device: bool  # If not, XLA may shard even an array that showed no mesh when traced.
    in_lanes: bool  # Whether `vmap` may map the kernel.


Kernel = Callable[[Site, Sequence[Array]], Sequence[Array]]


def deferred(kernel: Kernel, operands: Sequence[Array], types: Sequence[Any]) -> Sequence[Array]:
    """`kernel(site, operands)`, whose results have the given `jax.typeof`. It has no derivative.

    The kernel must close over no traced value (see `detach`), and hold no collective. No operand
    may be on a mesh: the rules that type such arrays are not in force during lowering.
    """
    return DEFERRED.bind(*operands, **parameters(kernel, types))


def parameters(kernel: Kernel, types: Sequence[Any]) -> dict[str, Any]:
    """Those of a `DEFERRED` equation."""
    x64 = jax.enable_x64.value  # It may have changed by the time that the kernel is built.

    def as_traced(site: Site, operands: Sequence[Array]) -> Sequence[Array]:
        with jax.enable_x64(x64):
            return kernel(site, operands)

    return {"kernel": as_traced, "types": tuple(types), "in_lanes": False}


def detach(function: Callable[..., Any], *arguments: Any) -> tuple[Jaxpr, list[Array], Any]:
    """Traces `function` into a jaxpr that takes what it closes over, then the arguments' leaves.

    Also returns the values that it closes over, and the structure of its result.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    whole = traced.jaxpr
    jaxpr = part_of(whole, [*whole.constvars, *whole.invars], whole.outvars, whole.eqns)
    return jaxpr, list(traced.consts), jax.tree.structure(shapes)


def part_of(
    whole: Jaxpr, inputs: Sequence[Var], outputs: Sequence[Any], equations: Sequence[JaxprEqn]
) -> Jaxpr:
    """A jaxpr with no constants and no effects."""
    return Jaxpr([], inputs, outputs, equations, debug_info=whole.debug_info.with_unknown_names())


def _run(*operands: Array, kernel: Kernel, types: Any, in_lanes: bool) -> Sequence[Array]:
    return kernel(Site(on_cpu=False, on_one_device=False, in_lanes=in_lanes), operands)


def _lower(
    on_cpu: bool, context: Any, *values: Any, kernel: Kernel, types: Any, in_lanes: bool
) -> Any:
    module = context.module_context
    devices = getattr(module.axis_context, "num_devices", None)
    exported = module.lowering_parameters.for_export  # Then it may be called on any number.
    site = Site(on_cpu, devices == 1 and not exported, in_lanes)
    return mlir.lower_fun(lambda *operands: kernel(site, operands))(context, *values)


def _batch(
    axis: Any, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[Sequence[Array], list[int | None]]:
    kernel, types = params["kernel"], params["types"]
    if all(dim is None for dim in dims):
        return DEFERRED.bind(*operands, **params), [None] * len(types)

    def mapped(site: Site, operands: Sequence[Array]) -> Sequence[Array]:
        return jax.vmap(functools.partial(kernel, site), (tuple(dims),))(tuple(operands))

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
