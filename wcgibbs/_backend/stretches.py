"""Compiles each *stretch* of a program as one CPU kernel.

A stretch is a run of consecutive operations that touch only small arrays. A solve on few atoms is a
single stretch. On many atoms, the stretches are the scalar arithmetic between passes.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params, new_jaxpr_eqn

from wcgibbs._backend.deferred import DEFERRED, detach, parameters, part_of
from wcgibbs._backend.one_kernel import can_mark, marked_call
from wcgibbs._backend.tuning import LONG_PASS, MIN_STRETCH

T = TypeVar("T")

_CONTROL = {"cond", "jit", "scan", "while"}
# Only what XLA never hands to a library. Any other operation merely ends a stretch.
_INLINE = _CONTROL | {
    *("abs", "add", "div", "max", "min", "mul", "neg", "round", "sign", "sqrt", "square", "sub"),
    *("exp", "expm1", "integer_pow", "log", "log1p", "pow", "rem"),
    *("and", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "not", "or", "select_n", "xor"),
    *("bitcast_convert_type", "convert_element_type", "shift_left", "shift_right_arithmetic"),
    *("broadcast_in_dim", "concatenate", "iota", "pad", "reshape", "slice", "squeeze"),
    *("dynamic_slice", "gather", "reduce_or", "unstack"),
    *("custom_jvp_call", "custom_vmap_call", "deferred", "platform_index", "stop_gradient"),
}


def in_few_kernels(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function`. Not differentiable. Put any `vmap` inside, so that true sizes are seen."""
    if not can_mark(arguments):
        return function(*arguments)
    jaxpr, closure, structure = detach(function, *arguments)
    results = jax.core.eval_jaxpr(_joined(jaxpr), [], *closure, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(structure, results)


def _joined(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, with one equation in place of each stretch."""
    needed = {x for x in jaxpr.outvars if isinstance(x, Var)}
    backwards: list[JaxprEqn] = []
    for small, group in itertools.groupby(reversed(jaxpr.eqns), _is_small):
        equations = list(group)
        if not small:
            backwards += map(_joined_within, equations)
        elif sum(1 for each in equations for _ in _nested(each)) < MIN_STRETCH:
            backwards += equations
        else:
            backwards.append(_as_one(equations[::-1], needed, jaxpr))
        needed.update(x for each in equations for x in each.invars if isinstance(x, Var))
    return jaxpr.replace(eqns=backwards[::-1])


def _joined_within(equation: JaxprEqn) -> JaxprEqn:
    def joined(value: Any) -> Any:
        if isinstance(value, ClosedJaxpr):
            return ClosedJaxpr(_joined(value.jaxpr), value.consts)
        return tuple(map(joined, value)) if type(value) is tuple else value

    if equation.primitive.name not in _CONTROL:
        return equation
    return equation.replace(params={name: joined(x) for name, x in equation.params.items()})


def _as_one(equations: list[JaxprEqn], needed: set[Var], whole: Jaxpr) -> JaxprEqn:
    made = dict.fromkeys(x for each in equations for x in each.outvars)
    read = dict.fromkeys(x for each in equations for x in each.invars if isinstance(x, Var))
    inputs, outputs = [x for x in read if x not in made], [x for x in made if x in needed]
    kernel = functools.partial(marked_call, part_of(whole, inputs, outputs, equations))
    params, last = parameters(kernel, [x.aval for x in outputs]), equations[-1]
    return new_jaxpr_eqn(inputs, outputs, DEFERRED, params, set(), last.source_info, last.ctx)


def _nested(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    yield equation
    for jaxpr in jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield from _nested(inner)


def _is_small(equation: JaxprEqn) -> bool:
    return all(map(_fits_in_a_kernel, _nested(equation)))


def _fits_in_a_kernel(equation: JaxprEqn) -> bool:
    """A mapped `map_reduce` does not: XLA hands it to a library if only one result is used."""
    types: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    return (
        equation.primitive.name in _INLINE
        and not equation.effects
        and not equation.params.get("in_lanes")
        and all(each.size < LONG_PASS for each in types)
    )
