"""Read any source as a table of named scalar columns, without blank rows and summary rows."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.exceptions import InputError
from aipw_theory.io.columns import (
    MAX_SCALE_LEVELS,
    Column,
    NumberFormat,
    format_cell,
    get_column_types,
    infer_number_format,
    is_number_type,
    normalize_text,
)
from aipw_theory.io.file_formats import NO_LABELS, ValueLabels, load_source
from aipw_theory.io.summary_rows import find_summary_rows
from aipw_theory.io.table_config import TableOptions
from aipw_theory.io.text_reader import TextSource, find_row, make_field_count_error, read_rows
from aipw_theory.utils.arrays import Index, Mask
from aipw_theory.utils.formatting import format_list, parse_number

# As Python, NumPy, JSON, PostgreSQL and R print a vector of numbers. (1,234) is a negative amount.
_PRINTED_VECTOR = re.compile(r"(?i)(\[|\{|c\(|\((?=.*, ))(?=.*\d)([-+\d.e,\s]|nan)+[]})]\s*").fullmatch

UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.\d+|__index_level_\d+__").fullmatch


@dataclass(frozen=True, kw_only=True)
class Table:
    """The rows that hold data, and their positions in the input."""

    frame: pd.DataFrame
    types: Mapping[str, Any]  # of its columns, which pandas is slow to list
    index: pd.Index[Any]  # of the whole input: its own, or its line numbers
    positions: Index  # of each row of `frame` in `index`
    from_index: list[str]  # the columns that were a named index
    notation: NumberFormat
    value_labels: Mapping[str, ValueLabels]
    vectors: Mapping[str, list[str]]  # the columns that replaced each column of vectors
    extra_rows: int  # totals, means and further headers, which were left out

    def get_value_labels(self, name: str) -> ValueLabels:
        """Return the value labels of column `name`, which may be empty."""
        return self.value_labels.get(name, NO_LABELS)


def expand_vectors(
    frame: pd.DataFrame, required: Sequence[str], options: TableOptions
) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    """Replace each vector covariate `v` by `v[0]`, `v[1]`, ... Return the frame and the new names."""
    parts, scalars = {}, {*required, *options.categorical}
    explicit = {*required, *options.declared, *(name.rpartition("[")[0] for name in options.declared)}
    text_names = [name for name, dtype in get_column_types(frame).items() if dtype.kind in "OU"]
    for name in text_names if len(frame) else ():
        if name not in explicit and (options.covariates is not None or name in options.exclude):
            continue
        cell = frame[name].iloc[frame[name].notna().argmax()]
        if pd.api.types.is_list_like(cell):
            if name in scalars:
                raise InputError(f"Column {name!r} holds vectors, so it can only be a numeric covariate.")
            parts[name] = _stack_vectors(frame[name], options)
        # A few printed values may be intervals such as [0,5], and their dummies lose no information.
        elif name not in scalars and _PRINTED_VECTOR(str(cell)) and frame[name].nunique() > MAX_SCALE_LEVELS:
            parts[name] = _stack_vectors(frame[name].str.strip("c([{}]) ").str.findall(r"[^,\s]+"), options)
    expanded = pd.concat([frame.drop(columns=list(parts)), *parts.values()], axis=1) if parts else frame
    return expanded, {name: part.columns.tolist() for name, part in parts.items()}


def read_table(
    source: Any, required: Sequence[str], options: TableOptions, as_text: Collection[str] = ()
) -> Table:
    """Read `source`. In text, the header is the first line that names the `required` columns.

    The columns in `as_text` are not read as numbers, so that 007 is not 7.
    """
    requested = [*required, *options.declared, *options.exclude, *options.missing_by_column]
    loaded = load_source(source, options)
    if isinstance(loaded, TextSource):
        frame, notation = _read_delimited(loaded, required, requested, options, as_text)
        from_index, labels = list[str](), dict[str, ValueLabels]()
    else:
        frame, from_index = append_named_index(_densify_columns(loaded.frame))
        labels = dict(loaded.value_labels)
        notation = infer_number_format(options.decimal, options.thousands)
    original_names = frame.columns.tolist()
    names = _match_names([str(name).strip() for name in original_names], requested)
    if names != original_names:
        frame = frame.set_axis(names, axis=1)
    if len(set(names)) < len(names):
        frame = _drop_duplicate_columns(frame, required, options)
    frame, vectors = expand_vectors(frame, required, options)
    check_columns(requested, [*names, *chain.from_iterable(vectors.values())])
    index, positions = frame.index, np.flatnonzero(_find_nonblank_rows(frame, required[0]))
    if len(positions) < len(frame):
        frame = frame.iloc[positions]
    types = get_column_types(frame)
    if (extra := find_summary_rows(frame, types, required) if len(frame) else np.zeros(0, dtype=bool)).any():
        frame, positions = frame[~extra], positions[~extra]
    if not len(frame):
        raise InputError("The table has no rows of data.")
    if isinstance(loaded, TextSource):
        index, positions = frame.index, np.arange(len(frame))
    return Table(
        frame=frame,
        types=types,
        index=index,
        positions=positions,
        from_index=names[len(names) - len(from_index) :],
        notation=notation,
        value_labels={
            name: labels[old] for name, old in zip(names, original_names, strict=True) if old in labels
        },
        vectors=vectors,
        extra_rows=int(extra.sum()),
    )


def append_named_index(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return `frame` with each named level of its index as a last column too, and their names."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named:
        frame = pd.concat([frame, frame.index.to_frame()[named]], axis=1)
    return frame, list(map(str, named))


def check_columns(names: Sequence[str], columns: Sequence[str]) -> None:
    """Raise if one of `names` is not in `columns`."""
    present = set(columns)
    for name in (name for name in names if name not in present):
        close = difflib.get_close_matches(name.casefold(), known := {c.casefold(): c for c in columns}, n=1)
        shown = format_list([repr(column[:30]) for column in columns])
        hint = f"Did you mean {known[close[0]]!r}?" if close else f"Its columns are: {shown or 'none'}."
        raise InputError(f"The table has no column {name!r}. {hint}")


def _stack_vectors(column: Column, options: TableOptions) -> pd.DataFrame:
    """Return one column for each element. A missing cell becomes a row of NaN."""
    name, is_present = str(column.name), column.notna().to_numpy()
    cells = column[is_present]
    try:
        vectors = np.array(cells.tolist(), dtype=float).reshape(len(cells), -1)
    except ValueError, TypeError:
        lengths = np.array([np.size(np.array(cell, dtype=object)) for cell in cells])
        index = (lengths != lengths[0]).argmax()
        cause = f"of lengths {lengths.min()} to {lengths.max()}" if index else "that are not all numbers"
        cause = f"holds vectors {cause}, such as {format_cell(cells, index)}"
        raise options.make_column_error(name, cause, "exclude") from None
    values = np.full((len(column), vectors.shape[1]), np.nan)
    values[is_present] = vectors
    return pd.DataFrame(values, column.index, [f"{name}[{i}]" for i in range(values.shape[1])], copy=False)


def _densify_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` without sparse columns, on which pandas does every operation one column at a time."""
    if not any(isinstance(dtype, pd.SparseDtype) for dtype in frame.dtypes.tolist()):
        return frame
    arrays = (column.array for _, column in frame.items())
    dense = (array.to_dense() if isinstance(array, pd.arrays.SparseArray) else array for array in arrays)
    return pd.DataFrame(dict(enumerate(dense)), frame.index).set_axis(frame.columns, axis=1)


def _drop_duplicate_columns(
    frame: pd.DataFrame, required: Sequence[str], options: TableOptions
) -> pd.DataFrame:
    """Drop the columns that share a name, or raise if such a column is used."""
    repeated = frame.columns.duplicated(keep=False)
    for name in frame.columns[repeated]:
        by_default = options.covariates is None and name not in options.exclude
        if name in (*required, *options.declared) or by_default:
            suggestions = [] if name in required else options.suggest_roles(name, "exclude")
            raise InputError(f"The table has more than one column named {name!r}. Rename one.", suggestions)
    return frame.loc[:, ~repeated]


def _read_delimited(
    text: TextSource,
    required: Sequence[str],
    requested: list[str],
    options: TableOptions,
    as_text: Collection[str],
) -> tuple[pd.DataFrame, NumberFormat]:
    lines, split = text.read_top_lines(), (text.separator, options)
    header = find_row(lines, *split, lambda fields: set(required) <= set(_match_names(fields, required)))
    if header is None:
        # Find the closest match, only for the error message.
        nearest = find_row(lines, *split, lambda fields: bool(set(required) & set(fields)))
        nearest = nearest or find_row(lines, *split, lambda fields: len(fields) > 1)
        check_columns(required, _match_names(nearest.fields, required) if nearest else [])
        raise InputError(
            f"No line near the top of {text.name} is a header that names {format_list(required)}."
        )
    fields = ["", *header.fields] if header.has_row_names() else header.fields
    names = _match_names([name or f"Unnamed: {i}" for i, name in enumerate(fields)], requested)
    text_indices = [i for i, name in enumerate(names) if name in as_text]
    cells = (cell for row in header.sample_rows() for i, cell in enumerate(row) if i not in text_indices)
    notation = infer_number_format(options.decimal, options.thousands, cells)
    # pandas' own `thousands` would read the date 1.2.2024 as a number, so grouped digits stay text for now.
    # It would also take the missing code 1 for the label 01, so only words are passed to it.
    text_codes = [code for code in options.missing_codes if np.isnan(parse_number(code))]
    mark = notation.decimal if notation.known else "\x01"  # until the mark is known, 1.234 stays text too
    frame = read_rows(text, header, header.end, text_indices, na_values=text_codes, decimal=mark)
    for i in range(len(names), frame.shape[1]):
        if not (blank := _is_blank(frame[i])).all():
            raise make_field_count_error(text, frame.index[int(blank.argmin())])
        del frame[i]
    for i in (i for i, name in enumerate(fields) if not name and _is_blank(frame[i]).all()):
        del frame[i]
    frame.columns = pd.Index([names[i] for i in frame.columns.tolist()])  # type: ignore[call-overload]
    return frame, notation


def _match_names(names: list[str], requested: Sequence[str]) -> list[str]:
    """Respell the `names` that differ from a `requested` one only in case or Unicode form."""
    present, exact = set(names), set(requested)
    absent = {normalize_text(name).casefold(): name for name in requested if name not in present}
    if not absent:
        return names
    return [name if name in exact else absent.get(normalize_text(name).casefold(), name) for name in names]


def _find_nonblank_rows(frame: pd.DataFrame, first: str) -> Mask:
    """Return the rows that hold any value. Only those that are blank in column `first` are searched."""
    if (blank := _is_blank(frame[first])).any():
        blank[blank] = np.all([_is_blank(column) for _, column in frame[blank].items()], axis=0)
    return ~blank


def _is_blank(column: Column) -> Mask:
    blank = column.isna().to_numpy(copy=True)
    if not is_number_type(column.dtype):
        blank[~blank] = column[~blank].astype(str).str.strip() == ""
    return blank
