"""The fields that the theory's results share. They repeat the design."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from aipw_theory.exceptions import InputError
from aipw_theory.model.design import Design, Spectrum, Treatment
from aipw_theory.model.estimator import EstimandName, OutcomeModel, ScoreName, TreatmentModel
from aipw_theory.model.scheme import SchemeLabel
from aipw_theory.results import Result, result_class, result_field
from aipw_theory.utils.arrays import Array, FloatOrArray

# The fields that are attributes of the same name, of the design and of its outcome.
_BROADCAST_FIELDS = ("kappa", "p_over_n", "effect_sd", "ridge", "clip")
_OUTCOME_FIELDS = ("risk", "effect", "effect_is_given", "sigma0", "sigma1", "confounding")


@result_class
class TreatmentResult[N](Result):
    """The treatment model of a result. N is float, or an array in the shape of the call."""

    gamma: N
    intercept: N
    treated_share: N
    fit_intercept: bool


@result_class
class SpectrumResult[N](TreatmentResult[N]):
    """The treatment model and the covariates of a result: their correlation, or their eigenvalues."""

    correlation: float | None
    alignment: float | None
    eigenvalues: tuple[float, ...] | None
    eigenvalue_shares: tuple[float, ...] | None
    signal_shares: tuple[float, ...] | None


@result_class
class DesignResult[N](SpectrumResult[N]):
    """The design of a result."""

    kappa: N
    p_over_n: N
    n: int | None
    design_effect: float
    risk: float | None
    effect: float
    effect_is_given: bool = result_field("Whether `effect` was given. Otherwise it is 0.")
    sigma0: float
    sigma1: float
    effect_sd: N
    outcome_sd: float | None
    confounding: float | None
    scheme: SchemeLabel
    fold_sizes: tuple[float, ...]
    repeats: int
    ridge: N
    ridge_is_auto: bool = result_field("Whether `ridge` was chosen automatically. It is a number either way.")
    clip: N
    clip_is_auto: bool = result_field("Whether `clip` was chosen automatically.")
    normalize: bool
    estimand: EstimandName
    outcome_model: OutcomeModel
    outcome_ridge: N
    score: ScoreName
    is_spectral: Any = result_field("Whether this is the spectral method, which ignores `ridge`.")
    treatment_sd: float | None
    treatment_model: TreatmentModel
    lasso: N
    lasso_is_auto: bool = result_field("Whether `lasso` was chosen automatically.")
    outcome_lasso: N
    treated_outcome_lasso: N = result_field(
        "The treated arm's lasso. Under auto each arm has its own, and `outcome_lasso` is the controls'."
    )
    outcome_lasso_is_auto: bool = result_field("Whether `outcome_lasso` was chosen automatically.")
    nonzero: int | None
    decay: float | None


@dataclass(frozen=True, kw_only=True)
class Check:
    """How many significant `digits` agree with mpmath, and mpmath's `values` as text."""

    digits: int
    values: dict[str, str]


def reshape_result(values: Array, shape: tuple[int, ...]) -> FloatOrArray:
    """Reshape the first axis of `values` to `shape`, that of the call. A single value becomes a scalar."""
    return values.reshape(shape + values.shape[1:]) if shape or values.ndim > 1 else values.item()


def broadcast_input(value: FloatOrArray, shape: tuple[int, ...]) -> FloatOrArray:
    """Return `value` in `shape`, that of the call, without a copy."""
    return np.broadcast_to(value, shape) if shape else float(value)


def get_treatment_fields(treatment: Treatment, fit_intercept: bool, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the fields of `TreatmentResult`, for a call of this `shape`."""
    names = "gamma", "intercept", "treated_share"
    fields = {name: broadcast_input(getattr(treatment, name), shape) for name in names}
    return fields | {"fit_intercept": fit_intercept}


def get_spectrum_fields(spectrum: Spectrum) -> dict[str, Any]:
    """Return the fields that `SpectrumResult` adds. A correlation's quadrature nodes are not listed."""
    arrays = dict(
        eigenvalues=spectrum.eigenvalues,
        eigenvalue_shares=spectrum.shares,
        signal_shares=spectrum.signal_shares,
    )
    is_listed = spectrum.correlation is None
    lists = {name: tuple(array.tolist()) if is_listed else None for name, array in arrays.items()}
    return {"correlation": spectrum.correlation, "alignment": spectrum.alignment, **lists}


def get_design_fields(design: Design) -> dict[str, Any]:
    """Return the fields of `DesignResult`."""
    population, estimator, shape = design.population, design.estimator, design.shape
    outcome, scheme, propensity = population.outcome, estimator.scheme, estimator.propensity
    return {
        **get_treatment_fields(population.treatment, propensity.fit_intercept, shape),
        **get_spectrum_fields(population.spectrum),
        **{name: broadcast_input(getattr(design, name), shape) for name in _BROADCAST_FIELDS},
        **{name: getattr(outcome, name) for name in _OUTCOME_FIELDS},
        "n": design.n,
        "design_effect": population.design_effect,
        "outcome_sd": outcome.sd,
        "scheme": scheme.label,
        "fold_sizes": tuple(scheme.cells.tolist()),
        "repeats": scheme.repeats,
        "ridge_is_auto": propensity.penalty.tunes_ridge,
        "clip_is_auto": propensity.auto_clip,
        "normalize": propensity.normalize,
        "estimand": estimator.estimand.name,
        "outcome_model": estimator.outcome.model,
        "outcome_ridge": broadcast_input(design.outcome_penalty.ridge, shape),
        "score": estimator.score.name,
        "is_spectral": np.broadcast_to(design.is_spectral, shape) if shape else bool(design.is_spectral),
        "treatment_sd": population.treatment.sd,
        "treatment_model": propensity.model,
        "lasso": broadcast_input(design.penalty.lasso, shape),
        "lasso_is_auto": propensity.penalty.tunes_lasso,
        "outcome_lasso": broadcast_input(design.outcome_penalty.lasso, shape),
        "treated_outcome_lasso": broadcast_input(design.outcome_penalty.get_lasso((1,)), shape),
        "outcome_lasso_is_auto": estimator.outcome.penalty.tunes_lasso,
        "nonzero": population.sparsity and population.sparsity.nonzero,
        "decay": population.sparsity and population.sparsity.decay,
    }


def is_check_requested(check: bool, shape: tuple[int, ...]) -> bool:
    """Return `check`, which a call must not combine with a non-empty `shape`."""
    if check and shape:
        raise InputError("`check` works on one design at a time. Give single numbers, not arrays.")
    return check
