"""`audit`: a check of a fitted DoubleML model's estimate, interval and weights."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
from scipy.special import logit

from aipw_theory.estimator.adjustment import AdjustedEstimate
from aipw_theory.estimator.least_squares import ArmModels, PartiallyLinearModel, split_by_arm
from aipw_theory.estimator.overlap import measure_overlap
from aipw_theory.estimator.sandwich import EFFECT, Sandwich, Uncertainty, compute_uncertainties
from aipw_theory.exceptions import NoAnswerError
from aipw_theory.inference.audit.coverage import CoveragePrediction, compute_coverage_range, predict_coverage
from aipw_theory.inference.audit.default_fit import estimate_difference_variance, fit_default
from aipw_theory.inference.audit.doubleml_adapter import DoubleMLFit, check_covariates, read_fit
from aipw_theory.inference.config import AnalysisConfig, resolve_analysis_config
from aipw_theory.inference.diagnostics import LargeWeight, find_largest_weights
from aipw_theory.inference.feasibility import check_sample_size
from aipw_theory.io.table_config import TableOptions
from aipw_theory.model.estimator import MAX_LEAST_SQUARES_RATIO
from aipw_theory.preprocessing.selection import Selection
from aipw_theory.preprocessing.study import Study, build_study
from aipw_theory.results import Result, defer_call, result_class, result_field
from aipw_theory.utils.arrays import Array


@dataclass(frozen=True, kw_only=True)
class Imbalance:
    """A covariate's standardised mean difference, or correlation with a continuous treatment."""

    column: str
    before: float
    after: float


@result_class
class WeightDiagnostics(Result):
    """The weights of the repeat that DoubleML reports."""

    propensity_range: tuple[float, float] | None = result_field("None for a continuous treatment.")
    unmatched_share: float | None = result_field(
        "For DoubleMLIRM, the share of the target beyond one arm's range of propensities."
    )
    clipped_share: float | None = result_field("For DoubleMLIRM, the share of rows at the clip.")
    unexplained_share: float = result_field("The share of the treatment's variance that its learner leaves.")
    effective_sizes: tuple[float, ...] = result_field(
        "Kish's, of the controls and the treated. A continuous treatment has one, for all rows."
    )
    balance: tuple[Imbalance, ...] = result_field(
        "For each `column`, the arms' difference in sd `before` and `after` weighting. For a continuous "
        "treatment, its correlation with the treatment and with its residual."
    )
    largest_weights: tuple[LargeWeight, ...] = result_field(
        "Five rows: `row`, `arm`, `weight` over the arm's mean, and `share` of the squares."
    )


@result_class
class Audit(WeightDiagnostics, CoveragePrediction):
    """DoubleML's estimate and interval, beside ours."""

    report_function = "audit:format_audit_report"

    estimand: str = result_field("ate or att; for DoubleMLPLR, slope (continuous) or overlap (0/1).")
    ate: float = result_field("DoubleML's estimate, recomputed from its data, folds and predictions.")
    plug_in_std_error: float = result_field("DoubleML's standard error, recomputed likewise.")
    plug_in_ci: tuple[float, float] = result_field("DoubleML's interval.")
    std_error: float | None = result_field(
        "The exact standard error of that estimate, where the outcome learner is least squares."
    )
    ci: tuple[float, float] | None = result_field("The Student t interval from it.")
    level: float = result_field("The confidence level.")
    no_std_error: str | None = result_field("Why there is no exact error.")
    default_ate: float | None = result_field("Our estimate of the same estimand, from the same data.")
    default_method: str | None = result_field(
        "aipw, partially-linear or spectral, as in `estimate`. For DoubleMLIRM the last two are converted to "
        "its estimand."
    )
    default_std_error: float | None = result_field("Its standard error.")
    default_ci: tuple[float, float] | None = result_field("Its interval.")
    no_default: str | None = result_field("Why `estimate` has no answer.")
    difference: float | None = result_field("DoubleML's estimate less ours.")
    difference_std_error: float | None = result_field("Its standard error, given the shared data.")
    difference_ci: tuple[float, float] | None = result_field("Its interval, which is for DoubleML's bias.")
    differs: bool | None = result_field("Whether that interval leaves out 0.")
    coverage_range: tuple[float, float] | None = result_field(
        "The least and greatest coverage of DoubleML's interval, for a bias in `difference_ci`."
    )
    n: int = result_field("The number of rows.")
    p: int = result_field("The rank of the covariates; above 0.8n, the number that vary.")
    clusters: int | None = result_field("Their number; with two cluster columns, the smaller.")
    folds: int = result_field("DoubleML's number of folds.")
    repeats: int = result_field("Its number of partitions.")
    clip: float = result_field("Its bound on the propensities.")
    normalize: bool = result_field("Whether it normalised the weights.")
    outcome_learner: str = result_field("The name of its outcome learner.")
    propensity_learner: str = result_field("The name of its treatment learner.")


def audit_fit(fitted: Any, level: float) -> Audit:
    """Recompute the estimate of the DoubleML model `fitted`, and compare it with ours at `level`."""
    fit = read_fit(fitted)
    study, (ate, plug_in, plug_in_ci) = _build_fit_study(fit), fit.compute_inference(level)
    target = {"score": "partially-linear"} if fit.estimand is None else {"estimand": fit.estimand.name}
    config = resolve_analysis_config({**target, "level": level, "independent": True})
    outcome = gradient = error = no_std_error = None
    try:
        refits = [refit for refit in map(fit.refit_outcome, fit.median_repeats) if refit is not None]
        if len(refits) == len(fit.median_repeats):
            outcome, gradient = refits[0][0], np.mean([refit[1] for refit in refits], axis=0)[:, study.order]
        is_linear = outcome is not None and all(learner.is_least_squares for learner, _ in refits)
        # LinearRegression has no penalty, so a penalised match does not account for its predictions.
        if outcome is None or (fit.outcome_learner.endswith("LinearRegression") and not is_linear):
            check_covariates(fitted, fit)
        error = _compute_exact_error(fit, study, config, gradient if is_linear else None)
    except NoAnswerError as exception:
        no_std_error = exception.cause
    ours = _compare_with_default(fit, ate, study, config, gradient)
    effect, coverage_range = ate, None
    if bias_ci := ours["difference_ci"]:
        # Both errors are estimates, so the range allows for either as the true sd.
        sds, margin = [plug_in, error.std_error if error else plug_in], (plug_in_ci[1] - plug_in_ci[0]) / 2
        effect, coverage_range = ours["default_ate"], compute_coverage_range(bias_ci, margin, sds)
    prediction = defer_call(predict_coverage, fit, outcome, study, config, effect)
    names = CoveragePrediction.field_descriptions
    deferred = {name: defer_call(attrgetter(f"value.{name}"), prediction) for name in names}
    return Audit(
        estimand=fit.estimand.name if fit.estimand else "slope" if fit.is_continuous else "overlap",
        ate=ate,
        plug_in_std_error=plug_in,
        plug_in_ci=plug_in_ci,
        std_error=None if error is None else error.std_error,
        ci=None if error is None else error.compute_interval(ate, level),
        level=level,
        no_std_error=no_std_error,
        **ours,
        coverage_range=coverage_range,
        **vars(_summarize_weights(fit, study)),
        **deferred,
        n=len(study.order),
        p=len(study.names),
        clusters=None if study.sample.clusters is None else int(study.sample.clusters.max()) + 1,
        folds=len(fit.repeats[0].folds),
        repeats=len(fit.repeats),
        clip=fit.clip,
        normalize=fit.normalize,
        outcome_learner=fit.outcome_learner,
        propensity_learner=fit.treatment_learner,
    )


def _build_fit_study(fit: DoubleMLFit) -> Study:
    """Build the study with every column numeric, as DoubleML has it. Missing values get an indicator."""
    *covariates, treatment, outcome = fit.table.columns
    table = fit.table.assign(**fit.clusters)
    selection = Selection(
        frame=table,
        treatment=treatment,
        outcome=outcome,
        covariate_columns=covariates,
        categorical=[],
        interactions=False,
        identifiers=[],
        missing={},
        incomplete=table[:0],
        in_other_arms=table[:0],
        treated_value=None,
        control_value=None,
        positions=np.arange(len(table)),
        index=table.index,
        filled={str(name): count for name, count in table.isna().sum().items() if count},
        is_continuous=fit.is_continuous,
    )
    options = TableOptions(cluster=tuple(fit.clusters), multiway=len(fit.clusters) > 1)
    return build_study(selection, options, wide_ratio=MAX_LEAST_SQUARES_RATIO)


def _compute_exact_error(
    fit: DoubleMLFit, study: Study, config: AnalysisConfig, weights: Array | None
) -> Uncertainty:
    if weights is None:
        raise NoAnswerError(
            "The outcome's predictions are not those of least squares, so the estimate is not a "
            "weighted sum of outcomes, and its exact error cannot be found."
        )
    sample, estimator = study.sample, config.estimator
    check_sample_size(sample, estimator)
    if fit.estimand is None:
        signed = weights[1] - weights[0]
        model, shares = PartiallyLinearModel(sample), signed**2 / (signed @ signed)
        adjusted = AdjustedEstimate(
            model=model, weights=split_by_arm(signed, sample.treated), row_shares=shares
        )
        bias = signed @ adjusted.predictions[0]
    else:
        shares = np.mean([repeat.shares for repeat in fit.median_repeats], axis=0)[study.order]
        arms = ArmModels(sample, estimator.outcome.get_arm_groups(fit.estimand))
        adjusted = AdjustedEstimate(model=arms, weights=weights, row_shares=shares)
        bias = EFFECT @ np.vecdot(weights - shares, adjusted.predictions)
    # The weights balance the covariates, and `bias` is 0, unless a fold's training rows are rank-deficient.
    (error,) = compute_uncertainties(Sandwich(adjusted), sample, adjusted.signed_weights, [EFFECT])
    return replace(error, variance=error.variance + float(bias) ** 2)


def _compare_with_default(
    fit: DoubleMLFit, ate: float, study: Study, config: AnalysisConfig, gradient: Array | None
) -> dict[str, Any]:
    """Return the fields for our default estimate, and for DoubleML's difference from it."""
    try:
        ours = fit_default(study, config, fit.estimand)
    except NoAnswerError as exception:
        absent = [name for name in Audit.field_descriptions if name.startswith(("default_", "differ"))]
        return dict.fromkeys(absent) | {"no_default": exception.cause}
    effect = ours.effect
    error = Uncertainty(
        variance=estimate_difference_variance(fit, study, ours, gradient),
        degrees_of_freedom=effect.degrees_of_freedom,
    )
    # The spectral interval's asymmetry is ours alone. A skewed outcome's is shared, and cancels.
    center = sum(effect.ci) / 2 if study.is_wide else effect.ate
    low, high = error.compute_interval(ate - center, config.level)
    return {
        "default_ate": effect.ate,
        "default_method": ours.method,
        "default_std_error": effect.std_error,
        "default_ci": effect.ci,
        "no_default": None,
        "difference": ate - effect.ate,
        "difference_std_error": error.std_error,
        "difference_ci": (low, high),
        "differs": not low <= 0 <= high,
    }


def _summarize_weights(fit: DoubleMLFit, study: Study) -> WeightDiagnostics:
    """Summarise the weights of the median repeat, or of the lower of two."""
    repeat, sample = fit.median_repeats[0], study.sample
    fitted, treatment = repeat.treatment_predictions[study.order], fit.treatment[study.order]
    residuals, unmatched, clipped = treatment - fitted, None, None
    if fit.is_continuous:
        weights, sizes = residuals, [_compute_effective_size(residuals**2)]
        standardised = [(values - values.mean()) / values.std() for values in (treatment, residuals)]
        contrasts = np.array(standardised) / len(residuals)
    else:
        raw, by_arm = np.array([1 - treatment, treatment]), repeat.weights[:, study.order]
        raw, by_arm = (values / values.sum(axis=1, keepdims=True) for values in (raw, by_arm))
        weights, sizes = by_arm.sum(axis=0), [_compute_effective_size(values) for values in by_arm]
        contrasts = np.array([raw[1] - raw[0], by_arm[1] - by_arm[0]])
    if fit.estimand is not None:
        unmatched = float(measure_overlap(sample, logit(fitted), fitted, fit.estimand).unmatched.max())
        clipped = float(np.mean((fitted <= fit.clip) | (fitted >= 1 - fit.clip)))
    gaps = (sample.columns[1:] @ contrasts.T)[study.table_order].tolist()
    return WeightDiagnostics(
        propensity_range=None if fit.is_continuous else (float(fitted.min()), float(fitted.max())),
        unmatched_share=unmatched,
        clipped_share=clipped,
        unexplained_share=float(np.mean(residuals**2) / treatment.var()),
        effective_sizes=tuple(sizes),
        balance=tuple(
            Imbalance(column=name, before=before, after=after)
            for name, (before, after) in zip(study.fields["covariates"], gaps, strict=True)
        ),
        largest_weights=find_largest_weights(study, weights),
    )


def _compute_effective_size(weights: Array) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))
