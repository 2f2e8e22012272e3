"""What every ball must do. Problems are padded to one size, so that each ball compiles once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special

import wcgibbs as wg
from tests.balls.oracles import KINDS, SIZE, expected, pad
from tests.crossings import crossing, float32_by_default
from tests.oracle import close, finite_difference
from wcgibbs import Status

# One ball for each solver, where the others differ from it only by constants.
SOLVERS = [
    "KL",
    "ChiSquare",
    "ReverseKL",
    "CVaR",
    "TotalVariation",
    "FDivergence",
    "WithinGroups",
    "Moments",
    "Distortion",
    "Wang",
]
FAMILIES = ["ChiSquare", "CVaR", "FDivergence", "WithinGroups", "Moments", "Wang", "Distortion"]
DROPPING = ["KL", "ChiSquare", "CVaR", "TotalVariation", "WithinGroups", "Distortion"]
STATUSES = {"interior": Status.CONVERGED, **{s.name.lower(): s for s in Status}}
RNG = np.random.default_rng(0)
LOSSES = np.round(RNG.normal(size=SIZE) * 64) / 64  # Exact in float32, after an offset too.
MASSES = RNG.uniform(0.8, 1.2, SIZE)
GAMMA = 0.15


@jax.jit
def solve(ball, losses, masses, gamma):
    return wg.worst_case(wg.Measure.empirical(losses, masses), losses, gamma, ball=ball)


@pytest.fixture(params=crossing(KINDS, *FAMILIES[:-1], "KL"))
def name(request):
    return request.param


@float32_by_default
def test_reference_cases(name, dtype):
    for case in KINDS[name].cases:
        if dtype == "float32" and case["name"] == "big_offset":
            continue  # float32 cannot hold these losses.
        share = case.get("share")
        gamma = float(wg.gamma_for_share(share)) if share else case["radius"]
        losses, masses = pad(case["losses"], np.nan), pad(case["weights"], 0)
        worst = solve(KINDS[name].from_case(case), losses, masses, gamma)
        assert worst.status == STATUSES[case["status"]], case["name"]
        if case["risk"] is None:
            assert np.isnan(worst.risk) and np.isnan(worst.measure.log_weights).all()
            continue
        narrow = dtype == "float32"
        close(worst.risk, case["risk"], atol=case["spread"] * (1e-5 if narrow else 1e-9))
        if case["probabilities"] is not None:
            weights = pad(case["probabilities"], 0)
            close(np.exp(worst.measure.log_weights), weights, atol=2e-4 if narrow else 1e-8)
            close(worst.kl, special.rel_entr(weights, masses).sum(), atol=1e-3 if narrow else 1e-7)
        if case["slope"] is not None:
            close(worst.beta, case["slope"] * -(share or -1), 1e-3 if narrow else 1e-7)


def check(name, losses, masses, gamma=GAMMA, spread=None):
    """float32 against float64."""
    losses = np.asarray(losses, np.float32).astype(float)
    worst = solve(KINDS[name].make(SIZE), losses, masses, gamma).check()
    risk, weights = expected(name, losses, masses, gamma)
    close(worst.risk, risk, 2e-7, 1e-5 * (spread or np.ptp(losses[masses > 0])))
    close(np.exp(worst.measure.log_weights), weights, atol=2e-4)


def test_random_problems_in_any_order(name):
    rng = np.random.default_rng(1)
    for _ in range(8):
        losses, masses = rng.lognormal(size=SIZE), rng.uniform(0.8, 1.2, SIZE)
        for order in (np.arange(SIZE), rng.permutation(SIZE)):
            check(name, losses[order], masses[order], rng.uniform(0.05, 0.3))
    check(name, np.round(LOSSES), MASSES)  # Ties.


def test_an_offset_or_a_scale(name):
    for losses in (LOSSES + 1e4, LOSSES - 1e5, LOSSES * 1e-30, LOSSES * 1e30):
        check(name, losses, MASSES)


def test_an_atom_with_no_mass_changes_nothing(name):
    for extreme in (np.nan, np.inf, -np.inf, 3e38):
        check(name, np.append(LOSSES[1:], extreme), np.append(MASSES[1:], 0))


@pytest.mark.parametrize(
    "name",
    crossing(["CressieRead(3)", *DROPPING], "KL", "ChiSquare", "CVaR"),
)
def test_an_atom_that_the_worst_case_drops_changes_nothing(name):
    for extreme in (-1e4, -1e9, -1e30, -3e38):
        check(name, np.append(LOSSES[1:], extreme), MASSES, 0.3, np.ptp(LOSSES))


def test_regimes_and_failures(name):
    ball, even = KINDS[name].make(SIZE), np.ones(SIZE)
    worst = solve(ball, LOSSES, even, 0.0)
    assert worst.status == Status.REFERENCE
    close([worst.risk, *np.exp(worst.measure.log_weights)], [LOSSES.mean(), *even / SIZE], 1e-5)

    # Every group, and a mix with the right means, holds a largest loss.
    losses = np.where(np.arange(SIZE) < 4, 5.0, LOSSES)
    worst = solve(ball, losses, even, np.inf)
    assert worst.status == Status.SATURATED and worst.beta == 0
    close([worst.risk, np.exp(worst.measure.log_weights)[:4].sum()], [5, 1], 1e-6)
    assert solve(ball, 2 * even, even, GAMMA).risk == 2

    for losses, masses, gamma, status in [
        (LOSSES, even, -0.1, Status.INFEASIBLE),
        (LOSSES, 0 * even, GAMMA, Status.INFEASIBLE),
        (LOSSES, even, np.nan, Status.NONFINITE),
        (np.append(LOSSES[1:], np.nan), even, GAMMA, Status.NONFINITE),
        *[(np.append(LOSSES[1:], -np.inf), even, GAMMA, Status.NONFINITE)] * (name != "KL"),
        (LOSSES, np.append(even[1:], np.nan), GAMMA, Status.NONFINITE),
    ]:
        worst = solve(ball, losses, masses, gamma)
        assert worst.status == status
        assert np.isnan([worst.risk, worst.beta, worst.kl, *worst.measure.log_weights]).all()


@pytest.mark.parametrize("name", crossing(SOLVERS, "ChiSquare", "CVaR"))
def test_derivatives_to_second_order_inside_a_scan(x64, name):
    """In the losses, the weights and the radius, at an interior point and at both ends."""
    ball = KINDS[name].make(SIZE)

    def risk(x):
        return wg.worst_case_risk(x[:SIZE], x[-1], weights=x[SIZE:-1], ball=ball)

    def oracle(x):
        return expected(name, x[:SIZE], x[SIZE:-1], x[-1])[0]

    @jax.jit
    def slopes(x, direction):
        return jax.jvp(jax.grad(lambda x: jax.lax.map(risk, x[None]).sum()), (x,), (direction,))

    point = np.concatenate([LOSSES[:-1], [np.nan], MASSES[:-1], [0, GAMMA]])
    live = np.tile(np.arange(SIZE) < SIZE - 1, 3)[: 2 * SIZE + 1]
    for direction in np.random.default_rng(2).normal(size=(3, len(point))) * live:
        gradient, curvature = slopes(point, direction)
        near = [oracle(point + step * direction) for step in (-1e-5, 1e-5)]
        close(gradient @ direction, np.diff(near)[0] / 2e-5, 1e-5)
        near = [slopes(point + step * direction, direction)[0] for step in (-1e-6, 1e-6)]
        close(curvature, (near[1] - near[0]) / 2e-6, 1e-4, 1e-4)
        assert not gradient[~live].any()

    even, only_losses = np.ones(SIZE), np.arange(len(point)) < SIZE
    gradient, curvature = slopes(np.concatenate([LOSSES, even, [0]]), only_losses * 1.0)
    close([gradient[:SIZE], curvature[:SIZE]], [even / SIZE, 0 * even], atol=1e-12)
    assert gradient[-1] == np.inf or name in ("CVaR", "TotalVariation", "Distortion", "Wang")
    tied = np.where(np.arange(SIZE) < 4, 5.0, LOSSES)
    gradient, _ = slopes(np.concatenate([tied, even, [np.inf]]), only_losses * 1.0)
    close([gradient[:4].sum(), *gradient[4:]], [1, *np.zeros(len(point) - 4)], atol=1e-9)


@pytest.mark.parametrize("name", crossing(FAMILIES, "FDivergence"))
def test_the_weights_beta_and_the_inverse_have_derivatives(x64, name):
    def outputs(ball, x):
        reference = wg.Measure.empirical(x[:SIZE], x[SIZE:-2])
        worst = wg.worst_case(reference, x[:SIZE], x[-2], ball=ball)
        gamma = wg.breaking_gamma(reference, x[:SIZE], x[-1], ball=ball)
        return jnp.append(worst.measure.weights, jnp.stack([worst.beta, gamma]))

    moved = jax.jit(lambda *arguments: jax.jvp(outputs, arguments[:2], arguments[2:]))
    rng, ball = np.random.default_rng(3), KINDS[name].make(SIZE)
    point = np.concatenate([LOSSES, MASSES, [GAMMA, expected(name, LOSSES, MASSES, GAMMA)[0]]])
    direction = rng.normal(size=len(point))
    d_ball = jax.tree.map(
        lambda x: (
            np.zeros(x.shape, jax.dtypes.float0)
            if np.asarray(x).dtype.kind == "i"
            else rng.normal(size=np.shape(x))
        ),
        ball,
    )

    def at(step, risk=None):
        own = jax.tree.map(
            lambda x, d: x if d.dtype == jax.dtypes.float0 else x + step * d, ball, d_ball
        )
        x = point + step * direction
        return moved(own, x if risk is None else np.append(x[:-1], risk), d_ball, direction)

    values, tangents = at(0.0)
    close(values[-1], GAMMA, 1e-8)
    close(tangents, finite_difference(lambda step: at(step)[0], 0.0), 1e-4, 1e-4)
    assert at(0.0, 10.0)[0][-1] == np.inf
    floor = (
        wg.project(wg.Measure.empirical(LOSSES, MASSES), ball.features, 0, 0).kl
        if name == "Moments"
        else 0
    )
    close(at(0.0, -10.0)[0][-1], floor, 1e-9)


@pytest.mark.parametrize(
    ("name", "how"),
    crossing(
        [
            *((name, "explicit mesh") for name in FAMILIES),
            *((name, "shard_map") for name in FAMILIES[1::2]),
            *((name, "named vmap") for name in FAMILIES[::2]),
        ],
        ("CVaR", "explicit mesh"),
        ("ChiSquare", "named vmap"),
    ),
)
def test_lanes_masks_and_shards(name, how):
    ball = KINDS[name].make(SIZE)
    where = np.arange(SIZE) >= 3  # The first shard is all padding.
    losses = np.where(where, np.stack([LOSSES, LOSSES[::-1], LOSSES + np.nan]), np.nan).astype(
        np.float32
    )
    mesh = jax.make_mesh(
        (4,), ("data",), (AxisType.Explicit if how == "explicit mesh" else AxisType.Auto,)
    )
    split = jax.tree.map(lambda x: np.shape(x)[:1] == (SIZE,), ball)

    def local(losses, where, ball, axis_name=None):
        return wg.worst_case_risk(
            losses, GAMMA, where=where, axis=1, axis_name=axis_name, ball=ball
        )

    def risks(losses):
        if how == "explicit mesh":
            return local(losses, where, ball)
        if how == "shard_map":
            specs = (
                P(None, "data"),
                P("data"),
                jax.tree.map(lambda x: P("data") if x else P(), split),
            )
            mapped = jax.shard_map(
                lambda *x: local(*x, "data"), mesh=mesh, in_specs=specs, out_specs=P()
            )
            return mapped(losses, where, ball)
        shards = jax.tree.map(lambda x, s: x.reshape(4, 3, *x.shape[1:]) if s else x, ball, split)
        axes = 1, 0, jax.tree.map(lambda x: 0 if x else None, split)
        mapped = jax.vmap(lambda *x: local(*x, "data"), axes, None, "data")
        return mapped(losses.reshape(3, 4, 3), where.reshape(4, 3), shards)

    if how != "named vmap":
        losses = jax.device_put(losses, NamedSharding(mesh, P(None, "data")))
    function = jax.jit(jax.grad(lambda x: ((found := risks(x)).sum(), found), has_aux=True))
    compiled = function.lower(losses).compile()
    if not isinstance(ball, wg.balls.Distortion):
        assert "all-gather" not in compiled.as_text() and " sort(" not in compiled.as_text()
    gradient, found = map(np.asarray, compiled(losses))
    for lane in range(2):
        risk, weights = expected(name, np.asarray(losses)[lane], where, GAMMA)
        close(found[lane], risk, atol=1e-5)
        close(gradient[lane], weights, atol=2e-4)
    assert np.isnan(found[2]) and np.isnan(gradient[2][where]).all()
