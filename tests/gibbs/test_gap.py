import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import wcgibbs as wg
from tests.oracle import (
    THEORY,
    brute_force,
    check_derivatives,
    close,
    finite_difference,
    ordered_datasets,
)

TYPES = THEORY["types"]
TABLE = np.array(TYPES["loss_model_by_atom"])


def on_range(masses):
    return wg.Measure.empirical(np.arange(len(masses)), masses)


def triple(found):
    return [found.gap, found.mutual_information, found.lautum_information]


def stderrs(found):
    return [found.gap_stderr, found.mutual_information_stderr, found.lautum_information_stderr]


@pytest.mark.parametrize("lam", [1e-6, 1e-2, 1.0, 1e6])
def test_36_the_posterior_over_pytree_models(lam):
    models = {"w": np.array([[1.0, 0], [0, 1], [1, 1], [0, 2]]), "b": np.array([7.0, 7, 7, np.inf])}
    prior = wg.Measure(models, np.log([2, 6, 1, 1]))
    posterior = wg.gibbs_posterior(prior, lambda m: m["w"].sum() + m["b"], lam)
    close(
        posterior.weights,
        special.softmax(np.log([2, 6, 1, 1]) - np.array([0, 0, 1, np.inf]) / lam),
        1e-5,
        1e-37,
    )


@pytest.mark.parametrize(
    "dtype", ["float64", pytest.param("float32", marks=pytest.mark.exhaustive)], indirect=True
)
def test_reference_types(dtype):
    found = wg.gibbs_gap(on_range(TYPES["Q"]), on_range(TYPES["P_Z"]), TABLE, 6, 0.25)
    close(
        triple(found), [TYPES["gap"], TYPES["I"], TYPES["L"]], 1e-5 if dtype == "float32" else 1e-12
    )
    assert not np.any(stderrs(found)) and not found.undersampled


@pytest.mark.exhaustive
def test_reference_heart(x64):
    heart = THEORY["heart"]
    prior = wg.Measure.empirical(np.array(list(itertools.product([0, 1], repeat=4))))
    for lam, given_ in heart["by_lam"].items():
        found = wg.gibbs_gap(
            prior,
            on_range(heart["counts"]),
            lambda rule, z: rule[z // 2] != z % 2,
            heart["n"],
            float(lam),
        )
        close(triple(found), [given_["gap"], given_["I"], given_["L"]], atol=1e-11)


@pytest.mark.parametrize(
    ("symbols", "n"), [(3, 4), (5, 2), pytest.param(1, 3, marks=pytest.mark.exhaustive)]
)
@given(seed=st.integers(0, 10**6), lam=st.floats(0.01, 10))
def test_35_and_37_to_39_against_every_dataset(x64, symbols, n, seed, lam):
    rng = np.random.default_rng(seed)
    table, prior, source = (
        rng.random((4, symbols)),
        3 * rng.random(4),
        rng.dirichlet(np.ones(symbols)),
    )
    rows, chances = ordered_datasets(np.tile(source, (n, 1)))
    posteriors = special.softmax(np.log(prior) - table[:, rows].mean(2).T / lam, 1)
    found = wg.gibbs_gap(wg.Measure(np.arange(4), np.log(prior)), on_range(source), table, n, lam)
    close(triple(found), brute_force(rows, chances, posteriors, table)[:3], 1e-9, 1e-14)
    close(found.gap, lam * (found.mutual_information + found.lautum_information), 1e-9, 1e-14)


def test_float32_holds_at_large_n_and_extreme_temperatures():
    n, table = 20_000, np.array([[0.0, 1.0], [1.0, 0.0]])
    share = np.arange(n + 1) / n
    chances = stats.binom.pmf(np.arange(n + 1), n, 0.5)
    for lam in (1e-6, 0.01, 10.0):
        gap = chances @ (np.tanh((share - 0.5) / lam) * (share - 0.5))
        found = wg.gibbs_gap(on_range([1, 1]), on_range([1, 1]), table + 100, n, lam).check()
        close(
            [found.gap, lam * (found.mutual_information + found.lautum_information)],
            [gap] * 2,
            2e-3,
        )


@pytest.mark.exhaustive
def test_derivatives_with_massless_atoms(x64):
    table = np.pad(TABLE, 1, constant_values=np.nan)

    def outputs(prior, source, losses, lam):
        padded = jnp.asarray(table).at[1:-1, 1:-1].set(losses)
        return triple(
            wg.gibbs_gap(on_range(jnp.pad(prior, 1)), on_range(jnp.pad(source, 1)), padded, 6, lam)
        )

    arguments = np.array(TYPES["Q"]), np.array(TYPES["P_Z"]), TABLE, 0.25
    close(jax.jit(outputs)(*arguments), [TYPES["gap"], TYPES["I"], TYPES["L"]], 1e-12)
    check_derivatives(outputs, *arguments, second=False)


def test_refusals():
    prior, source = on_range(TYPES["Q"]), on_range(TYPES["P_Z"])
    with pytest.raises(ValueError, match="20,000,000: pass key and num_datasets"):
        wg.gibbs_gap(prior, source, TABLE, 10**6, 1.0)
    with pytest.raises(ValueError, match="go together"):
        wg.gibbs_gap(prior, source, TABLE, 3, 1.0, num_datasets=10)
    with pytest.raises(ValueError, match="lam must be greater than 0"):
        wg.gibbs_gap(prior, source, TABLE, 3, 0.0)
    with pytest.raises(ValueError, match=r"loss must have shape \(4, 3\)"):
        wg.gibbs_gap(prior, source, TABLE.T, 3, 1.0)
    assert np.isnan(triple(wg.gibbs_gap(prior, source, TABLE, 6, jnp.array(-0.25)))).all()


def test_oversized_requests():
    def even(size):
        return wg.Measure(np.arange(size), np.full(size, -np.log(size)))

    def unreached(*_):
        raise AssertionError("the loss was evaluated")

    key = jax.random.key(0)
    for models, points, n, options, message in [
        (4, 3, 10**9, {"key": key, "num_datasets": 2}, "samples in a dataset"),
        (4, 1, 10**9, {}, "samples in a dataset"),
        (4, 3, 1, {"key": key, "num_datasets": 2**31}, "sampled datasets"),
        (4, 3, 10**7, {"key": key, "num_datasets": 10**5}, "terms over 100,000 datasets"),
        (1000, 6000, 2, {}, "terms over 18,003,000 datasets"),
    ]:
        with pytest.raises(ValueError, match=message):
            wg.gibbs_gap(even(models), even(points), unreached, n, 1.0, **options)
    with pytest.raises(ValueError, match="products in a linear solve"):
        wg.saddle_point(even(12_000), even(12_000), unreached, 1.0, 1.0)
    with pytest.raises(ValueError, match="covariance of 2 particles in 50,000 dimensions"):
        wg.gibbs_smc(key, unreached, np.zeros((2, 50_000)), unreached, 1.0)


def gaussian_gap(key, size, lam=0.5):
    form = THEORY["closed_forms"]["gibbs_gauss_n=10"]
    line = wg.Measure.lebesgue(-6, 8, 300)
    prior = line.reweight(lambda w: -((w - form["prior_mean"]) ** 2) / (2 * form["prior_sd"] ** 2))
    source = wg.Measure.gaussian(form["mu"], form["sigma"], 20)
    found = wg.gibbs_gap(
        prior, source, lambda w, z: (w - z) ** 2, 10, lam, key=key, num_datasets=size
    )
    return found, np.array([form["gap"], form["I"], form["L"]])


@pytest.mark.exhaustive
def test_sampling_is_unbiased_and_its_errors_are_calibrated():
    keys = jax.random.split(jax.random.key(0), 400)
    found, expected = jax.lax.map(lambda key: gaussian_gap(key, 50), keys)
    estimates = np.array(triple(found))
    spread = estimates.std(1)
    # The plug-in I lies 5 of these errors below the truth.
    assert (abs(estimates.mean(1) - expected[0]) < 3 * spread / 20).all()
    close(np.sqrt(np.square(stderrs(found)).mean(1)), spread, 0.15)
    assert not found.check().undersampled.any()


def test_an_information_near_its_cap_is_flagged():
    found, _ = gaussian_gap(jax.random.key(0), 50, lam=1e-4)
    assert found.undersampled
    with pytest.raises(RuntimeError, match="INACCURATE: if undersampled, raise num_datasets"):
        found.check()


def test_a_quadrature_prior_that_is_too_coarse_is_flagged():
    @jax.jit
    def gap(prior, source, lam):
        return wg.gibbs_gap(prior, source, lambda w, z: (w - z) ** 2, 4, lam)

    rule, source = wg.Measure.gaussian(0.0, 1.0, 100), wg.Measure.gaussian(0.0, 1.0, 20)
    close(gap(rule, source, 0.5).check().mutual_information, np.log1p(0.4 / 0.5) / 2, 1e-3)
    narrow = gap(rule, source, 0.005)
    assert narrow.mutual_information < 0.9 * 2.31 and narrow.status == wg.Status.INACCURATE
    far = gap(rule, wg.Measure(30 * source.points, source.log_weights), 0.5)
    assert far.status == wg.Status.INACCURATE
    discrete = wg.Measure(np.linspace(-15, 15, 100), rule.log_weights)
    assert gap(discrete, source, 0.005).status == wg.Status.CONVERGED


@pytest.mark.exhaustive
def test_sampled_derivatives_estimate_the_exact_ones():
    def sampled(x):
        prior, table = on_range([*TYPES["Q"], 0]), np.vstack([TABLE, TABLE[:1]])
        options = {"key": jax.random.key(0), "num_datasets": 200_000}
        return sum(triple(wg.gibbs_gap(prior, on_range(x[:3]), table, 6, x[3], **options)))

    def exact(x):
        rows, chances = ordered_datasets(np.tile(x[:3] / x[:3].sum(), (6, 1)))
        posteriors = special.softmax(np.log(TYPES["Q"]) - TABLE[:, rows].mean(2).T / x[3], 1)
        return sum(brute_force(rows, chances, posteriors, TABLE)[:3])

    point = np.array([*TYPES["P_Z"], 0.25])
    close(jax.jit(jax.grad(sampled))(point), finite_difference(exact, point), atol=0.03)


@pytest.mark.exhaustive
def test_a_massless_model_beside_a_large_constant():
    table = np.vstack([np.round(8 * TABLE) + 1e5, [np.nan] * 3])
    rows, chances = ordered_datasets(np.tile(TYPES["P_Z"], (6, 1)))
    posteriors = special.softmax(np.log(TYPES["Q"]) - table[:4, rows].mean(2).T / 0.3, 1)
    found = wg.gibbs_gap(on_range([*TYPES["Q"], 0]), on_range(TYPES["P_Z"]), table, 6, 0.3)
    close(triple(found), brute_force(rows, chances, posteriors, table[:4] - 1e5)[:3], 1e-4)
