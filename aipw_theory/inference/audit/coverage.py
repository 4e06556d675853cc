"""The calculator's coverage of a DoubleML interval, for learners that have been identified."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from aipw_theory.exceptions import AipwTheoryError, NoAnswerError
from aipw_theory.inference.audit.doubleml_adapter import DoubleMLFit, DoubleMLRepeat
from aipw_theory.inference.audit.learner_identification import IdentifiedLearner
from aipw_theory.inference.calibration.calibrate import calibrate_study
from aipw_theory.inference.config import AnalysisConfig
from aipw_theory.io.table_config import TableOptions
from aipw_theory.model.design_file import parse_design
from aipw_theory.model.estimator import TreatmentModel
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.preprocessing.study import Study
from aipw_theory.results import Result, deferred_field, result_class
from aipw_theory.theory.variance import Variance, compute_variance

_SCENARIO_COUNT = 5  # numbers of confounders
_MAX_COVERAGE_SPREAD = 0.2  # over the interval of the confounding; above it one figure would mislead


@dataclass(frozen=True)
class SparsityScenario:
    """The calculator's bias and coverage of the 95% interval, if so many covariates are confounders."""

    nonzero: int
    confounding: float  # as estimated, or 1 where there are too few rows
    bias: float
    plug_in_coverage: float
    coverage_range: tuple[float, float]  # over the 95% interval of the confounding


@result_class
class CoveragePrediction(Result):
    """The calculator's prediction for a like study with Gaussian covariates. It is solved on first use."""

    reproduced: dict[str, float | str] | None = deferred_field(
        "The calculator's options for the two models, if our own fits gave DoubleML's predictions."
    )
    plug_in_coverage: float | None = deferred_field(
        "The calculator's coverage of DoubleML's 95% interval on one partition, for Gaussian covariates."
    )
    what_if: tuple[SparsityScenario, ...] = deferred_field(
        "In its place for a lasso: the `bias` and `plug_in_coverage` at several numbers of confounders "
        "(`nonzero`), if the covariates were uncorrelated and had this `confounding`; and the "
        "`coverage_range` over that estimate's interval."
    )
    no_prediction: str | None = deferred_field("Why there is no `plug_in_coverage`.")


def compute_coverage_range(
    bias_ci: tuple[float, float], margin: float, sds: Sequence[float]
) -> tuple[float, float]:
    """Bound the coverage of a normal estimate ± `margin`, for a bias in `bias_ci` and an sd among `sds`."""
    biases, scales = np.array([*bias_ci, np.clip(0, *bias_ci)]), np.maximum(sds, 1e-300)[:, None]
    coverages = ndtr((margin - np.abs(biases)) / scales) - ndtr((-margin - np.abs(biases)) / scales)
    return float(coverages.min()), float(coverages.max())


def predict_coverage(
    fit: DoubleMLFit, outcome: IdentifiedLearner | None, study: Study, config: AnalysisConfig, effect: float
) -> CoveragePrediction:
    """Predict the coverage in the population that `calibrate` estimates from `study`, with this `effect`."""
    models, coverage, what_if, cause = None, None, tuple[SparsityScenario, ...](), None
    try:
        models = _identify_models(fit, outcome)
        options = (
            _build_score_options(fit, effect)
            | _build_scheme_options(fit.median_repeats[0], len(study.order))
            | models
        )
        linear = config.with_options(linear=True)
        design = options["design"] = calibrate_study(study, TableOptions(), linear, population_only=True)
        estimate = 1.0 if design.confounding is None else design.confounding
        confoundings = estimate, *design.intervals.get("confounding", (-1.0, 1.0))
        if models.keys() & {"lasso", "outcome_lasso"}:
            what_if = tuple(_iter_scenarios(options | {"correlation": 0}, confoundings, len(study.names)))
            cause = "A lasso's coverage depends on the number of confounders."
        elif "outcome_ridge" in models:
            result, (low, high) = _sweep_confounding(options, confoundings)
            if high - low <= _MAX_COVERAGE_SPREAD:
                coverage = result.plug_in_coverage
            else:
                cause = f"Over the confounding's interval, a ridge's coverage is {low:.0%} to {high:.0%}."
        else:
            coverage = compute_variance(parse_design(options)).plug_in_coverage
    except AipwTheoryError as error:
        cause = error.cause
    return CoveragePrediction(
        reproduced=models, plug_in_coverage=coverage, what_if=what_if, no_prediction=cause
    )


def _identify_models(fit: DoubleMLFit, outcome: IdentifiedLearner | None) -> dict[str, float | str]:
    if fit.score == "IV-type":
        raise NoAnswerError("The calculator describes the score 'partialling out', and not 'IV-type'.")
    if np.isnan(fit.x).any():
        raise NoAnswerError("Some covariates are missing, which no model of the calculator's allows.")
    if outcome is None:
        raise _build_mismatch_error("outcome", "linear")
    # DoubleMLPLR takes a regressor for a 0/1 treatment too.
    models: list[TreatmentModel] = (
        ["linear"] if fit.is_continuous else ["logistic"] if fit.estimand else ["logistic", "linear"]
    )
    for model in models:
        if (treatment := fit.refit_treatment(fit.median_repeats[0], model)) is not None:
            return {
                "treatment_model": model,
                **_build_penalty_options(treatment, ""),
                **_build_penalty_options(outcome, "outcome_"),
            }
    raise _build_mismatch_error("treatment", " or ".join(models))


def _build_mismatch_error(variable: str, model: str) -> NoAnswerError:
    return NoAnswerError(
        f"The {variable}'s predictions are not those of {model} regression on these columns, plain or with "
        "a ridge or a lasso. The calculator describes no other model."
    )


def _build_penalty_options(learner: IdentifiedLearner, prefix: str) -> dict[str, float]:
    if learner.penalty is None:
        raise NoAnswerError(
            "A penalty acts on columns of unequal sd, and the calculator's on standardised ones. "
            "Put a StandardScaler before the learner."
        )
    strengths = {"ridge": learner.penalty.ridge, "lasso": learner.penalty.lasso}
    return {prefix + name: float(strength) for name, strength in strengths.items() if strength}


def _build_score_options(fit: DoubleMLFit, effect: float) -> dict[str, Any]:
    if fit.clusters:
        raise NoAnswerError("The calculator does not describe DoubleML's cluster-robust standard error.")
    if fit.estimand is None:
        return {"like": "doubleml", "effect": effect}
    if fit.normalize and fit.score == "ATTE":
        raise NoAnswerError(
            "For ATTE, DoubleML's normalize_ipw scales the propensities and not the weights, "
            "which the calculator does not describe."
        )
    return {"like": "doubleml", "clip": fit.clip, "normalize": fit.normalize}


def _build_scheme_options(repeat: DoubleMLRepeat, n: int) -> dict[str, Any]:
    if all(len(train) == len(test) == n for train, test in repeat.folds):
        return {"scheme": "none"}
    if all(len(train) + len(test) == len(np.union1d(train, test)) == n for train, test in repeat.folds):
        sizes = [len(test) for _, test in repeat.folds]
        return {"folds": len(sizes)} if max(sizes) - min(sizes) <= 1 else {"fold_sizes": sizes}
    raise NoAnswerError("The calculator describes folds whose models are trained on all the other rows.")


def _iter_scenarios(
    options: dict[str, Any], confoundings: Sequence[float], p: int
) -> Iterator[SparsityScenario]:
    """Yield scenarios from one confounder to the most that leave the outcome its own covariates."""
    design = parse_design(options | {"nonzero": 1, "confounding": min(confoundings, key=abs)})
    max_nonzero = p // max(sum(design.population.indices_used), 1)
    for nonzero in np.unique(np.geomspace(1, max_nonzero, _SCENARIO_COUNT).round().astype(int)).tolist():
        result, coverage_range = _sweep_confounding(options | {"nonzero": nonzero}, confoundings)
        yield SparsityScenario(nonzero, confoundings[0], result.bias, result.plug_in_coverage, coverage_range)


def _sweep_confounding(
    options: dict[str, Any], confoundings: Sequence[float]
) -> tuple[Variance[float], tuple[float, float]]:
    """Return the result at the first of `confoundings`, and the range of the coverage over their span."""
    designs = (parse_design(options | {"confounding": value}) for value in dict.fromkeys(confoundings))
    results = list(map(compute_variance, designs))
    coverages, biases = [each.plug_in_coverage for each in results], [each.bias for each in results]
    if min(biases) < 0 < max(biases):  # The coverage peaks between them.
        margin = compute_z_critical() * math.sqrt(results[0].plug_in_variance / results[0].variance)
        coverages += compute_coverage_range((0, 0), margin, [1])
    return results[0], (min(coverages), max(coverages))
