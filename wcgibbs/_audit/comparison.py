"""Compares the worst-case curves of models that were scored on the same rows."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Mapping
from typing import Annotated, Any, NamedTuple
from warnings import warn

import numpy as np

from wcgibbs._audit import arguments, bootstrap, caveats, formats, yardstick
from wcgibbs._audit.findings import AuditCurve, IntervalCurve
from wcgibbs._audit.intervals import Noise, effective_trials, percentile_margins, unseen_rate
from wcgibbs._audit.metric_sample import sample_of
from wcgibbs._audit.own_units import converted
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.units import FEW_UNITS, Units, units_of
from wcgibbs._inputs.arrays import (
    ArrayLike,
    Key,
    Labels,
    SupportsArray,
    host_generator,
    require_shape,
    require_within,
)
from wcgibbs._inputs.frames import index_warnings, named_columns
from wcgibbs._inputs.labels import show
from wcgibbs._report.blocks import FIGURES, Heading, Report, Table, Verdict, digits_for
from wcgibbs._report.progress import progress_bar
from wcgibbs.balls import Ball
from wcgibbs.metrics import Metric
from wcgibbs.metrics._builders import MEAN_LOSS, as_metric
from wcgibbs.metrics._links import Link

_MOST_MODELS = 100
_SCAN = np.append(0, np.geomspace(1e-3, 1, 13))  # Where to seek crossings, over the largest gamma.
_FEW_ERRORS = 10


class Pair(NamedTuple):
    difference: IntervalCurve
    crossings: list[float]


class _Model(NamedTuple):
    sample: Sample
    estimate: bootstrap.Estimate
    scanned: np.ndarray  # The risk at the radii between which crossings are sought.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ModelComparison(Report):
    """The result of `compare_models`. It prints as a report, in a terminal or a notebook.

    Attributes:
        rows: How many rows have weight.
        ball: The name of the ball.
        clusters: How many clusters there are, or None without `cluster`.
        means: Each model's mean loss or metric, by name.
        curves: Each model's curve, by name, with the fields of an audit's `curve`.
        warnings: Sentences that say where the figures may mislead.
        metric: The metric's name. Every mean, risk and difference is in its units.
        higher_is_better: Whether the metric is a score, whose worst case is its lowest value.
    """

    rows: int
    ball: str
    clusters: int | None
    means: dict[Hashable, float]
    curves: dict[Hashable, AuditCurve]
    warnings: list[str]
    _pairs: dict[tuple[Hashable, Hashable], Pair]
    metric: str = MEAN_LOSS
    higher_is_better: bool = False
    _yardsticks: dict[float, float] = dataclasses.field(default_factory=dict)

    def difference(self, a: Hashable, b: Hashable) -> IntervalCurve:
        """The worst-case risk of `a` minus that of `b`, with paired 95% intervals.

        Args:
            a: One model's name.
            b: Another model's name.

        Returns:
            The difference at each radius.

        Examples:
            >>> import wcgibbs as wg
            >>> found = wg.compare_models({"a": [1.0, 1.2] * 50, "b": [0.0, 2.0] * 50}, gammas=[0])
            >>> print(f"{found.difference('a', 'b').risk[0]:.2f}")
            0.10
        """
        return self._pair(a, b).difference

    def crossings(self, a: Hashable, b: Hashable) -> list[float]:
        """The radii, from 0 to the largest of `gammas`, at which `a` and `b` change places.

        Args:
            a: One model's name.
            b: Another model's name.

        Returns:
            The radii, rising.

        Examples:
            >>> import wcgibbs as wg
            >>> found = wg.compare_models({"a": [1.0, 1.2] * 50, "b": [0.0, 2.0] * 50}, gammas=[1])
            >>> print(f"{found.crossings('a', 'b')[0]:.4f}")
            0.0062
        """
        return list(self._pair(a, b).crossings)

    def to_dict(self) -> dict[str, object]:
        """The report in built-in types. To store it, use `to_json`.

        Returns:
            The fields, and each pair's difference and crossings.

        Examples:
            >>> import wcgibbs as wg
            >>> found = wg.compare_models({"a": [1.0, 1.2] * 50, "b": [0.0, 2.0] * 50}, gammas=[0])
            >>> found.to_dict()["curves"]["b"]["risk"]
            [1.0]
        """
        return formats.as_built_in(self._stored_fields())

    def to_json(self) -> str:
        """The fields of `to_dict` as strict JSON, with the conventions of `Audit.to_json`.

        Returns:
            One JSON object, on one line.

        Examples:
            >>> import wcgibbs as wg
            >>> found = wg.compare_models({"a": [1.0, 1.2] * 50, "b": [0.0, 2.0] * 50}, gammas=[0])
            >>> found.to_json()[:21]
            '{"format_version": 1,'
        """
        return formats.as_json(self._stored_fields())

    def _stored_fields(self) -> dict[str, Any]:
        differences = [
            {"a": str(a), "b": str(b), **vars(difference), "crossings": crossings}
            for (a, b), (difference, crossings) in self._pairs.items()
        ]
        fields = {
            name: vars(self)[name] for name in ("rows", "ball", "clusters", "means", "curves")
        }
        later = {name: vars(self)[name] for name in ("warnings", "metric", "higher_is_better")}
        return fields | {"differences": differences} | later

    @property
    def _best(self) -> Hashable:
        """The model that does best on the rows as they are."""
        return (max if self.higher_is_better else min)(self.means, key=self.means.__getitem__)

    def _pair(self, a: Hashable, b: Hashable) -> Pair:
        for name in (a, b):
            if name not in self.curves:
                raise ValueError(f"no model is named {name!r}; there are {list(self.curves)}")
        if (a, b) in self._pairs:
            return self._pairs[a, b]
        if a == b:
            gammas = np.asarray(self.curves[a].gamma)
            return Pair(IntervalCurve(gammas, 0 * gammas, 0 * gammas, 0 * gammas), [])
        other, crossings = self._pairs[b, a]  # `0 - x` is used because `-x` would print as -0.
        return Pair(
            IntervalCurve(other.gamma, 0 - other.risk, 0 - other.high, 0 - other.low), crossings
        )

    def _blocks(self) -> list[str | Table]:
        best = self._best
        others = [name for name in self.means if name != best]
        risks = np.array([curve.risk for curve in self.curves.values()])
        gaps = abs(risks[np.isfinite(risks)] - self.means[best])
        digits, name = digits_for(self.means[best], gaps.max(initial=0)), show(self.metric)
        gammas = np.asarray(self.curves[best].gamma)
        header = ["gamma", yardstick.TITLE, *map(show, self.curves)]
        sizes = formats.number_texts(gammas, 4), yardstick.column(self._yardsticks, gammas)
        rows = list(zip(*sizes, *(formats.number_texts(x, digits) for x in risks), strict=True))
        if 0 not in gammas:
            rows.insert(0, ("(no shift)", "", *formats.number_texts(self.means.values(), digits)))
        blocks: list[str | Table] = [
            Verdict(" ".join(self._verdict(best, other) for other in others), "plain"),
            yardstick.explanation(self.ball),
            FIGURES,
            Heading(
                f"Each model's worst {name}, on {formats.count_text(self.rows, self.clusters)}"
            ),
            Table(header, rows, ">" * len(header)),
            Heading("Differences"),
        ]
        for other in others:
            columns = formats.curve_columns(self.difference(other, best), "difference", 4)
            title = f"The worst {name} of {show(other)} minus that of {show(best)}. A difference "
            title += "is clear where its interval leaves out 0:"
            blocks += [title, formats.table_of(columns)]
        return [*blocks, *formats.caveat_blocks(self.warnings)]

    def _verdict(self, a: Hashable, b: Hashable) -> str:
        curve, crossings = self._pair(a, b)
        lower, higher = curve.high < 0, curve.low > 0
        wins = (
            [(a, b, higher), (b, a, lower)]
            if self.higher_is_better
            else [(a, b, lower), (b, a, higher)]
        )
        better = f"{'higher' if self.higher_is_better else 'lower'} worst-case {show(self.metric)}"
        sentences = [
            f"{show(winner)} has a clearly {better} than {show(loser)} "
            f"{_radii_text(curve.gamma, clear)}."
            for winner, loser, clear in wins
            if clear.any()
        ] or [
            f"The data do not tell {show(a)} from {show(b)} by their {show(self.metric)}, at any "
            "size of shift shown."
        ]
        if crossings:
            radii = ", ".join(f"{x:.4g}" for x in crossings)
            doubt = "" if all(clear.any() for *_, clear in wins) else ", which may be noise"
            sentences.append(f"Their ranking flips at gamma = {radii}{doubt}.")
        return " ".join(sentences)


def _radii_text(gammas: np.ndarray, flags: np.ndarray) -> str:
    if flags.all():
        return "at every size of shift shown"
    low, high = gammas[flags].min(), gammas[flags].max()
    if low < high and flags[(low <= gammas) & (gammas <= high)].all():
        return f"from gamma = {low:.4g} to {high:.4g}"
    return "at gamma = " + ", ".join(f"{x:.4g}" for x in gammas[flags])


def compare_models(
    losses: Mapping[str, Annotated[ArrayLike, "n"] | Metric] | SupportsArray,
    *,
    gammas: Annotated[ArrayLike, "radii"] | None = None,
    ball: Ball | None = None,
    weights: Annotated[ArrayLike, "n"] | None = None,
    cluster: Annotated[Labels, "n"] | None = None,
    key: Key | None = None,
    progress: bool | None = None,
) -> ModelComparison:
    r"""Which model's worst-case risk is lower at each radius, and where the ranking flips.

    Each model is scored on its own worst case, so two with losses $a$ and $b$ differ by

    $$\max_{q \in \text{ball}} \sum_i q_i a_i - \max_{q \in \text{ball}} \sum_i q_i b_i.$$

    All models are resampled on the same rows, so the interval of a difference is often far narrower
    than the models' own intervals. It runs on the host.

    Args:
        losses: Each model's name mapped to its losses on the same rows, or a frame of them. Or
            each name mapped to the same one of `wcgibbs.metrics`, for that model.
        gammas: The radii to report; 0.001 to 1 by default.
        ball: One of `wcgibbs.balls`; KL by default.
        weights: Sampling weights, as for `audit`.
        cluster: One label for each row, such as a user's id. Rows that share one may be dependent.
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
        {titles[name]: column for name, column in given.items()}
        | {"weights": weights, "cluster": cluster}
    )
    metrics = {name: as_metric(column, titles[name]) for name, column in given.items()}
    metric = next(iter(metrics.values()))
    live, weights = arguments.as_weights(weights, metric._size)
    gammas, ball = arguments.as_report_gammas(gammas, metric._size), arguments.live_ball(ball, live)
    samples = {}
    for name, own in metrics.items():
        why = "since every model is scored on the same rows"
        require_shape(own._marked, (metric._size,), titles[name], why)
        if (own.name, own._link) != (metric.name, metric._link):
            raise ValueError(
                f"every model must have the same metric; {titles[name]} has {own.name}, and the "
                f"first has {metric.name}"
            )
        samples[name] = sample_of(own, titles[name], live, weights, ball)
    generator = host_generator(key)
    clusters = arguments.as_clusters(cluster, live)
    # The sum only sets the order in which rows are dealt. It is scaled so that it cannot overflow.
    total: Any = sum(x.row_losses / 128 for x in samples.values())
    units = units_of(total, weights, clusters, generator)
    counts = bootstrap.draw_counts(units, generator)
    radii = np.union1d(gammas, _SCAN * gammas.max())
    for sentence in warnings:
        warn(sentence, stacklevel=2)

    models: dict[Any, _Model] = {}
    pairs: dict[tuple[Hashable, Hashable], Pair] = {}
    concerned: dict[str, list[str]] = {}  # Each warning, and the models that it is about.
    steps = len(given) * (len(gammas) + 1) + len(given) * (len(given) - 1) // 2
    with progress_bar(progress, "compare", steps) as bar:
        for name, sample in samples.items():
            found = bootstrap.estimate(sample, gammas, units, counts, bar.update, paired=True)
            scanned = np.asarray(sample.curve(radii).risk)
            models[name] = _Model(sample, _in_own_units(found, metric._link), scanned)
            notes = caveats.about_curve(metric, sample, found, units)
            for sentence in notes + caveats.about_counted(sample, found, units):
                concerned.setdefault(sentence, []).append(show(name))
            bar.update()
        warnings += caveats.with_names(concerned)
        for (a, first), (b, second) in itertools.combinations(models.items(), 2):
            differ = metrics[a]._differs(metrics[b])[live]
            difference, notes = _difference(first, second, differ, units, metric._link)
            pairs[a, b] = Pair(difference, _crossings(first, second, radii))
            warnings += [f"{show(a)} minus {show(b)}: {x}" for x in notes]
            bar.update()
    return ModelComparison(
        len(weights),
        ball._name,
        units.num_clusters,
        {name: metric._link.value(model.sample.mean) for name, model in models.items()},
        {name: model.estimate.curve for name, model in models.items()},
        warnings + caveats.about_units(units, False) + caveats.about_metric(metric),
        pairs,
        metric.name,
        metric.higher_is_better,
        yardstick.at_radii(ball, gammas),
    )


def _in_own_units(found: bootstrap.Estimate, link: Link) -> bootstrap.Estimate:
    """Converts the curve, and its noise to first order."""
    with np.errstate(divide="ignore"):
        slope = np.nan_to_num(link.slope(np.asarray(found.curve.risk)), posinf=0)
    deviations, influence, sensitivity = found.noise
    noise = Noise(deviations * slope, influence * slope, sensitivity * abs(slope))
    return found._replace(curve=converted(found.curve, link), noise=noise)


@np.errstate(invalid="ignore")  # Two ratios may both be infinite.
def _difference(
    first: _Model, second: _Model, differ: np.ndarray, units: Units, link: Link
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
        warnings += caveats.about_noise(noise, gammas, units, margins.max(0) > 0)
    disagreements = units.count(differ)
    if disagreements < FEW_UNITS and (exact or disagreements < units.bundles / 2):
        rate = unseen_rate(effective_trials(differ, first.sample.shares, units))
        # A saturated risk has no sensitivity in this sample, but the population's may have.
        spread = max(_spread(x.sample, link) for x in (first, second))
        margins = np.hypot(margins, rate * np.maximum(noise.sensitivity, spread))
        warnings += caveats.about_disagreements(disagreements, units, exact)
    # Where a model makes few errors, the models' own intervals are combined as if independent.
    rare = np.any([x.exact & (x.noise.effective_bundles < _FEW_ERRORS) for x in (a, b)], 0)
    unpaired = [
        np.hypot(a.curve.risk - a.curve.low, b.curve.high - b.curve.risk),
        np.hypot(a.curve.high - a.curve.risk, b.curve.risk - b.curve.low),
    ]
    below, above = np.where(rare, np.maximum(margins, unpaired), margins)
    return IntervalCurve(gammas, risk, risk - below, risk + above), warnings


def _spread(sample: Sample, link: Link) -> float:
    """How fast the metric changes as mass moves from the best row to the worst, at radius 0."""
    spread = sample.scale * np.ptp(sample.extremes)
    return spread * abs(link.slope(sample.mean)) if spread else 0.0


def _crossings(a: _Model, b: _Model, radii: np.ndarray) -> list[float]:
    """Finds a root of the difference between each two neighbouring radii where its sign changes."""
    from scipy.optimize import brentq

    finite = np.isfinite(a.scanned) & np.isfinite(b.scanned)
    radii, first, second = radii[finite], a.scanned[finite], b.scanned[finite]
    gaps = first - second
    spread = max(abs(x.scanned[finite] - x.sample.mean).max(initial=0) for x in (a, b))
    apart = abs(gaps) > 1e-8 * spread + 8 * np.spacing(abs(first))  # Near ties have no sign.
    radii, signs = radii[apart], np.sign(gaps[apart])

    def gap(gamma: float) -> float:
        return (a.sample.worst_case(gamma).risk - b.sample.worst_case(gamma).risk) / spread

    flips = np.flatnonzero(signs[1:] != signs[:-1])
    return [float(brentq(gap, radii[i], radii[i + 1], xtol=1e-300, rtol=1e-8)) for i in flips]
