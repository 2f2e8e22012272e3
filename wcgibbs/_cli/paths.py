"""The files that the flags name. Only the standard library is used, as in `arguments`."""

import argparse
import os
from pathlib import Path

STANDARD_INPUT = Path("-")  # Compared by identity, since the file ./- has an equal path.
_FILES_OF = {"audit": ["file"], "gap": ["train", "test"], "shift": ["reference", "new"]}


def as_input(name: str) -> Path:
    return STANDARD_INPUT if name == "-" else Path(name)


def input_paths(options: argparse.Namespace) -> list[Path]:
    """The files that the command is about, and then those of `--join`."""
    return [getattr(options, name) for name in _FILES_OF[options.command]] + options.join


def short_name(path: Path) -> str:
    return "standard input" if path is STANDARD_INPUT else path.absolute().name


def parquet_files(folder: Path) -> list[Path]:
    """A folder's Parquet files, but for those that its writer hides behind a dot or underscore."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in (".parquet", ".pq")
        and path.is_file()
        and not any(x[0] in "._" and "=" not in x for x in path.relative_to(folder).parts)
    )


def unwritable(options: argparse.Namespace) -> str | None:
    """Explains why an output file cannot be written. Checking first means that no work is lost."""
    if options.html == "-":
        return "--html takes the name of a file"
    inputs = input_paths(options)
    inputs += [file for path in inputs if path.is_dir() for file in parquet_files(path)]
    taken = set(map(_identity, inputs))
    for flag in ("json", "html"):
        if (name := getattr(options, flag)) in (None, "-"):
            continue
        path = Path(name)
        if (identity := _identity(path)) in taken:
            return f"--{flag} would overwrite {name!r}, which this command also uses"
        if path.is_dir() or not (folder := path.resolve().parent).is_dir():
            return f"--{flag} must name a file in a folder that exists; got {name!r}"
        if not os.access(path if path.exists() else folder, os.W_OK):
            return f"--{flag} has no permission to write {name!r}"
        taken.add(identity)
    return None


def _identity(path: Path) -> object:
    """A value that is equal for any two names of one file, hard links included."""
    try:
        status = os.fstat(0) if path is STANDARD_INPUT else path.stat()
    except FileNotFoundError:
        return path.resolve()
    return status.st_dev, status.st_ino
