"""How often the audit's verdict and `coverage_range` are right, in unbiased and in biased fits of DoubleML.

python -m benchmarks coverage audit
"""

import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from doubleml import DoubleMLData, DoubleMLIRM, DoubleMLPLR
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Lasso, LassoCV, LinearRegression, LogisticRegression, Ridge

import aipw_theory as at
from aipw_theory.simulation.runner import open_executor, run_replicates
from benchmarks.studies.base import EFFECT, Case, Draw, draw_study
from benchmarks.studies.wide import WideStudy
from benchmarks.tables import format_markdown_table, publish_block

RUN_COUNT = 150
HEADER = [
    "fit; rows × covariates",
    "verdicts",
    "coverage",
    "median range",
    "contained",
    "bias contained",
    "differs",
]


def draw_skewed_study(rng: np.random.Generator) -> Case:
    """Draw skewed, correlated covariates and heteroskedastic noise."""
    return Case(draw_study(rng, 800, 40, "skewed and correlated", varying_noise=True), EFFECT)


def draw_heterogeneous_study(study: WideStudy, is_att: bool, rng: np.random.Generator) -> Case:
    """Let the effect grow with the first four covariates. The truth is its mean over the target rows."""
    table, effect, _ = study(rng)
    modifier = table.iloc[:, :4].mean(axis=1)
    truth = effect + (modifier[table.a == 1] if is_att else modifier).mean()
    return Case(table.assign(y=table.y + table.a * modifier), truth)


def draw_two_way_study(rng: np.random.Generator) -> Case:
    """Cross 25 groups with 24 periods, which shift the treatment and the outcome independently."""
    table, effect, _ = WideStudy(n=600, p=10, cluster_count=25)(rng)
    period = np.arange(600) // 25
    treatment_shift, outcome_shift = 0.5 * rng.standard_normal((2, 24))[:, period]
    outcome = table.y + effect * treatment_shift + outcome_shift
    return Case(table.assign(a=table.a + treatment_shift, y=outcome, period=period), effect)


def make_plr(learner: Any, **options: Any) -> Callable[[DoubleMLData], Any]:
    """Use `learner` for both nuisance models."""
    return partial(DoubleMLPLR, ml_l=learner, ml_m=learner, **options)


def make_lasso_irm(lasso: float, logistic_alpha: float, score: str = "ATE") -> Callable[[DoubleMLData], Any]:
    """Use a lasso for the outcome and a logistic lasso for the propensity."""
    logistic = LogisticRegression(alpha=logistic_alpha, l1_ratio=1)
    return partial(DoubleMLIRM, ml_g=Lasso(lasso), ml_m=logistic, score=score)


FOREST = RandomForestRegressor(10, min_samples_leaf=5)
POSITIVE = dict(correlation=0.4, pattern="positive", nonzero=12)
# These designs were chosen after the method was fixed. The first seven fits are nearly unbiased.
CASES: dict[str, tuple[Draw, Callable[[DoubleMLData], Any]]] = {
    "IRM, unpenalised; 800 × 40, skewed": (
        draw_skewed_study,
        partial(DoubleMLIRM, ml_g=LinearRegression(), ml_m=LogisticRegression()),
    ),
    "IRM, forest; 400 × 6, randomised": (
        WideStudy(n=400, p=6, gamma=0, treated_share=0.5),
        partial(DoubleMLIRM, ml_g=FOREST, ml_m=DummyClassifier(), n_folds=3),
    ),
    "IRM, lasso; 150 × 400, randomised": (
        WideStudy(n=150, nonzero=6, gamma=0, treated_share=0.35),
        make_lasso_irm(0.2, 15),
    ),
    "PLR, unpenalised; 400 × 80": (WideStudy(n=400, p=80), make_plr(LinearRegression())),
    "PLR, lasso; 250 × 500, one confounder": (WideStudy(n=250, p=500, nonzero=1), make_plr(Lasso(0.13))),
    "IRM, unpenalised; 600 × 12, 50 clusters": (
        WideStudy(n=600, p=12, cluster_count=50, treated_share=0.4, gamma=0.7),
        partial(DoubleMLIRM, ml_g=LinearRegression(), ml_m=LogisticRegression()),
    ),
    "PLR, unpenalised; 600 × 10, two-way clusters": (
        draw_two_way_study,
        make_plr(LinearRegression(), n_folds=3),
    ),
    "PLR, lasso; 500 × 100, 60 clusters": (
        WideStudy(n=500, p=100, nonzero=25, cluster_count=60),
        make_plr(Lasso(0.12)),
    ),
    "PLR, `LassoCV`; 200 × 400, dense": (
        WideStudy(correlation=0.3, outcome_sd=1.5),
        make_plr(LassoCV(alphas=8, eps=0.1, cv=3), n_folds=3),
    ),
    "PLR, ridge; 180 × 360, heteroskedastic": (
        WideStudy(n=180, p=360, correlation=0.6, nonzero=40, is_heteroskedastic=True),
        make_plr(Ridge(400)),
    ),
    "PLR, lasso; 240 × 480, 30 clusters": (
        WideStudy(n=240, p=480, nonzero=30, cluster_count=30, gamma=1.5),
        make_plr(Lasso(0.2)),
    ),
    "IRM, lasso; 400 × 150, heterogeneous": (
        partial(draw_heterogeneous_study, WideStudy(n=400, p=150, treated_share=0.25, **POSITIVE), False),
        make_lasso_irm(0.15, 10),
    ),
    "ATTE, lasso; 300 × 450, heterogeneous": (
        partial(draw_heterogeneous_study, WideStudy(n=300, p=450, treated_share=0.4, **POSITIVE), True),
        make_lasso_irm(0.2, 12, "ATTE"),
    ),
}


def audit_replicate(name: str, rng: np.random.Generator) -> list[float]:
    """Return the truth, DoubleML's estimate and interval, and the audit's two intervals or NaN."""
    draw, build_model = CASES[name]
    table, truth, _ = draw(rng)
    clusters = list(table.columns.intersection(["group", "period"])) or None
    np.random.seed(rng.integers(2**32))  # noqa: NPY002 (DoubleML draws its folds from the global generator)
    with warnings.catch_warnings(action="ignore"):
        result = at.audit(build_model(DoubleMLData(table, "y", "a", cluster_cols=clusters)).fit())
    intervals = [*result.difference_ci, *result.coverage_range] if result.coverage_range else [np.nan] * 4
    return [truth, result.ate, *result.plug_in_ci, *intervals]


def measure_case(name: str, pool: Executor) -> list[str]:
    """Compare each run's intervals with the bias and the coverage over all runs."""
    seed = list(CASES).index(name)
    results = np.array(run_replicates(partial(audit_replicate, name), RUN_COUNT, seed, pool).results)
    truths, estimates, lows, highs = results[:, :4].T
    bias, coverage = np.mean(estimates - truths), np.mean((lows <= truths.mean()) & (truths.mean() <= highs))
    min_biases, max_biases, *ends = results[np.isfinite(results[:, 4]), 4:].T
    # As in the report, coverages are whole percentages. One above the level counts as the level.
    (min_percents, max_percents), percent = np.round(100 * np.array(ends)), min(round(100 * coverage), 95)
    shares = (
        (min_percents <= percent) & (percent <= max_percents),
        (min_biases <= bias) & (bias <= max_biases),
        (min_biases > 0) | (max_biases < 0),
    )
    median_range = f"{np.median(min_percents):.0f}–{np.median(max_percents):.0f}%"
    return [name, str(len(min_biases)), f"{coverage:.0%}", median_range, *(f"{x.mean():.1%}" for x in shares)]


def main() -> None:
    """Rebuild the table."""
    with open_executor() as pool:
        publish_block("verdict", format_markdown_table(HEADER, [measure_case(name, pool) for name in CASES]))
