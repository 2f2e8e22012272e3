"""How often a `Density`'s standard errors hold: `python -m benchmarks.continuous`.

It prints the figures of the two tables in docs/continuous.md. Each true value is a closed form, or
a quadrature with SciPy.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import optimize, special, stats
from sklearn.datasets import load_breast_cancer

import wcgibbs as wg
from benchmarks.coverage import Case, Generator, main

RADII = np.array([0.01, 1, 10, 20])
_PATIENTS = 20  # In a dataset.
_LAWS: dict[str, tuple[Any, Callable[[Array], Array]]] = {
    "normal": (stats.norm(), lambda z: -z * z / 2),
    "exponential": (stats.expon(), lambda z: jnp.where(z > 0, -z, -jnp.inf)),
    "Student's t(5)": (stats.t(5), lambda z: -3 * jnp.log1p(z * z / 5)),
}
_LOSSES: dict[str, Callable[[Array], Array]] = {
    "z": lambda z: z,
    "max(z - 2, 0)": lambda z: jnp.maximum(z - 2, 0),
    "(z sin z)²": lambda z: (z * jnp.sin(z)) ** 2,
    "log(1 + z²)": lambda z: jnp.log1p(z * z),
}


def _outcomes(curve: wg.SampledRiskCurve, truth: np.ndarray) -> dict[str, Any]:
    curve = jax.device_get(curve)
    held = abs(curve.risk - truth) <= 2 * curve.risk_stderr
    return {
        f"`risk` at gamma = {gamma:g}": bool(ok) if status == wg.Status.CONVERGED else None
        for gamma, ok, status in zip(RADII, held, curve.status, strict=True)
    }


def _key(rng: Generator) -> Array:
    return jax.random.key(rng.integers(2**31))


@jax.jit
def _in_ten_dimensions(draws: Array, key: Array) -> wg.SampledRiskCurve:
    return wg.risk_curve(wg.Density(lambda z: -z @ z / 2, draws), lambda z: z @ z, RADII, key=key)


def squared_norm_trial(rng: Generator) -> dict[str, Any]:
    truth = -10 * special.lambertw(-np.exp(-1 - RADII / 5), -1).real
    curve = _in_ten_dimensions(rng.normal(size=(2000, 10)), _key(rng))
    close = bool((abs(curve.risk[2:] / truth[2:] - 1) < 0.005).all())
    return _outcomes(curve, truth) | {"within 0.5% at both 10 and 20": close}


@jax.jit
def _on_the_line(law: Array, loss: Array, draws: Array, key: Array) -> wg.SampledRiskCurve:
    density = wg.Density(lambda z: lax.switch(law, [f for _, f in _LAWS.values()], z), draws)
    return wg.risk_curve(
        density, lambda z: lax.switch(loss, [*_LOSSES.values()], z), RADII, key=key
    )


@functools.cache
def _true_curve(law: str, loss: str) -> np.ndarray:
    """The dual of the KL ball, on a grid whose spacing grows with the distance from 0."""
    grid = np.linspace(-40, 40, 400_000)
    log_masses = special.log_softmax(_LAWS[law][0].logpdf(np.sinh(grid)) + np.log(np.cosh(grid)))
    losses = np.asarray(_LOSSES[loss](jnp.asarray(np.sinh(grid))), float)

    def dual(log_beta: float, gamma: float) -> float:
        return np.exp(log_beta) * (
            gamma + special.logsumexp(log_masses + losses / np.exp(log_beta))
        )

    search = functools.partial(optimize.minimize_scalar, bounds=(-8, 5), options={"xatol": 1e-8})
    return np.array([search(dual, args=(gamma,)).fun for gamma in RADII])


def line_case(law: str, loss: str) -> Case:
    def trial(rng: Generator) -> dict[str, Any]:
        choices = list(_LAWS).index(law), list(_LOSSES).index(loss)
        curve = _on_the_line(*choices, _LAWS[law][0].rvs(1000, random_state=rng), _key(rng))
        return _outcomes(curve, _true_curve(law, loss))

    return Case(f"`risk_curve`, {law}, loss {loss}", trial)


@jax.jit
def _gap_of_a_mean(draws: Array, lam: Array, key: Array) -> wg.GibbsGap:
    prior, source = wg.Density(lambda w: -w * w / 2, draws), wg.Gaussian(1.0, 1.0)
    return wg.gibbs_gap(prior, source, lambda w, z: (w - z) ** 2, 5, lam, key=key, num_datasets=100)


def _gap_outcomes(gap: wg.GibbsGap, truths: dict[str, float]) -> dict[str, Any]:
    found = vars(jax.device_get(gap))
    return {
        f"`{field}`": bool(abs(found[field] - truth) <= 2 * found[f"{field}_stderr"])
        if found["status"] == wg.Status.CONVERGED and np.isfinite(found[field])
        else None
        for field, truth in truths.items()
    }


def _truths(gap: float, mutual: float, lam: float) -> dict[str, float]:
    return {"gap": gap, "mutual_information": mutual, "lautum_information": gap / lam - mutual}


def gap_case(name: str, lam: float) -> Case:
    gap = 4 / (lam + 2) / 5
    truths = _truths(gap, np.log1p(gap / lam) / 2, lam)

    def trial(rng: Generator) -> dict[str, Any]:
        return _gap_outcomes(_gap_of_a_mean(rng.normal(size=200), lam, _key(rng)), truths)

    return Case(f"`gibbs_gap`, a normal mean, {name}", trial)


@functools.cache
def _patients() -> np.ndarray:
    """Two standardised features and an intercept, each times the label's sign."""
    features, labels = load_breast_cancer(return_X_y=True)
    columns = np.column_stack([stats.zscore(features[:, :2]), np.ones(len(labels))])
    return columns * (2 * labels[:, None] - 1)


@functools.cache
def _logistic_truths() -> dict[str, float]:
    """From 10,000 datasets, with each posterior on a grid of models."""
    models = np.mgrid[-5:5:21j, -5:5:21j, -5:5:21j].reshape(3, -1)
    losses = np.logaddexp(0, -_patients() @ models)
    log_prior, risks = -(models**2).sum(0) / 2, losses.mean(0)
    gaps, entropies, marginal = [], [], np.zeros(len(risks))
    for rows in np.random.default_rng(1).integers(len(losses), size=(10_000, _PATIENTS)):
        total = losses[rows].sum(0)
        log_posterior = special.log_softmax(log_prior - total)
        posterior = np.exp(log_posterior)
        gaps.append(posterior @ (risks - total / _PATIENTS))
        entropies.append(-posterior @ log_posterior)
        marginal += posterior
    mutual = stats.entropy(marginal) - np.mean(entropies)
    return _truths(float(np.mean(gaps)), mutual, 1 / _PATIENTS)


@jax.jit
def _logistic_gap(draws: Array, source: wg.Measure, key: Array) -> wg.GibbsGap:
    def log_loss(model: Array, patient: Array) -> Array:
        return jax.nn.softplus(-model @ patient)

    prior = wg.Density(lambda w: -w @ w / 2, draws)
    return wg.gibbs_gap(prior, source, log_loss, _PATIENTS, 1 / _PATIENTS, key=key, num_datasets=50)


def logistic_trial(rng: Generator) -> dict[str, Any]:
    found = _logistic_gap(rng.normal(size=(200, 3)), wg.Measure.empirical(_patients()), _key(rng))
    return _gap_outcomes(found, _logistic_truths())


def cases() -> Iterator[Case]:
    yield Case("`risk_curve`, normal in ten dimensions, squared norm", squared_norm_trial)
    yield from (line_case("normal", loss) for loss in list(_LOSSES)[:3])
    yield from (line_case("exponential", "z"), line_case("Student's t(5)", "log(1 + z²)"))
    yield from (gap_case("almost no learning", 100.0), gap_case("some learning", 0.2))
    yield Case("`gibbs_gap`, logistic regression", logistic_trial)


if __name__ == "__main__":
    main(cases, __doc__)
