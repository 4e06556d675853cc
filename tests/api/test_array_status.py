"""Every field of an array result is either independent of the failed fit, or missing at its point."""

import dataclasses

import numpy as np
import pytest

import aipw_theory as at
from aipw_theory.theory import existence

# These describe the design, or exist whether or not its fits do. Any other array field must be missing.
DESIGN_FIELDS = {
    *("gamma", "intercept", "treated_share", "kappa", "p_over_n", "effect_sd", "clip"),
    *("ridge", "lasso", "outcome_ridge", "outcome_lasso", "treated_outcome_lasso", "is_spectral"),
    *("threshold", "mle_limit", "least_squares_limit", "classical_variance", "classical_std_error"),
}
SPARSE = {"n": 1000, "nonzero": 10}
SIGNAL = {"outcome_sd": 1, "confounding": 0.5}
CONTINUOUS = {"score": "partially-linear", "treatment_sd": 1}
# In each call the first point has an answer and the second has none.
CALLS = [
    (at.variance, {"n": 100_000, "p_over_n": [0.01, 0.15], "gamma": 1}),
    (at.variance, {"p_over_n": [0.01, 0.15], "gamma": 1, "scheme": "cyclic"}),
    (at.variance, {"n": 100_000, "p_over_n": [0.01, 0.5], "gamma": 1, "ridge": "auto", "folds": 5}),
    (
        at.variance,
        {"n": 100_000, "p_over_n": [0.01, 0.4], "gamma": 1, "clip": "auto", "folds": 3, "repeats": 2},
    ),
    (at.variance, {"n": 100_000, "p_over_n": 0.001, "gamma": [1, 50], "scheme": "single-split"}),
    (at.variance, {"n": 100_000, "p_over_n": [0.01, 0.4], "gamma": 1, **CONTINUOUS}),
    (at.variance, {"n": 100_000, "p_over_n": [0.01, 0.2], "gamma": 1, "score": "partially-linear"}),
    (at.variance, {"n": 100_000, "p_over_n": 0.2, "gamma": 1, "ridge": [1, 0], "outcome_ridge": 1, **SIGNAL}),
    (at.variance, {"p_over_n": [0.05, 0.005], "gamma": 1, "lasso": 0.02, "folds": 2, **SPARSE}),
    (at.fixed_point, {"kappa": [0.1, 0.6], "gamma": 1}),
    (at.fixed_point, {"kappa": [0.1, 0.4389], "gamma": 1}),
    (at.fixed_point, {"kappa": 0.6, "gamma": 1, "lasso": [0.02, 0], **SPARSE}),
    (at.fixed_point, {"kappa": [0.1, 0.005], "gamma": 1, "lasso": 0.02, **SPARSE}),
]


def is_missing(value):
    return value is None or (not isinstance(value, str) and bool(np.all(np.isnan(value))))


def assert_second_point_is_missing(result, design_fields):
    assert result.status[0] == "ok" != result.status[1]
    document = result.to_dict()
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    for name in arrays.keys() - design_fields - {"status"}:
        assert is_missing(arrays[name][1]), name
        assert set(np.ravel(np.array(document[name][1], dtype=object))) == {None}, name
    assert result.status[1] in result.report()
    return arrays


@pytest.mark.parametrize(("function", "options"), CALLS)
def test_array_call_has_no_values_at_a_failed_point_and_keeps_the_others(function, options):
    arrays = assert_second_point_is_missing(function(**options), DESIGN_FIELDS)
    scalar = function(
        **{name: value[0] if isinstance(value, list) else value for name, value in options.items()}
    )
    for name in arrays.keys() - {"residual"}:
        expected = getattr(scalar, name)
        assert arrays[name][0] == (
            expected
            if isinstance(expected, str)
            else pytest.approx(expected, rel=1e-6, abs=1e-9, nan_ok=True)
        ), name


def test_threshold_that_does_not_converge_is_missing(monkeypatch):
    # No known input fails to converge, so the solver's failure value is injected.
    solve = existence.solve_existence_threshold
    monkeypatch.setattr(
        existence, "solve_existence_threshold", lambda truth: np.where(truth.gamma > 1, np.nan, solve(truth))
    )
    assert_second_point_is_missing(at.threshold(gamma=[1, 2]), DESIGN_FIELDS - {"threshold"})
