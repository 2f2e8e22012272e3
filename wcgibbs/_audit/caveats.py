"""The sentences that say where a report's figures mislead."""

import numpy as np

from wcgibbs._audit.bootstrap import Estimate
from wcgibbs._audit.findings import Group
from wcgibbs._audit.intervals import Noise, two_outcomes
from wcgibbs._audit.programs import is_by_row
from wcgibbs._audit.sample import Sample, Worst
from wcgibbs._audit.units import FEW_UNITS, Units
from wcgibbs._core.status import Status
from wcgibbs._report.blocks import digits_for
from wcgibbs.balls import Ball, CressieRead, CVaR, Hellinger, ReverseKL, TotalVariation

_SMALL_GROUP = 10
# Below these, benchmarks/coverage.py finds intervals that cover less than 90% of the time.
_FEW_CARRIERS = 8
_SHORT = "may cover the truth less than 90% of the time"
_FEATURES_ONLY = (
    "The risk when only the shift_in columns shift holds the loss given those columns fixed, so it "
    "cannot see a change in the labels' law. It is the risk of the worst shift that was found: its "
    "intervals are for that shift, and with few rows or a weak pattern a worse one may be missed."
)


def name_of(ball: Ball) -> str:
    return type(ball).__name__ + (f"({ball.power:g})" if isinstance(ball, CressieRead) else "")


def of_curve(
    sample: Sample, found: Estimate, units: Units, focus: tuple[float, Worst] | None = None
) -> list[str]:
    """What to know about one model's curve, and about its worst case at one more radius."""
    curve = found.curve
    radii = np.array([curve.gamma, curve.status, curve.effective_rows])
    if focus is not None:
        more = focus[0], focus[1].status, sample.effective_rows(focus[1])
        radii = np.column_stack([radii, more])
    gammas, status, effective = radii
    sentences = []
    if (status == Status.SATURATED).any():
        sentences.append(_saturated(sample, gammas[status == Status.SATURATED].min()))
    if (status == Status.INFEASIBLE).any():
        sentences.append(
            f"The {name_of(sample.ball)} ball is empty below gamma = "
            f"{sample.breaking_gamma(-np.inf):.4g}, the least shift that meets its targets, so "
            "the risk there is NaN. Just above it the intervals are unreliable."
        )
    if (failed := np.isnan(curve.high) & ~np.isnan(curve.risk)).any():
        sentences.append(
            f"At gamma = {_listed(np.asarray(curve.gamma)[failed])} the interval is NaN, because "
            "the solver failed on a resample of the rows."
        )
    if not np.ptp(sample.values):
        return [*sentences, _constant(sample, found.exact)]
    if found.exact:
        return sentences + _of_rare_errors(sample, units)
    rows = 1 / (sample.shares @ sample.shares)
    thin = (gammas > 0) & (effective < np.clip(rows / 20, 100, 1000))
    first = gammas[thin].min(initial=np.inf)
    if thin.any():
        sentences.append(
            f"At gamma = {first:.4g} and above, few rows carry the mass "
            f"({effective[gammas == first][0]:,.0f} effective rows or fewer). There the estimate "
            f"is biased low, and its 95% interval is too narrow: it {_SHORT}."
        )
    if _reaches_the_top(sample.ball) and two_outcomes(sample.values) is None and gammas.any():
        sentences.append(
            f"The {name_of(sample.ball)} ball can move mass to the largest loss however rare that "
            "is. Unless the sample holds the largest loss that can occur, the risk is too low, "
            f"and its 95% intervals {_SHORT}."
        )
    radii = np.asarray(curve.gamma)
    return sentences + of_noise(found.noise, radii, units, radii < first)


def of_noise(noise: Noise, gammas: np.ndarray, units: Units, among: np.ndarray) -> list[str]:
    """A sentence if, at any radius flagged in `among`, too few units show how the risk varies."""
    few = among & (noise.effective_blocks < _FEW_CARRIERS)
    if not few.any():
        return []
    return [
        f"At gamma = {_listed(gammas[few])}, a handful of {_unit_name(units)} account for most "
        f"of the uncertainty, so the 95% interval {_SHORT}."
    ]


def of_features(gammas: np.ndarray, too_few: np.ndarray, units: Units) -> list[str]:
    """`too_few` flags the radii at which the shift in the named columns could not be measured."""
    if not too_few.any():
        return [_FEATURES_ONLY]
    return [
        _FEATURES_ONLY,
        f"At gamma = {_listed(gammas[too_few])} there are too few {_unit_name(units)} to measure a "
        "shift in those columns. The risk shown is that of a smaller shift, and its interval "
        "reaches up to that for a shift of any rows.",
    ]


def of_disagreements(count: int, units: Units, exact: bool) -> list[str]:
    """For two models whose losses differ in only `count` rows or clusters."""
    if exact and count:
        return []
    where = f"differ in only {count} of the" if count else "are equal in all the"
    return [
        f"The losses {where} {_unit_name(units)}. The interval allows for disagreements too rare "
        "to have been seen, if they are no larger than the range of the losses."
    ]


def of_units(units: Units, exact: bool) -> list[str]:
    if units.effective >= FEW_UNITS - 1e-6 or (exact and units.clusters is None):
        return []
    return [
        f"The data amount to only {units.effective:.0f} independent {_unit_name(units)}, so every "
        f"95% interval {_SHORT}."
    ]


def of_groups(groups: list[Group], ball: Ball) -> list[str]:
    sentences = []
    if small := sum(group.rows < _SMALL_GROUP for group in groups):
        overstated = ", and the risk when only groups shift is overstated"
        sentences.append(
            f"{small:,} of {len(groups):,} groups have fewer than {_SMALL_GROUP} rows. Their lifts "
            f"are noisy{'' if is_by_row(ball) else overstated}."
        )
    if groups and is_by_row(ball):
        sentences.append(left_out("groups", ball))
    return sentences


def left_out(what: str, ball: Ball) -> str:
    return (
        f"The risk when only {what} shift is left out: the {name_of(ball)} ball constrains single "
        f"rows, which {what} do not tell apart."
    )


def _listed(gammas: np.ndarray) -> str:
    return ", ".join(f"{gamma:.4g}" for gamma in gammas[:10]) + " and more" * (len(gammas) > 10)


def _unit_name(units: Units) -> str:
    return "rows" if units.clusters is None else "clusters"


def _reaches_the_top(ball: Ball) -> bool:
    """Whether mass costs a bounded amount to put where the reference has almost none."""
    light = isinstance(ball, CressieRead) and ball.power < 1
    return light or isinstance(ball, TotalVariation | Hellinger | ReverseKL)


def _saturated(sample: Sample, gamma: float) -> str:
    top = sample.as_loss(sample.values.max())
    digits = digits_for(top, sample.scale * np.ptp(sample.values))
    where = f"all the mass is on the largest loss in the sample, {top:.{digits}g}"
    if is_by_row(sample.ball):
        where = "the mass is on the largest losses that its constraints allow"
    elif isinstance(sample.ball, CVaR):
        where = f"the worst share holds only the largest loss in the sample, {top:.{digits}g}"
    return (
        f"The {name_of(sample.ball)} ball is saturated at gamma = {gamma:.4g} and above: {where}, "
        "and the data can show nothing worse."
    )


def _of_rare_errors(sample: Sample, units: Units) -> list[str]:
    rarer = sample.atom_of == sample.masses.argmin()
    count = np.count_nonzero(units.totals(rarer))
    if units.clusters is not None and count < 2 * _FEW_CARRIERS:
        return [
            f"The rarer of the two losses occurs in only {count} of the clusters, too few to show "
            f"how it bunches, so the 95% intervals {_SHORT}."
        ]
    if count < _FEW_CARRIERS and list(sample.as_loss(sample.values)) != [0, 1]:
        return [
            f"The loss has only two values here, one in only {count} of the rows. If it can take "
            f"others, the 95% intervals {_SHORT}."
        ]
    return []


def _constant(sample: Sample, exact: bool) -> str:
    if exact:
        return (
            f"Every loss is {sample.mean:g}. The intervals take it for a 0-1 loss, and allow for a "
            "rate of the other value too small to have shown in this many rows. They do not hold "
            "for a loss that can exceed 1."
        )
    return f"Every loss is the same, so the data cannot show how it varies: the intervals {_SHORT}."
