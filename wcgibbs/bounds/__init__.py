"""Certificates from a finite sample, and bounds on an algorithm's expected generalization gap."""

from wcgibbs.bounds._betting import betting
from wcgibbs.bounds._certificates import pac_bayes, worst_case_risk
from wcgibbs.bounds._comparison import Comparison, compare
from wcgibbs.bounds._conformal import conformal_threshold
from wcgibbs.bounds._gibbs_certificate import GibbsCertificate, gibbs_certificate
from wcgibbs.bounds._joint_bounds import (
    jensen_shannon,
    kl,
    lautum,
    mutual_information,
    risk_difference,
    tilted,
    total_variation,
    wasserstein,
)
from wcgibbs.bounds._supersample import supersample
from wcgibbs.bounds._variational import donsker_varadhan, kantorovich_rubinstein

__all__ = [
    "Comparison",
    "GibbsCertificate",
    "betting",
    "compare",
    "conformal_threshold",
    "donsker_varadhan",
    "gibbs_certificate",
    "jensen_shannon",
    "kantorovich_rubinstein",
    "kl",
    "lautum",
    "mutual_information",
    "pac_bayes",
    "risk_difference",
    "supersample",
    "tilted",
    "total_variation",
    "wasserstein",
    "worst_case_risk",
]
