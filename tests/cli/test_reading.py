"""From files as people save them to losses and columns. Nothing here compiles."""

import decimal
import json
import tracemalloc
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter
from pyarrow import parquet
from sklearn.metrics import brier_score_loss, log_loss

from tests.cli.files import BY_SITE, CLEAN, LOSSES, SITES, assert_clean, assert_refused, read, save
from wcgibbs._cli import cells
from wcgibbs._cli.arguments import parse
from wcgibbs._cli.main import main

SEMICOLONS = "loss;site\n0,125;north\n1,5;south\n2,25;é, ouest\n0,75;north\n3;south\n0,5;north\n"
SPACED = pd.DataFrame({"loss": LOSSES, "site": SITES}).to_csv(sep=" ", index=False)
BINARY = "--label y --prediction p --metric"
STRAY_QUOTES = 'l\tnote\n1\t"Why not\n2\tx\n3\t12"\n4\ty\n'
DATED = "--loss l --shift-in d"
CLASSES = "cat,dog,eel,best,truth\n.7,.2,.1,cat,cat\n.5,.3,.2,cat,dog\n.1,.1,.8,eel,eel\n"


SAVED = {
    "clean": CLEAN,
    "decimal commas": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "separated by spaces": SPACED,
    "aligned with spaces": "Run 4\r\n\r\n" + SPACED.replace("5 ", "5    ").replace("\n", " \r\n  "),
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed ends": CLEAN.replace("north\n", "north\r\n").rstrip(),
    "title": "Results, run 4, final\n\n" + CLEAN,
    "title that is a column's name": "Loss;\n;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("south\n", "south\n\n , \n") + ",\n",
    "header case": CLEAN.replace("loss,site", "LOSS,Site"),
    "spaces": CLEAN.replace("loss,site", " loss , site ").replace("1.5,south", " 1.5 , south "),
    "separate accent": CLEAN.replace("é", "e\u0301"),
    "trailing separator": CLEAN.replace("north\n", "north,\n"),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_to_save_gives_the_clean_result(way):
    assert_clean(read(save(SAVED[way]), BY_SITE))


def test_what_is_skipped_is_said(capsys):
    read(save("Title\n" + SAVED["empty rows"]), BY_SITE)
    said = capsys.readouterr().err
    assert "header is row 2" in said and "skipped 5 empty rows" in said


@pytest.mark.parametrize("flags", ["--loss loss", "--loss loss --by site"])
def test_numpy_text_is_read_by_its_header(flags):
    np.savetxt("a.txt", np.c_[np.arange(6) % 2, LOSSES], header="site loss")
    assert read("a.txt", flags).losses["loss"].tolist() == LOSSES


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("age loss size \n1 2 3 \n4   6 \n", "row 3 has 2 cells"),
        ("age loss\n1 2\n# 3 4\n", "row 3 has 3 cells"),
        ("log loss\n1\n2\n", "Did you mean 'log loss'"),
        ("The loss of run 4\nlos,site\n1,a\n", "Did you mean 'los'"),
    ],
    ids=["blank cell", "row commented out", "name of two words", "name in a title"],
)
def test_spaces_do_not_give_a_wrong_column(text, parts, capsys):
    assert_refused(save(text), "--loss loss", parts, capsys)


def test_a_file_name_is_no_pattern():
    save("loss,site\n9,x\n", "a1.csv")
    assert_clean(read(save(CLEAN, "a[1].csv"), BY_SITE))


def test_nested_fields():
    records = [{"run": {"Loss": x}, "site": s} for x, s in zip(LOSSES, SITES, strict=True)]
    save("\n\n".join(map(json.dumps, records)), "a.jsonl")
    table = pa.Table.from_pylist(records)
    table = table.set_column(1, "site", table["site"].dictionary_encode())
    parquet.write_table(table, "a.parquet", row_group_size=4)
    for name in ("a.jsonl", "a.parquet"):
        assert_clean(read(name, "--loss run.loss --by site"))
        with pytest.raises(ValueError, match=r"Did you mean 'run\.Loss'"):
            read(name, "--loss run")


def test_a_workbook_is_searched_for_its_table():
    with xlsxwriter.Workbook("a.XLSX") as book:
        book.add_worksheet("Notes").write("A1", "Read me")
        book.add_worksheet("Empty")
        sheet = book.add_worksheet("Rows")
        sheet.write("B2", "Results")
        sheet.write_column("B4", ["Loss", *LOSSES])
        sheet.write_column("C4", ["Site", *SITES])
    assert_clean(read("a.XLSX", BY_SITE))
    with pytest.raises(ValueError, match=r"row 5 \('north'\)"):
        read("a.XLSX", "--loss site")
    with pytest.raises(ValueError, match="no column 'loss'"):
        read("a.XLSX", f"{BY_SITE} --sheet notes")


def test_rows_keep_their_order_and_numbers_in_a_long_file():
    text = "loss,note\n" + "".join(f"{i},\n" for i in range(101_000))
    assert (read(save(text), "--loss loss").losses["loss"] == np.arange(101_000)).all()
    with pytest.raises(ValueError, match="row 101004"):
        read(save(text + '1,"two\nlines"\nNA,\n'), "--loss loss")


REFUSED = [
    (CLEAN + "8.125,Total\n", BY_SITE, "row 8|'Total'|totals row"),
    (CLEAN + "1.354,Mean\n", "--loss loss", "row 8|totals row"),
    (CLEAN + "8.125,everyone\n", "--loss loss", "row 8|'loss'|sum of the others"),
    (CLEAN + "1.354,\n", "--loss loss", "row 8|'loss'|mean of the others"),
    (CLEAN.replace("site\n", "site\nnats,\n"), BY_SITE, "'loss'|row 2 ('nats')|units"),
    ('loss\n"1,234"\n"2,500"\n7\n', "--loss loss", "'loss'|row 2|row 3|--decimal"),
    (CLEAN.replace("1.5", '"1,5"'), BY_SITE, "'loss'|row 3|--decimal"),
    ("loss;w\n0,5;1.200\n1,5;900\n", "--loss loss --weights w", "'w'|row 2|--decimal"),
    (CLEAN, "--loss loss --decimal comma", "'loss'|row 2 ('0.125')"),
    (CLEAN.replace("1.5", "1,5"), BY_SITE, "row 3|3 cells"),
    (CLEAN + "4\n", BY_SITE, "row 8|1 cell"),
    (CLEAN.replace("1.5,", '1.5,"'), BY_SITE, "quotes|row 3"),
    *((CLEAN.replace("1.5", x), BY_SITE, "'loss'|row 3") for x in ("", "NA", "Infinity", "1e999")),
    ("loss\n" + "x\n" * 8, "--loss loss", "row 6 ('x') and 3 more"),
    (CLEAN.replace("0.125,north", "0.125,North"), BY_SITE, "'site'|row 2 ('North')|--case"),
    ("loss,u\n1,ab\n2,AB\n", "--loss loss --cluster u", "'u'|row 3|--case"),
    ("loss,u\n1,ab\n2,\n", "--loss loss --cluster u", "'u'|row 3 (blank)"),
    (CLEAN, "--loss los", "no column 'los'|Did you mean 'loss'"),
    ("loss,loss\n1,2\n", "--loss loss", "2 columns are named 'loss'"),
    (CLEAN, "--accuracy loss", "'loss'|between 0 and 1|row 3"),
    ("loss,w\n1,-1\n2,1\n", "--loss loss --weights w", "'w'|negative|row 2"),
    ("l,x\n" + "1,4\n" * 20 + "1,4O\n", "--loss l --shift-in x", "'x'|row 22|--categorical"),
    ("y,p\n1,.5\n1,0\n0,1\n0,0\n", f"{BINARY} log-loss", "'p'|row 3 ('0'), row 4 ('1').|--clip"),
    ("y,p\nyes,.5\nno,.2\n", f"{BINARY} log-loss", "'y'|--positive"),
    ("y,p\n1,.5\n,.2\n", f"{BINARY} log-loss", "'y'|row 3 (blank)"),
    ("y,p\ncat,Cat\ndog,dog\n", f"{BINARY} error", "'p'|row 2|--case"),
    ("y,p\ncat,0\ndog,1\n", f"{BINARY} error", "'p'|none of the classes"),
    (CLASSES.replace(".5,.3", ".8,0"), "--label truth --metric log-loss", "'dog'|row 3|--clip"),
    (CLASSES.replace(".5,.3", ".5,.9"), "--label truth --metric log-loss", "add up to 1|row 3"),
    (CLASSES, "--label truth --prediction cat dog --metric log-loss", "'truth'|row 4 ('eel')"),
    (CLEAN.encode("cp1252"), BY_SITE, "--encoding"),
    (STRAY_QUOTES, "--loss l", "row 2|--quotes text"),
    (STRAY_QUOTES.replace("\t", ","), "--loss l", "row 2|--quotes text"),
    ("l,g\n1,a\n2,#DIV/0!\n", "--loss l --by g", "'g'|row 3 ('#DIV/0!')"),
    ("l,g\n1,a\n2,#N/A\n", "--loss l --cluster g", "'g'|row 3 ('#N/A')"),
    ("l,d\n1,01/01/2020\n2,01/02/2020\n", DATED, "'d'|row 3 ('01/02/2020')|--dates"),
    ("l,d\n1,13/01/2020\n2,14/01/2020\n", f"{DATED} --dates mdy", "'d'|row 2|not a date"),
    ("l,d\n1,13/01/2020\n2,01/14/2020\n", DATED, "'d'|row 3|not a date"),
    ("l,d\n1,2020-01-01\n2,2020-01-02\n4,soon\n", DATED, "'d'|row 4 ('soon')|--categorical"),
    ("l,d\n1,2020-01-01 09:00Z\n2,2020-01-02\n", DATED, "'d'|row 3|zone"),
    ("y,p\nyes,.5\nno,.2\n", f"{BINARY} squared", "'y'|--positive"),
    ("y,p\nyes,.5\nno,.2\n", f"{BINARY} log-loss --positive si", "'y'|'si'"),
    ("y,p\n0,.5\n1,1\n2,.2\n", f"{BINARY} error", "'y'|row 4|0 or 1"),
    ("loss\n", "--loss loss", "no rows"),
    ("", "--loss loss", "empty"),
    ("loss\n1\n\x1b[2J\n", "--loss loss", r"row 3 ('\x1b[2J')"),
]


@pytest.mark.parametrize(("content", "flags", "parts"), REFUSED, ids=range(len(REFUSED)))
def test_bad_input_is_named(content, flags, parts, capsys):
    assert_refused(save(content), flags, f"results.csv|{parts}", capsys)


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.jsonl", "absent.csv"])
def test_an_unreadable_file_is_named(name, capsys):
    if name.startswith("a."):
        save(CLEAN, name)
    assert main(["audit", name, "--loss", "loss"]) == 2
    assert name in capsys.readouterr().err


LOSSES_OF = [
    ('l\n"1,234"\n7\n', "--loss l --decimal comma", [1.234, 7]),
    ('l\n"1,234"\n"1,000.5"\n', "--loss l --decimal point", [1234, 1000.5]),
    ("l\n1.234,5\n0,5\n", "--loss l --decimal comma", [1234.5, 0.5]),
    ("l\n0,5\n1,234\n", "--loss l", [0.5, 1.234]),
    ("l,x\n1,a\n5,Total\n", "--loss l --no-totals", [1, 5]),
    ("l,x\n1,Average\n5,Average\n", "--loss l", [1, 5]),
    ("l,x\n+1e1,é\n".encode("cp1252"), "--loss l --encoding cp1252", [10]),
    ("a\nTrue\nfalse\n0.75\n", "--accuracy a", [0, 1, 0.25]),
    ("y,p\n1,3\n2,1.5\n", f"{BINARY} squared", [4, 0.25]),
    ("y,p\n1,3\n2,1.5\n", f"{BINARY} absolute", [2, 0.5]),
    ("y,p\n1,1.0\n0,True\n2,2.0e0\n", f"{BINARY} error", [0, 1, 0]),
    ("y,p\ncat,Cat\ndog,CAT\n", f"{BINARY} error --case ignore", [0, 1]),
    ("y,p\ncat,Cat\ndog,dog\n", f"{BINARY} error --case keep", [1, 0]),
    ("y,p\n1,3\n0,7\n1,8\n", f"{BINARY} error --threshold 5", [1, 1, 0]),
    ("y,p\n1,.8\n0,.4\n", f"{BINARY} log-loss", -np.log([0.8, 0.6])),
    ("y,p\nYes,.8\nNo,.4\n", f"{BINARY} log-loss --positive yes", -np.log([0.8, 0.6])),
    (
        "y,p0,p1\n1,.2,.8\n0,.6,.4\n",
        "--label y --prediction p0 p1 --metric log-loss",
        -np.log([0.8, 0.6]),
    ),
    (STRAY_QUOTES, "--loss l --quotes text", [1, 2, 3, 4]),
    (STRAY_QUOTES, "--loss l --quotes pair", [1, 4]),
    ('l,note\n1,"a\nb, c"\n2,"d\ne"\n', "--loss l", [1, 2]),
    ("y,p\n" + "3,3\n4,4\n" * 99 + "7,7\n8,8.5\n", f"{BINARY} error", [0] * 199 + [1]),
    ("y,p\nyes,.8\nno,.4\n", f"{BINARY} absolute --positive yes", [0.2, 0.4]),
    ("y,p\nno,.1\nno,.1\n", f"{BINARY} log-loss --positive yes", -np.log([0.9, 0.9])),
    ("y,p\nno,.1\nno,.7\n", f"{BINARY} error --positive yes", [0, 1]),
    (CLASSES, "--label truth --metric error", [0, 1, 0]),
    (CLASSES, "--label truth --prediction best --metric error", [0, 1, 0]),
]


@pytest.mark.parametrize(("content", "flags", "expected"), LOSSES_OF, ids=range(len(LOSSES_OF)))
def test_losses(content, flags, expected):
    (losses,) = read(save(content), flags).losses.values()
    np.testing.assert_allclose(losses, expected, 1e-14)


@pytest.mark.parametrize(
    ("prefix", "flags"),
    [
        ("", ""),
        ("", "--prediction eel --prediction cat --prediction dog"),
        ("p_", "--prediction p_{class}"),
        ("p_", "--prediction p_dog p_cat p_eel"),
    ],
)
def test_a_probability_for_each_class(prefix, flags):
    name = save(CLASSES.replace("cat,dog,eel", f"{prefix}cat,{prefix}dog,{prefix}eel"))
    (losses,) = read(name, f"--label truth --metric log-loss {flags}").losses.values()
    rows = [[0.7, 0.2, 0.1], [0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]
    assert losses.mean() == pytest.approx(log_loss(["cat", "dog", "eel"], rows))


def test_models_whose_names_end_in_a_class_stay_apart():
    name = save("y,m_0,m_1\n1,.8,.7\n0,.4,.1\n")
    losses = read(name, "--label y --prediction m_0 m_1 --metric log-loss").losses
    np.testing.assert_allclose(list(losses.values()), -np.log([[0.8, 0.6], [0.7, 0.9]]))


@pytest.mark.parametrize(
    ("flags", "expected", "warning"),
    [
        ("log-loss --clip 0.01", -np.log([0.01, 0.6]), "clipped up to 0.01 in 1 row"),
        ("error", [1, 0], "0.5 or more"),
        ("absolute --weights y", [1, 0.4], "Left out 1 row"),
    ],
)
def test_what_is_changed_is_said(flags, expected, warning):
    inputs = read(save("y,p\n1,0\n0,.4\n"), f"{BINARY} {flags}")
    np.testing.assert_allclose(inputs.losses["p"], expected)
    assert warning in inputs.warnings[0]


def test_columns_keep_their_meaning():
    name = save("l,age,zip,kind,user\n1,30,007,NA,a\n2,NA,7,,b\n4,41.5,7.0,x, a\n")
    columns = read(name, "--loss l --by zip kind --shift-in age kind --cluster user").columns
    assert columns["by"]["zip"].by_row().tolist() == ["007", 7, 7]
    assert columns["by"]["kind"].by_row().tolist() == columns["shift_in"]["kind"].by_row().tolist()
    assert columns["by"]["kind"].by_row().tolist() == ["NA", None, "x"]
    np.testing.assert_equal(columns["shift_in"]["age"], [30, np.nan, 41.5])
    assert columns["cluster"].tolist() == [0, 1, 0]
    named = read(name, "--loss l --shift-in zip --categorical zip").columns["shift_in"]
    assert named["zip"].by_row().tolist() == ["007", 7, 7]


def test_the_brier_score_of_text_labels():
    losses = read(save("y,p\nyes,.8\nno,.4\nno,.1\n"), f"{BINARY} squared --positive yes").losses
    assert losses["p"].mean() == pytest.approx(brier_score_loss([1, 0, 0], [0.8, 0.4, 0.1]))


@pytest.mark.parametrize("first", [0, 1])
def test_unnamed_class_columns_are_taken_in_order(first):
    name = save(f"y,a,b,c\n{first},.7,.2,.1\n{first + 2},.5,.3,.2\n")
    inputs = read(name, "--label y --prediction a b c --metric log-loss")
    np.testing.assert_allclose(inputs.losses["model"], -np.log([0.7, 0.2]))
    assert f"in that order as the probabilities of the classes {first} to" in inputs.warnings[0]


@pytest.mark.parametrize("metric", ["log-loss", "error --threshold 0.5", "squared"])
def test_the_probability_of_the_other_class_gets_a_warning(metric):
    name = save("y,p\n" + "yes,.2\nno,.9\nno,.7\nno,.4\n" * 10)
    (warning,) = read(name, f"{BINARY} {metric} --positive yes").warnings
    assert "constant guess" in warning and "--positive" in warning
    assert not read(name, f"{BINARY} {metric} --positive no").warnings


def test_class_columns_in_the_wrong_order_get_a_warning():
    name = save("y,a,b,c\n" + "0,.8,.1,.1\n1,.1,.8,.1\n2,.1,.1,.8\n" * 10)
    flags = "--label y --metric log-loss --prediction"
    assert "worse than the 1.099" in read(name, f"{flags} c a b").warnings[-1]
    assert "worse" not in read(name, f"{flags} a b c").warnings[-1]


def test_a_limit_that_reads_like_an_accuracy_gets_a_warning():
    name = save("correct\n" + "1\n" * 7 + "0\n" * 3)
    (warning,) = read(name, "--accuracy correct --limit 0.8").warnings
    assert "limit is on the error" in warning and "--limit 0.2" in warning
    assert "never reached" in read(name, "--accuracy correct --limit 80").warnings[0]
    assert not read(name, "--accuracy correct --limit 0.4").warnings


def test_negative_numbers_may_have_exponents():
    options = parse(
        ["audit", "a.csv", "--loss", "l", "--limit", "-1e-3", "--range", "-2.E+1", "-1."]
    )
    assert options.limit == -0.001 and options.range == [-20, -1]


@pytest.mark.parametrize(
    ("early", "late", "flags"),
    [
        ("2020-02-03", "2020-03-02", ""),
        ("2020/2/3", "2020/3/2", "--dates dmy"),
        ("03.02.2020", "02.03.2020", "--dates dmy"),
        ("2/3/20 12:00 AM", "3/2/20 0:00:00", "--dates mdy"),
        ("3 Feb 2020", "02-Mar-2020", ""),
        ('"February 3, 2020"', '"Mar 2, 2020"', ""),
    ],
)
def test_dates_as_people_write_them(early, late, flags):
    name = save(f"l,d\n1,{late}\n2,NA\n4,{early}\n")
    column = read(name, f"{DATED} {flags}").columns["shift_in"]["d"]
    assert (column.entries == np.array(["2020-03-02", "2020-02-03"], "M8")).all()
    assert column.present.tolist() == [True, False, True]


def test_one_date_can_settle_the_order_and_versions_are_no_dates():
    name = save("l,d,v\n1,01/02/2020,1.2.10\n2,01/13/2020,3.11.12\n")
    columns = read(name, f"{DATED} v").columns["shift_in"]
    assert (columns["d"].entries == np.array(["2020-01-02", "2020-01-13"], "M8")).all()
    assert columns["v"].labels == ["1.2.10", "3.11.12"]
    assert read(name, f"{DATED} --categorical d").columns["shift_in"]["d"].labels[0] == "01/02/2020"


def test_infinity_is_a_number_in_a_feature_and_many_words_get_a_warning():
    name = save("l,x,y\n1,inf,1\n2,-Infinity,2\n4,NA,3\n9,5,<5\n")
    inputs = read(name, "--loss l --shift-in x y")
    np.testing.assert_equal(inputs.columns["shift_in"]["x"], [np.inf, -np.inf, np.nan, 5])
    assert "'y' is mostly numbers" in inputs.warnings[0] and "'<5'" in inputs.warnings[0]


def save_workbook(*rows):
    """A tuple is a formula and its stored value. The table starts at B1."""
    with xlsxwriter.Workbook("a.xlsx") as book:
        sheet = book.add_worksheet()
        for i, row in enumerate(rows):
            for j, cell in enumerate(row, 1):
                if isinstance(cell, tuple):
                    sheet.write_formula(i, j, cell[0], None, cell[1])
                else:
                    sheet.write(i, j, cell)
    return "a.xlsx"


def test_merged_cells_hold_their_value_in_every_row():
    index = pd.MultiIndex.from_product([list("abc"), ["x", "y"], range(50)], names=list("ghi"))
    pd.DataFrame({"l": 1.0}, index).to_excel("a.xlsx", startrow=2, startcol=1)
    by = read("a.xlsx", "--loss l --by g h").columns["by"]
    assert list(zip(*(x.by_row() for x in by.values()), strict=True)) == [x[:2] for x in index]


@pytest.mark.parametrize("extension", ["xls", "ods"])
def test_workbooks_that_libreoffice_saved(extension):
    """From B2, l is 1 to 4; g is a merged over two rows, b and b; and h is x, y, =1/0 and =NA()."""
    name = str(Path(__file__).with_name("workbooks") / f"merged_and_errors.{extension}")
    alone, by_merged = read(name, "--loss l"), read(name, "--loss l --by g")
    assert alone.losses["l"].tolist() == [1, 2, 3, 4] and not alone.warnings
    if extension == "ods":
        assert any("merged cell" in sentence for sentence in by_merged.warnings)
    else:
        assert by_merged.columns["by"]["g"].by_row().tolist() == list("aabb")
    with pytest.raises(ValueError, match="'h' holds a spreadsheet's error in: row 5"):
        read(name, "--loss l --by h")


def test_a_hidden_sheet_comes_after_a_visible_one():
    with xlsxwriter.Workbook("a.xlsx") as book:
        for title, loss in {"Old": 9, "New": 1}.items():
            book.add_worksheet(title).write_column("A1", ["l", loss])
        book.worksheets()[1].activate()
        book.worksheets()[0].hide()
    assert read("a.xlsx", "--loss l").losses["l"] == [1]
    assert read("a.xlsx", "--loss l --sheet old").losses["l"] == [9]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1], [("=SQRT(-1)", "#NUM!")], [2]], r"row 3 \('#NUM!'\)"),
        ([[1], [2], [("=NA()", "#N/A")]], r"row 4 \('#N/A'\)"),
        ([[1, "a"], [2, ("=1/0", "#DIV/0!")]], r"'g' holds a spreadsheet's error in: row 3"),
        ([[1, "a"], [2, "#FIELD!"]], r"'g' holds a spreadsheet's error in: row 3"),
        ([[("=1+1", 0)], [("=1+2", 0)]], "formulas in column 'l' all hold 0"),
        ([[1], [("=1+2", "")], [2]], "formulas in column 'l' all hold 0 or nothing"),
    ],
)
def test_errors_and_formulas_that_were_never_calculated(rows, message):
    with pytest.raises(ValueError, match=message):
        read(save_workbook(["l", "g"], *rows), "--loss l --by g")


def test_calculated_formulas_are_read_and_other_columns_do_not_matter():
    name = save_workbook(["l", "x"], [("=1-1", 0), ("=1+1", 0)], [("=1+2", 3), ("=1/0", "#DIV/0!")])
    assert read(name, "--loss l").losses["l"].tolist() == [0, 3]


def test_a_date_that_the_workbook_library_cannot_hold(capsys):
    with xlsxwriter.Workbook("a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["l", 1])
        sheet.write("B2", -1e20, book.add_format({"num_format": "yyyy-mm-dd"}))
    assert main(["audit", "a.xlsx", "--loss", "l"]) == 2
    assert "a.xlsx: it cannot be read as a workbook" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--decimal comma"])
def test_a_stored_number_ignores_the_decimal_mark(flags):
    rows = [[1.125, "0,5"], ["2,5", "0,5"]]
    save("\n".join(json.dumps({"l": x, "text": y}) for x, y in rows), "a.jsonl")
    decimals = {"l": [decimal.Decimal("1.125"), decimal.Decimal("2.5")]}
    parquet.write_table(pa.table(decimals), "a.parquet")
    for name in (save_workbook(["l", "text"], *rows), "a.jsonl", "a.parquet"):
        assert read(name, f"--loss l {flags}").losses["l"].tolist() == [1.125, 2.5]
    assert read("a.parquet", f"--loss l --by l {flags}").columns["by"]["l"].labels == [1.125, 2.5]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": {"l": 1, "l": 2}}', "row 2 has the key 'a.l' twice"),
        ('{"a": {"l": 1}, "a": {"l": 2}}', "row 2 has the key 'a' twice"),
        ('{"a": {"l": 1}, "a.l": 2}', "row 2 has the key 'a.l' twice"),
        ('{"a":' * 50_000 + "1" + "}" * 50_000, "row 2 is nested too deeply"),
    ],
    ids=range(4),
)
def test_json_that_has_no_single_reading(line, message):
    name = save('{"a": {"l": 1}, "unused": 1, "unused": 2}\n' + line, "a.jsonl")
    with pytest.raises(ValueError, match=f"a.jsonl: {message}"):
        read(name, "--loss a.l")


def test_json_fields_that_nobody_named_are_not_flattened():
    text = json.dumps({"l": 1, "k" * 20_000: dict.fromkeys(range(5000), 0)})
    name = save(text, "a.jsonl")
    tracemalloc.start()
    losses = read(name, "--loss l").losses
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert losses["l"] == [1] and peak < 50 * len(text)  # Flattening takes 1,400 times the file.


def test_each_name_is_normalised_only_a_few_times(monkeypatch):
    titles, calls, caseless = [f"c{i}" for i in range(200)], [], cells.caseless
    monkeypatch.setattr(cells, "caseless", lambda text: calls.append(text) or caseless(text))
    name = save(",".join(titles) + "\n" + ",".join("1" * 200))
    assert len(read(name, f"--loss {' '.join(titles)}").losses) == 200
    assert len(calls) < 20 * 200


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16)])
def test_uuids_are_clusters_and_groups(kind):
    ids = [uuid.UUID(int=2**127 + i) for i in (0, 1, 0)]
    table = pa.table({"l": [1, 2, 4], "u": pa.array([x.bytes for x in ids], kind)})
    parquet.write_table(table, "a.parquet")
    columns = read("a.parquet", "--loss l --cluster u --by u").columns
    assert columns["cluster"].tolist() == [0, 1, 0]
    assert list(map(uuid.UUID, columns["by"]["u"].by_row())) == ids
