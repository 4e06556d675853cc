"""Rank candidate analyses of one study by their metrics, and describe the gain and cost of a change."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from scipy.special import chndtrix

from aipw_theory.exceptions import WayOut
from aipw_theory.model.design import UnresolvedDesign, UnsizedDesign
from aipw_theory.model.estimator import NO_PENALTY, OutcomeFit, Penalty, PropensityFit
from aipw_theory.model.scheme import resolve_scheme
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.theory.limits import Reliability
from aipw_theory.theory.variance import Variance, compute_variance
from aipw_theory.utils.formatting import format_number, format_percent

MIN_COVERAGE = 0.94  # Of a 95% interval.
MAX_VARIANCE_RATIO = 10.0  # No gain justifies more than this multiple of an attainable variance.
BIAS_CANCELLATION_COST = "it may rely on biases that cancel, and so is only as good as the design's inputs"
_MIN_UNSHRUNK_INFLATION = 0.8  # Only a shrunk estimate has a lower ratio to the classical variance.
_SHRINKAGE_STEP = 0.02  # Shrinkages within one step rank as equal.
_ONE_SIDED_SHIFT = 6.0  # At a bias of this many standard errors, the interval misses on one side only.
# Smaller differences than these are not reported.
_MIN_ERROR_RATIO, _MIN_VARIANCE_RATIO = 1.001, 1.02
_MIN_IMBALANCE_CHANGE = _MIN_COVERAGE_CHANGE = 0.005


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The metrics of one design, named as in `Variance`. Those with `repr=False` are not in the JSON.

    `coverage` is that of the 95% interval of the user's software, and `widening` the factor that brings it
    to 95%. `imbalance` is the worse arm's, and `fits` counts those of each model. A partially linear
    estimate `is_shrunk` if poor fits bias it towards some value, so that its error is small at one effect
    only. `unknown_shrinkage` is `shrinkage` if no effect was given, as the other fields then omit it, else 0.
    """

    variance: float
    bias: float
    rmse: float | None
    coverage: float
    widening: float
    imbalance: float
    reliability: Reliability | None
    fits: int
    cross_fits: bool
    is_shrunk: bool
    unknown_shrinkage: float
    std_error: float | None = field(repr=False)
    shrinkage: float = field(repr=False)
    plug_in_coverage: float = field(repr=False)
    plug_in_variance: float = field(repr=False)

    @property
    def error(self) -> float:
        """The root mean squared error, times √n if n is not known."""
        return self.rmse or math.sqrt(self.variance)

    @property
    def has_nominal_coverage(self) -> bool:
        """Whether the software's interval covers at least `MIN_COVERAGE`."""
        return self.coverage >= MIN_COVERAGE


@dataclass(frozen=True)
class Candidate:
    """An analysis that `options` select, its `metrics`, and any costs that those do not show."""

    label: str
    options: Mapping[str, Any]
    metrics: Metrics
    extra_costs: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Advice:
    """A recommended change, in `words` and as `options`, of which None clears one. It has a gain and cost."""

    words: str
    options: Mapping[str, Any]
    gain: str
    cost: str

    def __str__(self) -> str:
        return f"Use {WayOut(self.words, self.options)}. Gain: {self.gain}. Cost: {self.cost}."

    def format_lines(self, replaced: str) -> list[str]:
        """Return the lines for a report, where `replaced` names the present setting."""
        lead = f"Recommended: {WayOut(self.words, self.options)}, in place of {replaced}."
        return [lead, f"Gain: {self.gain}.", f"Cost: {self.cost}."]


class Ranking:
    """The order of the analyses of the study in `design`. A variance from `max_variance` up is unusable."""

    def __init__(self, design: UnresolvedDesign) -> None:
        self.max_variance = compute_max_variance(design)
        self._min_error = math.sqrt(self.max_variance / MAX_VARIANCE_RATIO / (design.n or 1))

    def get_key(self, metrics: Metrics) -> tuple[float, ...]:
        """Return the sort key, lowest for the best. It ignores the other candidates, so advice cannot cycle.

        The criteria, in order: not shrunk towards a value; the power of `MAX_VARIANCE_RATIO` in the mean
        squared error; the unknown shrinkage; asymptotics that hold at this n; nominal coverage; the error.
        """
        return (
            metrics.is_shrunk,
            np.floor(2 * math.log(max(metrics.error / self._min_error, 1), MAX_VARIANCE_RATIO)),
            math.ceil(abs(metrics.unknown_shrinkage) / _SHRINKAGE_STEP),
            metrics.reliability == "unreliable",
            not metrics.has_nominal_coverage,
            metrics.error,
        )


def copy_fields(source: Any, record_type: Any, **overrides: Any) -> Any:
    """Build the dataclass `record_type` from `overrides` and the same-named attributes of `source`."""
    names = (declared.name for declared in fields(record_type) if declared.name not in overrides)
    return record_type(**{name: getattr(source, name) for name in names}, **overrides)


def uses_plug_in_interval(like: str | None, design: UnsizedDesign) -> bool:
    """Return whether the software `like` reports the plug-in interval for `design`.

    Only our `estimate` does not, and it supports neither a lasso nor an outcome penalty.
    """
    estimator = design.estimator
    return like != "estimate" or estimator.has_lasso or bool(np.any(estimator.outcome.penalty.is_active))


def compute_metrics(design: UnresolvedDesign, result: Variance[float], plug_in: bool) -> Metrics:
    """Summarize `result`, the variance of `design`. `plug_in` says which interval the software reports."""
    scheme = design.estimator.scheme
    reported_variance = result.plug_in_variance if plug_in else result.variance
    # Without n, the coverage of a biased estimate is NaN.
    shift = abs(result.bias) * math.sqrt((result.n or math.nan) / result.variance) if result.bias else 0.0
    margin = math.sqrt(chndtrix(0.95, 1, min(shift, _ONE_SIDED_SHIFT) ** 2))
    margin += max(shift - _ONE_SIDED_SHIFT, 0)
    return copy_fields(
        result,
        Metrics,
        coverage=result.plug_in_coverage if plug_in else result.coverage,
        widening=margin * math.sqrt(result.variance / reported_variance) / compute_z_critical(),
        imbalance=float(np.max(result.imbalance)),
        fits=len(scheme.weights) * scheme.repeats,
        cross_fits=len(scheme.cells) > 1,
        is_shrunk=design.estimator.score.depends_on_effect and result.inflation < _MIN_UNSHRUNK_INFLATION,
        unknown_shrinkage=result.shrinkage if result.has_unknown_bias else 0.0,
    )


def compute_max_variance(design: UnresolvedDesign) -> float:
    """Return `MAX_VARIANCE_RATIO` times the variance at p/n near 0, without cross-fitting or weights."""
    if design.is_spectral:  # No unbiased estimator comes near that variance.
        return MAX_VARIANCE_RATIO * float(compute_variance(design).variance)
    estimator, outcome = design.estimator, design.population.outcome
    penalty = Penalty(ridge=math.inf) if estimator.score.has_weights else NO_PENALTY
    baseline = design.with_estimator(
        scheme=resolve_scheme("none"),
        propensity=PropensityFit(penalty=penalty, model=estimator.propensity.model),
        outcome=OutcomeFit(model=estimator.outcome.model),
    )
    baseline = baseline.replace(p_over_n=1e-6 * baseline.least_squares_threshold, n=None)
    # A penalised outcome model leaves part of the outcome's signal as noise.
    noise = (outcome.sigma0**2 + outcome.sigma1**2) / 2 + design.effect_sd**2
    signal = (outcome.sd or 0) ** 2 / noise if estimator.outcome.penalty.is_active else 0
    min_variance = compute_variance(baseline).variance * (1 + signal) + design.effect_sd**2
    return MAX_VARIANCE_RATIO * float(min_variance)


def build_advice(candidate: Candidate, before: Metrics | None) -> Advice:
    """Describe the change from `before` to `candidate`. `before` is None if the design had no answer."""
    after = candidate.metrics
    gains = _iter_gains(before, after) if before else [f"an answer, with {describe_error(after)}"]
    return Advice(
        words=candidate.label,
        options=candidate.options,
        gain="; ".join(gains) or "negligible",
        cost="; ".join([*_iter_costs(before, after), *candidate.extra_costs]) or "none in these figures",
    )


def describe_error(metrics: Metrics) -> str:
    """Return a phrase such as "a standard error of 0.153"."""
    name, value = _format_error(metrics, bool(metrics.bias))
    return f"a {name} of {value}"


def describe_undercoverage(metrics: Metrics) -> str:
    """Return a clause on the interval's coverage and the widening that corrects it."""
    coverage, widening = format_percent(metrics.coverage), metrics.widening
    return f"the 95% interval covers only {coverage}, unless you widen it by a factor of {widening:.2f}"


def describe_unknown_shrinkage(metrics: Metrics) -> str:
    """Return a clause on the bias that the metrics omit because no effect was given."""
    verb = "shrunk" if metrics.unknown_shrinkage > 0 else "inflated"
    share = format_percent(abs(metrics.unknown_shrinkage))
    return f"the estimate is {verb} by {share} of the effect, which these figures leave out"


def _iter_gains(before: Metrics, after: Metrics) -> Iterator[str]:
    if abs(after.unknown_shrinkage) < abs(before.unknown_shrinkage):
        old, new = (format_percent(abs(metrics.unknown_shrinkage)) for metrics in (before, after))
        yield f"the bias in proportion to the effect falls from {old} of it to {new}"
    if before.error > _MIN_ERROR_RATIO * after.error:
        yield _describe_error_change(before, after, "falls")
    covers_more = after.has_nominal_coverage or after.coverage > before.coverage + _MIN_COVERAGE_CHANGE
    if covers_more and not before.has_nominal_coverage:
        old, new = format_percent(before.coverage), format_percent(after.coverage)
        yield f"the 95% interval covers {new} in place of {old}"
    if before.reliability == "unreliable" != after.reliability:
        yield "the variance no longer differs widely between data sets"
    # A lower imbalance is reported only where it justifies a larger error.
    if after.error > before.error and after.imbalance < before.imbalance - _MIN_IMBALANCE_CHANGE:
        yield _describe_imbalance_change(before, after, "falls")


def _iter_costs(before: Metrics | None, after: Metrics) -> Iterator[str]:
    if after.unknown_shrinkage:
        yield describe_unknown_shrinkage(after)
    if not after.has_nominal_coverage:
        yield describe_undercoverage(after)
    if not after.cross_fits and (before is None or before.cross_fits):
        yield "it holds for these linear models, and not for flexible learners such as forests"
    if after.reliability == "unreliable":
        yield "at this n the variance differs widely between data sets, so these figures are rough"
    if before is None:
        return
    if after.error > _MIN_ERROR_RATIO * before.error:
        yield _describe_error_change(before, after, "rises")
    elif after.variance > _MIN_VARIANCE_RATIO * before.variance:
        yield f"the variance rises by {after.variance / before.variance - 1:.0%}"
    if after.imbalance > before.imbalance + _MIN_IMBALANCE_CHANGE:
        yield _describe_imbalance_change(before, after, "rises")
    if after.fits > before.fits:
        yield f"each model is fitted {after.fits:,} times in place of {before.fits:,}"


def _describe_error_change(before: Metrics, after: Metrics, verb: str) -> str:
    is_biased = bool(before.bias or after.bias)
    digits = 3 if _format_error(before, is_biased) != _format_error(after, is_biased) else 4
    (name, old), (_, new) = _format_error(before, is_biased, digits), _format_error(after, is_biased, digits)
    return f"the {name} {verb} from {old} to {new}"


def _describe_imbalance_change(before: Metrics, after: Metrics, verb: str) -> str:
    old, new = format_number(before.imbalance, 3), format_number(after.imbalance, 3)
    return f"the imbalance, the worst bias per sd of unmodelled outcome, {verb} from {old} to {new}"


def _format_error(metrics: Metrics, is_biased: bool, digits: int = 3) -> tuple[str, str]:
    if metrics.rmse is None:
        return "variance", format_number(metrics.variance, digits)
    return "root mean squared error" if is_biased else "standard error", format_number(metrics.rmse, digits)
