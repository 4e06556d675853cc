"""Two families of control variates for one data set, each with a mean of exactly 0.

Score controls come from the true model's score, which predicts the error of each propensity fit. There r is a
row's A − π, and v = π(1 − π) is its variance. Weight controls come from the rows that a fit did not train on.
Given the fit those are independent draws, so a centred function of one has mean 0, and keeps that mean when
it is multiplied by any function of the other rows.
"""

import math
from itertools import islice

import numpy as np

from aipw_theory.numerics.logistic_integrals import integrate_logistic, locate_logistic_poles
from aipw_theory.numerics.quadrature import ROUGH, Singularities, build_normal_rule, use_precision
from aipw_theory.simulation.data_generation import DataGenerator, SimulatedData
from aipw_theory.utils.arrays import Array, Index, Mask, clamp_values

_MAX_TRAINING_SETS = 10  # further training sets nearly repeat these
_PAIRS = np.triu_indices(3)
_FIT_BATCH_SIZE = 16  # each fit takes a few arrays of length n
_MAX_WEIGHT = 10  # times n. Larger weights would make the mean depend on data sets that a run never draws.
_MAX_LOG_ODDS = 15.0  # bounds the sd and the mean of a fit's log-odds; no study has a row beyond it


def compute_score_controls(
    generator: DataGenerator, data: SimulatedData, partitions: list[Index]
) -> tuple[Array, Array]:
    """Return the first-order and the second-order controls, averaged over the propensity's training sets."""
    distinct = np.unique(generator.design.estimator.scheme.membership[0, :_MAX_TRAINING_SETS], axis=0)
    masks = (in_set[cells] for cells in partitions for in_set in distinct)
    training = np.array(list(islice(masks, _MAX_TRAINING_SETS)))
    treated = data.sample.treated
    covariates = data.sample.columns[1:]
    z = data.confounder
    propensity = data.propensity
    scaled = training / np.sqrt(training.sum(axis=1, keepdims=True))
    r, v = scaled * (treated - propensity), scaled**2 * (propensity * (1 - propensity))
    # The scores of the intercept and of Z, and Σ(r² − v), which sets the size of all the others.
    factors = np.array([np.ones_like(z), z, 1 - 2 * propensity])
    scores, products = factors @ r.T, factors[_PAIRS[0]] * factors[_PAIRS[1]]
    first = [*scores, scaled @ (z * z - 1)]
    second = list(scores[_PAIRS[0]] * scores[_PAIRS[1]] - products @ v.T)
    if generator.is_gaussian:
        share = generator.design.population.treatment.treated_share
        first.append(scaled @ (treated - share))
        second.append(first[-1] ** 2 - share * (1 - share))
    if generator.is_gaussian and generator.p > 2:
        norm, diagonal, off_diagonal, *spectral = _compute_lanczos_controls(generator, covariates, r, v)
        first += [norm, diagonal, off_diagonal, *spectral]
        second += [norm * norm - 2 / (generator.p - 1), norm * diagonal, norm * off_diagonal]
        second += list(norm * scores[1:])
    else:
        precisions, covariate_scores = generator.basis.scales**-2, r @ covariates.T
        squared_norms = np.einsum("j,ji,ji->i", precisions, covariates, covariates)
        first.append(covariate_scores**2 @ precisions - v @ squared_norms)
    return np.mean(first, axis=1), np.mean(second, axis=1)


def compute_weight_controls(
    generator: DataGenerator, data: SimulatedData, cells: Index, coefficients: Array
) -> tuple[float, Array]:
    """Return an offset and the controls of one partition. `coefficients` has shape (terms, 1 + p).

    The offset is what the squared weights add to the variance, minus its mean. Its coefficient is known,
    which matters: a few rows dominate it, so a fitted coefficient would be poor where it counts.
    """
    population = generator.design.population
    estimator = generator.design.estimator
    term_count = len(coefficients)
    scheme = estimator.scheme
    normalize = estimator.propensity.normalize
    is_penalised = estimator.outcome.penalty.is_active
    coefficients, held_out, bounds = _append_product_fits(generator, coefficients)
    if not held_out.any():
        return 0.0, np.zeros(0)
    batches = (slice(start, start + _FIT_BATCH_SIZE) for start in range(0, len(bounds), _FIT_BATCH_SIZE))
    moments = [
        _compute_moments(generator, data, coefficients[batch], held_out[batch][:, cells], bounds[batch])
        for batch in batches
    ]
    excess, means = np.concatenate(moments, axis=-1)
    weight, square, tilted_square, tilt = excess[..., :term_count]
    mean_weight, _, _, mean_tilt = means[..., :term_count]
    # A row's weight counts once for its own noise, and again for the imbalance that it causes.
    leverage = _approximate_leverage(generator, data, cells, held_out[:term_count])
    noise = np.array([[population.outcome.sigma0], [population.outcome.sigma1]]) ** 2
    if is_penalised:
        squares = square * _approximate_ridge_amplification(generator, noise)
    else:
        imbalance = square + (tilted_square - square) / generator.p
        squares = noise * (square + leverage * imbalance)
    scale = generator.outcome_scale**2  # keeps the controls' own squares within a float
    linear = np.array([weight, tilt * mean_tilt * leverage, weight * mean_weight * leverage])
    parts = np.array([squares, *(noise * linear)]) / scale
    target_share = estimator.estimand.sum_over_target(population.treatment.arm_shares)
    parts /= mean_weight**2 + 1e-12 if normalize else target_share**2
    held_out_shares = held_out[:term_count] @ scheme.cells
    term_weights = scheme.weights**2 * held_out_shares / (scheme.shares[2] * scheme.repeats) ** 2
    products = (noise / scale * excess[0, :, term_count:]).sum(axis=1)
    controls = np.vstack([parts @ term_weights, products])[:, estimator.estimand.reweighted_arms].sum(axis=1)
    is_offset_exact = estimator.outcome.model == "separate" and not (is_penalised or normalize)
    return float(controls[0] * scale), controls[1:] if is_offset_exact else controls


def _compute_lanczos_controls(generator: DataGenerator, covariates: Array, r: Array, v: Array) -> list[Array]:
    """Start the Lanczos recursion for the fit's noise H⁻¹u, where u = Σ r·x and H = Σ v·xxᵀ.

    x is the part of the standardised covariates that is orthogonal to Z: q normals, independent of r and v.
    So |u|²/|r|² is χ²(q). Given that, uᵀHu has a known mean, and the part of Hu orthogonal to u is χ²(q − 1)
    times a known scale. Each is divided by its mean, minus 1. They take O(np), and H⁻¹ would take O(np²).
    """
    scales, z_direction, q = generator.basis.scales, generator.basis.treatment, generator.p - 1

    def sum_orthogonal(weights: Array) -> Array:
        total = weights @ covariates.T / scales
        return total - np.outer(total @ z_direction, z_direction)

    r = r / np.sqrt(np.vecdot(r, r) + 1e-300)[:, None]
    u = sum_orthogonal(r)
    norm, projections = np.vecdot(u, u), (u / scales) @ covariates
    weighted = v * projections
    diagonal, h_u = np.vecdot(weighted, projections), sum_orthogonal(weighted)
    values = [norm, diagonal, np.vecdot(h_u, h_u) - diagonal**2 / (norm + 1e-300)]
    trace, along_r = v.sum(axis=1), np.vecdot(v * r, r)
    orthogonal_scale = np.vecdot(weighted, weighted) - np.vecdot(weighted, r) ** 2
    means = [q, norm * (trace + (norm - 1) * along_r), (q - 1) * orthogonal_scale]
    if generator.design.population.spectrum.is_heterogeneous:
        # A penalty leaves most of the noise along the large eigenvalues.
        values.append(u**2 @ scales**2)
        means.append(scales**2 @ (1 - z_direction**2))
    return [(value - mean) / (mean + 1e-300) for value, mean in zip(values, means, strict=True)]


def _append_product_fits(generator: DataGenerator, coefficients: Array) -> tuple[Array, Mask, Array]:
    """Append the sums of pairs of fits that evaluate the same rows, whose odds are the products of theirs.

    Return each fit's coefficients, the cells that it evaluates without training on, and its log-odds bound.
    """
    scheme, normalize = generator.design.estimator.scheme, generator.design.estimator.propensity.normalize
    trains, _, evaluates = scheme.membership
    held_out = evaluates & ~trains
    # A normalised weight cannot exceed the size of its fold.
    max_weights = generator.n * (scheme.shares[2] / 2 if normalize else np.full(len(held_out), _MAX_WEIGHT))
    min_probabilities = np.maximum(generator.design.clip, 1 / max_weights)
    bounds = np.log(np.maximum(1 / min_probabilities - 1, 1.01))
    order = held_out.argmax(axis=1).argsort(kind="stable")
    shares_rows = (held_out[order[:-1]] & held_out[order[1:]]).any(axis=1)
    first, second = order[:-1][shares_rows], order[1:][shares_rows]
    return (
        np.vstack([coefficients, coefficients[first] + coefficients[second]]),
        np.vstack([held_out, held_out[first] & held_out[second]]),
        np.append(bounds, bounds[first] + bounds[second]),
    )


def _compute_moments(
    generator: DataGenerator, data: SimulatedData, coefficients: Array, held_out: Mask, bounds: Array
) -> Array:
    """Return the excess of the weight powers on each fit's `held_out` rows, and their Gaussian means.

    The axes are (excess or mean, power, arm, fit). A fit's log-odds are centre + sd·u, for a standard u.
    """
    scales, z_direction, treated = generator.basis.scales, generator.basis.treatment, data.sample.treated
    standardised = coefficients[:, 1:] * scales + 1e-100 * z_direction  # gives a constant fit a direction
    sd = np.sqrt(np.vecdot(standardised, standardised))
    directions = standardised / sd[:, None]
    centre, sd = coefficients[:, 0].clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS), np.minimum(sd, _MAX_LOG_ODDS)
    means = _integrate_weight_powers(generator, centre, sd, bounds, directions @ z_direction)
    projections, excess = (directions / scales) @ data.sample.columns[1:], np.zeros_like(means)
    arms, expected = np.array([~treated, treated], dtype=float), means
    if not generator.is_gaussian:
        # Other covariates have no such integral, but given x the treatment still has a known mean.
        arms, expected = arms - [1 - data.propensity, data.propensity], np.zeros_like(means)
    for fit, rows in enumerate(map(np.flatnonzero, held_out)):
        if len(rows):
            u = projections[fit, rows]
            powers = _compute_weight_powers(generator, centre[fit] + sd[fit] * u, u, bounds[fit])
            excess[..., fit] = np.vecdot(powers, arms[:, rows]) / len(rows) - expected[..., fit]
    return np.array([excess, means])


def _compute_weight_powers(generator: DataGenerator, log_odds: Array, u: Array, bound: Array) -> Array:
    """Return I, I², I²u² and I·u for each arm, where I is the weight that a row would have in it."""
    odds = np.exp(clamp_values(log_odds, -bound, bound))
    weight = np.array([odds, 1 / odds]) + (len(generator.design.estimator.estimand.target) - 1)
    tilt = weight * u
    return np.array([weight, weight * weight, tilt * tilt, tilt])


@use_precision(ROUGH)
def _integrate_weight_powers(
    generator: DataGenerator, centre: Array, sd: Array, bounds: Array, correlation: Array
) -> Array:
    """Return the mean of the weight powers times the arm's indicator, where u has `correlation` with Z."""
    treatment = generator.design.population.treatment
    slope = treatment.gamma * correlation
    residual_sd = treatment.gamma * np.sqrt(np.maximum(1 - correlation**2, 0))
    singularities = [
        Singularities(mean=centre, slope=sd, locations=(-bounds, bounds), distance=0.0),
        locate_logistic_poles(treatment.intercept * np.sign(slope), np.abs(slope), residual_sd),
    ]
    tilt = min(2 * float(sd.max()), math.sqrt(2 * (bounds.max() + _MAX_LOG_ODDS)))
    rule = build_normal_rule(singularities, tilt, tilt)
    u = np.broadcast_to(rule.nodes, (len(centre), rule.nodes.shape[-1]))
    treated = integrate_logistic(treatment.intercept + slope[:, None] * u, residual_sd)[0]
    powers = _compute_weight_powers(generator, centre[:, None] + sd[:, None] * u, u, bounds[:, None])
    return rule.mean(powers * np.array([1 - treated, treated]))


def _approximate_leverage(
    generator: DataGenerator, data: SimulatedData, cells: Index, held_out: Mask
) -> Array:
    """Return a new row's mean least-squares leverage by arm and term, without using the `held_out` cells.

    This function and the next only scale a control variate, so they need not be exact.
    """
    estimator, cell_count, p = generator.design.estimator, held_out.shape[1], generator.p
    counts = np.bincount(data.sample.treated * cell_count + cells, minlength=2 * cell_count).reshape(2, -1)
    trains = estimator.scheme.membership[1]
    expected_counts = np.outer(generator.design.population.treatment.arm_shares, counts.sum(axis=0))
    row_counts = counts @ (trains & ~held_out).T + expected_counts @ (trains & held_out).T
    if estimator.outcome.model == "pooled":
        row_counts += row_counts[::-1]
    return (p + 1) / np.maximum(row_counts - p - 2, 1)


def _approximate_ridge_amplification(generator: DataGenerator, noise_variances: Array) -> Array:
    """Return each arm's variance per squared weight: from the row's noise, the fit's, and the fit's bias.

    With F = 1/(λ/μ + 1/(1 + U)) for each covariate, the leverage solves U = ΣF/rows.
    """
    design, basis = generator.design, generator.basis
    is_pooled = design.estimator.outcome.model == "pooled"
    shares = (1.0, 1.0) if is_pooled else design.population.treatment.arm_shares
    row_counts = generator.n * design.estimator.scheme.shares[1].mean() * np.array(shares)[:, None]
    penalties = design.outcome_penalty.compute_curvature() / basis.scales**2 + 1e-9
    leverage = np.sum(1 / penalties) / row_counts
    for _ in range(12):  # Newton steps, from above
        retained = 1 / (1 + penalties * (1 + leverage))
        first, second = (np.sum(retained**power, axis=1, keepdims=True) / row_counts for power in (1, 2))
        leverage = leverage - (leverage - first * (1 + leverage)) / (1 - second)
    lost_share = (1 - retained) ** 2 @ basis.treatment**2
    signal = generator.confounded_sd**2 + generator.unconfounded_sd**2 + design.effect_sd**2 / 4
    return (noise_variances + signal * lost_share[:, None]) / (1 - second)
