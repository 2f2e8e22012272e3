"""`audit`, which turns per-example losses into a robustness report."""

from __future__ import annotations

import dataclasses
from typing import Annotated
from warnings import warn

import numpy as np

from wcgibbs._audit import arguments, bootstrap, caveats, yardstick
from wcgibbs._audit.certificate import as_capped_units, as_loss_range, certify
from wcgibbs._audit.features import as_feature
from wcgibbs._audit.findings import AuditCurve, Row
from wcgibbs._audit.groups import with_groups
from wcgibbs._audit.metric_sample import sample_of
from wcgibbs._audit.own_units import in_own_units, range_of_losses
from wcgibbs._audit.result import Audit
from wcgibbs._audit.shift import FOLDS, with_shift_in
from wcgibbs._audit.units import units_of
from wcgibbs._inputs.arrays import ArrayLike, Key, Labels, host_generator
from wcgibbs._inputs.extras import import_extra
from wcgibbs._inputs.frames import index_warnings
from wcgibbs._report.progress import progress_bar
from wcgibbs.balls import Ball
from wcgibbs.metrics import Metric
from wcgibbs.metrics._builders import as_metric
from wcgibbs.metrics._ratios import Mean

_USUAL_GAMMA = 0.1  # Without a limit, rows and groups are described at the radius nearest to this.
_HEAVIEST_ROWS = 10


def audit(
    losses: Annotated[ArrayLike, "n"] | Metric,
    *,
    gammas: Annotated[ArrayLike, "radii"] | None = None,
    limit: float | None = None,
    by: Labels | None = None,
    weights: Annotated[ArrayLike, "n"] | None = None,
    key: Key | None = None,
    ball: Ball | None = None,
    shift_in: Labels | None = None,
    cluster: Annotated[Labels, "n"] | None = None,
    progress: bool | None = None,
    loss_range: Annotated[ArrayLike, "2"] | None = None,
    max_weight: float | None = None,
) -> Audit:
    r"""How bad a mean loss or a metric can get as the data shifts, and who would bear it.

    With $p$ the rows' shares, it reports at each radius $\gamma$

    $$\max_{q \in \text{ball}(p, \gamma)} \sum_i q_i \ell_i.$$

    It runs on the host's CPU, and in float64 whether or not JAX has that enabled.

    Args:
        losses: One finite loss for each held-out row, from any framework. Or one of
            `wcgibbs.metrics`, and the report is then in its units.
        gammas: The radii to report; 0.001 to 1 by default.
        limit: The worst value that is acceptable: a ceiling on a loss, or a floor on a score such
            as F1. The report then leads with a verdict, and the gamma that reaches the limit.
        by: Column names, each mapped to one label for each row; or a frame or a named column of
            pandas, Polars or PyArrow. Each combination of labels is a group. Labels are of any
            type, and missing is a label of its own. Rows are matched by position, with a warning
            if pandas indexes disagree.
        weights: Sampling weights. Rows of weight 0 are left out, whatever their loss, unless the
            ball has `unseen=True`.
        key: Seeds the bootstrap, the folds and the shuffles; a fixed seed by default.
        ball: One of `wcgibbs.balls`; KL by default.
        shift_in: Columns of numbers, dates or labels, given as for `by`. They may have missing
            values. The report adds the risk when only their distribution shifts, and slices of
            high loss. It needs the `shift` extra.
        cluster: One label for each row, such as a user's id. Rows that share one may be dependent.
        progress: Whether to show a bar; by default on long work in a terminal or notebook.
        loss_range: The least and the largest loss that can occur, such as `(0, 1)`. The report adds
            a certificate, as from `bounds.worst_case_risk`. It is refused for `WithinGroups` and
            `Moments`. Among the metrics, `accuracy` takes `(0, 1)` and `rmse` the range of the
            absolute error.
        max_weight: The largest total weight that a row, or a cluster if there are any, can have;
            it must be known before the sample is seen. The certificate then comes from
            `bounds.betting`. With unequal `weights` or a shared `cluster`, `loss_range` needs it.

    Returns:
        A report that prints as text, and can be stored as JSON or HTML.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.audit([0.0, 1.0, 3.0], limit=2.1313622).breaking_gamma:.3f}")
        0.200
    """
    by, shift_in = arguments.columns_of(by, "by"), arguments.columns_of(shift_in, "shift_in")
    if shift_in:
        import_extra("sklearn", "shift")
    warnings = index_warnings(
        {"losses": losses, "weights": weights, "cluster": cluster}
        | {f"by[{name!r}]": column for name, column in by.items()}
        | {f"shift_in[{name!r}]": column for name, column in shift_in.items()}
    )
    metric = as_metric(losses, "losses")
    gammas = arguments.as_report_gammas(gammas, metric._size)
    limit = arguments.as_limit(limit, metric)
    most_risk = None if limit is None else float(metric._link.risk(limit))
    live, relative = arguments.as_weights(weights, metric._size)
    ball = arguments.live_ball(ball, live)
    sample = sample_of(metric, "losses", live, relative, ball)
    losses = metric.losses if isinstance(metric, Mean) else _spread(sample.row_losses, live)
    kept, clusters = losses[live], arguments.as_clusters(cluster, live)
    capped = as_capped_units(max_weight, weights, clusters, live, len(gammas))
    ends = as_loss_range(
        range_of_losses(loss_range, metric), losses, live, relative, clusters, ball, capped
    )
    for sentence in warnings:
        warn(sentence, stacklevel=2)
    # The progress bar counts columns, radii and folds.
    steps = 2 + len(gammas) + 2 * len(by)
    steps += len(shift_in) + FOLDS + len(np.union1d(0, gammas)) + 1 if shift_in else 0

    with progress_bar(progress, "audit", steps) as bar:
        columns, features = {}, []
        for name, column in by.items():
            columns[name] = arguments.live_labels(column, f"by[{name!r}]", live)
            bar.update()
        for name, column in shift_in.items():
            features.append(as_feature(name, column, live, warnings))
            bar.update()
        generator = host_generator(key)
        units = units_of(kept, relative, clusters, generator)
        counts = bootstrap.draw_counts(units, generator)
        # With separate generators, adding `by` changes no figure of `shift_in`, nor the reverse.
        for_groups, for_features = generator.spawn(2)
        bar.update()

        found = bootstrap.estimate(sample, gammas, units, counts, bar.update)
        breaking = None if most_risk is None else sample.breaking_gamma(most_risk)
        focus = _focus(found.curve, breaking)
        at_focus = sample.worst_case(focus)
        if np.isnan(at_focus.risk):  # The ball is on the edge of being empty at that radius.
            at_focus = sample.worst_case(focus := _focus(found.curve, None))
        worst = _spread(sample.row_weights(at_focus), live)
        if not sample.masses[-1]:  # The largest loss is that of an unseen row.
            worst[losses.argmax()] = at_focus.masses[-1]
        warnings += caveats.about_curve(metric, sample, found, units, focus)
        too_few = caveats.about_scarcity(sample, found, units)
        report = Audit(
            rows=len(kept),
            mean=sample.mean,
            limit=limit,
            breaking_gamma=breaking,
            curve=found.curve,
            group_curve=None,
            gamma=focus,
            groups=[],
            heaviest_rows=_heaviest_rows(losses, worst),
            weights=worst,
            warnings=warnings + too_few + caveats.about_metric(metric),
            ball=ball._name,
            clusters=units.num_clusters,
            certificate=certify(kept, ends, ball, gammas, most_risk, capped) if ends else None,
            metric=metric.name,
            higher_is_better=metric.higher_is_better,
            _interval=bootstrap.interval_at(sample, 0.0, units, counts),
            _too_few=bool(too_few),
            _yardsticks=yardstick.at_radii(ball, [*gammas, focus]),
            _loss_title=_loss_title(metric),
        )
        if limit is not None:
            small = bootstrap.interval_at(
                sample, yardstick.largest_small_gamma(ball), units, counts
            )
            report = dataclasses.replace(report, _after_small_shift=small[1])
        bar.update()
        if columns:
            report = with_groups(report, columns, sample, units, live, for_groups)
            bar.update(len(columns))
        if features:
            report = with_shift_in(report, features, sample, units, live, for_features, bar.update)
    return in_own_units(report, metric._link)


def _loss_title(metric: Metric) -> str:
    if not isinstance(metric, Mean):
        return "influence"
    return "squared error" if metric.name == "RMSE" else "loss"


def _spread(values: np.ndarray, live: np.ndarray) -> np.ndarray:
    """Puts the live rows' values in their places among all the rows. The others get 0."""
    everywhere = np.zeros(len(live))
    everywhere[live] = values
    return everywhere


def _focus(curve: AuditCurve, breaking: float | None) -> float:
    """The radius at which rows and groups are described."""
    if breaking is not None and 0 < breaking < np.inf:
        return breaking
    gammas = np.asarray(curve.gamma)[~np.isnan(curve.risk)]
    return float(min(gammas, key=lambda g: abs(np.log(g / _USUAL_GAMMA)) if g else np.inf))


def _heaviest_rows(losses: np.ndarray, worst: np.ndarray) -> list[Row]:
    """The rows with most mass. Among equals, the earlier row comes first."""
    count = min(_HEAVIEST_ROWS, int(np.count_nonzero(worst)))
    rows = np.flatnonzero(worst >= np.partition(worst, -count)[-count])
    rows = rows[np.argsort(-worst[rows], kind="stable")[:count]]
    return [Row(int(i), float(losses[i]), float(worst[i])) for i in rows]
