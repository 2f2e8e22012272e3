"""What the plots share: checking their argument, axes, labels and legends."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from wcgibbs._core.status import is_answer
from wcgibbs._inputs.extras import import_extra
from wcgibbs._inputs.labels import show

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

BARS = 14  # The most bars in one plot.
POINTS = 400  # The most points on one line, roughly.
GUIDE: dict[str, Any] = {"color": "0.3", "linestyle": "--", "linewidth": 1}  # A reference line.
_LONGEST = 48  # The most characters in a label.
# matplotlib leaves a label that starts with "_" out of legends, so we track our own named lines.
_NAMED: WeakSet[Line2D] = WeakSet()


def expect(result: Any, kinds: tuple[type, ...]) -> Any:
    if not isinstance(result, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"this plot takes a {wanted}; got {type(result).__name__}")
    return result


def by_name(results: Any, kinds: tuple[type, ...]) -> list[tuple[str, Any]]:
    """Pairs each result with its label. A lone result has an empty label."""
    if isinstance(results, list | tuple):
        results = dict(enumerate(results))
    if not isinstance(results, Mapping) or not results:
        return [("", expect(results, kinds))]
    return [(literal(short(str(name))), expect(result, kinds)) for name, result in results.items()]


def lanes_of(name: str, *arrays: Any) -> Iterator[tuple[Any, ...]]:
    """Yields each lane's label and vectors. If a legend cannot hold them all, none has one."""
    lanes = list(zip(*(np.asarray(x).reshape(-1, np.shape(x)[-1]) for x in arrays), strict=True))
    for i, lane in enumerate(lanes):
        label = name if len(lanes) == 1 else f"{name} [{i}]".strip()
        yield (label if label and len(lanes) <= 10 else None), *lane


def only_answers(ax: Axes, status: Any, values: Any) -> np.ndarray:
    """Replaces the values of failed results by NaN, which matplotlib does not draw."""
    answered = is_answer(np.asarray(status))
    if not answered.all():
        ax.set_title("Results with a failed status are left out.", loc="right", fontsize="small")
    return np.where(answered, values, np.nan)


def literal(text: str) -> str:
    """Keeps matplotlib from reading text between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def short(name: Any) -> str:
    """A name as one line of text, cut short enough to leave room for the plot."""
    text = show(name)
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "plot")
        ax = pyplot.subplots(figsize=(6.4, 4), layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def label_rows(ax: Axes, names: list[str]) -> np.ndarray:
    """Labels the vertical axis with the names, from the top, and returns their positions."""
    shown = [literal("\n".join(map(short, name.split("\n")))) for name in names]
    ax.set_yticks(range(len(names)), shown)
    ax.set_ylim(len(names) - 0.4, -0.6)
    return np.arange(len(names))


def add_line(ax: Axes, x: Any, y: Any, label: str | None, marker: str | None = None) -> Line2D:
    (line,) = ax.plot(x, y, marker=marker, label=label)
    if label:
        _NAMED.add(line)
    return line


def add_legend(ax: Axes) -> Axes:
    listed = ax.get_legend_handles_labels()[0]
    handles: list[Any] = [line for line in ax.lines if line in _NAMED or line in listed]
    handles += [handle for handle in listed if handle not in handles]
    if (
        handles
    ):  # The texts are set afterwards, since `legend` also drops those that start with "_".
        legend = ax.legend(handles, ["?"] * len(handles), edgecolor="none", framealpha=0.85)
        for text, handle in zip(legend.get_texts(), handles, strict=True):
            text.set_text(handle.get_label())
    return ax
