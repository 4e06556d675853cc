"""An empirical Bayes estimate of `nonzero` (docs/guide/pilots.md).

A lasso's error is about proportional to Σ 1 − exp(−b²/T) over the true coefficients b, in standard errors.
`nonzero` is the number of equal coefficients that have the same sum, and the same Σb².
"""

import numpy as np

from aipw_theory.preprocessing.study import Study
from aipw_theory.utils.arrays import Array

_SQUARED_THRESHOLD = 6.0  # T
_INDEX_COUNT = 3  # the calculator gives each of its indices `nonzero` covariates
_ITERATION_COUNT = 4
_GRID_SIZE = 16
_SLAB_WIDTHS = np.array([0.3, 1.5])  # sds of the log variance of the nonzero coefficients
_LOG_BANDWIDTH = 0.25  # allows for error in Σb², and for different counts in the two models
_MAX_VARIANCE = 1e6  # of a coefficient; a larger one would lose the leave-one-out error to rounding


def estimate_nonzero(study: Study, index_sds: Array, confounding: float) -> list[int]:
    """Return the posterior median of `nonzero` and the two ends of its 95% interval.

    `index_sds` are those of the linear parts of the treatment and of the outcome less the effect.
    """
    n, p, sample = len(study.order), len(study.names), study.sample
    treatment = sample.treatment - sample.treatment.mean()
    effect = (treatment @ sample.outcome / n - confounding * index_sds.prod()) / treatment.var()
    responses = np.array([treatment, sample.outcome - effect * treatment])
    sds = responses.std(axis=1).clip(1e-150)
    r_squared, responses = np.clip((index_sds / sds) ** 2, 1 / n, 0.999), responses / sds[:, None]
    squared_norms = n * r_squared / (1 - r_squared)
    if study.is_wide:
        factor = np.vstack([sample.columns[1:], responses]) / n**0.5
    else:  # Any square root of the moments replaces the rows.
        cross = sample.columns[1:] @ responses.T / n
        moments = np.block([[study.correlations[1:, 1:], cross], [cross.T, responses @ responses.T / n]])
        values, vectors = np.linalg.eigh(moments)
        factor = vectors * np.sqrt(values.clip(1e-12))
    # The outcome's coefficients are on two sets of covariates, unless |confounding| is 0 or 1.
    set_counts = 1, 1 / (confounding**4 + (1 - confounding**2) ** 2)
    counts, density = np.geomspace(1, p, 200), np.ones(200)
    for response, squared_norm, set_count in zip(factor[p:], squared_norms, set_counts, strict=True):
        effective_counts, posterior, prior = _fit_coefficient_prior(factor[:p], response, n, squared_norm)
        kernel = _compute_kernel(counts[:, None] * set_count / effective_counts)
        density *= kernel @ posterior / (kernel @ prior)  # so that the prior is uniform in the log count
    quantiles = np.quantile(counts, [0.5, 0.025, 0.975], weights=density, method="inverted_cdf")
    return [max(min(round(count), p // _INDEX_COUNT), 1) for count in quantiles.tolist()]


def _fit_coefficient_prior(
    columns: Array, response: Array, n: int, squared_norm: float
) -> tuple[Array, Array, Array]:
    """Return the effective count and the posterior and prior weights of each spike-and-slab model.

    `columns` has shape (p, m), and stands for `n` rows. Σb² is about `squared_norm`. Each coefficient is
    estimated by generalised least squares, with the others as random effects from the previous iteration.
    """
    p = len(columns)
    prior_variances = np.full(p, min(squared_norm / p, _MAX_VARIANCE))
    shares = np.geomspace(1 / p, 1, _GRID_SIZE)[:, None, None]
    for _ in range(_ITERATION_COUNT):
        covariance = np.eye(len(response)) + columns.T * prior_variances @ columns
        precision = np.linalg.inv(covariance)
        weighted = columns @ precision
        information = np.maximum(np.vecdot(weighted, columns), 1e-12)
        squares = (weighted @ response / information) ** 2 * (n - 2) / (response @ precision @ response)
        errors = np.maximum(1 / information - prior_variances, 1)[:, None]

        # A prior is a normal mixture: a spike at variance 0, and a log-normal slab on a grid of variances.
        slab_variances = np.geomspace(
            0.1 * min(squared_norm / p, 1), np.max(squares - errors.T, initial=squared_norm), _GRID_SIZE
        )
        distances = np.log(slab_variances[:, None] / slab_variances) / _SLAB_WIDTHS[:, None, None]
        slabs = np.exp(-(distances**2) / 2).reshape(-1, _GRID_SIZE)
        priors = (shares * slabs / slabs.sum(axis=1, keepdims=True)).reshape(-1, _GRID_SIZE)
        priors = np.column_stack([(1 - priors.sum(axis=1)).clip(0), priors])
        variances = np.append(0, slab_variances)
        likelihoods = np.exp(-squares[:, None] / (errors + variances) / 2) / np.sqrt(errors + variances)
        hyperprior = _compute_kernel(p * priors @ variances / squared_norm)
        log_likelihoods = np.log(priors @ likelihoods.T + 1e-300).sum(axis=1)
        probabilities = hyperprior * np.exp(log_likelihoods - log_likelihoods.max())
        memberships, shrinkage = likelihoods * (probabilities @ priors), variances / (errors + variances)
        second_moments = np.vecdot(memberships, shrinkage**2 * squares[:, None] + shrinkage * errors)
        prior_variances = np.minimum(second_moments / memberships.sum(axis=1), _MAX_VARIANCE)
    sizes, relative_variances = np.geomspace(1e12, 1e-6, 200), variances / _SQUARED_THRESHOLD
    total, missed = priors @ relative_variances, priors @ (1 - (1 + 2 * relative_variances) ** -0.5)
    return p * total / np.interp(missed / total, -np.expm1(-sizes) / sizes, sizes), probabilities, hyperprior


def _compute_kernel(ratios: Array) -> Array:
    """Return Student's unnormalised density of the log of `ratios`, which cannot underflow."""
    distances = np.log(ratios) / _LOG_BANDWIDTH
    return (1 + distances**2 / 8) ** -4.5
