"""What float32 drops, what is too large, and JAX's stricter settings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import wcgibbs as wg
from tests.oracle import close
from wcgibbs._core.pytree import assemble
from wcgibbs._measures.narrowing import float32_merges_points

M, E = wg.Measure, wg.Measure.empirical
TIMES = 1.7e9 + np.arange(60)


@pytest.mark.parametrize(
    "call",
    [
        lambda: E(TIMES[:30]),
        lambda: M.counting({"time": list(TIMES), "x": np.arange(60.0)}),
        lambda: M.gaussian(1.7e9, 1.0, 20),
        lambda: M.lebesgue(1.7e9, 1.7e9 + 60, 20),
        lambda: wg.kl(wg.type_of(TIMES[:3]), wg.type_of(TIMES[3:6])),
    ],
)
def test_points_that_merge_in_float32_are_reported(call):
    with pytest.warns(UserWarning, match="points merge"):
        call()


def test_the_same_times_are_exact_in_float64(x64):
    first, second = E(TIMES[:30]), E(TIMES[30:])
    assert wg.kl(first, second) == np.inf
    close(wg.wasserstein(first, second), 30, 1e-12)


def test_only_harmful_narrowing_is_reported():
    rng = np.random.default_rng(0)
    normal = rng.normal(size=10**6)
    harmful = [
        1.7e9 + np.arange(10**6),
        np.append(TIMES, [0, np.nan]),
        np.stack([TIMES, normal[:60]], 1),
        1e-60 * normal,
    ]
    harmless = [
        normal,
        np.sort(normal),
        300 + normal,
        normal.reshape(10, -1),
        normal.round(1),
        np.linspace(0, 1, 10**6),
        np.linspace(-1, 1, 101) ** 2,
        1.7e9 + 3e7 * rng.random(10**4),
        np.array([0.3, 0.1 + 0.2]),
        np.array([0.1]),
        np.array([0.1, 1e16, np.inf]),
    ]
    assert [float32_merges_points(x) for x in harmful] == [True] * len(harmful)
    assert [float32_merges_points(x) for x in harmless] == [False] * len(harmless)


def test_log_weights_that_lose_their_proportions_are_reported():
    for call in (lambda x: M([0, 1], x), E([0, 1]).reweight):
        with pytest.warns(UserWarning, match="proportions"):
            call(np.array([0, 1]) - 1e8)
        close(call(np.array([-1e8 - 1, 0.1])).normalize().weights, [0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: wg.product(m, m), "100,000 by 100,000 pairs"),
        (lambda m: wg.align(*[m] * 200), "200 measures"),
        (lambda m: m.sample(jax.random.key(0), 10**9), "in batches"),
        (lambda m: wg.expected_gap(m, m, m, jnp.multiply, beta=1), "100,000 models"),
        (lambda m: M.lebesgue(0.0, 1.0, 30_000), "limit of 15,000"),
        (lambda m: M.gaussian(0.0, 1.0, 10**7), "limit of 2,000,000"),
        (lambda m: M.gaussian(np.zeros(26), 1.0, 2), "coordinates"),
        (lambda m: M.gaussian(np.zeros(10**5), 1.0, 3), "limit of 100,000,000 nodes"),
    ],
)
def test_oversized_requests_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(E(np.arange(100_000)))


def test_a_mixture_has_no_limit_on_measures_times_points():
    """`align` refuses these measures, but their mixture holds each point only once."""
    measures = [E(np.arange(100_000))] * 200
    assert jax.eval_shape(lambda: wg.mixture(measures)).size == 20_000_000


@pytest.mark.exhaustive
def test_no_implicit_transfer_or_promotion():
    x, whole, weights, one = map(jnp.asarray, ([0.0, 1, 3], [1, 3, 3], [1.0, 0, 3], 1.0))
    plane, shares, key = jnp.eye(3), jnp.asarray([1, 3]), jax.random.key(0)
    with jax.transfer_guard("disallow"), jax.numpy_dtype_promotion("strict"):
        p, q, r = E(x, weights), E(whole), E(x)
        found = [
            (p.expect(x), 2.25),
            (p.expect(jnp.square), 6.75),
            (E([0.0, 1, 3], [1, 0, 3]).expect([0, 1, 3]), 2.25),
            (M.counting(x).normalize().effective_size, 3),
            (r.reweight(x).log_mass, np.log(np.exp([0, 1, 3]).mean())),
            (q.pushforward(jnp.abs).merge().weights, [1 / 3, 2 / 3, 0]),
            (wg.type_of(whole).weights, [1 / 3, 2 / 3, 0]),
            (E(whole, whole).sample(key, 3).shape, (3,)),
            (wg.mixture([p, q], shares).expect(jnp.abs), 2.3125),
            (wg.product(p, q).log_mass, 0),
            (wg.total_variation(p, q), 1 / 3),
            (wg.entropy(r), np.log(3)),
            (wg.entropy(r, M.counting(x)), np.log(3)),
            (wg.wasserstein(p, q), 5 / 12),
            (wg.wasserstein(E(plane), E(plane, weights)), 5 / 12 * np.sqrt(2)),
            (M.lebesgue(0, one, 5).expect(jnp.square), 1 / 3),
            (wg.quadrature_error(M.gaussian(one, one, 20)), 0),
            (wg.decompose_gap(p, r, x, beta=one).total, 11 / 12),
            (wg.decompose_gap(p, q, (x, whole), beta=1).total, -1 / 12),
            (wg.expected_gap(p, p, r, plane, beta=one).total, 7 / 24),
        ]
    for value, wanted in found:
        close(value, wanted, 1e-5, 1e-6)


def round_trip(function, *arguments):
    return export.deserialize(export.export(jax.jit(function))(*arguments).serialize())


def test_an_exported_function_takes_and_returns_a_measure():
    counting = M.counting({"x": np.float32([0, 1])})
    found = round_trip(M.normalize, counting).call(counting)
    assert isinstance(found, M) and list(found.points) == ["x"]
    close(found.weights, [0.5, 0.5], 1e-6)


@pytest.mark.parametrize(
    "cls",
    [
        *(wg.WorstCase, wg.RiskCurve, wg.GapDecomposition, wg.ExpectedGap, wg.GibbsGap),
        *(wg.GibbsSample, wg.SaddlePoint, wg.Joint, wg.train.Fit, wg.train.RunningRisk),
    ],
)
def test_every_result_keeps_its_structure_through_export(cls):
    fields = dataclasses.fields(cls)
    result = assemble(cls, **{f.name: 3 if f.metadata else np.float32(1) for f in fields})
    assert round_trip(lambda x: x, result).out_tree == jax.tree.structure(result)


@pytest.mark.exhaustive
def test_measures_sharded_on_an_explicit_mesh():
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Explicit,))
    x = jax.device_put(np.float32([0, 1, 2, 3]), jax.NamedSharding(mesh, jax.P("rows")))
    p, q = E(x, x), E(x)
    close(wg.wasserstein(p, q), 5 / 6, 1e-6)
    close(wg.decompose_gap(p, q, x, beta=1.0).total, 5 / 6, 1e-5)
    close(wg.product(p, q).weights, np.repeat(np.arange(4) / 24, 4), 1e-6)
    assert set(np.asarray(p.sample(jax.random.key(0), 100))) == {1, 2, 3}
