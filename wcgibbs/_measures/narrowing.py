"""Warns when casting float64 input to float32 loses the differences between its numbers.

In any large sample a few numbers collide in float32 by chance, which is harmless. So the check of
points looks at a subsample of fixed size, in which ordinary data has almost no collisions.
"""

import warnings

import numpy as np

_RUN = 64  # Rows are sampled in runs, since in sorted data it is neighbours that merge.
_MOST_ROWS = 4096
_MOST_ENTRIES = 2**18
_MERGED_SHARE = 0.2
_MOVED_SHARE = 1e-2
_NOISE_BITS = 10  # Numbers that differ only in these last bits of float64 count as equal.
_RELEVANT_NATS = 20  # Log-weights further than this below the largest are not checked.
_WEIGHT_TOLERANCE = 1e-2


def float32_merges_points(given: np.ndarray) -> bool:
    """Whether float32 merges many distinct rows, or moves them by much of their spread."""
    rows = _subsample(given)
    rows = rows[(abs(rows) <= np.finfo(np.float32).max).all(1)]
    narrow = rows.astype(np.float32)
    if (narrow == rows).all():
        return False
    mantissas, exponents = np.frexp(rows)
    unit = 2.0 ** (np.finfo(np.float64).nmant - _NOISE_BITS)
    denoised = np.ldexp(np.round(mantissas * unit) / unit, exponents)
    spread = np.ptp(denoised, axis=0).max()
    if spread == 0:
        return False
    moved = abs(narrow - rows).max() > _MOVED_SHARE * spread
    return moved or _distinct_rows(narrow) <= (1 - _MERGED_SHARE) * _distinct_rows(denoised)


def warn_of_merged_points(name: str) -> None:
    warnings.warn(
        f"float32 cannot hold the differences in {name}, so distinct points merge or move: "
        "subtract a common offset first, pass integers, or enable x64",
        stacklevel=2,
    )


def check_log_weights(given: np.ndarray, name: str) -> None:
    """Warns if the log-weights are so large that float32 distorts the heaviest atoms' ratios."""
    top = given.max(initial=-np.inf)
    if not _WEIGHT_TOLERANCE < abs(top) * float(np.finfo(np.float32).eps) < 1e31:
        return
    heavy = given[given >= top - _RELEVANT_NATS]
    if np.ptp(heavy.astype(np.float32) - heavy) > _WEIGHT_TOLERANCE:
        warnings.warn(
            f"{name} is near {top:.3g}, where float32 loses the proportions of the weights: "
            "subtract a common offset first, or enable x64",
            stacklevel=2,
        )


def _subsample(given: np.ndarray) -> np.ndarray:
    """Evenly spaced runs of consecutive rows, as a matrix."""
    rows = min(_MOST_ROWS, max(2, _MOST_ENTRIES * len(given) // given.size))
    if len(given) > rows:
        run = min(_RUN, rows // 2)
        starts = np.linspace(0, len(given) - run, rows // run).astype(int)
        given = given[(starts[:, None] + np.arange(run)).ravel()]
    return given.reshape(len(given), -1)


def _distinct_rows(rows: np.ndarray) -> int:
    return len(np.unique(as_records(rows)))


def as_records(rows: np.ndarray) -> np.ndarray:
    """Views each row of a matrix as one opaque item, so that `np.unique` compares whole rows."""
    rows = np.ascontiguousarray(rows + rows.dtype.type(0))  # The sum turns -0.0 into 0.0.
    return rows.view(np.dtype((np.void, rows.shape[1] * rows.itemsize))).ravel()
