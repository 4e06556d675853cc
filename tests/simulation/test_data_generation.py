import math

import numpy as np
import pytest
from scipy import stats
from scipy.linalg import toeplitz

from aipw_theory.model.covariates import build_covariate_basis
from aipw_theory.model.parse_design import resolve_design, resolve_spectrum
from aipw_theory.simulation.data_generation import COVARIATES, DataGenerator, draw_data
from aipw_theory.theory.auto_penalties import resolve_auto_parameters


def make_generator(n, p, covariates="gaussian", **options):
    return DataGenerator(resolve_auto_parameters(resolve_design(dict(n=n, p=p, **options))), covariates)


@pytest.mark.parametrize("kind", COVARIATES)
def test_covariates_are_standardised(kind):
    columns = np.empty((5, 100_001))
    COVARIATES[kind].fill(np.random.default_rng(0), columns)
    assert columns.mean(axis=1) == pytest.approx(0, abs=4 / math.sqrt(100_000))
    assert np.cov(columns) == pytest.approx(np.eye(5), abs=0.02)
    assert (len(np.unique(columns[0])) == 3) == (kind == "genotype")


def test_gaussian_fill_is_normal_and_independent():
    columns = np.empty((128, 16_384))  # so that each sine sits just below its cosine
    COVARIATES["gaussian"].fill(np.random.default_rng(1), columns)
    assert stats.kstest(columns.ravel(), "norm").pvalue > 0.01
    expected = 2 * stats.norm.sf(4) * columns.size
    assert abs(np.sum(np.abs(columns) > 4) - expected) < 3 * math.sqrt(expected)
    assert abs(np.corrcoef(columns[::2].ravel() ** 2, columns[1::2].ravel() ** 2)[0, 1]) < 0.003


def test_basis_has_eigenvalues_of_correlation_matrix():
    scales = build_covariate_basis(resolve_spectrum(dict(correlation=-0.6)), 400).scales
    assert scales**2 == pytest.approx(np.linalg.eigvalsh(toeplitz((-0.6) ** np.arange(400))), rel=0.01)


def test_directions_share_signal_and_are_orthogonal():
    options = dict(eigenvalues=[4, 0.5, 1], eigenvalue_shares=[1, 5, 4], signal_shares=[6, 1, 3])
    basis = build_covariate_basis(resolve_spectrum(options), 40)
    indices = np.array([basis.treatment, *basis.draw_directions(np.random.default_rng(0))])
    for eigenvalue, count, share in [(4, 4, 0.6), (0.5, 20, 0.1), (1, 16, 0.3)]:
        part = indices[:, np.isclose(basis.scales**2, eigenvalue)]
        assert part.shape[1] == count
        assert part @ part.T == pytest.approx(share * np.eye(3))


@pytest.mark.parametrize("p", [3, 4, 7, 50])
@pytest.mark.parametrize(
    "options",
    [
        dict(correlation=0.9, alignment=3),
        dict(eigenvalues=[30, 20, 1, 0.1], eigenvalue_shares=[1, 1, 97, 1]),
        dict(eigenvalues=[1, 2, 3], signal_shares=[0, 1, 0]),
    ],
    ids=str,
)
def test_directions_are_orthonormal_with_few_covariates(options, p):
    basis, rng = build_covariate_basis(resolve_spectrum(options), p), np.random.default_rng(0)
    indices = np.array([basis.treatment, *basis.draw_directions(rng)])
    assert indices @ indices.T == pytest.approx(np.eye(3))
    vector = rng.standard_normal(p)
    squares = np.mean([(np.array(basis.draw_directions(rng)) @ vector) ** 2 for _ in range(1500)], 0)
    assert squares == pytest.approx(basis.compute_mean_square(vector), rel=0.12)


@pytest.mark.parametrize("options", [{}, dict(correlation=0.7), dict(covariates="uniform")], ids=str)
def test_draw_data_has_design_coefficients_in_both_arms(options):
    design = dict(gamma=1.5, intercept=-0.5, sigma1=2, effect_sd=1.2, outcome_sd=3, confounding=0.6)
    data = draw_data(make_generator(200_000, 9, **design, **options), np.random.default_rng(0))
    x, treated, y = data.sample.columns.T, data.sample.treated, data.sample.outcome
    control, exposed = (x @ np.linalg.lstsq(x[arm], y[arm])[0] for arm in (~treated, treated))
    expected = [[1, 1.8, 0], [1.8, 9, 0], [0, 0, 1.44]]
    result = np.cov([data.confounder, (control + exposed) / 2, exposed - control])
    assert result == pytest.approx(np.array(expected), rel=0.02, abs=0.04)
    assert [np.std((y - control)[~treated]), np.std((y - exposed)[treated])] == pytest.approx(
        [1, 2], rel=0.01
    )
    assert np.mean(treated) == pytest.approx(
        np.mean(1 / (1 + np.exp(0.5 - 1.5 * data.confounder))), abs=0.004
    )


def test_draw_data_has_nonzero_default_coefficients():
    sample = draw_data(make_generator(5000, 5, gamma=1), np.random.default_rng(0)).sample
    assert sample.outcome[~sample.treated].var() > 1.7


@pytest.mark.parametrize("kind", COVARIATES)
@pytest.mark.parametrize("estimand", ["att", "atc"])
def test_target_mean_matches_sample_mean(kind, estimand):
    generator = make_generator(400_000, 3, kind, gamma=3, intercept=-2, estimand=estimand)
    sample = draw_data(generator, np.random.default_rng(0)).sample
    target = sample.columns[1:, sample.treated == (estimand == "att")]
    assert target.mean(axis=1) == pytest.approx(generator.target_mean, abs=3.5 / math.sqrt(target.shape[1]))
