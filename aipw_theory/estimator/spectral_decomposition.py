"""Column selection and the eigendecomposition of XXᵀ, for the spectral estimator (docs/guide/wide.md)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import eigh, orth

from aipw_theory.exceptions import NoAnswerError
from aipw_theory.model.estimator import MIN_SPECTRAL_DEGREES_OF_FREEDOM
from aipw_theory.utils.arrays import Array, Index

type RowTransform = Callable[[Array], Array]

_BLOCK_COLUMN_COUNT = 1024  # bounds the double-precision temporaries
_RANK_TOLERANCE = 1e-9
_MAX_INTRACLASS_CORRELATION = 0.99
_VARIANCE_RATIOS = np.array([0.0, 0.3, 1.0, 4.0])  # dense signal to noise; one selection path for each
_MAX_STEPS_WITHOUT_IMPROVEMENT = 12
_MIN_ROWS_PER_COLUMN = 8
_COLLINEARITY_TOLERANCE = 1e-4  # of a column's squared norm, in single precision
_PENALTY_OFFSET = 2.0  # added to 2·log(p), because each column has two coefficients


@dataclass(frozen=True, kw_only=True)
class SpectralDecomposition:
    """The m directions of row space that are orthogonal to the controls and to the selected columns."""

    eigenvalues: Array  # m, with mean 1 unless all are 0
    eigenvectors: Array  # n × m
    projected_basis: Array  # n × (n − m), orthonormal: the controls first, then the selected columns
    selected: Index
    responses: Array  # 2 × n: the treatment and the outcome, with the controls projected out
    cluster_indicators: sparse.csr_array  # clusters × n; the identity for independent rows


def decompose_covariates(
    covariates: Array, responses: Array, controls: Array | None = None, clusters: Index | None = None
) -> SpectralDecomposition:
    """Select `covariates` (n × p) for the `responses` (2 × n), and decompose the other, standardised ones.

    The intercept and the `controls` (n × k, of any rank), such as fixed-effect dummies, are always projected
    out. `clusters` has each row's code: 0, 1, …
    """
    row_count = len(covariates)
    rows = np.arange(row_count)
    indicators = sparse.csr_array((np.ones(row_count), (rows if clusters is None else clusters, rows)))
    basis = np.full((row_count, 1), row_count**-0.5)
    if controls is not None:
        basis = np.hstack([basis, orth(_standardize_columns(controls, basis), _RANK_TOLERANCE)])
    if (rank := row_count - basis.shape[1]) < MIN_SPECTRAL_DEGREES_OF_FREEDOM:
        raise NoAnswerError(
            f"The table has {rank} residual degrees of freedom after its intercept and fixed effects; "
            f"the spectral method needs {MIN_SPECTRAL_DEGREES_OF_FREEDOM}.",
            limit=MIN_SPECTRAL_DEGREES_OF_FREEDOM,
        )
    transform: RowTransform = np.asarray
    if indicators.shape[0] < row_count:
        transform = _build_quasi_demeaning(covariates, basis, indicators)
        basis = np.linalg.qr(transform(basis)).Q
    columns, gram = np.empty(covariates.shape, np.float32, order="F"), np.zeros((row_count, row_count))
    for window in _list_blocks(covariates):
        columns[:, window] = block = _standardize_columns(covariates[:, window], basis, transform)
        gram += block @ block.T
    gram *= rank / max(np.trace(gram), 1)
    residuals = _residualize_columns(responses.T, basis, transform).T
    selected = np.array(_select_columns(columns, gram, residuals, rank), dtype=int)
    del columns
    selected_basis = np.linalg.qr(_standardize_columns(covariates[:, selected], basis, transform)).Q
    projected = np.hstack([basis, selected_basis])
    # With P = QQᵀ for Q = `projected`, form (I − P)·gram·(I − P) − P: its first eigenvectors span Q.
    update = gram @ projected
    update -= projected @ (projected.T @ update - np.eye(projected.shape[1])) / 2
    gram -= np.hstack([update, projected]) @ np.hstack([projected, update]).T
    eigenvalues, eigenvectors = eigh(gram.T, driver="evd", overwrite_a=True)
    eigenvalues = np.where(eigenvalues > _RANK_TOLERANCE, eigenvalues, 0)[projected.shape[1] :]
    return SpectralDecomposition(
        eigenvalues=eigenvalues / (eigenvalues.mean() or 1),
        eigenvectors=eigenvectors[:, projected.shape[1] :],
        projected_basis=projected,
        selected=selected,
        responses=residuals,
        cluster_indicators=indicators,
    )


def _build_quasi_demeaning(covariates: Array, basis: Array, indicators: sparse.csr_array) -> RowTransform:
    """Return the random-effects transform that removes the covariates' mean intraclass correlation.

    Without it the cluster means are the leading eigenvectors, and clustered noise is mistaken for signal.
    """
    sizes, total, between = indicators.sum(axis=1), 0.0, 0.0
    for window in _list_blocks(covariates):
        block = _standardize_columns(covariates[:, window], basis)
        total += np.sum(block**2)
        between += np.sum((indicators @ block) ** 2)
    correlation = (between / max(total, 1) - 1) * sizes.sum() / (sizes @ (sizes - 1))
    correlation = np.clip(correlation, 0, _MAX_INTRACLASS_CORRELATION)
    shrinkage = (1 - (1 + sizes * correlation / (1 - correlation)) ** -0.5) / sizes
    return lambda values: values - indicators.T @ (shrinkage[:, None] * (indicators @ values))


def _list_blocks(covariates: Array) -> list[slice]:
    starts = range(0, covariates.shape[1], _BLOCK_COLUMN_COUNT)
    return [slice(start, start + _BLOCK_COLUMN_COUNT) for start in starts]


def _residualize_columns(columns: Array, basis: Array, transform: RowTransform) -> Array:
    """Return the residuals of `columns` on the orthonormal `basis`; exactly 0 for a column in its span."""
    residuals = transform(columns - columns[0])
    initial_norms = np.einsum("ij,ij->j", residuals, residuals)
    residuals -= basis @ (basis.T @ residuals)
    residuals[:, np.einsum("ij,ij->j", residuals, residuals) <= _RANK_TOLERANCE**2 * initial_norms] = 0
    return residuals


def _standardize_columns(columns: Array, basis: Array, transform: RowTransform = np.asarray) -> Array:
    """Return the residuals of `columns` on the orthonormal `basis`, scaled to unit norm unless they are 0."""
    residuals = _residualize_columns(columns, basis, transform)
    norms = np.sqrt(np.einsum("ij,ij->j", residuals, residuals))
    residuals /= np.where(norms > 0, norms, 1)
    return residuals


def _select_columns(columns: NDArray[np.float32], gram: Array, responses: Array, rank: int) -> list[int]:
    """Return the sorted indices of the `columns` (n × p) that predict the `responses` (2 × n).

    Each path is generalised least squares with row covariance I + h·`gram`, so that a column is not selected
    for its correlation with a dense signal. The criterion is the bivariate Gaussian likelihood, which is
    invariant to adding a multiple of the treatment to the outcome. `rank` is the dimension of the subspace
    that the inputs lie in, and `gram` has mean eigenvalue 1 on it.
    """
    eigenvalues, eigenvectors = eigh(gram.astype(np.float32), driver="evd", overwrite_a=True)
    columns = eigenvectors.T @ columns
    scales = (1 + _VARIANCE_RATIOS[:, None] * eigenvalues.clip(0)) ** -0.5
    residuals = (np.linalg.qr(responses.T).Q.T @ eigenvectors) * scales[:, None]
    initial_norms = np.array(
        [np.einsum("i,ij,ij->j", row, columns, columns) for row in (scales**2).astype(np.float32)]
    )
    norms = initial_norms.astype(float)
    max_steps = rank // _MIN_ROWS_PER_COLUMN
    bases = np.zeros((len(scales), max_steps + 1, len(gram)))
    paths = np.zeros((max_steps + 1, len(scales)), dtype=int)
    penalties = -4 * np.log(scales).sum(axis=1)
    best_criterion, best_step, selected = np.inf, 0, paths[:0, 0]
    for step in range(max_steps + 1):
        moments = residuals @ residuals.mT + 1e-12 * np.eye(2)
        criteria = rank * np.linalg.slogdet(moments).logabsdet + penalties
        criteria += step * (2 * math.log(columns.shape[1]) + _PENALTY_OFFSET)
        if criteria.min() < best_criterion:
            best_criterion, best_step, selected = criteria.min(), step, paths[:step, criteria.argmin()]
        if step - best_step == _MAX_STEPS_WITHOUT_IMPROVEMENT:
            break
        whitened = np.linalg.solve(np.linalg.cholesky(moments), residuals)
        vectors = np.concatenate([whitened, bases[:, step - 1, None]], axis=1) * scales[:, None]
        vectors = vectors.astype(np.float32).reshape(-1, len(gram))
        products = (vectors @ columns).reshape(len(scales), 3, -1) ** 2
        norms -= products[:, 2]
        is_candidate = norms > _COLLINEARITY_TOLERANCE * initial_norms
        if not is_candidate.any(axis=1).all():
            break
        gains = (products[:, 0] + products[:, 1]) / np.where(is_candidate, norms, np.inf)
        paths[step] = gains.argmax(axis=1)
        direction = columns[:, paths[step]].T * scales
        direction -= np.vecmat(np.matvec(bases[:, :step], direction), bases[:, :step])
        bases[:, step] = direction = direction / np.linalg.norm(direction, axis=1, keepdims=True)
        residuals -= np.matvec(residuals, direction)[..., None] * direction[:, None]
    return sorted(selected.tolist())
