"""The diagnostics of an estimate: its weights, its covariate balance and its predicted standard error."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from aipw_theory.estimator.cross_fit import clip_probabilities, compute_inverse_weights
from aipw_theory.estimator.least_squares import PartiallyLinearModel, split_by_arm
from aipw_theory.exceptions import AipwTheoryError
from aipw_theory.inference.calibration.spectrum import measure_spectrum
from aipw_theory.inference.calibration.treatment_model import compute_moment_gamma, compute_treated_share
from aipw_theory.inference.fitting import Analysis
from aipw_theory.io.columns import format_location
from aipw_theory.model.design import UNCORRELATED, Outcome, Population, Treatment, UnresolvedDesign
from aipw_theory.model.estimator import ARMS
from aipw_theory.model.parse_design import resolve_treatment
from aipw_theory.preprocessing.study import Study
from aipw_theory.theory.variance import compute_variance
from aipw_theory.utils.arrays import Array

ADDITIVE_COLUMNS = ("weight", "share", "influence")  # of the row table; they sum over a row's copies
_LARGEST_WEIGHT_COUNT = 5
_BALANCE_TOLERANCE = 1e-6  # in sd; a smaller difference is rounding error


@dataclass(frozen=True, kw_only=True)
class LargeWeight:
    """One row's weight over its arm's mean (or the mean absolute weight), and its share of Σ weight²."""

    row: str
    arm: str | None
    weight: float
    share: float


@dataclass(frozen=True, kw_only=True)
class UnbalancedCovariate:
    """A covariate whose target mean an arm's own rows cannot match, and the difference in its sd."""

    column: str
    arm: str
    gap: float


@dataclass(frozen=True, kw_only=True)
class CovariateBalance:
    """A covariate's unadjusted means, and its standardised mean difference at each stage of weighting."""

    column: str
    control_mean: float
    treated_mean: float
    before: float
    propensity_only: float
    after: float


@dataclass(frozen=True, kw_only=True)
class ContinuousTreatmentSummary:
    """The mean and sd of a continuous treatment, and its sd given the covariates."""

    mean: float
    sd: float
    residual_sd: float
    effective_size: float  # Kish's, of the rows' shares of the slope


class StdErrorPrediction:
    """The calculator's standard error for an analysis. It is solved on first use, which loops seldom need."""

    def __init__(self, analysis: Analysis) -> None:
        sample = analysis.study.sample
        self._design: UnresolvedDesign | str = (
            "It covers no clusters, sampling weights or given propensities."
        )
        if not analysis.study.names:
            self._design = "It needs covariates."
        elif sample.case_weights is None and sample.clusters is None and sample.propensity is None:
            try:
                self._design = _build_matching_design(analysis)
            except AipwTheoryError as error:
                self._design = error.cause

    def get_std_error(self) -> float | None:
        """Return the standard error, if there is one."""
        return None if isinstance(self._solution, str) else self._solution

    def get_failure_cause(self) -> str | None:
        """Return the reason that there is no standard error."""
        return self._solution if isinstance(self._solution, str) else None

    @cached_property
    def _solution(self) -> float | str | None:
        try:
            return self._design if isinstance(self._design, str) else compute_variance(self._design).std_error
        except AipwTheoryError as error:
            return error.cause


def compute_row_weights(analysis: Analysis) -> Array:
    """Return the (n,) weights of the rows in their own arms, or signed for a continuous treatment."""
    sample, signed = analysis.study.sample, analysis.adjusted.signed_weights
    return np.where(sample.treated, signed, -signed) if sample.continuous_treatment is None else signed


def compute_unadjusted_effect(study: Study) -> float:
    """Compute the difference of means, or the slope on a continuous treatment, without covariates."""
    sample = study.sample
    weights = sample.sample_weight * (1 if sample.response is None else sample.response.probability)
    centred = weights * (sample.treatment - np.average(sample.treatment, weights=weights))
    return float(centred @ sample.outcome / (centred @ sample.treatment))


def summarize_continuous_treatment(analysis: Analysis) -> ContinuousTreatmentSummary | None:
    """Summarise the treatment, or return None if it is binary."""
    sample, shares = analysis.study.sample, analysis.adjusted.row_shares
    if (treatment := sample.continuous_treatment) is None:
        return None
    mean = np.average(treatment, weights=sample.sample_weight)
    return ContinuousTreatmentSummary(
        mean=float(mean) + analysis.study.treatment_mean,
        sd=math.sqrt(np.average((treatment - mean) ** 2, weights=sample.sample_weight)),
        residual_sd=math.sqrt(analysis.sandwich.compute_variance_terms()[0].mean()),
        effective_size=float(1 / (shares @ shares)),
    )


def compute_negative_share(study: Study, weights: Array) -> float | None:
    """Compute the negative weights' share of the absolute `weights`, in the arm where it is larger."""
    if study.selection.is_continuous:
        return None
    negative = np.bincount(study.sample.treated, np.maximum(-weights, 0))
    return float(np.max(negative / np.bincount(study.sample.treated, np.abs(weights))))


def find_largest_weights(study: Study, weights: Array) -> tuple[LargeWeight, ...]:
    """Find the rows with the largest absolute `weights`, which have shape (n,)."""
    squares, column = weights**2, study.selection.frame[study.selection.treatment]
    is_continuous, arms = study.selection.is_continuous, 1 * study.sample.treated
    scales = np.full(2, 1 / np.abs(weights).mean()) if is_continuous else study.grams[:, 0, 0]
    rows = np.argpartition(-squares, min(_LARGEST_WEIGHT_COUNT, len(squares) - 1))[:_LARGEST_WEIGHT_COUNT]
    return tuple(
        LargeWeight(
            row=format_location(column, study.order[row]),
            arm=None if is_continuous else ARMS[arms[row]],
            weight=float(weights[row] * scales[arms[row]]),
            share=float(squares[row] / squares.sum()),
        )
        for row in rows[np.argsort(-squares[rows])]
    )


def find_unbalanced_covariates(analysis: Analysis) -> tuple[UnbalancedCovariate, ...]:
    """Find the columns that an arm leaves to the pooled regression, with the largest imbalance first."""
    if isinstance(analysis.adjusted.model, PartiallyLinearModel):
        return ()
    names, fit = [*analysis.study.names, *map(str, analysis.features)], analysis.fit
    gaps = analysis.adjusted.model.compute_imbalance(fit.weights, fit.row_shares)[:, 1:]
    covariates = [
        UnbalancedCovariate(column=names[index], arm=ARMS[arm], gap=float(gaps[arm, index]))
        for arm, index in np.argwhere(np.abs(gaps) > _BALANCE_TOLERANCE)
    ]
    return tuple(sorted(covariates, key=lambda covariate: -abs(covariate.gap)))


def compute_balance(analysis: Analysis) -> tuple[CovariateBalance, ...]:
    """Compute the balance of every covariate between the arms of a binary treatment."""
    study, sample, estimator, fit = analysis.study, analysis.study.sample, analysis.estimator, analysis.fit
    if sample.continuous_treatment is not None:
        return ()
    is_known = ~np.isnan(fit.propensity)
    propensity = np.where(is_known, fit.propensity, 0.5)
    raw = sample.sample_weight * np.array([~sample.treated, sample.treated])
    if estimator.score.has_weights:
        clipped_arms = estimator.propensity.get_clipped_arms(estimator.estimand)
        probabilities = clip_probabilities(np.array([1 - propensity, propensity]), fit.clip, clipped_arms)
        weights = compute_inverse_weights(probabilities, sample.treated, estimator.estimand)
    else:
        weights = split_by_arm(sample.treated - propensity, sample.treated)
    stages = np.array([raw, sample.sample_weight * is_known * weights, analysis.adjusted.weights])
    stages /= np.maximum(stages.sum(axis=2, keepdims=True), 1e-300)
    differences = (sample.columns[1:] @ (stages[:, 1] - stages[:, 0]).T)[study.table_order].tolist()
    return tuple(
        CovariateBalance(
            column=name,
            control_mean=study.arm_means[name][0],
            treated_mean=study.arm_means[name][1],
            before=before,
            propensity_only=weighted,
            after=after,
        )
        for name, (before, weighted, after) in zip(study.fields["covariates"], differences, strict=True)
    )


def build_row_table(study: Study, columns: Iterable[tuple[str, Array]]) -> pd.DataFrame:
    """Build a table of `columns` with the input's index, in which a row that was left out has NaN.

    A row with a frequency has the sum of its copies' ADDITIVE_COLUMNS, and the mean of the other columns.
    """
    table = {}
    index, positions = study.selection.index, study.selection.positions[study.order]
    copies = np.bincount(positions, minlength=len(index))
    for name, values in columns:
        divisor = np.where(copies, 1 if name in ADDITIVE_COLUMNS else copies, np.nan)
        table[name] = np.bincount(positions, values, len(index)) / divisor
    return pd.DataFrame(table, index=index, copy=False)


def iter_row_columns(analysis: Analysis) -> Iterator[tuple[str, Array]]:
    """Yield the columns of the row table one at a time, to limit the memory for a large table."""
    study, adjusted = analysis.study, analysis.adjusted
    sample, model = study.sample, adjusted.model
    if sample.continuous_treatment is not None and isinstance(model, PartiallyLinearModel):
        yield "dose", (treatment := sample.continuous_treatment + study.treatment_mean)
        yield "dose_prediction", treatment - model.treatment_residuals
        yield "weight", compute_row_weights(analysis)
        yield "outcome", sample.outcome + study.outcome_mean
        yield "prediction", model.select_observed(adjusted.predictions) + study.outcome_mean
    else:
        yield "treated", sample.treatment
        yield "propensity", analysis.fit.propensity
        yield "weight", compute_row_weights(analysis)
        for arm, predictions in zip(ARMS, adjusted.predictions, strict=True):
            yield f"{arm}_prediction", predictions + study.outcome_mean
    yield "share", adjusted.row_shares
    yield "influence", analysis.sandwich.compute_influence()


def _build_matching_design(analysis: Analysis) -> UnresolvedDesign:
    """Build the design with the study's own size, signal and noise, and the penalty that was fitted."""
    study, sandwich, n = analysis.study, analysis.sandwich, len(analysis.study.order)
    estimator = replace(analysis.estimator.with_ridge(analysis.fit.ridge), allows_spectral=False)
    if (values := study.sample.continuous_treatment) is None:
        gamma, share = compute_moment_gamma(study), compute_treated_share(study)
        treatment = resolve_treatment({"gamma": gamma, "treated_share": share})
        sigma0, sigma1, effect_sd = sandwich.compute_standard_deviations()
    else:
        residual_sd, sigma0 = (math.sqrt(terms.mean()) for terms in sandwich.compute_variance_terms())
        gamma, sigma1, effect_sd = math.sqrt(max(values.var() - residual_sd**2, 0)), sigma0, 0.0
        treatment = Treatment(gamma=gamma, intercept=0.0, treated_share=math.nan, sd=residual_sd)
    effect = sandwich.effect if estimator.score.depends_on_effect and not estimator.balanced else 0.0
    needs_spectrum = estimator.propensity.penalty.depends_on_correlation
    population = Population(
        treatment=treatment,
        spectrum=measure_spectrum(study) if needs_spectrum else UNCORRELATED,
        outcome=Outcome(sigma0=sigma0, sigma1=sigma1, effect_scale=effect_sd, effect=effect),
    )
    return UnresolvedDesign(population=population, estimator=estimator, p_over_n=len(study.names) / n, n=n)
