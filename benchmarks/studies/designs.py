"""Studies whose design calls for an option. Each docstring is its line in the table.

STUDIES have missing outcomes, imputations, crossed clusters or replicate weights, and their own labels.
"""

from functools import partial

import numpy as np
import pandas as pd
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import expit

from aipw_theory.network.experiment import draw_network
from aipw_theory.network.neighbourhoods import draw_random_graph
from benchmarks.studies.base import Case, build_table, draw_treatment

_NODES, _WEIGHTS = hermegauss(60)


def draw_att_study(rng: np.random.Generator, estimand: str = "att") -> Case:
    """`estimand="att"`: n = 1,500, p = 10, an effect of 3 times the propensity"""
    *x, noise = rng.standard_normal((11, 1500))
    a, probability = draw_treatment(rng, x[0] - 1), expit(_NODES - 1)
    truth = np.average(
        3 * probability, weights=_WEIGHTS * (probability if estimand == "att" else 1 - probability)
    )
    return Case(
        build_table(x, a, noise + x[0] + x[1] + 3 * a * expit(x[0] - 1)), truth, {"estimand": estimand}
    )


def draw_small_arm(rng: np.random.Generator) -> Case:
    """`outcome_model="pooled"`: n = 600, p = 60, about 40 treated"""
    *x, noise = rng.standard_normal((61, 600))
    a = draw_treatment(rng, 0.7 * x[0] - 2.8)
    return Case(build_table(x, a, noise + x[0] + a), 1, {"outcome_model": "pooled"})


def draw_clustered_study(rng: np.random.Generator, count: int = 20, by_cluster: bool = False) -> Case:
    """Lognormal sizes with a median of 25. Clusters differ in a covariate, the outcome and the effect."""
    school = np.repeat(np.arange(count), np.ceil(rng.lognormal(np.log(25), 0.7, count)).astype(int))
    wealth, level, response = rng.standard_normal((3, count))
    *x, noise = rng.standard_normal((4, len(school)))
    a = (
        draw_treatment(rng, wealth / 2)[school]
        if by_cluster
        else draw_treatment(rng, x[0] / 2 + wealth[school] / 2)
    )
    y = noise + x[0] + (wealth / 2 + 0.6 * level)[school] + a * (1 + 0.4 * response[school])
    return Case(build_table([*x, wealth[school]], a, y, school=school), 1, {"cluster": "school"})


def draw_survey(rng: np.random.Generator) -> Case:
    """`weights`: about 1,500 rows, sampled by the effect's modifier and by the outcome"""
    *x, noise = rng.standard_normal((6, 6000))
    a = draw_treatment(rng, 0.7 * x[0])
    y = noise + x[0] + a * (1 + x[1])
    probability = 0.05 + 0.5 * expit(x[1] + y / 2 - 1)
    table = build_table(x, a, y, weight=1 / probability)
    return Case(table[rng.random(6000) < probability], 1, {"weights": "weight"})


def draw_known_propensity(rng: np.random.Generator) -> Case:
    """`propensity`: n = 1,000, assigned by a variable that is not among the covariates"""
    *x, hidden, noise = rng.standard_normal((6, 1000))
    probability = np.where(hidden > 0, 0.7, 0.2)
    a = rng.binomial(1, probability)
    return Case(build_table(x, a, noise + x[0] + hidden + a, chance=probability), 1, {"propensity": "chance"})


def draw_risk_ratio(rng: np.random.Generator, n: int = 1500, base: float = -2) -> Case:
    """The truth is the ratio of the two risks, under a logistic outcome."""
    x = rng.standard_normal((5, n))
    a = draw_treatment(rng, 0.8 * x[0] - 0.5)
    control, treated = (_WEIGHTS @ expit(base + 0.6 * arm + _NODES) for arm in (0, 1))
    return Case(
        build_table(x, a, draw_treatment(rng, base + 0.6 * a + 0.8 * x[0] + 0.6 * x[1])), treated / control
    )


def draw_published_network(rng: np.random.Generator, n: int = 500) -> Case:
    """Cao and Leung's design, at mean degree 3."""
    draw = draw_network("table-1", n, 3, rng)
    return Case(
        build_table(draw.features.T, draw.treated, draw.outcome), draw.truth, {"graph": draw.adjacency}
    )


def _draw_shared_noise(rng: np.random.Generator, graph: object, lines: int) -> np.ndarray:
    """Unit variance, with each unit's draw shared by its neighbours: dependent within 2 steps."""
    own = rng.standard_normal((graph.shape[0], lines))
    return (own + graph @ own).T / np.sqrt(1 + graph.sum(axis=1))


def draw_linear_network(rng: np.random.Generator) -> Case:
    """n = 1,000, mean degree 3; ten covariates, the noise and the treatment are all dependent"""
    graph = draw_random_graph(1000, 3, rng)
    *x, noise, taste = _draw_shared_noise(rng, graph, 12)
    index = sum(x) / np.sqrt(10)
    a = draw_treatment(rng, index + taste)
    return Case(build_table(x, a, noise + 2 * index + a), 1, {"graph": graph})


def draw_instrumented_network(rng: np.random.Generator) -> Case:
    """`instrument`: the same graph, ten covariates, and a square in all three equations"""
    graph = draw_random_graph(1000, 3, rng)
    *x, noise, hidden, nudge = _draw_shared_noise(rng, graph, 13)
    common = sum(x) / np.sqrt(10) + x[0] ** 2 / 2
    dose = 0.7 * (nudge + common) + common + hidden
    table = build_table(x, dose, noise + dose + 2 * common + hidden, z=nudge + common)
    return Case(table, 1, {"graph": graph, "instrument": "z"})


def draw_dropout(
    rng: np.random.Generator,
    n: int = 800,
    noise_sd: float = 1.0,
    curvature: float = 0.0,
    estimand: str = "ate",
) -> Case:
    """Draw an observational study whose dropout depends on the arm and on an effect modifier."""
    x, z = rng.normal(size=(2, n))
    a = 1 * (0.5 * z + rng.logistic(size=n) > 0)
    y = z + curvature * x**2 + a * (1 + x + curvature * (x**2 - 1)) + noise_sd * rng.normal(size=n)
    y[(0.3 + 0.7 * a) * x - 0.4 * z + curvature * np.abs(x) - 0.8 + rng.logistic(size=n) > 0] = np.nan
    return Case(pd.DataFrame(dict(x=x, z=z, a=a, y=y)), 1.0, dict(estimand=estimand))


def draw_imputations(rng: np.random.Generator, n: int = 300, count: int = 5) -> Case:
    """Draw proper imputations of a confounder that is missing in 40% of the rows."""
    z, x = rng.normal(size=(2, n))
    a = rng.integers(0, 2, n)
    x += 0.7 * a
    y, is_missing = a + x + z + rng.normal(size=n), rng.random(n) < 0.4
    design = np.column_stack([np.ones(n), a, z, y])
    observed = design[~is_missing]
    coefficients, (squares,) = np.linalg.lstsq(observed, x[~is_missing])[:2]
    tables = []
    for index in range(1, count + 1):
        variance = squares / rng.chisquare(len(observed) - design.shape[1])
        mean = design @ rng.multivariate_normal(coefficients, variance * np.linalg.inv(observed.T @ observed))
        imputed = np.where(is_missing, rng.normal(mean, variance**0.5), x)
        tables.append(pd.DataFrame(dict(set=index, x=imputed, z=z, a=a, y=y)))
    return Case(pd.concat(tables, ignore_index=True), 1.0)


def draw_crossed_clusters(
    rng: np.random.Generator, shop_count: int = 40, day_count: int = 20, rows_per_cell: int = 1
) -> Case:
    """Draw a grid of shops and days, each with shocks to the treatment and to the outcome."""
    shop, day = np.divmod(np.arange(shop_count * day_count).repeat(rows_per_cell), day_count)
    shocks = 0.7 * (rng.normal(size=(2, shop_count))[:, shop] + rng.normal(size=(2, day_count))[:, day])
    x = rng.normal(size=len(shop))
    a = 1 * (0.5 * x + shocks[0] + rng.logistic(size=len(x)) > 0)
    y = a + x + shocks[1] + rng.normal(size=len(x))
    return Case(pd.DataFrame(dict(shop=shop, day=day, x=x, a=a, y=y)), 1.0, dict(cluster=["shop", "day"]))


def draw_replicate_survey(rng: np.random.Generator, method: str = "jackknife", psu_count: int = 50) -> Case:
    """Draw a survey whose clusters show only in replicate weights: jackknife, fay or bootstrap."""
    psu = np.arange(psu_count).repeat(12)
    x, weights = rng.normal(size=len(psu)), rng.lognormal(4, 0.3, len(psu))
    a = 1 * (0.4 * x + rng.normal(size=psu_count)[psu] + rng.logistic(size=len(x)) > 0)
    y = a + x + 0.7 * rng.normal(size=psu_count)[psu] + rng.normal(size=len(x))
    if method == "jackknife":
        factors = (1 - np.eye(psu_count)) * psu_count / (psu_count - 1)
    elif method == "fay":
        factors = 1 + np.kron(rng.choice([-0.5, 0.5], (60, psu_count // 2)), [1, -1])
    else:
        factors = rng.multinomial(psu_count, np.full(psu_count, 1 / psu_count), 100)
    replicates = {f"rep{index}": weights * row[psu] for index, row in enumerate(factors, 1)}
    return Case(pd.DataFrame(dict(x=x, a=a, y=y, wt=weights, **replicates)), 1.0, dict(weights="wt"))


STUDIES = {
    "Dropout that depends on the arm and an effect modifier": draw_dropout,
    "The same, for the effect on the treated": partial(draw_dropout, estimand="att"),
    "The same, with a curved outcome, effect and dropout": partial(draw_dropout, n=2000, curvature=0.5),
    "Five imputations of a confounder": draw_imputations,
    "40 shops by 20 days": draw_crossed_clusters,
    "50 jackknife replicates": draw_replicate_survey,
    "60 Fay replicates": partial(draw_replicate_survey, method="fay"),
    "100 bootstrap replicates": partial(draw_replicate_survey, method="bootstrap"),
}
