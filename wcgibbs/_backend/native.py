"""Finds the native kernel's library, if it was built, and says whether it is in use.

This module does not import JAX, so that `wcgibbs --version` answers at once.
"""

import ctypes
import functools
import os
from pathlib import Path

from wcgibbs import _backend


@functools.cache
def plain_only() -> bool:
    """Reads `WCGIBBS_KERNELS` once, because the programs that `jit` cached would miss a change."""
    choice = os.environ.get("WCGIBBS_KERNELS", "auto")
    if choice not in ("auto", "plain"):
        raise ValueError(f"WCGIBBS_KERNELS must be 'auto' or 'plain'; got {choice!r}")
    return choice == "plain"


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or the reason that there is none."""
    # An editable install keeps the library in a second folder of this package.
    for path in (Path(folder, "libkernel.so") for folder in _backend.__path__):
        if path.exists():
            try:
                return ctypes.CDLL(str(path))
            except OSError as error:
                return f"the native kernel did not load: {error}"
    return "the native kernel was not built"


def library() -> ctypes.CDLL | None:
    """The library, or None if the JAX solver must be used."""
    found = None if plain_only() else _load()
    return found if isinstance(found, ctypes.CDLL) else None


def describe() -> str:
    """Which solver a KL program on one CPU device uses."""
    if (found := library()) is None:
        return f"JAX solver ({'WCGIBBS_KERNELS=plain' if plain_only() else _load()})"
    found.wcgibbs_instructions.restype = ctypes.c_char_p
    return f"native kernel ({found.wcgibbs_instructions().decode()})"
