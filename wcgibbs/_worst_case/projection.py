"""The nearest measure whose means lie within bounds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array

from wcgibbs._backend.placement import AxisName, total
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.divergence import kl_of_log_density
from wcgibbs._core.logspace import snap
from wcgibbs._core.pytree import PyTree, pytree_dataclass
from wcgibbs._core.status import Checked, Status, first_status, nan_unless
from wcgibbs._inputs.arrays import ArrayLike, float_dtype, on_host, require_shape
from wcgibbs._inputs.parameters import as_bounds, as_features, centre_on_host
from wcgibbs._measures.measure import Measure, as_measure, live_points, reweighted, rounding_of
from wcgibbs._solve.features import FeaturedAtoms, standardize, tilt_by
from wcgibbs._solve.matching import match
from wcgibbs._solve.regimes import is_failure


@pytree_dataclass
class Projection(Checked):
    r"""The result of `project`.

    Attributes:
        measure: The nearest probability measure, on the reference's points.
        kl: Its KL from the reference: the least gamma whose ball holds such a shift.
        multipliers: The vector $\theta$ for which $q_i \propto p_i \exp(\theta \cdot \phi_i)$. Each
            is the derivative of `kl` in its bound, and is 0 if neither bound binds.
        status: A `Status`. `REFERENCE` means that the reference meets the bounds as it is.
        steps: How many steps the solver took.

    Examples:
        >>> import wcgibbs as wg
        >>> found = wg.project(wg.Measure.empirical([20.0, 60.0]), lambda age: age, 50, 50)
        >>> print(f"{found.kl:.4f} {found.multipliers[0]:.4f}")
        0.1308 0.0275
    """

    measure: Measure
    kl: Array
    multipliers: Array
    status: Array
    steps: Array

    def _advice(self) -> dict[Status, str]:
        return {
            Status.INFEASIBLE: "no reweighting of these points has such means: widen the bounds",
            Status.NONFINITE: "a feature, a bound or a weight is NaN or infinite",
            Status.MAX_STEPS: "the bounds are at the edge of what the points allow: use float64",
        }


def project(
    reference: Measure,
    features: Annotated[Callable[[PyTree], ArrayLike] | ArrayLike, "n d"],
    low: Annotated[ArrayLike, "d"],
    high: Annotated[ArrayLike, "d"],
    *,
    axis_name: AxisName = None,
) -> Projection:
    r"""The probability measure nearest to the reference $p$ whose means lie within bounds.

    $$\min_q \mathrm{KL}(q \,\|\, p) \quad \text{subject to} \quad
    \text{low} \le \sum_i q_i \phi_i \le \text{high}$$

    It answers "what if the mean age were 50?": take `.measure.expect(loss)`.

    Args:
        reference: A measure of any finite mass on `n` atoms.
        features: $\phi$, a function of one point or the array of its values. A single feature may
            have shape `(n,)`.
        low: A lower bound on each feature's mean, or a scalar for all; -inf for none. Make it equal
            to `high` to fix the mean.
        high: The upper bounds, likewise; inf for none.
        axis_name: An axis of `shard_map` or `vmap` that holds more of the reference's atoms.

    Returns:
        The measure and its KL. Bounds that no reweighting can meet give NaN and `INFEASIBLE`.

    Examples:
        >>> import wcgibbs as wg
        >>> found = wg.project(wg.Measure.empirical([20.0, 60.0]), lambda age: age, 50, 50).check()
        >>> print(found.measure.weights.round(2))
        [0.25 0.75]
    """
    reference = as_measure(reference, "reference")
    features = as_features(
        jax.vmap(features)(live_points(reference)) if callable(features) else features
    )
    require_shape(features, (reference.size, features.shape[-1]), "features", "one row an atom")
    low, high = as_bounds(low, "low", features), as_bounds(high, "high", features)
    if on_host(low) and on_host(high) and (low > high).any():
        raise ValueError(f"low must not exceed high; got {low} and {high}")
    log_weights = reference.log_weights.astype(float_dtype(reference.log_weights, features))
    atoms = Atoms(log_weights, log_weights, None, axis_name, True, rounding_of(reference))
    log_weights, *rest = _project(atoms, *centre_on_host(features, low, high))
    return Projection(reweighted(reference, log_weights), *rest)


@jax.jit
def _project(atoms: Atoms, features: Array, low: Array, high: Array) -> tuple[Array, ...]:
    log_shares = atoms.log_shares()
    shares = Atoms(jnp.zeros_like(log_shares), log_shares, None, atoms.axis_name)
    standard, bounds = standardize(FeaturedAtoms.of(shares, features).stored(), low, high)
    rows = standard.whole()
    multipliers, status, steps = match(rows, bounds, jnp.zeros_like(bounds.scale))
    exponent, log_mass = rows.combine(multipliers), snap(atoms.log_mass(), atoms.rounding)
    log_weights, log_partition = tilt_by(shares, exponent)
    kl = total(kl_of_log_density(log_shares, exponent - log_partition), atoms.axis_name) - log_mass
    impossible = (low > high) | (low == jnp.inf) | (high == -jnp.inf)
    status = first_status(
        ((log_mass == -jnp.inf) | impossible.any(), Status.INFEASIBLE),
        (status != Status.CONVERGED, status),
        ((multipliers == 0).all(), Status.REFERENCE),
    )
    answers = log_weights, kl, multipliers / bounds.scale
    return *(nan_unless(~is_failure(status), x) for x in answers), status, steps
