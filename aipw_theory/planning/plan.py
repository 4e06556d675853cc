"""Build the result of `plan`: the solved study, beside the classical formula's and a pilot's range."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from aipw_theory.exceptions import InputError, NoAnswerError
from aipw_theory.model.binary_outcome import with_effect
from aipw_theory.model.design import Population
from aipw_theory.planning.power import MAX_N, NO_CORRECTION, TwoSidedTest, compute_asymptotic_moments
from aipw_theory.planning.recommendations import MIN_COVERAGE, uses_plug_in_interval
from aipw_theory.planning.sample_size import (
    FiniteSampleCorrector,
    PlannedStudy,
    PlanProblem,
    find_n_for_coverage,
)
from aipw_theory.results import defer_call, deferred_field, result_class, result_field
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.limits import solve_asymptotics
from aipw_theory.theory.result_fields import DesignResult, get_design_fields
from aipw_theory.theory.variance import build_variance_result
from aipw_theory.utils.arrays import Array, map_in_threads
from aipw_theory.utils.formatting import count_progress

_MAX_POWER = 1 - 1e-12  # A power of 1 would need an infinite shift.
_MAX_LOG_SCALE = 200.0  # Of the variance, to prevent overflow.


@result_class
class Plan(DesignResult[float]):
    """A study's size, effect and power. The other fields repeat the design, under the options' names."""

    report_function = "plan:format_plan_report"

    solved_for: str = result_field("Which of the next four was left out.")
    n: int = result_field("The sample size.")
    p: int = result_field("The number of covariates.")
    effect: float = result_field("The effect to detect.")
    power: float = result_field("The probability of detecting it.")
    clusters: int | None = result_field("The clusters that hold the n rows, if their size is known.")
    cluster_size: float | None = result_field("Their mean number of rows.")
    degrees_of_freedom: float | None = result_field("Those of the test, or None for a z-test.")
    smallest_fall: float | None = result_field(
        "Where the effect on a 0/1 outcome was solved for, the smallest negative one with this power, "
        "if the risk has room for it."
    )
    level: float = result_field("The confidence level of the test.")
    variance: float = result_field("Of √n(estimate − truth) at this size, after any correction.")
    bias: float = result_field("Of the estimate. The test and the power allow for it.")
    plug_in_coverage: float = result_field(
        "The asymptotic coverage of the 95% plug-in interval at this size."
    )
    reports_plug_in: bool = result_field("Whether the software reports the plug-in interval.")
    coverage: float | None = result_field("The coverage that was asked for, if any.")
    honest_n: int | None = deferred_field(
        "The n from which the plug-in interval covers that much, or 94%, to within 3%. None if no n does."
    )
    limit_variance: float = result_field("The variance before the correction.")
    classical_variance: float = result_field("The textbook formula.")
    limit_answer: float = result_field("The answer without the correction.")
    classical_answer: float = result_field("The answer by the textbook formula.")
    classical_n: int = result_field("The n that the textbook formula asks for.")
    classical_n_power: float | None = result_field("The true power at that n, if the models exist there.")
    pilot_range: tuple[float, float] | None = result_field(
        "With `design`, a 95% range for the answer, from the uncertainty of the pilot's estimates."
    )
    corrected: bool = result_field("Whether a simulation corrected the asymptotic variance.")
    replicates: int = result_field("The data sets in its last run.")
    power_std_error: float = result_field("The simulation's error in the power, given the inputs.")
    failure_rate: float = result_field("The share of data sets without an estimate.")
    seed: int = result_field("The simulation's seed.")


def solve_plan(
    problem: PlanProblem,
    pilot_bounds: Sequence[Sequence[Population]],
    like: str | None,
    coverage: float | None,
    coverage_n: int | None,
    seed: int,
    corrector: FiniteSampleCorrector | None,
) -> Plan:
    """Solve `problem` asymptotically, and apply the `corrector` if the study needs it.

    `coverage_n` is the n that attains the plug-in `coverage`, if known. `pilot_bounds` holds, for each input
    that a pilot estimated, the populations at the ends of its interval.
    """
    with count_progress("Designs", shown=problem.model.design.is_sampled):
        asymptotic_study = problem.find_study(NO_CORRECTION)
    corrector = corrector if corrector and corrector.is_needed(asymptotic_study) else None
    study = corrector.correct_study(asymptotic_study) if corrector else asymptotic_study
    n, p, model, unknown = study.n, study.p, study.model, problem.unknown
    design, clustering = resolve_auto_parameters(model.design.with_size(n, p)), model.clustering
    result = build_variance_result(design, solve_asymptotics(design))

    z_test = TwoSidedTest(level=model.level)
    shift = z_test.find_shift(problem.power or min(study.power, _MAX_POWER))
    classical_error = math.sqrt(result.classical_variance / n)
    classical_n = max(math.ceil(min(result.classical_variance * (shift / study.effect) ** 2, MAX_N)), 2)
    classical_answers = {
        "n": classical_n,
        "p": math.inf,
        "effect": math.copysign(shift * classical_error, study.effect),
        "power": z_test.compute_power(abs(study.effect) / classical_error),
    }
    is_risk_difference = unknown == "effect" and model.risk is not None
    perturbed_model = replace(model, scale=1 + model.correction.relative_error)
    return Plan(
        **get_design_fields(design),
        solved_for=unknown,
        p=p,
        power=problem.power if problem.power and unknown == "effect" else study.power,
        clusters=clustering.count_clusters(n) if clustering else None,
        cluster_size=clustering.size if clustering else None,
        degrees_of_freedom=model.build_test(n).degrees_of_freedom if clustering else None,
        smallest_fall=model.find_min_effect(n, p, study.power, -1) if is_risk_difference else None,
        level=model.level,
        variance=model.compute_variance(n, p),
        bias=result.bias,
        plug_in_coverage=result.plug_in_coverage,
        reports_plug_in=uses_plug_in_interval(like, model.design),
        coverage=coverage,
        honest_n=coverage_n or defer_call(find_n_for_coverage, model, p, coverage or MIN_COVERAGE),
        limit_variance=result.variance,
        classical_variance=result.classical_variance,
        limit_answer=getattr(asymptotic_study, unknown),
        classical_answer=classical_answers[unknown],
        classical_n=classical_n,
        classical_n_power=_compute_power_at(classical_n, study, corrector),
        pilot_range=_compute_pilot_range(problem, study, pilot_bounds) if pilot_bounds else None,
        corrected=corrector is not None,
        replicates=model.correction.replicates,
        power_std_error=study.power - perturbed_model.compute_power(n, p),
        failure_rate=model.correction.failure_rate,
        seed=seed,
    )


def _compute_power_at(n: int, planned: PlannedStudy, corrector: FiniteSampleCorrector | None) -> float | None:
    """Return the true power of the `planned` study at another `n`, or None if the models do not exist."""
    study = PlannedStudy(n=n, p=planned.p, model=replace(planned.model, correction=NO_CORRECTION))
    if math.isinf(study.model.compute_moments(n, study.p).variance):
        return None
    if corrector and corrector.is_needed(study):
        return replace(study.model, correction=corrector.simulate_pilot(study)).compute_power(n, study.p)
    return study.power


def _compute_pilot_range(
    problem: PlanProblem, study: PlannedStudy, pilot_bounds: Sequence[Sequence[Population]]
) -> tuple[float, float]:
    """Solve `problem` again, each way, with the inputs' changes of the log variance summed as independent.

    A lasso's bias is scaled by the same sum of its relative changes.
    """
    design, sign = study.model.design.with_size(study.n, study.p), 1 if study.effect > 0 else -1
    base = study.model.compute_moments(study.n, study.p)

    def compute_changes(bounds: Sequence[Population]) -> Array:
        rows = [(0.0, 0.0)]
        for bound in bounds:
            with suppress(InputError):  # The effect may move this risk outside (0, 1).
                population = with_effect(bound, design.estimator.estimand, study.effect)
                moments = compute_asymptotic_moments(design.replace(population=population))
                bias_ratio = abs(moments.bias / base.bias) if base.bias and design.estimator.has_lasso else 1
                rows.append((math.log(moments.variance / base.variance), bias_ratio - 1))
        return np.array(rows)

    with count_progress("Designs", shown=design.is_sampled):
        changes = list((map_in_threads if design.is_sampled else map)(compute_changes, pilot_bounds))
    solutions = [getattr(study, problem.unknown)]
    for side in (-1, 1):
        log_scale, bias_change = np.hypot.reduce([(side * rows).max(axis=0) for rows in changes]).tolist()
        scale, bias_scale = math.exp(side * min(log_scale, _MAX_LOG_SCALE)), max(1 + side * bias_change, 0)
        model = replace(problem.model, scale=scale, bias_scale=bias_scale)
        scaled = replace(problem, model=model, signs=(sign,))
        try:
            solutions.append(getattr(scaled.find_study(study.model.correction), problem.unknown))
        except NoAnswerError:
            solutions.append({"n": math.inf, "effect": sign * math.inf}.get(problem.unknown, 0))
    return min(solutions), max(solutions)
