"""The linear algebra of least squares: the solver, and leverage corrections for rows and clusters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpotrf, dtrtri

from aipw_theory.utils.arrays import Array, Index

RANK_TOLERANCE = 1e-10  # a combination of unit-variance columns with less variance counts as constant
_FULL_LEVERAGE = 1 - 1e-6  # above it, the residual is rounding error
_SMALL_LEVERAGE = 0.03  # summed over a cluster; below it the binomial series needs at most six terms
_CHUNK_ROWS = 4096  # few enough that a copy is small, and enough that a matrix product is efficient


@dataclass(frozen=True)
class LeastSquaresSolver:
    """A solver of normal equations. root·rootᵀ is a generalised inverse of their Gram matrix."""

    root: Array  # shape (columns, rank)

    @classmethod
    def from_gram(cls, gram: Array) -> Self:
        """Factorise `gram`, whose row and column 0 are the intercept's.

        A singular matrix gives the minimum-norm coefficients, so a constant column gets a coefficient of 0,
        and the order of the columns does not matter.
        """
        total_weight = gram[0, 0]
        root = compute_cholesky_root(gram)
        if root is not None and np.vecdot(root, root).max() * total_weight * RANK_TOLERANCE < 1:
            return cls(root)
        mean = gram[0, 1:] / total_weight
        variances, directions = np.linalg.eigh(gram[1:, 1:] / total_weight - np.outer(mean, mean))
        spanned = variances > RANK_TOLERANCE
        root = np.zeros((len(gram), 1 + spanned.sum()))
        root[1:, 1:] = directions[:, spanned] / np.sqrt(variances[spanned])
        root[0] = np.append(1, -mean @ root[1:, 1:])
        return cls(root / np.sqrt(total_weight))

    @property
    def rank(self) -> int:
        """The number of coefficients that the rows determine."""
        return self.root.shape[1]

    @property
    def inverse(self) -> Array:
        """The generalised inverse of the Gram matrix."""
        return self.root @ self.root.T

    def solve(self, moments: Array) -> Array:
        """Return the coefficients for `moments`, which is Σ weight·value·x with shape (..., columns)."""
        return moments @ self.root @ self.root.T

    def compute_residuals(self, columns: Array, values: Array) -> Array:
        """Return `values`, of shape (..., n), minus their unweighted fit on `columns`."""
        return values - self.solve(values @ columns.T) @ columns


@dataclass(frozen=True, kw_only=True)
class Hc2Residuals:
    """Least-squares residuals, corrected for leverage."""

    residuals: Array  # divided by √(1 − leverage), so that their squares are unbiased for constant noise
    gain: Array  # the factor applied to each square; 0 for a row that is fitted exactly
    variance: float  # of the noise, pooled over the rows


def compute_cholesky_root(matrix: Array) -> Array | None:
    """Return the upper triangular R with R·Rᵀ = matrix⁻¹, or None if `matrix` is not positive definite.

    On a large matrix SciPy's LAPACK starts a second BLAS thread pool, which competes with NumPy's. Recursing
    on halves keeps the LAPACK calls small, and leaves the remaining work to NumPy's products.
    """
    if len(matrix) < 64:
        factor, failed = dpotrf(matrix, clean=True)
        return None if failed else dtrtri(factor, overwrite_c=True)[0]
    half = len(matrix) // 2
    if (first := compute_cholesky_root(matrix[:half, :half])) is None:
        return None
    coupling = matrix[half:, :half] @ first
    if (second := compute_cholesky_root(matrix[half:, half:] - coupling @ coupling.T)) is None:
        return None
    root = np.zeros_like(matrix)
    root[:half, :half], root[half:, half:] = first, second
    root[:half, half:] = first @ (coupling.T @ -second)
    return root


def compute_weighted_gram(columns: Array, weights: Array) -> Array:
    """Return Σ weightᵢ·xᵢxᵢᵀ for `columns` of shape (k, n) and `weights` ≥ 0, without a full copy."""
    gram = np.zeros((len(columns), len(columns)))
    for rows in split_row_chunks(columns.shape[1]):
        scaled = columns[:, rows] * np.sqrt(weights[rows])
        gram += scaled @ scaled.T
    return gram


def split_row_chunks(row_count: int) -> list[slice]:
    """Return slices that cover `row_count` rows."""
    return [slice(start, start + _CHUNK_ROWS) for start in range(0, row_count, _CHUNK_ROWS)]


def sum_by_cluster(values: Array, clusters: Index) -> Array:
    """Sum `values`, of shape (k, n), within `clusters`."""
    return np.array([np.bincount(clusters, variable) for variable in values])


def sum_basis_by_cluster(basis: Array, weights: Array, clusters: Index, cluster_count: int) -> Array:
    """Return Σ weightᵢ·basis[i] within each cluster, with shape (cluster_count, rank)."""
    indices = clusters, np.arange(len(basis))
    return sparse.csr_array((weights, indices), (cluster_count, len(basis))) @ basis


def apply_hc2_correction(residuals: Array, leverage: Array) -> Hc2Residuals:
    """Correct `residuals` for their `leverage`, as in MacKinnon and White's HC2."""
    informative = leverage < _FULL_LEVERAGE
    residual_share = np.where(informative, 1 - leverage, 1)
    variance = float(residuals @ residuals / max(np.sum(1 - leverage), 1))
    # A row that its own dummy fits exactly has no information on its noise, and gets the pooled sd. The sign
    # follows the outcome's, as every other residual's does.
    imputed = math.copysign(math.sqrt(variance), residuals[informative.argmax()])
    corrected = np.where(informative, residuals / np.sqrt(residual_share), imputed)
    return Hc2Residuals(residuals=corrected, gain=informative / residual_share, variance=variance)


def apply_cr2_correction(basis: Array, values: Array, clusters: Index) -> tuple[Array, Array]:
    """Return (I − H)^(−½)·values for `values` of shape (n, k), with H as in `solve_leave_cluster_out`.

    A direction that one cluster alone determines has no residual, and is dropped. The second array is the
    sum of squares that each column loses in this way.
    """
    corrected, dropped = np.empty_like(values), np.zeros(values.shape[1])
    for rows in iter_cluster_blocks(clusters):
        block = basis[rows]
        if (max_leverage := np.einsum("ijk,ijk->i", block, block).max()) < _SMALL_LEVERAGE:
            # The binomial series is several times faster than many small eigenproblems.
            term = total = values[rows]
            for power in range(1, math.ceil(math.log(1e-10) / math.log(max_leverage + 1e-300))):
                term = block @ (block.mT @ term) * (1 - 0.5 / power)
                total = total + term
            corrected[rows] = total
            continue
        if rows.shape[1] <= basis.shape[1]:
            leverages, directions = np.linalg.eigh(block @ block.mT)
        else:
            leverages, rotation = np.linalg.eigh(block.mT @ block)
            directions = block @ rotation / np.sqrt(np.maximum(leverages, 1e-12))[:, None]
        gains = (leverages < _FULL_LEVERAGE) / np.sqrt(1 - np.minimum(leverages, _FULL_LEVERAGE)) - 1
        components = directions.mT @ values[rows]
        corrected[rows] = values[rows] + directions @ (gains[..., None] * components)
        dropped += np.sum(components[leverages >= _FULL_LEVERAGE] ** 2, axis=0)
    return corrected, dropped


def solve_leave_cluster_out(basis: Array, values: Array, clusters: Index) -> Array:
    """Return (I − H)⁻¹·values, where H is basis·basisᵀ restricted to pairs of rows in one cluster."""
    solution = np.empty_like(values)
    for rows in iter_cluster_blocks(clusters):
        block, right = basis[rows], values[rows][..., None]
        if rows.shape[1] <= basis.shape[1]:
            outer = (1 + 1e-9) * np.eye(rows.shape[1]) - block @ block.mT
            solution[rows] = np.linalg.solve(outer, right)[..., 0]
        else:
            inner = (1 + 1e-9) * np.eye(basis.shape[1]) - block.mT @ block
            solution[rows] = (right + block @ np.linalg.solve(inner, block.mT @ right))[..., 0]
    return solution


def iter_cluster_blocks(clusters: Index) -> Iterator[Index]:
    """Yield the row indices of all clusters of one size, with shape (clusters, size), for each size."""
    sizes = np.bincount(clusters)[clusters]
    order = np.lexsort((clusters, sizes))
    for rows in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
        yield rows.reshape(-1, sizes[rows[0]])
