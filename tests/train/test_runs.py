"""Model state, validation, patience and resuming, against loops written out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case
from tests.train.survey import START, X, Y, squared
from wcgibbs import train

ROWS, HELD_OUT = np.array([3.0, 4.0, 5.0]), np.array([1.0, 2.0, 4.0])
SGD = optax.sgd(0.05)
PATH = 4 * (1 - 0.9 ** np.arange(61))  # Of SGD on the mean squared error of ROWS.
RISKS = np.array([numpy_worst_case((w - HELD_OUT) ** 2, 0.2)[0] for w in PATH])
BEST = RISKS.argmin()


def counting(w, state, batch, key, training):
    """Its state counts the steps, and records a draw from each step's key."""
    assert isinstance(training, bool)
    count, draws = state
    return (w - batch) ** 2, (count + 1, draws.at[count].set(jax.random.uniform(key)))


def validated(steps, **options):
    held_out = train.Validation(HELD_OUT, gamma=0.2)
    options = {"state": (0, np.zeros(61)), "gamma": 0.0, "validation": held_out, **options}
    return train.fit(counting, 0.0, ROWS, SGD, steps=steps, **options)


def test_validation_returns_the_best_step_and_resume_goes_on_from_the_last():
    first = validated(30).check()
    close(first.validation_history, RISKS[:31], 1e-5)
    second = validated(30, resume=first, state=None).check()
    for found in first, second:
        assert found.steps == found.state[0] == BEST
        close(found.params, PATH[BEST], 1e-5)
    close(second.validation_history, RISKS, 1e-5)
    close(second.history, (PATH[:60] - 4) ** 2 + 2 / 3, 1e-5)
    assert second.validation_steps.tolist() == list(range(61))
    lines = wg.plot.history(second).lines
    close(lines[1].get_ydata(), RISKS, 1e-5)

    # On other held-out rows, the earlier best must earn its place again.
    moved = validated(30, resume=first, validation=train.Validation(ROWS + 9, gamma=0.2))
    assert moved.steps == 60
    broken = train.Validation([1.0, np.nan, 2.0], gamma=0.2)
    with pytest.raises(RuntimeError, match=r"NONFINITE.*held-out rows"):
        validated(30, validation=broken).check()


def with_patience(offset, resume=None):
    held_out = train.Validation(HELD_OUT + offset, gamma=0.2, every=4)
    return validated(30, validation=held_out, patience=2, resume=resume)


def test_patience_stops_each_lane_by_itself():
    found = jax.device_get(jax.vmap(with_patience)(np.array([0.0, 9.0])).check())
    assert found.validation_steps[0].tolist() == [0, 4, 8, 12, 16, 20, 24, 28, 30]
    best = np.nanargmin(found.validation_history[0])
    assert np.isfinite(found.validation_history).sum(1).tolist() == [best + 3, 9]
    assert np.isfinite(found.history).sum(1).tolist() == [4 * (best + 2) + 1, 30]
    assert found.steps.tolist() == found.state[0].tolist() == [4 * best, 30]
    risk = numpy_worst_case((found.params[0] - HELD_OUT) ** 2, 0.2)[0]
    close(found.validation_history[0, best], risk, 1e-5)


@pytest.mark.exhaustive
def test_lanes_that_stopped_at_different_steps_resume_from_their_own():
    found = jax.vmap(with_patience)(np.array([0.0, 9.0]))
    best = np.nanargmin(found.validation_history[0])
    later = jax.vmap(with_patience)(np.array([9.0, 9.0]), found).check()
    totals = [4 * (best + 2) + 30, 60]
    assert np.isfinite(later.history).tolist() == [[i < n for i in range(60)] for n in totals]
    assert later.validation_steps[:, -1].tolist() == later.steps.tolist() == totals


def test_held_out_groups_and_weights_under_a_bar(capsys):
    rows = [1.0, 2.0, np.nan, 4.0]
    held_out = train.Validation(rows, ["b", "b", "a", "a"], [1, 3, 0, 4], gamma=0.2)
    options = {"gamma": 0.0, "steps": 60, "groups": [7, 7, 8], "patience": 3, "progress": True}
    found = train.fit(lambda w, z: (w - z) ** 2, 0.0, ROWS, SGD, validation=held_out, **options)
    means = np.stack([((PATH - 1) ** 2 + 3 * (PATH - 2) ** 2) / 4, (PATH - 4) ** 2], 1)
    risks = np.array([numpy_worst_case(pair, 0.2)[0] for pair in means])
    stop = risks.argmin() + 3
    close(found.check().validation_history[: stop + 1], risks[: stop + 1], 1e-5)
    assert np.isnan(found.validation_history[stop + 1 :]).all() and found.steps == stop - 3
    assert f"{stop}/60" in capsys.readouterr().err


def test_named_and_counted_groups_with_held_out_rows_that_have_none():
    options = {"gamma": 0.2, "steps": 1, "groups": ["a", "a", "b"], "num_groups": 3}
    with pytest.warns(UserWarning, match=r"Validation\(data, groups="):
        found = train.fit(lambda w, z: (w - z) ** 2, 0.0, ROWS, SGD, validation=HELD_OUT, **options)
    close(found.check().history[0], numpy_worst_case([12.5, 25], 0.2, [2 / 3, 1 / 3])[0], 1e-5)
    close(found.validation_history[0], RISKS[0], 1e-5)


def noisy(w, z, key):
    return squared(w, z) * jax.random.uniform(key)


@pytest.mark.parametrize(
    ("loss", "optimizer"),
    [
        pytest.param(squared, optax.lbfgs(), marks=pytest.mark.exhaustive),
        (noisy, optax.lookahead(optax.adam(0.1), 7, 0.5)),
    ],
    ids=["lbfgs", "lookahead with keys"],
)
def test_thirty_steps_and_thirty_more_are_sixty(loss, optimizer):
    def run(steps, gamma=0.3, **options):
        options |= {"gamma": gamma, "steps": steps, "loss_takes_key": loss is noisy}
        return train.fit(loss, START, (X[::20], Y[::20]), optimizer, **options).check()

    first, whole = run(30), run(60)
    second = run(30, resume=first)
    assert second.steps == 60
    close(second.params, whole.params, atol=1e-5)
    close(second.history, whole.history, 1e-6)
    if loss is squared:  # What the line search stored is of the old objective.
        risk = numpy_worst_case((X[::20] @ first.params - Y[::20]) ** 2, 1.0)[0]
        close(run(30, gamma=1.0, resume=first).history[30], risk, 1e-5)


def test_each_step_moves_the_state_once_with_a_key_of_its_own():
    options = {"gamma": 0.1, "steps": 30, "batch_size": 2, "refresh_every": 7}
    first = train.fit(counting, 0.0, ROWS, SGD, state=(0, np.zeros(61)), **options)
    count, draws = train.fit(counting, None, ROWS, SGD, resume=first, **options).check().state
    assert count == 60 and len(np.unique(draws[:60])) == 60 and draws[60] == 0


def test_a_row_with_no_weight_moves_no_statistic_and_a_bad_state_is_noticed():
    def loss(w, state, batch, key, training):
        centre = batch.mean() if training else jnp.sqrt(state)
        return (w - centre) ** 2 + batch, batch.mean()

    @jax.jit
    def run(rows):
        options = {"gamma": 0.0, "steps": 1, "weights": [1, 0, 1], "state": 0.0}
        return train.fit(loss, 0.0, rows, SGD, **options)

    found = run(np.array([1, np.nan, 5])).check()
    close([found.state, found.params], [3, 0.3], 1e-6)
    assert run(np.array([-1, np.nan, -5])).status == wg.Status.NONFINITE


def test_a_run_has_a_derivative_in_gamma():
    def moved(gamma):
        return train.fit(lambda w, z: w * z, 1.0, ROWS, SGD, gamma=gamma, steps=2).params

    close(jax.grad(moved)(0.2), -0.1 * numpy_worst_case(ROWS, 0.2)[1], 1e-4)
