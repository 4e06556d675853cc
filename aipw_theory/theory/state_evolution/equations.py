"""The equations of one propensity fit.

See docs/reference/theory.md, "State evolution" and "Correlated covariates".
An arm has a sign y: −1 for the controls and +1 for the treated. Replacing Z by yZ and a log-odds by y times
itself, its *margin*, makes the two arms the same problem with intercepts −b₀ and b₀. When b₀ = 0 they are
equal, and the axis of arms has length 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from aipw_theory.model.design import UNCORRELATED, Spectrum
from aipw_theory.numerics import quadrature
from aipw_theory.numerics.logistic_integrals import integrate_logistic, locate_logistic_poles
from aipw_theory.numerics.quadrature import FINE, Singularities, build_normal_rule
from aipw_theory.utils.arrays import Array, FloatOrArray, Index, Mask, clamp_values

_MAX_STEPS = 100  # a guard; random designs over the whole domain take under 10
_MAX_CURVATURE = 0.25  # the largest value of s'

_ONE_ARM = np.array([1.0])
_TWO_ARMS = np.array([-1.0, 1.0])

# The equations need four means of a weight times a function H of the margin: sρ, s'ρ, sρ² and s·e.
# Each row picks, from the table of products below, the mean itself and the four means in its derivatives:
# with ∂H; with t·∂H; with ∂H and the next derivative of the weight; and with ∂H/∂V. t is the standardised
# margin. The numbers index `weights` and `functions` of `compute_residual_means`.
_WEIGHT = np.array([[0, 0, 3, 1, 0], [1, 1, 4, 2, 1], [0, 0, 3, 1, 0], [0, 0, 3, 1, 0]])
_FUNCTION = np.array([[0, 2, 2, 2, 3], [0, 2, 2, 2, 3], [1, 3, 3, 3, 4], [2, 5, 5, 5, 6]])
_FACTOR = np.array([[1.0, -1, -1, -1, -1], [1, -1, -1, -1, -1], [1, -2, -2, -2, -2], [1, 1, 1, 1, 1]])
# How the unknowns (a, log α, log τ, log V) enter each equation outside the means.
_EXPLICIT = np.array([[0.0, 0, 0, 0], [0, -1, 0, 1], [0, 0, -2, 2], [0, 0, 0, 1]])
# A multiple of α²/V², and its derivatives in the unknowns.
_IN_SIGNAL_RATIO = np.array([1.0, 0, 2, 0, -2])


@dataclass(frozen=True, kw_only=True)
class SpectralShrinkage:
    """The shape of a propensity fit's G(μ), with the eigenvalues on the last axis."""

    load: Array  # Ĝ = G/⟨G⟩: how the fit's noise is spread over the spectrum
    distortion: Array  # Δ = m·(G/⟨G⟩ₑ − 1): how far the fit turns away from the true direction


@dataclass(frozen=True, kw_only=True)
class TruePropensity:
    """A ~ Bernoulli(s(b₀ + γZ)) for each design."""

    gamma: Array
    intercept: Array
    signs: Array  # y, by arm
    fit_intercept: bool  # False also when b₀ = 0, as the fitted intercept is then 0
    shares: Array  # P(arm), by design and arm
    information: Array  # 𝔼[s'(b₀ + γZ)]
    curvature: Array  # 𝔼[s''(y·b₀ + γZ)], by design and arm
    spectrum: Spectrum

    def take(self, designs: Index | Mask) -> TruePropensity:
        """Return the batch of only these `designs`."""
        return replace(
            self,
            gamma=self.gamma[designs],
            intercept=self.intercept[designs],
            shares=self.shares[designs],
            information=self.information[designs],
            curvature=self.curvature[designs],
        )


@dataclass(frozen=True, kw_only=True)
class FitConstants:
    """The fitted log-odds of a new row is intercept + alpha·γZ + tau·ξ. `prox_step` is V."""

    intercept: Array
    alpha: Array
    tau: Array
    prox_step: Array


def solve_in_sample_residual(margin: Array, prox_step: Array) -> Array:
    """Return ρ = b/V, the root of ρ = s(−margin − Vρ), to rounding error for any V = `prox_step`.

    Reflecting about margin = −V/2 makes the in-sample log-odds L = margin + b positive, and b(1 + exp L) = V.
    Without the 1 that is Lambert's W, which Winitzki's formula approximates. A fitted correction for the 1
    brings the start close enough for two of Halley's steps.
    """
    mirrored = -prox_step - margin
    x = clamp_values(margin, mirrored, 600.0)  # beyond it ρ is under 1e-260, and exp could overflow
    exponent = np.log(prox_step) - x
    # log(1 + exp(exponent)), which from 36 on is the exponent to rounding.
    soft = np.maximum(exponent, np.log(1.0 + np.exp(np.minimum(exponent, 36.0))))
    shift = soft - soft * np.log(1.0 + soft) / (2.0 + soft)
    correction = 0.9 + 1.1 * np.square(x + shift)
    shift -= shift / ((1.6 + shift) * correction)
    for _ in range(2):
        odds = np.exp(x + shift)
        product = shift * odds
        error = shift + product - prox_step
        product += odds
        slope = product + 1.0
        product += odds
        shift -= error / (slope - 0.5 * product * (error / slope))
    shift /= prox_step
    return np.subtract(1.0, shift, out=shift, where=mirrored > margin)


def locate_shift_poles(
    mean: Array, slope: Array, prox_step: Array, blur: FloatOrArray = 0.0, poles: Sequence[float] = ()
) -> Singularities:
    """Return the two margins where 1 + V·s'(L) vanishes, and further `poles`, all π from the real line."""
    root = np.sqrt(prox_step)
    right = 2 * np.arcsinh(root / 2) + 2 * root / (root + np.sqrt(prox_step + 4))
    locations = right, -prox_step - right, *poles
    return Singularities(mean=mean, slope=slope, locations=locations, distance=math.pi, blur=blur)


def compute_resolvent(spectrum: Spectrum, ridge: Array, curvature: Array) -> Array:
    """Return G(μ) = 1/(λ/μ + curvature), with the eigenvalues μ on a new last axis."""
    return 1 / (ridge[..., None] / spectrum.eigenvalues + curvature[..., None])


def compute_spectral_shrinkage(
    spectrum: Spectrum, kappa: Array, ridge: Array, prox_step: Array, signal: Array
) -> SpectralShrinkage:
    """Return Ĝ and Δ of a solved fit, whose curvature D is the root of V = κ⟨G⟩. `signal` is m."""
    if not spectrum.is_heterogeneous:
        return SpectralShrinkage(load=np.ones((*kappa.shape, 1)), distortion=np.zeros((*kappa.shape, 1)))
    target = kappa / prox_step
    curvature = np.clip(target - ridge / spectrum.mean, 0, _MAX_CURVATURE)
    # 1/⟨G⟩ is concave and nearly linear in D, so Newton's method takes a few steps.
    for _ in range(_MAX_STEPS):
        g = compute_resolvent(spectrum, ridge, curvature)
        mean = g @ spectrum.shares
        load = g / mean[..., None]
        slope = (load * load) @ spectrum.shares
        moved = np.clip(curvature + (target - 1 / mean) / slope, 0, _MAX_CURVATURE)
        if (np.abs(moved - curvature) <= 1e-14 * target).all():  # the rounding of the difference above
            break
        curvature = moved
    turn = load / (load @ spectrum.signal_shares)[..., None] - 1
    return SpectralShrinkage(load=load, distortion=turn * signal[..., None])


def solve_isotropic_damping(ridge: Array, kappa: Array) -> Array:
    """Return `solve_ridge_damping` for unit eigenvalues: a quadratic's root, free of cancellation."""
    linear = 1 - kappa - ridge
    root = np.sqrt(linear * linear + 4 * ridge) + np.abs(linear)
    return np.where(linear > 0, root / 2, 2 * ridge / root)


def solve_ridge_damping(spectrum: Spectrum, ridge: Array, kappa: Array) -> Array:
    """Return δ = 1/(1 + U) of a linear fit with `kappa` covariates per row: 1 − δ = κδ⟨1/(λ/μ + δ)⟩.

    The root at the mean eigenvalue is a lower bound for any spectrum, and Newton's method climbs from there.
    """
    if not ridge.any():
        return 1 - kappa
    damping = solve_isotropic_damping(ridge / spectrum.mean, kappa)
    for _ in range(_MAX_STEPS if spectrum.is_heterogeneous else 0):
        g = compute_resolvent(spectrum, ridge, damping)
        unfitted = g * (ridge[..., None] / spectrum.eigenvalues)
        # Of the two ways to write the excess, each cancels where the other does not.
        left = unfitted @ spectrum.shares
        excess = np.where(left < 0.5, kappa - 1 - kappa * left, kappa * damping * (g @ spectrum.shares) - 1)
        step = (excess + damping) / (1 + kappa * ((g * unfitted) @ spectrum.shares))
        damping = damping - step
        if (np.abs(step) < 1e-9 * damping).all():  # the error left is about its square
            break
    return damping


def build_true_propensity(
    gamma: Array, intercept: Array, fit_intercept: bool, spectrum: Spectrum = UNCORRELATED
) -> TruePropensity:
    """Return the true treatment model for one-dimensional arrays of γ and b₀."""
    unbalanced = bool(intercept.any())
    signs = _TWO_ARMS if unbalanced else _ONE_ARM
    # A rare arm's moments are small, and least squares takes differences of them.
    with quadrature.use_precision(FINE if unbalanced else quadrature.current_precision.get()):
        shares, slope, curvature = integrate_logistic(intercept[:, None] * signs, gamma)
    return TruePropensity(
        gamma=gamma,
        intercept=intercept,
        signs=signs,
        fit_intercept=fit_intercept and unbalanced,
        shares=shares,
        information=slope[:, 0],
        curvature=curvature,
        spectrum=spectrum,
    )


def sum_over_arms(values: Array) -> Array:
    """Sum `values` over the two arms, which are the second axis."""
    return values[:, 0] + values[:, -1]


def evaluate_equations(
    truth: TruePropensity, kappa: Array, ridge: Array, unknowns: Array
) -> tuple[Array, Array]:
    """Return the residuals and their Jacobian at `unknowns` = (a, log α, log τ, log V), by design.

    With e = s'(L)/(1 + V·s'(L)), and sums over the arms weighted by the true propensity s, the equations are

        𝔼₁[sρ] = 𝔼₀[sρ],    ακ = V·Σ𝔼[s'ρ],    τ²κ = V²·Σ𝔼[sρ²],    κ = V(λ + Σ𝔼[s·e]).

    The second is 𝔼[Zρ] = λm after Stein's lemma, and so holds at γ = 0 too. Each residual is the log of a
    ratio of two sides, which has no spurious root at τ = V = 0. That is for one eigenvalue;
    with several, the three sums are replaced by averages over them.
    """
    means = compute_residual_means(truth, unknowns)
    totals = sum_over_arms(means)
    if truth.spectrum.is_heterogeneous:
        _average_over_spectrum(totals, truth, kappa, ridge, unknowns)
    else:
        totals[:, 3, 0] += ridge / truth.spectrum.eigenvalues
    value = totals[..., 0]
    residual = np.log(value / kappa[:, None]) + unknowns @ _EXPLICIT.T
    jacobian = totals[..., 1:] / value[..., None] + _EXPLICIT
    if truth.fit_intercept:
        control, treated = means[:, 0, 0], means[:, 1, 0]
        residual[:, 0] = np.log(treated[:, 0] / control[:, 0])
        jacobian[:, 0] = treated[:, 1:] / treated[:, :1] - control[:, 1:] / control[:, :1]
    else:
        residual[:, 0], jacobian[:, 0] = unknowns[:, 0], (1, 0, 0, 0)
    return residual, jacobian


def compute_residual_means(truth: TruePropensity, unknowns: Array) -> Array:
    """Return each mean, then its derivatives in the four `unknowns`, by design, arm and equation."""
    alpha, tau, prox_step = np.exp(unknowns.T[1:, :, None])
    gamma = truth.gamma[:, None]
    signal = alpha * gamma
    spread = np.hypot(signal, tau)
    margin, true_margin = unknowns[:, :1] * truth.signs, truth.intercept[:, None] * truth.signs
    # Given the standardised margin t, the true log-odds is Gaussian with this slope in t and this sd.
    slope, blur = gamma * signal / spread, gamma * tau / spread
    shift_poles = locate_shift_poles(margin, spread, prox_step)
    rule = build_normal_rule([shift_poles, locate_logistic_poles(true_margin, slope, blur)])
    t = rule.nodes
    weights = integrate_logistic(true_margin[..., None] + slope[..., None] * t, blur) * rule.weights
    weights = np.concatenate([weights, weights[:2] * t])  # s, s', s'', t·s, t·s'; by design, arm and node

    step = prox_step[..., None]
    rho = solve_in_sample_residual(margin[..., None] + spread[..., None] * t, step)
    square = rho * rho
    damping = 1 / (1 + step * (rho - square))
    e = (rho - square) * damping
    e_slope = e * (2 * rho - 1) * damping * damping
    functions = np.array([rho, square, e, rho * e, square * e, e_slope, rho * e_slope - e * e])

    # By design, arm, weight and function.
    products = weights.transpose(1, 2, 0, 3) @ functions.transpose(1, 2, 3, 0)
    means = products[..., _WEIGHT, _FUNCTION] * _FACTOR
    # α and τ both stretch the margin, and they turn it towards Z and away from it.
    along = means[..., 2] / spread[..., None]
    across = means[..., 3] * (blur * signal * tau / spread)[..., None]
    means[..., 1] *= truth.signs[:, None]
    means[..., 2] = (signal * signal)[..., None] * along + across
    means[..., 3] = (tau * tau)[..., None] * along - across
    means[..., 4] *= step
    return means


def _average_over_spectrum(
    totals: Array, truth: TruePropensity, kappa: Array, ridge: Array, unknowns: Array
) -> None:
    """Turn the sums of the last three equations, and their derivatives, into those for several eigenvalues.

    With D = Σ𝔼[s·e] and G = 1/(λ/μ + D), the sums h, R and D become h·⟨G⟩ₑ/⟨G⟩,
    R·⟨G²⟩/⟨G⟩² + (κm²/V²)·Varₑ(G)/⟨G⟩ₑ², and 1/⟨G⟩. G falls with D at the rate G².
    """
    spectrum, by_curvature = truth.spectrum, totals[:, 3, 1:].copy()
    g = compute_resolvent(spectrum, ridge, totals[:, 3, 0])
    mean, signal_mean = g @ spectrum.shares, g @ spectrum.signal_shares
    # Ĝ and Δ/m, and then their second and third moments.
    load, turn = g / mean[:, None], g / signal_mean[:, None] - 1
    square, cube = (load * load) @ spectrum.shares, load**3 @ spectrum.shares
    spread, skew = (turn * turn) @ spectrum.signal_shares, turn**3 @ spectrum.signal_shares
    ratio, weight = signal_mean / mean, kappa * (truth.gamma * np.exp(unknowns[:, 1] - unknowns[:, 3])) ** 2
    # The derivatives of the three new sums in D.
    of_signal = totals[:, 1, 0] * ratio * (mean * square - signal_mean * (1 + spread))
    of_noise = 2 * totals[:, 2, 0] * mean * (square * square - cube)
    of_distortion = 2 * weight * signal_mean * (spread * spread - spread - skew)
    slopes = np.array([of_signal, of_noise + of_distortion, square])
    totals[:, 1:] *= np.array([ratio, square, 0 * mean]).T[..., None]
    totals[:, 2] += (weight * spread)[:, None] * _IN_SIGNAL_RATIO
    totals[:, 3, 0] = 1 / mean
    totals[:, 1:, 1:] += slopes.T[..., None] * by_curvature[:, None]
