"""Bounds on the expected generalization gap of any learning algorithm (Aminian et al., 2022)."""

from wcgibbs.bounds._bounds import (
    jensen_shannon,
    kl,
    lautum,
    mutual_information,
    risk_difference,
    tilted,
    total_variation,
    wasserstein,
)
from wcgibbs.bounds._comparison import Comparison, compare

__all__ = [
    "Comparison",
    "compare",
    "jensen_shannon",
    "kl",
    "lautum",
    "mutual_information",
    "risk_difference",
    "tilted",
    "total_variation",
    "wasserstein",
]
