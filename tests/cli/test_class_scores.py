"""Lists of probabilities, and logits, against scikit-learn."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import brier_score_loss, log_loss, zero_one_loss

from tests.cli.files import assert_refused, read, save

RNG = np.random.default_rng(0)
LABELS = np.arange(12) % 3
LOGITS = (RNG.normal(size=(12, 3)) + 1.5 * np.eye(3)[LABELS]).round(3)
CHANCES = softmax(LOGITS, 1)
EXPECTED = {
    "log-loss": log_loss(LABELS, CHANCES),
    "brier": brier_score_loss(LABELS, CHANCES),
    "error": zero_one_loss(LABELS, CHANCES.argmax(1)),
}
FLAGS = "--label y --prediction p --metric"
WRITERS = {
    "a.csv": lambda frame, name: frame.to_csv(name),  # This writes [0.1 0.2 0.7].
    "a.tsv": lambda frame, name: frame.assign(p=frame.p.map(np.ndarray.tolist)).to_csv(
        name, sep="\t"
    ),
    "a.json": lambda frame, name: frame.to_json(name),
    "a.parquet": lambda frame, name: frame.to_parquet(name),
    "a.npz": lambda frame, name: np.savez(name, y=frame.y, p=np.asfortranarray(np.stack(frame.p))),
}


def only_losses(name, flags):
    (losses,) = read(name, flags).losses.values()
    return losses


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("values", "flag"), [(CHANCES, ""), (LOGITS, "--logits")], ids=["p", "z"])
def test_a_list_in_each_cell(name, values, flag):
    with np.printoptions(precision=12):
        WRITERS[name](pd.DataFrame({"y": LABELS, "p": list(values)}), name)
    for metric, expected in EXPECTED.items():
        inputs = read(name, f"{FLAGS} {metric} {flag}")
        assert inputs.losses["p"].mean() == pytest.approx(expected) and not inputs.warnings


@pytest.mark.parametrize("columns", ["z_{class}", "z_2 z_0 z_1", "z_2 z_0 z_1 --classes 2 0 1"])
def test_a_column_of_logits_for_each_class(columns):
    pd.DataFrame(LOGITS).add_prefix("z_").assign(y=LABELS).to_csv("a.csv")
    losses = only_losses("a.csv", f"--label y --metric log-loss --logits --prediction {columns}")
    assert losses.mean() == pytest.approx(EXPECTED["log-loss"])


def test_the_logit_of_a_class_that_never_occurs_is_not_dropped(capsys):
    pd.DataFrame(LOGITS).add_prefix("z_").assign(y=LABELS % 2).to_csv("a.csv")
    flags = "--label y --metric log-loss --logits --prediction z_{class}"
    assert_refused("a.csv", flags, "'z_2'|--classes", capsys)
    expected = log_loss(LABELS % 2, CHANCES, labels=[0, 1, 2])
    assert only_losses("a.csv", f"{flags} --classes 0 1 2").mean() == pytest.approx(expected)


@pytest.mark.parametrize("cell", ["{}", "[{}]", "[0 {}]"])
def test_one_logit_and_its_extremes(cell):
    labels, logits = [1, 0, 0, 1], [0.5, 2.0, 900.0, 900.0]
    name = save(
        "y,p\n" + "".join(f"{y},{cell.format(z)}\n" for y, z in zip(labels, logits, strict=True))
    )
    expected = [-np.log(expit(0.5)), -np.log(expit(-2)), 900, 0]
    np.testing.assert_allclose(only_losses(name, f"{FLAGS} log-loss --logits"), expected)
    assert only_losses(name, f"{FLAGS} error --logits").tolist() == [0, 1, 1, 0]
    brier = only_losses(name, f"{FLAGS} brier --logits").mean()
    assert brier == pytest.approx(brier_score_loss(labels, expit(logits)))


@pytest.mark.parametrize(
    ("text", "flags", "chances", "warning"),
    [
        ("dog,[.2 .8]\ncat,[.6 .4]", "--classes Cat dog", [0.8, 0.6], None),
        ("true,[.2 .8]\nfalse,[.6 .4]", "", [0.8, 0.6], None),
        ("1,[.2 .8]\n-1,[.6 .4]", "", [0.8, 0.6], None),
        ("2,[.2 .8]\n1,[.6 .4]", "", [0.8, 0.6], "classes 1 to 2"),
        ("1,[.2 .7 .1]", "", [0.7], "start at class 0"),
        ("0,[0 0]\n2,[5 5 5 5]", "--logits", [0.5, 0.25], "fewer than 4 numbers in 1 row"),
        ("0,['0.2' '0.8']\n1,[np.float32(0.6) np.float32(0.4)]", "", [0.2, 0.4], None),
        ("0,[0 0 -inf]", "--logits", [0.5], None),
        ("0,[.5 .5]", "--logits", [0.5], "look like probabilities"),
    ],
    ids=range(9),
)
def test_which_entry_is_the_true_class(text, flags, chances, warning):
    inputs = read(save(f"y,p\n{text}"), f"{FLAGS} log-loss {flags}")
    np.testing.assert_allclose(inputs.losses["p"], -np.log(chances))
    assert warning in inputs.warnings[0] if warning else not inputs.warnings


@pytest.mark.parametrize(
    ("text", "flags", "parts"),
    [
        ("dog;[.2 .8]\ncat;[.6 .4]", "error", "'y'|row 2 ('dog')|--classes"),
        ("0;[.2 .8]\n2;[.6 .4]", "error", "'y'|row 3 ('2')"),
        ("0;[.2 .7 .1]\n2;[.6 .4]", "error", "'y'|row 3 ('2')"),
        ("0;[2 -1]", "error", "'p'|row 2|--logits"),
        ("0;2.5", "log-loss", "'p'|row 2|--logits"),
        ("0;[.2 .3]", "error", "'p'|add up to 1|row 2"),
        ("0;[0 1]", "log-loss", "'p'|row 2|--clip"),
        ("0;[.2 .8]\n1;", "error", "'p'|row 3 (blank)"),
        ("0;[.2 .8]\n1;[.2 nan]", "error", "'p'|row 3"),
        ("0;[.2 ... .8]", "error --logits", "'p'|row 2"),
        ("0;[0,2 0,8]", "error --logits", "'p'|row 2"),
        ("0;[-inf -inf]", "error --logits", "'p'|row 2"),
        ("0;[.2 .8]", "error --classes 0 1 2", "'p'|3 --classes"),
    ],
    ids=range(13),
)
def test_lists_that_are_refused(text, flags, parts, capsys):
    assert_refused(save(f"y;p\n{text}"), f"{FLAGS} {flags}", parts, capsys)


def test_an_answer_in_brackets_is_only_a_wrong_answer():
    assert only_losses(save("y,p\n1,[1]\n2,2\n3,3\n"), f"{FLAGS} error").tolist() == [1, 0, 0]


def test_labels_that_are_lists_are_matched_whole():
    records = [{"y": [1, 2], "p": [1, 2]}, {"y": [3], "p": [1, 2]}]
    assert only_losses(save(json.dumps(records), "a.json"), f"{FLAGS} error").tolist() == [0, 1]
