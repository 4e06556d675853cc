"""The power of `estimate` in studies of the size that `plan` gives.

python -m benchmarks coverage plans [RUNS]
"""

import math
import sys
from concurrent.futures import Executor

from aipw_theory.simulation.runner import open_executor
from benchmarks.studies.planned import CASES, PlannedCase, plan_case, simulate_detections
from benchmarks.tables import format_markdown_table, publish_block

RUNS = 1000


def measure_case(case: PlannedCase, runs: int, pool: Executor) -> tuple[float, list[str]]:
    """Return one study's power and its table row. A run without an interval counts against the power."""
    plan = plan_case(case)
    detections = simulate_detections(case, plan, runs, pool)
    power = detections.count(True) / runs
    cells = [f"{case.effect:+g}", f"{plan.n:,}", f"{plan.power:.1%}", f"{power:.1%}"]
    return power, [case.name, *cells, f"{detections.count(None)}"]


def main() -> None:
    """Print every study, and publish the range of their power with the three lowest."""
    runs = int(sys.argv[1]) if sys.argv[1:] else RUNS
    with open_executor() as pool:
        powers, rows = zip(*sorted(measure_case(case, runs, pool) for case in CASES), strict=True)
    header = ["study", "effect", "rows", "promised", "power", "refused"]
    print(format_markdown_table(header, rows), end="\n\n")
    summary = (
        f"In {len(rows)} designs of {runs:,} runs each, the power is {powers[0]:.1%} to {powers[-1]:.1%}, "
        f"with a Monte Carlo error of {math.sqrt(0.8 * 0.2 / runs):.1%}. These are the lowest:"
    )
    publish_block("planned-studies", f"{summary}\n\n{format_markdown_table(header, rows[:3])}")
