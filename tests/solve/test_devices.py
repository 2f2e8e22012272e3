"""Meshes of four simulated devices, two real processes, and the accelerators' code path."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case, shaped_losses
from wcgibbs._backend import native

LOSSES = shaped_losses("logistic", 8192)
GAMMAS = np.array([0.01, 0.1, 0.5, 2.0], np.float32)
RISKS, _, WEIGHTS = map(np.array, zip(*(numpy_worst_case(LOSSES, g) for g in GAMMAS), strict=True))
GROUPS = np.arange(8192) % 3 * (LOSSES > 1)
GROUP_RISK = numpy_worst_case(
    np.bincount(GROUPS, LOSSES) / np.bincount(GROUPS), 0.1, np.bincount(GROUPS)
)[0]


@pytest.fixture(params=["Explicit", pytest.param("Auto", marks=pytest.mark.exhaustive)])
def mesh(request):
    return jax.make_mesh((4,), ("data",), (AxisType[request.param],))


def place(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def run_with(collectives, function, *arguments):
    compiled = jax.jit(function).lower(*arguments).compile()
    pattern = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\S*\("
    assert set(re.findall(pattern, compiled.as_text())) <= set(collectives)
    return compiled(*arguments)


@pytest.mark.parametrize("mesh", ["Explicit", "Auto"], indirect=True)
def test_sharded_value_and_gradient(mesh):
    function = jax.value_and_grad(lambda x: wg.worst_case_risk(x, 0.5))
    value, gradient = run_with(["all-reduce"], function, place(LOSSES, mesh, "data"))
    close(value, RISKS[2], 1e-6)
    close(gradient, WEIGHTS[2], 1e-4)


def test_sharded_measure_tilt_and_groups(mesh):
    def outputs(losses, groups):
        data = wg.Measure.empirical(losses)
        return (
            wg.worst_case(data, lambda z: z, 0.5).measure.weights,
            wg.breaking_gamma(data, losses, RISKS[2]),
            wg.tilted_risk(losses, np.inf),
            wg.group_worst_case_risk(losses, groups, 0.1, num_groups=3),
        )

    arguments = place(LOSSES, mesh, "data"), place(GROUPS, mesh, "data")
    weights, *scalars = run_with(["all-reduce"], outputs, *arguments)
    close(weights, WEIGHTS[2], 1e-4)
    close(scalars, [0.5, LOSSES.mean(dtype=float), GROUP_RISK], 1e-5)


@pytest.mark.exhaustive
def test_arrays_that_are_sharded_only_after_tracing():
    """XLA then adds collectives, which it cannot compile inside a marked kernel."""

    def outputs(losses):
        data = wg.Measure.empirical(losses)
        return (
            jax.grad(wg.worst_case_risk)(losses, 0.5),
            wg.risk_curve(data, losses, GAMMAS).risk,
            wg.breaking_gamma(data, losses, RISKS[2]),
            wg.group_worst_case_risk(losses, GROUPS, 0.1, num_groups=3),
        )

    rows = NamedSharding(jax.make_mesh((4,), ("data",), (AxisType.Auto,)), P("data"))
    gradient, risks, *scalars = jax.jit(outputs, in_shardings=rows)(LOSSES)
    close(gradient, WEIGHTS[2], 1e-4)
    close([*risks, *scalars], [*RISKS, 0.5, GROUP_RISK], 1e-5)


def test_an_exported_solve_takes_sharded_losses():
    exported = jax.export.export(jax.jit(wg.worst_case_risk))(LOSSES, 0.5)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    close(jax.jit(exported.call)(place(LOSSES, mesh, "data"), 0.5), RISKS[2], 1e-6)


@pytest.mark.exhaustive
def test_sharded_sweeps_and_their_gradient(mesh):
    def total(losses):
        risks = wg.risk_curve(wg.Measure.empirical(losses), losses, GAMMAS).risk
        return risks.sum(), risks

    losses = place(LOSSES, mesh, "data")
    gradient, risks = run_with(["all-reduce"], jax.grad(total, has_aux=True), losses)
    close(risks, RISKS, 1e-5)
    close(gradient, WEIGHTS.sum(0), 2e-4)
    over_gamma = jax.vmap(wg.worst_case_risk, (None, 0))
    close(run_with(["all-reduce"], over_gamma, losses, GAMMAS), RISKS, 1e-5)


@pytest.mark.exhaustive
def test_sweeps_sharded_over_models(mesh):
    scales = np.arange(1.0, 5.0, dtype=np.float32)
    losses = place(scales[:, None] * LOSSES, mesh, "data")
    grid = jax.vmap(lambda x, gamma: wg.worst_case_risk(x, gamma, axis=1), (None, 0))
    close(run_with(["all-reduce"], grid, losses, GAMMAS), np.outer(RISKS, scales), 1e-5)
    gradient = jax.grad(lambda x: wg.worst_case_risk(x, 0.5, axis=1).sum())
    close(run_with(["all-reduce"], gradient, losses), np.tile(WEIGHTS[2], (4, 1)), 1e-4)


def global_risk(losses, where):
    return wg.worst_case_risk(losses, 0.3, where=where, axis_name="data")


PADDED = np.array([0, 1, np.nan, np.nan, 2, 7, np.inf, 1e4], np.float32)
LIVE = np.array([1, 1, 0, 0, 1, 1, 0, 0], bool)
PADDED_WEIGHTS = np.zeros(8)
PADDED_WEIGHTS[LIVE] = numpy_worst_case([0, 1, 2, 7], 0.3)[2]


def test_shard_map_with_shards_of_padding(mesh):
    mapped = jax.shard_map(global_risk, mesh=mesh, in_specs=P("data"), out_specs=P())
    with jax.set_mesh(mesh):
        value, gradient = jax.jit(jax.value_and_grad(mapped))(
            place(PADDED, mesh, "data"), place(LIVE, mesh, "data")
        )
    close(value, 4.735520013296, 1e-6)
    close(gradient, PADDED_WEIGHTS, 1e-5)


@pytest.mark.exhaustive
def test_vmap_with_an_axis_name():
    def mapped(losses):
        return jax.vmap(global_risk, axis_name="data")(losses.reshape(4, 2), LIVE.reshape(4, 2))

    close(mapped(PADDED), [4.735520013296] * 4, 1e-6)
    close(jax.grad(lambda x: mapped(x)[0])(PADDED), PADDED_WEIGHTS, 1e-5)


@pytest.mark.exhaustive
def test_sweeps_groups_and_tilts_under_shard_map():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    def outputs(losses, weights, groups):
        options = {"weights": weights, "axis_name": "data"}
        return (
            jax.vmap(lambda gamma: wg.worst_case_risk(losses, gamma, **options))(GAMMAS),
            wg.group_worst_case_risk(losses, groups, 0.1, num_groups=3, **options),
            wg.tilted_risk(losses, 2.0, **options),
        )

    mapped = jax.jit(jax.shard_map(outputs, mesh=mesh, in_specs=P("data"), out_specs=P()))
    risks, group, tilted = mapped(np.repeat(LOSSES, 3), np.ones(3 * 8192), np.repeat(GROUPS, 3))
    close(risks, RISKS, 1e-5)
    close([group, tilted], [GROUP_RISK, 2 * np.log(np.exp(LOSSES / 2).mean(dtype=float))], 1e-5)


@pytest.mark.exhaustive
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, str(Path(__file__).with_name("distributed_worker.py")), address]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True, env=environment)
        for rank in "01"
    ]
    try:
        printed = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    weights = numpy_worst_case([0, 1, 2, 7], 0.3)[2].reshape(2, 2)
    for text, own in zip(printed, weights, strict=True):
        close([float(x) for x in text.splitlines()[-1].split()], [4.735520013296, *own], 1e-5)


@pytest.fixture
def plain_kernels(monkeypatch):
    monkeypatch.setenv("WCGIBBS_KERNELS", "plain")
    native.plain_only.cache_clear()
    jax.clear_caches()
    yield
    native.plain_only.cache_clear()
    jax.clear_caches()


def test_the_accelerator_path_on_cpu(plain_kernels):
    function = jax.jit(jax.value_and_grad(wg.worst_case_risk))
    for shape in ("zero-one", "lognormal", "outlier"):
        losses = shaped_losses(shape, 300_001)
        solutions = [numpy_worst_case(losses, gamma) for gamma in GAMMAS]
        for gamma, (risk, _, weights) in zip(GAMMAS, solutions, strict=True):
            value, gradient = function(losses, gamma)
            close(value, risk, 5e-6)
            close(gradient, weights, 1e-4)
        curve = wg.risk_curve(wg.Measure.empirical(losses), losses, GAMMAS)
        close(curve.risk, [risk for risk, _, _ in solutions], 3e-5)
    assert function.lower(losses, GAMMAS[0]).as_text().count("stablehlo.while") == 1


def lowered_for_cuda(function, *arguments):
    return jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()


def test_a_solve_lowers_for_cuda_to_one_loop():
    losses = jax.ShapeDtypeStruct((10**7,), jnp.float32)
    assert lowered_for_cuda(jax.grad(wg.worst_case_risk), losses, 0.1).count("stablehlo.while") == 1


def test_every_kernel_lowers_for_cuda_without_a_callback():
    def everything(losses, table):
        data, models = wg.type_of(losses), wg.Measure.empirical(table)
        symbols = wg.Measure.empirical(table[0])
        joint = wg.Joint.from_algorithm(
            lambda rows: wg.gibbs_posterior(symbols, (table[0] - rows.mean()) ** 2, 1.0), symbols, 2
        )
        return (
            wg.risk_curve(data, losses, GAMMAS).risk,
            wg.worst_case_risk(losses.reshape(64, -1), 0.1, axis=1),
            wg.breaking_gamma(data, losses, 2.0),
            wg.group_worst_case_risk(losses, GROUPS, 0.1, num_groups=3),
            wg.decompose_gap(data, symbols, jnp.sin, beta=1.0).total,
            wg.gibbs_gap(models, symbols, table, 4, 1.0).gap,
            wg.saddle_point(models, symbols, table, 1.0, 1.0).value,
            wg.bounds.wasserstein(joint, 1.0),
        )

    module = lowered_for_cuda(everything, LOSSES, LOSSES[:12].reshape(4, 3))
    assert "stablehlo.while" in module and not re.search(r"custom_call @\w*callback", module)


@pytest.mark.exhaustive
def test_shard_map_over_a_parameter():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    coin, table = wg.Measure.empirical([0.0, 1.0]), 1 - np.eye(2)

    def outputs(gamma):
        slope = jax.grad(wg.worst_case_risk, 1)(LOSSES[:8], gamma[0])
        value = wg.saddle_point(coin, coin, table, gamma[0], 1.0).value
        found = wg.gibbs_gap(coin, coin, table, 200_000, gamma[0])
        return jnp.stack([slope, value, found.gap])[None]

    found = jax.jit(jax.shard_map(outputs, mesh=mesh, in_specs=P("data"), out_specs=P("data")))(
        GAMMAS
    )
    expected = [
        [numpy_worst_case(LOSSES[:8], g)[1], 0.5, (1 - 1 / (8e5 * g * g)) / (8e5 * g)]
        for g in GAMMAS
    ]
    close(found, expected, 5e-3)


def test_matching_sharded_supports(mesh):
    def outputs(points):
        data = wg.Measure.empirical(points)
        return wg.type_of(points).effective_size, wg.total_variation(data, data.merge())

    close(jax.jit(outputs)(place(np.arange(8.0) % 4, mesh, "data")), [4, 0.5], 1e-6)
