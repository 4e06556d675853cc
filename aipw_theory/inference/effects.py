"""The variance stage: the standard error, interval and p-value of the effect, and of each arm's mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from aipw_theory.estimator.sandwich import CONTRASTS, EFFECT, Uncertainty, compute_uncertainties
from aipw_theory.inference.fitting import Analysis
from aipw_theory.model.estimator import ARMS
from aipw_theory.numerics import intervals
from aipw_theory.numerics.intervals import Bounds, BoundsFunction
from aipw_theory.utils.arrays import Array

# With fewer events than this, or rows without one, their variance is too noisy to give an effective size.
_MIN_EVENTS = 10
_MAX_SKEWNESS = 0.2  # of the estimate; there the Student t interval misses twice as often on one side


@dataclass(frozen=True, kw_only=True)
class ArmSummary:
    """One arm, and its mean outcome over the target: for a 0/1 outcome, its risk."""

    arm: str
    rows: int
    effective_size: float
    events: int | None
    mean: float
    ci: tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class EffectSummary:
    """The fields of `Estimate` that hold the effect and its uncertainty."""

    ate: float
    std_error: float
    ci: tuple[float, float]
    p_value: float
    degrees_of_freedom: float
    arms: tuple[ArmSummary, ...] = ()
    skewed: bool = False
    risk_ratio: float | None = None
    risk_ratio_ci: tuple[float, float] | None = None


def compute_errors(analysis: Analysis) -> list[Uncertainty]:
    """Compute the errors under the sampling design: of the effect, and then of any arms' means."""
    sample = analysis.study.sample
    contrasts = CONTRASTS if sample.continuous_treatment is None else [EFFECT]
    return compute_uncertainties(analysis.sandwich, sample, analysis.adjusted.signed_weights, contrasts)


def summarize_effect(analysis: Analysis) -> EffectSummary:
    """Build the effect with the errors of the study's sampling design."""
    sample = analysis.study.sample
    independent = sample.clusters is None and sample.replicate_deviations is None
    return build_effect(analysis, compute_errors(analysis), independent=independent)


def build_effect(
    analysis: Analysis, errors: list[Uncertainty], *, independent: bool, means: Array | None = None
) -> EffectSummary:
    """Build the effect from `errors`, ordered as in `compute_errors`.

    `means`, of the centred outcome with shape (2,), replace those of `analysis`.
    """
    study, adjusted, level = analysis.study, analysis.adjusted, analysis.settings.level
    error, means = errors[0], adjusted.means if means is None else means
    ate = float(means[1] - means[0])
    effect = EffectSummary(
        ate=ate,
        std_error=error.std_error,
        ci=error.compute_interval(ate, level),
        p_value=intervals.compute_p_value(abs(ate) / (error.std_error or 1e-300), error.degrees_of_freedom),
        degrees_of_freedom=error.degrees_of_freedom,
    )
    if study.selection.is_continuous:
        skewness = _compute_skewness(analysis.sandwich.residuals, adjusted.signed_weights)
        if not abs(skewness) > _MAX_SKEWNESS:
            return effect
        bounds = partial(intervals.compute_skewed_bounds, ate, error.std_error, skewness)
        return _replace_interval(replace(effect, skewed=True), bounds, level)
    outcome = study.selection.get_outcome()[study.order]
    is_binary = bool(((outcome == 0) | (outcome == 1)).all())
    outcomes = [outcome[study.sample.treated == arm] for arm in (0, 1)]
    arms = tuple(
        ArmSummary(
            arm=ARMS[arm],
            rows=len(outcomes[arm]),
            effective_size=float(1 / (adjusted.weights[arm] @ adjusted.weights[arm])),
            events=int(outcomes[arm].sum()) if is_binary else None,
            mean=mean,
            ci=errors[1 + arm].compute_interval(mean, level),
        )
        for arm, mean in enumerate((means + study.outcome_mean).tolist())
    )
    if is_binary:
        return _apply_wilson_intervals(replace(effect, arms=arms), errors, analysis, outcomes, independent)
    return _apply_gamma_intervals(replace(effect, arms=arms), errors, analysis, outcomes)


class ImputationPool:
    """The means and errors of each imputation, for Rubin's rules. The first sets the type of interval."""

    def __init__(self, first: Analysis) -> None:
        self._first, self._means, self._errors = first, list[Array](), list[list[Uncertainty]]()

    def add_analysis(self, analysis: Analysis) -> None:
        """Record one imputation, without keeping its arrays."""
        self._means.append(analysis.adjusted.means + analysis.study.outcome_mean)
        self._errors.append(compute_errors(analysis))

    def pool_effect(self) -> EffectSummary:
        """Pool the recorded imputations."""
        means, errors = np.array(self._means), []
        for contrast, by_imputation in zip(CONTRASTS, zip(*self._errors, strict=True), strict=False):
            errors.append(_pool_errors(means @ contrast, by_imputation))
        centred_means = means.mean(axis=0) - self._first.study.outcome_mean
        return build_effect(self._first, errors, independent=False, means=centred_means)


def _pool_errors(estimates: Array, errors: Sequence[Uncertainty]) -> Uncertainty:
    """Combine the imputations' variances by Rubin's rules, with Barnard and Rubin's degrees of freedom."""
    count = len(estimates)
    between = (1 + 1 / count) * float(estimates.var(ddof=1))
    total = float(np.mean([error.variance for error in errors])) + between
    complete = float(np.mean([error.degrees_of_freedom for error in errors]))
    missing_share = min(between / total, 1 - 1e-12) if total else 0.0
    observed = (complete + 1) / (complete + 3) * complete * (1 - missing_share)
    return Uncertainty(variance=total, degrees_of_freedom=1 / (missing_share**2 / (count - 1) + 1 / observed))


def _apply_wilson_intervals(
    effect: EffectSummary,
    errors: list[Uncertainty],
    analysis: Analysis,
    outcomes: list[Array],
    independent: bool,
) -> EffectSummary:
    """Clip the risks to what each arm's `outcomes` allow, and use Newcombe's interval for the effect."""
    arm_bounds, correlation = list[BoundsFunction](), _compute_correlation(errors)
    for index, (arm, error, events) in enumerate(zip(effect.arms, errors[1:], outcomes, strict=True)):
        shares = analysis.adjusted.row_shares[analysis.study.sample.treated == index]
        min_risk, max_risk = _find_min_risk(events, shares), 1 - _find_min_risk(1 - events, shares)
        # Rounded, since a risk of 1e-16 for an arm without events would give it a ratio.
        risk = _clip_scalar(round(arm.mean, 12), min_risk, max_risk)
        size = risk * (1 - risk) / error.variance if 0 < risk < 1 and error.variance else arm.effective_size
        if min(events.sum(), len(events) - events.sum()) < _MIN_EVENTS:
            size = arm.effective_size if independent else min(size, arm.effective_size)
            correlation = min(correlation, 0)
        arm_bounds.append(partial(intervals.compute_wilson_bounds, risk, size))
    result, (control, treated) = _combine_arms(effect, arm_bounds, correlation, analysis.settings.level)
    ate = (
        _clip_scalar(effect.ate, -1, 1)
        if analysis.settings.replicates_preset
        else treated.value - control.value
    )
    return replace(
        result,
        ate=ate,
        ci=(_clip_scalar(result.ci[0], -1, ate), _clip_scalar(result.ci[1], ate, 1)),
        risk_ratio=treated.value / control.value if control.value else math.nan,
        risk_ratio_ci=intervals.compute_ratio_interval(control, treated, correlation),
    )


def _apply_gamma_intervals(
    effect: EffectSummary, errors: list[Uncertainty], analysis: Analysis, outcomes: list[Array]
) -> EffectSummary:
    """Give each arm's mean a gamma interval if the estimate is skewed, with a shape that both arms bound.

    A sample that lacks the rare large values has a low mean and a low variance together.
    """
    residuals, treated = analysis.sandwich.residuals, analysis.study.sample.treated
    variance, sign = float(np.mean(residuals**2)), math.copysign(1, residuals**2 @ residuals)
    # Equal arms cancel each other's skewness, unless the treatment scales the outcome.
    weights = analysis.adjusted.signed_weights
    arm_variances = np.bincount(treated, residuals**2) / np.bincount(treated)
    scaled = weights * np.sqrt(arm_variances)[1 * treated]
    is_skewed = any(abs(_compute_skewness(residuals, vector)) > _MAX_SKEWNESS for vector in (weights, scaled))
    origins = [values.min() if sign > 0 else values.max() for values in outcomes]
    distances = np.abs(np.concatenate([outcomes[arm] - origins[arm] for arm in (0, 1)]))
    if not (is_skewed and distances.any()):
        return effect
    arm_bounds = list[BoundsFunction]()
    for arm, error, origin in zip(effect.arms, errors[1:], origins, strict=True):
        # Continuity correction for an arm with no nonzero outcome: half of one mean nonzero value.
        offset = max(sign * (arm.mean - origin), 0.5 * distances[distances > 0].mean() / arm.effective_size)
        max_shape = arm.effective_size * distances.mean() ** 2 / variance
        shape = min(offset**2 / (error.variance or 1e-300), max_shape)
        arm_bounds.append(partial(intervals.compute_gamma_bounds, arm.mean, sign * offset, shape))
    effect = replace(effect, skewed=True)
    return _combine_arms(effect, arm_bounds, _compute_correlation(errors), analysis.settings.level)[0]


def _combine_arms(
    effect: EffectSummary, arm_bounds: list[BoundsFunction], correlation: float, level: float
) -> tuple[EffectSummary, list[Bounds]]:
    """Return `effect` with the interval that `arm_bounds` give its difference, and the arms' own bounds."""
    control, treated = arm_bounds
    critical_value = intervals.compute_t_critical(effect.degrees_of_freedom, level)
    bounds = [control(critical_value), treated(critical_value)]
    arms = [
        replace(arm, mean=b.value, ci=(b.low, b.high)) for arm, b in zip(effect.arms, bounds, strict=True)
    ]

    def bound_difference(t: float) -> Bounds:
        return intervals.compute_difference_bounds(control(t), treated(t), correlation)

    return _replace_interval(replace(effect, arms=tuple(arms)), bound_difference, level), bounds


def _replace_interval(effect: EffectSummary, compute_bounds: BoundsFunction, level: float) -> EffectSummary:
    """Return `effect` with the interval from `compute_bounds`, and the p-value at which that reaches 0."""
    bounds = compute_bounds(intervals.compute_t_critical(effect.degrees_of_freedom, level))
    statistic = intervals.find_critical_value_at_zero(compute_bounds)
    p_value = intervals.compute_p_value(statistic, effect.degrees_of_freedom)
    return replace(effect, ci=(bounds.low, bounds.high), p_value=p_value)


def _find_min_risk(events: Array, shares: Array) -> float:
    """Bound a risk by the events observed in the target, which negative weights could otherwise cancel.

    An arm that is outside the target counts half an event, if it has any.
    """
    return max(float(shares @ events), 0.5 * events.any() / len(events))


def _compute_skewness(residuals: Array, weights: Array) -> float:
    """Compute the skewness of weights·noise, for noise drawn independently from `residuals`."""
    variance = float(np.mean(residuals**2) * (weights @ weights))
    return float(residuals**2 @ residuals / len(residuals) * (weights**2 @ weights)) / (variance**1.5 or 1)


def _compute_correlation(errors: list[Uncertainty]) -> float:
    """Compute the correlation of the two arms' means."""
    effect, control, treated = errors
    covariance = (control.variance + treated.variance - effect.variance) / 2
    return _clip_scalar(covariance / (control.std_error * treated.std_error + 1e-300), -1, 1)


def _clip_scalar(value: float, low: float, high: float) -> float:
    return float(min(max(value, low), high))
