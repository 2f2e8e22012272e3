"""Progress bars for long work that runs in Python, outside compiled code."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def is_shown(progress: bool | None) -> bool:
    """Whether to show a bar. By default it is shown only in a terminal or a notebook."""
    if progress is not None:
        return bool(progress)
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def progress_bar(
    progress: bool | None, name: str, steps: int, unit: str = "step", leave: bool = False
) -> "tqdm[Any]":
    """Makes a bar. Unless `progress` is true, it appears only after two seconds."""
    from tqdm import tqdm

    return tqdm(
        total=steps,
        desc=name,
        unit=unit,
        unit_scale=unit == "B",
        leave=leave,
        disable=not is_shown(progress),
        delay=0 if progress else 2,
    )
