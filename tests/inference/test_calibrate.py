import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import aipw_theory as at
from benchmarks.studies.base import KINDS, draw_study
from benchmarks.studies.wide import WideStudy
from benchmarks.validation import pilots

STORED = Path(__file__).parent.parent / "stored"
COLUMNS = dict(treatment="a", outcome="y")


def draw_pilot(seed=0, n=600, p=8, **options):
    return draw_study(np.random.default_rng(seed), n, p, **options)


@pytest.mark.slow
def test_calibrate_recovers_the_design():
    truth = dict(gamma=1, intercept=-0.8, sigma0=0.5, sigma1=2, effect_sd=1)
    options = dict(kind="skewed and correlated", intercept=-0.8, sigmas=(0.5, 2), effect_sd=1)
    runs = [at.calibrate(draw_pilot(seed, 4000, 200, **options), **COLUMNS) for seed in range(40)]
    for name, value in truth.items():
        result = [getattr(run, name) for run in runs]
        assert np.mean(result) == pytest.approx(value, rel=0.03), name
        assert np.mean([run.std_errors[name] for run in runs]) == pytest.approx(np.std(result), rel=0.35), (
            name
        )


@pytest.mark.slow
def test_calibrate_recovers_outcome_coefficients():
    runs = []
    for seed in range(60):
        table = draw_pilot(seed, 1500, 100)
        rng, index = np.random.default_rng([seed, 1]), table.x0
        table["a"] = rng.logistic(size=1500) < index - 0.5
        table["y"] = (
            2 * (0.6 * index + 0.8 * table.x1)
            + table.a * (1 + table.x2)
            - table.x2 / 2
            + rng.standard_normal(1500)
        )
        runs.append(at.calibrate(table, **COLUMNS))
    for name, value in dict(outcome_sd=2, confounding=0.6).items():
        assert np.mean([getattr(run, name) for run in runs]) == pytest.approx(value, rel=0.03), name
        assert np.mean([run.intervals[name][0] < value < run.intervals[name][1] for run in runs]) > 0.88, name


@pytest.mark.slow
def test_calibrate_works_where_the_mle_does_not_exist():
    runs = [at.calibrate(draw_pilot(seed, 1000, 330, gamma=3), **COLUMNS) for seed in range(20)]
    assert {run.gamma_method for run in runs} == {"moments"}
    assert np.mean([run.gamma for run in runs]) == pytest.approx(3, rel=0.1)


@pytest.mark.slow
def test_design_file_is_accepted_by_calculator(run, run_json, tmp_path):
    draw_pilot(7, 3000, 40).to_csv(tmp_path / "study.csv", index=False)
    path = tmp_path / "design.json"
    printed = run("calibrate", tmp_path / "study.csv", "--treatment a --outcome y --json").stdout
    path.write_text(printed, "utf-16")  # as PowerShell's > saves it
    stored = json.loads(printed)
    design = {
        name: stored[name]
        for name in (
            "n",
            "p",
            "gamma",
            "intercept",
            "sigma0",
            "sigma1",
            "effect_sd",
            "like",
            "outcome_sd",
            "confounding",
        )
    }
    assert run_json("variance --design", path) == at.variance(**design).to_dict()
    assert run_json("variance --gamma 2 --kappa 0.1 --design", path)["kappa"] == pytest.approx(0.1)
    assert run_json("compare --design", path) == at.compare(**design).to_dict()
    assert run_json("tune --design", path)["variance"] == at.tune(**design).variance
    for words, unknown in (
        ("--effect 0.1", "power"),
        ("--effect 0.1 --power 0.8", "n"),
        ("--effect 0.2 --power 0.8 --n 4000", "p"),
    ):
        assert run_json("plan --limit-only --design", path, words)["solved_for"] == unknown


def test_design_file_version_1_loads(tmp_path):
    """The files were written by release 0.1.0, and the figures are that release's."""
    assert at.variance(design=STORED / "design-v1.json").variance == pytest.approx(
        8.069656752361748, rel=1e-11
    )
    assert at.plan(design=STORED / "design-v1.json", effect=0.2, power=0.8, limit_only=True).n == 1795
    (tmp_path / "marked.json").write_text((STORED / "design-v1.json").read_text(), "utf-8-sig")
    assert at.tune(design=tmp_path / "marked.json").ridge == pytest.approx(0.2912715456411618, rel=1e-6)


def test_design_file_version_1_with_correlation_rejects_penalty():
    path = STORED / "design-v1-correlated.json"
    assert at.variance(design=path, folds=5).scheme == "5-fold"
    for call in (at.tune, partial(at.variance, ridge=0.1), partial(at.variance, like="estimate")):
        with pytest.raises(at.NoAnswerError, match="Run calibrate again"):
            call(design=path)
    assert at.tune(design=path, correlation=0.7).correlation == 0.7


def test_design_file_version_2_loads():
    stored, result = (
        json.loads((STORED / "design-v2.json").read_text()),
        at.variance(design=STORED / "design-v2.json"),
    )
    assert (result.scheme, result.ridge_is_auto, result.clip_is_auto) == ("none", True, True)
    for name in (
        "n",
        "gamma",
        "sigma1",
        "effect_sd",
        "outcome_sd",
        "confounding",
        "eigenvalues",
        "signal_shares",
    ):
        assert getattr(result, name) == pytest.approx(stored[name], rel=1e-3), name
    assert at.variance(design=STORED / "design-v2.json", alignment=3).signal_shares != result.signal_shares


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not JSON"),
        ("[1]", "lacks"),
        ('{"format": "aipw-theory-design", "version": 5}', "has version 5"),
        ('{"format": "aipw-theory-design", "version": 1, "n": 5}', "no value for p, gamma"),
    ],
)
def test_design_file_errors_name_the_cause(tmp_path, text, message):
    (tmp_path / "design.json").write_text(text)
    with pytest.raises(at.InputError, match=message):
        at.variance(design=tmp_path / "design.json")


@pytest.mark.validation
@pytest.mark.parametrize(
    ("kind", "slopes"), [("banded", "contrast"), ("block", "random"), ("factor", "all positive")]
)
def test_calibrate_on_correlated_pilot_gives_near_optimal_penalty(kind, slopes):
    def compute_medians(analysis):
        result = [
            pilots.compute_pilot_errors(kind, slopes, np.random.default_rng(seed), analysis)
            for seed in range(5)
        ]
        return np.median(result, axis=0)

    lost, *errors = compute_medians(dict(folds=3, clip=0))
    assert lost < 0.02
    assert max(errors) < 0.1
    # Three-way, the error at λ = 0.01 is larger, and docs/evidence/pilots.md reports it.
    lost, tuned, validated, _ = compute_medians(pilots.ANALYSIS)
    assert lost < 0.02
    assert max(tuned, validated) < 0.1


def test_calibrate_gives_one_eigenvalue_for_uncorrelated_covariates():
    independent, correlated = (
        at.calibrate(draw_pilot(8, 1000, 50, kind=kind), **COLUMNS) for kind in KINDS[:2]
    )
    assert (independent.correlated, independent.eigenvalues, correlated.correlated) == (False, (1,), True)
    # Correlations of 0.7^distance have eigenvalues of variance 2·0.49/(1 − 0.49).
    spread = np.dot(correlated.eigenvalue_shares, (np.array(correlated.eigenvalues) - 1) ** 2)
    assert spread == pytest.approx(1.92, rel=0.12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "p", "absent"),
    [(600, 200, {"effect_sd"}), pytest.param(700, 800, {"effect_sd"}, marks=pytest.mark.validation)],
)
def test_calibrate_gives_partial_design_when_p_exceeds_arm_size(n, p, absent):
    runs = [
        at.calibrate(draw_pilot(seed, n, p, intercept=-1.2, sigmas=(1, 2), effect_sd=0), **COLUMNS)
        for seed in range(15)
    ]
    truth = dict(gamma=1, sigma0=1, sigma1=2, effect_sd=0, outcome_sd=2**0.5, confounding=0.5**0.5)
    assert {name for name in truth if getattr(runs[0], name) is None} == absent
    for name in truth.keys() - absent:
        assert np.median([getattr(run, name) for run in runs]) == pytest.approx(truth[name], rel=0.25), name
        assert sum(run.intervals[name][0] <= truth[name] <= run.intervals[name][1] for run in runs) >= 12, (
            name
        )
    assert at.tune(design=runs[0], outcome_ridge="auto", confounding=0.5).mse > 0


@pytest.mark.slow
def test_plan_from_calibration_describes_estimate_and_its_range_covers():
    truth = at.plan(p=30, gamma=1, effect_sd=0.5, like="estimate", effect=0.2, power=0.8, limit_only=True).n
    designs = [at.calibrate(draw_pilot(seed, 500, 30), **COLUMNS) for seed in range(20)]
    plans = [at.plan(design=design, effect=0.2, power=0.8, limit_only=True) for design in designs]
    assert sum(plan.pilot_range[0] <= truth <= plan.pilot_range[1] for plan in plans) >= 17
    assert np.median([np.log(np.divide(*plan.pilot_range[::-1])) for plan in plans]) < 6 * np.std(
        np.log([p.n for p in plans])
    )
    assert "over the pilot's uncertainty" in str(plans[0])
    known = dict(gamma=1, sigma0=1, sigma1=1, effect_sd=0.5)
    assert (
        at.plan(design=designs[0], **known, effect=0.2, power=0.8, limit_only=True).pilot_range[0]
        > 0.9 * truth
    )
    real = [at.estimate(draw_pilot(seed, truth, 30), **COLUMNS).std_error for seed in range(5)]
    assert np.mean(real) == pytest.approx(0.2 / 2.8016, rel=0.05)


def test_design_file_version_4_supplies_nonzero_only_to_a_lasso():
    path = STORED / "design-v4.json"
    stored, plain = json.loads(path.read_text()), at.variance(design=path)
    assert (plain.is_spectral, plain.nonzero, plain.pilot_range) == (True, None, None)
    assert at.variance(design=path, **pilots.LASSOS).nonzero == stored["nonzero"]
    assert at.variance(design=path, **pilots.LASSOS, nonzero=7).nonzero == 7
    with pytest.raises(at.InputError, match="Give `nonzero`"):
        at.variance(design=stored | {"version": 3}, **pilots.LASSOS)


@pytest.mark.slow
def test_pilot_range_spans_the_predictions_at_the_ends_of_each_interval():
    stored = json.loads((STORED / "design-v4.json").read_text())
    predict = partial(at.variance, design=stored, **pilots.LASSOS)
    ranges = predict().pilot_range
    for name in ("confounding", "nonzero"):
        for end in stored["intervals"][name]:
            result = predict(**{name: end})
            for field, (low, high) in ranges.items():
                margin = (high - low) / 100  # A shrunk estimate's bias is not quite monotonic in confounding.
                assert low - margin <= getattr(result, field) <= high + margin, (name, field)
    known = predict(confounding=0.8, nonzero=2, outcome_sd=2)
    assert known.pilot_range["bias"] == (known.bias, known.bias)


@pytest.mark.slow
def test_plan_range_carries_the_uncertainty_of_a_lassos_bias():
    stored = json.loads((STORED / "design-v4.json").read_text()) | {"nonzero": 5}
    stored["intervals"] = {"nonzero": [2, 10]}
    solve = partial(at.plan, design=stored, **pilots.LASSOS, n=400, effect=0.25, limit_only=True)
    assert solve().pilot_range == pytest.approx([solve(nonzero=count).power for count in (10, 2)], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "study",
    [
        WideStudy(n=150, p=300, nonzero=4, gamma=1.5, outcome_sd=2, confounding=-0.6),
        WideStudy(n=250, p=260, nonzero=6, gamma=1.5, confounding=0.9, treated_share=0.4),
        WideStudy(n=500, p=90, nonzero=12, confounding=0.7),
    ],
)
def test_calibrate_recovers_sparse_studies_at_any_ratio(study):
    runs = [pilots.calibrate_draw(study, np.random.default_rng(seed)) for seed in range(9)]
    truth = pilots.get_design_options(study) | {"nonzero": study.nonzero}
    for name in pilots.PARAMETERS:
        median = np.median([getattr(run, name) for run in runs])
        assert median == pytest.approx(truth[name], rel=0.5 if name == "nonzero" else 0.2), name
        assert sum(run.intervals[name][0] <= truth[name] <= run.intervals[name][1] for run in runs) >= 7, name


def test_wide_calibration_is_equivariant_to_units_and_column_order():
    table = WideStudy(n=80, p=120, nonzero=3, gamma=2)(np.random.default_rng(0)).table
    calibrate = partial(at.calibrate, **COLUMNS, score="partially-linear")
    first, second = calibrate(table), calibrate(table.assign(y=1e3 * table.y, x0=9 * table.x0).iloc[:, ::-1])
    assert (second.gamma, second.outcome_sd / 1e3, second.confounding, second.nonzero) == pytest.approx(
        (first.gamma, first.outcome_sd, first.confounding, first.nonzero), rel=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize("treated_share", [None, 0.5])
def test_wide_clustered_calibration_reproduces_the_pilots_standard_error(treated_share):
    case = WideStudy(cluster_count=40, treated_share=treated_share)(np.random.default_rng(0))
    pilot = at.calibrate(case.table, **COLUMNS, **case.options)
    assert pilot.clusters == 40
    assert at.variance(design=pilot).std_error == pytest.approx(case.estimate().std_error)
