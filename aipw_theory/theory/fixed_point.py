"""The state evolution of one logistic fit."""

from typing import Any

import numpy as np

from aipw_theory.model.design import Design
from aipw_theory.model.estimator import Status, describe_status
from aipw_theory.results import result_class, result_field
from aipw_theory.theory.existence import build_fit_error
from aipw_theory.theory.result_fields import (
    Check,
    SpectrumResult,
    broadcast_input,
    get_spectrum_fields,
    get_treatment_fields,
    reshape_result,
)
from aipw_theory.theory.state_evolution import solver
from aipw_theory.theory.state_evolution.equations import build_true_propensity
from aipw_theory.utils import arrays
from aipw_theory.utils.arrays import Array, Index, broadcast_flat
lazy from aipw_theory.theory.influence.design_batch import build_design_batch
lazy from aipw_theory.theory.influence.fits import summarize_logistic_lasso

_LASSO_BATCH_SIZE = 32  # this affects only time and memory


@result_class
class FixedPoint[N](SpectrumResult[N]):
    """The limit of one logistic fit. The other fields repeat the options."""

    report_function = "variance:format_fixed_point_report"

    kappa: N
    n: int | None
    ridge: N
    lasso: N
    nonzero: int | None
    decay: float | None
    alpha: N = result_field("The fitted log-odds has this slope on the true one: Sur and Candès's α*.")
    sigma: N = result_field("The rest of a new row's fitted log-odds has sd sigma·√kappa: their σ*.")
    prox_step: N = result_field("A training row pulls its own log-odds by this times its residual: their λ*.")
    fitted_intercept: N = result_field("The limit of the fitted intercept.")
    selected: N | None = result_field("With a lasso, the number of fitted coefficients that are not 0.")
    residual: N = result_field("The largest relative error of the equations.")
    threshold: N = result_field("The MLE exists for kappa below this.")
    status: Any = result_field('"ok", or in an array call why a point has no answer.')
    check: Check | None = result_field("The agreement with mpmath, if it was asked for.")


def compute_fixed_point(design: Design) -> FixedPoint[Any]:
    """Return the treatment's fit on all rows of `design`. A scalar design without an answer raises."""
    population, shape, sparsity = design.population, design.shape, design.population.sparsity
    kappa, ridge = broadcast_flat(shape, design.p_over_n, design.ridge)
    solve = _solve_lasso_fits if design.estimator.has_lasso else _solve_ridge_fits
    solved, threshold, status = solve(design)
    if not shape and status[0]:
        raise build_fit_error(status[0], population.treatment, design.p_over_n, threshold[0])
    solved[1:4] *= solver.SATURATING_RIDGE / np.maximum(ridge, solver.SATURATING_RIDGE)
    solved[2] /= np.sqrt(kappa)
    fitted_intercept, alpha, sigma, prox_step, residual, selected = (
        reshape_result(values, shape) for values in solved
    )
    return FixedPoint(
        **get_treatment_fields(population.treatment, design.estimator.propensity.fit_intercept, shape),
        **get_spectrum_fields(population.spectrum),
        kappa=broadcast_input(design.p_over_n, shape),
        n=design.n,
        ridge=broadcast_input(design.ridge, shape),
        lasso=broadcast_input(design.penalty.lasso, shape),
        nonzero=sparsity.nonzero if sparsity else None,
        decay=sparsity.decay if sparsity else None,
        alpha=alpha,
        sigma=sigma,
        prox_step=prox_step,
        fitted_intercept=fitted_intercept,
        selected=selected if design.estimator.has_lasso else None,
        residual=residual,
        threshold=reshape_result(threshold, shape),
        status=describe_status(status.reshape(shape)),
        check=None,
    )


def _solve_ridge_fits(design: Design) -> tuple[Array, Array, Index]:
    """Return a table of the intercept, α, τ, V, residual and number selected; the threshold; the status."""
    treatment, spectrum = design.population.treatment, design.population.spectrum
    kappa, ridge = broadcast_flat(design.shape, design.p_over_n, design.ridge)
    gamma, intercept = broadcast_flat(design.shape, treatment.gamma, treatment.intercept)
    solved, threshold = np.full((6, len(gamma)), np.nan), np.empty(len(gamma))
    status, fit_intercept = np.empty(len(gamma), dtype=np.intp), design.estimator.propensity.fit_intercept

    def solve_batch(rows: Index) -> None:
        truth = build_true_propensity(gamma[rows], intercept[rows], fit_intercept, spectrum)
        result = solver.solve_existing_fits(truth, kappa[rows, None], ridge[rows, None])
        threshold[rows], status[rows], fit = result.threshold, result.status, result.fit
        if len(result.live) < len(rows):
            rows, truth = rows[result.live], truth.take(result.live)
        if len(rows):
            solved[:4, rows, None] = fit.intercept, fit.alpha, fit.tau, fit.prox_step
            solved[4, rows] = solver.compute_max_residual(truth, kappa[rows], ridge[rows], fit)

    size = arrays.choose_batch_size(len(gamma))
    arrays.map_in_threads(solve_batch, arrays.make_solver_batches(size, gamma, np.minimum(kappa, 0.5)))
    return solved, threshold, status


def _solve_lasso_fits(design: Design) -> tuple[Array, Array, Index]:
    """Return what `_solve_ridge_fits` does, from the general engine."""

    designs = build_design_batch(design, design.penalty, design.outcome_penalty)
    status = designs.treatment_status
    solved, live = np.full((6, len(status)), np.nan), np.flatnonzero(status == 0)
    for batch in arrays.make_solver_batches(_LASSO_BATCH_SIZE, designs.gamma[live], designs.p_over_n[live]):
        solved[:, live[batch]] = summarize_logistic_lasso(designs.take(live[batch]))
    status[(status == 0) & np.isnan(solved[0])] = Status.NOT_CONVERGED
    return solved, designs.mle_threshold, status
