"""The closed-form engine: the propensity's fits, their integrals, a row's weights, then pairs of terms."""

from dataclasses import replace

import numpy as np

from aipw_theory.model.design import Design
from aipw_theory.model.estimator import Status
from aipw_theory.theory import weight_moments
from aipw_theory.theory.closed_form import basis, covariance
from aipw_theory.theory.state_evolution import equations
from aipw_theory.theory.state_evolution.joint_fits import build_margins
from aipw_theory.theory.state_evolution.solver import SATURATING_RIDGE, solve_existing_fits
from aipw_theory.theory.term_pairs import PairLayout
from aipw_theory.theory.weight_moments import EngineOutput, SolvedBatch
from aipw_theory.utils import arrays
from aipw_theory.utils.arrays import Array, Index, Mask, broadcast_flat, index_fields

# These affect only time and memory.
_MAX_BATCH_PAIRS = 2560  # 512 three-way designs, the least of `choose_batch_size`
_MAX_BATCH_EIGENVALUES = 100_000  # times pairs; an array by term and eigenvalue is then 3 MB
_MAX_STANDARD_TILT = 8.0  # the standard rule's reach; a larger tilt more than doubles the range on its side


def compute_closed_form_limits(
    design: Design, layout: PairLayout, status: Index
) -> tuple[EngineOutput, Array]:
    """Return the asymptotic values and the MLE's threshold in flat order, and write failures to `status`."""
    estimator, treatment, spectrum = design.estimator, design.population.treatment, design.population.spectrum
    gamma, intercept, clip = broadcast_flat(design.shape, treatment.gamma, treatment.intercept, design.clip)
    p_over_n, effect_sd, ridge = broadcast_flat(design.shape, design.p_over_n, design.effect_sd, design.ridge)
    ridge, fit_intercept = np.minimum(ridge, SATURATING_RIDGE), estimator.propensity.fit_intercept
    count, fit_count, pair_count = len(p_over_n), len(layout.training_shares), len(layout.cell_shares)
    threshold, output = np.empty(count), EngineOutput.zeros(count, pair_count)
    max_pairs = min(_MAX_BATCH_PAIRS, _MAX_BATCH_EIGENVALUES // len(spectrum.shares))

    def solve_batch(designs: Index) -> None:
        truth = equations.build_true_propensity(gamma[designs], intercept[designs], fit_intercept, spectrum)
        kappa = p_over_n[designs, None] / layout.training_shares
        penalty = ridge[designs, None].repeat(fit_count, axis=1)
        max_kappa = p_over_n[designs] / estimator.scheme.min_propensity_share
        solved = solve_existing_fits(truth, kappa, penalty, status[designs], max_kappa)
        threshold[designs], status[designs], live = solved.threshold, solved.status, solved.live
        if not len(live):
            return
        if len(live) < len(designs):
            designs, truth, kappa, penalty = designs[live], truth.take(live), kappa[live], penalty[live]
        margins = build_margins(truth, solved.fit)
        prox_step, signal = solved.fit.prox_step, margins.signal[:, 0]
        shrinkage = equations.compute_spectral_shrinkage(spectrum, kappa, penalty, prox_step, signal)
        odds = weight_moments.build_odds_transform(estimator, layout, float(clip[designs[0]]))
        tilt = weight_moments.compute_max_tilt(margins, odds, estimator.estimand)
        status[designs[np.isinf(tilt)]] = Status.OVERFLOW
        live = np.flatnonzero(tilt < np.inf)
        hard = (tilt[live] > _MAX_STANDARD_TILT) | bool(odds.clip)
        for part in arrays.make_batches(max_pairs // pair_count, margins.tau[live, 0, 0], hard):
            rows, is_single = live[part], len(designs) == 1
            indices = designs[rows]
            batch = SolvedBatch(
                truth=truth if is_single else truth.take(rows),
                margins=margins if is_single else index_fields(margins, rows),
                shrinkage=shrinkage if is_single else index_fields(shrinkage, rows),
                odds=replace(odds, tilt=float(tilt[rows].max())),
                p_over_n=p_over_n[indices],
                effect_sd=effect_sd[indices],
            )
            batch_output, converged = _assemble_batch(design, layout, batch)
            output.fill(indices, batch_output)
            status[indices[~converged]] = Status.NOT_CONVERGED

    # A batch has one clip, and an automatic clip can differ between designs.
    size = arrays.choose_batch_size(count * fit_count) // fit_count if count < 2 or not np.ptp(clip) else 1
    arrays.map_in_threads(solve_batch, arrays.make_solver_batches(size, gamma, np.minimum(p_over_n, 0.2)))
    return output, threshold


def _assemble_batch(design: Design, layout: PairLayout, batch: SolvedBatch) -> tuple[EngineOutput, Mask]:
    """Return the values of `batch`, and whether each design converged. `design` has the shared options."""
    estimator, outcome, p_over_n = design.estimator, design.population.outcome, batch.p_over_n

    moments = weight_moments.compute_fit_moments(batch.truth, batch.margins, batch.odds, design)
    given_z = weight_moments.compute_conditional_means(batch.margins, batch.odds)
    links = covariance.compute_link_moments(layout, batch, moments, given_z)
    for arm in weight_moments.list_unweighted_arms(estimator.estimand, batch.truth):
        odds = np.s_[-len(batch.odds.in_sample) :]
        for table in (moments.products, links.products):
            table[:, arm, :, odds] = table[:, arm, :, :, odds] = 0
        given_z.basis[:, arm, :, odds] = 0

    atoms = basis.Atoms(layout, moments.products, links.products)
    load, distortion = map(layout.arrange_by_term, (batch.shrinkage.load, batch.shrinkage.distortion))
    propensity = equations.SpectralShrinkage(load=load, distortion=distortion)
    score = basis.compute_score_weights(estimator, batch, atoms)
    fit = basis.LeastSquaresLimit(estimator, batch, atoms)
    correction = basis.solve_weight_correction(fit, score, atoms, propensity, p_over_n)
    pair = covariance.compute_pair_means(atoms, score, fit, correction, propensity, p_over_n)

    # n·Cov(t, u) = 𝔼[σ_A²·WW'] + e²·B(A − ½). The coefficients that the arms share are balanced exactly.
    residuals, effects = np.array([outcome.sigma0**2, outcome.sigma1**2])[:, None, None], np.zeros(1)
    by_pair = (residuals * pair.products[covariance.WEIGHT, covariance.WEIGHT, 0]).sum(axis=0)
    if batch.effect_sd.any():
        errors = covariance.compute_effect_errors(pair, fit, correction, propensity, p_over_n)
        variance = batch.effect_sd**2
        by_pair += variance * errors.estimates
        residuals, effects = residuals + variance * errors.residuals, variance * errors.effects

    # f is the fit, p the pair, a the arm, d the design and b the basis function.
    weight = atoms.average_over_cells(pair.functions[covariance.WEIGHT])
    mean_weight = np.einsum("fp,apdb->dafb", layout.fit_weights, weight)
    zeros = clipped_share = np.zeros(len(p_over_n))
    if batch.odds.clip:
        clipped_share = weight_moments.compute_clipped_share(design, layout.scored_shares, moments)
    output = EngineOutput(
        pairs=by_pair.T,
        bias=zeros,
        plug_in=layout.score_weights @ covariance.compute_score_covariance(pair, fit, residuals, effects),
        imbalance=weight_moments.compute_imbalance(mean_weight, score.target[:, 0].T, given_z),
        clipped_share=clipped_share,
        tail_share=weight_moments.compute_tail_share(design, moments) if design.n else zeros,
        monte_carlo_error=np.zeros((len(zeros), 3)),
    )
    return output, links.converged
