"""The worst case when only some columns shift, and the loss given those columns stays as it is.

It is estimated by cross-fitting. For each fold, a regression of the loss on the columns is fitted
to the other folds. The worst case of the fold's predictions gives a weight for each of its rows,
and the estimate is the mean of the real losses under those weights. Noise in the regression can
therefore find a poorer shift, but cannot inflate the risk of the shift that it found.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from wcgibbs._audit import caveats
from wcgibbs._audit.features import MISSING, Feature
from wcgibbs._audit.findings import AuditCurve, IntervalCurve
from wcgibbs._audit.result import Audit
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.slices import find_slices
from wcgibbs._audit.units import FEW_UNITS, Units
from wcgibbs._inputs.extras import import_extra

FOLDS = 5
_LEAST_ROWS, _LEAST_UNITS = 100, 2 * FOLDS
_MOST_FITTED_ROWS = 300_000
_VALIDATION_SHARE = 0.15
_PREDICTION_CHUNK = 2**16
# If too few rows carry the shift at some radius, the smaller of these radii are tried in turn.
_FALLBACK_RADII = 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.0


def with_shift_in(
    report: Audit,
    features: list[Feature],
    sample: Sample,
    units: Units,
    live: np.ndarray,
    generator: np.random.Generator,
    tick: Callable[[], object],
) -> Audit:
    """Adds to a report the slices of the `shift_in` columns, and the curve when only they shift."""
    if report.rows < _LEAST_ROWS or units.bundles < _LEAST_UNITS:
        raise ValueError(
            f"shift_in needs at least {_LEAST_ROWS} rows with weight, in {_LEAST_UNITS} clusters "
            "if there are any, to find a shift on some and measure it on others: use by"
        )
    slices = find_slices(features, sample, units, live, generator)
    report = dataclasses.replace(report, shift_in=[x.name for x in features], slices=slices)
    tick()
    if sample.ball._per_row:
        curve, notes = None, [caveats.left_out("the shift_in columns", sample.ball)]
    else:
        curve, notes = _feature_curve(features, sample, report.curve, units, generator, tick)
    return dataclasses.replace(report, feature_curve=curve, warnings=report.warnings + notes)


def _feature_curve(
    features: list[Feature],
    sample: Sample,
    any_row: AuditCurve,
    units: Units,
    generator: np.random.Generator,
    tick: Callable[[], object],
) -> tuple[IntervalCurve, list[str]]:
    """The curve and its warnings. It cannot exceed `any_row`, the curve when any row may shift."""
    gammas, losses = np.asarray(any_row.gamma), sample.row_values
    fold_of, folds = units.folds(FOLDS, generator), []
    for fold in range(FOLDS):
        held_out = np.flatnonzero(fold_of == fold)
        predict = _fit(features, np.flatnonzero(fold_of != fold), sample, units, generator)
        folds.append((held_out, Sample(predict(held_out), sample.shares[held_out], sample.ball)))
        tick()

    def effective(weights: np.ndarray) -> float:
        counted = sample.counted(weights)
        return units.subset(slice(None), counted).effective if counted.any() else 0

    @functools.cache
    def measure(gamma: float) -> list[float] | None:
        """The risk of the shift found at `gamma`, and its interval; None if few rows carry it."""
        # The ball is convex, so it holds this mixture of the folds' worst cases.
        weights = np.empty(len(losses))
        for rows, predicted in folds:
            worst = predicted.row_weights(predicted.worst_case(gamma))
            weights[rows] = worst * sample.shares[rows].sum()
        if effective(weights) < min(FEW_UNITS, effective(sample.shares) / 2):
            return None
        return sample.interval(np.ones(len(weights), bool), weights, units).tolist()

    radii, found = np.union1d(0.0, gammas), []
    for gamma in radii:
        candidates = gamma, *(smaller for smaller in _FALLBACK_RADII if smaller < gamma)
        found.append(next(filter(None, map(measure, candidates))))
        tick()
    # A ball holds every smaller one, so a shift found at one radius counts at all larger radii.
    rising = np.maximum.accumulate(found)[np.searchsorted(radii, gammas)]
    risk, low, high = rising.T
    too_few = np.array([measure(gamma) is None for gamma in gammas])
    high = np.where(too_few, np.maximum(high, any_row.high), high)
    if not np.ptp(losses):  # Errors that were never seen might depend on these very columns.
        low, high = np.asarray(any_row.low), np.asarray(any_row.high)
    curve = IntervalCurve(gammas, np.maximum(risk, sample.mean), low, high)
    return curve, caveats.about_features(gammas[too_few], units)


def _fit(
    features: list[Feature],
    rows: np.ndarray,
    sample: Sample,
    units: Units,
    generator: np.random.Generator,
) -> Callable[[np.ndarray], np.ndarray]:
    """Regresses the loss on the features in `rows`. Returns a function from rows to predictions.

    The predictions are standardised, which does not change their worst case. They are all zero if
    the features show no pattern.
    """
    ensemble = import_extra("sklearn.ensemble", "shift")
    rows = generator.choice(rows, min(len(rows), _MOST_FITTED_ROWS), replace=False)
    # Early stopping is judged on whole clusters. Otherwise it would reward trees that memorise
    # each cluster's own loss, which is of no use for new clusters.
    bundles = generator.permutation(np.unique(units.bundle_of[rows]))
    validates = np.isin(units.bundle_of[rows], bundles[: round(_VALIDATION_SHARE * len(bundles))])
    leaf_rows = int(np.clip(len(rows) // 200, 10, 100))
    features = [x for x in features if _can_split(x.codes[rows[~validates]], leaf_rows)]
    losses, weights = sample.values[sample.atom_of[rows]], sample.shares[rows]
    if not features or not np.ptp(losses):
        return np.zeros_like
    targets = (losses - losses.mean()) / np.ptp(losses)
    targets /= targets.std()

    def part(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        relative = weights[chosen] / weights.mean() if np.ptp(weights) else None
        return _design_matrix(features, rows[chosen]), targets[chosen], relative

    # The trees are small and shrunken, because a loss is mostly noise, and the worst case seeks
    # out any noise that is fitted.
    model = ensemble.HistGradientBoostingRegressor(
        max_iter=200,
        learning_rate=0.15,
        max_leaf_nodes=6,
        l2_regularization=min(len(rows) / 80, 200),
        min_samples_leaf=leaf_rows,
        categorical_features=[not x.ordered for x in features],
        early_stopping=True,
        tol=1e-5,
        random_state=int(generator.integers(2**31)),
    )
    validation = zip(("X_val", "y_val", "sample_weight_val"), part(validates), strict=True)
    model.fit(*part(~validates), **dict(validation))
    if not model.validation_score_.argmax():  # No tree beat the mean on the validation rows.
        return np.zeros_like

    def predict(rows: np.ndarray) -> np.ndarray:
        chunks = np.split(rows, range(_PREDICTION_CHUNK, len(rows), _PREDICTION_CHUNK))
        return np.concatenate([model.predict(_design_matrix(features, x)) for x in chunks])

    return predict


def _can_split(codes: np.ndarray, leaf_rows: int) -> bool:
    """Whether enough rows differ from the commonest value to fill a leaf.

    Other columns are of no use to a tree, and scikit-learn fails on one that is all missing.
    """
    return len(codes) - np.bincount(codes).max() >= leaf_rows


def _design_matrix(features: list[Feature], rows: np.ndarray) -> np.ndarray:
    codes = np.stack([x.codes[rows] for x in features], 1)
    return np.where(codes == MISSING, np.nan, codes)
