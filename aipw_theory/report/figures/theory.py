"""The figures of the calculator and of the planning commands."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from aipw_theory.exceptions import InputError
from aipw_theory.planning.curve import PENALTY_OPTIONS, Curve, PhaseDiagram
from aipw_theory.planning.plan import Plan
from aipw_theory.planning.tune import PenaltyRow, Tuning
from aipw_theory.report.figures.style import (
    REFERENCE_LINE_STYLE,
    add_legend,
    autoscale_y,
    ensure_axes,
    format_coverage_axis,
    format_line_label,
    get_axis_label,
    get_line_style,
    set_log_xscale,
)
from aipw_theory.report.tune import describe_objective
from aipw_theory.theory.variance import Variance

_MAX_ANNOTATED_TERMS = 10  # With more, the numbers do not fit in their cells.
_MAX_MARKED_POINTS = 20  # More markers would hide the line.
_MAX_LINEAR_RANGE = 50  # of the largest n over the smallest
_MARKERS = {"recommended": "*", "best": "o", "cross-validation": "s"}
_HATCHING: dict[str, Any] = {"facecolor": "none", "edgecolor": "0.7", "linewidth": 0}


def plot_covariance(result: Variance[float], ax: Axes | None = None) -> Axes:
    """Plot the terms' covariance as a heat map. A small one is annotated, so its signs survive greyscale."""
    if np.ndim(result.variance):
        raise InputError("The covariance plot shows one design. Give single numbers, not arrays.")
    ax, matrix = ensure_axes(ax), result.covariance
    largest = np.abs(matrix).max()
    norm = SymLogNorm(10 ** np.floor(np.log10(largest) - 2), vmin=-largest, vmax=largest)
    ax.figure.colorbar(ax.imshow(matrix, cmap="PuOr_r", norm=norm), ax=ax, label=r"$n \times$ covariance")
    ax.set(xlabel="term", ylabel="term")
    if len(matrix) > _MAX_ANNOTATED_TERMS:
        return ax
    labels = list(map(str, range(len(matrix))))
    if all(len(term.propensity) == len(term.outcome) == len(term.evaluation) == 1 for term in result.terms):
        labels = [f"{term.propensity[0]}, {term.outcome[0]}, {term.evaluation[0]}" for term in result.terms]
        ax.set_xlabel("term: its propensity, outcome and evaluation fold")
    ax.set_xticks(range(len(matrix)), labels)
    ax.set_yticks(range(len(matrix)), labels)
    for (row, column), value in np.ndenumerate(matrix):
        colour = "white" if abs(float(norm(value)) - 0.5) > 0.33 else "black"
        text = f"{value:.3g}".replace("-", "\N{MINUS SIGN}")
        ax.text(column, row, text, ha="center", va="center", color=colour, size=7 if len(matrix) > 6 else 9)
    return ax


def plot_curve(curve: Curve, ax: Axes | None = None) -> Axes:
    """Plot each line of `curve`, with a marked vertical line at its existence threshold."""
    ax = ensure_axes(ax)
    marker = "o" if len(curve.x) <= _MAX_MARKED_POINTS else None
    is_alone = len(curve.lines) == 1 and curve.lines[0].label == curve.result
    for index, line in enumerate(curve.lines):
        label = get_axis_label(curve.result) if is_alone else format_line_label(line.label)
        ax.plot(curve.x, line.values, label=label, marker=marker, markersize=3.5, **get_line_style(index))
    limits = {limit: index for index, line in reversed(list(enumerate(curve.lines))) for limit in line.limits}
    for limit, index in limits.items():
        ax.axvline(limit.at, **{**get_line_style(index), "linewidth": 0.8})
        ax.plot([limit.at], [1], "kv", markersize=6, transform=ax.get_xaxis_transform(), clip_on=False)
    if limits:
        models = " or ".join(sorted({limit.model for limit in limits}))
        ax.plot([], [], "kv", markersize=6, label=f"threshold of {models}")
    if curve.result.endswith("coverage"):
        format_coverage_axis(ax)
    else:
        autoscale_y(ax, np.concatenate([line.values for line in curve.lines]))
    if curve.result == "inflation" or curve.result.endswith("coverage"):
        ax.axhline(1 if curve.result == "inflation" else 0.95, **REFERENCE_LINE_STYLE)
    if curve.x_name in PENALTY_OPTIONS:
        set_log_xscale(ax, curve.x)
    elif curve.x.dtype.kind == "i":
        ax.locator_params(axis="x", integer=True)
    ax.set(xlabel=get_axis_label(curve.x_name), ylabel=get_axis_label(curve.result))
    if limits or not is_alone:
        add_legend(ax)
    return ax


def plot_decomposition(curve: Curve, ax: Axes | None = None) -> Axes:
    """Plot a `curve` of the decomposition, shaded by the sign of the between-pair covariance."""
    ax = plot_curve(curve, ax)
    between = curve.lines[-1].values
    for sign, word, hatch in ((-1, "negative", "////"), (1, "positive", "....")):
        if (where := sign * between > 0).any():
            label = f"between-pair is {word}"
            ax.fill_between(curve.x, between, where=where.tolist(), label=label, hatch=hatch, **_HATCHING)
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    ax.set_ylabel(get_axis_label("variance") + " and its parts")
    return add_legend(ax)


def mark_design(ax: Axes, x: float, y: float | None) -> None:
    """Mark one design with a star, or with a vertical line if it has no value `y`."""
    if y is None:
        ax.axvline(x, color="black", linestyle=":", label="this design (no answer)")
    else:
        ax.plot([x], [y], "k*", markersize=13, label="this design")
    add_legend(ax)


def plot_phase_diagram(diagram: PhaseDiagram, ax: Axes | None = None) -> Axes:
    """Plot the regions where both nuisance models, or only ridge and least squares, exist."""
    ax, gammas, least_squares = ensure_axes(ax), diagram.gammas, diagram.least_squares_limit
    both = np.minimum(diagram.mle_limits, least_squares)
    ax.plot(gammas, diagram.mle_limits, label=f"threshold of {diagram.treatment_fit}", **get_line_style(0))
    ax.axhline(least_squares, label="threshold of least squares", **get_line_style(1))
    ax.fill_between(gammas, both, color="0.88", linewidth=0, label="both exist")
    if (both < least_squares).any():
        ax.fill_between(gammas, both, least_squares, hatch="////", label="needs a penalty", **_HATCHING)
    if not np.isnan(diagram.p_over_n):
        ax.plot(diagram.gamma, diagram.p_over_n, "k*", markersize=12, label="this design", clip_on=False)
    top = 1.15 * np.nanmax([diagram.mle_limits.max(), least_squares, diagram.p_over_n])
    ax.set(
        xlim=(0, gammas[-1]), ylim=(0, top), xlabel=get_axis_label("gamma"), ylabel=get_axis_label("p_over_n")
    )
    treated = "continuous treatment" if diagram.treatment_sd else f"{diagram.treated_share:.0%} treated"
    ax.set_title(f"Scheme {diagram.scheme}, {treated}", fontsize="medium")
    return add_legend(ax)


def plot_tuning(tuning: Tuning, ax: Axes | None = None) -> Axes:
    """Plot the objective against the first tuned penalty, with its cost on a second axis.

    The cost is the imbalance, or with a lasso or no imbalance the coverage of the plug-in interval.
    """
    ax, line, name = ensure_axes(ax), tuning.trade_off, tuning.tuned[0]
    penalty, minimum = getattr(line, name), np.nanmin(line.objective)
    set_log_xscale(ax, penalty)
    ax.plot(penalty, line.objective, label=describe_objective(tuning), **get_line_style(0))
    # Small penalties can be worse by many decades, which would flatten the minimum out of sight.
    shown = line.objective <= 20 * minimum
    if not shown.all():
        ax.set_ylim(0.8 * minimum, 20 * minimum)
        ax.set_yscale("log")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    if tuning.near_best:
        low, high = max(tuning.near_best[0], penalty[0]), min(tuning.near_best[1], penalty[-1])
        if low < high:
            ax.axvspan(low, high, color="0.9", zorder=0, label="within 1% of the best")
    for row in reversed(tuning.rows[: len(_MARKERS)]):
        _mark_penalty(ax, row, tuning.tuned, penalty[0], penalty[-1])
    right_ax = ax.twinx()
    right_ax.spines["top"].set_visible(ax.spines["top"].get_visible())
    if tuning.near_best and not math.isnan(tuning.imbalance[0]):
        right_ax.plot(
            penalty, line.imbalance.sum(axis=1), label="imbalance (right axis)", **get_line_style(1)
        )
        right_ax.set_ylim(0, 1.1 * line.imbalance[shown].sum(axis=1).max() or 1)
        right_ax.set_ylabel("imbalance, control + treated")
    else:
        right_ax.plot(penalty, line.plug_in_coverage, label="coverage (right axis)", **get_line_style(1))
        right_ax.set_ylabel(get_axis_label("plug_in_coverage"))
        format_coverage_axis(right_ax)
    fixed = "".join(f", at {item.replace('_', ' ')} {getattr(tuning, item):.3g}" for item in tuning.tuned[1:])
    ax.set(
        xlim=penalty[[0, -1]],
        xlabel=get_axis_label(name) + fixed,
        ylabel=get_axis_label("variance") if tuning.mse is None else describe_objective(tuning),
    )
    return add_legend(ax, right_ax)


def plot_power(plans: Sequence[Plan], ax: Axes | None = None) -> Axes:
    """Plot the true and the classical power of `plans`, which share an effect and have increasing n."""
    ax, sizes = ensure_axes(ax), [plan.n for plan in plans]
    ax.plot(sizes, [plan.power for plan in plans], label="true", **get_line_style(0))
    ax.plot(
        sizes,
        [plan.classical_answer for plan in plans],
        label="by the classical formula",
        **get_line_style(1),
    )
    ax.set(xlabel=get_axis_label("n"), ylabel=f"power for an effect of {plans[0].effect:.3g}", ylim=(0, 1.03))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    if sizes[-1] > _MAX_LINEAR_RANGE * sizes[0]:
        ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    return add_legend(ax)


def mark_required_size(ax: Axes, needed: Plan) -> None:
    """Mark the smallest n with the target power of the plan `needed`."""
    ax.axhline(needed.power, **REFERENCE_LINE_STYLE)
    ax.axvline(needed.n, **REFERENCE_LINE_STYLE)
    ax.plot([needed.n], [needed.power], "ko", markerfacecolor="white", label=f"needed: n = {needed.n:,}")
    add_legend(ax)


def _mark_penalty(ax: Axes, row: PenaltyRow, tuned: tuple[str, ...], low: float, high: float) -> None:
    """Mark the penalty of `row`. A penalty of 0 or infinity is an arrow at `low` or `high`."""
    penalties = [getattr(row, name) for name in tuned]
    shape = ">" if math.isinf(penalties[0]) else _MARKERS[row.name] if penalties[0] else "<"
    shown = ", ".join(r"\infty" if math.isinf(item) else f"{item:.3g}" for item in penalties)
    ax.plot(
        [min(max(penalties[0], low), high)],
        [row.variance if row.mse is None else row.mse],
        shape,
        color="black",
        markerfacecolor="black" if row.name == "recommended" else "white",
        markersize=10 if shape == "*" else 7,
        clip_on=False,
        label=rf"{row.name}, $\lambda = {shown}$",
    )
