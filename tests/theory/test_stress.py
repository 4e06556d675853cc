import numpy as np
import pytest

from benchmarks.validation.stress import check_correlated_lasso, check_random_design, is_fault


@pytest.mark.parametrize(
    "part", [0, *(pytest.param(part, marks=pytest.mark.validation) for part in (1, 2, 3))]
)
@pytest.mark.slow
def test_variance_of_random_designs_is_accurate_or_raises_with_a_cause(part):
    outcomes = [check_random_design(np.random.default_rng([part, number])) for number in range(150)]
    assert [outcome for outcome in outcomes if is_fault(outcome)] == []
    assert sum(outcome.verdict == "answer" for outcome in outcomes) > 100


@pytest.mark.validation
def test_variance_of_random_correlated_lassos_is_accurate():
    outcomes = [check_correlated_lasso(np.random.default_rng([7, number])) for number in range(7, 13)]
    assert [outcome for outcome in outcomes if is_fault(outcome)] == []
    assert sum(outcome.verdict == "answer" for outcome in outcomes) > 3
