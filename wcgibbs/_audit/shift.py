"""The worst case when only some columns shift, and the loss given them stays as it is.

For each fold, the mean loss given the columns is fitted on the other folds. The ball is solved on
the fold's predictions, and its weights are applied to the fold's real losses. So noise in the fit
can only find a poorer shift, and cannot inflate the risk.
"""

from collections.abc import Callable

import numpy as np

from wcgibbs._audit.curves import IntervalCurve
from wcgibbs._audit.features import MISSING, Feature
from wcgibbs._audit.intervals import mean_interval
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.units import Units
from wcgibbs._inputs.extras import import_extra

FOLDS = 5
LEAST_ROWS, LEAST_UNITS = 100, 2 * FOLDS
_FIT_ROWS = 300_000
_CHUNK = 2**16


def feature_curve(
    features: list[Feature],
    sample: Sample,
    gammas: np.ndarray,
    units: Units,
    generator: np.random.Generator,
    tick: Callable[[], object],
) -> tuple[IntervalCurve, np.ndarray]:
    """The curve, and how many effective units carry the mass at each radius."""
    excess, fold_of = sample.excess, units.folds(FOLDS, generator)
    folds = []
    for fold in range(FOLDS):
        held = np.flatnonzero(fold_of == fold)
        others = np.flatnonzero(fold_of != fold)
        others = generator.choice(others, min(len(others), _FIT_ROWS), replace=False)
        predict = _fit(features, others, excess[others], sample.shares[others], generator)
        folds.append((held, Sample(predict(held), sample.shares[held], sample.ball)))
        tick()

    # A mixture of the folds' worst cases lies in the ball too, since the ball is convex.
    found, effective, weights = [], [], np.empty(len(excess))
    for gamma in gammas:
        for held, predicted in folds:
            worst = predicted.by_row(predicted.worst_case(gamma))
            weights[held] = worst * sample.shares[held].sum()
        shifted = units.subset(slice(None), weights)
        found.append(mean_interval(excess, weights, shifted))
        effective.append(shifted.effective)
        tick()
    risk, low, high = sample.as_loss(np.clip(np.array(found).T, excess.min(), excess.max()))
    return IntervalCurve(gammas, risk, low, high), np.array(effective)


def _fit(
    features: list[Feature],
    rows: np.ndarray,
    losses: np.ndarray,
    weights: np.ndarray,
    generator: np.random.Generator,
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from rows to their predicted losses, in a unit of its own."""
    ensemble = import_extra("sklearn.ensemble", "shift")
    features = [own for own in features if np.ptp(own.codes[rows])]
    if not features or not np.ptp(losses):
        return lambda rows: np.zeros(len(rows))
    targets = (losses - losses.mean()) / np.ptp(losses)
    # Small, shrunken trees: a loss is mostly noise, and the ball seeks out any that is fitted.
    model = ensemble.HistGradientBoostingRegressor(
        max_iter=200,
        learning_rate=0.15,
        max_leaf_nodes=6,
        l2_regularization=min(len(rows) / 80, 200),
        min_samples_leaf=int(np.clip(len(rows) // 200, 10, 100)),
        categorical_features=[not own.ordered for own in features],
        early_stopping=True,
        validation_fraction=0.15,
        tol=1e-5,
        random_state=int(generator.integers(2**31)),
    )
    weights = weights / weights.mean() if np.ptp(weights) else None  # type: ignore[assignment]
    model.fit(_table(features, rows), targets / targets.std(), weights)
    # A fit that never beat the mean on rows that it did not see has found no shift.
    if not model.validation_score_.argmax():
        return lambda rows: np.zeros(len(rows))

    def predict(rows: np.ndarray) -> np.ndarray:
        chunks = np.split(rows, range(_CHUNK, len(rows), _CHUNK))
        return np.concatenate([model.predict(_table(features, chunk)) for chunk in chunks])

    return predict


def _table(features: list[Feature], rows: np.ndarray) -> np.ndarray:
    codes = np.stack([own.codes[rows] for own in features], 1)
    return np.where(codes == MISSING, np.nan, codes)
