import numpy as np
import pytest

from aipw_theory.estimator.nonlinear.features import BasisFunction, ColumnLabel, format_feature_name
from benchmarks.studies.base import build_table, draw_treatment
from tests.inference.cases import estimate

GRID = np.linspace(-2, 3, 11)  # its median is 0.5
COLUMNS = [np.ones(11), GRID, GRID, np.sign(GRID - 0.1), GRID, GRID]
LABELS = [
    ColumnLabel(name="age", mean=40, sd=10),
    ColumnLabel(name="net income", mean=-5000, sd=20_000),
    ColumnLabel(name="smoker", mean=0.5, sd=0.5),
    ColumnLabel(name="score"),
]


def format_term(factors, labels=LABELS):
    return format_feature_name(tuple(BasisFunction(*factor) for factor in factors), COLUMNS, labels)


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([(1, "value")] * 2, "age^2"),
        ([(1, "rank")] * 2, "rank(age)^2"),
        ([(2, "normal")], "normal_score(net income)"),
        ([(1, "step", 1.0123)], "(age > 50.1)"),
        ([(1, "hinge", 0.5)], "max(age - 45, 0)"),
        ([(1, "hinge", -4)], "max(age, 0)"),
        ([(1, "median_step"), (2, "hinge")], "(age > 45) * abs((net income) + 5000)"),
        ([(1, "value"), (3, "hinge")], "age * smoker"),
        ([(4, "step", 0.3)], "(z(score) > 0.3)"),
    ],
)
def test_feature_name_is_the_term_in_original_units(factors, expected):
    assert str(format_term(factors)) == expected


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([(5, "value"), (1, "value")], "age^2 * smoker"),
        ([(5, "rank")] * 2, "rank(age * smoker)^2"),
        ([(5, "hinge", 1)], "max(z(age * smoker) - 1, 0)"),
    ],
)
def test_feature_name_expands_a_nested_term(factors, expected):
    name = format_term(factors, [*LABELS, format_term([(1, "value"), (3, "value")])])
    assert (str(name), name.covariates) == (expected, {1, 3})


def test_estimate_reports_a_step_at_its_true_location():
    rng = np.random.default_rng(0)
    age, noise = rng.integers(20, 80, 1000), rng.standard_normal(1000)
    table = build_table([age], draw_treatment(rng, 0 * noise), 5 * (age > 60) + noise)
    assert estimate(table, numeric=["x0"]).outcome_features == ("(x0 > 60.5)",)
