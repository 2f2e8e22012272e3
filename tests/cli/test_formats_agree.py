"""A column gives the same audit whichever file format or data frame holds it."""

import datetime
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import wcgibbs as wg
from wcgibbs._audit.arguments import live_labels
from wcgibbs._audit.features import as_feature
from wcgibbs._cli.arguments import parse
from wcgibbs._cli.inputs import audit_inputs
from wcgibbs._cli.main import main

ROWS = range(600)
START = datetime.datetime(2021, 1, 1)
TOKYO = datetime.timezone(datetime.timedelta(hours=9))
HOUR = datetime.timedelta(hours=1)
LOSSES = (np.random.default_rng(0).random(600) + (np.arange(600) >= 450)).round(6)
DAYS = [START.date() + 24 * i * HOUR for i in ROWS]
ORDERED = {
    "integer": [i * 7 % 400 for i in ROWS],
    "rate": [[1e-7, 0.5, 2.0, 1.25][i % 4] for i in ROWS],
    "number": [i / 8 if i % 10 else np.inf for i in ROWS],
    "day": DAYS,
    "time": [START + 1.25 * i * HOUR for i in ROWS],
    "zoned": [START.replace(tzinfo=TOKYO) + 5 * i * HOUR for i in ROWS],
    "clock": [datetime.time(i % 24, i % 7) for i in ROWS],
    "duration": [i % 50 * HOUR for i in ROWS],
}
LABELS = {"text": [["north", "é, ouest"][i % 2] for i in ROWS], "flag": [i % 3 > 0 for i in ROWS]}
COLUMNS = {name: [*x[:5], None, *x[6:]] for name, x in (ORDERED | LABELS).items()}
TABLE = pa.table({"loss": LOSSES, **COLUMNS})


def write_workbook(path):
    frame = pl.from_arrow(TABLE).with_columns(pl.col("zoned", "number").cast(pl.String))
    frame = frame.with_columns(pl.col("duration").dt.total_hours() / 24)
    frame.write_excel(path, column_formats={"duration": "[h]:mm:ss"})


WRITERS = {
    "csv": lambda path: TABLE.to_pandas().to_csv(path, index=False),
    "tsv": lambda path: TABLE.to_pandas().to_csv(path, sep="\t", decimal=","),
    "jsonl": lambda path: path.write_text(
        "\n".join(json.dumps(row, default=str) for row in TABLE.to_pylist())
    ),
    "parquet": lambda path: parquet.write_table(TABLE, path),
    "xlsx": write_workbook,
}
FRAMES = {
    "pandas": TABLE.to_pandas,
    "pandas with Arrow": lambda: TABLE.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda: pl.from_arrow(TABLE),
    "pyarrow": lambda: TABLE,
}


def as_audited(name, by, shift_in):
    """All that an audit keeps of a column: its groups, and its codes as a feature."""
    live, warnings = np.ones(len(ROWS), bool), []
    groups, feature = live_labels(by, name, live), as_feature(name, shift_in, live, warnings)
    assert feature.ordered == (name in ORDERED) and not warnings
    return groups.labels, groups.codes.tolist(), feature.levels, feature.codes.tolist()


@pytest.mark.parametrize("holder", [*WRITERS, *FRAMES])
def test_every_kind_of_column(holder, tmp_path):
    if holder in FRAMES:
        by = shift_in = FRAMES[holder]()
    else:
        WRITERS[holder](path := tmp_path / f"a.{holder}")
        flags = ["--loss", "loss", "--by", *COLUMNS, "--shift-in", *COLUMNS]
        flags += ["--decimal", "comma"] * (holder == "tsv")  # As a label, 1,125 is ambiguous.
        inputs = audit_inputs(parse(["audit", str(path), *flags]))
        assert (inputs.losses["loss"] == LOSSES).all() and not inputs.warnings
        by, shift_in = inputs.columns["by"], inputs.columns["shift_in"]
    for name, values in COLUMNS.items():
        assert as_audited(name, by[name], shift_in[name]) == as_audited(name, values, values), name


def test_a_drift_is_found_and_described_in_dates(tmp_path, capsys):
    WRITERS["csv"](path := tmp_path / "a.csv")
    flags = "--loss loss --shift-in day --by flag --gamma 0.1 --json -"
    assert main(["audit", str(path), *flags.split()]) == 0
    columns = {"shift_in": {"day": COLUMNS["day"]}, "by": {"flag": COLUMNS["flag"]}}
    report = wg.audit(LOSSES, gammas=[0.1], **columns)
    assert json.loads(capsys.readouterr().out) == json.loads(report.to_json())
    name, sign, day = report.slices[0].description.split()
    assert (name, sign) == ("day", ">")
    assert abs(datetime.date.fromisoformat(day) - DAYS[449]).days <= 3
    # The late rows' share can grow from 1/4 to 0.4566, where the KL of the two coins is 0.1.
    assert report.feature_curve.risk[0] == pytest.approx(LOSSES.mean() + 0.2066, abs=0.02)
