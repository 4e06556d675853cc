"""A row's cavity problem, and the covariances of two fits that follow from it.

See docs/reference/theory.md, "A row".
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from aipw_theory.theory.influence.coordinates import CoordinateSolution
from aipw_theory.theory.influence.design_batch import ARM_SIGNS, DesignBatch
from aipw_theory.theory.influence.fits import Fits
from aipw_theory.theory.influence.row_moments import (
    INDICES,
    NOISE,
    ONE,
    RowMoments,
    RowVariables,
    compute_curve_moments,
)
from aipw_theory.theory.influence.scores import OUTCOME, TREATMENT, TermGroups
from aipw_theory.theory.state_evolution.joint_fits import (
    Margins,
    estimate_initial_correlation,
    solve_correlation,
)
from aipw_theory.theory.weight_moments import OddsTransform, list_unweighted_arms
from aipw_theory.utils.arrays import MAX_LINKS_PER_BATCH, Array, Index, Mask, clamp_values, make_slices
lazy from aipw_theory.theory.influence.sampled_coordinates import SampledSolution

_MAX_ITERATIONS = 50  # Random designs over the whole domain take under 10.
_STEP_TOLERANCE = 1e-5  # in a correlation; Newton's method leaves an error of about its square


class RowProblem:
    """A row's quantities as coefficients on its variables, by (design, term, role, arm). It is a `Row`.

    Attributes:
        weight: w, by fit: 1 over the fit's share of the rows on its training rows, and 0 elsewhere.
        residual: ψ, by fit: w times its target minus its fitted value.
        derivative: Each variable's derivative in a fit's field, of shape (arm, fit, variable, variable).
        residual_slope: ψ′, the derivative of ψ in the fit's field.
    """

    def __init__(
        self, designs: DesignBatch, terms: TermGroups, fits: Fits, in_sample: tuple[bool, ...]
    ) -> None:
        self._nuisance_fits = fits.nuisance_fits
        self.variables = variables = RowVariables(
            fit_count=len(fits.nuisance_fits),
            curve_count=1 + len(in_sample) if fits.margins else 0,
            has_odds=designs.shared.estimator.score.has_weights,
        )
        identity = np.eye(variables.count)
        self.one: Array = identity[ONE]
        self.treatment = designs.arms.treatment[:, None, None, :, None]
        self.outcome = designs.effect * self.treatment * self.one + identity[NOISE]
        self.outcome[..., INDICES] = designs.outcome_loadings[:, None, None]

        trains = terms.uses[[fit.model for fit in fits.nuisance_fits]].T[:, None]  # (role, arm, fit)
        shape = *fits.field.reaction.shape[:2], len(trains), self.treatment.shape[3], variables.fit_count
        self.weight, error = np.empty(shape), np.zeros((*shape, variables.count))
        linear = slice(1 if fits.margins else 0, None)
        self._intercepts = fits.linear_rows.compute_intercepts(fits.field.loadings[:, :, linear])
        self.weight[..., linear], error[..., linear, :] = self._solve_linear_fits(fits, linear, trains)
        training_error = error.copy()
        if fits.margins:
            # A logistic fit's residual is ρ on a training row. On a scored row it is the score's own curve,
            # which has two versions if only some of the scored rows train the fit.
            self.weight[..., 0] = trains[..., 0] / terms.used_shares[:, TREATMENT, None, None]
            self.odds = identity[variables.first_curve + 1 + (trains[..., 0] & (len(in_sample) > 1))]
            training_error[..., 0, :] = ARM_SIGNS[:, None] * identity[variables.first_curve]
            error[..., 0, :] = ARM_SIGNS[:, None] * self.odds
        self.prediction_error = np.moveaxis(error, -2, 0)
        self.residual = self.weight[..., None] * training_error
        self.derivative = _build_derivatives(variables)
        self.residual_slope = (self.residual[..., None, :] @ self.derivative)[..., 0, :]

    def predict_outcome(self, arm: int) -> Array:
        """Return the fitted outcome for the row under the treatment `arm`, or 0 if that arm has no fit."""
        for index, fit in enumerate(self._nuisance_fits):
            if arm in fit.arms:
                intercepts = self._intercepts[:, :, index - 1, None, :, None]
                shift = intercepts[..., arm, None, :] - intercepts
                return self.outcome - self.prediction_error[index] + shift * self.one
        return 0 * self.one

    def _solve_linear_fits(self, fits: Fits, linear: slice, trains: Mask) -> tuple[Array, Array]:
        """Return w, and the target minus the fitted value u = h + V·ψ, for the `linear` fits."""
        arm_weight = (fits.linear_rows.probability > 0) / fits.linear_rows.share[..., None]
        weight = trains[..., linear] * arm_weight.mT[:, :, None]
        orthogonal = np.eye(self.variables.count)[self.variables.orthogonal][linear]
        field = self._intercepts.mT[:, :, None, ..., None] * self.one + orthogonal
        field[..., INDICES] = fits.field.loadings[:, :, None, None, linear]
        is_outcome = np.array([[fit.target == OUTCOME] for fit in fits.nuisance_fits[linear]])
        target = np.where(is_outcome, self.outcome[..., None, :], self.treatment[..., None] * self.one)
        damping = 1 + weight * fits.field.reaction[:, :, None, None, linear]
        return weight, (target - field) / damping[..., None]


@dataclass(frozen=True, kw_only=True)
class FitPairs:
    """The covariances of a fit of t and a fit of u, of shape (design, pair, fit, fit′). t may equal u."""

    orthogonal: Array  # Q = Cov(η, η′)
    residual: Array  # R = 𝔼[ψψ′]
    coordinate_gain: Array  # α = dQ/dR
    row_gain: Array  # β = dR/dQ


def solve_pairs(
    designs: DesignBatch,
    terms: TermGroups,
    fits: Fits,
    rows: RowProblem,
    coordinates: CoordinateSolution | SampledSolution,
    transform: OddsTransform,
) -> tuple[FitPairs, RowMoments, Mask]:
    """Return the covariances of the fits, the resulting law of a row, and whether each design converged.

    Each two fits have one equation, Q = Q(R(Q)), in which R(Q) is linear unless both are logistic.
    """
    fit_count, sd, table = len(fits.nuisance_fits), fits.field.orthogonal_sd, None
    scale = sd[:, terms.first, :, None] * sd[:, terms.second, None, :]
    models = [fit.model for fit in fits.nuisance_fits]
    is_solved = terms.has_same_rows[:, models, None] & np.eye(fit_count, dtype=bool)
    covariance, correlation, links_converged = scale * is_solved, np.zeros(0), fits.converged
    loadings = fits.field.loadings
    if margins := fits.margins:
        by_link, links_converged = _solve_logistic_correlations(terms, coordinates, margins, loadings)
        table = _tabulate_links(designs, terms, margins, by_link, rows.variables, transform)
        correlation, tau = by_link[:, terms.link_index], margins.tau[:, 0]
        covariance[..., 0, 0] = correlation * tau[:, terms.first] * tau[:, terms.second]
        covariance[..., 0, 0] -= _multiply_other_loadings(loadings, terms.first, terms.second)
        is_solved[:, 0, 0] = True

    # While every η is 0 in `moments`, these products are the intercept and the slope of R(Q).
    moments = RowMoments(terms, rows.variables, designs.arms, table)
    if margins and designs.is_sampled:  # Only then can the margins be correlated with z₁ and z₂.
        moments.set_orthogonal_covariance(0 * covariance, loadings, margins, correlation)
    products = moments.compute_linear_products(np.concatenate([rows.residual, rows.residual_slope], axis=-2))
    intercept, row_gain = products[..., :fit_count, :fit_count], products[..., fit_count:, fit_count:]
    slope = row_gain.copy()
    if margins:
        slope[..., 0, 0] = 0  # The table already includes the logistic fits' correlation.
    for _ in range(_MAX_ITERATIONS):
        implied, gain = coordinates.compute_covariance(
            terms.first, terms.second, intercept + slope * covariance
        )
        step = np.where(is_solved, 0, (implied - covariance) / (1 - gain * row_gain))
        previous, covariance = covariance, clamp_values(covariance + step, -scale, scale)
        is_small = abs(covariance - previous) <= _STEP_TOLERANCE * scale
        converged = is_small.all(axis=(1, 2, 3)) | coordinates.is_linear
        if converged.all():
            break
    moments.set_orthogonal_covariance(covariance, loadings, margins, correlation)
    residual = intercept + slope * covariance
    pairs = FitPairs(orthogonal=covariance, residual=residual, coordinate_gain=gain, row_gain=row_gain)
    return pairs, moments, links_converged & converged


def _solve_logistic_correlations(
    terms: TermGroups, coordinates: CoordinateSolution | SampledSolution, margins: Margins, loadings: Array
) -> tuple[Array, Mask]:
    """Return the correlation of two logistic fits' ξ by (design, link), and whether each design converged."""
    tau, reaction = margins.tau[:, 0], margins.prox_step[:, 0] * terms.used_shares[:, TREATMENT]
    correlation, converged = np.ones((len(tau), len(terms.link_terms))), np.ones(len(tau), dtype=bool)
    links = np.flatnonzero(~terms.is_same_fit)
    if not len(links):
        return correlation, converged

    def compute_correlation(sides: Index, residual: Array) -> tuple[Array, Array]:
        """Return the correlation of the terms in `sides` at R = `residual`, and its derivative in R."""
        covariance, gain = coordinates.compute_covariance(sides[:, 0], sides[:, 1], residual[..., None, None])
        total = covariance[..., 0, 0] + _multiply_other_loadings(loadings, sides[:, 0], sides[:, 1])
        scale = tau[:, sides].prod(axis=-1)
        return np.clip(total / scale, 0, 1), gain[..., 0, 0] / scale

    # The initial R assumes that the two fits have equal residuals on the rows that they share.
    sides = terms.link_terms[links]
    classical = terms.overlap[links] / np.sqrt(terms.used_shares[sides, TREATMENT].prod(axis=1))
    noise_scale = coordinates.cavity.noise_sd[:, sides, 0].prod(axis=-1)
    correlation[:, links] = guess = compute_correlation(sides, classical * noise_scale)[0]
    if (overlaps := classical > 0).any():  # Without shared rows R is 0, so the guess is exact.
        links, sides = links[overlaps], sides[overlaps]
        classical, guess = classical[overlaps], guess[:, overlaps]
        pair = margins.select_fits(_merge_equal_sides(sides))
        factor = terms.overlap[links] / reaction[:, sides].prod(axis=-1)

        def map_shift_product(product: Array) -> tuple[Array, Array]:
            value, gain = compute_correlation(sides, factor * product)
            return value, gain * factor

        start = estimate_initial_correlation(pair, classical, (guess - classical) / (1 - classical))
        correlation[:, links], converged = solve_correlation(
            pair, np.maximum(start, guess / 2), map_shift_product
        )
    return correlation, converged


def _tabulate_links(
    designs: DesignBatch,
    terms: TermGroups,
    margins: Margins,
    correlation: Array,
    variables: RowVariables,
    transform: OddsTransform,
) -> Array:
    """Return `compute_curve_moments` for every link.

    A fit with itself needs a fine rule in one dimension, and two fits a coarser one in two. Sharing a rule
    costs less than a second call only for a single design with no clip.
    """
    kinds = [np.arange(len(terms.link_terms))]
    if transform.clip or correlation.size > 2:
        kinds = [np.flatnonzero(terms.is_same_fit), np.flatnonzero(~terms.is_same_fit)]
    blocks = [links[part] for links in kinds for part in make_slices(len(links), MAX_LINKS_PER_BATCH)]
    estimand, tables = designs.shared.estimator.estimand, []
    unweighted_arms = list_unweighted_arms(estimand, designs.truth) if variables.has_odds else []
    for links in blocks:
        pair = margins.select_fits(_merge_equal_sides(terms.link_terms[links]))
        tables.append(
            compute_curve_moments(pair, correlation[:, links], variables, transform, unweighted_arms)
        )
    return np.concatenate(tables, axis=2)[:, :, np.argsort(np.concatenate(blocks))]


def _multiply_other_loadings(loadings: Array, first: Index, second: Index) -> Array:
    """Return the covariance through z₁ and z₂ of the treatment fits of the terms `first` and `second`."""
    return np.vecdot(loadings[:, first, 0, 1:], loadings[:, second, 0, 1:])


def _merge_equal_sides(sides: Index) -> Index:
    """Keep one column of `sides` if both are equal, which halves the cost of an integral over two fits."""
    return sides[:, :1] if (sides[:, 0] == sides[:, 1]).all() else sides


@lru_cache
def _build_derivatives(variables: RowVariables) -> Array:
    """Return `RowProblem.derivative`. A linear fit's field moves its η, and a logistic fit's its curves."""
    curve_count, fits = variables.curve_count, np.arange(variables.fit_count)
    derivative = np.zeros((2 if curve_count else 1, variables.fit_count, variables.count, variables.count))
    derivative[:, fits, variables.orthogonal.start + fits, ONE] = 1
    if curve_count:
        derivative[:, 0] = 0
        curves = variables.first_curve + np.arange(curve_count)
        derivative[:, 0, curves, curves + curve_count] = ARM_SIGNS[:, None]
    return derivative
