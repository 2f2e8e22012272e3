"""`--metric` against scikit-learn, for each form of prediction. Nothing here is solved."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics

from tests.cli.files import assert_refused, read, save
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


@pytest.mark.parametrize("name", ["precision", "recall", "f1", "auc"])
def test_one_column_can_score_the_class_that_is_not_the_positive_one(name):
    flags = f"--label is_dog --prediction dog --metric {name} --positive false"
    expected = metrics.roc_auc_score(IS_DOG, CHANCE)
    if name != "auc":
        expected = getattr(metrics, f"{name}_score")(IS_DOG, CHANCE >= 0.5, pos_label=0)
    assert value_of(f"{flags} --classes false true") == pytest.approx(expected)
    name = save("is_dog,dog\n" + "1,.8\n0,.3\n0,.2\n" * 20)
    assert "may score the other one" in " ".join(read(name, flags).warnings)
    assert "other one" not in " ".join(read(name, f"{flags} --classes 0 1").warnings)


def test_any_ratio_of_two_columns(capsys):
    assert value_of("--loss number --per dog") == pytest.approx(TRUTH.sum() / CHANCE.sum())
    assert_refused("a.parquet", "--loss number --per logit", "'logit'|negative", capsys)


def test_a_mark_for_no_label_gets_a_warning():
    flags = "--label y --prediction p --metric accuracy"
    assert "label -100" in read(save("y,p\n0,0\n1,1\n-100,1\n"), flags).warnings[0]
    assert not read(save("y,p\n0,0\n1,-1\n-1,1\n"), flags).warnings
    assert "'-' counted as a class" in read(save("y,p\n-,-\n0,0\n1,1\n"), flags).warnings[0]
    assert "'?' counted as a class" in read(save("y,p\n0,0\n1,1\n?,1\n"), flags).warnings[0]
    (both,) = read(save("y,p\n0,0\n1,1\n-100,1\n?,1\n"), flags).warnings
    assert "label -100" in both and "'?' counted as a class" in both
    assert not read(save("y,p\n+,+\n-,+\n-,-\n"), flags).warnings


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("y,p\n1,13.06%\n0,5%\n", "percentages"),
        ('y,p\n1,"[[-3.4, 0], [-1, 1]]"\n', "nested lists"),
        ("y,p\n1,\"[{'label': 1, 'score': 0.9}]\"\n", "records"),
        ("y,p\n\\N,1\n0,0\n", "must hold a class|row 2"),
        ('"y" "p"\n"1" 0 1\n', "write.table"),
        ("1.0e+00 0.0e+00\n0.0e+00 0.0e+00\n", "no header"),
        ('"y"\t"p"\n"1"\t0\t1\n', "write.table"),
    ],
    ids=range(7),
)
def test_a_form_that_is_not_read_is_named(text, parts, capsys):
    assert_refused(save(text), "--label y --prediction p --metric accuracy", parts, capsys)


def test_files_joined_end_to_end_lose_their_second_header():
    shard, flags = "\ufefftrue,guess\na,a\nb,a\n", "--label true --prediction guess --metric error"
    assert read(save(shard * 2), flags).losses["guess"].tolist() == [0, 1, 0, 1]
    assert read(save("0,1\n0,1\n1,1\n"), "--loss 0").losses["0"].tolist() == [0, 1]


def test_classes_name_only_what_a_score_is_for(capsys):
    name, flags = save("y,p,q,hard\n1,.9,2,1\n0,.4,-1,1\n"), "--label y --classes 1 0 --metric"
    squared = read(name, f"{flags} squared --prediction p").losses["p"]
    assert squared == pytest.approx([0.9**2, 0.6**2])
    assert "one model" in read(name, f"{flags} error --logits --prediction p q").warnings[0]
    assert_refused(name, f"{flags} recall --prediction hard", "holds classes", capsys)
