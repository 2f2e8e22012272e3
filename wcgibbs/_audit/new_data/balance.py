"""Reweights some rows to look like others, by entropy balancing with a ridge penalty.

The weights are the tilt that is nearest in KL to the starting ones, among those that nearly match
the target's means of some functions of the columns. One of the functions is the predicted loss, so
the weighted mean loss is right if either the start or that prediction is: it is doubly robust.

`project` matches means exactly. That has no answer when a label is new, and on a few hundred rows
it spends most of them on matching noise. The penalty here trades imbalance against variance: it
matches each column as closely as its effect on the loss is worth.
"""

import numpy as np
import scipy

from wcgibbs._audit.new_data.additive import basis_of
from wcgibbs._audit.new_data.columns import CODES, Column
from wcgibbs._audit.new_data.models import Scores

# The penalty stops falling at this many rows. Otherwise, a slight change in how two near-copies of
# a column relate would be matched by a few odd rows.
_MOST_ROWS = 10_000


def balance(
    columns: list[Column],
    scores: Scores,
    rows: np.ndarray,
    weights: np.ndarray,
    target_rows: np.ndarray,
    target_weights: np.ndarray,
) -> np.ndarray:
    """New shares for `rows`, which start from `weights`, that make them resemble the target."""
    bases = [basis_of(column) for column in columns]
    sizes = [basis.shape[1] for basis in bases]

    def read(some: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        return [column.feature.codes[some] for column in columns], scores.loss[some]

    def means(codes: list[np.ndarray], losses: np.ndarray, shares: np.ndarray) -> np.ndarray:
        pairs = zip(codes, bases, strict=True)
        return np.hstack([*(np.bincount(x, shares, CODES) @ b for x, b in pairs), losses @ shares])

    target = means(*read(target_rows), target_weights / target_weights.sum())
    codes, losses = read(rows)
    shares = weights / weights.sum()
    log_shares = np.log(np.maximum(shares, np.finfo(float).tiny))
    effects = np.r_[scores.effects.repeat(sizes), 1]  # The loss moves as its prediction does.
    ridge = 1 / (effects**2 * min(1 / (shares @ shares), _MOST_ROWS))

    def exponents(multipliers: np.ndarray) -> np.ndarray:
        *of_columns, of_loss = np.split(multipliers, np.cumsum(sizes))
        total = log_shares + of_loss * losses
        for own_codes, basis, own in zip(codes, bases, of_columns, strict=True):
            total += (basis @ own).take(own_codes)
        return total

    def dual(multipliers: np.ndarray) -> tuple[float, np.ndarray]:
        tilted = exponents(multipliers)
        largest = tilted.max()
        mass = np.exp(tilted - largest, out=tilted).sum()
        pull = ridge * multipliers
        value = largest + np.log(mass) + multipliers @ (pull / 2 - target)
        return value, means(codes, losses, tilted / mass) + pull - target

    options = {"ftol": 1e-12, "gtol": 1e-5}
    found = scipy.optimize.minimize(dual, 0 * ridge, jac=True, method="L-BFGS-B", options=options)
    return scipy.special.softmax(exponents(found.x))
