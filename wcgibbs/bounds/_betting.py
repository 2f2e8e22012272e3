"""The certificate for weighted rows, clusters and repeated looks, and the checks of its input."""

from __future__ import annotations

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._core.status import nan_unless
from wcgibbs._generalization.band import as_certifiable
from wcgibbs._generalization.betting import (
    WeightedRows,
    as_max_weight,
    betting_bounds,
    capped_weights,
)
from wcgibbs._inputs.arrays import (
    ArrayLike,
    HostOrDevice,
    Labels,
    as_array,
    as_floats,
    log_of_weights,
    require_shape,
)
from wcgibbs._inputs.labels import as_labels, encode
from wcgibbs._inputs.parameters import as_gamma
from wcgibbs._measures.points import to_device
from wcgibbs.balls import Ball
from wcgibbs.bounds._certificates import as_range, as_vector, is_readable, log_inv_delta_of
from wcgibbs.bounds._inverse_kl import at_most, rounded_up


def betting(
    losses: Annotated[ArrayLike, "n"],
    gamma: Annotated[ArrayLike, ""],
    *,
    low: Annotated[ArrayLike, ""],
    high: Annotated[ArrayLike, ""],
    level: Annotated[ArrayLike, ""] = 0.95,
    ball: Ball | None = None,
    weights: Annotated[ArrayLike, "n"] | None = None,
    cluster: Annotated[Labels, "n"] | None = None,
    max_weight: Annotated[ArrayLike, ""] | None = None,
    anytime: bool = False,
) -> Annotated[Array, ""]:
    r"""An upper bound on the population's worst-case risk, for weights, clusters or many looks.

    With $P$ the population, and with probability `level` over the sample,

    $$\max_{Q \in \text{ball}(P, \gamma)} \mathbb{E}_Q[\ell] \le \text{bound}$$

    for this one $\gamma$ and ball, which must be chosen beforehand. A *unit* is a row, or a cluster
    if there are any. The units must be independent draws from one law, and the model must not
    depend on them. $P$ counts each row of such units by its weight.

    The bound is the least risk that a bettor, who stakes on each unit in turn, grows rich by
    betting against. It is rounded up. On smooth losses it is tighter than `worst_case_risk`, and on
    0-1 losses looser. Another order of the rows gives a slightly different bound.

    Args:
        losses: Each row's loss. One outside the range raises `ValueError`, or gives NaN if traced.
        gamma: The radius of the shift. At 0 the bound is on the population's mean loss.
        low: The least loss that can occur, known before the sample is seen.
        high: The largest loss that can occur. The sample's own maximum is not valid here.
        level: The probability that the bound holds.
        ball: One of `wcgibbs.balls` except `WithinGroups` and `Moments`; KL by default.
        weights: Sampling weights; 1 by default. Each may depend on its own unit alone, so do not
            divide them by their sum. Rows of weight 0 are left out.
        cluster: One label for each row, such as a user's id. Rows that share one may be dependent.
            Traced labels must be integers.
        max_weight: The largest total weight that a unit can have, known before the sample is seen.
            It is required with `weights` or `cluster`. A heavier unit raises `ValueError`, or
            gives NaN if traced.
        anytime: Whether the bound must hold at every look, however often you look. Pass all the
            rows so far, in the order in which they arrived, and only clusters that are complete.
            That order must not depend on the units' losses, weights or sizes.

    Returns:
        The bound, from `low` to `high`.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> losses = np.random.default_rng(0).beta(1, 6, 2000)
        >>> print(f"{wg.worst_case_risk(losses, 0.1):.3f}")
        0.207
        >>> print(f"{wg.bounds.betting(losses, 0.1, low=0, high=1):.3f}")
        0.218
    """
    if max_weight is None and (weights is not None or cluster is not None):
        raise ValueError(
            "weights and cluster need max_weight: the largest weight that a row, or a whole "
            "cluster, can have in the population. Without weights, each row weighs 1"
        )
    if not isinstance(anytime, bool | np.bool_):
        raise ValueError(f"anytime must be True or False; got {anytime!r}")
    ball, losses = as_certifiable(ball), as_floats(as_vector(losses, "losses"), "losses")
    clusters = None if cluster is None else _as_clusters(cluster, len(losses))
    weights = np.ones(len(losses)) if weights is None else as_array(weights, "weights")
    require_shape(weights, losses.shape, "weights", "one entry for each loss")
    weights = _over_cap(weights, clusters, 1 if max_weight is None else max_weight, losses.dtype)
    low, high = as_range(low, high, losses, (weights != 0) | ball._counts_unseen)
    rows = WeightedRows(losses, weights, clusters)
    if is_readable(*rows):
        rows = jax.device_get(rows).padded()

    def bound_of(
        ball: Ball, rows: WeightedRows, gamma: Array, low: Array, high: Array, log_inv_delta: Array
    ) -> Array:
        scaled, valid = _scaled(rows, low, high)
        share = betting_bounds(ball, scaled, log_inv_delta, bool(anytime))(gamma)
        return _unscaled(share, low, high, valid)

    numbers = (
        x.astype(losses.dtype) for x in (as_gamma(gamma), low, high, log_inv_delta_of(level))
    )
    return with_auto_axes(bound_of, ball, *jax.tree.map(to_device, (rows, *numbers)))


def _as_clusters(cluster: Labels, size: int) -> HostOrDevice:
    """Each row's cluster, numbered from 0."""
    if isinstance(cluster, jax.Array) and not is_readable(cluster):
        require_shape(cluster, (size,), "cluster", "one entry for each loss")
        if not jnp.issubdtype(cluster.dtype, jnp.integer):
            raise ValueError(f"a traced cluster must hold integers; got dtype {cluster.dtype}")
        return with_auto_axes(_numbered, cluster)
    codes, labels = encode(as_labels(cluster, "cluster", size))
    if labels[-1] is None:
        raise ValueError(
            f"cluster is missing in row {codes.argmax()}: give each row a label, of its own if it "
            "belongs with no other row"
        )
    return codes.astype(np.int32)


@jax.jit
def _numbered(labels: Array) -> Array:
    return jnp.searchsorted(jnp.sort(labels), labels)


def _over_cap(
    weights: HostOrDevice, clusters: HostOrDevice | None, max_weight: ArrayLike, dtype: np.dtype
) -> HostOrDevice:
    """The weights over the cap, checked as far as the host can tell."""
    cap = as_max_weight(max_weight)
    if not is_readable(weights, cap):
        return nan_unless(cap > 0, (to_device(weights) / cap).astype(dtype))
    weights = np.asarray(jax.device_get(weights), np.float64)
    log_of_weights(weights, "weights")  # It refuses those that are negative or not finite.
    known = clusters if is_readable(clusters) else None
    return capped_weights(weights, known, float(cap)).astype(dtype)


@jax.jit
def _scaled(rows: WeightedRows, low: Array, high: Array) -> tuple[WeightedRows, Array]:
    """The rows with their losses scaled to [0, 1], and whether the arguments are valid."""
    live = rows.weights > 0
    losses = jnp.where(live, rows.losses, low)
    valid = ((low <= losses) & (losses <= high) & (rows.weights >= 0)).all() & live.any()
    scaled = at_most((losses - low) / (high - low), 1)
    rows = WeightedRows(scaled, jnp.where(live, rows.weights, 0), rows.clusters)
    return rows, valid & (low < high) & (high - low < jnp.inf)


@jax.jit
def _unscaled(share: Array, low: Array, high: Array, valid: Array) -> Array:
    bound = low + (high - low) * share
    # Losses that were narrowed to this dtype have each moved by up to half an ulp.
    size = lax.stop_gradient(jnp.maximum(abs(low), abs(bound)))
    return nan_unless(valid, at_most(rounded_up(bound, 4, size), high))
