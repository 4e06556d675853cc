"""Studies on which the plain interval is wrong.

None is given an option that answers a question. Each docstring is its line in the table.
"""

import numpy as np

from benchmarks.studies.base import Case, build_table, draw_treatment


def draw_village_trial(rng: np.random.Generator) -> Case:
    """30 villages of uneven size are treated whole; the village's number is an ordinary column"""
    village = np.repeat(np.arange(30), 8 + rng.poisson(rng.gamma(3, 8, 30)))
    age, noise = rng.standard_normal((2, len(village)))
    a = rng.permutation(np.arange(30) % 2)[village]
    y = 0.4 * a + 0.5 * age + 0.45 * rng.standard_normal(30)[village] + noise
    return Case(build_table([age], a, y, place=3 * village + 11), 0.4)


def draw_wards(rng: np.random.Generator) -> Case:
    """4 wards in each of 25 named hospitals are treated whole, and the ward's number starts again in each"""
    ward = np.repeat(np.arange(100), 15)
    hospital, (severity, noise) = ward // 4, rng.standard_normal((2, 1500))
    a = rng.permuted(np.tile([1, 0, 0, 1], (25, 1)), axis=1).ravel()[ward]
    y = noise + severity - 0.5 * a + rng.standard_normal(25)[hospital] + 0.5 * rng.standard_normal(100)[ward]
    return Case(build_table([severity], a, y, hospital=[f"H{i}" for i in hospital], floor=ward % 4 + 1), -0.5)


def _draw_panel(rng: np.random.Generator, units: int, waves: int) -> tuple[np.ndarray, ...]:
    """Units whose level drives both a lasting treatment and the outcome, with noise that drifts."""
    level, (taste, drift) = (
        rng.standard_normal((units, 1)),
        rng.standard_normal((2, units, waves)).cumsum(axis=2),
    )
    a = (0.8 * level + 0.7 * taste > 0.2).ravel()
    price = rng.standard_normal(units * waves)
    y = 0.5 * a + (1.5 * level + 0.4 * drift).ravel() + price + 0.5 * rng.standard_normal(units * waves)
    return *np.divmod(np.arange(units * waves), waves), price, a.astype(int), y


def draw_states(rng: np.random.Generator) -> Case:
    """45 named states over 12 years, where laws come and go and the noise drifts"""
    state, year, price, a, y = _draw_panel(rng, 45, 12)
    return Case(build_table([price], a, y, state=[f"S{i}" for i in state], year=1990 + year), 0.5)


def draw_households(rng: np.random.Generator) -> Case:
    """120 households over 6 waves, each known by a district and a number within it"""
    household, wave, price, a, y = _draw_panel(rng, 120, 6)
    return Case(build_table([price, wave], a, y, district=household // 8, dwelling=household % 8), 0.5)


def draw_two_eyes(rng: np.random.Generator) -> Case:
    """both eyes of 250 patients, a 0/1 outcome, and no column for the patient but their age in days"""
    age, frailty = rng.integers(15_000, 32_000, 250), 2.5 * rng.standard_normal(250)
    a = draw_treatment(rng, (age - 23_000) / 8000).repeat(2)
    y = draw_treatment(rng, ((age - 23_000) / 6000 + frailty).repeat(2))
    return Case(build_table([age.repeat(2), rng.standard_normal(500)], a, y), 0)


def draw_matched_exactly(rng: np.random.Generator) -> Case:
    """300 treated, each with 2 of 250 controls drawn with replacement within a band of age and sex"""
    band, noise = np.arange(550) % 10, rng.standard_normal(550)
    a = (np.arange(550) < 300).astype(int)
    table = build_table([band // 2, band % 2], a, noise + 0.3 * (band // 2) + 0.7 * a)
    controls = 300 + band[:300].repeat(2) + 10 * rng.integers(25, size=600)
    return Case(table.iloc[np.r_[:300, controls]].reset_index(drop=True), 0.7)


def draw_tallied_scores(rng: np.random.Generator) -> Case:
    """6,000 five-point ratings, tallied by region, age band and arm, with a column of percentages"""
    region, band = rng.integers(4, size=(2, 6000))
    a = draw_treatment(rng, 0.4 * band - 0.5 * (region == 1) - 0.4)
    people = build_table(
        [band], a, 1 + rng.binomial(4, 0.25 + 0.1 * band + 0.05 * a), region=np.array([*"NESW"])[region]
    )
    table = people.value_counts().rename("respondents").reset_index()
    return Case(table.assign(percent=(table.respondents / 60).round(2)), 0.2)


def draw_survey_units(rng: np.random.Generator) -> Case:
    """a weighted survey of 2 units in each of 20 strata, given only the units' codes 1 and 2 as `cluster`"""
    unit, (income, noise) = np.arange(1600) // 40, rng.standard_normal((2, 1600))
    custom, health = rng.standard_normal((2, 40))[:, unit]
    a = draw_treatment(rng, 0.6 * income + 0.8 * custom)
    table = build_table(
        [income], a, noise + income + 0.4 * health + 0.3 * a, psu=unit % 2 + 1, stratum=unit // 2
    )
    options = {"cluster": "psu", "weights": "w", "covariates": ["x0"]}
    return Case(table.assign(w=rng.lognormal(0, 0.4, 1600)), 0.3, options)


def draw_insurance_claims(rng: np.random.Generator) -> Case:
    """n = 3,000, 6% treated; 8% make a claim, with a Pareto tail, and the treatment halves it"""
    x = rng.standard_normal((4, 3000))
    a = draw_treatment(rng, 0.4 * x[0] - 2.8)
    claim = rng.binomial(1, 0.08, 3000) * 200 * rng.pareto(3, 3000)
    return Case(build_table(x, a, claim * (1 - a / 2)), -4)


def draw_steep_selection(rng: np.random.Generator) -> Case:
    """n = 1,500, log-odds with an sd of 3, and an effect that grows at both ends"""
    x = rng.standard_normal((4, 1500))
    a = draw_treatment(rng, 3 * x[0] + 0.5)
    return Case(build_table(x, a, x[0] + x[1] + a * (1 + 0.15 * x[0] ** 2) + rng.standard_normal(1500)), 1.15)


def draw_age_limit(rng: np.random.Generator) -> Case:
    """n = 1,200; nobody over 65, a sixth of the rows, may enrol, and they would gain most"""
    age, (wealth, noise) = rng.integers(18, 76, 1200), rng.standard_normal((2, 1200))
    a = draw_treatment(rng, 0.5 * wealth) * (age <= 65)
    return Case(build_table([age, wealth], a, noise + wealth + age / 40 + a), 1 + 1.5 * 10 / 58)


def draw_few_events_in_an_arm(rng: np.random.Generator) -> Case:
    """n = 300, p = 10, a 0/1 outcome whose few events lie where most rows are treated"""
    x = rng.standard_normal((10, 300))
    return Case(build_table(x, draw_treatment(rng, 1.5 * x[0] - 1), draw_treatment(rng, 2 * x[0] - 4)), 0)


def draw_promotion_days(rng: np.random.Generator) -> Case:
    """2,400 orders on 80 days; a promotion runs on whole days, and sales follow a trend and the day"""
    day, (basket, noise) = rng.integers(80, size=2400), rng.standard_normal((2, 2400))
    a = draw_treatment(rng, np.linspace(-1, 0.5, 80))[day]
    y = noise + basket + day / 50 + 0.35 * rng.standard_normal(80)[day] + 0.3 * a
    return Case(build_table([basket, day], a, y), 0.3)


def draw_siblings(rng: np.random.Generator) -> Case:
    """150 families of 2 to 5, whose background drives preschool and scores; the family is excluded"""
    family = np.repeat(np.arange(150), rng.integers(2, 6, 150))
    background, (age, noise) = rng.standard_normal(150)[family], rng.standard_normal((2, len(family)))
    a = draw_treatment(rng, 1.8 * background + 0.3 * age)
    return Case(
        build_table([age], a, noise + 1.2 * background + age + 0.5 * a, kin=family), 0.5, {"exclude": "kin"}
    )


def draw_registry_counts(rng: np.random.Generator) -> Case:
    """30,000 births as counts by 6 age bands, parity and smoking, with the counts given as `weights`"""
    band, parity = rng.integers(6, size=30_000), rng.integers(3, size=30_000)
    a = draw_treatment(rng, -0.8 - 0.25 * band + 0.3 * parity)
    low_weight = rng.binomial(1, 0.04 + 0.004 * (band - 2) ** 2 + 0.05 * a)
    table = build_table([band, parity], a, low_weight).value_counts().rename("births").reset_index()
    return Case(table, 0.05, {"weights": "births"})


def draw_hospital_bills(rng: np.random.Generator) -> Case:
    """n = 1,500, 7% are controls; a fifth have a bill, with a log sd of 1.6, that follows two covariates"""
    x = rng.standard_normal((5, 1500))
    bill = rng.binomial(1, 0.2, 1500) * rng.lognormal(6 + 0.3 * x[0] + 0.2 * x[1], 1.6)
    return Case(build_table(x, draw_treatment(rng, 2.7 + 0.4 * x[0]), bill), 0)


def draw_always_referred(rng: np.random.Generator) -> Case:
    """n = 900; every severe case, a seventh of the rows, is referred, and would do far worse otherwise"""
    score, age, noise = rng.standard_normal((3, 900))
    severe = score > 1.0676
    a = draw_treatment(rng, 0.4 * age - 0.3) | severe
    return Case(build_table([score, age], a, noise - score + age + 0.5 * a), 0.5 + 2 / 7)


def draw_repeat_visits(rng: np.random.Generator) -> Case:
    """200 patients with 1 to 12 visits each; the frail are treated more often, and the chart has a number"""
    patient = np.repeat(np.arange(200), 1 + rng.binomial(11, rng.beta(1, 2, 200)))
    frailty, (pain, noise) = rng.standard_normal(200)[patient], rng.standard_normal((2, len(patient)))
    a = draw_treatment(rng, 1.2 * frailty + 0.5 * pain)
    chart = rng.permutation(9000)[patient]
    return Case(build_table([pain], a, noise + frailty + pain - 0.6 * a, chart=chart), -0.6)


def draw_two_waves(rng: np.random.Generator, selection: float = 1.0) -> Case:
    """300 people over 2 waves; 5% of the rows are treated, all in the second, and mostly at a high level"""
    (person, wave), (level, taste) = np.divmod(np.arange(600), 2), rng.standard_normal((2, 300))
    index = selection * level + taste
    a = wave * (index > np.quantile(index, 0.9))[person]
    price, noise = rng.standard_normal((2, 600))
    y = a + 1.5 * level[person] + 0.3 * wave + price + noise
    return Case(build_table([price], a, y, person=101 + person, wave=1 + wave), 1, {"estimand": "att"})


def draw_weak_selection(rng: np.random.Generator) -> Case:
    """the same, where the level has a correlation of only 0.2 with what decides the treatment"""
    return draw_two_waves(rng, 0.2)


def draw_early_adopters(rng: np.random.Generator) -> Case:
    """300 firms over 2 years; 5% of the rows are treated, at firms with a high level, some in both years"""
    (firm, year), (level, delay) = np.divmod(np.arange(600), 2), rng.standard_normal((2, 300))
    a = (year >= (4.6 - 1.5 * level + 2 * delay)[firm]).astype(int)
    price, noise = rng.standard_normal((2, 600))
    y = a + 2 * level[firm] + 0.3 * year + price + 0.6 * noise
    return Case(build_table([price], a, y, firm=101 + firm, year=2010 + year), 1)


TWO_WAVES = (draw_two_waves, draw_weak_selection, draw_early_adopters)
HELD_OUT = (
    draw_promotion_days,
    draw_repeat_visits,
    draw_registry_counts,
    draw_hospital_bills,
    draw_always_referred,
)
STUDIES = (
    *(
        draw_village_trial,
        draw_wards,
        draw_states,
        draw_households,
        draw_two_eyes,
        draw_matched_exactly,
        draw_tallied_scores,
        draw_survey_units,
    ),
    *(draw_siblings, draw_insurance_claims, draw_steep_selection, draw_age_limit, draw_few_events_in_an_arm),
)
