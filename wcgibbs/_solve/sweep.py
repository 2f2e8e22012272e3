"""Many radii on the same atoms, sharing the passes over them."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend import tuning
from wcgibbs._backend.lanes import map_lanes
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import select
from wcgibbs._core.status import Status
from wcgibbs._solve.binning import Binned, compress, grid_for
from wcgibbs._solve.grids import MakeGrid
from wcgibbs._solve.regimes import Span, classify
from wcgibbs._solve.search import Root

T = TypeVar("T")
FindRoot = Callable[[Array], Root]


def each_radius(function: Callable[[Array], T], radii: Array, work: int) -> T:
    """Maps `function` over an array of radii, each of which makes passes over `work` atoms."""
    if radii.ndim == 0:
        return function(radii)
    work_per_row = work * radii.size // max(1, len(radii))
    return map_lanes(lambda row: each_radius(function, row, work), (radii,), (True,), work_per_row)


def roots_by_binning(
    atoms: Atoms,
    span: Span,
    radii: Array,
    make_grid: MakeGrid,
    on_atoms: FindRoot,
    on_bins: Callable[[Binned], FindRoot],
) -> Root:
    """The root at each radius: from the binned atoms where that is accurate, or else from all.

    `on_bins` marks a root as found only if it holds for the true atoms. Roots are trees of scalars.
    """
    grid = grid_for(span.summary, make_grid)
    least_size = tuning.MIN_COMPRESSION * 2 * grid.size
    if radii.size < tuning.MIN_RADII or not least_size <= atoms.losses.size <= tuning.MAX_INDEX:
        return each_radius(on_atoms, radii, atoms.losses.size)
    binned = compress(atoms, span.summary, grid)
    roots = each_radius(on_bins(binned), radii, binned.atoms.losses.size)
    # Binning adds masses, not their logs, so a very light top atom would vanish.
    representable = span.summary.top_surprisal < -0.75 * jnp.log(jnp.finfo(radii.dtype).tiny)
    settled = roots.found & (roots.steps > 0) & representable & (span.summary.drop_cost == 0)
    interior = classify(span, radii) == Status.CONVERGED
    return fall_back(on_atoms, radii, interior & ~settled, roots)


def fall_back(on_atoms: FindRoot, radii: Array, pending: Array, roots: Root) -> Root:
    """Solves the `pending` radii on the true atoms, one at a time."""

    def solve_next(state: tuple[Array, Root]) -> tuple[Array, Root]:
        pending, roots = state
        radius = jnp.where(pending, radii, -jnp.inf).max()
        chosen = radii == radius
        return pending & ~chosen, select(chosen, on_atoms(radius), roots)

    return lax.while_loop(lambda state: state[0].any(), solve_next, (pending, roots))[1]
