"""`estimate`: its result, and the stages that lead from a table to it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory import __version__
from aipw_theory.inference import diagnostics
from aipw_theory.inference.config import AnalysisConfig
from aipw_theory.inference.effects import ArmSummary, EffectSummary, ImputationPool, summarize_effect
from aipw_theory.inference.encoding import encode_study
from aipw_theory.inference.feasibility import TooManyCovariatesError
from aipw_theory.inference.fitting import Analysis, fit_study
from aipw_theory.inference.independence_checks import check_independence
from aipw_theory.inference.loading import load_tables, validate_table
from aipw_theory.inference.wide import fit_wide_study
from aipw_theory.io.table_config import TableOptions
from aipw_theory.numerics.intervals import compute_z_interval
from aipw_theory.preprocessing.encoding import ColumnLimitError
from aipw_theory.preprocessing.study import Study, StudyFigures
from aipw_theory.results import defer_call, deferred_field, result_class, result_field

_FRAME_FIELDS = (
    *("outcome", "treatment", "estimand", "ate", "std_error", "ci", "level", "p_value", "unadjusted"),
    *("linear_ate", "linear_ci", "risk_ratio", "risk_ratio_ci", "n", "n_treated", "clusters", "p"),
)
# The spectral method has no propensity, weights, folds or nonlinear step.
_SPECTRAL_FIELDS: dict[str, Any] = {
    **dict(adjustment="spectral", treatment_model="linear", linear=True, scheme="none", fold_shares=(1.0,)),
    **dict(repeats=1, separated_rows=0, plug_in_std_error=math.nan, plug_in_ci=(math.nan, math.nan)),
    **dict(predicted_std_error=None, no_prediction="It needs the design that `calibrate` estimates."),
    **dict.fromkeys(("dose", "repeat_sd", "ridge", "negative_share", "unmatched_share")),
    **dict.fromkeys(("propensity_features", "outcome_features", "series_terms", "lowest_rank"), ()),
    **dict.fromkeys(("largest_weights", "unbalanced", "balance"), ()),
    **dict.fromkeys(("boosted", "prognostic_scores", "stratified", "ridge_is_tuned", "normalize"), False),
    **dict(clip=0.0, clip_is_automatic=False, clipped_share=0.0, nonlinear_shift=0.0, tree_shift=0.0),
}


@result_class
class Estimate(StudyFigures):
    """An estimated effect."""

    report_function = "estimate:format_estimate_report"

    score: str = result_field("aipw or partially-linear.")
    adjustment: str = result_field("least-squares, or spectral, which has no `arms`, `dose` or weights.")
    selected: tuple[str, ...] = result_field("The covariates that the spectral method selected.")
    fixed_effects: tuple[str, ...] = result_field("The categorical columns that it projected out.")
    estimand: str = result_field("ate, att or atc; with the partially linear score, overlap or slope.")
    ate: float = result_field("The estimate of that estimand.")
    std_error: float = result_field("Its standard error.")
    ci: tuple[float, float] = result_field("Student t unless `skewed`; Newcombe's for a 0/1 outcome.")
    p_value: float = result_field("Two-sided: 1 less the level at which that interval reaches 0.")
    unadjusted: float = result_field("The difference of means, or the slope, without covariates.")
    level: float = result_field("The confidence level.")
    degrees_of_freedom: float = result_field("Satterthwaite's, for the standard error.")
    arms: tuple[ArmSummary, ...] = result_field(
        "The controls, then the treated: `arm`, `rows`, `effective_size` (Kish's), `events` for a 0/1 "
        "outcome, and the adjusted `mean` or risk with its `ci`. Empty for a continuous treatment."
    )
    dose: diagnostics.ContinuousTreatmentSummary | None = result_field(
        "A continuous treatment's `mean`, `sd`, `residual_sd` and Kish `effective_size`."
    )
    skewed: bool = result_field("Whether the interval is asymmetric, to allow for a skewed outcome.")
    risk_ratio: float | None = result_field("For a 0/1 outcome; NaN if the control risk is 0.")
    risk_ratio_ci: tuple[float, float] | None = result_field("Its interval, whose upper end may be infinite.")
    linear_ate: float = result_field("The estimate that `linear=True` gives.")
    linear_std_error: float = result_field("Its standard error.")
    linear_ci: tuple[float, float] = result_field("Its interval.")
    nonlinear_shift: float = result_field("The estimate, less that one.")
    propensity_features: tuple[str, ...] = result_field("The treatment model's nonlinear features.")
    outcome_features: tuple[str, ...] = result_field("The outcome model's further ones. All are balanced.")
    series_terms: tuple[str, ...] = result_field("The partially linear score's untested further terms.")
    boosted: bool = result_field("Whether boosted trees were kept.")
    tree_shift: float = result_field("The trees' part of the estimate; the rest is linear in the outcomes.")
    repeat_sd: float | None = result_field("The sd of the repeats' estimates, before the nonlinear step.")
    plug_in_std_error: float = result_field("The score's usual standard error, for independent rows.")
    plug_in_ci: tuple[float, float] = result_field("Its interval, before balancing and outcome features.")
    predicted_std_error: float | None = deferred_field("The calculator's, for Gaussian covariates.")
    no_prediction: str | None = deferred_field("Why there is none.")
    like: str = result_field("The settings that the options started from.")
    linear: bool = result_field("Whether the nonlinear step was off.")
    outcome_model: str = result_field("The one that ran: separate or pooled.")
    prognostic_scores: bool = result_field("Whether prognostic scores replaced a trial's covariates.")
    treatment_model: str = result_field("logistic or linear.")
    scheme: str = result_field("The cross-fitting scheme.")
    fold_shares: tuple[float, ...] = result_field("Each fold's share of the rows.")
    repeats: int = result_field("The number of partitions.")
    stratified: bool = result_field("Whether random folds are stratified by arm.")
    fold_column: str | None = result_field("The column of folds, if any.")
    cluster_column: str | tuple[str, ...] | None = result_field("The column of clusters, if any.")
    frequency_column: str | None = result_field("The column of counts of rows, if any.")
    weights_column: str | None = result_field("The column of sampling weights, if any.")
    propensity_column: str | None = result_field("The column of given propensities, if any.")
    propensity: float | None = result_field("The probability of treatment, if one was given for all rows.")
    clusters: int | None = result_field("Their number; with `multiway`, in the coarsest dimension.")
    multiway: bool = result_field("Whether the cluster columns are separate dimensions.")
    replicates: int | None = result_field("The number of replicate weights that gave the standard error.")
    imputation_column: str | None = result_field("The column that numbers stacked imputations, if any.")
    imputations: int | None = result_field(
        "Their number. The estimates and intervals are pooled; the diagnostics are the first imputation's."
    )
    seed: int = result_field("The seed of the folds and the trees.")
    ridge: float | None = result_field("The penalty of a fitted logistic propensity, or None.")
    ridge_is_tuned: bool = result_field("Whether it is the one of least leave-one-out log-loss.")
    clip: float = result_field("The bound on the propensities.")
    clip_is_automatic: bool = result_field("Whether it was set from the sizes of the arms.")
    normalize: bool = result_field("Whether the inverse propensities were normalised in each arm.")
    clipped_share: float = result_field("The share of the target's rows whose propensity was clipped.")
    negative_share: float | None = result_field(
        "The negative weights' share of an arm's weights, in the arm where it is larger. None if continuous."
    )
    unmatched_share: float | None = result_field(
        "The share beyond one arm's range of propensities. None if overlap was not checked."
    )
    separated_rows: int = result_field("The most rows whose arm the covariates fixed in one unpenalised fit.")
    lowest_rank: tuple[int, ...] = result_field("The lowest rank of a training set, for each arm.")
    largest_weights: tuple[diagnostics.LargeWeight, ...] = result_field(
        "Five rows: `row`, `arm`, `weight` over the arm's mean, and `share` of the squares."
    )
    unbalanced: tuple[diagnostics.UnbalancedCovariate, ...] = result_field(
        "Each `column` that an `arm` left to the pooled regression, with its `gap` in sd."
    )
    balance: tuple[diagnostics.CovariateBalance, ...] = result_field(
        "For each `column`, the unadjusted `control_mean` and `treated_mean`, and their difference in sd: "
        "`before`, `propensity_only` and `after`. Empty for a continuous treatment."
    )
    rows: pd.DataFrame = result_field(
        "In Python only, a data frame with the input's index: `treated`, `propensity` before clipping, "
        "`weight`, which adds up to 1 in each arm, `control_prediction`, `treated_prediction`, the row's "
        "`share` of the target, and its `influence` on the estimate. A continuous treatment has "
        "`dose`, `dose_prediction`, `outcome` and `prediction` instead. The spectral method has only "
        "`treatment_residual` and `outcome_residual`, of a ridge fit. A row that was left out has NaN.",
        in_json=False,
    )
    details: bool = result_field("Whether the report also shows the diagnostics.", in_json=False)
    version: str = result_field("The version of this package.")

    def to_frame(self) -> pd.DataFrame:
        """Return the main fields as one row, for a table of results. An interval takes two columns."""
        row: dict[str, object] = {}
        for name in _FRAME_FIELDS:
            value = getattr(self, name)
            if name.endswith("ci"):
                row[f"{name}_low"], row[f"{name}_high"] = value or (math.nan, math.nan)
            else:
                row[name] = math.nan if value is None else value
        return pd.DataFrame([row])


def estimate_effect(source: Any, options: TableOptions, config: AnalysisConfig, details: bool) -> Estimate:
    """Load, validate, encode, check independence, fit, compute the variance and build the result."""
    tables, options = load_tables(source, options, config)
    pool: _EstimatePool | None = None
    for table in tables:
        selection = validate_table(table, options, config)
        with _suggest_spectral(config):
            study = encode_study(selection, options, config, config.wide_ratio)
            if study.is_wide:
                return _build_wide_estimate(study, config, options, details)
            if pool is None:  # Later imputations have the same sampling design.
                check_independence(study, options, config)
            analysis = fit_study(study, config)
        effect = summarize_effect(analysis)
        result = _build_estimate(analysis, effect, options, details)
        if options.imputation is not None:
            pool = pool or _EstimatePool(analysis, result.rows)
            pool.add_result(analysis, result)
    return result if pool is None else pool.build_estimate()


@contextmanager
def _suggest_spectral(config: AnalysisConfig) -> Iterator[None]:
    """Make the spectral method the first suggestion of an error about the number of covariates."""
    try:
        yield
    except (TooManyCovariatesError, ColumnLimitError) as error:
        if config.wide_ratio is None:
            error.ways_out = (config.suggest_spectral(), *error.ways_out)
        raise


class _EstimatePool:
    """The results of the imputations so far, with their row tables merged into one."""

    def __init__(self, first: Analysis, rows: pd.DataFrame) -> None:
        self._effects, self._linear_effects = ImputationPool(first), ImputationPool(first.linear or first)
        self._results, self._rows = list[Estimate](), rows

    def add_result(self, analysis: Analysis, result: Estimate) -> None:
        self._effects.add_analysis(analysis)
        self._linear_effects.add_analysis(analysis.linear or analysis)
        self._results.append(result.replace(rows=None))
        # Each row table spans the whole input, with NaN for the other imputations. Labels may repeat.
        values = np.fmax(self._rows.to_numpy(), result.rows.to_numpy())
        self._rows = pd.DataFrame(values, self._rows.index, self._rows.columns)

    def build_estimate(self) -> Estimate:
        results, linear = self._results, self._linear_effects.pool_effect()
        fields = vars(self._effects.pool_effect())
        for name in ("unadjusted", "nonlinear_shift", "tree_shift"):
            fields[name] = float(np.mean([getattr(result, name) for result in results]))
        for name in ("propensity_features", "outcome_features", "series_terms"):
            fields[name] = tuple(dict.fromkeys(term for result in results for term in getattr(result, name)))
        self._rows[list(diagnostics.ADDITIVE_COLUMNS)] /= len(results)
        return results[0].replace(
            **fields,
            linear_ate=linear.ate,
            linear_std_error=linear.std_error,
            linear_ci=linear.ci,
            boosted=any(result.boosted for result in results),
            imputations=len(results),
            rows=self._rows,
        )


def _build_estimate(
    analysis: Analysis, effect: EffectSummary, options: TableOptions, details: bool
) -> Estimate:
    study, config = analysis.study, analysis.settings
    adjusted, fit, estimator = analysis.adjusted, analysis.fit, analysis.estimator
    # The copy does not keep the linear fit's cached residuals in memory.
    linear = effect if analysis.linear is None else summarize_effect(replace(analysis.linear))
    weights, plug_in = diagnostics.compute_row_weights(analysis), math.sqrt(fit.plug_in_variance)
    prediction = diagnostics.StdErrorPrediction(analysis)
    is_fitted = config.propensity is None and estimator.propensity.model == "logistic"
    return Estimate(
        **_describe_design(study, config, options, details),
        adjustment="least-squares",
        selected=(),
        fixed_effects=(),
        **vars(effect),
        dose=diagnostics.summarize_continuous_treatment(analysis),
        linear_ate=linear.ate,
        linear_std_error=linear.std_error,
        linear_ci=linear.ci,
        nonlinear_shift=analysis.nonlinear_shift,
        propensity_features=tuple(map(str, analysis.propensity_features)),
        outcome_features=tuple(map(str, adjusted.features)),
        series_terms=tuple(map(str, adjusted.series_terms)),
        boosted=adjusted.boosted,
        tree_shift=float(adjusted.tree_shifts[1] - adjusted.tree_shifts[0]),
        repeat_sd=float(np.std(fit.estimates, ddof=1)) if len(fit.estimates) > 1 else None,
        plug_in_std_error=plug_in,
        plug_in_ci=compute_z_interval(float(np.mean(fit.estimates)), plug_in, config.level),
        predicted_std_error=defer_call(prediction.get_std_error),
        no_prediction=defer_call(prediction.get_failure_cause),
        linear=config.linear,
        prognostic_scores=analysis.prognostic_scores,
        treatment_model=estimator.propensity.model,
        scheme=estimator.scheme.label,
        fold_shares=tuple(estimator.scheme.cells.tolist()),
        repeats=estimator.scheme.repeats,
        stratified=estimator.stratified,
        ridge=fit.ridge if is_fitted else None,
        ridge_is_tuned=is_fitted and estimator.propensity.penalty.is_tuned,
        clip=fit.clip,
        clip_is_automatic=estimator.propensity.auto_clip,
        normalize=estimator.propensity.normalize,
        clipped_share=fit.clipped_share,
        negative_share=diagnostics.compute_negative_share(study, weights),
        unmatched_share=None if analysis.overlap is None else float(analysis.overlap.unmatched.max()),
        separated_rows=fit.separated_rows,
        lowest_rank=tuple(fit.ranks),
        largest_weights=diagnostics.find_largest_weights(study, weights),
        unbalanced=diagnostics.find_unbalanced_covariates(analysis),
        balance=diagnostics.compute_balance(analysis),
        rows=diagnostics.build_row_table(study, diagnostics.iter_row_columns(analysis)),
    )


def _build_wide_estimate(
    study: Study, config: AnalysisConfig, options: TableOptions, details: bool
) -> Estimate:
    """Build the result of the spectral method."""
    fit = fit_wide_study(study, options, config)
    columns = zip(("treatment_residual", "outcome_residual"), fit.residuals, strict=True)
    return Estimate(
        **_describe_design(study, config, options, details),
        **vars(fit.effect),
        **_SPECTRAL_FIELDS,
        selected=fit.selected,
        fixed_effects=fit.fixed_effects,
        linear_ate=fit.effect.ate,
        linear_std_error=fit.effect.std_error,
        linear_ci=fit.effect.ci,
        rows=diagnostics.build_row_table(study, columns),
    )


def _describe_design(
    study: Study, config: AnalysisConfig, options: TableOptions, details: bool
) -> dict[str, Any]:
    """Return the fields of `Estimate` that need no fit."""
    clusters, deviations = study.sample.clusters, study.sample.replicate_deviations
    estimator = config.estimator
    return study.fields | {
        "unadjusted": diagnostics.compute_unadjusted_effect(study),
        "level": config.level,
        "like": config.like,
        "fold_column": config.fold_column,
        "cluster_column": options.cluster[0] if len(options.cluster) == 1 else options.cluster or None,
        "frequency_column": options.frequency,
        "weights_column": options.weights,
        "propensity_column": config.propensity_column,
        "propensity": config.propensity if isinstance(config.propensity, float) else None,
        "clusters": None if clusters is None else int(clusters.max()) + 1,
        "multiway": options.multiway,
        "replicates": None if deviations is None else len(deviations),
        "imputation_column": options.imputation,
        "imputations": None,
        "seed": config.seed,
        "version": __version__,
        "details": details,
        "score": estimator.score.name,
        "estimand": estimator.estimand_name or ("slope" if study.selection.is_continuous else "overlap"),
        "outcome_model": estimator.outcome.model,
    }
