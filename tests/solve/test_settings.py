"""A pass is built after tracing, so it must hold under whatever JAX was set to at the time."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import wcgibbs as wg
from tests.oracle import close, numpy_worst_case, shaped_losses

LOSSES = shaped_losses("logistic", 1000)
ROWS = LOSSES.reshape(4, 250)
RISK = numpy_worst_case(LOSSES, 0.3)[0]
ROW_RISKS = [numpy_worst_case(row, 0.3)[0] for row in ROWS]


def risk(losses, **options):
    return wg.worst_case_risk(losses, 0.3, **options)


def test_float64_inside_a_float32_program():
    @jax.jit
    def precise(rows):
        with jax.enable_x64():
            wide = rows.astype(float)
            return [x.astype(rows.dtype) for x in (risk(wide), risk(wide, axis=1))]

    whole, by_row = precise(ROWS)
    close(whole, RISK, 1e-7)
    close(by_row, ROW_RISKS, 1e-7)


def test_no_tracer_leaks():
    with jax.checking_leaks():
        close(jax.jit(risk)(LOSSES[:251]), numpy_worst_case(LOSSES[:251], 0.3)[0], 1e-5)


def test_without_jit():
    with jax.disable_jit():
        close(risk(LOSSES), RISK, 1e-5)


def test_an_export_for_two_platforms():
    exported = jax.export.export(jax.jit(risk), platforms=["cuda", "cpu"])(LOSSES)
    close(exported.call(LOSSES), RISK, 1e-5)


def test_a_mesh_of_one_device():
    with jax.set_mesh(jax.make_mesh((1,), ("d",), (AxisType.Explicit,), devices=jax.devices()[:1])):
        close(jax.jit(risk)(jax.device_put(LOSSES, P("d"))), RISK, 1e-5)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda rows: risk(rows, axis_name="d") + jnp.zeros_like(rows[:, 0]), [RISK] * 4),
        (lambda rows: risk(rows)[None], ROW_RISKS),
        (jax.vmap(risk), ROW_RISKS),
    ],
    ids=["across shards", "in each shard", "in lanes"],
)
def test_shards_that_are_no_round_size(function, expected):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    close(jax.jit(mapped)(ROWS), expected, 1e-5)
