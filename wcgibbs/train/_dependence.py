"""Which parameters a loss reads, and which a step would move, found without running the loss.

A parameter is known by its position among the leaves of the trained tree.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from wcgibbs._core.pytree import PyTree
from wcgibbs._inputs.arrays import is_concrete
from wcgibbs.train._optimizers import first_iterate, searches, updates_at


def positions(select: Callable[[PyTree], PyTree], trained: PyTree) -> set[int]:
    """Those of the leaves that `select` picks out."""
    leaves, structure = jax.tree.flatten(trained)
    return set(jax.tree.leaves(select(jax.tree.unflatten(structure, range(len(leaves))))))


def read_by(function: Callable[..., Any], *arguments: PyTree) -> set[int]:
    """The positions of the leaves that the result depends on."""
    used = dce_jaxpr(jax.make_jaxpr(function)(*arguments).jaxpr, True)[1]
    return {position for position, is_used in enumerate(used) if is_used}


def would_move(
    chosen: set[int],
    trained: PyTree,
    losses: Callable[[PyTree], Array],
    optimizer: optax.GradientTransformation,
) -> bool:
    """False if the optimizer masks these leaves, or if they get no gradient and do not decay."""
    count = len(jax.tree.leaves(trained))
    with_gradient = chosen & read_by(lambda t: jax.jvp(losses, (trained,), (t,))[1], trained)
    if searches(jax.eval_shape(lambda: first_iterate(optimizer, trained).state)):
        return _moved_in_a_trial(chosen, with_gradient, trained, optimizer)

    def updates(grads: PyTree, params: PyTree) -> list[Array]:
        iterate, zero = first_iterate(optimizer, params), jnp.zeros(())
        leaves = jax.tree.leaves(updates_at(optimizer, iterate, zero, grads, lambda _: zero)[0])
        return [leaf for position, leaf in enumerate(leaves) if position % count in chosen]

    causes = with_gradient | {count + position for position in chosen}
    return bool(causes & read_by(updates, trained, trained))


def _moved_in_a_trial(
    chosen: set[int],
    with_gradient: set[int],
    trained: PyTree,
    optimizer: optax.GradientTransformation,
) -> bool:
    """A line search reads every parameter, so tracing tells nothing. This takes a step instead."""

    def bowl(params: PyTree) -> Array:
        leaves = jax.tree.leaves(params)
        return sum((optax.tree.norm(leaves[i], squared=True) for i in with_gradient), jnp.zeros(()))

    @jax.jit
    def moved(params: PyTree) -> Array:
        iterate = first_iterate(optimizer, params)
        updates = updates_at(optimizer, iterate, *jax.value_and_grad(bowl)(params), bowl)[0]
        return jnp.stack([jax.tree.leaves(updates)[i].any() for i in chosen]).any()

    with jax.ensure_compile_time_eval():
        found = moved(jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), trained))
    return bool(found if is_concrete(found) else with_gradient)  # The optimizer may be traced.
