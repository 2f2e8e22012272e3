"""Reweights some rows to look like others, by entropy balancing with a ridge penalty.

The weights are the tilt that is nearest in KL to the rows' own, among those that nearly match the
target's means of some functions of the columns. One of the functions is the predicted loss, so the
weighted mean loss is right if either the weights or that prediction are: it is doubly robust.

`project` matches means exactly. That has no answer when a label is new, and on a few hundred rows
it spends most of them on matching noise. The penalty here trades imbalance against variance.
"""

import numpy as np
import scipy

from wcgibbs._audit.features import MISSING
from wcgibbs._audit.new_data.columns import CODES, Column
from wcgibbs._audit.new_data.models import Scores

# How far a unit of each function is expected to move the loss, in its standard deviations.
_OF_COLUMN, _OF_PREDICTED_LOSS, _OF_LOG_RATIO = 0.1, 1.0, 0.03
_FEW_COLUMNS = 20  # More columns than this share the same total effect.
# The penalty stops falling at this many rows. Otherwise, a slight change in how two near-copies of
# a column relate would be matched by a few odd rows.
_MOST_ROWS = 10_000
_LARGEST_LOG_RATIO = 4.0


def balance(
    columns: list[Column],
    scores: Scores,
    rows: np.ndarray,
    weights: np.ndarray,
    target_rows: np.ndarray,
    target_weights: np.ndarray,
    matched: np.ndarray | bool = True,
) -> np.ndarray:
    """New shares for `rows`, which start from `weights`, that make them resemble the target.

    No weights could reproduce the columns of target rows that are not `matched`, so those rows
    count only through their predicted loss.
    """
    bases = [_basis(column) for column in columns]
    sizes = [basis.shape[1] for basis in bases]
    outputs = np.array(
        [scores.loss, scores.log_ratio.clip(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)]
    )

    def read(some: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        return [column.feature.codes[some] for column in columns], outputs[:, some]

    def means(codes: list[np.ndarray], outputs: np.ndarray, shares: np.ndarray) -> np.ndarray:
        pairs = zip(codes, bases, strict=True)
        return np.concatenate(
            [*(np.bincount(x, shares, CODES) @ b for x, b in pairs), outputs @ shares]
        )

    reachable = target_weights * matched
    target = means(*read(target_rows), reachable / reachable.sum())
    target[-2] = np.average(scores.loss[target_rows], weights=target_weights)
    codes, own_outputs = read(rows)
    shares = weights / weights.sum()
    log_shares = np.log(np.maximum(shares, np.finfo(float).tiny))
    of_column = _OF_COLUMN * min(1, np.sqrt(_FEW_COLUMNS / len(columns)))
    effects = np.r_[np.full(sum(sizes), of_column), _OF_PREDICTED_LOSS, _OF_LOG_RATIO]
    ridge = 1 / (effects**2 * min(1 / (shares @ shares), _MOST_ROWS))

    def exponents(multipliers: np.ndarray) -> np.ndarray:
        *of_columns, of_outputs = np.split(multipliers, np.cumsum(sizes))
        total = log_shares + of_outputs @ own_outputs
        for own_codes, basis, own in zip(codes, bases, of_columns, strict=True):
            total += (basis @ own).take(own_codes)
        return total

    def dual(multipliers: np.ndarray) -> tuple[float, np.ndarray]:
        tilted = exponents(multipliers)
        largest = tilted.max()
        mass = np.exp(tilted - largest, out=tilted).sum()
        pull = ridge * multipliers
        value = largest + np.log(mass) + multipliers @ (pull / 2 - target)
        return value, means(codes, own_outputs, tilted / mass) + pull - target

    options = {"ftol": 1e-12, "gtol": 1e-5}
    found = scipy.optimize.minimize(dual, 0 * ridge, jac=True, method="L-BFGS-B", options=options)
    return scipy.special.softmax(exponents(found.x))


def _basis(column: Column) -> np.ndarray:
    """The functions of a column whose means are matched, with one row for each code.

    They are an indicator of each label; or the rank, its square, and whether the value is missing.
    Ranks keep an outlier from deciding a mean.
    """
    codes = np.arange(CODES)
    if not column.feature.ordered:
        return 2.0 * (codes[:, None] == np.flatnonzero(column.masses.sum(0)))
    rank = np.sqrt(12) * (column.ranks - 0.5)
    basis = np.stack([rank, (rank**2 - 1) / 2, codes == MISSING], 1)
    known = column.masses[0, :MISSING]
    basis[MISSING, :2] = known @ basis[:MISSING, :2] / (known.sum() or 1)
    return basis
