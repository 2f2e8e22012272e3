"""Writes the command's notes and errors, and quotes the user's text safely in them."""

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from typing import SupportsInt, TextIO

MOST_EXAMPLES = 5
_LONGEST_QUOTE = 60


def write_line(stream: TextIO | None, text: str) -> None:
    if stream is None:  # The process was started with this stream closed.
        return
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # Python flushes the stream again on exit, and a second failure would replace our status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def say(message: str) -> None:
    """Writes one line to standard error, with any control characters escaped."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
    with contextlib.suppress(OSError):
        write_line(sys.stderr, f"wcgibbs: {text}")


def quote(value: object) -> str:
    """Quotes a cell or a name, and shortens it if it is long."""
    text = "" if value is None else str(value).strip()
    shortened = text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."
    return repr(shortened) if text else "blank"


def some(items: Iterable[str], total: int) -> str:
    """Lists `items`, which are the first few of `total`, and counts the rest."""
    first = list(items)
    return ", ".join(first) + (f" and {total - len(first):,} more" if total > len(first) else "")


def quote_some(values: Sequence[object], shown: int = MOST_EXAMPLES) -> str:
    return some(map(quote, values[:shown]), len(values))


def count(number: SupportsInt, thing: str) -> str:
    return f"{int(number):,} {thing}{'' if number == 1 else 's'}"
