"""Generalization gaps: their parts, their informations and their bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from wcgibbs._generalization.attribution import GapAttribution
from wcgibbs._generalization.decomposition import GapDecomposition
from wcgibbs._gibbs.gap import GibbsGap
from wcgibbs._inputs.labels import show
from wcgibbs.bounds import Comparison
from wcgibbs.plot import _drawing as drawing

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def gap(result: GapAttribution | GapDecomposition, ax: Axes | None = None) -> Axes:
    """The parts of a gap, as bars.

    Args:
        result: A `GapAttribution` draws `mix` and `within`, in total and by cell, beside the mix
            that chance gives. A `GapDecomposition` draws its four divergences.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.

    Examples:
        >>> import wcgibbs as wg
        >>> split = wg.attribute_gap([1, 3, 3, 3], [1, 1, 1, 3], list("abbb"), list("aaab"))
        >>> wg.plot.gap(split).get_xlabel()
        'part of the gap of 1'
    """
    drawing.expect(result, (GapAttribution, GapDecomposition))
    if isinstance(result, GapDecomposition):
        return _divergences(result, ax)
    ax = drawing.axes(ax, f"part of the gap of {result.gap:.3g}", "")
    cells = sorted(result.by_cell.items(), key=lambda item: -abs(item[1].mix) - abs(item[1].within))
    parts: list[tuple[Any, Any]] = [("all cells", result), *cells[: drawing.BARS - 1]]
    rows = drawing.label_rows(ax, [show(name) for name, _ in parts])
    ax.barh(rows - 0.2, [part.mix for _, part in parts], 0.4, label="mix of cells")
    ax.barh(rows + 0.2, [part.within for _, part in parts], 0.4, label="within cells")
    ax.plot(result.chance_range, [-0.2, -0.2], "k|-", label="mix by chance alone (95%)")
    ax.axvline(0, **drawing.GUIDE)
    return drawing.add_legend(ax)


def _divergences(result: Any, ax: Axes | None) -> Axes:
    ax = drawing.axes(ax, rf"term times $\beta$ = {float(result.beta):.3g}", "")
    terms = {
        "+ KL(p2, worst)": result.p2_to_worst,
        "- KL(p1, worst)": -result.p1_to_worst,
        "- KL(p2, reference)": -result.p2_to_reference,
        "+ KL(p1, reference)": result.p1_to_reference,
    }
    scaled = drawing.only_answers(
        ax, result.status, [result.beta * term for term in terms.values()]
    )
    values = [*scaled, float(result.gap)]  # The gap is computed directly, so it always holds.
    ax.barh(drawing.label_rows(ax, [*terms, "= gap"]), values, color=["C0"] * 4 + ["C3"])
    ax.axvline(0, **drawing.GUIDE)
    return ax


def information(result: GibbsGap | Sequence[GibbsGap], ax: Axes | None = None) -> Axes:
    r"""The gap and its parts $\lambda I$ and $\lambda L$, against whichever of lam and n varies.

    Args:
        result: One result of `gibbs_gap`, a `vmap` of it, or a list.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.

    Examples:
        >>> import wcgibbs as wg
        >>> coin = wg.Measure.empirical([0.0, 1.0])
        >>> gaps = [wg.gibbs_gap(coin, coin, lambda w, z: abs(w - z), 5, lam) for lam in (0.5, 1)]
        >>> wg.plot.information(gaps).get_ylabel()
        'generalization gap'
    """
    results = [found for _, found in drawing.by_name(result, (GibbsGap,))]
    joined = jax.tree.map(lambda *parts: np.concatenate([np.ravel(x) for x in parts]), *results)
    by_size = np.ptp(joined.n) > 0
    if by_size and np.ptp(joined.lam) > 0 and len(set(joined.n)) < len(joined.n):
        raise ValueError("both lam and n vary: draw one n at a time")
    x = joined.n if by_size else joined.lam
    order = np.argsort(x)
    x, found = x[order], jax.tree.map(lambda values: values[order], joined)
    ax = drawing.axes(
        ax, "samples $n$" if by_size else r"temperature $\lambda$", "generalization gap"
    )
    informations = np.array([found.mutual_information, found.lautum_information])
    *parts, direct = drawing.only_answers(
        ax, found.status, [*(found.lam * informations), found.gap]
    )
    labels = r"$\lambda I$ (mutual)", r"$\lambda L$ (lautum)"
    if len(x) > 1:
        ax.stackplot(x, *parts, labels=labels, alpha=0.6)
        ax.set_xscale("log" if x[-1] >= 30 * x[0] else "linear")
    else:
        for part, bottom, label in zip(parts, (0, parts[0]), labels, strict=True):
            ax.bar(x, part, x / 4, bottom, label=label, alpha=0.6)
    errors = 2 * found.gap_stderr if found.gap_stderr.any() else None
    ax.errorbar(x, direct, errors, fmt="k.", label="gap, computed directly")
    return drawing.add_legend(ax)


def bounds(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Every bound of a comparison, tightest first, against the size of the gap.

    Args:
        comparison: The result of `bounds.compare`.
        ax: Where to draw; a new figure by default.

    Returns:
        The axes.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> joint = wg.Joint([0.0, 1.0], [0.0, 1.0], np.log([[[0.3, 0.2], [0.2, 0.3]]]))
        >>> comparison = wg.bounds.compare(joint, lambda w, z: abs(w - z))
        >>> wg.plot.bounds(comparison).lines[0].get_label()
        'true gap 0.1'
    """
    found = sorted(
        drawing.expect(comparison, (Comparison,)).bounds.items(), key=lambda item: item[1]
    )
    ax = drawing.axes(ax, "bound on the generalization gap", "")
    values = np.array([value for _, value in found])
    finite = values[np.isfinite(values)]
    # One loose bound should not flatten the rest; its label still gives its value.
    edge = min(finite.max(), 4 * np.median(finite)) if finite.size else 4 * abs(comparison.gap)
    rows = drawing.label_rows(ax, [name for name, _ in found])
    bars = ax.barh(rows, np.minimum(values, edge), color=np.where(values > edge, "0.8", "C0"))
    ax.bar_label(bars, [f"{value:.3g}" for value in values], padding=3)
    label = f"{comparison._gap_name} {comparison.gap:.3g}"
    ax.axvline(abs(comparison.gap), color="C3", label=label)
    ax.margins(x=0.12)
    return drawing.add_legend(ax)
