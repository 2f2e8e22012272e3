"""Reads each model's loss on each row from a column, or computes it from predictions."""

import re
from argparse import Namespace
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from wcgibbs._cli import class_scores, classifiers
from wcgibbs._cli.cells import caseless
from wcgibbs._cli.classifiers import Ratio, Scored
from wcgibbs._cli.conflicts import DISTANCES
from wcgibbs._cli.joins import read_table
from wcgibbs._cli.messages import quote, quote_some
from wcgibbs._cli.results import ResultsFile
from wcgibbs._cli.sources import Source
from wcgibbs._inputs.labels import Coded

_CLASS = "{class}"
_MAX_CLASSES = 10_000


class LossReader:
    """Applies the loss flags. Tables that one reader scores share their classes.

    Attributes:
        table: The rows of `sources`, with the columns `others` read too.
        names: The columns that the losses are computed from.
    """

    def __init__(
        self, sources: Sequence[Source], others: Sequence[str], options: Namespace
    ) -> None:
        self._options = options
        self._spellings: dict[str, str] = {}
        self._classes: dict[Hashable, None] = {}
        self._models = options.prediction or ([_CLASS] if options.label else [])
        self._patterns = _fill_patterns(sources, [x for x in self._models if _CLASS in x], options)
        self.names = [*options.loss, *options.accuracy, *filter(None, [options.label, options.per])]
        self.names += [column for x in self._models for column in self._patterns.get(x, [x])]
        try:
            self.table = read_table(sources, [*self.names, *others], options)
        except ValueError as error:
            if options.prediction or not options.label:
                raise
            hint = "Without --prediction, each class needs a probability column of its own name."
            raise ValueError(f"{error} {hint}") from None
        if options.logits and not options.classes:
            for pattern in self._patterns:
                _require_every_logit(self.table, pattern, [*self.names, *others])

    def losses(self, file: ResultsFile) -> dict[str, Scored]:
        """Each model's losses on the rows of `file`, by the model's name."""
        options = self._options
        if options.per is not None:
            per = file.numbers(options.per)
            file.require(per >= 0, options.per, "must hold no negative number")
            return {name: Ratio(file.numbers(name), per) for name in options.loss}
        if options.label is None:
            losses: dict[str, Scored] = {name: file.numbers(name) for name in options.loss}
            return losses | {x: 1 - class_scores.probabilities(file, x) for x in options.accuracy}
        # Labels that are lists are compared with the predictions as text.
        may_be_lists = not class_scores.holds_lists(file, options.label)
        for name in self._models if may_be_lists else ():
            if name not in self._patterns:
                class_scores.unwrap_single_numbers(file, name)
        has_classes = options.positive is not None or options.logits or options.classes
        if options.metric in DISTANCES and not has_classes:
            remedy = (
                "Mend or remove those rows. If the labels are classes, name one with --positive."
            )
            truth = file.numbers(options.label, remedy)
            return {name: _distances(file, truth, name) for name in self._models}

        codes, own = file.classes(options.label, self._spellings)
        known, earlier = dict.fromkeys(own), self._classes
        self._classes = earlier | known
        labels = Coded(codes, list(own) + [x for x in earlier if x not in known])
        listed = not self._patterns and class_scores.listed_class_columns(
            file, labels, self._models
        )
        if listed:
            return {"model": _from_columns(file, labels, listed)}
        return {name: self._score(file, labels, name, may_be_lists) for name in self._models}

    def partial_losses(self, file: ResultsFile) -> dict[str, Scored]:
        """`losses` for new rows. They are NaN in an unlabelled row, and absent if all are so."""
        answer = self.names[0]  # This is the column of labels, or else that of losses.
        known = file.is_filled(answer) if answer in file.columns else np.zeros(1, bool)
        if answer in file.columns and self._classes:  # A class may be spelt as NA is, like "none".
            labels = file.labels(answer, self._spellings)
            known = known | labels.by_row((x in self._classes for x in labels.labels), bool)
        if not known.any():
            file.notes.append(f"{file.path}: no row has a {quote(answer)}, so all are unlabelled")
            return {}
        if absent := [name for name in self.names if name not in file.columns]:
            raise ValueError(f"{file.path}: it has labels, but no column {quote_some(absent)}.")
        labelled = file if known.all() else file.take(np.flatnonzero(known))
        if self._classes:
            _check_new_labels(labelled, labelled.labels(answer, self._spellings), self._classes)
        losses = self.losses(labelled)

        def spread(values: np.ndarray) -> np.ndarray:
            everywhere = np.full(len(known), np.nan)
            everywhere[known] = values
            return everywhere

        return {
            name: type(x)(*map(spread, x)) if isinstance(x, tuple) else spread(x)
            for name, x in losses.items()
        }

    def _score(self, file: ResultsFile, labels: Coded, name: str, may_be_lists: bool) -> Scored:
        if name in self._patterns:
            return _from_columns(file, labels, self._patterns[name])
        if may_be_lists and class_scores.holds_lists(file, name):
            return _from_scores(file, labels, class_scores.from_lists(file, labels, name))
        if classifiers.holds_scores(file, labels, name):
            return classifiers.from_one_score(file, labels, name)
        if self._options.classes:
            raise ValueError(f"--classes orders scores, but {quote(name)} holds classes. Omit it.")
        predicted = file.classes(name, self._spellings)
        return classifiers.from_predicted_classes(file, labels, predicted, name)


def _check_new_labels(file: ResultsFile, labels: Coded, classes: Collection[Hashable]) -> None:
    """Warns of labels that the reference lacks, and refuses them if most rows have one."""
    if unseen := [x for x in dict.fromkeys(labels.labels) if x not in classes]:
        problem = f"No reference row has the label {quote_some(unseen)}"
        remedy = "If that marks unlabelled rows, leave those cells blank."
        # The answers to open questions differ from row to row, unlike a mark for no label.
        if (
            len(unseen) == 1
            and labels.by_row((x in unseen for x in labels.labels), bool).mean() > 0.5
        ):
            raise ValueError(f"{file.path}: {problem}, yet most new rows do. {remedy}")
        file.warn(f"{problem}. {remedy}")


def _from_columns(file: ResultsFile, labels: Coded, columns: class_scores.ClassColumns) -> Scored:
    return _from_scores(file, labels, class_scores.from_columns(file, labels, columns))


def _from_scores(file: ResultsFile, labels: Coded, scores: class_scores.ClassScores) -> Scored:
    if (metric := file.options.metric) in DISTANCES:
        raise ValueError(
            f"--metric {metric} takes one number a row; brier takes one for each class"
        )
    return classifiers.from_class_scores(file, labels, scores)


def _fill_patterns(
    sources: Sequence[Source], patterns: list[str], options: Namespace
) -> dict[str, class_scores.ClassColumns]:
    """Fills in `{class}` with each class. The file is read once for its labels to find them."""
    if not patterns:
        return {}
    if options.metric in DISTANCES:
        raise ValueError(f"--metric {options.metric} takes one column a model, and no {_CLASS}")
    file = read_table(sources, [options.label], options)
    labels = file.classes(options.label)
    classes = dict.fromkeys(class_scores.given_classes(file, labels) or labels.labels)
    if len(classes) > _MAX_CLASSES:
        raise ValueError(
            f"{file.path}: column {quote(options.label)} has {len(classes):,} classes, past the "
            f"limit of {_MAX_CLASSES:,}. Compute the losses, and pass --loss."
        )
    return {pattern: {pattern.replace(_CLASS, str(x)): x for x in classes} for pattern in patterns}


def _require_every_logit(file: ResultsFile, pattern: str, named: Sequence[str]) -> None:
    """Refuses a pattern that leaves out a class. That would change the other probabilities."""
    fits = re.compile(".+".join(map(re.escape, caseless(pattern).split(_CLASS))))
    options = file.options
    used = set(map(caseless, [*named, *options.on, options.model or ""]))
    for title in file.titles:
        if fits.fullmatch(caseless(title)) and caseless(title) not in used:
            raise ValueError(
                f"{file.path}: column {quote(title)} fits {quote(pattern)}, but its class is never "
                "a label. Logits are needed for every class, so list them all with --classes."
            )


def _distances(file: ResultsFile, truth: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        losses = abs(file.numbers(name) - truth) ** (1 if file.options.metric == "absolute" else 2)
    file.require(np.isfinite(losses), name, "is so far from the label that the loss overflows in")
    return losses
