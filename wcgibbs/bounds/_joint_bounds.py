"""Bounds on the expected gap, from a divergence between a joint and its marginals' product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wcgibbs._core import divergence
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import integrate
from wcgibbs._core.pytree import PyTree
from wcgibbs._core.segments import sum_by_slot
from wcgibbs._core.status import nan_unless
from wcgibbs._generalization.joint import (
    Joint,
    as_joint,
    average_table,
    joint_and_product,
    marginals,
    table_of,
)
from wcgibbs._generalization.tabulation import MAX_CELLS
from wcgibbs._inputs.arrays import ArrayLike, as_scalar, float_dtype, is_concrete, require_within
from wcgibbs._measures import simplex
from wcgibbs._measures.algebra import same_support, union
from wcgibbs._measures.measure import live_points
from wcgibbs._measures.points import entries_per_row, num_rows
from wcgibbs._measures.tables import PairLoss
from wcgibbs._measures.transport import coordinates, transport_cost
from wcgibbs._worst_case.risks import risk_of

_NOISE_ULPS = 32
_MAX_TRANSPORT = 10**10
_SMALLEST_PROBLEM = 128  # With fewer models, a transport problem's time is mostly overhead.


def kl(
    joint: Joint, sigma: Annotated[ArrayLike, ""], *, individual: bool = False
) -> Annotated[Array, ""]:
    r"""The KL bound on the expected generalization gap.

    With $\bar P$ the average joint and $P_W \bar P_Z$ the product of its marginals, it is

    $$\sqrt{2 \sigma^2 \mathrm{KL}(\bar P \,\|\, P_W \bar P_Z)}.$$

    Args:
        joint: The algorithm's `Joint`.
        sigma: The loss's sub-Gaussian constant under the product. For a loss within $[a, b]$,
            $(b - a) / 2$ is valid under every law.
        individual: Whether to give the individual-sample mutual information (ISMI) bound, the
            mean of $\sqrt{2 \sigma^2 I(W; Z_i)}$ over the samples. Neither is always tighter.

    Returns:
        A bound on the size of the expected generalization gap.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> joint = wg.Joint([0, 1], [0, 1], np.log([[[0.4, 0.1], [0.1, 0.4]]]))
        >>> print(f"{wg.bounds.kl(joint, 0.5):.3f}")
        0.310
    """
    return _scaled(_mean_of_roots(_by_sample(_kl, joint, individual)), sigma, "sigma")


def lautum(
    joint: Joint, sigma: Annotated[ArrayLike, ""], *, individual: bool = False
) -> Annotated[Array, ""]:
    r"""The reverse KL bound on the expected gap. It is inf if some model rules out some sample.

    With $\bar P$ the average joint and $P_W \bar P_Z$ the product of its marginals, it is

    $$\sqrt{2 \sigma^2 \mathrm{KL}(P_W \bar P_Z \,\|\, \bar P)}.$$

    Args:
        joint: The algorithm's `Joint`.
        sigma: The loss's sub-Gaussian constant under the average joint.
        individual: Whether to take the mean of the samples' own KLs, which is never smaller.

    Returns:
        A bound on the size of the expected generalization gap.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> joint = wg.Joint([0, 1], [0, 1], np.log([[[0.4, 0.1], [0.1, 0.4]]]))
        >>> print(f"{wg.bounds.lautum(joint, 0.5):.3f}")
        0.334
    """
    return _scaled(_root_of_mean(_by_sample(_reverse_kl, joint, individual)), sigma, "sigma")


def jensen_shannon(
    joint: Joint, sigma: Annotated[ArrayLike, ""], *, individual: bool = False
) -> Annotated[Array, ""]:
    r"""The Jensen-Shannon bound on the expected generalization gap.

    With $\bar P$ the average joint and $P_W \bar P_Z$ the product of its marginals, it is

    $$2 \sqrt{2 \sigma^2 \mathrm{JS}(\bar P, P_W \bar P_Z)}.$$

    Args:
        joint: The algorithm's `Joint`.
        sigma: The loss's sub-Gaussian constant under the even mixture of the two.
        individual: Whether to take the mean of the samples' own values, which is never smaller.

    Returns:
        A bound on the size of the expected generalization gap.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> joint = wg.Joint([0, 1], [0, 1], np.log([[[0.4, 0.1], [0.1, 0.4]]]))
        >>> print(f"{wg.bounds.jensen_shannon(joint, 0.5):.3f}")
        0.318
    """
    root = _root_of_mean(_by_sample(divergence.jensen_shannon, joint, individual))
    return _scaled(root + root, sigma, "sigma")  # `2 * root` would transfer the 2 from the host.


def total_variation(
    joint: Joint, loss_range: Annotated[ArrayLike, ""], *, individual: bool = False
) -> Annotated[Array, ""]:
    r"""The total variation bound on the expected generalization gap.

    With $\bar P$ the average joint and $P_W \bar P_Z$ the product of its marginals, it is

    $$(b - a) \, \mathrm{TV}(\bar P, P_W \bar P_Z).$$

    Args:
        joint: The algorithm's `Joint`.
        loss_range: The length $b - a$ of an interval that holds the loss.
        individual: Whether to take the mean of the samples' own values, which is never smaller.

    Returns:
        A bound on the size of the expected generalization gap.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> joint = wg.Joint([0, 1], [0, 1], np.log([[[0.4, 0.1], [0.1, 0.4]]]))
        >>> print(f"{wg.bounds.total_variation(joint, 1.0):.3f}")
        0.300
    """
    distance = _by_sample(divergence.total_variation, joint, individual).mean()
    return _scaled(distance, loss_range, "loss_range")


def wasserstein(
    joint: Joint, lipschitz: Annotated[ArrayLike, ""], *, individual: bool = False
) -> Annotated[Array, ""]:
    r"""The Wasserstein bound on the expected gap. With $\bar P$ the average joint, it is

    $$L \, \mathbb{E}_Z W_1(\bar P_{W \mid Z}, P_W).$$

    For scalar models it works under every transformation. Otherwise it solves one exact transport
    problem for each data point on the host, through POT (the `transport` extra).

    Args:
        joint: The algorithm's `Joint`.
        lipschitz: The loss's Lipschitz constant $L$ in the model, in the Euclidean norm over all
            the model's leaves.
        individual: Whether to take the mean of the samples' own values, which is never smaller.

    Returns:
        A bound on the size of the expected generalization gap.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> joint = wg.Joint([0, 1], [0, 1], np.log([[[0.4, 0.1], [0.1, 0.4]]]))
        >>> print(f"{wg.bounds.wasserstein(joint, 1.0):.3f}")
        0.300
    """
    require_transportable(as_joint(joint), bool(individual))
    positions = coordinates(live_points(marginals(joint)[0]))
    costs = transport_cost(positions, _surplus(joint.log_weights, bool(individual)))
    return _scaled(costs.sum(1).mean(), lipschitz, "lipschitz")


def require_transportable(joint: Joint, individual: bool) -> None:
    """Refuses too many transport problems, or too large ones. Scalar models need none."""
    slices, models, points = joint.log_weights.shape
    if entries_per_row(joint.models) == 1:
        return
    if is_concrete(joint.log_weights):
        models, points = (int(live.sum()) for live in with_mass(joint))
    # At worst, half of the models send mass to the other half.
    simplex.require_pairs(models**2 // 4)
    require_within(
        (slices if individual else 1) * points * max(models, _SMALLEST_PROBLEM) ** 2 // 4,
        _MAX_TRANSPORT,
        "pairs of models, over all the transport problems of the Wasserstein bound",
        "use fewer models or points, or call the other bounds one by one",
    )


def with_mass(joint: Joint) -> list[np.ndarray]:
    """A mask of the models with mass, and one of the points with mass. It runs on the host."""
    live = jax.device_get(joint.log_weights) != -np.inf
    return [live.any((0, 2)), live.any((0, 1))]


def mutual_information(
    information: Annotated[ArrayLike, ""],
    sigma: Annotated[ArrayLike, ""],
    n: Annotated[ArrayLike, ""],
) -> Annotated[Array, ""]:
    r"""The mutual information bound on the expected gap. It holds only for independent samples.

    $$\sqrt{2 \sigma^2 I(W; S) / n}$$

    Args:
        information: $I(W; S)$, between the model and the dataset.
        sigma: The loss's sub-Gaussian constant under the product of the laws of model and sample.
        n: The size of a dataset.

    Returns:
        A bound on the size of the expected generalization gap.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.bounds.mutual_information(2.0, 0.5, 100):.3f}")
        0.100
    """
    information = as_scalar(information, "information", at_least=0)
    return _scaled(_root_per_sample(information, as_scalar(n, "n", at_least=1)), sigma, "sigma")


def risk_difference(
    joint_a: Joint, joint_b: Joint, sigma: Annotated[ArrayLike, ""]
) -> Annotated[Array, ""]:
    r"""Bounds the difference of two expected training risks, through their average joints.

    $$\sqrt{2 \sigma^2 \mathrm{KL}(\bar P_a \,\|\, \bar P_b)}$$

    Args:
        joint_a: The `Joint` of one algorithm, or of one sample size.
        joint_b: That of another. Models and data are matched by value.
        sigma: The loss's sub-Gaussian constant under the average joint of `joint_b`.

    Returns:
        A bound on the size of the difference.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> joint = wg.Joint([0, 1], [0, 1], np.log([[[0.4, 0.1], [0.1, 0.4]]]))
        >>> blind = wg.Joint([0, 1], [0, 1], np.log(np.full((1, 2, 2), 0.25)))
        >>> print(f"{wg.bounds.risk_difference(joint, blind, 0.5):.3f}")
        0.310
    """
    joints = as_joint(joint_a, "joint_a"), as_joint(joint_b, "joint_b")
    tables = [average_table(joint.log_weights).squeeze(0) for joint in joints]
    for supports in ([joint.models for joint in joints], [joint.data for joint in joints]):
        tables = [table.T for table in _align_rows(tables, supports)]
    return _scaled(_root_of_mean(_kl_of_tables(*tables)), sigma, "sigma")


def tilted(
    joint: Joint, loss: Annotated[PairLoss, "m k"]
) -> tuple[Annotated[Array, ""], Annotated[Array, ""]]:
    r"""The least and largest gap of any joint that is as close to independence as this one.

    Let $V$ be the worst-case risk around the product of the marginals, at the radius
    $\mathrm{KL}(\bar P \,\|\, P_W \bar P_Z)$, and $\mu$ the mean loss under it. Then

    $$\mu - V(\ell) \le \text{gap} \le \mu + V(-\ell).$$

    It needs no constant, and is never looser than `kl`.

    Args:
        joint: The algorithm's `Joint`, on `m` models and `k` points.
        loss: A function `(model, point)`, or the table of its values.

    Returns:
        The lower and the upper end.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> joint = wg.Joint([0, 1], [0, 1], np.log([[[0.4, 0.1], [0.1, 0.4]]]))
        >>> lower, upper = wg.bounds.tilted(joint, lambda w, z: w != z)
        >>> print(f"{lower:.3f} {upper:.3f}")
        -0.300 0.300
    """
    table = table_of(joint, loss)
    return _tilted(joint.log_weights, table)


@jax.jit
def _tilted(log_weights: Array, table: Array) -> tuple[Array, Array]:
    joint, product = (x.ravel() for x in joint_and_product(log_weights, False))
    radius = _without_noisy_gradient(_kl(joint, product))
    losses, product = table.ravel(), product.astype(table.dtype)
    # With a large offset, the mean's rounding error can exceed the bound. So the entry nearest the
    # mean is subtracted first, which is exact.
    distances = jnp.where(product == -jnp.inf, jnp.inf, abs(losses - integrate(product, losses)))
    losses = losses - jax.lax.stop_gradient(losses[jnp.argmin(distances)])
    centred = losses - integrate(product, losses)
    below, above = jax.vmap(lambda x: risk_of(Atoms(x, product), radius))(
        jnp.stack([centred, -centred])
    )
    # The ball holds the product, whose gap is 0. So only rounding can make these risks negative.
    return -jnp.where(below < 0, 0, below), jnp.where(above < 0, 0, above)


def _kl(log_joint: Array, log_product: Array) -> Array:
    return divergence.kl_density(log_joint, log_product).sum(-1)


def _reverse_kl(log_joint: Array, log_product: Array) -> Array:
    return _kl(log_product, log_joint)


def _by_sample(distance: Callable[[Array, Array], Array], joint: Joint, individual: bool) -> Array:
    """The distance from the product for each sample's joint, or for the average joint alone."""
    return _by_slice(distance, as_joint(joint).log_weights, bool(individual))


@jax.jit(static_argnums=(0, 2))
def _by_slice(distance: Callable[[Array, Array], Array], table: Array, individual: bool) -> Array:
    return distance(*joint_and_product(table, individual)).sum(-1)


@jax.jit(static_argnums=1)
def _surplus(log_weights: Array, individual: bool) -> Array:
    """`P(z) * (P(w | z) - P(w))`, with the models last."""
    joint, product = joint_and_product(log_weights, individual)
    return (jnp.exp(joint) - jnp.exp(product)).swapaxes(1, 2)


@jax.jit
def _kl_of_tables(a: Array, b: Array) -> Array:
    dtype = float_dtype(a, b)
    return _kl(a.astype(dtype), b.astype(dtype)).sum()


def _align_rows(tables: list[Array], supports: list[PyTree]) -> list[Array]:
    """Moves the rows of each table to their places in the union of the supports."""
    if same_support(*supports) is True:
        return tables
    common = union(supports)
    size = num_rows(common.points)
    require_within(
        size * max(table.shape[1] for table in tables),
        MAX_CELLS,
        "cells to hold both joints",
        "tabulate them on the same models and points",
    )
    return [
        sum_by_slot(table, slots, size) for table, slots in zip(tables, common.slots, strict=True)
    ]


def _without_noisy_gradient(value: Array, ulps: int = _NOISE_ULPS) -> Array:
    """Stops the gradient of a divergence so small that it may be rounding error.

    A bound grows as the root of a divergence, so its gradient there would be huge and meaningless.
    The value is kept, because the divergence may be real and a bound of 0 would then be false.
    """
    noise = abs(value) <= (ulps * jnp.finfo(value.dtype).eps) ** 2
    return jnp.where(noise, jax.lax.stop_gradient(abs(value)), value)


def _root(value: Array, ulps: int = _NOISE_ULPS) -> Array:
    zero = value == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, _without_noisy_gradient(value, ulps))))


@jax.jit
def _mean_of_roots(divergences: Array) -> Array:
    return _root(2 * divergences).mean()


@jax.jit
def _root_of_mean(divergences: Array) -> Array:
    return _root(2 * divergences.mean())


@jax.jit
def _root_per_sample(information: Array, n: Array) -> Array:
    dtype = float_dtype(information, n)
    return nan_unless(n >= 1, _root(2 * information.astype(dtype) / n.astype(dtype), 0))


def _scaled(value: Array, constant: ArrayLike, name: str) -> Array:
    return _times(value, as_scalar(constant, name, at_least=0))


@jax.jit
def _times(value: Array, constant: Array) -> Array:
    constant = constant.astype(value.dtype)
    # A constant loss has no gap, however far the joint is from the product.
    value = jnp.where((constant == 0) & (value == jnp.inf), 0, value)
    return nan_unless(constant >= 0, constant * value)
