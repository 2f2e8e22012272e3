"""The loss of each model on each data point, as a table."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._core.pytree import PyTree
from wcgibbs._inputs.arrays import ArrayLike, as_floats, float_dtype, require_shape
from wcgibbs._measures.measure import Measure, live_points
from wcgibbs._measures.points import require_entries, to_device

PairLoss = Callable[[PyTree, PyTree], ArrayLike] | ArrayLike
"""A function `(model, point)`, or the `(m, k)` table of its values."""


def loss_table(models: Measure, data: Measure, loss: PairLoss) -> Array:
    """The `(m, k)` losses in the arguments' widest dtype; 0 where a model or point has no mass."""
    if callable(loss):
        require_entries(
            models.size * data.size,
            f"the losses of {models.size:,} models on {data.size:,} points",
            "use fewer models, or fewer points",
        )
        pairwise = jax.vmap(jax.vmap(loss, (None, 0)), (0, None))
        # Under two `vmap`s a dot product becomes a matmul, which a GPU would round to 10 bits.
        with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
            loss = pairwise(live_points(models), live_points(data))
    table = as_floats(loss, "loss")
    require_shape(table, (models.size, data.size), "loss", "one scalar for each model and point")
    return masked(to_device(table), models.log_weights, data.log_weights)


@jax.jit
def masked(table: Array, log_rows: Array, log_columns: Array) -> Array:
    massless = (log_rows == -jnp.inf)[:, None] | (log_columns == -jnp.inf)[None, :]
    return jnp.where(massless, 0, table).astype(float_dtype(table, log_rows, log_columns))


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision; GPUs would otherwise round float32 to 10 bits."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def centre(table: Array, pivot: Array, live_points: Array) -> tuple[Array, Array]:
    """Returns `(offsets, rest)` with `table[w, z] = table[pivot, z] + offsets[w] + rest[w, z]`.

    This removes a constant for each model and for each point without losing digits. A model's
    offset is its smallest difference from the `pivot` model. Its mean difference would be dominated
    by one extreme entry. Only `rest` has a derivative.
    """
    fixed = lax.stop_gradient(table)
    row = fixed[pivot][None, :]
    excess = fixed - row
    # Knuth's two-sum recovers the rounding error of `excess`, which matters once the offset is
    # gone.
    taken = fixed - excess
    lost = (fixed - (excess + taken)) + (taken - row)
    least = jnp.argmin(jnp.where(live_points[None, :], abs(excess), jnp.inf), 1, keepdims=True)
    offsets = jnp.take_along_axis(excess, least, 1)
    return offsets[:, 0], ((table - row) - offsets) + lost
