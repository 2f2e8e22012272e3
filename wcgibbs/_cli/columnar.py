"""Reads the named columns of the formats that store typed columns: Parquet, and NumPy's arrays."""

import contextlib
import functools
import zipfile
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wcgibbs._cli.cells import (
    END_ROWS,
    Cells,
    Names,
    Tick,
    Wanted,
    prefixes_of,
    require_equal_lengths,
)
from wcgibbs._cli.messages import count, quote
from wcgibbs._cli.paths import parquet_files

_TRAILING_ZEROS = r"\.0+$|(\.\d*[1-9])0+$"


def read_parquet(file: Any, wanted: Wanted, options: Namespace, tick: Tick) -> Cells:
    from pyarrow.parquet import ParquetFile

    with _reading_parquet():
        parquet = ParquetFile(file)
        header = _header(parquet.schema_arrow)
        fields = set(map(header.title, wanted.among(header)))
        table = _flat(parquet.read(list(fields), use_threads=False))
    return _cells(table, parquet.metadata.num_rows, header, wanted)


def read_parquet_folder(folder: Path, wanted: Wanted) -> Cells:
    """Reads the files as one table, in which a subfolder such as `site=north` gives a column."""
    from pyarrow import dataset, fs

    if (folder / "_delta_log").exists():
        raise ValueError("it is a Delta table, whose files still hold deleted rows. Export it.")
    if not (paths := parquet_files(folder)):
        raise ValueError("it is a folder with no .parquet file in it.")
    open_files = functools.partial(
        dataset.dataset,
        [path.absolute().as_posix() for path in paths],
        format="parquet",
        filesystem=fs.LocalFileSystem(),
        partition_base_dir=folder.absolute().as_posix(),
    )
    subfolders = {x for path in paths for x in path.relative_to(folder).parts[:-1] if "=" in x}
    with _reading_parquet():
        # Arrow would give every file the first one's types, and fill absent columns with blanks.
        parts = {part.path: part.physical_schema for part in open_files().get_fragments()}
        schema = pa.unify_schemas(list(parts.values()), promote_options="permissive")
        # Subfolders are read as text, so that 007 is not 7. Some writers store them in the files.
        keys = sorted({x.partition("=")[0] for x in subfolders}.difference(schema.names))
        by_folder = pa.schema(dict.fromkeys(keys, pa.string()))
        schema = pa.unify_schemas([schema, by_folder])
        hive = dataset.partitioning(by_folder, flavor="hive")
        files = open_files(schema=schema, partitioning=hive)
        header, stored = (
            _header(schema),
            {path: set(_header(x).titles) for path, x in parts.items()},
        )
        fields = set(map(header.title, wanted.among(header)))
        for field in fields:
            lacking = [path for path, own in stored.items() if field not in own]
            if 0 < len(lacking) < len(stored):
                raise ValueError(f"{lacking[0]} has no column {quote(field)}, as other files do.")
        outer = list(filter(prefixes_of(list(fields)), schema.names))
        table = _flat(files.to_table(outer, use_threads=False))
    cells = _cells(table, files.count_rows(), header, wanted)
    cells.notes.append(f"read {count(len(paths), 'Parquet file')}, in the order of their names")
    return cells


def read_numpy(file: Any, wanted: Wanted, options: Namespace, tick: Tick) -> Cells:
    """Reads each array as a column, or each field if the file is one array of records."""
    with _reading_numpy("it"):
        arrays = np.load(file, allow_pickle=False)
    if isinstance(arrays, np.ndarray):
        arrays = {x: arrays[x] for x in arrays.dtype.names or ()} or {wanted.stem: arrays}
    header, columns = Names(arrays), {}
    # An input with none of the columns still needs a number of rows, which any array gives.
    for field in list(map(header.title, wanted.among(header))) or header.titles[:1]:
        with _reading_numpy(f"array {quote(field)}"):
            columns[field] = _from_numpy(np.asarray(arrays[field]))
    rows = require_equal_lengths({field: len(column) for field, column in columns.items()})
    return _cells(pa.table(columns), rows, header, wanted)


@contextlib.contextmanager
def _reading_parquet() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it cannot be read as Parquet ({error}).") from None


@contextlib.contextmanager
def _reading_numpy(subject: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, pa.ArrowException, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" not in str(error):
            raise ValueError(f"{subject} cannot be read as a column ({error}).") from None
        raise ValueError(
            f"{subject} is not a plain NumPy array. Python objects are never unpickled, since that "
            "can run code. Save text with .astype(str), and numbers with .astype(float)."
        ) from None


def _from_numpy(array: np.ndarray) -> pa.Array:
    """Converts one axis to a column of values, and two axes to a column of lists."""
    if array.ndim not in (1, 2) or not array.nbytes:
        raise ValueError(f"its shape is {array.shape}, and not (rows,) or (rows, classes)")
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        dtype = np.dtype(float)
    if dtype.kind in "Mm" and np.datetime_data(dtype)[0] not in ("ms", "us", "ns"):
        dtype = np.dtype(f"{dtype.kind}8[s]")  # Arrow has no longer unit.
    values = pa.array(array.astype(dtype, copy=False).ravel())
    if len(values) == len(array):
        return values
    return pa.FixedSizeListArray.from_arrays(values, array.shape[1])


def _flat(table: pa.Table) -> pa.Table:
    return _flat(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table


def _header(schema: pa.Schema) -> Names:
    return Names(_flat(pa.Table.from_batches([], schema)).column_names)


def _cells(table: pa.Table, rows: int, header: Names, wanted: Wanted) -> Cells:
    if not rows:
        raise ValueError("it has no rows of data.")
    ends = np.r_[: min(END_ROWS, rows), max(END_ROWS, rows - END_ROWS) : rows]
    cells = Cells({}, np.arange(1, rows + 1), {int(i) + 1: {} for i in ends}, {}, header.titles)
    for name in wanted.among(header):
        field = header.title(name)
        kind = table[field].type
        cells.columns[name] = column = _arrow_column(table[field])
        if pa.types.is_decimal(kind) or pa.types.is_duration(kind):
            cells.stored_as_number[name] = np.ones(rows, bool)
        if not pa.types.is_nested(kind):
            at_ends = column.take(ends).cast(pa.string()).fill_null("").to_pylist()
            for row, cell in zip(cells.end_rows.values(), at_ends, strict=True):
                row[field] = cell
    return cells


def _arrow_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Keeps numbers, booleans, times and lists in their own types, and makes the rest text."""
    if pa.types.is_nested(column.type):
        return column
    if pa.types.is_primitive(column.type) and not pa.types.is_null(column.type):
        return column
    if pa.types.is_decimal(column.type):  # As text, 1.50 would be a different label from 1.5.
        return pc.replace_substring_regex(column.cast(pa.string()), _TRAILING_ZEROS, r"\1")
    if str(column.type) == "extension<arrow.uuid>":
        as_text: Callable[[Any], str] = str
    else:
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:  # These are bytes that are not text, such as hashes.
            as_text = bytes.hex
    cells = (None if cell is None else as_text(cell) for cell in column.to_pylist())
    return pa.chunked_array([pa.array(cells, pa.string())])
