"""A fitted DoubleMLIRM or DoubleMLPLR as arrays. DoubleML itself is not imported."""

import math
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from aipw_theory.estimator.cross_fit import (
    compute_aipw_score,
    compute_inverse_weights,
    compute_partialling_out_score,
    mark_target_rows,
)
from aipw_theory.estimator.least_squares import split_by_arm
from aipw_theory.exceptions import InputError
from aipw_theory.inference.audit.learner_identification import IdentifiedLearner, StoredFold, identify_learner
from aipw_theory.model.estimator import ESTIMANDS, Estimand, TreatmentModel
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.utils.arrays import Array, Index

_ESTIMANDS = {"ATE": ESTIMANDS["ate"], "ATTE": ESTIMANDS["att"]}
_DOUBLEML_Z = 1.96  # as it combines the standard errors of repeats
_RELATIVE_TOLERANCE = 1e-5  # for DoubleML's own figures, which it may have computed in single precision
_LINEAR_STEPS = {"StandardScaler", "LinearRegression", "Ridge", "RidgeCV", "Lasso", "LassoCV"}
_REBUILD = "Build a new DoubleMLData and a new model, and call fit(store_predictions=True)."


@dataclass(frozen=True, kw_only=True)
class DoubleMLRepeat:
    """One partition, as (training, evaluation) rows, and what the learners predicted on it."""

    folds: list[tuple[Index, Index]]
    treatment_predictions: Array  # after any calibration and clip
    outcome_predictions: Array  # a row for each arm, or one for the partially linear model
    weights: Array  # of each row's residual outcome, in each arm
    shares: Array  # each row's share of DoubleMLIRM's target
    estimate: float  # on this partition alone
    influence: Array  # each row's contribution to the error of that estimate
    std_error: float


@dataclass(frozen=True, kw_only=True)
class DoubleMLFit:
    """`table` has the covariates, then the treatment and the outcome. Only DoubleMLIRM has an `estimand`."""

    table: pd.DataFrame
    clusters: dict[str, Index]  # each row's code, for each cluster column
    score: str  # as DoubleML names it
    estimand: Estimand | None
    repeats: list[DoubleMLRepeat]
    clip: float
    normalize: bool
    outcome_learner: str
    treatment_learner: str

    @cached_property
    def x(self) -> Array:
        """The covariates, in their own units."""
        return self.table.iloc[:, :-2].to_numpy()

    @property
    def treatment(self) -> Array:
        """The treatment: 0 or 1, or continuous."""
        return self.table.iloc[:, -2].to_numpy()

    @property
    def outcome(self) -> Array:
        """The outcome."""
        return self.table.iloc[:, -1].to_numpy()

    @property
    def is_continuous(self) -> bool:
        """Whether the treatment is anything but 0 and 1."""
        return not np.isin(self.treatment, (0, 1)).all()

    @property
    def median_repeats(self) -> list[DoubleMLRepeat]:
        """The repeat whose estimate DoubleML reports, or the two whose mean it does."""
        count = len(self.repeats)
        return sorted(self.repeats, key=lambda repeat: repeat.estimate)[(count - 1) // 2 : count // 2 + 1]

    def refit_outcome(self, repeat: DoubleMLRepeat) -> tuple[IdentifiedLearner, Array] | None:
        """Identify the outcome learner, and compute the (2, n) gradient of the arm means in the outcomes."""
        if self.score == "IV-type" or np.isnan(self.x).any():
            return None
        # Each model's index in the predictions, its eligible training rows, and its test weights.
        models = [(0, np.ones(len(self.x), dtype=bool), repeat.weights[0] - repeat.weights[1])]
        if self.estimand is not None:
            arms = self.estimand.reweighted_arms
            models = [(arm, self.treatment == arm, repeat.shares - repeat.weights[arm]) for arm in arms]
        folds = [
            StoredFold(
                x=self.x,
                train=rows,
                test=test,
                target=self.outcome[rows],
                stored=repeat.outcome_predictions[index, test],
                test_weights=weights[test],
            )
            for index, members, weights in models
            for train, test in repeat.folds
            for rows in [train[members[train]]]
        ]
        if (learner := identify_learner(folds)) is None:
            return None
        added = np.zeros(len(self.x))
        for fold, gradient in zip(folds, learner.gradients, strict=True):
            added[fold.train] += gradient
        treated = self.treatment == 1
        indirect = split_by_arm(added, treated) if self.estimand is None else added * [~treated, treated]
        return learner, repeat.weights + indirect

    def refit_treatment(self, repeat: DoubleMLRepeat, model: TreatmentModel) -> IdentifiedLearner | None:
        """Identify the treatment learner, if it is a `model` regression."""
        clip = self.clip if model == "logistic" else None
        folds = [
            StoredFold(
                x=self.x,
                train=train,
                test=test,
                target=self.treatment[train],
                stored=repeat.treatment_predictions[test],
                clip=clip,
            )
            for train, test in repeat.folds
        ]
        return identify_learner(folds)

    def compute_inference(self, level: float) -> tuple[float, float, tuple[float, float]]:
        """Recompute DoubleML's estimate, standard error and interval, whose ends are separate medians."""
        estimates, errors = np.array([(r.estimate, r.std_error) for r in self.repeats]).T
        z = compute_z_critical(level)
        estimate, upper, low, high = (
            float(np.median(estimates + multiple * errors)) for multiple in (0, _DOUBLEML_Z, -z, z)
        )
        return estimate, (upper - estimate) / _DOUBLEML_Z, (low, high)


def read_fit(fitted: Any) -> DoubleMLFit:
    """Read the data, folds and predictions of `fitted`. Raise if they do not give its `coef` and `se`."""
    is_interactive, data = _check_supported(fitted), fitted._dml_data  # it has no public name
    values = np.column_stack([data.x, data.d, data.y]).astype(float)  # DoubleML's copy of the frame
    table = pd.DataFrame(values, columns=[*data.x_cols, *data.d_cols, data.y_col])
    frame = data.data.reindex(columns=table.columns).reset_index(drop=True)
    if len(frame) != len(table) or (frame.ne(table) & table.notna()).any(axis=None):
        raise InputError(f"The data frame was modified after its DoubleMLData was built. {_REBUILD}")
    if data.is_cluster_data != (fitted.smpls_cluster is not None):
        raise InputError(f"cluster_cols was changed after the model was built. {_REBUILD}")
    clusters = {
        str(name): pd.factorize(data.cluster_vars[:, index])[0]
        for index, name in enumerate(data.cluster_cols or ())
    }
    repeats = [_read_repeat(fitted, index, list(clusters.values())) for index in range(len(fitted.smpls))]
    if not all(math.isfinite(repeat.estimate) for repeat in repeats):
        raise InputError(
            "Some rows have no prediction, so this fit has no estimate. Use folds that cover all."
        )
    fit = DoubleMLFit(
        table=table.set_axis(data.data.index).rename(columns=str),
        clusters=clusters,
        score=fitted.score,
        estimand=_ESTIMANDS.get(fitted.score),
        repeats=repeats,
        clip=float(fitted.ps_processor_config.clipping_threshold) if is_interactive else 0.0,
        normalize=is_interactive and fitted.normalize_ipw,
        outcome_learner=_format_learner_name(fitted.learner["ml_g" if "ml_g" in fitted.learner else "ml_l"]),
        treatment_learner=_format_learner_name(fitted.learner["ml_m"]),
    )
    actual, expected = np.array(fit.compute_inference(0.95)[:2]), np.append(fitted.coef, fitted.se)
    if not np.allclose(actual, expected, rtol=0, atol=_RELATIVE_TOLERANCE * np.abs(actual).sum()):
        raise InputError(
            f"The model's [coef se] is {expected}, but its data and stored predictions give {actual}. Either "
            "y_col, d_cols or cluster_cols changed after fit(), or the last fit had "
            f"store_predictions=False. {_REBUILD}"
        )
    return fit


def check_covariates(fitted: Any, fit: DoubleMLFit) -> None:
    """Raise if a linear outcome learner, refitted on one fold, does not give its stored predictions."""
    name, (train, test) = "ml_l" if fit.estimand is None else "ml_g0", fit.repeats[0].folds[0]
    learner, data = deepcopy(fitted.learner[name.removesuffix("0")]), fitted._dml_data
    if (
        np.isnan(fitted.nuisance_targets[name]).all()
        or set(_format_learner_name(learner).split(" + ")) - _LINEAR_STEPS
    ):
        return  # the predictions are external, or the learner may be random or slow
    train = train if fit.estimand is None else train[fit.treatment[train] == 0]
    learner.set_params(**(fitted.get_params(name)[data.d_cols[0]][0] or [{}])[0])
    predicted = learner.fit(data.x[train], data.y[train]).predict(data.x[test])
    if np.abs(predicted - fitted.predictions[name][test, 0, 0]).max() > 1e-3 * fit.outcome.std():
        raise InputError(
            f"{_format_learner_name(learner)} does not give its stored predictions, so x_cols, the "
            "sample splitting or the learner's parameters were changed after fit(). Call fit() again."
        )


def _check_supported(fitted: Any) -> bool:
    """Raise if `fitted` cannot be audited, and return whether it is a DoubleMLIRM."""
    kinds = {kind.__name__ for kind in type(fitted).__mro__} & {"DoubleMLIRM", "DoubleMLPLR"}
    if not kinds:
        raise InputError(f"audit takes a fitted DoubleMLIRM or DoubleMLPLR; got a {type(fitted).__name__}.")
    if not fitted.predictions or np.isnan(fitted.all_coef).all():  # set_sample_splitting resets all_coef
        raise InputError(
            f"This {min(kinds)} holds no current predictions. Call its fit(store_predictions=True) first."
        )
    if not isinstance(fitted.score, str):
        raise InputError("audit takes DoubleML's own scores, and not a function of yours.")
    if len(fitted._dml_data.d_cols) > 1:
        raise InputError("audit takes one treatment. Fit a model for each, with the others as covariates.")
    if any(np.any(np.asarray(values) != 1) for values in getattr(fitted, "weights", {}).values()):
        raise InputError("audit takes no weighted effect. For sampling weights, give `weights` to estimate.")
    return "DoubleMLIRM" in kinds


def _read_repeat(fitted: Any, index: int, clusters: list[Index]) -> DoubleMLRepeat:
    """Recompute partition `index`. With `clusters`, DoubleML divides each fold's scores by their number."""
    stored = {name: values[:, index, 0] for name, values in fitted.predictions.items()}
    folds = [(np.asarray(train), np.asarray(test)) for train, test in fitted.smpls[index]]
    treatment, outcome = fitted._dml_data.d.astype(float), fitted._dml_data.y.astype(float)
    treated, sample_weight = treatment == 1, np.ones(len(outcome))
    cluster_counts = [list(map(len, test)) for _, test in fitted.smpls_cluster[index]] if clusters else []
    for (_, test), counts in zip(folds, cluster_counts, strict=False):
        sample_weight[test] = 1 / math.prod(counts)
    if (estimand := _ESTIMANDS.get(fitted.score)) is None:
        residuals, is_iv_type = treatment - stored["ml_m"], fitted.score == "IV-type"
        prediction, regressor = (stored["ml_g"], treatment) if is_iv_type else (stored["ml_l"], residuals)
        predictions, instrument = prediction[None], sample_weight * residuals
        weights = split_by_arm(instrument / (instrument @ regressor), treated)
        score = compute_partialling_out_score(outcome - prediction, regressor, instrument)
    else:
        propensity, predictions = stored["ml_m"], np.array([stored["ml_g0"], stored["ml_g1"]])
        if fitted.normalize_ipw:  # it scales each arm's probability, whatever the estimand
            means = np.mean(~treated / (1 - propensity)), np.mean(treated / propensity)
            propensity = np.where(treated, propensity * means[1], 1 - (1 - propensity) * means[0])
        target, probabilities = mark_target_rows(treated, estimand), np.array([1 - propensity, propensity])
        sample_weight /= sample_weight @ target
        weights = sample_weight * compute_inverse_weights(probabilities, treated, estimand)
        score = compute_aipw_score(outcome, predictions, weights, sample_weight * target)
    estimate, influence = score.solve_effect()
    variance = 0.0 if clusters else influence @ influence
    for (_, test), counts in zip(folds, cluster_counts, strict=False):
        scale = len(folds) * min(counts) / min(codes.max() + 1 for codes in clusters)
        variance += scale * sum(np.sum(np.bincount(codes[test], influence[test]) ** 2) for codes in clusters)
    return DoubleMLRepeat(
        folds=folds,
        treatment_predictions=stored["ml_m"],
        outcome_predictions=predictions,
        weights=weights,
        shares=score.slope,
        estimate=estimate,
        influence=influence,
        std_error=math.sqrt(variance),
    )


def _format_learner_name(learner: Any) -> str:
    steps = [step for _, step in learner.steps] if hasattr(learner, "steps") else [learner]
    return " + ".join(type(step).__name__ for step in steps)
