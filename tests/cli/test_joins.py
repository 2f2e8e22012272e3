"""Columns from a second file, and several models in long format."""

import datetime

import numpy as np
import pandas as pd
import pytest

from tests.cli.files import BY_SITE, LOSSES, SITES, assert_clean, assert_refused, read, save
from wcgibbs._cli.arguments import parse
from wcgibbs._cli.inputs import gap_inputs

ORDER = [4, 0, 5, 2, 1, 3]
DAYS = [datetime.date(2020, 1, day) for day in range(1, 7)]
JOIN = f"{BY_SITE} --join b.csv --on id"
LONG = "id,m,loss,g\n1,old,1,a\n2,old,2,b\n2,new,4,b\n1,new,3,a\n"
BY_MODEL = "--loss loss --model m --on id --by g"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (range(6), np.arange(6.0)),
        (np.arange(6.0), range(6)),
        (DAYS, pd.to_datetime(DAYS)),
        ([f" e\u0301{i}" for i in range(6)], [f"é{i}" for i in range(6)]),
        (["7", "07", "007", "7e0", "7.10", "7.1"],) * 2,
        ([2**62 + i for i in range(6)],) * 2,
    ],
    ids=range(6),
)
def test_keys_match_however_each_format_spells_them(ours, theirs):
    pd.DataFrame({"id": ours, "loss": LOSSES}).to_csv("a.csv", index=False)
    pd.DataFrame({"ID": theirs, "site": SITES}).iloc[ORDER].to_parquet("b.parquet")
    assert_clean(read("a.csv", f"{BY_SITE} --join b.parquet --on id"))


def test_several_keys_and_several_files():
    frame = pd.DataFrame({"i": [0, 1] * 3, "j": list("aabbcc"), "loss": LOSSES, "site": SITES})
    frame[["i", "j"]].to_json("a.json", orient="records")
    frame.iloc[ORDER].drop(columns="site").to_csv("b.csv", sep=";", decimal=",")
    frame[::-1].to_parquet("c.parquet")
    assert_clean(read("a.json", f"{BY_SITE} --join b.csv --join c.parquet --on i j"))


@pytest.mark.parametrize(
    ("first", "second", "flags", "parts"),
    [
        ("1,1\n2,2\n3,4", "id,site\n1,a", JOIN, "2 rows|b.csv|id = '2' (row 3), id = '3' (row 4)"),
        ("1,1\n2,2", "id,site\n1,a\n2,b\n1,c", JOIN, "b.csv|repeated|id = '1' (rows 2 and 4)"),
        ("1,1\n1,2", "id,site\n1,a", JOIN, "a.csv|repeated|(rows 2 and 3)|--cluster"),
        ("1,1\n,2", "id,site\n1,a\n,b", JOIN, "a.csv|'id'|row 3 (blank)"),
        ("x,1", "id,site\nX,a", JOIN, "id = 'x'|id = 'X'|--case ignore"),
        ("1,1", "key,site\n1,a", JOIN, "b.csv|no column 'id'"),
        ("1,1", "id,sites\n1,a", JOIN, "a.csv and b.csv|Did you mean 'sites'"),
        ("1,1\n2,2", "id,site,loss\n2,a,9\n1,b,1.0", JOIN, "b.csv|'loss' differs|: row 2 ('9')."),
        ("1,1\n2,2", "id,site\n2,#REF!\n1,a", JOIN, "b.csv|'site'|row 2 ('#REF!')"),
        ("1,1\n2,2", "site\na", f"{BY_SITE} --join b.csv", "2 rows|has 1|--on"),
        ("1,1\n2,2", "id,site\n2,a\n1,b", f"{BY_SITE} --join b.csv", "another order|--on 'id'"),
    ],
    ids=range(11),
)
def test_a_join_that_could_pair_the_wrong_rows(first, second, flags, parts, capsys):
    save(second, "b.csv")
    assert_refused(save(f"id,loss\n{first}", "a.csv"), flags, parts, capsys)


def test_clusters_may_share_a_key_and_unused_rows_are_reported():
    save("id,site\nC,#REF!\nB,south\nA,north\n", "b.csv")
    inputs = read(save("id,loss\na,1\nb,2\na,4\n"), f"{JOIN} --cluster id --case ignore")
    assert inputs.columns["by"]["site"].by_row().tolist() == ["north", "south", "north"]
    (warning,) = inputs.warnings
    assert "Left out 1 row of b.csv" in warning and "id = 'C' (row 2)" in warning


def test_both_files_of_a_gap_are_joined():
    save("id,site\n1,a\n2,b\n3,c\n", "b.csv")
    files = save("id,loss\n3,1\n1,2\n", "train.csv"), save("id,loss\n2,1\n", "test.csv")
    inputs = gap_inputs(parse(["gap", *files, *JOIN.split()]))
    assert [x.columns["site"].by_row().tolist() for x in inputs] == [["c", "a"], ["b"]]


def test_long_format_gives_what_wide_format_gives():
    inputs = read(save(LONG), BY_MODEL)
    assert {k: x.tolist() for k, x in inputs.losses.items()} == {"old": [1, 2], "new": [3, 4]}
    assert inputs.columns["by"]["g"].by_row().tolist() == ["a", "b"]


def test_long_predictions_are_joined_to_their_labels():
    save("id,y\n2,0\n1,1\n", "b.csv")
    name = save("id,m,p\n1,a,.8\n1,b,.7\n2,b,.1\n2,a,.4\n")
    flags = "--label y --prediction p --metric log-loss --join b.csv --model m --on id"
    losses = read(name, flags).losses
    np.testing.assert_allclose([losses["a"], losses["b"]], -np.log([[0.8, 0.6], [0.7, 0.9]]))


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (LONG + "3,old,1,a\n", "'new' has no row for 1 example|id = '3' (row 6)"),
        (LONG + "2,new,1,b\n", "m = 'new' and id = '2' (rows 4 and 6)"),
        (LONG.replace("4,b", "4,c"), "'g' must be the same for 'new' as for 'old'|row 4 ('c')"),
        (LONG.replace("1,new,3", "1,new,x"), "'loss'|row 5 ('x')"),
        (LONG.replace("1,new", "1,"), "'m'|row 5 (blank)"),
        (LONG + "".join(f"1,{i},1,a\n" for i in range(99)), "101 models|limit of 100"),
    ],
    ids=range(6),
)
def test_long_format_that_is_not_complete(text, parts, capsys):
    assert_refused(save(text), BY_MODEL, parts, capsys)


@pytest.mark.parametrize("key", ["filename", None])
def test_any_shared_key_in_another_order_stops_a_join_by_position(key, capsys):
    frame = pd.DataFrame({"loss": LOSSES, "site": SITES, "fold": [0, 1] * 3}).rename_axis(key)
    frame[["loss", "fold"]].to_csv("a.csv")
    frame[["site"]].iloc[ORDER].to_csv("b.csv")
    assert_refused("a.csv", f"{BY_SITE} --join b.csv", f"another order|--on {key or ''!r}", capsys)
    frame[["site"]].assign(fold=[1, 0] * 3).to_csv("b.csv")
    assert_clean(read("a.csv", f"{BY_SITE} --join b.csv"))


def test_a_join_by_position_warns_of_rows_that_pandas_shuffled():
    pd.DataFrame({"loss": LOSSES}).to_parquet("a.parquet")
    pd.DataFrame({"site": SITES}).iloc[ORDER].to_parquet("b.parquet")
    assert "b.parquet were shuffled" in read("a.parquet", f"{BY_SITE} --join b.parquet").warnings[0]


def test_an_example_with_no_prediction_stops_an_audit(capsys):
    save("id,y\n1,0\n2,1\n3,1\n", "b.csv")
    name, flags = save("id,p\n2,0\n1,0\n"), "--label y --prediction p --metric error"
    flags += " --join b.csv --on id"
    assert_refused(name, flags, "1 row of b.csv|id = '3' (row 4)|--subset", capsys)
    save("id,p_0,p_1\n1,1,0\n2,1,0\n3,1,0\n", "c.csv")
    pattern = "--label y --prediction p_{class} --metric error --join c.csv --on id"
    assert_refused(save("id,y\n1,0\n2,1\n", "d.csv"), pattern, "--subset", capsys)
    inputs = read(name, f"{flags} --subset")
    assert inputs.losses["p"].tolist() == [1, 0] and "Left out 1 row" in inputs.warnings[0]
