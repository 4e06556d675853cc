"""Ordinary studies. Each docstring is its line in the table.

The default estimator was developed on STUDIES. FURTHER_STUDIES were written after it was fixed.
"""

import numpy as np

from benchmarks.studies.base import Case, build_table, draw_treatment


def _draw_confounded_arrays(
    rng: np.random.Generator, n: int, p: int, slope: float = 1, base: float = 0
) -> tuple[np.ndarray, ...]:
    """Gaussian covariates, a treatment that follows the first, and unit noise."""
    x = rng.standard_normal((p, n))
    return x, draw_treatment(rng, base + slope * x[0]), rng.standard_normal(n)


def draw_linear_study(rng: np.random.Generator, n: int = 1000, p: int = 70) -> Case:
    """n = 1,000, p = 70, a varying effect"""
    x, a, noise = _draw_confounded_arrays(rng, n, p)
    return Case(build_table(x, a, noise + x[0] + a * (1 + x[1] / 2)), 1)


def draw_high_dimensional(rng: np.random.Generator) -> Case:
    """the same with n = 500, p = 150"""
    return draw_linear_study(rng, 500, 150)


def draw_many_levels(rng: np.random.Generator) -> Case:
    """n = 1,000, confounded by 50 sites"""
    site, (*x, noise) = rng.integers(50, size=1000), rng.standard_normal((3, 1000))
    quality = rng.standard_normal(50)[site]
    a = draw_treatment(rng, quality)
    return Case(
        build_table(x, a, noise + x[0] + 2 * quality + a, site=np.char.add("site ", site.astype(str))), 1
    )


def draw_rare_treatment(rng: np.random.Generator) -> Case:
    """n = 20,000, 2% treated, a curved outcome"""
    x, a, noise = _draw_confounded_arrays(rng, 20_000, 5, base=-4.4)
    return Case(build_table(x, a, noise + a + x[0] * (1 + x[0] / 2)), 1)


def draw_few_treated(rng: np.random.Generator) -> Case:
    """n = 1,000, about 20 treated"""
    x, a, noise = _draw_confounded_arrays(rng, 1000, 5, 0.8, -4.2)
    return Case(build_table(x, a, noise + a + x[0]), 1)


def draw_few_events(rng: np.random.Generator) -> Case:
    """n = 3,000, 8% treated, about 12 events"""
    x, a, _ = _draw_confounded_arrays(rng, 3000, 5, 0.7, -2.6)
    return Case(build_table(x, a, rng.binomial(1, 0.004, 3000)), 0)


def draw_nonlinear_outcome(rng: np.random.Generator) -> Case:
    """n = 4,000, 10 correlated covariates, a square"""
    shared, noise, *own = rng.standard_normal((12, 4000))
    x = 0.6 * shared + 0.8 * np.array(own)
    a = draw_treatment(rng, x[0] - 1)
    return Case(build_table(x, a, noise + a + x[0] * (1 + x[0] / 2)), 1)


def draw_both_nonlinear(rng: np.random.Generator) -> Case:
    """n = 3,000, a kink and an interaction in both models"""
    *x, noise = rng.standard_normal((7, 3000))
    curve = abs(x[0]) - 0.8 + np.where(x[1] > 0, x[2] / 2, 0)
    a = draw_treatment(rng, curve + x[3] / 2)
    return Case(build_table(x, a, noise + a + curve + x[3]), 1)


def draw_skewed_costs(rng: np.random.Generator) -> Case:
    """n = 2,000, a lognormal outcome"""
    x, a, _ = _draw_confounded_arrays(rng, 2000, 8, 0.7, -1)
    return Case(build_table(x, a, rng.lognormal(0.5 * x[0] + 0.3 * x[1], 0.7)), 0)


def draw_ranked_confounder(rng: np.random.Generator) -> Case:
    """n = 1,000, a confounder known by its rank"""
    (income, *x), a, noise = _draw_confounded_arrays(rng, 1000, 4)
    rank = np.sort(income).searchsorted(income, "right")
    return Case(build_table(x, a, noise + rank / 250, income_rank=rank), 0)


def draw_no_overlap(rng: np.random.Generator) -> Case:
    """n = 2,000, a threshold decides the treatment"""
    *x, noise = rng.standard_normal((4, 2000))
    return Case(build_table(x, np.where(x[0] > 0, 1, 0), noise + x[0] ** 3), 0)


STUDIES = (
    *(
        draw_linear_study,
        draw_high_dimensional,
        draw_many_levels,
        draw_rare_treatment,
        draw_few_treated,
        draw_few_events,
    ),
    *(
        draw_nonlinear_outcome,
        draw_both_nonlinear,
        draw_skewed_costs,
        draw_ranked_confounder,
        draw_no_overlap,
    ),
)


def draw_hospital_visits(rng: np.random.Generator) -> Case:
    """n = 2,500, overdispersed counts, by age, a count of conditions and 8 regions"""
    age, region = rng.integers(18, 91, 2500), rng.integers(8, size=2500)
    conditions = rng.poisson(np.exp((age - 60) / 30))
    a = draw_treatment(rng, (age - 55) / 25 + 0.35 * conditions - 1.4 + 0.1 * region)
    visits = rng.poisson(np.exp(0.25 * np.minimum(conditions, 6) + (age - 55) / 60) * rng.gamma(2, 0.5, 2500))
    return Case(
        build_table(
            [age, conditions],
            a,
            visits + a * rng.binomial(1, 0.3, 2500),
            region=[*map("ABCDEFGH".__getitem__, region)],
        ),
        0.3,
    )


def draw_means_test(rng: np.random.Generator) -> Case:
    """n = 2,000, take-up and the outcome both jump at a threshold of income per head"""
    income, household = rng.lognormal(10, 0.7, 2000), 1 + rng.poisson(1.5, 2000)
    schooling, noise = rng.standard_normal((2, 2000))
    poor = income / household < 7000
    a = draw_treatment(rng, 1.6 * poor - 1.2 - 0.3 * schooling)
    y = noise + 0.5 * np.log(income) + 0.4 * schooling - 0.7 * poor + 0.5 * a
    return Case(build_table([income, household, schooling], a, y), 0.5)


def draw_questionnaire(rng: np.random.Generator) -> Case:
    """n = 700, 40 five-point items that measure three traits, and noise that grows with one"""
    traits = rng.standard_normal((3, 700))
    items = np.clip(np.rint(3 + traits[np.arange(40) % 3] + 0.8 * rng.standard_normal((40, 700))), 1, 5)
    first, second = items[::3].mean(axis=0) - 3, items[1::3].mean(axis=0) - 3
    a = draw_treatment(rng, 0.9 * first - 0.5 * second - 0.6)
    y = first + np.maximum(second, 0) + a * (0.4 + 0.3 * first) + np.exp(first / 3) * rng.standard_normal(700)
    return Case(build_table(items, a, y), 0.4)


def draw_seasonal_sales(rng: np.random.Generator) -> Case:
    """n = 3,000, a promotion and heavy-tailed sales that follow two years of seasons"""
    day, price = rng.integers(730, size=3000), rng.uniform(5, 15, 3000)
    season, weekend = np.cos(2 * np.pi * day / 365), day % 7 >= 5
    a = draw_treatment(rng, 0.8 * season + 0.5 * weekend - 0.8)
    y = 3 * season + 2 * weekend + 40 / price + 2 * a + 2 * rng.standard_t(4, 3000)
    return Case(build_table([day, price, weekend], a, y), 2)


def draw_mortality(rng: np.random.Generator) -> Case:
    """n = 1,200, a 0/1 outcome, a U-shaped risk in blood pressure, and 15 rare diagnoses"""
    age, pressure = rng.normal(68, 11, 1200), rng.normal(130, 22, 1200)
    diagnoses = rng.binomial(1, 0.04, (15, 1200))
    frailty = (age - 68) / 15 + 0.35 * ((pressure - 135) / 22) ** 2 + 0.6 * diagnoses[:5].sum(axis=0)
    a = draw_treatment(rng, 0.3 - 0.7 * frailty)
    return Case(build_table([age, pressure, *diagnoses], a, draw_treatment(rng, frailty - 2.6)), 0)


def draw_training_for_the_young(rng: np.random.Generator) -> Case:
    """n = 1,500, p = 12, a quarter treated, and an effect only below the mean age"""
    x = rng.standard_normal((12, 1500))
    a = draw_treatment(rng, -1.2 - 0.8 * x[0] + 0.3 * x[1])
    gain = np.maximum(-x[0], 0)
    return Case(
        build_table(x, a, 0.5 * x[0] + x[1] + a * gain + rng.standard_normal(1500)), (2 * np.pi) ** -0.5
    )


def draw_proportional_rebate(rng: np.random.Generator) -> Case:
    """n = 2,000, an effect of 20% of a lognormal bill"""
    x = rng.standard_normal((6, 2000))
    a = draw_treatment(rng, 0.6 * x[0] - 0.4 * x[1] - 0.5)
    bill = np.exp(0.5 * x[0] + 0.3 * x[2] + 0.4 * rng.standard_normal(2000))
    return Case(build_table(x, a, bill * (1 - 0.2 * a)), -0.2 * np.exp(0.25))


def draw_capped_scores(rng: np.random.Generator) -> Case:
    """n = 800, scores with a ceiling, by a pretest and 12 schools"""
    school, ability = rng.integers(12, size=800), rng.standard_normal(800)
    pretest = np.round(np.minimum(70 + 15 * ability + school, 100))
    a = draw_treatment(rng, (75 - pretest) / 15)
    score = np.minimum(pretest + 8 + 8 * rng.standard_normal(800), 100)
    return Case(build_table([pretest], a, score, school=[*map("abcdefghijkl".__getitem__, school)]), 0)


def draw_earnings_with_zeros(rng: np.random.Generator) -> Case:
    """n = 1,200, past earnings that are zero for a third, who join more often and earn less"""
    working, level, age = rng.random(1200) < 0.67, rng.lognormal(9.5, 0.8, 1200), rng.uniform(20, 55, 1200)
    a = draw_treatment(rng, 0.3 - 1.3 * working - (age - 35) / 30)
    later = 4000 + working * (5000 + 0.6 * level) + 1000 * a + 4000 * rng.standard_t(5, 1200)
    return Case(build_table([working * level, age], a, later), 1000)


def draw_drug_for_a_subgroup(rng: np.random.Generator) -> Case:
    """n = 2,500, 25 binary markers, and an effect only where two of them meet"""
    x = rng.binomial(1, 0.4, (25, 2500))
    a = draw_treatment(rng, x[0] + 0.8 * x[1] + 0.4 * x[2] - 2)
    return Case(build_table(x, a, x[0] + x[2] + 2 * a * x[0] * x[1] + rng.standard_normal(2500)), 0.32)


FURTHER_STUDIES = (
    *(draw_hospital_visits, draw_questionnaire, draw_seasonal_sales, draw_mortality),
    *(
        draw_training_for_the_young,
        draw_proportional_rebate,
        draw_capped_scores,
        draw_earnings_with_zeros,
        draw_drug_for_a_subgroup,
    ),
)
