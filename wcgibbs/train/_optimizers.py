"""What each optax optimizer needs from a training loop.

An optimizer is a pair of opaque functions, so it is recognised by the types in its state.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from optax import contrib

from wcgibbs._core.pytree import PyTree, exportable, select

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
_WRAPPERS = optax.LookaheadState, contrib.SAMState
_WRAPPER_RULES = (
    "lookahead and sam do not pass the objective on, so they cannot be combined with an optimizer "
    "that needs it, such as lbfgs, a line search, polyak_sgd, momo, reduce_on_plateau or sophia. "
    "Use lookahead once, as the outermost wrapper, and with sam only in transparent mode"
)


@exportable
class Iterate(NamedTuple):
    """What an optimizer moves. Under `lookahead`, `moved` holds its fast and slow parameters."""

    moved: PyTree
    state: Any

    @property
    def params(self) -> PyTree:
        """Where the next gradient is taken."""
        return self.moved.fast if _find(self.state, optax.LookaheadState) else self.moved


@contextlib.contextmanager
def _mixing_dtypes() -> Iterator[None]:
    """optax mixes dtypes, as in `flag * update`, so it cannot run under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def as_optimizer(optimizer: Any) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            f"optimizer must be an optax optimizer, such as optax.adam(0.01); got {optimizer!r}"
        )
    return optimizer


@_mixing_dtypes()
def first_iterate(optimizer: optax.GradientTransformation, params: PyTree) -> Iterate:
    state = optimizer.init(params)
    if _find(state, contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "fit does not take dpsgd or differentially_private_aggregate: they need one gradient a "
            "row, and in the worst case every row's weight depends on the others"
        )
    if _find(state, _WRAPPERS) and _find(state, (*_LINE_SEARCHES, contrib.HutchinsonState)):
        raise ValueError(_WRAPPER_RULES)
    if _find(state, optax.LookaheadState):
        if isinstance(params, optax.LookaheadParams):
            raise ValueError("with lookahead, pass the plain params: fit makes the LookaheadParams")
        params = optax.LookaheadParams.init_synced(params)
    return strongly_typed(Iterate(params, state))


def strongly_typed(tree: PyTree) -> PyTree:
    """Removes weak types. An update would change them, and the loop would compile again."""
    tree = jax.tree.map(jnp.asarray, tree)
    return _cast_like(tree, tree)


def require_alike(resumed: Iterate, fresh: Iterate) -> None:
    layouts = [
        (jax.tree.structure(x), [*map(jnp.shape, jax.tree.leaves(x))]) for x in (resumed, fresh)
    ]
    if layouts[0] != layouts[1]:
        raise ValueError(
            "optimizer must be of the kind that the run in resume used, but its state differs. "
            "To change it, pass params=fit.params and state=fit.state in place of resume"
        )


@_mixing_dtypes()
def next_iterate(
    optimizer: optax.GradientTransformation,
    iterate: Iterate,
    value: Array,
    grads: PyTree,
    objective: Callable[[PyTree], Array],
) -> Iterate:
    """One update. Each optimizer gets only its own keywords, as some raise on an unknown one."""
    state = iterate.state
    ascent = optax.tree.conj(grads)  # JAX's complex gradient is the conjugate of the ascent.
    extras: dict[str, Any] = {"value": value, "grad": ascent, "value_fn": objective}
    if _find(state, optax.ScaleByBacktrackingLinesearchState):
        extras["grad"] = grads  # This search takes the conjugate itself.
    if _find(state, (contrib.SophiaState, contrib.HutchinsonState)):
        extras["obj_fn"] = objective
    if _find(state, contrib.SAMState):
        extras = {"grad_fn": lambda params, _: optax.tree.conj(jax.grad(objective)(params))}
    update = optax.with_extra_args_support(optimizer).update
    try:
        updates, state = update(ascent, state, iterate.moved, **extras)
    except (AttributeError, TypeError, ValueError) as error:
        # Some optimizers, such as polyak_sgd, have no state that would show what they need.
        if _find(state, _WRAPPERS):
            raise ValueError(f"{_WRAPPER_RULES}. The update failed with: {error}") from error
        if isinstance(error, TypeError) and "keyword" in str(error):
            raise ValueError(
                f"fit passes {', '.join(extras)} to the optimizer. Each of its parts must accept "
                f"those, pass them on and need no others, but the update failed with: {error}"
            ) from error
        raise
    return _cast_like(Iterate(optax.apply_updates(iterate.moved, updates), state), iterate)


def value_and_grad_at(
    optimizer: optax.GradientTransformation,
    iterate: Iterate,
    objective: Callable[[PyTree], Array],
    afresh: Array | bool = False,
) -> tuple[Array, PyTree]:
    """The objective's value and gradient, reused from the last line search if it stored them.

    The objective must therefore be the same at every step. `afresh` computes them anyway, for when
    that search may have been on another objective.
    """
    search = _closing_line_search(optimizer, iterate.state)
    # A search stores its value in the parameters' dtype, which may be too narrow. After a failure
    # it may store the conjugate of a complex gradient.
    exact = all(x.dtype in (jnp.float32, jnp.float64) for x in jax.tree.leaves(iterate.params))
    if search is None or search.grad is None or not exact:
        return jax.value_and_grad(objective)(iterate.params)

    def computed() -> tuple[Array, PyTree]:
        value, grads = jax.value_and_grad(objective)(iterate.params)
        return value.astype(search.value.dtype), grads

    # A search that took no step may hold the values of the last point that it tried.
    found = jnp.isfinite(search.value) & (search.learning_rate > 0) & jnp.logical_not(afresh)
    return lax.cond(found, lambda: (search.value, search.grad), computed)


def _closing_line_search(optimizer: optax.GradientTransformation, state: Any) -> Any:
    """The state of a line search that ends the optimizer, so that its step is taken as it is."""
    if not getattr(optimizer.update, "__module__", "").startswith("optax."):
        return None
    while type(state) is tuple and state:  # A chain.
        state = state[-1]
    if isinstance(state, optax.InjectStatefulHyperparamsState | optax.ApplyIfFiniteState):
        return _closing_line_search(optimizer, state.inner_state)
    return state if isinstance(state, _LINE_SEARCHES) else None


def has_line_search(state: Any) -> bool:
    return bool(_find(state, _LINE_SEARCHES))


def skips_nonfinite(state: Any) -> bool:
    """Whether the optimizer skips a gradient that is not finite."""
    accumulating = _find(state, optax.MultiStepsState)
    return bool(_find(state, optax.ApplyIfFiniteState)) or any(s.skip_state for s in accumulating)


@_mixing_dtypes()
def evaluation_params(iterate: Iterate) -> PyTree | None:
    """The parameters to evaluate the model at, or None if they are those that get the gradient."""
    if _find(iterate.state, optax.LookaheadState):
        return iterate.moved.slow
    params = iterate.moved
    for sam in _find(iterate.state, contrib.SAMState):
        if sam.cache is not None:  # Between two syncs, the iterate holds SAM's perturbed params.
            params = select(sam.steps_since_sync == 0, params, _completed(sam.cache, params))
    for free in _find(iterate.state, contrib.ScheduleFreeState):
        averaged = contrib.schedule_free_eval_params(
            free._replace(z=_completed(free.z, params)), params
        )
        params = jax.tree.map(_either, free.z, params, averaged, is_leaf=_is_masked)
    return None if params is iterate.moved else _cast_like(params, iterate.moved)


def _is_masked(node: Any) -> bool:
    """Under `partition`, an optimizer has placeholders for the parameters of the others."""
    return isinstance(node, optax.MaskedNode)


def _either(held: Any, if_masked: Any, otherwise: Any) -> Any:
    return if_masked if _is_masked(held) else otherwise


def _completed(held: PyTree, params: PyTree) -> PyTree:
    return jax.tree.map(_either, held, params, held, is_leaf=_is_masked)


def _find(state: Any, kinds: Any) -> list[Any]:
    """The outermost nodes of these types in an optimizer's state."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def _cast_like(tree: PyTree, like: PyTree) -> PyTree:
    def cast(leaf: Array, model: Array) -> Array:
        is_key = jnp.issubdtype(model.dtype, jax.dtypes.prng_key)
        return leaf if is_key else jnp.asarray(leaf).astype(model.dtype)

    return jax.tree.map(cast, tree, like)
