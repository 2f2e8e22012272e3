"""Two models of the columns: which table a row is from, and what its loss is.

Both use boosted trees; those for the loss fit what the additive model leaves. Each row is scored by
trees that saw neither it nor its cluster, so a pattern that is only noise cannot pass for a shift.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from wcgibbs._audit.features import MISSING
from wcgibbs._audit.new_data.additive import fit_additive
from wcgibbs._audit.new_data.columns import CODES, Column
from wcgibbs._audit.units import Units
from wcgibbs._inputs.extras import import_extra

_MANY_ROWS = 50_000  # With this many in each table, two folds leave enough to learn from.
_MOST_FITTED_ROWS, _MOST_CELLS = 150_000, 10**7
_VALIDATION_SHARE = 0.15
# The classifier sees ordered columns in a few bins. With fine ones it would tell two airports
# apart by the exact lengths of their routes, although their flights are much alike.
_BINS = 8
_UNSEEN = MISSING - 1  # No label has this code.
_RARE = 20  # scikit-learn's trees ignore a label that has under ten of the fitted rows.


class Side(NamedTuple):
    """The rows of one table. `rows` are their places in a column's codes."""

    rows: np.ndarray
    shares: np.ndarray
    units: Units

    def subset(self, chosen: np.ndarray) -> "Side":
        shares = self.shares[chosen] / self.shares[chosen].sum()
        return Side(self.rows[chosen], shares, self.units.subset(chosen, shares))


class Scores(NamedTuple):
    """The models' outputs, for the reference rows and then the new ones.

    Attributes:
        log_ratio: The log of the new table's density over the reference's, at the row's columns.
        loss: The predicted loss, less the mean, in standard deviations of the loss.
        effects: For each column, how much it moves the loss, in the same units.
    """

    log_ratio: np.ndarray
    loss: np.ndarray
    effects: np.ndarray


def fold_count(old: Side, new: Side) -> int:
    return 5 if min(len(old.rows), len(new.rows)) < _MANY_ROWS else 2


def cross_fit(
    columns: list[Column],
    old: Side,
    new: Side,
    losses: np.ndarray,
    generator: np.random.Generator,
    tick: Callable[[], object],
) -> Scores:
    """Fits both models. `losses` are those of the reference rows."""
    ensemble, count = import_extra("sklearn.ensemble", "shift"), fold_count(old, new)
    fold_of = np.concatenate([side.units.folds(count, generator) for side in (old, new)])
    is_new = np.repeat(np.array([0, 1], np.int8), [len(old.rows), len(new.rows)])
    targets = (losses - old.shares @ losses) / (np.ptp(losses) or 1)
    targets /= np.sqrt(old.shares @ targets**2) or 1
    fine = [column.feature.codes for column in columns]
    coarse = [_coarse(column, is_new) for column in columns]
    is_label = np.array([not column.feature.ordered for column in columns])
    most = min(_MOST_FITTED_ROWS, _MOST_CELLS // len(columns))
    smooth, effects = fit_additive(columns, old.rows, old.shares, targets)
    targets -= smooth[old.rows]
    scores = Scores(np.zeros(len(fold_of)), smooth, effects)
    for fold in range(count):
        held_out, seed = np.flatnonzero(fold_of == fold), int(generator.integers(2**31))
        of_old, of_new = (_split(x, fold_of[x.rows] != fold, most, generator) for x in (old, new))
        fewest = min(len(of_old[0][0]), len(of_new[0][0]))
        classifier = ensemble.HistGradientBoostingClassifier(
            learning_rate=0.25,
            max_leaf_nodes=4,
            l2_regularization=1,
            min_samples_leaf=int(np.clip(fewest // 70, 5, 100)),
            n_iter_no_change=5,
            tol=1e-4,
            random_state=seed,
        )
        # The tables weigh the same, so that the classifier's log-odds are the log-ratio.
        parts = [
            (np.r_[a, b], np.r_[u, v] * fewest)
            for (a, u), (b, v) in zip(of_old, of_new, strict=True)
        ]
        scores.log_ratio[held_out] = _predict(classifier, coarse, is_label, is_new, parts, held_out)
        # The trees are small and shrunken, because what is left is mostly noise.
        fitted = len(of_old[0][0])
        regressor = ensemble.HistGradientBoostingRegressor(
            learning_rate=0.15,
            max_iter=200,
            max_leaf_nodes=6,
            l2_regularization=min(fitted / 70, 200),
            min_samples_leaf=int(np.clip(fitted // 170, 10, 100)),
            tol=1e-5,
            random_state=seed,
        )
        parts = [(rows, shares * fitted) for rows, shares in of_old]
        scores.loss[held_out] += _predict(regressor, fine, is_label, targets, parts, held_out)
        tick()
    return scores


def _coarse(column: Column, is_new: np.ndarray) -> np.ndarray:
    """The codes that the classifier sees.

    Labels that no other reference row has share a code, since each may be too rare to learn. The
    other rare labels share a second one, so that the trees can set the two kinds apart.
    """
    codes = column.feature.codes
    if column.feature.ordered:
        return column.bins(_BINS)[codes]
    counts = np.bincount(codes[is_new == 0], minlength=CODES)
    is_rare = np.bincount(codes, minlength=CODES) < _RARE
    pooled = np.where(is_rare, is_rare.argmax(), np.arange(CODES)).astype(np.uint8)
    return np.where(counts[codes] + is_new > 1, pooled[codes], _UNSEEN)


Part = tuple[np.ndarray, np.ndarray]
"""Some rows, and their weights."""


def _split(side: Side, usable: np.ndarray, most: int, generator: np.random.Generator) -> list[Part]:
    """The rows to fit, and those that decide when to stop. No cluster is in both."""
    chosen = generator.choice(np.flatnonzero(usable), min(most, usable.sum()), replace=False)
    bundle_of = side.units.bundle_of[chosen]
    bundles = generator.permutation(np.unique(bundle_of))
    validates = np.isin(bundle_of, bundles[: round(_VALIDATION_SHARE * len(bundles)) or 1])
    parts = chosen[~validates], chosen[validates]
    return [(side.rows[x], side.shares[x] / side.shares[x].sum()) for x in parts]


def _predict(
    model: Any,
    codes: list[np.ndarray],
    is_label: np.ndarray,
    targets: np.ndarray,
    parts: list[Part],
    held_out: np.ndarray,
) -> np.ndarray | float:
    """Fits a model and scores the held-out rows. All score 0 if the columns show no pattern."""
    (rows, weights), (checked, checked_weights) = parts
    # scikit-learn fails on a column that is all missing, and a constant one is of no use.
    varied = np.flatnonzero([np.ptp(column[rows]) for column in codes])
    if not varied.size or not np.ptp(targets[rows]):
        return 0.0

    def matrix(some: np.ndarray) -> np.ndarray:
        stacked = np.stack([codes[j][some] for j in varied], 1)
        return np.where(stacked == MISSING, np.nan, stacked)

    model.set_params(categorical_features=is_label[varied], early_stopping=True)
    model.fit(
        matrix(rows),
        targets[rows],
        weights,
        X_val=matrix(checked),
        y_val=targets[checked],
        sample_weight_val=checked_weights,
    )
    if not model.validation_score_.argmax():
        return 0.0
    score = getattr(model, "decision_function", model.predict)
    chunks = np.array_split(held_out, 1 + 10 * len(held_out) * len(varied) // _MOST_CELLS)
    return np.concatenate([score(matrix(chunk)) for chunk in chunks])
