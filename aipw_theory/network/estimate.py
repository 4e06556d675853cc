"""Estimate an effect from dependent units, with a standard error that sums over all nearby pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aipw_theory import __version__
from aipw_theory.estimator.adjustment import PartialResiduals, residualize_linear, residualize_nonlinear
from aipw_theory.estimator.cross_fit import LinearScore, compute_partialling_out_score
from aipw_theory.estimator.linalg import sum_by_cluster
from aipw_theory.estimator.sample import Fold, Observations
from aipw_theory.estimator.sandwich import CONTRASTS, Uncertainty
from aipw_theory.exceptions import InputError, NoAnswerError, WayOut
from aipw_theory.inference.effects import build_effect
from aipw_theory.inference.fitting import fit_study
from aipw_theory.io.columns import Column, is_number_type, to_finite_floats
from aipw_theory.network.cross_fit import (
    NeighbourhoodSplitting,
    TrainingFoldError,
    check_both_arms,
    draw_folds,
)
from aipw_theory.network.inputs import NetworkProblem
from aipw_theory.network.neighbourhoods import Neighbourhoods
from aipw_theory.preprocessing.encoding import encode_treatment
from aipw_theory.preprocessing.selection import Selection
from aipw_theory.preprocessing.study import (
    ReducedMatrix,
    RowsRead,
    Study,
    build_study,
    compute_row_hashes,
    count_rows,
    reduce_columns,
)
from aipw_theory.results import result_class, result_field
from aipw_theory.utils.arrays import Array, Index

_MIN_DEGREE_GROUP_SIZE = 30  # so that centring a group takes about 3% of its variance at most
_MAX_PAIR_SHARE = 0.5  # of all pairs; beyond it, centring takes more from their sum than it leaves

_MIN_FIRST_STAGE_F = 10  # Staiger and Stock's rule, with the variance that allows for dependence
_DEFAULT_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("outcome_model", "first_stage_f", "ridge", "clip", "nonlinear_shift")),
    **{"estimand": "ate", "features": (), "boosted": False},
}


@dataclass(frozen=True, kw_only=True)
class ScoreSolution:
    """A score's estimate, with and without the allowance for dependence."""

    estimate: float
    error: Uncertainty
    if_independent: Uncertainty
    floored: bool


@result_class
class DependentEstimate(RowsRead):
    """An estimated effect, with an interval that allows for dependence within the radius."""

    report_function = "network:format_dependent_estimate"

    ate: float = result_field(
        "The estimate of the estimand, or with an instrument the effect of one unit of treatment."
    )
    std_error: float = result_field("Its standard error, from the products over all pairs within the radius.")
    ci: tuple[float, float] = result_field("Its interval.")
    level: float = result_field("The confidence level.")
    degrees_of_freedom: float = result_field("Satterthwaite's, for the standard error.")
    iid_std_error: float = result_field("The standard error if the units were independent.")
    iid_ci: tuple[float, float] = result_field("The interval if they were.")
    floored: bool = result_field(
        "Whether the products over neighbours summed to less than 0, and were left out."
    )
    score: str = result_field("aipw or iv.")
    treated_value: str | None = result_field(
        "The label of the treated. None for a numeric treatment with an instrument."
    )
    covariates: tuple[str, ...] = result_field("The covariate columns.")
    identifiers: tuple[str, ...] = result_field("The columns left out as row identifiers.")
    radius: float = result_field("The distance beyond which units are taken as independent.")
    folds: int | None = result_field("The folds of neighbourhood cross-fitting, or None.")
    training_size: float = result_field("The mean number of units that the models were trained on.")
    learners: str = result_field("Those models, in words.")
    uses_learners: bool = result_field("Whether they are forests or your own learners.")
    seed: int = result_field("The seed of the folds and the trees.")
    estimand: str = result_field("ate, att or atc.")
    outcome_model: str | None = result_field("separate or pooled, for the default estimator.")
    propensity_covariates: tuple[str, ...] | None = result_field(
        "The only columns that the propensity used, if some were named."
    )
    instrument: str | None = result_field("The instrument column, if any.")
    first_stage_f: float | None = result_field("Its F statistic, allowing for dependence.")
    ridge: float | None = result_field("The default propensity's tuned penalty.")
    clip: float | None = result_field("The bound on the propensities.")
    nonlinear_shift: float | None = result_field(
        "The estimate, less the one that `linear=True` gives. None without the nonlinear step."
    )
    features: tuple[str, ...] = result_field("The nonlinear terms that the step added.")
    boosted: bool = result_field("Whether it kept boosted trees.")
    version: str = result_field("The version of this package.")


def solve_over_pairs(
    score: LinearScore, balls: Neighbourhoods, order: Index, fitted_share: float = 0.0
) -> ScoreSolution:
    """Solve `score`. `fitted_share` is the share of the contributions' variance that the fits took."""
    estimate, contributions = score.solve_effect()
    contributions /= np.sqrt(1 - fitted_share)
    iid = Uncertainty(variance=float(contributions @ contributions))
    (error,), floored = add_neighbour_covariances([iid], contributions[None], contributions**2, balls, order)
    return ScoreSolution(estimate=estimate, error=error, if_independent=iid, floored=floored)


def add_neighbour_covariances(
    iid: Sequence[Uncertainty], contributions: Array, variances: Array, balls: Neighbourhoods, order: Index
) -> tuple[list[Uncertainty], bool]:
    """Add the neighbours' products of `contributions`, of shape (len(iid), n), to the `iid` errors.

    `variances` are proportional to the units' variances, and give Satterthwaite's degrees of freedom. `order`
    has each entry's unit. The flag says that the first error's products summed to less than 0, and were left
    out.
    """
    n, by_unit = len(order), order.argsort()
    contributions, variances = contributions[:, by_unit], variances[by_unit]
    group = _group_by_degree(balls.count_neighbours()[:n])
    centred = contributions - (sum_by_cluster(contributions, group) / np.bincount(group))[:, group]
    *nearby, nearby_variances, sizes = balls.sum_values(np.column_stack([*centred, variances, np.ones(n)])).T
    pair_share = sizes.mean() / n
    if pair_share > _MAX_PAIR_SHARE:
        raise NoAnswerError(
            f"A neighbourhood of radius {balls.radius:g} holds {pair_share:.0%} of the units on average, "
            "which leaves too few independent pairs for a standard error.",
            [WayOut("a smaller `radius`, if the dependence allows")],
            _MAX_PAIR_SHARE,
        )
    # Centring takes from the sum the share of all pairs that it covers, and a unit's worth for each group.
    retained_share = 1 - pair_share - group.max() / n
    over_pairs, over_units = np.vecdot(centred, nearby) / retained_share, np.vecdot(centred, centred)
    satterthwaite = float(retained_share * variances.sum() ** 2 / (variances @ nearby_variances + 1e-300))
    totals, squares = np.maximum(over_pairs, over_units).tolist(), np.vecdot(contributions, contributions)
    errors = [
        Uncertainty(
            variance=max(error.variance + total - float(square), min(error.variance, total)),
            degrees_of_freedom=min(error.degrees_of_freedom, max(satterthwaite, 1.0)),
        )
        for error, total, square in zip(iid, totals, squares, strict=True)
    ]
    return errors, bool(over_pairs[0] < over_units[0])


def estimate_dependent(problem: NetworkProblem) -> DependentEstimate:
    """Run the estimator that the options select."""
    selection, restricted = problem.selection, problem.for_propensity
    study = None if problem.instrument or problem.learners else build_study(selection, problem.options)
    order, rng = study.order if study else _sort_units(selection), np.random.default_rng(problem.config.seed)
    folds = draw_folds(problem.balls, order, problem.folds, rng)
    if study:
        fields = _estimate_default(problem, study, folds)
    else:
        method = _estimate_with_instrument if problem.instrument else _estimate_with_learners
        fields = method(problem, order, folds, rng)
    return DependentEstimate(
        **_DEFAULT_FIELDS | fields,
        **count_rows(selection),
        version=__version__,
        level=problem.config.level,
        score="iv" if problem.instrument else "aipw",
        covariates=tuple(selection.covariate_columns),
        propensity_covariates=None if restricted is None else tuple(restricted.covariate_columns),
        instrument=problem.instrument,
        identifiers=tuple(selection.identifiers),
        radius=problem.balls.radius,
        folds=problem.folds,
        training_size=float(np.mean([fold.train.sum() for fold in folds])),
        uses_learners=problem.learners is not None,
        seed=problem.config.seed,
    )


def _group_by_degree(degrees: Index) -> Index:
    """Group units of similar `degrees`. Centring would erase a tiny group's variance, so those merge."""
    counts = np.bincount(degrees)
    group_of, group, members, remaining = np.zeros(len(counts), dtype=np.intp), 0, 0, len(degrees)
    for degree in np.flatnonzero(counts):
        if min(members, remaining) >= _MIN_DEGREE_GROUP_SIZE:
            group, members = group + 1, 0
        group_of[degree] = group
        members, remaining = members + int(counts[degree]), remaining - int(counts[degree])
    return group_of[degrees]


def _estimate_default(problem: NetworkProblem, study: Study, folds: list[Fold]) -> dict[str, Any]:
    """Return the result's fields from the default estimator of `estimate`."""
    columns = None
    if problem.for_propensity is not None:
        names = set(problem.for_propensity.encode_covariates(study.order).names)
        if not len(columns := 1 + np.flatnonzero([name in names for name in study.names])):
            raise InputError("Each of `propensity_covariates` is constant, or collinear with others.")
    check_both_arms(folds, study.sample.treated)
    analysis = fit_study(
        study, problem.config, NeighbourhoodSplitting(folds) if problem.folds else None, columns
    )
    sandwich, variances = analysis.sandwich, analysis.adjusted.signed_weights**2
    iid = [sandwich.compute_uncertainty(contrast) for contrast in CONTRASTS]
    terms = np.array([x.noise + x.heterogeneity for x in map(sandwich.compute_contributions, CONTRASTS)])
    errors, floored = add_neighbour_covariances(iid, terms, variances, problem.balls, study.order)
    effect = build_effect(analysis, errors, independent=False)
    iid_effect = build_effect(analysis, iid, independent=True)
    return {
        **{name: getattr(effect, name) for name in ("ate", "std_error", "ci", "degrees_of_freedom")},
        "iid_std_error": iid_effect.std_error,
        "iid_ci": iid_effect.ci,
        "floored": floored,
        "treated_value": study.fields["treated_value"],
        "learners": "ridge logistic regression and least squares",
        "estimand": analysis.estimator.estimand.name,
        "outcome_model": analysis.estimator.outcome.model,
        "ridge": analysis.fit.ridge,
        "clip": analysis.fit.clip,
        "nonlinear_shift": None if problem.config.linear else analysis.nonlinear_shift,
        "features": tuple(map(str, analysis.features)),
        "boosted": analysis.adjusted.boosted,
    }


def _estimate_with_learners(
    problem: NetworkProblem, order: Index, folds: list[Fold], rng: np.random.Generator
) -> dict[str, Any]:
    """Return the result's fields from AIPW with forests, or with the user's learners."""
    selection, estimator, learners = problem.selection, problem.config.estimator, problem.learners
    assert learners is not None
    assignment = selection.assignment
    treated, outcome = assignment.treated[order], selection.get_outcome()[order]
    x = _encode_features(selection, order, learners.regressor)
    propensity_x = _encode_features(problem.for_propensity or selection, order, learners.classifier)
    clip = float(estimator.propensity.resolve_clip(estimator.estimand, treated.mean(), len(treated)))
    score = learners.compute_aipw_score(x, propensity_x, treated, outcome, folds, clip, rng)
    fields = {"treated_value": assignment.treated_value, "clip": clip}
    return _solve_score(score, problem, order) | fields | {"learners": learners.describe_models(True)}


def _estimate_with_instrument(
    problem: NetworkProblem, order: Index, folds: list[Fold], rng: np.random.Generator
) -> dict[str, Any]:
    """Return the result's fields from the partially linear IV score."""
    selection, frame = problem.selection, problem.selection.frame
    treatment, label = _encode_numeric(
        frame[selection.treatment], selection.treated_value, selection.control_value
    )
    instrument, _ = _encode_numeric(frame[problem.instrument])
    variables = np.array([selection.get_outcome(), treatment, instrument])[:, order]
    fields: dict[str, Any] = {"treated_value": label, "learners": "least squares"}
    if problem.learners is not None:
        x = _encode_features(selection, order, problem.learners.regressor)
        fit = linear = problem.learners.compute_residuals(x, variables, folds, rng)
        fields["learners"] = problem.learners.describe_models(with_propensity=False)
    else:
        reduced = _reduce_covariates(selection, order)
        if (size := min(int(fold.train.sum()) for fold in folds)) <= len(reduced.names) + 2:
            cause = f"Least squares has too few rows: {size:,}, for {len(reduced.names):,} covariates."
            if len(folds) > 1:
                raise TrainingFoldError(cause)
            raise NoAnswerError(cause, [WayOut("fewer `covariates`")])
        rows = Observations(columns=reduced.columns)
        fit = linear = residualize_linear(rows, variables, folds)
        if not problem.config.linear:
            fit = residualize_nonlinear(rows, reduced.labels, variables, folds, problem.config.seed)
    fields["first_stage_f"] = _check_first_stage(fit, variables, problem, order)
    fields |= _solve_score(compute_partialling_out_score(*fit.residuals), problem, order, fit.fitted_share)
    if fit is not linear:
        linear_estimate, _ = compute_partialling_out_score(*linear.residuals).solve_effect()
        fields["nonlinear_shift"] = fields["ate"] - linear_estimate
    return fields | {"features": tuple(map(str, fit.features)), "boosted": fit.boosted}


def _check_first_stage(
    fit: PartialResiduals, variables: Array, problem: NetworkProblem, order: Index
) -> float:
    """Return the F statistic of the treatment's regression on the instrument, or raise if it is weak."""
    _, treatment, instrument = fit.residuals
    rounding = 1e-10 * variables[1].std() * variables[2].std()
    if abs(np.mean(treatment * instrument)) <= rounding or not np.ptp(variables[1:], axis=1).all():
        raise NoAnswerError(
            "Given the covariates, the instrument does not move the treatment, "
            "so the effect is not identified."
        )
    score = compute_partialling_out_score(treatment, instrument, instrument)
    first_stage = solve_over_pairs(score, problem.balls, order, fit.fitted_share)
    strength = first_stage.estimate**2 / max(first_stage.error.variance, 1e-30 * first_stage.estimate**2)
    if strength < _MIN_FIRST_STAGE_F:
        raise NoAnswerError(
            f"The instrument is weak: given the covariates, its F statistic is {strength:.3g}, "
            f"and an interval needs at least {_MIN_FIRST_STAGE_F}.",
            [WayOut("a stronger instrument"), WayOut("more units")],
            _MIN_FIRST_STAGE_F,
        )
    return strength


def _solve_score(
    score: LinearScore, problem: NetworkProblem, order: Index, fitted_share: float = 0.0
) -> dict[str, Any]:
    result, level = solve_over_pairs(score, problem.balls, order, fitted_share), problem.config.level
    return {
        "ate": result.estimate,
        "std_error": result.error.std_error,
        "ci": result.error.compute_interval(result.estimate, level),
        "degrees_of_freedom": result.error.degrees_of_freedom,
        "iid_std_error": result.if_independent.std_error,
        "iid_ci": result.if_independent.compute_interval(result.estimate, level),
        "floored": result.floored,
    }


def _reduce_covariates(selection: Selection, order: Index) -> ReducedMatrix:
    covariates = selection.encode_covariates(order)
    return reduce_columns(covariates.names, covariates.matrix, [])


def _sort_units(selection: Selection) -> Index:
    """Order the units by their values, so that the table's order cannot change a random draw."""
    columns = _reduce_covariates(selection, np.arange(len(selection.frame))).columns
    return np.lexsort((compute_row_hashes(columns, np.ones(len(columns))), selection.get_outcome()))


def _encode_features(selection: Selection, order: Index, learner: Any) -> Array:
    """Encode the covariates: canonically for the default forest, in the table's order for a `learner`."""
    if learner is None:
        return _reduce_covariates(selection, order).columns[1:].T
    return selection.encode_covariates(order).matrix[1:].T


def _encode_numeric(
    column: Column, treated_value: Any = None, control_value: Any = None
) -> tuple[Array, str | None]:
    """Return a numeric `column` as it is, or two labels as 0 and 1 with the label that counts as 1."""
    if treated_value is None and control_value is None and is_number_type(column.dtype):
        return to_finite_floats(column), None
    assignment = encode_treatment(column, treated_value, control_value)
    return assignment.treated.astype(float), assignment.treated_value
