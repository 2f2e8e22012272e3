import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import optimize, special

import wcgibbs as wg
from tests.balls.oracles import REFERENCE, along_path, pad
from tests.balls.test_contract import STATUSES
from tests.crossings import crossing, float32_by_default
from tests.oracle import close
from wcgibbs import Status

RNG = np.random.default_rng(0)
LOSSES, COSTS = RNG.normal(size=(8, 12)), RNG.exponential(size=(8, 12)) * (np.arange(12) > 0)
MASSES = RNG.uniform(0.5, 1.5, 8)


def best_plan(losses, costs, masses, gamma, epsilon):
    (rows, candidates), p = costs.shape, masses / masses.sum()
    if not epsilon:
        sums = np.kron(np.eye(rows), np.ones(candidates))
        return optimize.linprog(-losses.ravel(), costs.reshape(1, -1), [gamma], sums, p).x.reshape(
            rows, -1
        )

    def path(t):
        plan = p[:, None] * special.softmax(t * (losses - losses.max()) - costs / epsilon, 1)
        entropy = special.rel_entr(plan, p[:, None] / candidates).sum()
        return plan, (plan * costs).sum() + epsilon * entropy

    return along_path(path, losses, gamma)


@pytest.mark.parametrize("name", ["transport", "sinkhorn"])
@float32_by_default
def test_reference_cases(name, dtype):
    narrow = dtype == "float32"
    for case in (case for case in REFERENCE if case["set"] == name):
        if narrow and case["name"] == "big_offset":
            continue  # float32 cannot hold these losses.
        losses = np.tile(pad(case["losses"], np.nan), (8, 1))
        costs = pad(pad(np.transpose(case["cost"]), np.inf).T, np.nan, 8)
        epsilon = case.get("epsilon", 0)
        # The uniform law also covers the forbidden candidates that pad the table.
        gamma = case["radius"] + epsilon * np.log(12 / len(case["losses"]))
        worst = wg.worst_transport(
            losses, costs, gamma, epsilon=epsilon, weights=pad(case["weights"], 0, 8)
        )
        assert worst.status == STATUSES[case["status"]], case["name"]
        if case["risk"] is None:
            assert np.isnan(worst.risk) and np.isnan(worst.plan).all()
            continue
        close(worst.risk, case["risk"], atol=case["spread"] * (1e-5 if narrow else 1e-9))
        if case["probabilities"] is not None:
            close(
                np.sum(worst.plan, 0), pad(case["probabilities"], 0), atol=2e-4 if narrow else 1e-8
            )
        if case["slope"] is not None:
            close(worst.beta, case["slope"], 1e-3 if narrow else 1e-7)


@pytest.mark.parametrize("epsilon", [0, 0.1])
def test_orders_offsets_scales_and_failures(epsilon):
    def solve(losses, costs=COSTS, masses=MASSES, gamma=0.6):
        return wg.worst_transport(losses, costs, gamma, epsilon=epsilon, weights=masses)

    losses = np.round(LOSSES * 64) / 64
    risk = (best_plan(losses, COSTS, MASSES, 0.6, epsilon) * losses).sum()
    rows, columns = RNG.permutation(8), RNG.permutation(12)
    close(solve(losses[rows][:, columns], COSTS[rows][:, columns], MASSES[rows]).risk, risk, 1e-5)
    close(solve(losses + 4096).risk, risk + 4096, 2e-7)
    close(solve(losses * 1e-25).risk, risk * 1e-25, 1e-5)
    shunned = np.where(losses == losses[:, 1:].min(), -1e9, losses)
    close(
        solve(shunned).risk,
        (best_plan(np.maximum(shunned, -99), COSTS, MASSES, 0.6, epsilon) * losses).sum(),
        1e-5,
    )
    stranded = np.where(np.arange(8)[:, None] == 3, np.inf, COSTS)
    assert solve(losses, stranded, gamma=np.inf).status == Status.INFEASIBLE
    assert solve(losses, COSTS + 1).status == Status.INFEASIBLE
    assert solve(losses, COSTS * np.nan).status == solve(losses * np.nan).status == Status.NONFINITE


@pytest.mark.parametrize("epsilon", crossing([0, 0.1], 0))
def test_derivatives_to_second_order(x64, epsilon):
    def risk(losses, costs, masses, gamma):
        return wg.transport_risk(losses, costs, gamma, epsilon=epsilon, weights=masses)

    slopes = jax.jit(lambda x, d: jax.jvp(jax.grad(lambda x: risk(*x)), (x,), (d,)))
    point = LOSSES, COSTS + 0.01, MASSES, np.float64(0.6)
    direction = tuple(RNG.normal(size=np.shape(x)) for x in point)
    near = [
        tuple(x + step * d for x, d in zip(point, direction, strict=True)) for step in (-1e-6, 1e-6)
    ]
    gradient, curvature = slopes(point, direction)
    close(gradient[0], best_plan(*point, epsilon), atol=1e-9)
    risks = [(best_plan(*x, epsilon) * x[0]).sum() for x in near]
    close(sum(map(np.vdot, gradient, direction)), np.diff(risks)[0] / 2e-6, 1e-5)
    for found, before, after in zip(
        curvature, *(slopes(x, direction)[0] for x in near), strict=True
    ):
        close(found, (after - before) / 2e-6, 1e-4, 1e-6)


@pytest.mark.parametrize("how", crossing(["explicit mesh", "shard_map"], "shard_map"))
def test_lanes_masks_shards_and_a_traced_epsilon(how):
    mesh = jax.make_mesh(
        (4,), ("data",), (AxisType.Explicit if how == "explicit mesh" else AxisType.Auto,)
    )
    where, epsilons = np.arange(8) > 1, jnp.array([0, 0.1])
    losses = np.where(where[:, None], np.stack([LOSSES, -LOSSES]), np.nan)

    def local(losses, costs, where, axis_name=None):
        options = {"where": where, "axis": 1, "axis_name": axis_name}
        return jax.vmap(lambda e: wg.transport_risk(losses, costs, 0.6, epsilon=e, **options))(
            epsilons
        )

    specs = P(None, "data"), P("data"), P("data")
    mapped = jax.shard_map(lambda *x: local(*x, "data"), mesh=mesh, in_specs=specs, out_specs=P())
    placed = jax.device_put((losses, COSTS, where), tuple(NamedSharding(mesh, x) for x in specs))
    compiled = jax.jit(mapped if how == "shard_map" else local).lower(*placed).compile()
    assert "all-gather" not in compiled.as_text()
    risks = [
        [(best_plan(x[2:], COSTS[2:], np.ones(6), 0.6, e) * x[2:]).sum() for x in losses]
        for e in (0, 0.1)
    ]
    close(compiled(*placed), risks, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((LOSSES, COSTS.T, 1), {}, "must broadcast to"),
        ((LOSSES[0], COSTS[0], 1), {}, r"\(rows, candidates\)"),
        ((LOSSES, -COSTS, 1), {}, "costs must not be negative"),
        ((LOSSES, COSTS, 1), {"epsilon": -1}, "epsilon"),
        ((LOSSES, COSTS, 1), {"weights": np.ones(12)}, "weights must broadcast"),
        ((np.zeros(10**5), np.zeros((10**5, 1)), 1), {}, "past the limit"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        wg.transport_risk(*arguments, **options)
