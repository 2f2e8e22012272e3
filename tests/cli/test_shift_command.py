"""`wcgibbs shift`, on a site that errs half of the time and grows from 20% to 60% of the rows."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

from tests.cli.files import save
from wcgibbs._cli.arguments import parse
from wcgibbs._cli.inputs import shift_inputs
from wcgibbs._cli.main import main

ERROR = "--label y --prediction p --metric error --shift-in site"


def rows(at_the_weak_site):
    row = np.arange(1000)
    weak, y = row < at_the_weak_site, row // 2 % 2
    wrong = weak & (row % 2 == 0)
    return pd.DataFrame({"site": np.where(weak, "a", "b"), "y": y, "p": y ^ wrong})


@pytest.fixture(autouse=True)
def _results(_in_an_empty_folder):
    rows(200).to_csv("old.csv", index=False)
    rows(600).to_parquet("labelled.parquet")
    rows(600)[["site"]].to_json("new.json")


def run(new, flags, capsys):
    status = main(["shift", "old.csv", new, *flags.split(), "--json", "-"])
    printed, said = capsys.readouterr()
    return status, printed and json.loads(printed, parse_constant=pytest.fail), said


def read(old, new, flags):
    return shift_inputs(parse(["shift", save(old, "a.csv"), save(new, "b.csv"), *flags.split()]))


def test_new_rows_with_no_labels_get_an_estimate_and_a_gate(capsys):
    status, report, said = run("new.json", f"{ERROR} --limit 0.2 --gate estimate", capsys)
    assert report["estimate"] == pytest.approx(0.3, abs=0.005) and report["gap"] is None
    assert report["columns"][0]["name"] == "site" and report["metric"] == "error rate"
    assert status == 1 and "unlabelled" in said and "failed: the error rate" in said


@pytest.mark.exhaustive
def test_only_a_gate_changes_the_status(capsys):
    flags = ERROR.replace("error", "accuracy")
    cases = {
        "0.8": 0,
        "0.69 --gate estimate": 0,
        "0.69 --gate interval": 1,
        "0.5 --gate interval": 0,
    }
    assert {x: run("new.json", f"{flags} --at-least {x}", capsys)[0] for x in cases} == cases


@pytest.mark.exhaustive
def test_a_gate_does_not_pass_rows_that_are_unlike_the_reference(capsys):
    status, report, said = run(
        save("site\n" + "c\n" * 99), f"{ERROR} --limit 1 --gate estimate", capsys
    )
    assert status == 2 and report["estimate"] == "NaN" and "cannot decide" in said


@pytest.mark.exhaustive
def test_new_labels_measure_a_metric_and_split_its_change(capsys):
    flags = ERROR.replace("error", "f1")
    status, report, _ = run("labelled.parquet", f"{flags} --html r.html", capsys)
    before, after = (f1_score(x.y, x.p) for x in (rows(200), rows(600)))
    assert status == 0 and report["estimate"] == pytest.approx(after)
    assert report["from_features"] == pytest.approx(after - before, abs=0.01)
    assert "Shift from old.csv to labelled.parquet" in Path("r.html").read_text()
    rows(600).assign(y=lambda x: x.y.where(x.index % 5 == 0)).to_csv("some.csv")
    assert run("some.csv", flags, capsys)[1]["labelled_rows"] == 200


@pytest.mark.parametrize(
    ("new", "flags", "expected"),
    [
        ("x,l\n1,.5\n2,\n3,NA\n", "--loss l", [0.5, np.nan, np.nan]),
        ("x,y,p\n1,none,some\n2,,\n3,?,none\n", "--label y --prediction p", [1, np.nan, np.nan]),
        ("x,y,none,some\n1,some,.4,.6\n2,,.5,.5\n", "--label y", [0, np.nan]),
    ],
    ids=range(3),
)
def test_rows_without_a_label_have_no_loss(new, flags, expected):
    old = "x,l,y,p,none,some\n1,1,none,none,.9,.1\n2,2,some,none,.8,.2\n"
    flags += " --metric error" * ("--label" in flags)
    (losses,) = read(old, new, f"{flags} --shift-in x")[1].losses.values()
    np.testing.assert_equal(losses, expected)


def test_both_files_are_read_alike():
    old, new = "l,grade,site,w\n1,1,north,1\n2,A,south,2\n4,B,south,2\n", "grade;Site\n1;NORTH\n"
    with pytest.raises(ValueError, match=r"b\.csv.*--case"):
        read(old, new, "--loss l --shift-in site")
    before, after = read(old, new, "--loss l --shift-in grade site --case ignore --weights w")
    assert [x.labels for x in after.columns["shift_in"].values()] == [[1], ["north"]]
    assert before.columns["weights"].tolist() == [1, 2, 2] and after.columns["weights"] is None
    assert not after.losses and "no column 'w'" in after.warnings[0]


def test_new_labels_that_cannot_be_used():
    old, flags = "y,p,site\n0,0,a\n1,0,b\n", ERROR
    with pytest.raises(ValueError, match=r"b\.csv: it has labels, but no column 'p'"):
        read(old, "y,site\n1,a\n", flags)
    with pytest.raises(ValueError, match=r"b\.csv: column 'p'.*row 3 \(blank\)"):
        read(old, "y,p,site\n,,a\n1,,a\n", flags)
    assert "has the label '-1'" in read(old, "y,p,site\n-1,0,a\n0,0,a\n", flags)[1].warnings[0]
    with pytest.raises(SystemExit, match="2"):
        read(old, old, f"{flags} y")


def test_a_mark_for_no_label_in_most_rows_stops_the_command():
    with pytest.raises(ValueError, match=r"label '-1', yet most.*leave those cells blank"):
        read("y,p,site\n0,0,a\n1,0,b\n", "y,p,site\n-1,0,a\n-1,0,a\n0,0,a\n", ERROR)


@pytest.mark.parametrize("blank", ["", "NA"])
def test_a_column_with_no_value_in_one_file_is_missing_there(blank):
    full, empty = "l,x\n1,1.5\n2,2.5\n", f"l,x\n1,{blank}\n2,{blank}\n"
    for step in (1, -1):
        inputs = read(*[full, empty][::step], "--loss l --shift-in x")[::step]
        np.testing.assert_equal(
            [x.columns["shift_in"]["x"] for x in inputs], [[1.5, 2.5], [np.nan] * 2]
        )


def test_a_few_new_labels_may_come_in_a_file_of_their_own():
    new, flags = "id,p,site\n3,0,a\n4,0,a\n5,0,b\n", f"{ERROR} --join c.csv --on id"
    save("id,y\n5,1\n3,0\n", "c.csv")
    inputs = read("id,y,p,site\n1,0,0,a\n2,1,0,b\n", new, flags)[1]
    np.testing.assert_equal(inputs.losses["p"], [0, np.nan, 1])
    assert "2 matched a key here. That leaves 1 row" in inputs.warnings[0]
    blank = read("id,y,p,site\n3,1,0,a\n5,0,0,b\n", "id,y,p,site\n3,,0,a\n5,,0,b\n", flags)[1]
    assert blank.losses["p"].tolist() == [0, 1]
    for labels in ("id,truth\n5,1\n", "id,y\nA5,1\n"):
        save(labels, "c.csv")
        with pytest.raises(ValueError, match=r"c\.csv adds nothing"):
            read("id,y,p,site\n1,0,0,a\n2,1,0,b\n", new, flags)
    with pytest.raises(ValueError, match=r"a\.csv: the key of 2 rows is missing"):
        read("id,p,site\n1,0,a\n2,0,b\n", new, flags)


@pytest.mark.exhaustive
def test_a_ratio_is_estimated_and_audited_in_its_own_direction(capsys):
    rows(200).assign(sold=lambda x: 2 * (x.site == "b"), visits=1).to_csv("old.csv")
    flags = "--loss sold --per visits --at-least 1.2"
    status, report, _ = run("new.json", f"{flags} --shift-in site --gate estimate", capsys)
    assert status == 1 and report["metric"] == "ratio of sold to visits"
    assert report["estimate"] == pytest.approx(2 * 0.4, abs=0.01)
    assert main(["audit", "old.csv", *flags.split(), "--gamma", "0.1", "--json", "-"]) == 0
    needed = 0.6 * np.log(0.6 / 0.8) + 0.4 * np.log(0.4 / 0.2)
    assert json.loads(capsys.readouterr().out)["breaking_gamma"] == pytest.approx(needed)
