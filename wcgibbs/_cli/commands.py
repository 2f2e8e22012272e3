"""Calls the library on the columns that were read, and writes the reports."""

import dataclasses
import functools
import importlib
import json
import warnings
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from wcgibbs import balls, metrics
from wcgibbs._audit import caveats, formats, yardstick
from wcgibbs._audit.arguments import as_report_gammas
from wcgibbs._audit.audit import audit
from wcgibbs._audit.comparison import ModelComparison, compare_models
from wcgibbs._audit.details import detail_blocks
from wcgibbs._audit.new_data.audit_shift import audit_shift
from wcgibbs._audit.result import Audit
from wcgibbs._audit.summary import summary_blocks
from wcgibbs._cli.classifiers import OneClass, Ratio, Scored
from wcgibbs._cli.gates import passes_audit_gate, passes_shift_gate
from wcgibbs._cli.inputs import FileInputs
from wcgibbs._cli.paths import short_name
from wcgibbs._generalization.attribution import attribute_gap
from wcgibbs._inputs.labels import show
from wcgibbs._report.blocks import FIGURES, Heading, Report, Table, Verdict, figures_of
from wcgibbs.metrics._ratios import Mean

_LOSS_NAMES = {
    "log-loss": "log-loss",
    "error": "error rate",
    "squared": "mean squared error",
    "absolute": "mean absolute error",
    "brier": "Brier score",
}


def run(inputs: list[FileInputs], options: Namespace) -> tuple[str, Callable[[], bool]]:
    """Writes the JSON and HTML files. Returns the text to print, and the gate to apply then."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # The report repeats these warnings.
        if options.command == "audit":
            result, audits = _audit(inputs[0], options)
            gate: Callable[[], bool] = functools.partial(passes_audit_gate, audits, options)
            title = f"Audit of {short_name(options.file)}"
        elif options.command == "shift":
            result = _shift(inputs[0], inputs[1], options)
            gate = functools.partial(passes_shift_gate, result, options)
            title = f"Shift from {short_name(options.reference)} to {short_name(options.new)}"
        else:
            result, gate = _gap(inputs[0], inputs[1], options), lambda: True
            title = f"Gap from {short_name(options.train)} to {short_name(options.test)}"
    if options.json not in (None, "-"):
        _save(options.json, result.to_json() + "\n")
    if options.html:
        importlib.import_module("wcgibbs.plot")  # This registers the figures of each report.
        _save(options.html, result.to_html(title))
    return result.to_json() if options.json == "-" else str(result), gate


def _as_metric(scored: Scored, options: Namespace) -> np.ndarray | metrics.Metric:
    """What the library takes for one model. A metric gives the report its name and its units."""
    if isinstance(scored, OneClass):
        return getattr(metrics, options.metric)(*scored)
    if isinstance(scored, Ratio):
        above = f"of {options.loss[0]} " if len(options.loss) == 1 else ""
        name = f"ratio {above}to {options.per}"
        return metrics.ratio(*scored, name=name, higher_is_better=options.at_least is not None)
    if options.metric == "accuracy" or options.at_least is not None:
        # `metrics.accuracy` takes classes, but a row of `--accuracy` may have partial credit.
        return Mean(scored, name="accuracy", _link_name="complement")
    if options.metric == "rmse":
        return metrics.rmse(np.sqrt(scored), np.zeros(len(scored)))
    known = _LOSS_NAMES.get("error" if options.accuracy else options.metric)
    return scored if known is None else Mean(scored, name=known, _link_name="same")


def _limit(options: Namespace) -> float | None:
    return options.limit if options.at_least is None else options.at_least


def _audit(inputs: FileInputs, options: Namespace) -> tuple[Any, dict[str, Audit]]:
    """Audits one model, or compares several. Those are audited too if a flag needs an audit."""
    columns, gammas = inputs.columns, options.gamma
    losses = {name: _as_metric(x, options) for name, x in inputs.losses.items()}
    by_bets = options.gate == "certificate" and options.max_weight is not None
    if options.gate in ("interval", "columns") or by_bets:  # These are decided at their radius.
        gammas = np.union1d(as_report_gammas(gammas, rows=0), options.require_gamma)
    shared = {
        "gammas": gammas,
        "ball": options.ball and getattr(balls, options.ball[0])(*options.ball[1]),
        "weights": columns["weights"],
        "cluster": columns["cluster"],
        "progress": options.progress,
    }
    audit_only = {"limit": _limit(options), "loss_range": options.range}
    audit_only |= {"max_weight": options.max_weight}
    audit_only |= {"by": columns["by"], "shift_in": columns["shift_in"]}
    audits = {}
    if len(losses) == 1 or any(value is not None for value in audit_only.values()):
        audits = {name: audit(x, **shared, **audit_only) for name, x in losses.items()}
    if len(losses) == 1:
        (report,) = audits.values()
        return _with_warnings(report, inputs.warnings), audits
    comparison = _with_warnings(compare_models(losses, **shared), inputs.warnings)
    return _AuditedModels(comparison, audits) if audits else comparison, audits


def _gap(train: FileInputs, test: FileInputs, options: Namespace) -> Any:
    (test_losses,), (train_losses,) = test.losses.values(), train.losses.values()
    result = attribute_gap(
        test_losses, train_losses, test.columns, train.columns, progress=options.progress
    )
    return _with_warnings(result, train.warnings + test.warnings)


def _shift(reference: FileInputs, new: FileInputs, options: Namespace) -> Any:
    (losses,) = reference.losses.values()
    result = audit_shift(
        _as_metric(losses, options),
        reference.columns["shift_in"],
        new.columns["shift_in"],
        new_losses=next((_as_metric(x, options) for x in new.losses.values()), None),
        limit=_limit(options),
        weights=reference.columns["weights"],
        cluster=reference.columns["cluster"],
        new_weights=new.columns["weights"],
        new_cluster=new.columns["cluster"],
        progress=options.progress,
    )
    return _with_warnings(result, reference.warnings + new.warnings)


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
        """The verdicts, each model's weak spots and next steps, and only then the details."""
        ranking, *compared = dataclasses.replace(self.comparison, warnings=[])._blocks()
        given_once = FIGURES, yardstick.explanation(self.comparison.ball)
        opening: list[str | Table] = [ranking]
        summaries, details = [], [Heading("How the models compare"), *compared]
        for name, report in self.audits.items():
            model, report = f"Model {show(name)}", dataclasses.replace(report, warnings=[])
            verdict, *summary = summary_blocks(report)
            assert isinstance(verdict, Verdict)
            if report.limit is None:
                summary.insert(0, verdict)
            else:
                opening.append(Verdict(f"{model}. {verdict}", verdict.tone))
            summaries += [Heading(model), *_headed(model, summary)]
            details += _headed(model, [x for x in detail_blocks(report) if x not in given_once])
        return [*opening, *summaries, *details, *formats.caveat_blocks(self._warnings())]

    def _warnings(self) -> list[str]:
        """Each warning once, after the names of the models that it is about."""
        concerned: dict[str, list[str]] = {}
        for name, report in self.audits.items():
            for sentence in report.warnings:
                if sentence not in self.comparison.warnings:
                    concerned.setdefault(sentence, []).append(show(name))
        return list(dict.fromkeys(self.comparison.warnings + caveats.with_names(concerned)))


def _headed(model: str, blocks: list[str | Table]) -> list[str | Table]:
    return [Heading(f"{model}: {x}") if isinstance(x, Heading) else x for x in blocks]


@figures_of.register
def _figures(models: _AuditedModels) -> list[tuple[str, bytes]]:
    return figures_of(models.comparison) + [
        (f"{show(name)}: {caption}", svg)
        for name, report in models.audits.items()
        for caption, svg in figures_of(report)
    ]
