import numpy as np

from aipw_theory.inference.calibration.treatment_model import _invert_r_squared


def test_invert_r_squared_gives_zero_gamma_without_signal():
    for share in np.linspace(0.05, 0.95, 40):
        intercepts, gammas = _invert_r_squared(np.array([-0.1, 0.0, 0.1]), share)
        assert gammas[:2].tolist() == [0, 0]
        assert gammas[2] > 0.5
        assert abs(intercepts[0] - np.log(share / (1 - share))) < 1e-12
