"""How often each certificate holds, and how tightly: `python -m benchmarks.certificates`.

It prints the tables in docs/certificates.md, or those that you name. Each truth is solved with
SciPy, or is a closed form.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import optimize, special, stats

import wcgibbs as wg
from benchmarks.coverage import GAMMAS, true_curve

Generator = np.random.Generator
Table = Iterator[list[str]]  # The header, and then the rows.

_QUANTILES = (np.arange(200_000) + 0.5) / 200_000
_CASES = [
    ("error rate 20%", 500, stats.bernoulli(0.2)),
    ("error rate 0.5%", 200, stats.bernoulli(0.005)),
    ("error rate 0.01%, so mostly no error", 200, stats.bernoulli(1e-4)),
    ("Beta(1, 6)", 20, stats.beta(1, 6)),
    ("Beta(1, 6)", 2000, stats.beta(1, 6)),
    ("Beta(1, 6)", 20_000, stats.beta(1, 6)),
]
_RANGE: dict[str, Any] = {"low": 0, "high": 1}


def band(rng: Generator) -> Table:
    yield ["Loss", "Rows", "Held at all four", *(f"gamma = {gamma:g}" for gamma in GAMMAS)]
    for name, rows, law in _CASES:
        truth = true_curve(law.ppf(_QUANTILES))
        samples = (law.rvs(rows, random_state=rng) for _ in range(2000))
        bounds = np.array(
            [[wg.bounds.worst_case_risk(x, g, **_RANGE) for g in GAMMAS] for x in samples]
        )
        means = (f"{a:.3g} ({b:.3g})" for a, b in zip(bounds.mean(0), truth, strict=True))
        yield [name, f"{rows:,}", f"{(bounds >= truth).all(1).mean():.1%}", *means]


def _mean_and_held(bounds: list[Any], truth: float) -> str:
    return f"{np.mean(bounds):.3f} ({np.mean(np.array(bounds) >= truth):.1%})"


def betting(rng: Generator) -> Table:
    smooth, errors = stats.beta(1, 6), stats.bernoulli(0.2)
    losses = smooth.ppf(_QUANTILES)
    curve, tenth = true_curve(losses), losses[_QUANTILES > 0.9].mean()
    chi_square = losses.mean() + 0.1**0.5 * losses.std()
    cases = [
        ("Beta(1, 6)", smooth, "gamma = 0", None, 0, curve[0]),
        ("Beta(1, 6)", smooth, "KL, 0.1", None, 0.1, curve[2]),
        ("Beta(1, 6)", smooth, "KL, 1", None, 1, curve[3]),
        ("Beta(1, 6)", smooth, "chi-square, 0.1", wg.balls.ChiSquare(), 0.1, chi_square),
        ("Beta(1, 6)", smooth, "CVaR of a tenth", wg.balls.CVaR(), np.log(10), tenth),
        ("error rate 20%", errors, "KL, 0.1", None, 0.1, true_curve(errors.ppf(_QUANTILES))[2]),
    ]
    yield ["Loss", "Ball", "Truth", "`worst_case_risk`", "`betting`", "with `anytime`"]
    for name, law, ball_name, ball, gamma, truth in cases:
        samples, options = law.rvs((1000, 2000), random_state=rng), {"ball": ball, **_RANGE}
        columns = (
            [wg.bounds.worst_case_risk(x, gamma, **options) for x in samples],
            [wg.bounds.betting(x, gamma, **options) for x in samples],
            [wg.bounds.betting(x, gamma, anytime=True, **options) for x in samples],
        )
        yield [name, ball_name, f"{truth:.3f}", *(_mean_and_held(x, truth) for x in columns)]


def _idle_weights(rng: Generator, units: int) -> dict[str, Any]:
    weights = rng.uniform(0.2, 5, units)
    return {"losses": rng.beta(1, 6, units), "weights": weights, "max_weight": 5}


def _telling_weights(rng: Generator, units: int) -> dict[str, Any]:
    losses = rng.beta(1, 6, units)
    return {"losses": losses, "weights": 1 + 4 * losses, "max_weight": 5}


def _rare_heavy_rows(rng: Generator, units: int) -> dict[str, Any]:
    heavy = rng.random(units) < 0.001
    losses = heavy | (rng.random(units) < 0.1)
    return {"losses": losses, "weights": np.where(heavy, 50, 1), "max_weight": 50}


def _clusters(rng: Generator, units: int, effect: float) -> dict[str, Any]:
    """Each cluster has an error rate of its own. With an `effect`, the large ones' are higher."""
    sizes = np.minimum(rng.geometric(1 / 6, units), 30)
    rates = rng.beta(0.5, 4.5, units) * (1 - effect) + effect * sizes / 30
    cluster = np.repeat(np.arange(units), sizes)
    losses = rng.random(len(cluster)) < rates[cluster]
    return {"losses": losses, "cluster": cluster, "max_weight": 30}


def _mixed_clusters(rng: Generator, units: int) -> dict[str, Any]:
    """The rows come in a random order, so large clusters tend to be met first."""
    sample = _clusters(rng, units, 0.2)
    order = rng.permutation(len(sample["losses"]))
    return sample | {name: sample[name][order] for name in ("losses", "cluster")}


def _lowest_of_looks(bound: Callable[..., Any], sample: dict[str, Any], **options: Any) -> float:
    """The least bound of 40 looks, evenly spaced in the units."""
    unit = sample.get("cluster", np.arange(len(sample["losses"])))
    looks = (unit < count for count in np.linspace(0, unit[-1] + 1, 41)[1:])
    parts = ({k: x[seen] if np.ndim(x) else x for k, x in sample.items()} for seen in looks)
    return min(float(bound(**part, **options)) for part in parts)


def _ignoring_units(losses: np.ndarray, gamma: float, **_: Any) -> float:
    """`worst_case_risk` as if the rows were independent and of equal weight.

    It is compiled for each number of rows, so for errors its closed form is used.
    """
    if losses.dtype != bool:
        return float(wg.bounds.worst_case_risk(losses, gamma, **_RANGE))
    rate = stats.binomtest(int(losses.sum()), len(losses)).proportion_ci().high
    return _worst_chance(rate, gamma)


def samples(rng: Generator) -> Table:
    def errors(rng: Generator, units: int) -> dict[str, Any]:
        return {"losses": rng.random(units) < 0.2}

    cases: list[tuple[str, Callable[[Generator, int], dict[str, Any]], int, bool]] = [
        ("2,000 rows; weights unrelated to the loss", _idle_weights, 2000, False),
        ("2,000 rows; weights rise with the loss", _telling_weights, 2000, False),
        ("2,000 rows; one in 1,000 weighs 50, and is an error", _rare_heavy_rows, 2000, False),
        ("200 clusters of 1 to 30 rows", lambda r, n: _clusters(r, n, 0), 200, False),
        ("the same; large clusters err more", lambda r, n: _clusters(r, n, 0.2), 200, False),
        ("the same, with the clusters' rows mixed", _mixed_clusters, 200, False),
        ("2,000 errors, sorted", lambda r, n: {"losses": np.sort(r.random(n) < 0.2)}, 2000, False),
        ("2,000 errors, 40 looks", errors, 2000, True),
        ("200 clusters, 40 looks", lambda r, n: _clusters(r, n, 0.2), 200, True),
    ]
    yield ["Sample", "Truth", "`worst_case_risk` of the losses alone", "`betting`"]
    for name, draw, units, looks in cases:
        population = draw(np.random.default_rng(1), 1_000_000)
        masses = population.get("weights", np.ones(len(population["losses"])))
        truth = true_curve(population["losses"].astype(float), masses / masses.sum())[2]
        naive, bets, options = [], [], {"gamma": 0.1, **_RANGE}
        for sample in (draw(rng, units) for _ in range(200 if looks else 1000)):
            if looks:
                naive.append(_lowest_of_looks(_ignoring_units, sample, **options))
                bets.append(_lowest_of_looks(wg.bounds.betting, sample, anytime=True, **options))
            else:
                naive.append(_ignoring_units(**sample, **options))
                bets.append(float(wg.bounds.betting(**sample, **options)))
        yield [name, f"{truth:.3f}", _mean_and_held(naive, truth), _mean_and_held(bets, truth)]


def audits(rng: Generator) -> Table:
    """Error rates with weights that rise with the error, so that each truth is a closed form."""
    gammas, limit, rate = [0, 0.01, 0.1], 0.45, 0.2 * 2 / (0.2 * 2 + 0.8)
    truths = [_worst_chance(rate, gamma) for gamma in gammas]
    breaking = special.rel_entr([limit, 1 - limit], [rate, 1 - rate]).sum()
    options: dict[str, Any] = {"gammas": gammas, "limit": limit, "loss_range": (0, 1)}
    found = []
    for errors in rng.random((200, 2000)) < 0.2:
        certificate = wg.audit(errors, weights=1 + errors, max_weight=2, **options).certificate
        assert certificate is not None
        found.append([*certificate.risk, certificate.breaking_gamma])
    table = np.array(found)
    held = (table[:, :-1] >= truths).all(1) & (table[:, -1] <= breaking)
    yield ["Held at all four", *(f"gamma = {gamma:g}" for gamma in gammas), "breaking gamma"]
    means = zip(table.mean(0), [*truths, breaking], strict=True)
    yield [f"{held.mean():.1%}", *(f"{a:.3g} ({b:.3g})" for a, b in means)]


def _worst_chance(chance: float, gamma: float) -> float:
    """The largest chance that a KL shift can give to an event whose chance is `chance`."""

    def spare(shifted: float) -> float:
        return gamma - special.rel_entr([shifted, 1 - shifted], [chance, 1 - chance]).sum()

    if spare(1) >= 0:
        return 1.0
    return optimize.brentq(spare, chance, 1) if gamma else chance


def conformal(rng: Generator) -> Table:
    scores = abs(rng.normal(size=(2000, 1000)))
    yield ["Shift", "Plain threshold", "For that shift", "With `level=0.95`"]
    for gamma in (0, 0.01, 0.1):
        cells = []
        for radius, level in ((0, None), (gamma, None), (gamma, 0.95)):
            found = np.array(
                [wg.bounds.conformal_threshold(x, 0.1, radius, level=level) for x in scores]
            )
            misses = np.array([_worst_chance(x, gamma) for x in 2 * stats.norm.sf(found)])
            cells.append(
                f"{1 - misses.mean():.1%}, {np.mean(misses <= 0.1):.1%}, {found.mean():.2f}"
            )
        yield [f"gamma = {gamma:g}", *cells]


def real_shift(rng: Generator) -> Table:
    """Intervals for a person's visits to a doctor, in the RAND Health Insurance Experiment."""
    from statsmodels.datasets import randhie  # Only this table needs the `demo` extra.

    table = randhie.load_pandas().data
    visits = table.pop("mdvis").to_numpy()
    features = np.column_stack([np.ones(len(table)), table])
    shifts = {
        "plans with coinsurance to those without": table["lncoins"] == 0,
        "good health to fair or poor": table["hlthf"] + table["hlthp"] > 0,
        "no physical limitation to some": table["physlm"] > 0,
    }
    gammas = (0, 0.01, 0.03, 0.1)
    yield ["From, to", "Plain threshold", *(f"gamma = {gamma:g}" for gamma in gammas[1:])]
    for name, is_new in shifts.items():
        found = []
        for _ in range(100):
            old = rng.permutation(np.flatnonzero(~is_new))
            calibration, training = old[:2000], old[2000:]
            slopes = np.linalg.lstsq(features[training], visits[training])[0]
            scores = abs(visits - features @ slopes)
            widths = [wg.bounds.conformal_threshold(scores[calibration], 0.1, g) for g in gammas]
            found.append([(np.mean(scores[is_new] <= float(x)), x) for x in widths])
        yield [name, *(f"{held:.1%} (± {width:.1f})" for held, width in np.mean(found, 0))]


def main() -> None:
    tables = {x.__name__: x for x in (band, betting, samples, audits, conformal, real_shift)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; all by default")
    names = parser.parse_args().tables or list(tables)
    if unknown := set(names) - set(tables):
        parser.error(f"there is no table named {min(unknown)}")
    for name in names:
        for number, cells in enumerate(tables[name](np.random.default_rng(0))):
            print("|", " | ".join(cells), "|", flush=True)
            if not number:
                print("|---" * len(cells) + "|")
        print()


if __name__ == "__main__":
    main()
