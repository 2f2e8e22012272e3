"""Runs the command, and turns any failure into a message and an exit status."""

import contextlib
import importlib
import io
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence

from wcgibbs._cli.arguments import parse
from wcgibbs._cli.messages import say, write_line

_LIMIT_REACHED, _FAILED, _INTERRUPTED = 1, 2, 130
_CLI_EXTRA = {"matplotlib", "pyarrow", "python_calamine", "sklearn"}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 1 if a gate finds the limit reached, and 2 on failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may be outside the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(parse(argv))
    except SystemExit:
        raise
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BaseException as error:  # Python would exit with 1, which says that the gate failed.
        say(f"error: {_reason(error)}")
        return _FAILED


def _run(options: Namespace) -> int:
    from wcgibbs._cli.inputs import audit_inputs, gap_inputs, shift_inputs

    if options.html:
        importlib.import_module("matplotlib")  # If it is missing, say so before the work.
    if options.command == "audit":
        inputs = [audit_inputs(options)]
    else:
        inputs = gap_inputs(options) if options.command == "gap" else shift_inputs(options)
    from wcgibbs._cli.commands import run

    output, passes_gate = run(inputs, options)
    try:
        with contextlib.suppress(BrokenPipeError):  # The reader, such as `head`, has seen enough.
            write_line(sys.stdout, output)
    except OSError as error:
        raise OSError(error.errno, error.strerror, "standard output") from None
    return 0 if passes_gate() else _LIMIT_REACHED


def _reason(error: BaseException) -> str:
    module = str(error.name).partition(".")[0] if isinstance(error, ModuleNotFoundError) else None
    if module in _CLI_EXTRA:
        return f"this needs {module}: pip install 'wcgibbs[cli]'"
    if isinstance(error, MemoryError):
        return "there is not enough memory: name fewer columns, or audit a sample"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ImportError | OSError | RuntimeError | ValueError):
        return str(error)
    for line in "".join(traceback.format_exception(error)).splitlines():
        say(line)
    return "the command crashed, as the traceback above shows"
