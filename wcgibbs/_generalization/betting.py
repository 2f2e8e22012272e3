"""An upper bound on a population's worst-case risk, from bets against each value that it may have.

docs/certificates.md has the proof. Losses are scaled to [0, 1] here, and weights are divided by the
cap on a unit's weight. The units are bet on in *rounds* that double in length. A round's tangent
and stakes come from the earlier rounds alone. That is all that the proof asks of them, so the
constants that tune them affect only how tight the bound is.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp, ndtri

from wcgibbs._backend.derivative import push_forward, with_derivative
from wcgibbs._backend.tuning import MAX_INDEX
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.segments import segment_sum
from wcgibbs._core.status import nan_unless
from wcgibbs._inputs.arrays import (
    ArrayLike,
    HostOrDevice,
    as_array,
    as_scalar,
    is_concrete,
    require_within,
)
from wcgibbs._measures.points import to_device
from wcgibbs._worst_case.risks import risk_of
from wcgibbs.balls import Ball

_CAP_ROUNDING = 1e-5  # A sum of weights may pass the cap by this share, as ten times 0.1 passes 1.

_CELLS = 1023
_GRID = np.linspace(0, 1, _CELLS + 1) ** 2  # It is finest near 0, where most losses lie.
_STAKES = np.geomspace(1e-5, 0.98, 48)
_HORIZONS = 4.0 ** np.arange(2, 14)  # An anytime bound mixes the best stakes for these many units.
_BISECTIONS = {"float32": 26, "float64": 40}
_LEAST_PADDED = 512
_MOST_ROWS = 2**27


class WeightedRows(NamedTuple):
    """A sample in the order in which its rows arrived. Rows of weight 0 are ignored."""

    losses: HostOrDevice
    weights: HostOrDevice
    clusters: HostOrDevice | None  # Numbered from 0, and fewer than the rows.

    def padded(self) -> "WeightedRows":
        """Pads host arrays to a power of two, so that a growing sample is seldom compiled again."""
        size = len(self.losses)
        _require_few(size)
        padding = max(_LEAST_PADDED, 1 << (size - 1).bit_length()) - size
        return jax.tree.map(lambda column: np.pad(column, (0, padding)), self)


class _Units(NamedTuple):
    """The units in the order of the bets. Those of weight 0 come last."""

    of_row: Array  # Each row's unit.
    weights: Array
    rounds: Array


class _Past(NamedTuple):
    """For each round, what the earlier rounds have shown. Laws are masses on the grid."""

    law: Array  # The losses' law, as the stakes assume it.
    centre: Array  # The law at which the tangent is taken.
    unit_weight: Array  # The mean weight of a unit.


class _Bets(NamedTuple):
    """The terms of each unit's bet, from the tangent of its round."""

    weights: Array
    totals: Array  # The weighted sum of the tangent over the unit's rows.
    tops: Array  # The tangent's largest value.
    stakes: Array  # One row for each of the strategies that are mixed.


def as_max_weight(max_weight: ArrayLike) -> HostOrDevice:
    """The cap, in the precision in which it was given, since the weights may be in any unit."""
    cap = as_array(max_weight, "max_weight")
    as_scalar(cap, "max_weight")
    if is_concrete(cap) and not 0 < (cap := jax.device_get(cap)) < np.inf:
        raise ValueError(f"max_weight must be finite and greater than 0; got {cap}")
    return cap


def capped_weights(
    weights: np.ndarray, clusters: np.ndarray | None, max_weight: float
) -> np.ndarray:
    """The weights over the cap. It refuses a unit whose total weight is above the cap."""
    totals = weights if clusters is None else np.bincount(clusters, weights)[clusters]
    if totals.max() > max_weight * (1 + _CAP_ROUNDING / 2):
        unit = "row" if clusters is None else "the cluster of row"
        raise ValueError(
            f"max_weight is {max_weight:g}, but {unit} {np.where(weights, totals, 0).argmax()} has "
            f"a weight of {totals.max():g}. The cap must hold for every unit that can occur"
        )
    return weights / max_weight


def betting_bounds(
    ball: Ball, rows: WeightedRows, log_inv_delta: Array, anytime: bool
) -> Callable[[Array], Array]:
    """Does the work that all radii share, and returns the bound as a function of the radius.

    The bound is from 0 to 1, and rounded up. It is NaN if a unit's weight is above 1.
    """
    _require_few(size := len(rows.losses))
    units = _in_betting_order(rows, None if anytime else to_device(_lottery(size)))
    # With only two counts of rounds, the ball's solver is compiled at most twice. The last round
    # is always empty, so its tangent is that of the whole sample.
    past = _past(rows, units, log_inv_delta, 16 if size <= 2**14 else 32, anytime)

    def bound_at(gamma: Array) -> Array:
        risks, tangents = _tangents(ball, past.centre, gamma)
        return _bound(rows, units, past, risks, tangents, log_inv_delta, anytime)

    return bound_at


def _require_few(size: int) -> None:
    require_within(size, _MOST_ROWS, "rows to bet on", "certify a random subset of the units")


@functools.lru_cache(4)
def _lottery(size: int) -> np.ndarray:
    """Numbers whose order shuffles the units. A longer list starts with a shorter one."""
    return np.random.default_rng(0).integers(MAX_INDEX, size=size, dtype=np.int32)


@jax.jit
def _in_betting_order(rows: WeightedRows, lottery: Array | None) -> _Units:
    """Orders the units by their first rows, and then shuffles them if there is a `lottery`."""
    size, live = len(rows.losses), rows.weights > 0
    first = index = jnp.arange(size, dtype=jnp.int32)
    if rows.clusters is not None:
        first_of_cluster = jax.ops.segment_min(jnp.where(live, index, size), rows.clusters, size)
        first = first_of_cluster[rows.clusters]
    opens = live & (first == index)
    of_row = (jnp.cumsum(opens, dtype=jnp.int32) - 1)[jnp.where(live, first, 0)]
    if lottery is not None:
        order = jnp.argsort(jnp.where(index < opens.sum(), lottery, MAX_INDEX))
        of_row = index.at[order].set(index)[of_row]
    of_row = jnp.where(live, of_row, 0)
    return _Units(of_row, _by_unit(rows.weights, rows, of_row), 32 - lax.clz(index))


def _by_unit(values: Array, rows: WeightedRows, of_row: Array) -> Array:
    """Sums values that are 0 where the weight is. Only a cluster's sum has rounding to avoid."""
    add = jax.ops.segment_sum if rows.clusters is None else segment_sum
    return add(values, of_row, len(values))


def _split(losses: Array) -> tuple[Array, Array]:
    """The grid point below each loss, and the share that the next one gets to keep the mean."""
    grid = jnp.asarray(_GRID, losses.dtype)
    cells = jnp.clip((jnp.sqrt(losses) * _CELLS).astype(jnp.int32), 0, _CELLS - 1)
    return cells, (losses - grid[cells]) / jnp.diff(grid)[cells]


def _before(totals: Array) -> Array:
    """For each round, the sum over the earlier rounds."""
    return jnp.cumsum(jnp.concatenate([jnp.zeros_like(totals[:1]), totals[:-1]]), 0)


@jax.jit(static_argnums=(3, 4))
def _past(
    rows: WeightedRows, units: _Units, log_inv_delta: Array, num_rounds: int, anytime: bool
) -> _Past:
    (cells, upper), rounds = _split(rows.losses), units.rounds[units.of_row]
    table = jnp.zeros((num_rounds, len(_GRID)), rows.losses.dtype)
    table = table.at[rounds, cells].add(rows.weights * (1 - upper))
    table = _before(table.at[rounds, cells + 1].add(rows.weights * upper))
    live = (units.weights > 0).astype(table.dtype)
    counts = _before(jax.ops.segment_sum(live, units.rounds, num_rounds))
    unit_weight = (table.sum(1) + (counts == 0)) / jnp.maximum(counts, 1)
    # One imagined unit, spread over the grid, gives every point some mass.
    seen = table / unit_weight[:, None] + 1 / len(_GRID)
    seen /= seen.sum(1, keepdims=True)
    top = (jnp.arange(len(_GRID)) == _CELLS)[None].astype(table.dtype)
    # The centre has as much mass at the top as the whole sample could miss. Without that, the
    # tangent could be so steep there that no bet on it would pay.
    expected_weight = (4 * counts + 1 if anytime else live.sum()) * unit_weight
    missed = (log_inv_delta / (expected_weight + log_inv_delta))[:, None]
    missed = jnp.clip(missed, jnp.finfo(table.dtype).eps, 0.9)
    # The first stakes are kept low, as if a loss at the top were likely.
    cautious = seen + top / (counts[:, None] + 1) ** 2
    return _Past(cautious, (1 - missed) * seen + missed * top, unit_weight)


@jax.jit
def _tangents(ball: Ball, centres: Array, gamma: Array) -> tuple[Array, Array]:
    """Each centre's worst case, and the tangent there of the worst case as a function of the law.

    A tangent's mean under any law on the grid is at least that law's worst case.
    """
    grid, eps = jnp.asarray(_GRID, centres.dtype), jnp.finfo(centres.dtype).eps

    def tangent(masses: Array) -> tuple[Array, Array]:
        solve = jax.value_and_grad(lambda logs: risk_of(Atoms(grid, logs), gamma, ball))
        risk, slopes = solve(jnp.log(masses))
        influence = slopes / masses
        # The solver's error is far below this margin.
        return risk, risk + influence + eps**0.5 * (abs(influence) + risk) + 64 * eps

    return lax.map(tangent, centres)


@jax.jit(static_argnums=6)
def _bound(
    rows: WeightedRows,
    units: _Units,
    past: _Past,
    risks: Array,
    tangents: Array,
    log_inv_delta: Array,
    anytime: bool,
) -> Array:
    (cells, upper), rounds = _split(rows.losses), units.rounds[units.of_row]
    eps, tops = jnp.finfo(risks.dtype).eps, tangents.max(1)

    def tangent_at_rows(rounds: Array | int) -> Array:
        return (1 - upper) * tangents[rounds, cells] + upper * tangents[rounds, cells + 1]

    def before(terms: Array, rounds: Array) -> Array:
        return _before(jax.ops.segment_sum(terms, rounds, len(risks))) + eps**2

    values = tangent_at_rows(rounds)
    totals = _by_unit(rows.weights * values, rows, units.of_row)
    # The stakes treat the sample as independent rows of this weight, which would vary as much.
    row_weight = before((totals - units.weights * risks[units.rounds]) ** 2, units.rounds)
    row_weight /= before(rows.weights * (values - risks[rounds]) ** 2, rounds)
    row_weight = jnp.clip(row_weight, eps, 1)[:, None]
    gains = row_weight * (risks[:, None] - tangents) / (tops - risks)[:, None]
    horizons = _HORIZONS.astype(risks.dtype) if anytime else (units.weights > 0).sum()[None]
    goals = (log_inv_delta + math.log(len(horizons)) / 2) / horizons  # A mixture must earn more.
    masses = past.law * past.unit_weight[:, None] / row_weight
    stakes = jax.vmap(_stakes, (0, 0, None), 1)(masses, gains, goals)

    bets = _Bets(units.weights, totals, tops[units.rounds], stakes[:, units.rounds])
    last_totals = _by_unit(rows.weights * tangent_at_rows(-1), rows, units.of_row)
    bound = jnp.maximum(
        _least_rejected(bets, log_inv_delta * (1 + eps**0.5), anytime),
        _normal_bound(units.weights, last_totals, log_inv_delta),
    )
    valid = (units.weights.max() <= 1 + _CAP_ROUNDING) & ~jnp.isnan(tangents).any()
    return nan_unless(valid, jnp.minimum(bound * (1 + 64 * eps), 1))


def _stakes(masses: Array, gains: Array, goals: Array) -> Array:
    """For each goal of log-wealth from one unit, the stake that reaches it at the least value.

    Such a stake makes the mean of `log(1 + y) - y / (1 + y)` equal the goal, where y is the stake
    times a gain. For small stakes that is the familiar `sqrt(2 * goal / variance)`.
    """
    candidates = jnp.asarray(_STAKES, gains.dtype)
    y = candidates[:, None] * gains[None]
    terms = jnp.where(abs(y) < 0.01, y * y / 2, jnp.log1p(y) - y / (1 + y))
    earned = (terms * masses[None]).sum(1) + jnp.finfo(y.dtype).eps ** 2
    stakes = jnp.exp(jnp.interp(jnp.log(goals), jnp.log(earned), jnp.log(candidates)))
    return jnp.clip(stakes, 0, _STAKES[-1].item())


def _log_wealth(bets: _Bets, value: Array, anytime: bool) -> Array:
    """What betting against a risk of `value` or more has earned. It rises with `value`."""
    gains = (value * bets.weights - bets.totals) / (bets.tops - value)
    logs = jnp.log1p(bets.stakes * gains[None])
    if anytime:
        return logsumexp(logs.sum(1)) - math.log(len(logs))
    path = jnp.cumsum(logs[0])
    return path[path.argmax()]


def _least_rejected(bets: _Bets, log_inv_delta: Array, anytime: bool) -> Array:
    """The least value whose log-wealth reaches `log_inv_delta`, or 1 if none does."""

    def surplus(value: Array, inputs: tuple[_Bets, Array]) -> Array:
        return _log_wealth(inputs[0], value, anytime) - inputs[1]

    def rule(root: Array, inputs: tuple[_Bets, Array], tangents: tuple[_Bets, Array]) -> Array:
        value = jnp.where(root < 1, root, 0.5)  # A root of 1 stays there.
        slope = jnp.where(root < 1, jax.grad(surplus)(value, inputs), 1)
        change = push_forward(surplus, (value, inputs), (None, tangents))
        return jnp.where(root < 1, -change / slope, 0)

    inputs = bets, log_inv_delta
    fixed = lax.stop_gradient(inputs)

    def halve(step: Array, root: Array) -> Array:
        lower = root - jnp.ldexp(jnp.ones_like(root), -1 - step)
        return jnp.where(surplus(lower, fixed) >= 0, lower, root)

    one = jnp.ones_like(bets.totals[0])
    return with_derivative(rule, lax.fori_loop(0, _BISECTIONS[one.dtype.name], halve, one), inputs)


def _normal_bound(weights: Array, totals: Array, log_inv_delta: Array) -> Array:
    """The bound that the normal approximation gives, which does not depend on the units' order.

    The bets' bound is raised to it, so that a lucky or a sorted order cannot make that too low.
    """
    shares, totals = weights / weights.sum(), totals / weights.sum()
    mean = totals.sum()
    variance = ((totals - mean * shares) ** 2).sum() + jnp.finfo(mean.dtype).eps ** 2
    tail = jnp.clip(jnp.exp(-log_inv_delta), jnp.finfo(mean.dtype).tiny, 0.5)
    return mean - ndtri(tail) * jnp.sqrt(variance)
