"""Converts a report's values to strict JSON, which has no NaN and no infinity."""

import json
import math
from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 1


def fields(record: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """Picks fields by name, so that a field added to a result is not stored by accident."""
    return {name: strict(record[name]) for name in names}


def strict(value: Any) -> Any:
    """Replaces NaN and infinities by "NaN", "Infinity" and "-Infinity", which `float` reads."""
    if isinstance(value, list):
        return [strict(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def strict_label(label: Any) -> Any:
    if isinstance(label, tuple):
        return [strict_label(part) for part in label]
    # The text "Infinity" could itself be a label, so an infinite number is wrapped in an object.
    return {"number": strict(label)} if isinstance(label, float) and math.isinf(label) else label
