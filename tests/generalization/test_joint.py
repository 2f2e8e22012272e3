import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import wcgibbs as wg
from tests.oracle import THEORY, brute_force, close, finite_difference, ordered_datasets
from wcgibbs._backend import reductions
from wcgibbs._generalization.learner import Learner

TYPES = THEORY["types"]
TABLE = np.array(TYPES["loss_model_by_atom"])
PRIOR = np.array(TYPES["Q"])


def source(masses=TYPES["P_Z"]):
    return wg.Measure.empirical(np.arange(3), masses)


def gibbs(rows):
    risks = jnp.array(TYPES["loss_model_by_atom"])[:, rows].mean(1)
    return wg.gibbs_posterior(wg.Measure.empirical(np.arange(4), PRIOR), risks, TYPES["lam"])


def favours_the_first(rows):
    return gibbs(jnp.concatenate([rows[:1], rows[:1], rows]))


def expected_for(rows, chances):
    risks = TABLE[:, np.hstack([rows[:, :1], rows[:, :1], rows])].mean(2).T
    return brute_force(
        rows, chances, special.softmax(np.log(PRIOR) - risks / TYPES["lam"], 1), TABLE
    )


@pytest.mark.parametrize("symmetric", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_the_gibbs_joint(x64, symmetric):
    joint = wg.Joint.from_algorithm(gibbs, source(), 6, symmetric=symmetric)
    assert joint.log_weights.shape == (1 if symmetric else 6, 4, 3) and joint.num_samples == 6
    close(np.exp(joint.average().log_weights[0]), TYPES["joint_W_Zi"], 1e-12)
    close([joint.gap(TABLE), joint.information], [TYPES["gap"], TYPES["I"]], 1e-12)


def test_independent_samples_of_different_laws_in_many_blocks(x64, monkeypatch):
    monkeypatch.setattr(reductions, "PASS_BLOCK", 100)
    laws = np.array([[0.5, 0.5, 0], [0.1, 0.2, 0.7], [0.3, 0.3, 0.4], [0.6, 0.2, 0.2]])
    joint = wg.Joint.from_algorithm(favours_the_first, [source(law) for law in laws], 4)
    gap, mutual, _, table = expected_for(*ordered_datasets(laws))
    close(np.exp(joint.log_weights), table, 1e-12)
    close([joint.gap(TABLE), joint.information], [gap, mutual], 1e-12)


def test_dependent_samples(x64):
    rows, chances = np.array([[0, 0], [1, 1], [2, 0], [9, 9]]), np.array([0.5, 0.3, 0.2, 0])
    joint = wg.Joint.from_datasets(
        favours_the_first, np.arange(3), wg.Measure.empirical(rows, chances)
    )
    gap, mutual, _, table = expected_for(rows[:3], chances[:3])
    close(np.exp(joint.log_weights), table, 1e-12)
    close([joint.gap(TABLE), joint.information], [gap, mutual], 1e-12)
    assert not joint.independent


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.exhaustive
def test_sampled_datasets(symmetric):
    options = {"key": jax.random.key(0), "num_datasets": 20_000, "symmetric": symmetric}
    joint = wg.Joint.from_algorithm(gibbs, source(), 6, **options)
    close([joint.gap(TABLE), joint.information], [TYPES["gap"], TYPES["I"]], 0.03)


@pytest.mark.exhaustive
def test_tuning_an_algorithm_through_a_bound(x64):
    symbols = source()

    @jax.jit
    @jax.value_and_grad
    def bound(lam):
        def algorithm(rows):
            return wg.gibbs_posterior(symbols, (symbols.points - rows.mean()) ** 2, lam)

        return wg.bounds.kl(wg.Joint.from_algorithm(algorithm, symbols, 2, symmetric=True), 1.0)

    close(bound(1.0)[1], (bound(1 + 1e-6)[0] - bound(1 - 1e-6)[0]) / 2e-6, 1e-7)


def test_refusals():
    even = np.log(np.full((1, 2, 2), 0.25))
    with pytest.raises(ValueError, match="must be a probability"):
        wg.Joint([0, 1], [0, 1], even + 0.001)
    with pytest.raises(ValueError, match="agree on the law of W"):
        wg.Joint([0, 1], [0, 1], np.vstack([even, np.log([[[0.252, 0.25], [0.248, 0.25]]])]))
    with pytest.raises(ValueError, match=r"shape \(n, 3, 2\)"):
        wg.Joint([0, 1, 2], [0, 1], even)
    with pytest.raises(ValueError, match="num_datasets to sample"):
        wg.Joint.from_algorithm(gibbs, source(), 1000)
    with pytest.raises(ValueError, match="same points for every dataset"):
        wg.Joint.from_algorithm(lambda rows: wg.Measure.empirical(rows[:1]), source(), 2)
    with pytest.raises(ValueError, match="must return a probability"):
        wg.Joint.from_algorithm(lambda rows: wg.Measure.counting([0, 1]), source(), 2)
    with pytest.raises(ValueError, match=r"datasets must lie in \[0, 3\)"):
        wg.Joint.from_datasets(gibbs, np.arange(3), wg.Measure.empirical([[0, 3]]))
    traced = jax.jit(lambda table: wg.bounds.total_variation(wg.Joint([0, 1], [0, 1], table), 1))
    assert np.isnan(traced(even + 0.1))


def test_oversized_requests():
    models, points = (wg.Measure.empirical(np.arange(size)) for size in (3081, 32_561))
    options = {"key": jax.random.key(0), "num_datasets": 100}
    for symmetric in (False, True):
        with pytest.raises(ValueError, match="200 x 3,081 models x 32,561 points"):
            wg.Joint.from_algorithm(lambda _: models, points, 200, symmetric=symmetric, **options)
    with pytest.raises(ValueError, match="terms over 14,348,907 datasets"):
        wg.Joint.from_algorithm(lambda _: models, source(), 15)


def test_an_extreme_model_does_not_hide_that_the_others_move():
    def moving(rows):
        return wg.Measure.empirical(jnp.array([0, 1, 1e12]).at[0].set(rows[0] / 4))

    with pytest.raises(ValueError, match="same points for every dataset"):
        wg.Joint.from_algorithm(moving, source(), 1)


def test_the_information_of_a_deterministic_algorithm_has_a_gradient():
    def copy(rows):
        return wg.Measure(np.arange(3), jnp.log(jax.nn.one_hot(rows[0], 3)))

    masses = np.array(TYPES["P_Z"])
    gradient = jax.jit(jax.grad(lambda w: wg.Joint.from_algorithm(copy, source(w), 2).information))
    close(gradient(masses), masses @ np.log(masses) - np.log(masses), 1e-4)


def test_a_sampled_joint_is_not_biased_upward():
    """A dataset holds a tenth of the symbols. The model is a coin whose bias is their mean."""
    values, n = np.linspace(0, 1, 200), 20

    def algorithm(rows):
        return wg.Measure(np.arange(2), jnp.log(jnp.stack([rows.mean(), 1 - rows.mean()])))

    def sampled(**options):
        options |= {"symmetric": True, "key": jax.random.key(0), "num_datasets": 100}
        return wg.Joint.from_algorithm(algorithm, wg.Measure.empirical(values), n, **options)

    def kl(table):
        return special.rel_entr(table, np.outer(table.sum(1), table.sum(0))).sum()

    given = 0.5 + (values - 0.5) / n
    exact = kl(np.stack([given, 1 - given]) / 200)
    summed, counted = (
        np.exp(np.float64(sampled(exact_row=x).log_weights[0])) for x in (True, False)
    )
    close(kl(summed), exact, 0.01)
    close(summed.sum(0), np.full(200, 1 / 200), 1e-5)
    assert kl(counted) > 2 * exact


@pytest.mark.exhaustive
def test_a_sampled_joint_of_an_algorithm_with_a_key():
    """It copies a row, the first with a chance of 0.8, and never yields the last model."""
    laws = np.array([[0.5, 0.5, 0], [0.1, 0.2, 0.7]])

    def copy(rows, key):
        chosen = jnp.where(jax.random.bernoulli(key, 0.8), rows[0], rows[1])
        return wg.Measure(np.arange(4), jnp.log(jax.nn.one_hot(chosen, 4)))

    sources = [source(law) for law in laws]
    joint = wg.Joint.from_algorithm(copy, sources, 2, key=jax.random.key(0), num_datasets=20_000)
    rows, chances = ordered_datasets(laws)
    posteriors = np.einsum("i,dim->dm", [0.8, 0.2], np.eye(4)[rows])
    table = np.exp(joint.log_weights)
    close(table, np.einsum("d,dm,dik->imk", chances, posteriors, np.eye(3)[rows]), atol=0.01)
    close(table[0].sum(1), table[1].sum(1), 1e-5)
    report = str(wg.bounds.compare(joint, TABLE))
    assert joint.average().sampled and "estimated gap" in report and "true" not in report
    with pytest.raises(ValueError, match="takes a key, so its joint can only be sampled"):
        wg.Joint.from_algorithm(copy, sources, 2)


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        (lambda rows, rng: (rows, rng), ("rows", "key")),
        (lambda key, rows: (rows, key), ("rows", "key")),
        (lambda rows, *, key: (rows, key), ("rows", "key")),
        (lambda rows, key="its own": (rows, key), ("rows", "its own")),
        (lambda *arguments: arguments, ("rows",)),
    ],
)
def test_where_an_algorithm_takes_its_key(algorithm, expected):
    assert Learner.of(algorithm).learn("rows", "key") == expected


def test_too_costly_a_row_is_sampled_with_a_warning():
    points, key = wg.Measure.empirical(np.arange(10_000)), jax.random.key(0)

    def joint():
        options = {"symmetric": True, "key": key, "num_datasets": 10**6}
        return wg.Joint.from_algorithm(
            lambda _: wg.Measure.empirical([0, 1]), points, 20, **options
        )

    with pytest.warns(UserWarning, match="biased upward"):
        assert jax.eval_shape(joint).log_weights.shape == (1, 2, 10_000)


def test_the_gradient_of_a_sampled_joint():
    def gap(lam, masses):
        def algorithm(rows):
            prior = wg.Measure.empirical(np.arange(4), PRIOR)
            return prior.reweight(-jnp.asarray(TABLE)[:, rows].mean(1) / lam).normalize()

        options = {"key": jax.random.key(0), "num_datasets": 4000}
        return wg.Joint.from_algorithm(algorithm, source(masses), 2, **options).gap(TABLE)

    def exact(x):
        rows, chances = ordered_datasets(np.tile(x[1:] / x[1:].sum(), (2, 1)))
        posteriors = special.softmax(np.log(PRIOR) - TABLE[:, rows].mean(2).T / x[0], 1)
        return brute_force(rows, chances, posteriors, TABLE)[0]

    point = np.array([1.0, *TYPES["P_Z"]])
    slopes = finite_difference(exact, point)
    close(
        jax.jit(jax.grad(lambda x: gap(x[0], x[1:])))(point), slopes, atol=0.03 * abs(slopes).max()
    )
