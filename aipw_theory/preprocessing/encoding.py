"""Encode a table's columns as numbers: the treatment, the outcome, weights, text and covariates."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.exceptions import InputError, WayOut, format_option
from aipw_theory.io.columns import (
    MAX_SCALE_LEVELS,
    MISSING_LEVEL,
    Column,
    NumberFormat,
    classify_text,
    convert_to_days,
    factorize_labels,
    format_cell,
    format_label,
    format_location,
    infer_number_format,
    is_number_type,
    make_label_key,
    take_columns,
    to_finite_floats,
)
from aipw_theory.io.file_formats import NO_LABELS, ValueLabels
from aipw_theory.io.table_config import TableOptions
from aipw_theory.io.text_reader import MAX_ENTRIES, MAX_WIDE_COLUMNS, MAX_WIDE_ROWS
from aipw_theory.preprocessing.column_statistics import find_sentinel_codes
from aipw_theory.utils.arrays import Array, Index, Mask
from aipw_theory.utils.formatting import format_list

MAX_ARMS = 20  # a column with more values is taken for a measurement, and no pair of them is offered
_NO_THEN_YES = (
    ("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"),
    # As spreadsheets in other languages save truth values.
    ("falsch", "wahr"), ("faux", "vrai"), ("falso", "verdadero"), ("falso", "vero"), ("falso", "verdadeiro"),
)  # fmt: skip
_CONTROL_THEN_TREATED = (
    *_NO_THEN_YES,
    *(("control", word) for word in ("treated", "treatment", "treat", "intervention")),
    ("untreated", "treated"),
    ("unexposed", "exposed"),
)

_MAX_MISSING_WORDS = 5  # more different words than this are not codes for a missing value


class ColumnLimitError(InputError):
    """The encoded covariates exceed the limit for least squares, but not that for the spectral method."""


@dataclass(frozen=True, kw_only=True)
class BinaryTreatment:
    """The treated rows, and the treatment's two values as a report shows them."""

    treated: Mask
    control_value: str
    treated_value: str


class ColumnLevels:
    """The distinct values of a complete column, ignoring case and number spelling, and each row's code."""

    def __init__(self, column: Column, labels: ValueLabels = NO_LABELS) -> None:
        codes, texts = factorize_labels(column)
        text_by_key = {make_label_key(text): text for text in texts}
        code_by_key = {key: i for i, key in enumerate(text_by_key)}
        self.name, self.labels, self.values = column.name, labels, list(text_by_key.values())
        level_codes = np.array([code_by_key[make_label_key(text)] for text in texts], dtype=np.intp)
        self.codes: Index = level_codes[codes]
        self.shown = labels.format_codes(self.values)

    def __str__(self) -> str:
        return format_list([repr(text[:30]) for text in self.shown], 6)

    def find_level(self, option: str, value: Any) -> int | None:
        """Return the index of the level that `option` names by its code or label `value`."""
        if value is None:
            return None
        matches = [
            self.values.index(code) for code in self.labels.find_codes(format_label(value), self.values)
        ]
        if not matches:
            raise InputError(
                f"{format_option(option, value)} is not a value of {self.name!r}, which has {self}."
            )
        if len(matches) > 1:
            cause = f"{format_option(option, value)} fits several codes of {self.name!r}."
            raise InputError(cause, self.suggest_levels(option, matches))
        return matches[0]

    def find_known_pairs(self, pairs: Sequence[tuple[str, str]]) -> set[tuple[int, int]]:
        """Return the indices of `pairs` among the values and among their labels, which may disagree."""
        labels = [self.labels.by_code.get(value, "") for value in self.values]
        spellings = [list(map(make_label_key, texts)) for texts in (self.values, labels)]
        return {(x.index(no), x.index(yes)) for x in spellings for no, yes in pairs if {no, yes} <= {*x}}

    def suggest_levels(self, option: str, indices: Sequence[int]) -> list[WayOut]:
        """Return a suggestion that sets `option` to each of the levels at `indices`."""
        return [WayOut(repr(self.shown[i][:30]), {option: self.shown[i]}) for i in indices]


@dataclass(frozen=True, kw_only=True)
class CovariateMatrix:
    """Encoded covariates. `matrix` has shape (1 + p, n): a row of ones, then a row for each name."""

    names: list[str]
    matrix: Array


def encode_treatment(
    column: Column, treated_value: Any = None, control_value: Any = None, labels: ValueLabels = NO_LABELS
) -> BinaryTreatment:
    """Return the treated rows of a `column` with two values."""
    levels = ColumnLevels(column, labels)
    treated = levels.find_level("treated_value", treated_value)
    control = levels.find_level("control_value", control_value)
    count, known = len(levels.values), levels.find_known_pairs(_CONTROL_THEN_TREATED)
    if count != 2:
        suggestions = []
        if 2 < count <= MAX_ARMS:
            ranked = (*min(known, default=()), *np.argsort(-np.bincount(levels.codes), kind="stable"))
            unassigned = [i for i in dict.fromkeys(ranked) if i not in (treated, control)]
            pair = {
                "treated_value": levels.shown[unassigned[1] if treated is None else treated],
                "control_value": levels.shown[unassigned[0] if control is None else control],
            }
            suggestions.append(WayOut("two of the arms, such as these", pair))
        cause = f"The treatment {column.name!r} must have two values, but has {count:,}: {levels}."
        raise InputError(cause, suggestions)
    if treated is None and control is None and len(known) != 1:
        cause = f"The treatment {column.name!r} has the values {levels}. Say which is treated."
        raise InputError(cause, levels.suggest_levels("treated_value", (1, 0)))
    if treated is None:
        treated = known.pop()[1] if control is None else 1 - control
    is_treated, shown = levels.codes == treated, levels.shown
    return BinaryTreatment(treated=is_treated, control_value=shown[1 - treated], treated_value=shown[treated])


def is_continuous_treatment(column: Column, options: TableOptions) -> bool:
    """Return whether `column` has over two distinct numbers, and no option picks one as an arm."""
    has_arm_option = options.treated_value is not None or options.control_value is not None
    is_numeric = is_number_type(column.dtype) or classify_text(column) in ("numbers", "amounts")
    return is_numeric and not has_arm_option and column.nunique() > 2


def find_other_arm_rows(column: Column, options: TableOptions, labels: ValueLabels) -> Mask:
    """Return the rows whose treatment is known, and is neither `treated_value` nor `control_value`."""
    levels = ColumnLevels(column.dropna(), labels)
    pair = [
        levels.find_level(option, getattr(options, option)) for option in ("treated_value", "control_value")
    ]
    if pair[0] == pair[1]:
        raise InputError("`treated_value` and `control_value` must differ.")
    other = column.notna().to_numpy(copy=True)
    other[other] = (levels.codes != pair[0]) & (levels.codes != pair[1])
    return other


def encode_binary_outcome(column: Column, options: TableOptions, labels: ValueLabels) -> Array | None:
    """Return 1 for an event and 0 for none, from text or labelled codes. Return None for a measurement."""
    name, levels = str(column.name), ColumnLevels(column, labels)
    event, count = levels.find_level("event_value", options.event_value), len(levels.values)
    pair = min(levels.find_known_pairs(_NO_THEN_YES), default=None)
    if event is None and (
        name in options.numeric
        or count > MAX_ARMS
        or {*levels.values} <= {"0", "1"}
        or classify_text(pd.Series(levels.shown)) is not None
        or (labels.by_code and count > 2 and pair is None)  # a rating
    ):
        return None
    as_codes = options.suggest_roles(name, "numeric") if labels.by_code else []
    if count > 2:
        rows = np.bincount(levels.codes)
        kept = list(pair) if pair else np.argsort(-rows, kind="stable")[:2].tolist()
        others = [value for i, value in enumerate(levels.values) if i not in kept]
        # A third value that many rows have is more likely an outcome than a lack of one.
        suggestions = (
            [options.suggest_missing_codes({name: others})]
            if pair or rows[kept].sum() >= 0.8 * rows.sum()
            else []
        )
        raise InputError(
            f"The outcome {name!r} has more than two values: {levels}. Any that mean no answer belong in "
            "`missing`. Otherwise write it as numbers.",
            [*suggestions, *as_codes],
        )
    if event is None and pair is None and count == 2:
        cause = f"The outcome {name!r} has the values {levels}. Say which is the event, to count as 1."
        raise InputError(cause, [*levels.suggest_levels("event_value", (1, 0)), *as_codes])
    if event is None and pair is not None:
        event = pair[1]
    return np.asarray(levels.codes == event, dtype=float)


def encode_covariates(
    frame: pd.DataFrame,
    columns: list[str],
    categorical: Mapping[str, ValueLabels],
    filled: Collection[str],
    interactions: bool,
    order: Index,
    max_columns: int,
) -> CovariateMatrix:
    """Encode numbers as they are, and categories as dummies against the commonest level, in `order`.

    A number in `filled` has its mean where it is missing, and then an indicator of those rows.
    """
    factors = {
        name: _encode_factor(frame[name], categorical[name]) for name in columns if name in categorical
    }
    numeric = [name for name in columns if name not in factors]

    names: list[str] = []
    source: list[str] = []
    first_row = {}
    for name in columns:
        first_row[name] = 1 + len(names)
        if name in factors:
            expanded = [f"{name}={label}" for label in factors[name][1]]
        else:
            expanded = [name, f"{name}={MISSING_LEVEL}"] if name in filled else [name]
        names += expanded
        source += [name] * len(expanded)
    _check_size(len(names) * (len(names) + 1) // 2 if interactions else len(names), len(frame), max_columns)
    matrix = np.empty((1 + len(names), len(frame)))
    matrix[0] = 1
    for name, values in zip(numeric, take_columns(frame, numeric).to_numpy(float).T, strict=True):
        row = matrix[first_row[name]]
        row[:] = values[order]
        if name in filled:
            matrix[first_row[name] + 1] = is_missing = np.isnan(row)
            row[is_missing] = 0 if is_missing.all() else row[~is_missing].mean()
    for name, (codes, labels) in factors.items():
        start = first_row[name]
        matrix[start : start + len(labels)] = codes[order] == np.arange(len(labels))[:, None]
    main = CovariateMatrix(names=names, matrix=matrix)
    return _add_interactions(main, source) if interactions else main


def parse_text_column(
    column: Column, options: TableOptions, number_format: NumberFormat, *roles: str
) -> Array:
    """Parse text or dates as floats. Units and dates need `numeric`; an error also suggests `roles`."""
    name, is_present = str(column.name), column.notna().to_numpy()
    values, column = np.full(len(column), np.nan), column[is_present]
    if column.dtype.kind in "mM":
        if name not in options.numeric:
            cause = "holds dates or durations, which count in days as a number"
            raise options.make_column_error(name, cause, "numeric", *roles)
        values[is_present] = convert_to_days(column)
        return values
    codes, texts = factorize_labels(column)
    if np.isnan(parsed := number_format.parse_numbers(texts, name in options.numeric)).any():
        raise _make_parse_error(column, options, number_format, options.suggest_roles(name, *roles))
    values[is_present] = to_finite_floats(pd.Series(parsed[codes], column.index, name=name))
    return values


def parse_coordinate(column: Column, options: TableOptions, number_format: NumberFormat) -> Array:
    """Parse a complete `column` of coordinates. Dates and durations become days."""
    if (is_missing := column.isna().to_numpy()).any():
        count, first = is_missing.sum(), format_location(column, is_missing.argmax())
        raise InputError(f"Column {column.name!r} has missing values ({count:,}), first at {first}.")
    if is_number_type(column.dtype):
        values = to_finite_floats(column)
        # Shorter codes, such as -9 and 99, are too often real coordinates.
        for code in (code for code in find_sentinel_codes(values) if abs(code) > 900):
            cell = format_cell(column, (values == code).argmax())
            raise InputError(
                f"Column {column.name!r} has {cell}, far from the rest. "
                "If that is a code for a missing value, remove the row. If not, shift the coordinates."
            )
        return values
    if column.dtype.kind in "mM":
        return convert_to_days(column)
    if classify_text(column) == "numbers":
        return parse_text_column(column, options, number_format)
    if (is_invalid := np.isnan(days := convert_to_days(column.astype(str)))).any():
        raise InputError(
            f"Column {column.name!r} has {format_cell(column, is_invalid.argmax())}. "
            "Write coordinates as plain numbers, and dates as 2024-01-31 or 2024-01-31 14:30."
        )
    return days


def compute_replicate_deviations(frame: pd.DataFrame, options: TableOptions, order: Index) -> Array | None:
    """Return replicate weight / weight − 1, with shape (replicates, rows), or None without replicates."""
    if not options.replicate_columns:
        return None
    names = (options.weights, *options.replicate_columns)
    weights, *replicates = (to_finite_floats(frame[name])[order] for name in names)
    for name, values in zip(options.replicate_columns, replicates, strict=True):
        if not 0.1 < (ratio := values.sum() / weights.sum()) < 10:
            raise InputError(
                f"Replicate weight {name!r} adds up to {ratio:.3g} times {options.weights!r}. It must be on "
                "the same scale: multiply replicate factors by the weight, and `exclude` any other column."
            )
    deviations = np.array(replicates) / weights - 1
    if not deviations.any():
        raise InputError(f"Every replicate weight equals {options.weights!r}, so they measure no variance.")
    return deviations


def read_propensities(frame: pd.DataFrame, propensity: str | float) -> Array:
    """Return each row's known propensity, from a column name or a constant."""
    if isinstance(propensity, float):
        return np.full(len(frame), propensity)
    values = to_finite_floats(column := frame[propensity])
    check_values(column, (values <= 0) | (values >= 1), "A propensity must be above 0 and below 1")
    return values


def check_values(column: Column, is_invalid: Mask, rule: str) -> None:
    """Raise at the first row of `column` that `is_invalid` marks, and state the `rule` that it breaks."""
    if is_invalid.any():
        first = is_invalid.argmax()
        value = to_finite_floats(column)[first]
        raise InputError(f"{rule}, but {column.name!r} is {value:g} at {format_location(column, first)}.")


def _encode_factor(column: Column, value_labels: ValueLabels) -> tuple[Index, list[str]]:
    """Return each row's index among the levels with a dummy (−1 for the reference), and those levels."""
    codes, texts = factorize_labels(column)
    labels = value_labels.format_codes(texts)
    if len(labels) == 1:
        return codes, labels  # a constant, which is then dropped by name
    reference = int(np.bincount(codes).argmax())
    del labels[reference]
    return np.where(codes == reference, -1, codes - (codes > reference)), labels


def _add_interactions(main: CovariateMatrix, source: list[str]) -> CovariateMatrix:
    """Add products and squares. Measurements are centred first, so that their origin does not matter."""
    values = main.matrix[1:]
    low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    two_valued = ((values == low) | (values == high)).all(axis=1)
    centres = np.where(two_valued[:, None], low, values.mean(axis=1, keepdims=True))
    factors = (values - centres) / np.where(high > low, high - low, 1)
    pairs = [
        (i, j)
        for i, j in combinations_with_replacement(np.flatnonzero(high > low).tolist(), 2)
        if source[i] != source[j] or (i == j and not two_valued[i])
    ]
    matrix = np.empty((len(main.matrix) + len(pairs), values.shape[1]))
    matrix[: len(main.matrix)] = main.matrix
    for row, (i, j) in zip(matrix[len(main.matrix) :], pairs, strict=True):
        np.multiply(factors[i], factors[j], out=row)
    names = [f"{main.names[i]}^2" if i == j else f"{main.names[i]}*{main.names[j]}" for i, j in pairs]
    return CovariateMatrix(names=main.names + names, matrix=matrix)


def _check_size(columns: int, rows: int, max_columns: int) -> None:
    if columns > max_columns or columns * rows > MAX_ENTRIES:
        fits_wide = rows <= MAX_WIDE_ROWS and columns <= min(MAX_WIDE_COLUMNS, MAX_ENTRIES // rows)
        raise (ColumnLimitError if fits_wide else InputError)(
            f"The covariates expand to {columns:,} columns of {rows:,} rows. The limits are {max_columns:,} "
            f"columns and {MAX_ENTRIES:,} entries. Choose fewer with `covariates` or `exclude`.",
            limit=max_columns if columns > max_columns else MAX_ENTRIES,
        )


def _make_parse_error(
    column: Column, options: TableOptions, number_format: NumberFormat, others: list[WayOut]
) -> InputError:
    """Return an error that suggests each number format that parses `column`, with a sample value."""
    name, (codes, texts) = str(column.name), factorize_labels(column)
    kind, is_invalid = classify_text(column), np.isnan(number_format.parse_numbers(texts, units=False))
    is_word = is_invalid & np.array(
        [text.startswith("#DIV") or not any(map(str.isdigit, text)) for text in texts]
    )
    first = (is_word if is_word.any() else is_invalid)[codes].argmax()
    needs_numeric = kind != "numbers" and name not in options.numeric
    units = options.build_role_options(name, "numeric") if needs_numeric else {}
    readings: dict[str, WayOut] = {}
    for marks in (dict[str, str](), *number_format.list_alternatives(texts)):
        values = (infer_number_format(**marks) if marks else number_format).parse_numbers(
            texts, kind != "numbers"
        )
        if not np.isnan(values).any():
            meaning = "the dates as days" if kind == "dates" else f"it as {values[codes[first]]:.10g}"
            readings.setdefault(meaning, WayOut(meaning, {**units, **marks}))
    suggestions = [*readings.values(), *others]
    if kind is not None and 0 < is_word.sum() <= _MAX_MISSING_WORDS:
        # The words of a short scale may be its ends, so dropping them is not suggested first.
        index = min(len(suggestions), 1) if len(texts) <= MAX_SCALE_LEVELS else 0
        suggestions.insert(
            index, options.suggest_missing_words(name, [texts[i] for i in np.flatnonzero(is_word)])
        )
    cause, hint = "should hold plain numbers, but has", ""
    if kind == "dates" and not is_word.any():
        cause = "holds dates or times, such as"
        hint = "" if readings else " Only dates written as 2024-01-31 can be read."
    elif kind == "amounts" and not is_word.any():
        cause = "holds numbers with a unit, such as"
    elif len(readings) > 1:
        cause = "could be written with a decimal mark or a thousands mark, as in"
    return InputError(f"Column {name!r} {cause} {format_cell(column, first)}.{hint}", suggestions)
