"""Refuses the Flax and Equinox modules that `fit` would train wrongly, and shows the right call.

Neither library is imported: their classes are recognised by name. A *buffer* is an array of a
module that must not be trained by gradient, such as a batch statistic. `params` may hold buffers if
they are frozen, so this file only finds them, and the training loop stops if one changes.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from wcgibbs._core.pytree import PyTree
from wcgibbs.train._model import ModelLoss, split

_NNX = """
    graph, params, state = nnx.split(model, nnx.Param, ...)

    def loss(params, state, batch, key, training):
        model = nnx.merge(graph, params, state)
        model.train() if training else model.eval()
        losses = ...  # one for each row of the batch
        return losses, nnx.split(model, nnx.Param, ...)[2]

    fit(loss, params, data, optimizer, state=state, ...)"""
_LINEN = """
    def loss(params, state, batch, key, training):
        outputs, state = model.apply(
            {"params": params, **state}, ..., rngs={"dropout": key}, mutable=["batch_stats"]
        )
        return ..., state  # one loss for each row of the batch

    state = {"batch_stats": variables["batch_stats"]}
    fit(loss, variables["params"], data, optimizer, state=state, ...)"""
_EQUINOX = """
    model, state = eqx.nn.make_with_state(Model)(...)

    def loss(model, state, batch, key, training):
        model = eqx.nn.inference_mode(model, not training)
        forward = jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")
        outputs, state = forward(batch[0], state, jax.random.split(key, len(batch[0])))
        return ..., state  # one loss for each row of the batch

    fit(loss, model, data, optimizer, state=state, ...)"""
_KEYED = """
    def loss(model, point, key):
        return ...  # from model(point[0], key=key)

    fit(loss, model, data, optimizer, loss_takes_key=True, ...)"""
_ONE_MASK = "dropout, which would use one mask at every step"
# Flax raises these when a layer in training mode updates its statistics or its random stream.
_MUTATION_ERRORS = "flax.TraceContextError", "flax.ModifyScopeVariableError"


class Buffers(NamedTuple):
    """The buffers in the trained parameters. Positions count the leaves of that tree."""

    positions: list[int]
    statistics: list[int]  # The positions of Flax's batch statistics.
    refusal: ValueError  # The error to raise if the buffers are not frozen.


def find_buffers(model: ModelLoss, trained: PyTree) -> Buffers:
    numbered = _numbered(trained)
    if isinstance(trained, Mapping) and "params" in trained and "batch_stats" in trained:
        statistics, call = jax.tree.leaves(numbered["batch_stats"]), _LINEN
    else:
        statistics, call = _positions(trained, "flax.BatchStat"), _NNX
    variables = [
        variable
        for variable in _nodes(_nodes(numbered, "flax.Module"), "flax.Variable")
        if not _is(variable, "flax.Param", "flax.BatchStat") and jax.tree.leaves(variable)
    ]
    states = _positions(trained, "equinox.State")
    if not model.batched:
        states += _positions(trained, "equinox.StateIndex")
    names = ["batch statistics"] if statistics or states else []
    names += sorted({f"a {type(variable).__name__}" for variable in variables})
    what = f"{' and '.join(names)}, which would be trained by gradient"
    positions = statistics + jax.tree.leaves(variables) + states
    return Buffers(positions, statistics, _refusal(what, _EQUINOX if states else call))


def require_right_modes(
    model: ModelLoss, trained: PyTree, buffers: Buffers, state: PyTree, points: PyTree, key: Array
) -> None:
    """Refuses a layer in training mode whose updates would be lost. It only traces the loss."""
    params = model.untrained.merge(trained)

    def losses(params: PyTree) -> Array:
        trained, untrained = split(params)
        rows = jax.tree.map(lambda x: jnp.zeros((2, *x.shape[1:]), x.dtype), points)
        changed = dataclasses.replace(model, untrained=untrained)
        return changed(trained, state, rows, key, True)[0]

    if not model.batched and _in_training_mode(losses, params, "equinox.BatchNorm"):
        raise _refusal("batch norm, which would see one row at a time", _EQUINOX)
    if not model.random and _in_training_mode(losses, params, "equinox.Dropout"):
        raise _refusal(_ONE_MASK, _KEYED)
    keys = _positions(params, "flax.RngKey")
    if not keys and not buffers.positions:
        return
    try:
        jax.eval_shape(lambda: losses(params))
    except Exception as error:
        if not _is(error, *_MUTATION_ERRORS):
            raise
        raise (buffers.refusal if buffers.positions else _refusal(_ONE_MASK, _NNX)) from error
    # Batch norm ignores its stored statistics in training mode, and dropout reads its key.
    if buffers.statistics and not _reads(
        lambda trained: losses(model.untrained.merge(trained)), trained, buffers.statistics
    ):
        raise buffers.refusal
    if keys and _reads(losses, params, keys):
        raise _refusal(_ONE_MASK, _NNX)


def _reads(function: Callable[[PyTree], Array], tree: PyTree, positions: list[int]) -> bool:
    """Whether `function(tree)`, which must trace without error, depends on any of these leaves."""
    leaves, structure = jax.tree.flatten(tree)

    def with_mapped_leaves(flag: Array) -> Array:
        mapped = [jnp.where(flag, x, x) if i in positions else x for i, x in enumerate(leaves)]
        return function(jax.tree.unflatten(structure, mapped))

    try:  # `vmap` raises if a result with `out_axes=None` depends on a mapped value.
        jax.eval_shape(jax.vmap(with_mapped_leaves, out_axes=None), jax.ShapeDtypeStruct([1], bool))
    except ValueError:
        return True
    return False


class _FlagWasRead(Exception):
    pass


class _WatchedFlag:
    """Stands in for a layer's `inference=False`, which a loss may override or never reach."""

    def __bool__(self) -> bool:
        raise _FlagWasRead


def _in_training_mode(losses: Callable[[PyTree], Array], params: PyTree, kind: str) -> bool:
    """Whether the loss calls an Equinox layer of this kind with `inference=False`."""
    if not any(layer.inference is False for layer in _nodes(params, kind)):
        return False
    (leaves, structure), positions = jax.tree.flatten(params), _positions(params, kind)
    watched = [_WatchedFlag() if x is False and i in positions else x for i, x in enumerate(leaves)]
    try:
        jax.eval_shape(lambda: losses(jax.tree.unflatten(structure, watched)))
    except _FlagWasRead:
        return True
    return False


def _refusal(what: str, call: str) -> ValueError:
    return ValueError(f"params holds {what}. Call fit like this:\n{call}")


def _is(node: Any, *kinds: str) -> bool:
    """Whether `node` is an instance of one of `kinds`, each written as "package.Class"."""
    bases = type(node).__mro__
    return any(f"{base.__module__.partition('.')[0]}.{base.__name__}" in kinds for base in bases)


def _nodes(tree: PyTree, *kinds: str) -> list[Any]:
    return [x for x in jax.tree.leaves(tree, lambda node: _is(node, *kinds)) if _is(x, *kinds)]


def _numbered(tree: PyTree) -> PyTree:
    """The tree with each leaf replaced by its position among the leaves."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, range(len(leaves)))


def _positions(tree: PyTree, kind: str) -> list[int]:
    return jax.tree.leaves(_nodes(_numbered(tree), kind))
