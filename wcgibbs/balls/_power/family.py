"""The named members of the Cressie-Read family."""

import numbers
from typing import Any, ClassVar

from wcgibbs._core.pytree import static
from wcgibbs.balls._ball import MayReachUnseen
from wcgibbs.balls._kl.ball import KL
from wcgibbs.balls._power.ball import Power

_LARGEST_POWER = 10


class CressieRead(Power):
    r"""The power divergences. The larger the power $k$, the less mass a few rows can take.

    $$\sum_i p_i f(q_i / p_i) \le \gamma, \qquad f(r) = \frac{r^k - k r + k - 1}{k (k - 1)}$$

    Args:
        power: $k$, a Python number from -10 to 10. At 1 the result is `KL()`, and at 0 it is the
            ball of `ReverseKL()`.

    Examples:
        >>> import wcgibbs as wg
        >>> ball = wg.balls.CressieRead(2)  # Half the chi-square divergence.
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 0.1, ball=ball):.4f}")
        1.8911
    """

    power: float = static()

    def __new__(cls, power: float | None = None) -> Any:
        return KL() if isinstance(power, numbers.Real) and power == 1 else super().__new__(cls)

    def __init__(self, power: float) -> None:
        if not isinstance(power, numbers.Real) or not abs(float(power)) <= _LARGEST_POWER:
            raise ValueError(
                f"power must be a Python number from -{_LARGEST_POWER} to {_LARGEST_POWER} (CVaR "
                f"is the limit of large powers); got {power!r}"
            )
        vars(self).update(power=float(power))

    @property
    def _k(self) -> float:
        return self.power

    @property
    def _name(self) -> str:
        return f"{super()._name}({self.power:g})"


class ChiSquare(Power):
    r"""The ball of Pearson's chi-square divergence.

    $$\sum_i p_i (q_i / p_i - 1)^2 \le \gamma$$

    Until some row's weight reaches 0, the risk is the mean plus $\sqrt{\gamma}$ standard
    deviations.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 0.2, ball=wg.balls.ChiSquare()):.4f}")
        1.8911
    """

    _k: ClassVar[float] = 2.0
    _unit: ClassVar[float] = 2.0


class Hellinger(MayReachUnseen, Power):
    r"""The ball of the squared Hellinger distance. No two measures are more than 1 apart.

    $$\frac{1}{2} \sum_i (\sqrt{q_i} - \sqrt{p_i})^2 \le \gamma$$

    With the keyword `unseen=True`, $q$ may also put mass on atoms of weight 0, whose losses then
    count. `where=False` still excludes an atom. By default `unseen` is false.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 0.2, ball=wg.balls.Hellinger()):.3f}")
        2.772
    """

    _k: ClassVar[float] = 0.5
    _unit: ClassVar[float] = 0.25


class ReverseKL(MayReachUnseen, Power):
    r"""The ball of empirical likelihood, in which no row loses all its mass.

    $$\sum_i p_i \log \frac{p_i}{q_i} \le \gamma$$

    With the keyword `unseen=True`, $q$ may also put mass on atoms of weight 0, whose losses then
    count. `where=False` still excludes an atom. By default `unseen` is false.

    Examples:
        >>> import wcgibbs as wg
        >>> print(f"{wg.worst_case_risk([0.0, 1.0, 3.0], 0.2, ball=wg.balls.ReverseKL()):.3f}")
        2.125
    """

    _k: ClassVar[float] = 0.0
