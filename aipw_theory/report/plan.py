"""Format the results of `plan` and `simulate`."""

import math

from aipw_theory.model.estimator import SCORES
from aipw_theory.report.design import format_design
from aipw_theory.report.variance import MISSING_EFFECT_NOTE, SPECTRAL_NOTE, describe_scaling, list_basis_notes
from aipw_theory.theory.variance import MIN_SHRINKAGE
from aipw_theory.utils.formatting import (
    MIN_DISPLAYED_SHARE,
    format_number,
    format_percent,
    format_table,
    join_sections,
    wrap_paragraph,
    wrap_paragraphs,
)
lazy from aipw_theory.planning.plan import Plan
lazy from aipw_theory.planning.power import MAX_N
lazy from aipw_theory.planning.recommendations import MIN_COVERAGE
lazy from aipw_theory.simulation.simulate import Simulation

_SOLUTION_TITLES = {"n": "Smallest n", "p": "Largest p", "effect": "Smallest effect", "power": "Power"}


def format_plan_report(plan: Plan) -> str:
    """Return the solution, beside the classical formula's."""
    rows = [(_SOLUTION_TITLES[plan.solved_for], _format_solution(plan, getattr(plan, plan.solved_for)))]
    if plan.smallest_fall and plan.effect > 0:
        rows.append(("  or, for a fall", format_number(plan.smallest_fall)))
    if plan.pilot_range:
        rows.append(("  over the pilot's uncertainty (95%)", format_pilot_range(plan)))
    if plan.corrected:
        rows.append(("  by the asymptotic variance", _format_solution(plan, plan.limit_answer)))
    rows.append(("  by the classical formula", _format_solution(plan, plan.classical_answer)))
    if plan.clusters:
        rows.append((f"Clusters, of {plan.cluster_size:.4g} rows on average", f"{plan.clusters:,}"))
    notes, target = _list_plan_notes(plan), plan.coverage or MIN_COVERAGE
    if plan.coverage or (plan.reports_plug_in and plan.plug_in_coverage < target):
        title = f"n from which the usual 95% interval covers {format_percent(target)}"
        index = 0 if plan.honest_n == plan.n else len(rows)
        rows.insert(index, (title, f"{plan.honest_n:,}" if plan.honest_n else "none"))
        caveat = "" if plan.honest_n else " More rows do not correct that while a penalty or a clip is fixed."
        coverage = f"At this n the interval of usual software covers {format_percent(plan.plug_in_coverage)}."
        notes.insert(1, f"That test is on the true variance. {coverage}{caveat}")
    if plan.bias or SCORES[plan.score].depends_on_effect:
        notes += list_basis_notes(None, automatic_lasso=plan.lasso_is_auto or plan.outcome_lasso_is_auto)
    table = format_table(rows, "lr", indent="")
    return join_sections(format_design(plan, effect=False), table, wrap_paragraphs(notes))


def format_pilot_range(plan: Plan) -> str:
    """Return `plan.pilot_range` in the format of the quantity that was solved for."""
    ends = plan.pilot_range or ()
    return " to ".join("no bound" if abs(end) > MAX_N else _format_solution(plan, end) for end in ends)


def describe_fixed_lasso(plan: Plan) -> list[str]:
    """Return a note if `plan` searched over n with a numeric lasso, and otherwise no notes."""
    lassos = (plan.lasso, plan.lasso_is_auto), (plan.outcome_lasso, plan.outcome_lasso_is_auto)
    if plan.solved_for != "n" or not any(strength and not is_auto for strength, is_auto in lassos):
        return []
    return [
        "A lasso given as a number is held at every n, so its bias does not shrink. "
        "With auto it is tuned at each n, which may need far fewer rows."
    ]


def format_simulation_report(result: Simulation) -> str:
    """Return the simulated values beside the asymptotic ones, with any bias first."""
    sections, shrinkage = [], result.theory_shrinkage
    is_shrunk = SCORES[result.score].depends_on_effect and not abs(shrinkage) < MIN_SHRINKAGE
    if is_shrunk and not result.effect_is_given:
        # Without an asymptotic value the shrinkage is NaN, and only its possibility can be stated.
        scaling = "can lose a share" if math.isnan(shrinkage) else describe_scaling(shrinkage)
        sections.append(wrap_paragraph(f"This design {scaling} of the effect. {MISSING_EFFECT_NOTE}"))
    sections.append(format_design(result))
    replicates = f"{result.replicates:,} replicates"
    if result.interrupted:
        sections.append(wrap_paragraph(f"Interrupted after {replicates}. {result.stopped_by}"))
    run = f"{replicates}, p = {result.p:,} {result.covariates} covariates, seed {result.seed}."
    heading = "Variance of sqrt(n) * (estimate - truth)"
    if result.biased:
        sections.append(f"{run} The estimate is biased:\n{_format_accuracy(result)}")
    heading = f"{heading}, about its mean" if result.biased else f"{run} {heading}"
    notes = wrap_paragraphs(_list_simulation_notes(result))
    return join_sections(*sections, f"{heading}:\n{_format_variances(result)}", notes)


def _format_solution(plan: Plan, value: float) -> str:
    if plan.solved_for in ("n", "p"):
        return "any" if math.isinf(value) else f"{value:,}"
    return format_number(value) if plan.solved_for == "effect" else format_percent(value)


def _list_plan_notes(plan: Plan) -> list[str]:
    attained = "the models cannot be fitted"
    if plan.classical_n_power is not None:
        attained = f"the power is really {format_percent(plan.classical_n_power)}"
    notes = [
        f"n = {plan.n:,} with p = {plan.p:,} has power {format_percent(plan.power)} for an effect of "
        f"{format_number(plan.effect)}, in a two-sided test at {format_percent(1 - plan.level)}.",
        f"For that power the classical formula asks for n = {plan.classical_n:,}, where {attained}.",
    ]
    if plan.degrees_of_freedom:
        notes.append(f"The clusters leave the test {plan.degrees_of_freedom:.3g} degrees of freedom.")
    elif plan.design_effect != 1:
        notes.append(
            "If the design effect comes from clusters, give `cluster_size`: few of them cost more power."
        )
    if plan.bias:
        notes.append(
            f"The estimate has a bias of {format_number(plan.bias, 3)}. The test widens its interval "
            "by the bias under no effect, and the power is for an effect that the bias works against."
        )
    if plan.solved_for == "n" and (plan.lasso_is_auto or plan.outcome_lasso_is_auto):
        notes.append("Cross-validation's lasso shrinks as n grows. The one shown is for this n.")
    notes += describe_fixed_lasso(plan)
    if plan.corrected:
        notes.append(
            f"Corrected for this finite n by {plan.replicates:,} simulated data sets (seed {plan.seed}): "
            f"the variance is {format_number(plan.variance)} against an asymptotic "
            f"{format_number(plan.limit_variance)}, and the power is good to "
            f"+- {format_percent(plan.power_std_error)}. That is the simulation's error alone: it takes the "
            "inputs and the model as exact."
        )
    elif plan.is_spectral:
        notes.append(f"The power allows for the asymmetry of the spectral method's interval. {SPECTRAL_NOTE}")
    else:
        notes.append(f"With no simulation, the asymptotic variance is {format_number(plan.variance)}.")
    if plan.failure_rate >= MIN_DISPLAYED_SHARE:
        notes.append(
            f"{format_percent(plan.failure_rate)} of data sets give no estimate, and count against the power."
        )
    return notes


def _format_accuracy(result: Simulation) -> str:
    coverage, theory_coverage = map(format_percent, (result.plug_in_coverage, result.theory_plug_in_coverage))
    coverage_error = _format_share_error(result.plug_in_coverage, result)
    bias = _format_measurement("bias", result.bias, result.bias_std_error, 4)
    rows = [
        (*bias, format_number(result.theory_bias)),
        ("root mean squared error", format_number(result.rmse), "", format_number(result.theory_rmse)),
        ("coverage of the usual 95% interval", coverage, f"+- {coverage_error}", theory_coverage),
    ]
    if math.isnan(result.theory):
        return format_table([row[:3] for row in rows], "lrl")
    return format_table([("", "simulated", "", "asymptotic"), *rows], "lrlr")


def _format_variances(result: Simulation) -> str:
    estimates = []
    if result.heavy_tailed:
        name = "simulated: a normal law with the same middle 95%"
        estimates.append((name, result.stable_variance, result.stable_std_error))
    if result.std_error < result.plain_std_error:
        estimates.append(("simulated, with control variates", result.variance, result.std_error))
    name = "simulated: mean of the exact variance given (X, A)"
    if result.outcome_lasso:
        name = "simulated: with most of the outcome's noise averaged out"
    estimates.append((name, result.plain_variance, result.plain_std_error))
    estimates.append(("simulated: spread of the estimates", result.spread_variance, result.spread_std_error))
    rows = [_format_measurement(*estimate) for estimate in estimates]
    plug_in = "plug-in: simulated mean", format_number(result.plug_in_variance, 5)
    if math.isnan(result.theory):
        return format_table([*rows, plug_in], "lrl")
    rows += [
        ("asymptotic", format_number(result.theory, 5), ""),
        (*plug_in, f"(asymptotic {format_number(result.theory_plug_in_variance, 5)})"),
        ("classical", format_number(result.classical_variance, 5), ""),
    ]
    return format_table(rows, "lrl")


def _format_measurement(name: str, value: float, std_error: float, digits: int = 5) -> tuple[str, str, str]:
    return name, format_number(value, digits), f"+- {format_number(std_error, 2)}"


def _format_share_error(share: float, result: Simulation) -> str:
    """Format a coverage's standard error, at least that of 95%, since a short run may have no miss."""
    return format_percent(math.sqrt(max(share * (1 - share), 0.95 * 0.05) / len(result.errors)))


def _list_simulation_notes(result: Simulation) -> list[str]:
    notes = []
    if result.heavy_tailed:
        notes.append(
            "Rare data sets may carry much of the variance, so go by the middle 95%. The other figures "
            "change with the seed: a run that misses those data sets finds too little, and states too small "
            "an error."
        )
    if math.isnan(result.theory):
        notes.append("The calculator does not take a lasso on this many correlated covariates.")
    elif result.lasso_is_auto or result.outcome_lasso_is_auto:
        notes.append("Each fit chose its lasso by 5-fold cross-validation, whose noise the theory omits.")
    if result.risk is not None:
        notes.append(
            "The noise is normal, with the sd of the 0/1 outcome. With few events, coverage will differ."
        )
    if not result.outcome_lasso:
        notes.append(
            f"Quartiles of the variance given (X, A): {', '.join(map(format_number, result.quartiles))}."
        )
    if not result.biased:
        shares = result.theory_coverage, result.plug_in_coverage, result.classical_coverage
        pairs = zip(("asymptotic", "plug-in", "classical"), shares, strict=True)
        text = ", ".join(f"{name} {format_percent(share)}" for name, share in pairs if not math.isnan(share))
        notes.append(f"Coverage of 95% intervals (+- {_format_share_error(0.95, result)}): {text}.")
    if result.separated or result.singular:
        notes.append(
            f"No estimate in {result.separated + result.singular:,} replicates ({result.separated:,} with "
            f"separation, {result.singular:,} with a singular arm). "
            f"The figures are for the other {len(result.errors):,}."
        )
    return notes
