"""The invariances and the p-value of `attribute_gap`. Most use three cells, to share a program."""

import numpy as np
import pandas as pd
import pytest

import wcgibbs as wg
from tests.oracle import close
from wcgibbs._generalization import attribution


def sets(seed):
    """Losses on a grid, so that adding an offset to them is exact."""
    rng = np.random.default_rng(seed)
    cells = [rng.choice(3, 500, p=p) for p in ([0.2, 0.3, 0.5], [0.5, 0.3, 0.2])]
    return [np.round((c + rng.normal(size=500)) * 64) / 64 for c in cells], cells


def figures(split, scale=1.0):
    parts = [x for cell in split.by_cell.values() for x in (cell.mix, cell.within)]
    totals = [split.gap, split.mix, split.within, split.decomposition.check().total]
    return np.append(np.array([*totals, *parts, *split.null]) / scale, split.p_value)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (1, 2))]
)
@pytest.mark.parametrize("means", ["pooled", "train"])
def test_order_offset_and_scale(seed, means):
    losses, cells = sets(seed)
    usual = figures(wg.attribute_gap(*losses, *cells, means=means))
    rows = slice(500 * (means == "train"), None)
    levels = pd.Series(np.concatenate(losses)[rows]).groupby(np.concatenate(cells)[rows]).mean()
    mix = (np.bincount(cells[0]) - np.bincount(cells[1])) @ levels / 500
    gap = losses[0].mean() - losses[1].mean()
    close(usual[:4], [gap, mix, gap - mix, mix], 1e-10)
    order = np.random.default_rng(seed).permutation(500)
    shuffled = wg.attribute_gap(*(x[order] for x in (*losses, *cells)), means=means)
    close(figures(shuffled), usual, atol=1e-12)
    for offset, scale in [(1e13, 1), (-1e8, 1), (0, 1e-200), (0, 1e30)]:
        moved = wg.attribute_gap(*(x * scale + offset for x in losses), *cells, means=means)
        close(figures(moved, scale), usual, atol=1e-12)


def test_an_extreme_cell_costs_the_others_no_digits():
    split = wg.attribute_gap([0.3, 0.7, 1e20], [0.1, 0.5, 1e20], [0, 1, 2], [0, 1, 2])
    close([split.by_cell[0].test_mean, split.by_cell[1].within], [0.3, 0.2 / 3], 1e-12)
    close([split.gap, split.mix], [0.4 / 3, 0], 1e-12)


def test_too_many_shuffles_are_refused():
    with pytest.raises(ValueError, match=r"past the limit.*lower num_permutations"):
        wg.attribute_gap([1, 2], [1, 2], [0, 1], [0, 1], num_permutations=10**9)


def test_subnormal_losses_keep_their_decomposition():
    test, train = np.array([[1, 3, 3, 2], [1, 1, 3, 2]]) * 1e-309
    split = wg.attribute_gap(test, train, list("abbc"), list("aabc"))
    close(np.array([split.mix, split.decomposition.check().total]) / 1e-309, [0.5, 0.5], 1e-10)


@pytest.mark.parametrize(
    ("shares", "effect", "lift", "least", "most"),
    [
        pytest.param([1 / 3] * 3, 1, 0, 0, 7, id="the mix is unchanged"),
        pytest.param([1 / 3] * 3, 1, 2, 0, 7, id="only the loss within cells changed"),
        pytest.param([0.2, 0.3, 0.5], 0, 1, 0, 7, id="the cells are noise"),
        pytest.param([0.24, 0.33, 0.43], 1, 0, 45, 60, id="a weak change of mix"),
    ],
)
def test_how_often_the_mix_is_called_real(shares, effect, lift, least, most):
    """At a true rate of 5%, more than 7 of 60 has a probability of 1%."""
    rng, significant, outside = np.random.default_rng(0), 0, 0
    for _ in range(60):
        test, train = rng.choice(3, 500, p=shares), rng.integers(0, 3, 500)
        test_losses, train_losses = (effect * c + rng.exponential(1, 500) for c in (test, train))
        split = wg.attribute_gap(test_losses + lift, train_losses, test, train, num_permutations=59)
        significant += split.p_value <= 0.05
        outside += not split.chance_range[0] <= split.mix <= split.chance_range[1]
    assert least <= significant <= most and least <= outside <= most


def test_a_column_of_measurements_is_pointed_out(monkeypatch):
    monkeypatch.setattr(attribution, "_decomposition", lambda *_: None)  # It would compile anew.
    days = np.datetime64("2024-01-01") + np.arange(30)
    cells = {"age": np.arange(30) / 7, "day": days, "id": [f"u{i}" for i in range(30)]}
    age, day = wg.attribute_gap(np.ones(30), np.ones(30), cells, cells).warnings
    assert "'age' has 30 distinct numbers or dates" in age and "'day'" in day and "ranges" in day
    assert any("'age' has 30 distinct" in x for x in wg.audit(np.ones(30), by=cells).warnings)
