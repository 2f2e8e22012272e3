"""The forms that an audit and a comparison share: built-in values, JSON, and tables of text."""

import dataclasses
import decimal
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from wcgibbs._audit.findings import AuditCurve, Group, IntervalCurve
from wcgibbs._core.status import Status
from wcgibbs._inputs.labels import plain, show
from wcgibbs._report.blocks import Heading, Table
from wcgibbs._report.strict import FORMAT_VERSION, strict, strict_label

_NOT_STORED = ("weights", "mask")  # These fields have an entry for every row.


def as_built_in(value: Any, for_json: bool = False) -> Any:
    """Converts a report, or a part of one, to dictionaries, lists, text and numbers."""
    if isinstance(value, dict):
        return {str(name): as_built_in(item, for_json) for name, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [as_built_in(item, for_json) for item in value]
    if not dataclasses.is_dataclass(value):
        value = value.item() if isinstance(value, np.generic) else value
        return strict(value) if for_json else value
    stored = {k: x for k, x in vars(value).items() if k not in _NOT_STORED and k[0] != "_"}
    fields = as_built_in(stored, for_json)
    if "status" in fields:
        fields["status"] = [Status(code).name for code in fields["status"]]
    if isinstance(value, Group):
        labels = {name: plain(label) for name, label in value.labels.items()}
        fields["labels"] = {k: strict_label(x) for k, x in labels.items()} if for_json else labels
    return fields


def as_json(report: Any) -> str:
    """Every field of a report, as strict JSON.

    Stored files outlive releases, so a field may be added, but never dropped, renamed or given
    another meaning. A test compares the fields with the manual's list.
    """
    fields = as_built_in(report, for_json=True)
    return json.dumps({"format_version": FORMAT_VERSION, **fields}, allow_nan=False)


def count_text(rows: int, clusters: int | None) -> str:
    grouped = "" if clusters is None else f" in {clusters:,} clusters"
    return f"{rows:,} row{'s' * (rows != 1)}{grouped}"


def number_texts(numbers: Iterable[float], digits: int) -> list[str]:
    return [f"{x:.{digits}g}" for x in numbers]


def interval_text(low: float, high: float, digits: int) -> str:
    return f"{low:.{digits}g} to {high:.{digits}g}"


def bound_text(value: float, digits: int, *, lower: bool) -> str:
    """Rounds a lower bound down, or an upper bound up, so that what is printed is still a bound."""
    context = decimal.Context(digits, decimal.ROUND_FLOOR if lower else decimal.ROUND_CEILING)
    return f"{float(context.create_decimal(repr(float(value)))):.{digits}g}"


def names_text(names: list[str]) -> str:
    shown = [show(name) for name in names]
    if len(shown) > 8:
        return f"the {len(shown)} named columns"
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def caveat_blocks(warnings: list[str]) -> list[str]:
    return [Heading("Caveats"), *(f"Warning: {x}" for x in warnings)] if warnings else []


def curve_columns(
    curve: AuditCurve | IntervalCurve, title: str, digits: int
) -> dict[str, list[str]]:
    """The radii, the risks under the given title, and their intervals."""
    return {
        "gamma": number_texts(curve.gamma, 4),
        title: number_texts(curve.risk, digits),
        "95% interval": [
            interval_text(*x, digits) for x in zip(curve.low, curve.high, strict=True)
        ],
    }


def table_of(columns: dict[str, list[str]]) -> Table:
    return Table(list(columns), list(zip(*columns.values(), strict=True)), ">" * len(columns))
