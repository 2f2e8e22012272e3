"""A report of the gap beside every bound. It runs on the host."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from wcgibbs._generalization.joint import Joint, as_joint, marginals, table_of
from wcgibbs._inputs.arrays import as_scalar, is_concrete, require_within
from wcgibbs._measures.measure import live_points
from wcgibbs._measures.tables import PairLoss
from wcgibbs._measures.transport import coordinates
from wcgibbs._report.blocks import Report, Table
from wcgibbs.bounds import _joint_bounds

_MAX_DIFFERENCES = 10**11
_ROUNDING_ULPS = 2
_LIPSCHITZ_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(Report):
    """The result of `compare` or `supersample`. It prints as a table, tightest bound first.

    Attributes:
        gap: The expected generalization gap.
        bounds: Each bound on `abs(gap)`, by name.
        assumptions: What each one assumes, by the same names.
        notes: Remarks, such as why a bound was left out.
        estimated: Whether the gap and the bounds are estimates from sampled datasets.
        gap_stderr: The standard error of `gap`, or None if it is exact or not known.
        stderrs: The standard error of each bound, by name, where it is known.
    """

    gap: float
    bounds: dict[str, float]
    assumptions: dict[str, str]
    notes: list[str]
    estimated: bool = False
    gap_stderr: float | None = None
    stderrs: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def _gap_name(self) -> str:
        return "estimated gap" if self.estimated else "true gap"

    def _blocks(self) -> list[str | Table]:
        header = ["", "estimate" if self.estimated else "value", "assumes"]
        names = sorted(self.bounds, key=self.bounds.__getitem__)
        rows = [[self._gap_name, f"{self.gap:.4g}", ""]]
        rows += [[name, f"{self.bounds[name]:.4g}", self.assumptions[name]] for name in names]
        if self.stderrs:
            header.insert(2, "std. error")
            for row, own in zip(
                rows, [self.gap_stderr, *map(self.stderrs.get, names)], strict=True
            ):
                row.insert(2, "" if own is None else f"{own:.2g}")
        return [Table(header, rows, "<" + ">" * (len(header) - 2) + "<"), *self.notes]


def compare(
    joint: Joint, loss: Annotated[PairLoss, "m k"], *, lipschitz: float | None = None
) -> Comparison:
    r"""Every bound of a `Joint` beside its gap, with the constants computed from the loss.

    For a loss within $[a, b]$ it takes $\sigma = (b - a) / 2$. For a sampled joint, the gap and
    every bound are estimates, and it says so. It runs on the host.

    Args:
        joint: The algorithm's `Joint`, on `m` models and `k` points.
        loss: A function `(model, point)`, or the table of its values.
        lipschitz: The loss's Lipschitz constant in the model; by default the least that fits.

    Returns:
        The gap, and each bound with what it assumes.

    Examples:
        >>> import numpy as np
        >>> import wcgibbs as wg
        >>> joint = wg.Joint([0, 1], [0, 1], np.log([[[0.4, 0.1], [0.1, 0.4]]]))
        >>> found = wg.bounds.compare(joint, lambda w, z: w != z)
        >>> print(f"{found.gap:.3f} {found.bounds['KL, average']:.3f}")
        0.300 0.310
    """
    _joint_bounds.require_transportable(as_joint(joint), individual=True)
    table = table_of(joint, loss)
    if not is_concrete(joint, table):
        raise ValueError("compare runs on the host: call it outside jit, vmap and grad")
    rows, columns = _joint_bounds.with_mass(joint)
    live = np.asarray(table, float)[rows][:, columns]
    if not np.isfinite(live).all() or np.isnan(joint.log_weights).any():
        raise ValueError(
            "loss must be finite, and joint not NaN, on every model and point with mass"
        )
    positions = np.asarray(coordinates(live_points(marginals(joint)[0])), float)[rows]
    least = _least_lipschitz(positions, live)
    span = float(np.ptp(live))
    lower, upper = map(float, _joint_bounds.tilted(joint, table))
    found = {"tilted": (float(np.maximum(-lower, upper)), "nothing")}
    notes = [f"The tilted bound puts the gap between {lower:.4g} and {upper:.4g}."]
    if joint.sampled:
        notes.append("The joint was sampled, so every figure is an estimate: none is a guarantee.")

    gaussian = f"{span / 2:.4g}-sub-Gaussian under the"
    kinds = [
        ("KL", _joint_bounds.kl, span / 2, f"{gaussian} product"),
        ("lautum", _joint_bounds.lautum, span / 2, f"{gaussian} joint"),
        ("Jensen-Shannon", _joint_bounds.jensen_shannon, span / 2, f"{gaussian} even mixture"),
        ("total variation", _joint_bounds.total_variation, span, f"a range of {span:.4g}"),
    ]
    constant = least if lipschitz is None else float(as_scalar(lipschitz, "lipschitz", at_least=0))
    if np.isinf(least):
        notes.append("Wasserstein is left out: equal models have different losses.")
    elif constant < least and not _is_lipschitz(constant, positions, live, table.dtype):
        notes.append(
            f"Wasserstein is left out: lipschitz is {constant:.4g}, but the loss needs {least:.4g}."
        )
    else:
        # A constant that fits only up to rounding would not bound the gap of this very table.
        constant = max(constant, least)
        kinds.append(
            (
                "Wasserstein",
                _joint_bounds.wasserstein,
                constant,
                f"{constant:.4g}-Lipschitz in the model",
            )
        )
    for name, bound, scale, assumption in kinds:
        try:
            for form in ("average", "individual"):
                value = bound(joint, scale, individual=form == "individual")
                found[f"{name}, {form}"] = float(value), assumption
        except ImportError as error:
            notes.append(f"{name} is left out: {error}.")

    if joint.information is None or np.isnan(joint.information):
        notes.append("The bound on I(W;S) is left out: I(W;S) is not known.")
    elif not joint.independent:
        notes.append("The bound on I(W;S) is left out: the samples may be dependent.")
    else:
        value = _joint_bounds.mutual_information(joint.information, span / 2, joint.num_samples)
        found["mutual information"] = float(value), f"{gaussian} product; independent samples"
    return Comparison(
        gap=float(joint.gap(table)),
        bounds={name: value for name, (value, _) in found.items()},
        assumptions={name: assumption for name, (_, assumption) in found.items()},
        notes=notes,
        estimated=joint.sampled,
    )


def _least_lipschitz(positions: np.ndarray, table: np.ndarray) -> float:
    """The steepest slope between two models; inf if equal models have different losses."""
    steepest = 0.0
    for _, _, rises, runs in _pairs(positions, table):
        with np.errstate(divide="ignore"):
            steepest = max(steepest, (rises[rises > 0] / runs[rises > 0]).max(initial=0))
    return float(steepest)


def _is_lipschitz(
    constant: float, positions: np.ndarray, table: np.ndarray, dtype: np.dtype
) -> bool:
    """Whether no slope exceeds `constant` by more than the losses' rounding in `dtype` explains."""
    for first, second, rises, runs in _pairs(positions, table):
        allowed = constant * (1 + _LIPSCHITZ_TOLERANCE) * runs
        steep = rises > allowed
        a, b = (x[steep] for x in np.broadcast_arrays(table[first], table[second]))
        rounding = _ROUNDING_ULPS * np.finfo(dtype).eps * (abs(a) + abs(b))
        if (abs(a - b) - rounding > allowed[steep, None]).any():
            return False
    return True


def _pairs(
    positions: np.ndarray, table: np.ndarray
) -> Iterator[tuple[Any, Any, np.ndarray, np.ndarray]]:
    """Batches of pairs of models, with the largest difference in loss and the distance of each."""
    from scipy.spatial.distance import cdist

    size, dimension = positions.shape
    if dimension == 1:  # On the line the steepest slope is between neighbours.
        order = np.argsort(positions[:, 0])
        rises = abs(np.diff(table[order], axis=0)).max(1)
        yield order[:-1], order[1:], rises, np.diff(positions[order, 0])
        return
    require_within(
        size * (size - 1) // 2 * (dimension + table.shape[1]),
        _MAX_DIFFERENCES,
        "differences between models to find the Lipschitz constant",
        "use fewer models, or call the bounds one by one",
    )
    positions, table = np.ascontiguousarray(positions), np.ascontiguousarray(table)
    for i in range(1, size):
        own, earlier = slice(i, i + 1), slice(i)
        rises = cdist(table[own], table[earlier], "chebyshev")[0]
        yield own, earlier, rises, cdist(positions[own], positions[earlier])[0]
