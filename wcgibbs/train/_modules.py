"""Refuses the Flax and Equinox modules that `fit` would train wrongly, and shows the right call.

Neither library is imported: their classes are known by name. Where a module can be used both
rightly and wrongly, the loss is traced to see which.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from wcgibbs._core.pytree import PyTree
from wcgibbs.train._dependence import positions, read_by, would_move
from wcgibbs.train._model import Model
from wcgibbs.train._parameters import split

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
_STATISTICS = "batch statistics, which would be trained by gradient"
_AS_A_PARAM = "which would be trained as a Param"
_ONE_MASK = "dropout, which would use one mask at every step"


def require_trainable(
    model: Model,
    trained: PyTree,
    state: PyTree,
    points: PyTree,
    key: Array,
    optimizer: optax.GradientTransformation,
) -> None:
    params = model.untrained.merge(trained)

    def losses(params: PyTree) -> Array:
        trained, untrained = split(params)
        changed = Model(untrained, model.loss, model.takes_key, model.batched)
        return changed(trained, state, jax.tree.map(_two_rows, points), key, True)[0]

    def of_trained(trained: PyTree) -> Array:
        return losses(model.untrained.merge(trained))

    for select, in_use, refusal in _not_for_training(trained, model):
        if not (chosen := positions(select, trained)):
            continue
        try:  # A layer in training mode does not read its statistics, or raises as it updates them.
            unread = in_use and not chosen <= read_by(of_trained, trained)
            wrong = unread or would_move(chosen, trained, of_trained, optimizer)
        except Exception as error:
            raise refusal from error
        if wrong:
            raise refusal
    if _nodes(params, "flax.RngKey") and _reads_own_keys(params, losses):
        raise _refusal(_ONE_MASK, _NNX)
    if not model.batched:
        _check_equinox_modes(params, losses, model)


def _not_for_training(
    trained: PyTree, model: Model
) -> Iterator[tuple[Callable[[PyTree], PyTree], bool, ValueError]]:
    """How to select each kind, whether a rightly frozen one is always read, and its error."""
    if isinstance(trained, Mapping) and "params" in trained and "batch_stats" in trained:
        yield operator.itemgetter("batch_stats"), True, _refusal(_STATISTICS, _LINEN)
    yield partial(_nodes, kind="flax.BatchStat"), True, _refusal(_STATISTICS, _NNX)
    names = sorted({type(each).__name__ for each in _buffers(trained) if jax.tree.leaves(each)})
    yield _buffers, False, _refusal(f"a {' and a '.join(names)}, {_AS_A_PARAM}", _NNX)
    yield partial(_nodes, kind="equinox.State"), False, _refusal(_STATISTICS, _EQUINOX)
    if not model.batched:
        yield partial(_nodes, kind="equinox.StateIndex"), False, _refusal(_STATISTICS, _EQUINOX)


def _buffers(tree: PyTree) -> list[Any]:
    variables = _nodes(_nodes(tree, "flax.Module"), "flax.Variable")
    return [x for x in variables if not _is(x, "flax.Param") and not _is(x, "flax.BatchStat")]


def _reads_own_keys(params: PyTree, losses: Callable[[PyTree], Array]) -> bool:
    def with_keys(flag: Array) -> Array:
        return losses(_changed(params, "flax.RngKey", lambda key: jnp.where(flag, key, key)))

    try:  # `vmap` raises if a result that is said not to be mapped depends on what is.
        jax.eval_shape(jax.vmap(with_keys, out_axes=None), jax.ShapeDtypeStruct((1,), bool))
    except Exception as error:
        if _is(error, "flax.TraceContextError") or "out_axes" in str(error):
            return True
        raise
    return False


def _check_equinox_modes(params: PyTree, losses: Callable[[PyTree], Array], model: Model) -> None:
    if _runs_in_training_mode(params, "equinox.BatchNorm", losses):
        raise _refusal("batch norm, which would see one row at a time", _EQUINOX)
    if not model.takes_key and _runs_in_training_mode(params, "equinox.Dropout", losses):
        raise _refusal(_ONE_MASK, _KEYED)


class _FlagWasRead(Exception):
    pass


class _Tripwire:
    """Stands in for a layer's `inference=False`, which a loss may override or never reach."""

    def __bool__(self) -> bool:
        raise _FlagWasRead


def _runs_in_training_mode(params: PyTree, kind: str, losses: Callable[[PyTree], Array]) -> bool:
    if not any(layer.inference is False for layer in _nodes(params, kind)):
        return False
    wired = _changed(params, kind, lambda leaf: _Tripwire() if leaf is False else leaf)
    try:
        jax.eval_shape(lambda: losses(wired))
    except _FlagWasRead:
        return True
    return False


def _refusal(what: str, call: str) -> ValueError:
    return ValueError(f"params holds {what}. Call fit like this:\n{call}")


def _two_rows(leaf: Array) -> Array:
    return jnp.zeros((2, *leaf.shape[1:]), leaf.dtype)


def _is(node: Any, kind: str) -> bool:
    """Whether `node` is an instance of `kind`, a package's name and one of its classes'."""
    bases = type(node).__mro__
    return any(f"{base.__module__.partition('.')[0]}.{base.__name__}" == kind for base in bases)


def _nodes(tree: PyTree, kind: str) -> list[Any]:
    return [node for node in jax.tree.leaves(tree, lambda x: _is(x, kind)) if _is(node, kind)]


def _changed(tree: PyTree, kind: str, change: Callable[[Any], Any]) -> PyTree:
    """`tree` with `change` applied to the leaves under each node of this kind."""

    def visit(node: Any) -> Any:
        return jax.tree.map(change, node) if _is(node, kind) else node

    return jax.tree.map(visit, tree, is_leaf=lambda node: _is(node, kind))
