"""The bias per unit of effect, and the alternatives that `variance` reports."""

import pickle

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, Ridge

import aipw_theory as at

PARTIALLY_LINEAR = {"n": 2000, "p": 200, "gamma": 1, "score": "partially-linear"}
CONTINUOUS = PARTIALLY_LINEAR | {"treatment_sd": 1}
SIGNAL = {"outcome_sd": 1, "confounding": 0.5}
SHRUNK_DESIGNS = [
    CONTINUOUS,
    CONTINUOUS | {"p": None, "n": None, "kappa": 0.31, "scheme": "cyclic", "fold_sizes": [1, 1, 2]},
    CONTINUOUS | {"folds": 5, "ridge": 0.5},
    CONTINUOUS | {"p": None, "kappa": 0.3, "ridge": "auto"},
    CONTINUOUS | SIGNAL | {"like": "doubleml", "outcome_ridge": 0.3},
    CONTINUOUS | SIGNAL | {"folds": 5, "outcome_lasso": 0.05, "nonzero": 5},
    CONTINUOUS | SIGNAL | {"ridge": 0.3, "outcome_ridge": 0.3},  # biased at an effect of 0 too
    PARTIALLY_LINEAR,
    PARTIALLY_LINEAR | {"like": "doubleml"},
    PARTIALLY_LINEAR | {"folds": 3, "risk": 0.3, "treated_share": 0.2},
]


def test_shrinkage_equals_kappa_for_three_way_least_squares():
    # The denominator is the treatment's test error, 1/(1 − kappa); the numerator's fits are independent.
    result = at.variance(kappa=[0.1, 0.3, 0.6], gamma=1, treatment_sd=2, score="partially-linear")
    assert result.shrinkage == pytest.approx([0.1, 0.3, 0.6], rel=1e-9)
    assert "shrinkage" in result.report()
    assert "No effect was given" in result.report()


def test_shrinkage_matches_a_scikit_learn_simulation():
    rng, train_count, p, ridge, estimates = np.random.default_rng(0), 400, 120, 0.5, []
    for _ in range(40):
        x = rng.standard_normal((2 * train_count, p))
        treatment = x[:, 0] + rng.standard_normal(len(x))
        residuals = [
            target[train_count:] - model.fit(x[:train_count], target[:train_count]).predict(x[train_count:])
            for model, target in ((LinearRegression(), treatment), (Ridge(ridge * train_count), treatment))
        ]  # the estimate is linear in the outcome, so an outcome equal to the treatment isolates the slope
        estimates.append(residuals[0] @ residuals[1] / (residuals[0] @ residuals[0]))
    result = at.variance(**CONTINUOUS | SIGNAL | {"n": 800, "p": p}, folds=2, outcome_ridge=ridge)
    std_error = np.std(estimates) / len(estimates) ** 0.5
    assert result.shrinkage == pytest.approx(1 - np.mean(estimates), abs=4 * std_error)
    assert result.shrinkage > 20 * std_error


@pytest.mark.parametrize("options", SHRUNK_DESIGNS)
def test_unknown_bias_leads_the_report_and_the_alternative_removes_it(options):
    result = at.variance(**options)
    assert result.has_unknown_bias
    assert not result.effect_is_given
    assert f"the estimate by {abs(result.shrinkage):.1%}" in result.report().splitlines()[0]
    alternative = result.without_shrinkage
    applied, with_effect = (at.variance(**options | alternative.options, effect=x) for x in (None, 0.3))
    assert (applied.variance, applied.bias) == (alternative.variance, alternative.bias)
    assert applied.p_over_n == pytest.approx(result.p_over_n, rel=1e-3)
    assert with_effect.bias == pytest.approx(applied.bias, abs=0.3 * 0.0005)
    assert not applied.has_unknown_bias
    assert applied.without_shrinkage is None


@pytest.mark.parametrize("options", SHRUNK_DESIGNS[:-1])
def test_shrinkage_is_the_change_of_bias_per_unit_of_effect(options):
    at_zero, at_effect = (at.variance(**options, effect=effect) for effect in (0, -0.4))
    assert at_effect.bias == pytest.approx(at_zero.bias + 0.4 * at_effect.shrinkage, abs=1e-9)
    assert at_zero.effect_is_given
    assert not at_zero.has_unknown_bias
    assert at_zero.report().startswith("Scheme")


def test_shrinkage_is_accurate_for_a_tiny_effect():
    assert at.variance(**CONTINUOUS, effect=1e-14).shrinkage == pytest.approx(0.3, rel=1e-9)


def test_aipw_has_no_shrinkage_even_when_it_is_biased():
    result = at.variance(n=2000, p=200, gamma=1, folds=5, ridge=1, outcome_ridge=1, **SIGNAL)
    with_effect = at.variance(n=2000, p=200, gamma=1, folds=5, ridge=1, outcome_ridge=1, effect=3, **SIGNAL)
    assert abs(result.bias) > 0.01
    assert with_effect.bias == pytest.approx(result.bias, rel=1e-12)
    assert result.shrinkage == 0
    assert not result.has_unknown_bias


@pytest.mark.parametrize("size", ["--p 200", "--kappa 0.3", "--p-over-n 0.1"])
def test_five_fold_figure_is_reproduced_by_its_flags(size, run, run_json):
    command = f"variance --n 2000 --gamma 1 {size}"
    report = " ".join(run(command).stdout.split())
    flags = report.partition("Most software uses")[2].partition("(")[2].partition(")")[0]
    applied = run_json(command, flags)
    assert (applied["scheme"], applied["p_over_n"], applied["five_fold"]) == ("5-fold", 0.1, None)
    assert run_json(command)["five_fold"]["std_error"] == applied["std_error"]
    assert f"the standard error is then {applied['std_error']:.4g}" in report


@pytest.mark.parametrize(
    "options",
    [{"n": None}, {"scheme": "three-way"}, {"like": "teffects"}, {"fold_sizes": [1, 1, 1]}, {"gamma": [1]}],
)
def test_five_fold_figure_needs_n_and_no_named_scheme(options):
    assert at.variance(**{"n": 2000, "p_over_n": 0.05, "gamma": 1} | options).five_fold is None


def test_deferred_alternative_survives_pickling_and_mutation_of_the_input():
    eigenvalues = [0.5, 2.0]
    options = {"n": 2000, "p": 200, "gamma": 1, "ridge": 0.1}
    result = at.variance(**options, eigenvalues=eigenvalues)
    expected = at.variance(**options, eigenvalues=eigenvalues, folds=5).variance
    eigenvalues[0] = 50.0
    assert pickle.loads(pickle.dumps(result)).five_fold.variance == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kappa": 0.21, "gamma": 0.1}, "29.189128"),
        ({"kappa": 0.21, "gamma": 0.1, "sigma0": 1e-4, "sigma1": 1e-4}, "2.9189128e-07"),
        ({"kappa": 0.21, "gamma": 0.1, "sigma0": 100, "sigma1": 100}, "291,891.28"),
        ({"n": 2000, "p": 200, "gamma": 1}, "7,417,000"),
    ],
)
def test_variance_is_printed_to_significant_digits(options, expected):
    assert expected in at.variance(**options).report().split()


def test_simulation_without_an_effect_leads_with_the_shrinkage():
    options = CONTINUOUS | {"n": 300, "p": 30, "replicates": 200, "jobs": 1}
    assert at.simulate(**options).report().startswith("This design shrinks the estimate by 30.0%")
    result = at.simulate(**options, effect=1)
    assert result.report().startswith("Scheme")
    assert result.bias == pytest.approx(-result.theory_shrinkage, abs=0.02)  # 1/n term and Monte Carlo error
