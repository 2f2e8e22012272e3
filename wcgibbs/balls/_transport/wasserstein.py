"""The Wasserstein ball over candidates, by cutting planes on the price of transport.

At a price beta each row moves to its candidate of largest `loss - beta * cost`; that is a *plan*.
The search holds a plan within the budget and one beyond it, and tries the price at which the two
are worth the same. When no plan is worth more at that price, a mix of the two is the worst case.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.derivative import no_tangent, push_forward
from wcgibbs._backend.placement import total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import safe_log
from wcgibbs._core.pytree import select
from wcgibbs._core.status import Status
from wcgibbs._solve.regimes import Solution, Span, classify, is_failure, unscaled_risk
from wcgibbs._solve.summary import Summary
from wcgibbs.balls._ball import Ball

_MAX_STEPS = 200  # A step about halves the number of moves on which the two plans differ.


class _Plan(NamedTuple):
    """For each row: the candidate that it moves to, and that move's loss and cost."""

    choice: Array
    loss: Array
    cost: Array


class _Options(NamedTuple):
    """The losses and the costs of all moves, each of shape (rows, candidates)."""

    atoms: Atoms
    costs: Array

    def mean(self, by_row: Array) -> Array:
        return total(self.shares() * by_row, self.atoms.axis_name)

    def shares(self) -> Array:
        log_rows = self.atoms.log_masses().max(-1, keepdims=True)
        return jnp.exp(Atoms(log_rows, log_rows, None, self.atoms.axis_name).log_shares())

    def taken(self, choice: Array) -> Array:
        return lax.broadcasted_iota(jnp.int32, self.costs.shape, self.costs.ndim - 1) == choice

    def plan(self, choice: Array) -> _Plan:
        tables = (self.atoms.only_live(x) for x in (self.atoms.losses, self.costs))
        return _Plan(
            choice, *(jnp.where(self.taken(choice), x, 0).sum(-1, keepdims=True) for x in tables)
        )

    def plans(self, cheap: Array, costly: Array) -> tuple[_Plan, _Plan]:
        return self.plan(cheap), self.plan(costly)

    def best(self, worth: Array, tie_break: Array | None = None) -> _Plan:
        """The plan in which each row takes its candidate of largest worth."""
        worth = self.atoms.only_live(worth, -jnp.inf)
        if tie_break is not None:
            worth = jnp.where(worth == worth.max(-1, keepdims=True), tie_break, -jnp.inf)
        return self.plan(lax.argmax(worth, worth.ndim - 1, jnp.int32)[..., None])

    def mix(self, cheap: _Plan, costly: _Plan, radius: Array) -> tuple[Array, Array, Array]:
        """Mixes the plans to spend `radius`. Returns the costly one's share, the risk and beta."""
        # Subtract row by row: the plans agree on most rows, so their totals would cancel.
        gain, extra = self.mean(costly.loss - cheap.loss), self.mean(costly.cost - cheap.cost)
        distinct = extra > 0
        per_extra = jnp.where(distinct, 1 / jnp.where(distinct, extra, 1), 0)
        share = jnp.where(distinct, radius - self.mean(cheap.cost), 0) * per_extra
        share -= lax.stop_gradient(share - jnp.clip(share, 0, 1))  # Outside by rounding alone.
        return share, self.mean(cheap.loss) + share * gain, gain * per_extra


class Wasserstein(Ball):
    """Its atoms are the allowed (row, candidate) pairs, each with the log-weight of its row."""

    costs: Array

    def _prepare(self, atoms: Atoms, summary: Summary) -> Span:
        scaled = atoms.standard(summary.inverse_scale)
        options = _Options(scaled, self.costs)
        cheap, costly = (
            options.best(-self.costs, scaled.losses),
            options.best(scaled.losses, -self.costs),
        )
        least, limit = options.mean(cheap.cost), options.mean(costly.cost)
        lowest, highest = options.mean(cheap.loss), options.mean(costly.loss)
        return Span(summary, least, limit, lowest, highest, (options, cheap, costly))

    def _has_invalid_entries(self, atoms: Atoms) -> Array:
        return total(atoms.only_live(self.costs * 0), atoms.axis_name) != 0

    def _solve(self, atoms: Atoms, span: Span, radius: Array) -> Solution:
        """Replaces one of the two plans at each step, until no plan beats them at their price."""
        options, cheap, costly = span.extra
        status, eps = classify(span, radius), jnp.finfo(radius.dtype).eps
        State = tuple[_Plan, _Plan, Array, Array]

        def advance(state: State) -> State:
            cheap, costly, _, steps = state
            price = options.mix(cheap, costly, radius)[2]

            def terms(loss: Array, cost: Array) -> tuple[Array, Array]:
                return loss - cheap.loss, price * (cost - cheap.cost)

            tried = options.best(jnp.subtract(*terms(options.atoms.losses, options.costs)))
            surplus = options.mean(jnp.subtract(*terms(tried.loss, tried.cost)))
            noise = 8 * eps * options.mean(sum(map(abs, terms(costly.loss, costly.cost))))
            done, affordable = ~(surplus > noise), options.mean(tried.cost) <= radius
            cheap, costly = (
                select(~done & affordable, tried, cheap),
                select(~done & ~affordable, tried, costly),
            )
            return cheap, costly, done, steps + 1

        # Both plans are selected, so that they vary over the same mapped axes as the radius.
        saturated = status == Status.SATURATED
        cheap, costly = select(saturated, costly, cheap), select(is_failure(status), cheap, costly)
        start = cheap, costly, saturated | is_failure(status), jnp.zeros_like(status)
        cheap, costly, done, steps = lax.while_loop(
            lambda state: ~state[2] & (state[3] < _MAX_STEPS), advance, start
        )
        _, risk, price = options.mix(cheap, costly, radius)
        return Solution(
            risk=unscaled_risk(span, radius, status, risk),
            beta=jnp.where(is_failure(status), jnp.nan, price / span.summary.inverse_scale),
            spent=jnp.minimum(radius, span.limit),
            log_mass=span.summary.log_mass + jnp.zeros_like(risk),
            status=jnp.where(done, status, jnp.int32(Status.MAX_STEPS)),
            steps=steps,
            point=(cheap.choice, costly.choice),
        )

    def _log_weights(self, atoms: Atoms, radius: Array, solution: Solution) -> Array:
        options = _Options(atoms, self.costs)
        share = options.mix(*options.plans(*solution.point), radius)[0]
        cheap, costly = map(options.taken, solution.point)
        return safe_log(
            options.shares() * (jnp.where(cheap, 1 - share, 0) + jnp.where(costly, share, 0))
        )

    def _tangents(self, atoms: Atoms, radius: Array, solution: Solution, d_inputs: Any) -> Solution:
        def outputs(ball: Wasserstein, atoms: Atoms, radius: Array) -> tuple[Array, Array]:
            options = _Options(atoms, ball.costs)
            return options.mix(*options.plans(*solution.point), radius)[1:]

        d_risk, d_beta = push_forward(outputs, (self, atoms, radius), d_inputs)
        return no_tangent(solution)._replace(risk=d_risk, beta=d_beta)
