"""A user's script, which mypy checks and nothing runs. An ignore that is not needed is an error."""

from typing import NamedTuple, assert_type

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl

import wcgibbs as wg


class Row(NamedTuple):
    x: jax.Array
    y: jax.Array


def arrays_of_every_kind() -> None:
    assert_type(wg.worst_case_risk([0.0, 1.0, 3.0], 0.2), jax.Array)
    wg.worst_case_risk([[0, 1], [2, 3]], 1, axis=1, weights=(1, 2), ball=wg.balls.CVaR())
    wg.worst_case_risk(np.ones(3), np.float32(0.2), where=np.ones(3) > 0)
    wg.worst_case_risk(jnp.ones(3), wg.gamma_for_share(0.1), ball=wg.balls.CressieRead(3))
    wg.group_worst_case_risk(pl.Series([0.0, 1.0]), range(2), 0.2, num_groups=2)
    wg.attribute_gap([1.0], [2.0], {"site": ["a"]}, pl.DataFrame({"site": ["b"]}))


def results() -> None:
    data = wg.Measure.empirical(Row(jnp.ones(3), jnp.ones(3)))
    worst = wg.worst_case(data, lambda row: (row.x - row.y) ** 2, 0.2).check()
    assert_type(worst.measure.weights, jax.Array)
    assert_type(wg.kl(worst.measure, data), jax.Array)
    worst.measure.sample(jax.random.key(0), 2).x.mean()
    curve = wg.risk_curve(wg.Measure.empirical({"x": np.ones(3)}), np.ones(3), [0.1, 1]).check()
    wg.plot.risk_curves({"model": curve}).set_title(f"{float(curve.risk[0]):.2f}")
    assert_type(wg.attribute_gap([1.0], [2.0], ["a"], ["a"]).by_cell["a"], wg.Cell)
    assert_type(wg.audit([0.0, 1.0, 3.0], limit=2).breaking_gamma, float | None)


def mistakes() -> None:
    wg.worst_case_risk("losses", 0.2)  # type: ignore[arg-type]
    wg.worst_case_risk([1.0], None)  # type: ignore[arg-type]
    wg.worst_case_risk([1.0], 0.2, ball=wg.balls.CVaR)  # type: ignore[arg-type]
    wg.worst_case(np.ones(3), np.ones(3), 0.2)  # type: ignore[call-overload]
    wg.Measure.empirical(None)  # type: ignore[arg-type]
    wg.Measure.empirical([1.0]).sample(0, 2)  # type: ignore[arg-type]
