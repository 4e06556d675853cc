"""The adjoints of the fits, and the covariance of two terms.

See docs/reference/theory.md, "Adjoints" and "The variance".
A fit's adjoint has a field h* and an input y*. Each is replaced by its regression on the fit's own
quantities, in five *directions* that a row and a coordinate share:

    a row          Z, z₁, z₂                       η/sd(η)    ψ/√R
    a coordinate   its three true coefficients     ṽ/sd(η)    ζ/√R

The coefficients solve a small linear system for each fit. `compute_term_covariances` restores what the
regressions omit.
"""

import math
from itertools import islice

import numpy as np

from aipw_theory.numerics.quadrature import current_precision
from aipw_theory.theory.influence.coordinates import (
    ON_INDICES,
    ON_NOISE,
    ON_ORTHOGONAL,
    Adjoints,
    CoordinateSolution,
    FitField,
)
from aipw_theory.theory.influence.fit_pairs import FitPairs, RowProblem
from aipw_theory.theory.influence.fits import Fits
from aipw_theory.theory.influence.row_moments import INDICES, ONE, TermMeans, flatten_matrices
from aipw_theory.theory.influence.scores import multiply_linear
from aipw_theory.utils.arrays import Array, Index, clamp_values, make_slices
lazy from aipw_theory.theory.influence.sampled_coordinates import SampledIntegrals

_FREE = 2  # A row has two more directions before those: the unpenalised columns 1 and A.
_FIELD_PROJECTION = np.diag([1.0, 1, 1, 1, 0])  # onto the directions that make up a field
_MIN_CONDITIONAL_SD = 1e-7  # at a correlation of 1, whose rounding error is about the square of this
_MIN_CORRELATION = 1e-100  # Replaces a correlation of 0 in a divisor.
_MAX_NODES_PER_BLOCK = 200_000  # This affects only time and memory.


class CoordinateQuadrature:
    """A quadrature rule for the noises of one term's coordinates, and the integrals that need it.

    A score couples the treatment's fit with each other fit, and no two of the others. So a coordinate's
    influence is a sum over such *couples*, each with a rule in two dimensions. Arrays at the nodes have shape
    (design, term, end, couple, group, node), where the ends are the treatment's fit and the other fit.
    """

    def __init__(
        self, coordinates: CoordinateSolution, field: FitField, correlation: Array, node_count: int
    ) -> None:
        """Put `node_count` nodes between knots. `correlation` of the noises is (design, term, couple)."""
        self._coordinates = coordinates
        self._orthogonal_sd = field.orthogonal_sd
        prox = coordinates.orthogonal
        couple_count = correlation.shape[-1]
        self._ends = np.array([[0] * couple_count, range(1, couple_count + 1)])  # the fit, (end, couple)
        # The treatment's fit is in every couple, and these shares count it once.
        self._end_share = np.array([1 / couple_count, 1.0]).reshape(2, 1, 1, 1)
        self._correlation, self._conditional_sd = correlation, _compute_conditional_sd(correlation**2)

        # If the two noises are almost equal, the other end's knots are kinks of the outer integrand too.
        induced = prox[..., 1:, :].transform_input(np.zeros(1), correlation[..., None] + _MIN_CORRELATION)
        first, first_weights = prox[..., :1, :].build_rule(node_count, induced)
        mean, sd = correlation[..., None, None] * first, self._conditional_sd[..., None, None]
        second, second_weights = prox[..., 1:, :, None].transform_input(mean, sd).build_rule(node_count)
        probability = first_weights[..., None] * second_weights
        # `noise` is ζ/√R. `normals` is the first end's noise, and the independent part of the other's.
        noise = np.empty((2, *mean.shape, probability.shape[-1]))
        normals = np.empty((2, *np.broadcast_shapes(first[..., None].shape, second.shape, (1,) * 6)))
        noise[0] = normals[0] = first[..., None]
        noise[1], normals[1] = mean[..., None] + sd[..., None] * second, second
        self._noise = np.moveaxis(flatten_matrices(noise), 0, 2)
        self._normals = np.moveaxis(flatten_matrices(normals), 0, 2)
        self._probability = probability.reshape(*normals.shape[1:-2], -1)[:, :, None]  # within a group
        self._weight = self._probability * coordinates.groups.weight[..., None, :, None]
        self._orthogonal, slope = prox[..., self._ends, :, None](self._noise)
        self._slope = slope / self._expand_to_ends(coordinates.cavity.noise_sd)  # v′ = ∂v/∂y

        shape = self._orthogonal.shape
        directions = np.empty((*shape[:4], 5, *shape[4:]))
        directions[..., ON_INDICES, :, :] = coordinates.groups.coefficients.mT[:, :, None, None, :, :, None]
        directions[..., ON_ORTHOGONAL, :, :] = self._orthogonal / self._expand_to_ends(field.orthogonal_sd)
        directions[..., ON_NOISE, :, :] = self._noise
        self._directions = flatten_matrices(directions)

    def compute_adjoint_system(self, coupling: Array) -> tuple[Array, Array]:
        """Return Σ 𝔼[a·v′·b] and Σ 𝔼[a·v′·(`coupling`·ṽ)] for each fit and the directions a and b."""
        weighted = self._directions * flatten_matrices(self._weight * self._slope)[..., None, :]
        coupled = flatten_matrices(self._apply_coupling(coupling))
        gram = self._sum_by_fit(weighted @ self._directions.mT * self._end_share)
        return gram, self._sum_by_fit(np.vecdot(weighted, coupled[..., None, :]))

    def compute_pair_products(
        self, first: Index, second: Index, noise_covariance: Array, adjoints: Adjoints
    ) -> tuple[Array, Array]:
        """Return Σ Cov(K, K′) by (design, pair) and Σ 𝔼[v*·ṽ′] by (design, pair, fit, fit′).

        `first` and `second` are the terms of each pair, and `noise_covariance` is its R.
        """
        # K = Σ ṽ·y* − ½ Σ ṽ·D*·ṽ and v* = v′·(y* − Σ D*·ṽ).
        orthogonal, coupled = self._orthogonal, self._apply_coupling(adjoints.coupling)
        own_input = adjoints.cavity[:, :, self._ends, None, :] @ self._directions
        own_input = own_input.reshape(orthogonal.shape) * self._end_share
        curvature = self._expand_to_ends(adjoints.cavity[..., ON_ORTHOGONAL] / self._orthogonal_sd)
        quadratic = (coupled - curvature * orthogonal * self._end_share) / 2
        influence = (orthogonal * (own_input + quadratic)).sum(axis=2)
        adjoint = self._slope * (own_input + coupled)

        covariances, products = [], []
        for block in make_slices(len(first), _MAX_NODES_PER_BLOCK * orthogonal.shape[1] // orthogonal.size):
            t, u = first[block], second[block]
            other_influence, other_orthogonal = self._condition_on_nodes(
                t, u, noise_covariance[:, block], adjoints
            )
            probability, weight = _select_terms(self._probability, t)[:, :, 0], _select_terms(self._weight, t)
            of_t, of_u = (
                values - np.vecdot(values, probability)[..., None]
                for values in (influence[:, t], other_influence)
            )
            covariances.append((of_t * of_u * weight[:, :, 0]).sum(axis=(2, 3, 4)))
            # The axes are design, pair, end, u's fit, couple, group and node.
            by_end = np.einsum("dpecgn,dpfcgn->dpecf", adjoint[:, t] * weight, other_orthogonal)
            products.append(self._sum_by_fit(by_end))
        return np.concatenate(covariances, axis=1), np.concatenate(products, axis=1)

    def _condition_on_nodes(
        self, t: Index, u: Index, noise_covariance: Array, adjoints: Adjoints
    ) -> tuple[Array, Array]:
        """Return the closed-form means of u's K and of each of u's ṽ, given t's nodes.

        The second has shape (design, pair, u's fit, couple, group, node), and the first lacks the fit axis.
        """
        coordinates, noise_sd = self._coordinates, self._coordinates.cavity.noise_sd
        scale = noise_sd[:, t, :, None] * noise_sd[:, u, None, :]
        correlation = (noise_covariance / scale).mT
        # Regress u's noises on the two normals of each couple.
        on_first = correlation[..., :1]
        bound = _compute_conditional_sd(on_first**2)
        on_second = correlation[..., 1:] - on_first * self._correlation[:, t, None]
        on_second = clamp_values(on_second / self._conditional_sd[:, t, None], -bound, bound)
        sd, normals = _compute_conditional_sd(on_first**2 + on_second**2), _select_terms(self._normals, t)
        noise = on_first[..., None, None] * normals[:, :, :1] + on_second[..., None, None] * normals[:, :, 1:]
        prox = coordinates.orthogonal[..., u, :, None, :, None].transform_input(noise, sd[..., None, None])
        mean, slope, variance = prox.compute_moments()

        # Mehler's series for the mean product of the two ṽ in each of u's couples.
        partial = self._correlation[:, u, :, None] - on_first[:, :, :1] * on_first[:, :, 1:]
        partial = (partial - on_second[:, :, :1] * on_second[:, :, 1:]) / (sd[:, :, :1] * sd[:, :, 1:])
        partial = clamp_values(partial, -1, 1)[..., None, None]  # the noises' partial correlation
        product = mean[:, :, :1] * mean[:, :, 1:] + partial * slope[:, :, :1] * slope[:, :, 1:]
        coefficients = islice(prox.iter_hermite_coefficients(), _count_mehler_terms(partial))
        for degree, coefficient in enumerate(coefficients, 2):
            product += partial**degree * coefficient[:, :, :1] * coefficient[:, :, 1:]

        cavity = adjoints.cavity[:, u]
        linear = (cavity[..., ON_INDICES] @ coordinates.groups.coefficients.mT)[..., None, :, None]
        curvature = (cavity[..., ON_ORTHOGONAL] / self._orthogonal_sd[:, u] / 2)[..., None, None, None]
        on_noise = cavity[..., ON_NOISE, None, None, None]
        own = mean * (linear + on_noise * noise + curvature * mean)
        own += curvature * variance + on_noise * sd[..., None, None] * slope
        coupled = adjoints.coupling[:, :, 0][:, u, 1:, None, None, None] * product
        return own.sum(axis=2) + coupled.sum(axis=2), mean

    def _apply_coupling(self, coupling: Array) -> Array:
        """Return −D*·ṽ from the other end of each couple, at the nodes."""
        return coupling[:, :, None, 0, 1:, None, None] * self._orthogonal[:, :, ::-1]

    def _expand_to_ends(self, values: Array) -> Array:
        """Arrange `values` of shape (design, term, fit) to broadcast against the nodes."""
        return values[:, :, self._ends, None, None]

    def _sum_by_fit(self, values: Array) -> Array:
        """Sum `values` of shape (design, term, end, couple, ...) into (design, term, fit, ...)."""
        return np.concatenate([values[:, :, 0].sum(axis=2, keepdims=True), values[:, :, 1]], axis=2)


def solve_adjoints(
    score: Array,
    fits: Fits,
    own_pairs: FitPairs,
    rows: RowProblem,
    means: TermMeans,
    quadrature: CoordinateQuadrature | SampledIntegrals,
) -> Adjoints:
    """Solve the adjoints for the linearised `score` φ. `own_pairs` pairs each term with itself."""
    curvature, noise_sd, orthogonal_sd = fits.cavity.curvature, fits.cavity.noise_sd, fits.field.orthogonal_sd
    score_gradient = 2 * score[..., None, :, :] @ rows.derivative  # ∂φ/∂h, by fit

    # Between two fits, −D* = 𝔼[∂²φ] + β·V* and V* = −α·D*.
    score_hessian = means.average_linear(score_gradient[..., 0, rows.variables.orthogonal, :])[..., ONE]
    coupling = np.zeros(own_pairs.orthogonal.shape)
    coupling[..., 0, 1:] = coupling[..., 1:, 0] = score_hessian[..., 1:]
    coupling /= 1 - own_pairs.coordinate_gain * own_pairs.row_gain
    reactions = coupling * own_pairs.coordinate_gain

    # A row: ψ* = ∂φ/∂h + ψ′·(h* + Σ V*·ψ). Its means with the directions are row_source + row_gram·(h*, V*).
    cross_reaction = reactions[:, :, None, None] @ rows.residual
    row_adjoint = score_gradient + multiply_linear(rows.residual_slope, cross_reaction)
    directions = _build_row_directions(rows, orthogonal_sd, noise_sd)
    adjoint_moments = means.average_with_variables(row_adjoint)[..., None, :]
    row_source = means.sum_over_rows(np.vecdot(directions, adjoint_moments))
    slope_moments = means.average_with_variable_pairs(rows.residual_slope)
    row_gram = means.sum_over_rows(directions @ slope_moments @ directions.mT)
    # Stein's lemma turns those means into derivatives, in which h* and the other fits are held fixed.
    row_source[..., _FREE + ON_ORTHOGONAL] -= np.vecdot(coupling, own_pairs.orthogonal) / orthogonal_sd
    row_gram[..., _FREE:, _FREE:] += curvature[..., None, None] * _FIELD_PROJECTION

    # A coordinate: v* = v′·(y* − Σ D*·v), with the same use of Stein's lemma.
    gram, source = quadrature.compute_adjoint_system(coupling)
    cross_noise = np.vecdot(reactions, own_pairs.residual) / noise_sd
    source[..., ON_NOISE] -= cross_noise
    gram[..., ON_NOISE, ON_NOISE] -= fits.field.reaction

    # ψ* has mean 0 with each free column, except for a fitted effect, which enters the estimate itself.
    system, rhs = row_gram.copy(), -row_source
    system[..., _FREE:, :] = np.eye(5, 7, _FREE) - gram @ row_gram[..., _FREE:, :]
    rhs[..., _FREE:] = source + np.vecdot(gram, row_source[..., None, _FREE:])
    rhs[..., 1] -= 1
    for index, fit in enumerate(fits.nuisance_fits):
        for absent_column in [0] * (not fit.has_intercept) + [1] * (not fit.pools_arms):
            system[:, :, index, absent_column], rhs[:, :, index, absent_column] = np.eye(7)[absent_column], 0
    solution = np.linalg.solve(system, rhs[..., None])[..., 0].astype(float, copy=False)
    field = solution[..., _FREE:]
    cavity = (row_source + np.vecdot(row_gram, solution[..., None, :]))[..., _FREE:]

    # P = Σ pen′(v)·v*, where pen′(v) = y − D·v.
    penalty = np.vecdot(means.average_linear(rows.residual)[..., INDICES], field[..., ON_INDICES])
    penalty += noise_sd * (field[..., ON_NOISE] + cross_noise + fits.field.reaction * cavity[..., ON_NOISE])
    penalty -= curvature * orthogonal_sd * field[..., ON_ORTHOGONAL]

    # I = φ + Σ ψ·h* + ½ Σ ψ·V*·ψ − Σ w·P
    own_input = (solution[:, :, None, None, :, None, :] @ directions)[..., 0, :]
    own_reaction = (field[..., ON_NOISE] / noise_sd)[:, :, None, None, :, None] * rows.residual
    influence = rows.residual.mT @ (own_input + (cross_reaction - own_reaction) / 2)
    influence = score + (influence + influence.mT) / 2
    influence[..., ONE, ONE] -= np.vecdot(rows.weight, penalty[:, :, None, None])
    row_adjoint += multiply_linear(rows.residual_slope, own_input)
    return Adjoints(
        row_influence=influence, row_adjoint=row_adjoint, field=field, cavity=cavity, coupling=coupling
    )


def compute_term_covariances(
    score: Array,
    fits: Fits,
    pairs: FitPairs,
    rows: RowProblem,
    means: TermMeans,
    quadrature: CoordinateQuadrature | SampledIntegrals,
    adjoints: Adjoints,
) -> tuple[Array, Array]:
    """Return n·Cov(t, u) and the mean product of t's and u's `score`, each of shape (design, pair).

    n·Cov(t, u) = Cov(I, I′) + n·Σ Cov(K, K′) − the part that both count.
    """
    terms, fit_count = means.terms, rows.variables.fit_count
    t, u, transposed = terms.first, terms.second, terms.transposed
    scalars = np.stack([adjoints.row_influence, score], axis=-3)
    residuals = multiply_linear(rows.one, rows.residual)
    functions = np.concatenate([adjoints.row_adjoint, residuals, scalars], axis=-3)
    products = means.moments.compute_quadratic_products((functions + functions.mT) / 2)
    # Cov(I, I′) is within a cell, averaged over the cells.
    role_means = means.average_by_role(adjoints.row_influence)
    weighted_means = np.vecdot(terms.joint_shares, role_means[:, u, None])
    of_rows = products[..., -2, -2] - np.vecdot(role_means[:, t], weighted_means)
    of_coordinates, adjoint_q = quadrature.compute_pair_products(t, u, pairs.residual, adjoints)

    # From here arrays have shape (design, pair, fit, fit′). h* has the slope c on η, and ζ* has d on ζ.
    loadings = adjoints.field[..., ON_INDICES]
    c = adjoints.field[..., ON_ORTHOGONAL] / fits.field.orthogonal_sd
    d = adjoints.cavity[..., ON_NOISE] / fits.cavity.noise_sd
    slope = c + d
    orthogonal = pairs.orthogonal * slope[:, t, :, None] * slope[:, u, None, :]
    counted_twice = pairs.residual * (loadings[:, t] @ loadings[:, u].mT + orthogonal)

    # ΔQ and ΔR are what those regressions omit of an adjoint's Q and R with u's fits. The sum is quadratic in
    # them and stationary at their true values, so one Newton step corrects it exactly.
    delta_q = adjoint_q - c[:, t, :, None] * pairs.orthogonal
    delta_r = products[..., :fit_count, fit_count : 2 * fit_count] - d[:, t, :, None] * pairs.residual
    alpha, beta = pairs.coordinate_gain, pairs.row_gain
    correction = (delta_q + alpha * delta_r) * delta_r[:, transposed].mT
    correction += (delta_r + beta * delta_q) * delta_q[:, transposed].mT
    correction /= 1 - alpha * beta

    covariance = of_rows + of_coordinates + (correction - counted_twice).sum(axis=(-2, -1))
    # The two orders of a pair differ by the quadrature error.
    return (covariance + covariance[:, transposed]) / 2, products[..., -1, -1]


def _build_row_directions(rows: RowProblem, orthogonal_sd: Array, noise_sd: Array) -> Array:
    """Return a row's directions, of shape (design, term, role, arm, fit, direction, variable)."""
    orthogonal_sd, noise_sd = (sd[:, :, None, None, :, None] for sd in (orthogonal_sd, noise_sd))
    identity = np.eye(rows.variables.count)
    directions = np.zeros((*rows.weight.shape, _FREE + 5, rows.variables.count))
    directions[..., 0, ONE], directions[..., 1, ONE] = 1, rows.treatment
    directions[..., _FREE : _FREE + ON_ORTHOGONAL, :] = identity[INDICES]
    directions[..., _FREE + ON_ORTHOGONAL, :] = identity[rows.variables.orthogonal] / orthogonal_sd
    directions[..., _FREE + ON_NOISE, :] = rows.residual / noise_sd
    return directions


def _select_terms(values: Array, terms: Index) -> Array:
    """Index the term axis of `values`, unless it is broadcast."""
    return values[:, terms] if values.shape[1] > 1 else values


def _compute_conditional_sd(explained_variance: Array) -> Array:
    """Return the sd of a standard normal given variables that explain `explained_variance`."""
    return np.sqrt(np.maximum(1 - explained_variance, _MIN_CONDITIONAL_SD**2))


def _count_mehler_terms(correlation: Array) -> int:
    """Return the series' length. Its terms decay as a power of `correlation`, and at 1 as degree^(−5/2)."""
    precision = current_precision.get()
    decay_rate = -math.log(float(np.abs(correlation).max()) + 1e-9)
    return min(math.ceil(precision.decay / 4 / max(decay_rate, 1e-3)), 2 * precision.order)
