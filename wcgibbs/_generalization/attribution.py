"""Splits a train/test gap into the part that a change in the cells' shares explains, and the rest.

A cell is the rows that share one label, or one combination of labels. In this file, an array with
a leading axis of two holds the test set first and the training set second.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Hashable, Iterable
from typing import Annotated, Any, Literal
from warnings import warn

import jax
import numpy as np

from wcgibbs._backend.placement import on_cpu_in_float64
from wcgibbs._generalization.decomposition import GapDecomposition, decompose_gap
from wcgibbs._inputs.arrays import (
    ArrayLike,
    Key,
    Labels,
    as_count,
    as_finite_rows,
    common_offset,
    common_scale,
    host_generator,
    require_within,
)
from wcgibbs._inputs.frames import index_warnings, named_columns
from wcgibbs._inputs.labels import Coded, as_labels, cross, encode, plain, show
from wcgibbs._inputs.ordered import ordered_label_warnings
from wcgibbs._measures.measure import Measure
from wcgibbs._report.blocks import Report, Table, digits_for
from wcgibbs._report.progress import progress_bar
from wcgibbs._report.strict import FORMAT_VERSION, fields, strict, strict_label

_CELLS_SHOWN = 12
_SHUFFLE_ROWS = 1000  # The fixed cost of one shuffle, counted as this many extra rows.
_MAX_WORK = 2 * 10**10


@dataclasses.dataclass(frozen=True)
class Cell:
    """One cell of a `GapAttribution`.

    Attributes:
        test_share: Its share of the test rows.
        train_share: Its share of the training rows.
        test_mean: Its mean test loss; NaN if it has no test row.
        train_mean: Its mean training loss, likewise.
        mix: Its change of share, times the amount by which its mean loss exceeds the overall mean.
            This is positive for a hard cell that grew, and for an easy cell that shrank.
        within: The rest of its part of the gap.

    Examples:
        >>> import wcgibbs as wg
        >>> split = wg.attribute_gap([1, 3, 3, 3], [1, 1, 1, 3], list("abbb"), list("aaab"))
        >>> cell = split.by_cell["b"]
        >>> print(cell.train_share, cell.test_share, cell.mix)
        0.25 0.75 0.5
    """

    test_share: float
    train_share: float
    test_mean: float
    train_mean: float
    mix: float
    within: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GapAttribution(Report):
    """The result of `attribute_gap`. It prints as a report.

    Attributes:
        gap: The mean test loss minus the mean training loss, which is `mix + within`.
        mix: The part that the change in the cells' shares explains.
        within: The part that lies within cells.
        by_cell: A `Cell` for each label, whose `mix` and `within` add up to those above.
        decomposition: `mix` written as four divergences by `decompose_gap`, with the cells' shares
            of all rows as the reference.
        null: `mix` after each shuffle of the cell labels within each set. It shows what cells of
            these sizes explain when they are unrelated to the loss.
        p_value: How often chance gives a `mix` this extreme. Chance covers both the shuffles and
            the sampling noise in the shares, so a small value means that the shares really
            changed, and between cells whose losses really differ.
        warnings: Sentences that say where the figures may mislead.
        chance_range: The central 95% of the values that chance gives `mix`.

    Examples:
        >>> import wcgibbs as wg
        >>> split = wg.attribute_gap([1, 3, 3, 3], [1, 1, 1, 3], list("abbb"), list("aaab"))
        >>> print(sorted(split.by_cell), split.null.shape)
        ['a', 'b'] (199,)
    """

    gap: float
    mix: float
    within: float
    by_cell: dict[Hashable, Cell]
    decomposition: GapDecomposition
    null: np.ndarray
    p_value: float
    warnings: list[str] = dataclasses.field(default_factory=list)
    chance_range: tuple[float, float] = (np.nan, np.nan)

    def to_json(self) -> str:
        """Every field but `decomposition`, in a format that is only ever added to.

        Returns:
            Strict JSON.

        Examples:
            >>> import json
            >>> import wcgibbs as wg
            >>> split = wg.attribute_gap([1, 3, 3, 3], [1, 1, 1, 3], list("abbb"), list("aaab"))
            >>> json.loads(split.to_json())["by_cell"][1]["label"]
            'b'
        """
        parts = ("test_share", "train_share", "test_mean", "train_mean", "mix", "within")
        stored = {
            "format_version": FORMAT_VERSION,
            **fields(vars(self), "gap", "mix", "within", "p_value"),
            "by_cell": [
                {"label": strict_label(plain(label))} | fields(vars(cell), *parts)
                for label, cell in self.by_cell.items()
            ],
            "null": strict(self.null.tolist()),
            "warnings": self.warnings,
            "chance_range": strict(list(self.chance_range)),
        }
        return json.dumps(stored, allow_nan=False)

    def _blocks(self) -> list[str | Table]:
        low, high = self.chance_range
        cells = sorted(
            self.by_cell.items(), key=lambda item: -abs(item[1].mix) - abs(item[1].within)
        )
        means = [x for _, c in cells for x in (c.train_mean, c.test_mean)]
        digits = digits_for(np.nanmax(means), np.nanmax(means) - np.nanmin(means))
        rows = [
            [show(label), f"{c.train_share:.1%}", f"{c.test_share:.1%}"]
            + [
                "(no rows)" if np.isnan(x) else f"{x:.{digits}g}"
                for x in (c.train_mean, c.test_mean)
            ]
            + [f"{x:z.4g}" for x in (c.mix, c.within)]
            for label, c in cells[:_CELLS_SHOWN]
        ]
        header = ["cell", "train share", "test share", "train loss", "test loss", "mix", "within"]
        if len(cells) > _CELLS_SHOWN:
            rows.append([f"({len(cells) - _CELLS_SHOWN:,} more)"] + [""] * (len(header) - 1))
        side = "higher" if self.gap > 0 else "lower" if self.gap < 0 else "no higher"
        return [
            f"The mean loss is {side} on the test rows than on the training rows. "
            f"The gap of {self.gap:.4g} is {self.mix:.4g} from the mix of {len(cells):,} cells "
            f"and {self.within:.4g} within them. Chance alone gives a mix of {low:.3g} to "
            f"{high:.3g} (central 95%; p = {self.p_value:.2g}).",
            Table(header, rows, "<>>>>>>"),
            *(f"Warning: {warning}" for warning in self.warnings),
        ]


def attribute_gap(
    test_losses: Annotated[ArrayLike, "n_test"],
    train_losses: Annotated[ArrayLike, "n_train"],
    test_cells: Annotated[Labels, "n_test"],
    train_cells: Annotated[Labels, "n_train"],
    *,
    key: Key | None = None,
    means: Literal["pooled", "train"] = "pooled",
    num_permutations: int = 199,
    progress: bool | None = None,
) -> GapAttribution:
    r"""Splits a train/test gap into a change in the mix of cells, and the rest. Runs on the host.

    Each cell $c$ is given one mean loss $\mu_c$. With $p$ the cells' shares of the rows,

    $$\text{mix} = \sum_c (p^{\text{test}}_c - p^{\text{train}}_c) \, \mu_c,
    \qquad \text{within} = \text{gap} - \text{mix}.$$

    Args:
        test_losses: One finite loss for each test row.
        train_losses: One finite loss for each training row.
        test_cells: One label for each test row, of any type. Missing is a label too. With a frame
            or a mapping of columns, each combination of labels is a cell, named by a tuple. Each
            distinct number or date is a label, so cut a measurement into ranges first.
        train_cells: Likewise for the training rows. Equal values are one cell, whatever their
            types, and a float32 equals the float64 that rounds to it.
        key: Seeds the shuffles; a fixed seed by default.
        means: The rows that give each $\mu_c$. With `"pooled"` they are the rows of both sets, and
            part of any change within a cell then counts as mix. With `"train"` it does not, but a
            cell that has no training row falls back on its test mean.
        num_permutations: The number of shuffles.
        progress: Whether to show a bar; by default on long work in a terminal or notebook.

    Returns:
        The two parts, in total and by cell, and a test of whether `mix` is more than chance.

    Examples:
        >>> import wcgibbs as wg
        >>> split = wg.attribute_gap([1, 3, 3, 3], [1, 1, 1, 3], list("abbb"), list("aaab"))
        >>> print(split.gap, split.mix, split.within)
        1.0 1.0 0.0
    """
    if means not in ("pooled", "train"):
        raise ValueError(f"means must be 'pooled' or 'train'; got {means!r}")
    test_rows, test_columns, test_warnings = _read_set("test", test_losses, test_cells)
    train_rows, train_columns, train_warnings = _read_set("train", train_losses, train_cells)
    losses, warnings = [test_rows, train_rows], test_warnings + train_warnings
    num_permutations = as_count(num_permutations, "num_permutations")
    require_within(
        num_permutations * (sum(map(len, losses)) + _SHUFFLE_ROWS),
        _MAX_WORK,
        f"shuffled rows, num_permutations x (rows + {_SHUFFLE_ROWS:,})",
        "lower num_permutations",
    )
    columns = _join_columns(test_columns, train_columns)
    first, *others = columns.values()
    codes, labels = cross([first, *others]) if others else first
    cells = np.split(codes, [len(losses[0])])
    counts = np.stack([np.bincount(c, minlength=len(labels)) for c in cells])
    if not counts.all(0).any():
        warnings.append(
            "No cell is shared by the test and training rows, so the whole gap counts as mix. "
            f"Check that both are labelled alike: the test rows have {labels[cells[0][0]]!r}, and "
            f"the training rows {labels[cells[1][0]]!r}."
        )
    for sentence in warnings:
        warn(sentence, stacklevel=2)
    warnings += ordered_label_warnings(columns, "cut the column into a few ranges first")

    shares = counts / counts.sum(1, keepdims=True)
    change = shares[0] - shares[1]
    offset = common_offset(np.concatenate(losses))
    losses = [x - offset for x in losses]
    # For each set and cell, whether that set's rows count toward the cell's mean.
    used = np.stack([(means == "pooled") | (counts[1] == 0), np.ones(len(labels), bool)])

    def sums_by_cell(cells: Iterable[np.ndarray], losses: Iterable[np.ndarray]) -> np.ndarray:
        pairs = zip(cells, losses, strict=True)
        return np.stack([np.bincount(*pair, len(labels)) for pair in pairs])

    def cell_means(sums: np.ndarray) -> np.ndarray:
        return (sums * used).sum(0) / (counts * used).sum(0)

    sums = sums_by_cell(cells, losses)
    cell_losses, set_means = cell_means(sums), sums / np.maximum(counts, 1)
    withins = shares[0] * (set_means[0] - cell_losses) - shares[1] * (set_means[1] - cell_losses)
    centred = cell_losses - np.concatenate(losses).mean()
    mix, within = float(change @ cell_losses), float(withins.sum())

    # The mix is a product of two noisy estimates, the cells' means and the change in their shares,
    # and it is real only if both are. So chance adds the noise of one to the noise of the other.
    generator = host_generator(key)
    # The rows are sorted first, so that their order changes no shuffle.
    sorted_cells, sorted_losses = [np.sort(c) for c in cells], [np.sort(x) for x in losses]
    null = np.zeros(num_permutations)
    with progress_bar(progress, "shuffle", num_permutations) as bar:
        for i in range(num_permutations):
            shuffled = map(generator.permutation, sorted_losses)
            null[i] = change @ cell_means(sums_by_cell(sorted_cells, shuffled))
            bar.update()
    # Each set's own mean is taken off, since a change that all cells share is no part of the mix.
    effects = cell_means(sums - counts * np.array([[x.mean()] for x in losses]))
    chance = null + [_random_change(counts, generator) @ effects for _ in null]
    rounding = 1e-9 * abs(centred).max() + 1e-13 * abs(change) @ abs(cell_losses)
    as_extreme = abs(chance - null.mean()) >= abs(mix - null.mean()) - rounding

    set_means = np.where(counts > 0, set_means + offset, np.nan)
    rows = np.stack([*shares, *set_means, change * centred, withins], 1).tolist()
    return GapAttribution(
        gap=mix + within,
        mix=mix,
        within=within,
        by_cell={label: Cell(*row) for label, row in zip(labels, rows, strict=True)},
        decomposition=_decomposition(counts, centred),
        null=null,
        p_value=float(1 + as_extreme.sum()) / (1 + len(null)),
        warnings=warnings,
        chance_range=tuple(np.quantile(chance, [0.025, 0.975]).tolist()),
    )


def _random_change(counts: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The change in the cells' shares if all rows are split into the two sets at random."""
    pooled, (test_rows, train_rows) = counts.sum(0), counts.sum(1)
    test = generator.multivariate_hypergeometric(pooled, test_rows)
    return test / test_rows - (pooled - test) / train_rows


def _read_set(side: str, losses: Any, cells: Any) -> tuple[np.ndarray, dict[str, Coded], list[str]]:
    """One set's losses, its columns of labels by title, and any warnings on their indexes."""
    rows = as_finite_rows(losses, f"{side}_losses")
    named = named_columns(cells, f"{side}_cells")
    columns, arguments = {}, {f"{side}_losses": losses}
    for title, values in ({"": cells} if named is None else named).items():
        name = f"{side}_cells" + ("" if named is None else f"[{title!r}]")
        columns[title], arguments[name] = as_labels(values, name, len(rows)), values
    return rows, columns, index_warnings(arguments)


def _join_columns(test: dict[str, Coded], train: dict[str, Coded]) -> dict[str, Coded]:
    """Joins each column's test rows and training rows. Lone columns need not share a title."""
    if len(test) == len(train) == 1:
        train = dict(zip(test, train.values(), strict=True))
    if not test or test.keys() != train.keys():
        raise ValueError(
            "test_cells and train_cells must have the same columns, and at least one; got "
            f"{list(test)} and {list(train)}"
        )
    return {title: encode(test[title], train[title]) for title in test}


def _decomposition(counts: np.ndarray, cell_losses: np.ndarray) -> GapDecomposition:
    """Writes the mix as four divergences. They nearly cancel, so they need float64."""
    scale = common_scale(cell_losses)
    with on_cpu_in_float64():
        points, losses = np.arange(len(cell_losses)), cell_losses / scale
        test, train, pooled = (Measure.empirical(points, c) for c in (*counts, counts.sum(0)))
        parts = decompose_gap(test, train, losses, beta=np.ptp(losses) or 1, reference=pooled)
        parts = jax.device_get(parts)
    in_loss_units = ("gap", "total", "beta", "rounding_error")
    return dataclasses.replace(parts, **{x: getattr(parts, x) * scale for x in in_loss_units})
