"""The allowance for the bias that the nonlinear step leaves."""

import numpy as np
import pytest

from aipw_theory.estimator.nonlinear.residual_bias import _compute_terms
from benchmarks.studies.base import build_table, draw_treatment
from benchmarks.studies.boundaries import draw_obesity
from benchmarks.studies.ordinary import draw_means_test
from tests.inference.cases import estimate, make_case


def test_grid_terms_match_naive_leave_one_out_mean():
    rng = np.random.default_rng(0)
    ranks, (weights, residuals) = rng.random((2, 200)), rng.standard_normal((2, 200))
    sample_weight = rng.integers(3, size=200).astype(float)  # 0 for a row that the outcome model does not fit
    cells, expected = np.floor(5 * ranks + 0.5).T, 0.0
    for index, weight in enumerate(weights):
        is_neighbor = (cells == cells[index]).all(axis=1) & (np.arange(200) != index)
        if sample_weight[is_neighbor].any():
            expected += weight * np.average(residuals[is_neighbor], weights=sample_weight[is_neighbor])
    terms = _compute_terms(ranks, np.array([weights, sample_weight, sample_weight * residuals]), 0.5)
    assert terms.sum() == pytest.approx(expected)


@pytest.mark.parametrize("draw", [draw_means_test, draw_obesity])
@pytest.mark.slow
def test_allowance_covers_a_jump_along_a_boundary(draw):
    cases = [make_case(draw, seed) for seed in range(8)]
    intervals = [case.estimate().ci for case in cases]
    assert sum(low < case.truth < high for case, (low, high) in zip(cases, intervals, strict=True)) >= 7


@pytest.mark.slow
def test_allowance_keeps_standard_error_of_an_exact_fit():
    ratios = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        *x, noise = rng.standard_normal((4, 2000))
        product = 0.7 * x[0] * x[1]
        treated = draw_treatment(rng, product)
        table = build_table(x, treated, treated + product + noise)
        ratios.append(estimate(table).std_error / estimate(table.assign(z=product), linear=True).std_error)
    assert np.median(ratios) == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_allowance_ignores_units():
    table = make_case(draw_means_test).table
    rescaled = table.assign(x0=5 - table.x0 / 1000, x1=-table.x1)
    assert estimate(rescaled, independent=True).ci == pytest.approx(estimate(table).ci)
