"""The opening of an audit's report: its verdict, its weak spots, and what to do next."""

import math
from typing import Any, Literal

import numpy as np

from wcgibbs._audit import formats, yardstick
from wcgibbs._audit.findings import BROAD_SHARE, Group, Slice
from wcgibbs._audit.record import AuditRecord
from wcgibbs._inputs.labels import show
from wcgibbs._report.blocks import Heading, Item, Table, Verdict, digits_for

_GROUPS_SHOWN = 5
_ROUNDING = 1e-13  # Figures that differ by less than this share are equal but for rounding.
_DOUBTS = {
    "too close to call": "by less than its sampling noise",
    "too few rows": "there is too little data to trust that",
    "fragile": "a small shift in the data could take it past that",
}
Standing = Literal["no limit", "fails", "too close to call", "too few rows", "fragile", "holds"]


def summary_blocks(report: AuditRecord) -> list[str | Table]:
    digits, standing = digits_of(report), _standing(report)
    return [
        _verdict(report, standing, digits),
        " ".join(_evidence(report, standing, digits)),
        *_weak_spots(report, digits),
        Heading("What to do next"),
        *map(Item, _next_steps(report, standing)),
    ]


def digits_of(report: AuditRecord) -> int:
    """Enough digits to show how the figures differ, however large their offset."""
    figures = np.array([*report.curve.risk, *report._interval])
    spread = abs(figures[np.isfinite(figures)] - report.mean).max(initial=0)
    return digits_for(report.mean, spread if spread > _ROUNDING * abs(report.mean) else 0)


def _reaches(report: AuditRecord, values: Any) -> Any:
    """Whether these values are at the limit or on its wrong side."""
    return values <= report.limit if report.higher_is_better else values >= report.limit


def _worse_end(report: AuditRecord, low: Any, high: Any) -> Any:
    return low if report.higher_is_better else high


def _is_small(report: AuditRecord, gamma: float) -> bool:
    return report._yardsticks.get(float(gamma), 1) <= yardstick.SMALL_SHIFT


def _standing(report: AuditRecord) -> Standing:
    if report.breaking_gamma is None:
        return "no limit"
    if report.breaking_gamma == 0 or _reaches(report, report.mean):
        return "fails"
    if _reaches(report, _worse_end(report, *report._interval)):
        return "too close to call"
    if report._too_few:
        return "too few rows"
    fragile = _is_small(report, report.breaking_gamma) or _reaches(
        report, report._after_small_shift
    )
    return "fragile" if fragile else "holds"


def _verdict(report: AuditRecord, standing: Standing, digits: int) -> Verdict:
    value = f"The {show(report.metric)} is {report.mean:.{digits}g}"
    if report.limit is None:
        return Verdict(f"{value}. No limit was set, so there is no verdict.", "plain")
    good, bad = ("above", "below") if report.higher_is_better else ("below", "above")
    limit = f"the limit of {report.limit:.{max(digits, 6)}g}"
    if standing == "fails":
        return Verdict(f"Verdict: fails. {value}, already at or {bad} {limit}.", "bad")
    if standing == "holds":
        rest = "and stays there under any small shift in the mix of these rows"
        return Verdict(f"Verdict: holds. {value}, {good} {limit}, {rest}.", "good")
    return Verdict(
        f"Verdict: {standing}. {value}, {good} {limit}, but {_DOUBTS[standing]}.", "doubtful"
    )


def _evidence(report: AuditRecord, standing: Standing, digits: int) -> list[str]:
    """The sentences behind the verdict. They describe one size of shift, the report's `gamma`."""
    rows, interval = formats.count_text(report.rows, report.clusters), report._interval
    sentences = [f"Its 95% interval, from {rows}, is {formats.interval_text(*interval, digits)}."]
    if standing == "no limit":
        return sentences + _evidence_with_no_limit(report, digits)
    if standing == "fails":
        if not _reaches(report, _worse_end(report, *interval[::-1])):
            sentences.append("That includes the limit, so the failure may be sampling noise.")
        return sentences
    if standing == "too close to call":
        return [*sentences, "That includes the limit.", *_certificate_against_limit(report)]
    if report.breaking_gamma == math.inf:
        sentences.append("No reweighting of these rows takes it to the limit.")
    else:
        shift = yardstick.phrase(report._yardsticks, report.breaking_gamma or 0)
        sentences.append(f"At worst, {shift} takes it to the limit.")
    if standing == "fragile" and not _is_small(report, report.breaking_gamma or 0):
        sentences.append("Allowing for sampling noise, a small shift could be enough.")
    sentences += _named_columns_against_limit(report) + _certificate_against_limit(report)
    if standing == "too few rows" and report.feature_curve is None:
        return sentences
    small = "no larger than if a group grew from a tenth of the rows to a fifth"
    return [*sentences, f'"Small" means {small}.']


def _evidence_with_no_limit(report: AuditRecord, digits: int) -> list[str]:
    if not report.gamma:
        return []
    curve, at = report.curve, np.argmin(abs(np.asarray(report.curve.gamma) - report.gamma))
    sentences = [
        f"At worst, {yardstick.phrase(report._yardsticks, report.gamma)} takes it to "
        f"{curve.risk[at]:.{digits}g}, or to "
        f"{_worse_end(report, curve.low, curve.high)[at]:.{digits}g} allowing for sampling noise."
    ]
    if report.feature_curve is not None:
        sentences.append(
            f"If only {formats.names_text(report.shift_in)} may shift, the worst found at that "
            f"size is {report.feature_curve.risk[at]:.{digits}g}."
        )
    if (certificate := report.certificate) is not None:
        bound = formats.bound_text(certificate.risk[at], digits, lower=report.higher_is_better)
        sentences.append(
            f"With {certificate.level:.0%} confidence, the population's worst case at that size is "
            f"certified to be at {'least' if report.higher_is_better else 'most'} {bound}."
        )
    return sentences


def _named_columns_against_limit(report: AuditRecord) -> list[str]:
    if (curve := report.feature_curve) is None or report.breaking_gamma == math.inf:
        return []
    only = f"If only {formats.names_text(report.shift_in)} may shift"
    if not (reached := _reaches(report, curve.risk)).any():
        return [f"{only}, none of the shifts in the table below was found to reach it."]
    if _is_small(report, curve.gamma[reached].min()):
        return [f"{only}, a small shift still reaches it."]
    return [f"{only}, a larger shift was found to reach it; the table below says which."]


def _certificate_against_limit(report: AuditRecord) -> list[str]:
    if (certificate := report.certificate) is None or (gamma := certificate.breaking_gamma) is None:
        return []
    if gamma == 0:
        return [
            "The sample cannot certify that the population is within the limit, even unshifted."
        ]
    side = "above" if report.higher_is_better else "under"
    reach = f"in any shift smaller than gamma = {formats.bound_text(gamma, 4, lower=True)}"
    return [
        f"With {certificate.level:.0%} confidence, the population is certified to stay {side} the "
        f"limit {'at every gamma' if math.isinf(gamma) else reach}."
    ]


def narrow_slices(report: AuditRecord) -> list[Slice]:
    """The slices that are weak spots, the worst first."""
    narrow = [x for x in report.slices if x.share <= BROAD_SHARE]
    return sorted(narrow, key=lambda x: x.mean, reverse=not report.higher_is_better)


def _worst_groups(report: AuditRecord) -> list[Group]:
    """Each `by` column's worst group, the worst first."""
    groups = [x.worst for x in report.columns if x.worst is not None and x.groups > 1]
    return sorted(groups, key=lambda x: x.mean, reverse=not report.higher_is_better)


def _weak_spots(report: AuditRecord, digits: int) -> list[str | Table]:
    name, narrow = show(report.metric), narrow_slices(report)
    blocks: list[str | Table] = []
    if narrow:
        rows = [
            [
                x.description,
                f"{x.share:.1%}",
                f"{x.mean:.{digits}g}",
                formats.interval_text(x.low, x.high, digits),
            ]
            for x in narrow
        ]
        blocks += [
            "Each of these slices was found on some rows, and measured on others:",
            Table(["slice", "share", name, "95% interval"], rows, "<>>>"),
        ]
    blocks += [
        f"The {name} is {x.mean:.{digits}g} where {x.description}. That is {x.share:.0%} of the "
        "data, so it is a broad pattern and not one weak spot."
        for x in report.slices
        if x not in narrow
    ]
    if report.shift_in and not report.slices:
        columns = formats.names_text(report.shift_in)
        blocks.append(f"No slice of {columns} is clearly worse than the rest on held-out rows.")
    if groups := _worst_groups(report)[:_GROUPS_SHOWN]:
        blocks.append("The worst group of each column that you grouped by:")
        blocks += [
            Item(f"{x.name}: {name} {x.mean:.{digits}g}, on {x.rows:,} rows ({x.share:.1%})")
            for x in groups
        ]
    return [Heading("Where the model is weakest"), *blocks] if blocks else []


def _next_steps(report: AuditRecord, standing: Standing) -> list[str]:
    steps = []
    if standing == "no limit":
        flag = "--at-least" if report.higher_is_better else "--limit"
        steps.append(f"For a verdict, give the worst value that you accept: limit=, or {flag}.")
    elif standing == "fails":
        steps.append("Improve the model before you rely on it: it misses the limit with no shift.")
    elif standing == "too close to call":
        steps.append(_more_rows(report))
    elif standing == "too few rows":
        steps.append("Label more rows: the caveats below say what is too scarce.")
    elif standing == "fragile":
        steps.append(
            "Widen the margin to the limit, or check how far your data really moves: audit_shift, "
            "or the shift command, measures that on new rows and needs no labels."
        )
    else:
        steps.append("The data as a whole needs no action. Audit again when it changes.")
    if worst := _rows_to_look_at(report):
        name = f'slice "{worst.description}"' if isinstance(worst, Slice) else f"group {worst.name}"
        alone = ", which alone misses the limit" * _misses_limit(report, worst)
        what = "Read their errors, add training data like them, and watch whether their share "
        what += f"grows from {worst.share:.1%}."
        if worst.share > BROAD_SHARE:
            what = "The weakness is broad, so look for a feature that tells those rows apart."
        steps.append(f"Look at the rows of the {name}{alone}. {what}")
    if not report.shift_in:
        steps.append(
            "Name the columns that could change, with shift_in= or --shift-in. That finds weak "
            "slices, and gives a milder and more realistic worst case."
        )
    return steps


def _rows_to_look_at(report: AuditRecord) -> Slice | Group | None:
    """The worst weak spot, or else a broad slice or a group that misses the limit."""
    if narrow := narrow_slices(report):
        return narrow[0]
    others: list[Slice | Group] = [*report.slices, *_worst_groups(report)]
    return next((x for x in others if _misses_limit(report, x)), None)


def _misses_limit(report: AuditRecord, rows: Slice | Group) -> bool:
    return report.limit is not None and bool(_reaches(report, rows.mean))


def _more_rows(report: AuditRecord) -> str:
    """An interval narrows as the root of the number of rows."""
    assert report.limit is not None
    noise = _worse_end(report, *report._interval) - report.mean
    factor = min(noise / (report.limit - report.mean), 1e3) ** 2
    times = "over 100" if factor > 100 else f"roughly {math.floor(factor) + 1}"
    return f"Label more rows. If the value stays as it is, {times} times as many would settle it."
