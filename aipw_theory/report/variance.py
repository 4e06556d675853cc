"""The text reports of `variance`, `threshold` and `fixed_point`, and their notes on reliability."""

import math
from typing import Any

import numpy as np

from aipw_theory.exceptions import WayOut
from aipw_theory.model.estimator import SCORES
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.report import design
from aipw_theory.report.design import format_array_report, format_treatment
from aipw_theory.theory.existence import Threshold
from aipw_theory.theory.fixed_point import FixedPoint
from aipw_theory.theory.limits import MAX_CLOSE_TAIL_SHARE, MIN_UNRELIABLE_TAIL_SHARE, FiniteSampleVariance
from aipw_theory.theory.result_fields import Check
from aipw_theory.theory.variance import MIN_SHRINKAGE, Alternative, MonteCarloError, Variance
from aipw_theory.utils.formatting import (
    MIN_DISPLAYED_SHARE,
    format_columns,
    format_number,
    format_percent,
    format_table,
    join_sections,
    wrap_paragraph,
    wrap_paragraphs,
)
lazy from aipw_theory.planning.recommendations import Advice

_FIVE_FOLD_SHARE = 0.8  # of the rows, which train each fit; a scheme with less has something to gain
RELIABILITY_MARKERS = {"low": "*", "unreliable": "**"}
RELIABILITY_DESCRIPTIONS = {
    "close": "expect a variance close to the asymptotic value",
    "low": "expect a somewhat larger variance than the asymptotic value",
    "unreliable": "do not trust the asymptotic variance: it differs widely between data sets",
}
MISSING_EFFECT_NOTE = (
    "No effect was given, so every figure below is for an effect of 0. Give `effect` for the bias and the "
    "coverage that your study would have."
)
SPECTRAL_NOTE = (
    "These figures assume that no column is selected, as with dense coefficients. Strong confounders are "
    "selected, which shortens the interval."
)

# Significant digits of a variance. At a given n, the finite-sample gap makes further digits meaningless.
_ASYMPTOTIC_DIGITS, _FINITE_SAMPLE_DIGITS = 8, 4
_FIXED_POINT_RANGE = (1e-3, 1e9)  # outside it a variance is printed with an exponent
_ARRAY_SHRINKAGE_NOTE = f"These designs lose a share of the effect, the shrinkage. {MISSING_EFFECT_NOTE}"

GRID_LEARNERS = {
    "fine": "LogisticRegressionCV(alphas=100, l1_ratios=[1], scoring='neg_log_loss')",
    "sklearn": "LogisticRegressionCV(l1_ratios=[1], scoring='neg_log_loss')",
}
_FIELD_DESCRIPTIONS = {
    "alpha": "the fitted coefficients centre on alpha times the true ones",
    "sigma": "a new row's fitted log-odds has noise of sd sigma * sqrt(kappa)",
    "prox_step": "V: a training row pulls its own log-odds by V times its residual",
    "fitted_intercept": "the fitted intercept's asymptotic value",
    "threshold": "the MLE exists for kappa below this",
}


def describe_scaling(shrinkage: float) -> str:
    """Return a phrase such as "shrinks the estimate by 30.0%"."""
    return f"{'shrinks' if shrinkage > 0 else 'inflates'} the estimate by {format_percent(abs(shrinkage))}"


def format_check(check: Check | None) -> str:
    """Return the outcome of the high-precision `check`, if there was one."""
    if check is None:
        return ""
    values = ", ".join(f"{name} = {value}" for name, value in check.values.items())
    return wrap_paragraph(f"Check: {check.digits} digits agree with mpmath, by a separate route ({values}).")


def list_basis_notes(basis: str | None, *, automatic_lasso: bool) -> list[str]:
    """Return notes on the source of the figures: our derivation, unless a `basis` is given."""
    notes = [f"Basis: {basis or 'our derivation, checked by simulation; not a published theorem'}."]
    if automatic_lasso:
        notes.append(
            "Cross-validation's lasso is taken as the one of least test loss. That leaves out the noise of a "
            "real choice, so its coverage is good to several points, not to one."
        )
    return notes


def list_lasso_alternative(advice: Advice | None) -> list[str]:
    """Return the paragraph on a result's `without_lasso`, if it has one."""
    return [f"The lasso's interval does not cover. {advice}"] if advice else []


def format_marker_legend(n: int | None, reliabilities: list[str | None]) -> list[str]:
    """Return a line for each marker that `reliabilities` put in a table."""
    return [
        f"{mark} At n = {n:,}, {RELIABILITY_DESCRIPTIONS[reliability]}."
        for reliability, mark in RELIABILITY_MARKERS.items()
        if reliability in reliabilities
    ]


def describe_reliability(result: Variance[float]) -> str:
    """Return the reliability of `result` at its n, the reason, and the usual remedies."""
    tail_share, reliability = result.tail_share or 0.0, result.reliability
    if not SCORES[result.score].has_weights:
        advice = "" if reliability == "close" else " `finite=True` simulates this n."
        return f"At n = {result.n:,}, {RELIABILITY_DESCRIPTIONS[reliability]}.{advice}"
    reason = (
        f"At n = {result.n:,} the tail share, the part of the squared weights that a few rows carry, "
        f"is {tail_share:.1%}"
    )
    if reliability == "close":
        return f"{reason}, so {RELIABILITY_DESCRIPTIONS[reliability]}."
    changes = []
    if tail_share >= MAX_CLOSE_TAIL_SHARE and not result.bias:
        changes.append("clipping or a larger penalty, which cost balance")
    if tail_share < (MIN_UNRELIABLE_TAIL_SHARE if reliability == "unreliable" else MAX_CLOSE_TAIL_SHARE):
        reason = f"At n = {result.n:,} least squares has few rows to spare"
        changes.append("fewer covariates, if they are not confounders")
    if result.p_over_n < _FIVE_FOLD_SHARE * result.kappa:
        changes.append("more folds, which cost time")
    remedies = f" The usual remedies, not tried here: {'; '.join(changes)}." if changes else ""
    return f"{reason}, so {RELIABILITY_DESCRIPTIONS[reliability]}.{remedies} `finite=True` simulates this n."


def describe_monte_carlo_error(error: MonteCarloError[float]) -> str:
    """Return the note on the `error` of a lasso on correlated covariates."""
    return (
        f"A lasso on correlated covariates is solved on fixed random draws. The Monte Carlo error is "
        f"{format_number(error.bias, 2)} in the bias, {format_number(error.variance, 2)} in the variance "
        f"and {format_number(error.plug_in_variance, 2)} in the plug-in variance."
    )


def format_finite_variance(finite: FiniteSampleVariance) -> str:
    """Return a simulated variance with its Monte Carlo error."""
    return f"{format_number(finite.variance)} +- {format_number(finite.std_error, 2)}"


def format_failure_rate(finite: FiniteSampleVariance) -> str:
    """Return the share of data sets that a simulated variance leaves out, if there are any."""
    rate = finite.failure_rate
    return f"no estimate in {format_percent(rate)}" if rate >= MIN_DISPLAYED_SHARE else ""


def format_variance_report(result: Variance[Any]) -> str:
    """Return the three variances, the parts of the true one, and its reliability."""
    if np.ndim(result.variance):
        optional = "lasso", "outcome_ridge", "outcome_lasso", "bias", "shrinkage"
        used = [name for name in optional if np.any(np.abs(getattr(result, name)) > 0)]
        return join_sections(
            wrap_paragraph(_ARRAY_SHRINKAGE_NOTE) if result.has_unknown_bias else "",
            format_array_report(
                result, "p_over_n", "kappa", "gamma", "ridge", *used, "variance", "inflation"
            ),
        )
    if result.is_spectral:
        notes = [SPECTRAL_NOTE, *list_basis_notes(None, automatic_lasso=False)]
        return join_sections(
            design.format_design(result), _format_spectral_section(result), wrap_paragraphs(notes)
        )
    simulated = ""
    if finite := result.finite:
        failures = format_failure_rate(finite)
        simulated = f"Simulated at n = {result.n:,}, the variance is {format_finite_variance(finite)}"
        simulated += f" ({failures} of the data sets)." if failures else "."
    shrinkage = _format_shrinkage_section(result)
    opening = design.format_design(result), _format_bias_section(result), _format_grid_section(result)
    return join_sections(
        *((shrinkage, *opening) if result.has_unknown_bias else (*opening, shrinkage)),
        _format_comparison(result),
        simulated,
        _format_five_fold_section(result),
        _format_decomposition(result),
        wrap_paragraphs(_list_notes(result)),
        format_check(result.check),
    )


def describe_shrinkage(result: Variance[float]) -> str:
    """Return a sentence on the share of the effect that the estimate loses or gains."""
    # With an outcome lasso the bias is not linear in the effect.
    effect = "a small effect" if result.outcome_lasso and not result.effect else "the effect"
    return f"This design {describe_scaling(result.shrinkage)} of {effect}."


def format_threshold_report(result: Threshold[Any]) -> str:
    """Return the threshold, and what it means in rows."""
    if np.ndim(result.threshold):
        return format_array_report(result, "gamma", "threshold")
    return join_sections(
        f"threshold = {result.threshold:.9g} at {format_treatment(result)}\n"
        "The logistic MLE exists when kappa, p over its training rows, is below this:\n"
        f"it needs more than {1 / result.threshold:.3g} training rows for each covariate.",
        format_check(result.check),
    )


def format_fixed_point_report(result: FixedPoint[Any]) -> str:
    """Return the constants of `result`, each with its meaning."""
    sparse = result.selected is not None
    if np.ndim(result.alpha):
        inputs = "kappa", "gamma", "ridge", *["lasso"] * sparse
        return format_array_report(result, *inputs, "alpha", "sigma", "prox_step", *["selected"] * sparse)
    rows = [(name, f"{getattr(result, name):.9g}", meaning) for name, meaning in _FIELD_DESCRIPTIONS.items()]
    if sparse:
        rows.insert(
            -1, ("selected", f"{result.selected:.6g}", "the number of fitted coefficients that are not 0")
        )
    rows.append(("residual", f"{result.residual:.0e}", "the largest relative error of the equations"))
    fit = design.format_logistic_fit(result, result.ridge, result.lasso)
    lines = [
        f"Fit: {fit}; kappa = {result.kappa:g} (p per training row)",
        f"Treatment: {format_treatment(result)}",
    ]
    if sparse:
        lines.append(
            f"Size: {result.n:,} rows, and {result.nonzero:,} true coefficients that are not 0 "
            f"(decay {result.decay:g}). This is our derivation, not a published theorem."
        )
    if covariates := design.format_spectrum(result):
        lines.append(
            f"Covariates: {covariates}. With a penalty, this is our derivation, not a published theorem."
        )
    return join_sections("\n".join(lines), format_table(rows, "lrl"), format_check(result.check))


def _format_spectral_section(result: Variance[float]) -> str:
    inflation = f"{format_number(result.inflation, 3)} times the classical"
    rows = [("Variance of sqrt(n) * (estimate - truth)", format_number(result.variance), inflation)]
    if result.n:
        width = 2 * compute_z_critical() * math.sqrt(result.plug_in_variance / result.n)
        coverage = f"it covers {format_percent(result.plug_in_coverage)}"
        rows.append(("Standard error", format_number(result.std_error), ""))
        rows.append(("Width of the 95% interval", format_number(width, 3), coverage))
    return format_table(
        [*rows, *[("Bias", format_number(result.bias, 3), "")] * bool(result.bias)], "lrl", indent=""
    )


def _format_shrinkage_section(result: Variance[float]) -> str:
    if not abs(result.shrinkage) >= MIN_SHRINKAGE:
        return ""
    notes = [describe_shrinkage(result)]
    if result.has_unknown_bias:
        notes[0] += f" {MISSING_EFFECT_NOTE}"
    if alternative := result.without_shrinkage:
        notes.append(f"For no shrinkage, use {_describe_alternative(alternative)}.")
    else:
        notes.append("No other scheme or score that was tried removes that.")
    return wrap_paragraphs(notes)


def _format_grid_section(result: Variance[float]) -> str:
    if (other := result.other_grid) is None:
        return ""
    rows = [
        (f"{grid}{' (this report)' * (row is result)}", format_percent(row.plug_in_coverage), learner)
        for grid, learner in GRID_LEARNERS.items()
        for row in [other if other.options["lasso_grid"] == grid else result]
    ]
    return f"Coverage depends on the `lasso_grid` of cross-validation:\n{format_table(rows, 'lrl')}"


def _format_five_fold_section(result: Variance[float]) -> str:
    alternative = result.five_fold
    if alternative is None or alternative == result.without_shrinkage:
        return ""
    return wrap_paragraph(
        f"No scheme was named, so this is the paper's three-way split, with a standard error of "
        f"{format_number(result.std_error)}. Most software uses {_describe_alternative(alternative)}."
    )


def _describe_alternative(alternative: Alternative) -> str:
    if alternative.std_error is None:
        figures = [f"the variance is then {format_number(alternative.variance)}"]
    else:
        figures = [f"the standard error is then {format_number(alternative.std_error)}"]
    if alternative.bias:
        figures.append(f"the bias is {format_number(alternative.bias)}")
    if abs(alternative.shrinkage) >= MIN_SHRINKAGE:
        figures.append(f"it {describe_scaling(alternative.shrinkage)} of the effect")
    elif not math.isnan(alternative.plug_in_coverage):
        figures.append(f"the usual 95% interval covers {format_percent(alternative.plug_in_coverage)}")
    caveat = " (unreliable at this n)" if alternative.reliability == "unreliable" else ""
    return f"{WayOut(alternative.label, alternative.options)}: {'; '.join(figures)}{caveat}"


def _format_comparison(result: Variance[float]) -> str:
    variances = result.variance, result.classical_variance, result.plug_in_variance
    names = (
        f"  true, {format_number(result.inflation, 3)} times the classical",
        "  classical formula",
        "  plug-in, as usual software reports",
    )
    coverages = result.coverage, result.classical_coverage, result.plug_in_coverage
    columns = {
        "Of sqrt(n) * (estimate - truth):": names,
        "variance": [_format_variance(value, value, result.n) for value in variances],
        "SE": [format_number((value / result.n) ** 0.5) for value in variances] if result.n else None,
        "true SE / SE": [format_number((result.variance / value) ** 0.5, 3) for value in variances],
        "covers at effect 0" if result.has_unknown_bias else "95% CI covers": [
            *map(format_percent, coverages)
        ],
    }
    return format_columns(columns, indent="")


def _format_bias_section(result: Variance[float]) -> str:
    if not (result.bias or result.pilot_range):
        return ""
    if not result.n:
        return wrap_paragraph(
            f"The estimate has a bias of {format_number(result.bias)}, which stays as n and p grow together. "
            "Give `n` for the root mean squared error, and for what each interval covers."
        )
    assert result.std_error is not None
    ratio = format_number(abs(result.bias) / result.std_error, 2)
    coverage = format_percent(result.plug_in_coverage)
    rows = [
        ("Bias", format_number(result.bias), f"{ratio} standard errors"),
        ("Root mean squared error", format_number(result.rmse)),
        ("The usual 95% interval covers", coverage, "every coverage counts the bias"),
    ]
    if ranges := result.pilot_range:
        label = "  over the pilot's uncertainty"
        rows.insert(1, (label, " to ".join(format_number(end, 2) for end in ranges["bias"])))
        rows.append((label, " to ".join(map(format_percent, ranges["plug_in_coverage"]))))
    return format_table(rows, "lrl", indent="")


def _format_decomposition(result: Variance[float]) -> str:
    classically = "; classically 0" if result.repeats == 1 else ""
    rows = [
        ("own", result.own, "each fold-wise estimate with itself"),
        ("within-pair", result.within_pair, "estimates scored on the same rows"),
        ("between-pair", result.between_pair, f"estimates scored on different rows{classically}"),
    ]
    if result.scheme == "three-way":
        rows += [
            ("  same propensity", result.between_same_propensity, ""),
            ("  same outcome", result.between_same_outcome, ""),
            ("  cyclic shifts", result.between_other, ""),
        ]
    shown = [(name, _format_variance(part, result.variance, result.n), note) for name, part, note in rows]
    return "The true variance is the sum of three parts:\n" + format_table(shown, "lrl")


def _list_notes(result: Variance[float]) -> list[str]:
    def format_share(threshold: float, ridge: float, lasso: float, model: str) -> str:
        lifted = ", lifted by the lasso" if lasso else ", lifted by ridge" if ridge else ""
        return f"{result.p_over_n / threshold:.0%} of {model} existence threshold ({threshold:.4g}{lifted})"

    notes, (control, treated) = [], result.imbalance
    if not np.isnan(control):
        notes.append(
            f"Imbalance: {control:.3g} (control), {treated:.3g} (treated); "
            "the worst bias per sd of unmodelled outcome."
        )
    if result.clip:
        notes.append(f"Clipping moves the propensity of {result.clipped_share:.2%} of the rows.")
    outcome_penalty = result.outcome_ridge, result.outcome_lasso
    shares = [format_share(result.least_squares_limit, *outcome_penalty, "least squares'")]
    if result.treatment_model == "logistic":
        shares.insert(0, format_share(result.mle_limit, result.ridge, result.lasso, "the MLE's"))
    notes.append(f"p/n is {' and '.join(shares)}.")
    if error := result.monte_carlo_error:
        notes.append(describe_monte_carlo_error(error))
    is_auto = result.lasso_is_auto or result.outcome_lasso_is_auto
    notes += list_basis_notes(result.basis, automatic_lasso=is_auto)
    return [*notes, describe_reliability(result)] if result.n else notes


def _format_variance(value: float, total: float, n: int | None) -> str:
    """Format `value` down to the last significant digit of `total`, so that the parts of a sum line up."""
    if math.isinf(value):
        return "over 1e308"
    digits = _FINITE_SAMPLE_DIGITS if n else _ASYMPTOTIC_DIGITS
    decimals = digits - 1 - int(f"{total:.{digits - 1}e}".partition("e")[2])
    rounded = round(value, decimals)
    if _FIXED_POINT_RANGE[0] <= total < _FIXED_POINT_RANGE[1]:
        return f"{rounded:z,.{max(decimals, 0)}f}"
    return f"{rounded:z.{digits}g}"
