"""Format the results of `compare`, `curve` and `phase_diagram`."""

import csv
import math
from pathlib import Path

from aipw_theory.exceptions import format_suggestions
from aipw_theory.planning.compare import Comparison, SchemeRow
from aipw_theory.planning.curve import Curve, PhaseDiagram
from aipw_theory.planning.recommendations import (
    MIN_COVERAGE,
    describe_undercoverage,
    describe_unknown_shrinkage,
)
from aipw_theory.report.design import IMBALANCE_NOTE, RIDGE_CAVEAT, format_design, format_imbalance
from aipw_theory.report.variance import (
    RELIABILITY_MARKERS,
    SPECTRAL_NOTE,
    format_failure_rate,
    format_finite_variance,
    format_marker_legend,
    list_basis_notes,
    list_lasso_alternative,
)
from aipw_theory.utils.formatting import (
    format_columns,
    format_number,
    format_percent,
    format_table,
    join_sections,
    wrap_paragraphs,
)

_UNITS = (
    "Variances are of sqrt(n) * (estimate - truth). Inflation is over the same scheme's classical variance."
)
_BASIS = (
    "our derivation, checked by simulation; only three-way AIPW with least squares is a published theorem"
)


def format_comparison_report(result: Comparison) -> str:
    """Return the table of schemes, the recommendation and the notes."""
    notes, columns = list_comparison_notes(result), build_comparison_columns(result)
    if result.is_spectral:
        notes.append(SPECTRAL_NOTE)
    elif any(row.reliability in RELIABILITY_MARKERS and not row.finite for row in result.rows):
        notes.append("`finite=True` adds each variance at this n, by simulation.")
    notes.append(_UNITS)
    if columns["imbalance"]:
        notes.append(f"{IMBALANCE_NOTE} The table has the worse arm's.")
    notes += list_basis_notes(_BASIS, automatic_lasso=result.lasso_is_auto or result.outcome_lasso_is_auto)
    paragraphs = map(
        wrap_paragraphs,
        (_describe_recommendation(result), list_lasso_alternative(result.without_lasso), notes),
    )
    return join_sections(format_design(result, scheme=False), format_columns(columns), *paragraphs)


def build_comparison_columns(result: Comparison, *, brief: bool = False) -> dict[str, list[str] | None]:
    """Return the table's cells by column title, with None for a column that is omitted, as `brief` does."""
    rows, reasons = result.rows, _list_reasons(result)
    is_simulated, is_biased = any(row.finite for row in rows), any(row.bias for row in rows)
    imbalances = [max(row.imbalance) if row.imbalance else math.nan for row in rows]
    shows_ridge = result.ridge_is_auto and not (brief or result.is_spectral)
    has_imbalance = not brief and not all(map(math.isnan, imbalances))
    shrinkages = [row.merits.unknown_shrinkage if row.merits else None for row in rows]
    simulated = [format_finite_variance(row.finite) if row.finite else "-" for row in rows]
    has_bound = result.outcome_model == "separate" and not (result.outcome_ridge or result.outcome_lasso)

    def format_markers(row: SchemeRow) -> str:
        if row.reason:
            return f"[{reasons.index(row.reason) + 1}]"
        markers = (
            RELIABILITY_MARKERS.get(row.reliability or ""),
            row.finite and format_failure_rate(row.finite),
            row.kind == "regression adjustment" and has_bound and "lower bound",
            row.merits and row.merits.is_shrunk and "shrunk",
            row.scheme == result.recommended and "recommended",
        )
        return " ".join(marker for marker in markers if marker)

    return {
        "scheme": [row.scheme for row in rows],
        "kappa": None if brief or is_biased else [format_number(row.kappa, 3) for row in rows],
        "ridge": [format_number(row.ridge, 3) for row in rows] if shows_ridge else None,
        "shrinkage": list(map(format_percent, shrinkages)) if any(shrinkages) else None,
        "bias": [format_number(row.bias, 3) for row in rows] if is_biased else None,
        "RMSE": [format_number(row.rmse) for row in rows] if is_biased and result.n else None,
        "variance": [format_number(row.variance, 5) for row in rows],
        "simulated": simulated if is_simulated else None,
        "SE": [format_number(row.std_error) for row in rows] if result.n and not is_biased else None,
        "inflation": [format_number(row.inflation, 3) for row in rows],
        "plug-in CI covers": [format_percent(row.plug_in_coverage) for row in rows],
        "imbalance": list(map(format_imbalance, imbalances)) if has_imbalance else None,
        "": list(map(format_markers, rows)),
    }


def list_comparison_notes(result: Comparison) -> list[str]:
    """Return the notes that explain the table's markers."""
    notes = [f"[{index}] {reason}" for index, reason in enumerate(_list_reasons(result), 1)]
    if any(row.merits and row.merits.is_shrunk for row in result.rows):
        notes.append(
            "shrunk: poor fits pull the estimate towards some value, so its error is larger at other effects."
        )
    if any(row.merits and row.merits.unknown_shrinkage for row in result.rows):
        notes.append(
            "Shrinkage is the share of the effect that the estimate loses. The other figures are for an "
            "effect of 0, and so leave it out. Give `effect` to include it."
        )
    return notes + format_marker_legend(result.n, [row.reliability for row in result.rows])


def format_curve_report(curve: Curve) -> str:
    """Return the table, unless it was written to `curve.out`, and where each line ends."""
    notes = []
    if curve.has_unknown_bias:
        notes.append(
            "These designs lose a share of the effect, and no effect was given, so this curve is for an "
            "effect of 0. Give `effect`."
        )
    notes += [
        f"{line.label}: the existence threshold of {limit.model} is at {curve.x_name} = {limit.at:.6g}."
        for line in curve.lines
        for limit in line.limits
    ]
    if reasons := dict.fromkeys(reason for line in curve.lines for reason in line.status if reason != "ok"):
        notes.append(f"Some points have no value: {'; '.join(reasons)}.")
    if curve.assumes_uncorrelated:
        notes.append(f"A penalty is {RIDGE_CAVEAT}.")
    if curve.has_automatic_lasso:
        notes += list_basis_notes(None, automatic_lasso=True)
    title = f"{curve.result} against {curve.x_name}"
    if curve.out:
        return join_sections(f"Wrote {title} to {curve.out}.", wrap_paragraphs(notes))
    header = [curve.x_name, *(line.label for line in curve.lines)]
    points = zip(curve.x, *(line.values for line in curve.lines), strict=True)
    rows = [[format_number(value, 6) for value in point] for point in points]
    table = format_table([header, *rows], "r" * len(header))
    return join_sections(f"{title}:\n{table}", wrap_paragraphs(notes))


def write_curve(curve: Curve, path: Path) -> None:
    """Write `curve` as JSON, or as CSV with a row for each point of each line, by the extension of `path`."""
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix.lower() == ".json":
            print(curve.to_json(), file=file)
            return
        writer = csv.writer(file)
        writer.writerow([curve.x_name, "line", curve.result, "status"])
        for line in curve.lines:
            for x, value, status in zip(curve.x.tolist(), line.values.tolist(), line.status, strict=True):
                writer.writerow([x, line.label, "" if math.isnan(value) else value, status])


def format_phase_report(result: PhaseDiagram) -> str:
    """Return the two existence thresholds, and the design's position if one was given."""
    text = f"Least squares needs p/n below {result.least_squares_limit:.4g}, and {result.treatment_fit}"
    if result.treatment_model == "linear":
        text += f" below {result.mle_limits[0]:.4g}."
    else:
        columns = (map(format_number, values[::10]) for values in (result.gammas, result.mle_limits))
        text += ":\n" + format_table([("gamma", "p/n below"), *zip(*columns, strict=True)], "rr")
    if result.ridge or result.lasso or result.outcome_ridge or result.outcome_lasso:
        text += "\nA penalised fit has no existence threshold."
    if math.isnan(result.p_over_n):
        share = f"{format_percent(result.treated_share)} treated"
        treatment = "a continuous treatment" if result.treatment_sd else share
        return join_sections(f"Scheme {result.scheme}, {treatment}.", text)
    position = "Both models exist for this design."
    if result.missing_model:
        position = f"This design is past the existence threshold of {result.missing_model}."
    return join_sections(format_design(result), f"{position} {text}")


def format_scheme(label: str) -> str:
    """Return a scheme's `label` as a noun phrase."""
    return "no cross-fitting" if label == "none" else label


def _describe_recommendation(result: Comparison) -> list[str]:
    schemes = {row.scheme: row.merits for row in result.rows if row.kind == "scheme" and row.merits}
    shrinkages = [row.merits.unknown_shrinkage for row in result.rows if row.merits]
    if result.ways_out:
        cause = f"No scheme has {'a reasonable error' if schemes else 'an answer'}."
        if shrinkages and all(shrinkages):
            cause = "Every scheme has a bias in proportion to the effect."
        return [f"{cause} {format_suggestions(result.ways_out)}"]
    if result.recommended is None:
        needs_n = schemes and not result.n
        return ["Give `n` for a recommendation, which has to weigh the bias."] if needs_n else []
    chosen, scope = schemes[result.recommended], "these schemes"
    if chosen.reliability != "unreliable" and any(row.reliability == "unreliable" for row in result.rows):
        scope = f"the schemes not marked {RELIABILITY_MARKERS['unreliable']}"
    if any(shrinkages):
        scope += f" with {'about the least' if chosen.unknown_shrinkage else 'no'} shrinkage"
    interval = "the plug-in interval" if result.reports_plug_in else "the interval of our estimate"
    criterion, caveat = f" at which {interval} covers {MIN_COVERAGE:.0%}.", ""
    if not chosen.has_nominal_coverage:
        criterion = f". None with a reasonable error covers {MIN_COVERAGE:.0%}."
        caveat = f", though {describe_undercoverage(chosen)}"
    if chosen.unknown_shrinkage:
        caveat = f", though {describe_unknown_shrinkage(chosen)}"
    name, best = min(schemes.items(), key=lambda item: (item[1].is_shrunk, item[1].error))
    if best.error < chosen.error and not best.has_nominal_coverage and not best.unknown_shrinkage:
        name = format_scheme(name).capitalize()
        criterion += f" {name} has less error, but {describe_undercoverage(best)}."
    given, advice = format_scheme(result.scheme), result.advice
    lead = advice.format_lines(given) if advice else [f"Recommended: {given}, as given{caveat}."]
    criterion += " Only the scheme was varied; tune varies the penalties."
    return [*lead, f"Of {scope} it has the least error{criterion}"]


def _list_reasons(result: Comparison) -> list[str]:
    return list(dict.fromkeys(row.reason for row in result.rows if row.reason))
