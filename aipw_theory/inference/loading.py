"""The load and validate stages: from a source to the selected columns of each imputation."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.exceptions import InputError, WayOut
from aipw_theory.inference.config import AnalysisConfig
from aipw_theory.inference.encoding import encode_study
from aipw_theory.inference.independence_checks import check_independence
from aipw_theory.io.columns import combine_groups, factorize_labels
from aipw_theory.io.table_config import TableOptions
from aipw_theory.io.table_reader import Table
from aipw_theory.model.estimator import MAX_LEAST_SQUARES_RATIO
from aipw_theory.preprocessing.column_checks import resolve_replicate_weights
from aipw_theory.preprocessing.encoding import is_continuous_treatment
from aipw_theory.preprocessing.selection import Selection, read_study_table, select_data
from aipw_theory.preprocessing.study import Study
from aipw_theory.utils.arrays import Index

MAX_IMPUTATIONS = 1_000
_MIN_IMPUTATION_ROWS = 10
# Fewer distinct outcomes, or fewer blocks, repeat across the waves of a panel too.
_MIN_OUTCOME_VALUES, _MIN_UNNAMED_BLOCKS = 10, 3
_MIN_REPEATED_SHARE = 0.2
_IMPUTATION_NAME = re.compile(
    r"[\W_]*(imp|impute[d]?|imputation|implicate|mi|mj|mult)[\W_]*(m|id|no|nr|num|number|index)?[\W_]*", re.I
)


def load_tables(
    source: Any, options: TableOptions, config: AnalysisConfig
) -> tuple[list[Table], TableOptions]:
    """Return the table in `source`, or one for each imputation, and `options` with any replicate columns."""
    table = read_study_table(source, options, config.auxiliary_columns)
    options = resolve_replicate_weights(table, options, config.independent)
    if options.imputation is not None:
        return _split_imputations(table, options.imputation), options
    if not config.independent:
        _check_undeclared_imputations(table, options)
    return [table], options


def validate_table(
    table: Table, options: TableOptions, config: AnalysisConfig, *, needs_covariates: bool = False
) -> Selection:
    """Select the rows and columns of `table` that the analysis uses, and check their values."""
    auxiliary = [name for name in config.auxiliary_columns if name not in options.cluster]
    selection = select_data(table, options, auxiliary, needs_covariates=needs_covariates)
    if not selection.is_continuous and is_continuous_treatment(selection.frame[selection.treatment], options):
        try:
            _ = selection.assignment
        except InputError as error:  # Many numeric values are several arms, or a continuous treatment.
            suggestion = config.suggest_partially_linear("the slope on it as a continuous treatment")
            raise InputError(error.cause, [*error.ways_out, suggestion]) from error
    return selection


def load_study(
    source: Any, options: TableOptions, config: AnalysisConfig, *, needs_covariates: bool = False
) -> Study:
    """Run the stages before the fit on a `source` without imputations. A wide study's fit checks its rows."""
    (table,), options = load_tables(source, options, config)
    selection = validate_table(table, options, config, needs_covariates=needs_covariates)
    wide_ratio = None if config.spectral_conflicts else MAX_LEAST_SQUARES_RATIO
    study = encode_study(selection, options, config, wide_ratio)
    if not study.is_wide:
        check_independence(study, options, config)
    return study


def _split_imputations(table: Table, column: str) -> list[Table]:
    """Return one table for each imputation. The incomplete original, numbered 0, is left out."""
    if table.frame[column].hasnans:
        raise InputError(f"The `imputation` column {column!r} has missing values.")
    codes, labels = factorize_labels(table.frame[column])
    blocks = {label: np.flatnonzero(codes == code) for code, label in enumerate(labels)}
    missing_counts = np.bincount(codes, table.frame.isna().sum(axis=1))
    has_original = labels[0] == "0" and missing_counts[0] > missing_counts[1:].max(initial=0)
    if has_original and len(blocks.pop("0")) > np.bincount(codes)[1:].max(initial=0):
        raise InputError(
            f"The imputations in {column!r} have fewer rows than the original data, numbered 0. "
            "Each must be a whole table, as in Stata's flong style."
        )
    if not 2 <= len(blocks) <= MAX_IMPUTATIONS:
        raise InputError(
            f"The `imputation` column {column!r} must mark 2 to {MAX_IMPUTATIONS:,} imputations; "
            f"it marks {len(blocks):,}."
        )
    return [
        replace(table, frame=table.frame.iloc[rows], positions=table.positions[rows])
        for rows in blocks.values()
    ]


def _check_undeclared_imputations(table: Table, options: TableOptions) -> None:
    """Raise if a column divides the table into imputed copies of the same rows."""
    frame, roles = table.frame, {options.treatment, options.outcome, *options.categorical, *options.numeric}
    outcomes = pd.factorize(frame[options.outcome], use_na_sentinel=False)[0]
    multiplicity = np.bincount(outcomes)
    has_repeats = (
        len(multiplicity) > _MIN_OUTCOME_VALUES
        and np.mean(multiplicity[outcomes] >= _MIN_UNNAMED_BLOCKS) > _MIN_REPEATED_SHARE
    )
    for name in (name for name in table.types if name not in roles):
        is_named = bool(_IMPUTATION_NAME.fullmatch(name))
        if not (is_named or (has_repeats and frame[name].dtype.kind in "iuO")):
            continue
        blocks = pd.factorize(frame[name], use_na_sentinel=False)[0]
        sizes = np.bincount(blocks)
        if len(sizes) < 2 or sizes.min() < _MIN_IMPUTATION_ROWS or np.ptp(sizes):
            continue
        if is_named or (len(sizes) >= _MIN_UNNAMED_BLOCKS and _has_copies(frame, name, blocks, outcomes)):
            suggestion = WayOut("Rubin's rules", {"imputation": name})
            if "imputation" not in options.offers:
                suggestion = WayOut("the rows of one imputation")
            raise InputError(
                f"Column {name!r} seems to number {len(sizes)} imputed copies of {sizes[0]:,} rows. "
                "Taken as one table, they would make the interval too short.",
                [suggestion, *options.suggest_roles(name, "categorical")],
            )


def _has_copies(frame: pd.DataFrame, name: str, blocks: Index, outcomes: Index) -> bool:
    """Test whether many outcomes, or whole rows, with varied outcomes occur once in every block."""
    whole_rows = pd.factorize(pd.util.hash_pandas_object(frame.drop(columns=name), index=False))[0]
    for keys in (outcomes, whole_rows):
        pairs = combine_groups(keys, blocks)
        is_single = np.bincount(pairs)[pairs] == 1
        copied = outcomes[(np.bincount(keys, is_single) == blocks.max() + 1)[keys]]
        if len(copied) > _MIN_REPEATED_SHARE * len(keys) and 2 * np.bincount(copied).max() < len(copied):
            return True
    return False
