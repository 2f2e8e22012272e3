"""How often each interval, p-value and standard error is right: `python -m benchmarks.coverage`.

It prints the two tables in docs/auditing.md. Each true risk is the worst case of the exact
distribution, or of a million draws from it, solved here with SciPy.
"""

import argparse
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import optimize, special
from tqdm import tqdm

import wcgibbs as wg

GAMMAS = np.array([0, 0.01, 0.1, 1])
_POPULATION = 1_000_000
_ROWS_PER_USER = 20
Generator = np.random.Generator
Draw = Callable[[Generator, int], np.ndarray]


class Case(NamedTuple):
    """A way to draw data, and what to check on each draw.

    `trial` maps the name of each check to its outcome. That is the result of `held` for a curve, or
    else one flag, which is None if the check does not apply to the draw.
    """

    name: str
    trial: Callable[[Generator], dict[str, Any]]


def true_curve(losses: np.ndarray, masses: np.ndarray | None = None) -> np.ndarray:
    """The KL ball's risk at `GAMMAS`, from its dual.

    Losses with two axes have one row for each of some equally large groups, whose shares are fixed.
    """
    masses = np.full(losses.shape[-1], 1 / losses.shape[-1]) if masses is None else masses

    def dual(log_beta: float, gamma: float) -> float:
        beta = np.exp(log_beta)
        return beta * (gamma + special.logsumexp(losses / beta, -1, masses).mean())

    found = (optimize.minimize_scalar(dual, bounds=(-9, 5), args=(g,)).fun for g in GAMMAS[1:])
    return np.array([np.mean(losses @ masses), *found])


@functools.cache
def population_curves(draw: Draw) -> np.ndarray:
    """The true curve of each model whose losses `draw` returns."""
    losses = np.atleast_2d(draw(np.random.default_rng(1), _POPULATION)).astype(float)
    return np.array([true_curve(x) for x in losses])


def held(low: Any, high: Any, truth: Any, warnings: list[str]) -> np.ndarray:
    """At each radius: whether the interval held the truth, and whether it held or was doubted."""
    covered = (low <= truth + 1e-4 * abs(truth)) & (truth <= high + 1e-4 * abs(truth))
    doubted = np.zeros(len(GAMMAS), bool)
    for sentence in warnings:
        if "90% of the time" in sentence or "do not hold" in sentence:
            found = re.search(r"At gamma = ([\d., ]*\d)( and above)?", sentence)
            radii = np.array(found[1].split(", "), float) if found else GAMMAS
            doubted |= radii[0] <= GAMMAS if found and found[2] else np.isin(GAMMAS, radii)
    return np.array([covered, covered | doubted])


def log_losses(rng: Generator, rows: int, scale: Any = 1, noise: Any = 0) -> np.ndarray:
    """The log-losses of a model that multiplies the true logits by `scale`, and adds `noise`."""
    logits = np.clip(rng.normal(-2, 2, rows), -7, 7)
    signs = np.where(rng.random(rows) < special.expit(logits), 1, -1)
    return np.logaddexp(0, -signs * (logits * scale + noise))


def user_rates(rng: Generator, rows: int, level: float, spread: float) -> np.ndarray:
    return special.expit(rng.normal(level, spread, rows // _ROWS_PER_USER)).repeat(_ROWS_PER_USER)


def user_losses(rng: Generator, rows: int) -> np.ndarray:
    means = user_rates(rng, rows, -1, 1)
    return rng.beta(4 * means, 4 * (1 - means))


def user_errors(rng: Generator, rows: int, level: Any = -2) -> np.ndarray:
    return rng.random(rows) < user_rates(rng, rows, level, 1.2)


def clusters(rows: int) -> np.ndarray:
    return np.arange(rows) // _ROWS_PER_USER


def curve_case(name: str, draw: Draw, rows: int, truth: Any = None, **options: Any) -> Case:
    def trial(rng: Generator) -> dict[str, Any]:
        report = wg.audit(draw(rng, rows), gammas=GAMMAS, **options)
        true = population_curves(draw)[0] if truth is None else truth
        return {"`curve`": held(report.curve.low, report.curve.high, true, report.warnings)}

    return Case(f"{name}, {rows:,} rows", trial)


def error_curve(rate: float) -> np.ndarray:
    return true_curve(np.array([0.0, 1.0]), np.array([1 - rate, rate]))


def errors_case(rate: float, rows: int, name: str = "", **options: Any) -> Case:
    def draw(rng: Generator, rows: int) -> np.ndarray:
        return rng.random(rows) < rate

    return curve_case(f"error rate {rate:.1%}{name}", draw, rows, error_curve(rate), **options)


def difference_case(name: str, draw: Draw, rows: int, truth: Any = None, **options: Any) -> Case:
    def trial(rng: Generator) -> dict[str, Any]:
        losses = dict(zip("ab", draw(rng, rows), strict=True))
        comparison = wg.compare_models(losses, gammas=GAMMAS, **options)
        found = comparison.difference("a", "b")
        true = np.subtract(*population_curves(draw)) if truth is None else truth
        return {"`difference`": held(found.low, found.high, true, comparison.warnings)}

    return Case(f"{name}, {rows:,} rows", trial)


def disagreement_case(only_a: float, only_b: float, rows: int) -> Case:
    """Two models that both get 30% of rows wrong, and each a further share of its own."""

    def draw(rng: Generator, rows: int) -> np.ndarray:
        u = rng.random(rows)
        return np.array([u < 0.3 + only_a, (u < 0.3) | (u > 1 - only_b)])

    truth = error_curve(0.3 + only_a) - error_curve(0.3 + only_b)
    return difference_case(
        f"errors of {0.3 + only_a:.0%} and {0.3 + only_b:.0%}", draw, rows, truth
    )


def sites_case(name: str, means: list[float], rows: int, by_user: bool = False) -> Case:
    """Exponential losses whose mean depends on the site. Users may add an effect of their own."""
    truth, size = true_curve(np.array(means)), _ROWS_PER_USER if by_user else 1

    def trial(rng: Generator) -> dict[str, Any]:
        site = rng.integers(0, len(means), rows // size).repeat(size)
        expected = np.array(means)[site]
        users = rng.gamma(8, 1 / 8, rows // size).repeat(size) if by_user else 1
        columns = {"site": site, "noise": rng.normal(size=rows // size).repeat(size)}
        cluster = clusters(rows) if by_user else None
        losses = rng.exponential(expected * users)
        report = wg.audit(losses, gammas=GAMMAS, shift_in=columns, cluster=cluster)
        curve, first = report.feature_curve, next(iter(report.slices), None)
        assert curve is not None
        return {  # The warnings on coverage are about the other curve, so none counts here.
            "`feature_curve`": held(curve.low, curve.high, truth, []),
            "its `low` alone": held(curve.low, np.inf, truth, []),
            "a slice is listed": first is not None,
            "its interval holds": first and first.low <= expected[first.mask].mean() <= first.high,
        }

    return Case(f"{name}, {rows:,} rows", trial)


def certificate_case(name: str, draw: Draw, rows: int) -> Case:
    def trial(rng: Generator) -> dict[str, Any]:
        found = wg.audit(draw(rng, rows), gammas=GAMMAS, loss_range=(0, 1)).certificate
        assert found is not None
        return {"`certificate`": held(-np.inf, found.risk, population_curves(draw)[0], [])}

    return Case(f"{name}, {rows:,} rows", trial)


def gap_case(name: str, shares: list[float], effect: float, lift: float = 0) -> Case:
    """Training cells are equally likely. A cell's loss is `effect` times its number, plus noise."""
    count = len(shares)

    def trial(rng: Generator) -> dict[str, Any]:
        test, train = rng.choice(count, 1000, p=shares), rng.integers(0, count, 1000)
        test_losses, train_losses = (effect * c + rng.exponential(1, 1000) for c in (test, train))
        found = wg.attribute_gap(test_losses + lift, train_losses, test, train)
        low, high = found.chance_range
        return {
            "`p_value` is 0.05 or less": found.p_value <= 0.05,
            "`mix` is outside `chance_range`": not low <= found.mix <= high,
        }

    return Case(name, trial)


def within_two_errors(name: str, estimate: Any, truth: Any, error: Any) -> dict[str, Any]:
    return {f"`{name}` is within two standard errors": bool(abs(estimate - truth) <= 2 * error)}


def supersample_case(name: str, gap: float) -> Case:
    def trial(rng: Generator) -> dict[str, Any]:
        rates = rng.uniform(0.1, 0.3, (30, 1))  # Each of 30 runs has an error rate of its own.
        found = wg.bounds.supersample(*(rng.random((30, 100)) < rates + x for x in (0, gap)))
        return within_two_errors("gap", found.gap, gap, found.gap_stderr)

    return Case(f"`bounds.supersample`, {name}", trial)


def gibbs_case(name: str, lam: float) -> Case:
    """Sampled datasets, against the exact sum over all datasets."""

    def trial(rng: Generator) -> dict[str, Any]:
        points = wg.Measure.empirical([0.0, 0.5, 1.0])
        problem = points, points, abs(points.points - points.points[:, None]), 10, lam
        key = jax.random.key(rng.integers(2**31))
        exact, found = wg.gibbs_gap(*problem), wg.gibbs_gap(*problem, key=key, num_datasets=500)
        checks: dict[str, Any] = {}
        for field in ("gap", "mutual_information", "lautum_information"):
            estimate, error = getattr(found, field), getattr(found, f"{field}_stderr")
            checks |= within_two_errors(field, estimate, getattr(exact, field), error)
        return checks

    return Case(f"`gibbs_gap`, {name}", trial)


def _log_normal(w: jax.Array) -> jax.Array:
    return -w * w / 2


def _squared_error(w: jax.Array) -> jax.Array:
    return (w - 2) ** 2


def smc_case(name: str, lam: float) -> Case:
    truth = -np.log1p(2 / lam) / 2 - 4 / (lam + 2)  # A Gaussian integral.

    def trial(rng: Generator) -> dict[str, Any]:
        key, draws = jax.random.key(rng.integers(2**31)), rng.normal(size=1000).astype("float32")
        found = wg.gibbs_smc(key, _log_normal, draws, _squared_error, lam)
        error = found.log_partition_stderr
        return within_two_errors("log_partition", found.log_partition, truth, error)

    return Case(f"`gibbs_smc`, {name}", trial)


def cases() -> Iterator[Case]:
    yield from (errors_case(0.005, 200), errors_case(0.001, 200), errors_case(0.15, 500))
    yield errors_case(0.15, 500, ", weights from 1 to 20", weights=np.geomspace(1, 20, 500))
    yield curve_case("loss in [0, 1], 50 users", user_losses, 1000, cluster=clusters(1000))
    yield curve_case("loss in [0, 1], 50 users but no `cluster`", user_losses, 1000)
    yield curve_case("loss in [0, 1], 10 users", user_losses, 200, cluster=clusters(200))
    for rate, level in (("17%", -2), ("0.5%", -6)):
        draw = functools.partial(user_errors, level=level)
        yield curve_case(f"error rate {rate}, 50 users", draw, 1000, cluster=clusters(1000))
    yield from (curve_case("log-loss", log_losses, rows) for rows in (30, 200, 1000, 16_000))
    yield curve_case("a cost in 1% of rows", lambda r, n: (r.random(n) < 0.01) * r.random(n), 200)
    halves, quantiles = np.arange(200) % 2, (np.arange(10_000) + 0.5) / 10_000
    yield curve_case(
        "`WithinGroups`, uniform losses",
        lambda rng, rows: rng.random(rows) * (1 + halves),
        200,
        true_curve(np.array([quantiles, 2 * quantiles])),
        ball=wg.balls.WithinGroups(halves, 2),
    )

    yield from (disagreement_case(0.01, 0.01, 100), disagreement_case(0.01, 0, 100))
    yield from (disagreement_case(0.05, 0.05, 1000), disagreement_case(0.05, 0.04, 1000))
    yield difference_case(
        "equally good log-losses",
        lambda r, n: log_losses(r, n, 1, r.normal(0, 0.3, (2, n))),
        1000,
        0,
    )
    yield difference_case(
        "log-losses that differ a little", lambda r, n: log_losses(r, n, np.c_[[1, 0.7]]), 1000
    )
    yield difference_case(
        "errors that differ by 1%, 50 users",
        lambda r, n: r.random(n) < user_rates(r, n, -2, 1.2) * np.c_[[1.06, 1]],
        1000,
        cluster=clusters(1000),
    )

    yield sites_case("four equal sites", [0.5] * 4, 2000)
    yield sites_case("one site a little worse", [0.5, 0.5, 0.5, 0.7], 2000)
    yield sites_case("four very different sites", [0.2, 0.3, 0.5, 1.0], 2000)
    yield sites_case("four equal sites, 200 users", [0.5] * 4, 4000, by_user=True)
    yield sites_case("one site a little worse, 200 users", [0.5, 0.5, 0.5, 0.8], 4000, by_user=True)
    yield certificate_case("error rate 0.1%", lambda r, n: r.random(n) < 0.001, 200)
    yield certificate_case("Beta(1, 6) losses", lambda r, n: r.beta(1, 6, n), 200)

    yield gap_case("4 cells, the same mix", [0.25] * 4, 1)
    yield gap_case("4 cells, the same mix, all losses higher", [0.25] * 4, 1, lift=1)
    yield gap_case("200 cells, the same mix, all losses higher", [0.005] * 200, 0.02, lift=1)
    yield gap_case("4 cells that are noise, another mix", [0.1, 0.2, 0.3, 0.4], 0)
    yield gap_case("4 cells, a slightly harder mix", [0.22, 0.24, 0.26, 0.28], 1)
    yield from (supersample_case("no gap", 0), supersample_case("a gap of 0.01", 0.01))
    for case in (gibbs_case, smc_case):
        yield from (case("almost no learning", 100.0), case("some learning", 0.5))


def main(cases: Callable[[], Iterator[Case]] = cases, description: str | None = __doc__) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    options = parser.parse_args()
    print("| Data | Interval |", " | ".join(f"gamma = {gamma:g}" for gamma in GAMMAS), "|")
    print("|---" * (2 + len(GAMMAS)) + "|")
    second_table = ["", "| Data | Event | Percentage | Samples |", "|---|---|---|---|"]
    for case in (case for case in cases() if options.only in case.name):
        rng, bar = (
            np.random.default_rng(0),
            tqdm(range(options.trials), case.name, leave=False, disable=None),
        )
        trials = [case.trial(rng) for _ in bar]
        for check in trials[0]:
            outcomes = np.array([x[check] for x in trials if x[check] is not None])
            if outcomes.ndim > 1:
                cells = (f"{a:.0f} ({b:.0f})" for a, b in 100 * outcomes.mean(0).T)
                print(f"| {case.name} | {check} |", " | ".join(cells), "|", flush=True)
            elif outcomes.size:
                share = 100 * outcomes.mean()
                second_table.append(f"| {case.name} | {check} | {share:.1f} | {outcomes.size} |")
    print(*second_table, sep="\n")


if __name__ == "__main__":
    main()
