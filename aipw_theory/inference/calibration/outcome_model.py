"""Estimators of the outcome's part of a design, from a pilot study (docs/guide/pilots.md)."""

import math
from dataclasses import dataclass

import numpy as np

from aipw_theory.estimator.linalg import LeastSquaresSolver, apply_hc2_correction
from aipw_theory.estimator.sandwich import Sandwich
from aipw_theory.estimator.spectral import build_equations
from aipw_theory.estimator.spectral_decomposition import decompose_covariates
from aipw_theory.inference.calibration.spectrum import (
    CentredSums,
    compute_principal_components,
    decompose_variance,
)
from aipw_theory.inference.calibration.treatment_model import compute_max_r_squared, compute_sd_interval
from aipw_theory.numerics.intervals import compute_z_interval
from aipw_theory.preprocessing.study import Study
from aipw_theory.utils.arrays import Array

# A variance on fewer degrees of freedom than this has a standard error near half its size, or more.
_MIN_DEGREES_OF_FREEDOM = 10
# Below this mean leverage the coefficients' error is so small a correction that a homoscedastic
# covariance suffices, which saves a pass over the rows.
_NEGLIGIBLE_LEVERAGE = 0.01
_DRAW_COUNT = 4000
_MIN_NOISE_SHARE = 1e-3


@dataclass(frozen=True)
class ParameterEstimate:
    """A value with its 95% interval."""

    value: float
    ci: tuple[float, float]


@dataclass(frozen=True)
class CoefficientEstimate:
    """Estimated coefficients on the standardised covariates, and the covariance of their error."""

    values: Array
    covariance: Array


def estimate_outcome_model(study: Study, treatment_index_sd: float) -> dict[str, ParameterEstimate]:
    """Estimate each design option that the rows allow, by name.

    `treatment_index_sd` is the sd of the treatment's linear projection on the covariates.
    """
    p, fits, estimates = len(study.names), [], dict[str, ParameterEstimate]()
    for arm, row_count in enumerate(study.grams[:, 0, 0]):
        if row_count > p + 1:
            coefficients, estimates[f"sigma{arm}"] = _fit_arm(study, arm)
            fits.append(coefficients)
        elif row_count >= _MIN_DEGREES_OF_FREEDOM:
            estimates[f"sigma{arm}"] = _estimate_noise_from_components(study, arm)
    if len(fits) == 2:
        control, treated = fits
        covariance = control.covariance + treated.covariance
        effect = CoefficientEstimate(treated.values - control.values, covariance)
        estimates["effect_sd"] = _convert_variance_to_sd(*_estimate_index_variance(study, effect, floor=0))
        mean = CoefficientEstimate((control.values + treated.values) / 2, covariance / 4)
        return estimates | _estimate_linear_part(study, mean, treatment_index_sd)
    sums = _compute_within_arm_sums(study, (0, 1))
    if (residual_count := sums.degrees_of_freedom - p) >= _MIN_DEGREES_OF_FREEDOM:
        inverse = np.linalg.pinv(sums.gram, hermitian=True)
        noise = max(sums.total - float(sums.cross @ inverse @ sums.cross), 0) / residual_count
        pooled = CoefficientEstimate(inverse @ sums.cross, noise * inverse)
        return estimates | _estimate_linear_part(study, pooled, treatment_index_sd)
    return estimates


def estimate_continuous_model(study: Study, sandwich: Sandwich) -> dict[str, ParameterEstimate]:
    """Estimate both models for a continuous treatment, with the effect and noise of `sandwich`."""
    sample, solver = study.sample, LeastSquaresSolver.from_gram(study.grams.sum(axis=0))
    targets, effect = np.array([sample.treatment, sample.outcome]), sandwich.effect
    coefficients = solver.solve(targets @ sample.columns.T)
    treatment_residuals, outcome_residuals = targets - coefficients @ sample.columns
    degrees_of_freedom, inverse = sample.row_count - solver.rank, solver.inverse[1:, 1:]
    sum_of_squares = treatment_residuals @ treatment_residuals
    treatment = CoefficientEstimate(coefficients[0, 1:], inverse * sum_of_squares / degrees_of_freedom)
    # The error of the effect propagates to the outcome's coefficients, along the treatment's.
    covariance = inverse + np.outer(treatment.values, treatment.values) / sum_of_squares
    noise = np.sum((outcome_residuals - effect * treatment_residuals) ** 2) / (degrees_of_freedom - 1)
    outcome = CoefficientEstimate(coefficients[1, 1:] - effect * treatment.values, noise * covariance)
    estimates = {"gamma": _convert_variance_to_sd(*_estimate_index_variance(study, treatment))}
    for name, terms in zip(("treatment_sd", "sigma0"), sandwich.compute_variance_terms(), strict=True):
        # The interval is on the log scale, since a skewed treatment would put its lower end at 0.
        relative_error = terms.std() / (terms.mean() or 1) / math.sqrt(4 * degrees_of_freedom)
        sd, (low, high) = math.sqrt(terms.mean()), compute_z_interval(0, relative_error)
        estimates[name] = ParameterEstimate(sd, (sd * math.exp(low), sd * math.exp(high)))
    return estimates | _estimate_linear_part(study, outcome, estimates["gamma"].value)


def estimate_wide_model(study: Study, seed: int) -> dict[str, ParameterEstimate]:
    """Estimate both models from the spectral method's variance components, by a parametric bootstrap.

    For two arms, `r_squared` is the treatment's, and replaces `gamma` and `treatment_sd`.
    """
    sample, rng = study.sample, np.random.default_rng(seed)
    noise, signal, residuals = _draw_variance_components(study, rng)
    effect = noise[:, 0, 1] / noise[:, 0, 0]
    contrasts = np.column_stack([-effect, np.ones(_DRAW_COUNT)])  # of the outcome less the effect
    covariances = np.matvec(signal, contrasts)
    gamma, outcome_sd = np.sqrt(np.maximum([signal[:, 0, 0], np.vecdot(covariances, contrasts)], 0))
    noise_variance = np.vecdot(np.matvec(noise, contrasts), contrasts)
    confounding = covariances[:, 0] / np.maximum(gamma * outcome_sd, 1e-300)
    draws = {"effect": effect, "outcome_sd": outcome_sd, "confounding": confounding.clip(-1, 1)}
    weights = np.ones(_DRAW_COUNT)
    if study.selection.is_continuous:
        draws |= {"gamma": gamma, "treatment_sd": noise[:, 0, 0] ** 0.5, "sigma0": noise_variance**0.5}
    else:
        share, draws["r_squared"] = float(sample.treated.mean()), gamma**2 / (gamma**2 + noise[:, 0, 0])
        weights[draws["r_squared"] > compute_max_r_squared(share)] = 1e-9  # positive, should all be so
        # The arms have the same signal, so their mean squares differ by their noise variances.
        squares = (np.median(contrasts, axis=0) @ residuals) ** 2
        arms = squares[~sample.treated], squares[sample.treated]
        control, treated = (rng.normal(arm.mean(), arm.std() / len(arm) ** 0.5, _DRAW_COUNT) for arm in arms)
        for arm in (0, 1):
            variance = noise_variance + (arm - share) * (treated - control)
            draws[f"sigma{arm}"] = np.sqrt(np.maximum(variance, _MIN_NOISE_SHARE * noise_variance))
    quantiles = np.quantile([*draws.values()], [0.5, 0.025, 0.975], 1, weights=weights, method="inverted_cdf")
    rows = zip(draws, quantiles.T.tolist(), strict=True)
    return {name: ParameterEstimate(value, (low, high)) for name, (value, low, high) in rows}


def _draw_variance_components(study: Study, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """Draw 2 × 2 noise and signal covariances of (treatment, outcome). Also return their 2 × n residuals.

    The noise is estimated by Σ w_j·x_j·x_jᵀ, and the signal is the rest, with that of the selected columns.
    Each draw is projected on positive semi-definite matrices, so an interval can reach a boundary.
    """
    sample = study.sample
    decomposition = decompose_covariates(sample.columns[1:].T, np.array([sample.treatment, sample.outcome]))
    equations, rank = build_equations(decomposition), sample.row_count - 1
    coordinates, components = decomposition.responses @ decomposition.eigenvectors, equations.components
    root = np.linalg.cholesky(decomposition.responses @ decomposition.responses.T / rank)
    whitening = np.linalg.inv(root)
    whitened, counts = whitening @ coordinates, rng.multinomial(_DRAW_COUNT, components.probabilities)
    draws = []
    for weights, covariances, count in zip(equations.weights, components.covariances, counts, strict=True):
        terms = weights[:, None, None] * (whitening @ covariances @ whitening.T)
        kronecker = np.einsum("jkm,jln->klmn", terms, terms).reshape(4, 4)
        errors = rng.multivariate_normal(np.zeros(4), kronecker, count, "ignore").reshape(-1, 2, 2)
        draws.append(whitened * weights @ whitened.T + (errors + errors.mT) / 2**0.5)
    errors = rng.standard_normal((_DRAW_COUNT, 2, 2))
    factors = np.eye(2) + (errors + errors.mT) / (8 * rank) ** 0.5  # roots of draws of the whitened total
    inverses = np.linalg.inv(factors)
    shares, directions = np.linalg.eigh(inverses @ np.concatenate(draws) @ inverses)
    directions, parts = root @ factors @ directions, (shares.clip(_MIN_NOISE_SHARE), (1 - shares).clip(0, 1))
    noise, signal = (directions * part[:, None] @ directions.mT for part in parts)
    return noise, signal, coordinates @ decomposition.eigenvectors.T


def _fit_arm(study: Study, arm: int) -> tuple[CoefficientEstimate, ParameterEstimate]:
    """Fit least squares on one arm. Return its coefficients, with an HC2 covariance, and its noise sd."""
    rows, solver = study.select_arm(arm), LeastSquaresSolver.from_gram(study.grams[arm])
    outcome = study.sample.outcome[rows.rows]
    coefficients = solver.solve(rows.sum_weighted_rows(outcome))
    noise = apply_hc2_correction(
        outcome - rows.predict(coefficients), rows.compute_squared_norms(solver.root)
    )
    squares, inverse, sigma = noise.residuals**2, solver.inverse, math.sqrt(noise.variance)
    if solver.rank > _NEGLIGIBLE_LEVERAGE * len(outcome):
        covariance = inverse @ rows.compute_gram(squares) @ inverse
    else:
        covariance = inverse * noise.variance
    std_error = float(squares.std()) / math.sqrt(len(outcome) - solver.rank) / (2 * sigma or 1)
    sigma_estimate = ParameterEstimate(sigma, compute_z_interval(sigma, std_error))
    return CoefficientEstimate(coefficients[1:], covariance[1:, 1:]), sigma_estimate


def _estimate_index_variance(
    study: Study, beta: CoefficientEstimate, floor: float = -math.inf
) -> tuple[float, float]:
    """Return the debiased variance of x·β, which may be negative, and its standard error.

    The error comes from the error of `beta` times the true β, from the square of that error, and from the
    sample covariance of x. For the last, the estimate counts as at least `floor`.
    """
    correlations = study.correlations[1:, 1:]
    along, noise = correlations @ beta.values, correlations @ beta.covariance
    estimate, from_noise = float(beta.values @ along - noise.trace()), float(np.sum(noise * noise.T))
    from_signal = max(float(along @ beta.covariance @ along) - from_noise, 0)
    from_covariates = max(estimate, floor) ** 2 / len(study.order)
    return estimate, math.sqrt(4 * from_signal + 2 * from_noise + 2 * from_covariates)


def _estimate_linear_part(
    study: Study, beta: CoefficientEstimate, treatment_index_sd: float
) -> dict[str, ParameterEstimate]:
    """Estimate the sd of x·β, and its correlation with the treatment's index."""
    variance, std_error = _estimate_index_variance(study, beta)
    sd = _convert_variance_to_sd(variance, std_error)
    if not (scale := sd.value * treatment_index_sd):
        return {"outcome_sd": sd, "confounding": ParameterEstimate(0.0, (-1.0, 1.0))}
    n, with_treatment = len(study.order), study.treatment_covariances
    covariance_error = math.sqrt(
        with_treatment @ beta.covariance @ with_treatment + variance * study.sample.treatment.var() / n
    )
    value = float(beta.values @ with_treatment) / scale
    value, low, high = np.clip([value, *compute_z_interval(value, covariance_error / scale)], -1, 1).tolist()
    return {"outcome_sd": sd, "confounding": ParameterEstimate(value, (low, high))}


def _estimate_noise_from_components(study: Study, arm: int) -> ParameterEstimate:
    """Estimate the noise sd in an `arm` with too few rows for least squares."""
    parts = decompose_variance(compute_principal_components(_compute_within_arm_sums(study, (arm,))))
    error = parts.variance * math.hypot(parts.share_error, math.sqrt(2 / study.grams[arm, 0, 0]))
    return _convert_variance_to_sd(parts.variance * (1 - parts.share), error)


def _compute_within_arm_sums(study: Study, arms: tuple[int, ...]) -> CentredSums:
    """Compute the sums of squares and products about the means of each of `arms`."""
    p = len(study.names)
    gram, cross, total, count = np.zeros((p, p)), np.zeros(p), 0.0, 0
    for arm in arms:
        rows, sums = study.select_arm(arm), study.grams[arm]
        outcome = study.sample.outcome[rows.rows] - study.sample.outcome[rows.rows].mean()
        gram += sums[1:, 1:] - np.outer(sums[0, 1:], sums[0, 1:]) / sums[0, 0]
        cross += rows.sum_weighted_rows(outcome)[1:]
        total, count = total + float(outcome @ outcome), count + len(outcome)
    return CentredSums(gram=gram, cross=cross, total=total, degrees_of_freedom=count - len(arms))


def _convert_variance_to_sd(variance: float, std_error: float) -> ParameterEstimate:
    """Convert an estimated `variance` and its `std_error` to an sd with its interval."""
    return ParameterEstimate(math.sqrt(max(variance, 0)), compute_sd_interval(variance, std_error))
