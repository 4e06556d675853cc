"""Plans for a 0/1 outcome, clusters and weights, against textbook tests and the real `estimate`."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from statsmodels.stats.power import TTestIndPower
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

import aipw_theory as at
from benchmarks.studies import planned as studies

STORED = Path(__file__).parent.parent / "stored" / "design-v3.json"
TRIAL = dict(p=1, gamma=0, scheme="none", ridge=math.inf, limit_only=True)
DESIGN = dict(p=20, n=1000, gamma=1, folds=3)
COLUMNS = dict(treatment="a", outcome="y")


@pytest.mark.parametrize(
    ("risk", "effect", "share"),
    [(0.02, 0.02, 0.15), (0.02, -0.012, 0.15), (0.3, -0.1, 0.5), (0.97, 0.02, 0.3)],
)
def test_plan_power_for_risks_matches_newcombe_enumeration(risk, effect, share):
    n = at.plan(risk=risk, effect=effect, treated_share=share, power=0.8, **TRIAL).n
    arms = stats.binom(round(n * share), risk + effect), stats.binom(round(n * (1 - share)), risk)
    treated, control = (np.arange(arm.ppf(1e-6), arm.ppf(1 - 1e-6) + 1) for arm in arms)
    treated, control = (item.ravel() for item in np.meshgrid(treated, control))
    low, high = confint_proportions_2indep(
        treated, arms[0].args[0], control, arms[1].args[0], method="newcomb"
    )
    detected = low > 0 if effect > 0 else high < 0
    assert (arms[0].pmf(treated) * arms[1].pmf(control))[detected].sum() == pytest.approx(0.8, abs=0.015)


@pytest.mark.parametrize("estimand", ["ate", "att", "atc"])
def test_variance_noise_of_confounded_risk_uses_squared_weights(estimand):
    z = np.linspace(-8, 8, 2001)
    density, propensity = stats.norm.pdf(z), expit(-1 + 0.8 * z)
    target = {"ate": np.ones_like(z), "att": propensity, "atc": 1 - propensity}[estimand]
    control = np.exp(0.6 * z)
    control *= 0.002 / np.average(control, weights=density * target)
    result = at.variance(
        kappa=0.01,
        gamma=0.8,
        intercept=-1,
        estimand=estimand,
        risk=0.002,
        effect=0.002,
        outcome_sd=0.6 * 0.002,
        confounding=1,
    )
    for sigma, risks, probability in (
        (result.sigma0, control, 1 - propensity),
        (result.sigma1, 2 * control, propensity),
    ):
        expected = np.average(risks * (1 - risks), weights=density * target**2 / probability)
        assert sigma**2 == pytest.approx(expected, rel=0.06)


def test_variance_noise_of_risk_falls_with_outcome_signal():
    result = at.variance(**DESIGN, risk=0.3, effect=0.2, outcome_sd=0.21**0.5 / 2)
    assert (result.sigma0**2, result.sigma1**2) == pytest.approx((0.21 * 0.75, 0.25 * 0.75))
    steep = dict(risk=1e-9, outcome_sd=2e-5, confounding=-1, estimand="att")
    assert at.plan(p=3, gamma=1, effect=0.01, power=0.8, limit_only=True, **steep).power >= 0.8


@pytest.mark.parametrize("effect", [0.3, 0.8])
def test_plan_clusters_match_t_test_on_cluster_means(effect):
    planned = at.plan(effect=effect, power=0.8, design_effect=4, cluster_size=25, **TRIAL)
    each_arm = TTestIndPower().solve_power(effect / math.sqrt(4 / 25), alpha=0.05, power=0.8)
    assert (planned.clusters, planned.n) == (math.ceil(2 * each_arm), 25 * math.ceil(2 * each_arm))
    assert f"on average {planned.clusters}" in " ".join(str(planned).split())


def test_plan_round_trips_each_unknown_with_risk_and_clusters():
    design = dict(gamma=0.7, folds=5, risk=0.1, design_effect=2, cluster_size=30, limit_only=True)
    planned = at.plan(p=10, effect=0.05, power=0.8, **design)
    solved = at.plan(n=planned.n, p=10, power=planned.power, **design)
    assert solved.effect == pytest.approx(0.05)
    assert -0.05 < solved.smallest_fall < 0
    assert at.plan(n=planned.n, p=10, effect=solved.smallest_fall, **design).power == pytest.approx(
        planned.power
    )
    assert at.plan(n=planned.n, effect=0.05, power=planned.power - 1e-9, **design).p == 10
    assert at.plan(n=200, risk=0.99, power=0.8, **TRIAL).effect < 0


def test_commands_apply_risk_and_design_effect():
    noise = dict(sigma0=math.sqrt(3 * 0.16), sigma1=math.sqrt(3 * 0.21), effect_sd=math.sqrt(3) * 0.1)
    stated = dict(risk=0.2, effect=0.1, design_effect=3, effect_sd=0.1)

    def collect_metrics(options):
        result = at.variance(**DESIGN, **options)
        tuned = at.tune(**DESIGN, **options, nonlinearity=0.1)
        return [
            *(
                result.variance,
                result.classical_variance,
                result.plug_in_variance,
                result.own,
                result.covariance[0, 1],
            ),
            *(tuned.ridge, tuned.mse, tuned.trade_off.variance[0]),
            at.compare(**DESIGN, **options).rows[3].std_error,
            *at.curve(**DESIGN | {"gamma": "0.5:1:2"}, **options, result="variance").lines[0].values,
            at.plan(**DESIGN, **{"effect": 0.1} | options, limit_only=True).variance,
        ]

    assert collect_metrics(stated) == pytest.approx(collect_metrics(noise), rel=1e-6)
    assert at.variance(kappa=0.1, gamma=0.1, design_effect=3, check=True).check.digits >= 9
    line = at.curve(**DESIGN, design_effect="1:3:3", result="variance").lines[0].values
    assert line / line[0] == pytest.approx([1, 2, 3])


@pytest.mark.validation
def test_simulate_applies_risk_and_rejects_design_effect():
    design = dict(n=200, p=2, gamma=0.5, scheme="none", jobs=1)
    assert at.simulate(**design, risk=0.5, replicates=5).variance == pytest.approx(
        at.simulate(**design, replicates=5).variance / 4
    )
    with pytest.raises(at.InputError, match="independent rows") as raised:
        at.simulate(**design, design_effect=2)
    assert at.simulate(**design | raised.value.ways_out[0].options, replicates=5).variance > 0
    finite = at.variance(**design, design_effect=2, finite=True)
    assert finite.finite.variance == pytest.approx(finite.variance, rel=0.03)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(risk=0.02, effect=-0.03), at.InputError, "from 0.02 to -0.01"),
        (dict(risk=0.9, effect=0.1), at.InputError, "below 0.1"),
        (dict(risk=30, effect=0.1), at.InputError, "below 1"),
        (dict(risk=0.3, sigma0=1, effect=0.1), at.InputError, "conflict"),
        (dict(risk=0.3, outcome_sd=1, effect=0.1), at.InputError, "whole sd"),
        (dict(design_effect=0, effect=0.1), at.InputError, "design_effect"),
        (dict(cluster_size=10, effect=0.1), at.InputError, "Give `design_effect`"),
        (dict(cluster_freedom=0.5, effect=0.1), at.InputError, "Give their `cluster_size`"),
        (dict(cluster_size=50, design_effect=2, n=100), at.InputError, "fewer than 6 clusters"),
        (dict(risk=0.5, n=8), at.NoAnswerError, "No effect that keeps the risk"),
    ],
)
def test_plan_rejects_invalid_risk_and_cluster_options(options, error, message):
    with pytest.raises(error, match=message):
        at.plan(power=0.8, **TRIAL, **options)


@pytest.mark.slow
def test_calibrate_matches_textbook_design_effects():
    rng = np.random.default_rng(0)
    table = studies.draw_clusters(1500, 0.0, rng).assign(
        region=lambda t: t.site // 10, unit=lambda t: t.site % 10
    )
    result = at.calibrate(table.drop(columns="site"), **COLUMNS, cluster=["region", "unit"])
    assert result.design_effect == pytest.approx(1 + 19 * 0.16 / 1.16, rel=0.08)
    assert (result.clusters, result.cluster_size, result.risk) == (1500, 20, None)
    result = at.calibrate(studies.draw_weighted(20_000, 0.0, rng), **COLUMNS, weights="w")
    assert result.design_effect == pytest.approx(math.exp(0.25), rel=0.05)  # Kish's, for lognormal weights
    assert result.clusters is None


@pytest.mark.slow
def test_calibrate_adjusts_and_weights_risk():
    rng = np.random.default_rng(0)
    result = at.calibrate(studies.draw_events(30_000, 0.1, rng, risk=0.3, gamma=1, confounder=0.8), **COLUMNS)
    assert (result.risk, result.effect) == pytest.approx((0.3, 0.1), abs=0.015)
    line = at.curve(design=result, gamma="0.5:1.5:3", result="variance").lines[0].values
    assert line[2] == pytest.approx(at.variance(design=result, gamma=1.5).variance)
    assert at.calibrate(
        studies.draw_oversampled(20_000, 0.0, rng), **COLUMNS, weights="w"
    ).risk == pytest.approx(0.3, abs=0.015)


def test_calibrate_without_estimate_has_risk_but_no_design_effect():
    table = studies.draw_clusters(40, 0.0, np.random.default_rng(0), risk=0.3)
    table["x3"] = table.x3 + 20 * table.a
    with pytest.raises(at.NoAnswerError, match="design effect is measured") as raised:
        at.calibrate(table, **COLUMNS, cluster="site")
    result = at.calibrate(table, **COLUMNS | dict(raised.value.ways_out[-1].options))
    assert (result.design_effect, result.p) == (None, 4)
    assert result.risk == pytest.approx(table.y[table.a == 0].mean())


@pytest.mark.slow
def test_plan_power_of_small_arm_accounts_for_large_weights():
    """Against weighting by the true propensity, with Newcombe's interval on each arm's effective size."""
    design = dict(risk=0.02, effect=0.02, gamma=1, intercept=-1, outcome_sd=0.0097, confounding=-1)
    n = at.plan(**design, p=1, like="estimate", power=0.8, limit_only=True).n
    rng, detected = np.random.default_rng(0), []
    for _ in range(200):
        z, ends = rng.standard_normal(n), []
        treated = rng.random(n) < expit(z - 1)
        for arm, risk in enumerate((0.02, 0.04)):
            own = z[treated == arm]
            weights = 1 / expit((2 * arm - 1) * (own - 1))
            events = rng.random((25, len(own))) < expit(studies.solve_intercept(risk, 0.5) - 0.5 * own)
            mean = events @ weights / weights.sum()
            size = mean * (1 - mean) * weights.sum() ** 2 / ((events - mean[:, None]) ** 2 @ weights**2)
            ends.append((mean, *proportion_confint(mean * size, size, method="wilson")))
        (control, _, high), (mean, low, _) = ends
        detected.append(mean - control > np.hypot(mean - low, high - control))
    assert np.mean(detected) == pytest.approx(0.8, abs=0.025)


def test_plan_suggests_design_effect_for_changed_cluster_size():
    stored = json.loads(STORED.read_text("utf-8")) | {"design_effect": 1 + 19 * 0.05}
    options = dict(design=stored, effect=0.1, power=0.8, limit_only=True)
    with pytest.raises(at.InputError, match="clusters of 20 rows") as raised:
        at.plan(**options, cluster_size=101)
    (suggestion,) = raised.value.ways_out
    assert at.plan(**options, cluster_size=101, **suggestion.options).design_effect == 1 + 100 * 0.05
    assert at.plan(**options, cluster_size=20).pilot_range == at.plan(**options).pilot_range


def test_plan_default_cluster_freedom_matches_satterthwaite():
    options = dict(p=10, gamma=1, score="partially-linear", treatment_sd=1, design_effect=2, cluster_size=20)
    planned = at.plan(**options, effect=0.05, power=0.8, limit_only=True)
    squares = np.random.default_rng(0).normal(size=(200, planned.clusters)) ** 2
    expected = np.mean(squares.sum(axis=1) ** 2 / (squares**2).sum(axis=1))
    assert planned.degrees_of_freedom == pytest.approx(expected, rel=0.03)


def test_plan_reads_design_file_version_3():
    stored, result = json.loads(STORED.read_text("utf-8")), at.variance(design=STORED)
    for name in ("risk", "effect", "design_effect", "estimand", "outcome_model"):
        assert getattr(result, name) == stored[name]
    planned = at.plan(design=STORED, effect=0.1, power=0.8, limit_only=True)
    assert planned.n == planned.clusters * stored["cluster_size"]
    assert planned.pilot_range[0] < planned.n < planned.pilot_range[1]
    assert at.plan(design=STORED, power=0.8, limit_only=True).solved_for == "effect"
    assert at.variance(design=STORED, sigma0=2).risk is None
    with pytest.raises(at.InputError, match="Give `design_effect`"):
        at.plan(design=STORED, effect=0.1, power=0.8, cluster_size=50)
    assert at.variance(design=stored | {"version": 2}).design_effect == 1


@pytest.mark.validation
def test_plan_clusters_have_their_power_in_estimate(pool):
    (case,) = (case for case in studies.CASES if case.name == "whole clusters, risk 30%")
    detected = studies.simulate_detections(case, studies.plan_case(case, 30_000), 200, pool)
    assert detected.count(True) / 200 == pytest.approx(0.8, abs=0.07)
