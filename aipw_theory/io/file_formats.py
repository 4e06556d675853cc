"""Load each kind of source as a typed data frame, or as text whose header is still to be found."""

import csv
import io
import os
import warnings
import zipfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.exceptions import InputError, WayOut, import_extra
from aipw_theory.io.columns import format_label, make_label_key, normalize_text
from aipw_theory.io.table_config import TableOptions
from aipw_theory.io.text_reader import FileContents, TextSource, check_size, read_file, translate_read_errors
from aipw_theory.utils.formatting import format_list

_EXTENSIONS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".feather", ".arrow"), "arrow"),
    **dict.fromkeys((".rda", ".rdata", ".rds"), "r"),
    **{".dta": "dta", ".sav": "sav", ".zsav": "sav", ".sas7bdat": "sas7bdat", ".xpt": "xport"},
}
# How each format starts. This comes before the extension, which a pipe lacks and a renamed file has wrong.
_SIGNATURES = {
    **dict.fromkeys((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"), "workbook"),
    **{b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"FEA1\0": "feather 1", b"\xff" * 4: "arrow stream"},
    **{b"<stata_dta>": "dta", b"$FL2@": "sav", b"$FL3@": "sav"},
}
_FORMATS_BY_OPTION = {"separator": ("text",), "skip_rows": ("text", "workbook"), "sheet": ("workbook", "r")}
# Left to choose among all code pages, a detector misreads short files whose text is mostly numbers.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


@dataclass(frozen=True, kw_only=True)
class ValueLabels:
    """A column's Stata, SPSS or R value labels, by codes as `format_label` writes them."""

    by_code: Mapping[str, str] = field(default_factory=dict)

    def format_codes(self, codes: list[str]) -> list[str]:
        """Return a distinct name for each of `codes`: its label, with the code too if that is ambiguous."""
        if not self.by_code:
            return list(codes)
        key_counts = Counter(map(make_label_key, (*self.by_code.values(), *self.by_code, "")))
        labels = [self.by_code.get(code, code) for code in codes]
        return [
            label if label == code or key_counts[make_label_key(label)] == 1 else f"{label} ({code})".strip()
            for code, label in zip(codes, labels, strict=True)
        ]

    def find_codes(self, value: str, codes: list[str]) -> list[str]:
        """Return the `codes` that `value` matches as a code, as a label or as a formatted name."""
        return [
            code
            for code, shown in zip(codes, self.format_codes(codes), strict=True)
            if make_label_key(value) in map(make_label_key, (code, self.by_code.get(code, code), shown))
        ]


NO_LABELS = ValueLabels()


@dataclass(frozen=True, kw_only=True)
class TypedSource:
    """A source that has its own column names and types."""

    frame: pd.DataFrame
    value_labels: Mapping[str, ValueLabels] = field(default_factory=dict)


def read_r_frames(file: FileContents) -> dict[str, TypedSource]:
    """Return the top-level data frames by name. Other objects are ignored."""
    rdata = import_extra("rdata", "data")

    def build_frame(columns: dict[str, Any], attributes: Any) -> TypedSource:
        labels = {name: column[1] for name, column in columns.items() if isinstance(column, tuple)}
        columns |= {name: columns[name][0] for name in labels}
        # A matrix column, as scale() or poly() returns, becomes a column of vectors.
        columns |= {name: list(np.asarray(x)) for name, x in columns.items() if getattr(x, "ndim", 1) > 1}
        return TypedSource(
            frame=rdata.conversion.dataframe_constructor(columns, attributes), value_labels=labels
        )

    def attach_labels(values: Any, attributes: Any) -> tuple[Any, ValueLabels]:
        codes = attributes["labels"].to_series() if "labels" in attributes else pd.Series()
        return values, ValueLabels(by_code={format_label(code): str(label) for label, code in codes.items()})

    constructors = rdata.conversion.DEFAULT_CLASS_MAP | {
        "data.frame": build_frame,
        "haven_labelled": attach_labels,
        "Date": lambda days, _: pd.to_datetime(days, unit="D"),
        "POSIXct": lambda seconds, _: pd.to_datetime(seconds, unit="s"),
    }
    with warnings.catch_warnings(action="ignore"):  # rdata warns at each subclass, such as a tibble
        parsed, objects = rdata.parser.parse_data(file.data), {}
        node = parsed.object
        while node.info.type.name == "LIST":  # an .rda file is a linked list of named objects
            objects[rdata.conversion.convert(replace(parsed, object=node.tag))], node = node.value
        for name, value in (objects := objects or {"data": node}).items():
            with suppress(AssertionError, NotImplementedError):  # it cannot convert some functions and models
                objects[name] = rdata.conversion.convert(replace(parsed, object=value), constructors)
    return {str(name): value for name, value in objects.items() if isinstance(value, TypedSource)}


def load_source(source: Any, options: TableOptions) -> TypedSource | TextSource:
    """Load a pandas or polars frame, an Arrow table, a file, or a directory of Parquet files."""
    if isinstance(source, TypedSource | TextSource):  # already loaded: a pipe can be read only once
        return source
    if not isinstance(source, str | os.PathLike):
        _check_options("a data frame", "frame", options)
        return TypedSource(frame=_convert_to_frame(source))
    name, path = str(source), Path(source).expanduser()
    with translate_read_errors(name):
        if path.is_dir() or (path.is_file() and _EXTENSIONS.get(path.suffix.lower()) == "parquet"):
            _check_options(name, "parquet", options)
            return TypedSource(frame=_read_parquet_path(name, path))
    file = read_file(source)
    matches = (file_format for start, file_format in _SIGNATURES.items() if file.data.startswith(start))
    file_format = next(matches, _EXTENSIONS.get(file.suffix, "text"))
    _check_options(file.name, file_format, options)
    with translate_read_errors(file.name):
        if file_format == "text":
            return _decode_text(file, options)
        if file_format == "workbook":
            return _read_sheet(file, options.sheet)
        if file_format == "r":
            frames = read_r_frames(file)
            return frames[_select_sheet(file, list(frames), options.sheet)]
        if file_format in ("dta", "sav", "sas7bdat", "xport"):
            return _read_statistical(file, file_format, options.encoding)
        return TypedSource(frame=_read_columnar(file, file_format))


def _check_options(name: str, file_format: str, options: TableOptions) -> None:
    for option, formats in _FORMATS_BY_OPTION.items():
        if getattr(options, option) and file_format not in formats:
            raise InputError(f"`{option}` does not apply to {name}. Leave it out.")


def _convert_to_frame(source: Any) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return _cast_string_views(source)
    if isinstance(source, pd.Series) or not hasattr(source, "__arrow_c_stream__"):
        raise InputError(f"Give a data frame or the path of a file; got {type(source).__name__}.")
    with translate_read_errors("the table"):
        return _convert_arrow_table(import_extra("pyarrow", "data").table(source))


def _cast_string_views(frame: pd.DataFrame) -> pd.DataFrame:
    """Cast Arrow `string_view` columns to strings, since pyarrow can neither filter nor trim them."""
    for index, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.ArrowDtype) and dtype.pyarrow_dtype == "string_view":
            strings = import_extra("pyarrow", "data").array(frame.iloc[:, index]).cast("large_string")
            frame = frame.copy(deep=False)
            frame.isetitem(index, pd.arrays.ArrowExtensionArray(strings))
    return frame


def _decode_text(file: FileContents, options: TableOptions) -> TextSource:
    encoding = options.encoding or import_extra("chardet", "data").detect(
        file.data, include_encodings=_ENCODINGS, max_bytes=4_000_000
    ).get("encoding")
    text = TextSource(
        name=file.name, data=file.data, encoding=encoding or "utf-8", separator=options.separator
    )
    if "\0" in file.data[:4096].decode(text.encoding, "ignore"):
        raise InputError(f"{file.name} is not text, nor in another format that can be read. Save it as CSV.")
    return text


def _read_sheet(file: FileContents, sheet: Any) -> TextSource:
    """Convert a sheet to CSV with a line for each row, so that titles and codes are handled as in text."""
    if zipfile.is_zipfile(packed := io.BytesIO(file.data)):
        check_size(file.name, sum(member.file_size for member in zipfile.ZipFile(packed).infolist()))
    book = import_extra("python_calamine", "data").load_workbook(io.BytesIO(file.data))
    load_sheet = cache(partial(book.get_sheet_by_name, load_merged_cells=False))
    names = [name for name in book.sheet_names if sheet is not None or load_sheet(name).start]
    rows = load_sheet(_select_sheet(file, names, sheet)).to_python(skip_empty_area=False)
    cells = ([" ".join(format_label(cell).splitlines()) for cell in row] for row in rows)
    csv.writer(lines := io.StringIO()).writerows(cells)
    return TextSource(name=file.name, data=lines.getvalue().encode(), encoding="utf-8", separator=",")


def _select_sheet(file: FileContents, names: list[str], sheet: str | None) -> str:
    """Return the name of the only sheet or R data frame, or the one that `sheet` gives."""
    if not names:
        raise InputError(f"Cannot read {file.name}: it holds no table.")
    if sheet not in names and (sheet is not None or len(names) > 1):
        suggestions = [WayOut(f"sheet {name!r}", {"sheet": name}) for name in names[:4]]
        available = format_list(list(map(repr, names)))
        raise InputError(f"Say which sheet of {file.name} to read: it has {available}.", suggestions)
    return sheet or names[0]


def _read_parquet_path(name: str, path: Path) -> pd.DataFrame:
    """Read a file or a directory of parts with no copy in memory. A directory site=3 adds that column."""
    partitioning = "hive" if path.is_dir() else None
    files = import_extra("pyarrow.dataset", "data").dataset(path, format="parquet", partitioning=partitioning)
    return _read_dataset(name, files, files.schema)


def _read_columnar(file: FileContents, file_format: str) -> pd.DataFrame:
    pyarrow, dataset = import_extra("pyarrow", "data"), import_extra("pyarrow.dataset", "data")
    stream = pyarrow.BufferReader(file.data)
    if file_format == "feather 1":  # It is never compressed, so its size is checked already.
        return _convert_arrow_table(import_extra("pyarrow.feather", "data").read_table(stream))
    if file_format == "arrow stream":  # It does not state its size in advance.
        reader, batches, size = pyarrow.ipc.open_stream(stream), [], 0
        for batch in reader:
            check_size(file.name, size := size + batch.get_total_buffer_size())
            batches.append(batch)
        return _convert_arrow_table(pyarrow.Table.from_batches(batches, reader.schema))
    reader = dataset.ParquetFileFormat() if file_format == "parquet" else dataset.IpcFileFormat()
    fragment = reader.make_fragment(stream)
    return _read_dataset(file.name, fragment, fragment.physical_schema)


def _read_dataset(name: str, dataset: Any, schema: Any) -> pd.DataFrame:
    check_size(name, 8 * dataset.count_rows() * len(schema))
    return _convert_arrow_table(dataset.to_table())


def _convert_arrow_table(table: Any) -> pd.DataFrame:
    frame: pd.DataFrame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        # pandas would make floats of them, and so merge long IDs.
        if column.null_count and column.type in ("int64", "uint64") and name in frame:
            frame[name] = pd.arrays.ArrowExtensionArray(column)
    # Parquet itself keeps only categories of text. The others are in pandas' metadata.
    metadata = (table.schema.pandas_metadata or {}).get("columns", [])
    categories = {entry["name"] for entry in metadata if entry["pandas_type"] == "categorical"}
    return frame.astype({name: "category" for name in frame if str(name) in categories})


def _read_statistical(file: FileContents, file_format: str, encoding: str | None) -> TypedSource:
    """Read a Stata, SPSS or SAS file. pyreadstat takes iconv's names for encodings."""
    read = getattr(import_extra("pyreadstat", "data"), f"read_{file_format}")
    for_iconv = (encoding or "").replace("_", "-").replace("iso8859", "iso-8859")
    frame, metadata = read(
        io.BytesIO(file.data), encoding=for_iconv.replace("mac-roman", "macintosh") or None
    )
    labels = {
        name: ValueLabels(
            by_code={format_label(code): normalize_text(label) for code, label in by_code.items()}
        )
        for name, by_code in metadata.variable_value_labels.items()
    }
    return TypedSource(frame=frame, value_labels=labels)
