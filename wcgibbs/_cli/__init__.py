"""The `wcgibbs` command.

`main` takes the flags from `arguments`, has `inputs` turn the files into arrays, and passes those
to `commands`, which calls the library. Only `commands` imports JAX, so `--help` and a refusal of
bad input do not wait for it.
"""

import os
import sys


def is_starting() -> bool:
    """Whether this process was started as `wcgibbs ...` or as `python -m wcgibbs ...`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python has yet to find the module, whose name precedes the arguments.
        return sys.orig_argv[-len(sys.argv) :][:1] in (["wcgibbs"], ["-mwcgibbs"])
    return os.path.basename(program) in ("wcgibbs", "wcgibbs.exe")
