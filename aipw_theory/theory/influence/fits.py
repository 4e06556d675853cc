"""The asymptotic value of each fit: the field at which a row's problem and a coordinate's problem agree.

Arrays have shape (design, term, fit). During Newton's method they have a first axis of trial points.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from aipw_theory.theory.influence.coordinates import MIN_SD, CavityInput, CoordinateSolution, FitField
from aipw_theory.theory.influence.design_batch import DesignBatch, FitPenalties
from aipw_theory.theory.influence.scores import OUTCOME, NuisanceFit, list_nuisance_fits
from aipw_theory.theory.state_evolution.equations import (
    FitConstants,
    TruePropensity,
    compute_residual_means,
    compute_resolvent,
    solve_ridge_damping,
    sum_over_arms,
)
from aipw_theory.theory.state_evolution.joint_fits import Margins, build_margins
from aipw_theory.theory.state_evolution.solver import LOGISTIC_VARIANCE, solve_constants
from aipw_theory.utils.arrays import Array, Index, Mask, index_fields
lazy from aipw_theory.theory.influence.sampled_coordinates import SampledFieldSolver

_DAMPED_ITERATIONS = 200  # Nearly all random designs take under 100.
_MAX_ITERATIONS = 300
_DIFFERENCE_STEP = 1e-7  # for the Jacobian, whose error is about as large
_MAX_STEP = 1.5
_MIN_GAMMA = 1e-8  # Below it, α's rounding error exceeds its distance from its value at γ = 0.
_Z_DIRECTION = np.array([1.0, 0, 0])
# The unknowns of a lasso fit: log D, log(√R/D), asinh(M/√R) for each index, and the scaled intercept.
_LOG_CURVATURE, _LOG_NOISE, _SIGNAL, _INTERCEPT = 0, 1, slice(2, 5), 5

# From a field and an intercept to the coordinates' input and a step in the intercept.
type RowSolver = Callable[[FitField, Array], tuple[CavityInput, Array | float]]


class LinearRowProblem:
    """A row's problem for least squares, with the unpenalised columns partialled out.

    Attributes:
        probability: The probability of each arm among the fit's rows, on the last axis.
        share: The share of all rows that train the fit.
        optimal_loadings: The loadings that minimise the squared error, by index.
        index_variance: The variance of each index, given the unpenalised columns.
        min_squared_error: The mean squared error at `optimal_loadings`.
    """

    def __init__(self, designs: DesignBatch, nuisance_fits: Sequence[NuisanceFit], shares: Array) -> None:
        """Set up `nuisance_fits`, whose training cells hold `shares` of all rows, by (term, fit)."""
        arms, arm_range = designs.arms, range(designs.arms.probability.shape[1])
        trains = np.array([[arm in fit.arms or not fit.arms for arm in arm_range] for fit in nuisance_fits])
        is_outcome = np.array([[fit.target == OUTCOME] for fit in nuisance_fits])
        self._pools_arms = np.array([[fit.pools_arms] for fit in nuisance_fits])
        probability = arms.probability[:, None, None] * trains
        total = probability.sum(axis=-1)
        self.probability, self.share = probability / total[..., None], total * shares
        # The target is level + loadings·indices + noise, each by arm.
        self._level = arms.treatment[:, None, None] * np.where(is_outcome, designs.effect, 1.0)
        loadings = designs.outcome_loadings[:, None, None] * is_outcome[..., None]
        self._z_loading, self._z_mean = loadings[..., 0], arms.z_moments[:, None, None, :, 1]
        level, z_mean = self._remove_free_columns(self._level), self._remove_free_columns(self._z_mean)
        within_variance = np.vecdot(self.probability, arms.z_moments[:, None, None, :, 2] - self._z_mean**2)
        self.index_variance = np.ones((*total.shape, 3))
        self.index_variance[..., 0] = within_variance + np.vecdot(self.probability, z_mean * z_mean)
        self.optimal_loadings = (self.probability[..., None, :] @ loadings)[..., 0, :]
        level_slope = np.vecdot(self.probability, level * z_mean) / self.index_variance[..., 0]
        self.optimal_loadings[..., 0] += level_slope
        arm_error = (level - level_slope[..., None] * z_mean) ** 2 + arms.noise_variance * is_outcome
        arm_error += (loadings[..., 2] - self.optimal_loadings[..., 2:]) ** 2
        self.min_squared_error = np.vecdot(self.probability, arm_error) + within_variance * level_slope**2

    def compute_squared_error(self, loadings: Array, orthogonal_sd: Array | float) -> Array:
        """Return the mean squared error of a field on a new row of the fit's arms."""
        squared_bias = np.vecdot(self.index_variance, (self.optimal_loadings - loadings) ** 2)
        return self.min_squared_error + squared_bias + orthogonal_sd * orthogonal_sd

    def compute_cavity_input(self, field: FitField) -> CavityInput:
        """Return D, M and √R for the residual ψ = w·δ·(target − `field`), where w is 1/share in training."""
        damping = self.share / (self.share + field.reaction)
        error = self.compute_squared_error(field.loadings, field.orthogonal_sd)
        signal = field.loadings + self.index_variance * (self.optimal_loadings - field.loadings)
        noise_sd = damping * np.sqrt(error / self.share)
        return CavityInput(curvature=damping, signal=damping[..., None] * signal, noise_sd=noise_sd)

    def compute_intercepts(self, loadings: Array) -> Array:
        """Return each arm's intercept, on the last axis. They differ only if the fit pools the arms."""
        arm_means = self._level + (self._z_loading - loadings[..., :1]) * self._z_mean
        return arm_means - self._remove_free_columns(arm_means)

    def _remove_free_columns(self, values: Array) -> Array:
        """Return the residual of `values`, a function of the arm, on the unpenalised columns."""
        return (values - np.vecdot(self.probability, values)[..., None]) * ~self._pools_arms


@dataclass(frozen=True, kw_only=True)
class FitSolution:
    """Solved fits. `intercept` is that of a logistic fit; a linear fit's follow from its loadings."""

    field: FitField
    intercept: Array
    converged: Mask


@dataclass(frozen=True, kw_only=True)
class Fits:
    """All the solved fits of each term."""

    nuisance_fits: tuple[NuisanceFit, ...]
    field: FitField
    cavity: CavityInput
    linear_rows: LinearRowProblem  # of every fit except a logistic one
    margins: Margins | None  # of the logistic fit
    converged: Mask  # (design,)


def solve_fits(designs: DesignBatch, shares: Array) -> Fits:
    """Solve the estimator's fits, which must exist. `shares` of the rows train them, by (term, model)."""
    nuisance_fits = list_nuisance_fits(designs.shared.estimator)
    linear_fits = [fit for fit in nuisance_fits if not fit.logistic]
    rows = LinearRowProblem(designs, linear_fits, shares[:, [fit.model for fit in linear_fits]])
    linear = fit_linear(designs, rows, designs.build_penalties(linear_fits))
    field, cavity, margins = linear.field, rows.compute_cavity_input(linear.field), None
    converged = linear.converged
    if nuisance_fits[0].logistic:
        share = shares[:, :1]
        logistic = fit_logistic(designs, share, designs.build_penalties(nuisance_fits[:1]))
        constants = to_fit_constants(designs.gamma, share, logistic.field, logistic.intercept)
        margins = build_margins(designs.truth, index_fields(constants, np.s_[..., 0]))
        logistic_cavity, _ = _solve_logistic_rows(designs.truth, share, logistic.field, logistic.intercept)
        field, cavity = _concatenate_fits(logistic.field, field), _concatenate_fits(logistic_cavity, cavity)
        converged = converged & logistic.converged
    return Fits(
        nuisance_fits=nuisance_fits,
        field=field,
        cavity=cavity,
        linear_rows=rows,
        margins=margins,
        converged=np.all(converged, axis=(1, 2)),
    )


def fit_linear(designs: DesignBatch, rows: LinearRowProblem, penalties: FitPenalties) -> FitSolution:
    """Solve the linear fits of `rows` with `penalties`."""
    if penalties.threshold is not None:
        start = np.zeros_like(rows.share)
        return _fit_lasso(designs, penalties, lambda field, _: (rows.compute_cavity_input(field), 0.0), start)
    field = _fit_linear_ridge(designs, rows, penalties.ridge)
    return FitSolution(field=field, intercept=0 * field.reaction, converged=np.isfinite(field.orthogonal_sd))


def fit_logistic(designs: DesignBatch, share: Array, penalties: FitPenalties) -> FitSolution:
    """Solve logistic fits with `penalties`, each trained on `share` of the rows."""
    truth = designs.truth
    if penalties.threshold is not None:
        log_odds = np.log(truth.shares[:, -1] / truth.shares[:, 0]) * truth.fit_intercept
        start = log_odds[:, None, None] + 0 * share
        return _fit_lasso(designs, penalties, partial(_solve_logistic_rows, truth, share), start)
    kappa = designs.p_over_n[:, None] / share[:, 0]
    fit, converged = solve_constants(truth, designs.mle_threshold, kappa, penalties.ridge[..., 0] + 0 * kappa)
    fit = index_fields(fit, np.s_[..., None])
    loadings = (fit.alpha * truth.gamma[:, None, None])[..., None] * _Z_DIRECTION
    field = FitField(loadings=loadings, orthogonal_sd=fit.tau, reaction=fit.prox_step * share)
    return FitSolution(field=field, intercept=fit.intercept, converged=converged[..., None])


def summarize_logistic_lasso(designs: DesignBatch) -> Array:
    """Return the intercept, α, τ, V, the equations' error and the support size of a lasso on all the rows.

    The shape is (6, design), with NaN where the fit did not converge.
    """
    penalties = designs.build_penalties(list_nuisance_fits(designs.shared.estimator)[:1])
    share = np.ones((1, 1))
    solution = fit_logistic(designs, share, penalties)
    truth = replace(designs.truth, gamma=np.maximum(designs.gamma, MIN_SD))
    field, gamma = solution.field, truth.gamma[:, None, None]
    cavity, step = _solve_logistic_rows(truth, share, field, solution.intercept)
    updated = CoordinateSolution(designs.groups, penalties, cavity).field
    errors = step, updated.orthogonal_sd / field.orthogonal_sd - 1, updated.reaction / field.reaction - 1
    reaction, tau = field.reaction - MIN_SD, np.sqrt(field.orthogonal_sd**2 - MIN_SD**2)
    # V is the sum of the coefficients' derivatives over n, and each nonzero one has 1/(D + λ₂/μ).
    curvature = cavity.curvature + penalties.ridge / designs.shared.population.spectrum.mean
    support_size = reaction * curvature * designs.sqrt_n**2
    # As γ tends to 0, a confounder's coefficient has the same mean derivative as a null one.
    weak_loading = cavity.signal[..., 0] * reaction / designs.p_over_n[:, None, None]
    alpha = np.where(gamma < _MIN_GAMMA, weak_loading, field.loadings[..., 0]) / gamma
    summary = [solution.intercept, alpha, tau, reaction, np.abs(errors).max(axis=0), support_size]
    return np.where(solution.converged, summary, np.nan)[..., 0, 0]


def to_fit_constants(gamma: Array, share: Array, field: FitField, intercept: Array) -> FitConstants:
    """Convert a logistic fit's `field` to the constants of the state evolution. At γ = 0, α is arbitrary."""
    gamma = gamma[:, None, None]
    alpha = np.where(gamma > 0, field.loadings[..., 0] / np.maximum(gamma, 1e-300), field.orthogonal_sd)
    alpha, prox_step = np.maximum(alpha, MIN_SD**2), field.reaction / share
    other_sd: Array = np.hypot(field.loadings[..., 1], field.loadings[..., 2])
    tau = np.hypot(field.orthogonal_sd, other_sd)
    return FitConstants(intercept=intercept, alpha=alpha, tau=tau, prox_step=prox_step)


def _solve_logistic_rows(
    truth: TruePropensity, share: Array, field: FitField, intercept: Array
) -> tuple[CavityInput, Array]:
    """Return D, M and √R, and a step in `intercept` towards 𝔼[ψ] = 0."""
    shape, fit = field.reaction.shape, to_fit_constants(truth.gamma, share, field, intercept)
    design = np.broadcast_to(np.arange(len(truth.gamma))[:, None, None], shape).ravel()
    unknowns = np.array([fit.intercept, np.log(fit.alpha), np.log(fit.tau), np.log(fit.prox_step)])
    means = compute_residual_means(truth.take(design), unknowns.reshape(4, -1).T)[..., 0]
    _, along_z, square, curvature = sum_over_arms(means).T.reshape(4, *shape)
    signal = (along_z * truth.gamma[:, None, None])[..., None] * _Z_DIRECTION
    step = np.log(means[:, -1, 0] / means[:, 0, 0]).reshape(shape) * truth.fit_intercept
    return CavityInput(curvature=curvature, signal=signal, noise_sd=np.sqrt(square / share)), step


def _fit_linear_ridge(designs: DesignBatch, rows: LinearRowProblem, ridge: Array) -> FitField:
    """Return the closed-form field of linear fits with `ridge` and no lasso."""
    spectrum, p_over_n = designs.shared.population.spectrum, designs.p_over_n[:, None, None]
    kappa = p_over_n / rows.share + 0 * ridge
    damping = solve_ridge_damping(spectrum, ridge + 0 * kappa, kappa)
    # By eigenvalue: the shares of a coefficient that the fit keeps and that the penalty removes.
    resolvent = compute_resolvent(spectrum, ridge, damping)
    kept, lost = resolvent * damping[..., None], resolvent * (ridge[..., None] / spectrum.eigenvalues)
    mean_kept, mean_lost = kept @ spectrum.signal_shares[:, None], lost @ spectrum.signal_shares[:, None]
    signal = (
        rows.optimal_loadings * rows.index_variance / (mean_lost + mean_kept * rows.index_variance)
    )  # M/D
    loadings = signal * mean_kept
    # η is the signal that unequal shrinkage rotates away from the indices, plus the fitted noise.
    rotated = np.vecdot(signal, signal) * ((kept - mean_kept) ** 2 @ spectrum.signal_shares)
    overfit = kappa * ((kept * kept) @ spectrum.shares)
    variance = (rotated + overfit * rows.compute_squared_error(loadings, 0.0)) / (1 - overfit)
    reaction = p_over_n * (resolvent @ spectrum.shares)
    return FitField(loadings=loadings, orthogonal_sd=np.sqrt(variance + MIN_SD**2), reaction=reaction)


def _fit_lasso(
    designs: DesignBatch, penalties: FitPenalties, solve_rows: RowSolver, intercept: Array
) -> FitSolution:
    """Solve coordinates(rows(field)) = field, starting from the constant fit `intercept`.

    The unknowns describe the cavity input, because it stays positive when the lasso selects nothing.
    """
    assert penalties.threshold is not None
    intercept = intercept + 0 * penalties.threshold
    zero = np.full(intercept.shape, MIN_SD)
    constant_field = FitField(loadings=np.zeros((*zero.shape, 3)), orthogonal_sd=zero, reaction=zero)
    start, _ = solve_rows(constant_field, intercept)
    # An index with no signal at the start never has any, and an intercept of 0 stays 0.
    has_signal = start.signal.reshape(-1, 3).any(axis=0)
    sampler = SampledFieldSolver(designs, penalties) if designs.is_sampled else None
    if sampler:  # Correlation can give any fit a loading on Z, and so a signal.
        has_signal[0] = designs.shared.population.indices_used[0]
    free = np.flatnonzero(np.hstack([True, True, has_signal, intercept.any()]))

    def compute_field(unknowns: Array) -> tuple[FitField, Array]:
        """Return the field and the intercept, which near separation grows with the sd of the log-odds."""
        curvature = np.exp(unknowns[..., _LOG_CURVATURE])
        noise_sd = np.exp(unknowns[..., _LOG_NOISE]) * curvature
        signal = np.sinh(unknowns[..., _SIGNAL]) * noise_sd[..., None]
        cavity = CavityInput(curvature=curvature, signal=signal, noise_sd=noise_sd)
        field = sampler(cavity) if sampler else CoordinateSolution(designs.groups, penalties, cavity).field
        variance = field.loadings[..., 0] ** 2 + field.orthogonal_sd**2
        return field, unknowns[..., _INTERCEPT] * np.sqrt(1 + variance / LOGISTIC_VARIANCE)

    def update_unknowns(unknowns: Array) -> Array:
        cavity, step = solve_rows(*compute_field(unknowns))
        return _pack_unknowns(cavity, unknowns[..., _INTERCEPT] + step)

    initial, tolerance = _pack_unknowns(start, intercept), designs.settings.step_tolerance
    root, converged = _solve_fixed_point(update_unknowns, initial, free, tolerance)
    field, intercept = compute_field(root)
    return FitSolution(field=field, intercept=intercept, converged=converged)


def _pack_unknowns(cavity: CavityInput, intercept: Array) -> Array:
    """Stack the unknowns of a lasso fit on the last axis."""
    logs = np.log([cavity.curvature, cavity.noise_sd / cavity.curvature])
    signal = np.arcsinh(cavity.signal / cavity.noise_sd[..., None])
    return np.concatenate([np.moveaxis(logs, 0, -1), signal, intercept[..., None]], axis=-1)


def _solve_fixed_point(
    function: Callable[[Array], Array], x: Array, free: Index, tolerance: float
) -> tuple[Array, Mask]:
    """Solve x = `function`(x) in the `free` entries of the last axis, and return x and whether it converged.

    Far from the root the step is a damped iteration, which converges slowly from any start. The damping
    decays with the error, which leaves Newton's method.
    """
    offsets = np.vstack([np.zeros(x.shape[-1]), np.eye(x.shape[-1])[free]]) * _DIFFERENCE_STEP
    offsets, identity = offsets[:, None, None, None], np.eye(len(free))
    max_step, previous = np.full(x.shape[:-1], _MAX_STEP), np.zeros(len(free))
    for iteration in range(_MAX_ITERATIONS):
        values = function(x + offsets)[..., free]
        error = values[0] - x[..., free]
        jacobian = np.moveaxis(values[1:] - values[0], 0, -1) / _DIFFERENCE_STEP
        # Where the iteration is expanding, Newton's step would point against it.
        eigenvalues = np.linalg.eigvals(np.nan_to_num(jacobian))
        expansion = np.maximum(eigenvalues.real.max(axis=-1) - 1, 0)
        damping = np.minimum(np.abs(error).max(axis=-1), 1) + 2 * expansion
        # Near separation the iteration can cycle around the root, and only Newton's method converges.
        damping *= iteration < _DAMPED_ITERATIONS
        system = (1 + damping[..., None, None]) * identity - jacobian
        step = np.linalg.solve(system, error[..., None])[..., 0]
        size = np.abs(step).max(axis=-1)
        # With p far above n the equations are steep, and long steps oscillate.
        is_reversed = np.vecdot(step, previous) < 0
        max_step = np.where(is_reversed, max_step / 2, np.minimum(max_step * 1.2, _MAX_STEP))
        previous = step / np.maximum(size / max_step, 1)[..., None]
        x[..., free] += previous
        if not (size > tolerance).any():
            break
    return x, size <= tolerance


def _concatenate_fits[T](first: T, second: T) -> T:
    """Concatenate each array of two dataclass instances along the fit axis."""
    arrays = {name: (value, getattr(second, name)) for name, value in vars(first).items()}
    return type(first)(**{name: np.concatenate(both, axis=2) for name, both in arrays.items()})
