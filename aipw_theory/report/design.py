"""A design as text: its summary in a report, and the report of `calibrate`, which estimates one."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from aipw_theory.model.design_file import MAX_PILOT_GAMMA
from aipw_theory.model.estimator import ARMS, ESTIMANDS, SCORES
from aipw_theory.theory.result_fields import DesignResult, SpectrumResult, TreatmentResult
from aipw_theory.utils.formatting import (
    format_number,
    format_percent,
    format_table,
    join_sections,
    wrap_paragraphs,
)
lazy from aipw_theory.inference.calibration.calibrate import Calibration
lazy from aipw_theory.report.estimate import format_study

RIDGE_CAVEAT = "for uncorrelated covariates of unit variance"
IMBALANCE_NOTE = (
    "Imbalance says how far an arm's weights are from standing for the whole target: a part of the outcome "
    "with sd v that its model misses can bias that arm's mean by v times as much."
)
_SCORE_LABELS = {"partially-linear": "partially linear, as in DoubleMLPLR"}
_MAX_ARRAY_ROWS = 10
_BINARY_PARAMETERS = {
    "gamma": "sd of the true log-odds of treatment",
    "intercept": "mean of the true log-odds",
    "sigma0": "noise sd of the controls",
    "sigma1": "noise sd of the treated",
    "effect_sd": "sd of the effect over rows",
    "outcome_sd": "sd of the outcome's linear part",
    "confounding": "its correlation with the log-odds",
}
_CONTINUOUS_PARAMETERS = {
    "gamma": "sd of the treatment's linear part",
    "treatment_sd": "sd of the treatment, given the covariates",
    "sigma0": "noise sd, with rows weighted as in the slope",
    "outcome_sd": _BINARY_PARAMETERS["outcome_sd"],
    "confounding": "its correlation with the treatment's",
}
_OPTIONAL_PARAMETERS = {
    "nonzero": "effective number of confounders, for a lasso",
    "risk": "the controls' risk, which sets the noise",
    "design_effect": "the pilot's own variance, over the calculator's",
}
_METHODS = {
    "sloe": "leave-one-out predictions",
    "moments": "moments, as the MLE is absent or unstable",
    "components": "variance components, as there are too few rows for a regression",
}


def format_treatment(result: TreatmentResult[float]) -> str:
    """Describe the true treatment model of `result` in a line."""
    intercept = f" (intercept {result.intercept:.4g})" if result.intercept else ""
    share = format_percent(result.treated_share)
    return f"gamma = {result.gamma:g} (sd of the true log-odds), {share} treated{intercept}"


def format_imbalance(imbalance: float) -> str:
    """Format `imbalance`, with rounding error shown as 0."""
    return format_number(round(imbalance, 9), 3)


def format_spectrum(result: SpectrumResult[float]) -> str:
    """Describe the covariates of `result` in a line, which is empty if they are uncorrelated."""
    alignment = result.alignment
    signal = "each with its share of the signal" if alignment is None else f"alignment {alignment:.3g}"
    if values := result.eigenvalues:
        return f"{len(values):,} eigenvalues from {min(values):.3g} to {max(values):.3g}; {signal}"
    return f"correlation {result.correlation:g}^|i - j|; {signal}" if result.correlation else ""


def format_logistic_fit(
    result: SpectrumResult[float], ridge: float | None, lasso: float | None, automatic: Collection[str] = ()
) -> str:
    """Describe one logistic fit in a line. The penalties are as for `_format_penalty`."""
    if not (penalty := _format_penalty(ridge, lasso, automatic, "log-loss")):
        model = "logistic MLE"
    elif math.inf in (ridge, lasso):
        model = f"a constant ({penalty})"
    else:
        has_caveat = result.correlation == 0 and lasso == 0  # a lasso's caveat is in the Covariates row
        model = f"logistic with {penalty}" + (f", {RIDGE_CAVEAT}" if has_caveat else "")
    return model if result.fit_intercept else f"{model}; no intercept"


def format_design(
    result: DesignResult[float], *, scheme: bool = True, tuned: Collection[str] = (), effect: bool = True
) -> str:
    """Describe the design of `result`, except what a report varies: `scheme`, `tuned` or `effect`."""
    rows, size = {}, f"p/n = {result.p_over_n:.4g} (whole sample)"
    is_linear = result.treatment_model == "linear"
    if scheme:
        sizes = result.fold_sizes
        unequal = f", folds of {min(sizes):.1%} to {max(sizes):.1%}" if max(sizes) > min(sizes) else ""
        rows["Scheme"] = "no cross-fitting" if result.scheme == "none" else result.scheme + unequal
        model = "treatment model's" if is_linear else "propensity"
        size += f", kappa = {result.kappa:.4g} (per {model} training set)"
    rows["Score"] = _SCORE_LABELS.get(result.score, "")
    rows["Estimand"] = "" if result.estimand == "ate" else ESTIMANDS[result.estimand].description
    rows["Size"] = f"{size}, n = {result.n:,}" if result.n else size
    if result.design_effect != 1:
        rows["Sampling"] = f"design effect {result.design_effect:.4g}, which every variance here allows for"
    rows["Covariates"] = "; ".join(filter(None, (format_spectrum(result), _format_sparsity(result))))
    rows["Treatment"], noise = format_treatment(result), f"{result.sigma0:.4g}"
    if sd := result.treatment_sd:
        rows["Treatment"] = f"continuous; gamma = {result.gamma:g} (sd of its linear part), noise sd {sd:g}"
    else:
        noise += f" (control), {result.sigma1:.4g} (treated)"

    automatic = {name for name in ("ridge", "lasso", "outcome_lasso") if getattr(result, f"{name}_is_auto")}
    varied = {*tuned, *(() if scheme else automatic)}  # an automatic penalty changes with the scheme
    automatic -= {*tuned}
    ridge, lasso, outcome_ridge, outcome_lasso = (
        None if name in varied else getattr(result, name)
        for name in ("ridge", "lasso", "outcome_ridge", "outcome_lasso")
    )
    rows["Its fit" if is_linear else "Propensity"] = _format_treatment_fit(result, ridge, lasso, automatic)
    if result.risk is not None:
        control, treated = 100 * result.risk, 100 * (result.risk + result.effect)
        rows["Risk"] = f"{control:.4g}% (control), {treated:.4g}% (treated)"
    elif SCORES[result.score].depends_on_effect and effect:
        value = f"{result.effect:.4g}" if result.effect_is_given or result.effect else "not given, so 0"
        rows["Effect"] = f"{value}; this score's bias can depend on it"
    elif result.effect and effect:
        rows["Effect"] = f"{result.effect:.4g}, which changes the variance only for a 0/1 outcome (`risk`)"
    rows["Outcome"] = f"noise sd {noise}; effect sd {result.effect_sd:.4g}"
    penalty = _format_penalty(outcome_ridge, outcome_lasso, ["lasso"] * ("outcome_lasso" in automatic))
    if outcome_lasso and abs(result.treated_outcome_lasso - outcome_lasso) > 0:
        penalty += f" ({result.treated_outcome_lasso:.4g} for the treated)"
    rows["Its model"] = _format_outcome_fit(result, penalty)
    if result.is_spectral:
        rows["Score"] = "partially linear, by the spectral method of estimate"
        rows["Outcome"] += f"; outcome sd {result.outcome_sd:.4g}, confounding {result.confounding:.3g}"
        rows |= dict.fromkeys(("Its fit", "Propensity", "Effect"), "")
    return format_table([row for row in rows.items() if row[1]], "ll", indent="")


def format_calibration_report(result: Calibration) -> str:
    """Format each estimated parameter with its interval, and the assumptions."""
    descriptions = _BINARY_PARAMETERS if result.treatment_sd is None else _CONTINUOUS_PARAMETERS
    rows = [
        (
            name,
            format_number(getattr(result, name)),
            " to ".join(format_number(end, 3) for end in result.intervals.get(name, ())),
            description,
        )
        for name, description in (descriptions | _OPTIONAL_PARAMETERS).items()
        if name in descriptions or name in result.intervals
    ]
    return join_sections(
        format_study(result),
        format_table([("", "estimate", "95% interval"), *rows], "lrrl"),
        wrap_paragraphs(_list_calibration_notes(result)),
    )


def format_array_report(result: Any, *names: str) -> str:
    """Tabulate the first rows of the fields `names` of an array `result`, and count its failures."""
    columns = [getattr(result, name) for name in names]
    count, failures = columns[0].size, Counter(np.ravel(result.status).tolist())
    del failures["ok"]
    rows = [
        [format_number(column.flat[i], 6) for column in columns] for i in range(min(count, _MAX_ARRAY_ROWS))
    ]
    truncation = f"; the first {len(rows)}" if count > len(rows) else ""
    return join_sections(
        f"{count:,} designs of shape {columns[0].shape}{truncation}:",
        format_table([names, *rows], "r" * len(names)),
        "\n".join(f"No answer at {total:,}: {status}." for status, total in failures.items()),
    )


def _format_penalty(
    ridge: float | None, lasso: float | None, automatic: Collection[str], loss: str = "test error"
) -> str:
    """Return text such as "lasso = 0.1 and ridge = 0.2", which is empty if there is no penalty.

    A strength is None where the report varies it. Those named in `automatic` minimise `loss`.
    """
    parts = []
    for name, value in (("lasso", lasso), ("ridge", ridge)):
        if value is not None and math.isnan(value):  # a simulation with no asymptotic theory to resolve it
            parts.append(f"{name} chosen by cross-validation")
        elif value != 0:
            number = "" if value is None else f" = {value:.4g}"
            parts.append(name + number + (f" of least {loss}" if name in automatic else ""))
    return " and ".join(parts)


def _format_treatment_fit(
    result: DesignResult[float], ridge: float | None, lasso: float | None, automatic: Collection[str]
) -> str:
    if result.treatment_model == "logistic":
        parts = [format_logistic_fit(result, ridge, lasso, automatic)]
    elif penalty := _format_penalty(ridge, lasso, automatic):
        parts = [f"a constant ({penalty})" if math.inf in (ridge, lasso) else f"linear with {penalty}"]
    else:
        parts = ["least squares"]
    if result.clip:
        parts.append(f"clipped at {result.clip:.{3 if result.clip_is_auto else 6}g}")
    if result.normalize:
        parts.append("normalised weights")
    return "; ".join(parts)


def _format_outcome_fit(result: DesignResult[float], penalty: str) -> str:
    is_pooled = result.outcome_model == "pooled"
    if not penalty:
        return "least squares on both arms together" if is_pooled else ""
    rows = "in each arm" if SCORES[result.score].has_arms else "on all rows"
    signal = f"outcome sd {result.outcome_sd:.4g}, confounding {result.confounding:.3g}"
    return f"{penalty}, {'on both arms together' if is_pooled else rows}; {signal}"


def _format_sparsity(result: DesignResult[float]) -> str:
    if (count := result.nonzero) is None:
        return ""
    sizes = f"falling as 1/j^{result.decay:g}" if result.decay else "of equal size"
    caveat = "uncorrelated, of unit variance; " if result.correlation == 0 else ""
    return f"{caveat}{count:,} confounder{'s' * (count > 1)}, with coefficients {sizes}"


def _list_treatment_notes(result: Calibration) -> list[str]:
    if result.n_treated is None:
        return [
            f"An effect is then the change in {result.outcome!r} for one unit more of {result.treatment!r}."
        ]
    notes = [f"gamma is estimated from {_METHODS[result.gamma_method]}, for roughly Gaussian log-odds."]
    if result.gamma >= MAX_PILOT_GAMMA:
        notes.append("The treatment is all but determined by the covariates, so gamma is only a lower bound.")
    if result.gamma_method == "components":
        notes.append("The calculator takes effect_sd as 0 unless you give it.")
    elif result.effect_sd is None:
        small = [
            arm
            for arm, rows in zip(ARMS, (result.n - result.n_treated, result.n_treated), strict=True)
            if rows <= result.p + 1
        ]
        notes.append(
            f"Least squares has too few rows in the {' and the '.join(small)} arm. "
            "The noise there assumes coefficients little related to the principal components, "
            "and the calculator takes effect_sd as 0 unless you give it."
        )
    return notes


def _list_calibration_notes(result: Calibration) -> list[str]:
    notes = _list_treatment_notes(result)
    if result.clusters:
        notes.append(f"There are {result.clusters:,} clusters, of {result.cluster_size:.4g} rows on average.")
    if result.design_effect:
        notes.append(
            "The design effect holds for a study with clusters, weights and overlap like these. "
            "The other intervals allow for it only roughly."
        )
    how = "by default" if result.score == "aipw" else "with this score"
    if result.gamma_method == "components":
        how = "with `score='partially-linear'`"
        notes.append("The estimates assume coefficients that do not oppose the covariates' correlations.")
    spectrum = "That is little enough to treat them as uncorrelated."
    if result.correlated:
        spectrum = (
            f"Their eigenvalues run from {min(result.eigenvalues):.2g} to {max(result.eigenvalues):.3g}, "
            f"with alignment {result.alignment:.2g}."
        )
    return [
        *notes,
        f"The typical correlation of two covariates is {result.correlation:.2g}. {spectrum}",
        "Save this as JSON, and pass it to variance, compare, tune or plan as `design`. "
        f"They then describe what estimate does {how}. For cross-validated lassos add "
        "`like='doubleml'` `lasso='auto'` `outcome_lasso='auto'`.",
    ]
