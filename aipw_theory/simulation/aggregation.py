"""Monte Carlo estimates of the variance and the bias from replicates, with control variates."""

import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np
from scipy.special import ndtr

from aipw_theory.estimator.sample import (
    Fold,
    check_repeats,
    compute_cell_sizes,
    make_folds,
    predict_out_of_fold,
)
from aipw_theory.exceptions import NoAnswerError, WayOut
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.simulation.data_generation import DataGenerator
from aipw_theory.simulation.replicate import SEPARATION, SINGULAR_ARM, ControlledEstimate, run_replicate
from aipw_theory.simulation.runner import ReplicateRun, run_replicates
from aipw_theory.utils.arrays import Array, Mask

_MIN_FITTED_REPLICATES = 20  # with fewer, fitted coefficients add more noise than they remove
_MAX_TRAINING_REPLICATES = 20_000  # more would only take longer
_FOLD_COUNT = 10  # so that a coefficient is fitted on nearly all the replicates
_RIDGE_GRID = np.array([1e9, 300, 100, 30, 10, 3, 1, 0.3, 0.03])  # in replicates; the first uses no control
_MINOR_PRIOR_SD = 0.3  # second-order controls explain less, so their coefficients are shrunk more
_WINSORISING_QUANTILE = 0.9
_CENTRAL_LEVEL = 0.95
_BISECTION_STEPS = 40  # on the log of a width, whose range is at most 1,500


@dataclass(frozen=True)
class MonteCarloMean:
    """An estimate with its Monte Carlo error."""

    value: float
    std_error: float


@dataclass(frozen=True, kw_only=True)
class ReplicateSummary:
    """The moments of √n(estimate − truth). The arrays list the data sets that have an estimate."""

    variance: MonteCarloMean
    plain_variance: MonteCarloMean  # without control variates
    bias: MonteCarloMean
    biases: Array
    variances: Array
    errors: Array
    plug_in_variances: Array
    failures: Counter[str]  # by reason


def simulate_replicates(
    generator: DataGenerator, count: int, seed: int, pool: Executor
) -> ReplicateRun[ControlledEstimate]:
    """Check that the scheme fits the sample size, then run `count` replicates on `pool`."""
    check_repeats(generator.design.estimator.scheme.repeats)
    compute_cell_sizes(generator.design.estimator.scheme.cells, generator.n)
    return run_replicates(partial(run_replicate, generator), count, seed, pool)


def summarise_replicates(replicates: Sequence[ControlledEstimate]) -> ReplicateSummary:
    """Estimate the variance as the mean of that given (X, A), plus the variance of the mean given (X, A)."""
    outcomes = [replicate.outcome for replicate in replicates]
    failures = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    estimates = [astuple(outcome) for outcome in outcomes if not isinstance(outcome, str)]
    if (count := len(estimates)) < 2:
        raise NoAnswerError(
            f"Only {count} of {len(replicates):,} replicates gave an estimate ({failures[SEPARATION]:,} with "
            f"separation, {failures[SINGULAR_ARM]:,} with a singular arm).",
            [WayOut("a larger `n`"), WayOut("fewer covariates")],
        )
    usable = np.array([not isinstance(outcome, str) for outcome in outcomes])
    biases, variances, errors, plug_in_variances, correlated_noise = np.array(estimates).T
    controls = np.array([np.append(replicate.controls, replicate.minor_controls) for replicate in replicates])
    prior_sds = np.where(np.arange(controls.shape[1]) < len(replicates[0].controls), 1, _MINOR_PRIOR_SD)
    offsets = np.array([replicate.offset for replicate in replicates])
    deviations = biases - biases.mean()
    totals = variances + count / (count - 1) * deviations * (deviations + 2 * correlated_noise)
    variance = compute_best_mean(totals, usable, controls, prior_sds, offsets)
    bias_estimates = compute_controlled_mean(biases, usable, controls, prior_sds), compute_skewed_mean(biases)
    return ReplicateSummary(
        variance=variance if variance.value > 0 else compute_skewed_mean((errors - errors.mean()) ** 2),
        plain_variance=compute_skewed_mean(totals),
        bias=min(bias_estimates, key=lambda mean: mean.std_error),
        biases=biases,
        variances=variances,
        errors=errors,
        plug_in_variances=plug_in_variances,
        failures=failures,
    )


def compute_plain_mean(values: Array) -> MonteCarloMean:
    """Average two or more `values`."""
    scale = float(np.abs(values).max()) or 1.0  # heavy tails can overflow the squares
    mean, sd = float((values / scale).mean()), float((values / scale).std(ddof=1))
    return MonteCarloMean(scale * mean, scale * sd / math.sqrt(len(values)))


def compute_skewed_mean(values: Array) -> MonteCarloMean:
    """Average `values`, with the error of the long side of a Cornish–Fisher 95% interval."""
    plain, centred = compute_plain_mean(values), values - values.mean()
    centred /= np.abs(centred).max() or 1.0
    skewness = float(np.sum(centred**3)) / math.pow(max(centred @ centred, 1), 1.5)
    return MonteCarloMean(plain.value, plain.std_error * (1 + 0.74 * abs(skewness)))


def compute_best_mean(
    values: Array, usable: Mask, controls: Array, prior_sds: Array, offsets: Array | float = 0.0
) -> MonteCarloMean:
    """Return the controlled mean, unless an outlying data set has made it worse than the plain mean.

    It is worse if its error is larger, or if it is clearly below the mean with the upper tail winsorised.
    """
    plain = compute_skewed_mean(values)
    controlled = compute_controlled_mean(values, usable, controls, prior_sds, offsets)
    winsorised = compute_plain_mean(np.minimum(values, np.quantile(values, _WINSORISING_QUANTILE)))
    is_credible = controlled.value > max(winsorised.value - 4 * winsorised.std_error, values.min())
    return controlled if is_credible and controlled.std_error < plain.std_error else plain


def compute_controlled_mean(
    values: Array, usable: Mask, controls: Array, prior_sds: Array, offsets: Array | float = 0.0
) -> MonteCarloMean:
    """Average the `usable` replicates' `values`, with `controls` of shape (all replicates, controls).

    `offsets` and each control have mean 0 over all replicates, failed or not. A control's coefficient is
    fitted on the other folds, so that the two are independent, and their product has mean 0. `prior_sds` are
    the expected relative sizes of the coefficients.
    """
    plain = compute_plain_mean(values)
    if not plain.std_error:
        return plain
    deviations = np.zeros(len(usable))
    deviations[usable] = values - plain.value
    deviations = (deviations - offsets) / plain.std_error
    if len(values) >= _MIN_FITTED_REPLICATES and len(prior_sds):

        def predict_fold(fold: Fold) -> Array:
            train = np.flatnonzero(fold.train)[:_MAX_TRAINING_REPLICATES]
            return controls[fold.test] @ _fit_ridge(deviations[train], controls[train], prior_sds)

        folds = make_folds(np.arange(len(usable)) % _FOLD_COUNT, _FOLD_COUNT)
        deviations -= predict_out_of_fold(folds, predict_fold)
    residual, scale = compute_skewed_mean(deviations), plain.std_error / float(usable.mean())
    return MonteCarloMean(plain.value + scale * residual.value, scale * residual.std_error)


def compute_stable_variance(means: Array, variances: Array) -> MonteCarloMean:
    """Return the variance of the normal distribution with the same central 95% interval about the median.

    Each data set's error is normal with one of these `means` and `variances`. A variance may be 0.
    """
    distances, sds = np.abs(means - np.median(means)), np.sqrt(variances)
    max_width = float(np.max(distances + 8 * sds)) + 1e-300
    sds = np.maximum(sds, 1e-200 * max_width + 1e-300)

    def compute_coverage(width: float) -> Array:
        return ndtr((width - distances) / sds) - ndtr((-width - distances) / sds)

    def find_half_width(level: float) -> float:
        low, high = math.log(1e-300), math.log(max_width)
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            low, high = (middle, high) if compute_coverage(math.exp(middle)).mean() < level else (low, middle)
        return math.exp(high)

    width = find_half_width(_CENTRAL_LEVEL)
    level_error = compute_plain_mean(compute_coverage(width)).std_error
    low, high = map(find_half_width, (_CENTRAL_LEVEL - level_error, min(_CENTRAL_LEVEL + level_error, 0.999)))
    z = compute_z_critical(_CENTRAL_LEVEL)
    return MonteCarloMean((width / z) ** 2, ((high / z) ** 2 - (low / z) ** 2) / 2)


def _fit_ridge(values: Array, controls: Array, prior_sds: Array) -> Array:
    """Regress `values` on `controls`, at the ridge of least leave-one-out error (large in a short run)."""
    scales = (np.sqrt(np.mean(controls**2, axis=0)) + 1e-12) / prior_sds
    centred, values = (controls - controls.mean(axis=0)) / scales, values - values.mean()
    variances, directions = np.linalg.eigh(centred.T @ centred)
    components, shrinkage = centred @ directions, 1 / (variances[:, None] + _RIDGE_GRID)
    paths = (values @ components)[:, None] * shrinkage
    errors = (values[:, None] - components @ paths) / (1 - 1 / len(values) - components**2 @ shrinkage)
    return directions @ paths[:, np.sum(errors**2, axis=0).argmin()] / scales
