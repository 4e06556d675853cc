"""Studies with jumps that no feature matches in either model. Each docstring is its line in the table."""

import numpy as np

from benchmarks.studies.base import Case, build_table, draw_treatment
from benchmarks.studies.continuous import SCORE, draw_rough_treatment
from benchmarks.studies.ordinary import draw_means_test


def draw_obesity(rng: np.random.Generator) -> Case:
    """n = 3,000, p = 8; both jump at a body mass index of 30, and the table has only height and weight"""
    height, body_mass_index = rng.normal(1.7, 0.1, 3000), rng.lognormal(np.log(27), 0.17, 3000)
    *x, noise = rng.standard_normal((7, 3000))
    is_obese = body_mass_index > 30
    a = draw_treatment(rng, 2 * is_obese - 1.3 + 0.4 * x[0])
    y = 0.5 * a + 1.2 * is_obese + 0.5 * x[0] + x[1] + noise
    return Case(build_table([height, body_mass_index * height**2, *x], a, y), 0.5)


def draw_saddle(rng: np.random.Generator) -> Case:
    """n = 3,000, p = 6; both jump across a saddle in three covariates"""
    *x, noise = rng.standard_normal((7, 3000))
    is_above = x[0] * x[1] + x[2] > 0.5
    a = draw_treatment(rng, 1.6 * is_above - 1 + 0.4 * x[3])
    return Case(build_table(x, a, a + is_above + x[3] + x[4] + noise), 1)


def draw_loan_to_value(rng: np.random.Generator) -> Case:
    """n = 4,000; insurance and arrears both jump where a loan exceeds 80% of a home's value"""
    value, age, score = rng.lognormal(12.4, 0.4, 4000), rng.uniform(22, 70, 4000), rng.standard_normal(4000)
    loan = value * rng.beta(5, 2.5, 4000)
    is_high = loan > 0.8 * value
    a = draw_treatment(rng, 1.8 * is_high - 1 - 0.4 * score)
    y = is_high - 0.3 * a - 0.5 * score - age / 50 + rng.standard_normal(4000)
    return Case(build_table([value, loan, age, score], a, y), -0.3)


def draw_river_corridor(rng: np.random.Generator) -> Case:
    """n = 1,500; irrigation and yield are both higher along a winding river, given two coordinates"""
    (east, north), (soil, rain, noise) = rng.random((2, 1500)), rng.standard_normal((3, 1500))
    is_near = np.abs(north - 0.5 - 0.25 * np.sin(6 * east)) < 0.17
    a = draw_treatment(rng, 2 * is_near - 1 - 0.3 * rain)
    return Case(build_table([east, north, soil, rain], a, 0.6 * a + 1.3 * is_near + soil + noise), 0.6)


def draw_tutoring_hours(rng: np.random.Generator) -> Case:
    """n = 2,000, continuous; tutoring hours and the outcome both jump where three scores sum to under -1"""
    *x, dose_noise, noise = rng.standard_normal((7, 2000))
    is_failing = x[0] + x[1] + x[2] < -1
    dose = 1.5 * is_failing + 0.3 * x[3] + dose_noise
    return Case(build_table(x, dose, 0.4 * dose - 1.2 * is_failing + 0.5 * x[0] + noise), 0.4, SCORE)


def draw_kidney_function(rng: np.random.Generator) -> Case:
    """n = 2,500; a drug and the outcome jump at a clearance computed from age, weight and creatinine"""
    age, weight, creatinine = rng.uniform(40, 90, 2500), rng.normal(78, 14, 2500), rng.lognormal(0, 0.3, 2500)
    *x, noise = rng.standard_normal((5, 2500))
    is_impaired = (140 - age) * weight / (72 * creatinine) < 60
    a = draw_treatment(rng, 0.5 - 1.8 * is_impaired + 0.3 * x[0])
    y = 0.4 * a - 1.2 * is_impaired - age / 40 + 0.5 * x[0] + x[1] + noise
    return Case(build_table([age, weight, creatinine, *x], a, y), 0.4)


def draw_proxy_means_test(rng: np.random.Generator) -> Case:
    """n = 3,000, p = 20; a transfer and the outcome jump at a weighted score of 3 numbers and 6 assets"""
    wealth, noise = rng.standard_normal((2, 3000))
    assets = 1.0 * (wealth + rng.logistic(size=(12, 3000)) > 0)
    numbers = 0.5 * wealth + rng.standard_normal((8, 3000))
    is_eligible = np.linspace(0.5, 1.5, 6) @ assets[:6] + [1, 0.7, -0.5] @ numbers[:3] < 2
    a = draw_treatment(rng, 2.2 * is_eligible - 1.2)
    y = 0.3 * a + is_eligible + 0.3 * numbers.sum(axis=0) + noise
    return Case(build_table([*assets, *numbers], a, y), 0.3)


def draw_city_limit(rng: np.random.Generator) -> Case:
    """n = 1,500, continuous; a tax rate and the outcome jump at a city's square limit, given coordinates"""
    (east, north), (size, dose_noise, noise) = rng.uniform(-1, 1, (2, 1500)), rng.standard_normal((3, 1500))
    is_inside = np.abs(east - 0.1) + np.abs(north) < 0.8
    dose = 1.2 * is_inside + 0.3 * east + dose_noise
    y = 1.5 * is_inside - 0.5 * dose + size + north + noise
    return Case(build_table([east, north, size], dose, y), -0.5, SCORE)


def draw_two_admission_routes(rng: np.random.Generator) -> Case:
    """n = 2,000; admission and the outcome jump if either of two sums of two grades passes its cutoff"""
    ability, noise = rng.standard_normal((2, 2000))
    grades = 0.6 * ability + 0.8 * rng.standard_normal((6, 2000))
    qualifies = (grades[0] + grades[1] > 1.3) | (grades[2] + grades[3] > 1.3)
    a = draw_treatment(rng, 2 * qualifies - 1)
    return Case(build_table(grades, a, 0.5 * a + qualifies + 0.2 * grades.sum(axis=0) + noise), 0.5)


STUDIES = (
    *(draw_means_test, draw_rough_treatment, draw_obesity, draw_saddle),
    *(draw_loan_to_value, draw_river_corridor, draw_tutoring_hours),
)
HELD_OUT = (draw_kidney_function, draw_proxy_means_test, draw_city_limit, draw_two_admission_routes)
