"""A smooth, additive model of the loss, which also learns how much each column matters.

A loss is mostly noise, and on a few hundred rows trees find little of its pattern. Here each column
adds a smooth function with a normal prior. The prior's scale, the column's *effect*, is fitted by
MacKay's evidence updates, so that a column which tells nothing is soon ignored.
"""

from typing import NamedTuple

import numpy as np

from wcgibbs._audit.features import MISSING
from wcgibbs._audit.new_data.columns import CODES, Column

_WAVES, _SWEEPS = 6, 20
# An effect that the rows say little about stays near this, in standard deviations of the loss.
_USUAL_EFFECT, _ITS_WEIGHT = 0.05, 0.5


class Additive(NamedTuple):
    """The predicted loss on the rows of both tables, and each column's effect."""

    loss: np.ndarray
    effects: np.ndarray


def basis_of(column: Column) -> np.ndarray:
    """The functions of a column that the model may use, with one row for each code.

    They are an indicator of each label; or cosines of the rank, the faster ones smaller, and
    whether the value is missing. Ranks keep an outlier from deciding a mean.
    """
    codes = np.arange(CODES)
    if not column.feature.ordered:
        return np.sqrt(2) * (codes[:, None] == np.flatnonzero(column.masses.sum(0)))
    waves, known = np.arange(1, _WAVES + 1), column.masses[0, :MISSING]
    basis = np.sqrt(2) * np.cos(np.pi * column.ranks[:, None] * waves) / waves
    basis[MISSING] = known @ basis[:MISSING] / (known.sum() or 1)
    return np.c_[basis, codes == MISSING]


class _Term:
    """One column's function, in coordinates that are uncorrelated on the reference rows."""

    def __init__(self, column: Column, rows: np.ndarray) -> None:
        basis, masses = basis_of(column), column.masses[0]
        basis -= masses @ basis
        variances, rotation = np.linalg.eigh((basis.T * masses) @ basis)
        self.codes, self.basis = column.feature.codes[rows], basis @ rotation
        self.variances = variances.clip(0)
        self.coefficients, self.prior = np.zeros(len(variances)), 4 * _USUAL_EFFECT**2

    def covariances(self, weighted: np.ndarray) -> np.ndarray:
        return np.bincount(self.codes, weighted, CODES) @ self.basis

    def refit(self, weighted: np.ndarray, noise: float) -> np.ndarray:
        """Fits the weighted residuals with the other terms held, and returns each row's change."""
        before, precisions = self.coefficients, self.variances + noise / self.prior
        self.coefficients = (self.covariances(weighted) + self.variances * before) / precisions
        squares = self.coefficients @ self.coefficients + _ITS_WEIGHT * _USUAL_EFFECT**2
        self.prior = squares / ((self.variances / precisions).sum() + _ITS_WEIGHT)
        return (self.basis @ (self.coefficients - before)).take(self.codes)


def fit_additive(
    columns: list[Column], rows: np.ndarray, shares: np.ndarray, losses: np.ndarray
) -> Additive:
    """Fits standardised `losses` one column at a time, which costs a pass over each per sweep."""
    terms, residuals = [_Term(column, rows) for column in columns], losses.copy()
    # Of two related columns the earlier keeps more, so the one that tells most alone goes first.
    ordered = sorted(terms, key=lambda x: -np.linalg.norm(x.covariances(shares * losses)))
    for _ in range(_SWEEPS):
        noise = max(shares @ residuals**2, 0.01) * (shares @ shares)
        for term in ordered:
            residuals -= term.refit(shares * residuals, noise)
    predicted = np.zeros(len(columns[0].feature.codes))
    for column, term in zip(columns, terms, strict=True):
        predicted += (term.basis @ term.coefficients).take(column.feature.codes)
    return Additive(predicted, np.sqrt([term.prior for term in terms]))
