"""`--metric` against scikit-learn, for each form of prediction. Nothing here is solved."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics

from tests.cli.files import assert_refused, save
from wcgibbs._cli.arguments import parse
from wcgibbs._cli.commands import _as_metric
from wcgibbs._cli.inputs import audit_inputs

RNG = np.random.default_rng(0)
CLASSES = np.array(["cat", "dog", "eel"])
TRUTH = RNG.integers(3, size=60)
LOGITS = RNG.normal(size=(60, 3)) + np.eye(3)[TRUTH]
CHANCES = softmax(LOGITS, 1)
IS_DOG, CHANCE, LIKELIEST = TRUTH == 1, CHANCES[:, 1], LOGITS.argmax(1)
TABLE = pd.DataFrame(CHANCES, columns=CLASSES).assign(
    kind=CLASSES[TRUTH],
    guess=CLASSES[LIKELIEST],
    number=TRUTH,
    guessed_number=LIKELIEST,
    is_dog=IS_DOG,
    says_dog=(LIKELIEST == 1).astype(int),
    logit=np.log(CHANCE / (1 - CHANCE)),
    logits=list(100 * LOGITS),
)
DECISIONS = {
    "is_dog --prediction says_dog": LIKELIEST == 1,
    "is_dog --prediction dog": CHANCE >= 0.5,
    "is_dog --prediction logit --logits --threshold 0.3": CHANCE >= 0.3,
    "kind --positive dog --prediction guess": LIKELIEST == 1,
    "kind --positive dog --prediction says_dog": LIKELIEST == 1,
    "kind --positive dog": LIKELIEST == 1,
    "kind --positive dog --threshold 0.3": CHANCE >= 0.3,
    "number --positive 1 --prediction guessed_number": LIKELIEST == 1,
    "number --positive 1 --prediction logits --logits": LIKELIEST == 1,
}


def value_of(flags):
    TABLE.to_parquet("a.parquet")
    options = parse(["audit", "a.parquet", *flags.split()])
    (scored,) = audit_inputs(options).losses.values()
    return float(_as_metric(scored, options).value())


@pytest.mark.parametrize("flags", DECISIONS)
def test_precision_recall_and_f1(flags):
    for name in ("precision", "recall", "f1"):
        expected = getattr(metrics, f"{name}_score")(IS_DOG, DECISIONS[flags])
        assert value_of(f"--label {flags} --metric {name}") == pytest.approx(expected)


LOG_ODDS = 100 * LOGITS[:, 1] - np.logaddexp(*(100 * LOGITS[:, ::2].T))
OTHERS = {
    "is_dog --prediction logit --metric auc": metrics.roc_auc_score(IS_DOG, CHANCE),
    "kind --positive dog --metric auc": metrics.roc_auc_score(IS_DOG, CHANCE),
    "number --positive 1 --prediction logits --logits --metric auc": metrics.roc_auc_score(
        IS_DOG, LOG_ODDS
    ),
    "kind --prediction guess --metric accuracy": metrics.accuracy_score(TRUTH, LIKELIEST),
    "kind --metric accuracy": metrics.accuracy_score(TRUTH, LIKELIEST),
    "is_dog --prediction dog --metric accuracy": metrics.accuracy_score(IS_DOG, CHANCE >= 0.5),
    "number --prediction logit --metric rmse": metrics.root_mean_squared_error(TRUTH, TABLE.logit),
    "is_dog --prediction dog --metric brier": metrics.brier_score_loss(IS_DOG, CHANCE),
}


@pytest.mark.parametrize("flags", OTHERS)
def test_the_other_metrics(flags):
    assert value_of(f"--label {flags}") == pytest.approx(OTHERS[flags])


def test_partial_credit_is_an_accuracy_only_with_at_least():
    assert value_of("--accuracy dog --at-least 0.2") == pytest.approx(CHANCE.mean())
    assert value_of("--accuracy dog --limit 0.2") == pytest.approx(1 - CHANCE.mean())


@pytest.mark.parametrize(
    ("flags", "parts"), [("", "'y'|--positive"), ("--positive spma", "'spma'|'spam', 'ham'")]
)
def test_the_positive_class_is_not_guessed(flags, parts, capsys):
    name = save("y,p\nspam,spam\nham,spam\n")
    assert_refused(name, f"--label y --prediction p --metric f1 {flags}", parts, capsys)
