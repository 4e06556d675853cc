"""Read the inputs of the `dependent` commands: a graph or coordinates, and a table of units.

The readers are imported lazily, because arrays and sparse matrices need no pandas.
"""

from __future__ import annotations  # So that annotations do not resolve the lazy imports.

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.network import neighbourhoods
from aipw_theory.network.cross_fit import resolve_folds
from aipw_theory.network.learners import PAPER_CLIP, PAPER_TREES, Learners
from aipw_theory.network.neighbourhoods import (
    DEFAULT_RADIUS,
    MAX_STEPS,
    MAX_UNITS,
    Neighbourhoods,
    UnitLayout,
)
from aipw_theory.utils.arrays import Array
from aipw_theory.utils.validation import check_exclusive, check_integer, check_number, check_numbers
lazy from aipw_theory.inference.config import AnalysisConfig, resolve_analysis_config
lazy from aipw_theory.io.columns import parse_names
lazy from aipw_theory.io.table_config import TableOptions, parse_column_name, parse_table_options
lazy from aipw_theory.io.table_reader import check_columns
lazy from aipw_theory.network.graph_reader import read_edges
lazy from aipw_theory.preprocessing.selection import Selection, convert_points, read_points, select_data

_MAX_COORDINATE = 1e100  # squared distances must fit in a float
_LATITUDE = re.compile(r"(?i)(.*[\W_])?lat(itude)?([\W_].*)?").fullmatch
_LONGITUDE = re.compile(r"(?i)(.*[\W_])?(lon|lng|long|longitude)([\W_].*)?").fullmatch

_FOREST_OPTIONS = ("trees", "sampling")
_LEARNER_OPTIONS = (*_FOREST_OPTIONS, "outcome_learner", "propensity_learner")
# The pairs of options in which the first leaves the second nothing to act on.
_CONFLICTS = (
    *product(_LEARNER_OPTIONS, ("estimand", "outcome_model", "linear")),
    *product(["instrument"], ("estimand", "outcome_model", "clip")),
    *product(["instrument"], ("propensity_covariates", "propensity_learner")),
    ("coordinates", "unit"),
)


class NetworkProblem(NamedTuple):  # A dataclass would resolve the lazy imports even in string annotations.
    """A table of dependent units, and how to analyse it."""

    config: AnalysisConfig
    options: TableOptions
    selection: Selection
    balls: Neighbourhoods
    folds: int | None
    instrument: str | None
    learners: Learners | None  # None unless an option selects them
    for_propensity: Selection | None  # with only the covariates that the propensity may use, if any are named


def has_layout(keywords: Mapping[str, Any]) -> bool:
    """Return whether `keywords` give a graph or coordinates."""
    check_exclusive(keywords, "graph", "coordinates")
    if "table" in keywords and "coordinates" not in keywords:
        raise InputError("Give `coordinates`, the columns of the table that locate each unit.")
    if "distance" in keywords and "coordinates" not in keywords:
        raise InputError("`distance` applies only to `coordinates`.")
    if "header" in keywords and ("graph" not in keywords or sparse.issparse(keywords["graph"])):
        raise InputError("`header` applies only to the file of a `graph`.")
    return "graph" in keywords or "coordinates" in keywords


def build_neighbourhoods(
    keywords: Mapping[str, Any], radius: Any, n: int | None = None, units: Sequence[str] | None = None
) -> Neighbourhoods:
    """Return the neighbourhoods of `radius` in the layout that `read_layout` reads."""
    if "graph" in keywords:
        radius = DEFAULT_RADIUS if radius is None else radius
        radius = check_integer("`radius`, on a graph,", radius, 0, MAX_STEPS)
    elif radius is None:
        raise InputError("Give `radius`, in the units of the coordinates: days for dates, km on the globe.")
    else:
        radius = check_number("radius", radius, 0)
    return read_layout(keywords, n, units).within(radius)


def read_layout(
    keywords: Mapping[str, Any], n: int | None = None, units: Sequence[str] | None = None
) -> UnitLayout:
    """Read `graph` or `coordinates`. `n` adds isolated units; `units` are the allowed labels, in order."""
    if keywords.get("graph") is not None:
        adjacency = _read_adjacency(keywords, n, units)
        within = partial(neighbourhoods.GraphNeighbourhoods, adjacency)
        return UnitLayout(n=adjacency.shape[0], on_graph=True, within=within)
    coordinates = keywords["coordinates"]
    on_globe = _is_great_circle(names := _get_coordinate_names(coordinates), keywords.get("distance"))
    if names:
        if "table" not in keywords:
            raise InputError("Give `table`, which holds the columns named in `coordinates`.")
        coordinates = read_points(keywords["table"], names, parse_table_options(keywords))
    points = _check_points(coordinates)
    if n is not None and n != len(points):
        raise InputError(f"There are {n:,} units, but coordinates for {len(points):,}.")
    build = neighbourhoods.build_spherical_neighbourhoods if on_globe else neighbourhoods.PointNeighbourhoods
    return UnitLayout(n=len(points), on_graph=False, within=partial(build, points))


def read_problem(source: Any, keywords: Mapping[str, Any]) -> NetworkProblem:
    """Check the options, and read the table and the graph or the coordinates."""
    if not has_layout(keywords):
        raise InputError("Give `graph` with `unit`, or `coordinates` with `radius`.")
    for pair in _CONFLICTS:
        check_exclusive(keywords, *pair)
    learners = _parse_learners(keywords)
    folds = resolve_folds(keywords.get("cross_fit", False), keywords.get("folds"))
    defaults = {"clip": PAPER_CLIP} if learners else {}
    config = resolve_analysis_config(
        defaults | {name: value for name, value in keywords.items() if name != "folds"},
        has_score_option=False,
    )

    options, unit = parse_table_options(keywords), parse_names("unit", keywords.get("unit"))
    instrument = parse_column_name("instrument", keywords["instrument"]) if "instrument" in keywords else None
    # A coordinate may be a covariate too, if an option says so.
    coordinates = _get_coordinate_names(keywords.get("coordinates"))
    others = [*filter(None, [instrument]), *(name for name in coordinates if name not in options.declared)]
    selection = select_data(source, options, others, unit, units_in_index="graph" in keywords and not unit)
    requested = parse_names("propensity_covariates", keywords.get("propensity_covariates"))
    check_columns(requested, selection.covariate_columns)
    subset = [name for name in selection.covariate_columns if name in requested]
    return NetworkProblem(
        config=config,
        options=options,
        selection=selection,
        balls=_read_unit_neighbourhoods(selection, keywords),
        folds=folds,
        instrument=instrument,
        learners=learners,
        for_propensity=replace(selection, covariate_columns=subset) if subset else None,
    )


def _get_coordinate_names(coordinates: Any) -> list[str]:
    """Return the column names in `coordinates`, or none if it holds values."""
    names = [coordinates] if isinstance(coordinates, str) else coordinates
    by_name = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return [name.strip() for name in names] if by_name else []


def _read_adjacency(keywords: Mapping[str, Any], n: int | None, units: Sequence[str] | None) -> Any:
    if sparse.issparse(graph := keywords["graph"]):
        if graph.shape != (n or graph.shape[0],) * 2 or not graph.shape[0]:
            raise InputError(
                f"The adjacency matrix must be square, with a row for each unit; its shape is {graph.shape}."
            )
        (first, second), count = graph.nonzero(), graph.shape[0]
    else:
        header = keywords.get("header")
        first, second, count = read_edges(graph, parse_table_options(keywords), header, units, n is not None)
        if n is not None and units is None and n < count:
            raise InputError(f"The graph names {count:,} units, more than `n={n}`.")
    return neighbourhoods.build_adjacency_matrix(first, second, max(count, n or 0))


def _is_great_circle(names: list[str], distance: Any) -> bool:
    """Resolve `distance`, which latitude and longitude `names` need: a radius could be in km or degrees."""
    ordered = [*filter(_LATITUDE, names), *filter(_LONGITUDE, names)]
    is_geographic = len(names) == len(ordered) == 2 and _LATITUDE(ordered[0]) and _LONGITUDE(ordered[1])
    reordering = {"coordinates": ordered} if ordered != names else {}
    on_globe = WayOut("a radius in km on the globe", {"distance": "great-circle", **reordering})
    if distance is None:
        if is_geographic:
            cause = f"{names[0]!r} and {names[1]!r} look like degrees. Say what the radius means."
            raise InputError(cause, [on_globe, WayOut("in degrees on a flat map", {"distance": "euclidean"})])
        return False
    is_great_circle = distance == "great-circle"
    if is_great_circle and is_geographic and reordering:
        raise InputError("Great-circle distance takes the latitude first.", [on_globe])
    return is_great_circle


def _check_points(coordinates: Any) -> Array:
    try:
        array = np.asarray(coordinates)
    except ValueError:
        raise InputError("`coordinates` must have the same number of values for each unit.") from None
    if array.ndim not in (1, 2) or len(array) > MAX_UNITS or not array.size:
        raise InputError(
            f"`coordinates` must have one row for each of 1 to {MAX_UNITS:,} units; got shape {array.shape}."
        )
    if array.dtype.kind in "mMO":
        array = convert_points(array)
    return check_numbers("coordinates", array, -_MAX_COORDINATE, _MAX_COORDINATE).reshape(len(array), -1)


def _parse_learners(keywords: Mapping[str, Any]) -> Learners | None:
    if keywords.keys().isdisjoint(_LEARNER_OPTIONS):
        return None
    if "outcome_learner" in keywords and ("instrument" in keywords or "propensity_learner" in keywords):
        _reject_options(keywords, _FOREST_OPTIONS, "is for the forests, and your learners leave none")
    return Learners(
        trees=keywords.get("trees", PAPER_TREES),
        sampling=keywords.get("sampling", "bootstrap"),
        regressor=keywords.get("outcome_learner"),
        classifier=keywords.get("propensity_learner"),
    )


def _reject_options(keywords: Mapping[str, Any], names: tuple[str, ...], reason: str) -> None:
    if stated := [name for name in names if name in keywords]:
        raise InputError(f"`{stated[0]}` {reason}. Leave it out.")


def _read_unit_neighbourhoods(selection: Selection, keywords: Mapping[str, Any]) -> Neighbourhoods:
    data, radius = selection.frame, keywords.get("radius")
    names = ("graph", "header", "coordinates", "distance", "encoding")
    layout = {name: keywords[name] for name in names if name in keywords}
    if _get_coordinate_names(layout.get("coordinates")):
        return build_neighbourhoods({**layout, "table": data}, radius)
    if "coordinates" in layout or sparse.issparse(layout["graph"]):
        _reject_options(
            keywords, ("unit",), "is for an edge list, as a sparse matrix follows the table's order"
        )
        if len(selection.incomplete) or selection.other_arms:
            raise InputError(
                "An array's rows no longer match once rows are dropped. Give an edge list, or column names."
            )
        return build_neighbourhoods(layout, radius, len(data))
    # Dropped units stay in the graph, last, since dependence still passes through them.
    return build_neighbourhoods(layout, radius, units=selection.list_unit_labels(keywords.get("unit")))
