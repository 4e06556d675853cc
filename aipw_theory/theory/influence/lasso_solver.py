"""Many lassos with one covariance matrix, solved together on fixed draws by Douglas–Rachford splitting.

The covariates are x = mixing·u, as in `simulate`. Vectors are in the whitened coordinates u, and have shape
(..., design, term, fit, draw, coordinate).
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import bandwidth, inv

from aipw_theory.model.covariates import build_covariate_basis, build_sparse_indices
from aipw_theory.model.design import Sparsity, Spectrum
from aipw_theory.utils.arrays import Array, make_slices

ANGLE_COUNT = 12  # draws on each circle; Q is interpolated between the correlations cos(2πk/12)
_SEED = 0
_CIRCLE_COUNTS = (64, 8), (128, 4), (800, 2)  # The maximum p for each count, beyond which there is one.
_JOINT_DRAWS_PER_CIRCLE = 4
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_SHUFFLE_SIZE = 32  # adjacent coordinates
_RELAXATION = 0.85  # 1 is Peaceman–Rachford splitting, which can fail to converge
_MAX_ITERATIONS = 20_000
# The step size starts at the mean eigenvalue, 1. It changes by `_STEP_RATIO` if the share of a squared step
# that lies on the support is outside `_SUPPORT_SHARES`. Convergence needs the changes to end.
_STEP_RATIO, _MIN_STEP_SIZE, _SUPPORT_SHARES = 4.0, 1e-3, (0.3, 0.85)
_ADAPTATION_INTERVAL, _MAX_ADAPTATION_ITERATIONS = 15, 300
_MIN_BLOCK_SIZE = 32  # columns of a banded matrix; this affects only time
_NEGLIGIBLE_ENTRY = {"float32": 1e-8, "float64": 1e-15}  # in a matrix of unit scale

type Vectors = NDArray[np.floating[Any]]


class _BandedMatrix:
    """A square matrix in blocks of columns, each cut to the band of rows that are not negligible.

    A `correlation` makes every operator banded, so a product takes O(p). A dense matrix is one block.
    """

    def __init__(self, matrix: Vectors, dtype: str) -> None:
        is_kept = abs(matrix) > _NEGLIGIBLE_ENTRY[dtype]
        lower, upper = bandwidth(is_kept)
        self.blocks: list[tuple[slice, slice, Vectors]] = []
        for columns in make_slices(len(matrix), max(lower + 1, upper + 1, _MIN_BLOCK_SIZE)):
            rows = slice(max(columns.start - upper, 0), columns.stop + lower)
            block = matrix[rows, columns] * is_kept[rows, columns]  # Subnormal products are slow.
            self.blocks.append((rows, columns, block.astype(dtype, copy=False)))

    def multiply_rows(self, vectors: Vectors) -> Vectors:
        """Return `vectors` @ self. One matrix product for each block is faster than a stack of them."""
        flat = vectors.reshape(-1, vectors.shape[-1])
        product = np.empty(flat.shape, flat.dtype)
        for rows, columns, block in self.blocks:
            np.matmul(flat[:, rows], block, out=product[:, columns])
        return product.reshape(vectors.shape)


class LassoSolver:
    """The lassos on the `p` covariates that `build_sparse_indices` gives, and the fixed draws of their noise.

    Attributes:
        directions: The unit vectors of Z, z₁ and z₂, or 0 for an index that is not used.
        circle_draws: Standard normals of shape (replicate, 1, 1, angle × circle, coordinate).
        joint_draws: Independent standard normals of shape (t or u, replicate, 1, fit, draw, coordinate).
    """

    def __init__(
        self,
        spectrum: Spectrum,
        sparsity: Sparsity,
        used: tuple[bool, ...],
        p: int,
        dtype: str,
        replicate_count: int,
    ) -> None:
        indices = build_sparse_indices(spectrum, sparsity, used, build_covariate_basis(spectrum, p))
        assert indices.mixing is not None
        self._dtype, self._exact_mixing = dtype, indices.mixing / math.sqrt(spectrum.mean)
        self._mixing = _BandedMatrix(self._exact_mixing, dtype)
        self._covariance = _BandedMatrix(self._exact_mixing.T, "float64").multiply_rows(self._exact_mixing)
        self.directions: Vectors = (indices.directions * (abs(indices.directions) > 1e-15)).astype(dtype)
        self._operators: dict[float, tuple[_BandedMatrix, _BandedMatrix]] = {}
        circle_count = next((count for max_p, count in _CIRCLE_COUNTS if p <= max_p), 1)
        self.circle_draws: Vectors = _draw_circles(p, replicate_count, circle_count).astype(dtype, order="C")
        shape = p, 2, replicate_count, 1, 3, _JOINT_DRAWS_PER_CIRCLE * circle_count
        draws = np.moveaxis(np.random.default_rng(_SEED).standard_normal(shape), 0, -1)
        draws -= draws.mean(axis=-2, keepdims=True)
        draws /= draws.std(axis=(-2, -1), keepdims=True)
        self.joint_draws: Vectors = draws.astype(dtype, order="C")

    def solve(
        self, inputs: Vectors, gain: Vectors, cutoff: Vectors | None, state: Vectors | None, tolerance: Array
    ) -> tuple[Vectors, Vectors]:
        """Return mixingᵀ·argmin(½·vᵀΣv − `inputs`·mixingᵀv + penalty), and the `state` for a warm start.

        The penalty's prox is z ↦ `gain`·soft(z, `cutoff`). `tolerance` bounds the root mean square step, and
        has the axes before the draws. A fit that does not converge is NaN.
        """
        max_norm = tolerance**2 * math.prod(inputs.shape[-2:])
        fitted, new_state, previous = np.empty_like(inputs), np.empty_like(inputs), None
        problem = inputs, gain, cutoff
        for term, fit in np.ndindex(inputs.shape[-4:-2]):  # Fits converge at different rates.
            block = np.s_[..., term, fit, :, :]
            # Symmetric arms pose one problem twice.
            if previous and all(
                np.array_equal(part[block], part[previous]) for part in problem if part is not None
            ):
                fitted[block], new_state[block] = fitted[previous], new_state[previous]
                continue
            penalty = gain[block], None if cutoff is None else cutoff[block]
            start = None if state is None else state[block].copy()
            new_state[block] = z = self._iterate(inputs[block], start, max_norm[..., term, fit], *penalty)
            fitted[block], previous = self._mixing.multiply_rows(_apply_prox(z, *penalty)), block
        return fitted, new_state

    def _iterate(
        self, inputs: Vectors, z: Vectors | None, max_norm: Array, gain: Vectors, cutoff: Vectors | None
    ) -> Vectors:
        """Return the converged state of one fit, starting from any `z`. Both are for the step size ρ = 1."""
        if not gain.any():
            return np.zeros_like(inputs)
        step_size, (input_map, reflection) = 1.0, self._get_operators(1.0)
        offset = input_map.multiply_rows(inputs)
        z = offset.copy() if z is None else z
        for iteration in range(1, _MAX_ITERATIONS + 1):
            step = reflection.multiply_rows(_apply_prox(z, 2 * gain, cutoff) - z)
            step += offset
            step -= _RELAXATION * z
            z += step
            if not (step_size * sum_products(step, step) > max_norm).any():
                fitted = _apply_prox(z, gain, cutoff)
                return fitted + (z - fitted) * step_size
            if iteration % _ADAPTATION_INTERVAL or iteration > _MAX_ADAPTATION_ITERATIONS:
                continue
            # Small eigenvalues slow the support's convergence, unless ρ is small. Large ones slow the rest.
            fitted = _apply_prox(z, gain, cutoff)
            support_share = float(np.vdot(step[fitted != 0], step[fitted != 0]) / np.vdot(step, step))
            ratio = _STEP_RATIO ** (
                (support_share < _SUPPORT_SHARES[0]) - (support_share > _SUPPORT_SHARES[1])
            )
            if ratio != 1 and _MIN_STEP_SIZE <= step_size * ratio <= 1:
                step_size, z = step_size * ratio, fitted + (z - fitted) / ratio
                gain = gain * ratio / (gain * ratio + 1 - gain)
                cutoff = None if cutoff is None else cutoff / ratio
                input_map, reflection = self._get_operators(step_size)
                offset = input_map.multiply_rows(inputs)
        return z * np.nan

    def _get_operators(self, step_size: float) -> tuple[_BandedMatrix, _BandedMatrix]:
        """Return the relaxed maps 2·mixingᵀ·(Σ + ρ)⁻¹ and 2ρ·(Σ + ρ)⁻¹ − I, where ρ is `step_size`."""
        if step_size not in self._operators:
            resolvent: Array = np.zeros(self._covariance.shape)
            # The inverse decays faster than Σ, so each block of its columns needs only that block's rows.
            for rows, columns, _ in _BandedMatrix(self._covariance, self._dtype).blocks:
                local = self._covariance[rows, rows]
                inverse = inv(local + step_size * np.eye(len(local)), assume_a="pos")
                resolvent[rows, columns] = inverse[:, columns.start - rows.start : columns.stop - rows.start]
            resolvent *= 2 * _RELAXATION
            input_map = _BandedMatrix(resolvent, "float64").multiply_rows(self._exact_mixing.T)
            resolvent *= step_size
            resolvent[np.diag_indices(len(resolvent))] -= _RELAXATION
            self._operators[step_size] = (
                _BandedMatrix(input_map, self._dtype),
                _BandedMatrix(resolvent, self._dtype),
            )
        return self._operators[step_size]


get_lasso_solver = lru_cache(maxsize=2)(LassoSolver)  # One takes O(p³) to build, and 500 MB at the maximum p.


def _draw_circles(p: int, replicate_count: int, circle_count: int) -> Array:
    """Return g·cos φ + g′·sin φ at equally spaced φ, for `circle_count` pairs of standard normal vectors.

    Each coordinate's radius √(g² + g′²) is stratified over the circles. Apart from a common scale, its draws
    are the same for every `p`, which keeps a curve along p smooth.
    """
    rng, shape = np.random.default_rng(_SEED + 1), (replicate_count, circle_count)
    start = rng.random(shape)
    keys, ranks, phases = np.moveaxis(rng.random((p + -p % _SHUFFLE_SIZE, 3, *shape)), 1, 0)
    # A position within its stratum has low discrepancy over the coordinates. Without the shuffle, adjacent
    # radii would be negatively correlated, and the noise of correlated covariates would have light tails.
    order = keys.reshape(-1, _SHUFFLE_SIZE, *shape).argsort(axis=1).reshape(keys.shape)
    order += np.arange(len(keys))[:, None, None] // _SHUFFLE_SIZE * _SHUFFLE_SIZE
    position, ranks, phases = (start + _GOLDEN_RATIO * order[:p]) % 1, ranks[:p], phases[:p]
    strata = ranks.argsort(axis=-1)
    quantiles = (strata + np.take_along_axis(position, strata, axis=-1)) / circle_count
    squares = -np.log1p(-quantiles)
    radii = np.sqrt(2 * squares / squares.mean(axis=(0, 2), keepdims=True))
    angles = 2 * np.pi * (phases[:, :, None] + np.arange(ANGLE_COUNT)[:, None] / ANGLE_COUNT)
    draws = radii[:, :, None] * np.cos(angles)
    return np.moveaxis(draws.reshape(p, replicate_count, 1, 1, -1), 0, -1)


def _apply_prox(z: Vectors, gain: Vectors, cutoff: Vectors | None) -> Vectors:
    return gain * (z if cutoff is None else z - z.clip(-cutoff, cutoff))


def sum_products(first: Vectors, second: Vectors) -> Array:
    """Sum `first`·`second` over the draws and the coordinates."""
    return np.vecdot(first, second).sum(axis=-1, dtype=float)
