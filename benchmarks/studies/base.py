"""Studies with a known effect, and how `estimate` fares on them."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import aipw_theory as at
from aipw_theory.simulation.runner import run_replicates


class Case(NamedTuple):
    """A table with a treatment `a` and an outcome `y`, the truth, and the options of its design."""

    table: pd.DataFrame
    truth: float
    options: Mapping[str, Any] = MappingProxyType({})

    def estimate(self, **more: Any) -> Any:
        """The package's answer."""
        located = self.options.keys() & {"graph", "coordinates"}
        function = at.dependent.estimate if located else at.estimate
        return function(self.table, treatment="a", outcome="y", **{**self.options, **more})

    def estimate_with_suggestions(self, **more: Any) -> tuple[Any, bool]:
        """The answer after the first way out of each question, and whether there was a question."""
        for asked in range(4):
            try:
                return self.estimate(**more), asked > 0
            except at.InputError as question:
                if not question.ways_out:
                    raise
                if not question.ways_out[0].options:
                    raise at.NoAnswerError(question.cause) from question
                more |= question.ways_out[0].options
        raise AssertionError("The questions do not end.")


Draw = Callable[[np.random.Generator], Case]


class CoverageSummary(NamedTuple):
    """Over the runs that were answered. `width` is the interval's median."""

    answer_rate: float
    coverage: float
    bias: float
    rmse: float
    width: float
    error_rate: float


def draw_treatment(rng: np.random.Generator, log_odds: np.ndarray) -> np.ndarray:
    """A 0/1 draw with these log-odds."""
    return rng.binomial(1, expit(log_odds))


def build_table(x: np.ndarray, treatment: np.ndarray, outcome: np.ndarray, **others: Any) -> pd.DataFrame:
    """The lines of `x` become the columns x0, x1, ..."""
    return pd.DataFrame({f"x{j}": line for j, line in enumerate(x)} | {"a": treatment, "y": outcome} | others)


def compute_errors(
    draw: Draw, options: Mapping[str, Any], ratio: bool, rng: np.random.Generator
) -> list[float] | None:
    """The estimate and its ends, less the truth, and whether it took a question. None if refused."""
    case = draw(rng)
    try:
        result, asked = case.estimate_with_suggestions(**options)
    except at.NoAnswerError:
        return None
    values = (result.risk_ratio, *result.risk_ratio_ci) if ratio else (result.ate, *result.ci)
    return [*(value - case.truth for value in values), asked]


def measure_coverage(
    draw: Draw, runs: int, pool: Executor, seed: int = 0, ratio: bool = False, **options: Any
) -> CoverageSummary:
    """With `ratio`, the truth is a risk ratio."""
    results = run_replicates(partial(compute_errors, draw, options, ratio), runs, seed, pool).results
    if not (answers := [each for each in results if each is not None]):
        return CoverageSummary(0, *[math.nan] * 5)
    error, low, high, asked = np.transpose(answers)
    coverage = np.mean((low <= 0) & (high >= 0))
    return CoverageSummary(
        len(answers) / runs,
        coverage,
        error.mean(),
        np.sqrt(np.mean(error**2)),
        np.median(high - low),
        asked.mean(),
    )


EFFECT = 1.0
KINDS = ("gaussian", "skewed and correlated", "binary")


def draw_covariates(rng: np.random.Generator, n: int, p: int, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Covariates of mean 0, and the independent unit-variance variables that they are a linear map of."""
    if kind == "binary":
        share = np.linspace(0.1, 0.5, p)
        centred = (rng.random((n, p)) < share) - share
        return centred, centred / np.sqrt(share * (1 - share))
    if kind == "gaussian":
        return (x := rng.standard_normal((n, p))), x
    independent = rng.exponential(size=(n, p)) - 1
    lags = np.abs(np.subtract.outer(np.arange(p), np.arange(p)))
    return independent @ np.linalg.cholesky(0.7**lags).T, independent


def draw_study(
    rng: np.random.Generator,
    n: int,
    p: int,
    kind: str = "gaussian",
    gamma: float = 1.0,
    intercept: float = 0.0,
    varying_noise: bool = False,
    sigmas: tuple[float, float] = (1.0, 1.0),
    effect_sd: float = 0.5,
) -> pd.DataFrame:
    """Columns x0, x1, ..., a and y. Varying noise has log sd Z/2, with Z the standardised true log-odds."""
    x, independent = draw_covariates(rng, n, p, kind)
    confounder, baseline, modifier = (independent @ rng.choice([-1, 1], (p, 3)) / np.sqrt(p)).T
    treated = rng.random(n) < expit(intercept + gamma * confounder)
    noise = np.take(sigmas, treated) * np.exp(confounder / 2 * varying_noise) * rng.standard_normal(n)
    outcome = confounder + baseline + treated * (EFFECT + effect_sd * modifier) + noise
    table = pd.DataFrame(x, columns=[f"x{j}" for j in range(p)])
    return pd.concat([table, pd.DataFrame({"a": treated.astype(int), "y": outcome})], axis=1)


def draw_continuous_study(rng: np.random.Generator, n: int, p: int, kind: str = "gaussian") -> pd.DataFrame:
    """The same with a dose as `a`. It and the outcome each have a noise of sd 1."""
    x, independent = draw_covariates(rng, n, p, kind)
    confounder, baseline = (independent @ rng.choice([-1, 1], (p, 2)) / np.sqrt(p)).T
    dose = confounder + rng.standard_normal(n)
    outcome = confounder + baseline + EFFECT * dose + rng.standard_normal(n)
    table = pd.DataFrame(x, columns=[f"x{j}" for j in range(p)])
    return pd.concat([table, pd.DataFrame({"a": dose, "y": outcome})], axis=1)
