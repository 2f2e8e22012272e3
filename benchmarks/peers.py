"""The same problems solved with other libraries, each imported only if it is used."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


def optimistix_risk(losses: Array, gamma: Array) -> Array:
    """Newton on log KL against log(1 / beta), from the Gaussian guess."""
    import optimistix

    depth = losses - losses.max()

    def overspent(log_t: Array, _: Any) -> Array:
        exponent = jnp.exp(log_t) * depth
        tilted = jnp.exp(exponent)
        mass = tilted.sum()
        return jnp.log(((tilted * exponent).sum() / mass - jnp.log(mass / losses.size)) / gamma)

    guess = jnp.log(2 * gamma / losses.var()) / 2
    newton: Any = optimistix.Newton(rtol=1e-4, atol=1e-4)
    root = optimistix.root_find(overspent, newton, guess, max_steps=32, throw=False).value
    tilted = jnp.exp(jnp.exp(root) * depth)
    return (tilted * losses).sum() / tilted.sum()


def skfolio_risk(losses: np.ndarray, gamma: float) -> float:
    """The entropic value at risk is this worst case, for returns at confidence 1 - exp(-gamma)."""
    from skfolio.measures import evar

    return float(evar(-losses, beta=-np.expm1(-gamma)))


def _cone_program(losses: Any, gamma: float, constraints: list[Any]) -> float:
    """Minimises the dual of the worst case in exponential-cone form, with Clarabel."""
    import cvxpy

    size = losses.shape[0]
    level, beta, mass = cvxpy.Variable(), cvxpy.Variable(nonneg=True), cvxpy.Variable(size)
    cone = cvxpy.ExpCone(losses - level, beta * np.ones(size), mass)
    problem = cvxpy.Problem(
        cvxpy.Minimize(level + gamma * beta), [*constraints, cone, cvxpy.sum(mass) / size <= beta]
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # An inaccurate solve shows in its error.
            return float(problem.solve(cvxpy.CLARABEL))
    except cvxpy.SolverError:
        return np.nan


def cvxpy_risk(losses: np.ndarray, gamma: float) -> float:
    return _cone_program(losses, gamma, [])


def cvxpy_logistic(signed_features: np.ndarray, gamma: float) -> float:
    """The optimal objective of KL-robust logistic regression."""
    import cvxpy

    losses, slopes = map(cvxpy.Variable, signed_features.shape)
    return _cone_program(losses, gamma, [losses >= cvxpy.logistic(-signed_features @ slopes)])
