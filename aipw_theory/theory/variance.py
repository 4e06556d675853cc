"""The result of `variance`: the asymptotic n·Var(estimate), and the figures reported beside it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aipw_theory.exceptions import AipwTheoryError, InputError
from aipw_theory.model.design import Design, UnresolvedDesign
from aipw_theory.model.estimator import SCORES, describe_status
from aipw_theory.model.parse_design import resolve_design
from aipw_theory.model.scheme import Term
from aipw_theory.results import defer_call, deferred_field, result_class, result_field
from aipw_theory.theory import limits
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.existence import build_variance_error
from aipw_theory.theory.limits import Asymptotics, FiniteSampleVariance, Reliability, solve_asymptotics
from aipw_theory.theory.result_fields import (
    Check,
    DesignResult,
    broadcast_input,
    get_design_fields,
    reshape_result,
)
from aipw_theory.theory.term_pairs import VARIANCE_PARTS
from aipw_theory.utils.arrays import Array, FloatOrArray, map_in_threads
from aipw_theory.utils.formatting import MIN_DISPLAYED_SHARE

# In sds of the outcome's noise per sd of the treatment's noise. Below the first, a difference of two biases
# is mostly numerical error, so the second is used. Only an outcome lasso makes the result depend on it.
_MIN_EFFECT, _REFERENCE_EFFECT = 1e-3, 0.1
_ROUNDING_TOLERANCE = 1e-7

MAX_COVARIANCE_ENTRIES = 100_000_000  # 800 MB
FIELDS_REQUIRING_N = ("std_error", "classical_std_error", "rmse", "tail_share")
MIN_SHRINKAGE = MIN_DISPLAYED_SHARE  # a smaller one counts as none


@dataclass(frozen=True, kw_only=True)
class Alternative:
    """Another analysis of the same study. Adding `options` to the call gives the other fields."""

    label: str
    options: Mapping[str, Any]
    variance: float
    std_error: float | None
    bias: float
    shrinkage: float
    plug_in_coverage: float
    reliability: Reliability | None


@dataclass(frozen=True)
class MonteCarloError[N]:
    """The standard errors of the fields of `Variance` that have these names."""

    bias: N
    variance: N
    plug_in_variance: N


@result_class
class Variance[N](DesignResult[N]):
    """The asymptotic values of a design. Variances are of √n(estimate − truth).

    The other fields repeat the design, under the names of the options.
    """

    report_function = "variance:format_variance_report"

    variance: N = result_field("The true variance, σ²_cf.")
    bias: N = result_field("Of the estimate itself. It is 0 for AIPW with least squares.")
    shrinkage: N = deferred_field(
        "The share of the effect that the estimate loses: bias = (bias at effect 0) − shrinkage·effect. "
        "It is 0 for AIPW. Only an outcome lasso makes it depend on the effect; if none is given, it is then "
        "for 0.1 sd of the outcome's noise per unit of the treatment (per `treatment_sd`, if continuous)."
    )
    classical_variance: N = result_field("The textbook formula, infinite if that overflows.")
    inflation: N = result_field("The true variance over the classical one.")
    std_error_ratio: N = result_field("The root of that.")
    coverage: N = result_field(
        "Of a 95% interval on the true variance. With a bias, each coverage is NaN unless n is given."
    )
    classical_coverage: N = result_field("Of a 95% interval on the classical variance.")
    plug_in_variance: N = result_field("The mean squared centred score, which usual software reports.")
    plug_in_coverage: N = result_field("Of a 95% interval on that.")
    own: N = result_field("The part of the variance from each term with itself.")
    within_pair: N = result_field("The part from terms that score the same rows.")
    between_pair: N = result_field(
        "The part from terms that score different rows: the sum of the next three."
    )
    between_same_propensity: N = result_field("From terms with the same propensity fit.")
    between_same_outcome: N = result_field("From terms with the same outcome fit.")
    between_other: N = result_field("From the rest: the cyclic shifts, in the three-way scheme.")
    imbalance: tuple[float, float] | Array = result_field(
        "The worst bias per sd of unmodelled outcome, for the controls and the treated, on a last axis. "
        "NaN for the partially linear score."
    )
    clipped_share: N = result_field("The share of rows whose propensity the clip moves.")
    threshold: N = result_field(
        "The kappa from which the MLE does not exist. It is 1 for a linear treatment model."
    )
    mle_limit: N = result_field("The same, as a value of p/n.")
    least_squares_limit: N = result_field("The p/n from which least squares does not exist.")
    std_error: N | None = result_field("The true standard error, given n.")
    classical_std_error: N | None = result_field("The classical one, given n.")
    rmse: N | None = result_field("The root mean squared error, given n.")
    tail_share: N | None = result_field("The part of the squared weights that a few rows carry, given n.")
    reliability: Any = result_field(
        'Given n, whether the asymptotic variance is "close" to the true one, "low" or "unreliable". '
        "None at a point with no answer."
    )
    monte_carlo_error: MonteCarloError[N] | None = result_field(
        "For a lasso on correlated covariates: the standard errors, from the calculator's fixed draws, of "
        "`bias`, `variance` and `plug_in_variance`."
    )
    basis: str = result_field("Whether the variance is a published theorem or our derivation.")
    status: Any = result_field('"ok", or in an array call why a point has no answer.')
    terms: tuple[Term, ...] = deferred_field("The scheme's terms.")
    covariance: Array = deferred_field(
        "n times their covariance, on the last two axes. Term j is averaged over the repeats."
    )
    check: Check | None = result_field("The agreement with mpmath, if it was asked for.")
    finite: FiniteSampleVariance | None = result_field(
        "The simulated `variance` at this n with its `std_error`, if it was asked for."
    )
    five_fold: Alternative | None = deferred_field(
        "For one design with n and no named scheme: the `options` that select 5 folds, and their `variance`, "
        "`std_error`, `bias`, `shrinkage`, `plug_in_coverage` and `reliability`."
    )
    other_grid: Alternative | None = deferred_field(
        "For one design with an automatic logistic lasso: the same fields for the other `lasso_grid`."
    )
    without_shrinkage: Alternative | None = deferred_field(
        "For one design with shrinkage: the same fields for the smallest change that has none, if any does."
    )
    pilot_range: dict[str, tuple[float, float]] | None = deferred_field(
        "For one biased design from a pilot: the ranges of `bias` and `plug_in_coverage` over the intervals "
        "of `confounding`, `outcome_sd` and `nonzero`. NaN if an end has no answer."
    )

    @property
    def has_unknown_bias(self) -> bool:
        """Whether the bias depends on an effect that was not given, at any point of the call."""
        return not self.effect_is_given and bool(np.any(np.abs(np.asarray(self.shrinkage)) >= MIN_SHRINKAGE))


def compute_shrinkage(design: Design, bias: Array | None = None) -> FloatOrArray:
    """Return (bias at effect 0 − bias at effect θ)/θ in the design's shape.

    See docs/reference/theory.md, "A score".
    θ is the design's effect, or a reference effect if that is 0. `bias` is the design's own bias in flat
    order; passing it saves one solve.
    """
    if bias is None:
        bias = limits.solve_bias(design)
    if not design.estimator.score.depends_on_effect:
        return reshape_result(np.where(np.isnan(bias), np.nan, 0.0), design.shape)
    outcome, treatment_sd = design.population.outcome, design.population.treatment.sd or 1.0
    unit = outcome.compute_noise_scale(treatment_sd) / treatment_sd
    effect = outcome.effect if abs(outcome.effect) >= _MIN_EFFECT * unit else _REFERENCE_EFFECT * unit
    at_zero, at_effect = (
        bias if value == outcome.effect else _compute_bias(design, value) for value in (0.0, effect)
    )
    shrinkage = (at_zero - at_effect) / effect
    return reshape_result(np.where(np.abs(shrinkage) < _ROUNDING_TOLERANCE, 0.0, shrinkage), design.shape)


def compute_variance(design: UnresolvedDesign) -> Variance[Any]:
    """Return the `Variance` of `design`. A scalar design without an answer raises."""
    design = resolve_auto_parameters(design)
    solved = solve_asymptotics(design)
    if not design.shape and solved.status[0]:
        raise build_variance_error(solved.status[0], design, solved.threshold[0])
    return build_variance_result(design, solved)


@np.errstate(over="ignore")  # a ratio of two variances may overflow
def build_variance_result(design: Design, solved: Asymptotics) -> Variance[Any]:
    """Return the `Variance` of a resolved `design` from its `solved` asymptotic values."""
    shape, n, scheme, output = design.shape, design.n, design.estimator.scheme, solved.output
    design_effect, bias = design.population.design_effect, output.bias
    true, classical, plug_in, parts, pairs = (
        design_effect * values
        for values in (solved.variance, solved.classical, output.plug_in, solved.parts, output.pairs)
    )
    # What a biased interval covers depends on n.
    shift = bias * n**0.5 if n else np.where(bias == 0, 0, np.nan)
    coverages = limits.compute_coverage(np.array([true, classical, plug_in]), true, shift)
    if np.any(design.is_spectral):  # Its interval is wider than the variance implies, but is not centred.
        coverages[2] = np.where(
            np.broadcast_to(design.is_spectral, shape).ravel(), coverages[0], coverages[2]
        )
    flat = {
        "variance": true,
        "bias": bias,
        "classical_variance": classical,
        "inflation": true / classical,
        "std_error_ratio": np.sqrt(true / classical),
        "plug_in_variance": plug_in,
        **dict(zip(("coverage", "classical_coverage", "plug_in_coverage"), coverages, strict=True)),
        **dict(zip(VARIANCE_PARTS, parts.T, strict=True)),
        "between_pair": parts[:, 2:].sum(axis=1),
        "clipped_share": output.clipped_share,
        "threshold": solved.threshold,
        "mle_limit": design.scale_mle_threshold(solved.threshold),
    }
    if n:
        std_error = np.sqrt(true / n)
        sized = std_error, np.sqrt(classical / n), np.hypot(std_error, bias), output.tail_share
        flat |= zip(FIELDS_REQUIRING_N, sized, strict=True)
    fields: dict[str, Any] = dict.fromkeys(FIELDS_REQUIRING_N)
    fields |= {name: reshape_result(values, shape) for name, values in flat.items()}
    terms, pairs = len(scheme.weights), pairs.reshape(*shape, pairs.shape[1])
    scaled_errors = output.monte_carlo_error * [1, design_effect, design_effect]
    errors = (reshape_result(error, shape) for error in scaled_errors.T)
    entries = len(true) * terms**2
    return Variance(
        **get_design_fields(design),
        **fields,
        shrinkage=defer_call(compute_shrinkage, design, bias),
        imbalance=reshape_result(output.imbalance, shape) if shape else tuple(output.imbalance[0].tolist()),
        least_squares_limit=broadcast_input(design.least_squares_threshold, shape),
        reliability=limits.classify_reliability(design, n, fields["tail_share"]) if n else None,
        monte_carlo_error=MonteCarloError(*errors) if design.is_sampled else None,
        basis=describe_basis(design),
        status=describe_status(solved.status.reshape(shape)),
        terms=defer_call(getattr, scheme, "terms", size=terms * len(scheme.cells)),
        covariance=defer_call(_expand_covariance, solved.expand, pairs, entries, size=entries),
        check=None,
        finite=None,
        five_fold=None,
        other_grid=None,
        without_shrinkage=None,
        pilot_range=None,
    )


def compute_pilot_range(
    result: Variance[float], options: Mapping[str, Any], intervals: Mapping[str, Sequence[float]]
) -> dict[str, tuple[float, float]]:
    """Return the `pilot_range` of `result`, from the corners of the `intervals` of `options`."""

    def solve_corner(changes: dict[str, float]) -> tuple[float, float]:
        try:
            corner = compute_variance(resolve_design({**options, **changes}))
        except AipwTheoryError:
            return np.nan, np.nan
        return corner.bias, corner.plug_in_coverage

    ends, sds = (intervals.get(name, [options[name]] * 2) for name in ("confounding", "outcome_sd"))
    # Each end of `confounding` takes the end of `outcome_sd` that makes their product extreme.
    signals = [{"confounding": end, "outcome_sd": sds[(end > 0) == side]} for side, end in enumerate(ends)]
    if SCORES[result.score].depends_on_effect:  # Its bias can peak between those ends.
        signals.append({})
    counts = [{"nonzero": count} for count in set(intervals.get("nonzero", ()))] or [{}]
    pairs = map_in_threads(solve_corner, [signal | count for signal in signals for count in counts])
    pairs.append((result.bias, result.plug_in_coverage))
    if min(pairs)[0] < 0 < max(pairs)[0]:
        pairs.append((0.0, float(limits.compute_coverage(result.plug_in_variance, result.variance))))
    lows, highs = np.quantile(pairs, [0, 1], axis=0).tolist()
    return {"bias": (lows[0], highs[0]), "plug_in_coverage": (lows[1], highs[1])}


def is_papers_estimator(design: UnresolvedDesign) -> bool:
    """Return whether `design` is the three-way scheme for the ATE, with least squares in each arm.

    A penalty on the propensity also requires uncorrelated covariates.
    """
    estimator = design.estimator
    is_penalised = np.count_nonzero(estimator.propensity.penalty.is_active)
    return (
        (estimator.scheme.name, estimator.estimand.name, estimator.outcome.model)
        == ("three-way", "ate", "separate")
        and limits.has_closed_form(design)
        and (design.population.spectrum.correlation == 0 or not is_penalised)
    )


def describe_basis(design: Design) -> str:
    """Return whether the variance of `design` is a published theorem, as a phrase."""
    propensity, intercept = design.estimator.propensity, design.population.treatment.intercept
    extended = (
        design.population.design_effect != 1
        or design.population.outcome.risk
        or propensity.normalize
        or propensity.penalty.is_tuned
        or np.count_nonzero(design.clip)
    )
    if is_papers_estimator(design) and not (extended or np.count_nonzero(intercept)):
        return "the theorem of Jiang, Mukherjee, Sen and Sur (2025)"
    return "our derivation, checked by simulation; not a published theorem"


def _compute_bias(design: Design, effect: float) -> Array:
    """Return the bias at another `effect`. An automatic outcome penalty is tuned again for it."""
    population = replace(design.population, outcome=replace(design.population.outcome, effect=effect))
    changed = replace(design, population=population)
    is_tuned = design.estimator.outcome.penalty.is_tuned
    return limits.solve_bias(resolve_auto_parameters(changed) if is_tuned else changed)


def _expand_covariance(expand: Callable[[Array], Array], pairs: Array, entries: int) -> Array:
    if entries > MAX_COVARIANCE_ENTRIES:
        raise InputError(
            f"These covariance matrices have {entries:,} entries, "
            f"and the maximum is {MAX_COVARIANCE_ENTRIES:,}. Ask for them on fewer designs.",
            limit=MAX_COVARIANCE_ENTRIES,
        )
    return expand(pairs)
