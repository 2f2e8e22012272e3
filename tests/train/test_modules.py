"""Flax and Equinox networks with batch norm and dropout, called as the error messages say."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case
from wcgibbs import train

# Flax uses private parts of JAX, so it may not import on a new release.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
linen = pytest.importorskip("flax.linen", exc_type=ImportError)

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X = (RNG.normal(size=(400, 3)) * [1, 2, 3] + [5, -5, 10]).astype("float32")
Y = (X - X.mean(0)) @ np.array([1, 0.5, -0.3], "float32")
TRAINING, HELD_OUT = (X[:300], Y[:300]), (X[300:], Y[300:])
MASKED = optax.selective_transform(
    optax.adamw(0.01), freeze_mask={"params": False, "batch_stats": True}
)


class Flax(nnx.Module):
    def __init__(self, rngs, norm=True, rate=0.1):
        self.norm = nnx.BatchNorm(3, momentum=0.9, rngs=rngs) if norm else None
        self.hidden, self.out = nnx.Linear(3, 16, rngs=rngs), nnx.Linear(16, 1, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x, key=None):
        x = x if self.norm is None else self.norm(x)
        return self.out(self.dropout(nnx.relu(self.hidden(x)), rngs=key))[..., 0]


class Equinox(eqx.Module):
    norm: eqx.nn.BatchNorm | None
    hidden: eqx.nn.Linear
    out: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, key, norm=True):
        self.norm = eqx.nn.BatchNorm(3, "batch", momentum=0.9, mode="batch") if norm else None
        self.hidden = eqx.nn.Linear(3, 16, key=key)
        self.out = eqx.nn.Linear(16, "scalar", key=jax.random.fold_in(key, 1))
        self.dropout = eqx.nn.Dropout(0.1)

    def __call__(self, x, state, key):
        x, state = (x, state) if self.norm is None else self.norm(x, state)
        return self.out(self.dropout(jax.nn.relu(self.hidden(x)), key=key)), state


def fit_well(loss, params, state):
    """Also checks the validation risk against the returned model's, with its statistics frozen."""
    options = {"gamma": 0.1, "steps": 400, "batch_size": 32, "validation": HELD_OUT}
    found = train.fit(loss, params, TRAINING, optax.adam(0.02), state=state, **options).check()
    frozen = eqx.filter_jit(loss)(found.params, found.state, HELD_OUT, KEY, False)[0]
    risk = numpy_worst_case(np.asarray(frozen, float), 0.1)[0]
    close(found.validation_history.min(), risk, 1e-4)
    assert risk < 0.1 * Y.var() and found.history.max() < 10 * Y.var()
    return found


def test_flax_nnx():
    model = Flax(nnx.Rngs(0))
    graph, params, state = nnx.split(model, nnx.Param, ...)

    def loss(params, state, batch, key, training):
        model = nnx.merge(graph, params, state)
        model.train() if training else model.eval()
        return (model(batch[0]) - batch[1]) ** 2, nnx.split(model, nnx.Param, ...)[2]

    found = fit_well(loss, params, state)
    assert model.dropout.rngs.count[...] == 0 and not model.norm.mean[...].any()
    nnx.update(model, found.params, found.state)
    assert model.dropout.rngs.count[...] == found.steps  # One mask a step.
    close(model.norm.mean[...], X.mean(0), atol=0.6)


@pytest.mark.exhaustive
def test_frozen_statistics_stay_as_they_are():
    model = Flax(nnx.Rngs(0))
    model.eval()
    graph, params, state = nnx.split(model, nnx.Param, ...)

    def loss(params, state, batch, key, training):
        return (nnx.merge(graph, params, state)(batch[0]) - batch[1]) ** 2, state

    optimizer = optax.adamw(0.1, weight_decay=0.5)
    found = train.fit(loss, params, TRAINING, optimizer, gamma=0.1, steps=3, state=state)
    model = nnx.merge(graph, found.params, found.state)
    assert (model.norm.var[...] == 1).all() and (model.norm.scale[...] != 1).all()


@pytest.mark.exhaustive
def test_equinox():
    model, state = eqx.nn.make_with_state(Equinox)(KEY)

    def loss(model, state, batch, key, training):
        model = eqx.nn.inference_mode(model, not training)
        forward = jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")
        outputs, state = forward(batch[0], state, jax.random.split(key, len(batch[0])))
        return (outputs - batch[1]) ** 2, state

    found = fit_well(loss, model, state)
    assert (
        found.params.dropout.p == 0.1 and found.state.get(model.norm.batch_counter) == found.steps
    )
    close(found.state.get(model.norm.batch_state_index)[0], X.mean(0), atol=0.6)


def by_row(model, point, key=None):
    return (model(point[0], key) - point[1]) ** 2


def with_state(state, key=KEY):
    return lambda model, z, key=key: (model(z[0], state, key)[0] - z[1]) ** 2


def evaluating(model):
    model.eval()
    return model


def with_buffer():
    model = Flax(nnx.Rngs(0), False, 0.0)
    model.shift = nnx.Variable(jnp.ones(3))
    return model


def shifted(model, point):
    return by_row(model, (point[0] - model.shift[...], point[1]))


def normalised(variables, point, frozen=True):
    outputs, _ = linen.BatchNorm(frozen).apply(variables, point[0], mutable=["batch_stats"])
    return (outputs.sum() - point[1]) ** 2


def merged(state, point):
    return by_row(nnx.merge(nnx.graphdef(evaluating(Flax(nnx.Rngs(0)))), state), point)


def from_own_state(model, point):
    return with_state(eqx.nn.State(model))(model, point)


def wrong_calls():
    model, state = eqx.nn.make_with_state(Equinox)(KEY)
    normed = jax.jit(linen.BatchNorm(use_running_average=True).init)(KEY, X)
    yield by_row, Flax(nnx.Rngs(0)), r"batch statistics(?s:.*)nnx.split"
    yield by_row, evaluating(Flax(nnx.Rngs(0))), "batch statistics"
    yield merged, nnx.state(Flax(nnx.Rngs(0))), "batch statistics"
    yield by_row, Flax(nnx.Rngs(0), norm=False), r"one mask(?s:.*)state=state"
    yield shifted, with_buffer(), "a Variable, which would be trained"
    yield normalised, normed, r"batch statistics(?s:.*)mutable="
    pair = eqx.nn.inference_mode(model), state
    yield (lambda p, z: with_state(p[1])(p[0], z)), pair, r"statistics(?s:.*)make_with_state"
    yield from_own_state, eqx.nn.inference_mode(Equinox(KEY)), "batch statistics"
    yield with_state(state), model, "one row at a time"
    yield with_state(None), Equinox(KEY, norm=False), r"one mask(?s:.*)loss_takes_key=True"


@pytest.mark.parametrize(
    "cases", [[0, 1, 3, 8, 9], pytest.param([2, 4, 5, 6, 7], marks=pytest.mark.exhaustive)]
)
def test_a_module_that_would_train_wrongly_is_shown_the_right_call(cases):
    """The cases that are left to the exhaustive run each compile a training loop."""
    calls = list(wrong_calls())
    for loss, params, message in (calls[case] for case in cases):
        with pytest.raises(ValueError, match=message):
            train.fit(loss, params, TRAINING, optax.sgd(0.1), gamma=0.1, steps=1)


def stopped(variables, point):
    fixed = jax.lax.stop_gradient(variables["batch_stats"])
    return normalised({**variables, "batch_stats": fixed}, point)


def test_statistics_that_are_frozen_are_accepted_and_kept():
    variables = linen.BatchNorm(use_running_average=True).init(KEY, X)

    def fit(loss, optimizer):
        return train.fit(loss, variables, TRAINING, optimizer, gamma=0.1, steps=2).params

    for found in fit(normalised, MASKED), fit(stopped, optax.adam(0.01)):
        assert jax.tree.all(
            jax.tree.map(np.array_equal, *(x["batch_stats"] for x in (found, variables)))
        )
        assert (found["params"]["scale"] != 1).all()
    assert jax.eval_shape(lambda: fit(stopped, optax.lbfgs())).keys() == variables.keys()


@pytest.mark.parametrize(
    ("loss", "optimizer"),
    [
        (functools.partial(normalised, frozen=False), MASKED),
        (stopped, optax.adamw(0.01)),
        pytest.param(
            stopped,
            optax.chain(optax.add_decayed_weights(0.1), optax.lbfgs()),
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(normalised, optax.lbfgs(), marks=pytest.mark.exhaustive),
    ],
)
def test_statistics_that_are_not_quite_frozen_are_refused(loss, optimizer):
    variables = linen.BatchNorm(use_running_average=True).init(KEY, X)
    with pytest.raises(ValueError, match="batch statistics"):
        train.fit(loss, variables, TRAINING, optimizer, gamma=0.1, steps=2)


def test_a_traced_run_stops_before_it_keeps_changed_statistics():
    variables = linen.BatchNorm(use_running_average=True).init(KEY, X)
    options = {"gamma": 0.1, "steps": 2}
    found = jax.jit(lambda: train.fit(normalised, variables, TRAINING, optax.sgd(0.1), **options))()
    assert found.status == wg.Status.INFEASIBLE and found.steps == 0
    assert not found.params["batch_stats"]["mean"].any()


@pytest.mark.parametrize("error", [KeyError, ValueError])
def test_an_error_in_the_loss_is_not_blamed_on_frozen_statistics(error):
    def broken(params, point):
        raise error("a column that is missing")

    variables = linen.BatchNorm(use_running_average=True).init(KEY, X)
    for params in variables, evaluating(Flax(nnx.Rngs(0))):
        with pytest.raises(error, match="a column that is missing"):
            train.fit(broken, params, TRAINING, optax.set_to_zero(), gamma=0.1, steps=1)


def right_calls():
    model, state = eqx.nn.make_with_state(Equinox)(KEY)

    def frozen_inside(model, point):
        return with_state(state)(eqx.nn.inference_mode(model), point)

    yield by_row, evaluating(Flax(nnx.Rngs(0), norm=False)), False
    yield by_row, Flax(nnx.Rngs(0), norm=False, rate=0.0), False
    yield by_row, Flax(nnx.Rngs(0), norm=False), True
    yield with_state(state), eqx.nn.inference_mode(model), False
    yield frozen_inside, model, False
    yield by_row, with_buffer(), False


def test_a_module_that_trains_rightly_by_rows_is_accepted():
    for loss, params, takes_key in right_calls():
        options = {"gamma": 0.1, "steps": 2, "loss_takes_key": takes_key}

        def history(loss=loss, params=params, options=options):
            return train.fit(loss, params, TRAINING, optax.sgd(0.1), **options).history

        assert jax.eval_shape(history).shape == (2,)


def test_dropout_by_rows():
    options = {"gamma": 0.1, "steps": 300, "batch_size": 32, "loss_takes_key": True}
    data = X - X.mean(0), Y
    found = train.fit(with_state(None), Equinox(KEY, False), data, optax.adam(0.03), **options)
    assert found.params.dropout.p == 0.1 and found.history[-50:].mean() < found.history[0] / 5
