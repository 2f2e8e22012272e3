"""Classification tasks on which a plain model fails some group. All but one use packaged data.

A task has at most four groups. Unless it says otherwise, they are the combinations of the label and
one binary attribute. A seed sets the split into training, validation and test rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

GROUPS = 4
_AGREEMENT = 0.95  # How often a training digit's colour matches its label.
_TRAINING, _VALIDATION = 2400, 1000  # How many rows of a survey are used for each.


class Examples(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    groups: np.ndarray


class Task(NamedTuple):
    training: Examples
    validation: Examples
    test: Examples
    mix: np.ndarray  # The weight of each group in the reported mean over the test rows.
    linear: bool = False  # Whether the model is a logistic regression, and not a network.


def _rows(features: np.ndarray, labels: np.ndarray, attribute: np.ndarray) -> Examples:
    groups = (2 * labels + attribute).astype("int32")
    return Examples(features.astype("float32"), labels.astype("float32"), groups)


def _take(rows: Examples, index: np.ndarray) -> Examples:
    return Examples(*(column[index] for column in rows))


def _shares(rows: Examples) -> np.ndarray:
    return np.bincount(rows.groups) / len(rows.groups)


def coloured_digits(seed: int) -> Task:
    """Is a handwritten digit 5 or more? In training, its colour gives the answer 95% of the time.

    Held-out digits get either colour equally often, so that every group is measured well. The
    reported mean still weights the groups as the training rows do.
    """
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    rng, labels = np.random.default_rng(seed), digits >= 5
    parts = np.split(rng.permutation(len(labels)), [1000, 1300])
    agreement = np.full(len(labels), 0.5)
    agreement[parts[0]] = _AGREEMENT
    red = labels == (rng.random(len(labels)) < agreement)
    rows = _rows(np.hstack([pixels * red[:, None], pixels * ~red[:, None]]) / 16, labels, red)
    training, validation, test = (_take(rows, part) for part in parts)
    return Task(training, validation, test, _shares(training))


def _shifted(rows: Examples, in_target: np.ndarray, seed: int) -> Task:
    """Trains and validates on rows outside the target, and tests on all of those in it."""
    source = np.random.default_rng(seed).permutation(np.flatnonzero(~in_target))
    training, validation, _ = np.split(source, [_TRAINING, _TRAINING + _VALIDATION])
    return _standardized(rows, training, validation, in_target)


def _standardized(rows: Examples, *parts: np.ndarray) -> Task:
    """From the indices of the training, validation and test rows."""
    seen = rows.features[parts[0]]
    rows = rows._replace(features=(rows.features - seen.mean(0)) / seen.std(0))
    training, validation, test = (_take(rows, part) for part in parts)
    return Task(training, validation, test, _shares(test))


def free_care(seed: int) -> Task:
    """Does a person visit a doctor five or more times in a year?

    The data is the RAND Health Insurance Experiment. Training is on plans with coinsurance, and
    testing on plans without. The attribute is a physical limitation.
    """
    from statsmodels.datasets import randhie

    table = randhie.load_pandas().data
    health = table[["physlm", "disea", "hlthg", "hlthf", "hlthp"]].to_numpy()
    rows = _rows(health, (table.mdvis >= 5).to_numpy(), (table.physlm > 0.5).to_numpy())
    return _shifted(rows, (table.lncoins == 0).to_numpy(), seed)


def long_marriages(seed: int) -> Task:
    """Has a woman had an affair?

    The data is Fair's survey of married women. Training is on marriages of under nine years, and
    testing on longer ones. The attribute is a marriage rated fair or worse.
    """
    from statsmodels.datasets import fair

    table = fair.load_pandas().data
    answers = table.drop(columns="affairs").to_numpy()
    rows = _rows(answers, (table.affairs > 0).to_numpy(), (table.rate_marriage <= 3).to_numpy())
    return _shifted(rows, (table.yrs_married >= 9).to_numpy(), seed)


def election(seed: int) -> Task:
    """Does a voter expect to vote for Dole, and not for Clinton?

    The data is the 1996 American National Election Study, without the voter's party. The attribute
    is that voters place themselves right of centre.
    """
    from statsmodels.datasets import anes96

    table = anes96.load_pandas().data
    answers = table.drop(columns=["vote", "PID", "popul"]).to_numpy()
    rows = _rows(answers, table.vote.to_numpy(), (table.selfLR >= 5).to_numpy())
    order = np.random.default_rng(seed).permutation(len(table))
    return _standardized(rows, *np.split(order, [450, 650]))


def travel(seed: int) -> Task:
    """Does a traveller choose this mode of transport? The groups are the four modes.

    The data is Greene and Hensher's survey of trips in Australia, with a row for each traveller and
    mode. It is split by traveller. The model sees times, costs and incomes, but not the mode.
    """
    from statsmodels.datasets import modechoice

    table = modechoice.load_pandas().data
    features = table.drop(columns=["individual", "mode", "choice"]).to_numpy("float32")
    rows = Examples(features, table.choice.to_numpy("float32"), table["mode"].to_numpy("int32") - 1)
    travellers = np.random.default_rng(seed).permutation(table.individual.unique())
    parts = (np.isin(table.individual, part) for part in np.split(travellers, [100, 150]))
    return _standardized(rows, *parts)._replace(linear=True)


def hidden_minority(seed: int) -> Task:
    """Synthetic rows, of which a tenth follow another rule. The groups are those and the rest.

    There are five standard normal features, and the minority has 4 added to the third. Its label
    depends on the second feature, and the others' on the first. A tenth of all labels are flipped.
    """
    rng, size = np.random.default_rng(seed), 46_000
    features, minority = rng.normal(size=(size, 5)), rng.random(size) < 0.1
    features[:, 2] += 4 * minority
    chances = special.expit(4 * np.where(minority, features[:, 1], features[:, 0]))
    labels = (rng.random(size) < chances) ^ (rng.random(size) < 0.1)
    rows = Examples(features.astype("float32"), labels.astype("float32"), minority.astype("int32"))
    return _standardized(rows, *np.split(np.arange(size), [4000, 6000]))._replace(linear=True)


TASKS: dict[str, Callable[[int], Task]] = {
    "hidden minority": hidden_minority,
    "travel": travel,
    "election": election,
    "coloured digits": coloured_digits,
    "free care": free_care,
    "long marriages": long_marriages,
}
