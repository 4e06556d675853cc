"""Detect a covariate that was computed from the treatment. No outcome is read."""

from itertools import permutations

import numpy as np

from aipw_theory.estimator.linalg import LeastSquaresSolver
from aipw_theory.exceptions import InputError
from aipw_theory.io.table_config import TableOptions
from aipw_theory.preprocessing.study import Study

_MAX_UNEXPLAINED = 0.005  # of the variance that the best single term leaves; it allows for rounding
_MIN_ROW_COUNT, _MAX_ROW_COUNT = 20, 100  # spare rows that a formula needs; rows that it is tested on


def check_derived_covariates(study: Study, options: TableOptions) -> None:
    """Raise if a formula ties covariates to the treatment, unless `numeric` lists one of them."""
    if study.is_wide or study.sample.row_count < len(study.names) + _MIN_ROW_COUNT:
        return
    names = [study.names[index - 1] for index in _find_multiples(study) or _find_formula(study)]
    if names and set(names) <= set(study.selection.frame) - set(options.numeric):
        others = "".join(f" and {name!r}" for name in names[1:])
        raise InputError(
            f"Column {names[0]!r} appears to be computed from the treatment {options.treatment!r}{others}."
            " Adjusting for it would remove the effect." + " Exclude whichever was computed." * bool(others),
            options.suggest_roles(names[0], "exclude", "numeric"),
        )


def _find_multiples(study: Study) -> list[int]:
    """Return the index of a numeric column that is constant in the controls, but not in 90% of treated."""
    controls, treated = np.split(study.sample.columns, [np.count_nonzero(~study.sample.treated)], axis=1)
    constant = np.flatnonzero(np.ptp(controls[:, :_MAX_ROW_COUNT], axis=1) == 0).tolist()
    varying = (i for i in constant if np.mean(treated[i] != controls[i, 0]) > 0.9 and not np.ptp(controls[i]))
    return [i for i in varying if controls.shape[1] >= _MIN_ROW_COUNT and len(np.unique(treated[i])) > 2][:1]


def _find_formula(study: Study) -> list[int]:
    """Return the indices of the columns in a sum, product or ratio with the treatment, the result first."""
    sample, solver = study.sample, LeastSquaresSolver.from_gram(study.correlations)
    correlations = np.append(0, study.treatment_covariances) / sample.treatment.std()
    coefficients, inflation_factors = solver.solve(correlations), np.vecdot(solver.root, solver.root)
    if (r_squared := coefficients @ correlations) < 0.2:
        return []
    top = (1 + np.argsort(-(coefficients**2 / inflation_factors)[1:])[:5]).tolist()  # by their t statistics
    rows = np.linspace(0, sample.row_count - 1, min(sample.row_count, _MAX_ROW_COUNT)).astype(int)
    values = {0: sample.treatment[rows]} | {index: sample.columns[index, rows] for index in top}
    numeric = {index for index in top if len(np.unique(values[index])) > 2}
    terms = set(np.flatnonzero(np.abs(coefficients) > 0.02).tolist())
    unexplained = abs(1 - r_squared) / (1 + 1e-9 - np.max(correlations**2)) if terms <= numeric else 1
    # Regress one of three variables on a quadratic in the others, in both orders. Index 0 is the treatment.
    triples = [(j, 0, k) for j, k in permutations(top[:3], 2) if j in numeric]
    triples += [(0, j, k) for j, _, k in triples if j < k and k in numeric]
    if triples and unexplained > _MAX_UNEXPLAINED:
        target, *inputs = np.array([[values[i] for i in triple] for triple in triples]).swapaxes(0, 1)
        designs = [np.stack([u**0, u, u * u, v, v * v, u * v, target], -1) for u, v in (inputs, inputs[::-1])]
        squares = np.linalg.qr(np.array(designs), mode="r")[..., 3:, -1] ** 2
        shares = ((squares[..., -1] + 1e-12) / (squares.sum(axis=-1) + 1e-12)).max(axis=0)
        unexplained, terms = shares.min(), set(triples[shares.argmin()]) - {0}

    def rank_as_result(index: int) -> tuple[bool, int, float]:
        """Rank by whether rounding explains the misfit, then by distinct values, then by collinearity."""
        gaps = np.diff(np.unique(sample.columns[index]))
        is_rounded = gaps.min() > 1e-4 and 1 < gaps.min() / np.sqrt(unexplained + 1e-20) < 12
        return is_rounded, len(gaps), inflation_factors[index] + 0.1 * correlations[index] ** 2

    return sorted(terms, key=rank_as_result, reverse=True) if unexplained < _MAX_UNEXPLAINED else []
