"""The coverage tables of docs/evidence/wide.md.

python -m benchmarks coverage wide [--runs 200] [--doubleml-runs 20] [TABLE ...]
"""

import argparse
import warnings
from concurrent.futures import Executor
from functools import partial

import numpy as np
from doubleml import DoubleMLData, DoubleMLPLR
from sklearn.linear_model import LassoCV

from aipw_theory.simulation.runner import open_executor, run_replicates
from benchmarks.studies import wide
from benchmarks.studies.base import measure_coverage
from benchmarks.tables import format_markdown_table, publish_block

TABLES = {"held-out": wide.HELD_OUT, "designs": wide.DESIGNS, "limits": wide.LIMITS}
HEADER = ("study", "answered", "coverage", "median width")


def measure_study(study: wide.WideStudy, runs: int, pool: Executor) -> list[str]:
    """Format the answer rate, the coverage and the median width of `estimate`."""
    summary = measure_coverage(study, runs, pool)
    return [f"{summary.answer_rate:.0%}", f"{summary.coverage:.1%}", f"{summary.width:.3g}"]


def compute_doubleml_interval(study: wide.WideStudy, rng: np.random.Generator) -> np.ndarray:
    """Return the interval of DoubleMLPLR with a lasso, cross-validated over 15 penalties and 3 folds."""
    lasso = LassoCV(alphas=15, cv=3, eps=0.01)
    with warnings.catch_warnings(action="ignore"):
        return (
            DoubleMLPLR(DoubleMLData(study(rng).table, "y", "a"), lasso, lasso).fit().confint().to_numpy()[0]
        )


def measure_doubleml(study: wide.WideStudy, runs: int, pool: Executor) -> list[str]:
    """Format DoubleML's coverage and median width."""
    low, high = np.transpose(run_replicates(partial(compute_doubleml_interval, study), runs, 0, pool).results)
    return [f"{np.mean((low <= wide.EFFECT) & (high >= wide.EFFECT)):.0%}", f"{np.median(high - low):.2f}"]


def main() -> None:
    """Rebuild the tables that are named, or all."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--doubleml-runs", type=int, default=20)
    arguments = parser.parse_args()
    with open_executor() as pool:
        for table in arguments.tables:
            studies, header, note = TABLES[table], list(HEADER), f"{arguments.runs:,} runs each."
            rows = [[name, *measure_study(study, arguments.runs, pool)] for name, study in studies.items()]
            if studies is wide.HELD_OUT:
                header += ["DoubleML's coverage", "its width"]
                note += f" DoubleML has {arguments.doubleml_runs:,}."
                for row, study in zip(rows, studies.values(), strict=True):
                    row += measure_doubleml(study, arguments.doubleml_runs, pool)
            publish_block(f"wide-{table}", f"{format_markdown_table(header, rows)}\n\n{note}")
