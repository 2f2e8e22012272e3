"""The warnings of a report. Each function returns the sentences that apply, if any."""

import numpy as np

from wcgibbs._audit.bootstrap import Estimate
from wcgibbs._audit.findings import Group
from wcgibbs._audit.intervals import Noise, two_outcomes
from wcgibbs._audit.metric_sample import MetricSample
from wcgibbs._audit.sample import Sample
from wcgibbs._audit.units import FEW_UNITS, Units
from wcgibbs._backend.placement import on_cpu_in_float64
from wcgibbs._core.status import Status
from wcgibbs._inputs.labels import show
from wcgibbs._report.blocks import digits_for
from wcgibbs.balls import Ball
from wcgibbs.metrics import Metric
from wcgibbs.metrics._builders import MEAN_LOSS
from wcgibbs.metrics._ranking import Ranking

_SMALL_GROUP = 10
# When fewer units than this account for the variance, benchmarks/coverage.py finds poor coverage.
_HANDFUL = 8
_UNDERCOVERS = "may cover the truth less than 90% of the time"


def about_curve(
    metric: Metric, sample: Sample, found: Estimate, units: Units, focus: float | None = None
) -> list[str]:
    """Warns about one model's curve, and about its worst case at one more radius, `focus`."""
    curve = found.curve
    table = np.array([curve.gamma, curve.status, found.effective_counted])
    if focus is not None:
        worst = sample.worst_case(focus)
        table = np.column_stack([table, (focus, worst.status, sample.effective_counted(worst))])
    gammas, status, effective = table
    sentences = []
    if (saturated := status == Status.SATURATED).any():
        sentences.append(_about_saturation(metric, sample, gammas[saturated].min()))
    if (status == Status.INFEASIBLE).any():
        sentences.append(
            f"The {sample.ball._name} ball is empty below gamma = "
            f"{sample.least_feasible_gamma():.4g}, the least shift that meets its targets, so "
            "the risk there is NaN. Just above it the intervals are unreliable."
        )
    if (failed := np.isnan(curve.high) & ~np.isnan(curve.risk)).any():
        sentences.append(
            f"At gamma = {_listed(np.asarray(curve.gamma)[failed])} the interval is NaN, because "
            "the solver failed on a resample of the rows."
        )
    if not np.ptp(sample.values):
        return [*sentences, _about_constant_loss(metric, sample, found.exact)]
    if found.exact:
        return sentences + _about_rare_errors(sample, units)
    counted = sample.counted(sample.shares)
    rows = 1 / np.sum((counted / counted.sum()) ** 2)
    side = "high" if metric.higher_is_better else "low"
    few = (gammas > 0) & (effective < np.clip(rows / 20, 100, 1000))
    first = gammas[few].min(initial=np.inf)
    if few.any():
        sentences.append(
            f"At gamma = {first:.4g} and above, few rows carry the mass "
            f"({effective[gammas == first][0]:,.0f} effective rows or fewer). There the estimate "
            f"is biased {side}, and its 95% interval is too narrow: it {_UNDERCOVERS}."
        )
    with on_cpu_in_float64():  # A user's own ball is evaluated to find this out.
        reaches_top = sample.ball._reaches_top
    if reaches_top and two_outcomes(sample.values) is None and gammas.any():
        sentences.append(
            f"The {sample.ball._name} ball can move mass to the largest loss however rare that "
            f"is. Unless the sample holds the largest loss that can occur, the result is too "
            f"{side}, and its 95% intervals {_UNDERCOVERS}."
        )
    radii = np.asarray(curve.gamma)
    return sentences + about_noise(found.noise, radii, units, radii < first)


def about_metric(metric: Metric) -> list[str]:
    if not isinstance(metric, Ranking):
        return []
    return [
        "The worst AUC is a local optimum: the search found no lower one nearby, but one may "
        "exist. In a shift of any rows, each class keeps its share of the data."
    ]


def about_noise(noise: Noise, gammas: np.ndarray, units: Units, among: np.ndarray) -> list[str]:
    """Warns if a handful of units make the variance, at any radius that `among` flags."""
    few = among & (noise.effective_bundles < _HANDFUL)
    if not few.any():
        return []
    return [
        f"At gamma = {_listed(gammas[few])}, a handful of {units.name} account for most "
        f"of the uncertainty, so the 95% interval {_UNDERCOVERS}."
    ]


def about_features(unmeasured: np.ndarray, units: Units) -> list[str]:
    """`unmeasured` holds the radii at which too few units carry a shift in the named columns."""
    sentences = [
        "A shift in the named columns keeps the loss at each of their values as it is, so it "
        "cannot see a change in the labels' law: the same inputs coming to have other labels. Its "
        "figures are for the worst such shift that was found. With few rows or a weak pattern, a "
        "worse one may be missed."
    ]
    if unmeasured.size:
        sentences.append(
            f"At gamma = {_listed(unmeasured)} there are too few {units.name} to measure a shift "
            "in those columns. The risk shown is that of a smaller shift, and its interval reaches "
            "up to that for a shift of any rows."
        )
    return sentences


def about_disagreements(count: int, units: Units, exact: bool) -> list[str]:
    """For two models whose losses differ in only `count` rows or clusters."""
    if exact and count:
        return []
    where = f"differ in only {count} of the" if count else "are equal in all the"
    return [
        f"The losses {where} {units.name}. The interval allows for disagreements too rare "
        "to have been seen, if they are no larger than the range of the losses."
    ]


def about_units(units: Units, exact: bool) -> list[str]:
    if units.effective >= FEW_UNITS - 1e-6 or (exact and units.clusters is None):
        return []
    return [
        f"The data amount to only {units.effective:.0f} independent {units.name}, so every "
        f"95% interval {_UNDERCOVERS}."
    ]


def about_scarcity(sample: Sample, found: Estimate, units: Units) -> list[str]:
    """Warns if the data are too few to trust any of one model's intervals."""
    # A few rows of any loss may show two values by chance, so only a 0-1 loss counts as exact.
    exact = found.exact and set(sample.range) <= {0, 1}
    return about_units(units, exact) or about_counted(sample, found, units)


def about_counted(sample: Sample, found: Estimate, units: Units) -> list[str]:
    """Warns if a metric with no exact interval rests on few rows, as AUC may on a rare class."""
    if found.exact or not isinstance(sample, MetricSample):
        return []
    effective = units.subset(slice(None), sample.counted(sample.shares)).effective
    if effective >= _SMALL_GROUP - 1e-6:
        return []
    return [
        f"The {show(sample.metric.name)} rests on only {effective:.0f} of the {units.name}, so "
        f"every 95% interval {_UNDERCOVERS}."
    ]


def about_groups(groups: list[Group], ball: Ball) -> list[str]:
    sentences = []
    if small := sum(group.rows < _SMALL_GROUP for group in groups):
        overstated = ", and the risk when only groups shift is overstated"
        sentences.append(
            f"{small:,} of {len(groups):,} groups have fewer than {_SMALL_GROUP} rows. Their lifts "
            f"are noisy{'' if ball._per_row else overstated}."
        )
    if ball._per_row:
        sentences.append(left_out("groups", ball))
    return sentences


def with_names(concerned: dict[str, list[str]]) -> list[str]:
    """Puts before each warning the names of the models that it is about."""
    return [f"{', '.join(names)}: {sentence}" for sentence, names in concerned.items()]


def left_out(what: str, ball: Ball) -> str:
    return (
        f"The risk when only {what} shift is left out: the {ball._name} ball constrains single "
        f"rows, which {what} do not tell apart."
    )


def _listed(gammas: np.ndarray) -> str:
    return ", ".join(f"{gamma:.4g}" for gamma in gammas[:10]) + " and more" * (len(gammas) > 10)


def _about_saturation(metric: Metric, sample: Sample, gamma: float) -> str:
    top = sample.as_loss(sample.values.max())
    digits = digits_for(top, sample.scale * np.ptp(sample.values))
    where = f"all the mass is on the largest loss in the sample, {top:.{digits}g}"
    if sample.ball._per_row:
        where = "the mass is on the largest losses that its constraints allow"
    if metric.name != MEAN_LOSS:
        where = "only the worst rows of the sample still count"
    return (
        f"The worst case is saturated at gamma = {gamma:.4g} and above: {where}, and the data can "
        "show nothing worse."
    )


def _about_rare_errors(sample: Sample, units: Units) -> list[str]:
    ignored = np.bincount(sample.atom_of, ~sample.searched, len(sample.masses)) > 0
    count = units.count(sample.atom_of == np.where(ignored, np.inf, sample.masses).argmin())
    if units.clusters is not None and count < 2 * _HANDFUL:
        return [
            f"The rarer of the two losses occurs in only {count} of the clusters, too few to show "
            f"how it is spread over them, so the 95% intervals {_UNDERCOVERS}."
        ]
    if count < _HANDFUL and sample.range != (0, 1):
        return [
            f"The loss has only two values here, one in only {count} of the rows. If it can take "
            f"others, the 95% intervals {_UNDERCOVERS}."
        ]
    return []


def _about_constant_loss(metric: Metric, sample: Sample, exact: bool) -> str:
    if isinstance(sample, MetricSample) or metric.higher_is_better:
        allowed = "allow for errors or successes that are too rare to show in this many rows"
        return (
            f"No reweighting of these rows changes the {show(metric.name)}. The intervals "
            f"{allowed if exact else _UNDERCOVERS}."
        )
    if not exact:
        return f"Every loss is the same, so nothing shows its spread: the intervals {_UNDERCOVERS}."
    return (
        f"Every loss is {sample.mean:g}. The intervals assume a 0-1 loss, and allow for a rate of "
        "the other value that is too small to show in this many rows. They do not hold for a loss "
        "that can exceed 1."
    )
