"""The searches, on functions whose roots and minima are known in closed form."""

import math

import numpy as np
import pytest

from aipw_theory.numerics.search import find_integer_root, minimize_penalty, refine_minimum


@pytest.mark.parametrize("root", [1, 2, 617, 9999])
def test_find_integer_root_returns_the_first_feasible_integer_in_either_direction(root):
    assert find_integer_root(lambda x: x**3 - (root - 0.5) ** 3, 0, 10_000) == root
    assert find_integer_root(lambda x: root**2 - x**2, 10_000, 0) == root


def test_refine_minimum_solves_each_row_and_keeps_an_infinite_start():
    expected = np.array([0.02, 7.0, np.inf])

    def compute_loss(indices, penalties):
        ratio = penalties / expected[indices, None]
        return ratio - np.log(ratio)

    assert refine_minimum(compute_loss, np.array([1, 1, np.inf])) == pytest.approx(expected, rel=1e-6)


def test_minimize_penalty_finds_the_lower_of_two_minima_and_its_interval():
    def compute_error(penalty):
        log_penalty = np.log(penalty.clip(1e-20, 1e20))
        return np.minimum(1.2 + (log_penalty + 5) ** 2, 1 + (log_penalty - 1) ** 2)

    optimum = minimize_penalty(compute_error, 1.01)
    assert optimum.penalty == pytest.approx(math.e, rel=1e-6)
    assert optimum.interval == pytest.approx(np.exp([0.9, 1.1]), rel=1e-4)


@pytest.mark.parametrize("expected", [0.0137, 0.5, 21.0])
def test_minimize_penalty_is_accurate_at_a_kink(expected):
    def compute_error(penalty):
        offset = np.log(penalty.clip(1e-20, 1e20) / expected)
        return 1 + 0.1 * np.abs(offset) + 0.04 * offset

    assert minimize_penalty(compute_error, 1.01).penalty == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("slope", [1, 30, 1000])
@pytest.mark.parametrize("power", [1, 2])
def test_minimize_penalty_interval_surrounds_a_sharp_minimum(slope, power):
    def compute_error(penalty):
        return 1 + np.abs(slope * np.log(penalty.clip(1e-20, 1e20) / 0.0123)) ** power

    half_width = 0.01 ** (1 / power) / slope
    interval = minimize_penalty(compute_error, 1.01).interval
    assert np.log(np.array(interval) / 0.0123) == pytest.approx([-half_width, half_width], rel=0.03)


def test_minimize_penalty_handles_endpoints_and_missing_values():
    assert minimize_penalty(lambda x: 2 - 1 / (1 + x), 1.01).penalty == 0
    assert minimize_penalty(lambda x: 1 + 1 / (1 + x), 1.01).penalty == math.inf
    assert math.isnan(minimize_penalty(lambda x: np.where(x > 0, 2 - 1 / (1 + x), np.nan), 1.01).penalty)
    assert minimize_penalty(lambda x: np.full(len(x), np.nan), 1.01) is None
