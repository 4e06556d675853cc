"""DoubleML with cross-validated lassos on simulated data, beside the calculator's `auto` penalties.

python -m benchmarks validation lasso
"""

import math
from functools import partial
from typing import Any

import numpy as np

import aipw_theory as at
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.simulation.aggregation import compute_plain_mean
from aipw_theory.simulation.runner import open_executor, run_replicates
from benchmarks.studies.sparse import USUAL, fit_with_lassos
from benchmarks.tables import format_markdown_table, format_options, publish_block

RUNS = 150
LASSOS = dict(like="doubleml", lasso="auto", outcome_lasso="auto")
BINARY: dict[str, Any] = dict(score="partially-linear")
CONTINUOUS = BINARY | dict(treatment_sd=1)
DESIGNS: list[dict[str, Any]] = [
    dict(n=300, p=100, nonzero=5),
    dict(n=800, p=100, nonzero=5, treated_share=0.25, confounding=0.6),
    dict(n=600, p=60, nonzero=10, estimand="att", effect_sd=0.5),
    dict(n=400, p=40, nonzero=10, lasso_grid="sklearn"),
    CONTINUOUS | dict(n=200, p=400, nonzero=10),
    BINARY | dict(n=600, p=50, nonzero=10, treated_share=0.3, lasso_grid="sklearn"),
    dict(correlation=0.5, n=400, p=100, nonzero=10),
    dict(correlation=0.8, n=600, p=60, nonzero=15, decay=1, treated_share=0.3),
    dict(correlation=0.3, n=500, p=50, nonzero=10, lasso_grid="sklearn"),
    CONTINUOUS | dict(correlation=0.5, n=150, p=200, nonzero=10, effect=0),
    CONTINUOUS | dict(correlation=0.9, n=400, p=120, nonzero=10, decay=1, confounding=0.5, effect=2),
    BINARY | dict(correlation=-0.4, n=300, p=80, nonzero=8),
    # The rule for scikit-learn's grid was revised after the three designs above. These were chosen later.
    dict(n=700, p=60, nonzero=5, lasso_grid="sklearn"),
    dict(n=1000, p=60, nonzero=20, decay=1, gamma=1.5, lasso_grid="sklearn"),
    dict(correlation=0.6, n=400, p=50, nonzero=8, treated_share=0.35, lasso_grid="sklearn"),
]


def run_replicate(design: dict[str, Any], rng: np.random.Generator) -> tuple[float, float]:
    """Return DoubleML's error, and its standard error."""
    fitted = fit_with_lassos(rng, design)
    return fitted.coef[0] - design["effect"], fitted.se[0]


def compare_with_calculator(design: dict[str, Any], runs: list[tuple[float, float]]) -> list[str]:
    """Compare each figure of DoubleML's, with the calculator's in brackets."""
    n, limit, (errors, std_errors) = design["n"], at.variance(**LASSOS, **design), np.transpose(runs)
    bias, variance = compute_plain_mean(errors), compute_plain_mean(n * (errors - errors.mean()) ** 2)
    coverage = np.mean(np.abs(errors) <= compute_z_critical() * std_errors)
    margin = math.sqrt(coverage * (1 - coverage) / len(runs))
    return [
        f"{bias.value:.3f} ± {bias.std_error:.3f} ({limit.bias:.3f})",
        f"{variance.value:.2f} ± {variance.std_error:.2f} ({limit.variance:.2f})",
        f"{n * np.mean(std_errors**2):.2f} ({limit.plug_in_variance:.2f})",
        f"{coverage:.0%} ± {margin:.0%} ({limit.plug_in_coverage:.0%})",
    ]


def main() -> None:
    """Rebuild the table."""
    rows = []
    with open_executor() as pool:
        for seed, design in enumerate(DESIGNS):
            runs = run_replicates(partial(run_replicate, USUAL | design), RUNS, seed, pool).results
            rows.append([format_options(design), *compare_with_calculator(USUAL | design, runs)])
    table = format_markdown_table(
        ["design", "bias", "n·variance", "as DoubleML reports it", "coverage"], rows
    )
    shared = f"{RUNS} runs each, with {format_options(LASSOS | USUAL)} unless a row says otherwise:"
    publish_block("doubleml-lasso", f"{shared}\n\n{table}")
