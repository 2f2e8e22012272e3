"""The dual problem of the Cressie-Read ball, which gives its derivatives and its weights.

With `c = (1 + k (k - 1) divergence) ** (1 / k)`, the risk is the least value, over cutoffs, of
`cutoff + c * norm(loss - cutoff)`. The norm is of order `k m`, over the losses above the cutoff.
Here "cutoff" stands for the pole as well; `density.py` defines these terms.

At a pole, and at the cutoff if k > 2, the density is infinitely steep. If a loss lies within
rounding of that point, no floating-point t gives it its right weight. The cutoff is then *pinned*
to that loss: the dual gives all the other weights, and the pinned loss takes the mass that is left.
"""

import jax.numpy as jnp
from jax import Array, lax

from wcgibbs._backend.map_reduce import map_reduce
from wcgibbs._backend.placement import total
from wcgibbs._backend.reductions import MAX
from wcgibbs._core.atoms import Atoms
from wcgibbs._core.logspace import safe_log
from wcgibbs._core.pytree import select
from wcgibbs._solve.summary import Summary
from wcgibbs.balls._power.density import Base, Position
from wcgibbs.balls._smooth import Candidate, misses


def can_pin(k: float) -> bool:
    return not 1 < k <= 2


def extend(k: float, unit: float, near: Candidate, radius: Array) -> tuple[Array, Array]:
    """How much the dual rises from `near` to `radius` with the cutoff held, and its slope there."""
    c_to_the_k = unit + k * (k - 1) * near.spent  # Times `unit`.
    step = (k - 1) * (radius - near.spent) / c_to_the_k
    log_growth = jnp.log1p(k * step) / k if k else step  # Of c.
    above_cutoff = near.beta * c_to_the_k / (k - 1)
    return above_cutoff * jnp.expm1(log_growth), near.beta * jnp.exp((1 - k) * log_growth)


def pinned(
    k: float, unit: float, atoms: Atoms, summary: Summary, radius: Array, near: Candidate
) -> Candidate:
    """The search's last candidate, pinned if a loss at the cutoff made it miss the radius."""
    position, m, eps = near.position, 1 / (k - 1), jnp.finfo(radius.dtype).eps
    if k < 1:
        pin, needed = summary.top, near.last & (radius > near.spent)
    else:

        def not_cut_off(atoms: Atoms) -> list[Array]:
            losses = atoms.losses * summary.inverse_scale
            kept = position.base(losses, m).value > -16 * eps * position.top_base(m)
            return [atoms.only_live(jnp.where(kept, -losses, -jnp.inf), -jnp.inf)]

        pin = -map_reduce(not_cut_off, atoms, [MAX], atoms.axis_name)[0]
        needed = misses(near, radius, 2) & (position.base(pin, m).value < eps**0.25) & near.sound
    rise, beta = extend(k, unit, near, radius)
    completed = near._replace(
        position=position._replace(pin=pin),
        risk=near.risk + rise,
        beta=beta,
        spent=radius,
        last=False,
    )
    return select(needed, completed, near)


def objective(k: float, atoms: Atoms, divergence: Array, position: Position, shift: Array) -> Array:
    """The dual up to a constant, with the cutoff moved by `shift`."""
    m = 1 / (k - 1)
    base, moved = _shifted(k, atoms, position, shift)
    log_c, log_norm = _log_factors(k, atoms, divergence, base)
    return moved + m / position.slope(m) * jnp.expm1(log_c + log_norm)


def log_weights(
    k: float, atoms: Atoms, divergence: Array, position: Position, shift: Array
) -> Array:
    """The worst case's log-weights up to a constant, with the cutoff moved by `shift`."""
    m, base = 1 / (k - 1), _shifted(k, atoms, position, shift)[0]
    log_worst = atoms.log_masses() + base.above_cutoff(m * base.log(), -jnp.inf)
    if not can_pin(k):
        return log_worst
    # Scale the weights as in the dual's gradient. The pinned loss then gets 1 less their sum.
    log_c, log_norm = _log_factors(k, atoms, divergence, base)
    log_worst += log_c - m * log_norm
    on_pin = atoms.losses == position.pin
    others = atoms.log_total(jnp.where(on_pin, -jnp.inf, log_worst))
    left = safe_log(jnp.maximum(-jnp.expm1(others), 0)) + atoms.given(on_pin)[0]
    if k > 1:  # The density is least at the cutoff, so anything above 1 is rounding.
        left = jnp.minimum(left, atoms.log_masses())
    return jnp.where(on_pin, left, log_worst)


def _shifted(k: float, atoms: Atoms, position: Position, shift: Array) -> tuple[Base, Array]:
    """The base after the cutoff has moved, and how far it moved. A pinned one follows its loss."""
    m, losses = 1 / (k - 1), atoms.only_live(atoms.losses, position.top)
    drop, carried = shift * jnp.minimum(position.top_base(m), 1), jnp.zeros_like(position.t)
    if can_pin(k):
        on_pin, fixed = losses == position.pin, lax.stop_gradient(losses)
        shares = lax.stop_gradient(jnp.exp(atoms.given(on_pin)[0]))
        carried = total(shares * jnp.where(on_pin, losses - fixed, 0), atoms.axis_name)
        losses = jnp.where(on_pin, fixed, losses - carried)
        drop = jnp.where(jnp.isnan(position.pin), drop, 0)
    base = position.base(losses, m)
    base = base._replace(rise=base.rise - drop, value=base.value - drop)
    return base, carried + m / position.slope(m) * drop


def _log_factors(k: float, atoms: Atoms, divergence: Array, base: Base) -> tuple[Array, Array]:
    """The logs of c and of the base's norm. At k = 0 they are the limits of the formulas."""

    def mean(values: Array) -> Array:
        return total(jnp.exp(atoms.log_masses()) * values, atoms.axis_name)

    if k == 0:
        return -divergence, mean(base.log())
    order = k / (k - 1)
    return jnp.log1p(k * (k - 1) * divergence) / k, jnp.log1p(mean(base.power(order)[1])) / order
