"""The figures of estimates and of simulated data."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from aipw_theory.exceptions import InputError
from aipw_theory.inference.estimate import Estimate
from aipw_theory.model.estimator import ARMS
from aipw_theory.network.cross_fit import TrainingSize
from aipw_theory.report.figures.style import (
    COLOURS,
    REFERENCE_LINE_STYLE,
    add_legend,
    ensure_axes,
    get_line_style,
)
from aipw_theory.simulation.simulate import Simulation
from aipw_theory.utils.arrays import Array

_BIN_COUNT = 40
_MAX_COVARIATES = 20
_MAX_LABEL_LENGTH = 30
_MAX_POINTS = 2000
_MAX_GROUPS = 20
_RESIDUAL_LABEL = "treatment residual"


def plot_estimate(result: Estimate, axes: tuple[Axes, Axes, Axes] | None = None) -> Axes:
    """Plot overlap, weights and balance on three `axes`, or on a new figure, and return the first."""
    if result.adjustment == "spectral":
        raise InputError("`adjustment` 'spectral' has no figure, as it has no propensities or row weights.")
    if axes is None:
        axes = tuple(Figure(figsize=(13, 4.4), layout="constrained").subplots(1, 3))
        for ax in axes:
            ax.spines[["top", "right"]].set_visible(False)
    if result.dose is not None:
        return _plot_continuous_treatment(axes, result)
    overlap, weights, balance = axes
    arms = [result.rows[result.rows["treated"] == arm] for arm in (0, 1)]
    _plot_histograms(overlap, [rows["propensity"].dropna().to_numpy() for rows in arms])
    overlap.set(title="Overlap", xlabel="propensity, before clipping")
    _plot_histograms(weights, [rows["weight"].to_numpy() * len(rows) for rows in arms])
    weights.set(title="Weights", xlabel="weight, as a multiple of the arm's mean", yscale="log")
    add_legend(overlap)
    add_legend(weights)
    _plot_balance(balance, result)
    return overlap


def plot_qq(simulation: Simulation, ax: Axes | None = None) -> Axes:
    """Plot the simulated errors against the normal quantiles of the theory and of the classical formula.

    A design without an asymptotic variance gets the normal law with the simulated mean and variance.
    """
    ax, errors = ensure_axes(ax), np.sort(simulation.errors)
    normal = ndtri((np.arange(len(errors)) + 0.5) / len(errors))
    scalings = [
        ("high-dimensional limit", simulation.theory, simulation.theory_bias * simulation.n**0.5, "o"),
        ("classical", simulation.classical_variance, 0.0, "+"),
    ]
    if np.isnan(simulation.theory):
        scalings = [("a normal law", simulation.variance, simulation.bias * simulation.n**0.5, "o")]
    for (name, variance, centre, marker), colour in zip(scalings, COLOURS, strict=False):
        quantiles, label = centre + normal * variance**0.5, f"{name} (sd {variance**0.5:.3g})"
        ax.plot(quantiles, errors, marker, color=colour, ms=4, label=label, rasterized=len(errors) > 5000)
    ax.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)
    ax.set(xlabel="quantile in theory", ylabel=r"simulated quantile of $\sqrt{n}\,$(estimate $-$ truth)")
    return add_legend(ax)


def plot_training_size(result: TrainingSize, ax: Axes | None = None) -> Axes:
    """Plot the training size against the mean degree of random graphs, for several numbers of folds."""
    ax = ensure_axes(ax)
    degrees = np.linspace(0, min(max(10, 1.5 * result.degree), result.n * 0.999), 200)
    fold_counts = [count for count in sorted({2, 5, 10, 20, result.folds}) if count <= result.n]
    for index, count in enumerate(fold_counts):
        sizes = result.compute_random_graph_sizes(degrees, count)
        ax.plot(degrees, sizes, label=f"{count} folds", **get_line_style(index))
    floor, label = 0.1, f"this design: {result.training_size:,.1f}"
    ax.plot(result.degree, max(result.training_size, floor), "k*", markersize=12, clip_on=False, label=label)
    if result.mle_needs and result.least_squares_needs:
        min_size = max(result.mle_needs, result.least_squares_needs)
        ax.axhline(min_size, label=f"needed for $p$ = {result.p:,}", **REFERENCE_LINE_STYLE)
    ax.set(xlim=degrees[[0, -1]], ylim=(floor, 1.5 * result.n), yscale="log")
    ax.set(xlabel=f"mean degree of a random graph on {result.n:,} units", ylabel="expected training size")
    return add_legend(ax)


def _plot_continuous_treatment(axes: tuple[Axes, Axes, Axes], result: Estimate) -> Axes:
    """Plot a continuous treatment's fit, its residuals' weights, and the partial regression."""
    fit, shares, response = axes
    rows = result.rows.dropna()
    residuals = (rows["dose"] - rows["dose_prediction"]).to_numpy()
    shown = rows.iloc[:: len(rows) // _MAX_POINTS + 1]
    fit.plot(shown["dose_prediction"], shown["dose"], ".", color=COLOURS[0], alpha=0.4)
    fit.set(title="Treatment", xlabel="predicted treatment", ylabel="treatment")
    counts, edges = np.histogram(residuals, _BIN_COUNT)
    slope_shares = np.histogram(residuals, edges, weights=rows["share"])[0]
    shares.stairs(counts / len(residuals), edges, label="of the rows", **get_line_style(0))
    shares.stairs(slope_shares, edges, label="of the slope", **get_line_style(1))
    shares.set(title="Weights", xlabel=_RESIDUAL_LABEL, ylabel="share")
    add_legend(shares)
    # The outcome less the covariates' part, which is the residual plus the slope's own part.
    outcome = (rows["outcome"] - rows["prediction"]).to_numpy() + result.ate * residuals
    groups = np.array_split(residuals.argsort(), min(_MAX_GROUPS, len(residuals)))
    means = np.transpose([(residuals[group].mean(), outcome[group].mean()) for group in groups])
    response.plot(*means, "o", color=COLOURS[0], label=f"means of {len(groups)} groups of rows")
    response.plot(means[0], result.ate * means[0], label="the slope", **REFERENCE_LINE_STYLE)
    response.set(title="Response", xlabel=_RESIDUAL_LABEL, ylabel="outcome, less the covariates' part")
    add_legend(response)
    return fit


def _plot_histograms(ax: Axes, by_arm: list[Array]) -> None:
    # A range that is only rounding error would be too narrow for the bins.
    by_arm = [values.round(9) for values in by_arm]
    edges = np.histogram_bin_edges(np.concatenate(by_arm), _BIN_COUNT)
    for arm, values in enumerate(by_arm):
        shares = np.histogram(values, edges)[0] / max(len(values), 1)
        ax.stairs(shares, edges, label=ARMS[arm], **get_line_style(arm))
    ax.set_ylabel("share of the arm")


def _plot_balance(ax: Axes, result: Estimate) -> None:
    shown = sorted(result.balance, key=lambda item: abs(item.before))[-_MAX_COVARIATES:]
    stages = np.transpose([(item.before, item.propensity_only, item.after) for item in shown])
    names = ("before", "propensity only", "after")
    for gaps, label, marker, colour in zip(stages, names, "x+o", COLOURS[2:], strict=False):
        ax.plot(gaps, range(len(shown)), marker, color=colour, label=label)
    ax.axvline(0, **REFERENCE_LINE_STYLE)
    labels = ["".join(filter(str.isprintable, item.column[:_MAX_LABEL_LENGTH])) for item in shown]
    ax.set_yticks(range(len(shown)), labels, parse_math=False, usetex=False, fontsize="small")
    count = len(result.balance)
    of_all = f": the {len(shown)} largest of {count:,}" if len(shown) < count else ""
    ax.set(title=f"Balance{of_all}", xlabel="treated mean less control mean, in sd")
    if shown:
        add_legend(ax)
