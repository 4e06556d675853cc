"""Text reports of the `dependent` commands."""

from typing import Any

from aipw_theory.model.estimator import ESTIMANDS
from aipw_theory.network.conditions import GROWTH, Conditions
from aipw_theory.network.cross_fit import TrainingSize
from aipw_theory.utils.formatting import (
    format_list,
    format_number,
    format_percent,
    format_table,
    join_sections,
    wrap_paragraph,
    wrap_paragraphs,
)
lazy from aipw_theory.network.estimate import DependentEstimate
lazy from aipw_theory.network.experiment import Experiment
lazy from aipw_theory.report.estimate import describe_nonlinear_step, describe_omissions, format_headline


def format_conditions(result: Conditions) -> str:
    """Report the radius, the neighbourhoods, and a row for each learner."""
    ridge, sgd, forest = result.m_estimator, result.sgd, result.bagging

    def format_row(name: str, learner: Any, requirement: str) -> tuple[str, ...]:
        return name, format_number(learner.bound, 3), format_number(learner.ratio, 3), requirement

    penalty = f"penalty well above {format_number(ridge.penalty_needed, 3)}"
    step = f"step exponent above {sgd.step_exponent_needed:.3g}"
    step += " (none below 1)" if sgd.step_exponent_needed >= 1 else ""
    bags = f"subsample well below {format_number(forest.subsample_needed, 3)}, "
    bags += f"bags well above {format_number(forest.bags_needed)}"
    rows = [
        ("Learner", "bound", "ratio", "calls for"),
        format_row(f"M-estimator, penalty {ridge.penalty:.3g}", ridge, penalty),
        format_row(f"SGD, step exponent {sgd.step_exponent:g}", sgd, step),
        format_row(f"{forest.bags:,} bags of {forest.subsample:,}", forest, bags),
    ]
    rates = "The rates are" if result.growth in GROWTH else "If they keep that pace, the rates are"
    notes = [
        "A ratio is sqrt(n) times the bound, and should be small. The conditions are asymptotic and only "
        "sufficient: a large ratio means that the theorem is silent at this n, not that the estimate is "
        "wrong."
    ]
    if sgd.step_condition > 1:
        min_n = format_number(sgd.smallest_n)
        notes.append(f"The SGD bound rests on a step-size condition that holds only from n = {min_n} on.")
    summary = [
        f"Mixing: {result.mixing}, rate {result.rate:g}. "
        f"At n = {result.n:,} it needs a radius of {format_number(result.radius)}.",
        f"Neighbourhoods ({result.growth}): mean {format_number(result.mean_neighbourhood)}, "
        f"which is {format_number(result.neighbourhood_ratio, 3)} times sqrt(n); largest "
        f"{format_number(result.largest_neighbourhood)}. They grow like n^{result.growth_exponent:.3g}. "
        f"{rates} {'compatible' if result.compatible else 'not compatible'}: the exponent must be below 0.5.",
    ]
    replaced, table = format_number(result.replaced), format_table(rows, "lrrl")
    bounds = f"Replacing two neighbourhoods, up to {replaced} units, moves a prediction by at most:\n{table}"
    return join_sections(wrap_paragraphs(summary), bounds, wrap_paragraphs(notes))


def format_dependent_estimate(result: DependentEstimate) -> str:
    """Report the estimate, then its data and assumptions."""
    estimand = ESTIMANDS[result.estimand].description.removeprefix("the ").capitalize()
    answer = [
        format_headline("Effect" if result.instrument else estimand, result.ate, result.ci, result.level),
        f"Standard error {format_number(result.std_error)}, on {result.degrees_of_freedom:,.0f} degrees of "
        f"freedom. For independent units it would be {format_number(result.iid_std_error)}.",
    ]
    treated = f" Treated means {result.treatment!r} = {result.treated_value}." if result.treated_value else ""
    covariates = format_list(result.covariates)
    data = [
        f"Outcome {result.outcome!r}.{treated} {result.n:,} units. Covariates: {covariates}.",
        *describe_omissions(result, dict.fromkeys(result.identifiers, "a row identifier")),
    ]
    settings = [f"{_describe_settings(result)} aipw-theory {result.version}."]
    return join_sections(*map(wrap_paragraphs, (answer, data, _list_notes(result), settings)))


def format_training_size(result: TrainingSize) -> str:
    """Report the sizes, and whether they suffice for p covariates."""
    largest = "Largest neighbourhood" + (" in one draw" if result.layout == "random graph" else "")
    share = f"{format_percent(result.training_size / result.n)} of the units"
    rows = [
        ("Expected training size", format_number(result.training_size, 5), share),
        ("With independent units", format_number(result.independent_size, 5)),
        ("Mean neighbourhood", format_number(result.mean_neighbourhood)),
        (largest, format_number(result.largest_neighbourhood)),
    ]
    return join_sections(
        f"{result.layout.capitalize()}: {result.n:,} units, mean degree {format_number(result.degree)}; "
        f"{result.folds} folds.\n"
        f"Training leaves out every unit within {result.radius:g} of the evaluation fold.",
        format_table(rows, "lrl"),
        "" if result.p is None else _describe_feasibility(result),
    )


def format_experiment(run: Experiment) -> str:
    """Report the design, and the estimator's bias, standard deviation and coverage."""
    stopped = "Interrupted after " if run.interrupted else ""
    design = (
        f"Design {run.design}: {run.n:,} units, mean degree {run.degree:g}; {_describe_folds(run.folds)}; "
        f"{run.trees:,} {run.sampling} trees. {stopped}{run.replicates:,} replicates, seed {run.seed}."
    )
    iid_coverage = f"({format_percent(run.iid_coverage)} as if independent)"
    rows = [
        ("True effect", f"{run.truth:.4f}"),
        ("Bias", f"{run.bias:.4f}", f"+- {run.bias_std_error:.4f}"),
        ("Standard deviation", f"{run.sd:.4f}", f"+- {run.sd_std_error:.4f} (oracle {run.oracle_sd:.4f})"),
        ("Coverage of the 95% interval", format_percent(run.coverage), iid_coverage),
        ("Mean training size", f"{run.training_size:.1f}"),
    ]
    failed = (
        f"No estimate in {run.failed:,} replicates, where a training fold was empty or one-armed. "
        "The figures are for the rest."
    )
    return join_sections(
        wrap_paragraph(design), format_table(rows, "lrl"), wrap_paragraph(failed) if run.failed else ""
    )


def _describe_folds(folds: int | None) -> str:
    """Describe how the learners were trained."""
    return f"{folds}-fold neighbourhood cross-fitting" if folds else "no cross-fitting"


def _list_notes(result: DependentEstimate) -> list[str]:
    if result.instrument:
        design = (
            f"given the covariates, {result.instrument!r} is unconfounded and acts only through the "
            f"treatment, whose effect is constant (first-stage F = {format_number(result.first_stage_f, 3)})"
        )
    else:
        design = "the covariates hold every confounder and nothing caused by the unit's own treatment"
    notes = [f"This assumes that units over {result.radius:g} apart are independent, and that {design}."]
    if result.outcome_model == "pooled":
        notes.append("The pooled model assumes a common effect for all units.")
    if result.nonlinear_shift is not None:
        notes.append(describe_nonlinear_step(result.features, result.boosted, result.nonlinear_shift))
    if result.uses_learners:
        notes.append(
            "The interval leaves out the learners' bias, which for forests grows with the covariates."
        )
    if result.floored:
        notes.append(
            "The products over neighbours summed to less than 0, and are left out, which is conservative."
        )
    return notes


def _describe_settings(result: DependentEstimate) -> str:
    parts = [f"{'Partially linear IV' if result.instrument else 'AIPW'} score", _describe_folds(result.folds)]
    if result.folds:
        parts.append(f"training on {format_number(result.training_size)} units on average")
    parts.append(result.learners)
    if result.propensity_covariates:
        parts.append(f"propensity from {format_list(result.propensity_covariates)}")
    parts += [
        f"{name} {value:.3g}" for name, value in (("ridge", result.ridge), ("clip", result.clip)) if value
    ]
    return f"{'; '.join(parts)}; seed {result.seed}."


def _describe_feasibility(result: TrainingSize) -> str:
    advice = "What is left cannot fit them: use more folds, or no cross-fitting."
    return wrap_paragraph(
        f"For p = {result.p:,} (gamma = {result.gamma:g}, {format_percent(result.treated_share)} treated) "
        f"the logistic MLE needs more than {format_number(result.mle_needs)} training units, and least "
        f"squares more than {format_number(result.least_squares_needs)}. "
        f"{'Both can be fitted.' if result.feasible else advice}"
    )
