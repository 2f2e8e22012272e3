"""Checks the arguments of `audit` and `compare_models`.

Rows of weight 0 are dropped here. The mask `live` marks the rows of the input that are kept.
"""

from typing import Any
from warnings import warn

import numpy as np

from wcgibbs._audit.solver import map_rows
from wcgibbs._backend.placement import on_cpu_in_float64
from wcgibbs._inputs.arrays import (
    ArrayLike,
    as_array,
    as_finite_rows,
    as_rows,
    log_of_weights,
    require_shape,
    require_within,
)
from wcgibbs._inputs.frames import as_series, named_columns
from wcgibbs._inputs.labels import Coded, as_labels, encode
from wcgibbs._worst_case.arguments import as_ball
from wcgibbs.balls import Ball
from wcgibbs.metrics import Metric

_DEFAULT_GAMMAS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_BOOTSTRAP_ROWS = 400_000  # The bootstrap at one radius costs as much as solving this many rows.
_MAX_WORK = 10**10


def as_report_gammas(gammas: ArrayLike | None, rows: int) -> np.ndarray:
    gammas = as_array(_DEFAULT_GAMMAS if gammas is None else gammas, "gammas")
    require_within(
        gammas.size * (rows + _BOOTSTRAP_ROWS),
        _MAX_WORK,
        f"losses solved, gammas x (rows + {_BOOTSTRAP_ROWS:,})",
        "audit fewer gammas, and use risk_curve for a fine sweep",
    )
    gammas = as_finite_rows(gammas if gammas.ndim else gammas.reshape(1), "gammas")
    if (gammas < 0).any():
        raise ValueError(f"gammas must not be negative; got {gammas.min()}")
    return gammas


def as_limit(limit: ArrayLike | None, metric: Metric) -> float | None:
    if limit is None:
        return None
    array = as_array(limit, "limit")
    if array.size != 1 or np.isnan(number := as_rows(array.reshape(1), "limit").item()):
        raise ValueError(f"limit must be a number; got {array}")
    if metric._link.is_share and not 0 <= number <= 1:
        scale = f"{metric.name} runs from 0 to 1, so 80% is 0.8"
        warn(f"The limit of {number:g} is out of range: {scale}.", stacklevel=3)
    return number


def as_weights(weights: ArrayLike | None, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The mask `live`, and those rows' weights divided by the largest, whatever their unit."""
    if weights is None:
        return np.ones(size, bool), np.broadcast_to(1.0, size)
    weights = as_rows(weights, "weights")
    require_shape(weights, (size,), "weights", "one entry for each loss")
    # This names any rows that are NaN or inf. Finite weights are hidden from its float32 limit.
    as_finite_rows(np.where(np.isfinite(weights), 0, weights), "weights")
    relative = np.exp(log_of_weights(weights, "weights", np.float64))
    live = relative / relative.sum() > 0
    return live, relative[live]


def live_losses(losses: np.ndarray, name: str, live: np.ndarray) -> np.ndarray:
    """The live rows' losses. Any that is not finite is refused by its row number in the input."""
    if live.all():
        return as_finite_rows(losses, name)
    return as_finite_rows(np.where(live, losses, 0), name)[live]


def unseen_loss(losses: np.ndarray, name: str, live: np.ndarray, ball: Ball) -> float:
    """The largest loss among the dropped rows, if the ball can move mass to them; or else -inf."""
    dropped = as_finite_rows(losses, name)[~live] if ball._counts_unseen else []
    return np.max(dropped, initial=-np.inf)


def live_ball(ball: Ball | None, live: np.ndarray) -> Ball:
    """The ball, with any arrays of its own cut down to the live rows."""
    with on_cpu_in_float64():
        ball = map_rows(lambda rows: rows[live], as_ball(ball, live.shape, padded=True))
        return as_ball(ball, (int(live.sum()),))


def live_labels(values: Any, name: str, live: np.ndarray) -> Coded:
    """A column's sorted labels, and the live rows' codes."""
    codes, labels = as_labels(values, name, len(live))
    codes, labels = encode(Coded(codes[live], labels))
    return Coded(codes.astype(np.min_scalar_type(-len(labels) - 1)), labels)


def as_clusters(cluster: Any, live: np.ndarray) -> np.ndarray | None:
    """Each live row's cluster, numbered from 0."""
    if cluster is None:
        return None
    codes, labels = live_labels(cluster, "cluster", live)
    if labels[-1] is None:
        rows = np.flatnonzero(live)[codes == len(labels) - 1]
        raise ValueError(
            f"cluster is missing in {len(rows):,} of the rows, first in row {rows[0]}: give each "
            "a label, of its own if it belongs with no other row"
        )
    if len(labels) < 2:
        raise ValueError("cluster must have at least two labels: one cluster gives no interval")
    return codes


def columns_of(table: Any, name: str) -> dict[str, Any]:
    """The columns of a frame, a mapping or one named column, by name."""
    if table is None:
        return {}
    series = as_series(table)
    if series is not None and series.name is not None:
        return {str(series.name) or "group": table}
    columns = named_columns(table, name) if series is None else None
    if not columns:
        raise ValueError(
            f"{name} must map column names to values, as in {{'sex': column}}, or be a frame or a "
            f"named column; got {type(table).__name__}"
        )
    return columns
