"""Which parameters a loss reads, and which a step would move, found by tracing alone.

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
        return bool(with_gradient)  # A line search reads every parameter, but decays none.

    def updates(grads: PyTree, params: PyTree) -> list[Array]:
        iterate, zero = first_iterate(optimizer, params), jnp.zeros(())
        leaves = jax.tree.leaves(updates_at(optimizer, iterate, zero, grads, lambda _: zero)[0])
        return [leaf for position, leaf in enumerate(leaves) if position % count in chosen]

    causes = with_gradient | {count + position for position in chosen}
    return bool(causes & read_by(updates, trained, trained))
