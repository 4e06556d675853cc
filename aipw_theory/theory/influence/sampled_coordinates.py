"""The coordinates' problem for a lasso on correlated covariates.

See docs/reference/theory.md, "A correlated lasso".
With x = mixing·u, each fit solves one p-dimensional lasso for each fixed draw of its noise. Vectors are in
the whitened coordinates u and are not multiplied by √n, so Q is a mean dot product. They have shape
(design, term, fit, draw, coordinate). The designs of a batch are replicates: copies with independent draws.
"""

import math

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import roots_jacobi

from aipw_theory.theory.influence.coordinates import (
    MIN_SD,
    ON_INDICES,
    ON_NOISE,
    ON_ORTHOGONAL,
    Adjoints,
    CavityInput,
    FitField,
)
from aipw_theory.theory.influence.design_batch import DesignBatch, FitPenalties
from aipw_theory.theory.influence.lasso_solver import ANGLE_COUNT, Vectors, sum_products
from aipw_theory.utils.arrays import Array, Index, index_fields

# Root mean square steps of the splitting, relative to its noise or input.
_FIELD_TOLERANCE, _ADJOINT_TOLERANCE, _JACOBIAN_TOLERANCE = 3e-4, 5e-3, 3e-2
_TYPICAL_CALL_COUNT, _TOLERANCE_DECAY, _MIN_TOLERANCE_SCALE = 10, 0.8, 0.03
_MAX_JACOBIAN_DRIFT = 0.02  # the relative change of the cavity input after which its Jacobian is recomputed
# Relative to the sd of one unpenalised coefficient. They matter only if almost no draw selects a covariate.
_MIN_ORTHOGONAL_SD, _REGRESSION_RIDGE_SD = 1e-4, 0.1
_MAX_SINGLE_PRECISION_COUPLING = 1e6  # It is a mean weight. Squares of far larger ones overflow float32.
_INFINITE_LASSO = 1e20  # It selects nothing, so the fit needs no solve.
# Nodes s and weights on [0, 1], including s = 1: the Gauss–Radau rule in √(1 − s).
_ROOTS, _WEIGHTS = roots_jacobi(2, 0, 2)
_WEIGHTS /= 2 * (_ROOTS + 1)
_INTERPOLATION_RULE = [(1.0, 1 - _WEIGHTS.sum()), *zip(1 - (_ROOTS + 1) ** 2 / 4, _WEIGHTS, strict=True)]


class _DrawnFits:
    """The fitted vectors for given draws of standard normal noise, and their derivatives in the input."""

    def __init__(
        self,
        designs: DesignBatch,
        penalties: FitPenalties,
        cavity: CavityInput,
        normals: Vectors,
        tolerance: float,
        state: Vectors | None = None,
    ) -> None:
        self._solver = solver = designs.lasso_solver
        self._curvature, self.dtype = cavity.curvature, normals.dtype
        self.directions, self.noise = solver.directions, normals / designs.sqrt_n
        self.coefficient_sd = cavity.noise_sd / cavity.curvature / designs.sqrt_n
        # The splitting solves for D·v, so that its matrices are the same for every fit.
        ridge = penalties.ridge / designs.shared.population.spectrum.mean / cavity.curvature
        lasso = 0 * ridge + (0 if penalties.threshold is None else penalties.threshold / designs.sqrt_n)
        self._gain = self.expand((lasso < _INFINITE_LASSO) / (1 + ridge))
        self._cutoff = self.expand(np.minimum(lasso, _INFINITE_LASSO))
        inputs = self.combine_indices(cavity.signal) + self.expand(cavity.noise_sd) * self.noise
        scaled_tolerance = tolerance * cavity.noise_sd / designs.sqrt_n
        fitted, self.state = solver.solve(inputs, self._gain, self._cutoff, state, scaled_tolerance)
        self.fitted = fitted / self.expand(cavity.curvature)

    def expand(self, values: Array) -> Vectors:
        """Convert `values` of shape (design, term, fit) to broadcast against the vectors."""
        return values[..., None, None].astype(self.dtype)

    def combine_indices(self, loadings: Array) -> Vectors:
        """Return the vectors that have `loadings` on the three indices."""
        return (loadings.astype(self.dtype) @ self.directions)[..., None, :]

    def compute_field(self, noise_sd: Array) -> tuple[FitField, Vectors]:
        """Return the field that these draws estimate, and ṽ. V follows from Stein's lemma."""
        loadings = self.fitted.mean(axis=-2, dtype=float) @ self.directions.T
        orthogonal = self.fitted - self.combine_indices(loadings)
        variance = _average_products(orthogonal, orthogonal) + (_MIN_ORTHOGONAL_SD * self.coefficient_sd) ** 2
        reaction = np.maximum(_average_products(orthogonal, self.noise), 0) / noise_sd + MIN_SD
        return FitField(loadings=loadings, orthogonal_sd=np.sqrt(variance), reaction=reaction), orthogonal

    def apply_jacobian(self, vectors: Vectors, tolerance: float, draws: slice = np.s_[:]) -> Vectors:
        """Return the derivative of the fitted vectors along the inputs `vectors`, at the given `draws`."""
        gain = self._gain * (np.abs(self.state[..., draws, :]) > self._cutoff)  # 0 off the support
        scale = np.sqrt(sum_products(vectors, vectors) / math.prod(vectors.shape[-2:]))
        derivative, _ = self._solver.solve(vectors, gain, None, None, tolerance * scale)
        return derivative / self.expand(self._curvature)

    def compute_gram(
        self, orthogonal: Vectors, orthogonal_sd: Array, tolerance: float, draws: slice = np.s_[:]
    ) -> tuple[Array, Vectors, Array]:
        """Return 𝔼[aᵀ·v′·b] for the five directions a and b, and v′·a as a basis and coefficients on it."""
        orthogonal, used = orthogonal[..., draws, :], np.flatnonzero(self.directions.any(axis=1))
        basis = np.stack(np.broadcast_arrays(*self.directions[used], orthogonal, self.noise[..., draws, :]))
        derivatives = self.apply_jacobian(basis, tolerance, draws)
        products = np.moveaxis(_average_products(derivatives[:, None], basis), (0, 1), (-2, -1))
        left = np.zeros((*orthogonal_sd.shape, 5, len(basis)))
        left[..., [*used, ON_ORTHOGONAL, ON_NOISE], range(len(basis))] = 1
        right = left.copy()
        right[..., ON_ORTHOGONAL, -2] /= orthogonal_sd
        # These draws' own variance of ṽ, with a floor, bounds the regression on it if selections are rare.
        variance = np.maximum(_average_products(orthogonal, orthogonal), orthogonal_sd**2)
        min_variance = (_REGRESSION_RIDGE_SD * self.coefficient_sd) ** 2
        left[..., ON_ORTHOGONAL, -2] = orthogonal_sd / np.maximum(variance, min_variance)
        return left @ products @ right.mT, derivatives, left


class SampledFieldSolver:
    """The field as a function of the cavity input, warm-started along the iterations of Newton's method."""

    def __init__(self, designs: DesignBatch, penalties: FitPenalties) -> None:
        self._designs, self._penalties = designs, penalties
        self._normals = designs.lasso_solver.circle_draws[: len(designs.gamma)]
        self._state: Vectors | None = None
        self._call_count = 0
        self._previous, self._drift, self._gram = np.full(1, np.inf), math.inf, np.zeros(0)

    def __call__(self, cavity: CavityInput) -> FitField:
        """Return the field. Along a first axis of trial points, it is linearised around the first."""
        has_trials = cavity.curvature.ndim > 3
        centre = index_fields(cavity, 0) if has_trials else cavity
        position = np.log([centre.curvature, centre.noise_sd])
        change = min(float(np.abs(position - self._previous).max()), 1.0)
        self._previous, self._drift = position, self._drift + change
        self._call_count += 1
        # Newton's method stalls where the equations magnify the solver's error, so late calls are tighter.
        scale = max(_TOLERANCE_DECAY ** max(self._call_count - _TYPICAL_CALL_COUNT, 0), _MIN_TOLERANCE_SCALE)
        tolerance = scale * max(_FIELD_TOLERANCE, _JACOBIAN_TOLERANCE * change * has_trials)
        fits = _DrawnFits(self._designs, self._penalties, centre, self._normals, tolerance, self._state)
        (field, orthogonal), self._state = fits.compute_field(centre.noise_sd), fits.state
        if not has_trials:
            return field
        if self._drift > _MAX_JACOBIAN_DRIFT:
            # A stride of one more than the number of circles changes both the angle and the circle.
            draws, self._drift = np.s_[:: self._normals.shape[-2] // ANGLE_COUNT + 1], 0.0
            tolerance = scale * _JACOBIAN_TOLERANCE
            self._gram, _, _ = fits.compute_gram(orthogonal, field.orthogonal_sd, tolerance, draws)
        # A change of D acts as the input −ΔD·v.
        curvature, noise_sd = cavity.curvature - centre.curvature, cavity.noise_sd - centre.noise_sd
        on_indices = cavity.signal - centre.signal - curvature[..., None] * field.loadings
        on_others = np.stack([-curvature * field.orthogonal_sd, noise_sd], axis=-1)
        response = np.matvec(self._gram, np.concatenate([on_indices, on_others], axis=-1))
        reaction = field.reaction + (response[..., ON_NOISE] - field.reaction * noise_sd) / centre.noise_sd
        return FitField(
            loadings=field.loadings + response[..., ON_INDICES],
            orthogonal_sd=field.orthogonal_sd + response[..., ON_ORTHOGONAL],
            reaction=np.maximum(reaction, MIN_SD),
        )


class SampledSolution:
    """The solved fits on the circles of draws, with the interface of `CoordinateSolution`.

    Two draws at an angle Δ on one circle have the correlation cos Δ. So the Fourier series of ṽ in the angle
    gives Q for any two fits as a Chebyshev series in their noises' correlation, with no further solve.
    """

    is_linear = False

    def __init__(self, designs: DesignBatch, penalties: FitPenalties, cavity: CavityInput) -> None:
        self.designs, self.penalties, self.cavity = designs, penalties, cavity
        fits = _DrawnFits(
            designs,
            penalties,
            cavity,
            designs.lasso_solver.circle_draws[: len(designs.gamma)],
            _FIELD_TOLERANCE,
        )
        self.field, orthogonal = fits.compute_field(cavity.noise_sd)
        shape, circle_count = cavity.curvature.shape, orthogonal.shape[-2] // ANGLE_COUNT
        by_angle = orthogonal.reshape(shape[0], -1, ANGLE_COUNT, circle_count * orthogonal.shape[-1])
        harmonics = np.moveaxis(np.fft.rfft(by_angle, axis=2, norm="forward"), 2, 0)
        series = (harmonics @ harmonics.conj().mT).real.astype(float) / circle_count
        series[1:-1] *= 2  # for the negative frequencies
        self._series = series.reshape(-1, *shape, *shape[1:]).swapaxes(3, 4)  # (degree, design, t, u, f, g)

    def compute_covariance(self, first: Index, second: Index, noise_covariance: Array) -> tuple[Array, Array]:
        """Return Q and α = dQ/dR at R = `noise_covariance`, as `CoordinateSolution` does."""
        count, noise_sd = noise_covariance.shape[-1], self.cavity.noise_sd
        scale = noise_sd[:, first, :count, None] * noise_sd[:, second, None, :count]
        correlation = np.clip(noise_covariance / scale, -1, 1)
        series = self._series[:, :, first, second, :count, :count]
        slope = chebyshev.chebval(correlation, chebyshev.chebder(series), tensor=False)
        return chebyshev.chebval(correlation, series, tensor=False), slope / scale


class SampledIntegrals:
    """The integrals of `CoordinateQuadrature`, as means over joint draws of the noises of a term's fits."""

    def __init__(self, coordinates: SampledSolution, noise_covariance: Array) -> None:
        """Take R of shape (design, term, fit, fit). `compute_adjoint_system` draws, so it is called first."""
        self._coordinates, noise_sd = coordinates, coordinates.cavity.noise_sd
        self._correlation = noise_covariance / (noise_sd[..., :, None] * noise_sd[..., None, :])

    def compute_adjoint_system(self, coupling: Array) -> tuple[Array, Array]:
        """Return 𝔼[aᵀ·v′·b] and 𝔼[aᵀ·v′·(`coupling`·ṽ)] for each fit and the directions a and b."""
        draws = self._coordinates.designs.lasso_solver.joint_draws[:, :, :, : coupling.shape[-1]]
        if np.abs(coupling).max() > _MAX_SINGLE_PRECISION_COUPLING:
            draws = draws.astype(float)
        self._normals, self._independent_normals = draws
        normals = _combine_fits(_compute_matrix_power(self._correlation, 0.5), self._normals)
        self._fits, self._orthogonal = self._solve_terms(np.s_[:], normals)
        sd = self._coordinates.field.orthogonal_sd
        gram, derivatives, coefficients = self._fits.compute_gram(self._orthogonal, sd, _ADJOINT_TOLERANCE)
        products = _average_products(derivatives, _combine_fits(coupling, self._orthogonal))
        return gram, np.matvec(coefficients, np.moveaxis(products, 0, -1))

    def compute_pair_products(
        self, first: Index, second: Index, noise_covariance: Array, adjoints: Adjoints
    ) -> tuple[Array, Array]:
        """Return n·Cov(K, K′) by (design, pair) and 𝔼[v*·ṽ′] by (design, pair, fit, fit′).

        A sample covariance would be far too noisy. Gaussian interpolation gives ∫₀¹ Σ R·𝔼[∇K·∇K′] ds, where
        the noises of t and u have the covariance s·R, and that integrand averages over the coordinates.
        """
        coordinates, noise_sd = self._coordinates, self._coordinates.cavity.noise_sd
        adjoint, gradient = self._compute_gradients(self._fits, self._orthogonal, adjoints, np.s_[:])
        c = adjoints.field[..., ON_ORTHOGONAL] / coordinates.field.orthogonal_sd
        slope, loadings = c + adjoints.cavity[..., ON_NOISE] / noise_sd, adjoints.field[..., ON_INDICES]
        integral, adjoint_q = loadings[:, first] @ loadings[:, second].mT, np.empty(noise_covariance.shape)
        for pair in np.arange(len(first))[:, None]:
            t, u, covariance = first[pair], second[pair], noise_covariance[:, pair]
            correlation = covariance / (noise_sd[:, t, :, None] * noise_sd[:, u, None, :])
            regression = correlation.mT @ _compute_matrix_power(self._correlation[:, t], -0.5)
            for s, weight in _INTERPOLATION_RULE:
                unexplained = self._correlation[:, u] - s * s * regression @ regression.mT
                normals = _combine_fits(_compute_matrix_power(unexplained, 0.5), self._independent_normals)
                fits, orthogonal = self._solve_terms(
                    u, normals + _combine_fits(s * regression, self._normals)
                )
                # ṽ·ṽ′ is a control variate: the circles give its mean, which the rows' side also uses.
                q_error = _average_pairs(self._orthogonal[:, t], orthogonal)
                q_error -= coordinates.compute_covariance(t, u, s * covariance)[0]
                if s == 1:
                    adjoint_q[:, pair] = (
                        _average_pairs(adjoint[:, t], orthogonal) - c[:, t, :, None] * q_error
                    )
                products = _average_pairs(
                    gradient[:, t], self._compute_gradients(fits, orthogonal, adjoints, u)[1]
                )
                integral[:, pair] += weight * (
                    products - slope[:, t, :, None] * slope[:, u, None, :] * q_error
                )
        return (integral * noise_covariance).sum(axis=(-2, -1)), adjoint_q

    def _solve_terms(self, terms: Index | slice, normals: Vectors) -> tuple[_DrawnFits, Vectors]:
        """Return the fits of `terms` for the noises `normals`, and their ṽ."""
        coordinates = self._coordinates
        cavity = index_fields(coordinates.cavity, np.s_[:, terms])
        fits = _DrawnFits(coordinates.designs, coordinates.penalties, cavity, normals, _ADJOINT_TOLERANCE)
        return fits, fits.fitted - fits.combine_indices(coordinates.field.loadings[:, terms])

    def _compute_gradients(
        self, fits: _DrawnFits, orthogonal: Vectors, adjoints: Adjoints, terms: Index | slice
    ) -> tuple[Vectors, Vectors]:
        """Return v* and ∇K = v* + d·ṽ for `terms`, each minus its known mean along the indices."""
        coordinates, cavity = self._coordinates, adjoints.cavity[:, terms]
        curvature = cavity[..., ON_ORTHOGONAL] / coordinates.field.orthogonal_sd[:, terms]
        inputs = fits.combine_indices(cavity[..., ON_INDICES]) + fits.expand(curvature) * orthogonal
        inputs += fits.expand(cavity[..., ON_NOISE]) * fits.noise
        inputs += _combine_fits(adjoints.coupling[:, terms], orthogonal)
        adjoint = fits.apply_jacobian(inputs, _ADJOINT_TOLERANCE)
        adjoint -= fits.combine_indices(adjoints.field[:, terms][..., ON_INDICES])
        d = cavity[..., ON_NOISE] / coordinates.cavity.noise_sd[:, terms]
        return adjoint, adjoint + fits.expand(d) * orthogonal


def _average_products(first: Vectors, second: Vectors) -> Array:
    """Return the mean dot product over the draws."""
    return sum_products(first, second) / first.shape[-2]


def _average_pairs(first: Vectors, second: Vectors) -> Array:
    """Return the mean dot product of each fit in `first` with each fit in `second`."""
    return _average_products(first[:, :, :, None], second[:, :, None])


def _combine_fits(matrix: Array, vectors: Vectors) -> Vectors:
    """Multiply the fit axis of `vectors` by `matrix`, of shape (design, term, fit, fit)."""
    combined = matrix.astype(vectors.dtype) @ vectors.reshape(*vectors.shape[:3], -1)
    return combined.reshape(*combined.shape[:3], *vectors.shape[3:])


def _compute_matrix_power(matrix: Array, power: float) -> Array:
    """Return a `power` of a positive semidefinite `matrix` on its range."""
    values, vectors = np.linalg.eigh(matrix)
    powers = values.clip(1e-9) ** power * (values > 1e-9)
    return vectors * powers[..., None, :] @ vectors.mT
