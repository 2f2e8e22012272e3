"""Orders, offsets, scales and extreme entries, in float32 against float64."""

import jax
import numpy as np
import pytest
from scipy import optimize, special

import wcgibbs as wg
from tests.oracle import brute_force, close, finite_difference, kl, ordered_datasets
from wcgibbs._gibbs import saddle as saddle_module

MODELS, POINTS, N = 30, 3, 6
SCALES, SAMPLES = np.logspace(-5, 1, MODELS)[:, None], np.array([[0.5, 1, 2]])
GRID = SAMPLES**2 / (2 * SCALES**2) + np.log(SCALES)
EVEN_PRIOR, EVEN_SOURCE = np.full(MODELS, -np.log(MODELS)), np.full(POINTS, -np.log(POINTS))


def measures(*log_weights):
    return [wg.Measure(np.arange(len(x)), x) for x in log_weights]


def strictly(function):
    """Compiles it, and calls it on float32 device arrays with no promotion and no transfer."""
    compiled = jax.jit(function)

    def call(*arguments):
        arguments = [jax.device_put(np.asarray(x, np.float32)) for x in arguments]
        with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
            return jax.device_get(compiled(*arguments))

    return call


def gap_of(n, **options):
    return strictly(
        lambda q, p, *rest: wg.gibbs_gap(*measures(q, p), rest[0], n, rest[1], **options)
    )


exact_gap, gap_of_ten = gap_of(N), gap_of(10)
sampled_gap = gap_of(N, key=jax.random.key(0), num_datasets=2000)
saddle = strictly(lambda q, p, *rest: wg.saddle_point(*measures(q, p), *rest))
posterior = strictly(lambda q, *rest: wg.gibbs_posterior(*measures(q), *rest).weights)


def triple(found):
    return [found.gap, found.mutual_information, found.lautum_information]


def numpy_gap(log_prior, log_source, table, lam):
    rows, chances = ordered_datasets(np.tile(special.softmax(log_source), (N, 1)))
    posteriors = special.softmax(log_prior - table[:, rows].mean(2).T / lam, 1)
    return brute_force(rows, chances, posteriors, table)[:3]


def numpy_saddle(log_prior, log_reference, table, lam, beta):
    """The value and both measures, by maximising the concave dual over the adversary's simplex."""

    def dual(logits):
        p = special.softmax(np.append(logits, 0))
        scores = log_prior - table @ p / lam
        value = -lam * special.logsumexp(scores) - beta * kl(p, np.exp(log_reference))
        return value, special.softmax(scores), p

    options = {"xatol": 1e-8, "fatol": 1e-14, "initial_simplex": [[0, 0], [1, 0], [0, 1]]}
    best = optimize.minimize(lambda x: -dual(x)[0], [0, 0], method="Nelder-Mead", options=options)
    return dual(best.x)


def problem(seed):
    """Losses are multiples of 1/64, which an offset of 1e5 does not round."""
    rng = np.random.default_rng(seed)
    log_prior, log_source = (np.log(rng.dirichlet(np.full(x, 5))) for x in (MODELS, POINTS))
    return rng, log_prior, log_source, rng.integers(0, 128, (MODELS, POINTS)) / 64


def spoiled(table, where, value):
    table = table.copy()
    table[where] = value
    return table


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.exhaustive
def test_a_grid_of_gaussian_scales(order):
    close(gap_of_ten(EVEN_PRIOR, EVEN_SOURCE, GRID[::order], 0.1).check().gap, 0.056301, 1e-4)
    found = saddle(EVEN_PRIOR, EVEN_SOURCE, GRID[::order], 0.1, 0.5).check()
    close(found.value, 1.2348, 1e-4)
    assert found.duality_gap < 1e-6 and found.steps < 500


def test_an_extreme_entry_counts_only_in_datasets_that_hold_its_point():
    table = np.zeros((MODELS, POINTS))
    table[:4] = [[0, 1, 0.5], [1, 0, 0.5], [0.3, 0.6, 0.2], [0.7, 1e6, 0.4]]
    log_prior = spoiled(EVEN_PRIOR, slice(4, None), -np.inf)
    close(exact_gap(log_prior, EVEN_SOURCE, table, 0.1).check().gap, 885.50, 2e-5)


@pytest.mark.parametrize("seed", range(8))
def test_the_gap_under_orders_offsets_and_scales(seed):
    rng, log_prior, log_source, table = problem(seed)
    expected = numpy_gap(log_prior, log_source, table, 0.25)
    rows, columns = rng.permutation(MODELS), rng.permutation(POINTS)
    by_model = 1024.0 * rng.integers(0, 2, MODELS)
    coarse = np.round(64 * log_prior) / 64
    sampled = triple(sampled_gap(log_prior, log_source, table, 0.25).check())
    close(sampled, expected, 0.1)
    for shifted in (table + 1e5, table + rng.permutation([1e5, 0, -1e5])):
        close(triple(exact_gap(log_prior, log_source, shifted, 0.25).check()), expected, 2e-5)
        close(triple(sampled_gap(log_prior, log_source, shifted, 0.25).check()), sampled, 2e-5)
    found = exact_gap(log_prior[rows], log_source[columns], table[rows][:, columns], 0.25)
    close(triple(found), expected, 2e-5)
    for scale in (1e-20, 1e20):
        found = exact_gap(log_prior, log_source, scale * table, scale / 4).check()
        close(triple(found), np.multiply(expected, [scale, 1, 1]), 2e-5)
    # The offset of a model is a change of prior.
    found = exact_gap(coarse + 4 * by_model, log_source, table + by_model[:, None], 0.25).check()
    close(triple(found), numpy_gap(coarse, log_source, table, 0.25), 1e-3)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("size", [1e6, 1e30])
def test_the_gap_beside_extreme_models_and_points(seed, size):
    rng, log_prior, log_source, table = problem(seed)
    model, point = np.argmax(log_prior), np.argmax(log_source)
    without = spoiled(log_prior, model, -np.inf)
    expected = numpy_gap(without, log_source, table, 0.25)
    sampled = triple(sampled_gap(without, log_source, table, 0.25))
    for row in (size * rng.uniform(1, 2, POINTS), np.inf):
        hard = spoiled(table, model, row)
        close(triple(exact_gap(log_prior, log_source, hard, 0.25).check()), expected, 2e-5)
        close(triple(sampled_gap(log_prior, log_source, hard, 0.25).check()), sampled, 2e-5)
    found = exact_gap(log_prior, log_source, spoiled(table, np.s_[:, point], size), 0.25).check()
    flat = spoiled(table, np.s_[:, point], 0)
    close(triple(found), numpy_gap(log_prior, log_source, flat, 0.25), 2e-5)
    for entry in (size, -size):
        hard = spoiled(table, (model, point), entry)
        found = exact_gap(log_prior, log_source, hard, 0.25).check()
        close(triple(found)[:2], numpy_gap(log_prior, log_source, hard, 0.25)[:2], 1e-4)


def test_the_status_of_a_gap():
    _, log_prior, log_source, table = problem(0)
    for arguments, status in [
        ((log_prior, log_source, 0 * table, 1), wg.Status.CONVERGED),
        ((log_prior, log_source, table, 1e-8), wg.Status.CONVERGED),
        ((log_prior, log_source, table, np.inf), wg.Status.CONVERGED),
        ((log_prior, log_source, table, -1), wg.Status.INFEASIBLE),
        ((log_prior - np.inf, log_source, table, 1), wg.Status.INFEASIBLE),
        ((log_prior, log_source + 1, table, 1), wg.Status.INFEASIBLE),
        ((log_prior, log_source, spoiled(table, (3, 1), np.nan), 1), wg.Status.NONFINITE),
        ((log_prior, log_source, spoiled(table, (3, 1), np.inf), 1), wg.Status.NONFINITE),
    ]:
        assert exact_gap(*arguments).status == status
    for lam in np.geomspace(1, 1e4, 9):  # Rounding takes over as the posterior nears the prior.
        found = exact_gap(log_prior, log_source, table, lam)
        assert found.status == wg.Status.CONVERGED or lam > 100
        if found.status == wg.Status.CONVERGED:
            close(found.gap, numpy_gap(log_prior, log_source, table, lam)[0], 1e-2)


@pytest.mark.parametrize("seed", range(6))
def test_the_saddle_under_orders_offsets_scales_and_extremes(seed):
    rng, log_prior, log_reference, table = problem(seed)
    lam, beta = 2.0 ** rng.integers(-6, 1, 2)

    def agrees(found, value, q, p):
        close(found.check().value, value, 2e-7, 2e-6)
        close(found.posterior.weights, q, atol=1e-4)
        close(found.worst_case.weights, p, atol=1e-4)

    value, q, p = numpy_saddle(log_prior, log_reference, table, lam, beta)
    rows, columns = rng.permutation(MODELS), rng.permutation(POINTS)
    found = saddle(log_prior[rows], log_reference[columns], table[rows][:, columns], lam, beta)
    agrees(found, value, q[rows], p[columns])
    agrees(saddle(log_prior, log_reference, table + 1e5, lam, beta), value + 1e5, q, p)
    for scale in (1e-12, 1e12):
        found = saddle(log_prior, log_reference, scale * table, scale * lam, scale * beta)
        close(found.check().value, scale * value, 1e-5)

    model, point = np.argmax(q), np.argmax(p)
    for size in (1e5, 1e20):
        for hard in (
            spoiled(table, model, size * rng.uniform(1, 2, POINTS)),
            spoiled(table, (model, point), size),
        ):
            without = spoiled(log_prior, model, -np.inf)
            expected = numpy_saddle(without, log_reference, table, lam, beta)
            agrees(saddle(log_prior, log_reference, hard, lam, beta), *expected)
        hard = spoiled(table, np.s_[:, point], -size * rng.uniform(1, 2, MODELS))
        mild = spoiled(table, np.s_[:, point], -100)
        expected = numpy_saddle(log_prior, log_reference, mild, lam, beta)
        agrees(saddle(log_prior, log_reference, hard, lam, beta), *expected)
    raised = table + 1e5 * np.eye(POINTS)[point]  # The adversary takes this point alone.
    scores = log_prior - table[:, point] / lam
    value = 1e5 - lam * special.logsumexp(scores) + beta * log_reference[point]
    found = saddle(log_prior, log_reference, raised, lam, beta)
    agrees(found, value, special.softmax(scores), np.eye(POINTS)[point])


def test_an_extreme_entry_does_not_excuse_a_duality_gap(monkeypatch):
    monkeypatch.setattr(saddle_module, "_MAX_STEPS", 3)
    found = wg.saddle_point(*measures(EVEN_PRIOR[1:], EVEN_SOURCE), GRID[1:], 0.1, 0.5)
    assert found.status == wg.Status.MAX_STEPS and found.duality_gap > 0.1


@pytest.mark.exhaustive
def test_derivatives_beside_extreme_models():
    def outputs(table):
        prior, source = measures(EVEN_PRIOR, EVEN_SOURCE)
        found = wg.saddle_point(prior, source, table, 0.1, 0.5)
        return (
            found.value,
            found.worst_case.weights[0],
            wg.gibbs_gap(prior, source, table, N, 0.1).gap,
        )

    value, weight, gap = strictly(jax.jacrev(outputs))(GRID)
    _, q, p = numpy_saddle(EVEN_PRIOR, EVEN_SOURCE, GRID, 0.1, 0.5)
    close(value, np.outer(q, p), atol=1e-5)
    best, mild = np.argmax(q), np.minimum(GRID, 1e3)

    def expected(row):
        table = spoiled(mild, best, row)
        return (
            numpy_saddle(EVEN_PRIOR, EVEN_SOURCE, table, 0.1, 0.5)[2][0],
            numpy_gap(EVEN_PRIOR, EVEN_SOURCE, table, 0.1)[0],
        )

    close([weight[best], gap[best]], finite_difference(expected, GRID[best], 1e-3), atol=1e-4)
    assert not weight[:10].any() and not gap[:10].any()


@pytest.mark.parametrize("seed", range(4))
def test_the_posterior_under_orders_offsets_scales_and_extremes(seed):
    rng, log_prior, _, table = problem(seed)
    log_prior, risks, order = np.round(64 * log_prior) / 64, table[:, 0], rng.permutation(MODELS)
    expected = special.softmax(log_prior - risks / 0.3)
    close(posterior(log_prior[order], risks[order], 0.3), expected[order], 1e-5)
    close(posterior(log_prior + 1e5, risks + 1e5, 0.3), expected, 1e-5)
    close(posterior(log_prior, 1e25 * risks, 3e24), expected, 1e-5)
    expected = spoiled(expected, 0, 0) / expected[1:].sum()
    for log_mass, risk in [(0, 1e30), (-np.inf, -1e30), (-1e9, -1e6)]:
        found = posterior(spoiled(log_prior, 0, log_mass), spoiled(risks, 0, risk), 0.3)
        close(found, expected, 1e-5)
