"""How often the intervals of `audit_shift` are right: `python -m benchmarks.new_data_coverage`.

It prints the coverage table in docs/new-data.md. The labels' law never changes, so `from_labels`
is truly 0. True values are counted on a million new rows.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import special
from sklearn import metrics

import wcgibbs as wg
from benchmarks.coverage import Case, Generator, clusters, main

_LABELS = 100
# Each takes the labels and the scores. The second of a pair does not use the library.
_METRICS: dict[str, tuple[Callable[..., Any], Callable[..., float]]] = {
    "error": (lambda y, s: abs(y - (s > 0)), lambda y, s: np.mean(y != (s > 0))),
    "squared error": (lambda y, s: (y - s) ** 2, metrics.mean_squared_error),
    "F1": (lambda y, s: wg.metrics.f1(y, s > 0), lambda y, s: metrics.f1_score(y, s > 0)),
}


def draw(rng: Generator, rows: int, moved: float, by_user: bool) -> tuple[np.ndarray, np.ndarray]:
    """Three columns, the first of which is the model's score, and the labels."""
    table = rng.normal([moved - 1, 0, 0], size=(rows, 3))
    logits = 2 * table[:, 0] + table[:, 1]
    if by_user:  # A user's rows share a column, and a tendency that no column shows.
        users = clusters(rows)
        table[:, 2], tendency = rng.normal(size=(2, users.max() + 1))[:, users]
        logits += tendency
    return table, 1.0 * (rng.random(rows) < special.expit(logits))


def case(metric: str, rows: int, moved: float, by_user: bool = False) -> Case:
    build, oracle = _METRICS[metric]
    options: dict[str, Any] = dict.fromkeys(["cluster", "new_cluster"] * by_user, clusters(rows))

    @functools.cache
    def truth() -> float:
        table, labels = draw(np.random.default_rng(1), 10**6, moved, by_user)
        return oracle(labels, table[:, 0])

    def trial(rng: Generator) -> dict[str, bool]:
        (table, labels), (new, new_labels) = (draw(rng, rows, x, by_user) for x in (0, moved))
        run = functools.partial(wg.audit_shift, build(labels, table[:, 0]), table, new, **options)
        few = np.where(rng.permutation(rows) < _LABELS, new_labels, np.nan)
        some, every = (build(x, new[:, 0]) for x in (few, new_labels))
        blind, partly, fully = run(), run(new_losses=some), run(new_losses=every)
        low, high = np.array([fully.from_labels_low, fully.from_labels_high])
        return {
            "estimate, no labels": blind.low <= truth() <= blind.high,
            f"estimate, {_LABELS} labels": partly.low <= truth() <= partly.high,
            "`from_labels`, all labels": low <= 0 <= high,
        }

    name = f"{metric}, {rows:,} rows{' of 50 users' * by_user}, the score moved by {moved:g}"
    return Case(name, trial)


def cases() -> Iterator[Case]:
    yield from (case("error", 300, moved) for moved in (0, 1))
    yield from (case("squared error", 300, 1), case("F1", 300, 0.2))
    yield case("error", 1000, 0.2, by_user=True)


if __name__ == "__main__":
    main(cases, __doc__)
