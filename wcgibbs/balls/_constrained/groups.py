"""The KL ball in which each group keeps its mass. Its worst case tilts each group by one beta."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.placement import spread_like
from wcgibbs._backend.reducers import MAX, SUM, Reducer
from wcgibbs._core import grouping
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.divergence import kl_of_log_density
from wcgibbs._core.floats import bounded
from wcgibbs._core.logspace import finite_or_zero, safe_log
from wcgibbs._core.pytree import static
from wcgibbs._core.stream import Stored, Stream, stream_of
from wcgibbs._inputs.arrays import ArrayLike, require_shape
from wcgibbs._inputs.groups import as_group_count, as_groups
from wcgibbs._solve.regimes import Span
from wcgibbs._solve.summary import Summary
from wcgibbs.balls._smooth import Candidate, Smooth, gaussian_guess


class Rows(NamedTuple):
    """One entry an atom. `_layout` fills the middle fields, and `_tilt` the last."""

    atoms: Atoms  # With scaled losses and normalised log-weights.
    groups: Any
    log_within: Any = None  # Its share of its group.
    top: Any = None  # Its group's largest loss, a constant.
    depth: Any = None  # Below that.
    log_density: Any = None
    log_partition: Any = None  # Of its group.

    @property
    def log_shares(self) -> Array:
        return self.atoms.log_masses()


Terms = Callable[[Rows], Sequence[Array]]


class Partitioned(Smooth):
    """A subclass says what the groups are. The frame is the inverse temperature."""

    def _stored(self, atoms: Atoms) -> Stored[Rows]:
        """The rows of standard atoms, in the form that has derivatives."""
        return Stored(Rows(atoms, None), atoms.axis_name)

    def _streamed(self, atoms: Atoms, summary: Summary) -> Stream[Rows]:
        """The rows of the atoms as they were given, for the solver."""
        return self._stored(atoms.standard(summary.inverse_scale))

    def _by_group(self, rows: Stream[Rows], terms: Terms, how: Reducer) -> list[Array]:
        """A table for each term, of its sum or its maximum in each group."""
        raise NotImplementedError

    def _look_up(self, table: Array, rows: Rows) -> Array:
        """Each atom's entry of a table, or 0 if it has no mass."""
        raise NotImplementedError

    def _log_sums(self, rows: Stream[Rows], log_terms: Callable[[Rows], Array]) -> Array:
        peaks = finite_or_zero(self._by_group(rows, lambda r: [log_terms(r)], MAX)[0])
        (sums,) = self._by_group(
            rows, lambda r: [jnp.exp(log_terms(r) - self._look_up(peaks, r))], SUM
        )
        return peaks + safe_log(sums)

    def _layout(self, rows: Stream[Rows]) -> Stream[Rows]:
        (tops,) = self._by_group(rows, lambda r: [r.atoms.only_live(r.atoms.losses, -jnp.inf)], MAX)
        log_masses = self._log_sums(rows, lambda r: r.log_shares)

        def lay_out(r: Rows) -> Rows:
            top, log_within = self._look_up(tops, r), r.log_shares - self._look_up(log_masses, r)
            return r._replace(log_within=log_within, top=top, depth=top - r.atoms.losses)

        return rows.map(lay_out)

    def _tilt(self, rows: Stream[Rows], exponent: Callable[[Rows], Array]) -> Stream[Rows]:
        log_partitions = self._log_sums(rows, lambda r: r.log_within + exponent(r))

        def tilted(r: Rows) -> Rows:
            own = self._look_up(log_partitions, r)
            return r._replace(log_density=exponent(r) - own, log_partition=own)

        return rows.map(tilted)

    def _saturate(self, rows: Stream[Rows], saturated: Array) -> tuple[Stream[Rows], Array]:
        """The tilt at one end of the path, and its radius."""
        end = self._tilt(
            rows, lambda r: jnp.where(saturated & (r.depth > 0), -jnp.inf, jnp.zeros_like(r.depth))
        )
        return end, -end.totals(lambda r: [jnp.exp(r.log_shares) * r.log_partition])[0]

    def _prepare(self, atoms: Atoms, summary: Summary) -> Span:
        rows = self._layout(self._streamed(atoms, summary))
        (means,) = self._by_group(rows, lambda r: [jnp.exp(r.log_within) * r.depth], SUM)

        def terms(r: Rows) -> list[Array]:
            shares, centred = jnp.exp(r.log_shares), r.depth - self._look_up(means, r)
            return [shares * (r.top - summary.origin), shares * centred * centred]

        height, variance = rows.totals(terms)
        limit, least = self._saturate(rows, jnp.asarray(True))[1], jnp.zeros_like(summary.top)
        return Span(summary, least, limit, summary.mean, summary.origin + height, (rows, variance))

    def _start(self, atoms: Atoms, span: Span, radius: Array) -> tuple[Array, Array]:
        t = gaussian_guess(span, radius, span.extra[1])
        return t, t

    def _candidate(self, atoms: Atoms, span: Span, t: Array, last_frame: Array) -> Candidate:
        rows, origin = self._tilt(span.extra[0], lambda r: -t * r.depth), span.summary.origin
        (means,) = self._by_group(
            rows, lambda r: [jnp.exp(r.log_within + r.log_density) * bounded(-t * r.depth)], SUM
        )

        def terms(r: Rows) -> list[Array]:
            worst = jnp.exp(r.log_shares + r.log_density)
            centred = bounded(-t * r.depth) - self._look_up(means, r)
            spent = kl_of_log_density(r.log_shares, r.log_density)
            return [worst, worst * (r.atoms.losses - origin), spent, worst * centred * centred]

        mass, first, spent, growth = rows.totals(terms)  # The mass is 1 only within rounding.
        eps = jnp.finfo(t.dtype).eps
        noise = 4 * eps * (spent + jnp.sqrt(spent) + 64 * eps)
        return Candidate(t, origin + first / mass, 1 / t, spent, growth, noise)

    def _shifted(self, atoms: Atoms, t: Array) -> Stream[Rows]:
        return self._tilt(self._layout(self._stored(atoms)), lambda r: -t * r.depth)

    def _dual(self, atoms: Atoms, radius: Array, frame: Array, shifts: Array) -> Array:
        t = frame * (1 + shifts[0])
        (level,) = self._shifted(atoms, t).totals(
            lambda r: [jnp.exp(r.log_shares) * (r.top + r.log_partition / t)]
        )
        return level + radius / t

    def _log_density(self, atoms: Atoms, radius: Array, frame: Array, shifts: Array) -> Array:
        return self._shifted(atoms, frame * (1 + shifts[0])).whole().log_density

    def _at_end(self, atoms: Atoms, frame: Array, saturated: Array) -> tuple[Array, Array]:
        end, spent = self._saturate(self._layout(self._stored(atoms)), saturated)
        return end.whole().log_shares + end.whole().log_density, spent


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

    def _flaw(self, atoms: Atoms) -> Array:
        return grouping.any_outside(atoms, self.groups, self.num_groups)

    def _stored(self, atoms: Atoms) -> Stored[Rows]:
        return Stored(Rows(atoms, spread_like(self.groups, atoms.losses)), atoms.axis_name)

    def _streamed(self, atoms: Atoms, summary: Summary) -> Stream[Rows]:
        groups = spread_like(self.groups, atoms.losses)
        blocks = stream_of(atoms, groups, width=8, least=8 * self.num_groups)
        return blocks.map(lambda block: Rows(summary.standard(block[0]), block[1]))

    def _by_group(self, rows: Stream[Rows], terms: Terms, how: Reducer) -> list[Array]:
        reduce = grouping.group_sums if how is SUM else grouping.group_maxima
        return rows.reduce(
            lambda r: [reduce(term, r.groups, self.num_groups, None) for term in terms(r)], how
        )

    def _look_up(self, table: Array, rows: Rows) -> Array:
        return rows.atoms.only_live(grouping.spread(table, rows.groups))
