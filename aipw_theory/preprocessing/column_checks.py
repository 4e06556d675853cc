"""Decide which columns are covariates. Only a certain row label is dropped; any ambiguity is an error."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.io.columns import (
    MAX_MAGNITUDE,
    MAX_SCALE_LEVELS,
    Column,
    classify_text,
    factorize_labels,
    find_spelling_variants,
    format_cell,
    format_label,
    is_number_type,
    take_columns,
    to_finite_floats,
)
from aipw_theory.io.file_formats import ValueLabels
from aipw_theory.io.table_config import TableOptions
from aipw_theory.io.table_reader import UNNAMED, Table
from aipw_theory.io.text_reader import MAX_FIXED_EFFECTS
from aipw_theory.preprocessing.column_statistics import (
    ColumnSummary,
    find_nonresponse_codes,
    find_sentinel_codes,
    find_stray_codes,
    is_copy,
)
from aipw_theory.preprocessing.encoding import ColumnLevels
from aipw_theory.utils.arrays import Array, Index
from aipw_theory.utils.formatting import format_list

# The share of the treatment's variance that must lie within groups, or fixed effects leave little contrast.
# Two columns can merge a few groups by chance, as in Project STAR, where that puts up to 14% within.
_WITHIN_ONE_COLUMN, _WITHIN_A_COMBINATION = 0.1, 0.2
_MIN_ROWS_PER_COLUMN = 2  # for an arm to get coefficients of its own

MAX_LEVELS = 60  # enough for the states of the US, or the weeks of a year
_ENTITY = (
    "(hh|household|fam|family|person|patient|pat|subject|subj|participant|respondent|resp|case|record|user"
    "|customer|student|teacher|school|class|firm|hospital|clinic|site|village|cluster|unit|study|row|obs)"
)
_NAMED_LIKE_AN_ID = re.compile(
    rf"(?i:(.*[\W_])?(id|uuid|identifier)|id[\W_].*|{_ENTITY}[\W_]?(id|no\.?|nr|number|key)|id{_ENTITY}"
    r"|index|row|rownames|row\.names|level_0|seqn|key|[pu]id|idno|u?subjid|name)|.*[a-z](Id|ID)"
).fullmatch
_ALSO_NAMES_A_SCALE = re.compile(r"(?i)p(arty)?[\W_]?id|index").fullmatch  # PID is party identification too
_NAMED_LIKE_A_CODE = re.compile(rf"(?i)zip|(zip|post|postal|{_ENTITY})[\W_]?code|(.*_)?fips").fullmatch
_WEIGHT = r"[\W_]?(weights?|wts?|wgts?|wght)"
_NAMED_LIKE_A_WEIGHT = re.compile(
    rf"(?i)(.*[\W_])?((samp|sample|sampling|survey|svy|design|final|fin|finl|fnl|per|pers|hh|household|prob|pop"
    rf"|psp|asec|llcp){_WEIGHT}(p|\d*)|{_WEIGHT}[\W_]?(final|samp\w*|survey|svy|mec\w*|int\d\w*|ss\w*)"
    r"|ipt?w|[pdf]weight|pwg?t(p|\d*))|weights"
).fullmatch
_TIME_NAME = re.compile(r"(?i)(.*[\W_])?(year|yr|quarter|month|week|day|date|time|t|trend|period)s?")
# A label such as 2b, 3+, 4-6, <5 or "other", but not 1e5, #DIV/0! or a word for a missing value.
_CATEGORY_LABEL = re.compile(
    r"(?i)(?!.*(\de[-+]?\d|miss|kno|unk|refus|declin|answer|not |^(inf|n.?[ad]|dk|nil|x+)\W*$))"
    r"([^\W\d]|[<>≤≥] ?\d|\d+( ?[^\W\d]|\+|[-–]\d))"
).match
# As a spreadsheet saves 12 digits or more.
_ROUNDED_ID = re.compile(r"\d(\.\d+)?[eE]\+(1[1-9]|[2-9]\d)").fullmatch

_MIN_REPLICATES = 2
_MIN_DETECTED_REPLICATES = 8
_REPLICATE_SAMPLE_ROWS = 200
_MAX_RELATIVE_GAP = 0.15  # Between a typical row's weight and the mean of its replicates.
_MIN_RELATIVE_VARIANCE = 1e-3  # A delete-one jackknife with 1,000 replicates has this much.
_WEIGHT_NAME = re.compile(r"wt|wgt|wght|.weight|weight[^\d]", re.IGNORECASE)


def is_cluster_level_treatment(groups: Index, treatment: Array, naming_columns: int = 1) -> bool:
    """Return whether `treatment` hardly varies within `groups`, so that fixed effects would absorb it.

    A continuous treatment, such as a state's tax, may vary far less within groups than between them and still
    identify its coefficient. So for it the rows are counted, not the variance.
    """
    means = np.bincount(groups, treatment) / np.bincount(groups).clip(1)
    max_share = _WITHIN_ONE_COLUMN if naming_columns == 1 else _WITHIN_A_COMBINATION
    if len(np.unique(treatment)) > 2:
        return bool(np.mean(np.abs(treatment - means[groups]) > 1e-6 * treatment.std()) <= max_share)
    return bool(np.var(treatment - means[groups]) <= max_share * np.var(treatment))


def suggest_fixed_effects(
    unit: Sequence[str], groups: Index, treatment: Array, covariates: int, options: TableOptions
) -> WayOut | None:
    """Suggest fixed effects for `unit` if its groups hold both arms, since a group's level may confound."""
    columns = covariates + int(groups.max()) + 1
    if is_cluster_level_treatment(groups, treatment, len(unit)):
        return None
    description = f"fixed effects for each {' and '.join(map(repr, unit))}"
    changes = {"cluster_dummies": True} if unit[1:] else options.build_role_options(unit[0], "categorical")
    if options.partially_linear:
        return WayOut(description, changes)
    if groups.max() >= MAX_FIXED_EFFECTS:
        description += " and the partially linear score"
        return WayOut(description, {**changes, "score": "partially-linear"})
    if min(np.count_nonzero(treatment), np.count_nonzero(treatment == 0)) < _MIN_ROWS_PER_COLUMN * columns:
        return WayOut(f"{description} and a common effect", {**changes, "outcome_model": "pooled"})
    return WayOut(description, changes)


def select_covariate_names(
    table: Table, reserved: Collection[str], options: TableOptions, units_in_index: bool
) -> tuple[list[str], list[str]]:
    """Return the covariates, which exclude `reserved`, and the columns that only label the rows."""
    frame, identifiers = table.frame, []
    columns, explicit, excluded = frame.columns.tolist(), set(options.declared), {*reserved, *options.exclude}
    declared = dict.fromkeys(part for name in options.declared for part in table.vectors.get(name, [name]))
    names = [name for name in (columns if options.covariates is None else declared) if name not in excluded]
    for name in (name for name in names if name not in explicit):
        is_index = name in table.from_index
        if not (is_index or UNNAMED(name) or _NAMED_LIKE_AN_ID(name)):
            continue
        present = frame[name].dropna()
        is_numeric = present.dtype.kind in "biufmM"
        # Row numbers repeat once frames are joined, so a first column with no name need not be distinct.
        is_leading_unnamed = UNNAMED(name) and all(map(UNNAMED, columns[: columns.index(name)]))
        is_certain = not (is_index and is_numeric) or _NAMED_LIKE_AN_ID(name)
        is_identifier = is_certain and _is_discrete(present) and (is_leading_unnamed or present.is_unique)
        if is_identifier or (is_index and units_in_index):
            identifiers.append(name)
        elif is_index or UNNAMED(name):
            cause = "is the table's index" if is_index else "has no name"
            use = "numeric" if is_numeric else "categorical"
            roles = ("exclude", use) if present.is_unique else (use, "exclude")  # a panel's years repeat
            cause += ", so it could label the rows or be a covariate"
            raise options.make_column_error(name, cause, *roles)
    names = [name for name in names if name not in identifiers]
    return names, [name for name in identifiers if name not in table.from_index]


def is_stored_as_category(column: Column, labels: ValueLabels) -> bool:
    """Return whether the source stores `column` as categories.

    Partly labelled numbers do not count, nor do many dates or amounts, which R leaves as factors.
    """
    if labels.by_code:
        codes = factorize_labels(column.dropna())[1]
        texts = pd.Series([labels.by_code.get(code) for code in codes], dtype=object)
        return not texts.hasnans and (len(codes) <= MAX_SCALE_LEVELS or classify_text(texts) is None)
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = column.dtype.categories
        is_measurement = len(categories) > MAX_SCALE_LEVELS and classify_text(column) in ("dates", "amounts")
        return not is_measurement and categories.inferred_type not in ("mixed", "mixed-integer")
    return column.dtype.name.startswith("dictionary")


def is_categorical_text(column: Column) -> bool:
    """Return whether text is words, or a few labels such as 1a or 10 mg, whose dummies lose nothing."""
    if (kind := classify_text(column)) is None or len(labels := column.dropna().unique()) > MAX_SCALE_LEVELS:
        return kind is None
    return kind != "numbers" or any(_CATEGORY_LABEL(str(label)) for label in labels)


def check_labelled(column: Column, labels: ValueLabels, options: TableOptions) -> None:
    """Raise for a measurement with labelled codes: scale ends, a top code, or nonresponse codes."""
    name, values = str(column.name), np.unique(column.dropna().to_numpy(float))
    labelled = [value for value in values.tolist() if format_label(value) in labels.by_code]
    if not labelled or name in options.numeric or (name == options.outcome and {*values} <= {0, 1}):
        return
    suggestions = [WayOut("its codes as numbers", options.build_role_options(name, "numeric"))]
    if nonresponse := find_nonresponse_codes(labelled, values):
        missing = options.suggest_missing_codes({name: list(map(format_label, nonresponse))})
        changes = {**missing.options, **suggestions[0].options}
        suggestions.insert(0, WayOut(f"its other codes, and {missing.words}", changes))
    if name not in (options.outcome, options.treatment):
        suggestions += options.suggest_roles(name, "categorical", "exclude")
    shown = format_list([f"{code} {labels.by_code[code][:30]!r}" for code in map(format_label, labelled)], 7)
    cause = f"Column {name!r} has labelled codes: {shown}. Any that mean no answer belong in `missing`."
    raise InputError(cause, suggestions)


def check_rounded_labels(column: Column) -> None:
    """Raise for long IDs that were stored rounded, as distinct ones may now be equal."""
    texts = column.cat.categories.tolist() if isinstance(column.dtype, pd.CategoricalDtype) else []
    rounded = column.isin([text for text in texts if "+" in text and _ROUNDED_ID(text)])
    if column.dtype.kind == "f":
        rounded = column.abs() > 2 ** (np.finfo(column.to_numpy().dtype).nmant + 1)
    if rounded.any():
        raise InputError(
            f"Column {column.name!r} has long labels that were stored rounded, such as "
            f"{format_cell(column, rounded.argmax())}. Save or read the column as text."
        )


def check_numeric_columns(frame: pd.DataFrame, summary: ColumnSummary, options: TableOptions) -> None:
    """Raise for a numeric column that may be an ID, a weight or a row number."""
    for name in summary.select_names(~(np.maximum(summary.high, -summary.low) < MAX_MAGNITUDE)):
        to_finite_floats(frame[name].dropna())
    numeric, declared = set(options.numeric), set(options.covariates or ())
    increasing = set(summary.select_names(np.asarray((np.diff(summary.sample, axis=0) > 0).all(axis=0))))
    for name in (name for name in summary.names if name != options.outcome and name not in numeric):
        if _NAMED_LIKE_AN_ID(name) or _NAMED_LIKE_A_CODE(name):
            present, min_levels = frame[name].dropna(), MAX_SCALE_LEVELS if _ALSO_NAMES_A_SCALE(name) else 2
            if _is_discrete(present) and min_levels < present.nunique() < len(present):
                cause = "is named like an ID and its values repeat, so they may stand for groups"
                raise _make_group_error(frame, name, cause, options, "categorical", "exclude", "numeric")
        if name in declared:
            continue
        if _NAMED_LIKE_A_WEIGHT(name) and frame[name].min() >= 0:
            counts = ["frequency"] if _is_discrete(frame[name].dropna()) else []
            cause = "is named like a sampling weight"
            raise options.make_column_error(name, cause, "weights", *counts, "numeric", "exclude")
        if name in increasing and not _TIME_NAME.fullmatch(name) and _is_row_number(frame[name]):
            cause = "counts up with the rows, so it could number them or be a covariate"
            raise options.make_column_error(name, cause, "exclude", "numeric")
        if name in ("X", "X.1") and _is_discrete(frame[name]) and frame[name].is_unique:
            raise options.make_column_error(name, "looks like R's row names", "exclude", "numeric")


def check_codes(
    frame: pd.DataFrame, summary: ColumnSummary, unsummarized: list[str], options: TableOptions
) -> None:
    """Raise for numbers that may mean a missing value. The suggestion covers all columns with them."""
    candidates = (*summary.find_code_candidates(), *summary.find_incomplete(), *unsummarized)
    codes_by_name = {name: find_sentinel_codes(frame[name].dropna().to_numpy(float)) for name in candidates}
    if len(summary.names) > len(frame):
        for name in codes_by_name.keys() - {options.outcome, *unsummarized}:
            codes_by_name[name] = [code for code in codes_by_name[name] if _is_clear_code(frame[name], code)]
    if np.isin(summary.sample[:, 0], (0, 1)).any():  # the outcome comes first
        strays = find_stray_codes(frame[options.outcome].to_numpy(float))
        codes_by_name[options.outcome] = strays or codes_by_name.get(options.outcome, [])
    flagged = {name: codes for name, codes in codes_by_name.items() if codes and name not in options.numeric}
    for name, codes in flagged.items():
        count = frame[name].isin(codes).sum()
        shared = {other: list(map(format_label, x)) for other, x in flagged.items() if {*x} & {*codes}}
        raise InputError(
            f"Column {name!r} has {' and '.join(shared[name])} in {count:,} of its rows, "
            "apart from its other values. That may be a code for a missing value.",
            [options.suggest_missing_codes(shared), *options.suggest_roles(name, "numeric")],
        )


def check_text_levels(frame: pd.DataFrame, name: str, options: TableOptions) -> None:
    """Raise unless text column `name` has few values, each spelled one way, as dummies need."""
    labels, rows = factorize_labels(frame[name])[1], len(frame)
    if len(labels) > min(MAX_LEVELS, max(rows // 2, 2)):
        count = f"has {len(labels):,} different values in {rows:,} rows, so it looks like"
        if len(labels) == rows:
            raise options.make_column_error(name, f"{count} a row identifier", "exclude")
        cause = f"{count} an identifier or free text"
        raise _make_group_error(frame, name, cause, options, "exclude", "categorical")
    if variants := find_spelling_variants(labels):
        cause = f"has {variants}. Spell them alike, unless they differ"
        raise options.make_column_error(name, cause, "categorical")


def check_copies(
    frame: pd.DataFrame, summary: ColumnSummary, categorical: list[str], options: TableOptions
) -> None:
    """Raise for a covariate that duplicates the treatment or the outcome, and so would hide the effect."""
    coded = {name: factorize_labels(frame[name])[0] for name in categorical}
    for role, name in (("treatment", options.treatment), ("outcome", options.outcome)):
        target = _to_numbers(frame[name])
        # A perfect predictor of the outcome may be intended. One of the treatment never is.
        exempt = {options.outcome, *((*options.numeric, *options.categorical) if role == "outcome" else ())}
        candidates = (*summary.find_copy_candidates(target), *summary.find_incomplete(), *coded)
        for other in (other for other in candidates if other not in exempt):
            values = coded[other].astype(float) if other in coded else frame[other].to_numpy(float)
            if _is_copy_with_missing(values, target, ordered=other not in coded or values.max() == 1):
                keep = ["categorical" if other in coded else "numeric"] if role == "outcome" else []
                cause = f"is the {role} {name!r} again, on another scale or under other labels"
                raise options.make_column_error(other, cause, "exclude", *keep)


def resolve_replicate_weights(table: Table, options: TableOptions, is_independent: bool) -> TableOptions:
    """Return `options` with the `replicate_columns`. Raise if the table has some that no option names."""
    if (prefix := options.replicate_weights) is None:
        _check_undeclared_replicates(table, options, is_independent)
        return options
    if options.weights is None:
        raise InputError("`replicate_weights` needs `weights`, the column of full-sample weights.")
    if options.cluster:
        suggestion = WayOut("the replicate weights alone", _replace_clusters(options))
        raise InputError("`replicate_weights` and `cluster` both describe the clusters.", [suggestion])
    reserved = {options.treatment, options.outcome, options.weights, *options.exclude, *options.declared}
    names = tuple(name for name in table.types if name.startswith(prefix) and name not in reserved)
    if len(names) < _MIN_REPLICATES:
        raise InputError(
            f"`replicate_weights` needs at least {_MIN_REPLICATES} columns that start with {prefix!r}; "
            f"the table has {len(names)}."
        )
    return replace(options, replicate_columns=names)


def _make_group_error(
    frame: pd.DataFrame, name: str, cause: str, options: TableOptions, *roles: str
) -> InputError:
    """Return an error that suggests clusters first, with fixed effects if groups hold both arms."""
    suggestions, codes = [], factorize_labels(frame[name])[0]
    if "cluster" in options.offers and not frame[name].hasnans:
        treatment, suggestions = _to_numbers(frame[options.treatment]), options.suggest_roles(name, "cluster")
        dummies = suggest_fixed_effects([name], codes, treatment - treatment.min(), frame.shape[1], options)
        if dummies is not None:
            changes = {**options.build_role_options(name, "cluster"), **dummies.options}
            suggestions = [WayOut(f"it for clusters, with {dummies.words}", changes)]
    roles = tuple(role for role in roles if role != "categorical" or codes.max() < MAX_FIXED_EFFECTS)
    return InputError(f"Column {name!r} {cause}.", [*suggestions, *options.suggest_roles(name, *roles)])


def _is_clear_code(column: Column, code: float) -> bool:
    """Return whether `code` is unlikely to be a tail value, even among thousands of columns of counts."""
    return code < 0 or code > 1000 or (code > 9 and (column == code).sum() > 2)


def _to_numbers(column: Column) -> Array:
    return to_finite_floats(column) if is_number_type(column.dtype) else ColumnLevels(column).codes * 1.0


def _is_copy_with_missing(values: Array, target: Array, ordered: bool) -> bool:
    """Return whether the known `values`, or their pattern of missingness, duplicate `target`."""
    if (known := ~np.isnan(values)).all():
        return is_copy(values, target, ordered)
    if not known.any():
        return False
    return is_copy(values[known], target[known]) or is_copy(known * 1.0, target, ordered=False)


def _is_row_number(column: Column) -> bool:
    """Return whether 10 or more integers increase, mostly by 1, unlike a measurement that is sorted."""
    steps = np.diff(column.to_numpy(float))
    return bool(len(column) >= 10 and steps.min() == np.median(steps) == 1 and _is_discrete(column))


def _is_discrete(column: Column) -> bool:
    return not is_number_type(column.dtype) or not np.modf(column.to_numpy(float))[0].any()


def _check_undeclared_replicates(table: Table, options: TableOptions, is_independent: bool) -> None:
    """Raise if numbered columns vary around a sampling weight, unless the options account for them."""
    numbered = defaultdict(list)
    for name, dtype in table.types.items():
        if is_number_type(dtype) and name not in options.exclude:
            numbered[name.rstrip("0123456789")].append(name)
    weight_names = [options.weights] if options.weights else list(filter(_WEIGHT_NAME.search, table.types))
    rows = table.frame.iloc[:: len(table.frame) // _REPLICATE_SAMPLE_ROWS + 1]
    for prefix, names in numbered.items():
        if not prefix or len(names) <= _MIN_DETECTED_REPLICATES:
            continue
        # A numbered column can be the full-sample weight only as the first of its series.
        for weight in (name for name in weight_names if name not in names[1:] or name == prefix):
            replicates = [name for name in names if name != weight]
            if not is_number_type(table.types[weight]):
                continue
            values = take_columns(rows, [weight, *replicates]).to_numpy(float, na_value=np.nan)
            values = values[(values[:, 0] > 0) & np.isfinite(values).all(axis=1)]
            ratios = values[:, 1:] / values[:, :1]
            if (
                len(ratios)
                and np.median(np.abs(ratios.mean(axis=1) - 1)) < _MAX_RELATIVE_GAP
                and ratios.var() > _MIN_RELATIVE_VARIANCE
            ):
                _raise_for_replicates(prefix, replicates, weight, options, is_independent)
                break


def _raise_for_replicates(
    prefix: str, names: list[str], weight: str, options: TableOptions, is_independent: bool
) -> None:
    has_option = "replicate_weights" in options.offers
    if set(names) <= set(options.declared) or (
        options.covariates is not None and (is_independent or options.cluster or not has_option)
    ):
        return
    suggestions = [WayOut("the rest without them", {"exclude": [*options.exclude, *names]})]
    if has_option:
        changes = {"replicate_weights": prefix, "weights": weight, **_replace_clusters(options)}
        suggestions.insert(0, WayOut("them for the standard error", changes))
    raise InputError(
        f"The {len(names)} columns {names[0]!r} to {names[-1]!r} look like replicate weights of {weight!r}. "
        "They are not covariates, and they describe the survey's clusters.",
        suggestions,
    )


def _replace_clusters(options: TableOptions) -> dict[str, object]:
    """Return the options that remove `cluster`, without making its columns covariates."""
    if not options.cluster:
        return {}
    unused = [name for name in options.cluster if name not in options.declared]
    return {"cluster": None, "multiway": None, "exclude": [*options.exclude, *unused]}
