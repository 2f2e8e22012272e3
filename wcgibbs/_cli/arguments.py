"""Defines the flags, with only the standard library, so that `--help` is instant."""

import argparse
import codecs
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from wcgibbs._cli.conflicts import ONE_CLASS_METRICS, conflicts
from wcgibbs._cli.paths import as_input, unwritable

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
_MEAN_LOSSES = ["log-loss", "error", "squared", "absolute", "brier"]
_METRICS = [*_MEAN_LOSSES, "accuracy", *ONE_CLASS_METRICS, "rmse"]
_COLUMNS: dict[str, Any] = {"action": "extend", "nargs": "+", "default": [], "metavar": "COL"}
_LABELS: dict[str, Any] = _COLUMNS | {"metavar": "LABEL"}
_LOSS_USAGE = "(--loss COL ... | --accuracy COL | --label COL --prediction COL ... --metric M)"
_FILES = (
    "CSV, TSV, Parquet, JSON, JSON Lines, xlsx, npz or npy, also as .gz or .zst; a folder of "
    "Parquet files; or - for standard input. a.b names a nested field"
)
_STATUS = (
    "Exit status: 0; 1 if --require-gamma or --gate finds the limit reached; 2 on any failure."
)
_NOT_IN_EVERY_COMMAND = ("model", "subset", "per", "cluster", "gate", "at_least")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+[eE][+-]?\d+|-\d+\.")
# Each of these was accepted for its flag before a newer flag began with the same letters.
_ABBREVIATIONS = {
    "--a": "--accuracy",
    "--d": "--decimal",
    "--g": "--gamma",
    "--ga": "--gamma",
    "--j": "--json",
    "--lo": "--loss",
    "--m": "--metric",
}
_GAP_ABBREVIATIONS = {"--cl": "--clip"}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Returns the options, or exits with status 2 if they cannot work."""
    parser = argparse.ArgumentParser(
        prog="wcgibbs",
        description="How bad a model's loss can get when the data shifts, from a file of results.",
        epilog=_STATUS,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.set_defaults(**dict.fromkeys(_NOT_IN_EVERY_COMMAND))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    audit = commands.add_parser(
        "audit",
        prog="wcgibbs audit",
        usage=f"%(prog)s FILE {_LOSS_USAGE} [options]",
        help="the worst loss or metric under a shift, and who bears it",
        description="The worst loss or metric under a shift of radius gamma, and who bears it. "
        "Several losses or predictions are compared as models.",
        epilog=_STATUS,
    )
    audit.add_argument("file", type=as_input, metavar="FILE", help=_FILES)
    _add_losses(audit, _METRICS)
    _add_worst_case(audit)
    _add_audit_gate(audit)
    gap = commands.add_parser(
        "gap",
        prog="wcgibbs gap",
        usage=f"%(prog)s TRAIN TEST {_LOSS_USAGE} --by COL ... [options]",
        help="how much of a train/test gap is a change in the mix of groups",
        description="Splits the mean test loss minus the mean training loss into a change in the "
        "mix of groups, and the rest.",
    )
    gap.add_argument("train", type=as_input, metavar="TRAIN", help=_FILES)
    gap.add_argument(
        "test", type=as_input, metavar="TEST", help="the same columns, on the test rows"
    )
    gap.add_argument("--by", **_COLUMNS, required=True, help="the groups; several are crossed")
    _add_losses(gap, _MEAN_LOSSES)
    shift = commands.add_parser(
        "shift",
        prog="wcgibbs shift",
        usage=f"%(prog)s REFERENCE NEW {_LOSS_USAGE} --shift-in COL ... [options]",
        help="the loss or metric on new rows, which need no labels, and what moved it",
        description="Estimates the loss or metric on new rows from labelled reference rows, and "
        "names the columns that moved it. Any labels that the new rows have are used.",
        epilog=_STATUS,
    )
    shift.add_argument("reference", type=as_input, metavar="REFERENCE", help=_FILES)
    shift.add_argument("new", type=as_input, metavar="NEW", help="rows with any number of labels")
    _add_losses(shift, _METRICS)
    add = shift.add_argument_group("the columns").add_argument
    add("--shift-in", **_COLUMNS, required=True, help="compare these; include the model's score")
    _add_row_columns(add)
    _add_limit(shift)(
        "--gate",
        choices=["estimate", "interval"],
        help="exit with 1 if this figure for the new rows reaches the limit",
    )
    for command in (audit, gap, shift):
        _add_rows(command, is_audit=command is audit)
        _add_output(command)
        _add_reading(command, dates=command is not gap)

    options = parser.parse_args(_respelt(sys.argv[1:] if argv is None else argv))
    if options.version:
        from importlib.metadata import version

        from wcgibbs._backend.native import describe

        print(f"wcgibbs {version('wcgibbs')}\nKL on one CPU device: {describe()}")
        parser.exit()
    if options.command is None:
        parser.error("choose a command: audit, gap or shift")
    if problem := next(conflicts(options), None) or unwritable(options):
        commands.choices[options.command].error(problem)
    return options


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


def _add_losses(parser: argparse.ArgumentParser, metrics: list[str]) -> None:
    group = parser.add_argument_group("the loss or metric")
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
    add("--metric", choices=metrics, metavar="M", help="%(choices)s")
    if "f1" in metrics:  # Only the commands that take other ratios take this one.
        add("--per", metavar="COL", help="the ratio of the total of --loss to that of this column")
    add("--logits", action="store_true", help="the predictions are logits, not probabilities")
    add(
        "--classes", **_LABELS, help="all classes, in the model's order; one column scores the last"
    )
    add("--positive", metavar="LABEL", help="the positive class, which one column scores")
    add(
        "--threshold",
        type=_number("a number"),
        metavar="T",
        help="a score of T or more predicts the positive class (default: 0.5)",
    )
    add(
        "--clip",
        type=_number("a number between 0 and 0.5", lambda x: 0 < x < 0.5),
        metavar="P",
        help="for log-loss: raise the true class's probability to at least P",
    )


def _add_worst_case(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the shift").add_argument
    add("--by", **_COLUMNS, help="report on these groups; several columns are crossed")
    add("--shift-in", **_COLUMNS, help="let only these columns shift, and find the worst slices")
    _add_row_columns(add)
    add("--ball", type=_ball, metavar="NAME", help=f"{_BALL_NAMES} (default: kl)")
    add(
        "--gamma",
        action="extend",
        nargs="+",
        type=_radius,
        metavar="G",
        help="the radii to report (default: 0.001 to 1)",
    )
    add(
        "--range",
        nargs=2,
        type=_number("a number"),
        metavar=("LOW", "HIGH"),
        help="the least and the largest loss that can occur; adds a bound that is certified",
    )
    add(
        "--max-weight",
        type=_number("a number above 0", lambda x: x > 0),
        metavar="W",
        help="for --range: the most that a row, or a whole cluster, can weigh",
    )


def _add_row_columns(add: Any) -> None:
    add("--categorical", **_COLUMNS, help="columns of --shift-in whose numbers are only names")
    add("--weights", metavar="COL", help="sampling weights")
    add("--cluster", metavar="COL", help="rows that share this value, such as a user, go together")


def _add_limit(parser: argparse.ArgumentParser) -> Any:
    """Returns the function that adds a flag to the same section of the help."""
    group = parser.add_argument_group("the limit, and the exit status")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--limit",
        type=_number("a number"),
        metavar="X",
        help="the largest acceptable loss; with --accuracy, the largest error rate",
    )
    add(
        "--at-least",
        type=_number("a number"),
        metavar="X",
        help="the least acceptable accuracy, precision, recall, F1, AUC or ratio",
    )
    return group.add_argument


def _add_audit_gate(parser: argparse.ArgumentParser) -> None:
    add = _add_limit(parser)
    add(
        "--require-gamma",
        type=_radius,
        metavar="G",
        help="exit with 1 if a shift of radius G or less reaches the limit",
    )
    add(
        "--gate",
        choices=["estimate", "interval", "columns", "certificate"],
        metavar="WHAT",
        help="what --require-gamma reads: %(choices)s (default: estimate)",
    )


def _add_rows(parser: argparse.ArgumentParser, is_audit: bool) -> None:
    add = parser.add_argument_group("where the rows are").add_argument
    add("--rows", metavar="PATH", help="the records in a JSON document, such as results.samples")
    add(
        "--join",
        action="append",
        type=as_input,
        default=[],
        metavar="FILE",
        help="take columns from this file too, by the keys of --on or else by position",
    )
    add("--on", **_COLUMNS, help="the columns that identify an example")
    if is_audit:
        add("--model", metavar="COL", help="long format: this column names each row's model")
        add("--subset", action="store_true", help="leave out examples that only a joined file has")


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


def _radius(text: str) -> float:
    return _number("a radius of 0 or more", lambda x: x >= 0)(text)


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
