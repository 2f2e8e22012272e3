"""Compares the worst-case curves of models that were scored on the same rows."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from typing import Annotated, NamedTuple
from warnings import warn

import numpy as np

from wcgibbs._audit import arguments, bootstrap, caveats
from wcgibbs._audit.comparison import ModelComparison, Pair
from wcgibbs._audit.curves import IntervalCurve
from wcgibbs._audit.intervals import effective_trials, percentile_margins, unseen_rate
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.units import FEW_UNITS, Units, units_of
from wcgibbs._inputs.arrays import (
    ArrayLike,
    Key,
    Labels,
    SupportsArray,
    as_rows,
    host_generator,
    require_shape,
)
from wcgibbs._inputs.frames import index_warnings, named_columns
from wcgibbs._inputs.labels import show
from wcgibbs._inputs.limits import require_within
from wcgibbs._report.progress import progress_bar
from wcgibbs.balls import Ball

_MOST_MODELS = 100
_SCAN = np.append(0, np.geomspace(1e-3, 1, 13))  # Times the largest gamma.
_RARE = 10


class _Model(NamedTuple):
    sample: Sample
    estimate: bootstrap.Estimate
    scanned: np.ndarray  # The risk at the radii between which crossings are sought.


def compare_models(
    losses: Mapping[str, Annotated[ArrayLike, "n"]] | SupportsArray,
    *,
    gammas: Annotated[ArrayLike, "radii"] | None = None,
    ball: Ball | None = None,
    weights: Annotated[ArrayLike, "n"] | None = None,
    cluster: Annotated[Labels, "n"] | None = None,
    key: Key | None = None,
    progress: bool | None = None,
) -> ModelComparison:
    r"""Which model's worst-case risk is lower at each radius, and where the ranking flips.

    Each model meets its own worst case, so two with losses $a$ and $b$ differ by

    $$\max_{q \in \text{ball}} \sum_i q_i a_i - \max_{q \in \text{ball}} \sum_i q_i b_i.$$

    The intervals on that are paired, so they are often far narrower than the models' own. It runs
    on the host.

    Args:
        losses: Each model's name mapped to its losses on the same rows, or a frame of them.
        gammas: The radii to report; 0.001 to 1 by default.
        ball: One of `wcgibbs.balls`; KL by default.
        weights: Sampling weights. Rows of weight 0 are left out, whatever their loss.
        cluster: One label a row, such as a user's id. Rows that share one may be dependent.
        key: Seeds the bootstrap; a fixed seed by default.
        progress: Whether to show a bar; by default on long work in a terminal or notebook.

    Returns:
        A report of each model's curve and of each pair's difference.

    Examples:
        >>> import wcgibbs as wg
        >>> comparison = wg.compare_models({"steady": [1.0, 1.2] * 50, "erratic": [0.0, 2.0] * 50})
        >>> print(f"{comparison.crossings('steady', 'erratic')[0]:.4f}")
        0.0062
    """
    given = dict(losses) if isinstance(losses, Mapping) else named_columns(losses, "losses")
    if given is None or len(set(map(str, given))) < max(len(given), 2):
        raise ValueError(
            "losses must map two or more distinct names to losses, as in {'old': a, 'new': b}; got "
            f"{type(losses).__name__ if given is None else list(given)}"
        )
    require_within(len(given), _MOST_MODELS, "models", "compare the best few")
    titles = {name: f"losses[{name!r}]" for name in given}
    warnings = index_warnings(
        {titles[name]: own for name, own in given.items()}
        | {"weights": weights, "cluster": cluster}
    )
    given = {name: as_rows(own, titles[name]) for name, own in given.items()}
    size = len(next(iter(given.values())))
    live, weights = arguments.as_weights(weights, size)
    for name, own in given.items():
        require_shape(own, (size,), titles[name], "since every model is scored on the same rows")
        given[name] = arguments.live_losses(own, titles[name], live)
    gammas, ball = arguments.as_gammas(gammas, size), arguments.live_ball(ball, live)
    generator = host_generator(key)
    clusters = arguments.as_clusters(cluster, live)
    units = units_of(sum(own / 128 for own in given.values()), weights, clusters, generator)
    counts, radii = (
        bootstrap.draw_counts(units, generator),
        np.union1d(gammas, _SCAN * gammas.max()),
    )
    for sentence in warnings:
        warn(sentence, stacklevel=2)

    models: dict[Hashable, _Model] = {}
    pairs: dict[tuple[Hashable, Hashable], Pair] = {}
    steps = len(given) * (len(gammas) + 1) + len(given) * (len(given) - 1) // 2
    with progress_bar(progress, "compare", steps) as bar:
        for name, own in given.items():
            sample = Sample(own, weights, ball)
            found = bootstrap.estimate(sample, gammas, units, counts, bar.update, paired=True)
            models[name] = _Model(sample, found, np.asarray(sample.curve(radii).risk))
            warnings += [f"{show(name)}: {x}" for x in caveats.of_curve(sample, found, units)]
            bar.update()
        for (a, first), (b, second) in itertools.combinations(models.items(), 2):
            difference, doubts = _difference(first, second, given[a] != given[b], units)
            pairs[a, b] = Pair(difference, _crossings(first, second, radii))
            warnings += [f"{show(a)} less {show(b)}: {x}" for x in doubts]
            bar.update()
    return ModelComparison(
        len(weights),
        caveats.name_of(ball),
        None if clusters is None else int(clusters.max()) + 1,
        {name: model.sample.mean for name, model in models.items()},
        {name: model.estimate.curve for name, model in models.items()},
        warnings + caveats.of_units(units, False),
        pairs,
    )


def _difference(
    first: _Model, second: _Model, differ: np.ndarray, units: Units
) -> tuple[IntervalCurve, list[str]]:
    """The paired difference of two models' risks, and the warnings on its intervals.

    `differ` flags the rows in which their losses differ. The bootstrap only redraws what the sample
    holds, so the intervals are widened where disagreements or errors are too rare for that.
    """
    a, b = first.estimate, second.estimate
    gammas, risk = np.asarray(a.curve.gamma), np.asarray(a.curve.risk - b.curve.risk)
    noise, exact = a.noise.minus(b.noise), a.exact and b.exact
    margins = abs(percentile_margins(noise, units))
    warnings = []
    if not exact or units.clusters is not None:
        warnings += caveats.of_noise(noise, gammas, units, margins.any(0))
    disagreements = np.count_nonzero(units.totals(differ))
    if disagreements < FEW_UNITS and (exact or disagreements < units.blocks / 2):
        rate = unseen_rate(effective_trials(differ, first.sample.shares, units))
        margins = np.hypot(margins, rate * noise.sensitivity)
        warnings += caveats.of_disagreements(disagreements, units, exact)
    # With rare errors, the models' own intervals are combined as if they were independent.
    rare = np.any([own.exact & (own.noise.effective_blocks < _RARE) for own in (a, b)], 0)
    unpaired = [
        np.hypot(a.curve.risk - a.curve.low, b.curve.high - b.curve.risk),
        np.hypot(a.curve.high - a.curve.risk, b.curve.risk - b.curve.low),
    ]
    below, above = np.where(rare, np.maximum(margins, unpaired), margins)
    return IntervalCurve(gammas, risk, risk - below, risk + above), warnings


def _crossings(a: _Model, b: _Model, radii: np.ndarray) -> list[float]:
    from scipy.optimize import brentq

    gaps = a.scanned - b.scanned
    spread = max(abs(own.sample.risk(radii[-1]) - own.sample.mean) for own in (a, b))
    apart = abs(gaps) > 1e-8 * spread + 8 * np.spacing(abs(a.scanned))  # A tie is no flip.
    radii, signs = radii[apart], np.sign(gaps[apart])

    def gap(gamma: float) -> float:
        return (a.sample.risk(gamma) - b.sample.risk(gamma)) / spread

    flips = np.flatnonzero(signs[1:] != signs[:-1])
    return [float(brentq(gap, radii[i], radii[i + 1], xtol=1e-300, rtol=1e-8)) for i in flips]
