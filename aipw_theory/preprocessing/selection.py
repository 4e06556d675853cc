"""Select the columns and rows of a table for an analysis."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.io.columns import (
    Column,
    classify_text,
    clean_column,
    combine_groups,
    factorize_labels,
    format_location,
    format_unit_label,
    get_column_types,
    is_number_type,
    to_finite_floats,
)
from aipw_theory.io.file_formats import NO_LABELS, ValueLabels
from aipw_theory.io.table_config import TableOptions
from aipw_theory.io.table_reader import Table, read_table
from aipw_theory.io.text_reader import MAX_COLUMNS
from aipw_theory.preprocessing import column_checks
from aipw_theory.preprocessing.column_statistics import summarize_columns
from aipw_theory.preprocessing.encoding import (
    MAX_ARMS,
    BinaryTreatment,
    CovariateMatrix,
    encode_binary_outcome,
    encode_covariates,
    encode_treatment,
    find_other_arm_rows,
    is_continuous_treatment,
    parse_coordinate,
    parse_text_column,
)
from aipw_theory.utils.arrays import Array, Index, Mask
from aipw_theory.utils.formatting import format_list


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The rows that are complete in the columns in use. The frame is not copied, so it has the others too."""

    frame: pd.DataFrame
    treatment: str
    outcome: str
    covariate_columns: list[str]
    categorical: list[str]
    interactions: bool
    identifiers: list[str]
    missing: dict[str, int] = field(default_factory=dict)
    incomplete: pd.DataFrame  # the rows dropped for a missing value
    in_other_arms: pd.DataFrame  # the rows left out of the contrast
    treated_value: Any
    control_value: Any
    positions: Index  # of each row of `frame` in `index`
    index: pd.Index[Any]  # of the whole input: its own, or its line numbers
    as_written: Mapping[str, Column] = field(default_factory=dict)  # Labels that `frame` may hold as numbers.
    value_labels: Mapping[str, ValueLabels] = field(default_factory=dict)
    filled: dict[str, int] = field(default_factory=dict)  # the missing values that each covariate keeps
    extra_rows: int = 0  # totals, means and further headers, which were left out
    is_continuous: bool = False  # the treatment is a measurement, and has no `assignment`

    def take_rows(self, rows: Index) -> Selection:
        """Return the selection of `rows`, which are positions in `frame` and may repeat."""
        labels = {name: column.iloc[rows] for name, column in self.as_written.items()}
        return replace(self, frame=self.frame.iloc[rows], positions=self.positions[rows], as_written=labels)

    def encode_groups(self, names: Sequence[str]) -> Index:
        """Return each row's combination of the columns `names`, coded from 0 in sorted order."""
        return combine_groups(
            *(factorize_labels(self.as_written.get(name, self.frame[name]))[0] for name in names)
        )

    @property
    def other_arms(self) -> int:
        """The number of rows that are in neither of the two chosen arms."""
        return len(self.in_other_arms)

    @property
    def assignment(self) -> BinaryTreatment:
        """The treated rows, and the two labels."""
        labels = self.value_labels.get(self.treatment, NO_LABELS)
        return encode_treatment(self.frame[self.treatment], self.treated_value, self.control_value, labels)

    def get_outcome(self) -> Array:
        """Return the outcome as floats. Yes and true are 1."""
        return to_finite_floats(self.frame[self.outcome])

    def list_unit_labels(self, unit: str | None) -> list[str]:
        """Return the labels in column `unit`, or in the index: kept rows first, then dropped ones."""
        if unit is None and self.index.name == "line":
            raise InputError("Give `unit`, the column that holds the labels of the edge list.")
        rows = (self.frame.assign(**self.as_written), self.incomplete, self.in_other_arms)
        parts = (part.index if unit is None else part[str(unit).strip()].dropna() for part in rows)
        labels = [format_unit_label(label) for part in parts for label in part.tolist()]
        if len(set(labels)) < len(labels):
            repeated = Counter(labels).most_common(1)[0][0]
            raise InputError(f"The unit {repeated!r} has more than one row. Each needs its own label.")
        return labels

    def encode_covariates(self, order: Index, max_columns: int = MAX_COLUMNS) -> CovariateMatrix:
        """Return the matrix of covariates, with the rows in `order`."""
        categorical = {name: self.value_labels.get(name, NO_LABELS) for name in self.categorical}
        return encode_covariates(
            self.frame,
            self.covariate_columns,
            categorical,
            self.filled,
            self.interactions,
            order,
            max_columns,
        )


def mark_missing_values(
    table: Table, names: Iterable[str], exact: Collection[str], options: TableOptions
) -> pd.DataFrame:
    """Return the frame with NA for the missing codes in `names`. `exact` columns never become floats."""
    frame, types, codes_by_column = table.frame.copy(deep=False), table.types, options.missing_by_column
    for name in names:
        is_numpy_number = isinstance(types[name], np.dtype) and is_number_type(types[name])
        if not is_numpy_number or name in codes_by_column or options.missing_everywhere:
            labels, codes = table.get_value_labels(name), list(codes_by_column.get(name, ()))
            # The usual codes are left out here: a code that is labelled NA may be North America.
            explicit = (*codes, *filter(None, options.missing_everywhere or ()))
            labelled = [code for text in explicit for code in labels.find_codes(text, list(labels.by_code))]
            frame[name] = clean_column(
                frame[name], [*options.missing_codes, *codes, *labelled], name in exact
            )
    return frame


def read_study_table(
    source: Any, options: TableOptions, others: Sequence[str] = (), labels: Sequence[str] = ()
) -> Table:
    """Read the table that `select_data` needs for the same arguments."""
    measures, only_labels = _list_roles(options, others, labels)
    return read_table(source, [*measures, *only_labels], options, {*only_labels, *options.categorical})


def select_data(
    source: Any,
    options: TableOptions,
    others: Sequence[str] = (),
    labels: Sequence[str] = (),
    *,
    units_in_index: bool = False,
    needs_covariates: bool = True,
) -> Selection:
    """Read and check `source`. `others` and `labels` are columns with a role that `options` does not name.

    Like the clusters, `labels` are kept exactly as written, and are covariates too if an option says so.
    `units_in_index` says that a frame's index names the units of a graph.
    """
    # Choose the columns.
    role_names, label_names = _list_roles(options, others, labels)
    required, exact = [*role_names, *label_names], {*label_names, *options.categorical}
    table = source if isinstance(source, Table) else read_study_table(source, options, others, labels)
    reserved = [*role_names, *(name for name in label_names if name not in options.declared)]
    names, identifiers = column_checks.select_covariate_names(table, reserved, options, units_in_index)
    if needs_covariates and not names:
        raise InputError("No covariates are left. Name some in `covariates`.")
    frame = mark_missing_values(table, dict.fromkeys((*required, *names)), exact, options)
    categorical, inferred_categorical = _find_categorical(table, frame, names, options)
    numeric = [options.outcome, *(name for name in names if name not in categorical)]
    selection = Selection(
        frame=frame,
        treatment=options.treatment,
        outcome=options.outcome,
        covariate_columns=names,
        categorical=categorical,
        interactions=options.interactions,
        identifiers=identifiers,
        incomplete=frame.iloc[:0],
        in_other_arms=frame.iloc[:0],
        treated_value=options.treated_value,
        control_value=options.control_value,
        positions=table.positions,
        index=table.index,
        value_labels=table.value_labels,
        extra_rows=table.extra_rows,
    )

    # Choose the rows. One pass over the numeric columns clears most of them of missing values.
    selection = _drop_other_arms(selection, options)
    text_names = {name for name, dtype in get_column_types(frame).items() if not is_number_type(dtype)}
    summary = summarize_columns(selection.frame, [name for name in numeric if name not in text_names])
    complete = set(summary.names) - set(summary.find_incomplete())
    unverified = [name for name in names if name not in complete]
    selection = _drop_incomplete_rows(selection, required, unverified, options)

    # Convert text and labelled codes to numbers.
    for name in exact:
        column_checks.check_rounded_labels(selection.frame[name])
    as_written = {name: selection.frame[name] for name in (*options.cluster, *labels)}
    unparsed = {*text_names, *table.value_labels, *([] if options.event_value is None else [options.outcome])}
    to_parse = [name for name in (*role_names, *numeric[1:]) if name in unparsed]
    selection = _parse_columns(selection, to_parse, role_names, table, options)
    selection = _resolve_labelled_arms(selection, options)

    # Check the values.
    frame = selection.frame
    observed = frame[frame[options.outcome].notna()] if options.missing_outcomes else frame
    if selection.missing or options.missing_outcomes or unparsed.intersection(numeric):
        summary = summarize_columns(observed, numeric)
    column_checks.check_numeric_columns(observed, summary, options)
    column_checks.check_codes(observed, summary, [options.treatment] * selection.is_continuous, options)
    for name in inferred_categorical:
        column_checks.check_text_levels(frame, name, options)
    column_checks.check_copies(observed, summary, categorical, options)

    counts = {name: int(frame[name].isna().sum()) for name in unverified if options.missing_as_level}
    filled = {name: count for name, count in counts.items() if count}
    return replace(selection, as_written=as_written, filled=filled)


def read_points(source: Any, names: Sequence[str], options: TableOptions) -> Array:
    """Read the coordinate columns `names`, with shape (n, len(names)). Dates and durations become days."""
    table = read_table(source, names, replace(options, covariates=()))
    frame = mark_missing_values(table, names, (), options)
    return np.column_stack([parse_coordinate(frame[name], options, table.notation) for name in names])


def convert_points(array: Any) -> Array:
    """Return the points in an `array` of dates, durations or other objects, as `read_points` does."""
    if array.dtype.kind in "mM" and np.datetime_data(array.dtype)[0] in ("Y", "M"):
        array = array.astype(f"{array.dtype.kind}8[s]")  # pandas has no months or years
    frame = pd.DataFrame(array).add_prefix("coordinate ")
    return read_points(frame, frame.columns.tolist(), TableOptions())


def _drop_other_arms(selection: Selection, options: TableOptions) -> Selection:
    """Drop the rows in neither arm, if `treated_value` and `control_value` are both given."""
    if options.treated_value is None or options.control_value is None:
        return selection
    frame, labels = selection.frame, selection.value_labels.get(options.treatment, NO_LABELS)
    other = find_other_arm_rows(frame[options.treatment], options, labels)
    positions = selection.positions[~other]
    return replace(selection, frame=frame[~other], in_other_arms=frame[other], positions=positions)


def _drop_incomplete_rows(
    selection: Selection, required: list[str], covariates: list[str], options: TableOptions
) -> Selection:
    """Drop the rows with a missing value in `required` or `covariates`, or raise without `drop_missing`."""
    frame = selection.frame
    if options.missing_outcomes and frame[options.outcome].notna().any():
        required = [name for name in required if name != options.outcome]
    names = list(dict.fromkeys(required if options.missing_as_level else (*required, *covariates)))
    is_missing = np.array([pd.isna(frame[name].array) for name in names])
    incomplete = np.asarray(is_missing.any(axis=0))
    if not incomplete.any():
        return selection
    totals = np.count_nonzero(is_missing, axis=1).tolist()
    counts = {name: count for name, count in zip(names, totals, strict=True) if count}
    if not options.drop_missing or incomplete.all():
        raise _make_missing_error(frame, is_missing, required, counts, options)
    return replace(
        selection,
        frame=frame[~incomplete],
        incomplete=frame[incomplete],
        positions=selection.positions[~incomplete],
        missing=counts,
    )


def _make_missing_error(
    frame: pd.DataFrame, is_missing: Mask, required: list[str], counts: dict[str, int], options: TableOptions
) -> InputError:
    """Return the error for missing values. `is_missing` has a row for each column, `required` ones first."""
    incomplete, suggestions, hint = is_missing.any(axis=0), [], ""
    if complete := np.count_nonzero(~incomplete):
        suggestions.append(WayOut(f"only the {complete:,} complete rows", {"drop_missing": True}))
    if complete < (usable := np.count_nonzero(~is_missing[: len(required)].any(axis=0))):
        changes = {"missing_as_level": True} | ({"drop_missing": True} if usable < len(frame) else {})
        suggestions.append(WayOut(f"{usable:,} rows, with the covariates' gaps filled and marked", changes))
    if 0 < counts.get(options.outcome, 0) < len(frame) and "missing_outcomes" in options.offers:
        changes = {"missing_outcomes": True}
        changes |= {"missing_as_level": True} if counts.keys() - required else {}
        changes |= {"drop_missing": True} if len(counts.keys() & required) > 1 else {}
        suggestions.insert(0, WayOut("the rows without an outcome too, if it is missing at random", changes))
    if options.missing_everywhere is None and not all(is_number_type(frame[name].dtype) for name in counts):
        hint = " If a code such as NA is a real value, list only the others in `missing`."
    by_column = format_list([f"{name} {count:,}" for name, count in counts.items()])
    return InputError(
        f"{incomplete.sum():,} of {len(frame):,} rows have a missing value, first at "
        f"{format_location(frame[options.treatment], incomplete.argmax())} (by column: {by_column}). "
        f"You can fill them in, or `exclude` a covariate.{hint}",
        suggestions,
    )


def _list_roles(
    options: TableOptions, others: Sequence[str], labels: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the columns that are measurements with a role, and those that are only labels."""
    optional = filter(None, (options.weights, options.frequency, options.imputation))
    role_names = [options.treatment, options.outcome, *optional, *options.replicate_columns]
    role_names += [name for name in others if name not in options.cluster]
    _check_roles(role_names, options)
    return role_names, [name for name in dict.fromkeys((*options.cluster, *labels)) if name not in role_names]


def _check_roles(role_names: list[str], options: TableOptions) -> None:
    for option in ("treatment", "outcome"):
        if not getattr(options, option):
            raise InputError(f"Give `{option}`, the name of the {option} column.")
    if len(set(role_names)) < len(role_names):
        raise InputError(f"One column cannot play two parts: {', '.join(map(repr, role_names))} must differ.")
    for option in ("covariates", "categorical"):
        if conflicts := set(getattr(options, option) or ()) & set(role_names):
            raise InputError(
                f"Column {min(conflicts)!r} has another part here, so it cannot be a covariate. "
                f"Take it out of `{option}`."
            )


def _find_categorical(
    table: Table, frame: pd.DataFrame, names: list[str], options: TableOptions
) -> tuple[list[str], list[str]]:
    """Return the categorical covariates among `names`, and those that are only inferred from text."""
    numeric = set(options.numeric)
    declared, inferred = [], []
    for name in (name for name in names if name not in numeric):
        if name in options.categorical:
            declared.append(name)
        elif table.types[name].kind in "OU" or name in table.value_labels:
            column = frame[name] if name in table.value_labels else table.frame[name]
            if column_checks.is_stored_as_category(column, table.get_value_labels(name)):
                declared.append(name)
            elif frame[name].dtype.kind == "O" and column_checks.is_categorical_text(frame[name]):
                inferred.append(name)
    return [*declared, *inferred], inferred


def _parse_columns(
    selection: Selection, names: list[str], role_names: list[str], table: Table, options: TableOptions
) -> Selection:
    """Convert the columns `names` from text or labelled codes. Arms, folds and the like may keep labels."""
    frame = selection.frame.copy(deep=False)
    is_continuous = options.partially_linear and is_continuous_treatment(frame[options.treatment], options)

    def parse_column(name: str, column: Column) -> Array | Column:
        labels, has_role = table.get_value_labels(name), name in role_names
        if name == options.outcome and (binary := encode_binary_outcome(column, options, labels)) is not None:
            return binary
        is_measurement = name == options.outcome or not has_role or name in options.numeric
        is_measurement |= is_continuous and name == options.treatment
        if is_number_type(column.dtype):
            if is_measurement:
                column_checks.check_labelled(column, labels, options)
            return column
        has_few_arms = name == options.treatment and column.nunique() <= MAX_ARMS
        if is_measurement or (classify_text(column) == "numbers" and not has_few_arms):
            roles = () if has_role else ("categorical", "exclude")
            return parse_text_column(column, options, table.notation, *roles)
        return column

    for name in names:
        if name == options.outcome and not (is_observed := frame[name].notna().to_numpy()).all():
            values = np.full(len(frame), np.nan)
            values[is_observed] = parse_column(name, frame[name][is_observed])
            frame[name] = values
        else:
            frame[name] = parse_column(name, frame[name])
    return replace(selection, frame=frame, is_continuous=is_continuous)


def _resolve_labelled_arms(selection: Selection, options: TableOptions) -> Selection:
    """Replace two labelled treatment codes by their labels. They are arms: 1 and 2 may mean yes and no."""
    name, frame = options.treatment, selection.frame
    if name not in selection.value_labels or name in options.numeric or frame[name].nunique() != 2:
        return selection
    arms = selection.assignment
    levels = pd.Index([arms.control_value, arms.treated_value])
    frame = frame.assign(**{name: pd.Categorical.from_codes(arms.treated.astype(int), levels)})
    return replace(selection, frame=frame, treated_value=arms.treated_value, control_value=arms.control_value)
