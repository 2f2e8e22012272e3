"""How often the intervals on metrics are right: `python -m benchmarks.metric_coverage`.

It prints the figures on metrics in docs/auditing.md. The true curve of a ratio is solved here with
SciPy. That of AUC is the library's own local optimum on a fine grid of the true distribution.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from scipy import optimize, special, stats

import wcgibbs as wg
from benchmarks.coverage import GAMMAS, Case, Generator, clusters, held, main, user_rates

Draw = Callable[[Generator, int], tuple[np.ndarray, np.ndarray]]
_POPULATION = 1_000_000


def highest_ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """The KL ball's highest ratio of means at `GAMMAS`, by bisection on the dual."""
    (a, b), counts = np.unique([above, below], axis=1, return_counts=True)
    masses = counts / counts.sum()
    mean, top = masses @ a / (masses @ b), (a[b > 0] / b[b > 0]).max() - 1e-6

    def worst_excess(ratio: float, gamma: float) -> float:
        def dual(log_beta: float) -> float:
            return gamma + special.logsumexp((a - ratio * b) / np.exp(log_beta), b=masses)

        return optimize.minimize_scalar(dual, bounds=(-9, 5)).fun

    def root(gamma: float) -> float:
        saturated = worst_excess(top, gamma) >= 0
        return top + 1e-6 if saturated else optimize.brentq(worst_excess, mean, top, (gamma,))

    return np.array([mean, *map(root, GAMMAS[1:])])


@functools.cache
def true_rates(draw: Draw, name: str) -> np.ndarray:
    labels, guess = (1.0 * x for x in draw(np.random.default_rng(1), _POPULATION))
    below = {"recall": labels, "precision": guess, "f1": (labels + guess) / 2}[name]
    return -highest_ratio(-labels * guess, below)


def decisions(positives: float, misses: float, alarms: float, by_user: bool = False) -> Draw:
    def draw(rng: Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
        hardness = 2 * user_rates(rng, rows, 0, 1.5) if by_user else 1
        labels = rng.random(rows) < positives * hardness
        return labels, labels ^ (rng.random(rows) < np.where(labels, misses, alarms) * hardness)

    return draw


def curve_case(name: str, build: Callable[[Generator], Any], truth: Any, **options: Any) -> Case:
    truth = functools.cache(truth)

    def trial(rng: Generator) -> dict[str, Any]:
        report = wg.audit(build(rng), gammas=GAMMAS, **options)
        low, high = report.curve.low - 1e-9, report.curve.high + 1e-9
        return {"`curve`": held(low, high, truth(), report.warnings)}

    return Case(name, trial)


def rate_case(metric: str, name: str, draw: Draw, rows: int, **options: Any) -> Case:
    def build(rng: Generator) -> Any:
        return getattr(wg.metrics, metric)(*draw(rng, rows))

    return curve_case(f"{name}, {rows:,} rows", build, lambda: true_rates(draw, metric), **options)


def auc_case(area: float, positives: float, rows: int) -> Case:
    apart = np.sqrt(2) * special.ndtri(area)

    def truth() -> np.ndarray:
        grid, labels = np.tile(np.linspace(-6, 9, 2000), 2), np.repeat([0, 1], 2000)
        weights = stats.norm.pdf(grid - apart * labels) * np.where(labels, positives, 1 - positives)
        with jax.enable_x64():
            metric = wg.metrics.auc(labels, grid)
            return np.array([metric.worst(gamma, weights=weights) for gamma in GAMMAS])

    def build(rng: Generator) -> Any:
        labels = rng.random(rows) < positives
        return wg.metrics.auc(labels, apart * labels + rng.normal(size=rows))

    return curve_case(f"AUC of {area}, {positives:.0%} positive, {rows:,} rows", build, truth)


def word_errors(rng: Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    words = rng.integers(3, 12, rows)
    return rng.binomial(words, rng.beta(2, 8, rows)), words


def difference_case(name: str, extra: float, rows: int) -> Case:
    """Two models flip the same decisions at random, and `b` flips a further share."""
    base = decisions(0.3, 0.2, 0.1)

    def flipped(rng: Generator, rows: int, rates: Any) -> tuple[np.ndarray, np.ndarray]:
        labels, guess = base(rng, rows)
        return labels, guess ^ (rng.random((*np.shape(rates)[:1], rows)) < rates)

    a, b = (functools.partial(flipped, rates=rate) for rate in (0.03, 0.03 + extra))

    def trial(rng: Generator) -> dict[str, Any]:
        labels, guesses = flipped(rng, rows, np.c_[[0.03, 0.03 + extra]])
        models = {key: wg.metrics.f1(labels, x) for key, x in zip("ab", guesses, strict=True)}
        comparison = wg.compare_models(models, gammas=GAMMAS)
        found, truth = comparison.difference("a", "b"), true_rates(a, "f1") - true_rates(b, "f1")
        return {"`difference`": held(found.low, found.high, truth, comparison.warnings)}

    return Case(f"{name}, {rows:,} rows", trial)


def sites_case(name: str, misses: list[float], rows: int) -> Case:
    """A third of each site's rows are positive, and the sites differ in how many are missed."""
    recalls = 1 - np.array(misses)
    truth = -highest_ratio(-recalls, np.ones(len(misses))) if np.ptp(misses) else recalls[0]

    def trial(rng: Generator) -> dict[str, Any]:
        site, labels = rng.integers(0, len(misses), rows), rng.random(rows) < 1 / 3
        metric = wg.metrics.recall(labels, rng.random(rows) < recalls[site])
        columns = {"site": site, "noise": rng.normal(size=rows)}
        report = wg.audit(metric, gammas=GAMMAS, shift_in=columns)
        curve, first = report.feature_curve, next(iter(report.slices), None)
        assert curve is not None
        return {
            "`feature_curve`": held(curve.low, curve.high, truth, []),
            "a slice is listed": first is not None,
            "its interval holds": first
            and first.low <= recalls[site][first.mask].mean() <= first.high,
        }

    return Case(f"{name}, {rows:,} rows", trial)


def cases() -> Iterator[Case]:
    yield rate_case("f1", "F1, 30% positive", decisions(0.3, 0.2, 0.1), 500)
    yield rate_case("recall", "recall of 0.97, 10% positive", decisions(0.1, 0.03, 0.1), 300)
    by_user = decisions(0.3, 0.2, 0.1, by_user=True)
    yield rate_case("precision", "precision, 50 users", by_user, 1000, cluster=clusters(1000))
    yield from (auc_case(0.5, 0.3, 250), auc_case(0.85, 0.3, 1000), auc_case(0.97, 0.1, 250))
    yield curve_case(
        "a word error rate, 500 rows",
        lambda rng: wg.metrics.ratio(*word_errors(rng, 500)),
        lambda: highest_ratio(*word_errors(np.random.default_rng(1), _POPULATION)),
    )
    yield difference_case("equal F1", 0, 1000)
    yield difference_case("F1 that differs a little", 0.01, 1000)
    yield sites_case("recall at four equal sites", [0.2] * 4, 3000)
    yield sites_case("recall with one site a little worse", [0.2, 0.2, 0.2, 0.35], 3000)


if __name__ == "__main__":
    main(cases, __doc__)
