"""The asymptotic values of a design: the choice of engine, the classical variance, coverage, reliability."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy.special import ndtr

from aipw_theory.model.design import Design, UnresolvedDesign
from aipw_theory.model.estimator import Status
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.numerics.logistic_integrals import expit, locate_logistic_poles
from aipw_theory.numerics.quadrature import build_normal_rule
from aipw_theory.theory.closed_form.engine import compute_closed_form_limits
from aipw_theory.theory.existence import compute_outcome_status
from aipw_theory.theory.term_pairs import PairLayout, iter_layouts
from aipw_theory.theory.weight_moments import EngineOutput
from aipw_theory.utils.arrays import Array, FloatOrArray, Index, broadcast_flat, raise_malloc_thresholds
lazy from aipw_theory.theory.influence.engine import compute_influence_limits
lazy from aipw_theory.theory.spectral_variance import compute_spectral_moments

_Z_95 = compute_z_critical()

# Without a lasso, a variance's bound in docs/evidence/accuracy.md. With one, well within it.
_INTERPOLATION_TOLERANCE = {False: 1e-9, True: 1e-4}
_SAMPLED_INTERPOLATION_TOLERANCE = 3e-3  # about the Monte Carlo error
_MANY_PAIRS = 16  # with fewer, the temporary arrays are too small to be handed back to the system


type Reliability = Literal["close", "low", "unreliable"]

# docs/evidence/calculator.md calibrates these.
# Below the first, simulated variances lay near the theory. Above the second, a few data sets carried them.
MAX_CLOSE_TAIL_SHARE, MIN_UNRELIABLE_TAIL_SHARE = 0.06, 0.3
_RELIABILITY_LABELS = np.array(["close", "low", "unreliable", None], dtype=object)
# Least squares' variance goes as 1/(rows − p), and an arm's rows vary by about their root.
# These are cut-offs on that root over rows − p, which is the relative sd of the variance between data sets.
_MAX_CLOSE_SD, _MIN_UNRELIABLE_SD = 0.15, 0.3
# For a score with no weights to judge. With fewer rows, simulated variances were 2% to 12% higher.
_MIN_CLOSE_N, _MIN_CLOSE_ARM_SIZE = 1000, 200


@dataclass(frozen=True, kw_only=True)
class Asymptotics:
    """The asymptotic values by design, with NaN where the status is not OK."""

    status: Index
    threshold: Array
    classical: Array  # the plug-in variance at p/n = 0 with no penalty
    output: EngineOutput
    parts: Array  # of the variance, by design and by the names in VARIANCE_PARTS
    expand: Callable[[Array], Array]  # from the pairs to the covariance matrix

    @property
    def variance(self) -> Array:
        """The true variance, σ²_cf."""
        return self.parts.sum(axis=1)


@dataclass(frozen=True, kw_only=True)
class FiniteSampleVariance:
    """A simulated variance of √n(estimate − truth), and the bias of the estimate itself.

    They are for the data sets that have an estimate, and are NaN if fewer than two do. `scaled_down` says
    that a smaller study was simulated, and its gap from the theory carried over as a term in 1/n.
    """

    variance: float
    std_error: float
    bias: float
    replicates: int
    failure_rate: float
    scaled_down: bool


def compute_coverage(assumed: FloatOrArray, true: FloatOrArray, bias: FloatOrArray = 0.0) -> FloatOrArray:
    """Return the coverage of a 95% interval on the `assumed` variance. `bias` is on the scale of its root."""
    margin, sd = _Z_95 * np.sqrt(assumed), np.sqrt(true)
    return ndtr((margin - np.abs(bias)) / sd) - ndtr((-margin - np.abs(bias)) / sd)


@np.errstate(over="ignore", invalid="ignore")  # an overflow is detected in the results, and becomes a status
def solve_asymptotics(design: Design) -> Asymptotics:
    """Solve every point of `design`, in flat order."""
    tolerance = _INTERPOLATION_TOLERANCE[design.estimator.has_lasso]
    tolerance = _SAMPLED_INTERPOLATION_TOLERANCE if design.is_sampled else tolerance
    for layout in iter_layouts(design.estimator.scheme):
        result = _solve_layout(design, layout)
        if layout.coarser_weights is None:
            break
        gap = np.abs(result.parts - result.output.pairs @ layout.coarser_weights.T).sum(axis=1)
        inaccurate = (gap > tolerance * np.abs(result.parts).sum(axis=1)) & (result.status == 0)
        if not inaccurate.any():
            break
        result.status[inaccurate] = Status.TOO_MANY_FOLD_SIZES  # unless a finer layout follows
    if result.status.any():
        for values in (*vars(result.output).values(), result.parts):
            values[result.status != 0] = np.nan
    return result


@np.errstate(over="ignore", invalid="ignore")
def solve_bias(design: Design) -> Array:
    """Return only the bias of `solve_asymptotics`, which costs far less than the variance."""
    layout = next(iter_layouts(design.estimator.scheme))
    # With `coarser_weights`, the variance selects the layout.
    if has_closed_form(design) or layout.coarser_weights is not None or np.any(design.is_spectral):
        return solve_asymptotics(design).output.bias
    status = compute_outcome_status(design)
    output, _ = compute_influence_limits(design, layout, status, bias_only=True)
    return np.where(status, np.nan, output.bias)


def solve_spectral_method(design: Design) -> Array:
    """Return the rows of `compute_spectral_moments` for `design`."""
    linear = replace(design, estimator=design.estimator.with_propensity(model="linear"))
    return compute_spectral_moments(design, _compute_classical_partially_linear_variance(linear))


def has_closed_form(design: UnresolvedDesign) -> bool:
    """Return whether `design` is AIPW with least squares and no lasso, and so linear and unbiased."""
    return not (design.estimator.can_be_biased or design.estimator.has_lasso)


def classify_reliability(design: Design, n: int, tail_share: FloatOrArray) -> Any:
    """Return a `Reliability`, or an array of them, from the weights' tails and the degrees of freedom.

    It is None where `tail_share` is NaN, which marks a design with no answer.
    """
    estimator = design.estimator
    fits = [(design.least_squares_threshold, design.outcome_penalty)]
    if estimator.propensity.model == "linear":
        fits.append((estimator.scheme.min_propensity_share, design.penalty))
    low, unreliable = tail_share >= MAX_CLOSE_TAIL_SHARE, tail_share >= MIN_UNRELIABLE_TAIL_SHARE
    for share, penalty in fits:
        degrees_of_freedom = np.where(
            penalty.is_active | design.is_spectral, np.inf, n * (share - design.p_over_n)
        )
        low = low | (degrees_of_freedom * _MAX_CLOSE_SD < (n * share) ** 0.5)
        unreliable = unreliable | (degrees_of_freedom * _MIN_UNRELIABLE_SD < (n * share) ** 0.5)
    if not estimator.score.has_weights:
        arm_size = n * np.minimum(*design.population.treatment.arm_shares)
        low = low | (n < _MIN_CLOSE_N) | (arm_size < _MIN_CLOSE_ARM_SIZE)
    level = np.add(low | unreliable, unreliable, dtype=int)
    return _RELIABILITY_LABELS[np.where(np.isnan(tail_share), -1, level)]


def _compute_classical_aipw_variance(design: Design) -> FloatOrArray:
    """Return σ₀²𝔼[I₀²] + σ₁²𝔼[I₁²] + e²𝔼[T²] with the true propensity. It is infinite where it overflows."""
    treatment, outcome = design.population.treatment, design.population.outcome
    estimand = design.estimator.estimand
    gamma, intercept, shares = treatment.gamma, treatment.intercept, treatment.arm_shares
    size = estimand.sum_over_target(shares)  # P(target)
    total = design.effect_sd**2 * size
    # A weight is 1{arm in the target} + 1{arm reweighted}·odds. Over an arm, the odds have the mean
    # P(other arm), and their square has the mean 𝔼[odds] − P(other arm).
    for arm, sigma in enumerate((outcome.sigma0, outcome.sigma1)):
        if arm in estimand.target:
            total = total + sigma**2 * (shares[arm] + 2 * shares[1 - arm] * (arm in estimand.reweighted_arms))
        if arm in estimand.reweighted_arms and sigma:
            mean_odds = np.exp(gamma * gamma / 2 + (1 - 2 * arm) * intercept)
            total = total + sigma**2 * (mean_odds - shares[1 - arm])
    return total / size**2


def _compute_classical_partially_linear_variance(design: Design) -> FloatOrArray:
    """Return 𝔼[ν²·ε²]/𝔼[ν²]², where ν and ε are the residuals of the treatment and of the outcome at θ₀."""
    treatment, outcome, estimator = design.population.treatment, design.population.outcome, design.estimator
    if treatment.sd is not None:
        from_effect = design.effect_sd**2 * (treatment.gamma**2 + 3 * treatment.sd**2)
        return (outcome.sigma0**2 + from_effect) / treatment.sd**2
    gamma, intercept, effect_sd = (
        np.asarray(value)[..., None] for value in (treatment.gamma, treatment.intercept, design.effect_sd)
    )
    rule = build_normal_rule([locate_logistic_poles(intercept[..., 0], gamma[..., 0])] * 2)
    probabilities = expit(np.multiply.outer([-1, 1], intercept + gamma * rule.nodes))
    propensity, share = probabilities[1], rule.mean(probabilities[1])[..., None]
    linear = share + rule.mean(propensity * rule.nodes)[..., None] * rule.nodes
    fitted = propensity if estimator.propensity.model == "logistic" else linear
    # The outcome's linear fit misses the nonlinear part of θ₀·propensity, unless the treatment's does too.
    missed = 0 if estimator.balanced else outcome.effect * (fitted - linear)
    numerator = denominator = np.zeros(1)
    for arm, sigma in enumerate((outcome.sigma0, outcome.sigma1)):
        weight, from_effect = probabilities[arm] * (arm - fitted) ** 2, effect_sd * (arm - share)
        numerator = numerator + weight * (sigma**2 + missed**2 + from_effect**2)
        denominator = denominator + weight
    return rule.mean(numerator) / rule.mean(denominator) ** 2


def _solve_layout(design: Design, layout: PairLayout) -> Asymptotics:
    status, score = compute_outcome_status(design), design.estimator.score
    is_closed_form = has_closed_form(design)
    if not is_closed_form or len(status) * len(layout.cell_shares) > _MANY_PAIRS:
        raise_malloc_thresholds()
    engine = compute_closed_form_limits if is_closed_form else compute_influence_limits
    spectral = np.flatnonzero(np.broadcast_to(design.is_spectral, design.shape))
    status[spectral] = Status.NO_LEAST_SQUARES  # so that the engine skips them
    output, threshold = engine(design, layout, status)
    if len(spectral):
        bias, variance, plug_in, _ = solve_spectral_method(design)
        status[spectral], output.bias[spectral] = Status.OK, bias
        output.pairs[spectral, 0], output.plug_in[spectral] = variance, plug_in
    parts = output.pairs @ layout.part_weights.T
    finite = np.isfinite(parts.sum(axis=1) + output.plug_in + output.imbalance.sum(axis=1))
    status[~finite & (status == 0)] = Status.OVERFLOW
    if not score.has_weights:
        output.imbalance[:] = np.nan
    classical = layout.mean_inflation * _CLASSICAL_VARIANCES[score.name](design)
    return Asymptotics(
        status=status,
        threshold=threshold,
        classical=broadcast_flat(design.shape, classical)[0],
        output=output,
        parts=parts,
        expand=layout.expand,
    )


_CLASSICAL_VARIANCES = {
    "aipw": _compute_classical_aipw_variance,
    "partially-linear": _compute_classical_partially_linear_variance,
}
