"""The equilibrium between a Gibbs learner and a worst-case adversary.

Each side's measure is a tilt by a vector of *scores*, so the unknowns are those two vectors: each
model's risk under the adversary's measure, and each point's loss under the learner's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.derivative import push_forward, with_derivative
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.divergence import kl, kl_density
from wcgibbs._core.logspace import log_normalize
from wcgibbs._core.pytree import pytree_dataclass, select
from wcgibbs._core.status import Checked, Status, first_status, nan_unless
from wcgibbs._gibbs.posterior import log_posterior, rule_is_too_coarse
from wcgibbs._inputs.arrays import ArrayLike, as_scalar, require_within
from wcgibbs._measures.measure import Measure, as_measure, reweighted, rounding_of
from wcgibbs._measures.tables import PairLoss, loss_table, masked, matmul
from wcgibbs._worst_case.tilts import tilted_log_weights

_MAX_STEPS = 1_000_000
_MAX_WORK = 2 * 10**11  # Steps times the table's entries: several minutes on two cores.
_MAX_PRODUCTS = 10**12  # In one linear solve.
_NEWTON_STEPS = 3
_FASTEST_RATE = 0.8
_PATIENCE = 20  # The `lag` at which the duality gap has stalled in rounding error.
_GAP_ULPS = 200
_NOISE_ULPS = 32

Pair = tuple[Array, Array]


@pytree_dataclass
class SaddlePoint(Checked):
    """The result of `saddle_point`.

    Attributes:
        posterior: $Q$, the Gibbs posterior for the risk under `worst_case`.
        worst_case: $P$, the tilt of the reference by the loss averaged over `posterior`.
        value: The objective at $(Q, P)$.
        status: A `Status`. It is `CONVERGED` only if `duality_gap` is within 200 ulp of the two
            KL terms plus the loss's mean absolute deviation under $Q$ and $P$. It is `INACCURATE`
            if either measure is a quadrature rule that cannot resolve its tilt.
        duality_gap: A bound on the error of `value`.
        steps: How many extragradient steps were taken.
    """

    posterior: Measure
    worst_case: Measure
    value: Array
    status: Array
    duality_gap: Array
    steps: Array

    def _advice(self) -> dict[Status, str]:
        return {
            Status.INFEASIBLE: "give both measures some mass, and use a positive lam and beta",
            Status.MAX_STEPS: "the temperatures are too small for these losses: use float64, or a "
            "larger lam * beta",
            Status.INACCURATE: "a quadrature rule cannot resolve its tilt: give it more nodes. If "
            "that does not help, the true value may be infinite",
        }


def saddle_point(
    prior: Measure,
    reference: Measure,
    loss: Annotated[PairLoss, "m k"],
    lam: Annotated[ArrayLike, ""],
    beta: Annotated[ArrayLike, ""],
) -> SaddlePoint:
    r"""The one equilibrium between a Gibbs learner $Q$ and an adversary $P$ who shifts the data.

    $$\min_Q \max_P \; \mathbb{E}_{Q \times P}[\ell]
    + \lambda \, \mathrm{KL}(Q \,\|\, \pi) - \beta \, \mathrm{KL}(P \,\|\, p)$$

    Derivatives are implicit. The number of steps grows as the range of the losses that get mass,
    over $\sqrt{\lambda \beta}$. It refuses a table whose $m k \min(m, k)$ is past 1e12.

    Args:
        prior: $\pi$, a measure of any finite mass on `m` models.
        reference: $p$, a measure of any finite mass on `k` points.
        loss: A function `(model, point)`, or the table of its values.
        lam: The learner's temperature, positive and finite.
        beta: The adversary's temperature, likewise.

    Returns:
        Both measures, the value and a status.

    Examples:
        >>> import wcgibbs as wg
        >>> coin = wg.Measure.empirical([0.0, 1.0])
        >>> found = wg.saddle_point(coin, coin, lambda w, z: abs(w - z), 0.1, 0.1).check()
        >>> print(f"{found.value:.3f}", found.posterior.weights, found.worst_case.weights)
        0.500 [0.5 0.5] [0.5 0.5]
    """
    prior, reference = as_measure(prior, "prior"), as_measure(reference, "reference")
    lam, beta = as_scalar(lam, "lam", above=0), as_scalar(beta, "beta", above=0)
    require_within(
        prior.size * reference.size * min(prior.size, reference.size),
        _MAX_PRODUCTS,
        "products in a linear solve (models x points x the fewer of them)",
        "use fewer models, or pool the points into cells",
    )
    table = loss_table(prior, reference, loss)
    rounding = rounding_of(prior, reference)
    (log_q, log_p), *scalars = _equilibrium(prior, reference, table, lam, beta, rounding)
    return SaddlePoint(reweighted(prior, log_q), reweighted(reference, log_p), *scalars)


class _Game(NamedTuple):
    """The learner's table has one row subtracted, and the adversary's one column.

    That removes large offsets, and changes neither side's tilt.
    """

    log_prior: Array
    log_reference: Array
    learner_table: Array
    adversary_table: Array
    lam: Array
    beta: Array

    def measures(self, scores: Pair) -> Pair:
        return (
            log_posterior(self.log_prior, scores[0], self.lam),
            tilted_log_weights(Atoms(scores[1], self.log_reference), self.beta),
        )

    def respond(self, scores: Pair) -> Pair:
        """Each side's best response: its scores under the other side's current measure."""
        log_q, log_p = self.measures(scores)
        return (
            matmul(self.learner_table, jnp.exp(log_p)),
            matmul(jnp.exp(log_q), self.adversary_table),
        )

    def residual(self, scores: Pair) -> Pair:
        return jax.tree.map(jnp.subtract, scores, self.respond(scores))

    def distance(self, scores: Pair, others: Pair) -> Array:
        """Sums, over both sides, its temperature times its KL at `scores` from that at `others`."""
        pairs = zip(self.measures(scores), self.measures(others), strict=True)
        learner, adversary = (kl_density(own, other).sum() for own, other in pairs)
        return self.lam * learner + self.beta * adversary

    def duality_gap(self, scores: Pair) -> Array:
        return self.distance(scores, self.respond(scores))

    def zero_scores(self) -> Pair:
        """The scores under which each side keeps its own reference."""
        return jnp.zeros_like(self.log_prior), jnp.zeros_like(self.log_reference)


@jax.jit(static_argnums=5)
def _equilibrium(
    prior: Measure, reference: Measure, table: Array, lam: Array, beta: Array, rounding: float
) -> tuple[Pair, Array, Array, Array, Array]:
    """The two measures' log-weights, the value, the status, the duality gap and the steps."""
    log_prior, log_reference, lam, beta = (
        x.astype(table.dtype) for x in (prior.log_weights, reference.log_weights, lam, beta)
    )
    log_models, log_points = log_normalize(log_prior), log_normalize(log_reference)
    model = _safest(table, lam * log_models, beta * log_points)
    point = _safest(-table.T, beta * log_points, lam * log_models)
    row, column, base = lax.stop_gradient((table[model], table[:, point], table[model, point]))
    learner_table, adversary_table, centred = (
        masked(table - offset, log_prior, log_reference)
        for offset in (row[None, :], column[:, None], base)
    )
    game = _Game(log_models, log_points, learner_table, adversary_table, lam, beta)

    fixed = lax.stop_gradient(game)
    found, steps = _extragradient(fixed)
    found = _polish(fixed, found)
    scores = with_derivative(_scores_rule, found, game)
    log_q, log_p = game.measures(scores)
    q, p = jnp.exp(log_q), jnp.exp(log_p)
    mean = matmul(q, matmul(centred, p))
    penalties = lam * kl(log_q, log_prior, rounding) - beta * kl(log_p, log_reference, rounding)
    value = base + (mean + penalties)

    # The scale for the tolerance. An offset, or an extreme entry with no mass, cannot inflate it.
    size = matmul(q, matmul(abs(centred - mean), p)) + fixed.distance(found, fixed.zero_scores())
    gap, eps = fixed.duality_gap(found), jnp.finfo(table.dtype).eps
    tolerance = _GAP_ULPS * eps * size + (_NOISE_ULPS * eps) ** 2 * (lam + beta)
    empty = (log_prior == -jnp.inf).all() | (log_reference == -jnp.inf).all()
    coarse = rule_is_too_coarse(prior.points, log_q) | rule_is_too_coarse(reference.points, log_p)
    status = first_status(
        (empty | (lam <= 0) | (beta <= 0), Status.INFEASIBLE),
        (~jnp.isfinite(value) | jnp.isnan(gap) | ~jnp.isfinite(table).all(), Status.NONFINITE),
        (gap > tolerance, Status.MAX_STEPS),
        (coarse, Status.INACCURATE),
    )
    sound = (status != int(Status.INFEASIBLE)) & (status != int(Status.NONFINITE))
    log_q, log_p, value = (nan_unless(sound, x) for x in (log_q, log_p, value))
    return (log_q, log_p), value, status, gap, steps


def _scores_rule(scores: Pair, game: _Game, d_game: _Game) -> Pair:
    """The implicit derivative of the scores, which keeps the residual at 0."""
    pull = push_forward(lambda game: game.residual(scores), (game,), (d_game,))
    return jax.tree.map(jnp.negative, _solve_linear(jax.linearize(game.residual, scores)[1], pull))


def _safest(costs: Array, own_bonus: Array, other_bonus: Array) -> Array:
    """The minimax row. It is safe to subtract, as any extreme entry in it gets no mass."""
    worst = (costs + other_bonus[None, :]).max(1)
    return jnp.argmin(worst - own_bonus)


class _Iteration(NamedTuple):
    scores: Pair
    rate: Array
    best: Pair
    best_gap: Array
    lag: Array  # How far the log of the duality gap is behind the fall that the rates promise.
    steps: Array


def _extragradient(game: _Game) -> tuple[Pair, Array]:
    """Mirror prox: damped best responses with a look-ahead, since plain ones can cycle.

    A step shrinks the distance to the saddle by the factor `1 - rate` if its end is nearer the
    look-ahead than its start is, by that same factor. The rate grows while this test passes and is
    halved when it fails, so it suits the entries that have mass now, however large the others are.
    Returns the best iterate and the number of steps.
    """
    table, floats = game.learner_table, jnp.finfo(game.lam.dtype)
    # `safe_rate` always contracts. It needs a bound on `t[i, j] - t[i, k] - t[l, j] + t[l, k]`, and
    # twice the largest range of a row is one.
    stiffness = 2 * jnp.ptp(table, axis=1).max() / (4 * jnp.sqrt(game.lam) * jnp.sqrt(game.beta))
    safe_rate = jnp.clip(1 / (1 + stiffness), 4 * floats.tiny, _FASTEST_RATE)
    enough = floats.eps * jnp.minimum(game.lam, game.beta)  # Newton's steps do the rest.
    max_steps = min(_MAX_STEPS, _MAX_WORK // table.size)

    def advance(search: _Iteration) -> _Iteration:
        scores, rate = search.scores, search.rate

        def toward(other: Pair) -> Pair:
            return jax.tree.map(lambda x, y: x + rate * (y - x), scores, game.respond(other))

        ahead = toward(scores)
        moved = toward(ahead)
        contracts = game.distance(ahead, moved) <= 0.7 * (1 - rate) * game.distance(ahead, scores)
        taken = contracts | (rate <= safe_rate)
        gap = game.duality_gap(scores)
        better = gap < search.best_gap
        fall = jnp.where(better, jnp.log(search.best_gap / gap), 0)
        return _Iteration(
            select(taken, moved, scores),
            jnp.clip(rate * jnp.where(contracts, 1.25, 0.5), safe_rate, _FASTEST_RATE),
            *select(better, (scores, gap), (search.best, search.best_gap)),
            jnp.maximum(search.lag + jnp.where(taken, rate, 0) - fall, 0),
            search.steps + 1,
        )

    def improving(search: _Iteration) -> Array:
        return (search.best_gap > enough) & (search.lag < _PATIENCE) & (search.steps < max_steps)

    # Every carry derives from the inputs, so that it varies over the same mapped axes.
    gap = game.duality_gap(game.zero_scores())
    zero = jnp.zeros_like(gap)
    start = jax.tree.map(lambda x: x + zero, game.zero_scores())
    first = _Iteration(start, safe_rate + zero, start, gap, zero, jnp.zeros_like(gap, jnp.int32))
    search = lax.while_loop(improving, advance, first)
    return search.best, search.steps


def _polish(game: _Game, scores: Pair) -> Pair:
    """Newton steps for the digits that small damped steps lose to rounding."""

    def step(_: Array, scores: Pair) -> Pair:
        residual, jacobian = jax.linearize(game.residual, scores)
        better = jax.tree.map(jnp.subtract, scores, _solve_linear(jacobian, residual))
        return select(game.duality_gap(better) < game.duality_gap(scores), better, scores)

    return lax.fori_loop(0, _NEWTON_STEPS, step, scores)


def _solve_linear(jacobian: Callable[[Pair], Pair], right: Pair) -> Pair:
    """Inverts `(x, y) -> (x - A y, y - B x)` through its Schur complement on the shorter side."""
    if len(right[0]) > len(right[1]):
        y, x = _solve_linear(lambda pair: jacobian(pair[::-1])[::-1], right[::-1])
        return x, y
    no_x, no_y = map(jnp.zeros_like, right)

    def a(y: Array) -> Array:
        return -jacobian((no_x, y))[0]

    def b(x: Array) -> Array:
        return -jacobian((x, no_y))[1]

    complement = jax.vmap(lambda x: x - a(b(x)), out_axes=1)(jnp.diag(no_x + 1))
    # An extreme model or point with no mass has a huge row. Scaling keeps it from being the pivot.
    scale = lax.stop_gradient(abs(complement).max(1))
    x = jnp.linalg.solve(complement / scale[:, None], (right[0] + a(right[1])) / scale)
    return x, right[1] + b(x)
