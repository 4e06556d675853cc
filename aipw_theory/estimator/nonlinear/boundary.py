"""A jump of the treatment and the outcome along a boundary in several covariates, as at an eligibility rule.

The jump is expit(a polynomial in the covariates). Its coefficients maximise the Gaussian likelihood of both
variables, under a ridge that is relaxed in stages, so that the boundary moves first and then sharpens.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import orth

from aipw_theory.estimator.adjustment import AdjustedEstimate
from aipw_theory.estimator.linalg import LeastSquaresSolver
from aipw_theory.estimator.nonlinear.features import (
    ColumnLabel,
    FeatureName,
    filter_features,
    format_polynomial,
    rank_covariates,
)
from aipw_theory.estimator.nonlinear.selection import compute_z_score, standardise_index
from aipw_theory.numerics.logistic_integrals import expit
from aipw_theory.utils.arrays import Array, Index

_MAX_COVARIATES = 12
_POLYNOMIALS = ((_MAX_COVARIATES, 1), (4, 2), (2, 5))  # the number of covariates, and the degree
_COARSE_PRIOR_SDS, _FINE_PRIOR_SDS = (2, 10), (30, 100)  # of the coefficients of orthonormal terms
_MAX_COARSE_ROWS = 4000  # bounds the time of a search that finds nothing
_START_SD, _START_QUANTILES = 3, np.linspace(0.1, 0.9, 9)
_MAX_ITERATIONS, _MIN_IMPROVEMENT = 8, 1.0  # for each prior; in units of χ²
_STEP_SIZES = np.array([[4], [2], [1], [0.3]])
# The outcome's χ² must exceed a constant, and this much for each term. Fitting the noise gains less.
_MIN_CHI_SQUARE, _MIN_CHI_SQUARE_PER_TERM = 8, 2

type Polynomial = dict[tuple[int, ...], float]  # by the columns of each term, with 0 for a factor of 1


class _JumpLikelihood:
    """The likelihood of `responses`, of shape (2, n), that are linear in `columns` apart from one jump."""

    def __init__(self, responses: Array, columns: Array) -> None:
        self._basis = (LeastSquaresSolver.from_gram(columns @ columns.T).root.T @ columns).T
        self._responses = responses
        self._whitened = orth(self._compute_residuals(responses).T, 1e-9)

    def compute_gains(self, jumps: Array) -> Array:
        """Return twice the log-likelihood ratio of each of `jumps`, which have shape (..., n)."""
        residuals = self._compute_residuals(jumps)
        products = residuals @ self._whitened
        share = np.vecdot(products, products) / (np.vecdot(residuals, residuals) + 1e-9)
        return -len(self._basis) * np.log(np.maximum(1 - share, 1e-9))

    def choose_start(self, terms: Array) -> Array:
        """Return the best of a few level sets of the responses' fits on the orthonormal `terms`."""
        treatment, outcome = self._responses @ terms[1:].T
        shared = np.copysign(np.sqrt(np.abs(treatment * outcome)), treatment)  # terms that predict both
        slopes = np.array([treatment, outcome, shared])
        slopes *= _START_SD / (np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300)
        levels = np.quantile(slopes @ terms[1:], _START_QUANTILES, axis=1)
        starts = np.column_stack([-levels.ravel(), np.tile(slopes, (len(levels), 1))])
        return starts[self.compute_gains(expit(starts @ terms)).argmax()]

    def fit_coefficients(self, terms: Array, coefficients: Array, prior_sds: Sequence[float]) -> Array:
        """Improve the `coefficients` of `terms`, of shape (k, n), under each of `prior_sds` in turn."""
        for prior_sd in prior_sds:
            coefficients = self._run_gauss_newton(terms, coefficients, prior_sd)
        return coefficients

    def _run_gauss_newton(self, terms: Array, coefficients: Array, prior_sd: float) -> Array:
        jump = expit(coefficients @ terms)
        objective = self.compute_gains(jump) - coefficients @ coefficients / prior_sd**2
        for _ in range(_MAX_ITERATIONS):
            trials = coefficients + _STEP_SIZES * self._compute_step(terms, coefficients, jump, prior_sd)
            jumps = expit(trials @ terms)
            objectives = self.compute_gains(jumps) - np.vecdot(trials, trials) / prior_sd**2
            if objectives[best := objectives.argmax()] < objective + _MIN_IMPROVEMENT:
                break
            coefficients, jump, objective = trials[best], jumps[best], objectives[best]
        return coefficients

    def _compute_step(self, terms: Array, coefficients: Array, jump: Array, prior_sd: float) -> Array:
        """Regress the combination of the responses that jumps on the derivatives of its fit."""
        residual = self._compute_residuals(jump)
        heights = residual @ self._whitened / (residual @ residual + 1e-9)
        height = float(np.linalg.norm(heights)) + 1e-300
        errors = self._whitened @ heights / height - height * residual
        derivatives = np.vstack([terms * (height * jump * (1 - jump)), residual])
        projections = derivatives @ self._basis
        ridge = np.append(np.full(len(terms), max(errors @ errors, 1e-6) / len(jump) / prior_sd**2), 1e-9)
        hessian = derivatives @ derivatives.T - projections @ projections.T + np.diag(ridge)
        return np.linalg.solve(hessian, derivatives @ errors - ridge * np.append(coefficients, 0))[:-1]

    def _compute_residuals(self, values: Array) -> Array:
        return values - values @ self._basis @ self._basis.T


def find_boundary(
    adjusted: AdjustedEstimate, labels: Sequence[ColumnLabel], rows: Index
) -> tuple[Array, FeatureName] | None:
    """Return a standardised jump and its formula, if the outcome needs it beside the present features.

    It is fitted on `rows`. `labels` are those of the model's columns.
    """
    model, sample = adjusted.model, adjusted.model.sample
    for polynomial in _fit_polynomials(adjusted, labels, rows):
        values = _evaluate_monomials(polynomial, sample.columns, slice(None))
        jump = expit(np.array([*polynomial.values()]) @ values)
        scores = sample.sample_weight * model.fitted_rows * model.compute_residuals(jump) * adjusted.residuals
        threshold = _MIN_CHI_SQUARE + _MIN_CHI_SQUARE_PER_TERM * len(polynomial)
        if compute_z_score(scores, sample.clusters) ** 2 > threshold:
            name = f"boundary = expit({format_polynomial(polynomial, labels)})"
            return standardise_index(jump), FeatureName(name=name, factors=("boundary",))
    return None


def _fit_polynomials(
    adjusted: AdjustedEstimate, labels: Sequence[ColumnLabel], rows: Index
) -> list[Polynomial]:
    """Return the boundaries that lower the BIC, the best first. A curved one needs earlier features."""
    sample, features = adjusted.model.sample, filter_features(labels)
    first_feature, subset = 1 + adjusted.model.covariate_count, rows[:: -(-len(rows) // _MAX_COARSE_ROWS)]
    covariates, responses = sample.columns[:first_feature], np.array([sample.treatment, sample.outcome])
    screened = covariates.take(rows, axis=1)
    slopes = LeastSquaresSolver.from_gram(screened @ screened.T).solve(responses[:, rows] @ screened.T)
    candidates = [0, *rank_covariates(features, slopes[0])[:_MAX_COVARIATES]]
    slopes[:, candidates] = 0  # The other covariates' fit is subtracted once, to keep each iteration small.
    responses -= slopes @ covariates
    with_features = [*candidates, *range(first_feature, len(sample.columns))]

    @cache
    def build_likelihood(*, has_features: bool, is_coarse: bool) -> _JumpLikelihood:
        indices = subset if is_coarse else rows
        columns = sample.columns[np.ix_(with_features if has_features else candidates, indices)]
        return _JumpLikelihood(responses[:, indices], columns)

    results, coarse = [], build_likelihood(has_features=bool(features), is_coarse=True)
    for covariate_count, degree in _POLYNOMIALS if features else _POLYNOMIALS[:1]:
        monomials = list(combinations_with_replacement(candidates[: 1 + covariate_count], degree))
        values = _evaluate_monomials(monomials, sample.columns, subset)
        root = LeastSquaresSolver.from_gram(values @ values.T / len(subset)).root
        terms, penalty = root.T @ values, root.shape[1] * math.log(len(rows))
        # The features hide a jump that they approximate, but without them a smooth curve attracts the search.
        starts = [build_likelihood(has_features=False, is_coarse=True)]
        starts += [coarse] if features and degree == 1 else []
        fits = [item.fit_coefficients(terms, item.choose_start(terms), _COARSE_PRIOR_SDS) for item in starts]
        if (gains := coarse.compute_gains(expit(np.array(fits) @ terms))).max() > penalty / 2:
            fine = build_likelihood(has_features=True, is_coarse=False)
            terms = root.T @ _evaluate_monomials(monomials, sample.columns, rows)
            fitted = fine.fit_coefficients(terms, fits[gains.argmax()], _FINE_PRIOR_SDS)
            margin = float(fine.compute_gains(expit(fitted @ terms))) - penalty
            results.append((margin, dict(zip(monomials, (root @ fitted).tolist(), strict=True))))
    return [polynomial for margin, polynomial in sorted(results, key=lambda item: -item[0]) if margin > 0]


def _evaluate_monomials(monomials: Iterable[tuple[int, ...]], columns: Array, rows: Index | slice) -> Array:
    """Return each product of `columns` on `rows`, with shape (monomials, rows)."""
    return np.array([math.prod(columns[index, rows] for index in monomial) for monomial in monomials])
