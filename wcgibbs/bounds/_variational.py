"""Lower bounds on the KL and on the Wasserstein distance between two measures.

Each bound is a function of a *witness*: any function of one point. The best witness attains the
divergence.
"""

from __future__ import annotations

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._core.floats import exponent_of, power_of_two
from wcgibbs._core.logspace import (
    finite_or_zero,
    integrate,
    log_normalize,
    log_sum_exp,
    rounding_of_weights,
)
from wcgibbs._core.pytree import select, take
from wcgibbs._core.status import nan_unless
from wcgibbs._inputs.arrays import ArrayLike, as_scalar, float_dtype, require_within
from wcgibbs._measures.algebra import check_comparable, same_support
from wcgibbs._measures.measure import (
    Loss,
    Measure,
    as_measure,
    as_probability,
    evaluate,
    live_points,
)
from wcgibbs._measures.points import entries_per_row
from wcgibbs._measures.transport import coordinates

_MAX_DIFFERENCES = 10**11
_DIFFERENCES_PER_BLOCK = 2**18
_WITNESS_ULPS = 2  # The rounding error that each value of a witness is assumed to have.


def donsker_varadhan(p: Measure, q: Measure, witness: Annotated[Loss, "n"]) -> Annotated[Array, ""]:
    r"""The Donsker-Varadhan lower bound on `kl(p, q)` from a witness $g$.

    $$\mathbb{E}_p[g] - \log \mathbb{E}_q[e^g] \le \mathrm{KL}(p \,\|\, q)$$

    The two sides are equal at $g = \log(p / q)$.

    It bounds the KL between the two measures that you pass. If they are samples, it only estimates
    the KL between their populations, and can exceed it even on rows that the witness was not
    trained on: a sample of `q` usually misses the rare points where $e^g$ is largest.

    Args:
        p: A probability measure.
        q: A measure of any finite mass.
        witness: A function of one point; or its values, if the two measures share their points.

    Returns:
        The bound, differentiable in the witness and in both measures.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> p, q = wg.Measure.empirical([0, 1], [1, 3]), wg.Measure.empirical([0, 1])
        >>> print(f"{wg.bounds.donsker_varadhan(p, q, np.log([1, 3])):.4f} {wg.kl(p, q):.4f}")
        0.1308 0.1308
    """
    (p, valid), q = as_probability(p, "p"), as_measure(q, "q")
    values, matched = _evaluate(p, q, witness)
    return _donsker_varadhan([p.log_weights, q.log_weights], values, [valid, *matched])


def kantorovich_rubinstein(
    p: Measure,
    q: Measure,
    witness: Annotated[Loss, "n"],
    *,
    lipschitz: Annotated[ArrayLike, ""] | None = None,
) -> Annotated[Array, ""]:
    r"""The Kantorovich-Rubinstein lower bound on `wasserstein(p, q)` from a witness $g$.

    $$\frac{\mathbb{E}_p[g] - \mathbb{E}_q[g]}{L} \le W_1(p, q)$$

    The two sides are equal for the best $g$. By default $L$ is the steepest slope of $g$ between
    two points with mass, in the Euclidean norm, or 1 if that is more. So any witness gives a bound,
    and a 1-Lipschitz one is not rescaled. A witness with two values at one point gives 0. In more
    than one dimension, finding $L$ takes a pass over all pairs of points.

    The bound is rounded toward 0, so a large constant in the witness can loosen it but not break
    it. For samples, it bounds the distance between the samples and not between their populations.

    Args:
        p: A probability measure.
        q: Another, on points of the same kind.
        witness: A function of one point; or its values, if the two measures share their points.
        lipschitz: $L$, if you know it. It is not checked, which saves the pass.

    Returns:
        The bound, differentiable in the witness and in both measures, in any dimension.

    Examples:
        >>> import wcgibbs as wg
        >>> p, q = wg.Measure.empirical([3.0]), wg.Measure.empirical([0.0, 1.0])
        >>> print(f"{wg.bounds.kantorovich_rubinstein(p, q, lambda z: 10 * z):.2f}")
        2.50
    """
    (p, valid_p), (q, valid_q) = as_probability(p, "p"), as_probability(q, "q")
    values, matched = _evaluate(p, q, witness)
    problem = [p.log_weights, q.log_weights], values, [valid_p, valid_q, *matched]
    if lipschitz is not None:
        return _with_given_slope(*problem, as_scalar(lipschitz, "lipschitz", above=0))
    if (dimension := entries_per_row(p.points)) > 1:
        require_within(
            (p.size + q.size) ** 2 * dimension,
            _MAX_DIFFERENCES,
            "differences between points to find the witness's slope",
            "pass lipschitz, or use fewer points",
        )
    points = jax.tree.map(_joined, live_points(p), live_points(q))
    return with_auto_axes(_with_steepest_slope, *problem, coordinates(points))


def _evaluate(p: Measure, q: Measure, witness: Loss) -> tuple[list[Array], list[Array]]:
    """The witness's values on each measure, and the checks that are left for the kernel.

    An array of values needs the measures to share their points. If those are traced, only the
    kernel can tell.
    """
    check_comparable([p.points, q.points])
    shared = True if callable(witness) else same_support(p.points, q.points)
    if shared is False:
        raise ValueError("the measures' points differ, so witness must be a function")
    values = [evaluate(measure, witness, "witness") for measure in (p, q)]
    return values, [] if shared is True else [shared]


@jax.jit
def _joined(a: Array, b: Array) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.concatenate([a, b])


def _centred(log_weights: list[Array], values: list[Array]) -> tuple[list[Array], list[Array]]:
    """Subtracts the witness's mean under `p`, which cancels in the bound but would cost digits."""
    dtype = float_dtype(*log_weights, *values)
    log_weights, values = ([x.astype(dtype) for x in xs] for xs in (log_weights, values))
    mean = finite_or_zero(lax.stop_gradient(integrate(log_weights[0], values[0])))
    pairs = zip(log_weights, values, strict=True)
    return log_weights, [jnp.where(own == -jnp.inf, 0, x - mean) for own, x in pairs]


@jax.jit
def _donsker_varadhan(log_weights: list[Array], values: list[Array], valid: list[Array]) -> Array:
    (log_p, log_q), (on_p, on_q) = _centred(log_weights, values)
    bound = integrate(log_normalize(log_p), on_p) - log_sum_exp(log_q + on_q)
    return nan_unless(jnp.stack(valid).all(), bound)


def _rounding_errors(values: list[Array]) -> list[Array]:
    return [_WITNESS_ULPS * jnp.finfo(x.dtype).eps * abs(lax.stop_gradient(x)) for x in values]


def _mean_difference(log_weights: list[Array], values: list[Array], errors: list[Array]) -> Array:
    """`E_p[g] - E_q[g]`, moved toward 0 by the most that `errors` and rounding could have added."""
    means, margins = [], []
    for own, value, error in zip(map(log_normalize, log_weights), values, errors, strict=True):
        means.append(integrate(own, value))
        error = error.astype(value.dtype) + rounding_of_weights(own) * abs(value)
        margins.append(integrate(own, error))
    difference, margin = means[0] - means[1], margins[0] + margins[1]
    return difference - lax.stop_gradient(jnp.clip(difference, -margin, margin))


@jax.jit
def _with_given_slope(
    log_weights: list[Array], values: list[Array], valid: list[Array], slope: Array
) -> Array:
    difference = _mean_difference(*_centred(log_weights, values), _rounding_errors(values))
    valid = [*valid, slope > 0]
    return nan_unless(jnp.stack(valid).all(), difference / slope.astype(difference.dtype))


class _Graph(NamedTuple):
    """The graph of a witness over the points of both measures."""

    positions: Array
    heights: Array
    errors: Array  # How far each height may be moved to flatten the graph.
    alive: Array

    def rise_and_run(self, a: Array, b: Array) -> tuple[Array, Array]:
        rise = abs(self.heights[a] - self.heights[b]) - (self.errors[a] + self.errors[b])
        squares = ((self.positions[a] - self.positions[b]) ** 2).sum()
        run = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
        return jnp.where(self.alive[a] & self.alive[b], rise, 0), run

    def slope(self, a: Array, b: Array) -> Array:
        rise, run = self.rise_and_run(a, b)
        return jnp.where(rise > 0, rise / run, 0)


@jax.jit
def _with_steepest_slope(
    log_weights: list[Array], values: list[Array], valid: list[Array], positions: Array
) -> Array:
    """The tighter of two valid bounds.

    The first takes the witness's values as exact. It is loose if two points nearly meet, because
    rounding makes the witness steep between them. The second lets each value move by its rounding
    error, and pays for that in the difference of the means. It is valid because some function
    within those errors has the reduced slope (McShane's extension).
    """
    errors = _rounding_errors(values)
    log_weights, values = _centred(log_weights, values)
    dtype, alive = float_dtype(positions, *values), jnp.concatenate(log_weights) != -jnp.inf
    # In this unit no squared distance overflows, which would make a slope 0.
    unit = power_of_two(exponent_of(abs(lax.stop_gradient(positions.astype(dtype))).max()), dtype)

    def bound(errors: list[Array]) -> Array:
        heights, slack = (_joined(*x).astype(dtype) / unit for x in (values, errors))
        graph = _Graph(positions.astype(dtype) / unit, heights, jnp.where(alive, slack, 0), alive)
        search = _steepest_on_the_line if positions.shape[1] == 1 else _steepest_of_all_pairs
        rise, run = graph.rise_and_run(*search(lax.stop_gradient(graph)))
        gentle = rise <= run
        inverse_slope = jnp.where(gentle, 1, run / jnp.where(gentle, 1, rise))
        difference = _mean_difference(log_weights, values, errors)
        return difference * inverse_slope.astype(difference.dtype)

    bounds = jax.vmap(bound)([jnp.stack([jnp.zeros_like(x), x]) for x in errors])
    return nan_unless(jnp.stack(valid).all(), bounds[jnp.argmax(abs(bounds))])


def _steepest_of_all_pairs(graph: _Graph) -> tuple[Array, Array]:
    rows = jnp.arange(len(graph.alive))
    partners = lax.map(
        lambda a: jax.vmap(graph.slope, (None, 0))(a, rows).argmax(),
        rows,
        batch_size=max(1, min(len(rows), _DIFFERENCES_PER_BLOCK // graph.positions.size)),
    )
    steepest = jax.vmap(graph.slope)(rows, partners).argmax()
    return steepest, partners[steepest]


def _steepest_on_the_line(graph: _Graph) -> tuple[Array, Array]:
    """Dinkelbach's method, started from the steepest pair of neighbours.

    Without errors that pair is the answer. With them a distant pair can be steeper, as its errors
    are spread over a longer run. Each step takes the pair that rises furthest above the steepest
    slope so far, which a running minimum finds in linear time.
    """
    order = jnp.argsort(jnp.where(graph.alive, graph.positions[:, 0], jnp.inf))
    line, index = take(graph, order), jnp.arange(len(order))
    places = line.positions[:, 0] - line.positions[line.alive.sum() // 2, 0]
    rising_and_falling = jnp.stack([line.heights, -line.heights])

    def step(search: tuple[tuple[Array, Array], Array]) -> tuple[tuple[Array, Array], Array]:
        slope = line.slope(*search[0])
        sheared = rising_and_falling - (slope * places)[None]
        lows = sheared + line.errors[None]
        excess = (sheared - line.errors[None]) - lax.cummin(lows, 1)
        excess = jnp.where(line.alive[None], excess, -jnp.inf)
        direction, end = jnp.divmod(excess.argmax(), len(index))
        pair = jnp.where(index <= end, lows[direction], jnp.inf).argmin(), end
        steeper = line.slope(*pair) > slope
        return select(steeper, pair, search[0]), steeper

    slopes = jax.vmap(line.slope)(index[:-1], index[1:])
    start = (slopes.argmax(), slopes.argmax() + 1), slopes.max() < jnp.inf
    a, b = lax.while_loop(lambda search: search[1], step, start)[0]
    return order[a], order[b]
