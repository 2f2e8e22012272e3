"""The user's parameters and loss, in the one form that the training loop uses."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._core.pytree import Function, PyTree, pytree_dataclass, static
from wcgibbs._inputs.arrays import as_floats, require_shape
from wcgibbs._measures.points import num_rows, to_device
from wcgibbs.train._dataset import LossesOf

BATCHED_FORM = "loss(params, state, batch, key, training) -> (losses, state)"


@pytree_dataclass
class Untrained:
    """The leaves that have no gradient: integer and boolean arrays, and what is not an array."""

    arrays: list[Array | None]
    others: tuple[Any, ...] = static()
    structure: Any = static()

    def merge(self, trained: PyTree) -> PyTree:
        """Undoes `split`."""
        own = self.structure.flatten_up_to(trained)
        choices = zip(own, self.arrays, self.others, strict=True)
        return self.structure.unflatten(next(x for x in leaf if x is not None) for leaf in choices)


def split(params: PyTree) -> tuple[PyTree, Untrained]:
    """Separates the floating-point leaves, in a tree with None for the others, from the rest."""
    leaves, structure = jax.tree.flatten(params)
    arrays = jax.Array | np.ndarray | np.generic
    # A Python float is trained only if all leaves are numeric. Beside functions and flags, as in an
    # Equinox module, it is a setting such as a dropout rate.
    if all(
        isinstance(leaf, arrays | int | float | complex) and not isinstance(leaf, bool)
        for leaf in leaves
    ):
        leaves = [
            np.asarray(leaf) if isinstance(leaf, float | complex) else leaf for leaf in leaves
        ]
    trained, fixed, others = [], [], []
    for leaf in leaves:
        is_array = isinstance(leaf, arrays)
        floating = is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype) if floating else None
        trained.append(jnp.asarray(leaf, dtype) if floating else None)
        fixed.append(leaf if is_array and not floating else None)
        others.append(None if is_array else leaf)
    if all(leaf is None for leaf in trained):
        raise ValueError(f"params must hold at least one floating-point array; got {structure}")
    return jax.tree.unflatten(structure, trained), Untrained(fixed, tuple(others), structure)


@pytree_dataclass
class ModelLoss:
    """A loss of one row, of one row and a key, or of a whole batch with a state (`batched`)."""

    untrained: Untrained
    loss: Function = static()
    takes_key: bool = static()
    batched: bool = static()

    @property
    def random(self) -> bool:
        return self.takes_key or self.batched

    def __call__(
        self, trained: PyTree, state: PyTree, points: PyTree, key: Array, training: bool
    ) -> tuple[Array, PyTree]:
        """The loss of each point, and the next state."""
        params, size = self.untrained.merge(trained), num_rows(points)
        if self.batched:
            # `stop_gradient` also copies the tree, which Flax mutates and Equinox invalidates.
            result = self.loss(params, lax.stop_gradient(state), points, key, training)
            if not isinstance(result, tuple) or len(result) != 2:
                raise ValueError(f"with state, the call is {BATCHED_FORM}; it did not give a pair")
            values, state = result[0], _like(result[1], state) if training else state
        else:
            keys = (jax.random.split(key, size),) if self.takes_key else ()
            values = jax.vmap(lambda *row: self.loss(params, *row))(points, *keys)
        losses = as_floats(values, "loss")
        require_shape(losses, (size,), "the values of loss", "one scalar for each point")
        return losses, state

    def frozen(self, trained: PyTree, state: PyTree) -> LossesOf:
        """The losses as a function of the points alone, with `training=False`."""
        return lambda points, key: self(trained, state, points, key, False)[0]


def as_model(
    loss: Callable[..., Any], untrained: Untrained, takes_key: bool, batched: bool
) -> ModelLoss:
    function = Function(loss, "loss")
    if batched and not _accepts(loss, 5):
        raise ValueError(f"with state, loss takes a whole batch: {BATCHED_FORM}")
    if not batched and not _accepts(loss, 2 + takes_key) and _accepts(loss, 5):
        raise ValueError("a loss that takes a whole batch needs state=; pass () if it has none")
    return ModelLoss(untrained, function, takes_key and not batched, batched)


def _accepts(loss: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(loss, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It has no signature to read.
        pass
    return True


def as_state(state: PyTree) -> PyTree:
    def as_leaf(leaf: Any) -> Array:
        if not hasattr(leaf, "dtype") and not isinstance(leaf, int | float | complex):
            raise ValueError(f"state must hold only arrays and numbers; got {leaf!r}")
        return to_device(leaf)

    return jax.tree.map(as_leaf, state)


def _like(state: PyTree, before: PyTree) -> PyTree:
    """Checks the state that the loss returned against the one before, and casts it to match."""
    structure: Any
    leaves, structure = jax.tree.flatten(state)
    if structure != jax.tree.structure(before):
        raise ValueError(
            f"loss must return a state like the one that it was given, "
            f"{jax.tree.structure(before)}; got {structure}"
        )
    cast = []
    for leaf, (path, old) in zip(leaves, jax.tree.leaves_with_path(before), strict=True):
        new = jnp.asarray(leaf)
        truncated = jnp.issubdtype(new.dtype, jnp.inexact) > jnp.issubdtype(old.dtype, jnp.inexact)
        if new.shape != old.shape or truncated:
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} must keep its type, {old.dtype}"
                f"{list(old.shape)}; loss returned {new.dtype}{list(new.shape)}"
            )
        cast.append(lax.stop_gradient(new if new.dtype == old.dtype else new.astype(old.dtype)))
    return structure.unflatten(cast)
