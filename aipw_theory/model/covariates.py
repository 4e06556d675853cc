"""A spectrum as p covariates, and the directions of Z, z₁ and z₂.

See docs/guide/simulation.md, "What is drawn".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
lazy from scipy.linalg import toeplitz

from aipw_theory.model.design import Sparsity, Spectrum, make_aligned_spectrum
from aipw_theory.utils.arrays import Array, Index

_INDEX_COUNT = 3  # Z, z₁ and z₂: a block needs this many covariates to keep them orthogonal


@dataclass(frozen=True, kw_only=True)
class CovariateBasis:
    """Covariates as coordinates in the eigenbasis. Directions apply to the covariates divided by `scales`.

    Within each block of covariates, z₁ and z₂ have Z's share of the variance and are orthogonal to it. A
    block is one eigenvalue, or several adjacent ones where each has too few covariates.
    """

    scales: Array
    treatment: Array  # the unit vector of Z
    block_starts: Index

    @property
    def block_sizes(self) -> Index:
        """The number of covariates in each block."""
        return np.diff(self.block_starts, append=len(self.scales))

    def draw_directions(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """Draw the unit vectors of z₁ and z₂. With p = 2 they coincide; with p = 1, z₁ is 0 and z₂ is ±Z."""
        p, unit = len(self.scales), self._normalise_blocks(self.treatment)
        first, second = rng.standard_normal((2, p))
        if p == 1:
            return np.zeros(1), np.sign(second)
        first = self._normalise_blocks(self._project_out(first, unit))
        second = self._project_out(second, unit)
        second = self._normalise_blocks(self._project_out(second, first) if p > 2 else second)
        lengths = np.sqrt(self._sum_blocks(self.treatment**2))
        return lengths * first, lengths * second

    def compute_mean_square(self, vector: Array) -> float:
        """Return the mean of (vector·direction)² over the random directions that are orthogonal to Z."""
        orthogonal = self._project_out(vector, self._normalise_blocks(self.treatment))
        shares, squares = np.add.reduceat([self.treatment**2, orthogonal**2], self.block_starts, axis=1)
        return float(shares @ (squares / np.maximum(self.block_sizes - 1, 1)))

    def _sum_blocks(self, values: Array) -> Array:
        """Return each block's total of `values`, repeated for each of its covariates."""
        return np.repeat(np.add.reduceat(values, self.block_starts), self.block_sizes)

    def _normalise_blocks(self, vector: Array) -> Array:
        return vector / np.sqrt(self._sum_blocks(vector * vector) + 1e-300)

    def _project_out(self, vector: Array, unit: Array) -> Array:
        return vector - unit * self._sum_blocks(vector * unit)


@dataclass(frozen=True, kw_only=True)
class SparseIndices:
    """Covariates mixing·u with sparse coefficients, for independent u of variance 1."""

    directions: Array  # directions·u is Z, z₁ and z₂
    mixing: Array | None = None  # None if the covariates are u itself


def build_covariate_basis(spectrum: Spectrum, p: int) -> CovariateBasis:
    """Give each eigenvalue its rounded share of `p`. One that gets none passes its signal to the nearest."""
    if spectrum.correlation:
        rho, angle = abs(spectrum.correlation), (np.arange(p) + 0.5) * math.pi / p
        banded = (1 - rho * rho) / (1 - 2 * rho * np.cos(angle) + rho * rho)
        spectrum = make_aligned_spectrum(banded, np.ones(p), spectrum.alignment or 0.0)
    eigenvalues, inverse = np.unique(spectrum.eigenvalues, return_inverse=True)
    shares, signal = np.bincount(inverse, spectrum.shares), np.bincount(inverse, spectrum.signal_shares)
    counts = np.diff(np.rint(np.cumsum(shares) * p), prepend=0).astype(np.intp)
    kept, counts = eigenvalues[counts > 0], counts[counts > 0]
    signal = np.bincount(np.searchsorted(np.sqrt(kept[1:] * kept[:-1]), eigenvalues), signal)
    scales, treatment = np.sqrt(np.repeat([kept, signal / counts], counts, axis=1))
    return CovariateBasis(scales=scales, treatment=treatment, block_starts=_find_block_starts(counts))


def build_sparse_indices(
    spectrum: Spectrum, sparsity: Sparsity, indices_used: Sequence[bool], basis: CovariateBasis
) -> SparseIndices:
    """Give each index in use a run of adjacent covariates, as far as possible from the other runs."""
    coefficients, p = sparsity.coefficients, len(basis.scales)
    used, directions = np.flatnonzero(indices_used), np.zeros((_INDEX_COUNT, p))
    for position, index in enumerate(used):
        start = position * (p // len(used))
        directions[index, start : start + len(coefficients)] = coefficients
    if spectrum.correlation == 0:
        return SparseIndices(directions=directions)
    if spectrum.correlation and spectrum.alignment == 1:
        # The Cholesky factor of ρ^|i − j|: each covariate is ρ times the last, plus an innovation.
        mixing = toeplitz(spectrum.correlation ** np.arange(p), np.zeros(p))
        mixing[:, 1:] *= math.sqrt(1 - spectrum.correlation**2)
    else:
        # Random eigenvectors, except that the sparse coefficients get the signal's shares of the spectrum.
        rng = np.random.default_rng(0)
        targets = np.array([basis.treatment, *basis.draw_directions(rng)])[used] / basis.scales
        covariate_frame, eigenvector_frame = (
            _orthonormalise_rows(np.vstack([leading, rng.standard_normal((p - len(used), p))]))
            for leading in (directions[used], targets)
        )
        mixing = covariate_frame.T @ eigenvector_frame * basis.scales
    # Correlation between the runs would change the outcome's sd and its confounding, so it is removed.
    directions[used] = _orthonormalise_rows(directions[used] @ mixing)
    return SparseIndices(directions=directions, mixing=mixing)


def _find_block_starts(counts: Index) -> Index:
    """Cut runs of rare eigenvalues into blocks. The remainder of a run joins the previous block."""
    starts, end = [], 0
    for is_common, run in groupby(counts.tolist(), lambda count: count >= _INDEX_COUNT):
        start = end
        for count in run:
            end += count
            if is_common or end - start >= _INDEX_COUNT:
                starts.append(start)
                start = end
    return np.array([0, *starts[1:]])


def _orthonormalise_rows(vectors: Array) -> Array:
    """Apply Gram–Schmidt to the rows of `vectors`."""
    basis, triangle = np.linalg.qr(vectors.T)
    return (basis * np.where(triangle.diagonal() < 0, -1, 1)).T
