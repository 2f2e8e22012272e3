"""The KL ball in which each group keeps its mass. Its worst case tilts each group by one beta."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.placement import broadcast_like
from wcgibbs._backend.reductions import MAX, SUM, Reducer
from wcgibbs._core import grouping
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.divergence import kl_of_log_density
from wcgibbs._core.floats import bounded
from wcgibbs._core.logspace import finite_or_zero, safe_log
from wcgibbs._core.pytree import static
from wcgibbs._core.stream import Stored, Stream, stream_of
from wcgibbs._inputs.arrays import ArrayLike, require_shape
from wcgibbs._inputs.parameters import as_group_count, as_groups
from wcgibbs._solve.regimes import Span
from wcgibbs._solve.summary import Summary
from wcgibbs.balls._smooth import Candidate, Smooth, gaussian_guess


class GroupedAtoms(NamedTuple):
    """Arrays with one entry for each atom. `_layout` adds the fields from `log_group` on."""

    atoms: Atoms  # With scaled losses and normalised log-weights.
    groups: Any
    log_group: Any = None  # The log of the mass of the atom's group.
    top: Any = None  # The largest loss in the group, with no derivative.
    depth: Any = None  # How far the atom's loss lies below `top`.
    # `_tilt` updates these three.
    log_within: Any = None  # The log of the atom's share of its group.
    log_density: Any = 0.0  # `log_within` less its value under the reference.
    log_partition: Any = 0.0  # The log of the normaliser of the group's tilt.

    @property
    def shares(self) -> Array:
        """The reference's weights."""
        return jnp.exp(self.atoms.log_masses())


class Position(NamedTuple):
    """An inverse temperature, which is `coarse + t` where one float is not enough."""

    t: Array
    coarse: Array | None = None

    @property
    def total(self) -> Array:
        return self.t if self.coarse is None else self.coarse + self.t


Grouped = Stream[GroupedAtoms]
GroupTerms = Callable[[GroupedAtoms], Sequence[Array]]


class Partitioned(Smooth):
    """A KL ball in which groups keep their mass. A subclass says what the groups are."""

    def _stored(self, atoms: Atoms) -> Stored[GroupedAtoms]:
        """The atoms with their groups, as whole arrays so that JAX can differentiate them."""
        return Stored(GroupedAtoms(atoms, None), atoms.axis_name)

    def _streamed(self, atoms: Atoms, summary: Summary) -> Grouped:
        """The scaled atoms for the search. A subclass may stream them in blocks to save memory."""
        return self._stored(atoms.standard(summary.inverse_scale))

    def _by_group(self, rows: Grouped, terms: GroupTerms, how: Reducer) -> list[Array]:
        """A table for each term, of its sum or its maximum in each group."""
        raise NotImplementedError

    def _look_up(self, table: Array, rows: GroupedAtoms) -> Array:
        """Each atom's entry of a table, or 0 if it has no mass."""
        raise NotImplementedError

    def _log_sums(self, rows: Grouped, log_terms: Callable[[GroupedAtoms], Array]) -> list[Array]:
        """Each group's log-sum-exp as two addends: its largest term, and the remainder."""
        peaks = finite_or_zero(self._by_group(rows, lambda r: [log_terms(r)], MAX)[0])
        (sums,) = self._by_group(
            rows, lambda r: [jnp.exp(log_terms(r) - self._look_up(peaks, r))], SUM
        )
        return [peaks, safe_log(sums)]

    def _layout(self, rows: Grouped) -> Grouped:
        """Gives each atom its group's mass and largest loss, and its own place in the group."""
        (tops,) = self._by_group(rows, lambda r: [r.atoms.only_live(r.atoms.losses, -jnp.inf)], MAX)
        log_groups = jnp.add(*self._log_sums(rows, lambda r: r.atoms.log_masses()))

        def lay_out(r: GroupedAtoms) -> GroupedAtoms:
            top, log_group = self._look_up(tops, r), self._look_up(log_groups, r)
            log_within, depth = r.atoms.log_masses() - log_group, top - r.atoms.losses
            return r._replace(log_group=log_group, top=top, depth=depth, log_within=log_within)

        return rows.map(lay_out)

    def _tilt(self, rows: Grouped, exponent: Callable[[GroupedAtoms], Array]) -> Grouped:
        """Multiplies the weights by `exp(exponent)`, and restores each group's mass."""
        tables = self._log_sums(rows, lambda r: r.log_within + exponent(r))

        def tilted(r: GroupedAtoms) -> GroupedAtoms:
            peak, rest = (self._look_up(table, r) for table in tables)
            # A large peak is subtracted first, as adding the rest to it would round the rest away.
            log_within, log_partition = (r.log_within + exponent(r) - peak) - rest, peak + rest
            change = jnp.where(
                abs(log_partition) < 1, exponent(r) - log_partition, log_within - r.log_within
            )
            return r._replace(
                log_within=log_within,
                log_density=r.log_density + change,
                log_partition=r.log_partition + log_partition,
            )

        return rows.map(tilted)

    def _tilt_at(self, rows: Grouped, position: Position) -> Grouped:
        coarse = position.coarse
        if coarse is not None:
            rows = self._tilt(rows, lambda r: -coarse * r.depth)
        return self._tilt(rows, lambda r: -position.t * r.depth)

    def _saturate(self, rows: Grouped, saturated: Array) -> tuple[Grouped, Array]:
        """The tilt at t = inf if `saturated`, or else at t = 0, and the radius that it spends."""
        end = self._tilt(
            rows, lambda r: jnp.where(saturated & (r.depth > 0), -jnp.inf, jnp.zeros_like(r.depth))
        )
        return end, -end.totals(lambda r: [r.shares * r.log_partition])[0]

    def _prepare(self, atoms: Atoms, summary: Summary) -> Span:
        rows = self._layout(self._streamed(atoms, summary))
        (means,) = self._by_group(rows, lambda r: [jnp.exp(r.log_within) * r.depth], SUM)

        def terms(r: GroupedAtoms) -> list[Array]:
            centred = r.depth - self._look_up(means, r)
            return [r.shares * (r.top - summary.origin), r.shares * centred * centred]

        height, variance = rows.totals(terms)
        limit, least = self._saturate(rows, jnp.asarray(True))[1], jnp.zeros_like(summary.top)
        return Span(summary, least, limit, summary.mean, summary.origin + height, (rows, variance))

    def _start(self, atoms: Atoms, span: Span, radius: Array) -> tuple[Array, Position]:
        t = gaussian_guess(span, radius, span.extra[1])
        return t, Position(t)

    def _candidate(self, atoms: Atoms, span: Span, t: Array, previous: Position) -> Candidate:
        position, origin = previous._replace(t=t), span.summary.origin
        rows = self._tilt_at(span.extra[0], position)
        (means,) = self._by_group(rows, lambda r: [jnp.exp(r.log_within) * r.depth], SUM)

        def terms(r: GroupedAtoms) -> list[Array]:
            worst = jnp.exp(r.log_group + r.log_within)
            centred = bounded(-position.total * abs(r.depth - self._look_up(means, r)))
            spent = kl_of_log_density(r.atoms.log_masses(), r.log_density, worst)
            return [worst, worst * (r.atoms.losses - origin), spent, worst * centred * centred]

        mass, first, spent, spread = rows.totals(terms)  # The mass is 1 only within rounding.
        eps, beta = jnp.finfo(t.dtype).eps, 1 / position.total
        noise = 4 * eps * (spent + jnp.sqrt(spent) + 64 * eps)
        return Candidate(position, origin + first / mass, beta, spent, spread * (t * beta), noise)

    def _shifted(self, atoms: Atoms, position: Position, shifts: Array) -> tuple[Grouped, Array]:
        position = position._replace(t=position.t + position.total * shifts[0])
        return self._tilt_at(self._layout(self._stored(atoms)), position), position.total

    def _dual(self, atoms: Atoms, radius: Array, position: Position, shifts: Array) -> Array:
        rows, t = self._shifted(atoms, position, shifts)
        return rows.totals(lambda r: [r.shares * (r.top + r.log_partition / t)])[0] + radius / t

    def _log_weights_at(
        self, atoms: Atoms, radius: Array, position: Position, shifts: Array
    ) -> Array:
        worst = self._shifted(atoms, position, shifts)[0].whole()
        return worst.log_group + worst.log_within

    def _at_end(self, atoms: Atoms, position: Position, saturated: Array) -> tuple[Array, Array]:
        end, spent = self._saturate(self._layout(self._stored(atoms)), saturated)
        return end.whole().log_group + end.whole().log_within, spent


class WithinGroups(Partitioned):
    r"""The part of the KL ball that leaves each group $g$ its mass.

    $$\mathrm{KL}(q \,\|\, p) \le \gamma, \qquad \sum_{i \in g} q_i = \sum_{i \in g} p_i$$

    With the labels as groups, the features may shift but the class balance may not.

    Args:
        groups: An integer below `num_groups` for each loss, in the shape of the reduced axes. The
            group of a loss with no mass is ignored.
        num_groups: A static integer.

    Examples:
        >>> import wcgibbs as wg
        >>> ball = wg.balls.WithinGroups([0, 0, 1], 2)  # The last row keeps its third.
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 5.0, ball=ball):.4f}")
        1.6667
    """

    groups: Array
    num_groups: int = static()

    _per_row: ClassVar[tuple[str, ...]] = ("groups",)
    _is_tilt: ClassVar[bool] = True

    def __init__(self, groups: Annotated[ArrayLike, "n"], num_groups: int) -> None:
        num_groups = as_group_count(num_groups)
        vars(self).update(groups=as_groups(groups, num_groups, padded=True), num_groups=num_groups)

    def _check(self, shape: tuple[int, ...], padded: bool) -> None:
        require_shape(self.groups, shape, "ball.groups", "one entry a loss")
        as_groups(self.groups, self.num_groups, padded)

    def _has_invalid_entries(self, atoms: Atoms) -> Array:
        return grouping.any_outside(atoms, self.groups, self.num_groups)

    def _stored(self, atoms: Atoms) -> Stored[GroupedAtoms]:
        return Stored(
            GroupedAtoms(atoms, broadcast_like(self.groups, atoms.losses)), atoms.axis_name
        )

    def _streamed(self, atoms: Atoms, summary: Summary) -> Grouped:
        groups = broadcast_like(self.groups, atoms.losses)
        blocks = stream_of(atoms, groups, width=8, least=8 * self.num_groups, searched=True)
        return blocks.map(lambda block: GroupedAtoms(summary.standard(block[0]), block[1]))

    def _by_group(self, rows: Grouped, terms: GroupTerms, how: Reducer) -> list[Array]:
        reduce = grouping.group_sums if how is SUM else grouping.group_maxima
        return rows.reduce(
            lambda r: [reduce(term, r.groups, self.num_groups, None) for term in terms(r)], how
        )

    def _look_up(self, table: Array, rows: GroupedAtoms) -> Array:
        return rows.atoms.only_live(grouping.for_each_atom(table, rows.groups))
