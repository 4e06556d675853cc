"""Checks that a study's rows, or its clusters, are independent. Each error suggests a sampling design."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.inference.config import AnalysisConfig
from aipw_theory.io.columns import combine_groups, is_number_type, take_columns
from aipw_theory.io.table_config import TableOptions
from aipw_theory.preprocessing.cluster_detection import MAX_INFLATION, GroupSearch
from aipw_theory.preprocessing.column_checks import is_cluster_level_treatment, suggest_fixed_effects
from aipw_theory.preprocessing.study import Study, compute_row_hashes
from aipw_theory.utils.arrays import Array, Index

_MIN_CLUSTERS = 6  # Fewer leave at most 4 degrees of freedom, and are seldom intended.
_MAX_COUNT_CANDIDATES = 3  # by distinct values, of which a count has more than the factors that it counts
# An outcome with many levels is far from uniform, so its counts have at least this coefficient of variation.
_MANY_LEVELS, _MIN_COUNT_DISPERSION = 10, 0.6
_MIN_TIE_RATIO = 5  # over the expected ties, since an outcome that follows its covariates has a few more
# An outcome value with this share and count of rows is a point mass, such as zero or a top code.
_POINT_MASS_SHARE, _POINT_MASS_ROWS = 0.05, 10
_INTEGER_TEST_ROWS, _MAX_INTEGER_COLUMNS = 20, 50  # more integer columns are counts, not labels
_MIN_STRATA_Z = 1  # low, since the user knows whether a suggested column holds the strata
_KEEP_ROWS = WayOut("the rows as they are, if you know that they are independent", {"independent": True})
_KEEP_CLUSTERS = WayOut(
    "the clusters as they are, if you know that they are independent", {"independent": True}
)


def check_independence(
    study: Study, options: TableOptions, config: AnalysisConfig, residuals: Array | None = None
) -> None:
    """Raise on evidence of dependence, unless `independent` or replicate weights state the design.

    A wide study supplies the (2, n) `residuals` of its treatment and outcome.
    """
    sample = study.sample
    has_residuals = study.is_wide or sample.row_count > len(sample.columns) + 1
    if config.independent or options.replicate_columns or not has_residuals:
        return
    auxiliary = [name for name in config.auxiliary_columns if name not in options.cluster]
    if options.frequency is None:
        search = GroupSearch(study, [*auxiliary, *_list_measurements(study)], slice(None), residuals)
        _check_count_columns(study, options, search)
        _check_duplicate_rows(study, options, search)
    else:  # The copies that `frequency` makes are declared, so only the original rows are searched.
        originals = np.unique(study.selection.positions[study.order], return_index=True)[1]
        search = GroupSearch(study, [*auxiliary, options.frequency], np.sort(originals))
    if sample.clusters is None:
        _check_cluster_level_dummies(study, options, search)
        _check_groups(study, options, search)
    elif (count := int(sample.clusters.max()) + 1) < _MIN_CLUSTERS:
        raise _build_cluster_count_error(study, options, search, count)
    elif not options.multiway:
        _check_crossed_clusters(options, search)
        _check_nested_clusters(study, options, search)
        _check_second_dimension(study, options, search)


def _list_measurements(study: Study) -> list[str]:
    """List a wide study's numeric covariates, apart from a few integer ones that may label groups."""
    if not study.is_wide:
        return []
    categorical = set(study.selection.categorical)
    names = [name for name in study.selection.covariate_columns if name not in categorical]
    values = take_columns(study.selection.frame.iloc[:_INTEGER_TEST_ROWS], names).to_numpy(float)
    is_fractional = (values % 1 > 0).any(axis=0)
    return names if np.sum(~is_fractional) > _MAX_INTEGER_COLUMNS else list(compress(names, is_fractional))


def _check_count_columns(study: Study, options: TableOptions, search: GroupSearch) -> None:
    """Raise for a frequency table, in which rows with equal covariates and arm never share an outcome."""
    sample, frame, n = study.sample, study.selection.frame, study.sample.row_count
    outcomes = pd.factorize(sample.outcome)[0]
    if 2 * outcomes.max() >= n:
        return
    tie_probability = np.sum((np.bincount(outcomes) / n) ** 2)
    declared = (*options.numeric, *options.categorical, *options.cluster, *study.selection.identifiers)
    names = [
        name for name in search.distinct_counts if name not in declared and is_number_type(frame[name].dtype)
    ]
    for name in names[:_MAX_COUNT_CANDIDATES]:
        counts = frame[name].to_numpy(float, na_value=np.nan)[study.order]
        if search.distinct_counts[name] <= 2 or not (counts.min() >= 0 and (counts == counts.round()).all()):
            continue
        if outcomes.max() >= _MANY_LEVELS and counts.std() < _MIN_COUNT_DISPERSION * counts.mean():
            continue
        # A column of percentages is collinear with the count.
        is_count = np.abs(sample.columns @ (counts - counts.mean())) > 0.99 * n * counts.std()
        cells = combine_groups(compute_row_hashes(sample.columns, ~is_count), sample.treatment)
        is_constant_in_cells = _count_pairs(combine_groups(cells, counts)) == _count_pairs(cells)
        if _count_pairs(combine_groups(cells, outcomes)) or is_constant_in_cells:
            continue
        # The probability that each row's outcome differs from those of the earlier rows in its cell.
        no_tie = 1 - tie_probability * pd.Series(cells).groupby(cells).cumcount().to_numpy()
        if np.log(np.maximum(no_tie, tie_probability)).sum() < -math.log(n):
            collinear = {study.names[index - 1] for index in np.flatnonzero(is_count)} & set(frame.columns)
            raise InputError(
                f"Column {name!r} looks like a count of rows: each combination of the other columns occurs "
                "just once, which is unlikely to be chance.",
                [_suggest_frequency(name, collinear - {name}, options), _KEEP_ROWS],
            )


def _check_duplicate_rows(study: Study, options: TableOptions, search: GroupSearch) -> None:
    """Raise if more rows are equal in every column than random ties in the outcome explain."""
    sample, selection, n = study.sample, study.selection, study.sample.row_count
    if sample.clusters is not None:
        return
    cells = combine_groups(compute_row_hashes(sample.columns, np.ones(len(sample.columns))), sample.treatment)
    if 2 * _count_pairs(cells) <= (MAX_INFLATION - 1) * n:
        return
    units, outcomes = combine_groups(cells, sample.outcome), combine_groups(sample.outcome)
    is_rare = np.bincount(outcomes)[outcomes] < max(_POINT_MASS_SHARE * n, _POINT_MASS_ROWS)
    tie_count, cell_pair_count = _count_pairs(units[is_rare]), _count_pairs(cells[is_rare])
    if 2 * tie_count <= (MAX_INFLATION - 1) * n:
        return
    # Two estimates of the random ties: from the rate between cells, and from adjacent values within a cell.
    other_pair_count = math.comb(np.count_nonzero(is_rare), 2) - cell_pair_count
    tie_rate = (_count_pairs(outcomes[is_rare]) - tie_count) / (other_pair_count + 1)
    adjacent_count = _count_adjacent_pairs(sample.outcome[is_rare], cells[is_rare], is_discrete=tie_rate > 0)
    if tie_count < _MIN_TIE_RATIO * (max(tie_rate * cell_pair_count, adjacent_count / 2) + 1):
        return
    columns = [selection.outcome]
    for name in (name for name in search.distinct_counts if name in selection.covariate_columns):
        if search.combine_columns(columns).max() >= units.max():
            break
        columns.append(name)
    raise InputError(
        f"{n - units.max() - 1:,} of the {n:,} rows are copies of others, as when a match uses a control "
        "twice. Taken as independent, they would make the interval too short.",
        [_suggest_clusters("each set of copies as a cluster", columns, study, options), _KEEP_ROWS],
    )


def _check_cluster_level_dummies(study: Study, options: TableOptions, search: GroupSearch) -> None:
    """Raise if the treatment is constant within the levels of a categorical covariate, which absorbs it."""
    for name in study.selection.categorical:
        if search.distinct_counts.get(name, 0) < _MIN_CLUSTERS:
            continue
        groups, is_lowest = search.codes(name), search.treatment == search.treatment.min()
        # A column that records the amount of treatment has one level for all the controls.
        has_levels_in_both_arms = all(np.ptp(groups[rows]) for rows in (is_lowest, ~is_lowest))
        is_grouping = study.selection.is_continuous or has_levels_in_both_arms
        if is_grouping and is_cluster_level_treatment(groups, search.treatment):
            changes = {"cluster": [name], **_remove_covariates({name}, options)}
            raise InputError(
                f"The rows come in {groups.max() + 1:,} groups: those with the same {name!r} were treated "
                "together, so dummies for them would absorb the effect.",
                [WayOut("them as clusters", changes), _KEEP_ROWS],
            )


def _check_groups(study: Study, options: TableOptions, search: GroupSearch) -> None:
    """Raise if rows with equal values in some columns are correlated."""
    if not (groupings := search.find_groupings()):
        return
    # A panel's unit comes before its period, which `find_crossed_column` then tests.
    best = next((grouping for grouping in groupings if grouping.evidence.is_serial), groupings[0])
    candidates = [grouping.columns[0] for grouping in groupings if len(grouping.columns) == 1]
    unit = _find_label_column(best.columns, candidates, study.selection.frame, search)
    columns = unit if (coarser := search.find_coarser_column(unit)) is None else (coarser,)
    clusters, description, changes = columns, "them as clusters", {}
    if len(columns) == 1 and (crossed := search.find_crossed_column(columns[0])) is not None:
        clusters, changes = (*columns, crossed), {"multiway": True}
        description = f"them and {crossed!r}, which has shocks too, as two-way clusters"
    suggestions = [_suggest_clusters(description, clusters, study, options, **changes), _KEEP_ROWS]
    # Fixed effects go to the groups if they hold both arms, as a panel's units do, or else to their parents.
    for factor in dict.fromkeys((unit if len(unit) == 1 else columns, unit[:1])):
        if len(factor) == 1 and factor[0] in study.selection.categorical:
            break
        groups = search.combine_columns(factor)
        if fixed := suggest_fixed_effects(factor, groups, search.treatment, len(study.names), options):
            description, changes = f"{description}, with {fixed.words}", {**changes, **fixed.options}
            suggestions.insert(0, _suggest_clusters(description, clusters, study, options, **changes))
            break
    evidence = "share a level of the outcome, which may confound the treatment"
    if best.evidence.inflation > MAX_INFLATION:
        evidence = (
            "are correlated in both the treatment and the outcome. Taking them as independent would make the "
            f"variance about {best.evidence.inflation:.1f} times too small"
        )
    raise InputError(
        f"The rows come in {search.combine_columns(columns).max() + 1:,} groups: those with the same "
        f"{' and '.join(map(repr, columns))} {evidence}.",
        suggestions,
    )


def _check_crossed_clusters(options: TableOptions, search: GroupSearch) -> None:
    """Raise if the `cluster` columns are separate dimensions, and not the parts of one identifier."""
    min_levels = min(search.codes(name).max() + 1 for name in options.cluster)
    if (
        len(options.cluster) > 1
        and min_levels >= _MIN_CLUSTERS
        and search.has_multiway_shocks(options.cluster)
    ):
        raise InputError(
            f"The `cluster` columns {' and '.join(map(repr, options.cluster))} are crossed, and each has "
            "shocks of its own. Clustering on their combinations would make the interval too short.",
            [WayOut("each column as a dimension of clustering", {"multiway": True}), _KEEP_CLUSTERS],
        )


def _check_nested_clusters(study: Study, options: TableOptions, search: GroupSearch) -> None:
    """Raise if the clusters are correlated within coarser groups. In a weighted survey those are strata."""
    # The combinations of a unit and a period are single rows, so neither column is a stratum.
    strata = options.cluster if _count_pairs(search.combine_columns(options.cluster)) else ()
    if options.weights is None and (coarser := search.find_coarser_column(options.cluster, strata)):
        raise InputError(
            f"The clusters are nested in {coarser!r}, and are correlated within it in both the treatment and "
            "the outcome. Taking them as independent would make the interval too short.",
            [_suggest_clusters(f"{coarser!r} for clusters", [coarser], study, options), _KEEP_CLUSTERS],
        )


def _check_second_dimension(study: Study, options: TableOptions, search: GroupSearch) -> None:
    """Raise if a column that is crossed with the one `cluster` column has shocks of its own."""
    if len(options.cluster) > 1 or options.cluster_dummies:
        return
    if (crossed := search.find_crossed_column(options.cluster[0])) is not None:
        clusters = [*options.cluster, crossed]
        raise InputError(
            f"Rows with the same {crossed!r} are correlated across the clusters, in both the treatment and "
            "the outcome. Clustering on one dimension would make the interval too short.",
            [_suggest_clusters("two-way clusters", clusters, study, options, multiway=True), _KEEP_CLUSTERS],
        )


def _build_cluster_count_error(
    study: Study, options: TableOptions, search: GroupSearch, count: int
) -> InputError:
    """Suggest the column that may hold the strata, since a survey numbers its units from 1 in each."""
    suggestions = [WayOut("the strata too in `cluster`, if these codes start again in each stratum")]
    if count > 1:
        names = [name for name in search.repeating if name not in options.cluster]
        pairs = {name: search.measure_pair(options.cluster[0], name) for name in names}
        z = {name: max(pair.treatment_z, pair.outcome_z) for name, pair in pairs.items()}
        if z and z[strata := max(z, key=z.__getitem__)] > _MIN_STRATA_Z:
            description = f"each code within each {strata!r} as a cluster, if those are the strata"
            suggestions = [_suggest_clusters(description, [strata, *options.cluster], study, options)]
        suggestions.append(WayOut("them as they are, if there are no more", {"independent": True}))
    cause = (
        f"`cluster` makes only {count} cluster{'s' * (count > 1)}; a standard error needs {_MIN_CLUSTERS}."
    )
    return InputError(cause, suggestions, _MIN_CLUSTERS)


def _find_label_column(
    columns: tuple[str, ...], candidates: list[str], frame: pd.DataFrame, search: GroupSearch
) -> tuple[str, ...]:
    """Return a candidate with the groups of `columns` and no fractions: a firm's number, and not its size."""
    groups = search.combine_columns(columns)
    for name in candidates:
        codes, is_fractional = search.codes(name), frame[name].dtype.kind == "f" and (frame[name] % 1).any()
        if not is_fractional and codes.max() == groups.max() == combine_groups(codes, groups).max():
            return (name,)
    return columns


def _suggest_clusters(
    description: str, columns: Sequence[str], study: Study, options: TableOptions, **changes: Any
) -> WayOut:
    """Suggest `columns` as the clusters, with `changes`. Those that are covariates remain covariates."""
    selection, changes = study.selection, {"cluster": list(columns), **changes}
    declared = {*options.declared, *changes.get("categorical", ())}
    for name in (name for name in columns if name in selection.covariate_columns and name not in declared):
        role = "categorical" if name in selection.categorical else "numeric"
        changes[role] = [*changes.get(role, getattr(options, role)), name]
    return WayOut(description, changes)


def _suggest_frequency(name: str, collinear: set[str], options: TableOptions) -> WayOut:
    """Suggest the column `name` as the frequency, without the covariates that are `collinear` with it."""
    changes: dict[str, Any] = {"frequency": name, **({"weights": None} if options.weights == name else {})}
    changes |= _remove_covariates({name, *collinear}, options)
    if collinear or name in options.exclude:
        changes["exclude"] = [other for other in (*options.exclude, *sorted(collinear)) if other != name]
    return WayOut("it as a count of rows", changes)


def _remove_covariates(names: set[str], options: TableOptions) -> dict[str, list[str]]:
    """Return each option that lists any of `names` as covariates, without them."""
    return {
        role: [name for name in listed if name not in names]
        for role in ("covariates", "categorical", "numeric")
        if names.intersection(listed := getattr(options, role) or ())
    }


def _count_adjacent_pairs(values: Array, cells: Index, *, is_discrete: bool) -> int:
    """Count the pairs in one cell with consecutive `values`: a modal step apart, unless `is_discrete`."""
    levels, ranks = np.unique(values, return_inverse=True)
    steps = (np.diff(levels, append=np.inf) / values.std().clip(1e-300)).round(9)
    keys = pd.Series(cells * (len(levels) + 1) + ranks)
    has_successor = is_discrete | (steps == pd.Series(steps).mode()[0])[ranks]
    return int((keys[has_successor] + 1).map(keys.value_counts()).sum())


def _count_pairs(groups: Index) -> int:
    """Count the pairs of rows that share a group."""
    sizes = np.bincount(groups)
    return int(sizes @ (sizes - 1)) // 2
