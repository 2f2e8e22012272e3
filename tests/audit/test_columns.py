"""Columns as people hold them."""

import datetime
import decimal
import uuid

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import wcgibbs as wg
from tests.oracle import close
from wcgibbs._audit.features import MISSING, as_feature

LOSSES = np.array([0.0, 1.0, 2.0, 3.0])
TABLE = {"g": ["a", "b", None, "b"], "h": [2**60, 2**60 + 1, None, 2**60 + 1]}
DAYS = [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)] * 2
TIMES = np.array(DAYS, "datetime64[ns]")
UTC = pd.Series(TIMES).dt.tz_localize("UTC")
SPANS = np.array([1, 2, 1, 2], "timedelta64[h]")
THIRDS = np.array([0.1, 1 / 3] * 2)
FRAMES = [
    pl.DataFrame(TABLE),
    pa.table(TABLE),
    pa.record_batch(TABLE),
    pd.DataFrame({"g": TABLE["g"], "h": pd.array(TABLE["h"], "Int64")}),
    pa.table(TABLE).to_pandas(types_mapper=pd.ArrowDtype),
    {name: pl.Series(values) for name, values in TABLE.items()},
]


class Tensor:
    """Acts as a PyTorch tensor that needs gradients: NumPy can read it only once it is detached."""

    dtype = "torch.float32"

    def __init__(self, values, needs_gradients=True):
        self.values, self.needs_gradients = values, needs_gradients

    def detach(self):
        return Tensor(self.values, False)

    def cpu(self):
        return self

    def __array__(self, dtype=None, copy=None):
        if self.needs_gradients:
            raise RuntimeError("Can't call numpy() on Tensor that requires grad.")
        return np.array(self.values, np.float32)


def arrow_backed(values):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values)))


def audit(losses=LOSSES, **options):
    return wg.audit(losses, gammas=[0.1], **options)


def attribute(test_cells, train_cells, test_losses=LOSSES + 1):
    return wg.attribute_gap(test_losses, LOSSES, test_cells, train_cells, num_permutations=3)


@pytest.mark.parametrize("frame", FRAMES)
def test_frames_of_any_library(frame):
    means = {("a", 2**60): 0, ("b", 2**60 + 1): 2, (None, None): 2}
    assert {(g.labels["g"], g.labels["h"]): g.mean for g in audit(by=frame).groups} == means
    split = attribute(frame, FRAMES[0].select("h", "g"))
    assert {label: cell.train_mean for label, cell in split.by_cell.items()} == means
    close([split.mix, split.within], [0, 1], atol=1e-15)


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        (pl.Series(TABLE["g"], dtype=pl.Categorical), ["a", "b", None]),
        (pl.Series(TABLE["g"], dtype=pl.Enum(["unused", "b", "a"])), ["a", "b", None]),
        (pl.Series([True, False, None, False]), [True, False, None]),
        (pl.Series([1.0, np.nan, None, 1.0]), [1.0, None]),
        (pl.Series([2**100, 1, 1, None], dtype=pl.Int128), [2**100, 1, None]),
        (pl.Series([*DAYS[:3], None]), ["2020-01-01", "2020-01-02", None]),
        (pl.Series([None] * 4), [None]),
        (pl.Series([[1], [1, 2], [1], None]), ["[1]", "[1, 2]", None]),
        (pa.array(TABLE["g"]).dictionary_encode(), ["a", "b", None]),
        (pa.chunked_array([[1, None], [2, 1]]), [1, 2, None]),
        (pa.array(TABLE["g"], pa.string_view()), ["a", "b", None]),
        (arrow_backed(pa.array(TABLE["g"], pa.string_view())), ["a", "b", None]),
        (pa.array([uuid.UUID(int=1).bytes] * 3 + [None], pa.uuid()), [str(uuid.UUID(int=1)), None]),
        (Tensor([1, 2, 2, 1]), [1, 2]),
        (pd.Index(TABLE["g"]), ["a", "b", None]),
        (pd.Series(pd.cut(LOSSES, [0, 2, 3])), ["(0, 2]", "(2, 3]", None]),
        (pd.Series(pd.arrays.SparseArray([0, 0, 1, 0])), [0, 1]),
        (pd.Series(TIMES).dt.to_period("M"), ["2020-01"]),
        (np.ma.array([1, 2, 2, 1], mask=[0, 1, 0, 0]), [1, 2, None]),
        ([(1, float("nan")), (1, float("nan")), (1, None), (2, 0)], [(1, None), (2, 0)]),
    ],
)
def test_label_columns(column, labels):
    found = [group["labels"]["g"] for group in audit(by={"g": column}).to_dict()["groups"]]
    assert len(found) == len(labels) and set(found) == set(labels)


def test_a_named_column_stands_for_by():
    for column in (pl.Series("g", TABLE["g"]), pd.Series(TABLE["g"], name="g")):
        assert {group.labels["g"] for group in audit(by=column).groups} == {"a", "b", None}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (TIMES, pd.Series(TIMES).astype("category")),
        (TIMES, pd.Categorical(DAYS)),
        (TIMES, DAYS),
        (pd.Series(TIMES), pl.Series(DAYS)),
        (pa.array(TIMES), pl.Series(TIMES).cast(pl.Datetime("ms"))),
        (TIMES + 1, pd.Series(TIMES + 1).astype(object)),
        (UTC.dt.tz_convert("Asia/Tokyo"), pl.Series(TIMES).dt.replace_time_zone("UTC")),
        (SPANS, pd.Categorical(SPANS)),
        (SPANS.tolist(), pl.Series(SPANS.astype("timedelta64[ns]"))),
        (THIRDS, THIRDS.astype("float32")),
        (THIRDS.tolist(), jnp.asarray(THIRDS, jnp.bfloat16)),
        (THIRDS.astype("float32"), THIRDS.astype("float16")),
        (THIRDS, pd.Categorical(THIRDS.astype("float32"))),
        (pd.Series(THIRDS, dtype="Float64"), pl.Series(THIRDS, dtype=pl.Float32)),
        ([0.1, 2] * 2, [decimal.Decimal("0.10"), decimal.Decimal("2.0")] * 2),
        (np.array([2**62, 2**62 + 1] * 2), np.array([2**62, 2**62 + 1] * 2, "uint64")),
        (pl.DataFrame({"g": [1, 2] * 2}), [1.0, 2.0] * 2),
        (list(zip(TIMES, "abab", strict=True)), list(zip(DAYS, "abab", strict=True))),
    ],
)
def test_equal_values_are_one_cell(one, other):
    for split in (attribute(one, other), attribute(other, one)):
        assert len(split.by_cell) == 2
        close([split.mix, split.within], [0, 1], atol=1e-15)


def test_a_narrow_column_merges_no_cells_of_a_wide_one():
    split = attribute(2.0**24 + np.array([0, 0.25, 0.5, 0.5]), np.full(4, 2**24, "float32"))
    assert [cell.train_share for cell in split.by_cell.values()] == [1, 0, 0]


def test_a_warning_if_no_cell_is_shared():
    with pytest.warns(UserWarning, match="No cell is shared.* 1, .* '1'"):
        split = attribute([1] * 4, ["1"] * 4)
    assert "No cell is shared" in split.warnings[0] and "Warning: No cell" in str(split)


def test_a_warning_if_pandas_indexes_disagree():
    frame = pd.DataFrame({"loss": LOSSES[::-1], "g": list("aabb"), "w": 1.0}, index=[5, 6, 7, 8])
    assert "index" not in str(audit(frame.loss, by=frame[["g"]], weights=frame.w).warnings)
    for options in ({"by": frame[["g"]]}, {"by": {"g": frame.g}}, {"weights": frame.w}):
        with pytest.warns(UserWarning, match="index of losses differs") as caught:
            report = audit(frame.loss.sort_values(), **options)
        assert report.warnings[0] == str(caught[0].message) and caught[0].filename == __file__
        assert [g.labels["g"] for g in report.groups] == ["b", "a"] * ("by" in options)
    with pytest.warns(UserWarning, match="index of test_losses differs"):
        assert attribute(frame.g, frame.g, frame.loss.sort_values()).warnings


@pytest.mark.parametrize(
    ("by", "message"),
    [
        (pd.DataFrame(np.eye(4)[:, :2], columns=["g", "g"]), "two columns of one name"),
        (pa.table([LOSSES, LOSSES], ["g", "g"]), "two columns of one name"),
        ({1: LOSSES, "1": LOSSES}, "two columns of one name"),
        (FRAMES[0].lazy(), "collect"),
    ],
)
def test_frames_that_are_refused(by, message):
    with pytest.raises(ValueError, match=message):
        audit(by=by)
    with pytest.raises(ValueError, match=message):
        attribute(by, by)


def test_cells_need_the_same_columns():
    with pytest.raises(ValueError, match="same columns"):
        attribute(FRAMES[0], FRAMES[0].rename({"h": "k"}))


NUMBERS = [
    lambda x: pl.Series(x),
    lambda x: pl.Series(x, dtype=pl.Float32),
    lambda x: pl.Series(x).cast(pl.Decimal(10, 2)),
    lambda x: pl.Series(x).cast(pl.Int128),
    lambda x: pl.Series(x).cast(pl.Boolean),
    lambda x: pa.array(x),
    lambda x: pa.array(x, pa.decimal128(21, 2)),
    lambda x: pa.chunked_array([pa.array(x).dictionary_encode()]),
    lambda x: pa.chunked_array([pa.array(x).cast(pa.bool_())]),
    lambda x: pd.Series(x, dtype="Int64"),
    lambda x: pd.Series(x, dtype="bool[pyarrow]"),
    lambda x: pd.Series(x, dtype=object),
    lambda x: pd.array(x, dtype="Float32"),
    lambda x: pd.Categorical(x),
]


@pytest.mark.parametrize("column", NUMBERS)
def test_numeric_columns_are_losses_and_weights_and_nulls_are_refused(column):
    close(audit(column([0, 1, 1, 1])).mean, 0.75, 1e-15)
    close(audit(LOSSES, weights=column([0, 1, 1, 1])).mean, 2, 1e-15)
    with pytest.raises(ValueError, match=r"losses .* row 2 \(nan\)"):
        audit(column([0, 1, None, 1]))
    with pytest.raises(ValueError, match=r"weights .* row 2 \(nan\)"):
        audit(weights=column([0, 1, None, 1]))


def test_numeric_frames_are_tables_and_text_is_no_number():
    table = {"a": [1, None], "b": [True, False]}
    for frame in (pl.DataFrame(table), pa.table(table), pd.DataFrame(table).convert_dtypes()):
        np.testing.assert_array_equal(wg.Measure.counting(frame).points, [[1, 1], [np.nan, 0]])
    for column in (pl.Series(["1", "2"]), pd.Series(["1", "2"]), pl.Series(DAYS), UTC):
        with pytest.raises(ValueError, match="losses must"):
            audit(column)


HOLDERS = [
    list,
    pd.Series,
    lambda x: pd.Series(x, dtype=object),
    arrow_backed,
    pl.Series,
    pa.array,
]
TOKYO = datetime.timezone(datetime.timedelta(hours=9))


@pytest.mark.parametrize(
    ("low", "high", "levels"),
    [
        (-0.5, np.inf, ["-0.5", "inf"]),
        (9, 10, ["9", "10"]),
        (*DAYS[:2], ["2020-01-01", "2020-01-02"]),
        ("2020-01-01", "2020-01-02 03:04:05", ["2020-01-01", "2020-01-02T03:04:05"]),
        (
            datetime.datetime(2020, 1, 1, 3),
            datetime.datetime(2020, 1, 1, 3, 0, 0, 500_000),
            ["2020-01-01T03:00", "2020-01-01T03:00:00.500"],
        ),
        (
            datetime.datetime(2020, 1, 1, 3, tzinfo=TOKYO),
            datetime.datetime(2020, 1, 1, 12, tzinfo=TOKYO),
            ["2019-12-31T18:00Z", "2020-01-01T03:00Z"],
        ),
        (
            datetime.timedelta(hours=-9),
            datetime.timedelta(1, 1.5),
            ["-09:00:00", "1 day, 00:00:01.5"],
        ),
        (datetime.time(9), datetime.time(10, 30), ["09:00:00", "10:30:00"]),
        ("9:00", "10:30", ["09:00:00", "10:30:00"]),
        ("13/01/2020", "01/02/2020", ["2020-01-13", "2020-02-01"]),
    ],
)
def test_numbers_and_times_are_ordered_in_every_container(low, high, levels):
    for hold in HOLDERS:
        feature = as_feature("x", hold([high, None, low, high]), np.ones(4, bool), [])
        assert feature.ordered and feature.levels == levels
        assert feature.codes.tolist() == [1, MISSING, 0, 1]


def test_periods_and_tensors_are_ordered():
    for column in (pd.Series(TIMES).dt.to_period("D"), Tensor([9, 10, 9, 10])):
        feature = as_feature("x", column, np.ones(4, bool), [])
        assert feature.ordered and feature.codes.tolist() == [0, 1, 0, 1]


def test_many_values_are_binned_alike_in_every_dtype():
    counts, live = np.random.default_rng(0).integers(0, 2**16, 2000), np.ones(2000, bool)
    times = np.datetime64("2020-01-01") + counts.astype("m8[m]")
    for one, other in [(counts.astype("uint16"), counts / 1), (times, times.astype("M8[ns]"))]:
        one, other = as_feature("x", one, live, []), as_feature("x", other, live, [])
        assert one.levels == other.levels and (one.codes == other.codes).all()
    assert all(len(level) == 10 or level.endswith(":00") for level in one.levels)  # Whole hours.


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ([UTC[0], DAYS[0]], "times that have a zone with times that have none"),
        ([DAYS[0], datetime.time(9)], "mixes dates with times of day"),
        (["01/02/2020", "02/01/2020"], "'01/02/2020' does not show which part is the day"),
        (["2020-01-01", "2020-01-02", "2020-02-30"], "'2020-02-30' is not a date"),
    ],
)
def test_times_with_no_single_reading_are_labels_with_a_warning(values, reason):
    warnings = []
    assert not as_feature("x", values, np.ones(len(values), bool), warnings).ordered
    assert "shift_in['x'] was taken as labels" in warnings[0] and reason in warnings[0]
