"""Summary statistics of the atoms, which every solver needs whatever the radius."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend import tuning
from wcgibbs._backend.map_reduce import map_reduce
from wcgibbs._backend.placement import is_distributed
from wcgibbs._backend.reductions import MAX, SUM
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.exponential import variance_and_third
from wcgibbs._core.floats import at_least, exponent_of, power_of_two

_TOO_LIGHT = 40.0  # How far a log-mass may lie below its unit, well short of underflow.


class Summary(NamedTuple):
    """Scalars that describe the law of the loss.

    The fields from `top` to `third` describe the *scaled* losses, `losses * inverse_scale`, whose
    squares cannot overflow. The scale is a power of two, so scaling rounds nothing. The *top atoms*
    are those with the largest loss.
    """

    nonfinite: Array  # The sum of the live losses that are not finite, or NaN for a bad weight.
    empty: Array  # Whether no atom has mass.
    log_unit: Array  # About the largest log-mass. Masses are divided by its exp, to stay in range.
    mass: Array  # In units of exp(log_unit).
    inverse_scale: Array
    top: Array  # The largest loss.
    bottom: Array  # The smallest.
    mean: Array
    variance: Array
    third: Array  # The third central moment.
    top_surprisal: Array  # -log P(loss = top).
    extremes: tuple[Array, Array]  # The largest and the smallest loss, as given.
    drop_cost: Array  # -log P(loss > -inf), if such atoms are dropped; otherwise 0.

    @property
    def origin(self) -> Array:
        """The point of the losses' range nearest to 0. Subtracting it costs no loss any digits."""
        return jnp.clip(0, self.bottom, self.top)

    @property
    def log_mass(self) -> Array:
        return self.log_unit + jnp.log(self.mass)

    def standard(self, block: Atoms) -> Atoms:
        """`Atoms.standard` for one block of the summarised atoms, with no pass over the others."""
        log_shares = (block.log_masses() - self.log_unit) - jnp.log(self.mass)
        return Atoms(block.only_live(block.losses) * self.inverse_scale, log_shares)


def _inverse_scale(top: Array, depth: Array) -> Array:
    """Brings the losses near 1, unless an outlier far below would then make the rest underflow."""
    size, third = exponent_of(jnp.maximum(abs(top), abs(depth))), jnp.finfo(top.dtype).maxexp // 3
    lopsided = size - exponent_of(jnp.where(top == 0, 1, abs(top))) > 2 * third
    return power_of_two(jnp.where(lopsided, third - 2, 0) - size, top.dtype)


def summarize(atoms: Atoms, dropping: bool = False) -> Summary:
    """Makes one pass for the extremes, and one for the masses and moments.

    With `dropping`, the summary describes only the atoms whose loss is not -inf.
    """
    size = float(atoms.losses.size) * (
        1 if atoms.axis_name is None else lax.axis_size(atoms.axis_name)
    )
    shrink = 2.0 ** -math.ceil(math.log2(2 * size))  # Keeps a sum of finite losses finite.

    def extremes(atoms: Atoms) -> list[Array]:
        losses, kept = atoms.losses, atoms.without_minus_inf() if dropping else atoms
        shrunk = atoms.only_live(losses * shrink)
        ends = [atoms.only_live(losses, -jnp.inf), kept.only_live(-losses, -jnp.inf)]
        if atoms.log_weights is not None:
            sound = atoms.log_weights < jnp.inf
            return [*ends, jnp.where(sound, shrunk, jnp.nan), atoms.log_weights]
        if atoms.weights is not None:
            # NaN for a weight that is negative or not finite, at half the cost of comparing.
            return [*ends, shrunk + 0 * jnp.sqrt(atoms.weights), atoms.weights]
        return [*ends, shrunk, *([] if atoms.mask is None else [atoms.mask.astype(losses.dtype)])]

    extra = [MAX] if atoms.weighted else [] if atoms.mask is None else [SUM]
    # A NaN shows in the sum; not every back end lets one through a maximum.
    top, depth, shrunk, *more = map_reduce(
        extremes, atoms, [MAX, MAX, SUM, *extra], atoms.axis_name
    )
    inverse_scale, zero = _inverse_scale(top, depth), jnp.zeros_like(top)
    if atoms.weighted:  # If this is far from the mean, only the first guesses suffer.
        centre = jnp.clip(0, -depth, top) * inverse_scale
    else:
        centre = shrunk * inverse_scale / (shrink * (more[0] if more else size))
        centre = jnp.clip(centre, -depth * inverse_scale, top * inverse_scale)
    if atoms.log_weights is not None:
        log_unit = more[0]
        log_top_unit, sums = _sums_of_logs(atoms, top, inverse_scale, centre, log_unit, dropping)
    else:
        log_unit, log_top_unit = _units_of_weights(more[0]) if atoms.weighted else (zero, zero)
        sums = _sums(atoms, top, inverse_scale, centre, log_unit, log_top_unit, dropping)
    dropped = sums.pop() if dropping and atoms.weighted else zero
    has_dropped = dropping & (shrunk == -jnp.inf)
    top_mass, rest, *sums = sums
    on_top = top_mass * jnp.exp(log_top_unit - log_unit)
    if atoms.weighted:
        mass = rest + on_top
        odds, log_odds = rest / on_top, jnp.log(rest) - jnp.log(top_mass)
        top_surprisal = jnp.where(
            odds < jnp.inf, jnp.log1p(odds), log_odds + (log_unit - log_top_unit)
        )
    else:
        mass, top_surprisal = more[0] if more else zero + size, jnp.log1p(rest / top_mass)
        dropped, mass = mass - (rest + top_mass), jnp.where(has_dropped, rest + top_mass, mass)
    empty = (top == -jnp.inf) & (depth == -jnp.inf)
    # Never 0, since a radius of 0 drops no atom, however light.
    cost = jnp.maximum(jnp.log1p(dropped / mass), jnp.finfo(mass.dtype).tiny)
    drop_cost = jnp.where(has_dropped, jnp.where(empty, jnp.inf, cost), 0)
    finite = jnp.isfinite(shrunk) | (has_dropped & (empty | jnp.isfinite(cost)))
    height = top * inverse_scale - centre
    m1, m2, m3 = ((x + on_top * height**k) * (1 / mass) for k, x in enumerate(sums, 1))
    variance, third = variance_and_third(m1, m2, m3)
    return Summary(
        nonfinite=jnp.where(finite, 0, shrunk),
        empty=empty,
        log_unit=log_unit,
        mass=mass,
        inverse_scale=inverse_scale,
        top=top * inverse_scale,
        bottom=-depth * inverse_scale,
        mean=jnp.clip(centre + m1, -depth * inverse_scale, top * inverse_scale),
        variance=variance,
        third=third,
        top_surprisal=top_surprisal,
        extremes=(top, -depth),
        drop_cost=drop_cost,
    )


def _sums(
    atoms: Atoms,
    top: Array,
    inverse_scale: Array,
    centre: Array,
    log_unit: Array,
    log_top_unit: Array,
    dropping: bool,
) -> list[Array]:
    """The second pass of `summarize`. It returns these, in order:

    - the top atoms' mass, in units of `exp(log_top_unit)`;
    - the other atoms' mass and first three moments about `centre`, in units of `exp(log_unit)`;
    - with `dropping` and weights, the mass at a loss of -inf (unweighted, subtraction gives it);
    - with log-weights, the largest log-weight of the top atoms.
    """
    lowest, weighs_dropped = jnp.asarray(jnp.finfo(top.dtype).min), dropping and atoms.weighted

    def terms(atoms: Atoms) -> list[Array]:
        on_top, heaviest = atoms.losses >= top, []
        if atoms.log_weights is None:
            own, masses = atoms.masses(log_top_unit), atoms.masses(log_unit)
        else:  # One exponential serves both units.
            own = masses = atoms.masses(jnp.where(on_top, log_top_unit, log_unit))
            heaviest = [jnp.where(on_top, atoms.log_weights, -jnp.inf)]
        # A comparison that is used twice can be stored whole by XLA on GPU (jax 0.11.2).
        rest, x = jnp.where(atoms.losses < top, masses, 0), atoms.deviations(inverse_scale, centre)
        if dropping:
            rest, x = jnp.where(x > -jnp.inf, rest, 0), at_least(x, lowest)
        dropped = [jnp.where(atoms.losses == -jnp.inf, masses, 0)] * weighs_dropped
        powers = itertools.accumulate([rest, x, x, x], lax.mul)
        return [jnp.where(on_top, own, 0), *powers, *dropped, *heaviest]

    extra = [] if atoms.log_weights is None else [MAX]
    return map_reduce(terms, atoms, [SUM] * (5 + weighs_dropped) + extra, atoms.axis_name)


def _sums_of_logs(
    atoms: Atoms, top: Array, inverse_scale: Array, centre: Array, log_unit: Array, dropping: bool
) -> tuple[Array, list[Array]]:
    """`_sums` for log-weights. If the top atoms underflow, it runs again in a unit of their own."""
    State = tuple[Array, Array, list[Array]]

    def attempt(state: State) -> State:
        _, log_top_unit, _ = state
        # A false dependence on the loop stops XLA from storing the pass's terms outside it.
        tie = jnp.where(log_top_unit == jnp.inf, jnp.nan, 0).astype(top.dtype)
        tied = top + tie, inverse_scale + tie
        *sums, heaviest = _sums(atoms, *tied, centre, log_unit, log_top_unit, dropping)
        again = (heaviest > -jnp.inf) & (heaviest < log_top_unit - _TOO_LIGHT)
        return again, jnp.where(again, heaviest, log_top_unit), sums

    zero = jnp.zeros_like(top + log_unit)  # Every carry must vary over the same mapped axes.
    start = zero == 0, log_unit + zero, [zero] * (5 + dropping)
    return lax.while_loop(lambda state: state[0], attempt, start)[1:]


def _units_of_weights(heaviest: Array) -> tuple[Array, Array]:
    """The log-units for all weights and for the top atoms', given the largest weight.

    Neither unit's reciprocal underflows, and both logs are whole so that their difference is exact.
    """
    reach = 0.96 * math.log(jnp.finfo(heaviest.dtype).max)
    log_unit = jnp.round(jnp.clip(jnp.log(heaviest), -reach, reach))
    return log_unit, jnp.round(jnp.maximum(log_unit - 0.7 * reach, -reach))


def can_sample(atoms: Atoms) -> bool:
    """Whether a first guess from `sample_of` is worth its cost."""
    return atoms.losses.size >= tuning.SAMPLE * tuning.MIN_STRIDE and not is_distributed(atoms)


def sample_of(atoms: Atoms) -> Atoms:
    """Evenly spaced atoms. The stride is odd, so that it seldom matches a period in the data."""
    stride = atoms.losses.size // tuning.SAMPLE | 1
    count = atoms.losses.size // stride // tuning.VECTOR * tuning.VECTOR
    return jax.tree.map(lambda x: lax.slice(x.ravel(), (0,), (count * stride,), (stride,)), atoms)
