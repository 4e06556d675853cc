"""Format the result of `tune`, with its learners as scikit-learn code."""

import math

from aipw_theory.exceptions import WayOut
from aipw_theory.model.estimator import ARMS, ESTIMANDS, SCORES
from aipw_theory.planning.recommendations import MIN_COVERAGE
from aipw_theory.planning.tune import EFFECT_RANGE_STD_ERRORS, PenaltyRow, Tuning
from aipw_theory.report.design import IMBALANCE_NOTE, format_design, format_imbalance
from aipw_theory.report.variance import (
    RELIABILITY_MARKERS,
    format_marker_legend,
    list_basis_notes,
    list_lasso_alternative,
)
from aipw_theory.utils.formatting import (
    format_columns,
    format_number,
    format_percent,
    join_sections,
    wrap_paragraph,
    wrap_paragraphs,
)

_PENALTY_TOLERANCE = 0.01  # A relative difference that is only rounding.


def format_tuning_report(tuning: Tuning) -> str:
    """Return the recommended penalties and their learners, and then the table of the four choices."""
    if "scheme" in tuning.advice.options:
        lead = tuning.advice.format_lines(f"{tuning.scheme}, at which no penalty removes the shrinkage")
        learners = "Run tune with that scheme for the learners. The table is for the scheme as given."
    else:
        lead = [*_describe_recommendation(tuning), _describe_criteria(tuning)]
        learners = _format_learners(tuning)
    notes = [*format_marker_legend(tuning.n, [row.reliability for row in tuning.rows]), *_list_notes(tuning)]
    design = format_design(tuning, tuned=tuning.tuned)
    return join_sections(
        design,
        wrap_paragraphs(lead),
        learners,
        wrap_paragraphs(list_lasso_alternative(tuning.without_lasso)),
        _format_rows(tuning),
        wrap_paragraphs(notes),
    )


def describe_objective(tuning: Tuning) -> str:
    """Return the name of the quantity that was minimized."""
    if tuning.mse is None:
        return "variance"
    return "mean squared error" if tuning.nonlinearity is None else "worst-case mean squared error"


def format_learner_code(tuning: Tuning, row: PenaltyRow) -> list[str]:
    """Return a scikit-learn assignment for each model of `row`. Most alphas depend on n, so it is needed."""
    assert tuning.n is not None
    row_count = tuning.n * tuning.p_over_n / tuning.kappa
    if tuning.treatment_model == "linear":
        learners = {"treatment_model": _format_linear_learner(row.ridge, row.lasso, row_count)}
    else:
        learners = {"treatment_model": _format_logistic_learner(row, tuning.fit_intercept)}
    shares = {"outcome_model": 1.0}
    if SCORES[tuning.score].has_arms and tuning.outcome_model == "separate":
        arm_shares = 1 - tuning.treated_share, tuning.treated_share
        shares = {f"{ARMS[arm]}_model": arm_shares[arm] for arm in ESTIMANDS[tuning.estimand].reweighted_arms}
    outcomes = {
        name: _format_linear_learner(row.outcome_ridge, row.outcome_lasso, share * row_count)
        for name, share in shares.items()
    }
    distinct = set(outcomes.values())
    learners |= outcomes if len(distinct) > 1 else {"outcome_model": distinct.pop()}
    return [f"{name} = make_pipeline(StandardScaler(), {learner})" for name, learner in learners.items()]


def describe_learners(tuning: Tuning) -> str:
    """Return the sentence that introduces the lines of `format_learner_code`."""
    heading = "In scikit-learn, where the columns must be standardised, as here"
    if tuning.outcome_model == "pooled" and (tuning.outcome_ridge or tuning.outcome_lasso):
        return f"{heading}. It also penalises a pooled model's treatment column, which we leave free:"
    return f"{heading}:"


def list_tuning_caveats(tuning: Tuning) -> list[str]:
    """Return the criteria of the recommendation and the report's notes, for a reader without its table."""
    criteria = [] if "scheme" in tuning.advice.options else [_describe_criteria(tuning)]
    return [*criteria, *_list_notes(tuning, has_table=False)]


def get_logistic_alpha(row: PenaltyRow) -> float:
    """Return `LogisticRegression`'s alpha: the total penalty times the training rows, which is 1/C."""
    assert row.sklearn_c is not None
    return 1 / row.sklearn_c if row.sklearn_c else math.inf


def _format_logistic_learner(row: PenaltyRow, fit_intercept: bool) -> str:
    total = row.ridge + row.lasso
    if math.isinf(total):
        return "DummyClassifier()" if fit_intercept else "DummyClassifier(strategy='uniform')"
    arguments = [f"alpha={get_logistic_alpha(row):.4g}"]
    if row.lasso:
        arguments.append(f"l1_ratio={row.lasso / total:.4g}")
    arguments += ["fit_intercept=False"] * (not fit_intercept) + ["max_iter=5000"]
    return f"LogisticRegression({', '.join(arguments)})"


def _format_linear_learner(ridge: float, lasso: float, row_count: float) -> str:
    if math.isinf(ridge + lasso):
        return "DummyRegressor()"
    if ridge and lasso:
        return f"ElasticNet(alpha={ridge + lasso:.4g}, l1_ratio={lasso / (ridge + lasso):.4g}, max_iter=5000)"
    if lasso:
        return f"Lasso(alpha={lasso:.4g}, max_iter=5000)"
    return f"Ridge(alpha={ridge * row_count:.4g})" if ridge else "LinearRegression()"


def _describe_recommendation(tuning: Tuning) -> list[str]:
    recommended, _, cv, _ = tuning.rows
    pairs = ((getattr(recommended, name), getattr(cv, name)) for name in tuning.tuned)
    if not all(math.isclose(*pair, rel_tol=_PENALTY_TOLERANCE) for pair in pairs):
        return tuning.advice.format_lines("cross-validation's")
    suggestion = WayOut(tuning.advice.words, tuning.advice.options)
    return [f"Recommended: {suggestion}, as cross-validation would choose.", f"Cost: {tuning.advice.cost}."]


def _describe_criteria(tuning: Tuning) -> str:
    covers, metrics = f"covers {MIN_COVERAGE:.0%}", tuning.rows[0].merits
    if tuning.max_imbalance is not None:
        criteria = f"the imbalance is at most {format_imbalance(tuning.max_imbalance)}"
        if tuning.max_imbalance > max(tuning.cv_imbalance):
            criteria += ", halfway from cross-validation's to a constant propensity's"
    else:
        criteria = (
            "each tuned model keeps half of cross-validation's gain in test loss over a constant or has a "
            "smaller penalty"
        )
    if SCORES[tuning.score].depends_on_effect and not tuning.effect_is_given and metrics:
        criteria += (
            ". The search found no penalty without shrinkage, and compare looks for other changes"
            if metrics.unknown_shrinkage
            else ", with no shrinkage of the effect"
        )
    least = f"That is the least {describe_objective(tuning)} at which"
    if tuning.widening:
        return f"{least} {criteria}. The search found no such penalty that {covers} with a reasonable error."
    return f"{least} the interval {covers}, and {criteria}."


def _format_learners(tuning: Tuning) -> str:
    if tuning.n is None:
        return "Standardise the columns first. Give `n` for the learners as lines of scikit-learn."
    lines = format_learner_code(tuning, tuning.rows[0])
    return "\n".join([wrap_paragraph(describe_learners(tuning)), *(f"  {line}" for line in lines)])


def _format_rows(tuning: Tuning) -> str:
    def format_cells(field: str, digits: int = 4) -> list[str]:
        return [format_number(getattr(row, field), digits) for row in rows]

    rows = tuning.rows
    names = {"unpenalised": "least squares" if tuning.treatment_model == "linear" else "MLE"}
    if "scheme" in tuning.advice.options:
        names["recommended"] = "least error"
    titles = {} if tuning.outcome_ridge else {"outcome_lasso": "outcome alpha"}
    columns = {" ": [names.get(row.name, row.name) for row in rows]}
    columns |= {titles.get(name, name.replace("_", " ")): format_cells(name, 3) for name in tuning.tuned}
    if tuning.sklearn_c is not None:
        columns["logistic alpha"] = [format_number(get_logistic_alpha(row), 3) for row in rows]
    columns["variance"] = format_cells("variance", 5)
    if any(shrinkages := [row.merits.unknown_shrinkage if row.merits else None for row in rows]):
        columns["shrinkage"] = list(map(format_percent, shrinkages))
    if any(abs(row.bias) > 0 for row in rows):
        columns["bias"] = format_cells("bias", 3)
    if tuning.mse is not None:
        columns["MSE" if tuning.nonlinearity is None else "worst MSE"] = format_cells("mse")
    columns["plug-in covers"] = [format_percent(row.plug_in_coverage) for row in rows]
    if not math.isnan(tuning.imbalance[0]):
        columns["imbalance"] = [format_imbalance(max(row.imbalance)) for row in rows]
    columns[""] = [RELIABILITY_MARKERS.get(row.reliability or "", "") for row in rows]
    return format_columns(columns)


def _list_notes(tuning: Tuning, *, has_table: bool = True) -> list[str]:
    objective, notes, best = describe_objective(tuning), [], tuning.rows[1].merits
    if tuning.nonlinearity is not None:
        objective += f" at nonlinearity {tuning.nonlinearity:g}"
    if math.isinf(tuning.ridge + tuning.lasso):
        notes.append(
            f"The {objective} falls all the way to {tuning.tuned[0]} = inf, so no finite penalty is best. "
            "The treatment's model is then a constant, which gives up double robustness."
        )
    if tuning.near_best:
        low, high = (format_number(end, 3) for end in tuning.near_best)
        notes.append(f"Any ridge from {low} to {high} is within 1% of the least {objective}.")
    if best and not best.has_nominal_coverage and f"{best.widening:.2f}" != f"{tuning.widening or 1:.2f}":
        notes.append(f"At the best, the interval must be widened by a factor of {best.widening:.2f}.")
    if not tuning.reports_plug_in:
        notes.append(
            "The recommendation is for our estimate, whose interval is not the plug-in one. For other "
            "software give `like`."
        )
    if has_table and tuning.mle_status != "ok":
        notes.append(f"No figures for the last row: {tuning.mle_status}.")
    if SCORES[tuning.score].depends_on_effect:
        notes.append(
            "The best is for this effect alone: a penalty can shrink this score's estimate towards it. The "
            f"recommendation is judged by the worst bias over effects within {EFFECT_RANGE_STD_ERRORS} "
            "standard errors."
        )
    if not math.isnan(tuning.imbalance[0]):
        hint = " Give `nonlinearity` with `n` to weigh it." if tuning.nonlinearity is None else ""
        notes.append(IMBALANCE_NOTE + hint)
    if tuning.treatment_model == "logistic" and (kinds := {"ridge", "lasso"} & set(tuning.tuned)):
        kind = kinds.pop()
        if not (tuning.ridge and tuning.lasso):
            notes.append(f"The treatment's {kind} is glmnet's lambda with alpha = {int(kind == 'lasso')}.")
    tunes_lasso = any(name.endswith("lasso") for name in tuning.tuned)
    if tunes_lasso or tuning.is_biased:
        notes += list_basis_notes(None, automatic_lasso=tunes_lasso)
    return notes
