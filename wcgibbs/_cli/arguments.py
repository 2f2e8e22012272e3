"""Defines and checks the flags, with only the standard library, so that `--help` is instant."""

import argparse
import codecs
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_BALLS = {
    "kl": "KL",
    "chi-square": "ChiSquare",
    "reverse-kl": "ReverseKL",
    "hellinger": "Hellinger",
    "total-variation": "TotalVariation",
    "cvar": "CVaR",
    "wang": "Wang",
}
_BALL_NAMES = ", ".join([*_BALLS, "cressie-read:POWER"])
_COLUMNS: dict[str, Any] = {"action": "extend", "nargs": "+", "default": [], "metavar": "COL"}
_LOSS_USAGE = "(--loss COL ... | --accuracy COL | --label COL --prediction COL ... --metric M)"
_FILES = (
    "CSV, TSV, Parquet, JSON, JSON Lines, xlsx, npz or npy, also as .gz or .zst; a folder of "
    "Parquet files; or - for standard input. a.b names a nested field"
)
_STATUS = "Exit status: 0; 1 if the limit is reached within --require-gamma; 2 on any failure."
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+[eE][+-]?\d+|-\d+\.")
# Each of these was accepted for its flag before a newer flag began with the same letters.
_ABBREVIATIONS = {"--d": "--decimal", "--j": "--json", "--lo": "--loss", "--m": "--metric"}
_GAP_ABBREVIATIONS = {"--cl": "--clip"}

STANDARD_INPUT = Path("-")  # Compared by identity, since the file ./- has an equal path.
DISTANCES = ("squared", "absolute", "rmse")
ONE_CLASS_METRICS = ("precision", "recall", "f1", "auc")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Returns the options, or exits with status 2 if they cannot work."""
    parser = argparse.ArgumentParser(
        prog="wcgibbs",
        description="How bad a model's loss can get when the data shifts, from a file of results.",
        epilog=_STATUS,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.set_defaults(model=None, cluster=None)  # Not every command has these flags.
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    audit = commands.add_parser(
        "audit",
        prog="wcgibbs audit",
        usage=f"%(prog)s FILE {_LOSS_USAGE} [options]",
        help="the worst mean loss under a shift, and who bears it",
        description="The worst mean loss under a shift of radius gamma, and who bears it. "
        "Several losses or predictions are compared as models.",
        epilog=_STATUS,
    )
    audit.add_argument("file", type=_input, metavar="FILE", help=_FILES)
    _add_losses(audit)
    _add_shift(audit)
    gap = commands.add_parser(
        "gap",
        prog="wcgibbs gap",
        usage=f"%(prog)s TRAIN TEST {_LOSS_USAGE} --by COL ... [options]",
        help="how much of a train/test gap is a change in the mix of groups",
        description="Splits the mean test loss minus the mean training loss into a change in the "
        "mix of groups, and the rest.",
    )
    gap.add_argument("train", type=_input, metavar="TRAIN", help=_FILES)
    gap.add_argument("test", type=_input, metavar="TEST", help="the same columns, on the test rows")
    gap.add_argument("--by", **_COLUMNS, required=True, help="the groups; several are crossed")
    _add_losses(gap)
    for command in (audit, gap):
        _add_rows(command, long_format=command is audit)
        _add_output(command)
        _add_reading(command, dates=command is audit)

    options = parser.parse_args(_respelt(sys.argv[1:] if argv is None else argv))
    if options.version:
        from importlib.metadata import version

        print(f"wcgibbs {version('wcgibbs')}")
        parser.exit()
    if options.command is None:
        parser.error("choose a command: audit or gap")
    if problem := _conflict(options) or _unwritable(options):
        commands.choices[options.command].error(problem)
    return options


def input_paths(options: argparse.Namespace) -> list[Path]:
    """The files that the command is about, and then those of `--join`."""
    own = [options.file] if options.command == "audit" else [options.train, options.test]
    return own + options.join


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


def _respelt(words: Sequence[str]) -> list[str]:
    """Rewrites the words that argparse would misread."""
    short = _ABBREVIATIONS | (_GAP_ABBREVIATIONS if list(words[:1]) == ["gap"] else {})
    respelt = []
    for word in words:
        flag, equals, value = word.partition("=")
        # argparse takes -1e-3 for a flag, unless a space comes first. `float` ignores that space.
        space = " " if _NEGATIVE_NUMBER.fullmatch(word) else ""
        respelt.append(space + short.get(flag, flag) + equals + value)
    return respelt


def _input(name: str) -> Path:
    return STANDARD_INPUT if name == "-" else Path(name)


def _add_losses(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the loss of each row")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--loss", **_COLUMNS, help="a column of losses")
    source.add_argument("--accuracy", **_COLUMNS, help="the loss is one minus this column")
    source.add_argument("--label", metavar="COL", help="the true values")
    add = group.add_argument
    add(
        "--prediction",
        **_COLUMNS,
        help="predicted values, the probability of class 1, a list of probabilities, or a column "
        "for each class, listed or as a pattern such as 'p_{class}' (default: '{class}')",
    )
    add(
        "--metric",
        choices=["log-loss", "error", "squared", "absolute", "brier"],
        metavar="M",
        help="%(choices)s",
    )
    add("--logits", action="store_true", help="the predictions are logits, not probabilities")
    add("--classes", **_COLUMNS | {"metavar": "LABEL"}, help="all classes, in the model's order")
    add("--positive", metavar="LABEL", help="the class whose probability one column holds")
    add(
        "--threshold",
        type=_number("a number"),
        metavar="T",
        help="for error: a score of T or more predicts the positive class (default: 0.5)",
    )
    add(
        "--clip",
        type=_number("a number between 0 and 0.5", lambda x: 0 < x < 0.5),
        metavar="P",
        help="for log-loss: raise the true class's probability to at least P",
    )


def _add_shift(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the shift").add_argument
    radius = _number("a radius of 0 or more", lambda x: x >= 0)
    add("--by", **_COLUMNS, help="report on these groups; several columns are crossed")
    add("--shift-in", **_COLUMNS, help="let only these columns shift, and find the worst slices")
    add("--categorical", **_COLUMNS, help="columns of --shift-in whose numbers are only names")
    add("--weights", metavar="COL", help="sampling weights")
    add("--cluster", metavar="COL", help="rows that share this value, such as a user, go together")
    add("--ball", type=_ball, metavar="NAME", help=f"{_BALL_NAMES} (default: kl)")
    add(
        "--gamma",
        action="extend",
        nargs="+",
        type=radius,
        metavar="G",
        help="the radii to report (default: 0.001 to 1)",
    )
    add(
        "--limit",
        type=_number("a number"),
        metavar="X",
        help="the largest acceptable mean loss; with --accuracy, the largest error rate",
    )
    add(
        "--range",
        nargs=2,
        type=_number("a number"),
        metavar=("LOW", "HIGH"),
        help="the least and the largest loss that can occur; adds a bound that is certified",
    )
    add(
        "--require-gamma",
        type=radius,
        metavar="G",
        help="exit with 1 if a shift of radius G or less reaches the limit",
    )


def _add_rows(parser: argparse.ArgumentParser, long_format: bool) -> None:
    add = parser.add_argument_group("where the rows are").add_argument
    add("--rows", metavar="PATH", help="the records in a JSON document, such as results.samples")
    add(
        "--join",
        action="append",
        type=_input,
        default=[],
        metavar="FILE",
        help="take columns from this file too, by the keys of --on or else by position",
    )
    add("--on", **_COLUMNS, help="the columns that identify an example")
    if long_format:
        add("--model", metavar="COL", help="long format: this column names each row's model")


def _add_output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--json", metavar="PATH", help="write strict JSON; - prints it in place of the report")
    add("--html", metavar="PATH", help="write one self-contained page, with the plots")
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show progress on standard error (default: in a terminal)",
    )


def _add_reading(parser: argparse.ArgumentParser, dates: bool) -> None:
    add = parser.add_argument_group("where a file is ambiguous").add_argument
    add("--decimal", choices=["point", "comma"], help="the decimal mark; the other marks thousands")
    if dates:
        add("--dates", choices=["dmy", "mdy", "ymd"], help="the order of day, month and year")
    add("--quotes", choices=["pair", "text"], help="whether quotes enclose cells or are plain text")
    add("--case", choices=["keep", "ignore"], help="for labels that differ only in case")
    add("--no-totals", action="store_true", help="a row that looks like totals is data")
    add("--sheet", metavar="NAME", help="the sheet to read (default: the first with the columns)")
    add(
        "--encoding", type=_encoding, metavar="NAME", help="a text file's encoding (default: UTF-8)"
    )


def _number(wanted: str, allowed: Callable[[float], bool] = math.isfinite) -> Any:
    def convert(text: str) -> float:
        try:
            if math.isfinite(number := float(text)) and allowed(number):
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}; got {text!r}")

    return convert


def _ball(text: str) -> tuple[str, tuple[float, ...]]:
    """Returns the name of a class in `wcgibbs.balls`, and the arguments to build it with."""
    name, _, power = text.lower().replace("_", "-").partition(":")
    known = {"chi2": "ChiSquare"} | {ball.lower(): ball for ball in _BALLS.values()} | _BALLS
    if name in known and not power:
        return known[name], ()
    if name.replace("-", "") == "cressieread" and power:
        return "CressieRead", (_number("cressie-read:POWER, with a number")(power),)
    raise argparse.ArgumentTypeError(f"must be one of {_BALL_NAMES}; got {text!r}")


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is no known encoding") from None


def _conflict(options: argparse.Namespace) -> str | None:
    """Explains why the flags do not go together, such as when one would have no effect."""
    given = {name for name, value in vars(options).items() if value is not None and value != []}
    given -= set() if options.logits else {"logits"}
    needs = {
        "logits": "label",
        "classes": "label",
        "model": "on",
        "label": "metric",
        "metric": "label",
        "prediction": "label",
        "positive": "label",
        "dates": "shift_in",
        "require_gamma": "limit",
    }
    for flag, other in needs.items():
        if flag in given and other not in given:
            return f"--{flag} needs --{other}".replace("_", "-")
    for flag, metric in {"clip": "log-loss", "threshold": "error"}.items():
        if flag in given and options.metric != metric:
            return f"--{flag} needs --metric {metric}"
    if options.metric in ("squared", "absolute") and not options.prediction:
        return f"--metric {options.metric} needs --prediction"
    if "on" in given and not given & {"join", "model"}:
        return "--on needs --join or --model"
    if options.model in options.on:
        return "--on takes the columns that identify an example, and not that of --model"
    if options.command != "audit" and "join" in given and "on" not in given:
        return "--join needs --on here, since it is joined to both files"
    paths = input_paths(options)
    if sum(path is STANDARD_INPUT for path in paths) > 1:
        return "only one file can come from standard input"
    if "rows" in given and all(
        x.suffix and ".json" not in map(str.lower, x.suffixes) for x in paths
    ):
        return "--rows needs a JSON document, with the extension .json"
    if options.logits and "threshold" in given and not 0 < options.threshold < 1:
        return (
            "with --logits, --threshold is a probability; omit --logits to cut the logits as such"
        )
    if "categorical" in given and not set(options.categorical) <= set(options.shift_in):
        return "--categorical takes columns that --shift-in names"
    if "range" in given and options.range[0] >= options.range[1]:
        return "--range takes the least loss and then the largest, as in --range 0 1"
    if len(set(options.classes)) < len(options.classes):
        return "--classes names a class twice"
    for flag in ("loss", "accuracy", "prediction"):
        if len(set(names := getattr(options, flag))) < len(names):
            return f"--{flag} names a column twice"
    return None


def _unwritable(options: argparse.Namespace) -> str | None:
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
