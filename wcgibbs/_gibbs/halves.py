"""The exact Gibbs gap by matrix products, with no `exp` for each type and model.

Split the source's points into two parts. A type is then a pair of *halves*, the counts of each
part. Its posterior is the normalised product of one factor for each half. So for a square *tile* of
pairs, one matrix product gives all the normalisers, and two more give the sums over the tile.

The informations are computed as differences, and a factor can underflow. So the result says whether
it is accurate. At extreme temperatures it is not, and the caller sums over single types instead.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.reductions import reduce_in_blocks
from wcgibbs._core.divergence import kl_density
from wcgibbs._core.logspace import log_normalize, safe_log
from wcgibbs._generalization.datasets import count_types, log_multinomial
from wcgibbs._generalization.information import Information
from wcgibbs._measures.tables import matmul

_TILE = 64
_LEAST_TERMS = 2**24  # Below this many types times models, compiling costs more than it saves.
_MOST_PADDING = 6  # A pair in a tile costs about a twentieth of a type on its own.
_MOST_COUNTS = 2**22  # All halves are held in memory at once.
_ERROR_ULPS = 2  # The rounding error of the terms whose difference is an information.


def is_faster(num_symbols: int, n: int, num_models: int) -> bool:
    """Whether this beats the plain sum: the tiles must be full enough, and the job large enough."""
    parts, types = _parts(num_symbols), count_types(num_symbols, n)
    if num_symbols < 4 or types * num_models < _LEAST_TERMS:
        return False
    if count_types(parts[1] + 1, n) * parts[1] > _MOST_COUNTS:
        return False
    return len(_tiles(parts, n)) * _TILE**2 <= _MOST_PADDING * types


def _parts(num_symbols: int) -> tuple[int, int]:
    return num_symbols // 2, num_symbols - num_symbols // 2


def _halves(num_symbols: int, n: int) -> np.ndarray:
    """All counts of at most `n` samples, in the order of their totals."""
    counts = np.zeros((1, 0), np.int32)
    for _ in range(num_symbols):
        room = n + 1 - counts.sum(1)
        last = np.arange(room.sum()) - np.repeat(room.cumsum() - room, room)
        counts = np.column_stack([np.repeat(counts, room, 0), last])
    return counts[np.argsort(counts.sum(1), kind="stable")].astype(np.int32)


def _tiles(parts: tuple[int, int], n: int) -> np.ndarray:
    """Shape `(tiles, 2, 2)`: where in each list of halves a tile starts, and must stop."""

    def runs(num_symbols: int, total: int) -> list[tuple[int, int]]:
        stop = count_types(num_symbols + 1, total)
        return [(i, stop) for i in range(stop - count_types(num_symbols, total), stop, _TILE)]

    pairs = [
        (left, right)
        for total in range(n + 1)
        for left in runs(parts[0], total)
        for right in runs(parts[1], n - total)
    ]
    return np.array(pairs, np.int32)


class _Side(NamedTuple):
    """One side of a tile, with a row for each half."""

    shares: Array  # The half's counts divided by n.
    log_weights: Array  # Its terms of the type's log-probability.
    factors: Array  # Each model's factor, divided by the largest in the row.
    log_peaks: Array


def information_by_halves(
    log_limit: Array, log_source: Array, optimism: Array, lam: Array, n: int
) -> tuple[Information, Array]:
    """The gap, I and L, and whether they are accurate.

    The posterior is `exp(log_limit + optimism @ counts / (n * lam))`, normalised.
    """
    info, parts = jnp.finfo(lam.dtype), _parts(len(log_source))
    exponents, floor = optimism.T * (1 / lam), float(info.tiny) ** 0.25
    # Huge exponents would overflow, and put a NaN in the derivative of the fallback sum.
    exponents = jnp.where((abs(exponents) < 1 / info.eps).all(), exponents, 0)
    log_terms, log_constant = log_multinomial(n, lam.dtype)
    own = slice(parts[0]), slice(parts[0], None)
    halves, tiles = [jnp.asarray(_halves(part, n)) for part in parts], _tiles(parts, n)

    def side(which: int, start: Array, stop: Array) -> _Side:
        index = start + jnp.arange(_TILE, dtype=jnp.int32)
        counts = halves[which][jnp.minimum(index, stop - 1)]
        shares = counts.astype(lam.dtype) / n
        logs = log_limit[None, :] / 2 + matmul(shares, exponents[own[which]])
        peaks = lax.stop_gradient(logs).max(1)
        log_weights = jnp.where(index < stop, log_terms(counts, log_source[own[which]]), -jnp.inf)
        return _Side(shares, log_weights, jnp.exp(logs - peaks[:, None]), peaks)

    def tile_sums(tile: Array, counted: Array) -> tuple[Array, ...]:
        left, right = side(0, *tile[0]), side(1, *tile[1])
        log_chances = left.log_weights[:, None] + (right.log_weights[None, :] + log_constant)
        chances = jnp.where(counted, jnp.exp(log_chances), 0)
        masses = matmul(left.factors, right.factors.T)
        lost = jnp.where(masses > floor, 0, chances).sum()
        masses = jnp.where(masses > floor, masses, 1)
        log_masses = jnp.log(masses) + (left.log_peaks[:, None] + right.log_peaks[None, :])
        ratios = chances / masses
        joint = [
            matmul(left.shares.T, left.factors * matmul(ratios, right.factors)),
            matmul(right.shares.T, right.factors * matmul(ratios.T, left.factors)),
        ]
        drawn = [matmul(chances.sum(1), left.shares), matmul(chances.sum(0), right.shares)]
        scalars = [lost, (chances * log_masses).sum(), (chances * abs(log_masses)).sum()]
        return jnp.concatenate(joint), jnp.concatenate(drawn), jnp.stack(scalars)

    def block_sums(positions: Array, counted: Array) -> tuple[Array, ...]:
        sums = jax.vmap(tile_sums)(jnp.asarray(tiles)[positions], counted)
        return jax.tree.map(lambda x: x.sum(0), sums)

    sums = reduce_in_blocks(block_sums, len(tiles), _TILE * (2 * len(log_limit) + _TILE))
    # The joint law of a sample's symbol and the model, and the law of the symbol.
    joint, drawn, (lost, log_mass, log_mass_size) = (x / sums[1].sum() for x in sums)
    log_law = log_normalize(safe_log(joint.sum(0)))
    drift = kl_density(log_law, log_limit).sum()
    # The mean of log(posterior / law), under the joint law and under the product of its marginals.
    together, apart = joint * exponents, drawn[:, None] * jnp.exp(log_law)[None, :] * exponents
    mutual, lautum = together.sum() - log_mass - drift, log_mass + drift - apart.sum()
    means = jnp.stack([lam * together.sum(), mutual, lautum])

    size = 1 + abs(together).sum() + abs(apart).sum() + log_mass_size + drift
    tolerance = 2e-5 if lam.dtype == jnp.float32 else 1e-12
    accurate = _ERROR_ULPS * info.eps * size <= tolerance * jnp.minimum(mutual, lautum)
    found = Information(means, jnp.zeros_like(means), jnp.asarray(False), log_law)
    return found, accurate & (lost * (1 + abs(exponents).max()) <= info.eps)
