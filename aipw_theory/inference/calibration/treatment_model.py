"""Estimators of γ and b₀ that are free of the high-dimensional bias of the logistic fit.

Each computes a statistic whose asymptotic value is a known increasing function of γ, and inverts it.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from aipw_theory.estimator.logistic import SeparationError, compute_held_out_margins, fit_logistic
from aipw_theory.estimator.sample import RowSubset
from aipw_theory.exceptions import NoAnswerError
from aipw_theory.model.design_file import MAX_PILOT_GAMMA
from aipw_theory.model.estimator import NO_PENALTY
from aipw_theory.model.options import MIN_SHARE
from aipw_theory.model.parse_design import resolve_design
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.numerics.logistic_integrals import (
    expit,
    integrate_logistic,
    locate_logistic_poles,
    solve_intercept,
)
from aipw_theory.numerics.quadrature import build_normal_rule
from aipw_theory.preprocessing.study import Study
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.fixed_point import compute_fixed_point
from aipw_theory.utils.arrays import Array

Z_95 = compute_z_critical()
_MAX_SLOE_THRESHOLD_RATIO = 0.7  # of the threshold; above it the leave-one-out formula is inaccurate
_MAX_NODE_THRESHOLD_RATIO = 0.9  # α and σ are infinite at the threshold, and no polynomial follows them


@dataclass(frozen=True, kw_only=True)
class GammaEstimate:
    """An estimate of γ with its 95% interval, whose upper end may be infinite."""

    gamma: float
    low: float
    high: float
    method: str


def compute_max_r_squared(share: float) -> float:
    """Compute the R² of a treatment that is a threshold on Z, which no logistic model exceeds."""
    return math.exp(-(ndtri(share) ** 2)) / (2 * math.pi * share * (1 - share))


def convert_r_squared(r_squared: Array, share: float, method: str) -> GammaEstimate:
    """Convert the treatment's R² and the two ends of its interval to γ."""
    gamma, low, high = _invert_r_squared(r_squared, share)[1].tolist()
    return GammaEstimate(
        gamma=gamma, low=low, high=high if high < MAX_PILOT_GAMMA else math.inf, method=method
    )


def compute_index_sd(gamma: float, intercept: float) -> float:
    """Compute the sd of the treatment's linear projection on x: γ·𝔼[s'], by Stein's lemma."""
    return gamma * float(integrate_logistic(np.array([[intercept]]), np.array([gamma]))[1, 0, 0])


def estimate_by_moments(study: Study) -> GammaEstimate:
    """Estimate γ from the adjusted R² of the treatment on x, which estimates (γ·𝔼[s'])²/Var(A)."""
    n, p = len(study.order), len(study.names)
    share, r_squared = compute_treated_share(study), _compute_adjusted_r_squared(study)
    (intercept,), (gamma,) = _invert_r_squared(np.array([r_squared]), share)
    # n·Var(R²) is the variance of a row's influence on it, plus a term for fitting p coefficients.
    explained = max(r_squared, 0)
    rule = build_normal_rule([locate_logistic_poles(intercept, gamma)], even=True)
    arm = (np.array([[0], [1]]) - share) / math.sqrt(share * (1 - share))  # A, standardised
    influence = (arm - math.sqrt(explained) * rule.nodes) ** 2 - (1 - explained) * arm**2
    from_rows = rule.mean(expit(np.sign(arm) * (intercept + gamma * rule.nodes)) * influence**2).sum()
    margin = Z_95 * math.sqrt((from_rows + 2 * p / (n - p) * (1 - explained) ** 2) / n)
    return convert_r_squared(np.array([r_squared, r_squared - margin, explained + margin]), share, "moments")


def compute_moment_gamma(study: Study) -> float:
    """Return the point estimate of `estimate_by_moments`, without the cost of its interval."""
    r_squared = np.array([_compute_adjusted_r_squared(study)])
    return float(_invert_r_squared(r_squared, compute_treated_share(study))[1, 0])


def estimate_by_sloe(study: Study) -> GammaEstimate | None:
    """Estimate γ from the leave-one-out log-odds, or return None near or past the existence threshold.

    Their variance is α²γ² + τ² (Yadlowsky, Yun, McLean and D'Amour, 2021).
    """
    n, share = len(study.order), compute_treated_share(study)
    kappa, observed = len(study.names) / n, _compute_held_out_variance(study)
    if observed > MAX_PILOT_GAMMA**2:
        return None
    # The variance is nearly linear in γ², so a quartic through a few values inverts it. As α ≥ 1, the root
    # lies below the observed variance.
    gammas = math.sqrt(observed) * np.sqrt(np.linspace(0, 1, 9))
    options = {"gamma": gammas, "treated_share": share, "kappa": kappa, "scheme": "none"}
    fits = compute_fixed_point(resolve_auto_parameters(resolve_design(options, arrays=True)))
    is_usable = kappa < _MAX_NODE_THRESHOLD_RATIO * fits.threshold
    if is_usable.sum() < 3:  # too few nodes to fit the curvature
        return None
    squares, alpha, sigma = gammas[is_usable] ** 2, fits.alpha[is_usable], fits.sigma[is_usable]
    variances = alpha**2 * squares + kappa * sigma**2
    threshold = np.interp(observed, variances, fits.threshold[is_usable])
    if observed > variances[-1] or kappa > _MAX_SLOE_THRESHOLD_RATIO * threshold:
        return None
    square = 0.0
    if observed > variances[0] / 2:  # the quartic is not trusted far outside the values that it fits
        inverse = np.polynomial.Chebyshev.fit(variances, squares, min(4, len(variances) - 1))
        square = max(float(inverse(observed)), 0.0)
    # n·Var(γ̂²) has three parts: the coefficient on Z, the sample variance of Z, and the other p
    # coefficients. `noise` is n times the variance of one debiased coefficient.
    gamma, noise = np.sqrt([square]), np.interp(square, squares, (sigma / alpha) ** 2)
    (information,) = _compute_population_moments(solve_intercept(share, gamma), gamma)[1]
    along = noise * information[0, 0] * np.linalg.inv(information)[1, 1]
    variance = (4 * square * along + 2 * square**2 + 2 * kappa * noise**2) / n
    low, high = compute_sd_interval(square, math.sqrt(variance))
    return GammaEstimate(gamma=math.sqrt(square), low=low, high=high, method="sloe")


def compute_treated_share(study: Study) -> float:
    """Compute P(A = 1), and raise if it is outside the range that the theory is solved for."""
    share = float(study.sample.treated.mean())
    if not MIN_SHARE <= share <= 1 - MIN_SHARE:
        raise NoAnswerError(
            f"The treated share is {share:.3g}, "
            f"and the theory needs each arm to hold {MIN_SHARE:g} of the rows."
        )
    return share


def estimate_intercept(estimate: GammaEstimate, share: float, n: int) -> tuple[float, float]:
    """Return the b₀ that gives the treated `share`, and its standard error by the delta method."""
    gammas = np.minimum([estimate.gamma, estimate.low, estimate.high], MAX_PILOT_GAMMA)
    intercepts = solve_intercept(share, gammas)
    slope = integrate_logistic(intercepts[:1, None], gammas[:1])[1].item()
    from_gamma = (intercepts[2] - intercepts[1]) / (2 * Z_95)
    return float(intercepts[0]), math.hypot(math.sqrt(share * (1 - share) / n) / slope, from_gamma)


def compute_sd_interval(square: float, error: float) -> tuple[float, float]:
    """Compute the 95% interval of an sd, from an estimate of its `square` with standard `error`."""
    return math.sqrt(max(square - Z_95 * error, 0)), math.sqrt(max(square, 0) + Z_95 * error)


def _compute_held_out_variance(study: Study) -> float:
    """Compute the variance of the MLE's leave-one-out log-odds, which is infinite under separation."""
    treated, n = study.sample.treated, len(study.order)
    rows = RowSubset(rows=np.arange(n), blocks=[study.sample.columns], sample_weight=np.ones(n))
    try:
        fit = fit_logistic(rows, treated, study.grams.sum(axis=0), NO_PENALTY, True)
    except SeparationError:
        return math.inf
    if fit.separated_count:
        return math.inf
    margins = compute_held_out_margins(rows, treated, fit.coefficients)
    return float(np.where(treated, margins, -margins).var())


def _compute_adjusted_r_squared(study: Study) -> float:
    n, p, share = len(study.order), len(study.names), compute_treated_share(study)
    covariances = study.grams[1, 0, 1:] / n
    explained = covariances @ np.linalg.solve(study.correlations[1:, 1:], covariances) / (share * (1 - share))
    return float(1 - (1 - explained) * (n - 1) / (n - p - 1))


def _invert_r_squared(r_squared: Array, share: float) -> Array:
    """Solve for b₀ and γ, with shape (2, k), at k values of `r_squared` and this treated `share`.

    That is a logistic regression on the whole population, and is solved by Newton's method.
    """
    covariance = np.sqrt(np.maximum(r_squared, 0) * share * (1 - share))
    targets = np.column_stack([np.full(len(covariance), share), covariance])
    point = np.tile([math.log(share / (1 - share)), 0.0], (len(covariance), 1))
    for _ in range(100):
        means, information = _compute_population_moments(*point.T)
        step = np.linalg.solve(information, (targets - means)[..., None])[..., 0]
        # A step at most doubles 1 + γ, and an R² that no model reaches stops at the largest γ.
        step *= (point[:, 1:] < MAX_PILOT_GAMMA) / np.maximum(np.abs(step[:, 1:]) / (1 + point[:, 1:]), 1)
        point += step
        if np.abs(step).max() < 1e-5:  # The remaining error is about its square.
            break
    # Without a signal γ is exactly 0: its rounding error would make the confounding ±1.
    return np.array([point[:, 0], np.clip(point[:, 1], 0, MAX_PILOT_GAMMA) * (r_squared > 0)])


def _compute_population_moments(intercept: Array, gamma: Array) -> tuple[Array, Array]:
    """Compute 𝔼[s·z] and 𝔼[s'·zzᵀ] with z = (1, Z), with shapes (k, 2) and (k, 2, 2) for k models."""
    rule = build_normal_rule([locate_logistic_poles(intercept, gamma)], even=True)
    propensity = expit(intercept[:, None] + gamma[:, None] * rule.nodes)
    powers = (rule.weights * rule.nodes ** np.arange(3)[:, None]).T
    return propensity @ powers[:, :2], ((propensity - propensity**2) @ powers)[:, [[0, 1], [1, 2]]]
