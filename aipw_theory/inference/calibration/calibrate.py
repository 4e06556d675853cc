"""The calculator's inputs, estimated from a pilot study."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import chdtri

from aipw_theory.exceptions import NoAnswerError, WayOut
from aipw_theory.inference.calibration import treatment_model
from aipw_theory.inference.calibration.outcome_model import (
    ParameterEstimate,
    estimate_continuous_model,
    estimate_outcome_model,
    estimate_wide_model,
)
from aipw_theory.inference.calibration.sparsity import estimate_nonzero
from aipw_theory.inference.calibration.spectrum import measure_correlation, measure_spectrum
from aipw_theory.inference.config import AnalysisConfig
from aipw_theory.inference.effects import EffectSummary, summarize_effect
from aipw_theory.inference.fitting import fit_study
from aipw_theory.inference.wide import fit_wide_study
from aipw_theory.io.table_config import TableOptions
from aipw_theory.model.design_file import FORMAT, VERSION, parse_design
from aipw_theory.model.estimator import MAX_LEAST_SQUARES_RATIO
from aipw_theory.model.options import TREATMENT_SD_RANGE
from aipw_theory.numerics.intervals import compute_wilson_bounds, compute_z_critical, compute_z_interval
from aipw_theory.preprocessing.study import Study, StudyFigures
from aipw_theory.results import result_class, result_field
from aipw_theory.theory.variance import compute_variance
from aipw_theory.utils.arrays import Array

_PARAMETERS = (
    *("gamma", "intercept", "treatment_sd", "sigma0", "sigma1"),
    *("effect_sd", "outcome_sd", "confounding", "nonzero", "risk", "design_effect"),
)
# The other parameters range from 0 to infinity.
_BOUNDS = {
    "intercept": (-math.inf, math.inf),
    "treatment_sd": (TREATMENT_SD_RANGE[0], math.inf),
    "confounding": (-1.0, 1.0),
}
# A linear model explains a larger share of a 0/1 outcome's sd only if a covariate nearly copies the outcome.
_MAX_EXPLAINED_SHARE = 0.9

type _Estimates = dict[str, ParameterEstimate]


@result_class
class Calibration(StudyFigures):
    """A design. Its JSON is the design file, and it can be passed as `design` itself.

    An estimate that the rows cannot give is None. The other fields say what was read, as those of `Estimate`
    do.
    """

    report_function = "design:format_calibration_report"

    format: str = result_field("The name of the file's format.")
    version: int = result_field("Its version.")
    like: str = result_field("The preset that the design describes, unless options override it.")
    score: str = result_field("Its score.")
    estimand: str | None = result_field("Its estimand, for AIPW.")
    outcome_model: str | None = result_field("Its outcome model, for AIPW.")
    gamma: float = result_field("The sd of the true log-odds, or of a continuous treatment's linear part.")
    intercept: float | None = result_field("Their mean. None for a continuous treatment.")
    treatment_sd: float | None = result_field("The sd of a continuous treatment, given the covariates.")
    sigma0: float | None = result_field("The sd of the controls' noise; without arms, of all rows'.")
    sigma1: float | None = result_field("The sd of the treated rows' noise.")
    effect_sd: float | None = result_field("The sd of the effect over rows.")
    outcome_sd: float | None = result_field("The sd of the outcome's linear part.")
    confounding: float | None = result_field("That part's correlation with the log-odds.")
    nonzero: int | None = result_field(
        "The number of equal confounders on which a lasso would err as it does here."
    )
    risk: float | None = result_field("For a 0/1 outcome, the target's risk under control.")
    effect: float | None = result_field(
        "For a 0/1 outcome or the partially linear score, the pilot's own effect. It sets the treated's "
        "noise, or the bias of a penalised fit. plan ignores it."
    )
    design_effect: float | None = result_field(
        "With clusters or weights, the variance of the pilot's estimate over the calculator's without them. "
        "With overlap weights, the same wherever it is above 1 beyond chance."
    )
    clusters: int | None = result_field("The pilot's number of clusters.")
    cluster_size: float | None = result_field("Their mean number of rows.")
    cluster_freedom: float | None = result_field("The degrees of freedom per cluster past the second.")
    std_errors: dict[str, float] = result_field("Their standard errors, from the intervals' widths.")
    intervals: dict[str, tuple[float, float]] = result_field("The 95% interval of each estimate.")
    gamma_method: str = result_field('"sloe", "moments", "components" (wide) or "regression" (continuous).')
    correlation: float = result_field("The debiased root mean square correlation of two covariates.")
    correlated: bool = result_field("Whether that is enough to matter to a penalty.")
    eigenvalues: tuple[float, ...] = result_field("A few that represent the correlation matrix.")
    eigenvalue_shares: tuple[float, ...] = result_field("Each one's share of the covariates.")
    signal_shares: tuple[float, ...] = result_field("Each one's share of the variance of the log-odds.")
    alignment: float | None = result_field(
        "The power of the eigenvalue that the signal follows, but for outlying directions."
    )


def calibrate_study(
    study: Study, options: TableOptions, config: AnalysisConfig, *, population_only: bool = False
) -> Calibration:
    """Estimate the treatment model, the outcome model, the spectrum and the design effect.

    `population_only` skips `nonzero`, and the fit of a wide study with its design effect.
    """
    pilot: EffectSummary | None
    effect: float | None
    options = replace(options, missing_outcomes=study.sample.response is not None)
    estimator = config.estimator
    if study.is_wide or len(study.names) > MAX_LEAST_SQUARES_RATIO * len(study.order):
        estimates, method = estimate_wide_model(study, config.seed), "components"
        pilot = None if population_only else _estimate_pilot_effect(study, options, config)
        effect = estimates.pop("effect").value
    elif study.selection.is_continuous:
        analysis = fit_study(study, config)
        pilot, estimates = summarize_effect(analysis), estimate_continuous_model(study, analysis.sandwich)
        method, effect = "regression", pilot.ate
    else:
        pilot, estimates = _estimate_pilot_effect(study, options, config), {}
        effect = pilot.ate if pilot else None
    if not study.selection.is_continuous:
        estimates, method = _calibrate_binary_treatment(study, estimates)
        effect = None if estimator.score.has_arms else effect
        if _has_binary_outcome(study):
            estimates, effect = _calibrate_risks(study, estimates, pilot)
    if not population_only:
        estimates["nonzero"] = _estimate_sparsity(study, estimates)
    correlation, spectrum = measure_correlation(study), measure_spectrum(study)
    calibration = Calibration(
        **study.fields,
        **_build_estimate_fields(estimates),
        **_build_cluster_fields(study, pilot),
        effect=effect,
        format=FORMAT,
        version=VERSION,
        like=config.like,
        score=estimator.score.name,
        estimand=estimator.estimand_name,
        outcome_model=estimator.outcome_model_name,
        gamma_method=method,
        correlation=correlation.rms,
        correlated=correlation.is_material,
        eigenvalues=_round_values(spectrum.eigenvalues),
        eigenvalue_shares=_round_values(spectrum.shares),
        signal_shares=_round_values(spectrum.signal_shares),
        alignment=spectrum.alignment,
    )
    # Overlap weights are chosen where some rows are never treated, which no Gaussian log-odds describe.
    by_overlap = not (estimator.score.has_arms or study.selection.is_continuous or study.is_wide)
    if pilot is None or not (_has_sampling_design(options) or by_overlap):
        return calibration
    design_effect = _estimate_design_effect(calibration, pilot, study.is_wide)
    if not _has_sampling_design(options) and design_effect.ci[0] <= 1:
        return calibration
    # The other intervals took the rows as independent, and as equal in weight.
    widening = math.sqrt(max(design_effect.value, 1))
    widened = {
        name: estimate if name in ("risk", "nonzero") else _widen_interval(estimate, widening, name)
        for name, estimate in estimates.items()
    }
    return calibration.replace(**_build_estimate_fields(widened | {"design_effect": design_effect}))


def _calibrate_binary_treatment(study: Study, estimates: _Estimates) -> tuple[_Estimates, str]:
    """Complete the `estimates` of a wide study, or else fit both models. Also return gamma's method."""
    share = treatment_model.compute_treated_share(study)
    if r_squared := estimates.pop("r_squared", None):
        values = np.array([r_squared.value, *r_squared.ci])
        gamma = treatment_model.convert_r_squared(values, share, "components")
    else:
        gamma = treatment_model.estimate_by_sloe(study) or treatment_model.estimate_by_moments(study)
    intercept, intercept_error = treatment_model.estimate_intercept(gamma, share, len(study.order))
    index_sd = treatment_model.compute_index_sd(gamma.gamma, intercept)
    return {
        "gamma": ParameterEstimate(gamma.gamma, (gamma.low, gamma.high)),
        "intercept": ParameterEstimate(intercept, compute_z_interval(intercept, intercept_error)),
        **(estimates or estimate_outcome_model(study, index_sd)),
    }, gamma.method


def _calibrate_risks(
    study: Study, estimates: _Estimates, pilot: EffectSummary | None
) -> tuple[_Estimates, float]:
    """Add the controls' risk of a 0/1 outcome to `estimates`. Also return the risk difference."""
    outcome = study.selection.get_outcome()[study.order]
    outcomes = [outcome[study.sample.treated == arm] for arm in (0, 1)]
    control, treated = (_estimate_risk(events, arm, pilot) for arm, events in enumerate(outcomes))
    if outcome_sd := estimates.get("outcome_sd"):
        estimates["outcome_sd"] = _rescale_to_control_risk(outcome_sd, control.value, outcomes)
    return estimates | {"risk": control}, treated.value - control.value


def _estimate_sparsity(study: Study, estimates: _Estimates) -> ParameterEstimate:
    values = {"outcome_sd": 0.0, "confounding": 0.0} | {name: item.value for name, item in estimates.items()}
    index_sds = np.array([values["gamma"], values["outcome_sd"]])
    if "intercept" in values:
        index_sds[0] = treatment_model.compute_index_sd(values["gamma"], values["intercept"])
    nonzero, low, high = estimate_nonzero(study, index_sds, values["confounding"])
    return ParameterEstimate(nonzero, (low, high))


def _has_binary_outcome(study: Study) -> bool:
    return bool(np.isin(study.selection.get_outcome(), (0, 1)).all())


def _has_sampling_design(options: TableOptions) -> bool:
    return bool(options.cluster) or options.weights is not None or options.missing_outcomes


def _estimate_pilot_effect(
    study: Study, options: TableOptions, config: AnalysisConfig
) -> EffectSummary | None:
    """Estimate the pilot's own effect if the design uses it. Only a sampling design requires it."""
    if not (study.is_wide or _has_sampling_design(options)) and config.estimator.score.has_arms:
        if not _has_binary_outcome(study):
            return None
        config = config.with_options(linear=True)
    try:
        if study.is_wide:  # This also checks that the rows are independent.
            return fit_wide_study(study, options, config).effect
        return summarize_effect(fit_study(study, config))
    except NoAnswerError as error:
        if not _has_sampling_design(options):
            return None
        accepted = {"score", "estimand", "outcome_model"}
        suggestions = [suggestion for suggestion in error.ways_out if suggestion.options.keys() <= accepted]
        cause = f"The design effect is measured on the pilot's estimate, and there is none. {error.cause}"
        raise NoAnswerError(cause, [*suggestions, _suggest_independent_rows(options)], error.limit) from error


def _suggest_independent_rows(options: TableOptions) -> WayOut:
    """Suggest dropping the sampling design, with its columns excluded from the covariates."""
    kept = {*options.declared, options.treatment, options.outcome, None}
    excluded = [name for name in (*options.exclude, *options.cluster, options.weights) if name not in kept]
    changes = {"independent": True, "cluster": None, "weights": None, "exclude": excluded or None}
    if options.multiway:
        changes["multiway"] = None
    if options.missing_outcomes:
        changes |= {"missing_outcomes": None, "drop_missing": True}
    return WayOut("the rows as independent, and a design effect of your own in the calculator", changes)


def _estimate_risk(events: Array, arm: int, pilot: EffectSummary | None) -> ParameterEstimate:
    """Return the adjusted risk in `arm`, or else the crude one, at least half an event from 0 and 1."""
    if pilot is None or not pilot.arms:
        crude = compute_wilson_bounds(float(events.mean()), len(events), compute_z_critical())
        value, ci = crude.value, (crude.low, crude.high)
    else:
        value, ci = pilot.arms[arm].mean, pilot.arms[arm].ci
    return ParameterEstimate(min(max(value, 0.5 / len(events)), 1 - 0.5 / len(events)), ci)


def _rescale_to_control_risk(
    linear_part: ParameterEstimate, risk: float, outcomes: list[Array]
) -> ParameterEstimate:
    """Rescale the two arms' mean coefficients, which at a risk r are proportional to r(1 − r)."""
    variance = risk * (1 - risk)
    factor = variance / (sum(float(events.var()) for events in outcomes) / 2 or variance)
    value, low, high = (
        min(factor * sd, _MAX_EXPLAINED_SHARE * variance**0.5) for sd in (linear_part.value, *linear_part.ci)
    )
    return ParameterEstimate(value, (low, high))


def _estimate_design_effect(
    calibration: Calibration, pilot: EffectSummary, is_wide: bool
) -> ParameterEstimate:
    """Estimate the factor with which the calculator gives the pilot's standard error at the pilot's size."""
    score = "partially-linear" if is_wide else calibration.score
    variance = compute_variance(parse_design({"design": calibration, "score": score})).variance
    ratio, degrees_of_freedom = calibration.n * pilot.std_error**2 / variance, pilot.degrees_of_freedom
    low, high = (ratio * degrees_of_freedom / chdtri(degrees_of_freedom, (0.025, 0.975))).tolist()
    return ParameterEstimate(ratio, (low, high))


def _widen_interval(estimate: ParameterEstimate, factor: float, name: str) -> ParameterEstimate:
    low, high = (estimate.value + factor * (end - estimate.value) for end in estimate.ci)
    min_value, max_value = _BOUNDS.get(name, (0.0, math.inf))
    return ParameterEstimate(estimate.value, (max(low, min_value), min(high, max_value)))


def _build_estimate_fields(estimates: _Estimates) -> dict[str, Any]:
    intervals, width = {name: estimate.ci for name, estimate in estimates.items()}, 2 * treatment_model.Z_95
    return {
        **{name: estimates[name].value if name in estimates else None for name in _PARAMETERS},
        "intervals": intervals,
        "std_errors": {name: (high - low) / width for name, (low, high) in intervals.items()},
    }


def _build_cluster_fields(study: Study, pilot: EffectSummary | None) -> dict[str, Any]:
    if pilot is None or study.sample.clusters is None:
        return dict.fromkeys(("clusters", "cluster_size", "cluster_freedom"))
    count = int(study.sample.clusters.max()) + 1
    return {
        "clusters": count,
        "cluster_size": study.fields["n"] / count,
        "cluster_freedom": min(pilot.degrees_of_freedom / max(count - 2, 1), 1.0),
    }


def _round_values(values: Array) -> tuple[float, ...]:
    return tuple(float(f"{value:.4g}") for value in values)
