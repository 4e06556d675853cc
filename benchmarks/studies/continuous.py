"""Studies for the partially linear score. Each docstring is its line in the table."""

import numpy as np
from scipy.special import expit

from benchmarks.studies.base import Case, build_table, draw_treatment

SCORE = {"score": "partially-linear"}


def draw_nonlinear_confounding(rng: np.random.Generator) -> Case:
    """n = 2,000, p = 10; a square, a wave and a product drive both the dose and the outcome"""
    x, (nudge, noise) = rng.standard_normal((10, 2000)), rng.standard_normal((2, 2000))
    shared = 0.5 * x[0] ** 2 + np.sin(1.5 * x[1]) + 0.5 * x[2] * x[3]
    dose = shared + 0.5 * x[4] + nudge
    return Case(build_table(x, dose, 0.5 * dose + shared + x[5] + noise), 0.5, SCORE)


def draw_high_dimensional(rng: np.random.Generator) -> Case:
    """n = 400, p = 160; the noise grows with the dose's own noise and with a covariate"""
    x, (nudge, noise) = rng.standard_normal((160, 400)), rng.standard_normal((2, 400))
    index = x.sum(axis=0) / np.sqrt(160)
    sd = np.sqrt(0.3 + 0.5 * nudge**2 + 0.5 * x[0] ** 2)
    return Case(build_table(x, index + nudge, 2 * index + nudge + sd * noise), 1, SCORE)


def draw_clinics(rng: np.random.Generator, count: int = 40) -> Case:
    """`cluster`: 40 clinics of uneven size, each with its own habit of dosing, level and slope"""
    clinic = np.repeat(np.arange(count), np.ceil(rng.lognormal(np.log(25), 0.6, count)).astype(int))
    habit, level, response = rng.standard_normal((3, count))[:, clinic]
    *x, nudge, noise = rng.standard_normal((6, len(clinic)))
    dose = x[0] + habit + nudge
    y = (1 + 0.2 * response) * dose + x[0] + x[1] + level + noise
    return Case(build_table(x, dose, y, clinic=clinic), 1, SCORE | {"cluster": "clinic"})


def draw_never_treated(rng: np.random.Generator) -> Case:
    """0/1, n = 2,000; the lowest fifth of a covariate is never treated, and the effect grows with it"""

    def probability(x: np.ndarray) -> np.ndarray:
        return (x[0] > -0.84) * expit(0.5 * x[0] + 0.5 * x[1])

    x = rng.standard_normal((5, 2000))
    a, nodes = rng.binomial(1, probability(x)), np.meshgrid(*[np.linspace(-5, 5, 250)] * 2)
    overlap = probability(nodes) * (1 - probability(nodes)) * np.exp(-(nodes[0] ** 2 + nodes[1] ** 2) / 2)
    y = a * (1 + 0.5 * x[0]) + x[0] + x[1] + 1.5 * (x[0] < -0.84) + rng.standard_normal(2000)
    return Case(build_table(x, a, y), np.average(1 + 0.5 * nodes[0], weights=overlap), SCORE)


def draw_skewed_treatment(rng: np.random.Generator) -> Case:
    """n = 1,500; a lognormal dose, whose log is linear in three covariates that the outcome follows too"""
    *x, nudge, noise = rng.standard_normal((8, 1500))
    index = (x[0] + x[1] + x[2]) / np.sqrt(3)
    dose = np.exp(0.6 * index + 0.6 * nudge)
    return Case(build_table(x, dose, dose + 2 * expit(2 * index) + x[3] + noise), 1, SCORE)


def draw_mostly_zero(rng: np.random.Generator) -> Case:
    """n = 2,000; nine tenths have no dose, and the outcome is skewed"""
    x = rng.standard_normal((6, 2000))
    dose = draw_treatment(rng, x[0] - 2.6) * rng.gamma(2, 0.5, 2000)
    return Case(build_table(x, dose, 0.5 * dose + x[0] + rng.lognormal(0, 1, 2000)), 0.5, SCORE)


def draw_rough_treatment(rng: np.random.Generator) -> Case:
    """n = 3,000; a sawtooth and a three-way product, which no feature matches, drive both"""
    *x, nudge, noise = rng.standard_normal((7, 3000))
    shared = np.sign(np.sin(4 * x[0])) + (x[1] > 0) * (x[2] > 0) * x[3]
    dose = shared + nudge
    return Case(build_table(x, dose, dose + shared + noise), 1, SCORE)


def draw_rare_event(rng: np.random.Generator) -> Case:
    """n = 2,000, about 45 events; a skewed dose adds to the risk"""
    x = rng.standard_normal((5, 2000))
    dose = rng.gamma(1, expit(x[0]) * 2)
    risk = 0.01 * dose + 0.025 * expit(x[0] + x[1])
    return Case(build_table(x, dose, rng.binomial(1, risk)), 0.01, SCORE)


def draw_strong_curves(rng: np.random.Generator) -> Case:
    """n = 2,000, p = 8; an exponential and a saturating product drive the dose, and twice over the outcome"""
    *x, nudge, noise = rng.standard_normal((10, 2000))
    shared = np.exp(x[0] / 2) + np.tanh(2 * x[1]) * x[2]
    dose = shared + 0.7 * nudge
    return Case(build_table(x, dose, dose + 2 * shared + noise), 1, SCORE)


def draw_faint_curves(rng: np.random.Generator) -> Case:
    """n = 1,000, p = 10; five squares, each too faint for a test in either model"""
    *x, nudge, noise = rng.standard_normal((12, 1000))
    shared = 0.075 * np.sum(np.square(x[:5]), axis=0)
    dose = shared + x[0] + nudge
    return Case(build_table(x, dose, dose + x[1] - shared + noise), 1, SCORE)


def draw_drug_by_weight(rng: np.random.Generator) -> Case:
    """n = 900; a drug is dosed by weight over kidney function, in steps of 25 mg, and the frail do worse"""
    age, weight, sex = rng.uniform(30, 90, 900), rng.lognormal(4.3, 0.2, 900), rng.integers(2, size=900)
    creatinine = rng.lognormal(0, 0.3, 900)
    clearance = (140 - age) * weight * (0.85 + 0.15 * sex) / (72 * creatinine)
    dose = 25 * np.round(clearance / 12 * rng.lognormal(0, 0.25, 900))
    y = -0.02 * dose - 6 * np.log(clearance) + 0.05 * age + 3 * rng.standard_normal(900)
    return Case(build_table([age, weight, sex, creatinine], dose, y), -0.02, SCORE)


def draw_advertising(rng: np.random.Generator) -> Case:
    """n = 2,500; 60% of shops spend nothing, and the spending and the noise of sales both grow with size"""
    size, rivals, season = rng.lognormal(0, 0.6, 2500), rng.poisson(2, 2500), rng.integers(12, size=2500)
    peak = np.cos(np.pi * season / 6)
    spend = draw_treatment(rng, np.log(size) + peak / 2 - 0.45) * size * rng.gamma(2, 0.5, 2500)
    y = 0.8 * spend + size * (3 + peak) / (1 + 0.2 * rivals) + size * rng.standard_normal(2500)
    return Case(build_table([size, rivals, season], spend, y), 0.8, SCORE)


def draw_schooling(rng: np.random.Generator) -> Case:
    """n = 3,000; whole years of school, more varied among the poor, for whom each pays more"""
    *x, nudge, noise = rng.standard_normal((8, 3000))
    poor = rng.random(3000) < 0.3
    years = 12 + np.round(1.5 * x[0] + 0.5 * x[0] * x[1] - poor + (1.5 + poor) * nudge)
    y = (0.06 + 0.04 * poor) * years + 0.1 * x[0] - 0.05 * x[2] ** 2 - 0.6 * poor + 0.4 * noise
    # Each group counts by the variance of its years given the covariates, to which rounding adds 1/12.
    truth = np.average([0.06, 0.10], weights=[0.7 * (1.5**2 + 1 / 12), 0.3 * (2.5**2 + 1 / 12)])
    return Case(build_table([*x, poor], years, y), truth, SCORE)


def draw_state_taxes(rng: np.random.Generator) -> Case:
    """40 named states over 10 years; the tax and the noise both drift, and no option names the panel"""
    state, year = np.divmod(np.arange(400), 10)
    level, (tax, drift, income) = rng.standard_normal(40)[state], rng.standard_normal((3, 40, 10)).cumsum(2)
    tax = 2 * level + 0.3 * tax.ravel() + 0.05 * year
    y = -0.5 * tax + 3 * level + 0.2 * income.ravel() + 0.1 * year + 0.3 * drift.ravel()
    table = build_table(
        [income.ravel(), year], tax, y + 0.2 * rng.standard_normal(400), state=[f"S{i}" for i in state]
    )
    return Case(table, -0.5, SCORE)


def draw_village_grants(rng: np.random.Generator) -> Case:
    """`weights`: 60 villages each get one grant; 20 households in each, and its number is a column"""
    village = np.repeat(np.arange(60), 20)
    remote, luck, shock = rng.standard_normal((3, 60))[:, village]
    *x, noise = rng.standard_normal((4, 1200))
    grant = np.exp(0.3 * remote + 0.4 * luck)
    y = 0.5 * grant - 0.5 * remote + x[0] + 0.5 * shock + noise
    table = build_table([*x, remote], grant, y, place=village, w=rng.uniform(1, 4, 1200))
    return Case(table, 0.5, SCORE | {"weights": "w"})


def draw_screening_offer(rng: np.random.Generator) -> Case:
    """0/1, n = 2,500, a 0/1 outcome; nobody under 50 is screened, and nearly all with a family history are"""
    age, history = rng.uniform(42, 80, 2500), rng.random(2500) < 0.15
    x = rng.standard_normal((3, 2500))
    a = (age > 50) * draw_treatment(rng, x[0] + 4 * history - 0.5)
    risk = 0.08 + 0.25 * expit((age - 68) / 4) + 0.15 * history + 0.1 * expit(x[0]) - 0.05 * a
    return Case(build_table([*x, age, history], a, rng.binomial(1, risk)), -0.05, SCORE)


STUDIES = (draw_nonlinear_confounding, draw_high_dimensional, draw_clinics, draw_never_treated)
HARDER = (draw_skewed_treatment, draw_mostly_zero, draw_rare_event, draw_strong_curves, draw_faint_curves)
HELD_OUT = (
    draw_drug_by_weight,
    draw_advertising,
    draw_schooling,
    draw_state_taxes,
    draw_village_grants,
    draw_screening_offer,
)
