"""Two-sided confidence intervals: symmetric ones, and asymmetric ones for risks and skewed outcomes.

Each arm's mean gets its own asymmetric interval. Their difference and their ratio then recover a variance
from its endpoints (Newcombe, 1998; Donner and Zou, 2012).
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scipy.special import gammainccinv, gammaincinv, ndtr, ndtri, stdtr, stdtrit

from aipw_theory.utils.formatting import format_number
from aipw_theory.utils.validation import check_number

# A mean with a smaller gamma shape rests on less than one large value, and its upper bound would diverge.
_MIN_SHAPE = 1.0
_MAX_SKEWNESS = 2.0  # that of a gamma variable of that shape
_MAX_CRITICAL_VALUE = 37.0  # the normal tail beyond it is about the smallest float
_CRITICAL_VALUE_STEP_COUNT = 2**36  # a resolution under 1e-9


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """A value and its interval."""

    value: float
    low: float
    high: float

    @property
    def below(self) -> float:
        """The margin below the value."""
        return self.value - self.low

    @property
    def above(self) -> float:
        """The margin above the value."""
        return self.high - self.value


type BoundsFunction = Callable[[float], Bounds]  # the bounds at any critical value


def resolve_level(level: Any) -> float:
    """Validate a confidence level."""
    return check_number("level", level, 0.5, 1, below=True)


def compute_z_critical(level: float = 0.95) -> float:
    """Return the two-sided normal critical value at `level`."""
    return -float(ndtri((1 - level) / 2))


def compute_z_interval(estimate: float, std_error: float, level: float = 0.95) -> tuple[float, float]:
    """Return the two-sided normal interval around `estimate` at `level`."""
    margin = compute_z_critical(level) * std_error
    return estimate - margin, estimate + margin


def compute_t_critical(degrees_of_freedom: float, level: float) -> float:
    """Return the two-sided Student t critical value at `level`."""
    return -float(stdtrit(degrees_of_freedom, (1 - level) / 2))


def compute_t_interval(
    estimate: float, std_error: float, degrees_of_freedom: float, level: float
) -> tuple[float, float]:
    """Return the two-sided Student t interval around `estimate` at `level`."""
    margin = compute_t_critical(degrees_of_freedom, level) * std_error
    return estimate - margin, estimate + margin


def compute_p_value(critical: float, degrees_of_freedom: float) -> float:
    """Return the probability that Student's t is further than `critical` from 0."""
    return 2 * float(stdtr(degrees_of_freedom, -critical))


def format_interval_heading(level: float) -> str:
    """Return the heading of a column of intervals at `level`."""
    return f"{100 * level:.10g}% interval"


def format_interval_row(name: str, std_error: float, ends: tuple[float, float]) -> tuple[str, str, str]:
    """Return a table row with a standard error and its interval."""
    return name, format_number(std_error), " to ".join(map(format_number, ends))


def compute_wilson_bounds(risk: float, size: float, critical: float) -> Bounds:
    """Return the Wilson interval of the proportion `risk` among `size` independent rows."""
    shift = critical**2 / size
    centre, margin = risk + shift / 2, math.sqrt(shift * risk * (1 - risk) + shift**2 / 4)
    low, high = (centre - margin) / (1 + shift), (centre + margin) / (1 + shift)
    return Bounds(value=risk, low=min(max(low, 0.0), risk), high=max(min(high, 1.0), risk))


def compute_gamma_bounds(mean: float, distance: float, shape: float, critical: float) -> Bounds:
    """Return the interval of a `mean` whose `distance` from the outcome's bounded end is gamma with `shape`.

    `distance` is negative if the long tail is the lower one.
    """
    shape, tail = max(shape, _MIN_SHAPE), ndtr(-critical)
    quantiles = gammaincinv(shape, tail), gammainccinv(shape, tail)
    low, high = sorted(mean + distance * (shape / max(float(quantile), 1e-100) - 1) for quantile in quantiles)
    return Bounds(value=mean, low=low, high=high)


def compute_skewed_bounds(value: float, std_error: float, skewness: float, critical: float) -> Bounds:
    """Return Student's interval, stretched on the long side by the first Cornish–Fisher term in `skewness`.

    That term would take too much from the short side, which shrinks by only the root of the stretch.
    """
    t = max(critical, 1)  # below which the term would not shrink with the interval
    stretch = 1 + min(abs(skewness), _MAX_SKEWNESS) * (2 * t**2 + 1) / (6 * t)
    short, long = critical * std_error / math.sqrt(stretch), critical * std_error * stretch
    below, above = (short, long) if skewness > 0 else (long, short)
    return Bounds(value=value, low=value - below, high=value + above)


def compute_difference_bounds(control: Bounds, treated: Bounds, correlation: float) -> Bounds:
    """Return the bounds of `treated` − `control`, whose estimates have this `correlation`."""
    value = treated.value - control.value
    below, above = (
        math.sqrt(max(first**2 + second**2 - 2 * correlation * first * second, 0))
        for first, second in ((treated.below, control.above), (treated.above, control.below))
    )
    return Bounds(value=value, low=value - below, high=value + above)


def find_critical_value_at_zero(interval: BoundsFunction) -> float:
    """Return the critical value from which `interval` contains 0."""
    step = _MAX_CRITICAL_VALUE / _CRITICAL_VALUE_STEP_COUNT

    def contains_zero(index: int) -> bool:
        bounds = interval(index * step)
        return bounds.low <= 0 <= bounds.high

    return step * bisect_left(range(1, _CRITICAL_VALUE_STEP_COUNT), True, key=contains_zero)


def compute_ratio_interval(control: Bounds, treated: Bounds, correlation: float) -> tuple[float, float]:
    """Return the ratios r for which the interval of `treated` − r·`control` contains 0."""
    reciprocal = _compute_min_ratio(control, treated, correlation)
    return _compute_min_ratio(treated, control, correlation), 1 / reciprocal if reciprocal else math.inf


def _compute_min_ratio(top: Bounds, bottom: Bounds, correlation: float) -> float:
    constant = top.value**2 - top.below**2
    if constant <= 0:
        return 0.0
    half_slope = top.value * bottom.value - correlation * top.below * bottom.above
    square = bottom.value**2 - bottom.above**2
    return constant / max(half_slope + math.sqrt(max(half_slope**2 - constant * square, 0)), 1e-300)
