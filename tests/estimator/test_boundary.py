"""The fitted jump along a boundary in several covariates."""

import numpy as np
import pytest
from scipy.special import expit

from benchmarks.studies.base import build_table, draw_treatment
from benchmarks.studies.boundaries import draw_saddle, draw_tutoring_hours
from tests.inference.cases import estimate, make_case


def evaluate_formula(formula, table):
    names = {name: table[name].to_numpy() for name in table}
    functions = {"expit": expit, "z": lambda values: (values - values.mean()) / values.std()}
    return eval(formula.removeprefix("boundary = ").replace("^", "**"), names | functions)


@pytest.mark.parametrize(
    ("draw", "rule"), [(draw_saddle, "x0 * x1 + x2 > 0.5"), (draw_tutoring_hours, "x0 + x1 + x2 < -1")]
)
@pytest.mark.slow
def test_printed_boundary_recovers_the_rule_and_the_oracle_estimate(draw, rule):
    for seed in range(3):
        case = make_case(draw, seed)
        result, side = case.estimate(), case.table.eval(rule)
        jump = evaluate_formula(result.outcome_features[0], case.table)
        assert abs(np.corrcoef(jump, side)[0, 1]) > 0.95
        oracle = estimate(case.table.assign(side=1.0 * side), linear=True, **case.options)
        assert abs(result.linear_ate - oracle.ate) > 4 * oracle.std_error
        assert abs(result.ate - oracle.ate) < oracle.std_error


@pytest.mark.slow
def test_boundary_is_detected_without_a_significant_feature():
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((10, 1500))
        side = x[:8].sum(axis=0) > 0
        treated = draw_treatment(rng, 2 * side - 1 + x[8])
        result = estimate(build_table(x, treated, 1.5 * side + 3 * x[9] + rng.standard_normal(1500)))
        assert result.outcome_features[0].startswith("boundary = ")


@pytest.mark.slow
def test_linear_outcome_gets_no_boundary():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        *x, noise = rng.standard_normal((13, 1000))
        treated = draw_treatment(rng, x[0] + x[1])
        result = estimate(build_table(x, treated, treated * (1 + x[0]) + x[1] + noise))
        assert not any("boundary" in feature for feature in result.outcome_features)


@pytest.mark.slow
def test_series_terms_are_listed_with_details():
    result = make_case(draw_tutoring_hours).estimate(details=True)
    assert "x4^2" in result.series_terms
    assert f"{len(result.series_terms)} untested series terms" in " ".join(result.report().split())
    assert "x4^2;" in result.report()
