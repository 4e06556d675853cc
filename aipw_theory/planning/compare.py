"""Evaluate one design under every cross-fitting scheme, and recommend one."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from aipw_theory.exceptions import WayOut
from aipw_theory.model.binary_outcome import with_effect
from aipw_theory.model.design import UnresolvedDesign
from aipw_theory.model.estimator import Penalty, PropensityFit
from aipw_theory.model.scheme import Scheme, resolve_scheme
from aipw_theory.planning.recommendations import (
    Advice,
    Candidate,
    Metrics,
    Ranking,
    build_advice,
    compute_metrics,
    copy_fields,
    uses_plug_in_interval,
)
from aipw_theory.results import result_class, result_field
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.existence import describe_variance_failure, select_minority_estimand
from aipw_theory.theory.limits import FiniteSampleVariance, Reliability, solve_asymptotics
from aipw_theory.theory.result_fields import DesignResult, get_design_fields
from aipw_theory.theory.variance import build_variance_result

_NAMED_SCHEMES = ("single-split", "cyclic", "three-way")
_FOLD_COUNTS = (2, 3, 5, 10, 20)

type RowKind = Literal["scheme", "other estimator", "regression adjustment"]
type _Variant = tuple[str, RowKind, WayOut, UnresolvedDesign]  # A row's name, kind, change and design.


@dataclass(frozen=True, kw_only=True)
class SchemeRow:
    """One scheme's results, named as in `Variance`, or None for each with the `reason`.

    `kind` says whether the row changes only the scheme, and `is_given` that it changes nothing.
    `change` selects the row, and `merits` are the metrics that rank it.
    """

    scheme: str
    kind: RowKind
    is_given: bool
    kappa: float
    ridge: float
    lasso: float
    outcome_lasso: float
    change: WayOut
    merits: Metrics | None = None
    variance: float | None = None
    bias: float | None = None
    inflation: float | None = None
    plug_in_coverage: float | None = None
    imbalance: tuple[float, float] | None = None
    std_error: float | None = None
    rmse: float | None = None
    tail_share: float | None = None
    reliability: Reliability | None = None
    finite: FiniteSampleVariance | None = None
    reason: str | None = None


@result_class
class Comparison(DesignResult[float]):
    """One design under each scheme. The other fields repeat the design, under the names of the options."""

    report_function = "compare:format_comparison_report"

    rows: tuple[SchemeRow, ...] = result_field(
        "A `SchemeRow` for each scheme, then any estimators that exist where least squares in each arm does "
        "not, then regression adjustment."
    )
    recommended: str | None = result_field(
        "The `scheme` of the row with the least error among those whose interval covers 94%, or among all if "
        "none does. With no `effect`, a row without shrinkage comes first. "
        "Regression adjustment is left out, since it has no model of the treatment."
    )
    advice: Advice | None = result_field("That row, with its gain and cost, unless it is the design's own.")
    without_lasso: Advice | None = result_field("Our estimate's method, if the given lasso does not cover.")
    reports_plug_in: bool = result_field("Whether the software reports the plug-in interval.")
    ways_out: tuple[WayOut, ...] = result_field(
        "Other suggestions, if every scheme has an unreasonable error or shrinks an unknown effect."
    )


def compare_schemes(
    design: UnresolvedDesign,
    like: str | None,
    ranking: Ranking,
    simulate: Callable[[UnresolvedDesign], FiniteSampleVariance] | None = None,
) -> Comparison:
    """Solve each variant of `design` for the software `like`. `simulate` adds its finite-sample variance."""
    plug_in, given_design, rows = uses_plug_in_interval(like, design), resolve_auto_parameters(design), []
    for name, kind, change, variant in _generate_variants(design):
        resolved = given_design if variant is design else resolve_auto_parameters(variant)
        fields: dict[str, Any] = dict(scheme=name, kind=kind, is_given=variant is design, change=change)
        fields |= dict(kappa=resolved.kappa, ridge=resolved.ridge, lasso=resolved.penalty.lasso)
        fields["outcome_lasso"] = resolved.outcome_penalty.lasso
        asymptotics = solve_asymptotics(resolved)
        if asymptotics.status[0]:
            reason = describe_variance_failure(asymptotics.status[0], resolved, asymptotics.threshold[0])
            rows.append(SchemeRow(**fields, reason=reason))
            continue
        result = build_variance_result(resolved, asymptotics)
        metrics, finite = compute_metrics(resolved, result, plug_in), simulate(resolved) if simulate else None
        rows.append(copy_fields(result, SchemeRow, **fields, merits=metrics, finite=finite, reason=None))

    usable, recommended, advice = list_scheme_candidates(rows, ranking), None, None
    # A NaN coverage means that a bias cannot be weighed without n.
    if usable and not any(math.isnan(candidate.metrics.coverage) for candidate in usable):
        best = min(usable, key=lambda candidate: ranking.get_key(candidate.metrics))
        recommended = next(row.scheme for row in rows if row.merits is best.metrics)
        present = next(row.merits for row in rows if row.is_given)
        advice = None if best.metrics is present else build_advice(best, present)
    return Comparison(
        **get_design_fields(given_design),
        rows=tuple(rows),
        recommended=recommended,
        advice=advice,
        without_lasso=None,
        reports_plug_in=plug_in,
        ways_out=(),
    )


def list_scheme_candidates(rows: Iterable[SchemeRow], ranking: Ranking | None = None) -> list[Candidate]:
    """Return the schemes among `rows` that have an answer and, given `ranking`, a usable variance."""
    return [
        Candidate(row.change.words, row.change.options, row.merits)
        for row in rows
        if row.kind == "scheme" and row.merits and (not ranking or row.merits.variance < ranking.max_variance)
    ]


def _generate_variants(design: UnresolvedDesign) -> Iterator[_Variant]:
    """Yield the variants in the order of `Comparison.rows`. The given scheme's holds `design` itself."""
    own, outcome, unsplit = design.estimator.scheme, design.estimator.outcome, resolve_scheme("none")
    k_folds = (resolve_scheme(folds=count) for count in _FOLD_COUNTS)
    schemes = [*map(resolve_scheme, _NAMED_SCHEMES), *k_folds, unsplit]
    for scheme in schemes:
        labels = {"none": "no cross-fitting", "k-fold": f"{len(scheme.cells)} folds"}
        change = WayOut(labels.get(scheme.name, f"the {scheme.name} scheme"), _get_scheme_options(scheme))
        variant = design if scheme.is_equivalent(own) else design.with_estimator(scheme=scheme)
        yield scheme.label, "scheme", change, variant
    if not any(scheme.is_equivalent(own) for scheme in schemes):
        name = own.label if own.has_equal_cells else f"{own.label}, as given"
        yield name, "scheme", WayOut("the scheme as given"), design
    if not design.estimator.score.has_arms:  # It has one outcome model, and no estimand or weights to change.
        return

    five_fold, estimand = resolve_scheme("k-fold"), select_minority_estimand(design)
    for scheme in [own] if own.is_equivalent(five_fold) else [five_fold, own]:
        base = design.with_estimator(scheme=scheme)
        options = {} if scheme is own else _get_scheme_options(scheme)
        threshold = outcome.get_existence_threshold(base.least_squares_threshold)
        if outcome.model == "separate" and base.p_over_n >= threshold:
            name = f"{scheme.label}, pooled outcome model"
            variant = base.with_estimator(outcome=replace(outcome, model="pooled"))
            yield name, "other estimator", WayOut(name, options | {"outcome_model": "pooled"}), variant
            if estimand != design.estimator.estimand:
                name = f"{scheme.label}, {estimand.description.removeprefix('the ')}"
                population = with_effect(design.population, estimand, design.population.outcome.effect)
                variant = base.with_estimator(estimand=estimand).replace(population=population)
                yield name, "other estimator", WayOut(name, options | {"estimand": estimand.name}), variant

    constant = PropensityFit(penalty=Penalty(ridge=math.inf))
    options = _get_scheme_options(unsplit) | {"ridge": math.inf, "lasso": None, "clip": 0}
    kind: RowKind = "regression adjustment"
    yield kind, kind, WayOut(kind, options), design.with_estimator(scheme=unsplit, propensity=constant)


def _get_scheme_options(scheme: Scheme) -> dict[str, Any]:
    folds = len(scheme.cells) if scheme.name == "k-fold" else None
    return {"scheme": scheme.name, "folds": folds, "repeats": None, "fold_sizes": None}
