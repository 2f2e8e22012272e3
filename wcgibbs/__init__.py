"""Worst-case measures, Gibbs posteriors and generalization bounds, differentiable in JAX."""

from wcgibbs import _cli

# Importing the package loads all of it, since loading a `jax.export` file needs every pytree
# registered. Only the command is spared: it imports what it uses, so `--help` waits for no JAX.
if not _cli.is_starting():
    from wcgibbs import _continuous as _continuous  # Registers methods for continuous laws.
    from wcgibbs import balls, bounds, metrics, plot, train
    from wcgibbs._audit.audit import audit
    from wcgibbs._audit.certificate import CertifiedCurve
    from wcgibbs._audit.comparison import ModelComparison, compare_models
    from wcgibbs._audit.findings import AuditCurve, ColumnSummary, Group, IntervalCurve, Row, Slice
    from wcgibbs._audit.new_data.audit_shift import audit_shift
    from wcgibbs._audit.new_data.record import ColumnShift
    from wcgibbs._audit.new_data.result import ShiftAudit
    from wcgibbs._audit.result import Audit
    from wcgibbs._core.status import Status
    from wcgibbs._generalization.attribution import Cell, GapAttribution, attribute_gap
    from wcgibbs._generalization.decomposition import (
        ExpectedGap,
        GapDecomposition,
        decompose_gap,
        expected_gap,
    )
    from wcgibbs._generalization.joint import Joint
    from wcgibbs._gibbs.gap import GibbsGap, gibbs_gap
    from wcgibbs._gibbs.posterior import gibbs_posterior
    from wcgibbs._gibbs.saddle import SaddlePoint, saddle_point
    from wcgibbs._gibbs.smc import GibbsSample, gibbs_smc
    from wcgibbs._measures.algebra import align, mixture, product, type_of
    from wcgibbs._measures.density import Density
    from wcgibbs._measures.divergences import entropy, jeffreys, jensen_shannon, kl, total_variation
    from wcgibbs._measures.gaussian import Gaussian
    from wcgibbs._measures.measure import Measure
    from wcgibbs._measures.quadratic import Quadratic
    from wcgibbs._measures.resolution import quadrature_error
    from wcgibbs._measures.transport import wasserstein
    from wcgibbs._worst_case.projection import Projection, project
    from wcgibbs._worst_case.radii import gamma_for_confidence, gamma_for_share
    from wcgibbs._worst_case.risks import (
        best_case_risk,
        group_worst_case_risk,
        tilted_risk,
        worst_case_risk,
    )
    from wcgibbs._worst_case.solutions import (
        RiskCurve,
        SampledRiskCurve,
        SampledWorstCase,
        WorstCase,
        breaking_gamma,
        risk_curve,
        worst_case,
    )
    from wcgibbs._worst_case.tilts import log_partition, tilt
    from wcgibbs._worst_case.transport import WorstTransport, transport_risk, worst_transport

__all__ = [
    "Audit",
    "AuditCurve",
    "Cell",
    "CertifiedCurve",
    "ColumnShift",
    "ColumnSummary",
    "Density",
    "ExpectedGap",
    "GapAttribution",
    "GapDecomposition",
    "Gaussian",
    "GibbsGap",
    "GibbsSample",
    "Group",
    "IntervalCurve",
    "Joint",
    "Measure",
    "ModelComparison",
    "Projection",
    "Quadratic",
    "RiskCurve",
    "Row",
    "SaddlePoint",
    "SampledRiskCurve",
    "SampledWorstCase",
    "ShiftAudit",
    "Slice",
    "Status",
    "WorstCase",
    "WorstTransport",
    "align",
    "attribute_gap",
    "audit",
    "audit_shift",
    "balls",
    "best_case_risk",
    "bounds",
    "breaking_gamma",
    "compare_models",
    "decompose_gap",
    "entropy",
    "expected_gap",
    "gamma_for_confidence",
    "gamma_for_share",
    "gibbs_gap",
    "gibbs_posterior",
    "gibbs_smc",
    "group_worst_case_risk",
    "jeffreys",
    "jensen_shannon",
    "kl",
    "log_partition",
    "metrics",
    "mixture",
    "plot",
    "product",
    "project",
    "quadrature_error",
    "risk_curve",
    "saddle_point",
    "tilt",
    "tilted_risk",
    "total_variation",
    "train",
    "transport_risk",
    "type_of",
    "wasserstein",
    "worst_case",
    "worst_case_risk",
    "worst_transport",
]
