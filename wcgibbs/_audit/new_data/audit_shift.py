"""`audit_shift`, which says what a metric is on new rows, and why it changed."""

from __future__ import annotations

import dataclasses
import math
from typing import Annotated, Any
from warnings import warn

import numpy as np

from wcgibbs._audit import arguments
from wcgibbs._audit.metric_sample import sample_of
from wcgibbs._audit.new_data import estimates, figures, wording  # noqa: F401  (Registers charts.)
from wcgibbs._audit.new_data.balance import balance
from wcgibbs._audit.new_data.columns import Column, as_column, length_of, tables_of
from wcgibbs._audit.new_data.estimates import UNKNOWN, Estimate, Labelled
from wcgibbs._audit.new_data.models import Scores, Side, cross_fit, fold_count
from wcgibbs._audit.new_data.record import ColumnShift
from wcgibbs._audit.new_data.result import ShiftAudit
from wcgibbs._audit.units import units_of
from wcgibbs._inputs.arrays import ArrayLike, Key, Labels, host_generator
from wcgibbs._inputs.extras import import_extra
from wcgibbs._inputs.frames import index_warnings
from wcgibbs._report.progress import progress_bar
from wcgibbs.balls import KL
from wcgibbs.metrics import Metric
from wcgibbs.metrics._builders import as_metric

_LEAST_ROWS, _LEAST_CLUSTERS = 20, 10
_LEAST_EFFECT = 0.1


def audit_shift(
    losses: Annotated[ArrayLike, "n"] | Metric,
    features: Labels,
    new_features: Labels,
    *,
    new_losses: Annotated[ArrayLike, "m"] | Metric | None = None,
    limit: float | None = None,
    weights: Annotated[ArrayLike, "n"] | None = None,
    cluster: Annotated[Labels, "n"] | None = None,
    key: Key | None = None,
    new_weights: Annotated[ArrayLike, "m"] | None = None,
    new_cluster: Annotated[Labels, "m"] | None = None,
    progress: bool | None = None,
) -> ShiftAudit:
    r"""How far new rows have moved from labelled ones, and what the model's metric is on them.

    It finds weights $q$ under which the reference rows resemble the new ones, and estimates the
    new mean loss by $\sum_i q_i \ell_i$. That assumes that the labels depend on the columns as they
    did before. With `new_losses` it measures the change, and says how much of it that assumption
    misses. It declines to estimate if too few new rows resemble any reference row.

    It runs on the host, and needs the `shift` extra.

    Args:
        losses: One finite loss for each held-out reference row, or one of `wcgibbs.metrics`.
        features: The reference rows' columns: a frame, a mapping from names to columns, or a
            matrix. They hold numbers, dates or labels, and may have missing values. Include the
            model's score or prediction. Leave out the label, ids, and the column that tells the
            tables apart.
        new_features: The same columns of the new rows. Any others are ignored.
        new_losses: The new rows' losses, or the same metric of them. A NaN loss or a missing label
            marks an unlabelled row.
        limit: The worst value that is acceptable, in the metric's units. It gives a verdict.
        weights: Sampling weights of the reference rows. Rows of weight 0 are left out.
        cluster: One label for each reference row, such as a user's id. Rows that share one may be
            dependent.
        key: Seeds the folds; a fixed seed by default.
        new_weights: As `weights`, for the new rows.
        new_cluster: As `cluster`, for the new rows.
        progress: Whether to show a bar; by default on long work in a terminal or notebook.

    Returns:
        A report that prints as text, and can be stored as JSON or HTML.

    Examples:
        >>> import wcgibbs as wg
        >>> errors = [1, 0] * 100 + [0] * 800
        >>> site, new_site = ["a"] * 200 + ["b"] * 800, ["a"] * 600 + ["b"] * 400
        >>> report = wg.audit_shift(errors, {"site": site}, {"site": new_site})
        >>> print(f"{report.reference:.2f} {report.estimate:.2f} {report.columns[0].name}")
        0.10 0.30 site
    """
    import_extra("sklearn.ensemble", "shift")
    table, new_table = tables_of(features, new_features)
    warnings = _index_warnings("", losses, weights, cluster, table)
    warnings += _index_warnings("new_", new_losses, new_weights, new_cluster, new_table)
    for sentence in warnings:
        warn(sentence, stacklevel=2)
    metric = as_metric(losses, "losses")
    limit = arguments.as_limit(limit, metric)
    generator, first = host_generator(key), next(iter(new_table))
    live, old = _side("", metric._size, weights, cluster, 0, generator)
    size = length_of(new_table[first], f"new_features[{first!r}]")
    new_live, new = _side("new_", size, new_weights, new_cluster, len(old.rows), generator)
    reference = _labelled(metric, "losses", live, old)
    labelled = None if new_losses is None else _labels(new_losses, metric, new_live, new, warnings)

    # The threads of OpenMP and BLAS spin while they wait for each other, at each of the many small
    # steps here. On a machine with other work, that costs far more than a second thread saves.
    with (
        import_extra("threadpoolctl", "shift").threadpool_limits(1),
        progress_bar(progress, "audit_shift", len(table) + fold_count(old, new) + 2) as bar,
    ):
        columns = []
        for name in table:
            pair, shares = (table[name], new_table[name]), (old.shares, new.shares)
            columns.append(as_column(name, pair, (live, new_live), shares, warnings))
            bar.update()
        scores = cross_fit(columns, old, new, reference.sample.row_values, generator, bar.update)
        report, expected = _from_columns(reference, new, live, columns, scores)
        bar.update()
        if labelled is not None:
            if move := estimates.left_unlabelled(columns, labelled.side):
                warnings.append(wording.about_uneven_labels(*move))
            labelled = _made_typical(labelled, new, columns, scores)
            report = _with_labels(report, expected, reference, labelled, new, columns, scores)
        bar.update()
    found = old.shares if np.isnan(expected.risk) else report.weights[live]
    units = old.units.subset(slice(None), found), (labelled.side if labelled else new).units
    warnings += report.warnings + wording.caveats(report, *units)
    return dataclasses.replace(
        report, limit=limit, verdict=_verdict(report, limit), warnings=warnings
    )


def _index_warnings(
    prefix: str, losses: Any, weights: Any, cluster: Any, table: dict[str, Any]
) -> list[str]:
    named = {"losses": losses, "weights": weights, "cluster": cluster}
    named |= {f"features[{name!r}]": column for name, column in table.items()}
    return index_warnings({prefix + name: value for name, value in named.items()})


def _side(
    prefix: str, size: int, weights: Any, cluster: Any, start: int, generator: np.random.Generator
) -> tuple[np.ndarray, Side]:
    """One table's mask of the rows that have weight, and those rows."""
    try:
        live, weights = arguments.as_weights(weights, size)
        clusters = arguments.as_clusters(cluster, live)
    except ValueError as error:  # Each of these messages starts with the argument's name.
        raise ValueError(prefix + str(error)) from None
    count = len(weights) if clusters is None else int(clusters.max()) + 1
    if len(weights) < _LEAST_ROWS or count < _LEAST_CLUSTERS:
        raise ValueError(
            f"{prefix}features needs at least {_LEAST_ROWS} rows with weight, in {_LEAST_CLUSTERS} "
            f"clusters if there are any; got {len(weights)} rows"
            + ("" if clusters is None else f" in {count} clusters")
        )
    rows = start + np.arange(len(weights))
    return live, Side(rows, weights / weights.sum(), units_of(rows, weights, clusters, generator))


def _labelled(metric: Metric, name: str, kept: np.ndarray, side: Side) -> Labelled:
    sample = sample_of(metric, name, kept, side.shares, KL())
    return Labelled(metric if kept.all() else metric._take(kept), sample, side)


def _labels(
    new_losses: Any, metric: Metric, live: np.ndarray, side: Side, warnings: list[str]
) -> Labelled | None:
    """The new rows that have a label, or None if they tell nothing."""
    new = as_metric(new_losses, "new_losses")
    if (type(new), new.name, new._link_name) != (type(metric), metric.name, metric._link_name):
        raise ValueError(f"new_losses must be the {metric.name}, as losses is; got the {new.name}")
    if new._size != len(live):
        raise ValueError(
            f"new_losses must have one entry for each of the {len(live):,} rows of new_features, "
            f"with NaN where there is no label; got {new._size:,}"
        )
    kept = live & ~new._missing
    if not kept.any():
        return None
    arguments.live_losses(new._marked, "new_losses", kept)
    if not np.isfinite(new._take(kept)._value(np.ones(kept.sum()))):
        warnings.append(
            f"The new labels ({kept.sum():,} in all) were not used: their {new.name} is not "
            f"defined, since {new._undefined}."
        )
        return None
    return _labelled(new, "new_losses", kept, side.subset(kept[live]))


def _in_units(metric: Metric, estimate: Estimate) -> tuple[float, float, float]:
    """An estimate of the risk as the metric's value, and the low and high ends of its interval."""
    value, *ends = (float(metric._link.value(np.float64(x))) for x in estimate)
    return value, min(ends), max(ends)


def _from_columns(
    reference: Labelled, new: Side, live: np.ndarray, columns: list[Column], scores: Scores
) -> tuple[ShiftAudit, Estimate]:
    """All that the columns alone can tell."""
    metric, _, old = reference
    matched = estimates.matched_rows(old, new, scores)
    overlap = 1.0 if matched.all() else float(new.shares[matched].sum())
    expected, weights, effective = UNKNOWN, np.full(len(live), np.nan), 0.0
    if overlap >= estimates.LEAST_OVERLAP:
        start = estimates.by_classifier(old, scores)
        shares = balance(columns, scores, old.rows, start, new.rows, new.shares)
        effective = estimates.effective_rows(shares)
        if effective >= estimates.LEAST_EFFECTIVE_ROWS:
            expected = estimates.without_labels(reference, new, shares, overlap)
            weights[live], weights[~live] = shares, 0
    before, declined = metric._value(old.shares), np.isnan(expected.risk)
    moves = []
    for column in columns:
        after = np.nan if declined else metric._value(estimates.matching_one(column, old))
        moves.append(ColumnShift(column.feature.name, after - before, *column.largest_move()))
    moves.sort(key=lambda x: -abs(x.new_share - x.share if declined else x.effect))
    value, low, high = _in_units(metric, expected)
    report = ShiftAudit(
        estimate=value,
        low=low,
        high=high,
        kl=estimates.distance(old, new, scores),
        effective_rows=effective,
        overlap=overlap,
        weights=weights,
        columns=moves,
        warnings=[],
        metric=metric.name,
        higher_is_better=metric.higher_is_better,
        reference=before,
        without_labels=value,
        rows=len(old.rows),
        new_rows=len(new.rows),
    )
    return report, expected


def _with_labels(
    report: ShiftAudit,
    expected: Estimate,
    reference: Labelled,
    labelled: Labelled,
    new: Side,
    columns: list[Column],
    scores: Scores,
) -> ShiftAudit:
    """Measures the metric on the labelled new rows, and splits its change."""
    metric, side = reference.metric, labelled.side
    extremes = estimates.extremes_of(reference.sample, labelled.sample)
    measured = labelled.measure(side.shares, extremes)
    warnings = []
    if move := estimates.left_unlabelled(columns, side):
        measured = estimates.widened(measured, abs(move[2] - move[1]), extremes)
        warnings.append(wording.about_untypical_labels(*move))
    shrunk = estimates.shrinkage(measured, expected.risk, side, new)
    risk = measured.risk + (shrunk and shrunk * (expected.risk - measured.risk))
    value, low, high = _in_units(metric, measured._replace(risk=risk))
    from_labels = below = above = np.nan
    if not np.isnan(expected.risk):
        shared = estimates.on_shared_part(reference, labelled, columns, scores)
        before, after = (_in_units(metric, x) for x in shared)
        change = after[0] - before[0]
        from_labels = (1 - shrunk) * change  # The estimate without labels takes it to be 0.
        below = change - math.hypot(after[0] - after[1], before[2] - before[0])
        above = change + math.hypot(after[2] - after[0], before[0] - before[1])
    return dataclasses.replace(
        report,
        estimate=value,
        low=low,
        high=high,
        labelled_rows=len(side.rows),
        gap=value - report.reference,
        from_features=value - report.reference - from_labels,
        from_labels=from_labels,
        from_labels_low=min(below, from_labels),
        from_labels_high=max(above, from_labels),
        gamma_needed=reference.sample.breaking_gamma(risk),
        measured=_in_units(metric, measured)[0],
        warnings=warnings,
    )


def _made_typical(labelled: Labelled, new: Side, columns: list[Column], scores: Scores) -> Labelled:
    """Reweights the rows that got a label to resemble all the new rows."""
    rows, shares, units = labelled.side
    if len(rows) == len(new.rows):
        return labelled
    # A column that did not matter in the reference may matter to the new labels.
    scores = scores._replace(effects=scores.effects.clip(_LEAST_EFFECT))
    shares = balance(columns, scores, rows, shares, new.rows, new.shares)
    return labelled._replace(side=Side(rows, shares, units.subset(slice(None), shares)))


def _verdict(report: ShiftAudit, limit: float | None) -> str | None:
    if limit is None:
        return None
    sign = -1 if report.higher_is_better else 1
    excesses = sign * (np.array([report.low, report.high]) - limit)
    return "within" if (excesses <= 0).all() else "beyond" if (excesses > 0).all() else "unclear"
