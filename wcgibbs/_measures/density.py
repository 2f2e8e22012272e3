"""The `Density`: a continuous law that is known by its log-density and some draws."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

import jax
import numpy as np
from jax.tree_util import Partial

from wcgibbs._core.pytree import Function, PyTree, pytree_dataclass
from wcgibbs._inputs.arrays import ArrayLike, PyTreeLike
from wcgibbs._measures.points import as_particles
from wcgibbs._measures.quadratic import Quadratic


@pytree_dataclass
class Density:
    """A continuous probability law that can be evaluated, up to a constant, and sampled.

    `worst_case`, `risk_curve` and `gibbs_gap` take it with a `key`. They move its samples by
    sequential Monte Carlo (the `smc` extra), and so reach regions where no sample lies. It is a
    pytree. See [Continuous measures](../continuous.md).

    Args:
        log_prob: The log-density at one point, up to a constant. Outside the law's support it must
            be -inf or NaN.
        samples: Independent draws from the law, a pytree of floats with a leading axis. They set
            the number of particles; a few thousand suit ten dimensions.

    Examples:
        >>> import jax
        >>> import wcgibbs as wg
        >>> first, second = jax.random.split(jax.random.key(0))
        >>> normal = wg.Density(lambda z: -z * z / 2, jax.random.normal(first, (2000,)))
        >>> worst = wg.worst_case(normal, lambda z: z, 18.0, key=second).check()
        >>> print(f"{worst.risk:.1f}", normal.samples.max() < worst.risk)
        6.0 True
    """

    log_prob: Callable[..., Annotated[ArrayLike, ""]]
    samples: PyTree
    _in_place_of_a_measure = (
        "A Density works in worst_case and risk_curve, and as the prior of gibbs_gap. For its "
        "tilt, posterior or log-partition call gibbs_smc(key, density.log_prob, density.samples, "
        "risk, lam). For anything else, pass Measure.empirical(density.samples)"
    )

    def __init__(
        self,
        log_prob: Callable[..., Annotated[ArrayLike, ""]],
        samples: Annotated[PyTreeLike, "particles ..."],
    ) -> None:
        vars(self).update(
            log_prob=as_pytree_function(log_prob, "log_prob"),
            samples=as_particles(samples, "samples"),
        )


def as_pytree_function(function: Any, name: str) -> Callable[..., Any]:
    """The function as an argument of `jit`. New values in a `Quadratic` then compile nothing."""
    is_pytree = isinstance(function, Partial | Quadratic) and all(
        isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float)
        for leaf in jax.tree.leaves(function)
    )
    return function if is_pytree else Partial(Function(function, name))
