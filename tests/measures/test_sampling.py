import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import wcgibbs as wg
from tests.oracle import close
from wcgibbs._core import sampling

KEY = jax.random.key(0)


@pytest.mark.exhaustive
def test_every_one_of_sixteen_million_rows_can_be_drawn():
    rows = np.asarray(wg.Measure.empirical(np.arange(2**24)).sample(KEY, 20_000))
    close([(rows >> bit & 1).mean() for bit in range(24)], np.full(24, 0.5), atol=0.015)


@pytest.mark.parametrize("size", [5, 1025, 1024**2 + 7])
def test_draws_follow_the_weights_at_any_offset_and_skip_atoms_without_mass(size):
    rng = np.random.default_rng(size)
    live = np.unique(np.append(rng.integers(1, size, 30), size - 1))
    masses = rng.integers(1, 9, len(live))
    log_weights = np.full(size, -np.inf, np.float32)
    for offset in (0, -500, 500):
        log_weights[live] = np.log(masses) + offset
        rows = wg.Measure(np.arange(size), log_weights).sample(KEY, 20_000)
        counts = np.bincount(rows, minlength=size)[live]
        assert counts.sum() == 20_000
        assert stats.chisquare(counts, 20_000 * masses / masses.sum()).pvalue > 1e-3


def test_light_rows_after_a_heavy_one_are_drawn_evenly():
    size = 1024**2 + 7
    weights = np.append(3e7, np.ones(size - 1))
    rows = np.asarray(wg.Measure.empirical(np.arange(size), weights).sample(KEY, 20_000))
    light = rows[rows > 0]
    assert stats.binomtest(len(light), 20_000, (size - 1) / weights.sum()).pvalue > 1e-3
    assert stats.chisquare(np.bincount(light % 4, minlength=4)).pvalue > 1e-3


def test_the_tiers_are_found_from_the_length_of_the_table():
    for size, starts in [
        (1024, [0]),
        (1025, [0, 2048]),
        (2**20, [0, 2**20]),
        (2**20 + 1, [0, 2**20 + 1024, 2**20 + 3072]),
    ]:
        table = jax.eval_shape(sampling.distribution_function, jax.ShapeDtypeStruct((size,), "f"))
        assert sampling._starts_of_tiers(len(table)) == starts


def test_a_traced_measure_without_mass_gives_nan():
    empty = wg.Measure(np.ones(1025, "f"), np.full(1025, -np.inf, "f"))
    assert jnp.isnan(jax.jit(lambda m: m.sample(KEY, 3))(empty)).all()
