"""Extending a nuisance model with screened features, and with boosted trees that predict held-out rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
lazy from threadpoolctl import ThreadpoolController

from aipw_theory.estimator.least_squares import ArmModels, LinearModel, PartiallyLinearModel
from aipw_theory.estimator.logistic import TunedFit, tune_logistic_ridge
from aipw_theory.estimator.nonlinear.features import (
    ColumnLabel,
    FeatureName,
    evaluate_features,
    format_feature_name,
    make_index_label,
)
from aipw_theory.estimator.nonlinear.screening import FeatureScreen, WorkingResiduals
from aipw_theory.estimator.sample import (
    Observations,
    Sample,
    SortedSample,
    assign_cluster_cells,
    assign_random_cells,
    make_folds,
)
from aipw_theory.exceptions import import_extra
from aipw_theory.numerics.logistic_integrals import expit
from aipw_theory.utils.arrays import Array, Index, Mask

_MAX_FEATURES = 40  # bounds the time; the trees fit what remains
_ROWS_PER_FEATURE = 8  # residual degrees of freedom, so that the features add little variance
_MAX_ROUNDS = 8  # each refits the model, so this also bounds the time
# A fitted index is a function of the covariates alone only when it is fitted on many rows for each column.
_ROWS_PER_INDEXED_COLUMN = 10
_MIN_PRECISION = 1e-4  # prevents a division by 0 for a row with a fitted probability of 0 or 1
# The z statistic of the held-out predictions that is required after each fold. The last is one-sided at 1%,
# and the earlier ones stop a futile run early.
_FOLD_Z_THRESHOLDS = (0.5, 1.0, 1.5, 2.0, 2.33)
_MIN_BOOSTING_ROWS = 200  # leaves have 20 rows, so with fewer a tree could hardly split
_BIN_COUNT = 64  # finer bins cost time, and trees of 8 leaves cannot use them
_PREDICTION_BATCH_ROWS = 20_000  # bounds the memory of the binned copy
_MIN_THREADED_ENTRIES = 1_000_000  # with fewer, starting threads costs more than they save


@dataclass(frozen=True, kw_only=True)
class NonlinearPropensity:
    """The sample with the features as further columns, and the tuned fits with and without them."""

    sample: Sample
    features: list[FeatureName]
    tuned: TunedFit
    linear: TunedFit


class _QuantileBinner:
    """Quantile bins of `columns` on `rows`. The first rows orient each column, so units cannot matter."""

    def __init__(self, columns: list[Array], rows: Index) -> None:
        positions = np.arange(1, _BIN_COUNT) * len(rows) // _BIN_COUNT
        oriented = ((column, get_orientation(column[rows])) for column in columns)
        self._bins = [(column, sign, np.sort(sign * column[rows])[positions]) for column, sign in oriented]

    def transform(self, rows: Index, treated: Mask | bool) -> Array:
        """Return the bins of `rows` and then `treated`, with shape (rows, columns + 1)."""
        binned = np.empty((len(self._bins) + 1, len(rows)))
        for index, (column, sign, edges) in enumerate(self._bins):
            binned[index] = edges.searchsorted(sign * column[rows])
        binned[-1] = treated
        return binned.T


def compute_max_features(training_rows: float, sample: Observations) -> int:
    """Return the number of columns that a regression on `training_rows` rows can add to `sample`."""
    return int(np.clip((training_rows - len(sample.columns)) // _ROWS_PER_FEATURE, 0, _MAX_FEATURES))


def select_propensity_features(
    sample: Sample, labels: Sequence[ColumnLabel], screen: FeatureScreen, max_count: int
) -> NonlinearPropensity:
    """Add the features that pass `screen` and lower the leave-one-out log-loss. The outcome is not used."""
    linear = best = tune_logistic_ridge(SortedSample.from_sample(sample), (0,))
    features: list[FeatureName] = []
    for _ in range(_MAX_ROUNDS):
        if (remaining := max_count - len(features)) <= 0:
            break
        log_odds = best.fit.coefficients @ sample.columns
        probability = expit(log_odds)
        precision = np.maximum(probability * (1 - probability), _MIN_PRECISION)
        residuals = WorkingResiduals(values=sample.treated - probability, precision=precision)
        indices = {"log_odds": log_odds} if has_many_rows(sample) else {}
        columns, added = _add_features(sample, [*labels, *features], indices, residuals, screen, remaining)
        if not added:
            break
        extended = sample.replace_columns(columns)
        if (tuned := tune_logistic_ridge(SortedSample.from_sample(extended), (0,))).loss >= best.loss:
            break
        sample, best, features = extended, tuned, features + added
    return NonlinearPropensity(sample=sample, features=features, tuned=best, linear=linear)


def select_regression_features[Model: (ArmModels | PartiallyLinearModel, LinearModel)](
    model: Model,
    values: Array,
    labels: Sequence[ColumnLabel],
    screen: FeatureScreen,
    max_count: int,
    role: str = "outcome",
) -> tuple[Model, list[FeatureName]]:
    """Add the features that pass `screen` to a `model` of `values`. `labels` are those of its columns."""
    features: list[FeatureName] = []
    fitted_rows = model.fitted_rows.astype(float)
    has_index = fitted_rows.sum() > _ROWS_PER_INDEXED_COLUMN * len(labels)
    for _ in range(_MAX_ROUNDS):
        errors = fitted_rows * model.compute_residuals(values)
        if (remaining := max_count - len(features)) <= 0 or is_exact_fit(errors, values):
            break
        indices = {f"predicted_{role}": model.predict_index(values)} if has_index else {}
        residuals = WorkingResiduals(values=errors, precision=fitted_rows, treated=model.separate_arms)
        columns, added = _add_features(
            model.sample, [*labels, *features], indices, residuals, screen, remaining
        )
        if not added:
            break
        model, features = model.replace_columns(columns), features + added
    return model, features


def boost_residuals(
    regression: ArmModels | PartiallyLinearModel | LinearModel,
    columns: list[Array],
    treated: Mask | None,
    residuals: Array,
    rows: Index,
    rng: np.random.Generator,
) -> Array | None:
    """Predict `residuals` out of fold in each arm, with shape (2, n). Return None if trees do not help.

    The trees split on `columns` and `treated`, and train on those of the `rows` that `regression` fitted.
    """
    sample, fitted_rows = regression.sample, regression.fitted_rows
    n, clusters, fold_count = sample.row_count, sample.clusters, len(_FOLD_Z_THRESHOLDS)
    if fitted_rows.sum() < _MIN_BOOSTING_ROWS or (clusters is not None and clusters.max() < 2 * fold_count):
        return None
    treated = np.zeros(n, dtype=bool) if treated is None else treated
    fractions, rows = np.full(fold_count, 1 / fold_count), rows[fitted_rows[rows]]
    if clusters is None:
        cells = assign_random_cells(fractions, n, rng, treated)
    else:
        cells, clusters = assign_cluster_cells(fractions, clusters, rng), clusters[rows]
    binner = _QuantileBinner(columns, rows)
    inputs, target = binner.transform(rows, treated[rows]), residuals[rows] / residuals[rows].std()
    boosters, held_out = [], np.zeros(len(rows))
    for fold, threshold in zip(make_folds(cells[rows], fold_count), _FOLD_Z_THRESHOLDS, strict=True):
        if not fold.test.any() or fold.train.sum() < _MIN_BOOSTING_ROWS // 2:
            return None
        boosters.append(booster := _make_booster(rng))
        thread_limit = 1 if inputs.size < _MIN_THREADED_ENTRIES else None
        with _get_thread_controller().limit(limits=thread_limit, user_api="openmp"):
            predicted = booster.fit(inputs[fold.train], target[fold.train]).predict(inputs[fold.test])
        held_out[fold.test] = predicted - predicted.mean()
        if compute_z_score(held_out * target, clusters) < threshold:
            return None
    predictions = _predict_arms(boosters, binner, cells, np.unique(treated[rows]).tolist())
    # The trees stopped early and trained on fewer rows, so their scale is refitted.
    nonlinear = regression.compute_residuals(np.where(treated, predictions[1], predictions[0])) * fitted_rows
    scale = (sample.sample_weight * nonlinear) @ residuals / (sample.sample_weight @ nonlinear**2 + 1e-300)
    return scale * predictions if scale > 0 else None


def has_many_rows(sample: Sample) -> bool:
    """Return whether a propensity fit has too many rows per column to follow the arms of single rows."""
    return bool(np.bincount(sample.treated).min() > _ROWS_PER_INDEXED_COLUMN * len(sample.columns))


def is_exact_fit(residuals: Array, outcome: Array) -> bool:
    """Return whether `residuals` are only the rounding error of `outcome`."""
    return bool(np.abs(residuals).max() <= 1e-9 * np.ptp(outcome))


def standardise_index(fitted: Array) -> Array:
    """Standardise `fitted`, and round it so that rows with equal covariates are tied."""
    return ((fitted - fitted.mean()) / (fitted.std() or 1)).round(9)


def get_orientation(values: Array) -> float:
    """Return the sign of the first change in `values`, which negating a column reverses."""
    return 1.0 if values[(values != values[0]).argmax()] >= values[0] else -1.0


def compute_z_score(terms: Array, clusters: Index | None) -> float:
    """Return the sum of `terms` divided by its cluster-robust standard error."""
    sums = terms if clusters is None else np.bincount(clusters, terms)
    return float(sums.sum()) / math.sqrt(sums @ sums + 1e-300)


def _add_features(
    sample: Observations,
    labels: list[ColumnLabel],
    indices: dict[str, Array],
    residuals: WorkingResiduals,
    screen: FeatureScreen,
    max_count: int,
) -> tuple[Array, list[FeatureName]]:
    """Return the columns of `sample` followed by the features that `residuals` select, and their names."""
    standardised = [standardise_index(index) for index in indices.values()]
    if not (features := screen.select_features(sample.columns, standardised, residuals, max_count)):
        return sample.columns, []
    sources = [*sample.columns, *standardised]
    labels = [*labels, *map(make_index_label, indices)]
    names = [format_feature_name(feature, sources, labels) for feature in features]
    return screen.append_columns(sample.columns, evaluate_features(features, sources, screen.rows)), names


def _make_booster(rng: np.random.Generator) -> Any:
    return import_extra("sklearn.ensemble", "data").HistGradientBoostingRegressor(
        learning_rate=0.15,
        max_iter=200,
        max_leaf_nodes=8,
        max_bins=_BIN_COUNT,
        early_stopping=True,
        validation_fraction=0.2,
        n_iter_no_change=6,
        random_state=int(rng.integers(2**31)),
    )


@cache
def _get_thread_controller() -> ThreadpoolController:
    """Create the controller on first use, after scikit-learn has loaded OpenMP."""
    return ThreadpoolController()


def _predict_arms(boosters: list[Any], binner: _QuantileBinner, cells: Index, arms: list[bool]) -> Array:
    """Predict each row in each of `arms`, by the booster that held out its cell."""
    predictions = np.empty((2, len(cells)))
    for cell, booster in enumerate(boosters):
        rows = np.flatnonzero(cells == cell)
        for batch in np.array_split(rows, len(rows) // _PREDICTION_BATCH_ROWS + 1):
            inputs = binner.transform(batch, arms[0])
            with _get_thread_controller().limit(limits=1, user_api="openmp"):
                predictions[:, batch] = booster.predict(inputs)
                if len(arms) == 2:
                    inputs[:, -1] = 1
                    predictions[1, batch] = booster.predict(inputs)
    return predictions
