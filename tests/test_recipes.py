"""The manual's recipes, run as they are written and checked against cvxpy, SciPy and NumPy."""

import re
from pathlib import Path
from types import SimpleNamespace

import cvxpy as cp
import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

from tests.oracle import close, numpy_worst_case

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def page():
    """The variables that the page's code leaves behind."""
    text, scope = (Path(__file__).parents[1] / "docs/recipes.md").read_text(), {}
    with jax.numpy_rank_promotion("allow"):
        exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), scope)
    return SimpleNamespace(**scope)


def solved(objective, constraints):
    problem = cp.Problem(objective, constraints)
    problem.solve(cp.CLARABEL)
    assert problem.status == cp.OPTIMAL
    return problem.value


def test_robust_values_and_visits_are_those_of_policy_iteration(page):
    values, states = np.zeros(5), np.arange(5)
    for _ in range(10):
        ranking = -values + 1e-9 * states  # The oracle needs losses that differ.
        worst = np.apply_along_axis(tilt, -1, page.transitions, ranking, 0.1)
        actions = (page.rewards + 0.9 * worst @ values).argmax(1)
        occupancy = np.linalg.inv(np.eye(5) - 0.9 * worst[states, actions])
        values = occupancy @ page.rewards[states, actions]
    close(page.value, values[0], 1e-5)
    close(page.visits, occupancy[0][:, None] * np.eye(2)[actions], 1e-3)


def tilt(reference, losses, gamma):
    return numpy_worst_case(losses, gamma, reference)[2]


def test_the_shared_budget_gives_the_policy_of_a_conic_solver(page):
    policy, model = cp.Variable((3, 3)), special.softmax(page.log_probs, 1)
    budget = cp.sum(cp.rel_entr(policy, model)) / 3 <= 0.2
    reward = cp.Maximize(cp.sum(cp.multiply(policy, page.scores)) / 3)
    close(page.tilted.risk, solved(reward, [budget, cp.sum(policy, 1) == 1]), 1e-5)
    close(page.policy, policy.value, 0, 1e-4)
    close(page.tilted.beta, budget.dual_value, 1e-3)
    each = [numpy_worst_case(*row)[0] for row in zip(page.scores, [0.2] * 3, model, strict=True)]
    close(page.separate, np.mean(each), 1e-5)


def test_the_stream_finds_the_worst_mix_of_the_law_that_it_was_drawn_from(page):
    mix = tilt(np.array([0.7, 0.2, 0.1]), np.array([2.0, 3.0, 4.0]), 0.1)
    close(page.state.weights, mix, 0, 0.02)
    weights = np.asarray(page.token_weights)
    assert not weights[~page.mask].any()
    close(np.bincount(page.domains.ravel(), weights.sum(-1).ravel()) / len(weights), mix, 0, 0.02)


def test_the_evar_portfolio_is_that_of_a_conic_solver(page):
    holdings, level, scale = cp.Variable(4, nonneg=True), cp.Variable(), cp.Variable(nonneg=True)
    terms = cp.Variable(500)
    cone = cp.ExpCone(-page.returns @ holdings - level, scale * np.ones(500), terms)
    constraints = [cone, cp.sum(terms) / 500 <= scale, cp.sum(holdings) == 1]
    close(page.evar, solved(cp.Minimize(level - np.log(0.05) * scale), constraints), 1e-4)
    close(page.evar_holdings, holdings.value, 0, 1e-3)


def test_no_portfolio_has_a_lower_spectral_risk(page):
    spectrum = np.diff(stats.norm.cdf(stats.norm.ppf(np.linspace(0, 1, 501)) + 1))

    def risk(holdings):
        return spectrum @ -np.sort(page.returns @ holdings)

    best = optimize.minimize(
        risk,
        np.full(4, 0.25),
        method="SLSQP",
        bounds=[(0, 1)] * 4,
        constraints=optimize.LinearConstraint(np.ones(4), 1, 1),
        tol=1e-10,
    )
    close([page.wang, risk(np.asarray(page.wang_holdings))], [best.fun] * 2, 1e-4)


def test_pooled_probabilities_are_those_of_a_conic_solver(page):
    density = cp.Variable(500)
    means = page.views.T @ density / 500
    views = [cp.sum(density) == 500, means[0] == -0.1, means[1] >= 0.3]
    close(page.pooled.kl, solved(cp.Minimize(-cp.sum(cp.entr(density))), views) / 500, 1e-4)
    close(500 * page.probabilities, density.value, 1e-3)
