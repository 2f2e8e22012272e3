"""JSON documents, compressed files, pipes, folders and arrays give what a clean CSV file gives."""

import bz2
import gzip
import io
import json
import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tests.cli.files import BY_SITE, CLEAN, LOSSES, SITES, assert_clean, assert_refused, read, save
from wcgibbs._cli import json_files, sources
from wcgibbs._cli.arguments import parse

FRAME = pd.DataFrame({"loss": LOSSES, "site": SITES}, index=[5, 3, 10, 1, 2, 0])
RECORDS = FRAME.to_dict("records")
LINES = FRAME.to_json(orient="records", lines=True)
DOCUMENTS = {
    **{x: FRAME.to_json(orient=x) for x in ("records", "columns", "index", "split", "table")},
    "indented": "\ufeff\n" + FRAME.to_json(orient="index", indent=2).replace("\n", "\r\n"),
    "lists": json.dumps({"seed": 3, "epochs": [1, 2], "Loss": LOSSES, "site": SITES}),
    "header row": json.dumps([["loss", "site"], *FRAME.to_numpy().tolist()]),
    "a column in another order": json.dumps(
        {"loss": FRAME.loss.to_dict(), "site": FRAME.site.sort_index().to_dict()}
    ),
    "one object a line": "\n" + LINES,
}


@pytest.mark.parametrize("layout", DOCUMENTS)
def test_the_layouts_of_a_json_document(layout):
    assert_clean(read(save(DOCUMENTS[layout], "a.json"), BY_SITE))


def test_columns_without_names():
    assert_clean(read(save(FRAME.to_json(orient="values"), "a.json"), "--loss 0 --by 1"))
    for text in (json.dumps(LOSSES), FRAME.loss.to_json()):
        assert read(save(text, "losses.json"), "--loss losses").losses["losses"].tolist() == LOSSES


@pytest.mark.parametrize("layout", ["columns", "index", "split", "table"])
def test_the_index_of_pandas_is_a_column(layout):
    by = read(save(DOCUMENTS[layout], "a.json"), "--loss loss --by index").columns["by"]
    assert by["index"].by_row().tolist() == list(FRAME.index)


def test_a_path_leads_to_the_rows(capsys):
    document = {"loss": 9, "results": {"v1.2": RECORDS}, "runs": [0, FRAME.to_dict("list")]}
    name = save(json.dumps(document), "a.json")
    assert_clean(read(name, f"{BY_SITE} --rows results.v1.2"))
    assert_clean(read(name, f"{BY_SITE} --rows runs.1"))
    assert_refused(name, "--loss loss", "--rows 'results.v1.2'", capsys)
    assert_refused(name, "--loss loss --rows result", "Did you mean 'results'", capsys)
    assert_refused(name, "--loss loss --rows loss", "not a table", capsys)


def nested(levels):
    return '[{"loss": 1, "x": ' + "[" * (levels - 2) + "]" * (levels - 2) + "}]"


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ('[{"loss": 1},\n{"loss": 2]', "line 2, column 11"),
        ('[{"loss": 1}, 2]', "row 2 is not an object"),
        ('[{"loss": 1}, {"los": 2}]', "'loss'|row 2 (blank)"),
        ('{"los": [1, 2]}', "Did you mean 'los'"),
        ('{"loss": [1, 2], "site": ["a"]}', "'loss' has 2 rows, but 'site' has 1"),
        ('{"loss": [1], "loss": [2]}', "'loss' twice"),
        ('{"loss": {"0": 1, "0": 2}}', "'loss' twice"),
        ('{"columns": ["loss", "loss"], "data": [[1, 2]]}', "'loss' twice"),
        ('{"columns": ["loss", "site"], "data": [[1, "a"], [2]]}', "row 2|2 cells"),
        ("[]", "no rows"),
        ("7", "not a table"),
        (nested(201), "200 levels"),
        (nested(100_000), "200 levels"),
    ],
    ids=range(13),
)
def test_a_document_that_is_no_table(text, parts, capsys):
    flags = BY_SITE if "site" in text else "--loss loss"
    assert_refused(save(text, "a.json"), flags, f"a.json|{parts}", capsys)


def test_only_a_document_has_a_limit_on_its_size(monkeypatch, capsys):
    assert read(save(nested(200), "a.json"), "--loss loss").losses["loss"] == [1]
    monkeypatch.setattr(json_files, "_MOST_BYTES", 100)
    assert_clean(read(save(LINES, "a.json"), BY_SITE))
    assert_refused(save(DOCUMENTS["records"], "a.json"), BY_SITE, "limit|JSON Lines", capsys)


PACKERS = {
    "gz": lambda data: gzip.compress(data[:20]) + gzip.compress(data[20:]),
    "ZST": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
}
CONTENTS = {
    "csv": CLEAN.encode(),
    "json": DOCUMENTS["split"].encode(),
    "jsonl": LINES.encode(),
    "parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("packing", PACKERS)
def test_compressed_files(packing, capsys):
    for suffix, content in CONTENTS.items():
        assert_clean(read(save(PACKERS[packing](content), f"a.{suffix}.{packing}"), BY_SITE))
    for content in (PACKERS[packing](CONTENTS["csv"])[:-5], CLEAN):
        assert_refused(save(content, f"a.{packing}"), BY_SITE, "cannot be unpacked", capsys)


def test_the_limit_on_the_unpacked_size(monkeypatch, capsys):
    monkeypatch.setattr(sources, "_ALWAYS_UNPACKED", 2**10)
    np.savez_compressed("a.npz", loss=np.zeros(10**5))
    for name in ("a.npz", save(gzip.compress(b"loss\n" + b"0\n" * 10**6), "a.csv.gz")):
        assert_refused(name, "--loss loss", f"{name}|when unpacked", capsys)
    losses = np.random.default_rng(0).random(1000)  # These unpack to twice their size.
    pd.DataFrame({"loss": losses}).to_csv("a.csv.gz")
    assert (read("a.csv.gz", "--loss loss").losses["loss"] == losses).all()


def pipe_in(content, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


@pytest.mark.parametrize("suffix", CONTENTS)
def test_standard_input(suffix, monkeypatch):
    pipe_in(CONTENTS[suffix], monkeypatch)
    assert_clean(read("-", BY_SITE))


def test_standard_input_can_be_read_twice_and_is_named(monkeypatch, capsys):
    pipe_in(b"y,a,b\na,.9,.1\nb,.6,.4\n", monkeypatch)
    assert read("-", "--label y --metric error").losses["{class}"].tolist() == [0, 1]
    pipe_in(b"", monkeypatch)
    assert_refused("-", BY_SITE, "standard input|empty", capsys)
    save(CLEAN, "-")
    assert_clean(read("./-", BY_SITE))


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs a name for a pipe")
def test_a_pipe_that_the_shell_names():
    out, into = os.pipe()
    os.write(into, CONTENTS["jsonl"])
    os.close(into)
    assert_clean(read(f"/dev/fd/{out}", BY_SITE))
    os.close(out)


def test_a_folder_of_parquet_files(capsys):
    Path("run/_temporary").mkdir(parents=True)
    FRAME[:4].to_parquet("run/part-0.parquet")
    FRAME[4:5].astype({"loss": int}).to_parquet("run/part-1.parquet")
    FRAME[5:].to_parquet("run/part-2.snappy.parquet")
    FRAME.to_parquet("run/_temporary/part-0.parquet")
    save("", "run/_SUCCESS")
    assert_clean(read("run", BY_SITE))
    assert "3 Parquet files" in capsys.readouterr().err
    FRAME[["loss"]].to_parquet("run/part-3.parquet")
    assert_refused("run", BY_SITE, "part-3.parquet has no column 'site'", capsys)
    with pytest.raises(SystemExit, match="2"):
        parse(["audit", "run", "--loss", "loss", "--json", "run/part-0.parquet"])


def test_the_subfolders_of_a_partitioned_table_are_a_column(capsys):
    FRAME.to_parquet("run", partition_cols=["site"])
    inputs = read("run/", BY_SITE)
    found = zip(inputs.losses["loss"], inputs.columns["by"]["site"].by_row(), strict=True)
    assert sorted(found) == sorted(zip(LOSSES, SITES, strict=True))
    assert "3 Parquet files" in capsys.readouterr().err
    Path("run/_delta_log").mkdir()
    assert_refused("run", BY_SITE, "Delta", capsys)
    Path("empty").mkdir()
    assert_refused("empty", BY_SITE, "no .parquet file", capsys)


def test_subfolders_keep_their_spelling_whoever_wrote_them():
    frame = pd.DataFrame({"loss": [1, 2], "site": ["007", "7"]})
    frame.to_parquet("pandas", partition_cols=["site"])
    pl.from_pandas(frame).write_parquet("polars", partition_by="site")
    for name in ("pandas", "polars"):
        assert read(name, BY_SITE).columns["by"]["site"].by_row().tolist() == ["007", 7]


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "longdouble"])
def test_numpy_arrays(dtype):
    losses = np.array(LOSSES, dtype)
    np.savez("a.npz", loss=losses[:, None], site=SITES, seed=3, notes=np.array([{}]))
    np.save("loss.npy", losses)
    np.save("site.npy", np.char.encode(SITES, "utf-8"))
    np.save("records.npy", np.rec.fromarrays([losses, SITES], names="loss,site"))
    assert_clean(read("a.npz", BY_SITE))
    assert_clean(read("loss.npy", f"{BY_SITE} --join site.npy"))
    assert_clean(read("records.npy", BY_SITE))


def test_numpy_dates_are_ordered():
    months = np.arange("2020-01", "2020-07", dtype="M8[M]")
    np.savez("a.npz", loss=LOSSES, month=months)
    column = read("a.npz", "--loss loss --shift-in month").columns["shift_in"]["month"]
    assert (column.to_numpy() == months).all()


class Trap:
    """Unpickling this makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled(capsys):
    np.savez("a.npz", loss=np.array([Trap()]))
    np.save("loss.npy", np.array([Trap()]))
    pickles = [save(pickle.dumps(Trap()), name) for name in ("a.pkl", "b.npz", "b.npy")]
    for name in ("a.npz", "loss.npy", *pickles):
        assert_refused(name, "--loss loss", f"{name}|pickle", capsys)
    assert not Path("unpickled").exists()


def test_a_format_that_is_not_read_is_not_mistaken_for_text(capsys):
    assert_refused(save(b"\xfd7zXZ", "a.csv.xz"), "--loss loss", ".xz files|Parquet", capsys)


def test_arrays_that_are_no_columns(capsys):
    np.savez("a.npz", loss=LOSSES, site=SITES[:5], cube=np.ones((6, 2, 2)), wide=np.ones((6, 2)))
    assert_refused("a.npz", BY_SITE, "'loss' has 6 rows, but 'site' has 5", capsys)
    assert_refused("a.npz", "--loss cube", "'cube'|(6, 2, 2)", capsys)
    assert_refused("a.npz", "--loss wide", "'wide'|not one value a row", capsys)
    assert_refused(save(Path("a.npz").read_bytes()[:-9], "b.npz"), BY_SITE, "b.npz", capsys)
    with zipfile.ZipFile("c.npz", "w") as archive:
        archive.writestr("loss", CLEAN)
    assert_refused("c.npz", "--loss loss", "c.npz|'loss'", capsys)
