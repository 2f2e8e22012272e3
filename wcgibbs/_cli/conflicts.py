"""Finds flags that do not go together, such as when one would have no effect."""

from argparse import Namespace
from collections.abc import Iterator

from wcgibbs._cli.paths import STANDARD_INPUT, input_paths

DISTANCES = ("squared", "absolute", "rmse")
ONE_CLASS_METRICS = ("precision", "recall", "f1", "auc")
_SCORES = ("accuracy", *ONE_CLASS_METRICS)  # For these, higher is better.
THRESHOLDED = ("error", "accuracy", "precision", "recall", "f1")
_NEEDS = {  # Each flag needs one of those listed for it.
    "label": ["metric"],
    "metric": ["label"],
    "prediction": ["label"],
    "positive": ["label"],
    "logits": ["label"],
    "classes": ["label"],
    "model": ["on"],
    "on": ["join", "model"],
    "subset": ["on"],
    "per": ["loss"],
    "max_weight": ["range"],
    "dates": ["shift_in"],
    "require_gamma": ["limit", "at_least"],
    "gate": ["limit", "at_least"],
}


def conflicts(options: Namespace) -> Iterator[str]:
    """Yields an explanation of each conflict."""
    given = {name for name, x in vars(options).items() if x is not None and x != []}
    given -= {name for name in given if getattr(options, name) is False}
    for flag, others in _NEEDS.items():
        if flag in given and given.isdisjoint(others):
            yield f"--{flag} needs --{' or --'.join(others)}".replace("_", "-")
    yield from _among_losses(options, given)
    yield from _among_limits(options, given)
    yield from _among_files(options, given)


def _among_losses(options: Namespace, given: set[str]) -> Iterator[str]:
    if "clip" in given and options.metric != "log-loss":
        yield "--clip needs --metric log-loss"
    if "threshold" in given and options.metric not in THRESHOLDED:
        yield f"--threshold needs --metric {', '.join(THRESHOLDED[:-1])} or {THRESHOLDED[-1]}"
    if "threshold" in given and options.logits and not 0 < options.threshold < 1:
        yield "with --logits, --threshold is a probability; omit --logits to cut the logits there"
    if options.metric in DISTANCES and not options.prediction:
        yield f"--metric {options.metric} needs --prediction"
    if "categorical" in given and not set(options.categorical) <= set(options.shift_in):
        yield "--categorical takes columns that --shift-in names"
    answers = {options.label, *options.loss, *options.accuracy}
    if options.command == "shift" and answers.intersection(options.shift_in):
        yield "--shift-in takes columns that are known without the label, so not the label or loss"
    if len(set(options.classes)) < len(options.classes):
        yield "--classes names a class twice"
    for flag in ("loss", "accuracy", "prediction"):
        if len(set(names := getattr(options, flag))) < len(names):
            yield f"--{flag} names a column twice"


def _among_limits(options: Namespace, given: set[str]) -> Iterator[str]:
    is_score = options.metric in _SCORES
    if "limit" in given and is_score:
        yield f"{options.metric} should be high, so give its limit with --at-least"
    if "at_least" in given and (is_score or options.accuracy) and not 0 <= options.at_least <= 1:
        yield "--at-least must be a number from 0 to 1, such as 0.8 for 80%"
    if "at_least" in given and not (is_score or options.accuracy or options.per):
        yield (
            f"--at-least is for --accuracy, --per, or --metric {', '.join(_SCORES)}. A loss "
            "should be low, so give its limit with --limit"
        )
    if "range" in given and options.range[0] >= options.range[1]:
        yield "--range takes the least loss and then the largest, as in --range 0 1"
    no_mean = options.metric in ONE_CLASS_METRICS or options.per
    if no_mean and ("range" in given or options.gate == "certificate"):
        yield f"a certificate bounds a mean over rows, which {options.metric or 'a ratio'} is not"
    if "gate" in given and options.command == "audit" and "require_gamma" not in given:
        yield "--gate needs --require-gamma; 0 gates on the data as they are"
    if options.gate == "columns" and "shift_in" not in given:
        yield "--gate columns needs --shift-in"
    if options.gate == "certificate" and "range" not in given:
        yield "--gate certificate needs --range, such as --range 0 1 for errors or accuracy"


def _among_files(options: Namespace, given: set[str]) -> Iterator[str]:
    if options.model in options.on:
        yield "--on takes the columns that identify an example, and not that of --model"
    if options.command != "audit" and "join" in given and "on" not in given:
        yield "--join needs --on here, since it is joined to both files"
    paths = input_paths(options)
    if sum(path is STANDARD_INPUT for path in paths) > 1:
        yield "only one file can come from standard input"
    may_be_json = (not x.suffix or ".json" in map(str.lower, x.suffixes) for x in paths)
    if "rows" in given and not any(may_be_json):
        yield "--rows needs a JSON document, with the extension .json"
