"""Metrics of a model's predictions, with their worst cases in their own units.

Each function returns a `Metric`, which `audit` and `compare_models` take in place of losses. A row
with a missing value makes a metric NaN, unless its weight is 0.
"""

from wcgibbs.metrics._builders import accuracy, auc, f1, precision, ratio, recall, rmse
from wcgibbs.metrics._metric import Metric

__all__ = ["Metric", "accuracy", "auc", "f1", "precision", "ratio", "recall", "rmse"]
