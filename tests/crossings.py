"""Keeps one setting of a test in the default run, and leaves the others to `.ci/run`."""

import pytest


def crossing(cases, *always):
    """Parameters of which only those in `always` run by default."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[pytest.mark.exhaustive] * (case not in always),
        )
        for case in cases
    ]


float32_by_default = pytest.mark.parametrize(
    "dtype", crossing(["float32", "float64"], "float32"), indirect=True
)
