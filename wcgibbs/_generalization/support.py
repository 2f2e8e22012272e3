"""Brings several measures and their loss onto one support."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._core.status import nan_unless
from wcgibbs._inputs.arrays import as_array, float_dtype, on_host
from wcgibbs._measures.algebra import placed_on, same_support, union
from wcgibbs._measures.measure import Measure, common_log_weights, is_known_false, reweighted
from wcgibbs._measures.points import to_device

_AGREEMENT_ULPS = 256  # The same row may round differently in two batches.


def on_common_support(
    measures: Sequence[Measure], loss: Any, rank: int, tabulate: Callable[[Measure, Any], Array]
) -> tuple[list[Array], Array]:
    """The measures' log-weights on one support, and the losses there along the last axis.

    A constant may have been subtracted from each model's losses.

    Args:
        measures: Two measures, and perhaps a reference.
        loss: A function; an array for a support that they share; or an array for each, of which
            the reference's may be left out if it adds no point.
        rank: How many axes one array of losses has.
        tabulate: Evaluates a function, or checks an array, on a measure.
    """
    several = isinstance(loss, list | tuple) and len(loss) > 0 and _rank(loss[0]) == rank
    if several and not 2 <= len(loss) <= len(measures):
        raise ValueError(f"loss must hold one array for each measure; got {len(loss)}")
    supports = [measure.points for measure in measures]
    if same_support(*supports) is True:
        aligned, slots = list(measures), [_positions(measures[0].size)] * len(measures)
    else:
        support = union(supports)
        aligned, slots = list(placed_on(support, measures)), support.slots
    log_weights = [measure.log_weights for measure in aligned]
    cover = reweighted(aligned[0], functools.reduce(jnp.maximum, common_log_weights(*aligned)))
    if callable(loss):
        return log_weights, tabulate(cover, loss)

    arrays, offset = _without_offset(loss if several else [loss], rank)
    if several:
        tables = [tabulate(*pair) for pair in zip(measures, arrays, strict=False)]
        owners = [measure.log_weights for measure in measures[: len(tables)]]
        shared: Array | bool = True
    else:
        shared = same_support(*supports[:2])
        if shared is False:
            raise ValueError(
                "the measures' points differ, so loss must be a function, or one array for each"
            )
        # A point that only the second measure or the reference weighs still has its loss here.
        owners = [with_auto_axes(_gather, cover.log_weights, slots[0])]
        tables = [tabulate(reweighted(measures[0], owners[0]), arrays[0])]
    losses, covered, consistent = with_auto_axes(
        _place_losses,
        [to_device(table) for table in tables],
        to_device(offset),
        owners,
        slots[: len(tables)],
        cover.log_weights,
        None if shared is True else shared,
    )
    if is_known_false(covered):
        raise ValueError("loss gives no value for some of the reference's points: pass a function")
    if is_known_false(consistent):
        raise ValueError(
            "loss gives different values for one point: equal points need equal losses"
        )
    return log_weights, losses


def _rank(value: Any) -> int:
    return 1 + _rank(value[0]) if isinstance(value, list | tuple) and value else np.ndim(value)


def _without_offset(losses: Sequence[Any], rank: int) -> tuple[Sequence[Any], np.ndarray]:
    """Subtracts from float64 arrays an offset that would cost them digits in float32.

    The offset is the loss nearest 0, if all have one sign, so that no loss grows.
    """
    arrays = [as_array(loss, "loss") for loss in losses]
    exact = all(on_host(x) and x.ndim == rank and x.size for x in arrays)
    if not exact or len({x.shape[:-1] for x in arrays}) > 1 or float_dtype(*arrays) == np.float64:
        return arrays, np.zeros((1,) * rank, np.float32)
    values = np.concatenate(arrays, -1, dtype=float)
    finite = abs(values) <= np.finfo(np.float32).max
    if (values[finite].astype(np.float32) == values[finite]).all():
        return arrays, np.zeros((1,) * rank, np.float32)
    low = values.min(-1, keepdims=True, where=finite, initial=np.inf)
    high = values.max(-1, keepdims=True, where=finite, initial=-np.inf)
    offset = np.where(low <= high, np.clip(0, low, high), 0)
    return [x - offset for x in arrays], offset


@jax.jit(static_argnums=0)
def _positions(size: int) -> Array:
    return jnp.arange(size, dtype=jnp.int32)


@jax.jit
def _gather(values: Array, slots: Array) -> Array:
    return values[slots]


@jax.jit
def _place_losses(
    tables: list[Array],
    offset: Array,
    log_weights: list[Array],
    slots: list[Array],
    cover: Array,
    shared: Array | None,
) -> tuple[Array, Array, Array]:
    """Gives each point of the common support the loss of its first atom with mass.

    Also returns whether every point with mass got a loss, and whether equal points agree on it.
    The losses are NaN unless those two and `shared` are true.
    """
    dtype = float_dtype(*tables)
    values = jnp.concatenate([table.astype(dtype) for table in tables], -1)
    alive, slot = jnp.concatenate([x != -jnp.inf for x in log_weights]), jnp.concatenate(slots)
    count = len(slot)
    source = jnp.full(len(cover), count).at[slot].min(jnp.where(alive, jnp.arange(count), count))
    losses = jnp.where(
        (source < count)[(None,) * (values.ndim - 1)],
        values[..., jnp.minimum(source, count - 1)],
        0,
    )
    covered = ((source < count) | (cover == -jnp.inf)).all()
    alive = alive[(None,) * (values.ndim - 1)]
    differences = jnp.where(alive, abs(values - losses[..., slot]), 0)
    # A loss's rounding error depends on its own size, on the size of any terms that cancelled in it
    # (estimated by a typical loss), and on the float64 offset that was subtracted.
    offset = offset.astype(dtype)
    typical = jnp.fmin(  # The geometric mean is used if the largest loss is an outlier.
        abs(losses).max(-1, keepdims=True) / 16, _geometric_mean(abs(values + offset), alive)
    )
    size = abs(values) + typical + abs(offset) * 2.0**-29
    tolerance = _AGREEMENT_ULPS * max(float(jnp.finfo(table.dtype).eps) for table in tables) * size
    consistent = ~(differences > tolerance).any()
    valid = covered & consistent & (True if shared is None else shared)
    return nan_unless(valid, losses), covered, consistent


def _geometric_mean(sizes: Array, alive: Array) -> Array:
    sizes = lax.stop_gradient(sizes)
    return jnp.exp(jnp.log(sizes).mean(-1, keepdims=True, where=alive & (sizes > 0)))
