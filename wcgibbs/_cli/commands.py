"""Calls the library on the columns that were read, writes the reports, and applies the gate."""

import dataclasses
import importlib
import json
import math
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from wcgibbs import balls
from wcgibbs._audit.audit import audit
from wcgibbs._audit.comparison import ModelComparison, compare_models
from wcgibbs._audit.result import Audit
from wcgibbs._cli.arguments import short_name
from wcgibbs._cli.inputs import FileInputs
from wcgibbs._cli.messages import quote, say
from wcgibbs._generalization.attribution import attribute_gap
from wcgibbs._inputs.labels import show
from wcgibbs._report.blocks import Report, Table, figures_of


def run(inputs: list[FileInputs], options: Namespace) -> tuple[str, dict[str, Audit]]:
    """Writes the JSON and HTML files. Returns the text to print, and each model's audit."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The report repeats these warnings.
        if options.command == "audit":
            result, audits = _audit(inputs[0], options)
            title = f"Audit of {short_name(options.file)}"
        else:
            result, audits = _gap(inputs[0], inputs[1], options), {}
            title = f"Gap from {short_name(options.train)} to {short_name(options.test)}"
    if options.json not in (None, "-"):
        _save(options.json, result.to_json() + "\n")
    if options.html:
        importlib.import_module("wcgibbs.plot")  # This registers the figures of each report.
        _save(options.html, result.to_html(title))
    return result.to_json() if options.json == "-" else str(result), audits


def passes_gate(audits: dict[str, Audit], options: Namespace) -> bool:
    """Whether every model stays below the limit up to `--require-gamma`. Says so for each one."""
    if (required := getattr(options, "require_gamma", None)) is None:
        return True
    passes = True
    for name, report in audits.items():
        risk = f"the {'error rate' if options.accuracy else 'risk'} of {quote(name)}"
        if report.breaking_gamma is None or math.isnan(report.breaking_gamma):
            raise ValueError(f"the radius at which {risk} reaches the limit could not be computed")
        if report.breaking_gamma > required:
            say(f"ok: {risk} stays below {report.limit:g} up to gamma = {required:g}")
        else:
            passes = False
            say(
                f"failed: {risk} reaches {report.limit:g} at gamma = "
                f"{report.breaking_gamma:.4g}, within the required {required:g}"
            )
    return passes


def _audit(inputs: FileInputs, options: Namespace) -> tuple[Any, dict[str, Audit]]:
    """Audits one model, or compares several. Those are audited too if a flag needs an audit."""
    columns = inputs.columns
    shared = {
        "gammas": options.gamma,
        "ball": options.ball and getattr(balls, options.ball[0])(*options.ball[1]),
        "weights": columns["weights"],
        "cluster": columns["cluster"],
        "progress": options.progress,
    }
    audit_only = {"limit": options.limit, "loss_range": options.range}
    audit_only |= {"by": columns["by"], "shift_in": columns["shift_in"]}
    audits = {}
    if len(inputs.losses) == 1 or any(value is not None for value in audit_only.values()):
        audits = {name: audit(x, **shared, **audit_only) for name, x in inputs.losses.items()}
    if len(inputs.losses) == 1:
        (report,) = audits.values()
        return _with_warnings(report, inputs.warnings), audits
    comparison = _with_warnings(compare_models(inputs.losses, **shared), inputs.warnings)
    return _AuditedModels(comparison, audits) if audits else comparison, audits


def _gap(train: FileInputs, test: FileInputs, options: Namespace) -> Any:
    (test_losses,), (train_losses,) = test.losses.values(), train.losses.values()
    result = attribute_gap(
        test_losses, train_losses, test.columns, train.columns, progress=options.progress
    )
    return _with_warnings(result, train.warnings + test.warnings)


def _with_warnings(result: Any, sentences: list[str]) -> Any:
    return dataclasses.replace(result, warnings=sentences + result.warnings)


def _save(name: str, text: str) -> None:
    try:
        Path(name).write_text(text, encoding="utf-8")
    except OSError as error:  # The error for a full disk does not name the file.
        raise OSError(error.errno, error.strerror, name) from None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _AuditedModels(Report):
    """One report on several models: their comparison, and then the audit of each."""

    comparison: ModelComparison
    audits: dict[str, Audit]

    def to_json(self) -> str:
        audits = {name: json.loads(report.to_json()) for name, report in self.audits.items()}
        return json.dumps(json.loads(self.comparison.to_json()) | {"audits": audits})

    def _blocks(self) -> list[str | Table]:
        ranking, *blocks = self.comparison._blocks()
        limits = []
        for name, report in self.audits.items():
            answer, *details = report._blocks()
            blocks += [f"Model {show(name)}. {answer}", *details]
            if report.breaking_gamma == math.inf:
                limits.append(f"{show(name)} never reaches the limit of {report.limit:g}.")
            elif report.limit is not None:
                limits.append(
                    f"{show(name)} reaches the limit of {report.limit:g} at gamma = "
                    f"{report.breaking_gamma:.4g}."
                )
        return [" ".join([*limits, str(ranking)]), *blocks]


@figures_of.register
def _figures(models: _AuditedModels) -> list[tuple[str, bytes]]:
    return figures_of(models.comparison) + [
        (f"{show(name)}: {caption}", svg)
        for name, report in models.audits.items()
        for caption, svg in figures_of(report)
    ]
