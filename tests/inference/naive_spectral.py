"""A naive spectral estimator: explicit matrices, loops and numerical integration."""

import numpy as np
from scipy import linalg, stats

from aipw_theory.utils.arrays import Array, Index

VARIANCE_RATIOS = np.r_[0, np.geomspace(1e-6, 1e3, 46)]


def get_annihilator(columns: Array) -> Array:
    """Return the projection on the orthogonal complement of `columns`."""
    return np.eye(len(columns)) - columns @ np.linalg.pinv(columns)


def select_naively(X: Array, responses: Array, rank: int) -> list[int]:
    """Run forward selection by refitting generalised least squares for every candidate."""
    n, p = X.shape
    gram, results = X @ X.T * rank / np.sum(X**2), []
    for ratio in (0, 0.3, 1, 4):
        root = np.linalg.cholesky(np.eye(n) + ratio * gram)
        columns, targets, path = np.linalg.solve(root, X), np.linalg.solve(root, responses), list[int]()

        def compute_fit(indices: list[int], columns: Array = columns, targets: Array = targets) -> float:
            residuals = targets - columns[:, indices] @ np.linalg.lstsq(columns[:, indices], targets)[0]
            return float(rank * np.log(np.linalg.det(residuals.T @ residuals)))

        for step in range(rank // 8 + 1):
            penalty = 4 * np.log(root.diagonal()).sum() + step * (2 * np.log(p) + 2)
            results.append((compute_fit(path) + penalty, sorted(path)))
            path.append(int(np.argmin([compute_fit([*path, index]) for index in range(p)])))
    return min(results)[1]


def fit_covariances(shape: Array, x: Array) -> tuple[Array, float, float]:
    """Return each direction's 2 × 2 covariance, the mean variance ratio and the log likelihood."""
    ratio = 1.0
    for _ in range(2):
        precision = (1 + ratio * shape) ** -2
        unmixing = linalg.eigh(x * precision * shape @ x.T, x * precision @ x.T)[1].T
        ratios, variances = [], []
        for series in unmixing @ x:
            fits = [(1 + h * shape) * np.mean(series**2 / (1 + h * shape)) for h in VARIANCE_RATIOS]
            best = np.argmin([np.log(fit).sum() for fit in fits])
            ratios.append(VARIANCE_RATIOS[best])
            variances.append(fits[best])
        ratio = float(np.mean(ratios))
    V = np.array([np.linalg.inv(unmixing.T / pair @ unmixing) for pair in np.transpose(variances)])
    quadratic = sum(point @ np.linalg.solve(matrix, point) for point, matrix in zip(x.T, V, strict=True))
    return V, ratio, -(np.log(np.linalg.det(V)).sum() + quadratic) / 2


def estimate_naively(
    X: Array, responses: Array, controls: Array, clusters: Index, sample_weight: Array
) -> tuple[list[int], Array]:
    """Return the selected columns and the 2.5%, 50% and 97.5% quantiles. `controls` span the intercept."""
    n = len(X)
    same_cluster = 1.0 * (clusters[:, None] == clusters)
    centered = get_annihilator(controls) @ X
    gram = centered / np.sum(centered**2, axis=0) @ centered.T
    pairs = gram[same_cluster > np.eye(n)]
    correlation = np.clip(pairs.mean() / gram.diagonal().mean(), 0, 0.99) if len(pairs) else 0
    transform = np.linalg.inv(linalg.sqrtm(np.eye(n) + correlation / (1 - correlation) * same_cluster))
    controls = transform @ controls
    X, Y = (get_annihilator(controls) @ transform @ values for values in (X, responses.T))
    X = X / np.linalg.norm(X, axis=0)
    selected = select_naively(X, Y, n - int(np.linalg.matrix_rank(controls)))
    Z = np.hstack([controls, X[:, selected]])
    complement = linalg.null_space(Z.T)
    eigenvalues, rotation = np.linalg.eigh(complement.T @ X @ X.T @ complement)
    U, is_positive = complement @ rotation, eigenvalues > 1e-9
    x, m = Y.T @ U, len(eigenvalues)
    root_weight = np.diag(np.sqrt(sample_weight))
    M = U.T @ root_weight @ get_annihilator(root_weight @ Z) @ root_weight @ U
    membership = 1.0 * (np.unique(clusters)[:, None] == clusters)

    fits = []
    for alignment in range(-3, 6):
        f = np.zeros(m)
        for index in np.flatnonzero(is_positive):
            value = eigenvalues[index]
            stieltjes = np.mean(1 / (eigenvalues - value * (1 + 1j * m ** (-1 / 3))))
            f[index] = value * (1 / (value * abs(stieltjes) ** 2)) ** alignment
        f /= np.median(f[is_positive])
        V, ratio, log_likelihood = fit_covariances(f, x)
        b, constraints = (1 + max(ratio, 0.1) * f) ** -2, np.array([np.ones(m), f])
        w = b * (np.linalg.solve(constraints * b * M.diagonal() @ constraints.T, [1, 0]) @ constraints)
        z = M @ (w * x[0])
        moments, total = x @ z, (x * b**0.5) @ M @ (x * b**0.5).T / (b @ M.diagonal())
        covariance = sum(
            z[j] ** 2 * V[j] + (w[j] * M[j, j]) ** 2 * np.outer(V[j, 0], V[j, 0]) for j in range(m)
        )
        slope, scale = total[0, 1] / total[0, 0], np.linalg.det(total) ** 0.5 / total[0, 0]
        contrast = np.array([-np.clip(moments[1] / max(moments[0], 1e-12), slope - scale, slope + scale), 1])
        sd = np.sqrt(V @ contrast @ contrast)
        instruments, residuals = membership * (U @ (z * sd)), U @ (contrast @ x / sd)
        expected = np.sum((instruments @ U) ** 2, axis=1)
        shares, scores = expected / expected.sum(), instruments @ residuals
        robust = np.sum((scores - shares * scores.sum()) ** 2) / (1 - shares @ shares)
        covariance *= robust / (expected.sum() * (residuals @ residuals) / m)
        log_posterior = log_likelihood - (alignment / (2.5 if alignment > 0 else 0.9)) ** 2 / 2
        fits.append(
            (log_posterior, 1 / (shares @ shares) - 1, slope, scale, total[0, 0], moments, covariance)
        )

    probabilities = np.exp([fit[0] - max(other[0] for other in fits) for fit in fits])
    probabilities /= probabilities.sum()
    effects = fits[3][2] + fits[3][3] * np.sinh(np.linspace(-6, 6, 1500))
    mixture = np.zeros_like(effects)
    for probability, (_, _, slope, scale, variance, moments, covariance) in zip(
        probabilities, fits, strict=True
    ):
        upper = variance / (1 + ((effects - slope) / scale) ** 2)
        noise = upper * (np.arange(100)[:, None] + 0.5) / 100
        likelihood = stats.multivariate_normal(moments, covariance).pdf(
            np.stack([noise, noise * effects], axis=2)
        )
        mass = (
            upper * np.sqrt(likelihood.sum(axis=0) * (noise * likelihood).sum(axis=0)) * np.gradient(effects)
        )
        mixture += probability * mass / mass.sum()
    levels = stats.norm.cdf(stats.t.ppf([0.025, 0.5, 0.975], probabilities @ [fit[1] for fit in fits]))
    return selected, np.interp(levels, mixture.cumsum() - mixture / 2, effects)
