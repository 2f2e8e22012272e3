"""The native KL kernel: when it is used, and that it agrees with the JAX solver.

The other KL tests check whichever solver is in use against independent values, and CI runs them on
both.
"""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case, shaped_losses
from wcgibbs._backend import native
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import rounding_of_mass
from wcgibbs._worst_case.driver import solve

needs_kernel = pytest.mark.skipif(
    native.library() is None or jax.default_backend() != "cpu", reason=native.describe()
)


def calls_kernel(text):
    return "wcgibbs_solve_kl" in text


@needs_kernel
def test_only_a_program_for_one_cpu_calls_the_kernel():
    losses, risk = np.arange(8, dtype=np.float32), lambda x: wg.worst_case_risk(x, 0.3)
    assert calls_kernel(jax.jit(risk).lower(losses).as_text())
    assert not calls_kernel(jax.export.export(jax.jit(risk))(losses).mlir_module())
    split = NamedSharding(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,)), P("d"))
    assert not calls_kernel(jax.jit(risk, in_shardings=split).lower(losses).as_text())


@pytest.mark.parametrize("choice", ["auto", "plain"])
def test_the_version_names_the_solver(choice):
    environment = os.environ | {"WCGIBBS_KERNELS": choice}
    command = [sys.executable, "-m", "wcgibbs", "--version"]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    built = choice == "auto" and not isinstance(native._load(), str)
    assert f"KL on one CPU device: {'native kernel' if built else 'JAX solver'} (" in printed


@pytest.mark.exhaustive
def test_the_package_imports_without_jax_s_unstable_modules():
    program = (
        "import sys, chex, jax, optax\n"
        "for name in 'extend', 'extend.core', 'interpreters', 'experimental', 'core':\n"
        "    sys.modules['jax.' + name] = None\n"
        "del jax.core, jax.interpreters\n"
        "import wcgibbs"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("size", [7, 300])
def test_nested_lanes_that_share_some_of_their_arrays(size):
    rng = np.random.default_rng(0)
    losses, weights = rng.normal(size=(2, size)), rng.random((3, size))
    gammas = np.array([[0.01, 0.3], [0.1, 0.5], [0.2, 0.05]])

    def risk(losses, weights, gamma):
        return wg.worst_case_risk(losses, gamma, weights=weights)

    for axes in (None, None, 0), (0, None, None), (None, 0, 0):
        risk = jax.vmap(risk, axes)
    expected = [
        [[numpy_worst_case(x, gamma, w)[0] for gamma in row] for x in losses]
        for w, row in zip(weights, gammas, strict=True)
    ]
    close(risk(losses, weights, gammas), expected, 1e-5, 1e-6)


@needs_kernel
def test_every_run_gives_the_same_bits():
    losses, gammas = shaped_losses("logistic", 300_000), np.geomspace(1e-3, 3, 40)
    sweep = jax.vmap(wg.worst_case_risk, (None, 0))
    for run in lambda: wg.worst_case_risk(losses, 0.1), lambda: sweep(losses, gammas):
        assert len({np.asarray(run()).tobytes() for _ in range(20)}) == 1


def hard_lanes(rng, lanes, size, radii, dtype):
    """Losses, log-weights and radii of many shapes and scales, with a fault in some lanes."""
    z = rng.normal(size=(lanes, size))
    outlier = np.arange(size) == rng.integers(size, size=(lanes, 1))
    shapes = [z, np.exp(2 * z), -np.exp(2 * z), z > 1, z.round(), z + 1e5 * outlier, z + 300, 0 * z]
    losses = np.choose(rng.integers(len(shapes), size=(lanes, 1)), shapes)
    losses = losses * 10.0 ** rng.choice([-25, -3, 0, 0, 0, 4, 25], (lanes, 1))
    logs = rng.normal(size=z.shape) * rng.choice([0, 1, 1, 8], (lanes, 1))
    logs = logs - rng.choice([0, 0, 0, 3, 10], (lanes, 1)) * abs(z)
    logs[rng.random(z.shape) < rng.choice([0, 0, 0.3], (lanes, 1))] = -np.inf
    logs = logs - np.logaddexp.reduce(logs, 1, keepdims=True).clip(-99)
    logs += rng.choice([0, 0, 0, 0, -0.5, 2], (lanes, 1))
    fault = rng.integers(24, size=(lanes, 1))
    for k, bad in enumerate([np.nan, np.inf, -np.inf, -np.inf]):
        losses = np.where((fault == k) & outlier, bad, losses)
    logs = np.where(fault == 4, -np.inf, np.where((fault == 5) & outlier, np.nan, logs))
    gammas = 10 ** rng.uniform(-7, 2, (lanes, radii))
    odd = rng.choice([0, -1, np.inf, np.nan], gammas.shape)
    gammas = np.where(rng.random(gammas.shape) < 0.1, odd, gammas)
    return (x.astype(dtype) for x in (losses, logs, gammas))


WEIGHTINGS = {
    "equal": lambda losses, logs: Atoms(losses),
    "mask": lambda losses, logs: Atoms(losses, mask=logs > -jnp.inf),
    "weights": lambda losses, logs: Atoms(losses, weights=jnp.exp(logs)),
    "measure": lambda losses, logs: Atoms(
        losses, logs, absolute=True, rounding=rounding_of_mass(logs.dtype)
    ),
}
LAYOUTS = {
    "short": (2000, 6, 1),
    "medium": (500, 333, 2),
    "long": (32, 140_001, 1),
    "sweep": (12, 170_001, 7),
}


def cases():
    for i, layout in enumerate(LAYOUTS):
        for j, weighting in enumerate(WEIGHTINGS):
            # Each precision meets every layout and every weighting.
            dtype = "float64" if (i + j) % 2 == 0 else "float32"
            marks = () if (layout, weighting) == ("short", "measure") else pytest.mark.exhaustive
            yield pytest.param(layout, weighting, dtype, marks=marks)


@needs_kernel
@pytest.mark.parametrize(("layout", "weighting", "dtype"), list(cases()), indirect=["dtype"])
def test_the_two_solvers_agree(layout, weighting, dtype, seed=0):
    losses, logs, gammas = hard_lanes(np.random.default_rng(seed), *LAYOUTS[layout], dtype)

    @jax.jit
    @jax.vmap
    def answer(losses, logs, gammas):
        found = solve(wg.balls.KL(), WEIGHTINGS[weighting](losses, logs), gammas)
        return found.status, found.risk, found.beta, found.spent

    problem = losses, logs, gammas
    status, risk, beta, kl = map(np.asarray, answer(*problem))
    reference = [np.asarray(x) for x in jax.export.export(answer)(*problem).call(*problem)]
    np.testing.assert_array_equal(status, reference[0])
    solved = status <= wg.Status.SATURATED
    np.testing.assert_array_equal(risk[~solved], reference[1][~solved])

    # Each solver may err by the documented tolerance. The risk's is relative to the mean absolute
    # loss under the worst case, which lies between the risk and this bound.
    of_risk, of_beta = (2e-5, 2e-3) if dtype == "float32" else (2e-11, 2e-8)
    counted = np.isfinite(losses) & ((logs > -np.inf) | (weighting == "equal"))
    masses = counted * (np.exp(np.nan_to_num(logs)) if weighting in ("weights", "measure") else 1)
    below = (masses * np.where(counted, -losses, 0).clip(0)).sum(1) / masses.sum(1).clip(1e-30)
    size = abs(risk) + 2 * below[:, None]
    assert (abs(risk[solved] - reference[1][solved]) <= of_risk * size[solved]).all()
    close(beta[solved], reference[2][solved], of_beta)
    close(kl[solved], reference[3][solved], of_beta)
