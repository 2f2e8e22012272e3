"""Average-joint bounds from the losses of an algorithm that was rerun. They run on the host."""

from __future__ import annotations

import itertools
from typing import Annotated

import jax
import numpy as np
import scipy  # SciPy loads `special` on first use.

from wcgibbs._backend.placement import on_cpu_in_float64
from wcgibbs._generalization.band import require_in_range
from wcgibbs._inputs.arrays import ArrayLike, as_array, is_concrete, require_shape
from wcgibbs.bounds._comparison import Comparison
from wcgibbs.bounds._inverse_kl import inverse_kl

_GRID_SIZE = 11
_MOST_BLOCKS = 256  # The jackknife leaves out one block of trials at a time.
_NAMES = "loss difference", "binary KL"

_inverse_kl = jax.jit(inverse_kl)


def supersample(
    train_losses: Annotated[ArrayLike, "trials n"], test_losses: Annotated[ArrayLike, "trials n"]
) -> Comparison:
    r"""Estimates bounds on the expected gap of any algorithm that can be rerun, such as SGD.

    In each trial, draw $n$ pairs of rows and train on one row of each pair. Let $(A, B)$ be the
    losses on a training row and on its partner, pooled over rows and trials, and let $I(X)$ be the
    KL of the law of $X$ from its even mixture with the law that swapping $A$ and $B$ gives.

    | Name | Bound |
    |---|---|
    | `"loss difference"` | $\lvert \mathbb{E}[B - A] \rvert \le \sqrt{2 I(B - A)}$ |
    | `"binary KL"` | $\mathrm{kl}(\mathbb{E} A, \mathbb{E}[A + B] / 2) \le I(A, B)$ |

    Both are estimates, not certificates, and tend to be too high with few pairs. A loss with more
    than 11 values is split between the two nearest of 11 evenly spaced values. The split keeps
    its mean, and so keeps the bounds valid. It runs on the host.

    Args:
        train_losses: The loss, from 0 to 1, of each trial's model on each of its training rows.
        test_losses: Its loss on each row's partner, which it did not see.

    Returns:
        The mean gap and the two bounds, with jackknife standard errors over the trials. Those are
        NaN for a single trial.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> train, test = np.zeros((2, 4)), [[0, 0, 0, 1], [0, 1, 1, 0]]
        >>> found = wg.bounds.supersample(train, test)
        >>> print(f"{found.gap:.3f} {found.gap_stderr:.3f} {found.bounds['binary KL']:.3f}")
        0.375 0.125 0.458
        >>> found.estimated, min(found.bounds, key=found.bounds.get)
        (True, 'binary KL')
    """
    train, test = _as_losses(train_losses, "train_losses"), _as_losses(test_losses, "test_losses")
    require_shape(test, train.shape, "test_losses", "one partner for each training row")
    grid = np.union1d(train, test)
    if len(grid) > _GRID_SIZE:
        grid = np.linspace(grid[0], grid[-1], _GRID_SIZE)
    counts = _count_pairs(train, test, grid)
    blocks, total = len(counts), counts.sum(0, keepdims=True)
    estimates = _gap_and_bounds(
        np.concatenate([total, total - counts]) if blocks > 1 else total, grid
    )
    stderrs = estimates[:, 1:].std(1) * np.sqrt(blocks - 1) if blocks > 1 else np.full(3, np.nan)
    gap, *bounds = estimates[:, 0].tolist()
    return Comparison(
        gap=gap,
        bounds=dict(zip(_NAMES, bounds, strict=True)),
        assumptions=dict.fromkeys(_NAMES, "losses in [0, 1]; partners drawn like the rows"),
        notes=[
            f"Every figure is estimated from {len(train):,} trial{'s' * (blocks > 1)} of "
            f"{train.shape[1]:,} pairs. The mean loss is {train.mean():.4g} on the training rows "
            f"and {test.mean():.4g} on their partners."
        ],
        estimated=True,
        gap_stderr=float(stderrs[0]),
        stderrs=dict(zip(_NAMES, stderrs[1:].tolist(), strict=True)),
    )


def _as_losses(losses: ArrayLike, name: str) -> np.ndarray:
    array = as_array(losses, name)
    if not is_concrete(array):
        raise ValueError("supersample runs on the host: call it outside jit, vmap and grad")
    if array.ndim != 2 or not array.size:
        raise ValueError(f"{name} must have shape (trials, n); got shape {array.shape}")
    array = np.asarray(jax.device_get(array), float)
    require_in_range(array, 0, 1, name)
    return array


def _count_pairs(train: np.ndarray, test: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """For each block of trials, a table of counts by training loss and partner's loss."""
    size, blocks = len(grid), min(len(train), _MOST_BLOCKS)

    def neighbours(losses: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        share, below = np.modf(np.interp(losses, grid, np.arange(size)))
        below = below.astype(int)
        return [(below, 1 - share), (np.minimum(below + 1, size - 1), share)]

    block = np.arange(len(train))[:, None] % blocks
    counts = np.zeros(blocks * size * size)
    for (row, a), (column, b) in itertools.product(neighbours(train), neighbours(test)):
        cells = (block * size + row) * size + column
        counts += np.bincount(cells.ravel(), (a * b).ravel(), len(counts))
    return counts.reshape(blocks, size, size)


def _gap_and_bounds(counts: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """For a stack of tables of counts, one row of gaps and one row for each of the two bounds."""
    laws = counts / counts.sum((1, 2), keepdims=True)
    differences = grid[None, :] - grid[:, None]
    # Differences such as 0.3 - 0.2 and 0.2 - 0.1 count as one value, which tightens the bound. They
    # are rounded to five significant digits, and the part of the gap that this hides is added back.
    mantissas, exponents = np.frexp(differences)
    values = np.ldexp(np.round(mantissas, 5), exponents)
    by_difference = np.einsum("tab,abv->tv", laws, values[:, :, None] == np.unique(values))
    root = np.sqrt(2 * _asymmetry(by_difference, by_difference[:, ::-1]))
    root += abs((laws * (differences - values)).sum((1, 2)))

    train, information = laws.sum(2) @ grid, _asymmetry(laws, laws.swapaxes(1, 2))
    # The pair's mean may be above or below the training loss. The second case uses `1 - loss`.
    rates = np.clip([train, 1 - train], 0, 1)
    with on_cpu_in_float64():
        reach = np.asarray(_inverse_kl(rates, np.stack([information] * 2))) - rates
    binary = np.minimum(2 * reach, 1 - rates).max(0)
    return np.stack([(laws * differences).sum((1, 2)), root, binary])


def _asymmetry(laws: np.ndarray, swapped: np.ndarray) -> np.ndarray:
    """Each law's KL from its even mixture with the swapped one."""
    # With log1p, since the log of a ratio near 1 would round a tiny asymmetry to 0.
    totals = laws + swapped
    terms = scipy.special.xlog1py(laws, (laws - swapped) / np.where(totals > 0, totals, 1))
    return np.maximum(terms.reshape(len(laws), -1).sum(1), 0)
