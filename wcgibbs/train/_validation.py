"""The held-out rows of a training run."""

import warnings
from typing import Annotated, Any

import jax

from wcgibbs._core.pytree import pytree_dataclass, static
from wcgibbs._inputs.arrays import ArrayLike, PyTreeLike, as_count, is_concrete
from wcgibbs.balls import Ball
from wcgibbs.train._dataset import Dataset, as_dataset


@pytree_dataclass
class Validation:
    r"""Held-out rows for `fit`, with their own groups, features, weights or ball.

    The validation risk is their worst-case risk, $\max_{q \in B_\gamma} \sum_i q_i \ell_i$.

    Attributes:
        data: Rows like those of `fit`'s `data`.
        groups: One id or name for each row. If given, only the mix of groups may shift. With
            neither this nor `shift_in` any row may, and a run that has either warns of that unless
            `gamma` or `ball` is given.
        weights: Sample weights.
        gamma: The radius; that of the run by default. At 0 the risk is the mean loss, and at `inf`
            it is that of the worst group or row.
        ball: The ball; that of the run by default.
        every: The steps between checks: by default 1 on the full batch, and 100 on minibatches.
        num_groups: A bound on `groups`; needed only if they are traced.
        shift_in: Their features, as for `fit`. If the run's `shift_in` is itself one of the arrays
            of its `data`, the default without `groups` is the matching array of these rows.

    Examples:
        >>> import optax
        >>> from wcgibbs.train import fit
        >>> held_out = Validation([1.0, 3.0], groups=["a", "b"], gamma=float("inf"))
        >>> found = fit(
        ...     lambda w, z: (w - z) ** 2, 0.0, [4.0], optax.sgd(0.25),
        ...     gamma=0.1, steps=3, validation=held_out,
        ... )
        >>> print(found.params, found.validation_history)
        2.0 [9.   1.   4.   6.25]
    """

    data: Annotated[PyTreeLike, "m ..."]
    groups: Annotated[ArrayLike, "m"] | None = None
    weights: Annotated[ArrayLike, "m"] | None = None
    gamma: Annotated[ArrayLike, ""] | None = None
    ball: Ball | None = None
    every: int | None = static(None)
    num_groups: int | None = static(None)
    shift_in: Annotated[ArrayLike, "m d"] | None = None


def as_held_out(
    validation: PyTreeLike | Validation,
    training: Dataset,
    every: int,
    data: PyTreeLike,
    shift_in: Any,
) -> tuple[Dataset, int]:
    """The held-out rows, and the number of steps between checks. `every` is its default.

    `data` and `shift_in` are the run's, as the user gave them.
    """
    given = validation if isinstance(validation, Validation) else Validation(validation)
    both_grouped = training.groups is not None and given.groups is not None
    if training.ball._per_row and not both_grouped and given.ball is None:
        raise ValueError(
            f"the arrays of {training.ball._name} describe the training data: pass "
            "validation=Validation(data, ball=...) with those of the held-out rows"
        )
    features = given.shift_in
    if shift_in is not None and features is None and given.groups is None:
        arrays = dict(jax.tree.leaves_with_path(given.data))
        paths = [path for path, leaf in jax.tree.leaves_with_path(data) if leaf is shift_in]
        features = arrays.get(paths[0]) if paths else None
    missing = "shift_in" if shift_in is not None else None if training.groups is None else "groups"
    if missing and all(x is None for x in (given.groups, features, given.gamma, given.ball)):
        warnings.warn(
            f"the held-out rows have no {missing}, so their risk lets any row shift, which is "
            f"stricter than the run's objective: pass validation=Validation(data, {missing}=...), "
            "or Validation(data, gamma=0) for the mean",
            stacklevel=3,
        )
    traced = given.num_groups is None and not is_concrete(given.groups)
    held_out = as_dataset(
        given.data,
        given.groups,
        training.num_groups if traced else given.num_groups,
        given.weights,
        training.gamma if given.gamma is None else given.gamma,
        training.ball if given.ball is None else given.ball,
        features,
        "validation",
    )
    if _layout(held_out) != _layout(training):
        raise ValueError(
            f"validation must have the structure and the ranks of data, {_layout(training)}; "
            f"got {_layout(held_out)}"
        )
    return held_out, every if given.every is None else as_count(given.every, "validation.every")


def _layout(dataset: Dataset) -> tuple[Any, list[int]]:
    leaves, structure = jax.tree.flatten(dataset.points)
    return structure, [leaf.ndim for leaf in leaves]
