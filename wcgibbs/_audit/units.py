"""What is drawn independently: rows, or the clusters that they come in."""

from typing import NamedTuple

import numpy as np

FEW_UNITS = 30  # With fewer, benchmarks/coverage.py finds intervals that cover under 90%.
_MOST_BLOCKS = 2048


class Units(NamedTuple):
    """The units, dealt at random into so few blocks that resampling costs the same for any number.

    Blocks are independent because units are, so whatever respects blocks respects clusters.
    """

    block_of: np.ndarray  # One entry a row.
    blocks: int
    effective: float  # As many units of equal weight would tell as much.
    clusters: np.ndarray | None  # Each row's, if they come in clusters.

    def totals(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.block_of, values, self.blocks)

    def subset(self, rows: np.ndarray | slice, weights: np.ndarray) -> "Units":
        """The units of some rows, with new weights for those rows."""
        clusters = None if self.clusters is None else self.clusters[rows]
        return Units(self.block_of[rows], self.blocks, _effective(weights, clusters), clusters)

    def folds(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Each row's fold. A cluster is never split."""
        return (generator.permutation(self.blocks) % count).astype(np.int8)[self.block_of]


def units_of(
    losses: np.ndarray,
    weights: np.ndarray,
    clusters: np.ndarray | None,
    generator: np.random.Generator,
) -> Units:
    count = len(losses) if clusters is None else int(clusters.max()) + 1
    blocks = min(count, _MOST_BLOCKS)
    dealt = (generator.permutation(count) % blocks).astype(np.int16)
    if clusters is not None:
        return Units(dealt[clusters], blocks, _effective(weights, clusters), clusters)
    # Dealt by rank, so that the order of the rows changes no draw.
    even = (weights == weights[0]).all()
    block_of = np.empty_like(dealt)
    block_of[np.argsort(losses) if even else np.lexsort((weights, losses))] = dealt
    return Units(block_of, blocks, _effective(weights, None), None)


def _effective(weights: np.ndarray, clusters: np.ndarray | None) -> float:
    shares = (weights if clusters is None else np.bincount(clusters, weights)) / weights.sum()
    return float(1 / (shares @ shares))
