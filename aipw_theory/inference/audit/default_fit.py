"""Our default estimate of a DoubleML fit's estimand, and the variance of the difference between the two."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from aipw_theory.estimator.least_squares import SmallArmError
from aipw_theory.estimator.sample import Sample
from aipw_theory.exceptions import NoAnswerError
from aipw_theory.inference.audit.doubleml_adapter import DoubleMLFit
from aipw_theory.inference.config import AnalysisConfig
from aipw_theory.inference.effects import EffectSummary, summarize_effect
from aipw_theory.inference.feasibility import TooManyCovariatesError
from aipw_theory.inference.fitting import fit_study
from aipw_theory.inference.wide import fit_wide_study
from aipw_theory.io.table_config import TableOptions
from aipw_theory.model.estimator import Estimand
from aipw_theory.numerics.intervals import compute_t_critical
from aipw_theory.preprocessing.study import Study
from aipw_theory.utils.arrays import Array


@dataclass(frozen=True, kw_only=True)
class DefaultFit:
    """Our estimate, and its linearisation in the outcomes. The arrays have shape (n,)."""

    method: str
    effect: EffectSummary
    weights: Array
    residuals: Array
    influence: Array
    extra_variance: float  # the part of its squared error that `influence` does not contain


def fit_default(study: Study, config: AnalysisConfig, estimand: Estimand | None) -> DefaultFit:
    """Fit as `estimate` does. If AIPW has too few rows, convert a partially linear fit to `estimand`."""
    if estimand is not None:
        if not study.is_wide:
            with suppress(SmallArmError, TooManyCovariatesError):
                return fit_default(study, config, None)
        config = config.with_options(score="partially-linear", estimand=None)
        return _convert_estimand(fit_default(study, config, None), study, estimand, config.level)
    if study.is_wide:
        return _fit_spectral(study, config)
    analysis = fit_study(study, config)
    return DefaultFit(
        method=config.estimator.score.name,
        effect=summarize_effect(analysis),
        weights=analysis.adjusted.signed_weights,
        residuals=analysis.sandwich.residuals,
        influence=analysis.sandwich.compute_influence(),
        extra_variance=analysis.sandwich.compute_contributions().bias_allowance,
    )


def _fit_spectral(study: Study, config: AnalysisConfig) -> DefaultFit:
    if study.sample.cluster_dimensions:
        raise NoAnswerError("Above p/n = 0.8 it is the spectral method, which takes only one cluster column.")
    fit = fit_wide_study(study, TableOptions(), config)
    (treatment, outcome), std_error = fit.responses, fit.effect.std_error
    residuals = outcome - fit.effect.ate * treatment
    scores = _sum_by_unit(fit.instrument * residuals, study.sample)
    # A weak instrument would give the linearisation a larger variance than the posterior has.
    scale = max(float(fit.instrument @ treatment), math.sqrt(scores @ scores) / std_error)
    return DefaultFit(
        method="spectral",
        effect=fit.effect,
        weights=fit.instrument / scale,
        residuals=residuals,
        influence=fit.instrument * residuals / scale,
        extra_variance=std_error**2 - float(scores @ scores) / scale**2,
    )


def _convert_estimand(ours: DefaultFit, study: Study, estimand: Estimand, level: float) -> DefaultFit:
    """Add the first-order difference between `estimand` and the partially linear coefficient.

    That coefficient adjusts the difference of means with the arms' slopes averaged by the arms' sizes, and
    `estimand` needs each arm's slopes weighted by the other arm's share of the target. So each arm's part of
    the adjustment, its centred weights times its residuals, is rescaled by the ratio of those two shares.
    """
    sample, effect = study.sample, ours.effect
    arms, sizes = 1 * sample.treated, np.bincount(sample.treated)
    target_shares = np.isin((0, 1), estimand.target) * sizes / estimand.sum_over_target(sizes.tolist())
    ratios, pair = target_shares[::-1] * len(arms) / sizes, (ours.weights, ours.residuals)
    weights, residuals = (values - (np.bincount(arms, values) / sizes)[arms] for values in pair)
    leverage = 0 if study.is_wide else len(sample.columns) / len(arms)  # HC2 restores only half its shrinkage
    added = (ratios[arms] - 1) * weights / math.sqrt(1 - leverage)
    shift, influence = float(added @ residuals), ours.influence + added * residuals
    before, after = (_sum_by_unit(values, sample) for values in (ours.influence, influence))
    std_error = math.sqrt(effect.std_error**2 + max(after @ after - before @ before, 0))
    widening = compute_t_critical(effect.degrees_of_freedom, level) * (std_error - effect.std_error)
    ci = effect.ci[0] + shift - widening, effect.ci[1] + shift + widening
    effect = replace(effect, ate=effect.ate + shift, std_error=std_error, ci=ci)
    return replace(ours, effect=effect, weights=ours.weights + added, influence=influence)


def estimate_difference_variance(
    fit: DoubleMLFit, study: Study, ours: DefaultFit, gradient: Array | None
) -> float:
    """Estimate the variance as the larger of two sums, each of which misses a part.

    The rows' differences in influence miss what a row does by training other folds. The difference of the
    two estimates' gradients in the outcomes holds that, but misses a learner's misspecification.
    """
    influence = np.mean([repeat.influence for repeat in fit.median_repeats], axis=0)[study.order]
    theirs, default = (_sum_by_unit(values, study.sample) for values in (influence, ours.influence))
    variance = (theirs - default) @ (theirs - default)
    if gradient is None:
        # For least squares, training doubles the part of the variance that our estimate does not share.
        variance += theirs @ theirs - (theirs @ default) ** 2 / (default @ default or 1)
    else:
        by_gradient = _sum_by_unit((gradient[1] - gradient[0] - ours.weights) * ours.residuals, study.sample)
        variance = max(variance, by_gradient @ by_gradient)
    return max(float(variance) + ours.extra_variance, 0)


def _sum_by_unit(values: Array, sample: Sample) -> Array:
    """Sum `values`, of shape (n,), within any clusters. Two dimensions' sums are concatenated."""
    if sample.clusters is None:
        return values
    dimensions = sample.cluster_dimensions or [sample.clusters]
    return np.concatenate([np.bincount(codes, values) for codes in dimensions])
