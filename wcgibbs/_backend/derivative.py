"""Attaches a custom derivative to values, in a way that no transformation can remove.

`jax.custom_jvp` does the same job, but differentiating a `scan` inlines the calls in its body and
drops their rules (jax 0.10.2 and 0.11.2). A second derivative then differentiates a solver's loop,
or is silently 0. A primitive is never inlined, so this module defines an identity primitive that
carries the rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import PyTree, in_mesh_of, replicated, sharded_like
from wcgibbs._backend.tuning import SWEEP_LOOP_ATOMS, SWEEP_LOOP_TERMS

T = TypeVar("T")
Tangents = list[Array | None]
FlatRule = Callable[[Sequence[Array], Sequence[Array], Tangents], Tangents]


def with_derivative(
    rule: Callable[[T, Any, Any], T],
    values: T,
    inputs: PyTree,
    *,
    may_loop: bool = False,
    shared: int | None = None,
) -> T:
    """Makes `values`, computed from `stop_gradient(inputs)`, differentiable in `inputs`.

    `rule(values, inputs, tangents)` returns the tangents of the values. A tangent of None stands
    for zero, both in and out. The rule must not close over a traced value. The values that it
    receives are differentiable by the same rule, so if it is right to first order it is right to
    all orders.

    With `may_loop`, a `vmap` that leaves the large inputs alone, such as one over the radius,
    applies the rule one lane at a time. Reverse mode then stores nothing large for each lane. The
    rule must not reduce across a named axis of `vmap`. If `shared` is given too, the rule can take
    all the lanes at once: it accepts a vector in place of each scalar value, and in place of each
    leaf of `inputs` after the first `shared`.
    """
    value_leaves, value_tree = _flatten(values)
    input_leaves, input_tree = _flatten(inputs)

    def flat_rule(values: Sequence[Array], inputs: Sequence[Array], tangents: Tangents) -> Tangents:
        trees = value_tree.unflatten(values), *map(input_tree.unflatten, (inputs, tangents))
        return value_tree.flatten_up_to(rule(*trees))

    options = {"count": len(value_leaves), "may_loop": may_loop, "shared": shared}
    bound = _identity().bind(*value_leaves, *input_leaves, rule=flat_rule, **options)
    return value_tree.unflatten(bound)


def push_forward(function: Callable[..., T], primals: tuple[Any, ...], tangents: PyTree) -> T:
    """The tangent of `function(*primals)`, where a tangent of None is zero and costs nothing."""
    leaves, structure = _flatten(primals)
    moving = {i: t for i, t in enumerate(structure.flatten_up_to(tangents)) if t is not None}

    def of_moving(moved: dict[int, Array]) -> T:
        return function(*structure.unflatten(moved.get(i, x) for i, x in enumerate(leaves)))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def no_tangent(tree: T) -> T:
    return jax.tree.map(lambda _: None, tree)


def _flatten(tree: PyTree) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree)  # Retyped, since mypy cannot see the methods of a `PyTreeDef`.


def _values_of(*operands: Any, count: int, **_: Any) -> list[Any]:
    return list(operands[:count])


def _jvp(
    zero: Any, primals: Sequence[Array], tangents: Sequence[Any], *, rule: FlatRule, **options: Any
) -> tuple[Sequence[Array], list[Any]]:
    """The `jvp` rule. `zero` is JAX's class for a tangent that is known to be 0."""
    values, count = _identity().bind(*primals, rule=rule, **options), options["count"]
    given = [None if isinstance(tangent, zero) else tangent for tangent in tangents[count:]]
    found = rule(values, primals[count:], given)
    return values, [
        zero(jax.typeof(value).to_tangent_aval()) if tangent is None else tangent
        for value, tangent in zip(values, found, strict=True)
    ]


def _batch(
    axis: Any,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    rule: FlatRule,
    **options: Any,
) -> tuple[Sequence[Array], list[int | None]]:
    """The `vmap` rule. It maps `rule` under the same axis name, which the rule may reduce over."""
    count, leading = options["count"], options["shared"]
    pairs = zip(operands, dims, strict=True)
    operands = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    axes = [None if dim is None else 0 for dim in dims]
    # A tangent can depend on all the values, so if one value is mapped, all of them must be.
    mapped = [x for x, own in zip(operands[:count], axes, strict=False) if own == 0]
    out = 0 if mapped else None
    with in_mesh_of(operands):
        if 0 < len(mapped) < count:
            operands[:count] = jax.vmap(lambda x: x, (axes[:count],))(operands[:count])
    inner = axes[count:]
    sizes = [(own, x.size) for x, own in zip(operands, axes, strict=True)]
    shared = max((size for own, size in sizes if own is None), default=0)
    varied = max((size for own, size in sizes if own == 0), default=0)
    large = shared >= SWEEP_LOOP_ATOMS and shared * axis.size >= max(SWEEP_LOOP_TERMS, 8 * varied)
    looping = options["may_loop"] and bool(mapped) and large
    at_once = leading is not None and inner == [None] * leading + [0] * len(inner[leading:])
    if looping and at_once and mapped[0].ndim == 1:
        return _identity().bind(*operands, rule=rule, **options), [0] * count

    def mapped_rule(*arguments: Any) -> Tangents:
        with in_mesh_of(arguments):
            if looping:
                return _in_turn(rule, [own == 0 for own in inner], *arguments)
            return jax.vmap(rule, (out, inner, inner), out, axis.name, axis.size)(
                *map(list, arguments)
            )

    bound = _identity().bind(*operands, rule=mapped_rule, **options | {"shared": None})
    return bound, [out] * count


def _in_turn(
    rule: FlatRule,
    mapped: list[bool],
    values: Sequence[Array],
    inputs: Sequence[Array],
    tangents: Tangents,
) -> Tangents:
    """`vmap(rule)` as a loop, whose steps reverse mode computes again in place of storing them."""

    def lanes_of(arrays: Sequence[Any]) -> dict[int, Any]:
        return {i: x for i, x in enumerate(arrays) if mapped[i]}

    def one_lane(lane: tuple[list[Array], dict[int, Any], dict[int, Any]]) -> Tangents:
        own_inputs = [lane[1].get(i, x) for i, x in enumerate(inputs)]
        return rule(lane[0], own_inputs, [lane[2].get(i, x) for i, x in enumerate(tangents)])

    lanes = replicated((list(values), lanes_of(inputs), lanes_of(tangents)))
    found = lax.map(jax.checkpoint(one_lane), lanes)
    return [sharded_like(value, tangent) for value, tangent in zip(values, found, strict=True)]


@functools.cache
def _identity() -> Any:
    # JAX does not promise that these names will stay, so importing wcgibbs must not need them.
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    primitive = Primitive("with_derivative")
    primitive.multiple_results = True
    primitive.def_impl(_values_of)
    primitive.def_abstract_eval(_values_of)
    mlir.register_lowering(primitive, lambda _, *operands, **more: _values_of(*operands, **more))
    ad.primitive_jvps[primitive] = functools.partial(_jvp, ad.Zero)
    batching.fancy_primitive_batchers[primitive] = _batch
    return primitive
