"""The spectral estimator of a partially linear effect. docs/guide/wide.md has the derivation.

In eigendirection j of XXᵀ, the treatment a_j and the outcome y_j have covariance noise + signal·f(λ_j).
Weights with Σ w_j·f(λ_j) = 0 cancel the confounding in the equation Σ w_j·a_j·(y_j − θ·a_j) = 0.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import log_ndtr, ndtr, ndtri, stdtr, stdtrit

from aipw_theory.estimator.spectral_decomposition import SpectralDecomposition
from aipw_theory.exceptions import NoAnswerError
from aipw_theory.theory.spectral_variance import (
    ALIGNMENTS,
    LOG_PRIOR,
    MIN_IDENTIFICATION,
    MIN_VARIANCE_RATIO,
    compute_weights,
)
from aipw_theory.utils.arrays import Array

_VARIANCE_RATIOS = np.r_[0, np.geomspace(1e-6, 1e3, 46)]  # signal to noise at the median eigenvalue
_ITERATION_COUNT = 2
_EXACT_FIT_TOLERANCE = 1e-7  # of the response's norm
_ANGLES = np.linspace(-np.pi / 2, np.pi / 2, 1003)[1:-1]
_MIN_NOISE_SHARE = 0.1  # of the treatment's variance; required unless it is significantly above 0
_CRITICAL_VALUE = 1.96


@dataclass(frozen=True, kw_only=True)
class VarianceComponents:
    """One Gaussian fit for each alignment, along the first axis."""

    shapes: Array  # alignments × m: f(λ_j)
    covariances: Array  # alignments × m × 2 × 2
    variance_ratios: Array  # alignments: the mean eigenvalue of noise⁻¹·signal
    probabilities: Array  # alignments: the posterior


@dataclass(frozen=True, kw_only=True)
class EstimatingEquations:
    """One equation for each alignment, along the first axis. Its root is moments[1] / moments[0]."""

    components: VarianceComponents
    weights: Array  # alignments × m
    moments: Array  # alignments × 2: the treatment's noise covariance with itself and with the outcome
    covariances: Array  # alignments × 2 × 2, of the moments
    totals: Array  # alignments × 2 × 2: noise plus signal
    instrument: Array  # n: each row's weight in the moments, averaged over alignments
    degrees_of_freedom: float


@dataclass(frozen=True, kw_only=True)
class EffectPosterior:
    """A distribution function on a grid of effects. Its normal scores are referred to Student's t."""

    effects: Array
    cumulative_probabilities: Array
    degrees_of_freedom: float

    def compute_quantile(self, probability: float) -> float:
        """Return the effect at `probability`. The median is the estimate."""
        adjusted = ndtr(stdtrit(self.degrees_of_freedom, probability))
        return float(np.interp(adjusted, self.cumulative_probabilities, self.effects))

    def compute_interval(self, level: float) -> tuple[float, float]:
        """Return the equal-tailed interval at `level`."""
        return self.compute_quantile((1 - level) / 2), self.compute_quantile((1 + level) / 2)

    def compute_p_value(self) -> float:
        """Return 1 minus the level at which 0 is an end of the interval."""
        probability = np.interp(0, self.effects, self.cumulative_probabilities).clip(0, 1)
        return float(2 * stdtr(self.degrees_of_freedom, -abs(ndtri(probability))))


def build_equations(
    decomposition: SpectralDecomposition, sample_weight: Array | None = None
) -> EstimatingEquations:
    """Return the equations, given each row's positive sampling weight.

    With sampling weights Ω the instrument is Ω·(I − H)·U·(w∘a), where U has the eigenvectors and H is
    weighted least squares on the projected columns. The spectrum stays unweighted: scaling the rows would
    give those with large weights large eigenvalues, and so a negative share in the average effect.
    """
    eigenvectors, basis = decomposition.eigenvectors, decomposition.projected_basis
    coordinates = decomposition.responses @ eigenvectors
    _check_residual_variation(coordinates, decomposition.responses)
    components = _fit_variance_components(decomposition.eigenvalues, coordinates)
    weighted_vectors, masses = eigenvectors, np.ones(eigenvectors.shape[1])
    if sample_weight is not None:
        weighted_basis = basis.T * sample_weight
        fitted = basis @ np.linalg.solve(weighted_basis @ basis, weighted_basis @ eigenvectors)
        weighted_vectors = sample_weight[:, None] * (eigenvectors - fitted)
        masses = np.einsum("ij,ij->j", eigenvectors, weighted_vectors)

    def apply_sample_weight(values: Array) -> Array:
        return values if sample_weight is None else values @ weighted_vectors.T @ eigenvectors

    ratios = np.maximum(components.variance_ratios, MIN_VARIANCE_RATIO)
    precisions = (1 + ratios[:, None] * components.shapes) ** -2
    weights = compute_weights(components.shapes, precisions, masses)
    instruments = apply_sample_weight(weights * coordinates[0])
    moments = instruments @ coordinates.T
    scaled = coordinates * np.sqrt(precisions / (precisions @ masses)[:, None])[:, None]
    totals = apply_sample_weight(scaled) @ scaled.mT

    # Isserlis' theorem, with the observed instrument in the first term.
    variances = components.covariances
    cross_terms = components.covariances[:, :, 0] * (weights * masses)[..., None]
    covariances = np.einsum("aj,ajkl->akl", instruments**2, variances) + cross_terms.mT @ cross_terms

    # The design effect is evaluated at the root, limited to one scale from the unadjusted slope.
    slopes, scales = _compute_slope_and_scale(totals)
    roots = moments[:, 1] / np.maximum(moments[:, 0], MIN_IDENTIFICATION * totals[:, 0, 0])
    roots = roots.clip(slopes - scales, slopes + scales)
    contrasts = np.column_stack([-roots, np.ones(len(roots))])
    residual_sds = np.einsum("ak,ajkl,al->aj", contrasts, variances, contrasts) ** 0.5
    design_effects, degrees_of_freedom = _compute_design_effects(
        (instruments * residual_sds) @ eigenvectors.T,
        (contrasts @ coordinates / residual_sds) @ eigenvectors.T,
        basis,
        decomposition.cluster_indicators,
    )
    return EstimatingEquations(
        components=components,
        weights=weights,
        moments=moments,
        covariances=covariances * design_effects[:, None, None],
        totals=totals,
        instrument=eigenvectors @ (components.probabilities @ instruments),
        degrees_of_freedom=float(components.probabilities @ degrees_of_freedom),
    )


def compute_posterior(equations: EstimatingEquations) -> EffectPosterior:
    """Average the effect's posterior over alignments. Raise if the effect is not identified.

    The moments are Gaussian with mean (D, θ·D), where D is the treatment's noise variance. Noise and signal
    are both positive semi-definite, so 0 < D ≤ total variance / (1 + s²), where s = (θ − slope)/scale. D is
    integrated over that range in closed form, with prior density about √D. With a well-determined D this is
    Fieller's interval.
    """
    probabilities, moments = equations.components.probabilities, equations.moments
    total_variances = equations.totals[:, 0, 0]
    noise_errors = equations.covariances[:, 0, 0] ** 0.5
    thresholds = np.minimum(_CRITICAL_VALUE * noise_errors, _MIN_NOISE_SHARE * total_variances)
    if probabilities @ (moments[:, 0] < thresholds) > 0.5:
        raise NoAnswerError(
            "The interval is unbounded: the data are consistent with covariates that determine the "
            "treatment. Use more rows, or exclude covariates that cannot be confounders."
        )
    slopes, scales = _compute_slope_and_scale(equations.totals)
    effects = probabilities @ slopes + probabilities @ scales * np.tan(_ANGLES)
    max_variances = total_variances[:, None] / (1 + ((effects - slopes[:, None]) / scales[:, None]) ** 2)

    whitening = np.linalg.inv(np.linalg.cholesky(equations.covariances))
    directions = whitening @ np.array([np.ones_like(effects), effects])
    norms = np.linalg.norm(directions, axis=1)
    centers = np.vecmat(np.matvec(whitening, moments), directions) / norms  # D's estimate given θ, in sds
    log_mass, mean = _integrate_normal(centers, max_variances * norms)
    log_densities = centers**2 / 2 + log_mass + np.log(mean) / 2 - 1.5 * np.log(norms)

    masses = np.exp(log_densities - log_densities.max(axis=1, keepdims=True)) / np.cos(_ANGLES) ** 2
    mixture = probabilities @ (masses / masses.sum(axis=1, keepdims=True))
    return EffectPosterior(
        effects=effects,
        cumulative_probabilities=mixture.cumsum() - mixture / 2,
        degrees_of_freedom=equations.degrees_of_freedom,
    )


def _compute_shapes(eigenvalues: Array) -> Array:
    """Return f(λ) = λ·d(λ)^α for each alignment α, with median 1 over λ > 0.

    d(λ) = 1/(λ·|m(λ)|²) is Ledoit and Péché's nonlinear shrinkage, where m is the Stieltjes transform of the
    `eigenvalues`. It is constant for uncorrelated covariates, so there the alignment has little effect.
    """
    shapes = np.zeros((len(ALIGNMENTS), len(eigenvalues)))
    if len(positive := eigenvalues[eigenvalues > 0]):
        points = positive * (1 + 1j * len(eigenvalues) ** (-1 / 3))
        blocks = np.array_split(points, len(points) // 256 + 1)
        transform = np.concatenate([(1 / (eigenvalues - block[:, None])).mean(axis=1) for block in blocks])
        values = positive * (positive * np.abs(transform) ** 2) ** -ALIGNMENTS[:, None]
        shapes[:, eigenvalues > 0] = values / np.median(values, axis=1, keepdims=True)
    return shapes


def _fit_variance_components(eigenvalues: Array, coordinates: Array) -> VarianceComponents:
    """Fit positive semi-definite noise and signal matrices to `coordinates` (2 × m) by maximum likelihood.

    Two such matrices are simultaneously diagonalisable. Each iteration finds that basis from two weighted
    moment matrices, then fits variance ∝ 1 + h·f to each of the two independent series, with h on a grid.
    """
    shapes, count = _compute_shapes(eigenvalues), len(eigenvalues)
    profiles = 1 + shapes[..., None] * _VARIANCE_RATIOS
    precisions, log_determinants = 1 / profiles, np.log(profiles).sum(axis=1)[:, None]
    ratios = np.ones((len(shapes), 2))
    for _ in range(_ITERATION_COUNT):
        weighted = coordinates / (1 + ratios.mean(axis=1)[:, None] * shapes)[:, None]
        whitening = np.linalg.inv(np.linalg.qr(weighted.mT, mode="r")).mT
        whitened = whitening @ weighted
        unmixing = np.linalg.eigh(whitened * shapes[:, None] @ whitened.mT).eigenvectors.mT @ whitening
        scales = (unmixing @ coordinates) ** 2 @ precisions / count
        deviances = count * np.log(scales) + log_determinants
        best = deviances.argmin(axis=2)
        ratios = _VARIANCE_RATIOS[best]
    variances = np.take_along_axis(scales, best[..., None], axis=2) * (
        1 + ratios[..., None] * shapes[:, None]
    )
    mixing = np.linalg.inv(unmixing)
    log_likelihoods = count * np.linalg.slogdet(unmixing).logabsdet - deviances.min(axis=2).sum(axis=1) / 2
    posterior = np.exp(log_likelihoods - log_likelihoods.max() + LOG_PRIOR)
    return VarianceComponents(
        shapes=shapes,
        covariances=np.einsum("aki,ali,aij->ajkl", mixing, mixing, variances),
        variance_ratios=ratios.mean(axis=1),
        probabilities=posterior / posterior.sum(),
    )


def _compute_slope_and_scale(covariances: Array) -> tuple[Array, Array]:
    """Return the outcome's slope on the treatment, and its residual sd over the treatment's sd."""
    variances = covariances[..., 0, 0]
    return covariances[..., 0, 1] / variances, np.sqrt(np.linalg.det(covariances)) / variances


def _compute_design_effects(
    instruments: Array, residuals: Array, basis: Array, indicators: sparse.csr_array
) -> tuple[Array, Array]:
    """Return the design effects of Σ instrument·residual over rows, and Satterthwaite's degrees of freedom.

    Each is the cluster-robust variance over its value for white noise that is orthogonal to `basis`.
    """
    leverages = [np.sum((indicators @ (row[:, None] * basis)) ** 2, axis=1) for row in instruments]
    expected = instruments**2 @ indicators.T - np.array(leverages)
    shares = expected / expected.sum(axis=1, keepdims=True)
    scores = (instruments * residuals) @ indicators.T
    scores -= shares * scores.sum(axis=1, keepdims=True)
    concentration = np.sum(shares**2, axis=1)
    residual_variances = np.sum(residuals**2, axis=1) / (len(basis) - basis.shape[1])
    effects = np.sum(scores**2, axis=1) / ((1 - concentration) * expected.sum(axis=1) * residual_variances)
    return effects, 1 / concentration - 1


def _check_residual_variation(coordinates: Array, responses: Array) -> None:
    """Raise if the projected columns determine the treatment, or with the treatment determine the outcome."""
    norms = np.abs(np.linalg.qr(coordinates.T, mode="r").diagonal())
    is_exact = norms <= _EXACT_FIT_TOLERANCE * np.linalg.norm(responses, axis=1)
    for name, is_determined in zip(("treatment", "outcome"), is_exact, strict=True):
        if is_determined:
            raise NoAnswerError(
                f"The other columns determine the {name} exactly. Exclude any that is derived from it."
            )


def _integrate_normal(centers: Array, upper: Array) -> tuple[Array, Array]:
    """Return the log probability of (0, `upper`) under N(`centers`, 1), and the mean on that range."""
    is_reflected = centers < upper / 2  # keeps both ends in the lower tail, where `log_ndtr` is accurate
    start = -np.where(is_reflected, upper - centers, centers)
    log_start, log_end = log_ndtr(start), log_ndtr(start + upper)
    share = -np.expm1(log_start - log_end)
    log_mass, ends = log_end + np.log(share), np.array([start, start + upper])
    start_density, end_density = np.exp(-(ends**2) / 2 - log_mass) / (2 * np.pi) ** 0.5
    mean = np.clip((start_density - end_density - start) / upper, 0.5, 1 - 1e-9) * upper
    return log_mass, np.where(is_reflected, upper - mean, mean)
