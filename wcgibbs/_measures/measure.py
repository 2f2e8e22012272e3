"""The `Measure`: support points and log-weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from wcgibbs._backend.placement import with_auto_axes
from wcgibbs._core import logspace
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.pytree import PyTree, assemble, pytree_dataclass
from wcgibbs._core.sampling import distribution_function, draw
from wcgibbs._core.segments import sum_by_slot
from wcgibbs._inputs.arrays import (
    ArrayLike,
    HostOrDevice,
    Key,
    PyTreeLike,
    as_array,
    as_count,
    as_floats,
    float_dtype,
    is_concrete,
    log_of_weights,
    on_host,
    require_shape,
)
from wcgibbs._measures import quadrature
from wcgibbs._measures.matching import first_occurrence
from wcgibbs._measures.narrowing import check_log_weights
from wcgibbs._measures.points import (
    as_points,
    entries_per_row,
    num_rows,
    require_entries,
    to_device,
    without_massless,
)

Loss = Callable[[PyTree], ArrayLike] | ArrayLike
"""A function of one support point, or the `(n,)` array of its values."""


@pytree_dataclass
class Measure:
    """A finite measure on `n` atoms, with mass $p_i$ at the point $x_i$.

    It is a pytree, and need not have mass 1. A `vmap` returns a stack of measures, whose
    properties describe the last axis.

    Args:
        points: Any pytree whose leaves share a leading axis `n`. Nested lists of numbers are one
            array, but a list of arrays is a pytree: stack it if its entries are rows.
        log_weights: float32 or float64. An atom at `-inf` has no mass: it changes no value and
            gets a zero gradient, whatever its point or loss.

    Examples:
        >>> import wcgibbs as wg
        >>> both = wg.Measure([0.0, 1.0], [0.0, 0.0])
        >>> print(both.size, both.weights, f"{both.log_mass:.3f} {both.effective_size:.1f}")
        2 [1. 1.] 0.693 2.0
    """

    points: PyTree
    log_weights: Array
    # See `is_built_even`. This is not a field, so a copy, whose log-weights may differ, loses it.
    _built_even = False

    def __init__(
        self, points: Annotated[PyTreeLike, "n ..."], log_weights: Annotated[ArrayLike, "n"]
    ) -> None:
        points = as_points(points)
        log_weights = as_log_weights(log_weights)
        require_shape(log_weights, (num_rows(points),), "log_weights", "one entry for each point")
        vars(self).update(points=points, log_weights=log_weights)

    @classmethod
    def empirical(
        cls,
        points: Annotated[PyTreeLike, "n ..."],
        weights: Annotated[ArrayLike, "n"] | None = None,
    ) -> Measure:
        r"""The probability measure of some rows, $p_i = w_i / \sum_j w_j$.

        Args:
            points: An array of rows, or a pytree of such arrays.
            weights: Finite, not negative and not all zero; equal by default.

        Returns:
            A measure of mass 1, with one atom for each row.

        Examples:
            >>> import wcgibbs as wg
            >>> print(wg.Measure.empirical([0.0, 1.0], weights=[1, 3]).weights.round(2))
            [0.25 0.75]
        """
        points = as_points(points)
        size = num_rows(points)
        if weights is None:
            even = cls(points, _equal_log_weights(size, -math.log(size)))
            vars(even)["_built_even"] = True
            return even
        log_weights = log_of_weights(weights, "weights")
        require_shape(log_weights, (size,), "weights", "one entry for each point")
        return cls(points, _normalize(to_device(log_weights)))

    @classmethod
    def counting(cls, points: Annotated[PyTreeLike, "n ..."]) -> Measure:
        """The counting measure of some rows, $p_i = 1$.

        Args:
            points: An array of rows, or a pytree of such arrays.

        Returns:
            A measure of mass `n`.

        Examples:
            >>> import wcgibbs as wg
            >>> print(wg.Measure.counting([0.0, 1.0, 3.0]).weights)
            [1. 1. 1.]
        """
        points = as_points(points)
        return cls(points, _equal_log_weights(num_rows(points), 0.0))

    @classmethod
    def lebesgue(
        cls, low: Annotated[ArrayLike, "*d"], high: Annotated[ArrayLike, "*d"], num: int
    ) -> Measure:
        r"""Lebesgue measure by Gauss-Legendre quadrature, $\sum_i p_i f(x_i) \approx \int f \, dx$.

        Args:
            low: The lower end: a scalar, or a vector for a box in `d` dimensions.
            high: The upper end, likewise.
            num: The nodes on each axis, at most 15,000.

        Returns:
            A measure whose mass is the volume. Its points have shape `(num,)` or `(num**d, d)`.

        Examples:
            >>> import wcgibbs as wg
            >>> print(f"{wg.Measure.lebesgue(0.0, 3.0, 3).expect(lambda z: z**2):.3f}")
            9.000
        """
        return cls(*quadrature.lebesgue(low, high, num))

    @classmethod
    def gaussian(
        cls, mean: Annotated[ArrayLike, "*d"], std: Annotated[ArrayLike, "*d"], num: int
    ) -> Measure:
        r"""A normal law by Gauss-Hermite quadrature, $\sum_i p_i f(x_i) \approx \mathbb{E}[f(X)]$.

        Args:
            mean: A scalar, or a vector for `d` independent coordinates.
            std: The positive standard deviation, likewise.
            num: The nodes on each axis, at most 2,000,000.

        Returns:
            A probability measure. Its points have shape `(num,)` or `(num**d, d)`.

        Examples:
            >>> import wcgibbs as wg
            >>> print(f"{wg.Measure.gaussian(0.0, 2.0, 3).expect(lambda z: z**2):.3f}")
            4.000
        """
        return cls(*quadrature.gaussian(mean, std, num))

    @property
    def size(self) -> int:
        """The number of atoms, with mass or not."""
        return self.log_weights.shape[-1]

    @property
    def weights(self) -> Annotated[Array, "n"]:
        """The mass $p_i$ of each atom."""
        return jnp.exp(self.log_weights)

    @property
    def log_mass(self) -> Annotated[Array, ""]:
        r"""$\log \sum_i p_i$; exactly 0 if the mass is within 64 ulp of 1."""
        return _log_mass(self.log_weights)

    @property
    def effective_size(self) -> Annotated[Array, ""]:
        r"""Kish's effective sample size, $(\sum_i p_i)^2 / \sum_i p_i^2$."""
        return _effective_size(self.log_weights)

    def normalize(self) -> Measure:
        r"""Scales the mass to 1, giving $p_i / \sum_j p_j$.

        Returns:
            A measure on the same points. A measure with no mass is left as it is.

        Examples:
            >>> import wcgibbs as wg
            >>> print(wg.Measure.counting([0.0, 1.0]).normalize().weights)
            [0.5 0.5]
        """
        return reweighted(self, _normalize(self.log_weights))

    def merge(self) -> Measure:
        """Moves the mass of equal points onto the first of them.

        Returns:
            A measure on the same points, so the shapes stay as they are.

        Examples:
            >>> import wcgibbs as wg
            >>> print(wg.Measure.counting([7.0, 3.0, 7.0]).merge().weights.round(2))
            [2. 1. 0.]
        """
        return reweighted(self, _merge(as_measure(self, "the measure").points, self.log_weights))

    def reweight(self, log_density: Annotated[Loss, "n"]) -> Measure:
        r"""Multiplies by a density, giving $p_i \exp(f(x_i))$.

        Args:
            log_density: $f$, a function of one point or the array of its values.

        Returns:
            A measure on the same points, which is not normalised.

        Examples:
            >>> import wcgibbs as wg
            >>> print(wg.Measure.counting([0.0, 1.0]).reweight(lambda z: z).weights.round(2))
            [1.   2.72]
        """
        values = evaluate(self, log_density, "log_density")
        if not callable(log_density):
            _check_narrowing(as_array(log_density, "log_density"), "log_density")
        return reweighted(self, _reweight(self.log_weights, to_device(values)))

    def pushforward(self, fn: Callable[[PyTree], PyTreeLike]) -> Measure:
        """The law of a function of the point, with mass $p_i$ at $f(x_i)$.

        Args:
            fn: $f$, a function of one point.

        Returns:
            A measure of the same size: equal images are not merged.

        Examples:
            >>> import wcgibbs as wg
            >>> print(wg.Measure.empirical([0.0, 1.0, 3.0]).pushforward(lambda z: z**2).points)
            [0. 1. 9.]
        """
        return Measure(jax.vmap(fn)(live_points(self)), self.log_weights)

    def expect(self, loss: Annotated[Loss, "n"]) -> Annotated[Array, "..."]:
        r"""The integral $\sum_i p_i \ell(x_i)$, which is not divided by the mass.

        Args:
            loss: A function of one point, which may return an array; or an array of `n` numbers.

        Returns:
            A scalar, or an array in the shape that the function returns.

        Examples:
            >>> import wcgibbs as wg
            >>> print(f"{wg.Measure.empirical([0.0, 1.0, 3.0]).expect(lambda z: z):.3f}")
            1.333
        """
        if not callable(loss):
            return _integrate(self.log_weights, to_device(evaluate(self, loss)))
        return _integrate(self.log_weights, as_floats(jax.vmap(loss)(live_points(self)), "loss"))

    def sample(self, key: Key, num: int) -> Annotated[PyTree, "num ..."]:
        r"""Draws points independently, each $x_i$ with probability $p_i / \sum_j p_j$.

        Args:
            key: A random key.
            num: How many to draw, a static integer.

        Returns:
            A pytree like `points`, with the draws on the leading axis.

        Examples:
            >>> import jax
            >>> import wcgibbs as wg
            >>> print(wg.Measure.empirical([0.0, 1.0], weights=[0, 1]).sample(jax.random.key(0), 3))
            [1. 1. 1.]
        """
        num = as_count(num, "num", 0)
        log_weights = as_measure(self, "the measure").log_weights
        require_entries(
            num * (entries_per_row(self.points) + 1),
            f"{num:,} draws",
            "draw them in batches, each with a key of its own",
        )
        if is_concrete(log_weights) and not np.isfinite(jax.device_get(log_weights).max()):
            raise ValueError("cannot sample: the measure's mass is zero or not finite")
        return with_auto_axes(functools.partial(_sample, num=num), key, self)


def as_log_weights(log_weights: ArrayLike) -> Array:
    array = as_array(log_weights, "log_weights")
    floating = jnp.issubdtype(array.dtype, jnp.floating)
    if floating and array.dtype.itemsize < 4:
        raise ValueError(f"log_weights must be float32 or float64; got {array.dtype}")
    _check_narrowing(array, "log_weights")
    return to_device(as_floats(array, "log_weights") if floating else array.astype(float))


def _check_narrowing(log_weights: HostOrDevice, name: str) -> None:
    if on_host(log_weights) and log_weights.dtype == np.float64 != float_dtype(log_weights):
        check_log_weights(log_weights, name)


def is_known_false(flag: Array | bool) -> bool:
    """Whether `flag` is false. A traced flag cannot be read, so it is never known to be false."""
    return is_concrete(flag) and not jax.device_get(flag)


def as_measure(measure: Any, name: str) -> Measure:
    """Checks that `measure` is one measure, not some other object or a `vmap`'s stack of them."""
    if not isinstance(measure, Measure):
        advice = getattr(type(measure), "_in_place_of_a_measure", None)
        raise ValueError(
            f"{name} must be a Measure, such as Measure.empirical(rows); "
            f"got {type(measure).__name__}" + (f". {advice}" if advice else "")
        )
    if measure.log_weights.ndim != 1:
        raise ValueError(
            f"{name} is a stack of measures, with log-weights of shape "
            f"{measure.log_weights.shape}: map over it with jax.vmap"
        )
    return measure


def as_probability(measure: Any, name: str) -> tuple[Measure, Array]:
    """Returns the measure and whether its mass is 1. Raises if the mass is known not to be 1."""
    measure = as_measure(measure, name)
    valid, passes = _is_probability(measure.log_weights)
    if is_known_false(passes):
        raise ValueError(
            f"{name} must be a probability measure (call .normalize()); "
            f"got mass {float(jnp.exp(measure.log_mass)):.7g}"
        )
    return measure, valid


def is_built_even(measure: Measure) -> bool:
    """Whether `Measure.empirical` built it with no weights, which is known even inside `jit`."""
    return measure._built_even


def reweighted(measure: Measure, log_weights: Array) -> Measure:
    """A measure with the same points and new log-weights, which are not checked."""
    return assemble(Measure, points=measure.points, log_weights=log_weights)


def live_points(measure: Measure) -> PyTree:
    """The points, with a live one (one with mass) in place of each that has no mass."""
    log_weights = as_measure(measure, "the measure").log_weights
    readable = is_concrete(log_weights) and getattr(log_weights, "is_fully_addressable", True)
    if readable and jax.device_get(log_weights).min() > -np.inf:
        return measure.points
    return without_massless(measure.points, log_weights)


def evaluate(measure: Measure, loss: Loss, name: str = "loss") -> Array:
    """The `(n,)` values of `loss` on the atoms."""
    size = as_measure(measure, "the measure").size
    values = as_floats(jax.vmap(loss)(live_points(measure)) if callable(loss) else loss, name)
    why = "one scalar for each point" if callable(loss) else "one entry for each atom"
    require_shape(values, (size,), f"the values of {name}" if callable(loss) else name, why)
    return values


def common_log_weights(*measures: Measure) -> list[Array]:
    """The measures' log-weights in the widest of their dtypes."""
    dtype = float_dtype(*(measure.log_weights for measure in measures))
    return [
        m.log_weights if m.log_weights.dtype == dtype else _promote(m.log_weights, dtype)
        for m in measures
    ]


def rounding_of(*measures: Measure) -> float:
    """How near 1 a mass must be to count as 1, in the narrowest dtype of these measures."""
    return max(logspace.rounding_of_mass(measure.log_weights.dtype) for measure in measures)


_normalize = jax.jit(logspace.log_normalize_finely)
_promote = jax.jit(logspace.promote, static_argnums=1)


@jax.jit(static_argnums=(0, 1))
def _equal_log_weights(size: int, value: float) -> Array:
    return jnp.full(size, value, float)


@jax.jit
def _is_probability(log_weights: Array) -> tuple[Array, Array]:
    """Returns whether the mass is 1, and whether it is 1 or NaN. A status will report a NaN."""
    log_mass = _log_mass(log_weights)
    # The tolerance is float32's, so that float32 weights still pass once promoted to float64.
    valid = abs(log_mass) <= 2 * logspace.rounding_of_mass(jnp.dtype(jnp.float32))
    return valid, valid | jnp.isnan(log_mass)


@jax.jit
def _reweight(log_weights: Array, log_density: Array) -> Array:
    dtype = float_dtype(log_weights, log_density)
    tilted = logspace.promote(log_weights, dtype) + log_density.astype(dtype)
    return jnp.where(log_weights == -jnp.inf, -jnp.inf, tilted)


@jax.jit
def _log_mass(log_weights: Array) -> Array:
    rounding = logspace.rounding_of_mass(log_weights.dtype)
    return logspace.snap(logspace.log_sum_exp(log_weights), rounding)


@jax.jit
def _effective_size(log_weights: Array) -> Array:
    squares = jnp.exp(2 * logspace.log_normalize(log_weights)).sum(-1)
    return jnp.where(squares == 0, 0, 1 / jnp.where(squares == 0, 1, squares))


@jax.jit
def _merge(points: PyTree, log_weights: Array) -> Array:
    return sum_by_slot(log_weights, first_occurrence(jax.tree.leaves(points)), len(log_weights))


@jax.jit
def _integrate(log_weights: Array, values: Array) -> Array:
    dtype = float_dtype(log_weights, values)
    rounding = logspace.rounding_of_mass(log_weights.dtype)
    log_weights, values = log_weights.astype(dtype), jnp.moveaxis(values, 0, -1).astype(dtype)
    integral = logspace.integrate(jnp.expand_dims(log_weights, range(values.ndim - 1)), values)
    # A mass that counts as 1 is divided out, or its rounding would be multiplied by any large
    # offset in the values.
    mass = jax.lax.stop_gradient(jnp.exp(log_weights).sum())
    return integral / jnp.where(abs(mass - 1) <= rounding, mass, 1)


@jax.jit(static_argnames="num")
def _sample(key: Array, measure: Measure, num: int) -> PyTree:
    """If there is no mass, it indexes past the last row, which makes floating points NaN."""
    cumulative = distribution_function(jax.lax.stop_gradient(measure.log_weights))
    rows = jnp.where(cumulative[-1] > 0, draw(key, cumulative, (num,)), measure.size)
    return jax.tree.map(lambda leaf: leaf.at[rows].get(mode="fill"), measure.points)


def as_atoms(measure: Measure, loss: Loss, name: str = "loss") -> Atoms:
    """Converts a measure and a loss to `Atoms`, in the wider of their dtypes."""
    losses = evaluate(measure, loss, name)
    dtype = float_dtype(losses, measure.log_weights)
    return Atoms(jnp.asarray(losses, dtype), measure.log_weights.astype(dtype))
