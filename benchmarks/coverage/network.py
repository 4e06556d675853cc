"""Table 1 of Cao and Leung (arXiv 2511.10995v1), and the coverage of our interval on its design.

python -m benchmarks coverage network [REPLICATES [TREES]]
"""

import json
import math
import sys
from pathlib import Path

import numpy as np

from aipw_theory import dependent
from aipw_theory.simulation.runner import open_executor
from benchmarks.tables import format_markdown_table, publish_block

PUBLISHED = Path(__file__).parents[2] / "tests" / "reference" / "published.json"
PAPER_REPLICATES = 5000


def main() -> None:
    """Print every cell. Publish those that differ from the paper, and the one with the lowest coverage."""
    replicates = int(sys.argv[1]) if sys.argv[1:] else 300
    trees = int(sys.argv[2]) if sys.argv[2:] else 60
    rows, coverages, mismatches = [], [], set()
    with open_executor() as pool:
        for seed, cell in enumerate(json.loads(PUBLISHED.read_text("utf-8"))["network_estimator"]["rows"]):
            settings = dict(n=cell["n"], cross_fit=cell["cross_fit"], sampling=cell["trees"], trees=trees)
            run = dependent.simulate(**settings, replicates=replicates, seed=seed, executor=pool)
            # The paper's figures have a Monte Carlo error of their own, and its bias has no sign.
            paper_error = cell["sd"] / math.sqrt(PAPER_REPLICATES)
            bias_z = (abs(run.bias) - cell["bias"]) / math.hypot(run.bias_std_error, paper_error)
            sd_z = (run.sd - cell["sd"]) / math.hypot(run.sd_std_error, paper_error / math.sqrt(2))
            misses = [
                f"{name} (z = {z:+.1f})" for name, z in (("bias", bias_z), ("sd", sd_z)) if abs(z) > 2.5
            ]
            coverages.append((run.coverage, run.iid_coverage))
            if misses:
                mismatches.add(len(rows))
            rows.append([
                cell["trees"], "yes" if cell["cross_fit"] else "no", f"{cell['n']:,}",
                f"{run.bias:+.4f} ± {run.bias_std_error:.4f}", f"{cell['bias']:.4f}",
                f"{run.sd:.4f} ± {run.sd_std_error:.4f}", f"{cell['sd']:.4f}",
                ", ".join(misses) or "-", f"{run.coverage:.1%}",
            ])  # fmt: skip
            print(rows[-1], run.failed, flush=True)
    header = ["trees", "cross-fit", "n", "bias", "paper", "sd", "paper", "differs in", "coverage"]
    ours, iid = np.transpose(coverages)
    summary = (
        f"{replicates} replicates a cell and {trees} trees a forest. "
        f"In {len(rows) - len(mismatches)} of {len(rows)} cells, the bias and the sd are within "
        f"2.5 standard errors of the paper's. Our interval covers {ours.min():.1%} to {ours.max():.1%}, "
        f"and one for independent rows {iid.min():.1%} to {iid.max():.1%}."
    )
    worst_rows = [rows[index] for index in sorted({*mismatches, int(ours.argmin())})]
    publish_block("table-1", f"{summary}\n\n{format_markdown_table(header, worst_rows)}")
