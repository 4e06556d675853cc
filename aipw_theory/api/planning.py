"""The public `compare`, `curve`, `phase_diagram` and `tune`."""

from contextlib import suppress
from typing import Any, Never, Unpack, get_args

from aipw_theory.api.options import FiniteSampleOptions, open_finite_simulator, write_output
from aipw_theory.exceptions import AipwTheoryError, InputError, NoAnswerError, WayOut
from aipw_theory.model.design import UnresolvedDesign
from aipw_theory.model.design_file import merge_design_file, parse_design, read_design
from aipw_theory.model.estimator import TUNED_RIDGE, Auto
from aipw_theory.model.options import (
    MAX_SCALE,
    MIN_RATIO,
    DesignOptions,
    Numbers,
    ScalarDesignOptions,
    StudyOptions,
)
from aipw_theory.model.parse_design import is_auto, reject_kappa, require_outcome_coefficients, resolve_design
from aipw_theory.model.scheme import DEFAULT_FOLDS
from aipw_theory.options import public
from aipw_theory.planning import alternatives
from aipw_theory.planning.compare import Comparison, compare_schemes, list_scheme_candidates
from aipw_theory.planning.curve import (
    Curve,
    CurveResult,
    PhaseDiagram,
    build_sweep_designs,
    compute_curve,
    compute_phase_diagram,
    parse_sweeps,
)
from aipw_theory.planning.penalty_search import list_tuned_penalties
from aipw_theory.planning.recommendations import Advice, Candidate, Metrics, Ranking, build_advice
from aipw_theory.planning.tune import Tuning, tune_penalties
from aipw_theory.theory.existence import NoLimitError
from aipw_theory.utils.files import FIGURE_FORMATS, PathLike, check_output
from aipw_theory.utils.validation import check_choice, check_number, quote_option
lazy from aipw_theory.report.compare import write_curve
lazy from aipw_theory.report.figures import theory as figures


class _CompareOptions(ScalarDesignOptions, FiniteSampleOptions):
    pass


@public
def compare(**options: Unpack[_CompareOptions]) -> Comparison:
    """Compare the schemes' variance, inflation, plug-in coverage and imbalance at one p/n, and recommend one.

    Scheme options add that scheme to the usual rows. A scheme with no answer stays, with its reason.

    Args:
        kappa: Rejected, since it changes with the scheme. Give `p_over_n`.
    """
    reject_kappa(options, "compare")
    design = parse_design(options)
    with open_finite_simulator(design, options) as simulate:
        ranking = Ranking(design)
        comparison = compare_schemes(design, merge_design_file(options).get("like"), ranking, simulate)
    present = next(row.merits for row in comparison.rows if row.is_given)
    comparison = comparison.replace(without_lasso=alternatives.advise_without_lasso(options, design, present))
    if not (usable := list_scheme_candidates(comparison.rows, ranking)):
        return comparison.replace(ways_out=tuple(alternatives.find_suggestions(options, parse_design)))
    all_shrink = all(candidate.metrics.unknown_shrinkage for candidate in usable)
    if all_shrink and (unshrunk := alternatives.find_unshrunk_candidate(options)):
        suggestion = WayOut(unshrunk.label, unshrunk.options)
        return comparison.replace(recommended=None, advice=None, ways_out=(suggestion,))
    return comparison


@public
def curve(
    *,
    result: CurveResult = "inflation",
    out: PathLike | None = None,
    **options: Unpack[DesignOptions[str | Numbers, str | Numbers]],
) -> Curve:
    """Compute a result of `variance` along one design option, with a line for each value of a second.

    Give the first as "START:STOP:COUNT" or a sequence, and the second as "a,b,c" or a shorter sequence.

    >>> curve(kappa="0.05:0.2:4", gamma=[0.1, 1]).lines[0].values.round(2)
    array([1.04, 1.16, 1.72, 5.2 ])

    Args:
        result: A number that variance gives, or decomposition for its parts.
        out: Write PNG, SVG, PDF, CSV or JSON, by this file's extension, instead of a table.
    """
    name = check_choice("result", str(result).replace("-", "_"), get_args(CurveResult))
    path = check_output(out, (*FIGURE_FORMATS, ".csv", ".json"), inputs=[options.get("design")])
    axis, series, fixed = parse_sweeps(options)
    swept = [sweep.name for sweep in (axis, series) if sweep]
    if "folds" in swept or "scheme" in swept:
        reject_kappa(options, "This curve")
    if series and name == "decomposition":
        raise InputError(f"The decomposition has four lines. Give one value of {quote_option(series.name)}.")
    if "design" in options:
        fixed["design"] = read_design(options["design"])
    lines: dict[str | None, dict[str, Any]] = {None: fixed}
    if series:
        lines = {_format_label(series.name, value): {**fixed, series.name: value} for value in series.values}
    # Every design is validated before any is solved.
    designs = {label: build_sweep_designs(axis, line, parse_design) for label, line in lines.items()}
    try:
        computed = compute_curve(name, axis, designs, str(path) if path else None)
    except NoLimitError as error:
        for value in axis.values[0], axis.values[-1]:
            end = {**next(iter(lines.values())), axis.name: value}
            if suggestions := alternatives.find_suggestions(end, parse_design, swept, include_error=False):
                break
        raise NoAnswerError(error.cause, suggestions or error.ways_out) from None
    write_output(
        path,
        lambda: (figures.plot_decomposition if name == "decomposition" else figures.plot_curve)(computed),
        lambda file: write_curve(computed, file),
    )
    return computed


@public
def phase_diagram(*, out: PathLike | None = None, **options: Unpack[ScalarDesignOptions]) -> PhaseDiagram:
    """Compute the existence thresholds. Given `gamma` and a size, mark that design, feasible or not.

    Args:
        out: Draw it in this PNG, SVG or PDF file.
    """
    merged, path = merge_design_file(options), check_output(out, inputs=[options.get("design")])
    marked = not merged.keys().isdisjoint({"gamma", "kappa", "p_over_n", "p"})
    if not marked and "intercept" in options:
        raise InputError("The diagram fixes the treated share. Give `treated_share`, or a whole design.")
    placeholders = {} if marked else {"gamma": 0, "p_over_n": MIN_RATIO, "clip": 0}
    diagram = compute_phase_diagram(resolve_design(merged | placeholders), marked=marked)
    write_output(path, lambda: figures.plot_phase_diagram(diagram))
    return diagram


@public
def tune(
    *,
    ridge: float | None = None,
    lasso: float | Auto | None = None,
    outcome_ridge: float | Auto | None = None,
    outcome_lasso: float | Auto | None = None,
    nonlinearity: float | None = None,
    out: PathLike | None = None,
    **options: Unpack[StudyOptions[Never, Never]],
) -> Tuning:
    """Find the penalties in [0, ∞] with the least error, and those to use if the interval is to cover.

    It tunes the treatment's ridge, or with `nonzero` both lassos. The error is the variance, or with a bias
    the mean squared error. With `nonlinearity` ν the bias in that grows by ν·(imbalance₀ + imbalance₁): the
    worst that a nonlinear function with sd ν can do.

    >>> round(tune(p_over_n=0.07, gamma=0.1).ridge, 3)
    0.523

    Args:
        ridge: A ridge to hold beside the treatment's lasso, for the elastic net.
        lasso: The treatment's lasso: auto to tune it, a number to hold it, or 0 to tune a ridge instead.
        outcome_ridge: The outcome model's ridge: auto to tune it too, or a number to hold it.
        outcome_lasso: Its lasso, likewise. It is auto if `nonzero` is given and no other penalty is.
        nonlinearity: The sd of the outcome's nonlinear part. It needs `n`.
        out: Plot the trade-off in this PNG, SVG or PDF file.
    """
    path = check_output(out, inputs=[options.get("design")])
    penalties = dict(ridge=ridge, lasso=lasso, outcome_ridge=outcome_ridge, outcome_lasso=outcome_lasso)
    given = dict(options) | {name: value for name, value in penalties.items() if value is not None}
    if nonlinearity is not None:
        nonlinearity = check_number("nonlinearity", nonlinearity, 0, MAX_SCALE)
    design, like = _parse_tunable_design(given), merge_design_file(options).get("like")
    with alternatives.attach_suggestions(given, _parse_tunable_design, fixed=("ridge", "lasso")):
        tuning = tune_penalties(design, nonlinearity, like)
    if (metrics := tuning.rows[0].merits) and metrics.unknown_shrinkage:
        tuning = tuning.replace(advice=_recommend_unshrunk_scheme(given, metrics, like) or tuning.advice)
    tuning = tuning.replace(
        without_lasso=alternatives.advise_without_lasso(given, design, tuning.rows[2].merits)
    )
    write_output(path, lambda: figures.plot_tuning(tuning))
    return tuning


def _format_label(name: str, value: Any) -> str:
    return f"{name} = {value:.10g}" if name != "scheme" else str(getattr(value, "label", value))


def _recommend_unshrunk_scheme(options: dict[str, Any], present: Metrics, like: str | None) -> Advice | None:
    """Return a scheme and its tuned penalties that have no shrinkage, where no penalty alone removes it."""
    design = _parse_tunable_design(options)
    for folds in (DEFAULT_FOLDS, 1):
        change = alternatives.build_scheme_change(options, design, folds)
        with suppress(AipwTheoryError):  # The scheme conflicts with an option, or has no answer.
            tuning = tune_penalties(_parse_tunable_design({**options, **change.options}), None, like)
            if (metrics := tuning.rows[0].merits) and not metrics.unknown_shrinkage:
                label, changes = f"{change.words} and {tuning.advice.words}", tuning.advice.options
                return build_advice(Candidate(label, {**change.options, **changes}, metrics), present)
    return None


def _parse_tunable_design(given: alternatives.Options) -> UnresolvedDesign:
    """Return the design of the `given` options, in which each penalty to tune is automatic."""
    options = merge_design_file(given, penalised=True)
    if "nonzero" in options:
        if options.keys().isdisjoint(("lasso", "outcome_lasso", "outcome_ridge")):
            options["outcome_lasso"] = "auto"
        options.setdefault("lasso", "auto")
    lasso = options.get("lasso", 0)
    if not (is_auto(lasso) or check_number("lasso", lasso, 0, infinite=True)):
        if "ridge" in options:
            raise InputError("tune chooses `ridge`, unless there is a lasso too. Leave it out.")
        options["ridge"] = "auto"
        options.pop("lasso", None)
    if not is_auto(options.get("outcome_ridge")):
        design = resolve_design(options)
    elif (design := resolve_design({**options, "outcome_ridge": 0})).estimator.outcome.penalty.has_lasso:
        raise InputError("`outcome_ridge='auto'` does not combine with `outcome_lasso`. Give it as a number.")
    else:
        require_outcome_coefficients(design)
        design = design.with_penalties(design.estimator.propensity.penalty, TUNED_RIDGE)
    if not list_tuned_penalties(design):
        cause = "Every penalty is given as a number, so there is nothing to tune."
        raise InputError(cause, [WayOut("a tuned lasso", {"lasso": "auto"})])
    return design
