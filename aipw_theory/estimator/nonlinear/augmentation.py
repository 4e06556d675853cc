"""The part of the nonlinear step that uses the outcome: its features, series terms and boosted trees."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, product

import numpy as np

from aipw_theory.estimator.adjustment import AdjustedEstimate, adjust_linearly
from aipw_theory.estimator.cross_fit import CrossFit
from aipw_theory.estimator.least_squares import LinearModel, PartiallyLinearModel
from aipw_theory.estimator.nonlinear import selection
from aipw_theory.estimator.nonlinear.boundary import find_boundary
from aipw_theory.estimator.nonlinear.features import (
    BasisFunction,
    ColumnLabel,
    Feature,
    FeatureName,
    evaluate_features,
    filter_features,
    format_feature_name,
    make_index_label,
)
from aipw_theory.estimator.nonlinear.residual_bias import FEW_FEATURES, estimate_residual_bias
from aipw_theory.estimator.nonlinear.screening import FeatureScreen
from aipw_theory.utils.arrays import Array

_MAX_SERIES_TERMS = 120  # bounds the time
_ROWS_PER_TERM = 10  # so that the series widens an interval by about 5% at most
_KNOTS = (0.5, 0.25, 0.75, 0.1, 0.9, 0.03, 0.97, 0.375, 0.625)  # as quantiles, the most useful first
_UNSCREENED_ORDER = 3  # the position in the series of the square of a covariate that the screen found linear
# A term with z = 4.5 in each model moves the estimate by 20/√n standard errors: from this n, under 0.2.
_MANY_ROWS = 10_000


def adjust_for_nonlinearity(
    adjusted: AdjustedEstimate,
    labels: Sequence[ColumnLabel],
    fit: CrossFit,
    screen: FeatureScreen,
    max_count: int,
    seed: int,
) -> AdjustedEstimate:
    """Balance up to `max_count` further features that the outcome needs, then augment with boosted trees."""
    sample, rng = adjusted.model.sample, np.random.default_rng(seed)
    model, fixed_count = adjusted.model, FEW_FEATURES
    adjusted, features = _add_outcome_features(adjusted, labels, fit, screen, max_count)
    is_exact = selection.is_exact_fit(adjusted.residuals * model.fitted_rows, sample.outcome)
    if (
        max_count > 0
        and not is_exact
        and (boundary := find_boundary(adjusted, [*labels, *features], screen.rows))
    ):
        # Those features may only approximate the jump, so the selection starts again beside it.
        values, name = boundary
        model = model.replace_columns(screen.append_columns(sample.columns, values[None]))
        adjusted = adjust_linearly(model, fit)
        adjusted, features = _add_outcome_features(adjusted, [*labels, name], fit, screen, max_count - 1)
        features, fixed_count = [name, *features], max(len(labels) + 1 - model.covariate_count, FEW_FEATURES)
    all_features = filter_features([*labels, *features])
    if isinstance(model, PartiallyLinearModel) and all_features:
        adjusted = _add_series(adjusted, [*labels, *features], fit, screen)
    earlier_means = _drop_last_features(adjusted, fit, fixed_count).means
    # The propensity is rounded, so that rounding error cannot put equal propensities in different bins.
    propensity = (np.nan_to_num(fit.propensity) / np.ptp(sample.treatment)).round(9)
    inputs = [*sample.columns[1 : 1 + model.covariate_count], propensity]
    adjusted = _add_treatment_trees(adjusted, inputs, fit, screen, rng)
    model, residuals = adjusted.model, adjusted.residuals
    if not selection.is_exact_fit(residuals * model.fitted_rows, sample.outcome):
        treated = None if model.is_pooled else sample.treated  # uninformative under a constant effect
        trees = selection.boost_residuals(model, inputs, treated, residuals, screen.rows, rng)
        adjusted = replace(adjusted, trees=trees)
    if all_features or adjusted.boosted:
        adjusted = replace(adjusted, residual_bias=estimate_residual_bias(adjusted, all_features, screen))
    return replace(adjusted, features=tuple(features), last_shift=adjusted.means - earlier_means)


def _add_outcome_features(
    adjusted: AdjustedEstimate,
    labels: Sequence[ColumnLabel],
    fit: CrossFit,
    screen: FeatureScreen,
    max_count: int,
) -> tuple[AdjustedEstimate, list[FeatureName]]:
    """Balance the features that pass `screen`.

    The partially linear score also screens the sum and the difference of both models' residuals, since a term
    that is too weak for each still confounds.
    """
    sample = adjusted.model.sample
    model, features = selection.select_regression_features(
        adjusted.model, sample.outcome, labels, screen, max_count
    )
    if features:
        adjusted = adjust_linearly(model, fit)
    for sign in (1, -1) if isinstance(model, PartiallyLinearModel) and sample.row_count < _MANY_ROWS else ():
        instrument, residuals = adjusted.signed_weights / sample.sample_weight, adjusted.residuals
        rescaled = sign * instrument * residuals.std() / instrument.std()
        combined = model.predict_index(sample.outcome) + residuals + rescaled
        extended, added = selection.select_regression_features(
            LinearModel(model.sample), combined, [*labels, *features], screen, max_count - len(features)
        )
        if added:
            model, features = model.replace_columns(extended.sample.columns), features + added
            adjusted = adjust_linearly(model, fit)
    return adjusted, features


def _add_series(
    adjusted: AdjustedEstimate, labels: list[ColumnLabel], fit: CrossFit, screen: FeatureScreen
) -> AdjustedEstimate:
    """Add untested series terms in the covariates of the features among `labels`.

    The screen stops while some nonlinearity remains, and what remains in both models biases the effect. A
    redundant term costs least squares only one degree of freedom.
    """
    model, sample, weights = adjusted.model, adjusted.model.sample, adjusted.signed_weights
    # The rows of a cluster that share their weight in the estimate count as one.
    totals = weights if sample.clusters is None else np.bincount(sample.clusters, weights)
    spare_rows = (sample.row_count - len(sample.columns)) / max(totals @ totals / (weights @ weights), 1)
    if not (max_count := min(int(spare_rows / _ROWS_PER_TERM), _MAX_SERIES_TERMS)):
        return adjusted
    covariates = sample.columns[: 1 + model.covariate_count]
    columns, labels, features = list(covariates), labels[: model.covariate_count], filter_features(labels)
    if any(feature.uses_index for feature in features):
        variables = np.array([sample.treatment, sample.outcome - adjusted.effect * sample.treatment])
        indices = LinearModel(sample.replace_columns(covariates)).predict_index(variables)
        columns += map(selection.standardise_index, indices)
        labels += map(make_index_label, ("predicted_treatment", "predicted_outcome"))
    screened = [column[screen.rows] for column in columns]
    terms = _list_series_terms(screened, len(covariates), features)[:max_count]
    extended = screen.append_columns(sample.columns, evaluate_features(terms, columns, screen.rows))
    names = tuple(format_feature_name(term, screened, labels) for term in terms)
    return replace(adjust_linearly(model.replace_columns(extended), fit), series_terms=names)


def _list_series_terms(columns: list[Array], first_index: int, features: list[FeatureName]) -> list[Feature]:
    """List terms in the `columns`, the smoothest first, with knots at their quantiles.

    The columns from `first_index` are fitted indices. Their products with each covariate allow for the error
    in their fitted direction.
    """
    indices, groups = range(first_index, len(columns)), [sorted(feature.covariates) for feature in features]
    nonlinear = [*dict.fromkeys(column for group in groups for column in group), *indices]
    # A column with k values has only k − 1 independent functions, of which the first is the column itself.
    degrees = [len(np.unique(values)) - 1 for values in columns]
    terms: list[tuple[int, Feature]] = []  # each with its order
    for column in nonlinear:
        terms += enumerate(_list_main_terms(column, columns[column])[: max(degrees[column] - 1, 0)])
    for pair in dict.fromkeys(pair for group in groups for pair in combinations(group, 2)):
        factors = (enumerate(_list_factors(column)[: degrees[column]]) for column in pair)
        terms += [(i + j, left + right) for (i, left), (j, right) in product(*factors)]
    for column in range(1, first_index):
        value = _list_factors(column)[0]
        if column not in nonlinear and degrees[column] > 1:
            terms.append((_UNSCREENED_ORDER, value + value))
        for index in indices:
            terms += enumerate((factor + value for factor in _list_factors(index)[:2]), 2 * _UNSCREENED_ORDER)
    return [term for _, term in sorted(terms, key=lambda item: item[0])]


def _list_main_terms(column: int, values: Array) -> list[Feature]:
    value, rank = BasisFunction(column, "value"), BasisFunction(column, "rank")
    sign = selection.get_orientation(values)  # so that negating a column does not reorder its terms
    knots = dict.fromkeys((sign * np.quantile(sign * values, _KNOTS)).tolist())
    hinges = [(BasisFunction(column, "hinge", knot),) for knot in knots]
    return [(value,) * 2, (rank,), (rank,) * 2, (value,) * 3, (rank,) * 3, *hinges]


def _list_factors(column: int) -> list[Feature]:
    value, rank = BasisFunction(column, "value"), BasisFunction(column, "rank")
    return [(value,), (rank,) * 2, (rank,), (rank,) * 4, (rank,) * 3]


def _add_treatment_trees(
    adjusted: AdjustedEstimate,
    inputs: list[Array],
    fit: CrossFit,
    screen: FeatureScreen,
    rng: np.random.Generator,
) -> AdjustedEstimate:
    """Boost a partially linear treatment model, whose error the outcome's residuals cannot reveal."""
    model, sample = adjusted.model, adjusted.model.sample
    has_spare_rows = selection.compute_max_features(sample.row_count, sample) > 0
    if not (isinstance(model, PartiallyLinearModel) and has_spare_rows):
        return adjusted
    residuals = adjusted.signed_weights / sample.sample_weight
    trees = selection.boost_residuals(model.covariate_model, inputs, None, residuals, screen.rows, rng)
    if trees is None:
        return adjusted
    extended = model.replace_columns(screen.append_columns(sample.columns, trees[:1] / trees[0].std()))
    return replace(adjust_linearly(extended, fit), series_terms=adjusted.series_terms, boosted_treatment=True)


def _drop_last_features(adjusted: AdjustedEstimate, fit: CrossFit, fixed_count: int) -> AdjustedEstimate:
    """Re-estimate without the later half of the features. The first `fixed_count` always stay."""
    model = adjusted.model
    feature_count = len(model.sample.columns) - 1 - model.covariate_count
    if feature_count <= fixed_count:
        return adjusted
    columns = model.sample.columns[: 1 + model.covariate_count + max(feature_count // 2, fixed_count)]
    return adjust_linearly(model.replace_columns(columns), fit)
