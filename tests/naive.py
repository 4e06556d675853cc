"""Cross-fit AIPW written the obvious way on scikit-learn. It shares no code with the package."""

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge


def predict_outcome(x, treated, y, sample_weight, train, arm, pooled, ridge):
    """Predict every row as if it were in `arm`."""
    rows = train if pooled else train & (treated == arm)
    model = Ridge(alpha=ridge * sample_weight[rows].sum()) if ridge else LinearRegression()
    unit = 1e5 if ridge else 1  # a column this large escapes the penalty
    model.fit(np.column_stack([x, unit * treated * pooled])[rows], y[rows], sample_weight[rows])
    return model.predict(np.column_stack([x, np.full(len(x), unit * arm * pooled)]))


def compute_aipw(
    x, treated, y, cells, terms, ridge=0.0, clip=0.0, normalize=False, fit_intercept=True,
    target=(0, 1), pooled=False, outcome_ridge=0.0, sample_weight=None, by_rows=False,
):  # fmt: skip
    sample_weight = np.ones(len(y)) if sample_weight is None else sample_weight
    target_weight = sample_weight * np.isin(treated, target)
    total = 0.0
    for term in terms:
        train, fit, score = (
            np.isin(cells, part) for part in (term.propensity, term.outcome, term.evaluation)
        )
        model = LogisticRegression(
            alpha=ridge * sample_weight[train].sum(),
            fit_intercept=fit_intercept,
            solver="newton-cholesky",
            tol=1e-12,
        )
        propensity = (
            model.fit(x[train], treated[train], sample_weight[train]).predict_proba(x).clip(clip, 1 - clip)
        )
        size = target_weight[score].sum()
        share = size / target_weight.sum() if by_rows else term.weight
        for arm, sign in ((0, -1), (1, 1)):
            predicted = predict_outcome(x, treated, y, sample_weight, fit, arm, pooled, outcome_ridge)
            weights = (
                sample_weight
                * (treated == arm)
                * propensity[:, list(target)].sum(axis=1)
                / propensity[:, arm]
            )
            weights *= size / weights[score].sum() if normalize else 1
            total += (
                sign * share * (target_weight * predicted + weights * (y - predicted))[score].sum() / size
            )
    return total
