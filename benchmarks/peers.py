"""DoubleML, set up with the models that this package uses, or with boosting."""

from typing import Any

from doubleml import DoubleMLData, DoubleMLIRM, DoubleMLPLR
from doubleml.utils import PSProcessorConfig
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression


def make_irm(data: DoubleMLData, folds: int, score: str = "ATE", **logistic: Any) -> DoubleMLIRM:
    """Build least squares and unpenalised logistic regression, clipped at 0.01. Not yet fitted."""
    propensity = LogisticRegression(**{"alpha": 0, "max_iter": 1000, **logistic})
    clipping = PSProcessorConfig(clipping_threshold=0.01)
    return DoubleMLIRM(data, LinearRegression(), propensity, folds, score=score, ps_processor_config=clipping)


def make_boosted_irm(data: DoubleMLData) -> DoubleMLIRM:
    """Build scikit-learn's histogram boosting for both models, with every default. Not yet fitted."""
    return DoubleMLIRM(data, HistGradientBoostingRegressor(), HistGradientBoostingClassifier())


def make_plr(data: DoubleMLData, folds: int = 5, treatment_learner: Any = None) -> DoubleMLPLR:
    """Build least squares for the outcome, and by default for the treatment. Not yet fitted."""
    return DoubleMLPLR(data, LinearRegression(), treatment_learner or LinearRegression(), n_folds=folds)


def make_boosted_plr(data: DoubleMLData) -> DoubleMLPLR:
    """Build histogram boosting for both models, with every default. Not yet fitted."""
    return DoubleMLPLR(data, HistGradientBoostingRegressor(), HistGradientBoostingRegressor())
