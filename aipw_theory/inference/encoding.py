"""The encode stage: selected columns as a `Study`, with absorbed fixed effects and response weights."""

import math
from dataclasses import replace

import numpy as np

from aipw_theory.estimator.least_squares import LinearModel
from aipw_theory.estimator.nonlinear.features import ColumnLabel
from aipw_theory.estimator.nonlinear.screening import FeatureScreen
from aipw_theory.estimator.nonlinear.selection import compute_max_features, select_propensity_features
from aipw_theory.estimator.overlap import measure_overlap
from aipw_theory.estimator.sample import ResponseModel, Sample
from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.inference.config import AnalysisConfig
from aipw_theory.io.table_config import TableOptions
from aipw_theory.io.text_reader import MAX_FIXED_EFFECTS
from aipw_theory.model.estimator import ARMS, ESTIMANDS
from aipw_theory.numerics.logistic_integrals import expit
from aipw_theory.preprocessing.derived_covariates import check_derived_covariates
from aipw_theory.preprocessing.selection import Selection
from aipw_theory.preprocessing.study import Study, build_study
from aipw_theory.utils.arrays import Array

ABSORBED_REASON = "dummies, and absorbed as fixed effects"  # the value in `dropped_columns`
_MIN_CLASS_ROWS = 5  # With fewer observed or missing rows, the response probability is a constant.
_MIN_ROWS_PER_CALIBRATED_COLUMN = 2  # With fewer, exact calibration would interpolate.
_COMPLETE_CASES = WayOut(
    "only the rows with an outcome as the target", {"missing_outcomes": False, "drop_missing": True}
)


def encode_study(
    selection: Selection, options: TableOptions, config: AnalysisConfig, wide_ratio: float | None = None
) -> Study:
    """Build the study. The within transformation absorbs a factor with too many levels for dummies."""
    if factor := _find_absorbed_factor(selection, options, config):
        # The columns of combined clusters keep their own dummies, if they have any.
        covariates = [name for name in selection.covariate_columns if (name,) != factor]
        categorical = [name for name in selection.categorical if (name,) != factor]
        selection = replace(selection, covariate_columns=covariates, categorical=categorical)
        options = replace(options, cluster_dummies=options.cluster_dummies and factor != options.cluster)
        if wide_ratio is not None:  # Each absorbed level uses up one row.
            wide_ratio *= 1 - selection.encode_groups(factor).max() / len(selection.frame)
    if selection.frame[selection.outcome].hasnans:
        study = _build_response_weighted_study(selection, options, config)
    else:
        study = build_study(selection, options, config.propensity, wide_ratio)
    if factor:
        study.fields["dropped_columns"] |= dict.fromkeys(factor, ABSORBED_REASON)
        levels = study.selection.encode_groups(factor)[study.order]
        study = replace(study, sample=replace(study.sample, absorbed=levels))
    check_derived_covariates(study, options)
    return study


def _find_absorbed_factor(
    selection: Selection, options: TableOptions, config: AnalysisConfig
) -> tuple[str, ...]:
    """Return the columns of any factor with over MAX_FIXED_EFFECTS levels. Raise if it cannot be absorbed."""
    if len(selection.frame) <= MAX_FIXED_EFFECTS:
        return ()

    def count_levels(columns: tuple[str, ...]) -> int:
        return int(selection.encode_groups(columns).max()) + 1

    factors = [(name,) for name in selection.categorical] + [options.cluster] * options.cluster_dummies
    large = [factor for factor in dict.fromkeys(factors) if count_levels(factor) > MAX_FIXED_EFFECTS]
    if not large:
        return ()
    *others, factor = sorted(large, key=count_levels)
    count, label = count_levels(factor), " and ".join(map(repr, factor))
    cause = f"There are {count:,} levels of {label}, and the limit for dummies is {MAX_FIXED_EFFECTS:,}."
    if others:
        suggestions = options.suggest_roles(others[0][0], "exclude")
        raise InputError(f"{cause} Only one such column can be absorbed.", suggestions)
    if count_levels((*factor, selection.treatment)) == count:
        categorical = [name for name in options.categorical if name not in factor]
        changes = {"cluster": list(factor), "categorical": categorical, "cluster_dummies": None}
        suggestions = [WayOut("them as clusters only", changes)]
        raise InputError(f"{cause} The treatment is constant within each.", suggestions)
    clusterings = [(name,) for name in options.cluster] if options.multiway else [options.cluster]
    is_nested = options.cluster and any(count_levels(factor + columns) == count for columns in clusterings)
    if is_nested and options.partially_linear:
        return factor
    within = config.suggest_partially_linear("the within estimator, with clustered errors")
    changes = (
        {} if is_nested else {"cluster": list(factor), **options.build_role_options(factor[0], "categorical")}
    )
    raise InputError(cause, [WayOut(within.words, {**within.options, **changes})], MAX_FIXED_EFFECTS)


def _build_response_weighted_study(
    selection: Selection, options: TableOptions, config: AnalysisConfig
) -> Study:
    """Weight the rows with an outcome to represent all rows.

    See docs/reference/estimate.md, "Missing outcomes".
    """
    is_observed = selection.frame[selection.outcome].notna().to_numpy()
    indicator_frame = selection.frame.assign(**{selection.outcome: 1.0 * is_observed})
    enrolled = build_study(replace(selection, frame=indicator_frame), options)
    # Probabilities and calibration factors, by position in the input, which both studies share.
    by_position = np.ones((2, len(selection.index)))
    by_position[:, enrolled.selection.positions[enrolled.order]] = _fit_response(enrolled, config)
    study = build_study(selection.take_rows(np.flatnonzero(is_observed)), options, config.propensity)
    sample, (probability, factor) = study.sample, by_position[:, study.selection.positions[study.order]]
    weights = sample.sample_weight / probability
    response = ResponseModel(probability=probability, calibrated_weights=sample.sample_weight * factor)
    counts = {name: enrolled.fields[name] for name in ("n", "n_treated", "weightless_rows")}
    counts["missing_outcome_rows"] = enrolled.sample.row_count - sample.row_count
    sample = replace(sample, case_weights=weights / weights.mean(), response=response)
    return replace(study, sample=sample, fields=study.fields | counts)


def _fit_response(enrolled: Study, config: AnalysisConfig) -> Array:
    """Return each row's response probability and calibration factor, with shape (2, rows).

    The outcome of `enrolled` is the centred response indicator. A 0/1 treatment has a model in each arm.
    """
    sample, labels = enrolled.sample, enrolled.labels
    is_observed, columns = sample.outcome > 0, sample.columns
    groups = {f"the {name} arm": sample.treated == arm for arm, name in enumerate(ARMS)}
    if (treatment := sample.continuous_treatment) is not None:
        groups = {"the table": np.ones(sample.row_count, dtype=bool)}
        columns = np.vstack([columns, treatment / treatment.std()])
        labels = [*labels, ColumnLabel(name="the treatment")]
    result = np.empty((2, sample.row_count))
    for description, members in groups.items():
        rows = np.flatnonzero(members)[is_observed[members].argsort(kind="stable")]
        if not is_observed[rows].any():
            raise NoAnswerError(f"No row of {description} has a value of {enrolled.selection.outcome!r}.")
        group = Sample(
            columns=columns[:, rows],
            treated=is_observed[rows],
            outcome=sample.outcome[rows],
            case_weights=sample.sample_weight[rows] / sample.sample_weight[rows].mean(),
            clusters=None if sample.clusters is None else np.unique_inverse(sample.clusters[rows])[1],
        )
        probability = _fit_probability(group, labels, config, description)
        result[:, rows] = probability, _calibrate_factors(group, 1 / probability)
    return result


def _fit_probability(
    group: Sample, labels: list[ColumnLabel], config: AnalysisConfig, description: str
) -> Array:
    """Fit P(observed | covariates) like a propensity. `group.treated` marks the observed rows."""
    response_rate = float(np.average(group.treated, weights=group.sample_weight))
    class_rows = int(np.bincount(group.treated, minlength=2).min())
    if class_rows < _MIN_CLASS_ROWS or not labels:
        return np.full(group.row_count, response_rate)
    max_features = 0 if config.linear else compute_max_features(class_rows, group)
    screen = FeatureScreen(group, config.seed, group.treated)
    selected = select_propensity_features(group, labels, screen, max_features)
    log_odds = selected.tuned.fit.coefficients @ selected.sample.columns
    overlap = measure_overlap(group, log_odds, selected.tuned.held_out_log_odds, ESTIMANDS["atc"])
    # At this share, extrapolating wrongly by one noise sd costs about two standard errors.
    max_share = 2 / math.sqrt(response_rate * group.row_count)
    if (share := float(overlap.positivity_violation[1]) * (1 - response_rate)) > max_share:
        raise NoAnswerError(
            f"Positivity violation: {share:.0%} of {description} has covariates at which the outcome is "
            f"never observed. The limit for `missing_outcomes` is {max_share:.0%}.",
            [_COMPLETE_CASES],
            max_share,
        )
    return np.maximum(expit(log_odds), math.sqrt(response_rate / group.row_count))


def _calibrate_factors(group: Sample, factors: Array) -> Array:
    """Adjust the observed rows' `factors` so that they reproduce the group's total of every column."""
    observed_weights = group.sample_weight * group.treated
    if np.count_nonzero(group.treated) < _MIN_ROWS_PER_CALIBRATED_COLUMN * len(group.columns):
        return factors * group.sample_weight.sum() / float(observed_weights @ factors)
    solver = LinearModel(replace(group, case_weights=group.sample_weight * factors), group.treated).solver
    shortfall = group.columns @ (group.sample_weight - observed_weights * factors)
    return factors * (1 + solver.solve(shortfall) @ group.columns)
