"""The estimator on one simulated data set."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from aipw_theory.estimator.cross_fit import CrossFit, run_cross_fit
from aipw_theory.estimator.least_squares import SmallArmError
from aipw_theory.estimator.logistic import SeparationError, fit_logistic
from aipw_theory.estimator.sample import Sample, SortedSample, assign_random_cells
from aipw_theory.model.design import Design
from aipw_theory.simulation.control_variates import compute_score_controls, compute_weight_controls
from aipw_theory.simulation.data_generation import DataGenerator, SimulatedData, draw_data
from aipw_theory.utils.arrays import Array, Index

SEPARATION, SINGULAR_ARM = "separation", "singular arm"


@dataclass(frozen=True, kw_only=True)
class SimulatedEstimate:
    """The `error` √n(estimate − truth) on one data set, and its moments.

    If the estimate is linear in the outcomes, `bias` and `variance` are its exact mean and variance given
    (X, A), over the noise and any random coefficients. With a lasso on the outcome they are unbiased for
    their part in the overall mean and variance, together with `correlated_noise`.
    """

    bias: float
    variance: float
    error: float
    plug_in_variance: float
    correlated_noise: float = 0.0  # a part of the error whose covariance with `bias` is not in `variance`


@dataclass(frozen=True, kw_only=True)
class ControlledEstimate:
    """An estimate or the reason for its failure. `offset` and each control have mean 0 in both cases."""

    outcome: SimulatedEstimate | str
    offset: float  # subtracted from the variance with a coefficient of 1
    controls: Array
    minor_controls: Array  # of second order


def run_replicate(generator: DataGenerator, rng: np.random.Generator) -> ControlledEstimate:
    """Draw a data set, run the estimator on it, and compute its control variates."""
    data, design, estimator = draw_data(generator, rng), generator.design, generator.design.estimator
    partitions = [data.cells]
    partitions += [
        assign_random_cells(estimator.scheme.cells, generator.n, rng)
        for _ in range(1, estimator.scheme.repeats)
    ]
    # Weights that overflow belong to a fit that is separated in effect.
    with np.errstate(over="ignore", invalid="ignore"):
        try:
            fit = run_cross_fit(data.sample, estimator, partitions)
            outcome = _summarise_fit(generator, data, fit)
        except (SeparationError, SmallArmError) as error:
            outcome = SEPARATION if isinstance(error, SeparationError) else SINGULAR_ARM
    offset, controls, minor_controls = 0.0, np.zeros(0), np.zeros(0)
    # With a lasso, most of the noise is in the bias given (X, A), which no control variate explains.
    if not (generator.sparse or design.population.treatment.is_continuous):
        controls, minor_controls = compute_score_controls(generator, data, partitions)
    if not generator.sparse and estimator.score.has_weights:
        # These controls need fits that used only their own training rows. A tuned penalty has used others.
        if isinstance(outcome, str) or estimator.propensity.penalty.is_tuned:
            fits = np.array([_refit_propensities(data.sample, design, cells) for cells in partitions])
        else:
            fits = np.reshape(fit.coefficients, (len(partitions), -1, generator.p + 1))
        parts = map(partial(compute_weight_controls, generator, data), partitions, fits, strict=True)
        offsets, weight_controls = zip(*parts, strict=True)
        offset, controls = sum(offsets), np.append(controls, np.sum(weight_controls, axis=0))
    return ControlledEstimate(
        outcome=outcome, offset=offset, controls=controls, minor_controls=minor_controls
    )


def _summarise_fit(generator: DataGenerator, data: SimulatedData, fit: CrossFit) -> SimulatedEstimate | str:
    penalty, n = generator.design.estimator.outcome.penalty, generator.n
    if min(fit.ranks) < generator.p and not penalty.is_active:
        return SINGULAR_ARM
    error, correlated_noise = float(np.mean(fit.estimates)) - data.truth, 0.0
    if generator.sparse:
        # The noise, summed with weights that do not depend on it, adds its own variance and twice its
        # covariance with the rest of the error. Stein's lemma gives that covariance from the estimate's
        # gradient, unless the noise also moves the penalty.
        fixed = fit.inverse_weights[1] - fit.inverse_weights[0] if penalty.has_lasso else fit.signed_weights
        gradient, noise = fixed if penalty.is_tuned else fit.signed_weights, float(fixed @ data.noise)
        variance = float((2 * gradient - fixed) @ (fixed * data.noise_sd**2))
        bias, correlated_noise = error - noise, noise * penalty.is_tuned
    else:
        bias, variance = _compute_exact_moments(generator, data, fit)
    if fit.separated_rows or not math.isfinite(variance + fit.plug_in_variance):
        return SEPARATION
    return SimulatedEstimate(
        bias=math.sqrt(n) * bias,
        variance=n * variance,
        error=math.sqrt(n) * error,
        plug_in_variance=n * fit.plug_in_variance,
        correlated_noise=math.sqrt(n) * correlated_noise,
    )


def _compute_exact_moments(
    generator: DataGenerator, data: SimulatedData, fit: CrossFit
) -> tuple[float, float]:
    """Return the bias and variance given (X, A). The coefficients enter only through the imbalance of x."""
    design, basis, sample, weights = generator.design, generator.basis, data.sample, fit.signed_weights
    estimator, is_penalised = design.estimator, design.estimator.outcome.penalty.is_active
    bias, variance = 0.0, np.sum((weights * data.noise_sd) ** 2)
    if is_penalised:  # least squares leaves no imbalance
        bias = generator.confounded_sd * float(weights @ data.confounder)
        imbalance = sample.columns[1:] @ weights / basis.scales
        variance += np.square(generator.unconfounded_sd) * basis.compute_mean_square(imbalance)
    if generator.effect and not estimator.balanced:
        bias += generator.effect * (float(weights @ sample.treatment) - 1)
    balances_each_arm = estimator.outcome_model_name == "separate" and not is_penalised
    has_unit_variance = len(estimator.estimand.target) == 2 or (generator.is_gaussian and generator.p > 1)
    if balances_each_arm and has_unit_variance:
        # What remains is the mean of z₂ over the target rows, where it has variance 1.
        variance += design.effect_sd**2 * np.sum(fit.row_shares**2)
    elif design.effect_sd:
        effect_weights = (sample.treatment - generator.treatment_centre) * weights
        imbalance = sample.columns[1:] @ effect_weights / basis.scales - generator.target_mean
        mean_square = basis.compute_mean_square(imbalance) if generator.p > 1 else imbalance[0] ** 2
        variance += design.effect_sd**2 * mean_square
    return bias, float(variance)


def _refit_propensities(sample: Sample, design: Design, cells: Index) -> Array:
    """Fit each term at the resolved penalty. A fit is 0 if it does not exist, or if it trains on all rows."""
    scheme, fit_intercept = design.estimator.scheme, design.estimator.propensity.fit_intercept
    data = SortedSample(sample, cells, len(scheme.cells))
    fits = {tuple(term.propensity): np.zeros(len(sample.columns)) for term in scheme.terms}
    for training, coefficients in fits.items():
        if (
            data.count_rows(0, training)
            and data.count_rows(1, training)
            and len(training) < len(scheme.cells)
        ):
            subset = data.select_rows(training)
            gram = data.compute_gram(0, training) + data.compute_gram(1, training)
            with suppress(SeparationError), np.errstate(over="ignore", invalid="ignore"):
                fit = fit_logistic(subset, data.treated[subset.rows], gram, design.penalty, fit_intercept)
                coefficients += fit.coefficients
    return np.array([fits[tuple(term.propensity)] for term in scheme.terms])
