"""DoubleML itself on simulated data, beside our limits.

python -m benchmarks validation ridge
"""

import math
import warnings
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from doubleml import DoubleMLData, DoubleMLIRM
from scipy.fft import dct
from sklearn.linear_model import LogisticRegression, Ridge

import aipw_theory as at
from aipw_theory.model.parse_design import resolve_design
from aipw_theory.numerics.intervals import compute_z_critical
from aipw_theory.simulation.aggregation import compute_plain_mean
from aipw_theory.simulation.data_generation import DataGenerator, draw_data
from aipw_theory.simulation.runner import open_executor, run_replicates
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from benchmarks.peers import make_irm
from benchmarks.tables import format_markdown_table, format_options, publish_block

RUNS = 1500
CORRELATED = dict(gamma=1, correlation=0.7, clip=0.01, outcome_sd=1, confounding=0.5)
PENALISED: list[dict[str, Any]] = [
    dict(n=800, p=80, folds=5, ridge=0.2, outcome_ridge=0.5),
    dict(n=200, p=300, folds=2, ridge=3, outcome_ridge=2),
]


def make_penalised_irm(data: DoubleMLData, options: dict[str, Any]) -> DoubleMLIRM:
    """Build the model. scikit-learn penalises a sum, and each arm has half of the training rows."""
    rows = options["n"] * (1 - 1 / options["folds"])
    propensity = LogisticRegression(alpha=options["ridge"] * rows, max_iter=1000)
    return DoubleMLIRM(data, Ridge(options["outcome_ridge"] * rows / 2), propensity, options["folds"])


def run_replicate(
    source: DataGenerator, options: dict[str, Any], rng: np.random.Generator
) -> tuple[float, float]:
    """Return DoubleML's estimate of an effect of 0, and its standard error."""
    sample = draw_data(source, rng).sample
    # A banded correlation's eigenvectors are close to cosines, the smoothest with the largest eigenvalue.
    covariates = dct(sample.columns[:0:-1].T, type=3, norm="ortho")
    data = DoubleMLData.from_arrays(covariates, sample.outcome, sample.treated.astype(float))
    np.random.seed(rng.integers(2**32))  # noqa: NPY002 (DoubleML draws its folds from the global generator)
    model = make_penalised_irm(data, options) if "ridge" in options else make_irm(data, options["folds"])
    with warnings.catch_warnings(action="ignore"):
        model.fit()
    return model.coef[0], model.se[0]


def compare_with_limits(options: dict[str, Any], seed: int, pool: Executor) -> dict[str, tuple[str, str]]:
    """Compare each figure of DoubleML's, and its limit."""
    n, limit = options["n"], at.variance(**options)
    replicate = partial(
        run_replicate, DataGenerator(resolve_auto_parameters(resolve_design(options))), options
    )
    estimates, errors = np.transpose(run_replicates(replicate, RUNS, seed, pool).results)
    coverage = np.mean(np.abs(estimates) <= compute_z_critical() * errors)
    return {
        "bias": (
            "{0.value:.4f} ± {0.std_error:.4f}".format(compute_plain_mean(estimates)),
            f"{limit.bias:.4f}",
        ),
        "true variance": (
            "{0.value:.2f} ± {0.std_error:.2f}".format(
                compute_plain_mean(n * (estimates - estimates.mean()) ** 2)
            ),
            f"{limit.variance:.2f}",
        ),
        "reported variance": (
            "{0.value:.2f} ± {0.std_error:.2f}".format(compute_plain_mean(n * errors**2)),
            f"{limit.plug_in_variance:.2f}",
        ),
        "coverage": (
            f"{coverage:.1%} ± {math.sqrt(coverage * (1 - coverage) / RUNS):.1%}",
            f"{limit.plug_in_coverage:.1%}",
        ),
    }


def format_table(shared: dict[str, Any], designs: list[dict[str, Any]], pool: Executor) -> str:
    """Format a row for each design."""
    result = [compare_with_limits(shared | design, seed, pool) for seed, design in enumerate(designs)]
    header = ["design", *result[0]]
    rows = [
        [format_options(design), *(f"{measured} ({predicted})" for measured, predicted in figures.values())]
        for design, figures in zip(designs, result, strict=True)
    ]
    return f"{RUNS:,} runs each, with {format_options(shared)}:\n\n{format_markdown_table(header, rows)}"


def main() -> None:
    """Rebuild the two tables."""
    with open_executor() as pool:
        plain = dict(n=1500, p=105, gamma=0.1, clip=0.01)
        publish_block("doubleml", format_table(plain, [dict(folds=2), dict(folds=5)], pool))
        publish_block("doubleml-ridge", format_table(CORRELATED, PENALISED, pool))
