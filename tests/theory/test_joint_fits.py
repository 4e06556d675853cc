"""Means over two overlapping fits, against a plain triple integral in (Z, ξ, ξ')."""

import numpy as np
import pytest
from scipy.special import expit

from aipw_theory.theory.state_evolution.joint_fits import Margins, build_factor_grid
from aipw_theory.theory.weight_moments import OddsTransform, integrate_noise

TRUE_MEAN, GAMMA = -0.4, 1.2
MEAN, ALPHA, TAU, STEP = (0.2, -0.3), (1.0, 1.1), (0.5, 1.0), (0.6, 1.5)


def evaluate_basis(side, z, noise):
    margin = MEAN[side] + ALPHA[side] * GAMMA * z + TAU[side] * noise
    shift = np.zeros_like(margin)
    for _ in range(40):
        shift = STEP[side] * expit(-margin - shift)
    return np.array([shift, np.exp(-margin), np.exp(-margin - shift)]).reshape(3, -1)


# Above a correlation of 0.55 one common factor is not enough for these two fits.
@pytest.mark.parametrize(("correlation", "needs_second_factor"), [(0.3, False), (0.6, True), (0.85, True)])
def test_factor_grid_equals_a_triple_integral(correlation, needs_second_factor):
    nodes, weights = np.polynomial.hermite_e.hermegauss(70)
    z, first, other = np.meshgrid(nodes, nodes, nodes, indexing="ij")
    quadrature_weights = np.einsum("i,j,k->ijk", *[weights / weights.sum()] * 3) * expit(
        TRUE_MEAN + GAMMA * z
    )
    second = correlation * first + np.sqrt(1 - correlation**2) * other
    expected = (evaluate_basis(0, z, first) * quadrature_weights.ravel()) @ evaluate_basis(1, z, second).T

    fields = dict(mean=MEAN, alpha=ALPHA, signal=np.multiply(ALPHA, GAMMA), tau=TAU, prox_step=STEP)
    fields |= dict(true_mean=TRUE_MEAN, gamma=GAMMA)
    pair = Margins(**{name: np.full((1, 1, 1, 2), value) for name, value in fields.items()})
    scoring = OddsTransform(clip=0, in_sample=(False, True), tilt=4.0)
    grid = build_factor_grid(
        pair,
        np.array([[correlation]]),
        lambda *along: scoring.locate_singularities(pair.prox_step, *along),
        4.0,
    )
    sides = integrate_noise(
        pair.mean[..., None] + grid.offset, grid.noise, pair.prox_step, grid.log_weight / 2, scoring
    )[0, 0, 0]
    assert (grid.noise.min() == 0) == needs_second_factor
    assert sides[0] @ sides[1].T == pytest.approx(expected, rel=1e-10)
