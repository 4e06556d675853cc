"""The calculator for the spectral method, against sampled matrices and the real `estimate`."""

from dataclasses import replace

import numpy as np
import pytest

import aipw_theory as at
from aipw_theory.model.design import make_aligned_spectrum
from aipw_theory.theory.spectral_variance import _build_spectral_rule
from benchmarks.studies.wide import WideStudy
from benchmarks.validation.pilots import estimate_draw, get_design_options

METHOD = dict(like="estimate", score="partially-linear")
SIGNAL = dict(gamma=1, outcome_sd=1, confounding=0.8)
LASSOS = dict(like="doubleml", lasso="auto", outcome_lasso="auto", nonzero=10)


@pytest.mark.parametrize("p_over_n", [0.81, 1, 3, 1000])
@pytest.mark.parametrize("alignment", [-1, 1, 3])
def test_spectral_rule_has_the_moments_of_a_wishart_matrix(p_over_n, alignment):
    values = np.array([0.2, 0.8, 2.0])
    spectrum = make_aligned_spectrum(values, np.ones(3), alignment)
    masses, eigenvalues, _, density = _build_spectral_rule(spectrum, p_over_n)
    moments = [masses @ integrand for integrand in (eigenvalues**0, eigenvalues, eigenvalues**2, density)]
    assert moments == pytest.approx([1, p_over_n, p_over_n**2 + p_over_n * np.mean(values**2), 1], rel=0.01)
    assert masses @ (eigenvalues * density) == pytest.approx(
        p_over_n + spectrum.signal_shares @ values, rel=0.01
    )


@pytest.mark.parametrize(("p", "correlation"), [(340, 0), (800, 0), (800, 0.7)])
def test_variance_matches_the_quadratic_form_on_a_sampled_matrix(p, correlation):
    """At equal signal-to-noise ratios and no confounding, Var(Σ w·a·e) = Σ w²·(1 + f)² for unit noise."""
    n, indices = 400, np.arange(p)
    root = np.linalg.cholesky(float(correlation) ** abs(indices[:, None] - indices))
    x = np.random.default_rng(0).standard_normal((n, p)) @ root.T
    shapes = np.linalg.eigvalsh(x @ x.T / p)
    precisions = (1 + shapes) ** -2
    weights = precisions * (1 - shapes * (precisions @ shapes) / (precisions @ shapes**2))
    expected = n * np.sum(weights**2 / precisions) / weights.sum() ** 2
    design = dict(gamma=2, treatment_sd=2, outcome_sd=3, sigma0=3, confounding=0, correlation=correlation)
    result = at.variance(**METHOD, **design, p_over_n=p / n)
    assert (result.variance, result.bias) == pytest.approx((expected * 9 / 4, 0), rel=0.03, abs=1e-6)


def test_array_call_switches_method_above_the_ratio():
    ratios = [0.5, 0.8, 0.81, 4]
    result = at.variance(**METHOD, **SIGNAL, p_over_n=ratios, n=1000, effect=1)
    assert result.is_spectral.tolist() == [False, False, True, True]
    singles = [at.variance(**METHOD, **SIGNAL, p_over_n=ratio, n=1000) for ratio in ratios]
    assert result.variance == pytest.approx([single.variance for single in singles], rel=1e-6)
    assert result.shrinkage == pytest.approx(0, abs=1e-6)
    assert "by the spectral method" in str(singles[-1])


def test_coefficients_that_oppose_the_correlation_give_a_bias():
    """The estimator's own bias was 0.25 in 200 simulated studies, with a standard error of 0.016."""
    design = dict(n=200, p=400, gamma=1, treatment_sd=1, outcome_sd=1, confounding=1, correlation=0.5)
    assert at.variance(**METHOD, **design, alignment=-1).bias == pytest.approx(0.25, abs=0.05)


def test_unsupported_spectral_requests_name_the_cause():
    design = METHOD | dict(n=200, p=400, gamma=1)
    with pytest.raises(at.InputError, match=r"spectral method.*`outcome_sd` and `confounding`"):
        at.variance(**design)
    with pytest.raises(at.InputError, match="does not run the spectral method"):
        at.simulate(**design | SIGNAL)
    with pytest.raises(at.NoAnswerError, match="has no penalty"):
        at.tune(**design | SIGNAL)
    with pytest.raises(at.NoAnswerError, match="Use our estimate's spectral method"):
        at.variance(**design | SIGNAL | {"score": "aipw"})


def test_plan_keeps_its_power_at_every_larger_n_and_smaller_p():
    """Least squares at p/n = 0.8 has less power than the spectral method just above that."""
    design = METHOD | SIGNAL | dict(treatment_sd=1, limit_only=True, effect=0.17)
    assert at.plan(**design, n=1200, p=1000).power > 0.8 > at.plan(**design, n=1250, p=1000).power
    assert at.plan(**design, p=1000, power=0.8).n > 1250
    assert at.plan(**design, n=1200, power=0.8).p < 960


@pytest.mark.slow
@pytest.mark.parametrize(("function", "p"), [(at.compare, 100), (at.tune, 600)])
def test_undercovering_lasso_names_estimate_with_its_width(function, p):
    design = SIGNAL | LASSOS | dict(n=300, p=p)
    advice = function(**design).without_lasso
    replacement, lasso = at.variance(**design | advice.options), at.variance(**design)
    assert replacement.is_spectral == (p > 240) == ("spectral" in advice.words)
    assert replacement.coverage == pytest.approx(0.95)
    assert (
        f"{(replacement.plug_in_variance / lasso.plug_in_variance) ** 0.5:.1f} times as wide" in advice.cost
    )


def test_undercovering_least_squares_names_no_lasso_replacement():
    assert at.compare(gamma=1, n=1000, p=70).without_lasso is None


@pytest.mark.validation
def test_planned_power_is_reached_by_estimate():
    study = WideStudy(p=300, gamma=0.7, outcome_sd=0.7, confounding=0.6, correlation=0.4)
    n = at.plan(**get_design_options(study) | METHOD, p=study.p, power=0.8).n
    assert n < study.p
    runs = [estimate_draw(replace(study, n=n), np.random.default_rng(seed)) for seed in range(200)]
    assert 0.76 < np.mean([low > 0 for _, low, _ in runs]) < 0.95


@pytest.mark.slow
def test_variance_and_power_match_gaussian_draws_with_confounding():
    """The draws have the model's covariance on a sampled spectrum, and the test is Fieller's."""
    rng, n, effect = np.random.default_rng(0), 500, 0.4
    x = rng.standard_normal((n, 2 * n))
    shapes = np.linalg.eigvalsh(x @ x.T / (2 * n))
    signal, a, e = rng.standard_normal((3, 4000, n))
    a, e = a + signal * shapes**0.5, e + signal * shapes**0.5
    precisions = (1 + shapes) ** -2  # the mean of the signal-to-noise ratios, 0 and 2, is 1
    weights = precisions * (1 - shapes * (precisions @ shapes) / (precisions @ shapes**2))
    error, statistic = ((a * y) @ weights / weights.sum() for y in (e, e + effect * a))
    design = METHOD | dict(n=n, p=2 * n, gamma=1, treatment_sd=1, outcome_sd=1, confounding=1, effect=effect)
    assert at.variance(**design).std_error == pytest.approx(error.std(), rel=0.03)
    assert at.plan(**design).variance == pytest.approx(n * statistic.var() * (1 + 50 / n), rel=0.06)


def test_heteroskedasticity_adds_its_classical_variance():
    """With 20% treated at random, 𝔼[ν²ε²]/𝔼[ν²]² is Σσ²/share, against the mean σ² over Var(A)."""
    design = METHOD | dict(p_over_n=2, gamma=0, treated_share=0.2, outcome_sd=1, confounding=0)
    unequal = at.variance(**design, sigma0=1, sigma1=4).variance
    equal = at.variance(**design, sigma0=2, sigma1=2).variance
    assert unequal - equal == pytest.approx(1 / 0.8 + 16 / 0.2 - 4 / 0.16)
