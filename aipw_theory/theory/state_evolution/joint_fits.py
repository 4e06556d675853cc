"""Gaussian means over two propensity fits, and the correlation of their noises."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from aipw_theory.numerics import quadrature
from aipw_theory.numerics.logistic_integrals import integrate_log_logistic, locate_logistic_tail
from aipw_theory.numerics.quadrature import ROUGH, QuadratureRule, Singularities, current_precision
from aipw_theory.theory.state_evolution import equations
from aipw_theory.theory.state_evolution.equations import FitConstants, TruePropensity, locate_shift_poles
from aipw_theory.utils.arrays import Array, FloatOrArray, Index, Mask, clamp_values, index_fields

_MAX_STEPS = 40  # a guard; random designs over the whole domain take under 6
_ROUGH_STEP_TOLERANCE = 0.02  # of 1 − c; until a step is this short, a rough quadrature serves
_STEP_TOLERANCE = 5e-6  # relative to 1 − c; Newton's method squares it
_MAX_SECOND_FACTOR_NODES = 60  # bounds the cost of the second factor, which multiplies that of the first


@dataclass(frozen=True, kw_only=True)
class Margins:
    """A row's fitted margin, mean + signal·Z + tau·ξ, and its true one, true_mean + gamma·Z.

    Every field is indexed by design, arm and fit.
    """

    mean: Array
    alpha: Array
    signal: Array  # m = αγ
    tau: Array
    prox_step: Array  # V
    true_mean: Array
    gamma: Array

    def select_fits(self, fits: Index) -> Margins:
        """Return the margins with the axis of fits replaced by the axes of `fits`."""
        return index_fields(self, np.s_[:, :, fits])


@dataclass(frozen=True, kw_only=True)
class NoiseBlock:
    """Some rows of a table of margins, with a last axis of nodes for the noise added to each."""

    rows: slice
    rule: QuadratureRule
    margin: Array
    residual: Array  # ρ = b/V


@dataclass(frozen=True, kw_only=True)
class FactorGrid:
    """Nodes given which the true margin and two fitted margins are independent Gaussians.

    The arrays are indexed by design, arm, link, side and node; the noises have no node axis. The sum over
    nodes of exp(log_weight) times the two sides' conditional means is 𝔼[s(true margin)·F(first)·G(second)].
    """

    offset: Array  # of each fitted margin from its mean
    noise: Array  # its sd given the node
    log_weight: Array
    z: Array  # the mean of Z given the node
    z_noise: Array  # and its sd


def build_margins(truth: TruePropensity, fit: FitConstants) -> Margins:
    """Return the margins of a `fit` whose arrays are by design and fit."""
    gamma, signs = truth.gamma[:, None, None], truth.signs[:, None]
    ones = np.ones((len(gamma), len(signs), fit.alpha.shape[-1]))
    alpha = fit.alpha[:, None] * ones
    return Margins(
        mean=fit.intercept[:, None] * signs,
        alpha=alpha,
        signal=alpha * gamma,
        tau=fit.tau[:, None] * ones,
        prox_step=fit.prox_step[:, None] * ones,
        true_mean=truth.intercept[:, None, None] * signs * ones,
        gamma=gamma * ones,
    )


def iter_noise_blocks(
    centre: Array,
    sd: Array,
    prox_step: Array,
    kinks: Sequence[Array] = (),
    below: FloatOrArray = 0.0,
    poles: Sequence[float] = (),
) -> Iterator[NoiseBlock]:
    """Yield nodes for 𝔼[F(centre + sd·ξ)], where F depends on the shift and has `kinks` and `poles`.

    `centre` is two-dimensional. The other arrays have one entry for each of its rows.
    """
    for rows in quadrature.iter_blocks(
        centre.shape, few_nodes=not kinks and (len(sd) < 2 or bool(sd.max() < 2))
    ):
        mean, spread, step = centre[rows], sd[rows, None], prox_step[rows, None]
        factors = [locate_shift_poles(mean, spread, step, poles=poles)]
        if kinks:
            locations = [kink[rows, None] for kink in kinks]
            factors.append(Singularities(mean=mean, slope=spread, locations=locations, distance=0.0))
        rule = quadrature.build_normal_rule(factors, below=below)
        if shared := quadrature.build_shared_grid(mean, spread, rule):
            margin, rule = shared
        else:
            margin = mean[..., None] + spread[..., None] * rule.nodes
        residual = equations.solve_in_sample_residual(margin, step[..., None])
        yield NoiseBlock(rows=rows, rule=rule, margin=margin, residual=residual)


def build_factor_grid(
    pair: Margins,
    correlation: Array,
    locate: Callable[[Array, Array, Array], list[Singularities]],
    tilt: FloatOrArray = 0.0,
) -> FactorGrid:
    """Return the grid for a `pair` whose last axis is the side; it has length 1 if the two fits are alike.

    Three jointly Gaussian variables have one common factor, which turns a triple integral into a double one.
    For nearly nested fits that factor would need more than all of one margin's variance. It is then capped,
    and a short second factor carries the covariance left between the true margin and the other fit.
    `locate` takes the mean, the slope and the blur of the margins along the first factor.
    """
    other_side = np.s_[..., ::-1]
    shared_noise = correlation[:, None, :, None] * pair.tau * pair.tau[other_side]
    shared_signal = pair.signal * pair.signal[other_side] + 1e-300
    covariance, ratio = shared_signal + shared_noise, pair.alpha / pair.alpha[other_side]
    # One factor would take the variance covariance·ratio of a margin: this much more than the margin has.
    excess = shared_noise * ratio - pair.tau**2
    over = np.maximum(excess, 0) / (pair.signal**2 + pair.tau**2)
    other_over = over[other_side]
    # Each margin, and Z, is a slope times the first factor, plus a noise.
    factor_variance, total_over = covariance * ratio, over + other_over
    slope = np.sqrt(factor_variance * (1 + other_over) / (1 + over))
    noise = np.sqrt(np.maximum(-excess - factor_variance * other_over, 0))
    z_slope = np.sqrt(shared_signal * (1 + total_over) / covariance)
    z_variance = np.maximum(shared_noise - shared_signal * total_over, 0)
    z_noise = np.sqrt(z_variance / covariance)
    # The correlation that is left between the noise of Z and that of the side that was not capped.
    left_over = (pair.signal * other_over / (z_noise * noise + 1e-300)).sum(-1, keepdims=True)
    left_over = np.minimum(left_over, 1.0)

    true_tail = locate_logistic_tail(pair.true_mean, pair.gamma * z_slope, pair.gamma * z_noise)
    factors = [true_tail, *locate(pair.mean, slope, noise) * 2]
    rule = quadrature.build_normal_rule(factors, below=np.minimum(tilt, 2 * slope), pooled=True)
    second = _build_second_factor_rule(float(left_over.max()))
    first_nodes = rule.nodes[..., None, :, None]

    def combine_factors(first_slope: Array, second_slope: Array) -> Array:
        grid = first_slope[..., None, None] * first_nodes + second_slope[..., None, None] * second.nodes
        return grid.reshape(*first_slope.shape, -1)

    taken, kept = np.sqrt(left_over), np.sqrt(1 - left_over)
    index = combine_factors(z_slope, taken * z_noise)[..., :1, :]
    index_noise = (kept * z_noise)[..., :1]
    gamma = pair.gamma[..., :1]
    true_centre = pair.true_mean[..., :1, None] + gamma[..., None] * index
    log_weight = integrate_log_logistic(true_centre, gamma * index_noise)[0]
    log_weight += (rule.log_weights[..., None] + second.log_weights).reshape(*rule.nodes.shape[:-1], 1, -1)
    offset = combine_factors(slope, -taken * noise)
    return FactorGrid(offset=offset, noise=kept * noise, log_weight=log_weight, z=index, z_noise=index_noise)


def solve_noise_correlation(
    pair: Margins, training: Array, shared: Array, load: Array, floor: Array
) -> tuple[Array, Mask]:
    """Solve c = floor + load·shared·𝔼[bb']/ττ' by design and link, with a convergence flag by design.

    `training` holds r_P by link and side, and `shared` the share of rows in both fits. For uncorrelated
    covariates `floor` is 0 and `load` is 1/k.
    """
    gain = load * shared / (pair.tau[:, 0, :, 0] * pair.tau[:, 0, :, -1])
    start = estimate_initial_correlation(pair, shared / np.sqrt(training[:, 0] * training[:, -1]), floor)
    return solve_correlation(pair, start, lambda product: (floor + gain * product, gain))


def estimate_initial_correlation(pair: Margins, classical: Array, floor: Array) -> Array:
    """Return the root of the equation linearised at c = 1. With few covariates it would be `classical`."""
    prox_step = pair.prox_step[:, 0].mean(axis=-1)
    curvature = np.minimum(prox_step / (prox_step + 5.5), 0.9)  # about −∂b, on the rows that b moves
    from_shared_rows = classical * (1 - curvature) / (1 - classical * curvature)
    return floor + (1 - floor) * from_shared_rows


def solve_correlation(
    pair: Margins, correlation: Array, implied: Callable[[Array], tuple[Array, Array]]
) -> tuple[Array, Mask]:
    """Solve c = implied(𝔼[bb']) from the start `correlation`. `implied` also returns its derivative."""
    noise_scale, far = pair.tau[:, 0, :, 0] * pair.tau[:, 0, :, -1], True
    for count in range(_MAX_STEPS):
        correlation = np.minimum(correlation, 1 - 1e-15)
        with quadrature.use_precision(ROUGH if far else current_precision.get()):
            product, slope_product = _compute_shift_products(pair, correlation)
        value, gain = implied(product)
        step = (value - correlation) / (1 - gain * noise_scale * slope_product)
        # A step under 1e-11 is the quadrature's error. None may go over three quarters of the way to 0 or 1.
        size = ((np.abs(step) - 1e-11) / (1 - correlation)).max(axis=1)
        low, high = correlation / 4, (3 + correlation) / 4
        correlation = clamp_values(correlation + step, low, high)
        if not far and size.max() < _STEP_TOLERANCE:
            break
        far = far and bool(size.max() > _ROUGH_STEP_TOLERANCE) and count < _MAX_STEPS // 4
    return correlation, size < _STEP_TOLERANCE


def _compute_shift_products(pair: Margins, correlation: Array) -> tuple[Array, Array]:
    """Return 𝔼[bb'] and 𝔼[∂b ∂b']. By Price's theorem the second, times ττ', is the first's slope in c."""
    grid = build_factor_grid(
        pair, correlation, lambda mean, slope, blur: [locate_shift_poles(mean, slope, pair.prox_step, blur)]
    )
    centre = (pair.mean[..., None] + grid.offset).reshape(-1, grid.offset.shape[-1])
    prox_step = pair.prox_step.ravel()
    means = np.empty((2, *centre.shape))
    for block in iter_noise_blocks(centre, grid.noise.ravel(), prox_step):
        step, rule, residual = prox_step[block.rows, None], block.rule, block.residual
        stiffness = (residual - residual * residual) * step[..., None]  # V·s'
        means[:, block.rows] = step * rule.mean(residual), rule.mean(stiffness / (1 + stiffness))
    sides = means.reshape(2, *grid.offset.shape)
    shift, derivative = np.vecdot(sides[..., 0, :] * sides[..., -1, :], np.exp(grid.log_weight[..., 0, :]))
    return equations.sum_over_arms(shift), equations.sum_over_arms(derivative)


def _build_second_factor_rule(correlation: float) -> QuadratureRule:
    """Return enough Gauss–Hermite nodes: by Mehler's formula n of them err by about correlationⁿ."""
    digits_per_node = -math.log(max(correlation, 1e-300))
    count = math.ceil(current_precision.get().decay / max(digits_per_node, 1e-3))
    return quadrature.build_hermite_rule(min(count, _MAX_SECOND_FACTOR_NODES))
