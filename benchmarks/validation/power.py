"""The power that `plan` promises, against a longer simulation with another seed.

python -m benchmarks validation power
"""

import math
from concurrent.futures import Executor
from typing import Any

import numpy as np

import aipw_theory as at
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.simulation.runner import open_executor
from benchmarks.tables import format_markdown_table, format_options, publish_block

# The effect to detect with 80% power, and the design.
STUDIES: list[tuple[float, dict[str, Any]]] = [
    (0.28, dict(p=75, gamma=0.7)),
    (0.45, dict(p=45, gamma=1.2, like="doubleml", estimand="att", treated_share=0.35, effect_sd=0.5)),
    (0.4, dict(p=90, gamma=0.8, like="r-aipw", sigma1=1.3)),
    (0.35, dict(p=120, gamma=1.4, folds=3, ridge=0.08, correlation=0.7, normalize=True)),
    (0.7, dict(p=300, gamma=1, folds=2, ridge=1, outcome_ridge=0.8, outcome_sd=1.2, confounding=0.15)),
]
REPLICATES = 4000


def format_row(effect: float, design: dict[str, Any], pool: Executor) -> list[str]:
    """Format one plan. The test rejects beyond z standard errors plus the planned, opposing bias."""
    planned = at.plan(effect=effect, power=0.8, executor=pool, **design)
    run = at.simulate(n=planned.n, replicates=REPLICATES, seed=1, executor=pool, **design)
    root_n, against = math.sqrt(planned.n), -1 if planned.bias > 0 else 1
    margin = root_n * (effect - abs(planned.bias))
    rejected = np.sum(margin + against * run.errors > compute_z_critical() * math.sqrt(run.variance))
    return [
        format_options(design | {"effect": effect}),
        *(f"{n:,}" for n in (planned.classical_n, planned.n)),
        f"{planned.power:.1%} ± {planned.power_std_error:.1%}",
        f"{rejected / REPLICATES:.1%}",
    ]


def main() -> None:
    """Rebuild the table."""
    with open_executor() as pool:
        rows = [format_row(effect, design, pool) for effect, design in STUDIES]
    header = ["design", "classical n", "planned n", "promised power", "share rejected"]
    publish_block("power", f"{REPLICATES:,} replicates each:\n\n{format_markdown_table(header, rows)}")
