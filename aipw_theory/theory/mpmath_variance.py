"""Recompute a result in mpmath and count matching digits.

See docs/reference/theory.md, "The high-precision check".
"""

from collections.abc import Sequence
from functools import cache
from itertools import permutations, product
from typing import Any

import numpy as np
from mpmath import mp

from aipw_theory.model.design import Design, Treatment
from aipw_theory.theory import mpmath_fixed_point as precise
from aipw_theory.theory.mpmath_fixed_point import WORKING_DIGITS, NormalGrid, PreciseFit, TrueModel
from aipw_theory.theory.result_fields import Check
from aipw_theory.theory.state_evolution.equations import build_true_propensity
from aipw_theory.theory.state_evolution.solver import SATURATING_RIDGE, solve_existing_fits

_FLOAT_DIGITS = 16
# The three-way formulas' work at a node in Z, for each fit, in the evaluations of `check_evaluation_count`.
_PLAIN_WORK, _CLIPPED_WORK = 5, 20


def check_threshold(treatment: Treatment, fit_intercept: bool, threshold: float) -> Check:
    """Compare a threshold with mpmath's."""
    with mp.workdps(WORKING_DIGITS):
        expected = precise.solve_precise_threshold(_build_true_model(treatment, fit_intercept))
        return _compare_digits(threshold=(threshold, expected))


def check_fixed_point(
    treatment: Treatment, fit_intercept: bool, kappa: float, ridge: float, constants: Sequence[float]
) -> Check:
    """Compare `constants` = (a, α, σ, V) with mpmath's."""
    with mp.workdps(WORKING_DIGITS):
        model = _build_true_model(treatment, fit_intercept)
        (start,) = _solve_initial_fits(model, np.array([kappa]), ridge)
        z_grid = precise.build_normal_grid(treatment.gamma * max(1, start[1]))
        precise.check_evaluation_count(precise.estimate_evaluation_count(model, start, z_grid))
        fit = precise.solve_precise_fit(model, kappa, min(ridge, SATURATING_RIDGE), start, z_grid)
        shrink = mp.mpf(SATURATING_RIDGE) / max(ridge, SATURATING_RIDGE)
        return _compare_digits(
            alpha=(constants[1], fit.alpha * shrink),
            sigma=(constants[2], fit.tau / mp.sqrt(kappa) * shrink),
            prox_step=(constants[3], fit.prox_step * shrink),
            fitted_intercept=(constants[0], fit.intercept),
        )


def check_variance(design: Design, variance: float) -> Check:
    """Compare a three-way variance with mpmath's."""
    treatment, outcome = design.population.treatment, design.population.outcome
    scheme, propensity = design.estimator.scheme, design.estimator.propensity
    with mp.workdps(WORKING_DIGITS):
        model, k = _build_true_model(treatment, propensity.fit_intercept), mp.mpf(design.p_over_n)
        sizes, size_of_fold = np.unique(scheme.cells, return_inverse=True)
        starts = _solve_initial_fits(model, design.p_over_n / sizes, design.ridge)
        signal = model.gamma * starts[:, 1]
        # Given Z, a clipped weight has a kink that only the fit's noise smooths.
        sharpest = (signal / np.minimum(starts[:, 2] if design.clip else 1, 1)).max()
        z_grid = precise.build_normal_grid(max(model.gamma, sharpest), widening=2 * signal.max())
        at_nodes = len(z_grid.nodes) * (_CLIPPED_WORK if design.clip else _PLAIN_WORK)
        cost = sum(precise.estimate_evaluation_count(model, start, z_grid) + at_nodes for start in starts)
        precise.check_evaluation_count(cost)
        total, ridge = mp.fsum(scheme.cells.tolist()), min(design.ridge, SATURATING_RIDGE)
        solved = [
            precise.solve_precise_fit(model, k * total / size, ridge, start, z_grid)
            for size, start in zip(sizes.tolist(), starts, strict=True)
        ]
        fits, folds = [solved[i] for i in size_of_fold], [size / total for size in scheme.cells.tolist()]
        expected = mp.mpf(design.effect_sd) ** 2 * mp.fsum(1 / (9 * fold) for fold in folds)
        for sign, sigma in ((-1, outcome.sigma0), (1, outcome.sigma1)):
            arm = _compute_arm_variance(
                model, sign, fits, folds, k, design.clip, propensity.normalize, z_grid
            )
            expected += mp.mpf(sigma) ** 2 * arm
        return _compare_digits(variance=(variance, expected))


def _compute_arm_variance(
    model: TrueModel,
    sign: int,
    fits: Sequence[PreciseFit],
    folds: Sequence[Any],
    k: Any,
    clip: float,
    normalize: bool,
    z_grid: NormalGrid,
) -> Any:
    """Return the mean of 𝔼[WW'] over the 36 pairs of terms of the three-way scheme, for the arm's `sign`.

    `fits` and `folds` are by fold. The letters are those of the theory page, whose l is `ell`.
    """
    z, own = z_grid.nodes, precise.compute_arm_weights(model, sign, z_grid)
    share, mean_z = mp.fsum(own), mp.fdot(own, z)
    s_inverse = mp.matrix([[share, mean_z], [mean_z, mp.fdot(own, [node**2 for node in z])]]) ** -1

    # By fold: the mean of 1/π̂ at each node in Z, 𝔼[I²], x and l.
    inverse, square, x, ell = [], [], [], []
    moments: dict[int, Any] = {}  # equal folds share a fit
    for fit in fits:
        if id(fit) not in moments:
            centres = (sign * (fit.intercept + fit.alpha * model.gamma * node) for node in z)
            moments[id(fit)] = [_compute_inverse_moments(centre, fit.tau, clip) for centre in centres]
        first, second, slope = zip(*moments[id(fit)], strict=True)
        scale = 1 / mp.fdot(own, first) if normalize else 1
        inverse.append([scale * value for value in first])
        square.append(scale**2 * mp.fdot(own, second))
        x.append(scale * fit.tau * mp.fdot(own, slope))
        weighted = [weight * value for weight, value in zip(own, inverse[-1], strict=True)]
        ell.append(mp.matrix([1 - mp.fsum(weighted), -mp.fdot(weighted, z)]))

    @cache
    def compute_inverse_product(a: int, i: int) -> Any:
        """Return 𝔼[I_a·I_i]."""
        return square[a] if a == i else mp.fsum(map(mp.fprod, zip(own, inverse[a], inverse[i], strict=True)))

    def compute_shift_product(a: int, c: int) -> Any:
        """Return G_ac."""
        own_shift, other_shift = fits[c].shifts[sign], fits[c].shifts[-sign]
        in_arm = [weight * (1 - value) for weight, value in zip(own, inverse[a], strict=True)]
        total = mp.fdot(in_arm, own_shift) + mp.fdot(z_grid.weights, other_shift) - mp.fdot(own, other_shift)
        return sign * total / fits[c].tau

    g = {(a, c): compute_shift_product(a, c) for a, c in permutations(range(3), 2)}

    def compute_cross_term(a: int, b: int, c: int, i: int) -> Any:
        """Return the summand for the terms (a, b, c) and (i, ·, b)."""
        balance = (ell[a].T * s_inverse * (mp.matrix([1, 0]) - ell[i]))[0]
        return (balance - x[i] * (x[a] if i == a else g[a, c]) / share) / folds[b]

    total = 0
    for (a, b, c), (i, j, m) in product(permutations(range(3)), repeat=2):
        if c == m:
            total += compute_inverse_product(a, i) / folds[c]
        if b == j:
            phi_squared = square[a] + 2 * ell[a][0] - 1
            noise = x[a] ** 2 + k * phi_squared / folds[c] if a == i else x[a] * g[c, a] + x[c] * g[a, c]
            total += (share * (ell[a].T * s_inverse * ell[i])[0] + noise) / (folds[b] * share - k)
        if m == b:
            total += compute_cross_term(a, b, c, i)
        if c == j:
            total += compute_cross_term(i, j, m, a)
    return total / 36


def _compute_inverse_moments(centre: Any, sd: Any, clip: float) -> tuple[Any, Any, Any]:
    """Return the means of 1/π̂, of its square and of minus its derivative, at the margin centre + sd·ξ."""
    if not clip:
        odds = mp.exp(sd * sd / 2 - centre)
        return 1 + odds, 1 + 2 * odds + odds * odds * mp.exp(sd * sd), odds
    bound = mp.log((1 - mp.mpf(clip)) / clip)

    def integrate_unclipped_odds(power: int) -> Any:
        low, high = ((centre - end) / sd - power * sd for end in (-bound, bound))
        weight = mp.ncdf(low) - mp.ncdf(high) if high < 0 else mp.ncdf(-high) - mp.ncdf(-low)
        return mp.exp(-power * centre + (power * sd) ** 2 / 2) * weight

    inside, odds, odds_squared = map(integrate_unclipped_odds, range(3))
    first, second = inside + odds, inside + 2 * odds + odds_squared
    for propensity, beyond in ((mp.mpf(clip), -bound - centre), (1 - mp.mpf(clip), centre - bound)):
        probability = mp.ncdf(beyond / sd)
        first, second = first + probability / propensity, second + probability / propensity**2
    return first, second, odds


def _build_true_model(treatment: Treatment, fit_intercept: bool) -> TrueModel:
    return TrueModel(gamma=treatment.gamma, intercept=treatment.intercept, fit_intercept=fit_intercept)


def _solve_initial_fits(model: TrueModel, kappa: Any, ridge: float) -> Any:
    """Return the fast solver's (a, α, τ, V) for each `kappa`."""
    truth = build_true_propensity(np.array([model.gamma]), np.array([model.intercept]), model.fit_intercept)
    fit = solve_existing_fits(truth, kappa[None], np.full((1, len(kappa)), ridge)).fit
    return np.vstack([fit.intercept, fit.alpha, fit.tau, fit.prox_step]).T


def _compare_digits(**pairs: tuple[float, Any]) -> Check:
    """Compare (float, mpmath) `pairs` by relative error; an intercept near 0 is on the scale of 1."""
    errors = [
        abs(fast - expected) / (max(abs(expected), name == "fitted_intercept") or 1)
        for name, (fast, expected) in pairs.items()
    ]
    digits = int(-mp.log10(max(*errors, mp.mpf(10) ** -_FLOAT_DIGITS * 0.99)))
    return Check(digits=digits, values={name: mp.nstr(expected, 18) for name, (_, expected) in pairs.items()})
