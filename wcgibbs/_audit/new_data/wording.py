"""The text of a `ShiftAudit`, for a reader who has never heard of KL."""

import math
from collections.abc import Iterable

from wcgibbs._audit import yardstick
from wcgibbs._audit.new_data.estimates import LEAST_OVERLAP
from wcgibbs._audit.new_data.record import ColumnShift, ShiftRecord
from wcgibbs._audit.units import FEW_UNITS, Units
from wcgibbs._inputs.labels import show
from wcgibbs._report.blocks import FIGURES, Heading, Item, Table, Verdict, digits_for
from wcgibbs.balls import KL

_COLUMNS_SHOWN = 8
_FULL_OVERLAP = 0.99  # Above this, the unmatched rows are not worth a sentence.
_NO_DISTANCE = 0.005


def number(report: ShiftRecord, value: float) -> str:
    """A value of the metric, with enough digits to tell the report's values apart."""
    values = report.low, report.high, report.estimate
    spread = max((abs(x - report.reference) for x in values if math.isfinite(x)), default=0)
    digits = digits_for(report.reference, spread) - 1
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"


def change(value: float, beside: Iterable[float]) -> str:
    """A change in the metric, to as many places as the largest of those beside it needs."""
    largest = max((abs(x) for x in (value, *beside) if math.isfinite(x)), default=0) or 1
    if not 1e-5 < largest < 1e15:
        return f"{value:+.2g}"
    return f"{value:+z,.{max((2 if largest > 1 else 1) - math.floor(math.log10(largest)), 0)}f}"


def blocks(report: ShiftRecord) -> list[str | Table]:
    found: list[str | Table] = [_verdict(report), _explanation(report)]
    found += [Heading("What to do next"), *map(Item, _advice(report)), FIGURES]
    found += [Heading("How the data moved"), _movement(report), *_column_blocks(report)]
    if report.gamma_needed:
        found += [
            Heading("What it would have taken to foresee"),
            _gamma_sentence(report.gamma_needed),
        ]
    if report.warnings:
        found += [Heading("Caveats"), *(f"Warning: {warning}" for warning in report.warnings)]
    return found


def _declined(report: ShiftRecord) -> bool:
    return math.isnan(report.without_labels)


def _labels_moved(report: ShiftRecord) -> bool:
    low, high = report.from_labels_low, report.from_labels_high
    return low is not None and high is not None and (low > 0 or high < 0)


def _is_worse(report: ShiftRecord, difference: float | None) -> bool:
    return (difference or 0) * (-1 if report.higher_is_better else 1) > 0


def _verdict(report: ShiftRecord) -> Verdict:
    name, before = show(report.metric), number(report, report.reference)
    if math.isnan(report.estimate):
        return Verdict(
            f"No estimate: the {report.new_rows:,} new rows are too unlike the reference rows to "
            f"tell their {name} without labels. It was {before} on the reference rows.",
            "doubtful",
        )
    verb = "is" if report.labelled_rows == report.new_rows else "is estimated at"
    value, low, high = (number(report, x) for x in (report.estimate, report.low, report.high))
    text = (
        f"The {name} on the {report.new_rows:,} new rows {verb} {value} (95% interval {low} to "
        f"{high}), against {before} on the reference rows."
    )
    if report.verdict is None:
        return Verdict(text, "plain")
    limit = f"The limit is {report.limit:.10g}."
    if report.verdict == "unclear":
        return Verdict(f"Verdict: cannot tell. {text} {limit}", "doubtful")
    if report.verdict == "beyond":
        fails = "fails" if report.labelled_rows else "likely fails"
        return Verdict(f"Verdict: {fails}. {text} {limit}", "bad")
    if report.labelled_rows == report.new_rows:
        return Verdict(f"Verdict: holds. {text} {limit}", "good")
    if report.labelled_rows:
        return Verdict(f"Verdict: holds, if the labelled rows are typical. {text} {limit}", "plain")
    return Verdict(f"Verdict: holds, as far as rows without labels show. {text} {limit}", "plain")


def _explanation(report: ShiftRecord) -> str:
    """Where the estimate comes from, and what changed the metric."""
    if report.gap is None:
        if _declined(report):
            return f"The largest difference is that {_move(report.columns[0])}."
        text = (
            f"No new row has a label, so the {report.rows:,} reference rows were reweighted to "
            "resemble the new ones. That cannot see whether rows that look alike now have "
            "different labels."
        )
        if report.kl < _NO_DISTANCE:
            return text
        return f"{text} The change that matters most is that {_move(report.columns[0])}."
    which = _about_labelled_rows(report)
    parts = [report.gap, report.from_features, report.from_labels]
    parts += [report.from_labels_low, report.from_labels_high]
    gap, mix, labels, low, high = (change(x or 0, [y or 0 for y in parts]) for x in parts)
    if math.isnan(report.from_labels or 0):
        return (
            f"{which} The change of {gap} cannot be split by cause, because the tables "
            f"are too unlike: {_move(report.columns[0])}."
        )
    rest = "comes from the labels: rows that look alike now have different results"
    if not _labels_moved(report):
        rest = "may be only noise: rows that look alike show no clear change"
    return (
        f"{which} Of the change of {gap}, {mix} comes from a different mix of rows. The "
        f"other {labels} (95% interval {low} to {high}) {rest}."
    )


def _about_labelled_rows(report: ShiftRecord) -> str:
    if (count := report.labelled_rows) == report.new_rows:
        return "Every new row has a label."
    text = f"{count:,} of the new rows {'has' if count == 1 else 'have'} a label."
    alone, expected = (number(report, x or 0) for x in (report.measured, report.without_labels))
    if alone == number(report, report.estimate):
        return text
    return (
        f"{text} Once weighted to resemble all the new rows, they give {alone}, and the reference "
        f"rows give {expected}. The estimate blends the two, since a sample of labels is noisy."
    )


def _move(column: ColumnShift) -> str:
    return (
        f'"{column.description}" holds for {_share(column.new_share)} of the new rows and '
        f"{_share(column.share)} of the reference rows"
    )


def _share(share: float) -> str:
    return f"{abs(share):.1%}" if 0.0005 < min(share, 1 - share) < 0.01 else f"{abs(share):.0%}"


def _advice(report: ShiftRecord) -> list[str]:
    steps, first = [], f'the column "{show(report.columns[0].name)}"'
    if not report.labelled_rows:
        purpose = "measure it directly" if _declined(report) else "check this estimate"
        steps.append(f"Label a random hundred or more of the new rows, to {purpose}.")
    elif report.verdict == "unclear":
        more = "Label" if report.labelled_rows < report.new_rows else "Collect"
        steps.append(f"{more} more new rows. Four times as many labels halve the interval.")
    elif report.labelled_rows < report.new_rows:
        steps.append(
            "Check that the rows to label were picked at random, and not by their results."
        )
    if _declined(report):
        if report.verdict == "beyond":
            steps.append("Retrain the model on labelled rows like the new ones.")
        steps.append(
            f"Check {first} for a change of unit, coding or collection. If it is an id or a date, "
            "or the model does not depend on it, leave it out and run this again."
        )
    elif _labels_moved(report) and _is_worse(report, report.from_labels):
        steps.append(
            "Retrain or recalibrate on new labels, or look for a column that is missing here. "
            "Reweighting the old rows would not mend the part that comes from the labels."
        )
    harmful = next((x for x in report.columns if _is_worse(report, x.effect)), None)
    if harmful and report.verdict != "within" and _mix_hurts(report):
        steps.append(
            "The model is weaker on the rows that became more common. Look at its errors by the "
            f'column "{show(harmful.name)}", and train it on more rows like the new ones.'
        )
    if report.limit is None:
        steps.append(
            f"Set a limit, the worst {show(report.metric)} that you accept, for a verdict."
        )
    return steps or ["Nothing now. Run this again as more rows arrive."]


def _mix_hurts(report: ShiftRecord) -> bool:
    """Whether the columns moved, and that explains a good part of a change for the worse."""
    total = report.estimate - report.reference
    mix = total if report.from_features is None else report.from_features
    matters = report.kl >= _NO_DISTANCE and abs(mix) > abs(total) / 4
    return matters and _is_worse(report, total) and _is_worse(report, mix)


def _movement(report: ShiftRecord) -> str:
    text = "The columns show no clear difference between the two tables."
    if report.kl >= _NO_DISTANCE:
        size = _yardstick(report.kl)
        text = f"The columns made {size} (a KL divergence of about {report.kl:.2g})."
    text += f" Of the new rows, {_share(report.overlap)} resemble some reference rows"
    if report.overlap < LEAST_OVERLAP:
        return f"{text}, and an estimate needs {LEAST_OVERLAP:.0%}."
    return (
        f"{text}. Once reweighted, the {report.rows:,} reference rows count as much as "
        f"{report.effective_rows:,.0f} equal ones{', which is too few' * _declined(report)}."
    )


def _yardstick(kl: float) -> str:
    """Such as "a shift as large as if a group grew from a tenth of the rows to 20%"."""
    return yardstick.phrase(yardstick.at_radii(KL(), [kl]), kl).rpartition(" (")[0]


def _column_blocks(report: ShiftRecord) -> list[str | Table]:
    shown, width = report.columns[:_COLUMNS_SHOWN], 3 if _declined(report) else 4
    effects = [x.effect for x in shown]
    rows = [
        [x.description, _share(x.share), _share(x.new_share), change(x.effect, effects)][:width]
        for x in shown
    ]
    if more := len(report.columns) - len(shown):
        rows.append([f"({more:,} more)", "", "", ""][:width])
    title = "Each line shows where one column's share of the rows changed most."
    if not _declined(report):
        title += (
            f" Its effect is how the {show(report.metric)} would change if only that column had "
            "moved. Related columns repeat each other's effects."
        )
    return [title, Table(["rows", "reference", "new", "effect"][:width], rows, "<>>>"[:width])]


def _gamma_sentence(gamma: float) -> str:
    if math.isinf(gamma):
        return (
            "No reweighting of the reference rows is as bad as the new rows are, so a worst-case "
            "audit of them could not have foreseen this at any gamma."
        )
    return (
        "A worst-case audit tries the most harmful shift of a given size, which is called gamma. "
        f"It would have foreseen this result from the reference rows at gamma = {gamma:.2g}, "
        f"{_yardstick(gamma)}. To be ready for another such change, require at least that gamma "
        "in later audits."
    )


def about_uneven_labels(description: str, labelled: float, everywhere: float) -> str:
    return (
        f'The labelled rows are no random sample: "{description}" holds for {_share(labelled)} of '
        f"them, and for {_share(everywhere)} of all the new rows. They were reweighted, which "
        "mends that only if they were picked by their columns."
    )


def about_untypical_labels(description: str, labelled: float, everywhere: float) -> str:
    return (
        f'The labelled rows cannot stand for all the new rows: "{description}" holds for '
        f"{_share(labelled)} of them even after reweighting, and for {_share(everywhere)} of all. "
        "The estimate may be wrong, so its interval was widened. Label rows at random."
    )


def caveats(report: ShiftRecord, old: Units, new: Units) -> list[str]:
    """Sentences that say where the figures may mislead. `old` has the weights that were found."""
    found = []
    if _declined(report):
        found.append(
            "The audit declined to reweight the reference rows, because the tables overlap too "
            "little: no weights could stand in for new rows of a kind that was never seen."
        )
    elif report.overlap < _FULL_OVERLAP:
        part = "The split describes the others best."
        if not report.labelled_rows:
            part = "The estimate extrapolates to them, and the interval lets them have any result."
        found.append(
            f"{_share(1 - report.overlap)} of the new rows do not overlap the reference. {part}"
        )
    if not report.labelled_rows and not _declined(report):
        found.append(
            "Like the estimate, the interval cannot see a change in the labels' law, "
            "which is how the labels depend on the columns, however large that change is."
        )
    if 0 < report.labelled_rows < report.new_rows:
        found.append(
            "The labelled rows are taken to be typical of new rows that look like them. The "
            "estimate is wrong if they were picked by their results, as complaints are."
        )
    if old.clusters is not None and new.clusters is None:
        found.append(
            "The new rows were taken as independent. If they come in clusters too, name those: "
            "the interval is otherwise too narrow, and the tables seem further apart than they are."
        )
    rests_on = new if report.labelled_rows else old
    if rests_on.effective < FEW_UNITS - 1e-6 and not math.isnan(report.estimate):
        count = round(rests_on.effective)
        found.append(
            f"The estimate rests on only {count} independent "
            f"{rests_on.name.removesuffix('s' * (count == 1))}, so its interval may hold the truth "
            "less often than 95% of the time."
        )
    return found
