"""Reads a command's files, calls the library, and writes the result."""

import dataclasses
import importlib
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from wcgibbs._cli.inputs import FileInputs, audit_inputs, gap_inputs
from wcgibbs._cli.messages import quote, say

_LIMIT_PASSED = 1


def run(options: Namespace) -> tuple[str, int]:
    """What to print, and the exit status."""
    if options.html:
        importlib.import_module("matplotlib")  # If it is missing, say so before the work.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # A report holds its own.
        if options.command == "audit":
            result, audits = _audit(audit_inputs(options), options)
            title = f"Audit of {options.file.name}"
        else:
            train, test = gap_inputs(options)
            result, audits = _gap(train, test, options), {}
            title = f"Gap from {options.train.name} to {options.test.name}"
    if options.json not in (None, "-"):
        Path(options.json).write_text(result.to_json() + "\n", encoding="utf-8")
    if options.html:
        importlib.import_module("wcgibbs.plot")  # Registers each report's figures.
        Path(options.html).write_text(result.to_html(title), encoding="utf-8")
    return result.to_json() if options.json == "-" else str(result), _gate(audits, options)


def _audit(inputs: FileInputs, options: Namespace) -> tuple[Any, dict[str, Any]]:
    """The result, and the audit of each model that has one."""
    from wcgibbs import balls
    from wcgibbs._audit.audit import audit
    from wcgibbs._audit.comparison import compare_models
    from wcgibbs._cli.models import AuditedModels

    columns = inputs.columns
    shared = {
        "gammas": options.gamma,
        "ball": options.ball and getattr(balls, options.ball[0])(*options.ball[1]),
        "weights": columns["weights"],
        "cluster": columns["cluster"],
        "progress": options.progress,
    }
    own = {"limit": options.limit, "by": columns["by"], "shift_in": columns["shift_in"]}
    own["loss_range"] = options.range
    audits = {}
    if len(inputs.losses) == 1 or any(value is not None for value in own.values()):
        audits = {name: audit(losses, **shared, **own) for name, losses in inputs.losses.items()}
    if len(inputs.losses) == 1:
        (report,) = audits.values()
        return _warned(report, inputs.warnings), audits
    comparison = _warned(compare_models(inputs.losses, **shared), inputs.warnings)
    return AuditedModels(comparison, audits) if audits else comparison, audits


def _gap(train: FileInputs, test: FileInputs, options: Namespace) -> Any:
    from wcgibbs._generalization.attribution import attribute_gap

    (test_losses,), (train_losses,) = test.losses.values(), train.losses.values()
    result = attribute_gap(
        test_losses, train_losses, test.columns, train.columns, progress=options.progress
    )
    return _warned(result, train.warnings + test.warnings)


def _warned(result: Any, sentences: list[str]) -> Any:
    return dataclasses.replace(result, warnings=sentences + result.warnings)


def _gate(audits: dict[str, Any], options: Namespace) -> int:
    required = getattr(options, "require_gamma", None)
    if required is None:
        return 0
    status = 0
    for name, report in audits.items():
        risk = f"the risk of {quote(name)}"
        if report.breaking_gamma > required:
            say(f"ok: {risk} stays below {report.limit:g} up to gamma = {required:g}")
        else:
            status = _LIMIT_PASSED
            say(
                f"failed: {risk} reaches {report.limit:g} at gamma = "
                f"{report.breaking_gamma:.4g}, within the required {required:g}"
            )
    return status
