"""The bias that the nonlinear step leaves, estimated from neighbouring rows.

That bias is Σ weight·(the outcome model's error). The mean residual of the other rows in a row's cell of a
quantile grid estimates that error, and has mean 0 where the outcome model is correct.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from aipw_theory.estimator.adjustment import AdjustedEstimate
from aipw_theory.estimator.linalg import LeastSquaresSolver
from aipw_theory.estimator.nonlinear.features import FeatureName, compute_centred_ranks, rank_covariates
from aipw_theory.estimator.nonlinear.screening import FeatureScreen
from aipw_theory.estimator.nonlinear.selection import compute_z_score, get_orientation
from aipw_theory.utils.arrays import Array, Index

FEW_FEATURES = 4  # up to this many are taken to be the true model; more are the start of a truncated series
_MAX_COVARIATES = 4  # each subset of up to three of them has a grid
_ROWS_PER_CELL = 8
_GRID_BIAS_FACTOR = 2  # a grid resolves about half of a jump along a boundary
# The z statistic that noise explains. It is lower for a bias with the sign of the one already removed.
_Z_THRESHOLD, _SAME_SIGN_Z_THRESHOLD = 3, 2
# No grid resolves a step that is misplaced by a few rows. Each feature beyond FEW_FEATURES is allowed the
# bias of this many rows, up to a share of the bias removed.
_MISFIT_ROWS_PER_FEATURE, _MAX_MISFIT_SHARE = 3, 0.15


def estimate_residual_bias(
    adjusted: AdjustedEstimate, features: Sequence[FeatureName], screen: FeatureScreen
) -> float:
    """Return the size of the effect's remaining bias, shrunk to 0 unless it is significant."""
    model, sample, rows = adjusted.model, adjusted.model.sample, screen.rows
    screened = sample.columns[: 1 + model.covariate_count].take(rows, axis=1)
    treatment = sample.treatment[rows]
    coefficients = LeastSquaresSolver.from_gram(screened @ screened.T).solve(screened @ treatment)
    unexplained = treatment - coefficients @ screened
    sum_of_squares = float(unexplained @ unexplained) + 1e-300
    removed_bias = float(unexplained @ adjusted.predictions[0, rows]) / sum_of_squares
    indices = rank_covariates(features, coefficients)[:_MAX_COVARIATES]
    ranks = np.array([compute_centred_ranks(sample.columns[i], np.sort(screened[i])) for i in indices])
    ranks = 0.5 + ranks * [[get_orientation(screened[i])] for i in indices]
    del screened  # the grids below set the peak memory of `estimate`
    weights, residuals = adjusted.signed_weights, adjusted.residuals
    sample_weight = sample.sample_weight * model.fitted_rows
    row_values = np.array([weights, sample_weight, sample_weight * residuals])

    def compute_shrunk_square(terms: Array, subset: Index | slice) -> float:
        """Return the squared sum of `terms`, minus the part that noise explains."""
        z_score = compute_z_score(terms, None if sample.clusters is None else sample.clusters[subset])
        threshold = _SAME_SIGN_Z_THRESHOLD if z_score * removed_bias > 0 else _Z_THRESHOLD
        return float(terms.sum()) ** 2 * (1 - threshold**2 / (z_score**2 + 1e-300))

    grids = [list(grid) for size in (1, 2, 3) for grid in combinations(range(len(indices)), size)]
    screened_ranks, screened_values = ranks[:, rows], row_values[:, rows] * screen.inflation
    grid_terms = (_compute_terms(screened_ranks[grid], screened_values) for grid in grids)
    biases = [compute_shrunk_square(terms, rows) for terms in grid_terms]
    best_ranks = ranks[grids[biases.index(max(biases))]]
    terms = np.mean([_compute_terms(best_ranks, row_values, offset) for offset in (0, 1 / 3, 2 / 3)], axis=0)
    row_bias = float(np.linalg.norm(weights * residuals)) / math.sqrt(sample.row_count)
    misfit = _MISFIT_ROWS_PER_FEATURE * max(len(features) - FEW_FEATURES, 0) * row_bias
    grid_bias = _GRID_BIAS_FACTOR * math.sqrt(max(compute_shrunk_square(terms, slice(None)), 0))
    return math.hypot(grid_bias, min(misfit, _MAX_MISFIT_SHARE * abs(removed_bias)))


def _compute_terms(ranks: Array, row_values: Array, offset: float = 0) -> Array:
    """Return each residual's term of Σ weight·(leave-one-out cell mean), with cells shifted by `offset`."""
    weights, sample_weight, weighted_residuals = row_values
    bin_count = (len(weights) / _ROWS_PER_CELL) ** (1 / len(ranks))
    bins = (ranks * bin_count + offset).astype(np.intp)
    cells = np.ravel_multi_index(tuple(bins), (int(bin_count) + 2,) * len(ranks))
    neighbour_weight = np.bincount(cells, sample_weight)[cells] - sample_weight
    shares = weights / np.where(neighbour_weight > 1e-9, neighbour_weight, np.inf)
    return (np.bincount(cells, shares)[cells] - shares) * weighted_residuals
