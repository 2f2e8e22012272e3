"""Robust training with optax: a whole run with `fit`, or its parts for a loop of your own."""

from wcgibbs.train._fit import Fit, fit
from wcgibbs.train._resampling import Resampler, resampler
from wcgibbs.train._running import RunningRisk, running_risk

__all__ = ["Fit", "Resampler", "RunningRisk", "fit", "resampler", "running_risk"]
