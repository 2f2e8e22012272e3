"""The sampling units of an audit: its rows, or its clusters if the rows come in clusters.

Units are independent of each other, so they are what the bootstrap redraws and what folds keep
whole. They are dealt at random into at most 2,048 *bundles*, which are then independent too.
Working with bundles makes the cost of resampling the same for any number of rows.
"""

from typing import NamedTuple

import numpy as np

FEW_UNITS = 30  # With fewer, benchmarks/coverage.py finds intervals that cover under 90%.
_MOST_BUNDLES = 2048


class Units(NamedTuple):
    """How the rows fall into units and bundles."""

    bundle_of: np.ndarray  # Each row's bundle.
    bundles: int
    effective: float  # Kish's effective sample size of the units.
    clusters: np.ndarray | None  # Each row's cluster, if there are any.

    @property
    def name(self) -> str:
        return "rows" if self.clusters is None else "clusters"

    @property
    def num_clusters(self) -> int | None:
        return None if self.clusters is None else int(self.clusters.max()) + 1

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Sums one value for each row within each bundle."""
        return np.bincount(self.bundle_of, values, self.bundles)

    def count(self, flags: np.ndarray) -> int:
        """The number of bundles that hold a flagged row."""
        return int(np.count_nonzero(self.totals(flags)))

    def subset(self, rows: np.ndarray | slice, weights: np.ndarray) -> "Units":
        """The units of some of the rows, with new weights for those rows."""
        clusters = None if self.clusters is None else self.clusters[rows]
        return Units(self.bundle_of[rows], self.bundles, _effective(weights, clusters), clusters)

    def folds(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Each row's fold, in a random split into `count` folds."""
        return (generator.permutation(self.bundles) % count).astype(np.int8)[self.bundle_of]


def units_of(
    losses: np.ndarray,
    weights: np.ndarray,
    clusters: np.ndarray | None,
    generator: np.random.Generator,
) -> Units:
    count = len(losses) if clusters is None else int(clusters.max()) + 1
    bundles = min(count, _MOST_BUNDLES)
    dealt = (generator.permutation(count) % bundles).astype(np.int16)
    if clusters is not None:
        return Units(dealt[clusters], bundles, _effective(weights, clusters), clusters)
    # Rows are dealt in order of loss, so that their order in the input changes no random draw.
    bundle_of = np.empty_like(dealt)
    bundle_of[np.lexsort((weights, losses)) if np.ptp(weights) else np.argsort(losses)] = dealt
    return Units(bundle_of, bundles, _effective(weights, None), None)


def _effective(weights: np.ndarray, clusters: np.ndarray | None) -> float:
    shares = (weights if clusters is None else np.bincount(clusters, weights)) / weights.sum()
    return float(1 / (shares @ shares))
