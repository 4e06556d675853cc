"""Resolve automatic options. A penalty minimises the test loss, which cross-validation tends to."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from aipw_theory.model.design import Design, UnresolvedDesign, broadcast_shape
from aipw_theory.model.estimator import Penalty, TunedPenalty
from aipw_theory.numerics.logistic_integrals import locate_logistic_poles
from aipw_theory.numerics.quadrature import build_normal_rule
from aipw_theory.theory.existence import compute_outcome_status
from aipw_theory.theory.result_fields import reshape_result
from aipw_theory.theory.state_evolution import solver
from aipw_theory.theory.state_evolution.equations import FitConstants, TruePropensity, build_true_propensity
from aipw_theory.utils.arrays import (
    Array,
    FloatOrArray,
    Index,
    broadcast_flat,
    index_fields,
    make_batches,
    map_in_threads,
)
lazy from aipw_theory.numerics.search import interpolate_minimum, refine_minimum
lazy from aipw_theory.theory.influence.design_batch import DesignBatch, FitPenalties, build_design_batch
lazy from aipw_theory.theory.influence.fits import (
    LinearRowProblem,
    fit_linear,
    fit_logistic,
    to_fit_constants,
)
lazy from aipw_theory.theory.influence.scores import NuisanceFit, list_nuisance_fits

_TREATMENT = 0  # as a value of `model`; the outcome is 1
# A search solves several penalties in a step, so these fill a batch of each solver.
_LOGISTIC_RIDGE_BATCH_SIZE, _BATCH_SIZE = 64, 16
_MIN_LOSS = 1e-6  # only an arm with no noise can reach it, and it ends that search
_LASSO_STEP_TOLERANCE = 0.06  # in the log of a lasso, which it leaves right to four digits
_DEFAULT_ALPHAS = np.logspace(-4, 4, 10)  # of `LogisticRegressionCV`; an alpha is a lasso times the rows
_INNER_FOLD_SHARE = 0.8  # of the training rows, in its five folds


def resolve_auto_parameters(design: UnresolvedDesign) -> Design:
    """Return `design` with numbers in place of its automatic penalties and clip."""
    population, estimator = design.population, design.estimator
    penalty, outcome_penalty = (
        _tune_penalty(design, model, penalty) if isinstance(penalty, TunedPenalty) else penalty
        for model, penalty in enumerate(estimator.penalties)
    )
    clip = estimator.propensity.resolve_clip(estimator.estimand, population.treatment.treated_share, design.n)
    return Design(
        population=population,
        estimator=estimator,
        p_over_n=design.p_over_n,
        n=design.n,
        penalty=penalty,
        outcome_penalty=outcome_penalty,
        clip=clip,
    )


def compute_test_loss(design: Design, model: int = _TREATMENT) -> Array:
    """Return the test loss of the treatment's (0) or outcome's (1) `model` in flat order, or NaN."""
    designs = build_design_batch(design, design.penalty, design.outcome_penalty)
    loss, fits = np.full(len(designs.gamma), np.nan), _list_regressions(designs, model)
    status = designs.treatment_status if model == _TREATMENT else compute_outcome_status(design)
    exists, has_lasso = (status == 0) & designs.has_enough_covariates, designs.lasso[:, model] > 0
    for selected in map(np.flatnonzero, (exists & ~has_lasso, exists & has_lasso)):
        for indices in designs.split(selected, len(selected)):
            batch = designs.take(indices)
            loss[indices] = _compute_batch_loss(batch, fits, batch.build_penalties(fits))[:, 0]
    return loss * designs.units[model] ** 2


def _tune_penalty(design: UnresolvedDesign, model: int, penalty: TunedPenalty) -> Penalty:
    """Return the penalty of minimum test loss for `model`, with NaN where the search fails."""
    is_logistic = model == _TREATMENT and design.estimator.propensity.model == "logistic"
    if is_logistic and penalty.tunes_ridge and not design.is_sampled:
        return _tune_logistic_ridge(design)
    fixed = Penalty(ridge=penalty.ridge)
    designs = build_design_batch(design, fixed, fixed)
    fits, valid = _list_regressions(designs, model), np.flatnonzero(designs.has_enough_covariates)
    batches = designs.split(valid, _BATCH_SIZE)
    tune = _tune_lasso if penalty.tunes_lasso else _tune_ridge
    if is_logistic and design.estimator.propensity.tuning_grid == "sklearn":
        tune = _tune_lasso_on_grid

    @np.errstate(over="ignore", invalid="ignore")
    def tune_fits(fits: list[NuisanceFit]) -> FloatOrArray:
        strength = np.full(len(designs.gamma), np.nan)
        map_in_threads(lambda indices: strength.put(indices, tune(designs.take(indices), fits)), batches)
        return reshape_result(strength, design.shape)

    if penalty.tunes_ridge:
        return Penalty(ridge=tune_fits(fits))
    # Each arm's regression is cross-validated on its own. Symmetric arms have one optimum.
    treatment, outcome = design.population.treatment, design.population.outcome
    is_symmetric = not np.any(treatment.intercept) and outcome.sigma0 == outcome.sigma1
    unit = designs.units[model] / designs.threshold_per_lasso
    lassos = [tune_fits([fit]) * unit for fit in (fits[:1] if is_symmetric else fits)]
    return Penalty(ridge=penalty.ridge, lasso=lassos[0], treated_lasso=lassos[-1])


def _tune_logistic_ridge(design: UnresolvedDesign) -> Penalty:
    """Return the treatment's ridge, which needs only the state evolution."""
    treatment, spectrum = design.population.treatment, design.population.spectrum
    fit_intercept = design.estimator.propensity.fit_intercept
    shape = broadcast_shape(design.kappa, treatment.gamma)
    kappa, gamma, intercept = broadcast_flat(shape, design.kappa, treatment.gamma, treatment.intercept)
    ridge = _compute_prior_ridge(kappa * spectrum.mean, gamma**2)

    def tune_batch(rows: Index) -> None:
        truth = build_true_propensity(gamma[rows], intercept[rows], fit_intercept, spectrum)
        threshold = solver.solve_existence_threshold(truth)

        def compute_loss(indices: Index, ridges: Array) -> Array:
            batch, kappas = truth.take(indices), np.full(ridges.shape, kappa[rows[indices], None])
            fit, converged = solver.solve_constants(batch, threshold[indices], kappas, ridges)
            return np.where(converged, _compute_log_loss(batch, fit), np.nan)

        ridge[rows] = refine_minimum(compute_loss, ridge[rows])

    map_in_threads(tune_batch, make_batches(_LOGISTIC_RIDGE_BATCH_SIZE, gamma))
    return Penalty(ridge=reshape_result(ridge, shape))


def _tune_ridge(designs: DesignBatch, fits: list[NuisanceFit]) -> Array:
    """Return the ridge of a linear fit, or of any sampled fit, by design."""

    def compute_loss(indices: Index, ridges: Array) -> Array:
        threshold = np.zeros((*ridges.shape, 1)) if designs.is_sampled else None
        penalties = FitPenalties(ridge=ridges[..., None], threshold=threshold)
        return _compute_batch_loss(designs.take(indices), fits, penalties)

    rows = _build_row_problem(designs, fits)
    noise = (designs.p_over_n[:, None, None] / rows.share * rows.min_squared_error).mean(axis=(1, 2))
    signal = np.vecdot(rows.optimal_loadings, rows.optimal_loadings).mean(axis=(1, 2))
    start = _compute_prior_ridge(noise * designs.shared.population.spectrum.mean, signal)
    scale = designs.settings.stencil_scale
    return refine_minimum(compute_loss, start, max_step=1 / scale, scale=scale)


def _tune_lasso(designs: DesignBatch, fits: list[NuisanceFit]) -> Array:
    """Return the lasso of the one fit in `fits` as a soft threshold, by design."""

    def compute_loss(indices: Index, thresholds: Array) -> Array:
        return _compute_lasso_loss(designs.take(indices), fits, thresholds)

    settings = designs.settings
    rows, indices = _build_row_problem(designs, fits), np.arange(len(designs.gamma))
    null_error = rows.compute_squared_error(0 * rows.optimal_loadings, 0.0)
    # The loss is flat beyond the best lasso, where Newton's method could not start, so a grid comes first.
    unit_grid = np.geomspace(*settings.lasso_grid)
    grid = np.sqrt(null_error / rows.share)[:, 0] * unit_grid
    losses = compute_loss(indices, np.column_stack([grid, np.full(len(grid), solver.SATURATING_RIDGE)]))
    best = np.nan_to_num(losses[:, :-1], nan=np.inf).argmin(axis=1)
    # The minimum may lie far below the grid. Otherwise it is within a step of the best point.
    beats_null = (best == 0) | (losses[indices, best] < losses[:, -1] * (1 - settings.loss_tolerance))
    window = best.clip(1, len(unit_grid) - 2) + np.array([[-1], [0], [1]])
    vertex = interpolate_minimum(grid[indices, window], losses[indices, window])
    start = np.where(best == window[1], vertex, grid[indices, best])
    start = np.where(beats_null, start, np.inf)
    max_step = np.where(best == 0, 1.0, np.log(unit_grid[1] / unit_grid[0]))
    scale = settings.stencil_scale
    return refine_minimum(compute_loss, start, max_step / scale, _LASSO_STEP_TOLERANCE, scale)


def _tune_lasso_on_grid(designs: DesignBatch, fits: list[NuisanceFit]) -> Array:
    """Return the geometric mean of the thresholds that `LogisticRegressionCV`'s default grid gives.

    It compares alphas on inner folds, which have fewer rows, and selects one of the two around the optimum.
    With a quadratic loss on m rows, whose excesses over the optimum's are e₁ and e₂, the first wins with
    probability Φ(√(m/2)·(√e₂ − √e₁)). So the result is a grid point unless the two nearly tie.
    """
    row_count = designs.sqrt_n**2 * _get_training_share(designs, _TREATMENT).item()
    inner_n = round(_INNER_FOLD_SHARE * designs.sqrt_n**2)
    ratio = inner_n / designs.sqrt_n**2
    inner = replace(designs, shared=designs.shared.replace(n=inner_n), p_over_n=designs.p_over_n / ratio)
    optimum, grid = _tune_lasso(inner, fits), _DEFAULT_ALPHAS / row_count / ratio * inner.threshold_per_lasso
    neighbours = grid.take(grid.searchsorted(optimum)[:, None] - [1, 0], mode="clip")
    thresholds = np.column_stack([neighbours, np.fmin(optimum, solver.SATURATING_RIDGE)])
    losses = np.nan_to_num(_compute_lasso_loss(inner, fits, thresholds), nan=np.inf)
    distances = np.sqrt(np.maximum(losses[:, :2] - losses[:, 2:], 0))
    probabilities = ndtr(math.sqrt(row_count / 2) * (distances[:, ::-1] - distances))
    mean = (neighbours**probabilities).prod(axis=1)  # The bias is nearly linear in the log of a lasso.
    return np.where(np.isnan(optimum), np.nan, mean * math.sqrt(ratio))


def _compute_lasso_loss(designs: DesignBatch, fits: list[NuisanceFit], thresholds: Array) -> Array:
    penalties = FitPenalties(
        ridge=designs.ridge[:, fits[0].model, None, None], threshold=thresholds[..., None]
    )
    return np.maximum(_compute_batch_loss(designs, fits, penalties), _MIN_LOSS)


def _compute_prior_ridge(noise: Array, signal: Array) -> Array:
    """Return the penalty of a Gaussian prior with the true coefficients' variance, or ∞ with no `signal`."""
    has_signal = signal * solver.SATURATING_RIDGE > noise
    return np.divide(noise, signal, out=np.full(len(noise), np.inf), where=has_signal)


def _compute_batch_loss(designs: DesignBatch, fits: list[NuisanceFit], penalties: FitPenalties) -> Array:
    """Return the test log-loss or squared error, by design and penalty. An arm's fit counts by its rows."""
    share = _get_training_share(designs, fits[0].model)
    replicate_count = designs.settings.loss_replicate_count
    designs = designs.take(np.arange(len(designs.gamma)).repeat(replicate_count))
    if fits[0].logistic:
        fit = fit_logistic(designs, share, penalties)
        constants = to_fit_constants(designs.gamma, share, fit.field, fit.intercept)
        loss = _compute_log_loss(designs.truth, index_fields(constants, np.s_[..., 0]))
    else:
        rows = _build_row_problem(designs, fits)
        fit = fit_linear(designs, rows, penalties)
        errors = rows.compute_squared_error(fit.field.loadings, fit.field.orthogonal_sd)
        loss = np.vecdot(errors, rows.share) / share
    loss = np.where(fit.converged.all(axis=-1), loss, np.nan)
    return loss.reshape(-1, replicate_count, loss.shape[1]).mean(axis=1)


def _compute_log_loss(truth: TruePropensity, fit: FitConstants) -> Array:
    """Return 𝔼[log(1 + exp g) − A·g] on a new row, for a `fit` by design and penalty."""
    gamma, information = truth.gamma[:, None], truth.information[:, None]
    spread = np.hypot(fit.alpha * gamma, fit.tau)
    rule = build_normal_rule([locate_logistic_poles(fit.intercept, spread)])
    log_odds = fit.intercept[..., None] + spread[..., None] * rule.nodes
    # By Stein's lemma 𝔼[AZ] = γ·𝔼[s'].
    treated_log_odds = fit.intercept * truth.shares[:, -1:] + fit.alpha * gamma**2 * information
    return rule.mean(np.logaddexp(0, log_odds)) - treated_log_odds


def _list_regressions(designs: DesignBatch, model: int) -> list[NuisanceFit]:
    return [fit for fit in list_nuisance_fits(designs.shared.estimator) if fit.model == fit.target == model]


def _build_row_problem(designs: DesignBatch, fits: list[NuisanceFit]) -> LinearRowProblem:
    return LinearRowProblem(designs, fits, _get_training_share(designs, fits[0].model))


def _get_training_share(designs: DesignBatch, model: int) -> Array:
    """Return the mean over the terms, shaped as for one term and one fit."""
    return np.full((1, 1), designs.shared.estimator.scheme.shares[model].mean())
