"""The covariates' spectrum, and a response's signal and noise along it (docs/guide/pilots.md, "Methods").

On a component with sample eigenvalue μ̂, the squared coordinate of the response has mean noise + t·μ̂^α,
where α is the alignment. Nothing here needs more rows than covariates.

Sample eigenvalues are more spread out than the population's. For a penalty t, let v be the mean of 1/(μ̂ + t)
over as many eigenvalues as there are rows. By the Marčenko–Pastur equation

    the mean of μ̂/(μ̂ + t) over the covariates = ⟨μv/(1 + μv)⟩,
    the same over the signal = 1 − tv·⟨1/(1 + μv)⟩ₑ.

Both are linear in the unknown shares, and are solved for them by non-negative least squares.
"""

import math
from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import nnls

from aipw_theory.model.design import UNCORRELATED, Spectrum
from aipw_theory.preprocessing.study import Study
from aipw_theory.utils.arrays import Array, Mask

# The two axes of the grid that the posterior is computed on.
_SHARES = np.sin(np.linspace(0, np.pi / 2, 82)[1:-1]) ** 2  # of the signal; dense near 0 and 1
_ALIGNMENT_STEPS = np.linspace(-3, 3, 25)  # in sd of its prior
# The sd of a prior about α = 1, where coefficients are unrelated to the eigenvectors. With p near n,
# α = 0 cannot be distinguished from noise, so the prior is tighter.
_ALIGNMENT_SD, _HIGH_DIMENSIONAL_ALIGNMENT_SD = 2.0, 0.75
_RANK_TOLERANCE = 1e-11  # of the largest eigenvalue; an exact zero comes out as about 1e-15 of it
_MAX_REFITS = 10  # only a guard: the loop ends as soon as a refit finds no new outlier
# Ridge shrinks each principal component by its own variance, so what matters is how these spread about 1.
_TOLERATED_EIGENVALUE_SD = 0.2
# The candidate eigenvalues are few enough to list in a design file. The two equations are matched at half as
# many penalties, over a range that is three times wider at each end.
_GRID_POINTS, _PENALTIES = 48, 24
_MIN_EIGENVALUE = 1e-4  # the calculator takes eigenvalues within a factor of 1e8, and none is above p
# With more covariates than rows the sample has no small eigenvalues to show, so the grid starts here.
_MIN_UNOBSERVED_EIGENVALUE = 0.01
_NEGLIGIBLE_SHARE = 1e-5  # all the shares under it add up to less than 0.05%


@dataclass(frozen=True)
class CentredSums:
    """Σxxᵀ, Σxy and Σy² about the means, for covariates x and a response y."""

    gram: Array
    cross: Array
    total: float
    degrees_of_freedom: int  # the number of rows, less the number of means


@dataclass(frozen=True, kw_only=True)
class PrincipalComponents:
    """The sample eigenvalues that are not zero, and the response's sum of squares along each."""

    eigenvalues: Array
    squares: Array
    residual_sum: float  # the sum of squares outside the covariates' span
    degrees_of_freedom: int


@dataclass(frozen=True, kw_only=True)
class VarianceDecomposition:
    """A response's variance, and how much of it the covariates explain."""

    variance: float
    share: float  # that is signal
    share_error: float  # its posterior sd
    alignment: float
    signal: Array  # the signal's expected sum of squares on each component


@dataclass(frozen=True, kw_only=True)
class CorrelationSummary:
    """The debiased root mean square correlation of two covariates, and whether it affects a penalty."""

    rms: float
    is_material: bool


def compute_principal_components(sums: CentredSums, *, is_dual: bool = False) -> PrincipalComponents:
    """Rotate `sums` to the eigenvectors of their Gram matrix. If `is_dual`, they hold XXᵀ and y itself."""
    values, vectors = np.linalg.eigh(sums.gram)
    spanned = values > _RANK_TOLERANCE * values[-1]
    squares = (sums.cross @ vectors[:, spanned]) ** 2 / (1 if is_dual else values[spanned])
    return PrincipalComponents(
        eigenvalues=values[spanned] / sums.degrees_of_freedom,
        squares=squares,
        residual_sum=max(sums.total - float(squares.sum()), 0),
        degrees_of_freedom=sums.degrees_of_freedom,
    )


def decompose_variance(components: PrincipalComponents) -> VarianceDecomposition:
    """Compute posterior means over a grid of α and of the signal's share.

    An outlying component, such as the direction of coefficients that are all positive, is left out of that
    fit and keeps its own square.
    """
    values, squares, dimension = components.eigenvalues, components.squares, components.degrees_of_freedom
    prior_sd = _ALIGNMENT_SD if len(values) < dimension / 2 else _HIGH_DIMENSIONAL_ALIGNMENT_SD
    alignments = 1 + _ALIGNMENT_STEPS * prior_sd
    profiles = (values / values.max()) ** alignments[:, None]  # the signal's shape, by α and component
    profiles *= dimension / profiles.sum(axis=1, keepdims=True)
    # The largest of this many χ²₁ values exceeds the threshold with a probability of about 0.01.
    threshold = 2 * np.log(len(values)) + 6
    is_inlier = np.ones(len(values), dtype=bool)
    for _ in range(_MAX_REFITS):
        posterior = _compute_posterior(components, is_inlier, profiles)
        posterior /= posterior.sum()
        signal = (posterior @ _SHARES) @ profiles
        share = float(posterior.sum(axis=0) @ _SHARES)
        expected = signal + 1 - share  # each square's mean, in units of `scale`
        standardised = squares[is_inlier] @ (1 / expected[is_inlier]) + components.residual_sum / (1 - share)
        scale = standardised / (dimension - (~is_inlier).sum())
        if not (outliers := is_inlier & (squares > threshold * scale * expected)).any():
            break
        is_inlier &= ~outliers
    variance, noise = (float(squares.sum()) + components.residual_sum) / dimension, scale * (1 - share)
    kept = signal / expected  # the posterior mean of a component's signal, over its coordinate
    return VarianceDecomposition(
        variance=variance,
        share=max(1 - noise / variance, 0),
        share_error=float(posterior.sum(axis=0) @ (_SHARES - share) ** 2) ** 0.5,
        alignment=float(posterior.sum(axis=1) @ alignments),
        signal=np.where(is_inlier, kept * kept * squares + kept * noise, squares - noise),
    )


def measure_correlation(study: Study) -> CorrelationSummary:
    """Measure the mean squared correlation, which times p − 1 is the variance of the eigenvalues."""
    n, p = len(study.order), len(study.names)
    matrix = _compute_gram(study) / n
    eigenvalue_variance = max(np.sum(matrix * matrix) / p - 1 - (p - 1) / (n - 1), 0)
    sampling_margin = 3 * 2 / n  # three sd of that variance, when the covariates are independent
    rms = math.sqrt(eigenvalue_variance / max(p - 1, 1))
    is_material = bool(eigenvalue_variance > _TOLERATED_EIGENVALUE_SD**2 + sampling_margin)
    return CorrelationSummary(rms=rms, is_material=is_material)


def measure_spectrum(study: Study) -> Spectrum:
    """Estimate a few eigenvalues, with their shares of the covariates and of the log-odds."""
    if not measure_correlation(study).is_material:
        return UNCORRELATED
    treatment, p = study.sample.treatment - study.sample.treatment.mean(), len(study.names)
    cross = treatment if study.is_wide else study.sample.columns[1:] @ treatment
    sums = CentredSums(_compute_gram(study), cross, float(treatment @ treatment), len(treatment) - 1)
    components = compute_principal_components(sums, is_dual=study.is_wide)
    decomposition = decompose_variance(components)
    values, rows = components.eigenvalues, components.degrees_of_freedom
    lowest = max(values[0] if len(values) == p else _MIN_UNOBSERVED_EIGENVALUE, _MIN_EIGENVALUE)
    grid = np.geomspace(lowest, values[-1], _GRID_POINTS)
    penalties = np.geomspace(lowest / 3, 3 * values[-1], _PENALTIES)[:, None]
    fitted = values / (values + penalties)  # by penalty and sample eigenvalue
    resolvent = (1 - fitted.sum(axis=1, keepdims=True) / rows) / penalties  # v
    unfitted = 1 / (1 + grid * resolvent)  # by penalty and candidate eigenvalue
    signal_fitted = fitted @ decomposition.signal / decomposition.signal.sum()
    signal = _fit_mixture(1 - penalties * resolvent * unfitted, signal_fitted, np.zeros(len(grid)))
    # A direction that carries signal holds at least part of a covariate.
    shares = _fit_mixture(1 - unfitted, fitted.sum(axis=1) / p, signal / p)
    kept = (signal > _NEGLIGIBLE_SHARE) | (shares > _NEGLIGIBLE_SHARE / p)
    grid, shares, signal = grid[kept], shares[kept], signal[kept]
    return Spectrum(
        eigenvalues=grid,
        shares=shares / shares.sum(),
        signal_shares=signal / signal.sum(),
        alignment=decomposition.alignment,
    )


def _compute_gram(study: Study) -> Array:
    """Compute XᵀX, or for a wide study XXᵀ, which has the same nonzero eigenvalues."""
    columns = study.sample.columns[1:]
    return columns.T @ columns if study.is_wide else study.grams.sum(axis=0)[1:, 1:]


def _compute_posterior(components: PrincipalComponents, is_inlier: Mask, profiles: Array) -> Array:
    """Compute the unnormalised posterior, with shape (alignments, shares), with the scale profiled out."""
    outside = components.degrees_of_freedom - len(components.eigenvalues)  # dimensions that hold only noise
    deviance = np.empty((len(profiles), len(_SHARES)))
    for row, profile in zip(deviance, profiles[:, is_inlier], strict=True):
        expected = 1 + _SHARES[:, None] * (profile - 1)
        scale = (1 / expected) @ components.squares[is_inlier] + components.residual_sum / (1 - _SHARES)
        row[:] = (
            np.log(expected).sum(axis=1)
            + outside * np.log1p(-_SHARES)
            + (outside + is_inlier.sum()) * np.log(scale)
        )
    deviance += _ALIGNMENT_STEPS[:, None] ** 2
    return np.exp((deviance.min() - deviance) / 2)


def _fit_mixture(kernel: Array, observed: Array, min_shares: Array) -> Array:
    """Fit shares of at least `min_shares` that sum to 1, with `kernel`·shares nearest to `observed`."""

    # Errors count relative to the nearer of 0 and 1, by at most 1,000. A last equation, with that weight,
    # makes the shares add up to 1.
    scale = 1 / np.minimum(observed, 1 - observed + 1e-3)
    rows = np.vstack([kernel * scale[:, None], np.full(len(min_shares), 1e3)])
    extra = nnls(rows, np.append(observed * scale, 1e3) - rows @ min_shares, maxiter=100 * len(min_shares))[0]
    return min_shares + extra
