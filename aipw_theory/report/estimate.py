"""The report of `estimate`, its description of the data, and its row table as a file."""

import math
from pathlib import Path

import pandas as pd

from aipw_theory.estimator.overlap import MAX_CLIPPED_SHARE
from aipw_theory.inference.config import DEFAULT_PRESET
from aipw_theory.inference.encoding import ABSORBED_REASON
from aipw_theory.inference.estimate import Estimate
from aipw_theory.model.estimator import ARMS, ESTIMANDS
from aipw_theory.numerics.intervals import format_interval_heading
from aipw_theory.preprocessing.study import RowsRead, StudyFigures
from aipw_theory.utils.formatting import (
    format_columns,
    format_list,
    format_number,
    format_percent,
    format_table,
    join_sections,
    wrap_paragraphs,
)

_MAX_BALANCE_ROWS = 5
_MAX_SELECTED = 30
_NOTABLE_SHARE = 0.05  # of the target or of the weights; a smaller share is common in random samples
_LARGE_SHARE = 0.2  # of the squared weights, for one row
_MIN_P_VALUE = 1e-4  # no interval's tail is accurate beyond it
_TITLES = {
    **{name: estimand.description.removeprefix("the ").capitalize() for name, estimand in ESTIMANDS.items()},
    "overlap": "Effect with overlap weights",
    "slope": "Slope on the treatment",
}
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def format_estimate_report(result: Estimate) -> str:
    """Format the effect, its warnings, the arms and the assumptions, and with `details` the diagnostics."""
    if result.adjustment == "spectral":
        method = [*describe_sample(result), *_describe_spectral_method(result)]
        return join_sections(wrap_paragraphs(_describe_effect(result)), wrap_paragraphs(method))
    sections = [
        wrap_paragraphs([*_describe_effect(result), *_list_warnings(result)]),
        _format_arms(result),
        wrap_paragraphs([*describe_sample(result), _describe_assumptions(result), *_list_notes(result)]),
    ]
    if result.details:
        series = [f"Series terms: {'; '.join(result.series_terms)}."] if result.series_terms else []
        notes = wrap_paragraphs([*series, _describe_other_errors(result), _describe_settings(result)])
        sections += [_format_largest_weights(result), _format_balance(result), notes]
    return join_sections(*sections)


def format_study(study: StudyFigures) -> str:
    """Describe the treatment, the outcome and the sample in a few lines."""
    treatment = f"The continuous treatment is {study.treatment!r}."
    if study.n_treated is not None:
        treatment = (
            f"Treated means {study.treatment!r} = {study.treated_value} ({study.n_treated:,} rows); "
            f"control is {study.control_value} ({study.n - study.n_treated:,} rows)."
        )
    return wrap_paragraphs([f"Outcome {study.outcome!r}. {treatment}", *describe_sample(study)])


def describe_sample(study: StudyFigures) -> list[str]:
    """List the sample size and the covariates, and a line for whatever was left out."""
    size = f"n = {study.n:,}, p = {study.p:,}, p/n = {study.p / study.n:.3g}"
    lines = [
        f"{size}. Covariates: {format_list(study.covariates)}."
        if study.p
        else f"n = {study.n:,}, with no covariates."
    ]
    if study.missing_outcome_rows:
        lines.append(
            f"{study.missing_outcome_rows:,} rows lack the outcome and stay in the target. This assumes "
            "that it is missing at random, given the covariates and the treatment."
        )
    if study.weightless_rows:
        lines.append(f"Left out {study.weightless_rows:,} rows with a weight or a frequency of 0.")
    return lines + describe_omissions(study, study.dropped_columns)


def describe_omissions(read: RowsRead, dropped_columns: dict[str, str]) -> list[str]:
    """List each reason that columns or rows were left out, and the values that were filled in."""
    lines = []
    for reason in dict.fromkeys(dropped_columns.values()):
        names = [name for name in dropped_columns if dropped_columns[name] == reason]
        lines.append(f"Left out as {reason}: {format_list(names)}.")
    if read.other_arm_rows:
        lines.append(f"Left out {read.other_arm_rows:,} rows of other arms.")
    if read.extra_rows:
        lines.append(f"Left out {read.extra_rows:,} rows of totals, means or further headers.")
    if read.dropped_rows:
        lines.append(
            f"Dropped {read.dropped_rows:,} rows with a missing value ({_format_counts(read.missing)})."
        )
    if read.filled:
        lines.append(
            f"Kept the rows with a missing covariate ({_format_counts(read.filled)}). A category gets "
            "a level for them, and a number is filled with its mean and gets an indicator. In a "
            "randomised trial that adds no bias. Otherwise it assumes that a value which was not recorded "
            "did not also drive the treatment."
        )
    return lines


def write_rows(rows: pd.DataFrame, path: Path) -> None:
    """Write `rows` as CSV, index first. A label that a spreadsheet would evaluate gets an apostrophe."""
    labels = pd.DataFrame({level: rows.index.get_level_values(level) for level in range(rows.index.nlevels)})
    labels.columns = pd.Index([_escape_formula("row" if name is None else name) for name in rows.index.names])
    values = rows.reset_index(drop=True).astype({"treated": "Int8"} if "treated" in rows else {})
    pd.concat([labels.map(_escape_formula), values], axis=1).to_csv(path, index=False, lineterminator="\r\n")


def format_headline(name: str, value: float, ci: tuple[float, float], level: float) -> str:
    """Format the estimate `value` with its interval `ci` at `level`."""
    return f"{name}: {format_number(value, 5)} ({format_interval_heading(level)} {_format_ci(ci)})"


def describe_nonlinear_step(
    features: tuple[str, ...], boosted: bool, shift: float, series_count: int = 0
) -> str:
    """Describe what was added to the linear models, and the resulting `shift` of the estimate."""
    added = list(dict.fromkeys(features))
    if series_count:
        added.append(f"{series_count} untested series terms, which `details` lists")
    if boosted:
        added.append("boosted trees")
    if not added:
        return "The nonlinear step added no terms."
    return f"The nonlinear step added: {'; '.join(added)}. It moved the estimate by {shift:+.3g}."


def _format_counts(counts: dict[str, int]) -> str:
    return "by column: " + format_list([f"{name} {count:,}" for name, count in counts.items()])


def _format_ci(ci: tuple[float, float]) -> str:
    return " to ".join(map(format_number, ci))


def _describe_effect(result: Estimate) -> list[str]:
    degrees_of_freedom = f"{result.degrees_of_freedom:,.{0 if result.degrees_of_freedom > 20 else 1}f}"
    design = ""
    if result.multiway:
        design = f", clustered separately by {_format_names(result.cluster_column)}"
    elif result.replicates:
        design = f", from {result.replicates:,} replicate weights"
    elif result.clusters:
        design = f", from {result.clusters:,} clusters of {_format_names(result.cluster_column)}"
    p_value = f"p < {_MIN_P_VALUE:g}" if result.p_value < _MIN_P_VALUE else f"p = {result.p_value:.2g}"
    weighted = f" Rows are weighted by {result.weights_column!r}." if result.weights_column else ""
    unadjusted = f" Unadjusted, it is {format_number(result.unadjusted)}." if result.p else ""
    lines = [
        format_headline(_TITLES[result.estimand], result.ate, result.ci, result.level),
        f"Standard error {format_number(result.std_error)}, on {degrees_of_freedom} degrees of freedom"
        f"{design}; {p_value}. Interval: {_get_interval_name(result)}.",
        _describe_estimand(result) + weighted + unadjusted,
    ]
    if result.imputations:
        lines.append(
            f"Rubin's rules pool the {result.imputations:,} imputations in {result.imputation_column!r}. "
            "The counts and diagnostics below are the first one's."
        )
    if result.frequency_column:
        lines.append(f"Each row counts as often as {result.frequency_column!r} says.")
    if result.risk_ratio is not None and result.risk_ratio_ci is not None:
        lines.append(f"Risk ratio: {format_number(result.risk_ratio)} ({_format_ci(result.risk_ratio_ci)}).")
    return lines


def _describe_spectral_method(result: Estimate) -> list[str]:
    fixed_effects = f" Fixed effects: {format_list(result.fixed_effects)}." if result.fixed_effects else ""
    selected = format_list(result.selected, _MAX_SELECTED) or "none"
    return [
        f"Selected and projected out: {selected}.{fixed_effects} The spectral method estimates the "
        "confounding by the other covariates, and subtracts it. It is our derivation, checked by simulation.",
        "This assumes that the covariates hold every confounder and nothing caused by the treatment, that "
        f"{'clusters' if result.clusters else 'rows'} are independent, and that both means are linear. What "
        "the selection missed must not be concentrated in the covariates' directions of least variance.",
    ]


def _get_interval_name(result: Estimate) -> str:
    if result.adjustment == "spectral":
        return "quasi-posterior"
    if result.skewed:
        return "gamma" if result.dose is None else "skewness-corrected"
    return "Student t" if result.risk_ratio is None else "Newcombe"


def _describe_estimand(result: Estimate) -> str:
    """Name the outcome, the contrast and the target population."""
    if result.n_treated is None:
        return (
            f"It is the change in {result.outcome!r} for one unit more of {result.treatment!r}. Where that "
            "varies, rows count by the variance of their treatment given the covariates."
        )
    treated, control = result.treated_value, result.control_value
    targets = {
        "ate": "over the rows with either" if result.other_arm_rows else "over all rows",
        "att": f"among the rows with {treated}",
        "atc": f"among the rows with {control}",
        "overlap": "among rows that could have had either. A row with a propensity e counts by e(1 - e), "
        "so this need not be the average effect",
    }
    return (
        f"It is the effect on {result.outcome!r} of {result.treatment!r} = {treated} against {control}, "
        f"{targets[result.estimand]}."
    )


def _format_names(columns: str | tuple[str, ...] | None) -> str:
    return " and ".join(map(repr, columns)) if isinstance(columns, tuple) else repr(columns)


def _list_warnings(result: Estimate) -> list[str]:
    """List the warnings that are printed beside the estimate."""
    notes = []
    if result.skewed:
        notes.append("The outcome is too skewed for a symmetric interval.")
    if result.unmatched_share is None and result.clipped_share > MAX_CLIPPED_SHARE:
        notes.append(
            "The arms hardly overlap, so this is mostly an extrapolation. Without `like` that is checked."
        )
    elif result.clipped_share > _NOTABLE_SHARE:
        notes.append(
            f"{result.clipped_share:.0%} of the target's rows have a clipped propensity. For them the "
            "estimate depends on the outcome model."
        )
    if result.unmatched_share is not None and result.unmatched_share > _NOTABLE_SHARE:
        notes.append(
            f"{result.unmatched_share:.0%} of the target's rows lie beyond one arm's range of propensities. "
            "For them the outcome model extrapolates, and the interval is wider for that."
        )
    if (largest := result.largest_weights[0]).share > _LARGE_SHARE and largest.share * result.n > 10:
        notes.append(
            f"The estimate depends on {largest.row}, which has {largest.share:.0%} of the squared weights."
        )
    if result.negative_share is not None and result.negative_share > _NOTABLE_SHARE:
        notes.append(
            f"{result.negative_share:.0%} of one arm's weight is negative, because the outcome model "
            "extrapolates to balance the covariates."
        )
    return notes


def _format_arms(result: Estimate) -> str:
    rows = [["", "rows", "effective size"]]
    if (treatment := result.dose) is not None:
        rows[0] += ["mean", "sd", "sd given the covariates"]
        moments = map(format_number, (treatment.mean, treatment.sd, treatment.residual_sd))
        rows.append(["treatment", f"{result.n:,}", f"{treatment.effective_size:,.0f}", *moments])
    else:
        rows[0] += (
            ["adjusted mean"] if result.risk_ratio is None else ["events", "adjusted risk", "from", "to"]
        )
    for arm in result.arms:
        mean = format_number(arm.mean)
        cells = [mean] if arm.events is None else [f"{arm.events:,}", mean, *map(format_number, arm.ci)]
        rows.append([arm.arm, f"{arm.rows:,}", f"{arm.effective_size:,.0f}", *cells])
    return format_table(rows, "l".ljust(len(rows[0]), "r"), indent="")


def _describe_assumptions(result: Estimate) -> str:
    units = "clusters" if result.clusters or result.replicates else "rows"
    if result.propensity or not (result.p or ABSORBED_REASON in result.dropped_columns.values()):
        given = ", with the given propensities" if result.propensity_column else ""
        return f"This assumes random assignment{given}, and that {units} are independent."
    shape = "linear" if result.linear else "close to its fitted shape"
    treatment = "the log-odds of treatment" if result.treatment_model == "logistic" else "the treatment's"
    overlap = common = ""
    if result.score == "aipw":
        overlap = "that the target's rows could have been in either arm, "
        if result.outcome_model == "pooled" and not result.propensity_column:
            common = " The pooled model assumes a common effect for all rows."
    return (
        "This assumes that the covariates hold every confounder and nothing caused by the treatment, "
        f"{overlap}that {units} are independent, and that the outcome's mean or {treatment} is "
        f"{shape}.{common}"
    )


def _list_notes(result: Estimate) -> list[str]:
    notes = []
    if (features := result.propensity_features + result.outcome_features) or result.boosted:
        added = describe_nonlinear_step(
            features, result.boosted, result.nonlinear_shift, len(result.series_terms)
        )
        notes.append(
            f"{added} Without it: {format_number(result.linear_ate, 5)} ({_format_ci(result.linear_ci)})."
        )
    if result.prognostic_scores:
        notes.append(
            "Least squares on all the covariates would inflate the weights, so one pooled regression adjusts "
            "for two prognostic scores instead: cross-fitted ridge and lasso predictions of the outcome."
        )
    elif (result.propensity or result.propensity_column) and result.outcome_model == "pooled":
        notes.append("The outcome model is pooled. With a known propensity, that keeps the estimand.")
    if result.repeat_sd is not None:
        notes.append(
            f"The {result.repeats:,} repeats' estimates have an sd of {format_number(result.repeat_sd, 3)}."
        )
    if result.ridge is not None and math.isinf(result.ridge):
        notes.append("The propensity is constant, so the estimate depends on the outcome model alone.")
    if result.separated_rows:
        notes.append(
            f"Separation in a training fold: the covariates fix the arm of up to {result.separated_rows:,} "
            "rows, and rows like them get a propensity at the clip."
        )
    for arm in ARMS:
        if names := list(dict.fromkeys(item.column for item in result.unbalanced if item.arm == arm)):
            notes.append(
                f"The {arm} arm alone cannot balance {format_list(names, 6)}. Those coefficients come from "
                "both arms together, which assumes the common effect for such rows."
            )
    if result.like != DEFAULT_PRESET:
        notes.append(
            f"With the settings of {result.like}. The plug-in interval is {_format_ci(result.plug_in_ci)}."
        )
    if result.like == "teffects":
        notes.append("statsmodels reports a stacked GMM error, which is neither that one nor ours.")
    if result.like == "r-aipw" and result.risk_ratio is not None:
        notes.append("R's AIPW fits a 0/1 outcome by logistic regression, so its estimate is not this one.")
    return notes


def _describe_other_errors(result: Estimate) -> str:
    prediction = (
        f"The calculator predicts {format_number(result.predicted_std_error)}."
        if result.no_prediction is None
        else f"The calculator has no prediction. {result.no_prediction}"
    )
    return f"The plug-in standard error would be {format_number(result.plug_in_std_error)}. {prediction}"


def _format_largest_weights(result: Estimate) -> str:
    items = result.largest_weights
    columns = {
        "Largest weights": [item.row + (f", {item.arm}" if item.arm else "") for item in items],
        "times the mean": [f"{item.weight:.1f}" for item in items],
        "share of squares": [format_percent(item.share) for item in items],
    }
    return format_columns(columns, indent="")


def _format_balance(result: Estimate) -> str:
    worst = sorted(result.balance, key=lambda item: -abs(item.before))[:_MAX_BALANCE_ROWS]
    columns = {
        "Largest differences": [item.column for item in worst],
        "control mean": [format_number(item.control_mean) for item in worst],
        "treated mean": [format_number(item.treated_mean) for item in worst],
        "gap, in sd": [f"{item.before:z.3f}" for item in worst],
        "under the propensity": [f"{item.propensity_only:z.3f}" for item in worst],
    }
    return format_columns(columns, indent="") if worst else ""


def _describe_settings(result: Estimate) -> str:
    if result.scheme == "none":
        scheme = "No cross-fitting"
    elif result.fold_column:
        scheme = f"Scheme: {result.scheme}, from column {result.fold_column!r}"
    else:
        strata = "stratified by treatment" if result.stratified else "not stratified"
        scheme = f"Scheme: {result.scheme}, {strata}"
    if result.treatment_model == "linear":
        fit = "least squares"
    elif result.ridge is None:
        fit = str(result.propensity or f"from column {result.propensity_column!r}")
    elif result.ridge:
        tuned = " (least leave-one-out log-loss)" if result.ridge_is_tuned else ""
        fit = f"logistic, ridge {result.ridge:.3g}{tuned}"
    else:
        fit = "logistic MLE"
    clip = (
        f"clipped at {result.clip:.3g} ({format_percent(result.clipped_share)} of the target)"
        if result.clip
        else "not clipped"
    )
    normalised = "; normalised weights" if result.normalize else ""
    models = f"Propensity: {fit}; {clip}{normalised}. Outcome: {result.outcome_model} least squares."
    if result.score != "aipw":
        models = f"The partially linear score. Treatment: {fit}. Outcome: least squares."
    step = "off" if result.linear else "on"
    return (
        f"{scheme}, seed {result.seed}. {models} The nonlinear step is {step}. aipw-theory {result.version}."
    )


def _escape_formula(label: object) -> object:
    is_formula = isinstance(label, str) and label.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{label}" if is_formula else label
