"""From a pilot to a plan to the real `estimate`: the power of the study that `plan` asks for.

The studies are drawn here, and share no code with the package.
"""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, roots_hermitenorm

import aipw_theory as at
from aipw_theory.simulation.runner import run_replicates

COVARIATES = 4
PILOT_ROWS = 100_000  # so that the table measures the plan, and not one pilot's luck

# From the number of rows or clusters, the effect and a generator, to a table.
Drawer = Callable[[int, float, np.random.Generator], pd.DataFrame]


def build_pilot_table(
    x: np.ndarray, treated: np.ndarray, outcome: np.ndarray, **more: np.ndarray
) -> pd.DataFrame:
    """The columns under the names that the calls use."""
    return pd.DataFrame(
        {"a": 1 * treated, "y": 1 * outcome, **more, **{f"x{j}": line for j, line in enumerate(x)}}
    )


def solve_intercept(risk: float, sd: float) -> float:
    """The mean of normal log-odds with this sd that give this risk."""
    nodes, weights = roots_hermitenorm(60)
    return float(
        brentq(lambda centre: np.average(expit(centre + sd * nodes), weights=weights) - risk, -30, 30)
    )


def draw_events(
    n: int,
    effect: float,
    rng: np.random.Generator,
    *,
    risk: float,
    gamma: float = 0.5,
    intercept: float = 0.0,
    confounder: float = 0.0,
    predictor: float = 0.0,
) -> pd.DataFrame:
    """A logistic outcome, with slopes `confounder` on the treatment's index and `predictor` on another."""
    x, sd = rng.standard_normal((COVARIATES, n)), math.hypot(confounder, predictor)
    treated = rng.random(n) < expit(intercept + gamma * x[0])
    centre = np.where(treated, solve_intercept(risk + effect, sd), solve_intercept(risk, sd))
    return build_pilot_table(x, treated, rng.random(n) < expit(centre + confounder * x[0] + predictor * x[1]))


def draw_clusters(
    count: int,
    effect: float,
    rng: np.random.Generator,
    *,
    sizes: tuple[int, int] = (20, 20),
    share: float = 0.5,
    within: bool = False,
    effect_sd: float = 0.0,
    risk: float | None = None,
) -> pd.DataFrame:
    """A share of the clusters is treated, or else rows `within` each. Their levels and effects vary."""
    site = np.repeat(np.arange(count), rng.integers(sizes[0], sizes[1] + 1, count))
    x, level = rng.standard_normal((COVARIATES, len(site))), 0.4 * rng.standard_normal(count)[site]
    treated = (
        rng.random(len(site)) < expit(0.5 * x[0])
        if within
        else (rng.permutation(count) < round(share * count))[site]
    )
    if risk is None:
        gain = effect + effect_sd * rng.standard_normal(count)[site]
        return build_pilot_table(
            x, treated, level + x[0] + treated * gain + rng.standard_normal(len(site)), site=site
        )
    sd = math.hypot(0.4, 0.5)
    centre = np.where(treated, solve_intercept(risk + effect, sd), solve_intercept(risk, sd))
    return build_pilot_table(
        x, treated, rng.random(len(site)) < expit(centre + level + 0.5 * x[0]), site=site
    )


def draw_weighted(
    n: int, effect: float, rng: np.random.Generator, *, informative: bool = False
) -> pd.DataFrame:
    """Lognormal weights. If they are `informative`, heavy rows are noisier and gain more."""
    x, heavy = rng.standard_normal((COVARIATES, n)), rng.standard_normal(n)
    treated, noise, gain = rng.random(n) < expit(0.5 * x[0]), rng.standard_normal(n), np.full(n, effect)
    if informative:  # under these weights, the mean of `heavy` is 0.5
        noise, gain = noise * np.exp(0.15 * heavy), gain + 0.3 * (heavy - 0.5)
    return build_pilot_table(x, treated, x[0] + treated * gain + noise, w=np.exp(0.5 * heavy))


def draw_oversampled(n: int, effect: float, rng: np.random.Generator) -> pd.DataFrame:
    """Half of the sample is from a fifth of the population, whose risk is 50% against 25% for the rest."""
    x, rare = rng.standard_normal((COVARIATES, n)), rng.random(n) < 0.5
    treated = rng.random(n) < expit(0.5 * x[0])
    probability = np.where(rare, 0.5, 0.25) + effect * treated
    return build_pilot_table(x, treated, rng.random(n) < probability, w=np.where(rare, 1.0, 4.0))


@dataclass(frozen=True, kw_only=True)
class PlannedCase:
    """A study. It is planned from the `known` options, or else from a pilot with no effect."""

    name: str
    effect: float
    draw: Drawer
    columns: dict[str, Any] = field(default_factory=dict)
    known: dict[str, Any] | None = None


def _build_risk_case(risk: float, effect: float) -> PlannedCase:
    known = dict(risk=risk, p=COVARIATES, gamma=0.5, like="estimate")
    return PlannedCase(
        name=f"risk {risk:.0%}", effect=effect, draw=partial(draw_events, risk=risk), known=known
    )


SITE, WEIGHT = dict(cluster="site"), dict(weights="w")
CASES = [
    *(_build_risk_case(*each) for each in ((0.02, 0.02), (0.02, -0.01), (0.3, 0.1), (0.3, -0.1))),
    *(
        PlannedCase(
            name="risk 2%, a fifth treated, confounded",
            effect=effect,
            draw=partial(draw_events, risk=0.02, intercept=-1.5, confounder=0.6),
        )
        for effect in (0.02, -0.012)
    ),
    *(
        PlannedCase(
            name="risk 30%, covariates explain a fifth",
            effect=effect,
            draw=partial(draw_events, risk=0.3, confounder=0.7, predictor=1.0),
        )
        for effect in (0.1, -0.1)
    ),
    PlannedCase(name="whole clusters of 20", effect=0.35, draw=draw_clusters, columns=SITE),
    PlannedCase(name="few whole clusters", effect=0.7, draw=draw_clusters, columns=SITE),
    PlannedCase(
        name="clusters of 5 to 45, 30% treated",
        effect=0.45,
        draw=partial(draw_clusters, sizes=(5, 45), share=0.3),
        columns=SITE,
    ),
    PlannedCase(
        name="both arms in a cluster, whose effect varies",
        effect=0.35,
        draw=partial(draw_clusters, within=True, effect_sd=0.5),
        columns=SITE,
    ),
    PlannedCase(
        name="whole clusters, risk 30%", effect=-0.1, draw=partial(draw_clusters, risk=0.3), columns=SITE
    ),
    PlannedCase(name="weights", effect=0.2, draw=draw_weighted, columns=WEIGHT),
    PlannedCase(
        name="informative weights", effect=0.2, draw=partial(draw_weighted, informative=True), columns=WEIGHT
    ),
    PlannedCase(name="an oversampled group, risk 30%", effect=0.1, draw=draw_oversampled, columns=WEIGHT),
]


def plan_case(case: PlannedCase, pilot_rows: int = PILOT_ROWS) -> at.Plan:
    """The plan for 80% power."""
    design = case.known
    if design is None:
        size = pilot_rows // 20 if "cluster" in case.columns else pilot_rows
        pilot = case.draw(size, 0.0, np.random.default_rng(1))
        design = {"design": at.calibrate(pilot, treatment="a", outcome="y", **case.columns)}
    return at.plan(effect=case.effect, power=0.8, jobs=1, **design)


def is_effect_detected(case: PlannedCase, size: int, rng: np.random.Generator) -> bool | None:
    """Whether the default interval excludes 0 on the effect's side. None if there is no interval."""
    try:
        low, high = at.estimate(
            case.draw(size, case.effect, rng), treatment="a", outcome="y", **case.columns
        ).ci
    except at.AipwTheoryError:
        return None
    return low > 0 if case.effect > 0 else high < 0


def simulate_detections(case: PlannedCase, plan: at.Plan, runs: int, pool: Executor) -> list[bool | None]:
    """Of studies of the planned size."""
    return run_replicates(
        partial(is_effect_detected, case, plan.clusters or plan.n), runs, 2, pool
    ).require_all_results()
