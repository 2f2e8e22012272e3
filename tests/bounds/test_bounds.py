import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from scipy.spatial import distance

import wcgibbs as wg
from tests.oracle import (
    THEORY,
    brute_force,
    check_derivatives,
    close,
    kl,
    numpy_worst_case,
    ordered_datasets,
)
from wcgibbs import bounds

FAMILIES = [
    bounds.kl,
    bounds.lautum,
    bounds.jensen_shannon,
    bounds.total_variation,
    bounds.wasserstein,
]
MODELS = np.array([0.0, 2.0, 0.5, -1.0])
generators = st.integers(0, 10**6).map(np.random.default_rng)


def joint_of(table, models=None, **options):
    with np.errstate(divide="ignore"):
        models = np.arange(table.shape[1]) if models is None else models
        return wg.Joint(models, np.arange(table.shape[2]), np.log(table), **options)


def random_problem(rng, independent):
    """Any algorithm on three samples, independent with different laws or wholly dependent."""
    rows, chances = ordered_datasets(rng.dirichlet(np.ones(3), 3))
    chances = chances if independent else rng.dirichlet(np.full(27, 0.3))
    loss = rng.random((4, 3))
    risks = np.einsum("msn,n->sm", loss[:, rows], rng.dirichlet(np.ones(3)))
    posteriors = special.softmax(rng.normal(size=(27, 4)) - rng.normal(0, 10) * risks, 1)
    gap, mutual, _, table = brute_force(rows, chances, posteriors, loss)
    return joint_of(table, MODELS, information=mutual, independent=independent), table, loss, gap


def product_of(table):
    return np.outer(table.sum(1), table.sum(0))


def transport(table):
    columns = (c for c in table.T if c.sum())
    return sum(
        c.sum() * stats.wasserstein_distance(MODELS, MODELS, c, table.sum(1)) for c in columns
    )


@given(rng=generators, independent=st.booleans())
def test_each_bound_against_its_formula(x64, rng, independent):
    joint, table, loss, gap = random_problem(rng, independent)
    close(joint.gap(loss), gap, atol=1e-14)
    for individual, slices in [(False, table.mean(0, keepdims=True)), (True, table)]:
        pairs = [(p.ravel(), product_of(p).ravel()) for p in slices]
        expected = [
            np.mean([np.sqrt(2 * kl(p, q)) for p, q in pairs]),
            np.sqrt(2 * np.mean([kl(q, p) for p, q in pairs])),
            2 * np.sqrt(2 * np.mean([distance.jensenshannon(p, q) ** 2 for p, q in pairs])),
            np.mean([abs(p - q).sum() / 2 for p, q in pairs]),
            np.mean([transport(p) for p in slices]),
        ]
        close(
            [f(joint, 3.0, individual=individual) for f in FAMILIES], 3 * np.array(expected), 1e-8
        )
    average, flat = table.mean(0).ravel(), loss.ravel()
    product = product_of(table.mean(0)).ravel()
    ends = [
        product @ flat - s * numpy_worst_case(s * flat, kl(average, product), product)[0]
        for s in (1, -1)
    ]
    close(bounds.tilted(joint, loss), ends, 1e-7)


@given(rng=generators, independent=st.booleans())
def test_each_bound_holds_and_the_orderings_too(x64, rng, independent):
    joint, table, loss, gap = random_problem(rng, independent)
    found = bounds.compare(joint, loss).bounds
    assert len(found) == 11 + independent and min(found.values()) >= abs(gap)
    for name in ("lautum", "Jensen-Shannon", "total variation", "Wasserstein"):
        assert found[f"{name}, average"] <= found[f"{name}, individual"] + 1e-12
    assert found["total variation, individual"] <= found["KL, individual"]
    assert found["tilted"] <= found["KL, average"]
    lower, upper = bounds.tilted(joint, loss)
    assert lower <= gap <= upper
    if independent:
        assert max(found["KL, average"], found["KL, individual"]) <= found["mutual information"]
    other, second, _, _ = random_problem(rng, independent)
    difference = ((table.mean(0) - second.mean(0)) * loss).sum()
    assert abs(difference) <= bounds.risk_difference(joint, other, np.ptp(loss) / 2)


@given(rng=generators, lam=st.floats(0.05, 5))
@pytest.mark.exhaustive
def test_the_gibbs_joint_has_the_gap_of_gibbs_gap(x64, rng, lam):
    direct, joint = gibbs_both_ways(rng.random((4, 3)), rng.dirichlet(np.ones(3)), lam)
    close(joint, direct, 1e-9, 1e-15)


@jax.jit
def gibbs_both_ways(loss, masses, lam):
    prior, source = wg.Measure.counting(MODELS), wg.Measure.empirical(np.arange(3), masses)
    joint = wg.Joint.from_algorithm(
        lambda rows: wg.gibbs_posterior(prior, loss[:, rows].mean(1), lam), source, 3
    )
    direct = wg.gibbs_gap(prior, source, loss, 3, lam)
    return (direct.gap, direct.mutual_information), (joint.gap(loss), joint.information)


@jax.jit
def gaussian_mean_joint(t):
    """W = t Z1 + (1 - t) Z2 for N(0, 100) samples, on a uniform grid."""
    grid = jnp.linspace(-60, 60, 1201)
    w, z = grid[:, None], grid[None, :]
    slices = jnp.stack(
        [-((w - a * z) ** 2) / (200 * (1 - a) ** 2) - z**2 / 200 for a in (t, 1 - t)]
    )
    return wg.Joint(grid, grid, slices - jax.nn.logsumexp(slices, (1, 2), keepdims=True))


def truncated(w, z):
    return jnp.minimum((w - z) ** 2, 4)


@pytest.mark.parametrize(
    "t",
    [
        "0.3",
        *(
            pytest.param(t, marks=pytest.mark.exhaustive)
            for t in ["0.1", "0.2", "0.4", "0.5", "0.7"]
        ),
    ],
)
def test_figure_1(t):
    joint, given_ = gaussian_mean_joint(float(t)), THEORY["gaussian_mean"][t]
    found = {"gen": joint.gap(truncated), "tilted_upper": bounds.tilted(joint, truncated)[1]}
    names = ["kl", "lautum", "js", "tv", "wasserstein"]
    for name, bound, constant in zip(names, FAMILIES, [2, 2, 2, 4, 4], strict=True):
        found[f"avg_{name}"] = bound(joint, constant)
        found["ismi" if name == "kl" else f"ind_{name}"] = bound(joint, constant, individual=True)
    if float(t) < 0.3:  # The grid cuts off the tails that this one depends on.
        del found["ind_lautum"]
    close(list(found.values()), [given_[name] for name in found], 1e-3)


def test_repair_average_kl_beats_ismi_only_from_0_1205():
    for t, sign in [(0.11, 1), (0.1204, 1), (0.1206, -1), (0.8794, -1), (0.8796, 1)]:
        joint = gaussian_mean_joint(t)
        assert np.sign(bounds.kl(joint, 2) - bounds.kl(joint, 2, individual=True)) == sign


def test_repair_a_ridge_defeats_gauss_hermite_but_not_a_uniform_grid(x64):
    t, exact = 0.1, THEORY["gaussian_mean"]["0.1"]["avg_tv"]
    models, data = (wg.Measure.gaussian(0, std, 64) for std in (10 * np.hypot(t, 1 - t), 10))
    w, z = np.asarray(models.points)[:, None], np.asarray(data.points)[None, :]
    given_z = np.mean([stats.norm.pdf(w, a * z, 10 * (1 - a)) for a in (t, 1 - t)], 0)
    ratio = given_z / stats.norm.pdf(w, 0, 10 * np.hypot(t, 1 - t))
    assert (
        abs(2 * (np.outer(models.weights, data.weights) * abs(ratio - 1)).sum() / exact - 1) > 0.1
    )
    close(bounds.total_variation(gaussian_mean_joint(t), 4), exact, 1e-4)


def test_repair_total_variation_needs_the_range():
    joint, loss = joint_of(np.eye(2)[None] / 2), 10 * (1 - np.eye(2))
    close([joint.gap(loss), bounds.total_variation(joint, 10)], [5, 5], 1e-6)  # TV alone is 0.5.


def test_repair_condition_the_average_joint():
    # The model copies the first of two samples whose laws differ.
    laws, loss = np.array([[0.8, 0.2], [0.99, 0.01]]), 1 - np.eye(2)
    rows, chances = ordered_datasets(laws)
    gap, _, _, table = brute_force(rows, chances, np.eye(2)[rows[:, 0]], loss)
    conditionals = (table / laws[:, None, :]).mean(0)
    as_printed = laws.mean(0) @ abs(conditionals - table[0].sum(1)[:, None]).sum(0) / 2
    assert as_printed < 0.9 * gap
    close(bounds.wasserstein(joint_of(table), 1), gap, 1e-5)
    close(bounds.total_variation(joint_of(table), 1, individual=True), gap, 1e-5)


def test_repair_the_information_bound_needs_independence():
    copies = joint_of(np.eye(2)[None] / 2, num_samples=100, information=np.log(2))
    found = bounds.compare(copies, 1 - np.eye(2))
    assert (
        bounds.mutual_information(np.log(2), 0.5, 100)
        < found.gap
        <= min(found.bounds.values()) + 1e-6
    )
    assert "may be dependent" in str(found)


def test_repair_each_constant_belongs_to_its_own_law(x64):
    def constant(p):  # The exact sub-Gaussian constant of a coin (Kearns and Saul).
        return np.sqrt((1 - 2 * p) / (2 * np.log((1 - p) / p)))

    slip, loss = 1e-4, 1 - np.eye(2)
    joint = joint_of(np.array([[[1 - slip, slip], [slip, 1 - slip]]]) / 2)
    gap = joint.gap(loss)
    assert bounds.kl(joint, constant(slip)) < gap <= bounds.kl(joint, 0.5)
    assert (
        bounds.jensen_shannon(joint, constant(slip))
        < gap
        <= bounds.jensen_shannon(joint, constant(0.25 + slip / 2))
    )
    assert gap <= bounds.lautum(joint, constant(slip))
    # Under the product a match among 1,000 symbols is rare; under this joint it is even odds.
    match = np.eye(1000)
    joint = joint_of((match / 1000 + 1e-6)[None] / 2)
    assert bounds.lautum(joint, constant(1e-3)) < abs(joint.gap(match)) <= bounds.lautum(joint, 0.5)


def every_bound(log_table, loss):
    joint = wg.Joint(MODELS, np.arange(3), log_table - jax.nn.logsumexp(log_table))
    return jnp.stack(
        [*(f(joint, 1.0) for f in FAMILIES), *bounds.tilted(joint, loss), joint.gap(loss)]
    )


def test_derivatives(x64):
    rng = np.random.default_rng(0)
    check_derivatives(every_bound, rng.normal(size=(1, 4, 3)), rng.random((4, 3)), second=False)


@pytest.mark.exhaustive
def test_massless_and_independent_joints_under_vmap():
    rng = np.random.default_rng(0)
    massless = np.pad(rng.normal(size=(3, 2)), [(0, 1), (0, 1)], constant_values=-np.inf)
    independent = np.add.outer(rng.normal(size=4), rng.normal(size=3))
    tables, losses = np.stack([massless, independent])[:, None], rng.random((2, 4, 3))
    losses[0, 3] = losses[0, :, 2] = np.nan
    each = jax.vmap(jax.jacrev(lambda *a: (every_bound(*a),) * 2, (0, 1), has_aux=True))
    gradients, values = jax.jit(each)(tables, losses)
    assert all(np.isfinite(x).all() for x in (values, *gradients))
    close(values[1], np.zeros(8), atol=1e-6)
    assert not gradients[0][1, :3].any()


def test_risk_difference_matches_supports_by_value():
    a, b = np.random.default_rng(0).dirichlet(np.ones(12), 2).reshape(2, 1, 4, 3)
    shuffled = joint_of(b[:, ::-1], MODELS[::-1], num_samples=9)
    for function in (bounds.risk_difference, jax.jit(bounds.risk_difference)):
        close(function(joint_of(a, MODELS), shuffled, 2.0), np.sqrt(8 * kl(a, b)), 1e-5)


def test_wasserstein_in_the_plane_and_its_constant():
    table = np.random.default_rng(0).dirichlet(np.ones(12)).reshape(1, 4, 3)
    joint = joint_of(table, np.outer(MODELS, [3, 4]))
    close(bounds.wasserstein(joint, 1.0), 5 * transport(table[0]), 1e-5)
    loss = np.outer(MODELS, [1, 2, 10])
    close(
        bounds.compare(joint, loss).bounds["Wasserstein, average"], 10 * transport(table[0]), 1e-5
    )
    assert "the loss needs 2" in str(bounds.compare(joint, loss, lipschitz=1))


def gibbs_on_samples(n, loss, masses):
    """The average joint of a Gibbs algorithm on n samples, and its expected training risk."""
    rows, chances = ordered_datasets(np.tile(masses, (n, 1)))
    risks = loss[:, rows].mean(2).T
    posteriors = special.softmax(-5 * risks, 1)
    return brute_force(rows, chances, posteriors, loss)[3], chances @ (posteriors * risks).sum(1)


def test_corollary_4_bounds_the_change_of_training_risk_with_the_sample_size(x64):
    rng = np.random.default_rng(0)
    loss, masses = rng.random((4, 3)), rng.dirichlet(np.ones(3))
    (few, few_risk), (many, many_risk) = (gibbs_on_samples(n, loss, masses) for n in (1, 3))
    sigma = np.ptp(loss) / 2
    bound = bounds.risk_difference(joint_of(few, MODELS), joint_of(many, MODELS), sigma)
    close(bound, sigma * np.sqrt(2 * kl(few.mean(0), many.mean(0))), 1e-10)
    assert 0.01 < abs(few_risk - many_risk) <= bound


def test_remarks_1_to_3_the_average_and_individual_bounds_agree_for_a_symmetric_algorithm(x64):
    rng = np.random.default_rng(0)
    table, _ = gibbs_on_samples(3, rng.random((4, 3)), rng.dirichlet(np.ones(3)))
    joint, product = table[0], product_of(table[0])
    expected = [transport(joint), abs(joint - product).sum() / 2, np.sqrt(2 * kl(joint, product))]
    for individual in (False, True):
        kinds = bounds.wasserstein, bounds.total_variation, bounds.kl
        found = [f(joint_of(table, MODELS), 1.0, individual=individual) for f in kinds]
        close(found, expected, 1e-9)


def test_the_bounds_that_run_on_the_host_say_so_when_traced():
    table, loss = np.full((1, 4, 3), 1 / 12), np.zeros((4, 3))
    for function, argument in [
        (lambda joint: bounds.wasserstein(joint, 1.0), joint_of(table, np.outer(MODELS, [3, 4]))),
        (lambda joint: bounds.compare(joint, loss), joint_of(table, MODELS)),
        (lambda losses: bounds.supersample(losses, losses), loss),
    ]:
        with pytest.raises(ValueError, match="on the host"):
            jax.eval_shape(function, argument)
    close(jax.jit(bounds.mutual_information)(2.0, 0.5, 100), 0.1, 1e-6)
