"""Decides the exit status of a CI job from a report, and says why."""

import math
from argparse import Namespace

import numpy as np

from wcgibbs._audit.new_data.result import ShiftAudit
from wcgibbs._audit.result import Audit
from wcgibbs._cli.messages import quote, say


def passes_audit_gate(audits: dict[str, Audit], options: Namespace) -> bool:
    """Whether every model is within the limit up to `--require-gamma`. Says so for each one."""
    if options.require_gamma is None:
        return True
    judge = _by_value if options.gate in ("interval", "columns") else _by_radius
    verdicts = []
    for name, report in audits.items():
        passes, reason = judge(f"the {report.metric} of {quote(name)}", report, options)
        say(f"{'ok' if passes else 'failed'}: {reason}")
        verdicts.append(passes)
    return all(verdicts)


def passes_shift_gate(report: ShiftAudit, options: Namespace) -> bool:
    """Whether the figure that `--gate` names is within the limit on the new rows. Says so."""
    if options.gate is None:
        return True
    if math.isnan(report.estimate):
        raise ValueError(
            "the new rows are too unlike the reference rows for an estimate, so the gate cannot "
            "decide. Label some of them."
        )
    value, how = report.estimate, "by the estimate"
    if options.gate == "interval":
        end = "low" if report.higher_is_better else "high"
        value, how = getattr(report, end), f"at the {end} end of its 95% interval"
    passes, reason = _against_limit(f"the {report.metric} on the new rows", value, how, report)
    say(f"{'ok' if passes else 'failed'}: {reason}")
    return passes


def _by_radius(subject: str, report: Audit, options: Namespace) -> tuple[bool, str]:
    """Reads the radius at which the estimate, or the certificate, reaches the limit."""
    required, radius = options.require_gamma, report.breaking_gamma
    if options.gate == "certificate" and report.certificate:
        subject, radius = f"the certified bound on {subject}", report.certificate.breaking_gamma
    if radius is None or math.isnan(radius):
        raise ValueError(f"the radius at which {subject} reaches the limit could not be computed")
    side = _good_side(report)
    if radius > required:
        return True, f"{subject} stays {side} {report.limit:g} up to gamma = {required:g}"
    if radius == 0:
        return False, f"{subject} is not {side} the limit of {report.limit:g}, even with no shift"
    return False, (
        f"{subject} must stay {side} {report.limit:g} up to gamma = {required:g}, but does so only "
        f"up to gamma = {radius:.4g}"
    )


def _by_value(subject: str, report: Audit, options: Namespace) -> tuple[bool, str]:
    """Reads a curve at the required radius, which the command added to the report's radii."""
    required, any_row = options.require_gamma, report.curve
    at = np.argmin(abs(np.asarray(any_row.gamma) - required))
    sign, end = (-1, "low") if report.higher_is_better else (1, "high")
    value, how = getattr(any_row, end)[at], f"at the {end} end of its 95% interval"
    if options.gate == "columns" and (named := report.feature_curve):
        # Where too few rows can measure a shift in the columns, their curve shows a smaller shift,
        # and its interval reaches as far as that of any rows. The latter's estimate is then safe.
        unmeasured = sign * getattr(named, end)[at] >= sign * value
        value, how = named.risk[at], "if only the named columns shift"
        if unmeasured and sign * any_row.risk[at] > sign * value:
            value = any_row.risk[at]
            how = "if any rows shift; the data cannot show that the named columns do less harm"
    return _against_limit(f"at gamma = {required:g}, {subject}", float(value), how, report)


def _against_limit(
    subject: str, value: float, how: str, report: Audit | ShiftAudit
) -> tuple[bool, str]:
    if report.limit is None or math.isnan(value):
        raise ValueError(f"{subject} could not be computed, so the gate cannot decide")
    passes = value > report.limit if report.higher_is_better else value < report.limit
    rule = f"{'That is' if passes else 'It must be'} {_good_side(report)} the limit"
    return passes, f"{subject} is {value:.4g} {how}. {rule} of {report.limit:g}"


def _good_side(report: Audit | ShiftAudit) -> str:
    return "above" if report.higher_is_better else "below"
