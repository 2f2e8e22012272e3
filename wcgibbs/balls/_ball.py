"""The interface of a ball. `_worst_case/driver.py` is the only code that calls its solver."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, dataclass_transform

import jax.numpy as jnp
from jax import Array

from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import pytree_dataclass, static
from wcgibbs._solve.regimes import Solution, Span
from wcgibbs._solve.search import search_radius
from wcgibbs._solve.summary import Summary
from wcgibbs._solve.sweep import each_radius
from wcgibbs._solve.tangents import branch


@dataclass_transform(frozen_default=True, eq_default=False)
class Ball:
    r"""A set $B_\gamma(p)$ of measures around a reference $p$, which grows with a radius $\gamma$.

    Every subclass is a frozen dataclass and a pytree, so a ball passes through `jit`, `vmap` and
    `grad`. To define your own, subclass `FDivergence` or `Distortion`.

    Examples:
        >>> import wcgibbs as wg
        >>> isinstance(wg.balls.CVaR(), wg.balls.Ball)
        True
    """

    # Traits: the only facts that code outside `balls/` may use to tell kinds of ball apart.

    _per_row: ClassVar[tuple[str, ...]] = ()
    """The fields that have one entry for each row. With none, the worst case depends only on the
    law of the loss, so rows may be pooled, resampled or streamed."""

    _is_tilt: ClassVar[bool] = False
    """Whether the worst-case weights are exponential in the loss, with temperature beta."""

    _any_mass: ClassVar[bool] = False
    """Whether the reference may have a mass other than 1, which shifts the radius by its log. An
    atom whose loss is -inf can then be dropped. Only the plain KL ball allows either."""

    @property
    def _reaches_top(self) -> bool:
        """Whether a fixed radius can move a fixed share to the largest loss, however rare it is."""
        return False

    @property
    def _counts_unseen(self) -> bool:
        """Whether atoms of weight 0 can gain mass. Callers apply `include_unseen` for that."""
        return False

    @property
    def _name(self) -> str:
        """What reports and messages call the ball."""
        return type(self).__name__

    def __init_subclass__(cls) -> None:
        pytree_dataclass(cls)

    # The solver. A subclass must write `_solve`, `_log_weights` and `_tangents`, or inherit them
    # from `Explicit` or `Smooth`. The other methods have defaults. `Span` and `Solution` are
    # defined in `_solve/regimes.py`, and *scaled* losses in `_solve/summary.py`.

    _kernel: ClassVar[Any] = None
    """A native solver, `(levels, atoms, gammas) -> Solution`, that can replace `_sweep` and the
    driver's handling of mass on one CPU device. `_solve/batching.py` defines the levels."""

    def _check(self, shape: tuple[int, ...], padded: bool) -> None:
        """Raises if the ball's arrays do not fit losses of this shape. It runs before tracing.

        `padded` says that some losses may have no mass, so that their entries need not be valid.
        """
        if type(self)._solve is Ball._solve:
            raise ValueError(
                f"{self._name} does not say which measures it holds: to define a ball, subclass "
                "balls.FDivergence or balls.Distortion, not balls.Ball"
            )

    def _has_invalid_entries(self, atoms: Atoms) -> Array | bool:
        """Whether the ball's arrays are invalid at an atom with mass, which `_check` may miss."""
        return False

    def _saturating_radius(self, top_surprisal: Array) -> Array:
        """The least radius that puts all the mass on the largest loss; NaN if it is not known.

        `top_surprisal` is minus the log of the reference's mass on that loss.
        """
        return top_surprisal * jnp.nan

    def _prepare(self, atoms: Atoms, summary: Summary) -> Span:
        """Does the work that does not depend on the radius, once for a whole sweep."""
        limit = self._saturating_radius(summary.top_surprisal)
        return Span(summary, jnp.zeros_like(limit), limit, summary.mean, summary.top)

    def _solve(self, atoms: Atoms, span: Span, radius: Array) -> Solution:
        """The solution at one radius, with its status. JAX never differentiates this method."""
        raise NotImplementedError

    def _log_weights(self, atoms: Atoms, radius: Array, solution: Solution) -> Array:
        """The worst case's log-weights, up to a constant. JAX differentiates this method."""
        raise NotImplementedError

    def _tangents(self, atoms: Atoms, radius: Array, solution: Solution, d_inputs: Any) -> Solution:
        """The solution's tangents, given those of `(ball, atoms, radius)`. None stands for zero."""
        raise NotImplementedError

    def _risk_tangent(
        self, atoms: Atoms, radius: Array, solution: Solution, d_inputs: Any
    ) -> Array:
        """The risk's tangent alone. Override it if that takes much less time to trace."""
        return self._tangents(atoms, radius, solution, d_inputs).risk

    def _sweep(self, atoms: Atoms, span: Span, radii: Array) -> Solution:
        """The solution at each of an array of radii. Override it to share passes between them."""
        return each_radius(lambda r: self._solve(atoms, span, r), radii, atoms.losses.size)

    def _sweep_tangents(
        self, atoms: Atoms, solution: Solution, d_inputs: Any, one_by_one: Callable[[], Array]
    ) -> Array:
        """The risk's tangent at each of a vector of radii. Override it to share their passes."""
        return one_by_one()

    def _least_radius(self, atoms: Atoms, span: Span, risk: Array) -> Array:
        """The least radius whose risk, in scaled losses, is `risk`; inf if there is none."""
        return search_radius(lambda radius: self._solve(atoms, span, radius), span, risk)

    def _reference_or_top(self, atoms: Atoms, saturated: Array) -> tuple[Array, Array]:
        """The worst case's log-weights and divergence if `saturated`, or else those at radius 0."""
        log_weights, surprisal = atoms.given(atoms.on_top() | ~saturated)
        return log_weights, branch(saturated, self._saturating_radius, jnp.zeros_like, surprisal)


class MayReachUnseen(Ball):
    """A ball that takes `unseen=`: its divergence stays finite if atoms of weight 0 gain mass."""

    _: dataclasses.KW_ONLY
    unseen: bool = static(False)

    def __post_init__(self) -> None:
        if not isinstance(self.unseen, bool):
            raise ValueError(f"unseen must be True or False; got {self.unseen!r}")

    @property
    def _reaches_top(self) -> bool:
        return True

    @property
    def _counts_unseen(self) -> bool:
        return self.unseen

    @property
    def _name(self) -> str:
        return super()._name + "(unseen=True)" * self.unseen
