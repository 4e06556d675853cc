"""The two estimators of gamma, side by side.

python -m benchmarks validation gamma [RUNS]
"""

import sys
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from aipw_theory.inference.calibration.treatment_model import estimate_by_moments, estimate_by_sloe
from aipw_theory.inference.config import resolve_analysis_config
from aipw_theory.inference.loading import load_study
from aipw_theory.io.table_config import parse_table_options
from aipw_theory.simulation.runner import open_executor, run_replicates
from benchmarks.studies.base import draw_study
from benchmarks.tables import format_markdown_table, publish_block

COLUMNS = {"treatment": "a", "outcome": "y"}
GAMMA_DESIGNS: list[dict[str, Any]] = [
    dict(n=4000, p=200, gamma=1),
    dict(n=4000, p=200, gamma=1, kind="skewed and correlated", intercept=-1.5),
    dict(n=4000, p=200, gamma=3, kind="binary"),
    dict(n=2000, p=10, gamma=3, kind="skewed and correlated"),
    dict(n=1000, p=150, gamma=0.5),
    dict(n=1000, p=300, gamma=3),
]


def estimate_gamma(design: dict[str, Any], rng: np.random.Generator) -> list[float]:
    """Estimate gamma by moments, SLOE (or NaN) and `calibrate`, and test whether the last covers."""
    study = load_study(draw_study(rng, **design), parse_table_options(COLUMNS), resolve_analysis_config({}))
    moments, sloe = estimate_by_moments(study), estimate_by_sloe(study)
    chosen = sloe or moments
    return [
        moments.gamma,
        sloe.gamma if sloe else np.nan,
        chosen.gamma,
        chosen.low <= design["gamma"] <= chosen.high,
    ]


def publish_recovery(runs: int, pool: Executor) -> None:
    """Publish the bias and the standard deviation of each estimator."""
    rows = []
    for seed, design in enumerate(GAMMA_DESIGNS):
        *methods, covered = np.transpose(
            run_replicates(partial(estimate_gamma, design), runs, seed, pool).results
        )
        result = [values[~np.isnan(values)] for values in methods]
        errors = [
            f"{v.mean() / design['gamma'] - 1:+.1%}, {v.std():.3f}" if len(v) > 1 else "-" for v in result
        ]
        name = ", ".join(
            str(value) if key == "kind" else f"{key} = {value:,}" for key, value in design.items()
        )
        rows.append([name, errors[0], f"{len(result[1]) / runs:.0%}", errors[2], f"{covered.mean():.1%}"])
    header = ["design", "adjusted R²", "SLOE used", "`calibrate`", "its interval covers"]
    publish_block(
        "gamma",
        f"Bias and standard deviation over {runs:,} runs:\n\n{format_markdown_table(header, rows)}",
    )


def main() -> None:
    """Rebuild the table."""
    runs = int(sys.argv[1]) if sys.argv[1:] else 500
    with open_executor() as pool:
        publish_recovery(runs, pool)
