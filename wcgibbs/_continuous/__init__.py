"""The methods of the public functions for a `Gaussian` and for a `Density`.

Importing this package registers them with `_measures.dispatch`.
"""

from wcgibbs._continuous import (
    gaussian_gaps,
    gaussian_tilts,
    gaussian_worst_case,
    sampled_gap,
    sampled_worst_case,
)

__all__ = [
    "gaussian_gaps",
    "gaussian_tilts",
    "gaussian_worst_case",
    "sampled_gap",
    "sampled_worst_case",
]
