"""Figures of results, in matplotlib (the `plot` extra).

Each function takes a result and an optional `ax`, and returns the axes. Where several results make
sense, a mapping from names to results draws them together. A result whose status is a failure is
left out, and a note above the axes says so.
"""

from wcgibbs.plot import _pages  # noqa: F401  (Registers each report's figures.)
from wcgibbs.plot._curves import differences, history, risk_curves
from wcgibbs.plot._gaps import bounds, gap, information
from wcgibbs.plot._rows import concentration, group_lifts, slices

__all__ = [
    "bounds",
    "concentration",
    "differences",
    "gap",
    "group_lifts",
    "history",
    "information",
    "risk_curves",
    "slices",
]
