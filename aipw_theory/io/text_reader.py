"""Read a file's bytes within the size limit, and parse delimited text under its own line numbers."""

import bz2
import csv
import gzip
import io
import lzma
import re
import sys
import zipfile
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.exceptions import AipwTheoryError, InputError, import_extra
from aipw_theory.io.columns import is_number_type
from aipw_theory.io.table_config import TableOptions
from aipw_theory.utils.arrays import get_thread_count
from aipw_theory.utils.files import PathLike

# Past these limits, a workstation would run out of memory or take too long.
MAX_FILE_BYTES = 5 * 10**9  # once unpacked: the file and its frame are in memory together
MAX_COLUMNS = 5000  # of covariates, once expanded: each fit factorises a square matrix of this size
MAX_WIDE_ROWS, MAX_WIDE_COLUMNS = 10_000, 200_000  # the spectral method decomposes an n × n matrix
MAX_FIXED_EFFECTS = 1000  # levels of one categorical column: the time grows with their square
MAX_ENTRIES = 400_000_000  # 3.2 GB for one copy of the covariates

_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda packed: import_extra("pyarrow", "data").input_stream(packed, compression="zstd"),
}

_SEPARATORS = (",", ";", "\t", "|", " ")
_TOP_CHARACTERS = 1_000_000  # enough for the header and some rows of the widest table
_TITLE_LINES = 50  # a page of titles and notes
_CHUNK_FIELDS = 1_000_000  # parsed at once, which bounds the parser's memory
_SEGMENT_BYTES = 4 * _TOP_CHARACTERS  # so that the header is in the first segment
_NUMBER = re.compile(r"\W*\d[\d\W]*").fullmatch


@dataclass(frozen=True, kw_only=True)
class FileContents:
    """The decompressed bytes of a source. `suffix` is the extension of the decompressed file."""

    name: str
    suffix: str
    data: bytes


@dataclass(frozen=True, kw_only=True)
class TextSource:
    """A text file's bytes. `separator` is None if it is to be inferred."""

    name: str
    data: bytes
    encoding: str
    separator: str | None

    def open(self) -> io.TextIOWrapper:
        """Open the text, with every kind of line ending as a newline."""
        return io.TextIOWrapper(io.BytesIO(self.data), self.encoding)

    def find_line_offsets(self, size: int) -> list[int]:
        """Return offsets at which lines start, about `size` bytes apart, and the end. UTF-16 is not split."""
        marks = range(size, len(self.data), size) if "a\n".encode(self.encoding).endswith(b"a\n") else ()
        return sorted({0, len(self.data), *(self.data.find(b"\n", mark) + 1 for mark in marks)})

    def read_top_lines(self) -> list[str]:
        """Return the first lines, or raise if they are all blank."""
        with translate_read_errors(self.name):
            lines = [line.removeprefix("\ufeff") for line in self.open().readlines(_TOP_CHARACTERS)]
        if not any(line.strip() for line in lines):
            raise InputError(f"Cannot read {self.name}: it is empty.")
        return lines


@dataclass(frozen=True, kw_only=True)
class FirstRow:
    """The first row of a table in a text file, and its separator."""

    line: int  # from 0
    end: int  # the line after it: a quoted name may span lines
    separator: str
    fields: list[str]
    below: list[str]  # some of the following lines

    def sample_rows(self) -> list[list[str]]:
        """Return the fields of some of the rows below."""
        lines = self.below[: 20_000 // len(self.fields) + 2]
        return [row for line in lines if any(row := _split_row([line], self.separator)[0])]

    def count_max_fields(self) -> int:
        """Return the maximum number of fields in this row and in the sample."""
        return max(len(row) for row in (self.fields, *self.sample_rows()))

    def has_row_names(self) -> bool:
        """Return whether each row starts with a unique label that the header omits, as R writes tables."""
        rows = self.sample_rows()
        labels = {row[0] for row in rows if len(row) == len(self.fields) + 1 and "." not in row[0]}
        return len(labels) == len(rows) and any(row[-1] for row in rows)


def read_file(source: PathLike) -> FileContents:
    """Read and decompress all of a file, of a pipe, or of standard input for "-", exactly once."""
    piped = str(source) == "-"
    name = "standard input" if piped else str(source)
    with translate_read_errors(name):
        path = Path(source).expanduser()
        if piped:
            data = _read_stream(name, sys.stdin.buffer)
        else:
            check_size(name, path.stat().st_size)
            with path.open("rb") as file:
                data = file.read() if path.is_file() else _read_stream(name, file)
        if decompress := _DECOMPRESSORS.get(path.suffix.lower()):
            path, data = Path(path.stem), _read_stream(name, decompress(io.BytesIO(data)))
        elif path.suffix.lower() == ".zip":
            archive = zipfile.ZipFile(io.BytesIO(data))
            members = [m for m in archive.infolist() if not (m.is_dir() or m.filename.startswith("__MACOSX"))]
            if len(members) != 1:
                raise InputError(f"{name} holds {len(members):,} files. Unpack the one that you mean.")
            check_size(name, members[0].file_size)
            path, data = Path(members[0].filename), archive.read(members[0])
    return FileContents(name=name, suffix=path.suffix.lower(), data=data)


def check_size(name: str, size: int) -> None:
    """Raise if `size`, the decompressed bytes of source `name`, exceeds `MAX_FILE_BYTES`."""
    if size > MAX_FILE_BYTES:
        cause = f"{name} holds more than the limit of {MAX_FILE_BYTES / 1e9:g} GB, unpacked."
        raise InputError(cause, limit=MAX_FILE_BYTES)


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Turn a reader's failure into an error that names the source."""
    try:
        yield
    except AipwTheoryError:
        raise
    except UnicodeError as error:
        raise InputError(
            f"Cannot read {name}: it is not all text in the encoding that was tried. "
            "Save it as UTF-8, or give its `encoding`, such as cp1252, mac_roman or shift_jis."
        ) from error
    except Exception as error:  # each library has its own errors for a damaged file, with no common base
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
        raise InputError(f"Cannot read {name}: {reason.rstrip('.') or type(error).__name__}.") from error


def find_row(
    lines: list[str], separator: str | None, options: TableOptions, is_match: Callable[[list[str]], bool]
) -> FirstRow | None:
    """Return the first line past `skip_rows` that some separator splits into fields with `is_match`."""
    first = options.skip_rows
    for number in range(first, min(first + _TITLE_LINES, len(lines))):
        for candidate in [separator] if separator else _SEPARATORS:
            fields, span = _split_row(lines[number : number + _TITLE_LINES], candidate)
            if is_match(fields):
                end, below = number + span, lines[number + span : number + 2000]
                row = FirstRow(line=number, end=end, separator=candidate, fields=fields, below=below)
                if separator or candidate != " " or _has_consistent_width(row):
                    return row
    return None


def read_rows(
    text: TextSource, start: FirstRow, line: int, as_text: Collection[int], **csv_options: Any
) -> pd.DataFrame:
    """Parse the rows from `line` on, with columns named by position and line numbers as the index.

    There is a column more than the rows near the top fill, so that pandas never cuts a row short.
    """
    separator, width = start.separator, 1 + start.count_max_fields()

    def parse_segment(begin: int, stop: int, as_text: Collection[int]) -> list[pd.DataFrame]:
        file = replace(text, data=text.data[begin:stop]).open()
        for _ in range(0 if begin else line):
            file.readline()
        reader = pd.read_csv(
            file,
            sep=r"\s+" if separator == " " else separator,
            names=range(width),
            index_col=False,
            dtype=dict.fromkeys(as_text, object),
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            low_memory=False,
            chunksize=max(_CHUNK_FIELDS // width, 2000),
            **csv_options,
        )
        return list(reader)

    def parse_chunks(as_text: Collection[int]) -> list[pd.DataFrame]:
        offsets = text.find_line_offsets(max(_SEGMENT_BYTES, 20_000 * width))
        try:
            with ThreadPoolExecutor(get_thread_count()) as pool:
                return list(
                    chain.from_iterable(pool.map(parse_segment, offsets, offsets[1:], repeat(as_text)))
                )
        except pd.errors.ParserError:
            return parse_segment(0, len(text.data), as_text)  # a segment may have ended within quotes

    with translate_read_errors(text.name):
        try:
            parts = parse_chunks(as_text)
        except pd.errors.ParserError as error:
            raise _make_quote_error(text, _find_row_lines(text, start, line, width)[-1]) from error
        # Where one chunk has text, the others must not have turned 01 into 1.
        numeric = np.array([list(map(is_number_type, part.dtypes)) for part in parts])
        if mixed := np.flatnonzero(numeric.any(axis=0) & ~numeric.all(axis=0)).tolist():
            parts = parse_chunks([*as_text, *mixed])
        frame = pd.concat(parts, ignore_index=True)
        text_columns = (
            frame[i].dropna() for i, dtype in enumerate(frame.dtypes) if not is_number_type(dtype)
        )
        if b'"' in text.data and any(
            "\n" in str(cell) for column in text_columns for cell in column.unique()
        ):
            return frame.set_axis(pd.Index(_find_row_lines(text, start, line, width), name="line"))
    return frame.set_axis(pd.RangeIndex(line + 1, line + 1 + len(frame), name="line"))


def make_field_count_error(text: TextSource, line: int) -> InputError:
    """Return the error for a `line` with more fields than the header."""
    return InputError(
        f"Line {line} of {text.name} has more fields than its header. "
        "Name every column, and quote the fields that hold the separator."
    )


def _read_stream(name: str, stream: Any) -> bytes:
    buffer = io.BytesIO()
    while block := stream.read(1 << 24):
        buffer.write(block)
        check_size(name, buffer.tell())
    return buffer.getvalue()


def _find_row_lines(text: TextSource, start: FirstRow, first: int, width: int) -> list[int]:
    """Return the line on which each row starts. A quoted field may span lines, unless they look like rows."""
    lines = list(islice(text.open(), first, None))
    reader = csv.reader(lines, delimiter=start.separator, skipinitialspace=True)
    starts = [0]

    def count_numbers(line: str) -> int:
        fields = line.split(start.separator)
        return sum(bool(_NUMBER(field)) for field in fields) if len(fields) >= len(start.fields) else -1

    typical_count = max(*map(count_numbers, lines[:20]), 0)
    try:
        for fields in reader:
            spanned = lines[starts[-1] : reader.line_num]
            if len(spanned) > 1 and sum(2 * count_numbers(line) >= typical_count for line in spanned) > 1:
                raise csv.Error
            if len(fields) > width:
                raise make_field_count_error(text, first + starts[-1] + 1)
            starts.append(reader.line_num)
    except csv.Error:
        raise _make_quote_error(text, first + starts[-1] + 1) from None
    return [first + offset + 1 for offset in starts[:-1]]


def _has_consistent_width(row: FirstRow) -> bool:
    """Return whether the lines below split like `row`, which a title that names the columns fails."""
    count, widths = len(row.fields), map(len, row.sample_rows()[:3])
    return all(width in (count, count + 1) or (width, count) == (1, 2) for width in widths)


def _make_quote_error(text: TextSource, line: int) -> InputError:
    return InputError(
        f"A quote opens at line {line} of {text.name} and does not close there, so it would swallow the rows "
        "below. Remove it, or put that field in quotes and double the quotes within it."
    )


def _split_row(lines: list[str], separator: str) -> tuple[list[str], int]:
    """Return the trimmed fields of the first row in `lines`, and the number of lines that it spans."""
    stripped = (line.strip(" \n") + "\n" for line in lines)
    reader = csv.reader(stripped, delimiter=separator, skipinitialspace=True)
    try:
        return [field.replace("\n", " ").strip() for field in next(reader, [])], reader.line_num
    except csv.Error:
        return [], 1
