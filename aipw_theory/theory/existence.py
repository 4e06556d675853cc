"""The existence thresholds of the nuisance fits, and the errors for designs beyond them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from aipw_theory.exceptions import NoAnswerError, WayOut
from aipw_theory.model.design import Design, Treatment, UnresolvedDesign, UnsizedDesign, broadcast_shape
from aipw_theory.model.estimator import (
    ESTIMANDS,
    MAX_MLE_THRESHOLD_RATIO,
    MIN_RIDGE_PAST_THRESHOLD,
    Estimand,
    Status,
    describe_status,
)
from aipw_theory.results import result_class, result_field
from aipw_theory.theory.result_fields import Check, TreatmentResult, get_treatment_fields, reshape_result
from aipw_theory.theory.state_evolution.equations import build_true_propensity
from aipw_theory.theory.state_evolution.solver import solve_existence_threshold
from aipw_theory.theory.term_pairs import MAX_EXACT_FOLD_SIZES
from aipw_theory.utils.arrays import FloatOrArray, Index, broadcast_flat, make_batches

_THRESHOLD_BATCH_SIZE = 256  # so that their nodes stay in the cache

_FEWER_COVARIATES = WayOut("fewer covariates")
_MAX_LEAST_SQUARES_RATIO = 0.5  # from this p/n no scheme has the rows for least squares in each arm


@result_class
class Threshold[N](TreatmentResult[N]):
    """The existence threshold of the logistic MLE. The other fields repeat the options."""

    report_function = "variance:format_threshold_report"

    threshold: N = result_field("The MLE exists when p over its training rows is below this.")
    status: Any = result_field('"ok", or in an array call why a point has no answer.')
    check: Check | None = result_field("The agreement with mpmath, if it was asked for.")


@dataclass(frozen=True, kw_only=True)
class ExistenceLimit:
    """The p/n from which a model does not exist. It is infinite for penalised fits or the spectral method."""

    p_over_n: FloatOrArray
    model: str  # or an array of them


class NoLimitError(NoAnswerError):
    """A design without an answer. The caller that knows its options adds the suggestions."""


def compute_thresholds(treatment: Treatment, fit_intercept: bool = True) -> FloatOrArray:
    """Return h in the shape of `treatment.gamma`, with NaN where it did not converge."""
    shape = broadcast_shape(treatment.gamma)
    gamma, intercept = broadcast_flat(shape, treatment.gamma, treatment.intercept)
    values = np.empty(len(gamma))
    for rows in make_batches(_THRESHOLD_BATCH_SIZE, gamma):
        truth = build_true_propensity(gamma[rows], intercept[rows], fit_intercept)
        values[rows] = solve_existence_threshold(truth)
    return reshape_result(values, shape)


def build_threshold_result(treatment: Treatment, fit_intercept: bool = True) -> Threshold[Any]:
    """Return the `Threshold` of `treatment`. A scalar call that does not converge raises."""
    values = compute_thresholds(treatment, fit_intercept)
    shape, status = broadcast_shape(values), (values != values) * int(Status.NOT_CONVERGED)
    if not shape and status:
        raise NoAnswerError(f"The threshold did not converge at gamma = {treatment.gamma:g}.")
    fields = get_treatment_fields(treatment, fit_intercept, shape)
    return Threshold(**fields, threshold=values, status=describe_status(status), check=None)


def find_existence_limit(design: UnsizedDesign, threshold: FloatOrArray | None = None) -> ExistenceLimit:
    """Return the first threshold that `design` meets as p/n grows. Pass the MLE's `threshold` if known."""
    propensity, outcome = design.estimator.propensity, design.estimator.outcome
    is_linear = propensity.model == "linear"
    if is_linear:
        threshold = 1.0
    elif threshold is None:
        threshold = compute_thresholds(design.population.treatment, propensity.fit_intercept)
    mle = design.scale_mle_threshold(propensity.get_existence_threshold(threshold))
    least_squares = outcome.get_existence_threshold(design.least_squares_threshold)
    if design.estimator.spectral_ratio < 1:
        mle = least_squares = np.full(np.shape(mle), np.inf)
    treatment_model = "the treatment's least squares" if is_linear else "the MLE"
    model = np.where(mle < least_squares, treatment_model, "least squares")
    return ExistenceLimit(p_over_n=np.minimum(mle, least_squares), model=model.tolist())


def compute_outcome_status(design: Design) -> Index:
    """Return the `Status` of the outcome's fit, for each point of `design` in flat order."""
    population, penalty = design.population, design.outcome_penalty
    noise = population.outcome.compute_noise_scale(population.treatment.sd or 1.0)
    strength = penalty.ridge / population.spectrum.mean + penalty.lasso / noise
    return design.estimator.outcome.compute_status(
        *broadcast_flat(design.shape, design.p_over_n, design.least_squares_threshold, strength)
    )


def find_nonexistent_model(design: UnresolvedDesign) -> str | None:
    """Return the name of the model that does not exist in a scalar `design`, if there is one."""
    limit = find_existence_limit(design)
    return limit.model if design.p_over_n >= limit.p_over_n else None


def build_fit_error(status: int, treatment: Treatment, kappa: float, threshold: float) -> NoAnswerError:
    """Return the error for one propensity fit with this `status`."""
    suggestions = [WayOut("a penalty", {"ridge": 0.1})]
    if (fewer := float(f"{0.7 * min(kappa, threshold):.2g}")) > 0:
        suggestions.append(WayOut("fewer covariates", {"kappa": fewer}))
    cause = _describe_fit_failure(status, treatment, kappa, threshold)
    return NoAnswerError(cause, suggestions, float(threshold))


def build_variance_error(status: int, design: UnresolvedDesign, threshold: float) -> NoLimitError:
    """Return the error for a scalar `design` with this `status`."""
    cause, outcome = describe_variance_failure(status, design, threshold), design.population.outcome
    if status == Status.TOO_MANY_FOLD_SIZES:
        return NoLimitError(f"{cause} {MAX_EXACT_FOLD_SIZES} can.", [_FEWER_COVARIATES], MAX_EXACT_FOLD_SIZES)
    if status != Status.NO_LEAST_SQUARES:
        has_limit = status in (Status.NO_MLE, Status.TOO_NEAR_THRESHOLD, Status.NO_LINEAR_TREATMENT_FIT)
        return NoLimitError(cause, [_FEWER_COVARIATES], float(threshold) if has_limit else None)
    if design.p_over_n >= _MAX_LEAST_SQUARES_RATIO and None in (outcome.sd, outcome.confounding):
        cause += " A penalised outcome model has no such limit, but needs `outcome_sd` and `confounding`."
    return NoLimitError(cause, [_FEWER_COVARIATES], float(design.least_squares_threshold))


def describe_variance_failure(status: int, design: UnresolvedDesign, threshold: float) -> str:
    """Return one line on why a scalar `design` has this `status`."""
    treatment, estimator = design.population.treatment, design.estimator
    kappa = float(design.p_over_n / estimator.scheme.min_propensity_share)
    if status == Status.TOO_MANY_FOLD_SIZES:
        return "This near an existence limit, so many different fold sizes cannot be solved to nine digits."
    if status == Status.OVERFLOW:
        return (
            f"The variance is too large for a float (over 1e308) at kappa = {design.kappa:.4g} and "
            f"gamma = {treatment.gamma:g}: some propensities are all but 0 or 1."
        )
    if status == Status.TOO_FEW_COVARIATES:
        count = design.population.min_covariate_count
        return f"The design has {count:,} non-zero coefficients, and fewer covariates."
    where = "" if kappa <= design.kappa * (1 + 1e-12) else " in the smallest training set"
    if status == Status.NOT_CONVERGED and (estimator.has_lasso or not estimator.score.has_arms):
        return f"The solver did not reach its accuracy with these penalties, at kappa = {kappa:.4g}{where}."
    if status == Status.NO_LINEAR_TREATMENT_FIT:
        return (
            f"Least squares has too few rows for the treatment: kappa = {kappa:.4g}{where} must be below 1."
        )
    if status != Status.NO_LEAST_SQUARES:
        return _describe_fit_failure(status, treatment, kappa, threshold, where)
    cause = (
        f"Least squares has too few rows in {_describe_undersized_sample(design)}: "
        f"p/n = {design.p_over_n:.4g} must be below "
        f"{design.least_squares_threshold:.4g}, the share of all rows that train its outcome model."
    )
    if kappa >= estimator.propensity.get_existence_threshold(threshold):
        fit = "The MLE" if estimator.propensity.model == "logistic" else "The treatment's least squares"
        cause += f" {fit} does not exist either: kappa = {kappa:.4g}{where} must be below {threshold:.4g}."
    return cause


def select_minority_estimand(design: UnresolvedDesign) -> Estimand:
    """Return the estimand that needs no outcome model in the smaller arm of `design`."""
    return ESTIMANDS["att" if design.population.treatment.treated_share <= 0.5 else "atc"]


def _describe_undersized_sample(design: UnresolvedDesign) -> str:
    estimator, shares = design.estimator, design.population.treatment.arm_shares
    if not estimator.score.has_arms:
        return "its training set"
    if estimator.outcome.model == "pooled":
        return "the pooled arms"
    arms = estimator.estimand.reweighted_arms
    if len(arms) == 2 and shares[0] == shares[1]:
        return "each arm"
    return "the treated arm" if min(arms, key=shares.__getitem__) else "the control arm"


def _describe_fit_failure(
    status: int, treatment: Treatment, kappa: float, threshold: float, where: str = ""
) -> str:
    digits = 4 if abs(kappa / threshold - 1) > 1e-3 else 7
    ratio = f"kappa = {kappa:.{digits}g}{where}"
    limit = f"the threshold {threshold:.{digits}g} for gamma = {treatment.gamma:g}"
    if treatment.intercept:
        limit += f" and intercept = {treatment.intercept:.4g}"
    if status == Status.NO_MLE:
        side = "above" if kappa > threshold * (1 + 1e-12) else "at"
        return f"The logistic MLE does not exist here: {ratio} is {side} {limit}."
    if status == Status.TOO_NEAR_THRESHOLD:
        return (
            f"The fit is too unstable to compute: {ratio} is over {MAX_MLE_THRESHOLD_RATIO} of {limit}, "
            f"with a ridge under {MIN_RIDGE_PAST_THRESHOLD:g}."
        )
    return f"The solver did not reach its accuracy at {ratio}, with {limit}."
