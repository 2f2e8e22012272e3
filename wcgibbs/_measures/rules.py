"""Recognises the nodes of a Gauss quadrature rule from their values.

A `Measure` does not record that it is a rule. A static flag would be part of its tree structure, so
a rule and an ordinary measure of the same shape could no longer meet in `tree.map`, `cond` or a
loop's carry, and programs that do so would break. So a rule is recognised by the moments of its
nodes, which have a closed form at every size.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from wcgibbs._backend.placement import is_distributed, with_auto_axes
from wcgibbs._core.pytree import PyTree
from wcgibbs._measures.points import entries_per_row, num_rows
from wcgibbs._measures.quadrature import MAX_NUM

_FEWEST_NODES = 4  # The nodes of a smaller rule are evenly spaced, as ordinary data may be.
_LOOSEST_MATCH = 2e-3  # Four evenly spaced points miss a rule by eight times this.


class Rule(NamedTuple):
    """Which rule the points are the nodes of, up to a shift and a scale of each coordinate."""

    ordered: Array  # The first coordinate is monotonic, as it is on a grid.
    hermite: Array
    legendre: Array

    @property
    def recognised(self) -> Array:
        return self.hermite | self.legendre


def grid_shape(points: PyTree) -> tuple[int, ...] | None:
    """`(num,) * d`, if there are `num**d` points with `d` coordinates each."""
    size, dimension = num_rows(points), entries_per_row(points)
    numbers = all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(points))
    if not (numbers and dimension and isinstance(size, int)):
        return None
    num = round(size ** (1 / dimension))
    return (num,) * dimension if num**dimension == size else None


def may_be_rule(points: PyTree) -> Array | bool:
    """A cheap necessary test, on four points: a rule's nodes are symmetric about their centre."""
    shape = grid_shape(points)
    sized = shape is not None and _FEWEST_NODES <= shape[0] <= max(MAX_NUM.values())
    return sized and not is_distributed(points) and _has_symmetric_ends(points)


@jax.jit
def _has_symmetric_ends(points: PyTree) -> Array:
    ends = jax.tree.map(lambda x: jnp.concatenate([x[:2], x[-2:]]), lax.stop_gradient(points))
    first, second, last_but_one, last = _matrix(ends)
    miss = abs((second - first) - (last - last_but_one))
    rounding = 16 * float(np.finfo(np.float32).eps) * (abs(first) + abs(last))
    # The last coordinate varies fastest, so in it these are four nodes in order.
    in_order = (second - first)[-1] * (last_but_one - second)[-1] > 0
    return (miss <= rounding).all() & in_order


@jax.jit
def rule_of(points: PyTree) -> Rule:
    """Compares the standardised moments of the points with those of each rule's nodes."""
    shape = grid_shape(points)
    if shape is None:
        return Rule(*(jnp.zeros((), bool),) * 3)
    return with_auto_axes(lambda x: _identify(_matrix(x), shape[0]), lax.stop_gradient(points))


@jax.jit
def are_overlapping_rules(first: PyTree, second: PyTree) -> Array:
    """Whether both are rules, and their domains overlap.

    Different rules share almost no nodes, so their divergence would say nothing about their laws.
    """
    rules = rule_of(first), rule_of(second)
    if grid_shape(first) is None or grid_shape(second) is None:
        return jnp.zeros((), bool)
    a, b = (with_auto_axes(_corners, lax.stop_gradient(points)) for points in (first, second))
    apart = rules[0].legendre & rules[1].legendre & ((a[1] < b[0]) | (b[1] < a[0])).any()
    return rules[0].recognised & rules[1].recognised & ~apart


def _matrix(points: PyTree) -> Array:
    leaves = jax.tree.leaves(points)
    return jnp.concatenate([leaf.reshape(len(leaf), -1).astype(float) for leaf in leaves], 1)


def _corners(points: PyTree) -> tuple[Array, Array]:
    return _matrix(points).min(0), _matrix(points).max(0)


def _identify(nodes: Array, num: int) -> Rule:
    steps = jnp.diff(nodes[:, 0])
    ordered = (steps >= 0).all() | (steps <= 0).all()
    if num < _FEWEST_NODES:
        return Rule(ordered, jnp.zeros((), bool), jnp.zeros((), bool))
    scaled = (nodes - nodes[:1]) / (nodes[-1:] - nodes[:1])
    centred = scaled - scaled.mean(0, keepdims=True)
    standard = centred * lax.rsqrt((centred**2).mean(0, keepdims=True))
    skew, fourth, sixth = ((standard**power).mean(0) for power in (3, 4, 6))
    offset = abs(nodes).max(0) / abs(nodes[-1] - nodes[0])
    tolerance = jnp.minimum(32 * float(np.finfo(np.float32).eps) * (1 + offset), _LOOSEST_MATCH)

    def matches(legendre: bool) -> Array:
        expected = _node_moments(num, legendre)
        misses = jnp.stack([skew, fourth / expected[0] - 1, sixth / expected[1] - 1])
        return ordered & (abs(misses) <= tolerance[None]).all()

    return Rule(ordered, matches(False), matches(True))


def _node_moments(num: int, legendre: bool) -> tuple[float, float]:
    """The fourth and sixth standardised moments of the nodes, by Newton's identities."""
    # Each is the ratio of two successive coefficients of the rule's orthogonal polynomial.
    ratios = [
        Fraction(math.perm(num - 2 * k + 2, 2), 2 * k * (2 * num - 2 * k + 1 if legendre else 1))
        for k in (1, 2, 3)
    ]
    e1, e2, e3 = (math.prod(ratios[:k]) for k in (1, 2, 3))
    second, fourth, sixth = (2 * x / num for x in (e1, e1**2 - 2 * e2, e1**3 - 3 * (e1 * e2 - e3)))
    return float(fourth / second**2), float(sixth / second**3)
