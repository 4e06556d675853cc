"""The report of `audit`."""

from aipw_theory.inference.audit.audit import Audit
from aipw_theory.model.estimator import ESTIMANDS
from aipw_theory.numerics.intervals import format_interval_heading, format_interval_row
from aipw_theory.utils.formatting import (
    format_number,
    format_percent,
    format_table,
    join_sections,
    wrap_paragraph,
    wrap_paragraphs,
)

_TARGETS = {name: estimand.description for name, estimand in ESTIMANDS.items()} | {
    "slope": "the slope on the treatment",
    "overlap": "the effect with overlap weights",
}
_MIN_COVERAGE = 0.93  # of a 95% interval
_MAX_HARMLESS_SHORTFALL = 0.15  # of the least coverage below the level; about one standard error of bias
_MAX_STD_ERROR_RATIO = 1.1  # of the exact error to the reported one; above it coverage is under 93%


def format_audit_report(audit: Audit) -> str:
    """Format the coverage and the verdict, the estimates behind them, and the diagnostics."""
    lines = [
        ("As DoubleML reports it", audit.ate, audit.plug_in_std_error, audit.plug_in_ci),
        ("With its exact standard error", audit.ate, audit.std_error, audit.ci),
        ("Our default estimate", audit.default_ate, audit.default_std_error, audit.default_ci),
        ("DoubleML's less ours", audit.difference, audit.difference_std_error, audit.difference_ci),
    ]
    rows = [
        (name, *format_interval_row(format_number(value), std_error, ci))
        for name, value, std_error, ci in lines
        if std_error is not None and ci is not None
    ]
    return join_sections(
        wrap_paragraphs(_list_conclusions(audit)),
        wrap_paragraph(_format_heading(audit)),
        format_table(
            [("", "estimate", "SE", format_interval_heading(audit.level)), *rows], "lrrr", indent=""
        ),
        format_table(_describe_weights(audit), "ll", indent=""),
        wrap_paragraphs(_list_audit_notes(audit)),
        _format_scenarios(audit),
    )


def _format_heading(audit: Audit) -> str:
    folds = f"{audit.folds} folds" if audit.folds > 1 else "no cross-fitting"
    repeats = f", the median of {audit.repeats:,} repeats" if audit.repeats > 1 else ""
    weights = (f", clipped at {audit.clip:g}" if audit.clip else "") + ", normalised" * audit.normalize
    clusters = f" in {audit.clusters:,} clusters" if audit.clusters else ""
    return (
        f"DoubleML's estimate of {_TARGETS[audit.estimand]}: n = {audit.n:,}{clusters}, p = {audit.p:,}, "
        f"{folds}{repeats}. Outcome: {audit.outcome_learner}. Treatment: {audit.propensity_learner}{weights}."
    )


def _list_conclusions(audit: Audit) -> list[str]:
    if audit.coverage_range is None or audit.difference_ci is None or audit.difference is None:
        return [f"No verdict, since our default estimate has no answer. {audit.no_default}"]
    low, high = audit.coverage_range
    bias = " to ".join(format_number(end, 3) for end in audit.difference_ci)
    return [
        f"DoubleML's {format_interval_heading(audit.level)} covers {low:.0%} to {high:.0%} of the time: "
        f"measured against our estimate, its bias is {bias}.",
        _format_verdict(audit, audit.difference, low),
    ]


def _format_verdict(audit: Audit, difference: float, min_coverage: float) -> str:
    if audit.differs:
        return (
            f"Verdict: DoubleML's estimate is {format_number(abs(difference), 3)} "
            f"{'above' if difference > 0 else 'below'} ours, or "
            f"{format_number(abs(difference) / audit.plug_in_std_error, 2)} times its standard error. "
            "That is more than chance explains, so at least one of the two is biased."
        )
    verdict = "Verdict: the two estimates differ by no more than chance explains"
    if (audit.plug_in_coverage or 1) < _MIN_COVERAGE:
        return f"{verdict}, but DoubleML's interval is likely to cover too seldom."
    if (audit.std_error or 0) > _MAX_STD_ERROR_RATIO * audit.plug_in_std_error:
        return f"{verdict}, but DoubleML's interval is too short."
    if (ratio := audit.plug_in_std_error / (audit.default_std_error or 1e-300)) > 2:
        return f"{verdict}, but DoubleML's standard error is {format_number(ratio, 2)} times ours."
    if min_coverage < audit.level - _MAX_HARMLESS_SHORTFALL:
        return f"{verdict}, but these data cannot rule out a bias that matters."
    return f"{verdict}."


def _describe_weights(audit: Audit) -> list[tuple[str, str]]:
    sizes, largest = [f"{size:,.0f}" for size in audit.effective_sizes], audit.largest_weights[0]
    worst = max(audit.balance, key=lambda item: abs(item.after))
    if audit.propensity_range is None:
        rows = [
            ("Treatment", f"the learner leaves {format_percent(audit.unexplained_share)} of its variance"),
            ("Effective size", f"{sizes[0]} rows"),
        ]
        gap = f"a correlation of {worst.after:.2f} with the treatment's residual"
    else:
        low, high = audit.propensity_range
        clipped = f", with {format_percent(audit.clipped_share)} at the clip" if audit.clipped_share else ""
        rows = [("Propensities", f"{low:.3f} to {high:.3f}{clipped}")]
        if audit.unmatched_share is not None:
            rows.append(
                (
                    "Overlap",
                    f"{format_percent(audit.unmatched_share)} of the target is beyond one arm's range",
                )
            )
        rows.append(("Effective sizes", f"{sizes[0]} controls and {sizes[1]} treated"))
        gap = f"the arms differ by {worst.after:.2f} sd"
    return [
        *rows,
        ("Worst balance", f"{worst.column}: {gap} ({worst.before:.2f} before)"),
        (
            "Largest weight",
            f"{largest.row}: {format_number(abs(largest.weight), 3)} times the mean, "
            f"and {format_percent(largest.share)} of all squared weights",
        ),
    ]


def _list_audit_notes(audit: Audit) -> list[str]:
    notes = [audit.no_std_error or "The exact error assumes an outcome that is linear in the covariates."]
    if audit.default_method == "spectral":
        notes.append(
            "Ours is the spectral method, which assumes two means that are linear in the covariates."
        )
    if audit.estimand in ESTIMANDS and audit.default_method not in ("aipw", None):
        notes.append("AIPW has too few rows, so we converted a partially linear estimate to this estimand.")
    if audit.repeats > 1:
        notes.append("Our figures are those of the middle repeat, or of the mean of the middle two.")
    if audit.reproduced is not None:
        models = (
            _describe_model(audit.reproduced, "outcome_", "linear"),
            _describe_model(audit.reproduced, "", audit.reproduced["treatment_model"]),
        )
        notes.append(
            "Our own fits give its predictions: {} for the outcome, and {} for the treatment.".format(*models)
        )
    if audit.plug_in_coverage is not None:
        notes.append(
            "For Gaussian covariates the calculator gives DoubleML's 95% interval, on one partition, "
            f"a coverage of {format_percent(audit.plug_in_coverage)}."
        )
    elif audit.what_if:
        notes.append(
            f"{audit.no_prediction} For uncorrelated Gaussian covariates, over the interval of their "
            f"confounding (estimated as {audit.what_if[0].confounding:.2f}), the calculator gives:"
        )
    else:
        notes.append(f"No predicted coverage. {audit.no_prediction}")
    return notes


def _describe_model(options: dict[str, float | str], prefix: str, kind: float | str) -> str:
    penalties = [
        f" with a {name} of {format_number(float(options[prefix + name]), 2)}"
        for name in ("ridge", "lasso")
        if prefix + name in options
    ]
    return f"{kind} regression{''.join(penalties)}"


def _format_scenarios(audit: Audit) -> str:
    rows = [(f"{item.nonzero:,}", "{:.0%} to {:.0%}".format(*item.coverage_range)) for item in audit.what_if]
    return format_table([("confounders", "coverage of 95%"), *rows], "rr") if rows else ""
