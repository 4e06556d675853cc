"""The style, labels and output that all figures share. Nothing here touches pyplot or rcParams."""

import io
import math
import re
import textwrap
from itertools import accumulate
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from aipw_theory.utils.arrays import Array
from aipw_theory.utils.files import PathLike, check_output, replace_atomically

# Okabe and Ito's palette for colour-blind readers. The dashes tell the lines apart in greyscale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":", (0, (6, 1.5, 1, 1.5, 1, 1.5)), (0, (9, 3)))
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "0.45", "linewidth": 0.8, "zorder": 1}
_CAPTION_CHARACTERS_PER_INCH = 16
_LEGEND_CHARACTERS, _HANDLE_CHARACTERS = 84, 8  # The width of a legend's row, and of one handle.
_LEGEND_ROW_POINTS = 14
_LABELS = {
    "kappa": r"$\kappa$ (covariates per propensity training row)",
    "p_over_n": "$p/n$ (covariates per row of the sample)",
    "gamma": r"$\gamma$ (sd of the true log-odds)",
    "ridge": r"propensity penalty $\lambda$",
    "outcome_ridge": r"outcome penalty $\lambda_y$",
    "coverage": "coverage of a 95% interval on the true variance",
    "lasso": "lasso of the treatment model",
    "outcome_lasso": "lasso of the outcome model",
    "nonzero": "number of confounders",
    "decay": "decay of the coefficients",
    "treatment_sd": "sd of the treatment's noise",
    "rmse": "root mean squared error",
    "n": "sample size $n$",
    "p": "number of covariates $p$",
    "inflation": "variance / classical variance",
    "variance": r"variance of $\sqrt{n}\,$(estimate $-$ truth)",
    "between_pair": "between-pair covariance",
    "within_pair": "within-pair covariance",
    "std_error_ratio": "standard error / classical standard error",
    "classical_coverage": "coverage of the classical 95% interval",
    "plug_in_coverage": "coverage of the plug-in 95% interval",
    "plug_in_variance": "plug-in variance",
    "imbalance": "imbalance of the worse arm",
}
_SYMBOLS = {"kappa": r"$\kappa$", "p_over_n": "$p/n$", "gamma": r"$\gamma$", "ridge": r"$\lambda$"}


def ensure_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or new axes on a figure that needs no display."""
    if ax is None:
        ax = Figure(figsize=(6.4, 4.2), layout="constrained").add_subplot()
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def get_line_style(index: int) -> dict[str, Any]:
    """Return the colour and dashes of the line with this `index`."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "linewidth": 1.8,
    }


def save(ax: Axes, out: PathLike) -> None:
    """Write the figure that holds `ax` as PNG, SVG or PDF, by extension."""
    path = check_output(out)
    figure = ax.figure.figure
    assert path is not None
    assert isinstance(figure, Figure)
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=160)


def render_image(ax: Axes, file_format: str, inches: float, caption: str = "") -> bytes:
    """Render the figure that holds `ax`, about `inches` wide, as PNG or SVG bytes.

    The `caption` is printed under it, and kept in the file as its description.
    """
    figure = ax.figure.figure
    assert isinstance(figure, Figure)
    figure.set_figwidth(inches)
    # The image grows to hold whatever is drawn. Fitting that into a given size would take twice as long.
    figure.set_layout_engine(None)
    figure.subplots_adjust(0.75 / inches, 0.13, 1 - 0.2 / inches, 0.97)
    lines = textwrap.fill(caption, int(_CAPTION_CHARACTERS_PER_INCH * inches), break_on_hyphens=False)
    figure.text(0.02, -0.02, lines, va="top", fontsize=7, family="monospace", parse_math=False)
    file = io.BytesIO()
    figure.savefig(file, format=file_format, dpi=160, bbox_inches="tight", metadata={"Description": caption})
    return file.getvalue()


def set_log_xscale(ax: Axes, values: Array) -> None:
    """Use a logarithmic x axis, with fewer labels where a short range of `values` would overlap them."""
    ax.set_xscale("log")
    if values.max() < 1000 * values.min():
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())


def autoscale_y(ax: Axes, values: Array) -> None:
    """Use a logarithmic y axis if `values` span decades, truncated where a line diverges."""
    values = values[np.isfinite(values)]
    if not values.any():
        return
    sizes = np.abs(values[values != 0])
    small = sizes.min() if (values > 0).all() else np.quantile(sizes, 0.15)
    if sizes.max() < 20 * small:
        return
    top = min(sizes.max(), 1e6 * max(small, 1) if sizes.max() > 1e12 * max(small, 1) else np.inf)
    if (values > 0).all():
        ax.set_ylim(small / 1.5, 1.5 * top)
        ax.set_yscale("log")
    else:
        ax.set_ylim(2 * max(min(values.min(), 0), -top), 2 * min(max(values.max(), 0), top))
        ax.set_yscale("symlog", linthresh=10 ** np.round(np.log10(small)))


def format_coverage_axis(ax: Axes) -> None:
    """Show the y axis in percent, over at least 90% to 100%, so that a negligible change looks flat."""
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.update_datalim([(1, 0.9), (1, 1)], updatex=False)
    ax.autoscale(axis="y")


def get_axis_label(name: str) -> str:
    """Return the label of the option or result `name`."""
    return _LABELS.get(name, name.replace("_", " "))


def format_line_label(label: str) -> str:
    """Format a `label` such as "gamma = 1" with its symbol."""
    name, equals, value = label.partition(" = ")
    return _SYMBOLS.get(name, name.replace("_", " " if equals else "-")) + equals + value


def add_legend(ax: Axes, *others: Axes) -> Axes:
    """Add the legend of `ax` and its twins `others` above it, where no line can cross it, and return `ax`."""
    handles = [handle for axes in (ax, *others) for handle in axes.get_legend_handles_labels()[0]]
    widths = [
        len(re.sub(r"\\\w+|\$", "", str(handle.get_label()))) + _HANDLE_CHARACTERS for handle in handles
    ]
    # The columns fit even if each holds one of the longest labels.
    column_count = max(sum(total <= _LEGEND_CHARACTERS for total in accumulate(sorted(widths)[::-1])), 1)
    position: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": column_count}
    ax.legend(handles=handles, frameon=False, handlelength=3, fontsize="small", **position)
    if title := ax.get_title():
        row_count = math.ceil(len(handles) / column_count)
        ax.set_title(title, pad=_LEGEND_ROW_POINTS * (row_count + 1), fontsize=ax.title.get_fontsize())
    return ax
