"""A coordinate's cavity problem, for groups of independent covariates.

See docs/reference/theory.md, "A coordinate".
A *prox* is the fitted coefficient as a function of its coordinate's standardised noise x ~ N(0, 1). A penalty
whose prox is piecewise linear needs only its knots and slopes, in `build_prox`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import ndtr, owens_t

from aipw_theory.numerics.quadrature import build_hermite_rule, build_truncated_normal_rule
from aipw_theory.theory.influence.design_batch import CovariateGroups, FitPenalties
from aipw_theory.utils.arrays import Array, Index, clamp_values

ON_INDICES, ON_ORTHOGONAL, ON_NOISE = slice(3), 3, 4  # the directions of `covariance`
MIN_SD = 1e-30  # Replaces an sd of 0, as when a lasso selects nothing: negligible, but a valid divisor.
_MAX_KNOT = 38.0  # in sds; the normal density there is the smallest float
_EPSILON = 1e-20  # Replaces a knot at 0, and the conditional sd at a correlation of 1.

type Prox = LinearProx | PiecewiseLinearProx


@dataclass(frozen=True, kw_only=True)
class CavityInput:
    """The rows' input to a coordinate, y = `signal`·(its true coefficients) + ζ, by (design, term, fit)."""

    curvature: Array  # D
    signal: Array  # M, with a last axis for the index
    noise_sd: Array  # of ζ, which is √R


@dataclass(frozen=True, kw_only=True)
class FitField:
    """A new row's prediction, a constant + `loadings`·(Z, z₁, z₂) + η, by (design, term, fit)."""

    loadings: Array  # with a last axis for the index
    orthogonal_sd: Array  # of η
    reaction: Array  # V: the shift of a training row's fitted value per unit of its residual


@dataclass(frozen=True, kw_only=True)
class Adjoints:
    """The solved adjoints. A row's functions have two last axes for its variables."""

    row_influence: Array  # I, (design, term, role, arm, ...)
    row_adjoint: Array  # ψ*, (design, term, role, arm, fit, ...)
    field: Array  # h*'s coefficients, then V*·√R, (design, term, fit, direction)
    cavity: Array  # y*'s coefficients, with −D*·sd(η) on ṽ, (design, term, fit, direction)
    coupling: Array  # −D* between two different fits, (design, term, fit, fit)


@dataclass(frozen=True, kw_only=True)
class LinearProx:
    """value + slope·x, for arrays that broadcast together. `PiecewiseLinearProx` documents the methods."""

    is_linear: ClassVar[bool] = True
    value: Array
    slope: Array

    def __getitem__(self, index: Any) -> Self:
        return type(self)(value=self.value[index], slope=self.slope[index])

    def __sub__(self, constant: Array) -> Self:
        return type(self)(value=self.value - constant, slope=self.slope)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        return self.value + self.slope * x, self.slope

    def transform_input(self, mean: Array, sd: Array) -> Self:
        return type(self)(value=self.value + self.slope * mean, slope=self.slope * sd)

    def compute_moments(self) -> tuple[Array, Array, Array]:
        return self.value, self.slope, self.slope * self.slope

    def compute_covariance(self, other: Self, correlation: Array) -> tuple[Array, Array]:
        slope_product = self.slope * other.slope
        return slope_product * correlation, slope_product

    def iter_hermite_coefficients(self) -> Iterator[Array]:
        return iter(())

    def build_rule(self, node_count: int, *others: Self) -> tuple[Array, Array]:
        rule = build_hermite_rule(3)  # exact for a product of four linear functions
        return rule.nodes, rule.weights


@dataclass(frozen=True, kw_only=True)
class PiecewiseLinearProx:
    """A piecewise linear function. The first axis runs over the `knots` and `heights`, or the `slopes`.

    For its moments it is written as its tangent at 0, plus a hinge at each knot that opens away from 0. A
    hinge is then positive with probability at most ½, so nothing cancels however large the knots are.
    """

    is_linear: ClassVar[bool] = False
    knots: Array
    heights: Array
    slopes: Array

    def __getitem__(self, index: Any) -> Self:
        return type(self)(knots=self.knots[index], heights=self.heights[index], slopes=self.slopes[index])

    def __sub__(self, constant: Array) -> Self:
        return type(self)(knots=self.knots, heights=self.heights - constant, slopes=self.slopes)

    def __call__(self, x: Array | float) -> tuple[Array, Array]:
        """Return the values and the derivatives at `x`."""
        value, slope = self.heights[0] + self.slopes[0] * (x - self.knots[0]), self.slopes[0]
        for knot, height, right_slope in zip(self.knots, self.heights, self.slopes[1:], strict=True):
            is_right = x > knot
            value = np.where(is_right, height + right_slope * (x - knot), value)
            slope = np.where(is_right, right_slope, slope)
        return value, slope

    def transform_input(self, mean: Array, sd: Array) -> Self:
        """Return the function x ↦ self(`mean` + `sd`·x)."""
        return type(self)(knots=(self.knots - mean) / sd, heights=self.heights, slopes=self.slopes * sd)

    def compute_moments(self) -> tuple[Array, Array, Array]:
        """Return the mean, the mean derivative and the variance."""
        (value, slope), (distance, side, jump) = self(0.0), self._compute_hinges()
        tail = ndtr(-distance)
        hinge_mean = _compute_density(distance) - distance * tail
        mean_shift, signed_jump = (jump * hinge_mean).sum(axis=0), side * jump
        # The square is piecewise quadratic, with a hinge and a squared hinge at each knot.
        squares = 2 * jump * (self.heights - value) * hinge_mean
        squares += signed_jump * (self.slopes[1:] + self.slopes[:-1]) * (tail - distance * hinge_mean)
        variance = slope * slope + squares.sum(axis=0) - mean_shift * mean_shift
        return value + mean_shift, slope + (signed_jump * tail).sum(axis=0), np.maximum(variance, 0)

    def compute_covariance(self, other: Self, correlation: Array) -> tuple[Array, Array]:
        """Return the covariance with `other`, whose x has `correlation`, and 𝔼[the derivatives' product]."""
        slope_product = self.compute_moments()[1] * other.compute_moments()[1]
        distance, side, jump = (array[:, None] for array in self._compute_hinges())
        other_distance, other_side, other_jump = other._compute_hinges()
        sides, jumps = side * other_side, jump * other_jump
        hinges, steps = _compute_hinge_covariances(distance, other_distance, sides * correlation)
        covariance = slope_product * correlation + (jumps * hinges).sum(axis=(0, 1))
        return covariance, slope_product + (jumps * sides * steps).sum(axis=(0, 1))

    def iter_hermite_coefficients(self) -> Iterator[Array]:
        """Yield the coefficients on the orthonormal Hermite polynomials of degree 2, 3 and so on."""
        knots = np.clip(self.knots, -_MAX_KNOT, _MAX_KNOT)
        term, previous, degree = np.diff(self.slopes, axis=0) * _compute_density(knots), np.zeros(1), 0
        while True:
            yield term.sum(axis=0) / math.sqrt((degree + 1) * (degree + 2))
            term, previous = (knots * term - math.sqrt(degree) * previous) / math.sqrt(degree + 1), term
            degree += 1

    def build_rule(self, node_count: int, *others: Self) -> tuple[Array, Array]:
        """Return nodes and weights for x, on a new last axis: `node_count` between each two knots."""
        knots = np.concatenate(np.broadcast_arrays(self.knots, *(other.knots for other in others)))
        end = np.full((*knots.shape[1:], 1), np.inf)
        edges = np.concatenate([-end, np.sort(np.moveaxis(knots, 0, -1)), end], axis=-1)
        nodes, weights = build_truncated_normal_rule(edges[..., :-1], edges[..., 1:], node_count)
        return nodes.reshape(*end.shape[:-1], -1), weights.reshape(*end.shape[:-1], -1)

    def _compute_hinges(self) -> tuple[Array, Array, Array]:
        """Return each knot's distance from 0, its sign, and the change of slope there."""
        distance = np.minimum(np.abs(self.knots), _MAX_KNOT)
        return distance, np.where(self.knots < 0, -1.0, 1.0), self.slopes[1:] - self.slopes[:-1]


class CoordinateSolution:
    """v = soft(y, λ₁)/(D + λ₂/μ) for each group, and the `field` that those coefficients give a row.

    `orthogonal` is ṽ, the fitted coefficient minus its part along the indices, by (design, term, fit, group).
    """

    def __init__(self, groups: CovariateGroups, penalties: FitPenalties, cavity: CavityInput) -> None:
        self.groups, self.cavity = groups, cavity
        prox = build_prox(
            mean=cavity.signal @ groups.coefficients.mT,
            noise_sd=cavity.noise_sd[..., None],
            curvature=cavity.curvature[..., None] + penalties.ridge[..., None] / groups.eigenvalue,
            threshold=None if penalties.threshold is None else penalties.threshold[..., None],
        )
        self.is_linear = prox.is_linear
        mean, derivative, variance = prox.compute_moments()
        loadings = (groups.weight * mean) @ groups.coefficients
        along_indices = loadings @ groups.coefficients.mT
        self.orthogonal, self._orthogonal_mean = prox - along_indices, mean - along_indices
        orthogonal_variance = np.vecdot(variance + self._orthogonal_mean**2, groups.weight)
        self.field = FitField(
            loadings=loadings,
            orthogonal_sd=np.sqrt(orthogonal_variance + MIN_SD**2),
            reaction=np.vecdot(derivative, groups.weight) / cavity.noise_sd + MIN_SD,
        )

    def compute_covariance(self, first: Index, second: Index, noise_covariance: Array) -> tuple[Array, Array]:
        """Return Q = Cov(η, η′) and α = dQ/dR at R = `noise_covariance`, all (design, pair, fit, fit′).

        `first` and `second` are the terms of each pair. `noise_covariance` may cover the first fit only.
        """
        fit_count = noise_covariance.shape[-1]
        of_t: Any = np.s_[..., first, :fit_count, None, :]
        of_u: Any = np.s_[..., second, None, :fit_count, :]
        noise_sd, weight = self.cavity.noise_sd[..., None], self.groups.weight[..., None, :]
        scale = noise_sd[of_t] * noise_sd[of_u]
        correlation = clamp_values(noise_covariance[..., None] / scale, -1, 1)
        covariance, slopes = self.orthogonal[of_t].compute_covariance(self.orthogonal[of_u], correlation)
        covariance += self._orthogonal_mean[of_t] * self._orthogonal_mean[of_u]
        return np.vecdot(covariance, weight), np.vecdot(slopes, weight) / scale[..., 0]


def build_prox(mean: Array, noise_sd: Array, curvature: Array, threshold: Array | None) -> Prox:
    """Return soft(`mean` + `noise_sd`·x, `threshold`)/`curvature`, which is linear without a threshold."""
    slope = noise_sd / curvature
    if threshold is None:
        return LinearProx(value=mean / curvature, slope=slope)
    knots = np.array([-threshold - mean, threshold - mean]) / noise_sd
    slope = np.broadcast_to(slope, knots.shape[1:])
    slopes = np.array([slope, 0 * slope, slope])
    return PiecewiseLinearProx(knots=knots, heights=np.zeros(knots.shape), slopes=slopes)


def _compute_density(x: Array) -> Array:
    return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _compute_hinge_covariances(h: Array, k: Array, correlation: Array) -> tuple[Array, Array]:
    """Return Cov((x − h)₊, (y − k)₊) minus its term linear in `correlation`, and Cov(1{x > h}, 1{y > k}).

    `h` and `k` are nonnegative. The formulas are those of Owen (1956) and Rosenbaum (1961).
    """
    h, k = h + _EPSILON, k + _EPSILON
    sd = np.sqrt(np.maximum(1 - correlation * correlation, _EPSILON**2))
    tail_h, tail_k, density_h, density_k = ndtr(-h), ndtr(-k), _compute_density(h), _compute_density(k)
    # Each bound, standardised given that the other variable is at its own bound.
    k_given_h, h_given_k = (k - correlation * h) / sd, (h - correlation * k) / sd
    joint_tail = (tail_h + tail_k) / 2 - owens_t(h, k_given_h / h) - owens_t(k, h_given_k / k)
    joint_tail = clamp_values(joint_tail, 0, np.minimum(tail_h, tail_k))  # against rounding error
    steps = joint_tail - tail_h * tail_k
    hinges = correlation * steps + h * k * joint_tail + sd * density_h * _compute_density(k_given_h)
    hinges -= k * density_h * ndtr(-k_given_h) + h * density_k * ndtr(-h_given_k)
    return hinges - (density_h - h * tail_h) * (density_k - k * tail_k), steps
