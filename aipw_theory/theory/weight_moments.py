"""Means of the basis functions, and of their products, under one fit (docs/reference/theory.md, "The basis").

They are 1, Z, a linear fit's field η, the in-sample shift b, and the odds against the row's arm, 1/π̂ − 1, for
each way that rows are scored. η has no values: by Stein's lemma its product with F has the mean of ∂F.

Unclipped odds can overflow where the density underflows. So values come *scaled*: multiplied by
exp(log_scale), the square root of a node's weight, with the two meeting in the exponent. A mean product is
then a plain sum over the nodes.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_ndtr, ndtr

from aipw_theory.model.design import UnresolvedDesign
from aipw_theory.model.estimator import Estimand, Estimator
from aipw_theory.numerics.logistic_integrals import (
    integrate_log_logistic,
    locate_logistic_poles,
    locate_logistic_tail,
)
from aipw_theory.numerics.quadrature import FINE, Singularities, build_normal_rule, current_precision
from aipw_theory.theory.state_evolution.equations import (
    SpectralShrinkage,
    TruePropensity,
    locate_shift_poles,
    solve_in_sample_residual,
)
from aipw_theory.theory.state_evolution.joint_fits import Margins, iter_noise_blocks
from aipw_theory.theory.term_pairs import PairLayout
from aipw_theory.utils.arrays import Array, FloatOrArray, Index, clamp_values

# Indices on an axis of basis functions. The odds come last: out of sample, in sample, or both in that order.
ONE, Z, FIELD, SHIFT, FIRST_ODDS = range(5)

_LOG_LARGEST_FLOAT = 709.0
_SAFE_SPREAD = 10.0  # of the log-odds; squared odds then have a mean near exp(200) at most
SIGNS = np.array([-1.0, 1.0])[:, None, None]  # of the control arm and the treated arm.

# A weight is extreme when its square alone would be this share of the sum over a data set.
EXTREME_WEIGHT = 0.05
_ROUNDING = 1e-12  # so that a constant propensity that equals the clip is never counted as clipped


@dataclass(frozen=True, kw_only=True)
class OddsTransform:
    """The map from a fitted margin to the odds that weight a row."""

    clip: float  # the minimum probability of a row's own arm
    in_sample: tuple[bool, ...]  # for each odds in the basis, whether the fit was trained on the row
    capped: bool = True  # whether that probability is also held under 1 − clip
    poles: tuple[float, ...] = ()  # odds have none; a score without weights has the logistic function's
    tilt: float = 0.0  # the largest of `compute_max_tilt` in the batch, by which the rules' range is widened

    @property
    def bound(self) -> float:
        """The maximum distance of a clipped margin below 0."""
        return math.log1p(-self.clip) - math.log(self.clip) if self.clip else math.inf

    @property
    def ceiling(self) -> float:
        """The maximum clipped margin."""
        return self.bound if self.capped else math.inf

    def clip_margin(self, margin: Array) -> Array:
        """Return `margin` after clipping."""
        return clamp_values(margin, -self.bound, self.ceiling) if self.clip else margin

    def locate_kinks(self, prox_step: Array, in_sample: bool) -> list[Array]:
        """Return the out-of-sample margins at which clipping starts."""
        if not self.clip:
            return []
        step = prox_step * in_sample
        return [-self.bound - step * (1 - self.clip), self.bound - step * self.clip][: 1 + self.capped]

    def locate_singularities(
        self, prox_step: Array, mean: Array, slope: Array, blur: FloatOrArray = 0.0
    ) -> list[Singularities]:
        """Return the singularities in t of the basis functions at the margin mean + slope·t + blur·ξ."""
        factors = [locate_shift_poles(mean, slope, prox_step, blur, self.poles)]
        if self.clip:
            kinks = [kink for inside in self.in_sample for kink in self.locate_kinks(prox_step, inside)]
            factors.append(Singularities(mean=mean, slope=slope, locations=kinks, distance=0.0, blur=blur))
        return factors


@dataclass(frozen=True, kw_only=True)
class SolvedBatch:
    """Designs whose propensity fits are solved. The arrays are by design."""

    truth: TruePropensity
    margins: Margins
    shrinkage: SpectralShrinkage  # by design, fit and eigenvalue
    odds: OddsTransform
    p_over_n: Array
    effect_sd: Array


@dataclass(frozen=True, kw_only=True)
class FitMoments:
    """Moments of one fit, by design, arm and fit, and then as each field's comment says."""

    products: Array  # 𝔼[1{arm}·F·G], by two basis functions F and G
    clipped: Array  # the probability that a row is in the arm and clipped, by odds
    squares: Array  # the mean square of the inverse-propensity weight, by odds; 0 without n
    extreme: Array  # the part of that which extreme weights carry, by odds


@dataclass(frozen=True, kw_only=True)
class ConditionalMeans:
    """Conditional means given Z, at nodes in Z that all fits of a design and arm share."""

    basis: Array  # by design, arm, fit, basis function and node; times the two roots below
    root_propensity: Array  # √P(arm | Z), by design, arm and node
    root_weight: Array  # of each node


@dataclass(frozen=True, kw_only=True)
class EngineOutput:
    """The asymptotic values that either engine computes, by design.

    See docs/reference/theory.md, "What is reported".
    """

    pairs: Array  # n·Cov(t, u), by design and pair
    bias: Array
    plug_in: Array
    imbalance: Array  # by design and arm
    clipped_share: Array
    tail_share: Array
    monte_carlo_error: Array  # of the bias, the variance and the plug-in variance, on a last axis

    @classmethod
    def zeros(cls, count: int, pair_count: int) -> Self:
        """Return zeros for `count` designs, to be filled in."""
        return cls(
            pairs=np.zeros((count, pair_count)),
            bias=np.zeros(count),
            plug_in=np.zeros(count),
            imbalance=np.zeros((count, 2)),
            clipped_share=np.zeros(count),
            tail_share=np.zeros(count),
            monte_carlo_error=np.zeros((count, 3)),
        )

    def fill(self, designs: Index, output: EngineOutput) -> None:
        """Store `output` at the indices `designs`."""
        for name, values in vars(output).items():
            getattr(self, name)[designs] = values


def build_odds_transform(estimator: Estimator, layout: PairLayout, clip: float) -> OddsTransform:
    """Return the transform of an `estimator` with a resolved `clip`."""
    capped = len(estimator.propensity.get_clipped_arms(estimator.estimand)) == 2
    poles = () if estimator.score.has_weights else (0.0,)
    return OddsTransform(clip=clip, in_sample=layout.scored_in_sample, capped=capped, poles=poles)


def compute_max_tilt(margins: Margins, odds: OddsTransform, estimand: Estimand) -> Array:
    """Return the maximum of `_compute_odds_tilt` over the odds that `estimand` uses, by design."""
    tilt, arms = _compute_odds_tilt(margins, odds), estimand.reweighted_arms
    return (tilt if len(arms) == 2 else tilt[:, [-arms[0]]]).max(axis=(1, 2))


def integrate_noise(
    centre: Array, sd: Array, prox_step: Array, log_scale: Array, odds: OddsTransform
) -> Array:
    """Return the scaled means of b and each odds at the margin centre + sd·ξ, on a new axis before the nodes.

    `centre` has the axes of `sd` and of `prox_step`, and then the nodes of an outer rule.
    """
    *outer, nodes = centre.shape
    log_scale = np.full(centre.shape, log_scale).reshape(-1, nodes)
    centre, sd, prox_step = centre.reshape(-1, nodes), sd.ravel(), prox_step.ravel()
    scale = np.exp(log_scale)
    means = np.empty((len(centre), 1 + len(odds.in_sample), nodes))
    inside = odds.in_sample[-1]
    kinks, tilt = (odds.locate_kinks(prox_step, True), min(odds.tilt, sd.max())) if inside else ([], 0)
    for block in iter_noise_blocks(centre, sd, prox_step, kinks, float(tilt)):
        rows, step = block.rows, prox_step[block.rows, None]
        means[rows, 0] = step * block.rule.mean(block.residual) * scale[rows]
        if inside:
            margin = odds.clip_margin(block.margin + step[..., None] * block.residual)
            means[rows, -1] = np.exp(log_scale[rows, :, None] + block.rule.log_weights - margin).sum(axis=-1)
    if not odds.in_sample[0]:
        means[:, 1] = _integrate_out_of_sample_odds(centre, sd[:, None], log_scale, odds)
    return means.reshape(*outer, -1, nodes)


def compute_fit_moments(
    truth: TruePropensity, margins: Margins, odds: OddsTransform, design: UnresolvedDesign
) -> FitMoments:
    """Return each fit's moments. The nodes run along the fitted margin, so kinks fall between panels."""
    spread = np.hypot(margins.signal, margins.tau)
    # Given the standardised margin t, Z has mean z_slope·t and sd z_sd.
    z_slope, z_sd = margins.signal / spread, margins.tau / spread
    blur = margins.gamma * z_sd
    true_tail = locate_logistic_tail(margins.true_mean, margins.gamma * z_slope, blur)
    factors = [true_tail, *odds.locate_singularities(margins.prox_step, margins.mean, spread)]
    rule = build_normal_rule(factors, odds.tilt)
    expected_z = z_slope[..., None] * rule.nodes
    true_margin = margins.true_mean[..., None] + margins.gamma[..., None] * expected_z
    log_propensity, log_slope, _ = integrate_log_logistic(true_margin, blur)
    log_scale = (log_propensity + rule.log_weights) / 2
    scale = np.exp(log_scale)

    margin, step = margins.mean[..., None] + spread[..., None] * rule.nodes, margins.prox_step[..., None]
    residual = solve_in_sample_residual(margin, step)
    shift, stiffness = step * residual, step * (residual - residual * residual)  # b and V·s'
    passed_on = 1 / (1 + stiffness)  # the derivative of the in-sample margin in the out-of-sample one
    z_in_arm = expected_z + (z_sd * blur)[..., None] * log_slope  # by Stein's lemma
    values = [scale, scale * z_in_arm, 0 * scale, scale * shift]
    derivatives, clipped = [-scale * stiffness * passed_on], []  # of b, and then of each odds
    for inside in odds.in_sample:
        log_odds = margin + shift if inside else margin
        odds_against = np.exp(log_scale - odds.clip_margin(log_odds))
        free = (np.abs(log_odds) if odds.capped else -log_odds) < odds.bound + _ROUNDING
        values.append(odds_against)
        derivatives.append(-odds_against * free * (passed_on if inside else 1))
        clipped.append(scale * ~free)
    basis = np.array(values).transpose(1, 2, 3, 0, 4)  # by design, arm, fit, basis function and node
    products = basis @ basis.swapaxes(-1, -2)
    # Least squares magnifies the error of these three, and the truth has them to rounding.
    products[..., ONE, ONE] = products[..., FIELD, FIELD] = truth.shares[..., None]
    products[..., ONE, Z] = products[..., Z, ONE] = (truth.gamma * truth.information)[:, None, None]
    products[..., Z, Z] = (truth.shares + truth.gamma[:, None] ** 2 * truth.curvature)[..., None]
    means = np.vecdot(np.array([*derivatives, *clipped]), scale).transpose(1, 2, 3, 0)
    products[..., FIELD, SHIFT:] = products[..., SHIFT:, FIELD] = means[..., : len(derivatives)]
    clipped_share = means[..., len(derivatives) :]
    total, extreme = np.zeros((2, *clipped_share.shape))
    if (n := design.n) is not None:
        own_weight = len(design.estimator.estimand.target) - 1  # a weight is this plus the odds
        squares = (basis[..., FIRST_ODDS:, :] + own_weight * scale[..., None, :]) ** 2
        total = squares.sum(axis=-1)
        cutoff = EXTREME_WEIGHT * n * (scale * scale)[..., None, :] * total[..., None]
        extreme = np.vecdot(squares, squares / (squares + cutoff + 1e-300))
    return FitMoments(products=products, clipped=clipped_share, squares=total, extreme=extreme)


def compute_conditional_means(margins: Margins, odds: OddsTransform) -> ConditionalMeans:
    """Return the basis functions of each fit, averaged over its noise."""
    factors = odds.locate_singularities(margins.prox_step, margins.mean, margins.signal, margins.tau)
    factors.insert(0, locate_logistic_poles(margins.true_mean, margins.gamma))
    # A rare arm's rows lie at large Z, where the imbalance magnifies them by 1/share².
    below, above = min(odds.tilt, 2 * margins.signal.max()), 2.0 * (margins.mean.shape[1] > 1)
    rule = build_normal_rule(factors * 2, below, above, pooled=True)  # twice, as the means are multiplied
    z, log_weight = rule.nodes[..., None, :], rule.log_weights[..., None, :]
    log_propensity = -np.logaddexp(0, -margins.true_mean[..., :1, None] - margins.gamma[..., :1, None] * z)
    log_scale = (log_propensity + log_weight) / 2
    centre = margins.mean[..., None] + margins.signal[..., None] * z
    basis = np.zeros((*centre.shape[:-1], FIRST_ODDS + len(odds.in_sample), centre.shape[-1]))
    basis[..., ONE, :] = np.exp(log_scale)
    basis[..., Z, :] = basis[..., ONE, :] * z
    basis[..., SHIFT:, :] = integrate_noise(centre, margins.tau, margins.prox_step, log_scale, odds)
    root_propensity, root_weight = np.exp(log_propensity[..., 0, :] / 2), np.exp(rule.log_weights / 2)
    return ConditionalMeans(basis=basis, root_propensity=root_propensity, root_weight=root_weight)


def list_unweighted_arms(estimand: Estimand, truth: TruePropensity) -> list[int]:
    """Return the arms whose odds are never used. Those may overflow, and 0 times that is not 0."""
    return [1 - arm for arm in estimand.reweighted_arms if len(truth.signs) > len(estimand.target)]


def compute_imbalance(mean_weight: Array, target: Array, given_z: ConditionalMeans) -> Array:
    """Return the root mean square over Z of each arm's mean weight less the target's, by design and arm.

    `mean_weight` is by design, arm, fit and basis function, and `target`, which is T, by design and arm.
    """
    root = given_z.root_propensity
    weight = (mean_weight[..., None, :] @ given_z.basis).sum(axis=(2, 3)) * root * SIGNS[:, 0]
    expected = target[..., None] * root**2 + target[:, ::-1, None] * (1 - root**2)
    gap = weight - expected * given_z.root_weight
    return np.sqrt(np.vecdot(gap, gap))


def compute_clipped_share(design: UnresolvedDesign, scored_shares: Array, moments: FitMoments) -> Array:
    """Return the share of scored rows whose propensity is clipped. `scored_shares` is the layout's."""
    by_arm = (moments.clipped * scored_shares).sum(axis=(2, 3))
    arms = design.estimator.propensity.get_clipped_arms(design.estimator.estimand)
    return by_arm[:, [-arm for arm in arms]].sum(axis=1)  # 0 and −1 also work if the arms are one


def compute_tail_share(design: UnresolvedDesign, moments: FitMoments) -> Array:
    """Return the share of the squared weights that extreme ones carry, weighting each arm by its noise."""
    outcome = design.population.outcome
    arms = list(design.estimator.estimand.reweighted_arms)
    noise = np.array([outcome.sigma0, outcome.sigma1])[arms] ** 2
    by_arm = np.array([moments.extreme, moments.squares]).sum(axis=(3, 4))[..., [-arm for arm in arms]]
    extreme, squares = by_arm @ noise
    return extreme / (squares + 1e-300)


def _compute_odds_tilt(margins: Margins, odds: OddsTransform) -> Array:
    """Return how many sds the squared odds move the Gaussian's mass, by design, arm and fit.

    It is infinite where their mean overflows.
    """
    spread = np.hypot(margins.signal, margins.tau)
    if odds.clip:
        # Clipped, they are at most exp(2·bound), which the density outweighs from this much further out.
        reach = current_precision.get().reach
        return np.minimum(2 * spread, math.sqrt(reach * reach + 4 * odds.bound) - reach)
    if spread.max() < _SAFE_SPREAD:
        return 2 * spread
    # The log of 𝔼[1{arm}·exp(−2·margin)], in closed form. A shift raises the margin by less than V.
    tilted = (margins.true_mean - 2 * margins.gamma * margins.signal)[..., None]
    log_propensity = integrate_log_logistic(tilted, margins.gamma)[0][..., 0]
    log_mass = 2 * (spread * spread - margins.mean) + log_propensity
    log_mass -= 2 * margins.prox_step * all(odds.in_sample)
    # A mass under the finest rule's error is not worth following; a little more range is enough.
    return np.select([log_mass > _LOG_LARGEST_FLOAT, log_mass < -FINE.decay], [np.inf, 4.0], 2 * spread)


def _integrate_out_of_sample_odds(centre: Array, sd: Array, log_scale: Array, odds: OddsTransform) -> Array:
    """Return exp(log_scale)·𝔼[exp(−clipped margin)]: log-normal between the clips, and constant beyond."""
    log_mean = log_scale - centre + sd * sd / 2
    if not odds.clip:
        return np.exp(log_mean)
    bound, ceiling, sd = odds.bound, odds.ceiling, np.maximum(sd, 1e-100)
    above_low, above_high = (centre + bound) / sd, (centre - ceiling) / sd
    low_end = np.exp(log_scale + bound + log_ndtr(-above_low))
    high_end = np.exp(log_scale - ceiling) * ndtr(above_high)
    from_low, from_high = (np.exp(log_mean + log_ndtr(above - sd)) for above in (above_low, above_high))
    return low_end + high_end + from_low - from_high
