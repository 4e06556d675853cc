"""The spectral method's bias and variance without selection, as integrals over the eigenvalues λ of XXᵀ/n.

Let c = p/n, and let u = −1/m, where m is the Stieltjes transform of those eigenvalues. For population
eigenvalues μ, the Marčenko–Pastur equation is λ = u + c·⟨μu/(u − μ)⟩. It is real on the curve
c·⟨μ²/|u − μ|²⟩ = 1, so the integrals run along that curve (docs/reference/theory.md).
"""

import numpy as np

from aipw_theory.exceptions import NoAnswerError
from aipw_theory.model.design import Design, Spectrum
from aipw_theory.model.parse_design import require_outcome_coefficients
from aipw_theory.numerics.logistic_integrals import integrate_logistic
from aipw_theory.utils.arrays import Array, FloatOrArray, broadcast_flat

# How strongly the coefficients follow the leading principal components; 0 is not at all.
ALIGNMENTS = np.arange(-3.0, 6.0)
LOG_PRIOR = -0.5 * (ALIGNMENTS / np.where(ALIGNMENTS > 0, 2.5, 0.9)) ** 2
MIN_VARIANCE_RATIO = 0.1  # an underestimate would put too much weight on the leading components
MIN_IDENTIFICATION = 1e-6
_VARIANCE_RATIOS = np.r_[0, np.geomspace(1e-6, 1e3, 181)]
_CELL_COUNT = 100
_MAX_NEWTON_STEPS = 100
_ASYMPTOTIC_N = 1e6
_MIN_DENOMINATOR = 0.5  # over its true value; bounds the estimate of an alignment that fits badly
# Terms in 1/n, fitted to simulations: for the error of the denominator, and for chance selections.
_WIDTH_TERM, _TEST_TERM = 12.0, 50.0


def compute_weights(shapes: Array, precisions: Array, masses: Array) -> Array:
    """Return the w that minimises Σ mass·w²/precision subject to Σ mass·w = 1 and Σ mass·w·shape = 0."""
    weighted = precisions * shapes
    slopes = (weighted @ masses) / np.maximum(weighted * shapes @ masses, 1e-300)
    weights: Array = precisions - weighted * slopes[..., None]
    if np.any(weights @ masses < MIN_IDENTIFICATION * (precisions @ masses)):
        raise NoAnswerError(
            "The interval is unbounded: the covariates have equal variance in every direction, so "
            "confounding cannot be separated from noise. Remove any column that identifies the rows."
        )
    return weights / (weights @ masses)[..., None]


def compute_spectral_moments(design: Design, classical: FloatOrArray) -> Array:
    """Return four rows, with a column for each spectral point of `design`: the bias, and n times a variance.

    The variances are the estimate's; the one that the interval's width implies; and that of the test of no
    effect, at the design's effect. `classical` is the variance at p/n = 0 with a linear treatment model.
    """
    require_outcome_coefficients(design, "The spectral method, which estimate uses above p/n = 0.8,")
    treatment, outcome = design.population.treatment, design.population.outcome
    inputs = design.p_over_n, treatment.gamma, treatment.intercept, treatment.treated_share, design.effect_sd
    is_spectral, *rows = broadcast_flat(design.shape, design.is_spectral, *inputs, classical)
    results, sd, confounding = [], outcome.sd or 0.0, outcome.confounding or 0.0
    for p_over_n, gamma, intercept, share, effect_sd, baseline in np.transpose(rows)[is_spectral > 0]:
        if treatment.sd is None:  # A's linear part has sd γ·𝔼[s'], by Stein's lemma.
            gamma *= integrate_logistic(np.array([[intercept]]), np.array([gamma]))[1].item()
            treatment_noise = share * (1 - share) - gamma**2
            noise = (1 - share) * outcome.sigma0**2 + share * outcome.sigma1**2
        else:
            treatment_noise, noise = treatment.sd**2, outcome.sigma0**2
        noise += effect_sd**2 * (treatment_noise + gamma**2)
        unit, signal_sds = np.sqrt(noise / treatment_noise), [gamma / treatment_noise**0.5, sd / noise**0.5]
        signal = np.outer(signal_sds, signal_sds) * [[1, confounding], [confounding, 1]]
        bias, variance, covariance, slope_variance = _integrate_moments(design, p_over_n, signal)
        # Heteroskedasticity adds a fourth cumulant, times the square of the mean weight, which is 1.
        variance, effect = unit**2 * (variance - 1) + baseline, outcome.effect
        test_variance = variance + 2 * effect * unit * covariance + effect**2 * slope_variance
        finite_terms = np.array([_WIDTH_TERM * slope_variance, _TEST_TERM])
        width_factor, test_factor = 1 + finite_terms / (design.n or np.inf)
        results.append([unit * bias, variance, variance * width_factor, test_variance * test_factor])
    return np.transpose(results)


def _integrate_moments(design: Design, p_over_n: float, signal: Array) -> tuple[float, ...]:
    """Return the bias, then n times Var(M), Cov(M, D) and Var(D), for M = Σ w·a·e and D = Σ w·a².

    The treatment a and the outcome less its effect, e, have unit noise and this 2 × 2 `signal` covariance.
    Each alignment counts by its expected likelihood, and the spread of their estimates adds to Var(M).
    """
    masses, eigenvalues, shrunk, density = _build_spectral_rule(design.population.spectrum, p_over_n)
    shapes = eigenvalues * shrunk ** ALIGNMENTS[:, None]
    shapes /= shapes[:, masses.cumsum().searchsorted(1 - min(p_over_n, 1) / 2), None]
    (first, cross), (_, second) = signal
    true_ratios = (first + second) / 2 + np.array([[-1], [1]]) * np.hypot((first - second) / 2, cross)
    profiles = 1 + shapes[:, None] * _VARIANCE_RATIOS[:, None]
    scales = (1 / profiles) @ (masses * (1 + true_ratios.clip(0) * density)).T
    deviances = np.log(scales) + (np.log(profiles) @ masses)[..., None]
    deviance = (design.n or _ASYMPTOTIC_N) * deviances.min(axis=1).sum(axis=1)
    # The posterior also moves between samples, which doubles its variance over all of them.
    posterior, marginal = np.exp(LOG_PRIOR - (deviance - deviance.min()) / np.array([[2], [4]]))
    ratios = np.maximum(_VARIANCE_RATIOS[deviances.argmin(axis=1)].mean(axis=1), MIN_VARIANCE_RATIO)
    weights = compute_weights(shapes, (1 + ratios[:, None] * shapes) ** -2, masses)
    aa, ae, ee = 1 + first * density, cross * density, 1 + second * density
    denominators = np.maximum(weights * masses @ aa, _MIN_DENOMINATOR)
    biases, squares = weights * masses @ ae / denominators, (weights / denominators[:, None]) ** 2 * masses
    bias = np.average(biases, weights=posterior)
    spread = np.average((biases - bias) ** 2, weights=marginal)
    variances = squares @ (aa * ee + ae**2) + (design.n or 0) * spread
    moments = np.average([variances, 2 * squares @ (aa * ae), 2 * squares @ aa**2], 1, posterior)
    return round(bias, 8) or 0.0, *moments


def _build_spectral_rule(spectrum: Spectrum, p_over_n: float) -> Array:
    """Return four rows: each cell's probability, and at its middle λ, d(λ) = |u|²/λ and the signal's density.

    The signal's density relative to the noise's is ⟨|u|²/|u − μ|²⟩ over the signal's shares, with mean 1.
    """
    values, shares = spectrum.eigenvalues / spectrum.mean, p_over_n * spectrum.shares
    strengths, low = shares * values**2, values.min()
    radius = 1.0001 * strengths.sum() ** 0.5  # the curve is no further than this from an eigenvalue
    start, stop = np.arcsinh([min(1 - radius / low, -0.01), (values.max() + radius) / low])
    steps = np.sin(np.linspace(0, np.pi / 2, 2 * _CELL_COUNT + 1)) ** 2
    real = low * np.sinh(start + (stop - start) * steps)
    gaps, squared_height = (real[:, None] - values) ** 2, np.full(len(real), 1e-30)
    for _ in range(_MAX_NEWTON_STEPS):  # The reciprocal of `total` is concave, so the steps are monotonic.
        inverses = 1 / (gaps + squared_height[:, None])
        total = inverses @ strengths
        squared_height += total * np.maximum(total - 1, 0) / (inverses**2 @ strengths)
        if total.max() < 1 + 1e-12:
            break
    u = real + 1j * squared_height**0.5
    differences = u[:, None] - values
    eigenvalues = np.maximum((u * (1 + (values / differences) @ shares)).real, 1e-30)
    potential = (1 - p_over_n) * np.log(u) + (np.log(differences) + values / differences) @ shares
    masses, squares = -np.diff(potential.imag[::2]) / np.pi, np.abs(u) ** 2
    profile = squares * (inverses @ spectrum.signal_shares)
    return np.array([masses, eigenvalues[1::2], (squares / eigenvalues)[1::2], profile[1::2]])
