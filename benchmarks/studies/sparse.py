"""Studies with a few strong covariates, and DoubleML with cross-validated lassos to analyse them.

A design has the calculator's option names. The data are drawn here, with none of the package's code.
"""

import math
import warnings
from typing import Any

import numpy as np
from doubleml import DoubleMLData, DoubleMLIRM, DoubleMLPLR
from scipy.linalg import toeplitz
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.linear_model import LassoCV, LogisticRegressionCV

USUAL = dict(gamma=1, outcome_sd=1, confounding=1, effect=0.5)


def draw_sparse(rng: np.random.Generator, design: dict[str, Any]) -> DoubleMLData:
    """Gaussian covariates. Three disjoint sets of them make the treatment, the outcome and the effect."""
    n, p, gamma, confounding = (design[name] for name in ("n", "p", "gamma", "confounding"))
    nonzero, correlation = design["nonzero"], design.get("correlation", 0)
    covariance = toeplitz(float(correlation) ** np.arange(p))
    x = rng.standard_normal((n, p)) @ np.linalg.cholesky(covariance).T
    slopes = np.arange(1.0, nonzero + 1) ** -design.get("decay", 0)
    slopes /= math.sqrt(slopes @ covariance[:nonzero, :nonzero] @ slopes)
    spacing = p // 3 if correlation else nonzero  # The three sets must be uncorrelated with each other.
    confounder, other, modifier = (x[:, start : start + nonzero] @ slopes for start in spacing * np.arange(3))
    if "treatment_sd" in design:
        treatment, middle = gamma * confounder + design["treatment_sd"] * rng.standard_normal(n), 0.0
    else:
        intercept = _solve_intercept(gamma, design.get("treated_share", 0.5))
        treatment, middle = 1.0 * (rng.random(n) < expit(intercept + gamma * confounder)), 0.5
    baseline = design["outcome_sd"] * (confounding * confounder + math.sqrt(1 - confounding**2) * other)
    effect = design["effect"] * treatment + design.get("effect_sd", 0) * (treatment - middle) * modifier
    return DoubleMLData.from_arrays(x, baseline + effect + rng.standard_normal(n), treatment)


def _solve_intercept(gamma: float, share: float) -> float:
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    return brentq(lambda b: np.average(expit(b + gamma * nodes), weights=weights) - share, -20, 20)


def make_lasso() -> LassoCV:
    """Least squares with the lasso, at the best of 30 penalties."""
    return LassoCV(alphas=30, eps=0.03)


def make_logistic_lasso(n: int) -> LogisticRegressionCV:
    """Return a logistic lasso that selects the best of 12 penalties by log-loss."""
    return LogisticRegressionCV(
        alphas=math.sqrt(n) / np.geomspace(0.45, 11, 12),
        l1_ratios=(1,),
        scoring="neg_log_loss",
    )


def fit_with_lassos(rng: np.random.Generator, design: dict[str, Any]) -> Any:
    """DoubleML's model for the design's score, fitted to a new study."""
    data = draw_sparse(rng, design)
    treatment = make_lasso() if "treatment_sd" in design else make_logistic_lasso(design["n"])
    if design.get("lasso_grid") == "sklearn":
        treatment.set_params(alphas=10)
    np.random.seed(rng.integers(2**32))  # noqa: NPY002 (DoubleML draws its folds from the global generator)
    if design.get("score") == "partially-linear":
        model = DoubleMLPLR(data, make_lasso(), treatment)
    else:
        model = DoubleMLIRM(data, make_lasso(), treatment, score="ATTE" if "estimand" in design else "ATE")
    with warnings.catch_warnings(action="ignore"):
        return model.fit(store_models=True)
