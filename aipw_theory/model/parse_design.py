"""Parsing of the design options, none of which is None, into a validated design. Other keys are ignored."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from aipw_theory.exceptions import InputError, WayOut, format_option
from aipw_theory.model.binary_outcome import with_effect
from aipw_theory.model.design import (
    UNCORRELATED,
    Outcome,
    Population,
    Sparsity,
    Spectrum,
    Treatment,
    UnresolvedDesign,
    UnsizedDesign,
    broadcast_shape,
    make_aligned_spectrum,
    make_banded_spectrum,
)
from aipw_theory.model.estimator import (
    ESTIMANDS,
    NO_PENALTY,
    TUNED_RIDGE,
    Estimator,
    OutcomeFit,
    Penalty,
    PropensityFit,
    TunedPenalty,
    apply_preset,
    get_score,
)
from aipw_theory.model.options import (
    MAX_RATIO,
    MAX_SCALE,
    MIN_RATIO,
    MIN_SHARE,
    PAPER_EFFECT_OPTIONS,
    get_option_value,
)
from aipw_theory.model.scheme import resolve_scheme
from aipw_theory.numerics.logistic_integrals import compute_treated_share, solve_intercept
from aipw_theory.utils.arrays import Array, FloatOrArray, unwrap_scalar
from aipw_theory.utils.validation import check_exclusive, check_number, check_numbers, quote_option

MAX_GAMMA = 50.0  # from about 37 the classical variance overflows a float
MAX_EIGENVALUES = 5000  # a call's time grows with their number
MAX_EIGENVALUE_RATIO = 1e8  # beyond it, half of a float's digits are lost to collinearity
SPECTRUM_OPTIONS = ("correlation", "eigenvalues", "eigenvalue_shares", "alignment", "signal_shares")
# The scheme labels that reports print, and the qualifiers that follow them, with the options that they imply.
_SCHEME_LABELS: dict[str, dict[str, Any]] = {
    "no cross-fitting": {"scheme": "none"},
    "regression adjustment": {"scheme": "none", "ridge": math.inf, "clip": 0},
}
_SCHEME_QUALIFIERS: dict[str, dict[str, Any]] = {
    "as given": {},
    "pooled outcome model": {"outcome_model": "pooled"},
} | {estimand.description.removeprefix("the "): {"estimand": name} for name, estimand in ESTIMANDS.items()}


def resolve_design(options: Mapping[str, Any], *, arrays: bool = False) -> UnresolvedDesign:
    """Return the design that `options` describe. With `arrays`, those that broadcast may be arrays."""
    unsized = resolve_unsized_design(options)
    n, p = get_option_value(options, "n"), get_option_value(options, "p")
    p_over_n = get_option_value(options, "p_over_n")
    if "kappa" in options:
        p_over_n = get_option_value(options, "kappa") * unsized.estimator.scheme.mean_training_share
    elif p and n:
        p_over_n = check_number("p/n", p / n, MIN_RATIO, MAX_RATIO)
    elif p_over_n is None:
        raise InputError("Give the number of covariates as `kappa`, as `p_over_n`, or as `p` with `n`.")
    design = UnresolvedDesign(**vars(unsized), p_over_n=p_over_n, n=n)
    if design.shape and not arrays:
        require_single_design(design)
    check_covariate_count(design)
    return design


def resolve_unsized_design(options: Mapping[str, Any]) -> UnsizedDesign:
    """Return the design that `options` describe, without its size."""
    estimator = resolve_estimator(options)
    population = Population(
        treatment=resolve_treatment(options),
        spectrum=resolve_spectrum(options),
        outcome=_resolve_outcome(options),
        design_effect=get_option_value(options, "design_effect"),
        sparsity=_resolve_sparsity(options, is_required=estimator.has_lasso),
    )
    if "effect" in options or "risk" in options:
        population = with_effect(population, estimator.estimand, get_option_value(options, "effect"))
    design = UnsizedDesign(population=population, estimator=estimator)
    if np.count_nonzero(estimator.outcome.penalty.is_active):
        require_outcome_coefficients(design)
    return design


def resolve_estimator(options: Mapping[str, Any]) -> Estimator:
    """Return the estimator that `options` describe, for the calculator or for data."""
    options = apply_preset(_expand_scheme_label(options))
    estimator = Estimator(
        scheme=resolve_scheme(*map(options.get, ("scheme", "folds", "repeats", "fold_sizes"))),
        propensity=_resolve_propensity_fit(options),
        outcome=OutcomeFit(
            model=get_option_value(options, "outcome_model"), penalty=_resolve_penalty(options, "outcome_")
        ),
        estimand=ESTIMANDS[get_option_value(options, "estimand")],
        stratified=options.get("stratified", True),
        score=get_score(options),
        balanced=options.get("balanced", False),
    )
    for name in estimator.score.unused_options:
        if name in options and options[name] != (get_option_value({}, name) or False):
            raise InputError(
                f"{format_option(name, options[name])} does not combine with "
                f"{format_option('score', estimator.score.name)}, "
                "which has no inverse weights and one outcome model. Leave out one of the two."
            )
    if estimator.score.has_weights and estimator.propensity.model == "linear":
        subject = "A continuous treatment" if "treatment_sd" in options else "A linear treatment model"
        raise InputError(
            f"{subject} has no propensity for AIPW to divide by.",
            [WayOut("the partially linear model", {"score": "partially-linear"})],
        )
    return estimator


def resolve_fit_intercept(options: Mapping[str, Any]) -> bool:
    """Return whether the propensity model has an intercept, from either form of the option."""
    name = "fit_intercept"
    return get_option_value(options, name) if name in options else not get_option_value(options, f"no_{name}")


def resolve_treatment(options: Mapping[str, Any]) -> Treatment:
    """Return the true treatment model that `options` describe."""
    if "gamma" not in options:
        raise InputError("Give `gamma`, the standard deviation of the true log-odds of treatment.")
    intercept, sd = get_option_value(options, "intercept"), get_option_value(options, "treatment_sd")
    gamma = unwrap_scalar(check_numbers("gamma", options["gamma"], 0, MAX_GAMMA * (sd or 1)))
    broadcast_shape(gamma)  # checks the size before the quadrature below
    if sd is not None:
        check_exclusive(options, "treatment_sd", "intercept", "treated_share", "risk")
        return Treatment(gamma=gamma, intercept=0.0, treated_share=math.nan, sd=sd)
    if "treated_share" in options:
        return make_treatment_with_share(gamma, get_option_value(options, "treated_share"))
    if not intercept:
        return Treatment(gamma=gamma, intercept=intercept, treated_share=0.5)
    share = unwrap_scalar(compute_treated_share(intercept, gamma))
    if np.any(np.abs(share - 0.5) > 0.5 - MIN_SHARE * (1 - 1e-9)):
        raise InputError(
            f"`intercept={intercept:g}` leaves less than {MIN_SHARE:g} of the rows in one arm. "
            "Bring it nearer to 0, or give `treated_share`.",
            limit=MIN_SHARE,
        )
    return Treatment(gamma=gamma, intercept=intercept, treated_share=share)


def make_treatment_with_share(gamma: FloatOrArray, share: float) -> Treatment:
    """Return the treatment model with P(A = 1) = `share`."""
    return Treatment(gamma=gamma, intercept=unwrap_scalar(solve_intercept(share, gamma)), treated_share=share)


def resolve_spectrum(options: Mapping[str, Any]) -> Spectrum:
    """Return the spectrum of the covariates' covariance that `options` describe."""
    if options.keys().isdisjoint(SPECTRUM_OPTIONS):
        return UNCORRELATED
    values = {name: get_option_value(options, name) for name in SPECTRUM_OPTIONS}
    if "eigenvalues" not in options:
        for name in options.keys() & {"eigenvalue_shares", "signal_shares"}:
            raise InputError(f"`{name}` has one entry for each eigenvalue. Give `eigenvalues`.")
        return make_banded_spectrum(values["correlation"], values["alignment"])
    eigenvalues = np.atleast_1d(check_numbers("eigenvalues", values["eigenvalues"], 1e-12, 1e12))
    if eigenvalues.ndim != 1 or not 1 <= (count := len(eigenvalues)) <= MAX_EIGENVALUES:
        raise InputError(
            f"`eigenvalues` must be a list of 1 to {MAX_EIGENVALUES:,} numbers.", limit=MAX_EIGENVALUES
        )
    if (ratio := eigenvalues.max() / eigenvalues.min()) > MAX_EIGENVALUE_RATIO:
        raise InputError(
            f"The largest of `eigenvalues` is {ratio:.3g} times the smallest, and the limit is "
            f"{MAX_EIGENVALUE_RATIO:g}. Standardise the covariates, and drop the nearly collinear ones.",
            limit=MAX_EIGENVALUE_RATIO,
        )
    shares = _resolve_shares(options, "eigenvalue_shares", count)
    if eigenvalues.tolist() == [1]:
        return UNCORRELATED
    spectrum = make_aligned_spectrum(eigenvalues, shares, values["alignment"])
    if "signal_shares" not in options:
        return spectrum
    return replace(spectrum, signal_shares=_resolve_shares(options, "signal_shares", count), alignment=None)


def is_auto(value: Any) -> bool:
    """Return whether `value`, which may be an array, is the string "auto"."""
    return isinstance(value, str) and value == "auto"


def require_single_design(design: UnsizedDesign) -> None:
    """Raise `InputError` if `design` holds arrays."""
    if design.shape:
        raise InputError(
            "The ratio, `gamma`, `nonzero` and the penalties must be single numbers here, not arrays."
        )


def require_outcome_coefficients(design: UnsizedDesign, subject: str = "A penalised outcome model") -> None:
    """Require the outcome's linear part, which only least squares removes from the estimate."""
    outcome = design.population.outcome
    inputs = {"outcome_sd": outcome.sd, "confounding": outcome.confounding}
    if missing := [quote_option(name) for name, value in inputs.items() if value is None]:
        raise InputError(
            f"{subject} needs the sd of the outcome's linear part, and its correlation "
            f"with the log-odds of treatment. Give {' and '.join(missing)}."
        )


def check_covariate_count(design: UnresolvedDesign) -> None:
    """Check that a lasso has the sample size, and that p is at least the number of nonzero coefficients.

    An array of `nonzero` is exempt: its designs get a status each.
    """
    population, n, nonzero = design.population, design.n, design.population.nonzero
    if design.estimator.has_lasso and n is None:
        raise InputError("What a lasso does depends on the study's size, not only on p/n. Give `n` and `p`.")
    if not (population.sparsity and n) or np.ndim(nonzero):
        return
    if (p := round(n * np.max(design.p_over_n))) < population.min_covariate_count:
        roles = "confounders", "that predict the outcome alone", "that modify the effect"
        sets = [f"{nonzero:,} {role}" for role in compress(roles, population.indices_used)]
        maximum = p // len(sets)
        raise InputError(
            f"`nonzero={nonzero}` asks for more nonzero coefficients than the {p:,} covariates: "
            f"{', and '.join(sets)}.",
            [*([WayOut("fewer", {"nonzero": maximum})] if maximum else []), WayOut("more covariates")],
            maximum,
        )


def reject_kappa(options: Mapping[str, Any], subject: str) -> None:
    """Raise `InputError` for `kappa`, since `subject` varies the scheme at a fixed p/n."""
    if "kappa" in options:
        raise InputError(
            f"{subject} varies the scheme, and kappa changes with the scheme. Give `p_over_n`, "
            "or `p` with `n`.\nIn the three-way scheme, p/n is kappa/3."
        )


def _expand_scheme_label(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replace a report's label in `scheme`, such as "5-fold, 3 repeats", by the options that it implies."""
    if not isinstance(label := options.get("scheme"), str):
        return options
    scheme, *qualifiers = label.split(", ")
    implied = {"scheme": scheme} | _SCHEME_LABELS.get(scheme, {})
    if match := re.fullmatch(r"(\d{1,15})(-fold| folds)", scheme):
        implied = {"scheme": "k-fold", "folds": int(match[1])}
    for qualifier in qualifiers:
        if match := re.fullmatch(r"(\d{1,15}) repeats", qualifier):
            implied["repeats"] = int(match[1])
        elif qualifier in _SCHEME_QUALIFIERS:
            implied |= _SCHEME_QUALIFIERS[qualifier]
        else:
            return options  # `resolve_scheme` rejects it
    for name, value in implied.items():
        if name != "scheme" and not np.array_equal(options.get(name, value), value):
            raise InputError(f"{format_option('scheme', label)} conflicts with `{name}`. Give only one.")
    return {**options, **implied}


def _resolve_propensity_fit(options: Mapping[str, Any]) -> PropensityFit:
    model = get_option_value(options, "treatment_model")
    if "treatment_sd" in options:
        if options.get("treatment_model") == "logistic":
            raise InputError(
                "`treatment_sd` makes the treatment continuous, which a logistic model cannot fit. "
                "Leave out `treatment_model`."
            )
        model = "linear"
    fit_intercept = resolve_fit_intercept(options)
    if model == "linear" and not fit_intercept:
        raise InputError("A linear treatment model always has an intercept. Leave out `no_fit_intercept`.")
    return PropensityFit(
        penalty=_resolve_penalty(options),
        clip=get_option_value(options, "clip"),
        normalize=bool(get_option_value(options, "normalize")),
        fit_intercept=fit_intercept,
        model=model,
        lasso_grid=get_option_value(options, "lasso_grid"),
    )


def _resolve_penalty(options: Mapping[str, Any], prefix: str = "") -> Penalty | TunedPenalty:
    """Return the penalty of the ridge and lasso options whose names start with `prefix`."""
    names = f"{prefix}ridge", f"{prefix}lasso"
    if options.keys().isdisjoint(names):
        return NO_PENALTY
    ridge, lasso = (get_option_value(options, name) for name in names)
    if is_auto(ridge):
        if is_auto(lasso) or np.any(lasso):
            raise InputError(
                "`ridge='auto'` does not combine with `lasso`. Give the ridge as a number, or leave it out."
            )
        return TUNED_RIDGE
    return (
        TunedPenalty(parameter="lasso", ridge=ridge) if is_auto(lasso) else Penalty(ridge=ridge, lasso=lasso)
    )


def _resolve_sparsity(options: Mapping[str, Any], *, is_required: bool) -> Sparsity | None:
    if "nonzero" in options:
        return Sparsity(
            nonzero=get_option_value(options, "nonzero"), decay=get_option_value(options, "decay")
        )
    if is_required or "decay" in options:
        subject = "What a lasso does depends on" if is_required else "`decay` needs"
        raise InputError(f"{subject} the number of nonzero coefficients. Give `nonzero`.")
    return None


def _resolve_shares(options: Mapping[str, Any], name: str, count: int) -> Array:
    """Normalise `count` fractions or counts. An eigenvalue may have no signal, but must have covariates."""
    value = options.get(name, np.ones(count))
    shares = np.atleast_1d(check_numbers(name, value, 0, 1e15, above=name != "signal_shares"))
    if shares.shape != (count,) or not shares.any():
        raise InputError(f"`{name}` must have a share for each of the {count:,} eigenvalues, not all 0.")
    return shares / shares.sum()


def _resolve_outcome(options: Mapping[str, Any]) -> Outcome:
    sigma0, sigma1 = get_option_value(options, "sigma0"), get_option_value(options, "sigma1")
    if "treatment_sd" in options:
        if options.keys() >= {"sigma0", "sigma1"} and sigma0 != sigma1:
            raise InputError("A continuous treatment has no arms, and so one noise. Give `sigma0` alone.")
        sigma0 = sigma1 = sigma0 if "sigma0" in options else sigma1
    effect_scale = get_option_value(options, "effect_sd")
    if per_covariate := not options.keys().isdisjoint(PAPER_EFFECT_OPTIONS):
        effect_scale = _resolve_paper_effect(options)
    if max(sigma0, sigma1, effect_scale) < 1 / MAX_SCALE:
        raise InputError("`sigma0`, `sigma1` and `effect_sd` are all zero, so the variance is 0. Raise one.")
    return Outcome(
        sigma0=sigma0,
        sigma1=sigma1,
        effect_scale=effect_scale,
        per_covariate=per_covariate,
        sd=get_option_value(options, "outcome_sd"),
        confounding=get_option_value(options, "confounding"),
        effect_is_given="effect" in options,
        risk=get_option_value(options, "risk"),
    )


def _resolve_paper_effect(options: Mapping[str, Any]) -> float:
    """Return √(σ₀β² + σ₁β² − 2ρ₀₁σ₀βσ₁β), in the paper's symbols."""
    if missing := [quote_option(name) for name in PAPER_EFFECT_OPTIONS if name not in options]:
        raise InputError(
            f"`sigma0_beta`, `sigma1_beta` and `rho01` go together. Give {' and '.join(missing)}."
        )
    control, treated, correlation = (get_option_value(options, name) for name in PAPER_EFFECT_OPTIONS)
    return ((control - treated) ** 2 + 2 * (1 - correlation) * control * treated) ** 0.5
