"""Risks against the radius, and against the steps of training."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from wcgibbs._audit.comparison import ModelComparison
from wcgibbs._audit.findings import AuditCurve
from wcgibbs._audit.result import Audit
from wcgibbs._core.status import Status
from wcgibbs._worst_case.solutions import RiskCurve
from wcgibbs.metrics._builders import MEAN_LOSS
from wcgibbs.plot import _drawing as drawing
from wcgibbs.train import Fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D


def risk_curves(
    curves: RiskCurve | Audit | ModelComparison | Mapping[str, RiskCurve | Audit],
    ax: Axes | None = None,
) -> Axes:
    """The worst-case risk against gamma, with hollow marks where the ball is saturated.

    Args:
        curves: A result, or a mapping from names to results. A `RiskCurve` from a `vmap` draws one
            line for each lane. An `Audit` adds its interval, its limit and its certificate. A lone
            `Audit` also adds the risk if only groups or named columns shift. A `ModelComparison`
            draws each model with its interval.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.

    Examples:
        >>> import wcgibbs as wg
        >>> curve = wg.risk_curve(wg.Measure.empirical([0.0, 1.0, 3.0]), lambda z: z, [0, 0.2, 5])
        >>> wg.plot.risk_curves(curve).get_ylabel()
        'worst-case risk'
    """
    given = curves.curves if isinstance(curves, ModelComparison) else curves
    named = drawing.by_name(given, (RiskCurve, Audit))
    balls = {x.ball for x in (curves, *dict(named).values()) if hasattr(x, "ball")}
    metrics = {x.metric for x in (curves, *dict(named).values()) if hasattr(x, "metric")}
    ball, metric = (x.pop() if len(x) == 1 else None for x in (balls, metrics))
    ax = drawing.axes(ax, _radius_label(ball), _worst_label(metric))
    radii = []
    for name, result in named:
        curve = result.curve if isinstance(result, Audit) else result
        risks = drawing.only_answers(ax, curve.status, curve.risk)
        for label, gamma, risk, status in drawing.lanes_of(name, curve.gamma, risks, curve.status):
            line = _add_curve(ax, gamma, risk, label, "." if len(gamma) < 16 else "")
            if (saturated := status == Status.SATURATED).any():
                first = gamma[saturated].argmin()
                _add_rings(ax, gamma[saturated][first], risk[saturated][first], line)
            radii.append(gamma)
        if isinstance(curve, AuditCurve):
            _add_band(ax, curve, line)
        if isinstance(result, Audit) and result.certificate is not None:
            label = f"{name}, certified" if name else "certified"
            bound = _add_curve(ax, gamma, result.certificate.risk, label, "v")
            bound.set(color=line.get_color(), linestyle="-.", markersize=4)
    if (
        len(named) == 1
        and isinstance(result, Audit)
        and (result.group_curve or result.feature_curve)
    ):
        line.set_label(name or "any row may shift")
        _add_narrower_shifts(ax, result)
    for limit in {x.limit for _, x in named if isinstance(x, Audit)} - {np.inf, -np.inf}:
        if limit is not None:
            ax.axhline(limit, label=f"limit {limit:g}", **drawing.GUIDE)
    _scale_radii(ax, np.concatenate(radii))
    return drawing.add_legend(ax)


def _add_narrower_shifts(ax: Axes, report: Audit) -> None:
    gamma = report.curve.gamma
    if report.group_curve is not None:
        line = _add_curve(ax, gamma, report.group_curve.risk, "only groups shift")
        if (risk := report.shuffled_group_risk) is not None:
            shuffled = _add_curve(ax, gamma, risk, "the same, with random groups", "")
            shuffled.set(color=line.get_color(), linestyle=":")
    if (curve := report.feature_curve) is not None:
        _add_band(ax, curve, _add_curve(ax, gamma, curve.risk, "only named columns shift"))


def differences(comparison: ModelComparison, ax: Axes | None = None) -> Axes:
    """Each model's worst-case risk minus that of the model that does best with no shift.

    The bands are paired 95% intervals, and a ring marks where the ranking flips.

    Args:
        comparison: The result of `compare_models`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.

    Examples:
        >>> import wcgibbs as wg
        >>> comparison = wg.compare_models({"a": [0.0, 1.0, 3.0], "b": [1.0, 2.0, 2.0]})
        >>> wg.plot.differences(comparison).lines[0].get_label()
        'b less a'
    """
    best = drawing.expect(comparison, (ModelComparison,))._best
    ax = drawing.axes(
        ax, _radius_label(comparison.ball), f"difference in {_worst_label(comparison.metric)}"
    )
    radii = np.asarray(comparison.curves[best].gamma)
    for name in (name for name in comparison.means if name != best):
        curve = comparison.difference(name, best)
        label = drawing.literal(f"{drawing.short(name)} less {drawing.short(best)}")
        line = _add_curve(ax, radii, curve.risk, label)
        _add_band(ax, curve, line)
        flips = [gamma for gamma in comparison.crossings(name, best) if gamma >= radii.min()]
        _add_rings(ax, flips, np.zeros(len(flips)), line)
    ax.axhline(0, **drawing.GUIDE)
    _scale_radii(ax, radii)
    return drawing.add_legend(ax)


def history(fits: Fit | Mapping[str, Fit], ax: Axes | None = None) -> Axes:
    """The objective at each step. In a long run, neighbouring steps are averaged.

    A run with `validation` adds its validation risk, dashed, with a mark at the step it returned.

    Args:
        fits: The result of `train.fit`, or a mapping from names to such results.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.

    Examples:
        >>> import optax
        >>> import wcgibbs as wg
        >>> rows, sgd = [0.0, 1.0, 3.0], optax.sgd(0.1)
        >>> fit = wg.train.fit(lambda w, z: (w - z) ** 2, 0.0, rows, sgd, gamma=0.2, steps=3)
        >>> print(wg.plot.history(fit).lines[0].get_xdata())
        [0 1 2]
    """
    named = drawing.by_name(fits, (Fit,))
    ax = drawing.axes(ax, "step", "training objective")
    for name, result in named:
        drawn = []
        for label, values in drawing.lanes_of(name, result.history):
            steps = np.flatnonzero(np.isfinite(values))
            starts = np.arange(0, len(steps), max(1, len(steps) // drawing.POINTS))
            means = [part.mean(dtype=float) for part in np.split(values[steps], starts)[1:]]
            drawn.append(drawing.add_line(ax, steps[starts], means, label))
        if result.validation_history is None:
            continue
        checks = drawing.lanes_of(name, result.validation_steps, result.validation_history)
        for line, (_, steps, risks) in zip(drawn, checks, strict=True):
            best = [int(np.argmin(np.where(np.isfinite(risks), risks, np.inf)))]
            ax.plot(steps, risks, "o--", color=line.get_color(), markevery=best)
        ax.set_ylabel("training objective; validation risk (dashed)")
    return drawing.add_legend(ax)


def _radius_label(ball: str | None) -> str:
    return "size of the shift, gamma" + (f" ({drawing.literal(ball)} ball)" if ball else "")


def _worst_label(metric: str | None) -> str:
    named = metric not in (None, MEAN_LOSS)
    return f"worst-case {drawing.literal(drawing.short(metric)) if named else 'risk'}"


def _scale_radii(ax: Axes, radii: np.ndarray) -> None:
    radii = radii[np.isfinite(radii)]
    if radii.size and radii.min() > 0 and radii.max() >= 30 * radii.min():
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")


def _add_curve(ax: Axes, gamma: Any, risk: Any, label: str | None, marker: str = ".") -> Line2D:
    order = np.argsort(gamma)
    return drawing.add_line(ax, gamma[order], risk[order], label, marker)


def _add_rings(ax: Axes, x: Any, y: Any, line: Line2D) -> None:
    ax.scatter(x, y, facecolor="white", edgecolor=line.get_color(), zorder=3)


def _add_band(ax: Axes, curve: Any, line: Line2D) -> None:
    order = np.argsort(curve.gamma)
    gamma, low, high = (np.asarray(x)[order] for x in (curve.gamma, curve.low, curve.high))
    if len(order) == 1:  # A band would have no width.
        ax.vlines(gamma, low, high, color=line.get_color())
    ax.fill_between(gamma, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
