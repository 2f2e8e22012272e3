"""Computes the answers in this folder's JSON files: `python -m tests.data.generate`.

Each record in those files holds a problem and its answers. This script keeps the problem and
computes the answers again, without the library. To add a case, add its problem and run the script.
An answer that is stored as null is not unique, and stays null.
"""

import itertools
import json
from pathlib import Path

import mpmath
import numpy as np
from scipy import optimize, special, stats

from tests.data import solvers
from tests.data.solvers import exp, kl, log, normalized, precise

FOLDER = Path(__file__).parent
STATUSES = {"interior": "CONVERGED"}


def derivative(function, scale=1):
    """The central difference of `function` at 0."""
    step = mpmath.mpf(10) ** -15 * scale
    return (function(step) - function(-step)) / (2 * step)


def scattered(values, live):
    full = np.zeros(len(live), object)
    full[live] = values
    return full


def kl_case(case):
    masses = precise(case["masses"])
    live = masses > 0
    losses, masses = precise(case["losses"])[live], masses[live]
    reference = normalized(masses) if case["probability"] else masses
    status, q, t = solvers.tilt(losses, reference, mpmath.mpf(case["gamma"]))
    answers = {"status": STATUSES.get(status, status.upper())}
    if q is None:
        return answers | {"risk": "nan", "beta": "nan", "weights": None}
    risk, beta = q @ losses, 1 / t if t else {"reference": "inf", "saturated": 0.0}[status]
    answers |= {"risk": risk, "beta": beta, "weights": scattered(q, live)}
    if t:
        variance = q @ (losses - risk) ** 2
        answers["dbeta_dlosses"] = scattered(q * (losses - risk) * beta / variance, live)
        answers["dbeta_dgamma"] = -(beta**3) / variance
    return answers


def solve_ball(case, move=0):
    """The status and the weights, with `move` added to the radius."""
    losses, p = precise(case["losses"]), normalized(precise(case["weights"]))
    kind, radius = case["set"], mpmath.mpf(case.get("radius", case.get("share", 0))) + move
    if kind == "transport":
        return solvers.wasserstein(losses, p, precise(case["cost"]), radius)
    if kind == "sinkhorn":
        base = exp(-precise(case["cost"]) / case["epsilon"]) / len(losses)
        return solvers.row_tilts(losses, p, base, radius / case["epsilon"])
    live = p > 0
    losses, p = losses[live], p[live]
    if kind in ("kl_moments", "projection"):
        features = precise(case["features"])[live] - precise(case["targets"])
        features /= abs(features).max(0, keepdims=True)
    if kind == "kl_moments":
        status, q = solvers.moment_ball(losses, p, features, radius)
    elif kind == "projection":
        status, q = solvers.projection(p, features, case["senses"])
    elif kind == "kl_fixed_marginal":
        groups = np.array(case["groups"])[live]
        table = p * (groups == np.unique(groups)[:, None])
        status, q = solvers.row_tilts(losses, table.sum(1), normalized(table), radius)
    elif kind in ("cvar", "total_variation"):
        status, q = getattr(solvers, kind)(losses, p, radius)
    else:
        k = mpmath.mpf(case.get("power", 0))
        family = {
            "chi2": (2, lambda r: (r - 1) ** 2),
            "hellinger": (0.5, lambda r: (r**0.5 - 1) ** 2 / 2),
            "reverse_kl": (0, lambda r: -log(r)),
            "cressie_read": (k, lambda r: (r**k - k * r + k - 1) / (k * (k - 1))),
        }
        status, q = solvers.power_ball(losses, p, radius, *family[kind])
    return status, None if q is None else scattered(q, live)


def ball_case(case):
    losses, p = precise(case["losses"]), normalized(precise(case["weights"]))
    status, q = solve_ball(case)
    counted = losses if "cost" in case else losses[p > 0]
    answers = {"status": status, "risk": None, "probabilities": None, "slope": None}
    answers["spread"] = np.ptp(counted) or 1.0
    if q is not None:
        answers["risk"] = q @ losses
        if case.get("probabilities", q) is not None:
            answers["probabilities"] = np.where(q < 1e-50, 0, q)
        if case["set"] == "projection":
            answers["kl"] = kl(q, p)
        elif status == "interior" and case.get("slope", 0) is not None:
            answers["slope"] = derivative(lambda move: solve_ball(case, move)[1] @ losses)
    return answers


def kl_derivatives(given):
    losses, masses, v = (precise(given[name]) for name in ("losses", "weights", "v"))

    def outputs(d_losses=0, d_log_masses=0, d_gamma=0):
        """The risk, beta, and then the weights."""
        moved = losses + d_losses
        _, q, t = solvers.tilt(moved, masses * exp(d_log_masses), given["gamma"] + d_gamma)
        return np.array([q @ moved, 1 / t, *q])

    axes = np.eye(len(v), dtype=int)
    by_loss = np.array([derivative(lambda x, e=e: outputs(d_losses=e * x)) for e in axes]).T
    by_mass = np.array([derivative(lambda x, e=e: outputs(d_log_masses=e * x)) for e in axes]).T
    by_gamma = derivative(lambda x: outputs(d_gamma=x))
    answers = dict(zip(("value", "beta"), outputs(), strict=False))
    for name, slopes in {"dl": by_loss, "dlogw": by_mass, "dgamma": by_gamma}.items():
        answers |= {f"dV_{name}": slopes[0], f"dbeta_{name}": slopes[1]}
    along_v = {"hvp": by_loss[2:] @ v, "dp_along_logw_v": by_mass[2:] @ v}
    return answers | along_v | {"dp_dgamma": by_gamma[2:]}


def gibbs_by_types(table, prior, source, n, lam):
    """The Gibbs algorithm's gap, informations and joint, summed over all types in float64."""
    samples = itertools.combinations_with_replacement(range(len(source)), n)
    counts = np.array([np.bincount(sample, minlength=len(source)) for sample in samples])
    chances, risks = stats.multinomial.pmf(counts, n, source), counts @ table.T / n
    posteriors = special.softmax(np.log(prior) - risks / lam, 1)
    law = chances @ posteriors
    answers = {
        "gap": chances @ (posteriors * (table @ source - risks)).sum(1),
        "I": chances @ special.rel_entr(posteriors, law).sum(1),
        "L": chances @ special.rel_entr(law, posteriors).sum(1),
    }
    return answers, posteriors.T * chances @ counts / n


def heart(given):
    rules, atoms = np.array(list(itertools.product([0, 1], repeat=4))), np.arange(8)
    table, source = 1.0 * (rules[:, atoms // 2] != atoms % 2), normalized(np.array(given["counts"]))
    return {
        lam: gibbs_by_types(table, np.ones(16), source, given["n"], float(lam))[0]
        for lam in given["by_lam"]
    }


def saddle(given, table, prior, source):
    table, prior, source = map(precise, (table, prior, source))
    lam, beta = given["lam"], given["beta"]

    def learner(p):
        return normalized(prior * exp(-table @ np.array(p) / lam))

    def residual(*p):
        return list(normalized(source * exp(learner(p) @ table / beta)) - p)

    p = np.array(list(mpmath.findroot(residual, list(source))))
    q, robust = learner(p), beta * log(exp(table / beta) @ source)
    return {
        "Q": q,
        "P": p,
        "value": q @ table @ p + lam * kl(q, prior) - beta * kl(p, source),
        "per_model_adversary_value": -lam * log(prior @ exp(-robust / lam)),
    }


def gaussian_mean(t):
    """Figure 1 of Aminian et al., by quadrature: W = t Z1 + (1 - t) Z2 for N(0, 100) samples.

    The loss is min((w - z)^2, 4). By symmetry, only z > 0 is integrated over.
    """
    nodes, node_weights = special.roots_legendre(96)
    z, (w, step) = 40 * (nodes[:, None] + 1), np.linspace(-90, 90, 36_001, retstep=True)
    z_masses = 80 * node_weights[:, None] * stats.norm.pdf(z, 0, 10)
    marginal = stats.norm(0, 10 * np.hypot(t, 1 - t))
    slices = [stats.norm(a * z, 10 * (1 - a)) for a in (t, 1 - t)]
    product, loss = z_masses * marginal.pdf(w) * step, np.minimum((w - z) ** 2, 4)
    log_ratios = [law.logpdf(w) - marginal.logpdf(w) for law in slices]
    shifts = [law.cdf(w) - marginal.cdf(w) for law in slices]

    def divergences(log_ratio, shift):
        """KL, its reverse, Jensen-Shannon, total variation and Wasserstein."""
        joint = product * np.exp(log_ratio)
        middle = np.logaddexp(log_ratio, 0) - np.log(2)
        halves = (joint * (log_ratio - middle) - product * middle) / 2
        terms = joint * log_ratio, -product * log_ratio, halves, abs(joint - product) / 2
        return np.array([term.sum() for term in (*terms, z_masses * abs(shift) * step)])

    log_average = np.logaddexp(*log_ratios) - np.log(2)
    average = divergences(log_average, np.mean(shifts, 0))
    each = np.array([divergences(*pair) for pair in zip(log_ratios, shifts, strict=True)])
    mean = (product * loss).sum()

    def dual(beta):
        return beta * (average[0] + np.log((product * np.exp(-loss / beta)).sum()))

    answers = {
        "gen": mean - (product * np.exp(log_average) * loss).sum(),
        "ismi": np.sqrt(8 * each[:, 0]).mean(),
        "avg_kl": np.sqrt(8 * average[0]),
        "tilted_upper": mean + optimize.minimize_scalar(dual, bounds=(0.1, 10)).fun,
    }
    for form, (_, lautum, js, tv, distance) in {"avg": average, "ind": each.mean(0)}.items():
        bounds = np.sqrt(8 * lautum), 2 * np.sqrt(8 * js), 4 * tv, 4 * distance
        names = (f"{form}_{name}" for name in ("lautum", "js", "tv", "wasserstein"))
        answers |= dict(zip(names, bounds, strict=True))
    return {name: float(f"{value:.6g}") for name, value in answers.items()}


def closed_form(name, given):
    """A worst case from the log-partition function J, or the Gibbs algorithm on normal data."""
    x = {key: mpmath.mpf(value) for key, value in given.items()}
    if name.startswith("gibbs"):
        variance = 1 / (x["prior_sd"] ** -2 + 2 / x["lam"])
        both = variance * (2 * x["sigma"] / x["lam"]) ** 2 / x["n"]
        mutual = log(1 + both) / 2
        return {"gap": x["lam"] * both, "I": mutual, "L": both - mutual, "post_var": variance}

    def partition(t):
        if "slope" in x:
            return t * (x["slope"] * x["mu"] + x["offset"]) + (t * x["slope"] * x["sigma"]) ** 2 / 2
        if "theta" in x:
            room = 1 - 2 * t * x["sigma"] ** 2
            return t * (x["mu"] - x["theta"]) ** 2 / room - log(room) / 2
        if "rate" in x:
            return -log(1 - t / x["rate"])
        return log((exp(t * x["b"]) - exp(t * x["a"])) / t)

    def overspent(t):
        return t * mpmath.diff(partition, t) - partition(t) - x["gamma"]

    pole = 1 / (2 * x["sigma"] ** 2) if "theta" in x else x.get("rate", 20)
    t = solvers.root(overspent, 0.001 * pole, 0.9 * pole)
    return {"beta": 1 / t, "J": partition(t), "value": mpmath.diff(partition, t)}


def theory(given):
    types = given["types"]
    problem = [np.array(types[name]) for name in ("loss_model_by_atom", "Q", "P_Z")]
    gibbs, joint = gibbs_by_types(*problem, types["n"], types["lam"])
    forms = given["closed_forms"]
    return {
        "derivatives": given["derivatives"] | kl_derivatives(given["derivatives"]),
        "types": types | gibbs | {"joint_W_Zi": joint},
        "saddle": given["saddle"] | saddle(given["saddle"], *problem),
        "heart": given["heart"] | {"by_lam": heart(given["heart"])},
        "gaussian_mean": {t: gaussian_mean(float(t)) for t in given["gaussian_mean"]},
        "closed_forms": {name: form | closed_form(name, form) for name, form in forms.items()},
    }


GENERATORS = {
    "worst_case.json": lambda cases: [case | kl_case(case) for case in cases],
    "balls.json": lambda cases: [case | ball_case(case) for case in cases],
    "theory.json": theory,
}


def generate(name):
    """The text of one file."""
    with mpmath.workdps(solvers.DIGITS):
        found = GENERATORS[name](json.loads((FOLDER / name).read_text()))
    options = {"default": lambda value: np.asarray(value, float).tolist()}
    if isinstance(found, dict):
        return json.dumps(found, indent=1, **options) + "\n"
    return "[\n" + ",\n".join(json.dumps(case, **options) for case in found) + "\n]\n"


if __name__ == "__main__":
    for name in GENERATORS:
        (FOLDER / name).write_text(generate(name))
