"""Load a graph's source as a frame of cells, with columns named by its header or else by position."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
lazy import pandas as pd

from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.io.columns import BARE_NUMBER
from aipw_theory.io.table_config import TableOptions
from aipw_theory.io.table_reader import UNNAMED, append_named_index
from aipw_theory.io.text_reader import FirstRow, TextSource, find_row, read_rows, translate_read_errors
from aipw_theory.utils.formatting import parse_number

HEADER_OR_EDGE = (WayOut("it as a header", {"header": True}), WayOut("as an edge", {"header": False}))
_HEADERS = (
    ("source", "target"), ("from", "to"), ("src", "dst"), ("ego", "alter"), ("sender", "receiver"),
    ("node1", "node2"), ("id1", "id2"), ("unit1", "unit2"), ("nodea", "nodeb"), ("origin", "destination"),
)  # fmt: skip
_COMMENT = re.compile(r"%|#(?!N/A|[A-Z/0]+[!?])").match  # not a spreadsheet's #REF!
_NETWORKX_ATTRIBUTES = re.compile(r"[ ,;|\t]\{('.*)?\}$", re.MULTILINE)
_MARKS = ("\t", ";", "|", ",")  # the rarest within a name or a number comes first
_TOP_LINES = 200
# How the files of other formats start. Read as an edge list, their keywords would become units.
_OTHER_FORMATS = {
    "GML": r"^\s*graph\s*\[",
    "XML, such as GraphML or GEXF": r"\A\s*<(\?xml|graphml|gexf|!DOCTYPE)",
    "Pajek's or VNA format": r"(?i)^\*(vertices|edges|arcs|node data|tie data)",
    "Graphviz's DOT": r"^\s*(strict )?(di)?graph\b[^\n]*\s*\{\s*($|.*;)",
    "JSON or a Python literal": r"\A\s*[\[{]",
    "a list of tuples": r"^\(.*,.*\) \S",
    "UCINET's DL": r"(?i)\A\s*dl[\s,]+n[rm]?\s*=?\s*\d",
    "DIMACS": r"^p [a-z]+ \d+ \d+\s*$",
    "GDF or LEDA": r"\A(nodedef>|LEDA\.GRAPH)",
    "TGF": r"^[^#\n].*\n#\n[^#\n]",
    "an adjacency list over several lines": r"\A(# \S+\n([^#\n]+\n)+){2}|^[^\s,;|]+ \{('.*)?\}$",
}


def find_endpoint_columns(names: Iterable[Any]) -> list[int] | None:
    """Return the indices of the two `names` that denote an edge's ends, if there are any."""
    keys = [re.sub(r"[\W_]+|(?<=\w\w)id$", "", str(name).casefold()) for name in names]
    for one, other in _HEADERS:
        # node1, node2, node3 and so on are the columns of a matrix.
        if one in keys and other in keys and f"{one[:-1]}3" not in keys:
            return [keys.index(one), keys.index(other)]
    return None


def convert_edge_cells(source: Any) -> pd.DataFrame:
    """Convert a frame, an array, a networkx graph or a collection of pairs to cells."""
    if isinstance(source, pd.DataFrame):
        indexed = append_named_index(source)[0]
        return indexed if find_endpoint_columns(indexed.columns) else source
    if hasattr(source, "edges") and hasattr(source, "nodes"):
        pairs = [*((node, node) for node in source.nodes), *source.edges()]
        return pd.DataFrame(pairs, columns=["source", "target"], dtype=object)
    try:
        if isinstance(source, np.ndarray) or (isinstance(source, Mapping) and find_endpoint_columns(source)):
            return pd.DataFrame(source)
        edges = list(source)
        if any(isinstance(edge, str | bytes) for edge in edges):
            raise TypeError
        rows = [[cell for cell in edge if not isinstance(cell, Mapping)] for edge in edges]
        return pd.DataFrame(dict(enumerate(zip_longest(*rows))), dtype=object)
    except InputError:
        raise
    except TypeError, ValueError:
        raise InputError("`graph` must be a file, a matrix, a data frame or a list of pairs.") from None


def read_edge_cells(text: TextSource, options: TableOptions, header: bool | None) -> pd.DataFrame:
    """Parse `text` as cells. Top lines that start with # or %, and networkx's attributes, are ignored."""
    top = "".join(text.read_top_lines()[:_TOP_LINES])
    for name in (name for name, start in _OTHER_FORMATS.items() if re.search(start, top, re.MULTILINE)):
        raise InputError(
            f"{text.name} is {name}, not an edge list. Save its edges as two columns, "
            "or in Python give the graph that networkx reads from it."
        )
    if b"{" in text.data:
        with translate_read_errors(text.name):
            stripped = _NETWORKX_ATTRIBUTES.sub("", text.open().read())
        text = replace(text, data=stripped.encode(), encoding="utf-8")
    start, header = _find_first_row(text, options, header)
    names = start.fields if header else []
    weighted = len(names) == 2 and any(
        "." in row[-1] and BARE_NUMBER(row[-1]) for row in start.sample_rows()[:5]
    )
    if header and start.has_row_names() and not weighted:
        names = ["", *names]  # R's row names
    if start.separator == " ":
        _check_spaces(text, start, names)
    width = start.count_max_fields()
    frame = read_rows(text, start, start.end if header else start.line, range(width + 1), na_values=[""])
    frame = frame.iloc[:, :width].dropna(how="all")
    return frame.set_axis([*names, *range(len(names), width)], axis=1)


def _find_first_row(text: TextSource, options: TableOptions, header: bool | None) -> tuple[FirstRow, bool]:
    """Return the first row of the edge list, and whether it is a header."""
    lines = ["" if _COMMENT(line) else line for line in text.read_top_lines()]
    named = find_row(lines, text.separator, options, lambda fields: find_endpoint_columns(fields) is not None)
    if named and header is not False:
        return named, True
    separator = text.separator or _infer_separator(lines[options.skip_rows :])
    if (start := find_row(lines, separator, options, _has_two_labels)) is None:
        raise InputError(
            f"{text.name} has no line with two labels near its top. Give `separator` or `skip_rows`."
        )
    if above := [line for line in lines[options.skip_rows : start.line] if line.strip(",;|\t \n")]:
        raise InputError(
            f"{text.name} starts with {above[0].strip()[:40]!r}, which could be a title or an isolated unit. "
            "If it is a unit, put the header source,target above it.",
            [WayOut("only the lines below", {"skip_rows": start.line})],
        )
    if header is not None:
        return start, header
    rows, first = start.sample_rows(), start.fields[:2]
    is_number = ~np.isnan([parse_number(field) for field in first])
    is_wide, is_quoted = len(start.fields) > 3, lines[start.line].startswith('"')
    is_matrix_header = is_wide and not is_number[0] and {row[0] for row in rows} <= set(start.fields[1:])
    is_r_header = start.has_row_names() and (not is_number.any() or is_wide or is_quoted)
    if UNNAMED(first[0]) or is_matrix_header or is_r_header:
        return start, True
    if is_number.any():
        return start, False
    if rows and all(row[0][:1].isdigit() for row in rows) and not any(field[0].isdigit() for field in first):
        return start, True
    if not {cell for row in rows for cell in row}.isdisjoint(first):
        return start, False
    raise InputError(f"The first line of {text.name}, {first}, could be a header or an edge.", HEADER_OR_EDGE)


def _has_two_labels(fields: list[str]) -> bool:
    """Return whether the first two `fields` are filled, past the empty name of row numbers."""
    pair = fields[1:3] if fields[:1] == [""] else fields[:2]
    return len(pair) == 2 and all(pair)


def _infer_separator(lines: list[str]) -> str:
    """Return the first of `_MARKS` that is in most `lines`, outside quotes, as no header can show it."""
    bare = [re.sub(r'"[^"]*"', "", line.strip(" \n")) for line in lines[:_TOP_LINES]]
    split = [line for line in bare if any(mark in line for mark in (*_MARKS, " "))]
    return next((mark for mark in _MARKS if 2 * sum(mark in line for line in split) > len(split)), " ")


def _check_spaces(text: TextSource, start: FirstRow, names: list[str]) -> None:
    """Raise if a word past the named columns, or past the two ends, may be the rest of a name."""
    for row in (start.fields, *start.sample_rows()):
        further = row[len(names) or 2 :]
        if any(cell[:1].isalpha() for cell in further) and not all(map(BARE_NUMBER, row[:2])):
            raise InputError(
                f"{text.name} has the line {' '.join(row)[:60]!r}, which may be an adjacency list or hold "
                "names with spaces. Give one row for each edge, with a comma or a tab between its ends."
            )
