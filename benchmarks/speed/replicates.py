"""One replicate of `simulate` with lassos, beside one fit of DoubleML with the same learners.

python -m benchmarks speed replicates
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from doubleml import DoubleMLData, DoubleMLIRM, DoubleMLPLR
from sklearn.linear_model import Lasso, LogisticRegression

from aipw_theory.model.parse_design import resolve_design
from aipw_theory.simulation.data_generation import (
    DataGenerator,
    SimulatedData,
    draw_data,
)
from aipw_theory.simulation.replicate import run_replicate
from aipw_theory.simulation.runner import open_executor
from aipw_theory.simulation.simulate import resolve_without_theory
from benchmarks.tables import format_options, publish_block

SHARED = dict(like="doubleml", gamma=1, outcome_sd=1, confounding=1, effect=0.5)
PARTIAL = dict(score="partially-linear")
DESIGNS: list[dict[str, Any]] = [
    dict(n=500, p=200, nonzero=10, lasso=0.03, outcome_lasso=0.1),
    dict(n=500, p=200, nonzero=10, lasso=0.03, outcome_lasso=0.1, **PARTIAL),
    dict(n=500, p=200, nonzero=10, lasso=0.08, outcome_lasso=0.1, treatment_sd=1, **PARTIAL),
    dict(n=200, p=1000, nonzero=5, lasso=0.07, outcome_lasso=0.2),
    dict(n=4000, p=500, nonzero=40, lasso=0.01, outcome_lasso=0.04),
]
SECONDS, ROUNDS = 0.4, 5


def make_doubleml_model(source: DataGenerator, drawn: SimulatedData) -> Any:
    """Return DoubleML's model with scikit-learn's default solvers, at the design's penalties."""
    design = source.design
    data = DoubleMLData.from_arrays(drawn.sample.columns[1:].T, drawn.sample.outcome, drawn.sample.treatment)
    outcome, treatment = Lasso(design.outcome_penalty.lasso), Lasso(design.penalty.lasso)
    if design.estimator.propensity.model == "logistic":
        alpha = design.penalty.lasso * source.n * design.estimator.scheme.mean_training_share
        treatment = LogisticRegression(alpha=alpha, l1_ratio=1)
    return (DoubleMLIRM if design.estimator.score.has_arms else DoubleMLPLR)(data, outcome, treatment)


def time_replicate(run: Callable[[np.random.Generator], object]) -> float:
    """Return the mean CPU time over new data sets."""
    count, start = 0, time.process_time()
    while (spent := time.process_time() - start) < SECONDS:
        run(np.random.default_rng(count := count + 1))
    return spent / count


def measure_speedup(design: dict[str, Any]) -> float:
    """Time both in turn, each drawing its own data set, and return DoubleML's best time over ours."""
    source = DataGenerator(resolve_without_theory(resolve_design(SHARED | design)))
    rounds = [
        (
            time_replicate(lambda rng: run_replicate(source, rng)),
            time_replicate(lambda rng: make_doubleml_model(source, draw_data(source, rng)).fit()),
        )
        for _ in range(ROUNDS)
    ]
    ours, theirs = np.min(rounds, axis=0)
    return float(theirs / ours)


def main() -> None:
    """Publish the range of the speedups."""
    with open_executor(jobs=1) as pool:  # where `simulate` runs, with one BLAS thread
        speedups = list(pool.map(measure_speedup, DESIGNS))
    for design, speedup in zip(DESIGNS, speedups, strict=True):
        print(f"{format_options(SHARED | design)}: {speedup:.1f}×")
    speedup_range = f"{min(speedups):.1f} to {max(speedups):.1f}"
    publish_block(
        "lasso-speed", f"On one core, it is {speedup_range} times as fast in {len(DESIGNS)} designs."
    )
