"""Compute a study's power from its n, p and effect, and invert that for each of the three.

A shift is the effect over its standard error.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from scipy.special import chndtrinc, ncfdtr, ncfdtrinc, ndtr

from aipw_theory.model.binary_outcome import ArmNoise, compute_arm_noises, with_effect
from aipw_theory.model.design import UnresolvedDesign, UnsizedDesign
from aipw_theory.model.options import MAX_RATIO
from aipw_theory.numerics import intervals
from aipw_theory.numerics.search import find_integer_root
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.existence import find_existence_limit
from aipw_theory.theory.influence.design_batch import get_solver_settings
from aipw_theory.theory.limits import solve_asymptotics, solve_spectral_method

MAX_N = 10**12  # Far above any study, and still exact as a float.
MIN_PLAN_CLUSTERS = 6  # `estimate` raises an error for fewer.
_MAX_DEGREES_OF_FREEDOM = 1e5  # Above this, Student's test has the z-test's power to five digits.
_MAX_SHIFT = 1000.0  # The power is then 1 even on one degree of freedom; SciPy's series slows beyond it.
_DERIVATIVE_STEP = 1e-4  # In standard errors.
_MAX_LOG_GAP = 50.0  # Prevents overflow of an extreme correction.
_EFFECT_STEPS, _LASSO_EFFECT_STEPS = 10**9, 10**4  # The effect's resolution; a lasso has fewer digits.
_EFFECT_FACTORS = (1.2, 2, 4, 16)  # Bracket the effect where the moments depend on it.
_MIN_N_GROWTH, _MAX_N_GROWTH = 1.2, 64  # Factors per step of the search that brackets n.


@dataclass(frozen=True, kw_only=True)
class TwoSidedTest:
    """The z-test, or Student's where the standard error is estimated from few clusters."""

    level: float
    degrees_of_freedom: float = math.inf

    def compute_power(self, shift: float) -> float:
        """Return the probability that the interval excludes 0 at this `shift`."""
        if self.degrees_of_freedom > _MAX_DEGREES_OF_FREEDOM:
            z = intervals.compute_z_critical(self.level)
            return float(ndtr(shift - z) + ndtr(-shift - z))
        t = intervals.compute_t_critical(self.degrees_of_freedom, self.level)
        # The squared statistic is a non-central F. SciPy gives NaN where its lower tail underflows.
        miss_rate = float(ncfdtr(1, self.degrees_of_freedom, min(shift, _MAX_SHIFT) ** 2, t * t))
        return 1.0 if math.isnan(miss_rate) else 1 - miss_rate

    def find_shift(self, power: float) -> float:
        """Return the smallest shift with this `power`."""
        if self.degrees_of_freedom > _MAX_DEGREES_OF_FREEDOM:
            return math.sqrt(chndtrinc(intervals.compute_z_critical(self.level) ** 2, 1, 1 - power))
        t = intervals.compute_t_critical(self.degrees_of_freedom, self.level)
        shift = math.sqrt(ncfdtrinc(1, self.degrees_of_freedom, 1 - power, t * t))
        # SciPy's inverse is accurate to five digits, and one Newton step makes that nine.
        attained = self.compute_power(shift)
        slope = (self.compute_power(shift + _DERIVATIVE_STEP) - attained) / _DERIVATIVE_STEP
        return shift + (power - attained) / slope if slope > 0 else shift


@dataclass(frozen=True, kw_only=True)
class AsymptoticMoments:
    """The asymptotic values at one n and p. The variance is infinite where there is no answer."""

    variance: float = math.inf
    tail_share: float = 1.0
    bias: float = 0.0


@dataclass(frozen=True, kw_only=True)
class FiniteCorrection:
    """A simulation's result. `slope` is log(finite / asymptotic variance) per unit of the gap scale."""

    slope: float = 0.0
    relative_error: float = 0.0
    failure_rate: float = 0.0
    replicates: int = 0


NO_CORRECTION = FiniteCorrection()


@dataclass(frozen=True, kw_only=True)
class Clustering:
    """Clusters of `size` rows on average. Each one past the second adds `degrees_of_freedom`."""

    size: float
    degrees_of_freedom: float

    def count_clusters(self, n: int) -> int:
        """Return the number of clusters that hold `n` rows."""
        return math.ceil((n - 0.5) / self.size)

    def count_rows(self, cluster_count: int) -> int:
        """Return the number of rows in `cluster_count` clusters."""
        return round(cluster_count * self.size)


@dataclass(frozen=True, kw_only=True)
class PowerModel:
    """A design without a size, and its test. `scale` multiplies its variance, and `bias_scale` its bias."""

    design: UnsizedDesign
    level: float
    clustering: Clustering | None = None
    correction: FiniteCorrection = NO_CORRECTION
    scale: float = 1.0
    bias_scale: float = 1.0
    _moment_cache: dict[tuple[int, int, float], AsymptoticMoments] = field(default_factory=dict)

    @property
    def effect(self) -> float:
        """The effect to detect."""
        return self.design.population.outcome.effect

    @property
    def risk(self) -> float | None:
        """The controls' risk, for a 0/1 outcome."""
        return self.design.population.outcome.risk

    @property
    def min_p(self) -> int:
        """The smallest p that the design allows."""
        return max(self.design.population.min_covariate_count, 1)

    @property
    def _depends_on_effect(self) -> bool:
        return self.risk is not None or self.design.estimator.score.depends_on_effect

    @property
    def _search_tolerance(self) -> float:
        return get_solver_settings(self.design).search_tolerance

    @cached_property
    def max_p_over_n(self) -> float:
        """The existence threshold on p/n."""
        return min(float(find_existence_limit(self.design).p_over_n), MAX_RATIO)

    @cached_property
    def min_arm_share(self) -> float:
        """The smallest training arm's share of all rows. A continuous treatment has one arm."""
        scheme, treatment = self.design.estimator.scheme, self.design.population.treatment
        training_share = min(scheme.min_propensity_share, scheme.min_outcome_share)
        return float(training_share * (1 if treatment.is_continuous else min(treatment.arm_shares)))

    def replace_effect(self, effect: float) -> PowerModel:
        """Return this model with another `effect`."""
        population = with_effect(self.design.population, self.design.estimator.estimand, effect)
        return replace(self, design=UnsizedDesign(population=population, estimator=self.design.estimator))

    def compute_moments(self, n: int, p: int) -> AsymptoticMoments:
        """Return the asymptotic moments at this size. Copies of the model share the cache."""
        if p >= n * self.max_p_over_n:
            return AsymptoticMoments()
        if (key := (n, p, self.effect if self._depends_on_effect else 0.0)) not in self._moment_cache:
            self._moment_cache[key] = compute_asymptotic_moments(self.design.with_size(n, p))
        return self._moment_cache[key]

    def compute_gap_scale(self, n: int, p: int) -> float:
        """Return the factor that extrapolates the finite-sample gap between nearby sizes."""
        return self.compute_moments(n, p).tail_share * p / n

    def compute_variance(self, n: int, p: int) -> float:
        """Return the variance of √n(estimate − truth), after the correction."""
        gap = math.exp(min(self.correction.slope * self.compute_gap_scale(n, p), _MAX_LOG_GAP))
        return self.scale * self.compute_moments(n, p).variance * gap

    def compute_bias_margin(self, n: int, p: int) -> float:
        """Return |bias| under the null, which the test must exceed, plus |bias| at the effect."""
        bias = null_bias = self.compute_moments(n, p).bias
        if bias and self.design.estimator.score.depends_on_effect:
            null_bias = self.replace_effect(0).compute_moments(n, p).bias
        return self.bias_scale * (abs(null_bias) + abs(bias))

    def build_test(self, n: int) -> TwoSidedTest:
        """Return the test on `n` rows."""
        if self.clustering is None:
            return TwoSidedTest(level=self.level)
        degrees_of_freedom = self.clustering.degrees_of_freedom * (n / self.clustering.size - 2)
        return TwoSidedTest(level=self.level, degrees_of_freedom=max(degrees_of_freedom, 1))

    def compute_shift(self, n: int, p: int) -> float:
        """Return the effect, less the bias margin, over the standard error."""
        effect = max(abs(self.effect) - self.compute_bias_margin(n, p), 0)
        variance = self.compute_variance(n, p) / n
        if self.risk is None or not effect or math.isinf(variance):
            return effect / math.sqrt(variance)
        noises = compute_arm_noises(self.design.population, self.design.estimator.estimand)
        risks = self.risk, self.risk + math.copysign(effect, self.effect)
        return compute_newcombe_shift(risks, noises, variance, self.level)

    def compute_power(self, n: int, p: int) -> float:
        """Return the power. A data set without an estimate counts as no detection."""
        return self.build_test(n).compute_power(self.compute_shift(n, p)) * (1 - self.correction.failure_rate)

    def compute_min_rows(self, p: int) -> int:
        """Return the smallest n that fits the models. Each training arm needs a row for its intercept."""
        min_rows = math.floor(max((p + 1) / self.max_p_over_n, 2 / self.min_arm_share)) + 1
        return max(min_rows, len(self.design.estimator.scheme.cells))

    def find_min_n(self, p: int, power: float, lower_bound: int = 2) -> int | None:
        """Return the smallest n with this `power`, in whole clusters, or None if it exceeds `MAX_N`."""

        def compute_slack(n: int) -> float:
            return self._compute_slack(n, p, power) if n > threshold else -1.0

        low = threshold = max(math.floor(p / self.max_p_over_n), 2)
        min_n = max(lower_bound, self.compute_min_rows(p))
        # With p far above n a lasso is slow to solve, and seldom has the power.
        high = max(4 * low, min_n, p if self.design.estimator.has_lasso else 0)
        # The spectral method may have more power than least squares on more rows, so that is tried first.
        high = max(high, math.ceil(p / self.design.estimator.spectral_ratio))
        while high <= MAX_N and compute_slack(high) < 0:
            growth = max(1 / max(compute_slack(high) + 1, 1 / _MAX_N_GROWTH), _MIN_N_GROWTH)
            low, high = high, min(math.ceil(high * growth), max(MAX_N, high + 1))  # `MAX_N` is tried too.
        if high > MAX_N:
            return None
        n = max(find_integer_root(compute_slack, low, high, self._search_tolerance), min_n)
        if clustering := self.clustering:
            return max(n, clustering.count_rows(max(clustering.count_clusters(n), MIN_PLAN_CLUSTERS)))
        return n

    def find_max_p(self, n: int, power: float, upper_bound: int = MAX_N) -> int | None:
        """Return the largest p with this `power`, or None if `min_p` has less."""

        def compute_slack(p: int) -> float:
            return self._compute_slack(n, p, power) if p < threshold else -1.0

        low, threshold = self.min_p, math.ceil(n * self.max_p_over_n)
        switch = n * self.design.estimator.spectral_ratio
        if low <= switch < threshold and compute_slack(int(switch)) < 0:  # Each smaller p needs the power.
            threshold = int(switch) + 1
        max_p = min(upper_bound, threshold - 2)
        if max_p < low or compute_slack(low) < 0:
            return None
        settings = get_solver_settings(self.design)
        high = min(max(int(min(n, settings.initial_p)), settings.p_growth * low), threshold)
        while compute_slack(high) >= 0:
            low, high = high, min(settings.p_growth * high, threshold)
            # If the solver's maximum p still has the power, the next step raises the error that names it.
            high = int(settings.max_p) if low < settings.max_p < high else high
        return min(find_integer_root(compute_slack, high, low, self._search_tolerance), max_p)

    def find_min_effect(self, n: int, p: int, power: float, sign: int) -> float | None:
        """Return the smallest effect of this `sign` with this `power`.

        Return None if it would move a risk outside (0, 1), or if the bias grows as fast as the effect.
        """

        def compute_slack(effect: float) -> float:
            # The slack is quadratic in the effect, and the search converges fastest on a linear function.
            return math.sqrt(self.replace_effect(effect)._compute_slack(n, p, power) + 1) - 1

        if self.risk is not None:
            # The last 0.1% of the range is excluded: an arm with so few events has negligible variance.
            bound = 0.999 * (1 - self.risk if sign > 0 else -self.risk)
        else:
            null = self.replace_effect(0)
            std_error = math.sqrt(null.compute_variance(n, p) / n)
            bound = sign * (self._find_required_shift(n, power) * std_error + null.compute_bias_margin(n, p))
            if not self._depends_on_effect:
                return bound
            bound *= next((factor for factor in _EFFECT_FACTORS if compute_slack(factor * bound) >= 0), 1)
        if compute_slack(bound) < 0:
            return None
        steps = _LASSO_EFFECT_STEPS if self.design.estimator.has_lasso else _EFFECT_STEPS
        return bound * (
            find_integer_root(lambda k: compute_slack(bound * (k / steps)), 0, steps, self._search_tolerance)
            / steps
        )

    def _find_required_shift(self, n: int, power: float) -> float:
        return self.build_test(n).find_shift(power / (1 - self.correction.failure_rate))

    def _compute_slack(self, n: int, p: int, power: float) -> float:
        """Return a value that is non-negative where the study has this `power`, and nearly linear in `n`."""
        return (self.compute_shift(n, p) / self._find_required_shift(n, power)) ** 2 - 1


def compute_asymptotic_moments(design: UnresolvedDesign) -> AsymptoticMoments:
    """Solve one scalar `design`, without raising where it has no answer."""
    population, resolved = design.population, resolve_auto_parameters(design)
    if design.is_spectral:
        if None in (population.outcome.sd, population.outcome.confounding):
            return AsymptoticMoments()
        bias, *_, test_variance = solve_spectral_method(resolved)[:, 0].tolist()
        return AsymptoticMoments(variance=population.design_effect * test_variance, tail_share=0, bias=bias)
    asymptotics = solve_asymptotics(resolved)
    if asymptotics.status[0]:
        return AsymptoticMoments()
    return AsymptoticMoments(
        variance=population.design_effect * float(asymptotics.variance[0]),
        tail_share=float(asymptotics.output.tail_share[0]),
        bias=float(asymptotics.output.bias[0]),
    )


def compute_newcombe_shift(
    risks: Sequence[float], noises: Sequence[ArmNoise], variance: float, level: float
) -> float:
    """Return the shift at which the z-test has the power of Newcombe's interval, which `estimate` reports.

    Its margin moves with the observed risks, which matters for unequal arms. So this measures the distance of
    the nearer endpoint from 0, in that endpoint's sd. `variance` is that of the estimate.
    """
    z, sds = intervals.compute_z_critical(level), [math.sqrt(noise.share * variance) for noise in noises]

    def compute_bounds(arm: int, observed: float) -> intervals.Bounds:
        spread, true_spread = observed * (1 - observed), risks[arm] * (1 - risks[arm])
        estimated_variance = sds[arm] ** 2 * (spread / true_spread) ** noises[arm].unevenness
        return intervals.compute_wilson_bounds(observed, spread / estimated_variance, z)

    def compute_distance(control: float, treated: float) -> float:
        ends = intervals.compute_difference_bounds(compute_bounds(0, control), compute_bounds(1, treated), 0)
        return ends.low if risks[1] > risks[0] else -ends.high

    control, treated = risks
    steps = [_DERIVATIVE_STEP * min(sd, risk, 1 - risk) for sd, risk in zip(sds, risks, strict=True)]
    distance = compute_distance(control, treated)
    control_sd = (compute_distance(control + steps[0], treated) - distance) / steps[0] * sds[0]
    treated_sd = (compute_distance(control, treated + steps[1]) - distance) / steps[1] * sds[1]
    return max(z + distance / math.hypot(control_sd, treated_sd), 0.0)
