"""Training when only the features shift, and the warning for a run that ends at a coin flip."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import special
from sklearn.linear_model import LinearRegression, LogisticRegression

import wcgibbs as wg
from benchmarks.shifts import hidden_minority
from tests.balls import oracles
from tests.oracle import close
from wcgibbs import train

TASK = hidden_minority(0)
X, Y, GROUPS = TASK.training
START, SGD, LBFGS = np.linspace(1, -0.3, 6), optax.sgd(1.0), optax.lbfgs()
PLAIN = LogisticRegression(C=1e6).fit(X, Y)


def log_loss(params, point):
    return optax.sigmoid_binary_cross_entropy(point[0] @ params[:-1] + params[-1], point[1])


def by_hand(params, x, y, worst_case, weights=None):
    """The risk and its gradient, with scikit-learn's regression and an oracle's worst case."""
    design = np.column_stack([x, np.ones(len(x))])
    logits = design @ np.asarray(params, float)
    losses = np.logaddexp(0, logits) - y * logits
    shifted = worst_case(LinearRegression().fit(design, losses, weights).predict(design))
    return shifted @ losses, (shifted * (special.expit(logits) - y)) @ design


def kl(gamma, weights=None):
    return lambda losses: oracles.within_groups(
        losses,
        np.full(len(losses), 1 / len(losses)) if weights is None else weights / weights.sum(),
        gamma,
        np.zeros(len(losses), int),
    )


def mean_loss(params):
    return by_hand(params, X, Y, lambda losses: np.full(len(losses), 1 / len(losses)))[0]


def worst_error(params):
    features, labels, groups = TASK.test
    wrong = (features @ params[:-1] + params[-1] > 0) != labels
    return (np.bincount(groups, wrong) / np.bincount(groups)).max()


def recovered(params):
    """The share of the gain in worst-group error that reweighting the true groups makes."""
    oracle = LogisticRegression(C=1e6).fit(X, Y, len(Y) / np.bincount(GROUPS)[GROUPS])
    plain, reweighted = (worst_error(np.append(m.coef_, m.intercept_)) for m in (PLAIN, oracle))
    return (plain - worst_error(np.asarray(params))) / (plain - reweighted)


def test_a_step_weights_the_real_losses_by_the_worst_case_of_their_regression():
    x, y, weights = X[:200].astype(float), Y[:200], np.arange(200) % 3
    risk, gradient = by_hand(START, x, y, kl(0.3, weights), weights)
    # Offsets, units, constant and repeated columns, and rows of weight 0 must change nothing.
    awkward = np.column_stack([1.7e9 + x[:, 0], x[:, 1:] * 1e-50, np.full(200, 0.1), x[:, 2] * 3])
    x[weights == 0] = awkward[weights == 0] = np.nan

    def run(features):
        options = {"gamma": 0.3, "steps": 1, "weights": weights, "shift_in": features}
        return train.fit(log_loss, START, (x, y), SGD, **options)

    on_device = jnp.asarray(np.column_stack([x, np.full(200, 0.1), x[:, 2] * 3]))
    for found in map(run, (awkward, on_device)):
        close(found.check().history[0], risk, 1e-4)
        close(START - found.params, gradient, 1e-3, 1e-5)
    assert run(on_device.at[1, 3].set(np.nan)).status == wg.Status.NONFINITE


def test_minibatches_find_a_minority_that_nobody_named():
    adam = optax.adam(optax.cosine_decay_schedule(0.03, 2000))

    def run(gamma):
        options = {"gamma": gamma, "steps": 2000, "batch_size": 64, "shift_in": X}
        return train.fit(log_loss, np.zeros(6), (X, Y), adam, **options)

    found = jax.device_get(jax.vmap(run)(np.array([0, 0.3, 1, np.inf])).check())
    assert recovered(found.params[2]) > 0.7 and not found.collapsed.any()
    # The widest ball rests on one row. Fitting that row must not pass for a low risk.
    assert found.history[3, -100:].mean() > 0.95 * mean_loss(found.params[3])
    risk, gradient = by_hand(found.params[1], X, Y, kl(0.3))
    close(found.history[1, -1], risk, 1e-3)
    close(gradient, np.zeros(6), 0, 0.01)
    close(found.params[0, :-1], PLAIN.coef_[0], 0, 0.03)


@pytest.mark.exhaustive
def test_a_line_search_reaches_the_model_that_is_best_for_its_own_shift_and_resumes():
    held_out = TASK.validation[:2]

    def run(gamma, resume=None):
        options = {"gamma": gamma, "steps": 15, "shift_in": X, "validation": held_out}
        return train.fit(log_loss, np.zeros(6), (X, Y), LBFGS, resume=resume, **options)

    found = run(0.5, run(0.5)).check()
    last = found._last.iterate.params
    assert len(found.history) == 30
    close(by_hand(last, X, Y, kl(0.5))[1], np.zeros(6), 0, 1e-3)
    # The held-out rows took their own features, since `shift_in` is an array of the data.
    close(found.validation_history[-1], by_hand(last, *held_out, kl(0.5))[0], 1e-4)
    widest = run(np.inf).check()
    assert widest.history.min() >= mean_loss(np.append(PLAIN.coef_, PLAIN.intercept_))


@pytest.mark.exhaustive
def test_one_hot_features_give_the_group_ball():
    groups = np.digitize(X[:300, 2], [-1, 0, 2])
    options = {"gamma": 0.7, "steps": 1, "ball": wg.balls.CVaR(), "shift_in": np.eye(4)[groups]}
    found = train.fit(log_loss, START, (X[:300], Y[:300]), SGD, **options).check()
    logits, counts = X[:300] @ START[:-1] + START[-1], np.bincount(groups)
    means = np.bincount(groups, np.logaddexp(0, logits) - Y[:300] * logits) / counts
    close(found.history[0], oracles.cvar(means, counts / 300, 0.7) @ means, 1e-5)


@pytest.mark.exhaustive
def test_the_gradient_in_gamma_passes_through_the_weights():
    def first_step(gamma):
        options = {"gamma": gamma, "steps": 1, "shift_in": X[:200]}
        return train.fit(log_loss, START, (X[:200], Y[:200]), SGD, **options).params[0]

    low, high = (by_hand(START, X[:200], Y[:200], kl(gamma))[1][0] for gamma in (0.299, 0.301))
    close(jax.grad(first_step)(0.3), (low - high) / 0.002, 2e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("batch_size", [None, 32])
def test_large_weighted_data_on_a_mesh(batch_size):
    x, y = (column[:12_000] for column in TASK.test[:2])
    weights, optimizer = np.arange(len(y), dtype="float32") % 3, optax.sgd(0.0)
    kind = AxisType.Auto if batch_size else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
    placed = jax.device_put((x, y, weights), NamedSharding(mesh, PartitionSpec("rows")))
    options = {"gamma": 0.5, "steps": 10, "batch_size": batch_size, "weights": placed[2]}
    found = train.fit(log_loss, START, placed[:2], optimizer, shift_in=placed[0], **options)
    expected = by_hand(START, x, y, kl(0.5, weights), weights)[0]
    close(found.check().history[-1], expected, 0.05 if batch_size else 1e-4)  # A pool is a sample.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shift_in": X[1:]}, "shift_in must have shape (4000, d)"),
        ({"shift_in": np.zeros((4000, 0))}, "shift_in must have shape (4000, d)"),
        ({"shift_in": np.zeros((4000, 2001), bool)}, "columns of shift_in"),
        ({"shift_in": ["a"] * 4000}, "shift_in must hold real numbers"),
        ({"shift_in": np.where(X > 0, [0, 0, np.nan, 0, 0], X)}, "column 2 is not"),
        ({"shift_in": X, "groups": GROUPS}, "pass one of them"),
        ({"shift_in": X, "ball": wg.balls.WithinGroups(GROUPS, 2)}, "by the loss alone"),
    ],
)
def test_bad_features_are_refused(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        train.fit(log_loss, START, (X, Y), SGD, gamma=0.1, steps=1, **options)


def test_held_out_rows_without_features_warn():
    with pytest.raises(UserWarning, match=r"Validation\(data, shift_in=\.\.\.\)"):
        options = {"gamma": 0.1, "steps": 1, "shift_in": X[:, 2], "validation": (X, Y)}
        train.fit(log_loss, START, (X, Y), SGD, **options)


def test_only_a_coin_flip_warns():
    adam = optax.adam(optax.cosine_decay_schedule(0.1, 300))

    def loss(params, point):
        return log_loss(params, point) + point[2]

    def run(gamma, x, y, offset=0.0):
        rows = x[:200], y[:200], np.full(200, offset)
        return train.fit(loss, START, rows, adam, gamma=gamma, steps=300).check()

    for offset in (0.0, 100.0):
        with pytest.warns(UserWarning, match="constant prediction.*smaller gamma.*shift_in"):
            found = run(1.0, X, Y, offset)
        assert found.collapsed and abs(X @ found.params[:-1] + found.params[-1]).mean() < 0.05
        assert not run(0.01, X, Y, offset).collapsed
    assert not run(0.0, 0 * X, np.arange(200, dtype="float32") % 2).collapsed
    # With smoothed labels, a perfect fit also gives every row the same loss, well above 0.
    perfect = run(1.0, np.sign(X), np.where(X[:, 0] > 0, 0.9, 0.1).astype("float32"))
    close(perfect.history[-1], special.entr([0.9, 0.1]).sum(), 1e-3)
    assert not perfect.collapsed
