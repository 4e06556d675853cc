"""Newton solvers for the MLE's existence threshold and the state evolution. Neither needs a start."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from aipw_theory.model.design import Spectrum
from aipw_theory.model.estimator import PropensityFit, Status
from aipw_theory.numerics.logistic_integrals import expit, locate_logistic_poles
from aipw_theory.numerics.quadrature import FINE, ROUGH, build_normal_rule, use_precision
from aipw_theory.theory.state_evolution import equations
from aipw_theory.theory.state_evolution.equations import FitConstants, TruePropensity, evaluate_equations
from aipw_theory.utils.arrays import Array, Index, Mask, index_fields

_MAX_THRESHOLD_STEPS = 60  # a guard; random designs over the whole domain take under 10
_GAIN_TOLERANCE = 1e-10  # of h; the error left after such a step is of order gain^1.5, which is rounding
_INVERSE_ROOT_TWO_PI = 1 / math.sqrt(2 * math.pi)

# Beyond this penalty α, τ and V are proportional to 1/λ, and nothing else moves, to rounding error.
SATURATING_RIDGE = 1e30

_MAX_STEPS = 300  # a guard; random designs over the whole domain take under 20
_MAX_STEP_SIZE = 0.5  # in the logs; past it the equations are too far from linear, and the step is damped
LOGISTIC_VARIANCE = 3.3  # π²/3
_MAX_SENSITIVITY = (
    100.0  # a root that magnifies the quadrature's error more than this is finished on a finer one
)
_STEP_TOLERANCE = 3e-7  # Newton's method squares it


@dataclass(frozen=True, kw_only=True)
class SolvedFits:
    """The MLE's threshold and a status for each design, and the fits of those whose status is OK."""

    threshold: Array
    status: Index
    live: Index  # the indices of those designs
    fit: FitConstants  # by live design and fit


def solve_existence_threshold(truth: TruePropensity) -> Array:
    """Return h = min over t₀, t₁ of 𝔼[(y(t₀ + t₁Z) − ξ)₊²], which is convex (Candès and Sur, 2020)."""
    gamma, signs = truth.gamma[:, None, None], truth.signs[:, None]
    intercept = truth.intercept[:, None, None] * signs
    # At the minimum |t₁| is under γ/2, so the loss bends no faster than the true propensity does.
    rule = build_normal_rule([locate_logistic_poles(intercept[..., 0], 1.15 * gamma[..., 0])], even=True)
    z = rule.nodes
    weights = expit(intercept + gamma * z) * (rule.weights * (2 / len(signs)))
    weights = weights.reshape(len(gamma), -1)
    by_intercept, by_slope = np.repeat(signs, len(z)) * truth.fit_intercept, np.tile(z, len(signs))
    # The derivatives of u = y(t₀ + t₁Z) in t₀ and t₁, and their products, by (arm, node).
    powers = np.array([by_intercept, by_slope, by_intercept**2, by_intercept * by_slope, by_slope**2]).T
    # The start is a fit to the minimiser at b₀ = 0. It affects only the number of steps.
    t0 = -0.38 * truth.intercept * truth.fit_intercept
    t1 = -truth.gamma * (0.3788 + 0.0199 / (1 + 0.178 * truth.gamma * truth.gamma))
    for _ in range(_MAX_THRESHOLD_STEPS):
        u = t0[:, None] * by_intercept + t1[:, None] * by_slope
        # Half the second and the first derivative of 𝔼[(u − ξ)₊²]; g and h are the gradient and the Hessian.
        curvature = ndtr(u) * weights
        density = np.exp(-0.5 * u * u)
        slope = u * curvature + density * (weights * _INVERSE_ROOT_TWO_PI)
        g0, g1 = (slope @ powers[:, :2]).T
        h00, h01, h11 = (curvature @ powers[:, 2:]).T
        h00 = h00 + (not truth.fit_intercept)
        determinant = h00 * h11 - h01 * h01
        step0, step1 = (h11 * g0 - h01 * g1) / determinant, (h00 * g1 - h01 * g0) / determinant
        gain = g0 * step0 + g1 * step1  # what this step would take off h
        threshold = (curvature + u * slope).sum(axis=1) - gain
        if (gain < _GAIN_TOLERANCE * threshold).all():
            return threshold
        t0, t1 = t0 - step0, t1 - step1
    return np.where(gain < _GAIN_TOLERANCE * threshold, threshold, np.nan)


def solve_existing_fits(
    truth: TruePropensity,
    kappa: Array,
    ridge: Array,
    ruled_out: Index | None = None,
    largest_kappa: Array | None = None,
) -> SolvedFits:
    """Solve each design all of whose fits exist. `kappa` and `ridge` are by design and fit.

    `ruled_out` is a status from elsewhere, which wins. `largest_kappa` decides existence; by default it is
    the first fit's.
    """
    threshold = solve_existence_threshold(truth)
    deciding = kappa[:, 0] if largest_kappa is None else largest_kappa
    status = PropensityFit.compute_status(deciding, threshold, ridge[:, 0] / truth.spectrum.mean)
    if ruled_out is not None and ruled_out.any():
        status = np.where(ruled_out, ruled_out, status)
    live = np.flatnonzero(status == 0)
    if len(live) < len(status):
        truth, kappa, ridge = truth.take(live), kappa[live], ridge[live]
    fit, converged = solve_constants(truth, threshold[live], kappa, ridge)
    if not converged.all():
        kept = converged.all(axis=1)
        status[live[~kept]] = Status.NOT_CONVERGED
        live, fit = live[kept], index_fields(fit, kept)
    return SolvedFits(threshold=threshold, status=status, live=live, fit=fit)


def solve_constants(
    truth: TruePropensity, threshold: Array, kappa: Array, ridge: Array
) -> tuple[FitConstants, Mask]:
    """Return the fits, which must exist, and whether each converged. The arrays are by design and fit."""
    roots, converged = np.empty((0, 4)), np.empty(0, dtype=bool)
    if len(kappa):
        designs = np.arange(len(kappa)).repeat(kappa.shape[1])
        by_fit = truth if len(designs) == len(kappa) else truth.take(designs)
        roots, converged = _solve_roots(by_fit, threshold[designs], kappa.ravel(), ridge.ravel())
    intercept, *logs = roots.T.reshape(4, *kappa.shape)
    alpha, tau, prox_step = np.exp(logs)
    fit = FitConstants(intercept=intercept, alpha=alpha, tau=tau, prox_step=prox_step)
    return fit, converged.reshape(kappa.shape)


def compute_max_residual(truth: TruePropensity, kappa: Array, ridge: Array, fit: FitConstants) -> Array:
    """Return the largest relative error of the four equations, for one `fit` to each design."""
    unknowns = np.hstack([fit.intercept, *np.log([fit.alpha, fit.tau, fit.prox_step])])
    residual, _ = evaluate_equations(truth, kappa, np.minimum(ridge, SATURATING_RIDGE), unknowns)
    return np.abs(residual).max(axis=1)


def _solve_roots(truth: TruePropensity, threshold: Array, kappa: Array, ridge: Array) -> tuple[Array, Mask]:
    """Return each design's root (a, log α, log τ, log V), which must exist, and whether it converged."""
    ridge = np.minimum(ridge, SATURATING_RIDGE)
    start = _estimate_initial_root(truth, threshold, kappa, ridge)
    with use_precision(ROUGH):
        start = _apply_newton_step(truth, kappa, ridge, start)[0]
    solution, sensitivity = _run_newton(truth, kappa, ridge, start)
    # Weights are exponential in the variance of the fitted log-odds, and magnify an error again.
    sensitivity *= 1 + _compute_log_odds_variance(truth, solution)[0] / 2
    if (refine := (sensitivity > _MAX_SENSITIVITY) & (sensitivity < np.inf)).any():
        with use_precision(FINE):
            solution[refine], sensitivity[refine] = _run_newton(
                truth.take(refine), kappa[refine], ridge[refine], solution[refine]
            )
    return solution, np.isfinite(sensitivity)


def _run_newton(truth: TruePropensity, kappa: Array, ridge: Array, unknowns: Array) -> tuple[Array, Array]:
    """Return the roots, and their sensitivity to an error in the equations: infinite if unconverged."""
    solution, sensitivity = unknowns.copy(), np.full(len(kappa), np.inf)
    active = np.arange(len(kappa))
    for _ in range(_MAX_STEPS):
        unknowns, size, inverse = _apply_newton_step(truth, kappa, ridge, unknowns)
        if size.min() < _STEP_TOLERANCE:
            done = size < _STEP_TOLERANCE
            finished = active[done]
            solution[finished], sensitivity[finished] = unknowns[done], np.abs(inverse[done]).max(axis=(1, 2))
            if len(finished) == len(active):
                break
            rest = ~done
            active, truth, unknowns = active[rest], truth.take(rest), unknowns[rest]
            kappa, ridge = kappa[rest], ridge[rest]
    return solution, sensitivity


def _apply_newton_step(
    truth: TruePropensity, kappa: Array, ridge: Array, unknowns: Array
) -> tuple[Array, Array, Array]:
    """Return the next `unknowns`, the larger of the full step and the residual, and the inverse Jacobian."""
    residual, jacobian = evaluate_equations(truth, kappa, ridge, unknowns)
    if truth.fit_intercept:
        # Near the threshold the intercept grows with the coefficients, so step in their ratio.
        total, signal, noise = _compute_log_odds_variance(truth, unknowns)
        by_intercept = jacobian[..., 0] * (unknowns[:, 0] / total)[:, None]
        jacobian[..., 1] += by_intercept * signal[:, None]
        jacobian[..., 2] += by_intercept * noise[:, None]
        jacobian[..., 0] *= np.sqrt(total)[:, None]
    inverse = np.linalg.inv(jacobian).astype(float, copy=False)
    step = np.vecdot(inverse, residual[:, None])
    size = np.abs(step).max(axis=1)
    if size.max() > _MAX_STEP_SIZE:
        far = size > _MAX_STEP_SIZE
        step[far] = _compute_damped_step(residual[far], jacobian[far])
    moved = unknowns - step
    if truth.fit_intercept:
        ratio = unknowns[:, 0] / np.sqrt(total) - step[:, 0]
        moved[:, 0] = ratio * np.sqrt(_compute_log_odds_variance(truth, moved)[0])
    return moved, np.maximum(size, np.abs(residual).max(axis=1)), inverse


def _compute_damped_step(residual: Array, jacobian: Array) -> Array:
    """Return a Levenberg–Marquardt step, of length at most 1 in each singular direction.

    Near the threshold the overall scale of the fit barely moves the residuals. The damping holds the scale
    still until the other directions converge, where merely shortening Newton's step would stall.
    """
    left, singular, right = np.linalg.svd(jacobian)
    damping = 0.25 * np.sum(residual * residual, axis=1, keepdims=True)
    along = (residual[:, None] @ left)[:, 0] * singular / (singular * singular + damping)
    return (along[:, None] @ right)[:, 0]


def _compute_log_odds_variance(truth: TruePropensity, unknowns: Array) -> tuple[Array, Array, Array]:
    """Return the variance of the fitted log-odds plus that of a logistic variable, then m² and τ²."""
    signal, noise = truth.gamma**2 * np.exp(2 * unknowns[:, 1]), np.exp(2 * unknowns[:, 2])
    return LOGISTIC_VARIANCE + signal + noise, signal, noise


def _compute_equivalent_penalty(spectrum: Spectrum, load: Array, penalty: Array) -> Array:
    """Return the penalty that gives uncorrelated covariates the same u in `_estimate_initial_root`."""
    if not spectrum.is_heterogeneous:
        return penalty / spectrum.eigenvalues
    g = equations.compute_resolvent(spectrum, penalty, equations.solve_ridge_damping(spectrum, penalty, load))
    return penalty * (g @ (spectrum.shares / spectrum.eigenvalues)) / (g @ spectrum.shares)


def _estimate_initial_root(truth: TruePropensity, threshold: Array, kappa: Array, ridge: Array) -> Array:
    """Return the classical fit, inflated by powers of the distance to the threshold.

    The last equation is modelled as κ = λV + h·u/(1 + u) with u = V·𝔼[s']/h, which is a linear fit's
    equation for δ = 1/(1 + u), with κ/h covariates per row. The exponents are rough fits,
    and affect only the number of Newton steps.
    """
    information = truth.information
    if len(truth.signs) > 1 and not truth.fit_intercept:
        # The model is wrong, and its curvature is about that of a right model with the same threshold.
        information = 0.4 * threshold * (1 + threshold * threshold)
    load = kappa / threshold
    penalty = _compute_equivalent_penalty(truth.spectrum, load, ridge / information)
    u = load / (penalty + equations.solve_isotropic_damping(penalty, load))
    unshrunk, penalised = u / ((1 + u) * load), penalty * u / load
    # Past the threshold a penalty keeps the growth logarithmic.
    floor = penalised / (1 + np.log1p(u)) ** 2
    log_growth = -np.log((1 + floor * u) / (1 + u))
    log_alpha = np.log(unshrunk * truth.information / information) + 0.45 * log_growth
    log_tau = np.log(unshrunk * np.sqrt(kappa / information)) + 0.62 * log_growth
    log_step = np.log(u * threshold / information) - 0.2 * log_growth * unshrunk
    if truth.spectrum.is_heterogeneous:
        g = equations.compute_resolvent(truth.spectrum, ridge, information / (1 + u))
        shape = g / (g @ truth.spectrum.shares)[:, None]
        along_signal = shape @ truth.spectrum.signal_shares
        turned = (shape - along_signal[:, None]) ** 2 @ truth.spectrum.signal_shares
        noise = np.exp(2 * (log_tau - log_alpha)) * (shape**2 @ truth.spectrum.shares)
        log_tau = log_alpha + np.log(noise + truth.gamma**2 * turned) / 2
        log_alpha += np.log(along_signal)
    intercept = np.zeros(len(kappa))
    if truth.fit_intercept:
        constant_fit = np.log(truth.shares[:, 1] / truth.shares[:, 0])
        alpha_squared = np.exp(2 * log_alpha)
        excess = alpha_squared * truth.intercept**2 + np.maximum(1 - alpha_squared, 0) * constant_fit**2
        intercept = np.copysign(np.sqrt(excess), truth.intercept)
        intercept += (truth.shares[:, 1] - truth.shares[:, 0]) * penalised * np.log1p(u * threshold)
    return np.array([intercept, log_alpha, log_tau, log_step]).T
