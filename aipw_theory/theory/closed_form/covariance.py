"""The covariance of two terms, and of their scores.

See docs/reference/theory.md, "Two terms" and "Plug-in variance".
Arrays are by term, as in basis.py. A prime marks the other side.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from aipw_theory.theory.closed_form import basis as atom
from aipw_theory.theory.closed_form.basis import OTHER_ARM, OTHER_SIDE, Atoms, LeastSquaresLimit
from aipw_theory.theory.state_evolution.equations import SpectralShrinkage
from aipw_theory.theory.state_evolution.joint_fits import Margins, build_factor_grid, solve_noise_correlation
from aipw_theory.theory.term_pairs import PairLayout
from aipw_theory.theory.weight_moments import (
    SHIFT,
    SIGNS,
    ConditionalMeans,
    FitMoments,
    OddsTransform,
    SolvedBatch,
    integrate_noise,
)
from aipw_theory.utils.arrays import MAX_LINKS_PER_BATCH, Array, Index, Mask, make_slices, map_in_threads

# The functions of a row whose mean products are needed.
_FUNCTION_COUNT = 6
(
    WEIGHT,  # W, without the part −oδ·η
    TARGET,  # T
    SHIFT_PAIRS,  # b
    PSI,  # ψ of the regression that trains on the row's arm, also without −oδ·η
    FIELD,  # oδ·η. Its product with F' is 𝔼[oδ·∂F'], and with itself 𝔼[oδ·o'δ']
    ON_RESIDUAL,  # what the row's own residual is multiplied by in its score
) = range(_FUNCTION_COUNT)

# The loads of fields on noises: η has F on that of ψ and H on that of b, and the log-odds has Ĝ/k on b's.
_F, _H, _G = range(3)


@dataclass(frozen=True, kw_only=True)
class PairMeans:
    """The mean products of two terms' functions of a row."""

    # Over the arm; by this side's function, the other side's, and term. The products of W with W and with b
    # have η's part put back.
    products: Array
    functions: Array  # their coefficients, as in `Atoms.blank`
    load_with_field: Array  # k⟨FF'⟩
    feedback: Array  # 1 − k⟨FF'⟩·𝔼[oδ·o'δ'], by which the covariance of two linear fits' fields is divided


@dataclass(frozen=True, kw_only=True)
class EffectErrors:
    """Covariances between the two terms that come from a varying effect, of unit variance."""

    estimates: Array  # B on the theory page, by pair and design
    residuals: Array  # of a row's two residuals, by arm, pair and design
    effects: Array  # of the two fitted effects, by arm, pair and design


@dataclass(frozen=True, kw_only=True)
class LinkMoments:
    """Mean products under two fits, in the order of `FitLinks.pair_links`."""

    products: Array  # 𝔼[1{arm}·F·G'] by design, arm, link, F and G, which run over the shift and the odds
    converged: Mask  # by design


def compute_pair_means(
    atoms: Atoms,
    score: atom.ScoreWeights,
    fit: LeastSquaresLimit,
    correction: atom.WeightCorrection,
    propensity: SpectralShrinkage,
    p_over_n: Array,
) -> PairMeans:
    """Solve for R = Cov(η, g') and Q = Cov(η, η'), and put them into the products of the weights."""
    functions = _build_coefficients(atoms, score, fit, correction)
    on_cells = atoms.expand_on_cells(functions)
    from_t = atom.compute_mean_products(on_cells[0], on_cells[1], atoms.basis_products)
    mean = np.empty((_FUNCTION_COUNT, _FUNCTION_COUNT, 2, *from_t.shape[2:]))
    mean[:, :, 0], mean[:, :, 1] = from_t, from_t.swapaxes(0, 1)

    loads = np.empty((3, *correction.shift_load.shape))
    loads[_F] = (fit.load * fit.needed)[..., None]
    loads[_H] = correction.shift_load
    loads[_G] = propensity.load / p_over_n[:, None]
    load = p_over_n * _compute_spectral_products(loads[:_G], loads, fit.spectrum.shares)
    fixed = correction.fixed * fit.spectrum.signal_shares

    # Means over all rows. With separate regressions, ψ is ±T on the rows of the other arm.
    shift_shift = mean[SHIFT_PAIRS, SHIFT_PAIRS] + mean[SHIFT_PAIRS, SHIFT_PAIRS][OTHER_ARM]
    field_shift, psi_shift = fit.sum_arms(mean[FIELD, SHIFT_PAIRS]), fit.sum_arms(mean[PSI, SHIFT_PAIRS])
    if not fit.pooled:
        psi_shift = psi_shift + (SIGNS * mean[TARGET, SHIFT_PAIRS])[OTHER_ARM]

    from_distortion = np.vecdot(fixed, propensity.distortion[OTHER_SIDE])
    from_noise = load[_F, _G] * psi_shift + load[_H, _G] * shift_shift
    with_log_odds = (from_distortion + from_noise) / (1 + load[_F, _G] * field_shift)  # R
    psi_shift = psi_shift - with_log_odds * field_shift

    # Each side's η moves with the other side's ψ, through that side's log-odds.
    through_log_odds = with_log_odds * mean[FIELD, PSI]
    through_log_odds += through_log_odds[OTHER_SIDE]
    psi_psi = fit.sum_arms(mean[PSI, PSI] - through_log_odds)
    if not fit.pooled:
        psi_psi += mean[TARGET, TARGET][OTHER_ARM]

    mixed = load[_F, _H] * psi_shift
    feedback = 1 - load[_F, _F] * fit.sum_arms(mean[FIELD, FIELD])
    from_fixed = np.vecdot(fixed, correction.fixed[OTHER_SIDE])
    from_noise = load[_F, _F] * psi_psi + load[_H, _H] * shift_shift
    with_field = (from_fixed + from_noise + mixed + mixed[OTHER_SIDE]) / feedback  # Q

    mean[WEIGHT, WEIGHT] += with_field * mean[FIELD, FIELD] - through_log_odds
    mean[WEIGHT, SHIFT_PAIRS] -= with_log_odds * mean[FIELD, SHIFT_PAIRS]
    mean[SHIFT_PAIRS, WEIGHT] = mean[WEIGHT, SHIFT_PAIRS][OTHER_SIDE]
    return PairMeans(products=mean, functions=functions, load_with_field=load[_F, _F], feedback=feedback)


def compute_effect_errors(
    pair: PairMeans,
    fit: LeastSquaresLimit,
    correction: atom.WeightCorrection,
    propensity: SpectralShrinkage,
    p_over_n: Array,
) -> EffectErrors:
    """Return B(A − ½): the arms have slopes −½ and ½ on the effect's index, and a pooled fit their mean."""
    fitted = fit.sum_arms(fit.rows / fit.sum_arms(fit.rows) * SIGNS / 2)[..., None]  # by term and eigenvalue
    missed = SIGNS[..., None] / 2 - fitted
    # χ of the theory page, as coefficients on W, T and b, which are the first three functions.
    chi = np.empty((3, *correction.shift_load.shape))
    chi[WEIGHT] = missed
    chi[TARGET] = fitted[:, 1:] - fitted[:, :1]  # the treated's slope less the controls'
    sensitivity = (missed * correction.sensitivity[..., None]).sum(axis=1, keepdims=True)
    chi[SHIFT_PAIRS] = sensitivity * propensity.load / p_over_n[:, None]
    both = _compute_spectral_products(chi, chi, fit.spectrum.signal_shares)
    return EffectErrors(
        estimates=(both[:, :, 0] * pair.products[:3, :3, 0]).sum(axis=(0, 1, 2)),
        residuals=both[WEIGHT, WEIGHT, 0],
        effects=both[TARGET, TARGET, 0],
    )


def compute_score_covariance(
    pair: PairMeans, fit: LeastSquaresLimit, residuals: Array, effects: Array | float
) -> Array:
    """Return the mean product of a row's two scores by pair and design: the plug-in variance's summand.

    A score is ON_RESIDUAL times the row's residual, plus T times its fitted effect. `residuals` and `effects`
    are the mean products of those in the two terms, were the outcome's fits free of noise.
    """
    mean = pair.products
    # The covariance of the noise in the two fits' predictions. Both sides agree on it.
    in_predictions = (pair.load_with_field * fit.sum_arms(mean[FIELD, FIELD] * residuals) / pair.feedback)[0]
    # A pooled regression's noise is the same in both arms' predictions, and leaves the fitted effect.
    in_effect = in_predictions * (not fit.pooled)
    by_arm = mean[ON_RESIDUAL, ON_RESIDUAL, 0] * (residuals + in_predictions)
    by_arm += mean[TARGET, TARGET, 0] * (in_effect + in_effect[OTHER_ARM] + effects)
    by_arm -= mean[ON_RESIDUAL, TARGET].sum(axis=0) * SIGNS * in_effect  # summed over the sides
    return by_arm[0] + by_arm[1]


def compute_link_moments(
    layout: PairLayout, batch: SolvedBatch, moments: FitMoments, given_z: ConditionalMeans
) -> LinkMoments:
    """Return the products for a fit with itself, for disjoint fits and for overlapping ones."""
    links = layout.links
    # Fits on disjoint rows are correlated only if the penalty turns them the same way.
    correlation = _compute_distortion_correlation(batch, links.disjoint)
    if correlation.any():
        pair = batch.margins.select_fits(links.disjoint[:, :1] if links.disjoint_alike else links.disjoint)
        disjoint = _compute_link_products(pair, correlation, batch.odds)
    else:  # they are independent given Z
        first, second = (given_z.basis[:, :, fits, SHIFT:] for fits in links.disjoint.T)
        disjoint = first @ second.swapaxes(-1, -2)
    parts = make_slices(len(links.shared), MAX_LINKS_PER_BATCH)
    overlapping = map_in_threads(partial(_compute_overlapping_moments, layout, batch), parts)

    products = [moments.products[..., SHIFT:, SHIFT:], disjoint, *(part.products for part in overlapping)]
    converged = np.ones(len(correlation), dtype=bool)
    for part in overlapping:
        converged &= part.converged
    return LinkMoments(products=np.concatenate(products, axis=2), converged=converged)


def _build_coefficients(
    atoms: Atoms, score: atom.ScoreWeights, fit: LeastSquaresLimit, correction: atom.WeightCorrection
) -> Array:
    """Return each function's coefficients on the `atoms`."""
    functions, damping = atoms.create_coefficients(_FUNCTION_COUNT), fit.damping
    psi, all_scored = functions[PSI], slice(atom.SCORED, atom.SCORED_FITTED + 1)
    # δ·f, where δ is 1 outside O.
    psi[atom.SCORED], psi[atom.SCORED_FITTED] = score.source, score.source * damping
    psi[atom.ODDS], psi[atom.ODDS_FITTED] = score.source_odds, score.source_odds * damping
    functions[ON_RESIDUAL] = psi
    functions[ON_RESIDUAL, all_scored] += score.for_other_arm
    # The correction.
    psi[atom.FITTED] = -damping * correction.level
    psi[atom.FITTED_Z] = -damping * correction.slope
    psi[atom.FITTED_SHIFT] = -damping * correction.coupling
    functions[WEIGHT] = psi
    functions[WEIGHT, all_scored] += score.for_other_arm
    functions[TARGET, all_scored] = score.target
    functions[SHIFT_PAIRS, atom.SHIFT] = 1
    functions[FIELD, atom.FITTED_FIELD] = damping
    return functions


def _compute_spectral_products(first: Array, second: Array, shares: Array) -> Array:
    """Return ⟨first·second'⟩ for each of this side's `first` and the other side's `second`."""
    # i and j index the two stacks; then come the side, arm, pair, design and eigenvalue.
    return np.einsum("isapdm,jsapdm->ijsapd", first * shares, second[:, OTHER_SIDE])


def _compute_overlapping_moments(layout: PairLayout, batch: SolvedBatch, part: slice) -> LinkMoments:
    """Return the moments of this `part` of the links whose two fits share rows."""
    fits, load = layout.links.overlapping[part], batch.shrinkage.load
    pair = batch.margins.select_fits(fits)
    both_loads = (load[:, fits[:, 0]] * load[:, fits[:, -1]]) @ batch.truth.spectrum.shares  # ⟨ĜĜ'⟩
    correlation, converged = solve_noise_correlation(
        pair,
        training=layout.training_shares[fits],
        shared=layout.links.shared[part],
        load=both_loads / batch.p_over_n[:, None],
        floor=_compute_distortion_correlation(batch, fits),
    )
    products = _compute_link_products(pair, correlation, batch.odds)
    return LinkMoments(products=products, converged=converged)


def _compute_distortion_correlation(batch: SolvedBatch, fits: Index) -> Array:
    """Return ⟨ΔΔ'⟩ₑ/ττ' by design and link, for `fits` by link and side."""
    spectrum = batch.truth.spectrum
    if not spectrum.is_heterogeneous:
        return np.zeros((len(batch.p_over_n), len(fits)))
    turned = batch.shrinkage.distortion / batch.margins.tau[:, 0, :, None]
    return (turned[:, fits[:, 0]] * turned[:, fits[:, -1]]) @ spectrum.signal_shares


def _compute_link_products(pair: Margins, correlation: Array, odds: OddsTransform) -> Array:
    """Return `LinkMoments.products` for a `pair` of margins by design, arm, link and side."""
    grid = build_factor_grid(pair, correlation, partial(odds.locate_singularities, pair.prox_step), odds.tilt)
    centre = pair.mean[..., None] + grid.offset
    sides = integrate_noise(centre, grid.noise, pair.prox_step, grid.log_weight / 2, odds)
    return sides[:, :, :, 0] @ sides[:, :, :, -1].swapaxes(-1, -2)
