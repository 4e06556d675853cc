"""The obvious SciPy solver, as a baseline: a general root finder over a fixed Gauss–Hermite grid.

No other solver of these equations installs from PyPI or conda-forge. This one is written to be fair, with
vectorised NumPy and a good start, but it has no control of its integration error.
"""

import numpy as np
from scipy import integrate, optimize, special, stats

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(100)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()


def solve_threshold(gamma: float) -> float:
    """Return h without an intercept, by adaptive quadrature inside a scalar minimiser."""

    def integrand(z: float, slope: float) -> float:
        u = slope * z
        loss = (1 + u * u) * special.ndtr(u) + u * stats.norm.pdf(u)
        return float(2 * special.expit(gamma * z) * stats.norm.pdf(z) * loss)

    return float(
        optimize.minimize_scalar(lambda t: integrate.quad(integrand, -np.inf, np.inf, args=(t,))[0]).fun
    )


def solve_fixed_point(kappa: float, gamma: float) -> float:
    """Return α of the MLE without an intercept."""
    z, noise = _NODES[:, None], _NODES
    weights = 2 * special.expit(gamma * z) * np.outer(_WEIGHTS, _WEIGHTS)

    def residuals(logs: np.ndarray) -> list[float]:
        alpha, tau, step = np.exp(logs)
        margin, fitted = alpha * gamma * z + tau * noise, np.zeros(weights.shape)
        for _ in range(100):
            rho = special.expit(-fitted)
            move = (margin + step * rho - fitted) / (1 + step * rho * (1 - rho))
            fitted += move
            if np.abs(move).max() < 1e-12:
                break
        stiffness = step * rho * (1 - rho)
        means = [np.sum(weights * f) for f in (z * rho, rho * rho, stiffness / (1 + stiffness))]
        return [means[0], step**2 * means[1] / (kappa * tau**2) - 1, means[2] / kappa - 1]

    return float(
        np.exp(optimize.fsolve(residuals, np.log([1.2, 2.5 * kappa**0.5, 6 * kappa]), xtol=1e-10)[0])
    )
