"""Opens the command's inputs, unpacks them, and hands each to the reader of its format."""

import contextlib
import os
import re
import sys
import tempfile
import zipfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from wcgibbs._cli.cells import Cells, Wanted
from wcgibbs._cli.columnar import read_numpy, read_parquet, read_parquet_folder
from wcgibbs._cli.delimited import read_delimited
from wcgibbs._cli.json_files import read_json, read_json_lines
from wcgibbs._cli.paths import STANDARD_INPUT, input_paths
from wcgibbs._cli.workbooks import read_workbook
from wcgibbs._report.progress import progress_bar

_READERS: dict[str, Callable[..., Cells]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], read_workbook),
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_lines),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".npy", ".npz"], read_numpy),
    ".json": read_json,
}
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_ARCHIVES = (".npz", ".xlsx", ".xlsm", ".ods")
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_NOT_READ = (".xz", ".zip", ".7z", ".tar", ".tgz", ".feather", ".arrow", ".orc", ".avro", ".h5")
# A pipe has no extension, so its first bytes name its format.
_STARTS = {".json": rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[\s*[{[])', ".parquet": rb"PAR1\x15"}
# Any file may unpack to `_ALWAYS_UNPACKED` bytes, and a large one to `_MOST_RATIO` times its size.
_ALWAYS_UNPACKED, _MOST_RATIO, _MOST_UNPACKED = 2**29, 200, 2**34
_BLOCK = 2**20


class Source:
    """One input, which can be read several times. `name` stands for it in messages."""

    def __init__(self, path: Path, options: Namespace, closing: contextlib.ExitStack) -> None:
        self.name = "standard input" if path is STANDARD_INPUT else str(path)
        self.is_folder = path is not STANDARD_INPUT and path.is_dir()
        self._path, self._options, self._closing = path, options, closing
        self._codec = _CODECS.get(path.suffix.lower())
        unpacked = Path(path.stem) if self._codec else path
        self._stem, self._suffix = unpacked.stem, unpacked.suffix.lower()
        self._file: Any = None

    def read(self, names: Iterable[str], optional: Iterable[str] = ()) -> Cells:
        """Reads the columns `names`, and those of the `optional` ones that the input has."""
        required = list(names)
        wanted = Wanted(list(dict.fromkeys([*required, *optional])), set(required), self._stem)
        try:
            if self.is_folder:
                return read_parquet_folder(self._path, wanted)
            self._file = self._file or self._open()
            return self._read_file(self._file, wanted)
        except UnicodeError:
            raise ValueError(
                f"{self.name}: it is not {self._options.encoding or 'UTF-8'} text. Name its "
                "encoding, as in --encoding cp1252. If it is compressed or in another format, save "
                "it with that extension, such as .csv.gz or .xlsx."
            ) from None
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def _read_file(self, file: Any, wanted: Wanted) -> Cells:
        read = _READERS.get(self._suffix, read_delimited)
        file.seek(0)
        with progress_bar(self._options.progress, "read", _size(file), "B") as bar:
            return read(file, wanted, self._options, lambda: bar.update(file.tell() - bar.n))

    def _open(self) -> Any:
        """Opens the input as a file in which the readers can seek.

        Libraries are handed an open file, since they would take its name for a pattern or a URL.
        """
        if self._suffix in _PICKLES:
            raise ValueError(
                "it is a pickle, which can run code when it is loaded, so it is never read. Save "
                "the rows as Parquet, or the arrays with numpy.savez."
            )
        if self._suffix in _NOT_READ:
            raise ValueError(
                f"{self._suffix} files are not read. Save the table as Parquet, CSV or JSON, which "
                "may be compressed as .gz, .zst or .bz2."
            )
        if self._path is not STANDARD_INPUT:
            file: Any = self._closing.enter_context(self._path.open("rb"))
        elif sys.stdin is None or sys.stdin.isatty():
            raise ValueError("nothing is piped into it.")
        else:
            file = sys.stdin.buffer
        if self._path is STANDARD_INPUT or not file.seekable():
            file = self._copy(file, _MOST_UNPACKED)
            starts = (suffix for suffix, start in _STARTS.items() if re.match(start, file.peek()))
            self._suffix = self._suffix or next(starts, "")
        limit = min(max(_ALWAYS_UNPACKED, _MOST_RATIO * _size(file)), _MOST_UNPACKED)
        if self._codec:
            try:
                file = self._copy(pa.CompressedInputStream(file, self._codec), limit)
            except OSError as error:
                if error.errno:  # This is a fault of the disk, and not of the file's content.
                    raise
                raise ValueError(f"it cannot be unpacked as {self._codec} ({error}).") from None
        if not file.peek(1):
            raise ValueError("the file is empty.")
        if self._suffix in _ARCHIVES:
            with contextlib.suppress(zipfile.BadZipFile):  # Its reader will say what is wrong.
                _require_size(sum(x.file_size for x in zipfile.ZipFile(file).infolist()), limit)
        return file

    def _copy(self, stream: Any, limit: int) -> Any:
        """Copies a stream to a temporary file, which is deleted when the inputs are closed."""
        copy = self._closing.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        while block := stream.read(_BLOCK):
            _require_size(copy.tell() + len(block), limit)
            copy.write(block)
        copy.seek(0)
        return copy


@contextlib.contextmanager
def open_sources(options: Namespace) -> Iterator[list[Source]]:
    """Yields a source for each file that the command is about, and then for each `--join` file."""
    with contextlib.ExitStack() as closing:
        yield [Source(path, options, closing) for path in input_paths(options)]


def _size(file: Any) -> int:
    return os.fstat(file.fileno()).st_size


def _require_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"it holds more than {limit / 2**20:,.0f} MiB when unpacked, which is the limit for "
            "this input. Save it as a plain file, with no compression."
        )
