"""Certificates hold as often as they promise, are tight, and round toward safety."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import optimize, special, stats

import wcgibbs as wg
from tests.balls.oracles import KINDS, expected
from tests.oracle import close, finite_difference, numpy_worst_case
from wcgibbs._generalization.band import band_of, traced_band

TRIALS = 200
BETA = stats.beta(1, 6).ppf((np.arange(100_000) + 0.5) / 100_000)


def certify(losses, gamma, **options):
    return wg.bounds.worst_case_risk(losses, gamma, **{"low": 0, "high": 1, **options})


def certify_each(samples, gamma):
    return np.array([certify(losses, gamma) for losses in samples])


def coin(rate, gamma):
    return numpy_worst_case([1, 0], gamma, [rate, 1 - rate])[0]


def exact_pac_bayes(risk, kl, n, level=0.95):
    with mpmath.workdps(40):
        q, low, high = mpmath.mpf(risk), mpmath.mpf(risk), mpmath.mpf(1)
        budget = (kl + mpmath.log(2 * mpmath.sqrt(n) / (1 - mpmath.mpf(level)))) / n
        for _ in range(100 * (risk < 1)):
            r = (low + high) / 2
            spent = (q and q * mpmath.log(q / r)) + (1 - q) * mpmath.log((1 - q) / (1 - r))
            low, high = (r, high) if spent <= budget else (low, r)
        return float(low)


@pytest.mark.parametrize(("n", "level"), [(1, 0.5), (2, 0.95), (7, 0.9), (200, 0.95), (200, 0.999)])
def test_the_exact_chance_that_the_band_fails(n, level):
    """Follows how many of n uniform draws lie below each bound, which must pass its count."""
    band, count = band_of(n, level, np.dtype(float)), np.arange(n + 1)
    law, last = np.eye(n + 1)[0], 0.0
    for least, bound in zip(band.counts[:-1] + 1, band.anywhere[:-1], strict=True):
        share = (bound - last) / (1 - last) if last < 1 else 0
        law = law @ stats.binom.pmf(count[None] - count[:, None], n - count[:, None], share)
        law[:least], last = 0, bound
    assert 0.7 < (1 - law.sum()) / ((1 - level) / 2) <= 1 + 1e-12


@pytest.mark.parametrize("rate", [0.2, 0.005, 1e-4])
def test_coverage_of_an_error_rate(rate):
    """Summed over the count of errors, which is most often 0 at the last rate."""
    chances = stats.binom.pmf(np.arange(160), 500, rate)
    bounds, truth = certify_each(np.arange(500) < np.arange(160)[:, None], 0.1), coin(rate, 0.1)
    assert chances @ (bounds >= truth) >= 0.975
    assert rate != 0.2 or chances @ bounds < 1.13 * truth


@pytest.mark.parametrize(
    "population", [BETA, np.r_[np.ones(1), np.full(999, 0.01)], np.array([0.05] * 9 + [0.95])]
)
def test_coverage_by_simulation(population):
    samples = np.random.default_rng(0).choice(population, (TRIALS, 2000))
    held = np.ones(TRIALS, bool)
    for gamma in (0, 1, 0.1):
        truth = numpy_worst_case(population, gamma)[0] if gamma else population.mean()
        bounds = certify_each(samples, gamma)
        held &= bounds >= truth
    assert held.mean() >= 0.95
    assert population is not BETA or bounds.mean() < 1.13 * truth


@pytest.mark.parametrize("errors", [0, 1, 100, 500])
def test_errors_give_the_worst_case_of_clopper_and_pearsons_rate(errors):
    rate = stats.binomtest(errors, 500).proportion_ci(0.9).high
    found = certify(
        np.where(np.arange(500) < errors, 0.7, -0.1), 0.1, low=-0.1, high=0.7, level=0.9
    )
    assert -1e-7 * (errors == 500) <= float(found) - (0.8 * coin(rate, 0.1) - 0.1) < 3e-6


@pytest.mark.parametrize(
    "name",
    [
        "CVaR",
        pytest.param("ChiSquare", marks=pytest.mark.exhaustive),
        pytest.param("FDivergence", marks=pytest.mark.exhaustive),
    ],
)
def test_other_balls(name):
    rate = stats.binomtest(3, 500).proportion_ci().high
    truth, _ = expected(name, [1, 0], [rate, 1 - rate], 0.1)
    assert 0 <= float(certify(np.arange(500) < 3, 0.1, ball=KINDS[name].make(2))) - truth < 1e-5


def coin_in_wangs_ball(rate, gamma):
    return stats.norm.cdf(stats.norm.ppf(rate) + gamma)


def coin_in_hellingers_ball(rate, gamma):
    """At a rate of 0 this is the worst case with `unseen=True`."""
    return np.sin(np.arcsin(np.sqrt(rate)) + np.arccos(1 - gamma)) ** 2


@pytest.mark.parametrize(
    ("ball", "worst"),
    [
        (wg.balls.Wang(), coin_in_wangs_ball),
        (wg.balls.TotalVariation(unseen=True), lambda rate, gamma: rate + gamma),
        pytest.param(
            wg.balls.Hellinger(unseen=True), coin_in_hellingers_ball, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_spectral_risks_and_unseen_outcomes_of_an_error_rate(ball, worst):
    for errors in (0, 3, 100):
        rate = stats.binomtest(errors, 500).proportion_ci().high
        found = certify(np.arange(500) < errors, 0.1, ball=ball)
        assert 0 <= float(found) - worst(rate, 0.1) < 1e-5


@pytest.mark.exhaustive
def test_the_gibbs_certificate_in_other_balls():
    prior, risks = wg.Measure.empirical(np.arange(3)), np.array([0.1, 0.11, 0.4])
    least = least_bound(np.full(3, 1 / 3), risks, 400)[0]
    for ball, worst in [
        (wg.balls.Wang(), coin_in_wangs_ball),
        (wg.balls.Hellinger(unseen=True), coin_in_hellingers_ball),
    ]:
        found = wg.bounds.gibbs_certificate(prior, risks, 400, gamma=0.1, ball=ball).check()
        assert 1 <= float(found.risk) / worst(least, 0.1) < 1 + 1e-4


@pytest.mark.parametrize("n", [500, pytest.param(20_000, marks=pytest.mark.exhaustive)])
def test_a_spectral_certificate_covers_a_continuous_loss_and_is_rounded_up(n):
    band, bounds = band_of(n, 0.95, np.dtype(float)), []
    for losses in np.random.default_rng(0).choice(BETA, (60, n)).astype("float32"):
        bounds.append(float(certify(losses, 1.0, ball=wg.balls.Wang())))
        # The integral of the distorted tail of the band, in float64.
        steps = np.r_[1.0, np.sort(losses)[::-1][band.counts[:-1]], 0]
        assert 0 <= bounds[-1] + np.diff(steps) @ coin_in_wangs_ball(band.anywhere, 1.0) < 1e-5
    grid = (np.arange(10_000) + 0.5) / 10_000
    truth = coin_in_wangs_ball(stats.beta(1, 6).sf(grid), 1.0).mean()
    assert np.mean(np.array(bounds) >= truth) >= 0.95


def test_transformations():
    losses = np.random.default_rng(0).uniform(0.1, 0.9, (3, 6)).astype("float32")
    losses[1, 2], losses[2, 0] = 1.01, np.nan
    both = jax.value_and_grad(lambda x, high: certify(x, 0.1, high=high), (0, 1))
    bounds, (by_loss, by_high) = jax.jit(jax.vmap(both, (0, None)))(losses, 1.0)
    assert np.isnan(bounds[1:]).all()
    order = np.argsort(-losses[0])
    masses = np.diff(band_of(6, 0.95, np.dtype(float)).anywhere, prepend=0)
    risk, _, weights = numpy_worst_case(np.r_[1, losses[0, order]], 0.1, masses)
    close([bounds[0], by_high[0], *by_loss[0][order]], [risk, *weights], atol=1e-5)


def test_a_traced_level():
    def exact(level):
        return coin(stats.binomtest(3, 20).proportion_ci(level).high, 0.1)

    both = jax.value_and_grad(lambda level: certify(np.arange(20) < 3, 0.1, level=level))
    levels = np.array([0.95, 0.02, 0.6, 0.96, 0.99995, 1], "float32")
    bounds, slopes = jax.jit(jax.vmap(both))(levels)
    excess = np.asarray(bounds[:-1], float) / [exact(float(x)) for x in levels[:-1]] - 1
    assert 0 <= excess[0] < 1e-5 and 0 <= excess.min() <= excess.max() < 1e-3
    assert abs(slopes[0] * 2e-4 / (exact(0.9501) - exact(0.9499)) - 1) < 1e-3
    assert np.isnan(bounds[-1])


def test_the_band_of_a_traced_level_is_never_the_lower():
    """`band_of` is held to its exact chance of failing above."""
    surprises = np.geomspace(1e-3, 20, 30, dtype="float32")
    bands = jax.jit(jax.vmap(lambda x: traced_band(20, x)[1:]))(surprises)
    exact = [band_of(20, -np.expm1(-float(x)), np.dtype(float))[1:] for x in surprises]
    assert (np.stack(bands, 1) >= np.array(exact)).all()


def test_pac_bayes_broadcasts_and_forgives_a_rounded_kl():
    risks, kls = [0, 0.1, 1], [-1e-8, 5]
    exact = [[exact_pac_bayes(risk, max(kl, 0), 100) for risk in risks] for kl in kls]
    close(wg.bounds.pac_bayes(risks, np.array(kls)[:, None], 100), exact, atol=1e-6)


def test_refusals():
    for losses in ([0, 1.5], jnp.array([0, -0.1]), [0, np.nan]):
        with pytest.raises(ValueError, match=r"losses must lie in \[0, 1\]; got .* at \[1\]"):
            certify(losses, 0.1)
    for options, message in [
        ({"low": 1}, "low < high"),
        ({"high": np.inf}, "must be finite"),
        ({"level": 95}, "level must be a number between"),
        ({"ball": wg.balls.WithinGroups([0, 1], 2)}, "by the loss alone.*WithinGroups"),
        ({"ball": wg.balls.Moments([[0.0], [1.0]], 0.5)}, "by the loss alone.*Moments"),
    ]:
        with pytest.raises(ValueError, match=message):
            certify([0, 1], 0.1, **options)
    with pytest.raises(ValueError, match="one entry for each row"):
        certify(np.zeros((2, 2)), 0.1)
    with pytest.raises(ValueError, match="must broadcast"):
        wg.bounds.pac_bayes([0, 1], [1, 2, 3], 9)
    for name, arguments in {"train_risk": (1.1, 1, 9), "kl": (0, -1, 9), "n": (0, 1, 0)}.items():
        with pytest.raises(ValueError, match=f"^{name} must be at"):
            wg.bounds.pac_bayes(*arguments)
    with pytest.raises(ValueError, match="prior must be a probability"):
        wg.bounds.gibbs_certificate(wg.Measure.counting([0, 1]), [0, 1], 9)
    with pytest.raises(ValueError, match="train_risks must lie in"):
        wg.bounds.gibbs_certificate(wg.Measure.empirical([0, 1]), [0, 1.1], 9)


@pytest.mark.parametrize("risk", [0, 1e-30, 1e-7, 0.05, 0.5, 0.9999, 1])
def test_pac_bayes_is_exact_and_never_low(dtype, risk):
    for kl, n, level in [(0, 1, 0.5), (20, 1000, 0.95), (0, 1e9, 0.95), (3, 1e4, 1 - 1e-12)]:
        found = float(wg.bounds.pac_bayes(risk, kl, n, level=level))
        assert 1 <= found / exact_pac_bayes(risk, kl, n, level) < 1 + 32 * np.finfo(dtype).eps


def test_the_constant_of_pac_bayes_holds_for_few_rows():
    """The mean of exp(n kl), which is the same at every rate, is at most 2 sqrt(n)."""
    for n in range(1, 9):
        k = np.arange(n + 1)
        assert stats.binom.pmf(k, n, k / n).sum() <= 2 * np.sqrt(n)
        rate = float(wg.bounds.pac_bayes(0, 0, n))
        assert (1 - rate) ** n <= 0.05


def test_pac_bayes_to_second_order(x64):
    def exact(x):
        return exact_pac_bayes(*x)

    def bound(x):
        return wg.bounds.pac_bayes(*x[:3], level=x[3])

    all_orders = jax.jit(lambda x: (bound(x), jax.grad(bound)(x), jax.hessian(bound)(x)))
    point = np.array([0.2, 3, 50, 0.9])
    _, slope, curvature = all_orders(point)
    close(slope, finite_difference(exact, point), 1e-6)
    close(curvature, finite_difference(lambda x: all_orders(x)[1], point), 1e-5, 1e-9)

    value, slope, curvature = all_orders(np.array([0, 3, 50, 0.9]))  # 1 - exp(-budget)
    close([slope[1], curvature[1, 1]], [(1 - value) / 50, -(1 - value) / 2500], 1e-12)
    assert 100 < slope[0] < np.inf and np.isfinite(curvature).all()
    for full in ([1, 3, 50, 0.9], [0.2, 1e6, 50, 0.9]):
        value, slope, curvature = all_orders(np.array(full))
        assert value == 1 and not slope.any() and not curvature.any()
    close(all_orders(np.array([0.2, -1e-9, 50, 0.9]))[0], exact([0.2, 0, 50, 0.9]), 1e-12)
    for bad in ([-0.1, 3, 50, 0.9], [1.1, 3, 50, 0.9], [0.2, -1, 50, 0.9], [0.2, 3, 50, 1]):
        assert np.isnan(all_orders(np.array(bad))[0])


def least_bound(masses, risks, n):
    """Over a fine grid of temperatures, refined."""

    def bound(log_lam):
        posterior = special.softmax(np.log(masses) - risks * np.exp(-log_lam))
        q, kl = posterior @ risks, special.rel_entr(posterior, masses).sum()
        budget = (kl + np.log(40 * np.sqrt(n))) / n
        return optimize.brentq(
            lambda r: special.rel_entr([q, 1 - q], [r, 1 - r]).sum() - budget,
            q,
            1 - 1e-16,
            xtol=1e-15,
        )

    grid = np.linspace(-12, 0, 120)
    best = grid[np.argmin([bound(x) for x in grid])]
    found = optimize.minimize_scalar(
        bound, bounds=(best - 0.1, best + 0.1), options={"xatol": 1e-9}
    )
    return found.fun, np.exp(found.x)


@pytest.mark.parametrize(
    ("masses", "risks"),
    [
        ([0.2, 0.3, 0.5], [0.1, 0.11, 0.4]),
        ([0.2, 0.3, 0.5], [0, 0.01, 1]),
        ([1e-30, 1e-3, 0.999], [0.0, 0.3, 0.5]),
        ([1e-14, 0.5, 0.5], [0.001, 0.05, 0.9]),  # Two valleys, and the warm one is lower.
        ([1e-9, 0.5, 0.5], [0.001, 0.05, 0.9]),  # The cold one is.
    ],
)
def test_the_gibbs_certificate_is_the_least_bound(masses, risks):
    prior = wg.Measure.empirical(np.arange(4), [*masses, 0])
    found = wg.bounds.gibbs_certificate(prior, [*risks, np.nan], 400).check()
    least, _ = least_bound(np.array(masses), np.array(risks), 400)
    assert 1 <= float(found.risk) / least < 1 + 1e-4 and not found.sampled
    posterior = special.softmax(np.log(masses) - np.array(risks) / float(found.lam))
    close(found.posterior.weights, [*posterior, 0], atol=1e-6)
    kl = special.rel_entr(posterior, masses).sum()
    close([found.train_risk, found.kl], [posterior @ risks, kl], 1e-4, 1e-7)
    shifted = wg.bounds.gibbs_certificate(prior, [*risks, np.nan], 400, gamma=0.1).risk
    assert 1 <= float(shifted) / coin(least, 0.1) < 1 + 1e-4


def test_a_clearly_best_model_takes_the_whole_posterior():
    prior = wg.Measure.empirical(np.arange(4), [1, 1, 0, 0])
    found = wg.bounds.gibbs_certificate(prior, [0.1, 0.4, 0, 0], 500).check()
    close([found.train_risk, found.kl], [0.1, np.log(2)], atol=1e-5)


def test_the_gibbs_certificate_under_transformations(x64):
    def fields(x):
        prior = wg.Measure(np.arange(3), jax.nn.log_softmax(x[:3]))
        found = wg.bounds.gibbs_certificate(prior, x[3:6], 400, gamma=x[6])
        return jnp.stack([found.risk, found.lam]), found.status

    def exact(x):
        least, lam = least_bound(special.softmax(x[:3]), x[3:6], 400)
        return np.array([coin(least, x[6]), lam])

    point, move = (
        np.array([0, 0.5, 1, 0.1, 0.11, 0.13, 0.1]),
        np.array([9, -5, 2, 0.1, 0.2, -0.1, 1]),
    )
    slopes, status = jax.jit(jax.vmap(jax.jacrev(fields, has_aux=True)))(np.stack([point, -point]))
    close(slopes[0] @ move, finite_difference(lambda t: exact(point + t * move), 0, 1e-3), 2e-3)
    assert status.tolist() == [wg.Status.CONVERGED, wg.Status.NONFINITE]


def test_a_certificate_from_a_sample():
    """Quantiles stand in for the particles, for a normal prior and the risk 0.1 + w^2 / 50."""

    def posterior(lam):
        variance = 1 / (1 + 1 / (25 * lam))
        return variance, 0.1 + variance / 50, (variance - 1 - np.log(variance)) / 2

    def exact(lam):
        return exact_pac_bayes(*posterior(lam)[1:], 1000)

    best = optimize.minimize_scalar(exact, bounds=(1e-4, 0.1))
    for lam, status in [(1.5 * best.x, wg.Status.CONVERGED), (best.x / 50, wg.Status.INACCURATE)]:
        variance, _, kl = posterior(lam)
        draws = stats.norm.ppf((np.arange(4000) + 0.5) / 4000) * np.sqrt(variance)
        risks = 0.1 + draws**2 / 50
        sample = wg.GibbsSample(
            wg.Measure.empirical(draws), 0.0, int(status), 0, kl, 0.0, lam, risks
        )
        found = wg.bounds.gibbs_certificate(sample, risks, 1000)
        assert found.sampled and found.status == status and found.posterior.effective_size >= 2000
        assert found.risk < exact(lam)
        close(found.risk, exact(float(found.lam)), 1e-3)
        assert status or abs(found.lam / best.x - 1) < 0.05


def test_strict_settings(x64):
    losses, prior = jnp.zeros(500, "float32"), wg.Measure.empirical(np.arange(500))

    def each(losses):
        gibbs = wg.bounds.gibbs_certificate(prior, losses, 50)
        return certify(losses, 0.1), wg.bounds.pac_bayes(losses[0], losses[1], 50), gibbs.risk

    with jax.numpy_dtype_promotion("strict"):
        assert [x.dtype for x in jax.eval_shape(each, losses)] == ["float32", "float32", "float64"]
    with jax.transfer_guard("disallow"):
        bound = wg.bounds.pac_bayes(0, 0, 100)
    close(bound, 1 - 400**-0.01, 1e-12)
