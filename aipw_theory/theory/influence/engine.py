"""The stages of the influence engine, run on an array of designs in batches."""

from dataclasses import replace

import numpy as np

from aipw_theory.model.design import Design
from aipw_theory.model.estimator import Status
from aipw_theory.numerics.quadrature import current_precision
from aipw_theory.theory import weight_moments
from aipw_theory.theory.influence.coordinates import CoordinateSolution
from aipw_theory.theory.influence.covariance import (
    CoordinateQuadrature,
    compute_term_covariances,
    solve_adjoints,
)
from aipw_theory.theory.influence.design_batch import ARM_SIGNS, DesignBatch, build_design_batch
from aipw_theory.theory.influence.fit_pairs import RowProblem, solve_pairs
from aipw_theory.theory.influence.fits import Fits, solve_fits
from aipw_theory.theory.influence.row_moments import NOISE, ONE, RowVariables, TermMeans, Z
from aipw_theory.theory.influence.scores import OUTCOME, TREATMENT, TermGroups, build_row_score, group_terms
from aipw_theory.theory.term_pairs import PairLayout, find_unique_rows
from aipw_theory.theory.weight_moments import EngineOutput, OddsTransform
from aipw_theory.utils.arrays import (
    Array,
    Index,
    Mask,
    broadcast_flat,
    index_fields,
    map_in_threads,
)
from aipw_theory.utils.formatting import advance_progress, count_progress
lazy from aipw_theory.theory.influence.sampled_coordinates import SampledIntegrals, SampledSolution

_MAX_PAIRS_PER_BATCH = 64  # This affects only time and memory.
_MIN_PROGRESS_DESIGNS = 10  # sampled ones, which take over a second together
_BIAS_TOLERANCE = 1e-11  # relative to the outcome's scale; a smaller bias is rounding error
# Correlations of two fits' noises. Below the first, random designs erred by under 5e-4 with the default rule.
# Above the second, the two coarsest refinements sometimes agreed by coincidence.
_HIGH_CORRELATION, _EXTREME_CORRELATION = 0.55, 0.95
_MAX_CANCELLATION = 5  # Σ|parts|/variance, the factor that magnifies a rule's error
_EXTRA_NODE_COUNTS = np.array([0, 3, 9, 19, 31, 43])  # between two knots: the rules to try until two agree
_RULE_TOLERANCE = 5e-4  # between two rules; the finer one's error is about a third of this


def compute_influence_limits(
    design: Design, layout: PairLayout, status: Index, *, bias_only: bool = False
) -> tuple[EngineOutput, Array]:
    """Return the asymptotic values and the existence thresholds, flat. Record failures in `status`."""
    designs, estimator = build_design_batch(design, design.penalty, design.outcome_penalty), design.estimator
    (clip,), terms = broadcast_flat(design.shape, design.clip), group_terms(layout, bias_only)
    output, threshold = EngineOutput.zeros(len(status), len(layout.cell_shares)), np.empty(len(status))

    def start_batch(indices: Index) -> None:
        batch = designs.take(indices)
        threshold[indices] = batch.mle_threshold
        status[indices] = np.where(status[indices], status[indices], batch.treatment_status)
        replicates = np.arange(len(indices)).repeat(designs.settings.replicate_count)
        solve_batch(batch.take(replicates), indices[replicates])
        advance_progress(0 if bias_only else len(indices))

    def solve_batch(batch: DesignBatch, indices: Index) -> None:
        """Solve `batch`. Its designs share their quadrature rules, so it restarts without any that fails."""
        if not len(valid := np.flatnonzero(status[indices] == 0)):
            return
        batch, indices = batch.take(valid), indices[valid]
        transform = weight_moments.build_odds_transform(estimator, layout, float(clip[indices[0]]))
        fits = solve_fits(batch, terms.used_shares)
        status[indices[~fits.converged]] = Status.NOT_CONVERGED
        if fits.converged.all() and fits.margins and estimator.score.has_weights:
            tilt = weight_moments.compute_max_tilt(fits.margins, transform, estimator.estimand)
            status[indices[np.isinf(tilt)]] = Status.OVERFLOW
            transform = replace(transform, tilt=float(tilt.max()))
        if status[indices].any():
            solve_batch(batch, indices)
            return
        batch_output, converged, is_accurate = _compute_batch_limits(
            batch, fits, layout, transform, bias_only
        )
        output.fill(indices, _average_replicates(batch_output, layout) if design.is_sampled else batch_output)
        status[indices[~converged]] = Status.NOT_CONVERGED
        for single in np.flatnonzero(~is_accurate)[:, None]:
            if len(indices) > 1:
                solve_batch(batch.take(single), indices[single])
            else:
                status[indices] = Status.NOT_CONVERGED

    batches = _split_designs(designs, clip, _MAX_PAIRS_PER_BATCH // len(layout.cell_shares))
    with count_progress("Designs", len(clip), shown=design.is_sampled and len(clip) >= _MIN_PROGRESS_DESIGNS):
        map_in_threads(start_batch, batches)
    return output, threshold


def _split_designs(designs: DesignBatch, clip: Array, batch_size: int) -> list[Index]:
    """Return the indices of batches that each have one `clip`, and a lasso on the same models."""
    if len(clip) < 2:
        return [np.arange(1)] * len(clip)
    representatives, labels = find_unique_rows(np.column_stack([clip, designs.lasso > 0]))
    groups = (np.flatnonzero(labels == label) for label in range(len(representatives)))
    return [batch for group in groups for batch in designs.split(group, batch_size)]


def _compute_batch_limits(
    designs: DesignBatch, fits: Fits, layout: PairLayout, transform: OddsTransform, bias_only: bool
) -> tuple[EngineOutput, Mask, Mask]:
    """Return the asymptotic values, whether each design converged, and whether its quadrature is accurate.

    The quadrature is refined only for a batch of one design.
    """
    terms, pair_count = group_terms(layout, bias_only), len(layout.cell_shares)
    rows = RowProblem(designs, terms, fits, transform.in_sample)
    penalties = designs.build_penalties(fits.nuisance_fits)
    sampled = SampledSolution(designs, penalties, fits.cavity) if designs.is_sampled else None
    coordinates = sampled or CoordinateSolution(designs.groups, penalties, fits.cavity)
    pairs, moments, converged = solve_pairs(designs, terms, fits, rows, coordinates, transform)
    means, own_pairs = TermMeans(moments), index_fields(pairs, np.s_[:, terms.diagonal])
    bias, score, linearised_score = _solve_score(designs, rows, means)
    output = replace(EngineOutput.zeros(len(bias), pair_count), bias=bias * designs.effect_unit)
    if bias_only:
        return output, converged, np.ones(len(bias), dtype=bool)

    if not sampled and designs.coarse_groups is not designs.groups:
        coordinates = CoordinateSolution(designs.coarse_groups, penalties, fits.cavity)
    noise_sd = fits.cavity.noise_sd
    correlation = pairs.residual[..., 0, 1:] / (noise_sd[:, terms.first, :1] * noise_sd[:, terms.second, 1:])
    max_correlation = np.abs(correlation).max(axis=(1, 2))
    own_correlation = correlation[:, terms.diagonal].clip(-1, 1)
    has_one_rule, previous = coordinates.is_linear or bool(sampled), np.full(len(bias), np.nan)
    node_counts = current_precision.get().order // 4 + 1 + _EXTRA_NODE_COUNTS
    is_extreme = len(bias) == 1 and max_correlation[0] > _EXTREME_CORRELATION and not has_one_rule
    for node_count in node_counts[int(is_extreme) :].tolist():
        quadrature = (
            CoordinateQuadrature(coordinates, fits.field, own_correlation, node_count)
            if isinstance(coordinates, CoordinateSolution)
            else SampledIntegrals(coordinates, own_pairs.residual)
        )
        adjoints = solve_adjoints(linearised_score, fits, own_pairs, rows, means, quadrature)
        covariance, score_products = compute_term_covariances(
            score, fits, pairs, rows, means, quadrature, adjoints
        )
        parts = covariance[:, :pair_count] @ layout.part_weights.T
        variance = parts.sum(axis=1)
        # A large effect correlates the outcome's residual with the treatment's. The parts of the variance
        # then cancel, and the default rule is too coarse.
        cancels = np.abs(parts).sum(axis=1) > _MAX_CANCELLATION * variance
        needs_refinement = ((max_correlation >= _HIGH_CORRELATION) | cancels) & (not has_one_rule)
        is_accurate = ~needs_refinement | (np.abs(variance - previous) < _RULE_TOLERANCE * variance)
        if len(variance) > 1 or is_accurate[0]:
            break
        previous = variance

    output = replace(
        output,
        pairs=covariance[:, :pair_count] * designs.effect_unit**2,
        plug_in=score_products[:, :pair_count] @ layout.score_weights * designs.effect_unit**2,
    )
    if designs.shared.estimator.score.has_weights:
        influence = adjoints.row_influence
        output = _add_weight_diagnostics(output, designs, terms, fits, rows.variables, transform, influence)
    if sampled:
        converged &= ~np.isnan(variance)  # The lasso solver marks a failure with NaN.
    return output, converged, is_accurate


def _average_replicates(output: EngineOutput, layout: PairLayout) -> EngineOutput:
    """Return the mean of `output` over its replicates, with its Monte Carlo standard errors."""
    variance = (output.pairs @ layout.part_weights.T).sum(axis=1)
    errors = np.std([output.bias, variance, output.plug_in], axis=1, ddof=1) / len(variance) ** 0.5
    means = {name: values.mean(axis=0) for name, values in vars(output).items()}
    return EngineOutput(**means | {"monte_carlo_error": errors})


def _solve_score(designs: DesignBatch, rows: RowProblem, means: TermMeans) -> tuple[Array, Array, Array]:
    """Solve Σ ω·𝔼[score] = 0 for θ∞, and return the bias, the score there and its linearisation φ.

    Both scores are multiplied by 1{E}/(r_E·J), and have shape (design, term, role, arm, variable, variable).
    """
    estimator, terms = designs.shared.estimator, means.terms
    row_score = build_row_score(rows, estimator, means.average_scored)
    level = means.average_scored(row_score.level)[..., 0, 0, 0, 0] @ terms.weights
    slope = means.average_scored(row_score.slope)[..., 0, 0, 0, 0] @ terms.weights
    estimate, scale = level / slope, (terms.score_weights / (2 * slope[:, None, None]))[..., None, None, None]
    score = (row_score.level - estimate[:, None, None, None, None, None] * row_score.slope) * scale
    linearised = score + row_score.correction * scale

    bias, z_loading = estimate - designs.effect, np.abs(designs.outcome_loadings[:, 0, 0])
    is_unbiased = np.abs(bias) < _BIAS_TOLERANCE * (1 + abs(designs.effect) + z_loading)
    # Extreme weights can magnify rounding error past that tolerance, and sampling error exceeds it.
    is_confounded = z_loading > 0
    if designs.is_sampled:  # The fits then have loadings on every index, so any omitted signal confounds.
        is_penalised = (designs.ridge + designs.lasso)[:, OUTCOME] > 0
        omits_signal = designs.outcome_loadings.any(axis=(1, 2)) & is_penalised
        is_unbiased |= ~omits_signal & (estimator.balanced or not designs.effect)
        is_confounded = omits_signal
    is_unbiased |= (designs.gamma * is_confounded == 0) & (not estimator.score.depends_on_effect)
    return np.where(is_unbiased, 0, bias), score + score.mT, linearised + linearised.mT


def _add_weight_diagnostics(
    output: EngineOutput,
    designs: DesignBatch,
    terms: TermGroups,
    fits: Fits,
    variables: RowVariables,
    transform: OddsTransform,
    influence: Array,
) -> EngineOutput:
    """Add the imbalance, the clipped share and the tail share. A row's weight is ∂`influence`/∂Y."""
    design, margins, estimand = designs.shared, fits.margins, designs.shared.estimator.estimand
    assert margins
    # The axes are design, term, role, arm and variable.
    weight = np.einsum("t,tr,dtrav->datv", 2 * terms.weights, terms.shares, influence[..., NOISE, :])
    # These variables are the basis of `weight_moments`. The others have mean 0 given Z.
    curves = range(variables.first_curve, variables.first_curve + variables.curve_count)
    weight = weight[..., [ONE, Z, NOISE, *curves]]
    weight[..., weight_moments.Z] *= ARM_SIGNS[:, None]
    weight[..., weight_moments.SHIFT] /= margins.prox_step
    given_z = weight_moments.compute_conditional_means(margins, transform)
    for arm in weight_moments.list_unweighted_arms(estimand, designs.truth):
        given_z.basis[:, arm, :, weight_moments.FIRST_ODDS :] = 0
    target_share = estimand.sum_over_target(list(designs.arms.probability.T[..., None]))
    target = np.isin((0, 1), estimand.target) / target_share
    output = replace(output, imbalance=weight_moments.compute_imbalance(weight, target, given_z))
    if not (transform.clip or design.n):
        return output
    moments = weight_moments.compute_fit_moments(designs.truth, margins, transform, design)
    has_curve = terms.uses[TREATMENT, :, None] == np.array(transform.in_sample)  # (role, odds curve)
    scored_shares = (terms.weights[:, None] * terms.shares * terms.score_weights) @ has_curve
    return replace(
        output,
        clipped_share=weight_moments.compute_clipped_share(design, scored_shares, moments),
        tail_share=weight_moments.compute_tail_share(design, moments),
    )
