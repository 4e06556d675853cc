"""Solve for the unknown among n, p, effect and power, and correct the solution by simulation."""

import math
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.numerics.search import find_integer_root
from aipw_theory.planning.power import MAX_N, NO_CORRECTION, FiniteCorrection, PowerModel
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.limits import MAX_CLOSE_TAIL_SHARE, solve_asymptotics
from aipw_theory.theory.variance import build_variance_result, compute_variance
from aipw_theory.utils.formatting import count_progress, format_percent
lazy from aipw_theory.simulation.finite_sample import SimulationBudget, can_simulate, simulate_gap

_SUGGESTION_FACTORS = (1.5, 2, 3, 5, 7, 10, 20, 50, 100, 1e3, 1e4, 1e6, 1e9)  # Of n, and of the effect.
_MIN_SUGGESTED_POWER = 0.5
_STEPS_PER_DECADE = 80  # Of n in the coverage search, which is then accurate to 3%.
_STEP_DOWN, _STEP_UP = 48, 120  # Factors of 4 and 32.
_INITIAL_ROWS_PER_COVARIATE = 300
_MIN_LONG_REPLICATES = 400  # Where the budget allows; fewer would not detect a failure rate of 1%.
_MAX_LONG_REPLICATES = 2000
_TARGET_RELATIVE_ERROR = 0.008  # Of the variance; a third of a point of power.
# A pilot this precise needs no long run: fits near failure would have spread its variances far more.
_NEGLIGIBLE_RELATIVE_ERROR = 0.003
_MAX_SAFETY_MARGIN = 0.02  # A larger standard error means that the run did include large weights.
_MAX_RELATIVE_ERROR = 0.15  # Above it, one or two data sets dominate the mean.
_MIN_SPARE_ROWS = 200  # With more, the 1/rows term of least squares is under 1%.
_MIN_UNWEIGHTED_ROWS = 1000  # A score without weights has no tail share; with more its gap is under 2%.
_MAX_FAILURE_RATE = 0.01  # Each failure costs power, and this rate costs under a point.
_MAX_SIZE_RATIO = 1.1  # A correction holds for an n or p within this factor of the simulated one.
_MAX_RUNS = 20  # A search that converges takes three or four.


@dataclass(frozen=True, kw_only=True)
class PlannedStudy:
    """A size, with the effect and the correction that `model` holds."""

    n: int
    p: int
    model: PowerModel

    @property
    def effect(self) -> float:
        """The effect to detect."""
        return self.model.effect

    @property
    def power(self) -> float:
        """The probability of detecting the effect."""
        return self.model.compute_power(self.n, self.p)


@dataclass(frozen=True, kw_only=True)
class PlanProblem:
    """A plan to solve. The `unknown` one of n, p and power is None; `model` holds a known effect."""

    unknown: str
    n: int | None
    p: int | None
    power: float | None
    model: PowerModel
    signs: tuple[int, ...] = (1, -1)  # An unknown effect is positive, unless a risk would then exceed 1.

    def find_study(self, correction: FiniteCorrection, bound: int | None = None) -> PlannedStudy:
        """Solve under `correction`. `bound` is the minimum n or maximum p that simulation still allows."""
        n, p, power, model = self.n, self.p, self.power, replace(self.model, correction=correction)
        if n and p and math.isinf(model.compute_moments(n, p).variance):
            compute_variance(model.design.with_size(n, p))  # This raises an error that names the cause.
        if power and power >= 1 - correction.failure_rate:
            raise NoAnswerError(
                f"A `power` of {format_percent(power)} is unattainable: "
                f"{format_percent(correction.failure_rate)} of simulated data sets give no estimate "
                "(separation or a singular arm).",
                [WayOut("a larger `n`"), WayOut("fewer covariates")],
            )
        solution: float | None = None
        if n and p and power:
            effects = (model.find_min_effect(n, p, power, sign) for sign in self.signs)
            if solution := next(filter(None, effects), None):
                model = model.replace_effect(solution)
        elif p and power:
            solution = n = model.find_min_n(p, power, bound or 2)
        elif n and power:
            solution = p = model.find_max_p(n, power, MAX_N if bound is None else bound)
        elif n and p:
            solution = model.compute_bias_margin(n, p) < abs(model.effect)
        if not (solution and n and p):
            limit = MAX_N if self.unknown == "n" else None
            raise NoAnswerError(self._describe_failure(model), self._find_suggestions(), limit)
        return PlannedStudy(n=n, p=p, model=model)

    def _describe_failure(self, model: PowerModel) -> str:
        n, p = self.n or MAX_N, self.p or model.min_p  # An unknown size takes its most favourable value.
        target = f"has power {format_percent(self.power)} at n = {n:,}"
        if self.unknown == "effect":
            if model.risk is None:
                return f"No effect {target}: the bias and the noise grow with it."
            return f"No effect that keeps the risk between 0 and 1 {target}."
        if self.unknown == "p":
            if (max_power := model.compute_power(n, p)) >= (self.power or 0):
                return f"No p {target}: there are too few rows to fit the models."
            covariates = "one covariate gives" if p == 1 else f"{p:,} covariates give"
            return f"No p {target}: even {covariates} {format_percent(max_power)}."
        if (margin := model.compute_bias_margin(n, p)) < abs(model.effect):
            return f"No n up to {MAX_N:.0e} has that power for an effect of {model.effect:g}."
        return (
            f"{'' if self.n else 'No n is enough. '}The bias, {margin / 2:.3g}, is at least "
            "half of the effect, so no test that allows for it can tell the effect from none."
        )

    def _find_suggestions(self) -> list[WayOut]:
        """Return the first larger n, and the first larger effect, at which the problem has a solution."""
        suggestions = []
        for name, label in ("n", "more rows"), ("effect", "a larger effect"):
            present = self.n if name == "n" else self.model.effect
            if present and name != self.unknown:
                values = (float(f"{present * factor:.2g}") for factor in _SUGGESTION_FACTORS)
                if value := next((value for value in values if self._has_solution(name, value)), None):
                    suggestions.append(WayOut(label, {name: round(value) if name == "n" else value}))
        fallback = "a lower `power`" if self.model.risk else "smaller penalties, which bias less"
        return suggestions or [WayOut(fallback)]

    def _has_solution(self, name: str, value: float) -> bool:
        n, p, model = self.n or MAX_N, self.p or self.model.min_p, self.model
        with suppress(InputError):  # The effect may move a risk outside (0, 1).
            n, model = (round(value), model) if name == "n" else (n, model.replace_effect(value))
            if not model.compute_min_rows(p + 1) < n <= MAX_N:
                return False
            if self.unknown == "effect":
                return any(model.find_min_effect(n, p, self.power or 0, sign) for sign in self.signs)
            return model.compute_power(n, p) >= (self.power or _MIN_SUGGESTED_POWER)
        return False


@dataclass
class FiniteSampleCorrector:
    """The seeded simulations for one `problem`: several pilots and one long run, of a few seconds in all."""

    problem: PlanProblem
    pool: Executor
    seed: int
    run_count: int = 0

    def is_needed(self, study: PlannedStudy) -> bool:
        """Return whether the asymptotic variance may be inaccurate at this size, and can be simulated."""
        model, n, p = study.model, study.n, study.p
        is_small = min(n * model.max_p_over_n - p, n * model.min_arm_share) < _MIN_SPARE_ROWS
        is_small |= not model.design.estimator.score.has_weights and n < _MIN_UNWEIGHTED_ROWS
        is_inaccurate = is_small or model.compute_moments(n, p).tail_share >= MAX_CLOSE_TAIL_SHARE
        return is_inaccurate and can_simulate(study.model.design, n, p)

    def correct_study(self, study: PlannedStudy) -> PlannedStudy:
        """Return the finite-sample solution, starting from the asymptotic solution `study`."""
        if self.problem.unknown in ("n", "p"):
            return self._search_size(study)
        pilot = self.simulate_pilot(study)
        if pilot.failure_rate > 0.5:  # Fail before the long run if the power is unattainable.
            self.problem.find_study(pilot)
        return self.problem.find_study(self._simulate_long_run(study, pilot))

    def simulate_pilot(self, study: PlannedStudy) -> FiniteCorrection:
        """Estimate the correction at `study`'s size from a short run."""
        budget = SimulationBudget(seconds=0.5, target_replicates=24, max_replicates=150)
        return self._simulate_correction(study, budget)

    def _search_size(self, study: PlannedStudy) -> PlannedStudy:
        """Move n or p close to the solution with pilots, and confirm it there with a long run."""
        problem, name = self.problem, self.problem.unknown
        max_failure_rate = min(_MAX_FAILURE_RATE, (1 - (problem.power or 0)) / 4)
        bound, is_long, noisy_run_count, correction = None, False, 0, NO_CORRECTION
        for _ in range(_MAX_RUNS):
            size = getattr(study, name)
            run = self._simulate_long_run(study, correction) if is_long else self.simulate_pilot(study)
            noisy_run_count = noisy_run_count + 1 if run.relative_error > _MAX_RELATIVE_ERROR else 0
            if noisy_run_count > 1 or run.failure_rate > max_failure_rate * (1 + is_long):
                # The variance cannot be estimated at this size, so it is excluded. The step is at least 6%,
                # so that the search terminates, and grows with the run's failure rate or error.
                step = 1.06 + 0.5 * max(math.sqrt(run.failure_rate), run.relative_error**2)
                bound = math.ceil(size * step) if name == "n" else math.floor(size / step)
                study, is_long = problem.find_study(NO_CORRECTION, bound), False
            elif not noisy_run_count:
                correction, study = run, problem.find_study(run, bound)
                smaller, larger = sorted((size, getattr(study, name)))
                is_close = larger <= _MAX_SIZE_RATIO * smaller + 1
                if is_long and is_close:
                    return study
                is_long = is_close
        estimator = problem.model.design.estimator
        raise NoAnswerError(
            f"No {name} could be confirmed by simulation: a few extreme weights dominate the variance.",
            [
                *([WayOut("clipping", {"clip": 0.05})] if estimator.score.has_weights else []),
                WayOut("a penalty", {estimator.penalty_name: "auto"}),
                WayOut("the asymptotic variance", {"limit_only": True}),
            ],
        )

    def _simulate_long_run(self, study: PlannedStudy, previous: FiniteCorrection) -> FiniteCorrection:
        if previous.relative_error < _NEGLIGIBLE_RELATIVE_ERROR and not previous.failure_rate:
            return previous
        required = previous.replicates * (previous.relative_error / _TARGET_RELATIVE_ERROR) ** 2
        replicates = round(min(max(required, _MIN_LONG_REPLICATES), _MAX_LONG_REPLICATES))
        budget = SimulationBudget(seconds=3.2, target_replicates=60, max_replicates=replicates)
        if any(penalty.tunes_lasso for penalty in study.model.design.estimator.penalties):
            # The noise of cross-validation, which is not simulated, exceeds the error of this shorter run.
            budget = replace(budget, seconds=1.0, target_replicates=24)
        return self._simulate_correction(study, budget)

    def _simulate_correction(self, study: PlannedStudy, budget: SimulationBudget) -> FiniteCorrection:
        self.run_count += 1
        seed = 100 * self.seed + 50 + self.run_count
        gap = simulate_gap(study.model.design, study.n, study.p, budget, seed, self.pool)
        if math.isnan(gap.log_ratio):
            return FiniteCorrection(failure_rate=1.0, replicates=gap.replicates)
        # A short run tends to miss the rare extreme fits, so it gets a margin and a floor of no correction.
        log_ratio = max(gap.log_ratio + min(gap.relative_error, _MAX_SAFETY_MARGIN), 0)
        return FiniteCorrection(
            slope=log_ratio / max(study.model.compute_gap_scale(study.n, study.p), 1e-300),
            relative_error=gap.relative_error,
            failure_rate=gap.failure_rate,
            replicates=gap.replicates,
        )


def find_n_for_coverage(model: PowerModel, p: int, coverage: float) -> int | None:
    """Return the n from which the plug-in interval has this `coverage`, or None if it exceeds `MAX_N`.

    A very small study may cover too, since its variance masks the bias, so the search descends from large n.
    """
    min_rows = model.compute_min_rows(p)

    def count_rows(steps: int) -> int:
        return round(float(f"{10 ** (steps / _STEPS_PER_DECADE):.3g}"))

    @cache
    def compute_slack(steps: int) -> float:
        if (n := count_rows(steps)) < min_rows:
            return -coverage
        design = resolve_auto_parameters(model.design.with_size(n, p))
        if (asymptotics := solve_asymptotics(design)).status[0]:
            return -coverage
        return float(build_variance_result(design, asymptotics).plug_in_coverage) - coverage

    initial_rows = min(max(_INITIAL_ROWS_PER_COVARIATE * p, 10 * min_rows), MAX_N)
    low = high = math.ceil(_STEPS_PER_DECADE * math.log10(initial_rows))
    with count_progress("Designs", shown=model.design.is_sampled):
        while compute_slack(high) < 0:
            low, high = high, high + _STEP_UP
            if count_rows(high) > MAX_N:
                return None
        while compute_slack(low) >= 0:
            low, high = low - _STEP_DOWN, low
        return count_rows(find_integer_root(compute_slack, low, high))
