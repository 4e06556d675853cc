"""Whether control variates leave the mean where it is, and whether the stated errors are honest.

python -m benchmarks validation monte_carlo
"""

import math
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import aipw_theory as at
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.simulation.runner import open_executor
from aipw_theory.utils.arrays import Array
from aipw_theory.utils.formatting import format_number
from benchmarks.tables import format_markdown_table, format_options, publish_block

SEEDS, REPLICATES = 100, 100
DESIGNS: list[dict[str, Any]] = [
    dict(n=800, p=40, gamma=0.7, folds=2, ridge=0.2),
    dict(n=1000, p=30, gamma=1.3, folds=3, estimand="att"),
    dict(n=400, p=16, gamma=1.5, folds=3),
    dict(n=200, p=5, gamma=0.5),
    dict(n=200, p=60, gamma=1, folds=2, correlation=0.5, lasso=0.05, outcome_lasso=0.15, nonzero=4,
         outcome_sd=1, confounding=1),
]  # fmt: skip


def measure_error_coverage(values: Array, errors: Array) -> str:
    """Return how often the stated 95% interval holds the mean over all the seeds."""
    return f"{np.mean(np.abs(values - values.mean()) <= compute_z_critical() * errors):.0%}"


def format_range(values: ArrayLike) -> str:
    """Format the minimum and the maximum."""
    return f"{format_number(np.min(values), 3)} to {format_number(np.max(values), 3)}"


def format_row(design: dict[str, Any], pool: Executor) -> list[str]:
    """Format the runs with all the seeds, which together are also one long plain run."""
    runs = [at.simulate(**design, replicates=REPLICATES, seed=seed, executor=pool) for seed in range(SEEDS)]
    values, errors, plain = np.transpose([(run.variance, run.std_error, run.plain_variance) for run in runs])
    return [
        format_options(design),
        f"{runs[0].tail_share:.0%}, {runs[0].reliability}" if runs[0].reliability else "-",
        *(
            f"{format_number(each.mean())} ± {format_number(each.std(ddof=1) / math.sqrt(SEEDS), 2)}"
            for each in (plain, values)
        ),
        f"{plain.var() / values.var():.1f}×",
        measure_error_coverage(values, errors),
        format_range(values),
        format_range([run.stable_variance for run in runs]),
    ]


def main() -> None:
    """Rebuild the table."""
    with open_executor() as pool:
        rows = [format_row(design, pool) for design in DESIGNS]
    header = [
        "design",
        "tail share",
        "plain mean",
        "with control variates",
        "variance cut by",
        "its interval covers",
        "`variance`, over the seeds",
        "`stable_variance`",
    ]
    method = f"{REPLICATES} replicates a seed, so each mean is over {SEEDS * REPLICATES:,}:"
    publish_block("monte-carlo", f"{method}\n\n{format_markdown_table(header, rows)}")
