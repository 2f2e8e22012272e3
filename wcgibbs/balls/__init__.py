"""The sets of shifted measures that a worst case ranges over. Pass one as `ball=`.

Each holds the probability measures $q$ that satisfy its formula, in which $p$ is the reference.
They have no mass where $p$ has none, unless the ball is made with `unseen=True`.
"""

from wcgibbs.balls._ball import Ball
from wcgibbs.balls._distortion import Distortion, Wang
from wcgibbs.balls._f_divergence import FDivergence
from wcgibbs.balls._groups import WithinGroups
from wcgibbs.balls._kl.ball import KL
from wcgibbs.balls._moments import Moments
from wcgibbs.balls._power.family import ChiSquare, CressieRead, Hellinger, ReverseKL
from wcgibbs.balls._quantile.ball import CVaR, TotalVariation

# Private, as it is not in `__all__`: users reach these balls through `transport_risk`.
from wcgibbs.balls._transport import transport_problem as transport_problem

__all__ = [
    "KL",
    "Ball",
    "CVaR",
    "ChiSquare",
    "CressieRead",
    "Distortion",
    "FDivergence",
    "Hellinger",
    "Moments",
    "ReverseKL",
    "TotalVariation",
    "Wang",
    "WithinGroups",
]
