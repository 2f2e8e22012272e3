"""The optimizers that ask more of a loop than a gradient, against loops written out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case
from wcgibbs import train
from wcgibbs.train import _optimizers

ROWS = np.array([0.0, 1.0, 3.0])


def bowl(params):
    return sum((abs(leaf - 1) ** 2).sum() for leaf in jax.tree.leaves(params))


def descend(optimizer, params, steps):
    """`fit`'s use of an optimizer on `bowl`, without the solver that is slow to compile."""

    def step(_, iterate):
        value, grads = _optimizers.value_and_grad_at(optimizer, iterate, bowl)
        return _optimizers.next_iterate(optimizer, iterate, value, grads, bowl)

    def run(params):
        last = jax.lax.fori_loop(0, steps, step, _optimizers.first_iterate(optimizer, params))
        apart = _optimizers.evaluation_params(last)
        return last.params if apart is None else apart

    with jax.numpy_dtype_promotion("strict"):
        return jax.jit(run)(params)


SGD = optax.sgd(0.1)  # On the bowl, each step leaves 0.8 of the way to go.
FREE = contrib.schedule_free(SGD, 0.1)
BACKTRACKING = optax.chain(optax.sgd(2.0), optax.scale_by_backtracking_linesearch(9, 0.1, 0.5, 4.0))
FREE_AVERAGE = (0.2 + 0.36) / 2


@pytest.mark.parametrize(
    ("optimizer", "start", "steps", "expected"),
    [
        (optax.lookahead(SGD, 2, 0.5), 0.0, 3, (1 - 0.8**2) / 2),
        (contrib.sam(SGD, SGD, opaque_mode=True), 0.0, 1, 0.2 * 1.2),
        (contrib.sam(SGD, SGD), 0.0, 3, 0.2 * 1.2),
        (FREE, 0.0, 2, FREE_AVERAGE),
        (optax.chain(optax.clip(9.0), FREE), 0.0, 2, FREE_AVERAGE),
        (optax.partition({0: FREE, 1: SGD}, [0, 1]), [0.0, 0.0], 2, [FREE_AVERAGE, 0.36]),
        (optax.chain(optax.add_noise(0.0, 0.5, jax.random.key(0)), SGD), 0.0, 2, 0.36),
        (SGD, 1j, 2, 0.36 + 0.64j),
        (optax.lbfgs(), 1j, 4, 1),
        (BACKTRACKING, 1j, 1, 1),
        # The search would have stopped at 1, so its value and gradient are not those of the step.
        (optax.chain(BACKTRACKING, optax.scale(0.5)), 0.0, 3, 1 - 0.5**3),
    ],
)
def test_against_the_closed_form(optimizer, start, steps, expected):
    found = descend(optimizer, jax.tree.map(np.array, start), steps)
    close(abs(np.array(found) - expected), np.zeros(np.shape(expected)), atol=1e-6)


@pytest.mark.exhaustive
def test_complex_parameters_descend_and_lookahead_returns_the_slow_ones():
    optimizer = optax.lookahead(optax.sgd(0.5), 1, 0.5)
    with jax.numpy_dtype_promotion("strict"):
        found = train.fit(
            lambda w, z: abs(w - jax.lax.complex(z, z)) ** 2,
            np.complex64(0),
            ROWS,
            optimizer,
            gamma=0,
            steps=3,
        )
    close([found.check().params.real, found.params.imag], [4 / 3 * (1 - 0.5**3)] * 2, 1e-6)


def test_sophia_is_given_the_objective():
    optimizer = contrib.sophia(0.5, b1=0.0, b2=0.0, gamma=1.0, weight_decay=0.0)
    found = train.fit(lambda w, z: (w - z) ** 2, 1.0, ROWS, optimizer, gamma=0.0, steps=2)
    # The first step is clipped, for want of a Hessian, and the second is half of Newton's.
    close(found.check().params, 1.5 + 0.5 * (4 / 3 - 1.5), 1e-5)


def test_lbfgs_evaluates_the_objective_once_more_than_its_searches_do():
    calls = []

    def loss(w, z):
        jax.debug.callback(calls.append, w)
        return jnp.cosh(w - z)

    lbfgs = optax.lbfgs()
    found = train.fit(loss, 1.0, ROWS, lbfgs, gamma=0.1, steps=3).check()
    jax.effects_barrier()
    points = [float(w) for w in calls]
    assert len(points) == len(set(points)) and points[-1] == found.params
    assert (np.diff(found.history) < 0).all()
    # What the last search stored belongs to the old objective, so a resumed run must not use it.
    resumed = train.fit(loss, None, ROWS, lbfgs, gamma=0.5, steps=3, resume=found)
    close(resumed.history[3], numpy_worst_case(np.cosh(found.params - ROWS), 0.5)[0], 1e-5)


def test_apply_if_finite_skips_steps_until_it_is_stuck():
    optimizer = optax.apply_if_finite(optax.sgd(0.1), 100)

    def run(chance):
        def loss(w, z, key):
            return jnp.where(jax.random.uniform(key) < chance, jnp.nan, (w - 1) ** 2 + z)

        options = {"gamma": 0.1, "steps": 40, "batch_size": 2, "loss_takes_key": True}
        return train.fit(loss, 0.0, ROWS, optimizer, **options)

    found = jax.device_get(jax.jit(jax.vmap(run))(np.array([0.15, 1], "float32")))
    assert found.status.tolist() == [wg.Status.CONVERGED, wg.Status.NONFINITE]
    taken = np.isfinite(found.history[0, : found.steps[0]]).sum()
    assert 20 < taken < 38 and found.optimizer_state.total_notfinite[0] == found.steps[0] - taken
    close(found.params, [1 - 0.8**taken, 0], 1e-6)
