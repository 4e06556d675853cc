import math

import pytest

import aipw_theory as at
from aipw_theory.model.parse_design import resolve_design
from aipw_theory.theory.auto_penalties import resolve_auto_parameters
from aipw_theory.theory.mpmath_variance import check_variance


@pytest.mark.parametrize(
    ("function", "design"),
    [
        (at.threshold, dict(gamma=3, treated_share=0.2)),
        (at.threshold, dict(gamma=1, intercept=1, no_fit_intercept=True)),
        (at.fixed_point, dict(kappa=0.2, gamma=0, intercept=1)),
        (at.fixed_point, dict(kappa=0.43, gamma=1)),
        (at.fixed_point, dict(kappa=0.2, gamma=0.002, intercept=0.5)),
        (at.fixed_point, dict(kappa=2, gamma=1, ridge=0.1)),
        (at.fixed_point, dict(kappa=0.1, gamma=0.5, intercept=1, ridge=math.inf)),
        (at.variance, dict(kappa=0.21, gamma=0.1)),
        (
            at.variance,
            dict(kappa=0.15, gamma=1, intercept=-0.5, ridge=0.02, clip=0.02, sigma1=2, effect_sd=0.7),
        ),
        (at.variance, dict(p_over_n=0.02, gamma=0.5, fold_sizes=(2, 3, 3), normalize=True, effect_sd=1)),
    ],
)
@pytest.mark.slow
def test_mpmath_confirms_eleven_digits(function, design):
    result = function(**design, check=True)
    assert result.check.digits >= 11
    assert f"{result.check.digits} digits agree" in str(result)


def test_check_detects_a_wrong_variance():
    design = resolve_auto_parameters(resolve_design(dict(kappa=0.1, gamma=0.1)))
    assert check_variance(design, at.variance(kappa=0.1, gamma=0.1).variance * (1 + 3e-6)).digits == 5


@pytest.mark.parametrize(
    ("function", "design"),
    [
        (at.fixed_point, dict(kappa=0.438, gamma=1)),
        (at.variance, dict(kappa=1e-5, gamma=1, clip=0.01)),
        (at.variance, dict(p_over_n=0.002, gamma=10, intercept=1, fold_sizes=(2, 3, 4))),
    ],
)
def test_check_rejects_an_expensive_design_before_solving(monkeypatch, function, design):
    monkeypatch.setattr("aipw_theory.theory.mpmath_fixed_point.solve_precise_fit", pytest.fail)
    with pytest.raises(at.NoAnswerError, match="limit is 30,000"):
        function(**design, check=True)
