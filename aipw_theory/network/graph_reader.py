"""Read a graph's edges from an edge list or an adjacency matrix."""

import io
import re
from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from scipy.io import mminfo, mmread

from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.io.columns import (
    BARE_NUMBER,
    MISSING_CODES,
    find_spelling_variants,
    format_label,
    format_unit_label,
)
from aipw_theory.io.file_formats import load_source
from aipw_theory.io.summary_rows import TOTAL
from aipw_theory.io.table_config import TableOptions
from aipw_theory.io.table_reader import UNNAMED
from aipw_theory.io.text_reader import TextSource, translate_read_errors
from aipw_theory.network.edge_list import (
    HEADER_OR_EDGE,
    convert_edge_cells,
    find_endpoint_columns,
    read_edge_cells,
)
from aipw_theory.network.neighbourhoods import MAX_UNITS
from aipw_theory.preprocessing.column_statistics import find_sentinel_codes
from aipw_theory.utils.arrays import Index, Mask

_MIN_SHARE = 0.9  # of the labels, which allows a few codes or typos
_COLUMNS_SEARCHED = 12  # lists of neighbours show in the first few columns
_LABELS_SEARCHED = 500  # and in the first few cells
_WEIGHT = re.compile(r"(?i)weights?|w|wt|value|count|n|freq\w*|strength|dist\w*").fullmatch
_LISTS = (re.compile(r"\w[^,;|:'\"\]}]*").findall, str.split)  # the items between marks, or between spaces


def read_edges(
    source: Any, options: TableOptions, header: bool | None, units: Sequence[str] | None, counted: bool
) -> tuple[Index, Index, int]:
    """Return the indices of each edge's two ends, and the number of units. A lone label is an isolated unit.

    `units` are the only labels allowed, in order. `counted` says that the caller knows how many there are.
    """
    try:
        source, cells = _load_cells(source, options, header)
    except InputError as error:
        if units is not None:  # `sheet` and `skip_rows` then describe the table of units
            error.ways_out = tuple(x for x in error.ways_out if {"sheet", "skip_rows"}.isdisjoint(x.options))
        raise
    if len(cells) and any(isinstance(cell, list | set | np.ndarray) for cell in cells.iloc[0, :2]):
        raise InputError("The graph has lists of neighbours in its cells. Give one row for each edge.")
    ends = _select_endpoints(cells, units is not None)
    edges = _index_endpoints(ends, options, units, counted)
    has_names = isinstance(cells.columns[0], str)
    if isinstance(source, TextSource) and header is None and units is None and not has_names:
        _check_first_line(source, ends)
    return edges


def _load_cells(source: Any, options: TableOptions, header: bool | None) -> tuple[Any, pd.DataFrame]:
    """Return the loaded `source`, and its cells."""
    if isinstance(source, str | PathLike) or hasattr(source, "__arrow_c_stream__"):
        source = load_source(source, options)
        source = source if isinstance(source, TextSource) else source.frame
    if not isinstance(source, TextSource):
        cells = convert_edge_cells(source)
        if header is not None and header != any(isinstance(name, str) for name in cells.columns):
            raise InputError("`header` is for a text file. Here every row is an edge, so leave it out.")
        return source, cells
    if source.data[:14].lower() == b"%%matrixmarket":
        return source, _read_matrix_market(source)
    return source, read_edge_cells(source, options, header)


def _check_first_line(text: TextSource, ends: pd.DataFrame) -> None:
    """Raise if the first two numbers may be pandas' column names, or the counts of units and edges."""
    first, second = ends.iloc[0].tolist()
    as_pandas = re.match(r"0[,;\t]1\b", text.read_top_lines()[0]) and ends.eq("0").to_numpy().sum() == 1
    below = pd.to_numeric(ends.iloc[1:_LABELS_SEARCHED].to_numpy().ravel(), errors="coerce")
    has_edge_count = str(len(ends) - 1) in (first, second) and f"{first}{second}".isdigit()
    if as_pandas or (has_edge_count and not (below > int(first)).any()):
        meaning = "pandas' header" if as_pandas else "the counts of units and edges"
        cause = f"The first line of {text.name}, {first} and {second}, could be {meaning} or an edge."
        raise InputError(cause, HEADER_OR_EDGE)


def _select_endpoints(cells: pd.DataFrame, by_label: bool) -> pd.DataFrame:
    """Return the two columns of `cells` that hold the labels of each edge's ends."""
    if named := find_endpoint_columns(cells.columns):
        _check_numbered_names(cells.columns, *named)
        return cells.iloc[:, named]
    if (linked := _convert_adjacency_matrix(cells, by_label)) is not None:
        return linked
    while cells.shape[1] > 2 and UNNAMED(str(cells.columns[0])):
        cells = cells.iloc[:, 1:]
    cells = cells.loc[:, (np.arange(cells.shape[1]) < 2) | cells.notna().any().to_numpy()]
    rows, width = cells.shape
    if width < 2:
        raise InputError("An edge list needs two columns: the units at the two ends of each edge.")
    if width > max(rows, 3):
        raise InputError(
            f"The graph has {rows:,} rows of {width:,} columns. An edge list has a row for each edge, "
            "so it may need transposing. An adjacency matrix must be square."
        )
    if width > 2:
        _check_further_columns(cells)
    return cells.iloc[:, :2]


def _check_further_columns(cells: pd.DataFrame) -> None:
    """Raise if a column after the first two holds units. It may describe the edge, as a weight does."""
    rows, width = cells.shape
    first, second, *further = (
        set(map(format_unit_label, column.dropna().unique().tolist()))
        for _, column in cells.iloc[:, :_COLUMNS_SEARCHED].items()
    )
    full = not cells.iloc[:, -1].hasnans
    if full and ((width > 3 and second | further[0] <= {"0", "1"}) or (width > 8 and rows - width <= 2)):
        raise InputError(
            f"The graph looks like a matrix, but has {rows:,} rows of {width:,} columns. "
            "If its first line is labels, give `header=True`."
        )
    _check_numbered_names(cells.columns, 0, 1)
    ragged = cells.notna().sum(axis=1).clip(lower=2).nunique() > 2 and not isinstance(cells.columns[0], str)
    for index, labels in enumerate(further, 2):
        shared, has_text = labels & (first | second), not all(map(BARE_NUMBER, labels))
        if has_text:
            holds_units = 2 * len(shared) >= len(labels) or (len(second) == 1 and len(labels) > 1)
        else:
            # Small whole numbers are labels and weights alike, so sharing some is not enough.
            varied = len(shared) >= _MIN_SHARE * len(labels) and 2 * len(labels) >= len(second)
            row_for_each = len(first) >= rows - 1 or not first & second
            holds_units = bool(shared) and (ragged or (len(labels) > 1 and (varied or row_for_each)))
        if labels and holds_units and not _WEIGHT(str(cells.columns[index])):
            raise _make_unit_column_error(cells.columns, index)


def _check_numbered_names(names: pd.Index[Any], one: int, other: int) -> None:
    """Raise for a third end, such as friend2 after pupil and friend1. V3 after V1 and V2 is not one."""
    stems = [re.sub(r"[\W\d_]", "", str(name).casefold()) for name in names]
    for index, stem in enumerate(stems):
        if index != other and stem and stem == stems[other] != stems[one]:
            raise _make_unit_column_error(names, index)


def _make_unit_column_error(names: pd.Index[Any], index: int) -> InputError:
    name = repr(names[index]) if isinstance(names[index], str) else index + 1
    return InputError(
        f"The graph's column {name} seems to hold units too. It may be an adjacency list, which "
        "has lists of neighbours, or its first column may number its rows. Give one row for each edge, "
        "and name the two ends source and target in a header."
    )


def _check_single_labels(labels: pd.Index[Any]) -> None:
    """Raise if `labels` list several units in one cell, which would become a unit of its own."""
    known, sample = set(labels), labels[-_LABELS_SEARCHED:]
    lists = [
        label
        for label in sample
        if any(len(items := split(label)) > 1 and known.issuperset(items) for split in _LISTS)
    ]
    if len(lists) > max(len(sample) / 10, 1):
        raise InputError(
            f"The graph has several units in one cell, such as {lists[0][:40]!r}, as an adjacency list does. "
            "Give one row for each edge."
        )


def _convert_adjacency_matrix(cells: pd.DataFrame, by_label: bool) -> pd.DataFrame | None:
    """Return the edges if `cells` are a square of numbers, with or without labels, or else None."""
    n, width = cells.shape
    if n < 3 or width - n not in (0, 1):
        return None
    body = cells.iloc[:, width - n :]
    entries = body.to_numpy(object, copy=True, na_value=0)
    for value, words in enumerate((["FALSE", "False"], ["TRUE", "True"])):
        entries[body.isin(words).to_numpy(bool)] = value
    try:
        weights = entries.astype(float)
    except TypeError, ValueError:
        return None
    if n == 3 and weights.diagonal().any() and not np.array_equal(weights, weights.T):
        return None  # three edges with their weights
    if len(np.unique(weights)) > 2 and np.count_nonzero(weights) >= n * (n - 1):
        raise InputError(
            "The graph is a matrix that links every pair, as distances do. Put 0 where there is no edge."
        )
    across = [format_unit_label(name) for name in body.columns.tolist()]
    down = [format_unit_label(name) for name in (cells.iloc[:, 0] if width > n else cells.index).tolist()]
    if isinstance(body.columns[0], int | np.integer) and across == [str(i) for i in range(width - n, width)]:
        across = down if width > n else []
    if set(down) != set(across):
        # R writes V1 or X1 over the row 1, and many write no labels beside the rows.
        down = across = down if width > n else across
    if not across and by_label:
        raise InputError(
            "The adjacency matrix has no labels to match with the table's units. Label its rows and columns, "
            "or give a SciPy sparse matrix in the order of the table."
        )
    if len(set(down)) < len(down):
        raise InputError("The adjacency matrix has two rows with one label.")
    row_labels, column_labels = (np.array(labels or range(n), dtype=object) for labels in (down, across))
    return _list_matrix_edges(row_labels, column_labels, weights)


def _read_matrix_market(text: TextSource) -> pd.DataFrame:
    """Return the edges of a Matrix Market file, with units labelled from 1 as in the file."""

    with translate_read_errors(text.name):
        n, width = mminfo(io.BytesIO(text.data))[:2]
        if n != width or n > MAX_UNITS:
            raise InputError(
                f"The matrix in {text.name} is {n:,} by {width:,}. "
                f"It must be square, with at most {MAX_UNITS:,} rows."
            )
        labels = np.arange(1, n + 1)
        return _list_matrix_edges(labels, labels, mmread(io.BytesIO(text.data), spmatrix=False))


def _list_matrix_edges(down: Any, across: Any, weights: Any) -> pd.DataFrame:
    """Return the edges of `weights`, after a loop for each unit, which keeps the isolated ones."""
    rows, columns = weights.nonzero()
    return pd.DataFrame({"source": np.append(down, down[rows]), "target": np.append(down, across[columns])})


def _index_endpoints(
    ends: pd.DataFrame, options: TableOptions, units: Sequence[str] | None, counted: bool
) -> tuple[Index, Index, int]:
    codes, values = pd.factorize(pd.concat([ends.iloc[:, 0], ends.iloc[:, 1]], ignore_index=True))
    labels = pd.Index([format_unit_label(value) for value in values.tolist()], dtype=object)
    numbered = np.array([label.removeprefix("-").isdecimal() for label in labels], dtype=bool)
    # Among numbers NA is a missing label; among names it may be Namibia.
    mostly_numbers = numbered.sum() > _MIN_SHARE * (~labels.isin(MISSING_CODES)).sum()
    named = ~labels.isin(options.missing_codes if mostly_numbers or options.missing is not None else [""])
    known = labels[named].unique() if units is None else pd.Index(list(units), dtype=object)
    if not len(known) or not (codes.reshape(2, -1) >= 0).all(axis=0).any():
        raise InputError("The edge list has no row with two labels.")
    if not mostly_numbers:
        _check_single_labels(labels)
    if units is None and not counted:
        suggestions = [WayOut("the labels as they are", {"n": len(known)})]
        if mostly_numbers:
            _check_numbered(labels[named], numbered[named], np.bincount(codes + 1)[1:][named], suggestions)
        if TOTAL(last := format_unit_label(ends.iloc[-1, 0])):
            raise InputError(
                f"The edge list's last row, {last!r}, looks like totals. Remove it.", suggestions
            )
        if not mostly_numbers and (variants := find_spelling_variants(known)):
            raise InputError(
                f"The edge list has {variants}. Spell them alike, unless they differ.", suggestions
            )
    indices = known.get_indexer(labels)
    if (unknown := named & (indices < 0)).any():
        raise InputError(
            f"The graph has an edge to {labels[unknown][0]!r}, which is not a unit of the table "
            f"({unknown.sum():,} such labels). Check `unit`, or remove those edges."
        )
    first, second = np.append(indices, -1)[codes].reshape(2, -1)
    both_known = (first >= 0) & (second >= 0)
    return first[both_known], second[both_known], len(known)


def _check_numbered(labels: Any, numbered: Mask, counts: Index, suggestions: list[WayOut]) -> None:
    """Raise for a word or a code such as 99999 among numbered units, which would become a hub."""
    codes = labels[~numbered].tolist()
    if not codes:
        values = np.repeat(labels.to_numpy(float), counts)
        codes = [
            format_label(code)
            for code in find_sentinel_codes(values)
            if (values == code).sum() > 1 and abs(code) > 9
        ]
    if codes:
        raise InputError(
            f"The units of the edge list are numbered, except for {codes[0][:40]!r}, which may mean no unit.",
            [WayOut("the edges without it", {"missing": [codes[0], *MISSING_CODES[1:]]}), *suggestions],
        )
