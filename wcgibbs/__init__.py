"""Worst-case measures, Gibbs posteriors and generalization bounds, differentiable in JAX."""

from wcgibbs._kernels.status import Status
from wcgibbs._measures.algebra import align, mixture, product, type_of
from wcgibbs._measures.divergences import entropy, jeffreys, jensen_shannon, kl, total_variation
from wcgibbs._measures.measure import Measure
from wcgibbs._measures.transport import wasserstein
from wcgibbs._worst_case.ball import RiskCurve, WorstCase, breaking_gamma, risk_curve, worst_case
from wcgibbs._worst_case.radii import gamma_for_confidence, gamma_for_share
from wcgibbs._worst_case.risks import group_worst_case_risk, tilted_risk, worst_case_risk
from wcgibbs._worst_case.tilting import log_partition, tilt
