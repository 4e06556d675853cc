"""Convert a selection to standardised arrays of full rank, in a canonical order of rows and columns."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.estimator.linalg import compute_cholesky_root
from aipw_theory.estimator.nonlinear.features import ColumnLabel
from aipw_theory.estimator.sample import RowSubset, Sample
from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.io.columns import MAX_MAGNITUDE, to_finite_floats
from aipw_theory.io.table_config import TableOptions
from aipw_theory.io.text_reader import MAX_COLUMNS, MAX_ENTRIES, MAX_WIDE_COLUMNS, MAX_WIDE_ROWS
from aipw_theory.preprocessing.encoding import (
    CovariateMatrix,
    check_values,
    compute_replicate_deviations,
    read_propensities,
)
from aipw_theory.preprocessing.selection import Selection
from aipw_theory.results import Result, result_class, result_field
from aipw_theory.utils.arrays import Array, Index, Mask
from aipw_theory.utils.formatting import format_list

# Second moments cannot resolve a standardised column that the earlier ones leave less variance than this.
_MIN_RESIDUAL_VARIANCE = 1e-8
_ROUNDING = 1e-13  # of a value's size, with room for the arithmetic that made it
_COLUMN_BATCH_SIZE = 16  # bounds the memory of their residuals
_ENTRIES_PER_BLOCK = 200_000  # bounds the memory of permuting the columns in place

MAX_COUNTED_ROWS = 10_000_000  # that `frequency` may stand for; each million takes a few seconds


@dataclass(frozen=True, kw_only=True)
class ReducedMatrix:
    """A row of ones and the kept columns, their Gram matrix on each block of rows, and the dropped names."""

    names: list[str]
    labels: list[ColumnLabel]
    columns: Array
    grams: Array
    dropped: dict[str, str]  # The reason, by name.


@result_class
class RowsRead(Result):
    """The counts of a table's rows that were used, and of those that were not."""

    treatment: str = result_field("The treatment column.")
    outcome: str = result_field("The outcome column.")
    n: int = result_field("The rows used.")
    missing: dict[str, int] = result_field("The count of missing values in each column that had any.")
    dropped_rows: int = result_field("The rows dropped for a missing value.")
    filled: dict[str, int] = result_field(
        "The count of missing values that were filled in, for each covariate."
    )
    other_arm_rows: int = result_field("The rows left out for being in neither of the two arms.")
    extra_rows: int = result_field("The rows left out as totals, means or further headers.")


@result_class
class StudyFigures(RowsRead):
    """The rows and the covariates that were read from the table."""

    missing_outcome_rows: int = result_field(
        "The rows that lack the outcome, but count in `n` and in the target."
    )
    weightless_rows: int = result_field("The rows left out for a weight or a frequency of 0.")
    treated_value: str | None = result_field(
        "The label of the treated. None for a continuous treatment, as are the next two."
    )
    control_value: str | None = result_field("The label of the controls.")
    n_treated: int | None = result_field("The rows used that are treated.")
    p: int = result_field("The number of covariates, after expanding categories and dropping collinear ones.")
    covariates: tuple[str, ...] = result_field("Their names.")
    dropped_columns: dict[str, str] = result_field("Each column that was left out, and why.")


@dataclass(frozen=True, kw_only=True)
class Study:
    """Standardised covariates of full rank, with the controls' rows first. The outcome is centred."""

    sample: Sample
    names: list[str]  # in the canonical order of `sample.columns`, which is not the table's
    grams: Array  # Of each arm.
    labels: list[ColumnLabel]  # Parallel to `names`, with each column's original mean and sd.
    order: Index  # The index of each row in `selection.frame`.
    selection: Selection
    outcome_mean: float
    treatment_mean: float
    arm_means: dict[str, tuple[float, float]]  # of each covariate, in its own units
    fields: dict[str, Any]  # of StudyFigures
    is_wide: bool = False  # If so, rank and order are as in the table, and `grams` hold only the intercept.

    def select_arm(self, arm: int) -> RowSubset:
        """Return the rows of `arm`, which is 0 or 1."""
        rows = np.flatnonzero(self.sample.treated == arm)
        block = self.sample.columns[:, rows[0] : rows[-1] + 1]
        return RowSubset(rows=rows, blocks=[block], sample_weight=np.ones(len(rows)))

    @property
    def table_order(self) -> list[int]:
        """The indices that put `names` in the table's order, for reports."""
        indices = {name: index for index, name in enumerate(self.names)}
        return [indices[name] for name in self.fields["covariates"]]

    @property
    def treatment_covariances(self) -> Array:
        """Each covariate's covariance with the treatment."""
        treatment = self.sample.continuous_treatment
        sums = self.grams[1, 0] if treatment is None else self.sample.columns @ treatment
        return sums[1:] / len(self.order)

    @property
    def correlations(self) -> Array:
        """The second moments of (1, x), which for standardised x are correlations."""
        return self.grams.sum(axis=0) / len(self.order)


def reduce_columns(names: list[str], columns: Array, splits: list[int]) -> ReducedMatrix:
    """Standardise `columns`, of shape (1 + p, n), drop the constant and collinear ones, and sort the rest.

    This works in place, as the matrix may be most of the memory. `splits` are where blocks of rows start.
    Columns that span all the rows cannot be told from collinear ones, and are all kept.
    """
    means, sds, rounding = _standardize_columns(columns[1:])
    rounding = np.append(_ROUNDING, rounding)
    varying, grams = np.flatnonzero(rounding < 1), _compute_grams(columns, splits)
    if names and len(varying) == 1:
        cause = f"Every covariate is constant ({format_list(names)})."
        raise NoAnswerError(f"{cause} Name others in `covariates`.")
    pivot_order = _sort_columns(varying, names, grams)
    kept, replaced = _select_independent(pivot_order, grams), set[int]()
    if len(kept) >= columns.shape[1]:
        kept = varying
    elif replaced := _orthogonalize_near_collinear(columns, grams, kept, varying, rounding):
        grams = _compute_grams(columns, splits)
        kept = _select_independent(pivot_order, grams)
    removed, kept = np.setdiff1d(np.arange(len(columns)), kept), _sort_columns(kept, names, grams)
    for block in np.array_split(columns, columns.size // _ENTRIES_PER_BLOCK + 1, axis=1):
        block[: len(kept)] = block[kept]
    labels = [
        ColumnLabel(name=names[i])
        if i + 1 in replaced
        else ColumnLabel(name=names[i], mean=float(means[i]), sd=float(sds[i]))
        for i in (kept[1:] - 1).tolist()
    ]
    return ReducedMatrix(
        names=[label.name for label in labels],
        labels=labels,
        columns=columns[: len(kept)],
        grams=grams[:, kept[:, None], kept],
        dropped={names[i - 1]: "collinear" if rounding[i] < 1 else "constant" for i in removed},
    )


def build_study(
    selection: Selection,
    options: TableOptions,
    propensity: str | float | None = None,
    wide_ratio: float | None = None,
) -> Study:
    """Encode, standardise and sort `selection`. `propensity` is a column name or a constant.

    With over `wide_ratio` varying covariates for each row, the study is wide: no p × p matrix is formed.
    """
    # Read the columns that have a role.
    selection, zero_weight_count = _repeat_rows(selection, options)
    selection, clusters, dimensions = _encode_clusters(selection, options)
    frame = selection.frame
    treatment = to_finite_floats(frame[selection.treatment]) if selection.is_continuous else None
    treated, arm_fields = _split_arms(selection, treatment)
    outcome = selection.get_outcome()
    if np.ptp(outcome) < 1 / MAX_MAGNITUDE:
        raise NoAnswerError(
            f"The outcome {selection.outcome!r} does not vary, so there is nothing to estimate."
        )
    weights = None if options.weights is None else to_finite_floats(frame[options.weights])

    # Encode the covariates with the controls first, and reduce them to full rank.
    by_arm, splits = treated.argsort(kind="stable"), [int(np.count_nonzero(~treated))]
    may_be_wide = wide_ratio is not None and len(frame) <= MAX_WIDE_ROWS
    covariates = selection.encode_covariates(by_arm, MAX_WIDE_COLUMNS if may_be_wide else MAX_COLUMNS)
    arm_means = _compute_arm_means(covariates, None if weights is None else weights[by_arm], splits)
    wide = None if wide_ratio is None else _reduce_if_wide(covariates, splits, wide_ratio)
    reduced = wide or reduce_columns(covariates.names, covariates.matrix, splits)
    propensities = None if propensity is None else read_propensities(frame, propensity)

    # Sort the rows within each arm.
    centred_outcome = outcome - outcome.mean()
    centred_treatment = None if treatment is None else treatment - treatment.mean()
    distances = None if centred_treatment is None else abs(centred_treatment)
    keys = [key[by_arm] for key in (clusters, propensities, weights, distances) if key is not None]
    order = by_arm if wide else by_arm[_sort_rows(reduced, treated[by_arm], centred_outcome[by_arm], keys)]

    sample = Sample(
        columns=reduced.columns,
        treated=treated[order],
        outcome=centred_outcome[order],
        continuous_treatment=None if centred_treatment is None else centred_treatment[order],
        case_weights=None if weights is None else weights[order] / weights.mean(),
        propensity=None if propensities is None else propensities[order],
        clusters=None if clusters is None else pd.factorize(clusters[order])[0],
        has_cluster_fixed_effects=options.cluster_dummies
        or options.cluster in [(name,) for name in selection.categorical]
        or (options.multiway and set(options.cluster) <= set(selection.categorical)),
        cluster_dimensions=tuple(codes[order] for codes in dimensions),
        replicate_deviations=compute_replicate_deviations(frame, options, order),
        grams=None if wide else reduced.grams,
    )
    fields = count_rows(selection) | {
        **arm_fields,
        "p": len(reduced.names),
        "covariates": tuple(name for name in covariates.names if name not in reduced.dropped),
        "dropped_columns": dict.fromkeys(selection.identifiers, "a row identifier") | reduced.dropped,
        "weightless_rows": zero_weight_count,
        "missing_outcome_rows": 0,
    }
    return Study(
        sample=sample,
        names=reduced.names,
        labels=reduced.labels,
        grams=reduced.grams,
        order=order,
        selection=selection,
        outcome_mean=float(outcome.mean()),
        treatment_mean=0.0 if treatment is None else float(treatment.mean()),
        arm_means=arm_means,
        fields=fields,
        is_wide=wide is not None,
    )


def count_rows(selection: Selection) -> dict[str, Any]:
    """Return the fields of `RowsRead` for `selection`."""
    return {
        "treatment": selection.treatment,
        "outcome": selection.outcome,
        "n": len(selection.frame),
        "missing": selection.missing,
        "dropped_rows": len(selection.incomplete),
        "filled": selection.filled,
        "other_arm_rows": selection.other_arms,
        "extra_rows": selection.extra_rows,
    }


def compute_row_hashes(columns: Array, factors: Array) -> Array:
    """Return a number for each row that only equal rows share. A 0 in `factors` omits that column."""
    multipliers = np.sin(np.arange(len(columns)) + 1.0)  # Linearly independent over the integers.
    return np.round((factors * multipliers) @ columns, 9)


def _reduce_if_wide(covariates: CovariateMatrix, splits: list[int], ratio: float) -> ReducedMatrix | None:
    """Standardise in place and drop the constant columns, if over `ratio` columns for each row vary."""
    names, columns = covariates.names, covariates.matrix
    row_count = columns.shape[1]
    max_count = ratio * row_count if len(names) <= MAX_COLUMNS else 0
    if len(names) <= max_count or np.count_nonzero(np.ptp(columns, axis=1)) <= max_count:
        return None
    if row_count > MAX_WIDE_ROWS:
        cause = f"The table has {row_count:,} rows; the limit for the spectral method is {MAX_WIDE_ROWS:,}."
        raise InputError(cause, [WayOut("a random sample of the rows")], MAX_WIDE_ROWS)
    is_varying = _standardize_columns(columns[1:])[2] < 1
    return ReducedMatrix(
        names=list(compress(names, is_varying)),
        labels=[],
        columns=columns if is_varying.all() else columns[np.append(True, is_varying)],
        grams=_compute_grams(columns[:1], splits),
        dropped=dict.fromkeys(compress(names, ~is_varying), "constant"),
    )


def _sort_columns(indices: Index, names: list[str], grams: Array) -> Index:
    """Sort `indices`, with the intercept first, by keys that ignore the table's order and units.

    The keys are the sum of squared correlations with the other columns, so that a total follows its parts;
    the size of the correlation with the treatment; and the name. Exact duplicates keep the table's order.
    """
    indices, row_count = indices[1:], grams[:, 0, 0].sum()
    correlations = grams.sum(axis=0)[indices[:, None], indices] / row_count
    keys = np.abs([np.vecdot(correlations, correlations), grams[-1, 0, indices] / row_count]).round(6)
    # The factors of a product are named in the table's order.
    labels = np.array(["*".join(sorted(names[index - 1].split("*"))) for index in indices])
    by_label = labels.argsort()
    is_duplicate = (correlations > 1 - 1e-14) | np.eye(len(indices), dtype=bool)
    label_ranks = [row[by_label].argmax() for row in is_duplicate]
    return np.append(0, indices[np.lexsort((label_ranks, *keys[::-1]))])


def _compute_grams(columns: Array, splits: list[int]) -> Array:
    return np.array([block @ block.T for block in np.split(columns, splits, axis=1)])


def _standardize_columns(columns: Array) -> tuple[Array, Array, Array]:
    """Standardise in place. Return the means, the sds, and the rounding errors in sds (1 for a constant)."""
    means = columns.mean(axis=1)
    columns -= means[:, None]
    sds = np.sqrt(np.vecdot(columns, columns) / columns.shape[1])
    varying = sds > _ROUNDING * np.abs(means)
    scales = varying / np.where(varying, sds, 1)
    columns *= scales[:, None]
    magnitudes = np.maximum(np.abs(means) * scales, 1)
    return means, sds, np.where(varying, _ROUNDING * magnitudes, 1)


def _select_independent(pivot_order: Index, grams: Array) -> Index:
    """Select the columns that do not depend on earlier ones in `pivot_order`, by Cholesky's method."""
    moments = grams.sum(axis=0)[pivot_order[:, None], pivot_order] / grams[:, 0, 0].sum()
    root = compute_cholesky_root(moments)
    if root is not None and root.diagonal().max() ** 2 * _MIN_RESIDUAL_VARIANCE < 1:
        return pivot_order
    factor, kept = np.zeros_like(moments), list[int]()
    for column, row in enumerate(moments):
        residual = row - factor[: len(kept), column] @ factor[: len(kept)]
        if residual[column] > _MIN_RESIDUAL_VARIANCE:
            factor[len(kept)] = residual / np.sqrt(residual[column])
            kept.append(column)
    return pivot_order[kept]


def _orthogonalize_near_collinear(
    columns: Array, grams: Array, kept: Index, varying: Index, rounding: Array
) -> set[int]:
    """Replace each other `varying` column by its residual on the `kept` ones, if that exceeds `rounding`.

    An end time equals its start time to seven digits, and yet their difference may be the confounder.
    Return the indices of the replaced columns.
    """
    candidates, replaced = np.setdiff1d(varying, kept), set[int]()
    if not len(candidates):
        return replaced
    gram = grams.sum(axis=0)
    inverse = np.zeros_like(gram)
    inverse[kept[:, None], kept] = np.linalg.inv(gram[kept[:, None], kept])
    for batch in np.array_split(candidates, len(candidates) // _COLUMN_BATCH_SIZE + 1):
        coefficients = gram[batch] @ inverse
        residuals = columns[batch] - coefficients @ columns
        residuals -= (residuals @ columns.T) @ inverse @ columns  # The first solve has half the digits.
        sds = residuals.std(axis=1)
        is_resolved = sds > rounding[batch] + np.abs(coefficients) @ rounding
        columns[batch[is_resolved]] = residuals[is_resolved] / sds[is_resolved, None]
        replaced.update(batch[is_resolved].tolist())
    return replaced


def _encode_clusters(
    selection: Selection, options: TableOptions
) -> tuple[Selection, Index | None, list[Index]]:
    """Return `selection` with any fixed effects added, the cluster codes, and each `multiway` dimension's."""
    if options.multiway:
        dimensions = sorted((selection.encode_groups([x]) for x in sorted(set(options.cluster))), key=np.max)
        return selection, dimensions[0], dimensions
    clusters = selection.encode_groups(options.cluster) if options.cluster else None
    if options.cluster_dummies:
        name = f"cluster({', '.join(options.cluster)})"
        selection = replace(
            selection,
            frame=selection.frame.assign(**{name: clusters}),
            covariate_columns=[*selection.covariate_columns, name],
            categorical=[*selection.categorical, name],
        )
    return selection, clusters, []


def _split_arms(selection: Selection, treatment: Array | None) -> tuple[Mask, dict[str, Any]]:
    """Return the treated rows and their fields. A continuous `treatment` counts its long tail's side."""
    if treatment is not None:
        scores = (treatment - treatment.mean()) / treatment.std()
        skew_sign = _compute_signs(scores**2 @ scores, len(treatment))
        return scores * skew_sign > 1e-9, dict.fromkeys(("treated_value", "control_value", "n_treated"))
    arms = selection.assignment
    labels = {"treated_value": arms.treated_value, "control_value": arms.control_value}
    return arms.treated, labels | {"n_treated": int(np.count_nonzero(arms.treated))}


def _compute_arm_means(
    covariates: CovariateMatrix, weights: Array | None, splits: list[int]
) -> dict[str, tuple[float, float]]:
    """Return each covariate's weighted mean among the controls and among the treated."""
    blocks = np.split(covariates.matrix[1:], splits, axis=1)
    arm_weights = np.split(np.ones(covariates.matrix.shape[1]) if weights is None else weights, splits)
    means = [(block @ w / w.sum()).tolist() for block, w in zip(blocks, arm_weights, strict=True)]
    return dict(zip(covariates.names, zip(*means, strict=True), strict=True))


def _sort_rows(reduced: ReducedMatrix, treated: Mask, outcome: Array, tie_breakers: list[Any]) -> Index:
    """Sort the rows of `reduced.columns` in place by arm and by value, and return the permutation.

    The table's row order then cannot change a random draw. Nor can a column's units, because each key is
    signed to rise with the treatment.
    """
    n = len(treated)
    outcome_key = outcome * _compute_signs(outcome @ treated / outcome.std(), n)
    covariate_key = compute_row_hashes(reduced.columns, _compute_signs(reduced.grams[1, 0], n))
    permutation = np.lexsort([*tie_breakers, outcome_key, covariate_key, treated])
    for column in reduced.columns[1:]:
        column[:] = column[permutation]
    return permutation


def _compute_signs(treated_sums: Any, n: int) -> Array:
    """Return −1 for a standardised column that is lower among the treated beyond rounding, else 1."""
    return np.where(treated_sums < -1e-9 * n, -1.0, 1.0)


def _repeat_rows(selection: Selection, options: TableOptions) -> tuple[Selection, int]:
    """Repeat each row by its frequency, and count the rows with a weight or a frequency of 0."""
    counts = np.ones(len(selection.frame))
    if options.frequency is not None:
        counts = to_finite_floats(column := selection.frame[options.frequency])
        check_values(
            column, (counts < 0) | (counts != counts.round()), "A frequency must be a whole number from 0"
        )
    if options.weights is not None:
        weights = to_finite_floats(column := selection.frame[options.weights])
        check_values(column, weights < 0, "Sampling weights cannot be negative")
        counts = counts * (weights > 0)
    if (counts == 1).all():
        return selection, 0
    if not counts.any():
        raise InputError(f"Every row has a weight of 0 in {column.name!r}.")
    max_rows = min(MAX_COUNTED_ROWS, MAX_ENTRIES // selection.frame.shape[1])
    if options.frequency is not None and counts.sum() > max_rows:
        raise InputError(
            f"The frequencies in {options.frequency!r} add up to {counts.sum():,.0f} rows, "
            f"and the limit is {max_rows:,}.",
            [WayOut("a random sample of the rows that they count")],
            max_rows,
        )
    rows = np.repeat(np.arange(len(counts)), counts.astype(np.intp))
    return selection.take_rows(rows), int(np.count_nonzero(counts == 0))
