"""Compute each part of the page, and each download, from the options in the fields."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from htmltools import TagChild, TagList, tags

from aipw_theory.api.plan import PowerOptions, plan
from aipw_theory.api.planning import compare, curve, tune
from aipw_theory.api.theory import variance
from aipw_theory.exceptions import AipwTheoryError, InputError, NoAnswerError, WayOut
from aipw_theory.model.design import UnresolvedDesign
from aipw_theory.model.design_file import check_spectrum_for_penalty, parse_design
from aipw_theory.model.estimator import MAX_LEAST_SQUARES_RATIO
from aipw_theory.options import get_declarations
from aipw_theory.planning import alternatives, recommendations
from aipw_theory.planning.alternatives import Options
from aipw_theory.planning.plan import Plan
from aipw_theory.planning.tune import Tuning
from aipw_theory.report.option_syntax import format_flag
from aipw_theory.report.plan import describe_fixed_lasso, format_pilot_range
from aipw_theory.theory.variance import Variance, compute_variance
from aipw_theory.utils.formatting import format_number, format_percent
from aipw_theory.web import components as html
from aipw_theory.web import form
from aipw_theory.web.fields import DEFAULT_POWER, LASSOS
from aipw_theory.web.form import apply_changes, select_design_options, uses_lasso
lazy from aipw_theory.report.figures import theory as figures
lazy from aipw_theory.report.figures.style import render_image

_CSV_FIELDS = (
    "scheme", "kappa", "ridge", "variance", "std_error", "bias", "rmse", "inflation", "plug_in_coverage",
    "reliability", "reason",
)  # fmt: skip
_PIXELS_PER_INCH = 96
_POINT_COUNT, _LASSO_POINT_COUNT = 60, 20  # On a curve; a lasso's are slower.
_EFFECT_PROMPT = "Give an effect to see the rows that it needs."
_ZERO_EFFECT_NOTE = "This figure is for an effect of 0, where shrinkage causes no bias. Give `effect`."
_SPECTRAL_NOTE = f"Above p/n = {MAX_LEAST_SQUARES_RATIO}, estimate is spectral, so the curve may jump there."
_RETUNED_NOTE = (
    "A button tuned the penalties for one size. At each size the curve takes those or cross-validation's, "
    "whichever has more power."
)
_PILOT_RANGE_NOTE = (
    f"For the range too, give plan the design file as {format_flag('design')}, with what you changed."
)
_LIMIT_ONLY_NOTE = (
    f"Without {format_flag('limit_only')}, this command corrects a small study's figure by simulation."
)
_SUPPORTED_PAIRS = (
    WayOut("a binary treatment", {"treatment_kind": "binary"}),
    WayOut("a continuous outcome", {"outcome_kind": "continuous"}),
)


@dataclass(frozen=True, kw_only=True)
class FigureView:
    """A figure's matplotlib `axes`, its `description`, its table, and the public call that gives that.

    `changes` turn the fields into the design that it describes, if that has another size.
    """

    axes: Any
    description: str
    rows: list[Sequence[Any]]
    function: str
    options: Options
    changes: Options | None = None
    notes: Sequence[str] = ()
    advice: TagChild = None


def render_part(part: str, values: Options, pixels: float) -> str:
    """Return the HTML of `part` for the fields' parsed `values`, in a container that is `pixels` wide."""
    options = form.resolve_fields(values)
    if part in html.FIGURES:
        return str(TagList(_render_figure(part, options, min(max(pixels / _PIXELS_PER_INCH, 4.2), 7.5))))
    renderers = {
        "answer": _render_answer,
        "grid": _render_grid,
        "advice": _render_advice,
        "schemes": _render_schemes,
        "calls": _render_calls,
    }
    return str(TagList(renderers[part](options)))


def export_part(part: str, extension: str, values: Options) -> bytes:
    """Return `part` as a PNG or CSV file, which records the design and the command that it came from."""
    options = form.resolve_fields(values)
    design_options = select_design_options(options)
    design = html.format_command("variance", design_options)
    if part in html.FIGURES:
        view = FIGURE_BUILDERS[part](options)
        (header, *rows), command = view.rows, html.format_command(view.function, view.options)
        if extension == "png":
            return render_image(view.axes, extension, 6.4, f"This design: {design}. The figure: {command}")
    else:
        header, command = _CSV_FIELDS, html.format_command("compare", design_options)
        rows = [[getattr(row, name) for name in header] for row in compare(**design_options).rows]
    writer = csv.writer(file := io.StringIO())
    writer.writerows([[*header, "design", "command"], *([*row, design, command] for row in rows)])
    return file.getvalue().encode()


def draw_inflation(options: Options) -> FigureView:
    """Draw the inflation against p/n."""
    design = _parse_design(options)
    count, high = _LASSO_POINT_COUNT if uses_lasso(options) else _POINT_COUNT, 1.5 * float(design.p_over_n)
    low = max(high / count, 1.01 * design.population.min_covariate_count / options["n"])
    description = "How many times the textbook formula the true variance is, with fewer or more covariates."
    sweep = {"p": None, "p_over_n": f"{low:.3g}:{high:.3g}:{count}"}
    return _draw_curve("inflation", options, sweep, float(design.p_over_n), description)


def draw_coverage(options: Options) -> FigureView:
    """Draw the plug-in coverage against n or, for a lasso, against the number of confounders."""
    min_p = _parse_design(options).population.min_covariate_count
    max_nonzero = options["p"] * options["nonzero"] // max(min_p, 1) if uses_lasso(options) else 0
    if max_nonzero > 1:
        name, clause = "nonzero", "with fewer or more true confounders"
        low, high = 1, min(max(3 * options[name], _LASSO_POINT_COUNT), max_nonzero)
    else:
        name, clause = "n", "with the same covariates and fewer or more rows"
        low, high = max(options[name] // 4, 2), 4 * options[name]
    count = min(_LASSO_POINT_COUNT if uses_lasso(options) else _POINT_COUNT // 2, high - low + 1)
    text = f"How often the usual 95% interval holds the true effect, {clause}."
    return _draw_curve("plug_in_coverage", options, {name: f"{low}:{high}:{count}"}, options[name], text)


def draw_penalty(options: Options) -> FigureView:
    """Draw the trade-off along the penalty, with `tune`'s advice if it improves on `options`."""
    if options.get("correlated"):
        check_spectrum_for_penalty(options, penalised=True)
    if not _is_allowed(options, {"lasso" if uses_lasso(options) else "ridge": 1}):
        raise InputError(f"The selected software has no {'lasso' if uses_lasso(options) else 'penalty'}.")
    tune_options = select_design_options(options, "lasso_grid", *([] if options.get("lasso") else ["ridge"]))
    if "nonzero" in tune_options:
        tune_options |= {name: "auto" if options.get(name) else 0 for name in LASSOS}
    try:
        tuning = tune(**tune_options)
    except NoAnswerError as error:
        if _parse_design(options).is_spectral:
            raise InputError(error.cause) from error
        # Each suggestion's error is for cross-validated penalties, so its button must select them.
        auto = {name: "auto" for name in LASSOS if options.get(name)}
        auto |= {} if "lasso" in auto else {"ridge": "auto"}
        suggestions = [WayOut(old.words, old.options and {**auto, **old.options}) for old in error.ways_out]
        raise NoAnswerError(error.cause, suggestions, error.limit) from error
    line = tuning.trade_off
    columns = {name: getattr(line, name) for name in (*tuning.tuned, "variance", "bias", "plug_in_coverage")}
    columns["mse"] = line.variance / options["n"] + line.bias**2
    columns |= zip(("imbalance_control", "imbalance_treated"), line.imbalance.T, strict=True)
    text = (
        "A penalty shrinks a model's coefficients towards 0. Cross-validation picks the one that predicts "
        "best, which need not be the best for the effect."
    )
    return FigureView(
        axes=figures.plot_tuning(tuning),
        description=text,
        rows=[list(columns), *zip(*columns.values(), strict=True)],
        function="tune",
        options=tune_options,
        advice=[_render_penalty_advice(tuning, options), html.render_tuning(tuning)],
    )


def draw_power(options: Options) -> FigureView:
    """Draw the power against n, for the given effect or else the smallest detectable one."""
    n, retuning = options["n"], form.get_retuning_changes(options)
    variants = [options, *([apply_changes(options, retuning)] if retuning else [])]
    solved, chosen = _solve_plan(variants if "effect" in options else [options])
    # Most points lie where the power rises. A few more extend to the present n, however distant.
    sizes, plans = [*solved.n * np.geomspace(0.3, 2, 18), *np.geomspace(solved.n, n, 6)], {}
    for size in sorted({max(round(size), 2) for size in sizes}):
        if feasible := [*filter(None, (_plan_power(variant, size, solved.effect) for variant in variants))]:
            plans[size] = max(feasible, key=lambda planned: planned.power)
    present_plan = _plan_power(options, n, solved.effect) if retuning else plans.get(n)
    axes, power = figures.plot_power([*plans.values()]), present_plan.power if present_plan else None
    if solved.solved_for == "n":
        figures.mark_required_size(axes, solved)
    figures.mark_design(axes, n, power)
    rows = [(size, planned.power, planned.classical_answer) for size, planned in plans.items()]
    changes = {} if chosen is options else retuning
    notes = {_RETUNED_NOTE: retuning, _PILOT_RANGE_NOTE: solved.pilot_range, _LIMIT_ONLY_NOTE: True}
    return FigureView(
        axes=axes,
        description=_describe_plan(solved, options, power, is_retuned=bool(changes)),
        rows=[("n", "power", "classical_power"), *rows],
        function="plan",
        options=_get_plan_options(chosen),
        changes={"n": solved.n, **changes} if changes or solved.n != n else None,
        notes=[*describe_fixed_lasso(solved), *(note for note, applies in notes.items() if applies)],
    )


FIGURE_BUILDERS = {
    "inflation": draw_inflation,
    "coverage": draw_coverage,
    "penalty": draw_penalty,
    "power": draw_power,
}


def _render_answer(options: Options) -> TagChild:
    result = _try_call(_compute_variance, options)
    if isinstance(result, NoAnswerError):
        # Its suggestions need a search, so the advice part shows them.
        answer: TagChild = html.render_error(f"This design has no answer. {result.cause}")
    elif isinstance(result, AipwTheoryError):
        answer = html.render_error(result.cause, _render_suggestions(result.ways_out, options))
    else:
        plug_in = recommendations.uses_plug_in_interval(options.get("like"), _parse_design(options))
        answer = html.render_summary(result, plug_in, options)
    return [html.render_collapsed_settings(options), answer]


def _render_grid(options: Options) -> TagChild:
    design = _try_call(_parse_design, options)
    if isinstance(design, AipwTheoryError) or not design.estimator.propensity.tuning_grid:
        return None
    other = alternatives.find_other_grid_alternative(select_design_options(options), parse_design)
    return html.render_other_grid(other) if other else None


def _render_advice(options: Options) -> TagChild:
    design_options = select_design_options(options)

    def render_improvement(options: Options) -> TagChild:
        variance(**design_options)  # Without an answer, this raises with suggestions.
        advice, note, tuning = alternatives.find_improvement(design_options, partial(_is_allowed, options))
        return [
            html.render_advice(advice, options) if advice else None,
            html.render_tuning(tuning) if tuning else None,
            html.render_note(note),
        ]

    result = _try_call(render_improvement, options)
    if not isinstance(result, NoAnswerError):
        return None if isinstance(result, AipwTheoryError) else result
    suggestions = list(result.ways_out)
    if not uses_lasso(options):  # The commands cannot suggest it, since its sparsity is a guess.
        lasso = WayOut("the lasso, with default inputs for you to replace", {"adjustment": "lasso"})
        if isinstance(_try_call(_compute_variance, apply_changes(options, lasso.options)), Variance):
            suggestions.append(lasso)
    return _render_suggestions(suggestions, options)


def _render_schemes(options: Options) -> TagChild:
    comparison = _try_call(lambda options: compare(**select_design_options(options)), options)
    if isinstance(comparison, AipwTheoryError):
        return tags.p("No figures until the design has an answer.")
    rows = (row for row in comparison.rows if row.kind != "regression adjustment")
    unsupported = [row.scheme for row in rows if not _is_allowed(options, row.change.options)]
    if comparison.recommended in unsupported:
        comparison = comparison.replace(recommended=None)
    replacement = html.render_advice(comparison.without_lasso, options) if comparison.without_lasso else None
    return [html.render_scheme_table(comparison, unsupported), replacement]


def _render_calls(options: Options) -> TagChild:
    return [html.render_calls(name, select_design_options(options)) for name in ("variance", "compare")]


def _render_figure(part: str, options: Options, inches: float) -> TagChild:
    result = _try_call(_compute_variance, options)
    view = result if isinstance(result, InputError) else _try_call(FIGURE_BUILDERS[part], options)
    if isinstance(view, AipwTheoryError):
        return html.render_error(view.cause, _render_suggestions(view.ways_out, options))
    has_unknown_bias = isinstance(result, Variance) and result.has_unknown_bias
    resize_button = None
    if changes := view.changes:
        result = _try_call(_compute_variance, apply_changes(options, changes))
        label = f"Use {changes['n']:,} rows" + ", and retune the penalties" * (len(changes) > 1)
        resize_button = html.render_button(label, changes)
    return [
        tags.p(view.description, class_="reading"),
        html.render_note(_ZERO_EFFECT_NOTE) if has_unknown_bias and part != "power" else None,
        html.render_reliability_warning(result),
        resize_button,
        html.render_svg(render_image(view.axes, "svg", inches, ""), view.description),
        view.advice,
        *map(html.render_note, view.notes),
        html.render_note(_SPECTRAL_NOTE)
        if _parse_design(options).estimator.spectral_ratio < np.inf
        else None,
        html.render_calls(view.function, view.options),
    ]


def _parse_design(options: Options) -> UnresolvedDesign:
    return parse_design(select_design_options(options))


def _compute_variance(options: Options) -> Variance[float]:
    """Return the result of `variance`, without its search for suggestions on an error."""
    return compute_variance(_parse_design(options))


def _render_suggestions(suggestions: Sequence[WayOut], options: Options) -> TagChild:
    allowed = [suggestion for suggestion in suggestions if _is_allowed(options, suggestion.options)]
    if suggestions and not allowed:
        return tags.p(f"The selected software does not support {suggestions[0].words}.")
    return html.render_suggestions(allowed, options)


def _is_allowed(options: Options, changes: Options) -> bool:
    """Return whether the software supports `changes`, and they pass the check of the field `correlated`."""
    changed = apply_changes(options, form.complete_changes(options, changes))
    unsupported = set(form.find_unsupported_options(changed))
    if "like" not in changes:  # The user's own settings reject no change.
        unsupported -= set(form.find_unsupported_options(options)) - changes.keys()
    return not changes or not (unsupported or isinstance(_try_call(bool, changed), NoAnswerError))


def _try_call[T](function: Callable[[Options], T], options: Options) -> T | AipwTheoryError:
    """Return `function(options)`, or the error to show in its place."""
    if {"treatment_sd", "risk"} <= options.keys():
        return InputError("A continuous treatment with a binary outcome is unsupported.", _SUPPORTED_PAIRS)
    try:
        if options.get("correlated"):
            check_spectrum_for_penalty(options)
        return function(options)
    except AipwTheoryError as error:
        return error


def _draw_curve(name: str, options: Options, sweep: Options, x: float, description: str) -> FigureView:
    """Draw the result `name` along `sweep`, with the design marked at `x`."""
    merged = {**select_design_options(options), **sweep, "result": name}
    arguments: dict[str, Any] = {key: value for key, value in merged.items() if value is not None}
    y = None
    try:
        y = getattr(_compute_variance(options), name)
    except NoAnswerError:
        description += " This design has no answer, but others on the curve have."
    result = curve(**arguments)
    figures.mark_design(axes := figures.plot_curve(result), x, y)
    rows = [(result.x_name, name), *zip(result.x, result.lines[0].values, strict=True)]
    return FigureView(axes=axes, description=description, rows=[*rows], function="curve", options=arguments)


def _render_penalty_advice(tuning: Tuning, options: Options) -> TagChild:
    """Return the advice of `tuning` as a change from `options`, or a note unless it outranks them."""
    advice = tuning.advice
    label = advice.words if "scheme" in advice.options else "the recommended penalty"
    design_options = select_design_options(options)
    present = alternatives.evaluate_change(WayOut("the present options"), design_options)
    advised = alternatives.evaluate_change(WayOut(label, advice.options), design_options)
    get_key = recommendations.Ranking(parse_design(design_options)).get_key
    if not advised or (present and get_key(advised.metrics) >= get_key(present.metrics)):
        return html.render_note("The recommended penalty is no improvement on the present one.")
    advised = replace(advised, extra_costs=(recommendations.BIAS_CANCELLATION_COST,) * tuning.is_biased)
    return html.render_advice(
        recommendations.build_advice(advised, present.metrics if present else None), options
    )


def _get_plan_options(options: Options) -> dict[str, Any]:
    """Return the arguments of `plan` that solve for n, or for the effect if its field is empty."""
    unknown = "n" if "effect" in options else "effect"
    power_options = {name: options[name] for name in get_declarations(PowerOptions) if name in options}
    return select_design_options(options, unknown) | {
        "power": DEFAULT_POWER,
        **power_options,
        "limit_only": True,
    }


def _solve_plan(variants: Sequence[Options]) -> tuple[Plan, Options]:
    """Return the plan with the smallest n among `variants` of the fields, and its variant."""
    solutions, errors = [], []
    for options in variants:
        try:
            solutions.append((plan(**form.attach_pilot(_get_plan_options(options), options)), options))
        except NoAnswerError as error:
            errors.append(error)
    if solutions:
        return min(solutions, key=lambda solution: solution[0].n)
    if "effect" not in variants[0] and any("n" in item.options for item in errors[0].ways_out):
        raise NoAnswerError(f"{errors[0].cause} {_EFFECT_PROMPT}")
    raise errors[0]


def _plan_power(options: Options, n: int, effect: float) -> Plan | None:
    """Return the plan at this `n` and `effect`, or None for too few rows or clusters, or too much bias."""
    plan_options: dict[str, Any] = _get_plan_options(options) | {"n": n, "effect": effect, "power": None}
    try:
        return plan(**plan_options)
    except AipwTheoryError:
        return None


def _describe_plan(solved: Plan, options: Options, power: float | None, *, is_retuned: bool) -> str:
    """Describe the `solved` plan, and the `power` at the n in `options`."""
    n, target, uncertainty = options["n"], options.get("power", DEFAULT_POWER), ""
    goal = f"an effect of {format_number(solved.effect, 3)} with {100 * target:g}% power"
    if solved.pilot_range:
        uncertainty = f" Over the pilot's uncertainty (95%), that is {format_pilot_range(solved)}."
    text = f"Your {n:,} rows detect {goal}, and no smaller one.{uncertainty} {_EFFECT_PROMPT}"
    if solved.solved_for == "n":
        clusters = f", in {solved.clusters:,} clusters," if solved.clusters else ""
        retuned = ", if the penalties are tuned again at that size" if is_retuned else ""
        present = "are too few for any test" if power is None else f"give {format_percent(power)}"
        text = (
            f"You need {solved.n:,} rows{clusters} to detect {goal}{retuned}.{uncertainty} "
            f"Your {n:,} {present}. The textbook formula asks for {solved.classical_n:,}."
        )
    return f"{text} The test allows for a bias of {format_number(solved.bias, 2)}." if solved.bias else text
