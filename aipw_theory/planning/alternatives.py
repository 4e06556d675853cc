"""Search for another analysis of a study: generate changes of its options, evaluate them, and rank them.

Each candidate is solved from the user's options plus its own, so its metrics are what the user will get.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import combinations, product
from typing import Any

from aipw_theory.exceptions import AipwTheoryError, NoAnswerError, WayOut
from aipw_theory.model.design import MAX_SAMPLED_P, UnresolvedDesign
from aipw_theory.model.design_file import merge_design_file, parse_design
from aipw_theory.model.estimator import AIPW_ONLY, MAX_LEAST_SQUARES_RATIO, TUNED_RIDGE, TunedPenalty
from aipw_theory.model.scheme import DEFAULT_FOLDS, Scheme, resolve_scheme
from aipw_theory.planning.recommendations import (
    BIAS_CANCELLATION_COST,
    Advice,
    Candidate,
    Metrics,
    Ranking,
    build_advice,
    compute_max_variance,
    compute_metrics,
    copy_fields,
    describe_error,
    uses_plug_in_interval,
)
from aipw_theory.theory import existence
from aipw_theory.theory.variance import MIN_SHRINKAGE, Alternative, compute_variance
from aipw_theory.utils.formatting import format_number
lazy from aipw_theory.planning.compare import compare_schemes, list_scheme_candidates
lazy from aipw_theory.planning.tune import Tuning, tune_penalties

_MAX_ERROR_RATIO = 0.98  # An improvement must reduce the error below this ratio.
_MAX_COVERAGE_TO_FIX = 0.93  # Raising a higher coverage does not justify a larger error.
_MAX_COMBINED_ERROR_RATIO = 0.9  # Each added change must reduce the error below this ratio.
_MAX_SUGGESTIONS = 3  # Among those that keep the study's size.
_SIZE_FACTORS = (0.7, 0.5, 0.35, 0.2, 0.1, 0.03, 0.01, 0.001)  # Of the existence threshold on p/n.
_MAX_FOLDS = 20
_NOT_SPECTRAL = (
    *("ridge", "lasso", "lasso_grid", "outcome_ridge", "outcome_lasso", "treatment_model", "kappa"),
    *("scheme", "folds", "repeats", "fold_sizes", *AIPW_ONLY),
)

type Options = Mapping[str, Any]
type DesignParser = Callable[[Options], UnresolvedDesign]


def evaluate_change(
    change: WayOut, options: Options, parse: DesignParser = parse_design, *, screen: bool = False
) -> Candidate | None:
    """Solve `options` with `change` applied, or return None if they conflict or have no answer.

    With `screen`, also reject a shrunk estimate and a variance above `compute_max_variance`.
    """
    changed = {name: value for name, value in {**options, **change.options}.items() if value is not None}
    with suppress(AipwTheoryError):
        design = parse(changed)
        if screen and existence.find_nonexistent_model(design):  # This is cheaper than a failed solve.
            return None
        plug_in = uses_plug_in_interval(merge_design_file(changed).get("like"), design)
        metrics = compute_metrics(design, compute_variance(design), plug_in)
        if not screen or (metrics.variance < compute_max_variance(design) and not metrics.is_shrunk):
            return Candidate(change.words, change.options, metrics)
    return None


def build_scheme_change(options: Options, design: UnresolvedDesign, folds: int) -> WayOut:
    """Return the change to equal `folds` at the same p/n; 1 means no cross-fitting.

    It overrides `options` and removes none, so it can be appended to a command line.
    """
    scheme = _build_scheme(folds)
    label = f"{folds} folds" if folds > 1 else "no cross-fitting"
    changes: dict[str, Any] = {"scheme": scheme.name, "folds": folds} if folds > 1 else {"scheme": "none"}
    if "fold_sizes" in options:
        changes["fold_sizes"] = (1,) * folds
    if "kappa" in options:
        changes["kappa"] = float(f"{design.p_over_n / scheme.mean_training_share:.4g}")
        label += " at the same p/n"
    return WayOut(label, changes)


def find_five_fold_alternative(options: Options, parse: DesignParser) -> Alternative | None:
    """Return the same study with 5-fold cross-fitting, or None if that has no answer."""
    change = build_scheme_change(options, parse(options), DEFAULT_FOLDS)
    return _build_alternative(evaluate_change(change, options, parse))


def find_other_grid_alternative(options: Options, parse: DesignParser) -> Alternative | None:
    """Return the same study with the other `lasso_grid`, or None if that has no answer."""
    grid = "fine" if options.get("lasso_grid") == "sklearn" else "sklearn"
    change = WayOut(f"the {grid} grid", {"lasso_grid": grid})
    return _build_alternative(evaluate_change(change, options, parse))


def find_unshrunk_alternative(options: Options, parse: DesignParser) -> Alternative | None:
    """Return `find_unshrunk_candidate`'s result as a field of `Variance`."""
    return _build_alternative(find_unshrunk_candidate(options, parse))


def find_unshrunk_candidate(options: Options, parse: DesignParser = parse_design) -> Candidate | None:
    """Return the smallest change of `options` that has no shrinkage, breaking ties by error, or None."""

    def get_error_key(candidate: Candidate) -> tuple[float, float]:
        metrics = candidate.metrics  # Without n, any bias outweighs the variance.
        return abs(metrics.bias) if metrics.rmse is None else 0.0, metrics.error

    for changes in _generate_unshrinking_tiers(options, parse(options)):
        candidates = filter(None, (evaluate_change(change, options, parse) for change in changes))
        if unshrunk := [item for item in candidates if abs(item.metrics.shrinkage) < MIN_SHRINKAGE]:
            return min(unshrunk, key=get_error_key)
    return None


def advise_without_lasso(
    options: Options, design: UnresolvedDesign, present: Metrics | None
) -> Advice | None:
    """Return `estimate`'s partially linear method, if `design` has a lasso and `present` does not cover."""
    candidate = _find_lasso_replacement(options, design, present)
    return build_advice(candidate, present) if candidate else None


def find_suggestions(
    options: Options, parse: DesignParser, fixed: Collection[str] = (), *, include_error: bool = True
) -> list[WayOut]:
    """Return changes of the analysis, then of the size, that give `options` an answer and keep `fixed`."""

    def is_applicable(change: WayOut) -> bool:
        is_new = any(options.get(name) != value for name, value in change.options.items())
        return is_new and change.options.keys().isdisjoint(fixed)

    def evaluate_changes(changes: Collection[WayOut]) -> Candidate | None:
        return evaluate_change(_merge_changes(*changes), options, parse, screen=True)

    design = parse(options)
    groups = [list(filter(is_applicable, group)) for group in _generate_change_groups(options, design)]
    candidates = _select_combinations(groups, evaluate_changes)
    change = _build_estimate_change(options, design)
    can_append = None not in change.options.values() and is_applicable(change)  # to the command line
    if can_append and design.p_over_n > MAX_LEAST_SQUARES_RATIO and "ridge" not in fixed:
        candidates[:0] = filter(None, [evaluate_change(change, options, parse)])
    for name in [name for name in ("kappa", "p_over_n") if name in options] or ["p", "n"]:
        if name not in fixed:
            # The nearest size that has an answer: alone if possible, and else with stabler weights.
            trials = product([(), *_iter_combinations(groups[:2])], _generate_size_changes(design, name))
            resized = (evaluate_changes([resize, *changes]) for changes, resize in trials)
            if nearest := next(filter(None, resized), None):
                candidates.append(nearest)
    return [_build_suggestion(candidate, include_error) for candidate in candidates]


@contextmanager
def attach_suggestions(options: Options, parse: DesignParser, fixed: Collection[str] = ()) -> Iterator[None]:
    """Replace the suggestions of a `NoLimitError` raised in the block with those of `find_suggestions`."""
    try:
        yield
    except existence.NoLimitError as error:
        suggestions = find_suggestions(options, parse, fixed) or error.ways_out
        raise NoAnswerError(error.cause, suggestions, error.limit) from None


def find_improvement(
    options: Options, is_allowed: Callable[[Options], bool] = lambda changes: True
) -> tuple[Advice | None, str, Tuning | None]:
    """Return the best allowed change of the scheme, the clip or the penalties, and a note on the search.

    `options` must have an n and an answer. The note names any rejected candidate with a lower error.
    The third value is the result of `tune`, if the change is its recommendation.
    """
    options = {name: value for name, value in options.items() if value is not None}
    design, like = parse_design(options), merge_design_file(options).get("like")
    estimator, ranking = design.estimator, Ranking(design)
    present = compute_metrics(design, compute_variance(design), uses_plug_in_interval(like, design))
    rows = compare_schemes(design, like, ranking).rows
    other_rows = [row for row in rows if row.kind == "scheme" and not row.is_given]
    other_rows = [row for row in other_rows if is_allowed(row.change.options)]
    candidates, ineligible = list_scheme_candidates(other_rows), []
    searched = [f"{len(other_rows)} other schemes"] * bool(other_rows)
    tuning = recommended = None
    if can_tune := is_allowed({estimator.penalty_name: 1}):
        with suppress(NoAnswerError):
            tuning = tune_penalties(_make_tunable(design), None, like)
            recommended, *ineligible = _list_penalty_candidates(tuning, design)
            candidates.append(recommended)
            searched.append("any lasso" if estimator.has_lasso else "any ridge on the treatment's model")
    other = None
    if estimator.score.has_weights and not estimator.propensity.auto_clip:
        other = evaluate_change(WayOut("an automatic clip", {"clip": "auto"}), options)
    elif estimator.score.depends_on_effect and all(
        item.metrics.unknown_shrinkage for item in list_scheme_candidates(rows, ranking)
    ):
        other = find_unshrunk_candidate(options)
    for item in other, _find_lasso_replacement(options, design, present):
        if item and is_allowed(item.options):
            candidates.append(item)
            searched.append(item.label)
    if not searched:
        return None, "This software has no other scheme, penalty or clip to try.", None

    improvements = [item for item in candidates if _is_improvement(present, item.metrics, ranking)]
    best = min(improvements, key=lambda item: ranking.get_key(item.metrics), default=None)
    sentences = [f"Tried, one at a time: {'; '.join(searched)}."]
    if rejected := _describe_min_error([*candidates, *ineligible], best.metrics if best else present):
        sentences.append(rejected)
    elif not best:
        sentences.append(f"None of these cuts the error by {1 - _MAX_ERROR_RATIO:.0%}.")
    if not can_tune:
        sentences.append("No penalty was tried.")
    advice = build_advice(best, present) if best else None
    return advice, " ".join(sentences), tuning if best and best is recommended else None


def _build_estimate_change(options: Options, design: UnresolvedDesign) -> WayOut:
    """Return the change to `estimate`'s partially linear method, at the same p/n."""
    method = "spectral method" if design.p_over_n > MAX_LEAST_SQUARES_RATIO else "least squares"
    changes = {"like": "estimate", "score": "partially-linear"} | {
        name: None for name in _NOT_SPECTRAL if name in options
    }
    return WayOut(
        f"our estimate's {method}", changes | ({"p_over_n": design.p_over_n} if "kappa" in options else {})
    )


def _find_lasso_replacement(
    options: Options, design: UnresolvedDesign, present: Metrics | None
) -> Candidate | None:
    if not design.estimator.has_lasso or present is None or present.has_nominal_coverage:
        return None
    if (candidate := evaluate_change(_build_estimate_change(options, design), options)) is None:
        return None
    ratio = math.sqrt(candidate.metrics.plug_in_variance / present.plug_in_variance)
    costs = [f"its interval is {ratio:.1f} times as wide as the lasso's"]
    if design.estimator.score.has_arms:
        costs.append("an effect that varies is averaged with overlap weights")
    return replace(candidate, extra_costs=tuple(costs))


def _generate_unshrinking_tiers(options: Options, design: UnresolvedDesign) -> Iterator[list[WayOut]]:
    """Yield changes of the scheme, then of the score or the treatment model, then of the outcome's lasso."""
    estimator = design.estimator
    is_k_fold = estimator.scheme.name == "k-fold"
    five_fold = build_scheme_change(options, design, DEFAULT_FOLDS)
    if not is_k_fold:
        yield [five_fold]
    if estimator.scheme.name != "none":
        yield [build_scheme_change(options, design, 1)]
    # `like` selects another scheme unless one is named, which would change the meaning of a given kappa.
    like_estimate: dict[str, Any] = {"like": "estimate"}
    if "kappa" in options and options.keys().isdisjoint(("scheme", "folds", "repeats")):
        like_estimate |= five_fold.options
    models = []
    if not design.population.treatment.is_continuous:
        if estimator.propensity.model == "logistic":
            models.append(WayOut("a linear treatment model", {"treatment_model": "linear"}))
            models.append(WayOut("the AIPW score", {"score": "aipw"}))
        else:
            models.append(WayOut("the AIPW score", {"score": "aipw", "treatment_model": "logistic"}))
    if not is_k_fold:
        models += [_merge_changes(change, five_fold) for change in models]
    yield [WayOut("our estimate's method", like_estimate), *models]
    if estimator.outcome.penalty.has_lasso:
        yield [WayOut("our estimate's method with no outcome lasso", like_estimate | {"outcome_lasso": 0})]


def _generate_change_groups(options: Options, design: UnresolvedDesign) -> Iterator[list[WayOut]]:
    """Yield groups of mutually exclusive changes that need fewer rows. The first two stabilize weights."""
    population, scheme = design.population, design.estimator.scheme
    is_too_large = population.spectrum.is_heterogeneous and design.max_p > MAX_SAMPLED_P
    supports_lasso = population.sparsity and design.n and not is_too_large
    yield [WayOut("a penalty", {"lasso" if supports_lasso else "ridge": "auto"})]
    yield [WayOut("clipping", {"clip": 0.05})]
    # A command line cannot withdraw `folds` or `repeats`, so more folds stand in for no cross-fitting.
    fold_counts = DEFAULT_FOLDS, 1 if options.keys().isdisjoint(("folds", "repeats")) else _MAX_FOLDS
    min_share = min(scheme.min_outcome_share, scheme.min_propensity_share)
    larger = [folds for folds in fold_counts if _build_scheme(folds).min_outcome_share > min_share]
    yield [build_scheme_change(options, design, folds) for folds in larger]
    # This ridge stabilizes the fit, with less bias than cross-validation's.
    ridge = float(f"{0.3 * max(design.kappa, 0.1) * population.spectrum.mean:.1g}")
    penalty = {"outcome_lasso": "auto"} if supports_lasso else {"outcome_ridge": ridge}
    estimand = existence.select_minority_estimand(design)
    yield [
        WayOut("a penalised outcome model", penalty),
        WayOut("one outcome model for both arms", {"outcome_model": "pooled"}),
        WayOut(estimand.description, {"estimand": estimand.name}),
    ]


def _generate_size_changes(design: UnresolvedDesign, name: str) -> Iterator[WayOut]:
    """Yield values of the size option `name`, increasingly far inside the existence threshold."""
    ratio = min(float(existence.find_existence_limit(design).p_over_n / design.p_over_n), 1.0)
    present = design.p_over_n * (design.n or 1) if name == "p" else getattr(design, name)
    label = "more rows" if name == "n" else "fewer covariates"
    for factor in _SIZE_FACTORS:
        value = float(f"{present / (ratio * factor) if name == 'n' else present * ratio * factor:.2g}")
        yield WayOut(label, {name: round(value) if name in ("n", "p") else value})


def _make_tunable(design: UnresolvedDesign) -> UnresolvedDesign:
    """Return `design` with automatic lassos in place of its own, or else with an automatic ridge."""
    estimator = design.estimator
    treatment, outcome = (
        TunedPenalty(parameter="lasso", ridge=penalty.ridge) if penalty.has_lasso else penalty
        for penalty in estimator.penalties
    )
    return design.with_penalties(treatment if estimator.has_lasso else TUNED_RIDGE, outcome)


def _list_penalty_candidates(tuning: Tuning, design: UnresolvedDesign) -> list[Candidate]:
    """Return the recommended lassos or ridge, and then the best ones unless they depend on the effect."""
    estimator, candidates = design.estimator, []
    for row in tuning.rows[: 1 if estimator.score.depends_on_effect else 2]:
        assert row.merits is not None
        options = {name: getattr(row, name) for name in tuning.tuned}
        labels = {0: "no ridge on the treatment's model", math.inf: "a constant propensity"}
        label = labels.get(row.ridge, "a ridge on the treatment's model")
        label = "other lasso penalties" if estimator.has_lasso else label
        candidates.append(Candidate(label, options, row.merits, (BIAS_CANCELLATION_COST,) * tuning.is_biased))
    return candidates


def _select_combinations(
    groups: list[list[WayOut]], evaluate: Callable[[Collection[WayOut]], Candidate | None]
) -> list[Candidate]:
    """Rank single changes and pairs, or larger sets if those fail. Those that keep the estimand lead."""
    ranked: list[tuple[tuple[bool, int, float], Candidate]] = []
    for changes in _iter_combinations(groups):
        if ranked and len(changes) > 2:
            break
        if candidate := evaluate(changes):
            options, error = candidate.options, candidate.metrics.error
            # `errors` are those of the subsets of these changes.
            errors = [part.metrics.error for _, part in ranked if part.options.items() <= options.items()]
            if error < _MAX_COMBINED_ERROR_RATIO * min(errors, default=math.inf):
                changes_estimand = not options.keys().isdisjoint(("estimand", "outcome_model"))
                ranked.append(((changes_estimand, len(changes), error), candidate))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])[:_MAX_SUGGESTIONS]]


def _is_improvement(before: Metrics, after: Metrics, ranking: Ranking) -> bool:
    """Return whether `after` outranks `before` and differs materially from it."""
    return ranking.get_key(after) < ranking.get_key(before) and (
        after.error < _MAX_ERROR_RATIO * before.error
        or before.reliability == "unreliable" != after.reliability
        or (after.has_nominal_coverage and before.coverage < _MAX_COVERAGE_TO_FIX)
        or abs(after.unknown_shrinkage) < abs(before.unknown_shrinkage) / 2
        or before.is_shrunk > after.is_shrunk
    )


def _describe_min_error(candidates: list[Candidate], preferred: Metrics) -> str | None:
    """Return a sentence on the candidate of lowest error and its cost, if that is below `preferred`'s."""
    unshrunk = (item for item in candidates if not (item.metrics.is_shrunk or item.metrics.unknown_shrinkage))
    best = min(unshrunk, key=lambda item: item.metrics.error, default=None)
    if best is None or best.metrics.error >= _MAX_ERROR_RATIO * preferred.error:
        return None
    cost = build_advice(best, preferred).cost
    return f"{best.label.capitalize()} gives {describe_error(best.metrics)}, at a cost: {cost}."


def _iter_combinations(groups: list[list[WayOut]]) -> Iterator[tuple[WayOut, ...]]:
    """Yield every set of changes with at most one from each group, the smallest first."""
    for count in range(1, len(groups) + 1):
        for selected in combinations(groups, count):
            yield from product(*selected)


def _merge_changes(*changes: WayOut) -> WayOut:
    options = {name: value for change in changes for name, value in change.options.items()}
    return WayOut(" and ".join(change.words for change in changes), options)


def _build_suggestion(candidate: Candidate, include_error: bool) -> WayOut:
    bias = f" and a bias of {format_number(candidate.metrics.bias, 2)}" if candidate.metrics.bias else ""
    error = f" for {describe_error(candidate.metrics)}{bias}" if include_error else ""
    return WayOut(candidate.label + error, candidate.options)


def _build_scheme(folds: int) -> Scheme:
    return resolve_scheme(folds=folds) if folds > 1 else resolve_scheme("none")


def _build_alternative(candidate: Candidate | None) -> Alternative | None:
    if candidate is None:
        return None
    return copy_fields(candidate.metrics, Alternative, label=candidate.label, options=candidate.options)
