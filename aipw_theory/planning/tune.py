"""Recommend penalties, beside the best ones, cross-validation's and none."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.model.design import Design, UnresolvedDesign
from aipw_theory.planning.penalty_search import (
    PenaltySearch,
    TuningObjective,
    list_tuned_penalties,
    replace_penalty_strengths,
)
from aipw_theory.planning.recommendations import (
    BIAS_CANCELLATION_COST,
    Advice,
    Candidate,
    Metrics,
    build_advice,
    compute_metrics,
    copy_fields,
    uses_plug_in_interval,
)
from aipw_theory.results import defer_call, deferred_field, result_class, result_field, to_builtin
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.limits import Reliability, solve_asymptotics
from aipw_theory.theory.result_fields import DesignResult, get_design_fields
from aipw_theory.theory.variance import build_variance_result, compute_variance
from aipw_theory.utils.arrays import Array
from aipw_theory.utils.formatting import count_progress

EFFECT_RANGE_STD_ERRORS = 3  # A study cannot distinguish effects that are this close.
_RIDGE_POINT_COUNT, _LASSO_POINT_COUNT = 120, 48  # On the trade-off curve.
_FIELD_PREFIXES = ("recommended_", "", "cv_", "mle_")  # Of `Tuning`'s copies of each row's fields.


@dataclass(frozen=True, kw_only=True)
class PenaltyRow:
    """One choice of penalties, and its results, which are NaN unless the `status` is "ok".

    `sklearn_c` is 1/alpha of the treatment's `LogisticRegression`, and `sklearn_alpha` the alpha of the
    outcome's `Lasso` or `ElasticNet`.
    """

    name: Literal["recommended", "best", "cross-validation", "unpenalised"]
    ridge: float
    lasso: float
    outcome_ridge: float
    outcome_lasso: float
    sklearn_c: float | None
    sklearn_alpha: float | None
    status: str
    variance: float
    bias: float
    imbalance: tuple[float, float]
    plug_in_coverage: float
    mse: float | None
    reliability: Reliability | None
    merits: Metrics | None


@dataclass(frozen=True, kw_only=True)
class TradeOff:
    """The results along the first tuned penalty, with any other at its best. `mse` is None without a bias."""

    ridge: Array
    lasso: Array
    outcome_ridge: Array
    outcome_lasso: Array
    variance: Array
    bias: Array
    imbalance: Array
    plug_in_coverage: Array
    mse: Array | None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TradeOff) and to_builtin(self) == to_builtin(other)

    @property
    def objective(self) -> Array:
        """The quantity that is minimized."""
        return self.variance if self.mse is None else self.mse


@result_class
class Tuning(DesignResult[float]):
    """The best penalties, beside the `recommended_` ones, cross-validation's (`cv_`) and the MLE (`mle_`).

    The other fields repeat the design. Variances are of √n(estimate − truth).
    """

    report_function = "tune:format_tuning_report"

    tuned: tuple[str, ...] = result_field("The names of the penalties that were searched over.")
    rows: tuple[PenaltyRow, ...] = result_field("Each of the four choices, with all its figures.")
    advice: Advice = result_field(
        "The recommended penalties, with their gain and cost against cross-validation's. If every penalty "
        "shrinks an effect that was not given, a scheme and penalties that do not."
    )
    without_lasso: Advice | None = result_field(
        "Our estimate's method, if cross-validation's lasso undercovers."
    )
    recommended_ridge: float = result_field(
        "The least error among penalties at which the software's interval covers 94% and the imbalance is at "
        "most `max_imbalance`. If none covers, the second condition is kept."
    )
    recommended_lasso: float = result_field("The treatment's lasso under those conditions.")
    recommended_outcome_ridge: float = result_field("The outcome's ridge under them.")
    recommended_outcome_lasso: float = result_field("The outcome's lasso under them.")
    recommended_variance: float = result_field("The variance at those penalties.")
    recommended_plug_in_coverage: float = result_field("The plug-in interval's coverage there.")
    recommended_sklearn_c: float | None = result_field("1/alpha of `LogisticRegression` there.")
    max_imbalance: float | None = result_field(
        "The limit on the worse arm's imbalance: halfway from cross-validation's to a constant propensity's, "
        "and at least the former. None for the partially linear score."
    )
    widening: float | None = result_field("The factor by which to widen an interval that undercovers there.")
    ridge: float = result_field("The best ridge for the treatment's model, which may be infinite.")
    lasso: float = result_field("Its lasso, as given or the best.")
    outcome_ridge: float = result_field("The outcome's ridge, as given or the best.")
    outcome_lasso: float = result_field("The outcome's lasso, as given or the best.")
    nonlinearity: float | None = result_field("As given.")
    reports_plug_in: bool = result_field("Whether the software reports the plug-in interval.")
    is_biased: bool = result_field("Whether the penalties can bias the estimate.")
    outcome_ridge_is_tuned: bool = result_field("Whether `outcome_ridge` is the best.")
    ridge_is_infinite: bool = result_field("Whether no finite ridge is best.")
    near_best: tuple[float, float] | None = result_field("The ridges within 1% of the best, with no lasso.")
    variance: float = result_field("At the best penalties, as the next seven are.")
    bias: float = result_field("Of the estimate itself.")
    imbalance: tuple[float, float] = result_field("Of the controls and of the treated.")
    plug_in_coverage: float = result_field("Of the 95% plug-in interval.")
    mse: float | None = result_field("The mean squared error, where that was minimised.")
    reliability: Reliability | None = result_field("As for `variance`, given n.")
    sklearn_c: float | None = result_field("1/alpha of the treatment's `LogisticRegression`, given n.")
    sklearn_alpha: float | None = result_field("The alpha of the outcome's `Lasso` or `ElasticNet`.")
    cv_ridge: float = result_field("The treatment's ridge of least test loss, if that is tuned.")
    cv_lasso: float = result_field("Its lasso of least test loss.")
    cv_outcome_ridge: float = result_field("The outcome's ridge of least test loss.")
    cv_outcome_lasso: float = result_field("The outcome's lasso of least test loss.")
    cv_variance: float = result_field("The variance at cross-validation's penalties.")
    cv_bias: float = result_field("The bias there.")
    cv_imbalance: tuple[float, float] = result_field("The imbalance there.")
    cv_plug_in_coverage: float = result_field("The plug-in interval's coverage there.")
    cv_mse: float | None = result_field("The mean squared error there.")
    cv_reliability: Reliability | None = result_field("The reliability there.")
    cv_sklearn_c: float | None = result_field("1/alpha of `LogisticRegression` there.")
    cv_sklearn_alpha: float | None = result_field("The alpha of the outcome's `Lasso` there.")
    mle_variance: float = result_field("The variance with no penalty on the treatment's model.")
    mle_bias: float = result_field("The bias with the MLE.")
    mle_imbalance: tuple[float, float] = result_field("The imbalance with the MLE.")
    mle_plug_in_coverage: float = result_field("The plug-in interval's coverage with the MLE.")
    mle_mse: float | None = result_field("The mean squared error with the MLE.")
    mle_reliability: Reliability | None = result_field("The reliability with the MLE.")
    mle_status: str = result_field('"ok", or why the MLE has no figures.')
    trade_off: TradeOff = deferred_field("The figures along the first penalty that is tuned, for a plot.")


def tune_penalties(design: UnresolvedDesign, nonlinearity: float | None, like: str | None) -> Tuning:
    """Search [0, ∞] for each automatic penalty of `design`, for the interval of the software `like`."""
    if design.is_spectral:
        lassos = WayOut(
            "lassos, given `nonzero`", {"like": "doubleml", "lasso": "auto", "outcome_lasso": "auto"}
        )
        raise NoAnswerError("At this p/n estimate uses the spectral method, which has no penalty.", [lassos])
    names, cv_design = list_tuned_penalties(design), resolve_auto_parameters(design)
    objective = _build_objective(cv_design, nonlinearity, like)
    with count_progress("Designs", shown=design.is_sampled):
        search = PenaltySearch(cv_design, names, objective)
        recommended = _build_row("recommended", search.find_recommended_design(), objective)
    best = _build_row("best", search.best, objective)
    if best.merits is None:
        compute_variance(search.best)  # This raises an error that names the cause.
    assert recommended.merits is not None
    cv = _build_row("cross-validation", cv_design, objective)
    unpenalised = replace_penalty_strengths(search.best, {"ridge": 0.0, "lasso": 0.0})
    rows = recommended, best, cv, _build_row("unpenalised", unpenalised, objective)
    row_fields = {
        prefix + name: value
        for prefix, row in zip(_FIELD_PREFIXES, rows, strict=True)
        for name, value in vars(row).items()
        if prefix + name in Tuning.field_descriptions
    }
    label = "these penalties" if len(names) > 1 else "this penalty"
    options = {name: getattr(recommended, name) for name in names}
    candidate = Candidate(label, options, recommended.merits, (BIAS_CANCELLATION_COST,) * objective.is_biased)
    return Tuning(
        **get_design_fields(search.best) | row_fields,
        tuned=tuple(names),
        rows=rows,
        advice=build_advice(candidate, cv.merits),
        without_lasso=None,
        max_imbalance=search.max_imbalance if math.isfinite(search.max_imbalance) else None,
        widening=None if recommended.merits.has_nominal_coverage else recommended.merits.widening,
        nonlinearity=nonlinearity,
        reports_plug_in=objective.plug_in,
        is_biased=objective.is_biased,
        outcome_ridge_is_tuned="outcome_ridge" in names,
        ridge_is_infinite=math.isinf(best.ridge),
        near_best=search.near_best,
        trade_off=defer_call(_compute_trade_off, search.best, names[0], rows, objective),
    )


def _build_objective(design: Design, nonlinearity: float | None, like: str | None) -> TuningObjective:
    score, population, outcome = design.estimator.score, design.population, design.population.outcome
    if nonlinearity is not None and not score.has_weights:
        raise InputError(
            "`nonlinearity` weighs the imbalance of AIPW's weights, and the partially linear score has none. "
            "Leave it out."
        )
    is_penalised = bool(design.estimator.outcome.penalty.is_active)
    is_confounded = bool(population.treatment.gamma and outcome.sd and outcome.confounding)
    is_biased = score.depends_on_effect or (is_penalised and is_confounded)
    if design.n is None and (is_biased or nonlinearity is not None):
        source = "A penalty that biases the estimate" if nonlinearity is None else "`nonlinearity`"
        raise InputError(f"{source} needs `n`, since bias weighs more against variance as n grows.")
    other_effects: tuple[float, ...] = ()
    if score.depends_on_effect and design.n:
        # A penalty can shrink this estimate towards a value, which has a low error only at that effect.
        std_error = math.sqrt(population.design_effect * solve_asymptotics(design).classical[0] / design.n)
        other_effects = tuple(outcome.effect + side * EFFECT_RANGE_STD_ERRORS * std_error for side in (-1, 1))
    return TuningObjective(
        n=design.n if is_biased or is_penalised or nonlinearity is not None else None,
        nonlinearity=nonlinearity or 0.0,
        plug_in=uses_plug_in_interval(like, design),
        is_biased=is_biased,
        other_effects=other_effects,
        avoids_shrinkage=score.depends_on_effect and not outcome.effect_is_given,
    )


def _build_row(name: str, design: Design, objective: TuningObjective) -> PenaltyRow:
    result, outcome = build_variance_result(design, solve_asymptotics(design)), design.outcome_penalty
    error = objective.compute_error(*np.array([result.variance, result.bias, sum(result.imbalance)]))
    return copy_fields(
        result,
        PenaltyRow,
        name=name,
        sklearn_c=_compute_sklearn_c(design),
        sklearn_alpha=outcome.lasso + outcome.ridge if outcome.has_lasso else None,
        mse=None if objective.n is None else float(error),
        reliability=result.reliability if result.status == "ok" else None,
        merits=compute_metrics(design, result, objective.plug_in) if result.status == "ok" else None,
    )


def _compute_sklearn_c(design: Design) -> float | None:
    """Return 1/alpha. `LogisticRegression` adds alpha times its penalty to the sum of the losses."""
    if design.n is None or design.estimator.propensity.model == "linear":
        return None
    total = float(design.penalty.ridge + design.penalty.lasso)
    return 1 / (total * design.n * design.estimator.scheme.mean_training_share) if total else math.inf


def _compute_trade_off(
    best: Design, name: str, rows: tuple[PenaltyRow, ...], objective: TuningObjective
) -> TradeOff:
    """Solve `best` on a logarithmic grid of the penalty `name` that spans its values in `rows`."""
    values = [value for row in rows if 0 < (value := getattr(row, name)) < math.inf]
    if name.endswith("ridge"):
        low, high = min([0.01, *values]) / 5, max([10, *values]) * 10
    else:
        values = values or [1 / math.sqrt(best.n or 1)]
        low, high = min(values) / 3, max(values) * 3
    count = _LASSO_POINT_COUNT if best.estimator.has_lasso or name.endswith("lasso") else _RIDGE_POINT_COUNT
    result = compute_variance(replace_penalty_strengths(best, {name: np.geomspace(low, high, count)}))
    mse = objective.compute_error(result.variance, result.bias, np.sum(result.imbalance, axis=1))
    return copy_fields(result, TradeOff, mse=None if objective.n is None else mse)
